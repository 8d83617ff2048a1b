//! The one reader of users' tables: JSON Lines, a JSON array, CSV or TSV, as people save them.
//!
//! A delimited file's header is its first row that has all the required columns, under any delimiter. So a title above
//! it does no harm, and the delimiter is never guessed from the data.

use std::path::Path;

use serde_json::{Map, Value};

use crate::error::{input, require};
use crate::{Result, files};

/// The most rows in a file.
pub(crate) const MAX_ROWS: usize = 100_000;
/// The header must be among this many first rows.
const HEADER_ROWS: usize = 50;

/// One row, under its lower-cased column names.
pub(crate) struct Record {
    /// `line 3`, or in an array `item 3`.
    pub place: String,
    /// `None` in JSON. Files with semicolons come from where the decimal mark is a comma.
    pub delimiter: Option<u8>,
    fields: Map<String, Value>,
}

impl Record {
    /// `None` for a missing column, a null or a blank cell.
    pub fn get(&self, column: &str) -> Option<&Value> {
        self.fields.get(column).filter(|value| !value.is_null() && value.as_str() != Some(""))
    }

    pub fn text(&self, column: &str) -> Result<String> {
        scalar(self.get(column).ok_or_else(|| input!("`{column}` is empty or missing"))?, column)
    }
}

pub(super) fn scalar(value: &Value, column: &str) -> Result<String> {
    match value {
        Value::String(text) => Ok(text.replace("\r\n", "\n")),
        Value::Number(_) | Value::Bool(_) => Ok(value.to_string()),
        _ => Err(input!("`{column}` must be text, not {value}")),
    }
}

/// Converts each row of a file. `known` lists every column that is read, and the first `required` must be there.
pub(crate) fn read<T>(
    path: &Path,
    known: &[&str],
    required: usize,
    convert: impl Fn(&Record) -> Result<T>,
) -> Result<Vec<T>> {
    let text = files::read_text(path)?;
    let rows = || {
        let records = parse(&text, known, required)?;
        require!(!records.is_empty(), "it has no rows");
        records.iter().map(|record| convert(record).map_err(|e| e.at(&record.place))).collect::<Result<_>>()
    };
    rows().map_err(|e| e.at(path.display()))
}

fn parse(text: &str, known: &[&str], required: usize) -> Result<Vec<Record>> {
    let start = text.trim_start();
    let is_array = start.strip_prefix('[').is_some_and(|rest| rest.trim_start().starts_with(['{', ']']));
    if is_array || start.starts_with('{') {
        return parse_json(text, is_array, known);
    }
    require!(!start.is_empty(), "it is empty");
    let found =
        [b',', b'\t', b';', b'|'].into_iter().filter_map(|d| Some((find_header(text, d, &known[..required])?, d)));
    // Under a wrong delimiter, one required column can still stand alone; the right one finds the most columns.
    let best = found.min_by_key(|((_, line, columns), _)| (*line, usize::MAX - columns.len()));
    let ((start, line, columns), delimiter) = best.ok_or_else(|| {
        let first: String = start.lines().next().unwrap_or_default().chars().take(60).collect();
        input!("no header row names the columns {}; the file starts with {first:?}", known[..required].join(", "))
    })?;
    check_columns(columns.iter(), known).map_err(|e| e.at(format_args!("line {line}")))?;
    let records = parse_delimited(&text[start..], line, &columns, delimiter)?;
    // Spaces in a prompt are data, unless the file puts one after every separator, in its header too.
    let (header, spaced) =
        (text[..start].trim_end().lines().last().unwrap_or_default(), format!("{} ", char::from(delimiter)));
    if header.matches(char::from(delimiter)).count() == header.matches(&spaced).count() {
        for name in columns
            .iter()
            .skip(1)
            .filter(|name| ["prompt", "clean", "corrupt"].contains(&name.as_str()) && known.contains(&name.as_str()))
        {
            require!(
                records.is_empty()
                    || !records.iter().all(|record| record.text(name).is_ok_and(|cell| cell.starts_with(' '))),
                "line {line}: a space follows every separator, and would become part of each `{name}`; remove those spaces"
            );
        }
    }
    Ok(records)
}

fn column_name(cell: &str) -> String {
    cell.trim().trim_matches(['"', '\u{feff}']).trim().to_lowercase()
}

fn check_columns<'a>(columns: impl Iterator<Item = &'a String> + Clone, known: &[&str]) -> Result<()> {
    for name in known {
        require!(columns.clone().filter(|column| column == name).count() < 2, "there are two columns `{name}`");
    }
    // Without one of these a file is still read, so a slip in its name would pass unseen.
    for name in known
        .iter()
        .filter(|name| ["candidates", "depth"].contains(name) && columns.clone().all(|column| column != *name))
    {
        let slip = columns.clone().find(|column| strsim::damerau_levenshtein(column, name) == 1);
        slip.map_or(Ok(()), |slip| {
            Err(input!("the column `{slip}` looks like `{name}`; correct its name, or give it another"))
        })?;
    }
    Ok(())
}

