//! A file of passages that may be larger than memory. It is read from its start each time, a passage at a time.

use std::io::{BufRead, Read};
use std::path::{Path, PathBuf};

use serde_json::Value;

use super::table::{Columns, check_quotes};
use crate::error::{input, require, set_to, setting};
use crate::figures::shortened;
use crate::{Error, Result, files};

/// The usual names of the column that has the passages.
const TEXT: [&str; 5] = ["text", "content", "sentence", "passage", "prompt"];

/// A file's passages that are not blank.
pub(crate) struct Corpus {
    path: PathBuf,
    /// The column that the user named for the passages.
    column: Option<String>,
    /// How many passages are used, from the first.
    pub count: usize,
    /// The digest of those passages, which is the same however the file is saved.
    pub digest: String,
}

type Texts<'a> = Box<dyn Iterator<Item = Result<String>> + 'a>;

impl Corpus {
    /// Reads the first `most` passages once, so that a fault in the file is found before the model runs.
    pub fn open(path: &Path, columns: &Columns, most: Option<usize>) -> Result<Self> {
        let is_stream = path.metadata().is_ok_and(|own| !own.is_file() && !own.is_dir());
        require!(!is_stream, "{} is a pipe, and a corpus is read more than once; save it as a file", path.display());
        let mut corpus = Self { count: most.unwrap_or(usize::MAX), ..Self::unread(path, columns)? };
        let (mut count, mut digest) = (0, String::new());
        for text in corpus.texts()? {
            (count, digest) = (count + 1, files::digest(digest + &text?));
        }
        require!(count > 0, "{} has no passages", path.display());
        (corpus.count, corpus.digest) = (count, digest);
        Ok(corpus)
    }

    /// A corpus that is neither counted nor digested, for a command that needs only its start.
    pub fn unread(path: &Path, columns: &Columns) -> Result<Self> {
        require!(columns.template().is_none(), "{} is for prompts, and not for passages", setting("prompt_template"));
        let column = columns.names("text").then(|| columns.source("text").to_owned());
        Ok(Self { path: path.into(), column, count: usize::MAX, digest: String::new() })
    }

