//! `chainprobe._native`: the engine and the commands, in plain types. The package's Python code checks what users give,
//! and makes it pleasant. Whatever takes time runs without the GIL.

mod batch;
mod edit;
mod model;
mod monitor;
mod result;

use std::path::PathBuf;

use chainprobe::{Error, bridge};
use pyo3::prelude::*;
use serde_json::Value;

pyo3::import_exception!(chainprobe._errors, InputError);
pyo3::import_exception!(chainprobe._errors, RunError);

/// Every block frees and asks for buffers of the same large sizes, which glibc would fault in again each time. Its
/// parameters are the host's, so this module alone has another allocator.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// Our errors and our panics as Python's exceptions.
fn checked<T>(work: impl FnOnce() -> chainprobe::Result<T>) -> PyResult<T> {
    bridge::guarded(work).map_err(|error| {
        let message = bridge::with_keywords(&error.to_string());
        match error {
            Error::Input(_) => InputError::new_err(message),
            _ => RunError::new_err(message),
        }
    })
}

/// As [`checked`], while other Python threads run. The memory that it freed then goes back to the system.
fn detached<T: Send>(py: Python, work: impl FnOnce() -> chainprobe::Result<T> + Send) -> PyResult<T> {
    py.detach(|| {
        let outcome = checked(work);
        mimalloc::collect(true);
        outcome
    })
}

fn parsed(json: &str) -> chainprobe::Result<Value> {
    serde_json::from_str(json).map_err(|error| Error::Input(format!("the settings cannot be read: {error}")))
}

#[pymodule]
mod _native {
    use super::*;

    #[pymodule_export]
    use crate::{
        batch::{Batch, Run},
        edit::{Adapter, Edit},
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

    /// Gives back the memory that has been free for that long. The allocator has no thread of its own to do so.
    #[pyfunction]
    fn trim(py: Python) {
        py.detach(|| mimalloc::collect(false));
    }

    /// Every command with its settings, as JSON.
    #[pyfunction]
    fn describe() -> String {
        bridge::describe().to_string()
    }

    #[pyfunction]
    fn with_keywords(text: &str) -> String {
        bridge::with_keywords(text)
    }

    /// A command's result, or as JSON what it would print.
    #[pyfunction]
    fn call(
        py: Python,
        name: &str,
        settings: &str,
        model: Option<&Model>,
        program: PathBuf,
        monitor: &Monitor,
    ) -> PyResult<Py<PyAny>> {
        let model = model.map(|model| &model.0);
        match detached(py, || bridge::call(name, &parsed(settings)?, model, program, monitor.progress()))? {
            bridge::Reply::Done(done) => Ok(Py::new(py, Result(bridge::Shown(*done)))?.into_any()),
            bridge::Reply::Json(json) => Ok(json.to_string().into_pyobject(py)?.into_any().unbind()),
        }
    }

    /// The command line. It takes over the process's signals.
    #[pyfunction]
    fn main(py: Python, program: PathBuf, arguments: Vec<std::ffi::OsString>) -> u8 {
        py.detach(|| chainprobe::cli::main_of(Some(program), arguments))
    }
}
