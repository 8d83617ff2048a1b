//! Text generation: many runs at once, a token at a time, under whatever edits they have.
//!
//! The prompts go through once, as any batch does, and fill the cache. Each step after that is a batch of one new
//! row for each unfinished run. An edit at given positions lies within its prompt, so it is in the cache already; one
//! that acts at every position acts on the new rows too.

use std::collections::BTreeSet;
use std::sync::Arc;

use candle_core::{DType, Tensor};

use super::cache::{Cache, Caching, Prompts};
use super::layout::{Attention, Layout, NONE, Segment};
use super::micro_batch::{MicroBatch, divide};
use super::pass::Pass;
use super::plan::{Plan, index_of};
use super::recurrence::Recurrence;
use super::{Batch, Model, Results, Run, Site};
use crate::Result;
use crate::error::require;
use crate::random::Random;

/// How to choose each next token. The default is 32 tokens, greedily, with no stop.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct Decoding {
    /// The most tokens to write.
    pub tokens: usize,
    /// The sampling temperature, which divides the logits. At 0, the likeliest token is taken.
    pub temperature: f64,
    /// The random seed for sampling.
    pub seed: u64,
    /// A text ends with the first of these tokens, such as [`Checkpoint::end_tokens`](crate::checkpoint::Checkpoint::end_tokens).
    pub stop: Vec<u32>,
}

impl Default for Decoding {
    fn default() -> Self {
        Self { tokens: 32, temperature: 0.0, seed: 0, stop: Vec::new() }
    }
}

/// A run that is being continued.
struct Sequence<'a> {
    /// The sequence's index among the runs.
    index: usize,
    run: Run,
    /// The prompt's rows in the batch.
    rows: Vec<u32>,
    /// Each position's slot in the cache.
    slots: Vec<u32>,
    written: Vec<u32>,
    random: &'a mut Random,
}

/// Generates the tokens of sequences that share one KV cache.
struct Writer<'a> {
    model: &'a Model,
    batch: &'a Batch,
    decoding: &'a Decoding,
    /// The stop tokens of `decoding`, as a set.
    stop: &'a BTreeSet<u32>,
    finish: &'a dyn Fn(usize, &[u32]),
    cache: Cache,
}

impl Decoding {
    /// The random generator for the prompt at `index`. Its draws do not depend on the other prompts.
    #[doc(hidden)]
    pub fn random(&self, index: usize) -> Random {
        Random::new(self.seed, "generation", &[index])
    }
}

impl Model {
    /// Generates the tokens that follow each run, including any stop token. The batch's reads are not computed.
    pub fn generate(&self, batch: &Batch, runs: &[Run], decoding: &Decoding) -> Result<Vec<Vec<u32>>> {
        let mut draws: Vec<Random> = (0..runs.len()).map(|index| decoding.random(index)).collect();
        self.generate_watched(batch, runs, decoding, &mut draws, &|_| Ok(()), &|_, _| {})
    }

