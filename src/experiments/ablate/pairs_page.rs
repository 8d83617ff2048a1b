//! The page of `ablate --pairs`.

use super::on_pairs::{Condition, Outcome, With};
use super::page::named;
use super::{Finding, Verdict};
use crate::experiments::pages::pairs::{shown, uneven_note, with_pairs};
use crate::figures::{Chart, Figure, Page, Point, Rule, Series, Shown, Style, Table, Ticks, counted, row};
use crate::saved::Saved;
use crate::stats::{Estimate, mean};

fn name(condition: &Condition) -> String {
    if condition.parts.is_empty() { "clean".into() } else { named(&condition.parts, condition.random) }
}

pub(crate) fn page(saved: &Saved, outcome: &Outcome, verdict: &Verdict) -> Page {
    let ([clean, chosen, controls @ ..], Some(of_pairs)) = (&outcome.conditions[..], &verdict.pairs) else {
        return Page::default();
    };
    let count = outcome.evidence.pairs.len();
    let interval = |estimate: Estimate| (count > 1).then_some([estimate.low, estimate.high]);
    let action = match outcome.with {
        With::Zero => format!("zeroing {}", name(chosen)),
        With::Mean => format!("giving {} the mean over the corrupt prompts", name(chosen)),
        With::Resample => format!("resampling {} from the corrupt prompt", name(chosen)),
    };
    let ends = interval(chosen.margin_difference);
    let finding = if verdict.finding == Finding::Unclear { ", which is no clear change" } else { "" };
    let answer = format!(
        "In {}, over {}, {action} takes the margin from {} to {} ({:+.2}{}){finding}.",
        saved.subject(),
        counted(count, "pair"),
        shown(clean.margin.value),
        shown(chosen.margin.value),
        chosen.margin_difference.value,
        ends.map_or(String::new(), |[low, high]| format!(", 95% interval {low:+.2} to {high:+.2}")),
    );

    let mut notes = Vec::new();
    let left = controls.iter().map(|control| control.margin.value);
    if let Some((least, most)) = left.clone().reduce(f64::min).zip(left.reduce(f64::max)) {
        let draws = counted(controls.len(), "draw");
        notes.push(format!("As many random others instead, in {draws}, leave a margin of {least:.2} to {most:.2}."));
    }
    notes.extend(uneven_note(&outcome.evidence).filter(|_| outcome.with == With::Resample));
    if outcome.with == With::Mean {
        let over =
            if outcome.by_role { "in the same role, since the pairs are not aligned" } else { "at the same position" };
        notes.push(format!("Each mean is over the tokens {over}."));
    }
    notes.push(
        "Later parts may make up for those that are ablated, so a small loss does not show that they are idle.".into(),
    );

    let rows = outcome.conditions.iter().enumerate().map(|(index, condition)| {
        let difference = (index > 0).then_some(condition.margin_difference);
        let [low, high] = [0, 1].map(|end| difference.and_then(interval).map(|ends| ends[end]));
        row![name(condition), condition.margin.value, difference.map(|difference| difference.value), low, high]
    });
    let tables = vec![Table::new("ablate", Shown::Everywhere, "condition, margin, difference, low, high", rows)];

    let marker = |(look, condition): (usize, &Condition)| {
        let point = Point::new(look as f64, condition.margin.value).within(interval(condition.margin));
        Series::new(name(condition), look, Style::Scatter, [point])
    };
    let chart = Chart {
        series: outcome.conditions.iter().enumerate().map(marker).collect(),
        x_ticks: Ticks::Unnamed(outcome.conditions.len()),
        y_span: vec![0.0],
        rules: vec![(Rule::Horizontal(mean(outcome.evidence.corrupt())), "the corrupt prompts".into())],
        ..Chart::new("condition", "mean margin")
    };
    let caption = "The clean prompts' mean margin under each condition, with its 95% interval over pairs.";
    let figures = vec![Figure::new("margin", &format!("{}: {action}", saved.subject()), caption, chart)];
    with_pairs(Page { answer, notes, tables, figures, ..Page::default() }, &outcome.evidence, of_pairs)
}
