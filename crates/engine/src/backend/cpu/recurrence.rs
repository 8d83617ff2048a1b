//! The gated delta rule on the CPU. The crate's `recurrence.rs` has the equations.
//!
//! A thread takes a head. The columns of a state do not depend on one another, so a tour is swept once for each *strip*
//! of a few columns, which stays in the first-level cache. Where the backward pass needs sums over the columns, it
//! sweeps strips of the transposed state.

use candle_core::{Device, Tensor};
use rayon::prelude::*;

use super::numbers::{shaped_like, with_all_numbers, zeros};
use super::simd::{dot, inlined, vectorised};
use super::strip::{Row, STRIP, ZEROS, read, write, write_and_read};
use crate::Result;
use crate::backend::{Qkv, Rates, Recurred};
use crate::checkpoint::DeltaRule;
use crate::layout::NONE;
use crate::recurrence::{Recurrence, Step};

/// A strip of a state or of its gradient, and the one that was saved at the last fork.
struct Strips {
    current: Vec<Row>,
    saved: Vec<Row>,
}

impl Strips {
    fn zeros(rows: usize) -> Self {
        Self { current: vec![ZEROS; rows], saved: vec![ZEROS; rows] }
    }

    /// Takes a tour's steps in order. `take` is given a step's index, and changes the strip as that step does.
    #[inline(always)]
    fn sweep(mut self, steps: &[Step], mut take: impl FnMut(usize, &mut [Row])) {
        for (at, step) in steps.iter().enumerate() {
            if step.resumes {
                self.current.copy_from_slice(&self.saved);
            }
            take(at, &mut self.current);
            if step.saves {
                self.saved.copy_from_slice(&self.current);
            }
        }
    }

    /// Takes a tour's steps in reverse, with a gradient that is summed at each fork.
    #[inline(always)]
    fn sweep_back(mut self, steps: &[Step], mut take: impl FnMut(usize, &mut [Row])) {
        for (at, step) in steps.iter().enumerate().rev() {
            if step.saves {
                empty_into(&mut self.current, &mut self.saved);
            }
            take(at, &mut self.current);
            if step.resumes {
                empty_into(&mut self.saved, &mut self.current);
            }
        }
    }
}

#[inline(always)]
fn empty_into(sums: &mut [Row], terms: &mut [Row]) {
    for (sum, term) in sums.iter_mut().zip(terms) {
        *sum = sum.plus(1.0, &std::mem::replace(term, ZEROS));
    }
}

/// One head's inputs at one step.
struct Token<'a> {
    /// The query, if the step has one.
    q: Option<&'a [f32]>,
    k: &'a [f32],
    /// The value, unless it is cut.
    v: Option<&'a [f32]>,
    decay: f32,
    beta: f32,
}

impl Token<'_> {
    /// The error e, in the columns from `first` on, given their strip of the state before this step's decay.
    #[inline(always)]
    fn error(&self, strip: &mut [Row], first: usize) -> Row {
        let value = if let Some(v) = self.v { Row::of(v, first) } else { ZEROS };
        value.plus(-self.decay, &read(strip, self.k))
    }
}

/// The numbers of the kernel's inputs, in the order q, k, v, log α, β, and then any that only one direction has.
struct Inputs<'a> {
    numbers: Vec<&'a [f32]>,
    rule: DeltaRule,
}

impl<'a> Inputs<'a> {
    fn with<R>(
        qkv: &Qkv,
        rates: &Rates,
        further: Option<&Tensor>,
        rule: DeltaRule,
        work: impl FnOnce(Inputs) -> R,
    ) -> Result<R> {
        let tensors: Vec<&Tensor> =
            [&qkv.q, &qkv.k, &qkv.v, &rates.log_decay, &rates.beta].into_iter().chain(further).collect();
        with_all_numbers(&tensors, |numbers| work(Inputs { numbers, rule }))
    }

