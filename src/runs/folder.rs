//! A result's folder: one writer at a time, unfinished work in `.progress`, and files that appear atomically.
//!
//! A finished result is first written whole under `.progress/ready`, and then moved into place with `result.json` last.
//! If that is cut short, the next run in the folder completes the move.

use std::fs::{self, File, TryLockError};
use std::io::ErrorKind;
use std::path::{Component, Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};

use serde_json::{Map, Value};

use super::migrate;
use super::store::Store;
use crate::error::{InputKind, input, require, setting, switch};
use crate::saved::{self, RESULT, Saved};
use crate::{Error, Progress, Result, files};

const PROGRESS: &str = ".progress";
/// The subfolder that keeps the files of a replaced result.
const EARLIER: &str = "earlier";

/// Returns a guard that delays the exit on Ctrl-C for as long as it is held.
pub(crate) fn uninterrupted() -> MutexGuard<'static, ()> {
    static BUSY: Mutex<()> = Mutex::new(());
    BUSY.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Which files a new result may overwrite, besides those of the result that it replaces.
#[derive(Clone, Copy)]
pub(crate) struct Replaceable<'a> {
    /// Whether any other file may be overwritten, as with `--force`.
    pub force: bool,
    /// The job's input files, which are never overwritten.
    pub inputs: &'a [PathBuf],
}

/// Identifies the result that a command would produce.
pub(crate) struct ExpectedResult<'a> {
    pub kind: &'a str,
    pub digest: &'a str,
    pub settings: &'a Map<String, Value>,
}

impl ExpectedResult<'_> {
    /// Loads the expected result, if the folder has it. Any other result is an error, unless this one corrects it.
    pub fn found_in(&self, path: &Path) -> Result<Option<Saved>> {
        if !path.join(RESULT).exists() {
            return Ok(None);
        }
        let saved = migrate::open(&path.join(RESULT));
        let saved = saved.map_err(|e| {
            input!("{e}; choose another {}, or replace it with {}", setting("out"), switch("force"))
                .of_kind(InputKind::Occupied)
        })?;
        if migrate::identity(&saved.run.digest, &saved.settings) == migrate::identity(self.digest, self.settings) {
            return Ok(Some(saved));
        }
        if self.corrects(&saved) {
            return Ok(None);
        }
        let other = input!(
            "{} holds a `{}` result of other settings; choose another {}, or replace it with {}",
            path.display(),
            saved.kind,
            setting("out"),
            switch("force")
        );
        Err(other.of_kind(InputKind::Occupied))
    }

    /// Whether `old` is a result of the same command that was computed with an earlier `run.method`.
    fn corrects(&self, old: &Saved) -> bool {
        old.run.digest != self.digest && migrate::is_outdated(old, self.kind, self.settings)
    }
}

/// A folder that this process may write to.
pub(crate) struct Folder {
    pub path: PathBuf,
    /// The digest of the result that the folder was claimed for.
    pub digest: String,
    pub journal: Store,
    /// The folders that did not exist before, deepest first.
    created: Vec<PathBuf>,
    _lock: File,
}

/// A result's file that may not fit in memory.
pub(crate) enum LargeFile {
    /// A file among the unfinished work, which keeps it until the result is in place.
    Finished(PathBuf),
    /// A file of another result.
    Copied(PathBuf),
}

impl LargeFile {
    fn name(&self) -> &str {
        let (Self::Finished(path) | Self::Copied(path)) = self;
        path.file_name().and_then(|name| name.to_str()).unwrap_or_default()
    }

    fn put_at(&self, target: &Path) -> std::io::Result<()> {
        match self {
            Self::Finished(path) if fs::hard_link(path, target).is_ok() => Ok(()),
            Self::Finished(path) | Self::Copied(path) => fs::copy(path, target).map(drop),
        }
    }
}

impl Folder {
    /// Locks the folder, waiting for any other run in it, and checks that it is writable.
    pub fn claim(path: &Path, digest: &str, progress: &dyn Progress) -> Result<Self> {
        let unusable = |error: std::io::Error| match error.kind() {
            ErrorKind::StorageFull | ErrorKind::QuotaExceeded | ErrorKind::FileTooLarge => Error::writing(path, error),
            _ => input!(
                "the output folder {} cannot be written ({error}); choose another with {}",
                path.display(),
                setting("out")
            ),
        };
        let created = path.ancestors().take_while(|folder| !folder.as_os_str().is_empty() && !folder.exists());
        let created = created.map(Path::to_owned).collect();
        let journal = Store(path.join(PROGRESS).join(&digest[..16]));
        let lock =
            lock(&path.join(PROGRESS), || progress.note(&format!("Waiting for another run in {}.", path.display())));
        let folder =
            Self { path: path.to_owned(), digest: digest.into(), journal, created, _lock: lock.map_err(unusable)? };
        let probe = path.join(format!("{}probe", files::PARTIAL));
        let written = fs::write(&probe, [0; 4096]);
        written.and(fs::remove_file(&probe)).map_err(unusable)?;
        folder.move_into_place().map_err(|e| Error::writing(path, e))?;
        Ok(folder)
    }

