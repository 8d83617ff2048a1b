//! The page of `patch`.

mod grid;
mod notes;

use std::cmp::Reverse;
use std::collections::BTreeMap;

use super::{EFFECT, cells};
use crate::engine::SiteKind;
use crate::experiments::patch::{Outcome, Patched, pooled_by_token};
use crate::report::figure::{Figure, Heatmap, Panel, Scale};
use crate::report::text::counted;
use crate::report::{Cell, Page, Shown, Table, row};
use crate::saved::Saved;
use grid::{Grid, token_labels};

/// Pairs of different lengths have a figure for each length, up to this many.
const MOST_FIGURES: usize = 6;

pub(super) fn page(saved: &Saved, outcome: Outcome) -> Page {
    let outcome = outcome.completed();
    let grid = Grid::of(&outcome);
    let (finding, strongest) = grid.strongest();
    let pairs = counted(outcome.pairs.len(), "pair");

    let caption = format!("The corrupt prompt with one activation restored from the clean one, pooled over {pairs}.");
    let mut figures =
        vec![figure(saved, outcome.site, "patch", &caption, grid.axis(), grid.labels(), outcome.pooled())];
    if outcome.pooling.roles.is_some() {
        figures[0].caption += " All the tokens of a role are restored together.";
        figures.extend(by_length(saved, &outcome));
    }
    Page {
        answer: format!("In {}, over {pairs}, {finding}.", saved.subject()),
        cautions: notes::cautions(&outcome),
        notes: notes::notes(saved, &outcome),
        tables: vec![strongest, grid.table(), pairs_table(&outcome), effects_table(&outcome)],
        figures,
        ..Page::default()
    }
}

/// `effects` is `[layer][column]`, and `labels` has each column's.
fn figure(
    saved: &Saved,
    site: SiteKind,
    name: &str,
    caption: &str,
    axis: &str,
    labels: Vec<String>,
    effects: &[Vec<Option<f64>>],
) -> Figure {
    let curve = |column: usize| effects.iter().map(|layer| *layer.get(column)?).collect();
    let panel = Panel::new("", (0..labels.len()).map(curve).collect());
    let heatmap = Heatmap::by_layer(axis, labels, vec![panel], Scale::Diverging, "effect");
    let heatmap = Heatmap { x_label: if site == SiteKind::Resid { "layer" } else { "block" }.into(), ..heatmap };
    Figure::new(name, &format!("Patching {site} in {}", saved.subject()), &format!("{caption} {EFFECT}"), heatmap)
}

/// For each length, a figure by token of the most pairs that change at the same positions.
fn by_length(saved: &Saved, outcome: &Outcome) -> Vec<Figure> {
    let mut alike = BTreeMap::<_, Vec<&Patched>>::new();
    for pair in &outcome.pairs {
        let alignment = pair.alignment();
        alike.entry((alignment.matches, alignment.changed)).or_default().push(pair);
    }
    let mut groups: Vec<Vec<&Patched>> = alike.into_values().collect();
    groups.sort_by_key(|pairs| Reverse(pairs.len()));
    let mut lengths = std::collections::HashSet::new();
    groups.retain(|pairs| lengths.insert(pairs[0].tokens.len()));

    let of_group = |pairs: &Vec<&Patched>| {
        let length = pairs[0].tokens.len();
        let count = counted(pairs.len(), "pair");
        let mut caption = format!("By token, for {count} of {length} tokens with the change at the same positions.");
        if pairs[0].aligned.is_some() {
            caption += " A grey token has no partner in the corrupt prompt.";
        }
        let name = format!("patch-{length}-tokens");
        let axis = format!("token, in {count}");
        figure(saved, outcome.site, &name, &caption, &axis, token_labels(pairs), &pooled_by_token(pairs))
    };
    groups.iter().take(MOST_FIGURES).map(of_group).collect()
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
    let by_head = outcome.site == SiteKind::Head;
    let rows = with_rows(outcome).flat_map(|(row, pair)| {
        let token = move |position: usize| pair.tokens.get(position).filter(|_| !by_head).cloned().map(Cell::Token);
        let measured = cells(&pair.effect).filter(|(.., effect)| !effect.is_nan());
        measured.map(move |(layer, column, &effect)| row![row, layer, column, token(column), effect])
    });
    let header = if by_head { "pair, block, head, token, effect" } else { "pair, layer, position, token, effect" };
    Table::new("effects", Shown::OnPage, header, rows)
}
