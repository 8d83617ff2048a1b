//! The tensors in a file that `torch.save` wrote. Its pickle is read as data, and never run.

use std::fs::File;
use std::io::{BufReader, Read};
use std::path::Path;

use candle_core::pickle::{self, Object, Stack};
use candle_core::{Context, Device, Result, Tensor, bail};
use zip::ZipArchive;

/// Whether a file's bytes are a zip archive, as those of `torch.save` are.
pub fn is_archive(bytes: &[u8]) -> bool {
    bytes.starts_with(b"PK\x03\x04")
}

/// The tensors of a saved dict, by name. A tensor that was saved by itself has an empty name.
pub fn tensors(path: &Path) -> Result<Vec<(String, Tensor)>> {
    let named = pickle::read_all(path)?;
    if !named.is_empty() {
        return Ok(named);
    }
    let mut archive = ZipArchive::new(BufReader::new(File::open(path)?))?;
    let pickled = archive.file_names().flatten().find(|name| name.ends_with("data.pkl"));
    let pickled = pickled.context("it has no data.pkl")?.into_owned();
    let mut stack = Stack::empty();
    stack.read_loop(&mut BufReader::new(archive.by_name(&pickled)?))?;
    let folder = Path::new(&pickled).with_extension("");
    let Some(info) = stack.finalize()?.into_tensor_info(Object::Unicode(String::new()), &folder)? else {
        return Ok(Vec::new());
    };

    // A view, such as one row of a matrix, is saved with the whole of that matrix's storage.
    let mut bytes = Vec::new();
    archive.by_name(&info.path)?.read_to_end(&mut bytes)?;
    let size = info.dtype.size_in_bytes();
    let storage = Tensor::from_raw_buffer(&bytes, info.dtype, &[bytes.len() / size], &Device::Cpu)?;
    let mut places = vec![info.layout.start_offset() / size];
    for (&count, &stride) in info.layout.dims().iter().zip(info.layout.stride()) {
        if places.len().saturating_mul(count).max(stride.saturating_mul(count.saturating_sub(1))) > storage.elem_count()
        {
            bail!("its tensor is larger than its storage");
        }
        places = places.iter().flat_map(|first| (0..count).map(move |index| first + index * stride)).collect();
    }
    let places = Tensor::from_iter(places.into_iter().map(|place| place as i64), &Device::Cpu)?;
    Ok(vec![(info.name, storage.index_select(&places, 0)?.reshape(info.layout.shape())?)])
}
