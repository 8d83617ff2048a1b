//! A study across its matrix: one table of every task's headline numbers, and a curve along each axis whose values are
//! numbers or training checkpoints of a model.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::LazyLock;

use regex::Regex;
use serde_json::Value;

use super::findings::MatrixTask;
use crate::experiments::lab::arms::Spread;
use crate::experiments::{self, Headline};
use crate::figures::{
    CROWD, Cell, Chart, Figure, Page, Point, Series, Shown, Style, Table, Ticks, of_value, row, shortened,
};
use crate::settings::{Form, distinct};

/// A curve's axis is logarithmic if its values span this factor.
const WIDE: f64 = 100.0;

/// Finds the training step in a revision or a folder: `@step1000`, `@stage1-step1000-tokens5B` or `checkpoint-500`.
static STEP: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r"^(.*(?:step|checkpoint))[-_]?(\d+)[^/]*/?$").expect("the pattern is a constant"));

/// A task's position along one matrix axis.
struct Place {
    x: f64,
    /// For a revision, the text before its step number. Revisions share a curve only if this text is the same.
    run: Option<String>,
}

impl Place {
    fn of(axis: &str, value: &Value) -> Option<Self> {
        let text = of_value(value);
        // A head such as 10.1 looks like a number too.
        let is_real = experiments::ALL.iter().any(|entry| entry.fields.form(axis) == Form::Real);
        if let Some(x) = text.parse().ok().filter(|x: &f64| x.is_finite() && (is_real || !text.contains('.'))) {
            return Some(Self { x, run: None });
        }
        let (_, [run, step]) = STEP.captures(&text)?.extract();
        Some(Self { x: step.parse().ok()?, run: Some(format!("{run}N")) })
    }
}

pub(super) fn add_to(page: &mut Page, tasks: &[MatrixTask]) {
    if tasks.is_empty() {
        return;
    }
    page.tables.insert(0, table(tasks));
    for of_step in tasks.chunk_by(|a, b| a.step == b.step) {
        for axis in of_step[0].axes.keys().filter(|axis| *axis != "seed") {
            let curves =
                names(of_step).into_iter().enumerate().filter_map(|(index, name)| curve(of_step, axis, name, index));
            page.figures.extend(curves);
        }
    }
}

/// The distinct names of the tasks' headline numbers.
fn names(tasks: &[MatrixTask]) -> Vec<&str> {
    distinct(tasks.iter().flat_map(|task| task.headlines.iter().flatten()).map(|own| own.name.as_str()))
}

fn headline<'a>(task: &'a MatrixTask, name: &str) -> Option<&'a Headline> {
    task.headlines.iter().flatten().find(|own| own.name == name)
}

/// Tabulates the headline numbers. Those of one name are adjacent, so that they can be compared down the table.
fn table(tasks: &[MatrixTask]) -> Table {
    let axes: BTreeSet<&String> = tasks.iter().flat_map(|task| task.axes.keys()).collect();
    let place = |task: &MatrixTask| {
        let values = axes.iter().map(|axis| Cell::from(task.axes.get(*axis).map(of_value)));
        row![&*task.step].into_iter().chain(values).collect::<Vec<_>>()
    };
    let mut rows = Vec::new();
    for of_step in tasks.chunk_by(|a, b| a.step == b.step) {
        for name in names(of_step) {
            for (task, own) in of_step.iter().filter_map(|task| Some((task, headline(task, name)?))) {
                let [low, high] = [0, 1].map(|end| own.interval.map(|ends| ends[end]));
                rows.push([place(task), row![name, own.value, low, high, own.remark.clone()]].concat());
            }
        }
        let failed = of_step.iter().filter(|task| task.headlines.is_none());
        rows.extend(failed.map(|task| [place(task), vec![Cell::Empty; 4], row!["the task failed"]].concat()));
    }
    let shown = if rows.len() > 2 * CROWD { Shown::OnPage } else { Shown::Everywhere };
    let axes: String = axes.iter().map(|axis| format!("{axis}, ")).collect();
    Table::new("matrix", shown, &format!("step, {axes}figure, value, low, high, remark"), rows)
}

