//! Training an adapter: the answer's cross-entropy on fresh programs, plus a KL penalty that keeps it from changing
//! the model on plain text.
//!
//! A loop's adapter draws its number of *re-entries* (extra runs) each step. Its KL compares one re-entry with none.
//!
//! A step's programs and passages depend on its number alone. So the parameters, AdamW's moments and the log are all
//! the state there is, and a resumed run ends where an unbroken one does.

mod command;
mod final_test;
pub(crate) mod held_out;
mod inputs;
pub(crate) mod page;
mod settings;

use std::collections::BTreeMap;
use std::sync::mpsc::sync_channel;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use super::Subject;
use crate::Result;
use crate::engine::optimizer::{AdamW, Saved};
use crate::engine::{Adapter, AdapterLoss, Example, LoadedAdapter, Model, Terms, Weighting};
use crate::error::{failure, input, require, setting};
use crate::experiments::ProgramSettings;
use crate::random::Random;
use crate::stats::mean;
use crate::tasks::Programs;

pub use super::passages::Perplexity;

pub use settings::Settings;

const STATE: &str = "Training";
/// The state is saved after this many steps or this much time, whichever comes first.
const SAVE_STEPS: usize = 50;
const SAVE_TIME: Duration = Duration::from_secs(10);

/// One training step, as measured before its update.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Step {
    /// The step's number, from 1.
    pub step: usize,
    /// The cross-entropy plus the weighted KL.
    pub loss: f64,
    /// The gradient's norm before clipping.
    pub grad_norm: f64,
    /// The KL divergence before it is weighted; `None` if its weight is 0.
    pub kl: Option<f64>,
    /// For a loop's adapter, the number of re-entries in this step.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub loops: Option<usize>,
    /// The exact-answer counts for each depth in the step's batch.
    pub correct: Vec<Tally>,
}

/// How many programs of one depth were answered exactly.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Tally {
    /// The programs' depth, or 0 for programs that have none.
    pub depth: usize,
    /// How many programs were answered exactly.
    pub right: usize,
    /// How many programs there were.
    pub total: usize,
}

/// What a run that is cut short resumes from.
#[derive(Serialize, Deserialize)]
struct State {
    parameters: Vec<f32>,
    /// The parameters at the last step whose loss was finite.
    last_good: Vec<f32>,
    optimizer: Saved,
    log: Vec<Step>,
}

/// Trains `adapter` on the subject's frozen model, and returns the log. Passages are lists of tokens, taken in order and
/// again when they run out; none are needed if the KL's weight is 0. It reads the settings `steps`, `batch`, `lr`,
/// `max_depth`, `kl`, `text_batch` and `loops`.
///
/// If the loss stops being finite, that is an error, and `adapter` is left as the last one whose loss was finite.
pub fn run(
    subject: &Subject,
    programs: &Programs,
    passages: &[Vec<u32>],
    adapter: &mut Adapter,
    settings: &Settings,
) -> Result<Vec<Step>> {
    let of_loop = if adapter.band().is_some() { "loops" } else { "" };
    subject.accept(settings, &format!("steps batch lr max_depth kl text_batch {of_loop}"))?;
    // The default learning rate and depth follow the adapter and the programs that are given.
    let source = ProgramSettings { task: programs.design.task, ..settings.source.clone() };
    let settings = &Settings { kind: adapter.kind(), source, ..settings.clone() };
    require!(settings.reentries() > 0, "{} must be at least 1 in training", setting("loops"));
    require!(settings.kl == 0.0 || !passages.is_empty(), "the KL penalty needs passages");
    let mut looped = Vec::new();
    if let Some(band) = adapter.band() {
        looped = (1..=settings.reentries())
            .map(|count| subject.model.looped(Some(band.clone()), count))
            .collect::<Result<_>>()?;
    }
    let models: Vec<&Model> = if looped.is_empty() { vec![subject.model] } else { looped.iter().collect() };
    adapter.check(models[0].architecture())?;
    let mut trainer = Trainer::resume(subject, adapter, settings)?;
    let planner = Planner { models, programs, passages, adapter: trainer.adapter.clone(), settings };
    let remaining = trainer.log.len()..settings.steps;
    subject.progress.begin(STATE);
    let outcome = std::thread::scope(|scope| {
        // The next step is drawn, tokenized and planned while this one runs.
        let (to_trainer, planned) = sync_channel(0);
        scope.spawn(move || remaining.into_iter().all(|index| to_trainer.send(planner.plan(index)).is_ok()));
        planned.into_iter().try_for_each(|planned| trainer.step(planned?))
    });
    let kept = if outcome.is_ok() { &trainer.adapter } else { &trainer.last_good };
    adapter.parameters_mut().copy_from_slice(&kept.numbers()?);
    outcome.map(|()| trainer.log)
}

