//! Steps of training, against PyTorch and against finite differences.

use super::*;
use crate::checkpoint::Checkpoint;
use crate::engine::{Example, engines};
use crate::experiments::lab::net::{Init, Shape, untie};
use crate::experiments::lab::tasks::{Kind, Sample};

fn fixture(family: &str) -> (Net, Vec<Sample>, serde_json::Value) {
    let folder = format!("{}/tests/fixtures/{family}", env!("CARGO_MANIFEST_DIR"));
    let expected: serde_json::Value =
        serde_json::from_slice(&std::fs::read(format!("{folder}/training.json")).unwrap()).unwrap();
    let rows: Vec<Vec<u32>> = serde_json::from_value(expected["rows"].clone()).unwrap();
    let sample = |row: &Vec<u32>| Sample {
        examples: vec![Example { prompt: row[..5].to_vec(), answer: row[5..].to_vec() }],
        unscored: 0,
    };
    (Net::load(&Checkpoint::open(&folder).unwrap()).unwrap(), rows.iter().map(sample).collect(), expected)
}

fn wave(index: usize) -> f32 {
    (1.7 * index as f64).cos() as f32
}

/// Summarises a tensor as one number, for comparisons: its dot product with a fixed cosine wave.
fn projection(numbers: &[f32]) -> f64 {
    numbers.iter().enumerate().map(|(index, &x)| f64::from(x) * f64::from(wave(index))).sum()
}

/// The loss, and each slot's gradient.
fn differentiate(net: &Net, model: &Model, samples: &[Sample]) -> (f64, Vec<Option<Tensor>>) {
    let (score, gradients) = score_with_gradients(model, samples, net.numbers.len(), None).unwrap();
    (score.loss, by_slot(net, model, &gradients, &[]).unwrap())
}

fn numbers(gradient: &Option<Tensor>) -> Vec<f32> {
    gradient.as_ref().unwrap().flatten_all().unwrap().to_vec1().unwrap()
}

#[test]
fn every_tensors_gradient_matches_finite_differences() {
    for family in ["gpt2", "llama"] {
        let (net, samples, _) = fixture(family);
        let (_, gradients) = differentiate(&net, &net.model().unwrap(), &samples);
        for (slot, gradient) in net.slots.iter().zip(&gradients) {
            let step = 0.02 / (slot.range.len() as f32).sqrt();
            let [up, down] = [step, -step].map(|step| {
                let mut moved = net.clone();
                moved.numbers[slot.range.clone()]
                    .iter_mut()
                    .enumerate()
                    .for_each(|(index, x)| *x += step * wave(index));
                score(&moved.model().unwrap(), &samples).unwrap().loss
            });
            let (slope, difference) = (projection(&numbers(gradient)) * f64::from(step), (up - down) / 2.0);
            assert!(
                (slope - difference).abs() < 2e-6 + 0.01 * slope.abs(),
                "{}: {slope} against {difference}",
                slot.name
            );
        }
    }
}

#[test]
fn gradients_and_four_steps_of_adamw_match_pytorch_in_every_kernel_set() {
    for (family, options) in ["gpt2", "llama"].into_iter().flat_map(|f| engines().into_iter().map(move |o| (f, o))) {
        let (mut net, samples, expected) = fixture(family);
        let check = |found: f64, expected: &serde_json::Value, tolerance: f64, what: &str| {
            assert!(
                (found - expected.as_f64().unwrap()).abs() < tolerance,
                "{family} {what}: {found} against {expected}"
            );
        };
        let model = net.model_on(&options).unwrap();
        let mut optimizer = AdamW::new(&model, net.parameters(&model).unwrap()).unwrap();
        for step in 0..4 {
            let (loss, gradients) = differentiate(&net, &model, &samples);
            check(loss, &expected["losses"][step], 1e-4, "loss");
            for (slot, gradient) in net.slots.iter().zip(&gradients).filter(|_| step == 0) {
                check(projection(&numbers(gradient)), &expected["gradient"][&slot.name], 2e-5, &slot.name);
            }
            assert!(optimizer.step(&gradients, 1e-3, 0.5).unwrap().is_finite);
        }
        net.copy_from(&model).unwrap();
        // A key bias's gradient is only rounding error, which Adam scales up to a whole step. With rotary positions,
        // that is true only of the bias's slowest-rotating pairs.
        for slot in net.slots.iter().filter(|slot| !slot.name.ends_with("c_attn.bias")) {
            let tolerance = if slot.name.ends_with("k_proj.bias") { 1e-3 } else { 2e-4 };
            let found = projection(&net.numbers[slot.range.clone()]);
            check(found, &expected["weights"][&slot.name], tolerance, &slot.name);
        }
    }
}

