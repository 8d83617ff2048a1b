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
mod migrate;
mod panics;
mod report;
mod store;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use crate::error::{Spelling, failure, input};
use crate::experiments::setup::Caller;
use crate::experiments::{self, AnyExperiment, Experiment, command_name};
use crate::figures::{PAGE, Page, shell_word};
use crate::saved::Saved;
use crate::settings::{self, Fields, Settings};
use crate::{Error, Progress, Result};

#[doc(hidden)]
pub use copy::Copier;
pub(crate) use folder::{ExpectedResult, Folder, Replaceable, uninterrupted};
pub(crate) use migrate::open;
pub(crate) use panics::note_place;
#[doc(hidden)]
pub use panics::without_panics;
pub(crate) use report::{ReportSettings, Summary};

/// A command with its settings, checked as far as they can be without reading a file.
pub struct Command {
    action: Action,
    /// The command, as it could be typed.
    line: String,
}

enum Action {
    Experiment(Box<dyn AnyExperiment>),
    Report(ReportSettings),
}

/// A result in its folder.
pub struct Done {
    #[doc(hidden)]
    pub saved: Saved,
    #[doc(hidden)]
    pub page: Page,
    pub(crate) folder: PathBuf,
    pub(crate) reused: bool,
}

/// The environment that a command runs in: who called it, and how.
#[doc(hidden)]
#[derive(Clone)]
pub struct Context {
    pub caller: Caller,
    /// The command line as it was typed. If it is `None`, results record an equivalent one.
    pub line: Option<String>,
    /// Whether to fail instead of computing a result that is not there yet.
    pub only_reuse: bool,
    /// The program that starts chainprobe's command line, if that is not this process's own executable.
    pub program: Option<PathBuf>,
}

impl Command {
    /// Builds a command. `name` is as it is typed: `reach`, `lab train` or `report`. `settings` is a JSON object whose
    /// keys are the command's flags; missing ones take their defaults. Positional arguments have the keys `folders` for
    /// `report`, and `task`, `models` or `checkpoint` in the lab.
    pub fn new(name: &str, settings: &Value) -> Result<Self> {
        let kind = name.replace(' ', "-");
        let given = settings::by_name(settings)?;
        if kind == "report" {
            let action = Action::Report(ReportSettings::from_json(settings)?);
            return Ok(Self { action, line: line_of(&kind, &Fields::of::<ReportSettings>(), &given) });
        }
        let entry = experiments::entry(&kind)?;
        Ok(Self { action: Action::Experiment((entry.read)(settings)?), line: line_of(&kind, &entry.fields, &given) })
    }

    /// An experiment's command, from its typed settings.
    pub fn of<E: Experiment>(settings: E) -> Result<Self> {
        settings.validate()?;
        let fields = Fields::of::<E>();
        let changed = settings::changed(&settings);
        let mut given = settings.to_json();
        given.retain(|name, _| {
            changed.contains(&name.as_str()) || fields.find(name).is_some_and(|field| field.is_required)
        });
        Ok(Self { line: line_of(E::KIND, &fields, &given), action: Action::Experiment(Box::new(settings)) })
    }

    /// Computes the result and saves it, unless its folder has it already.
    pub fn run(self, progress: Arc<dyn Progress>) -> Result<Done> {
        self.run_within(Context::new(Caller::new(progress)))
    }

    pub(crate) fn run_within(self, context: Context) -> Result<Done> {
        let context = Context { line: context.line.or(Some(self.line)), ..context };
        match self.action {
            Action::Experiment(experiment) => on_threads(experiment.threads(), || context.run(experiment)),
            Action::Report(settings) => settings.run(&context),
        }
    }
}

impl Context {
    pub fn new(caller: Caller) -> Self {
        Self { caller, line: None, only_reuse: false, program: None }
    }

    pub(crate) fn progress(&self) -> &dyn Progress {
        &*self.caller.progress
    }

    pub(crate) fn run(&self, experiment: Box<dyn AnyExperiment>) -> Result<Done> {
        self.compute(experiment.prepare(&self.caller)?)
    }

    /// Saved pages name settings as flags. This redraws a page for a caller that names them otherwise, such as Python.
    fn respelt(&self, page: Page, draw: impl FnOnce() -> Result<Page>) -> Result<Page> {
        match self.progress().spelling() {
            Spelling::Flags => Ok(page),
            other => other.during(draw),
        }
    }
}

impl Done {
    /// Reads a result from its folder, without the model. A study or a report needs the results that it sums up too.
    pub fn open(folder: &Path) -> Result<Self> {
        let mut saved = open(folder)?;
        let folder = if folder.is_dir() { folder } else { folder.parent().unwrap_or(folder) };
        compute::name_data(&mut saved, folder);
        let page = report::pages_in(&mut saved, folder)?.swap_remove(0);
        Ok(Self { saved, page, folder: folder.to_owned(), reused: true })
    }

    /// All of `result.json`.
    pub fn json(&self) -> Result<Value> {
        serde_json::to_value(&self.saved).map_err(Error::failure)
    }

    /// The result's own fields, as the `Outcome` type of its command's module in [`experiments`].
    pub fn outcome<T: DeserializeOwned>(&self) -> Result<T> {
        T::deserialize(&self.saved.fields)
            .map_err(|e| input!("a `{}` result cannot be read as {}: {e}", self.saved.kind, std::any::type_name::<T>()))
    }

    /// What the command prints: its short tables, the sentence that answers its question, and what could mislead.
    pub fn text(&self) -> String {
        self.page.text()
    }

    /// The folder that holds the result's files.
    pub fn folder(&self) -> &Path {
        &self.folder
    }

    /// The path of the result's web page, which holds all its figures and works offline.
    pub fn page(&self) -> PathBuf {
        self.folder.join(PAGE)
    }

    /// Whether the result was found in its folder, and not computed by this call.
    pub fn is_reused(&self) -> bool {
        self.reused
    }
}

/// The command line that runs the command `kind` with the `given` settings.
pub(crate) fn line_of(kind: &str, fields: &Fields, given: &Map<String, Value>) -> String {
    let name = command_name(kind).split(' ').map(String::from).collect();
    command_line(&[name, fields.arguments(given)].concat())
}

/// Runs `work` in its own pool of `threads` threads, leaving the process's global pool unchanged.
#[doc(hidden)]
pub fn on_threads<T: Send>(threads: Option<usize>, work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
    let Some(threads) = threads.filter(|&threads| threads != rayon::current_num_threads()) else { return work() };
    let pool = rayon::ThreadPoolBuilder::new().num_threads(threads).build();
    pool.map_err(|e| failure!("cannot start {threads} threads: {e}"))?.install(work)
}

pub(crate) fn command_line(arguments: &[String]) -> String {
    arguments.iter().fold("chainprobe".to_owned(), |line, word| format!("{line} {}", shell_word(word)))
}

/// Turns text into a name that is safe as one component of a path.
pub(crate) fn slug(text: &str) -> String {
    let name = Path::new(text).file_name().map_or(text.into(), |name| name.to_string_lossy()).to_lowercase();
    let name: String =
        name.chars().take(60).map(|c| if c.is_ascii_alphanumeric() || "._-".contains(c) { c } else { '_' }).collect();
    Some(name.trim_matches(['.', '-'])).filter(|name| !name.is_empty()).unwrap_or("_").to_owned()
}
