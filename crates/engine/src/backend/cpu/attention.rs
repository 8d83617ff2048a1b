//! Attention over a tree of rows. Each segment is two small matrix products for each key-value head, whose queries
//! (all the heads that share it) are stacked.

use std::ops::Range;

use rayon::prelude::*;

use super::gemm::multiply;
use super::narrow::{self, Narrow};
use super::numbers::zeros;
use super::operands::{Left, Right};
use super::simd::{dot, soft_cap, soft_cap_slope, softmax, vectorised};
use crate::edit::CutMode;
use crate::layout::{Attention, Segment};

/// How many segments have their key gradients in memory at once.
const WAVE: usize = 128;

#[derive(Clone, Copy)]
pub(super) struct Inputs<'a> {
    pub q: &'a [f32],
    pub k: &'a [f32],
    pub v: &'a [f32],
    pub attention: &'a Attention,
}

/// One key-value head and the heads that share it, in one segment.
struct HeadGroup<'a> {
    inputs: Inputs<'a>,
    segment: &'a Segment,
    /// The key-value head's columns in `k` and `v`.
    key_columns: Range<usize>,
    /// The columns in `q` of the query heads that share the key-value head.
    query_columns: Range<usize>,
}

/// A segment's part of the gradients of `k` and of `v`, in some of their rows and columns.
struct KeyGradients<'a> {
    rows: &'a [u32],
    columns: Range<usize>,
    gradients: [Vec<f32>; 2],
}

impl<'a> Inputs<'a> {
    fn query_width(self) -> usize {
        self.attention.heads * self.attention.head_dim
    }

    fn key_width(self) -> usize {
        self.attention.kv_heads * self.attention.head_dim
    }

    fn groups(self, segment: &'a Segment) -> impl Iterator<Item = HeadGroup<'a>> {
        let narrow = self.attention.head_dim;
        let broad = self.query_width() / self.attention.kv_heads;
        (0..self.attention.kv_heads).map(move |head| HeadGroup {
            inputs: self,
            segment,
            key_columns: head * narrow..(head + 1) * narrow,
            query_columns: head * broad..(head + 1) * broad,
        })
    }

    /// Pairs each segment with its rows of a tensor shaped like `q`.
    fn share_out<'b>(self, mut out: &'b mut [f32]) -> Vec<(&'a Segment, &'b mut [f32])> {
        let segments = self.attention.layout.segments.iter();
        segments.filter_map(|s| Some((s, out.split_off_mut(..s.queries.len() * self.query_width())?))).collect()
    }

    pub fn forward(self) -> Vec<f32> {
        let mut out = zeros(self.q.len());
        self.share_out(&mut out).into_par_iter().for_each(|(segment, out)| {
            if narrow::fits(self.attention) {
                return Narrow::new(self, segment).forward(out);
            }
            for group in self.groups(segment) {
                let mut weights = group.probabilities(group.scores(&group.stack(self.q, self.attention.scale)));
                group.cut(&mut weights);
                group.drop_out(&mut weights);
                group.unstack(&multiply(Left::new(&weights, segment.keys.len()), group.keys(self.v)), out);
            }
        });
        out
    }

    /// The gradients of `q`, `k` and `v`. Segments share keys, so `dk` and `dv` are summed last, in a fixed order.
    pub fn backward(self, dy: &[f32]) -> [Vec<f32>; 3] {
        let mut dq = zeros(self.q.len());
        let mut dk = zeros(self.k.len());
        let mut dv = zeros(self.v.len());
        for wave in self.share_out(&mut dq).chunks_mut(WAVE) {
            let parts: Vec<_> = wave.par_iter_mut().map(|(segment, dq)| self.segment_back(segment, dy, dq)).collect();
            [&mut dk, &mut dv].into_par_iter().enumerate().for_each(|(which, total)| {
                for KeyGradients { rows, columns, gradients } in parts.iter().flatten() {
                    for (&row, part) in rows.iter().zip(gradients[which].chunks(columns.len())) {
                        let sums = &mut total[row as usize * self.key_width()..][columns.clone()];
                        sums.iter_mut().zip(part).for_each(|(sum, x)| *sum += x);
                    }
                }
            });
        }
        [dq, dk, dv]
    }

