//! The passages that go before a question: plain ones, HotpotQA's and MuSiQue's.

use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::table::Record;
use crate::Result;
use crate::error::{input, require};
use crate::random::Random;

/// How much of a MuSiQue paragraph is shown, in characters.
const PARAGRAPH: usize = 900;
/// How many distractor paragraphs are added to half of MuSiQue's training questions.
const DISTRACTORS: usize = 2;

/// HotpotQA's titled paragraphs, each a list of sentences.
#[derive(Deserialize)]
#[serde(untagged)]
enum Titled {
    /// The form in HotpotQA's original files.
    Pairs(Vec<(String, Vec<String>)>),
    /// The form on the Hugging Face hub.
    Columns { title: Vec<String>, sentences: Vec<Vec<String>> },
}

#[derive(Deserialize)]
struct Paragraph {
    idx: u64,
    title: String,
    paragraph_text: String,
}

#[derive(Deserialize)]
struct Hop {
    paragraph_support_idx: u64,
}

/// All the paragraphs of a `context` that is in HotpotQA's form.
pub(super) fn of_hotpot(record: &Record) -> Option<Vec<String>> {
    let paragraphs = match Titled::deserialize(record.get("context")?).ok()? {
        Titled::Pairs(pairs) => pairs,
        Titled::Columns { title, sentences } if title.len() == sentences.len() => {
            title.into_iter().zip(sentences).collect()
        }
        Titled::Columns { .. } => return None,
    };
    // Each sentence but the first starts with its space.
    Some(paragraphs.iter().map(|(title, sentences)| format!("[{title}]\n{}", sentences.concat())).collect())
}

/// The passages in a row's `context`, which is one passage or a JSON list of them.
pub(super) fn plain(record: &Record) -> Result<Vec<String>> {
    match record.get("context") {
        None => Ok(Vec::new()),
        Some(context) if context.is_array() => record.list("context"),
        Some(_) => Ok(vec![record.text("context")?]),
    }
}

/// A MuSiQue row's supporting paragraphs, shuffled, and for half of the rows the same with distractors. The draws
/// depend on the row's id alone.
pub(super) fn of_musique(record: &Record, id: &str) -> Result<(Vec<String>, Option<Vec<String>>)> {
    let all: Vec<Paragraph> = nested(record, "paragraphs")?;
    let hops: Vec<Hop> = nested(record, "question_decomposition")?;
    for Hop { paragraph_support_idx: index } in &hops {
        require!(all.iter().any(|paragraph| paragraph.idx == *index), "it has no paragraph {index}, which a hop needs");
    }
    let supports = |paragraph: &&Paragraph| hops.iter().any(|hop| hop.paragraph_support_idx == paragraph.idx);
    let (mut shown, mut others): (Vec<&Paragraph>, Vec<&Paragraph>) = all.iter().partition(supports);
    let written = |paragraphs: &[&Paragraph]| {
        let one = |Paragraph { title, paragraph_text, .. }: &Paragraph| {
            format!("[{title}]\n{}", paragraph_text.chars().take(PARAGRAPH).collect::<String>())
        };
        paragraphs.iter().copied().map(one).collect()
    };

    let mut random = Random::new(0, &format!("paragraphs of {id}"), &[]);
    random.shuffle(&mut shown);
    random.shuffle(&mut others);
    let mut padded: Vec<&Paragraph> = shown.iter().chain(others.iter().take(DISTRACTORS)).copied().collect();
    random.shuffle(&mut padded);
    Ok((written(&shown), (random.below(2) == 0).then(|| written(&padded))))
}

fn nested<T: DeserializeOwned>(record: &Record, column: &str) -> Result<Vec<T>> {
    let cell = record.get(column).ok_or_else(|| input!("`{column}` is empty or missing"))?;
    Vec::deserialize(cell).map_err(|e| input!("`{column}` is not a list as in MuSiQue's JSON Lines: {e}"))
}
