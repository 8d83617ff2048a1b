//! The one error type of all chainprobe's crates.

use std::fmt::{self, Display};
use std::path::Path;

pub use crate::message::{Message, Spelling, set_to, setting, switch};
pub use crate::{failure, input, message, require};

/// What went wrong, in a line or two that name the culprit.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// Something the user supplied is wrong: a setting, a file, or the model's name or files.
    #[error("{0}")]
    Input(InputError),
    /// The work could not be done for another reason, such as a full disk.
    #[error("{0}")]
    Failure(Message),
    /// A tensor operation failed.
    #[error("a tensor operation failed: {}", without_backtrace(.0))]
    Tensor(#[source] candle_core::Error),
    /// [`Progress::is_cancelled`](crate::Progress::is_cancelled) stopped the work.
    #[error("the work was cancelled")]
    Cancelled,
}

/// An error in the user's input. It prints as its message, and dereferences to that text.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct InputError {
    /// What sort of input is at fault.
    pub kind: InputKind,
    /// The setting at fault, by the name of its field, such as `max_depth`. It is `None` if no single setting is.
    pub setting: Option<&'static str>,
    /// The cause of the error, and how to fix it.
    pub message: Message,
}

/// What sort of input an [`InputError`] is about.
#[derive(Debug, Clone, Copy, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum InputKind {
    /// A setting is missing, out of range, or in conflict with another.
    Setting,
    /// A file cannot be read, or some of its rows cannot be used.
    File,
    /// The model cannot be found or opened.
    Model,
    /// The work does not fit the memory budget.
    Memory,
    /// The output folder holds another result, or files that would be replaced.
    Occupied,
    /// Any other input is wrong, such as a prompt, a site or a position.
    Other,
}

/// A result whose error is [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

impl Display for InputError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.message.fmt(f)
    }
}

impl std::ops::Deref for InputError {
    type Target = str;

    fn deref(&self) -> &str {
        &self.message
    }
}

/// A message that starts with a setting's name marks that setting as the one at fault.
impl<Text: Into<Message>> From<Text> for InputError {
    fn from(text: Text) -> Self {
        let message = text.into();
        let kind = if message.subject.is_some() { InputKind::Setting } else { InputKind::Other };
        Self { kind, setting: message.subject, message }
    }
}

impl From<candle_core::Error> for Error {
    fn from(error: candle_core::Error) -> Self {
        let cause = without_backtrace(&error);
        if !["CUDA_ERROR_OUT_OF_MEMORY", "CUBLAS_STATUS_ALLOC_FAILED"].iter().any(|code| cause.contains(code)) {
            return Self::Tensor(error);
        }
        Self::Failure(message!(
            "the GPU ran out of memory. Give a {} below what `nvidia-smi` shows as free, or take another card with {}; \
             finished work is kept",
            setting("memory"),
            set_to("device", "cuda:N")
        ))
    }
}

/// The first line of candle's error message, without the backtrace that candle appends under `RUST_BACKTRACE`.
pub fn without_backtrace(error: &candle_core::Error) -> String {
    error.to_string().lines().next().unwrap_or_default().to_owned()
}

#[doc(hidden)]
impl Error {
    /// A failure that is not caused by the user's input.
    pub fn failure(cause: impl Display) -> Self {
        Self::Failure(Message::new(cause))
    }

    /// The error for an input file that cannot be used.
    pub fn in_file(path: &Path, cause: impl Display) -> Self {
        input!("{}: {cause}", path.display()).of_kind(InputKind::File)
    }

    /// The error for an output file that cannot be written.
    pub fn writing(path: &Path, cause: impl Display) -> Self {
        failure!("cannot write {}: {cause}", path.display())
    }

    /// Prefixes an input error's message with the place where the error arose.
    pub fn at(self, place: impl Display) -> Self {
        self.changed(|error| {
            let placed = InputError::from(message!("{place}: {error}"));
            let kind = if error.kind == InputKind::Other { placed.kind } else { error.kind };
            InputError { kind, setting: error.setting.or(placed.setting), ..placed }
        })
    }

    /// Prefixes an input error's message with the file in which the error arose.
    pub fn at_file(self, file: impl AsRef<Path>) -> Self {
        self.in_source(file.as_ref().display())
    }

    /// Says where some rows came from: a file, or a setting. The file is at fault, unless the error blames a setting.
    pub fn in_source(self, source: impl Display) -> Self {
        match self.at(source) {
            Self::Input(InputError { kind: InputKind::Other, setting, message }) => {
                Self::Input(InputError { kind: InputKind::File, setting, message })
            }
            other => other,
        }
    }

    /// Gives an input error its kind.
    pub fn of_kind(self, kind: InputKind) -> Self {
        self.changed(|error| InputError { kind, ..error })
    }

    /// Names the setting at fault, unless an input error names one already.
    pub fn blaming(self, name: &'static str) -> Self {
        self.changed(|error| InputError { setting: error.setting.or(Some(name)), ..error })
    }

    fn changed(self, change: impl FnOnce(InputError) -> InputError) -> Self {
        match self {
            Self::Input(error) => Self::Input(change(error)),
            other => other,
        }
    }
}

/// An [`Error::Input`] from a format string.
#[macro_export]
macro_rules! input {
    ($($format:tt)*) => { $crate::Error::Input($crate::message!($($format)*).into()) };
}

/// An [`Error::Failure`] from a format string.
#[macro_export]
macro_rules! failure {
    ($($format:tt)*) => { $crate::Error::Failure($crate::message!($($format)*)) };
}

/// Returns an [`Error::Input`] unless the condition holds.
#[macro_export]
macro_rules! require {
    ($condition:expr, $($format:tt)*) => {
        let holds: bool = $condition;
        if !holds {
            return Err($crate::input!($($format)*));
        }
    };
}
