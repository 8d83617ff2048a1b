//! The native side of `Edit`. Positions count from 0.

use std::path::PathBuf;

use chainprobe::engine::{self, CutMode, Tensor};
use numpy::{PyArray1, PyArray2, PyArrayMethods, PyUntypedArrayMethods};
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use crate::batch::Run;
use crate::{checked, detached};

#[pyclass(frozen, module = "chainprobe._native")]
pub struct Edit(pub engine::Edit);

#[pyclass(frozen, module = "chainprobe._native")]
pub struct Adapter(pub engine::Adapter);

#[pyclass(frozen, module = "chainprobe._native")]
pub struct Subspace(engine::Subspace);

#[pymethods]
impl Subspace {
    #[new]
    fn new(numbers: &Bound<PyArray1<f32>>, width: usize) -> PyResult<Self> {
        let numbers = numbers.to_vec()?;
        checked(|| engine::Subspace::spanned_by(&numbers, width)).map(Self)
    }
}

#[pymethods]
impl Adapter {
    #[new]
    fn new(py: Python, path: PathBuf, layer: Option<usize>) -> PyResult<Self> {
        detached(py, || engine::Adapter::load(&path, layer)).map(Self)
    }
}

#[pymethods]
impl Edit {
    #[staticmethod]
    fn replace(
        site: &str,
        units: Option<Vec<usize>>,
        positions: Vec<usize>,
        donor: &Run,
        shift: isize,
    ) -> PyResult<Self> {
        checked(|| Ok(Self(engine::Edit::replace_shifted(site.parse()?, units.as_deref(), positions, donor.0, shift))))
    }

    /// Without `positions`, `add` and `map` act at every position, including those of generated tokens.
    #[staticmethod]
    fn add(site: &str, positions: Option<Vec<usize>>, vector: &Bound<PyArray1<f32>>) -> PyResult<Self> {
        let site = checked(|| site.parse())?;
        let vector = vector.to_vec()?;
        Ok(Self(match positions {
            Some(positions) => engine::Edit::add(site, positions, vector),
            None => engine::Edit::steer(site, vector),
        }))
    }

    /// `function` takes a float32 array `[positions, width]`, and must return a contiguous one. `backward` takes two.
    #[staticmethod]
    fn map(
        site: &str,
        positions: Option<Vec<usize>>,
        function: Py<PyAny>,
        backward: Option<Py<PyAny>>,
    ) -> PyResult<Self> {
        let site = checked(|| site.parse())?;
        let closure = move |x: &Tensor| through(&function, &[x]);
        Ok(Self(match (positions, backward) {
            (positions, Some(backward)) => {
                engine::Edit::map_with_backward(site, positions, closure, move |x, dy| through(&backward, &[x, dy]))
            }
            (Some(positions), None) => engine::Edit::map(site, positions, closure),
            (None, None) => engine::Edit::map_each(site, closure),
        }))
    }

    #[staticmethod]
    fn project(site: &str, positions: Option<Vec<usize>>, removed: &Subspace) -> PyResult<Self> {
        let site = checked(|| site.parse())?;
        Ok(Self(match positions {
            Some(positions) => engine::Edit::project(site, positions, &removed.0),
            None => engine::Edit::project_each(site, &removed.0),
        }))
    }

    #[staticmethod]
    fn interchange(site: &str, positions: Vec<usize>, donor: &Run, shift: isize, along: &Subspace) -> PyResult<Self> {
        checked(|| Ok(Self(engine::Edit::interchange_shifted(site.parse()?, positions, donor.0, shift, &along.0))))
    }

    #[staticmethod]
    fn zero(site: &str, positions: Option<Vec<usize>>, units: Vec<usize>) -> PyResult<Self> {
        let site = checked(|| site.parse())?;
        Ok(Self(match positions {
            Some(positions) => engine::Edit::zero(site, positions, units),
            None => engine::Edit::zero_units(site, units),
        }))
    }

    #[staticmethod]
    fn zero_heads(block: usize, heads: Vec<usize>) -> Self {
        Self(engine::Edit::zero_heads(block, heads))
    }

    #[staticmethod]
    fn cut(start: usize, end: usize, edges: Vec<(usize, usize)>, mode: &str) -> PyResult<Self> {
        let mode = checked(|| match mode {
            "renormalize" => Ok(CutMode::Renormalize),
            "drop" => Ok(CutMode::Drop),
            "mass-matched" => Ok(CutMode::MassMatched),
            _ => Err(chainprobe_base::input!("`mode` is renormalize, drop or mass-matched, and not {mode:?}")),
        })?;
        Ok(Self(engine::Edit::cut(start..end, edges, mode)))
    }

    #[staticmethod]
    fn adapt(py: Python, adapter: &Adapter) -> Self {
        py.detach(|| Self(engine::Edit::adapt(&adapter.0)))
    }

    /// Refuses a string that is not the name of a site.
    #[staticmethod]
    fn check_site(site: &str) -> PyResult<()> {
        checked(|| site.parse::<engine::Site>().map(drop))
    }
}

/// Calls a Python function on some tensors of one shape.
fn through(function: &Py<PyAny>, tensors: &[&Tensor]) -> candle_core::Result<Tensor> {
    let x = tensors[0];
    let shape = x.dims2()?;
    let numbers = tensors.iter().map(|own| own.flatten_all()?.to_vec1::<f32>()).collect::<Result<Vec<_>, _>>()?;
    let call = |py: Python| -> PyResult<(Vec<usize>, Vec<f32>)> {
        let given = numbers.into_iter().map(|own| PyArray1::from_vec(py, own).reshape(shape));
        let given = PyTuple::new(py, given.collect::<PyResult<Vec<_>>>()?)?;
        let returned = function.bind(py).call1(given)?.cast_into::<PyArray2<f32>>()?;
        Ok((returned.shape().to_vec(), returned.to_vec()?))
    };
    let outcome = Python::try_attach(|py| call(py).map_err(|error| error.to_string()));
    let (shape, numbers) = outcome.unwrap_or(Err("Python is exiting".into())).map_err(candle_core::Error::msg)?;
    Tensor::from_vec(numbers, shape, x.device())
}
