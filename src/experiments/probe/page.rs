//! The page of `probe`.

use super::{Layer, Outcome, Verdict};
use crate::error::setting;
use crate::figures::{Chart, Figure, Page, Point, Rule, Series, Shown, Style, Table, counted, listed, row, shortened};
use crate::saved::Saved;
use crate::stats::FEW;
use crate::tasks::table::ranges;

pub(crate) fn score_name(outcome: &Outcome) -> &'static str {
    if outcome.classes.is_empty() { "R²" } else { "accuracy" }
}

/// The probe's score at each layer, as a chart's series. `x` places a layer on the axis.
pub(crate) fn series(label: &str, look: usize, outcome: &Outcome, x: impl Fn(f64) -> f64) -> Series {
    let points =
        outcome.layers.iter().map(|layer| Point::new(x(layer.layer as f64), layer.score).within(layer.interval));
    Series::new(label, look, Style::Solid, points)
}

/// Names a run of consecutive layers, as in `3 to 7`.
fn from_to(layers: &[usize]) -> String {
    match layers {
        [first, .., last] => format!("{first} to {last}"),
        _ => ranges(layers),
    }
}

fn answer(saved: &Saved, outcome: &Outcome, verdict: &Verdict) -> Option<String> {
    let Layer { layer, score, interval, control } = outcome.best()?;
    let tied = &verdict.best_layers;
    let runs: Vec<String> = tied.chunk_by(|a, b| a.checked_add(1) == Some(*b)).map(from_to).collect();
    let finding = match (verdict.is_clear, tied.len()) {
        (true, 1) => format!("the label reads best at layer {layer}"),
        (true, _) => format!("the label reads best at layers {}, which tie", listed(runs)),
        (false, 1) => format!("no layer clearly reads the label. The best is layer {layer}"),
        (false, _) => format!("no layer clearly reads the label. The best are layers {}, which tie", listed(runs)),
    };
    let interval = interval.map_or(String::new(), |[low, high]| format!(" (95% interval {low:.2} to {high:.2})"));
    let guess =
        outcome.majority.map_or(String::new(), |share| format!(" and {share:.2} for guessing the commonest class"));
    Some(format!(
        "In {} {finding}: held-out {} {score:.2}{interval}, against {control:.2} with shuffled labels{guess}.",
        saved.subject(),
        score_name(outcome)
    ))
}

fn notes(Outcome { classes, train, held_out_units, examples, .. }: &Outcome, verdict: &Verdict) -> Vec<String> {
    let taken = if classes.is_empty() {
        "numbers".into()
    } else {
        format!("{} classes, {}", classes.len(), shortened(&format!("{classes:?}"), 200))
    };
    let held_out = examples.len().saturating_sub(*train);
    let mut notes = vec![format!(
        "The labels were taken as {taken} (see {}). Probes were fitted on {train} prompts and scored on {held_out}.",
        setting("labels")
    )];
    match *held_out_units {
        Some(units) if examples.iter().any(|example| example.group.is_some()) => {
            let doubt = if verdict.are_few { ", which is too few to say much" } else { "" };
            notes.push(format!("No group is on both sides: the score rests on {}{doubt}.", counted(units, "group")));
        }
        Some(_) if verdict.are_few => notes.push(format!("Fewer than {FEW} held-out prompts cannot say much.")),
        _ => {}
    }
    if verdict.is_given_away {
        notes.push("Even layer 0 reads the label, so the last token or its position gives it away.".into());
    }
    notes.push("The best of many layers flatters a little, since it is picked on the prompts that score it.".into());
    notes
}

pub(crate) fn page(saved: &Saved, outcome: &Outcome, verdict: &Verdict) -> Page {
    let Outcome { layers, train, majority, examples, .. } = outcome;
    let by_layer = layers
        .iter()
        .map(|l| row![l.layer, l.score, l.interval.map(|ends| ends[0]), l.interval.map(|ends| ends[1]), l.control]);
    let split = examples.iter().enumerate().map(|(index, example)| {
        row![&*example.prompt, &*example.label, index >= *train, example.group.clone(), example.row]
    });
    let tables = vec![
        Table::new("probe", Shown::Everywhere, "layer, score, low, high, control", by_layer),
        Table::new("examples", Shown::OnPage, "prompt, label, held_out, group, row", split),
    ];
    let chart = Chart {
        series: vec![
            series("probe", 0, outcome, |layer| layer),
            Series::by_layer("shuffled labels", 1, Style::Dashed, layers.iter().map(|layer| layer.control)),
        ],
        rules: majority.iter().map(|&share| (Rule::Horizontal(share), "commonest class".into())).collect(),
        ..Chart::of_shares("layer", &format!("held-out {}", score_name(outcome)))
    };
    let caption = "A ridge probe on the stream at each prompt's last token. Bars are 95% intervals.";
    let figure = Figure::new("probe", &format!("Probe on {}", saved.subject()), caption, chart);
    let answer = answer(saved, outcome, verdict).unwrap_or_default();
    Page { answer, notes: notes(outcome, verdict), tables, figures: vec![figure], ..Page::default() }
}
