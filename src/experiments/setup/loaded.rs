//! A model that is loaded once, and then serves many commands.

use std::sync::{Arc, Mutex, PoisonError};

use crate::checkpoint::Checkpoint;
use crate::engine::{Model, Runtime};
use crate::{Progress, Result};

/// What the caller of an experiment provides: a progress reporter, and perhaps a loaded model.
#[derive(Clone)]
pub struct Caller {
    pub progress: Arc<dyn Progress>,
    /// A model in memory, for the commands that name it. Any other model is loaded for its command alone.
    pub loaded: Option<Arc<Loaded>>,
}

pub struct Loaded {
    /// The model's name, as given to `--model`.
    name: String,
    checkpoint: Checkpoint,
    runtime: Runtime,
    /// The weights, in the precision that was last asked for. A GPU seldom has room for two copies.
    latest: Mutex<Option<Model>>,
}

impl Caller {
    pub fn new(progress: Arc<dyn Progress>) -> Self {
        Self { progress, loaded: None }
    }

    pub fn loaded_as(&self, name: &str) -> Option<&Arc<Loaded>> {
        self.loaded.as_ref().filter(|loaded| loaded.name == name)
    }

    pub fn checkpoint(&self, name: &str) -> Result<Checkpoint> {
        match self.loaded_as(name) {
            Some(loaded) => Ok(loaded.checkpoint.clone()),
            None => Checkpoint::open_with(name, self.progress.clone()),
        }
    }
}

impl Loaded {
    /// Downloads the weights if need be, and memory-maps them.
    pub fn new(name: &str, checkpoint: Checkpoint, runtime: Runtime) -> Result<Self> {
        let checkpoint = checkpoint.anchored()?;
        // The fingerprint is taken here, so that every result describes the files as they were when mapped.
        checkpoint.fingerprint()?;
        let latest = Mutex::new(Some(Model::load_on(&checkpoint, runtime.clone())?));
        Ok(Self { name: name.into(), checkpoint, runtime, latest })
    }

    pub fn checkpoint(&self) -> &Checkpoint {
        &self.checkpoint
    }

    pub fn runtime(&self) -> &Runtime {
        &self.runtime
    }

    /// The loaded weights as a model of `checkpoint`, which is this model's but may be looped or prompted differently.
    pub fn model(&self, checkpoint: &Checkpoint, runtime: &Runtime) -> Result<Model> {
        let mut latest = self.latest.lock().unwrap_or_else(PoisonError::into_inner);
        let model = match latest.take().filter(|model| model.runs_as(runtime)) {
            Some(model) => model,
            None => self.reloaded(runtime)?,
        };
        let model = latest.insert(model);
        // Reading a mapped file that has been cut short would end the process.
        model.check_files()?;
        Ok(model.as_in(checkpoint))
    }

    fn reloaded(&self, runtime: &Runtime) -> Result<Model> {
        self.checkpoint.check_not_replaced()?;
        Model::load_on(&self.checkpoint, runtime.sharing_gpu_with(&self.runtime))
    }
}
