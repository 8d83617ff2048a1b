//! One share of a batch on its way up the model, a layer at a time, with its edits applied and its reads taken.

use std::collections::BTreeMap;
use std::sync::Arc;

use candle_core::{DType, Device, Tensor};

use super::backend::{Qkv, to_host};
use super::edit::Action;
use super::layout::Attention;
use super::plan::Plan;
use super::read::{Held, Wanted};
use super::{Model, Results, Site, SiteKind};
use crate::Result;
use crate::error::{input, require, without_backtrace};

pub(super) struct Pass<'a> {
    model: &'a Model,
    pub plan: Plan<'a>,
    /// What left the block below.
    stream: Option<Tensor>,
    /// That of the block below.
    attention: Option<Arc<Attention>>,
}

impl<'a> Pass<'a> {
    pub fn new(model: &'a Model, plan: Plan<'a>) -> Self {
        Self { model, plan, stream: None, attention: None }
    }

    /// Computes a layer. Layers must come in order, from 0.
    pub fn step(&mut self, layer: usize, results: &mut Results) -> Result<()> {
        let model = self.model;
        let backend = model.backend();
        let rows = &self.plan.layers[layer];
        let below = self.stream.take();
        if rows.entering.is_empty() {
            return Ok(());
        }
        let x = match below {
            Some(below) if self.plan.layers[layer - 1].passing == rows.entering => below,
            Some(below) => backend.select(&below, &self.plan.locate(Site::Mlp(layer - 1), &rows.entering))?,
            None => model.embed(&self.plan.tokens())?,
        };
        let x = self.visit(Site::Resid(layer), x, results)?;
        if rows.passing.is_empty() {
            return Ok(());
        }
        let block = model.block(layer)?;
        let attention = model.planned_attention(&self.plan, layer, self.attention.as_ref())?;
        let qkv = block.project(backend, &x, &attention)?.qkv;
        self.read_weights(layer, &qkv, &attention, results)?;
        let heads = backend.attend(&qkv, &attention)?;
        drop(qkv);
        let x = backend.queries(&x, &attention)?;
        let mut visit = |kind: SiteKind, value| self.visit(kind.at(layer), value, results);
        self.stream = Some(block.finish(backend, &x, heads, &mut visit)?.0);
        self.attention = Some(attention);
        Ok(())
    }

    fn visit(&self, site: Site, value: Tensor, results: &mut Results) -> Result<Tensor> {
        let value = self.edit(site, value)?;
        self.read(site, &value, results)?;
        Ok(value)
    }

    fn edit(&self, site: Site, mut value: Tensor) -> Result<Tensor> {
        let backend = self.model.backend();
        let (batch, rows) = (self.plan.batch, self.plan.rows_at(site));
        // By turn and then by placement, the rows of `value` to edit.
        let mut turns = BTreeMap::<u32, BTreeMap<u32, Vec<u32>>>::new();
        for (&id, index) in rows.iter().zip(0..) {
            for &placement in &batch.row(id).placements {
                let change = batch.change(placement);
                if change.kind.at(change.layers.start) == site && !matches!(change.action, Action::Cut(..)) {
                    let turn = batch.placements[placement as usize].turn;
                    turns.entry(turn).or_default().entry(placement).or_default().push(index);
                }
            }
        }
        for placements in turns.into_values() {
            // The edited rows are appended to `value`, and one gather puts each in its place.
            let mut parts = vec![value.clone()];
            let mut origins: Vec<u32> = (0..rows.len() as u32).collect();
            let mut append = |origins: &mut [u32], targets: &[u32], part: Tensor| {
                let start = parts.iter().map(|part| part.dims()[0] as u32).sum::<u32>();
                targets.iter().zip(start..).for_each(|(&target, origin)| origins[target as usize] = origin);
                parts.push(part);
            };
            let mut head_swaps = Vec::new();
            for (placement, targets) in placements {
                match &batch.change(placement).action {
                    Action::Replace { head, .. } => {
                        for target in targets {
                            let donor = self.plan.locate(site, batch.sources(placement, rows[target as usize]))[0];
                            match head {
                                Some(head) => head_swaps.push((target, donor, *head as u32)),
                                None => origins[target as usize] = donor,
                            }
                        }
                    }
                    action => append(
                        &mut origins,
                        &targets,
                        self.transform(site, action, &backend.select(&value, &targets)?)?,
                    ),
                }
            }
            if !head_swaps.is_empty() {
                let heads = batch.architecture.heads as u32;
                let slices: Vec<u32> = (head_swaps.iter())
                    .flat_map(|&(own, donor, head)| {
                        (0..heads).map(move |h| if h == head { donor } else { own } * heads + h)
                    })
                    .collect();
                let swapped = backend.select(&value.reshape(((), batch.architecture.head_dim))?, &slices)?;
                let targets: Vec<u32> = head_swaps.iter().map(|swap| swap.0).collect();
                append(&mut origins, &targets, swapped.reshape((targets.len(), ()))?);
            }
            value = backend.select(&Tensor::cat(&parts, 0)?, &origins)?;
        }
        Ok(value)
    }

