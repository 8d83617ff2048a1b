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

/// What is wrong with the user's input. It prints as its message, and dereferences to that text.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct InputError {
    /// What sort of input is at fault.
    pub kind: InputKind,
    /// The setting at fault, by the name of its field, such as `max_depth`. It is `None` if no single setting is.
    pub setting: Option<&'static str>,
    /// The cause, and the way out.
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
    /// Anything else, such as a prompt, a site or a position.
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

/// A message that opens with a setting blames that setting.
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

/// The first line of candle's message. It appends a backtrace when `RUST_BACKTRACE` is set.
pub fn without_backtrace(error: &candle_core::Error) -> String {
    error.to_string().lines().next().unwrap_or_default().to_owned()
}

#[doc(hidden)]
impl Error {
    /// A failure that is not the user's.
    pub fn failure(cause: impl Display) -> Self {
        Self::Failure(Message::new(cause))
    }

    /// A file of the user's cannot be used.
    pub fn in_file(path: &Path, cause: impl Display) -> Self {
        input!("{}: {cause}", path.display()).of_kind(InputKind::File)
    }

    /// A file of ours cannot be written.
    pub fn writing(path: &Path, cause: impl Display) -> Self {
        failure!("cannot write {}: {cause}", path.display())
    }

    /// Says where an input error arose.
    pub fn at(self, place: impl Display) -> Self {
        self.changed(|error| {
            let placed = InputError::from(message!("{place}: {error}"));
            let kind = if error.kind == InputKind::Other { placed.kind } else { error.kind };
            InputError { kind, setting: error.setting.or(placed.setting), ..placed }
        })
    }

    /// Says in which file of the user's an input error arose.
    pub fn at_file(self, file: impl AsRef<Path>) -> Self {
        self.at(file.as_ref().display()).of_kind(InputKind::File)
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
