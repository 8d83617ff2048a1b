//! The gated delta rule in candle's operations. The crate's `recurrence.rs` has the equations.
//!
//! As many tours as the scratch memory holds take their steps together. The shorter ones are padded with steps whose
//! results are dropped. In every tensor here the first axis counts each tour's heads, and a vector is a row.

use std::ops::Range;

use candle_core::{DType, Tensor};

use super::Portable;
use crate::Result;
use crate::backend::recurred::Sums;
use crate::backend::{Backend, Qkv, Rates, Recurred};
use crate::layout::NONE;
use crate::recurrence::{Recurrence, Step, Wave};

/// How many copies of the states, and of each step's vectors, a wave may hold at once.
const STATE_COPIES: usize = 6;
const VECTOR_COPIES: usize = 10;

/// Some tours that take their steps together.
struct Lockstep<'a> {
    backend: &'a Portable,
    recurrence: &'a Recurrence,
    tours: Range<usize>,
    /// Every tour's first step, then every tour's second, and so on. Padding has the row [`NONE`].
    steps: Vec<Step>,
    /// The inputs at each step. `q` and `k` are repeated for the heads that share them.
    q: Vec<Tensor>,
    k: Vec<Tensor>,
    v: Vec<Tensor>,
    decay: Vec<Tensor>,
    beta: Vec<Tensor>,
}

/// A running value for each head of each tour, and the one that was saved at the last fork.
struct Carried {
    current: Tensor,
    saved: Tensor,
}

fn waves(recurrence: &Recurrence) -> Vec<Range<usize>> {
    let rule = recurrence.rule;
    let of_step = VECTOR_COPIES * rule.heads * (rule.key_dim + rule.value_dim);
    let bytes =
        |Wave { tours, longest, .. }| tours * (STATE_COPIES * rule.state_size() + longest * of_step) * size_of::<f32>();
    recurrence.waves(bytes)
}

pub(super) fn forward(
    backend: &Portable,
    qkv: &Qkv,
    rates: &Rates,
    recurrence: &Recurrence,
    from: Option<&Tensor>,
) -> Result<Recurred> {
    let inputs = qkv.converted(backend, DType::F32)?;
    let mut outputs = Gathered::default();
    let mut states = Gathered::default();
    for tours in waves(recurrence) {
        let wave = Lockstep::new(backend, recurrence, tours.clone(), &inputs, rates)?;
        let from = from.map(|from| from.narrow(0, tours.start, tours.len())).transpose()?;
        wave.sweep(from, |at, state| {
            let state = wave.write(at, state)?.state;
            outputs.add(&wave.q[at].matmul(&state)?, wave.steps_at(at).iter().map(|step| step.query))?;
            states.add(&state, wave.steps_at(at).iter().map(|step| step.keep))?;
            Ok(state)
        })?;
    }
    let outputs = (outputs.in_order()? * f64::from(recurrence.scale()))?.to_dtype(qkv.v.dtype())?;
    Ok(Recurred { outputs, states: (recurrence.kept > 0).then(|| states.in_order()).transpose()? })
}

pub(super) fn backward(
    backend: &Portable,
    qkv: &Qkv,
    rates: &Rates,
    recurrence: &Recurrence,
    dy: &Tensor,
) -> Result<(Qkv, Rates)> {
    let inputs = qkv.converted(backend, DType::F32)?;
    let dy = (dy.to_dtype(DType::F32)? * f64::from(recurrence.scale()))?;
    let mut sums = Sums::new(backend, recurrence, qkv, rates)?;
    for tours in waves(recurrence) {
        let wave = Lockstep::new(backend, recurrence, tours, &inputs, rates)?;
        let (dqkv, drates) = wave.gradients(&wave.by_step(&dy, recurrence.rule.heads, |step| step.query)?)?;
        sums.add(&wave.steps, &dqkv, &drates)?;
    }
    sums.finish(qkv.v.dtype())
}

/// The state after a step, and the error e that the step wrote.
struct Written {
    state: Tensor,
    error: Tensor,
}

