//! A command's result.

use std::path::PathBuf;

use chainprobe::bridge::{Picture, Shown};
use chainprobe::runs::Done;
use pyo3::prelude::*;

use crate::monitor::Monitor;
use crate::{checked, detached};

#[pyclass(frozen, module = "chainprobe._native")]
pub struct Result(pub Shown);

#[pymethods]
impl Result {
    #[new]
    fn new(py: Python, path: PathBuf) -> PyResult<Self> {
        detached(py, || Done::open(&path)).map(|done| Self(Shown(done)))
    }

    fn folder(&self) -> PathBuf {
        self.0.0.folder().to_owned()
    }

    fn is_reused(&self) -> bool {
        self.0.0.is_reused()
    }

    /// This and the next three are JSON.
    fn json(&self, py: Python) -> PyResult<String> {
        detached(py, || self.0.json())
    }

    fn summary(&self) -> PyResult<String> {
        checked(|| Ok(self.0.summary().to_string()))
    }

    fn tables(&self, py: Python) -> PyResult<String> {
        detached(py, || Ok(serde_json::Value::Object(self.0.tables()).to_string()))
    }

    fn taken_by(&self, command: &str, setting: &str, folder: PathBuf) -> PyResult<String> {
        checked(|| Ok(self.0.taken_by(command, setting, &folder)?.to_string()))
    }

    /// A figure's PNG, its SVG, and its width.
    fn picture(&self, py: Python, index: usize) -> PyResult<(Vec<u8>, String, usize)> {
        let Picture { png, svg, width } = detached(py, || self.0.picture(index))?;
        Ok((png, svg, width))
    }

    #[staticmethod]
    fn copy(
        py: Python,
        old: PathBuf,
        new: PathBuf,
        is_temporary: bool,
        force: bool,
        monitor: &Monitor,
    ) -> PyResult<()> {
        detached(py, || Shown::copy(&old, &new, is_temporary, force, &*monitor.progress()))
    }

    /// Those of one of its safetensors files: each one's name, shape and first byte.
    #[staticmethod]
    fn tensors(path: PathBuf) -> PyResult<Vec<(String, Vec<usize>, usize)>> {
        checked(|| Ok(Shown::tensors(&path)?.into_iter().map(|own| (own.name, own.shape, own.offset)).collect()))
    }
}
