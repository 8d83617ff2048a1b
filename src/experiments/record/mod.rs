//! Activations of some prompts, for other tools. Each site is a tensor with one row for each recorded token.

mod page;
mod settings;

use candle_core::Device;
use serde::{Deserialize, Serialize};

use super::Subject;
use crate::Result;
use crate::checkpoint::{Conversation, Prompt};
use crate::engine::{Read, Site, SiteKind, Tensor};
use crate::error::{input, require, set_to, setting};
use crate::settings::List;
use crate::tasks::positions::{SpanList, Within};
use crate::tasks::table::Rows;

pub use settings::Settings;

/// The tokens of each prompt to record.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub enum Positions {
    /// Every token.
    All,
    /// The prompt's last token.
    Last,
    /// These positions, counted from 0. Every prompt must have them.
    These(Vec<usize>),
    /// The tokens of each span in turn.
    Spans(SpanList),
}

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
    /// The prompts, or for conversations the user's last turns.
    pub prompts: Vec<String>,
    /// Each prompt's conversation, or empty if no prompt is one.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    conversations: Vec<Conversation>,
    /// The recorded tokens, one for each row of every tensor.
    pub tokens: Vec<Row>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Stored {
    pub name: String,
    pub layer: usize,
    pub shape: [usize; 2],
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

impl Positions {
    /// Reads the setting `positions`.
    pub(super) fn parse(text: &str) -> Result<Self> {
        match text {
            "all" => Ok(Self::All),
            "last" => Ok(Self::Last),
            list => match (list.parse(), list.parse()) {
                (Ok(List(positions)), _) => Ok(Self::These(positions)),
                (_, Ok(spans)) => Ok(Self::Spans(spans)),
                (_, Err(cause)) => Err(input!("{} is all, last or a list: {cause}", setting("positions"))),
            },
        }
    }

    /// The columns that the positions' spans name.
    pub(super) fn columns(&self) -> Vec<String> {
        if let Self::Spans(spans) = self { spans.columns() } else { Vec::new() }
    }

    /// The positions in a prompt, each with its span's name if it has one.
    pub(super) fn within(&self, within: &Within) -> Result<Vec<(usize, Option<String>)>> {
        let length = within.ids.len();
        let numbered = match self {
            Self::All => (0..length).collect(),
            Self::Last => vec![length - 1],
            Self::These(positions) => positions.clone(),
            Self::Spans(spans) => {
                let mut named = Vec::new();
                for span in &spans.0 {
                    named
                        .extend(span.positions(within)?.into_iter().map(|position| (position, Some(span.to_string()))));
                }
                return Ok(named);
            }
        };
        if let Some(beyond) = numbered.iter().find(|&&position| position >= length) {
            return Err(input!("{} is out of range: the prompt has {length} tokens", set_to("positions", beyond)));
        }
        Ok(numbered.into_iter().map(|position| (position, None)).collect())
    }
}

/// Records some sites at some positions of each prompt. All that is recorded must fit the model's memory budget.
pub fn run(subject: &Subject, prompts: &[&str], sites: &[Site], positions: &Positions) -> Result<Recorded> {
    require!(!prompts.is_empty(), "there are no prompts to record");
    let prompts = Rows::of(prompts.iter().map(|&prompt| prompt.into()).collect());
    let (outcome, by_site) = read(subject, &prompts, sites, positions)?;
    let mut activations = Vec::new();
    for (stored, numbers) in outcome.tensors.iter().zip(by_site) {
        activations.push(Tensor::from_vec(numbers, &stored.shape, &Device::Cpu)?);
    }
    Ok(Recorded { outcome, activations })
}

/// Records the sites, and returns the outcome with each site's activations, flattened.
fn read(
    subject: &Subject,
    prompts: &Rows<Prompt>,
    sites: &[Site],
    which: &Positions,
) -> Result<(Outcome, Vec<Vec<f32>>)> {
    let model = subject.model;
    let shape = subject.shape();
    let tokenized = prompts.try_map_with_texts(|prompt, texts| {
        let ids = model.tokenizer().tokenize(shape, prompt, &[])?.ids;
        Ok((which.within(&Within::new(model.tokenizer(), prompt, &ids, texts))?, ids))
    })?;
    let rows: usize = tokenized.values.iter().map(|(positions, _)| positions.len()).sum();
    let longest = tokenized.values.iter().map(|(_, ids)| ids.len()).max().unwrap_or(0);
    let width_of = |site: &Site| site.width(shape) * if site.kind() == SiteKind::Pattern { longest } else { 1 };
    model.check_reads(rows * sites.iter().map(width_of).sum::<usize>())?;

    let mut batch = model.batch();
    let mut reads: Vec<Vec<Read<Tensor>>> = vec![Vec::new(); sites.len()];
    let mut tokens = Vec::new();
    for (prompt, (positions, ids)) in tokenized.values.into_iter().enumerate() {
        for (position, span) in positions.iter().cloned() {
            let id = ids[position];
            tokens.push(Row { prompt, position, id, token: subject.tokenizer().token(id), span });
        }
        let run = subject.prompt(&mut batch, &ids)?;
        for (&site, reads) in sites.iter().zip(&mut reads) {
            reads.push(batch.record(run, site, positions.iter().map(|(position, _)| *position))?);
        }
    }

    subject.progress.begin("Recording");
    let mut results = subject.run(&batch)?;
    let mut tensors = Vec::new();
    let mut by_site = Vec::new();
    for (&site, reads) in sites.iter().zip(reads) {
        let width = width_of(&site);
        let mut numbers = Vec::with_capacity(rows * width);
        for read in reads {
            let mut own = results.take(read)?;
            // A shorter prompt's pattern gets zeros after each head's weights.
            if own.dim(1)? < width {
                let keys = own.dim(1)? / site.width(shape);
                own = own.reshape(((), keys))?.pad_with_zeros(1, 0, longest - keys)?;
            }
            numbers.extend(own.flatten_all()?.to_vec1::<f32>()?);
        }
        by_site.push(numbers);
        tensors.push(Stored { name: site.name_in(shape), layer: site.layer(), shape: [rows, width] });
    }
    let (texts, mut conversations): (_, Vec<Conversation>) =
        prompts.values.iter().cloned().map(|prompt| (prompt.text, prompt.conversation)).unzip();
    if conversations.iter().all(Conversation::is_empty) {
        conversations.clear();
    }
    Ok((Outcome { tensors, prompts: texts, conversations, tokens }, by_site))
}
