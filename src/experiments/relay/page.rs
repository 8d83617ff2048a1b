//! The page of `relay`.

use std::collections::BTreeSet;

use super::{Condition, Grid, Outcome, Peak, READABLE, Target, Verdict};
use crate::error::setting;
use crate::experiments::pages::{cells, numbered};
use crate::figures::{Explorer, Figure, Heatmap, Line, Mark, Page, Panel, Scale, Shown, Side, Table, percent, row};
use crate::saved::Saved;

pub(crate) fn lower(value: impl std::fmt::Debug) -> String {
    format!("{value:?}").to_lowercase()
}

fn progress(grid: &Grid) -> String {
    match (grid.peak(), grid.accuracy.len() + 1) {
        (Peak { level: 1, .. }, _) => "stays at level 1".into(),
        (Peak { level, layer }, depth) => format!("reaches level {level} of {depth}, at layer {layer}"),
    }
}

pub(crate) fn page(saved: &Saved, outcome: &Outcome, verdict: &Verdict) -> Page {
    // Each frozen grid, with its adapted one if there is one.
    let alike = |frozen: &Grid| outcome.grids.iter().filter(|grid| grid.is_like(frozen)).collect();
    let sets: Vec<Vec<&Grid>> =
        outcome.grids.iter().filter(|grid| grid.condition == Condition::Frozen).map(alike).collect();
    let Some(first) = sets.first() else { return Page::default() };
    let beside = if first.len() > 1 {
        format!("; {}, it {}", side_title(saved, first[0]), progress(first[0]))
    } else {
        String::new()
    };
    let answer = format!("In {}, the front {}{beside}.", saved.subject(), progress(first[first.len() - 1]));

    let mut notes = vec![format!(
        "That is for the target `{}` at the token `{}`, fitted on {} programs and scored on {}. Shuffled labels read at up to {}.",
        first[0].target,
        lower(first[0].token),
        outcome.train,
        outcome.programs.len().saturating_sub(outcome.train),
        percent(verdict.noise)
    )];
    for (grid, cause) in
        outcome.grids.iter().zip(&verdict.caveats).filter(|(own, _)| own.condition == Condition::Frozen)
    {
        notes.extend(
            cause.iter().map(|cause| format!("Take care with `{}` at `{}`: {cause}.", grid.target, lower(grid.token))),
        );
    }
    if verdict.is_noisy {
        notes.push(format!("So noise alone can pass the front's 75% here: use a larger {}.", setting("n")));
    }
    if outcome.grids.iter().any(|grid| grid.unseen > 0) {
        notes.push(format!(
            "Some names or values appear only in the held-out programs, and count as wrong; a larger {} has fewer.",
            setting("n")
        ));
    }

    let named = |grid: &Grid| row![lower(grid.condition), grid.target.to_string(), lower(grid.token)];
    let peaks = outcome
        .grids
        .iter()
        .zip(&verdict.peaks)
        .map(|(grid, peak)| [named(grid), row![peak.level, (peak.level > 1).then_some(peak.layer)]].concat());
    let fronts = outcome.grids.iter().flat_map(|grid| {
        grid.front.iter().enumerate().map(|(layer, &front)| [named(grid), row![layer, front]].concat())
    });
    let all = outcome.grids.iter().flat_map(|grid| {
        let control = |row: usize, layer: usize| grid.control.get(row).and_then(|row| *row.get(layer)?);
        cells(&grid.accuracy)
            .map(move |(row, layer, &value)| [named(grid), row![row + 2, layer, value, control(row, layer)]].concat())
    });
    let tables = vec![
        Table::new("summary", Shown::Everywhere, "condition, target, token, deepest_front, from_layer", peaks),
        Table::new("front", Shown::OnPage, "condition, target, token, layer, front", fronts),
        Table::new("relay", Shown::OnPage, "condition, target, token, level, layer, accuracy, control", all),
    ];
    let figures = [false, true].into_iter().flat_map(|control| sets.iter().map(move |set| (set, control)));
    let figures = figures.map(|(set, control)| figure(saved, outcome, set, control, sets.len() > 1)).collect();
    let page = Page { answer, notes, tables, figures, explorer: explorer(saved, outcome, first), ..Page::default() };
    let mut page = super::causal_page::add_to(page, saved, outcome, verdict);
    if let Some(lenses) = &outcome.lenses {
        super::lens_page::add_to(&mut page, saved, lenses, verdict);
    }
    page
}

