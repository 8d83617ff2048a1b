//! A group of clean and corrupt prompt pairs that run together, and the unedited forward pass on their rows.
//!
//! A pair's *common* rows come before its first difference. A *run* has the other rows of every pair, one pair after
//! another, and a tensor may hold several runs, one after another.

use std::collections::HashMap;

use candle_core::Tensor;

use super::writes::Writes;
use super::{EdgePair, Source, Wiring};
use crate::backend::Backend;
use crate::block::{Block, Finished};
use crate::embed::TokenAt;
use crate::layout::{Attention, Layout, NONE};
use crate::mixer::{Inputs, Mixer, Prepared};
use crate::{Choice, Gradients, Result, SiteKind};

pub(super) struct Group<'a> {
    pub wiring: &'a Wiring<'a>,
    pub choices: Vec<&'a Choice>,
    common: Tree,
    /// For each block, what its mixer's projections give for the common rows. Empty if there are no such rows.
    common_inputs: Vec<Inputs>,
    /// For each pair, its last common row.
    stems: Vec<u32>,
    /// For each pair, the positions from its first difference on.
    spans: Vec<std::ops::Range<u32>>,
    /// The embeddings of the clean run in f32. `corrupt` has the corrupt run's.
    pub clean: Tensor,
    pub corrupt: Tensor,
}

#[derive(Default, Clone)]
struct Tree {
    positions: Vec<u32>,
    parents: Vec<u32>,
}

/// How the rows of some runs attend in one block.
pub(super) struct Sight<'a> {
    backend: &'a dyn Backend,
    /// The layout of the runs' own rows, which serves only to project them.
    pub own: Attention,
    /// The layout that attention runs on: the common rows, followed by the runs' own.
    whole: Attention,
    common_inputs: Option<&'a Inputs>,
    /// The rows that go on from the heads to the block's output. After the last block only a pair's last row is read.
    pub passing: Vec<u32>,
}

/// The activations of one mixer's forward pass.
pub(super) struct Mixed {
    prepared: Prepared,
    mixed: Tensor,
    pub heads: Tensor,
}

/// The activations of one block's forward pass. The tensors have zeros for the rows that are not [`Sight::passing`].
pub(super) struct Step {
    pub mixed: Mixed,
    pub finished: Finished,
    pub mlp: Tensor,
    /// The residual stream that the MLP read.
    pub mlp_stream: Tensor,
    pub output: Tensor,
}

impl Tree {
    fn push(&mut self, position: u32, parent: u32) -> u32 {
        self.positions.push(position);
        self.parents.push(parent);
        self.positions.len() as u32 - 1
    }
}

impl Sight<'_> {
    /// Spreads some tensors from the passing rows to all the runs' rows, with zeros between.
    pub fn at_all_rows(&self, mut tensors: [Tensor; 3]) -> Result<[Tensor; 3]> {
        for tensor in &mut tensors {
            *tensor = self.backend.select_back(tensor, &self.passing, self.own.layout.positions.len())?;
        }
        Ok(tensors)
    }
}

/// A hook for a block's sites that leaves every activation as it is.
pub(super) fn unedited(_: SiteKind, value: Tensor) -> Result<Tensor> {
    Ok(value)
}

