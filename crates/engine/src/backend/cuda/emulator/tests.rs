//! Tests that need the emulator: that the parity tests fail without any one barrier, and how often a GPU is called.

use std::sync::atomic::Ordering;

use candle_core::DType;

use super::{Counts, Emulator, chainprobe_emulated_barriers, chainprobe_emulated_kernel};
use crate::backend::cuda::check::{first_fault, remembered};
use crate::backend::cuda::{Cuda, fallbacks};
use crate::backend::parity::attention::{Case, LONG, UNMATCHED};
use crate::backend::parity::{Tested, fixture, noise, vocabulary};
use crate::backend::{Backend, Weight};
use crate::checkpoint::Checkpoint;
use crate::{Adapter, AdapterLoss, CutMode, Device, Dtype, Edit, Example, Kernels, Model, Options};

fn on(emulator: Emulator, dtype: DType) -> Tested {
    Tested { backend: Box::new(Cuda::new(emulator)), dtype, name: String::new() }
}

#[test]
fn without_any_one_barrier_the_parity_tests_fail() {
    let passes = |skipped_barrier: Option<usize>, dtype: DType| {
        let tested = on(Emulator { skipped_barrier, ..Emulator::default() }, dtype);
        [LONG, UNMATCHED].iter().all(|case| case.worst_gap(&tested).is_ok_and(|gap| gap < 1.0))
            && vocabulary::worst_gap(&tested, 4100).is_ok_and(|gap| gap < vocabulary::TOLERANCE)
    };
    let barriers = chainprobe_emulated_barriers() as usize;
    assert!(barriers > 0);
    for dtype in [DType::F32, DType::BF16] {
        assert!(passes(None, dtype));
        for barrier in 0..barriers {
            assert!(!passes(Some(barrier), dtype), "barrier {barrier} is not missed in {dtype:?}");
        }
    }
}

fn fault_of(emulator: Emulator) -> Option<String> {
    first_fault(&Cuda::new(emulator), &[DType::F32, DType::BF16])
}

#[test]
fn the_check_of_a_card_names_each_kernel_that_is_broken_and_misses_no_barrier() {
    assert_eq!(fault_of(Emulator::default()), None);
    let names = (0..).map(|number| chainprobe_emulated_kernel(number)).take_while(|name| !name.is_null());
    // SAFETY: a name is a C string that lives as long as the program.
    let names: Vec<String> =
        names.map(|name| unsafe { std::ffi::CStr::from_ptr(name) }.to_string_lossy().into()).collect();
    assert!(names.len() > 40);
    for name in names.into_iter().chain(["cuBLAS".into()]) {
        let fault = fault_of(Emulator { broken: Some(name.clone()), ..Emulator::default() }).unwrap_or_default();
        let blamed = fault.split_once(" in ").map_or("nothing", |(kernels, _)| kernels);
        assert!(blamed.split(" or ").any(|start| name.starts_with(start)), "with {name} broken: {fault}");
    }
    for barrier in 0..chainprobe_emulated_barriers() as usize {
        assert!(
            fault_of(Emulator { skipped_barrier: Some(barrier), ..Emulator::default() }).is_some(),
            "barrier {barrier}"
        );
    }
}

#[test]
fn the_check_runs_once_for_each_setup_unless_the_card_was_full() {
    let folder = std::env::temp_dir().join(format!("chainprobe-checks-{}", std::process::id()));
    let checked = |setup: &str, finding: Option<&str>| remembered(&folder, setup, || finding.map(String::from));
    assert!(checked("first", Some("CUDA_ERROR_OUT_OF_MEMORY")).is_some());
    assert_eq!([checked("first", None), checked("first", Some("rope disagrees"))], [None, None]);
    let fault = checked("second", Some("rope disagrees"));
    assert!(fault.is_some() && checked("second", None) == fault);
    std::fs::remove_dir_all(folder).unwrap();
}

#[test]
fn each_fallback_for_wide_heads_has_a_note() {
    let config = serde_json::json!({ "model_type": "llama", "head_dim": 256 });
    let shape = crate::checkpoint::Architecture::from_config(&config).unwrap();
    let notes = |kilobytes: usize| fallbacks(&shape, DType::F32, kilobytes << 10).concat();
    assert!(
        notes(227).is_empty() && notes(163).contains("so any backward pass") && notes(99).contains("so attention runs")
    );
}

