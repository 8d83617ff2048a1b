//! One revision of a repository on the Hugging Face hub, through the cache that Python shares.
//!
//! A file enters the cache only when it has the hash that the hub gives for it. A cached file is replaced only when its
//! hash is wrong, and never because we cannot open it.

mod cache;
mod download;
mod environment;
mod hash;
mod proxy;
mod remote;

use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant};

use crate::error::{input, require};
use crate::progress::bytes;
use crate::{Error, Progress, Result, files};
use cache::{Cached, is_commit};
use download::Download;
use hash::Hash;
use remote::{Listing, Remote};

pub(super) struct Repository {
    id: String,
    revision: String,
    commit: String,
    cached: Cached,
    snapshot: PathBuf,
    /// Whether the cache had this commit's config, tokenizer and weights from the start.
    was_whole: bool,
    /// The connection, or why only the cache is used. For a pinned, fully cached commit it is opened lazily.
    remote: OnceLock<Result<Remote, String>>,
    progress: Arc<dyn Progress>,
    download_time: Mutex<Duration>,
}

/// Whether the repository has an optional file.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Presence {
    There,
    Absent,
    /// A mirror lacks the file. The mirror may hold only a part of the repository.
    Unserved,
    /// The cache lacks the file, and the hub would not say whether it has it.
    Unknown,
}

/// Whether all the weights of a repository's main branch are in the cache.
pub fn is_cached(id: &str) -> bool {
    let cached = Cached::new(id);
    cached.commit("main").is_some_and(|commit| has_weights(&cached.snapshot(&commit)))
}

/// The file by which a model's repository is known.
const OF_MODEL: &[&str] = &["config.json"];

/// Fetches something that is no model from a repository, `owner/name[@revision]`, and gives the repository's folder in the
/// cache. Each of `layouts` lists the files that it might consist of, and the first layout whose first file exists is taken.
/// Its other files may be missing.
pub fn fetch_any(name: &str, layouts: &[Vec<String>], progress: Arc<dyn Progress>) -> Result<PathBuf> {
    layouts.iter().flatten().try_for_each(|file| super::check_relative(file))?;
    let (id, revision) = super::aliases::resolve(name)?;
    let markers: Vec<&str> = layouts.iter().filter_map(|files| Some(files.first()?.as_str())).collect();
    let repository = Repository::with_any(&id, &revision, &markers, progress)?;
    for (marker, files) in markers.iter().zip(layouts) {
        if repository.has(marker)? {
            let mut files = files.clone();
            files.retain(|file| repository.has(file).unwrap_or(true));
            repository.announce(&files)?;
            files.iter().try_for_each(|file| repository.read(file, |_| Ok(())))?;
            repository.mark_whole();
            return Ok(repository.snapshot().to_owned());
        }
    }
    Err(repository.missing(&markers.join(" or ")))
}

fn has_weights(snapshot: &Path) -> bool {
    let shards = super::weights::read_index(&snapshot.join(super::SHARD_INDEX));
    shards.unwrap_or(vec![super::SINGLE_FILE.into()]).iter().all(|name| snapshot.join(name).exists())
}

fn is_whole(snapshot: &Path) -> bool {
    has_weights(snapshot) && snapshot.join("tokenizer.json").exists()
}

/// The commit that a revision has on the hub, or `None` if it has none of the files `markers`.
fn current_commit(remote: &Remote, revision: &str, markers: &[&str]) -> Result<Option<String>> {
    let listing = markers.iter().find_map(|name| remote.list(revision, name).transpose()).transpose()?;
    let Some(listing) = listing else { return Ok(None) };
    let commit = listing.commit.filter(|commit| is_commit(commit));
    require!(commit.is_some(), "{} does not answer as the hub does; a proxy may want you to log in", remote.endpoint());
    Ok(commit)
}

fn no_such_model(remote: &Remote, id: &str, revision: &str) -> Error {
    match remote.list(revision, super::PEFT_CONFIG) {
        Ok(Some(_)) => input!("{id} is only a PEFT adapter: merge it into its base model and save the result"),
        _ if revision != "main" && matches!(remote.list("main", "config.json"), Ok(Some(_))) => {
            input!("{id}@{revision} is not on the hub: {id} has no revision {revision:?} with a config.json")
        }
        _ => input!("no model {id}@{revision} with a config.json on the hub, and no such folder; check the name"),
    }
}

