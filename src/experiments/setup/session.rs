//! The model that an experiment runs: its checkpoint and adapter, and its weights once a result needs them.

use std::cell::{Cell, OnceCell};
use std::path::Path;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use serde_json::{Value, json};

use super::{Caller, Common, JobModel, Loaded, LoopSettings, Measuring, PromptSettings, Used, Workspace, origin};
use crate::checkpoint::{Architecture, Checkpoint, PASSES, Prompting, Thinking};
use crate::engine::{Adapter, AdapterKind, Dtype, KernelSet, Kernels, Model, Notes, Runtime};
use crate::error::{require, setting, switch};
use crate::experiments::{Subject, train};
use crate::saved::{AdapterUsed, Hybrid, Loops, ModelUsed};
use crate::settings::Band;
use crate::{Progress, Result, files};

/// A model whose weights are loaded when a result first needs them.
pub(crate) struct Session {
    pub checkpoint: Rc<Checkpoint>,
    /// The `--seed` of the whole command.
    pub seed: u64,
    pub progress: Arc<dyn Progress>,
    /// A digest that changes whenever the model's files do.
    fingerprint: String,
    runtime: Runtime,
    kernels: Kernels,
    /// The caller's loaded model, if it is the model of this session.
    loaded: Option<Arc<Loaded>>,
    model: OnceCell<Model>,
    /// How many bytes the command holds beside the model, and for what.
    held: Cell<(usize, &'static str)>,
    adapter: Option<(Adapter, AdapterUsed)>,
    pub(super) started: Instant,
    /// The time that the checkpoint had spent on downloads when the session started.
    downloaded_before: Duration,
}

impl Session {
    /// Reads the config and the tokenizer, and fills in the defaults of `common`.
    pub fn open(caller: &Caller, common: &mut Common) -> Result<Rc<Self>> {
        Self::frozen(caller, common, Prompting::default(), None, Ok).map(Rc::new)
    }

    /// As [`Session::open`], with Ouro's passes if they are given. Training runs any other loop itself. `init` is the
    /// adapter that training starts from, with its path.
    pub fn training(
        caller: &Caller,
        settings: &mut train::Settings,
        init: Option<(&Adapter, &Path)>,
    ) -> Result<Rc<Self>> {
        let train::Settings { common, prompting, looping, .. } = settings;
        let trained = init.and_then(|(adapter, _)| PromptSettings::of_adapter(adapter));
        let prompting = prompting.settle(trained, Thinking::Off);
        let with_passes =
            |own: Checkpoint| if own.architecture().runs_in_passes() { looping.apply(own, None) } else { Ok(own) };
        Self::frozen(caller, common, prompting, init, with_passes).map(Rc::new)
    }

    /// As [`Session::open`], with the adapter if one is given.
    pub fn measuring(caller: &Caller, settings: &mut Measuring) -> Result<Rc<Self>> {
        Self::adapted(caller, settings, Thinking::Off).map(Rc::new)
    }

    /// As [`Session::measuring`], but by default the chat template decides whether a reasoning model thinks.
    pub fn generating(caller: &Caller, settings: &mut Measuring) -> Result<Rc<Self>> {
        Self::adapted(caller, settings, Thinking::Template).map(Rc::new)
    }

    /// As [`Session::measuring`], but by default in a precision fine enough to divide one small difference by another.
    pub fn patching(caller: &Caller, settings: &mut Measuring) -> Result<Rc<Self>> {
        let is_chosen = settings.common.dtype.is_some();
        let mut session = Self::adapted(caller, settings, Thinking::Off)?;
        if !is_chosen {
            session.runtime = session.runtime.for_patching();
            settings.common.dtype = Some(session.dtype());
        }
        Ok(Rc::new(session))
    }

    /// Opens a session with no adapter applied. If `adapter` is given, the model takes its tokenizer.
    fn frozen(
        caller: &Caller,
        common: &mut Common,
        prompting: Prompting,
        adapter: Option<(&Adapter, &Path)>,
        looped: impl FnOnce(Checkpoint) -> Result<Checkpoint>,
    ) -> Result<Self> {
        let started = Instant::now();
        let runtime = Runtime::new(&common.options())?;
        let loaded = caller.loaded_as(&common.model).cloned();
        if let (Some(note), None) = (&runtime.note, &loaded) {
            caller.progress.note(note);
        }
        let mut checkpoint = caller.checkpoint(&common.model)?;
        if !adapter.is_some_and(|(adapter, path)| origin::is_for_base_weights(&checkpoint, adapter, path)) {
            common.check_weights_are_meant(&checkpoint)?;
        }
        if let Some((adapter, path)) = adapter {
            checkpoint = origin::as_trained(checkpoint, adapter, path)?;
        }
        let checkpoint = looped(checkpoint.with_prompting(prompting)?)?;
        let runtime = runtime.for_command(checkpoint.architecture());
        common.dtype = Some(runtime.dtype);
        common.threads = Some(rayon::current_num_threads());
        Ok(Self {
            fingerprint: files::digest(checkpoint.fingerprint()?),
            checkpoint: Rc::new(checkpoint),
            seed: common.seed,
            progress: caller.progress.clone(),
            downloaded_before: loaded.as_ref().map_or(Duration::ZERO, |loaded| loaded.checkpoint().download_time()),
            loaded,
            runtime,
            kernels: common.kernels,
            model: OnceCell::new(),
            held: Cell::default(),
            adapter: None,
            started,
        })
    }