/// Prepares the parts of a step that do not depend on the adapter's parameters.
struct Planner<'a> {
    /// The one model, or for a loop's adapter the models with 1, 2 and more re-entries.
    models: Vec<&'a Model>,
    programs: &'a Programs,
    passages: &'a [Vec<u32>],
    adapter: LoadedAdapter,
    settings: &'a Settings,
}

struct Planned<'a> {
    /// The loss on the examples, and on the passages too if they run on the same model.
    loss: (&'a Model, AdapterLoss),
    of_passages: Option<(&'a Model, AdapterLoss)>,
    depths: Vec<usize>,
    loops: Option<usize>,
}

impl Planned<'_> {
    fn compute(&self) -> Result<Terms> {
        let (model, loss) = &self.loss;
        let terms = loss.compute(model)?;
        match &self.of_passages {
            Some((model, loss)) => terms.plus(loss.compute(model)?),
            None => Ok(terms),
        }
    }
}

impl<'a> Planner<'a> {
    /// Plans one step. `index` counts steps from 0.
    fn plan(&self, index: usize) -> Result<Planned<'a>> {
        let Self { programs, passages, settings, .. } = *self;
        let drawn = Random::new(programs.design.seed, "re-entries", &[index]).below(self.models.len());
        let model = self.models[drawn];
        let loops = self.adapter.is_for_loop().then_some(drawn + 1);
        let mut weighting = Weighting { kl: settings.kl, per_token: false };
        let mut examples = Vec::new();
        let mut depths = Vec::new();
        for number in index * settings.batch..(index + 1) * settings.batch {
            let program = programs.for_training(settings.deepest(), number)?;
            let (prompt, answer) = program
                .training_case(model.tokenizer())
                .ok_or_else(|| input!("the answer {:?} is not among its program's candidates", program.answer))?;
            let question = model.tokenizer().tokenize(model.architecture(), &prompt, &[answer])?;
            examples.push(Example { prompt: question.ids, answer: question.answers.concat() });
            weighting.per_token |= program.open.is_some();
            depths.push(program.depth.unwrap_or(0));
        }
        let text_batch = if settings.kl > 0.0 { settings.text_batch } else { 0 };
        let numbers = index * text_batch..(index + 1) * text_batch;
        let text: Vec<Vec<u32>> = numbers.map(|number| passages[number % passages.len()].clone()).collect();
        let plan = |model: &'a Model, examples: &[Example], text: &[Vec<u32>]| {
            AdapterLoss::plan(model, &self.adapter, examples, text, weighting).map(|loss| (model, loss))
        };
        if drawn == 0 || text.is_empty() {
            return Ok(Planned { loss: plan(model, &examples, &text)?, of_passages: None, depths, loops });
        }
        Ok(Planned {
            loss: plan(model, &examples, &[])?,
            of_passages: Some(plan(self.models[0], &[], &text)?),
            depths,
            loops,
        })
    }
}

struct Trainer<'a> {
    subject: &'a Subject<'a>,
    settings: &'a Settings,
    adapter: LoadedAdapter,
    /// The adapter as it was at the last step whose loss was finite.
    last_good: LoadedAdapter,
    optimizer: AdamW<'a>,
    log: Vec<Step>,
    saved_at: Instant,
}

impl<'a> Trainer<'a> {
    /// Resumes from the journal's state if it has one, and otherwise begins with `start`.
    fn resume(subject: &'a Subject, start: &Adapter, settings: &'a Settings) -> Result<Self> {
        let model = subject.model;
        let state = subject.recall::<State>(STATE).filter(|state| {
            [&state.parameters, &state.last_good].iter().all(|saved| saved.len() == start.parameters().len())
        });
        let on_device = |saved: Option<&Vec<f32>>| {
            let mut adapter = start.clone();
            if let Some(saved) = saved {
                adapter.parameters_mut().copy_from_slice(saved);
            }
            adapter.beside(model)
        };
        let adapter = on_device(state.as_ref().map(|state| &state.parameters))?;
        let last_good = on_device(state.as_ref().map(|state| &state.last_good))?;
        let mut optimizer = AdamW::new(model, adapter.parameters())?;
        let mut log = Vec::new();
        if let Some(state) = state {
            optimizer.restore(&state.optimizer)?;
            log = state.log;
            subject.progress.note(&format!("Resuming after step {} of {}.", log.len(), settings.steps));
        }
        Ok(Self { subject, settings, adapter, last_good, optimizer, log, saved_at: Instant::now() })
    }