/// The commit to use, with the connection or why only the cache is used.
fn connect(
    id: &str,
    revision: &str,
    markers: &[&str],
    progress: &Arc<dyn Progress>,
) -> Result<(String, Result<Remote, String>)> {
    let cached = Cached::new(id);
    let cached_commit = cached.commit_with_any(revision, markers);
    if let Some(variable) = environment::offline_by() {
        let absent = || input!("{id}@{revision} is not in the cache, and {variable} is set; unset it to download");
        return Ok((cached_commit.ok_or_else(absent)?, Err(format!("{variable} is set"))));
    }
    let has_whole_copy = cached_commit.as_ref().is_some_and(|commit| is_whole(&cached.snapshot(commit)));
    let remote = Remote::new(id, progress.clone())?;
    if !has_whole_copy {
        remote.be_patient();
    }
    let failure = match current_commit(&remote, revision, markers) {
        Ok(Some(commit)) => {
            if !is_whole(&cached.snapshot(&commit)) {
                remote.be_patient();
            }
            return Ok((commit, Ok(remote)));
        }
        Ok(None) if has_whole_copy => input!("{} answered HTTP 404 for it", remote.endpoint()),
        Ok(None) if markers == OF_MODEL => return Err(no_such_model(&remote, id, revision)),
        Ok(None) => return Err(input!("{id}@{revision} is not on the hub, or has none of {}", markers.join(", "))),
        Err(failure) => failure,
    };
    let Some(commit) = cached_commit else { return Err(failure) };
    progress.note(&format!("Using the cached copy of {id}, since {failure}"));
    Ok((commit, Err(failure.to_string())))
}

impl Repository {
    pub fn open(id: &str, revision: &str, progress: Arc<dyn Progress>) -> Result<Self> {
        Self::with_any(id, revision, OF_MODEL, progress)
    }

    /// Opens a repository that has at least one of the files `markers`.
    fn with_any(id: &str, revision: &str, markers: &[&str], progress: Arc<dyn Progress>) -> Result<Self> {
        let cached = Cached::new(id);
        let (commit, remote) = if is_commit(revision) && is_whole(&cached.snapshot(revision)) {
            (revision.to_owned(), OnceLock::new())
        } else {
            connect(id, revision, markers, &progress).map(|(commit, remote)| (commit, remote.into()))?
        };
        let snapshot = cached.snapshot(&commit);
        Ok(Self {
            id: id.to_owned(),
            revision: revision.to_owned(),
            was_whole: is_whole(&snapshot),
            snapshot,
            commit,
            cached,
            remote,
            progress,
            download_time: Mutex::default(),
        })
    }

    fn remote(&self) -> &Result<Remote, String> {
        self.remote
            .get_or_init(|| connect(&self.id, &self.revision, OF_MODEL, &self.progress).map_err(|e| e.to_string())?.1)
    }

    /// The revision as it was asked for.
    pub fn revision(&self) -> &str {
        &self.revision
    }

    pub fn commit(&self) -> &str {
        &self.commit
    }

    pub fn snapshot(&self) -> &Path {
        &self.snapshot
    }

    /// The time spent downloading so far, including the checking of hashes.
    pub fn download_time(&self) -> Duration {
        self.download_time.lock().map(|time| *time).unwrap_or_default()
    }

    pub fn has(&self, name: &str) -> Result<bool> {
        Ok(self.snapshot.join(name).exists() || self.list(name)?.is_some())
    }

    /// Asks the hub about an optional file, unless the cache knows. The answer is kept, for offline runs.
    pub fn presence(&self, name: &str) -> Result<Presence> {
        if self.snapshot.join(name).exists() {
            return Ok(Presence::There);
        }
        if self.cached.is_known_absent(&self.commit, name) {
            return Ok(Presence::Absent);
        }
        let endpoint = environment::endpoint();
        let mirror = self.cached.mirror_without(&self.commit, name);
        if mirror.is_some_and(|mirror| mirror == endpoint || self.remote().is_err()) {
            return Ok(Presence::Unserved);
        }
        let Ok(remote) = self.remote() else { return Ok(Presence::Unknown) };
        match remote.list(&self.commit, name) {
            Ok(Some(_)) => Ok(Presence::There),
            Ok(None) if endpoint == environment::HUB => {
                self.cached.mark_absent(&self.commit, name);
                Ok(Presence::Absent)
            }
            Ok(None) => {
                self.cached.mark_unserved(&self.commit, name, &endpoint);
                Ok(Presence::Unserved)
            }
            Err(error) if self.was_whole || remote.forbids(&self.commit, name) => {
                self.progress.note(&format!("Going on without {name}, since {error}"));
                Ok(Presence::Unknown)
            }
            Err(error) => Err(error),
        }
    }

    /// Whether reading a file checks it against the hash that the hub gave for this commit.
    pub fn vouches_for(&self, name: &str) -> bool {
        Hash::of_link(&self.snapshot.join(name)).is_some()
    }

    fn list(&self, name: &str) -> Result<Option<Listing>> {
        self.remote().as_ref().map_or(Ok(None), |remote| remote.list(&self.commit, name))
    }

    pub fn missing(&self, name: &str) -> Error {
        match self.remote() {
            Ok(_) => input!("{}@{} has no {name}", self.id, self.revision),
            Err(reason) => input!("the cached copy of {} has no {name}, and {reason}", self.id),
        }
    }

