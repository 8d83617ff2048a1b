//! What the Python package in `python/` needs beyond the public API. It is no part of that API, and may change freely.

mod commands;
mod keywords;
mod model;
mod result;

pub use commands::{Reply, call, describe};
pub use keywords::with_keywords;
pub use model::{Instance, replace_edit, take_numbers};
pub use result::{NamedTensor, Picture, Shown};

use crate::Result;

/// Turns a panic into an error.
pub fn guarded<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    crate::runs::without_panics(work)
}
