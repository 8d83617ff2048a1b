//! The site `Pattern`: a block's attention weights, read and edited, forward and backward.
//!
//! The attention kernels never store their weights, so those of the queries that are read or edited are computed again,
//! on the host. Whatever its edits, a head's weights at a query come to `kept · own + given`: `own` are the kernel's,
//! `kept` is 0 or 1, and `given` is a constant. So
//!
//! ```text
//! head's output = kept · kernel's output + given · values
//! ```
//!
//! Cuts are not among these edits. They are part of a block's layout, and its kernels apply them first.

use std::collections::{BTreeMap, BTreeSet};

use candle_core::{DType, Device, Tensor};

use super::apply::mapped;
use super::backend::to_host;
use super::edit::Action;
use super::layout::{Attention, NONE};
use super::mixer::Inputs;
use super::plan::Plan;
use super::read::{Request, Wanted};
use super::{Batch, Model, Results, Site};
use crate::Result;
use crate::error::require;

pub(super) struct Patterns<'a> {
    pub model: &'a Model,
    pub batch: &'a Batch,
    pub plan: &'a Plan,
    pub layer: usize,
    pub inputs: &'a Inputs,
    pub attention: &'a Attention,
}

/// The attention weights of the edited queries and their donors, by the query's row in the block's output.
#[derive(Clone)]
pub(super) struct EditedWeights(BTreeMap<u32, Vec<HeadWeights>>);

/// One head's attention weights from one query, on positions 0 to the query's.
#[derive(Clone)]
struct HeadWeights {
    /// The weights that the kernel computes, or `None` once an edit has overwritten them.
    own: Option<Vec<f32>>,
    given: Vec<f32>,
}

/// One query's attention weights, as `[head][position]`, up to the query's position.
type Weights = Vec<Vec<f32>>;

impl HeadWeights {
    fn constant(given: Vec<f32>) -> Self {
        Self { own: None, given }
    }

    fn total(&self) -> Vec<f32> {
        match &self.own {
            Some(own) => own.iter().zip(&self.given).map(|(own, given)| own + given).collect(),
            None => self.given.clone(),
        }
    }
}

/// The heads' weights side by side, each padded with zeros to a length of `keys`.
fn padded(weights: &Weights, keys: usize) -> impl Iterator<Item = f32> {
    weights.iter().flat_map(move |head| head.iter().copied().chain(std::iter::repeat(0.0)).take(keys))
}

