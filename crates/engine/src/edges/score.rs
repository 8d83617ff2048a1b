//! Edge attribution patching, plain (EAP) or with integrated gradients (EAP-IG).
//!
//! ```text
//! score(u → v) = Σ over rows of (write of u when clean − when corrupt) · g_v
//! ```
//!
//! g_v is the metric's gradient at the input of v. With no steps it is taken on the clean run. With M steps it is the
//! mean over M runs whose embeddings are `corrupt + k/M · (clean − corrupt)`, for k from 0 to M − 1.

use candle_core::{DType, Tensor};

use super::group::{Group, Ran, Step, unedited};
use super::writes::{SLAB, Writes};
use super::{Destination, EdgePair, Input, Wiring, differing_rows};
use crate::backend::{Weight, each, to_host};
use crate::block::Halfway;
use crate::error::failure;
use crate::linear::normed_back;
use crate::{Gradients, Result};

/// The backward pass of the runs whose gradients are averaged.
struct Scorer<'a> {
    group: &'a Group<'a>,
    runs: usize,
    /// Each source's write in the clean run minus its write in the corrupt run.
    differences: Writes,
    /// Each edge's score, summed over the pairs so far.
    sums: &'a mut [f64],
}

/// What scoring a group of pairs finds on its way.
pub struct Unpatched {
    /// Each pair's metric, `[clean, corrupt]`.
    pub metrics: Vec<[f32; 2]>,
    pub corrupt: Ran,
}

impl Wiring<'_> {
    /// Adds the pairs' scores to each edge's sum. `report` is told the share of the work that is done.
    pub fn add_scores(
        &self,
        pairs: &[EdgePair],
        steps: usize,
        sums: &mut [f64],
        report: &dyn Fn(f64) -> Result<()>,
    ) -> Result<Unpatched> {
        let layers = self.shape.layers;
        let runs = steps.max(1);
        let kept = self.budget.kept_blocks(runs * differing_rows(pairs), layers, self.held_bytes(pairs))?;
        let group = Group::new(self, pairs)?;

        // The first of the runs is the clean one or the corrupt one, so only the other must be run apart.
        let (points, other) = if steps == 0 {
            (group.clean.clone(), &group.corrupt)
        } else {
            let change = (&group.clean - &group.corrupt)?;
            let point = |step: usize| &group.corrupt + (&change * (step as f64 / steps as f64))?;
            (Tensor::cat(&(0..steps).map(point).collect::<Result<Vec<_>, _>>()?, 0)?, &group.clean)
        };
        let other = group.forward(other, |_, _| report(0.0))?;
        let mut tape: Vec<(Tensor, Option<Step>)> = Vec::new();
        let ran = group.forward(&points, |input, step| {
            tape.push((input, (tape.len() + kept >= layers).then_some(step)));
            report(0.4 * tape.len() as f64 / layers as f64)
        })?;
        let (top, adapter_inputs) = (ran.top.clone(), ran.adapter_inputs.clone());
        let (clean, corrupt) = if steps == 0 { (ran, other) } else { (other, ran.first_run(group.rows())?) };
        let metrics =
            group.metrics(&clean.top)?.into_iter().zip(group.metrics(&corrupt.top)?).map(Into::into).collect();

        let mut scorer = Scorer { group: &group, runs, differences: clean.writes.less(&corrupt.writes)?, sums };
        let mut dx = scorer.logits(&top)?;
        dx = scorer.adapter(layers, adapter_inputs.get(&layers), dx)?;
        for (layer, (input, step)) in tape.into_iter().enumerate().rev() {
            dx = scorer.block(layer, &input, step, &self.model.backend_at(layer).receive(&dx)?)?;
            dx = scorer.adapter(layer, adapter_inputs.get(&layer), dx)?;
            report(1.0 - 0.6 * layer as f64 / layers as f64)?;
        }
        self.model.check_files()?;
        Ok(Unpatched { metrics, corrupt })
    }
}

