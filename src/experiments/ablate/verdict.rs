//! Which condition hurt the most, and whether its loss is clear.

use serde::{Deserialize, Serialize};

use super::{Condition, Edges, Outcome, knockout, on_pairs, page};
use crate::engine::Dtype;
use crate::experiments::Headline;
use crate::experiments::edited::{self, Edited};
use crate::experiments::pairs::{PairVerdict, Yardstick};
use crate::settings::distinct;
use crate::stats::{Estimate, FEW, mean};

/// What the command `ablate` saves.
#[derive(Debug, Serialize, Deserialize)]
#[serde(untagged, expecting = "it lacks the conditions of an ablation")]
pub enum Ablated {
    /// The outcome when the settings `from` and `to` are given.
    Knockout(knockout::Outcome),
    /// The outcome when the setting `along` or `features` is given.
    Along(Edited),
    /// The outcome when the setting `pairs` is given.
    OnPairs(on_pairs::Outcome),
    /// The outcome on programs, when `pairs` is not given.
    OnPrograms(Outcome),
}

/// The conclusions drawn from an ablation.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Verdict {
    /// The index of the condition that is reported. On programs, it has the lowest margin, controls aside.
    pub tested: usize,
    /// What the reported condition did to the answer, by its paired intervals.
    pub finding: Finding,
    /// On programs, the choice accuracy of guessing.
    pub chance: Option<f64>,
    /// On programs, whether the uncut model's accuracy is not clearly above chance.
    pub is_at_chance: bool,
    /// On programs, whether they are too few for the intervals to hold.
    pub are_few: bool,
    /// On programs, whether several bands were cut. The worst one's intervals do not allow for its being picked.
    pub is_scan: bool,
    /// On pairs, whether the model clearly prefers the answer on the clean prompts.
    pub pairs: Option<PairVerdict>,
    /// With the setting `along`, what follows from the scores under its edits.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub edited: Option<edited::Verdict>,
}

/// What an ablation did to the answer.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Finding {
    /// The margin or the accuracy clearly falls.
    Loss,
    /// The margin clearly rises.
    Gain,
    /// The interval of the change includes 0.
    Unclear,
    /// There is a single program or pair, and so no interval.
    #[default]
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
    pub(super) fn verdict(&self, dtype: Dtype) -> Verdict {
        let none = Verdict { tested: 1, ..Verdict::default() };
        match self {
            Self::OnPairs(on_pairs::Outcome { conditions, evidence, .. }) => Verdict {
                finding: conditions
                    .get(1)
                    .map_or(Finding::Untested, |own| Finding::of(own.margin_difference, evidence.pairs.len())),
                pairs: Some(evidence.judge(Yardstick::CleanMargin, dtype)),
                ..none
            },
            Self::Knockout(outcome) => outcome.verdict(),
            Self::Along(outcome) => Verdict { edited: Some(outcome.verdict()), ..Verdict::default() },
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
        let cuts = || self.conditions.iter().filter(|own| own.edges != Edges::None);
        let is_scan = cuts().any(|a| cuts().any(|b| a.edges == b.edges && a.layers != b.layers));
        let are_few = uncut.items.len() < FEW;
        Some(Verdict {
            edited: None,
            tested,
            finding,
            chance: Some(chance),
            is_at_chance,
            are_few,
            is_scan,
            pairs: None,
        })
    }

    /// The changes that each kind of cut makes, in its worst band. The zeroed heads, MLPs and neurons are one more kind.
    pub(super) fn headlines(&self, verdict: &Verdict) -> Vec<Headline> {
        let named = || self.conditions.iter().skip(1).filter(|own| !own.random);
        let mut headlines = Vec::new();
        for edges in distinct(named().map(|own| own.edges)) {
            let of_kind = named().filter(|own| own.edges == edges);
            let Some(worst) = of_kind.min_by(|a, b| a.margin.value.total_cmp(&b.margin.value)) else { continue };
            let cause = if edges == Edges::None { "zeroing".into() } else { format!("cutting {}", edges.name()) };
            let is_picked = verdict.is_scan && edges != Edges::None;
            for (what, change) in [("margin", worst.margin_difference), ("choice accuracy", worst.overall.difference)] {
                let name = format!("change in {what} from {cause}");
                let headline = if is_picked { Headline::new(&name, change.value) } else { Headline::of(&name, change) };
                let headline = headline.remarking(Some(page::name(worst))).noting(is_picked, "the worst of the scan");
                let headline = headline.noting(worst.leak.is_some(), "the delta rule's convolution leaks");
                headlines.push(headline.noting(verdict.is_at_chance, "at chance uncut").if_few(verdict.are_few));
            }
        }
        headlines
    }
}
