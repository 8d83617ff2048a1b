//! A model's score on some samples, and the gradient of its loss.
//!
//! These models are too small to split a matrix product among threads. So the samples are split into chunks that fit
//! a core's cache, each thread takes whole chunks, and their gradients are added in a fixed order. A GPU is given all
//! the samples at once, and the engine divides them if they do not fit.

use rayon::prelude::*;
use serde::{Deserialize, Serialize};

use super::tasks::Sample;
use crate::Result;
use crate::engine::{self, Batch, Dropout, Gradients, Model, Read, Results};

/// About how many tokens are in a chunk.
const CHUNK: usize = 1024;
/// The most chunks whose gradients are held at once. `WAVE_NUMBERS` roughly limits those gradients' total size.
const WAVE: usize = 32;
const WAVE_NUMBERS: usize = 200_000_000;

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Score {
    /// The mean cross-entropy over the tokens that are trained on.
    pub loss: f64,
    /// The share of scored tokens that are predicted correctly, with teacher forcing.
    pub token_accuracy: f64,
    /// The share of answers whose scored tokens are all correct.
    pub answer_accuracy: f64,
}

/// The sums that a [`Score`] is made of.
#[derive(Default)]
struct Tally {
    loss: f64,
    tokens: usize,
    right_tokens: usize,
    answers: usize,
    right_answers: usize,
}

/// For each sample of a chunk, the cross-entropy of each of its examples.
type Metrics = Vec<Vec<Read<engine::Score>>>;

/// Maps `work` over the items: in parallel on the CPU, and one at a time on a GPU.
pub(super) fn each<T: Sync, R: Send>(
    model: &Model,
    items: &[T],
    work: impl Fn(&T) -> Result<R> + Send + Sync,
) -> Result<Vec<R>> {
    if model.is_on_gpu() { items.iter().map(work).collect() } else { items.par_iter().map(work).collect() }
}

pub(super) fn chunks<'a>(model: &Model, samples: &'a [Sample]) -> Vec<&'a [Sample]> {
    if model.is_on_gpu() {
        return vec![samples];
    }
    let tokens: usize = samples.iter().map(Sample::tokens).sum();
    samples.chunks(samples.len().div_ceil(tokens.div_ceil(CHUNK).next_multiple_of(2))).collect()
}

/// How many tokens are trained on.
pub(super) fn trained_tokens(samples: &[Sample]) -> usize {
    samples.iter().flat_map(|sample| &sample.examples).map(|example| example.answer.len()).sum()
}

pub(super) fn score(model: &Model, samples: &[Sample]) -> Result<Score> {
    let of_chunk = |chunk: &&[Sample]| {
        let (batch, metrics) = ask(model, chunk, 1.0)?;
        Ok((metrics, model.scores(&batch)?))
    };
    let chunks = chunks(model, samples);
    let mut tally = Tally::default();
    for (chunk, (metrics, results)) in chunks.iter().zip(each(model, &chunks, of_chunk)?) {
        tally.add(chunk, &metrics, &results)?;
    }
    Ok(tally.score(samples))
}

/// Scores the samples, and computes the gradient of their mean loss. `weights` is the model's parameter count.
pub(super) fn score_with_gradients(
    model: &Model,
    samples: &[Sample],
    weights: usize,
    dropout: Option<Dropout>,
) -> Result<(Score, Gradients)> {
    let weight = 1.0 / trained_tokens(samples) as f64;
    let of_chunk = |chunk: &&[Sample]| {
        let (mut batch, metrics) = ask(model, chunk, weight)?;
        batch.dropout = dropout;
        Ok((metrics, model.loss_gradient(&model.plan_loss(batch)?)?))
    };
    let mut tally = Tally::default();
    let mut total = Gradients::default();
    for wave in chunks(model, samples).chunks(WAVE.min(1 + WAVE_NUMBERS / weights)) {
        let found = each(model, wave, of_chunk)?;
        for (chunk, (metrics, (results, gradients))) in wave.iter().zip(found) {
            tally.add(chunk, &metrics, &results)?;
            total.merge(gradients)?;
        }
    }
    Ok((tally.score(samples), total))
}

fn ask(model: &Model, chunk: &[Sample], weight: f64) -> Result<(Batch, Metrics)> {
    let mut batch = model.batch();
    let mut metrics = Vec::new();
    for sample in chunk {
        let mut own = Vec::new();
        for example in &sample.examples {
            let (run, cross_entropy) = example.add_to(&mut batch)?;
            own.push(batch.weighted_metric(run, cross_entropy, weight)?);
        }
        metrics.push(own);
    }
    Ok((batch, metrics))
}

impl Tally {
    fn add(&mut self, chunk: &[Sample], metrics: &Metrics, results: &Results) -> Result<()> {
        for (sample, metrics) in chunk.iter().zip(metrics) {
            for &metric in metrics {
                self.loss += results.get(metric)?.value;
            }
            let scored = &results.get(metrics[0])?.correct[sample.unscored..];
            let right = scored.iter().filter(|&&is_right| is_right).count();
            self.tokens += scored.len();
            self.right_tokens += right;
            self.answers += 1;
            self.right_answers += usize::from(right == scored.len());
        }
        Ok(())
    }

    fn score(&self, samples: &[Sample]) -> Score {
        Score {
            loss: self.loss / trained_tokens(samples) as f64,
            token_accuracy: self.right_tokens as f64 / self.tokens as f64,
            answer_accuracy: self.right_answers as f64 / self.answers as f64,
        }
    }
}
