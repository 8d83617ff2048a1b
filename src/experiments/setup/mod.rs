//! From an experiment's settings to a [`Job`]: all that identifies a result, and the work that makes it.
//!
//! An experiment's settings are one struct. Its fields are its flags, a recipe's keys, the library's names, and the
//! `settings` of its result. Nothing here writes a file: `runs` does that with the job.

mod drafting;
mod flags;
mod job;
mod loaded;
pub(crate) mod names;
pub(crate) mod origin;
mod prompting;
mod session;
mod settings;
mod supply;
pub(crate) mod values;

pub(crate) use drafting::seen_note;
pub(crate) use flags::{Flags, items, with_default, words};
pub(crate) use job::{Draft, Host, INCIDENTAL, Job, Product, SubJobs, SubResult, Used, Workspace, object};
pub(crate) use loaded::{Caller, Loaded};
pub(crate) use prompting::PromptSettings;
pub(crate) use session::Session;
pub(crate) use settings::{
    Common, DEFAULT_MODEL, LoopSettings, Measuring, Output, ProgramSettings, TableSettings, as_text, is_default,
};
pub(crate) use supply::{Sample, Sampled, Supply, pick, read_programs, select};

use crate::Result;

/// The settings of one experiment.
pub(crate) trait Experiment {
    /// Fills in the defaults, and reads and checks all that can be checked before the weights are fetched.
    fn prepare(self, caller: &Caller) -> Result<Job>;
}
