//! Does the model follow the pointer at all? Every model has a cutoff, since later layers stop reading any token. It
//! says something about chains only if the pointer decides the answer.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::{Level, Outcome};
use crate::experiments::Keep;
use crate::stats::{Estimate, mean, mean_in_groups, wilson_of};

/// What a cutoff's pairs show about whether the model follows the pointer.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Evidence {
    /// Under the paper's rule, the model solves more pairs than guessing would.
    Solved,
    /// Under the weighted rule, the pointer moves the margin the right way: the [`Signal`]'s interval is above 0.
    Signal,
    /// The pairs do not show that the model follows the pointer. The predicted layer holds only if an adapter works at all.
    None,
}

/// How much a changed pointer moves the model's answer, over the pairs that count at all levels.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Signal {
    /// The mean of the clean margin less the corrupt one. It is positive if the model follows the pointer.
    pub mean_change: f64,
    /// The lower end of its 95% interval, by Student's t over programs.
    pub low: f64,
    /// The upper end.
    pub high: f64,
    /// The share of pairs whose change is positive.
    pub right: f64,
    /// How many pairs there are.
    pub pairs: usize,
}

/// How many pairs the paper's rule kept, at all levels together.
pub(crate) struct SolvedPairs {
    pub solved: usize,
    pub tried: usize,
    /// The share that guessing among the roots would solve.
    pub luck: f64,
}

impl Outcome {
    /// Whether the model was seen to follow the pointer.
    pub fn evidence(&self) -> Evidence {
        // The paper's rule keeps only pairs that move the right way, so their signal shows nothing.
        if self.keep == Keep::Solved {
            return if self.solves_more_than_luck() { Evidence::Solved } else { Evidence::None };
        }
        let Signal { low, high, .. } = self.signal();
        // The interval of a single program has no width, and says nothing.
        if 0.0 < low && low < high { Evidence::Signal } else { Evidence::None }
    }

    /// How much a changed pointer moves the model's answer.
    pub fn signal(&self) -> Signal {
        // The levels change the same programs, so only the programs are independent.
        let mut by_program = BTreeMap::<&str, Vec<f64>>::new();
        for restored in self.levels.iter().flat_map(|level| &level.pairs) {
            by_program.entry(&restored.pair.clean).or_default().push(f64::from(restored.change));
        }
        let changes: Vec<Vec<f64>> = by_program.into_values().collect();
        let Estimate { value: mean_change, low, high } = mean_in_groups(&changes);
        let right = mean(changes.iter().flatten().map(|&change| change > 0.0));
        Signal { mean_change, low, high, right, pairs: changes.iter().map(Vec::len).sum() }
    }

    pub(crate) fn solved_pairs(&self) -> SolvedPairs {
        let total = |count: fn(&Level) -> usize| self.levels.iter().map(count).fold(0, usize::saturating_add);
        // A pair is solved if both of its prompts are answered rightly.
        let luck = (self.chains as f64).powi(-2);
        SolvedPairs { solved: total(|level| level.kept), tried: total(|level| level.tried), luck }
    }

    /// Whether the share of pairs solved is above luck at each level, and its Wilson interval is too over all levels.
    fn solves_more_than_luck(&self) -> bool {
        let SolvedPairs { solved, tried, luck } = self.solved_pairs();
        let each_level_does = self.levels.iter().all(|level| level.kept as f64 > luck * level.tried as f64);
        let is_a_share = 0 < solved && solved <= tried;
        each_level_does && is_a_share && wilson_of(solved as f64 / tried as f64, tried as f64).low > luck
    }
}
