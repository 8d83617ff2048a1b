//! The accuracy over all depths, and whether always giving one answer would do as well.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::{Curve, Metric, Outcome};
use crate::stats::{Estimate, FEW, wilson};

/// An answer that is right less often than this is no baseline worth naming.
const COMMON: f64 = 1.0 / 3.0;

/// What follows from an [`Outcome`].
#[derive(Debug, Clone, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Verdict {
    /// The accuracy over all programs, with its Wilson interval.
    pub overall: Estimate,
    /// The frozen model's accuracy over all programs, if there is an adapter.
    pub frozen_overall: Option<Estimate>,
    /// On the user's own prompts, a constant answer that beats chance and that the model does not clearly beat.
    pub unbeaten_baseline: Option<Baseline>,
    /// Whether there is a reach, and some depth has too few programs for its interval to hold.
    pub are_few: bool,
    /// What follows from the scores under edits, if there are any.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub edited: Option<crate::experiments::edited::Verdict>,
}

/// The baseline of always giving the commonest answer.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Baseline {
    /// The commonest answer's text.
    pub answer: String,
    /// The share of programs that have this answer.
    pub share: f64,
}

impl Curve {
    pub(crate) fn are_right(&self, metric: Metric) -> Vec<bool> {
        self.items.iter().map(|item| if metric == Metric::Exact { item.exact } else { item.chose_answer() }).collect()
    }
}

impl Outcome {
    pub(crate) fn verdict(&self) -> Verdict {
        let accuracy = |curve: &Curve| wilson(&curve.are_right(self.metric));
        let overall = accuracy(&self.curve);
        let are_own_prompts = self.curve.items.iter().all(|item| item.program.lines.is_empty());
        let unbeaten_baseline = self.baseline().filter(|baseline| are_own_prompts && overall.low <= baseline.share);
        let are_few = self.curve.reach.is_some() && self.curve.depths.iter().any(|row| row.n < FEW);
        Verdict {
            edited: None,
            overall,
            frozen_overall: self.frozen.as_ref().map(accuracy),
            unbeaten_baseline,
            are_few,
        }
    }

    fn baseline(&self) -> Option<Baseline> {
        let mut counts = BTreeMap::<&str, usize>::new();
        self.curve.items.iter().for_each(|item| *counts.entry(&item.program.answer).or_default() += 1);
        let (answer, count) = counts.into_iter().max_by_key(|&(_, count)| count)?;
        let share = count as f64 / self.curve.items.len() as f64;
        let beats_chance = share > self.chance.unwrap_or(0.0) + 1e-9;
        (count > 1 && share >= COMMON && beats_chance).then(|| Baseline { answer: answer.into(), share })
    }
}