impl Scorer<'_> {
    /// Scores the edges into the logits, and returns the residual stream's gradient. `adapter` and `block` do the same.
    fn logits(&mut self, top: &Tensor) -> Result<Tensor> {
        let Group { wiring, choices, .. } = self.group;
        let model = wiring.model;
        let last_rows = self.group.last_rows(self.runs);
        let choices = choices.repeat(self.runs);
        let mut dlast = Vec::new();
        for (rows, choices) in last_rows.chunks(model.head_rows()).zip(choices.chunks(model.head_rows())) {
            let stream = wiring.in_f32(&model.top_backend().select(top, rows)?)?;
            let dlogits = model.weigh_back(&model.weigh(&stream, choices)?)?;
            dlast.push(model.logits_back(&stream, &dlogits, &mut Gradients::default())?);
        }
        let dx = model.top_backend().select_back(&Tensor::cat(&dlast, 0)?, &last_rows, top.dim(0)?)?;
        self.score(&[(Destination::Logits, self.summed_over_runs(&dx)?)])?;
        wiring.as_activation(&dx)
    }

    fn adapter(&mut self, layer: usize, x: Option<&Tensor>, dy: Tensor) -> Result<Tensor> {
        let wiring = self.group.wiring;
        let (Some((adapter, which)), Some(x)) = (wiring.adapter_at(layer), x) else { return Ok(dy) };
        let dy = wiring.in_f32(&dy)?;
        let dx = adapter.backward(x, &dy)?;
        self.score(&[(Destination::Adapter(which), self.summed_over_runs(&(&dx - dy)?)?)])?;
        wiring.as_activation(&dx)
    }

    fn block(&mut self, layer: usize, x: &Tensor, kept: Option<Step>, dy: &Tensor) -> Result<Tensor> {
        let group = self.group;
        let wiring = group.wiring;
        let backend = wiring.model.backend_at(layer);
        let frozen = &mut Gradients::default();
        let block = wiring.block(layer)?;
        let sight = group.sight(layer, self.runs);
        let Step { mixed, finished, .. } = kept.map_or_else(|| group.step(&block, &sight, x), Ok)?;

        let dy = backend.select(dy, &sight.passing)?;
        let Halfway { dx, dheads, by_mlp } = block.finish_back(backend, finished, &dy, &mut unedited, frozen)?;
        let [dx, dheads, by_mlp] = sight.at_all_rows([dx, dheads, by_mlp])?;
        let draw = group.mix_back(&block.mixer, &sight, mixed, &dheads)?;

        // One input's gradient comes through its head's slices of the projections that read it, and then through the norm.
        let mut gradients = Vec::new();
        for input in Input::ALL {
            let readers = || block.mixer.projections.iter().filter(|(projection, _)| Input::of(*projection) == input);
            gradients.extend(each(backend, wiring.shape.heads_at(layer), |head| {
                let mut dnormed: Option<Tensor> = None;
                for (projection, linear) in readers() {
                    let doutputs = wiring.head_of(draw.of(*projection)?, layer, head)?;
                    let own = backend.linear(&doutputs, &wiring.slice_of(&linear.weight, layer, head)?.t()?)?;
                    dnormed = Some(dnormed.map_or(Ok(own.clone()), |others| backend.add(&others, &own))?);
                }
                let dnormed = dnormed.ok_or_else(|| failure!("no projection reads a head's input"))?;
                let dinput = normed_back(backend, &block.before_attn, Some(x), &dnormed, &mut Gradients::default())?;
                Ok((Destination::Head { block: layer, head, input }, self.summed_over_runs(&dinput)?))
            })?);
        }
        gradients.push((Destination::Mlp { block: layer }, self.summed_over_runs(&by_mlp)?));
        self.score(&gradients)?;

        backend.add(&dx, &block.project_back(backend, x, &sight.own, &draw, frozen)?)
    }

    /// From `[runs · rows, width]` to `[1, rows · width]`, in f32.
    fn summed_over_runs(&self, gradient: &Tensor) -> Result<Tensor> {
        let wiring = self.group.wiring;
        let by_run = wiring.in_f32(gradient)?.reshape((self.runs, ()))?;
        if self.runs == 1 {
            return Ok(by_run);
        }
        wiring
            .model
            .division
            .holding(&by_run)
            .outer(&Tensor::ones((self.runs, 1), DType::F32, by_run.device())?, &by_run)
    }

    fn score(&mut self, gradients: &[(Destination, Tensor)]) -> Result<()> {
        let wiring = self.group.wiring;
        let edges: Vec<_> = gradients.iter().map(|&(destination, _)| wiring.graph.edges_into(destination)).collect();
        let gradients = Tensor::cat(&gradients.iter().map(|(_, gradient)| gradient).collect::<Vec<_>>(), 0)?;
        let (backend, gradients) = (wiring.model.division.holding(&gradients), Weight::Loaded(gradients));
        let sources: Vec<usize> = (0..edges.iter().map(|edges| edges.len()).max().unwrap_or(0)).collect();
        for sources in sources.chunks(SLAB) {
            let products = backend.linear(&wiring.slab(backend, &self.differences, sources)?, &gradients)?;
            let products = wiring.model.finite(to_host(&products)?)?; // [sources, destinations]
            for (&source, products) in sources.iter().zip(products.chunks(edges.len())) {
                for (edges, &product) in edges.iter().zip(products).filter(|(edges, _)| source < edges.len()) {
                    self.sums[edges.start + source] += f64::from(product) / self.runs as f64;
                }
            }
        }
        Ok(())
    }
}
