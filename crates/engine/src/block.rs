//! One block, forward and backward, for every family: a part that a family lacks is `None`.
//!
//! ```text
//! q, k, v = project(x)                                          the sites Q, K and V, before rotation
//! heads   = attention(q, k, v)                                  the site Head; its weights are the site Pattern
//! middle  = x + after_attn(o_proj(heads))                       the site Mid; Attn is what is added
//! y       = middle + after_mlp(mlp(before_mlp(middle)))         the site Mlp is what is added; Neuron is within it
//! ```
//!
//! With a parallel residual, the MLP reads `x` in place of `middle`. Between Ouro's passes, `y` is normalised.
//! A name that starts with `d` is a gradient.

use candle_core::Tensor;

use super::backend::{Backend, Norm, Qkv};
use super::experts::{Experts, Routed};
use super::layout::Attention;
use super::linear::{Linear, Update, input_for, normed, normed_back};
use super::mlp::{Mlp, Preactivations};
use super::{Dtype, Gradients, SiteKind};
use crate::Result;
use crate::error::failure;

/// A hook that is given each site's activation (in the backward pass, its gradient), and may change it.
type Visit<'a> = &'a mut dyn FnMut(SiteKind, Tensor) -> Result<Tensor>;

#[derive(Clone)]
pub(super) struct Block {
    pub before_attn: Option<Norm>,
    pub q_proj: Linear,
    pub k_proj: Linear,
    pub v_proj: Linear,
    /// A part of the keys' bias that changes no attention weight, and is left out of `k_proj` for precision.
    pub key_offset: Option<Tensor>,
    pub q_norm: Option<Norm>,
    pub k_norm: Option<Norm>,
    pub clip_qkv: Option<f32>,
    pub o_proj: Linear,
    pub after_attn: Option<Norm>,
    pub parallel_residual: bool,
    pub before_mlp: Option<Norm>,
    pub feed_forward: FeedForward,
    pub after_mlp: Option<Norm>,
    /// The norm of the block's output between Ouro's passes. It belongs to the layer, and not to the stored block.
    pub after_block: Option<Norm>,
}

/// One of a block's matrices.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Projection {
    Q,
    K,
    V,
    O,
    Gate,
    Up,
    Down,
}

/// A block's feed-forward sublayer, whose output is the site Mlp.
#[derive(Clone)]
pub(super) enum FeedForward {
    Dense(Mlp),
    Sparse(Experts),
}

/// What a [`FeedForward`] needs for its backward pass.
pub(super) enum FedForward {
    Dense(Preactivations),
    Sparse(Routed),
}

/// The output of [`Block::project`], the first half of a block.
pub(super) struct Projected {
    /// The queries, keys and values, ready for attention.
    pub qkv: Qkv,
    /// The queries, keys and values as they left the projections, kept if a norm or a clip followed.
    raw: Option<Qkv>,
}

/// What the second half of a block needs for its backward pass.
pub(super) struct Finished {
    heads: Tensor,
    /// The sublayers' outputs, if a norm followed.
    raw_attn: Option<Tensor>,
    raw_mlp: Option<Tensor>,
    /// The block's output before `after_block`, if it has that norm.
    raw_y: Option<Tensor>,
    /// The residual stream that the MLP read.
    mlp_stream: Tensor,
    fed_forward: FedForward,
}

/// The gradients with respect to the inputs of [`Block::finish`].
pub(super) struct Halfway {
    pub dx: Tensor,
    pub dheads: Tensor,
    /// The gradient of the MLP's input alone, before its norm.
    pub by_mlp: Tensor,
}

impl Block {
    /// A copy whose weights are on the backend's device.
    pub fn load(&self, backend: &dyn Backend, dtype: Dtype) -> Result<Self> {
        let mut block = self.clone();
        let Self { q_proj, k_proj, v_proj, o_proj, feed_forward, .. } = &mut block;
        let mut linears = vec![q_proj, k_proj, v_proj, o_proj];
        match feed_forward {
            FeedForward::Dense(mlp) => linears.extend(mlp.linears()),
            FeedForward::Sparse(experts) => linears.extend(experts.linears()),
        }
        for linear in linears {
            linear.weight = linear.weight.load(backend, dtype)?;
        }
        Ok(block)
    }

