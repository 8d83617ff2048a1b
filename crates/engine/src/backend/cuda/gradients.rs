//! Launches `kernels/gradients.cuh`, which serves attention's backward pass wherever it can.

use candle_core::{DType, Tensor};

use super::Cuda;
use super::attention::{Inputs, THREADS};
use super::driver::Argument::{In, Out, Size};
use super::driver::Grid;
use super::head_rows::{BLOCK_ROWS, ENOUGH_BLOCKS, Variant, row_groups, vector_bytes};
use super::launch::Sources;
use crate::Result;
use crate::backend::Qkv;
use crate::layout::{Attention, Layout, NONE};
use crate::model::loaded_once;

/// `MOST_COLUMNS` in gradients.cuh.
const MOST_COLUMNS: usize = 128;
/// Each task writes sums for a whole chunk of keys, so a chunk with no more overlaps than this is not divided.
const FEW_OVERLAPS: usize = 4;
/// The size of `RowSoftmax` in gradients.cuh, in f32 numbers.
const SOFTMAX_NUMBERS: usize = 4;

/// The size of `Stages` in gradients.cuh. `None` for the widest heads in f32, which would fit no card.
pub(super) fn shared_bytes(width: usize, dtype: DType) -> Option<usize> {
    let passing = if dtype == DType::F32 { 16 } else { 32 };
    let of_softmaxes = 2 * passing * SOFTMAX_NUMBERS * size_of::<f32>();
    let is_built = dtype != DType::F32 || width <= 128;
    is_built.then(|| vector_bytes(2 * BLOCK_ROWS + 4 * passing, width, dtype) + of_softmaxes)
}

/// The rows, ordered so that each is followed by its first child. A segment's keys then lie in long runs, even where
/// several prompts were extended in turn.
fn in_paths(layout: &Layout) -> Vec<u32> {
    // A path is named by its first row.
    let mut path_of: Vec<u32> = (0..layout.parents.len() as u32).collect();
    let mut has_child = vec![false; path_of.len()];
    let mut rows = path_of.clone();
    for (row, &parent) in layout.parents.iter().enumerate() {
        if parent != NONE && !std::mem::replace(&mut has_child[parent as usize], true) {
            path_of[row] = path_of[parent as usize];
        }
    }
    rows.sort_by_key(|&row| path_of[row as usize]);
    rows
}

/// A chunk's keys `start..end` are also a segment's keys from `first_key`. It mirrors `Overlap` in gradients.cuh.
#[derive(Clone, Copy)]
struct Overlap {
    segment: usize,
    start: usize,
    end: usize,
    first_key: usize,
}

/// For each chunk of [`BLOCK_ROWS`] of these rows, its overlaps with the segments' keys.
fn overlaps_by_chunk(layout: &Layout, rows: &[u32]) -> Vec<Vec<Overlap>> {
    let mut places = vec![0; rows.len()];
    for (place, &row) in rows.iter().enumerate() {
        places[row as usize] = place;
    }
    let place_of = |row: &u32| places[*row as usize];
    let follows = |row: &u32, next: &u32| place_of(next) == place_of(row) + 1 && place_of(next) % BLOCK_ROWS != 0;
    let mut by_chunk = vec![Vec::new(); rows.len().div_ceil(BLOCK_ROWS)];
    for (segment, own) in layout.segments.iter().enumerate() {
        let mut first_key = 0;
        for run in own.keys.chunk_by(follows) {
            let (chunk, start) = (place_of(&run[0]) / BLOCK_ROWS, place_of(&run[0]) % BLOCK_ROWS);
            by_chunk[chunk].push(Overlap { segment, start, end: start + run.len(), first_key });
            first_key += run.len();
        }
    }
    by_chunk
}

/// The work of `key_gradients`, on the device. A task is some of the overlaps of one chunk of keys.
pub(super) struct KeyTasks {
    count: usize,
    /// The lists of these names in `KeyGradients` in gradients.cuh.
    tasks: Tensor,
    overlaps: Tensor,
    chunks: Tensor,
    /// For each row, its places among the tasks' outputs.
    sources: Sources,
}

