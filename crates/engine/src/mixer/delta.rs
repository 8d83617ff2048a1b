//! What the gated delta rule does around its recurrence, which `recurrence.rs` defines.
//!
//! ```text
//! q, k, v = silu(convolution(raw))                  over each channel's last few tokens
//! q, k    = q / |q|, k / |k|                        in each head
//! log α   = −rate · softplus(a + bias)              for each head
//! β       = largest_beta · sigmoid(b)               for each head
//! heads   = rms_norm(mixed) · silu(gate)            in each head
//! ```

use candle_core::{DType, Tensor};
use candle_nn::ops::sigmoid;
use rayon::prelude::*;

use super::{Inputs, Prepared, Visit, visit_qkv};
use crate::backend::{Backend, Norm, Qkv, Rates, to_host};
use crate::checkpoint::{Activation, DeltaRule};
use crate::error::failure;
use crate::layout::{Attention, Layout};
use crate::recurrence::{Recurrence, Taps};
use crate::{Result, SiteKind};

#[derive(Clone)]
pub(crate) struct Delta {
    /// The convolution's weights for the channels of q, k and v, each `[tokens back, channels]`.
    pub convolution: Qkv,
    /// The activation function after the convolution.
    pub activation: Activation,
    /// The norm that gives a head's query or key a length of 1.
    pub unit_norm: Norm,
    /// Each head's decay rate, exp(`A_log`).
    pub rate: Tensor,
    /// Each head's `dt_bias`.
    pub bias: Tensor,
    pub largest_beta: f32,
    pub output_norm: Norm,
}

impl Delta {
    /// The convolution's outputs and the raw rates are kept for the backward pass.
    pub(super) fn prepare(
        &self,
        backend: &dyn Backend,
        raw: Inputs,
        attention: &Attention,
        visit: Visit,
    ) -> Result<Prepared> {
        let convolved = self.convolve(backend, &raw.qkv, &recurrence_of(attention)?.taps)?;
        let convolved = Qkv { q: backend.queries(&convolved.q, attention)?, ..convolved };
        let activated = |x: &Tensor| backend.activate(self.activation, x, None);
        let qkv = Qkv {
            q: backend.norm(&activated(&convolved.q)?, &self.unit_norm)?,
            k: backend.norm(&activated(&convolved.k)?, &self.unit_norm)?,
            v: activated(&convolved.v)?,
        };
        let qkv = visit_qkv(qkv, visit)?;

        let Rates { log_decay: a, beta: b } = raw.rates()?;
        let log_decay = softplus(&self.biased(a)?)?.broadcast_mul(&self.rate)?.neg()?;
        let beta = (sigmoid(&b.to_dtype(DType::F32)?)? * f64::from(self.largest_beta))?;
        let rates = visit_rates(Rates { log_decay, beta }, visit)?;
        let inputs = Inputs { qkv, rates: Some(rates), gate: raw.gate };
        Ok(Prepared { inputs, kept: Some(Inputs { qkv: convolved, rates: raw.rates, gate: None }) })
    }

    pub(super) fn prepare_back(
        &self,
        backend: &dyn Backend,
        attention: &Attention,
        kept: &Inputs,
        dinputs: Inputs,
        visit: Visit,
    ) -> Result<Inputs> {
        let Rates { log_decay: a, beta: b } = kept.rates()?;
        let drates = visit_rates(dinputs.rates()?.clone(), visit)?;
        let da = (sigmoid(&self.biased(a)?)?.broadcast_mul(&self.rate)?.neg()? * drates.log_decay)?;
        let open = sigmoid(&b.to_dtype(DType::F32)?)?;
        let db = ((&open * open.affine(-1.0, 1.0)?)? * (drates.beta * f64::from(self.largest_beta))?)?;
        let rates = Rates { log_decay: da.to_dtype(a.dtype())?, beta: db.to_dtype(b.dtype())? };

        let d = visit_qkv(dinputs.qkv, visit)?;
        let activated_back = |x: &Tensor, dy: &Tensor| backend.activate_back(self.activation, x, None, dy);
        let unit_back = |x: &Tensor, dy: &Tensor| {
            let activated = backend.activate(self.activation, x, None)?;
            activated_back(x, &backend.norm_back(&activated, &self.unit_norm, dy)?)
        };
        let dconvolved = Qkv {
            q: backend.queries_back(&unit_back(&kept.qkv.q, &d.q)?.0, attention)?,
            k: unit_back(&kept.qkv.k, &d.k)?.0,
            v: activated_back(&kept.qkv.v, &d.v)?.0,
        };
        let qkv = self.convolve(backend, &dconvolved, recurrence_of(attention)?.taps_back())?;
        Ok(Inputs { qkv, rates: Some(rates), gate: dinputs.gate })
    }

