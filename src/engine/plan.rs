//! Which rows each layer must compute for some reads, and how a batch is split to fit the memory budget.

use std::collections::BTreeSet;
use std::ops::Range;

use super::edit::{Action, CutMode};
use super::layout::{Cut, Layout, NONE};
use super::read::Request;
use super::{Batch, Site, SiteKind};
use crate::Result;
use crate::error::require;

/// Consecutive requests that run together.
pub(super) struct Share {
    pub requests: Range<usize>,
    /// At least as many rows as any layer has.
    pub rows: usize,
}

/// Splits a batch's requests into shares of at most `limit` rows, unless a single request needs more.
pub(super) fn split(batch: &Batch, limit: usize) -> Vec<Share> {
    let mut shares: Vec<Share> = Vec::new();
    // The last share that each row was counted in.
    let mut counted = vec![0; batch.rows.len()];
    let mut count = |request: &Request, share: usize| {
        let (mut added, mut pending) = (0, request.rows.clone());
        while let Some(id) = pending.pop() {
            if id != NONE && std::mem::replace(&mut counted[id as usize], share) != share {
                added += 1;
                let row = batch.row(id);
                pending.extend([row.parent, row.twin]);
                pending.extend(row.placements.iter().flat_map(|&placement| batch.sources(placement, id)));
            }
        }
        added
    };
    for (index, request) in batch.requests.iter().enumerate() {
        let added = count(request, shares.len());
        match shares.last_mut() {
            Some(share) if added == 0 || share.rows + added <= limit => {
                share.requests.end += 1;
                share.rows += added;
            }
            _ => shares.push(Share { requests: index..index + 1, rows: count(request, shares.len() + 1) }),
        }
    }
    shares
}

/// The rows of one layer, each list sorted.
#[derive(Default, PartialEq)]
pub(super) struct Rows {
    /// Those whose stream entering the block is needed.
    pub entering: Vec<u32>,
    /// Those that go through the block. The others are there for their keys and values, or to be read.
    pub passing: Vec<u32>,
}

pub(super) struct Plan<'a> {
    pub batch: &'a Batch,
    pub requests: Range<usize>,
    /// For layers 0 to N.
    pub layers: Vec<Rows>,
}

/// Where a row is in a sorted list that holds it.
pub(super) fn index_of(rows: &[u32], id: u32) -> u32 {
    rows.binary_search(&id).map_or(NONE, |index| index as u32)
}

impl<'a> Plan<'a> {
    /// Works down from the top: a layer needs what is read at it, and what the layer above needs.
    pub fn new(batch: &'a Batch, requests: Range<usize>) -> Self {
        let mut layers: Vec<Rows> = Vec::new();
        let mut seen_at = vec![NONE; batch.rows.len()];
        for layer in (0..=batch.architecture.layers).rev() {
            // Adds rows to the layer, and whichever further rows each of them `needs`.
            let mut admit = |found: &mut Vec<u32>, mut pending: Vec<u32>, needs: &dyn Fn(u32, &mut Vec<u32>)| {
                while let Some(id) = pending.pop() {
                    let id = batch.stand_in(id, layer);
                    if std::mem::replace(&mut seen_at[id as usize], layer as u32) != layer as u32 {
                        found.push(id);
                        needs(id, &mut pending);
                    }
                }
            };
            let read = |at_entrance: bool| {
                let here =
                    move |r: &&Request| r.site.layer() == layer && (r.site.kind() == SiteKind::Resid) == at_entrance;
                batch.requests[requests.clone()].iter().filter(here).flat_map(|request| request.rows.iter().copied())
            };
            let parent = |id: u32| Some(batch.row(id).parent).filter(|&parent| parent != NONE);
            let sources = |id: u32, at_entrance: bool| edit_sources(batch, id, layer, at_entrance);

            let mut passing = Vec::new();
            let above = layers.last().map_or(&[][..], |rows| &rows.entering);
            let wanted = above.iter().copied().chain(read(false)).collect();
            admit(&mut passing, wanted, &|id, pending| pending.extend(sources(id, false)));

            let mut entering = passing.clone();
            let parents = passing.iter().filter_map(|&id| parent(id)).collect();
            admit(&mut entering, parents, &|id, pending| pending.extend(parent(id)));
            let wanted = entering.iter().flat_map(|&id| sources(id, true)).chain(read(true)).collect();
            admit(&mut entering, wanted, &|id, pending| pending.extend(sources(id, true)));

            passing.sort_unstable();
            entering.sort_unstable();
            layers.push(Rows { entering, passing });
        }
        layers.reverse();
        Self { batch, requests, layers }
    }

