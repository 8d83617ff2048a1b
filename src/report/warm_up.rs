//! Compares models that were warmed up on another task before training on text with models trained on text alone.

use crate::error::setting;
use crate::experiments::lab::arms::{Arm, Spread, table};
use crate::experiments::lab::train::{Outcome, Test};
use crate::experiments::lab::warm_up::{WarmUp, Worth, agree};
use crate::figures::{Cell, Chart, Figure, Page, Point, Series, Style, Table};
use crate::saved::Saved;

type OfWorth = fn(Worth) -> f64;
const RATE: &str = "rate of substitution";
const FIGURES: [(&str, OfWorth); 5] = [
    (RATE, |worth| worth.rate),
    ("saving", |worth| worth.saving),
    ("loss compared", |worth| worth.loss),
    ("steps to it without", |worth| worth.steps[0]),
    ("steps to it with", |worth| worth.steps[1]),
];

type Run<'a> = (&'a Saved, Outcome);

#[derive(Clone, Copy)]
struct Pair<'a> {
    own: &'a Run<'a>,
    warm_up: &'a Run<'a>,
    baseline: &'a Run<'a>,
    found: &'a WarmUp,
}

fn loss((_, outcome): &Run, step: usize) -> Option<f64> {
    Some(outcome.tests.iter().find(|test| test.step == step)?.score.loss)
}

impl<'a> Pair<'a> {
    fn of(own: &'a Run<'a>, all: &[&'a Run<'a>], warm_ups: &'a [WarmUp]) -> Option<Self> {
        let found = warm_ups.iter().find(|found| found.run == own.0.run.digest)?;
        let with_digest = |digest: &str| all.iter().copied().find(|(saved, _)| saved.run.digest == digest);
        Some(Self { own, warm_up: with_digest(&found.warm_up)?, baseline: with_digest(&found.baseline)?, found })
    }
}

fn spread(pairs: &[Pair], figure: impl Fn(Pair) -> Option<f64>) -> Spread {
    Spread(pairs.iter().filter_map(|&pair| Some((pair.own.0.run.seed, figure(pair)?))).collect())
}

/// A point for each test of the first run. `figure` computes its value from a run's loss and its baseline's loss.
fn points(pairs: &[Pair], figure: fn(f64, f64) -> f64) -> impl Iterator<Item = Point> {
    pairs[0].own.1.tests.iter().filter_map(move |&Test { step, .. }| {
        spread(pairs, |pair| Some(figure(loss(pair.own, step)?, loss(pair.baseline, step)?))).at(step as f64)
    })
}

fn rates(label: &str, pairs: &[Pair]) -> Option<Table> {
    let rows =
        FIGURES.map(|(name, part)| (label.into(), name.into(), spread(pairs, |pair| pair.found.worth.map(part))));
    let mut table = table("warm-up", rows)?;
    let published = pairs[0].found.published_rate;
    table.header.push("published".into());
    table.rows.iter_mut().for_each(|row| row.push(published.filter(|_| row[1] == Cell::from(RATE)).into()));
    Some(table)
}

pub(super) fn add_arms(page: &mut Page, arms: &[Arm<Outcome>], warm_ups: &[WarmUp]) {
    let all: Vec<&Run> = arms.iter().flat_map(|arm| &arm.runs).collect();
    let paired = arms
        .iter()
        .map(|arm| (arm.label(&[]), arm.runs.iter().filter_map(|run| Pair::of(run, &all, warm_ups)).collect()));
    let paired: Vec<(String, Vec<Pair>)> = paired.filter(|(_, pairs): &(_, Vec<_>)| !pairs.is_empty()).collect();
    let Some((first, pairs)) = paired.first() else { return };
    let bound = pairs[0].own.1.steps() as f64 / pairs[0].warm_up.1.steps().max(1) as f64;
    page.notes
        .push(format!("A rate cannot exceed the steps on text over those of the warm-up: ±{bound:.1} for {first}."));

    let [mut plain, mut gain] =
        ["loss on held-out text", "loss less the baseline's"].map(|y| Chart::new("steps on text", y));
    // No error bars: they would shift the curves sideways, and the sideways gap is what this plot is meant to show.
    let means = |pairs, figure| points(pairs, figure).map(|point| point.within(None));
    plain.series.push(Series::new(
        format!("the baseline of {first}"),
        6,
        Style::Solid,
        means(pairs, |_, baseline| baseline),
    ));
    for (look, (label, pairs)) in paired.iter().enumerate() {
        if pairs.iter().any(|pair| pair.found.worth.is_none()) {
            page.notes.push(format!(
                "{label} lacks a seed's rate, since a run is at the compared loss by its first test; lower {}.",
                setting("test_every")
            ));
        }
        if pairs.iter().any(|pair| !agree(pair.own.0, pair.warm_up.0, &["batch", "length"])) {
            page.notes
                .push(format!("{label} has another batch or length than its warm-up, so their steps are not alike."));
        }
        plain.series.push(Series::new(label, look, Style::Solid, means(pairs, |own, _| own)));
        gain.series.push(Series::new(label, look, Style::Solid, points(pairs, |own, baseline| own - baseline)));
    }
    page.tables.extend(paired.iter().filter_map(|(label, pairs)| rates(label, pairs)).reduce(|mut all, table| {
        all.rows.extend(table.rows);
        all
    }));
    let caption =
        "A marker is the mean of the seeds, and any bar their range. The warm-up's own steps are not counted.";
    page.figures.push(Figure::new("warm-up", "Text after a warm-up", caption, plain));
    page.figures.push(Figure::new(
        "warm-up-gain",
        "Text after a warm-up, against the same seed without one",
        caption,
        gain,
    ));
}
