//! Finding the heads that a task needs, by training a hard-concrete gate on each, and testing them by mean ablation.

mod gates;
pub(crate) mod page;
mod settings;

use serde::{Deserialize, Serialize};

use crate::engine::optimizer::AdamW;
use crate::engine::{Model, Parameter, Site};
use crate::error::{failure, require};
use crate::experiments::lab::tasks::{Kind, Task};
use crate::random::Random;
use crate::{Progress, Result};
use gates::Gates;

pub use settings::Settings;

const TEMPERATURE: f64 = 2.0 / 3.0;
/// A gate is stretched to this range, and then clipped to 0..1.
const STRETCH: (f64, f64) = (-0.1, 1.1);
const RATE: f64 = 0.1;
/// The log-odds that every gate starts from: almost always open.
const START: f32 = 3.0;

/// A model, and the task that it was trained on.
pub(crate) struct Trained<'a> {
    pub model: &'a Model,
    pub task: &'a Task,
}

#[derive(Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Outcome {
    pub heads: Vec<Head>,
    pub log: Vec<Step>,
    /// The ablation test in the model itself, and then in its descendant (a model trained on from it) if one is given.
    pub tests: Vec<Test>,
}

#[derive(Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Head {
    pub block: usize,
    pub head: usize,
    /// The probability that the head's gate is not zero.
    pub open: f64,
    pub kept: bool,
}

#[derive(Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Step {
    pub step: usize,
    /// The KL divergence from the unpruned model, per token.
    pub divergence: f64,
    /// The expected share of gates that are not zero.
    pub open: f64,
}

/// Per-token losses with only one set of heads kept, and every other head replaced by its mean.
#[derive(Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Test {
    pub model: String,
    pub task: Kind,
    pub whole: f64,
    pub found: f64,
    pub complement: f64,
    /// The loss with each random set of heads. Each set is as large as the found one.
    pub random: Vec<f64>,
}

/// The conclusions drawn from an [`Outcome`].
#[derive(Debug, Clone, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Verdict {
    /// For each test, how many of the random sets do as well as the found one.
    pub random_sets_as_good: Vec<usize>,
    /// How many heads were kept though their gate is likelier shut, or dropped though it is likelier open.
    pub undecided: usize,
}

fn sigmoid(x: f64) -> f64 {
    1.0 / (1.0 + (-x).exp())
}

/// Samples a gate's opening from the uniform draw `unit`. Also returns its derivative with respect to the log-odds.
fn opening(odds: f32, unit: f64) -> (f64, f64) {
    let soft = sigmoid(((unit / (1.0 - unit)).ln() + f64::from(odds)) / TEMPERATURE);
    let span = STRETCH.1 - STRETCH.0;
    let stretched = STRETCH.0 + span * soft;
    (stretched.clamp(0.0, 1.0), f64::from((0.0..1.0).contains(&stretched)) * span * soft * (1.0 - soft) / TEMPERATURE)
}

fn chance_open(odds: f32) -> f64 {
    sigmoid(f64::from(odds) - TEMPERATURE * (-STRETCH.0 / STRETCH.1).ln())
}

/// A small parameter vector with its own optimiser.
struct Trainee<'a> {
    model: &'a Model,
    values: Parameter,
    optimizer: AdamW<'a>,
}

impl<'a> Trainee<'a> {
    fn new(model: &'a Model, start: &[f32]) -> Result<Self> {
        let values = model.new_parameter(0, start)?;
        Ok(Self { model, optimizer: AdamW::new(model, vec![values.clone()])?, values })
    }

    /// Takes one optimiser step. Returns false if the values are no longer finite.
    fn descend(&mut self, gradient: &[f32]) -> Result<bool> {
        let gradient = self.model.new_parameter(0, gradient)?.value().clone();
        Ok(self.optimizer.step(&[Some(gradient)], RATE, 0.0)?.is_finite)
    }
}

