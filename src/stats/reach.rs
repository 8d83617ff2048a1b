//! Reach: the depth at which accuracy first falls under 80%.

use serde::{Deserialize, Serialize};

use super::{Estimate, bootstrap, mean};

/// A reach with its 95% bootstrap interval.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Reach {
    /// The reach: the number of lines of a chain that the model follows.
    pub value: f64,
    /// The interval's lower end.
    pub low: f64,
    /// The interval's upper end.
    pub high: f64,
    /// Set if the tested depths only bound the reach.
    pub bound: Option<Bound>,
    /// The tested depths on either side of the crossing, if there are untested ones between them. The value is then
    /// only an interpolation, and its interval does not allow for that.
    pub between: Option<[usize; 2]>,
}

/// Which side of the true reach a value is on.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Bound {
    /// No tested depth failed, so the value is a lower bound.
    Lower,
    /// The first tested depth is above 1, and failed, so the value is an upper bound.
    Upper,
}

/// The reach of a curve of (depth, accuracy), in rising depth: interpolated between the depths around the first
/// accuracy under [`Reach::THRESHOLD`], and 0 if that is depth 1's.
pub fn reach_of(curve: &[(usize, f64)]) -> (f64, Option<Bound>) {
    match curve.iter().position(|&(_, accuracy)| accuracy < Reach::THRESHOLD) {
        None => (curve.last().map_or(0.0, |&(depth, _)| depth as f64), Some(Bound::Lower)),
        Some(0) if curve[0].0 <= 1 => (0.0, None),
        Some(0) => (curve[0].0 as f64, Some(Bound::Upper)),
        Some(failed) => {
            let ((near, above), (far, below)) = (curve[failed - 1], curve[failed]);
            (near as f64 + (far as f64 - near as f64) * (above - Reach::THRESHOLD) / (above - below), None)
        }
    }
}

/// [`Reach::between`] of a curve.
pub(crate) fn gap_of(curve: &[(usize, f64)]) -> Option<[usize; 2]> {
    let failed = curve.iter().position(|&(_, accuracy)| accuracy < Reach::THRESHOLD)?;
    let near = curve[failed.checked_sub(1)?].0;
    let far = curve[failed].0;
    (far.saturating_sub(near) > 1).then_some([near, far])
}

impl Reach {
    /// The accuracy that counts as following a chain.
    pub const THRESHOLD: f64 = 0.8;

    /// Estimates the reach from the outcomes at each of some rising depths.
    pub(crate) fn estimate(depths: &[usize], outcomes: &[&[bool]], seed: u64) -> Self {
        let curve = |groups: &[Vec<&bool>]| -> Vec<(usize, f64)> {
            let accuracies = groups.iter().map(|group| mean(group.iter().map(|&&right| right)));
            depths.iter().copied().zip(accuracies).collect()
        };
        let Estimate { value, low, high } = bootstrap(outcomes, seed, |groups| reach_of(&curve(groups)).0);
        let measured = curve(&outcomes.iter().map(|group| group.iter().collect()).collect::<Vec<_>>());
        Self { value, low, high, bound: reach_of(&measured).1, between: gap_of(&measured) }
    }
}
