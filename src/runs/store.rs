//! Unfinished work and cached passages on disk.

use std::fs;
use std::path::PathBuf;

use crate::experiments::Journal;
use crate::{Error, Result, files};

/// A journal that keeps each entry as a file in a folder, after a checksum. A damaged entry counts as absent.
pub(crate) struct Store(pub PathBuf);

fn checksum(key: &str, value: &[u8]) -> String {
    files::digest(format!("{key} {}", files::digest(value)))
}

impl Journal for Store {
    fn get(&self, key: &str) -> Option<Vec<u8>> {
        let bytes = fs::read(self.0.join(&files::digest(key)[..24])).ok()?;
        let (sum, value) = bytes.split_at_checked(64)?;
        (sum == checksum(key, value).as_bytes()).then(|| value.to_vec())
    }

    fn put(&self, key: &str, value: &[u8]) -> Result<()> {
        let bytes = [checksum(key, value).as_bytes(), value].concat();
        files::write_whole(&self.0.join(&files::digest(key)[..24]), &bytes).map_err(|e| Error::writing(&self.0, e))
    }
}
