//! Safetensors files, memory-mapped and left in their stored precision.

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::Read;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use memmap2::Mmap;
use safetensors::tensor::{Metadata, TensorInfo};
use safetensors::{Dtype, SafeTensorError, SafeTensors};

use super::content::Stamp;
use crate::error::{failure, input, require};
use crate::{Error, Result};

/// What PyTorch's wrappers and PEFT's put before the names of a model's tensors.
const WRAPPERS: [&str; 2] = ["module.", "base_model.model."];
/// What `torch.compile` puts into a name, wherever a part was compiled.
const COMPILED: &str = "_orig_mod.";

/// The precision that weights are stored in, ordered from the coarsest to the finest.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Precision {
    Bf16,
    F16,
    F32,
}

impl Precision {
    fn of(dtype: Dtype) -> Option<Self> {
        match dtype {
            Dtype::BF16 => Some(Self::Bf16),
            Dtype::F16 => Some(Self::F16),
            Dtype::F32 => Some(Self::F32),
            _ => None,
        }
    }

    #[inline(always)]
    pub fn bytes(self) -> usize {
        if self == Self::F32 { 4 } else { 2 }
    }

    /// Fills `out` with f32 values converted from the start of `stored`, which need not be aligned.
    #[inline(always)]
    pub fn widen(self, stored: &[u8], out: &mut [f32]) {
        let stored = &stored[..out.len() * self.bytes()];
        match self {
            Self::F32 => out.iter_mut().zip(stored.as_chunks().0).for_each(|(x, b)| *x = f32::from_le_bytes(*b)),
            Self::Bf16 => {
                for (x, b) in out.iter_mut().zip(stored.as_chunks().0) {
                    *x = f32::from_bits(u32::from(u16::from_le_bytes(*b)) << 16);
                }
            }
            Self::F16 => {
                for (x, b) in out.iter_mut().zip(stored.as_chunks().0) {
                    *x = widen_f16(u16::from_le_bytes(*b));
                }
            }
        }
    }
}

/// Converts f16 to f32 exactly. Unlike a library call, this arithmetic is vectorised inside a matmul's loops.
#[inline(always)]
fn widen_f16(bits: u16) -> f32 {
    let sign = u32::from(bits & 0x8000) << 16;
    let magnitude = u32::from(bits & 0x7fff);
    let subnormal = (magnitude as i32 as f32 / (1 << 24) as f32).to_bits();
    // The exponent's bias rises from 15 to 127, and that of infinity and NaN to 255.
    let raise = if magnitude >= 0x7c00 { 255 - 31 } else { 127 - 15 };
    let normal = (magnitude << 13) + (raise << 23);
    f32::from_bits(sign | if magnitude < 0x0400 { subnormal } else { normal })
}

/// A view of a stored matrix.
#[derive(Clone)]
pub struct Matrix {
    map: Arc<Mmap>,
    start: usize,
    pub precision: Precision,
    pub rows: usize,
    pub columns: usize,
    /// The number of elements from one *line* to the next. A line is a row as it is stored in the file.
    pub stride: usize,
    /// Whether the stored lines are this view's columns.
    pub transposed: bool,
    /// The stored lines that this view selects. `None` means all of them, in order.
    lines: Option<Arc<[u32]>>,
}

impl Matrix {
    /// The file's bytes from the view's first element on.
    pub fn bytes(&self) -> &[u8] {
        &self.map[self.start..]
    }

    pub fn t(&self) -> Self {
        Self { rows: self.columns, columns: self.rows, transposed: !self.transposed, ..self.clone() }
    }

    pub fn lines(&self) -> Option<&[u32]> {
        self.lines.as_deref()
    }

    pub fn narrow(&self, rows: Range<usize>) -> Self {
        if !self.transposed && self.lines.is_some() {
            return self.select(rows);
        }
        let step = if self.transposed { 1 } else { self.stride };
        let skipped = rows.start * step;
        Self { start: self.start + skipped * self.precision.bytes(), rows: rows.len(), ..self.clone() }
    }

    /// Some rows of a view that is not transposed.
    pub fn select(&self, rows: impl Iterator<Item = usize>) -> Self {
        debug_assert!(!self.transposed);
        let lines: Arc<[u32]> = rows.map(|row| self.line(row) as u32).collect();
        Self { rows: lines.len(), lines: Some(lines), ..self.clone() }
    }

    fn line(&self, row: usize) -> usize {
        self.lines().map_or(row, |lines| lines[row] as usize)
    }

    fn stored_row(&self, row: usize) -> &[u8] {
        debug_assert!(!self.transposed && row < self.rows);
        let size = self.precision.bytes();
        &self.bytes()[self.line(row) * self.stride * size..][..self.columns * size]
    }

    /// Converts one row of a view that is not transposed to f32.
    pub fn read_row(&self, row: usize, out: &mut [f32]) {
        self.precision.widen(self.stored_row(row), out);
    }

