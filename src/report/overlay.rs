//! Curves over layers from several results, in one figure for each kind.

use super::naming::legend;
use crate::experiments::cutoff::page::qualifier;
use crate::experiments::probe::page::{self as probe, score_name};
use crate::experiments::relay::Condition;
use crate::experiments::relay::page::lower;
use crate::experiments::{self, cutoff, relay};
use crate::figures::{Chart, Figure, Point, Rule, Series, Style, Ticks, brief};
use crate::saved::Saved;
use crate::stats::mean;

fn sources<'a, T>(results: &[(&'a Saved, T)]) -> Vec<&'a Saved> {
    results.iter().map(|(saved, _)| *saved).collect()
}

/// The x axis of a plot over layers. Models with different numbers of blocks are compared by relative depth.
struct LayerAxis {
    is_relative: bool,
}

impl LayerAxis {
    fn of(results: &[&Saved]) -> Self {
        Self { is_relative: results.iter().any(|saved| saved.run.model.layers != results[0].run.model.layers) }
    }

    fn x(&self, saved: &Saved, layer: f64) -> f64 {
        if self.is_relative { layer / saved.run.model.layers.max(1) as f64 } else { layer }
    }

    /// Turns one value for each layer, from layer 0, into points.
    fn points(&self, saved: &Saved, values: impl Iterator<Item = f64>) -> Vec<Point> {
        values.enumerate().map(|(layer, value)| Point::new(self.x(saved, layer as f64), value)).collect()
    }

    fn chart(&self, y_label: &str, y_span: &[f64]) -> Chart {
        let (x_label, x_ticks) =
            if self.is_relative { ("layer / blocks", Ticks::Any) } else { ("layer", Ticks::Whole) };
        Chart { x_ticks, y_span: y_span.into(), ..Chart::new(x_label, y_label) }
    }
}

pub(super) fn cutoffs(results: &[(&Saved, cutoff::Outcome)]) -> Option<Figure> {
    let axis = LayerAxis::of(&sources(results));
    let legend = legend(&sources(results));
    let mut chart = axis.chart("mean effect", &[0.0, 1.0]);
    for (look, ((saved, outcome), label)) in results.iter().zip(&legend.labels).enumerate() {
        let layers = outcome.levels.iter().map(|level| level.curve.len()).min().unwrap_or(0);
        let curve = (0..layers).map(|layer| mean(outcome.levels.iter().map(|level| level.curve[layer])));
        let label = format!("{label}: cutoff {}{}", brief(outcome.cutoff.value), qualifier(outcome.evidence()));
        chart.series.push(Series::new(label, look, Style::Solid, axis.points(saved, curve)));
        chart.rules.push((Rule::Vertical(axis.x(saved, outcome.cutoff.value), look), String::new()));
    }
    chart.rules.push((Rule::Horizontal(0.5), "half the effect".into()));
    let caption = "The effect of restoring a changed pointer at its own token, averaged over levels. Each upright line is \
                   a cutoff, which is the mean of the levels' own crossings.";
    (results.len() > 1).then(|| Figure::new("cutoffs", &format!("Pointer cutoffs{}", legend.shared), caption, chart))
}

/// Plots the probes' scores: one figure for classification probes, and one for regression probes.
pub(super) fn probes(results: &[(&Saved, experiments::probe::Outcome)]) -> Vec<Figure> {
    let figure = |(score, name): (&str, &str)| {
        let results: Vec<_> = results.iter().filter(|(_, outcome)| score_name(outcome) == score).collect();
        let all: Vec<&Saved> = results.iter().map(|(saved, _)| *saved).collect();
        let axis = LayerAxis::of(&all);
        let legend = legend(&all);
        let mut chart = axis.chart(&format!("held-out {score}"), &[0.0, 1.0]);
        for (look, ((saved, outcome), label)) in results.iter().zip(&legend.labels).enumerate() {
            chart.series.push(probe::series(label, look, outcome, |layer| axis.x(saved, layer)));
        }
        let majority = results.first()?.1.majority;
        let shared = majority.filter(|_| results.iter().all(|(_, outcome)| outcome.majority == majority));
        chart.rules.extend(shared.map(|share| (Rule::Horizontal(share), "commonest class".into())));
        let caption = "Ridge probes at each prompt's last token. Bars on an accuracy are 95% Wilson intervals.";
        (results.len() > 1).then(|| Figure::new(name, &format!("Probes{}", legend.shared), caption, chart))
    };
    [("accuracy", "probes-accuracy"), ("R²", "probes-r2")].into_iter().filter_map(figure).collect()
}

pub(super) fn fronts(results: &[(&Saved, relay::Outcome)]) -> Option<Figure> {
    let axis = LayerAxis::of(&sources(results));
    let legend = legend(&sources(results));
    let probed = |grid: &relay::Grid| format!("{} at {}", grid.target, lower(grid.token));
    let mut grids = results.iter().flat_map(|(_, outcome)| &outcome.grids).map(probed);
    let shared = grids.next().filter(|first| grids.all(|other| other == *first));

    let mut chart = axis.chart("front", &[1.0]);
    for ((saved, outcome), label) in results.iter().zip(&legend.labels) {
        let own = if saved.run.adapter.is_some() { Condition::Adapted } else { Condition::Frozen };
        for grid in outcome.grids.iter().filter(|grid| grid.condition == own) {
            let label = if shared.is_some() { label.clone() } else { format!("{label}, {}", probed(grid)) };
            let points = axis.points(saved, grid.front.iter().map(|&level| level as f64));
            chart.series.push(Series::new(label, chart.series.len(), Style::Solid, points));
        }
    }
    let title =
        format!("Relay fronts{}{}", legend.shared, shared.map_or(String::new(), |probed| format!(": {probed}")));
    let caption = "At each layer, the deepest level down to which every line reads at 75% or more.";
    (results.len() > 1).then(|| Figure::new("fronts", &title, caption, chart))
}