fn parse_json(text: &str, is_array: bool, known: &[&str]) -> Result<Vec<Record>> {
    let invalid = |error: serde_json::Error| input!("not valid JSON: {error}");
    let record = |place: String, value: Value| {
        let Value::Object(object) = value else { return Err(input!("{place}: not a JSON object")) };
        let names: Vec<String> = object.keys().map(|key| column_name(key)).collect();
        check_columns(names.iter(), known).map_err(|e| e.at(&place))?;
        Ok(Record {
            place,
            delimiter: None,
            fields: names.into_iter().zip(object.into_iter().map(|(_, v)| v)).collect(),
        })
    };
    if is_array {
        // Counting holds nothing, so a huge array is refused before it is built.
        let count = serde_json::from_str::<Vec<serde::de::IgnoredAny>>(text).map_err(invalid)?.len();
        require!(count <= MAX_ROWS, "it has more than the limit of {MAX_ROWS} rows");
        let items: Vec<Value> = serde_json::from_str(text).map_err(invalid)?;
        return items.into_iter().zip(1..).map(|(item, number)| record(format!("item {number}"), item)).collect();
    }
    let mut values = serde_json::Deserializer::from_str(text).into_iter::<Value>();
    let (mut records, mut line, mut counted) = (Vec::new(), 1, 0);
    while let Some(value) = values.next() {
        let value = value.map_err(invalid)?;
        line += text[counted..values.byte_offset()].matches('\n').count();
        counted = values.byte_offset();
        require!(records.len() < MAX_ROWS, "it has more than the limit of {MAX_ROWS} rows");
        records.push(record(format!("line {line}"), value)?);
    }
    Ok(records)
}

fn reader(text: &str, delimiter: u8) -> csv::Reader<&[u8]> {
    csv::ReaderBuilder::new().has_headers(false).flexible(true).delimiter(delimiter).from_reader(text.as_bytes())
}

/// The byte after the header, its line, and its column names.
fn find_header(text: &str, delimiter: u8, required: &[&str]) -> Option<(usize, usize, Vec<String>)> {
    let mut end = 0;
    text.split_inclusive('\n').take(HEADER_ROWS).zip(1..).find_map(|(row, line)| {
        end += row.len();
        let columns: Vec<String> = reader(row, delimiter).records().next()?.ok()?.iter().map(column_name).collect();
        required.iter().all(|name| columns.iter().any(|column| column == name)).then_some((end, line, columns))
    })
}

fn parse_delimited(text: &str, header_line: usize, columns: &[String], delimiter: u8) -> Result<Vec<Record>> {
    let (mut reader, mut row, mut records) = (reader(text, delimiter), csv::StringRecord::new(), Vec::new());
    let (mut start, mut next_line) = (0, header_line + 1);
    while reader.read_record(&mut row).map_err(|e| input!("line {next_line}: {e}"))? {
        let end = reader.position().byte() as usize;
        let with_blanks = &text[std::mem::replace(&mut start, end)..end];
        let raw = with_blanks.trim_start_matches('\n');
        let place = format!("line {}", next_line + with_blanks.len() - raw.len());
        next_line += with_blanks.matches('\n').count();
        let repeats_header = row.iter().map(column_name).eq(columns.iter().cloned());
        if repeats_header || row.iter().all(|cell| cell.trim().is_empty()) {
            continue;
        }
        check_quotes(raw, &row, delimiter).map_err(|e| e.at(&place))?;
        let named = |index: usize| columns.get(index).is_some_and(|name| !name.is_empty() || index == 0);
        require!(
            row.iter().enumerate().all(|(index, cell)| named(index) || cell.trim().is_empty()),
            "{place}: it has more cells than the header has names; put a cell that holds {:?} in double quotes",
            char::from(delimiter)
        );
        require!(records.len() < MAX_ROWS, "it has more than the limit of {MAX_ROWS} rows");
        let fields = columns.iter().cloned().zip(row.iter().map(Value::from)).collect();
        records.push(Record { place, delimiter: Some(delimiter), fields });
    }
    Ok(records)
}

/// The CSV reader forgives a stray quote by dropping it or by swallowing the rows after it. Either would change a
/// prompt, so each cell must be in the file just as it would be written.
fn check_quotes(mut raw: &str, row: &csv::StringRecord, delimiter: u8) -> Result<()> {
    for cell in row {
        let written = if raw.starts_with('"') { format!("\"{}\"", cell.replace('"', "\"\"")) } else { cell.to_owned() };
        let rest = raw.strip_prefix(&written).filter(|_| !(written == cell && cell.starts_with(" \"")));
        let rest = rest.ok_or_else(|| {
            input!("a cell's quotes do not enclose it; quote the whole cell, with no space before, and double its own quotes")
        })?;
        raw = rest.strip_prefix(char::from(delimiter)).unwrap_or(rest);
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: proptest::test_runner::RngSeed::Fixed(0), ..Default::default() })]

        #[test]
        fn what_a_csv_writer_writes_is_read_back(
            cells in prop::collection::vec("[a ,;\t\"\né]{0,6}x", 2..9),
            delimiter in prop::sample::select(&b",;\t"[..]),
        ) {
            let mut writer = csv::WriterBuilder::new().delimiter(delimiter).from_writer(b"A title\n\n".to_vec());
            writer.write_record([" Label", "PROMPT "]).unwrap();
            cells.chunks_exact(2).for_each(|row| writer.write_record(row).unwrap());
            let records = parse(&String::from_utf8(writer.into_inner().unwrap()).unwrap(), &["prompt", "label"], 2).unwrap();
            let read: Vec<String> = records.iter().flat_map(|r| [r.text("label").unwrap(), r.text("prompt").unwrap()]).collect();
            prop_assert_eq!(read, &cells[..cells.len() / 2 * 2]);
        }

        #[test]
        fn any_text_gives_rows_or_an_input_error(text in "(prompt,label\n|\\{|\\[)?[a,;\"\n{}:é ]{0,30}") {
            let outcome = parse(&text, &["prompt", "label"], 2);
            prop_assert!(matches!(outcome, Ok(_) | Err(crate::Error::Input(_))), "not an input error");
        }
    }
}