#[test]
fn the_kernels_take_heads_of_256_and_leave_what_does_not_fit_to_the_portable_ones() {
    // The launches if nothing falls back: forward, backward with its two sums, and reading the weights.
    const ALL: usize = 5;
    // The shared memory of an H100, an A100 and an RTX 4090.
    for (kilobytes, head_dim, dtype, launches) in [
        (227, 256, DType::F32, ALL),
        (163, 256, DType::BF16, ALL),
        (163, 256, DType::F32, 2),
        (99, 256, DType::F32, 0),
        (99, 128, DType::F32, ALL),
    ] {
        let emulator = Emulator { shared_memory: kilobytes << 10, ..Emulator::default() };
        let case = Case { trunk: 40, heads: 1, kv_heads: 1, head_dim, ..LONG };
        assert_eq!(launches_of(case, emulator, dtype), launches, "{head_dim} in {dtype:?}, with {kilobytes} kB");
    }
}

#[test]
fn the_backward_pass_runs_on_tensor_cores_wherever_the_card_has_room() {
    // The shared memory of an H100, an A100 and an RTX 4090.
    for (kilobytes, head_dim, dtype, is_on_tensor_cores) in [
        (227, 256, DType::F32, false),
        (163, 256, DType::BF16, true),
        (163, 128, DType::F32, true),
        (99, 128, DType::BF16, true),
        (99, 128, DType::F32, false),
        (99, 64, DType::F32, true),
    ] {
        let broken = Some(format!("key_gradients_{head_dim}_{}", dtype.as_str()));
        let emulator = Emulator { shared_memory: kilobytes << 10, broken, ..Emulator::default() };
        let case = Case { trunk: 20, heads: 1, kv_heads: 1, head_dim, ..UNMATCHED };
        let is_spoilt = case.worst_gap(&on(emulator, dtype)).unwrap() > 1.0;
        assert_eq!(is_spoilt, is_on_tensor_cores, "{head_dim} in {dtype:?}, with {kilobytes} kB");
    }
}

#[test]
fn a_backward_pass_on_tensor_cores_takes_no_more_launches_without_scratch_memory() {
    // Attention and the reading of its weights, and backward two kernels and two sums.
    for scratch in [0, UNMATCHED.scratch] {
        assert_eq!(launches_of(Case { scratch, ..UNMATCHED }, Emulator::default(), DType::F32), 6);
    }
}

#[test]
fn a_backward_pass_with_a_mass_matched_cut_takes_as_many_segments_at_once_as_its_scratch_memory_holds() {
    let places: Vec<usize> =
        LONG.attention().layout.segments.iter().map(|own| own.keys.len().next_multiple_of(32)).collect();
    let total: usize = places.iter().sum();
    for (places_held, waves) in [(total, 1), (total - 1, 2), (0, places.len())] {
        let case = Case { scratch: places_held * 2 * 4 * LONG.kv_heads * LONG.head_dim, ..LONG };
        // A wave is a launch and two sums, and each after the first is added to those before.
        assert_eq!(launches_of(case, Emulator::default(), DType::F32), 2 + 3 * waves + 2 * (waves - 1));
        launches_of(case, Emulator::default(), DType::BF16);
    }
}

#[test]
fn a_card_with_no_bf16_or_little_shared_memory_attends_in_two_sweeps() {
    let case = Case { trunk: 20, heads: 1, kv_heads: 1, head_dim: 128, ..UNMATCHED };
    for (takes_bf16, kilobytes, is_one_pass) in [(true, 99, true), (false, 99, false), (true, 75, false)] {
        let broken = Some("one_pass_128_f32".into());
        let emulator = Emulator { takes_bf16, shared_memory: kilobytes << 10, broken, ..Emulator::default() };
        assert_eq!(case.worst_gap(&on(emulator, DType::F32)).unwrap() > 1.0, is_one_pass);
    }
}

#[test]
fn an_emulated_card_refuses_whatever_was_computed_from_anothers_memory() {
    let [first, second] = [0, 1].map(|number| Cuda::new(Emulator { number: Some(number), ..Emulator::default() }));
    let x = first.receive(&noise(&[3, 8], 0)).unwrap();
    let y = second.receive(&first.add(&x, &x).unwrap()).unwrap();
    assert!(first.holds(&x) && second.holds(&y) && !first.holds(&y) && second.add(&y, &y).is_ok());

    let (derived, mixed) = (x.exp().unwrap().t().unwrap().t().unwrap(), (&x * &y).unwrap());
    for foreign in [&x, &derived, &mixed] {
        assert!(second.add(&y, foreign).is_err_and(|error| error.to_string().contains("another card's memory")));
        assert!(second.linear(&y, &Weight::Loaded(foreign.clone())).is_err());
    }
    assert!(second.receive(&mixed).is_err());

    let (attention, (qkv, _)) = (LONG.attention(), LONG.inputs());
    assert!(first.attend(&qkv, &attention).is_ok() && second.attend(&qkv, &attention).is_err());
}

