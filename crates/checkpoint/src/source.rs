//! A checkpoint's files, and the fingerprint that stands for them in a result's digest.
//!
//! No file can be read without entering the fingerprint. [`Reader`] is the only way to a small file, and it records
//! each one that it reads. It ends by turning into [`Files`], which can only map the weights, and hashes those too.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use serde_json::Value;

use super::content::{self, Stamp};
use super::hub::{Presence, Repository};
use super::weights::{self, Shard, WeightFiles};
use super::{CONFIG, PEFT_CONFIG, SHARD_INDEX, SINGLE_FILE, TOKENIZER};
use crate::error::{Message, input, message, setting};
use crate::{Error, Progress, Result};

/// Stands in the fingerprint for the hash of a file that the hub may or may not have.
const UNKNOWN: &str = "unknown";
/// Stands in the fingerprint for the hash of a file that a mirror lacks.
const UNSERVED: &str = "unserved";

#[derive(Clone)]
enum Source {
    Folder(PathBuf),
    Hub(Arc<Repository>),
}

/// Reads a checkpoint's small files.
pub(super) struct Reader {
    source: Source,
    /// The SHA-256 of each file that has been read, unless the hub's commit stands for it.
    hashes: BTreeMap<String, String>,
    progress: Arc<dyn Progress>,
}

/// A checkpoint whose small files have all been read.
#[derive(Clone)]
pub(super) struct Files {
    source: Source,
    hashes: BTreeMap<String, String>,
    /// A folder's shards, once they are hashed.
    shards: OnceLock<Vec<HashedShard>>,
    progress: Arc<dyn Progress>,
}

#[derive(Clone)]
struct HashedShard {
    name: String,
    hash: String,
    /// The file's stamp when it was hashed.
    stamp: Stamp,
}

impl Source {
    fn path(&self, name: &str) -> PathBuf {
        match self {
            Self::Folder(folder) => folder.join(name),
            Self::Hub(repository) => repository.snapshot().join(name),
        }
    }

    fn has(&self, name: &str) -> Result<bool> {
        match self {
            Self::Folder(folder) => Ok(folder.join(name).exists()),
            Self::Hub(repository) => repository.has(name),
        }
    }

    fn read<T>(&self, name: &str, parse: impl Fn(&Path) -> Result<T>) -> Result<T> {
        match self {
            Self::Hub(repository) => repository.read(name, parse),
            Self::Folder(folder) if folder.join(name).exists() => parse(&folder.join(name)),
            Self::Folder(_) => Err(self.missing(name)),
        }
    }

    fn missing(&self, name: &str) -> Error {
        match self {
            Self::Hub(repository) => repository.missing(name),
            Self::Folder(folder) => input!("{} has no {name}{}", folder.display(), what_it_holds(folder, name)),
        }
    }
}

impl Reader {
    pub fn of_folder(folder: &Path, progress: Arc<dyn Progress>) -> Self {
        Self { source: Source::Folder(folder.into()), hashes: BTreeMap::new(), progress }
    }

    pub fn of_hub(id: &str, revision: &str, progress: Arc<dyn Progress>) -> Result<Self> {
        let repository = Repository::open(id, revision, progress.clone())?;
        Ok(Self { source: Source::Hub(Arc::new(repository)), hashes: BTreeMap::new(), progress })
    }

    pub fn read<T>(&mut self, name: &str, parse: impl Fn(&Path) -> Result<T>) -> Result<T> {
        let parsed = self.source.read(name, parse)?;
        if !matches!(&self.source, Source::Hub(repository) if repository.vouches_for(name)) {
            self.hashes.insert(name.into(), content::digest(&self.source.path(name), &*self.progress)?);
        }
        Ok(parsed)
    }

