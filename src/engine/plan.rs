//! Which rows each layer must compute for some reads.
//!
//! A plan works down from the top. A row passes through a block if the layer above needs it, or if it is read inside the
//! block. A row enters the block if it passes, if a row that passes attends to it, or if its stream is read.
//! At either stage, an edit also needs the rows that it copies from.

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::Arc;

use super::edit::{Action, CutMode};
use super::embed::{Embedded, TokenAt};
use super::layout::{Attention, Cut, Layout, NONE};
use super::site::Stage;
use super::{Batch, Site};
use crate::Result;
use crate::error::require;

/// The rows of one layer, each list sorted.
#[derive(Default, PartialEq)]
pub(super) struct Rows {
    /// Those whose stream entering the block is needed.
    pub entering: Vec<u32>,
    /// Those that go through the block. The others are there for their keys and values, or to be read.
    pub passing: Vec<u32>,
}

pub(super) struct Plan {
    /// For layers 0 to N.
    pub layers: Vec<Rows>,
    /// For each block, its attention if that was laid out ahead of the pass.
    pub attentions: Vec<Option<Arc<Attention>>>,
    /// Layer 0, if it was looked up ahead of the pass.
    pub embedded: Option<Embedded>,
}

/// Where a row is in a sorted list, or [`NONE`].
pub(super) fn index_of(rows: &[u32], id: u32) -> u32 {
    rows.binary_search(&id).map_or(NONE, |index| index as u32)
}

impl Plan {
    /// `reads` has each read's site and rows.
    pub fn new<'a>(batch: &Batch, reads: impl IntoIterator<Item = (Site, &'a [u32])>) -> Self {
        let top = batch.architecture.layers;
        let mut wanted: Vec<Rows> = (0..=top).map(|_| Rows::default()).collect();
        for (site, rows) in reads {
            match site {
                Site::Resid(layer) => wanted[layer].entering.extend(rows),
                _ => wanted[site.layer()].passing.extend(rows),
            }
        }

        let mut planner = Planner { batch, layer: top, found: Vec::new(), found_at: vec![NONE; batch.rows.len()] };
        let mut layers: Vec<Rows> = Vec::new();
        for (layer, mut wanted) in wanted.into_iter().enumerate().rev() {
            if let Some(above) = layers.last() {
                wanted.passing.extend(&above.entering);
            }
            layers.push(planner.rows_of(layer, wanted));
        }
        layers.reverse();
        Self { layers, attentions: vec![None; top], embedded: None }
    }

    /// The most rows that any layer has.
    pub fn widest(&self) -> usize {
        self.layers.iter().map(|rows| rows.entering.len()).max().unwrap_or(0)
    }

    /// The rows of some layers, added up.
    pub fn work(&self, layers: Range<usize>) -> usize {
        self.layers[layers].iter().map(|rows| rows.entering.len()).sum()
    }

    /// Those of layer 0.
    pub fn tokens(&self, batch: &Batch) -> Vec<TokenAt> {
        let rows = self.layers[0].entering.iter().map(|&id| batch.row(id));
        rows.map(|row| TokenAt { id: row.token, position: row.position }).collect()
    }

    /// The rows of the tensor at a site.
    pub fn rows_at(&self, site: Site) -> &[u32] {
        let rows = &self.layers[site.layer()];
        match site.stage() {
            Stage::Keys => &rows.entering,
            Stage::Query => &rows.passing,
        }
    }

    /// Where some rows of the batch are in the tensor at a site. A row that it lacks is at [`NONE`].
    pub fn locate(&self, batch: &Batch, site: Site, ids: &[u32]) -> Vec<u32> {
        ids.iter().map(|&id| index_of(self.rows_at(site), batch.stand_in(id, site.layer()))).collect()
    }

    /// A block's attention. If that is the same as the block's `below`, the two share it, and a backend prepares it once.
    pub fn attention(
        &self,
        batch: &Batch,
        layer: usize,
        below: Option<&Arc<Attention>>,
        scratch: usize,
    ) -> Result<Arc<Attention>> {
        if let Some(ahead) = &self.attentions[layer] {
            return Ok(ahead.clone());
        }
        let shape = &batch.architecture;
        let cuts = self.cuts(batch, layer)?;
        if let Some(below) = below
            && self.layers[layer] == self.layers[layer - 1]
            && shape.mixing[layer] == shape.mixing[layer - 1]
            && cuts == below.layout.cuts
        {
            return Ok(below.clone());
        }
        let layout = Layout { cuts, ..self.layout(batch, layer) };
        Ok(Arc::new(Attention::new(shape, layer, layout, scratch)))
    }

    /// Without its cuts.
    fn layout(&self, batch: &Batch, layer: usize) -> Layout {
        let Rows { entering, passing } = &self.layers[layer];
        let place_of = |id: u32| index_of(entering, batch.stand_in(id, layer));
        let positions = entering.iter().map(|&id| batch.row(id).position).collect();
        let parents: Vec<u32> = entering.iter().map(|&id| batch.parent(id).map_or(NONE, place_of)).collect();
        let queries = passing.iter().copied().map(place_of).collect();
        Layout::new(positions, &parents, queries, batch.architecture.window(layer))
    }

    fn cuts(&self, batch: &Batch, layer: usize) -> Result<Vec<Cut>> {
        let mut cuts = Vec::new();
        for (query, &id) in self.layers[layer].passing.iter().enumerate() {
            cuts.extend(cut_of(batch, id, layer, query)?);
        }
        Ok(cuts)
    }
}

