//! Can the effects be trusted? That depends on the pairs, and in attribution patching on the estimates checked exactly.

use serde::{Deserialize, Serialize};

use super::{Checked, Method, Outcome, Patched};
use crate::engine::Dtype;
use crate::engine::SiteKind;
use crate::experiments::Headline;
use crate::experiments::pages::cells;
use crate::experiments::pairs::{PairVerdict, Yardstick};

/// A pair is weak if its change is under this share of the median pair's, or goes the other way.
const WEAK: f32 = 0.25;
/// Estimates are close if none is off by more than this share of the largest exact effect.
const CLOSE: f64 = 0.25;
/// Estimates are also close if none is off by more than this.
const NEGLIGIBLE: f64 = 0.01;

/// Whether estimates that are off by up to `error` are close, where the largest exact effect has this size.
pub(super) fn is_close(error: f64, largest: f64) -> bool {
    error <= NEGLIGIBLE.max(CLOSE * largest)
}

/// What follows from an [`Outcome`].
#[derive(Debug, Clone, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Verdict {
    /// Whether the margin clearly differs between the clean and the corrupt prompts.
    pub pairs: PairVerdict,
    /// The pairs whose change in margin is small or reversed, if there are any.
    pub weak: Option<Weak>,
    /// For each kind of site, how its checked estimates did, if any was checked.
    pub estimates: Vec<Option<Accuracy>>,
}

/// The pairs whose change in margin is under a quarter of the median, or goes the other way.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Weak {
    /// The median change in margin over all the pairs.
    pub median: f32,
    /// The rows of the weak pairs.
    pub rows: Vec<usize>,
}

/// How attribution patching's estimates compare with exact patching.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Accuracy {
    /// The checked cell whose estimate is furthest off.
    pub worst: Checked,
    /// The absolute difference between the worst cell's estimate and its exact effect.
    pub error: f64,
    /// Whether `error` is at most a quarter of the largest exact effect, or at most 0.01.
    pub is_close: bool,
}

impl Outcome {
    pub(crate) fn with_rows(&self) -> impl Iterator<Item = (usize, &Patched)> {
        self.pairs.iter().enumerate().map(|(index, pair)| (pair.row.unwrap_or(index), pair))
    }

    /// The pooled effect of largest magnitude. If the gradient's estimates were checked, it is the largest exact one.
    pub(super) fn headline(&self) -> Option<Headline> {
        // The residual stream after the last block always restores everything, so the largest effect there says nothing.
        if self.site == SiteKind::Resid {
            let holds_half =
                |row: &Vec<Option<f64>>| row.last().copied().flatten().is_some_and(|last| last.abs() >= 0.5);
            let layer =
                Headline::new("layer of reaching the last token", self.pooled().iter().position(holds_half)? as f64);
            return Some(layer.noting(self.method == Method::Gradient, "a gradient's estimate"));
        }
        let name = format!("largest {} effect", self.site);
        let larger = |a: &f64, b: &f64| a.abs().total_cmp(&b.abs());
        if let Some(exact) = self.checked.iter().map(|cell| cell.exact).max_by(|a, b| larger(&a.value, &b.value)) {
            let headline = Headline::new(&name, exact.value).within(exact.interval());
            return Some(headline.remarking(Some("exact, among the cells with the largest estimates")));
        }
        let effects = cells(self.pooled()).filter_map(|(row, column, effect)| Some((row, column, (*effect)?)));
        let (row, column, effect) = effects.max_by(|a, b| larger(&a.2, &b.2))?;
        let headline = Headline::new(&name, effect).within(self.pooling.interval(row, column));
        Some(headline.noting(self.method == Method::Gradient, "a gradient's estimate"))
    }

    pub(super) fn verdict(&self, dtype: Dtype) -> Verdict {
        let changes: Vec<f64> = self.pairs.iter().map(|pair| f64::from(pair.change)).collect();
        Verdict {
            pairs: PairVerdict::new(
                Yardstick::Change,
                &changes,
                self.with_rows().map(|(row, _)| row),
                self.metric,
                dtype,
            ),
            weak: self.weak_pairs(),
            estimates: [self].into_iter().chain(&self.others).map(Self::accuracy).collect(),
        }
    }

    fn weak_pairs(&self) -> Option<Weak> {
        let mut changes: Vec<f32> = self.pairs.iter().map(|pair| pair.change).collect();
        changes.sort_by(f32::total_cmp);
        let median = (changes.get(changes.len() / 2)? + changes[(changes.len() - 1) / 2]) / 2.0;
        let rows: Vec<usize> =
            self.with_rows().filter(|(_, pair)| pair.change / median < WEAK).map(|(row, _)| row).collect();
        (!rows.is_empty()).then_some(Weak { median, rows })
    }

    fn accuracy(&self) -> Option<Accuracy> {
        let error = |cell: &Checked| (cell.estimate - cell.exact.value).abs();
        let worst = self.checked.iter().max_by(|a, b| error(a).total_cmp(&error(b)))?;
        let largest = self.checked.iter().map(|cell| cell.exact.value.abs()).fold(0.0, f64::max);
        Some(Accuracy { worst: worst.clone(), error: error(worst), is_close: is_close(error(worst), largest) })
    }
}
