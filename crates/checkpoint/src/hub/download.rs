//! Fetching one file into a blob of the cache.
//!
//! The bytes go to a file that no other run writes to, and it is renamed only when it has passed its checks. If the run
//! ends first, the file stays, and the next run starts from a copy of it.

use std::fs::{self, File};
use std::io::{ErrorKind, Read, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

use super::remote::{Remote, header};
use crate::error::{input, require};
use crate::{Error, Progress, Result};

/// A download fails after this many attempts that get no further than an earlier one.
const ATTEMPTS: u32 = 3;
/// A partial file that has not grown for this long belongs to no running download.
const ABANDONED: Duration = Duration::from_secs(3600);
const ENDING: &str = ".incomplete";

pub(super) struct Download<'a> {
    pub remote: &'a Remote,
    pub commit: &'a str,
    pub name: &'a str,
    pub size: Option<u64>,
    pub blob: &'a Path,
    pub progress: &'a dyn Progress,
}

/// This run's own file of the bytes downloaded so far.
struct Partial {
    file: File,
    path: PathBuf,
    length: u64,
}

impl Download<'_> {
    /// Downloads the file, with retries. `check` must refuse a complete file whose content is wrong.
    pub fn run(&self, check: impl Fn(&Path) -> Result<()>) -> Result<()> {
        let unwritable = |cause| Error::writing(self.blob, cause);
        let mut partial = self.resume().map_err(unwritable)?;
        let mut furthest = partial.length;
        let mut failures = 0;
        loop {
            self.progress.begin(&format!("Downloading {}", self.name));
            let mut outcome = self.fetch_rest(&mut partial);
            if outcome.is_ok() {
                outcome = check(&partial.path);
                if outcome.is_err() {
                    // Some run's bytes were bad, and any partial file may have them.
                    partial.empty().map_err(unwritable)?;
                    self.remove_partials(|path| path != partial.path);
                }
            }
            let Err(error) = outcome else { break };
            failures += u32::from(partial.length <= furthest);
            furthest = furthest.max(partial.length);
            if failures == ATTEMPTS || !matches!(error, Error::Input(_)) || !partial.path.exists() {
                self.remove_partials(|path| path == partial.path && partial.length == 0);
                return Err(error);
            }
            self.progress.note(&format!("Trying {} again: {error}", self.name));
            std::thread::sleep(Duration::from_millis(250) * failures);
        }
        fs::rename(&partial.path, self.blob).map_err(unwritable)?;
        self.remove_partials(|_| true);
        Ok(())
    }

    fn folder(&self) -> &Path {
        self.blob.parent().unwrap_or(self.blob)
    }

    /// The name prefix of chainprobe's partial files for this blob. Python's partial files are left alone.
    fn prefix(&self) -> String {
        format!("{}.chainprobe-", self.blob.file_name().unwrap_or_default().display())
    }

    fn partials(&self) -> Vec<PathBuf> {
        let entries = self.folder().read_dir().into_iter().flatten().flatten();
        let ours = entries.filter(|entry| entry.file_name().to_string_lossy().starts_with(&self.prefix()));
        ours.map(|entry| entry.path()).collect()
    }

    fn remove_partials(&self, is_useless: impl Fn(&Path) -> bool) {
        for path in self.partials().iter().filter(|path| is_useless(path)) {
            let _ = fs::remove_file(path);
        }
    }

    /// Starts from a copy of the longest partial file: where locks do nothing, its run may still be writing to it.
    fn resume(&self) -> std::io::Result<Partial> {
        let longest = self.partials().into_iter().max_by_key(|path| path.metadata().map_or(0, |file| file.len()));
        fs::create_dir_all(self.folder())?;
        let fresh = tempfile::Builder::new()
            .prefix(&self.prefix())
            .suffix(ENDING)
            .make_in(self.folder(), |path| File::create_new(path));
        let (mut file, path) = fresh?.keep()?;
        let length = match longest.and_then(|path| File::open(path).ok()) {
            Some(mut earlier) => std::io::copy(&mut earlier, &mut file)?,
            None => 0,
        };
        let idle = |path: &Path| path.metadata().ok()?.modified().ok()?.elapsed().ok();
        self.remove_partials(|other| other != path && idle(other).is_some_and(|idle| idle > ABANDONED));
        Ok(Partial { file, path, length })
    }

    fn fetch_rest(&self, partial: &mut Partial) -> Result<()> {
        let unwritable = |cause| Error::writing(self.blob, cause);
        if self.size.is_some_and(|size| partial.length > size) {
            partial.empty().map_err(unwritable)?;
        }
        if self.size == Some(partial.length) {
            return Ok(());
        }
        let response = self.remote.get(self.commit, self.name, partial.length)?;
        if response.status() == 206 {
            let start = format!("bytes {}-", partial.length);
            let is_asked_for = header(&response, "content-range").is_none_or(|range| range.starts_with(&start));
            require!(is_asked_for, "the server sent another part of the file than was asked for");
        } else {
            partial.empty().map_err(unwritable)?;
        }
        let mut body = response.into_body().into_reader();
        let mut buffer = vec![0; 1 << 20];
        loop {
            let count = match body.read(&mut buffer) {
                Ok(0) => break,
                Ok(count) => count,
                Err(error) if error.kind() == ErrorKind::Interrupted => continue,
                Err(error) => return Err(input!("the download was cut off or stalled ({error})")),
            };
            partial.file.write_all(&buffer[..count]).map_err(unwritable)?;
            partial.length += count as u64;
            let size = self.size.unwrap_or(u64::MAX);
            require!(partial.length <= size, "the server sent more than the file's {size} bytes");
            self.progress.proceed(partial.length as f64 / size as f64)?;
        }
        let arrived = partial.length;
        let size = self.size.unwrap_or(partial.length);
        require!(arrived == size, "the download was cut off ({arrived} of {size} bytes arrived)");
        partial.file.sync_all().map_err(unwritable)
    }
}

impl Partial {
    fn empty(&mut self) -> std::io::Result<()> {
        self.length = 0;
        self.file.set_len(0)?;
        self.file.seek(SeekFrom::Start(0)).map(drop)
    }
}
