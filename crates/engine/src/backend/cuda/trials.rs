//! A small case for every CUDA kernel, on which it must agree with the CPU's. `check.rs` runs them on the user's card.
//!
//! Inputs are exact in bf16. Each case comes after those of the other kernels that it needs, so the first that fails
//! names the culprit.

use std::sync::OnceLock;

use candle_core::{DType, Tensor};

use super::head_rows::WIDTHS as HEAD_WIDTHS;
use crate::backend::{Backend, Norm, Qkv, Rates, Weight, noise};
use crate::checkpoint::{Activation, DeltaRule, Rope};
use crate::dropout::Mask;
use crate::layout::{Attention, Cut, Layout, NONE};
use crate::recurrence::Recurrence;
use crate::{CutMode, Result};

/// A trunk that spans three tiles of keys, and two branches from it.
const TRUNK: u32 = 70;
const BRANCH: u32 = 5;
const ROWS: usize = 80;
/// Kernels load four numbers at once where a row's width allows that, and otherwise one.
const WIDTHS: [usize; 2] = [264, 10];
/// More tokens than a block of the vocabulary's kernels has threads.
const VOCABULARY: usize = 2100;

/// A kernel set, with the type of its activations.
pub(super) struct Side<'a> {
    pub backend: &'a dyn Backend,
    pub dtype: DType,
}

/// Some kernels, by the starts of their names, and the work that gives their outputs.
pub(super) struct Trial {
    pub kernels: &'static [&'static str],
    pub outputs: fn(&Side) -> Result<Vec<Tensor>>,
}

pub(super) const TRIALS: &[Trial] = &[
    Trial { kernels: &["round", "widen"], outputs: conversions },
    Trial { kernels: &["add"], outputs: sums },
    Trial { kernels: &["clip"], outputs: clipping },
    Trial { kernels: &["drop_out"], outputs: dropout },
    Trial { kernels: &["activate"], outputs: activations },
    Trial { kernels: &["gather", "sum_rows"], outputs: selections },
    Trial { kernels: &["norm"], outputs: norms },
    Trial { kernels: &["cuBLAS"], outputs: products },
    Trial { kernels: &["cuBLAS"], outputs: stacked_products },
    Trial { kernels: &["split"], outputs: split_products },
    Trial { kernels: &["the second stream"], outputs: fetching_ahead },
    Trial { kernels: &["centre"], outputs: gram },
    Trial { kernels: &["rope"], outputs: rotation },
    Trial { kernels: &["one_pass"], outputs: attention_in_one_pass },
    Trial { kernels: &["join_spans"], outputs: decoding },
    Trial { kernels: &["attend"], outputs: attention },
    Trial { kernels: &["attend_back", "sum_rows"], outputs: attention_back },
    Trial { kernels: &["query_gradients", "key_gradients"], outputs: gradients_on_tensor_cores },
    Trial { kernels: &["read_weights"], outputs: attention_weights },
    Trial { kernels: &["convolve"], outputs: convolution },
    Trial { kernels: &["recur"], outputs: recurrence },
    Trial { kernels: &["recur_back"], outputs: recurrence_back },
    Trial { kernels: &["log_softmax"], outputs: softmax },
    Trial { kernels: &["draw"], outputs: sampling },
    Trial { kernels: &["cross_entropy", "divergence"], outputs: losses },
];

impl Side<'_> {
    fn in_f32(&self, shape: &[usize], seed: u64) -> Result<Tensor> {
        self.upload(&noise(shape, seed)?)
    }

    fn activations(&self, shape: &[usize], seed: u64) -> Result<Tensor> {
        self.upload(&noise(shape, seed)?.to_dtype(self.dtype)?)
    }

    fn upload(&self, x: &Tensor) -> Result<Tensor> {
        let mut bytes = Vec::new();
        x.write_bytes(&mut bytes)?;
        self.backend.upload(&bytes, x.dtype(), x.dims())
    }

    /// The outputs of some work on two inputs, at each of [`WIDTHS`].
    fn at_each_width(&self, work: impl Fn(&Tensor, &Tensor, usize) -> Result<Vec<Tensor>>) -> Result<Vec<Tensor>> {
        let at = |width: usize| work(&self.activations(&[7, width], 1)?, &self.activations(&[7, width], 2)?, width);
        Ok(WIDTHS.into_iter().map(at).collect::<Result<Vec<_>>>()?.concat())
    }

    fn qkv(&self, [of_queries, of_keys]: [usize; 2]) -> Result<Qkv> {
        let [k, v] = [2, 3].map(|seed| self.activations(&[ROWS, of_keys], seed));
        Ok(Qkv { q: self.activations(&[ROWS, of_queries], 1)?, k: k?, v: v? })
    }
}

