//! How many questions does the model get right, when it writes its answers out?
//!
//! Decoding is greedy, up to a newline or an end token. Any thinking or worked solution before the answer is skipped.

pub(crate) mod page;
mod settings;
mod verdict;

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use super::setup::Sample;
use super::{Subject, generate, thought};
use crate::Result;
use crate::checkpoint::{Checkpoint, Conversation, THOUGHT, Thinking};
use crate::engine::Decoding;
use crate::error::{require, set_to};
use crate::stats::overlap::Matching;
use crate::stats::{Estimate, bootstrap, mean, wilson};
use crate::tasks::questions::FINAL_ANSWER;
use crate::tasks::table::Rows;
use crate::tasks::{Order, Program};

pub use settings::Settings;
pub use verdict::{Fault, Flaw, Verdict};

/// The smallest default limit on the number of tokens generated.
const TOKENS: usize = 16;
/// Room after the longest accepted answer, so that a text which goes on is not cut to look like that answer.
const SPARE_TOKENS: usize = 4;
/// Extra tokens allowed for a worked solution and for thinking, as far as the context has room.
const WORKING_TOKENS: usize = 256;
const THINKING_TOKENS: usize = 1024;

pub(crate) const USUAL: Sample = Sample { chains: 3, order: Order::Level, depths: &[1, 2, 3, 4, 5, 6], n: 50 };

