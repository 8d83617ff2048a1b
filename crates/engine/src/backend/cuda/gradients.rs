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
/// The size of `RowSoftmax` in gradients.cuh, in f32 numbers.
const SOFTMAX_NUMBERS: usize = 4;

/// The size of `Stages` in gradients.cuh. `None` for the widest heads in f32, which would fit no card.
pub(super) fn shared_bytes(width: usize, dtype: DType) -> Option<usize> {
    let passing = if dtype == DType::F32 { 16 } else { 32 };
    let of_softmaxes = 2 * passing * SOFTMAX_NUMBERS * size_of::<f32>();
    let is_built = dtype != DType::F32 || width <= 128;
    is_built.then(|| vector_bytes(2 * BLOCK_ROWS + 4 * passing, width, dtype) + of_softmaxes)
}

/// A segment sees the keys `start..end` of a block of [`BLOCK_ROWS`] consecutive rows. It mirrors `Reading` in gradients.cuh.
#[derive(Clone, Copy)]
struct Reading {
    segment: usize,
    start: usize,
    end: usize,
    /// The place, among the segment's keys, of the one at `start`.
    first_key: usize,
}

/// For each block of keys, the readings of it.
fn readings_by_block(layout: &Layout) -> Vec<Vec<Reading>> {
    let mut by_block = vec![Vec::new(); layout.positions.len().div_ceil(BLOCK_ROWS)];
    let are_neighbours = |&row: &u32, &next: &u32| next == row + 1 && !(next as usize).is_multiple_of(BLOCK_ROWS);
    for (segment, own) in layout.segments.iter().enumerate() {
        let mut first_key = 0;
        for run in own.keys.chunk_by(are_neighbours) {
            let (block, start) = (run[0] as usize / BLOCK_ROWS, run[0] as usize % BLOCK_ROWS);
            by_block[block].push(Reading { segment, start, end: start + run.len(), first_key });
            first_key += run.len();
        }
    }
    by_block
}

/// The work of `key_gradients`, on the device. A task is some readings of one block of keys.
pub(super) struct KeyTasks {
    count: usize,
    /// The lists of `KeyTask` and of `Reading` in gradients.cuh.
    tasks: Tensor,
    readings: Tensor,
    /// For each row, its places among the tasks' outputs.
    sources: Sources,
}

impl KeyTasks {
    /// A prefix that many prompts share would keep one processor busy long after the rest, so its readings are divided.
    /// That adds at most [`ENOUGH_BLOCKS`] blocks to the grid, and their outputs take at most half the scratch memory.
    fn send(cuda: &Cuda, attention: &Attention) -> Result<Self> {
        let Attention { ref layout, kv_heads, head_dim, scratch, .. } = *attention;
        let by_block = readings_by_block(layout);
        let task_bytes = 2 * BLOCK_ROWS * kv_heads * head_dim * size_of::<f32>();
        let most_added = (ENOUGH_BLOCKS / kv_heads).min(scratch / 2 / task_bytes);
        let most_readings = by_block.iter().map(Vec::len).sum::<usize>().div_ceil(most_added.max(1)).max(1);

        let (mut tasks, mut readings, mut rows) = (Vec::new(), Vec::new(), Vec::new());
        for (block, of_block) in by_block.iter().enumerate() {
            let keys = block * BLOCK_ROWS..layout.positions.len().min((block + 1) * BLOCK_ROWS);
            for own in of_block.chunks(most_readings) {
                tasks.push([keys.start, keys.len(), readings.len(), own.len()].map(|field| field as u32));
                for &Reading { segment, start, end, first_key } in own {
                    readings.push([segment, start, end, first_key].map(|field| field as u32));
                }
                rows.extend(keys.clone().map(|row| row as u32));
                rows.resize(tasks.len() * BLOCK_ROWS, NONE);
            }
        }
        let count = tasks.len();
        let [tasks, readings] = cuda.upload_lists([tasks.as_flattened(), readings.as_flattened()])?;
        Ok(Self { count, tasks, readings, sources: Sources::of(cuda, &rows, layout.positions.len())? })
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
        let own = [In(dy), In(&softmaxes), In(&work.tasks), In(&work.readings), Out(&dk), Out(&dv)];
        launch("key_gradients", blocks, &own)?;
        let by_row = |by_task: &Tensor| self.sum_rows(by_task, &work.sources, head_dim, dy.dtype());
        Ok(Qkv { q: dq, k: by_row(&dk)?, v: by_row(&dv)? })
    }
}
