//! Running a batch: all at once, or a layer at a time.

use super::budget::Budget;
use super::micro_batch::{MicroBatch, divide};
use super::pass::Pass;
use super::plan::Plan;
use super::read::Request;
use super::{Batch, Gradients, Model, Results};
use crate::Result;
use crate::error::require;

/// How many times its own size a read takes: once for itself, and twice for its caller's copy in f64.
const READ_COPIES: usize = 3;

/// Turns the rows of each layer into the share of a batch's work that is done.
struct Meter<'a> {
    report: &'a dyn Fn(f64) -> Result<()>,
    /// The rows of all the micro-batches. `done` counts how many of them are finished.
    total: f64,
    done: f64,
}

impl Meter<'_> {
    /// The progress callback for a micro-batch of `rows` rows, whose layers have `work` rows in all.
    fn after_layer(&mut self, rows: usize, work: usize) -> impl FnMut(usize) -> Result<()> {
        move |of_layer| {
            self.done += of_layer as f64 / work as f64 * rows as f64;
            (self.report)(self.done / self.total)
        }
    }
}

fn plan_for(batch: &Batch, requests: &[Request]) -> Plan {
    Plan::lean(batch, requests.iter().map(|request| (request.site, request.rows.as_slice())))
}

fn divide_reads(batch: &Batch, budget: &Budget, limit: usize) -> Result<Vec<MicroBatch>> {
    let rows_of_reads = batch.requests.iter().map(|request| request.rows.iter().copied());
    let micro_batches = divide(batch, budget, rows_of_reads, 0, limit);
    let largest = micro_batches.iter().max_by_key(|part| part.rows + budget.rows_in(part.edited_bytes));
    largest.map_or(Ok(()), |part| budget.check_pass(part.rows, part.edited_bytes))?;
    Ok(micro_batches)
}

impl Model {
    /// Computes all that a batch reads, in as many passes as the memory budget needs. The reads themselves must fit the
    /// budget all at once, and a batch whose reads do not is refused.
    pub fn run(&self, batch: &Batch) -> Result<Results> {
        self.run_reporting(batch, &|_| Ok(()))
    }

    /// As [`Model::run`]. After each block, `report` is told the share of the work that is done, and its error stops the work.
    pub fn run_reporting(&self, batch: &Batch, report: &dyn Fn(f64) -> Result<()>) -> Result<Results> {
        self.check_batch(batch)?;
        let budget = self.budget_beside(batch);
        let of_reads = divide_reads(batch, &budget, budget.rows())?;
        let of_metrics = self.divide_read_metrics(batch);
        let total = of_reads.iter().map(|part| part.rows).chain(of_metrics.iter().map(|part| part.rows)).sum::<usize>();
        let mut meter = Meter { report, total: total as f64, done: 0.0 };
        let mut results = Results::new(batch);

        let layers = 0..self.architecture().layers + 1;
        for MicroBatch { reads, rows, .. } in of_reads {
            let requests = &batch.requests[reads];
            let plan = plan_for(batch, requests);
            let mut after_layer = meter.after_layer(rows, plan.work(layers.clone()));
            Pass::new(self, batch, &plan).reading(requests).forward(layers.clone(), &mut results, &mut after_layer)?;
        }
        for metrics in of_metrics {
            let rows = metrics.rows;
            let planned = self.plan_metrics(batch, metrics)?;
            let mut after_layer = meter.after_layer(rows, planned.work());
            self.run_planned(batch, &planned, &mut results, &mut Gradients::default(), &mut after_layer)?;
        }
        self.require_finite(results.scores().all(|score| score.value.is_finite()))?;
        self.check_files()?;
        Ok(results)
    }

    /// Gives the error that [`Model::run`] would give for a batch that does not fit the budget, and runs nothing.
    #[doc(hidden)]
    pub fn check_fits(&self, batch: &Batch) -> Result<()> {
        let budget = self.budget_beside(batch);
        divide_reads(batch, &budget, budget.rows())?;
        self.divide_read_metrics(batch).into_iter().try_for_each(|metrics| self.plan_metrics(batch, metrics).map(drop))
    }

    /// Takes the whole batch through one layer at a time, and shows `visit` the reads of that layer alone. So only one
    /// layer's reads are in memory at once, but every row's stream is: a batch too large for that is refused at once,
    /// and so is one with a metric.
    pub fn run_by_layer(&self, batch: &Batch, mut visit: impl FnMut(usize, &Results) -> Result<()>) -> Result<()> {
        self.check_batch(batch)?;
        require!(batch.objectives.is_empty(), "a batch with a metric cannot be run by layer; use `Model::run`");
        let micro_batches = divide_reads(batch, &self.budget, self.rows_by_layer(batch)?)?;
        let requests: Vec<&[Request]> = micro_batches.into_iter().map(|part| &batch.requests[part.reads]).collect();
        let plans: Vec<Plan> = requests.iter().map(|requests| plan_for(batch, requests)).collect();
        let mut passes: Vec<Pass> =
            plans.iter().zip(requests).map(|(plan, requests)| Pass::new(self, batch, plan).reading(requests)).collect();
        for layer in 0..=self.architecture().layers {
            let mut results = Results::new(batch);
            for pass in &mut passes {
                pass.forward(layer..layer + 1, &mut results, &mut |_| Ok(()))?;
            }
            self.check_files()?;
            visit(layer, &results)?;
        }
        Ok(())
    }

    /// How many rows a pass of [`Model::run_by_layer`] takes. Fails if the batch does not fit.
    #[doc(hidden)]
    pub fn rows_by_layer(&self, batch: &Batch) -> Result<usize> {
        let mut bytes_by_layer = vec![0; self.architecture().layers + 1];
        for request in &batch.requests {
            bytes_by_layer[request.site.layer()] += request.bytes(self.architecture());
        }
        let held = READ_COPIES * bytes_by_layer.into_iter().max().unwrap_or(0);
        self.budget.rows_beside(plan_for(batch, &batch.requests).widest(), held)
    }

    /// Refuses to read this many activations, if they do not fit the memory budget all at once.
    #[doc(hidden)]
    pub fn check_reads(&self, numbers: usize) -> Result<()> {
        self.check_room(numbers.saturating_mul(READ_COPIES))
    }

    /// As [`Model::check_reads`], for numbers that are not copied.
    #[doc(hidden)]
    pub fn check_room(&self, numbers: usize) -> Result<()> {
        self.budget.check_held(numbers.saturating_mul(size_of::<f32>()))
    }

    /// Refuses a batch whose reads do not fit beside some further numbers that its caller will make of them.
    #[doc(hidden)]
    pub fn check_room_for(&self, batch: &Batch, further: usize) -> Result<()> {
        self.budget.check_held(batch.footprint.reads.saturating_add(further.saturating_mul(size_of::<f32>())))
    }

    /// The budget that is left for a batch's passes, beside what the batch itself holds.
    pub(super) fn budget_beside(&self, batch: &Batch) -> Budget {
        self.budget.beside(batch.held_bytes())
    }

    /// How full a batch is: at 1, its rows fill a pass or its reads fill the room for them.
    #[doc(hidden)]
    pub fn fill(&self, batch: &Batch) -> f64 {
        let of_pass = batch.rows.len() as f64 / self.budget.rows() as f64;
        let of_room = batch.footprint.reads as f64 / self.budget.scratch as f64;
        of_pass.max(of_room)
    }

    pub(super) fn check_batch(&self, batch: &Batch) -> Result<()> {
        require!(*batch.architecture == *self.architecture(), "this batch was made for a model of another shape");
        Ok(())
    }
}