/// Plots one headline number of a step along an axis, with a curve for each combination of the other axes but seed.
fn curve(tasks: &[MatrixTask], axis: &str, name: &str, index: usize) -> Option<Figure> {
    let mut curves = BTreeMap::<String, Vec<(f64, &Headline)>>::new();
    let mut is_revision = false;
    for task in tasks {
        let Some((Place { x, run }, own)) =
            task.axes.get(axis).and_then(|value| Place::of(axis, value)).zip(headline(task, name))
        else {
            continue;
        };
        is_revision |= run.is_some();
        let others = task.axes.iter().filter(|(other, _)| *other != axis && *other != "seed");
        let others = others.map(|(other, value)| format!("{other} {}", of_value(value)));
        curves.entry(run.into_iter().chain(others).collect::<Vec<_>>().join(", ")).or_default().push((x, own));
    }
    curves.retain(|_, points| points.iter().any(|(x, _)| *x != points[0].0));
    let all: Vec<(f64, &Headline)> = curves.values().flatten().copied().collect();
    let [least, most] = [f64::min, f64::max].map(|pick| all.iter().map(|(x, _)| *x).reduce(pick));
    let x_ticks = match (least?, most?) {
        (least, most) if least > 0.0 && most >= WIDE * least => Ticks::Logarithmic,
        _ if all.iter().all(|(x, _)| x.fract() == 0.0) => Ticks::Whole,
        _ => Ticks::Any,
    };

    let x_label = if is_revision { "training step".into() } else { axis.replace('_', " ") };
    let mut chart = Chart { x_ticks, ..Chart::new(&x_label, name) };
    let mut has_seeds = false;
    // A bound is no measurement, so it stays off the line.
    let mut apart = Vec::new();
    for (look, (label, mut points)) in curves.into_iter().enumerate() {
        points.sort_by(|a, b| a.0.total_cmp(&b.0));
        let marker = |seeds: &[(f64, &Headline)]| match seeds {
            [(x, own)] => Some(Point::new(*x, own.value).within(own.interval)),
            _ => Spread(seeds.iter().map(|(_, own)| (0, own.value)).collect()).at(seeds[0].0),
        };
        has_seeds |= points.windows(2).any(|pair| pair[0].0 == pair[1].0);
        let (bounds, measured): (Vec<_>, Vec<_>) =
            points.chunk_by(|a, b| a.0 == b.0).partition(|seeds| seeds.iter().any(|(_, own)| own.is_bound));
        if !bounds.is_empty() {
            let label = [&label, "only a bound"].into_iter().filter(|part| !part.is_empty()).collect::<Vec<_>>();
            apart.push((label.join(": "), bounds.into_iter().filter_map(marker).collect::<Vec<_>>()));
        }
        chart.series.push(Series::new(label, look, Style::Solid, measured.into_iter().filter_map(marker)));
    }
    for (label, points) in apart {
        chart.series.push(Series::new(label, chart.series.len(), Style::Scatter, points));
    }
    let of_seeds = if has_seeds { " With several seeds, a marker is their mean and a bar their range." } else { "" };
    let caption = format!("Any bar on a single result is its 95% interval.{of_seeds}");
    let remarks = distinct(all.iter().filter_map(|(_, own)| own.remark.clone()));
    let of_remarks = (!remarks.is_empty())
        .then(|| format!("The table has remarks on some points: {}.", shortened(&remarks.join("; "), 160)));
    let left_out = (all.len() < tasks.len())
        .then(|| format!("{} of the step's {} tasks have no point here.", tasks.len() - all.len(), tasks.len()));
    let step = &tasks[0].step;
    let file = format!("matrix-{step}-{axis}-{}", index + 1);
    Some(
        Figure::new(&file, &format!("{step}: {name} against {x_label}"), &caption, chart)
            .saying(of_remarks)
            .saying(left_out),
    )
}
