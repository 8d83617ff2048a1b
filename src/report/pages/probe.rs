//! The page of `probe`.

use super::FEW;
use crate::experiments::probe::{Layer, Outcome};
use crate::report::figure::{Chart, Figure, Point, Rule, Series, Style};
use crate::report::text::{counted, listed, shortened};
use crate::report::{Page, Shown, Table, row};
use crate::saved::Saved;
use crate::tasks::table::ranges;

pub(super) fn score_name(outcome: &Outcome) -> &'static str {
    if outcome.classes.is_empty() { "R²" } else { "accuracy" }
}

/// `x` places a layer on the axis.
pub(super) fn series(label: &str, look: usize, outcome: &Outcome, x: impl Fn(f64) -> f64) -> Series {
    let points =
        outcome.layers.iter().map(|layer| Point::new(x(layer.layer as f64), layer.score).within(layer.interval));
    Series::new(label, look, Style::Solid, points)
}

/// Whether a layer beats guessing by more than its interval, and beats shuffled labels at every layer.
fn is_clear(outcome: &Outcome, layer: &Layer) -> bool {
    // A perfect R² has no interval, and nor had any in a result that has no units.
    let stands_alone = layer.score == 1.0 || outcome.held_out_units.is_none();
    let low = layer.interval.map(|[low, _]| low).or(stands_alone.then_some(layer.score));
    low.is_some_and(|low| low > outcome.majority.unwrap_or(0.0))
        && outcome.layers.iter().all(|other| layer.score > other.control)
}

/// Some layers that follow one another.
fn from_to(layers: &[usize]) -> String {
    match layers {
        [first, .., last] => format!("{first} to {last}"),
        _ => ranges(layers),
    }
}

fn answer(saved: &Saved, outcome: &Outcome) -> Option<String> {
    let best = outcome.layers.get(crate::stats::argmax(outcome.layers.iter().map(|layer| layer.score)))?;
    let Layer { layer, score, interval, control } = best;
    let tied: Vec<usize> = outcome.layers.iter().filter(|other| other.score == *score).map(|own| own.layer).collect();
    let runs: Vec<String> = tied.chunk_by(|a, b| a.checked_add(1) == Some(*b)).map(from_to).collect();
    let finding = match (is_clear(outcome, best), tied.len()) {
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

fn notes(Outcome { classes, train, held_out_units, examples, .. }: &Outcome) -> Vec<String> {
    let taken = if classes.is_empty() {
        "numbers".into()
    } else {
        format!("{} classes, {}", classes.len(), shortened(&format!("{classes:?}"), 200))
    };
    let held_out = examples.len().saturating_sub(*train);
    let mut notes = vec![format!(
        "The labels were taken as {taken} (see --labels). Probes were fitted on {train} prompts and scored on {held_out}."
    )];
    match *held_out_units {
        None => notes.push("This result's split ignores groups and classes; a new run heeds both.".into()),
        Some(units) if examples.iter().any(|example| example.group.is_some()) => {
            let doubt = if units < FEW { ", which is too few to say much" } else { "" };
            notes.push(format!("No group is on both sides: the score rests on {}{doubt}.", counted(units, "group")));
        }
        Some(units) if units < FEW => notes.push(format!("Fewer than {FEW} held-out prompts cannot say much.")),
        Some(_) => {}
    }
    notes.push("The best of many layers flatters a little, since it is picked on the prompts that score it.".into());
    notes
}

pub(super) fn page(saved: &Saved, outcome: &Outcome) -> Page {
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
    let answer = answer(saved, outcome).unwrap_or_default();
    Page { answer, notes: notes(outcome), tables, figures: vec![figure], ..Page::default() }
}