    /// As [`Model::generate`], with a random generator for each run. `report` is told the share of the work that is
    /// done. As soon as a text ends, `finish` is given its index among the runs, and its tokens.
    #[doc(hidden)]
    pub fn generate_watched(
        &self,
        batch: &Batch,
        runs: &[Run],
        decoding: &Decoding,
        draws: &mut [Random],
        report: &dyn Fn(f64) -> Result<()>,
        finish: &dyn Fn(usize, &[u32]),
    ) -> Result<Vec<Vec<u32>>> {
        self.check_batch(batch)?;
        let Decoding { tokens, temperature, .. } = *decoding;
        require!(tokens > 0, "at least one token must be asked for");
        require!((0.0..f64::INFINITY).contains(&temperature), "the temperature must be 0 or more, not {temperature}");
        let mut sequences = Vec::new();
        for (index, (&run, random)) in runs.iter().zip(draws).enumerate() {
            let length = batch.length(run)?;
            self.architecture().check_room(length, tokens)?;
            let rows = batch.rows_at(run, &(0..length).collect::<Vec<_>>())?;
            sequences.push(Sequence { index, run, rows, slots: Vec::new(), written: Vec::new(), random });
        }

        let stop = decoding.stop.iter().copied().collect();
        let mut done = 0;
        while done < sequences.len() {
            let slots = sequences[done..].iter().map(|sequence| sequence.rows.len() + tokens - 1);
            let count = self.written_together(slots.clone());
            let held =
                slots.clone().take(count).map(|tokens| Cache::bytes(self, tokens)).fold(0, usize::saturating_add);
            let slots: usize = slots.take(count).sum();
            let group = &mut sequences[done..done + count];
            let prompts = self.divide_prompts(batch, group, held)?;
            let mut writer =
                Writer { model: self, batch, decoding, stop: &stop, finish, cache: Cache::new(self, count, slots)? };
            writer.write(group, prompts, &|share| report((done as f64 + share * count as f64) / runs.len() as f64))?;
            done += count;
        }
        self.check_files()?;
        Ok(sequences.into_iter().map(|sequence| sequence.written).collect())
    }

    /// How many of the first sequences, given their final lengths, can share a KV cache: at least one.
    #[doc(hidden)]
    pub fn written_together(&self, lengths: impl Iterator<Item = usize>) -> usize {
        let mut room = self.budget.for_cache();
        let fits = |length: &usize| room.checked_sub(Cache::bytes(self, *length)).map(|left| room = left).is_some();
        lengths.take(self.budget.rows() / 4).take_while(fits).count().max(1)
    }

    /// Divides the prompts into micro-batches, each of whose passes fits beside a KV cache of `held` bytes.
    fn divide_prompts(&self, batch: &Batch, sequences: &[Sequence], held: usize) -> Result<Vec<MicroBatch>> {
        let longest = sequences.iter().map(|sequence| sequence.rows.len()).max().unwrap_or(0);
        let limit = self.budget.rows_beside_cache(longest, held)?;
        let parts =
            divide(batch, &self.budget, sequences.iter().map(|sequence| sequence.rows.last().copied()), 0, limit);
        for part in &parts {
            self.budget.rows_beside_cache(part.rows, held + part.edited_bytes)?;
        }
        Ok(parts)
    }

    /// Samples from the frozen model at temperature 1, one sequence for each of `draws`: its opening, continued to
    /// `length` tokens in all. The openings must all have the same length, which is under `length`.
    #[doc(hidden)]
    pub fn sample(
        &self,
        openings: &[Vec<u32>],
        length: usize,
        draws: &mut [Random],
        report: &dyn Fn(f64) -> Result<()>,
    ) -> Result<Vec<Vec<u32>>> {
        let context = self.architecture().context;
        require!(length <= context, "{length} tokens do not fit the model's context of {context}");
        let mut batch = self.batch();
        let runs = openings.iter().map(|opening| batch.prompt(opening)).collect::<Result<Vec<_>>>()?;
        let decoding =
            Decoding { tokens: length - openings.first().map_or(1, Vec::len), temperature: 1.0, ..Decoding::default() };
        let written = self.generate_watched(&batch, &runs, &decoding, draws, report, &|_, _| {})?;
        Ok(openings.iter().zip(written).map(|(opening, tokens)| [&opening[..], &tokens].concat()).collect())
    }
}