impl Patterns<'_> {
    fn site(&self) -> Site {
        Site::Pattern(self.layer)
    }

    fn row_of(&self, query: u32) -> u32 {
        self.plan.rows_at(self.batch, self.site())[query as usize]
    }

    /// Applies the edits at this site, in their turns.
    pub fn edit(&self) -> Result<EditedWeights> {
        let batch = self.batch;
        let mut targets = BTreeMap::<(u32, u32), Vec<u32>>::new();
        let mut involved = BTreeSet::new();
        for (&id, query) in self.plan.rows_at(self.batch, self.site()).iter().zip(0..) {
            for &placement in &batch.row(id).placements {
                let change = batch.change(placement);
                if change.site() == self.site() && !matches!(change.action, Action::Cut(..)) {
                    targets.entry((batch.placements[placement as usize].turn, placement)).or_default().push(query);
                    involved.insert(query);
                    involved.extend(self.plan.locate(batch, self.site(), batch.sources(placement, id)));
                }
            }
        }

        let involved: Vec<u32> = involved.into_iter().collect();
        let unedited = |own: Vec<f32>| HeadWeights { given: vec![0.0; own.len()], own: Some(own) };
        let by_query = self.own_weights(&involved)?.into_iter().map(|heads| heads.into_iter().map(unedited).collect());
        let mut edited = EditedWeights(involved.iter().copied().zip(by_query).collect());
        for ((_, placement), queries) in targets {
            self.apply(placement, &queries, &mut edited)?;
        }
        Ok(edited)
    }

    fn apply(&self, placement: u32, queries: &[u32], edited: &mut EditedWeights) -> Result<()> {
        let change = self.batch.change(placement);
        let width = change.width(&self.batch.architecture);
        match &change.action {
            Action::Replace { units, .. } => {
                for &query in queries {
                    let donor = self.batch.sources(placement, self.row_of(query));
                    let donor = edited.totals(self.plan.locate(self.batch, self.site(), donor)[0]);
                    for (head, (own, weights)) in edited.heads(query).iter_mut().zip(donor).enumerate() {
                        if units.as_ref().is_none_or(|units| units.contains(&head)) {
                            *own = HeadWeights::constant(weights);
                        }
                    }
                }
            }
            Action::Add(vector) => {
                for &query in queries {
                    for (own, added) in edited.heads(query).iter_mut().zip(self.unpadded(query, vector)?) {
                        own.given.iter_mut().zip(added).for_each(|(given, added)| *given += added);
                    }
                }
            }
            Action::Zero(heads) => {
                for &query in queries {
                    for &head in heads {
                        let own = &mut edited.heads(query)[head];
                        *own = HeadWeights::constant(vec![0.0; own.given.len()]);
                    }
                }
            }
            Action::Map(closure, _) => {
                let before: Vec<Weights> = queries.iter().map(|&query| edited.totals(query)).collect();
                let before = before.iter().flat_map(|weights| padded(weights, width / self.attention.heads));
                let before = Tensor::from_iter(before, &Device::Cpu)?.reshape((queries.len(), width))?;
                for (&query, after) in
                    queries.iter().zip(to_host(&mapped(&**closure, &before, self.site())?)?.chunks(width))
                {
                    *edited.heads(query) =
                        self.unpadded(query, after)?.into_iter().map(HeadWeights::constant).collect();
                }
            }
            // No other edit can be made at this site.
            _ => {}
        }
        Ok(())
    }

    /// The reverse of [`padded`], for numbers that a user gave.
    fn unpadded(&self, query: u32, row: &[f32]) -> Result<Weights> {
        let position = self.batch.row(self.row_of(query)).position as usize;
        let unpad = |head: &[f32]| {
            let (seen, later) = head.split_at(position + 1);
            require!(
                later.iter().all(|&weight| weight == 0.0),
                "the edit at {} gives position {position} a weight on a later position",
                self.site()
            );
            Ok(seen.to_vec())
        };
        row.chunks(row.len() / self.attention.heads).map(unpad).collect()
    }

    fn own_weights(&self, queries: &[u32]) -> Result<Vec<Weights>> {
        if queries.is_empty() {
            return Ok(Vec::new());
        }
        let queries: Vec<usize> = queries.iter().map(|&query| query as usize).collect();
        let by_query = self.inputs.weights(self.model.backend_at(self.layer), self.attention, &queries)?;
        let by_head = |all: &Vec<f32>| all.chunks(all.len() / self.attention.heads).map(<[f32]>::to_vec).collect();
        Ok(by_query.iter().map(by_head).collect())
    }

    /// The offset in the flattened values of each head's value vector, at each position up to the query's.
    fn value_starts(&self, query: u32) -> Vec<Vec<usize>> {
        let Attention { heads, kv_heads, head_dim, .. } = *self.attention;
        let parent = |&id: &u32| Some(self.batch.stand_in(self.batch.parent(id)?, self.layer));
        let mut ancestors: Vec<u32> = std::iter::successors(Some(self.row_of(query)), parent).collect();
        ancestors.reverse();
        let rows = self.plan.locate(self.batch, Site::V(self.layer), &ancestors);
        let start = |head: usize, row: u32| (row as usize * kv_heads + head / (heads / kv_heads)) * head_dim;
        (0..heads).map(|head| rows.iter().map(|&row| start(head, row)).collect()).collect()
    }

    /// The kernel's `outputs`, with the edited attention weights applied.
    pub fn mix(&self, edited: &EditedWeights, outputs: Tensor) -> Result<Tensor> {
        if edited.0.is_empty() {
            return Ok(outputs);
        }
        let head_dim = self.attention.head_dim;
        let values = to_host(&self.inputs.qkv.v)?;
        let mut numbers = to_host(&outputs)?;
        for (&query, heads) in &edited.0 {
            let by_head = self.heads_of(query, &mut numbers).zip(heads).zip(self.value_starts(query));
            for ((output, weights), starts) in by_head {
                if weights.own.is_none() {
                    output.fill(0.0);
                }
                for (&weight, start) in weights.given.iter().zip(starts) {
                    add_scaled(output, weight, &values[start..][..head_dim]);
                }
            }
        }
        self.like(&outputs, &numbers)
    }

    /// The backward pass of the kernel and of [`Patterns::mix`].
    pub fn mix_back(&self, edited: &EditedWeights, dheads: &Tensor) -> Result<Inputs> {
        let backend = self.model.backend_at(self.layer);
        if edited.0.is_empty() {
            return self.inputs.mix_back(backend, self.attention, dheads);
        }
        let mut of_kernel = to_host(dheads)?;
        let mut by_given = vec![0.0; self.inputs.qkv.v.elem_count()];
        for (&query, heads) in &edited.0 {
            let by_head = self.heads_of(query, &mut of_kernel).zip(heads).zip(self.value_starts(query));
            for ((doutput, weights), starts) in by_head {
                for (&weight, start) in weights.given.iter().zip(starts) {
                    add_scaled(&mut by_given[start..][..doutput.len()], weight, doutput);
                }
                if weights.own.is_none() {
                    doutput.fill(0.0);
                }
            }
        }
        let mut dinputs = self.inputs.mix_back(backend, self.attention, &self.like(dheads, &of_kernel)?)?;
        dinputs.qkv.v = backend.add(&dinputs.qkv.v, &self.like(&dinputs.qkv.v, &by_given)?)?;
        Ok(dinputs)
    }

    /// One query's slice for each head, in the flattened outputs of all the heads.
    fn heads_of<'n>(&self, query: u32, numbers: &'n mut [f32]) -> impl Iterator<Item = &'n mut [f32]> {
        let Attention { heads, head_dim, .. } = *self.attention;
        numbers.chunks_mut(head_dim).skip(query as usize * heads).take(heads)
    }

    fn like(&self, other: &Tensor, numbers: &[f32]) -> Result<Tensor> {
        let backend = self.model.backend_at(self.layer);
        backend.convert(&backend.upload(bytemuck::cast_slice(numbers), DType::F32, other.dims())?, other.dtype())
    }

    /// Serves the requests at this site.
    pub fn take(&self, requests: &[Request], edited: &EditedWeights, results: &mut Results) -> Result<()> {
        self.serve(requests.iter(), results, |queries| {
            let after_edits = |(query, own)| if edited.0.contains_key(query) { edited.totals(*query) } else { own };
            Ok(queries.iter().zip(self.own_weights(queries)?).map(after_edits).collect())
        })
    }

    /// Serves the requests for gradients. A weight's gradient is its head output's gradient, dotted with its value.
    pub fn take_gradients(&self, requests: &[&Request], dheads: &Tensor, results: &mut Results) -> Result<()> {
        self.serve(requests.iter().copied(), results, |queries| {
            let values = to_host(&self.inputs.qkv.v)?;
            let mut dheads = to_host(dheads)?;
            let of_head = |(doutput, starts): (&mut [f32], Vec<usize>)| {
                starts.into_iter().map(|start| doutput.iter().zip(&values[start..]).map(|(d, v)| d * v).sum()).collect()
            };
            let of_query =
                |&query: &u32| self.heads_of(query, &mut dheads).zip(self.value_starts(query)).map(of_head).collect();
            Ok(queries.iter().map(of_query).collect())
        })
    }

    /// Serves this site's requests. `compute` gives all the queries' numbers at once. A row not in the pass gets zeros.
    fn serve<'r>(
        &self,
        requests: impl Iterator<Item = &'r Request>,
        results: &mut Results,
        compute: impl FnOnce(&[u32]) -> Result<Vec<Weights>>,
    ) -> Result<()> {
        let heads = self.attention.heads;
        let here = requests.filter(|request| request.site == self.site());
        let located: Vec<_> =
            here.map(|request| (request, self.plan.locate(self.batch, self.site(), &request.rows))).collect();
        if located.is_empty() {
            return Ok(());
        }
        let present: Vec<u32> = located.iter().flat_map(|(_, rows)| rows).copied().filter(|&row| row != NONE).collect();
        let mut computed = compute(&present)?.into_iter();
        for (request, rows) in located {
            let Wanted::Pattern { keys, by_head } = request.wanted else { continue };
            let mut numbers = Vec::new();
            for &row in &rows {
                let weights = if row == NONE { None } else { computed.next() };
                numbers.extend(padded(&weights.unwrap_or_else(|| vec![Vec::new(); heads]), keys));
            }
            let shape = if by_head { vec![rows.len(), heads, keys] } else { vec![rows.len(), heads * keys] };
            results.set(request.slot, Tensor::from_vec(self.model.finite(numbers)?, shape, &Device::Cpu)?);
        }
        Ok(())
    }
}

impl EditedWeights {
    fn heads(&mut self, query: u32) -> &mut Vec<HeadWeights> {
        self.0.entry(query).or_default()
    }

    fn totals(&self, query: u32) -> Weights {
        self.0.get(&query).into_iter().flatten().map(HeadWeights::total).collect()
    }
}

fn add_scaled(sums: &mut [f32], scale: f32, terms: &[f32]) {
    sums.iter_mut().zip(terms).for_each(|(sum, term)| *sum += scale * term);
}
