//! The figures of `patch`, for one kind of site.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use super::grid::{Effect, Grid, token_labels, value_name};
use crate::engine::SiteKind;
use crate::experiments::pages::EFFECT;
use crate::experiments::patch::{By, Direction, Method, Outcome, Patched, pooled_by_token};
use crate::figures::{Chart, Figure, Heatmap, Panel, Point, Scale, Series, Style, Ticks, counted};
use crate::saved::Saved;

/// Pairs of different lengths have a figure for each length, up to this many.
const MOST_FIGURES: usize = 6;
/// A figure by head and token, or by neuron, shows only this many of the strongest heads or neurons.
const MOST_UNITS: usize = 30;

struct Drawing<'a> {
    saved: &'a Saved,
    outcome: &'a Outcome,
}

pub(super) fn all(saved: &Saved, outcome: &Outcome, grid: &Grid) -> Vec<Figure> {
    let drawing = Drawing { saved, outcome };
    let run = match outcome.direction {
        Direction::Restore => "The corrupt prompt with one activation restored from the clean one",
        Direction::Corrupt => "The clean prompt with one activation from the corrupt one",
    };
    let mut caption = format!("{run}, pooled over {}.", counted(outcome.pairs.len(), "pair"));
    if outcome.pooling.roles.is_some() {
        caption += " All the tokens of a role are patched together.";
    }
    if outcome.last_changed_only {
        caption += " Some pairs are uneven, so of the changed tokens only the last is patched, in every pair.";
    }
    let mut ranked: Vec<Effect> = grid.effects().collect();
    ranked.sort_by(|a, b| b.value.abs().total_cmp(&a.value.abs()));
    let heatmap = match outcome.by {
        By::Token | By::Head => drawing.by_layer(grid.axis(), grid.labels(), outcome.pooled()),
        By::HeadToken => strongest_heads(grid, &ranked),
        By::Neuron => strongest_neurons(&ranked),
    };
    let mut figures = vec![drawing.figure("patch", &caption, heatmap)];
    if outcome.pooling.roles.is_some() && outcome.by == By::Token {
        figures.extend(drawing.by_length());
    }
    figures.extend((!outcome.checked.is_empty()).then(|| drawing.checked()));
    figures
}

/// A heatmap of the strongest heads. `ranked` has the cells, largest in magnitude first.
fn strongest_heads(grid: &Grid, ranked: &[Effect]) -> Heatmap {
    let columns = grid.labels();
    let mut heads = BTreeMap::new();
    for effect in ranked {
        let head = (effect.layer, effect.head.unwrap_or(0));
        if heads.len() < MOST_UNITS || heads.contains_key(&head) {
            heads.entry(head).or_insert_with(|| vec![None; columns.len()])[effect.column] = Some(effect.value);
        }
    }
    let rows = heads.keys().map(|(block, head)| format!("{block}.{head}")).collect();
    let y_label = format!("the {} strongest {}s", heads.len(), grid.unit());
    let panel = Panel::new("", heads.into_values().collect());
    Heatmap {
        x_label: grid.axis().into(),
        columns,
        ..Heatmap::by_layer(&y_label, rows, vec![panel], Scale::Diverging, "effect")
    }
}

fn strongest_neurons(ranked: &[Effect]) -> Heatmap {
    let strongest = &ranked[..ranked.len().min(MOST_UNITS)];
    let rows = strongest.iter().map(|effect| format!("{}.{}", effect.layer, effect.column)).collect();
    let panel = Panel {
        cells: strongest.iter().map(|effect| vec![Some(effect.value)]).collect(),
        texts: strongest.iter().map(|effect| vec![format!("{:.3}", effect.value)]).collect(),
        ..Panel::default()
    };
    let y_label = format!("the {} strongest neurons", strongest.len());
    let heatmap = Heatmap::by_layer(&y_label, rows, vec![panel], Scale::Diverging, "effect");
    Heatmap { x_label: String::new(), columns: vec!["at every token".into()], ..heatmap }
}

impl Drawing<'_> {
    fn figure(&self, name: &str, caption: &str, heatmap: Heatmap) -> Figure {
        let Outcome { site, direction, method, .. } = self.outcome;
        let (verb, meaning) = match direction {
            Direction::Restore => ("Patching", EFFECT),
            Direction::Corrupt => {
                ("Corrupting", "An effect of −1 takes the margin all the way to the corrupt prompt's.")
            }
        };
        let estimated = if *method == Method::Gradient { ", as the gradient estimates it" } else { "" };
        Figure::new(
            name,
            &format!("{verb} {site} in {}{estimated}", self.saved.subject()),
            &format!("{caption} {meaning}"),
            Heatmap { bar_label: value_name(self.outcome).into(), ..heatmap },
        )
    }

    /// A heatmap of `effects`, which is `[layer][column]`. `labels` has each column's label.
    fn by_layer(&self, axis: &str, labels: Vec<String>, effects: &[Vec<Option<f64>>]) -> Heatmap {
        let curve = |column: usize| effects.iter().map(|layer| *layer.get(column)?).collect();
        let panel = Panel::new("", (0..labels.len()).map(curve).collect());
        let x_label = if self.outcome.site == SiteKind::Resid { "layer" } else { "block" };
        Heatmap { x_label: x_label.into(), ..Heatmap::by_layer(axis, labels, vec![panel], Scale::Diverging, "effect") }
    }

    fn checked(&self) -> Figure {
        let checked = &self.outcome.checked;
        let points =
            checked.iter().map(|cell| Point::new(cell.estimate, cell.exact.value).within(cell.exact.interval()));
        let estimates = checked.iter().map(|cell| cell.estimate);
        let ends =
            [estimates.clone().fold(0.0, f64::min), estimates.fold(0.0, f64::max)].map(|end| Point::new(end, end));
        let series = vec![
            Series::new("a perfect estimate", 6, Style::Dashed, ends),
            Series::new("a cell", 0, Style::Scatter, points),
        ];
        let chart = Chart { series, x_ticks: Ticks::Any, ..Chart::new("estimate", "exact effect") };
        let title = format!("The largest estimates of {} in {}, checked", self.outcome.site, self.saved.subject());
        Figure::new("checked", &title, "Bars are 95% bootstrap intervals over pairs.", chart)
    }

    /// For each prompt length, a figure by token of the largest group of pairs that change at the same positions.
    fn by_length(&self) -> Vec<Figure> {
        let mut alike = BTreeMap::<_, Vec<&Patched>>::new();
        for pair in &self.outcome.pairs {
            let alignment = pair.alignment();
            alike.entry((alignment.matches, alignment.changed)).or_default().push(pair);
        }
        let mut groups: Vec<Vec<&Patched>> = alike.into_values().collect();
        groups.sort_by_key(|pairs| Reverse(pairs.len()));
        let mut lengths = std::collections::HashSet::new();
        groups.retain(|pairs| lengths.insert(pairs[0].tokens.len()));

        let of_group = |pairs: &Vec<&Patched>| {
            let length = pairs[0].tokens.len();
            let count = counted(pairs.len(), "pair");
            let mut caption =
                format!("By token, for {count} of {length} tokens with the change at the same positions.");
            if pairs[0].aligned.is_some() {
                caption += " A grey token has no partner in the corrupt prompt.";
            }
            let name = format!("patch-{length}-tokens");
            let axis = format!("token, in {count}");
            self.figure(&name, &caption, self.by_layer(&axis, token_labels(pairs), &pooled_by_token(pairs)))
        };
        groups.iter().take(MOST_FIGURES).map(of_group).collect()
    }
}
