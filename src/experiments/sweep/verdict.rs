//! What could make a sweep's bracket, or its lack of one, mislead.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use super::{LEAST_GAIN, Outcome};

/// What follows from an [`Outcome`], beside its bracket.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Verdict {
    /// Whether the frozen model is so near the greatest depth tested that no adapter could gain enough to work.
    pub has_no_room: bool,
    /// Whether there is a bracket though the best gain is under half a line, as in a result of format 1.
    pub rests_on_noise: bool,
    /// Whether no adapter of the last working layer is clearly above chance at the first depth that has a pointer.
    pub may_be_guessing: bool,
    /// For each prediction, how many layers it lies above the bracket (below, if negative). `None` if not settled.
    pub errors: Vec<Option<f64>>,
}

impl Outcome {
    /// The depths that reach is read from, in rising order. Depth 1 is always among them.
    pub(super) fn tested_depths(&self) -> Vec<usize> {
        let rows = self.layers.iter().flat_map(|layer| &layer.runs).flat_map(|run| &run.depths);
        rows.filter_map(|row| row.depth).chain([1]).collect::<BTreeSet<_>>().into_iter().collect()
    }

    /// Judges the sweep. `chains` is the number of chains in a drawn program.
    pub(super) fn verdict(&self, chains: Option<usize>) -> Verdict {
        let deepest = self.tested_depths().last().copied().unwrap_or(1);
        let last_working =
            self.layers.iter().find(|own| self.bracket.is_some_and(|bracket| bracket.last_working == own.layer));
        let may_be_guessing = last_working.zip(chains).is_some_and(|(layer, chains)| {
            let mut first_pointers =
                layer.runs.iter().filter_map(|run| run.depths.iter().find(|row| row.depth > Some(1)));
            first_pointers.all(|row| row.exact_interval[0] <= 1.0 / chains as f64)
        });
        Verdict {
            has_no_room: self.frozen_reach + LEAST_GAIN > deepest as f64,
            rests_on_noise: self.rests_on_noise(),
            may_be_guessing,
            errors: self.predictions.iter().map(|prediction| self.bracket?.error(prediction.layer)).collect(),
        }
    }
}
