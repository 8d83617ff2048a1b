//! A *job* is a result yet to be computed: the digest that identifies it, and the work that computes it.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::time::{Duration, Instant};

use serde::Serialize;
use serde_json::{Map, Value, json};

use crate::engine::{Device, Dtype};
use crate::error::{Message, failure};
use crate::experiments::{Experiment, Journal};
use crate::saved::{AdapterUsed, File, ModelUsed, Saved, VERSION};
use crate::settings::{Fields, Form, items};
use crate::tasks::table::Rows;
use crate::{Error, Result, files};

/// The shared settings that cannot change a result.
pub(crate) const INCIDENTAL: [&str; 6] = ["out", "json", "quiet", "force", "threads", "memory"];
/// The shared settings that the digest covers in another form.
const DIGESTED_OTHERWISE: [&str; 5] = ["model", "device", "adapter", "adapter_layer", "columns"];

/// Whether a setting is in a kind's digest even at its default, because stored results have it there. Any other setting
/// counts only if it is given, so a new setting changes no stored digest, and this table never grows.
fn is_always_digested(kind: &str, name: &str) -> bool {
    const MODEL: &str = "model device dtype kernels seed";
    const PROGRAMS: &str = "chains n order format shots programs";
    const TRAINING: &str = "rank steps batch lr max_depth kl text text_batch text_tokens depths";
    const TASK: &str = "task length symbols text seed";
    let groups: &[&str] = match kind {
        "reach" => &[MODEL, PROGRAMS, "depths metric"],
        "cutoff" => &[MODEL, PROGRAMS, "depth keep"],
        "trace" => &[MODEL, PROGRAMS, "depth keep change level"],
        "patch" => &[MODEL, "clean corrupt answer foil pairs site uneven metric"],
        "ablate" => &[MODEL, PROGRAMS, "edges layers scan no_renormalize heads controls depths"],
        "relay" => &[MODEL, PROGRAMS, "depth target token"],
        "strides" => &[MODEL, PROGRAMS, "depth"],
        "probe" => &[MODEL, "data labels"],
        "lens" => &[MODEL, "prompt top"],
        "record" => &[MODEL, PROGRAMS, "prompt data site layers positions depths"],
        "train" => &[MODEL, PROGRAMS, TRAINING, "layer init no_eval"],
        "sweep" => &[MODEL, PROGRAMS, TRAINING, "layers seeds"],
        "lab-train" => &[
            TASK,
            "from embeddings freeze init_rate steps batch lr warmup weight_decay no_curriculum test_every n save_every",
            "family blocks heads width mlp",
        ],
        "lab-graft" => &[TASK, "attention mlp embeddings noise shuffle"],
        "lab-inspect" => &["models no_attention clusters text n seed"],
        "lab-prune" => &["checkpoint descendant keep steps batch sets text n seed"],
        "lab-corpus" => &[MODEL, "n tokens"],
        _ => &[],
    };
    groups.iter().flat_map(|group| group.split(' ')).any(|own| own == name)
}

/// The model that a job runs on.
pub(crate) trait JobModel {
    /// The model's name, for naming the default output folder.
    fn name(&self) -> &str;
    /// The device, precision, model and adapter to record in a result that is saved in this folder.
    fn used(&self, folder: &Path) -> Used;
    fn download_time(&self) -> Duration {
        Duration::ZERO
    }
    /// An error if the model's files have been written to since the work began.
    fn check_files(&self) -> Result<()> {
        Ok(())
    }
    /// Names the cache that this model's jobs share. The key changes with the model and its arithmetic.
    fn cache_key(&self) -> String {
        String::new()
    }
}

pub(crate) struct Used {
    pub device: Device,
    pub dtype: Dtype,
    pub model: ModelUsed,
    pub adapter: Option<AdapterUsed>,
}