impl<'a> Lockstep<'a> {
    fn new(
        backend: &'a Portable,
        recurrence: &'a Recurrence,
        tours: Range<usize>,
        qkv: &Qkv,
        rates: &Rates,
    ) -> Result<Self> {
        let own = &recurrence.tours[tours.clone()];
        let longest = own.iter().map(Range::len).max().unwrap_or(0);
        let step_of =
            |tour: &Range<usize>, at: usize| recurrence.steps[tour.clone()].get(at).copied().unwrap_or(Step::of(NONE));
        let steps = (0..longest).flat_map(|at| own.iter().map(move |tour| step_of(tour, at))).collect();
        let (q, k, v, decay, beta) = Default::default();
        let wave = Self { backend, recurrence, tours, steps, q, k, v, decay, beta };

        let rule = recurrence.rule;
        Ok(Self {
            q: wave.by_step(&qkv.q, rule.key_heads, |step| step.query)?,
            k: wave.by_step(&qkv.k, rule.key_heads, |step| step.row)?,
            v: wave.by_step(&qkv.v, rule.heads, |step| if step.is_cut { NONE } else { step.row })?,
            decay: wave.by_step(&rates.log_decay.exp()?, rule.heads, |step| step.row)?,
            beta: wave.by_step(&rates.beta, rule.heads, |step| step.row)?,
            ..wave
        })
    }

    /// For each step, a vector of `x` for each head. `x` has `units` vectors in a row, and `row_of` picks a step's row.
    fn by_step(&self, x: &Tensor, units: usize, row_of: fn(&Step) -> u32) -> Result<Vec<Tensor>> {
        let rows: Vec<u32> = self.steps.iter().map(row_of).collect();
        let heads = self.recurrence.rule.heads;
        let width = x.dim(1)? / units;
        let by_unit = self.backend.select_or_zeros(x, &rows)?.reshape((rows.len(), units, 1, width))?;
        let by_head = by_unit.broadcast_as((rows.len(), units, heads / units, width))?.contiguous()?;
        let by_step = by_head.reshape(((), self.tours.len() * heads, 1, width))?;
        (0..by_step.dim(0)?).map(|at| Ok(by_step.get(at)?)).collect()
    }

    fn steps_at(&self, at: usize) -> &[Step] {
        &self.steps[at * self.tours.len()..][..self.tours.len()]
    }

    /// `chosen` in the tours whose step has a flag, and `other` in the rest.
    fn choose(&self, at: usize, flag: fn(&Step) -> bool, chosen: &Tensor, other: &Tensor) -> Result<Tensor> {
        let steps = self.steps_at(at);
        if !steps.iter().any(flag) {
            return Ok(other.clone());
        }
        let flags = steps.iter().flat_map(|step| std::iter::repeat_n(u8::from(flag(step)), self.recurrence.rule.heads));
        let flags = Tensor::from_iter(flags, other.device())?.reshape(((), 1, 1))?;
        Ok(flags.broadcast_as(other.shape())?.where_cond(chosen, other)?)
    }

    fn zeros(&self, rows: usize, columns: usize) -> Result<Carried> {
        let shape = (self.tours.len() * self.recurrence.rule.heads, rows, columns);
        let zeros = Tensor::zeros(shape, DType::F32, self.backend.device())?;
        Ok(Carried { current: zeros.clone(), saved: zeros })
    }

    /// Takes the steps in order. `step` turns the state before a step into the state after it.
    fn sweep(&self, from: Option<Tensor>, mut step: impl FnMut(usize, &Tensor) -> Result<Tensor>) -> Result<()> {
        let Carried { mut current, mut saved } =
            self.zeros(self.recurrence.rule.key_dim, self.recurrence.rule.value_dim)?;
        if let Some(from) = from {
            current = from.reshape(current.shape())?;
        }
        for at in 0..self.k.len() {
            current = step(at, &self.choose(at, |step| step.resumes, &saved, &current)?)?;
            saved = self.choose(at, |step| step.saves, &current, &saved)?;
        }
        Ok(())
    }

    /// Takes the steps in reverse, with a gradient that is summed at each fork. `step` takes it back through a step.
    fn sweep_back(&self, start: Carried, mut step: impl FnMut(usize, &Tensor) -> Result<Tensor>) -> Result<()> {
        let Carried { mut current, mut saved } = start;
        let zeros = current.clone();
        for at in (0..self.k.len()).rev() {
            let steps = self.steps_at(at);
            if steps.iter().any(|step| step.saves) {
                current = self.choose(at, |step| step.saves, &(&current + &saved)?, &current)?;
                saved = self.choose(at, |step| step.saves, &zeros, &saved)?;
            }
            current = step(at, &current)?;
            if steps.iter().any(|step| step.resumes) {
                saved = self.choose(at, |step| step.resumes, &(&saved + &current)?, &saved)?;
                current = self.choose(at, |step| step.resumes, &zeros, &current)?;
            }
        }
        Ok(())
    }

