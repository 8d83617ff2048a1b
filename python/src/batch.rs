//! The native side of `Batch`. Reads are numbered from 0, in the order in which they were asked for.

use chainprobe::engine::{self, Decoding, Metric, Prediction, Read, Results, Score, Tensor};
use chainprobe::runs::on_threads;
use chainprobe::{Error, Result};
use numpy::{PyArray1, PyArrayMethods};
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;

use crate::edit::Edit;
use crate::model::Model;
use crate::monitor::Monitor;
use crate::{checked, detached};

#[pyclass(module = "chainprobe._native")]
pub struct Batch {
    model: Model,
    batch: engine::Batch,
    reads: Vec<AnyRead>,
}

#[pyclass(frozen, module = "chainprobe._native")]
pub struct Run(pub engine::Run);

#[derive(Clone)]
enum AnyRead {
    Array(Read<Tensor>),
    Logits(Read<Vec<f32>>),
    Prediction(Read<Prediction>),
    /// One log-probability from each prediction.
    Logprobs(Vec<Read<Prediction>>),
    Score(Read<Score>),
}

enum Value {
    Array { shape: Vec<usize>, numbers: Vec<f32> },
    Prediction(Prediction),
    Number(f64),
}

impl AnyRead {
    fn take(self, results: &mut Results) -> Result<Value> {
        Ok(match self {
            Self::Array(read) => {
                let (shape, numbers) = take_numbers(results, read)?;
                Value::Array { shape, numbers }
            }
            Self::Logits(read) => {
                let numbers = results.get(read)?.clone();
                Value::Array { shape: vec![numbers.len()], numbers }
            }
            Self::Prediction(read) => Value::Prediction(results.get(read)?.clone()),
            Self::Logprobs(reads) => {
                let numbers = reads.into_iter().map(|read| Ok(results.get(read)?.logprobs[0]));
                let numbers = numbers.collect::<Result<Vec<f32>>>()?;
                Value::Array { shape: vec![numbers.len()], numbers }
            }
            Self::Score(read) => Value::Number(results.get(read)?.value),
        })
    }
}

impl Value {
    /// Converts the value to Python. An array takes ownership of its numbers, without a copy.
    fn into_python(self, py: Python) -> PyResult<Py<PyAny>> {
        match self {
            Self::Array { shape, numbers } => PyArray1::from_vec(py, numbers).reshape(shape)?.into_py_any(py),
            Self::Prediction(found) => (found.top, PyArray1::from_vec(py, found.logprobs)).into_py_any(py),
            Self::Number(number) => number.into_py_any(py),
        }
    }
}

impl Batch {
    fn ask(&mut self, request: impl FnOnce(&mut engine::Batch) -> Result<AnyRead>) -> PyResult<usize> {
        self.reads.push(checked(|| request(&mut self.batch))?);
        Ok(self.reads.len() - 1)
    }

    fn metric(&mut self, run: &Run, metric: Metric) -> PyResult<usize> {
        self.ask(|batch| batch.metric(run.0, metric).map(AnyRead::Score))
    }
}

#[pymethods]
impl Batch {
    #[new]
    fn new(py: Python, model: &Model) -> PyResult<Self> {
        let batch = detached(py, || Ok(model.engine()?.batch()))?;
        Ok(Self { model: model.clone(), batch, reads: Vec::new() })
    }

    fn prompt(&mut self, tokens: Vec<u32>) -> PyResult<Run> {
        checked(|| self.batch.prompt(&tokens)).map(Run)
    }

    fn extend(&mut self, run: &Run, tokens: Vec<u32>) -> PyResult<Run> {
        checked(|| self.batch.extend(run.0, &tokens)).map(Run)
    }

    fn branch(&mut self, run: &Run, edits: Vec<Bound<Edit>>) -> PyResult<Run> {
        checked(|| self.batch.branch(run.0, edits.iter().map(|edit| edit.get().0.clone()))).map(Run)
    }

    fn record(&mut self, run: &Run, site: &str, positions: Vec<usize>) -> PyResult<usize> {
        self.ask(|batch| batch.record(run.0, site.parse()?, positions).map(AnyRead::Array))
    }

    fn attention(&mut self, run: &Run, block: usize, positions: Vec<usize>) -> PyResult<usize> {
        self.ask(|batch| batch.attention(run.0, block, positions).map(AnyRead::Array))
    }

    fn predict(&mut self, run: &Run, position: usize, tokens: Vec<u32>) -> PyResult<usize> {
        self.ask(|batch| batch.predict(run.0, position, &tokens).map(AnyRead::Prediction))
    }