impl Writer<'_> {
    fn write(
        &mut self,
        sequences: &mut [Sequence],
        prompts: Vec<MicroBatch>,
        report: &dyn Fn(f64) -> Result<()>,
    ) -> Result<()> {
        let rows: usize = prompts.iter().map(|part| part.rows).sum();
        let total = (rows + sequences.len() * (self.decoding.tokens - 1)) as f64;
        let mut done = 0;
        for MicroBatch { reads, rows, .. } in prompts {
            self.read_prompts(reads.start, &mut sequences[reads], &|| report(done as f64 / total))?;
            done += rows;
        }
        let count = sequences.len();
        let mut unfinished: Vec<&mut Sequence> = sequences.iter_mut().collect();
        for _ in 1..self.decoding.tokens {
            let goes_on = |sequence: &Sequence| sequence.written.last().is_none_or(|last| !self.stop.contains(last));
            let places: Vec<u32> =
                (0..).zip(&unfinished).filter(|(_, own)| goes_on(own)).map(|(place, _)| place).collect();
            if places.is_empty() {
                break;
            }
            unfinished.retain(|sequence| goes_on(sequence));
            self.cache.retain(self.model, &places)?;
            self.step(&mut unfinished)?;
            done += count;
            report(done as f64 / total)?;
        }
        Ok(())
    }

    /// Fills the cache with the prompts' rows, and writes each sequence's first token. `first` is the index of the
    /// first of these sequences among the cache's.
    fn read_prompts(
        &mut self,
        first: usize,
        sequences: &mut [Sequence],
        report: &dyn Fn() -> Result<()>,
    ) -> Result<()> {
        let distinct: BTreeSet<u32> = sequences.iter().flat_map(|sequence| &sequence.rows).copied().collect();
        let rows: Vec<u32> = distinct.into_iter().collect();
        for sequence in sequences.iter_mut() {
            sequence.slots = sequence.rows.iter().map(|&row| self.cache.used as u32 + index_of(&rows, row)).collect();
        }
        let last_rows: Vec<u32> = sequences.iter().filter_map(|sequence| sequence.rows.last().copied()).collect();
        let top = Site::Resid(self.model.architecture().layers);
        let mut plan = Plan::new(self.batch, [(top, last_rows.as_slice())]);
        plan.kept_states.clone_from(&last_rows);
        let stream = self.pass(self.batch, &plan, &rows, Some(Prompts { first, last_rows: &last_rows }), report)?;
        let stream = self.model.top_backend().select(&stream, &plan.locate(self.batch, top, &last_rows))?;
        self.choose(&stream, &mut sequences.iter_mut().collect::<Vec<_>>())
    }

    /// Reads each sequence's last token, and writes its next.
    fn step(&mut self, sequences: &mut [&mut Sequence]) -> Result<()> {
        let shape = self.model.architecture();
        let mut batch = self.model.batch();
        let mut rows = Vec::new();
        for (sequence, slot) in sequences.iter_mut().zip(self.cache.used as u32..) {
            let token = sequence.written[sequence.written.len() - 1];
            rows.push(batch.cached_row(token, sequence.slots.len(), self.batch, sequence.run)?);
            sequence.slots.push(slot);
        }
        let mut plan = Plan::new(&batch, [(Site::Resid(shape.layers), rows.as_slice())]);
        let scratch = self.model.budget.scratch;
        for layer in 0..shape.layers {
            let is_alike =
                |&below: &usize| shape.mixer(below) == shape.mixer(layer) && self.model.are_on_one_card(below, layer);
            plan.attentions[layer] = match (0..layer).find(is_alike) {
                Some(alike) => plan.attentions[alike].clone(),
                None => {
                    let recurrence =
                        shape.delta_rule(layer).map(|rule| Recurrence::continuing(rule, rows.len(), scratch));
                    let window = if recurrence.is_some() { None } else { Some(shape.window(layer)) };
                    Some(Arc::new(Attention::of(shape, layer, layout(sequences, window), recurrence, scratch)))
                }
            };
        }
        let stream = self.pass(&batch, &plan, &rows, None, &|| Ok(()))?;
        self.choose(&stream, sequences)
    }

    /// Runs a forward pass, and returns the residual stream at layer N. `rows` get the KV cache's next slots.
    fn pass(
        &mut self,
        batch: &Batch,
        plan: &Plan,
        rows: &[u32],
        prompts: Option<Prompts>,
        report: &dyn Fn() -> Result<()>,
    ) -> Result<Tensor> {
        let mut pass = Pass::new(self.model, batch, plan).caching(Caching { cache: &self.cache, rows, prompts });
        pass.forward(0..plan.layers.len(), &mut Results::new(batch), &mut |_| report())?;
        let stream = pass.take_top();
        self.cache.used += rows.len();
        stream
    }

    /// Chooses each sequence's next token from its row of the final residual `stream`.
    fn choose(&self, stream: &Tensor, sequences: &mut [&mut Sequence]) -> Result<()> {
        let model = self.model;
        let backend = model.top_backend();
        let step = model.head_rows();
        for (sequences, first) in sequences.chunks_mut(step).zip((0..).step_by(step)) {
            let rows: Vec<u32> = (first..first + sequences.len() as u32).collect();
            let logits = model.logits(&backend.convert(&backend.select(stream, &rows)?, DType::F32)?)?;
            let tokens = match self.decoding.temperature {
                0.0 => self.likeliest(&logits)?,
                temperature => {
                    let units: Vec<f64> = sequences.iter_mut().map(|sequence| sequence.random.unit()).collect();
                    backend.draw(&tempered(logits, temperature)?, &units)?
                }
            };
            model.require_finite(tokens.is_some())?;
            for (sequence, token) in sequences.iter_mut().zip(tokens.unwrap_or_default()) {
                sequence.written.push(token);
                if self.stop.contains(&token) || sequence.written.len() == self.decoding.tokens {
                    (self.finish)(sequence.index, &sequence.written);
                }
            }
        }
        Ok(())
    }

    /// Each row's likeliest token, or `None` if the logits are not finite.
    fn likeliest(&self, logits: &Tensor) -> Result<Option<Vec<u32>>> {
        let predictions = self.model.top_backend().predict(logits, &vec![vec![0]; logits.dim(0)?])?;
        Ok(predictions.into_iter().map(|found| found.logprobs[0].is_finite().then_some(found.top)).collect())
    }
}

