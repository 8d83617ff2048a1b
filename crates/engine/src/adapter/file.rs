//! An adapter's file. `docs/files.md` has the formats.
//!
//! A stream adapter that is not a loop's is written in format 1. Any other adapter is in format 2, names its `kind`,
//! and has no tensor `A.weight`, so that no reader of format 1 can take it for a stream adapter.

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::Path;

use candle_core::{Device, Tensor};
use chainprobe_base::pytorch;

use super::lora::{A, B, Module};
use super::{Adapter, AdapterKind, Form, Notes, Spec, peft};
use crate::backend::to_host;
use crate::error::{input, require, setting, without_backtrace};
use crate::files::{self, FORMAT};
use crate::{Error, Result};

const FORMAT_WITH_KIND: u64 = 2;
/// The prefix of every tensor's name in a loop's adapter.
pub(super) const OF_LOOP: &str = "loop.";

pub(super) type Tensors = BTreeMap<String, Tensor>;

/// A safetensors file's metadata.
pub(super) fn metadata(bytes: &[u8]) -> Notes {
    let header = safetensors::SafeTensors::read_metadata(bytes).ok();
    header.and_then(|(_, header)| header.metadata().clone()).into_iter().flatten().collect()
}

pub(super) fn unreadable(error: candle_core::Error) -> Error {
    input!("not an adapter in safetensors or PyTorch form ({})", without_backtrace(&error))
}

impl Adapter {
    /// Reads an adapter's safetensors file, a PyTorch file with a stream adapter's three tensors, or a PEFT LoRA folder.
    /// `layer` must be given if the file does not record one, and must agree with it if it does.
    pub fn load(path: &Path, layer: Option<usize>) -> Result<Self> {
        let adapter = match Self::peft_folder(path) {
            Some(folder) => peft::read(folder).map_err(|e| e.at(folder.display()))?,
            None => {
                require!(
                    !path.is_dir(),
                    "{} is a folder without PEFT's {}; name the adapter.safetensors in it, or the subfolder of a named PEFT adapter",
                    path.display(),
                    peft::CONFIG
                );
                let bytes = files::read(path)?;
                Self::parse(path, &bytes, layer).map_err(|e| e.at_file(path))?
            }
        };
        let own = adapter.layer();
        let given = layer.unwrap_or(own);
        require!(given == own, "{}: it is for layer {own}, not layer {given}", path.display());
        Ok(adapter)
    }

    fn parse(path: &Path, bytes: &[u8], given_layer: Option<usize>) -> Result<Self> {
        let (tensors, mut notes): (Tensors, Notes) = if pytorch::is_archive(bytes) {
            (pytorch::tensors(path).map_err(unreadable)?.into_iter().collect(), Notes::new())
        } else {
            let tensors = candle_core::safetensors::load_buffer(bytes, &Device::Cpu).map_err(unreadable)?;
            (tensors.into_iter().collect(), metadata(bytes))
        };
        let kind = take_kind(&mut notes)?;
        let band = notes.remove("loop").map(|text| parse_band(&text)).transpose()?;
        let form = match kind {
            AdapterKind::Lora => Form::Lora(modules_in(&tensors)?),
            _ => form_on_stream(kind, &tensors, if band.is_some() { OF_LOOP } else { "" })?,
        };
        let parse = |text: String| text.parse::<usize>().map_err(|_| input!("its `layer`, {text:?}, is not a layer"));
        let layer = notes.remove("layer").map(parse).transpose()?.or(given_layer);
        let layer = layer.ok_or_else(|| input!("it records no layer; give one with {}", setting("adapter_layer")))?;
        let adapter = Self::from_tensors(Spec { form, layer, band: band.clone() }, &tensors, notes)?;
        band.map_or(Ok(adapter.clone()), |band| adapter.for_loop(band))
    }

    /// Builds an adapter from tensors that are already known to have the shapes in `spec`.
    pub(super) fn from_tensors(spec: Spec, tensors: &Tensors, notes: Notes) -> Result<Self> {
        let mut parameters = Vec::new();
        for (name, _) in spec.shapes() {
            parameters.extend(to_host(named(tensors, &name)?)?);
        }
        require!(parameters.iter().all(|x| x.is_finite()), "it holds NaN or infinity");
        Ok(Self { spec, parameters, notes })
    }

    /// Writes a safetensors file, whole or not at all.
    pub fn save(&self, path: &Path) -> Result<()> {
        files::write_whole(path, &self.to_bytes()).map_err(|e| Error::writing(path, e))
    }

    #[doc(hidden)]
    pub fn is_of_format_1(&self) -> bool {
        self.kind() == AdapterKind::Stream && self.spec.band.is_none()
    }

    #[doc(hidden)]
    pub fn to_bytes(&self) -> Vec<u8> {
        self.bytes_with(self.notes.clone())
    }

