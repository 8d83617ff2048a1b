//! The page of `cutoff`.

use super::{FEW, command, flags, is_on_facts, keep_note, rounding_note};
use crate::experiments::Keep;
use crate::experiments::cutoff::{Outcome, Signal, USUAL};
use crate::report::figure::{Chart, Figure, Rule, Series, Style};
use crate::report::text::{brief, counted, percent};
use crate::report::{Cell, Page, Shown, Table, row};
use crate::saved::Saved;
use crate::stats::Estimate;

/// The outcome of reports/examples/panel.md, for the five of its models whose cutoff is weighted.
const PANEL: &str = " On five small models that we swept, this rule was within two layers of the measured bracket on \
                     three, and on two no adapter worked.";

/// How far to trust the prediction.
fn trust(saved: &Saved, outcome: &Outcome, signal: &Signal) -> &'static str {
    let keep = outcome.keep;
    // Guessing among the roots gets both prompts of a pair right this often.
    let luck = saved.setting::<f64>("chains").unwrap_or(USUAL.chains as f64).powi(-2);
    if saved.run.adapter.is_some() {
        "The prediction is defined on the frozen model, so with an adapter in place this is only a measurement."
    } else if is_on_facts(saved) || saved.run.model.loops.is_some() {
        "Treat it as a guess: the rule has been tested only on chains, in models that do not loop."
    } else if outcome.levels.iter().any(|level| level.kept < FEW) {
        "Treat it as a guess: it rests on very few pairs, so the interval is too narrow."
    } else if keep == Keep::Solved && outcome.levels.iter().any(|level| level.kept as f64 <= luck * level.tried as f64)
    {
        "Treat it as a guess: at some level the model solves no more pairs than luck would. Compare it with --keep all."
    } else if keep == Keep::Solved {
        "Trust it to a few layers: the paper's rule was within one layer of the measured bracket on three of its four \
         held-out models. It does not promise that an adapter will gain anything."
    } else if signal.low > 0.0 {
        "Treat it as an estimate: the pointer does move this model's answer, but the weighted cutoff is our extension of \
         the paper's rule."
    } else {
        "Treat it as a guess: these pairs do not show that the model follows the pointer, so the cutoff shows only when \
         a token stops being read."
    }
}

fn signal_note(outcome: &Outcome, signal: &Signal) -> String {
    let Signal { mean_change, low, high, right, pairs } = *signal;
    let interval = if low < high { format!(" (95% interval {low:.3} to {high:.3})") } else { String::new() };
    let mut note = format!(
        "The pointer moves the margin the right way in {} of {}, and by {mean_change:.3} on average{interval}.",
        percent(right),
        counted(pairs, "pair"),
    );
    if outcome.keep == Keep::Solved {
        let tried = outcome.levels.iter().fold(0, |sum: usize, level| sum.saturating_add(level.tried));
        note += &format!(" Those are the solved ones of {tried} tried, so the sign follows from their selection.");
    }
    note
}

pub(super) fn page(saved: &Saved, outcome: &Outcome) -> Page {
    let (Estimate { value, low, high }, blocks) = (outcome.cutoff, saved.run.model.layers);
    let (prediction, signal) = (outcome.prediction(), outcome.signal());
    let is_as_in_panel = outcome.keep == Keep::All
        && saved.run.adapter.is_none()
        && saved.run.model.loops.is_none()
        && !is_on_facts(saved)
        && outcome.levels.iter().all(|level| level.kept >= FEW);
    let answer = format!(
        "In {} an adapter should work up to about layer {} (95% interval {} to {}), of {blocks}. {}{}",
        saved.subject(),
        brief(prediction.value),
        brief(prediction.low),
        brief(prediction.high),
        trust(saved, outcome, &signal),
        if is_as_in_panel { PANEL } else { "" }
    );
    let mut notes = vec![signal_note(outcome, &signal), keep_note(saved, outcome.keep)];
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
    let figure = Figure::new("cutoff", &format!("Pointer cutoff of {}", saved.subject()), caption, chart);
    Page { answer, notes, next, tables, figures: vec![figure], ..Page::default() }
}
