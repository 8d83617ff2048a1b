//! Users' files of questions whose answers are written out, MuSiQue's rows among them.

use std::path::Path;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::Program;
use super::table::{self, Columns, Need, Record, Rows};
use super::unseen::{CHARACTERS, FIRST_SPACE};
use super::user::{PROMPT, whole_number};
use crate::Result;
use crate::error::{input, require};
use crate::random::Random;

/// How much of a paragraph is shown, in characters.
const PARAGRAPH: usize = 900;
/// How many other paragraphs half of the training questions get.
const DISTRACTORS: usize = 2;

const ANSWER: Need = Need::required(&[("answer", &["target", "attribute"]), ("answers", &[])]);
const QUESTION: [Need; 9] = [
    Need::required(&[("question", &[])]),
    ANSWER,
    Need::optional(&[("answer_aliases", &["aliases"])]),
    Need::optional(&[("depth", &["hops"])]),
    Need::optional(&[("answerable", &[])]),
    Need::optional(&[("context", &["passage", "paragraph", "text"])]),
    Need::optional(&[("id", &[])]),
    Need::optional(&[("paragraphs", &[])]),
    Need::optional(&[("question_decomposition", &[])]),
];
const WHOLE_PROMPT: [Need; 5] = [
    PROMPT,
    ANSWER,
    Need::optional(&[("answer_aliases", &["aliases"])]),
    Need::optional(&[("depth", &["hops"])]),
    Need::optional(&[("answerable", &[])]),
];

/// What a program has besides, if its answer is written out and not chosen.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Open {
    /// Other answers that count as right.
    pub aliases: Vec<String>,
    /// The prompt that it is trained on, if that is another.
    pub training_prompt: Option<String>,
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

/// What a file asks with, by its columns and by `--columns`.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Asking {
    Prompts,
    Questions,
    /// A `question`, beside a column such as `text` that could be the prompt or the question's context.
    Either,
    Neither,
}

impl Asking {
    pub fn of(path: &Path, columns: &Columns) -> Self {
        if columns.names("prompt") || columns.names("question") {
            return if columns.names("prompt") { Self::Prompts } else { Self::Questions };
        }
        let names = table::column_names(path, &[ANSWER]);
        let has = |own: &str| names.iter().any(|name| name == own);
        let may_have_prompts = names.iter().any(|name| PROMPT.known_as(name).is_some());
        match (has("question") && !has("prompt"), may_have_prompts) {
            (true, true) => Self::Either,
            (true, false) => Self::Questions,
            (false, true) => Self::Prompts,
            (false, false) => Self::Neither,
        }
    }
}

/// Rows that are marked as unanswerable, or have an empty list of answers, are left out.
pub(crate) fn read(path: &Path, columns: &Columns, asking: Asking) -> Result<Rows<Program>> {
    let needs = if asking == Asking::Prompts { &WHOLE_PROMPT[..] } else { &QUESTION };
    let all =
        table::read(path, needs, columns, |record| if is_answerable(record)? { question(record) } else { Ok(None) })?;
    let Rows { file, places, values, mut notes } = all.filter(Option::is_some);
    require!(!values.is_empty(), "{file} has no answerable question");
    if values.len() < all.values.len() {
        notes.push(format!(
            "{} of {file}'s {} rows are unanswerable, and were left out.",
            all.values.len() - values.len(),
            all.values.len()
        ));
    }
    let rows: Rows<Program> = Rows { file, places, values: values.into_iter().flatten().collect(), notes };
    Ok(rows.noting(&CHARACTERS, |row| vec![&row.prompt]).noting(&FIRST_SPACE, |row| vec![&row.prompt]))
}

fn is_answerable(record: &Record) -> Result<bool> {
    let Some(_) = record.get("answerable") else { return Ok(true) };
    match record.text("answerable")?.trim().to_lowercase().as_str() {
        "true" | "1" => Ok(true),
        "false" | "0" => Ok(false),
        other => Err(input!("`answerable` must be true or false, not {other:?}")),
    }
}

/// The accepted answers in a cell: one, a list, or as in SQuAD the `text` of an object or of each in a list.
fn accepted(record: &Record, column: &str) -> Result<Vec<String>> {
    fn texts(value: &Value) -> Option<Vec<String>> {
        match value {
            Value::Object(inner) => texts(inner.get("text")?),
            Value::Array(items) => Some(items.iter().map(texts).collect::<Option<Vec<_>>>()?.concat()),
            Value::Null => None,
            scalar => Some(vec![scalar.as_str().map_or_else(|| scalar.to_string(), String::from)]),
        }
    }
    let unreadable = || input!("`{column}` is not an answer or a list of them; name a key within it with --columns");
    match record.get(column) {
        Some(Value::String(cell)) if record.delimiter.is_some() || column != "answer" => {
            let is_nested = cell.trim_start_matches(['[', ' ']).starts_with('{') && cell.contains(':');
            require!(!is_nested, "`{column}` holds an object as text; save the file as JSON Lines");
            record.list(column)
        }
        Some(value) => texts(value).ok_or_else(unreadable),
        None => record.text(column).map(|text| vec![text]),
    }
}

fn question(record: &Record) -> Result<Option<Program>> {
    let mut answers = accepted(record, if record.has_column("answers") { "answers" } else { "answer" })?;
    if answers.is_empty() {
        return Ok(None);
    }
    if record.get("answer_aliases").is_some() {
        answers.extend(accepted(record, "answer_aliases")?);
    }
    let mut answers = answers.iter().map(|answer| answer.trim().to_owned()).filter(|answer| !answer.is_empty());
    let answer = answers.next().ok_or_else(|| input!("its answer is blank"))?;
    let mut open = Open { aliases: answers.collect(), training_prompt: None };
    let mut depth = record.get("depth").map(|_| whole_number(record, "depth", 1)).transpose()?;

    let prompt = if !record.has_column("question") {
        record.text("prompt")?
    } else if record.has_column("paragraphs") {
        let id = record.text("id")?;
        depth = depth.or(id.split_once("hop").and_then(|(hops, _)| hops.parse().ok()).filter(|&hops| hops > 0));
        let (shown, padded) = paragraphs(record, &id)?;
        open.training_prompt = padded.map(|padded| framed(record, &padded)).transpose()?;
        framed(record, &shown)?
    } else {
        let context = record.get("context").map(|_| record.text("context")).transpose()?;
        framed(record, context.as_slice())?
    };
    let depth = depth.map(|depth| depth as usize);
    Ok(Some(Program { depth, open: Some(open), ..Program::new(&prompt, &answer, &[&answer]) }))
}

fn framed(record: &Record, passages: &[String]) -> Result<String> {
    let before: String = passages.iter().flat_map(|passage| [passage.trim(), "\n\n"]).collect();
    Ok(format!("{before}Question: {}\nAnswer:", record.text("question")?.trim()))
}

/// A MuSiQue row's supporting paragraphs, shuffled, and for half of the rows the same with distractors. The draws depend
/// on the row's id alone.
fn paragraphs(record: &Record, id: &str) -> Result<(Vec<String>, Option<Vec<String>>)> {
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