/// Checks a case, and counts its launches.
fn launches_of(case: Case, emulator: Emulator, dtype: DType) -> usize {
    let counts = emulator.counts.clone();
    assert!(case.worst_gap(&on(emulator, dtype)).unwrap() < 1.0);
    counts.take().launches
}

#[derive(Debug, PartialEq)]
struct Calls {
    launches: usize,
    uploads: usize,
}

impl Counts {
    fn take(&self) -> Calls {
        Calls { launches: self.launches.swap(0, Ordering::Relaxed), uploads: self.uploads.swap(0, Ordering::Relaxed) }
    }
}

/// Counts the GPU calls of some work on Qwen3's four-block fixture, once its weights are on the device.
fn calls(dtype: Dtype, work: impl Fn(&Model)) -> Calls {
    let options = Options { device: Device::Cpu, kernels: Kernels::Cuda, dtype: Some(dtype), ..Options::default() };
    let emulator = Emulator::default();
    let counts = emulator.counts.clone();
    let model = Model::load(&Checkpoint::open(&fixture("qwen3")).unwrap(), &options).unwrap();
    let model = model.with_backend(Box::new(Cuda::new(emulator)));
    work(&model);
    counts.take();
    work(&model);
    counts.take()
}

fn prompts(count: u32) -> impl Iterator<Item = Vec<u32>> {
    (0..count).map(|seed| (0..40).map(|at| 1 + (at * seed) % 89).collect())
}

#[test]
fn a_block_takes_a_fixed_number_of_launches_and_sends_its_layout_only_if_it_is_new() {
    // Reads the stream after some blocks, with a cut in the last of them if asked.
    let forward = |dtype: Dtype, count: u32, blocks: usize, is_cut: bool| {
        calls(dtype, |model| {
            let mut batch = model.batch();
            for prompt in prompts(count) {
                let run = batch.prompt(&prompt).unwrap();
                let cut = is_cut.then(|| Edit::cut(blocks - 1..blocks, [(1, 0), (35, 3)], CutMode::MassMatched));
                let run = batch.branch(run, cut).unwrap();
                batch.record(run, crate::Site::Resid(blocks), 0..40).unwrap();
            }
            model.run(&batch).unwrap();
        })
    };
    // Five products, four norms, two rotations, attention, the activation and two sums. In `split` each product is
    // two, and four inputs are split. In f32 these weights are converted, and so not stacked: they take seven products.
    for (dtype, launches) in [(Dtype::Bf16, 15), (Dtype::F32, 17), (Dtype::Split, 24)] {
        let two = forward(dtype, 2, 2, false);
        assert_eq!(forward(dtype, 2, 3, false), Calls { launches: two.launches + launches, uploads: two.uploads });
        assert_eq!(forward(dtype, 9, 2, false), two);
        // A cut brings a new layout, and a branch whose rows are gathered on their way into the block and out of it.
        // Its queries are then fewer than its rows, and are split apart from them.
        let cut = forward(dtype, 9, 3, true);
        assert!(cut.launches <= two.launches + launches + 5 && cut.uploads <= two.uploads + 3, "{cut:?}, {two:?}");
    }
}

#[test]
fn a_blocks_backward_pass_takes_a_fixed_number_of_launches_and_no_upload() {
    let step = |layer: usize| {
        calls(Dtype::Bf16, |model| {
            let examples: Vec<Example> = prompts(3).map(|prompt| Example { prompt, answer: vec![7] }).collect();
            let adapter = Adapter::new(model.architecture(), layer, 8, 0).unwrap();
            let passages: Vec<Vec<u32>> = prompts(2).collect();
            let weighting = crate::Weighting { kl: 1.0, per_token: false };
            let loss = AdapterLoss::plan(model, &adapter.beside(model).unwrap(), &examples, &passages, weighting);
            loss.unwrap().compute(model).unwrap();
        })
    };
    // One more block above the adapter runs backward, and forward once more for the frozen passages.
    let short = step(2);
    assert_eq!(step(1), Calls { launches: short.launches + 20 + 15, uploads: short.uploads });
    assert!(short.uploads <= 16, "{short:?}");
}
