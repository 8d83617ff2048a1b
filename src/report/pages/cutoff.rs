//! The page of `cutoff`.

use super::{FEW, command, keep_note, rounding_note};
use crate::experiments::Keep;
use crate::experiments::cutoff::{Outcome, Signal};
use crate::report::figure::{Chart, Figure, Rule, Series, Style};
use crate::report::text::{brief, counted, percent};
use crate::report::{Cell, Page, Shown, Table, row};
use crate::saved::Saved;
use crate::stats::Estimate;

/// How far to trust the prediction. reports/examples/panel.md has the evidence that is ours.
fn trust(keep: Keep, signal: &Signal) -> &'static str {
    if signal.pairs < FEW {
        "Treat it as a guess: it rests on very few pairs."
    } else if keep == Keep::Solved {
        "Trust it to a few layers: the paper's rule was within one layer of the measured bracket on three of its four \
         held-out models."
    } else if signal.low > 0.0 {
        "Treat it as an estimate: the pointer does move this model's answer, but the weighted cutoff is our extension of \
         the paper's rule, and has little evidence yet."
    } else {
        "Treat it as a guess: these pairs do not show that the model follows the pointer, so the cutoff shows only when \
         a token stops being read."
    }
}

pub(super) fn page(saved: &Saved, outcome: &Outcome) -> Page {
    let (Estimate { value, low, high }, blocks) = (outcome.cutoff, saved.run.model.layers);
    let (prediction, signal) = (outcome.prediction(), outcome.signal());
    let answer = format!(
        "In {} an adapter should work up to about layer {} (95% interval {} to {}), of {blocks}. {}",
        saved.subject(),
        brief(prediction.value),
        brief(prediction.low),
        brief(prediction.high),
        trust(outcome.keep, &signal)
    );
    let mut notes = vec![
        format!(
            "The pointer moves the margin the right way in {} of {}{}, and by {:.3} on average (95% interval {:.3} to {:.3}).",
            percent(signal.right),
            counted(signal.pairs, "pair"),
            if outcome.keep == Keep::Solved { ", as it must in those that are solved" } else { "" },
            signal.mean_change,
            signal.low,
            signal.high
        ),
        keep_note(saved, outcome.keep),
    ];
    if value > prediction.value {
        notes.push(format!(
            "The cutoff is {}, which is past the last block, so the prediction is that block.",
            brief(value)
        ));
    }
    notes.extend(rounding_note(saved, outcome.levels.iter().flat_map(|level| &level.pairs).map(|pair| pair.change)));
    if saved.run.adapter.is_some() {
        notes.push(
            "The prediction is defined on the frozen model, so with an adapter in place this is only a measurement."
                .into(),
        );
    }
    if outcome.levels.iter().any(|level| level.kept < FEW) {
        notes.push(format!("With fewer than {FEW} pairs at a level, the interval is too narrow to trust."));
    }
    let wanted = saved.setting::<usize>("n").unwrap_or(0);
    for level in &outcome.levels {
        if level.kept < wanted {
            notes.push(format!("Level {} has only {} of the {wanted} pairs wanted.", level.level, level.kept));
        }
    }
    let next = vec![
        command(saved, "train", &format!("--layer {}", outcome.safe_layer())),
        command(saved, "sweep", "--bisect"),
    ];

    let layer = |layer: f64| Cell::Number(layer, 1);
    let copy = outcome
        .value_copy_layer
        .map_or("value-copy layer: none found".into(), |copy| format!("value-copy layer ({copy}) less 11.5"));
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
    let figure = Figure::new("cutoff", &format!("Pointer cutoff of {}", saved.subject()), caption, chart);
    Page { answer, notes, next, tables, figures: vec![figure], ..Page::default() }
}
