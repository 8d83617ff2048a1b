//! Intervals, reach, ridge regression, and clusters.

pub(crate) mod clusters;
mod intervals;
pub(crate) mod means;
pub(crate) mod overlap;
mod reach;
pub(crate) mod ridge;

pub(crate) use chainprobe_base::mean;
pub use intervals::{Estimate, Ratio};
pub(crate) use intervals::{
    Resamples, RunningMean, binomial_tail, bootstrap, mean_in_groups, mean_with_interval, paired_difference,
    r2_interval, wilson, wilson_in_groups,
};
pub use overlap::Matching;
pub(crate) use reach::gap_of;
pub use reach::{Bound, Reach, reach_of};

/// A bootstrap over fewer samples than this is misleading.
pub(crate) const FEW: usize = 10;

/// The index of the largest number, the first if several tie.
pub(crate) fn argmax<T: PartialOrd>(numbers: impl IntoIterator<Item = T>) -> usize {
    let best = numbers.into_iter().enumerate().reduce(|best, next| if next.1 > best.1 { next } else { best });
    best.map_or(0, |(index, _)| index)
}

/// The sample standard deviation. `None` for fewer than two numbers.
pub(crate) fn deviation(numbers: &[f64]) -> Option<f64> {
    let centre = mean(numbers.iter().copied());
    let squares = numbers.iter().map(|x| (x - centre).powi(2)).sum::<f64>();
    (numbers.len() > 1).then(|| (squares / (numbers.len() - 1) as f64).sqrt())
}
