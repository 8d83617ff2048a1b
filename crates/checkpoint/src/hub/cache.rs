//! One repository's part of the Hugging Face cache, which Python shares. Files are added atomically, by a rename.
//!
//! ```text
//! blobs/ETAG               a file's content
//! snapshots/COMMIT/NAME    a link to its blob
//! refs/REVISION            the commit that an offline run takes
//! .no_exist/COMMIT/NAME    says that the hub has no such file
//! .unserved/COMMIT/NAME    names a mirror that has no such file, though the hub may; Python does not read this
//! ```

use std::fs::{self, File, TryLockError};
use std::path::{Path, PathBuf};

use hf_hub::{Cache, Repo};

use super::environment;
use crate::files;

pub(super) struct Cached {
    cache: Cache,
    repo: Repo,
}

pub(super) fn is_commit(revision: &str) -> bool {
    revision.len() == 40 && revision.bytes().all(|byte| byte.is_ascii_hexdigit())
}

impl Cached {
    pub fn new(id: &str) -> Self {
        Self { cache: Cache::new(environment::cache()), repo: Repo::model(id.to_owned()) }
    }

    pub fn root(&self) -> &Path {
        self.cache.path()
    }

    fn folder(&self) -> PathBuf {
        self.root().join(self.repo.folder_name())
    }

    pub fn snapshot(&self, commit: &str) -> PathBuf {
        self.cache.repo(self.repo.clone()).pointer_path(commit)
    }

    pub fn blob(&self, name: &str) -> PathBuf {
        self.folder().join("blobs").join(name)
    }

    /// The cached commit of a revision, if at least its config is cached.
    pub fn commit(&self, revision: &str) -> Option<String> {
        self.commit_with_any(revision, super::OF_MODEL)
    }

    /// A revision's commit, if the cache has one of the files `markers` for it.
    pub fn commit_with_any(&self, revision: &str, markers: &[&str]) -> Option<String> {
        let named = || fs::read_to_string(self.folder().join("refs").join(revision)).unwrap_or_default();
        let commit = if is_commit(revision) { revision.to_owned() } else { named().trim().to_owned() };
        (is_commit(&commit) && markers.iter().any(|name| self.snapshot(&commit).join(name).exists())).then_some(commit)
    }

    /// Records a revision's commit. Errors are ignored, since a read-only cache still serves this run.
    pub fn set_commit(&self, revision: &str, commit: &str) {
        if !is_commit(revision) && self.commit(revision).as_deref() != Some(commit) {
            let _ = files::write_whole(&self.folder().join("refs").join(revision), commit.as_bytes());
        }
    }

    fn absence(&self, commit: &str, name: &str) -> PathBuf {
        self.folder().join(".no_exist").join(commit).join(name)
    }

    /// Whether an earlier run, or Python, found that the hub lacks a file.
    pub fn is_known_absent(&self, commit: &str, name: &str) -> bool {
        self.absence(commit, name).exists()
    }

    /// Records that the hub lacks a file. If the cache cannot be written, the next run asks the hub again.
    pub fn mark_absent(&self, commit: &str, name: &str) {
        let _ = files::write_whole(&self.absence(commit, name), &[]);
    }

    fn unserved(&self, commit: &str, name: &str) -> PathBuf {
        self.folder().join(".unserved").join(commit).join(name)
    }

    /// The mirror that an earlier run found to lack a file.
    pub fn mirror_without(&self, commit: &str, name: &str) -> Option<String> {
        fs::read_to_string(self.unserved(commit, name)).ok()
    }

    pub fn mark_unserved(&self, commit: &str, name: &str, mirror: &str) {
        let _ = files::write_whole(&self.unserved(commit, name), mirror.as_bytes());
    }

    /// Locks a blob, waiting for any other download of it, including Python's. On cluster file systems whose locks are
    /// missing or do nothing, two runs may both download the blob, which is harmless.
    pub fn lock(&self, blob: &str, on_wait: impl FnOnce()) -> Option<File> {
        let folder = self.root().join(".locks").join(self.repo.folder_name());
        fs::create_dir_all(&folder).ok()?;
        let file = File::options().append(true).create(true).open(folder.join(format!("{blob}.lock"))).ok()?;
        if let Err(TryLockError::WouldBlock) = file.try_lock() {
            on_wait();
            file.lock().ok()?;
        }
        Some(file)
    }

    /// Links a blob into a snapshot as the file `name`, replacing any file of that name.
    pub fn link(&self, blob: &str, commit: &str, name: &str) -> std::io::Result<()> {
        let path = self.snapshot(commit).join(name);
        let folder = path.parent().unwrap_or(&path);
        fs::create_dir_all(folder)?;
        let make = |link: &Path| {
            #[cfg(unix)]
            {
                let up = "../".repeat(1 + Path::new(name).components().count());
                if std::os::unix::fs::symlink(format!("{up}blobs/{blob}"), link).is_ok() {
                    return Ok(());
                }
            }
            fs::copy(self.blob(blob), link).map(drop)
        };
        let link = tempfile::Builder::new().prefix(files::PARTIAL).make_in(folder, make)?;
        link.persist(&path).map_err(|e| e.error)
    }
}
