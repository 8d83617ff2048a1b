//! A loaded model, and its tokenizer.

use chainprobe::bridge::{Instance, with_keywords};
use numpy::{PyArray1, PyArrayMethods};
use pyo3::prelude::*;

use crate::edit::Adapter;
use crate::monitor::Monitor;
use crate::{checked, detached, parsed};

#[pyclass(frozen, module = "chainprobe._native")]
pub struct Model(pub Instance);

#[pymethods]
impl Model {
    #[new]
    fn new(py: Python, settings: &str, monitor: &Monitor) -> PyResult<Self> {
        detached(py, || Instance::load(&parsed(settings)?, monitor.progress())).map(Self)
    }

    fn looped(&self, settings: &str) -> PyResult<Self> {
        checked(|| self.0.looped(&parsed(settings)?)).map(Self)
    }

    fn cautions(&self, adapter: &Adapter, in_template: Option<bool>) -> PyResult<Vec<String>> {
        checked(|| Ok(self.0.cautions(&adapter.0, in_template)?.iter().map(|text| with_keywords(text)).collect()))
    }

    /// As JSON.
    fn facts(&self) -> String {
        self.0.facts().to_string()
    }

    /// The prompt is JSON.
    fn prompt_ids(&self, prompt: &str) -> PyResult<(Vec<u32>, bool)> {
        checked(|| self.0.prompt_ids(&parsed(prompt)?))
    }

    fn check_site(&self, site: &str) -> PyResult<()> {
        checked(|| self.0.check_site(site))
    }

    fn inner_ids(&self, text: &str) -> PyResult<Vec<u32>> {
        checked(|| self.0.inner_ids(text))
    }

    fn tokens(&self, ids: Vec<u32>) -> PyResult<Vec<String>> {
        checked(|| Ok(self.0.checkpoint().tokenizer().tokens(&ids)))
    }

    fn decode(&self, before: Vec<u32>, ids: Vec<u32>) -> PyResult<String> {
        checked(|| Ok(self.0.checkpoint().tokenizer().decode_after(&before, &ids)))
    }

    fn stop_tokens(&self, in_conversation: bool) -> PyResult<Vec<u32>> {
        checked(|| self.0.stop_tokens(in_conversation))
    }

    /// Rows of the stream end to end, to their log-probabilities end to end.
    fn unembed<'py>(
        &self,
        py: Python<'py>,
        stream: &Bound<'py, PyArray1<f32>>,
        monitor: &Monitor,
    ) -> PyResult<Bound<'py, PyArray1<f32>>> {
        let stream = stream.to_vec()?;
        Ok(PyArray1::from_vec(py, detached(py, || self.0.unembed(&stream, &*monitor.progress()))?))
    }
}
