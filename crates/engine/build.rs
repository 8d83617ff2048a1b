//! Compiles the CUDA kernels: for GPUs for the feature `cuda`, and for the CPU for the feature `emulate-cuda`.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    #[cfg(feature = "cuda")]
    compile_for_gpus();
    #[cfg(feature = "emulate-cuda")]
    compile_for_the_emulator();
}

/// Compiles the kernels to machine code for the common cards, and to PTX, which the driver compiles for any other.
#[cfg(feature = "cuda")]
fn compile_for_gpus() {
    use std::process::Command;

    const KERNELS: &str = "src/backend/cuda/kernels";
    // Machine code also runs on cards with a later minor number, as that for an A100 (8.0) does on an RTX 4090 (8.9).
    const CARDS: [&str; 4] = ["sm_80", "sm_90", "sm_100", "sm_120"];
    // The kernels are checked on a card again after any change to them, to their launches or to the toolkit.
    println!("cargo::rerun-if-changed=src/backend/cuda");
    let now = std::time::UNIX_EPOCH.elapsed().unwrap_or_default();
    println!("cargo::rustc-env=BUILT_AT={}", now.as_nanos());
    let nvcc = cudaforge::CudaToolkit::detect().expect("the feature `cuda` needs the CUDA toolkit").nvcc_path;
    let out = std::path::PathBuf::from(std::env::var_os("OUT_DIR").expect("cargo sets OUT_DIR"));
    let compile = |name: &str, flags: &[&str]| {
        let mut command = Command::new(&nvcc);
        command.args(["-std=c++17", "-O3", "-Wno-deprecated-gpu-targets"]).args(flags);
        command.arg(format!("{KERNELS}/kernels.cu")).arg("-o").arg(out.join(name));
        assert!(command.status().is_ok_and(|status| status.success()), "{command:?} failed");
    };
    let known = Command::new(&nvcc).arg("--list-gpu-code").output().expect("nvcc lists its targets").stdout;
    let known = String::from_utf8_lossy(&known);
    let cards: Vec<&str> = known.split_whitespace().filter(|card| CARDS.contains(card)).collect();
    let targets = format!("-code=compute_80,{}", cards.join(","));
    compile("kernels.fatbin", &["-fatbin", "--threads=0", "-Xfatbin=-compress-all", "-arch=compute_80", &targets]);
    // Without a target, nvcc takes about the oldest that it supports.
    compile("kernels-without-bf16.ptx", &["-ptx"]);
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
