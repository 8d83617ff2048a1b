//! Which layer encodes a label? A linear probe on an activation at some tokens of the user's prompts.

pub(crate) mod page;
mod reading;
mod settings;
pub(crate) mod split;

use std::collections::BTreeSet;

use candle_core::Device;
use ndarray::Array2;
use serde::{Deserialize, Serialize};
use strum::{EnumMessage, VariantArray};

use super::Subject;
use crate::checkpoint::Conversation;
use crate::engine::{Results, SiteKind, Tensor};
use crate::error::{message, require, set_to};
use crate::random::Random;
use crate::stats::means::nearest_mean;
use crate::stats::ridge::{Fit, Ridge, are_right, is_dual, r_squared};
use crate::stats::{FEW, argmax, mean, r2_interval, wilson_in_groups};
use crate::tasks::labels::{Labelled, Labels};
use crate::tasks::table::Rows;
use crate::{Error, Result};
use reading::{Reading, Test, readings};

pub use settings::Settings;

const FEWEST: usize = 8;
const MOST_CLASSES: usize = 1000;

/// How a probe is fitted.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize, VariantArray, EnumMessage)]
#[serde(rename_all = "lowercase")]
pub enum Method {
    /// Ridge regression
    #[default]
    Ridge,
    /// The difference of the classes' means, with the threshold halfway
    Means,
}

/// The result of [`run`].
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Probed {
    /// The scores.
    pub outcome: Outcome,
    /// The weights, `[layer, output, width]`. `stream · weightᵀ + bias` gives each class's score, or the number.
    pub weight: Tensor,
    /// The probes' biases, `[layer, output]`.
    pub bias: Tensor,
}

/// How well each layer's probe does.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Outcome {
    /// Whether the labels were read as classes or as numbers.
    pub(crate) labels: Labels,
    /// The class names, in the order of the probes' outputs. Empty if the labels are numbers.
    pub classes: Vec<String>,
    /// How many examples the probes were fitted on. They come first in `examples`.
    pub train: usize,
    /// How many groups, or else distinct prompts, are held out. `None` in a stored result that was not split by group.
    pub(crate) held_out_units: Option<usize>,
    /// The held-out accuracy of always guessing the commonest training class.
    pub majority: Option<f64>,
    /// The probe's scores at each layer.
    pub layers: Vec<Layer>,
    /// The training examples, and then the held-out ones.
    pub examples: Vec<Example>,
}

/// One layer's probe.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Layer {
    /// The layer.
    pub layer: usize,
    /// Held-out accuracy or R².
    pub score: f64,
    /// The score's 95% interval, if enough is held out for one.
    pub interval: Option<[f64; 2]>,
    /// The score with shuffled labels.
    pub control: f64,
    /// The score on a second test set, if there is one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub test: Option<Score>,
}

/// A probe's accuracy or R² on some examples.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Score {
    /// The accuracy or R².
    pub score: f64,
    /// Its 95% interval, if there are enough examples for one.
    pub interval: Option<[f64; 2]>,
}

/// An example as it was used.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Example {
    /// The prompt, or for a conversation the user's last turn.
    pub prompt: String,
    #[serde(flatten)]
    conversation: Conversation,
    /// The example's class, or its number as text.
    pub label: String,
    /// The example's group, if it has one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub group: Option<String>,
    /// The example's index among all that were given.
    pub row: Option<usize>,
}

/// What follows from an [`Outcome`].
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Verdict {
    /// The layers that have the highest score.
    pub best_layers: Vec<usize>,
    /// Whether the best score's interval is above guessing, and the score beats shuffled labels at every layer.
    pub is_clear: bool,
    /// Whether too few prompts, or groups of them, are held out to say much.
    pub are_few: bool,
    /// Whether layer 0 clearly beats guessing. It holds only the last token and its position, so those give the label away.
    pub is_given_away: bool,
}

