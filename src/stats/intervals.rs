//! 95% intervals.

use serde::{Deserialize, Serialize};

use crate::random::Random;

const Z: f64 = 1.959_963_984_540_054;
const RESAMPLES: usize = 2000;

/// An estimate with its 95% interval.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Estimate {
    /// The point estimate.
    pub value: f64,
    /// The interval's lower end.
    pub low: f64,
    /// The interval's upper end.
    pub high: f64,
}

/// A proportion with Wilson's score interval.
pub(crate) fn wilson(outcomes: &[bool]) -> Estimate {
    wilson_of(super::mean(outcomes.iter().copied()), outcomes.len().max(1) as f64)
}

/// As [`wilson`], for outcomes in groups of these sizes. Outcomes within a group may be correlated, so the sample size
/// is Kish's effective number of independent outcomes.
pub(crate) fn wilson_in_groups(outcomes: &[bool], sizes: &[usize]) -> Estimate {
    let squares: f64 = sizes.iter().map(|&size| (size as f64).powi(2)).sum();
    wilson_of(super::mean(outcomes.iter().copied()), (outcomes.len() as f64).powi(2) / squares)
}

fn wilson_of(value: f64, n: f64) -> Estimate {
    let centre = (value + Z * Z / (2.0 * n)) / (1.0 + Z * Z / n);
    let half = Z * (value * (1.0 - value) / n + Z * Z / (4.0 * n * n)).sqrt() / (1.0 + Z * Z / n);
    Estimate { value, low: (centre - half).clamp(0.0, value), high: (centre + half).clamp(value, 1.0) }
}

/// The probability of at least `successes` in `trials` independent trials that each succeed with probability `chance`.
pub(crate) fn binomial_tail(successes: usize, trials: usize, chance: f64) -> f64 {
    // In logarithms, since the first terms underflow when there are many trials.
    let mut log_term = trials as f64 * (1.0 - chance).ln();
    let mut fewer = 0.0;
    for count in 0..successes.min(trials.saturating_add(1)) {
        fewer += log_term.exp();
        log_term += ((trials - count) as f64 / (count + 1) as f64 * chance / (1.0 - chance)).ln();
    }
    1.0 - fewer
}

/// The accuracy of `after` less that of `before` on the same items, with the interval of Agresti and Min: a Wald
/// interval after adding half an item to each of the four cells. Unlike a bootstrap, it has width when nothing changed.
pub(crate) fn paired_difference(before: &[bool], after: &[bool]) -> Estimate {
    let count = |from, to| before.iter().zip(after).filter(|&(&b, &a)| (b, a) == (from, to)).count() as f64;
    let gained = count(false, true);
    let lost = count(true, false);
    let n = before.len().max(1) as f64;
    let value = (gained - lost) / n;
    let centre = (gained - lost) / (n + 2.0);
    let half = Z * (gained + lost + 1.0 - (gained - lost).powi(2) / (n + 2.0)).sqrt() / (n + 2.0);
    Estimate { value, low: (centre - half).clamp(-1.0, value), high: (centre + half).clamp(value, 1.0) }
}

/// A mean with Student's t interval. For a single number the interval has no width, and says nothing.
pub(crate) fn mean_with_interval(numbers: &[f64]) -> Estimate {
    let value = super::mean(numbers.iter().copied());
    let standard_error = super::deviation(numbers).map(|deviation| deviation / (numbers.len() as f64).sqrt());
    let half = standard_error.map_or(0.0, |error| student(numbers.len() - 1) * error);
    Estimate { value, low: value - half, high: value + half }
}

/// As [`mean_with_interval`], for numbers that may be correlated within groups. The standard error is the
/// cluster-robust one, and the degrees of freedom are those of the groups.
pub(crate) fn mean_in_groups(groups: &[Vec<f64>]) -> Estimate {
    let value = super::mean(groups.iter().flatten().copied());
    let count = groups.iter().map(Vec::len).sum::<usize>() as f64;
    let residuals: Vec<f64> = groups.iter().map(|group| group.iter().map(|number| number - value).sum()).collect();
    let standard_error = super::deviation(&residuals).map(|deviation| deviation * (groups.len() as f64).sqrt() / count);
    let half = standard_error.map_or(0.0, |error| student(groups.len() - 1) * error);
    Estimate { value, low: value - half, high: value + half }
}

/// The sums that give [`mean_in_groups`], for groups that are too many to keep.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct RunningMean {
    groups: usize,
    /// With x for a group's total and n for its size, the sums of x, n, x², x·n and n².
    sums: [f64; 5],
}

impl RunningMean {
    pub fn add(&mut self, total: f64, size: usize) {
        let (x, n) = (total, size as f64);
        self.groups += usize::from(size > 0);
        self.sums.iter_mut().zip([x, n, x * x, x * n, n * n]).for_each(|(sum, term)| *sum += term);
    }

