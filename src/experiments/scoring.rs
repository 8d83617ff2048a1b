//! Scoring answers of one or more tokens, and the accuracies that follow.

use serde::{Deserialize, Serialize};

use crate::Result;
use crate::checkpoint::{Architecture, Tokenizer};
use crate::engine::{Batch, Prediction, Read, Results, Run};
use crate::error::require;
use crate::programs::{Program, spaced};
use crate::stats::{argmax, wilson};

/// A program with the model's verdict on it.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Item {
    /// The program.
    #[serde(flatten)]
    pub program: Program,
    /// The log-probability of each candidate, summed over its tokens.
    pub logprobs: Vec<f32>,
    /// The id of the likeliest token after the prompt.
    pub top: u32,
    /// Whether every token of the answer is the likeliest in its turn.
    pub exact: bool,
    /// The tokens that the answer was scored as.
    pub answer_tokens: Vec<String>,
}

impl Item {
    /// Whether the answer is the likeliest candidate.
    pub fn chose_answer(&self) -> bool {
        argmax(&self.logprobs) == self.program.queried_chain()
    }
}

/// The accuracies at one depth, with their Wilson intervals.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Accuracy {
    /// `None` for programs that have no depth.
    pub depth: Option<usize>,
    /// The number of programs.
    pub n: usize,
    /// The share whose answer is the likeliest candidate; `None` if they have no other candidates.
    pub choice: Option<f64>,
    /// The interval of `choice`.
    pub choice_interval: Option<[f64; 2]>,
    /// The share whose answer is the likeliest in the whole vocabulary.
    pub exact: f64,
    /// The interval of `exact`.
    pub exact_interval: [f64; 2],
}

/// The distinct depths of some items, rising, each with its items.
pub(super) fn by_depth(items: &[Item]) -> Vec<(Option<usize>, Vec<&Item>)> {
    let mut groups = std::collections::BTreeMap::<_, Vec<_>>::new();
    items.iter().for_each(|item| groups.entry(item.program.depth).or_default().push(item));
    groups.into_iter().collect()
}

impl Accuracy {
    pub(super) fn new(depth: Option<usize>, items: &[&Item]) -> Self {
        let estimate = |right: fn(&Item) -> bool| wilson(&items.iter().map(|item| right(item)).collect::<Vec<_>>());
        let choice = items.iter().all(|item| item.logprobs.len() > 1).then(|| estimate(Item::chose_answer));
        let exact = estimate(|item| item.exact);
        Self {
            depth,
            n: items.len(),
            choice: choice.map(|choice| choice.value),
            choice_interval: choice.map(|choice| [choice.low, choice.high]),
            exact: exact.value,
            exact_interval: [exact.low, exact.high],
        }
    }
}

/// A prompt and some answers to it, in tokens.
pub(crate) struct Question {
    pub ids: Vec<u32>,
    pub answers: Vec<Vec<u32>>,
}

/// The model's verdict on a [`Question`].
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Scores {
    pub logprobs: Vec<f32>,
    top: u32,
    /// For each answer, whether it is the greedy continuation.
    greedy: Vec<bool>,
}

/// A question that has been put to a run.
pub(super) struct Asked<'a> {
    question: &'a Question,
    first: Read<Prediction>,
    /// Each answer's further tokens.
    rest: Vec<Vec<Read<Prediction>>>,
}

impl Question {
    /// The answers are scored exactly as given.
    pub fn new(tokenizer: &Tokenizer, shape: &Architecture, prompt: &str, answers: &[String]) -> Result<Self> {
        let (ids, is_whole) = tokenizer.leading_ids(prompt, shape.context)?;
        require!(is_whole, "a prompt of {} bytes does not fit the model's context of {}", prompt.len(), shape.context);
        require!(!ids.is_empty(), "a prompt has no tokens");
        let answers =
            answers.iter().map(|answer| tokenizer.continuation(prompt, &ids, answer)).collect::<Result<Vec<_>>>()?;
        let length = ids.len() + answers.iter().map(|answer| answer.len() - 1).max().unwrap_or(0);
        require!(length <= shape.context, "{length} tokens do not fit the model's context of {}", shape.context);
        Ok(Self { ids, answers })
    }

    /// A program with its candidates.
    pub fn of(tokenizer: &Tokenizer, shape: &Architecture, program: &Program) -> Result<Self> {
        require!(
            program.candidates.contains(&program.answer),
            "the answer {:?} is not among its program's candidates",
            program.answer
        );
        let answers: Vec<String> = program.candidates.iter().map(|candidate| spaced(candidate)).collect();
        Self::new(tokenizer, shape, &program.prompt, &answers).map_err(|error| match program.depth {
            Some(depth) => error.at(format_args!("a program of depth {depth}")),
            None => error.at(format_args!("the program with answer {:?}", program.answer)),
        })
    }

    /// `run` must be on this question's prompt. Each answer of several tokens is a branch of its own.
    pub(super) fn ask(&self, batch: &mut Batch, run: Run) -> Result<Asked<'_>> {
        let last = self.ids.len() - 1;
        let first = batch.predict(run, last, &self.answers.iter().map(|answer| answer[0]).collect::<Vec<_>>())?;
        let mut rest = Vec::new();
        for answer in &self.answers {
            let run = if answer.len() > 1 { batch.extend(run, &answer[..answer.len() - 1])? } else { run };
            rest.push((1..answer.len()).map(|i| batch.predict(run, last + i, &answer[i..=i])).collect::<Result<_>>()?);
        }
        Ok(Asked { question: self, first, rest })
    }

    pub(super) fn item(&self, tokenizer: &Tokenizer, program: &Program, scores: Scores) -> Item {
        let right = program.queried_chain();
        Item {
            program: program.clone(),
            logprobs: scores.logprobs,
            top: scores.top,
            exact: scores.greedy[right],
            answer_tokens: tokenizer.tokens(&self.answers[right]),
        }
    }
}

impl Asked<'_> {
    pub fn scores(&self, results: &Results) -> Result<Scores> {
        let first = results.get(self.first)?;
        let mut scores = Scores { logprobs: first.logprobs.clone(), top: first.top, greedy: Vec::new() };
        for ((answer, reads), logprob) in self.question.answers.iter().zip(&self.rest).zip(&mut scores.logprobs) {
            let mut greedy = answer[0] == first.top;
            for (&token, &read) in answer[1..].iter().zip(reads) {
                let next = results.get(read)?;
                *logprob += next.logprobs[0];
                greedy &= token == next.top;
            }
            scores.greedy.push(greedy);
        }
        Ok(scores)
    }
}
