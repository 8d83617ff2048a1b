//! The change to one line's residual stream after which its probe reads the other chain.
//!
//! With μ and μ′ for the training programs' mean streams in the line's own class and in the other chain's, and w for the
//! probe's weights that tell those two classes apart:
//!
//! ```text
//! h ← h + (μ′ − μ) · w·(μ′ − h) / w·(μ′ − μ)
//! ```
//!
//! So the stream goes along the direction in which the classes differ, until the probe reads what it reads at μ′. The
//! weights themselves are a filter and not that direction: they point mostly away from noise, where the model reads
//! little. On the lab's model of chains, a move along them changes almost nothing in the cells that carry the relay.

use ndarray::{Array1, Array2, ArrayView1, Axis};

use crate::Result;
use crate::stats::ridge::Ridge;

/// One probe, with the training programs' mean stream in each class.
pub(super) struct Mover<'a> {
    /// Every program's stream, `[program, width]`.
    streams: &'a Array2<f64>,
    /// The classes of the training programs.
    classes: &'a [usize],
    counts: Vec<usize>,
    /// The mean streams, `[class, width]`.
    means: Array2<f64>,
    /// The probe's weights, `[width, class]`.
    weights: Array2<f64>,
}

/// What is added to one held-out program's stream.
pub(super) struct Move {
    pub along_probe: Vec<f32>,
    /// The control, which is as long.
    pub random: Vec<f32>,
}

fn length(vector: &Array1<f64>) -> f64 {
    vector.dot(vector).sqrt()
}

impl<'a> Mover<'a> {
    /// `classes` has every program's class, and `ridge` is fitted on the first `train` of `streams`.
    pub fn new(streams: &'a Array2<f64>, ridge: &Ridge, classes: &'a [usize], train: usize) -> Result<Self> {
        let weights = ridge.classify(classes)?.0.weights;
        let classes = &classes[..train];
        let mut counts = vec![0; weights.ncols()];
        let mut means = Array2::zeros((weights.ncols(), streams.ncols()));
        for (&class, stream) in classes.iter().zip(streams.rows()) {
            counts[class] += 1;
            means.row_mut(class).scaled_add(1.0, &stream);
        }
        for (mut mean, &count) in means.axis_iter_mut(Axis(0)).zip(&counts) {
            mean /= count.max(1) as f64;
        }
        Ok(Self { streams, classes, counts, means, weights })
    }

    /// The move of a held-out program from its own class to another. `None` if no training program has one of the two.
    pub fn toward(&self, program: usize, own: usize, other: usize) -> Option<Move> {
        if self.counts[own] == 0 || self.counts[other] == 0 {
            return None;
        }
        // A class's weights grow with its size. Without that, w·(μ′ − μ) is positive whenever the means differ.
        let weights_of = |class: usize| &self.weights.column(class) / self.counts[class] as f64;
        let reader = weights_of(other) - weights_of(own);
        let direction = &self.means.row(other) - &self.means.row(own);
        let distance = reader.dot(&(&self.means.row(other) - &self.streams.row(program)));
        let rate = reader.dot(&direction);
        let along_probe = direction * if rate > 0.0 { distance / rate } else { 0.0 };
        let random = self.random_direction(program - self.classes.len())? * length(&along_probe);
        let narrowed = |vector: ArrayView1<f64>| vector.iter().map(|&number| number as f32).collect();
        Some(Move { along_probe: narrowed(along_probe.view()), random: narrowed(random.view()) })
    }

    /// The direction in which a training program's stream departs from its own class's mean. It says nothing of the
    /// class, but unlike a uniform draw it is one in which streams do vary, so it disturbs the model as much.
    fn random_direction(&self, draw: usize) -> Option<Array1<f64>> {
        let not_alone = (0..self.classes.len()).filter(|&program| self.counts[self.classes[program]] > 1);
        let program = not_alone.cycle().nth(draw)?;
        let departure = &self.streams.row(program) - &self.means.row(self.classes[program]);
        Some(&departure / length(&departure).max(f64::MIN_POSITIVE))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::random::Random;

    #[test]
    fn after_a_move_the_probe_reads_the_other_classes_mean() {
        for seed in 0..20 {
            let mut random = Random::new(seed, "moves", &[]);
            let (train, width) = (12 + random.below(30), 2 + random.below(40));
            let classes: Vec<usize> = (0..train + 3).map(|program| usize::from(program % 3 == 0)).collect();
            let streams = Array2::from_shape_fn((train + 3, width), |(row, _)| classes[row] as f64 + random.normal());
            let ridge = Ridge::new(streams.clone(), train).unwrap();
            let mover = Mover::new(&streams, &ridge, &classes, train).unwrap();
            let fit = ridge.classify(&classes).unwrap().0;
            for program in train..train + 3 {
                let other = 1 - classes[program];
                let Move { along_probe, random } = mover.toward(program, classes[program], other).unwrap();
                let [along_probe, random] = [along_probe, random].map(|own| Array1::from(own).mapv(f64::from));
                let read = |stream: ArrayView1<f64>| stream.dot(&fit.weights.column(1));
                let of_others = (0..train).filter(|&row| classes[row] == other).map(|row| read(streams.row(row)));
                let moved = &streams.row(program) + &along_probe;
                assert!((read(moved.view()) - crate::stats::mean(of_others)).abs() < 1e-5, "seed {seed}");
                assert!((length(&random) - length(&along_probe)).abs() < 1e-4, "seed {seed}");
            }
        }
    }
}
