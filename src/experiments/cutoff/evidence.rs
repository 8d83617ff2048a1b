//! Does the model follow the pointer at all? Every model has a cutoff, since later layers stop reading any token. It
//! says something about chains only if the pointer decides the answer.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::{Level, Outcome, Restoration};
use crate::experiments::Keep;
use crate::experiments::pages::is_on_facts;
use crate::saved::Saved;
use crate::stats::{Estimate, FEW, binomial_tail, mean, mean_in_groups};

/// The level of a one-sided test that matches one end of a 95% interval.
const SIGNIFICANCE: f64 = 0.025;

/// What a cutoff's pairs show about whether the model follows the pointer.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Evidence {
    /// Under the paper's rule, the model solves clearly more pairs than guessing would.
    Solved,
    /// The model is not shown to solve the pairs, but the pointer moves the margin the right way: over all the pairs
    /// tried, the [`Signal`]'s interval is above 0.
    Signal,
    /// The pairs do not show that the model follows the pointer. The predicted layer holds only if an adapter works at all.
    #[default]
    None,
}

/// How much a changed pointer moves the margin, over some pairs.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Signal {
    /// The mean of the clean margin less the corrupt one. It is positive if the model follows the pointer.
    pub mean_change: f64,
    /// The lower end of the mean change's 95% interval, by Student's t over programs.
    pub low: f64,
    /// The upper end of the mean change's 95% interval.
    pub high: f64,
    /// The share of pairs whose change is positive.
    pub right: f64,
    /// How many pairs there are.
    pub pairs: usize,
}

impl Signal {
    /// Computes the signal from each pair's (clean prompt, change in margin).
    pub(super) fn of<'a>(pairs: impl Iterator<Item = (&'a str, f32)>) -> Self {
        // The levels change the same programs, so only the programs are independent.
        let mut by_program = BTreeMap::<&str, Vec<f64>>::new();
        for (clean, change) in pairs {
            by_program.entry(clean).or_default().push(f64::from(change));
        }
        let changes: Vec<Vec<f64>> = by_program.into_values().collect();
        let Estimate { value: mean_change, low, high } = mean_in_groups(&changes);
        let right = mean(changes.iter().flatten().map(|&change| change > 0.0));
        Self { mean_change, low, high, right, pairs: changes.iter().map(Vec::len).sum() }
    }

    /// Whether the interval is above 0. A single program's interval has no width, and does not count.
    fn is_positive(self) -> bool {
        0.0 < self.low && self.low < self.high
    }
}

/// What follows from an [`Outcome`], beside its [`Evidence`].
#[derive(Debug, Clone, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Verdict {
    /// Why the predicted layer is only a guess whatever the evidence, if it is.
    pub doubt: Option<Doubt>,
    /// In bf16, how many pairs have a change in margin that rounding could spoil.
    pub near_rounding: usize,
}

/// Why a cutoff cannot be relied on as a prediction.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Doubt {
    /// The cutoff was measured with an adapter in place, and the prediction is defined on the frozen model.
    Adapted,
    /// The cutoff was measured on facts or on a looped model, where the rule has not been tested.
    Untested,
    /// The cutoff rests on too few pairs or programs for its interval to hold.
    FewPairs,
    /// The pairs that the paper's rule kept may have been solved by luck.
    Luck,
}

/// How many pairs the paper's rule kept, at all levels together.
pub(crate) struct SolvedPairs {
    pub solved: usize,
    pub tried: usize,
    /// How many distinct programs the solved pairs come from.
    pub programs: usize,
    /// The share of pairs that guessing among the roots would solve.
    pub luck: f64,
}

impl SolvedPairs {
    /// The probability that guessing solves so many. One program's pairs may stand or fall together, so both counts are
    /// scaled down until each solved program counts once.
    fn probability_by_luck(&self) -> f64 {
        let trials = (self.tried as f64 * self.programs as f64 / self.solved as f64).ceil();
        binomial_tail(self.programs, (trials as usize).max(self.programs), self.luck)
    }
}

impl Outcome {
    /// Whether the model was seen to follow the pointer.
    pub fn evidence(&self) -> Evidence {
        if self.keep == Keep::Solved && self.solves_more_than_luck() {
            Evidence::Solved
        } else if self.unselected_signal().is_some_and(Signal::is_positive) {
            Evidence::Signal
        } else {
            Evidence::None
        }
    }

    /// How much a changed pointer moves the margin, over the pairs that count at all levels.
    pub fn signal(&self) -> Signal {
        Signal::of(self.pointer_pairs().map(|restored| (restored.pair.clean.as_str(), restored.change)))
    }

    /// The signal over every pair tried. Solved pairs alone would show nothing: they move the right way by selection.
    pub(crate) fn unselected_signal(&self) -> Option<Signal> {
        if self.keep == Keep::Solved { self.screened } else { Some(self.signal()) }
    }

    pub(super) fn doubt(&self, saved: &Saved) -> Option<Doubt> {
        if saved.run.adapter.is_some() {
            Some(Doubt::Adapted)
        } else if is_on_facts(saved) || saved.run.model.loops.is_some() {
            Some(Doubt::Untested)
        } else if self.levels.iter().any(|level| level.kept < FEW) || self.solved_pairs().programs < FEW {
            Some(Doubt::FewPairs)
        } else {
            (self.keep == Keep::Solved && self.evidence() != Evidence::Solved).then_some(Doubt::Luck)
        }
    }

    pub(crate) fn solved_pairs(&self) -> SolvedPairs {
        let total = |count: fn(&Level) -> usize| self.levels.iter().map(count).fold(0, usize::saturating_add);
        let programs: BTreeSet<&str> = self.pointer_pairs().map(|restored| restored.pair.clean.as_str()).collect();
        SolvedPairs {
            solved: total(|level| level.kept),
            tried: total(|level| level.tried),
            programs: programs.len(),
            luck: self.luck(),
        }
    }

    /// The first level at which the model solves no more pairs than guessing would.
    pub(crate) fn level_at_luck(&self) -> Option<&Level> {
        self.levels.iter().find(|level| level.kept as f64 <= self.luck() * level.tried as f64)
    }

    fn solves_more_than_luck(&self) -> bool {
        self.level_at_luck().is_none() && self.solved_pairs().probability_by_luck() < SIGNIFICANCE
    }

    /// The chance of guessing both prompts of a pair right, at one in `chains` each.
    fn luck(&self) -> f64 {
        (self.chains as f64).powi(-2)
    }

    fn pointer_pairs(&self) -> impl Iterator<Item = &Restoration> {
        self.levels.iter().flat_map(|level| &level.pairs)
    }
}
