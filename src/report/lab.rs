//! The lab's part of a report's overview: results grouped into arms (runs that differ only in seed), and their plots.

use super::warm_up;
use crate::Result;
use crate::experiments::lab::arms::{Arm, BARS, Spread, arms, table};
use crate::experiments::lab::graft;
use crate::experiments::lab::inspect::page::{STATISTICS, embeddings, of_attention};
use crate::experiments::lab::inspect::{Outcome as Inspection, attention_page as attention};
use crate::experiments::lab::prune::page as prune;
use crate::experiments::lab::score::Score;
use crate::experiments::lab::tasks::Kind;
use crate::experiments::lab::train::{Outcome, demonstrations_page as demonstrations, page::WHOLE_ROWS};
use crate::experiments::lab::warm_up::WarmUp;
use crate::figures::{
    Chart, Figure, Heatmap, Page, Panel, Scale, Series, Shown, Style, Table, of_value, row, shortened,
};
use crate::saved::{Saved, Study};
use crate::settings::distinct;

const CELLS: &str = "Each cell has the mean and the standard deviation of the seeds.";
const GRID: [&str; 2] = ["init_rate", "weight_decay"];
/// The points of [`GRID`] that the paper (arXiv:2505.23013) calls high and low complexity.
const COMPLEXITIES: [[f64; 2]; 2] = [[0.5, 0.1], [1.0, 1.0]];

/// One heatmap cell: its panel's title, its row's and column's labels, and its value for each seed.
type Entry = ([String; 3], Spread);

pub(crate) fn compare(page: &mut Page, study: Option<&Study>, results: &[Saved], warm_ups: &[WarmUp]) -> Result<()> {
    for saved in results.iter().filter(|saved| saved.kind == "lab-corpus") {
        page.notes.push(format!("The text is no real corpus: it is passages sampled from {}.", saved.model_name()));
    }
    let trained = arms::<Outcome>(study, results, "lab-train")?;
    let inspected = arms::<Inspection>(study, results, "lab-inspect")?;
    transfer(page, &trained);
    unlearnt_donors(page, results)?;
    page.figures.extend(learning_curves(&trained));
    demonstrations::add_arms(page, &trained);
    page.figures.extend(grid("loss", "Loss", &trained, &|outcome| last(outcome, 0).map(|score| score.loss)));
    page.figures.extend(
        [("width", "the model's width"), ("words", "words to train on")]
            .into_iter()
            .filter_map(|axis| scaling(axis, &trained)),
    );
    weights(page, &inspected);
    attention::add_arms(page, &inspected);
    warm_up::add_arms(page, &trained, warm_ups);
    prune::add_arms(page, &arms(study, results, "lab-prune")?);

    let rows = trained.iter().flat_map(|arm| {
        let conditions = distinct(arm.runs[0].1.tests.iter().map(|test| &test.condition));
        conditions.into_iter().enumerate().flat_map(move |(index, condition)| {
            SCORES.map(|(name, figure)| {
                (arm.label(&[]), format!("{condition}: {name}"), arm.spread(|outcome| last(outcome, index).map(figure)))
            })
        })
    });
    page.tables.extend(table("scores", rows));
    if trained.iter().any(|arm| arm.setting("task") == Some(Kind::Rhm)) {
        page.notes.push(WHOLE_ROWS.into());
    }
    Ok(())
}

type OfScore = fn(Score) -> f64;
const SCORES: [(&str, OfScore); 3] = [
    ("loss", |score| score.loss),
    ("token accuracy", |score| score.token_accuracy),
    ("answer accuracy", |score| score.answer_accuracy),
];

/// The score on one test condition after the last training step.
fn last(outcome: &Outcome, condition: usize) -> Option<Score> {
    outcome.tests.iter().filter(|test| test.step == outcome.steps()).nth(condition).map(|test| test.score)
}

