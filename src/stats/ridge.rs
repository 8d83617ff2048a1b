//! Ridge regression in closed form, in f64. One factorisation serves any number of targets.
//!
//! Features and targets are centred on the training rows, and the targets' means are added back. The penalty is a tenth
//! of the mean squared norm of the centred training rows. With fewer rows than features, the dual form is solved.

use linfa_linalg::cholesky::CholeskyInplace;
use linfa_linalg::triangular::{SolveTriangularInplace, UPLO};
use ndarray::{Array1, Array2, ArrayView2, Axis, s};

use super::argmax;
use crate::error::failure;
use crate::{Error, Result};

pub(crate) struct Ridge {
    /// All rows, centred; the first `train` are fitted on.
    centred: Array2<f64>,
    means: Array1<f64>,
    train: usize,
    /// The lower Cholesky factor of the penalised Gram matrix, unless the features are constant.
    factor: Option<Array2<f64>>,
}

/// A fitted linear map: `prediction = features · weights + bias`.
pub(crate) struct Fit {
    /// The weights, `[features, outputs]`.
    pub weights: Array2<f64>,
    pub bias: Array1<f64>,
    /// The predictions for the held-out rows.
    pub held_out: Array2<f64>,
}

fn failed(error: linfa_linalg::LinalgError) -> Error {
    failure!("a ridge probe could not be solved: {error}")
}

fn column_means(rows: ArrayView2<f64>) -> Array1<f64> {
    rows.sum_axis(Axis(0)) / rows.nrows() as f64
}

/// The lower Cholesky factor of a Gram matrix of `train` rows with the penalty added, unless the matrix is zero.
fn penalised_factor(mut gram: Array2<f64>, train: usize) -> Result<Option<Array2<f64>>> {
    let penalty = 0.1 * gram.diag().sum() / train as f64;
    gram.diag_mut().mapv_inplace(|entry| entry + penalty);
    (penalty > 0.0).then(|| gram.cholesky_into()).transpose().map_err(failed)
}

/// One-hot targets, `[training rows, classes]`.
fn one_hot(classes: &[usize], train: usize) -> Array2<f64> {
    let count = classes.iter().max().map_or(1, |last| last + 1);
    Array2::from_shape_fn((train, count), |(row, class)| f64::from(classes[row] == class))
}

/// Whether each row's largest output is its class.
pub(crate) fn are_right(outputs: &Array2<f64>, classes: &[usize]) -> Vec<bool> {
    outputs.rows().into_iter().zip(classes).map(|(row, &class)| argmax(row) == class).collect()
}

/// Whether the dual form is the smaller one.
pub(crate) fn is_dual(train: usize, features: usize) -> bool {
    train < features
}

impl Ridge {
    /// Prepares to fit on the first `train` rows, and holds out the rest. Each part needs at least one row.
    pub fn new(features: Array2<f64>, train: usize) -> Result<Self> {
        Self::with_gram(features, train, None)
    }

    /// As [`Ridge::new`]. `gram` may give the dot products of the centred training rows, but only in the dual form.
    pub fn with_gram(mut features: Array2<f64>, train: usize, gram: Option<Array2<f64>>) -> Result<Self> {
        let means = column_means(features.slice(s![..train, ..]));
        features -= &means;
        let x = features.slice(s![..train, ..]);
        let gram = gram.unwrap_or_else(|| if is_dual(train, x.ncols()) { x.dot(&x.t()) } else { x.t().dot(&x) });
        Ok(Self { centred: features, means, train, factor: penalised_factor(gram, train)? })
    }

    /// Fits targets `[training rows, outputs]`.
    pub fn fit(&self, targets: ArrayView2<f64>) -> Result<Fit> {
        let x = self.centred.slice(s![..self.train, ..]);
        let target_means = column_means(targets);
        let y = &targets - &target_means;
        let weights = match &self.factor {
            None => Array2::zeros((x.ncols(), y.ncols())),
            Some(factor) if is_dual(self.train, x.ncols()) => x.t().dot(&solve(factor, y)?),
            Some(factor) => solve(factor, x.t().dot(&y))?,
        };
        let held_out = self.centred.slice(s![self.train.., ..]).dot(&weights) + &target_means;
        Ok(Fit { bias: target_means - self.means.dot(&weights), weights, held_out })
    }

    /// Fits one-hot targets, given every row's class, and says whether each held-out row's largest output is right.
    pub fn classify(&self, classes: &[usize]) -> Result<(Fit, Vec<bool>)> {
        let fit = self.fit(one_hot(classes, self.train).view())?;
        let right = are_right(&fit.held_out, &classes[self.train..]);
        Ok((fit, right))
    }

    /// Fits a number for each row, and gives the held-out R².
    pub fn regress(&self, values: &[f64]) -> Result<(Fit, f64)> {
        let (train, test) = values.split_at(self.train);
        let fit = self.fit(ndarray::aview1(train).insert_axis(Axis(1)))?;
        let score = r_squared(test, &fit.held_out.column(0).to_vec());
        Ok((fit, score))
    }
}

/// The share of the values' variance that some predictions of them explain.
pub(crate) fn r_squared(values: &[f64], predicted: &[f64]) -> f64 {
    let centre = super::mean(values.iter().copied());
    let residual: f64 = predicted.iter().zip(values).map(|(predicted, value)| (predicted - value).powi(2)).sum();
    1.0 - residual / values.iter().map(|value| (value - centre).powi(2)).sum::<f64>()
}