    pub fn estimate(&self) -> Estimate {
        let ([x, n, xx, xn, nn], groups) = (self.sums, self.groups as f64);
        let value = x / n.max(1.0);
        let squared_residuals = (xx - 2.0 * value * xn + value * value * nn).max(0.0);
        let standard_error = || (squared_residuals * groups / (groups - 1.0)).sqrt() / n;
        let half = if self.groups > 1 { student(self.groups - 1) * standard_error() } else { 0.0 };
        Estimate { value, low: value - half, high: value + half }
    }
}

/// The interval of R² for values in groups of these sizes, by the jackknife over groups. `None` under three groups.
pub(crate) fn r2_interval(values: &[f64], predicted: &[f64], sizes: &[usize]) -> Option<[f64; 2]> {
    let centre = super::mean(values.iter().copied());
    // For a range of rows: their count, and the sums of their deviations, squared deviations and squared errors.
    let sums = |rows: std::ops::Range<usize>| {
        rows.fold([0.0; 4], |[count, plain, squared, errors], row| {
            let deviation = values[row] - centre;
            let error = values[row] - predicted[row];
            [count + 1.0, plain + deviation, squared + deviation * deviation, errors + error * error]
        })
    };
    // The logarithm of 1 − R² is nearer to normal than R² is.
    let unexplained = |[count, plain, squared, errors]: [f64; 4]| (errors / (squared - plain * plain / count)).ln();
    let all = sums(0..values.len());
    let mut start = 0;
    let without = |&size: &usize| {
        let own = sums(start..start + size);
        start += size;
        unexplained(std::array::from_fn(|part| all[part] - own[part]))
    };
    let groups = sizes.len() as f64;
    let spread = super::deviation(&sizes.iter().map(without).collect::<Vec<_>>()).filter(|_| sizes.len() > 2)?;
    let half = student(sizes.len() - 1) * spread * (groups - 1.0) / groups.sqrt();
    let ends = [half, -half].map(|shift| 1.0 - (unexplained(all) + shift).exp());
    ends.iter().all(|end| end.is_finite()).then_some(ends)
}

/// The 97.5% point of Student's t: from a table, and then by the Cornish-Fisher series, which is within 0.002.
fn student(degrees: usize) -> f64 {
    const TABLE: [f64; 6] = [12.706, 4.303, 3.182, 2.776, 2.571, 2.447];
    let terms = [
        (Z.powi(3) + Z) / 4.0,
        (5.0 * Z.powi(5) + 16.0 * Z.powi(3) + 3.0 * Z) / 96.0,
        (3.0 * Z.powi(7) + 19.0 * Z.powi(5) + 17.0 * Z.powi(3) - 15.0 * Z) / 384.0,
    ];
    let series = || Z + (1..).zip(terms).map(|(power, term)| term / (degrees as f64).powi(power)).sum::<f64>();
    TABLE.get(degrees - 1).copied().unwrap_or_else(series)
}

/// One sum over another, with its bootstrap interval over the items. A single item has no interval.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Ratio {
    pub value: f64,
    pub low: Option<f64>,
    pub high: Option<f64>,
}

impl Ratio {
    /// The values of a grid's cells, and the low and the high ends of their intervals.
    pub(crate) fn grids(cells: &[Vec<Option<Self>>]) -> [Vec<Vec<Option<f64>>>; 3] {
        let parts: [fn(Self) -> Option<f64>; 3] = [|cell| Some(cell.value), |cell| cell.low, |cell| cell.high];
        parts.map(|part| cells.iter().map(|row| row.iter().map(|cell| cell.and_then(part)).collect()).collect())
    }

    pub(crate) fn interval(self) -> Option<[f64; 2]> {
        Some([self.low?, self.high?])
    }
}

/// Bootstrap resamples, drawn once to serve many statistics. Each resample holds how often it drew each item.
pub(crate) struct Resamples(Vec<Vec<u8>>);

impl Resamples {
    pub fn new(items: usize, seed: u64) -> Self {
        let mut random = Random::new(seed, "bootstrap", &[]);
        let resample = |_| {
            let mut counts = vec![0u8; items];
            for item in (0..items).map(|_| random.below(items)) {
                counts[item] = counts[item].saturating_add(1);
            }
            counts
        };
        Self((0..RESAMPLES).map(resample).collect())
    }

    /// The sum of `above` over the sum of `below`, with its bootstrap interval. `below` must not sum to 0.
    pub fn ratio(&self, above: &[f64], below: &[f64]) -> Ratio {
        let value = above.iter().sum::<f64>() / below.iter().sum::<f64>() + 0.0;
        let counted = below.iter().filter(|&&term| term != 0.0).count();
        let interval = self.of_ratio(above, below).filter(|_| counted > 1);
        Ratio { value, low: interval.map(|[low, _]| low.min(value)), high: interval.map(|[_, high]| high.max(value)) }
    }

