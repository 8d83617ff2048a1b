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
use crate::stats::Estimate;
use crate::{Progress, Result};

/// An experiment. It is implemented by the `Settings` of each module of [`experiments`](super).
pub trait Experiment: Settings {
    /// The `kind` of its result, and its command's name with a hyphen for any space.
    const KIND: &'static str;
    /// The heading of its page.
    const TITLE: &'static str;
    /// What it measures.
    type Outcome: Serialize + DeserializeOwned;
    /// What follows from an outcome: each judgement that its page states, and each interval that the outcome lacks.
    /// It is saved as the result's `verdict`.
    type Verdict: Serialize + DeserializeOwned;

    /// Fills in the defaults, and reads and checks all that can be checked before the weights are fetched.
    #[doc(hidden)]
    fn prepare(self, caller: &Caller) -> Result<Job>;

    /// A rough count of its work, for a study's dry run.
    #[doc(hidden)]
    fn cost(&self, workload: &Workload) -> Cost;

    /// Judges an outcome of these settings. A result may come from any file, so this must not trust its shapes.
    #[doc(hidden)]
    fn judge(&self, saved: &Saved, outcome: &Self::Outcome) -> Self::Verdict;

    /// The few figures that a study compares across its matrix.
    fn headlines(outcome: &Self::Outcome, verdict: &Self::Verdict) -> Vec<Headline>;

    /// Puts an outcome and its verdict into words, tables and figures. It decides nothing.
    #[doc(hidden)]
    fn page(&self, saved: &Saved, outcome: &Self::Outcome, verdict: &Self::Verdict) -> Page;

    /// Runs it as the command line would, into the same folder. [`Command::of`](crate::runs::Command::of) gives the files too.
    fn run(self, progress: Arc<dyn Progress>) -> Result<Self::Outcome> {
        crate::runs::Command::of(self)?.run(progress)?.outcome()
    }
}

/// A figure that sums up a result.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Headline {
    /// What it measures. Figures of one name can be compared.
    pub name: String,
    /// Its value.
    pub value: f64,
    /// Its 95% interval, if it has one.
    pub interval: Option<[f64; 2]>,
    /// What a reader must know with it, such as that it is only a bound.
    pub remark: Option<String>,
}

impl Headline {
    pub(crate) fn new(name: &str, value: f64) -> Self {
        Self { name: name.into(), value, interval: None, remark: None }
    }

    /// An interval of no width, as that of a single pair is, says nothing and is left out.
    pub(crate) fn of(name: &str, Estimate { value, low, high }: Estimate) -> Self {
        Self::new(name, value).within((low < high).then_some([low, high]))
    }

    pub(crate) fn within(self, interval: Option<[f64; 2]>) -> Self {
        Self { interval, ..self }
    }

    /// Adds a remark, if there is one, after any that it has.
    pub(crate) fn remarking(self, remark: Option<impl Into<String>>) -> Self {
        let remarks = self.remark.into_iter().chain(remark.map(Into::into));
        Self { remark: remarks.reduce(|first, second| format!("{first}; {second}")), ..self }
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

/// One experiment in the list of all.
pub(crate) struct Entry {
    pub kind: &'static str,
    pub fields: Fields,
    /// Reads and validates a JSON object of its settings.
    pub read: fn(&Value) -> Result<Box<dyn AnyExperiment>>,
    /// Adds the verdict and the headline figures to one of its results, and draws the result's page.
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
