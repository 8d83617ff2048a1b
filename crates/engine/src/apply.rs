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
use crate::error::{failure, input, require, without_backtrace};

pub(super) struct Editor<'a> {
    pub backend: &'a dyn Backend,
    pub batch: &'a Batch,
    pub plan: &'a Plan,
    pub site: Site,
    /// The constant that must be added to the site's tensor to give the true activation, if there is one.
    pub offset: Option<&'a Tensor>,
}

/// The turns that were taken at a site, in order.
#[derive(Clone)]
pub(super) struct Applied(Vec<Turn>);

/// Edits that are applied together, at most one to a row. Rows are numbered as in the site's tensor.
#[derive(Default, Clone)]
struct Turn {
    whole_copies: Vec<Copy>,
    /// The copies of part of a row, each with the units (heads or neurons) that it copies.
    unit_copies: Vec<(Copy, Vec<usize>)>,
    /// The edits that compute new values, by placement.
    functions: BTreeMap<u32, Function>,
}

#[derive(Clone)]
struct Copy {
    target: u32,
    donor: u32,
}

#[derive(Default, Clone)]
struct Function {
    targets: Vec<u32>,
    /// For an interchange, each target's donor row.
    donors: Vec<u32>,
    /// The target rows before the edit. Kept only where the backward pass needs them.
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
            if !turn.unit_copies.is_empty() {
                rewrites.push(self.copy_units(&x, &x, &turn.unit_copies)?);
            }
            for (&placement, function) in &mut turn.functions {
                let change = self.batch.change(placement);
                let input = self.backend.select(&x, &function.targets)?;
                let own = input.to_dtype(DType::F32)?;
                let values = match &change.action {
                    Action::Interchange { along, .. } => {
                        let donors = self.backend.select(&x, &function.donors)?.to_dtype(DType::F32)?;
                        (along.component(&(donors - &own)?)? + own)?
                    }
                    action => self.function(action, &own)?,
                };
                rewrites.push(Rewrite { targets: function.targets.clone(), values: values.to_dtype(x.dtype())? });
                if matches!(change.action, Action::Adapt { .. } | Action::Gate { .. } | Action::Map(_, Some(_))) {
                    function.input = Some(input);
                }
            }
            x = self.rewritten(&x, rewrites)?;
        }
        Ok((x, Applied(turns)))
    }

    /// Backpropagates through the edits. Values that were copied from a donor are treated as constants.
    pub fn backward(&self, Applied(turns): &Applied, mut dx: Tensor, gradients: &mut Gradients) -> Result<Tensor> {
        for turn in turns.iter().rev() {
            let mut rewrites = Vec::new();
            if !turn.whole_copies.is_empty() {
                rewrites.push(self.copy_rows(&dx.zeros_like()?, &turn.whole_copies)?);
            }
            if !turn.unit_copies.is_empty() {
                rewrites.push(self.copy_units(&dx, &dx.zeros_like()?, &turn.unit_copies)?);
            }
            for (&placement, function) in &turn.functions {
                let action = &self.batch.change(placement).action;
                let dy = self.backend.select(&dx, &function.targets)?.to_dtype(DType::F32)?;
                let input = function.input.as_ref().map(|input| input.to_dtype(DType::F32)).transpose()?;
                if let Some(input) = &input {
                    self.add_to_parameters(action, input, &dy, gradients)?;
                }
                let values = self.function_back(action, input.as_ref(), &dy)?.to_dtype(dx.dtype())?;
                rewrites.push(Rewrite { targets: function.targets.clone(), values });
            }
            dx = self.rewritten(&dx, rewrites)?;
        }
        Ok(dx)
    }

    fn turns(&self) -> Vec<Turn> {
        let Self { batch, plan, site, .. } = *self;
        let mut turns = BTreeMap::<u32, Turn>::new();
        for (&id, target) in plan.rows_at(batch, site).iter().zip(0..) {
            for &placement in &batch.row(id).placements {
                let change = batch.change(placement);
                if change.site() != site || matches!(change.action, Action::Update(_)) {
                    continue;
                }
                let turn = turns.entry(batch.placements[placement as usize].turn).or_default();
                let copy = || Copy { target, donor: plan.locate(batch, site, batch.sources(placement, id))[0] };
                match &change.action {
                    Action::Replace { units: None, .. } => turn.whole_copies.push(copy()),
                    Action::Replace { units: Some(units), .. } if units.is_empty() => {}
                    Action::Replace { units: Some(units), .. } => turn.unit_copies.push((copy(), units.clone())),
                    action => {
                        let function = turn.functions.entry(placement).or_default();
                        function.targets.push(target);
                        function.donors.extend(action.donor().map(|_| copy().donor));
                    }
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

    /// Each target row of `x`, with some units from its donor's row of `donors`.
    fn copy_units(&self, x: &Tensor, donors: &Tensor, copies: &[(Copy, Vec<usize>)]) -> Result<Rewrite> {
        let count = self.units() as u32;
        let targets: Vec<u32> = copies.iter().map(|(copy, _)| copy.target).collect();
        // Reshaped to one row per unit, the tensor lets a unit be copied as a row is.
        let by_unit = |x: &Tensor| x.reshape(((), x.dim(1)? / self.units()));
        let mut unit_copies = Vec::new();
        for ((copy, units), index) in copies.iter().zip(0..) {
            for unit in units.iter().map(|&unit| unit as u32) {
                unit_copies.push(Copy { target: index * count + unit, donor: copy.donor * count + unit });
            }
        }
        let own = by_unit(&self.backend.select(x, &targets)?)?;
        let values = self.rewritten(&own, vec![self.copy_rows(&by_unit(donors)?, &unit_copies)?])?;
        Ok(Rewrite { targets, values: values.reshape((copies.len(), ()))? })
    }

    fn units(&self) -> usize {
        self.site.units(&self.batch.architecture)
    }

    /// `x` with the rewrites applied: the new rows are appended, and one gather puts each in its place.
    fn rewritten(&self, x: &Tensor, rewrites: Vec<Rewrite>) -> Result<Tensor> {
        let count = x.dim(0)?;
        if rewrites.is_empty() {
            return Ok(x.clone());
        }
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

    /// Applies an edit that reads only its own rows. Tensors are f32, as in the backward pass and its helpers.
    fn function(&self, action: &Action, x: &Tensor) -> Result<Tensor> {
        Ok(match action {
            Action::Add(vector) => x.broadcast_add(&Tensor::new(vector.as_slice(), x.device())?)?,
            Action::Zero(units) => self.on_true_values(x, |x| Ok(x.broadcast_mul(&self.all_units_but(units)?)?))?,
            Action::Project(removed) => self.on_true_values(x, |x| Ok((x - removed.component(x)?)?))?,
            Action::Adapt { map, .. } => map.on(self.backend)?.forward(x)?,
            Action::Gate { openings, means } => {
                let gated = x.broadcast_sub(means)?.broadcast_mul(&self.by_column(openings.value())?)?;
                self.backend.add(&gated, means)?
            }
            Action::Map(closure, _) => self.on_true_values(x, |x| mapped(&**closure, x, self.site))?,
            Action::Replace { .. } | Action::Interchange { .. } | Action::Cut(..) | Action::Update(_) => x.clone(),
        })
    }

    /// The true activation of the rows `x`, which differs from them only by the site's offset, if it has one.
    fn true_values(&self, x: &Tensor) -> Result<Tensor> {
        Ok(self.offset.map_or_else(|| Ok(x.clone()), |offset| x.broadcast_add(offset))?)
    }

    /// Applies a function to the true activation, and takes the offset off again.
    fn on_true_values(&self, x: &Tensor, function: impl FnOnce(&Tensor) -> Result<Tensor>) -> Result<Tensor> {
        let y = function(&self.true_values(x)?)?;
        Ok(self.offset.map_or_else(|| Ok(y.clone()), |offset| y.broadcast_sub(offset))?)
    }

    fn function_back(&self, action: &Action, x: Option<&Tensor>, dy: &Tensor) -> Result<Tensor> {
        Ok(match action {
            Action::Add(_) => dy.clone(),
            Action::Zero(units) => dy.broadcast_mul(&self.all_units_but(units)?)?,
            Action::Adapt { map, .. } => {
                let x = x.ok_or_else(|| failure!("an adapter's input was not kept"))?;
                map.on(self.backend)?.backward(x, dy)?
            }
            Action::Gate { openings, .. } => dy.broadcast_mul(&self.by_column(openings.value())?)?,
            Action::Project(along) | Action::Interchange { along, .. } => (dy - along.component(dy)?)?,
            Action::Map(_, Some(backward)) => {
                let x = x.ok_or_else(|| failure!("a function's input was not kept"))?;
                let x = self.true_values(x)?.to_device(&Device::Cpu)?;
                mapped(&|dy: &Tensor| backward(&x, dy), dy, self.site)?
            }
            // Nothing reads this: `Batch::gradient` refuses every site under such a closure of the metric's run.
            Action::Map(_, None) => dy.zeros_like()?,
            Action::Replace { .. } | Action::Cut(..) | Action::Update(_) => dy.clone(),
        })
    }

    fn add_to_parameters(&self, action: &Action, x: &Tensor, dy: &Tensor, gradients: &mut Gradients) -> Result<()> {
        match action {
            Action::Adapt { map, is_trained: true } => map.add_gradients(x, dy, gradients),
            Action::Gate { openings, means } => {
                let by_column = self.backend.column_sums(&(dy * x.broadcast_sub(means)?)?)?;
                gradients.add(openings.value(), by_column.reshape((self.units(), ()))?.sum(1)?)
            }
            _ => Ok(()),
        }
    }

    /// A mask over the site's columns: 0 in the `zeroed` units, and 1 elsewhere.
    fn all_units_but(&self, zeroed: &[usize]) -> Result<Tensor> {
        let by_unit = (0..self.units()).map(|unit| f32::from(zeroed.binary_search(&unit).is_err()));
        self.by_column(&Tensor::from_iter(by_unit, self.backend.device())?)
    }

    /// Repeats each unit's number in every column of that unit.
    fn by_column(&self, by_unit: &Tensor) -> Result<Tensor> {
        let columns = self.site.width(&self.batch.architecture) / self.units();
        Ok(by_unit.unsqueeze(1)?.broadcast_as((self.units(), columns))?.contiguous()?.flatten_all()?)
    }
}

/// Calls a user's closure on the rows `x`, on the CPU, and checks the shape of its result.
pub(super) fn mapped(
    closure: &dyn Fn(&Tensor) -> candle_core::Result<Tensor>,
    x: &Tensor,
    site: Site,
) -> Result<Tensor> {
    let failed = |error| input!("the edit at {site} failed: {}", without_backtrace(&error));
    let y = closure(&x.to_device(&Device::Cpu)?).map_err(failed)?;
    require!(y.dims() == x.dims(), "the edit at {site} returned shape {:?} for {:?}", y.dims(), x.dims());
    Ok(y.to_dtype(DType::F32)?.contiguous()?.to_device(x.device())?)
}
