//! The fused, threaded and vectorised kernels. Their activations are f32. They run on rayon's current pool.

mod attention;
mod gemm;
mod narrow;
mod numbers;
mod operands;
mod recurrence;
mod simd;
mod strip;

use std::cell::LazyCell;

use candle_core::{Device, Tensor};

use super::{Angles, Backend, Divergence, Norm, Qkv, Rates, Recurred, Share, Weight, rope_by};
use crate::Result;
use crate::checkpoint::Activation;
use crate::dropout::Mask;
use crate::layout::Attention;
use crate::optimizer::{AdamStep, Moments};
use crate::recurrence::{Recurrence, Taps};
use attention::Inputs;
use numbers::{f32_numbers, map_numbers, map_runs, rows, shaped_like, with_all_numbers, with_numbers};
use operands::{Left, Right, pack_in_bf16_pairs};
use simd::{Isa, dot, exp, inlined, normal, soft_cap, soft_cap_slope, softmax, sum, sum_of};

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Cpu {
    F32,
    /// A product with a frozen weight rounds both operands to bf16, and sums in f32. All else is in f32. This needs
    /// [`Cpu::has_bf16`].
    Bf16,
}

impl Cpu {
    /// Whether this processor has the instructions for [`Cpu::Bf16`].
    pub fn has_bf16() -> bool {
        Isa::has_bf16()
    }
}

/// Writes `x` to `out`, centred if the norm centres, and scaled to unit mean square. Returns the mean that was taken
/// off, and the scale factor.
#[inline(always)]
fn standardise(x: &[f32], norm: &Norm, out: &mut [f32]) -> (f32, f32) {
    let mean = if norm.centred { sum(x) / x.len() as f32 } else { 0.0 };
    for (out, x) in out.iter_mut().zip(x) {
        *out = x - mean;
    }
    let factor = (dot(out, out) / x.len() as f32 + norm.eps).sqrt().recip();
    for out in out {
        *out *= factor;
    }
    (mean, factor)
}

/// The value and slope of `x · sigmoid(a·x + b·x³)`.
#[inline(always)]
fn sigmoid_gated((a, b): (f32, f32), x: f32) -> (f32, f32) {
    let gate = 1.0 / (1.0 + exp(-x * (a + b * x * x)));
    (x * gate, gate + x * gate * (1.0 - gate) * (a + 3.0 * b * x * x))
}

/// The value and slope of the exact GELU.
#[inline(always)]
fn gelu(x: f32) -> (f32, f32) {
    let (distribution, density) = normal(x);
    (x * distribution, distribution + x * density)
}

/// [`Backend::activate`], from a function that gives the activation's value and slope.
fn activate_by(activated: impl Fn(f32) -> (f32, f32) + Sync, x: &Tensor, up: Option<&Tensor>) -> Result<Tensor> {
    match up {
        Some(up) => map_numbers([x, up], inlined!(|[x, up]: [f32; 2]| activated(x).0 * up)),
        None => map_numbers([x], inlined!(|[x]: [f32; 1]| activated(x).0)),
    }
}

/// The gradient of `x` in [`activate_by`], from the same function.
fn activate_back_by(
    activated: impl Fn(f32) -> (f32, f32) + Sync,
    x: &Tensor,
    up: Option<&Tensor>,
    dy: &Tensor,
) -> Result<Tensor> {
    match up {
        Some(up) => map_numbers([x, up, dy], inlined!(|[x, up, dy]: [f32; 3]| activated(x).1 * up * dy)),
        None => map_numbers([x, dy], inlined!(|[x, dy]: [f32; 2]| activated(x).1 * dy)),
    }
}

/// Rows of an even `depth`, as the left operand of a product in bf16.
fn in_bf16_pairs(x: &[f32], depth: usize) -> Vec<f32> {
    rows(x.len() / depth, depth / 2, |row, out| pack_in_bf16_pairs(&x[row * depth..][..depth], out))
}

impl Backend for Cpu {
    fn device(&self) -> &Device {
        &Device::Cpu
    }

    fn shares_threads(&self) -> bool {
        true
    }

    fn mix(&self, shares: &[Share], total: usize) -> Result<Tensor> {
        let width = shares.first().map_or(Ok(1), |share| share.values.dim(1))?;
        let values: Vec<&Tensor> = shares.iter().map(|share| &share.values).collect();
        let sums = with_all_numbers(&values, |values| {
            let mut terms = vec![Vec::new(); total];
            for (share, values) in shares.iter().zip(values) {
                for ((&row, &weight), values) in share.rows.iter().zip(share.weights).zip(values.chunks(width)) {
                    terms[row as usize].push((weight, values));
                }
            }
            let fill = inlined!(|row: usize, out: &mut [f32]| {
                for &(weight, values) in &terms[row] {
                    for (out, value) in out.iter_mut().zip(values) {
                        *out += weight * value;
                    }
                }
            });
            rows(total, width, fill)
        })?;
        Ok(Tensor::from_vec(sums, (total, width), &Device::Cpu)?)
    }

