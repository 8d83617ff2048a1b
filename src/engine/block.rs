//! One block, forward and backward, for every family: a part that a family lacks is `None`.
//!
//! The forward pass is in two halves, with attention between them, so that callers can read or cache keys and values.

use candle_core::Tensor;

use super::backend::{Backend, Norm, Qkv, Weight};
use super::layout::Attention;
use super::slopes::Slopes;
use super::{Dtype, SiteKind};
use crate::Result;
use crate::checkpoint::Activation;

#[derive(Clone)]
pub(super) struct Linear {
    pub weight: Weight,
    /// With its place in its file.
    pub bias: Option<(Tensor, usize)>,
}

impl Linear {
    fn forward(&self, backend: &dyn Backend, x: &Tensor) -> Result<Tensor> {
        let y = backend.linear(x, &self.weight)?;
        self.bias.as_ref().map_or(Ok(y.clone()), |(bias, _)| backend.add(&y, bias))
    }

    /// `x` gives the input, which only the weights' own gradient needs.
    fn backward(
        &self,
        backend: &dyn Backend,
        x: impl FnOnce() -> Result<Tensor>,
        dy: &Tensor,
        slopes: &mut Slopes,
    ) -> Result<Tensor> {
        slopes.of_product(backend, (&self.weight, self.bias.as_ref().map(|(_, place)| *place)), x, dy)?;
        backend.linear(dy, &self.weight.t()?)
    }
}

#[derive(Clone)]
pub(super) struct Block {
    pub before_attn: Option<Norm>,
    pub q_proj: Linear,
    pub k_proj: Linear,
    pub v_proj: Linear,
    pub q_norm: Option<Norm>,
    pub k_norm: Option<Norm>,
    pub clip_qkv: Option<f32>,
    pub o_proj: Linear,
    pub after_attn: Option<Norm>,
    pub before_mlp: Option<Norm>,
    /// The projection that is activated: GPT-2's `c_fc`.
    pub gate_proj: Linear,
    pub up_proj: Option<Linear>,
    pub activation: Activation,
    pub down_proj: Linear,
    pub after_mlp: Option<Norm>,
}

pub(super) struct Projected {
    /// What attention takes.
    pub qkv: Qkv,
    /// As they left the projections, if a norm or a clip followed.
    raw: Option<Qkv>,
}

/// What the second half of a block needs for its backward pass.
pub(super) struct Finished {
    /// The sublayers' outputs, if a norm followed.
    attn: Option<Tensor>,
    mlp: Option<Tensor>,
    middle: Tensor,
    gate: Tensor,
    up: Option<Tensor>,
}

/// With the heads' outputs between the halves.
pub(super) struct Tape(Projected, Tensor, Finished);

fn normed(backend: &dyn Backend, norm: &Option<Norm>, x: &Tensor) -> Result<Tensor> {
    norm.as_ref().map_or(Ok(x.clone()), |norm| backend.norm(x, norm))
}

fn normed_back(
    backend: &dyn Backend,
    norm: &Option<Norm>,
    x: Option<&Tensor>,
    dy: &Tensor,
    slopes: &mut Slopes,
) -> Result<Tensor> {
    let Some((norm, x)) = norm.as_ref().zip(x) else { return Ok(dy.clone()) };
    slopes.of_norm(backend, norm, x, dy)?;
    backend.norm_back(x, norm, dy)
}

impl Block {
    /// A copy whose weights are on the backend's device.
    pub fn load(&self, backend: &dyn Backend, dtype: Dtype) -> Result<Self> {
        let mut block = self.clone();
        let Self { q_proj, k_proj, v_proj, o_proj, gate_proj, up_proj, down_proj, .. } = &mut block;
        for linear in [q_proj, k_proj, v_proj, o_proj, gate_proj, down_proj].into_iter().chain(up_proj) {
            linear.weight = linear.weight.load(backend, dtype)?;
        }
        Ok(block)
    }

    /// From the stream `[rows, width]` to keys and values for every row, and queries for the layout's.
    pub fn project(&self, backend: &dyn Backend, x: &Tensor, attention: &Attention) -> Result<Projected> {
        let x = normed(backend, &self.before_attn, x)?;
        let raw = Qkv {
            q: self.q_proj.forward(backend, &backend.queries(&x, attention)?)?, // [queries, heads · d]
            k: self.k_proj.forward(backend, &x)?,                               // [rows, kv_heads · d]
            v: self.v_proj.forward(backend, &x)?,
        };
        let prepare = |x: &Tensor, norm: &Option<Norm>| -> Result<Tensor> {
            let x = normed(backend, norm, x)?;
            self.clip_qkv.map_or(Ok(x.clone()), |clip| backend.clip(&x, clip))
        };
        let qkv =
            Qkv { q: prepare(&raw.q, &self.q_norm)?, k: prepare(&raw.k, &self.k_norm)?, v: prepare(&raw.v, &None)? };
        let raw = (self.q_norm.is_some() || self.clip_qkv.is_some()).then_some(raw);
        Ok(Projected { qkv: backend.rope(qkv, attention, false)?, raw })
    }

