//! An adapter's loss, and its gradient with respect to the adapter's parameters.
//!
//! ```text
//! loss = mean over examples of the answer's cross-entropy + kl_weight · mean over the passages' tokens of the KL
//! ```
//!
//! The KL is from the frozen model, which for a loop's adapter runs without the loop's repeats.

use candle_core::Tensor;

use super::backend::to_host;
use super::loss::Loss;
use super::{Adapter, Batch, Edit, LoadedAdapter, Metric, Model, Read, Results, Run, Score};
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
    /// The loss's derivative with respect to each of [`Adapter::parameters`].
    pub parameters: Vec<f32>,
    /// For each example, whether every token of its answer was the top one. Empty for a divergence.
    pub correct: Vec<bool>,
}

/// The loss of one training step of an adapter, planned but not yet computed.
pub struct AdapterLoss {
    adapter: LoadedAdapter,
    pub(super) loss: Loss,
    answers: Vec<Read<Score>>,
    divergences: Vec<Read<Score>>,
    /// The divisor of the sum of `answers`. `passage_tokens` is the divisor of the sum of `divergences`.
    answer_count: usize,
    passage_tokens: usize,
}

/// How the terms of an [`AdapterLoss`] are weighted.
#[derive(Clone, Copy)]
pub struct Weighting {
    pub kl: f64,
    /// Whether the cross-entropy is the mean over all the answers' tokens, and not over the examples.
    pub per_token: bool,
}

/// The two terms of an [`AdapterLoss`], each before its weight, and the gradient of their weighted sum.
pub struct Terms {
    pub cross_entropy: f64,
    pub divergence: f64,
    /// The gradient of each of [`LoadedAdapter::parameters`].
    pub gradients: Vec<Tensor>,
    /// For each example, whether every token of its answer was the top one.
    pub correct: Vec<bool>,
}

impl Example {
    /// Adds the unedited run that predicts each token of the answer. Returns the run, and the answer's cross-entropy.
    pub fn add_to(&self, batch: &mut Batch) -> Result<(Run, Metric)> {
        let Self { prompt, answer } = self;
        require!(!prompt.is_empty() && !answer.is_empty(), "an example needs a prompt and an answer");
        let run = batch.prompt(&[prompt, &answer[..answer.len() - 1]].concat())?;
        Ok((run, Metric::CrossEntropy { position: prompt.len() - 1, tokens: answer.clone() }))
    }
}

impl AdapterLoss {
    /// Plans the loss. The adapter acts with whatever its parameters are when the loss is computed.
    pub fn plan(
        model: &Model,
        adapter: &LoadedAdapter,
        examples: &[Example],
        passages: &[Vec<u32>],
        weighting: Weighting,
    ) -> Result<Self> {
        require!(!examples.is_empty() || !passages.is_empty(), "a gradient needs at least one example");
        let edit = Edit::train(adapter);
        let mut batch = model.batch();
        batch.has_unlooped_references = adapter.is_for_loop();

        let answer_tokens = examples.iter().map(|example| example.answer.len()).sum();
        let answer_count = if weighting.per_token { answer_tokens } else { examples.len() };
        let mut answers = Vec::new();
        for example in examples {
            let (frozen, cross_entropy) = example.add_to(&mut batch)?;
            let adapted = batch.branch(frozen, [edit.clone()])?;
            answers.push(batch.weighted_metric(adapted, cross_entropy, 1.0 / answer_count as f64)?);
        }

        let passage_tokens = passages.iter().map(Vec::len).sum::<usize>();
        let mut divergences = Vec::new();
        for passage in passages {
            let frozen = batch.prompt(passage)?;
            let adapted = batch.branch(frozen, [edit.clone()])?;
            let divergence = Metric::Divergence { positions: 0..passage.len(), reference: frozen };
            divergences.push(batch.weighted_metric(adapted, divergence, weighting.kl / passage_tokens as f64)?);
        }
        let loss = model.plan_loss(batch)?;
        Ok(Self { adapter: adapter.clone(), loss, answers, divergences, answer_count, passage_tokens })
    }

    pub fn compute(&self, model: &Model) -> Result<Terms> {
        let (results, gradients) = model.loss_gradient(&self.loss)?;
        let is_correct = |&answer: &Read<Score>| Ok(results.get(answer)?.correct.iter().all(|&is_top| is_top));
        Ok(Terms {
            cross_entropy: total(&results, &self.answers)? / self.answer_count.max(1) as f64,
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

impl Terms {
    /// Adds up the terms of two losses, of which one has the examples and the other the passages.
    pub fn plus(self, other: Self) -> Result<Self> {
        let sums = self.gradients.iter().zip(&other.gradients).map(|(own, other)| own + other);
        Ok(Self {
            cross_entropy: self.cross_entropy + other.cross_entropy,
            divergence: self.divergence + other.divergence,
            gradients: sums.collect::<Result<_, _>>()?,
            correct: [self.correct, other.correct].concat(),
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
        require!(
            !adapter.layers_in(self.architecture()).is_empty(),
            "with no re-entry, a loop's adapter has no gradient"
        );
        let weighting = Weighting { kl: 1.0, per_token: false };
        let loss = AdapterLoss::plan(self, &adapter.beside(self)?, examples, passages, weighting)?;
        let terms = loss.compute(self)?;
        let parameters = terms.gradients.iter().map(to_host).collect::<Result<Vec<_>>>()?.concat();
        Ok(Gradient { loss: terms.cross_entropy + terms.divergence, parameters, correct: terms.correct })
    }
}
