//! How far down the chain has each layer got?
//!
//! For each level of the queried chain and each layer, a ridge probe reads the stream at that line. All programs go up
//! the model together, and a layer's probes are fitted before the next layer is computed, so memory does not grow with
//! the number of layers.

mod probes;

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use super::Subject;
use crate::error::input;
use crate::programs::{Format, Program};
use crate::{Error, Result};
use probes::{Probes, Scores, unseen};

/// The accuracy at which a line counts as read.
pub(crate) const READABLE: f64 = 0.75;

/// What a probe predicts. It parses from and prints as `chain`, `root` or `ancestor:J`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
#[non_exhaustive]
pub enum Target {
    /// The rank of the chain's root line, in order of appearance.
    Chain,
    /// The name at level 1.
    Root,
    /// The name this many levels up.
    Ancestor(usize),
}

/// Where a probe reads.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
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
    /// It was not.
    Frozen,
    /// It was.
    Adapted,
}

/// What to probe: every target at every token. The default is `chain` at `pointer`.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct Settings {
    /// What to predict.
    pub targets: Vec<Target>,
    /// Where to read.
    pub tokens: Vec<Token>,
    /// The seed of the shuffled labels.
    pub seed: u64,
}

impl Default for Settings {
    fn default() -> Self {
        Self { targets: vec![Target::Chain], tokens: vec![Token::Pointer], seed: 0 }
    }
}

/// The result of [`run`].
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Outcome {
    /// How many of the first programs the probes were fitted on. They were scored on the rest.
    pub train: usize,
    /// The frozen model's first.
    pub grids: Vec<Grid>,
    /// The text of each line of the first held-out program.
    pub example: Vec<String>,
    /// The evidence.
    pub programs: Vec<Program>,
}

/// The probes for one target at one token.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Grid {
    /// Frozen or adapted.
    pub condition: Condition,
    /// What was predicted.
    pub target: Target,
    /// Where it was read.
    pub token: Token,
    /// Held-out accuracy, `[level - 2][layer]`. `None` where a level has no such ancestor.
    pub accuracy: Vec<Vec<Option<f64>>>,
    /// The same with the labels shuffled.
    pub control: Vec<Vec<Option<f64>>>,
    /// At each layer, the deepest level down to which every line reads at 75% or more.
    pub front: Vec<usize>,
    /// How many held-out labels, over all levels, are names that no training program has there. They count as wrong.
    pub unseen: usize,
}

/// Fits the probes, on the frozen model and with the subject's adapter if it has one. The programs must be of one depth,
/// and `format` must be theirs.
pub fn run(subject: &Subject, programs: &[Program], format: &Format, settings: &Settings) -> Result<Outcome> {
    let probes = Probes::new(subject, programs, format, settings)?;
    let (frozen, layers) = (subject.frozen(), subject.shape().layers);
    // Under the adapter's layer, the adapted model is the frozen one.
    let mut sides = vec![(&frozen, 0)];
    sides.extend(subject.adapter_layer().map(|layer| (subject, layer)));
    let scores = if sides.len() == 1 || probes.fit_together(&sides)? {
        probes.fit("Probing each layer", &sides)?
    } else {
        [probes.fit("Probing the frozen model", &sides[..1])?, probes.fit("Probing with the adapter", &sides[1..])?]
            .concat()
    };

    let mut grids = Vec::new();
    for ((condition, own), (_, first)) in [Condition::Frozen, Condition::Adapted].into_iter().zip(&scores).zip(sides) {
        let by_layer: Vec<&Scores> = scores[0][..first].iter().chain(own).collect();
        for (t, &target) in settings.targets.iter().enumerate() {
            for (k, &token) in settings.tokens.iter().enumerate() {
                let [accuracy, control] = [0, 1].map(|which| {
                    let row = |level: usize| by_layer.iter().map(|s| s[k][level][t].map(|both| both[which])).collect();
                    (0..probes.labels.len()).map(row).collect::<Vec<Vec<_>>>()
                });
                let front = (0..=layers).map(|layer| front(accuracy.iter().map(|row| row[layer]))).collect();
                let labels = probes.labels.iter().filter_map(|labels| labels[t].as_ref());
                let unseen = labels.map(|[classes, _]| unseen(classes, probes.train)).sum();
                grids.push(Grid { condition, target, token, accuracy, control, front, unseen });
            }
        }
    }
    let example = programs[probes.train].lines.iter().map(|line| format.text_of(line)).collect();
    Ok(Outcome { train: probes.train, grids, example, programs: programs.to_vec() })
}

/// From the accuracies at levels 2 and up. A level that has no label is passed over.
fn front(accuracies: impl Iterator<Item = Option<f64>>) -> usize {
    let probed = (2..).zip(accuracies).filter_map(|(level, accuracy)| Some((level, accuracy?)));
    probed.take_while(|&(_, accuracy)| accuracy >= READABLE).last().map_or(1, |(level, _)| level)
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Chain => f.write_str("chain"),
            Self::Root => f.write_str("root"),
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
            other => (other
                .strip_prefix("ancestor:")
                .and_then(|up| up.parse().ok())
                .filter(|&up| up > 0)
                .map(Self::Ancestor))
            .ok_or_else(|| input!("{text:?} is not chain, root or ancestor:J with J from 1")),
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
