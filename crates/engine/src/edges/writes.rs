//! What each source writes to the residual stream in one run, or the difference between two runs' writes.
//!
//! Under a post-norm, a head's write is scaled as its whole sublayer's is, as in logit attribution:
//!
//! ```text
//! write of a head = γ ⊙ o_proj(its output) / σ        γ is the norm's gain, and σ its divisor in the same run
//! ```
//!
//! So in every run a block's writes add up to what the block adds to the stream.

use std::collections::HashMap;

use candle_core::Tensor;

use super::{Source, Wiring};
use crate::Result;
use crate::backend::{Backend, Weight, each};
use crate::block::Block;
use crate::checkpoint::Projection;
use crate::error::failure;
use crate::linear::{Linear, Update};

/// The most sources whose writes are held at the residual stream's full width at once.
pub(super) const SLAB: usize = 64;

/// Each source's write, `[rows, width]` in f32. A head's is kept narrow: see [`Wiring::narrow_writes`].
#[derive(Default)]
pub(super) struct Writes(HashMap<Source, Tensor>);

impl Writes {
    pub fn insert(&mut self, source: Source, write: Tensor) {
        self.0.insert(source, write);
    }

    pub fn of(&self, source: Source) -> Result<&Tensor> {
        self.0.get(&source).ok_or_else(|| failure!("{source} has not written yet"))
    }

    pub fn less(self, other: &Self) -> Result<Self> {
        let difference = |(source, write): (Source, Tensor)| Ok((source, (write - other.of(source)?)?));
        self.0.into_iter().map(difference).collect::<Result<_>>().map(Self)
    }
}

impl Wiring<'_> {
    /// The heads' outputs in f32, divided by any post-norm's divisor. The rest of the way to the stream is linear.
    pub(super) fn narrow_writes(&self, layer: usize, block: &Block, heads: &Tensor) -> Result<Tensor> {
        let Some(norm) = &block.after_attn else { return self.in_f32(heads) };
        let sublayer = self.in_f32(&block.o_proj.forward(self.model.backend_at(layer), heads)?)?;
        let divisor = (sublayer.sqr()?.mean_keepdim(1)? + f64::from(norm.eps))?.sqrt()?;
        Ok(self.in_f32(heads)?.broadcast_div(&divisor)?)
    }

    /// One head's columns of a tensor that has all the heads of the block at `layer` side by side.
    pub(super) fn head_of(&self, all: &Tensor, layer: usize, head: usize) -> Result<Tensor> {
        let span = self.span_of(all.dim(1)?, layer, head);
        Ok(all.narrow(1, span.start, span.len())?.contiguous()?)
    }

    /// One head's rows of a matrix whose outputs are all the heads of the block at `layer` side by side.
    pub(super) fn slice_of(&self, weight: &Weight, layer: usize, head: usize) -> Result<Weight> {
        weight.narrow(self.span_of(weight.outputs()?, layer, head))
    }

    fn span_of(&self, width: usize, layer: usize, head: usize) -> std::ops::Range<usize> {
        let each = width / self.shape.heads_at(layer);
        head * each..(head + 1) * each
    }

    /// What a head writes to the stream, from its narrow write. The output projection's bias is left out.
    fn widened(&self, write: &Tensor, layer: usize, head: usize) -> Result<Tensor> {
        let mut own = Linear::new(self.slice_of(&self.model.o_proj(layer)?.weight.t()?, layer, head)?.t()?, None);
        for (_, update) in self.updates(layer)?.into_iter().filter(|(projection, _)| *projection == Projection::O) {
            own.updates.push(Update { a: self.head_of(&update.a, layer, head)?, ..update });
        }
        let projected = own.forward(self.model.backend_at(layer), write)?;
        match &self.model.weights.blocks[self.shape.schedule[layer]].after_attn {
            Some(norm) => Ok(projected.broadcast_mul(&norm.weight)?),
            None => Ok(projected),
        }
    }

    /// What some sources, given by their indices in the graph, write to the stream, as `[sources, rows · width]` on the
    /// backend's device.
    pub(super) fn slab(&self, backend: &dyn Backend, writes: &Writes, sources: &[usize]) -> Result<Tensor> {
        let in_stream = each(backend, sources.len(), |index| {
            let source = self.graph.sources[sources[index]];
            let mut write = writes.of(source)?.clone();
            if let Source::Head { block, head } = source {
                write = self.widened(&write, block, head)?;
            }
            backend.receive(&write.reshape((1, ()))?)
        })?;
        Ok(Tensor::cat(&in_stream, 0)?)
    }
}