/// The storage and services that a job's work can use while it runs.
pub(crate) struct Workspace<'a> {
    /// The result's folder, and the digest of its job.
    pub folder: &'a Path,
    pub digest: &'a str,
    /// Keeps this job's unfinished work.
    pub journal: &'a dyn Journal,
    /// Keeps work that other jobs on the same model can use too.
    pub cache: &'a dyn Journal,
    pub parts: &'a dyn SubJobs,
    /// The folder for files that are too large to hold in memory, until the result is whole. It outlives an interruption.
    pub scratch: &'a Path,
}

/// A file in [`Workspace::scratch`] that will be part of the result.
pub(crate) struct Staged {
    pub name: String,
    pub digest: String,
}

/// Runs the jobs that a job is made of. Each has a folder, a command and a time of its own.
pub(crate) trait SubJobs {
    /// Runs a sub-job. One that is already done is reused, even with `--force`.
    fn run(&self, job: Job) -> Result<SubResult>;
    fn is_done(&self, job: Job) -> bool;
}

pub(crate) struct SubResult {
    pub saved: Saved,
    pub folder: PathBuf,
    pub reused: bool,
}

/// Checks that whatever a finished result needs beyond its own files, such as its sub-jobs' results, still exists.
type IsWhole = Box<dyn Fn(&Saved, &Path, &dyn SubJobs) -> bool>;
type Work = Box<dyn FnOnce(&Workspace) -> Result<Product>>;

pub struct Job {
    pub(crate) kind: &'static str,
    pub(crate) model: Rc<dyn JobModel>,
    /// The settings, with the defaults filled in.
    pub(crate) settings: Map<String, Value>,
    /// The settings that are needed to repeat this run.
    pub(crate) stated: Map<String, Value>,
    /// The digest of all that changes the result.
    pub(crate) digest: String,
    /// The files and folders that the job reads, and must not replace.
    pub(crate) inputs: Vec<PathBuf>,
    /// The files that the job is known to write.
    pub(crate) writes: &'static [&'static str],
    pub(crate) notes: Vec<Message>,
    pub(crate) started: Instant,
    pub(crate) is_whole: IsWhole,
    /// The work, until it has been done.
    work: Option<Work>,
}

impl Job {
    pub(crate) fn work(&mut self, workspace: &Workspace) -> Result<Product> {
        let work = self.work.take().ok_or_else(|| failure!("a job's work is done only once"))?;
        work(workspace)
    }
}

/// A [`Job`] that has no work yet.
pub(crate) struct JobBuilder<H> {
    pub model: Rc<H>,
    kind: &'static str,
    fields: Fields,
    settings: Map<String, Value>,
    /// Digests of content, each of which replaces the setting of its name in the job's digest.
    contents: BTreeMap<String, String>,
    /// Digests of what changes the result and is no setting, such as the version.
    marks: BTreeMap<&'static str, String>,
    replaceable: BTreeSet<&'static str>,
    /// The latest version given to [`JobBuilder::corrected_by`], or 0.
    method: u64,
    writes: &'static [&'static str],
    notes: Vec<Message>,
    started: Instant,
    is_whole: IsWhole,
    /// A check that comes before the work. Its fields join the result's.
    check: Option<Work>,
}

/// What a job's work returns: the result's fields and files.
pub(crate) struct Product {
    pub fields: Map<String, Value>,
    /// Files to save that cannot be rebuilt from `fields`.
    pub data: Vec<File>,
    /// The names of data files that the work has already written to the result's folder.
    pub written: Vec<String>,
    pub staged: Vec<Staged>,
    /// Settings that were chosen by measuring.
    pub chosen: Map<String, Value>,
}

pub(crate) fn object(value: &impl Serialize) -> Result<Map<String, Value>> {
    // This goes through JSON text, so that an f32 keeps its short decimal form.
    serde_json::to_vec(value).and_then(|text| serde_json::from_slice(&text)).map_err(Error::failure)
}

impl Product {
    pub fn of(outcome: &impl Serialize) -> Result<Self> {
        Ok(Self {
            fields: object(outcome)?,
            data: Vec::new(),
            written: Vec::new(),
            staged: Vec::new(),
            chosen: Map::new(),
        })
    }

