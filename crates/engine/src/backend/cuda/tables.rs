//! A layout as the kernels read it: lists of numbers on the device, sent once however many kernels and blocks use them.

use std::any::Any;
use std::ops::Range;
use std::sync::OnceLock;

use candle_core::Tensor;

use super::Cuda;
use super::gradients::KeyTasks;
use super::launch::Sources;
use crate::error::failure;
use crate::layout::{Attention, Layout, NONE, SEGMENT, Segment};
use crate::{CutMode, Result};

/// `TILE` in tile.cuh: the most queries in a segment, and the keys that are scored at once.
pub(super) const TILE: usize = 32;
const _: () = assert!(SEGMENT <= TILE);

pub(super) struct Tables {
    /// The lists `segments`, `keys` and `cuts` have the form that `Segment` in attention.cuh describes.
    pub segments: Tensor,
    pub keys: Tensor,
    pub cuts: Tensor,
    /// Each query's row, and each row's query or [`NONE`].
    pub queries: Tensor,
    pub query_of_row: Tensor,
    pub positions: Tensor,
    pub query_positions: Tensor,
    /// The bits of the rotary frequencies.
    pub frequencies: Tensor,
    /// Each query's hash key, if there is dropout.
    pub dropout_keys: Option<Tensor>,
    /// A copy of `keys` on the host, from which a backward pass builds its `waves`.
    key_rows: Vec<u32>,
    waves: OnceLock<Vec<Wave>>,
    /// The work of a backward pass that needs no waves, once one has run.
    pub key_tasks: OnceLock<KeyTasks>,
}

/// Consecutive segments whose backward pass is one launch.
pub(super) struct Wave {
    pub segments: Range<usize>,
    /// How many queries they have, and how many places in [`Tables::keys`].
    pub queries: usize,
    pub places: usize,
    /// For each row, its places among those.
    pub sources: Sources,
}

impl Cuda {
    /// What `prepared` holds, which `send` puts on this card the first time that it is needed.
    pub(super) fn sent_once<'a, T: Any + Send + Sync>(
        &self,
        prepared: &'a OnceLock<Box<dyn Any + Send + Sync>>,
        send: impl FnOnce() -> Result<T>,
    ) -> Result<&'a T> {
        let card = std::ptr::from_ref(self).addr();
        let sent = match prepared.get() {
            Some(sent) => sent,
            None => send().map(|sent| prepared.get_or_init(|| Box::new((card, sent))))?,
        };
        let own = sent.downcast_ref::<(usize, T)>().filter(|(holder, _)| *holder == card);
        own.map(|(_, sent)| sent).ok_or_else(|| failure!("this layout was prepared by another backend"))
    }

    pub(super) fn tables<'a>(&self, attention: &'a Attention) -> Result<&'a Tables> {
        self.sent_once(&attention.prepared, || Tables::send(self, attention))
    }
}

impl Tables {
    fn send(cuda: &Cuda, attention: &Attention) -> Result<Self> {
        let layout = &attention.layout;
        let mut segments = Vec::new();
        let mut key_rows = Vec::new();
        let mut cuts = Vec::new();
        for segment in &layout.segments {
            let own_cuts = cut_table(segment, attention);
            let first_cut = if own_cuts.is_empty() { NONE } else { cuts.len() as u32 };
            segments.extend([segment.queries.start as u32, segment.queries.len() as u32]);
            segments.extend([key_rows.len() as u32, segment.keys.len() as u32, first_cut]);
            cuts.extend(own_cuts);
            key_rows.extend(&segment.keys);
            key_rows.resize(key_rows.len().next_multiple_of(TILE), NONE);
        }
        let mut query_of_row = vec![NONE; layout.positions.len()];
        for (&row, query) in layout.queries.iter().zip(0..) {
            query_of_row[row as usize] = query;
        }
        let frequencies = attention.rope.as_ref().map_or(&[][..], |rope| &rope.frequencies);

        let [segments, keys, cuts, queries, query_of_row, positions, query_positions, frequencies] = cuda
            .upload_lists([
                &segments,
                &key_rows,
                &cuts,
                &layout.queries,
                &query_of_row,
                &layout.positions,
                &layout.query_positions(),
                bytemuck::cast_slice(frequencies),
            ])?;
        let dropout_keys = attention.dropout.as_ref().map(|mask| cuda.upload_list(&mask.keys)).transpose()?;
        Ok(Self {
            segments,
            keys,
            cuts,
            queries,
            query_of_row,
            positions,
            query_positions,
            frequencies,
            dropout_keys,
            key_rows,
            waves: OnceLock::new(),
            key_tasks: OnceLock::new(),
        })
    }

    /// The layout's segments, in waves of at most `most` places, or else of one segment.
    pub fn waves(&self, cuda: &Cuda, layout: &Layout, most: usize) -> Result<&[Wave]> {
        if let Some(waves) = self.waves.get() {
            return Ok(waves);
        }
        let places_of = |segment: usize| layout.segments[segment].keys.len().next_multiple_of(TILE);
        let (mut waves, mut start, mut first_place) = (Vec::new(), 0, 0);
        while start < layout.segments.len() {
            let (mut end, mut places) = (start + 1, places_of(start));
            while end < layout.segments.len() && places + places_of(end) <= most {
                (end, places) = (end + 1, places + places_of(end));
            }
            let queries = layout.segments[end - 1].queries.end - layout.segments[start].queries.start;
            let sources = Sources::of(cuda, &self.key_rows[first_place..][..places], layout.positions.len())?;
            waves.push(Wave { segments: start..end, queries, places, sources });
            (start, first_place) = (end, first_place + places);
        }
        Ok(self.waves.get_or_init(|| waves))
    }
}

/// A segment's cut modes and bit masks of cut keys, or nothing if none of its edges is cut.
fn cut_table(segment: &Segment, attention: &Attention) -> Vec<u32> {
    let mut table = Vec::new();
    for (slot, query) in segment.queries.clone().enumerate() {
        let Some(cut) = attention.layout.cut(query) else { continue };
        table.resize((1 + segment.keys.len().div_ceil(TILE)) * TILE, 0);
        table[slot] = match cut.mode {
            CutMode::Renormalize => 0,
            CutMode::Drop => 1,
            CutMode::MassMatched => 2,
        };
        for key in segment.severed(cut, attention.window) {
            table[(1 + key / TILE) * TILE + slot] |= 1 << (key % TILE);
        }
    }
    table
}
