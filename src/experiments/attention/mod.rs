//! What does each head look at? Its weights on a user's prompts, or with no prompt, three scores on random tokens.

mod scores;

use clap::Args;
use serde::{Deserialize, Serialize};

pub(crate) use scores::Scores;

use super::Subject;
use super::ablate::check_units;
use super::setup::names::{PromptText, TableFile};
use super::setup::values::{Heads, count};
use super::setup::{Caller, Experiment, Job, Measuring, Product, Session, TableSettings, with_default};
use crate::Result;
use crate::checkpoint::Prompt;
use crate::engine::{Results, SiteKind};
use crate::error::require;
use crate::tasks::table::{MAX_ROWS, Rows};
use crate::tasks::{prompts, user};

/// Of a file's prompts, or of random sequences.
const USUAL_COUNT: usize = 8;
const USUAL_TOKENS: usize = 50;
/// The most weights in a result. `record --site pattern` takes more.
const MOST_WEIGHTS: usize = 4_000_000;

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Outcome {
    /// The (block, head) pairs that are shown.
    pub heads: Vec<(usize, usize)>,
    pub prompts: Vec<Attended>,
    /// How many prompts were given, of which those are the first.
    pub given: usize,
    pub scores: Option<Scores>,
    /// The tokens that the scores are from.
    pub sequences: Vec<Vec<u32>>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Attended {
    #[serde(flatten)]
    pub prompt: Prompt,
    pub tokens: Vec<String>,
    /// `[place among the heads][query][key]`, with the keys up to the query.
    pub weights: Vec<Vec<Vec<f32>>>,
}

/// Each prompt comes with its tokens. `heads` is sorted.
fn attend(subject: &Subject, prompts: &[(Prompt, Vec<u32>)], heads: &[(usize, usize)]) -> Result<Vec<Attended>> {
    subject.measure(
        "Reading attention",
        prompts,
        |(_, ids)| ids.len(),
        |batch, (prompt, ids)| {
            let run = subject.prompt(batch, ids)?;
            let mut reads = Vec::new();
            for own in heads.chunk_by(|a, b| a.0 == b.0) {
                reads.push((own, batch.attention(run, own[0].0, 0..ids.len())?));
            }
            Ok(move |results: &Results| {
                let mut weights = Vec::new();
                for (own, read) in reads {
                    let all = results.get(read)?.to_vec3::<f32>()?; // [query][head][key]
                    let of_head = |head: usize| {
                        all.iter().enumerate().map(|(query, heads)| heads[head][..=query].to_vec()).collect()
                    };
                    weights.extend(own.iter().map(|&(_, head)| of_head(head)));
                }
                Ok(Attended { prompt: prompt.clone(), tokens: subject.tokenizer().tokens(ids), weights })
            })
        },
    )
}

#[derive(Args, Serialize, Clone)]
#[command(after_help = "With no prompt, it gives each head's previous-token, duplicate and induction score.\n\n\
    Example:\n  chainprobe attention --model gpt2 --prompt 'When Mary and John went out, John gave a drink to' --heads 9.9,10.7")]
pub(crate) struct AttentionSettings {
    /// A prompt; it may be given many times
    #[arg(long, allow_hyphen_values = true, group = "prompts")]
    prompt: Vec<PromptText>,
    /// Prompts from a file: JSON Lines, JSON, CSV or TSV, with `prompt`
    #[arg(long, value_name = "FILE", group = "prompts")]
    data: Option<TableFile>,
    /// The clean prompts of a file of pairs
    #[arg(long, value_name = "FILE", group = "prompts")]
    pairs: Option<TableFile>,
    /// The heads to show, each as block.head: 9.9,10.7 [default: all]
    #[arg(long)]
    heads: Option<Heads>,
    #[arg(long, value_parser = count::<1, MAX_ROWS>, conflicts_with = "prompt")]
    #[arg(help = with_default("How many of a file's first prompts to take, or of random sequences", USUAL_COUNT))]
    n: Option<usize>,
    /// For the scores: how many random tokens are said twice
    #[arg(long, default_value_t = USUAL_TOKENS, value_parser = count::<2, 1000>, conflicts_with = "prompts")]
    tokens: usize,
    #[command(flatten)]
    #[serde(flatten)]
    table: TableSettings,
    #[command(flatten)]
    #[serde(flatten)]
    measuring: Measuring,
}

impl AttentionSettings {
    /// None at all if the scores are wanted.
    fn prompts(&self) -> Result<Rows<Prompt>> {
        let columns = self.table.columns();
        match (&self.data, &self.pairs) {
            (Some(path), _) => prompts::read(path.as_ref(), &columns),
            (_, Some(path)) => user::pairs(path.as_ref(), &columns)?.try_map(|pair| Ok(pair.clean.clone())),
            _ => prompts::typed(self.prompt.iter().map(|text| &**text)),
        }
    }
}

impl Experiment for AttentionSettings {
    fn prepare(mut self, caller: &Caller) -> Result<Job> {
        let mut prompts = self.prompts()?;
        let session = Session::measuring(caller, &mut self.measuring)?;
        let checkpoint = &session.checkpoint;
        let shape = checkpoint.architecture();
        let all_heads =
            || (0..shape.layers).flat_map(|block| (0..shape.heads).map(move |head| (block, head))).collect();
        let heads: Vec<_> = self.heads.clone().map_or_else(all_heads, |heads| heads.0);
        check_units("--heads", SiteKind::Head, &heads, shape)?;
        let count = if self.prompt.is_empty() { *self.n.get_or_insert(USUAL_COUNT) } else { self.prompt.len() };
        let draft = session.draft("attention", &self)?;

        let given = prompts.values.len();
        if given == 0 {
            let sequences = scores::sequences(checkpoint, count, self.tokens, session.seed)?;
            return draft.on_subject(move |subject| {
                let scores = Some(scores::run(subject, &sequences)?);
                Product::of(&Outcome { heads, scores, sequences, ..Outcome::default() })
            });
        }
        prompts.values.truncate(count);
        prompts.places.truncate(count);
        let tokenizer = checkpoint.tokenizer();
        let tokenized = prompts.try_map(|prompt| Ok((prompt.clone(), tokenizer.tokenize(shape, prompt, &[])?.ids)))?;
        let weights =
            heads.len() * tokenized.values.iter().map(|(_, ids)| ids.len() * (ids.len() + 1) / 2).sum::<usize>();
        require!(
            weights <= MOST_WEIGHTS,
            "these heads have {weights} weights on these prompts, and the limit is {MOST_WEIGHTS}; name fewer --heads, take \
             fewer prompts, or save them all with `record --site pattern`"
        );
        let draft = draft.depends("data", &(&prompts.values, given))?.depends("pairs", &())?.unseeded()?;
        draft.noting(prompts.notes.clone()).reading(&prompts.values)?.on_subject(move |subject| {
            Product::of(&Outcome {
                prompts: attend(subject, &tokenized.values, &heads)?,
                heads,
                given,
                ..Outcome::default()
            })
        })
    }
}
