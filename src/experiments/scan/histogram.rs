//! A histogram whose range grows with its values.

use serde::{Deserialize, Serialize};

/// How many bins lie on each side of 0.
const HALF: usize = 32;

/// The counts of the activations that are not exactly 0.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Histogram {
    /// The bins' width, which is a power of two.
    pub width: f64,
    /// The counts. Bin i begins at (i − 32)·`width`.
    pub counts: Vec<usize>,
}

impl Default for Histogram {
    fn default() -> Self {
        Self { width: 0.5f64.powi(20), counts: vec![0; 2 * HALF] }
    }
}

impl Histogram {
    /// Counts a finite value. The result does not depend on the values' order.
    pub(super) fn add(&mut self, value: f32) {
        while f64::from(value.abs()) >= HALF as f64 * self.width {
            let merged = self.counts.chunks(2).map(|both| both[0] + both[1]);
            self.counts = [0; HALF / 2].into_iter().chain(merged).chain([0; HALF / 2]).collect();
            self.width *= 2.0;
        }
        self.counts[((f64::from(value) / self.width).floor() + HALF as f64) as usize] += 1;
    }

    /// Each bin's low end and its count, from the first that has any to the last.
    pub(super) fn bins(&self) -> Vec<(f64, usize)> {
        let end = self.counts.iter().rposition(|&count| count > 0).map_or(0, |last| last + 1);
        let bins = self.counts[..end].iter().enumerate().skip_while(|&(_, &count)| count == 0);
        bins.map(|(bin, &count)| ((bin as f64 - HALF as f64) * self.width, count)).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::random::Random;

    #[test]
    fn each_bin_counts_the_values_that_lie_in_it() {
        for seed in 0..20 {
            let mut random = Random::new(seed, "values", &[]);
            let values: Vec<f32> = (0..200)
                .map(|_| (random.normal() * random.normal().exp() * 3f64.powi(seed as i32 - 8)) as f32)
                .collect();
            let mut histogram = Histogram::default();
            values.iter().for_each(|&value| histogram.add(value));
            assert_eq!(histogram.bins().iter().map(|bin| bin.1).sum::<usize>(), values.len());
            for (low, count) in histogram.bins() {
                let within = values.iter().filter(|&&value| (low..low + histogram.width).contains(&value.into()));
                assert_eq!(within.count(), count);
            }
        }
    }
}
