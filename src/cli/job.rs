//! What every command does around its work: digest the settings, reuse a finished result, or else compute and save one.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use serde::Serialize;
use serde_json::{Map, Value, json};

use super::folder::{Folder, finished, is_intact};
use super::{Context, Done};
use crate::engine::{Device, Dtype};
use crate::error::input;
use crate::report::{self, AdapterUsed, ModelUsed, PAGE, Page, Run, Saved};
use crate::{Error, Progress, Result, files};

pub(super) const VERSION: &str = env!("CARGO_PKG_VERSION");

/// Settings that cannot change a result, or that the digest covers in another form.
const NOT_DIGESTED: [&str; 10] =
    ["out", "json", "quiet", "force", "threads", "memory", "model", "device", "adapter", "adapter_layer"];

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
}

pub(super) struct Used {
    pub device: Device,
    pub dtype: Dtype,
    pub model: ModelUsed,
    pub adapter: Option<AdapterUsed>,
}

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
    is_part: bool,
    /// When the work began, and how much had been spent on downloads by then.
    started: (Instant, Duration),
}

/// What an experiment gives.
pub(super) struct Product {
    fields: Map<String, Value>,
    /// Files that cannot be drawn again from the fields.
    data: Vec<report::File>,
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

    /// A safetensors file, whose path the result gives in the field that is also its stem.
    pub fn with_data(self, field: &str, bytes: Vec<u8>) -> Self {
        self.with_files(vec![(format!("{field}.safetensors"), bytes)])
    }

    pub fn with_files(mut self, files: Vec<report::File>) -> Self {
        self.data.extend(files);
        self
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
        let essence = settings.clone().into_iter().filter(|(name, _)| !NOT_DIGESTED.contains(&name.as_str())).collect();
        let job = Self {
            host,
            writes: &[],
            kind,
            settings,
            essence,
            command,
            is_part: false,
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

    /// For a part of a larger command: it has a command and a time of its own, and if it is done, even `--force` reuses it.
    pub fn into_part(self) -> Self {
        let mut settings = self.settings.clone();
        settings.retain(|name, _| !["threads", "json", "quiet", "force"].contains(&name.as_str()));
        let command = super::command_line(&[vec![self.kind.to_owned()], super::flags::words(&settings)].concat());
        Self { command, is_part: true, started: (Instant::now(), self.host.download_time()), ..self }
    }

    pub fn compute(mut self, work: impl FnOnce(&Folder) -> Result<Product>) -> Result<Done> {
        let (context, digest) = (self.host.context(), files::digest(json!(self.essence).to_string()));
        let default = || format!("reports/{}/{}-{}", slug(self.host.name()), self.kind, &digest[..10]);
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
            Some(saved) if is_whole(&saved) || context.only_reuse => return self.reuse(saved, path),
            None if context.only_reuse => return Err(input!("{} has no result", path.display())),
            _ => {}
        }

        let folder = Folder::claim(&path, &digest, &*context.terminal)?;
        // Another run may have finished it while this one waited, or only a figure may be missing.
        if let Some(saved) = earlier()? {
            if !is_whole(&saved) {
                folder.publish(&saved, &report::files(&[Page::of(&saved)?])?)?;
            }
            return self.reuse(saved, path);
        }
        folder.check_replaceable(self.writes.iter().copied().chain([PAGE]), &self.settings)?;
        if folder.journal.0.exists() {
            context.terminal.note(&format!("Resuming the unfinished work in {}.", path.display()));
        }
        self.save(work(&folder)?, &folder)
    }

    fn save(mut self, Product { fields, data, chosen }: Product, folder: &Folder) -> Result<Done> {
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
            files: data.iter().map(|(name, bytes)| (name.clone(), Some(files::digest(bytes)))).collect(),
        };
        self.settings.extend(chosen);
        let mut saved = Saved { format: files::FORMAT, kind: self.kind.into(), run, settings: self.settings, fields };
        name_data(&mut saved, &folder.path);
        let pages = [Page::of(&saved)?];
        let drawn = report::files(&pages)?;
        saved.run.files.extend(drawn.iter().map(|(name, _)| (name.clone(), None)));
        let downloading = self.host.download_time() - self.started.1;
        saved.run.seconds = self.started.0.elapsed().saturating_sub(downloading).as_secs_f64();
        folder.publish(&saved, &data.into_iter().chain(drawn).collect::<Vec<_>>())?;
        let [page] = pages;
        Ok(Done { saved, page, folder: folder.path.clone(), reused: false, failure: None })
    }

    /// Paths in a result open from where the command runs, which may not be where it first ran.
    fn reuse(self, mut saved: Saved, folder: PathBuf) -> Result<Done> {
        saved.settings.extend(self.settings.into_iter().filter(|(_, value)| !value.is_null()));
        Used { model: saved.run.model, adapter: saved.run.adapter, .. } = self.host.used(&folder);
        name_data(&mut saved, &folder);
        Ok(Done { page: Page::of(&saved)?, saved, folder, reused: true, failure: None })
    }
}

/// Gives each data file's path in the field of its name.
fn name_data(saved: &mut Saved, folder: &Path) {
    for (name, field) in saved.run.files.keys().filter_map(|name| Some((name, name.strip_suffix(".safetensors")?))) {
        saved.fields.insert(field.into(), folder.join(name).display().to_string().into());
    }
}

/// Whether the files that cannot be drawn again are as they were written.
fn has_data(saved: &Saved, folder: &Path) -> bool {
    saved.run.files.iter().all(|(name, sum)| is_intact(&folder.join(name), sum))
}
