//! The operands of a matrix product, read where they lie.

use std::ops::Range;

use candle_core::Layout;

use super::simd::{pack_registers_in_bf16, prefetch, to_bf16};
use crate::Result;
use crate::checkpoint::{Matrix, Precision};
use crate::error::failure;

/// The most numbers of a line that are converted at a time.
const RUN: usize = 192;

/// The left operand, `[rows, depth]`.
#[derive(Clone, Copy)]
pub(super) struct Left<'a> {
    pub data: &'a [f32],
    pub rows: usize,
    pub depth: usize,
    pub row_stride: usize,
    pub depth_stride: usize,
}

impl<'a> Left<'a> {
    pub fn new(data: &'a [f32], depth: usize) -> Self {
        Self { data, rows: data.len() / depth, depth, row_stride: depth, depth_stride: 1 }
    }

    pub fn t(self) -> Self {
        Self {
            rows: self.depth,
            depth: self.rows,
            row_stride: self.depth_stride,
            depth_stride: self.row_stride,
            ..self
        }
    }
}

/// The right operand, `[depth, columns]`, stored as lines that are its rows or, if transposed, its columns.
#[derive(Clone, Copy)]
pub(super) struct Right<'a> {
    bytes: &'a [u8],
    precision: Precision,
    /// The matrix that `bytes` are of, if it is in FP8 and so has scales.
    scaled: Option<&'a Matrix>,
    /// How many numbers apart the stored lines start.
    stride: usize,
    /// Which stored lines to use, if not all in order.
    chosen: Option<&'a [u32]>,
    pub depth: usize,
    pub columns: usize,
    pub transposed: bool,
    /// Whether each step of the depth is two steps of the stored matrix: see [`Right::in_bf16_pairs`].
    pub is_paired: bool,
}

impl<'a> Right<'a> {
    pub fn stored(matrix: &'a Matrix) -> Self {
        let Matrix { precision, stride, rows: depth, columns, transposed, .. } = *matrix;
        Self {
            bytes: matrix.bytes(),
            precision,
            scaled: (precision == Precision::Fp8).then_some(matrix),
            stride,
            chosen: matrix.lines(),
            depth,
            columns,
            transposed,
            is_paired: false,
        }
    }

    pub fn new(data: &'a [f32], columns: usize) -> Self {
        let bytes = bytemuck::cast_slice(data);
        let depth = data.len() / columns;
        Self {
            bytes,
            precision: Precision::F32,
            scaled: None,
            stride: columns,
            chosen: None,
            depth,
            columns,
            transposed: false,
            is_paired: false,
        }
    }

    /// The matrix that a tensor's `layout` describes within `data`.
    pub fn strided(data: &'a [f32], layout: &Layout) -> Result<Self> {
        let (depth, columns) = layout.shape().dims2()?;
        let (stride, transposed) = match *layout.stride() {
            [stride, 1] => (stride, false),
            [1, stride] => (stride, true),
            _ => return Err(failure!("cannot multiply by a matrix laid out as {layout:?}")),
        };
        Ok(Self { stride, depth, transposed, ..Self::new(&data[layout.start_offset()..], columns) })
    }

    /// Some columns of some rows of `data`, which is `width` wide.
    pub fn gathered(data: &'a [f32], width: usize, rows: &'a [u32], columns: Range<usize>) -> Self {
        Self {
            stride: width,
            chosen: Some(rows),
            depth: rows.len(),
            ..Self::new(&data[columns.start..], columns.len())
        }
    }

    pub fn t(self) -> Self {
        Self { depth: self.columns, columns: self.depth, transposed: !self.transposed, ..self }
    }

    /// The matrix rounded to bf16, with each two neighbours in depth packed into the 32 bits of one number. The left
    /// operand must be packed likewise, by [`pack_in_bf16_pairs`]. `None` if the depth is odd.
    pub fn in_bf16_pairs(self) -> Option<Self> {
        self.depth.is_multiple_of(2).then_some(Self { depth: self.depth / 2, is_paired: true, ..self })
    }

    #[inline(always)]
    fn offset(&self, line: usize, start: usize) -> usize {
        (self.chosen.map_or(line, |chosen| chosen[line] as usize) * self.stride + start) * self.precision.bytes()
    }

