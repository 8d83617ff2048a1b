//! The arithmetic of the decoder, behind one interface with three kernel sets that must agree.
//!
//! Every tensor here is `[rows, width]`, one row for each token. Backward kernels give inputs' gradients. candle's
//! autograd is not used: its fused operations drop gradients, and its matmul keeps one for frozen weights too.

#[cfg(any(feature = "cuda", test))]
mod comparison;
mod cpu;
#[cfg(any(feature = "cuda", feature = "emulate-cuda"))]
pub(super) mod cuda;
#[cfg(test)]
pub(super) mod parity;
mod portable;
mod recurred;
mod weight;

use candle_core::{DType, Device, Tensor, WithDType};
use candle_nn::ops::sigmoid;
use rayon::prelude::*;

#[cfg(any(feature = "cuda", test))]
use comparison::{gap, noise};
pub(crate) use cpu::Cpu;
pub(crate) use portable::Portable;
pub(crate) use recurred::{Rates, Recurred};
use weight::upload;
pub(crate) use weight::{Copying, Weight};

use super::Prediction;
use super::dropout::Mask;
use super::layout::{Attention, NONE};
use super::optimizer::{AdamStep, Moments};
use super::recurrence::{Recurrence, Taps};
use crate::Result;
use crate::checkpoint::{Activation, Rope};
use crate::error::failure;

/// A kernel set, with the device that it runs on. The provided methods are made of candle's operations.
pub(crate) trait Backend: Send + Sync {
    fn device(&self) -> &Device;

    /// Whether the kernels run on the host's thread pool, so that small ones are best called in parallel.
    fn shares_threads(&self) -> bool {
        false
    }

    fn upload(&self, bytes: &[u8], dtype: DType, shape: &[usize]) -> Result<Tensor> {
        Ok(Tensor::from_raw_buffer(bytes, dtype, shape, self.device())?)
    }

    /// [`Backend::upload`] of some matrices of one shape. A GPU puts them end to end, so that one product can take them all.
    fn upload_stack(&self, parts: &[&[u8]], dtype: DType, shape: &[usize]) -> Result<Vec<Tensor>> {
        parts.iter().map(|bytes| self.upload(bytes, dtype, shape)).collect()
    }

    /// As [`Backend::upload`], but a GPU makes the copy while it is still busy with the work that came before.
    fn upload_ahead(&self, bytes: &[u8], dtype: DType, shape: &[usize]) -> Result<Tensor> {
        self.upload(bytes, dtype, shape)
    }

    /// Must come before each block that is uploaded ahead. It waits until the device holds only one other such block.
    fn wait_for_room(&self) -> Result<()> {
        Ok(())
    }

    /// Whether a tensor is in this device's memory.
    fn holds(&self, x: &Tensor) -> bool {
        x.device().same_device(self.device())
    }

    /// `x` on this device, with no copy if it is there already.
    fn receive(&self, x: &Tensor) -> Result<Tensor> {
        if self.holds(x) { Ok(x.clone()) } else { by_way_of_the_host(x, self.device()) }
    }

    fn zeros(&self, shape: &[usize], dtype: DType) -> Result<Tensor> {
        Ok(Tensor::zeros(shape, dtype, self.device())?)
    }

    fn convert(&self, x: &Tensor, dtype: DType) -> Result<Tensor> {
        Ok(x.to_dtype(dtype)?)
    }

    /// The given rows of `x`, without a copy if that is all of them in order.
    fn select(&self, x: &Tensor, rows: &[u32]) -> Result<Tensor> {
        select(x, rows)
    }

    /// As [`Backend::select`], with a row of zeros for each [`NONE`].
    fn select_or_zeros(&self, x: &Tensor, rows: &[u32]) -> Result<Tensor> {
        let beyond = x.dim(0)? as u32;
        let rows: Vec<u32> = rows.iter().map(|&row| if row == NONE { beyond } else { row }).collect();
        self.select(&x.pad_with_zeros(0, 0, 1)?, &rows)
    }

    /// The backward pass of [`Backend::select`] from a tensor of `total` rows.
    fn select_back(&self, dy: &Tensor, rows: &[u32], total: usize) -> Result<Tensor> {
        if is_identity(rows, total) {
            return Ok(dy.clone());
        }
        Ok(Tensor::zeros((total, dy.dim(1)?), dy.dtype(), dy.device())?.index_add(&indices(rows, dy)?, dy, 0)?)
    }

