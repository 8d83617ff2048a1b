//! The memory that a batch takes beside the activations of its passes: its own tree of rows, and all that it reads.

use std::collections::HashMap;

use super::Batch;
use super::layout::SEGMENT;
use super::read::{Request, Wanted};
use crate::checkpoint::Architecture;

/// The bytes that a row takes in the batch's list and in its hash table, both of which may have spare capacity.
const ROW_BYTES: usize = 200;
/// How many temporary copies of one block's attention weights exist while they are read.
const PATTERN_COPIES: usize = 2;
/// Copies of an edited query's weights: its own and those it is given, the same two for its donor, and two in transit.
const EDITED_COPIES: usize = 6;
/// How many temporary copies the kernel makes of the attention weights of one segment of queries.
const KERNEL_COPIES: usize = 6;

#[derive(Default)]
pub(super) struct Footprint {
    /// The bytes of all the reads.
    pub reads: usize,
    /// The bytes of the reads of attention weights, by their layer.
    patterns: HashMap<usize, usize>,
    /// Whether any attention weights are edited.
    pub edits_patterns: bool,
    /// The number of tokens in all the runs together. `longest` is the number in the longest run.
    tokens: usize,
    longest: usize,
}

impl Footprint {
    pub fn add_read(&mut self, request: &Request, architecture: &Architecture) {
        let bytes = request.bytes(architecture);
        self.reads += bytes;
        if let Wanted::Pattern { .. } = request.wanted {
            *self.patterns.entry(request.site.layer()).or_default() += bytes;
        }
    }

    pub fn add_run(&mut self, tokens: usize) {
        self.tokens += tokens;
        self.longest = self.longest.max(tokens);
    }
}

impl Batch {
    /// The most bytes that the batch holds while it runs, not counting a pass's activations.
    pub(super) fn held_bytes(&self) -> usize {
        let Footprint { reads, patterns, edits_patterns, tokens, longest } = &self.footprint;
        let of_tree = self.rows.len() * ROW_BYTES + tokens * size_of::<u32>();
        let of_patterns = PATTERN_COPIES * patterns.values().max().unwrap_or(&0);
        let segment = self.architecture.heads * SEGMENT.min(*longest) * longest * size_of::<f32>();
        let of_kernel = if *edits_patterns || !patterns.is_empty() { KERNEL_COPIES * segment } else { 0 };
        of_tree + reads + of_patterns + of_kernel
    }

    /// The bytes that a pass holds for the edits of one row's attention weights. They grow with the row's position.
    pub(super) fn edited_pattern_bytes(&self, id: u32) -> usize {
        if !self.footprint.edits_patterns {
            return 0;
        }
        let row = self.row(id);
        let changes = row.placements.iter().map(|&placement| self.change(placement));
        let weights = changes.filter(|change| change.edits_weights()).map(|change| {
            let up_to_itself = change.site().width(&self.architecture) * (row.position as usize + 1);
            // A closure is given every row padded to the last position that it edits.
            if change.is_closure() { change.width(&self.architecture) } else { up_to_itself }
        });
        EDITED_COPIES * weights.sum::<usize>() * size_of::<f32>()
    }
}
