//! The gradient of a loss in an adapter's parameters.
//!
//! Blocks under the adapter run forward once and keep nothing. Blocks above it keep their tape if the budget allows,
//! and otherwise only their input, from which they are run again. No weight gradient is ever formed.

use candle_core::{DType, Tensor};

use super::kernels::{select, select_back};
use super::layout::Layout;
use super::plan::{Plan, split};
use super::slopes::Slopes;
use super::{Adapter, Batch, Model, Site};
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

/// The rows of layer N that a pass scores.
struct Top<'a> {
    adapted: Tensor,
    /// The same rows without the adapter, if they were asked for.
    frozen: Option<Tensor>,
    /// For each row, its request and its place in that request.
    origins: &'a [(usize, usize)],
}

impl Model {
    /// A batch that reads layer N before each token of each answer.
    pub(super) fn answer_batch(&self, examples: &[Example]) -> Result<Batch> {
        let mut batch = self.batch();
        for Example { prompt, answer } in examples {
            require!(!prompt.is_empty() && !answer.is_empty(), "an example needs a prompt and an answer");
            batch.check_tokens(answer)?;
            let run = batch.prompt(&[prompt, &answer[..answer.len() - 1]].concat())?;
            batch.record(run, Site::Resid(self.architecture().layers), prompt.len() - 1..batch.length(run)?)?;
        }
        Ok(batch)
    }

    /// The answers' cross-entropy over the whole vocabulary: summed over an answer's tokens, averaged over examples.
    pub fn answer_gradient(&self, adapter: &Adapter, examples: &[Example]) -> Result<Gradient> {
        let mut correct = vec![true; examples.len()];
        let gradient = self.gradient(adapter, &self.answer_batch(examples)?, false, examples.len(), |top| {
            let stream = top.adapted.to_dtype(DType::F32)?;
            let targets = top.origins.iter().map(|&(example, place)| examples[example].answer[place]).collect();
            let (loss, right, dlogits) = self.cross_entropy(&stream, targets)?;
            top.origins.iter().zip(right).for_each(|(&(example, _), right)| correct[example] &= right);
            Ok((loss, self.logits_back(&stream, &dlogits, &mut Slopes(None))?))
        })?;
        Ok(Gradient { correct, ..gradient })
    }

    /// KL(frozen ‖ adapted) of the next-token distributions, averaged over every token of the passages.
    pub fn divergence_gradient(&self, adapter: &Adapter, passages: &[Vec<u32>]) -> Result<Gradient> {
        let mut batch = self.batch();
        for passage in passages {
            let run = batch.prompt(passage)?;
            batch.record(run, Site::Resid(self.architecture().layers), 0..passage.len())?;
        }
        self.gradient(adapter, &batch, true, passages.iter().map(Vec::len).sum(), |top| {
            let frozen = top.frozen.as_ref().unwrap_or(&top.adapted);
            let (loss, dlogits) = self.kernels().divergence(&self.logits(frozen)?, &self.logits(&top.adapted)?)?;
            Ok((loss, self.logits_back(&top.adapted, &dlogits, &mut Slopes(None))?))
        })
    }

    /// `score` gives the summed loss of a few rows and its gradient in them. The total is divided by `count`.
    fn gradient(
        &self,
        adapter: &Adapter,
        batch: &Batch,
        with_frozen: bool,
        count: usize,
        mut score: impl FnMut(Top) -> Result<(f64, Tensor)>,
    ) -> Result<Gradient> {
        adapter.check(self.architecture())?;
        require!(count > 0, "a gradient needs at least one example");
        let (kernels, layers) = (self.kernels(), self.architecture().layers);
        let above = adapter.layer()..layers;
        let mut total = Gradient { loss: 0.0, parameters: vec![0.0; adapter.parameters().len()], correct: Vec::new() };
        for share in split(batch, self.budget.backward_rows(above.len())) {
            let tapes = self.budget.tapes(share.rows, above.len())?;
            // The batch has no branches, so the rows that leave a block are those that enter the next.
            let plan = Plan::new(batch, share.requests);
            let layouts = (0..layers).map(|layer| plan.layout(layer)).collect::<Result<Vec<Layout>>>()?;
            let forward = |x: &Tensor, layer: usize| {
                self.block(layer)?.forward(kernels, x, &self.attention(layer, &layouts[layer]))
            };
            let tokens = plan.layers[0].entering.iter().map(|&id| (batch.row(id).token, batch.row(id).position));
            let plain = |x: Tensor, layer| forward(&x, layer).map(|(y, _)| y);
            let entering = (0..above.start).try_fold(self.embed(tokens)?, plain)?;
            let frozen = with_frozen.then(|| above.clone().try_fold(entering.clone(), plain)).transpose()?;

            let (mut x, mut kept) = (adapter.apply(&entering)?, Vec::new());
            for layer in above.clone() {
                let (y, tape) = forward(&x, layer)?;
                kept.push((layer, std::mem::replace(&mut x, y), (layers - layer <= tapes).then_some(tape)));
            }

            let (mut rows, mut origins, mut slopes) = (Vec::new(), Vec::new(), Vec::new());
            for (index, request) in plan.requests_at(Site::Resid(layers)) {
                rows.extend(plan.locate(request.site, &request.rows));
                origins.extend((0..request.rows.len()).map(|place| (index, place)));
            }
            for (rows, origins) in rows.chunks(self.head_rows()).zip(origins.chunks(self.head_rows())) {
                let frozen = frozen.as_ref().map(|frozen| select(frozen, rows)).transpose()?;
                let (loss, slope) = score(Top { adapted: select(&x, rows)?, frozen, origins })?;
                total.loss += loss / count as f64;
                slopes.push(slope.to_dtype(x.dtype())?);
            }

            let mut dx = select_back(&Tensor::cat(&slopes, 0)?, &rows, x.dim(0)?)?;
            while let Some((layer, x, tape)) = kept.pop() {
                let (block, attention) = (self.block(layer)?, self.attention(layer, &layouts[layer]));
                let tape = tape.map_or_else(|| block.forward(kernels, &x, &attention).map(|(_, tape)| tape), Ok)?;
                dx = block.backward(kernels, &x, &attention, tape, &dx, &mut Slopes(None))?;
            }
            for (total, part) in total.parameters.iter_mut().zip(adapter.gradient(&entering, &dx)?) {
                *total += part / count as f32;
            }
        }
        Ok(total)
    }
}
