//! The forward pass: one micro-batch on its way up the model, with its edits applied and its reads taken.
//!
//! Every batch goes through this one loop. Reads, losses and generation differ in what they give it: requests to
//! serve, a tape to keep for `backward.rs`, or a KV cache.

use std::borrow::Cow;
use std::ops::Range;
use std::sync::Arc;

use candle_core::{DType, Tensor};

use super::apply::{Applied, Editor};
use super::backend::Backend;
use super::block::{Block, Finished};
use super::cache::Caching;
use super::edit::Action;
use super::layout::{Attention, NONE};
use super::linear::Update;
use super::mixer::{Inputs, Prepared};
use super::pattern::{EditedWeights, Patterns};
use super::plan::{Plan, index_of};
use super::read::Request;
use super::take::Reader;
use super::{Batch, Model, Results, Site, SiteKind};
use crate::Result;
use crate::error::failure;

pub(super) struct Pass<'a> {
    pub model: &'a Model,
    pub batch: &'a Batch,
    pub plan: &'a Plan,
    requests: &'a [Request],
    cache: Option<Caching<'a>>,
    /// The residual stream that left the block below, or after the last step, the stream at layer N.
    stream: Option<Stream<'a>>,
    /// The attention layout of the block below, which the next block may reuse.
    attention: Option<Arc<Attention>>,
    pub tape: Option<Tape>,
}

#[derive(Clone)]
struct Stream<'a> {
    rows: &'a [u32],
    values: Tensor,
}

/// What a backward pass needs of the forward one.
#[derive(Clone)]
pub(super) struct Tape {
    /// The lowest block that keeps its activations. Lower blocks keep only their input, and are recomputed.
    first_kept: usize,
    pub layers: Vec<LayerTape>,
}

#[derive(Clone)]
pub(super) struct LayerTape {
    pub layer: usize,
    /// How the layer's rows were picked from those below, unless they are the same.
    pub picked: Option<Picked>,
    /// The edits that were applied to the residual stream entering the layer.
    pub edits: Applied,
    /// The tape of the layer's block. `None` at layer N.
    pub block: Option<BlockTape>,
}

#[derive(Clone)]
pub(super) struct Picked {
    pub rows: Vec<u32>,
    /// How many rows there were to pick from.
    pub of: usize,
}

#[derive(Clone)]
pub(super) struct BlockTape {
    pub input: Tensor,
    pub attention: Arc<Attention>,
    pub activations: Option<Activations>,
}

/// All that a block's backward pass needs besides its input.
#[derive(Clone)]
pub(super) struct Activations {
    pub prepared: Prepared,
    /// The weighted sums of the values, before any output gate.
    pub mixed: Tensor,
    pub finished: Finished,
    pub edits: Vec<(SiteKind, Applied)>,
    pub edited_weights: EditedWeights,
}

impl<'a> Pass<'a> {
    pub fn new(model: &'a Model, batch: &'a Batch, plan: &'a Plan) -> Self {
        Self { model, batch, plan, requests: &[], cache: None, stream: None, attention: None, tape: None }
    }

    /// Makes the pass serve `requests`, for which its plan must have been made.
    pub fn reading(self, requests: &'a [Request]) -> Self {
        Self { requests, ..self }
    }

    pub fn caching(self, cache: Caching<'a>) -> Self {
        Self { cache: Some(cache), ..self }
    }

    /// Keeps a tape, with the activations of the top `kept` blocks.
    pub fn taping(self, kept: usize) -> Self {
        let first_kept = self.batch.architecture.layers.saturating_sub(kept);
        Self { tape: Some(Tape { first_kept, layers: Vec::new() }), ..self }
    }

    /// A pass that goes on from this one's stream by another plan, which must need no rows that the stream lacks.
    pub fn fork(&self, plan: &'a Plan) -> Self {
        Self { stream: self.stream.clone(), ..Self::new(self.model, self.batch, plan) }
    }

    /// Computes `layers`, which must follow the layers already done. `after_layer` is told how many rows each had.
    pub fn forward(
        &mut self,
        layers: Range<usize>,
        results: &mut Results,
        after_layer: &mut dyn FnMut(usize) -> Result<()>,
    ) -> Result<()> {
        for layer in layers {
            self.step(layer, results)?;
            after_layer(self.plan.layers[layer].entering.len())?;
        }
        Ok(())
    }

