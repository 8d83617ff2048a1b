//! Gram matrices of activations, formed on the device, so that the activations themselves need not leave it.

use candle_core::Tensor;
use ndarray::Array2;

use super::backend::download;
use super::{Model, Results};
use crate::{Error, Result};

#[doc(hidden)]
impl Model {
    /// For each set of rows that `results` holds: centres them on the first `train`, and gives their dot products
    /// `[rows, train]`. The rows are those of [`Batch::hold`](super::Batch::hold), and must be of one width.
    pub fn held_grams(&self, results: &Results, sets: &[Vec<u32>], train: usize) -> Result<Vec<Array2<f64>>> {
        let backend = results.held.first().map_or(self.top_backend(), |first| self.division.holding(first));
        let held = results.held.iter().map(|held| backend.receive(held)).collect::<Result<Vec<_>>>()?;
        self.grams(&Tensor::cat(&held, 0)?, sets, train)
    }

    /// As [`Model::held_grams`], for the rows of any tensor.
    pub fn grams(&self, x: &Tensor, sets: &[Vec<u32>], train: usize) -> Result<Vec<Array2<f64>>> {
        let backend = self.division.holding(x);
        let x = backend.receive(x)?;
        // Every product is started before the host waits for the first.
        let grams = sets.iter().map(|rows| backend.gram(&x, rows, train)).collect::<Result<Vec<_>>>()?;
        let to_host = |gram: Tensor| {
            let numbers: Vec<f64> = download(&gram)?;
            self.require_finite(numbers.iter().fold(true, |all, x| all & x.is_finite()))?;
            Array2::from_shape_vec(gram.dims2()?, numbers).map_err(Error::failure)
        };
        grams.into_iter().map(to_host).collect()
    }
}