pub(super) fn side_title(saved: &Saved, grid: &Grid) -> String {
    match (&saved.run.adapter, grid.condition) {
        (Some(adapter), Condition::Adapted) => adapter.to_string(),
        _ if saved.run.model.loops.is_some_and(|loops| loops.band.is_some()) => "looped, with no adapter".into(),
        _ => "frozen".into(),
    }
}

/// How many classes a guess at a target chooses among: the chains, or all the names or values that the programs use.
fn choices(outcome: &Outcome, target: Target) -> usize {
    let lines = outcome.programs.iter().flat_map(|program| &program.lines);
    match target {
        Target::Chain => lines.map(|line| line.chain).collect::<BTreeSet<_>>().len(),
        Target::Value => outcome.programs.iter().map(|program| &program.answer).collect::<BTreeSet<_>>().len(),
        Target::Root | Target::Ancestor(_) => lines.map(|line| &line.name).collect::<BTreeSet<_>>().len(),
    }
}

/// The panel of a grid's probes, with its front.
fn accuracy_panel(saved: &Saved, grid: &Grid) -> Panel {
    let mut panel = panel(saved, grid, grid.accuracy.clone());
    let rows = grid.front.iter().map(|front| front.saturating_sub(1)).collect();
    panel.marks.insert(0, (Mark::Front(rows), "front: every line above reads at 75% or more".into()));
    panel
}

pub(super) fn panel(saved: &Saved, grid: &Grid, cells: Vec<Vec<Option<f64>>>) -> Panel {
    let mut panel = Panel::new(&side_title(saved, grid), cells);
    let adapter = saved.run.adapter.as_ref().filter(|_| grid.condition == Condition::Adapted);
    panel.marks.extend(adapter.map(|adapter| (Mark::Column(adapter.layer), "the adapter's layer".into())));
    panel
}

/// A figure's file name, which has the grid's target and token if the result has several.
pub(super) fn figure_name(stem: &str, grid: &Grid, one_of_many: bool) -> String {
    let target = grid.target.to_string().replace(':', "");
    if one_of_many { format!("{stem}-{target}-{}", lower(grid.token)) } else { stem.into() }
}

fn figure(saved: &Saved, outcome: &Outcome, grids: &[&Grid], control: bool, one_of_many: bool) -> Figure {
    let panel =
        |grid: &&Grid| if control { panel(saved, grid, grid.control.clone()) } else { accuracy_panel(saved, grid) };
    let target = grids[0].target.to_string();
    let token = lower(grids[0].token);
    let scale = Scale::Sequential(0.0, 1.0);
    let heatmap = Heatmap::by_layer(
        "level",
        numbered(2, grids[0].accuracy.len()),
        grids.iter().map(panel).collect(),
        scale,
        &format!("held-out accuracy, n = {}", outcome.programs.len().saturating_sub(outcome.train)),
    );
    let choices = choices(outcome, grids[0].target).max(1);
    let heatmap = Heatmap { bar_mark: Some((1.0 / choices as f64, format!("chance, 1 in {choices}"))), ..heatmap };
    let (stem, title, caption) = match control {
        false => (
            "relay",
            "Relay",
            "How well a ridge probe reads the target at each line of the queried chain, layer by layer.",
        ),
        true => {
            ("control", "Shuffled labels", "The same probes with the labels shuffled: this is what noise looks like.")
        }
    };
    let name = figure_name(stem, grids[0], one_of_many);
    Figure::new(&name, &format!("{title} in {}: {target} at the {token} token", saved.model_name()), caption, heatmap)
}

fn explorer(saved: &Saved, outcome: &Outcome, grids: &[&Grid]) -> Option<Explorer> {
    let program = outcome.programs.get(outcome.train)?;
    let side = |grid: &&Grid| {
        let lines = program.lines.iter().zip(&outcome.example).map(|(line, text)| {
            let queried = line.chain == program.queried_chain();
            let row = line.level.checked_sub(2).filter(|_| queried).and_then(|row| grid.accuracy.get(row));
            let accuracy = row.into_iter().flatten().flatten().copied().collect();
            Line { text: crate::figures::plain(text.trim_end()), queried, accuracy }
        });
        Side { title: side_title(saved, grid), lines: lines.collect() }
    };
    let layers = saved.run.model.layers;
    let start = grids.last()?.peak().layer;
    Some(Explorer { layers, start, threshold: READABLE, sides: grids.iter().map(side).collect() })
}
