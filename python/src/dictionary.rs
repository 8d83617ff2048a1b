//! The native side of `Dictionary`. Activations and features come and go as flat arrays.

use chainprobe::dictionary;
use chainprobe::engine::{Site, Tensor};
use chainprobe::experiments::Subject;
use chainprobe::runs::on_threads;
use numpy::{PyArray1, PyArrayMethods};
use pyo3::prelude::*;
use serde_json::json;

use crate::edit::Edit;
use crate::model::Model;
use crate::monitor::Monitor;
use crate::{checked, detached};

#[pyclass(frozen, module = "chainprobe._native")]
pub struct Dictionary {
    own: dictionary::Dictionary,
    width: usize,
    threads: Option<usize>,
}

type Numbers<'py> = Bound<'py, PyArray1<f32>>;

impl Dictionary {
    fn on_rows<'py>(
        &self,
        py: Python<'py>,
        rows: &Numbers<'py>,
        function: impl Fn(&Tensor) -> chainprobe::Result<Tensor> + Send + Sync,
    ) -> PyResult<Numbers<'py>> {
        let rows = rows.to_vec()?;
        let found = detached(py, || {
            let rows = Tensor::from_vec(rows, ((), self.width), &candle_core::Device::Cpu)?;
            on_threads(self.threads, || Ok(function(&rows)?.flatten_all()?.to_vec1()?))
        })?;
        Ok(PyArray1::from_vec(py, found))
    }
}

#[pymethods]
impl Dictionary {
    #[new]
    fn new(
        py: Python,
        model: &Model,
        name: &str,
        site: Option<&str>,
        least: Option<f64>,
        monitor: &Monitor,
    ) -> PyResult<Self> {
        detached(py, || {
            let (engine, progress) = (model.engine()?, monitor.progress());
            let site = site.map(|site| Site::named(site, engine.architecture())).transpose()?;
            let own = on_threads(model.threads, || {
                let subject = Subject::new(&engine).with_progress(&*progress);
                dictionary::Dictionary::open_explaining(
                    name,
                    site,
                    &subject,
                    least.unwrap_or(dictionary::LEAST_EXPLAINED),
                )
            })?;
            Ok(Self { width: own.site().width(engine.architecture()), own, threads: model.threads })
        })
    }

    /// What the check found, with its sentence and the activations' width, as JSON.
    fn facts(&self) -> PyResult<String> {
        checked(|| {
            Ok(json!({ "fit": self.own.fit()?, "sentence": self.own.fit()?.to_string(), "width": self.width })
                .to_string())
        })
    }

    fn encode<'py>(
        &self,
        py: Python<'py>,
        rows: &Numbers<'py>,
        features: Option<Vec<usize>>,
    ) -> PyResult<Numbers<'py>> {
        self.on_rows(py, rows, |rows| self.own.encode(rows, features.as_deref()))
    }

    fn reconstruct<'py>(&self, py: Python<'py>, rows: &Numbers<'py>) -> PyResult<Numbers<'py>> {
        self.on_rows(py, rows, |rows| self.own.reconstruct(rows))
    }

    fn directions<'py>(&self, py: Python<'py>, features: Vec<usize>) -> PyResult<Numbers<'py>> {
        let numbers = checked(|| Ok(self.own.directions(&features)?.flatten_all()?.to_vec1()?))?;
        Ok(PyArray1::from_vec(py, numbers))
    }

    fn set(&self, positions: Option<Vec<usize>>, values: Vec<(usize, f32)>) -> PyResult<Edit> {
        checked(|| self.own.set(positions, &values).map(Edit))
    }
}