    /// Adds the file `{field}.safetensors`. The result gives its path in `field`.
    pub fn with_data(self, field: &str, bytes: Vec<u8>) -> Self {
        self.with_files(vec![(format!("{field}.safetensors"), bytes)])
    }

    pub fn with_files(mut self, files: Vec<File>) -> Self {
        self.data.extend(files);
        self
    }

    pub fn with_written(self, written: Vec<String>) -> Self {
        Self { written, ..self }
    }

    pub fn with_staged(self, staged: Vec<Staged>) -> Self {
        Self { staged, ..self }
    }

    /// Adds a field, if there is a value for it.
    pub fn with_field(mut self, name: &str, value: Option<impl Serialize>) -> Result<Self> {
        if let Some(value) = value {
            self.fields.extend(object(&BTreeMap::from([(name, value)]))?);
        }
        Ok(self)
    }

    pub fn with_setting(mut self, name: &str, value: Value) -> Self {
        self.chosen.insert(name.into(), value);
        self
    }
}

impl<H: JobModel + 'static> JobBuilder<H> {
    /// Starts a job. `settings` must have its defaults filled in.
    pub fn new<E: Experiment>(model: Rc<H>, settings: &E) -> Result<Self> {
        let kind = E::KIND;
        let job = Self {
            model,
            kind,
            fields: Fields::of::<E>(),
            settings: settings.to_json(),
            contents: BTreeMap::new(),
            marks: BTreeMap::new(),
            replaceable: BTreeSet::new(),
            method: 0,
            writes: &[],
            notes: Vec::new(),
            started: Instant::now(),
            is_whole: Box::new(|_, _, _| true),
            check: None,
        };
        job.marked("version", &(VERSION, kind))
    }

    /// Counts the job's time from an earlier instant.
    pub fn since(self, started: Instant) -> Self {
        Self { started, ..self }
    }

    /// Declares files that the job writes, so that the check that they may be replaced comes before the work too.
    pub fn writing(self, writes: &'static [&'static str]) -> Self {
        Self { writes, ..self }
    }

    /// Lets the result replace the file that a setting names.
    pub fn may_replace(mut self, setting: &'static str) -> Self {
        self.replaceable.insert(setting);
        self
    }

    /// Digests `content` in place of a setting: a file's rows, say, which stay the same when it is saved in another way.
    /// Without this, a file is digested by its bytes.
    pub fn depends(mut self, setting: &str, content: &impl Serialize) -> Result<Self> {
        self.contents.insert(setting.into(), digest_of(content)?);
        Ok(self)
    }

    /// Digests something that is no setting. A setting of the same name is still digested beside it.
    pub fn marked(mut self, name: &'static str, content: &impl Serialize) -> Result<Self> {
        self.marks.insert(name, digest_of(content)?);
        Ok(self)
    }

    /// Digests the texts of the columns that spans name, which the rows' values do not hold.
    pub fn with_spans<T>(self, rows: &Rows<T>) -> Result<Self> {
        let texts: Vec<_> = rows.places.iter().map(|&place| rows.texts_at(place)).collect();
        if rows.texts.is_empty() { Ok(self) } else { self.marked("spans", &texts) }
    }

    /// Leaves the seed out of the digest, for an experiment that draws nothing at random.
    pub fn unseeded(self) -> Result<Self> {
        self.depends("seed", &())
    }

    /// Marks a result that a release corrected, with that release's [`METHOD`](crate::saved::METHOD). The latest wins.
    pub fn corrected_by(mut self, method: u64) -> Result<Self> {
        self.method = self.method.max(method);
        let latest = self.method;
        self.marked("method", &latest)
    }

    /// Adds notes to the result's `run.notes`, without duplicates.
    pub fn noting(mut self, notes: impl IntoIterator<Item = impl Into<Message>>) -> Self {
        for note in notes.into_iter().map(Into::into) {
            if !self.notes.contains(&note) {
                self.notes.push(note);
            }
        }
        self
    }

    pub fn without_notes(mut self, outdated: &[Message]) -> Self {
        self.notes.retain(|note| !outdated.contains(note));
        self
    }

    /// A setting's value, or `None` if it is not given.
    pub fn setting(&self, name: &str) -> Option<&Value> {
        self.settings.get(name).filter(|value| !value.is_null())
    }

    /// Records a setting that the inputs imply.
    pub fn with_setting(mut self, name: &str, value: Value) -> Self {
        self.settings.insert(name.into(), value);
        self
    }

    pub fn reads_a_table(&self) -> bool {
        self.fields.names().any(|name| self.fields.form(name) == Form::Table && self.setting(name).is_some())
    }

    /// Adds a condition that a finished result must meet to be reused.
    pub fn whole_if(self, is_whole: impl Fn(&Saved, &Path, &dyn SubJobs) -> bool + 'static) -> Self {
        Self { is_whole: Box::new(is_whole), ..self }
    }

    /// Runs a check before the work, and adds its fields to the result.
    pub fn checking_first(self, check: impl FnOnce(&Workspace) -> Result<Product> + 'static) -> Self {
        Self { check: Some(Box::new(check)), ..self }
    }

    /// The settings needed to repeat the run: those that differ from their defaults, and those always digested.
    pub fn stated(&self) -> Map<String, Value> {
        let mut stated = self.settings.clone();
        stated.retain(|name, value| is_always_digested(self.kind, name) || !self.fields.is_default(name, value));
        stated
    }

    pub fn with_work(mut self, work: impl FnOnce(&Workspace) -> Result<Product> + 'static) -> Result<Job> {
        let check = self.check.take();
        let work = move |workspace: &Workspace| {
            let checked = check.map(|check| check(workspace)).transpose()?;
            let mut product = work(workspace)?;
            product.fields.extend(checked.into_iter().flat_map(|checked| checked.fields));
            Ok(product)
        };
        Ok(Job {
            kind: self.kind,
            stated: self.stated(),
            digest: self.digest()?,
            inputs: self.inputs(),
            model: self.model,
            settings: self.settings,
            writes: self.writes,
            notes: self.notes,
            started: self.started,
            is_whole: self.is_whole,
            work: Some(Box::new(work)),
        })
    }

    fn digest(&self) -> Result<String> {
        let mut essence = BTreeMap::<String, Value>::new();
        for (name, value) in self.stated() {
            let is_left_out = INCIDENTAL.contains(&name.as_str()) || DIGESTED_OTHERWISE.contains(&name.as_str());
            if is_left_out || self.contents.contains_key(&name) {
                continue;
            }
            let paths = items(&value).iter().filter_map(Value::as_str).filter(|_| self.fields.form(&name).is_file());
            let contents =
                paths.map(|path| files::read(Path::new(path)).map(files::digest)).collect::<Result<Vec<_>>>()?;
            essence.insert(name, if contents.is_empty() { value } else { json!(contents) });
        }
        essence.extend(self.contents.iter().map(|(name, digest)| (name.clone(), digest.as_str().into())));
        for (&name, digest) in &self.marks {
            if let Some(setting) = essence.insert(name.into(), digest.as_str().into()) {
                essence.insert(format!("the setting {name}"), setting);
            }
        }
        Ok(files::digest(json!(essence).to_string()))
    }

    fn inputs(&self) -> Vec<PathBuf> {
        let mut inputs = Vec::new();
        for (name, value) in &self.settings {
            let form = self.fields.form(name);
            let is_read = form.is_file() || matches!(form, Form::Format | Form::Checkpoint | Form::Dictionary);
            if is_read && !self.replaceable.contains(name.as_str()) {
                inputs.extend(items(value).iter().filter_map(Value::as_str).map(PathBuf::from));
            }
        }
        inputs
    }
}

fn digest_of(content: &impl Serialize) -> Result<String> {
    serde_json::to_vec(content).map(files::digest).map_err(Error::failure)
}
