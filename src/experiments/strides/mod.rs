//! Which heads read how far up the chain?
//!
//! A head's score at stride j is its attention from a line's pointer to the pointer j levels up the same chain, less its
//! attention to the next chain's pointer at that level, averaged over lines. At level 1 the root stands for the pointer.
//!
//! Under the delta rule, heads are picked by the same score of the weights' shares, where a pointer's share is that of
//! all the values that the convolution mixes it into: see `shares.rs`.

mod page;
mod settings;

use std::collections::BTreeSet;
use std::ops::RangeInclusive;

use serde::{Deserialize, Serialize};
use strum::{EnumMessage, VariantArray};

use super::Subject;
use super::setup::Sample;
use super::shares::shares_by_token;
use crate::Result;
use crate::engine::Results;
use crate::error::{require, setting};
use crate::experiments::scoring::question_of;
use crate::stats::{argmax, mean};
use crate::tasks::{Format, Order, Program, Spans};

pub use settings::Settings;

/// A head whose score at stride 1 is above this reads the parent line.
pub(crate) const PARENT_SCORE: f64 = 0.1;

/// The longest stride that the paper considers.
const FURTHEST: usize = 12;

/// Every head's score at every stride, `[block][head][stride - 1]`.
type Scores = Vec<Vec<Vec<f64>>>;

/// Which heads count as parent-reading.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize, VariantArray, EnumMessage)]
#[serde(rename_all = "lowercase")]
pub enum Select {
    /// Every head that scores above 0.1 at stride 1
    All,
    /// As in the paper: each block's best head, if above 0.1 on the held-out half; from any adapter's layer up
    Best,
}

/// The result of [`run`].
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Outcome {
    /// The (block, head) pairs that score above 0.1 at stride 1, the strongest first.
    pub parent_heads: Vec<(usize, usize)>,
    /// The heads outside `parent_heads` that are their block's best, and score above 0.1, at a stride from 2 to 12.
    #[serde(default)]
    pub(crate) far_heads: Vec<(usize, usize)>,
    /// Each block's best head at each stride, `[block][stride - 1]`.
    pub best: Vec<Vec<Best>>,
    /// Every head's mean score over all programs, `[block][head][stride - 1]`.
    pub scores: Vec<Vec<Vec<f64>>>,
    /// In a hybrid model, `scores` again from each weight's share of its row's total size. `best` and `parent_heads`
    /// follow these, since the delta rule's weights are signed and have no fixed sum.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub shares: Option<Vec<Vec<Vec<f64>>>>,
    /// The programs that the heads were scored on.
    pub programs: Vec<Program>,
}

/// A block's best head at one stride.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Best {
    /// The head with the highest score on the first half of the programs.
    pub head: usize,
    /// The head's score on the second half of the programs.
    pub score: f64,
}

/// What follows from an [`Outcome`].
#[derive(Debug, Clone, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Verdict {
    /// The longest stride at which a block's best head scores above 0.1.
    pub longest_stride: Option<usize>,
}

/// Scores every head at every stride. The programs must be of one depth, and `format` must be theirs.
pub fn run(subject: &Subject, programs: &[Program], format: &Format) -> Result<Outcome> {
    require!(programs.len() >= 2, "strides need at least 2 programs: half to pick each head, and half to score it");
    let shape = subject.shape();
    let spans = |program| {
        question_of(subject.tokenizer(), shape, program)?;
        Spans::new(program, format, subject.tokenizer())
    };
    let spans = programs.iter().map(spans).collect::<Result<Vec<_>>>()?;
    let depth = spans[0].depth;
    require!(
        spans.iter().all(|spans| spans.depth == depth),
        "the programs differ in depth; choose one with {}",
        setting("depth")
    );
    require!(
        depth >= 2 && spans.iter().all(|spans| spans.chains >= 2),
        "strides need 2 chains and a depth of at least 2"
    );

    let each: Vec<(Scores, Scores)> = subject.measure(
        "Reading attention",
        &spans,
        |spans| spans.ids.len(),
        |batch, spans| {
            let run = subject.prompt(batch, &spans.ids)?;
            let pointers = || spans.pointers().map(|(chain, level)| spans.line(chain, level).pointer);
            let reads =
                (0..shape.layers).map(|block| batch.attention(run, block, pointers())).collect::<Result<Vec<_>>>()?;
            Ok(move |results: &Results| {
                let of_block = |(block, read)| {
                    let weights = results.get::<crate::engine::Tensor>(read)?.to_vec3()?;
                    let of_weights = scores(spans, &weights);
                    let of_shares =
                        shape.delta_rule(block).map(|rule| scores(spans, &shares_by_token(&weights, rule.convolution)));
                    Ok((of_weights.clone(), of_shares.unwrap_or(of_weights)))
                };
                reads.into_iter().enumerate().map(of_block).collect::<Result<(Scores, Scores)>>()
            })
        },
    )?;

    let (of_weights, of_shares): (Vec<Scores>, Vec<Scores>) = each.into_iter().unzip();
    let average = |programs: &[Scores], block: usize, head: usize, stride: usize| {
        mean(programs.iter().map(|program| program[block][head][stride]))
    };
    let (picking, scoring) = of_shares.split_at(programs.len() / 2);
    let best = |block: usize, stride: usize| {
        let head = argmax((0..shape.heads_at(block)).map(|head| average(picking, block, head, stride)));
        Best { head, score: average(scoring, block, head, stride) }
    };
    let best = (0..shape.layers).map(|block| (0..depth - 1).map(|stride| best(block, stride)).collect()).collect();
    let [scores, shares] = [&of_weights, &of_shares].map(|each| -> Scores {
        let of_head = |block, head| (0..depth - 1).map(|stride| average(each, block, head, stride)).collect();
        (0..shape.layers).map(|block| (0..shape.heads_at(block)).map(|head| of_head(block, head)).collect()).collect()
    });

    let heads = (0..shape.layers).flat_map(|block| (0..shape.heads_at(block)).map(move |head| (block, head)));
    let mut parent_heads: Vec<_> = heads.filter(|&(block, head)| shares[block][head][0] > PARENT_SCORE).collect();
    parent_heads.sort_by(|a, b| shares[b.0][b.1][0].total_cmp(&shares[a.0][a.1][0]));
    let shares = (!shape.delta_layers().is_empty()).then_some(shares);
    let outcome = Outcome { parent_heads, far_heads: Vec::new(), best, scores, shares, programs: programs.to_vec() };
    Ok(outcome.with_far_heads(0))
}

