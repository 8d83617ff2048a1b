//! A batch's metrics, forward and backward, in as many micro-batches as the budget needs.
//!
//! The *floor* is the lowest layer that the backward pass must reach. Under it, one pass serves the metrics' runs and
//! their references alike, and keeps nothing. From the floor up, the references go on in a pass of their own, and only
//! the metrics' runs are taped.
//!
//! A plan does not depend on any parameter's value, so the next step's can be made while this step runs.

use std::ops::Range;

use super::backward::Backward;
use super::metric::Objective;
use super::micro_batch::{MicroBatch, divide};
use super::pass::Pass;
use super::plan::Plan;
use super::score::{Scorer, Top};
use super::{Batch, Gradients, Model, Results, Site};
use crate::Result;

/// The weighted sum of a batch's metrics, with all that the host must work out before the device can differentiate it.
pub struct Loss {
    batch: Batch,
    of_weights: bool,
    pub(super) micro_batches: Vec<Planned>,
}

/// A micro-batch of metrics.
pub(super) struct Metrics {
    /// The metrics' indices in the batch.
    objectives: Vec<usize>,
    /// The lowest layer that the backward pass must reach. `None` if no gradient is wanted.
    floor: Option<usize>,
    /// An upper bound on the rows of any layer from the floor up, or without a floor, of any layer.
    pub rows: usize,
    /// The bytes of the attention weights that the micro-batch edits.
    edited_bytes: usize,
}

/// A micro-batch of metrics, with the plans of its passes.
pub(super) struct Planned {
    objectives: Vec<usize>,
    floor: Option<usize>,
    /// How many blocks can keep their activations.
    pub kept_blocks: usize,
    /// The plan for the metrics' own runs.
    scored: Plan,
    references: Option<References>,
}

struct References {
    alone: Plan,
    /// The plan for the reference runs and the metrics' runs together, for the layers under the floor.
    together: Plan,
}

#[doc(hidden)]
impl Model {
    /// Plans a loss to be differentiated with respect to its edits' parameters, or if they have none, the model's.
    pub fn plan_loss(&self, batch: Batch) -> Result<Loss> {
        let changes = batch.placements.iter().map(|placement| &placement.change);
        let of_edits = changes.filter(|change| change.has_parameters()).map(|change| change.layers.start).min();
        let of_weights = of_edits.is_none() && self.is_trained();
        let floor = if of_weights { Some(0) } else { of_edits };
        let mut micro_batches = Vec::new();
        for metrics in self.divide_metrics(&batch, &all_of(&batch), floor) {
            let mut planned = self.plan_metrics(&batch, metrics)?;
            if self.is_on_gpu() {
                self.prepare(&batch, &mut planned, micro_batches.is_empty())?;
            }
            micro_batches.push(planned);
        }
        Ok(Loss { batch, of_weights, micro_batches })
    }

    /// Each metric's value, and the loss's gradients. Any of them may be NaN.
    pub fn loss_gradient(&self, loss: &Loss) -> Result<(Results, Gradients)> {
        let mut results = Results::new(&loss.batch);
        let mut gradients = Gradients::new(loss.of_weights);
        for planned in &loss.micro_batches {
            self.run_planned(&loss.batch, planned, &mut results, &mut gradients, &mut |_| Ok(()))?;
        }
        Ok((results, gradients))
    }

    /// Computes only each metric's value, which may be NaN.
    pub fn scores(&self, batch: &Batch) -> Result<Results> {
        let mut results = Results::new(batch);
        for metrics in self.divide_metrics(batch, &all_of(batch), None) {
            let planned = self.plan_metrics(batch, metrics)?;
            self.run_planned(batch, &planned, &mut results, &mut Gradients::default(), &mut |_| Ok(()))?;
        }
        Ok(results)
    }

    /// Divides a batch's metrics into micro-batches. Metrics whose gradients are not read run apart, and forward only.
    pub(super) fn divide_read_metrics(&self, batch: &Batch) -> Vec<Metrics> {
        let (plain, differentiated): (Vec<usize>, Vec<usize>) =
            all_of(batch).into_iter().partition(|&index| batch.objectives[index].gradients.is_empty());
        let requests = batch.objectives.iter().flat_map(|objective| &objective.gradients);
        let floor = requests.map(|request| request.site.layer()).min();
        let mut all = self.divide_metrics(batch, &plain, None);
        all.extend(self.divide_metrics(batch, &differentiated, floor));
        all
    }

    /// Divides metrics so that each part's forward pass fits, references included, and again so that its backward does.
    fn divide_metrics(&self, batch: &Batch, objectives: &[usize], floor: Option<usize>) -> Vec<Metrics> {
        let own = |&index: &usize| batch.objectives[index].rows.iter().copied();
        let with_references =
            |index: &usize| own(index).chain(batch.objectives[*index].reference_rows().iter().copied());
        let budget = &self.budget_beside(batch);
        let limit = if floor.is_some() { budget.most_rows() } else { budget.rows() };
        let mut all = Vec::new();
        for MicroBatch { reads, rows, edited_bytes } in
            divide(batch, budget, objectives.iter().map(with_references), 0, limit)
        {
            let objectives = &objectives[reads];
            let Some(lowest) = floor else {
                all.push(Metrics { objectives: objectives.to_vec(), floor, rows, edited_bytes });
                continue;
            };
            let limit = budget.backward_rows(self.architecture().layers - lowest);
            for MicroBatch { reads, rows, edited_bytes } in
                divide(batch, budget, objectives.iter().map(own), lowest, limit)
            {
                all.push(Metrics { objectives: objectives[reads].to_vec(), floor, rows, edited_bytes });
            }
        }
        all
    }

