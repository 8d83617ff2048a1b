//! The stored form of a result: `result.json`.

use std::collections::BTreeMap;
use std::fmt;
use std::path::Path;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::checkpoint::{Architecture, DeltaRule, Looping};
use crate::engine::{AdapterKind, Dtype};
use crate::error::{Message, input};
use crate::{Error, Result, files};

pub(crate) const VERSION: &str = env!("CARGO_PKG_VERSION");

/// The current `run.method`. It rises with each release that corrects some results, and is part of their digests, so
/// that results of earlier releases are not reused. Commit 1e23b29 has 0, and commit 48ed2d9 has 1.
pub(crate) const METHOD: u64 = 2;

/// A file's name and content.
pub(crate) type File = (String, Vec<u8>);

/// The name of a result's file.
pub(crate) const RESULT: &str = "result.json";

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Saved {
    pub format: u64,
    pub kind: String,
    pub(crate) run: Run,
    pub settings: Map<String, Value>,
    /// The fields that are specific to this kind of result.
    #[serde(flatten)]
    pub fields: Map<String, Value>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Run {
    pub version: String,
    pub command: String,
    pub seed: u64,
    pub device: String,
    pub dtype: Dtype,
    pub seconds: f64,
    pub model: ModelUsed,
    pub adapter: Option<AdapterUsed>,
    /// A hash of everything that affects the result.
    pub digest: String,
    /// The folder's other files. Data files have their SHA-256; figures and tables, which can be redrawn, have `None`.
    pub files: BTreeMap<String, Option<String>>,
    /// The SHA-256 of each figure and table.
    #[serde(default)]
    pub drawn: BTreeMap<String, String>,
    /// The version of the methods that computed the result. It rises with each release that corrects some results.
    #[serde(default)]
    pub method: u64,
    /// Notes on how the inputs were interpreted, and on anything in them that could mislead.
    #[serde(default)]
    pub notes: Vec<Message>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct ModelUsed {
    pub id: String,
    pub revision: Option<String>,
    pub layers: usize,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub loops: Option<Loops>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub delta_rule: Option<Hybrid>,
}

/// Where a hybrid model has the gated delta rule, and in what shape.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Hybrid {
    /// The layers whose block has the rule in place of softmax attention.
    pub layers: Vec<usize>,
    pub heads: usize,
    pub key_heads: usize,
    /// How many tokens the rule's convolution spans.
    pub convolution: usize,
}

impl Hybrid {
    pub fn of(shape: &Architecture) -> Option<Self> {
        let layers = shape.delta_layers();
        let DeltaRule { heads, key_heads, convolution, .. } = shape.delta_rule(*layers.first()?)?;
        Some(Self { layers, heads, key_heads, convolution })
    }
}

impl ModelUsed {
    /// Whether the block at a layer has the delta rule, whose attention weights are signed.
    pub fn has_delta_rule_at(&self, layer: usize) -> bool {
        self.delta_rule.as_ref().is_some_and(|hybrid| hybrid.layers.contains(&layer))
    }
}

/// How a model was looped: which of its blocks ran more than once, and how often.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Loops {
    /// The repeated blocks: the first, and the one after the last. `None` if the whole model runs several passes.
    pub band: Option<[usize; 2]>,
    /// The number of extra runs of the band (re-entries), or without a band the number of passes.
    pub count: usize,
}

impl Loops {
    pub fn of(shape: &Architecture) -> Option<Self> {
        match &shape.looping {
            Looping::Once => None,
            Looping::Passes(count) => Some(Self { band: None, count: *count }),
            Looping::Band { band, reentries } => Some(Self { band: Some([band.start, band.end]), count: *reentries }),
        }
    }
}

impl fmt::Display for Loops {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.band, self.count) {
            (None, 1) => write!(f, "1 pass"),
            (None, count) => write!(f, "{count} passes"),
            (Some([start, end]), 1) => write!(f, "1 re-entry of {start}:{end}"),
            (Some([start, end]), count) => write!(f, "{count} re-entries of {start}:{end}"),
        }
    }
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct AdapterUsed {
    pub path: String,
    /// The first layer at which the adapter acts.
    pub layer: usize,
    #[serde(default)]
    pub kind: AdapterKind,
    /// Every layer at which the adapter acts. Empty in a result of format 1.
    #[serde(default)]
    pub layers: Vec<usize>,
    /// The model that the adapter was trained on, if that is known to differ from the model of this run.
    pub other_model: Option<String>,
}

/// The fields of a study's result.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Study {
    pub title: String,
    pub tasks: Vec<TaskSummary>,
    pub published: Vec<Comparison>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct TaskSummary {
    /// The task's name, which is also the name of its folder within the study's.
    pub name: String,
    pub kind: String,
    /// The error, if the task failed.
    pub error: Option<String>,
    /// The digest of the task's result.
    pub digest: Option<String>,
    /// The recipe step that the task comes from. `axes` has the task's value on each matrix axis.
    #[serde(default)]
    pub step: String,
    #[serde(default)]
    pub axes: BTreeMap<String, Value>,
}

