//! The tensors in a file that `torch.save` wrote. Its pickle is read as data, and never run.

use std::fs::File;
use std::io::{BufReader, Read};
use std::path::{Path, PathBuf};

use candle_core::pickle::{Object, Stack, TensorInfo};
use candle_core::{Context, Device, Result, Tensor, bail};
use zip::ZipArchive;

type Archive = ZipArchive<BufReader<File>>;

/// Whether a file's bytes are a zip archive, as those of `torch.save` are.
pub fn is_archive(bytes: &[u8]) -> bool {
    bytes.starts_with(b"PK\x03\x04")
}

/// The tensors of a saved dict, by name. One in an inner dict has both keys, as in `J.3`. A tensor that was saved by
/// itself has an empty name.
pub fn tensors(path: &Path) -> Result<Vec<(String, Tensor)>> {
    let mut archive = ZipArchive::new(BufReader::new(File::open(path)?))?;
    let (folder, values) = values_in(&mut archive)?;
    let mut found = Vec::new();
    for (name, value) in values {
        if let Some(info) = value.into_tensor_info(Object::Unicode(name), &folder)? {
            found.push((info.name.clone(), read(&mut archive, &info)?));
        }
    }
    Ok(found)
}

/// The texts and the whole numbers of a saved dict, which are named as its [`tensors`] are.
pub fn texts(path: &Path) -> Result<Vec<(String, String)>> {
    let (_, values) = values_in(&mut ZipArchive::new(BufReader::new(File::open(path)?))?)?;
    Ok(values.into_iter().filter_map(|(name, value)| Some((name, as_text(value)?))).collect())
}

fn as_text(value: Object) -> Option<String> {
    value.unicode().or_else(|other| other.int_or_long().map(|number| number.to_string())).ok()
}

/// The archive's folder of storages, and each value that is no dict, by its name.
fn values_in(archive: &mut Archive) -> Result<(PathBuf, Vec<(String, Object)>)> {
    let pickled = archive.file_names().flatten().find(|name| name.ends_with("data.pkl"));
    let pickled = pickled.context("it has no data.pkl")?.into_owned();
    let mut stack = Stack::empty();
    stack.read_loop(&mut BufReader::new(archive.by_name(&pickled)?))?;

    let mut values = Vec::new();
    let mut unseen = vec![(Vec::new(), stack.finalize()?)];
    while let Some((keys, object)) = unseen.pop() {
        let Object::Dict(entries) = object else {
            values.push((keys.join("."), object));
            continue;
        };
        let named = |(key, value)| Some(([keys.clone(), vec![as_text(key)?]].concat(), value));
        unseen.extend(entries.into_iter().filter_map(named));
    }
    Ok((Path::new(&pickled).with_extension(""), values))
}

/// A view, such as one column of a matrix, is saved with the whole of that matrix's storage.
fn read(archive: &mut Archive, TensorInfo { path, dtype, layout, .. }: &TensorInfo) -> Result<Tensor> {
    let mut bytes = Vec::new();
    archive.by_name(path)?.read_to_end(&mut bytes)?;
    let size = dtype.size_in_bytes();
    let storage = Tensor::from_raw_buffer(&bytes, *dtype, &[bytes.len() / size], &Device::Cpu)?;
    let start = layout.start_offset() / size;
    let count = layout.dims().iter().fold(1, |count: usize, &length| count.saturating_mul(length));
    let steps = layout.dims().iter().zip(layout.stride());
    let last = steps
        .clone()
        .fold(start, |last, (length, stride)| last.saturating_add(stride.saturating_mul(length.saturating_sub(1))));
    if count > storage.elem_count() || last >= storage.elem_count() {
        bail!("a tensor is larger than its storage");
    }
    if layout.is_contiguous() {
        return storage.narrow(0, start, count)?.reshape(layout.shape());
    }
    let mut places = vec![start as i64];
    for (&length, &stride) in steps {
        places =
            places.iter().flat_map(|first| (0..length).map(move |index| first + (index * stride) as i64)).collect();
    }
    storage.index_select(&Tensor::from_vec(places, count, &Device::Cpu)?, 0)?.reshape(layout.shape())
}
