//! The model that a command runs: its checkpoint and adapter, and its weights once a result needs them.

use std::cell::OnceCell;
use std::path::Path;
use std::rc::Rc;
use std::time::{Duration, Instant};

use serde::Serialize;
use serde_json::{Value, json};

use super::flags::{Common, Measuring};
use super::folder::{Folder, Store};
use super::job::{Host, Job, Product, Used};
use super::supply::Supply;
use super::{Context, Done};
use crate::checkpoint::{Answer, Checkpoint, Prompting};
use crate::engine::{Adapter, Device, Dtype, KernelSet, Kernels, Model, Options, Runtime};
use crate::experiments::Subject;
use crate::experiments::held_out::Seen;
use crate::experiments::spelling::{self, OtherSpelling};
use crate::report::{AdapterUsed, ModelUsed};
use crate::tasks::Program;
use crate::tasks::table::Rows;
use crate::{Progress, Result, files};

/// How many of the user's prompts are tried with AutoTokenizer's rule too.
const COMPARED_PROMPTS: usize = 1000;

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
    pub fn open(context: &Context, common: &mut Common, prompting: Prompting) -> Result<Self> {
        let started = Instant::now();
        let Common { device, dtype, memory, kernels, .. } = *common;
        let runtime = Runtime::new(&Options { device, dtype, memory, kernels, ..Options::default() })?;
        if let Some(note) = &runtime.note {
            context.terminal.note(note);
        }
        (common.dtype, common.threads) = (Some(runtime.dtype), Some(rayon::current_num_threads()));
        let checkpoint = Checkpoint::open_with(&common.model, context.terminal.clone())?.with_prompting(prompting)?;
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
        let session = Self::open(context, &mut flags.common, flags.prompting)?;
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
        let by_times = self.checkpoint.fingerprint_by_times().map(files::digest);
        let has_our_files = note("model_fingerprint")
            .is_some_and(|theirs| *theirs == self.fingerprint || Some(theirs) == by_times.as_ref());
        let is_ours = |model: &&String| *model == id || has_our_files;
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
        Store(files::own_cache().join("passages").join(&files::digest(self.identity().to_string())[..24]))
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
        let tokenizer = self.checkpoint.tokenizer();
        let job = Job::new(self, kind, flags)?.since(self.started);
        let mut job = job.depends("model", &self.identity())?.depends("adapter", &adapter)?;
        if let Some(identity) = tokenizer.identity() {
            job = job.depends("tokenizer", &identity)?;
        }
        // A corpus is sampled from no prompt.
        let template_note = tokenizer.template_note().filter(|_| kind != "lab-corpus");
        Ok(job.noting(self.checkpoint.notes.clone()).noting(template_note).noting(self.prompting_note()))
    }

    /// Warns of an adapter that was trained on prompts in another form.
    fn prompting_note(&self) -> Option<String> {
        let (adapter, _) = self.adapter.as_ref()?;
        let trained: Prompting = serde_json::from_str(adapter.notes.get("settings")?).ok()?;
        let flags = if trained == Prompting::default() { "the defaults".into() } else { trained.flags().join(" ") };
        let note = format!("The adapter was trained with other --chat, --bos or --answer-space than these: {flags}.");
        (trained != self.checkpoint.tokenizer().prompting()).then_some(note)
    }

    /// Whether the answers are far likelier in another spelling. Those of our own formats are not in doubt.
    pub fn other_spelling(
        &self,
        subject: &Subject,
        supply: &Supply,
        programs: &[Program],
    ) -> Result<Option<OtherSpelling>> {
        if !supply.has_own_text() && self.checkpoint.tokenizer().prompting().is_plain() {
            return Ok(None);
        }
        let cases: Vec<(&str, Answer)> = programs.iter().filter_map(Program::case).collect();
        spelling::check(subject, &cases)
    }
}

/// Warns of prompts that an adapter was trained on.
pub(super) fn seen_note(adapter: &Adapter, prompts: &[&str]) -> Option<String> {
    let seen = Seen::by(adapter);
    let count = prompts.iter().filter(|prompt| seen.has(prompt)).count();
    let total = prompts.len();
    (count > 0)
        .then(|| format!("The adapter was trained on {count} of these {total} prompts, so this is no held-out test."))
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

    fn check_files(&self) -> Result<()> {
        self.model.get().map_or(Ok(()), Model::check_files)
    }
}

impl Job<'_, Session> {
    pub fn using(self, supply: &Supply) -> Result<Self> {
        let design = &supply.programs.design;
        let given = supply.given.as_ref().map(|given| &given.values);
        let mut job = self.depends("programs", &given)?.depends("format", &design.format)?.noting(supply.notes());
        if let Some(roots) = &design.roots {
            job = job.depends("roots", roots)?;
        }
        if supply.has_own_text() { job.corrected() } else { Ok(job) }
    }

    /// As [`Job::using`], for a job that measures on these of the programs.
    pub fn measuring(self, supply: &Supply, programs: &Rows<Program>) -> Result<Self> {
        let given = programs.values.iter().filter(|_| supply.given.is_some());
        Ok(self.using(supply)?.reading(given.map(|program| &program.prompt)))
    }

    /// Notes what could mislead about the user's own prompts.
    pub fn reading<'p>(self, prompts: impl IntoIterator<Item = &'p String>) -> Self {
        let prompts: Vec<&str> = prompts.into_iter().map(String::as_str).collect();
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

    /// As [`Job::compute`], with the model loaded if there is work to do.
    pub fn run(self, experiment: impl FnOnce(&Subject, &Folder) -> Result<Product>) -> Result<Done> {
        let session = self.host;
        self.compute(|folder| experiment(&session.subject(folder)?, folder))
    }
}