    /// The token and the position of each row of layer 0.
    pub fn tokens(&self) -> Vec<(u32, u32)> {
        self.layers[0].entering.iter().map(|&id| self.batch.row(id)).map(|row| (row.token, row.position)).collect()
    }

    /// The requests at a site, with their indices in the batch.
    pub fn requests_at(&self, site: Site) -> impl Iterator<Item = (usize, &'a Request)> + use<'a> {
        let batch = self.batch;
        self.requests.clone().map(|index| (index, &batch.requests[index])).filter(move |(_, r)| r.site == site)
    }

    /// The rows of the tensor at a site.
    pub fn rows_at(&self, site: Site) -> &[u32] {
        let rows = &self.layers[site.layer()];
        if site.kind() == SiteKind::Resid { &rows.entering } else { &rows.passing }
    }

    /// Where some rows of the batch are in the tensor at a site.
    pub fn locate(&self, site: Site, ids: &[u32]) -> Vec<u32> {
        ids.iter().map(|&id| index_of(self.rows_at(site), self.batch.stand_in(id, site.layer()))).collect()
    }

    /// Without its cuts.
    pub fn layout(&self, layer: usize) -> Layout {
        let (batch, Rows { entering, passing }) = (self.batch, &self.layers[layer]);
        let parent = |&id: &u32| match batch.row(id).parent {
            NONE => NONE,
            parent => index_of(entering, batch.stand_in(parent, layer)),
        };
        let window = batch.architecture.mixing[layer].window.unwrap_or(usize::MAX);
        Layout::new(
            entering.iter().map(|&id| batch.row(id).position).collect(),
            &entering.iter().map(parent).collect::<Vec<_>>(),
            passing.iter().map(|&id| index_of(entering, id)).collect(),
            window,
        )
    }

    pub fn cuts(&self, layer: usize) -> Result<Vec<Cut>> {
        let window = self.batch.architecture.mixing[layer].window.unwrap_or(usize::MAX);
        let mut cuts = Vec::new();
        for (query, &id) in self.layers[layer].passing.iter().enumerate() {
            cuts.extend(self.cut(id, layer, window)?.map(|(keys, mode)| Cut { query, keys, mode }));
        }
        Ok(cuts)
    }

    /// The keys cut from a row in a block, by all its edits together.
    fn cut(&self, id: u32, layer: usize, window: usize) -> Result<Option<(Vec<usize>, CutMode)>> {
        let row = self.batch.row(id);
        let position = row.position as usize;
        let (mut keys, mut common) = (BTreeSet::<usize>::new(), None);
        for change in row.placements.iter().map(|&placement| self.batch.change(placement)) {
            if let Action::Cut(edges, mode) = &change.action
                && change.layers.contains(&layer)
            {
                require!(common.is_none_or(|common| common == *mode), "position {position} has cuts of two modes");
                common = Some(*mode);
                keys.extend(edges.get(&position).into_iter().flatten());
            }
        }
        require!(
            common != Some(CutMode::Renormalize)
                || ((position + 1).saturating_sub(window)..=position).any(|key| !keys.contains(&key)),
            "every edge of position {position} is cut in block {layer}, which leaves nothing to renormalise"
        );
        Ok(common.map(|mode| (keys.into_iter().collect(), mode)))
    }
}

/// The rows that a row's edits read, either at a block's entrance or inside it.
fn edit_sources(batch: &Batch, id: u32, layer: usize, at_entrance: bool) -> impl Iterator<Item = u32> {
    let acts = move |placement: &&u32| {
        let change = batch.change(**placement);
        change.layers.start == layer && (change.kind == SiteKind::Resid) == at_entrance
    };
    batch.row(id).placements.iter().filter(acts).flat_map(move |&placement| batch.sources(placement, id)).copied()
}
