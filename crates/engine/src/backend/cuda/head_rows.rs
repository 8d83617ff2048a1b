//! What the launches of attention's kernels on tensor cores share, as those kernels share `kernels/head_rows.cuh`.

use candle_core::DType;

use super::attention::Direction;
use super::{Cuda, gradients, one_pass};
use crate::CutMode;
use crate::layout::Attention;

/// The head widths for which kernels.cu has kernels. A narrower head is padded.
pub(super) const WIDTHS: [usize; 4] = [16, 64, 128, 256];
/// `BLOCK_ROWS` in head_rows.cuh.
pub(super) const BLOCK_ROWS: usize = 64;
/// Work is divided until there are this many blocks, which is about four for each processor of an H100.
pub(super) const ENOUGH_BLOCKS: usize = 512;

/// The kernels for one width and one type.
pub(super) struct Variant {
    pub width: usize,
    pub dtype: DType,
    pub shared_bytes: usize,
}

/// The size of `count` of the `Vectors` in head_rows.cuh.
pub(super) fn vector_bytes(count: usize, width: usize, dtype: DType) -> usize {
    let parts = if dtype == DType::F32 { 3 } else { 1 };
    parts * count * (width + 8) * DType::BF16.size_in_bytes()
}

/// How many blocks the rows of the longest segment take, for one key-value head.
pub(super) fn row_groups(attention: &Attention) -> usize {
    let most_queries = attention.layout.segments.iter().map(|segment| segment.queries.len()).max().unwrap_or(1);
    (most_queries * attention.heads / attention.kv_heads).div_ceil(BLOCK_ROWS)
}

impl Cuda {
    /// The kernels for this attention on this card, if there are any.
    pub(super) fn variant_for(&self, attention: &Attention, dtype: DType, direction: Direction) -> Option<Variant> {
        let width = WIDTHS.into_iter().find(|&width| width >= attention.head_dim)?;
        let shared_bytes = match direction {
            Direction::Forward => one_pass::shared_bytes(width, dtype),
            Direction::Backward => gradients::shared_bytes(width, dtype)?,
        };
        let serves = self.driver.takes_bf16()
            && shared_bytes <= self.driver.shared_memory()
            && attention.head_dim.is_multiple_of(8)
            && attention.layout.cuts.iter().all(|cut| cut.mode != CutMode::MassMatched);
        serves.then_some(Variant { width, dtype, shared_bytes })
    }
}
