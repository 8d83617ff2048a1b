//! Groups the lab's results into arms: runs that differ only in their seed. Gives each metric's mean and spread.

use std::collections::BTreeMap;

use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::Result;
use crate::experiments::setup::INCIDENTAL;
use crate::figures::{CROWD, Cell, Figure, Point, Shown, Table, of_value, row};
use crate::saved::{Saved, Study};
use crate::stats::{deviation, mean};

pub(crate) const BARS: &str = "With several seeds, a marker is their mean and a bar their range.";

pub(crate) struct Arm<'a, T> {
    /// The study step that the arm's runs come from, or outside a study their kind of result.
    pub step: &'a str,
    /// The settings that distinguish this arm from the other arms of its step.
    pub axes: BTreeMap<String, Value>,
    /// The arm's runs, each with its outcome. There is at least one.
    pub runs: Vec<(&'a Saved, T)>,
}

/// One metric of an arm, as `(seed, value)` for each seed that has it.
pub(crate) struct Spread(pub Vec<(u64, f64)>);

pub(crate) fn arms<'a, T: DeserializeOwned>(
    study: Option<&'a Study>,
    results: &'a [Saved],
    kind: &'a str,
) -> Result<Vec<Arm<'a, T>>> {
    let task_of = |saved: &Saved| study?.tasks.iter().find(|task| task.made(saved));
    let results = results.iter().filter(|saved| saved.kind == kind);
    let mut arms = Vec::<Arm<T>>::new();
    for saved in results.clone() {
        let differs = |(name, value): &(String, Value)| {
            results.clone().any(|other| task_of(other).is_none() && other.settings.get(name) != Some(value))
        };
        let (step, mut axes) = task_of(saved).map_or_else(
            || (kind, saved.settings.clone().into_iter().filter(differs).collect()),
            |task| (task.step.as_str(), task.axes.clone()),
        );
        axes.retain(|name, value| !value.is_null() && name != "seed" && !INCIDENTAL.contains(&name.as_str()));
        match arms.iter_mut().find(|arm| arm.step == step && arm.axes == axes) {
            Some(arm) => arm.runs.push((saved, saved.outcome()?)),
            None => arms.push(Arm { step, axes, runs: vec![(saved, saved.outcome()?)] }),
        }
    }
    Ok(arms)
}

impl<T> Arm<'_, T> {
    /// The arm's label, leaving out the axes in `shown`, which the plot shows in another way.
    pub fn label(&self, shown: &[&str]) -> String {
        let axes = self.axes.iter().filter(|(name, _)| !shown.contains(&name.as_str()));
        axes.fold(self.step.to_owned(), |label, (name, value)| {
            format!("{label}, {} {}", name.replace('_', " "), of_value(value))
        })
    }

    pub fn setting<S: DeserializeOwned>(&self, name: &str) -> Option<S> {
        self.runs[0].0.setting(name)
    }

    pub fn spread(&self, figure: impl Fn(&T) -> Option<f64>) -> Spread {
        Spread(self.runs.iter().filter_map(|(saved, outcome)| Some((saved.run.seed, figure(outcome)?))).collect())
    }
}

impl Spread {
    fn values(&self) -> Vec<f64> {
        self.0.iter().map(|&(_, value)| value).collect()
    }

    pub fn mean(&self) -> Option<f64> {
        (!self.0.is_empty()).then(|| mean(self.values()))
    }

    /// Formats the values as `mean ± standard deviation`.
    pub fn text(&self, decimals: usize) -> String {
        let spread = deviation(&self.values()).map_or(String::new(), |spread| format!(" ± {spread:.decimals$}"));
        self.mean().map_or(String::new(), |mean| format!("{mean:.decimals$}{spread}"))
    }

    /// A point at `x` for the mean, with an error bar over the range of the seeds.
    pub fn at(&self, x: f64) -> Option<Point> {
        let range = [f64::min, f64::max].map(|pick| self.values().into_iter().reduce(pick).unwrap_or(0.0));
        Some(Point::new(x, self.mean()?).within((self.0.len() > 1).then_some(range)))
    }
}

/// Names a figure's arm in its title. Each arm after the first has its number, from 1, in the figure's files too.
pub(crate) fn of_arm(mut figure: Figure, number: usize, label: &str) -> Figure {
    if number > 1 {
        figure.name = format!("{}-{number}", figure.name);
    }
    figure.title = format!("{}: {label}", figure.title);
    figure
}

/// A table of metrics over seeds. Each of `rows` is an arm's label, a metric's name, and its values.
pub(crate) fn table(name: &'static str, rows: impl IntoIterator<Item = (String, String, Spread)>) -> Option<Table> {
    let row = |(arm, figure, spread): (String, String, Spread)| {
        let each: Vec<String> = spread.0.iter().map(|(seed, value)| format!("{seed}: {value:.3}")).collect();
        Some(row![arm, figure, spread.mean()?, deviation(&spread.values()), each.join(", ")])
    };
    let rows: Vec<Vec<Cell>> = rows.into_iter().filter_map(row).collect();
    let shown = if rows.len() > CROWD { Shown::OnPage } else { Shown::Everywhere };
    (!rows.is_empty()).then(|| Table::new(name, shown, "arm, figure, mean, deviation, by_seed", rows))
}