    /// All the numbers of a view that is not transposed, as f32.
    pub fn numbers(&self) -> Vec<f32> {
        let mut values = vec![0.0; self.rows * self.columns];
        self.precision.widen(&self.packed(), &mut values);
        values
    }

    /// The numbers of a view that is not transposed, row after row, as they are stored.
    pub fn packed(&self) -> Cow<'_, [u8]> {
        debug_assert!(!self.transposed);
        if self.stride == self.columns && self.lines.is_none() {
            return Cow::Borrowed(&self.bytes()[..self.rows * self.columns * self.precision.bytes()]);
        }
        Cow::Owned((0..self.rows).map(|row| self.stored_row(row)).collect::<Vec<_>>().concat())
    }
}

pub(super) struct Shard {
    map: Arc<Mmap>,
    data_start: usize,
    /// The tensors, by their names without the prefixes that wrappers add.
    tensors: BTreeMap<String, TensorInfo>,
    /// The mapped file. `None` for weights that are held in memory.
    source: Option<Source>,
}

/// A mapped file, as it was when it was opened.
pub(super) struct Source {
    path: PathBuf,
    file: File,
    pub stamp: Stamp,
}

fn unwrapped(name: &str) -> String {
    match WRAPPERS.iter().find_map(|wrapper| name.strip_prefix(wrapper)) {
        Some(inner) => unwrapped(inner),
        None if name.contains(COMPILED) => unwrapped(&name.replace(COMPILED, "")),
        None => name.to_owned(),
    }
}

fn by_name(header: &Metadata) -> Result<BTreeMap<String, TensorInfo>> {
    let mut tensors = BTreeMap::new();
    for (stored, info) in header.tensors() {
        let name = unwrapped(&stored);
        require!(
            !tensors.contains_key(&name),
            "two of its tensors would be {name}; save the model without its wrapper"
        );
        tensors.insert(name, info.clone());
    }
    Ok(tensors)
}

/// The error for a file that was written to while a run used it.
pub(super) fn rewritten(path: &Path) -> Error {
    input!(
        "{} changed during the run, so there is no result; run again on a copy that nothing writes to",
        path.display()
    )
}

impl Shard {
    pub fn open(path: &Path) -> Result<Self> {
        refuse_lfs_pointer(path)?;
        let file = File::open(path).map_err(|e| Error::in_file(path, e))?;
        let stamp = Stamp::of(&file.metadata().map_err(|e| Error::in_file(path, e))?);
        // SAFETY: the mapping is read-only, and any bytes are valid numbers. If the file is rewritten all the same,
        // `WeightFiles::check_unchanged` finds that out before a figure is used.
        let map = unsafe { Mmap::map(&file) }.map_err(|e| Error::in_file(path, e))?;
        let (header_size, header) = SafeTensors::read_metadata(&map).map_err(|error| match error {
            SafeTensorError::MetadataIncompleteBuffer
            | SafeTensorError::InvalidHeaderLength
            | SafeTensorError::HeaderTooSmall => Error::in_file(
                path,
                format_args!("truncated: its {} bytes are not what its header describes; fetch it again", map.len()),
            ),
            other => Error::in_file(path, format_args!("not a safetensors file ({other})")),
        })?;
        let tensors = by_name(&header).map_err(|e| e.at(path.display()))?;
        let source = Some(Source { path: path.to_owned(), file, stamp });
        Ok(Self { map: Arc::new(map), data_start: 8 + header_size, tensors, source })
    }

    pub fn source(&self) -> Option<&Source> {
        self.source.as_ref()
    }
}

pub(super) fn refuse_lfs_pointer(path: &Path) -> Result<()> {
    let mut start = [0; 23];
    let is_read = File::open(path).and_then(|mut file| file.read_exact(&mut start)).is_ok();
    require!(
        !is_read || &start != b"version https://git-lfs",
        "{} is a Git LFS pointer, not the file itself; run `git lfs pull` in its folder",
        path.display()
    );
    Ok(())
}

/// The shards that an index names.
pub(super) fn read_index(path: &Path) -> Result<Vec<String>> {
    let index = super::fields::read_json(path)?;
    let map = index["weight_map"].as_object().ok_or_else(|| Error::in_file(path, "`weight_map` is missing"))?;
    let names: BTreeSet<&str> = map.values().map(|name| name.as_str().unwrap_or_default()).collect();
    let checked = |name: &str| super::check_relative(name).map(|()| name.to_owned()).map_err(|e| e.at(path.display()));
    names.into_iter().map(checked).collect()
}

/// All the tensors of a checkpoint.
pub struct WeightFiles(Vec<Shard>);

impl WeightFiles {
    pub(super) fn new(shards: Vec<Shard>) -> Result<Self> {
        let mut names = shards.iter().flat_map(|shard| shard.tensors.keys());
        if let Some(name) = names.find(|name| name.contains(".lora_A.")) {
            return Err(input!(
                "the weights hold a PEFT adapter that is not merged, such as {name}; call merge_and_unload() and save the result"
            ));
        }
        Ok(Self(shards))
    }

