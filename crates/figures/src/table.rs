//! Tables, as aligned text and as CSV.

use serde_json::{Map, Value, json};
use unicode_width::UnicodeWidthStr;

use super::text::{plain, shortened, visible};
use crate::Result;
use crate::error::failure;

/// Where a table appears. Every table also has a CSV file.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Shown {
    /// On the terminal and the web page.
    Everywhere,
    /// On the web page, folded.
    OnPage,
}

#[derive(Debug, Clone, PartialEq)]
pub enum Cell {
    Empty,
    Text(String),
    /// A token, shown with its white space visible.
    Token(String),
    /// A boolean, shown as yes or no.
    Holds(bool),
    Count(usize),
    /// A number, shown with this many decimals. The CSV file has it in full.
    Number(f64, usize),
}

pub struct Table {
    /// The stem of the name of the table's CSV file.
    pub name: String,
    pub shown: Shown,
    pub header: Vec<String>,
    pub rows: Vec<Vec<Cell>>,
}

/// A table's row, from anything that becomes a [`Cell`].
#[macro_export]
macro_rules! row {
    ($($cell:expr),* $(,)?) => { vec![$($crate::Cell::from($cell)),*] };
}

impl From<usize> for Cell {
    fn from(count: usize) -> Self {
        Self::Count(count)
    }
}

impl From<f64> for Cell {
    fn from(number: f64) -> Self {
        Self::Number(number, 3)
    }
}

impl From<f32> for Cell {
    /// Converts through the shortest decimal form, which is what `result.json` holds.
    fn from(number: f32) -> Self {
        number.to_string().parse::<f64>().ok().into()
    }
}

impl From<bool> for Cell {
    fn from(holds: bool) -> Self {
        Self::Holds(holds)
    }
}

impl From<String> for Cell {
    fn from(text: String) -> Self {
        Self::Text(text)
    }
}

impl From<&str> for Cell {
    fn from(text: &str) -> Self {
        Self::Text(text.to_owned())
    }
}

impl<T: Into<Cell>> From<Option<T>> for Cell {
    fn from(value: Option<T>) -> Self {
        value.map_or(Self::Empty, Into::into)
    }
}

impl Cell {
    pub fn shown(&self) -> String {
        match self {
            Self::Empty => String::new(),
            Self::Text(text) => plain(&shortened(text, 400).replace('\n', "↵")),
            Self::Token(token) => visible(token),
            Self::Holds(holds) => if *holds { "yes" } else { "no" }.into(),
            Self::Count(count) => count.to_string(),
            Self::Number(number, decimals) => format!("{number:.decimals$}"),
        }
    }

    pub fn is_number(&self) -> bool {
        matches!(self, Self::Count(_) | Self::Number(..))
    }

    fn json(&self) -> Value {
        match self {
            Self::Empty => Value::Null,
            Self::Text(text) | Self::Token(text) => json!(text),
            Self::Holds(holds) => json!(holds),
            Self::Count(count) => json!(count),
            Self::Number(number, _) => json!(number),
        }
    }

    fn stored(&self) -> String {
        match self {
            Self::Text(text) | Self::Token(text) => defused(text),
            Self::Number(number, _) => number.to_string(),
            _ => self.shown(),
        }
    }
}

/// Text that a spreadsheet would take for a formula gets an apostrophe before it.
fn defused(text: &str) -> String {
    let is_formula =
        text.trim_start_matches(|c: char| c == '\'' || c.is_whitespace()).starts_with(['=', '+', '-', '@']);
    if is_formula { format!("'{text}") } else { text.to_owned() }
}

impl Table {
    /// `header` has the columns' names with commas between them.
    pub fn new(name: &str, shown: Shown, header: &str, rows: impl IntoIterator<Item = Vec<Cell>>) -> Self {
        Self {
            name: name.into(),
            shown,
            header: header.split(',').map(|name| name.trim().into()).collect(),
            rows: rows.into_iter().collect(),
        }
    }

    /// The columns that are not empty throughout, each with whether it holds numbers.
    pub fn columns(&self) -> Vec<(usize, bool)> {
        let any =
            |column: usize, holds: fn(&Cell) -> bool| self.rows.iter().filter_map(|row| row.get(column)).any(holds);
        let filled = (0..self.header.len()).filter(|&column| any(column, |cell| *cell != Cell::Empty));
        filled.map(|column| (column, any(column, Cell::is_number))).collect()
    }

    pub fn text(&self) -> String {
        let mut lines = vec![String::new(); self.rows.len() + 1];
        for (column, numeric) in self.columns() {
            let body = self.rows.iter().map(|row| row.get(column).map(Cell::shown).unwrap_or_default());
            let cells: Vec<String> = [self.header[column].replace('_', " ")].into_iter().chain(body).collect();
            let width = cells.iter().map(|cell| cell.width()).max().unwrap_or(0);
            for (line, cell) in lines.iter_mut().zip(cells) {
                let gap = " ".repeat(width - cell.width());
                *line += &if numeric { format!("{gap}{cell}  ") } else { format!("{cell}{gap}  ") };
            }
        }
        lines.iter().map(|line| line.trim_end().to_owned() + "\n").collect()
    }

    /// The columns of the table's CSV file, with exact text and typed cells.
    pub fn by_column(&self) -> Map<String, Value> {
        let cells =
            |column: usize| self.rows.iter().map(|row| row.get(column).map_or(Value::Null, Cell::json)).collect();
        self.header.iter().enumerate().map(|(column, name)| (name.clone(), cells(column))).collect()
    }

    pub fn csv(&self) -> Result<Vec<u8>> {
        let mut writer = csv::Writer::from_writer(Vec::new());
        let rows = self.rows.iter().map(|row| row.iter().map(Cell::stored).collect());
        let failed = |cause: String| failure!("cannot make {}.csv: {cause}", self.name);
        for row in [self.header.clone()].into_iter().chain(rows) {
            writer.write_record(row).map_err(|e| failed(e.to_string()))?;
        }
        writer.into_inner().map_err(|e| failed(e.to_string()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_cannot_become_a_formula_and_numbers_stay_numbers() {
        let tokens = [" =", "\t@x", "-", "'=", "'s"].map(|token| row![Cell::Token(token.into()), -0.1f32]);
        let csv = Table::new("t", Shown::OnPage, "token, effect", tokens).csv().unwrap();
        assert_eq!(String::from_utf8(csv).unwrap(), "token,effect\n' =,-0.1\n'\t@x,-0.1\n'-,-0.1\n''=,-0.1\n's,-0.1\n");
    }
}
