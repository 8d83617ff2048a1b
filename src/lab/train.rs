//! Training every weight of a small model on fresh samples of a task.
//!
//! These models are too small to split one product among threads. So a step's samples are split into chunks that fit a
//! core's cache, each thread takes whole chunks, and their gradients are added in a fixed order.

use std::ops::Range;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use rayon::prelude::*;
use serde::{Deserialize, Serialize};

use super::net::{Net, Part};
use super::tasks::{Curriculum, Sample, Stage, Task};
use crate::engine::Model;
use crate::engine::optimizer::{AdamW, norm};
use crate::experiments::Journal;
use crate::{Error, Progress, Result};

/// About how many tokens are in a chunk, and how many chunks' gradients exist at once.
const CHUNK: usize = 1024;
const WAVE: usize = 32;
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

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Score {
    /// The mean over the tokens that are trained on.
    pub loss: f64,
    /// Of the scored tokens, each given the right ones before it.
    pub token_accuracy: f64,
    /// Of the answers, with all their scored tokens right.
    pub answer_accuracy: f64,
}

impl Settings {
    fn rate(&self, index: usize) -> f64 {
        let Some(since) = index.checked_sub(self.warmup) else {
            return self.lr * (index + 1) as f64 / self.warmup as f64;
        };
        self.lr * (1.0 + (std::f64::consts::PI * since as f64 / (self.steps - self.warmup) as f64).cos()) / 2.0
    }
}

pub(super) fn chunks(samples: &[Sample]) -> Vec<&[Sample]> {
    let tokens: usize = samples.iter().map(Sample::tokens).sum();
    samples.chunks(samples.len().div_ceil(tokens.div_ceil(CHUNK).next_multiple_of(2))).collect()
}

/// The score of some samples, and the gradient of its loss if `weights` is not 0.
pub(super) fn measure(model: &Model, samples: &[Sample], weights: usize) -> Result<(Score, Vec<f32>)> {
    let (mut gradient, mut loss, mut trained) = (vec![0.0; weights], 0.0, 0);
    let (mut tokens, mut answers) = ([0.0; 2], [0.0; 2]);
    for wave in chunks(samples).chunks(WAVE.min(1 + 200_000_000 / weights.max(1))) {
        let mark = |samples: &&[Sample]| {
            let mut part = vec![0.0; weights];
            Ok((model.mark(&Sample::examples_of(samples), (weights > 0).then_some(&mut part))?, part))
        };
        for (samples, (marks, part)) in wave.iter().zip(wave.par_iter().map(mark).collect::<Result<Vec<_>>>()?) {
            gradient.iter_mut().zip(part).for_each(|(total, x)| *total += x);
            (loss, trained) = (loss + marks.loss, trained + marks.right.iter().map(Vec::len).sum::<usize>());
            let mut first = 0;
            for sample in *samples {
                let scored = &marks.right[first][sample.unscored..];
                tokens =
                    [tokens[0] + scored.iter().filter(|&&right| right).count() as f64, tokens[1] + scored.len() as f64];
                answers = [answers[0] + f64::from(scored.iter().all(|&right| right)), answers[1] + 1.0];
                first += sample.examples.len();
            }
        }
    }
    gradient.iter_mut().for_each(|slope| *slope /= trained as f32);
    Ok((
        Score {
            loss: loss / trained as f64,
            token_accuracy: tokens[0] / tokens[1],
            answer_accuracy: answers[0] / answers[1],
        },
        gradient,
    ))
}

fn next_stage(Curriculum { stages, accuracy }: &Curriculum, log: &[Step]) -> Stage {
    let Some(last) = log.last() else { return stages[0] };
    let window = log[log.len().saturating_sub(WINDOW)..].iter().filter(|step| step.stage == last.stage);
    let is_learnt = window.map(|step| step.score.token_accuracy).sum::<f64>() / WINDOW as f64 >= *accuracy;
    let next = stages.iter().skip_while(|&&stage| stage != last.stage).nth(1);
    *next.filter(|_| is_learnt).unwrap_or(&last.stage)
}

/// Weights and moments as raw numbers, and then the rest as JSON.
fn state(net: &Net, optimizer: &AdamW, outcome: &Outcome) -> Vec<u8> {
    let numbers = net.numbers.iter().chain(optimizer.moments.as_flattened());
    numbers.flat_map(|number| number.to_le_bytes()).chain(serde_json::to_vec(outcome).unwrap_or_default()).collect()
}

