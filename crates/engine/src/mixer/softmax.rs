//! What softmax attention does between its projections and its kernel: any norm, any clip, and rotary positions.

use candle_core::Tensor;

use super::{Inputs, Prepared, Visit, visit_qkv};
use crate::backend::{Backend, Norm, Qkv};
use crate::layout::Attention;
use crate::linear::{normed, normed_back};
use crate::{Gradients, Result};

#[derive(Clone)]
pub(crate) struct Softmax {
    /// A part of the keys' bias that changes no attention weight, and is left out of their projection for precision.
    pub key_offset: Option<Tensor>,
    pub q_norm: Option<Norm>,
    pub k_norm: Option<Norm>,
    pub clip_qkv: Option<f32>,
}

impl Softmax {
    /// The projections' outputs are kept for the backward pass if a norm or a clip follows them.
    pub(super) fn prepare(
        &self,
        backend: &dyn Backend,
        raw: Inputs,
        attention: &Attention,
        visit: Visit,
    ) -> Result<Prepared> {
        let limited = Qkv {
            q: self.limit(backend, &self.q_norm, &raw.qkv.q)?,
            k: self.limit(backend, &self.k_norm, &raw.qkv.k)?,
            v: self.limit(backend, &None, &raw.qkv.v)?,
        };
        let qkv = backend.rope(visit_qkv(limited, visit)?, attention, false)?;
        let is_limited = self.q_norm.is_some() || self.clip_qkv.is_some();
        Ok(Prepared { inputs: Inputs { qkv, ..raw.clone() }, kept: is_limited.then_some(raw) })
    }

    pub(super) fn prepare_back(
        &self,
        backend: &dyn Backend,
        attention: &Attention,
        raw: Option<Inputs>,
        dinputs: Inputs,
        visit: Visit,
        gradients: &mut Gradients,
    ) -> Result<Inputs> {
        let mut d = visit_qkv(backend.rope(dinputs.qkv, attention, true)?, visit)?;
        if let Some(Inputs { qkv: raw, .. }) = raw {
            d.q = self.limit_back(backend, &self.q_norm, &raw.q, &d.q, gradients)?;
            d.k = self.limit_back(backend, &self.k_norm, &raw.k, &d.k, gradients)?;
            d.v = self.limit_back(backend, &None, &raw.v, &d.v, gradients)?;
        }
        Ok(Inputs { qkv: d, ..dinputs })
    }

    /// Applies a projection's norm and then its clip, if it has them.
    fn limit(&self, backend: &dyn Backend, norm: &Option<Norm>, x: &Tensor) -> Result<Tensor> {
        let x = normed(backend, norm, x)?;
        match self.clip_qkv {
            Some(clip) => backend.clip(&x, clip),
            None => Ok(x),
        }
    }

    fn limit_back(
        &self,
        backend: &dyn Backend,
        norm: &Option<Norm>,
        x: &Tensor,
        dy: &Tensor,
        gradients: &mut Gradients,
    ) -> Result<Tensor> {
        let dnormed = match self.clip_qkv {
            Some(clip) => backend.clip_back(&normed(backend, norm, x)?, clip, dy)?,
            None => dy.clone(),
        };
        normed_back(backend, norm, Some(x), &dnormed, gradients)
    }
}
