//! A projection and a norm, forward and backward: the parts that a block's sublayers are made of.

use candle_core::{DType, Tensor};

use super::Gradients;
use super::backend::{Backend, Norm, Weight};
use crate::Result;

#[derive(Clone)]
pub(super) struct Linear {
    pub weight: Weight,
    pub bias: Option<Tensor>,
    /// The low-rank updates of the LoRAs that act on the current rows.
    pub updates: Vec<Update>,
}

/// A LoRA's B·A·x, which is added to a projection's output. It is computed in f32.
#[derive(Clone)]
pub(super) struct Update {
    /// The LoRA's A, `[rank, inputs]`.
    pub a: Tensor,
    /// The LoRA's B, `[outputs, rank]`.
    pub b: Tensor,
    /// The rows of B that belong to this projection, if the LoRA is for a fused projection.
    pub outputs: Option<Vec<u32>>,
    /// `[rows, 1]`: 1 for each row that the update acts on, and otherwise 0. `None` if it acts on all.
    pub mask: Option<Tensor>,
    pub is_trained: bool,
}

impl Linear {
    pub fn new(weight: Weight, bias: Option<Tensor>) -> Self {
        Self { weight, bias, updates: Vec::new() }
    }

    pub fn forward(&self, backend: &dyn Backend, x: &Tensor) -> Result<Tensor> {
        self.finish(backend, x, backend.linear(x, &self.weight)?)
    }

    /// The outputs of some projections that all read `x`.
    pub fn forward_all(linears: &[&Self], backend: &dyn Backend, x: &Tensor) -> Result<Vec<Tensor>> {
        let products = backend.linears(x, &linears.iter().map(|linear| &linear.weight).collect::<Vec<_>>())?;
        linears.iter().zip(products).map(|(linear, y)| linear.finish(backend, x, y)).collect()
    }

    /// Adds the bias and the updates to `y`, which is the weight's product with `x`.
    fn finish(&self, backend: &dyn Backend, x: &Tensor, mut y: Tensor) -> Result<Tensor> {
        if let Some(bias) = &self.bias {
            y = backend.add(&y, bias)?;
        }
        for update in &self.updates {
            let added = backend.linear(&update.low(backend, x)?, &Weight::Loaded(update.own_b(backend)?))?;
            y = backend.add(&y, &backend.convert(&added, y.dtype())?)?;
        }
        Ok(y)
    }

    /// The gradient of the input. `x` itself is needed only for trained weights' gradients: see [`input_for`].
    pub fn backward(
        &self,
        backend: &dyn Backend,
        x: Option<&Tensor>,
        dy: &Tensor,
        gradients: &mut Gradients,
    ) -> Result<Tensor> {
        Self::backward_all(&[(self, dy)], backend, x, gradients)
    }

    /// The gradient of an input that some projections all read. Each comes with the gradient of its own output.
    pub fn backward_all(
        readers: &[(&Self, &Tensor)],
        backend: &dyn Backend,
        x: Option<&Tensor>,
        gradients: &mut Gradients,
    ) -> Result<Tensor> {
        let terms = readers.iter().map(|&(linear, dy)| Ok((dy, linear.weight.t()?)));
        let mut dx = backend.sum_of_linears(&terms.collect::<Result<Vec<_>>>()?)?;
        for &(linear, dy) in readers {
            if let Some(x) = x.filter(|_| gradients.are_of_weights()) {
                gradients.add_for_linear(backend, &linear.weight, linear.bias.as_ref(), x, dy)?;
            }
            for update in &linear.updates {
                let by_update = update.backward(backend, x, &backend.convert(dy, DType::F32)?, gradients)?;
                dx = backend.add(&dx, &backend.convert(&by_update, dx.dtype())?)?;
            }
        }
        Ok(dx)
    }

    /// The projection with its LoRAs merged into one f32 matrix, W + B·A. The updates must act on every row.
    pub fn merged(self, backend: &dyn Backend) -> Result<Self> {
        let mut weight = self.weight;
        for update in &self.updates {
            let product = backend.linear(&update.own_b(backend)?, &Weight::Loaded(update.a.t()?))?;
            weight = Weight::Loaded(backend.add(&weight.in_f32(backend)?.contiguous()?, &product)?);
        }
        Ok(Self::new(weight, self.bias))
    }
}

impl Update {
    fn own_b(&self, backend: &dyn Backend) -> Result<Tensor> {
        self.outputs.as_ref().map_or(Ok(self.b.clone()), |outputs| backend.select(&self.b, outputs))
    }

    fn masked(&self, low: Tensor) -> Result<Tensor> {
        Ok(self.mask.as_ref().map_or(Ok(low.clone()), |mask| low.broadcast_mul(mask))?)
    }

    /// A·x, as `[rows, rank]`.
    fn low(&self, backend: &dyn Backend, x: &Tensor) -> Result<Tensor> {
        self.masked(backend.linear(&backend.convert(x, DType::F32)?, &Weight::Loaded(self.a.clone()))?)
    }

    /// The update's share of the gradient of `x`. If it is trained, this also adds to the gradients of A and B.
    fn backward(
        &self,
        backend: &dyn Backend,
        x: Option<&Tensor>,
        dy: &Tensor,
        gradients: &mut Gradients,
    ) -> Result<Tensor> {
        let dlow = self.masked(backend.linear(dy, &Weight::Loaded(self.own_b(backend)?.t()?))?)?;
        if let Some(x) = x.filter(|_| self.is_trained) {
            let mut db = backend.outer(dy, &self.low(backend, x)?)?;
            if let Some(outputs) = &self.outputs {
                db = backend.select_back(&db, outputs, self.b.dim(0)?)?;
            }
            gradients.add(&self.b, db)?;
            gradients.add(&self.a, backend.outer(&dlow, &backend.convert(x, DType::F32)?)?)?;
        }
        backend.linear(&dlow, &Weight::Loaded(self.a.t()?))
    }
}

/// Computes the input of some projections, if anything in them is trained.
pub(super) fn input_for<'a>(
    linears: impl IntoIterator<Item = &'a Linear>,
    gradients: &Gradients,
    compute: impl FnOnce() -> Result<Tensor>,
) -> Result<Option<Tensor>> {
    let has_trained_update = linears.into_iter().flat_map(|linear| &linear.updates).any(|update| update.is_trained);
    (has_trained_update || gradients.are_of_weights()).then(compute).transpose()
}

pub(super) fn normed(backend: &dyn Backend, norm: &Option<Norm>, x: &Tensor) -> Result<Tensor> {
    match norm {
        Some(norm) => backend.norm(x, norm),
        None => Ok(x.clone()),
    }
}

/// The backward pass of [`normed`]. `x` is the norm's input, which is kept wherever there is a norm.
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
