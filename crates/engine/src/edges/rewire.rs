//! Running a circuit: the clean prompt, with every edge outside the circuit patched from the corrupt prompt.
//!
//! ```text
//! input of v = its input when corrupt + Σ over the circuit's edges u → v of (write of u now − when corrupt)
//! ```
//!
//! So a node that no edge of the circuit reads is not computed, unless it shares a norm with one that is.

use std::collections::{BTreeSet, HashSet};

use candle_core::{DType, Tensor};

use super::group::{Group, Ran, unedited};
use super::writes::{SLAB, Writes};
use super::{Destination, EdgePair, Input, Source, Wiring, differing_rows};
use crate::Result;
use crate::backend::{Weight, each};
use crate::block::Block;
use crate::checkpoint::QkNorm;
use crate::linear::{Linear, normed};
use crate::mixer::Inputs;

/// The state of one circuit's forward pass.
struct Rewired<'a> {
    group: &'a Group<'a>,
    corrupt: &'a Ran,
    /// The circuit's edges, in rising order.
    edges: &'a [usize],
    /// The sources of the circuit's edges.
    read: HashSet<Source>,
    /// For each source so far, its write in this run minus its write in the corrupt run.
    changes: Writes,
}

impl Wiring<'_> {
    /// Runs each circuit, a list of edges in rising order, and returns the metric as `[circuit][pair]`. `corrupt` is
    /// the corrupt run that [`Wiring::add_scores`] gave for these very pairs, if it is still at hand.
    pub fn run_circuits(
        &self,
        pairs: &[EdgePair],
        corrupt: Option<Ran>,
        circuits: &[Vec<usize>],
        report: &dyn Fn(f64) -> Result<()>,
    ) -> Result<Vec<Vec<f32>>> {
        self.budget.kept_blocks(differing_rows(pairs), 0, self.held_bytes(pairs))?;
        let group = Group::new(self, pairs)?;
        let corrupt = corrupt.map_or_else(|| group.forward(&group.corrupt, |_, _| report(0.0)), Ok)?;

        let mut metrics = Vec::new();
        for (index, edges) in circuits.iter().enumerate() {
            let read = edges.iter().map(|&edge| self.graph.ends(edge).0).collect();
            let rewired = Rewired { group: &group, corrupt: &corrupt, edges, read, changes: Writes::default() };
            metrics.push(rewired.run(&|share| report((index as f64 + share) / circuits.len() as f64))?);
        }
        self.model.check_files()?;
        Ok(metrics)
    }
}

