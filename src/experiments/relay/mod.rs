//! How far down the chain has each layer got?
//!
//! For each level of the queried chain and each layer, a ridge probe reads the residual stream at that line. All
//! programs go through the model together, and a layer's probes are fitted before the next layer is computed, so memory
//! does not grow with the number of layers. `causal.rs` tests whether the model uses what a probe reads, and
//! `lens.rs` reads the same tokens with no probe.

mod causal;
mod causal_page;
mod labels;
mod lens;
mod lens_page;
mod moves;
pub(crate) mod page;
mod probes;
mod settings;

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};
use strum::{EnumMessage, VariantArray};

use super::Subject;
use super::jacobian::JacobianLens;
use crate::error::input;
use crate::stats::argmax;
use crate::tasks::{Format, Order, Program};
use crate::{Error, Result};
use probes::{Probes, Scored, Side};

pub use causal::{Causal, Cell, Use};
pub use lens::{FirstRead, LensLine, Lenses};
pub use settings::Settings;

/// The probe accuracy at which a line counts as readable.
pub(crate) const READABLE: f64 = 0.75;
/// How many held-out programs the causal test is run on by default.
const TESTED: usize = 40;

/// What a probe predicts. It parses from and prints as `chain`, `root`, `value` or `ancestor:J`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
#[non_exhaustive]
pub enum Target {
    /// The rank of the chain's root line, in order of appearance.
    Chain,
    /// The name at level 1.
    Root,
    /// The value at level 1, which is the answer.
    Value,
    /// The name this many levels up.
    Ancestor(usize),
}

/// The token at which a probe reads the residual stream.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, VariantArray, EnumMessage)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Token {
    /// The line's right-hand side
    Pointer,
    /// The line's last token
    Newline,
    /// The prompt's last token
    Last,
}

/// Whether the adapter was in place.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Condition {
    /// The model without the adapter.
    Frozen,
    /// The model with the adapter.
    Adapted,
}

/// The result of [`run`].
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Outcome {
    /// How many of the first programs the probes were fitted on. They were scored on the rest.
    pub train: usize,
    /// One grid for each condition, target and token. The frozen model's grids come first.
    pub grids: Vec<Grid>,
    /// The text of each line of the first held-out program.
    pub example: Vec<String>,
    /// The programs that the probes were fitted and scored on.
    pub programs: Vec<Program>,
    /// What a Jacobian lens and the logit lens read, if the first was given.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub lenses: Option<Lenses>,
}

/// The probes for one target at one token.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Grid {
    /// Whether the adapter was in place.
    pub condition: Condition,
    /// What the probes predict.
    pub target: Target,
    /// The token at which the probes read.
    pub token: Token,
    /// Held-out accuracy, `[level - 2][layer]`. `None` where a level has no such ancestor.
    pub accuracy: Vec<Vec<Option<f64>>>,
    /// Held-out accuracy with the labels shuffled, `[level - 2][layer]`.
    pub control: Vec<Vec<Option<f64>>>,
    /// The *front* at each layer: the deepest level down to which every line's probe scores 75% or more.
    pub front: Vec<usize>,
    /// How many held-out labels, over all levels, no training program has at that level. They count as wrong.
    pub unseen: usize,
    /// Whether the model uses what each probe reads, if that was asked.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub causal: Option<Causal>,
}

/// What follows from an [`Outcome`].
#[derive(Debug, Clone, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Verdict {
    /// The deepest front of each grid.
    pub peaks: Vec<Peak>,
    /// The highest accuracy on shuffled labels, for the first target and token.
    pub noise: f64,
    /// Whether `noise` reaches the 75% at which a line counts as readable.
    pub is_noisy: bool,
    /// For each grid, why it may read well without any relay, or badly with one.
    pub caveats: Vec<Option<String>>,
    /// For each grid, the cells that the model uses. Empty without the causal test.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub uses: Vec<Use>,
    /// For each line of [`Outcome::lenses`], the first layer at which each lens reads it.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub first_reads: Vec<FirstRead>,
    /// Whether the lenses were read on too few programs for 75% to be clearly beyond chance.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub are_few_for_lenses: bool,
}

