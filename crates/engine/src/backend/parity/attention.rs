//! Tests attention over a tree with cut edges: the CPU's against its definition in f64, the others against the CPU's.

use std::sync::OnceLock;

use candle_core::{DType, Tensor};
use proptest::prelude::*;

use super::{Tested, gap, noise, tested};
use crate::backend::{Backend, Cpu, Qkv, to_host};
use crate::checkpoint::Rope;
use crate::dropout::{Mask, derive};
use crate::layout::{Attention, Cut, Layout, NONE};
use crate::random::Random;
use crate::{CutMode, Result};

const MODES: [CutMode; 3] = [CutMode::Renormalize, CutMode::Drop, CutMode::MassMatched];

/// A test case: a trunk of rows and two branches from it. Some rows are not queries, and most queries have a cut.
#[derive(Debug, Clone, Copy)]
pub struct Case {
    pub trunk: usize,
    /// The share of the trunk's rows that start a branch from some earlier row, or a new tree.
    pub forks: f64,
    pub heads: usize,
    pub kv_heads: usize,
    pub head_dim: usize,
    pub window: usize,
    pub score_cap: Option<f32>,
    pub dropout: Option<f64>,
    /// The modes that the cuts are drawn from.
    pub modes: &'static [CutMode],
    pub scratch: usize,
    pub seed: u64,
}

/// A case whose longest segments have three tiles of keys.
pub const LONG: Case = Case {
    trunk: 70,
    forks: 0.0,
    heads: 4,
    kv_heads: 2,
    head_dim: 32,
    window: usize::MAX,
    score_cap: None,
    dropout: None,
    modes: &MODES,
    scratch: 1 << 28,
    seed: 0,
};

/// A case that the CUDA kernels take in one pass, since no cut is mass-matched.
pub const UNMATCHED: Case = Case { modes: &[CutMode::Renormalize, CutMode::Drop], ..LONG };

/// A case that the CPU has kernels of its own for.
const NARROW: Case = Case { heads: 4, kv_heads: 4, head_dim: 4, modes: &[], ..LONG };

impl Case {
    fn parents(&self) -> Vec<u32> {
        let mut parents: Vec<u32> = (0..self.trunk as u32 + 12).map(|row| row.checked_sub(1).unwrap_or(NONE)).collect();
        let mut random = Random::new(self.seed, "forks", &[]);
        for (row, parent) in parents.iter_mut().enumerate().take(self.trunk) {
            if random.unit() < self.forks {
                *parent = (random.below(row + 1) as u32).checked_sub(1).unwrap_or(NONE);
            }
        }
        parents[self.trunk] = self.trunk as u32 / 2;
        parents[self.trunk + 11] = 0;
        parents
    }

    /// A row's ancestors and itself, by position.
    fn path(&self, row: u32) -> Vec<u32> {
        let parents = self.parents();
        let mut path: Vec<u32> = std::iter::successors(Some(row), |&row| parents.get(row as usize).copied()).collect();
        path.pop();
        path.reverse();
        path
    }

    pub fn attention(&self) -> Attention {
        let Self { heads, kv_heads, head_dim, window, score_cap, scratch, .. } = *self;
        let mut random = Random::new(self.seed, "cuts", &[]);
        let rows = 0..self.parents().len() as u32;
        let positions: Vec<u32> = rows.clone().map(|row| self.path(row).len() as u32 - 1).collect();
        let queries = rows.filter(|&row| ![2, 3, self.trunk as u32 + 4].contains(&row)).collect();
        let mut layout = Layout::new(positions, self.parents(), queries).in_segments(window);
        // The last branch is left without cuts.
        for (query, position) in layout.query_positions().into_iter().enumerate().take(self.trunk) {
            let Some(&mode) = self.modes.get(random.below(4)) else { continue };
            let share = random.unit();
            // A renormalised query keeps its own key, so that it has one.
            let last = position as usize + usize::from(mode != CutMode::Renormalize);
            layout.cuts.push(Cut { query, keys: (0..last).filter(|_| random.unit() < share).collect(), mode });
        }
        let frequencies = (0..head_dim / 2).map(|pair| 0.7f32.powi(pair as i32)).collect();
        let rope = (head_dim % 2 == 0).then_some(Rope { frequencies, amplitude: 1.2 });
        let scale = 1.5 / (head_dim as f32).sqrt();
        let keys = (0..layout.queries.len() as u32).map(|query| derive(self.seed as u32, query));
        let dropout = self.dropout.map(|rate| Mask::new(rate, keys.collect()));
        Attention {
            layout,
            recurrence: None,
            dropout,
            heads,
            kv_heads,
            head_dim,
            window,
            scale,
            score_cap,
            rope,
            scratch,
            prepared: OnceLock::new(),
        }
    }

