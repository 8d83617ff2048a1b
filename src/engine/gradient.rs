//! The gradient of a loss in an adapter's parameters.
//!
//! Blocks under the adapter run forward once and keep nothing. Blocks above it keep their tape if the budget allows,
//! and otherwise only their input, from which they are run again. No weight gradient is ever formed.

use std::ops::Range;

use candle_core::{DType, Tensor};

use super::block::Tape;
use super::loss::{Group, Loss, MicroBatch, Target};
use super::route::Route;
use super::slopes::Slopes;
use super::{Adapter, Model};
use crate::Result;
use crate::error::require;

/// A prompt with the tokens that should follow it.
#[derive(Debug, Clone, PartialEq)]
pub struct Example {
    /// The prompt's tokens.
    pub prompt: Vec<u32>,
    /// The answer's tokens.
    pub answer: Vec<u32>,
}

/// A loss and its slope. Either may be NaN, if the adapter has diverged.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct Gradient {
    /// The loss.
    pub loss: f64,
    /// Its derivative in each of [`Adapter::parameters`].
    pub parameters: Vec<f32>,
    /// For each example, whether every token of its answer was the top one. Empty for a divergence.
    pub correct: Vec<bool>,
}

/// The two terms of a [`Loss`], each before its weight, and the gradient of their weighted sum.
pub(crate) struct Terms {
    pub cross_entropy: f64,
    pub divergence: f64,
    pub gradient: Vec<f32>,
    /// As [`Gradient::correct`].
    pub correct: Vec<bool>,
}

/// What a block above the adapter keeps for its backward pass.
struct Kept {
    layer: usize,
    input: Tensor,
    tape: Option<Tape>,
}

impl Model {
    /// The answers' cross-entropy over the whole vocabulary: summed over an answer's tokens, averaged over examples.
    pub fn answer_gradient(&self, adapter: &Adapter, examples: &[Example]) -> Result<Gradient> {
        let terms = self.loss_gradient(adapter, &self.plan_loss(adapter, examples, &[], 0.0)?)?;
        Ok(Gradient { loss: terms.cross_entropy, parameters: terms.gradient, correct: terms.correct })
    }

    /// KL(frozen ‖ adapted) of the next-token distributions, averaged over every token of the passages.
    pub fn divergence_gradient(&self, adapter: &Adapter, passages: &[Vec<u32>]) -> Result<Gradient> {
        let terms = self.loss_gradient(adapter, &self.plan_loss(adapter, &[], passages, 1.0)?)?;
        Ok(Gradient { loss: terms.divergence, parameters: terms.gradient, correct: terms.correct })
    }

    pub(crate) fn loss_gradient(&self, adapter: &Adapter, loss: &Loss) -> Result<Terms> {
        adapter.check(self.architecture())?;
        require!(adapter.layer() == loss.layer, "this loss was planned for an adapter at layer {}", loss.layer);
        let zeros = vec![0.0; adapter.parameters().len()];
        let correct = vec![true; loss.examples];
        let mut terms = Terms { cross_entropy: 0.0, divergence: 0.0, gradient: zeros.clone(), correct };
        for group in &loss.groups {
            let mut mean = zeros.clone();
            for micro_batch in &group.micro_batches {
                let sum = self.micro_batch_gradient(adapter, loss, group, micro_batch, &mut terms)?;
                mean.iter_mut().zip(sum).for_each(|(mean, sum)| *mean += sum / group.count as f32);
            }
            terms.gradient.iter_mut().zip(mean).for_each(|(total, mean)| *total += group.weight as f32 * mean);
        }
        Ok(terms)
    }

