//! The crate's one error type.

use std::fmt::Display;
use std::path::Path;

/// What went wrong, in a line or two that name the culprit.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// Something the user supplied is wrong: a setting, a file, or the model's name or files.
    #[error("{0}")]
    Input(String),
    /// The work could not be done for another reason, such as a full disk.
    #[error("{0}")]
    Failure(String),
    /// A tensor operation failed.
    #[error("a tensor operation failed: {}", without_backtrace(.0))]
    Tensor(#[source] candle_core::Error),
    /// [`Progress::is_cancelled`](crate::Progress::is_cancelled) stopped the work.
    #[error("the work was cancelled")]
    Cancelled,
}

impl From<candle_core::Error> for Error {
    fn from(error: candle_core::Error) -> Self {
        let cause = without_backtrace(&error);
        if !["CUDA_ERROR_OUT_OF_MEMORY", "CUBLAS_STATUS_ALLOC_FAILED"].iter().any(|code| cause.contains(code)) {
            return Self::Tensor(error);
        }
        Self::Failure(
            "the GPU ran out of memory. Give a --memory below what `nvidia-smi` shows as free, or take another card with \
             --device cuda:N; finished work is kept"
                .into(),
        )
    }
}

/// A result whose error is [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// candle appends a backtrace to its messages when `RUST_BACKTRACE` is set.
pub(crate) fn without_backtrace(error: &candle_core::Error) -> String {
    error.to_string().lines().next().unwrap_or_default().to_owned()
}

impl Error {
    /// A file of the user's cannot be used.
    pub(crate) fn in_file(path: &Path, cause: impl Display) -> Self {
        Self::Input(format!("{}: {cause}", path.display()))
    }

    /// A file of ours cannot be written.
    pub(crate) fn writing(path: &Path, cause: impl Display) -> Self {
        Self::Failure(format!("cannot write {}: {cause}", path.display()))
    }

    /// Says where an input error arose.
    pub(crate) fn at(self, place: impl Display) -> Self {
        match self {
            Self::Input(cause) => Self::Input(format!("{place}: {cause}")),
            other => other,
        }
    }
}

/// An [`Error::Input`] from a format string.
macro_rules! input {
    ($($message:tt)*) => { $crate::Error::Input(format!($($message)*)) };
}

/// Returns an [`Error::Input`] unless the condition holds.
macro_rules! require {
    ($condition:expr, $($message:tt)*) => {
        let holds: bool = $condition;
        if !holds {
            return Err($crate::error::input!($($message)*));
        }
    };
}

pub(crate) use {input, require};
