//! A stand-in for a corpus: passages that a pretrained model writes.

mod page;
mod settings;

use serde::{Deserialize, Serialize};

use crate::Result;
use crate::experiments::lab::vocabulary::Vocabulary;
use crate::experiments::{Journal, Subject, passages};

pub use settings::Settings;

/// The name of the sampled text's file in the result's folder.
pub(crate) const FILE: &str = "corpus.txt";

#[derive(Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Outcome {
    pub passages: usize,
    /// The number of words, as the tokenizer of the task `text` splits them.
    pub words: usize,
}

/// Samples `count` passages of `length` tokens. The returned text has one passage on each line.
pub(crate) fn run(subject: &Subject, cache: &dyn Journal, count: usize, length: usize) -> Result<(Outcome, String)> {
    let line = |ids: &Vec<u32>| {
        let documents = ids.split(|&id| Some(id) == subject.shape().document_start);
        let text = documents.map(|ids| subject.model.tokenizer().decode(ids)).collect::<Vec<_>>().join(" ");
        text.split(|c: char| c.is_whitespace() || c.is_control())
            .filter(|word| !word.is_empty())
            .collect::<Vec<_>>()
            .join(" ")
    };
    let lines: Vec<String> = passages::sampled(subject, cache, "corpus", count, length)?.iter().map(line).collect();
    Ok((Outcome { passages: count, words: Vocabulary::split(&lines.join(" "))?.len() }, lines.join("\n") + "\n"))
}
