//! The backward pass of an MLP for many gradients at the same positions.
//!
//! At one position an MLP's backward pass is a matrix, `[width, width]`. That matrix is the backward pass of the identity,
//! whose first product is the same at every position. So forming it takes one product fewer than `width` gradients would,
//! and applying it to them costs little, since an MLP is several times wider than the stream.

use candle_core::Tensor;

use super::{Copies, Pack};
use crate::backend::{Backend, Weight, each};
use crate::block::{FedForward, FeedForward};
use crate::linear::normed_back;
use crate::pass::{BlockTape, Pass};
use crate::{Gradients, Result, Site, SiteKind};

/// The gradient of the MLP's input, for every pack.
pub(super) struct Solved {
    /// For each position, `[pack · copy, width]`.
    by_position: Vec<Tensor>,
    /// The copies' places among the block's `rows`, by position and then by copy.
    places: Vec<u32>,
    rows: usize,
}

impl Solved {
    pub fn of_pack(&self, backend: &dyn Backend, pack: usize) -> Result<Tensor> {
        let copies = self.places.len() / self.by_position.len();
        let own = self.by_position.iter().map(|all| Ok(all.narrow(0, pack * copies, copies)?));
        backend.select_back(&Tensor::cat(&own.collect::<Result<Vec<_>>>()?, 0)?, &self.places, self.rows)
    }
}

/// `None` where the usual backward pass is as cheap, or is needed: for experts, an edited MLP, or a norm after the block.
/// On a GPU the last product would be in f32, off the tensor cores, and cost more than is saved.
pub(super) fn solve(
    pass: &Pass,
    layer: usize,
    tape: &BlockTape,
    copies: &Copies,
    packs: &[Pack],
    proceed: &dyn Fn() -> Result<()>,
) -> Result<Option<Solved>> {
    if pass.model.is_on_gpu() {
        return Ok(None);
    }
    let (backend, block, shape) = (pass.model.backend_at(layer), pass.block_at(layer)?, &pass.batch.architecture);
    let Some(finished) = tape.activations.as_ref().map(|kept| &kept.finished) else { return Ok(None) };
    let (FeedForward::Dense(mlp), FedForward::Dense(kept)) = (&block.feed_forward, &finished.fed_forward) else {
        return Ok(None);
    };
    let is_edited = pass.batch.placements.iter().any(|own| matches!(own.change.kind, SiteKind::Mlp | SiteKind::Neuron));
    let has_lora = mlp.readers().chain([&mlp.down_proj]).any(|linear| !linear.updates.is_empty());
    // The costs at one position, in multiply-adds over the width.
    let (asked, readers) = (packs.len() * copies.count, mlp.readers().count());
    let is_cheaper = shape.width * (readers * shape.mlp.width + asked) < asked * (readers + 1) * shape.mlp.width;
    if is_edited || has_lora || block.after_block.is_some() || !is_cheaper {
        return Ok(None);
    }

    let none = &mut Gradients::default();
    let behind_norm =
        |pack: &Pack| normed_back(backend, &block.after_mlp, finished.raw_mlp.as_ref(), &pack.gradient, none);
    let doutputs = packs.iter().map(behind_norm).collect::<Result<Vec<Tensor>>>()?;
    let identity = Tensor::eye(shape.width, doutputs[0].dtype(), backend.device())?;
    let dneurons = mlp.down_back(backend, kept, &identity, none)?;

    let by_copy = pass.plan.locate(pass.batch, Site::Mlp(layer), &copies.rows);
    let places_at = |position: usize| by_copy.iter().skip(position).step_by(copies.positions()).copied();
    let solve_at = |position: usize| {
        let places: Vec<u32> = places_at(position).collect();
        let matrix = mlp.neurons_back_at(backend, kept, places[0], &dneurons)?;
        let gradients = doutputs.iter().map(|own| backend.select(own, &places)).collect::<Result<Vec<_>>>()?;
        backend.linear(&Tensor::cat(&gradients, 0)?, &Weight::Loaded(matrix.t()?))
    };
    let mut by_position = Vec::new();
    for first in (0..copies.positions()).step_by(copies.side_by_side) {
        let count = copies.side_by_side.min(copies.positions() - first);
        by_position.extend(each(backend, count, |index| solve_at(first + index))?);
        proceed()?;
    }
    let places = (0..copies.positions()).flat_map(places_at).collect();
    Ok(Some(Solved { by_position, places, rows: doutputs[0].dim(0)? }))
}
