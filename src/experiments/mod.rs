//! One module for each question, with its defaults and its whole protocol. A module's `run` takes a [`Subject`] and gives
//! a value: it prints nothing and writes no file. For a result in a folder, see [`runs`](crate::runs).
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
pub(crate) mod answer;
pub(crate) mod attention;
pub(crate) mod circuit;
mod contrast;
pub mod cutoff;
pub(crate) mod generate;
pub(crate) mod given;
pub mod lens;
pub(crate) mod listing;
pub(crate) mod logits;
mod pairs;
pub(crate) mod passages;
pub mod patch;
pub(crate) mod paths;
pub mod probe;
pub(crate) mod published;
pub mod reach;
pub mod record;
pub mod relay;
mod restore;
mod scoring;
pub(crate) mod setup;
pub(crate) mod spelling;
pub mod strides;
mod subject;
pub mod sweep;
mod thought;
pub mod trace;
pub mod train;

pub(crate) use crate::checkpoint::Question;
pub use pairs::Keep;
pub use scoring::{Accuracy, Item};
pub(crate) use subject::Journal;
pub use subject::Subject;

/// Maps items in parallel, as for tokenising them. An error is that of the first item that has one.
fn on_all_threads<I: Sync, O: Send>(
    items: &[I],
    map: impl Fn(&I) -> crate::Result<O> + Send + Sync,
) -> crate::Result<Vec<O>> {
    use rayon::prelude::*;
    items.par_iter().map(map).collect::<Vec<_>>().into_iter().collect()
}
