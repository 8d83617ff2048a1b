//! From an experiment's settings to a `Job`: all that identifies a result, and the work that makes it.
//!
//! Nothing here writes a file. `runs` does that with the job.

mod dependencies;
mod job;
mod loaded;
pub mod origin;
mod programs;
mod prompting;
mod session;
mod settings;

pub(crate) use dependencies::seen_note;
pub(crate) use job::{
    INCIDENTAL, Job, JobBuilder, JobModel, Product, Staged, SubJobs, SubResult, Used, Workspace, object,
};
pub use loaded::{Caller, Loaded};
pub(crate) use programs::{ProgramSource, Sample, Sampled, pick, read_programs, select};
pub use prompting::PromptSettings;
pub(crate) use prompting::settings_of;
pub(crate) use session::Session;
pub(crate) use settings::DEFAULT_MODEL;
pub use settings::{Common, LoopSettings, Measuring, Output, ProgramSettings, TableSettings};
