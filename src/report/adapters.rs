//! For the first page of a report: adapters of several kinds side by side, and reach against the number of loops.

use std::collections::BTreeMap;

use crate::experiments::reach::page::{lines, metric_name};
use crate::experiments::{reach, train};
use crate::figures::{Chart, Figure, Point, Series, Shown, Style, Table, Ticks, percent, row};
use crate::saved::{Saved, adapter_name};

/// A table of each adapter's final evaluation. `None` unless there are several adapters.
pub(super) fn table(trained: &[(&Saved, train::Outcome)]) -> Option<Table> {
    let line = |(saved, outcome): &(&Saved, train::Outcome)| {
        let tested = &outcome.evaluation;
        let answers = outcome.answers.as_ref();
        let gain = answers.and_then(|answers| answers.gain.as_ref()).map(|gain| gain.overall.exact_match);
        row![
            train::page::subject(&crate::settings::as_stored(&saved.settings), saved, outcome.layer),
            saved.run.seed as usize,
            tested.as_ref().and_then(|tested| lines(&tested.curve)),
            answers.map(|answers| percent(answers.subject.summary.overall.exact_match.value)),
            gain.map(|gain| gain.value),
            gain.map(|gain| gain.low),
            gain.map(|gain| gain.high),
        ]
    };
    let header = "adapter, seed, reach, exact_match, gain, gain_low, gain_high";
    (trained.len() > 1).then(|| Table::new("adapters", Shown::Everywhere, header, trained.iter().map(line)))
}

/// Plots reach against loops, with a curve for each set of results that differ only in their number of loops.
pub(super) fn reach_by_loops(results: &[(&Saved, reach::Outcome)]) -> Option<Figure> {
    let mut curves = BTreeMap::<(String, String), BTreeMap<usize, Point>>::new();
    for (saved, outcome) in results {
        let (Some(loops), Some(reach)) = (saved.run.model.loops, outcome.curve.reach) else { continue };
        let band = loops.band.map_or(String::new(), |[start, end]| format!(", band {start}:{end}"));
        let adapter = saved.run.adapter.as_ref().map_or("no adapter".into(), |adapter| adapter_name(adapter.kind));
        let label = format!("{}{band}, {adapter}, by {}", saved.model_name(), metric_name(outcome.metric));
        let mut others = saved.settings.clone();
        others.retain(|name, _| name != "loops" && !crate::experiments::setup::INCIDENTAL.contains(&name.as_str()));
        let point = Point::new(loops.count as f64, reach.value).within(Some([reach.low, reach.high]));
        curves.entry((label, format!("{others:?}"))).or_default().insert(loops.count, point);
    }
    let mut chart = Chart { x_ticks: Ticks::Whole, y_span: vec![0.0], ..Chart::new("loops", "reach") };
    for (look, ((label, _), points)) in curves.into_iter().filter(|(_, points)| points.len() > 1).enumerate() {
        chart.series.push(Series::new(label, look, Style::Solid, points.into_values()));
    }
    let caption = "Loops are re-entries of a band, or a looped model's passes. Bars are 95% intervals. A reach at the \
                   greatest depth tested is only a bound.";
    (!chart.series.is_empty()).then(|| Figure::new("loops", "Reach against the number of loops", caption, chart))
}