/// A grid's deepest front.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Peak {
    /// The level of the deepest front.
    pub level: usize,
    /// The first layer whose front is at that level.
    pub layer: usize,
}

impl Grid {
    fn peak(&self) -> Peak {
        let layer = argmax(&self.front);
        Peak { level: self.front.get(layer).copied().unwrap_or(1), layer }
    }

    fn caveat(&self, order: Option<Order>) -> Option<&'static str> {
        Some(match (self.target, self.token, order) {
            (Target::Ancestor(1), Token::Pointer, _) => "the pointer's own token is the label",
            (Target::Chain | Target::Root | Target::Value, Token::Last, _) => {
                "every level has the same probe, so the front is 1 or the whole depth"
            }
            (Target::Chain, _, Some(Order::Chain | Order::Interleaved)) => {
                "in this order a line's position gives away its chain, in whole or in part, and shuffled labels do not show that"
            }
            (_, _, Some(Order::Shuffled | Order::Reverse)) => {
                "in this order a line may come before its parent, and then no model could know its chain there"
            }
            _ => return None,
        })
    }

    fn is_like(&self, other: &Self) -> bool {
        (self.target, self.token) == (other.target, other.token)
    }
}

impl Outcome {
    fn verdict(&self, order: Option<Order>) -> Verdict {
        let first = self.grids.iter().filter(|grid| grid.is_like(&self.grids[0]));
        let noise = first.flat_map(|grid| grid.control.iter().flatten().flatten()).copied().fold(0.0, f64::max);
        let caveats = self.grids.iter().map(|grid| grid.caveat(order).map(String::from)).collect();
        let uses = self.grids.iter().filter_map(|grid| Some(grid.causal.as_ref()?.judge(&grid.accuracy))).collect();
        Verdict {
            peaks: self.grids.iter().map(Grid::peak).collect(),
            noise,
            is_noisy: noise >= READABLE,
            caveats,
            uses,
            are_few_for_lenses: self.lenses.as_ref().is_some_and(Lenses::are_few),
            first_reads: self.lenses.iter().flat_map(Lenses::first_reads).collect(),
        }
    }
}

/// Fits the probes, on the frozen model and with the subject's adapter if it has one. The programs must be of one depth,
/// and `format` must be theirs. It reads the settings `target`, `token`, `causal`, `tested`, `jacobian` and `seed`.
pub fn run(subject: &Subject, programs: &[Program], format: &Format, settings: &Settings) -> Result<Outcome> {
    subject.accept(settings, "target token causal tested jacobian seed")?;
    run_beside(settings.jacobian_lens(subject.shape())?.as_ref(), subject, programs, format, settings)
}

fn run_beside(
    lens: Option<&JacobianLens>,
    subject: &Subject,
    programs: &[Program],
    format: &Format,
    settings: &Settings,
) -> Result<Outcome> {
    lens.map_or(Ok(()), |_| lens::check_order(programs))?;
    let probes = Probes::new(subject, programs, format, settings)?;
    let frozen = Side { subject: subject.without_adapter(), first_layer: 0 };
    let mut grids = Vec::new();
    match subject.adapter_layer() {
        None => {
            let [of_frozen] = probes.fit("Probing each layer", [&frozen])?;
            grids.extend(grids_of(Condition::Frozen, &of_frozen, &probes));
        }
        Some(first_layer) => {
            let adapted = Side { subject: subject.clone(), first_layer };
            let [of_frozen, from_adapter] = probes.fit_both(&frozen, &adapted)?;
            // Below the adapter's layer, the adapted model is the frozen one.
            let of_adapted = [&of_frozen[..first_layer], &from_adapter].concat();
            grids.extend(grids_of(Condition::Frozen, &of_frozen, &probes));
            grids.extend(grids_of(Condition::Adapted, &of_adapted, &probes));
        }
    }
    if settings.causal {
        let tested = settings.tested.unwrap_or(TESTED);
        let (of_frozen, of_adapted) = grids.split_at_mut(probes.targets.len() * probes.tokens.len());
        causal::test("Moving each line", &frozen.subject, &probes, tested, of_frozen)?;
        if !of_adapted.is_empty() {
            causal::test("Moving each line, with the adapter", subject, &probes, tested, of_adapted)?;
        }
    }
    let example = programs[probes.train].lines.iter().map(|line| format.text_of(line)).collect();
    let lenses = lens.map(|lens| lens::read(subject, &probes, lens)).transpose()?;
    Ok(Outcome { train: probes.train, grids, example, programs: programs.to_vec(), lenses })
}

