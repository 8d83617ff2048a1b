//! Which rows each layer must compute for some reads.
//!
//! A plan works down from the top, and within a block back through its stages:
//!
//! - A row *passes* if the layer above needs it.
//! - It *attends* if it passes, unless an edit gives it all its heads' outputs.
//! - It is *keyed* if a row that attends sees it.
//! - It *enters* if it is keyed or passes.
//!
//! Each stage also has the rows that are read there, and those that its edits copy from. Under the delta rule a
//! key depends on the rows before it, so every keyed row brings its ancestors.

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::Arc;

use super::dropout::{Mask, Masks};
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
    /// The rows whose residual stream entering the block is needed.
    pub entering: Vec<u32>,
    /// The rows whose keys and values are needed.
    pub keyed: Vec<u32>,
    /// The rows whose queries are needed.
    pub attending: Vec<u32>,
    /// The rows that leave the block.
    pub passing: Vec<u32>,
}

impl Rows {
    /// Whether every entering row needs keys and values, and the rows that attend are exactly the rows that leave.
    pub fn are_plain(&self) -> bool {
        self.keyed == self.entering && self.attending == self.passing
    }
}

pub(super) struct Plan {
    /// The rows of each layer, from 0 to N.
    pub layers: Vec<Rows>,
    /// For each block, its attention if that was laid out ahead of the pass.
    pub attentions: Vec<Option<Arc<Attention>>>,
    /// The embeddings, if they were looked up ahead of the pass.
    pub embedded: Option<Embedded>,
    /// The rows after which the delta rule's states are kept, for generation.
    pub kept_states: Vec<u32>,
    masks: Option<Masks>,
}

/// Where a row is in a sorted list, or [`NONE`].
pub(super) fn index_of(rows: &[u32], id: u32) -> u32 {
    rows.binary_search(&id).map_or(NONE, |index| index as u32)
}

impl Plan {
    /// Plans `reads`, each a site and its rows. The plan's rows [are plain](Rows::are_plain), as backward passes need.
    pub fn new<'a>(batch: &Batch, reads: impl IntoIterator<Item = (Site, &'a [u32])>) -> Self {
        Self::of(batch, reads, false)
    }

    /// Plans `reads` for a forward pass alone, with no row at a stage that does not need it.
    pub fn lean<'a>(batch: &Batch, reads: impl IntoIterator<Item = (Site, &'a [u32])>) -> Self {
        Self::of(batch, reads, true)
    }

    fn of<'a>(batch: &Batch, reads: impl IntoIterator<Item = (Site, &'a [u32])>, is_lean: bool) -> Self {
        let top = batch.architecture.layers;
        let mut wanted: Vec<Rows> = (0..=top).map(|_| Rows::default()).collect();
        for (site, rows) in reads {
            let wanted = &mut wanted[site.layer()];
            match site.stage(&batch.architecture) {
                Stage::Entrance => wanted.entering.extend(rows),
                Stage::Keys | Stage::Query if is_lean => wanted.attending.extend(rows),
                _ => wanted.passing.extend(rows),
            }
        }

        let found_in = vec![0; batch.rows.len()];
        let mut planner = Planner { batch, layer: top, found: Vec::new(), search: 1, found_in };
        let mut layers: Vec<Rows> = Vec::new();
        for (layer, mut wanted) in wanted.into_iter().enumerate().rev() {
            if let Some(above) = layers.last() {
                wanted.passing.extend(&above.entering);
            }
            planner.layer = layer;
            layers.push(if is_lean { planner.lean_rows(wanted) } else { planner.plain_rows(wanted) });
        }
        layers.reverse();
        Self { layers, attentions: vec![None; top], embedded: None, kept_states: Vec::new(), masks: Masks::of(batch) }
    }

    /// The most rows that any layer has.
    pub fn widest(&self) -> usize {
        self.layers.iter().map(|rows| rows.entering.len()).max().unwrap_or(0)
    }

    /// The total number of rows in some layers.
    pub fn work(&self, layers: Range<usize>) -> usize {
        self.layers[layers].iter().map(|rows| rows.entering.len()).sum()
    }

    /// The token and position of each row of layer 0.
    pub fn tokens(&self, batch: &Batch) -> Vec<TokenAt> {
        let rows = self.layers[0].entering.iter().map(|&id| batch.row(id));
        rows.map(|row| TokenAt { id: row.token, position: row.position }).collect()
    }

    /// The rows of the tensor at a site.
    pub fn rows_at(&self, batch: &Batch, site: Site) -> &[u32] {
        let rows = &self.layers[site.layer()];
        match site.stage(&batch.architecture) {
            Stage::Entrance => &rows.entering,
            Stage::Keys => &rows.keyed,
            Stage::Query => &rows.attending,
            Stage::Output => &rows.passing,
        }
    }

    /// The dropout mask of the tensor at a site, if it has dropout.
    pub fn mask(&self, batch: &Batch, site: Site) -> Option<Mask> {
        self.masks.as_ref()?.at(site, self.rows_at(batch, site))
    }

    /// Where some rows of the batch are in the tensor at a site. A row that it lacks is at [`NONE`].
    pub fn locate(&self, batch: &Batch, site: Site, ids: &[u32]) -> Vec<u32> {
        let rows = self.rows_at(batch, site);
        ids.iter().map(|&id| index_of(rows, batch.stand_in(id, site.layer()))).collect()
    }

    /// The distinct places of `kept_states` among a block's keyed rows, in rising order.
    pub fn kept_rows(&self, batch: &Batch, layer: usize) -> Vec<u32> {
        BTreeSet::from_iter(self.locate(batch, Site::K(layer), &self.kept_states)).into_iter().collect()
    }

    /// A block's attention layout. If it equals the one `below`, the two share it, so a backend prepares it once.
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
        let dropout = self.mask(batch, Site::Pattern(layer));
        if let Some(below) = below
            && dropout.is_none()
            && self.layers[layer] == self.layers[layer - 1]
            && shape.mixer(layer) == shape.mixer(layer - 1)
            && self.kept_rows(batch, layer) == self.kept_rows(batch, layer - 1)
            && cuts == below.layout.cuts
        {
            return Ok(below.clone());
        }
        let layout = Layout { cuts, ..self.layout(batch, layer) };
        let kept = self.kept_rows(batch, layer);
        Ok(Arc::new(Attention { dropout, ..Attention::keeping(shape, layer, layout, &kept, scratch) }))
    }

    /// A block's layout, without its cuts.
    fn layout(&self, batch: &Batch, layer: usize) -> Layout {
        let Rows { keyed, attending, .. } = &self.layers[layer];
        let place_of = |id: u32| index_of(keyed, batch.stand_in(id, layer));
        let positions = keyed.iter().map(|&id| batch.row(id).position).collect();
        let parents: Vec<u32> = keyed.iter().map(|&id| batch.parent(id).map_or(NONE, place_of)).collect();
        let queries = attending.iter().copied().map(place_of).collect();
        Layout::new(positions, parents, queries)
    }

    fn cuts(&self, batch: &Batch, layer: usize) -> Result<Vec<Cut>> {
        let mut cuts = Vec::new();
        for (query, &id) in self.layers[layer].attending.iter().enumerate() {
            cuts.extend(cut_of(batch, id, layer, query)?);
        }
        Ok(cuts)
    }
}

