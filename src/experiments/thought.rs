//! Does the model open a thought where its answer is scored? Some reasoning models do, whatever their template is told.

use super::Subject;
use crate::Result;
use crate::checkpoint::{Answer, Prompt, THOUGHT, Thinking};
use crate::engine::Results;
use crate::error::{require, set_to};

const CHECKED: usize = 8;

/// An error if thinking is off, and the likeliest first token of most replies opens a thought all the same.
pub(super) fn check(subject: &Subject, prompts: impl Iterator<Item = Prompt>) -> Result<()> {
    let tokenizer = subject.tokenizer();
    let Some(opening) = tokenizer.thought_token().filter(|_| tokenizer.prompting().thinking == Thinking::Off) else {
        return Ok(());
    };
    let conversations = prompts.filter(|prompt| tokenizer.is_conversation(prompt)).take(CHECKED);
    let tokenize = |prompt: Prompt| tokenizer.tokenize(subject.shape(), &prompt, &[Answer::Id(opening)]);
    let questions = conversations.map(tokenize).collect::<Result<Vec<_>>>()?;
    if questions.is_empty() {
        return Ok(());
    }
    let opens: Vec<bool> = subject.measure(
        "Checking that the model answers at once",
        &questions,
        |question| question.ids.len(),
        |batch, question| {
            let run = subject.prompt(batch, &question.ids)?;
            let next = batch.predict(run, question.ids.len() - 1, &[opening])?;
            Ok(move |results: &Results| Ok(results.get(next)?.top == opening))
        },
    )?;
    require!(
        2 * opens.iter().filter(|&&opens| opens).count() <= opens.len(),
        "the model begins with {} even with thinking off, where its answer would be scored. End `messages` with a turn of \
         the assistant's that closes a thought, or give {}",
        THOUGHT[0],
        set_to("thinking", "on")
    );
    Ok(())
}
