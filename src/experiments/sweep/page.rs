//! The page of `sweep`.

use super::{Bracket, LEAST_GAIN, Outcome, Prediction, Settings, Verdict};
use crate::engine::AdapterKind;
use crate::error::setting;
use crate::experiments::cutoff::{Evidence, page as cutoff};
use crate::experiments::reach::{Metric, page as reach};
use crate::figures::{
    Cell, Chart, Figure, Page, Point, Rule, Series, Shown, Style, Table, brief, counted, listed, row,
};
use crate::saved::Saved;
use crate::settings::Band;
use crate::stats::Bound;
use crate::tasks::TaskKind;

const NOISE: &str = "The best gain is under half a line, so the bracket may be noise.";

pub(crate) fn rule_name(rule: &str) -> &str {
    match rule {
        "cutoff" => "pointer cutoff",
        "depth" => "45% of the blocks",
        "value-copy" => "value-copy layer less 11.5",
        other => other,
    }
}

fn passing(prediction: &Prediction) -> &'static str {
    prediction.passes.map_or("is not settled", |passes| if passes { "passes" } else { "fails" })
}

/// What was trained, unless it was the plain adapter on chains.
pub(crate) fn variant(Settings { training, .. }: &Settings) -> Option<String> {
    let kind = Some(training.kind).filter(|&kind| kind != AdapterKind::Stream);
    let band = training.looping.r#loop.as_ref();
    let parts = [
        kind.map(|kind: AdapterKind| format!("of kind {kind}")),
        band.map(|Band(band)| format!("for a loop over {} from the layer named", counted(band.len(), "block"))),
        (training.source.task == TaskKind::Facts).then(|| "trained on facts, where a line is a hop".into()),
    ];
    Some(listed(parts.into_iter().flatten())).filter(|parts| !parts.is_empty())
}

fn answer(settings: &Settings, saved: &Saved, outcome: &Outcome, verdict: &Verdict) -> String {
    let variant = variant(settings).map_or(String::new(), |variant| format!(" The adapters are {variant}."));
    let guessing = outcome.bracket.filter(|_| verdict.may_be_guessing).map_or(
        String::new(),
        |Bracket { last_working, .. }| {
            format!(
                " But at layer {last_working} it is not clearly above chance past depth 1, so it may only be guessing."
            )
        },
    );
    bracket_in_words(&saved.looped_name(), outcome, verdict) + &variant + &guessing
}

fn bracket_in_words(model: &str, outcome: &Outcome, verdict: &Verdict) -> String {
    let cutoff = outcome
        .predictions
        .first()
        .map_or(String::new(), |p| format!("; the prediction, {}, {}", brief(p.layer), passing(p)));
    match outcome.bracket {
        Some(Bracket { last_working, first_failing: Some(failing) }) => {
            format!(
                "In {model} an adapter works at layer {last_working} and fails at {failing}, the next tested{cutoff}."
            )
        }
        Some(Bracket { last_working, .. }) => {
            format!("In {model} an adapter still works at layer {last_working}, the highest tested{cutoff}.")
        }
        None if verdict.has_no_room => format!(
            "No gain could have shown in {model}: the frozen reach, {}, is at or near the greatest depth tested.",
            brief(outcome.frozen_reach)
        ),
        None => format!(
            "No layer works in {model}, of those tested ({}): at none does reach gain half a line on the frozen {}.",
            listed(outcome.layers.iter().map(|layer| layer.layer.to_string())),
            brief(outcome.frozen_reach)
        ),
    }
}

/// What a figure must say if its adapters' gains do not count.
fn lack_of_gain(outcome: &Outcome, verdict: &Verdict) -> Option<&'static str> {
    match outcome.bracket {
        Some(_) => verdict.rests_on_noise.then_some(NOISE),
        None if verdict.has_no_room => {
            Some("No gain could have shown: the frozen model is at or near the greatest depth tested.")
        }
        None => Some("No layer works, of those tested: none gains half a line on the frozen model."),
    }
}

/// Warns of reaches that lie between two tested depths which are not neighbours.
fn gap_note(outcome: &Outcome, depths: &[usize]) -> Option<String> {
    let reaches = || outcome.layers.iter().map(|layer| layer.reach).chain([outcome.frozen_reach]);
    let holds_a_reach = |ends: &[usize]| reaches().any(|reach| (ends[0] as f64) < reach && reach < ends[1] as f64);
    let gaps = depths.windows(2).filter(|ends| ends[1] - ends[0] > 1 && holds_a_reach(ends));
    let gaps: Vec<String> = gaps.map(|ends| format!("{} to {}", ends[0], ends[1])).collect();
    (!gaps.is_empty())
        .then(|| format!("A reach that lies in a gap of {} ({}) could be far off.", setting("depths"), listed(gaps)))
}

