//! Users' files of plain passages.

use std::collections::HashSet;
use std::path::Path;

use serde_json::Value;

use super::table::{self, Columns, Need, Record, Rows};
use super::unseen::CHARACTERS;
use crate::error::Message;
use crate::{Result, files};

/// The text of a file of passages: plain, or in a table's column `text`.
pub(crate) enum Passages {
    /// Plain text, with a passage on each line.
    Plain(String),
    Rows(Vec<String>),
}

impl Passages {
    pub fn read(path: &Path, columns: &Columns) -> Result<Self> {
        let text = files::read_text(path)?;
        let first = serde_json::Deserializer::from_str(&text).into_iter().next().and_then(Result::ok);
        let is_table = match first {
            Some(Value::Array(items)) if items.first().is_some_and(Value::is_string) => {
                return Ok(serde_json::from_str(&text).map_or(Self::Plain(text), Self::Rows));
            }
            Some(Value::Array(items)) => items.first().is_some_and(Value::is_object),
            Some(Value::Object(_)) => true,
            _ => {
                let ending = path.extension().unwrap_or_default().to_ascii_lowercase();
                *columns != Columns::default() || ["csv", "tsv", "jsonl", "json"].iter().any(|known| ending == *known)
            }
        };
        if !is_table {
            return Ok(Self::Plain(text));
        }
        const TEXT: Need = Need::required(&[("text", &["content", "sentence", "passage"])]);
        let passage = |record: &Record| {
            let is_blank = record.get("text").is_none() && !record.lacks("text");
            if is_blank { Ok(String::new()) } else { record.text("text") }
        };
        Ok(Self::Rows(table::read_text(&text, path, &[TEXT], columns, usize::MAX, passage)?.values))
    }

    /// The passages that are not blank.
    pub fn iter(&self) -> impl Iterator<Item = &str> {
        let all: Box<dyn Iterator<Item = &str>> = match self {
            Self::Plain(text) => Box::new(text.lines()),
            Self::Rows(rows) => Box::new(rows.iter().map(String::as_str)),
        };
        all.filter(|passage| !passage.trim().is_empty())
    }

    /// Notes on easily overlooked characters in the passages at `places`, which count the passages that are not blank.
    pub fn notes(&self, file: &str, places: &[usize]) -> Vec<Message> {
        let places: HashSet<usize> = places.iter().copied().collect();
        let used = self.iter().enumerate().filter(|(row, _)| places.contains(row));
        let (places, values) = used.map(|(row, text)| (table::Place { row, line: None }, text.to_owned())).unzip();
        let rows = Rows { texts: Default::default(), file: file.into(), places, values, notes: Vec::new() };
        rows.noting(&CHARACTERS, |passage| vec![passage]).notes
    }

    /// All the passages as one text.
    pub fn joined(self) -> String {
        match self {
            Self::Plain(text) => text,
            Self::Rows(_) => self.iter().flat_map(|passage| [passage, "\n"]).collect(),
        }
    }
}
