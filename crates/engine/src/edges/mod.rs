//! The model as a graph, whose edges can be scored and cut. `docs/circuits.md` has the definitions.
//!
//! Here each query head has inputs of its own, which a `Batch` cannot express, so these passes have their own loops
//! over `block.rs`. The tokens before a pair's first difference are the same in every run: they go through once, and
//! leave only their keys and values. A head's output is projected into the residual stream only on demand.

mod graph;
mod group;
mod rewire;
mod score;
mod writes;

pub use graph::{Destination, Graph, Input, Source, Use};

use candle_core::{DType, Tensor};

use super::adapter::StreamMap;
use super::backend::Weight;
use super::block::{Block, Projection};
use super::budget::Budget;
use super::linear::{Linear, Update};
use super::{Adapter, Choice, LoadedAdapter, Model};
use crate::Result;
use crate::checkpoint::Architecture;

/// A clean and a corrupt prompt of the same length, and the metric that is measured after them.
pub struct EdgePair<'a> {
    pub clean: &'a [u32],
    pub corrupt: &'a [u32],
    pub choice: Choice,
}

/// A model together with its graph of edges.
pub struct Wiring<'a> {
    model: &'a Model,
    graph: &'a Graph,
    adapter: Option<LoadedAdapter>,
    /// The model's architecture, but with a key-value head for each query head.
    shape: Architecture,
    budget: Budget,
}

impl EdgePair<'_> {
    /// The first position at which the two prompts differ.
    fn start(&self) -> usize {
        self.clean.iter().zip(self.corrupt).take_while(|(a, b)| a == b).count()
    }
}

impl<'a> Wiring<'a> {
    /// `graph` must have been built for this model and this adapter.
    pub fn new(model: &'a Model, graph: &'a Graph, adapter: Option<&Adapter>) -> Result<Self> {
        let shape = Architecture { kv_heads: model.architecture().heads, ..model.architecture().clone() };
        let adapter = adapter.map(|adapter| adapter.on(model.backend().device())).transpose()?;
        Ok(Self { model, graph, adapter, budget: model.budget.for_shape(&shape, &model.runtime), shape })
    }

    /// How many of the first pairs to run together, if each has `runs` runs: at least one.
    pub fn group_size(&self, pairs: &[EdgePair], runs: usize) -> usize {
        let fits = |&count: &usize| {
            let rows = differing_rows(&pairs[..count]) * runs;
            self.budget.has_ample_room(rows, self.shape.layers, self.held_bytes(&pairs[..count]))
        };
        (2..=pairs.len()).take_while(fits).last().unwrap_or(1)
    }

    /// An upper bound on the bytes that some pairs need besides the activations of a pass.
    fn held_bytes(&self, pairs: &[EdgePair]) -> usize {
        let Architecture { layers, width, heads, .. } = self.shape;
        let queries = self.shape.query_width();
        let keys_and_values = 2 * layers * queries + 8 * queries + 4 * self.shape.mlp.width;
        let two_runs_writes = 2 * layers * (queries + 2 * width);
        let one_blocks_inputs = 3 * (3 * heads + 1) * width;
        let one_slab = 2 * writes::SLAB * width;
        let common_rows: usize = pairs.iter().map(EdgePair::start).sum();
        let numbers =
            common_rows * keys_and_values + differing_rows(pairs) * (two_runs_writes + one_blocks_inputs + one_slab);
        numbers * size_of::<f32>()
    }

    /// A block with any LoRA merged into it, in which every query head has a copy of its key head's weights.
    fn block(&self, layer: usize) -> Result<Block> {
        let mut block = self.model.block(layer)?.into_owned();
        for (projection, update) in self.updates(layer)? {
            let linear = block.linear(projection)?;
            *linear = Linear { updates: vec![update], ..linear.clone() }.merged(self.model.backend())?;
        }
        let Architecture { heads, kv_heads, head_dim, .. } = *self.model.architecture();
        if kv_heads < heads {
            let first_of = |head: usize| head / (heads / kv_heads) * head_dim;
            let outputs: Vec<u32> = (0..heads)
                .flat_map(|head| first_of(head)..first_of(head) + head_dim)
                .map(|output| output as u32)
                .collect();
            block.k_proj = self.repeated(&block.k_proj, &outputs)?;
            block.v_proj = self.repeated(&block.v_proj, &outputs)?;
        }
        Ok(block)
    }

    fn updates(&self, layer: usize) -> Result<Vec<(Projection, Update)>> {
        self.adapter.as_ref().map_or(Ok(Vec::new()), |adapter| adapter.updates(self.model.architecture(), layer, false))
    }

    fn repeated(&self, Linear { weight, bias, .. }: &Linear, outputs: &[u32]) -> Result<Linear> {
        let backend = self.model.backend();
        let weight = match weight {
            Weight::Mapped(matrix) => Weight::Mapped(matrix.select(outputs.iter().map(|&output| output as usize))),
            Weight::Loaded(tensor) => Weight::Loaded(backend.select(tensor, outputs)?),
        };
        let bias = match bias {
            Some(bias) => Some(backend.select(&bias.unsqueeze(1)?, outputs)?.squeeze(1)?),
            None => None,
        };
        Ok(Linear::new(weight, bias))
    }

    /// The adapter, if it edits the residual stream at this layer.
    fn adapter_at(&self, layer: usize) -> Option<(StreamMap, Use)> {
        self.adapter.as_ref()?.stream_map().zip(self.graph.adapter_at(layer))
    }

    fn in_f32(&self, x: &Tensor) -> Result<Tensor> {
        self.model.backend().convert(x, DType::F32)
    }

    /// Converts `x` to the type of the model's activations.
    fn as_activation(&self, x: &Tensor) -> Result<Tensor> {
        self.model.backend().convert(x, self.model.activations())
    }
}

/// The number of rows in one run of the pairs: each pair's tokens from its first difference on.
fn differing_rows(pairs: &[EdgePair]) -> usize {
    pairs.iter().map(|pair| pair.clean.len() - pair.start()).sum()
}
