//! `chainprobe._native`: the engine and the commands, in plain types. The package's Python code validates arguments and
//! provides the public API. Slow calls run without the GIL.

mod batch;
mod dictionary;
mod edit;
mod model;
mod monitor;
mod result;

use std::path::PathBuf;

use chainprobe::commands::{self, Reply};
use chainprobe::experiments::setup::Caller;
use chainprobe::runs::{Context, without_panics};
use chainprobe::settings::{Field, Fields};
use chainprobe::{Error, Spelling};
use pyo3::prelude::*;
use serde_json::{Value, json};

pyo3::import_exception!(chainprobe._errors, InputError);
pyo3::import_exception!(chainprobe._errors, RunError);

/// Every block frees and reallocates buffers of the same large sizes, which glibc would page in again each time.
/// glibc's settings belong to the host process, so this module uses an allocator of its own.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// Runs `work`, and converts its errors and panics to Python exceptions.
fn checked<T>(work: impl FnOnce() -> chainprobe::Result<T>) -> PyResult<T> {
    without_panics(work).map_err(|error| {
        let message = Spelling::Keywords.during(|| error.to_string());
        match error {
            Error::Input(error) => {
                let keyword = error.setting.map(|name| Spelling::Keywords.name(name));
                InputError::new_err((message, chainprobe_figures::of_value(&json!(error.kind)), keyword))
            }
            _ => RunError::new_err(message),
        }
    })
}

/// As [`checked`], but without the GIL. The memory that `work` freed is then returned to the system.
fn detached<T: Send>(py: Python, work: impl FnOnce() -> chainprobe::Result<T> + Send) -> PyResult<T> {
    py.detach(|| {
        let outcome = checked(work);
        mimalloc::collect(true);
        outcome
    })
}

fn parsed(json: &str) -> chainprobe::Result<Value> {
    serde_json::from_str(json).map_err(|error| chainprobe_base::input!("the settings cannot be read: {error}"))
}

#[pymodule]
mod _native {
    use super::*;

    #[pymodule_export]
    use crate::{
        batch::{Batch, Run},
        dictionary::Dictionary,
        edit::{Adapter, Edit, Subspace},
        model::Model,
        monitor::Monitor,
        result::Result,
    };

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");
    #[pymodule_export]
    const HAS_CUDA: bool = cfg!(feature = "cuda");

    #[pymodule_init]
    fn init(_module: &Bound<PyModule>) -> PyResult<()> {
        // Free buffers are kept for four times this many milliseconds. The default of 1,000 only adds to the peak.
        mimalloc::option_set(mimalloc::sys::mi_option_purge_delay, 25);
        Ok(())
    }

    /// Returns to the system the memory that has been free past the purge delay. mimalloc has no thread to do so.
    #[pyfunction]
    fn trim(py: Python) {
        py.detach(|| mimalloc::collect(false));
    }

    /// Every command with its settings, as JSON.
    #[pyfunction]
    fn describe() -> String {
        let setting = |field: &Field| {
            json!({
                "name": field.name,
                "help": field.help().spelt(Spelling::Keywords),
                "form": field.form,
                "choices": field.choices.iter().map(|(word, _)| word).collect::<Vec<_>>(),
                "usual": field.typed_default(),
                "takes_many": field.takes_many,
                "is_positional": field.is_positional,
                "is_required": field.is_required,
            })
        };
        let command = |(name, fields): &(String, Fields)| {
            let settings: Vec<Value> = fields.all.iter().filter(|field| !field.is_hidden).map(setting).collect();
            json!({ "name": name, "about": fields.about, "settings": settings })
        };
        commands::ALL.iter().map(command).collect::<Value>().to_string()
    }

    /// Runs a command, and returns its result, or else what it would print, as JSON.
    #[pyfunction]
    fn call(
        py: Python,
        name: &str,
        settings: &str,
        model: Option<&Model>,
        program: PathBuf,
        monitor: &Monitor,
    ) -> PyResult<Py<PyAny>> {
        let caller = Caller { progress: monitor.progress(), loaded: model.map(|model| model.loaded.clone()) };
        let context = Context { program: Some(program), ..Context::new(caller) };
        let printed = match detached(py, || commands::call(name, &parsed(settings)?, context))? {
            Reply::Done { done, failure: None } => return Ok(Py::new(py, Result(*done))?.into_any()),
            Reply::Done { done, failure: Some(failure) } => checked(|| Err(failure.at(done.folder().display())))?,
            Reply::Text(text) | Reply::Exported(text) => json!(text),
            Reply::Rows(rows) => json!(rows),
            Reply::Models(models) => json!(models),
            Reply::Samples(samples) => {
                detached(py, || samples.map(|sample| Ok(json!(sample?.trim_end_matches('\n')))).collect())?
            }
        };
        Ok(printed.to_string().into_pyobject(py)?.into_any().unbind())
    }

    /// Runs the command line, which takes over the process's signals.
    #[pyfunction]
    fn main(py: Python, program: PathBuf, arguments: Vec<std::ffi::OsString>) -> u8 {
        py.detach(|| chainprobe::cli::main_of(Some(program), arguments))
    }
}
