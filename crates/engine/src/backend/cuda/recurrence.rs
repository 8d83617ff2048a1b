//! Launches `kernels/recurrence.cuh`. The delta rule's kernels read and write f32, whatever the model's precision.

use std::ops::Range;

use candle_core::{DType, Tensor};

use super::Cuda;
use super::driver::Argument::{self, In, Null, Out, Real, Size};
use super::driver::Grid;
use super::launch::{WARP, aligned};
use crate::Result;
use crate::backend::recurred::Sums;
use crate::backend::{Backend, Qkv, Rates, Recurred};
use crate::checkpoint::DeltaRule;
use crate::error::failure;
use crate::recurrence::{Recurrence, Step, Taps};

/// `PER_LANE` in recurrence.cuh.
const PER_LANE: usize = 16;
/// How many vectors of each width the backward pass holds for a step of a head, with those that add them up by row.
const VECTORS: usize = 6;

/// Whether a kernel's threads hold the columns of the states, or their rows.
#[derive(Clone, Copy)]
enum Lines {
    Columns,
    Rows,
}

/// What every kernel of the delta rule reads.
struct Inputs<'a> {
    qkv: Qkv,
    rates: Rates,
    recurrence: &'a Recurrence,
    /// The steps, four numbers to each, and where each tour starts among them.
    lists: &'a [Tensor; 2],
}

/// Whether one warp can hold a column and a row of a state.
pub(super) fn fits(rule: DeltaRule) -> bool {
    rule.key_dim.max(rule.value_dim) <= WARP * PER_LANE
}

/// A step as `Step` in recurrence.cuh has it.
fn packed(&Step { row, query, keep, is_cut, resumes, saves }: &Step) -> [u32; 4] {
    [row, query, keep, u32::from(is_cut) | u32::from(resumes) << 1 | u32::from(saves) << 2]
}

impl Cuda {
    pub(super) fn launch_convolve(&self, x: &Tensor, weights: &Tensor, taps: &Taps) -> Result<Tensor> {
        let (rows, width) = x.dims2()?;
        let has_weights = weights.dim(1)? == width && taps.taps.iter().max() < Some(&(weights.dim(0)? as u32));
        if rows != taps.inputs || !has_weights {
            return Err(failure!("{x:?} and {weights:?} do not fit their convolution"));
        }
        let [starts, sources, numbers] =
            self.sent_once(&taps.prepared, || self.upload_lists([&taps.starts, &taps.sources, &taps.taps]))?;
        let (x, weights) = (aligned(x)?, aligned(weights)?);
        let out = self.empty(&[taps.outputs(), width], x.dtype())?;
        let arguments = [
            In(&x),
            In(&weights),
            In(starts),
            In(sources),
            In(numbers),
            Out(&out),
            Size(out.elem_count()),
            Size(width),
        ];
        self.launch("convolve", x.dtype(), Grid::of_numbers(&out), &arguments)?;
        Ok(out)
    }

    pub(super) fn launch_recur(
        &self,
        qkv: &Qkv,
        rates: &Rates,
        recurrence: &Recurrence,
        from: Option<&Tensor>,
    ) -> Result<Recurred> {
        let Recurrence { rule, queries, kept, ref tours, .. } = *recurrence;
        if !fits(rule) {
            return self.portable.recur(qkv, rates, recurrence, from);
        }
        let inputs = self.recurrence_inputs(qkv, rates, recurrence)?;
        let from = from.map(|from| self.checked(from, tours.len(), rule.state_size())).transpose()?;
        let outputs = self.empty(&[queries, rule.heads * rule.value_dim], DType::F32)?;
        let states = (kept > 0).then(|| self.empty(&[kept, rule.state_size()], DType::F32)).transpose()?;
        let own = [from.as_ref().map_or(Null, In), Out(&outputs), states.as_ref().map_or(Null, Out), Null];
        self.sweep("recur", &inputs, 0..tours.len(), Lines::Columns, &own)?;
        Ok(Recurred { outputs: self.convert(&outputs, qkv.v.dtype())?, states })
    }