    /// Takes the residual stream at layer N, once the pass has got there.
    pub fn take_top(&mut self) -> Result<Tensor> {
        self.stream.take().map(|stream| stream.values).ok_or_else(|| failure!("the pass has no stream"))
    }

    pub fn editor(&self, site: Site) -> Editor<'a> {
        let backend = self.model.backend_at(site.layer());
        Editor { backend, batch: self.batch, plan: self.plan, site, offset: self.model.offset(site) }
    }

    pub fn patterns<'b>(&self, layer: usize, inputs: &'b Inputs, attention: &'b Attention) -> Patterns<'b>
    where
        'a: 'b,
    {
        Patterns { model: self.model, batch: self.batch, plan: self.plan, layer, inputs, attention }
    }

    pub fn reader(&self, site: Site) -> Reader<'a> {
        Reader { model: self.model, batch: self.batch, plan: self.plan, site }
    }

    fn step(&mut self, layer: usize, results: &mut Results) -> Result<()> {
        let rows = &self.plan.layers[layer];
        let below = self.stream.take();
        if rows.entering.is_empty() {
            return Ok(());
        }
        let (x, picked) = self.enter(layer, below)?;
        let (x, edits) = self.visit(Site::Resid(layer), x, results)?;

        let mut block = None;
        if rows.attending.is_empty() {
            self.stream =
                (layer == self.batch.architecture.layers).then_some(Stream { rows: &rows.entering, values: x });
        } else {
            let below = self.attention.as_ref().filter(|_| self.model.are_on_one_card(layer - 1, layer));
            let attention = self.plan.attention(self.batch, layer, below, self.model.budget.scratch)?;
            let keeps = self.tape.as_ref().is_some_and(|tape| layer >= tape.first_kept);
            let (y, activations) = self.block(layer, &x, &attention, keeps, results)?;
            self.stream = y.map(|values| Stream { rows: &rows.passing, values });
            self.attention = Some(attention.clone());
            block = Some(BlockTape { input: x, attention, activations });
        }
        if let Some(tape) = &mut self.tape {
            tape.layers.push(LayerTape { layer, picked, edits, block });
        }
        Ok(())
    }

    /// The residual stream entering a layer, before its edits. A row that is born here starts as a copy of its twin.
    fn enter(&self, layer: usize, below: Option<Stream>) -> Result<(Tensor, Option<Picked>)> {
        let entering = &self.plan.layers[layer].entering;
        let Some(below) = below else {
            let embedded = match &self.plan.embedded {
                Some(ahead) => self.model.send_embedded(ahead)?,
                None => self.model.embed(&self.plan.tokens(self.batch))?,
            };
            return Ok((embedded, None));
        };
        let backend = self.model.backend_at(layer);
        let values = backend.receive(&below.values)?;
        if below.rows == entering {
            return Ok((values, None));
        }
        let rows: Vec<u32> =
            entering.iter().map(|&id| index_of(below.rows, self.batch.stand_in(id, layer - 1))).collect();
        let x = backend.select(&values, &rows)?;
        Ok((x, Some(Picked { rows, of: below.rows.len() })))
    }

    /// Runs a block on `x`. Returns the residual stream leaving it, if any rows do, and its activations if `keeps`.
    pub fn block(
        &self,
        layer: usize,
        x: &Tensor,
        attention: &Attention,
        keeps: bool,
        results: &mut Results,
    ) -> Result<(Option<Tensor>, Option<Activations>)> {
        let backend = self.model.backend_at(layer);
        let rows = &self.plan.layers[layer];
        let block = self.block_at(layer)?;

        let mut edits = Vec::new();
        let mut visit = |kind: SiteKind, value: Tensor, results: &mut Results| {
            let (value, applied) = self.visit(kind.at(layer), value, results)?;
            edits.push((kind, applied));
            Ok(value)
        };
        let keyed = pick(backend, x, &rows.entering, &rows.keyed)?;
        let mut raw = block.project(backend, &keyed, attention, &mut |kind, value| visit(kind, value, results))?;
        drop(keyed);
        if let Some(cache) = self.cache {
            raw.qkv = cache.keep_history(self, layer, attention, raw.qkv)?;
        }
        let mut prepared =
            block.mixer.prepare(backend, raw, attention, &mut |kind, value| visit(kind, value, results))?;
        if let Some(cache) = self.cache {
            prepared.inputs.qkv = cache.keep_keys(self, layer, prepared.inputs.qkv)?;
        }

        let inputs = &prepared.inputs;
        let patterns = self.patterns(layer, inputs, attention);
        let edited_weights = patterns.edit()?;
        patterns.take(self.requests, &edited_weights, results)?;
        if rows.passing.is_empty() {
            return Ok((None, None));
        }
        let mixed = match self.cache {
            Some(cache) => cache.mix(self, layer, attention, inputs)?,
            None => inputs.mix(backend, attention)?,
        };
        let mixed = patterns.mix(&edited_weights, mixed)?;
        let heads =
            pick(backend, &block.mixer.gate(backend, &mixed, inputs.gate.as_ref())?, &rows.attending, &rows.passing)?;
        // Unless they are kept, the mixer's activations are freed before the MLP needs the room.
        let kept = keeps.then_some((prepared, mixed));

        let passing = if rows.are_plain() {
            backend.queries(x, attention)?
        } else {
            pick(backend, x, &rows.entering, &rows.passing)?
        };
        let (y, finished) = block.finish(backend, &passing, heads, &mut |kind, value| visit(kind, value, results))?;
        Ok((Some(y), kept.map(|(prepared, mixed)| Activations { prepared, mixed, finished, edits, edited_weights })))
    }

    /// A layer's block, with the updates of any LoRA that acts on the plan's rows.
    pub fn block_at(&self, layer: usize) -> Result<Cow<'a, Block>> {
        let backend = self.model.backend_at(layer);
        let rows = &self.plan.layers[layer];
        let mut block = self.model.block(layer)?;
        for (placement, id) in self.batch.placements.iter().zip(0..) {
            let Action::Update(updates) = &placement.change.action else { continue };
            for (projection, update) in updates.iter().filter(|_| placement.change.layers.start == layer) {
                let projected = match block.mixer.linear(*projection) {
                    Some(_) if block.mixer.is_for_queries(*projection) => &rows.attending,
                    Some(_) => &rows.keyed,
                    None => &rows.passing,
                };
                let acts: Vec<f32> =
                    projected.iter().map(|&row| f32::from(self.batch.row(row).placements.contains(&id))).collect();
                if !acts.contains(&1.0) {
                    continue;
                }
                let upload = || backend.upload(bytemuck::cast_slice(&acts), DType::F32, &[acts.len(), 1]);
                let mask = acts.contains(&0.0).then(upload).transpose()?;
                let a = backend.receive(&update.a)?;
                let b = backend.receive(&update.b)?;
                block.to_mut().update(*projection, Update { a, b, mask, ..update.clone() })?;
            }
        }
        Ok(block)
    }

    /// Applies the site's dropout, if it has any, to its activation or to the activation's gradient.
    pub fn drop_out(&self, site: Site, x: Tensor) -> Result<Tensor> {
        match self.plan.mask(self.batch, site) {
            Some(mask) => self.model.backend_at(site.layer()).drop_out(&x, &mask),
            None => Ok(x),
        }
    }

    /// Edits the activation at a site, and then reads it.
    fn visit(&self, site: Site, value: Tensor, results: &mut Results) -> Result<(Tensor, Applied)> {
        let (value, applied) = self.editor(site).forward(self.drop_out(site, value)?)?;
        self.reader(site).take(self.requests, &value, results)?;
        Ok((value, applied))
    }
}

/// The `wanted` rows of `x`, which holds `rows`. A missing row is a copy of the first, for an edit to overwrite.
fn pick(backend: &dyn Backend, x: &Tensor, rows: &[u32], wanted: &[u32]) -> Result<Tensor> {
    if rows == wanted {
        return Ok(x.clone());
    }
    let places = wanted.iter().map(|&id| index_of(rows, id)).map(|place| if place == NONE { 0 } else { place });
    backend.select(x, &places.collect::<Vec<_>>())
}
