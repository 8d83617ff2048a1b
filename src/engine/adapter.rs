//! The low-rank adapter on the residual stream, and its files.

use std::collections::{BTreeMap, HashMap};
use std::path::Path;

use candle_core::{DType, Device, Tensor};

use super::backend::to_host;
use super::{Gradients, Model, Parameter};
use crate::checkpoint::Architecture;
use crate::error::{input, require, without_backtrace};
use crate::files::{self, FORMAT};
use crate::random::Random;
use crate::{Error, Result};

const NAMES: [&str; 3] = ["A.weight", "B.weight", "s"];
const IS_PEFT: &str = "it is a PEFT adapter, which changes weights, and ours edit the stream. Merge it into its base model \
                       with merge_and_unload(), save that, and give the folder as --model";

/// `h ← s·h + B·A·h` on the stream entering one block, at every position, in f32.
#[derive(Debug, Clone, PartialEq)]
pub struct Adapter {
    layer: usize,
    rank: usize,
    width: usize,
    parameters: Vec<f32>,
    /// Where the adapter came from, as saved in its file's metadata.
    pub(crate) notes: BTreeMap<String, String>,
}

impl Adapter {
    /// An adapter that changes nothing yet: A is normal with deviation 1/√width, B is zero and s is 1.
    pub fn new(architecture: &Architecture, layer: usize, rank: usize, seed: u64) -> Result<Self> {
        let width = architecture.width;
        require!((1..=width).contains(&rank), "the rank must be from 1 to the model's width, {width}, not {rank}");
        let mut random = Random::new(seed, "adapter", &[]);
        let a = (0..rank * width).map(|_| (random.normal() / (width as f64).sqrt()) as f32);
        let parameters = a.chain(vec![0.0; rank * width]).chain([1.0]).collect();
        let adapter = Self { layer, rank, width, parameters, notes: BTreeMap::new() };
        adapter.check(architecture).map(|()| adapter)
    }

    /// The layer whose stream it edits.
    pub fn layer(&self) -> usize {
        self.layer
    }

    /// The rank of B·A.
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// A `[rank, width]`, then B `[width, rank]`, each row by row, and last s.
    pub fn parameters(&self) -> &[f32] {
        &self.parameters
    }

    /// The same numbers, to change.
    pub fn parameters_mut(&mut self) -> &mut [f32] {
        &mut self.parameters
    }

    /// Reads a safetensors adapter, or a PyTorch file with the same three tensors. `layer` must be given if the file
    /// does not record one, and must agree with it if it does.
    pub fn load(path: &Path, layer: Option<usize>) -> Result<Self> {
        require!(!path.join("adapter_config.json").exists(), "{}: {IS_PEFT}", path.display());
        require!(!path.is_dir(), "{} is a folder; name the adapter.safetensors in it", path.display());
        let bytes = files::read(path)?;
        let unreadable =
            |error| input!("not an adapter in safetensors or PyTorch form ({})", without_backtrace(&error));
        let parse = || {
            if bytes.starts_with(b"PK\x03\x04") {
                let tensors = candle_core::pickle::read_all(path).map_err(unreadable)?;
                return Self::from_tensors(&tensors.into_iter().collect(), BTreeMap::new(), layer);
            }
            let tensors = candle_core::safetensors::load_buffer(&bytes, &Device::Cpu).map_err(unreadable)?;
            let header = safetensors::SafeTensors::read_metadata(&bytes).ok();
            let notes = header.and_then(|(_, header)| header.metadata().clone()).into_iter().flatten().collect();
            Self::from_tensors(&tensors, notes, layer)
        };
        parse().map_err(|e| e.at(path.display()))
    }

    fn from_tensors(
        tensors: &HashMap<String, Tensor>,
        mut notes: BTreeMap<String, String>,
        given: Option<usize>,
    ) -> Result<Self> {
        files::check_format(notes.remove("chainprobe_format").and_then(|text| text.parse().ok()).unwrap_or(FORMAT))?;
        require!(!tensors.keys().any(|name| name.starts_with("base_model.") || name.contains("lora_")), "{IS_PEFT}");
        let [a, b, s] = NAMES.map(|name| tensors.get(name).ok_or_else(|| input!("the tensor {name} is missing")));
        let a = a?;
        let b = b?;
        let s = s?;
        let parse = |text: String| text.parse::<usize>().map_err(|_| input!("its `layer`, {text:?}, is not a layer"));
        let layer = match (notes.remove("layer").map(parse).transpose()?, given) {
            (Some(own), Some(given)) if own != given => return Err(input!("it is for layer {own}, not layer {given}")),
            (own, given) => {
                own.or(given).ok_or_else(|| input!("it records no layer; give one with --adapter-layer"))?
            }
        };
        let (rank, width) = a.dims2().unwrap_or_default();
        require!(
            rank * width > 0 && b.dims() == [width, rank] && s.elem_count() == 1,
            "A.weight, B.weight and s have shapes {:?}, {:?} and {:?}, not [r, d], [d, r] and [1]",
            a.dims(),
            b.dims(),
            s.dims()
        );
        let parameters = [to_host(a)?, to_host(b)?, to_host(s)?].concat();
        require!(parameters.iter().all(|x| x.is_finite()), "it holds NaN or infinity");
        Ok(Self { layer, rank, width, parameters, notes })
    }