    /// Mixes the experts' outputs into `total` rows, each the weighted sum of its values in `shares`, in their order.
    fn mix(&self, shares: &[Share], total: usize) -> Result<Tensor> {
        let values = Tensor::cat(&shares.iter().map(|share| &share.values).collect::<Vec<_>>(), 0)?;
        let rows: Vec<u32> = shares.iter().flat_map(|share| share.rows).copied().collect();
        let weights: Vec<f32> = shares.iter().flat_map(|share| share.weights).copied().collect();
        let weights = self.upload(bytemuck::cast_slice(&weights), DType::F32, &[rows.len(), 1])?;
        let weighted = values.broadcast_mul(&self.convert(&weights, values.dtype())?)?;
        self.select_back(&weighted, &rows, total)
    }

    /// The rows of `x` that are the layout's queries.
    fn queries(&self, x: &Tensor, attention: &Attention) -> Result<Tensor> {
        self.select(x, &attention.layout.queries)
    }

    fn queries_back(&self, dy: &Tensor, attention: &Attention) -> Result<Tensor> {
        self.select_back(dy, &attention.layout.queries, attention.layout.positions.len())
    }

    /// `x · weightᵀ`, in the type of `x`.
    fn linear(&self, x: &Tensor, weight: &Weight) -> Result<Tensor>;

    /// [`Backend::linear`] of one input with each of some weights.
    fn linears(&self, x: &Tensor, weights: &[&Weight]) -> Result<Vec<Tensor>> {
        weights.iter().map(|weight| self.linear(x, weight)).collect()
    }

    /// The sum of [`Backend::linear`] over some inputs, each with its own weight.
    fn sum_of_linears(&self, terms: &[(&Tensor, Weight)]) -> Result<Tensor> {
        sum_in_turn(self, terms)
    }

    /// As [`Backend::linear`], but never rounded to bf16.
    fn linear_in_f32(&self, x: &Tensor, weight: &Weight) -> Result<Tensor> {
        self.linear(&self.convert(x, DType::F32)?, weight)
    }

    /// `aᵀ · b`: a weight's gradient, from its output's gradient and its input.
    fn outer(&self, a: &Tensor, b: &Tensor) -> Result<Tensor> {
        Ok(a.t()?.matmul(b)?)
    }

    /// The sum of the rows of `x`, as a vector.
    fn column_sums(&self, x: &Tensor) -> Result<Tensor> {
        Ok(self.outer(&Tensor::ones((x.dim(0)?, 1), x.dtype(), x.device())?, x)?.flatten_all()?)
    }

    /// Centres the given rows of `x` on the first `train` of them, and gives their dot products `[rows, train]` in f64.
    fn gram(&self, x: &Tensor, rows: &[u32], train: usize) -> Result<Tensor> {
        let features = self.select(x, rows)?.to_dtype(DType::F64)?;
        let sums = features.narrow(0, 0, train)?.sum_keepdim(0)?;
        let centred = features.broadcast_sub(&sums.broadcast_div(&Tensor::new(train as f64, x.device())?)?)?;
        Ok(centred.matmul(&centred.narrow(0, 0, train)?.t()?)?)
    }

    /// `x + y`, where `y` has the shape of `x` or is a vector for every row.
    fn add(&self, x: &Tensor, y: &Tensor) -> Result<Tensor>;

    /// Each row of `x` times `row`, `[1, width]`, number by number.
    fn scale(&self, x: &Tensor, row: &Tensor) -> Result<Tensor> {
        Ok(x.broadcast_mul(row)?)
    }

    /// Applies dropout: `x` times its mask. The backward pass is the same operation.
    fn drop_out(&self, x: &Tensor, mask: &Mask) -> Result<Tensor> {
        let width = x.dim(1)?;
        let factors = mask.keys.iter().flat_map(|&key| (0..width).map(move |column| mask.factor(key, column)));
        let factors = Tensor::from_iter(factors, x.device())?.reshape(x.shape())?;
        Ok((x.to_dtype(DType::F32)? * factors)?.to_dtype(x.dtype())?)
    }

    /// Clamps every number to `±limit`.
    fn clip(&self, x: &Tensor, limit: f32) -> Result<Tensor> {
        Ok(x.clamp(-limit, limit)?)
    }