impl Trained<'_> {
    /// For each block, its heads' mean outputs over every position of `count` training samples.
    fn means(&self, count: usize) -> Result<Vec<Vec<f32>>> {
        let shape = self.model.architecture();
        let mut totals = vec![vec![0.0; shape.heads * shape.head_dim]; shape.layers];
        let mut positions = 0.0;
        for sample in self.task.trainings(self.task.whole(), 0..count)? {
            let ids = sample.ids();
            let mut batch = self.model.batch();
            let run = batch.prompt(&ids[..ids.len() - 1])?;
            let reads = (0..shape.layers).map(|block| batch.record(run, Site::Head(block), 0..ids.len() - 1));
            let reads = reads.collect::<Result<Vec<_>>>()?;
            let results = self.model.run(&batch)?;
            for (totals, read) in totals.iter_mut().zip(reads) {
                let sums = results.get(read)?.sum(0)?.to_vec1::<f32>()?;
                totals.iter_mut().zip(sums).for_each(|(total, sum)| *total += f64::from(sum));
            }
            positions += (ids.len() - 1) as f64;
        }
        Ok(totals.iter().map(|totals| totals.iter().map(|total| (total / positions) as f32).collect()).collect())
    }

    /// Trains the gates' log-odds. The open share is pulled to a target that falls over the first half of the steps.
    fn fit(&self, settings: &Settings, progress: &dyn Progress) -> Result<(Vec<f32>, Vec<Step>)> {
        let shape = self.model.architecture();
        let means = self.means(settings.samples.n)?;
        let count = shape.layers * shape.heads;
        let mut log_odds = Trainee::new(self.model, &vec![START; count])?;
        let mut multipliers = Trainee::new(self.model, &[0.0; 2])?;
        let mut log = Vec::new();
        progress.begin("Training the gates");
        for step in 1..=settings.steps {
            let odds = log_odds.values.numbers()?;
            let mut random = Random::new(settings.samples.seed, "gates", &[step]);
            let (openings, slopes): (Vec<f64>, Vec<f64>) =
                odds.iter().map(|&odds| opening(odds, random.unit())).unzip();
            let openings: Vec<f32> = openings.into_iter().map(|opening| opening as f32).collect();
            let samples = self.task.trainings(self.task.whole(), (step - 1) * settings.batch..step * settings.batch)?;
            let divergence = Gates::new(self.model, &openings, &means)?.divergence(&samples)?;

            let open = crate::stats::mean(odds.iter().map(|&odds| chance_open(odds)));
            let fallen = (2.0 * step as f64 / settings.steps as f64).min(1.0);
            let first_target = chance_open(START);
            let last_target = settings.kept_of(count) as f64 / count as f64;
            let excess = open - (first_target + fallen * (last_target - first_target));
            // The Lagrangian is λ₁ · excess + λ₂ · excess², which the gates lower and the multipliers raise.
            let lambda = multipliers.values.numbers()?;
            let pull = (f64::from(lambda[0]) + 2.0 * f64::from(lambda[1]) * excess) / count as f64;
            let of_gate = |gate: usize| {
                let chance = chance_open(odds[gate]);
                (divergence.gradient[gate] * slopes[gate] + pull * chance * (1.0 - chance)) as f32
            };
            let is_finite = log_odds.descend(&(0..count).map(of_gate).collect::<Vec<_>>())?
                && multipliers.descend(&[-excess as f32, -(excess * excess) as f32])?;
            if !is_finite {
                return Err(failure!("the gates stopped being finite at step {step}"));
            }
            log.push(Step { step, divergence: divergence.value, open });
            progress.proceed(step as f64 / settings.steps as f64)?;
        }
        Ok((log_odds.values.numbers()?, log))
    }

    /// Measures the loss with all, the kept, the other, and random heads. Every model gets the same random sets.
    fn test(&self, kept: &[bool], settings: &Settings, progress: &dyn Progress) -> Result<Test> {
        progress.begin(&format!("Testing the heads in {}", self.model.id()));
        let means = self.means(settings.samples.n)?;
        let samples = self.task.tests(0, settings.samples.n)?;
        let loss = |kept: &[bool]| {
            let openings: Vec<f32> = kept.iter().copied().map(f32::from).collect();
            let loss = Gates::new(self.model, &openings, &means)?.loss(&samples)?;
            require!(loss.is_finite(), "{} gives a loss that is not finite", self.model.id());
            Ok(loss)
        };
        let random = |set: usize| {
            let mut chosen: Vec<bool> = (0..kept.len()).map(|head| head < settings.kept_of(kept.len())).collect();
            Random::new(settings.samples.seed, "random heads", &[set]).shuffle(&mut chosen);
            progress.proceed(set as f64 / settings.sets as f64)?;
            loss(&chosen)
        };
        Ok(Test {
            model: self.model.id().into(),
            task: self.task.kind,
            whole: loss(&vec![true; kept.len()])?,
            found: loss(kept)?,
            complement: loss(&kept.iter().map(|kept| !kept).collect::<Vec<_>>())?,
            random: (0..settings.sets).map(random).collect::<Result<_>>()?,
        })
    }
}