    /// From the queries' stream and their heads' outputs to the stream leaving the block. `visit` may edit each site.
    pub fn finish(
        &self,
        backend: &dyn Backend,
        x: &Tensor,
        heads: Tensor,
        visit: &mut dyn FnMut(SiteKind, Tensor) -> Result<Tensor>,
    ) -> Result<(Tensor, Finished)> {
        let attn = self.o_proj.forward(backend, &visit(SiteKind::Head, heads)?)?; // [queries, width]
        let middle = backend.add(x, &visit(SiteKind::Attn, normed(backend, &self.after_attn, &attn)?)?)?;
        let attn = self.after_attn.is_some().then_some(attn);

        let input = normed(backend, &self.before_mlp, &middle)?;
        let gate = self.gate_proj.forward(backend, &input)?; // [queries, mlp_width]
        let up = self.up_proj.as_ref().map(|up_proj| up_proj.forward(backend, &input)).transpose()?;
        drop(input);
        let mlp = self.down_proj.forward(backend, &backend.activate(self.activation, &gate, up.as_ref())?)?;
        let y = backend.add(&middle, &visit(SiteKind::Mlp, normed(backend, &self.after_mlp, &mlp)?)?)?;
        Ok((y, Finished { attn, mlp: self.after_mlp.is_some().then_some(mlp), middle, gate, up }))
    }

    /// The whole block without edits.
    pub fn forward(&self, backend: &dyn Backend, x: &Tensor, attention: &Attention) -> Result<(Tensor, Tape)> {
        let projected = self.project(backend, x, attention)?;
        let heads = backend.attend(&projected.qkv, attention)?;
        let (y, finished) = self.finish(backend, &backend.queries(x, attention)?, heads.clone(), &mut |_, x| Ok(x))?;
        Ok((y, Tape(projected, heads, finished)))
    }

    /// From the gradient of [`Block::forward`]'s output to that of its input `x`.
    pub fn backward(
        &self,
        backend: &dyn Backend,
        x: &Tensor,
        attention: &Attention,
        Tape(projected, heads, finished): Tape,
        dy: &Tensor,
        slopes: &mut Slopes,
    ) -> Result<Tensor> {
        let halfway = self.finish_back(backend, heads, finished, dy, slopes)?;
        self.attend_back(backend, x, attention, projected, halfway, slopes)
    }

    /// From the gradients that [`Block::finish_back`] gives to that of the block's input `x`.
    pub fn attend_back(
        &self,
        backend: &dyn Backend,
        x: &Tensor,
        attention: &Attention,
        Projected { qkv, raw }: Projected,
        (dmiddle, dheads): (Tensor, Tensor),
        slopes: &mut Slopes,
    ) -> Result<Tensor> {
        let d = backend.rope(backend.attend_back(&qkv, attention, &dheads)?, attention, true)?;
        let raw = raw.as_ref();
        let input = if slopes.0.is_some() { normed(backend, &self.before_attn, x)? } else { x.clone() };
        let mut project_back =
            |linear: &Linear, input: &dyn Fn() -> Result<Tensor>, raw: Option<&Tensor>, norm, dy: &Tensor| {
                // No family has both a clip and a norm here, so either one's input is the raw projection.
                let draw = match self.clip_qkv.zip(raw) {
                    Some((clip, raw)) => backend.clip_back(raw, clip, dy)?,
                    None => normed_back(backend, norm, raw, dy, slopes)?,
                };
                linear.backward(backend, input, &draw, slopes)
            };
        let dq = project_back(
            &self.q_proj,
            &|| backend.queries(&input, attention),
            raw.map(|raw| &raw.q),
            &self.q_norm,
            &d.q,
        )?;
        let dk = project_back(&self.k_proj, &|| Ok(input.clone()), raw.map(|raw| &raw.k), &self.k_norm, &d.k)?;
        let dv = project_back(&self.v_proj, &|| Ok(input.clone()), raw.map(|raw| &raw.v), &None, &d.v)?;
        let spread = |dy: &Tensor| backend.queries_back(dy, attention); // [rows, width]
        let dinput = backend.add(&backend.add(&dk, &dv)?, &spread(&dq)?)?;
        backend.add(&normed_back(backend, &self.before_attn, Some(x), &dinput, slopes)?, &spread(&dmiddle)?)
    }

    /// The gradients of [`Block::finish`]'s two inputs.
    pub fn finish_back(
        &self,
        backend: &dyn Backend,
        heads: Tensor,
        kept: Finished,
        dy: &Tensor,
        slopes: &mut Slopes,
    ) -> Result<(Tensor, Tensor)> {
        let dmlp = normed_back(backend, &self.after_mlp, kept.mlp.as_ref(), dy, slopes)?;
        let hidden = || backend.activate(self.activation, &kept.gate, kept.up.as_ref());
        let dhidden = self.down_proj.backward(backend, hidden, &dmlp, slopes)?;
        let (dgate, dup) = backend.activate_back(self.activation, &kept.gate, kept.up.as_ref(), &dhidden)?;
        let input = || normed(backend, &self.before_mlp, &kept.middle);
        let mut dinput = self.gate_proj.backward(backend, input, &dgate, slopes)?;
        if let Some((up_proj, dup)) = self.up_proj.as_ref().zip(dup) {
            dinput = backend.add(&dinput, &up_proj.backward(backend, input, &dup, slopes)?)?;
        }
        let dmiddle = backend.add(dy, &normed_back(backend, &self.before_mlp, Some(&kept.middle), &dinput, slopes)?)?;
        let dattn = normed_back(backend, &self.after_attn, kept.attn.as_ref(), &dmiddle, slopes)?;
        Ok((dmiddle, self.o_proj.backward(backend, || Ok(heads), &dattn, slopes)?))
    }
}
