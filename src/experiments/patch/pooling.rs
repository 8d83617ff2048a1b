//! One effect for many pairs: their summed gain in margin, over their summed change.
//!
//! ```text
//! pooled effect = Σ (patched margin − unpatched margin) / Σ (clean margin − corrupt margin)
//! ```
//!
//! In a mean of the pairs' own ratios, one pair with a small change would decide everything.

use rayon::prelude::*;
use serde::{Deserialize, Serialize};

use super::{Patched, Role};
use crate::experiments::restore::EQUAL_MARGINS;
use crate::stats::{Estimate, Ratio, Resamples, mean_with_interval};

/// A value for each cell, `[layer][column]`.
type Grid = Vec<Vec<Option<f64>>>;

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Pooling {
    pub pooled: Grid,
    /// The ends of each cell's bootstrap interval over pairs. A cell that has a single pair has none.
    pub pooled_low: Grid,
    pub pooled_high: Grid,
    /// The role of each column, if the pairs are pooled by role.
    pub roles: Option<Vec<Cast>>,
    /// The mean over pairs of the clean margin less the corrupt one.
    pub mean_change: Option<Estimate>,
}

/// A role, and how many pairs have a token in that role.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Cast {
    pub role: Role,
    pub pairs: usize,
}

/// What each pair adds to the two sums of a cell's pooled effect. A pair with no such token adds nothing to either.
#[derive(Default)]
struct Terms {
    gains: Vec<f64>,
    changes: Vec<f64>,
}

fn effect(pair: &Patched, by_role: bool, layer: usize, column: usize) -> Option<f64> {
    let effect = if by_role {
        (*pair.role_effect.as_ref()?.get(layer)?.get(column)?)?
    } else {
        *pair.effect.get(layer)?.get(column)?
    };
    effect.is_finite().then_some(f64::from(effect))
}

impl Terms {
    fn of<'a>(pairs: impl Iterator<Item = &'a Patched>, effect: impl Fn(&Patched) -> Option<f64>) -> Self {
        let mut terms = Self::default();
        for pair in pairs {
            let effect = effect(pair);
            let change = if effect.is_some() { f64::from(pair.change) } else { 0.0 };
            terms.gains.push(effect.unwrap_or(0.0) * change);
            terms.changes.push(change);
        }
        terms
    }

    /// The pooled effect, or `None` if the changes in margin cancel.
    fn pooled(&self) -> Option<f64> {
        let total: f64 = self.changes.iter().sum();
        (total.abs() >= f64::from(EQUAL_MARGINS)).then(|| self.gains.iter().sum::<f64>() / total + 0.0)
    }
}

/// The pooled effects `[layer][position]` of some pairs that are aligned alike.
pub(crate) fn pooled_by_token(pairs: &[&Patched]) -> Grid {
    let cell = |layer, position| Terms::of(pairs.iter().copied(), |pair| effect(pair, false, layer, position)).pooled();
    let layers = pairs.iter().take(1).flat_map(|first| first.effect.iter().enumerate());
    layers.map(|(layer, effects)| (0..effects.len()).map(|position| cell(layer, position)).collect()).collect()
}

impl Pooling {
    pub(crate) fn new(pairs: &[Patched], by_role: bool, seed: u64) -> Self {
        let Some(first) = pairs.first() else { return Self::default() };
        let resamples = Resamples::new(pairs.len(), seed);
        let cell = |layer: usize, column: usize| {
            let terms = Terms::of(pairs.iter(), |pair| effect(pair, by_role, layer, column));
            terms.pooled().map(|_| resamples.ratio(&terms.gains, &terms.changes))
        };
        let columns = if by_role { Role::ALL.len() } else { first.effect.first().map_or(0, Vec::len) };
        let layer = |layer: usize| (0..columns).map(|column| cell(layer, column)).collect();
        let cells: Vec<Vec<Option<Ratio>>> = (0..first.effect.len()).into_par_iter().map(layer).collect();
        let [pooled, pooled_low, pooled_high] = Ratio::grids(&cells);
        let cast = |(column, role): (usize, Role)| Cast {
            role,
            pairs: pairs
                .iter()
                .filter(|pair| (0..cells.len()).any(|row| effect(pair, by_role, row, column).is_some()))
                .count(),
        };
        Self {
            pooled,
            pooled_low,
            pooled_high,
            roles: by_role.then(|| Role::ALL.into_iter().enumerate().map(cast).collect()),
            mean_change: Some(mean_with_interval(&pairs.iter().map(|pair| f64::from(pair.change)).collect::<Vec<_>>())),
        }
    }

    pub fn interval(&self, layer: usize, column: usize) -> Option<[f64; 2]> {
        let end = |grid: &Grid| *grid.get(layer)?.get(column)?;
        Some([end(&self.pooled_low)?, end(&self.pooled_high)?])
    }
}