    /// The percentile interval of the ratio of two sums over the items, among the resamples in which it is defined.
    pub fn of_ratio(&self, above: &[f64], below: &[f64]) -> Option<[f64; 2]> {
        let sum = |counts: &[u8], terms: &[f64]| {
            counts.iter().zip(terms).map(|(&count, term)| f64::from(count) * term).sum::<f64>()
        };
        let ratios = self.0.iter().map(|counts| sum(counts, above) / sum(counts, below) + 0.0);
        let mut ratios: Vec<f64> = ratios.filter(|ratio| ratio.is_finite()).collect();
        ratios.sort_by(f64::total_cmp);
        let tail = ratios.len() / 40;
        Some([*ratios.get(tail)?, ratios[ratios.len() - 1 - tail]])
    }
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

    #[test]
    fn a_running_mean_is_the_mean_in_groups() {
        for seed in 0..20 {
            let mut random = Random::new(seed, "groups", &[]);
            let mut group = |_| (0..=random.below(6)).map(|_| 3.0 + random.normal()).collect();
            let groups: Vec<Vec<f64>> = (0..=seed).map(&mut group).collect();
            let mut running = RunningMean::default();
            groups.iter().for_each(|group| running.add(group.iter().sum(), group.len()));
            let (found, expected) = (running.estimate(), mean_in_groups(&groups));
            assert!((found.low - expected.low).abs() < 1e-9 && (found.high - expected.high).abs() < 1e-9);
        }
    }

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
    fn the_binomial_tail_matches_a_sum_over_every_outcome() {
        for (trials, chance) in [(1, 0.25), (7, 1.0 / 9.0), (12, 0.5)] {
            for successes in 0..=trials + 1 {
                let counts = (0..1u32 << trials).map(|outcome| outcome.count_ones() as i32);
                let probability = |count: i32| f64::powi(chance, count) * f64::powi(1.0 - chance, trials - count);
                let expected: f64 = counts.filter(|&count| count >= successes).map(probability).sum();
                assert!((binomial_tail(successes as usize, trials as usize, chance) - expected).abs() < 1e-12);
            }
        }
        assert!((binomial_tail(5001, 10_001, 0.5) - 0.5).abs() < 1e-8);
    }

    #[test]
    fn repeating_a_number_within_its_group_does_not_narrow_the_interval() {
        let numbers = [0.3, -1.2, 2.5, 0.9, 0.1];
        let plain = mean_with_interval(&numbers);
        for copies in 1..4 {
            let grouped = mean_in_groups(&numbers.map(|number| vec![number; copies]));
            assert!((grouped.low - plain.low).abs() < 1e-12 && (grouped.high - plain.high).abs() < 1e-12);
        }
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
    fn intervals_of_a_mean_and_of_a_ratio_cover_the_truth_about_95_times_in_100() {
        let mut random = Random::new(0, "coverage", &[]);
        for size in [2, 5, 8, 40] {
            let covered = (0..4000).map(|_| {
                let Estimate { low, high, .. } =
                    mean_with_interval(&(0..size).map(|_| 3.0 + random.normal()).collect::<Vec<_>>());
                (low..=high).contains(&3.0)
            });
            assert!((0.94..0.96).contains(&crate::stats::mean(covered)), "{size}");
        }
        let resamples = Resamples::new(60, 0);
        let covered = (0..400).map(|_| {
            let below: Vec<f64> = (0..60).map(|_| 2.0 + random.normal()).collect();
            let above: Vec<f64> = below.iter().map(|change| 0.3 * change + random.normal()).collect();
            resamples.of_ratio(&above, &below).is_some_and(|[low, high]| (low..=high).contains(&0.3))
        });
        assert!((0.91..0.98).contains(&crate::stats::mean(covered)));
    }

    #[test]
    fn the_interval_of_r2_covers_the_truth_about_95_times_in_100() {
        let mut random = Random::new(0, "coverage", &[]);
        for (groups, size) in [(10, 1), (40, 1), (12, 5)] {
            let covered = (0..2000).map(|_| {
                // Signal and noise have the same variance, so R² is a half. A group's rows are all alike.
                let rows: Vec<[f64; 2]> =
                    (0..groups).flat_map(|_| vec![[random.normal(), random.normal()]; size]).collect();
                let (values, predicted): (Vec<f64>, Vec<f64>) =
                    rows.iter().map(|[signal, noise]| (signal + noise, *signal)).unzip();
                r2_interval(&values, &predicted, &vec![size; groups])
                    .is_some_and(|[low, high]| (low..=high).contains(&0.5))
            });
            assert!((0.93..0.97).contains(&crate::stats::mean(covered)), "{groups}");
        }
    }

    #[test]
    fn groups_of_one_size_count_as_one_outcome_each() {
        assert_eq!(wilson_in_groups(&outcomes(12, 30), &[6; 5]), wilson(&outcomes(2, 5)));
    }

    #[test]
    fn the_bootstrap_of_a_mean_is_about_the_normal_interval() {
        let Estimate { value, low, high } =
            bootstrap(&[&outcomes(200, 400)], 0, |groups| crate::stats::mean(groups[0].iter().map(|&&x| x)));
        assert_eq!(value, 0.5);
        assert!((low - (0.5 - Z * 0.025)).abs() < 0.006 && (high - (0.5 + Z * 0.025)).abs() < 0.006);
    }
}
