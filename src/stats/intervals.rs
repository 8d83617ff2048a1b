//! 95% intervals.

use serde::{Deserialize, Serialize};

use crate::random::Random;

const Z: f64 = 1.959_963_984_540_054;
const RESAMPLES: usize = 2000;

/// A figure with its 95% interval.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Estimate {
    /// The figure.
    pub value: f64,
    /// The interval's lower end.
    pub low: f64,
    /// The interval's upper end.
    pub high: f64,
}

/// A proportion with Wilson's score interval.
pub(crate) fn wilson(outcomes: &[bool]) -> Estimate {
    let (value, n) = (super::mean(outcomes.iter().copied()), outcomes.len().max(1) as f64);
    let centre = (value + Z * Z / (2.0 * n)) / (1.0 + Z * Z / n);
    let half = Z * (value * (1.0 - value) / n + Z * Z / (4.0 * n * n)).sqrt() / (1.0 + Z * Z / n);
    Estimate { value, low: (centre - half).clamp(0.0, value), high: (centre + half).clamp(value, 1.0) }
}

/// The accuracy of `after` less that of `before` on the same items, with the interval of Agresti and Min: a Wald
/// interval after adding half an item to each of the four cells. Unlike a bootstrap, it has width when nothing changed.
pub(crate) fn paired_difference(before: &[bool], after: &[bool]) -> Estimate {
    let count = |from, to| before.iter().zip(after).filter(|&(&b, &a)| (b, a) == (from, to)).count() as f64;
    let (gained, lost, n) = (count(false, true), count(true, false), before.len().max(1) as f64);
    let (value, centre) = ((gained - lost) / n, (gained - lost) / (n + 2.0));
    let half = Z * (gained + lost + 1.0 - (gained - lost).powi(2) / (n + 2.0)).sqrt() / (n + 2.0);
    Estimate { value, low: (centre - half).clamp(-1.0, value), high: (centre + half).clamp(value, 1.0) }
}

/// A statistic of some groups, with the percentile interval from resampling within each group.
pub(crate) fn bootstrap<T>(groups: &[&[T]], seed: u64, statistic: impl Fn(&[Vec<&T>]) -> f64) -> Estimate {
    let mut random = Random::new(seed, "bootstrap", &[]);
    let mut resample = || -> Vec<Vec<&T>> {
        groups.iter().map(|group| group.iter().map(|_| &group[random.below(group.len())]).collect()).collect()
    };
    let mut draws: Vec<f64> = (0..RESAMPLES).map(|_| statistic(&resample())).collect();
    draws.sort_by(f64::total_cmp);
    let value = statistic(&groups.iter().map(|group| group.iter().collect()).collect::<Vec<_>>());
    let tail = RESAMPLES / 40;
    Estimate { value, low: draws[tail].min(value), high: draws[RESAMPLES - 1 - tail].max(value) }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn outcomes(right: usize, n: usize) -> Vec<bool> {
        (0..n).map(|i| i < right).collect()
    }

    #[test]
    fn wilson_ends_are_where_the_score_test_turns() {
        for (right, n) in [(81, 263), (15, 148), (1, 29), (7, 8)] {
            let Estimate { value, low, high } = wilson(&outcomes(right, n));
            let score = |p: f64| (value - p) / (p * (1.0 - p) / n as f64).sqrt();
            assert!((score(low) - Z).abs() < 1e-9 && (score(high) + Z).abs() < 1e-9);
        }
        assert_eq!((wilson(&outcomes(0, 20)).low, wilson(&outcomes(20, 20)).high), (0.0, 1.0));
    }

    #[test]
    fn paired_intervals_cover_the_truth_about_95_times_in_100() {
        let mut random = Random::new(0, "coverage", &[]);
        let covered = (0..2000).map(|_| {
            // A fifth of the items are lost and a twentieth gained.
            let draws: Vec<f64> = (0..100).map(|_| random.unit()).collect();
            let before: Vec<bool> = draws.iter().map(|&u| u < 0.7).collect();
            let after: Vec<bool> = draws.iter().map(|u| (0.2..0.75).contains(u)).collect();
            let Estimate { low, high, .. } = paired_difference(&before, &after);
            (low..=high).contains(&-0.15)
        });
        assert!((0.935..0.97).contains(&crate::stats::mean(covered)));
    }

    #[test]
    fn the_bootstrap_of_a_mean_is_about_the_normal_interval() {
        let Estimate { value, low, high } =
            bootstrap(&[&outcomes(200, 400)], 0, |groups| crate::stats::mean(groups[0].iter().map(|&&x| x)));
        assert_eq!(value, 0.5);
        assert!((low - (0.5 - Z * 0.025)).abs() < 0.006 && (high - (0.5 + Z * 0.025)).abs() < 0.006);
    }
}
