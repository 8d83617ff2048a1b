//! The logit lens: the final norm and the unembedding, applied to the residual stream at every layer. The Jacobian
//! lens first multiplies the stream by that layer's J.

mod page;
mod settings;

use serde::{Deserialize, Serialize};

use super::Subject;
use super::jacobian::JacobianLens;
use crate::Result;
use crate::checkpoint::{Conversation, Prompt};
use crate::engine::{Site, Tensor};
use crate::error::{require, setting};
use crate::tasks::positions::{Texts, Within};

pub use settings::Settings;

/// By default only this many last positions are read, since the unembedding runs for each position and layer.
const USUAL_POSITIONS: usize = 64;

/// The result of [`run`].
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Outcome {
    /// The prompt, or for a conversation the user's last turn.
    pub prompt: String,
    #[serde(flatten)]
    pub(crate) conversation: Conversation,
    /// The prompt's token ids.
    pub token_ids: Vec<u32>,
    /// The likeliest next tokens at layers 0 to N, after the prompt's last token. A Jacobian lens may lack some layers, and
    /// the other lists by layer then lack the same ones.
    pub layers: Vec<Layer>,
    /// The lens at each position that was asked for.
    #[serde(default)]
    pub positions: Vec<Position>,
    /// The token of the setting `track`, followed at each of `positions`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tracked: Option<Tracked>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Position {
    pub position: usize,
    /// The prompt's own token at this position.
    pub token: String,
    /// The likeliest next token at each layer.
    pub top: Vec<Guess>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Tracked {
    pub id: u32,
    pub token: String,
    /// The token's log-probability, `[index into Outcome::positions][layer]`.
    pub logprob: Vec<Vec<f32>>,
    /// The token's rank, `[index into Outcome::positions][layer]`. The likeliest token has rank 1.
    pub rank: Vec<Vec<usize>>,
}

/// What the lens shows of the residual stream at one position and layer.
#[derive(Clone)]
struct Reading {
    top: Vec<Guess>,
    /// The tracked token's log-probability and rank.
    tracked: Option<(f32, usize)>,
}

/// One layer's likeliest tokens.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Layer {
    /// The layer.
    pub layer: usize,
    /// The likeliest next tokens, likeliest first.
    pub top: Vec<Guess>,
}

/// A token and its log-probability.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Guess {
    /// The token's id.
    pub id: u32,
    /// The token's text.
    pub token: String,
    /// The token's log-probability.
    pub logprob: f32,
}

/// What follows from an [`Outcome`].
#[derive(Debug, Clone, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Verdict {
    /// The first layer from which the model's own answer is the top token at every layer.
    pub settled_layer: Option<usize>,
}

impl Outcome {
    /// The layer at an index of the lists by layer.
    fn layer_at(&self, index: usize) -> usize {
        self.layers.get(index).map_or(index, |own| own.layer)
    }

    /// The likeliest token at the output.
    fn answer(&self) -> Option<&Guess> {
        self.layers.last()?.top.first()
    }

    fn settled_layer(&self) -> Option<usize> {
        let answer = self.answer()?;
        let differs = |layer: &Layer| layer.top.first().is_none_or(|guess| guess.id != answer.id);
        Some(self.layers.get(self.layers.iter().rposition(differs).map_or(0, |index| index + 1))?.layer)
    }
}

/// The likeliest next tokens at each layer, by the settings `prompt`, `top`, `positions`, `track` and `jacobian`.
pub fn run(subject: &Subject, settings: &Settings) -> Result<Outcome> {
    subject.accept(settings, "prompt top positions track jacobian")?;
    read_through(settings.jacobian_lens(subject.shape())?.as_ref(), subject, settings)
}

