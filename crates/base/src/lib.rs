//! What every other crate of chainprobe needs: errors and their messages, progress, files and random numbers.
//!
//! Use the crate `chainprobe`, which exports the parts of this one that are stable.

pub mod error;
pub mod files;
pub mod growing;
pub mod message;
pub mod progress;
pub mod pytorch;
pub mod random;

pub use error::{Error, Result};
pub use progress::{Progress, Silent};

/// The arithmetic mean. It is 0 for no numbers.
pub fn mean(numbers: impl IntoIterator<Item = impl Into<f64>>) -> f64 {
    let (sum, count) = numbers.into_iter().fold((0.0, 0u32), |(sum, count), x| (sum + x.into(), count + 1));
    sum / f64::from(count.max(1))
}
