//! The page of `cutoff`.

use super::{Doubt, Evidence, Level, Outcome, Prediction, Settings, Signal, SolvedPairs, Verdict};
use crate::error::set_to;
use crate::experiments::Keep;
use crate::experiments::pages::{command, flags, keep_note, rounding_note};
use crate::figures::{Cell, Chart, Figure, Page, Rule, Series, Shown, Style, Table, brief, counted, percent, row};
use crate::saved::Saved;
use crate::stats::Estimate;

/// A pointer to the panel of swept models, whose numbers are kept in that file alone.
const PANEL: &str =
    "The rule's record on the models that we have swept is in the repository's reports/examples/panel.md.";

/// The name of an [`Evidence`] as `prediction.evidence` spells it, for a table.
pub(crate) fn evidence_name(evidence: Evidence) -> &'static str {
    match evidence {
        Evidence::Solved => "solved",
        Evidence::Signal => "signal",
        Evidence::None => "none",
    }
}

/// Explains the names of [`evidence_name`], for a page that shows them in a table.
pub(crate) const EVIDENCE_KEY: &str = "A cutoff's evidence is `solved` if the model solves more pairs than guessing would, \
    and `signal` if the pointer only moves its margin. With `none` the model is not seen to follow the pointer, and the \
    cutoff holds only if an adapter works at all.";

/// Whether the model follows the pointer, in a line for a figure.
pub(crate) fn finding(evidence: Evidence) -> &'static str {
    match evidence {
        Evidence::Solved => "The model follows the pointer: it solves more pairs than guessing would.",
        Evidence::Signal => "The model shows signs of following the pointer, in its margins.",
        Evidence::None => {
            "The model is not seen to follow the pointer: the cutoff holds only if an adapter works at all."
        }
    }
}

/// What goes after a cutoff in a legend, unless the model solves its pairs.
pub(crate) fn qualifier(evidence: Evidence) -> &'static str {
    match evidence {
        Evidence::Solved => "",
        Evidence::Signal => " (signs of following the pointer)",
        Evidence::None => " (not seen to follow the pointer)",
    }
}

/// Whether the model follows the pointer, with the numbers that say so.
fn evidence_in_words(model: &str, outcome: &Outcome) -> String {
    let SolvedPairs { solved, tried, programs, luck } = outcome.solved_pairs();
    let solving =
        format!("solves {solved} of {} ({})", counted(tried, "pair"), percent(solved as f64 / tried.max(1) as f64));
    let luck = percent(luck);
    let verdict = match outcome.evidence() {
        Evidence::Solved => {
            return format!("{model} follows the pointer: it {solving}, where guessing would solve {luck}.");
        }
        Evidence::Signal => format!("{model} shows signs of following the pointer."),
        Evidence::None => format!("These pairs do not show that {model} follows the pointer."),
    };
    let shortfall = match outcome.level_at_luck() {
        Some(Level { level, kept, tried, .. }) => {
            format!(
                "At level {level} it solves {kept} of {}, and guessing would solve {luck}.",
                counted(*tried, "pair")
            )
        }
        None => format!(
            "It {solving}, in {}, which is too few to rule out guessing at {luck}.",
            counted(programs, "distinct program")
        ),
    };
    let signal = outcome.unselected_signal().map(signal_in_words);
    let shortfall = (outcome.keep == Keep::Solved).then_some(shortfall);
    [Some(verdict), signal, shortfall].into_iter().flatten().collect::<Vec<_>>().join(" ")
}

fn signal_in_words(Signal { mean_change, low, high, right, pairs }: Signal) -> String {
    let interval = if low < high { format!("95% interval {low:.3} to {high:.3}") } else { "no interval".into() };
    format!(
        "Changing the pointer moves the answer's margin the right way in {} of {}; the mean change is {mean_change:.3} ({interval}).",
        percent(right),
        counted(pairs, "pair"),
    )
}

fn prediction_in_words(prediction: &Prediction, blocks: usize) -> String {
    let subject = if prediction.evidence == Evidence::None { "If an adapter works at all, it" } else { "An adapter" };
    let [value, low, high] = [prediction.value, prediction.low, prediction.high].map(brief);
    let blocks = counted(blocks, "block");
    format!("{subject} should work up to about layer {value} (95% interval {low} to {high}), of {blocks}.")
}

