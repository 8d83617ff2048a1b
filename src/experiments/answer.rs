//! How many questions does the model get right, when it writes its answers out?
//!
//! It writes greedily, for at most 16 tokens, up to a newline or an end token.

use std::collections::BTreeSet;

use clap::Args;
use serde::{Deserialize, Serialize};

use super::setup::values::List;
use super::setup::{Caller, Experiment, Job, Measuring, Product, ProgramSettings, Sample, Sampled, Session, pick};
use super::{Subject, generate, on_all_threads};
use crate::Result;
use crate::checkpoint::Checkpoint;
use crate::engine::Decoding;
use crate::stats::overlap::{exact_match, f1};
use crate::stats::{Estimate, bootstrap, mean, wilson};
use crate::tasks::questions::Asking;
use crate::tasks::table::Rows;
use crate::tasks::{Order, Program, questions};

pub(crate) const TOKENS: usize = 16;
pub(crate) const USUAL: Sample = Sample { chains: 3, order: Order::Level, depths: &[1, 2, 3, 4, 5, 6], n: 50 };

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Outcome {
    #[serde(flatten)]
    pub subject: Side,
    /// With an adapter or a loop: the frozen model on the same questions, and the subject's scores less its own.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub frozen: Option<Side>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub gain: Option<Summary>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Side {
    #[serde(flatten)]
    pub summary: Summary,
    pub items: Vec<Item>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Summary {
    pub overall: Scores,
    /// For each depth that any question has.
    pub depths: Vec<Scores>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Scores {
    pub depth: Option<usize>,
    pub n: usize,
    pub exact_match: Estimate,
    pub f1: Estimate,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Item {
    pub prompt: String,
    /// All that are accepted.
    pub answers: Vec<String>,
    pub depth: Option<usize>,
    /// What the model wrote before any newline.
    pub text: String,
    pub token_ids: Vec<u32>,
    /// Whether it got to a newline or an end token.
    pub ended: bool,
    pub exact_match: bool,
    pub f1: f64,
}

/// How to write answers with this model.
pub(crate) fn decoding(checkpoint: &Checkpoint) -> Result<Decoding> {
    Ok(Decoding { tokens: TOKENS, stop: checkpoint.end_tokens()?, ..Decoding::default() })
}

/// An error names each question that leaves no room for its answer.
pub(crate) fn check_room(checkpoint: &Checkpoint, questions: &Rows<Program>) -> Result<()> {
    let fits =
        |question: &Program| checkpoint.tokenizer().to_answer(checkpoint.architecture(), &question.prompt, TOKENS);
    questions.try_map(fits).map(drop)
}

/// `decoding` has the end tokens. `seed` is that of the bootstrap.
pub(crate) fn run(subject: &Subject, questions: &[Program], decoding: &Decoding, seed: u64) -> Result<Outcome> {
    let tokenizer = subject.tokenizer();
    let shape = subject.shape();
    let prompts = on_all_threads(questions, |question| tokenizer.to_answer(shape, &question.prompt, TOKENS))?;
    let newlines = (0..shape.vocabulary as u32).filter(|&token| tokenizer.decode(&[token]).contains('\n'));
    let to_newline = Decoding { stop: newlines.chain(decoding.stop.clone()).collect(), ..decoding.clone() };

    let item = |((question, prompt), token_ids): ((&Program, &Vec<u32>), Vec<u32>)| {
        let ends_with = |tokens: &[u32]| token_ids.last().is_some_and(|last| tokens.contains(last));
        let text =
            tokenizer.decode_after(prompt, &token_ids[..token_ids.len() - usize::from(ends_with(&decoding.stop))]);
        let text = text.split('\n').next().unwrap_or_default().trim().to_owned();
        let aliases = question.open.iter().flat_map(|open| &open.aliases);
        let answers: Vec<String> = [&question.answer].into_iter().chain(aliases).cloned().collect();
        Item {
            prompt: question.prompt.clone(),
            depth: question.depth,
            ended: ends_with(&to_newline.stop),
            exact_match: exact_match(&text, &answers),
            f1: f1(&text, &answers),
            answers,
            text,
            token_ids,
        }
    };
    let side = |subject: &Subject, task: &str| -> Result<Side> {
        let written = generate::write(subject, task, &prompts, &[], &to_newline)?;
        let items: Vec<Item> = questions.iter().zip(&prompts).zip(written).map(item).collect();
        Ok(Side { summary: Summary::of(&items, |places| scores(&items, places, seed)), items })
    };
    let own = side(subject, "Answering")?;
    let frozen = (!subject.is_frozen()).then(|| side(&subject.frozen(), "Answering, frozen")).transpose()?;
    let gain =
        frozen.as_ref().map(|frozen| Summary::of(&own.items, |places| gains(&frozen.items, &own.items, places, seed)));
    Ok(Outcome { subject: own, frozen, gain })
}

impl Summary {
    /// `estimate` gives the exact match and the F1 of the items at some places.
    fn of(items: &[Item], estimate: impl Fn(&[usize]) -> [Estimate; 2]) -> Self {
        let at = |depth: Option<usize>| {
            let places: Vec<usize> =
                (0..items.len()).filter(|&at| depth.is_none() || items[at].depth == depth).collect();
            let [exact_match, f1] = estimate(&places);
            Scores { depth, n: places.len(), exact_match, f1 }
        };
        let depths: BTreeSet<usize> = items.iter().filter_map(|item| item.depth).collect();
        Self { overall: at(None), depths: depths.into_iter().map(Some).map(at).collect() }
    }
}

fn resampled_mean(places: &[usize], seed: u64, value: impl Fn(usize) -> f64) -> Estimate {
    bootstrap(&[places], seed, |drawn| mean(drawn[0].iter().map(|&&place| value(place))))
}

fn scores(items: &[Item], places: &[usize], seed: u64) -> [Estimate; 2] {
    let are_right: Vec<bool> = places.iter().map(|&place| items[place].exact_match).collect();
    [wilson(&are_right), resampled_mean(places, seed, |place| items[place].f1)]
}

/// By the paired bootstrap: a question is drawn with both of its answers.
fn gains(before: &[Item], after: &[Item], places: &[usize], seed: u64) -> [Estimate; 2] {
    let measures: [fn(&Item) -> f64; 2] = [|item| f64::from(item.exact_match), |item| item.f1];
    measures.map(|of| resampled_mean(places, seed, |place| of(&after[place]) - of(&before[place])))
}

#[derive(Args, Serialize, Clone)]
#[command(mut_arg("task", |task| task.default_value("facts")))]
#[command(mut_arg("programs", |programs| programs.help(
    "Your own questions instead: a table with `question` or `prompt`, and `answer` or `answers`; or MuSiQue's rows"
)))]
#[command(after_help = format!(
    "By default: {} questions on facts at each of {} hops.\n\n\
     Example:\n  chainprobe answer --model smollm2-135m --depths 1-3 --n 20",
    USUAL.n,
    USUAL.depths()
))]
pub(crate) struct AnswerSettings {
    /// The numbers of hops to test: 1,2,4 or 1-6 or 1:7
    #[arg(long, value_name = "LIST", alias = "depth")]
    pub depths: Option<List>,
    #[command(flatten)]
    #[serde(flatten)]
    pub source: ProgramSettings,
    #[command(flatten)]
    #[serde(flatten)]
    pub measuring: Measuring,
}

