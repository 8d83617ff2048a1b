//! The page of `cutoff`.

use super::{FEW, command, flags, is_on_facts, keep_note, rounding_note};
use crate::experiments::Keep;
use crate::experiments::cutoff::{Evidence, Outcome, Prediction, Signal, SolvedPairs};
use crate::report::figure::{Chart, Figure, Rule, Series, Style};
use crate::report::text::{brief, counted, percent};
use crate::report::{Cell, Page, Shown, Table, row};
use crate::saved::Saved;
use crate::stats::Estimate;

/// The panel's figures are kept on that page alone.
const PANEL: &str =
    "The rule's record on the models that we have swept is in the repository's reports/examples/panel.md.";

/// The word that `prediction.evidence` has, for a table.
pub(super) fn evidence_name(evidence: Evidence) -> &'static str {
    match evidence {
        Evidence::Solved => "solved",
        Evidence::Signal => "signal",
        Evidence::None => "none",
    }
}

/// Whether the model follows the pointer, in a line for a figure.
pub(super) fn finding(evidence: Evidence) -> &'static str {
    match evidence {
        Evidence::Solved => "The model follows the pointer: it solves more pairs than guessing would.",
        Evidence::Signal => "The pointer moves the model's answer the right way.",
        Evidence::None => {
            "The model is not seen to follow the pointer: the cutoff holds only if an adapter works at all."
        }
    }
}

/// Whether the model follows the pointer, with the numbers that say so.
fn evidence_in_words(model: &str, outcome: &Outcome) -> String {
    let SolvedPairs { solved, tried, luck } = outcome.solved_pairs();
    let solving = format!(
        "it solves {solved} of {} ({}), where guessing would solve {}",
        counted(tried, "pair"),
        percent(solved as f64 / tried.max(1) as f64),
        percent(luck)
    );
    let moving = signal_in_words(&outcome.signal());
    match (outcome.evidence(), outcome.keep) {
        (Evidence::Solved, _) => format!("{model} follows the pointer: {solving}."),
        (Evidence::Signal, _) => format!("{model} shows signs of following the pointer, which {moving}."),
        (Evidence::None, Keep::Solved) => {
            format!("These pairs do not show that {model} follows the pointer: {solving}.")
        }
        (Evidence::None, _) => format!("These pairs do not show that {model} follows the pointer, which {moving}."),
    }
}

fn signal_in_words(signal: &Signal) -> String {
    let Signal { mean_change, low, high, right, pairs } = *signal;
    let interval = if low < high { format!(" (95% interval {low:.3} to {high:.3})") } else { String::new() };
    format!(
        "moves the margin the right way in {} of {}, and by {mean_change:.3} on average{interval}",
        percent(right),
        counted(pairs, "pair"),
    )
}

fn prediction_in_words(prediction: &Prediction, blocks: usize) -> String {
    let subject = if prediction.evidence == Evidence::None { "If an adapter works at all, it" } else { "An adapter" };
    let [value, low, high] = [prediction.value, prediction.low, prediction.high].map(brief);
    format!("{subject} should work up to about layer {value} (95% interval {low} to {high}), of {blocks}.")
}

/// How far to trust the prediction.
fn trust(saved: &Saved, outcome: &Outcome) -> &'static str {
    if saved.run.adapter.is_some() {
        return "The prediction is defined on the frozen model, so with an adapter in place this is only a measurement.";
    }
    if is_on_facts(saved) || saved.run.model.loops.is_some() {
        return "Treat it as a guess: the rule has been tested only on chains, in models that do not loop.";
    }
    if outcome.levels.iter().any(|level| level.kept < FEW) {
        return "Treat it as a guess: it rests on very few pairs, so the interval is too narrow.";
    }
    match (outcome.evidence(), outcome.keep) {
        (Evidence::Solved, _) => {
            "Trust it to a few layers: the paper's rule was within one layer of the measured bracket on three of its four \
             held-out models. It does not promise that an adapter will gain anything."
        }
        (Evidence::Signal, _) => "Treat it as an estimate: the weighted cutoff is our extension of the paper's rule.",
        (Evidence::None, Keep::Solved) => {
            "Treat it as a guess: at some level the model may solve no more pairs than luck would. --keep all is the more \
             sensitive test of whether it reads the pointer."
        }
        (Evidence::None, _) => "Treat it as a guess: the cutoff may show only when a token stops being read.",
    }
}

