//! The pages of `lens`, `probe` and `record`, which read the stream on the user's own prompts.

use super::cells;
use crate::experiments::{lens, probe, record};
use crate::report::figure::{Chart, Figure, Heatmap, Panel, Point, Rule, Scale, Series, Style};
use crate::report::text::{counted, percent, shortened, visible};
use crate::report::{Cell, Page, Saved, Shown, Table, row};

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
        let (token, share) = (visible(&last.token), percent(probability(last)));
        format!("{} answers \"{token}\" ({share}), which is the top token from layer {settled} on.", saved.subject())
    });
    let mut notes = vec![format!("The prompt: {}", shortened(&outcome.prompt.replace('\n', "↵"), 300))];
    if outcome.prompt.ends_with(' ') {
        notes.push("It ends with a space, which is then a token of its own; most words bring their own space.".into());
    }

    let short = tops.iter().enumerate().map(|(layer, top)| {
        let others: Vec<String> = top.iter().skip(1).take(4).map(|guess| visible(&guess.token)).collect();
        let (first, others) = (top.first(), (!others.is_empty()).then(|| others.join("  ")));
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

pub(super) fn probe(saved: &Saved, outcome: &probe::Outcome) -> Page {
    let probe::Outcome { layers, classes, train, majority, examples, .. } = outcome;
    let score = if classes.is_empty() { "R²" } else { "accuracy" };
    let best = layers.get(crate::stats::argmax(layers.iter().map(|layer| layer.score)));
    let answer = best.map_or(String::new(), |probe::Layer { layer, score: value, control, .. }| {
        let subject = saved.subject();
let guess = majority.map_or(String::new(), |share| format!(" and {share:.2} for guessing the commonest class"));
        format!("In {subject} the label reads best at layer {layer}: held-out {score} {value:.2}, against {control:.2} with shuffled labels{guess}.")
    });
    let taken = if classes.is_empty() {
        "numbers".into()
    } else {
        format!("{} classes, {}", classes.len(), shortened(&format!("{classes:?}"), 200))
    };
    let held_out = examples.len().saturating_sub(*train);
    let notes = vec![
        format!(
            "The labels were taken as {taken} (see --labels). Probes were fitted on {train} prompts and scored on {held_out}."
        ),
        "The best of many layers flatters a little, since it is picked on the prompts that score it.".into(),
    ];
    let by_layer = layers
        .iter()
        .map(|l| row![l.layer, l.score, l.interval.map(|ends| ends[0]), l.interval.map(|ends| ends[1]), l.control]);
    let split =
        examples.iter().enumerate().map(|(index, example)| row![&*example.prompt, &*example.label, index >= *train]);
    let tables = vec![
        Table::new("probe", Shown::Everywhere, "layer, score, low, high, control", by_layer),
        Table::new("examples", Shown::OnPage, "prompt, label, held_out", split),
    ];
    let points = layers.iter().map(|layer| Point::new(layer.layer as f64, layer.score).within(layer.interval));
    let chart = Chart {
        series: vec![
            Series::new("probe", 0, Style::Solid, points),
            Series::by_layer("shuffled labels", 1, Style::Dashed, layers.iter().map(|layer| layer.control)),
        ],
        rules: majority.iter().map(|&share| (Rule::Horizontal(share), "commonest class".into())).collect(),
        ..Chart::of_shares("layer", &format!("held-out {score}"))
    };
    let caption =
        "A ridge probe on the stream at each prompt's last token. Bars on an accuracy are 95% Wilson intervals.";
    let figure = Figure::new("probe", &format!("Probe on {}", saved.subject()), caption, chart);
    Page { answer, notes, tables, figures: vec![figure], ..Page::default() }
}

pub(super) fn record(saved: &Saved, outcome: &record::Outcome) -> Page {
    let record::Outcome { tensors, prompts, tokens } = outcome;
    let (count, rows, prompts) =
        (counted(tensors.len(), "tensor"), counted(tokens.len(), "token"), counted(prompts.len(), "prompt"));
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
