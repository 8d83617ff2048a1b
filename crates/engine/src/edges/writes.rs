//! What each source writes to the residual stream in one run, or the difference between two runs' writes.

use std::collections::HashMap;

use candle_core::Tensor;

use super::{Source, Wiring};
use crate::Result;
use crate::backend::each;
use crate::block::Projection;
use crate::error::failure;
use crate::linear::{Linear, Update};

/// The most sources whose writes are held at the residual stream's full width at once.
pub(super) const SLAB: usize = 64;

/// Each source's write, `[rows, width]` in f32. A head's is its output `[rows, head_dim]` before the output projection.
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
    /// One head's columns of a tensor that has all of a block's heads side by side.
    pub(super) fn head_of(&self, all: &Tensor, head: usize) -> Result<Tensor> {
        Ok(all.narrow(1, head * self.shape.head_dim, self.shape.head_dim)?.contiguous()?)
    }

    /// One head's range among the outputs of the q, k or v projection, or among the inputs of the output projection.
    pub(super) fn span_of(&self, head: usize) -> std::ops::Range<usize> {
        head * self.shape.head_dim..(head + 1) * self.shape.head_dim
    }

    /// A head's columns of its block's output projection, without the bias.
    fn o_proj_of(&self, block: usize, head: usize) -> Result<Linear> {
        let mut own = Linear::new(self.model.o_proj(block)?.weight.t()?.narrow(self.span_of(head))?.t()?, None);
        for (_, update) in self.updates(block)?.into_iter().filter(|(projection, _)| *projection == Projection::O) {
            own.updates.push(Update { a: self.head_of(&update.a, head)?, ..update });
        }
        Ok(own)
    }

    /// What some sources, given by their indices in the graph, write to the stream, as `[sources, rows · width]`.
    pub(super) fn slab(&self, writes: &Writes, sources: &[usize]) -> Result<Tensor> {
        let backend = self.model.backend();
        let in_stream = each(backend, sources.len(), |index| {
            let source = self.graph.sources[sources[index]];
            let mut write = writes.of(source)?.clone();
            if let Source::Head { block, head } = source {
                write = self.o_proj_of(block, head)?.forward(backend, &write)?;
            }
            Ok(write.reshape((1, ()))?)
        })?;
        Ok(Tensor::cat(&in_stream, 0)?)
    }
}