pub(super) fn page(saved: &Saved, outcome: &Outcome) -> Page {
    let (Estimate { value, low, high }, blocks) = (outcome.cutoff, saved.run.model.layers);
    let prediction = outcome.prediction();
    let evidence = evidence_in_words(&saved.subject(), outcome);
    let answer = format!("{evidence} {} {}", prediction_in_words(&prediction, blocks), trust(saved, outcome));
    let mut notes = vec![keep_note(saved, outcome.keep)];
    if outcome.keep == Keep::Solved {
        let moving = signal_in_words(&outcome.signal());
        notes.push(format!(
            "The pointer {moving}. Those are the solved pairs, so the sign follows from their selection."
        ));
    }
    if value > prediction.value {
        notes.push(format!(
            "The cutoff is {}, which is past the last block, so the prediction is that block.",
            brief(value)
        ));
    }
    notes.extend(rounding_note(saved, outcome.levels.iter().flat_map(|level| &level.pairs).map(|pair| pair.change)));
    let wanted = saved.setting::<usize>("n").unwrap_or(0);
    for level in &outcome.levels {
        if level.kept < wanted {
            notes.push(format!("Level {} has only {} of the {wanted} pairs wanted.", level.level, level.kept));
        }
    }
    notes.push(PANEL.into());
    let passes = flags(saved, &["loops"]);
    let mut next = Vec::new();
    // With a band, the layers here are not those that `train` counts.
    if saved.setting::<String>("loop").is_none() {
        next.push(command(saved, "train", &format!("--layer {}{passes}", outcome.safe_layer())));
        next.push(command(saved, "sweep", &format!("--bisect{passes}")));
    }

    let layer = |layer: f64| Cell::Number(layer, 1);
    let copy = outcome.value_copy_layer.map_or("value-copy layer: none found".into(), |copy| {
        format!("value-copy layer ({copy}) less 11.5, at least 0")
    });
    let rules = [
        row!["pointer cutoff", layer(value), layer(low), layer(high)],
        row!["45% of the blocks", layer(outcome.depth_rule), Cell::Empty, Cell::Empty],
        row![copy, outcome.value_copy_prediction().map(layer), Cell::Empty, Cell::Empty],
    ];
    let levels = outcome.levels.iter().map(|level| row![level.level, level.tried, level.kept, level.crossing]);
    let curves = (outcome.levels.iter().chain([&outcome.value_pairs]))
        .flat_map(|level| level.curve.iter().enumerate().map(|(layer, &effect)| row![level.level, layer, effect]));
    let tables = vec![
        Table::new("levels", Shown::Everywhere, "level, tried, kept, crossing", levels),
        Table::new("predictions", Shown::Everywhere, "rule, layer, low, high", rules),
        Table::new("curves", Shown::OnPage, "level, layer, effect", curves),
    ];

    let mut chart = Chart::of_shares("layer", "mean effect");
    for (look, level) in outcome.levels.iter().enumerate() {
        chart.series.push(Series::by_layer(
            format!("pointer of level {}", level.level),
            look,
            Style::Solid,
            level.curve.clone(),
        ));
    }
    if !outcome.value_pairs.curve.is_empty() {
        chart.series.push(Series::by_layer(
            "root, at the last token",
            chart.series.len(),
            Style::Dashed,
            outcome.value_pairs.curve.clone(),
        ));
    }
    chart.rules = vec![
        (Rule::Vertical(value, 6), format!("cutoff, {}", brief(value))),
        (Rule::Band(low, high), "its 95% interval".into()),
        (Rule::Horizontal(0.5), "half the effect".into()),
    ];
    let caption = "The effect of restoring a changed pointer at its own token. The cutoff is the mean, over levels, of the first \
                   layer at which that is under one half. The dashed curve passes one half at the value-copy layer.";
    let figure = Figure::new("cutoff", &format!("Pointer cutoff of {}", saved.subject()), caption, chart)
        .saying([finding(prediction.evidence)]);
    Page { answer, notes, next, tables, figures: vec![figure], ..Page::default() }
}
