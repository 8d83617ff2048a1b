//! The decoder: one forward pass for every family, built to be recorded, edited and differentiated.
//!
//! Use it as `chainprobe::engine`, which exports the parts that are stable and has the introduction.

mod adapter;
mod apply;
mod attribution;
mod backend;
mod backward;
mod batch;
mod block;
mod budget;
mod cache;
mod choice;
mod device;
mod division;
mod dropout;
pub mod edges;
mod edit;
mod embed;
mod experts;
mod footprint;
mod generate;
mod gradient;
mod gram;
mod head;
mod jacobian;
mod layout;
mod linear;
mod loss;
mod metric;
mod micro_batch;
mod mixer;
mod mlp;
mod model;
pub mod optimizer;
mod parameter;
mod pass;
mod pattern;
mod plan;
mod read;
mod recurrence;
mod run;
mod runtime;
mod score;
mod site;
mod subspace;
mod take;
#[cfg(test)]
mod tests;
mod weights;

use chainprobe_base::{Error, Result, error, files, mean, progress, random};
use chainprobe_checkpoint as checkpoint;

pub use adapter::{Adapter, AdapterKind, LoadedAdapter, Notes};
pub use attribution::{Attribution, AttributionReads};
pub use batch::{Batch, Run};
/// The tensor type of recorded activations and of edits, from `candle-core`.
pub use candle_core::Tensor;
pub use choice::Choice;
pub use device::{Cards, Device, Dtype, Kernels, Options};
pub use dropout::Dropout;
pub use edit::{CutMode, Edit};
pub use generate::Decoding;
pub use gradient::{AdapterLoss, Example, Gradient, Terms, Weighting};
pub use metric::{Metric, Score};
pub use model::Model;
pub use parameter::{Gradients, Parameter};
pub use read::{Held, Prediction, Read, Results};
pub use runtime::{KernelSet, Runtime};
pub use site::{Site, SiteKind};
pub use subspace::Subspace;