fn tempered(logits: Tensor, temperature: f64) -> Result<Tensor> {
    // A lower temperature could overflow the logits, and this one is already as good as greedy.
    const COLDEST: f64 = 1e-12;
    Ok(if temperature == 1.0 { logits } else { (logits / temperature.max(COLDEST))? })
}

/// The layout of one step, in which each sequence's newest token is a query. Softmax attention has a `window`, and its
/// keys are slots of the KV cache.
fn layout(sequences: &[&mut Sequence], window: Option<usize>) -> Layout {
    let segment = |(query, sequence): (usize, &&mut Sequence)| {
        let first_position = sequence.slots.len().saturating_sub(window?);
        Some(Segment { queries: query..query + 1, keys: sequence.slots[first_position..].to_vec(), first_position })
    };
    let positions = sequences.iter().map(|sequence| sequence.slots.len() as u32 - 1).collect();
    Layout {
        segments: sequences.iter().enumerate().filter_map(segment).collect(),
        ..Layout::new(positions, vec![NONE; sequences.len()], (0..sequences.len() as u32).collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::backend::draw;
    use crate::backend::parity::{engines, fixture};
    use crate::checkpoint::Checkpoint;

    #[test]
    fn cached_sampling_draws_what_full_forward_passes_would() {
        let families = ["gemma3_text", "gpt2", "olmo3", "gemma2", "gpt_neox", "qwen3_moe", "qwen3_next", "olmo_hybrid"];
        for (family, options) in families.into_iter().flat_map(|family| engines().into_iter().map(move |o| (family, o)))
        {
            let model = Model::load(&Checkpoint::open(&fixture(family)).unwrap(), &options).unwrap();
            let generator = |sequence| Random::new(0, "test", &[sequence]);
            let sequences = model
                .sample(&[vec![0], vec![0], vec![0]], 20, &mut [generator(0), generator(1), generator(2)], &|_| Ok(()))
                .unwrap();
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