/// Finds the heads to keep, and tests them. The descendant must have the same numbers of blocks and heads.
pub(crate) fn run(
    trained: &Trained,
    descendant: Option<&Trained>,
    settings: &Settings,
    progress: &dyn Progress,
) -> Result<Outcome> {
    let ((odds, log), heads) = (trained.fit(settings, progress)?, trained.model.architecture().heads);
    let mut ranked: Vec<usize> = (0..odds.len()).collect();
    ranked.sort_by(|&a, &b| odds[b].total_cmp(&odds[a]));
    let kept: Vec<bool> = (0..odds.len()).map(|gate| ranked[..settings.kept_of(odds.len())].contains(&gate)).collect();
    let head =
        |gate: usize| Head { block: gate / heads, head: gate % heads, open: chance_open(odds[gate]), kept: kept[gate] };
    let tests = [trained].into_iter().chain(descendant).map(|trained| trained.test(&kept, settings, progress));
    Ok(Outcome { heads: (0..odds.len()).map(head).collect(), log, tests: tests.collect::<Result<_>>()? })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::experiments::lab::net::{Init, Net};
    use crate::settings::Settings as _;

    #[test]
    fn the_only_heads_that_write_anything_are_found() {
        let task = Task::new(Kind::Identity, Some(4), None, None, 0).unwrap();
        let config = task.kind.shape().config(task.vocabulary.0.len(), 9);
        let mut net =
            Net::fresh(config, task.tokenizer.clone(), Init { rate: Some(0.4), is_scaled: false }, 0).unwrap();
        let live = [false, true, false, false, true, false, false, true];
        for slot in net.slots.iter().filter(|slot| slot.name.ends_with("attn.c_proj.weight")) {
            let heads = net.numbers[slot.range.clone()].chunks_mut(4 * 16).zip(&live[4 * slot.block.unwrap()..]);
            heads.filter(|(_, live)| !**live).for_each(|(rows, _)| rows.fill(0.0));
        }
        let (model, settings) = (
            net.model().unwrap(),
            Settings::from_json(
                &serde_json::json!({"checkpoint": "", "keep": 3, "steps": 200, "batch": 4, "n": 20, "sets": 3}),
            )
            .unwrap(),
        );
        let Outcome { heads, tests, log } =
            run(&Trained { model: &model, task: &task }, None, &settings, &crate::Silent).unwrap();
        assert!(heads.iter().zip(live).all(|(head, live)| head.kept == live && (head.open > 0.5) == live));
        assert!((log[199].open - 3.0 / 8.0).abs() < 0.05, "{}", log[199].open);
        let whole = crate::experiments::lab::score::score(&model, &task.tests(0, 20).unwrap()).unwrap().loss;
        assert!([tests[0].whole, tests[0].found].iter().all(|loss| (loss - whole).abs() < 1e-5));
        assert!((tests[0].complement - whole).abs() > 1e-3);
    }

    #[test]
    fn a_gate_is_open_as_often_as_its_formula_says_and_has_the_slope_of_its_differences() {
        let units = || (0..10_000).map(|index| (f64::from(index) + 0.5) / 10_000.0);
        for odds in [-3.0, -0.5, 2.0] {
            let open = crate::stats::mean(units().map(|unit| opening(odds, unit).0 > 0.0));
            let [slope, difference] = [
                crate::stats::mean(units().map(|unit| opening(odds, unit).1)),
                crate::stats::mean(
                    units().map(|unit| (opening(odds + 0.01, unit).0 - opening(odds - 0.01, unit).0) / 0.02),
                ),
            ];
            assert!((open - chance_open(odds)).abs() < 1e-3 && (slope - difference).abs() < 1e-3, "at {odds}");
        }
        assert_eq!(opening(0.0, 0.0), (0.0, 0.0));
    }
}