impl Rewired<'_> {
    fn run(mut self, report: &dyn Fn(f64) -> Result<()>) -> Result<Vec<f32>> {
        let wiring = self.group.wiring;
        let layers = wiring.shape.layers;
        self.wrote(Source::Input, &self.group.clean)?;
        for layer in 0..layers {
            let block = wiring.block(layer)?;
            self.adapter(layer)?;
            self.heads(layer, &block)?;
            self.mlp(layer, &block)?;
            report((layer + 1) as f64 / layers as f64)?;
        }
        self.adapter(layers)?;
        self.group.metrics(&self.input(Destination::Logits, &self.corrupt.top)?)
    }

    fn wrote(&mut self, source: Source, write: &Tensor) -> Result<()> {
        let change = (self.group.wiring.in_f32(write)? - self.corrupt.writes.of(source)?)?;
        self.changes.insert(source, change);
        Ok(())
    }

    fn adapter(&mut self, layer: usize) -> Result<()> {
        let wiring = self.group.wiring;
        let (Some((adapter, which)), Some(corrupt)) =
            (wiring.adapter_at(layer), self.corrupt.adapter_inputs.get(&layer))
        else {
            return Ok(());
        };
        let input = self.input(Destination::Adapter(which), corrupt)?;
        self.wrote(Source::Adapter(which), &(adapter.forward(&input)? - input)?)
    }

    fn heads(&mut self, layer: usize, block: &Block) -> Result<()> {
        let wiring = self.group.wiring;
        let backend = wiring.model.backend_at(layer);
        let is_read = |&head: &usize| self.read.contains(&Source::Head { block: layer, head });
        let all = 0..wiring.shape.heads_at(layer);
        let read: Vec<usize> = all.clone().filter(is_read).collect();
        if read.is_empty() {
            return Ok(());
        }
        let is_softmax = wiring.shape.delta_rule(layer).is_none();
        let share_a_norm =
            block.after_attn.is_some() || (is_softmax && wiring.shape.qk_norm == Some(QkNorm::WholeProjection));
        let heads: Vec<usize> = if share_a_norm { all.clone().collect() } else { read.clone() };
        let of_input = |input| heads.iter().map(move |&head| Destination::Head { block: layer, head, input });
        let destinations: Vec<Destination> = Input::ALL.into_iter().flat_map(of_input).collect();
        let inputs = self.inputs(&destinations, &self.corrupt.block_inputs[layer][0])?;

        // Each head's slice of a projection reads its own input. The heads that are not computed get zeros.
        let raw = Inputs::from_fn(&block.mixer, |projection, Linear { weight, bias, .. }| {
            let inputs = &inputs[Input::of(projection) as usize * heads.len()..];
            let shape = (self.group.rows(), weight.outputs()? / all.len());
            let unread = Tensor::zeros(shape, wiring.model.activations(), backend.device())?;
            let outputs = each(backend, all.len(), |head| {
                let Ok(place) = heads.binary_search(&head) else { return Ok(unread.clone()) };
                backend.linear(
                    &normed(backend, &block.before_attn, &inputs[place])?,
                    &wiring.slice_of(weight, layer, head)?,
                )
            })?;
            let outputs = Tensor::cat(&outputs, 1)?;
            bias.as_ref().map_or(Ok(outputs.clone()), |bias| backend.add(&outputs, bias))
        })?;

        let outputs = self.group.mix(&block.mixer, &self.group.sight(layer, 1), raw)?.heads;
        let writes = wiring.narrow_writes(layer, block, &outputs)?;
        read.into_iter().try_for_each(|head| {
            self.wrote(Source::Head { block: layer, head }, &wiring.head_of(&writes, layer, head)?)
        })
    }

    fn mlp(&mut self, layer: usize, block: &Block) -> Result<()> {
        let source = Source::Mlp { block: layer };
        if !self.read.contains(&source) {
            return Ok(());
        }
        let input = self.input(Destination::Mlp { block: layer }, &self.corrupt.block_inputs[layer][1])?;
        let backend = self.group.wiring.model.backend_at(layer);
        let (output, _) = block.feed(backend, &input, &mut unedited)?;
        self.wrote(source, &normed(backend, &block.after_mlp, &output)?)
    }

    fn input(&self, destination: Destination, corrupt: &Tensor) -> Result<Tensor> {
        Ok(self.inputs(&[destination], corrupt)?.remove(0))
    }

    /// The inputs of some destinations that all read the stream `corrupt` in the corrupt run, in that stream's type.
    fn inputs(&self, destinations: &[Destination], corrupt: &Tensor) -> Result<Vec<Tensor>> {
        let wiring = self.group.wiring;
        let backend = wiring.model.division.holding(corrupt);
        let feeding: Vec<BTreeSet<usize>> =
            destinations.iter().map(|&destination| self.sources_of(destination)).collect();
        let fed: Vec<usize> = (0..destinations.len()).filter(|&place| !feeding[place].is_empty()).collect();
        let sources: Vec<usize> = feeding.iter().flatten().copied().collect::<BTreeSet<_>>().into_iter().collect();

        let mut sums: Option<Tensor> = None; // [fed, rows · width]
        for sources in sources.chunks(SLAB) {
            let row_of = |&place: &usize| {
                sources.iter().map(|source| f32::from(feeding[place].contains(source))).collect::<Vec<_>>()
            };
            let mask: Vec<f32> = fed.iter().flat_map(row_of).collect();
            let mask = backend.upload(bytemuck::cast_slice(&mask), DType::F32, &[fed.len(), sources.len()])?;
            let added = backend.linear(&mask, &Weight::Loaded(wiring.slab(backend, &self.changes, sources)?.t()?))?;
            sums = Some(sums.map_or(Ok(added.clone()), |sums| backend.add(&sums, &added))?);
        }

        let base = wiring.in_f32(corrupt)?;
        each(backend, destinations.len(), |place| match (&sums, fed.binary_search(&place)) {
            (Some(sums), Ok(row)) => {
                backend.convert(&backend.add(&base, &sums.get(row)?.reshape(base.shape())?)?, corrupt.dtype())
            }
            _ => Ok(corrupt.clone()),
        })
    }

    /// The indices in the graph of the sources that the circuit joins to a destination.
    fn sources_of(&self, destination: Destination) -> BTreeSet<usize> {
        let all = self.group.wiring.graph.edges_into(destination);
        let from_first = &self.edges[self.edges.partition_point(|&edge| edge < all.start)..];
        from_first.iter().take_while(|edge| all.contains(edge)).map(|edge| edge - all.start).collect()
    }
}