    /// Refuses to replace a file that the folder's result did not write, unless forced, and an input file even then.
    pub fn check_replaceable<'a>(
        &self,
        names: impl IntoIterator<Item = &'a str>,
        replaceable: Replaceable,
    ) -> Result<()> {
        let owned = Saved::load(&self.path).map(|old| old.run.files).unwrap_or_default();
        let inputs: Vec<PathBuf> = replaceable.inputs.iter().filter_map(|path| path.canonicalize().ok()).collect();
        for (name, file) in names.into_iter().map(|name| (name, self.path.join(name))).filter(|(_, file)| file.exists())
        {
            let is_input =
                [&file, &self.path].iter().any(|path| path.canonicalize().is_ok_and(|path| inputs.contains(&path)));
            require!(
                !is_input,
                "the result would replace its own input, {}; choose another {}",
                file.display(),
                setting("out")
            );
            if !replaceable.force && !owned.contains_key(name) {
                let taken = input!(
                    "{} exists; choose another {}, or allow replacing it with {}",
                    file.display(),
                    setting("out"),
                    switch("force")
                );
                return Err(taken.of_kind(InputKind::Occupied));
            }
        }
        Ok(())
    }

    /// The checksum of a file that the job wrote while running. If it is gone, deletes the journal to force a restart.
    pub fn checksum_of_written(&self, name: &str) -> Result<String> {
        let file = self.path.join(name);
        let bytes = fs::read(&file).ok().filter(|bytes| !bytes.is_empty()).ok_or_else(|| {
            let _ = fs::remove_dir_all(&self.journal.0);
            input!("{} was deleted or emptied before the run ended; run the command again", file.display())
        })?;
        Ok(files::digest(bytes))
    }

    /// Backs up to `earlier/` what would be overwritten: a result that `expected` corrects, and files that were edited.
    pub fn keep_earlier(&self, expected: &ExpectedResult, progress: &dyn Progress) -> Result<()> {
        let Ok(old) = Saved::load(&self.path) else { return Ok(()) };
        let is_corrected = expected.corrects(&old);
        let own = old.run.files.keys().map(String::as_str).filter(|name| is_inside(name));
        let names: Vec<&str> = if is_corrected {
            own.chain([RESULT]).collect()
        } else {
            own.filter(|name| !old.run.is_intact(&self.path, name)).collect()
        };
        let has_content = |name: &&str| self.path.join(name).metadata().is_ok_and(|file| file.len() > 0);
        let with_sum = |name| Some((name, files::digest_of_file(&self.path.join(name)).ok()?));
        let (kept, sums): (Vec<&str>, String) = names.into_iter().filter(has_content).filter_map(with_sum).unzip();
        let aside = self.path.join(EARLIER).join(&files::digest(sums)[..10]);
        for name in &kept {
            let target = aside.join(name);
            let made = fs::create_dir_all(target.parent().unwrap_or(&aside));
            made.and_then(|()| fs::copy(self.path.join(name), &target)).map_err(|e| Error::writing(&aside, e))?;
        }
        if !kept.is_empty() {
            let what = if is_corrected { "The result of an earlier release is" } else { "Files that were changed are" };
            progress.note(&format!("{what} kept in {}.", aside.display()));
        }
        Ok(())
    }

    /// Replaces the folder's result.
    pub fn publish(
        &self,
        saved: &Saved,
        files: &[saved::File],
        large: &[LargeFile],
        replaceable: Replaceable,
    ) -> Result<()> {
        let names = files.iter().map(|(name, _)| name.as_str()).chain(large.iter().map(LargeFile::name));
        self.check_replaceable(names, replaceable)?;
        let stage = self.path.join(PROGRESS).join("stage");
        let json = saved.to_json()?;
        let _ = fs::remove_dir_all(&stage);
        for (name, bytes) in
            files.iter().map(|(name, bytes)| (name.as_str(), bytes.as_slice())).chain([(RESULT, json.as_bytes())])
        {
            if let Err(error) = files::write_whole(&stage.join(name), bytes) {
                let _ = fs::remove_dir_all(&stage);
                return Err(Error::writing(&self.path.join(name), error));
            }
        }
        for file in large {
            file.put_at(&stage.join(file.name())).map_err(|e| Error::writing(&self.path.join(file.name()), e))?;
        }
        self.set_aside_data(saved, replaceable)?;
        let moved = fs::rename(&stage, self.path.join(PROGRESS).join("ready")).and_then(|()| self.move_into_place());
        moved.map_err(|e| Error::writing(&self.path, e))?;
        let _ = fs::remove_dir_all(&self.journal.0);
        Ok(())
    }

    /// Moves the old result's data files that the new one does not replace to `earlier/`, so that they are neither lost
    /// nor mistaken for the new result's. A file that is an input of the new result stays.
    fn set_aside_data(&self, new: &Saved, replaceable: Replaceable) -> Result<()> {
        let Ok(old) = Saved::load(&self.path) else { return Ok(()) };
        let inputs: Vec<PathBuf> = replaceable.inputs.iter().filter_map(|path| path.canonicalize().ok()).collect();
        let is_free = |name: &str| {
            self.path.join(name).canonicalize().is_ok_and(|file| !inputs.iter().any(|input| file.starts_with(input)))
        };
        let data = old.run.files.iter().filter(|(name, sum)| sum.is_some() && !new.run.files.contains_key(*name));
        let names: Vec<&str> =
            data.map(|(name, _)| name.as_str()).filter(|name| is_inside(name) && is_free(name)).collect();
        if names.is_empty() {
            return Ok(());
        }
        let json = old.to_json()?;
        let aside = self.path.join(EARLIER).join(&files::digest(&json)[..10]);
        let set_aside = || {
            files::write_whole(&aside.join(RESULT), json.as_bytes())?;
            for name in names {
                let (from, to) = (self.path.join(name), aside.join(name));
                fs::create_dir_all(to.parent().unwrap_or(&aside))?;
                fs::rename(&from, to)?;
                // Remove the file's parent folders too, if that left them empty.
                for folder in from.ancestors().skip(1).take_while(|&folder| folder != self.path) {
                    let _ = fs::remove_dir(folder);
                }
            }
            Ok(())
        };
        set_aside().map_err(|e: std::io::Error| Error::writing(&aside, e))
    }

    fn move_into_place(&self) -> std::io::Result<()> {
        let ready = self.path.join(PROGRESS).join("ready");
        let _busy = uninterrupted();
        if ready.join(RESULT).exists() {
            // Delete the old `result.json` first, so that it never stands beside the new result's files.
            let old = Saved::load(&self.path.join(RESULT)).map(|old| old.run.files).unwrap_or_default();
            let _ = fs::remove_file(self.path.join(RESULT));
            // The old figures and tables would mislead, and can be redrawn.
            for (name, _) in old.iter().filter(|(name, sum)| sum.is_none() && is_inside(name) && !name.contains('/')) {
                let _ = fs::remove_file(self.path.join(name));
            }
            let mut names =
                ready.read_dir()?.map(|entry| Ok(entry?.file_name())).collect::<std::io::Result<Vec<_>>>()?;
            names.sort_by_key(|name| name == RESULT);
            names.iter().try_for_each(|name| fs::rename(ready.join(name), self.path.join(name)))?;
        }
        let _ = fs::remove_dir(ready);
        Ok(())
    }
}

