//! Whether the corruption did anything, and where patching undoes the most.

use serde::{Deserialize, Serialize};

use super::{Along, Grid, Outcome};
use crate::engine::{Dtype, SiteKind};
use crate::experiments::Headline;
use crate::experiments::pages::cells;
use crate::stats::{Estimate, FEW, mean_with_interval};

/// The conclusions drawn from patching spans.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Verdict {
    /// The mean over the items of the clean metric less the corrupt one.
    pub change: Estimate,
    /// Whether that change's interval is above 0. If not, there may be nothing for a patch to undo.
    pub is_clear: bool,
    /// Whether the items are too few for the intervals to hold.
    pub are_few: bool,
    /// Whether the run was in bf16, whose rounding can be as large as a patch's effect.
    pub is_rounded: bool,
    /// The largest effect of each grid but a random control.
    pub peaks: Vec<Peak>,
}

/// A grid's largest effect, among the spans that most items have. In the residual stream, two places are left out if there are others: layer 0, which is the
/// corruption itself, and the last token, which at the last layer holds the answer itself.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Peak {
    /// The kind of site of its grid.
    pub site: SiteKind,
    /// Its layer.
    pub layer: usize,
    /// The name of its span.
    pub span: String,
    /// The effect.
    pub value: f64,
    /// The effect's 95% interval, which does not allow for its being picked as the largest.
    pub interval: Option<[f64; 2]>,
    /// The same cell's effect along random directions, if it is along given ones.
    pub random: Option<f64>,
    /// Whether the last token was left out.
    pub leaves_out_last: bool,
}

impl Grid {
    pub(super) fn interval(&self, layer: usize, span: usize) -> Option<[f64; 2]> {
        Some([(*self.pooled_low.get(layer)?.get(span)?)?, (*self.pooled_high.get(layer)?.get(span)?)?])
    }
}

impl Outcome {
    pub(crate) fn verdict(&self, dtype: Dtype) -> Verdict {
        let change = mean_with_interval(&self.items.iter().map(|item| item.clean - item.corrupt).collect::<Vec<_>>());
        Verdict {
            change,
            is_clear: self.items.len() > 1 && change.low > 0.0,
            are_few: self.items.len() < FEW,
            is_rounded: dtype == Dtype::Bf16,
            peaks: self
                .grids()
                .filter(|grid| grid.along != Some(Along::Random))
                .filter_map(|grid| self.peak(grid))
                .collect(),
        }
    }

    /// Whether a span holds the last token in most prompts. It then restores their answers at the last layer.
    fn reaches_the_end(&self, span: usize) -> bool {
        let ends = |item: &super::Item| {
            item.positions
                .get(span)
                .and_then(|own| own.last())
                .is_some_and(|at| Some(*at) == item.token_ids.len().checked_sub(1))
        };
        2 * self.items.iter().filter(|item| ends(item)).count() > self.items.len()
    }

    fn peak(&self, grid: &Grid) -> Option<Peak> {
        let at_end: Vec<bool> = (0..self.spans.len()).map(|span| self.reaches_the_end(span)).collect();
        let is_whole_stream = grid.site == SiteKind::Resid && grid.along.is_none();
        let leaves_out_last = is_whole_stream && at_end.contains(&true) && at_end.contains(&false);
        let counts = |span: usize| at_end.get(span).is_some_and(|&is_at_end| !(leaves_out_last && is_at_end));
        let first =
            usize::from(is_whole_stream && cells(&grid.pooled).any(|(layer, _, value)| layer > 0 && value.is_some()));
        let known = cells(&grid.pooled)
            .filter(|&(layer, span, _)| layer >= first && counts(span) && 2 * self.items_with(span) > self.items.len());
        let known = known.filter_map(|(layer, span, value)| Some((layer, span, (*value)?)));
        let (layer, span, value) = known.reduce(|best, own| if own.2.abs() > best.2.abs() { own } else { best })?;
        let control = self.grids().find(|other| other.site == grid.site && other.along == Some(Along::Random));
        let random = control.and_then(|control| *control.pooled.get(layer)?.get(span)?);
        Some(Peak {
            site: grid.site,
            layer,
            span: self.spans[span].clone(),
            value,
            interval: grid.interval(layer, span),
            random,
            leaves_out_last,
        })
    }

    pub(crate) fn headlines(&self, verdict: &Verdict) -> Vec<Headline> {
        let of_peak = |peak: &Peak| {
            let name = format!("largest effect of {}", peak.site);
            Headline::new(&name, peak.value)
                .within(peak.interval)
                .remarking(Some(format!("at layer {}, {}", peak.layer, peak.span)))
        };
        let name = if self.noise.is_some() { "probability lost to the noise" } else { self.metric.change() };
        let all = [Headline::of(name, verdict.change)].into_iter().chain(verdict.peaks.iter().map(of_peak));
        all.map(|own| own.noting(!verdict.is_clear, "the corruption has no clear effect").if_few(verdict.are_few))
            .collect()
    }
}