impl Outcome {
    /// The first layer that has the highest score.
    fn best(&self) -> Option<&Layer> {
        self.layers.get(argmax(self.layers.iter().map(|layer| layer.score)))
    }

    fn verdict(&self) -> Verdict {
        let Some(best) = self.best() else { return Verdict::default() };
        // A perfect R² has no interval, and nor has any score in a result without `held_out_units`.
        let stands_alone = best.score == 1.0 || self.held_out_units.is_none();
        let low = best.interval.map(|[low, _]| low).or(stands_alone.then_some(best.score));
        let guessing = self.majority.unwrap_or(0.0);
        let beats_guessing = low.is_some_and(|low| low > guessing);
        Verdict {
            best_layers: self.layers.iter().filter(|other| other.score == best.score).map(|own| own.layer).collect(),
            is_clear: beats_guessing && self.layers.iter().all(|other| best.score > other.control),
            is_given_away: self.layers.first().and_then(|first| first.interval).is_some_and(|[low, _]| low > guessing),
            are_few: self.held_out_units.is_some_and(|units| units < FEW),
        }
    }
}

/// What the probes read, and how they are fitted.
struct Protocol {
    site: SiteKind,
    method: Method,
    /// The readings of the examples, in the order of their file.
    readings: Vec<Reading>,
    test: Option<Test>,
}

enum Targets {
    Classes(Vec<usize>),
    Numbers(Vec<f64>),
}

/// Examples in the order of the split, with their targets checked.
#[derive(Serialize)]
struct Data {
    examples: Vec<Labelled>,
    /// Each example's place in its file.
    rows: Vec<usize>,
    classes: Vec<String>,
    train: usize,
    /// The size of each held-out unit: a set of examples that share a group or a prompt.
    held_out: Vec<usize>,
    #[serde(skip)]
    targets: Targets,
    /// The targets in a random order, for the control.
    #[serde(skip)]
    shuffled: Targets,
}

/// How many of `count` rows a probe is fitted on.
pub(super) fn training_rows(count: usize, what: &str) -> Result<usize> {
    require!(count >= FEWEST, "{count} {what} are too few to fit and score a probe; it needs at least {FEWEST}");
    Ok(count * 3 / 4)
}

/// A feature matrix made of row `row` of each tensor.
pub(super) fn features(streams: &[&Tensor], row: usize) -> Result<Array2<f64>> {
    let mut numbers = Vec::new();
    for stream in streams {
        numbers.extend(stream.get(row)?.to_vec1::<f32>()?.into_iter().map(f64::from));
    }
    let shape = (streams.len(), numbers.len() / streams.len().max(1));
    Array2::from_shape_vec(shape, numbers).map_err(Error::failure)
}

