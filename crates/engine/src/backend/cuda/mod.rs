//! The CUDA kernel set: the code that launches the kernels in `kernels/`, on a card or on the emulator.
//!
//! Each launch lists the fields of its kernel's struct, in order.

mod attention;
#[cfg(feature = "cuda")]
pub(crate) mod card;
#[cfg(any(feature = "cuda", test))]
pub(crate) mod check;
mod driver;
#[cfg(feature = "emulate-cuda")]
pub(crate) mod emulator;
mod gradients;
mod head_rows;
mod launch;
mod linear;
mod one_pass;
mod recurrence;
#[cfg(feature = "cuda")]
mod staging;
mod tables;
#[cfg(any(feature = "cuda", test))]
mod trials;
#[cfg(any(feature = "cuda", test))]
mod versions;
mod vocabulary;

use std::collections::BTreeSet;

use candle_core::{DType, Device, Tensor};

use super::{
    Backend, CrossEntropy, Divergence, Norm, Portable, Qkv, Rates, Recurred, Weight, by_way_of_the_host, is_identity,
};
use crate::checkpoint::{Activation, Architecture};
use crate::dropout::Mask;
use crate::layout::Attention;
use crate::recurrence::{Recurrence, Taps};
use crate::{Prediction, Result};
use attention::Direction;
use driver::Argument::{self, In, Null, Out, Real, Size};
use driver::{Driver, Grid};
use launch::{Sources, WARP, aligned, alike, check_rows};

pub(crate) struct Cuda {
    driver: Box<dyn Driver>,
    /// The fallback for what the CUDA kernels do not cover.
    portable: Portable,
}

impl Cuda {
    pub(crate) fn new(driver: impl Driver + 'static) -> Self {
        Self { portable: Portable::new(driver.device().clone()), driver: Box::new(driver) }
    }

    /// Normalises `x`, or with `dy`, gives the gradient of `x`.
    fn launch_norm(&self, x: &Tensor, norm: &Norm, dy: Option<&Tensor>) -> Result<Tensor> {
        let x = aligned(x)?;
        let dy = dy.map(|dy| alike(dy, &x)).transpose()?;
        let out = self.empty_like(&x)?;
        let runs = x.elem_count() / norm.size;
        let arguments = [
            In(&x),
            dy.as_ref().map_or(Null, In),
            In(&norm.weight),
            norm.bias.as_ref().map_or(Null, In),
            Out(&out),
            Size(runs),
            Size(norm.size),
            Size(norm.centred.into()),
            Real(norm.eps),
        ];
        let kernel = if dy.is_some() { "norm_back" } else { "norm" };
        self.launch(kernel, x.dtype(), Grid::of_threads(runs * WARP), &arguments)?;
        Ok(out)
    }

    /// Clamps `x` to `±limit`, or with `dy`, gives the gradient of `x`.
    fn launch_clip(&self, x: &Tensor, limit: f32, dy: Option<&Tensor>) -> Result<Tensor> {
        let x = aligned(x)?;
        let dy = dy.map(|dy| alike(dy, &x)).transpose()?;
        let out = self.empty_like(&x)?;
        let arguments = [In(&x), dy.as_ref().map_or(Null, In), Out(&out), Size(x.elem_count()), Real(limit)];
        self.launch("clip", x.dtype(), Grid::of_numbers(&out), &arguments)?;
        Ok(out)
    }
}

/// A sentence for each part of a model that the kernels leave to the portable ones, on a card with this much shared memory.
pub(crate) fn fallbacks(shape: &Architecture, dtype: DType, shared_memory: usize) -> Vec<String> {
    let of_layer = |layer: usize| {
        let head_dim = shape.heads_of(shape.mixer(layer)).value_dim;
        let is_too_wide = |direction| attention::shared_bytes(head_dim, dtype, direction) > shared_memory;
        let part = match shape.delta_rule(layer) {
            Some(rule) => (!recurrence::fits(rule)).then_some("the delta rule"),
            None if is_too_wide(Direction::Forward) => Some("attention"),
            None => is_too_wide(Direction::Backward).then_some("any backward pass of attention"),
        };
        Some(format!(
            "Heads of width {head_dim} are too wide for the CUDA kernels on this card, so {} runs on the slower portable ones.",
            part?
        ))
    };
    (0..shape.layers).filter_map(of_layer).collect::<BTreeSet<_>>().into_iter().collect()
}

/// The fields of `Activation` in elementwise.cuh.
fn gate_arguments(activation: Activation) -> [Argument<'static>; 3] {
    match activation.coefficients() {
        Some((linear, cubic)) => [Size(0), Real(linear), Real(cubic)],
        None => [Size(1), Real(0.0), Real(0.0)],
    }
}

/// The fields of `Mask` in common.cuh, from a mask and its keys on the device.
fn mask_arguments<'a>(mask: Option<(&Mask, &'a Tensor)>) -> [Argument<'a>; 3] {
    match mask {
        Some((mask, keys)) => [In(keys), Size(mask.threshold as usize), Real(mask.scale)],
        None => [Null, Size(0), Real(1.0)],
    }
}