fn restore(bytes: &[u8], net: &mut Net, optimizer: &mut AdamW) -> Option<Outcome> {
    let (numbers, rest) = bytes.split_at_checked(12 * net.numbers.len())?;
    let outcome: Outcome = serde_json::from_slice(rest).ok()?;
    let places = net.numbers.iter_mut().chain(optimizer.moments.as_flattened_mut());
    places.zip(numbers.as_chunks().0).for_each(|(number, bytes)| *number = f32::from_le_bytes(*bytes));
    optimizer.steps = outcome.log.len();
    Some(outcome)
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
    let (weights, start) = (net.numbers.len(), net.clone());
    let mut optimizer = AdamW::new(weights);
    let resumed = journal.get(STATE).and_then(|bytes| restore(&bytes, net, &mut optimizer));
    let mut outcome = resumed
        .inspect(|outcome| progress.note(&format!("Resuming after step {}.", outcome.log.len())))
        .unwrap_or_default();
    let frozen: Vec<Range<usize>> =
        net.slots.iter().filter(|slot| settings.freeze.contains(&slot.part)).map(|slot| slot.range.clone()).collect();
    let (curriculum, mut saved) = (task.curriculum(), Instant::now());
    progress.begin(STATE);
    for index in outcome.log.len()..settings.steps {
        let (step, stage) =
            (index + 1, if settings.curriculum { next_stage(&curriculum, &outcome.log) } else { task.whole() });
        let samples = task.trainings(stage, index * settings.batch..step * settings.batch)?;
        let (score, mut gradient) = measure(&net.model()?, &samples, weights)?;
        frozen.iter().for_each(|range| gradient[range.clone()].fill(0.0));
        let diverged = || Error::Failure(format!("the loss stopped being finite at step {step}; try a lower --lr"));
        if !(score.loss.is_finite()
            && optimizer.step(&mut net.numbers, &gradient, settings.rate(index), settings.weight_decay))
        {
            return Err(diverged());
        }
        frozen.iter().for_each(|range| net.numbers[range.clone()].copy_from_slice(&start.numbers[range.clone()]));
        outcome.log.push(Step { step, stage, grad_norm: norm(&gradient), score });

        if step % settings.test_every == 0 || step == settings.steps {
            let (model, mut news) =
                (net.model()?, format!("step {step:>6}  length {}  loss {:.3}", stage.length, score.loss));
            for (number, condition) in task.conditions().iter().enumerate() {
                let score = measure(&model, &task.tests(number, settings.test_samples)?, 0)?.0;
                score.loss.is_finite().then_some(()).ok_or_else(diverged)?;
                news += &format!("  {condition}: {:.1}%", 100.0 * score.token_accuracy);
                outcome.tests.push(Test { step, condition: (*condition).into(), score });
            }
            progress.note(&news);
        }
        if settings.save_every.is_some_and(|every| step % every == 0) {
            outcome.checkpoints.push(save(net, step)?);
        }
        // Saving costs more as the log grows, so long runs go by the clock alone.
        if (step % SAVE_STEPS == 0 && step <= 10 * SAVE_STEPS) || saved.elapsed() >= SAVE_TIME {
            journal.put(STATE, &state(net, &optimizer, &outcome))?;
            saved = Instant::now();
        }
        progress.advance(step as f64 / settings.steps as f64);
    }

    Ok(Outcome { weights, ..outcome })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::checkpoint::Checkpoint;
    use crate::engine::Example;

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

    #[test]
    fn every_tensors_gradient_matches_finite_differences() {
        for family in ["gpt2", "llama"] {
            let (net, samples, _) = fixture(family);
            let gradient = measure(&net.model().unwrap(), &samples, net.numbers.len()).unwrap().1;
            for slot in &net.slots {
                let step = 0.02 / (slot.range.len() as f32).sqrt();
                let [up, down] = [step, -step].map(|step| {
                    let mut moved = net.clone();
                    moved.numbers[slot.range.clone()]
                        .iter_mut()
                        .enumerate()
                        .for_each(|(index, x)| *x += step * wave(index));
                    measure(&moved.model().unwrap(), &samples, 0).unwrap().0.loss
                });
                let (slope, difference) =
                    (projection(&gradient[slot.range.clone()]) * f64::from(step), (up - down) / 2.0);
                assert!(
                    (slope - difference).abs() < 2e-6 + 0.01 * slope.abs(),
                    "{}: {slope} against {difference}",
                    slot.name
                );
            }
        }
    }

    #[test]
    fn gradients_and_four_steps_of_adamw_match_pytorch() {
        for family in ["gpt2", "llama"] {
            let (mut net, samples, expected) = fixture(family);
            let check = |found: f64, expected: &serde_json::Value, tolerance: f64, what: &str| {
                assert!(
                    (found - expected.as_f64().unwrap()).abs() < tolerance,
                    "{family} {what}: {found} against {expected}"
                );
            };
            let mut optimizer = AdamW::new(net.numbers.len());
            for step in 0..4 {
                let (score, gradient) = measure(&net.model().unwrap(), &samples, net.numbers.len()).unwrap();
                check(score.loss, &expected["losses"][step], 1e-4, "loss");
                for slot in net.slots.iter().filter(|_| step == 0) {
                    check(
                        projection(&gradient[slot.range.clone()]),
                        &expected["gradient"][&slot.name],
                        2e-5,
                        &slot.name,
                    );
                }
                assert!(optimizer.step(&mut net.numbers, &gradient, 1e-3, 0.5));
            }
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