    /// Fills `out` with a stored line's numbers from `start` on, in f32.
    #[inline(always)]
    fn widen(&self, line: usize, start: usize, out: &mut [f32]) {
        let offset = self.offset(line, start);
        self.precision.widen(&self.bytes[offset..], out);
        if let Some(matrix) = self.scaled {
            matrix.apply_scales(offset, out);
        }
    }

    /// Fills `out` from a line, beginning at `start`.
    #[inline(always)]
    pub fn read(&self, line: usize, start: usize, out: &mut [f32]) {
        if !self.is_paired {
            self.widen(line, start, out);
        } else if self.transposed {
            self.read_bf16(line, 2 * start, bytemuck::cast_slice_mut(out));
        } else {
            let (mut even, mut odd) = ([0; RUN], [0; RUN]);
            for (start, out) in (start..).step_by(RUN).zip(out.chunks_mut(RUN)) {
                self.read_bf16(2 * line, start, &mut even[..out.len()]);
                self.read_bf16(2 * line + 1, start, &mut odd[..out.len()]);
                for ((out, &even), &odd) in out.iter_mut().zip(&even).zip(&odd) {
                    *out = bf16_pair(even, odd);
                }
            }
        }
    }

    /// Fills `out` with the bits of a stored line's numbers in bf16.
    #[inline(always)]
    fn read_bf16(&self, line: usize, start: usize, out: &mut [u16]) {
        if self.precision == Precision::Bf16 {
            let stored = &self.bytes[self.offset(line, start)..][..2 * out.len()];
            for (out, bytes) in out.iter_mut().zip(stored.as_chunks().0) {
                *out = u16::from_le_bytes(*bytes);
            }
            return;
        }
        let mut widened = [0.0; RUN];
        for (start, out) in (start..).step_by(RUN).zip(out.chunks_mut(RUN)) {
            self.widen(line, start, &mut widened[..out.len()]);
            for (out, &x) in out.iter_mut().zip(&widened) {
                *out = to_bf16(x);
            }
        }
    }

    /// Prefetches part of a line, since the hardware does not foresee jumps between lines.
    #[inline(always)]
    pub fn expect(&self, line: usize, part: &Range<usize>) {
        if !self.is_paired {
            self.expect_stored(line, part);
        } else if self.transposed {
            self.expect_stored(line, &(2 * part.start..2 * part.end));
        } else {
            self.expect_stored(2 * line, part);
            self.expect_stored(2 * line + 1, part);
        }
    }

    #[inline(always)]
    fn expect_stored(&self, line: usize, part: &Range<usize>) {
        if self.chosen.is_none() {
            for offset in (self.offset(line, part.start)..self.offset(line, part.end)).step_by(64) {
                prefetch(self.bytes.as_ptr().wrapping_add(offset));
            }
        }
    }
}

/// Rounds a row to bf16, and packs each two neighbours into one number of `out`.
pub(super) fn pack_in_bf16_pairs(row: &[f32], out: &mut [f32]) {
    let packed = pack_registers_in_bf16(row, out);
    for (out, &[even, odd]) in out.iter_mut().zip(row.as_chunks().0).skip(packed) {
        *out = bf16_pair(to_bf16(even), to_bf16(odd));
    }
}

#[inline(always)]
fn bf16_pair(even: u16, odd: u16) -> f32 {
    f32::from_bits(u32::from(even) | u32::from(odd) << 16)
}

#[cfg(test)]
mod tests {
    use half::bf16;

    use super::*;

    #[test]
    fn packing_rounds_as_the_half_crate_does() {
        let around_ties =
            |high: u32| [0, 1, 0x7fff, 0x8000, 0x8001, 0xffff].map(|low| f32::from_bits(high << 16 | low));
        let numbers: Vec<f32> = (0..1 << 16).flat_map(around_ties).filter(|x| !x.is_subnormal()).collect();
        // A row has two whole registers' worth of pairs, and three more.
        for row in numbers.chunks(70) {
            let mut pairs = vec![0.0; row.len() / 2];
            pack_in_bf16_pairs(row, &mut pairs);
            let halves = pairs.iter().flat_map(|pair| [pair.to_bits() as u16, (pair.to_bits() >> 16) as u16]);
            for (found, &x) in halves.map(bf16::from_bits).zip(row) {
                assert!(found.to_bits() == bf16::from_f32(x).to_bits() || (found.is_nan() && x.is_nan()), "at {x:e}");
            }
        }
    }
}