    fn convolve(&self, backend: &dyn Backend, Qkv { q, k, v }: &Qkv, taps: &Taps) -> Result<Qkv> {
        Ok(Qkv {
            q: backend.convolve(q, &self.convolution.q, taps)?,
            k: backend.convolve(k, &self.convolution.k, taps)?,
            v: backend.convolve(v, &self.convolution.v, taps)?,
        })
    }

    fn biased(&self, a: &Tensor) -> Result<Tensor> {
        Ok(a.to_dtype(DType::F32)?.broadcast_add(&self.bias)?)
    }

    pub(super) fn gate(&self, backend: &dyn Backend, mixed: &Tensor, gate: &Tensor) -> Result<Tensor> {
        backend.activate(Activation::Silu, gate, Some(&backend.norm(mixed, &self.output_norm)?))
    }

    /// The gradients of the gate and of `mixed`.
    pub(super) fn gate_back(
        &self,
        backend: &dyn Backend,
        mixed: &Tensor,
        gate: &Tensor,
        dheads: &Tensor,
    ) -> Result<(Tensor, Tensor)> {
        let normed = backend.norm(mixed, &self.output_norm)?;
        let (dgate, dnormed) = backend.activate_back(Activation::Silu, gate, Some(&normed), dheads)?;
        let dnormed = dnormed.ok_or_else(|| failure!("a gated activation gave no gradient for its second factor"))?;
        Ok((dgate, backend.norm_back(mixed, &self.output_norm, &dnormed)?))
    }
}

fn recurrence_of(attention: &Attention) -> Result<&Recurrence> {
    attention.recurrence.as_ref().ok_or_else(|| failure!("the delta rule was given the layout of softmax attention"))
}

fn visit_rates(Rates { log_decay, beta }: Rates, visit: Visit) -> Result<Rates> {
    Ok(Rates { log_decay: visit(SiteKind::LogDecay, log_decay)?, beta: visit(SiteKind::Beta, beta)? })
}

/// log(1 + eˣ). It is computed in f64, since in f32 the sum would round away the small rates of slowly decaying heads.
fn softplus(x: &Tensor) -> Result<Tensor> {
    let x = x.to_dtype(DType::F64)?;
    Ok((x.relu()? + (x.abs()?.neg()?.exp()? + 1.0)?.log()?)?.to_dtype(DType::F32)?)
}

/// The delta rule's signed attention weights, after any cuts, as [`Inputs::weights`] gives them.
///
/// ```text
/// weight of token t on token s = scale · β_s · q_tᵀ M_t ⋯ M_{s+1} k_s        where M_r = α_r (I − β_r k_r k_rᵀ)
/// ```
///
/// The weights are found from s = t down, by taking the query back through one M at a time.
pub(super) fn weights(
    qkv: &Qkv,
    rates: &Rates,
    layout: &Layout,
    recurrence: &Recurrence,
    queries: &[usize],
) -> Result<Vec<Vec<f32>>> {
    let DeltaRule { heads, key_heads, key_dim, .. } = recurrence.rule;
    let q = to_host(&qkv.q)?;
    let k = to_host(&qkv.k)?;
    let log_decay = to_host(&rates.log_decay)?;
    let beta = to_host(&rates.beta)?;
    let of_query = |&query: &usize| {
        let path = layout.path_to(layout.queries[query]);
        let mut weights = vec![0.0; heads * path.len()];
        for (head, weights) in weights.chunks_mut(path.len()).enumerate() {
            let start = |row: usize| (row * key_heads + head / (heads / key_heads)) * key_dim;
            let mut reader: Vec<f64> =
                q[start(query)..][..key_dim].iter().map(|&x| f64::from(x * recurrence.scale())).collect();
            for (weight, &row) in weights.iter_mut().zip(&path).rev() {
                let row = row as usize;
                let key = k[start(row)..][..key_dim].iter().map(|&x| f64::from(x));
                let along: f64 = reader.iter().zip(key.clone()).map(|(x, key)| x * key).sum();
                let own = f64::from(beta[row * heads + head]) * along;
                let decay = f64::from(log_decay[row * heads + head]).exp();
                reader.iter_mut().zip(key).for_each(|(x, key)| *x = decay * (*x - own * key));
                *weight = own as f32;
            }
            layout.cut(query).iter().flat_map(|cut| &cut.keys).for_each(|&position| weights[position] = 0.0);
        }
        weights
    };
    Ok(queries.par_iter().map(of_query).collect())
}