impl Backend for Cuda {
    fn device(&self) -> &Device {
        self.driver.device()
    }

    fn upload(&self, bytes: &[u8], dtype: DType, shape: &[usize]) -> Result<Tensor> {
        self.driver.upload(bytes, dtype, shape)
    }

    fn upload_stack(&self, parts: &[&[u8]], dtype: DType, shape: &[usize]) -> Result<Vec<Tensor>> {
        let stack = self.driver.upload_stack(parts, dtype, shape)?;
        (0..parts.len()).map(|index| Ok(stack.get(index)?)).collect()
    }

    fn upload_ahead(&self, bytes: &[u8], dtype: DType, shape: &[usize]) -> Result<Tensor> {
        self.driver.upload_ahead(bytes, dtype, shape)
    }

    fn wait_for_room(&self) -> Result<()> {
        self.driver.wait_for_room()
    }

    fn holds(&self, x: &Tensor) -> bool {
        self.driver.holds(x)
    }

    fn receive(&self, x: &Tensor) -> Result<Tensor> {
        if self.holds(x) { Ok(x.clone()) } else { self.driver.claim(by_way_of_the_host(x, self.device())?) }
    }

    fn zeros(&self, shape: &[usize], dtype: DType) -> Result<Tensor> {
        self.driver.claim(self.portable.zeros(shape, dtype)?)
    }

    fn convert(&self, x: &Tensor, dtype: DType) -> Result<Tensor> {
        let kernel = match (x.dtype(), dtype) {
            (DType::BF16, DType::F32) => "widen",
            (DType::F32, DType::BF16) => "round",
            _ => return self.portable.convert(x, dtype),
        };
        let x = aligned(x)?;
        let out = self.empty(x.dims(), dtype)?;
        self.launch(kernel, x.dtype(), Grid::of_numbers(&out), &[In(&x), Out(&out), Size(x.elem_count())])?;
        Ok(out)
    }

    fn select(&self, x: &Tensor, rows: &[u32]) -> Result<Tensor> {
        if is_identity(rows, x.dim(0)?) {
            return Ok(x.clone());
        }
        check_rows(rows, x.dim(0)?)?;
        self.gather(x, &self.upload_list(rows)?)
    }

    fn select_back(&self, dy: &Tensor, rows: &[u32], total: usize) -> Result<Tensor> {
        if is_identity(rows, total) {
            return Ok(dy.clone());
        }
        check_rows(rows, total)?;
        self.sum_rows(&aligned(dy)?.unsqueeze(1)?, &Sources::of(self, rows, total)?, dy.dim(1)?, dy.dtype())
    }

    fn queries(&self, x: &Tensor, attention: &Attention) -> Result<Tensor> {
        if is_identity(&attention.layout.queries, x.dim(0)?) {
            return Ok(x.clone());
        }
        self.gather(x, &self.tables(attention)?.queries)
    }

    fn queries_back(&self, dy: &Tensor, attention: &Attention) -> Result<Tensor> {
        if is_identity(&attention.layout.queries, attention.layout.positions.len()) {
            return Ok(dy.clone());
        }
        self.gather(dy, &self.tables(attention)?.query_of_row)
    }

    fn linear(&self, x: &Tensor, weight: &Weight) -> Result<Tensor> {
        Ok(self.products(x, &[weight], x.dtype())?.remove(0))
    }

    fn linears(&self, x: &Tensor, weights: &[&Weight]) -> Result<Vec<Tensor>> {
        self.products(x, weights, x.dtype())
    }

    fn sum_of_linears(&self, terms: &[(&Tensor, Weight)]) -> Result<Tensor> {
        self.sum_of_products(terms)
    }

    fn linear_in_f32(&self, x: &Tensor, weight: &Weight) -> Result<Tensor> {
        Ok(self.products(x, &[weight], DType::F32)?.remove(0))
    }

    fn gram(&self, x: &Tensor, rows: &[u32], train: usize) -> Result<Tensor> {
        check_rows(rows, x.dim(0)?)?;
        let x = aligned(x)?;
        let width = x.dim(1)?;
        let list = self.upload_list(rows)?;
        let centred = self.empty(&[rows.len(), width], DType::F64)?;
        let arguments = [In(&x), In(&list), Out(&centred), Size(rows.len()), Size(train), Size(width)];
        let training = centred.narrow(0, 0, train)?;
        self.launch("centre", x.dtype(), Grid::of_threads(width), &arguments)?;
        self.matmul(&centred, &training.t()?, DType::F64)
    }

    fn add(&self, x: &Tensor, y: &Tensor) -> Result<Tensor> {
        let x = aligned(x)?;
        let out = self.empty_like(&x)?;
        let grid = Grid::of_numbers(&out);
        let count = Size(x.elem_count());
        if y.dims() == [x.dim(1)?] {
            let bias = aligned(&self.convert(y, DType::F32)?)?;
            self.launch("add_bias", x.dtype(), grid, &[In(&x), In(&bias), Out(&out), count, Size(x.dim(1)?)])?;
        } else {
            self.launch("add", x.dtype(), grid, &[In(&x), In(&alike(y, &x)?), Out(&out), count])?;
        }
        Ok(out)
    }

