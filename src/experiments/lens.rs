//! What would each layer answer? The logit lens: the final norm and the output head, applied to every layer's stream.

use std::sync::Arc;

use clap::Args;
use serde::{Deserialize, Serialize};

use super::Subject;
use super::setup::names::Prompt;
use super::setup::values::count;
use super::setup::{Experiment, Job, Measuring, Product, Session};
use crate::engine::{Site, Tensor};
use crate::error::require;
use crate::{Progress, Result};

/// The result of [`run`].
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Outcome {
    /// The prompt.
    pub prompt: String,
    /// Its tokens.
    pub token_ids: Vec<u32>,
    /// Layers 0 to N, at the last token.
    pub layers: Vec<Layer>,
}

/// One layer's likeliest tokens.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Layer {
    /// The layer.
    pub layer: usize,
    /// The likeliest first.
    pub top: Vec<Guess>,
}

/// A token and its log-probability.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Guess {
    /// The token's id.
    pub id: u32,
    /// Its text.
    pub token: String,
    /// Its log-probability.
    pub logprob: f32,
}

/// The `top` likeliest next tokens at each layer.
pub fn run(subject: &Subject, prompt: &str, top: usize) -> Result<Outcome> {
    let model = subject.model;
    let shape = subject.shape();
    require!((1..=shape.vocabulary).contains(&top), "--top must be from 1 to {}, not {top}", shape.vocabulary);
    let token_ids = subject.tokenizer().tokenize(shape, prompt, &[])?.ids;
    let mut batch = model.batch();
    let run = subject.prompt(&mut batch, &token_ids)?;
    let reads = (0..=shape.layers).map(|layer| batch.record(run, Site::Resid(layer), [token_ids.len() - 1]));
    let reads = reads.collect::<Result<Vec<_>>>()?;

    subject.progress.begin("Reading each layer");
    let results = subject.run(&batch)?;
    let streams = reads.into_iter().map(|read| results.get(read)).collect::<Result<Vec<_>>>()?;
    let logprobs = model.unembed(&Tensor::cat(&streams, 0)?)?.to_vec2::<f32>()?;

    let layers = logprobs.into_iter().enumerate().map(|(layer, logprobs)| {
        let mut ranked: Vec<(u32, f32)> = (0..).zip(logprobs).collect();
        ranked.sort_by(|a, b| b.1.total_cmp(&a.1));
        let guess = |&(id, logprob): &(u32, f32)| Guess { id, token: subject.tokenizer().token(id), logprob };
        Layer { layer, top: ranked[..top].iter().map(guess).collect() }
    });
    Ok(Outcome { prompt: prompt.to_owned(), token_ids, layers: layers.collect() })
}

#[derive(Args, Serialize, Clone)]
#[command(after_help = "Example:\n  chainprobe lens --model smollm2-135m --prompt 'The capital of France is'")]
pub(crate) struct LensSettings {
    /// The text whose next token is read at each layer
    #[arg(long, allow_hyphen_values = true)]
    prompt: Prompt,
    /// How many tokens to keep for each layer
    #[arg(long, default_value_t = 5, value_parser = count::<1, 1000>)]
    top: usize,
    #[command(flatten)]
    #[serde(flatten)]
    measuring: Measuring,
}

impl Experiment for LensSettings {
    fn prepare(mut self, progress: &Arc<dyn Progress>) -> Result<Job> {
        let session = Session::measuring(progress, &mut self.measuring)?;
        let draft = session.draft("lens", &self)?.unseeded()?.corrected()?.reading([&*self.prompt]);
        draft.on_subject(move |subject| Product::of(&run(subject, &self.prompt, self.top)?))
    }
}
