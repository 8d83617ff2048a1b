//! Intervals, reach, ridge regression, and clusters.

pub(crate) mod clusters;
mod intervals;
pub(crate) mod overlap;
mod reach;
pub(crate) mod ridge;

pub use intervals::Estimate;
pub(crate) use intervals::{
    Ratio, Resamples, binomial_tail, bootstrap, mean_in_groups, mean_with_interval, paired_difference, r2_interval,
    wilson, wilson_in_groups,
};
pub(crate) use reach::gap_of;
pub use reach::{Bound, Reach, reach_of};

/// The index of the largest number, the first if several tie.
pub(crate) fn argmax<T: PartialOrd>(numbers: impl IntoIterator<Item = T>) -> usize {
    let best = numbers.into_iter().enumerate().reduce(|best, next| if next.1 > best.1 { next } else { best });
    best.map_or(0, |(index, _)| index)
}

/// 0 for no numbers.
pub(crate) fn mean(numbers: impl IntoIterator<Item = impl Into<f64>>) -> f64 {
    let (sum, count) = numbers.into_iter().fold((0.0, 0u32), |(sum, count), x| (sum + x.into(), count + 1));
    sum / f64::from(count.max(1))
}

/// The sample's standard deviation, which needs two numbers.
pub(crate) fn deviation(numbers: &[f64]) -> Option<f64> {
    let centre = mean(numbers.iter().copied());
    let squares = numbers.iter().map(|x| (x - centre).powi(2)).sum::<f64>();
    (numbers.len() > 1).then(|| (squares / (numbers.len() - 1) as f64).sqrt())
}
