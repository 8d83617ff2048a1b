//! The decoder: one forward pass for every family, built to be recorded, edited and differentiated.
//!
//! Describe all the runs of an experiment in a [`Batch`], with what to read from each, and hand it to
//! [`Model::run`]. The engine computes each distinct token row once, and only as deep as some read needs it.
//!
//! ```no_run
//! use chainprobe::engine::{Edit, Model, Site};
//!
//! let model = Model::open("smollm2-135m")?;
//! let tokenizer = model.tokenizer();
//! let mut batch = model.batch();
//! let clean = batch.prompt(&tokenizer.ids("The capital of France is")?)?;
//! let corrupt = batch.prompt(&tokenizer.ids("The capital of Italy is")?)?;
//! let patched = batch.branch(corrupt, [Edit::replace(Site::Resid(10), [3], clean)])?;
//! let next = batch.predict(patched, 4, &[])?;
//! println!("{}", tokenizer.token(model.run(&batch)?.get(next)?.top));
//! # Ok::<(), chainprobe::Error>(())
//! ```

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
mod dropout;
pub(crate) mod edges;
mod edit;
mod embed;
mod experts;
mod footprint;
mod generate;
mod gradient;
mod gram;
mod head;
mod layout;
mod linear;
mod loss;
mod metric;
mod micro_batch;
mod mlp;
mod model;
pub(crate) mod optimizer;
mod parameter;
mod pass;
mod pattern;
mod plan;
mod read;
mod run;
mod runtime;
mod score;
mod site;
mod take;
#[cfg(test)]
mod tests;
mod weights;

pub use adapter::{Adapter, AdapterKind};
pub(crate) use adapter::{LoadedAdapter, Notes};
pub(crate) use attribution::{Attribution, AttributionReads};
#[cfg(test)]
pub(crate) use backend::parity::engines;
pub use batch::{Batch, Run};
/// The tensor type of recorded activations and of edits, from `candle-core`.
pub use candle_core::Tensor;
pub(crate) use choice::Choice;
pub use device::{Device, Dtype, Kernels, Options};
pub(crate) use dropout::Dropout;
pub use edit::{CutMode, Edit};
pub use generate::Decoding;
pub(crate) use gradient::{AdapterLoss, Terms, Weighting};
pub use gradient::{Example, Gradient};
pub use metric::{Metric, Score};
pub use model::Model;
pub(crate) use parameter::{Gradients, Parameter};
pub(crate) use read::Held;
pub use read::{Prediction, Read, Results};
pub(crate) use runtime::{KernelSet, Runtime};
pub use site::{Site, SiteKind};
