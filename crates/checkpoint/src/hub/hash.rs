//! What a file's ETag says of its content.

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::path::Path;

use sha1::{Digest, Sha1};

use crate::files::hex;
use crate::{Error, Progress, Result, content};

pub(super) enum Hash {
    /// The SHA-256 of a large file, such as weights.
    Sha256(String),
    /// The Git blob hash of a small file, or on some mirrors its plain SHA-1.
    Git(String),
}

impl Hash {
    /// Reads an ETag as a hash. `None` if the ETag is not a hash.
    pub fn from_etag(etag: &str) -> Option<Self> {
        let digits = Some(etag.to_lowercase()).filter(|etag| etag.bytes().all(|byte| byte.is_ascii_hexdigit()))?;
        match digits.len() {
            64 => Some(Self::Sha256(digits)),
            40 => Some(Self::Git(digits)),
            _ => None,
        }
    }

    /// The hash of a cached file, which is the name of the blob that it links to.
    pub fn of_link(path: &Path) -> Option<Self> {
        Self::from_etag(path.read_link().ok()?.file_name()?.to_str()?)
    }

    /// Whether a file has this hash. An unreadable file is an error, not a mismatch.
    pub fn holds_for(&self, path: &Path, progress: &dyn Progress) -> Result<bool> {
        match self {
            Self::Sha256(expected) => Ok(content::digest(path, progress)? == *expected),
            Self::Git(expected) => Ok(sha1s(path).map_err(|e| Error::in_file(path, e))?.contains(expected)),
        }
    }
}

/// A file's SHA-1 with Git's blob header, and without it.
fn sha1s(path: &Path) -> std::io::Result<[String; 2]> {
    let file = File::open(path)?;
    let mut hashers = [Sha1::new_with_prefix(format!("blob {}\0", file.metadata()?.len())), Sha1::new()];
    let mut reader = BufReader::new(file);
    while let chunk @ [_, ..] = reader.fill_buf()? {
        hashers.iter_mut().for_each(|hasher| hasher.update(chunk));
        let length = chunk.len();
        reader.consume(length);
    }
    Ok(hashers.map(|hasher| hex(&hasher.finalize())))
}