    fn drop_out(&self, x: &Tensor, mask: &Mask) -> Result<Tensor> {
        let fill = inlined!(|row: usize, [x]: [&[f32]; 1], out: &mut [f32]| {
            let key = mask.keys[row];
            for (column, (out, x)) in out.iter_mut().zip(x).enumerate() {
                *out = x * mask.factor(key, column);
            }
        });
        map_runs([x], x.dim(1)?, fill)
    }

    fn soft_cap(&self, x: &Tensor, cap: f32) -> Result<Tensor> {
        map_numbers([x], inlined!(|[x]: [f32; 1]| soft_cap(x, cap)))
    }

    fn soft_cap_back(&self, y: &Tensor, cap: f32, dy: &Tensor) -> Result<Tensor> {
        map_numbers([y, dy], inlined!(|[y, dy]: [f32; 2]| soft_cap_slope(y, cap) * dy))
    }

    fn linear(&self, x: &Tensor, weight: &Weight) -> Result<Tensor> {
        Ok(self.linears(x, &[weight])?.remove(0))
    }

    fn linears(&self, x: &Tensor, weights: &[&Weight]) -> Result<Vec<Tensor>> {
        let (count, depth) = x.dims2()?;
        with_numbers([x], |[x]| {
            // The input is rounded once for all the weights. With an odd depth, the product stays in f32.
            let pairs = LazyCell::new(|| in_bf16_pairs(x, depth));
            let times = |right: Right| gemm::multiply_parallel(Left::new(x, depth), right.t());
            let product = |weight: &&Weight| {
                let numbers = match weight {
                    Weight::Mapped(matrix) => match (self, Right::stored(matrix).t().in_bf16_pairs()) {
                        (Self::Bf16, Some(paired)) => gemm::multiply_parallel(Left::new(&pairs, depth / 2), paired),
                        _ => times(Right::stored(matrix)),
                    },
                    Weight::Loaded(tensor) => {
                        let (storage, layout) = tensor.storage_and_layout();
                        times(Right::strided(f32_numbers(&storage)?, layout)?)
                    }
                };
                let outputs = numbers.len() / count;
                Ok(Tensor::from_vec(numbers, (count, outputs), &Device::Cpu)?)
            };
            weights.iter().map(product).collect()
        })?
    }

    fn linear_in_f32(&self, x: &Tensor, weight: &Weight) -> Result<Tensor> {
        Self::F32.linear(x, weight)
    }

    fn outer(&self, a: &Tensor, b: &Tensor) -> Result<Tensor> {
        let shape = (a.dim(1)?, b.dim(1)?);
        let numbers =
            with_numbers([a, b], |[a, b]| gemm::multiply_parallel(Left::new(a, shape.0).t(), Right::new(b, shape.1)))?;
        Ok(Tensor::from_vec(numbers, shape, &Device::Cpu)?)
    }

    fn add(&self, x: &Tensor, y: &Tensor) -> Result<Tensor> {
        let width = x.dim(1)?;
        with_numbers([y], |[y]| {
            let fill = inlined!(|row: usize, [x]: [&[f32]; 1], out: &mut [f32]| {
                for ((out, x), y) in out.iter_mut().zip(x).zip(&y[row * width % y.len()..][..x.len()]) {
                    *out = x + y;
                }
            });
            map_runs([x], width, fill)
        })?
    }

    fn scale(&self, x: &Tensor, row: &Tensor) -> Result<Tensor> {
        with_numbers([row], |[factors]| {
            let fill = inlined!(|_: usize, [x]: [&[f32]; 1], out: &mut [f32]| {
                for ((out, x), factor) in out.iter_mut().zip(x).zip(factors) {
                    *out = x * factor;
                }
            });
            map_runs([x], factors.len(), fill)
        })?
    }

    fn norm(&self, x: &Tensor, norm: &Norm) -> Result<Tensor> {
        let bias = norm.bias.as_ref().map(Tensor::to_vec1::<f32>).transpose()?;
        with_numbers([&norm.weight], |[weight]| {
            let fill = inlined!(|_: usize, [x]: [&[f32]; 1], out: &mut [f32]| {
                standardise(x, norm, out);
                for (out, weight) in out.iter_mut().zip(&weight[..x.len()]) {
                    *out *= weight;
                }
                let Some(bias) = &bias else { return };
                for (out, bias) in out.iter_mut().zip(&bias[..x.len()]) {
                    *out += bias;
                }
            });
            map_runs([x], norm.size, fill)
        })?
    }

