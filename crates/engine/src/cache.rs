//! The KV cache of generation. Prompts that share rows in a batch share them here too.

use candle_core::Tensor;

use super::backend::Qkv;
use super::pass::Pass;
use super::{Model, Site};
use crate::Result;

/// Each layer's keys and values, with a row for each token so far. A row's number is its *slot*, in every layer.
pub(super) struct Cache {
    keys: Vec<Tensor>,
    values: Vec<Tensor>,
    /// How many slots are filled.
    pub used: usize,
}

/// What one pass does with a KV cache.
#[derive(Clone, Copy)]
pub(super) struct Caching<'a> {
    pub cache: &'a Cache,
    /// The rows of the batch that get the next slots.
    pub rows: &'a [u32],
    /// Whether the pass's attention reads its keys from the cache's slots. A pass over whole prompts has its own keys.
    pub attends: bool,
}

impl Cache {
    pub fn bytes_per_slot(model: &Model) -> usize {
        let shape = model.architecture();
        2 * shape.layers * shape.key_width() * model.activations().size_in_bytes()
    }

    pub fn new(model: &Model, slots: usize) -> Result<Self> {
        let shape = model.architecture();
        let of_layer = |_| Tensor::zeros((slots, shape.key_width()), model.activations(), model.backend().device());
        let empty = || (0..shape.layers).map(of_layer).collect::<Result<Vec<_>, _>>();
        Ok(Self { keys: empty()?, values: empty()?, used: 0 })
    }
}

impl Caching<'_> {
    /// Stores a block's keys and values in the cache, and returns the inputs for its attention.
    pub fn keep(self, pass: &Pass, layer: usize, qkv: Qkv) -> Result<Qkv> {
        let Cache { keys, values, used } = self.cache;
        let rows = pass.plan.locate(pass.batch, Site::K(layer), self.rows);
        keys[layer].slice_set(&pass.backend().select(&qkv.k, &rows)?, 0, *used)?;
        values[layer].slice_set(&pass.backend().select(&qkv.v, &rows)?, 0, *used)?;
        Ok(if self.attends { Qkv { q: qkv.q, k: keys[layer].clone(), v: values[layer].clone() } } else { qkv })
    }
}
