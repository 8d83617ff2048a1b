//! The difference of class means, as a linear probe: a row gets the class whose mean is nearest.
//!
//! With μ for a class's mean and m for the mean of those means, the class's score is (μ − m)·(x − m) − ½|μ − m|². Between
//! two classes that is the difference of their means, with the threshold halfway.

use ndarray::{Array1, Array2, Axis, s};

use super::ridge::Fit;

/// Fits on the first `train` rows, given every row's class. A class that those lack is never predicted.
pub(crate) fn nearest_mean(features: &Array2<f64>, classes: &[usize], train: usize) -> Fit {
    let mut counts = Array1::<f64>::zeros(classes.iter().max().map_or(1, |last| last + 1));
    let mut sums = Array2::<f64>::zeros((counts.len(), features.ncols()));
    for (row, &class) in features.rows().into_iter().zip(&classes[..train]) {
        counts[class] += 1.0;
        sums.row_mut(class).scaled_add(1.0, &row);
    }
    let means = sums / counts.mapv(|count| count.max(1.0)).insert_axis(Axis(1));
    let centre = means.sum_axis(Axis(0)) / counts.iter().filter(|&&count| count > 0.0).count() as f64;
    let weights = means - &centre;
    let mut bias = -weights.dot(&centre) - 0.5 * weights.mapv(|x| x * x).sum_axis(Axis(1));
    bias.zip_mut_with(&counts, |bias, &count| *bias = if count > 0.0 { *bias } else { f64::from(f32::MIN) });
    let weights = weights.reversed_axes();
    Fit { held_out: features.slice(s![train.., ..]).dot(&weights) + &bias, weights, bias }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::random::Random;
    use crate::stats::argmax;

    #[test]
    fn a_row_gets_the_class_whose_mean_is_nearest() {
        let mut random = Random::new(0, "means", &[]);
        let classes: Vec<usize> = (0..60).map(|row| row * row % 7 % 3).collect();
        let features = Array2::from_shape_fn((60, 4), |(row, _)| random.normal() + 0.3 * classes[row] as f64);
        let fit = nearest_mean(&features, &classes, 30);
        for (row, scores) in fit.held_out.rows().into_iter().enumerate() {
            let nearness = |class: usize| {
                let members: Vec<usize> = (0..30).filter(|&member| classes[member] == class).collect();
                let mean = features.select(Axis(0), &members).mean_axis(Axis(0)).unwrap();
                -(&features.row(30 + row) - mean).mapv(|x| x * x).sum()
            };
            assert_eq!(argmax(scores), argmax((0..3).map(nearness)));
        }
    }
}