/// One grid for each target and token. `by_layer` has every probe's score at layers 0 to N.
fn grids_of(condition: Condition, by_layer: &[Vec<Scored>], probes: &Probes) -> Vec<Grid> {
    let mut grids = Vec::new();
    for &target in &probes.targets {
        for &token in &probes.tokens {
            let mut accuracy: Vec<Vec<_>> = Vec::new();
            let mut control = Vec::new();
            for level in 2..=probes.depth {
                let is_this = |probe: &&Scored| (probe.target, probe.token, probe.level) == (target, token, level);
                let at_each_layer = || by_layer.iter().map(|probes| probes.iter().find(is_this));
                accuracy.push(at_each_layer().map(|probe| Some(probe?.accuracy)).collect());
                control.push(at_each_layer().map(|probe| Some(probe?.control)).collect());
            }
            let front = (0..by_layer.len()).map(|layer| front(accuracy.iter().map(|row| row[layer]))).collect();
            grids.push(Grid {
                condition,
                target,
                token,
                accuracy,
                control,
                front,
                unseen: probes.unseen(target),
                causal: None,
            });
        }
    }
    grids
}

/// The front at one layer, from its accuracies at levels 2 and up. A level that has no label is skipped.
fn front(accuracies: impl Iterator<Item = Option<f64>>) -> usize {
    let probed = (2..).zip(accuracies).filter_map(|(level, accuracy)| Some((level, accuracy?)));
    probed.take_while(|&(_, accuracy)| accuracy >= READABLE).last().map_or(1, |(level, _)| level)
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Chain => f.write_str("chain"),
            Self::Root => f.write_str("root"),
            Self::Value => f.write_str("value"),
            Self::Ancestor(up) => write!(f, "ancestor:{up}"),
        }
    }
}

impl FromStr for Target {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match text.trim() {
            "chain" => Ok(Self::Chain),
            "root" => Ok(Self::Root),
            "value" => Ok(Self::Value),
            other => (other
                .strip_prefix("ancestor:")
                .and_then(|up| up.parse().ok())
                .filter(|&up| up > 0)
                .map(Self::Ancestor))
            .ok_or_else(|| input!("{text:?} is not chain, root, value or ancestor:J with J from 1")),
        }
    }
}

impl From<Target> for String {
    fn from(target: Target) -> Self {
        target.to_string()
    }
}

impl TryFrom<String> for Target {
    type Error = Error;

    fn try_from(text: String) -> Result<Self> {
        text.parse()
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_front_stops_at_the_first_unreadable_level() {
        let front = |accuracies: &[Option<f64>]| super::front(accuracies.iter().copied());
        assert_eq!(front(&[Some(0.74), Some(1.0)]), 1);
        assert_eq!(front(&[Some(0.75), Some(0.9), Some(0.5), Some(1.0)]), 3);
        assert_eq!(front(&[None, Some(0.5)]), 1);
        assert_eq!(front(&[None, Some(0.8)]), 3);
    }
}