    pub(super) fn launch_recur_back(
        &self,
        qkv: &Qkv,
        rates: &Rates,
        recurrence: &Recurrence,
        dy: &Tensor,
    ) -> Result<(Qkv, Rates)> {
        let DeltaRule { heads, key_dim, value_dim, .. } = recurrence.rule;
        if !fits(recurrence.rule) {
            return self.portable.recur_back(qkv, rates, recurrence, dy);
        }
        let inputs = self.recurrence_inputs(qkv, rates, recurrence)?;
        let dy = self.checked(dy, recurrence.queries, heads * value_dim)?;
        let mut sums = Sums::new(self, recurrence, qkv, rates)?;
        for tours in recurrence.waves(|wave| wave.steps * heads * VECTORS * (key_dim + value_dim) * size_of::<f32>()) {
            let steps = &recurrence.steps[recurrence.tours[tours.start].start..recurrence.tours[tours.end - 1].end];
            let by_step = |width: usize| self.empty(&[steps.len(), heads * width], DType::F32);
            let sweep =
                |kernel: &str, lines: Lines, own: &[Argument]| self.sweep(kernel, &inputs, tours.clone(), lines, own);

            let errors = by_step(value_dim)?;
            sweep("recur", Lines::Columns, &[Null, Null, Null, Out(&errors)])?;
            let (dv, beta_terms) = (by_step(value_dim)?, by_step(value_dim)?);
            sweep("recur_back_values", Lines::Columns, &[In(&dy), In(&errors), Out(&dv), Out(&beta_terms)])?;
            let (dq, dk_read) = (by_step(key_dim)?, by_step(key_dim)?);
            sweep("recur_back_queries", Lines::Rows, &[In(&dy), In(&errors), In(&dv), Out(&dq), Out(&dk_read)])?;
            let (dk, decay_terms) = (by_step(key_dim)?, by_step(key_dim)?);
            let own = [In(&dy), In(&errors), In(&dv), In(&dq), In(&dk_read), Out(&dk), Out(&decay_terms)];
            sweep("recur_back_keys", Lines::Rows, &own)?;

            let summed = |terms: Tensor| terms.reshape((steps.len(), heads, ()))?.sum(2);
            let drates = Rates { log_decay: summed(decay_terms)?, beta: summed(beta_terms)? };
            sums.add(steps, &Qkv { q: dq, k: dk, v: dv }, &drates)?;
        }
        sums.finish(qkv.v.dtype())
    }

    /// `x` in f32 and aligned, if it has this shape. The kernels do not check their inputs' sizes.
    fn checked(&self, x: &Tensor, rows: usize, width: usize) -> Result<Tensor> {
        if x.dims() != [rows, width] {
            return Err(failure!("the delta rule was given {x:?} in place of {rows} rows of {width}"));
        }
        aligned(&self.convert(x, DType::F32)?)
    }

    fn recurrence_inputs<'a>(&self, qkv: &Qkv, rates: &Rates, recurrence: &'a Recurrence) -> Result<Inputs<'a>> {
        let DeltaRule { heads, key_heads, key_dim, value_dim, .. } = recurrence.rule;
        let rows = recurrence.taps.outputs();
        let qkv = Qkv {
            q: self.checked(&qkv.q, recurrence.queries, key_heads * key_dim)?,
            k: self.checked(&qkv.k, rows, key_heads * key_dim)?,
            v: self.checked(&qkv.v, rows, heads * value_dim)?,
        };
        let rates = Rates {
            log_decay: self.checked(&rates.log_decay, rows, heads)?,
            beta: self.checked(&rates.beta, rows, heads)?,
        };
        let lists = self.sent_once(&recurrence.prepared, || {
            let steps: Vec<u32> = recurrence.steps.iter().flat_map(packed).collect();
            let ends = recurrence.tours.iter().map(|tour| tour.end as u32);
            self.upload_lists([&steps, &[0].into_iter().chain(ends).collect::<Vec<_>>()])
        })?;
        Ok(Inputs { qkv, rates, recurrence, lists })
    }

    /// Launches a kernel whose struct has the fields of `Tours` in recurrence.cuh, and then its `own`.
    fn sweep(&self, kernel: &str, inputs: &Inputs, tours: Range<usize>, lines: Lines, own: &[Argument]) -> Result<()> {
        let Inputs { qkv, rates, recurrence, lists: [steps, starts] } = inputs;
        let DeltaRule { heads, key_heads, key_dim, value_dim, .. } = recurrence.rule;
        let (count, length) = match lines {
            Lines::Columns => (value_dim, key_dim),
            Lines::Rows => (key_dim, value_dim),
        };
        let lanes = length.div_ceil(PER_LANE).next_power_of_two();
        let tensors = [&qkv.q, &qkv.k, &qkv.v, &rates.log_decay, &rates.beta, steps, starts].map(In);
        let sizes = [tours.start, tours.len(), heads, key_heads, key_dim, value_dim, lanes].map(Size);
        let arguments = [&tensors[..], &sizes, &[Real(recurrence.scale())], own].concat();
        let threads = tours.len() * heads * (count * lanes).next_multiple_of(WARP);
        self.launch(kernel, DType::F32, Grid::of_threads(threads), &arguments)
    }
}
