//! The model that a command runs: its checkpoint and adapter, and its weights once a result needs them.

use std::cell::OnceCell;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::time::{Duration, Instant};

use serde::Serialize;
use serde_json::{Value, json};

use super::flags::{Common, Measuring, Supply};
use super::folder::{Folder, Store};
use super::job::{Host, Job, Product, Used};
use super::{Context, Done};
use crate::checkpoint::Checkpoint;
use crate::engine::{Adapter, Device, Dtype, KernelSet, Kernels, Model, Options, Runtime};
use crate::experiments::Subject;
use crate::report::{AdapterUsed, ModelUsed};
use crate::{Progress, Result, files};

/// A model whose weights are loaded when a result first needs them.
pub(super) struct Session {
    pub checkpoint: Rc<Checkpoint>,
    /// The `--seed` of the whole command.
    pub seed: u64,
    pub context: Context,
    /// Changes whenever the model's files do.
    fingerprint: String,
    runtime: Runtime,
    kernels: Kernels,
    model: OnceCell<Model>,
    adapter: Option<(Adapter, AdapterUsed)>,
    started: Instant,
}

impl Session {
    /// Reads the config and the tokenizer, and fills in the defaults of `common`.
    pub fn open(context: &Context, common: &mut Common) -> Result<Self> {
        let started = Instant::now();
        let Common { device, dtype, memory, kernels, .. } = *common;
        let runtime = Runtime::new(&Options { device, dtype, memory, kernels, ..Options::default() })?;
        if let Some(note) = &runtime.note {
            context.terminal.note(note);
        }
        (common.dtype, common.threads) = (Some(runtime.dtype), Some(rayon::current_num_threads()));
        let checkpoint = Checkpoint::open_with(&common.model, context.terminal.clone())?;
        Ok(Self {
            fingerprint: files::digest(checkpoint.fingerprint()?),
            checkpoint: Rc::new(checkpoint),
            seed: common.seed,
            context: context.clone(),
            runtime,
            kernels,
            model: OnceCell::new(),
            adapter: None,
            started,
        })
    }

    /// As [`Session::open`], with the adapter if one is given.
    pub fn measuring(context: &Context, flags: &mut Measuring) -> Result<Self> {
        let session = Self::open(context, &mut flags.common)?;
        let adapter = flags.adapter.as_ref().map(|path| session.load_adapter(path, flags.adapter_layer)).transpose()?;
        Ok(Self { adapter, ..session })
    }

    /// As [`Session::measuring`], for a command that divides one small difference by another.
    pub fn patching(context: &Context, flags: &mut Measuring) -> Result<Self> {
        let is_chosen = flags.common.dtype.is_some();
        let mut session = Self::measuring(context, flags)?;
        if !is_chosen {
            session.runtime = session.runtime.for_patching();
            flags.common.dtype = Some(session.dtype());
        }
        Ok(session)
    }

    /// The same model in a precision that is fine enough for a cutoff, if this one is not. It loads weights of its own.
    pub fn finer(&self) -> Option<Self> {
        let runtime = self.runtime.for_patching();
        (runtime.dtype != self.dtype()).then(|| Self {
            checkpoint: self.checkpoint.clone(),
            context: self.context.clone(),
            fingerprint: self.fingerprint.clone(),
            runtime,
            model: OnceCell::new(),
            adapter: self.adapter.clone(),
            ..*self
        })
    }

    pub fn dtype(&self) -> Dtype {
        self.runtime.dtype
    }

    pub fn load_adapter(&self, path: &str, layer: Option<usize>) -> Result<(Adapter, AdapterUsed)> {
        let adapter = Adapter::load(Path::new(path), layer)?;
        adapter.check(self.checkpoint.architecture()).map_err(|e| e.at(path))?;
        let (note, id) = (|key: &str| adapter.notes.get(key), self.checkpoint.id());
        let is_ours = |model: &&String| *model == id || note("model_fingerprint") == Some(&self.fingerprint);
        let other_model = note("model").filter(|model| !is_ours(model)).cloned();
        if let Some(other) = &other_model {
            self.context.terminal.note(&format!("Note: {path} was trained on {other}, not on {id}."));
        }
        let used = AdapterUsed { path: path.into(), layer: adapter.layer(), other_model };
        Ok((adapter, used))
    }