fn read_through(lens: Option<&JacobianLens>, subject: &Subject, settings: &Settings) -> Result<Outcome> {
    let model = subject.model;
    let shape = subject.shape();
    let tokenizer = subject.tokenizer();
    let prompt = &Prompt::parse(&settings.prompt)?;
    let track = settings.tracked_token(prompt, tokenizer, shape)?;
    let top = settings.top;
    require!(
        (1..=shape.vocabulary).contains(&top),
        "{} must be from 1 to {}, not {top}",
        setting("top"),
        shape.vocabulary
    );
    let token_ids = tokenizer.tokenize(shape, prompt, &[])?.ids;
    let length = token_ids.len();
    let asked: Vec<usize> = match settings.parsed_positions()? {
        Some(positions) => {
            let found = positions.within(&Within::new(tokenizer, prompt, &token_ids, &Texts::new()))?;
            found.into_iter().map(|(position, _)| position).collect()
        }
        None => (length.saturating_sub(USUAL_POSITIONS)..length).collect(),
    };
    let read_at: Vec<usize> = asked.iter().copied().chain([length - 1]).collect();
    model.check_reads(read_at.len() * (shape.layers + 1) * shape.width)?;

    let mut batch = model.batch();
    let run = subject.prompt(&mut batch, &token_ids)?;
    let numbers = lens.map_or((0..=shape.layers).collect(), JacobianLens::layers);
    let reads = numbers.iter().map(|&layer| batch.record(run, Site::Resid(layer), read_at.iter().copied()));
    let reads = reads.collect::<Result<Vec<_>>>()?;
    subject.progress.begin("Reading each layer");
    let results = subject.run(&batch)?;
    let carried = |(&layer, read): (&usize, _)| {
        let stream: &Tensor = results.get(read)?;
        Ok(lens.map_or(Ok(None), |lens| lens.carry(layer, stream))?.unwrap_or(stream.clone()))
    };
    let streams = numbers.iter().zip(reads).map(carried).collect::<Result<Vec<_>>>()?;
    let streams = Tensor::stack(&streams, 1)?; // [position, layer, width]

    let last = readings(subject, &streams.get(asked.len())?, top, None)?;
    let layers = numbers.iter().zip(last).map(|(&layer, reading)| Layer { layer, top: reading.top }).collect();
    let all = readings(subject, &streams.narrow(0, 0, asked.len())?.flatten_to(1)?, 1, track)?;
    let by_position = || all.chunks(numbers.len());
    let position = |(&position, readings): (&usize, &[Reading])| Position {
        position,
        token: tokenizer.token(token_ids[position]),
        top: readings.iter().flat_map(|reading| reading.top.clone()).collect(),
    };
    let followed = || by_position().map(|readings| readings.iter().filter_map(|reading| reading.tracked).unzip());
    let tracked = track.map(|id| {
        let (logprob, rank) = followed().unzip();
        Tracked { id, token: tokenizer.token(id), logprob, rank }
    });
    let positions = asked.iter().zip(by_position()).map(position).collect();
    let Prompt { text, conversation } = prompt.clone();
    Ok(Outcome { prompt: text, conversation, token_ids, layers, positions, tracked })
}

/// Applies the lens to each row of `streams`.
fn readings(subject: &Subject, streams: &Tensor, top: usize, track: Option<u32>) -> Result<Vec<Reading>> {
    let reading = |logprobs: &Vec<f32>| {
        let likelier = |a: &(u32, f32), b: &(u32, f32)| b.1.total_cmp(&a.1).then(a.0.cmp(&b.0));
        let mut ranked: Vec<(u32, f32)> = (0..).zip(logprobs.iter().copied()).collect();
        ranked.select_nth_unstable_by(top - 1, likelier);
        ranked[..top].sort_by(likelier);
        let guess = |&(id, logprob): &(u32, f32)| Guess { id, token: subject.tokenizer().token(id), logprob };
        let with_rank = |own: f32| (own, 1 + logprobs.iter().filter(|&&other| other > own).count());
        Reading {
            top: ranked[..top].iter().map(guess).collect(),
            tracked: track.map(|id| with_rank(logprobs[id as usize])),
        }
    };
    subject.progress.begin("Applying the output head");
    let rows = streams.dim(0)?;
    let step = subject.model.head_rows();
    let mut found = Vec::new();
    for start in (0..rows).step_by(step) {
        subject.progress.proceed(start as f64 / rows as f64)?;
        let logprobs = subject.model.unembed(&streams.narrow(0, start, step.min(rows - start))?)?;
        found.extend(logprobs.to_vec2()?.iter().map(reading));
    }
    Ok(found)
}