    fn norm_back(&self, x: &Tensor, norm: &Norm, dy: &Tensor) -> Result<Tensor> {
        with_numbers([&norm.weight], |[weight]| {
            let fill = inlined!(|_: usize, [x, dy]: [&[f32]; 2], out: &mut [f32]| {
                let (centre, factor) = standardise(x, norm, out);
                let standard = inlined!(|x: f32| (x - centre) * factor);
                for ((weighted, dy), weight) in out.iter_mut().zip(dy).zip(&weight[..x.len()]) {
                    *weighted = dy * weight;
                }
                let along = sum_of(out, x, inlined!(|weighted: f32, x: f32| weighted * standard(x))) / norm.size as f32;
                let mean = if norm.centred { sum(out) / norm.size as f32 } else { 0.0 };
                for (out, &x) in out.iter_mut().zip(x) {
                    *out = (*out - mean - standard(x) * along) * factor;
                }
            });
            map_runs([x, dy], norm.size, fill)
        })?
    }

    fn rope(&self, qkv: Qkv, attention: &Attention, reverse: bool) -> Result<Qkv> {
        rope_by(qkv, attention, |x, rope, positions| {
            let angles = Angles::new(rope, positions, reverse);
            let pairs = rope.frequencies.len();
            let head_dim = attention.head_dim;
            let fill = inlined!(|row: usize, [x]: [&[f32]; 1], out: &mut [f32]| {
                let start = (positions[row] - angles.first) as usize * pairs;
                let cos = &angles.cos[start..][..pairs];
                let sin = &angles.sin[start..][..pairs];
                for (head, out) in x.chunks_exact(head_dim).zip(out.chunks_exact_mut(head_dim)) {
                    let (rotary, rest) = head.split_at(2 * pairs);
                    let (out, out_rest) = out.split_at_mut(2 * pairs);
                    let (low, high) = rotary.split_at(pairs);
                    let (out_low, out_high) = out.split_at_mut(pairs);
                    for i in 0..pairs {
                        out_low[i] = low[i] * cos[i] - high[i] * sin[i];
                        out_high[i] = high[i] * cos[i] + low[i] * sin[i];
                    }
                    for (out, x) in out_rest.iter_mut().zip(rest) {
                        *out = *x;
                    }
                }
            });
            map_runs([x], x.dim(1)?, fill)
        })
    }

    fn attend(&self, qkv: &Qkv, attention: &Attention) -> Result<Tensor> {
        shaped_like(
            with_numbers([&qkv.q, &qkv.k, &qkv.v], |[q, k, v]| Inputs { q, k, v, attention }.forward())?,
            &qkv.q,
        )
    }

    fn attend_back(&self, qkv: &Qkv, attention: &Attention, dy: &Tensor) -> Result<Qkv> {
        let [q, k, v] =
            with_numbers([&qkv.q, &qkv.k, &qkv.v, dy], |[q, k, v, dy]| Inputs { q, k, v, attention }.backward(dy))?;
        Ok(Qkv { q: shaped_like(q, &qkv.q)?, k: shaped_like(k, &qkv.k)?, v: shaped_like(v, &qkv.v)? })
    }

    fn convolve(&self, x: &Tensor, weights: &Tensor, taps: &Taps) -> Result<Tensor> {
        let width = x.dim(1)?;
        let sums = with_numbers([x, weights], |[x, weights]| {
            let fill = inlined!(|row: usize, out: &mut [f32]| {
                for term in taps.terms_of(row) {
                    let x = &x[taps.sources[term] as usize * width..][..width];
                    let weights = &weights[taps.taps[term] as usize * width..][..width];
                    for ((out, x), weight) in out.iter_mut().zip(x).zip(weights) {
                        *out += weight * x;
                    }
                }
            });
            rows(taps.outputs(), width, fill)
        })?;
        Ok(Tensor::from_vec(sums, (taps.outputs(), width), &Device::Cpu)?)
    }

    fn recur(&self, qkv: &Qkv, rates: &Rates, recurrence: &Recurrence, from: Option<&Tensor>) -> Result<Recurred> {
        recurrence::forward(qkv, rates, recurrence, from)
    }

