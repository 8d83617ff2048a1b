//! Progress on stderr, as a bar on a terminal and as occasional lines in a log; and results on stdout.

use std::io::{ErrorKind, IsTerminal, Write};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressStyle};

use crate::error::failure;
use crate::figures::plain;
use crate::progress::duration;
use crate::{Progress, Result};

/// The least time between two lines of progress in a log.
const LOG_EVERY: Duration = Duration::from_secs(15);

pub(super) struct Terminal {
    quiet: bool,
    task: Mutex<Activity>,
}

struct Activity {
    name: String,
    /// The time and fraction of the first progress. Time left is estimated from here: a resumed task starts part done.
    first: Option<(Instant, f64)>,
    logged: Instant,
    bar: Option<ProgressBar>,
}

/// Writes to stdout. If its reader has gone, as `head` does, the program ends quietly.
pub(super) fn print(text: impl AsRef<[u8]>) -> Result<()> {
    let mut stdout = std::io::stdout().lock();
    match stdout.write_all(text.as_ref()).and_then(|()| stdout.flush()) {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => std::process::exit(0),
        outcome => outcome.map_err(|e| failure!("cannot write to stdout: {e}")),
    }
}

/// Writes a line to stderr. Errors are ignored, since a closed stderr is no reason to stop.
fn log(text: &str) {
    let _ = std::io::stderr().write_all((plain(text) + "\n").as_bytes());
}

impl Terminal {
    pub fn new(quiet: bool) -> Self {
        Self {
            quiet,
            task: Mutex::new(Activity { name: String::new(), first: None, logged: Instant::now(), bar: None }),
        }
    }

    fn task(&self) -> MutexGuard<'_, Activity> {
        self.task.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Progress for Terminal {
    fn begin(&self, name: &str) {
        self.end();
        let mut task = self.task();
        (task.name, task.first) = (name.to_owned(), None);
        if !self.quiet && std::io::stderr().is_terminal() {
            let style = ProgressStyle::with_template("{prefix} {bar:30} {percent:>3}% {msg}");
            let bar = ProgressBar::new(1000).with_style(style.unwrap_or_else(|_| ProgressStyle::default_bar()));
            task.bar = Some(bar.with_prefix(plain(name)));
        }
    }

    fn advance(&self, fraction: f64) {
        let mut task = self.task();
        let (start, at_start) = *task.first.get_or_insert((Instant::now(), fraction));
        let left = start.elapsed().as_secs_f64() * (1.0 - fraction) / (fraction - at_start);
        let left =
            if left.is_finite() && left >= 0.0 { format!("about {} left", duration(left)) } else { String::new() };
        if let Some(bar) = &task.bar {
            bar.set_message(left);
            bar.set_position((1000.0 * fraction) as u64);
        } else if !self.quiet && !left.is_empty() && task.logged.elapsed() >= LOG_EVERY {
            log(&format!("{}: {:.0}%, {left}", task.name, 100.0 * fraction));
            task.logged = Instant::now();
        }
    }

    fn note(&self, text: &str) {
        match &self.task().bar {
            _ if self.quiet => {}
            Some(bar) => bar.suspend(|| log(text)),
            None => log(text),
        }
    }

    fn warn(&self, text: &str) {
        self.end();
        log(text);
    }

    fn end(&self) {
        self.task().bar.take().inspect(|bar| bar.finish_and_clear());
    }
}