    fn adapted(caller: &Caller, settings: &mut Measuring, usual_thinking: Thinking) -> Result<Self> {
        let Measuring { adapter: path, adapter_layer, looping, prompting, common } = settings;
        let adapter = path.as_ref().map(|path| Adapter::load(path.as_ref(), *adapter_layer)).transpose()?;
        let prompting = prompting.settle(adapter.as_ref().and_then(PromptSettings::of_adapter), usual_thinking);
        let with_path = adapter.as_ref().zip(path.as_ref().map(AsRef::as_ref));
        let mut session =
            Self::frozen(caller, common, prompting, with_path, |own| looping.apply(own, adapter.as_ref()))?;
        if let (Some(adapter), Some(path)) = (adapter, path) {
            let used = session.fit(&adapter, path, session.checkpoint.architecture())?;
            session.adapter = Some((adapter, used));
        }
        Ok(session)
    }

    /// This session in a precision fine enough for patching. If the precision changes, it loads weights of its own.
    pub fn for_patching(self: &Rc<Self>) -> Rc<Self> {
        let runtime = self.runtime.for_patching();
        if runtime.dtype == self.dtype() {
            return self.clone();
        }
        Rc::new(Self {
            checkpoint: self.checkpoint.clone(),
            progress: self.progress.clone(),
            fingerprint: self.fingerprint.clone(),
            runtime,
            loaded: self.loaded.clone(),
            model: OnceCell::new(),
            held: Cell::default(),
            adapter: self.adapter.clone(),
            ..**self
        })
    }

    pub fn dtype(&self) -> Dtype {
        self.runtime.dtype
    }

    /// Checks an adapter against this model, looped as `shape` is.
    pub fn fit(&self, adapter: &Adapter, path: &str, shape: &Architecture) -> Result<AdapterUsed> {
        require!(
            shape.copies == 1 || adapter.kind() != AdapterKind::Lora || adapter.notes.contains_key(PASSES),
            "{path} was not trained on a looped model of the lab's, in which a LoRA acts in every pass; to run this \
             model as the plain one that PEFT sees, remove `{PASSES}` from its config.json"
        );
        adapter.check(shape).map_err(|e| e.at_file(path))?;
        let id = self.checkpoint.id();
        let other_model = origin::other_model(&adapter.notes, &self.checkpoint)?;
        if let Some(other) = &other_model {
            self.progress.note(&format!("Note: {path} was trained on {other}, not on {id}."));
        }
        let layers = adapter.layers_in(shape);
        let layer = layers.first().copied().unwrap_or(shape.reentered().start);
        Ok(AdapterUsed { path: path.into(), layer, kind: adapter.kind(), layers, other_model })
    }

    /// The metadata by which an adapter's file identifies the model that it is trained on.
    pub fn provenance(&self) -> Result<Notes> {
        let mut notes = origin::provenance(&self.checkpoint)?;
        let copies = self.checkpoint.architecture().copies;
        notes.extend((copies > 1).then(|| (PASSES.into(), copies.to_string())));
        Ok(notes)
    }

    pub(super) fn fallbacks(&self) -> Vec<String> {
        self.runtime.fallbacks(self.checkpoint.architecture())
    }

    pub fn adapter(&self) -> Option<&Adapter> {
        self.adapter.as_ref().map(|(adapter, _)| adapter)
    }

    /// Identifies the model and its arithmetic, for digests. It does not depend on which GPU is used.
    pub(super) fn identity(&self) -> Value {
        let is_cpu = self.runtime.device.is_cpu();
        let is_portable = self.kernels == Kernels::Portable;
        let kernels = match self.runtime.kernels {
            KernelSet::Cuda => json!("cuda"),
            // In bf16 the default kernels depend on the processor, and the two sets round in different places.
            KernelSet::Cpu if self.dtype() == Dtype::Bf16 => json!("cpu"),
            _ => json!(is_portable),
        };
        let plain = json!([self.fingerprint, is_cpu, self.dtype(), kernels]);
        Loops::of(self.checkpoint.architecture()).map_or(plain.clone(), |loops| json!([plain, loops]))
    }

