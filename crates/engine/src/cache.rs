//! What generation remembers of the tokens so far.
//!
//! Softmax attention has a KV cache, in which prompts that share rows in a batch share them too. The delta rule has, for
//! each sequence, its heads' states and the last few rows that its convolution reads.

use std::cell::RefCell;

use candle_core::{DType, Tensor};

use super::backend::Qkv;
use super::layout::{Attention, NONE};
use super::mixer::Inputs;
use super::pass::Pass;
use super::plan::index_of;
use super::{Model, Site};
use crate::Result;
use crate::checkpoint::DeltaRule;
use crate::error::failure;

pub(super) struct Cache {
    layers: Vec<Remembered>,
    /// How many slots of the KV cache are filled.
    pub used: usize,
}

enum Remembered {
    /// The keys and values, with a row for each token so far. A row's number is its *slot*, in every layer.
    Keys {
        keys: Tensor,
        values: Tensor,
    },
    State(RefCell<State>),
}

/// What a delta rule remembers. Each tensor has a row for each unfinished sequence.
struct State {
    states: Tensor,
    /// The raw queries, keys and values of each sequence's last token, then of the token before, and so on.
    history: Vec<Qkv>,
}

/// What one pass does with a cache.
#[derive(Clone, Copy)]
pub(super) struct Caching<'a> {
    pub cache: &'a Cache,
    /// The rows of the batch that get the next slots.
    pub rows: &'a [u32],
    /// The prompts that the pass reads. `None` in a later step, whose rows continue what the cache holds.
    pub prompts: Option<Prompts<'a>>,
}

/// Consecutive sequences whose prompts are read in one pass.
#[derive(Clone, Copy)]
pub(super) struct Prompts<'a> {
    /// The index of the first of these among the cache's sequences.
    pub first: usize,
    /// Each prompt's last row in the batch.
    pub last_rows: &'a [u32],
}

impl Cache {
    /// The bytes that a sequence of this many tokens takes.
    pub fn bytes(model: &Model, tokens: usize) -> usize {
        let shape = model.architecture();
        let number = model.activations().size_in_bytes();
        let of_state =
            |rule: DeltaRule| rule.state_size() * size_of::<f32>() + rule.convolution * rule.channels() * number;
        let of_layer = |layer: usize| match shape.delta_rule(layer) {
            Some(rule) => of_state(rule),
            None => tokens.saturating_mul(2 * Site::K(layer).width(shape) * number),
        };
        // While one layer's states are updated, there are up to two more copies of them.
        let in_transit =
            (0..shape.layers).find_map(|layer| shape.delta_rule(layer)).map_or(0, |rule| 2 * of_state(rule));
        (0..shape.layers).map(of_layer).fold(in_transit, usize::saturating_add)
    }

    pub fn new(model: &Model, sequences: usize, slots: usize) -> Result<Self> {
        let shape = model.architecture();
        let of_layer = |layer: usize| -> Result<Remembered> {
            let backend = model.backend_at(layer);
            let zeros = |rows: usize, site: Site| backend.zeros(&[rows, site.width(shape)], model.activations());
            let Some(rule) = shape.delta_rule(layer) else {
                return Ok(Remembered::Keys {
                    keys: zeros(slots, Site::K(layer))?,
                    values: zeros(slots, Site::V(layer))?,
                });
            };
            let mut history = Vec::new();
            for _ in 1..rule.convolution {
                let [q, k, v] = [Site::Q(layer), Site::K(layer), Site::V(layer)].map(|site| zeros(sequences, site));
                history.push(Qkv { q: q?, k: k?, v: v? });
            }
            let states = backend.zeros(&[sequences, rule.state_size()], DType::F32)?;
            Ok(Remembered::State(RefCell::new(State { states, history })))
        };
        Ok(Self { layers: (0..shape.layers).map(of_layer).collect::<Result<_>>()?, used: 0 })
    }