impl Data {
    /// Checks and splits the examples. The labels are numbers if they have values, and otherwise classes.
    pub fn new(given: &[Labelled], seed: u64) -> Result<Self> {
        let numbers = given.iter().filter(|example| example.value.is_some()).count();
        require!(numbers == 0 || numbers == given.len(), "some of the labels are numbers, and others classes");
        let prompts: BTreeSet<String> = given.iter().map(|example| example.prompt.key()).collect();
        training_rows(prompts.len(), if prompts.len() < given.len() { "different prompts" } else { "examples" })?;
        let labels = given.iter().filter(|example| example.value.is_none()).map(|example| &example.label);
        let classes: Vec<String> = labels.collect::<BTreeSet<_>>().into_iter().cloned().collect();
        require!(classes.len() <= MOST_CLASSES, "there are more classes than the limit of {MOST_CLASSES}");
        require!(classes.len() != 1, "there is a single class, {:?}; a probe needs at least two", classes[0]);
        let class_of = |example: &Labelled| classes.binary_search(&example.label).unwrap_or(0);

        let split = split::split(split::units(given), &given.iter().map(class_of).collect::<Vec<_>>(), seed);
        let fitted = split.fitted.concat();
        let held_out = split.held_out.concat();
        let way_out = if given[0].group.is_some() {
            message!("add groups, or ignore them with {}", set_to("columns", "group="))
        } else {
            "add examples".into()
        };
        let tested: BTreeSet<usize> = held_out.iter().map(|&row| class_of(&given[row])).collect();
        require!(
            tested.len() >= classes.len().clamp(1, 2),
            "the examples cannot be split: too few labels can be held out without appearing only in the held-out part; {way_out}"
        );
        let train = fitted.len();
        let rows = [fitted, held_out].concat();
        let examples: Vec<Labelled> = rows.iter().map(|&row| given[row].clone()).collect();

        let mut control = examples.clone();
        Random::new(seed, "shuffled labels", &[]).shuffle(&mut control);
        let [targets, shuffled] = if classes.is_empty() {
            let [values, shuffled] =
                [&examples, &control].map(|side| side.iter().filter_map(|example| example.value).collect::<Vec<_>>());
            require!(
                values.iter().all(|value| value.abs() < 1e30),
                "a label is NaN, or is beyond 1e30 and needs rescaling"
            );
            for part in [&values[..train], &values[train..], &shuffled[train..]] {
                let varies = part.iter().any(|&value| value != part[0]);
                require!(varies, "the labels are all {} on one side of the split; {way_out}", part[0]);
            }
            [values, shuffled].map(Targets::Numbers)
        } else {
            [&examples, &control].map(|side| Targets::Classes(side.iter().map(class_of).collect()))
        };
        let held_out = split.held_out.iter().map(Vec::len).collect();
        Ok(Self { examples, rows, classes, train, held_out, targets, shuffled })
    }

    fn majority(&self) -> Option<f64> {
        let Targets::Classes(targets) = &self.targets else { return None };
        let mut counts = vec![0; self.classes.len()];
        targets[..self.train].iter().for_each(|&class| counts[class] += 1);
        let commonest = argmax(counts);
        Some(mean(targets[self.train..].iter().map(|&class| class == commonest)))
    }
}

impl Targets {
    /// Fits a probe on the first `train` rows: by `ridge`, or without one by the classes' means.
    fn fit(&self, features: &Array2<f64>, train: usize, ridge: Option<&Ridge>) -> Result<Fit> {
        match (self, ridge) {
            (Self::Numbers(values), Some(ridge)) => Ok(ridge.regress(values)?.0),
            (Self::Classes(classes), Some(ridge)) => Ok(ridge.classify(classes)?.0),
            (Self::Classes(classes), None) => Ok(nearest_mean(features, classes, train)),
            (Self::Numbers(_), None) => Err(Error::failure("numbers have no classes to take the means of")),
        }
    }

    /// Scores a probe's outputs on the last of these targets. `units` has the size of each unit among them.
    fn score(&self, outputs: &Array2<f64>, units: &[usize]) -> Score {
        match self {
            Self::Numbers(values) => {
                let (values, predicted) = (&values[values.len() - outputs.nrows()..], outputs.column(0).to_vec());
                Score { score: r_squared(values, &predicted), interval: r2_interval(values, &predicted, units) }
            }
            Self::Classes(classes) => {
                let accuracy =
                    wilson_in_groups(&are_right(outputs, &classes[classes.len() - outputs.nrows()..]), units);
                Score { score: accuracy.value, interval: Some([accuracy.low, accuracy.high]) }
            }
        }
    }
}

/// Fits a ridge probe at every layer on about three quarters of the examples, which `seed` picks, and scores it on the rest.
pub fn run(subject: &Subject, examples: &[Labelled], seed: u64) -> Result<Probed> {
    let readings = readings(subject.tokenizer(), subject.shape(), &Rows::of(examples.to_vec()), None)?;
    fit(
        subject,
        &Data::new(examples, seed)?,
        &Protocol { site: SiteKind::Resid, method: Method::Ridge, readings, test: None },
    )
}