/// The model of tests/reference/lab.py.
fn untied_and_looped() -> Net {
    let task = Task::new(Kind::Identity, None, None, None, 0).unwrap();
    let mut config = Shape { passes: Some(3), ..task.kind.shape() }.config(15, 40);
    untie(&mut config);
    let mut net = Net::fresh(config, task.tokenizer.clone(), Init::default(), 0).unwrap();
    for slot in &net.slots {
        let phase: f64 = slot.name.bytes().map(f64::from).sum();
        let centre = f64::from(slot.part == Part::Norms && slot.name.ends_with("weight"));
        for (number, index) in net.numbers[slot.range.clone()].iter_mut().zip(0..) {
            *number = (centre + 0.3 * (0.37 * f64::from(index * index) + phase).cos()) as f32;
        }
    }
    net
}

fn assert_steps_match_pytorch(case: &str) {
    let fixture: serde_json::Value = serde_json::from_str(include_str!("../../../../tests/fixtures/lab.json")).unwrap();
    let expected = &fixture["cases"][case];
    let rows: Vec<Vec<u32>> = serde_json::from_value(fixture["rows"].clone()).unwrap();
    let prompt = fixture["prompt"].as_u64().unwrap() as usize;
    let example = |row: &Vec<u32>| Example { prompt: row[..prompt].to_vec(), answer: row[prompt..].to_vec() };
    let samples: Vec<Sample> = rows.iter().map(|row| Sample { examples: vec![example(row)], unscored: 0 }).collect();
    let rate = expected["dropout"].as_f64().unwrap();

    for options in engines() {
        let check = |found: f64, expected: &serde_json::Value, tolerance: f64, what: &str| {
            let gap = (found - expected.as_f64().unwrap()).abs();
            assert!(gap < tolerance, "{case}, {:?}, {what}: {found} against {expected}", options.kernels);
        };
        let mut net = untied_and_looped();
        let whole = net.model_on(&options).unwrap();
        let mut optimizer = AdamW::new(&whole, net.parameters(&whole).unwrap()).unwrap();
        for step in 0..4 {
            let model = whole.looped(None, expected["passes"][step].as_u64().unwrap() as usize).unwrap();
            let dropout = (rate > 0.0).then_some(Dropout { rate, seed: step as u32 });
            let (score, gradients) = score_with_gradients(&model, &samples, net.numbers.len(), dropout).unwrap();
            let gradients = by_slot(&net, &model, &gradients, &[]).unwrap();
            check(score.loss, &expected["losses"][step], 2e-5, "loss");
            for (slot, gradient) in net.slots.iter().zip(&gradients).filter(|_| step == 0) {
                check(projection(&numbers(gradient)), &expected["gradient"][&slot.name], 2e-5, &slot.name);
            }
            assert!(optimizer.step(&gradients, 1e-3, 0.5).unwrap().is_finite);
        }
        net.copy_from(&whole).unwrap();
        for slot in net.slots.iter().filter(|slot| !slot.name.ends_with("c_attn.bias")) {
            check(projection(&net.numbers[slot.range.clone()]), &expected["weights"][&slot.name], 2e-4, &slot.name);
        }
    }
}

#[test]
fn steps_with_an_untied_head_match_pytorch_in_every_kernel_set() {
    assert_steps_match_pytorch("untied");
}

#[test]
fn steps_with_shared_blocks_match_pytorch_in_every_kernel_set() {
    assert_steps_match_pytorch("looped");
}

#[test]
fn steps_with_dropout_match_transformers_under_the_same_masks_in_every_kernel_set() {
    assert_steps_match_pytorch("dropout");
}
