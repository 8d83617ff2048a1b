//! Activations of some prompts or of a corpus, for other tools. Each site is a tensor with one row for each recorded token.

mod file;
mod page;
mod positions;
mod settings;
mod stream;

use candle_core::Device;
use serde::{Deserialize, Serialize};

use super::Subject;
use super::units::{Source, Units};
use crate::Result;
use crate::checkpoint::{Architecture, Conversation, Prompt, Tokenizer};
use crate::engine::{Results, Site, SiteKind, Tensor};
use crate::error::require;
use crate::tasks::positions::Within;
use crate::tasks::table::Rows;

pub use positions::Positions;
pub use settings::Settings;

/// The result of [`run`].
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Recorded {
    /// Which prompt and token each row of the activations comes from.
    pub outcome: Outcome,
    /// For each site, `[tokens, width]`. An attention pattern has each head's weights, padded to the longest prompt.
    pub activations: Vec<Tensor>,
}

/// What was recorded.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Outcome {
    /// The name, layer and shape of each site's tensor.
    pub(crate) tensors: Vec<Stored>,
    /// The prompts, or for conversations the user's last turns. For a corpus it is empty.
    pub prompts: Vec<String>,
    /// Each prompt's conversation, or empty if no prompt is one.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    conversations: Vec<Conversation>,
    /// The recorded tokens, one for each row of every tensor. For a corpus they are only in `tokens.csv`.
    pub tokens: Vec<Row>,
    /// How much of a corpus was read, if one was.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub corpus: Option<Extent>,
}

/// How much of a corpus was read.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Extent {
    /// How many passages were read.
    pub passages: usize,
    /// How many of them had more tokens than were read.
    pub cut: usize,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Stored {
    pub name: String,
    pub layer: usize,
    pub shape: [usize; 2],
    /// The neuron or the feature in each column, unless the tensor has all of them.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub units: Option<Vec<usize>>,
}

/// A recorded token.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Row {
    /// An index into [`Outcome::prompts`].
    pub prompt: usize,
    /// The token's position in its prompt.
    pub position: usize,
    /// The token's id.
    pub id: u32,
    /// The token's text.
    pub token: String,
    /// The span that names the token, if the positions were given as spans.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub span: Option<String>,
}

/// A prompt or a passage, with the positions that are recorded and their spans' names.
#[derive(Clone)]
struct Item {
    index: usize,
    ids: Vec<u32>,
    positions: Vec<(usize, Option<String>)>,
}

impl Item {
    fn of_prompts(subject: &Subject, prompts: &Rows<Prompt>, which: &Positions) -> Result<Vec<Self>> {
        let (tokenizer, shape) = (subject.tokenizer(), subject.shape());
        let tokenized = prompts.try_map_with_texts(|prompt, texts| {
            let ids = tokenizer.tokenize(shape, prompt, &[])?.ids;
            Ok((which.within(&Within::new(tokenizer, prompt, &ids, texts))?, ids))
        })?;
        Ok(tokenized
            .values
            .into_iter()
            .enumerate()
            .map(|(index, (positions, ids))| Self { index, ids, positions })
            .collect())
    }

    fn rows<'a>(&'a self, tokenizer: &'a Tokenizer) -> impl Iterator<Item = Row> + 'a {
        self.positions.iter().cloned().map(|(position, span)| {
            let id = self.ids[position];
            Row { prompt: self.index, position, id, token: tokenizer.token(id), span }
        })
    }
}

/// What is recorded of each token.
struct Columns<'a> {
    groups: &'a [Units],
    /// The length of the longest item, to which attention patterns are padded.
    longest: usize,
}