    fn drop_out(&self, x: &Tensor, mask: &Mask) -> Result<Tensor> {
        let width = x.dim(1)?;
        let out = self.empty(&[mask.keys.len(), width], x.dtype())?;
        let x = alike(x, &out)?;
        let keys = self.upload_list(&mask.keys)?;
        let own = [In(&x), Out(&out), Size(out.elem_count()), Size(width)];
        let arguments = [&own[..], &mask_arguments(Some((mask, &keys)))].concat();
        self.launch("drop_out", x.dtype(), Grid::of_numbers(&out), &arguments)?;
        Ok(out)
    }

    fn clip(&self, x: &Tensor, limit: f32) -> Result<Tensor> {
        self.launch_clip(x, limit, None)
    }

    fn clip_back(&self, x: &Tensor, limit: f32, dy: &Tensor) -> Result<Tensor> {
        self.launch_clip(x, limit, Some(dy))
    }

    fn norm(&self, x: &Tensor, norm: &Norm) -> Result<Tensor> {
        self.launch_norm(x, norm, None)
    }

    fn norm_back(&self, x: &Tensor, norm: &Norm, dy: &Tensor) -> Result<Tensor> {
        self.launch_norm(x, norm, Some(dy))
    }

    fn rope(&self, qkv: Qkv, attention: &Attention, reverse: bool) -> Result<Qkv> {
        self.launch_rope(qkv, attention, reverse)
    }

    fn attend(&self, qkv: &Qkv, attention: &Attention) -> Result<Tensor> {
        self.launch_attend(qkv, attention)
    }

    fn attend_back(&self, qkv: &Qkv, attention: &Attention, dy: &Tensor) -> Result<Qkv> {
        self.launch_attend_back(qkv, attention, dy)
    }

    fn attention_weights(&self, qkv: &Qkv, attention: &Attention, queries: &[usize]) -> Result<Vec<Vec<f32>>> {
        self.launch_read_weights(qkv, attention, queries)
    }

    fn convolve(&self, x: &Tensor, weights: &Tensor, taps: &Taps) -> Result<Tensor> {
        self.launch_convolve(x, weights, taps)
    }

    fn recur(&self, qkv: &Qkv, rates: &Rates, recurrence: &Recurrence, from: Option<&Tensor>) -> Result<Recurred> {
        self.launch_recur(qkv, rates, recurrence, from)
    }

    fn recur_back(&self, qkv: &Qkv, rates: &Rates, recurrence: &Recurrence, dy: &Tensor) -> Result<(Qkv, Rates)> {
        self.launch_recur_back(qkv, rates, recurrence, dy)
    }

    fn activate(&self, activation: Activation, x: &Tensor, up: Option<&Tensor>) -> Result<Tensor> {
        let x = aligned(x)?;
        let up = up.map(|up| alike(up, &x)).transpose()?;
        let out = self.empty_like(&x)?;
        let [is_exact, linear, cubic] = gate_arguments(activation);
        let arguments =
            [In(&x), up.as_ref().map_or(Null, In), Out(&out), Size(x.elem_count()), is_exact, linear, cubic];
        self.launch("activate", x.dtype(), Grid::of_numbers(&out), &arguments)?;
        Ok(out)
    }

    fn activate_back(
        &self,
        activation: Activation,
        x: &Tensor,
        up: Option<&Tensor>,
        dy: &Tensor,
    ) -> Result<(Tensor, Option<Tensor>)> {
        let x = aligned(x)?;
        let up = up.map(|up| alike(up, &x)).transpose()?;
        let dy = alike(dy, &x)?;
        let dx = self.empty_like(&x)?;
        let dup = up.as_ref().map(|up| self.empty_like(up)).transpose()?;
        let [is_exact, linear, cubic] = gate_arguments(activation);
        let arguments = [
            In(&x),
            up.as_ref().map_or(Null, In),
            In(&dy),
            Out(&dx),
            dup.as_ref().map_or(Null, Out),
            Size(x.elem_count()),
            is_exact,
            linear,
            cubic,
        ];
        self.launch("activate_back", x.dtype(), Grid::of_numbers(&dx), &arguments)?;
        Ok((dx, dup))
    }

    fn log_softmax(&self, logits: &Tensor) -> Result<Tensor> {
        Ok(self.launch_log_softmax(logits)?.logprobs)
    }

    fn predict(&self, logits: &Tensor, tokens: &[Vec<u32>]) -> Result<Vec<Prediction>> {
        let found = self.launch_log_softmax(logits)?;
        super::pick(self, &found.logprobs, &found.tops, tokens)
    }

    fn draw(&self, logits: &Tensor, units: &[f64]) -> Result<Option<Vec<u32>>> {
        self.launch_draw(logits, units)
    }

    fn cross_entropy(&self, logits: &Tensor, targets: &[u32]) -> Result<CrossEntropy> {
        self.launch_cross_entropy(logits, targets)
    }

    fn divergence(&self, target: &Tensor, logits: &Tensor) -> Result<Divergence> {
        self.launch_divergence(target, logits)
    }
}