    fn clip_back(&self, x: &Tensor, limit: f32, dy: &Tensor) -> Result<Tensor> {
        Ok((x.abs()?.le(limit)?.to_dtype(dy.dtype())? * dy)?)
    }

    /// `cap · tanh(x / cap)`, in f32.
    fn soft_cap(&self, x: &Tensor, cap: f32) -> Result<Tensor> {
        soft_cap(x, cap)
    }

    /// The backward pass of [`Backend::soft_cap`], whose output was `y`.
    fn soft_cap_back(&self, y: &Tensor, cap: f32, dy: &Tensor) -> Result<Tensor> {
        soft_cap_back(y, cap, dy)
    }

    fn norm(&self, x: &Tensor, norm: &Norm) -> Result<Tensor>;

    fn norm_back(&self, x: &Tensor, norm: &Norm, dy: &Tensor) -> Result<Tensor>;

    /// Rotates each head of `q` and `k` by the angles of its row's position, if the block has rotary positions. The
    /// backward pass is the reverse rotation.
    fn rope(&self, qkv: Qkv, attention: &Attention, reverse: bool) -> Result<Qkv>;

    /// The heads' outputs. `q` has a row for each of the layout's queries; `k` and `v` have one for each of its rows.
    fn attend(&self, qkv: &Qkv, attention: &Attention) -> Result<Tensor>;

    fn attend_back(&self, qkv: &Qkv, attention: &Attention, dy: &Tensor) -> Result<Qkv>;

    /// The attention weights `[heads, position + 1]` of each of the given queries, on the host.
    fn attention_weights(&self, qkv: &Qkv, attention: &Attention, queries: &[usize]) -> Result<Vec<Vec<f32>>> {
        portable::attention_weights(qkv, attention, queries)
    }

    /// A convolution of each column of `x` over the rows that `taps` lists. `weights` is f32, `[taps, columns]`.
    fn convolve(&self, x: &Tensor, weights: &Tensor, taps: &Taps) -> Result<Tensor>;

    /// The gated delta rule, as `recurrence.rs` defines it. `qkv` has rows as in [`Backend::attend`]. Tour i starts from
    /// row i of `from`, if that is given, and otherwise from zero.
    fn recur(&self, qkv: &Qkv, rates: &Rates, recurrence: &Recurrence, from: Option<&Tensor>) -> Result<Recurred>;

    /// The backward pass of [`Backend::recur`] from zero, given the gradient of its outputs.
    fn recur_back(&self, qkv: &Qkv, rates: &Rates, recurrence: &Recurrence, dy: &Tensor) -> Result<(Qkv, Rates)>;

    /// `sigmoid(gate) · x`.
    fn sigmoid_gate(&self, gate: &Tensor, x: &Tensor) -> Result<Tensor> {
        let open = sigmoid(&self.convert(gate, DType::F32)?)?;
        self.convert(&(open * self.convert(x, DType::F32)?)?, x.dtype())
    }

    /// The gradients of `gate` and of `x`.
    fn sigmoid_gate_back(&self, gate: &Tensor, x: &Tensor, dy: &Tensor) -> Result<(Tensor, Tensor)> {
        let open = sigmoid(&self.convert(gate, DType::F32)?)?;
        let dx = (&open * self.convert(dy, DType::F32)?)?;
        let dgate = ((open.affine(-1.0, 1.0)? * &dx)? * self.convert(x, DType::F32)?)?;
        Ok((self.convert(&dgate, x.dtype())?, self.convert(&dx, x.dtype())?))
    }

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

    /// The log-softmax of each row. Logits are f32, here and in every method that takes them.
    fn log_softmax(&self, logits: &Tensor) -> Result<Tensor>;

    /// For each row, its top token and the log-probabilities of its `tokens`.
    fn predict(&self, logits: &Tensor, tokens: &[Vec<u32>]) -> Result<Vec<Prediction>> {
        let logprobs = self.log_softmax(logits)?;
        pick(self, &logprobs, &logprobs.argmax(1)?, tokens)
    }