    pub fn texts(&self) -> Result<Texts<'_>> {
        let mut reader = files::open_text(&self.path)?;
        let start = reader.fill_buf().map_err(|e| Error::in_file(&self.path, e))?.trim_ascii_start();
        let first_line = String::from_utf8_lossy(start.split(|&byte| byte == b'\n').next().unwrap_or_default());
        let is_json = serde_json::from_str::<Value>(&first_line).is_ok_and(|row| row.is_object());
        // Excel saves a table as "Unicode Text" with tabs, in a file that ends in .txt.
        let is_name = |cell: &str| TEXT.iter().any(|name| cell.trim().eq_ignore_ascii_case(name));
        let has_header = first_line.contains('\t') && first_line.split('\t').any(is_name);
        let ending = self.path.extension().unwrap_or_default().to_ascii_lowercase();
        let all: Texts = if is_json || ending == "json" || ending == "jsonl" {
            self.in_json(reader)
        } else if has_header || self.column.is_some() || ending == "csv" || ending == "tsv" {
            self.in_cells(reader).map_err(|e| e.at_file(&self.path))?
        } else {
            Box::new((1..).zip(reader.lines()).map(|(number, line)| match line {
                Ok(line) if line.contains('\r') => {
                    Err(input!("line {number} has a carriage return in it; end lines with a newline"))
                }
                Ok(line) if !line.contains('\0') => Ok(line),
                _ => Err(input!("line {number} is not UTF-8 text; save the file as UTF-8")),
            }))
        };
        let passages = all.filter(|text| !text.as_ref().is_ok_and(|text| text.trim().is_empty()));
        Ok(Box::new(passages.take(self.count).map(|text| text.map_err(|e| e.at_file(&self.path)))))
    }

    /// The index of the one column among `names` that has the passages.
    fn column_among(&self, names: &[&str]) -> Result<usize> {
        let wanted = self.column.as_deref().map_or(TEXT.to_vec(), |column| vec![column]);
        let is = |index: &usize, own: &str| names[*index].trim().eq_ignore_ascii_case(own);
        let found: Vec<usize> = (0..names.len()).filter(|index| wanted.iter().any(|own| is(index, own))).collect();
        match (found.iter().find(|index| is(index, wanted[0])), &found[..]) {
            (Some(&index), _) | (None, &[index]) => Ok(index),
            _ => Err(match &self.column {
                Some(column) => input!("it has no column `{column}`, but {}", shortened(&format!("{names:?}"), 200)),
                None => {
                    input!("which of {names:?} has the passages? Name it, as in {}", set_to("columns", "text=NAME"))
                }
            }),
        }
    }

    /// JSON Lines, or one array, which is held whole.
    fn in_json<'a>(&'a self, reader: impl BufRead + 'a) -> Texts<'a> {
        let rows = serde_json::Deserializer::from_reader(reader).into_iter().flat_map(|value| match value {
            Ok(Value::Array(rows)) => rows.into_iter().map(Ok).collect(),
            row => vec![row],
        });
        Box::new(rows.enumerate().map(|(number, row)| {
            let mut cell = row.map_err(|cause| input!("it is not JSON: {cause}"))?;
            if let Value::Object(cells) = &cell {
                let names: Vec<&str> = cells.keys().map(String::as_str).collect();
                cell = cells[names[self.column_among(&names).map_err(|e| e.at(format_args!("row {number}")))?]].clone();
            }
            match cell {
                Value::String(text) => Ok(text),
                Value::Null => Ok(String::new()),
                _ => Err(input!("row {number}: its passage is not text; save the corpus with one passage in each row")),
            }
        }))
    }

    /// CSV or TSV, with a header. The separator is the one that the header has most of.
    fn in_cells<'a>(&self, mut reader: impl BufRead + 'a) -> Result<Texts<'a>> {
        let header = reader.fill_buf().map_err(Error::failure)?.split(|&byte| byte == b'\n').next().unwrap_or_default();
        let count = |separator: &u8| header.iter().filter(|&byte| byte == separator).count();
        // With one column, a comma is part of its text.
        let separator = [b';', b',', b'\t'].into_iter().max_by_key(count).unwrap_or(b'\t');
        let mut table = csv::ReaderBuilder::new().delimiter(separator).from_reader(Kept { reader, bytes: Vec::new() });
        let fault = |cause: csv::Error| {
            let line = cause.position().map_or(1, csv::Position::line);
            match cause.kind() {
                csv::ErrorKind::Utf8 { .. } => input!("line {line} is not UTF-8 text; save the file as CSV UTF-8"),
                csv::ErrorKind::UnequalLengths { len, expected_len, .. } => {
                    input!(
                        "line {line} has {len} cells, and the header {expected_len}; quote a cell that holds the separator"
                    )
                }
                _ => input!("{cause}"),
            }
        };
        let column = self.column_among(&table.headers().map_err(fault)?.iter().collect::<Vec<_>>())?;
        let mut start = table.position().byte() as usize;
        table.get_mut().bytes.drain(..start);

        let mut next = move || {
            let (line, mut row) = (table.position().line(), csv::StringRecord::new());
            if !table.read_record(&mut row).map_err(fault)? {
                return Ok(None);
            }
            let length = table.position().byte() as usize - start;
            start += length;
            let written: Vec<u8> = table.get_mut().bytes.drain(..length).collect();
            check_quotes(String::from_utf8_lossy(&written).trim_matches(['\r', '\n']), row.iter(), separator.into())
                .map_err(|e| e.at(format_args!("line {line}")))?;
            Ok(Some(row[column].replace("\r\n", "\n")))
        };
        Ok(Box::new(std::iter::from_fn(move || next().transpose())))
    }
}

/// A reader that keeps the bytes that have passed, so that a row can be compared with how it was written.
struct Kept<R> {
    reader: R,
    bytes: Vec<u8>,
}

impl<R: Read> Read for Kept<R> {
    fn read(&mut self, buffer: &mut [u8]) -> std::io::Result<usize> {
        let count = self.reader.read(buffer)?;
        self.bytes.extend(&buffer[..count]);
        Ok(count)
    }
}