    /// `following` has the token after each position, from the first on.
    fn token_logprobs(&mut self, run: &Run, following: Vec<u32>) -> PyResult<usize> {
        self.ask(|batch| {
            let reads = following.iter().enumerate().map(|(position, &token)| batch.predict(run.0, position, &[token]));
            reads.collect::<Result<_>>().map(AnyRead::Logprobs)
        })
    }

    fn logits(&mut self, run: &Run, position: usize, tokens: Vec<u32>) -> PyResult<usize> {
        self.ask(|batch| batch.logits(run.0, position, &tokens).map(AnyRead::Logits))
    }

    fn log_ratio(&mut self, run: &Run, position: usize, answers: Vec<u32>, foils: Vec<u32>) -> PyResult<usize> {
        self.metric(run, Metric::LogRatio { position, answers, foils })
    }

    fn probability(&mut self, run: &Run, position: usize, answers: Vec<u32>, foils: Vec<u32>) -> PyResult<usize> {
        self.metric(run, Metric::Probability { position, answers, foils })
    }

    fn cross_entropy(&mut self, run: &Run, position: usize, tokens: Vec<u32>) -> PyResult<usize> {
        self.metric(run, Metric::CrossEntropy { position, tokens })
    }

    fn divergence(&mut self, run: &Run, start: usize, end: usize, reference: &Run) -> PyResult<usize> {
        self.metric(run, Metric::Divergence { positions: start..end, reference: reference.0 })
    }

    fn gradient(&mut self, metric: usize, site: &str, positions: Vec<usize>) -> PyResult<usize> {
        let metric = self.reads.get(metric).cloned();
        self.ask(|batch| match metric {
            Some(AnyRead::Score(metric)) => batch.gradient(metric, site.parse()?, positions).map(AnyRead::Array),
            _ => Err(Error::Input("that read is no metric".into())),
        })
    }

    /// Runs the batch, and returns each read's value: an array, a number, or the top token with an array. `unembedded`
    /// is how many rows of those arrays Python will turn into log-probabilities.
    fn run(&self, py: Python, unembedded: usize, monitor: &Monitor) -> PyResult<Vec<Py<PyAny>>> {
        let values = detached(py, || {
            let mut results = self.compute(unembedded, &*monitor.progress())?;
            self.reads.iter().map(|read| read.clone().take(&mut results)).collect::<Result<Vec<_>>>()
        })?;
        values.into_iter().map(|value| value.into_python(py)).collect()
    }

    fn generate(
        &self,
        runs: Vec<Bound<Run>>,
        tokens: usize,
        temperature: f64,
        seed: u64,
        stop: Vec<u32>,
        monitor: &Bound<Monitor>,
    ) -> PyResult<Vec<Vec<u32>>> {
        let runs: Vec<engine::Run> = runs.iter().map(|run| run.get().0).collect();
        let mut decoding = Decoding::default();
        decoding.tokens = tokens;
        decoding.temperature = temperature;
        decoding.seed = seed;
        decoding.stop = stop;
        let progress = monitor.get().progress();
        detached(monitor.py(), || {
            let model = self.model.engine()?;
            let mut draws: Vec<_> = (0..runs.len()).map(|index| decoding.random(index)).collect();
            progress.begin("Generating");
            let report = |fraction: f64| progress.proceed(fraction);
            on_threads(self.model.threads, || {
                model.generate_watched(&self.batch, &runs, &decoding, &mut draws, &report, &|_, _| {})
            })
        })
    }
}

impl Batch {
    /// Runs the batch, cancellably. The memory budget must also hold the log-probabilities of `unembedded` rows.
    fn compute(&self, unembedded: usize, progress: &dyn chainprobe::Progress) -> chainprobe::Result<Results> {
        let model = self.model.engine()?;
        model.check_room_for(&self.batch, unembedded.saturating_mul(model.architecture().vocabulary))?;
        progress.begin("Running the batch");
        on_threads(self.model.threads, || model.run_reporting(&self.batch, &|fraction| progress.proceed(fraction)))
    }
}

/// A read's shape and numbers. Its tensor is freed, so no more than one read is ever held twice.
fn take_numbers(results: &mut Results, read: Read<Tensor>) -> chainprobe::Result<(Vec<usize>, Vec<f32>)> {
    let tensor = results.take(read)?;
    Ok((tensor.dims().to_vec(), tensor.flatten_all()?.to_vec1()?))
}
