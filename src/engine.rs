//! The decoder: one forward pass for every model family, built to be recorded, edited and differentiated.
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

pub(crate) use chainprobe_engine::*;
pub use chainprobe_engine::{
    Adapter, AdapterKind, Batch, Cards, CutMode, Decoding, Device, Dtype, Edit, Example, Gradient, Kernels, Metric,
    Model, Options, Prediction, Read, Results, Run, Score, Site, SiteKind, Subspace, Tensor,
};

/// Engine options for every kernel set and device that this build can run, in f32.
#[cfg(test)]
pub(crate) fn engines() -> Vec<Options> {
    let mut engines = vec![(Device::Cpu, Kernels::Auto), (Device::Cpu, Kernels::Portable)];
    engines.extend(cfg!(feature = "emulate-cuda").then(|| ("cpu:0,1".parse().unwrap(), Kernels::Cuda)));
    engines.extend(
        cfg!(feature = "cuda")
            .then_some([(Device::Cuda(0), Kernels::Cuda), (Device::Cuda(0), Kernels::Portable)])
            .into_iter()
            .flatten(),
    );
    let options = |(device, kernels)| {
        crate::experiments::Common { device, kernels, dtype: Some(Dtype::F32), ..Default::default() }.options()
    };
    engines.into_iter().map(options).collect()
}
