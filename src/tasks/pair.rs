//! Pairs of prompts for activation patching, and the one-token counterfactuals of a program.

use serde::{Deserialize, Serialize};

use super::{Program, Programs, Spans};
use crate::checkpoint::{Answer, Conversation, Message, Prompt};
use crate::random::Random;

/// A clean and a corrupt prompt, with the answer that each should get.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Pair {
    /// The prompt that activations are patched from.
    pub clean: String,
    /// The prompt that the clean activations are patched into.
    pub corrupt: String,
    /// The clean prompt's answer, exactly as it is scored.
    pub answer: String,
    /// The rival answer that `answer` is compared with, exactly as it is scored.
    pub foil: String,
    /// The clean prompt's conversation, if it has one. `corrupt_messages` has the corrupt prompt's turns.
    #[serde(flatten)]
    conversation: Conversation,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    corrupt_messages: Vec<Message>,
}

impl Pair {
    pub(crate) fn as_scored(clean: &Prompt, corrupt: &Prompt, answer: String, foil: String) -> Self {
        Self {
            clean: clean.text.clone(),
            corrupt: corrupt.text.clone(),
            answer,
            foil,
            conversation: clean.conversation.clone(),
            corrupt_messages: corrupt.conversation.messages.clone(),
        }
    }
}

/// A pair as its author wrote it, before any leading space is added to its answers.
#[derive(Debug, Clone, PartialEq, Serialize)]
pub(crate) struct WrittenPair {
    pub clean: Prompt,
    pub corrupt: Prompt,
    /// One answer, or several single-token answers whose probabilities are added.
    pub answers: Vec<Answer>,
    pub foils: Vec<Answer>,
}

impl WrittenPair {
    pub fn new(clean: Prompt, corrupt: Prompt, answer: &str, foil: &str) -> Self {
        let text = |text: &str| vec![Answer::Text(text.to_owned())];
        Self::of(clean, corrupt, text(answer), text(foil))
    }

    /// Makes a pair. If either prompt is a conversation, both become conversations.
    pub fn of(clean: Prompt, corrupt: Prompt, answers: Vec<Answer>, foils: Vec<Answer>) -> Self {
        if clean.is_plain() && corrupt.is_plain() {
            return Self { clean, corrupt, answers, foils };
        }
        Self { clean: clean.into_conversation(), corrupt: corrupt.into_conversation(), answers, foils }
    }
}

/// The one token in which a program's corrupt version differs.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Change {
    /// The queried chain's root becomes an unused one, which is the foil.
    Value,
    /// The queried chain's line of this level points into another chain, whose root is the foil.
    Pointer(usize),
}

impl Change {
    /// The level of the line that changes.
    pub fn level(self) -> usize {
        match self {
            Self::Value => 1,
            Self::Pointer(level) => level,
        }
    }
}

impl Programs {
    /// The pair for the program of this index, with the chain that a changed pointer leads into. `None` if the
    /// change would need a root where all are used, or turn a backward reference into a forward one.
    pub(crate) fn corrupt(
        &self,
        program: &Program,
        spans: &Spans,
        change: Change,
        index: usize,
    ) -> Option<(WrittenPair, Option<usize>)> {
        let queried = program.queried_chain();
        let level = change.level();
        let line = spans.line(queried, level);
        let mut options: Vec<(&String, &String, Option<usize>)> = match change {
            Change::Value => {
                let words: Vec<&str> = program.prompt.split(|c: char| !c.is_alphabetic()).collect();
                let is_used = |root: &str| {
                    if root.chars().all(char::is_alphabetic) {
                        words.contains(&root)
                    } else {
                        program.prompt.contains(root)
                    }
                };
                let roots = self.roots_for(&program.lines[line.index]);
                roots.iter().filter(|root| !is_used(root)).map(|root| (root, root, None)).collect()
            }
            Change::Pointer(_) => {
                let parent = |chain| spans.line(chain, level - 1).index;
                let fits =
                    |&chain: &usize| chain != queried && (parent(chain) < line.index || parent(queried) > line.index);
                let option = |chain| (&program.lines[parent(chain)].name, &program.candidates[chain], Some(chain));
                (0..spans.chains).filter(fits).map(option).collect()
            }
        };
        let mut random = Random::new(self.design.seed, "corruption", &[spans.depth, level, index]);
        let (word, foil, other) = (!options.is_empty()).then(|| random.take(&mut options))?;
        let mut corrupt = program.prompt.clone();
        corrupt.replace_range(line.value_bytes.clone(), word);
        let clean = program.asked();
        let corrupt = clean.with_text(&corrupt);
        Some((WrittenPair::new(clean, corrupt, &program.answer, foil), other))
    }
}