struct Planner<'a> {
    batch: &'a Batch,
    layer: usize,
    /// The rows of the list that is being made.
    found: Vec<u32>,
    /// The number of the list that is being made.
    search: u32,
    /// For each row of the batch, the number of the last list that it was in.
    found_in: Vec<u32>,
}

impl Planner<'_> {
    /// All the rows that the layer must compute to have the `wanted` rows.
    fn lean_rows(&mut self, wanted: Rows) -> Rows {
        self.admit(wanted.passing);
        let passing = self.with_donors(&[Stage::Output]);

        let unheld: Vec<u32> = passing.iter().copied().filter(|&id| !self.is_held(id)).collect();
        self.admit(unheld.into_iter().chain(wanted.attending));
        let attending = self.with_donors(&[Stage::Query]);

        self.admit(attending.iter().copied());
        self.admit_ancestors();
        let keyed = self.with_donors(&[Stage::Keys]);

        self.admit(keyed.iter().chain(&passing).copied().chain(wanted.entering));
        Rows { entering: self.with_donors(&[Stage::Entrance]), keyed, attending, passing }
    }

    fn plain_rows(&mut self, wanted: Rows) -> Rows {
        self.admit(wanted.passing);
        let passing = self.with_donors(&[Stage::Query, Stage::Output]);

        self.admit(passing.iter().copied());
        self.admit_ancestors();
        self.admit(wanted.entering);
        let entering = self.with_donors(&[Stage::Entrance, Stage::Keys]);
        Rows { keyed: entering.clone(), attending: passing.clone(), entering, passing }
    }

    /// Whether the first edit of a row's head outputs replaces them all, so that the row need not attend.
    fn is_held(&self, id: u32) -> bool {
        let batch = self.batch;
        let own = batch
            .row(id)
            .placements
            .iter()
            .filter(|&&placement| batch.change(placement).site() == Site::Head(self.layer));
        let first = own.min_by_key(|&&placement| batch.placements[placement as usize].turn);
        first.is_some_and(|&placement| matches!(batch.change(placement).action, Action::Replace { units: None, .. }))
    }

    /// Adds to the list the rows that stand in for `rows` at this layer, unless it has them.
    fn admit(&mut self, rows: impl IntoIterator<Item = u32>) {
        for id in rows {
            let id = self.batch.stand_in(id, self.layer);
            if self.found_in[id as usize] != self.search {
                self.found_in[id as usize] = self.search;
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

    /// Finishes and returns the list, adding the rows that edits at `stages` read, and the rows that theirs read.
    fn with_donors(&mut self, stages: &[Stage]) -> Vec<u32> {
        let batch = self.batch;
        let brings_ancestors = stages.contains(&Stage::Keys) && batch.architecture.delta_rule(self.layer).is_some();
        let mut next = 0;
        while let Some(&id) = self.found.get(next) {
            self.admit(batch.parent(id).filter(|_| brings_ancestors));
            for &placement in &batch.row(id).placements {
                let site = batch.change(placement).site();
                if site.layer() == self.layer && stages.contains(&site.stage(&batch.architecture)) {
                    self.admit(batch.sources(placement, id).iter().copied());
                }
            }
            next += 1;
        }
        self.search += 1;
        self.found.sort_unstable();
        std::mem::take(&mut self.found)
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
    let renormalises = mode == CutMode::Renormalize && batch.architecture.delta_rule(layer).is_none();
    require!(
        !renormalises || visible.any(|key| !keys.contains(&key)),
        "every edge of position {position} is cut in block {layer}, which leaves nothing to renormalise"
    );
    Ok(Some(Cut { query, keys: keys.into_iter().collect(), mode }))
}