/// One block's scores on one program, `[head][stride - 1]`, from its attention weights `[pointer][head][key]`.
fn scores(spans: &Spans, weights: &[Vec<Vec<f32>>]) -> Vec<Vec<f64>> {
    let score = |head: usize, stride: usize| {
        let lines = spans.pointers().zip(weights).filter(|&((_, level), _)| level > stride);
        mean(lines.map(|((chain, level), heads)| {
            let to = |chain: usize| heads[head][spans.line(chain, level - stride).pointer];
            to(chain) - to((chain + 1) % spans.chains)
        }))
    };
    (0..weights[0].len()).map(|head| (1..spans.depth).map(|stride| score(head, stride)).collect()).collect()
}

impl Outcome {
    /// The blocks' best heads that score above 0.1 at any of `strides`, from block `from` up.
    fn best_heads(&self, strides: RangeInclusive<usize>, from: usize) -> BTreeSet<(usize, usize)> {
        let mut heads = BTreeSet::new();
        for (block, by_stride) in self.best.iter().enumerate().skip(from) {
            let passing =
                (1..).zip(by_stride).filter(|(stride, best)| strides.contains(stride) && best.score > PARENT_SCORE);
            heads.extend(passing.map(|(_, best)| (block, best.head)));
        }
        heads
    }

    fn with_far_heads(self, from: usize) -> Self {
        let far_heads =
            self.best_heads(2..=FURTHEST, from).into_iter().filter(|head| !self.parent_heads.contains(head));
        Self { far_heads: far_heads.collect(), ..self }
    }

    /// Replaces `parent_heads` with the paper's selection: at most one head in a block, from block `from` up.
    pub(crate) fn with_best_heads(self, from: usize) -> Self {
        let mut parent_heads: Vec<_> = self.best_heads(1..=1, from).into_iter().collect();
        parent_heads.sort_by(|a, b| self.best[b.0][0].score.total_cmp(&self.best[a.0][0].score));
        Self { parent_heads, ..self }.with_far_heads(from)
    }
}

/// Formats heads as `ablate --heads` takes them.
pub(crate) fn flag(heads: &[(usize, usize)]) -> String {
    heads.iter().map(|(block, head)| format!("{block}.{head}")).collect::<Vec<_>>().join(",")
}

/// The paper's programs.
pub(crate) const USUAL: Sample = Sample { chains: 2, order: Order::Interleaved, depths: &[16], n: 60 };

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_papers_heads_are_the_best_of_their_blocks_from_the_adapters_layer_up() {
        let block = |strides: [(usize, f64); 3]| strides.map(|(head, score)| Best { head, score }).into();
        let best = vec![
            block([(0, 0.9), (1, 0.9), (1, 0.9)]),
            block([(2, 0.2), (2, 0.5), (3, 0.3)]),
            block([(1, 0.05), (1, 0.2), (0, 0.1)]),
            block([(3, 0.4), (0, 0.0), (0, 0.0)]),
        ];
        let all = Outcome {
            parent_heads: vec![(0, 0), (1, 1), (1, 2)],
            far_heads: vec![],
            best,
            scores: vec![],
            shares: None,
            programs: vec![],
        };
        let Outcome { parent_heads, far_heads, .. } = all.with_best_heads(1);
        assert_eq!((parent_heads, far_heads), (vec![(3, 3), (1, 2)], vec![(1, 3), (2, 1)]));
    }
}
