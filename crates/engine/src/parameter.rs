//! Tensors that are trained, and their gradients. Both stay on the device.

use std::collections::HashMap;
use std::ops::Range;

use candle_core::{Device, Tensor, TensorId};

use super::backend::{Backend, Norm, Weight, to_host};
use crate::Result;
use crate::error::failure;

/// An f32 tensor that an optimiser changes in place. Clones share its numbers, so an edit or a block that holds one always
/// sees the latest step.
#[derive(Clone)]
pub struct Parameter {
    value: Tensor,
    /// Whether the decoder uses the transpose of `value`.
    transposed: bool,
    /// The views of `value` that the decoder uses: the whole, or a range of outputs for each of some fused projections.
    /// They share its numbers, and a gradient is kept under the id of each.
    views: Vec<Tensor>,
}

impl Parameter {
    pub(crate) fn new(numbers: &[f32], shape: &[usize], backend: &dyn Backend) -> Result<Self> {
        let value = backend.receive(&Tensor::from_slice(numbers, shape, &Device::Cpu)?)?;
        Ok(Self { views: vec![value.clone()], transposed: false, value })
    }

    /// Views the parameter, a matrix `[outputs, inputs]` or a bias, as `pieces` that cover its outputs in order.
    pub(super) fn in_pieces(self, transposed: bool, pieces: &[Range<usize>]) -> Result<Self> {
        let oriented = if transposed { self.value.t()? } else { self.value.clone() };
        let views =
            pieces.iter().map(|piece| oriented.narrow(0, piece.start, piece.len())).collect::<Result<_, _>>()?;
        Ok(Self { transposed, views, ..self })
    }

    pub fn value(&self) -> &Tensor {
        &self.value
    }

    pub(super) fn views(&self) -> &[Tensor] {
        &self.views
    }

    /// A copy on the host, row by row.
    pub fn numbers(&self) -> Result<Vec<f32>> {
        to_host(&self.value)
    }

    pub fn set(&self, value: &Tensor) -> Result<()> {
        Ok(self.value.slice_set(value, 0, 0)?)
    }
}

/// Accumulated gradients, by the id of the tensor that each is taken with respect to.
#[derive(Default)]
pub struct Gradients {
    /// Whether the model's own weights get gradients. An edit's parameters always do.
    of_weights: bool,
    sums: HashMap<TensorId, Tensor>,
}

impl Gradients {
    pub(super) fn new(of_weights: bool) -> Self {
        Self { of_weights, sums: HashMap::new() }
    }

    /// An empty set of gradients, with the same `of_weights`.
    pub(super) fn fresh(&self) -> Self {
        Self::new(self.of_weights)
    }

    pub(super) fn are_of_weights(&self) -> bool {
        self.of_weights
    }

    /// Computes something that only the weights' gradients need.
    pub(super) fn if_of_weights(&self, compute: impl FnOnce() -> Result<Tensor>) -> Result<Option<Tensor>> {
        self.of_weights.then(compute).transpose()
    }

    /// A parameter's gradient, in its shape.
    pub fn of(&self, parameter: &Parameter) -> Result<Tensor> {
        let missing = || failure!("the backward pass did not reach one of the parameters");
        let pieces = parameter.views.iter().map(|view| self.sums.get(&view.id()).ok_or_else(missing));
        let joined = Tensor::cat(&pieces.collect::<Result<Vec<_>>>()?, 0)?;
        Ok(if parameter.transposed { joined.t()?.contiguous()? } else { joined })
    }

    pub fn merge(&mut self, other: Self) -> Result<()> {
        other.sums.into_iter().try_for_each(|(id, gradient)| self.add_by_id(id, gradient))
    }

    pub(super) fn add(&mut self, tensor: &Tensor, gradient: Tensor) -> Result<()> {
        self.add_by_id(tensor.id(), gradient)
    }

    fn add_by_id(&mut self, id: TensorId, gradient: Tensor) -> Result<()> {
        let sum = match self.sums.remove(&id) {
            Some(before) => (before + gradient)?,
            None => gradient,
        };
        self.sums.insert(id, sum);
        Ok(())
    }

    /// Adds to the gradients of the weight and the bias in `y = x · weightᵀ + bias`.
    pub(super) fn add_for_linear(
        &mut self,
        backend: &dyn Backend,
        weight: &Weight,
        bias: Option<&Tensor>,
        x: &Tensor,
        dy: &Tensor,
    ) -> Result<()> {
        self.add(weight.parameter()?, backend.outer(dy, x)?)?;
        bias.map_or(Ok(()), |bias| self.add(bias, backend.column_sums(dy)?))
    }

    /// Adds to the gradients of the weight and the bias in `y = standardised(x) · weight + bias`, if they are trained.
    pub(super) fn add_for_norm(&mut self, backend: &dyn Backend, norm: &Norm, x: &Tensor, dy: &Tensor) -> Result<()> {
        if !self.of_weights {
            return Ok(());
        }
        let standardised = backend.norm(x, &Norm { weight: norm.weight.ones_like()?, bias: None, ..norm.clone() })?;
        self.add(&norm.weight, backend.column_sums(&(standardised * dy)?.reshape(((), norm.size))?)?)?;
        norm.bias.as_ref().map_or(Ok(()), |bias| self.add(bias, backend.column_sums(dy)?))
    }
}

impl Weight {
    /// The weight's tensor, in a model whose weights are trained.
    pub(super) fn parameter(&self) -> Result<&Tensor> {
        match self {
            Self::Loaded(tensor) => Ok(tensor),
            Self::Mapped(_) => Err(failure!("weights that are mapped from a file cannot be trained")),
        }
    }
}
