//! What any build says about devices, kernels and precisions.

use crate::common::*;

#[test]
fn patching_in_bf16_warns_of_its_noise() {
    let desk = Desk::new();
    for command in [&format!("patch {PAIR_FLAGS}"), "trace --n 2 --keep all", "cutoff --n 2 --keep all"] {
        let warns =
            |dtype: &str| desk.run(&format!("{command} --model @qwen2 --dtype {dtype}")).contains("partly noise");
        assert!(warns("bf16") && !warns("split") && !warns("f32"), "{command}");
    }
}

#[test]
fn the_cuda_kernels_need_a_gpu_or_the_emulator() {
    let command = "lens --model @qwen3 --prompt K --device cpu --kernels cuda";
    if cfg!(feature = "emulate-cuda") {
        let desk = Desk::new();
        assert!(
            desk.expect(0, &format!("{command} --out l")).1.contains("on cpu in f32, with the CUDA kernels emulated")
        );
        assert!(desk.read_text("l/report.html").contains("CUDA kernels emulated"));
    } else {
        Desk::new().refuses(command, &["--kernels cuda", "emulate-cuda"]);
    }
}

#[test]
fn a_faulty_list_of_cards_is_refused() {
    for (device, cause) in [("cuda:0,0", "card 0 twice"), ("cuda:0,x", "cuda:0,1"), ("cpu:0,1", "--kernels cuda")] {
        Desk::new().refuses(&format!("lens --model @qwen3 --prompt K --device {device}"), &[cause]);
    }
}

#[test]
fn running_out_of_gpu_memory_names_the_way_out() {
    let driver = candle_core::Error::Msg("DriverError(CUDA_ERROR_OUT_OF_MEMORY, \"out of memory\")".into());
    let chainprobe::Error::Failure(message) = driver.into() else { panic!("it is not a failure") };
    assert!(message.starts_with("the GPU ran out of memory") && message.contains("--memory"));
    assert!(matches!(candle_core::Error::Msg("other".into()).into(), chainprobe::Error::Tensor(_)));
}

#[test]
fn gpt_neox_in_bf16_warns_that_answers_may_change() {
    let desk = Desk::new();
    let warns = |flags: &str| desk.run(&format!("reach --n 2 --depths 1 {flags}")).contains("sensitive to rounding");
    assert!(warns("--model @gpt_neox --dtype bf16"));
    assert!(!warns("--model @gpt_neox --dtype f32") && !warns("--model @qwen2 --dtype bf16"));
}
