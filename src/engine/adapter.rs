//! The low-rank adapter on the residual stream, and its files.

use std::collections::{BTreeMap, HashMap};
use std::path::Path;

use candle_core::{DType, Device, Tensor};

use super::backend::{sum_in_f64, to_host};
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
        let (a, b, s) = (a?, b?, s?);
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
        let (size, numbers) = (self.rank * self.width, &self.parameters);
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

    /// A, B and s.
    fn tensors(&self, device: &Device) -> Result<(Tensor, Tensor, f64)> {
        let (a, rest) = self.parameters.split_at(self.rank * self.width);
        let (b, s) = rest.split_at(a.len());
        let a = Tensor::from_slice(a, (self.rank, self.width), device)?;
        Ok((a, Tensor::from_slice(b, (self.width, self.rank), device)?, f64::from(s[0])))
    }

    pub(super) fn apply(&self, stream: &Tensor) -> Result<Tensor> {
        let ((a, b, s), h) = (self.tensors(stream.device())?, stream.to_dtype(DType::F32)?);
        Ok(((&h * s)? + h.matmul(&a.t()?)?.matmul(&b.t()?)?)?.to_dtype(stream.dtype())?)
    }

    /// The gradient of the parameters, in their order, given the input of [`Adapter::apply`] and its output's gradient.
    pub(super) fn gradient(&self, stream: &Tensor, dy: &Tensor) -> Result<Vec<f32>> {
        let (a, b, _) = self.tensors(stream.device())?;
        let (h, dy) = (stream.to_dtype(DType::F32)?, dy.to_dtype(DType::F32)?);
        let da = dy.matmul(&b)?.t()?.matmul(&h)?; // [rank, width]
        let db = dy.t()?.matmul(&h.matmul(&a.t()?)?)?; // [width, rank]
        let ds = sum_in_f64(&(h * dy)?.sum(1)?)?;
        Ok([to_host(&da)?, to_host(&db)?, vec![ds as f32]].concat())
    }
}
