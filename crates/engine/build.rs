//! Compiles the CUDA kernels: to PTX for the feature `cuda`, and for the CPU for the feature `emulate-cuda`.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    #[cfg(feature = "cuda")]
    compile_for_gpus();
    #[cfg(feature = "emulate-cuda")]
    compile_for_the_emulator();
}

/// Compiles the kernels to PTX, which the driver compiles for any card of the target's compute capability or later.
#[cfg(feature = "cuda")]
fn compile_for_gpus() {
    const KERNELS: &str = "src/backend/cuda/kernels";
    // The kernels are checked on a card again after any change to them, to their launches or to the toolkit.
    println!("cargo::rerun-if-changed=src/backend/cuda");
    let now = std::time::UNIX_EPOCH.elapsed().unwrap_or_default();
    println!("cargo::rustc-env=BUILT_AT={}", now.as_nanos());
    let nvcc = cudaforge::CudaToolkit::detect().expect("the feature `cuda` needs the CUDA toolkit").nvcc_path;
    let out = std::path::PathBuf::from(std::env::var_os("OUT_DIR").expect("cargo sets OUT_DIR"));
    // Without a target, nvcc takes about the oldest that it supports.
    for (name, target) in [("kernels.ptx", Some("-arch=compute_80")), ("kernels-without-bf16.ptx", None)] {
        let mut command = std::process::Command::new(&nvcc);
        command.args(["-std=c++17", "-O3", "-ptx", "-Wno-deprecated-gpu-targets"]).args(target);
        command.arg(format!("{KERNELS}/kernels.cu")).arg("-o").arg(out.join(name));
        assert!(command.status().is_ok_and(|status| status.success()), "{command:?} failed");
    }
}

#[cfg(feature = "emulate-cuda")]
fn compile_for_the_emulator() {
    const CUDA: &str = "src/backend/cuda";
    for source in ["kernels", "emulator/emulator.h", "emulator/emulator.cpp"] {
        println!("cargo::rerun-if-changed={CUDA}/{source}");
    }
    cc::Build::new()
        .cpp(true)
        .std("c++17")
        .opt_level(3)
        .flag("-fno-strict-aliasing")
        // A misaligned load or store is fatal on a GPU, so it must be fatal in the emulator too.
        .flag("-fsanitize=alignment")
        .flag("-fsanitize-undefined-trap-on-error")
        .file(format!("{CUDA}/emulator/emulator.cpp"))
        .compile("emulator");
}