    pub fn has_adapter(&self) -> bool {
        self.adapter.is_some()
    }

    /// What an adapter's file records of the model that it is trained on.
    pub fn provenance(&self) -> [(String, String); 2] {
        [("model".into(), self.checkpoint.id().into()), ("model_fingerprint".into(), self.fingerprint.clone())]
    }

    /// The model and its arithmetic. Which GPU does the arithmetic changes nothing.
    fn identity(&self) -> Value {
        let is_cpu = self.runtime.device == Device::Cpu;
        let is_portable = self.kernels == Kernels::Portable;
        let kernels = if self.runtime.kernels == KernelSet::Cuda { json!("cuda") } else { json!(is_portable) };
        json!([self.fingerprint, is_cpu, self.dtype(), kernels])
    }

    /// Where passages sampled from this model are kept.
    pub fn cache(&self) -> Store {
        let variable = |name: &str| std::env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
        let caches = || {
            variable("XDG_CACHE_HOME")
                .or(std::env::home_dir().map(|home| home.join(".cache")))
                .unwrap_or(".cache".into())
        };
        let root = variable("CHAINPROBE_CACHE").unwrap_or_else(|| caches().join("chainprobe"));
        Store(root.join("passages").join(&files::digest(self.identity().to_string())[..24]))
    }

    fn model(&self) -> Result<&Model> {
        if let Some(model) = self.model.get() {
            return Ok(model);
        }
        let (id, shape) = (self.checkpoint.id(), self.checkpoint.architecture());
        let (family, blocks, device, dtype) = (&shape.family, shape.layers, self.runtime.device, self.dtype());
        let emulated = if self.runtime.is_emulated() { ", with the CUDA kernels emulated" } else { "" };
        self.context.terminal.note(&format!("{id}: {family}, {blocks} blocks, on {device} in {dtype}{emulated}"));
        let model = Model::load_on(&self.checkpoint, self.runtime.clone())?;
        if model.splits_nothing() {
            self.context.terminal.note("Its weights are not stored in bf16, so `split` keeps them in f32.");
        }
        Ok(self.model.get_or_init(|| model))
    }

    /// The model with its adapter, keeping its unfinished work in a result's folder.
    pub fn subject<'a>(&'a self, folder: &'a Folder) -> Result<Subject<'a>> {
        let subject = Subject::new(self.model()?).with_progress(&*self.context.terminal).with_journal(&folder.journal);
        Ok(self.adapter.iter().fold(subject, |subject, (adapter, _)| subject.with_adapter(adapter)))
    }

    /// `flags` has its defaults filled in.
    pub fn job(&self, kind: &'static str, flags: &impl Serialize) -> Result<Job<'_, Self>> {
        let adapter = self.adapter.as_ref().map(|(adapter, _)| (adapter.layer(), adapter.parameters()));
        Job::new(self, kind, flags)?
            .since(self.started)
            .depends("model", &self.identity())?
            .depends("adapter", &adapter)
    }
}

impl Host for Session {
    fn context(&self) -> &Context {
        &self.context
    }

    fn name(&self) -> &str {
        self.checkpoint.id()
    }

    fn used(&self, _: &Path) -> Used {
        let (id, revision) = (self.checkpoint.id().into(), self.checkpoint.revision().map(String::from));
        let model = ModelUsed { id, revision, layers: self.checkpoint.architecture().layers };
        Used {
            device: self.runtime.device,
            dtype: self.dtype(),
            model,
            adapter: self.adapter.as_ref().map(|(_, used)| used.clone()),
        }
    }

    fn download_time(&self) -> Duration {
        self.checkpoint.download_time()
    }
}

impl Job<'_, Session> {
    pub fn using(self, supply: &Supply) -> Result<Self> {
        self.depends("programs", &supply.given)?.depends("format", &supply.programs.design.format)
    }

    /// As [`Job::compute`], with the model loaded if there is work to do.
    pub fn run(self, experiment: impl FnOnce(&Subject, &Folder) -> Result<Product>) -> Result<Done> {
        let session = self.host;
        self.compute(|folder| experiment(&session.subject(folder)?, folder))
    }
}