fn doubt_in_words(doubt: Doubt) -> String {
    match doubt {
        Doubt::Adapted => {
            "The prediction is defined on the frozen model, so with an adapter in place this is only a measurement."
                .into()
        }
        Doubt::Untested => {
            "Treat the layer as a guess: the rule has been tested only on chains, in models that do not loop.".into()
        }
        Doubt::FewPairs => {
            "Treat the layer as a guess: it rests on very few pairs or programs, so the interval is too narrow.".into()
        }
        Doubt::Luck => format!(
            "Treat the layer as a guess: the model may solve no more pairs than luck would. Compare it with {}.",
            set_to("keep", "all")
        ),
    }
}

/// How far to trust the layer, where there is no other [`Doubt`].
fn trust(evidence: Evidence) -> &'static str {
    match evidence {
        Evidence::Solved => {
            "Trust it to a few layers: the paper's rule was within one layer of the measured bracket on three of its four \
             held-out models. It does not promise that an adapter will gain anything."
        }
        Evidence::Signal => {
            "Treat it as an estimate: the weighted cutoff is our extension of the paper's rule. It does not promise that an \
             adapter will gain anything."
        }
        Evidence::None => "Treat it as a guess: the cutoff may show only when a token stops being read.",
    }
}

pub(crate) fn page(settings: &Settings, saved: &Saved, outcome: &Outcome, verdict: &Verdict) -> Page {
    let (Estimate { value, low, high }, blocks) = (outcome.cutoff, saved.run.model.layers);
    let prediction = outcome.prediction();
    let doubt = verdict.doubt.map(doubt_in_words);
    let answer = format!(
        "{} {} {}",
        evidence_in_words(&saved.subject(), outcome),
        prediction_in_words(&prediction, blocks),
        doubt.as_deref().unwrap_or(trust(prediction.evidence))
    );
    let mut notes = vec![keep_note(settings.keep, outcome.keep)];
    if prediction.evidence == Evidence::Solved {
        let selected = signal_in_words(outcome.signal());
        notes.push(format!("{selected} Those are the solved pairs, so the sign follows from their selection."));
    }
    if value > prediction.value {
        notes.push(format!(
            "The cutoff is {}, which is past the last block, so the prediction is that block.",
            brief(value)
        ));
    }
    notes.extend(rounding_note(verdict.near_rounding, outcome.levels.iter().map(|level| level.pairs.len()).sum()));
    let wanted = settings.source.n.unwrap_or(0);
    for level in &outcome.levels {
        if level.kept < wanted {
            notes.push(format!("Level {} has only {} of the {wanted} pairs wanted.", level.level, level.kept));
        }
    }
    notes.push(PANEL.into());
    if saved.run.model.delta_rule.is_some() {
        notes.push("None of those has the delta rule, so the prediction is untested on a model like this one.".into());
    }
    let passes = flags(saved, &["loops"]);
    let mut next = Vec::new();
    // With a band, the layers here are not those that `train` counts.
    if settings.measuring.looping.r#loop.is_none() {
        next.push(command(saved, "train", &format!("--layer {}{passes}", outcome.safe_layer())));
        next.push(command(saved, "sweep", &format!("--bisect{passes}")));
    }

    let layer = |layer: f64| Cell::Number(layer, 1);
    let copy = outcome.value_copy_layer.map_or("value-copy layer: none found".into(), |copy| {
        format!("value-copy layer ({copy}) less 11.5, at least 0")
    });
    let rules = [
        row!["pointer cutoff", layer(value), layer(low), layer(high), evidence_name(prediction.evidence)],
        row!["45% of the blocks", layer(outcome.depth_rule), Cell::Empty, Cell::Empty, Cell::Empty],
        row![copy, outcome.value_copy_rule.map(layer), Cell::Empty, Cell::Empty, Cell::Empty],
    ];
    let levels = outcome.levels.iter().map(|level| row![level.level, level.tried, level.kept, level.crossing]);
    let curves = (outcome.levels.iter().chain([&outcome.value_pairs]))
        .flat_map(|level| level.curve.iter().enumerate().map(|(layer, &effect)| row![level.level, layer, effect]));
    let tables = vec![
        Table::new("levels", Shown::Everywhere, "level, tried, kept, crossing", levels),
        Table::new("predictions", Shown::Everywhere, "rule, layer, low, high, evidence", rules),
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
        .saying([finding(prediction.evidence)])
        .saying(doubt);
    Page { answer, notes, next, tables, figures: vec![figure], ..Page::default() }
}