/// A published number beside the one that we measured.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Comparison {
    pub task: String,
    pub figure: String,
    pub published: f64,
    pub measured: Option<f64>,
}

impl Run {
    /// Records these figures and tables as the result's, replacing any that were recorded before.
    pub fn record_drawn(&mut self, drawn: &[File]) {
        self.files.retain(|_, sum| sum.is_some());
        self.files.extend(drawn.iter().map(|(name, _)| (name.clone(), None)));
        self.drawn = drawn.iter().map(|(name, bytes)| (name.clone(), files::digest(bytes))).collect();
    }

    /// Whether a file of the result is unchanged. A file with no checksum only has to be non-empty.
    pub fn is_intact(&self, folder: &Path, name: &str) -> bool {
        let sum = self.files.get(name).and_then(Option::as_ref).or(self.drawn.get(name));
        let path = folder.join(name);
        match sum {
            Some(sum) => files::digest_of_file(&path).is_ok_and(|found| found == *sum),
            None => path.metadata().is_ok_and(|file| file.len() > 0),
        }
    }
}

impl TaskSummary {
    /// Whether a result is this task's own, in its folder.
    pub fn made(&self, saved: &Saved) -> bool {
        let is_in_folder = saved.setting::<String>("out").is_some_and(|out| Path::new(&out).ends_with(&self.name));
        is_in_folder && self.digest.as_ref() == Some(&saved.run.digest)
    }
}

impl Saved {
    /// Reads a `result.json`, or the one in a folder, as it was written. `runs::open` also upgrades it.
    pub fn load(path: &Path) -> Result<Self> {
        let path = if path.is_dir() { path.join(RESULT) } else { path.to_owned() };
        let bytes = std::fs::read(&path).map_err(|e| Error::in_file(&path, e))?;
        let parse = || {
            let foreign = |error| input!("not a chainprobe result ({error})");
            let value: Value =
                serde_json::from_slice(bytes.strip_prefix(b"\xef\xbb\xbf").unwrap_or(&bytes)).map_err(foreign)?;
            files::check_format(value["format"].as_u64().unwrap_or(0))?;
            serde_json::from_value(value).map_err(foreign)
        };
        parse().map_err(|e| e.at_file(path))
    }

    pub fn to_json(&self) -> Result<String> {
        serde_json::to_string(self).map(|text| text + "\n").map_err(Error::failure)
    }

    /// Deserialises the fields that are specific to this kind of result.
    pub fn outcome<T: DeserializeOwned>(&self) -> Result<T> {
        T::deserialize(&self.fields).map_err(|e| input!("not a whole `{}` result ({e})", self.kind))
    }

    pub fn setting<T: DeserializeOwned>(&self, name: &str) -> Option<T> {
        T::deserialize(self.settings.get(name)?).ok()
    }

    /// For each item of the result, its row number in the user's file, if it came from one.
    pub fn rows(&self, items: usize) -> Vec<Option<usize>> {
        let rows = self.fields.get("rows").and_then(|rows| Vec::deserialize(rows).ok());
        let is_given = self.setting::<String>("programs").is_some();
        rows.unwrap_or_else(|| (0..items).map(|row| is_given.then_some(row)).collect())
    }

    /// The model's name without its owner or its parent folders.
    pub fn model_name(&self) -> &str {
        let id = self.run.model.id.as_str();
        Path::new(id).file_name().and_then(|name| name.to_str()).unwrap_or(id)
    }

    /// The model's name, with its loops if it has any.
    pub fn looped_name(&self) -> String {
        let loops = self.run.model.loops.map_or(String::new(), |loops| format!(" ({loops})"));
        format!("{}{loops}", self.model_name())
    }

    /// The model's name, with its loops and its adapter if it has them.
    pub fn subject(&self) -> String {
        match &self.run.adapter {
            Some(adapter) if adapter.layers.is_empty() && self.run.model.loops.is_some() => {
                format!("{} with its adapter idle", self.looped_name())
            }
            Some(adapter) => format!("{} with the {adapter}", self.looped_name()),
            None => self.looped_name(),
        }
    }
}

/// The name of an adapter kind in reports. The residual-stream kind is just "adapter".
pub(crate) fn adapter_name(kind: AdapterKind) -> String {
    if kind == AdapterKind::Stream { "adapter".into() } else { format!("{kind} adapter") }
}

impl fmt::Display for AdapterUsed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = adapter_name(self.kind);
        match self.layers[..] {
            [first, second] => write!(f, "{name} at layers {first} and {second}"),
            [first, .., last] => write!(f, "{name} at {} layers from {first} to {last}", self.layers.len()),
            _ => write!(f, "{name} at layer {}", self.layer),
        }
    }
}