/// A heatmap with its labels in order of first appearance. Without a `range`, the colour scale spans the means.
fn heatmap(
    entries: &[Entry],
    [y_label, x_label, bar]: [&str; 3],
    range: Option<(f64, f64)>,
    decimals: usize,
) -> Option<Heatmap> {
    let [panels, rows, columns] = [0, 1, 2].map(|axis| distinct(entries.iter().map(|(place, _)| place[axis].clone())));
    let means = || entries.iter().filter_map(|(_, spread)| spread.mean());
    let (low, high) = range.or(means().reduce(f64::min).zip(means().reduce(f64::max)))?;
    let panel = |title: &String| {
        let find =
            |row: &String, column: &String| entries.iter().find(|(place, _)| place.iter().eq([title, row, column]));
        let spreads =
            || rows.iter().map(|row| columns.iter().map(move |column| find(row, column).map(|(_, spread)| spread)));
        Panel {
            texts: spreads()
                .map(|row| row.map(|cell| cell.map_or(String::new(), |spread| spread.text(decimals))).collect())
                .collect(),
            ..Panel::new(&shortened(title, 60), spreads().map(|row| row.map(|cell| cell?.mean()).collect()).collect())
        }
    };
    let panels = panels.iter().map(panel).collect();
    let scale = Scale::Sequential(low, high.max(low + 1e-6));
    (entries.len() > 1).then(|| Heatmap {
        x_label: x_label.into(),
        columns,
        ..Heatmap::by_layer(y_label, rows, panels, scale, bar)
    })
}

/// An arm's label without `task`, which the plot shows already. A `task` axis inherited from a donor is kept.
fn label_beside(arm: &Arm<Outcome>, task: Kind) -> String {
    let is_own = arm.axes.get("task").is_some_and(|axis| of_value(axis) == task.to_string());
    arm.label(if is_own { &["task"] } else { &[] })
}

fn transfer(page: &mut Page, arms: &[Arm<Outcome>]) {
    let entry = |arm: &Arm<Outcome>| {
        let task = arm.setting::<Kind>("task").filter(|task| task.is_diagnostic())?;
        let accuracy = arm.spread(|outcome| Some(100.0 * last(outcome, 0)?.token_accuracy));
        Some(([String::new(), label_beside(arm, task), task.to_string()], accuracy))
    };
    let (arms, mut entries): (Vec<&Arm<Outcome>>, Vec<Entry>) =
        arms.iter().filter_map(|arm| Some((arm, entry(arm)?))).unzip();
    let samples = distinct(arms.iter().filter_map(|arm| arm.setting::<usize>("n")).map(|n| n.to_string()));
    let bar = format!("tokens right, %, n = {}", samples.join(" or "));
    let draw = |entries: &[Entry]| heatmap(entries, ["arm", "task", &bar], Some((0.0, 100.0)), 1);
    let Some(scores) = draw(&entries) else { return };
    let rows = scores.rows.iter().zip(&scores.panels[0].texts);
    let rows = rows
        .map(|(arm, texts)| row![&**arm].into_iter().chain(texts.iter().map(|text| text.as_str().into())).collect());
    page.tables.push(Table::new("transfer", Shown::Everywhere, &format!("arm, {}", scores.columns.join(",")), rows));

    for task in scores.columns {
        let own = arms.iter().filter(|arm| arm.setting::<String>("task").as_ref() == Some(&task));
        if let [symbols] = distinct(own.filter_map(|arm| arm.setting::<usize>("symbols")))[..] {
            entries.push(([String::new(), "chance".into(), task], Spread(vec![(0, 100.0 / symbols.max(1) as f64)])));
        }
    }
    let caption = format!("{CELLS} Each seed is tested on n samples, and chance is a guess among the task's symbols.");
    page.figures
        .extend(draw(&entries).map(|heatmap| Figure::new("transfer", "Accuracy after transfer", &caption, heatmap)));
}

fn unlearnt_donors(page: &mut Page, results: &[Saved]) -> Result<()> {
    let mut warnings = Vec::new();
    for saved in results.iter().filter(|saved| saved.kind == "lab-graft") {
        warnings.extend(graft::page::donor_warnings(&saved.outcome::<graft::Outcome>()?.verdict()));
    }
    page.notes.extend(distinct(warnings));
    Ok(())
}

