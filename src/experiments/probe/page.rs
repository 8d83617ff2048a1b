//! The page of `probe`.

use super::{Layer, Method, Outcome, Settings, Verdict};
use crate::engine::SiteKind;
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
    let Layer { layer, score, interval, control, test } = outcome.best()?;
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
    let on_test =
        test.map_or(String::new(), |own| format!(" On the test file, layer {layer} scores {:.2}.", own.score));
    Some(format!(
        "In {} {finding}: held-out {} {score:.2}{interval}, against {control:.2} with shuffled labels{guess}.{on_test}",
        saved.subject(),
        score_name(outcome)
    ))
}

fn notes(
    settings: &Settings,
    Outcome { classes, train, held_out_units, examples, .. }: &Outcome,
    verdict: &Verdict,
) -> Vec<String> {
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
        let token = if settings.positions.is_some() { "the token that is read" } else { "the last token" };
        notes.push(format!("Even layer 0 reads the label, so {token} or its position gives it away."));
    }
    notes.push("The best of many layers flatters a little, since it is picked on the prompts that score it.".into());
    notes
}

pub(crate) fn page(settings: &Settings, saved: &Saved, outcome: &Outcome, verdict: &Verdict) -> Page {
    let Outcome { layers, train, majority, examples, .. } = outcome;
    let ends = |interval: Option<[f64; 2]>| row![interval.map(|ends| ends[0]), interval.map(|ends| ends[1])];
    let by_layer = layers.iter().map(|l| {
        let on_test = l.test.map_or(Vec::new(), |own| [row![own.score], ends(own.interval)].concat());
        [row![l.layer, l.score], ends(l.interval), row![l.control], on_test].concat()
    });
    let has_test = layers.iter().any(|layer| layer.test.is_some());
    let header =
        format!("layer, score, low, high, control{}", if has_test { ", test, test_low, test_high" } else { "" });
    let split = examples.iter().enumerate().map(|(index, example)| {
        row![&*example.prompt, &*example.label, index >= *train, example.group.clone(), example.row]
    });
    let tables = vec![
        Table::new("probe", Shown::Everywhere, &header, by_layer),
        Table::new("examples", Shown::OnPage, "prompt, label, held_out, group, row", split),
    ];
    let mut chart = Chart {
        series: vec![
            series("probe", 0, outcome, |layer| layer),
            Series::by_layer("shuffled labels", 1, Style::Dashed, layers.iter().map(|layer| layer.control)),
        ],
        rules: majority.iter().map(|&share| (Rule::Horizontal(share), "commonest class".into())).collect(),
        ..Chart::of_shares("layer", &format!("held-out {}", score_name(outcome)))
    };
    let on_test =
        layers.iter().filter_map(|l| Some(Point::new(l.layer as f64, l.test?.score).within(l.test?.interval)));
    chart.series.extend(has_test.then(|| Series::new("test file", 2, Style::Solid, on_test)));
    let caption = format!(
        "{} on {} at each prompt's {}. Bars are 95% intervals.",
        if settings.method == Method::Ridge { "A ridge probe" } else { "A difference of means" },
        if settings.site == SiteKind::Resid { "the stream".into() } else { settings.site.to_string() },
        settings.positions.as_ref().map_or("last token".into(), ToString::to_string)
    );
    let figure = Figure::new("probe", &format!("Probe on {}", saved.subject()), &caption, chart);
    let answer = answer(saved, outcome, verdict).unwrap_or_default();
    Page { answer, notes: notes(settings, outcome, verdict), tables, figures: vec![figure], ..Page::default() }
}