    /// Says how much will be downloaded, if anything.
    pub fn announce(&self, names: &[String]) -> Result<()> {
        let mut total = 0u64;
        for name in names.iter().filter(|name| !self.snapshot.join(name).exists()) {
            total = total.saturating_add(self.list(name)?.ok_or_else(|| self.missing(name))?.size.unwrap_or(0));
        }
        if total > 0 {
            let cache = self.cached.root().display();
            self.progress.note(&format!("Downloading {} of {} to {cache}", bytes(total), self.id));
        }
        Ok(())
    }

    /// Parses a file, fetching it first if the cache lacks it or holds a damaged copy.
    pub fn read<T>(&self, name: &str, parse: impl Fn(&Path) -> Result<T>) -> Result<T> {
        let path = self.snapshot.join(name);
        let started = Instant::now();
        let opens = |path: &Path| parse(path).map(drop);
        if !path.exists() {
            self.fetch(name, &opens)?;
        } else if self.is_damaged(name, &opens)? {
            if let Err(reason) = self.remote() {
                return Err(input!(
                    "{} is damaged: its hash is wrong. It cannot be fetched again, since {reason}",
                    path.display()
                ));
            }
            self.progress.note(&format!("The cached {name} is damaged, and is fetched again."));
            self.fetch(name, &opens)?;
        }
        if let Ok(mut time) = self.download_time.lock() {
            *time += started.elapsed();
        }
        // Until the weights are here, a whole older copy stays the one that offline runs take.
        let older = self.cached.commit(&self.revision);
        if older.is_none() {
            self.cached.set_commit(&self.revision, &self.commit);
        }
        parse(&path)
    }

    /// Lets offline runs find this commit by its revision's name. Call it once all the files are cached.
    pub fn mark_whole(&self) {
        self.cached.set_commit(&self.revision, &self.commit);
    }

    /// Whether a cached file is known to differ from the hub's.
    fn is_damaged(&self, name: &str, opens: &dyn Fn(&Path) -> Result<()>) -> Result<bool> {
        let path = self.snapshot.join(name);
        if let Some(hash) = Hash::of_link(&path) {
            return Ok(!hash.holds_for(&path, &*self.progress)?);
        }
        // A cache without links does not record hashes, so the hub is asked, unless a pinned commit's file opens.
        if is_commit(&self.revision) && opens(&path).is_ok() {
            return Ok(false);
        }
        let Some(Listing { etag, size, .. }) = self.list(name).ok().flatten() else { return Ok(false) };
        match etag.as_deref().and_then(Hash::from_etag) {
            Some(hash) => Ok(!hash.holds_for(&path, &*self.progress)?),
            None => Ok(size.is_some() && size != path.metadata().ok().map(|file| file.len()) && opens(&path).is_err()),
        }
    }

    fn fetch(&self, name: &str, opens: &dyn Fn(&Path) -> Result<()>) -> Result<()> {
        let (Ok(remote), Some(Listing { etag, size, .. })) = (self.remote(), self.list(name)?) else {
            return Err(self.missing(name));
        };
        remote.be_patient();
        let progress = &*self.progress;
        let hash = etag.as_deref().and_then(Hash::from_etag);
        let is_plain =
            |etag: &String| (1..=128).contains(&etag.len()) && etag.bytes().all(|b| b.is_ascii_alphanumeric());
        let blob_name =
            etag.filter(is_plain).unwrap_or_else(|| format!("x{}", files::digest(format!("{} {name}", self.commit))));
        let blob = self.cached.blob(&blob_name);
        let check = |path: &Path| {
            let Some(hash) = &hash else { return opens(path) };
            require!(
                hash.holds_for(path, progress)?,
                "what arrived is damaged: its hash is not the one that the hub gives"
            );
            Ok(())
        };
        let is_there = || blob.exists() && check(&blob).is_ok();

        let _lock = self.cached.lock(&blob_name, || progress.note(&format!("Waiting for another download of {name}.")));
        if !is_there() {
            if hash.is_none() {
                progress.note(&format!(
                    "{} gives no hash for {name}, so only its size and form are checked.",
                    remote.endpoint()
                ));
            }
            let download = Download { remote, commit: &self.commit, name, size, blob: &blob, progress };
            // Where locks do nothing, another run may have finished first, and cleared our partial file away.
            download.run(check).or_else(|error| if is_there() { Ok(()) } else { Err(self.failed(name, error)) })?;
        }
        self.cached.link(&blob_name, &self.commit, name).map_err(|e| Error::writing(&self.snapshot.join(name), e))
    }

    fn failed(&self, name: &str, error: Error) -> Error {
        let error = error.at(format_args!("cannot download {name} of {}", self.id));
        let older = self.cached.commit(&self.revision).filter(|older| *older != self.commit);
        match error {
            Error::Input(cause) if older.is_some_and(|older| has_weights(&self.cached.snapshot(&older))) => {
                input!("{cause}. An older commit is cached: HF_HUB_OFFLINE=1 uses that")
            }
            other => other,
        }
    }
}
