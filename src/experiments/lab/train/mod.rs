//! Training every weight of a small model on fresh samples of a task.

pub(crate) mod demonstrations_page;
pub(crate) mod page;
mod settings;

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use crate::engine::optimizer::{AdamW, Saved};
use crate::engine::{Dropout, Gradients, Model, Options, Tensor};
use crate::error::{failure, setting};
use crate::experiments::Journal;
use crate::experiments::lab::demonstrations;
use crate::experiments::lab::net::{Net, Part};
use crate::experiments::lab::pace::{History, Pace, Step, Validation};
use crate::experiments::lab::score::{Score, score, score_with_gradients};
use crate::experiments::lab::tasks::{Curriculum, Stage, Task};
use crate::random::Random;
use crate::{Error, Progress, Result};

pub use settings::{Settings, ShapeSettings};

const SAVE_STEPS: usize = 200;
const SAVE_TIME: Duration = Duration::from_secs(10);
const STATE: &str = "Training";

/// How a model is trained, with every default filled in.
#[derive(Clone)]
pub(crate) struct Protocol {
    pub pace: Pace,
    pub batch: usize,
    pub weight_decay: f64,
    pub dropout: f64,
    /// If set, each step's number of passes is drawn between this and the model's full number.
    pub min_loops: Option<usize>,
    pub curriculum: bool,
    pub freeze: Vec<Part>,
    /// Steps between two tests, and the samples in each test and validation.
    pub test_every: usize,
    pub test_samples: usize,
    pub save_every: Option<usize>,
    pub seed: u64,
}

#[derive(Debug, Default, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Outcome {
    pub weights: usize,
    /// The SHA-256 of the weights file that training started from. `text_digest` is the SHA-256 of the training text.
    pub parent_digest: Option<String>,
    pub text_digest: Option<String>,
    /// Whether the checkpoint that training started from had another vocabulary.
    pub new_vocabulary: Option<bool>,
    /// The folders of the periodic checkpoints.
    pub checkpoints: Vec<String>,
    pub tests: Vec<Test>,
    #[serde(flatten)]
    pub history: History,
    /// For `rhm`: the final model's accuracy at each number of demonstrations.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub by_demonstrations: Vec<demonstrations::Test>,
}

/// The score on one of the task's test conditions, at the task's full length, after `step` steps.
#[derive(Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Test {
    pub step: usize,
    pub condition: String,
    #[serde(flatten)]
    pub score: Score,
}

impl Outcome {
    /// The number of training steps that were taken.
    pub fn steps(&self) -> usize {
        self.history.log.len()
    }
}

/// A model in training, with its optimiser, task and settings.
struct Trainer<'a> {
    model: &'a Model,
    optimizer: AdamW<'a>,
    task: &'a Task,
    settings: &'a Protocol,
}

impl Trainer<'_> {
    /// Takes the training step with this index, from 0. Its random draws depend only on the seed and the index.
    fn step(&mut self, net: &Net, index: usize, stage: Stage) -> Result<Step> {
        let Protocol { batch, dropout: rate, seed, .. } = *self.settings;
        let step = index + 1;
        let samples = self.task.trainings(stage, index * batch..step * batch)?;
        let below = |purpose: &str, bound: usize| Random::new(seed, purpose, &[index]).below(bound);
        let dropout = (rate > 0.0).then(|| Dropout { rate, seed: below("dropout", u32::MAX as usize) as u32 });
        let most_loops = net.architecture.passes();
        let loops = self.settings.min_loops.map(|least| least + below("loops", most_loops - least + 1));
        let looped = loops.map(|loops| self.model.looped(None, loops)).transpose()?;

        let model = looped.as_ref().unwrap_or(self.model);
        let (score, gradients) = score_with_gradients(model, &samples, net.numbers.len(), dropout)?;
        let gradients = by_slot(net, model, &gradients, &self.settings.freeze)?;
        let stepped = self.optimizer.step(&gradients, self.settings.pace.rate(index), self.settings.weight_decay)?;
        if !(score.loss.is_finite() && stepped.is_finite) {
            return Err(diverged(step));
        }
        Ok(Step { step, stage, loops, grad_norm: stepped.norm, score })
    }

    fn validate(&self, step: usize, stage: Stage) -> Result<Validation> {
        let score = score(self.model, &self.task.validations(stage, self.settings.test_samples)?)?;
        if score.loss.is_finite() { Ok(Validation { step, stage, score }) } else { Err(diverged(step)) }
    }
}

