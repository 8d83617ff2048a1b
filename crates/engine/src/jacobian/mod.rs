//! The Jacobian of the last layer's residual stream in each layer's, for the Jacobian lens.
//!
//! ```text
//! row i of J = mean over positions p of  ∂(Σ over positions q of h_N[q][i]) / ∂h_L[p]
//! ```
//!
//! One forward pass keeps a tape, on several copies of the run's tokens. A *pack* asks each copy about one row of J, so
//! that its products are large enough to be fast. As many packs as fit go down the tape together, a layer at a time, which
//! lets `mlp.rs` share work among them. A gradient flows only to earlier tokens, so those before the first position are
//! shared by the copies, and never read.

mod mlp;

use std::ops::Range;

use candle_core::{DType, Tensor};

use super::backend::{each, to_host};
use super::backward::Backward;
use super::block::FedForward;
use super::pass::{LayerTape, Pass};
use super::plan::Plan;
use super::read::{Request, Wanted};
use super::{Batch, Gradients, Model, Read, Results, Run, Site};
use crate::Result;
use crate::error::require;

/// More rows than this in a backward pass make it no faster on a CPU, and the forward pass dearer.
const CPU_ROWS: usize = 1024;

/// A pack's gradient is held, and beside it that gradient behind the MLP's post-norm, and before the MLP.
const GRADIENTS_HELD: usize = 3;

/// Some rows of J, with the gradient that their copies have got so far.
struct Pack {
    coordinates: Range<usize>,
    gradient: Tensor,
}

/// The copies of a run's positions, one after another, with a read of their gradients at each layer.
struct Copies {
    count: usize,
    /// How many packs, or positions, are worked on at once, so that one's copying hides behind another's products.
    side_by_side: usize,
    rows: Vec<u32>,
    reads: Vec<Read<Tensor>>,
    requests: Vec<Request>,
}

impl Copies {
    fn new(batch: &mut Batch, run: Run, first: usize, count: usize, side_by_side: usize) -> Result<Self> {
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
        Ok(Self { count, side_by_side, rows, reads, requests })
    }

    fn positions(&self) -> usize {
        self.rows.len() / self.count
    }

    /// The pack in which copy c is asked about the coordinate `first + c` of the last layer, at all its positions.
    fn pack(&self, pass: &Pass, first: usize, top: &Tensor) -> Result<Pack> {
        let shape = &pass.batch.architecture;
        let places = pass.plan.locate(pass.batch, Site::Resid(shape.layers), &self.rows);
        let coordinates = first..shape.width.min(first + self.count);
        let mut ones = vec![0f32; top.elem_count()];
        for (coordinate, own) in coordinates.clone().zip(places.chunks(self.positions())) {
            own.iter().for_each(|&place| ones[place as usize * shape.width + coordinate] = 1.0);
        }
        let ones = pass.model.top_backend().upload(bytemuck::cast_slice(&ones), DType::F32, top.dims())?;
        Ok(Pack { coordinates, gradient: pass.model.top_backend().convert(&ones, top.dtype())? })
    }

