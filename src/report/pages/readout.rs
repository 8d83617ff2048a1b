//! The pages of `lens` and `record`, which read the stream on the user's own prompts.

use super::cells;
use crate::experiments::{lens, record};
use crate::report::figure::{Figure, Heatmap, Panel, Scale};
use crate::report::text::{counted, percent, shortened, visible};
use crate::report::{Cell, Page, Shown, Table, row};
use crate::saved::Saved;

/// The most ranks that the lens's figure shows.
const RANKS: usize = 10;

pub(super) fn lens(saved: &Saved, outcome: &lens::Outcome) -> Page {
    let tops: Vec<Vec<&lens::Guess>> = outcome.layers.iter().map(|layer| layer.top.iter().collect()).collect();
    let probability = |guess: &lens::Guess| f64::from(guess.logprob).exp();
    let answer = tops.last().and_then(|top| top.first()).map_or(String::new(), |last| {
        let settled = tops
            .iter()
            .rposition(|top| top.first().is_none_or(|guess| guess.id != last.id))
            .map_or(0, |layer| layer + 1);
        let token = visible(&last.token);
        let share = percent(probability(last));
        format!("{} answers \"{token}\" ({share}), which is the top token from layer {settled} on.", saved.subject())
    });
    let mut notes = vec![format!("The prompt: {}", shortened(&outcome.prompt.replace('\n', "↵"), 300))];
    if outcome.prompt.ends_with(' ') {
        notes.push("It ends with a space, which is then a token of its own; most words bring their own space.".into());
    }

    let short = tops.iter().enumerate().map(|(layer, top)| {
        let others: Vec<String> = top.iter().skip(1).take(4).map(|guess| visible(&guess.token)).collect();
        let first = top.first();
        let others = (!others.is_empty()).then(|| others.join("  "));
        row![layer, first.map(|guess| Cell::Token(guess.token.clone())), first.map(|guess| probability(guess)), others]
    });
    let all = cells(&tops).map(|(layer, rank, guess)| {
        row![layer, rank + 1, guess.id as usize, Cell::Token(guess.token.clone()), guess.logprob]
    });
    let tables = vec![
        Table::new("top", Shown::Everywhere, "layer, top, probability, then", short),
        Table::new("lens", Shown::OnPage, "layer, rank, id, token, logprob", all),
    ];

    let panel = Panel {
        cells: tops.iter().map(|top| top.iter().take(RANKS).map(|guess| Some(probability(guess))).collect()).collect(),
        texts: tops
            .iter()
            .map(|top| top.iter().take(RANKS).map(|guess| shortened(&visible(&guess.token), 16)).collect())
            .collect(),
        ..Panel::default()
    };
    let heatmap = Heatmap::by_layer(
        "layer",
        super::numbered(0, tops.len()),
        vec![panel],
        Scale::Sequential(0.0, 1.0),
        "probability",
    );
    let heatmap = Heatmap { x_label: "rank".into(), first_column: 1, ..heatmap };
    let caption =
        "The likeliest next tokens when the final norm and the output head are applied to each layer's stream.";
    let figure = Figure::new("lens", &format!("Logit lens of {}", saved.subject()), caption, heatmap);
    Page { answer, notes, tables, figures: vec![figure], ..Page::default() }
}

pub(super) fn record(saved: &Saved, outcome: &record::Outcome) -> Page {
    let record::Outcome { tensors, prompts, tokens } = outcome;
    let count = counted(tensors.len(), "tensor");
    let rows = counted(tokens.len(), "token");
    let prompts = counted(prompts.len(), "prompt");
    let shapes = tensors.iter().map(|tensor| row![&*tensor.name, tensor.layer, tensor.shape[0], tensor.shape[1]]);
    let index = tokens
        .iter()
        .enumerate()
        .map(|(row, t)| row![row, t.prompt, t.position, t.id as usize, Cell::Token(t.token.clone())]);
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
            Table::new("tokens", Shown::OnPage, "row, prompt, position, id, token", index),
        ],
        ..Page::default()
    }
}
