//! Sampling text from the frozen model: many sequences at once, a token at a time, with their keys and values kept.

use candle_core::{DType, Tensor};

use super::Model;
use super::backend::Qkv;
use super::layout::{Attention, Layout, Segment};
use crate::Result;
use crate::error::require;
use crate::random::Random;

impl Model {
    /// How many sequences of a length can be sampled at once.
    pub(crate) fn sampling_width(&self, length: usize) -> usize {
        let shape = self.architecture();
        let cache = 2 * 4 * shape.layers * length * shape.kv_heads * shape.head_dim;
        self.budget.count_of(cache).min(self.head_rows())
    }

    /// One sequence for each generator, at temperature 1: `start`, and tokens after it up to `length` in all.
    pub(crate) fn sample(
        &self,
        start: u32,
        length: usize,
        generators: &mut [Random],
        progress: &dyn Fn(f64),
    ) -> Result<Vec<Vec<u32>>> {
        let (shape, backend, count) = (self.architecture(), self.backend(), generators.len());
        require!(length <= shape.context, "{length} tokens do not fit the model's context of {}", shape.context);
        self.batch().check_tokens(&[start])?;
        // Row `position · count + sequence` of each block's keys and values.
        let empty =
            || Tensor::zeros((length * count, shape.kv_heads * shape.head_dim), self.dtype().into(), backend.device());
        let caches = (0..shape.layers).map(|_| Ok((empty()?, empty()?))).collect::<Result<Vec<_>>>()?;
        let mut sequences = vec![vec![start]; count];
        for position in 0..length - 1 {
            let tokens: Vec<(u32, u32)> =
                sequences.iter().map(|sequence| (sequence[position], position as u32)).collect();
            let mut x = self.embed(&tokens)?;
            let attention_at = |layer: usize| {
                let layout = step_layout(count, position, shape.mixing[layer].window.unwrap_or(usize::MAX));
                Attention::new(shape, layer, layout, self.budget.scratch)
            };
            let mut attention = attention_at(0);
            for (layer, (keys, values)) in caches.iter().enumerate() {
                if layer > 0 && shape.mixing[layer] != shape.mixing[layer - 1] {
                    attention = attention_at(layer);
                }
                let block = self.block(layer)?;
                let Qkv { q, k, v } = block.project(backend, &x, &attention)?.qkv;
                keys.slice_set(&k, 0, position * count)?;
                values.slice_set(&v, 0, position * count)?;
                let heads = backend.attend(&Qkv { q, k: keys.clone(), v: values.clone() }, &attention)?;
                x = block.finish(backend, &x, heads, &mut |_, x| Ok(x))?.0;
            }
            let units: Vec<f64> = generators.iter_mut().map(Random::unit).collect();
            let drawn = backend.draw(&self.logits(&backend.convert(&x, DType::F32)?)?, &units)?;
            self.require_finite(drawn.is_some())?;
            sequences.iter_mut().zip(drawn.unwrap_or_default()).for_each(|(sequence, token)| sequence.push(token));
            progress((position + 1) as f64 / (length - 1) as f64);
        }
        Ok(sequences)
    }
}

/// The new token of each sequence as a query, with keys that are rows of the cache.
fn step_layout(count: usize, position: usize, window: usize) -> Layout {
    let first_position = (position + 1).saturating_sub(window);
    let segment = |sequence: usize| Segment {
        queries: sequence..sequence + 1,
        keys: (first_position..=position).map(|at| (at * count + sequence) as u32).collect(),
        first_position,
    };
    let (positions, queries) = (vec![position as u32; count], (0..count as u32).collect());
    Layout { positions, queries, segments: (0..count).map(segment).collect(), cuts: Vec::new() }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::checkpoint::Checkpoint;
    use crate::engine::Site;
    use crate::engine::backend::draw;
    use crate::engine::backend::parity::{engines, fixture};

    #[test]
    fn cached_sampling_draws_what_full_forward_passes_would() {
        let families = ["gemma3_text", "gpt2", "olmo3"];
        for (family, options) in families.into_iter().flat_map(|family| engines().into_iter().map(move |o| (family, o)))
        {
            let model = Model::load(&Checkpoint::open(&fixture(family)).unwrap(), &options).unwrap();
            let generator = |sequence| Random::new(0, "test", &[sequence]);
            let sequences = model.sample(0, 20, &mut [generator(0), generator(1), generator(2)], &|_| {}).unwrap();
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
