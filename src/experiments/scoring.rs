//! Scoring answers of one or more tokens, and the accuracies that follow.

use serde::{Deserialize, Serialize};

use crate::Result;
use crate::checkpoint::{Architecture, Question, Tokenizer};
use crate::engine::{Batch, Prediction, Read, Results, Run};
use crate::error::require;
use crate::stats::{argmax, wilson};
use crate::tasks::Program;

/// A program with the model's scores on it.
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
    /// The text of the token `top`.
    pub(crate) top_token: Option<String>,
    /// Whether greedy decoding writes the answer, and does not go on to write a longer candidate.
    pub exact: bool,
    /// The tokens that the answer was scored as.
    pub answer_tokens: Vec<String>,
    /// The candidates `[short, long]` for which `long`'s tokens start with `short`'s, as `10` may start with `1`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(crate) extensions: Vec<[usize; 2]>,
}

impl Item {
    /// Whether the answer is the likeliest candidate.
    pub fn chose_answer(&self) -> bool {
        argmax(self.exclusive_logprobs()) == self.program.queried_chain()
    }

    /// Each candidate's log-probability, less the part in which the text goes on to be a longer candidate. Without that, a
    /// candidate could never be likelier than one that it starts with.
    fn exclusive_logprobs(&self) -> Vec<f32> {
        let extends = |short: usize, long: usize| self.extensions.contains(&[short, long]);
        let all = || 0..self.logprobs.len();
        let exclusive = |own: usize| {
            let is_next =
                |&long: &usize| extends(own, long) && !all().any(|mid| extends(own, mid) && extends(mid, long));
            let going_on: f32 =
                all().filter(is_next).map(|long| (self.logprobs[long] - self.logprobs[own]).exp()).sum();
            self.logprobs[own] + (1.0 - going_on).max(f32::EPSILON).ln()
        };
        if self.extensions.is_empty() { self.logprobs.clone() } else { all().map(exclusive).collect() }
    }

    /// The answer's log-probability less that of the likeliest other candidate, if there is one.
    pub(crate) fn margin(&self) -> Option<f32> {
        let right = self.program.queried_chain();
        let logprobs = self.exclusive_logprobs();
        let others = logprobs.iter().enumerate().filter(|&(index, _)| index != right);
        Some(logprobs.get(right)? - others.map(|(_, &logprob)| logprob).reduce(f32::max)?)
    }
}

/// The accuracies at one depth, with their Wilson intervals.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Accuracy {
    /// The programs' depth; `None` for programs that have none.
    pub depth: Option<usize>,
    /// The number of programs.
    pub n: usize,
    /// The share of programs whose answer is the likeliest candidate; `None` if they have no other candidates.
    pub choice: Option<f64>,
    /// The interval of `choice`.
    pub choice_interval: Option<[f64; 2]>,
    /// The share of programs whose answer is the likeliest in the whole vocabulary.
    pub exact: f64,
    /// The interval of `exact`.
    pub exact_interval: [f64; 2],
}

/// Groups items by depth, in rising order.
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

/// The model's scores on the answers of a [`Question`].
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Scores {
    pub logprobs: Vec<f32>,
    top: u32,
    /// For each answer, whether it is the greedy continuation.
    greedy: Vec<bool>,
}

/// The pending reads that score a [`Question`] in one run.
pub(super) struct Asked<'a> {
    question: &'a Question,
    first: Read<Prediction>,
    /// For each answer, the reads of its tokens after the first.
    rest: Vec<Vec<Read<Prediction>>>,
}

/// Tokenizes a program with its candidates.
pub(crate) fn question_of(tokenizer: &Tokenizer, shape: &Architecture, program: &Program) -> Result<Question> {
    require!(
        program.candidates.contains(&program.answer),
        "the answer {:?} is not among its program's candidates",
        program.answer
    );
    tokenizer.tokenize(shape, &program.asked(), &program.answers()).map_err(|error| match program.depth {
        Some(depth) => error.at(format_args!("a program of depth {depth}")),
        None => error.at(format_args!("the program with answer {:?}", program.answer)),
    })
}

/// Asks a batch for a question's scores. `run` must be on its prompt. Each answer of several tokens is a branch of its
/// own. An answer of no tokens stands for every text that does not start with another answer.
pub(super) fn ask_question<'a>(batch: &mut Batch, run: Run, question: &'a Question) -> Result<Asked<'a>> {
    let last = question.ids.len() - 1;
    let first_tokens: Vec<u32> = question.answers.iter().filter_map(|answer| answer.first().copied()).collect();
    let first = batch.predict(run, last, &first_tokens)?;
    let mut rest = Vec::new();
    for answer in &question.answers {
        let run = if answer.len() > 1 { batch.extend(run, &answer[..answer.len() - 1])? } else { run };
        rest.push((1..answer.len()).map(|i| batch.predict(run, last + i, &answer[i..=i])).collect::<Result<_>>()?);
    }
    Ok(Asked { question, first, rest })
}

pub(super) fn item_of(question: &Question, tokenizer: &Tokenizer, program: &Program, scores: Scores) -> Item {
    let right = program.queried_chain();
    let extensions = extensions_of(question);
    let goes_on = extensions.iter().any(|&[short, long]| short == right && scores.greedy[long]);
    Item {
        program: program.clone(),
        logprobs: scores.logprobs,
        top: scores.top,
        top_token: Some(tokenizer.token(scores.top)),
        exact: scores.greedy[right] && !goes_on,
        answer_tokens: tokenizer.tokens(&question.answers[right]),
        extensions,
    }
}

/// The answers `[short, long]` for which `long`'s tokens start with `short`'s.
fn extensions_of(question: &Question) -> Vec<[usize; 2]> {
    let mut found = Vec::new();
    for (long, tokens) in question.answers.iter().enumerate().filter(|(_, tokens)| tokens.len() > 1) {
        let starts = |own: &Vec<u32>| own.len() < tokens.len() && tokens.starts_with(own);
        found.extend(
            (0..question.answers.len()).filter(|&short| starts(&question.answers[short])).map(|short| [short, long]),
        );
    }
    found
}

impl Asked<'_> {
    pub fn scores(&self, results: &Results) -> Result<Scores> {
        let first = results.get(self.first)?;
        let mut scores = Scores { logprobs: first.logprobs.clone(), top: first.top, greedy: Vec::new() };
        let answers = &self.question.answers;
        let with_tokens = answers.iter().zip(&self.rest).filter(|(answer, _)| !answer.is_empty());
        for ((answer, reads), logprob) in with_tokens.zip(&mut scores.logprobs) {
            let mut greedy = answer[0] == first.top;
            for (&token, &read) in answer[1..].iter().zip(reads) {
                let next = results.get(read)?;
                *logprob += next.logprobs[0];
                greedy &= token == next.top;
            }
            scores.greedy.push(greedy);
        }
        if let Some(empty) = answers.iter().position(Vec::is_empty) {
            let of_others: f64 = scores.logprobs.iter().map(|&logprob| f64::from(logprob).exp()).sum();
            scores.logprobs.insert(empty, ((1.0 - of_others) as f32).max(f32::EPSILON).ln());
            scores.greedy.insert(empty, !scores.greedy.contains(&true));
        }
        Ok(scores)
    }
}