impl AnswerSettings {
    fn questions(&mut self, session: &Session) -> Result<Sampled> {
        let checkpoint = &*session.checkpoint;
        let Some(path) = self.source.programs.clone() else {
            return self.source.sample(checkpoint, session.seed, &mut self.depths, &USUAL);
        };
        let columns = self.source.table.columns();
        let given = questions::read(path.as_ref(), &columns, Asking::of(path.as_ref(), &columns))?;
        let supply = self.source.supply_of(checkpoint, session.seed, &USUAL, || Ok(Some(given.clone())))?;
        let programs = pick(&given, self.depths.as_ref().map(|list| &*list.0), self.source.n)?;
        Ok(Sampled { supply, programs })
    }
}

impl Experiment for AnswerSettings {
    fn prepare(mut self, caller: &Caller) -> Result<Job> {
        let session = Session::measuring(caller, &mut self.measuring)?;
        let seed = session.seed;
        let sampled = self.questions(&session)?;
        check_room(&session.checkpoint, &sampled.programs)?;
        let decoding = decoding(&session.checkpoint)?;
        let draft = session.draft("answer", &self)?.measuring(&sampled)?.depends("stop", &decoding.stop)?;
        draft.on_subject(move |subject| {
            let outcome = run(subject, &sampled.programs.values, &decoding, seed)?;
            Product::of(&outcome)?.with_field("rows", sampled.programs.selection())
        })
    }
}
