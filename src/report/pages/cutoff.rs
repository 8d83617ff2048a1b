//! The page of `cutoff`.

use super::{FEW, command, keep_note, rounding_note};
use crate::experiments::cutoff::Outcome;
use crate::experiments::{Keep, sweep};
use crate::report::figure::{Chart, Figure, Rule, Series, Style};
use crate::report::text::brief;
use crate::report::{Cell, Page, Shown, Table, row};
use crate::saved::Saved;
use crate::stats::Estimate;

pub(super) fn page(saved: &Saved, outcome: &Outcome) -> Page {
    let (Estimate { value, low, high }, blocks) = (outcome.cutoff, saved.run.model.layers);
    let answer = format!(
        "The cutoff of {} is {} (95% interval {} to {}): an adapter should work up to about that layer, of {blocks}.",
        saved.subject(),
        brief(value),
        brief(low),
        brief(high)
    );
    let mut notes = vec![
        keep_note(saved, outcome.keep),
        "Trust it to a few layers: in the paper it was within one layer of the measured bracket on three of four held-out models.".into(),
    ];
    notes.extend(rounding_note(saved, outcome.levels.iter().flat_map(|level| &level.pairs).map(|pair| pair.change)));
    if outcome.keep == Keep::All {
        notes.push(
            "The weighted cutoff is our extension of the paper's, and has been checked on one model, SmolLM2-135M."
                .into(),
        );
    }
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
    let layers: Vec<String> = sweep::layers_around(outcome, blocks.max(1)).iter().map(usize::to_string).collect();
    let next = vec![
        command(saved, "train", &format!("--layer {}", outcome.safe_layer())),
        command(saved, "sweep", &format!("--layers {}", layers.join(","))),
    ];

    let layer = |layer: f64| Cell::Number(layer, 1);
    let copy = outcome
        .value_copy_layer
        .map_or("value-copy layer: none found".into(), |copy| format!("value-copy layer ({copy}) less 11.5"));
    let rules = [
        row!["pointer cutoff", layer(value), layer(low), layer(high)],
        row!["45% of the blocks", layer(outcome.depth_rule), Cell::Empty, Cell::Empty],
        row![copy, outcome.value_copy_rule.map(layer), Cell::Empty, Cell::Empty],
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
