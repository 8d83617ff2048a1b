//! The arithmetic of a block, behind one interface with two implementations that must agree.
//!
//! Every tensor here is `[rows, width]`, one row for each token. Backward kernels give inputs' gradients. candle's
//! autograd is not used: its fused operations drop gradients, and its matmul keeps one for frozen weights too.

mod cpu;
mod portable;

use candle_core::{DType, Device, Tensor};

pub(crate) use cpu::Cpu;
pub(crate) use portable::{Portable, attention_weights};

use super::layout::Attention;
use crate::Result;
use crate::checkpoint::{Activation, Matrix, Rope};

pub(crate) trait Kernels: Send + Sync {
    /// `x · weightᵀ`, in the type of `x`.
    fn product(&self, x: &Tensor, weight: &Weight) -> Result<Tensor>;

    /// `aᵀ · b`: a weight's gradient, from its output's gradient and its input.
    fn outer(&self, a: &Tensor, b: &Tensor) -> Result<Tensor>;

    /// `x + y`, where `y` has the shape of `x` or is a single row.
    fn add(&self, x: &Tensor, y: &Tensor) -> Result<Tensor>;

    fn norm(&self, x: &Tensor, norm: &Norm) -> Result<Tensor>;

    fn norm_back(&self, x: &Tensor, norm: &Norm, dy: &Tensor) -> Result<Tensor>;

    /// Turns each head of row `i` by the angles of `positions[i]`. The backward pass is the reverse turn.
    fn rotate(&self, x: &Tensor, rope: &Rope, positions: &[u32], reverse: bool) -> Result<Tensor>;

    /// `q` has a row for each of the layout's queries; `k` and `v` have one for each of its rows.
    fn attend(&self, qkv: &Qkv, attention: &Attention) -> Result<Tensor>;

    /// Supports no cut edges.
    fn attend_back(&self, qkv: &Qkv, attention: &Attention, dy: &Tensor) -> Result<Qkv>;

    /// `activation(x)`, times `up` in a gated MLP.
    fn activate(&self, activation: Activation, x: &Tensor, up: Option<&Tensor>) -> Result<Tensor>;

    /// The gradients of `x` and of `up`.
    fn activate_back(
        &self,
        activation: Activation,
        x: &Tensor,
        up: Option<&Tensor>,
        dy: &Tensor,
    ) -> Result<(Tensor, Option<Tensor>)>;

    /// In f32.
    fn log_softmax(&self, logits: &Tensor) -> Result<Tensor>;

    /// KL(softmax(target) ‖ softmax(logits)) summed over rows, and its gradient in `logits`.
    fn divergence(&self, target: &Tensor, logits: &Tensor) -> Result<(f64, Tensor)>;
}

/// Queries, keys and values, or their gradients.
#[derive(Clone)]
pub(crate) struct Qkv {
    pub q: Tensor,
    pub k: Tensor,
    pub v: Tensor,
}

/// A matrix `[out, in]`.
#[derive(Clone)]
pub(crate) enum Weight {
    Mapped(Matrix),
    Loaded(Tensor),
}

impl Weight {
    pub fn t(&self) -> Result<Self> {
        Ok(match self {
            Self::Mapped(matrix) => Self::Mapped(matrix.t()),
            Self::Loaded(tensor) => Self::Loaded(tensor.t()?),
        })
    }

    pub fn load(&self, device: &Device, dtype: DType) -> Result<Self> {
        Ok(match self {
            Self::Mapped(matrix) => Self::Loaded(matrix.upload(device, dtype)?),
            loaded => loaded.clone(),
        })
    }
}

/// A norm over each run of `size` numbers: a whole row, or one head of it. Its parameters are f32.
#[derive(Clone)]
pub(crate) struct Norm {
    pub size: usize,
    /// LayerNorm subtracts the mean, and RMS norm does not.
    pub centred: bool,
    pub eps: f32,
    pub weight: Tensor,
    pub bias: Option<Tensor>,
    /// Where those two are in their file, if they are stored.
    pub places: [Option<usize>; 2],
}

/// Cosines and sines `[position - first, head_dim / 2]` for the span of some positions.
struct Angles {
    first: u32,
    cos: Vec<f32>,
    sin: Vec<f32>,
}

impl Angles {
    fn new(rope: &Rope, positions: &[u32], reverse: bool) -> Self {
        let first = positions.iter().copied().min().unwrap_or(0);
        let span = first..=positions.iter().copied().max().unwrap_or(0);
        // The angle is rounded to f32, as transformers rounds it.
        let angles = span.flat_map(|position| rope.frequencies.iter().map(move |f| position as f32 * f));
        let sign = if reverse { -1.0 } else { 1.0 };
        let (cos, sin) = angles.map(|a| (a.cos() * rope.amplitude, sign * a.sin() * rope.amplitude)).unzip();
        Self { first, cos, sin }
    }
}

impl Activation {
    /// Both activations are `x · sigmoid(a·x + b·x³)`; this gives `(a, b)`.
    fn coefficients(self) -> (f32, f32) {
        let slope = (8.0 / std::f32::consts::PI).sqrt();
        match self {
            Self::Silu => (1.0, 0.0),
            Self::TanhGelu => (slope, slope * 0.044715),
        }
    }
}

/// Row numbers as a tensor on the device of `like`.
pub(crate) fn indices(rows: &[u32], like: &Tensor) -> Result<Tensor> {
    Ok(Tensor::from_slice(rows, rows.len(), like.device())?)
}

/// The given rows of `x`, without a copy if that is all of them in order.
pub(crate) fn select(x: &Tensor, rows: &[u32]) -> Result<Tensor> {
    if is_identity(rows, x.dim(0)?) { Ok(x.clone()) } else { Ok(x.index_select(&indices(rows, x)?, 0)?) }
}

/// The backward pass of [`select`] from a tensor of `total` rows.
pub(crate) fn select_back(dy: &Tensor, rows: &[u32], total: usize) -> Result<Tensor> {
    if is_identity(rows, total) {
        return Ok(dy.clone());
    }
    Ok(Tensor::zeros((total, dy.dim(1)?), dy.dtype(), dy.device())?.index_add(&indices(rows, dy)?, dy, 0)?)
}

fn is_identity(rows: &[u32], total: usize) -> bool {
    rows.len() == total && rows.iter().zip(0..).all(|(&row, i)| row == i)
}

/// A tensor's numbers on the host, in f32.
pub(crate) fn to_host(x: &Tensor) -> Result<Vec<f32>> {
    Ok(x.to_dtype(DType::F32)?.flatten_all()?.to_vec1()?)
}
