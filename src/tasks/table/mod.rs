//! The one reader of users' tables: JSON Lines, a JSON array, CSV or TSV, as people save them.

mod columns;
mod delimited;
mod json;
mod rows;
mod template;

use std::path::Path;

use serde_json::{Map, Value};

pub use columns::Columns;
pub(crate) use columns::Need;
pub(crate) use delimited::check_quotes;
pub(crate) use rows::{Place, Rows, ranges};
pub use template::PromptTemplate;

use crate::error::{Message, input, require, set_to};
use crate::{Result, files};
use columns::Mapping;

/// The most rows in a file.
pub(crate) const MAX_ROWS: usize = 100_000;

/// A row's cells, under lower-cased column names.
type Cells = Map<String, Value>;

/// A file's rows, before anything is made of them.
struct Parsed {
    columns: Vec<String>,
    /// The separator between cells. `None` in JSON.
    delimiter: Option<u8>,
    /// Whether the header has a space after every separator.
    is_padded: bool,
    rows: Vec<(Place, Result<Cells>)>,
    /// A note on anything that was taken from outside the rows, such as a shared prompt template.
    note: Option<Message>,
}

/// One row, under our names for its columns.
#[derive(Clone)]
pub(crate) struct Record {
    /// The separator between cells, or `None` in JSON. A semicolon suggests that the decimal mark is a comma.
    pub delimiter: Option<u8>,
    /// Whether the header has a space after every separator.
    pub is_padded: bool,
    cells: Cells,
}

impl Record {
    /// The cell in a column. `None` for a missing column, a null or a blank cell.
    pub fn get(&self, column: &str) -> Option<&Value> {
        self.cells.get(column).filter(|value| !value.is_null() && value.as_str() != Some(""))
    }

    /// Whether the row has no such key or cell, or a null there.
    pub fn lacks(&self, column: &str) -> bool {
        self.cells.get(column).is_none_or(Value::is_null)
    }

    /// Whether the file has this column, even if this row leaves it blank.
    pub fn has_column(&self, column: &str) -> bool {
        self.cells.contains_key(column)
    }

    /// A copy of this row, with `column` set to `text`.
    pub fn with(&self, column: &str, text: String) -> Self {
        let mut record = self.clone();
        record.cells.insert(column.into(), text.into());
        record
    }

    pub fn text(&self, column: &str) -> Result<String> {
        scalar(self.get(column).ok_or_else(|| input!("`{column}` is empty or missing"))?, column)
    }

    /// Whether a cell is a whole number written as `1945.0`, as pandas does in a column that had missing values.
    pub fn is_whole_float(&self, column: &str) -> bool {
        let is_number = self.delimiter.is_some() || self.get(column).is_some_and(Value::is_number);
        let is_whole = |text: String| text.trim().strip_suffix(".0").is_some_and(|whole| whole.parse::<i64>().is_ok());
        is_number && self.text(column).is_ok_and(is_whole)
    }

    /// Reads a cell as a list: a JSON list, the text `a|b|c`, or a list as JSON, Python or NumPy prints it.
    pub fn list(&self, column: &str) -> Result<Vec<String>> {
        let texts = |items: &[Value]| items.iter().map(|item| scalar(item, column)).collect();
        if let Some(Value::Array(items)) = self.get(column) {
            return texts(items);
        }
        let cell = self.text(column)?;
        let is_nested = cell.trim_start_matches(['[', ' ']).starts_with('{') && cell.contains(':');
        require!(!is_nested, "`{column}` holds an object as text; save the file as JSON Lines");
        // A list as Python prints it is also a TOML array. NumPy leaves out the commas.
        let as_toml = |list: &str| {
            let array: toml::Value = list.trim().parse().ok().filter(|_| !list.contains('\\'))?;
            array.try_into::<Vec<Value>>().ok()
        };
        let with_commas = || {
            let gaps = ["' '", "' \"", "\" '", "\" \""];
            gaps.iter().fold(cell.replace("\n ", " "), |list, gap| list.replace(gap, &gap.replace(' ', ",")))
        };
        let printed = serde_json::from_str(&cell).ok().or_else(|| as_toml(&cell)).or_else(|| as_toml(&with_commas()));
        printed.map_or_else(|| Ok(cell.split('|').map(String::from).collect()), |items| texts(&items))
    }
}

fn scalar(value: &Value, column: &str) -> Result<String> {
    match value {
        Value::String(text) => Ok(text.replace("\r\n", "\n")),
        Value::Number(_) | Value::Bool(_) => Ok(value.to_string()),
        Value::Object(inner) if inner.keys().next().is_some_and(|key| key.parse::<u64>().is_ok()) => {
            Err(input!("`{column}` holds a whole column; in pandas, save the file with to_json(orient=\"records\")"))
        }
        Value::Object(inner) => {
            let key = inner.keys().next().map_or("KEY", String::as_str);
            Err(input!(
                "`{column}` must be text, not an object; name a key inside it, as in {}",
                set_to("columns", format!("{column}=NAME.{key}"))
            ))
        }
        _ => Err(input!("`{column}` must be text, not {value}")),
    }
}

fn column_name(cell: &str) -> String {
    cell.trim().trim_matches(['"', '\u{feff}']).trim().to_lowercase()
}

