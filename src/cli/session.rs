//! What every command that runs a model does around its experiment: open the checkpoint, digest the settings, reuse a
//! finished result, and otherwise load the weights, compute and save.

use std::cell::OnceCell;
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use serde::Serialize;
use serde_json::{Map, Value, json};

use super::flags::{Common, Kernels, Measuring, Supply};
use super::folder::{Folder, Store, finished, is_intact};
use super::{Context, Done};
use crate::checkpoint::Checkpoint;
use crate::engine::{Adapter, Device, Dtype, Model, Options};
use crate::error::input;
use crate::experiments::Subject;
use crate::report::{self, AdapterUsed, ModelUsed, PAGE, Page, Run, Saved};
use crate::{Error, Progress, Result, files};

pub(super) const VERSION: &str = env!("CARGO_PKG_VERSION");

/// Settings that cannot change a result, or that the digest covers in another form.
const NOT_DIGESTED: [&str; 10] =
    ["out", "json", "quiet", "force", "threads", "memory", "model", "device", "adapter", "adapter_layer"];

/// A model whose weights are loaded when a result first needs them.
pub(super) struct Session {
    pub checkpoint: Checkpoint,
    /// The `--seed` of the whole command.
    pub seed: u64,
    pub context: Context,
    /// Changes whenever the model's files do.
    fingerprint: String,
    options: Options,
    dtype: Dtype,
    model: OnceCell<Model>,
    adapter: Option<(Adapter, AdapterUsed)>,
    started: Instant,
}

/// One result in the making.
pub(super) struct Job<'a> {
    session: &'a Session,
    kind: &'static str,
    settings: Map<String, Value>,
    /// The settings as the digest sees them.
    essence: BTreeMap<String, Value>,
    command: String,
    is_part: bool,
    /// When the work began, and how much had been spent on downloads by then.
    started: (Instant, Duration),
}

/// What an experiment gives.
pub(super) struct Product {
    fields: Map<String, Value>,
    /// Safetensors files, each with the field that names it, which is also its stem.
    data: Vec<(&'static str, Vec<u8>)>,
    /// Settings that were chosen by measuring.
    chosen: Map<String, Value>,
}

pub(super) fn object(value: &impl Serialize) -> Result<Map<String, Value>> {
    // By way of text, so that an f32 keeps its short decimal form.
    serde_json::to_vec(value).and_then(|text| serde_json::from_slice(&text)).map_err(|e| Error::Failure(e.to_string()))
}

/// A name that is safe as one part of a path.
pub(super) fn slug(text: &str) -> String {
    let name = Path::new(text).file_name().map_or(text.into(), |name| name.to_string_lossy()).to_lowercase();
    let name: String =
        name.chars().take(60).map(|c| if c.is_ascii_alphanumeric() || "._-".contains(c) { c } else { '_' }).collect();
    Some(name.trim_matches(['.', '-'])).filter(|name| !name.is_empty()).unwrap_or("_").to_owned()
}

impl Product {
    pub fn of(outcome: &impl Serialize) -> Result<Self> {
        Ok(Self { fields: object(outcome)?, data: Vec::new(), chosen: Map::new() })
    }

    pub fn with_data(mut self, field: &'static str, bytes: Vec<u8>) -> Self {
        self.data.push((field, bytes));
        self
    }

