//! What the edits at one site do to its activation, and what they do to its gradient.
//!
//! Edits act in turns. A row has at most one edit in a turn, so a turn rewrites all its rows with one gather, however many
//! branches the batch has.

use std::collections::BTreeMap;

use candle_core::{DType, Device, Tensor};

use super::backend::{Backend, is_identity};
use super::edit::Action;
use super::plan::Plan;
use super::{Batch, Gradients, Site};
use crate::Result;
use crate::error::{input, require, without_backtrace};

pub(super) struct Editor<'a> {
    pub backend: &'a dyn Backend,
    pub batch: &'a Batch,
    pub plan: &'a Plan,
    pub site: Site,
}

/// The turns that were taken at a site, in order.
pub(super) struct Applied(Vec<Turn>);

/// Rows are numbered here as in the site's tensor.
#[derive(Default)]
struct Turn {
    whole_copies: Vec<Copy>,
    /// Each with the head that it copies.
    head_copies: Vec<(Copy, usize)>,
    /// By placement, the edits that need no rows but their own.
    functions: BTreeMap<u32, Function>,
}

struct Copy {
    target: u32,
    donor: u32,
}

#[derive(Default)]
struct Function {
    targets: Vec<u32>,
    /// Those rows before the edit, if it has parameters, whose gradients need them.
    input: Option<Tensor>,
}

/// New values for some rows.
struct Rewrite {
    targets: Vec<u32>,
    values: Tensor,
}