/// Converts each row of a file. An error names every row that is bad.
pub(crate) fn read<T>(
    path: &Path,
    needs: &[Need],
    given: &Columns,
    convert: impl FnMut(&Record) -> Result<T>,
) -> Result<Rows<T>> {
    read_text(&files::read_text(path)?, path, needs, given, MAX_ROWS, convert)
}

/// As [`read`], for a file's text and with another limit on its rows.
pub(super) fn read_text<T>(
    text: &str,
    path: &Path,
    needs: &[Need],
    given: &Columns,
    most_rows: usize,
    mut convert: impl FnMut(&Record) -> Result<T>,
) -> Result<Rows<T>> {
    let Parsed { columns, delimiter, is_padded, rows, note } =
        parse(text, needs, given, most_rows).map_err(|e| e.at_file(path))?;
    // If no row could be parsed, their faults say more than the lack of columns does.
    let is_unreadable = rows.iter().all(|(_, cells)| cells.is_err());
    let roles = if is_unreadable { Vec::new() } else { given.assign(needs, &columns).map_err(|e| e.at_file(path))? };
    let sources =
        if is_unreadable { Vec::new() } else { given.span_sources(&roles, &columns).map_err(|e| e.at_file(path))? };
    let texts_of = |cells: &Cells| {
        let text = |[name, source]: &[String; 2]| Some((name.clone(), scalar(cells.get(source)?, source).ok()?));
        sources.iter().filter_map(text).collect()
    };
    let with_spans = rows.iter().filter(|_| !sources.is_empty());
    let texts = with_spans.map(|(_, cells)| cells.as_ref().map(texts_of).unwrap_or_default()).collect();
    let mut converted = |cells: Cells| {
        let cell = |role: &Mapping| match given.template().filter(|_| role.column == columns::TEMPLATE) {
            Some(template) => template.fill(&cells, role.name == "corrupt", delimiter.is_some()).map(Value::from),
            None => Ok(cells.get(&role.column).cloned().unwrap_or_default()),
        };
        let cells = roles.iter().map(|role| Ok((role.name.to_owned(), cell(role)?))).collect::<Result<_>>()?;
        convert(&Record { delimiter, is_padded, cells })
    };
    let outcomes = rows.into_iter().map(|(place, cells)| (place, cells.and_then(&mut converted)));
    let mut rows = Rows { texts, ..Rows::gather(path.display(), outcomes)? };
    rows.notes.extend(note);
    rows.notes.extend(columns::note(&rows.file, &roles));
    rows.notes.extend(given.unread(&rows.file, needs, &roles, &columns));
    Ok(rows)
}

fn parse(text: &str, needs: &[Need], given: &Columns, most_rows: usize) -> Result<Parsed> {
    given.check(needs)?;
    require!(!text.trim().is_empty(), "it is empty");
    let parsed = if is_json(text) {
        json::parse(text, needs, given, most_rows)?
    } else {
        delimited::parse(text, needs, given, most_rows)?
    };
    require!(!parsed.rows.is_empty(), "it has no rows");
    Ok(parsed)
}

/// The file's own names for its columns, or none if it cannot be read. `needs` help to find its header.
pub(crate) fn column_names(path: &Path, needs: &[Need]) -> Vec<String> {
    let parsed = files::read_text(path).and_then(|text| parse(&text, needs, &Columns::default(), MAX_ROWS));
    parsed.map_or(Vec::new(), |parsed| parsed.columns)
}

fn is_json(text: &str) -> bool {
    let start = text.trim_start();
    start.starts_with('{') || start.strip_prefix('[').is_some_and(|rest| rest.trim_start().starts_with(['{', ']']))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const NEEDS: [Need; 2] = [Need::required(&[("prompt", &[])]), Need::required(&[("label", &[])])];

    fn cells(text: &str) -> Result<Vec<String>> {
        let both = |record: &Record| Ok([record.text("label")?, record.text("prompt")?]);
        Ok(read_text(text, Path::new("f"), &NEEDS, &Columns::default(), MAX_ROWS, both)?.values.concat())
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: proptest::test_runner::RngSeed::Fixed(0), ..Default::default() })]

        #[test]
        fn what_a_csv_writer_writes_is_read_back(
            written in prop::collection::vec("[a ,;\t\"\né]{0,6}x", 2..9),
            delimiter in prop::sample::select(&b",;\t"[..]),
        ) {
            let mut writer = csv::WriterBuilder::new().delimiter(delimiter).from_writer(b"A title\n\n".to_vec());
            writer.write_record([" Label", "PROMPT "]).unwrap();
            written.chunks_exact(2).for_each(|row| writer.write_record(row).unwrap());
            match cells(&String::from_utf8(writer.into_inner().unwrap()).unwrap()) {
                Ok(read) => prop_assert_eq!(read, &written[..written.len() / 2 * 2]),
                // A cell whose lines are all whole rows cannot be told from two stray quotes.
                Err(error) => {
                    let could_be_rows = |cell: &String| cell.contains('\n') && cell.contains(char::from(delimiter));
                    prop_assert!(error.to_string().contains("stray") && written.iter().any(could_be_rows), "{error}");
                }
            }
        }

        #[test]
        fn any_text_gives_rows_or_an_input_error(text in "(prompt,label\n|\\{|\\[)?[a,;\"\n{}:é ]{0,30}") {
            prop_assert!(matches!(cells(&text), Ok(_) | Err(crate::Error::Input(_))), "not an input error");
        }
    }
}