impl<'a> Group<'a> {
    /// Embeds the pairs, and runs their common rows through the model.
    pub fn new(wiring: &'a Wiring<'a>, pairs: &'a [EdgePair<'a>]) -> Result<Self> {
        for tokens in pairs.iter().flat_map(|pair| [pair.clean, pair.corrupt]) {
            // A batch refuses what the model cannot read, such as a prompt that is longer than its context.
            wiring.model.batch().prompt(tokens)?;
        }
        let embed = |side: fn(&EdgePair<'a>) -> &'a [u32]| {
            let tokens = pairs.iter().flat_map(|pair| side(pair).iter().zip(0..).skip(pair.start()));
            wiring.in_f32(
                &wiring.model.embed(&tokens.map(|(&id, position)| TokenAt { id, position }).collect::<Vec<_>>())?,
            )
        };
        let mut group = Self {
            wiring,
            choices: pairs.iter().map(|pair| &pair.choice).collect(),
            common: Tree::default(),
            common_inputs: Vec::new(),
            stems: Vec::new(),
            spans: pairs.iter().map(|pair| pair.start() as u32..pair.clean.len() as u32).collect(),
            clean: embed(|pair| pair.clean)?,
            corrupt: embed(|pair| pair.corrupt)?,
        };

        let mut tokens = Vec::new();
        let mut known = HashMap::new();
        for pair in pairs {
            let mut parent = NONE;
            for (&id, position) in pair.clean[..pair.start()].iter().zip(0..) {
                parent = *known.entry((parent, id)).or_insert_with(|| {
                    tokens.push(TokenAt { id, position });
                    group.common.push(position, parent)
                });
            }
            group.stems.push(parent);
        }
        if !tokens.is_empty() {
            group.common_inputs = group.inputs_of_common(wiring.model.embed(&tokens)?)?;
        }
        Ok(group)
    }

    fn inputs_of_common(&self, mut x: Tensor) -> Result<Vec<Inputs>> {
        let mut inputs = Vec::new();
        for layer in 0..self.wiring.shape.layers {
            x = self.wiring.model.backend_at(layer).receive(&x)?;
            if let Some((adapter, _)) = self.wiring.adapter_at(layer) {
                x = self.wiring.as_activation(&adapter.forward(&self.wiring.in_f32(&x)?)?)?;
            }
            let block = self.wiring.block(layer)?;
            let sight = self.sight_of(layer, self.common.clone(), 0);
            let raw = block.project(sight.backend, &x, &sight.own, &mut unedited)?;
            x = self.step_from(&block, &sight, &x, raw.clone())?.output;
            inputs.push(raw);
        }
        Ok(inputs)
    }

    /// How a tree of rows attends at `layer`, if its queries are the rows from `first` on, and the others are common.
    fn sight_of(&self, layer: usize, Tree { positions, parents }: Tree, first: usize) -> Sight<'_> {
        let Wiring { shape, budget, .. } = self.wiring;
        let rows = positions.len() - first;
        let own = Layout::new(positions[first..].to_vec(), vec![NONE; rows], (0..rows as u32).collect());
        let queries = (first as u32..positions.len() as u32).collect();
        Sight {
            backend: self.wiring.model.backend_at(layer),
            own: Attention::of(shape, layer, own, None, budget.scratch),
            whole: Attention::new(shape, layer, Layout::new(positions, parents, queries), budget.scratch),
            common_inputs: self.common_inputs.get(layer),
            passing: (0..rows as u32).collect(),
        }
    }

    pub fn sight(&self, layer: usize, runs: usize) -> Sight<'_> {
        let mut tree = self.common.clone();
        for (span, &stem) in (0..runs).flat_map(|_| self.spans.iter().zip(&self.stems)) {
            span.clone().fold(stem, |parent, position| tree.push(position, parent));
        }
        let sight = self.sight_of(layer, tree, self.common.positions.len());
        if layer + 1 == self.wiring.shape.layers { Sight { passing: self.last_rows(runs), ..sight } } else { sight }
    }

    /// The number of rows in one run.
    pub fn rows(&self) -> usize {
        self.spans.iter().map(|span| span.len()).sum()
    }

    /// Each pair's last row, in each of some runs.
    pub fn last_rows(&self, runs: usize) -> Vec<u32> {
        let mut end = 0;
        let last = |span: &std::ops::Range<u32>| {
            end += span.len() as u32;
            end - 1
        };
        (0..runs).flat_map(|_| &self.spans).map(last).collect()
    }

    pub fn step(&self, block: &Block, sight: &Sight, x: &Tensor) -> Result<Step> {
        self.step_from(block, sight, x, block.project(sight.backend, x, &sight.own, &mut unedited)?)
    }

    /// As [`Group::step`], given what the mixer's projections make of `x`.
    fn step_from(&self, block: &Block, sight: &Sight, x: &Tensor, raw: Inputs) -> Result<Step> {
        let backend = sight.backend;
        let mixed = self.mix(&block.mixer, sight, raw)?;
        let passing = backend.select(x, &sight.passing)?;
        let heads = backend.select(&mixed.heads, &sight.passing)?;
        let mut mlp = passing.clone();
        let mut mlp_stream = passing.clone();
        let mut note = |kind: SiteKind, value: Tensor| {
            match kind {
                SiteKind::Mid => mlp_stream = value.clone(),
                SiteKind::Mlp => mlp = value.clone(),
                _ => {}
            }
            Ok(value)
        };
        let (output, finished) = block.finish(backend, &passing, heads, &mut note)?;
        let [mlp, mlp_stream, output] = sight.at_all_rows([mlp, mlp_stream, output])?;
        Ok(Step { mixed, finished, mlp, mlp_stream, output })
    }

    /// Runs a mixer from its projections' outputs for the runs' own rows.
    pub fn mix(&self, mixer: &Mixer, sight: &Sight, raw: Inputs) -> Result<Mixed> {
        let backend = sight.backend;
        let with_common = Inputs::from_fn(mixer, |projection, _| match sight.common_inputs {
            Some(common) if !mixer.is_for_queries(projection) => {
                Ok(Tensor::cat(&[common.of(projection)?, raw.of(projection)?], 0)?)
            }
            _ => raw.of(projection).cloned(),
        })?;
        let prepared = mixer.prepare(backend, with_common, &sight.whole, &mut unedited)?;
        let mixed = prepared.inputs.mix(backend, &sight.whole)?;
        let heads = mixer.gate(backend, &mixed, prepared.inputs.gate.as_ref())?;
        Ok(Mixed { prepared, mixed, heads })
    }

    /// The backward pass of [`Group::mix`], with the common rows treated as constants.
    pub fn mix_back(&self, mixer: &Mixer, sight: &Sight, kept: Mixed, dheads: &Tensor) -> Result<Inputs> {
        let backend = sight.backend;
        let Mixed { prepared, mixed, .. } = kept;
        let (dmixed, dgate) = mixer.gate_back(backend, &mixed, prepared.inputs.gate.as_ref(), dheads)?;
        let dinputs = Inputs { gate: dgate, ..prepared.inputs.mix_back(backend, &sight.whole, &dmixed)? };
        let draw =
            mixer.prepare_back(backend, &sight.whole, prepared, dinputs, &mut unedited, &mut Gradients::default())?;
        let rows = dheads.dim(0)?;
        Inputs::from_fn(mixer, |projection, _| {
            let all = draw.of(projection)?;
            Ok(all.narrow(0, all.dim(0)? - rows, rows)?)
        })
    }

    /// Runs from the f32 embeddings of some runs to layer N. `keep` is given each block's input and activations.
    pub fn forward(&self, embedded: &Tensor, mut keep: impl FnMut(Tensor, Step) -> Result<()>) -> Result<Ran> {
        let wiring = self.wiring;
        let runs = embedded.dim(0)? / self.rows();
        let first_run: Vec<u32> = (0..self.rows() as u32).collect();
        let of_first = |x: &Tensor| wiring.in_f32(&wiring.model.division.holding(x).select(x, &first_run)?);

        let mut writes = Writes::default();
        let mut block_inputs = Vec::new();
        let mut adapter_inputs = HashMap::new();
        writes.insert(Source::Input, of_first(embedded)?);
        let mut x = wiring.as_activation(embedded)?;
        for layer in 0..=wiring.shape.layers {
            let backend = wiring.model.backend_at(layer);
            x = backend.receive(&x)?;
            if let Some((adapter, which)) = wiring.adapter_at(layer) {
                let input = wiring.in_f32(&x)?;
                let output = adapter.forward(&input)?;
                writes.insert(Source::Adapter(which), (of_first(&output)? - of_first(&input)?)?);
                adapter_inputs.insert(layer, input);
                x = wiring.as_activation(&output)?;
            }
            if layer == wiring.shape.layers {
                break;
            }
            let block = wiring.block(layer)?;
            let step = self.step(&block, &self.sight(layer, runs), &x)?;
            let heads = wiring.narrow_writes(layer, &block, &backend.select(&step.mixed.heads, &first_run)?)?;
            for head in 0..wiring.shape.heads_at(layer) {
                writes.insert(Source::Head { block: layer, head }, wiring.head_of(&heads, layer, head)?);
            }
            writes.insert(Source::Mlp { block: layer }, of_first(&step.mlp)?);
            block_inputs.push([backend.select(&x, &first_run)?, backend.select(&step.mlp_stream, &first_run)?]);
            let input = std::mem::replace(&mut x, step.output.clone());
            keep(input, step)?;
        }
        Ok(Ran { top: x, writes, block_inputs, adapter_inputs })
    }

    /// Each pair's metric, in the first run of a residual stream at layer N.
    pub fn metrics(&self, top: &Tensor) -> Result<Vec<f32>> {
        let model = self.wiring.model;
        let mut values = Vec::new();
        for (rows, choices) in self.last_rows(1).chunks(model.head_rows()).zip(self.choices.chunks(model.head_rows())) {
            values.extend(model.weigh(&self.wiring.in_f32(&model.top_backend().select(top, rows)?)?, choices)?.values);
        }
        model.finite(values)
    }
}

/// What the forward pass of some runs of a group leaves.
pub struct Ran {
    /// The residual stream at layer N.
    pub(super) top: Tensor,
    /// What each source wrote in the first run.
    pub(super) writes: Writes,
    /// For each block, the residual streams that its mixer and its MLP read in the first run.
    pub(super) block_inputs: Vec<[Tensor; 2]>,
    /// The adapter's input at each layer where it acts, in f32.
    pub(super) adapter_inputs: HashMap<usize, Tensor>,
}

impl Ran {
    /// The first run alone, which has this many rows.
    pub(super) fn first_run(mut self, rows: usize) -> Result<Self> {
        for stream in self.adapter_inputs.values_mut().chain([&mut self.top]) {
            *stream = stream.narrow(0, 0, rows)?;
        }
        Ok(self)
    }
}