impl Editor<'_> {
    pub fn forward(&self, mut x: Tensor) -> Result<(Tensor, Applied)> {
        let mut turns = self.turns();
        for turn in &mut turns {
            let mut rewrites = Vec::new();
            if !turn.whole_copies.is_empty() {
                rewrites.push(self.copy_rows(&x, &turn.whole_copies)?);
            }
            if !turn.head_copies.is_empty() {
                rewrites.push(self.copy_heads(&x, &x, &turn.head_copies)?);
            }
            for (&placement, function) in &mut turn.functions {
                let change = self.batch.change(placement);
                let input = self.backend.select(&x, &function.targets)?;
                let values = self.function(&change.action, &input.to_dtype(DType::F32)?)?.to_dtype(x.dtype())?;
                rewrites.push(Rewrite { targets: function.targets.clone(), values });
                if change.has_parameters() {
                    function.input = Some(input);
                }
            }
            x = self.rewritten(&x, rewrites)?;
        }
        Ok((x, Applied(turns)))
    }

    /// From the gradient after the edits to the gradient before them. What was copied from a donor is a constant.
    pub fn backward(&self, Applied(turns): &Applied, mut dx: Tensor, gradients: &mut Gradients) -> Result<Tensor> {
        for turn in turns.iter().rev() {
            let mut rewrites = Vec::new();
            if !turn.whole_copies.is_empty() {
                rewrites.push(self.copy_rows(&dx.zeros_like()?, &turn.whole_copies)?);
            }
            if !turn.head_copies.is_empty() {
                rewrites.push(self.copy_heads(&dx, &dx.zeros_like()?, &turn.head_copies)?);
            }
            for (&placement, function) in &turn.functions {
                let action = &self.batch.change(placement).action;
                let dy = self.backend.select(&dx, &function.targets)?.to_dtype(DType::F32)?;
                if let Some(input) = &function.input {
                    self.add_to_parameters(action, &input.to_dtype(DType::F32)?, &dy, gradients)?;
                }
                let values = self.function_back(action, &dy)?.to_dtype(dx.dtype())?;
                rewrites.push(Rewrite { targets: function.targets.clone(), values });
            }
            dx = self.rewritten(&dx, rewrites)?;
        }
        Ok(dx)
    }

    /// Cuts are not among them: they are part of a block's layout, and its attention kernels apply them.
    fn turns(&self) -> Vec<Turn> {
        let Self { batch, plan, site, .. } = *self;
        let mut turns = BTreeMap::<u32, Turn>::new();
        for (&id, target) in plan.rows_at(site).iter().zip(0..) {
            for &placement in &batch.row(id).placements {
                let change = batch.change(placement);
                if change.site() != site || matches!(change.action, Action::Cut(..)) {
                    continue;
                }
                let turn = turns.entry(batch.placements[placement as usize].turn).or_default();
                let copy = || Copy { target, donor: plan.locate(batch, site, batch.sources(placement, id))[0] };
                match change.action {
                    Action::Replace { head: None, .. } => turn.whole_copies.push(copy()),
                    Action::Replace { head: Some(head), .. } => turn.head_copies.push((copy(), head)),
                    _ => turn.functions.entry(placement).or_default().targets.push(target),
                }
            }
        }
        turns.into_values().collect()
    }

    fn copy_rows(&self, donors: &Tensor, copies: &[Copy]) -> Result<Rewrite> {
        let rows: Vec<u32> = copies.iter().map(|copy| copy.donor).collect();
        let targets = copies.iter().map(|copy| copy.target).collect();
        Ok(Rewrite { targets, values: self.backend.select(donors, &rows)? })
    }

    /// Each target row of `x`, with one head from its donor's row of `donors`.
    fn copy_heads(&self, x: &Tensor, donors: &Tensor, copies: &[(Copy, usize)]) -> Result<Rewrite> {
        let shape = &self.batch.architecture;
        let heads = shape.heads as u32;
        let targets: Vec<u32> = copies.iter().map(|(copy, _)| copy.target).collect();
        // With a row for each head of each row, a head is copied as a row is.
        let by_head = |x: &Tensor| x.reshape(((), shape.head_dim));
        let mut head_copies = Vec::new();
        for ((copy, head), index) in copies.iter().zip(0..) {
            head_copies.push(Copy { target: index * heads + *head as u32, donor: copy.donor * heads + *head as u32 });
        }
        let own = by_head(&self.backend.select(x, &targets)?)?;
        let values = self.rewritten(&own, vec![self.copy_rows(&by_head(donors)?, &head_copies)?])?;
        Ok(Rewrite { targets, values: values.reshape((copies.len(), ()))? })
    }

    /// The new rows are appended to `x`, and one gather puts each in its place.
    fn rewritten(&self, x: &Tensor, rewrites: Vec<Rewrite>) -> Result<Tensor> {
        let count = x.dim(0)?;
        if let [only] = rewrites.as_slice()
            && is_identity(&only.targets, count)
        {
            return Ok(only.values.clone());
        }
        let mut origins: Vec<u32> = (0..count as u32).collect();
        let mut parts = vec![x.clone()];
        let mut appended = count as u32;
        for Rewrite { targets, values } in rewrites {
            for target in targets {
                origins[target as usize] = appended;
                appended += 1;
            }
            parts.push(values);
        }
        self.backend.select(&Tensor::cat(&parts, 0)?, &origins)
    }

    /// Here and below, tensors are f32.
    fn function(&self, action: &Action, x: &Tensor) -> Result<Tensor> {
        Ok(match action {
            Action::Add(vector) => x.broadcast_add(&Tensor::new(vector.as_slice(), x.device())?)?,
            Action::ZeroHeads(heads) => x.broadcast_mul(&self.all_heads_but(heads)?)?,
            Action::Adapt(adapter) => adapter.on(x.device())?.forward(x)?,
            Action::Train(adapter) => adapter.forward(x)?,
            Action::Gate { openings, means } => {
                let gated = x.broadcast_sub(means)?.broadcast_mul(&self.by_column(openings.value())?)?;
                self.backend.add(&gated, means)?
            }
            Action::Map(closure) => {
                let site = self.site;
                let failed = |error| input!("the edit at {site} failed: {}", without_backtrace(&error));
                let y = closure(&x.to_device(&Device::Cpu)?).map_err(failed)?;
                require!(y.dims() == x.dims(), "the edit at {site} returned shape {:?} for {:?}", y.dims(), x.dims());
                y.contiguous()?.to_device(x.device())?
            }
            Action::Replace { .. } | Action::Cut(..) => x.clone(),
        })
    }

    fn function_back(&self, action: &Action, dy: &Tensor) -> Result<Tensor> {
        Ok(match action {
            Action::Add(_) => dy.clone(),
            Action::ZeroHeads(heads) => dy.broadcast_mul(&self.all_heads_but(heads)?)?,
            Action::Adapt(adapter) => adapter.on(dy.device())?.backward(dy)?,
            Action::Train(adapter) => adapter.backward(dy)?,
            Action::Gate { openings, .. } => dy.broadcast_mul(&self.by_column(openings.value())?)?,
            // Nothing reads this: `Batch::gradient` refuses every site under a closure of the metric's run.
            Action::Map(_) => dy.zeros_like()?,
            Action::Replace { .. } | Action::Cut(..) => dy.clone(),
        })
    }

    fn add_to_parameters(&self, action: &Action, x: &Tensor, dy: &Tensor, gradients: &mut Gradients) -> Result<()> {
        match action {
            Action::Train(adapter) => adapter.add_gradients(x, dy, gradients),
            Action::Gate { openings, means } => {
                let by_column = self.backend.column_sums(&(dy * x.broadcast_sub(means)?)?)?;
                gradients.add(openings.value(), by_column.reshape((self.batch.architecture.heads, ()))?.sum(1)?)
            }
            _ => Ok(()),
        }
    }

    /// A mask over the columns of the heads' outputs.
    fn all_heads_but(&self, zeroed: &[usize]) -> Result<Tensor> {
        let by_head = (0..self.batch.architecture.heads).map(|head| f32::from(!zeroed.contains(&head)));
        self.by_column(&Tensor::from_iter(by_head, self.backend.device())?)
    }

    /// From a number for each head to that number in each of the head's columns.
    fn by_column(&self, by_head: &Tensor) -> Result<Tensor> {
        let shape = &self.batch.architecture;
        Ok(by_head.unsqueeze(1)?.broadcast_as((shape.heads, shape.head_dim))?.contiguous()?.flatten_all()?)
    }
}
