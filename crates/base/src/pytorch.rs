//! The tensors in a file that `torch.save` wrote. Its pickle is read as data, and never run.

use std::fs::File;
use std::io::{BufReader, Read};
use std::path::Path;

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
    let pickled = archive.file_names().flatten().find(|name| name.ends_with("data.pkl"));
    let pickled = pickled.context("it has no data.pkl")?.into_owned();
    let mut stack = Stack::empty();
    stack.read_loop(&mut BufReader::new(archive.by_name(&pickled)?))?;

    let folder = Path::new(&pickled).with_extension("");
    let mut found = Vec::new();
    let mut unseen = vec![(Vec::new(), stack.finalize()?)];
    while let Some((keys, object)) = unseen.pop() {
        let Object::Dict(entries) = object else {
            if let Some(info) = object.into_tensor_info(Object::Unicode(keys.join(".")), &folder)? {
                found.push((info.name.clone(), read(&mut archive, &info)?));
            }
            continue;
        };
        for (key, value) in entries {
            let key = key.clone().unicode().or_else(|_| key.int_or_long().map(|number| number.to_string()));
            unseen.extend(key.ok().map(|key| ([keys.clone(), vec![key]].concat(), value)));
        }
    }
    Ok(found)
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