    /// An edit that needs no rows but its own.
    fn transform(&self, site: Site, action: &Action, x: &Tensor) -> Result<Tensor> {
        let (wide, shape) = (x.to_dtype(DType::F32)?, &self.plan.batch.architecture);
        let y = match action {
            Action::Add(vector) => wide.broadcast_add(&Tensor::new(vector.as_slice(), x.device())?)?,
            Action::ZeroHeads(heads) => {
                let kept = (0..x.dim(1)?).map(|column| f32::from(!heads.contains(&(column / shape.head_dim))));
                wide.broadcast_mul(&Tensor::from_iter(kept, x.device())?)?
            }
            Action::Adapt(adapter) => adapter.apply(&wide)?,
            Action::Map(function) => {
                let failed = |error| input!("the edit at {site} failed: {}", without_backtrace(&error));
                let y = function(&wide.to_device(&Device::Cpu)?).map_err(failed)?;
                require!(y.dims() == x.dims(), "the edit at {site} returned shape {:?} for {:?}", y.dims(), x.dims());
                y.contiguous()?.to_device(x.device())?
            }
            Action::Replace { .. } | Action::Cut(..) => wide,
        };
        Ok(y.to_dtype(x.dtype())?)
    }

    fn read(&self, site: Site, value: &Tensor, results: &mut Results) -> Result<()> {
        let backend = self.model.backend();
        let (mut activations, mut predictions, mut logits) = (Vec::new(), Vec::new(), Vec::new());
        let held_before = results.held.iter().map(|held| held.dims()[0]).sum::<usize>();
        let mut held = Vec::new();
        for (index, request) in self.plan.requests_at(site) {
            let rows = self.plan.locate(site, &request.rows);
            match &request.wanted {
                Wanted::Activation => activations.push((index, rows)),
                Wanted::Held => {
                    results.set(index, Held { first_row: (held_before + held.len()) as u32 });
                    held.extend(rows);
                }
                Wanted::Prediction(tokens) => predictions.push((index, (rows[0], tokens.as_slice()))),
                Wanted::Logits(tokens) => logits.push((index, (rows[0], tokens.as_slice()))),
                Wanted::Weights(_) => {}
            }
        }
        if !held.is_empty() {
            results.held.push(backend.select(value, &held)?);
        }
        if !activations.is_empty() {
            let rows: Vec<u32> = activations.iter().flat_map(|(_, rows)| rows).copied().collect();
            let (numbers, width) = (self.model.finite(to_host(&backend.select(value, &rows)?)?)?, value.dim(1)?);
            let mut rest = numbers.as_slice();
            for (index, rows) in activations {
                let own;
                (own, rest) = rest.split_at(rows.len() * width);
                results.set(index, Tensor::from_slice(own, (rows.len(), width), &Device::Cpu)?);
            }
        }
        let (indices, asked): (Vec<_>, Vec<_>) = predictions.into_iter().unzip();
        indices.into_iter().zip(self.model.predictions(value, &asked)?).for_each(|(i, found)| results.set(i, found));
        let (indices, asked): (Vec<_>, Vec<_>) = logits.into_iter().unzip();
        indices.into_iter().zip(self.model.chosen_logits(value, &asked)?).for_each(|(i, found)| results.set(i, found));
        Ok(())
    }

    fn read_weights(&self, layer: usize, qkv: &Qkv, attention: &Attention, results: &mut Results) -> Result<()> {
        let site = Site::Head(layer);
        let asked: Vec<_> = (self.plan.requests_at(site))
            .filter_map(|(index, request)| match request.wanted {
                Wanted::Weights(length) => Some((index, length, self.plan.locate(site, &request.rows))),
                _ => None,
            })
            .collect();
        if asked.is_empty() {
            return Ok(());
        }
        let queries: Vec<usize> = asked.iter().flat_map(|(_, _, rows)| rows).map(|&row| row as usize).collect();
        let mut found = self.model.backend().attention_weights(qkv, attention, &queries)?.into_iter();
        for (index, length, rows) in asked {
            let mut padded = Vec::new();
            for weights in found.by_ref().take(rows.len()) {
                for head in weights.chunks(weights.len() / attention.heads) {
                    padded.extend(head.iter().copied().chain(std::iter::repeat(0.0)).take(length));
                }
            }
            let shape = (rows.len(), attention.heads, length);
            results.set(index, Tensor::from_vec(self.model.finite(padded)?, shape, &Device::Cpu)?);
        }
        Ok(())
    }
}