    pub fn with_setting(mut self, name: &str, value: Value) -> Self {
        self.chosen.insert(name.into(), value);
        self
    }
}

impl Session {
    /// Reads the config and the tokenizer, and fills in the defaults of `common`.
    pub fn open(context: &Context, common: &mut Common) -> Result<Self> {
        let (started, portable) = (Instant::now(), common.kernels == Kernels::Portable);
        let options = Options { device: common.device, dtype: common.dtype, memory: common.memory, portable };
        let (device, dtype) = options.resolve()?;
        (common.dtype, common.threads) = (Some(dtype), Some(rayon::current_num_threads()));
        let checkpoint = Checkpoint::open_with(&common.model, context.terminal.clone())?;
        Ok(Self {
            fingerprint: files::digest(checkpoint.fingerprint()?),
            checkpoint,
            seed: common.seed,
            context: context.clone(),
            options: Options { device, ..options },
            dtype,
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
        json!([self.fingerprint, self.options.device == Device::Cpu, self.dtype, self.options.portable])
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
        let (family, blocks, device, dtype) = (&shape.family, shape.layers, self.options.device, self.dtype);
        self.context.terminal.note(&format!("{id}: {family}, {blocks} blocks, on {device} in {dtype}"));
        Model::load(&self.checkpoint, &self.options).map(|model| self.model.get_or_init(|| model))
    }

    /// `flags` has its defaults filled in.
    pub fn job(&self, kind: &'static str, flags: &impl Serialize) -> Result<Job<'_>> {
        let settings = object(flags)?;
        let essence = settings.clone().into_iter().filter(|(name, _)| !NOT_DIGESTED.contains(&name.as_str())).collect();
        let adapter = self.adapter.as_ref().map(|(adapter, _)| (adapter.layer(), adapter.parameters()));
        let job = Job {
            session: self,
            kind,
            settings,
            essence,
            command: self.context.line.clone(),
            is_part: false,
            started: (self.started, Duration::ZERO),
        };
        job.depends("version", &(VERSION, kind))?.depends("model", &self.identity())?.depends("adapter", &adapter)
    }
}

impl Job<'_> {
    /// Digests `content` in place of a setting, such as what a file holds in place of its name.
    pub fn depends(mut self, setting: &str, content: &impl Serialize) -> Result<Self> {
        let text = serde_json::to_vec(content).map_err(|e| Error::Failure(e.to_string()))?;
        self.essence.insert(setting.into(), files::digest(text).into());
        Ok(self)
    }

    pub fn using(self, supply: &Supply) -> Result<Self> {
        self.depends("programs", &supply.given)?.depends("format", &supply.programs.design.format)
    }

    /// For an experiment that draws nothing at random.
    pub fn unseeded(self) -> Result<Self> {
        self.depends("seed", &())
    }

    /// For a part of a larger command: it has a command and a time of its own, and if it is done, even `--force` reuses it.
    pub fn into_part(self) -> Self {
        let mut settings = self.settings.clone();
        settings.retain(|name, _| !["threads", "json", "quiet", "force"].contains(&name.as_str()));
        let command = super::command_line(&[vec![self.kind.to_owned()], super::flags::words(&settings)].concat());
        Self { command, is_part: true, started: (Instant::now(), self.session.checkpoint.download_time()), ..self }
    }

    pub fn run(mut self, compute: impl FnOnce(&Subject, &Folder) -> Result<Product>) -> Result<Done> {
        let (session, digest) = (self.session, files::digest(json!(self.essence).to_string()));
        let default = || format!("reports/{}/{}-{}", slug(session.checkpoint.id()), self.kind, &digest[..10]);
        let out = self.settings.get("out").and_then(Value::as_str).map_or_else(default, String::from);
        let (path, force) = (PathBuf::from(&out), self.settings.get("force") == Some(&Value::Bool(true)));
        self.settings.insert("out".into(), out.into());
        let is_part = self.is_part;
        let earlier = || match finished(&path, &digest) {
            Ok(found) if is_part || !force => Ok(found.filter(|saved| has_data(saved, &path))),
            Err(error) if !force => Err(error),
            _ => Ok(None),
        };
        let is_whole = |saved: &Saved| saved.run.files.keys().all(|name| path.join(name).exists());
        match earlier()? {
            Some(saved) if is_whole(&saved) || session.context.only_reuse => return self.reuse(saved, path),
            None if session.context.only_reuse => return Err(input!("{} has no result", path.display())),
            _ => {}
        }

        let folder = Folder::claim(&path, &digest, &*session.context.terminal)?;
        // Another run may have finished it while this one waited, or only a figure may be missing.
        if let Some(saved) = earlier()? {
            if !is_whole(&saved) {
                folder.publish(&saved, &report::files(&[Page::of(&saved)?])?)?;
            }
            return self.reuse(saved, path);
        }
        // The other files' names are known only when the work is done, and are checked then.
        folder.check_replaceable(
            [PAGE].into_iter().chain((self.kind == "train").then_some("adapter.safetensors")),
            &self.settings,
        )?;
        if folder.journal.0.exists() {
            session.context.terminal.note(&format!("Resuming the unfinished work in {}.", path.display()));
        }
        let subject =
            Subject::new(session.model()?).with_progress(&*session.context.terminal).with_journal(&folder.journal);
        let subject = session.adapter.iter().fold(subject, |subject, (adapter, _)| subject.with_adapter(adapter));
        let product = compute(&subject, &folder)?;
        self.save(product, digest, &folder)
    }

    fn save(mut self, product: Product, digest: String, folder: &Folder) -> Result<Done> {
        let Session { checkpoint, options, dtype, adapter, .. } = self.session;
        let data: Vec<report::File> =
            product.data.into_iter().map(|(field, bytes)| (format!("{field}.safetensors"), bytes)).collect();
        let (id, revision) = (checkpoint.id().into(), checkpoint.revision().map(String::from));
        let run = Run {
            version: VERSION.into(),
            command: self.command,
            seed: self.settings.get("seed").and_then(Value::as_u64).unwrap_or(0),
            device: options.device.to_string(),
            dtype: *dtype,
            seconds: 0.0,
            model: ModelUsed { id, revision, layers: checkpoint.architecture().layers },
            adapter: adapter.as_ref().map(|(_, used)| used.clone()),
            digest,
            files: data.iter().map(|(name, bytes)| (name.clone(), Some(files::digest(bytes)))).collect(),
        };
        self.settings.extend(product.chosen);
        let mut saved = Saved {
            format: files::FORMAT,
            kind: self.kind.into(),
            run,
            settings: self.settings,
            fields: product.fields,
        };
        name_data(&mut saved, &folder.path);
        let pages = [Page::of(&saved)?];
        let drawn = report::files(&pages)?;
        saved.run.files.extend(drawn.iter().map(|(name, _)| (name.clone(), None)));
        let downloading = checkpoint.download_time() - self.started.1;
        saved.run.seconds = self.started.0.elapsed().saturating_sub(downloading).as_secs_f64();
        folder.publish(&saved, &data.into_iter().chain(drawn).collect::<Vec<_>>())?;
        let [page] = pages;
        Ok(Done { saved, page, folder: folder.path.clone(), reused: false, failure: None })
    }

    /// Paths in a result open from where the command runs, which may not be where it first ran.
    fn reuse(self, mut saved: Saved, folder: PathBuf) -> Result<Done> {
        saved.settings.extend(self.settings.into_iter().filter(|(_, value)| !value.is_null()));
        saved.run.model.id = self.session.checkpoint.id().into();
        saved.run.adapter = self.session.adapter.as_ref().map(|(_, used)| used.clone());
        name_data(&mut saved, &folder);
        Ok(Done { page: Page::of(&saved)?, saved, folder, reused: true, failure: None })
    }
}

/// Gives each data file's path in the field of its name.
fn name_data(saved: &mut Saved, folder: &Path) {
    for (name, _) in saved.run.files.iter().filter(|(_, sum)| sum.is_some()) {
        saved
            .fields
            .insert(name.trim_end_matches(".safetensors").into(), folder.join(name).display().to_string().into());
    }
}

/// Whether the files that cannot be drawn again are as they were written.
fn has_data(saved: &Saved, folder: &Path) -> bool {
    saved.run.files.iter().all(|(name, sum)| is_intact(&folder.join(name), sum))
}