    /// Samples a token for each row, given a uniform number from 0 to 1 for each. `None` if the logits are not finite.
    fn draw(&self, logits: &Tensor, units: &[f64]) -> Result<Option<Vec<u32>>> {
        let logprobs = to_host(&self.log_softmax(logits)?)?;
        let are_finite = logprobs.iter().fold(true, |all, x| all & x.is_finite());
        let rows = logprobs.chunks(logits.dim(1)?).zip(units);
        Ok(are_finite.then(|| rows.map(|(logprobs, &unit)| draw(logprobs, unit)).collect()))
    }

    /// Each row's cross-entropy against its target token, with the gradient of the logits.
    fn cross_entropy(&self, logits: &Tensor, targets: &[u32]) -> Result<CrossEntropy> {
        let logprobs = self.log_softmax(logits)?;
        let targets = indices(targets, logits)?.unsqueeze(1)?;
        let minus_one = Tensor::full(-1f32, targets.shape(), logits.device())?.contiguous()?;
        Ok(CrossEntropy {
            losses: to_host(&logprobs.gather(&targets, 1)?.neg()?)?,
            tops: download(&logprobs.argmax(1)?)?,
            dlogits: logprobs.exp()?.scatter_add(&targets, &minus_one, 1)?,
        })
    }

    /// KL(softmax(target) ‖ softmax(logits)).
    fn divergence(&self, target: &Tensor, logits: &Tensor) -> Result<Divergence>;

    /// The sum of the squares of every number in some f32 tensors.
    fn sum_of_squares(&self, tensors: &[&Tensor]) -> Result<f64> {
        let mut total = Tensor::new(0f64, self.device())?;
        for tensor in tensors {
            total = (total + tensor.to_dtype(DType::F64)?.sqr()?.sum_all()?)?;
        }
        Ok(download(&total)?[0])
    }

    /// One step of AdamW on one f32 tensor: updates its moments, and gives its new value.
    fn adam(&self, step: &AdamStep, value: &Tensor, gradient: &Tensor, moments: &mut Moments) -> Result<Tensor> {
        let [beta_1, beta_2] = step.betas;
        let clipped = (gradient * step.clip)?;
        moments.first = ((&moments.first * beta_1)? + (&clipped * (1.0 - beta_1))?)?.detach();
        moments.second = ((&moments.second * beta_2)? + (clipped.sqr()? * (1.0 - beta_2))?)?.detach();
        let first = (&moments.first * step.corrections[0])?;
        let second = (&moments.second * step.corrections[1])?;
        let direction = (first / (second.sqrt()? + step.epsilon)?)?;
        Ok(((value * (1.0 - step.rate * step.decay))? - (direction * step.rate)?)?)
    }
}

/// Queries, keys and values, or their gradients.
#[derive(Clone)]
pub(crate) struct Qkv {
    pub q: Tensor,
    pub k: Tensor,
    pub v: Tensor,
}

/// One expert's contribution to the rows that chose it.
pub(crate) struct Share<'a> {
    /// The rows that chose the expert, in rising order.
    pub rows: &'a [u32],
    pub weights: &'a [f32],
    /// The expert's values for those rows, `[rows, width]`, not yet weighted.
    pub values: Tensor,
}

pub(crate) struct CrossEntropy {
    /// Each row's cross-entropy.
    pub losses: Vec<f32>,
    /// Each row's likeliest token.
    pub tops: Vec<u32>,
    pub dlogits: Tensor,
}

pub(crate) struct Divergence {
    /// Each row's KL divergence.
    pub losses: Vec<f32>,
    pub dlogits: Tensor,
}

/// Copies a tensor to another device. The host waits for the first card before the second gets any work, so the two
/// cannot race.
fn by_way_of_the_host(x: &Tensor, device: &Device) -> Result<Tensor> {
    Ok(x.contiguous()?.to_device(&Device::Cpu)?.to_device(device)?)
}

/// A norm over each `size` consecutive numbers: a whole row, or one head of it. Its parameters are f32.
#[derive(Clone)]
pub(crate) struct Norm {
    pub size: usize,
    /// Whether the mean is subtracted, as in LayerNorm but not in RMS norm.
    pub centred: bool,
    pub eps: f32,
    pub weight: Tensor,
    pub bias: Option<Tensor>,
}

/// The rotary cosines and sines, `[position - first, frequency]`, for the span of some positions.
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

/// The normal density at 0, 1 / √(2π).
const NORMAL_PEAK: f32 = 0.398_942_3;

fn soft_cap(x: &Tensor, cap: f32) -> Result<Tensor> {
    Ok(((x / f64::from(cap))?.tanh()? * f64::from(cap))?)
}