    /// As [`Reader::read`], for a file that a model need not have.
    pub fn read_any<T>(&mut self, name: &str, parse: impl Fn(&Path) -> Result<T>) -> Result<Option<T>> {
        let presence = match &self.source {
            Source::Hub(repository) => repository.presence(name)?,
            Source::Folder(folder) if folder.join(name).exists() => Presence::There,
            Source::Folder(_) => Presence::Absent,
        };
        match presence {
            Presence::Unknown => self.hashes.insert(name.into(), UNKNOWN.into()),
            Presence::Unserved => self.hashes.insert(name.into(), UNSERVED.into()),
            Presence::There | Presence::Absent => None,
        };
        (presence == Presence::There).then(|| self.read(name, parse)).transpose()
    }

    pub fn finish(self) -> Files {
        Files { source: self.source, hashes: self.hashes, shards: OnceLock::new(), progress: self.progress }
    }
}

impl Files {
    pub fn repository(&self) -> Option<&Repository> {
        match &self.source {
            Source::Hub(repository) => Some(repository),
            Source::Folder(_) => None,
        }
    }

    /// Whether an optional file is missing from the cache, though the hub may have it.
    pub fn may_lack(&self, name: &str) -> bool {
        self.hashes.get(name).is_some_and(|hash| hash == UNKNOWN)
    }

    /// Starts reading the files that an adapter's folder has in place of the model's.
    pub fn reader_of(&self, folder: &Path) -> Reader {
        Reader::of_folder(folder, self.progress.clone())
    }

    /// Makes what was read from an adapter's folder a part of the fingerprint.
    pub fn include(&mut self, adapters: Reader) {
        self.hashes.extend(adapters.hashes.into_iter().map(|(name, hash)| (format!("adapter/{name}"), hash)));
    }

    /// Adds to the fingerprint a text that an adapter supplies in place of the file `name`.
    pub fn include_text(&mut self, name: &str, text: &str) {
        self.hashes.insert(format!("adapter/{name}"), crate::files::digest(text));
    }

    /// Makes a folder's path absolute, so that it is still found if the working directory changes.
    pub fn anchor(&mut self) -> Result<()> {
        if let Source::Folder(folder) = &mut self.source {
            *folder = std::path::absolute(&folder).map_err(|e| Error::in_file(folder, e))?;
        }
        Ok(())
    }

    /// A string that tells one model from another: the hub's commit, or a folder's config with the hashes of its
    /// weights and its tokenizer.
    pub fn identity(&self, config: &Value) -> Result<String> {
        if let Some(repository) = self.repository() {
            return Ok(repository.commit().to_owned());
        }
        let shards = self.hashed_shards()?.iter().map(|shard| (&shard.name, &shard.hash));
        let hashes = shards.chain(self.hashes.get_key_value(TOKENIZER));
        Ok(hashes.fold(config.to_string(), |text, (name, hash)| format!("{text}\n{name} {hash}")))
    }

    /// The identity, and the hash of every other file that was read.
    pub fn fingerprint(&self, config: &Value) -> Result<String> {
        let is_in_identity = |name: &str| self.repository().is_none() && [CONFIG, TOKENIZER].contains(&name);
        let others = self.hashes.iter().filter(|(name, _)| !is_in_identity(name));
        Ok(others.fold(self.identity(config)?, |text, (name, hash)| format!("{text}\n{name} {hash}")))
    }

    /// A folder's identity as adapters of format 1 record it, with sizes and times in place of hashes.
    pub fn identity_by_times(&self, config: &Value) -> Option<String> {
        let Source::Folder(folder) = &self.source else { return None };
        let mut text = config.to_string();
        for name in self.shard_names().ok()?.iter().map(String::as_str).chain([TOKENIZER]) {
            if let Ok(file) = folder.join(name).metadata() {
                let modified = file.modified().ok().and_then(|time| time.duration_since(std::time::UNIX_EPOCH).ok());
                text += &format!("\n{name} {} {}", file.len(), modified.unwrap_or_default().as_nanos());
            }
        }
        Some(text)
    }

