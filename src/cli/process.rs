//! What is set once for the whole process: threads, the allocator, signals and panics.

use std::sync::Arc;

use super::terminal::Terminal;
use crate::Progress;
use crate::runs::{note_place, uninterrupted};

/// Configures the process. It must be called before any other thread starts.
pub(super) fn prepare(threads: Option<usize>) {
    if let Some(threads) = threads {
        // SAFETY: no other thread reads the environment: none exists yet, but for NumPy's idle ones in Python's script.
        // rayon and candle both read this variable.
        unsafe { std::env::set_var("RAYON_NUM_THREADS", threads.to_string()) };
    }
    // Every transformer block frees and allocates buffers of the same large sizes. By default glibc would return each
    // to the kernel, and fault its pages in again.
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
    #[cfg(unix)]
    // SAFETY: the handler calls only async-signal-safe functions.
    unsafe {
        libc::signal(libc::SIGBUS, exit_on_lost_mapping as *const () as libc::sighandler_t);
    }
    std::panic::set_hook(Box::new(note_place));
}

/// Handles SIGBUS, which is raised by reading a memory-mapped weights file beyond its end.
#[cfg(unix)]
extern "C" fn exit_on_lost_mapping(_: libc::c_int) {
    static IS_SAID: std::sync::Once = std::sync::Once::new();
    const MESSAGE: &str = "\nerror: the model's weights changed during the run: their file was cut short, or its disk went \
                           away. No result was saved; run the command again once the file is whole\n";
    // SAFETY: the pointer and the length are those of a constant.
    IS_SAID.call_once(|| unsafe {
        libc::write(libc::STDERR_FILENO, MESSAGE.as_ptr().cast(), MESSAGE.len());
    });
    // SAFETY: it ends the process, and runs no code of ours.
    unsafe { libc::_exit(2) }
}

pub(super) fn exit_on_interrupt(terminal: Arc<Terminal>) {
    // Without the handler, Ctrl-C still ends the process.
    let _ = ctrlc::set_handler(move || {
        let _busy = uninterrupted();
        terminal.warn("Interrupted. Run the same command again to resume.");
        std::process::exit(130);
    });
}
