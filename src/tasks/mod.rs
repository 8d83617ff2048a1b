//! Reference-chain programs: their text, their tokens, their counterfactuals, and users' files of them.
//!
//! A program has some chains of equal depth. A chain's level-1 line binds a name to a *root*, and its level-k line
//! binds a new name to the name of level k − 1. That right-hand side is the line's *pointer*. Facts are
//! chains too, whose lines have relations.

mod contexts;
pub(crate) mod corpus;
mod facts;
mod format;
mod generate;
pub(crate) mod labels;
mod pair;
pub(crate) mod passages;
pub(crate) mod positions;
pub(crate) mod prompts;
pub(crate) mod questions;
mod spans;
pub(crate) mod table;
mod unseen;
pub(crate) mod user;

use serde::{Deserialize, Serialize};

use crate::checkpoint::{Answer, Conversation, Prompt, Tokenizer};

pub use format::Format;
pub(crate) use generate::ROOTS;
pub use generate::{Design, Order, Programs, TaskKind};
pub use labels::{Labelled, Labels};
pub(crate) use pair::WrittenPair;
pub use pair::{Change, Pair};
pub use positions::{SpanList, positions_of};
pub(crate) use spans::Span;
pub use spans::Spans;
pub use user::read_programs;

/// A prompt with its right answer.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Program {
    /// The text that the model reads. In a conversation, it is the last user turn.
    pub prompt: String,
    #[serde(flatten)]
    pub(crate) conversation: Conversation,
    /// The queried chain's root, without the space that precedes it when it is scored.
    pub answer: String,
    /// Each chain's root. If a user's program lists no candidates, its answer is the only one.
    pub candidates: Vec<String>,
    /// Each candidate's token, if the user gave ids in place of text.
    #[serde(default, rename = "candidate_ids", skip_serializing_if = "Vec::is_empty")]
    pub(crate) token_ids: Vec<u32>,
    /// The number of lines in a chain, if it is known.
    pub depth: Option<usize>,
    /// The name that is asked for, if it is known.
    pub query: Option<String>,
    /// The lines in the prompt's order, if they are known. The lines of few-shot examples are left out.
    pub lines: Vec<Line>,
    /// Extra data for an open question, whose answer is generated rather than chosen.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) open: Option<questions::Open>,
}

/// One binding of a program.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Line {
    /// The name that is bound.
    pub name: String,
    /// The right-hand side: a root at level 1, and at higher levels the parent line's name.
    pub value: String,
    /// The line's chain, from 0.
    pub chain: usize,
    /// The line's level, from 1.
    pub level: usize,
    /// In a fact, what the value is to the name, such as `author`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub relation: Option<String>,
}

impl Program {
    /// A prompt of your own. The answer must be one of the candidates, and each is scored after one space,
    /// unless the prompt ends in a newline or a tab.
    pub fn new(prompt: &str, answer: &str, candidates: &[&str]) -> Self {
        let candidates = candidates.iter().map(|&candidate| candidate.into()).collect();
        Self {
            prompt: prompt.into(),
            conversation: Conversation::default(),
            answer: answer.into(),
            candidates,
            token_ids: Vec::new(),
            depth: None,
            query: None,
            lines: Vec::new(),
            open: None,
        }
    }

    /// The program's prompt, within its conversation if it has one.
    pub(crate) fn asked(&self) -> Prompt {
        Prompt { text: self.prompt.clone(), conversation: self.conversation.clone() }
    }

    /// The program's candidates, as answers to score.
    pub(crate) fn answers(&self) -> Vec<Answer> {
        if self.token_ids.len() == self.candidates.len() {
            return self.token_ids.iter().copied().map(Answer::Id).collect();
        }
        self.candidates.iter().cloned().map(Answer::Text).collect()
    }

    /// The program's prompt with its right answer, if that answer is among the candidates.
    pub(crate) fn case(&self) -> Option<(Prompt, Answer)> {
        Some((self.asked(), self.answers().into_iter().nth(self.queried_chain())?))
    }

    /// As [`Program::case`], but a question's answer is followed by a newline, or in a conversation by the turn's end.
    pub(crate) fn training_case(&self, tokenizer: &Tokenizer) -> Option<(Prompt, Answer)> {
        let Some(open) = &self.open else { return self.case() };
        let prompt = self.asked().with_text(open.training_prompt.as_ref().unwrap_or(&self.prompt));
        let turn_end = tokenizer.is_conversation(&prompt).then(|| tokenizer.written_turn_end()).flatten();
        Some((prompt, Answer::Text(format!("{}{}", self.answer, turn_end.unwrap_or("\n")))))
    }

    pub(crate) fn is_on_facts(&self) -> bool {
        self.lines.iter().any(|line| line.relation.is_some())
    }

    /// The chain whose root is the answer.
    pub(crate) fn queried_chain(&self) -> usize {
        self.candidates.iter().position(|candidate| *candidate == self.answer).unwrap_or(0)
    }
}

/// A word with a space before it, unless it starts with white space.
pub(crate) fn spaced(answer: &str) -> String {
    if answer.starts_with(char::is_whitespace) { answer.to_owned() } else { format!(" {answer}") }
}
