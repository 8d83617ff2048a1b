//! Training every weight of a small model on fresh samples of a task.

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use super::net::{Net, Part};
use super::score::{Score, score, score_with_gradients};
use super::tasks::{Curriculum, Stage, Task};
use crate::engine::optimizer::{AdamW, Saved};
use crate::engine::{Gradients, Model, Tensor};
use crate::experiments::Journal;
use crate::{Error, Progress, Result};

/// The curriculum looks at the accuracy of this many steps.
const WINDOW: usize = 10;
const SAVE_STEPS: usize = 200;
const SAVE_TIME: Duration = Duration::from_secs(10);
const STATE: &str = "Training";

#[derive(Clone)]
pub(crate) struct Settings {
    pub steps: usize,
    pub batch: usize,
    pub lr: f64,
    /// The rate rises linearly over this many steps, and then falls along a cosine.
    pub warmup: usize,
    pub weight_decay: f64,
    pub curriculum: bool,
    pub freeze: Vec<Part>,
    /// Steps between two tests, and the samples in each.
    pub test_every: usize,
    pub test_samples: usize,
    pub save_every: Option<usize>,
}

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Outcome {
    pub weights: usize,
    /// The SHA-256 of the weights' file that it started from, and of its text.
    pub parent_digest: Option<String>,
    pub text_digest: Option<String>,
    /// Whether the model that it started from had another vocabulary.
    pub new_vocabulary: Option<bool>,
    /// The folders of the periodic checkpoints.
    pub checkpoints: Vec<String>,
    pub tests: Vec<Test>,
    pub log: Vec<Step>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Step {
    pub step: usize,
    #[serde(flatten)]
    pub stage: Stage,
    pub grad_norm: f64,
    #[serde(flatten)]
    pub score: Score,
}

/// One of a task's conditions, at its full length, after some steps.
#[derive(Serialize, Deserialize)]
pub(crate) struct Test {
    pub step: usize,
    pub condition: String,
    #[serde(flatten)]
    pub score: Score,
}

impl Settings {
    fn rate(&self, index: usize) -> f64 {
        let Some(since) = index.checked_sub(self.warmup) else {
            return self.lr * (index + 1) as f64 / self.warmup as f64;
        };
        self.lr * (1.0 + (std::f64::consts::PI * since as f64 / (self.steps - self.warmup) as f64).cos()) / 2.0
    }
}

fn next_stage(Curriculum { stages, accuracy }: &Curriculum, log: &[Step]) -> Stage {
    let Some(last) = log.last() else { return stages[0] };
    let window = log[log.len().saturating_sub(WINDOW)..].iter().filter(|step| step.stage == last.stage);
    let is_learnt = window.map(|step| step.score.token_accuracy).sum::<f64>() / WINDOW as f64 >= *accuracy;
    let next = stages.iter().skip_while(|&&stage| stage != last.stage).nth(1);
    *next.filter(|_| is_learnt).unwrap_or(&last.stage)
}

/// Weights and moments as raw numbers, and then the rest as JSON.
fn state(net: &Net, optimizer: &Saved, outcome: &Outcome) -> Vec<u8> {
    let numbers = net.numbers.iter().chain(optimizer.moments.as_flattened());
    numbers.flat_map(|number| number.to_le_bytes()).chain(serde_json::to_vec(outcome).unwrap_or_default()).collect()
}

/// Gives `net` the weights of a [`state`], and returns the rest of it.
fn restore(bytes: &[u8], net: &mut Net) -> Option<(Saved, Outcome)> {
    let mut moments = vec![[0.0; 2]; net.numbers.len()];
    let (numbers, rest) = bytes.split_at_checked(size_of_val(&*net.numbers) + size_of_val(&*moments))?;
    let outcome: Outcome = serde_json::from_slice(rest).ok()?;
    let places = net.numbers.iter_mut().chain(moments.as_flattened_mut());
    places.zip(numbers.as_chunks().0).for_each(|(number, bytes)| *number = f32::from_le_bytes(*bytes));
    Some((Saved { moments, steps: outcome.log.len() }, outcome))
}

/// Each slot's gradient, unless its part is frozen.
fn by_slot(net: &Net, model: &Model, gradients: &Gradients, frozen: &[Part]) -> Result<Vec<Option<Tensor>>> {
    let mut found = Vec::new();
    for slot in &net.slots {
        found.push(if frozen.contains(&slot.part) { None } else { Some(gradients.of(&model.parameter(&slot.name)?)?) });
    }
    Ok(found)
}

fn diverged(step: usize) -> Error {
    Error::Failure(format!("the loss stopped being finite at step {step}; try a lower --lr"))
}

/// Each of the task's conditions.
fn test(model: &Model, task: &Task, samples: usize, step: usize) -> Result<Vec<Test>> {
    let mut tests = Vec::new();
    for (number, &condition) in task.conditions().iter().enumerate() {
        let score = score(model, &task.tests(number, samples)?)?;
        if !score.loss.is_finite() {
            return Err(diverged(step));
        }
        tests.push(Test { step, condition: condition.into(), score });
    }
    Ok(tests)
}

/// Where a run with this digest keeps its checkpoint of a step.
pub(crate) fn periodic(folder: &Path, digest: &str, step: usize) -> PathBuf {
    folder.join(format!("steps-{digest:.10}/{step:07}"))
}

/// `save` writes a periodic checkpoint, and gives its folder.
pub(crate) fn run(
    net: &mut Net,
    task: &Task,
    settings: &Settings,
    (progress, journal): (&dyn Progress, &dyn Journal),
    save: &dyn Fn(&Net, usize) -> Result<String>,
) -> Result<Outcome> {
    let weights = net.numbers.len();
    let resumed = journal.get(STATE).and_then(|bytes| restore(&bytes, net));
    let model = net.model()?;
    let mut optimizer = AdamW::new(&model, net.parameters(&model)?)?;
    let mut outcome = Outcome::default();
    if let Some((saved, so_far)) = resumed {
        optimizer.restore(&saved)?;
        outcome = so_far;
        progress.note(&format!("Resuming after step {}.", outcome.log.len()));
    }

    let curriculum = task.curriculum();
    let mut saved_at = Instant::now();
    progress.begin(STATE);
    for index in outcome.log.len()..settings.steps {
        let step = index + 1;
        let stage = if settings.curriculum { next_stage(&curriculum, &outcome.log) } else { task.whole() };
        let samples = task.trainings(stage, index * settings.batch..step * settings.batch)?;
        let (score, gradients) = score_with_gradients(&model, &samples, weights)?;
        let gradients = by_slot(net, &model, &gradients, &settings.freeze)?;
        let stepped = optimizer.step(&gradients, settings.rate(index), settings.weight_decay)?;
        if !(score.loss.is_finite() && stepped.is_finite) {
            return Err(diverged(step));
        }
        outcome.log.push(Step { step, stage, grad_norm: stepped.norm, score });

        if step % settings.test_every == 0 || step == settings.steps {
            let mut news = format!("step {step:>6}  length {}  loss {:.3}", stage.length, score.loss);
            for test in test(&model, task, settings.test_samples, step)? {
                news += &format!("  {}: {:.1}%", test.condition, 100.0 * test.score.token_accuracy);
                outcome.tests.push(test);
            }
            progress.note(&news);
        }
        if settings.save_every.is_some_and(|every| step % every == 0) {
            net.copy_from(&model)?;
            outcome.checkpoints.push(save(net, step)?);
        }
        // Saving costs more as the log grows, so long runs go by the clock alone.
        if (step % SAVE_STEPS == 0 && step <= 10 * SAVE_STEPS) || saved_at.elapsed() >= SAVE_TIME {
            net.copy_from(&model)?;
            journal.put(STATE, &state(net, &optimizer.save()?, &outcome))?;
            saved_at = Instant::now();
        }
        progress.proceed(step as f64 / settings.steps as f64)?;
    }
    net.copy_from(&model)?;
    Ok(Outcome { weights, ..outcome })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::checkpoint::Checkpoint;
    use crate::engine::{Example, engines};
    use crate::lab::tasks::Sample;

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

    /// A tensor's projection on a fixed wave stands for it.
    fn projection(numbers: &[f32]) -> f64 {
        numbers.iter().enumerate().map(|(index, &x)| f64::from(x) * f64::from(wave(index))).sum()
    }

    /// The loss, and each slot's gradient.
    fn differentiate(net: &Net, model: &Model, samples: &[Sample]) -> (f64, Vec<Option<Tensor>>) {
        let (score, gradients) = score_with_gradients(model, samples, net.numbers.len()).unwrap();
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
        for (family, options) in ["gpt2", "llama"].into_iter().flat_map(|f| engines().into_iter().map(move |o| (f, o)))
        {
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
            // A key's bias has no gradient but rounding, which Adam scales up to a whole step. With rotary positions,
            // that holds of its slowest pairs.
            for slot in net.slots.iter().filter(|slot| !slot.name.ends_with("c_attn.bias")) {
                let tolerance = if slot.name.ends_with("k_proj.bias") { 1e-3 } else { 2e-4 };
                let found = projection(&net.numbers[slot.range.clone()]);
                check(found, &expected["weights"][&slot.name], tolerance, &slot.name);
            }
        }
    }
}
