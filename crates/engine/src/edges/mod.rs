//! The model as a graph, whose edges can be scored and cut. `docs/circuits.md` has the definitions.
//!
//! Here each query head has inputs of its own, which a `Batch` cannot express, so these passes have their own loops
//! over `block.rs`. The tokens before a pair's first difference are the same in every run: they go through once, and
//! leave only what their mixers' projections give. A head's output is projected into the residual stream only on demand.

mod graph;
mod group;
mod rewire;
mod score;
mod writes;

pub use graph::{Destination, Graph, Input, Source, Use};
pub use group::Ran;
pub use score::Unpatched;

use candle_core::{D, DType, Tensor};

use super::adapter::StreamMap;
use super::backend::{Norm, Qkv, Weight};
use super::block::Block;
use super::budget::Budget;
use super::linear::{Linear, Update};
use super::mixer::Rule;
use super::{Adapter, Choice, LoadedAdapter, Model, Site};
use crate::Result;
use crate::checkpoint::{Architecture, Mixer, Projection, QkNorm};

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
    /// The model's architecture, but in which no two heads share a query, a key or a value.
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
        let mut shape = Architecture { kv_heads: model.architecture().heads, ..model.architecture().clone() };
        for mixer in &mut shape.mixers {
            if let Mixer::Delta(rule) = mixer {
                rule.key_heads = rule.heads;
            }
        }
        adapter.map_or(Ok(()), |adapter| adapter.check(model.architecture()))?;
        let adapter = adapter.map(|adapter| adapter.beside(model)).transpose()?;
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
        let Architecture { layers, width, .. } = self.shape;
        let most = |of_layer: &dyn Fn(usize) -> usize| (0..layers).map(of_layer).max().unwrap_or(0);
        let heads = most(&|layer| self.shape.heads_at(layer));
        let queries = most(&|layer| Site::Head(layer).width(&self.shape).max(Site::Q(layer).width(&self.shape)));
        // A common row is in each block as projected, and on the tape as it is before and after its norms.
        let of_common_row = 9 * layers * queries + 8 * queries + 4 * self.shape.mlp.width;
        let two_runs = 2 * layers * (queries + 3 * width);
        let one_blocks_inputs = 3 * (3 * heads + 1) * width;
        let one_slab = 2 * writes::SLAB * width;
        let common_rows: usize = pairs.iter().map(EdgePair::start).sum();
        let numbers = common_rows * of_common_row + differing_rows(pairs) * (two_runs + one_blocks_inputs + one_slab);
        numbers * size_of::<f32>()
    }

    /// A block with any LoRA merged into it, in which every head has its own copy of the weights that it shared.
    fn block(&self, layer: usize) -> Result<Block> {
        let mut block = self.model.block(layer)?.into_owned();
        for (projection, update) in self.updates(layer)? {
            let linear = block.linear(projection)?;
            *linear = Linear { updates: vec![update], ..linear.clone() }.merged(self.model.backend_at(layer))?;
        }
        let shape = self.model.architecture();
        let heads = shape.heads_of(shape.mixer(layer));
        let sharing = heads.count / heads.keys;
        if sharing == 1 {
            return Ok(block);
        }
        // What is shared is as wide as a key: attention's keys and values, or the delta rule's queries and keys.
        let first_of = |head: usize| (head / sharing * heads.key_dim) as u32;
        let outputs: Vec<u32> = (0..heads.count).flat_map(|head| (first_of(head)..).take(heads.key_dim)).collect();
        let shared = match &mut block.mixer.rule {
            Rule::Softmax(softmax) => {
                if let Some(norm) = softmax.k_norm.as_mut().filter(|_| shape.qk_norm == Some(QkNorm::WholeProjection)) {
                    *norm = Norm { size: outputs.len(), weight: self.columns(&norm.weight, &outputs)?, ..norm.clone() };
                }
                [Projection::K, Projection::V]
            }
            Rule::Delta(delta) => {
                let Qkv { q, k, v } = &delta.convolution;
                delta.convolution = Qkv { q: self.columns(q, &outputs)?, k: self.columns(k, &outputs)?, v: v.clone() };
                [Projection::Q, Projection::K]
            }
        };
        for projection in shared {
            let linear = block.linear(projection)?;
            *linear = self.repeated(layer, linear, &outputs)?;
        }
        Ok(block)
    }

    /// Some entries along the last axis of a tensor.
    fn columns(&self, x: &Tensor, columns: &[u32]) -> Result<Tensor> {
        Ok(x.index_select(&Tensor::new(columns, x.device())?, D::Minus1)?)
    }

    fn updates(&self, layer: usize) -> Result<Vec<(Projection, Update)>> {
        self.adapter.as_ref().map_or(Ok(Vec::new()), |adapter| adapter.updates(self.model.architecture(), layer, false))
    }

    fn repeated(&self, layer: usize, Linear { weight, bias, .. }: &Linear, outputs: &[u32]) -> Result<Linear> {
        let backend = self.model.backend_at(layer);
        let weight = match weight {
            Weight::Mapped(matrix) => Weight::Mapped(matrix.select(outputs.iter().map(|&output| output as usize))),
            Weight::Loaded(tensor) => Weight::Loaded(backend.select(tensor, outputs)?),
        };
        Ok(Linear::new(weight, bias.as_ref().map(|bias| self.columns(bias, outputs)).transpose()?))
    }

    /// The adapter, if it edits the residual stream at this layer.
    fn adapter_at(&self, layer: usize) -> Option<(StreamMap, Use)> {
        self.adapter.as_ref()?.stream_map().zip(self.graph.adapter_at(layer))
    }

    fn in_f32(&self, x: &Tensor) -> Result<Tensor> {
        self.model.division.holding(x).convert(x, DType::F32)
    }

    /// Converts `x` to the type of the model's activations.
    fn as_activation(&self, x: &Tensor) -> Result<Tensor> {
        self.model.division.holding(x).convert(x, self.model.activations())
    }
}

/// The number of rows in one run of the pairs: each pair's tokens from its first difference on.
fn differing_rows(pairs: &[EdgePair]) -> usize {
    pairs.iter().map(|pair| pair.clean.len() - pair.start()).sum()
}
