//! The page of `ablate`.

use super::reach::series;
use crate::experiments::ablate::{Change, Condition, Edges, Outcome};
use crate::experiments::reach::Metric;
use crate::programs::Order;
use crate::report::figure::{Chart, Figure, Point, Rule, Series, Style};
use crate::report::text::{counted, percent, shortened};
use crate::report::{Cell, Page, Saved, Shown, Table, row};
use crate::stats::{Estimate, mean};

fn name(condition: &Condition) -> String {
    let heads: Vec<String> = condition.heads.iter().map(|(block, head)| format!("{block}.{head}")).collect();
    match condition.edges {
        Edges::None if heads.is_empty() => "uncut".into(),
        Edges::None => {
            format!("{}heads {}", if condition.random { "random " } else { "" }, shortened(&heads.join(","), 36))
        }
        edges => format!("{} in {}:{}", edges.name(), condition.layers[0], condition.layers[1]),
    }
}

fn verb(condition: &Condition) -> &'static str {
    if condition.heads.is_empty() { "Cutting" } else { "Zeroing" }
}

fn accuracy(condition: &Condition) -> f64 {
    condition.overall.accuracy.choice.unwrap_or(0.0)
}

fn points(difference: Estimate) -> String {
    let [value, low, high] =
        [difference.value, difference.low, difference.high].map(|share| (100.0 * share).round() + 0.0);
    format!("{value:+} points, 95% interval {low:+} to {high:+}")
}

pub(super) fn page(saved: &Saved, outcome: &Outcome) -> Page {
    let Some((uncut, others)) = outcome.conditions.split_first() else { return Page::default() };
    let chance = mean(uncut.items.iter().map(|item| 1.0 / item.program.candidates.len().max(1) as f64));
    let is_control =
        |condition: &&Condition| condition.random || matches!(condition.edges, Edges::Control | Edges::MassMatched);
    // Of equally harmful conditions, the first.
    let harm = |a: &&Condition, b: &&Condition| accuracy(a).total_cmp(&accuracy(b));
    let worst = others
        .iter()
        .filter(|condition| !is_control(condition))
        .min_by(harm)
        .or(others.iter().min_by(harm))
        .unwrap_or(uncut);
    let answer = format!(
        "{} {} takes {} from {} to {} choice accuracy ({}){}.",
        verb(worst),
        name(worst),
        saved.subject(),
        percent(accuracy(uncut)),
        percent(accuracy(worst)),
        points(worst.overall.difference),
        if worst.overall.difference.high < 0.0 { "" } else { ", which is no clear loss" },
    );
    let beside = others
        .iter()
        .filter(|other| !std::ptr::eq(*other, worst) && (other.layers == worst.layers || !other.heads.is_empty()));
    let mut notes: Vec<String> = beside
        .map(|other| {
            let role = if other.edges == Edges::None || !is_control(&other) { "" } else { ", a control for `parent`," };
            let (verb, left) = (verb(other), percent(accuracy(other)));
            format!("{verb} {}{role} leaves {left} ({}).", name(other), points(other.overall.difference))
        })
        .collect();
    let in_levels = saved.setting::<Order>("order").is_none_or(|order| order == Order::Level);
    if !in_levels && others.iter().any(|other| other.edges == Edges::Control) {
        notes.push(
            "In this order some lines that `control` aims at come later, so it cuts fewer edges than `parent`.".into(),
        );
    }
    notes.push(format!("Every condition saw the same {}.", counted(uncut.items.len(), "program")));
    if uncut.overall.accuracy.choice_interval.is_some_and(|[low, _]| low <= chance) {
        notes.push(format!(
            "The uncut model is not clearly above chance, {}, so a cut has little to take away.",
            percent(chance)
        ));
    }
    let is_scan = others
        .iter()
        .any(|a| a.edges != Edges::None && others.iter().any(|b| a.edges == b.edges && a.layers != b.layers));
    if is_scan {
        notes.push("That band is the worst of the scan, and its interval does not allow for being picked.".into());
    }

    let line = |condition: &Condition, Change { accuracy, difference }: &Change| {
        let ends = [difference.value, difference.low, difference.high]
            .map(|end| (!std::ptr::eq(condition, uncut)).then_some(end));
        row![name(condition), accuracy.depth, accuracy.n, accuracy.choice, ends[0], ends[1], ends[2]]
    };
    let header = "condition, depth, n, choice, difference, low, high";
    let overall = outcome.conditions.iter().map(|condition| line(condition, &condition.overall));
    let by_depth =
        outcome.conditions.iter().flat_map(|condition| condition.depths.iter().map(|change| line(condition, change)));
    let by_depth: Vec<Vec<Cell>> = by_depth.collect();
    let tables = vec![
        Table::new("ablate", Shown::Everywhere, header, overall),
        Table::new("depths", Shown::OnPage, header, by_depth),
    ];

    let mut chart = Chart {
        rules: vec![(Rule::Horizontal(chance), "chance".into())],
        ..Chart::of_shares("depth", "choice accuracy")
    };
    let shown = outcome.conditions.iter().filter(|c| !is_scan || c.edges == Edges::None || c.layers == worst.layers);
    for (look, condition) in shown.enumerate() {
        let depths: Vec<_> = condition.depths.iter().map(|change| change.accuracy.clone()).collect();
        let style = if is_control(&condition) { Style::Dashed } else { Style::Solid };
        chart.series.push(series(&name(condition), look, style, &depths, Metric::Choice));
    }
    let caption = "Choice accuracy under each condition, with 95% Wilson intervals. Controls are dashed.";
    let mut figures = vec![Figure::new("ablate", &format!("Ablation of {}", saved.subject()), caption, chart)];
    if is_scan {
        figures.insert(0, scan(saved, others));
    }
    Page { answer, notes, tables, figures, ..Page::default() }
}

fn scan(saved: &Saved, conditions: &[Condition]) -> Figure {
    let mut chart = Chart::new("first block of the band", "change in choice accuracy");
    chart.rules.push((Rule::Horizontal(0.0), "uncut".into()));
    let kinds = conditions.chunk_by(|a, b| a.edges == b.edges).filter(|bands| bands[0].edges != Edges::None);
    for (look, bands) in (1..).zip(kinds) {
        let point = |band: &Condition| {
            let Estimate { value, low, high } = band.overall.difference;
            Point::new(band.layers[0] as f64, value).within(Some([low, high]))
        };
        chart.series.push(Series::new(bands[0].edges.name(), look, Style::Solid, bands.iter().map(point)));
    }
    let width = conditions.first().map_or(0, |band| band.layers[1].saturating_sub(band.layers[0]));
    let title = format!("Cutting {} at a time in {}", counted(width, "block"), saved.subject());
    Figure::new("scan", &title, "The change from the uncut run over all depths, with paired 95% intervals.", chart)
}
