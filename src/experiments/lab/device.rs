//! The device that the lab's commands run on, and the model that their results record.

use std::path::Path;
use std::rc::Rc;

use crate::Result;
use crate::checkpoint::Architecture;
use crate::engine::{Device, Dtype, Kernels, Options, Runtime};
use crate::experiments::Experiment;
use crate::experiments::lab::net::Net;
use crate::experiments::setup::{Caller, Common, JobBuilder, JobModel, Used};
use crate::saved::{Loops, ModelUsed};
use crate::settings::{Bytes, settings};

settings! {
    /// The device that a lab command runs on.
    pub struct DeviceSettings in "Device" {
        /// The device: cpu, auto, cuda, cuda:N, or several as cuda:0,1. The arithmetic is always f32
        #[rules(stored_only_if_given)]
        pub device: Device = Device::Cpu,
        /// How much GPU memory to use, such as 4GB. On the CPU, the limit for each thread. It also limits the count of a text's words
        #[rules(stored_only_if_given, usually("most of the GPU's"))]
        pub memory: Option<Bytes>,
        /// Which kernels do the arithmetic
        #[rules(stored_only_if_given)]
        pub kernels: Kernels,
    }
}

impl DeviceSettings {
    /// Opens the device, and returns engine options in which `auto` is resolved. Fails if it cannot be opened.
    pub(super) fn open(&self, caller: &Caller) -> Result<Options> {
        let Self { device, memory, kernels } = *self;
        let mut options = Common { device, memory, kernels, dtype: Some(Dtype::F32), ..Common::default() }.options();
        let runtime = Runtime::new(&options)?;
        runtime.note.iter().for_each(|note| caller.progress.note(note));
        options.device = runtime.device;
        Ok(options)
    }
}

/// The notes that say where the CUDA kernels leave any of some models to the portable ones.
pub(super) fn fallbacks<'a>(
    options: &Options,
    shapes: impl IntoIterator<Item = &'a Architecture>,
) -> Result<Vec<String>> {
    let runtime = Runtime::new(options)?;
    Ok(shapes.into_iter().flat_map(|shape| runtime.fallbacks(shape)).collect())
}

/// The model that a lab command's result records. Without an `id`, it is the checkpoint in the result's own folder.
pub(super) struct Bench {
    id: Option<String>,
    layers: usize,
    loops: Option<Loops>,
    device: Device,
}

impl Bench {
    pub fn new(id: Option<&str>, shape: &Architecture, device: Device) -> Self {
        Self { id: id.map(String::from), layers: shape.layers, loops: Loops::of(shape), device }
    }

    /// Describes a model that the command creates and saves in its result's folder.
    pub fn making(net: &Net, device: Device) -> Self {
        Self::new(None, &net.architecture, device)
    }

    /// Starts a job whose digest tells CPU from GPU, since they round differently. Which GPU is used does not count.
    pub fn job(self, settings: &impl Experiment) -> Result<JobBuilder<Self>> {
        let is_on_cpu = self.device.is_cpu();
        let job = JobBuilder::new(Rc::new(self), settings)?;
        if is_on_cpu { Ok(job) } else { job.depends("device", &"cuda") }
    }
}

impl JobModel for Bench {
    fn name(&self) -> &str {
        "lab"
    }

    fn used(&self, folder: &Path) -> Used {
        let id = self.id.clone().unwrap_or_else(|| folder.display().to_string());
        Used {
            device: self.device,
            dtype: Dtype::F32,
            model: ModelUsed { id, revision: None, layers: self.layers, loops: self.loops, delta_rule: None },
            adapter: None,
        }
    }
}