    /// The time spent downloading so far.
    pub fn download_time(&self) -> Duration {
        self.repository().map_or(Duration::ZERO, Repository::download_time)
    }

    /// Fetches the weights if need be, and memory-maps them.
    pub fn weights(&self, id: &str) -> Result<WeightFiles> {
        let names = self.shard_names()?;
        if let Some(repository) = self.repository() {
            repository.announce(&names)?;
        }
        let shards: Vec<Shard> = names.iter().map(|name| self.source.read(name, Shard::open)).collect::<Result<_>>()?;
        if let Some(repository) = self.repository() {
            repository.mark_whole();
        }
        self.check_unchanged()?;
        WeightFiles::new(shards).map_err(|e| e.at(id))
    }

    /// An error if a folder's weights have been written to since they were hashed.
    pub fn check_unchanged(&self) -> Result<()> {
        for HashedShard { name, stamp, .. } in self.shards.get().into_iter().flatten() {
            let path = self.source.path(name);
            if path.metadata().is_ok_and(|file| Stamp::of(&file).is_rewritten_since(stamp)) {
                return Err(weights::rewritten(&path));
            }
        }
        Ok(())
    }

    /// The same files, with the weights to be hashed again.
    pub fn afresh(&self) -> Self {
        Self { shards: OnceLock::new(), ..self.clone() }
    }

    fn hashed_shards(&self) -> Result<&[HashedShard]> {
        if let Some(known) = self.shards.get() {
            return Ok(known);
        }
        let mut shards = Vec::new();
        for name in self.shard_names()? {
            let path = self.source.path(&name);
            let stamp = Stamp::of(&path.metadata().map_err(|_| self.source.missing(&name))?);
            shards.push(HashedShard { hash: content::digest(&path, &*self.progress)?, name, stamp });
        }
        Ok(self.shards.get_or_init(|| shards))
    }

    /// The names of the weight files. Nothing else is read from the shard index, and the identity includes them.
    fn shard_names(&self) -> Result<Vec<String>> {
        // A file that is already on disk settles this without a request to the hub.
        let at_hand = |name| self.source.path(name).exists();
        if at_hand(SINGLE_FILE) || (!at_hand(SHARD_INDEX) && self.source.has(SINGLE_FILE)?) {
            return Ok(vec![SINGLE_FILE.to_owned()]);
        }
        if !self.source.has(SHARD_INDEX)? {
            return Err(self.source.missing(&format!("{SINGLE_FILE} or {SHARD_INDEX}")));
        }
        self.source.read(SHARD_INDEX, weights::read_index)
    }
}

/// A hint for a folder that lacks a file, by what it holds instead, such as GGUF weights or a PEFT adapter.
fn what_it_holds(folder: &Path, missing: &str) -> Message {
    let entries = folder.read_dir().into_iter().flatten().flatten();
    let names: Vec<String> = entries.map(|entry| entry.file_name().to_string_lossy().into_owned()).collect();
    let holds = |ending: &str| names.iter().any(|name| name.ends_with(ending));
    let last_step = names.iter().filter_map(|name| name.strip_prefix("checkpoint-")?.parse::<u64>().ok()).max();
    if missing == TOKENIZER {
        "; save one with transformers' AutoTokenizer.save_pretrained".into()
    } else if let Some(step) = last_step {
        let last = folder.join(format!("checkpoint-{step}"));
        message!("; it holds a Trainer's checkpoints: name one of them, such as {}", last.display())
    } else if holds(".gguf") {
        "; it holds a GGUF file, which is not supported: use the model's safetensors checkpoint".into()
    } else if holds(PEFT_CONFIG) {
        message!(
            "; it holds only a PEFT adapter: give it as {}, and its base model as {}",
            setting("adapter"),
            setting("model")
        )
    } else if holds(".bin") && !holds(".safetensors") {
        "; it holds PyTorch .bin weights: load and save them with transformers to get safetensors".into()
    } else {
        Message::default()
    }
}