    fn further(&self) -> Option<&'a [f32]> {
        self.numbers.get(5).copied()
    }

    fn tokens(&self, steps: &[Step], head: usize) -> Vec<Token<'a>> {
        let DeltaRule { heads, key_heads, key_dim, value_dim, .. } = self.rule;
        let [q, k, v, log_decay, beta] = std::array::from_fn(|which| self.numbers[which]);
        let of_key_head =
            |x: &'a [f32], row: u32| &x[(row as usize * key_heads + head / (heads / key_heads)) * key_dim..][..key_dim];
        let token = |&Step { row, query, is_cut, .. }: &Step| {
            let place = row as usize * heads + head;
            Token {
                q: (query != NONE).then(|| of_key_head(q, query)),
                k: of_key_head(k, row),
                v: (!is_cut).then(|| &v[place * value_dim..][..value_dim]),
                decay: log_decay[place].exp(),
                beta: beta[place],
            }
        };
        steps.iter().map(token).collect()
    }
}

/// Deals out the rows of `numbers`, each of `units` vectors of `width`, as a list of vectors for each unit.
fn by_unit(numbers: &mut [f32], units: usize, width: usize) -> Vec<Vec<&mut [f32]>> {
    let mut lists: Vec<Vec<&mut [f32]>> = (0..units).map(|_| Vec::new()).collect();
    for (index, vector) in numbers.chunks_mut(width).enumerate() {
        lists[index % units].push(vector);
    }
    lists
}

pub(super) fn forward(qkv: &Qkv, rates: &Rates, recurrence: &Recurrence, from: Option<&Tensor>) -> Result<Recurred> {
    let Recurrence { rule, queries, kept, .. } = *recurrence;
    let DeltaRule { heads, key_dim, value_dim, .. } = rule;
    let mut outputs = zeros(queries * heads * value_dim);
    let mut states = zeros(kept * rule.state_size());
    let by_head = (by_unit(&mut outputs, heads, value_dim), by_unit(&mut states, heads, key_dim * value_dim));
    Inputs::with(qkv, rates, from, rule, |inputs| {
        by_head.into_par_iter().enumerate().with_max_len(1).for_each(|(head, (mut outputs, mut states))| {
            for (index, tour) in recurrence.tours.iter().enumerate() {
                let steps = &recurrence.steps[tour.clone()];
                let start = inputs.further().map(|from| &from[(index * heads + head) * key_dim * value_dim..]);
                let tour = Tour { recurrence, steps, tokens: inputs.tokens(steps, head) };
                vectorised(
                    #[inline(always)]
                    || tour.forward(start, &mut outputs, &mut states),
                );
            }
        });
    })?;
    let states = (kept > 0).then(|| Tensor::from_vec(states, (kept, ()), &Device::Cpu)).transpose()?;
    Ok(Recurred { outputs: Tensor::from_vec(outputs, (queries, ()), &Device::Cpu)?, states })
}

pub(super) fn backward(qkv: &Qkv, rates: &Rates, recurrence: &Recurrence, dy: &Tensor) -> Result<(Qkv, Rates)> {
    let DeltaRule { heads, key_heads, key_dim, value_dim, .. } = recurrence.rule;
    let sharing = heads / key_heads;
    let [mut dq, mut dk, mut dv, mut dlog_decay, mut dbeta] =
        [&qkv.q, &qkv.k, &qkv.v, &rates.log_decay, &rates.beta].map(|input| zeros(input.elem_count()));
    // A thread takes a key head, so that no two add to the gradient of one key.
    let by_key_head = (
        by_unit(&mut dq, key_heads, key_dim),
        by_unit(&mut dk, key_heads, key_dim),
        by_unit(&mut dv, key_heads, sharing * value_dim),
        by_unit(&mut dlog_decay, key_heads, sharing),
        by_unit(&mut dbeta, key_heads, sharing),
    );
    Inputs::with(qkv, rates, Some(dy), recurrence.rule, |inputs| {
        let dy = inputs.further().unwrap_or_default();
        by_key_head.into_par_iter().enumerate().with_max_len(1).for_each(|(key_head, (q, k, v, log_decay, beta))| {
            let mut sums = Sums { q, k, v, log_decay, beta };
            for (place, tour) in (0..sharing).flat_map(|place| recurrence.tours.iter().map(move |tour| (place, tour))) {
                let head = key_head * sharing + place;
                let steps = &recurrence.steps[tour.clone()];
                let of_query =
                    |step: &Step| dy.get((step.query as usize * heads + head) * value_dim..)?.get(..value_dim);
                let dy: Vec<Option<&[f32]>> = steps.iter().map(of_query).collect();
                let tour = Tour { recurrence, steps, tokens: inputs.tokens(steps, head) };
                vectorised(
                    #[inline(always)]
                    || tour.backward(&dy, place, &mut sums),
                );
            }
        });
    })?;
    let dqkv = Qkv { q: shaped_like(dq, &qkv.q)?, k: shaped_like(dk, &qkv.k)?, v: shaped_like(dv, &qkv.v)? };
    Ok((dqkv, Rates { log_decay: shaped_like(dlog_decay, &rates.beta)?, beta: shaped_like(dbeta, &rates.beta)? }))
}