    /// Writes a segment's `dq`, and returns what it adds to the gradients of its keys and values.
    fn segment_back(self, segment: &'a Segment, dy: &[f32], dq: &mut [f32]) -> Vec<KeyGradients<'a>> {
        let part = |columns, gradients| KeyGradients { rows: &segment.keys, columns, gradients };
        if narrow::fits(self.attention) {
            return vec![part(0..self.key_width(), Narrow::new(self, segment).backward(dy, dq))];
        }
        self.groups(segment).map(|group| part(group.key_columns.clone(), group.backward(dy, dq))).collect()
    }
}

impl<'a> HeadGroup<'a> {
    fn keys(&self, x: &'a [f32]) -> Right<'a> {
        Right::gathered(x, self.inputs.key_width(), &self.segment.keys, self.key_columns.clone())
    }

    /// This group's part of a tensor shaped like `q`, as `[queries · sharing heads, head_dim]`.
    fn stack(&self, x: &[f32], scale: f32) -> Vec<f32> {
        let mut stacked = Vec::with_capacity(self.segment.queries.len() * self.query_columns.len());
        for query in self.segment.queries.clone() {
            stacked
                .extend(x[query * self.inputs.query_width()..][self.query_columns.clone()].iter().map(|x| x * scale));
        }
        stacked
    }

    fn unstack(&self, stacked: &[f32], out: &mut [f32]) {
        for (row, part) in out.chunks_mut(self.inputs.query_width()).zip(stacked.chunks(self.query_columns.len())) {
            row[self.query_columns.clone()].copy_from_slice(part);
        }
    }

    /// The scores `[queries · sharing heads, keys]` of the stacked and scaled queries, capped if the family caps them.
    fn scores(&self, q: &[f32]) -> Vec<f32> {
        let Attention { head_dim, score_cap, .. } = *self.inputs.attention;
        let mut scores = multiply(Left::new(q, head_dim), self.keys(self.inputs.k).t());
        if let Some(cap) = score_cap {
            vectorised(
                #[inline(always)]
                || {
                    for score in &mut scores {
                        *score = soft_cap(*score, cap);
                    }
                },
            );
        }
        scores
    }

    /// The softmax of the scores. It leaves out the edges that are cut with renormalising.
    fn probabilities(&self, scores: Vec<f32>) -> Vec<f32> {
        let (Attention { layout, window, .. }, segment) = (self.inputs.attention, self.segment);
        let mut weights = scores;
        let per_query = weights.len() / segment.queries.len();
        vectorised(
            #[inline(always)]
            || {
                for (query, heads) in segment.queries.clone().zip(weights.chunks_mut(per_query)) {
                    let visible = segment.visible(query, *window);
                    let cut = layout.cut(query);
                    let severed: Vec<usize> = cut.iter().flat_map(|cut| segment.severed(cut, *window)).collect();
                    let mode = cut.map(|cut| cut.mode);
                    for row in heads.chunks_mut(segment.keys.len()) {
                        if mode == Some(CutMode::Renormalize) {
                            severed.iter().for_each(|&key| row[key] = f32::NEG_INFINITY);
                        }
                        softmax(&mut row[visible.clone()]);
                        row[..visible.start].fill(0.0);
                        row[visible.end..].fill(0.0);
                    }
                }
            },
        );
        weights
    }

    /// Calls `visit` for each head of each query that has a cut, with the mode, the cut keys, and its range of weights.
    fn for_each_cut(&self, mut visit: impl FnMut(CutMode, &[usize], Range<usize>)) {
        let Attention { layout, window, heads, kv_heads, .. } = self.inputs.attention;
        let span = self.segment.keys.len();
        let sharing = heads / kv_heads;
        for (slot, query) in self.segment.queries.clone().enumerate() {
            let Some(cut) = layout.cut(query) else { continue };
            let severed: Vec<usize> = self.segment.severed(cut, *window).collect();
            for row in slot * sharing..(slot + 1) * sharing {
                visit(cut.mode, &severed, row * span..(row + 1) * span);
            }
        }
    }

    /// Turns probabilities into weights, by applying the `Drop` and `MassMatched` cuts.
    fn cut(&self, weights: &mut [f32]) {
        self.for_each_cut(|mode, severed, row| match mode {
            CutMode::Renormalize => {}
            CutMode::Drop => severed.iter().for_each(|&key| weights[row.start + key] = 0.0),
            CutMode::MassMatched => take_from_others(&mut weights[row], severed),
        });
    }

    /// The backward pass of [`HeadGroup::cut`]: turns the weights' gradient into the probabilities' gradient.
    fn cut_back(&self, probabilities: &[f32], gradient: &mut [f32]) {
        self.for_each_cut(|mode, severed, row| match mode {
            CutMode::Renormalize => {}
            CutMode::Drop => severed.iter().for_each(|&key| gradient[row.start + key] = 0.0),
            CutMode::MassMatched => take_from_others_back(&probabilities[row.clone()], severed, &mut gradient[row]),
        });
    }

    /// Applies any dropout to the attention weights, or to their gradient.
    fn drop_out(&self, weights: &mut [f32]) {
        let Attention { dropout: Some(mask), head_dim, .. } = self.inputs.attention else { return };
        let heads = self.query_columns.start / head_dim..self.query_columns.end / head_dim;
        let mut rows = weights.chunks_mut(self.segment.keys.len());
        vectorised(
            #[inline(always)]
            || {
                for query in self.segment.queries.clone() {
                    let seen = self.segment.visible(query, usize::MAX).end;
                    for (head, row) in heads.clone().zip(&mut rows) {
                        let key = mask.of_head(query, head);
                        // Whole vectors are faster than a row's last few numbers. Later keys have no weight.
                        let padded = seen.next_multiple_of(8).min(row.len());
                        for (index, weight) in row[..padded].iter_mut().enumerate() {
                            *weight *= mask.factor(key, (seen - 1).wrapping_sub(index));
                        }
                    }
                }
            },
        );
    }

    /// Writes this group's part of `dq`, and returns the gradients of its keys and values, `[keys, head_dim]`.
    fn backward(&self, dy: &[f32], dq: &mut [f32]) -> [Vec<f32>; 2] {
        let Attention { head_dim, scale, score_cap, .. } = *self.inputs.attention;
        let span = self.segment.keys.len();
        let q = self.stack(self.inputs.q, scale);
        let dy = self.stack(dy, 1.0);
        let scores = self.scores(&q);
        let capped = score_cap.map(|cap| (cap, scores.clone()));
        let mut weights = self.probabilities(scores);
        let mut dscores = multiply(Left::new(&dy, head_dim), self.keys(self.inputs.v).t());
        self.drop_out(&mut dscores);
        self.cut_back(&weights, &mut dscores);
        vectorised(
            #[inline(always)]
            || {
                for (row, weights) in dscores.chunks_mut(span).zip(weights.chunks(span)) {
                    let mean = dot(row, weights);
                    for (x, weight) in row.iter_mut().zip(weights) {
                        *x = weight * (*x - mean);
                    }
                }
            },
        );
        if let Some((cap, scores)) = capped {
            dscores.iter_mut().zip(scores).for_each(|(dscore, score)| *dscore *= soft_cap_slope(score, cap));
        }
        self.cut(&mut weights);
        self.drop_out(&mut weights);
        let mut stacked = multiply(Left::new(&dscores, span), self.keys(self.inputs.k));
        stacked.iter_mut().for_each(|x| *x *= scale);
        self.unstack(&stacked, dq);
        [
            multiply(Left::new(&dscores, span).t(), Right::new(&q, head_dim)),
            multiply(Left::new(&weights, span).t(), Right::new(&dy, head_dim)),
        ]
    }
}

/// Takes as much weight from the other keys as the spared ones hold, or all that they have.
fn take_from_others(weights: &mut [f32], spared: &[usize]) {
    let kept: Vec<f32> = spared.iter().map(|&key| weights[key]).collect();
    let mass = kept.iter().sum::<f32>().min(0.5);
    weights.iter_mut().for_each(|weight| *weight *= 1.0 - mass / (1.0 - mass));
    spared.iter().zip(kept).for_each(|(&key, weight)| weights[key] = weight);
}

/// The backward pass of [`take_from_others`]. Its factor 1 − m / (1 − m) has slope −1 / (1 − m)² up to m = ½.
fn take_from_others_back(probabilities: &[f32], spared: &[usize], gradient: &mut [f32]) {
    let mass = spared.iter().map(|&key| probabilities[key]).sum::<f32>().min(0.5);
    let slope = if mass < 0.5 { -(1.0 - mass).powi(-2) } else { 0.0 };
    let of_spared: Vec<f32> = spared.iter().map(|&key| std::mem::take(&mut gradient[key])).collect();
    let through_mass = slope * dot(gradient, probabilities);
    gradient.iter_mut().for_each(|x| *x *= 1.0 - mass / (1.0 - mass));
    spared.iter().zip(of_spared).for_each(|(&key, own)| gradient[key] = own + through_mass);
}
