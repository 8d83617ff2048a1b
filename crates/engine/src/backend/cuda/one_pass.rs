//! Launches `kernels/one_pass.cuh`, which serves attention's forward pass wherever it can.

use candle_core::{DType, Tensor};

use super::Cuda;
use super::attention::{Inputs, THREADS};
use super::driver::Argument::{In, Null, Out, Size};
use super::driver::Grid;
use super::head_rows::{BLOCK_ROWS, ENOUGH_BLOCKS, Variant, row_groups, vector_bytes};
use crate::Result;
use crate::layout::Attention;

/// If the blocks would be few, the keys are divided into spans. Their length is a multiple of this, and so of a step's keys.
const SPAN: usize = 256;

/// The size of `Staged` in one_pass.cuh.
pub(super) fn shared_bytes(width: usize, dtype: DType) -> usize {
    let step_keys = if dtype == DType::F32 { 16 } else { 64 };
    vector_bytes(BLOCK_ROWS + 2 * step_keys, width, dtype)
}

impl Cuda {
    /// Writes attention's output to `out`.
    pub(super) fn launch_one_pass(&self, variant: &Variant, inputs: &Inputs, out: &Tensor) -> Result<()> {
        let Attention { ref layout, heads, kv_heads, head_dim, scratch, .. } = *inputs.attention;
        let queries = layout.queries.len();
        let most_keys = layout.segments.iter().map(|segment| segment.keys.len()).max().unwrap_or(1);
        let groups = row_groups(inputs.attention);
        let blocks = layout.segments.len() * kv_heads * groups;

        let span_bytes = queries * heads * (head_dim + 2) * size_of::<f32>();
        let wanted_spans = (ENOUGH_BLOCKS / blocks.max(1)).min(scratch / span_bytes.max(1)).max(1);
        let span_keys = most_keys.div_ceil(wanted_spans).next_multiple_of(SPAN);
        let spans = most_keys.div_ceil(span_keys);

        let launch = |outputs: [_; 3]| {
            let own = [&outputs[..], &[Size(queries), Size(groups), Size(spans), Size(span_keys)]].concat();
            let grid = Grid { blocks: blocks * spans, threads: THREADS, shared_bytes: variant.shared_bytes };
            self.launch(&format!("one_pass_{}", variant.width), variant.dtype, grid, &inputs.arguments(&own))
        };
        if spans == 1 {
            return launch([Out(out), Null, Null]);
        }
        let sums = self.empty(&[spans, queries * heads, head_dim], DType::F32)?;
        let softmaxes = self.empty(&[spans, queries * heads, 2], DType::F32)?;
        launch([Null, Out(&sums), Out(&softmaxes)])?;
        let arguments = [In(&sums), In(&softmaxes), Out(out), Size(spans), Size(queries * heads), Size(head_dim)];
        self.launch("join_spans", variant.dtype, Grid::of_numbers(out), &arguments)
    }
}