/// The gradients of one key head and of the heads that share it, by row.
struct Sums<'a> {
    q: Vec<&'a mut [f32]>,
    k: Vec<&'a mut [f32]>,
    v: Vec<&'a mut [f32]>,
    log_decay: Vec<&'a mut [f32]>,
    beta: Vec<&'a mut [f32]>,
}

/// One head's part in one tour.
struct Tour<'a> {
    recurrence: &'a Recurrence,
    steps: &'a [Step],
    tokens: Vec<Token<'a>>,
}

/// A vector for each step of a tour.
struct ByStep {
    numbers: Vec<f32>,
    width: usize,
}

impl ByStep {
    #[inline(always)]
    fn at(&self, step: usize) -> &[f32] {
        &self.numbers[step * self.width..][..self.width]
    }

    #[inline(always)]
    fn store(&mut self, step: usize, first: usize, row: Row) {
        row.store(&mut self.numbers[step * self.width..][..self.width], first);
    }
}

impl Tour<'_> {
    /// Writes the outputs of the tour's queries, and the states that it keeps.
    #[inline(always)]
    fn forward(&self, start: Option<&[f32]>, outputs: &mut [&mut [f32]], states: &mut [&mut [f32]]) {
        let DeltaRule { key_dim, value_dim, .. } = self.recurrence.rule;
        let scale = self.recurrence.scale();
        for first in (0..value_dim).step_by(STRIP) {
            let mut strips = Strips::zeros(key_dim);
            for (row, stored) in strips.current.iter_mut().zip(start.unwrap_or_default().chunks(value_dim)) {
                *row = Row::of(stored, first);
            }
            let take = inlined!(|at: usize, strip: &mut [Row]| {
                let Step { query, keep, .. } = self.steps[at];
                let token @ Token { q, k, decay, beta, .. } = &self.tokens[at];
                let written = token.error(strip, first).times(*beta);
                match q {
                    Some(q) => {
                        write_and_read(strip, *decay, k, &written, q).times(scale).store(outputs[query as usize], first)
                    }
                    None => write(strip, *decay, k, &written),
                }
                if keep != NONE {
                    for (row, stored) in strip.iter().zip(states[keep as usize].chunks_mut(value_dim)) {
                        row.store(stored, first);
                    }
                }
            });
            strips.sweep(self.steps, take);
        }
    }

    /// Adds the tour's share to the gradients. `dy` has each step's output gradient, if it has a query. The head is at
    /// `place` among those that share its key head.
    #[inline(always)]
    fn backward(&self, dy: &[Option<&[f32]>], place: usize, sums: &mut Sums) {
        let DeltaRule { key_dim, value_dim, .. } = self.recurrence.rule;
        let by_step = |width: usize| ByStep { numbers: vec![0.0; self.steps.len() * width], width };
        let [mut errors, mut du] = [value_dim; 2].map(by_step);
        for first in (0..value_dim).step_by(STRIP) {
            self.sweep_columns(dy, first, &mut errors, &mut du);
        }
        let [mut dq, mut dk_written, mut dk_read] = [key_dim; 3].map(by_step);
        for first in (0..key_dim).step_by(STRIP) {
            self.sweep_rows(dy, first, [&errors, &du], [&mut dq, &mut dk_written, &mut dk_read]);
        }

        // The sum over later steps forks as the state's gradient does, so the first number of a strip can carry it.
        let add_up = inlined!(|at: usize, later: &mut [Row]| {
            let Step { row, query, .. } = self.steps[at];
            let Token { q, k, v, beta, .. } = self.tokens[at];
            let row = row as usize;
            let mut decay_term = -dot(k, dk_written.at(at)) - dot(k, dk_read.at(at));
            if let Some(q) = q {
                decay_term += dot(q, dq.at(at));
                add_scaled(sums.q[query as usize], 1.0, dq.at(at));
            }
            if v.is_some() {
                add_scaled(&mut sums.v[row][place * value_dim..], beta, du.at(at));
            }
            add_scaled(sums.k[row], 1.0, dk_written.at(at));
            add_scaled(sums.k[row], -1.0, dk_read.at(at));
            sums.beta[row][place] += dot(du.at(at), errors.at(at));
            later[0].0[0] += decay_term;
            sums.log_decay[row][place] += later[0].0[0];
        });
        Strips::zeros(1).sweep_back(self.steps, add_up);
    }

    /// Finds e and du in the strip of columns that starts at `first`.
    #[inline(always)]
    fn sweep_columns(&self, dy: &[Option<&[f32]>], first: usize, errors: &mut ByStep, du: &mut ByStep) {
        let key_dim = self.recurrence.rule.key_dim;
        let scale = self.recurrence.scale();
        let forward = inlined!(|at: usize, state: &mut [Row]| {
            let token = &self.tokens[at];
            let error = token.error(state, first);
            write(state, token.decay, token.k, &error.times(token.beta));
            errors.store(at, first, error);
        });
        Strips::zeros(key_dim).sweep(self.steps, forward);

        let back = inlined!(|at: usize, dstate: &mut [Row]| {
            let Token { q, k, decay, beta, .. } = self.tokens[at];
            let own = match q.zip(dy[at]) {
                Some((q, dy)) => write_and_read(dstate, 1.0, q, &Row::of(dy, first).times(scale), k),
                None => read(dstate, k),
            };
            write(dstate, decay, k, &own.times(-decay * beta));
            du.store(at, first, own);
        });
        Strips::zeros(key_dim).sweep_back(self.steps, back);
    }

    /// Finds dq, dk₁ and dk₂ in the strip of the transposed state that starts at `first`.
    #[inline(always)]
    fn sweep_rows(
        &self,
        dy: &[Option<&[f32]>],
        first: usize,
        [errors, du]: [&ByStep; 2],
        [dq, dk_written, dk_read]: [&mut ByStep; 3],
    ) {
        let value_dim = self.recurrence.rule.value_dim;
        let scale = self.recurrence.scale();
        let forward = inlined!(|at: usize, state: &mut [Row]| {
            let Token { k, decay, beta, .. } = self.tokens[at];
            dk_read.store(at, first, read(state, du.at(at)).times(decay * beta));
            let key = Row::of(k, first).times(beta);
            match dy[at] {
                Some(dy) => dq.store(at, first, write_and_read(state, decay, errors.at(at), &key, dy).times(scale)),
                None => write(state, decay, errors.at(at), &key),
            }
        });
        Strips::zeros(value_dim).sweep(self.steps, forward);

        let back = inlined!(|at: usize, dstate: &mut [Row]| {
            let Token { q, k, decay, beta, .. } = self.tokens[at];
            let by_error = match q.zip(dy[at]) {
                Some((q, dy)) => write_and_read(dstate, 1.0, dy, &Row::of(q, first).times(scale), errors.at(at)),
                None => read(dstate, errors.at(at)),
            };
            dk_written.store(at, first, by_error.times(beta));
            write(dstate, decay, du.at(at), &Row::of(k, first).times(-decay * beta));
        });
        Strips::zeros(value_dim).sweep_back(self.steps, back);
    }
}

#[inline(always)]
fn add_scaled(sums: &mut [f32], factor: f32, terms: &[f32]) {
    for (sum, term) in sums.iter_mut().zip(terms) {
        *sum += factor * term;
    }
}