    /// A hash of the adapter that covers what it computes and ignores its notes.
    #[doc(hidden)]
    pub fn digest(&self) -> String {
        files::digest(self.bytes_with(Notes::new()))
    }

    fn bytes_with(&self, mut notes: Notes) -> Vec<u8> {
        let format = if self.is_of_format_1() { FORMAT } else { FORMAT_WITH_KIND };
        notes.insert("chainprobe_format".into(), format.to_string());
        notes.insert("layer".into(), self.layer().to_string());
        if format == FORMAT_WITH_KIND {
            notes.insert("kind".into(), self.kind().to_string());
        }
        if let Some(Range { start, end }) = self.band() {
            notes.insert("loop".into(), format!("{start}:{end}"));
        }
        files::safetensors(self.tensors(), &notes)
    }
}

/// Removes the format and kind from `notes`. Format 1 always means a stream adapter, whatever else the metadata says.
fn take_kind(notes: &mut Notes) -> Result<AdapterKind> {
    let format = notes.remove("chainprobe_format").and_then(|text| text.parse().ok()).unwrap_or(FORMAT);
    let kind = notes.remove("kind");
    let (FORMAT_WITH_KIND, Some(kind)) = (format, kind) else {
        let formats = "1, and 2 with a `kind`";
        require!(format <= FORMAT, "it has format {format}, and this chainprobe reads {formats}; upgrade chainprobe");
        notes.remove("loop");
        return Ok(AdapterKind::Stream);
    };
    serde_json::from_value(kind.as_str().into())
        .map_err(|_| input!("its kind {kind:?} is unknown here; upgrade chainprobe"))
}

fn parse_band(text: &str) -> Result<Range<usize>> {
    let band = text.split_once(':').and_then(|(start, end)| Some(start.parse().ok()?..end.parse().ok()?));
    band.ok_or_else(|| input!("its `loop`, {text:?}, is not a band such as 14:24"))
}

fn named<'a>(tensors: &'a Tensors, name: &str) -> Result<&'a Tensor> {
    tensors.get(name).ok_or_else(|| input!("the tensor {name} is missing"))
}

fn form_on_stream(kind: AdapterKind, tensors: &Tensors, prefix: &str) -> Result<Form> {
    require!(
        !tensors.keys().any(|name| name.contains("lora_")),
        "it has a PEFT adapter's tensors; name the folder that also holds its {}",
        peft::CONFIG
    );
    require!(
        !tensors.contains_key("weight"),
        "it holds a probe's directions, which are for `generate {}`",
        setting("steer")
    );
    let own = |name: &str| named(tensors, &format!("{prefix}{name}"));
    if kind == AdapterKind::Vector {
        let [v, s] = [own("v")?, own("s")?];
        let width = v.dims1().unwrap_or_default();
        require!(
            width > 0 && s.elem_count() == 1,
            "v and s have shapes {:?} and {:?}, not [d] and [1]",
            v.dims(),
            s.dims()
        );
        return Ok(Form::Vector { width });
    }
    let [a, b, s] = [own("A.weight")?, own("B.weight")?, own("s")?];
    let (rank, width) = a.dims2().unwrap_or_default();
    require!(
        rank * width > 0 && b.dims() == [width, rank] && s.elem_count() == 1,
        "A.weight, B.weight and s have shapes {:?}, {:?} and {:?}, not [r, d], [d, r] and [1]",
        a.dims(),
        b.dims(),
        s.dims()
    );
    Ok(Form::Stream { rank, width })
}

/// Lists the LoRA modules in `tensors`: at least one. Every tensor must be the A or the B of a module within a block.
pub(super) fn modules_in(tensors: &Tensors) -> Result<Vec<Module>> {
    let mut modules = Vec::new();
    for name in tensors.keys() {
        let foreign = || input!("the tensor {name} is not the A or B of a LoRA within a block; {}", *peft::WAY_OUT);
        let path = name.strip_suffix(A).or(name.strip_suffix(B)).ok_or_else(foreign)?;
        let block = path.split('.').find_map(|part| part.parse().ok()).ok_or_else(foreign)?;
        let a = named(tensors, &format!("{path}{A}"))?;
        let b = named(tensors, &format!("{path}{B}"))?;
        let (rank, inputs) = a.dims2().unwrap_or_default();
        let (outputs, rank_of_b) = b.dims2().unwrap_or_default();
        require!(
            rank * inputs * outputs > 0 && rank == rank_of_b,
            "A and B of {path} have shapes {:?} and {:?}, not [r, inputs] and [outputs, r]",
            a.dims(),
            b.dims()
        );
        if name.ends_with(A) {
            modules.push(Module { path: path.into(), block, rank, inputs, outputs });
        }
    }
    require!(!modules.is_empty(), "it has no tensors");
    modules.sort_by_key(Module::order);
    Ok(modules)
}