    pub fn linear(&mut self, projection: Projection) -> Result<&mut Linear> {
        let found = match (projection, &mut self.feed_forward) {
            (Projection::Q, _) => Some(&mut self.q_proj),
            (Projection::K, _) => Some(&mut self.k_proj),
            (Projection::V, _) => Some(&mut self.v_proj),
            (Projection::O, _) => Some(&mut self.o_proj),
            (Projection::Gate, FeedForward::Dense(mlp)) => Some(&mut mlp.gate_proj),
            (Projection::Up, FeedForward::Dense(mlp)) => mlp.up_proj.as_mut(),
            (Projection::Down, FeedForward::Dense(mlp)) => Some(&mut mlp.down_proj),
            (_, FeedForward::Sparse(_)) => None,
        };
        found.ok_or_else(|| failure!("a block lacks a projection that is adapted"))
    }

    pub fn update(&mut self, projection: Projection, update: Update) -> Result<()> {
        self.linear(projection).map(|linear| linear.updates.push(update))
    }

    /// Projects the residual stream `[rows, width]` to keys and values for every row, and to the layout's queries.
    pub fn project(&self, backend: &dyn Backend, x: &Tensor, attention: &Attention, visit: Visit) -> Result<Projected> {
        let input = normed(backend, &self.before_attn, x)?;
        let raw = Qkv {
            q: self.q_proj.forward(backend, &backend.queries(&input, attention)?)?, // [queries, heads · d]
            k: self.k_proj.forward(backend, &input)?,                               // [rows, kv_heads · d]
            v: self.v_proj.forward(backend, &input)?,
        };
        self.prepare(backend, raw, attention, visit)
    }

    /// Readies the projections' outputs for attention: applies any norm, clip and rotary positions.
    pub fn prepare(&self, backend: &dyn Backend, raw: Qkv, attention: &Attention, visit: Visit) -> Result<Projected> {
        let raw = Qkv { q: visit(SiteKind::RawQ, raw.q)?, k: visit(SiteKind::RawK, raw.k)?, v: raw.v };
        let limited = Qkv {
            q: visit(SiteKind::Q, self.limit(backend, &self.q_norm, &raw.q)?)?,
            k: visit(SiteKind::K, self.limit(backend, &self.k_norm, &raw.k)?)?,
            v: visit(SiteKind::V, self.limit(backend, &None, &raw.v)?)?,
        };
        let is_limited = self.q_norm.is_some() || self.clip_qkv.is_some();
        Ok(Projected { qkv: backend.rope(limited, attention, false)?, raw: is_limited.then_some(raw) })
    }

    /// The backward pass of [`Block::prepare`]. Returns the gradients of the projections' outputs.
    pub fn prepare_back(
        &self,
        backend: &dyn Backend,
        attention: &Attention,
        Projected { raw, .. }: Projected,
        dqkv: Qkv,
        visit: Visit,
        gradients: &mut Gradients,
    ) -> Result<Qkv> {
        let Qkv { q, k, v } = backend.rope(dqkv, attention, true)?;
        let mut d = Qkv { q: visit(SiteKind::Q, q)?, k: visit(SiteKind::K, k)?, v: visit(SiteKind::V, v)? };
        if let Some(raw) = raw {
            d.q = self.limit_back(backend, &self.q_norm, &raw.q, &d.q, gradients)?;
            d.k = self.limit_back(backend, &self.k_norm, &raw.k, &d.k, gradients)?;
            d.v = self.limit_back(backend, &None, &raw.v, &d.v, gradients)?;
        }
        Ok(Qkv { q: visit(SiteKind::RawQ, d.q)?, k: visit(SiteKind::RawK, d.k)?, v: d.v })
    }

