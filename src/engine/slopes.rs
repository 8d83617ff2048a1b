//! The gradient of a loss in every weight, for models that are small enough to train whole.
//!
//! The gradient has the layout of the weights' own file, which must be one shard in f32. So a part adds its slope at the
//! place that it was read from, and tied or fused tensors need no special case.

use candle_core::Tensor;

use super::backend::{Backend, CrossEntropy, Norm, Weight, to_host};
use super::plan::Plan;
use super::route::Route;
use super::{Example, Model};
use crate::checkpoint::Matrix;
use crate::{Error, Result};

/// Where a backward pass leaves its weights' slopes, if anyone wants them.
pub(super) struct Slopes<'a>(pub Option<&'a mut [f32]>);

/// What a model made of some examples.
pub(crate) struct Marks {
    /// The cross-entropy, summed over every answer's tokens.
    pub loss: f64,
    /// For each example and each token of its answer, whether it was the top one.
    pub right: Vec<Vec<bool>>,
}

fn add(total: &mut [f32], part: &[f32]) {
    total.iter_mut().zip(part).for_each(|(total, x)| *total += x);
}

impl Slopes<'_> {
    /// For `y = x · weightᵀ + bias`. `x` is computed only if it is needed.
    pub fn of_product(
        &mut self,
        backend: &dyn Backend,
        (weight, bias): (&Weight, Option<usize>),
        x: impl FnOnce() -> Result<Tensor>,
        dy: &Tensor,
    ) -> Result<()> {
        let Some(total) = &mut self.0 else { return Ok(()) };
        let Weight::Mapped(matrix) = weight else {
            return Err(Error::Failure("only mapped weights can be trained".into()));
        };
        let stored = if matrix.transposed { backend.outer(&x()?, dy)? } else { backend.outer(dy, &x()?)? };
        for (line, part) in to_host(&stored)?.chunks(stored.dim(1)?).enumerate() {
            add(&mut total[matrix.place + line * matrix.stride..], part);
        }
        self.of_bias(backend, bias, dy)
    }

    pub fn of_norm(&mut self, backend: &dyn Backend, norm: &Norm, x: &Tensor, dy: &Tensor) -> Result<()> {
        let Some((total, place)) = self.0.as_mut().zip(norm.places[0]) else { return Ok(()) };
        let plain = backend.norm(x, &Norm { weight: norm.weight.ones_like()?, bias: None, ..norm.clone() })?;
        add(&mut total[place..], &column_sums(backend, &(plain * dy)?.reshape(((), norm.size))?)?);
        self.of_bias(backend, norm.places[1], dy)
    }

    fn of_bias(&mut self, backend: &dyn Backend, place: Option<usize>, dy: &Tensor) -> Result<()> {
        if let Some((total, place)) = self.0.as_mut().zip(place) {
            add(&mut total[place..], &column_sums(backend, dy)?);
        }
        Ok(())
    }
}

pub(super) fn column_sums(backend: &dyn Backend, x: &Tensor) -> Result<Vec<f32>> {
    to_host(&backend.outer(&Tensor::ones((x.dim(0)?, 1), x.dtype(), x.device())?, x)?)
}

impl Model {
    /// Scores the examples in one pass, and adds the gradient of their summed loss to `gradient` if there is one.
    pub(crate) fn mark(&self, examples: &[Example], gradient: Option<&mut [f32]>) -> Result<Marks> {
        let backend = self.backend();
        let batch = self.answer_batch(examples)?;
        let Route { tokens, attentions, scored } = Route::new(self, &Plan::new(&batch, 0..examples.len()))?;
        let (mut x, mut kept) = (self.embed(&tokens)?, Vec::new());
        for (layer, attention) in attentions.iter().enumerate() {
            let (y, tape) = self.block(layer)?.forward(backend, &x, attention)?;
            kept.extend(gradient.is_some().then_some((layer, x, tape)));
            x = y;
        }

        let top = backend.select(&x, &scored)?;
        let targets: Vec<u32> = examples.iter().flat_map(|example| example.answer.clone()).collect();
        let CrossEntropy { loss, tops, dlogits } = backend.cross_entropy(&self.logits(&top)?, &targets)?;
        let mut right = tops.iter().zip(&targets).map(|(top, target)| top == target);
        let right = examples.iter().map(|example| right.by_ref().take(example.answer.len()).collect()).collect();
        let Some(gradient) = gradient else { return Ok(Marks { loss, right }) };

        let mut slopes = Slopes(Some(gradient));
        let mut dx = backend.select_back(&self.logits_back(&top, &dlogits, &mut slopes)?, &scored, x.dim(0)?)?;
        while let Some((layer, x, tape)) = kept.pop() {
            dx = self.block(layer)?.backward(backend, &x, &attentions[layer], tape, &dx, &mut slopes)?;
        }
        let (shape, total) = (self.architecture(), slopes.0.unwrap_or_default());
        for ((token, position), slope) in tokens.into_iter().zip(to_host(&dx)?.chunks(shape.width)) {
            let mut add_row = |matrix: &Matrix, row: u32, scale: f32| {
                total[matrix.place + row as usize * shape.width..]
                    .iter_mut()
                    .zip(slope)
                    .for_each(|(total, x)| *total += scale * x);
            };
            add_row(&self.parts.embedding, token, shape.embedding_scale);
            self.parts.positions.iter().for_each(|positions| add_row(positions, position, 1.0));
        }
        Ok(Marks { loss, right })
    }
}