/// Plots accuracy over training, for each diagnostic task that several arms are trained on.
fn learning_curves(arms: &[Arm<Outcome>]) -> Vec<Figure> {
    let tasks = distinct(arms.iter().filter_map(|arm| arm.setting::<Kind>("task")).filter(|task| task.is_diagnostic()));
    let of_task = |task: Kind| {
        let mut chart = Chart::of_shares("step", "share of tokens right");
        for (look, arm) in arms.iter().filter(|arm| arm.setting("task") == Some(task)).enumerate() {
            let at = |step: usize| {
                let accuracy =
                    |outcome: &Outcome| Some(outcome.tests.iter().find(|test| test.step == step)?.score.token_accuracy);
                // Skip steps that some seed did not reach, since the mean would be over the other seeds only.
                Some(arm.spread(accuracy)).filter(|spread| spread.0.len() == arm.runs.len())?.at(step as f64)
            };
            let points = arm.runs[0].1.tests.iter().filter_map(|test| at(test.step));
            chart.series.push(Series::new(label_beside(arm, task), look, Style::Solid, points));
        }
        let title = format!("Accuracy on {task} over training");
        (chart.series.len() > 1).then(|| Figure::new(&format!("learning-{task}"), &title, BARS, chart))
    };
    tasks.into_iter().filter_map(of_task).collect()
}

fn in_grid<T>(arm: &&Arm<T>) -> bool {
    GRID.iter().all(|axis| arm.axes.contains_key(*axis))
}

fn grid<T>(name: &str, title: &str, arms: &[Arm<T>], figure: &dyn Fn(&T) -> Option<f64>) -> Option<Figure> {
    let entry = |arm: &Arm<T>| {
        ([arm.label(&GRID), of_value(&arm.axes[GRID[0]]), of_value(&arm.axes[GRID[1]])], arm.spread(figure))
    };
    let entries: Vec<Entry> = arms.iter().filter(in_grid).map(entry).collect();
    let heatmap = heatmap(&entries, ["initialisation rate γ", "weight decay λ", &title.to_lowercase()], None, 3)?;
    Some(Figure::new(&format!("grid-{name}"), &format!("{title} over γ and λ"), CELLS, heatmap))
}

fn scaling((axis, label): (&str, &str), arms: &[Arm<Outcome>]) -> Option<Figure> {
    let size = |arm: &Arm<Outcome>| arm.axes.get(axis)?.as_f64();
    let mut arms: Vec<(f64, &Arm<Outcome>)> = arms.iter().filter_map(|arm| Some((size(arm)?, arm))).collect();
    arms.sort_by(|a, b| a.0.total_cmp(&b.0));
    let mut chart = Chart::new(label, "loss");
    for (look, name) in distinct(arms.iter().map(|(_, arm)| arm.label(&[axis]))).into_iter().enumerate() {
        let own = arms.iter().filter(|(_, arm)| arm.label(&[axis]) == name);
        let points = own.filter_map(|(size, arm)| arm.spread(|outcome| Some(last(outcome, 0)?.loss)).at(*size));
        chart.series.push(Series::new(&*name, look, Style::Solid, points));
    }
    let varies = arms.first()?.0 < arms.last()?.0;
    varies.then(|| Figure::new(&format!("loss-by-{axis}"), &format!("Loss against {label}"), BARS, chart))
}

/// Adds tables and plots of the weight statistics of the last model in each `lab inspect` result.
fn weights(page: &mut Page, arms: &[Arm<Inspection>]) {
    let mut rows = Vec::new();
    let mut add = |name: &str, title: &str, figure: &dyn Fn(&Inspection) -> Option<f64>| {
        rows.extend(arms.iter().map(|arm| (arm.label(&[]), title.to_lowercase(), arm.spread(figure))));
        page.figures.extend(grid(name, title, arms, figure));
    };
    for (name, label, statistic) in STATISTICS {
        add(name, &format!("Attention's {label}"), &|outcome| of_attention(outcome.models.last()?, None, statistic));
    }
    add("embeddings", "Embedding similarity", &|outcome| Some(outcome.models.last()?.embeddings.as_ref()?.similarity));
    page.tables.extend(table("weights", rows));
    let place = |arm: &Arm<Inspection>| GRID.map(|axis| arm.axes.get(axis).and_then(|value| value.as_f64()));
    let named: Option<Vec<_>> =
        COMPLEXITIES.iter().map(|pair| arms.iter().find(|arm| place(arm) == pair.map(Some))).collect();
    let corners = named.unwrap_or_else(|| arms.iter().filter(in_grid).collect()).into_iter().filter_map(|arm| {
        let [rate, decay] = GRID.map(|axis| of_value(&arm.axes[axis]));
        Some((format!("γ {rate}, λ {decay}, seed {}", arm.runs[0].0.run.seed), arm.runs[0].1.models.last()?))
    });
    page.figures.extend(embeddings(corners));
}
