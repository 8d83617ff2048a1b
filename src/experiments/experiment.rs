//! What every experiment must provide, and how the rest of the crate calls one whose type it does not know.

use std::sync::Arc;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{Cost, Workload, pages};
use crate::experiments::setup::{Caller, Job};
use crate::figures::Page;
use crate::saved::Saved;
use crate::settings::{self, Fields, Settings};
use crate::stats::{Bound, Estimate};
use crate::{Progress, Result};

/// An experiment. It is implemented by the `Settings` of each module of [`experiments`](super).
pub trait Experiment: Settings {
    /// The `kind` of the experiment's result, which is its command's name with a hyphen for any space.
    const KIND: &'static str;
    /// The heading of the experiment's report page.
    const TITLE: &'static str;
    /// The experiment's measurements.
    type Outcome: Serialize + DeserializeOwned;
    /// The conclusions drawn from an outcome: each judgement that the page states, and each interval that the outcome
    /// lacks. They are saved as the result's `verdict`.
    type Verdict: Serialize + DeserializeOwned;

    /// Fills in the defaults, and reads and checks all that can be checked before the weights are fetched.
    #[doc(hidden)]
    fn prepare(self, caller: &Caller) -> Result<Job>;

    /// A rough count of the experiment's work, for a study's dry run.
    #[doc(hidden)]
    fn cost(&self, workload: &Workload) -> Cost;

    /// Judges an outcome of these settings. A result may come from any file, so this must not trust its shapes.
    #[doc(hidden)]
    fn judge(&self, saved: &Saved, outcome: &Self::Outcome) -> Self::Verdict;

    /// The few numbers that sum up a result, which a study compares across its matrix.
    fn headlines(outcome: &Self::Outcome, verdict: &Self::Verdict) -> Vec<Headline>;

    /// Puts an outcome and its verdict into words, tables and figures. It decides nothing.
    #[doc(hidden)]
    fn page(&self, saved: &Saved, outcome: &Self::Outcome, verdict: &Self::Verdict) -> Page;

    /// Runs the experiment as the command line would. [`Command::of`](crate::runs::Command::of) also gives its files.
    fn run(self, progress: Arc<dyn Progress>) -> Result<Self::Outcome> {
        crate::runs::Command::of(self)?.run(progress)?.outcome()
    }
}

/// A number that sums up a result.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Headline {
    /// What the number measures. Headlines with the same name can be compared.
    pub name: String,
    /// The number itself.
    pub value: f64,
    /// The number's 95% interval, if it has one.
    pub interval: Option<[f64; 2]>,
    /// A caveat to show with the number, such as that it is only a bound.
    pub remark: Option<String>,
    /// Whether the value is only a bound on the figure. The remark says on which side.
    #[serde(default)]
    pub is_bound: bool,
}

impl Headline {
    pub(crate) fn new(name: &str, value: f64) -> Self {
        Self { name: name.into(), value, interval: None, remark: None, is_bound: false }
    }

    pub(crate) fn of(name: &str, Estimate { value, low, high }: Estimate) -> Self {
        Self::new(name, value).within(Some([low, high]))
    }

    /// A headline for an estimate. An interval of no width, as from a single pair, says nothing and is left out.
    pub(crate) fn within(self, interval: Option<[f64; 2]>) -> Self {
        Self { interval: interval.filter(|[low, high]| low < high), ..self }
    }

    /// Appends a remark, if one is given, to any that the headline already has.
    pub(crate) fn remarking(self, remark: Option<impl Into<String>>) -> Self {
        let remarks = self.remark.into_iter().chain(remark.map(Into::into));
        Self { remark: remarks.reduce(|first, second| format!("{first}; {second}")), ..self }
    }

    /// Adds a remark if its condition holds.
    pub(crate) fn noting(self, holds: bool, remark: &str) -> Self {
        self.remarking(holds.then_some(remark))
    }

    pub(crate) fn if_few(self, are_few: bool) -> Self {
        self.noting(are_few, "too few samples to trust an interval")
    }

    pub(crate) fn if_rounded(self, near_rounding: usize) -> Self {
        self.noting(near_rounding > 0, "it may be partly bf16's rounding")
    }

    pub(crate) fn bounded(self, bound: Option<Bound>) -> Self {
        let side = bound.map(|bound| if bound == Bound::Lower { "a lower bound" } else { "an upper bound" });
        Self { is_bound: bound.is_some(), ..self }.remarking(side)
    }
}

/// The validated settings of any experiment.
pub(crate) trait AnyExperiment: Send {
    fn prepare(self: Box<Self>, caller: &Caller) -> Result<Job>;
    fn cost(&self, workload: &Workload) -> Cost;
    fn threads(&self) -> Option<usize>;
}

impl<E: Experiment> AnyExperiment for E {
    fn prepare(self: Box<Self>, caller: &Caller) -> Result<Job> {
        Experiment::prepare(*self, caller)
    }

    fn cost(&self, workload: &Workload) -> Cost {
        Experiment::cost(self, workload)
    }

    fn threads(&self) -> Option<usize> {
        Some(self.to_json().get("threads")?.as_u64()? as usize)
    }
}

/// One experiment's entry in [`ALL`](super::ALL).
pub(crate) struct Entry {
    pub kind: &'static str,
    pub fields: Fields,
    /// Reads and validates a JSON object of the experiment's settings.
    pub read: fn(&Value) -> Result<Box<dyn AnyExperiment>>,
    /// Adds the verdict and the headlines to a saved result of the experiment, and draws the result's page.
    pub conclude: fn(&mut Saved) -> Result<Page>,
}

impl Entry {
    pub fn of<E: Experiment>() -> Self {
        let read = |given: &Value| Ok(Box::new(E::from_json(given)?) as Box<dyn AnyExperiment>);
        Self { kind: E::KIND, fields: Fields::of::<E>(), read, conclude: conclude::<E> }
    }
}

fn conclude<E: Experiment>(saved: &mut Saved) -> Result<Page> {
    let settings: E = settings::as_stored(&saved.settings);
    let outcome: E::Outcome = saved.outcome()?;
    let verdict = settings.judge(saved, &outcome);
    let mut headlines = E::headlines(&outcome, &verdict);
    headlines.retain(|headline| headline.value.is_finite());
    saved.fields.extend([("verdict".into(), json!(verdict)), ("headlines".into(), json!(headlines))]);
    Ok(pages::framed(settings.page(saved, &outcome, &verdict), E::TITLE, saved))
}