    /// The inputs, and the output's gradient.
    pub fn inputs(&self) -> (Qkv, Tensor) {
        let rows = self.parents().len();
        let of_queries = |seed| noise(&[self.attention().layout.queries.len(), self.heads * self.head_dim], seed);
        let of_rows = |seed| noise(&[rows, self.kv_heads * self.head_dim], seed);
        (Qkv { q: of_queries(1), k: of_rows(2), v: of_rows(3) }, of_queries(4))
    }

    /// The output, by the definitions of attention and of [`CutMode`].
    fn by_definition(&self, [q, k, v]: &[Vec<f64>; 3]) -> Vec<f64> {
        let Attention { layout, heads, kv_heads, head_dim, window, scale, dropout, .. } = self.attention();
        let mut out = Vec::new();
        for (query, &row) in layout.queries.iter().enumerate() {
            let path = self.path(row);
            let seen = path.len().saturating_sub(window)..path.len();
            let mode_at =
                |position: usize| layout.cut(query).filter(|cut| cut.keys.contains(&position)).map(|cut| cut.mode);
            for head in 0..heads {
                let own = &q[(query * heads + head) * head_dim..][..head_dim];
                let start = |position: usize| (path[position] as usize * kv_heads + head * kv_heads / heads) * head_dim;
                let product = |position: usize| own.iter().zip(&k[start(position)..]).map(|(q, k)| q * k).sum::<f64>();
                let capped = |score: f64| self.score_cap.map(f64::from).map_or(score, |cap| cap * (score / cap).tanh());
                let score = |position: usize| capped(product(position) * f64::from(scale));
                let kept = || seen.clone().filter(|&position| mode_at(position) != Some(CutMode::Renormalize));
                let total: f64 = kept().map(|position| score(position).exp()).sum();
                let probability = |position: usize| score(position).exp() / total;
                let spared: f64 = kept().filter(|&at| mode_at(at) == Some(CutMode::MassMatched)).map(probability).sum();
                let weight = |position: usize| match mode_at(position) {
                    Some(CutMode::MassMatched) => probability(position),
                    Some(_) => 0.0,
                    None => probability(position) * (1.0 - spared / (1.0 - spared)).max(0.0),
                };
                let factor = |position: usize| {
                    dropout.as_ref().map_or(1.0, |mask| mask.factor(mask.of_head(query, head), seen.end - 1 - position))
                };
                let weights: Vec<(usize, f64)> =
                    kept().map(|position| (start(position), weight(position) * f64::from(factor(position)))).collect();
                out.extend(
                    (0..head_dim).map(|i| weights.iter().map(|(start, weight)| weight * v[start + i]).sum::<f64>()),
                );
            }
        }
        out
    }

    /// The largest gap from the CPU's kernels in any output, as a multiple of what the precision allows.
    pub fn worst_gap(&self, tested: &Tested) -> Result<f32> {
        let (qkv, dy) = self.inputs();
        let own = Qkv { q: tested.given(&qkv.q), k: tested.given(&qkv.k), v: tested.given(&qkv.v) };
        let (backend, attention, reference) = (&tested.backend, self.attention(), self.attention());
        let gradients = backend.attend_back(&own, &attention, &tested.given(&dy))?;
        let expected = Cpu::F32.attend_back(&qkv, &reference, &dy)?;
        let mut worst = 0f32;
        for (found, expected) in [
            (backend.attend(&own, &attention)?, Cpu::F32.attend(&qkv, &reference)?),
            (gradients.q, expected.q),
            (gradients.k, expected.k),
            (gradients.v, expected.v),
        ] {
            let (found, expected) = (to_host(&found)?, to_host(&expected)?);
            if tested.dtype == DType::F32 {
                worst = worst.max(gap(&found, &expected) / 1e-5);
                continue;
            }
            // The weights and the output are each rounded once, which leaves about 0.0023 in the root mean square.
            let errors: f32 = found.iter().zip(&expected).map(|(a, b)| (a - b).powi(2)).sum();
            let error = (errors / expected.iter().map(|x| x * x).sum::<f32>().max(1e-6)).sqrt();
            worst = worst.max(error / 0.003).max(gap(&found, &expected) / 0.008);
        }
        let last = attention.layout.queries.len() - 1;
        let queries = [last, 0, last - 11, last / 2, last];
        let weights = backend.attention_weights(&own, &attention, &queries)?.concat();
        Ok(worst.max(gap(&weights, &Cpu::F32.attention_weights(&qkv, &reference, &queries)?.concat()) / 1e-5))
    }
}

