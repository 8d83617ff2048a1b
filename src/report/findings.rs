//! Conclusions drawn from several results together. They are saved in the `result.json` of a study or a report.

use std::collections::BTreeMap;

use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::Result;
use crate::experiments::lab::warm_up::{self, WarmUp};
use crate::experiments::pages::is_on_facts;
use crate::experiments::sweep::{self, Bracket};
use crate::experiments::{Headline, cutoff};
use crate::saved::{Saved, Study};
use crate::settings::{as_stored, distinct};
use crate::stats::{Estimate, mean};
use serde::Deserialize;

#[derive(Serialize)]
pub(crate) struct Findings {
    /// The headline numbers of each task whose step has a matrix.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub matrix: Vec<MatrixTask>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub cutoffs: Vec<TestedCutoff>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub rules: Vec<RuleRecord>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub warm_ups: Vec<WarmUp>,
}

/// One task of a matrix.
#[derive(Serialize)]
pub(crate) struct MatrixTask {
    pub task: String,
    pub step: String,
    /// The task's value on each axis along which its step varies.
    pub axes: BTreeMap<String, Value>,
    /// `None` if the task failed.
    pub headlines: Option<Vec<Headline>>,
}

/// A cutoff, beside any bracket (last working and first failing adapter layer) that a sweep measured on its model.
#[derive(Serialize)]
pub(crate) struct TestedCutoff {
    /// The index, among the results, of the `cutoff` result or of the sweep that measured its own cutoff.
    pub result: usize,
    pub cutoff: Estimate,
    pub evidence: Option<cutoff::Evidence>,
    pub bracket: Option<Bracket>,
    pub passes: Option<bool>,
}

/// How well one rule for predicting the last working adapter layer did on several sweeps.
#[derive(Serialize)]
pub(crate) struct RuleRecord {
    pub rule: String,
    /// For each sweep, the layer that the rule predicts, clamped to the model's layers.
    pub layers: Vec<Option<f64>>,
    /// For each sweep, how far the prediction is from the bracket. `None` where the layers tested do not settle it.
    pub errors: Vec<Option<f64>>,
    /// The number of sweeps on which the prediction is within one layer of the bracket.
    pub passes: usize,
    pub mean_distance: f64,
    pub worst_distance: Option<f64>,
}

pub(super) fn of_kind<'a, T: DeserializeOwned>(results: &'a [Saved], kind: &str) -> Result<Vec<(&'a Saved, T)>> {
    results.iter().filter(|saved| saved.kind == kind).map(|saved| Ok((saved, saved.outcome()?))).collect()
}

/// The sweeps of the default adapter on chains. Only these count as tests of the cutoff's prediction.
pub(super) fn plain_sweeps(results: &[Saved]) -> Result<Vec<(&Saved, sweep::Outcome)>> {
    let mut sweeps = of_kind(results, "sweep")?;
    sweeps.retain(|(saved, _)| sweep::page::variant(&as_stored(&saved.settings)).is_none());
    Ok(sweeps)
}

/// Whether a cutoff applies to a training or a sweep: it has no adapter, and has the same model, format and task.
pub(super) fn predicts(cutoff: &Saved, other: &Saved) -> bool {
    cutoff.run.adapter.is_none()
        && cutoff.run.model == other.run.model
        && cutoff.settings.get("format") == other.settings.get("format")
        && is_on_facts(cutoff) == is_on_facts(other)
}

fn within_model(saved: &Saved, layer: f64) -> f64 {
    layer.clamp(0.0, saved.run.model.layers.saturating_sub(1) as f64)
}

impl Findings {
    /// Draws the conclusions. The results must already have their headline numbers, which `conclude` adds.
    pub fn among(study: Option<&Study>, results: &[Saved]) -> Result<Self> {
        let sweeps = plain_sweeps(results)?;
        Ok(Self {
            matrix: study.map_or(Vec::new(), |study| matrix(study, results)),
            cutoffs: cutoffs(results, &sweeps)?,
            rules: if sweeps.len() > 1 { rules(&sweeps) } else { Vec::new() },
            warm_ups: warm_up::among(results)?,
        })
    }
}

fn matrix(study: &Study, results: &[Saved]) -> Vec<MatrixTask> {
    let mut cells = Vec::new();
    for tasks in study.tasks.chunk_by(|a, b| a.step == b.step).filter(|tasks| tasks.len() > 1) {
        for task in tasks {
            let mut axes = task.axes.clone();
            axes.retain(|axis, value| tasks.iter().any(|other| other.axes.get(axis) != Some(value)));
            // A report keeps one copy of a result that several tasks share.
            let alike = || results.iter().filter(|saved| task.digest.as_ref() == Some(&saved.run.digest));
            let result = alike().find(|saved| task.made(saved)).or_else(|| alike().next());
            let headlines = result.and_then(|saved| Vec::deserialize(saved.fields.get("headlines")?).ok());
            cells.push(MatrixTask { task: task.name.clone(), step: task.step.clone(), axes, headlines });
        }
    }
    cells.retain(|cell| !cell.axes.is_empty() && cell.headlines.as_ref().is_none_or(|own| !own.is_empty()));
    cells
}

fn cutoffs(results: &[Saved], sweeps: &[(&Saved, sweep::Outcome)]) -> Result<Vec<TestedCutoff>> {
    let cutoffs = of_kind::<cutoff::Outcome>(results, "cutoff")?;
    let tested = |saved: &Saved, cutoff: Estimate, evidence, bracket: Option<Bracket>| TestedCutoff {
        result: results.iter().position(|own| std::ptr::eq(own, saved)).unwrap_or(0),
        passes: bracket.and_then(|bracket| bracket.passes(within_model(saved, cutoff.value))),
        cutoff,
        evidence,
        bracket,
    };
    let bracket_of = |saved: &Saved| sweeps.iter().find(|(other, _)| predicts(saved, other))?.1.bracket;
    let of_cutoffs =
        cutoffs.iter().map(|(saved, own)| tested(saved, own.cutoff, Some(own.evidence()), bracket_of(saved)));
    let unpaired = sweeps.iter().filter(|(saved, _)| cutoffs.iter().all(|(other, _)| !predicts(other, saved)));
    Ok(of_cutoffs.chain(unpaired.map(|(saved, own)| tested(saved, own.cutoff, own.evidence, own.bracket))).collect())
}

fn rules(sweeps: &[(&Saved, sweep::Outcome)]) -> Vec<RuleRecord> {
    let record = |rule: &String| {
        let predicted = |(saved, sweep): &(&Saved, sweep::Outcome)| {
            Some(within_model(saved, sweep.predictions.iter().find(|own| own.rule == *rule)?.layer))
        };
        let layers: Vec<Option<f64>> = sweeps.iter().map(predicted).collect();
        let errors: Vec<Option<f64>> =
            sweeps.iter().zip(&layers).map(|((_, sweep), &layer)| sweep.bracket?.error(layer?)).collect();
        let distances = || errors.iter().flatten().map(|error| error.abs());
        RuleRecord {
            rule: rule.clone(),
            passes: distances().filter(|&distance| distance <= 1.0).count(),
            mean_distance: mean(distances()),
            worst_distance: distances().reduce(f64::max),
            layers,
            errors,
        }
    };
    let names: Vec<&String> = sweeps.iter().flat_map(|(_, sweep)| &sweep.predictions).map(|own| &own.rule).collect();
    distinct(names).into_iter().map(record).collect()
}
