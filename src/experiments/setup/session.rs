//! The model that an experiment runs: its checkpoint and adapter, and its weights once a result needs them.

use std::cell::OnceCell;
use std::path::Path;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use clap::Args;
use serde::Serialize;
use serde_json::{Value, json};

use super::values::Band;
use super::{
    Caller, Common, Draft, Host, Job, Loaded, LoopSettings, Measuring, Product, Sampled, Supply, Used, Workspace,
    origin,
};
use crate::checkpoint::{Architecture, Checkpoint, PASSES, Prompting};
use crate::engine::{Adapter, AdapterKind, Device, Dtype, KernelSet, Kernels, Model, Options, Runtime};
use crate::error::require;
use crate::experiments::Subject;
use crate::experiments::train::Recipe;
use crate::experiments::train::held_out::Seen;
use crate::saved::{AdapterUsed, Loops, ModelUsed};
use crate::{Progress, Result, files};

/// How many of the user's prompts are tried with AutoTokenizer's rule too.
const COMPARED_PROMPTS: usize = 1000;

/// A model whose weights are loaded when a result first needs them.
pub(crate) struct Session {
    pub checkpoint: Rc<Checkpoint>,
    /// The `--seed` of the whole command.
    pub seed: u64,
    pub progress: Arc<dyn Progress>,
    /// Changes whenever the model's files do.
    fingerprint: String,
    runtime: Runtime,
    kernels: Kernels,
    /// The caller's, if this is its model.
    loaded: Option<Arc<Loaded>>,
    model: OnceCell<Model>,
    adapter: Option<(Adapter, AdapterUsed)>,
    started: Instant,
    /// What its checkpoint had spent on downloads by then.
    downloaded_before: Duration,
}

impl Session {
    /// Reads the config and the tokenizer, and fills in the defaults of `common`.
    pub fn open(caller: &Caller, common: &mut Common, prompting: Prompting) -> Result<Rc<Self>> {
        Self::frozen(caller, common, prompting, Ok).map(Rc::new)
    }

    /// As [`Session::open`], with Ouro's passes if they are given. Training runs any other loop itself.
    pub fn training(caller: &Caller, recipe: &mut Recipe) -> Result<Rc<Self>> {
        let Recipe { common, prompting, looping, .. } = recipe;
        let with_passes =
            |own: Checkpoint| if own.architecture().runs_in_passes() { looping.apply(own, None) } else { Ok(own) };
        Self::frozen(caller, common, *prompting, with_passes).map(Rc::new)
    }

    /// As [`Session::open`], with the adapter if one is given.
    pub fn measuring(caller: &Caller, settings: &mut Measuring) -> Result<Rc<Self>> {
        Self::adapted(caller, settings).map(Rc::new)
    }

    /// As [`Session::measuring`], for an experiment that divides one small difference by another.
    pub fn patching(caller: &Caller, settings: &mut Measuring) -> Result<Rc<Self>> {
        let is_chosen = settings.common.dtype.is_some();
        let mut session = Self::adapted(caller, settings)?;
        if !is_chosen {
            session.runtime = session.runtime.for_patching();
            settings.common.dtype = Some(session.dtype());
        }
        Ok(Rc::new(session))
    }

    fn frozen(
        caller: &Caller,
        common: &mut Common,
        prompting: Prompting,
        looped: impl FnOnce(Checkpoint) -> Result<Checkpoint>,
    ) -> Result<Self> {
        let started = Instant::now();
        let Common { device, dtype, memory, kernels, .. } = *common;
        let runtime = Runtime::new(&Options { device, dtype, memory, kernels, ..Options::default() })?;
        let loaded = caller.loaded_as(&common.model).cloned();
        if let (Some(note), None) = (&runtime.note, &loaded) {
            caller.progress.note(note);
        }
        common.dtype = Some(runtime.dtype);
        common.threads = Some(rayon::current_num_threads());
        let checkpoint = looped(caller.checkpoint(&common.model)?.with_prompting(prompting)?)?;
        Ok(Self {
            fingerprint: files::digest(checkpoint.fingerprint()?),
            checkpoint: Rc::new(checkpoint),
            seed: common.seed,
            progress: caller.progress.clone(),
            downloaded_before: loaded.as_ref().map_or(Duration::ZERO, |loaded| loaded.checkpoint().download_time()),
            loaded,
            runtime,
            kernels,
            model: OnceCell::new(),
            adapter: None,
            started,
        })
    }

    fn adapted(caller: &Caller, settings: &mut Measuring) -> Result<Self> {
        let Measuring { adapter: path, adapter_layer, looping, prompting, common } = settings;
        let adapter = path.as_ref().map(|path| Adapter::load(path.as_ref(), *adapter_layer)).transpose()?;
        let mut session = Self::frozen(caller, common, *prompting, |own| looping.apply(own, adapter.as_ref()))?;
        if let (Some(adapter), Some(path)) = (adapter, path) {
            let used = session.fit(&adapter, path, session.checkpoint.architecture())?;
            session.adapter = Some((adapter, used));
        }
        Ok(session)
    }