    /// Refuses to go on if a file has been written to since it was mapped.
    pub fn check_unchanged(&self) -> Result<()> {
        for Source { path, file, stamp } in self.0.iter().filter_map(Shard::source) {
            if !file.metadata().is_ok_and(|now| !Stamp::of(&now).is_rewritten_since(stamp)) {
                return Err(rewritten(path));
            }
        }
        Ok(())
    }

    /// Holds weights in memory, from the bytes of a safetensors file.
    pub fn in_memory(bytes: &[u8]) -> Result<Self> {
        let failed = |cause: &dyn std::fmt::Display| failure!("cannot hold the weights in memory: {cause}");
        let mut map = memmap2::MmapMut::map_anon(bytes.len()).map_err(|e| failed(&e))?;
        map.copy_from_slice(bytes);
        let (header_size, header) = SafeTensors::read_metadata(bytes).map_err(|e| failed(&e))?;
        Ok(Self(vec![Shard {
            map: Arc::new(map.make_read_only().map_err(|e| failed(&e))?),
            data_start: 8 + header_size,
            tensors: by_name(&header)?,
            source: None,
        }]))
    }

    pub fn has_prefix(&self, prefix: &str) -> bool {
        self.0.iter().any(|shard| shard.tensors.keys().any(|name| name.starts_with(prefix)))
    }

    /// The bytes of each tensor whose name has a prefix, by the rest of that name.
    pub fn under(&self, prefix: &str) -> std::collections::BTreeMap<&str, &[u8]> {
        let tensors = self.0.iter().flat_map(|shard| shard.tensors.iter().map(move |(name, info)| (shard, name, info)));
        let found = tensors.filter_map(|(shard, name, info)| {
            let (start, end) = info.data_offsets;
            Some((name.strip_prefix(prefix)?, &shard.map[shard.data_start..][start..end]))
        });
        found.collect()
    }

    /// The finest precision among the matrices and the stacked experts' tensors.
    pub fn finest_precision(&self) -> Precision {
        let tensors = self.0.iter().flat_map(|shard| shard.tensors.values());
        let matrices = tensors.filter(|info| matches!(info.shape.len(), 2 | 3));
        matrices.filter_map(|info| Precision::of(info.dtype)).max().unwrap_or(Precision::F32)
    }

    fn find(&self, name: &str) -> Option<(&Shard, &TensorInfo)> {
        self.0.iter().find_map(|shard| Some((shard, shard.tensors.get(name)?)))
    }

    pub fn has(&self, name: &str) -> bool {
        self.find(name).is_some()
    }

    /// All the numbers of a tensor, as f32.
    pub fn numbers(&self, name: &str, shape: &[usize]) -> Result<Vec<f32>> {
        Ok(self.matrix(name, shape)?.numbers())
    }

    /// A tensor of this shape, as a matrix whose columns are its last dimension.
    pub fn matrix(&self, name: &str, shape: &[usize]) -> Result<Matrix> {
        let (shard, info) = self.find(name).ok_or_else(|| input!("the tensor {name} is missing from the weights"))?;
        let precision = Precision::of(info.dtype).ok_or_else(|| {
            input!("the tensor {name} is stored as {:?}; quantised weights are not supported", info.dtype)
        })?;
        require!(
            info.shape == shape,
            "the tensor {name} has shape {:?}, but config.json implies {shape:?}",
            info.shape
        );
        let columns = shape[shape.len() - 1];
        let rows = shape.iter().product::<usize>() / columns;
        let start = shard.data_start + info.data_offsets.0;
        Ok(Matrix {
            map: shard.map.clone(),
            start,
            precision,
            rows,
            columns,
            stride: columns,
            transposed: false,
            lines: None,
        })
    }

    /// The first tensor that holds a NaN or an infinity. This reads every weight.
    pub fn first_not_finite(&self) -> Option<String> {
        let mut buffer = [0.0; 4096];
        self.0.iter().find_map(|shard| {
            let found = shard.tensors.iter().find(|(_, info)| {
                // GPT-NeoX stores the score of a masked key, which is no weight, and in f16 is minus infinity.
                let Some(precision) = Precision::of(info.dtype).filter(|_| !info.shape.is_empty()) else {
                    return false;
                };
                let stored = &shard.map[shard.data_start..][info.data_offsets.0..info.data_offsets.1];
                stored.chunks(buffer.len() * precision.bytes()).any(|chunk| {
                    let values = &mut buffer[..chunk.len() / precision.bytes()];
                    precision.widen(chunk, values);
                    values.iter().any(|x| !x.is_finite())
                })
            });
            found.map(|(name, _)| name.clone())
        })
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn every_f16_widens_to_its_own_value() {
        for bits in 0..=u16::MAX {
            let (found, expected) = (super::widen_f16(bits), half::f16::from_bits(bits).to_f32());
            assert!(found.to_bits() == expected.to_bits() || (found.is_nan() && expected.is_nan()), "{bits:#x}");
        }
    }
}