    fn write(&self, at: usize, state: &Tensor) -> Result<Written> {
        let decayed = state.broadcast_mul(&self.decay[at])?;
        let error = (&self.v[at] - self.k[at].matmul(&decayed)?)?;
        let state = (decayed + outer(&self.k[at], &error.broadcast_mul(&self.beta[at])?)?)?;
        Ok(Written { state, error })
    }

    /// The gradients of each step's inputs, as [`Sums::add`] takes them. `dy` has the scale applied.
    fn gradients(&self, dy: &[Tensor]) -> Result<(Qkv, Rates)> {
        let rule = self.recurrence.rule;
        let mut errors = Vec::new();
        self.sweep(None, |at, state| {
            let Written { state, error } = self.write(at, state)?;
            errors.push(error);
            Ok(state)
        })?;

        let [mut dv, mut dbeta, mut dk_written] = [(); 3].map(|()| Vec::new());
        self.sweep_back(self.zeros(rule.key_dim, rule.value_dim)?, |at, dstate| {
            let dstate = (dstate + outer(&self.q[at], &dy[at])?)?;
            let du = self.k[at].matmul(&dstate)?;
            dbeta.push(dot(&du, &errors[at])?);
            dk_written.push(errors[at].broadcast_mul(&self.beta[at])?.matmul(&dstate.t()?)?);
            let dvalue = du.broadcast_mul(&self.beta[at])?;
            let ddecayed = (dstate - outer(&self.k[at], &dvalue)?)?;
            dv.push(dvalue);
            Ok(ddecayed.broadcast_mul(&self.decay[at])?)
        })?;
        [&mut dv, &mut dbeta, &mut dk_written].into_iter().for_each(|by_step| by_step.reverse());

        let [mut dq, mut dk, mut decay_terms] = [(); 3].map(|()| Vec::new());
        self.sweep(None, |at, state| {
            let dk_read = dv[at].matmul(&state.t()?)?.broadcast_mul(&self.decay[at])?;
            let state = self.write(at, state)?.state;
            let dquery = dy[at].matmul(&state.t()?)?;
            decay_terms.push((dot(&self.q[at], &dquery)? - dot(&self.k[at], &(&dk_written[at] + &dk_read)?)?)?);
            dk.push((&dk_written[at] - dk_read)?);
            dq.push(dquery);
            Ok(state)
        })?;

        let mut dlog_decay = Vec::new();
        self.sweep_back(self.zeros(1, 1)?, |at, later| {
            let sum = (later + &decay_terms[at])?;
            dlog_decay.push(sum.clone());
            Ok(sum)
        })?;
        dlog_decay.reverse();

        let joined = |by_step: &[Tensor]| Tensor::cat(by_step, 0)?.reshape((self.steps.len(), ()));
        let dqkv = Qkv { q: joined(&dq)?, k: joined(&dk)?, v: joined(&dv)? };
        Ok((dqkv, Rates { log_decay: joined(&dlog_decay)?, beta: joined(&dbeta)? }))
    }
}

fn outer(column: &Tensor, row: &Tensor) -> Result<Tensor> {
    Ok(column.t()?.broadcast_mul(row)?)
}

fn dot(a: &Tensor, b: &Tensor) -> Result<Tensor> {
    Ok((a * b)?.sum_keepdim(2)?)
}

/// Rows that arrive out of order, each with its index in the result.
#[derive(Default)]
struct Gathered {
    parts: Vec<Tensor>,
    indices: Vec<u32>,
}

impl Gathered {
    /// Adds what each tour has in `values`, under its index, unless that is [`NONE`].
    fn add(&mut self, values: &Tensor, indices: impl ExactSizeIterator<Item = u32>) -> Result<()> {
        let by_tour = values.reshape((indices.len(), ()))?;
        let (tours, indices): (Vec<u32>, Vec<u32>) = (0..).zip(indices).filter(|&(_, index)| index != NONE).unzip();
        if !tours.is_empty() {
            self.parts.push(super::select(&by_tour, &tours)?);
            self.indices.extend(indices);
        }
        Ok(())
    }

    fn in_order(self) -> Result<Tensor> {
        let mut order: Vec<u32> = (0..self.indices.len() as u32).collect();
        order.sort_unstable_by_key(|&place| self.indices[place as usize]);
        super::select(&Tensor::cat(&self.parts, 0)?, &order)
    }
}
