//! One block, forward and backward, for every family: a part that a family lacks is `None`.
//!
//! ```text
//! heads   = mixer(before_attn(x))                               the site Head; `mixer/` has the sites before it
//! middle  = x + after_attn(o_proj(heads))                       the site Mid; Attn is what is added
//! y       = middle + after_mlp(mlp(before_mlp(middle)))         the site Mlp is what is added; Neuron is within it
//! ```
//!
//! With a parallel residual, the MLP reads `x` in place of `middle`. Between Ouro's passes, `y` is normalised.
//! A name that starts with `d` is a gradient.

use candle_core::Tensor;

use super::backend::{Backend, Copying, Norm, Weight};
use super::experts::{Experts, Routed};
use super::layout::Attention;
use super::linear::{Linear, Update, input_for, normed, normed_back};
use super::mixer::{Inputs, Mixer, Visit};
use super::mlp::{Mlp, Preactivations};
use super::{Dtype, Gradients, SiteKind};
use crate::Result;
use crate::checkpoint::Projection;
use crate::error::failure;

#[derive(Clone)]
pub(super) struct Block {
    pub before_attn: Option<Norm>,
    pub mixer: Mixer,
    pub o_proj: Linear,
    pub after_attn: Option<Norm>,
    pub parallel_residual: bool,
    pub before_mlp: Option<Norm>,
    pub feed_forward: FeedForward,
    pub after_mlp: Option<Norm>,
    /// The norm of the block's output between Ouro's passes. It belongs to the layer, and not to the stored block.
    pub after_block: Option<Norm>,
}

/// A block's feed-forward sublayer, whose output is the site Mlp.
#[derive(Clone)]
pub(super) enum FeedForward {
    Dense(Mlp),
    Sparse(Experts),
}

/// What a [`FeedForward`] needs for its backward pass.
#[derive(Clone)]
pub(super) enum FedForward {
    Dense(Preactivations),
    Sparse(Routed),
    /// The gradient of its input, if that has been found in another way.
    Solved(Tensor),
}

/// What the second half of a block needs for its backward pass.
#[derive(Clone)]
pub(super) struct Finished {
    heads: Tensor,
    /// The sublayers' outputs, if a norm followed.
    raw_attn: Option<Tensor>,
    pub raw_mlp: Option<Tensor>,
    /// The block's output before `after_block`, if it has that norm.
    raw_y: Option<Tensor>,
    /// The residual stream that the MLP read.
    mlp_stream: Tensor,
    pub fed_forward: FedForward,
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
    pub fn load(&self, backend: &dyn Backend, dtype: Dtype, copying: Copying) -> Result<Self> {
        let mut block = self.clone();
        let Self { mixer, o_proj, feed_forward, .. } = &mut block;
        let mut linears: Vec<_> = mixer.projections.iter_mut().map(|(_, linear)| linear).chain([o_proj]).collect();
        match feed_forward {
            FeedForward::Dense(mlp) => linears.extend(mlp.linears()),
            FeedForward::Sparse(experts) => linears.extend(experts.linears()),
        }
        let mut weights: Vec<_> = linears.into_iter().map(|linear| &mut linear.weight).collect();
        Weight::load_all(&mut weights, backend, dtype, copying)?;
        Ok(block)
    }

    pub fn linear(&mut self, projection: Projection) -> Result<&mut Linear> {
        let (mlp, shared_gate) = match &mut self.feed_forward {
            FeedForward::Dense(mlp) => (Some(mlp), None),
            FeedForward::Sparse(experts) => experts.shared.as_mut().map(|own| (&mut own.mlp, &mut own.gate)).unzip(),
        };
        let found = match projection {
            Projection::O => Some(&mut self.o_proj),
            Projection::Gate => mlp.map(|mlp| &mut mlp.gate_proj),
            Projection::Up => mlp.and_then(|mlp| mlp.up_proj.as_mut()),
            Projection::Down => mlp.map(|mlp| &mut mlp.down_proj),
            Projection::SharedGate => shared_gate,
            _ => self.mixer.projections.iter_mut().find(|(own, _)| *own == projection).map(|(_, linear)| linear),
        };
        found.ok_or_else(|| failure!("a block lacks a projection that is adapted"))
    }

    pub fn update(&mut self, projection: Projection, update: Update) -> Result<()> {
        self.linear(projection).map(|linear| linear.updates.push(update))
    }

    /// Projects the residual stream `[rows, width]` to the mixer's raw inputs.
    pub fn project(&self, backend: &dyn Backend, x: &Tensor, attention: &Attention, visit: Visit) -> Result<Inputs> {
        self.mixer.project(backend, &normed(backend, &self.before_attn, x)?, attention, visit)
    }

    /// Backpropagates `draw`, the gradients of the projections' outputs, to the input `x` of [`Block::project`].
    pub fn project_back(
        &self,
        backend: &dyn Backend,
        x: &Tensor,
        attention: &Attention,
        draw: &Inputs,
        gradients: &mut Gradients,
    ) -> Result<Tensor> {
        let projections = self.mixer.projections.iter().map(|(_, linear)| linear);
        let input = input_for(projections, gradients, || normed(backend, &self.before_attn, x))?;
        let dinput = self.mixer.project_back(backend, input.as_ref(), attention, draw, gradients)?;
        normed_back(backend, &self.before_attn, Some(x), &dinput, gradients)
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
                let input = input_for(mlp.readers(), gradients, || normed(backend, &self.before_mlp, mlp_stream))?;
                let dneurons = visit(SiteKind::Neuron, mlp.down_back(backend, kept, &draw_mlp, gradients)?)?;
                mlp.neurons_back(backend, input.as_ref(), kept, &dneurons, gradients)?
            }
            (FeedForward::Sparse(experts), FedForward::Sparse(kept)) => {
                let projections = experts.shared.iter().flat_map(|shared| shared.readers());
                let input = input_for(projections, gradients, || normed(backend, &self.before_mlp, mlp_stream))?;
                experts.backward(backend, input.as_ref(), kept, &draw_mlp, gradients)?
            }
            (_, FedForward::Solved(dinput)) => dinput.clone(),
            _ => return Err(failure!("a block was given another block's activations")),
        };
        normed_back(backend, &self.before_mlp, Some(mlp_stream), &dinput, gradients)
    }
}
