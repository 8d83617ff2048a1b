//! How long work tells its caller where it stands. The library itself never prints.

use crate::message::{Message, Spelling};
use crate::{Error, Result};

/// Receives news of a download or an experiment.
pub trait Progress: Send + Sync {
    /// A new task begins.
    fn begin(&self, _task: &str) {}
    /// The current task has got this far, from 0 to 1.
    fn advance(&self, _fraction: f64) {}
    /// Something that the user should read.
    fn note(&self, _text: &str) {}
    /// Something that the user should read even if they asked for quiet.
    fn warn(&self, text: &str) {
        self.note(text);
    }
    /// The current task is over.
    fn end(&self) {}
    /// Asked at every advance, which is after each layer of a pass or each step of training. If it is true, the work ends with
    /// [`Error::Cancelled`]. The model stays usable, and a result folder keeps what was finished.
    fn is_cancelled(&self) -> bool {
        false
    }
    /// How its notes, and the sentences of a result, should write a setting.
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

    /// Advances, and stops the work if it has been cancelled.
    pub fn proceed(&self, fraction: f64) -> Result<()> {
        self.advance(fraction);
        if self.is_cancelled() { Err(Error::Cancelled) } else { Ok(()) }
    }
}

/// Ignores all news.
#[derive(Debug, Clone, Copy)]
pub struct Silent;

impl Progress for Silent {}

/// A size for people to read, in powers of ten.
pub fn bytes(count: u64) -> String {
    match count as f64 {
        n if n >= 1e9 => format!("{:.1} GB", n / 1e9),
        n if n >= 1e6 => format!("{:.0} MB", n / 1e6),
        n => format!("{:.0} kB", (n / 1e3).ceil()),
    }
}

/// A time for people to read.
pub fn duration(seconds: f64) -> String {
    match seconds {
        s if s < 90.0 => format!("{:.0} s", s.ceil()),
        s if s < 5400.0 => format!("{:.0} min", s / 60.0),
        s => format!("{:.1} h", s / 3600.0),
    }
}