    fn model(&self) -> Result<&Model> {
        if let Some(model) = self.model.get() {
            return Ok(model);
        }
        let model = match &self.loaded {
            Some(loaded) => loaded.model(&self.checkpoint, &self.runtime)?,
            None => self.load()?,
        };
        let (held, what) = self.held.get();
        let model = model.beside(held, what)?;
        Ok(self.model.get_or_init(|| model))
    }

    /// Takes the room for some numbers out of the memory budget. It must come before the model is loaded.
    pub fn hold(&self, numbers: usize, what: &'static str) {
        self.held.set((numbers.saturating_mul(size_of::<f32>()), what));
    }

    fn load(&self) -> Result<Model> {
        let id = self.checkpoint.id();
        let shape = self.checkpoint.architecture();
        let family = &shape.family;
        let blocks = shape.stored_blocks();
        let loops = Loops::of(shape).map_or(String::new(), |loops| format!(", {} layers with {loops}", shape.layers));
        let Runtime { device, dtype, .. } = self.runtime;
        let emulated = if self.runtime.is_emulated() { ", with the CUDA kernels emulated" } else { "" };
        self.progress.note(&format!("{id}: {family}, {blocks} blocks{loops}, on {device} in {dtype}{emulated}"));
        let model = Model::load_on(&self.checkpoint, self.runtime.clone())?;
        if model.splits_nothing() {
            self.progress.note("Its weights are not stored in bf16, so `split` keeps them in f32.");
        }
        Ok(model)
    }

    /// The model with its adapter, keeping its unfinished work in a journal.
    pub fn subject<'a>(&'a self, workspace: &Workspace<'a>) -> Result<Subject<'a>> {
        let subject = Subject::new(self.model()?).with_progress(&*self.progress).in_command(workspace.journal);
        Ok(self.adapter.iter().fold(subject, |subject, (adapter, _)| subject.with_adapter(adapter)))
    }
}

#[doc(hidden)]
impl Common {
    /// Makes the user say whether to apply a PEFT adapter that lies beside the weights, as transformers would.
    pub fn check_weights_are_meant(&self, checkpoint: &Checkpoint) -> Result<()> {
        require!(
            self.base_weights || checkpoint.own_adapter.is_none(),
            "{} also holds a PEFT adapter, which transformers would apply. Give that folder as {} to run the \
             fine-tune, or give {} to run the model without it",
            checkpoint.id(),
            setting("adapter"),
            switch("base_weights")
        );
        Ok(())
    }
}

#[doc(hidden)]
impl LoopSettings {
    /// Loops a checkpoint as these settings say. With a loop's adapter or Ouro's, the defaults come from its training.
    pub fn apply(&mut self, checkpoint: Checkpoint, adapter: Option<&Adapter>) -> Result<Checkpoint> {
        if let Some(adapter) = adapter {
            self.loops = self.loops.or(origin::trained_loops(adapter, &checkpoint));
            self.r#loop = self.r#loop.take().or(adapter.band().map(Band));
        }
        if self.r#loop.is_none() && self.loops.is_none() {
            return Ok(checkpoint);
        }
        let looped = checkpoint.looped(self.band(), *self.loops.get_or_insert(1))?;
        self.r#loop = looped.architecture().band().map(Band);
        Ok(looped)
    }
}

impl JobModel for Session {
    fn name(&self) -> &str {
        self.checkpoint.id()
    }

    fn used(&self, _: &Path) -> Used {
        let revision = self.checkpoint.revision().map(String::from);
        let shape = self.checkpoint.architecture();
        let model = ModelUsed {
            id: self.checkpoint.id().into(),
            revision,
            layers: shape.layers,
            loops: Loops::of(shape),
            delta_rule: Hybrid::of(shape),
        };
        Used {
            device: self.runtime.device,
            dtype: self.dtype(),
            model,
            adapter: self.adapter.as_ref().map(|(_, used)| used.clone()),
        }
    }

    fn download_time(&self) -> Duration {
        self.checkpoint.download_time() - self.downloaded_before
    }

    fn check_files(&self) -> Result<()> {
        self.model.get().map_or(Ok(()), Model::check_files)
    }

    fn cache_key(&self) -> String {
        files::digest(self.identity().to_string())[..24].to_owned()
    }
}
