//! Progress reports from long-running work to its caller. The library itself never prints.

use crate::message::{Message, Spelling};
use crate::{Error, Result};

/// Receives the progress of a download or an experiment.
pub trait Progress: Send + Sync {
    /// A new task begins.
    fn begin(&self, _task: &str) {}
    /// Reports the fraction of the current task that is done, from 0 to 1.
    fn advance(&self, _fraction: f64) {}
    /// Reports a note that the user should read.
    fn note(&self, _text: &str) {}
    /// Reports a warning, which the user should read even if they asked for quiet.
    fn warn(&self, text: &str) {
        self.note(text);
    }
    /// The current task is over.
    fn end(&self) {}
    /// Whether to stop. It is polled after each layer of a pass and each step of training. If it is true, the work ends
    /// with [`Error::Cancelled`]. The model stays usable, and a result folder keeps what was finished.
    fn is_cancelled(&self) -> bool {
        false
    }
    /// How notes, and the sentences of a result, should spell a setting: as a flag or as a Python keyword.
    fn spelling(&self) -> Spelling {
        Spelling::Flags
    }
}

#[doc(hidden)]
impl dyn Progress + '_ {
    /// Gives a note that mentions settings.
    pub fn tell(&self, message: &Message) {
        self.note(message.spelt(self.spelling()));
    }

    /// Gives a warning that mentions settings.
    pub fn alert(&self, message: &Message) {
        self.warn(message.spelt(self.spelling()));
    }

    /// Reports progress, and returns [`Error::Cancelled`] if the work has been cancelled.
    pub fn proceed(&self, fraction: f64) -> Result<()> {
        self.advance(fraction);
        if self.is_cancelled() { Err(Error::Cancelled) } else { Ok(()) }
    }
}

/// A [`Progress`] that ignores every report.
#[derive(Debug, Clone, Copy)]
pub struct Silent;

impl Progress for Silent {}

/// Formats a number of bytes in kB, MB or GB (powers of ten).
pub fn bytes(count: u64) -> String {
    match count as f64 {
        n if n >= 1e9 => format!("{:.1} GB", n / 1e9),
        n if n >= 1e6 => format!("{:.0} MB", n / 1e6),
        n => format!("{:.0} kB", (n / 1e3).ceil()),
    }
}

/// Formats a duration in seconds, minutes or hours.
pub fn duration(seconds: f64) -> String {
    match seconds {
        s if s < 90.0 => format!("{:.0} s", s.ceil()),
        s if s < 5400.0 => format!("{:.0} min", s / 60.0),
        s => format!("{:.1} h", s / 3600.0),
    }
}
