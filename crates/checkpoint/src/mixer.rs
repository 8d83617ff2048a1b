//! A block's *mixer*: the sublayer that moves information between positions. It is softmax attention, or in most blocks
//! of a hybrid model, the gated delta rule.

use super::Architecture;
use super::rope::Rope;

#[derive(Debug, Clone, PartialEq)]
pub enum Mixer {
    Softmax(Softmax),
    Delta(DeltaRule),
}

/// How one block's softmax attention treats positions. Its heads are those of [`Architecture`].
#[derive(Debug, Clone, PartialEq)]
pub struct Softmax {
    /// The sliding window, if any: how many keys a query sees, including the key at its own position.
    pub window: Option<usize>,
    pub rope: Option<Rope>,
    pub scale: f32,
}

/// The shape of a gated delta rule. Each head has its own values and state, and shares a key head's queries and keys.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct DeltaRule {
    pub heads: usize,
    pub key_heads: usize,
    pub key_dim: usize,
    pub value_dim: usize,
    /// How many tokens the causal convolution spans, including the current one.
    pub convolution: usize,
    /// The upper limit of the write strength β: 1, or 2 if a write may reverse what the state held.
    pub largest_beta: f32,
    /// The epsilon of the norm on each head's output.
    pub eps: f32,
}

/// The heads of one block. Several heads may share a query, a key or a value.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Heads {
    /// The number of heads, each of which has its own attention weights and output.
    pub count: usize,
    pub queries: usize,
    pub keys: usize,
    pub values: usize,
    /// The width of one query or key.
    pub key_dim: usize,
    /// The width of one value, and of one head's output.
    pub value_dim: usize,
}

impl Heads {
    /// The width of all the queries side by side.
    pub fn query_width(self) -> usize {
        self.queries * self.key_dim
    }

    /// The width of all the keys side by side.
    pub fn key_width(self) -> usize {
        self.keys * self.key_dim
    }

    /// The width of all the values side by side.
    pub fn value_width(self) -> usize {
        self.values * self.value_dim
    }

    /// The width of all the heads' outputs side by side.
    pub fn output_width(self) -> usize {
        self.count * self.value_dim
    }
}

impl DeltaRule {
    /// How many numbers the states of all the heads hold.
    pub fn state_size(self) -> usize {
        self.heads * self.key_dim * self.value_dim
    }

    /// How many channels go through the convolution: those of the queries, the keys and the values.
    pub fn channels(self) -> usize {
        2 * self.key_heads * self.key_dim + self.heads * self.value_dim
    }
}

impl Architecture {
    /// The number of heads in the block at a layer. Panics unless the layer is under [`Architecture::layers`].
    pub fn heads_at(&self, layer: usize) -> usize {
        self.heads_of(self.mixer(layer)).count
    }

    /// The layers whose block has the gated delta rule in place of softmax attention. Only a hybrid model has any.
    pub fn delta_layers(&self) -> Vec<usize> {
        (0..self.layers).filter(|&layer| self.delta_rule(layer).is_some()).collect()
    }
}

#[doc(hidden)]
impl Architecture {
    pub fn mixer(&self, layer: usize) -> &Mixer {
        &self.mixers[self.schedule[layer]]
    }

    /// The delta rule of the block at a layer. `None` if the block has softmax attention, or there is no such block.
    pub fn delta_rule(&self, layer: usize) -> Option<DeltaRule> {
        match self.mixers[*self.schedule.get(layer)?] {
            Mixer::Delta(rule) => Some(rule),
            Mixer::Softmax(_) => None,
        }
    }

    pub fn heads_of(&self, mixer: &Mixer) -> Heads {
        match *mixer {
            Mixer::Softmax(_) => Heads {
                count: self.heads,
                queries: self.heads,
                keys: self.kv_heads,
                values: self.kv_heads,
                key_dim: self.head_dim,
                value_dim: self.head_dim,
            },
            Mixer::Delta(DeltaRule { heads, key_heads, key_dim, value_dim, .. }) => {
                Heads { count: heads, queries: key_heads, keys: key_heads, values: heads, key_dim, value_dim }
            }
        }
    }

    /// How many keys a query sees at a layer, at most.
    pub fn window(&self, layer: usize) -> usize {
        match self.mixer(layer) {
            Mixer::Softmax(Softmax { window: Some(window), .. }) => *window,
            _ => usize::MAX,
        }
    }
}