fn fit(subject: &Subject, data: &Data, Protocol { site, method, readings, test }: &Protocol) -> Result<Probed> {
    let model = subject.model;
    let (count, width) = (site.layers(subject.shape()), site.width(subject.shape()));
    let all: Vec<&Reading> =
        data.rows.iter().map(|&row| &readings[row]).chain(test.iter().flat_map(|own| &own.readings)).collect();
    let mut batch = model.batch();
    let mut reads = vec![Vec::new(); count];
    for Reading { ids, positions } in &all {
        let run = subject.prompt(&mut batch, ids)?;
        for (layer, reads) in reads.iter_mut().enumerate() {
            reads.push(batch.record(run, site.at(layer), positions.iter().copied())?);
        }
    }

    let mut layers = Vec::new();
    let mut weights = Vec::new();
    let mut biases = Vec::new();
    let mut fit_layer = |layer: usize, results: &Results| {
        let averaged =
            reads[layer].iter().map(|&read| Ok(results.get(read)?.mean_keepdim(0)?)).collect::<Result<Vec<_>>>()?;
        let averaged: Vec<&Tensor> = averaged.iter().collect();
        let (streams, of_test) = averaged.split_at(data.examples.len());
        let mut gram = None;
        if model.is_on_gpu() && *method == Method::Ridge && is_dual(data.train, width) {
            let training = Tensor::cat(&streams[..data.train], 0)?;
            gram = model.grams(&training, &[(0..data.train as u32).collect()], data.train)?.pop();
        }
        let own = features(streams, 0)?;
        let ridge = (*method == Method::Ridge).then(|| Ridge::with_gram(own.clone(), data.train, gram)).transpose()?;
        let fit = data.targets.fit(&own, data.train, ridge.as_ref())?;
        let Score { score, interval } = data.targets.score(&fit.held_out, &data.held_out);
        let shuffled = data.shuffled.fit(&own, data.train, ridge.as_ref())?;
        let control = data.shuffled.score(&shuffled.held_out, &data.held_out).score;
        let tested = |own: &Test| {
            Ok::<_, Error>(own.targets.score(&(features(of_test, 0)?.dot(&fit.weights) + &fit.bias), &own.units))
        };
        let test = test.as_ref().map(tested).transpose()?;
        weights.extend(fit.weights.t().iter().map(|&weight| weight as f32));
        biases.extend(fit.bias.iter().map(|&bias| bias as f32));
        layers.push(Layer { layer, score, interval, control, test });
        subject.progress.proceed((layer + 1) as f64 / count as f64)?;
        Ok(())
    };
    // Memory must hold either every token's residual stream at one layer, or the last tokens' at every layer.
    if *site == SiteKind::Resid && model.rows_by_layer(&batch).is_ok() {
        subject.progress.begin("Probing each layer");
        model.run_by_layer(&batch, fit_layer)?;
    } else {
        model.check_reads(all.iter().map(|own| own.positions.len()).sum::<usize>() * count * width)?;
        subject.progress.begin("Reading the prompts");
        let results = subject.run(&batch)?;
        subject.progress.begin("Probing each layer");
        (0..count).try_for_each(|layer| fit_layer(layer, &results))?;
    }

    let outputs = data.classes.len().max(1);
    let weight = Tensor::from_vec(weights, (layers.len(), outputs, width), &Device::Cpu)?;
    let bias = Tensor::from_vec(biases, (layers.len(), outputs), &Device::Cpu)?;
    let example = |(Labelled { prompt, label, group, .. }, &row): (Labelled, &usize)| Example {
        prompt: prompt.text,
        conversation: prompt.conversation,
        label,
        group,
        row: Some(row),
    };
    let outcome = Outcome {
        labels: if data.classes.is_empty() { Labels::Numbers } else { Labels::Classes },
        classes: data.classes.clone(),
        train: data.train,
        held_out_units: Some(data.held_out.len()),
        majority: data.majority(),
        layers,
        examples: data.examples.iter().cloned().zip(&data.rows).map(example).collect(),
    };
    Ok(Probed { outcome, weight, bias })
}