fn on_host<T: candle_core::WithDType>(numbers: Vec<T>) -> Result<Tensor> {
    Ok(Tensor::new(numbers, &candle_core::Device::Cpu)?)
}

fn conversions(side: &Side) -> Result<Vec<Tensor>> {
    let rounded = side.backend.convert(&side.in_f32(&[7, 10], 1)?, side.dtype)?;
    Ok(vec![rounded, side.backend.convert(&side.activations(&[7, 10], 2)?, DType::F32)?])
}

fn sums(side: &Side) -> Result<Vec<Tensor>> {
    side.at_each_width(|x, y, width| {
        Ok(vec![side.backend.add(x, y)?, side.backend.add(x, &side.in_f32(&[width], 3)?)?])
    })
}

fn clipping(side: &Side) -> Result<Vec<Tensor>> {
    side.at_each_width(|x, dy, _| Ok(vec![side.backend.clip(x, 0.75)?, side.backend.clip_back(x, 0.75, dy)?]))
}

fn dropout(side: &Side) -> Result<Vec<Tensor>> {
    side.at_each_width(|x, _, _| Ok(vec![side.backend.drop_out(x, &Mask::new(0.25, (0..7).collect()))?]))
}

fn activations(side: &Side) -> Result<Vec<Tensor>> {
    side.at_each_width(|x, y, _| {
        let mut outputs = Vec::new();
        for (activation, up) in [(Activation::Silu, Some(y)), (Activation::TanhGelu, None), (Activation::Gelu, None)] {
            let (dx, dup) = side.backend.activate_back(activation, x, up, y)?;
            outputs.extend([side.backend.activate(activation, x, up)?, dx].into_iter().chain(dup));
        }
        Ok(outputs)
    })
}

fn selections(side: &Side) -> Result<Vec<Tensor>> {
    let rows = [4, 0, 4, 2, 4, 6, 0];
    side.at_each_width(|x, dy, _| Ok(vec![side.backend.select(x, &rows)?, side.backend.select_back(dy, &rows, 8)?]))
}

fn norms(side: &Side) -> Result<Vec<Tensor>> {
    side.at_each_width(|x, dy, size| {
        let mut outputs = Vec::new();
        for centred in [false, true] {
            let bias = centred.then(|| side.in_f32(&[size], 4)).transpose()?;
            let norm = Norm { size, centred, eps: 0.01, weight: side.in_f32(&[size], 3)?, bias };
            outputs.extend([side.backend.norm(x, &norm)?, side.backend.norm_back(x, &norm, dy)?]);
        }
        Ok(outputs)
    })
}

fn products(side: &Side) -> Result<Vec<Tensor>> {
    side.at_each_width(|x, _, width| {
        let plain = Weight::Loaded(side.activations(&[24, width], 3)?);
        let transposed = Weight::Loaded(side.activations(&[width, 24], 3)?.t()?);
        Ok(vec![
            side.backend.linear(x, &plain)?,
            side.backend.linear(x, &transposed)?,
            side.backend.linear_in_f32(x, &plain)?,
        ])
    })
}

/// An input times a stack of three weights, and then the backward pass of two of those products.
fn through_a_stack(side: &Side, x: &Tensor, dy: &Tensor) -> Result<Vec<Tensor>> {
    let shape = [dy.dim(1)?, x.dim(1)?];
    let mut bytes = Vec::new();
    noise(&[3, shape[0], shape[1]], 3)?.to_dtype(side.dtype)?.write_bytes(&mut bytes)?;
    let parts: Vec<&[u8]> = bytes.chunks(bytes.len() / 3).collect();
    let stack = side.backend.upload_stack(&parts, side.dtype, &shape)?;
    let stack: Vec<Weight> = stack.into_iter().map(Weight::Loaded).collect();
    let mut outputs = side.backend.linears(x, &stack.iter().collect::<Vec<_>>())?;
    outputs.push(side.backend.sum_of_linears(&[(dy, stack[2].t()?), (dy, stack[1].t()?)])?);
    Ok(outputs)
}

fn stacked_products(side: &Side) -> Result<Vec<Tensor>> {
    side.at_each_width(|x, _, _| through_a_stack(side, x, &side.activations(&[7, 24], 2)?))
}

/// Thirds are not exact in bf16, so these products are right only if their remainders count.
fn split_products(side: &Side) -> Result<Vec<Tensor>> {
    let thirds = |width: usize, seed: u64| side.upload(&(noise(&[7, width], seed)? / 3.0)?);
    let x = thirds(264, 1)?;
    let mut outputs = through_a_stack(side, &x, &thirds(24, 4)?)?;
    outputs.push(side.backend.linear(&x, &Weight::Loaded(side.activations(&[24, 264], 2)?))?);
    Ok(outputs)
}

