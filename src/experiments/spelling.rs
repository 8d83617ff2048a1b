//! Checks whether the model would rather *spell* the answers the other way: with a leading space, or without one. The
//! wrong spelling makes every number wrong, and nothing else would show it.

use serde::{Deserialize, Serialize};

use super::{Question, Subject, thought};
use crate::Result;
use crate::checkpoint::{Answer, AnswerSpace, Prompt};
use crate::engine::Results;
use crate::error::{require, set_to};
use crate::experiments::scoring::ask_question;

/// The most prompts that are checked. They are spread evenly over all.
const MOST: usize = 200;
/// A spelling counts as far likelier than the other at this many times its probability.
pub(crate) const FAR: f32 = 10.0;
/// The model prefers a far likelier spelling if it also has this probability, which mere guessing does not give.
const PROBABLE: f32 = 0.05;

/// The answers that are far likelier in the other spelling.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct OtherSpelling {
    pub checked: usize,
    pub likelier: usize,
    /// The answer that gains the most, as it was scored and in the other spelling.
    pub scored: Spelt,
    pub other: Spelt,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Spelt {
    pub text: String,
    pub logprob: f32,
}

/// A prompt with its answer as it is scored, and then in the other spelling. `None` if there is no other.
fn both_ways(subject: &Subject, prompt: &Prompt, answer: &Answer) -> Option<Question> {
    let tokenize = |answers: &[Answer]| subject.tokenizer().tokenize(subject.shape(), prompt, answers).ok();
    let as_scored = tokenize(std::slice::from_ref(answer))?;
    let scored = &as_scored.spellings[0];
    let bare = scored.strip_prefix(' ').unwrap_or(scored);
    if as_scored.moved_space || matches!(answer, Answer::Id(_)) || bare.starts_with(char::is_whitespace) {
        return None;
    }
    let other = if bare == scored { format!(" {bare}") } else { bare.to_owned() };
    // A word that would merge with the prompt can still be a token of its own.
    let alone = || subject.tokenizer().one_token(&other).ok().map(Answer::Id);
    tokenize(&[answer.clone(), Answer::Exact(other.clone())]).or_else(|| tokenize(&[answer.clone(), alone()?]))
}

/// Checks the spelling of each (prompt, right answer). `None` if no answer is far likelier the other way.
///
/// If the model prefers the other spelling for most answers, and the user has not chosen one, that is an error.
pub(crate) fn check(subject: &Subject, cases: &[(Prompt, Answer)]) -> Result<Option<OtherSpelling>> {
    let sample = cases.iter().step_by(cases.len().div_ceil(MOST).max(1));
    thought::check(subject, sample.clone().map(|(prompt, _)| prompt.clone()))?;
    let questions: Vec<Question> = sample.filter_map(|(prompt, answer)| both_ways(subject, prompt, answer)).collect();
    let logprobs = subject.measure(
        "Checking the answers' spelling",
        &questions,
        |question| question.ids.len(),
        |batch, question| {
            let run = subject.prompt(batch, &question.ids)?;
            let asked = ask_question(batch, run, question)?;
            Ok(move |results: &Results| Ok(asked.scores(results)?.logprobs))
        },
    )?;
    let gain = |index: &usize| logprobs[*index][1] - logprobs[*index][0];
    let likelier: Vec<usize> = (0..questions.len()).filter(|index| gain(index) > FAR.ln()).collect();
    let clearest = likelier.iter().max_by(|a, b| gain(a).total_cmp(&gain(b)));
    let Some(&clearest) = clearest else { return Ok(None) };
    let [scored, other] =
        [0, 1].map(|way| Spelt { text: questions[clearest].spellings[way].clone(), logprob: logprobs[clearest][way] });

    let preferred = likelier.iter().filter(|&&index| logprobs[index][1] > PROBABLE.ln()).count();
    let is_chosen = subject.tokenizer().prompting().answer_space != AnswerSpace::Auto;
    let [of_scored, of_other] = [&scored, &other].map(|own| if own.text.starts_with(' ') { "always" } else { "never" });
    require!(
        is_chosen || 2 * preferred <= questions.len(),
        "the model would spell {preferred} of the {} answers checked otherwise, such as {:?} at {:.2} against {:?} at {:.2}. Give \
         {} for its spelling, with no space written before the answers, or {} \
         to keep this one",
        questions.len(),
        other.text,
        other.logprob,
        scored.text,
        scored.logprob,
        set_to("answer_space", of_other),
        set_to("answer_space", of_scored)
    );
    Ok(Some(OtherSpelling { checked: questions.len(), likelier: likelier.len(), scored, other }))
}