    /// Backpropagates `d`, the gradients of the projections' outputs, to the input `x` of [`Block::project`].
    pub fn project_back(
        &self,
        backend: &dyn Backend,
        x: &Tensor,
        attention: &Attention,
        d: Qkv,
        gradients: &mut Gradients,
    ) -> Result<Tensor> {
        let projections = [&self.q_proj, &self.k_proj, &self.v_proj];
        let input = input_for(projections, gradients, || normed(backend, &self.before_attn, x))?;
        let query_input = input.as_ref().map(|input| backend.queries(input, attention)).transpose()?;
        let by_queries = self.q_proj.backward(backend, query_input.as_ref(), &d.q, gradients)?;
        let by_keys = self.k_proj.backward(backend, input.as_ref(), &d.k, gradients)?;
        let by_values = self.v_proj.backward(backend, input.as_ref(), &d.v, gradients)?;
        let dinput = backend.add(&by_keys, &by_values)?;
        let dinput = backend.add(&dinput, &backend.queries_back(&by_queries, attention)?)?;
        normed_back(backend, &self.before_attn, Some(x), &dinput, gradients)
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

    /// The residual stream leaving the block, given the query rows' stream `x` and their heads' outputs.
    pub fn finish(&self, backend: &dyn Backend, x: &Tensor, heads: Tensor, visit: Visit) -> Result<(Tensor, Finished)> {
        let heads = visit(SiteKind::Head, heads)?;
        let raw_attn = self.o_proj.forward(backend, &heads)?; // [queries, width]
        let attn = visit(SiteKind::Attn, normed(backend, &self.after_attn, &raw_attn)?)?;
        let mut middle = backend.add(x, &attn)?;
        let raw_attn = self.after_attn.as_ref().and(Some(raw_attn));
        drop(attn);

        let mut mlp_stream = x.clone();
        if !self.parallel_residual {
            middle = visit(SiteKind::Mid, middle)?;
            mlp_stream = middle.clone();
        }
        let (raw_mlp, fed_forward) = self.feed(backend, &mlp_stream, visit)?;
        let mlp = visit(SiteKind::Mlp, normed(backend, &self.after_mlp, &raw_mlp)?)?;
        let raw_y = backend.add(&middle, &mlp)?;
        let y = normed(backend, &self.after_block, &raw_y)?;
        let raw_y = self.after_block.as_ref().and(Some(raw_y));
        let raw_mlp = self.after_mlp.as_ref().and(Some(raw_mlp));
        Ok((y, Finished { heads, raw_attn, raw_mlp, raw_y, mlp_stream, fed_forward }))
    }

    /// The MLP's output, before any post-norm, given the residual stream that it reads.
    pub fn feed(&self, backend: &dyn Backend, stream: &Tensor, visit: Visit) -> Result<(Tensor, FedForward)> {
        let input = normed(backend, &self.before_mlp, stream)?;
        match &self.feed_forward {
            FeedForward::Dense(mlp) => {
                let (y, kept) = mlp.forward(backend, input, |neurons| visit(SiteKind::Neuron, neurons))?;
                Ok((y, FedForward::Dense(kept)))
            }
            FeedForward::Sparse(experts) => {
                let (y, kept) = experts.forward(backend, &input)?;
                Ok((y, FedForward::Sparse(kept)))
            }
        }
    }

    pub fn finish_back(
        &self,
        backend: &dyn Backend,
        finished: Finished,
        dy: &Tensor,
        visit: Visit,
        gradients: &mut Gradients,
    ) -> Result<Halfway> {
        let dy = &normed_back(backend, &self.after_block, finished.raw_y.as_ref(), dy, gradients)?;
        let dmlp = visit(SiteKind::Mlp, dy.clone())?;
        let by_mlp = self.mlp_back(backend, &finished, &dmlp, visit, gradients)?;
        let mut dx = backend.add(dy, &by_mlp)?;
        if !self.parallel_residual {
            dx = visit(SiteKind::Mid, dx)?;
        }

        let dmiddle = if self.parallel_residual { dy } else { &dx };
        let dattn = visit(SiteKind::Attn, dmiddle.clone())?;
        let draw_attn = normed_back(backend, &self.after_attn, finished.raw_attn.as_ref(), &dattn, gradients)?;
        let heads = input_for([&self.o_proj], gradients, || Ok(finished.heads))?;
        let dheads = self.o_proj.backward(backend, heads.as_ref(), &draw_attn, gradients)?;
        Ok(Halfway { dx, dheads: visit(SiteKind::Head, dheads)?, by_mlp })
    }

    /// Backpropagates through the MLP and its norms, from what it adds to the residual stream that it read.
    fn mlp_back(
        &self,
        backend: &dyn Backend,
        Finished { raw_mlp, mlp_stream, fed_forward, .. }: &Finished,
        dmlp: &Tensor,
        visit: Visit,
        gradients: &mut Gradients,
    ) -> Result<Tensor> {
        let draw_mlp = normed_back(backend, &self.after_mlp, raw_mlp.as_ref(), dmlp, gradients)?;
        let dinput = match (&self.feed_forward, fed_forward) {
            (FeedForward::Dense(mlp), FedForward::Dense(kept)) => {
                let projections = [&mlp.gate_proj].into_iter().chain(&mlp.up_proj);
                let input = input_for(projections, gradients, || normed(backend, &self.before_mlp, mlp_stream))?;
                let dneurons = visit(SiteKind::Neuron, mlp.down_back(backend, kept, &draw_mlp, gradients)?)?;
                mlp.neurons_back(backend, input.as_ref(), kept, &dneurons, gradients)?
            }
            (FeedForward::Sparse(experts), FedForward::Sparse(kept)) => experts.backward(backend, kept, &draw_mlp)?,
            _ => return Err(failure!("a block was given another block's activations")),
        };
        normed_back(backend, &self.before_mlp, Some(mlp_stream), &dinput, gradients)
    }
}
