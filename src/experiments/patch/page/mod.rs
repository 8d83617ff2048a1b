//! The page of `patch`.

mod figures;
mod grid;
mod notes;

use crate::experiments::pages::cells;
use crate::experiments::patch::{Accuracy, By, Method, Outcome, Patched, Verdict};
use crate::figures::{Cell, Page, Shown, Table, counted, row};
use crate::saved::Saved;
use grid::{Grid, value_name};

pub(crate) fn page(saved: &Saved, outcome: &Outcome, verdict: &Verdict) -> Page {
    let pairs = counted(outcome.pairs.len(), "pair");
    let is_one_of_many = !outcome.others.is_empty();
    let mut page = of_site(saved, outcome, &verdict.estimates[0], is_one_of_many);
    page.answer = format!("In {}, over {pairs}, {}.", saved.subject(), page.answer);
    for (other, accuracy) in outcome.others.iter().zip(&verdict.estimates[1..]) {
        let Page { answer, cautions, notes, mut tables, mut figures, .. } =
            of_site(saved, other, accuracy, is_one_of_many);
        let names =
            tables.iter_mut().map(|table| &mut table.name).chain(figures.iter_mut().map(|figure| &mut figure.name));
        names.for_each(|name| *name += &format!("-{}", other.site));
        page.notes.push(format!("Also, {answer}."));
        page.cautions.extend(cautions);
        page.notes.extend(notes);
        page.tables.extend(tables);
        page.figures.extend(figures);
    }
    page.cautions.splice(0..0, notes::cautions(outcome, verdict));
    page.notes.extend(notes::notes(saved, outcome, verdict));
    page.tables.push(pairs_table(outcome));
    page
}

/// The part of the page for one kind of site. Its `answer` is a clause, not a sentence.
fn of_site(saved: &Saved, outcome: &Outcome, accuracy: &Option<Accuracy>, is_one_of_many: bool) -> Page {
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
        let remark = notes::of_estimates(outcome, &grid, accuracy.as_ref());
        if accuracy.as_ref().is_some_and(|accuracy| accuracy.is_close) { &mut page.notes } else { &mut page.cautions }
            .push(remark);
    }
    page
}

fn pairs_table(outcome: &Outcome) -> Table {
    let rows = outcome.with_rows().map(|(row, Patched { pair, change, clean_margin, corrupt_margin, .. })| {
        let [answer, foil] = [&pair.answer, &pair.foil].map(|text| Cell::Token(text.clone()));
        row![row, &*pair.clean, &*pair.corrupt, answer, foil, *change, *clean_margin, *corrupt_margin]
    });
    Table::new("pairs", Shown::OnPage, "pair, clean, corrupt, answer, foil, change, clean_margin, corrupt_margin", rows)
}

fn effects_table(outcome: &Outcome) -> Table {
    let by = outcome.by;
    let rows = outcome.with_rows().flat_map(|(row, pair)| {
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
