//! Sampling text from the frozen model: many sequences at once, a token at a time, with their keys and values kept.

use std::sync::Arc;

use candle_core::{DType, Tensor};

use super::backend::Qkv;
use super::layout::{Attention, Layout, Segment};
use super::pass::Pass;
use super::plan::Plan;
use super::{Model, Results, Site};
use crate::Result;
use crate::error::require;
use crate::random::Random;

/// The keys and values of some sequences of one length.
pub(super) struct Cache {
    sequences: usize,
    /// That of the tokens that are running now.
    position: usize,
    /// For each layer, with a row for each sequence at position 0, then for each at position 1, and so on.
    keys: Vec<Tensor>,
    values: Vec<Tensor>,
}

impl Cache {
    fn new(model: &Model, sequences: usize, length: usize) -> Result<Self> {
        let shape = model.architecture();
        let empty = || {
            let size = (length * sequences, shape.key_width());
            let layers = (0..shape.layers).map(|_| Tensor::zeros(size, model.dtype().into(), model.backend().device()));
            layers.collect::<Result<Vec<_>, _>>()
        };
        Ok(Self { sequences, position: 0, keys: empty()?, values: empty()? })
    }

    /// Adds the new tokens' keys and values, and gives their queries with all that are kept.
    pub fn extend(&self, layer: usize, Qkv { q, k, v }: Qkv) -> Result<Qkv> {
        self.keys[layer].slice_set(&k, 0, self.position * self.sequences)?;
        self.values[layer].slice_set(&v, 0, self.position * self.sequences)?;
        Ok(Qkv { q, k: self.keys[layer].clone(), v: self.values[layer].clone() })
    }

    /// The new token of each sequence as a query, with keys that are rows of the cache.
    fn layout(&self, window: usize) -> Layout {
        let Self { sequences, position, .. } = *self;
        let first_position = (position + 1).saturating_sub(window);
        let segment = |sequence: usize| Segment {
            queries: sequence..sequence + 1,
            keys: (first_position..=position).map(|at| (at * sequences + sequence) as u32).collect(),
            first_position,
        };
        Layout {
            positions: vec![position as u32; sequences],
            queries: (0..sequences as u32).collect(),
            segments: (0..sequences).map(segment).collect(),
            cuts: Vec::new(),
        }
    }
}

impl Model {
    /// How many sequences of a length can be sampled at once.
    pub(crate) fn sampling_width(&self, length: usize) -> usize {
        let shape = self.architecture();
        let cache = 2 * 4 * shape.layers * length * shape.key_width();
        self.budget.count_of(cache).min(self.head_rows())
    }

    /// One sequence for each generator, at temperature 1: `start`, and tokens after it up to `length` in all.
    pub(crate) fn sample(
        &self,
        start: u32,
        length: usize,
        generators: &mut [Random],
        progress: &dyn Fn(f64) -> Result<()>,
    ) -> Result<Vec<Vec<u32>>> {
        let backend = self.backend();
        let context = self.architecture().context;
        require!(length <= context, "{length} tokens do not fit the model's context of {context}");
        self.batch().check_tokens(&[start])?;
        let mut cache = Cache::new(self, generators.len(), length)?;
        let mut sequences = vec![vec![start]; generators.len()];
        for position in 0..length - 1 {
            cache.position = position;
            let tokens: Vec<u32> = sequences.iter().map(|sequence| sequence[position]).collect();
            let logits = self.logits(&backend.convert(&self.next_stream(&tokens, &cache)?, DType::F32)?)?;
            let units: Vec<f64> = generators.iter_mut().map(Random::unit).collect();
            let drawn = backend.draw(&logits, &units)?;
            self.require_finite(drawn.is_some())?;
            for (sequence, token) in sequences.iter_mut().zip(drawn.unwrap_or_default()) {
                sequence.push(token);
            }
            progress((position + 1) as f64 / (length - 1) as f64)?;
        }
        Ok(sequences)
    }

    /// The stream at layer N of one more token for each of the cache's sequences.
    fn next_stream(&self, tokens: &[u32], cache: &Cache) -> Result<Tensor> {
        let shape = self.architecture();
        let mut batch = self.batch();
        let rows = batch.cached_rows(tokens, cache.position);
        let mut plan = Plan::new(&batch, [(Site::Resid(shape.layers), rows.as_slice())]);
        for layer in 0..shape.layers {
            plan.attentions[layer] = if layer > 0 && shape.mixing[layer] == shape.mixing[layer - 1] {
                plan.attentions[layer - 1].clone()
            } else {
                Some(Arc::new(Attention::new(shape, layer, cache.layout(shape.window(layer)), self.budget.scratch)))
            };
        }
        let mut pass = Pass::new(self, &batch, &plan).caching(cache);
        pass.forward(0..shape.layers + 1, &mut Results::new(&batch), &mut |_| Ok(()))?;
        pass.take_top()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::checkpoint::Checkpoint;
    use crate::engine::backend::draw;
    use crate::engine::backend::parity::{engines, fixture};

    #[test]
    fn cached_sampling_draws_what_full_forward_passes_would() {
        let families = ["gemma3_text", "gpt2", "olmo3", "gemma2", "gpt_neox", "qwen3_moe"];
        for (family, options) in families.into_iter().flat_map(|family| engines().into_iter().map(move |o| (family, o)))
        {
            let model = Model::load(&Checkpoint::open(&fixture(family)).unwrap(), &options).unwrap();
            let generator = |sequence| Random::new(0, "test", &[sequence]);
            let sequences = model.sample(0, 20, &mut [generator(0), generator(1), generator(2)], &|_| Ok(())).unwrap();
            for (index, sequence) in sequences.iter().enumerate() {
                let mut batch = model.batch();
                let run = batch.prompt(sequence).unwrap();
                let stream = batch.record(run, Site::Resid(model.architecture().layers), 0..19).unwrap();
                let logprobs = model.unembed(model.run(&batch).unwrap().get(stream).unwrap()).unwrap();
                let mut random = generator(index);
                let drawn: Vec<u32> = logprobs.to_vec2().unwrap().iter().map(|row| draw(row, random.unit())).collect();
                assert_eq!(drawn, sequence[1..], "{family}");
            }
        }
    }
}