impl Columns<'_> {
    fn width(&self, units: &Units, shape: &Architecture) -> usize {
        units.count(shape) * if units.site.kind() == SiteKind::Pattern { self.longest } else { 1 }
    }

    fn total_width(&self, shape: &Architecture) -> usize {
        self.groups.iter().map(|units| self.width(units, shape)).sum()
    }

    fn tensors(&self, rows: usize, shape: &Architecture) -> Vec<Stored> {
        let stored = |units: &Units| Stored {
            name: units.site.name_in(shape)
                + if matches!(units.source, Source::Dictionary(_)) { ".hook_sae_acts_post" } else { "" },
            layer: units.site.layer(),
            shape: [rows, self.width(units, shape)],
            units: units.chosen.clone(),
        };
        self.groups.iter().map(stored).collect()
    }

    /// Each tensor's rows for some items, flattened.
    fn read(&self, subject: &Subject, items: &[Item], done: &dyn Fn(f64) -> Result<()>) -> Result<Vec<Vec<f32>>> {
        let shape = subject.shape();
        let rows: usize = items.iter().map(|item| item.positions.len()).sum();
        subject.model.check_reads(rows * self.total_width(shape))?;
        let by_item = subject.in_batches(items, done, |batch, item| {
            let run = subject.prompt(batch, &item.ids)?;
            let positions = || item.positions.iter().map(|(position, _)| *position);
            let reads = self
                .groups
                .iter()
                .map(|units| batch.record(run, units.site, positions()))
                .collect::<Result<Vec<_>>>()?;
            Ok(move |results: &Results| {
                let values = |(units, read): (&Units, _)| {
                    let own = units.values(results.get(read)?)?;
                    if units.site.kind() != SiteKind::Pattern {
                        return Ok(own);
                    }
                    // A shorter prompt's pattern gets zeros after each head's weights.
                    Ok(own.reshape(((), item.ids.len()))?.pad_with_zeros(1, 0, self.longest - item.ids.len())?)
                };
                self.groups.iter().zip(reads).map(values).collect::<Result<Vec<Tensor>>>()
            })
        })?;
        let mut by_tensor = vec![Vec::new(); self.groups.len()];
        for tensors in by_item {
            for (numbers, own) in by_tensor.iter_mut().zip(tensors) {
                numbers.extend(own.flatten_all()?.to_vec1::<f32>()?);
            }
        }
        Ok(by_tensor)
    }
}

impl Outcome {
    fn of_prompts(tensors: Vec<Stored>, prompts: &[Prompt], items: &[Item], tokenizer: &Tokenizer) -> Self {
        let (texts, mut conversations): (_, Vec<Conversation>) =
            prompts.iter().cloned().map(|prompt| (prompt.text, prompt.conversation)).unzip();
        if conversations.iter().all(Conversation::is_empty) {
            conversations.clear();
        }
        let tokens = items.iter().flat_map(|item| item.rows(tokenizer)).collect();
        Self { tensors, prompts: texts, conversations, tokens, corpus: None }
    }
}

/// Records some sites at some positions of each prompt. All that is recorded must fit the model's memory budget.
pub fn run(subject: &Subject, prompts: &[&str], sites: &[Site], positions: &Positions) -> Result<Recorded> {
    require!(!prompts.is_empty(), "there are no prompts to record");
    let prompts = Rows::of(prompts.iter().map(|&prompt| prompt.into()).collect());
    let items = Item::of_prompts(subject, &prompts, positions)?;
    let groups: Vec<Units> = sites.iter().copied().map(Units::whole).collect();
    let columns = Columns { groups: &groups, longest: items.iter().map(|item| item.ids.len()).max().unwrap_or(0) };
    subject.progress.begin("Recording");
    let by_tensor = columns.read(subject, &items, &|done| subject.progress.proceed(done / items.len() as f64))?;

    let tensors = columns.tensors(items.iter().map(|item| item.positions.len()).sum(), subject.shape());
    let shaped = |(stored, numbers): (&Stored, Vec<f32>)| Ok(Tensor::from_vec(numbers, &stored.shape, &Device::Cpu)?);
    let activations = tensors.iter().zip(by_tensor).map(shaped).collect::<Result<_>>()?;
    Ok(Recorded { outcome: Outcome::of_prompts(tensors, &prompts.values, &items, subject.tokenizer()), activations })
}
