//! How long work tells its caller where it stands. The library itself never prints.

/// Receives news of a download or an experiment.
pub trait Progress: Send + Sync {
    /// A new task begins.
    fn begin(&self, _task: &str) {}
    /// The current task has got this far, from 0 to 1.
    fn advance(&self, _fraction: f64) {}
    /// Something that the user should read.
    fn note(&self, _text: &str) {}
}

/// Ignores all news.
#[derive(Debug, Clone, Copy)]
pub struct Silent;

impl Progress for Silent {}

/// A size for people to read, in powers of ten.
pub(crate) fn bytes(count: u64) -> String {
    match count as f64 {
        n if n >= 1e9 => format!("{:.1} GB", n / 1e9),
        n if n >= 1e6 => format!("{:.0} MB", n / 1e6),
        n => format!("{:.0} kB", (n / 1e3).ceil()),
    }
}
