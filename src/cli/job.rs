//! What every command does around its work: digest the settings, reuse a finished result, or else compute and save one.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use serde::Serialize;
use serde_json::{Map, Value, json};

use super::folder::{Folder, Wanted};
use super::{Context, Done};
use crate::engine::{Device, Dtype};
use crate::error::input;
use crate::report::{self, AdapterUsed, ModelUsed, PAGE, Page, Run, Saved};
use crate::{Error, Progress, Result, files};

pub(super) const VERSION: &str = env!("CARGO_PKG_VERSION");

/// `run.method`. It enters the digests of the results that it corrects, so that earlier ones are not reused.
pub(super) const METHOD: u64 = 1;

/// Settings that cannot change a result.
pub(super) const INCIDENTAL: [&str; 6] = ["out", "json", "quiet", "force", "threads", "memory"];
/// Settings that the digest covers in another form.
const DIGESTED_OTHERWISE: [&str; 5] = ["model", "device", "adapter", "adapter_layer", "columns"];

/// Whether a setting is one that format 1 first lacked, and is at its default. Such a one is left out of digests and of
/// adapters' files, so that those stay as they were.
pub(super) fn is_later_default(name: &str, value: &Value) -> bool {
    match name {
        "answer_space" | "bos" => value == "auto",
        "chat" => value == false,
        "select" => value == "all",
        "roots" | "test" | "spare" | "columns" => value.is_null(),
        _ => false,
    }
}

/// What a job runs on.
pub(super) trait Host {
    fn context(&self) -> &Context;
    /// For the default folder.
    fn name(&self) -> &str;
    /// For a result in this folder.
    fn used(&self, folder: &Path) -> Used;
    fn download_time(&self) -> Duration {
        Duration::ZERO
    }
    /// An error if the model's files have been written to since the work began.
    fn check_files(&self) -> Result<()> {
        Ok(())
    }
}

pub(super) struct Used {
    pub device: Device,
    pub dtype: Dtype,
    pub model: ModelUsed,
    pub adapter: Option<AdapterUsed>,
}

/// Whether what a finished result in a folder needs, beyond its own files, is there.
type HasParts<'a> = Box<dyn Fn(&Saved, &Path) -> bool + 'a>;

/// One result in the making.
pub(super) struct Job<'a, H> {
    pub host: &'a H,
    /// Files that it is known to write.
    writes: &'static [&'static str],
    kind: &'static str,
    settings: Map<String, Value>,
    /// The settings as the digest sees them.
    essence: BTreeMap<String, Value>,
    command: String,
    notes: Vec<String>,
    has_parts: HasParts<'a>,
    is_part: bool,
    only_reuse: bool,
    /// When the work began, and how much had been spent on downloads by then.
    started: (Instant, Duration),
}

/// What a job is to the command that is running.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Role {
    Whole,
    /// It has a command and a time of its own, and if it is done, even `--force` reuses it.
    Part,
    /// A part that fails if it is not done.
    FinishedPart,
}

/// What an experiment gives.
pub(super) struct Product {
    fields: Map<String, Value>,
    /// Files that cannot be drawn again from the fields.
    data: Vec<report::File>,
    /// Such files that are in the folder already.
    written: Vec<String>,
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
        Ok(Self { fields: object(outcome)?, data: Vec::new(), written: Vec::new(), chosen: Map::new() })
    }

    /// A safetensors file, whose path the result gives in the field that is also its stem.
    pub fn with_data(self, field: &str, bytes: Vec<u8>) -> Self {
        self.with_files(vec![(format!("{field}.safetensors"), bytes)])
    }

    pub fn with_files(mut self, files: Vec<report::File>) -> Self {
        self.data.extend(files);
        self
    }

    pub fn with_written(self, written: Vec<String>) -> Self {
        Self { written, ..self }
    }

    /// Adds a field, if there is a value for it.
    pub fn with_field(mut self, name: &str, value: Option<impl Serialize>) -> Result<Self> {
        self.fields.extend(object(&value.map(|value| (name, value)).into_iter().collect::<BTreeMap<_, _>>())?);
        Ok(self)
    }

    pub fn with_setting(mut self, name: &str, value: Value) -> Self {
        self.chosen.insert(name.into(), value);
        self
    }
}

