//! One module for each command, with its `Settings`, its whole protocol, its `Outcome` and its page.
//!
//! Every `Settings` is an [`Experiment`], and can be run as the command line would run it. Most modules also have a
//! function `run`, which takes a [`Subject`] and some prompts, and writes no file.
//!
//! `docs/method.md` defines each measurement, and the results serialise to the fields in `docs/results.md`.
//!
//! ```no_run
//! use chainprobe::engine::Model;
//! use chainprobe::experiments::{Subject, reach};
//! use chainprobe::tasks::{Design, Programs};
//!
//! let model = Model::open("smollm2-135m")?;
//! let programs = Programs::new(model.tokenizer(), Design::default()).sample(&[1, 2, 3], 50)?;
//! let result = reach::run(&Subject::new(&model), &programs, reach::Metric::Choice, 0)?;
//! println!("{:?}", result.curve.reach);
//! # Ok::<(), chainprobe::Error>(())
//! ```

pub mod ablate;
pub mod answer;
pub mod attention;
pub mod circuit;
pub mod cutoff;
pub mod edited;
pub mod generate;
pub mod jacobian;
pub mod lab;
pub mod lens;
pub mod logits;
pub mod patch;
pub mod paths;
pub mod probe;
pub mod reach;
pub mod record;
pub mod relay;
pub mod scan;
pub mod score;
pub mod strides;
pub mod subspace;
pub mod sweep;
pub mod trace;
pub mod train;

// What the experiments share.
mod contrast;
mod cost;
mod counterfactuals;
mod directions;
mod excerpts;
mod experiment;
pub(crate) mod listing;
pub(crate) mod pages;
pub mod pairs;
pub(crate) mod passages;
mod prelude;
mod restore;
mod scoring;
#[doc(hidden)]
pub mod setup;
mod shares;
mod span_pairs;
mod spelling;
mod steering;
mod streaming;
mod subject;
mod thought;
mod units;

use std::sync::LazyLock;

use crate::Result;
use crate::error::input;

pub(crate) use crate::checkpoint::Question;
pub(crate) use cost::{Cost, Workload};
pub use counterfactuals::Keep;
pub use excerpts::Excerpt;
pub(crate) use experiment::{AnyExperiment, Entry};
pub use experiment::{Experiment, Headline};
pub use restore::MarginKind;
pub use scoring::{Accuracy, Item};
pub use setup::{Common, LoopSettings, Measuring, Output, ProgramSettings, PromptSettings, TableSettings};
pub use streaming::CorpusSettings;
pub(crate) use subject::Journal;
pub use subject::Subject;
pub use units::DictionarySettings;

/// Every experiment. A line here makes it a command, a method in Python, and a step for recipes.
pub(crate) static ALL: LazyLock<Vec<Entry>> = LazyLock::new(|| {
    vec![
        Entry::of::<reach::Settings>(),
        Entry::of::<cutoff::Settings>(),
        Entry::of::<trace::Settings>(),
        Entry::of::<patch::Settings>(),
        Entry::of::<attention::Settings>(),
        Entry::of::<logits::Settings>(),
        Entry::of::<paths::Settings>(),
        Entry::of::<circuit::Settings>(),
        Entry::of::<ablate::Settings>(),
        Entry::of::<relay::Settings>(),
        Entry::of::<strides::Settings>(),
        Entry::of::<probe::Settings>(),
        Entry::of::<subspace::Settings>(),
        Entry::of::<lens::Settings>(),
        Entry::of::<jacobian::Settings>(),
        Entry::of::<score::Settings>(),
        Entry::of::<scan::Settings>(),
        Entry::of::<generate::Settings>(),
        Entry::of::<answer::Settings>(),
        Entry::of::<record::Settings>(),
        Entry::of::<train::Settings>(),
        Entry::of::<sweep::Settings>(),
        Entry::of::<lab::train::Settings>(),
        Entry::of::<lab::graft::Settings>(),
        Entry::of::<lab::inspect::Settings>(),
        Entry::of::<lab::prune::Settings>(),
        Entry::of::<lab::corpus::Settings>(),
    ]
});

/// The command that makes this kind of result, as it is typed.
#[doc(hidden)]
pub fn command_name(kind: &str) -> String {
    kind.replace('-', " ")
}

/// The experiment that has this kind of result.
pub(crate) fn entry(kind: &str) -> Result<&'static Entry> {
    let known = || ALL.iter().map(|entry| command_name(entry.kind)).collect::<Vec<_>>().join(", ");
    ALL.iter()
        .find(|entry| entry.kind == kind)
        .ok_or_else(|| input!("{:?} is not one of {}", command_name(kind), known()))
}

/// Maps items in parallel, as when tokenizing them. If several fail, the error is the first one's.
fn on_all_threads<I: Sync, O: Send>(
    items: &[I],
    map: impl Fn(&I) -> crate::Result<O> + Send + Sync,
) -> crate::Result<Vec<O>> {
    use rayon::prelude::*;
    items.par_iter().map(map).collect::<Vec<_>>().into_iter().collect()
}