fn notes(outcome: &Outcome, verdict: &Verdict) -> Vec<String> {
    let depths = outcome.tested_depths();
    let mut notes = Vec::new();
    match (outcome.bracket, outcome.confirmed()) {
        (None, _) if verdict.has_no_room => {
            notes.push(format!("Raise {} and {}.", setting("max_depth"), setting("depths")))
        }
        (None, _) => {
            let seeds = outcome.layers.iter().map(|layer| layer.runs.len()).min().unwrap_or(0);
            notes.push(format!(
                "That is with this training, on {}. More {}, or another {}, may find a gain.",
                counted(seeds, "seed"),
                setting("steps"),
                setting("max_depth")
            ));
        }
        (_, Some(true)) => {
            notes.push("The seeds agree at the bracket: each is on the same side of the threshold.".into())
        }
        (_, Some(false)) => {
            notes.push("The seeds disagree at the bracket, so take it as wider than it is given.".into())
        }
        (_, None) => notes.push("The bracket is not confirmed: an end of it has only one seed.".into()),
    }
    if outcome.evidence == Some(Evidence::None) {
        notes.push("The frozen model is not seen to follow the pointer, so the predicted layer was a guess.".into());
    }
    if outcome.bracket.is_some() {
        notes.push(format!(
            "A layer works if its reach is at least {}, halfway from the frozen {} to the best. A prediction passes \
             if it is within one layer of the bracket.",
            brief(outcome.threshold),
            brief(outcome.frozen_reach)
        ));
    }
    notes.push(
        "Reach is by exact accuracy, with depth 1's taken as 1, and is interpolated between the tested depths.".into(),
    );
    notes.extend(gap_note(outcome, &depths));
    if outcome.layers.iter().flat_map(|layer| &layer.runs).any(|run| run.bound == Some(Bound::Lower)) {
        notes.push("Some adapters passed every depth tested; their reach counts as the greatest of those.".into());
    }
    if verdict.rests_on_noise {
        notes.push(NOISE.into());
    }
    notes
}

pub(crate) fn page(settings: &Settings, saved: &Saved, outcome: &Outcome, verdict: &Verdict) -> Page {
    let model = saved.model_name();
    let two = |number: f64| Cell::Number(number, 2);
    let layers = outcome.layers.iter().map(|layer| row![layer.layer, layer.runs.len(), two(layer.reach), layer.works]);
    let predictions = outcome.predictions.iter().zip(&verdict.errors).map(|(p, error)| {
        row![rule_name(&p.rule), Cell::Number(p.layer, 1), passing(p), error.map(|error| Cell::Number(error, 1))]
    });
    let runs = outcome.layers.iter().flat_map(|layer| {
        layer
            .runs
            .iter()
            .map(|run| row![layer.layer, run.seed.to_string(), two(run.reach), two(run.frozen_reach), &*run.folder])
    });
    let tables = vec![
        Table::new("sweep", Shown::Everywhere, "layer, seeds, reach, works", layers),
        Table::new("predictions", Shown::Everywhere, "rule, layer, verdict, error", predictions),
        Table::new("runs", Shown::OnPage, "layer, seed, reach, frozen_reach, folder", runs),
    ];

    let mut curves = reach::chart("exact accuracy", None);
    for (look, layer) in outcome.layers.iter().enumerate() {
        curves.series.extend(layer.runs.first().map(|run| {
            reach::series(&format!("layer {}", layer.layer), look, Style::Solid, &run.depths, Metric::Exact)
        }));
    }
    let curves = Figure::new(
        "curves",
        &format!("Adapters in {model}"),
        "Each layer's first seed, with 95% Wilson intervals.",
        curves,
    );
    let figures = vec![placement(model, outcome, verdict), curves.saying(lack_of_gain(outcome, verdict))];
    let answer = answer(settings, saved, outcome, verdict);
    Page { answer, notes: notes(outcome, verdict), tables, figures, ..Page::default() }
}

fn placement(model: &str, outcome: &Outcome, verdict: &Verdict) -> Figure {
    let mut chart =
        Chart { y_span: vec![0.0], ..Chart::new("the adapter's layer", "reach, with depth 1 taken as passed") };
    let means = outcome.layers.iter().map(|layer| Point::new(layer.layer as f64, layer.reach));
    chart.series.push(Series::new("with the adapter", 0, Style::Solid, means));
    if outcome.layers.iter().any(|layer| layer.runs.len() > 1) {
        let each = outcome
            .layers
            .iter()
            .flat_map(|layer| layer.runs.iter().map(|run| Point::new(layer.layer as f64, run.reach)));
        chart.series.push(Series::new("each seed", 5, Style::Scatter, each));
    }
    chart.rules.push((Rule::Horizontal(outcome.frozen_reach), "frozen".into()));
    let title = format!("Adapter placement in {model}");
    let Some(Bracket { last_working, first_failing }) = outcome.bracket else {
        // No prediction is drawn, since the layers under it would seem to work.
        let needed = outcome.frozen_reach + LEAST_GAIN;
        chart.rules.push((Rule::Horizontal(needed), "the least reach that would work".into()));
        chart.y_span.push(needed + LEAST_GAIN);
        let caption = "Learning only to guess among the roots raises reach a little, so a gain of under half a line does not count.";
        return Figure::new("placement", &title, caption, chart).saying(lack_of_gain(outcome, verdict));
    };
    chart.rules.push((Rule::Horizontal(outcome.threshold), "works above this".into()));
    chart.rules.extend(
        first_failing
            .map(|to| (Rule::Band(last_working as f64, to as f64), format!("bracket, {last_working} to {to}"))),
    );
    for (look, p) in (1..).zip(&outcome.predictions).filter(|(_, p)| p.layer >= 0.0) {
        chart.rules.push((
            Rule::Vertical(p.layer, look),
            format!("{}, {}: {}", rule_name(&p.rule), brief(p.layer), passing(p)),
        ));
    }
    let caption = "The bracket is the highest working layer and the next one tested. A prediction passes if it is within one layer of it.";
    let weak_evidence = outcome.evidence.filter(|&evidence| evidence != Evidence::Solved);
    Figure::new("placement", &title, caption, chart)
        .saying(lack_of_gain(outcome, verdict))
        .saying(weak_evidence.map(cutoff::finding))
}