    /// Drops the states of all but the `unfinished` sequences, which are given by their places among those so far.
    pub fn retain(&mut self, model: &Model, unfinished: &[u32]) -> Result<()> {
        for (layer, remembered) in self.layers.iter_mut().enumerate() {
            let Remembered::State(state) = remembered else { continue };
            let State { states, history } = state.get_mut();
            let earlier = history.iter_mut().flat_map(|Qkv { q, k, v }| [q, k, v]);
            for tensor in earlier.chain([states]) {
                *tensor = model.backend_at(layer).select(tensor, unfinished)?;
            }
        }
        Ok(())
    }
}

impl Caching<'_> {
    /// Stores softmax attention's keys and values, and returns the inputs for its kernel.
    pub fn keep_keys(self, pass: &Pass, layer: usize, qkv: Qkv) -> Result<Qkv> {
        let Remembered::Keys { keys, values } = &self.cache.layers[layer] else { return Ok(qkv) };
        let rows = pass.plan.locate(pass.batch, Site::K(layer), self.rows);
        keys.slice_set(&pass.model.backend_at(layer).select(&qkv.k, &rows)?, 0, self.cache.used)?;
        values.slice_set(&pass.model.backend_at(layer).select(&qkv.v, &rows)?, 0, self.cache.used)?;
        Ok(if self.prompts.is_some() { qkv } else { Qkv { q: qkv.q, k: keys.clone(), v: values.clone() } })
    }

    /// Stores the delta rule's last raw rows, and returns the input of its convolution.
    pub fn keep_history(self, pass: &Pass, layer: usize, attention: &Attention, raw: Qkv) -> Result<Qkv> {
        let Remembered::State(state) = &self.cache.layers[layer] else { return Ok(raw) };
        let history = &mut state.borrow_mut().history;
        let Some(Prompts { first, last_rows }) = self.prompts else {
            history.insert(0, raw);
            let joined = |of: fn(&Qkv) -> &Tensor| Tensor::cat(&history.iter().map(of).collect::<Vec<_>>(), 0);
            let input = Qkv { q: joined(|own| &own.q)?, k: joined(|own| &own.k)?, v: joined(|own| &own.v)? };
            history.pop();
            return Ok(input);
        };
        let last_rows = pass.plan.locate(pass.batch, Site::K(layer), last_rows);
        for (back, Qkv { q, k, v }) in history.iter().enumerate() {
            let earlier = |&row: &u32| attention.layout.ancestors(row).nth(back).unwrap_or(NONE);
            let rows: Vec<u32> = last_rows.iter().map(earlier).collect();
            for (stored, raw) in [(q, &raw.q), (k, &raw.k), (v, &raw.v)] {
                stored.slice_set(&pass.model.backend_at(layer).select_or_zeros(raw, &rows)?, 0, first)?;
            }
        }
        Ok(raw)
    }

    /// As [`Inputs::mix`], and the delta rule goes on from its states and stores them again.
    pub fn mix(self, pass: &Pass, layer: usize, attention: &Attention, inputs: &Inputs) -> Result<Tensor> {
        let backend = pass.model.backend_at(layer);
        let (Remembered::State(state), Some(recurrence)) = (&self.cache.layers[layer], &attention.recurrence) else {
            return inputs.mix(backend, attention);
        };
        let states = &mut state.borrow_mut().states;
        let from = self.prompts.is_none().then_some(&*states);
        let recurred = backend.recur(&inputs.qkv, inputs.rates()?, recurrence, from)?;
        let kept_states = recurred.states.ok_or_else(|| failure!("the delta rule kept no state for generation"))?;
        match self.prompts {
            None => *states = kept_states,
            Some(Prompts { first, last_rows }) => {
                let kept = pass.plan.kept_rows(pass.batch, layer);
                let last_rows = pass.plan.locate(pass.batch, Site::K(layer), last_rows);
                let places: Vec<u32> = last_rows.into_iter().map(|row| index_of(&kept, row)).collect();
                states.slice_set(&backend.select(&kept_states, &places)?, 0, first)?;
            }
        }
        Ok(recurred.outputs)
    }
}