fn in_f64(x: &Tensor) -> Vec<f64> {
    to_host(x).unwrap().into_iter().map(f64::from).collect()
}

#[test]
fn the_cpus_attention_matches_the_definition_and_its_finite_differences() {
    let windowed = Case { trunk: 45, head_dim: 4, window: 9, seed: 1, ..LONG };
    let dropped = Case { head_dim: 4, dropout: Some(0.3), ..LONG };
    let capped = Case { score_cap: Some(1.5), ..windowed };
    let narrow = [NARROW, Case { trunk: 33, dropout: Some(0.3), ..NARROW }];
    for case in [Case { head_dim: 6, ..LONG }, windowed, capped, dropped].into_iter().chain(narrow) {
        let (qkv, dy) = case.inputs();
        let inputs = [&qkv.q, &qkv.k, &qkv.v].map(in_f64);
        let expected: Vec<f32> = case.by_definition(&inputs).into_iter().map(|x| x as f32).collect();
        assert!(gap(&to_host(&Cpu::F32.attend(&qkv, &case.attention()).unwrap()).unwrap(), &expected) < 1e-5);

        let gradients = Cpu::F32.attend_back(&qkv, &case.attention(), &dy).unwrap();
        let dot = |a: &[f64], b: &[f64]| a.iter().zip(b).map(|(a, b)| a * b).sum::<f64>();
        for (which, gradient) in [gradients.q, gradients.k, gradients.v].iter().enumerate() {
            let direction = in_f64(&noise(gradient.dims(), 9));
            let [up, down] = [1e-6, -1e-6].map(|step| {
                let mut moved = inputs.clone();
                moved[which].iter_mut().zip(&direction).for_each(|(x, direction)| *x += step * direction);
                dot(&case.by_definition(&moved), &in_f64(&dy))
            });
            let slope = dot(&in_f64(gradient), &direction);
            assert!((slope - (up - down) / 2e-6).abs() < 1e-3 && slope.abs() > 0.1, "input {which} of {case:?}");
        }
    }
}

#[test]
fn dropout_has_the_same_masks_in_every_kernel_set() {
    for tested in tested() {
        for case in [LONG, UNMATCHED, Case { head_dim: 4, window: 9, ..LONG }] {
            let gap = Case { dropout: Some(0.25), ..case }.worst_gap(&tested).unwrap();
            assert!(gap < 1.0, "{case:?}, {}: {gap}", tested.name);
        }
        for width in [7, 16] {
            let x = noise(&[5, width], 1);
            let mask = Mask::new(0.25, vec![3, 1, 4, 1, 5]);
            let found = tested.backend.drop_out(&tested.given(&x), &mask).unwrap();
            tested.assert_rounded(&found, &Cpu::F32.drop_out(&x, &mask).unwrap(), "dropout");
        }
    }
}

#[test]
fn heads_of_every_width_match() {
    for tested in tested() {
        let widths = [1, 8, 10, 64, 80, 128, 256, 768];
        for (head_dim, cuts) in widths.into_iter().flat_map(|width| [(width, LONG), (width, UNMATCHED)]) {
            let case = Case { trunk: 40, heads: 2, kv_heads: 1, head_dim, ..cuts };
            // Heads that overflow the shared memory go to the portable kernels, whose bf16 is coarser. The emulator has
            // room for 256, and some cards do not.
            let widest = if tested.backend.device().is_cpu() { 256 } else { 128 };
            if head_dim > widest && tested.dtype == DType::BF16 {
                continue;
            }
            let gap = case.worst_gap(&tested).unwrap();
            assert!(gap < 1.0, "{case:?}, {}: {gap}", tested.name);
        }
    }
}

#[test]
fn long_prompts_match_whether_or_not_their_keys_are_divided_among_blocks() {
    let long = Case { trunk: 290, heads: 3, kv_heads: 1, head_dim: 8, modes: &[], ..LONG };
    for tested in tested() {
        for case in [long, Case { scratch: 0, ..long }, Case { window: 270, modes: UNMATCHED.modes, ..long }] {
            let gap = case.worst_gap(&tested).unwrap();
            assert!(gap < 1.0, "{case:?}, {}: {gap}", tested.name);
        }
    }
}