/// Serialises the training state: the weights and AdamW's moments as raw f32, and then the outcome so far as JSON.
fn state(net: &Net, optimizer: &Saved, outcome: &Outcome) -> Vec<u8> {
    let numbers = net.numbers.iter().chain(optimizer.moments.as_flattened());
    numbers.flat_map(|number| number.to_le_bytes()).chain(serde_json::to_vec(outcome).unwrap_or_default()).collect()
}

/// Loads the weights of a saved [`state`] into `net`, and returns the optimiser's state and the outcome so far.
fn restore(bytes: &[u8], net: &mut Net) -> Option<(Saved, Outcome)> {
    let mut moments = vec![[0.0; 2]; net.numbers.len()];
    let (numbers, rest) = bytes.split_at_checked(size_of_val(&*net.numbers) + size_of_val(&*moments))?;
    let outcome: Outcome = serde_json::from_slice(rest).ok()?;
    let places = net.numbers.iter_mut().chain(moments.as_flattened_mut());
    places.zip(numbers.as_chunks().0).for_each(|(number, bytes)| *number = f32::from_le_bytes(*bytes));
    Some((Saved { moments, steps: outcome.steps() }, outcome))
}

/// The gradient of each tensor of `net`, or `None` if its part is frozen.
fn by_slot(net: &Net, model: &Model, gradients: &Gradients, frozen: &[Part]) -> Result<Vec<Option<Tensor>>> {
    let mut found = Vec::new();
    for slot in &net.slots {
        found.push(if frozen.contains(&slot.part) { None } else { Some(gradients.of(&model.parameter(&slot.name)?)?) });
    }
    Ok(found)
}

fn diverged(step: usize) -> Error {
    failure!("the loss stopped being finite at step {step}; try a lower {}", setting("lr"))
}

/// Scores the model on each of the task's test conditions.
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

/// The folder in which the run with this digest keeps its checkpoint of `step`.
pub(crate) fn periodic(folder: &Path, digest: &str, step: usize) -> PathBuf {
    folder.join(format!("steps-{digest:.10}/{step:07}"))
}

/// Trains `net`, resuming from the journal if possible. `save` writes a periodic checkpoint, and returns its folder.
pub(crate) fn run(
    net: &mut Net,
    task: &Task,
    settings: &Protocol,
    options: &Options,
    (progress, journal): (&dyn Progress, &dyn Journal),
    save: &dyn Fn(&Net, usize) -> Result<String>,
) -> Result<Outcome> {
    let weights = net.numbers.len();
    let resumed = journal.get(STATE).and_then(|bytes| restore(&bytes, net));
    let model = net.model_on(options)?;
    let mut optimizer = AdamW::new(&model, net.parameters(&model)?)?;
    let mut outcome = Outcome::default();
    if let Some((saved, so_far)) = resumed {
        optimizer.restore(&saved)?;
        outcome = so_far;
        progress.note(&format!("Resuming after step {}.", outcome.steps()));
    }

    let mut trainer = Trainer { model: &model, optimizer, task, settings };
    let pace = &settings.pace;
    let curriculum =
        if settings.curriculum { task.curriculum() } else { Curriculum { stages: vec![task.whole()], accuracy: 1.0 } };
    let last_stage = curriculum.stages[curriculum.stages.len() - 1];
    let mut saved_at = Instant::now();
    progress.begin(STATE);
    while !pace.is_over(last_stage, &outcome.history) {
        let stage = pace.next_stage(&curriculum, &outcome.history);
        let taken = trainer.step(net, outcome.steps(), stage)?;
        let Step { step, score, .. } = taken;
        outcome.history.log.push(taken);
        if pace.validate_every.is_some_and(|every| step % every == 0) {
            outcome.history.validations.push(trainer.validate(step, stage)?);
        }

        if step % settings.test_every == 0 || pace.is_over(last_stage, &outcome.history) {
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
        // Saving costs more as the log grows, so after the first saves a run saves by elapsed time only.
        if (step % SAVE_STEPS == 0 && step <= 10 * SAVE_STEPS) || saved_at.elapsed() >= SAVE_TIME {
            net.copy_from(&model)?;
            journal.put(STATE, &state(net, &trainer.optimizer.save()?, &outcome))?;
            saved_at = Instant::now();
        }
        progress.proceed(step as f64 / pace.steps as f64)?;
    }
    net.copy_from(&model)?;
    let by_demonstrations = demonstrations::run(&model, task, settings.test_samples)?;
    Ok(Outcome { weights, by_demonstrations, ..outcome })
}

#[cfg(test)]
mod tests;
