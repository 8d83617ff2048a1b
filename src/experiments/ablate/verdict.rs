//! Which condition hurt the most, and whether its loss is clear.

use serde::{Deserialize, Serialize};

use super::{Condition, Edges, Outcome, on_pairs};
use crate::experiments::pairs::{PairVerdict, Yardstick};
use crate::stats::{Estimate, mean};

/// What the command `ablate` saves.
#[derive(Debug, Serialize, Deserialize)]
#[serde(untagged, expecting = "it lacks the conditions of an ablation")]
pub enum Ablated {
    /// The outcome when the setting `pairs` is given.
    OnPairs(on_pairs::Outcome),
    /// The outcome on programs, when `pairs` is not given.
    OnPrograms(Outcome),
}

/// The conclusions drawn from an ablation.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Verdict {
    /// The index of the condition that is reported. On programs, it has the lowest margin and is not a control.
    pub tested: usize,
    /// What the reported condition did to the answer, by its paired intervals.
    pub finding: Finding,
    /// On programs, the choice accuracy of guessing.
    pub chance: Option<f64>,
    /// On programs, whether the uncut model's accuracy is not clearly above chance.
    pub is_at_chance: bool,
    /// On pairs, whether the model clearly prefers the answer on the clean prompts.
    pub pairs: Option<PairVerdict>,
}

/// What an ablation did to the answer.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Finding {
    /// The margin or the accuracy clearly falls.
    Loss,
    /// The margin clearly rises.
    Gain,
    /// The interval of the change includes 0.
    Unclear,
    /// There is a single program or pair, and so no interval.
    Untested,
}

impl Finding {
    fn of(change: Estimate, items: usize) -> Self {
        match change {
            _ if items < 2 => Self::Untested,
            Estimate { high: ..0.0, .. } => Self::Loss,
            Estimate { low, .. } if low > 0.0 => Self::Gain,
            _ => Self::Unclear,
        }
    }
}

impl Condition {
    pub(super) fn is_control(&self) -> bool {
        self.random || matches!(self.edges, Edges::Control | Edges::MassMatched)
    }
}

impl Ablated {
    pub(super) fn verdict(&self) -> Verdict {
        let none = Verdict { tested: 1, finding: Finding::Untested, chance: None, is_at_chance: false, pairs: None };
        match self {
            Self::OnPairs(on_pairs::Outcome { conditions, evidence, .. }) => Verdict {
                finding: conditions
                    .get(1)
                    .map_or(Finding::Untested, |own| Finding::of(own.margin_difference, evidence.pairs.len())),
                pairs: Some(evidence.judge(Yardstick::CleanMargin)),
                ..none
            },
            Self::OnPrograms(outcome) => outcome.verdict().unwrap_or(none),
        }
    }
}

impl Outcome {
    /// The conclusions drawn from this outcome. `None` only if it has no conditions.
    pub fn verdict(&self) -> Option<Verdict> {
        let uncut = self.conditions.first()?;
        // Controls come last, and of equally harmful conditions the first is taken.
        let rank = |own: &Condition| (own.is_control(), own.margin.value);
        let harm = |a: &(usize, &Condition), b: &(usize, &Condition)| {
            rank(a.1).partial_cmp(&rank(b.1)).unwrap_or(std::cmp::Ordering::Equal)
        };
        let (tested, worst) = self.conditions.iter().enumerate().skip(1).min_by(harm).unwrap_or((0, uncut));
        let loses_accuracy = worst.overall.difference.high < 0.0;
        let finding =
            if loses_accuracy { Finding::Loss } else { Finding::of(worst.margin_difference, worst.items.len()) };
        let chance = mean(uncut.items.iter().map(|item| 1.0 / item.program.candidates.len().max(1) as f64));
        let is_at_chance = uncut.overall.accuracy.choice_interval.is_some_and(|[low, _]| low <= chance);
        Some(Verdict { tested, finding, chance: Some(chance), is_at_chance, pairs: None })
    }
}
