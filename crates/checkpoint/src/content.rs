//! Hashes of a model's files, cached so that gigabytes are not read on every run.

use std::fs::{File, Metadata};
use std::io::Read;
use std::path::Path;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use sha2::{Digest, Sha256};

use crate::{Error, Progress, Result, files};

/// The size in bytes from which a file's hash is cached. A smaller file is hashed each time.
const LARGE: u64 = 64_000_000;
/// File systems keep time coarsely, so a file that changed this recently could change again under the same stamp.
const TICK: Duration = Duration::from_secs(2);

/// The metadata that identifies a version of a file. Any write changes it, and no copy or archive has the same.
#[derive(Debug, Clone, PartialEq)]
pub(super) struct Stamp {
    length: u64,
    modified: Option<SystemTime>,
    inode: u64,
    /// The file's number of links, its mode, its owner and its group.
    attributes: [u64; 4],
    /// The inode's change time (ctime), which no program can set.
    changed: Option<SystemTime>,
}

impl Stamp {
    #[cfg(unix)]
    pub fn of(file: &Metadata) -> Self {
        use std::os::unix::fs::MetadataExt;
        let changed = UNIX_EPOCH.checked_add(Duration::new(file.ctime().max(0) as u64, file.ctime_nsec() as u32));
        let attributes = [file.nlink(), file.mode().into(), file.uid().into(), file.gid().into()];
        Self { length: file.len(), modified: file.modified().ok(), inode: file.ino(), attributes, changed }
    }

    #[cfg(not(unix))]
    pub fn of(file: &Metadata) -> Self {
        Self {
            length: file.len(),
            modified: file.modified().ok(),
            inode: 0,
            attributes: [0; 4],
            changed: file.modified().ok(),
        }
    }

    /// Whether the file may have been written to since `earlier`. A new link, mode or owner leaves its bytes alone.
    pub fn is_rewritten_since(&self, earlier: &Self) -> bool {
        let is_same = (self.length, self.modified, self.inode) == (earlier.length, earlier.modified, earlier.inode);
        !is_same || (self.changed != earlier.changed && self.attributes == earlier.attributes)
    }

    fn has_settled(&self) -> bool {
        self.changed.and_then(|changed| changed.elapsed().ok()).is_some_and(|age| age > TICK)
    }
}

/// A file's SHA-256. A large file's hash is cached for as long as its [`Stamp`] stays the same.
pub(super) fn digest(path: &Path, progress: &dyn Progress) -> Result<String> {
    let unreadable = |cause| Error::in_file(path, cause);
    let mut file = File::open(path).map_err(unreadable)?;
    let stamp = Stamp::of(&file.metadata().map_err(unreadable)?);
    let since_epoch = |time: Option<SystemTime>| Some(time?.duration_since(UNIX_EPOCH).ok()?.as_nanos());
    let real_path = path.canonicalize().map_err(unreadable)?;
    let key = (real_path, stamp.length, stamp.inode, since_epoch(stamp.modified), since_epoch(stamp.changed));
    let memo = files::own_cache().join("hashes").join(files::digest(format!("{key:?}")));
    let is_large = stamp.length >= LARGE;
    let has_settled = stamp.has_settled();
    if is_large {
        if let Some(known) = std::fs::read_to_string(&memo).ok().filter(|known| known.len() == 64) {
            return Ok(known);
        }
        progress.begin(&format!("Hashing {}", path.file_name().unwrap_or_default().display()));
    }
    let mut hasher = Sha256::new();
    let mut buffer = vec![0; 1 << 20];
    let mut done = 0;
    while let count @ 1.. = file.read(&mut buffer).map_err(unreadable)? {
        hasher.update(&buffer[..count]);
        done += count;
        if is_large {
            progress.proceed(done as f64 / stamp.length as f64)?;
        }
    }
    let found = files::hex(&hasher.finalize());
    if is_large && has_settled {
        // Without the memo, the next run only takes longer.
        let _ = files::write_whole(&memo, found.as_bytes());
    }
    Ok(found)
}
