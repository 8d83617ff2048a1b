//! Progress reports, kept for Python to poll, and the flag that cancels the work.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use chainprobe::{Progress, Spelling};
use pyo3::prelude::*;

#[pyclass(frozen, module = "chainprobe._native")]
pub struct Monitor(Arc<Shared>);

#[derive(Default)]
struct Shared {
    news: Mutex<News>,
    is_cancelled: AtomicBool,
}

#[derive(Default)]
struct News {
    task: Option<String>,
    fraction: f64,
    /// The messages that Python has not collected yet, each with whether it is a warning.
    messages: Vec<(String, bool)>,
}

impl Monitor {
    pub fn progress(&self) -> Arc<dyn Progress> {
        self.0.clone()
    }
}

#[pymethods]
impl Monitor {
    #[new]
    fn new() -> Self {
        Self(Arc::default())
    }

    /// The current task and the share of it that is done.
    fn task(&self) -> Option<(String, f64)> {
        let news = self.0.news();
        Some((news.task.clone()?, news.fraction))
    }

    /// The messages since the last call, each with whether it is a warning.
    fn messages(&self) -> Vec<(String, bool)> {
        std::mem::take(&mut self.0.news().messages)
    }

    fn cancel(&self) {
        self.0.is_cancelled.store(true, Ordering::Relaxed);
    }
}

impl Shared {
    fn news(&self) -> MutexGuard<'_, News> {
        self.news.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Progress for Shared {
    fn begin(&self, task: &str) {
        let mut news = self.news();
        news.task = Some(task.into());
        news.fraction = 0.0;
    }

    fn advance(&self, fraction: f64) {
        self.news().fraction = fraction;
    }

    fn note(&self, text: &str) {
        self.news().messages.push((text.into(), false));
    }

    fn warn(&self, text: &str) {
        self.news().messages.push((text.into(), true));
    }

    fn spelling(&self) -> Spelling {
        Spelling::Keywords
    }

    fn end(&self) {
        self.news().task = None;
    }

    fn is_cancelled(&self) -> bool {
        self.is_cancelled.load(Ordering::Relaxed)
    }
}
