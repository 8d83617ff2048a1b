//! How likely is a text, and where does an edit hurt? Each token's log-probability, given those before it.
//!
//! The loss is the mean of −log p over all tokens but each passage's first. Its interval treats passages as the samples.

mod page;
mod sentences;
mod settings;

use chainprobe_base::growing::Mark;
use serde::{Deserialize, Serialize};

use super::Subject;
use super::ablate::Parts;
use super::excerpts::{Excerpt, rank};
use super::generate::{Removed, Steered};
use super::setup::{Staged, Workspace};
use super::streaming::{Chunk, Log, Passage, Walk};
use crate::Result;
use crate::engine::{Batch, Results};
use crate::error::{require, set_to};
use crate::stats::{Estimate, RunningMean, argmax};

pub use sentences::{Compared, Preference};
pub use settings::Settings;

/// The file that has every passage's log-probabilities.
const FILE: &str = "passages.jsonl";
/// The result itself keeps the first passages, up to about this many tokens.
const KEPT_TOKENS: usize = 100_000;
/// How many of the first passages the page shows, and how many of the tokens that an edit hurts the most.
const SHOWN: usize = 20;

/// The result of the command `score`.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Outcome {
    /// The scores of the model, with its adapter and edits if it has any.
    #[serde(flatten)]
    pub scores: Scores,
    /// If there is an adapter, an edit or a loop: the scores with none of them.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub frozen: Option<Scores>,
    /// The loss less the frozen model's, paired by passage.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub loss_change: Option<Estimate>,
    /// The tokens whose log-probability falls the most from the frozen model's, at most one for each passage.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub hurt: Vec<Hurt>,
    /// How many passages were read.
    pub passage_count: usize,
    /// How many of them had more tokens than were read.
    pub cut: usize,
    /// How many tokens were scored.
    pub token_count: usize,
    /// The texts of the tokens of the first few passages.
    pub tokens: Vec<Vec<String>>,
    /// What was done to the model.
    pub edit: Edited,
}

/// One model's scores.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Scores {
    /// The first passages, up to 100,000 tokens. With pairs they are each pair's clean and corrupt sentence in turn.
    pub passages: Vec<Scored>,
    /// The mean of −log p, in nats for each token.
    pub loss: f64,
    /// The loss's 95% interval. `None` for a single passage.
    pub interval: Option<[f64; 2]>,
    /// Each pair's two sentences, if the setting `pairs` was given.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub pairs: Vec<Compared>,
}

/// A passage's tokens, with the log-probability of each but the first.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Scored {
    pub token_ids: Vec<u32>,
    pub logprobs: Vec<Option<f32>>,
}

/// A token that an edit makes less likely.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Hurt {
    pub passage: usize,
    pub position: usize,
    /// The frozen model's log-probability less the edited model's.
    pub fall: f32,
    /// The same for the tokens around it.
    pub excerpt: Excerpt,
}

/// What was done to the model, beside any adapter.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Edited {
    /// The heads, MLPs and neurons that were zeroed.
    #[serde(flatten)]
    pub parts: Parts,
    /// The dictionary's features that were zeroed.
    pub features: Vec<usize>,
    pub steered: Option<Steered>,
    pub removed: Option<Removed>,
}

/// What follows from an [`Outcome`].
#[derive(Debug, Clone, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Verdict {
    /// With pairs, how often the model prefers the clean sentence.
    pub preference: Option<Preference>,
    /// With pairs, the same of the frozen model.
    pub frozen_preference: Option<Preference>,
    /// With pairs, their mean change less the frozen model's.
    pub change_from_frozen: Option<Estimate>,
    /// Whether the passages or the pairs are too few for the intervals to hold.
    pub are_few: bool,
}

/// What has been found so far. Only `totals` grows with the corpus, and only for pairs.
#[derive(Default, Serialize, Deserialize)]
struct Tally {
    /// The subject's, and then the frozen model's if that differs.
    sides: Vec<SideTally>,
    loss_change: RunningMean,
    hurt: Vec<Hurt>,
    cut: usize,
    token_count: usize,
    written: Mark,
}

#[derive(Default, Serialize, Deserialize)]
struct SideTally {
    first: Vec<Scored>,
    loss: RunningMean,
    /// Each sentence's summed log-probability.
    totals: Vec<f64>,
}

/// The log-probabilities of a passage's tokens after its first.
type Logprobs = Vec<f32>;

fn sum(logprobs: &[f32]) -> f64 {
    logprobs.iter().copied().map(f64::from).sum()
}

fn ask(side: &Subject, batch: &mut Batch, ids: &[u32]) -> Result<impl FnOnce(&Results) -> Result<Logprobs> + use<>> {
    let run = side.prompt(batch, ids)?;
    let reads =
        (1..ids.len()).map(|next| batch.predict(run, next - 1, &ids[next..=next])).collect::<Result<Vec<_>>>()?;
    Ok(move |results: &Results| reads.into_iter().map(|read| Ok(results.get(read)?.logprobs[0])).collect())
}

/// Each passage's log-probabilities under each of some sides, which share their layers and so can share a batch.
fn together(sides: &[Subject], Chunk { items, done }: &Chunk<Passage>) -> Result<Vec<Vec<Logprobs>>> {
    sides[0].in_batches(items, done, |batch, passage| {
        let asked = sides.iter().map(|side| ask(side, batch, &passage.ids)).collect::<Result<Vec<_>>>()?;
        Ok(move |results: &Results| asked.into_iter().map(|finish| finish(results)).collect())
    })
}

