//! What is set once for the whole process: threads, the allocator, signals and panics.

use std::panic::AssertUnwindSafe;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use super::terminal::Terminal;
use crate::{Error, Result};

/// Must be called before any other thread starts.
pub(super) fn prepare(threads: Option<usize>) {
    if let Some(threads) = threads {
        // SAFETY: no other thread exists yet. rayon and candle both read this variable.
        unsafe { std::env::set_var("RAYON_NUM_THREADS", threads.to_string()) };
    }
    // Every block frees and asks for buffers of the same large sizes. glibc would hand each back to the kernel, and
    // fault its pages in again.
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    // SAFETY: mallopt only sets the allocator's parameters.
    unsafe {
        libc::mallopt(libc::M_MMAP_MAX, 0);
        libc::mallopt(libc::M_TRIM_THRESHOLD, i32::MAX);
    }
    // A write past the file size limit then fails as one to a full disk does, and does not kill the process.
    #[cfg(unix)]
    // SAFETY: ignoring a signal runs no code of ours.
    unsafe {
        libc::signal(libc::SIGXFSZ, libc::SIG_IGN);
    }
    std::panic::set_hook(Box::new(|_| {}));
}

/// Ctrl-C waits for as long as this is held.
pub(super) fn uninterrupted() -> MutexGuard<'static, ()> {
    static BUSY: Mutex<()> = Mutex::new(());
    BUSY.lock().unwrap_or_else(PoisonError::into_inner)
}

pub(super) fn exit_on_interrupt(terminal: Arc<Terminal>) {
    // Without the handler, Ctrl-C still ends the process.
    let _ = ctrlc::set_handler(move || {
        let _busy = uninterrupted();
        terminal.alert("Interrupted. Run the same command again to resume.");
        std::process::exit(130);
    });
}

/// Turns a panic, ours or a dependency's, into an error of one line.
pub(super) fn without_panics<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    std::panic::catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|panic| {
        let message = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
        Err(Error::Failure(format!(
            "internal error, which is a bug in chainprobe: {}",
            message.unwrap_or("no message")
        )))
    })
}
