//! An adapter loaded on a device, and the edits by which it acts in a given model.

use candle_core::{DType, Tensor};

use super::{Adapter, Form, Spec};
use crate::backend::Backend;
use crate::checkpoint::{Architecture, Projection};
use crate::division::Division;
use crate::edit::{Action, Change};
use crate::linear::Update;
use crate::{Gradients, Model, Parameter, Result, SiteKind};

/// The lower bound to which rms(h) is clamped.
const RMS_FLOOR: f64 = 1e-6;

/// An adapter whose parameters are on a device. Clones share those parameters.
#[derive(Clone)]
pub struct LoadedAdapter {
    spec: Spec,
    /// The adapter's tensors, in the order of [`Adapter::parameters`].
    parameters: Vec<Parameter>,
}

/// What a stream or a vector adapter does to the residual stream. Its tensors are all f32.
#[derive(Clone)]
pub enum StreamMap {
    LowRank { a: Tensor, b: Tensor, s: Tensor },
    Vector { v: Tensor, s: Tensor },
}

#[doc(hidden)]
impl Adapter {
    /// Copies the adapter's parameters to the devices on which they act.
    pub fn beside(&self, model: &Model) -> Result<LoadedAdapter> {
        self.on(&model.division, model.architecture())
    }

    pub(crate) fn on(&self, division: &Division, shape: &Architecture) -> Result<LoadedAdapter> {
        // A LoRA has two tensors for each module. Any other adapter acts at the same stored block wherever it acts.
        let backend_of = |tensor: usize| match &self.spec.form {
            Form::Lora(modules) => division.of_block(modules[tensor / 2].block),
            _ => division.at(shape, self.layers_in(shape).first().copied().unwrap_or(0)),
        };
        let tensors = self.tensors().into_iter().enumerate();
        let parameters = tensors.map(|(index, (_, dims, numbers))| Parameter::new(numbers, &dims, backend_of(index)));
        Ok(LoadedAdapter { spec: self.spec.clone(), parameters: parameters.collect::<Result<_>>()? })
    }
}

impl LoadedAdapter {
    pub fn parameters(&self) -> Vec<Parameter> {
        self.parameters.clone()
    }

    /// The current parameters on the host, laid out as in [`Adapter::parameters`].
    pub fn numbers(&self) -> Result<Vec<f32>> {
        Ok(self.parameters.iter().map(Parameter::numbers).collect::<Result<Vec<_>>>()?.concat())
    }

    pub fn copy_from(&self, other: &Self) -> Result<()> {
        // Making a copy turns the driver to the parameter's card, which `set` alone would not do.
        self.parameters.iter().zip(&other.parameters).try_for_each(|(own, other)| own.set(&other.value().copy()?))
    }

    pub fn is_for_loop(&self) -> bool {
        self.spec.band.is_some()
    }

    fn tensor(&self, index: usize) -> Tensor {
        self.parameters[index].value().clone()
    }

    /// The adapter's changes to a run: one for each layer at which it acts.
    pub(crate) fn changes(&self, shape: &Architecture, is_trained: bool) -> Result<Vec<Change>> {
        self.spec.check(shape)?;
        let change = |layer: usize| {
            let (kind, action) = match self.stream_map() {
                Some(map) => (SiteKind::Resid, Action::Adapt { map, is_trained }),
                // Later positions see a LoRA's effect in this same block, as they see an edit of the keys.
                None => (SiteKind::K, Action::Update(self.updates(shape, layer, is_trained)?)),
            };
            Ok(Change { kind, layers: layer..layer + 1, positions: None, spares_first: false, action })
        };
        self.spec.layers_in(shape).into_iter().map(change).collect()
    }

    /// What the adapter does to the residual stream. `None` for a LoRA.
    pub(crate) fn stream_map(&self) -> Option<StreamMap> {
        match self.spec.form {
            Form::Stream { .. } => Some(StreamMap::LowRank { a: self.tensor(0), b: self.tensor(1), s: self.tensor(2) }),
            Form::Vector { .. } => Some(StreamMap::Vector { v: self.tensor(0), s: self.tensor(1) }),
            Form::Lora(_) => None,
        }
    }