    /// The same model in a precision that is fine enough for a cutoff. If that is another, it loads weights of its own.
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
        adapter.check(shape).map_err(|e| e.at(path))?;
        let id = self.checkpoint.id();
        let other_model = origin::other_model(adapter, &self.checkpoint)?;
        if let Some(other) = &other_model {
            self.progress.note(&format!("Note: {path} was trained on {other}, not on {id}."));
        }
        let layers = adapter.layers_in(shape);
        let layer = layers.first().copied().unwrap_or(shape.reentered().start);
        Ok(AdapterUsed { path: path.into(), layer, kind: adapter.kind(), layers, other_model })
    }

    /// What an adapter's file records of the model that it is trained on.
    pub fn provenance(&self) -> Vec<(String, String)> {
        let mut notes =
            vec![("model".into(), self.checkpoint.id().into()), ("model_fingerprint".into(), self.fingerprint.clone())];
        let copies = self.checkpoint.architecture().copies;
        notes.extend((copies > 1).then(|| (PASSES.into(), copies.to_string())));
        notes
    }

    /// The model and its arithmetic. Which GPU does the arithmetic changes nothing.
    fn identity(&self) -> Value {
        let is_cpu = self.runtime.device == Device::Cpu;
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
        Ok(self.model.get_or_init(|| model))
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
        let subject = Subject::new(self.model()?).with_progress(&*self.progress).with_journal(workspace.journal);
        Ok(self.adapter.iter().fold(subject, |subject, (adapter, _)| subject.with_adapter(adapter)))
    }

    /// `settings` has its defaults filled in.
    pub fn draft(self: &Rc<Self>, kind: &'static str, settings: &(impl Args + Serialize)) -> Result<Draft<Self>> {
        let adapter = self.adapter.as_ref().map(|(adapter, _)| adapter);
        let tokenizer = self.checkpoint.tokenizer();
        let draft = Draft::new(self.clone(), kind, settings)?.since(self.started);
        let mut draft = draft.depends("model", &self.identity())?;
        draft = match adapter.filter(|adapter| !adapter.is_of_format_1()) {
            Some(adapter) => draft.depends("adapter", &adapter.digest())?,
            None => draft.depends("adapter", &adapter.map(|adapter| (adapter.layer(), adapter.parameters())))?,
        };
        if let Some(identity) = tokenizer.identity() {
            draft = draft.depends("tokenizer", &identity)?;
        }
        // A corpus is sampled from no prompt.
        let template_note = tokenizer.template_note().filter(|_| kind != "lab-corpus");
        Ok(draft
            .noting(self.checkpoint.notes.clone())
            .noting(template_note)
            .noting(adapter.and_then(|adapter| origin::prompting_note(adapter, &self.checkpoint)))
            .noting(self.precision_note()))
    }

    fn precision_note(&self) -> Option<String> {
        let is_fragile = self.checkpoint.architecture().family == "gpt_neox" && self.dtype() == Dtype::Bf16;
        is_fragile.then(|| {
            "This family is sensitive to rounding: on Pythia-160M, bf16 changes some answers. Check with --dtype f32.".into()
        })
    }
}

impl LoopSettings {
    /// Fills in the defaults, which for a loop's adapter or Ouro's are those of its training.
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

/// Warns of prompts that an adapter was trained on.
pub(crate) fn seen_note(adapter: &Adapter, prompts: &[&str]) -> Option<String> {
    let seen = Seen::by(adapter);
    let count = prompts.iter().filter(|prompt| seen.has(prompt)).count();
    let total = prompts.len();
    (count > 0)
        .then(|| format!("The adapter was trained on {count} of these {total} prompts, so this is no held-out test."))
}

impl Host for Session {
    fn name(&self) -> &str {
        self.checkpoint.id()
    }

    fn used(&self, _: &Path) -> Used {
        let revision = self.checkpoint.revision().map(String::from);
        let shape = self.checkpoint.architecture();
        let model =
            ModelUsed { id: self.checkpoint.id().into(), revision, layers: shape.layers, loops: Loops::of(shape) };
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

impl Draft<Session> {
    /// For a job on programs.
    pub fn using(self, supply: &Supply) -> Result<Self> {
        let design = &supply.programs.design;
        let given = supply.given.as_ref().map(|given| &given.values);
        let mut draft = self.depends("programs", &given)?.depends("format", &design.format)?.noting(supply.notes());
        if let Some(roots) = &design.roots {
            draft = draft.depends("roots", roots)?;
        }
        if supply.has_own_text() { draft.corrected() } else { Ok(draft) }
    }

    /// As [`Draft::using`], for a job that measures on a sample of them.
    pub fn measuring(self, Sampled { supply, programs }: &Sampled) -> Result<Self> {
        let given = programs.values.iter().filter(|_| supply.given.is_some());
        Ok(self.using(supply)?.reading(given.map(|program| program.prompt.as_str())))
    }

    /// For a job that samples passages from the model. Those of a model with a chat template begin otherwise.
    pub fn sampling(self) -> Result<Self> {
        let is_chat_model = self.host.checkpoint.tokenizer().has_chat_template();
        if is_chat_model { self.depends("opening", &"sentence") } else { Ok(self) }
    }

    /// Notes what could mislead about the user's own prompts.
    pub fn reading<'p>(self, prompts: impl IntoIterator<Item = &'p str>) -> Self {
        let prompts: Vec<&str> = prompts.into_iter().collect();
        let seen = self.host.adapter.as_ref().and_then(|(adapter, _)| seen_note(adapter, &prompts));
        let sample = prompts.iter().copied().step_by(prompts.len().div_ceil(COMPARED_PROMPTS).max(1));
        let split = self.host.checkpoint.tokenizer().split_otherwise(sample).first().map(|prompt| {
            format!(
                "Tokens follow this model's tokenizer.json. AutoTokenizer in transformers 5 takes GPT-2's rule instead, \
                 which splits some of these prompts otherwise, such as {:?}.",
                &prompt[..prompt.floor_char_boundary(80)]
            )
        });
        self.noting(seen).noting(split)
    }

    /// As [`Draft::with_work`]. The model is loaded if there turns out to be work to do.
    pub fn on_subject(self, work: impl FnOnce(&Subject) -> Result<Product> + 'static) -> Result<Job> {
        let session = self.host.clone();
        self.with_work(move |workspace| work(&session.subject(workspace)?))
    }
}