/// Weights that are uploaded ahead, each while the one before is in use and after the one before that is freed.
fn fetching_ahead(side: &Side) -> Result<Vec<Tensor>> {
    let x = side.activations(&[7, 264], 1)?;
    let product = |seed: u64| {
        let mut bytes = Vec::new();
        noise(&[264, 264], seed)?.to_dtype(side.dtype)?.write_bytes(&mut bytes)?;
        side.backend.wait_for_room()?;
        side.backend.linear(&x, &Weight::Loaded(side.backend.upload_ahead(&bytes, side.dtype, &[264, 264])?))
    };
    (2..6).map(product).collect()
}

fn gram(side: &Side) -> Result<Vec<Tensor>> {
    side.at_each_width(|x, _, _| Ok(vec![side.backend.gram(x, &[6, 1, 3, 0, 1], 4)?]))
}

/// A tree of rows, in which some queries have a cut of each of these modes.
fn tree(modes: &[CutMode]) -> Layout {
    let position = |row: u32| if row < TRUNK { row } else { (row - TRUNK) % BRANCH + 41 };
    let parent = |row: u32| if position(row) == 41 { 40 } else { row.checked_sub(1).unwrap_or(NONE) };
    let rows = || 0..ROWS as u32;
    let mut layout = Layout::new(rows().map(position).collect(), rows().map(parent).collect(), rows().collect());
    layout.cuts.extend(modes.iter().zip([40, 50, 65]).map(|(&mode, query)| Cut { query, keys: vec![0, 7, 33], mode }));
    layout
}

/// Attention with two heads that share their keys, and no option.
fn plain_attention(layout: Layout, head_dim: usize) -> Attention {
    let frequencies = (0..head_dim as i32 / 2).map(|pair| 0.7f32.powi(pair)).collect();
    Attention {
        layout,
        recurrence: None,
        heads: 2,
        kv_heads: 1,
        head_dim,
        window: usize::MAX,
        scale: 1.5 / (head_dim as f32).sqrt(),
        score_cap: None,
        rope: Some(Rope { frequencies, amplitude: 1.2 }),
        dropout: None,
        scratch: 1 << 28,
        prepared: OnceLock::new(),
    }
}

/// Attention with cuts, a window, a cap and dropout.
fn attention_with_options(head_dim: usize, modes: &[CutMode]) -> Attention {
    let (window, dropout) = (60, Some(Mask::new(0.25, (0..ROWS as u32).collect())));
    let plain = plain_attention(tree(modes).in_segments(window), head_dim);
    // With no scratch memory, `attend_back` takes one segment at a time, and `key_gradients` divides no chunk of keys.
    Attention { window, score_cap: Some(3.0), dropout, scratch: 0, ..plain }
}

/// Attention with wide heads, and with every option and heads of an odd size. Mass-matched cuts send both to `attention.cuh`.
fn attentions() -> [Attention; 2] {
    [
        plain_attention(tree(&[CutMode::MassMatched]).in_segments(usize::MAX), 64),
        attention_with_options(10, &[CutMode::Renormalize, CutMode::Drop, CutMode::MassMatched]),
    ]
}

/// Attention for `one_pass.cuh` and `gradients.cuh`: with heads of each width, with more heads than one block takes, and
/// with every option that they have.
fn unmatched_attentions() -> impl Iterator<Item = Attention> {
    let plain = |head_dim: usize| plain_attention(tree(&[]).in_segments(usize::MAX), head_dim);
    let with_many_heads = Attention { heads: 6, kv_heads: 2, ..plain(16) };
    let with_options = attention_with_options(8, &[CutMode::Renormalize, CutMode::Drop]);
    HEAD_WIDTHS.into_iter().map(plain).chain([with_many_heads, with_options])
}

fn in_each(
    side: &Side,
    attentions: impl IntoIterator<Item = Attention>,
    work: impl Fn(Qkv, &Attention) -> Result<Vec<Tensor>>,
) -> Result<Vec<Tensor>> {
    let of = |attention: Attention| {
        work(side.qkv([attention.heads, attention.kv_heads].map(|heads| heads * attention.head_dim))?, &attention)
    };
    Ok(attentions.into_iter().map(of).collect::<Result<Vec<_>>>()?.concat())
}

fn rotation(side: &Side) -> Result<Vec<Tensor>> {
    in_each(side, attentions(), |qkv, attention| {
        Ok(vec![side.backend.rope(qkv.clone(), attention, false)?.q, side.backend.rope(qkv, attention, true)?.k])
    })
}

fn attention_in_one_pass(side: &Side) -> Result<Vec<Tensor>> {
    in_each(side, unmatched_attentions(), |qkv, attention| Ok(vec![side.backend.attend(&qkv, attention)?]))
}

