//! Safetensors files, memory-mapped and left in their stored precision.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use memmap2::Mmap;
use safetensors::tensor::{Metadata, TensorInfo};
use safetensors::{SafeTensorError, SafeTensors};

use super::content::Stamp;
use super::matrix::{Matrix, Precision, Scales};
use crate::error::{failure, input, require};
use crate::{Error, Result};

/// What PyTorch's wrappers and PEFT's put before the names of a model's tensors.
const WRAPPERS: [&str; 2] = ["module.", "base_model.model."];
/// What `torch.compile` puts into a name, wherever a part was compiled.
const COMPILED: &str = "_orig_mod.";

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
pub struct WeightFiles {
    shards: Vec<Shard>,
    /// The tile that the config gives for FP8 tensors' scales.
    pub(super) fp8_tile: Option<[usize; 2]>,
}

impl WeightFiles {
    pub(super) fn new(shards: Vec<Shard>) -> Result<Self> {
        let mut names = shards.iter().flat_map(|shard| shard.tensors.keys());
        if let Some(name) = names.find(|name| name.contains(".lora_A.")) {
            return Err(input!(
                "the weights hold a PEFT adapter that is not merged, such as {name}; call merge_and_unload() and save the result"
            ));
        }
        Ok(Self { shards, fp8_tile: None })
    }

    /// Refuses to go on if a file has been written to since it was mapped.
    pub fn check_unchanged(&self) -> Result<()> {
        for Source { path, file, stamp } in self.shards.iter().filter_map(Shard::source) {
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
        Self::new(vec![Shard {
            map: Arc::new(map.make_read_only().map_err(|e| failed(&e))?),
            data_start: 8 + header_size,
            tensors: by_name(&header)?,
            source: None,
        }])
    }

    pub fn has_prefix(&self, prefix: &str) -> bool {
        self.shards.iter().any(|shard| shard.tensors.keys().any(|name| name.starts_with(prefix)))
    }

    /// The bytes of each tensor whose name has a prefix, by the rest of that name.
    pub fn under(&self, prefix: &str) -> std::collections::BTreeMap<&str, &[u8]> {
        let tensors =
            self.shards.iter().flat_map(|shard| shard.tensors.iter().map(move |(name, info)| (shard, name, info)));
        let found = tensors.filter_map(|(shard, name, info)| {
            let (start, end) = info.data_offsets;
            Some((name.strip_prefix(prefix)?, &shard.map[shard.data_start..][start..end]))
        });
        found.collect()
    }

    /// The finest precision among the matrices and the stacked experts' tensors.
    pub fn finest_precision(&self) -> Precision {
        let tensors = self.shards.iter().flat_map(|shard| shard.tensors.values());
        let matrices = tensors.filter(|info| matches!(info.shape.len(), 2 | 3));
        matrices.filter_map(|info| Precision::of(info.dtype)).max().unwrap_or(Precision::F32)
    }

    fn find(&self, name: &str) -> Option<(&Shard, &TensorInfo)> {
        self.shards.iter().find_map(|shard| Some((shard, shard.tensors.get(name)?)))
    }

    pub fn has(&self, name: &str) -> bool {
        self.find(name).is_some()
    }

    /// A tensor's shape as it is stored, if there is such a tensor.
    pub fn shape(&self, name: &str) -> Option<&[usize]> {
        self.find(name).map(|(_, info)| &info.shape[..])
    }

    /// All the numbers of a tensor, as f32.
    pub fn numbers(&self, name: &str, shape: &[usize]) -> Result<Vec<f32>> {
        Ok(self.matrix(name, shape)?.numbers())
    }

    /// A tensor of this shape, as a matrix whose columns are its last dimension.
    pub fn matrix(&self, name: &str, shape: &[usize]) -> Result<Matrix> {
        let (mut matrix, origin) = self.unscaled(name, shape)?;
        let scales = format!("{name}_scale_inv");
        if matrix.precision != Precision::Fp8 {
            require!(!self.has(&scales), "the tensor {name} is not stored in FP8, but has the scales {scales}");
            return Ok(matrix);
        }
        let (Some(tile), [stacked @ .., rows, columns]) = (self.fp8_tile, shape) else {
            return Err(input!("the tensor {name} is quantised to FP8, but `quantization_config` gives it no tiles"));
        };
        let tiles = [stacked, &[rows.div_ceil(tile[0]), columns.div_ceil(tile[1])]].concat();
        let values = self.unscaled(&scales, &tiles)?.0;
        matrix.scales = Some(Arc::new(Scales { values, tile, rows: *rows, origin }));
        Ok(matrix)
    }

    /// A tensor without any scales, and where it starts in its file.
    fn unscaled(&self, name: &str, shape: &[usize]) -> Result<(Matrix, usize)> {
        let (shard, info) = self.find(name).ok_or_else(|| input!("the tensor {name} is missing from the weights"))?;
        let precision = Precision::of(info.dtype).ok_or_else(|| {
            input!("the tensor {name} is stored as {:?}; weights quantised that way are not supported", info.dtype)
        })?;
        require!(
            info.shape == shape,
            "the tensor {name} has shape {:?}, but config.json implies {shape:?}",
            info.shape
        );
        let start = shard.data_start + info.data_offsets.0;
        Ok((Matrix::new(shard.map.clone(), start, precision, shape), start))
    }

    /// The first tensor that holds a NaN or an infinity. This reads every weight.
    pub fn first_not_finite(&self) -> Option<String> {
        let mut buffer = [0.0; 4096];
        self.shards.iter().find_map(|shard| {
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
