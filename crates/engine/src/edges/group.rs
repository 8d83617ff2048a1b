//! A group of clean and corrupt prompt pairs that run together, and the unedited forward pass on their rows.
//!
//! A pair's *common* rows come before its first difference. A *run* has the other rows of every pair, one pair after
//! another, and a tensor may hold several runs, one after another.

use std::collections::HashMap;

use candle_core::Tensor;

use super::writes::Writes;
use super::{EdgePair, Source, Wiring};
use crate::backend::Qkv;
use crate::block::{Block, Finished, Projected};
use crate::embed::TokenAt;
use crate::layout::{Attention, Layout, NONE};
use crate::{Choice, Result, SiteKind};

pub(super) struct Group<'a> {
    pub wiring: &'a Wiring<'a>,
    pub choices: Vec<&'a Choice>,
    common: Tree,
    /// For each block, the common rows' keys and values. Empty if there are no such rows.
    common_keys: Vec<[Tensor; 2]>,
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
    /// The layout of the runs' own rows, which serves only to give their positions.
    pub own: Attention,
    /// The layout that attention runs on: the common rows, followed by the runs' own.
    whole: Attention,
    common_keys: Option<&'a [Tensor; 2]>,
}

/// The activations of one block's forward pass.
pub(super) struct Step {
    pub projected: Projected,
    pub finished: Finished,
    pub heads: Tensor,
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

/// A hook for a block's sites that leaves every activation as it is.
pub(super) fn unedited(_: SiteKind, value: Tensor) -> Result<Tensor> {
    Ok(value)
}

impl<'a> Group<'a> {
    /// Embeds the pairs, and runs their common rows through the model.
    pub fn new(wiring: &'a Wiring<'a>, pairs: &'a [EdgePair<'a>]) -> Result<Self> {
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
            common_keys: Vec::new(),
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
            group.common_keys = group.keys_of_common(wiring.model.embed(&tokens)?)?;
        }
        Ok(group)
    }

    fn keys_of_common(&self, mut x: Tensor) -> Result<Vec<[Tensor; 2]>> {
        let mut keys = Vec::new();
        for layer in 0..self.wiring.shape.layers {
            if let Some((adapter, _)) = self.wiring.adapter_at(layer) {
                x = self.wiring.as_activation(&adapter.forward(&self.wiring.in_f32(&x)?)?)?;
            }
            let attention = || self.attention(layer, &self.common, 0);
            let sight = Sight { own: attention(), whole: attention(), common_keys: None };
            let Step { projected, output, .. } = self.step(&self.wiring.block(layer)?, &sight, &x)?;
            keys.push([projected.qkv.k, projected.qkv.v]);
            x = output;
        }
        Ok(keys)
    }

    /// The attention of a tree of rows at `layer`, whose queries are the rows from `first_query` on.
    fn attention(&self, layer: usize, Tree { positions, parents }: &Tree, first_query: usize) -> Attention {
        let shape = &self.wiring.shape;
        let queries = (first_query as u32..positions.len() as u32).collect();
        let layout = Layout::new(positions.clone(), parents, queries, shape.window(layer));
        Attention::new(shape, layer, layout, self.wiring.budget.scratch)
    }

    pub fn sight(&self, layer: usize, runs: usize) -> Sight<'_> {
        let mut tree = self.common.clone();
        for (span, &stem) in (0..runs).flat_map(|_| self.spans.iter().zip(&self.stems)) {
            span.clone().fold(stem, |parent, position| tree.push(position, parent));
        }
        let first = self.common.positions.len();
        let positions = tree.positions[first..].to_vec();
        let queries = (0..positions.len() as u32).collect();
        let layout = Layout { positions, queries, segments: Vec::new(), cuts: Vec::new() };
        Sight {
            own: Attention::new(&self.wiring.shape, layer, layout, self.wiring.budget.scratch),
            whole: self.attention(layer, &tree, first),
            common_keys: self.common_keys.get(layer),
        }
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
        let backend = self.wiring.model.backend();
        let projected = block.project(backend, x, &sight.own, &mut unedited)?;
        let heads = self.attend(sight, &projected.qkv)?;
        let mut mlp = x.clone();
        let mut mlp_stream = x.clone();
        let mut note = |kind: SiteKind, value: Tensor| {
            match kind {
                SiteKind::Mid => mlp_stream = value.clone(),
                SiteKind::Mlp => mlp = value.clone(),
                _ => {}
            }
            Ok(value)
        };
        let (output, finished) = block.finish(backend, x, heads.clone(), &mut note)?;
        Ok(Step { projected, finished, heads, mlp, mlp_stream, output })
    }

    pub fn attend(&self, sight: &Sight, qkv: &Qkv) -> Result<Tensor> {
        self.wiring.model.backend().attend(&sight.with_common_keys(qkv)?, &sight.whole)
    }

    /// The backward pass of [`Group::attend`], with the common rows' keys and values treated as constants.
    pub fn attend_back(&self, sight: &Sight, qkv: &Qkv, dheads: &Tensor) -> Result<Qkv> {
        let all = self.wiring.model.backend().attend_back(&sight.with_common_keys(qkv)?, &sight.whole, dheads)?;
        let rows = dheads.dim(0)?;
        let own = |x: &Tensor| x.narrow(0, x.dim(0)? - rows, rows);
        Ok(Qkv { k: own(&all.k)?, v: own(&all.v)?, q: all.q })
    }

    /// Runs from the f32 embeddings of some runs to layer N. Returns the residual stream there, and what each source
    /// wrote in the first run. `keep` is given each block's input and activations.
    pub fn forward(&self, embedded: &Tensor, mut keep: impl FnMut(Tensor, Step) -> Result<()>) -> Result<Ran> {
        let wiring = self.wiring;
        let runs = embedded.dim(0)? / self.rows();
        let first_run: Vec<u32> = (0..self.rows() as u32).collect();
        let of_first = |x: &Tensor| wiring.in_f32(&wiring.model.backend().select(x, &first_run)?);

        let mut writes = Writes::default();
        let mut adapter_inputs = HashMap::new();
        writes.insert(Source::Input, of_first(embedded)?);
        let mut x = wiring.as_activation(embedded)?;
        for layer in 0..=wiring.shape.layers {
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
            let step = self.step(&wiring.block(layer)?, &self.sight(layer, runs), &x)?;
            let heads = of_first(&step.heads)?;
            for head in 0..wiring.shape.heads {
                writes.insert(Source::Head { block: layer, head }, wiring.head_of(&heads, head)?);
            }
            writes.insert(Source::Mlp { block: layer }, of_first(&step.mlp)?);
            let input = std::mem::replace(&mut x, step.output.clone());
            keep(input, step)?;
        }
        Ok(Ran { top: x, writes, adapter_inputs })
    }

    /// Each pair's metric, from one run's residual stream at layer N.
    pub fn metrics(&self, top: &Tensor) -> Result<Vec<f32>> {
        let model = self.wiring.model;
        let mut values = Vec::new();
        for (rows, choices) in self.last_rows(1).chunks(model.head_rows()).zip(self.choices.chunks(model.head_rows())) {
            values.extend(model.weigh(&self.wiring.in_f32(&model.backend().select(top, rows)?)?, choices)?.values);
        }
        model.finite(values)
    }
}

/// The output of [`Group::forward`].
pub(super) struct Ran {
    pub top: Tensor,
    pub writes: Writes,
    /// The adapter's input at each layer where it acts, in f32.
    pub adapter_inputs: HashMap<usize, Tensor>,
}

impl Sight<'_> {
    fn with_common_keys(&self, Qkv { q, k, v }: &Qkv) -> Result<Qkv> {
        let Some([keys, values]) = self.common_keys else {
            return Ok(Qkv { q: q.clone(), k: k.clone(), v: v.clone() });
        };
        Ok(Qkv { q: q.clone(), k: Tensor::cat(&[keys, k], 0)?, v: Tensor::cat(&[values, v], 0)? })
    }
}
