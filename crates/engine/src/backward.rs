//! The backward pass: goes down a forward pass's tape, reads gradients at sites, and sums those of parameters.
//!
//! It mirrors `pass.rs` step for step.

use candle_core::Tensor;

use super::apply::Applied;
use super::mixer::Inputs;
use super::pass::{Activations, BlockTape, LayerTape, Pass, Picked};
use super::read::Request;
use super::{Gradients, Results, Site, SiteKind};
use crate::Result;
use crate::error::failure;

pub(super) struct Backward<'a> {
    pub pass: Pass<'a>,
    /// The gradients to read.
    pub requests: Vec<&'a Request>,
    pub results: &'a mut Results,
    pub gradients: &'a mut Gradients,
}

impl Backward<'_> {
    /// Backpropagates `dx`, the residual stream's gradient at layer N. `after_layer` is told each layer's row count.
    pub fn run(mut self, mut dx: Tensor, after_layer: &mut dyn FnMut(usize) -> Result<()>) -> Result<()> {
        let mut tape = self.pass.tape.take().map(|tape| tape.layers).unwrap_or_default();
        while let Some(own) = tape.pop() {
            let rows = self.pass.plan.layers[own.layer].entering.len();
            dx = self.layer(own, &dx, tape.is_empty())?;
            after_layer(rows)?;
        }
        if self.gradients.are_of_weights() {
            self.pass.model.embed_back(&self.pass.plan.tokens(self.pass.batch), &dx, self.gradients)?;
        }
        Ok(())
    }

    /// Backpropagates through one layer, from the residual stream leaving it to the stream that left the one below.
    pub fn layer(&mut self, tape: LayerTape, dy: &Tensor, is_lowest: bool) -> Result<Tensor> {
        let LayerTape { layer, picked, edits, block } = tape;
        let backend = self.pass.model.backend_at(layer);
        let mut dx = backend.receive(dy)?;
        if let Some(block) = block {
            dx = self.block(layer, block, &dx)?;
        }
        dx = self.visit(Site::Resid(layer), &edits, dx)?;
        match picked.filter(|_| !is_lowest) {
            Some(Picked { rows, of }) => backend.select_back(&dx, &rows, of),
            None => Ok(dx),
        }
    }

    /// Backpropagates through one block, from the residual stream leaving it to the stream entering it.
    fn block(&mut self, layer: usize, tape: BlockTape, dy: &Tensor) -> Result<Tensor> {
        let backend = self.pass.model.backend_at(layer);
        let BlockTape { input, attention, mut activations } = tape;
        if activations.is_none() {
            activations = self.pass.block(layer, &input, &attention, true, self.results)?.1;
        }
        let Activations { prepared, mixed, finished, edits, edited_weights } =
            activations.ok_or_else(|| failure!("a block kept no activations"))?;
        let block = self.pass.block_at(layer)?;

        let mut of_weights = self.gradients.fresh();
        let halfway = block.finish_back(backend, finished, dy, &mut self.visitor(layer, &edits), &mut of_weights)?;

        let (dmixed, dgate) = block.mixer.gate_back(backend, &mixed, prepared.inputs.gate.as_ref(), &halfway.dheads)?;
        let patterns = self.pass.patterns(layer, &prepared.inputs, &attention);
        patterns.take_gradients(&self.requests, &dmixed, self.results)?;
        let dinputs = Inputs { gate: dgate, ..patterns.mix_back(&edited_weights, &dmixed)? };
        let draw = block.mixer.prepare_back(
            backend,
            &attention,
            prepared,
            dinputs,
            &mut self.visitor(layer, &edits),
            &mut of_weights,
        )?;
        self.gradients.merge(of_weights)?;

        let dx = block.project_back(backend, &input, &attention, &draw, self.gradients)?;
        backend.add(&dx, &backend.queries_back(&halfway.dx, &attention)?)
    }

    /// [`Backward::visit`] for the sites within a block.
    fn visitor(
        &mut self,
        layer: usize,
        edits: &[(SiteKind, Applied)],
    ) -> impl FnMut(SiteKind, Tensor) -> Result<Tensor> {
        move |kind, mut dvalue| {
            for (_, applied) in edits.iter().filter(|(edited, _)| *edited == kind) {
                dvalue = self.visit(kind.at(layer), applied, dvalue)?;
            }
            Ok(dvalue)
        }
    }

    /// Reads the gradient at a site, and then takes it back through the site's edits.
    fn visit(&mut self, site: Site, applied: &Applied, dvalue: Tensor) -> Result<Tensor> {
        self.pass.reader(site).take_gradients(&self.requests, &dvalue, self.results)?;
        let dvalue = self.pass.editor(site).backward(applied, dvalue, self.gradients)?;
        self.pass.drop_out(site, dvalue)
    }
}