/// One query on enough keys to be divided among blocks.
fn decoding(side: &Side) -> Result<Vec<Tensor>> {
    const KEYS: u32 = 600;
    let parents = (0..KEYS).map(|row| row.checked_sub(1).unwrap_or(NONE)).collect();
    let layout = Layout::new((0..KEYS).collect(), parents, vec![KEYS - 1]).in_segments(usize::MAX);
    let [k, v] = [2, 3].map(|seed| side.activations(&[KEYS as usize, 16], seed));
    let qkv = Qkv { q: side.activations(&[1, 32], 1)?, k: k?, v: v? };
    Ok(vec![side.backend.attend(&qkv, &plain_attention(layout, 16))?])
}

fn attention(side: &Side) -> Result<Vec<Tensor>> {
    in_each(side, attentions(), |qkv, attention| Ok(vec![side.backend.attend(&qkv, attention)?]))
}

fn gradients_of(side: &Side, attentions: impl IntoIterator<Item = Attention>) -> Result<Vec<Tensor>> {
    in_each(side, attentions, |qkv, attention| {
        let Qkv { q, k, v } = side.backend.attend_back(&qkv, attention, &side.activations(qkv.q.dims(), 4)?)?;
        Ok(vec![q, k, v])
    })
}

fn attention_back(side: &Side) -> Result<Vec<Tensor>> {
    gradients_of(side, attentions())
}

fn gradients_on_tensor_cores(side: &Side) -> Result<Vec<Tensor>> {
    gradients_of(side, unmatched_attentions())
}

fn attention_weights(side: &Side) -> Result<Vec<Tensor>> {
    in_each(side, attentions(), |qkv, attention| {
        side.backend.attention_weights(&qkv, attention, &[40, 65, ROWS - 1])?.into_iter().map(on_host).collect()
    })
}

/// A delta rule on the tree, with its inputs. Powers of two keep the keys exact in bf16, and shorter than 1.
fn delta_rule(side: &Side) -> Result<(Qkv, Rates, Recurrence)> {
    let rule =
        DeltaRule { heads: 2, key_heads: 1, key_dim: 16, value_dim: 8, convolution: 4, largest_beta: 2.0, eps: 0.0 };
    let k = side.upload(&(noise(&[ROWS, 16], 2)? / 8.0)?.to_dtype(side.dtype)?)?;
    let sizes = |seed: u64, factor: f64| side.upload(&(noise(&[ROWS, 2], seed)?.abs()? * factor)?);
    let rates = Rates { log_decay: sizes(5, -0.05)?, beta: sizes(6, 0.4)? };
    Ok((Qkv { k, ..side.qkv([16, 16])? }, rates, Recurrence::new(rule, &tree(&[CutMode::Drop]), &[], 1 << 28)))
}

fn convolution(side: &Side) -> Result<Vec<Tensor>> {
    let (Qkv { v, .. }, _, recurrence) = delta_rule(side)?;
    Ok(vec![side.backend.convolve(&v, &side.in_f32(&[4, 16], 4)?, &recurrence.taps)?])
}

fn recurrence(side: &Side) -> Result<Vec<Tensor>> {
    let (qkv, rates, recurrence) = delta_rule(side)?;
    Ok(vec![side.backend.recur(&qkv, &rates, &recurrence, None)?.outputs])
}

fn recurrence_back(side: &Side) -> Result<Vec<Tensor>> {
    let (qkv, rates, recurrence) = delta_rule(side)?;
    let (Qkv { q, k, v }, rates) =
        side.backend.recur_back(&qkv, &rates, &recurrence, &side.activations(&[ROWS, 16], 4)?)?;
    Ok(vec![q, k, v, rates.log_decay, rates.beta])
}

fn softmax(side: &Side) -> Result<Vec<Tensor>> {
    let logits = side.in_f32(&[3, VOCABULARY], 1)?;
    let tops = side.backend.predict(&logits, &[vec![0], vec![0], vec![0]])?.iter().map(|found| found.top).collect();
    Ok(vec![side.backend.log_softmax(&logits)?, on_host(tops)?])
}

fn sampling(side: &Side) -> Result<Vec<Tensor>> {
    let tokens = side.backend.draw(&side.in_f32(&[3, VOCABULARY], 1)?, &[0.02, 0.41, 0.97])?;
    Ok(vec![on_host(tokens.unwrap_or(vec![NONE; 3]))?])
}

fn losses(side: &Side) -> Result<Vec<Tensor>> {
    let logits = side.in_f32(&[3, VOCABULARY], 1)?;
    let entropy = side.backend.cross_entropy(&logits, &[0, 1000, VOCABULARY as u32 - 1])?;
    let divergence = side.backend.divergence(&side.in_f32(&[3, VOCABULARY], 2)?, &logits)?;
    Ok(vec![
        on_host(entropy.losses)?,
        on_host(entropy.tops)?,
        entropy.dlogits,
        on_host(divergence.losses)?,
        divergence.dlogits,
    ])
}
