//! Turns a panic into an error that says where it happened.

use std::backtrace::{Backtrace, BacktraceStatus};
use std::panic::AssertUnwindSafe;
use std::sync::{Mutex, PoisonError};

use crate::Result;
use crate::error::failure;

/// Where the latest panic happened, on whichever thread.
static PANIC_PLACE: Mutex<String> = Mutex::new(String::new());

/// A panic hook that records where the panic happened. Without it, the error from [`without_panics`] has no location.
pub(crate) fn note_place(panic: &std::panic::PanicHookInfo) {
    let mut place = panic.location().map_or(String::new(), |location| format!(" (at {location})"));
    let backtrace = Backtrace::capture();
    if backtrace.status() == BacktraceStatus::Captured {
        place += &format!("\n{backtrace}");
    }
    *PANIC_PLACE.lock().unwrap_or_else(PoisonError::into_inner) = place;
}

/// Turns a panic, ours or a dependency's, into an error that says where it happened.
pub fn without_panics<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    std::panic::catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|panic| {
        let message = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
        let message = message.unwrap_or("no message");
        let place = PANIC_PLACE.lock().unwrap_or_else(PoisonError::into_inner);
        Err(failure!("internal error, which is a bug in chainprobe: {message}{place}"))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_panic_on_another_thread_is_reported_with_its_place() {
        let usual = std::panic::take_hook();
        std::panic::set_hook(Box::new(note_place));
        let line = line!() + 1;
        let outcome = without_panics(|| Ok(rayon::join(|| (), || panic!("lost"))));
        std::panic::set_hook(usual);
        let message = outcome.map(drop).unwrap_err().to_string();
        assert!(message.contains(&format!("lost (at {}:{line}:", file!())), "{message}");
    }
}