/// The dual form from dot products alone. It predicts what [`Ridge`] does, and has no weights to give.
pub(crate) struct DualRidge<'a> {
    /// The dot products `[held-out rows, training rows]`.
    held_out: ArrayView2<'a, f64>,
    factor: Option<Array2<f64>>,
}

impl<'a> DualRidge<'a> {
    /// `gram` has the dot products of every centred row with the training rows, which come first.
    pub fn new(gram: &'a Array2<f64>) -> Result<Self> {
        let train = gram.ncols();
        let (training, held_out) = gram.view().split_at(Axis(0), train);
        Ok(Self { held_out, factor: penalised_factor(training.to_owned(), train)? })
    }

    fn predict(&self, targets: ArrayView2<f64>) -> Result<Array2<f64>> {
        let means = column_means(targets);
        let coefficients = match &self.factor {
            None => Array2::zeros(targets.dim()),
            Some(factor) => solve(factor, &targets - &means)?,
        };
        Ok(self.held_out.dot(&coefficients) + means)
    }

    /// As [`Ridge::classify`].
    pub fn classify(&self, classes: &[usize]) -> Result<Vec<bool>> {
        let train = self.held_out.ncols();
        Ok(are_right(&self.predict(one_hot(classes, train).view())?, &classes[train..]))
    }
}

fn solve(factor: &Array2<f64>, right: Array2<f64>) -> Result<Array2<f64>> {
    let half = factor.solve_triangular_into(right, UPLO::Lower).map_err(failed)?;
    factor.t().solve_triangular_into(half, UPLO::Upper).map_err(failed)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::random::Random;
    use crate::stats::mean;

    fn noise(rows: usize, columns: usize, seed: u64) -> Array2<f64> {
        let mut random = Random::new(seed, "ridge", &[]);
        Array2::from_shape_simple_fn((rows, columns), || 3.0 + random.normal())
    }

    /// Gauss-Jordan elimination on the normal equations, with an unpenalised column of ones for the bias.
    fn direct(x: ArrayView2<f64>, y: ArrayView2<f64>) -> Array2<f64> {
        let (n, d) = x.dim();
        let penalty = 0.1 * (&x - &x.mean_axis(Axis(0)).unwrap()).mapv(|v| v * v).sum() / n as f64;
        let design = ndarray::concatenate![Axis(1), x, Array2::ones((n, 1))];
        let mut system = ndarray::concatenate![Axis(1), design.t().dot(&design), design.t().dot(&y)];
        (0..d).for_each(|i| system[[i, i]] += penalty);
        for i in 0..=d {
            let pivot = system.row(i).to_owned() / system[[i, i]];
            for mut row in system.rows_mut() {
                let factor = row[i];
                row.scaled_add(-factor, &pivot);
            }
            system.row_mut(i).assign(&pivot);
        }
        system.slice(s![.., d + 1..]).to_owned()
    }

    #[test]
    fn both_forms_match_a_direct_solve() {
        for (train, width) in [(30, 7), (9, 25), (12, 12)] {
            let (x, y) = (noise(train + 5, width, 1), noise(train, 3, 2));
            let fit = Ridge::new(x.clone(), train).unwrap().fit(y.view()).unwrap();
            let expected = direct(x.slice(s![..train, ..]), y.view());
            let (weights, bias) = (expected.slice(s![..width, ..]), expected.row(width));
            let predictions = x.slice(s![train.., ..]).dot(&weights) + bias;
            let gaps =
                [&fit.weights - &weights, &fit.held_out - &predictions, (&fit.bias - &bias).insert_axis(Axis(0))];
            assert!(gaps.iter().flatten().all(|gap| gap.abs() < 1e-9), "{train} rows of {width}");

            let centred = &x - &x.slice(s![..train, ..]).mean_axis(Axis(0)).unwrap();
            let gram = centred.dot(&centred.slice(s![..train, ..]).t());
            let gaps = DualRidge::new(&gram).unwrap().predict(y.view()).unwrap() - predictions;
            assert!(gaps.iter().all(|gap| gap.abs() < 1e-9), "{train} rows of {width}, from their dot products");
        }
    }

    #[test]
    fn a_planted_signal_is_recovered_and_noise_stays_at_chance() {
        let classes: Vec<usize> = (0..800).map(|row| row % 2).collect();
        let mut x = noise(800, 40, 3);
        assert!((mean(Ridge::new(x.clone(), 400).unwrap().classify(&classes).unwrap().1) - 0.5).abs() < 0.08);
        x.column_mut(5).iter_mut().zip(&classes).for_each(|(x, &class)| *x += 8.0 * class as f64);
        let values: Vec<f64> = x.column(9).mapv(|x| 2.0 * x - 1.0).to_vec();
        let ridge = Ridge::new(x, 400).unwrap();
        let (fit, right) = ridge.classify(&classes).unwrap();
        assert!(mean(right) > 0.99);
        assert_eq!(argmax(fit.weights.column(1)), 5);
        assert!(ridge.regress(&values).unwrap().1 > 0.99);
    }

    #[test]
    fn constant_features_predict_the_commonest_class() {
        for width in [3, 30] {
            let ridge = Ridge::new(Array2::from_elem((8, width), f64::from(0.1f32)), 6).unwrap();
            assert_eq!(ridge.classify(&[1, 0, 1, 1, 0, 1, 1, 0]).unwrap().1, [true, false]);
        }
        let gram = Array2::zeros((8, 6));
        assert_eq!(DualRidge::new(&gram).unwrap().classify(&[1, 0, 1, 1, 0, 1, 1, 0]).unwrap(), [true, false]);
    }
}
