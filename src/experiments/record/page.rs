//! The page of `record`.

use super::{Outcome, Row, Stored};
use crate::experiments::streaming::cut_note;
use crate::figures::{Cell, Page, Shown, Table, counted, row, shortened};
use crate::saved::Saved;
use crate::tasks::table::ranges;

/// The tokens of the rows from `first` on.
pub(super) fn tokens_table(first: usize, tokens: &[Row]) -> Table {
    let rows = tokens.iter().zip(first..).map(|(Row { prompt, position, id, token, span }, row)| {
        let mut cells = row![row, *prompt, *position, *id as usize, Cell::Token(token.clone())];
        cells.extend(span.as_deref().map(Cell::from));
        cells
    });
    let of_spans = if tokens.iter().any(|token| token.span.is_some()) { ", span" } else { "" };
    Table::new("tokens", Shown::OnPage, &format!("row, prompt, position, id, token{of_spans}"), rows)
}

pub(crate) fn page(saved: &Saved, outcome: &Outcome) -> Page {
    let Outcome { tensors, prompts, tokens, corpus, .. } = outcome;
    let count = counted(tensors.len(), "tensor");
    let rows = counted(tensors.first().map_or(0, |tensor| tensor.shape[0]), "token");
    let texts = corpus.as_ref().map_or(counted(prompts.len(), "prompt"), |corpus| counted(corpus.passages, "passage"));
    let shapes = tensors.iter().map(|tensor| row![&*tensor.name, tensor.layer, tensor.shape[0], tensor.shape[1]]);
    let shown = if tensors.len() <= 12 { Shown::Everywhere } else { Shown::OnPage };
    let mut tables = vec![Table::new("tensors", shown, "name, layer, rows, width", shapes)];
    tables.extend(corpus.is_none().then(|| tokens_table(0, tokens)));
    let mut notes =
        vec!["They are in activations.safetensors, and tokens.csv says which token each row is.".to_owned()];
    let of_units = |tensor: &Stored| {
        Some(format!(
            "The columns of {} are {}, in that order.",
            tensor.name,
            shortened(&ranges(tensor.units.as_ref()?), 200)
        ))
    };
    notes.extend(tensors.iter().filter_map(of_units));
    Page {
        answer: format!("Recorded {count} of {}, on {rows} of {texts}.", saved.subject()),
        cautions: corpus.iter().filter_map(|corpus| Some(cut_note(corpus.cut, corpus.passages)?.to_string())).collect(),
        notes,
        tables,
        ..Page::default()
    }
}