impl<'a, H: Host> Job<'a, H> {
    /// `flags` has its defaults filled in.
    pub fn new(host: &'a H, kind: &'static str, flags: &impl Serialize) -> Result<Self> {
        let (settings, command) = (object(flags)?, host.context().line.clone());
        let counts = |(name, value): &(String, Value)| {
            let name = name.as_str();
            !INCIDENTAL.contains(&name) && !DIGESTED_OTHERWISE.contains(&name) && !is_later_default(name, value)
        };
        let essence = settings.clone().into_iter().filter(counts).collect();
        let job = Self {
            host,
            writes: &[],
            kind,
            settings,
            essence,
            command,
            notes: Vec::new(),
            has_parts: Box::new(|_, _| true),
            is_part: false,
            only_reuse: host.context().only_reuse,
            started: (Instant::now(), Duration::ZERO),
        };
        job.depends("version", &(VERSION, kind))
    }

    /// Counts its time from earlier.
    pub fn since(self, started: Instant) -> Self {
        Self { started: (started, self.started.1), ..self }
    }

    /// Checks that these files may be replaced before the work, and not only after it.
    pub fn writing(self, writes: &'static [&'static str]) -> Self {
        Self { writes, ..self }
    }

    /// Digests `content` in place of a setting, such as what a file holds in place of its name.
    pub fn depends(mut self, setting: &str, content: &impl Serialize) -> Result<Self> {
        let text = serde_json::to_vec(content).map_err(|e| Error::Failure(e.to_string()))?;
        self.essence.insert(setting.into(), files::digest(text).into());
        Ok(self)
    }

    /// For an experiment that draws nothing at random.
    pub fn unseeded(self) -> Result<Self> {
        self.depends("seed", &())
    }

    /// For a result that [`METHOD`] corrects.
    pub fn corrected(self) -> Result<Self> {
        self.depends("method", &METHOD)
    }

    /// Adds to `run.notes`.
    pub fn noting(mut self, notes: impl IntoIterator<Item = String>) -> Self {
        self.notes.extend(notes);
        self
    }

    /// Reuses a finished result in a folder only if this holds too.
    pub fn whole_if(self, has_parts: impl Fn(&Saved, &Path) -> bool + 'a) -> Self {
        Self { has_parts: Box::new(has_parts), ..self }
    }

    pub fn in_role(self, role: Role) -> Self {
        if role == Role::Whole {
            return self;
        }
        let mut settings = self.settings.clone();
        settings.retain(|name, value| {
            !["threads", "json", "quiet", "force"].contains(&name.as_str()) && !is_later_default(name, value)
        });
        let command = super::command_line(&[vec![self.kind.to_owned()], super::flags::words(&settings)].concat());
        let only_reuse = self.only_reuse || role == Role::FinishedPart;
        Self { command, is_part: true, only_reuse, started: (Instant::now(), self.host.download_time()), ..self }
    }

    pub fn compute(mut self, work: impl FnOnce(&Folder) -> Result<Product>) -> Result<Done> {
        let terminal = &*self.host.context().terminal;
        let digest = files::digest(json!(self.essence).to_string());
        let default = || format!("reports/{}/{}-{}", slug(self.host.name()), self.kind, &digest[..10]);
        let out = self.settings.get("out").and_then(Value::as_str).map_or_else(default, String::from);
        let path = PathBuf::from(&out);
        self.settings.insert("out".into(), out.into());
        match self.finished(&path, &digest)? {
            Some(saved) if has_drawings(&saved, &path) => return self.reuse(saved, path),
            None if self.only_reuse => return Err(input!("{} has no result", path.display())),
            _ => {}
        }

        let folder = Folder::claim(&path, &digest, terminal)?;
        let wanted = Wanted { kind: self.kind, digest: &digest, settings: &self.settings };
        // Another run may have finished it while this one waited, or only a figure may be missing.
        if let Some(mut saved) = self.finished(&path, &digest)? {
            if !has_drawings(&saved, &path) {
                terminal.note("A table or figure was missing or changed, so they are drawn again.");
                let drawn = report::files(&[Page::of(&saved)?])?;
                saved.run.record_drawn(&drawn);
                folder.keep_earlier(&wanted, terminal)?;
                folder.publish(&saved, &drawn)?;
            }
            return self.reuse(saved, path);
        }
        folder.check_replaceable(self.writes.iter().copied().chain([PAGE]), &self.settings)?;
        folder.keep_earlier(&wanted, terminal)?;
        if folder.journal.0.exists() {
            terminal.note(&format!("Resuming the unfinished work in {}.", path.display()));
        }
        let product = work(&folder);
        // Changed weights spoil a result, and explain a failure.
        self.host.check_files()?;
        self.save(product?, &folder)
    }

    /// The folder's result, if it is of this job and all that cannot be drawn again is as it was written.
    fn finished(&self, path: &Path, digest: &str) -> Result<Option<Saved>> {
        let force = self.settings.get("force") == Some(&Value::Bool(true));
        if force && !self.is_part {
            return Ok(None);
        }
        let found = Wanted { kind: self.kind, digest, settings: &self.settings }.found_in(path);
        let found = if force { found.unwrap_or(None) } else { found? };
        Ok(found.filter(|saved| has_data(saved, path) && (self.has_parts)(saved, path)))
    }

    fn save(mut self, Product { fields, data, written, chosen }: Product, folder: &Folder) -> Result<Done> {
        let mut sums: BTreeMap<_, _> =
            data.iter().map(|(name, bytes)| (name.clone(), Some(files::digest(bytes)))).collect();
        for name in written {
            sums.insert(name.clone(), Some(folder.checksum_of_written(&name)?));
        }
        let Used { device, dtype, model, adapter } = self.host.used(&folder.path);
        let run = Run {
            version: VERSION.into(),
            command: self.command,
            seed: self.settings.get("seed").and_then(Value::as_u64).unwrap_or(0),
            device: device.to_string(),
            dtype,
            seconds: 0.0,
            model,
            adapter,
            digest: folder.digest.clone(),
            files: sums,
            drawn: BTreeMap::new(),
            method: METHOD,
            notes: self.notes,
        };
        self.settings.extend(chosen);
        let mut saved = Saved { format: files::FORMAT, kind: self.kind.into(), run, settings: self.settings, fields };
        name_data(&mut saved, &folder.path);
        let pages = [Page::of(&saved)?];
        let drawn = report::files(&pages)?;
        saved.run.record_drawn(&drawn);
        let downloading = self.host.download_time() - self.started.1;
        saved.run.seconds = self.started.0.elapsed().saturating_sub(downloading).as_secs_f64();
        folder.publish(&saved, &data.into_iter().chain(drawn).collect::<Vec<_>>())?;
        let [page] = pages;
        Ok(Done { saved, page, folder: folder.path.clone(), reused: false, failure: None })
    }

    /// Paths in a result open from where the command runs, which may not be where it first ran.
    fn reuse(self, mut saved: Saved, folder: PathBuf) -> Result<Done> {
        saved.settings.extend(self.settings.into_iter().filter(|(_, value)| !value.is_null()));
        saved.run.notes = self.notes;
        Used { model: saved.run.model, adapter: saved.run.adapter, .. } = self.host.used(&folder);
        name_data(&mut saved, &folder);
        Ok(Done { page: Page::of(&saved)?, saved, folder, reused: true, failure: None })
    }
}

/// Gives each data file's path in the field of its name.
fn name_data(saved: &mut Saved, folder: &Path) {
    for name in saved.run.files.keys().filter(|name| !name.contains('/')) {
        if let Some(field) = name.strip_suffix(".safetensors") {
            saved.fields.insert(field.into(), folder.join(name).display().to_string().into());
        }
    }
}

/// Whether the files that cannot be drawn again are as they were written.
fn has_data(Saved { run, .. }: &Saved, folder: &Path) -> bool {
    run.files.iter().all(|(name, sum)| sum.is_none() || run.is_intact(folder, name))
}

/// Whether the others are.
fn has_drawings(Saved { run, .. }: &Saved, folder: &Path) -> bool {
    run.files.iter().all(|(name, sum)| sum.is_some() || run.is_intact(folder, name))
}
