//! How a batch is divided to fit the memory budget.

use std::ops::Range;

use super::Batch;
use super::budget::Budget;

/// Consecutive reads that run together.
pub(super) struct MicroBatch {
    pub reads: Range<usize>,
    /// An upper bound on the rows of any of the micro-batch's layers.
    pub rows: usize,
    /// The bytes of the attention weights that the micro-batch edits.
    pub edited_bytes: usize,
}

/// Divides some reads, each given by its rows, into micro-batches of at most `limit` rows, unless a single read needs
/// more. Edited attention weights count as the rows that would fit in their place. Only the layers from `lowest` up are
/// counted.
pub(super) fn divide<R: IntoIterator<Item = u32> + Clone>(
    batch: &Batch,
    budget: &Budget,
    reads: impl Iterator<Item = R>,
    lowest: usize,
    limit: usize,
) -> Vec<MicroBatch> {
    let mut counter = Counter { batch, lowest, counted_in: vec![0; batch.rows.len()] };
    let mut micro_batches: Vec<MicroBatch> = Vec::new();
    for (index, rows) in reads.enumerate() {
        let number = micro_batches.len();
        let (added, added_bytes) = counter.count_new(rows.clone(), number);
        let fits = |last: &MicroBatch| last.rows + added + budget.rows_in(last.edited_bytes + added_bytes) <= limit;
        match micro_batches.last_mut() {
            Some(last) if added == 0 || fits(last) => {
                last.reads.end += 1;
                last.rows += added;
                last.edited_bytes += added_bytes;
            }
            _ => {
                let (rows, edited_bytes) = counter.count_new(rows, number + 1);
                micro_batches.push(MicroBatch { reads: index..index + 1, rows, edited_bytes });
            }
        }
    }
    micro_batches
}

struct Counter<'a> {
    batch: &'a Batch,
    lowest: usize,
    /// For each row, the last micro-batch that it was counted in. Micro-batches are numbered from 1.
    counted_in: Vec<usize>,
}

impl Counter<'_> {
    /// Counts `rows` and the rows that they depend on, except any that the micro-batch already has. Also returns the
    /// bytes of the counted rows' edited attention weights.
    fn count_new(&mut self, rows: impl IntoIterator<Item = u32>, micro_batch: usize) -> (usize, usize) {
        let batch = self.batch;
        let mut pending: Vec<u32> = rows.into_iter().collect();
        let mut count = 0;
        let mut edited_bytes = 0;
        while let Some(id) = pending.pop() {
            let id = batch.stand_in(id, batch.architecture.layers);
            if self.counted_in[id as usize] == micro_batch {
                continue;
            }
            self.counted_in[id as usize] = micro_batch;
            count += 1;
            edited_bytes += batch.edited_pattern_bytes(id);

            let row = batch.row(id);
            pending.extend(batch.parent(id));
            if row.born as usize > self.lowest {
                pending.push(row.twin);
            }
            for &placement in &row.placements {
                pending.extend(batch.sources(placement, id));
            }
        }
        (count, edited_bytes)
    }
}