    /// Writes a safetensors file, whole or not at all.
    pub fn save(&self, path: &Path) -> Result<()> {
        files::write_whole(path, &self.to_bytes()).map_err(|e| Error::writing(path, e))
    }

    pub(crate) fn to_bytes(&self) -> Vec<u8> {
        let mut notes = self.notes.clone();
        notes.extend([("layer".into(), self.layer.to_string()), ("chainprobe_format".into(), FORMAT.to_string())]);
        let size = self.rank * self.width;
        let numbers = &self.parameters;
        let tensors = [
            (NAMES[0], vec![self.rank, self.width], &numbers[..size]),
            (NAMES[1], vec![self.width, self.rank], &numbers[size..2 * size]),
            (NAMES[2], vec![1], &numbers[2 * size..]),
        ];
        files::safetensors(&tensors, &notes)
    }

    /// Refuses a model that this adapter cannot be placed in.
    pub fn check(&self, architecture: &Architecture) -> Result<()> {
        let Architecture { width, layers, .. } = *architecture;
        require!(self.width == width, "the adapter has width {}, but the model has width {width}", self.width);
        require!(
            self.layer <= layers,
            "the adapter's layer {} is out of range: the model has 0 to {layers}",
            self.layer
        );
        Ok(())
    }

    /// A copy of its parameters on a model's device.
    pub(crate) fn beside(&self, model: &Model) -> Result<LowRank> {
        self.on(model.backend().device())
    }

    pub(super) fn on(&self, device: &Device) -> Result<LowRank> {
        let (a, rest) = self.parameters.split_at(self.rank * self.width);
        let (b, s) = rest.split_at(a.len());
        Ok(LowRank {
            a: Parameter::new(a, &[self.rank, self.width], device)?,
            b: Parameter::new(b, &[self.width, self.rank], device)?,
            s: Parameter::new(s, &[1], device)?,
        })
    }
}

/// An adapter's parameters on a device. Its tensors `[rows, width]` are all f32.
#[derive(Clone)]
pub(crate) struct LowRank {
    a: Parameter,
    b: Parameter,
    s: Parameter,
}

impl LowRank {
    /// In the order of [`Adapter::parameters`].
    pub fn parameters(&self) -> Vec<Parameter> {
        vec![self.a.clone(), self.b.clone(), self.s.clone()]
    }

    /// As [`Adapter::parameters`].
    pub fn numbers(&self) -> Result<Vec<f32>> {
        Ok([self.a.numbers()?, self.b.numbers()?, self.s.numbers()?].concat())
    }

    pub fn copy_from(&self, other: &Self) -> Result<()> {
        self.parameters().iter().zip(other.parameters()).try_for_each(|(own, other)| own.set(other.value()))
    }

    /// `s·h + B·A·h`.
    pub(super) fn forward(&self, h: &Tensor) -> Result<Tensor> {
        let low = h.matmul(&self.a.value().t()?)?; // [rows, rank]
        Ok((h.broadcast_mul(self.s.value())? + low.matmul(&self.b.value().t()?)?)?)
    }

    /// The gradient in `h`.
    pub(super) fn backward(&self, dy: &Tensor) -> Result<Tensor> {
        let dlow = dy.matmul(self.b.value())?; // [rows, rank]
        Ok((dy.broadcast_mul(self.s.value())? + dlow.matmul(self.a.value())?)?)
    }

    pub(super) fn add_gradients(&self, h: &Tensor, dy: &Tensor, gradients: &mut Gradients) -> Result<()> {
        let low = h.matmul(&self.a.value().t()?)?;
        let dlow = dy.matmul(self.b.value())?;
        let ds = (h * dy)?.sum(1)?.to_dtype(DType::F64)?.sum_keepdim(0)?;
        gradients.add(self.a.value(), dlow.t()?.matmul(h)?)?;
        gradients.add(self.b.value(), dy.t()?.matmul(&low)?)?;
        gradients.add(self.s.value(), ds.to_dtype(DType::F32)?)
    }
}