fn soft_cap_back(y: &Tensor, cap: f32, dy: &Tensor) -> Result<Tensor> {
    Ok((y.sqr()?.affine(-f64::from(cap).powi(-2), 1.0)? * dy)?)
}

/// [`Backend::sum_of_linears`], with each product computed by itself and then added.
fn sum_in_turn(backend: &(impl Backend + ?Sized), terms: &[(&Tensor, Weight)]) -> Result<Tensor> {
    let mut products = terms.iter().map(|(x, weight)| backend.linear(x, weight));
    let first = products.next().ok_or_else(|| failure!("a sum of products has no terms"))??;
    products.try_fold(first, |sum, product| backend.add(&sum, &product?))
}

/// [`Backend::rope`], from a function that rotates each row of a tensor by the angles of a position.
fn rope_by(qkv: Qkv, attention: &Attention, rotate: impl Fn(&Tensor, &Rope, &[u32]) -> Result<Tensor>) -> Result<Qkv> {
    let Some(rope) = &attention.rope else { return Ok(qkv) };
    let q = rotate(&qkv.q, rope, &attention.layout.query_positions())?;
    let k = rotate(&qkv.k, rope, &attention.layout.positions)?;
    Ok(Qkv { q, k, v: qkv.v })
}

/// Copies to the host only what [`Backend::predict`] gives.
fn pick(
    backend: &(impl Backend + ?Sized),
    logprobs: &Tensor,
    tops: &Tensor,
    tokens: &[Vec<u32>],
) -> Result<Vec<Prediction>> {
    let vocabulary = logprobs.dim(1)? as u32;
    let cells = tokens.iter().zip(0..).flat_map(|(tokens, row)| tokens.iter().map(move |t| row * vocabulary + t));
    let picked = backend.select(&logprobs.reshape(((), 1))?, &cells.collect::<Vec<_>>())?;
    let mut picked = to_host(&picked)?.into_iter();
    let prediction =
        |(tokens, top): (&Vec<u32>, u32)| Prediction { logprobs: picked.by_ref().take(tokens.len()).collect(), top };
    Ok(tokens.iter().zip(download(tops)?).map(prediction).collect())
}

/// The token at which the running sum of probabilities passes `unit`, or the likeliest if rounding leaves it short.
pub(super) fn draw(logprobs: &[f32], mut unit: f64) -> u32 {
    let passed = logprobs.iter().position(|logprob| {
        unit -= f64::from(logprob.exp());
        unit < 0.0
    });
    passed.or_else(|| (0..logprobs.len()).max_by(|&a, &b| logprobs[a].total_cmp(&logprobs[b]))).unwrap_or(0) as u32
}

/// Runs `work` for each index: in parallel if the backend gains by that, and otherwise in turn.
pub(super) fn each<T: Send>(
    backend: &dyn Backend,
    count: usize,
    work: impl Fn(usize) -> Result<T> + Sync,
) -> Result<Vec<T>> {
    if backend.shares_threads() {
        (0..count).into_par_iter().map(&work).collect()
    } else {
        (0..count).map(work).collect()
    }
}

/// Row numbers as a tensor on the device of `like`.
fn indices(rows: &[u32], like: &Tensor) -> Result<Tensor> {
    Ok(Tensor::from_slice(rows, rows.len(), like.device())?)
}

fn select(x: &Tensor, rows: &[u32]) -> Result<Tensor> {
    if is_identity(rows, x.dim(0)?) { Ok(x.clone()) } else { Ok(x.index_select(&indices(rows, x)?, 0)?) }
}

pub(super) fn is_identity(rows: &[u32], total: usize) -> bool {
    rows.len() == total && rows.iter().zip(0..).all(|(&row, i)| row == i)
}

/// A tensor's numbers on the host, in f32.
pub(crate) fn to_host(x: &Tensor) -> Result<Vec<f32>> {
    download(&x.to_dtype(DType::F32)?)
}

/// A tensor's numbers on the host, in their own type. The host waits until the device has done all its work.
pub(crate) fn download<T: WithDType>(x: &Tensor) -> Result<Vec<T>> {
    #[cfg(feature = "emulate-cuda")]
    cuda::emulator::log::note("download", [x]);
    Ok(x.flatten_all()?.to_vec1()?)
}