/// Qwen2.5's keys have biases in the hundreds, so that its scores are small differences of large products.
#[test]
fn f32_keeps_all_its_bits_in_the_scores() {
    let case = Case { head_dim: 16, ..UNMATCHED };
    let (qkv, _) = case.inputs();
    let qkv = Qkv { q: (qkv.q / 3.0).unwrap(), k: qkv.k.affine(1.0 / 3.0, 100.0).unwrap(), v: (qkv.v / 3.0).unwrap() };
    let expected: Vec<f32> =
        case.by_definition(&[&qkv.q, &qkv.k, &qkv.v].map(in_f64)).iter().map(|&x| x as f32).collect();
    for tested in tested().iter().filter(|tested| tested.dtype == DType::F32) {
        let own = Qkv { q: tested.given(&qkv.q), k: tested.given(&qkv.k), v: tested.given(&qkv.v) };
        let gap = gap(&to_host(&tested.backend.attend(&own, &case.attention()).unwrap()).unwrap(), &expected);
        assert!(gap < 2e-5, "{}: {gap}", tested.name);
    }
}

/// Thirds are not exact in bf16, so a product that left out one of an f32's parts would show.
#[test]
fn f32_keeps_all_its_bits_in_the_gradients() {
    let case = Case { head_dim: 16, ..UNMATCHED };
    let (Qkv { q, k, v }, dy) = case.inputs();
    let [q, k, v, dy] = [q, k, v, dy].map(|x| (x / 3.0).unwrap());
    let expected = Cpu::F32.attend_back(&Qkv { q: q.clone(), k: k.clone(), v: v.clone() }, &case.attention(), &dy);
    let expected = expected.unwrap();
    for tested in tested().iter().filter(|tested| tested.dtype == DType::F32) {
        let own = Qkv { q: tested.given(&q), k: tested.given(&k), v: tested.given(&v) };
        let found = tested.backend.attend_back(&own, &case.attention(), &tested.given(&dy)).unwrap();
        for (found, expected) in [(found.q, &expected.q), (found.k, &expected.k), (found.v, &expected.v)] {
            let gap = gap(&to_host(&found).unwrap(), &to_host(expected).unwrap());
            assert!(gap < 1e-6, "{}: {gap}", tested.name);
        }
    }
}

/// Pythia's scores reach the thousands. However they are rounded, each query's weights must still add up to 1, and the
/// values' gradients then add up to the outputs'.
#[test]
fn the_backward_pass_keeps_the_weights_normalised_at_large_scores() {
    let case = Case { heads: 1, kv_heads: 1, head_dim: 48, modes: &[], ..LONG };
    let (qkv, dy) = case.inputs();
    let qkv = Qkv { q: (qkv.q * 33.3).unwrap(), k: (qkv.k * 33.3).unwrap(), v: qkv.v };
    let total = |x: &Tensor| to_host(&x.sum(0).unwrap()).unwrap();
    for tested in tested().iter().filter(|tested| tested.dtype == DType::F32) {
        let own = Qkv { q: tested.given(&qkv.q), k: tested.given(&qkv.k), v: tested.given(&qkv.v) };
        let found = tested.backend.attend_back(&own, &case.attention(), &tested.given(&dy)).unwrap();
        let gap = gap(&total(&found.v), &total(&dy));
        assert!(gap < 2e-6, "{}: {gap}", tested.name);
    }
}

#[test]
fn rotary_positions_and_the_choice_of_queries_match() {
    for (tested, head_dim) in tested().iter().flat_map(|tested| [2, 10, 128].map(|head_dim| (tested, head_dim))) {
        let case = Case { head_dim, ..LONG };
        let (backend, attention, (qkv, _)) = (&tested.backend, case.attention(), case.inputs());
        let own = Qkv { q: tested.given(&qkv.q), k: tested.given(&qkv.k), v: tested.given(&qkv.v) };
        for reverse in [false, true] {
            let found = backend.rope(own.clone(), &attention, reverse).unwrap();
            let expected = Cpu::F32.rope(qkv.clone(), &attention, reverse).unwrap();
            tested.assert_rounded(&found.q, &expected.q, "rope on q");
            tested.assert_rounded(&found.k, &expected.k, "rope on k");
        }
        let queries = backend.queries(&own.k, &attention).unwrap();
        tested.assert_rounded(&queries, &Cpu::F32.queries(&qkv.k, &attention).unwrap(), "queries");
        let spread = backend.queries_back(&own.q, &attention).unwrap();
        tested.assert_rounded(&spread, &Cpu::F32.queries_back(&qkv.q, &attention).unwrap(), "queries_back");
    }
}

