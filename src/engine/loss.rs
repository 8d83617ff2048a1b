//! An adapter's loss, planned: all that the host must work out before the device can compute its gradient.
//!
//! ```text
//! loss = mean over examples of the answer's cross-entropy + kl_weight · mean over the passages' tokens of the KL
//! ```
//!
//! A plan does not depend on the adapter's parameters, so the next step's can be made while this step runs.

use std::ops::Range;

use super::embed::Embedded;
use super::plan::{Plan, split};
use super::route::Route;
use super::{Adapter, Batch, Example, Model, Site};
use crate::Result;
use crate::error::require;

pub(crate) struct Loss {
    /// The adapter's.
    pub(super) layer: usize,
    pub(super) examples: usize,
    pub(super) passage_tokens: usize,
    pub(super) groups: Vec<Group>,
}

/// Rows that run together. They add `weight / count · (Σ cross-entropy + passage_factor · Σ KL)` to the loss.
pub(super) struct Group {
    pub micro_batches: Vec<MicroBatch>,
    pub weight: f64,
    pub count: usize,
    pub passage_factor: f64,
}

/// As many of a group's rows as the budget holds.
pub(super) struct MicroBatch {
    /// Its scored rows are one for each of `targets`, and then the passages'.
    pub route: Route,
    pub targets: Vec<Target>,
    /// Made ahead for the first micro-batch on a GPU, which would otherwise wait for it.
    pub embedded: Option<Embedded>,
    /// If it has passages.
    pub frozen: Option<Frozen>,
    /// How many blocks can keep their tape.
    pub tapes: usize,
}

/// One token of an answer.
pub(super) struct Target {
    pub example: usize,
    pub token: u32,
}

/// The passages alone, which also run without the adapter.
pub(super) struct Frozen {
    pub route: Route,
    /// Where their rows are among the micro-batch's, at the adapter's layer.
    pub rows: Vec<u32>,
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

    /// On a GPU, examples and passages go through the model together, which halves the launches and fills the card
    /// better. A CPU gains nothing by that, and takes them in turn.
    pub(crate) fn plan_loss(
        &self,
        adapter: &Adapter,
        examples: &[Example],
        passages: &[Vec<u32>],
        kl_weight: f64,
    ) -> Result<Loss> {
        self.plan_loss_as(self.is_on_gpu(), adapter, examples, passages, kl_weight)
    }

    fn plan_loss_as(
        &self,
        together: bool,
        adapter: &Adapter,
        examples: &[Example],
        passages: &[Vec<u32>],
        kl_weight: f64,
    ) -> Result<Loss> {
        adapter.check(self.architecture())?;
        require!(!examples.is_empty() || !passages.is_empty(), "a gradient needs at least one example");
        let layer = adapter.layer();
        let passage_tokens = passages.iter().map(Vec::len).sum::<usize>();
        let joined = if together && !examples.is_empty() { passages } else { &[] };
        let mut groups = Vec::new();
        if !examples.is_empty() {
            groups.push(Group {
                micro_batches: self.micro_batches(layer, examples, joined)?,
                weight: 1.0,
                count: examples.len(),
                passage_factor: kl_weight * examples.len() as f64 / passage_tokens.max(1) as f64,
            });
        }
        if joined.len() < passages.len() {
            let micro_batches = self.micro_batches(layer, &[], passages)?;
            groups.push(Group { micro_batches, weight: kl_weight, count: passage_tokens, passage_factor: 1.0 });
        }
        Ok(Loss { layer, examples: examples.len(), passage_tokens, groups })
    }

    fn micro_batches(&self, layer: usize, examples: &[Example], passages: &[Vec<u32>]) -> Result<Vec<MicroBatch>> {
        let layers = self.architecture().layers;
        // A request for each example, and then one for each passage.
        let mut batch = self.answer_batch(examples)?;
        for passage in passages {
            let run = batch.prompt(passage)?;
            batch.record(run, Site::Resid(layers), 0..passage.len())?;
        }

        let mut micro_batches = Vec::new();
        for share in split(&batch, self.budget.backward_rows(layers - layer)) {
            let tapes = self.budget.tapes(share.rows, layers - layer)?;
            let Range { start, end } = share.requests;
            let first_passage = examples.len().clamp(start, end);
            let plan = Plan::new(&batch, start..end);
            let route = Route::new(self, &plan)?;

            let targets_of =
                |example: usize| examples[example].answer.iter().map(move |&token| Target { example, token });
            let targets = (start..first_passage).flat_map(targets_of).collect();
            let mut frozen = None;
            if first_passage < end {
                let alone = Plan::new(&batch, first_passage..end);
                let rows = plan.locate(Site::Resid(layer), &alone.layers[layer].entering);
                frozen = Some(Frozen { route: Route::new(self, &alone)?, rows });
            }
            let embedded = (self.is_on_gpu() && micro_batches.is_empty()).then(|| self.look_up(&route.tokens));
            micro_batches.push(MicroBatch { route, targets, embedded, frozen, tapes });
        }
        Ok(micro_batches)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::checkpoint::Checkpoint;
    use crate::engine::backend::parity::{engines, fixture};

    #[test]
    fn one_pass_for_both_terms_gives_what_a_pass_for_each_does() {
        let tokens = |seed: u32, length: u32| (0..length).map(|at| 1 + (at * at * seed) % 89).collect::<Vec<u32>>();
        let examples: Vec<Example> =
            (0..5).map(|i| Example { prompt: tokens(i, 30 + i), answer: tokens(i + 7, 1 + i % 3) }).collect();
        // The first passage begins as an example does, so the two share rows.
        let passages: Vec<Vec<u32>> = (4..12).map(|i| tokens(i, 40)).collect();
        let adapter = Adapter::load(fixture("adapter.safetensors").as_ref(), None).unwrap();
        for mut options in engines() {
            let checkpoint = Checkpoint::open(&fixture("olmo3")).unwrap();
            let model = Model::load(&checkpoint, &options).unwrap();
            let answer = model.answer_gradient(&adapter, &examples).unwrap();
            let divergence = model.divergence_gradient(&adapter, &passages).unwrap();

            // The small budget needs several micro-batches, and one of them has rows of both kinds.
            let small = if model.device().to_string() == "cpu" { 50_500_000 } else { 502_000_000 };
            for (memory, is_split) in [(2_000_000_000, false), (small, true)] {
                options.memory = Some(memory);
                let model = Model::load(&checkpoint, &options).unwrap();
                let loss = model.plan_loss_as(true, &adapter, &examples, &passages, 0.3).unwrap();
                let [Group { micro_batches, .. }] = loss.groups.as_slice() else { panic!("not one group") };
                assert_eq!(micro_batches.len() > 1, is_split, "{options:?}");
                assert!(micro_batches.iter().any(|part| part.frozen.is_some() && !part.targets.is_empty()));

                let terms = model.loss_gradient(&adapter, &loss).unwrap();
                assert!((terms.cross_entropy - answer.loss).abs() < 1e-5, "{options:?}");
                assert!((terms.divergence - divergence.loss).abs() < 1e-5 && divergence.loss > 0.01, "{options:?}");
                assert_eq!(terms.correct, answer.correct);
                for ((found, answer), divergence) in
                    terms.gradient.iter().zip(&answer.parameters).zip(&divergence.parameters)
                {
                    assert!((found - (answer + 0.3 * divergence)).abs() < 2e-5, "{options:?}");
                }
            }
        }
    }
}