    /// What a LoRA adds to the projections at a layer. Any other adapter adds nothing.
    pub(crate) fn updates(
        &self,
        shape: &Architecture,
        layer: usize,
        is_trained: bool,
    ) -> Result<Vec<(Projection, Update)>> {
        let Form::Lora(modules) = &self.spec.form else { return Ok(Vec::new()) };
        let acts = layer >= shape.first_layer_of(self.spec.layer);
        let mut updates = Vec::new();
        for (index, module) in modules.iter().enumerate().filter(|(_, own)| acts && own.block == shape.schedule[layer])
        {
            for part in module.parts(shape)? {
                let a = self.tensor(2 * index);
                let b = self.tensor(2 * index + 1);
                updates.push((part.projection, Update { a, b, outputs: part.outputs, mask: None, is_trained }));
            }
        }
        Ok(updates)
    }
}

/// The root mean square of each row, as `[rows, 1]`, before [`RMS_FLOOR`] is applied.
fn rms(h: &Tensor) -> Result<Tensor> {
    Ok(h.sqr()?.mean_keepdim(1)?.sqrt()?)
}

impl StreamMap {
    /// The map with its tensors on the backend's device. Nothing is copied if they are there already.
    pub(crate) fn on(&self, backend: &dyn Backend) -> Result<Self> {
        Ok(match self {
            Self::LowRank { a, b, s } => {
                Self::LowRank { a: backend.receive(a)?, b: backend.receive(b)?, s: backend.receive(s)? }
            }
            Self::Vector { v, s } => Self::Vector { v: backend.receive(v)?, s: backend.receive(s)? },
        })
    }

    fn s(&self) -> &Tensor {
        let (Self::LowRank { s, .. } | Self::Vector { s, .. }) = self;
        s
    }

    pub fn forward(&self, h: &Tensor) -> Result<Tensor> {
        let added = match self {
            Self::LowRank { a, b, .. } => h.matmul(&a.t()?)?.matmul(&b.t()?)?,
            Self::Vector { v, .. } => rms(h)?.maximum(RMS_FLOOR)?.broadcast_mul(v)?,
        };
        Ok((h.broadcast_mul(self.s())? + added)?)
    }

    /// The gradient with respect to the input `h`, given the output's gradient `dy`.
    pub fn backward(&self, h: &Tensor, dy: &Tensor) -> Result<Tensor> {
        let through_added = match self {
            Self::LowRank { a, b, .. } => dy.matmul(b)?.matmul(a)?,
            Self::Vector { v, .. } => {
                let rms = rms(h)?;
                let drms = (dy.matmul(&v.unsqueeze(1)?)? * rms.gt(RMS_FLOOR)?.to_dtype(DType::F32)?)?;
                let divisor = (rms.maximum(RMS_FLOOR)? * h.dim(1)? as f64)?;
                h.broadcast_mul(&(drms / divisor)?)?
            }
        };
        Ok((dy.broadcast_mul(self.s())? + through_added)?)
    }

    pub fn add_gradients(&self, h: &Tensor, dy: &Tensor, gradients: &mut Gradients) -> Result<()> {
        match self {
            Self::LowRank { a, b, .. } => {
                let low = h.matmul(&a.t()?)?; // [rows, rank]
                let dlow = dy.matmul(b)?;
                gradients.add(a, dlow.t()?.matmul(h)?)?;
                gradients.add(b, dy.t()?.matmul(&low)?)?;
            }
            Self::Vector { v, .. } => gradients.add(v, rms(h)?.maximum(RMS_FLOOR)?.t()?.matmul(dy)?.squeeze(0)?)?,
        }
        let ds = (h * dy)?.sum(1)?.to_dtype(DType::F64)?.sum_keepdim(0)?;
        gradients.add(self.s(), ds.to_dtype(DType::F32)?)
    }
}