impl KeyTasks {
    /// A prefix that many prompts share would keep one processor busy long after the rest, so its overlaps are divided
    /// among tasks. That adds at most [`ENOUGH_BLOCKS`] to the grid, whose outputs take at most half the scratch memory.
    fn send(cuda: &Cuda, attention: &Attention) -> Result<Self> {
        let Attention { ref layout, kv_heads, head_dim, scratch, .. } = *attention;
        let rows = in_paths(layout);
        let by_chunk = overlaps_by_chunk(layout, &rows);
        let task_bytes = 2 * BLOCK_ROWS * kv_heads * head_dim * size_of::<f32>();
        let most_added = (ENOUGH_BLOCKS / kv_heads).min(scratch / 2 / task_bytes);
        let all_overlaps: usize = by_chunk.iter().map(Vec::len).sum();
        let most_overlaps = all_overlaps.div_ceil(most_added.max(1)).max(FEW_OVERLAPS);

        let (mut tasks, mut overlaps, mut chunks) = (Vec::new(), Vec::new(), Vec::new());
        for (chunk, of_chunk) in rows.chunks(BLOCK_ROWS).zip(&by_chunk) {
            for own in of_chunk.chunks(most_overlaps) {
                tasks.push([chunk.len(), overlaps.len(), own.len()].map(|field| field as u32));
                for &Overlap { segment, start, end, first_key } in own {
                    overlaps.push([segment, start, end, first_key].map(|field| field as u32));
                }
                chunks.extend(chunk);
                chunks.resize(tasks.len() * BLOCK_ROWS, NONE);
            }
        }
        let (count, sources) = (tasks.len(), Sources::of(cuda, &chunks, rows.len())?);
        let [tasks, overlaps, chunks] = cuda.upload_lists([tasks.as_flattened(), overlaps.as_flattened(), &chunks])?;
        Ok(Self { count, tasks, overlaps, chunks, sources })
    }
}

impl Cuda {
    /// The gradients of q, k and v, given `dy`, that of attention's output.
    pub(super) fn launch_gradients(&self, variant: &Variant, inputs: &Inputs, dy: &Tensor) -> Result<Qkv> {
        let Attention { ref layout, heads, kv_heads, head_dim, .. } = *inputs.attention;
        let launch = |kernel: &str, blocks: usize, own: &[_]| {
            let grid = Grid { blocks, threads: THREADS, shared_bytes: variant.shared_bytes };
            self.launch(&format!("{kernel}_{}", variant.width), variant.dtype, grid, &inputs.arguments(own))
        };

        let dq = self.empty_like(dy)?;
        let softmaxes = self.empty(&[layout.queries.len() * heads, SOFTMAX_NUMBERS], DType::F32)?;
        let groups = row_groups(inputs.attention);
        let blocks = layout.segments.len() * kv_heads * groups;
        launch("query_gradients", blocks, &[In(dy), Out(&dq), Out(&softmaxes), Size(groups)])?;

        let work = loaded_once(&inputs.tables.key_tasks, || KeyTasks::send(self, inputs.attention))?;
        let dk = self.empty(&[work.count * BLOCK_ROWS, kv_heads, head_dim], DType::F32)?;
        let dv = self.empty_like(&dk)?;
        let blocks = work.count * kv_heads * variant.width.div_ceil(MOST_COLUMNS);
        let own = [In(dy), In(&softmaxes), In(&work.tasks), In(&work.overlaps), In(&work.chunks), Out(&dk), Out(&dv)];
        launch("key_gradients", blocks, &own)?;
        let by_row = |by_task: &Tensor| self.sum_rows(by_task, &work.sources, head_dim, dy.dtype());
        Ok(Qkv { q: dq, k: by_row(&dk)?, v: by_row(&dv)? })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn prompts_that_were_extended_in_turn_overlap_one_chunk_each() {
        const PROMPTS: u32 = 5;
        let rows = || 0..PROMPTS * BLOCK_ROWS as u32;
        let parents = rows().map(|row| row.checked_sub(PROMPTS).unwrap_or(NONE)).collect();
        let layout = Layout::new(rows().map(|row| row / PROMPTS).collect(), parents, rows().collect());
        let layout = layout.in_segments(usize::MAX);
        assert_eq!(overlaps_by_chunk(&layout, &in_paths(&layout)).concat().len(), layout.segments.len());
    }
}