struct Planner<'a> {
    batch: &'a Batch,
    layer: usize,
    /// The layer's rows so far.
    found: Vec<u32>,
    /// For each row of the batch, the last layer that it was found for.
    found_at: Vec<u32>,
}

impl Planner<'_> {
    /// All that a layer must compute to have the `wanted` rows.
    fn rows_of(&mut self, layer: usize, wanted: Rows) -> Rows {
        self.layer = layer;
        self.admit(wanted.passing);
        self.admit_donors(Stage::Query);
        let mut passing = self.found.clone();

        self.admit_ancestors();
        self.admit(wanted.entering);
        self.admit_donors(Stage::Keys);
        let mut entering = std::mem::take(&mut self.found);

        passing.sort_unstable();
        entering.sort_unstable();
        Rows { entering, passing }
    }

    /// Adds the rows that stand in for these, unless the layer has them.
    fn admit(&mut self, rows: impl IntoIterator<Item = u32>) {
        for id in rows {
            let id = self.batch.stand_in(id, self.layer);
            if self.found_at[id as usize] != self.layer as u32 {
                self.found_at[id as usize] = self.layer as u32;
                self.found.push(id);
            }
        }
    }

    fn admit_ancestors(&mut self) {
        let mut next = 0;
        while let Some(&id) = self.found.get(next) {
            self.admit(self.batch.parent(id));
            next += 1;
        }
    }

    /// Adds the rows that edits at a stage read, and those that their own edits read in turn.
    fn admit_donors(&mut self, stage: Stage) {
        let batch = self.batch;
        let mut next = 0;
        while let Some(&id) = self.found.get(next) {
            for &placement in &batch.row(id).placements {
                let site = batch.change(placement).site();
                if site.layer() == self.layer && site.stage() == stage {
                    self.admit(batch.sources(placement, id).iter().copied());
                }
            }
            next += 1;
        }
    }
}

/// The keys cut from a row in a block, by all its edits together.
fn cut_of(batch: &Batch, id: u32, layer: usize, query: usize) -> Result<Option<Cut>> {
    let row = batch.row(id);
    let position = row.position as usize;
    let mut keys = BTreeSet::<usize>::new();
    let mut mode = None;
    for change in row.placements.iter().map(|&placement| batch.change(placement)) {
        if let Action::Cut(edges, own_mode) = &change.action
            && change.layers.contains(&layer)
        {
            require!(
                mode.is_none_or(|mode| mode == *own_mode),
                "position {position} has cuts of two modes in block {layer}"
            );
            mode = Some(*own_mode);
            keys.extend(edges.get(&position).into_iter().flatten());
        }
    }
    let Some(mode) = mode else { return Ok(None) };
    let mut visible = (position + 1).saturating_sub(batch.architecture.window(layer))..=position;
    require!(
        mode != CutMode::Renormalize || visible.any(|key| !keys.contains(&key)),
        "every edge of position {position} is cut in block {layer}, which leaves nothing to renormalise"
    );
    Ok(Some(Cut { query, keys: keys.into_iter().collect(), mode }))
}
