//! The page of `record`.

use super::Outcome;
use crate::figures::{Cell, Page, Shown, Table, counted, row};
use crate::saved::Saved;

pub(crate) fn page(saved: &Saved, outcome: &Outcome) -> Page {
    let Outcome { tensors, prompts, tokens, .. } = outcome;
    let count = counted(tensors.len(), "tensor");
    let rows = counted(tokens.len(), "token");
    let prompts = counted(prompts.len(), "prompt");
    let shapes = tensors.iter().map(|tensor| row![&*tensor.name, tensor.layer, tensor.shape[0], tensor.shape[1]]);
    let index = tokens.iter().enumerate().map(|(row, t)| {
        [
            row![row, t.prompt, t.position, t.id as usize, Cell::Token(t.token.clone())],
            t.span.iter().map(|span| Cell::from(&**span)).collect(),
        ]
        .concat()
    });
    let of_spans = if tokens.iter().any(|token| token.span.is_some()) { ", span" } else { "" };
    Page {
        answer: format!("Recorded {count} of {}, on {rows} of {prompts}.", saved.subject()),
        notes: vec!["They are in activations.safetensors, and tokens.csv says which token each row is.".into()],
        tables: vec![
            Table::new(
                "tensors",
                if tensors.len() <= 12 { Shown::Everywhere } else { Shown::OnPage },
                "name, layer, rows, width",
                shapes,
            ),
            Table::new("tokens", Shown::OnPage, &format!("row, prompt, position, id, token{of_spans}"), index),
        ],
        ..Page::default()
    }
}