fn logprobs(sides: &[Subject], chunk: &Chunk<Passage>) -> Result<Vec<Vec<Logprobs>>> {
    if sides[0].shape().band().is_none() {
        return together(sides, chunk);
    }
    let looped = together(&sides[..1], chunk)?;
    let frozen =
        together(&sides[1..], &Chunk { items: chunk.items, done: &|_| (chunk.done)(chunk.items.len() as f64) })?;
    Ok(looped.into_iter().zip(frozen).map(|(looped, frozen)| [looped, frozen].concat()).collect())
}

impl Tally {
    /// Counts a passage, and gives its line of [`FILE`].
    fn add(&mut self, subject: &Subject, passage: &Passage, by_side: &[Logprobs], keeps_totals: bool) -> String {
        let with_first = |logprobs: &Logprobs| [None].into_iter().chain(logprobs.iter().copied().map(Some)).collect();
        let scored = |logprobs: &Logprobs| Scored { token_ids: passage.ids.clone(), logprobs: with_first(logprobs) };
        self.sides.resize_with(by_side.len(), SideTally::default);
        for (side, logprobs) in self.sides.iter_mut().zip(by_side) {
            side.loss.add(-sum(logprobs), logprobs.len());
            side.first.extend((self.token_count + passage.index < KEPT_TOKENS).then(|| scored(logprobs)));
            side.totals.extend(keeps_totals.then(|| sum(logprobs)));
        }
        self.cut += usize::from(passage.is_cut);
        self.token_count += passage.ids.len() - 1;

        if let [own, frozen] = by_side {
            self.loss_change.add(sum(frozen) - sum(own), own.len());
            let fall_at = |position: usize| frozen[position - 1] - own[position - 1];
            let position = 1 + argmax((1..passage.ids.len()).map(fall_at));
            if let Some(fall) = (!own.is_empty()).then(|| fall_at(position)).filter(|&fall| fall > 0.0) {
                let excerpt = || Excerpt::around(position, &passage.ids, subject.tokenizer(), fall_at);
                let hurt = || Hurt { passage: passage.index, position, fall, excerpt: excerpt() };
                rank(&mut self.hurt, SHOWN, |hurt| hurt.fall, fall, hurt);
            }
        }

        #[derive(Serialize)]
        struct Line {
            passage: usize,
            #[serde(flatten)]
            scored: Scored,
            #[serde(skip_serializing_if = "Option::is_none")]
            frozen_logprobs: Option<Vec<Option<f32>>>,
        }
        let line = Line {
            passage: passage.index,
            scored: scored(&by_side[0]),
            frozen_logprobs: by_side.get(1).map(with_first),
        };
        serde_json::to_string(&line).unwrap_or_default() + "\n"
    }
}

/// The texts that are scored.
enum Source {
    Corpus(super::streaming::Passages),
    Pairs(sentences::Sentences),
}

impl Source {
    fn count(&self) -> usize {
        match self {
            Self::Corpus(passages) => passages.corpus.count,
            Self::Pairs(sentences) => sentences.count(),
        }
    }

    fn from<'a>(
        &'a self,
        first: usize,
        subject: &'a Subject,
    ) -> Result<Box<dyn Iterator<Item = Result<Passage>> + 'a>> {
        Ok(match self {
            Self::Corpus(passages) => Box::new(passages.from(first, subject)?),
            Self::Pairs(sentences) => Box::new(sentences.passages().skip(first).map(Ok)),
        })
    }
}

/// Scores the source. `subject` has the edits, and `is_edited` says whether there are any.
fn run(
    subject: &Subject,
    is_edited: bool,
    workspace: &Workspace,
    source: &Source,
    edit: Edited,
) -> Result<(Outcome, Staged)> {
    let frozen = (is_edited || !subject.is_frozen()).then(|| subject.frozen());
    let sides: Vec<Subject> = [subject.clone()].into_iter().chain(frozen).collect();
    let walk = Walk { subject, task: "Scoring", total: source.count(), chunk: subject.model.rows_per_pass() };
    let resumed =
        walk.saved::<Tally>().and_then(|saved| Some((Log::resume(workspace, FILE, &saved.1.written)?, saved)));
    let (mut log, start) = match resumed {
        Some(resumed) => resumed,
        None => (Log::start(workspace, FILE)?, Default::default()),
    };

    let passages = source.from(start.0, subject)?;
    let tally = walk.fold(
        start,
        passages,
        |passage| sides.len() * passage.ids.len(),
        |tally, chunk| {
            let found = chunk.items.iter().zip(logprobs(&sides, &chunk)?);
            let are_pairs = matches!(source, Source::Pairs(_));
            let lines: String =
                found.map(|(passage, by_side)| tally.add(subject, passage, &by_side, are_pairs)).collect();
            tally.written = log.append(lines.as_bytes())?;
            Ok(())
        },
    )?;
    require!(
        tally.token_count > 0,
        "no passage has a second token to score; {} gives each a first one",
        set_to("bos", "always")
    );

    let mut scores = tally.sides.into_iter().map(|SideTally { first, loss, totals }| {
        let Estimate { value, low, high } = loss.estimate();
        let pairs = if let Source::Pairs(sentences) = source { sentences.compared(&totals) } else { Vec::new() };
        Scores { passages: first, loss: value, interval: (low < high).then_some([low, high]), pairs }
    });
    let (Some(scores), frozen) = (scores.next(), scores.next()) else {
        return Err(crate::error::failure!("nothing was scored"));
    };
    let tokens =
        scores.passages.iter().take(SHOWN).map(|passage| subject.tokenizer().tokens(&passage.token_ids)).collect();
    let outcome = Outcome {
        loss_change: frozen.is_some().then(|| tally.loss_change.estimate()),
        scores,
        frozen,
        hurt: tally.hurt,
        passage_count: source.count(),
        cut: tally.cut,
        token_count: tally.token_count,
        tokens,
        edit,
    };
    Ok((outcome, log.finish()))
}
