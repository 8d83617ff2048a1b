//! Users' files of programs, pairs and labelled prompts.

use std::path::Path;

use serde_json::Value;

use super::table::{self, Record, scalar};
use super::{Pair, Program};
use crate::Result;
use crate::error::{input, require};

/// Reads programs with the columns `prompt` and `answer`, and optionally `candidates`, `depth`, `query` and `lines`.
pub fn read_programs(path: &Path) -> Result<Vec<Program>> {
    let first = std::cell::OnceCell::new();
    table::read(path, &["prompt", "answer", "candidates", "depth", "query", "lines"], 2, |record| {
        let program = program(record)?;
        let has = [("depth", program.depth.is_some()), ("candidates", program.candidates.len() > 1)];
        for ((column, here), (_, there)) in has.into_iter().zip(*first.get_or_init(|| has)) {
            require!(here == there, "some programs have `{column}` and some do not; give it for all or for none");
        }
        Ok(program)
    })
}

fn program(record: &Record) -> Result<Program> {
    let (prompt, answer) = (record.text("prompt")?, word(&record.text("answer")?, "answer")?);
    let candidates: Vec<String> = match record.get("candidates") {
        None => vec![answer.clone()],
        Some(Value::Array(items)) => items.iter().map(|item| scalar(item, "candidates")).collect::<Result<_>>()?,
        Some(cell) => scalar(cell, "candidates")?.split('|').map(String::from).collect(),
    };
    let candidates = candidates.iter().map(|text| word(text, "candidates")).collect::<Result<Vec<_>>>()?;
    require!(candidates.contains(&answer), "the answer {answer:?} is not among the candidates {candidates:?}");
    let distinct: std::collections::HashSet<_> = candidates.iter().collect();
    require!(distinct.len() == candidates.len(), "the candidates {candidates:?} are not all different");
    let depth = record.get("depth").map(|cell| {
        let text = scalar(cell, "depth")?;
        let number = number(&text, record).ok().flatten().filter(|n| n.fract() == 0.0 && (1.0..=1e6).contains(n));
        number.map(|n| n as usize).ok_or_else(|| input!("`depth` must be a whole number from 1, not {text:?}"))
    });
    let lines = record.get("lines").filter(|lines| lines.is_array()).map(|lines| {
        serde_json::from_value(lines.clone())
            .map_err(|e| input!("`lines` is not as `chainprobe programs` writes it: {e}"))
    });
    Ok(Program {
        prompt,
        answer,
        candidates,
        depth: depth.transpose()?,
        query: record.get("query").and_then(Value::as_str).map(|query| query.trim().to_owned()),
        lines: lines.transpose()?.unwrap_or_default(),
    })
}

fn word(text: &str, column: &str) -> Result<String> {
    require!(!text.trim().is_empty(), "`{column}` has a blank entry");
    Ok(text.trim().to_owned())
}

/// Reads pairs with the columns `clean`, `corrupt`, `answer` and `foil`.
pub fn read_pairs(path: &Path) -> Result<Vec<Pair>> {
    table::read(path, &["clean", "corrupt", "answer", "foil"], 4, |record| {
        // An answer may be white space, such as a newline. Spaces around any other are a table's padding.
        let answer = |column| {
            let text = record.text(column)?;
            let trimmed = text.trim_matches([' ', '\u{a0}']);
            Result::<String>::Ok(if trimmed.is_empty() { text.clone() } else { trimmed.to_owned() })
        };
        Ok(Pair::new(&record.text("clean")?, &record.text("corrupt")?, &answer("answer")?, &answer("foil")?))
    })
}

pub(crate) fn read_prompts(path: &Path) -> Result<Vec<String>> {
    table::read(path, &["prompt"], 1, |record| record.text("prompt"))
}

/// A prompt with its label.
#[derive(serde::Serialize)]
pub(crate) struct Labelled {
    pub prompt: String,
    pub label: String,
    /// The label as a number, if it is one.
    pub value: Option<f64>,
}

/// With `as_text`, no label is read as a number.
pub(crate) fn read_labelled(path: &Path, as_text: bool) -> Result<Vec<Labelled>> {
    let rows = table::read(path, &["prompt", "label"], 2, |record| {
        let label = word(&record.text("label")?, "label")?;
        let value = if as_text { None } else { number(&label, record)? };
        let has_point = value.is_some() && record.delimiter == Some(b';') && label.contains('.');
        Ok((has_point.then(|| record.place.clone()), Labelled { prompt: record.text("prompt")?, label, value }))
    })?;
    // Beside semicolons a point may group thousands, unless some label shows that it is the decimal mark.
    let mut pointed = rows.iter().filter_map(|(place, row)| Some((place.as_ref()?, &row.label)));
    if let Some((place, label)) =
        pointed.clone().next().filter(|_| pointed.all(|(_, label)| may_be_grouped(label, '.')))
    {
        let whole = label.replace('.', "");
        return Err(input!(
            "{}: {place}: {label:?} could be {label} or {whole}; use a decimal comma and no grouping",
            path.display()
        ));
    }
    Ok(rows.into_iter().map(|(_, row)| row).collect())
}

fn may_be_grouped(text: &str, mark: char) -> bool {
    let parts = text.trim_start_matches(['-', '+', '−']).split_once(mark);
    parts.is_some_and(|(whole, rest)| rest.len() == 3 && (1..=3).contains(&whole.len()) && !whole.starts_with('0'))
}

/// A number with a decimal point or a decimal comma. One that could as well be in grouped thousands is an error.
fn number(text: &str, record: &Record) -> Result<Option<f64>> {
    let text = text.trim().replace('−', "-");
    let Some(value) = text.replacen(',', ".", 1).parse::<f64>().ok().filter(|value| value.is_finite()) else {
        return Ok(None);
    };
    require!(
        !may_be_grouped(&text, ',') || record.delimiter == Some(b';'),
        "{text:?} could be {value} or {}; write it with a decimal point and no grouping",
        text.replace(',', "")
    );
    Ok(Some(value))
}
