//! Can a result on these pairs be trusted? It is measured against the clean margin, or against the change in margin, and
//! means little if that is slight, noisy or reversed.

use serde::{Deserialize, Serialize};
use serde_json::json;

use super::Evidence;
use crate::engine::Dtype;
use crate::experiments::Headline;
use crate::experiments::restore::MarginKind;
use crate::figures::of_value;
use crate::stats::{Estimate, FEW, mean_with_interval};

/// The quantity that a result on pairs is measured against.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Yardstick {
    /// The margin on the clean prompt.
    CleanMargin,
    /// The clean margin less the corrupt one.
    Change,
}

/// Why a [`Yardstick`] cannot be relied on.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Doubt {
    /// The yardstick's interval over pairs includes 0.
    Noisy,
    /// The yardstick's mean is too near 0 to divide by.
    Slight,
    /// The yardstick's mean is negative.
    Reversed,
}

/// Whether some pairs show the behaviour that is to be explained.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[non_exhaustive]
pub struct PairVerdict {
    /// What the result is measured against.
    pub yardstick: Yardstick,
    /// The yardstick's mean over the pairs.
    pub size: Estimate,
    /// Why the yardstick cannot be relied on, if it cannot.
    pub doubt: Option<Doubt>,
    /// The rows of the pairs whose yardstick has the opposite sign to the mean.
    pub reversed: Vec<usize>,
    /// Whether there are intervals, and too few pairs for them to hold.
    pub are_few: bool,
    /// In bf16, how many pairs have a yardstick that rounding could spoil.
    pub near_rounding: usize,
}

/// About how far bf16 moves a change in margin: on SmolLM2-135M, by 0.07 to 0.09. See docs/cuda.md.
pub(crate) const BF16_NOISE: f32 = 0.1;

/// In bf16, how many changes in margin are within ten times its noise. One such pair can spoil a mean.
pub(crate) fn near_rounding(dtype: Dtype, changes: impl Iterator<Item = f32>) -> usize {
    changes.filter(|change| dtype == Dtype::Bf16 && change.abs() < 10.0 * BF16_NOISE).count()
}

impl MarginKind {
    /// The name of a headline that is a change in this kind of margin.
    pub(crate) fn change(self) -> &'static str {
        if self == Self::Margin { "change in margin" } else { "change in probability margin" }
    }

    /// The size below which a margin, or a change in one, is too small to divide by.
    pub(crate) fn slight(self) -> f64 {
        match self {
            Self::Margin => 0.1,
            Self::Probability => 0.01,
        }
    }
}

impl PairVerdict {
    /// Judges the pairs from each one's yardstick, in `sizes`, and its row, in `rows`.
    pub(crate) fn new(
        yardstick: Yardstick,
        sizes: &[f64],
        rows: impl Iterator<Item = usize>,
        metric: MarginKind,
        dtype: Dtype,
    ) -> Self {
        let size = mean_with_interval(sizes);
        let goes_both_ways = [1.0, -1.0].iter().all(|sign| sizes.iter().any(|size| sign * size > 0.0));
        let doubt = match yardstick {
            _ if sizes.is_empty() => None,
            Yardstick::Change if goes_both_ways && (size.low..=size.high).contains(&0.0) => Some(Doubt::Noisy),
            _ if size.value.abs() < metric.slight() => Some(Doubt::Slight),
            _ if size.value < 0.0 => Some(Doubt::Reversed),
            Yardstick::CleanMargin if size.low <= 0.0 => Some(Doubt::Noisy),
            _ => None,
        };
        let reversed = rows.zip(sizes).filter(|(_, own)| *own * size.value < 0.0).map(|(row, _)| row).collect();
        // The noise in a probability has not been measured, so every such pair counts.
        let small = sizes.iter().map(|&size| if metric == MarginKind::Margin { size as f32 } else { 0.0 });
        let are_few = (2..FEW).contains(&sizes.len());
        Self { yardstick, size, doubt, reversed, are_few, near_rounding: near_rounding(dtype, small) }
    }

    /// Adds to a headline whatever casts doubt on these pairs.
    pub(crate) fn qualify(&self, headline: Headline) -> Headline {
        let what = if self.yardstick == Yardstick::Change { "change in margin" } else { "clean margin" };
        let doubt = self.doubt.map(|doubt| format!("the {what} is {}", of_value(&json!(doubt))));
        headline.remarking(doubt).if_few(self.are_few).if_rounded(self.near_rounding)
    }
}

impl Evidence {
    pub(crate) fn sizes(&self, yardstick: Yardstick) -> Vec<f64> {
        if yardstick == Yardstick::Change { self.changes() } else { self.clean() }
    }

    pub(crate) fn judge(&self, yardstick: Yardstick, dtype: Dtype) -> PairVerdict {
        PairVerdict::new(yardstick, &self.sizes(yardstick), self.pairs.iter().map(|pair| pair.row), self.metric, dtype)
    }
}
