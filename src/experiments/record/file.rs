//! A safetensors file that is filled some rows at a time, so that it may be larger than memory.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{BufReader, Read, Result, Seek, SeekFrom, Write};
use std::path::Path;

use serde::{Deserialize, Serialize};

use super::Stored;
use crate::files;

pub(super) struct TensorFile {
    file: File,
    places: Vec<Place>,
}

/// Where a tensor's numbers begin in the file, and how many bytes each row has.
struct Place {
    start: u64,
    row: u64,
}

/// How much of every tensor has been written.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct Filled {
    pub rows: usize,
    /// The wrapping sum of those numbers' bits, by which a resumed run sees that they are still there.
    checksum: u64,
}

impl TensorFile {
    /// Makes the file, or opens it and keeps the rows that it has.
    pub fn open(path: &Path, tensors: &[Stored], metadata: &BTreeMap<String, String>) -> Result<Self> {
        let header =
            files::safetensors_header(tensors.iter().map(|tensor| (&*tensor.name, &tensor.shape[..])), metadata);
        let mut end = header.len() as u64;
        let mut places = Vec::new();
        for &Stored { shape: [rows, width], .. } in tensors {
            places.push(Place { start: end, row: 4 * width as u64 });
            end += 4 * (rows * width) as u64;
        }
        path.parent().map_or(Ok(()), std::fs::create_dir_all)?;
        let mut file = File::options().read(true).write(true).create(true).truncate(false).open(path)?;
        file.set_len(end)?;
        file.write_all(&header)?;
        Ok(Self { file, places })
    }

    /// Writes the next `rows` rows of every tensor.
    pub fn append(&mut self, filled: &mut Filled, rows: usize, by_tensor: Vec<Vec<f32>>) -> Result<()> {
        for (Place { start, row }, numbers) in self.places.iter().zip(by_tensor) {
            self.file.seek(SeekFrom::Start(start + filled.rows as u64 * row))?;
            self.file.write_all(&numbers.iter().flat_map(|number| number.to_le_bytes()).collect::<Vec<u8>>())?;
            filled.checksum =
                numbers.iter().fold(filled.checksum, |sum, number| sum.wrapping_add(number.to_bits().into()));
        }
        filled.rows += rows;
        Ok(())
    }

    pub fn still_has(&mut self, filled: &Filled) -> Result<bool> {
        let mut checksum = 0u64;
        for Place { start, row } in &self.places {
            self.file.seek(SeekFrom::Start(*start))?;
            let (mut reader, mut bytes) = (BufReader::new(&self.file), vec![0; *row as usize]);
            for _ in 0..filled.rows {
                reader.read_exact(&mut bytes)?;
                checksum = bytes
                    .as_chunks()
                    .0
                    .iter()
                    .fold(checksum, |sum, &number| sum.wrapping_add(u32::from_le_bytes(number).into()));
            }
        }
        Ok(checksum == filled.checksum)
    }
}
