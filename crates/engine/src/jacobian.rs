//! The Jacobian of the last layer's residual stream in each layer's, for the Jacobian lens.
//!
//! ```text
//! row i of J = mean over positions p of  ∂(Σ over positions q of h_N[q][i]) / ∂h_L[p]
//! ```
//!
//! One forward pass keeps a tape, and every backward pass goes down a copy of it. The forward pass has several copies of
//! the run's tokens, so that each backward pass serves as many rows of J and its products are large enough to be fast.
//! A gradient flows only to earlier tokens, so those before the first position are shared and never read.

use candle_core::{DType, Tensor};

use super::backward::Backward;
use super::pass::Pass;
use super::plan::Plan;
use super::read::{Request, Wanted};
use super::{Batch, Gradients, Model, Read, Results, Run, Site};
use crate::Result;
use crate::error::require;

/// More rows than this in a backward pass make it no faster on a CPU, and the forward pass dearer.
const CPU_ROWS: usize = 1024;

/// The copies of a run's positions, one after another, with a read of their gradients at each layer.
struct Copies {
    count: usize,
    rows: Vec<u32>,
    reads: Vec<Read<Tensor>>,
    requests: Vec<Request>,
}

impl Copies {
    fn new(batch: &mut Batch, run: Run, first: usize, count: usize) -> Result<Self> {
        let mut rows = Vec::new();
        for _ in 0..count {
            rows.extend(&batch.private_rows(run)?[first..]);
        }
        batch.bear(&rows, 0);
        let (mut reads, mut requests) = (Vec::new(), Vec::new());
        for site in (0..=batch.architecture.layers).map(Site::Resid) {
            let read = batch.new_read();
            let request = Request { slot: read.slot, site, rows: rows.clone(), wanted: Wanted::Activation };
            batch.footprint.add_read(&request, &batch.architecture);
            reads.push(read);
            requests.push(request);
        }
        Ok(Self { count, rows, reads, requests })
    }
}

#[doc(hidden)]
impl Model {
    /// Each layer's J for a run's positions from `first` on, as `[layer][row][column]` flattened, for layers 0 to N.
    /// `report` is told the share of the work that is done.
    pub fn jacobians(
        &self,
        mut batch: Batch,
        run: Run,
        first: usize,
        report: &dyn Fn(f64) -> Result<()>,
    ) -> Result<Vec<f32>> {
        self.check_batch(&batch)?;
        let (layers, width) = (self.architecture().layers, self.architecture().width);
        let length = batch.length(run)?;
        require!(first < length, "position {first} is out of range: the run has {length} tokens");
        require!(batch.closures(run)?.is_empty(), "no Jacobian is taken through a function");
        let positions = length - first;

        // Half of the room is left for the gradients that are read.
        let fitting = self.budget.backward_rows(layers) / 2;
        let rows = if self.is_on_gpu() { fitting } else { fitting.min(CPU_ROWS) };
        let copies = Copies::new(&mut batch, run, first, (rows / positions).clamp(1, width))?;
        let plan = Plan::new(&batch, [(Site::Resid(layers), &copies.rows[..])]);
        let kept = self.budget_beside(&batch).kept_blocks(plan.widest(), layers, 0)?;

        let mut results = Results::new(&batch);
        let mut forward = Pass::new(self, &batch, &plan).taping(kept);
        forward.forward(0..layers + 1, &mut results, &mut |_| report(0.0))?;
        let top = forward.take_top()?;
        let places = plan.locate(&batch, Site::Resid(layers), &copies.rows);

        let mut jacobians = vec![0.0; (layers + 1) * width * width];
        for start in (0..width).step_by(copies.count) {
            // Copy c is asked about coordinate `start + c`, at all its positions.
            let coordinates = start..width.min(start + copies.count);
            let mut ones = vec![0f32; top.elem_count()];
            for (coordinate, own) in coordinates.clone().zip(places.chunks(positions)) {
                own.iter().for_each(|&place| ones[place as usize * width + coordinate] = 1.0);
            }
            let dtop = self.backend().upload(bytemuck::cast_slice(&ones), DType::F32, top.dims())?;
            let mut pass = forward.fork(&plan);
            pass.tape = forward.tape.clone();
            let (requests, gradients) = (copies.requests.iter().collect(), &mut Gradients::default());
            Backward { pass, requests, results: &mut results, gradients }
                .run(self.backend().convert(&dtop, top.dtype())?, &mut |_| report(start as f64 / width as f64))?;

            for (&read, jacobian) in copies.reads.iter().zip(jacobians.chunks_mut(width * width)) {
                let slopes: Vec<f32> = results.take(read)?.flatten_all()?.to_vec1()?;
                for (coordinate, own) in coordinates.clone().zip(slopes.chunks(positions * width)) {
                    let row = &mut jacobian[coordinate * width..][..width];
                    for slope in own.chunks(width) {
                        row.iter_mut().zip(slope).for_each(|(mean, term)| *mean += term / positions as f32);
                    }
                }
            }
        }
        self.check_files()?;
        Ok(jacobians)
    }
}