    fn recur_back(&self, qkv: &Qkv, rates: &Rates, recurrence: &Recurrence, dy: &Tensor) -> Result<(Qkv, Rates)> {
        recurrence::backward(qkv, rates, recurrence, dy)
    }

    fn sigmoid_gate(&self, gate: &Tensor, x: &Tensor) -> Result<Tensor> {
        map_numbers([gate, x], inlined!(|[gate, x]: [f32; 2]| x / (1.0 + exp(-gate))))
    }

    fn sigmoid_gate_back(&self, gate: &Tensor, x: &Tensor, dy: &Tensor) -> Result<(Tensor, Tensor)> {
        let dx = self.sigmoid_gate(gate, dy)?;
        let dgate = map_numbers([gate, x, &dx], inlined!(|[gate, x, dx]: [f32; 3]| x * dx / (1.0 + exp(gate))))?;
        Ok((dgate, dx))
    }

    fn activate(&self, activation: Activation, x: &Tensor, up: Option<&Tensor>) -> Result<Tensor> {
        match activation.coefficients() {
            Some(shape) => activate_by(inlined!(|x| sigmoid_gated(shape, x)), x, up),
            None => activate_by(gelu, x, up),
        }
    }

    fn activate_back(
        &self,
        activation: Activation,
        x: &Tensor,
        up: Option<&Tensor>,
        dy: &Tensor,
    ) -> Result<(Tensor, Option<Tensor>)> {
        let dx = match activation.coefficients() {
            Some(shape) => activate_back_by(inlined!(|x| sigmoid_gated(shape, x)), x, up, dy)?,
            None => activate_back_by(gelu, x, up, dy)?,
        };
        let dup = up.map(|_| self.activate(activation, x, Some(dy))).transpose()?;
        Ok((dx, dup))
    }

    fn log_softmax(&self, logits: &Tensor) -> Result<Tensor> {
        let fill = inlined!(|_: usize, [logits]: [&[f32]; 1], out: &mut [f32]| {
            out.copy_from_slice(logits);
            let total = softmax(out);
            for (out, logit) in out.iter_mut().zip(logits) {
                *out = logit - total;
            }
        });
        map_runs([logits], logits.dim(1)?, fill)
    }

    fn divergence(&self, target: &Tensor, logits: &Tensor) -> Result<Divergence> {
        let (count, width) = logits.dims2()?;
        let divergences = vec![std::sync::OnceLock::new(); count];
        let fill = inlined!(|row: usize, [target, logits]: [&[f32]; 2], out: &mut [f32]| {
            let mut wanted = target.to_vec();
            out.copy_from_slice(logits);
            let shift = softmax(out) - softmax(&mut wanted);
            for (((out, term), target), logit) in out.iter_mut().zip(&mut wanted).zip(target).zip(logits) {
                *out -= *term;
                *term *= target - logit + shift;
            }
            divergences[row].get_or_init(|| sum(&wanted));
        });
        let dlogits = map_runs([target, logits], width, fill)?;
        Ok(Divergence { losses: divergences.into_iter().filter_map(|row| row.into_inner()).collect(), dlogits })
    }

    fn sum_of_squares(&self, tensors: &[&Tensor]) -> Result<f64> {
        let squares = |[numbers]: [&[f32]; 1]| numbers.iter().map(|&x| f64::from(x).powi(2)).sum::<f64>();
        tensors.iter().map(|tensor| with_numbers([tensor], squares)).sum()
    }

    fn adam(&self, step: &AdamStep, value: &Tensor, gradient: &Tensor, moments: &mut Moments) -> Result<Tensor> {
        let [beta_1, beta_2] = step.betas.map(|beta| beta as f32);
        let [rest_1, rest_2] = step.betas.map(|beta| (1.0 - beta) as f32);
        let [correction_1, correction_2] = step.corrections.map(|correction| correction as f32);
        let [clip, epsilon, rate, decay] = [step.clip, step.epsilon, step.rate, step.decay].map(|x| x as f32);
        let first = inlined!(|[mean, gradient]: [f32; 2]| beta_1 * mean + rest_1 * (clip * gradient));
        let second = inlined!(|[mean, gradient]: [f32; 2]| beta_2 * mean + rest_2 * (clip * gradient).powi(2));
        let moved = inlined!(|[value, first, second]: [f32; 3]| {
            let direction = first * correction_1 / ((second * correction_2).sqrt() + epsilon);
            value - rate * (direction + decay * value)
        });
        moments.first = map_numbers([&moments.first, gradient], first)?;
        moments.second = map_numbers([&moments.second, gradient], second)?;
        map_numbers([value, &moments.first, &moments.second], moved)
    }
}
