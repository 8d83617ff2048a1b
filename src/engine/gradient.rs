//! An adapter's loss, and its gradient in the adapter's parameters.
//!
//! ```text
//! loss = mean over examples of the answer's cross-entropy + kl_weight · mean over the passages' tokens of the KL
//! ```

use candle_core::Tensor;

use super::backend::to_host;
use super::loss::Loss;
use super::{Adapter, Batch, Edit, LowRank, Metric, Model, Read, Results, Run, Score};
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

/// A loss and its gradient. Either may be NaN, if the adapter has diverged.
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

/// One step's loss, planned.
pub(crate) struct AdapterLoss {
    adapter: LowRank,
    pub(super) loss: Loss,
    answers: Vec<Read<Score>>,
    divergences: Vec<Read<Score>>,
    passage_tokens: usize,
}

/// The two terms of an [`AdapterLoss`], each before its weight, and the gradient of their weighted sum.
pub(crate) struct Terms {
    pub cross_entropy: f64,
    pub divergence: f64,
    /// One for each of [`LowRank::parameters`].
    pub gradients: Vec<Tensor>,
    /// As [`Gradient::correct`].
    pub correct: Vec<bool>,
}

impl Example {
    /// The unedited run that predicts each token of the answer, and the cross-entropy of those.
    pub(crate) fn add_to(&self, batch: &mut Batch) -> Result<(Run, Metric)> {
        let Self { prompt, answer } = self;
        require!(!prompt.is_empty() && !answer.is_empty(), "an example needs a prompt and an answer");
        let run = batch.prompt(&[prompt, &answer[..answer.len() - 1]].concat())?;
        Ok((run, Metric::CrossEntropy { position: prompt.len() - 1, tokens: answer.clone() }))
    }
}

impl AdapterLoss {
    /// The adapter acts at `layer`, with whatever its parameters are when the loss is computed.
    pub fn plan(
        model: &Model,
        layer: usize,
        adapter: &LowRank,
        examples: &[Example],
        passages: &[Vec<u32>],
        kl_weight: f64,
    ) -> Result<Self> {
        require!(!examples.is_empty() || !passages.is_empty(), "a gradient needs at least one example");
        let edit = Edit::train(layer, adapter);
        let mut batch = model.batch();

        let mut answers = Vec::new();
        for example in examples {
            let (frozen, cross_entropy) = example.add_to(&mut batch)?;
            let adapted = batch.branch(frozen, [edit.clone()])?;
            answers.push(batch.weighted_metric(adapted, cross_entropy, 1.0 / examples.len() as f64)?);
        }

        let passage_tokens = passages.iter().map(Vec::len).sum::<usize>();
        let mut divergences = Vec::new();
        for passage in passages {
            let frozen = batch.prompt(passage)?;
            let adapted = batch.branch(frozen, [edit.clone()])?;
            let divergence = Metric::Divergence { positions: 0..passage.len(), reference: frozen };
            divergences.push(batch.weighted_metric(adapted, divergence, kl_weight / passage_tokens as f64)?);
        }
        Ok(Self { adapter: adapter.clone(), loss: model.plan_loss(batch)?, answers, divergences, passage_tokens })
    }

    pub fn compute(&self, model: &Model) -> Result<Terms> {
        let (results, gradients) = model.loss_gradient(&self.loss)?;
        let is_correct = |&answer: &Read<Score>| Ok(results.get(answer)?.correct.iter().all(|&is_top| is_top));
        Ok(Terms {
            cross_entropy: total(&results, &self.answers)? / self.answers.len().max(1) as f64,
            divergence: total(&results, &self.divergences)? / self.passage_tokens.max(1) as f64,
            gradients: self
                .adapter
                .parameters()
                .iter()
                .map(|parameter| gradients.of(parameter))
                .collect::<Result<_>>()?,
            correct: self.answers.iter().map(is_correct).collect::<Result<_>>()?,
        })
    }
}

fn total(results: &Results, metrics: &[Read<Score>]) -> Result<f64> {
    metrics.iter().map(|&metric| Ok(results.get(metric)?.value)).sum()
}

impl Model {
    /// The answers' cross-entropy over the whole vocabulary: summed over an answer's tokens, averaged over examples.
    pub fn answer_gradient(&self, adapter: &Adapter, examples: &[Example]) -> Result<Gradient> {
        self.adapter_gradient(adapter, examples, &[])
    }

    /// KL(frozen ‖ adapted) of the next-token distributions, averaged over every token of the passages.
    pub fn divergence_gradient(&self, adapter: &Adapter, passages: &[Vec<u32>]) -> Result<Gradient> {
        self.adapter_gradient(adapter, &[], passages)
    }

    fn adapter_gradient(&self, adapter: &Adapter, examples: &[Example], passages: &[Vec<u32>]) -> Result<Gradient> {
        adapter.check(self.architecture())?;
        let loss = AdapterLoss::plan(self, adapter.layer(), &adapter.beside(self)?, examples, passages, 1.0)?;
        let terms = loss.compute(self)?;
        let parameters = terms.gradients.iter().map(to_host).collect::<Result<Vec<_>>>()?.concat();
        Ok(Gradient { loss: terms.cross_entropy + terms.divergence, parameters, correct: terms.correct })
    }
}