    /// Takes every pack down through one layer, and fills their rows of that layer's `jacobian`.
    fn descend(
        &self,
        pass: &Pass,
        mut tape: LayerTape,
        packs: &mut [Pack],
        jacobian: &mut [f32],
        report: &dyn Fn(f64) -> Result<()>,
    ) -> Result<()> {
        let (layer, &Pass { model, batch, plan, .. }) = (tape.layer, pass);
        let backend = model.backend_at(layer);
        let mut solved = None;
        if let Some(block) = &mut tape.block {
            block.activations = pass.block(layer, &block.input, &block.attention, true, &mut Results::new(batch))?.1;
            solved = mlp::solve(pass, layer, block, self, packs, &|| report(0.0))?;
        }
        let descend_one = |index: usize, dy: &Tensor| {
            let mut own = tape.clone();
            let kept = own.block.as_mut().and_then(|block| block.activations.as_mut());
            if let Some((solved, kept)) = solved.as_ref().zip(kept) {
                kept.finished.fed_forward = FedForward::Solved(solved.of_pack(backend, index)?);
            }
            let (results, gradients) = (&mut Results::new(batch), &mut Gradients::default());
            let (pass, requests) = (Pass::new(model, batch, plan), self.requests.iter().collect());
            let dx = Backward { pass, requests, results, gradients }.layer(own, dy, layer == 0)?;
            Ok((dx, self.means(&results.take(self.reads[layer])?)?))
        };

        let (width, count) = (batch.architecture.width, packs.len());
        for (packs, first) in packs.chunks_mut(self.side_by_side).zip((0..).step_by(self.side_by_side)) {
            let below = each(backend, packs.len(), |index| descend_one(first + index, &packs[index].gradient))?;
            for (pack, (gradient, means)) in packs.iter_mut().zip(below) {
                let rows = &mut jacobian[pack.coordinates.start * width..pack.coordinates.end * width];
                rows.copy_from_slice(&means[..rows.len()]);
                pack.gradient = gradient;
            }
            report((first + packs.len()) as f64 / count as f64)?;
        }
        Ok(())
    }

    /// Each copy's mean gradient over its positions, one after another, from `[copy · position, width]`.
    fn means(&self, gradients: &Tensor) -> Result<Vec<f32>> {
        let width = gradients.dim(1)?;
        let mut means = vec![0.0; self.count * width];
        for (own, of_copy) in means.chunks_mut(width).zip(to_host(gradients)?.chunks(self.positions() * width)) {
            for slope in of_copy.chunks(width) {
                own.iter_mut().zip(slope).for_each(|(mean, term)| *mean += term / self.positions() as f32);
            }
        }
        Ok(means)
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

        // Half of the room is for the backward passes that run at once, and half for the gradients of all that go together.
        let fitting = self.budget.backward_rows(layers) / 2;
        let rows = if self.is_on_gpu() { fitting } else { fitting.min(CPU_ROWS) };
        let side_by_side = (fitting / rows.max(width).max(positions)).clamp(1, 2 * rayon::current_num_threads());
        let copies = Copies::new(&mut batch, run, first, (rows / positions).clamp(1, width), side_by_side)?;
        let plan = Plan::new(&batch, [(Site::Resid(layers), &copies.rows[..])]);
        let of_pack = GRADIENTS_HELD * plan.widest() * width * size_of::<f32>();
        let together = (self.budget.room() / 2 / of_pack).clamp(1, width.div_ceil(copies.count));
        self.budget_beside(&batch).kept_blocks(plan.widest(), layers, together * of_pack)?;

        let mut results = Results::new(&batch);
        let mut forward = Pass::new(self, &batch, &plan).taping(0);
        forward.forward(0..layers + 1, &mut results, &mut |_| report(0.0))?;
        let top = forward.take_top()?;
        let tape = forward.tape.take().map(|tape| tape.layers).unwrap_or_default();

        let mut jacobians = vec![0.0; (layers + 1) * width * width];
        for start in (0..width).step_by(together * copies.count) {
            let coordinates = start..width.min(start + together * copies.count);
            let done = |share: f64| report((start as f64 + share * coordinates.len() as f64) / width as f64);
            let packs = coordinates.clone().step_by(copies.count).map(|first| copies.pack(&forward, first, &top));
            let mut packs = packs.collect::<Result<Vec<Pack>>>()?;
            for own in tape.iter().rev() {
                let jacobian = &mut jacobians[own.layer * width * width..][..width * width];
                let of_layer = |share: f64| done(((layers - own.layer) as f64 + share) / (layers + 1) as f64);
                copies.descend(&forward, own.clone(), &mut packs, jacobian, &of_layer)?;
            }
        }
        self.check_files()?;
        Ok(jacobians)
    }
}