/// Whether a file name listed in `result.json` is a relative path that stays inside the result's folder.
fn is_inside(name: &str) -> bool {
    Path::new(name).components().all(|part| matches!(part, Component::Normal(_)))
}

impl Drop for Folder {
    /// Leaves nothing behind but results and unfinished work.
    fn drop(&mut self) {
        let progress = self.path.join(PROGRESS);
        let _ = fs::remove_file(progress.join("lock"));
        for folder in [&self.journal.0, &progress].into_iter().chain(&self.created) {
            let _ = fs::remove_dir(folder);
        }
    }
}

/// Locks a folder. The holder deletes the lock file when done, so a lock counts only if its file is still in place.
fn lock(folder: &Path, mut on_wait: impl FnMut()) -> std::io::Result<File> {
    let path = folder.join("lock");
    let mut misses = 0;
    loop {
        let file = match fs::create_dir_all(folder).and_then(|()| File::options().append(true).create(true).open(&path))
        {
            // Another run has just removed the empty folder.
            Err(error) if error.kind() == ErrorKind::NotFound && misses < 10 => {
                misses += 1;
                continue;
            }
            opened => opened?,
        };
        match file.try_lock() {
            Ok(()) => {}
            Err(TryLockError::WouldBlock) => {
                on_wait();
                file.lock()?;
            }
            // Some cluster file systems have no locks. Writes are still atomic there.
            Err(TryLockError::Error(_)) => return Ok(file),
        }
        if path.metadata().is_ok_and(|named| file.metadata().is_ok_and(|held| is_same_file(&named, &held))) {
            return Ok(file);
        }
    }
}

#[cfg(unix)]
fn is_same_file(a: &fs::Metadata, b: &fs::Metadata) -> bool {
    use std::os::unix::fs::MetadataExt;
    (a.dev(), a.ino()) == (b.dev(), b.ino())
}

#[cfg(not(unix))]
fn is_same_file(a: &fs::Metadata, b: &fs::Metadata) -> bool {
    a.created().ok() == b.created().ok()
}
