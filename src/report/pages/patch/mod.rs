//! The page of `patch`.

mod figures;
mod grid;
mod notes;

use super::cells;
use crate::experiments::patch::{By, Method, Outcome, Patched};
use crate::report::text::counted;
use crate::report::{Cell, Page, Shown, Table, row};
use crate::saved::Saved;
use grid::{Grid, value_name};

pub(super) fn page(saved: &Saved, outcome: Outcome) -> Page {
    let outcome = outcome.completed();
    let pairs = counted(outcome.pairs.len(), "pair");
    let is_one_of_many = !outcome.others.is_empty();
    let mut page = of_site(saved, &outcome, is_one_of_many);
    page.answer = format!("In {}, over {pairs}, {}.", saved.subject(), page.answer);
    for other in &outcome.others {
        let Page { answer, cautions, notes, mut tables, mut figures, .. } = of_site(saved, other, is_one_of_many);
        let names =
            tables.iter_mut().map(|table| &mut table.name).chain(figures.iter_mut().map(|figure| &mut figure.name));
        names.for_each(|name| *name += &format!("-{}", other.site));
        page.notes.push(format!("Also, {answer}."));
        page.cautions.extend(cautions);
        page.notes.extend(notes);
        page.tables.extend(tables);
        page.figures.extend(figures);
    }
    page.cautions.splice(0..0, notes::cautions(&outcome));
    page.notes.extend(notes::notes(saved, &outcome));
    page.tables.push(pairs_table(&outcome));
    page
}

/// What there is to show of one kind of site. The answer is a clause.
fn of_site(saved: &Saved, outcome: &Outcome, is_one_of_many: bool) -> Page {
    let grid = Grid::of(outcome);
    let (answer, strongest) = grid.strongest();
    let (answer, mut tables) = match grid.checked() {
        Some((exactly, checked)) => (exactly, vec![checked, Table { shown: Shown::OnPage, ..strongest }]),
        None if outcome.method == Method::Gradient => {
            (format!("by the gradient's estimates, {answer}"), vec![strongest])
        }
        None => (answer, vec![strongest]),
    };
    tables.extend([grid.table(), effects_table(outcome)]);
    let mut page = Page { answer, tables, figures: figures::all(saved, outcome, &grid), ..Page::default() };
    for table in page.tables.iter_mut().filter(|table| is_one_of_many && table.shown == Shown::Everywhere) {
        table.header.insert(0, "site".into());
        table.rows.iter_mut().for_each(|row| row.insert(0, outcome.site.to_string().into()));
    }
    if outcome.method == Method::Gradient {
        let (is_trusted, remark) = notes::of_estimates(outcome, &grid);
        if is_trusted { &mut page.notes } else { &mut page.cautions }.push(remark);
    }
    page
}

/// Each pair with its row. Results that record no rows had every pair of their file.
fn with_rows(outcome: &Outcome) -> impl Iterator<Item = (usize, &Patched)> {
    outcome.pairs.iter().enumerate().map(|(index, pair)| (pair.row.unwrap_or(index), pair))
}

fn pairs_table(outcome: &Outcome) -> Table {
    let rows = with_rows(outcome).map(|(row, Patched { pair, change, clean_margin, corrupt_margin, .. })| {
        let [answer, foil] = [&pair.answer, &pair.foil].map(|text| Cell::Token(text.clone()));
        row![row, &*pair.clean, &*pair.corrupt, answer, foil, *change, *clean_margin, *corrupt_margin]
    });
    Table::new("pairs", Shown::OnPage, "pair, clean, corrupt, answer, foil, change, clean_margin, corrupt_margin", rows)
}

fn effects_table(outcome: &Outcome) -> Table {
    let by = outcome.by();
    let rows = with_rows(outcome).flat_map(|(row, pair)| {
        let token =
            move |position: usize| pair.tokens.get(position).filter(|_| by.has_tokens()).cloned().map(Cell::Token);
        let line = |line: usize| match outcome.place(line) {
            (block, Some(head)) => row![block, head],
            (layer, None) => row![layer],
        };
        let measured = cells(&pair.effect).filter(|(.., effect)| !effect.is_nan());
        measured.map(move |(at, column, &effect)| [row![row], line(at), row![column, token(column), effect]].concat())
    });
    let place = match by {
        _ if outcome.place(0).1.is_some() => "block, head, position",
        By::Head => "block, head",
        By::Neuron => "block, neuron",
        By::Token | By::HeadToken => "layer, position",
    };
    Table::new("effects", Shown::OnPage, &format!("pair, {place}, token, {}", value_name(outcome)), rows)
}
