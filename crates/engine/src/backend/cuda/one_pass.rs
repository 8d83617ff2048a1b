//! Launches `kernels/one_pass.cuh`, which serves attention's forward pass wherever it can.

use candle_core::{DType, Tensor};

use super::Cuda;
use super::attention::{Inputs, THREADS};
use super::driver::Argument::{In, Null, Out, Size};
use super::driver::Grid;
use crate::layout::Attention;
use crate::{CutMode, Result};

/// The head widths for which kernels.cu has a kernel. A narrower head is padded.
pub(super) const WIDTHS: [usize; 4] = [16, 64, 128, 256];
/// `BLOCK_ROWS` in one_pass.cuh.
const BLOCK_ROWS: usize = 64;
/// The keys are divided into spans until there are this many blocks, which is about four for each processor of an H100.
const ENOUGH_BLOCKS: usize = 512;
/// A span's length is a multiple of this, and so of a step's keys.
const SPAN: usize = 256;

/// One of the kernels.
pub(super) struct Variant {
    width: usize,
    dtype: DType,
}

impl Variant {
    /// The size of `Staged` in one_pass.cuh.
    fn shared_bytes(&self) -> usize {
        let (parts, step_keys) = if self.dtype == DType::F32 { (3, 16) } else { (1, 64) };
        parts * (BLOCK_ROWS + 2 * step_keys) * (self.width + 8) * DType::BF16.size_in_bytes()
    }
}

impl Cuda {
    /// The kernel for this attention on this card, if there is one.
    pub(super) fn one_pass_for(&self, attention: &Attention, dtype: DType) -> Option<Variant> {
        let variant = Variant { width: WIDTHS.into_iter().find(|&width| width >= attention.head_dim)?, dtype };
        let serves = self.driver.takes_bf16()
            && variant.shared_bytes() <= self.driver.shared_memory()
            && attention.head_dim.is_multiple_of(8)
            && attention.layout.cuts.iter().all(|cut| cut.mode != CutMode::MassMatched);
        serves.then_some(variant)
    }

    /// Writes attention's output to `out`.
    pub(super) fn launch_one_pass(&self, variant: &Variant, inputs: &Inputs, out: &Tensor) -> Result<()> {
        let Attention { ref layout, heads, kv_heads, head_dim, scratch, .. } = *inputs.attention;
        let queries = layout.queries.len();
        let most_queries = layout.segments.iter().map(|segment| segment.queries.len()).max().unwrap_or(1);
        let most_keys = layout.segments.iter().map(|segment| segment.keys.len()).max().unwrap_or(1);
        let groups = (most_queries * heads / kv_heads).div_ceil(BLOCK_ROWS);
        let blocks = layout.segments.len() * kv_heads * groups;

        let span_bytes = queries * heads * (head_dim + 2) * size_of::<f32>();
        let wanted_spans = (ENOUGH_BLOCKS / blocks.max(1)).min(scratch / span_bytes.max(1)).max(1);
        let span_keys = most_keys.div_ceil(wanted_spans).next_multiple_of(SPAN);
        let spans = most_keys.div_ceil(span_keys);

        let launch = |outputs: [_; 3]| {
            let own = [&outputs[..], &[Size(queries), Size(groups), Size(spans), Size(span_keys)]].concat();
            let grid = Grid { blocks: blocks * spans, threads: THREADS, shared_bytes: variant.shared_bytes() };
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