#[test]
fn rotary_positions_on_part_of_a_head_match_their_definition() {
    for (tested, (head_dim, pairs)) in tested().iter().flat_map(|t| [(64, 8), (10, 4), (21, 8)].map(|size| (t, size))) {
        let case = Case { head_dim, ..LONG };
        let frequencies: Vec<f32> = (0..pairs).map(|pair| 0.7f32.powi(pair as i32)).collect();
        let rope = Some(Rope { frequencies: frequencies.clone(), amplitude: 1.0 });
        let attention = Attention { rope, ..case.attention() };
        let (qkv, _) = case.inputs();

        let mut expected = to_host(&qkv.k).unwrap();
        for (index, head) in expected.chunks_mut(head_dim).enumerate() {
            let position = attention.layout.positions[index / case.kv_heads];
            for (pair, frequency) in frequencies.iter().enumerate() {
                let (sin, cos) = (position as f32 * frequency).sin_cos();
                let (low, high) = (head[pair], head[pair + pairs]);
                head[pair] = low * cos - high * sin;
                head[pair + pairs] = high * cos + low * sin;
            }
        }
        let expected = Tensor::from_vec(expected, qkv.k.shape(), qkv.k.device()).unwrap();
        let own = Qkv { q: tested.given(&qkv.q), k: tested.given(&qkv.k), v: tested.given(&qkv.v) };
        tested.assert_rounded(&tested.backend.rope(own, &attention, false).unwrap().k, &expected, "partial rope");
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 40, rng_seed: proptest::test_runner::RngSeed::Fixed(0), failure_persistence: None, ..Default::default() })]

    #[test]
    fn any_tree_with_any_cuts_matches(
        trunk in 8..110usize,
        (kv_heads, sharing) in (1..3usize, 1..4usize),
        head_dim in prop::sample::select(&[8, 18, 48][..]),
        window in prop::sample::select(&[2, 31, 32, 33, 70, usize::MAX][..]),
        score_cap in prop::sample::select(&[None, None, Some(2f32)][..]),
        modes in prop::sample::select(vec![LONG.modes, UNMATCHED.modes, &[]]),
        seed in 0..1000u64,
    ) {
        let case = Case { trunk, heads: kv_heads * sharing, kv_heads, head_dim, window, score_cap, modes, seed, ..LONG };
        for tested in tested() {
            let gap = case.worst_gap(&tested).unwrap();
            prop_assert!(gap < 1.0, "{}: {gap}", tested.name);
        }
    }

    /// With little scratch memory, one block of a CUDA kernel sums a key's gradients over many segments.
    #[test]
    fn any_forest_matches(
        trunk in 60..200usize,
        forks in prop::sample::select(&[0.02, 0.1, 0.5][..]),
        sharing in prop::sample::select(&[1, 3, 7][..]),
        window in prop::sample::select(&[5, 40, usize::MAX][..]),
        dropout in prop::sample::select(&[None, None, Some(0.2)][..]),
        modes in prop::sample::select(vec![UNMATCHED.modes, &[]]),
        scratch in prop::sample::select(&[0, 1 << 15, 1 << 28][..]),
        seed in 0..1000u64,
    ) {
        let shape = Case { heads: sharing, kv_heads: 1, head_dim: 8, ..LONG };
        let case = Case { trunk, forks, window, dropout, modes, scratch, seed, ..shape };
        for tested in tested() {
            let gap = case.worst_gap(&tested).unwrap();
            prop_assert!(gap < 1.0, "{}: {gap}", tested.name);
        }
    }

    #[test]
    fn narrow_heads_match_in_any_tree(
        trunk in 8..80usize,
        dropout in prop::sample::select(&[None, Some(0.2)][..]),
        seed in 0..1000u64,
    ) {
        let case = Case { trunk, dropout, seed, ..NARROW };
        for tested in tested().iter().filter(|tested| tested.dtype == DType::F32) {
            let gap = case.worst_gap(tested).unwrap();
            prop_assert!(gap < 1.0, "{}: {gap}", tested.name);
        }
    }
}