#[derive(Debug, Clone, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Outcome {
    /// The most tokens that the model could write, and the rule that it was scored by.
    pub tokens: usize,
    pub matching: Matching,
    /// The scores and answers of the model under study, with any adapter or loop.
    #[serde(flatten)]
    pub subject: Side,
    /// With an adapter or a loop: the frozen model on the same questions.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub frozen: Option<Side>,
    /// The subject's scores minus the frozen model's, with paired intervals.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub gain: Option<Summary>,
    /// With the setting `steer` or `remove`, the scores under those edits. All the other fields are of the unedited model.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub edited: Option<super::edited::Edited>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Side {
    #[serde(flatten)]
    pub summary: Summary,
    pub items: Vec<Item>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Summary {
    pub overall: Scores,
    /// The scores at each depth that any question has.
    pub depths: Vec<Scores>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Scores {
    pub depth: Option<usize>,
    pub n: usize,
    pub exact_match: Estimate,
    pub f1: Estimate,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Item {
    pub prompt: String,
    #[serde(flatten)]
    pub conversation: Conversation,
    /// Every accepted answer.
    pub answers: Vec<String>,
    pub depth: Option<usize>,
    /// The first line that the model wrote, after any thought or working.
    pub text: String,
    pub token_ids: Vec<u32>,
    /// Whether the answer ended with a newline or an end token, rather than at the token limit.
    pub ended: bool,
    pub exact_match: bool,
    pub f1: f64,
}

/// Some questions, ready to be put to a model.
pub(crate) struct Quiz {
    questions: Vec<Program>,
    /// Each question's tokens.
    prompts: Vec<Vec<u32>>,
    /// The decoding options, including the end tokens.
    decoding: Decoding,
    matching: Matching,
    /// Whether the model may think first.
    thinks: bool,
    /// Whether the prompts show worked solutions, so that the model will write one too.
    works: bool,
}

fn accepted(question: &Program) -> Vec<String> {
    let aliases = question.open.iter().flat_map(|open| &open.aliases);
    [&question.answer].into_iter().chain(aliases).cloned().collect()
}

/// Whether the answer is a number, and the prompt shows a worked solution that ends in one as GSM8K's do.
fn follows_solutions(question: &Program) -> bool {
    let is_number = |text: &str| text.trim().replace([',', '$'], "").parse::<f64>().is_ok();
    let ends_solution = |line: &str| line.split_once(FINAL_ANSWER).is_some_and(|(_, last)| is_number(last));
    is_number(&question.answer) && question.asked().texts().flat_map(str::lines).any(ends_solution)
}

impl Quiz {
    /// Tokenizes the questions. An error names each question that leaves no room for its answer.
    pub fn new(
        checkpoint: &Checkpoint,
        questions: &Rows<Program>,
        tokens: Option<usize>,
        matching: Option<Matching>,
    ) -> Result<Self> {
        let (tokenizer, shape) = (checkpoint.tokenizer(), checkpoint.architecture());
        let all = &questions.values;
        let prompts = questions.try_map(|question| tokenizer.to_answer(shape, &question.asked()))?;
        let in_conversation = all.iter().any(|question| tokenizer.is_conversation(&question.asked()));
        let thinks = in_conversation && tokenizer.prompting().thinking != Thinking::Off;
        let of_file = all.iter().find_map(|question| Some(question.open.as_ref()?.matching)).unwrap_or_default();
        let usual =
            if of_file == Matching::Strict && all.iter().all(follows_solutions) { Matching::Gsm8k } else { of_file };
        let matching = matching.unwrap_or(usual);
        let works = [usual, matching].contains(&Matching::Gsm8k)
            && all.iter().any(|question| question.asked().texts().any(|text| text.contains(FINAL_ANSWER)));

        // An answer may be written with a space before it or without.
        let length = |answer: &String| {
            Ok(tokenizer.ids(answer)?.len().max(tokenizer.ids(&format!(" {answer}"))?.len()) - tokenizer.ids("")?.len())
        };
        let longest = all.iter().flat_map(accepted).map(|answer| length(&answer)).collect::<Result<Vec<_>>>()?;
        let needed = longest.into_iter().max().unwrap_or(0) + SPARE_TOKENS;
        let room = (shape.context + 1).saturating_sub(prompts.values.iter().map(Vec::len).max().unwrap_or(0));
        let further = usize::from(thinks) * THINKING_TOKENS + usize::from(works) * WORKING_TOKENS;
        let tokens = tokens.unwrap_or((needed + further).min(room).max(needed).max(TOKENS));
        require!(
            tokens >= needed,
            "{} is too few for the longest accepted answer, which needs {needed}: its own, and {SPARE_TOKENS} to \
             show that the text ends there",
            set_to("tokens", tokens)
        );
        prompts.try_map(|ids| shape.check_room(ids.len(), tokens))?;

        let mut decoding = Decoding::default();
        decoding.tokens = tokens;
        decoding.stop = checkpoint.stop_tokens(in_conversation)?;
        Ok(Self { questions: all.clone(), prompts: prompts.values, decoding, matching, thinks, works })
    }

    /// The answer within all that the model wrote, and whether that answer got to its end. If the model never finished
    /// its thought or its working, the answer is blank.
    fn answer_in(&self, written: &str, is_in_thought: bool, has_stopped: bool) -> (String, bool) {
        let [opening, closing] = THOUGHT;
        let has_thought = self.thinks && (is_in_thought || written.trim_start().starts_with(opening));
        let mut rest = written;
        for mark in [has_thought.then_some(closing), self.works.then_some(FINAL_ANSWER)].into_iter().flatten() {
            rest = rest.split_once(mark).map_or("", |(_, after)| after.trim_start());
        }
        let (line, ended) = rest.split_once('\n').map_or((rest, has_stopped), |(line, _)| (line, true));
        let is_cut_short = !ended && (has_thought || self.works);
        (if is_cut_short { "" } else { line.trim() }.to_owned(), ended)
    }
}

/// Generates and scores an answer to each question. `seed` seeds the bootstrap.
pub(crate) fn run(subject: &Subject, quiz: &Quiz, seed: u64) -> Result<Outcome> {
    let Quiz { questions, prompts, decoding, matching, .. } = quiz;
    let tokenizer = subject.tokenizer();
    thought::check(subject, questions.iter().map(Program::asked))?;
    let mut writing = decoding.clone();
    if !quiz.thinks && !quiz.works {
        let tokens = 0..subject.shape().vocabulary as u32;
        writing.stop.extend(tokens.filter(|&token| tokenizer.decode(&[token]).contains('\n')));
    }

    let item = |((question, prompt), token_ids): ((&Program, &Vec<u32>), Vec<u32>)| {
        let has_stopped = token_ids.last().is_some_and(|last| decoding.stop.contains(last));
        let written = tokenizer.decode_after(prompt, &token_ids[..token_ids.len() - usize::from(has_stopped)]);
        let is_in_thought = quiz.thinks && tokenizer.opens_thought(&question.asked());
        let (text, ended) = quiz.answer_in(&written, is_in_thought, has_stopped);
        let answers = accepted(question);
        Item {
            prompt: question.prompt.clone(),
            conversation: question.conversation.clone(),
            depth: question.depth,
            ended,
            exact_match: matching.exact_match(&text, &answers),
            f1: matching.f1(&text, &answers),
            answers,
            text,
            token_ids,
        }
    };
    let side = |subject: &Subject, task: &str| -> Result<Side> {
        let written = generate::write(subject, task, prompts, &[], &writing)?;
        let items: Vec<Item> = questions.iter().zip(prompts).zip(written).map(item).collect();
        Ok(Side { summary: Summary::of(&items, |places| scores(&items, places, seed)), items })
    };
    let own = side(subject, "Answering")?;
    let frozen = (!subject.is_frozen()).then(|| side(&subject.frozen(), "Answering, frozen")).transpose()?;
    let gain =
        frozen.as_ref().map(|frozen| Summary::of(&own.items, |places| gains(&frozen.items, &own.items, places, seed)));
    Ok(Outcome { tokens: decoding.tokens, matching: *matching, subject: own, frozen, gain, edited: None })
}

impl Summary {
    /// Summarises the items. `estimate` gives the exact match and the F1 of the items at some indices.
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

/// The gains in exact match and F1, by a paired bootstrap: a question is drawn with both of its answers.
fn gains(before: &[Item], after: &[Item], places: &[usize], seed: u64) -> [Estimate; 2] {
    let measures: [fn(&Item) -> f64; 2] = [|item| f64::from(item.exact_match), |item| item.f1];
    measures.map(|of| resampled_mean(places, seed, |place| of(&after[place]) - of(&before[place])))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_answer_follows_any_thought_and_working_and_is_blank_if_those_are_cut_off() {
        let answer = |written: &str, [thinks, works]: [bool; 2], is_in_thought: bool| {
            let (questions, prompts, decoding, matching) = Default::default();
            Quiz { questions, prompts, decoding, matching, thinks, works }.answer_in(written, is_in_thought, false).0
        };
        assert_eq!(answer(" 5\n6", [false, false], false), "5");
        assert_eq!(answer("<think>\n4\n</think>\n\n5\n", [true, false], false), "5");
        assert_eq!(answer("4\n</think>5\n", [true, false], true), "5");
        assert_eq!(answer("5\n", [true, false], false), "5");
        assert_eq!(answer("5\n", [true, false], true), "");
        assert_eq!(answer("4\n#### 5\n#### 6\n", [false, true], false), "5");
        assert_eq!(answer("4\n#### 5", [false, true], false), "", "the number may go on");
    }
}
