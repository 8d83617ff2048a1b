//! Commands as the command line runs them: each result in a folder with its tables, figures and web page, reused if it is
//! finished and resumed if it is not.
//!
//! ```no_run
//! use std::sync::Arc;
//!
//! use chainprobe::Silent;
//! use chainprobe::experiments::sweep;
//! use chainprobe::runs::Command;
//! use serde_json::json;
//!
//! let settings = json!({"model": "smollm2-135m", "layers": [10, 17], "max_depth": 4, "steps": 400, "kl": 0});
//! let done = Command::new("sweep", &settings)?.run(Arc::new(Silent))?;
//! println!("{}", done.text());
//! println!("{:?}", done.outcome::<sweep::Outcome>()?.bracket);
//! # Ok::<(), chainprobe::Error>(())
//! ```

mod compute;
mod copy;
mod folder;
mod panics;
mod registry;
mod report;
mod store;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use clap::{Args, FromArgMatches};
use serde::de::DeserializeOwned;
use serde_json::Value;

pub(crate) use copy::Copier;
pub(crate) use folder::{Folder, Leave, Wanted, uninterrupted};
pub(crate) use panics::{note_place, without_panics};
pub(crate) use registry::{AnyExperiment, InLab, OnModel, first_paragraph, flags_of, typed};
pub(crate) use report::{ReportSettings, Summary};

use crate::error::input;
use crate::experiments::setup::{Caller, Experiment, Flags};
use crate::report::{PAGE, Page, shell_word};
use crate::saved::Saved;
use crate::{Error, Progress, Result};

/// A command with its settings, checked as far as they can be without reading a file.
pub struct Command {
    action: Action,
    /// As it could be typed.
    line: String,
    threads: Option<usize>,
}

enum Action {
    Experiment(AnyExperiment),
    Report(ReportSettings),
}

/// A result in its folder.
pub struct Done {
    pub(crate) saved: Saved,
    pub(crate) page: Page,
    pub(crate) folder: PathBuf,
    pub(crate) reused: bool,
}

/// What a command runs within.
#[derive(Clone)]
pub(crate) struct Context {
    pub caller: Caller,
    /// The command, as it could be typed.
    pub line: String,
    /// Whether to fail instead of computing a result that is not there yet.
    pub only_reuse: bool,
    /// What starts the command line, where that is not this process's own program.
    pub program: Option<PathBuf>,
}

impl Command {
    /// `name` is as it is typed: `reach`, `lab train` or `report`. `settings` is a JSON object whose keys are the command's
    /// flags, and those that it lacks take their defaults. The arguments that have no flag are `folders` for `report`, and
    /// `task`, `models` or `checkpoint` in the lab.
    pub fn new(name: &str, settings: &Value) -> Result<Self> {
        let kind = name.replace(' ', "-");
        let (action, arguments) = if kind == "report" {
            let (settings, arguments) = parse(settings)?;
            (Action::Report(settings), arguments)
        } else {
            let arguments = flags_of(&kind)?.checked_arguments(settings)?;
            let experiment = AnyExperiment::from_arguments(&kind, &arguments).map_err(refusal)?;
            (Action::Experiment(experiment), arguments)
        };
        let name = kind.split('-').map(String::from).collect();
        Ok(Self { action, line: command_line(&[name, arguments].concat()), threads: threads_in(settings) })
    }

    /// Computes the result and saves it, unless its folder has it already.
    pub fn run(self, progress: Arc<dyn Progress>) -> Result<Done> {
        self.run_within(Context::new(Caller::new(progress)))
    }

    pub(crate) fn run_within(self, context: Context) -> Result<Done> {
        let context = Context { line: self.line, ..context };
        on_threads(self.threads, || match self.action {
            Action::Experiment(experiment) => context.run(experiment),
            Action::Report(settings) => settings.run(&context),
        })
    }
}

impl Context {
    pub fn new(caller: Caller) -> Self {
        Self { caller, line: String::new(), only_reuse: false, program: None }
    }

    pub fn progress(&self) -> &dyn Progress {
        &*self.caller.progress
    }

    pub fn run(&self, experiment: impl Experiment) -> Result<Done> {
        self.compute(experiment.prepare(&self.caller)?)
    }
}

impl Done {
    /// Reads a result from its folder, without the model. A study or a report needs the results that it sums up too.
    pub fn open(folder: &Path) -> Result<Self> {
        let mut saved = Saved::load(folder)?;
        let folder = if folder.is_dir() { folder } else { folder.parent().unwrap_or(folder) };
        compute::name_data(&mut saved, folder);
        let page = report::pages_in(&saved, folder)?.swap_remove(0);
        Ok(Self { saved, page, folder: folder.to_owned(), reused: true })
    }

    /// All of `result.json`.
    pub fn json(&self) -> Result<Value> {
        serde_json::to_value(&self.saved).map_err(|e| Error::Failure(e.to_string()))
    }

    /// The fields of its kind, as the `Outcome` of that kind's module in [`experiments`](crate::experiments).
    pub fn outcome<T: DeserializeOwned>(&self) -> Result<T> {
        T::deserialize(&self.saved.fields)
            .map_err(|e| input!("a `{}` result cannot be read as {}: {e}", self.saved.kind, std::any::type_name::<T>()))
    }

    /// What the command prints: its short tables, the sentence that answers its question, and what could mislead.
    pub fn text(&self) -> String {
        self.page.text()
    }

    /// Where its files are.
    pub fn folder(&self) -> &Path {
        &self.folder
    }

    /// Its web page, which holds all its figures and works offline.
    pub fn page(&self) -> PathBuf {
        self.folder.join(PAGE)
    }

    /// Whether it was found in its folder, and not computed now.
    pub fn is_reused(&self) -> bool {
        self.reused
    }
}

fn refusal(error: clap::Error) -> Error {
    Error::Input(first_paragraph(&error))
}

/// Settings by name as one struct of them, and as the words that would be typed for them.
pub(crate) fn parse<Settings: Args + FromArgMatches>(settings: &Value) -> Result<(Settings, Vec<String>)> {
    let flags = Flags::of::<Settings>();
    let arguments = flags.checked_arguments(settings)?;
    let matches = flags.0.no_binary_name(true).try_get_matches_from(&arguments).map_err(refusal)?;
    Ok((Settings::from_arg_matches(&matches).map_err(refusal)?, arguments))
}

/// Of settings that have been parsed.
pub(crate) fn threads_in(settings: &Value) -> Option<usize> {
    let threads = &settings["threads"];
    threads.as_str().map_or(threads.to_string(), String::from).trim().parse().ok()
}

/// In a pool of its own, so that the rest of the process keeps its threads.
pub(crate) fn on_threads<T: Send>(threads: Option<usize>, work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
    let Some(threads) = threads else { return work() };
    let pool = rayon::ThreadPoolBuilder::new().num_threads(threads).build();
    pool.map_err(|e| Error::Failure(format!("cannot start {threads} threads: {e}")))?.install(work)
}

pub(crate) fn command_line(arguments: &[String]) -> String {
    arguments.iter().fold("chainprobe".to_owned(), |line, word| format!("{line} {}", shell_word(word)))
}

/// A name that is safe as one part of a path.
pub(crate) fn slug(text: &str) -> String {
    let name = Path::new(text).file_name().map_or(text.into(), |name| name.to_string_lossy()).to_lowercase();
    let name: String =
        name.chars().take(60).map(|c| if c.is_ascii_alphanumeric() || "._-".contains(c) { c } else { '_' }).collect();
    Some(name.trim_matches(['.', '-'])).filter(|name| !name.is_empty()).unwrap_or("_").to_owned()
}
