//! CSV, TSV and their kin.
//!
//! The header is the first row that has all the required columns, under any delimiter. So a title above it does no
//! harm, and the delimiter is never guessed from the data.

use std::cmp::Reverse;

use csv::StringRecord;
use serde_json::Value;

use super::{Cells, Columns, Need, Parsed, Place, column_name, columns};
use crate::Result;
use crate::error::{input, require};

/// The header must be among this many first lines.
const HEADER_LINES: usize = 50;

struct Header<'a> {
    line: usize,
    text: &'a str,
    delimiter: u8,
    columns: Vec<String>,
    /// All the text after the header.
    body: &'a str,
}

/// A row as the file has it.
struct Raw<'a> {
    line: usize,
    text: &'a str,
    cells: StringRecord,
}

fn reader(text: &str, delimiter: u8) -> csv::Reader<&[u8]> {
    csv::ReaderBuilder::new().has_headers(false).flexible(true).delimiter(delimiter).from_reader(text.as_bytes())
}

pub(super) fn parse(text: &str, needs: &[Need], given: &Columns, most_rows: usize) -> Result<Parsed> {
    let header = find_header(text, needs, given)?;
    given.check_names(needs, &header.columns).map_err(|e| e.at(format_args!("line {}", header.line)))?;
    let raws = header.rows(most_rows)?;
    let spanning = raws.iter().filter(|raw| raw.text.contains('\n')).count();
    let cells = |raw: &Raw| header.cells(raw, 2 * spanning < raws.len());
    let rows = raws.iter().enumerate().map(|(row, raw)| (Place { row, line: Some(raw.line) }, cells(raw)));
    let rows: Vec<_> = rows.collect();

    // Spaces in a prompt are data, unless the file puts one after every separator, in its header too.
    let separator = char::from(header.delimiter);
    let is_padded = header.text.matches(separator).count() == header.text.matches(&format!("{separator} ")).count();
    for role in given.assign(needs, &header.columns)? {
        let is_prompt = ["prompt", "clean", "corrupt", "text", "system"].contains(&role.name);
        let index = header.columns.iter().position(|column| *column == role.column).unwrap_or(0);
        let is_led = |raw: &Raw| raw.cells.get(index).is_some_and(|cell| cell.starts_with(' '));
        require!(
            !(is_padded && is_prompt && index > 0 && raws.iter().any(is_led)),
            "line {}: a space follows every separator, and would become part of each `{}`; remove those spaces",
            header.line,
            role.column
        );
    }
    Ok(Parsed { columns: header.columns, delimiter: Some(header.delimiter), is_padded, rows, note: None })
}

fn find_header<'a>(text: &'a str, needs: &[Need], given: &Columns) -> Result<Header<'a>> {
    let mut readings = Vec::new();
    let mut end = 0;
    for (row, line) in text.split_inclusive('\n').take(HEADER_LINES).zip(1..) {
        end += row.len();
        for delimiter in [b',', b'\t', b';', b'|'] {
            let Some(Ok(cells)) = reader(row, delimiter).records().next() else { continue };
            let columns = cells.iter().map(column_name).collect();
            readings.push(Header { line, text: row, delimiter, columns, body: &text[end..] });
        }
    }
    // Under a wrong delimiter, one required column can still stand alone; the right one finds the most columns.
    let rank = |header: &Header| {
        (Reverse(given.supplied(needs, &header.columns).0), header.line, Reverse(header.columns.len()))
    };
    let best =
        readings.into_iter().min_by_key(rank).ok_or_else(|| input!("its first {HEADER_LINES} lines are empty"))?;
    if let (Err(cause), (_, false)) = (given.assign(needs, &best.columns), given.supplied(needs, &best.columns)) {
        if let Some((_, line)) = text.lines().take(HEADER_LINES).zip(1..).find(|(row, _)| row.starts_with(['{', '['])) {
            require!(line == 1, "JSON seems to start at line {line}; remove what is above it");
        }
        return Err(input!(
            "no header row names the columns {}. Taking line {} for it: {cause}",
            columns::required(needs),
            best.line
        ));
    }
    Ok(best)
}

impl<'a> Header<'a> {
    /// The rows after the header, without blank rows and repeats of the header.
    fn rows(&self, most_rows: usize) -> Result<Vec<Raw<'a>>> {
        let mut reader = reader(self.body, self.delimiter);
        let mut cells = StringRecord::new();
        let mut rows = Vec::new();
        let mut start = 0;
        let mut next_line = self.line + 1;
        while reader.read_record(&mut cells).map_err(|e| input!("line {next_line}: {e}"))? {
            let end = reader.position().byte() as usize;
            let with_blanks = &self.body[start..end];
            let text = with_blanks.trim_start_matches('\n');
            let line = next_line + with_blanks.len() - text.len();
            start = end;
            next_line += with_blanks.matches('\n').count();
            let repeats_header = cells.iter().map(column_name).eq(self.columns.iter().cloned());
            if repeats_header || cells.iter().all(|cell| cell.trim().is_empty()) {
                continue;
            }
            require!(rows.len() < most_rows, "it has more than the limit of {most_rows} rows");
            rows.push(Raw { line, text: text.strip_suffix('\n').unwrap_or(text), cells: cells.clone() });
        }
        Ok(rows)
    }

    /// A row's cells, by column name. `are_single_lines` is whether most of the file's rows take one line each.
    fn cells(&self, raw: &Raw, are_single_lines: bool) -> Result<Cells> {
        let separator = char::from(self.delimiter);
        check_quotes(raw.text, raw.cells.iter(), separator)?;
        // Two stray quotes make one well-formed cell of all the rows between them. Prose has spaces after its commas.
        let is_row = |line: &str| {
            line.split(separator).count() == self.columns.len() && !line.contains(&format!("{separator} "))
        };
        let could_be_rows = self.columns.len() > 1 && raw.text.contains('\n') && raw.text.lines().all(is_row);
        require!(
            !(could_be_rows && (are_single_lines || separator == '\t')),
            "a quoted cell runs on to line {}, and each line in it looks like a row, so its quotes may be stray. If they are \
             text, quote those cells and double their quotes; if it is one cell, save the file as JSON Lines",
            raw.line + raw.text.matches('\n').count()
        );
        let is_named = |index: usize| self.columns.get(index).is_some_and(|name| !name.is_empty() || index == 0);
        require!(
            raw.cells.iter().enumerate().all(|(index, cell)| is_named(index) || cell.trim().is_empty()),
            "it has more cells than the header has names; put a cell that holds {separator:?} in double quotes"
        );
        Ok(self.columns.iter().cloned().zip(raw.cells.iter().map(Value::from)).collect())
    }
}

/// The CSV reader forgives a stray quote by dropping it or by swallowing the rows after it. Either would change a
/// prompt, so each cell must be in the file just as it would be written.
pub(crate) fn check_quotes<'a>(mut text: &str, cells: impl Iterator<Item = &'a str>, separator: char) -> Result<()> {
    for cell in cells {
        let written =
            if text.starts_with('"') { format!("\"{}\"", cell.replace('"', "\"\"")) } else { cell.to_owned() };
        let rest = text.strip_prefix(&written).filter(|_| !(written == cell && cell.starts_with(" \"")));
        let rest = rest.ok_or_else(|| {
            input!("a cell's quotes do not enclose it; quote the whole cell, with no space before, and double its own quotes")
        })?;
        text = rest.strip_prefix(separator).unwrap_or(rest);
    }
    Ok(())
}
