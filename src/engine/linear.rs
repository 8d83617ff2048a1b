//! A projection and a norm, forward and backward: the parts that a block's sublayers are made of.

use candle_core::Tensor;

use super::Gradients;
use super::backend::{Backend, Norm, Weight};
use crate::Result;

#[derive(Clone)]
pub(super) struct Linear {
    pub weight: Weight,
    pub bias: Option<Tensor>,
}

impl Linear {
    pub fn forward(&self, backend: &dyn Backend, x: &Tensor) -> Result<Tensor> {
        let y = backend.linear(x, &self.weight)?;
        match &self.bias {
            Some(bias) => backend.add(&y, bias),
            None => Ok(y),
        }
    }

    /// Only the weights' own gradients need the input `x`.
    pub fn backward(
        &self,
        backend: &dyn Backend,
        x: Option<&Tensor>,
        dy: &Tensor,
        gradients: &mut Gradients,
    ) -> Result<Tensor> {
        if let Some(x) = x {
            gradients.add_for_linear(backend, &self.weight, self.bias.as_ref(), x, dy)?;
        }
        backend.linear(dy, &self.weight.t()?)
    }
}

pub(super) fn normed(backend: &dyn Backend, norm: &Option<Norm>, x: &Tensor) -> Result<Tensor> {
    match norm {
        Some(norm) => backend.norm(x, norm),
        None => Ok(x.clone()),
    }
}

/// `x` is the norm's input, which is kept wherever there is a norm.
pub(super) fn normed_back(
    backend: &dyn Backend,
    norm: &Option<Norm>,
    x: Option<&Tensor>,
    dy: &Tensor,
    gradients: &mut Gradients,
) -> Result<Tensor> {
    let (Some(norm), Some(x)) = (norm, x) else { return Ok(dy.clone()) };
    gradients.add_for_norm(backend, norm, x, dy)?;
    backend.norm_back(x, norm, dy)
}