    fn step(&mut self, planned: Planned) -> Result<()> {
        let Self { subject, settings, .. } = *self;
        let step = self.log.len() + 1;
        let terms = planned.compute()?;
        let loss = terms.cross_entropy + settings.kl * terms.divergence;
        if !loss.is_finite() {
            return self.diverged(step);
        }
        self.last_good.copy_from(&self.adapter)?;
        let gradients: Vec<_> = terms.gradients.into_iter().map(Some).collect();
        let stepped = self.optimizer.step(&gradients, settings.learning_rate(), 0.0)?;
        if !(stepped.norm.is_finite() && stepped.is_finite) {
            return self.diverged(step);
        }

        let outcomes = planned.depths.into_iter().zip(terms.correct);
        self.log.push(Step {
            step,
            loss,
            grad_norm: stepped.norm,
            kl: (settings.kl > 0.0).then_some(terms.divergence),
            loops: planned.loops,
            correct: tally(outcomes.map(|(depth, right)| Tally { depth, right: usize::from(right), total: 1 })),
        });
        if step.is_multiple_of(SAVE_STEPS) || step == settings.steps || self.saved_at.elapsed() >= SAVE_TIME {
            self.save()?;
        }
        let shown_every = settings.steps.div_ceil(20);
        if step.is_multiple_of(shown_every) {
            subject.progress.note(&news(&self.log[step - shown_every..]));
        }
        subject.progress.proceed(step as f64 / settings.steps as f64)
    }

    fn diverged(&self, step: usize) -> Result<()> {
        self.subject.model.check_weights()?;
        Err(failure!("the loss stopped being finite at step {step}; try a lower {}", setting("lr")))
    }

    fn save(&mut self) -> Result<()> {
        let state = State {
            parameters: self.adapter.numbers()?,
            last_good: self.last_good.numbers()?,
            optimizer: self.optimizer.save()?,
            log: self.log.clone(),
        };
        self.subject.remember(STATE, &state)?;
        self.saved_at = Instant::now();
        Ok(())
    }
}

fn tally(counts: impl Iterator<Item = Tally>) -> Vec<Tally> {
    let mut sums = BTreeMap::<usize, Tally>::new();
    for Tally { depth, right, total } in counts {
        let sum = sums.entry(depth).or_insert(Tally { depth, right: 0, total: 0 });
        sum.right = sum.right.saturating_add(right);
        sum.total = sum.total.saturating_add(total);
    }
    sums.into_values().collect()
}

/// Exact accuracy over some steps, in at most five ranges of depth, each with its name.
pub(crate) fn accuracy_by_depth(steps: &[Step], max_depth: usize) -> Vec<(String, f64)> {
    let width = max_depth.div_ceil(5).max(1);
    let counts =
        steps.iter().flat_map(|step| &step.correct).map(|&tally| Tally { depth: tally.depth.div_ceil(width), ..tally });
    let name = |group: usize| match (group, width) {
        (0, _) => "any".to_owned(),
        (_, 1) => group.to_string(),
        _ => format!("{}-{}", (group - 1) * width + 1, group.saturating_mul(width).min(max_depth)),
    };
    tally(counts)
        .into_iter()
        .map(|Tally { depth, right, total }| (name(depth), right as f64 / total.max(1) as f64))
        .collect()
}

pub(crate) fn deepest(steps: &[Step]) -> usize {
    steps.iter().flat_map(|step| &step.correct).map(|tally| tally.depth).max().unwrap_or(0)
}

fn news(steps: &[Step]) -> String {
    let accuracies = accuracy_by_depth(steps, deepest(steps));
    let accuracies: Vec<String> =
        accuracies.iter().map(|(name, share)| format!("{name}: {:3.0}%", 100.0 * share)).collect();
    let step = steps[steps.len() - 1].step;
    let loss = mean(steps.iter().map(|step| step.loss));
    format!("step {step:>5}  loss {loss:.3}  exact at depth {}", accuracies.join("  "))
}

/// What the command `train` saves beside its adapter.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Outcome {
    /// The adapter's layer.
    pub layer: usize,
    /// The cutoff, if it was measured to choose the layer.
    pub cutoff: Option<crate::stats::Estimate>,
    /// If the cutoff was measured, whether the frozen model follows the pointer.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub evidence: Option<super::cutoff::Evidence>,
    /// The perplexity on held-out text, with and without the adapter. `None` with `--no-eval`.
    pub perplexity: Option<Perplexity>,
    /// What the final test was on. `None` with `--no-eval`, and in older results, which were tested on drawn programs.
    pub(crate) test: Option<held_out::Test>,
    /// The final test of reach, if there was one.
    pub evaluation: Option<super::reach::Outcome>,
    /// The final test in place of `evaluation`, if it is of questions whose answers are written out.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub answers: Option<super::answer::Outcome>,
    /// The loss and accuracy at every step.
    pub log: Vec<Step>,
}

/// What follows from a training's final test.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Verdict {
    /// The verdict on [`Outcome::evaluation`].
    pub evaluation: Option<super::reach::Verdict>,
    /// The verdict on [`Outcome::answers`].
    pub answers: Option<super::answer::Verdict>,
}
