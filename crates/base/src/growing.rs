//! A file that a long run appends to, and that a resumed run takes up where it was last known to be whole.

use std::fs::File;
use std::io::{Read, Result, Write};
use std::path::Path;

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::files::{hash_of, hex};

pub struct GrowingFile {
    file: File,
    hasher: Sha256,
    length: u64,
}

/// The length and the digest of a [`GrowingFile`] at some time.
#[derive(Default, Serialize, Deserialize)]
pub struct Mark {
    length: u64,
    pub digest: String,
}

impl GrowingFile {
    /// Opens a file, or makes it, and drops whatever came after a mark. Compare [`GrowingFile::mark`] to see that it is whole.
    pub fn at(path: &Path, mark: &Mark) -> Result<Self> {
        path.parent().map_or(Ok(()), std::fs::create_dir_all)?;
        let file = File::options().read(true).append(true).create(true).open(path)?;
        file.set_len(mark.length)?;
        Ok(Self { hasher: hash_of((&file).take(mark.length))?, file, length: mark.length })
    }

    pub fn append(&mut self, bytes: &[u8]) -> Result<()> {
        self.hasher.update(bytes);
        self.length += bytes.len() as u64;
        self.file.write_all(bytes)
    }

    pub fn mark(&self) -> Mark {
        Mark { length: self.length, digest: hex(&self.hasher.clone().finalize()) }
    }
}