    pub(super) fn plan_metrics(&self, batch: &Batch, metrics: Metrics) -> Result<Planned> {
        let layers = self.architecture().layers;
        let floor = metrics.floor;
        let objectives = picked(batch, &metrics.objectives);
        let top = Site::Resid(layers);
        let own = || objectives.iter().map(|objective| (top, objective.rows.as_slice()));
        let of_references = || objectives.iter().map(|objective| (top, objective.reference_rows()));

        let scored = Plan::new(batch, own());
        let mut references = None;
        if objectives.iter().any(|objective| !objective.reference_rows().is_empty()) {
            let together = Plan::new(batch, own().chain(of_references()));
            references = Some(References { alone: Plan::new(batch, of_references()), together });
        }
        let budget = self.budget_beside(batch);
        let Metrics { rows, edited_bytes, .. } = metrics;
        let kept_blocks = floor.map_or(Ok(0), |floor| budget.kept_blocks(rows, layers - floor, edited_bytes))?;
        budget.check_pass(
            references.as_ref().map_or(&scored, |references| &references.together).widest(),
            edited_bytes,
        )?;
        Ok(Planned { objectives: metrics.objectives, floor, kept_blocks, scored, references })
    }

    /// Lays out each block's attention, and embeds a step's first micro-batch, in advance so that a GPU need not wait.
    fn prepare(&self, batch: &Batch, planned: &mut Planned, is_first: bool) -> Result<()> {
        let layers = self.architecture().layers;
        let floor = planned.floor.unwrap_or(layers);
        let lay_out = |plan: &mut Plan, blocks: Range<usize>| {
            if is_first && blocks.start == 0 && !blocks.is_empty() {
                plan.embedded = self.look_up(&plan.tokens(batch));
            }
            let mut below = None;
            for layer in blocks {
                let reusable = below.as_ref().filter(|_| self.are_on_one_card(layer - 1, layer));
                below = Some(plan.attention(batch, layer, reusable, self.budget.scratch)?);
                plan.attentions[layer] = below.clone();
            }
            Ok(())
        };
        let Some(References { alone, together }) = &mut planned.references else {
            return lay_out(&mut planned.scored, 0..layers);
        };
        lay_out(together, 0..floor)?;
        lay_out(alone, floor..layers)?;
        lay_out(&mut planned.scored, floor..layers)
    }

    /// Runs one micro-batch. `after_layer` is told how many rows each layer had, forward and backward.
    pub(super) fn run_planned(
        &self,
        batch: &Batch,
        planned: &Planned,
        results: &mut Results,
        gradients: &mut Gradients,
        after_layer: &mut dyn FnMut(usize) -> Result<()>,
    ) -> Result<()> {
        let layers = self.architecture().layers;
        let floor = planned.floor.unwrap_or(layers);
        let objectives = &picked(batch, &planned.objectives);

        let mut under = Pass::new(self, batch, planned.under_floor());
        under.forward(0..floor, results, after_layer)?;
        let mut reference = None;
        if let Some(References { alone, .. }) = &planned.references {
            let mut pass = under.fork(alone);
            let passed_over =
                if batch.has_unlooped_references { self.architecture().reentered() } else { floor..floor };
            debug_assert_eq!(passed_over.start, floor, "a loop's adapter first acts where the re-entries begin");
            pass.forward(passed_over.end..layers + 1, results, after_layer)?;
            reference = Some(Top { stream: pass.take_top()?, plan: alone });
        }
        let mut pass = under.fork(&planned.scored).taping(planned.kept_blocks);
        drop(under);
        pass.forward(floor..layers + 1, results, after_layer)?;

        let top = Top { stream: pass.take_top()?, plan: &planned.scored };
        let wanted = if planned.floor.is_some() { Some(&mut *gradients) } else { None };
        let dtop = Scorer { model: self, batch, objectives, top, reference }.score(results, wanted)?;
        let Some(dtop) = dtop else { return Ok(()) };
        let requests = objectives.iter().flat_map(|objective| &objective.gradients).collect();
        Backward { pass, requests, results, gradients }.run(dtop, after_layer)
    }
}

impl Planned {
    fn under_floor(&self) -> &Plan {
        self.references.as_ref().map_or(&self.scored, |references| &references.together)
    }

    /// The sum of the rows that [`Model::run_planned`] reports.
    pub fn work(&self) -> usize {
        let floor = self.floor.unwrap_or(self.scored.layers.len() - 1);
        let above = floor..self.scored.layers.len();
        let of_references = self.references.as_ref().map_or(0, |references| references.alone.work(above.clone()));
        let directions = if self.floor.is_some() { 2 } else { 1 };
        self.under_floor().work(0..floor) + of_references + directions * self.scored.work(above)
    }
}

fn all_of(batch: &Batch) -> Vec<usize> {
    (0..batch.objectives.len()).collect()
}

fn picked<'a>(batch: &'a Batch, objectives: &[usize]) -> Vec<&'a Objective> {
    objectives.iter().map(|&index| &batch.objectives[index]).collect()
}