    /// The gradient of the summed losses of a micro-batch's rows. The losses themselves are added to `terms`.
    fn micro_batch_gradient(
        &self,
        adapter: &Adapter,
        loss: &Loss,
        group: &Group,
        micro_batch: &MicroBatch,
        terms: &mut Terms,
    ) -> Result<Vec<f32>> {
        let backend = self.backend();
        let MicroBatch { route, targets, embedded, frozen, tapes } = micro_batch;
        let layers = self.architecture().layers;
        let above = adapter.layer()..layers;

        let layer_0 = embedded.as_ref().map_or_else(|| self.embed(&route.tokens), |ahead| self.send_embedded(ahead))?;
        let entering = self.forward_untaped(layer_0, route, 0..above.start)?;
        let mut frozen_top = None;
        if let Some(frozen) = frozen {
            let stream =
                self.forward_untaped(backend.select(&entering, &frozen.rows)?, &frozen.route, above.clone())?;
            frozen_top = Some((stream, &frozen.route.scored));
        }

        let mut x = adapter.apply(&entering)?;
        let mut kept = Vec::new();
        for layer in above {
            let (output, tape) = self.block(layer)?.forward(backend, &x, &route.attentions[layer])?;
            let has_room = layers - layer <= *tapes;
            kept.push(Kept { layer, input: x, tape: has_room.then_some(tape) });
            x = output;
        }

        let (answer_rows, passage_rows) = route.scored.split_at(targets.len());
        let mut dscored = Vec::new();
        for (rows, targets) in answer_rows.chunks(self.head_rows()).zip(targets.chunks(self.head_rows())) {
            dscored.push(self.score_answers(&backend.select(&x, rows)?, targets, loss, terms)?);
        }
        if let Some((frozen, frozen_rows)) = frozen_top {
            for (rows, frozen_rows) in passage_rows.chunks(self.head_rows()).zip(frozen_rows.chunks(self.head_rows())) {
                let frozen = backend.select(&frozen, frozen_rows)?;
                dscored.push(self.score_passages(&backend.select(&x, rows)?, &frozen, loss, group, terms)?);
            }
        }

        let mut dx = backend.select_back(&Tensor::cat(&dscored, 0)?, &route.scored, x.dim(0)?)?;
        while let Some(Kept { layer, input, tape }) = kept.pop() {
            let block = self.block(layer)?;
            let attention = &route.attentions[layer];
            let tape = match tape {
                Some(tape) => tape,
                None => block.forward(backend, &input, attention)?.1,
            };
            dx = block.backward(backend, &input, attention, tape, &dx, &mut Slopes(None))?;
        }
        adapter.gradient(&entering, &dx)
    }

    fn forward_untaped(&self, mut x: Tensor, route: &Route, layers: Range<usize>) -> Result<Tensor> {
        for layer in layers {
            x = self.block(layer)?.forward(self.backend(), &x, &route.attentions[layer])?.0;
        }
        Ok(x)
    }

    /// The gradient of the cross-entropy in some rows of layer N.
    fn score_answers(&self, stream: &Tensor, targets: &[Target], loss: &Loss, terms: &mut Terms) -> Result<Tensor> {
        let backend = self.backend();
        let wide = backend.convert(stream, DType::F32)?;
        let tokens: Vec<u32> = targets.iter().map(|target| target.token).collect();
        let found = backend.cross_entropy(&self.logits(&wide)?, &tokens)?;
        terms.cross_entropy += found.loss / loss.examples as f64;
        for (target, top) in targets.iter().zip(found.tops) {
            terms.correct[target.example] &= top == target.token;
        }
        backend.convert(&self.logits_back(&wide, &found.dlogits, &mut Slopes(None))?, stream.dtype())
    }

    /// The gradient of the KL in some rows of layer N. `frozen` has the same rows without the adapter.
    fn score_passages(
        &self,
        stream: &Tensor,
        frozen: &Tensor,
        loss: &Loss,
        group: &Group,
        terms: &mut Terms,
    ) -> Result<Tensor> {
        let backend = self.backend();
        let (divergence, dlogits) = backend.divergence(&self.logits(frozen)?, &self.logits(stream)?)?;
        terms.divergence += divergence / loss.passage_tokens as f64;
        let dstream = self.logits_back(stream, &dlogits, &mut Slopes(None))?;
        // In bf16 the factor itself would be rounded.
        backend.convert(&(backend.convert(&dstream, DType::F32)? * group.passage_factor)?, stream.dtype())
    }
}
