//! Pairs of prompts for patching, and the one-token counterfactuals of a program.

use serde::{Deserialize, Serialize};

use super::{Program, Programs, Spans, spaced};
use crate::checkpoint::Answer;
use crate::random::Random;

/// A clean and a corrupt prompt, with the answer that each should get.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Pair {
    /// The prompt whose activations are restored.
    pub clean: String,
    /// The prompt that they are restored into.
    pub corrupt: String,
    /// The clean prompt's answer, exactly as it is scored.
    pub answer: String,
    /// What the answer is compared with, exactly as it is scored.
    pub foil: String,
}

impl Pair {
    /// An answer or foil that starts with no white space gets a leading space.
    pub fn new(clean: &str, corrupt: &str, answer: &str, foil: &str) -> Self {
        Self { clean: clean.into(), corrupt: corrupt.into(), answer: spaced(answer), foil: spaced(foil) }
    }
}

/// A pair as its author wrote it, before it is settled how its answers are spelt.
#[derive(Debug, Clone, PartialEq, Serialize)]
pub(crate) struct WrittenPair {
    pub clean: String,
    pub corrupt: String,
    /// One, or several tokens whose probabilities are added.
    pub answers: Vec<Answer>,
    pub foils: Vec<Answer>,
}

impl WrittenPair {
    pub fn new(clean: &str, corrupt: &str, answer: &str, foil: &str) -> Self {
        let text = |text: &str| vec![Answer::Text(text.to_owned())];
        Self { clean: clean.into(), corrupt: corrupt.into(), answers: text(answer), foils: text(foil) }
    }
}

impl From<&Pair> for WrittenPair {
    fn from(pair: &Pair) -> Self {
        // As text, an answer that has its space keeps it, and the prompt gives up a second one.
        let as_scored = |text: &String| {
            vec![if text.starts_with(' ') { Answer::Text(text.clone()) } else { Answer::Exact(text.clone()) }]
        };
        Self {
            clean: pair.clean.clone(),
            corrupt: pair.corrupt.clone(),
            answers: as_scored(&pair.answer),
            foils: as_scored(&pair.foil),
        }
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
        Some((WrittenPair::new(&program.prompt, &corrupt, &program.answer, foil), other))
    }
}
