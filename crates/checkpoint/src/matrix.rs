//! A matrix where it lies in a mapped file, and how its stored numbers become f32.

use std::borrow::Cow;
use std::ops::Range;
use std::sync::Arc;

use memmap2::Mmap;
use safetensors::Dtype;

/// The precision that weights are stored in, ordered from the coarsest to the finest.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Precision {
    Bf16,
    F16,
    /// Eight-bit floats (E4M3), each multiplied by its tile's scale. The products are finer than f16.
    Fp8,
    F32,
}

impl Precision {
    pub(super) fn of(dtype: Dtype) -> Option<Self> {
        match dtype {
            Dtype::BF16 => Some(Self::Bf16),
            Dtype::F16 => Some(Self::F16),
            Dtype::F8_E4M3 => Some(Self::Fp8),
            Dtype::F32 => Some(Self::F32),
            _ => None,
        }
    }

    #[inline(always)]
    pub fn bytes(self) -> usize {
        match self {
            Self::Fp8 => 1,
            Self::Bf16 | Self::F16 => 2,
            Self::F32 => 4,
        }
    }

    /// Fills `out` with f32 values converted from the start of `stored`, which need not be aligned. FP8 numbers still
    /// need their scales.
    #[inline(always)]
    pub fn widen(self, stored: &[u8], out: &mut [f32]) {
        let stored = &stored[..out.len() * self.bytes()];
        match self {
            Self::F32 => out.iter_mut().zip(stored.as_chunks().0).for_each(|(x, b)| *x = f32::from_le_bytes(*b)),
            Self::Fp8 => {
                for (x, &bits) in out.iter_mut().zip(stored) {
                    *x = widen_fp8(bits);
                }
            }
            Self::Bf16 => {
                for (x, b) in out.iter_mut().zip(stored.as_chunks().0) {
                    *x = f32::from_bits(u32::from(u16::from_le_bytes(*b)) << 16);
                }
            }
            Self::F16 => {
                for (x, b) in out.iter_mut().zip(stored.as_chunks().0) {
                    *x = widen_f16(u16::from_le_bytes(*b));
                }
            }
        }
    }
}

/// Converts f16 to f32 exactly. Unlike a library call, this arithmetic is vectorised inside a matmul's loops.
#[inline(always)]
fn widen_f16(bits: u16) -> f32 {
    let sign = u32::from(bits & 0x8000) << 16;
    let magnitude = u32::from(bits & 0x7fff);
    let subnormal = (magnitude as i32 as f32 / (1 << 24) as f32).to_bits();
    // The exponent's bias rises from 15 to 127, and that of infinity and NaN to 255.
    let raise = if magnitude >= 0x7c00 { 255 - 31 } else { 127 - 15 };
    let normal = (magnitude << 13) + (raise << 23);
    f32::from_bits(sign | if magnitude < 0x0400 { subnormal } else { normal })
}

/// Converts E4M3 to f32 exactly. The format has no infinity, and its largest magnitude stands for NaN.
#[inline(always)]
fn widen_fp8(bits: u8) -> f32 {
    let sign = u32::from(bits & 0x80) << 24;
    let magnitude = u32::from(bits & 0x7f);
    let subnormal = (magnitude as i32 as f32 / (1 << 9) as f32).to_bits();
    // The exponent's bias rises from 7 to 127, and that of NaN to 255.
    let raise = if magnitude == 0x7f { 255 - 15 } else { 127 - 7 };
    let normal = (magnitude << 20) + (raise << 23);
    f32::from_bits(sign | if magnitude < 0x08 { subnormal } else { normal })
}

/// The scales of an FP8 tensor: one for each tile of each of the matrices that the tensor stacks.
pub(super) struct Scales {
    /// The scales, with a row for each row of tiles.
    pub values: Matrix,
    /// The rows and columns of a tile. Those at a matrix's edges may be smaller.
    pub tile: [usize; 2],
    /// The rows of each of the stacked matrices.
    pub rows: usize,
    /// Where the tensor starts in its file.
    pub origin: usize,
}

/// A view of a stored matrix.
#[derive(Clone)]
pub struct Matrix {
    map: Arc<Mmap>,
    start: usize,
    pub precision: Precision,
    pub rows: usize,
    pub columns: usize,
    /// The number of elements from one *line* to the next. A line is a row as it is stored in the file.
    pub stride: usize,
    /// Whether the stored lines are this view's columns.
    pub transposed: bool,
    /// The stored lines that this view selects. `None` means all of them, in order.
    lines: Option<Arc<[u32]>>,
    pub(super) scales: Option<Arc<Scales>>,
}

impl Matrix {
    /// The whole of a tensor that starts at the byte `start`, as a matrix whose columns are its last dimension.
    pub(super) fn new(map: Arc<Mmap>, start: usize, precision: Precision, shape: &[usize]) -> Self {
        let columns = shape[shape.len() - 1];
        let rows = shape.iter().product::<usize>() / columns;
        Self { map, start, precision, rows, columns, stride: columns, transposed: false, lines: None, scales: None }
    }

    /// Multiplies FP8 numbers by their scales. `numbers` come from one line, from `offset` into [`Matrix::bytes`] on.
    #[inline(always)]
    pub fn apply_scales(&self, offset: usize, mut numbers: &mut [f32]) {
        let Some(Scales { values, tile: [tile_rows, tile_columns], rows, origin }) = self.scales.as_deref() else {
            return;
        };
        let element = self.start + offset - origin;
        let line = element / self.stride;
        let scales = values.stored_row(line / rows * rows.div_ceil(*tile_rows) + line % rows / tile_rows);
        let mut column = element % self.stride;
        while !numbers.is_empty() {
            let mut scale = [0.0];
            values.precision.widen(&scales[column / tile_columns * values.precision.bytes()..], &mut scale);
            let (in_tile, rest) = numbers.split_at_mut((tile_columns - column % tile_columns).min(numbers.len()));
            for x in in_tile.iter_mut() {
                *x *= scale[0];
            }
            column += in_tile.len();
            numbers = rest;
        }
    }

    /// The file's bytes from the view's first element on.
    pub fn bytes(&self) -> &[u8] {
        &self.map[self.start..]
    }

    pub fn t(&self) -> Self {
        Self { rows: self.columns, columns: self.rows, transposed: !self.transposed, ..self.clone() }
    }

    pub fn lines(&self) -> Option<&[u32]> {
        self.lines.as_deref()
    }

    pub fn narrow(&self, rows: Range<usize>) -> Self {
        if !self.transposed && self.lines.is_some() {
            return self.select(rows);
        }
        let step = if self.transposed { 1 } else { self.stride };
        let skipped = rows.start * step;
        Self { start: self.start + skipped * self.precision.bytes(), rows: rows.len(), ..self.clone() }
    }

    /// Some rows of a view that is not transposed.
    pub fn select(&self, rows: impl Iterator<Item = usize>) -> Self {
        debug_assert!(!self.transposed);
        let lines: Arc<[u32]> = rows.map(|row| self.line(row) as u32).collect();
        Self { rows: lines.len(), lines: Some(lines), ..self.clone() }
    }

    fn line(&self, row: usize) -> usize {
        self.lines().map_or(row, |lines| lines[row] as usize)
    }

    fn stored_row(&self, row: usize) -> &[u8] {
        debug_assert!(!self.transposed && row < self.rows);
        let size = self.precision.bytes();
        &self.bytes()[self.line(row) * self.stride * size..][..self.columns * size]
    }

    /// Converts one row of a view that is not transposed to f32.
    pub fn read_row(&self, row: usize, out: &mut [f32]) {
        self.precision.widen(self.stored_row(row), out);
        self.apply_scales(self.line(row) * self.stride, out);
    }

    /// All the numbers of a view that is not transposed, as f32.
    pub fn numbers(&self) -> Vec<f32> {
        let mut values = vec![0.0; self.rows * self.columns];
        values.chunks_mut(self.columns).enumerate().for_each(|(row, out)| self.read_row(row, out));
        values
    }

    /// The numbers of a view that is not transposed, row after row, as they are stored.
    pub fn packed(&self) -> Cow<'_, [u8]> {
        debug_assert!(!self.transposed);
        if self.stride == self.columns && self.lines.is_none() {
            return Cow::Borrowed(&self.bytes()[..self.rows * self.columns * self.precision.bytes()]);
        }
        Cow::Owned((0..self.rows).map(|row| self.stored_row(row)).collect::<Vec<_>>().concat())
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn every_f16_widens_to_its_own_value() {
        for bits in 0..=u16::MAX {
            let (found, expected) = (super::widen_f16(bits), half::f16::from_bits(bits).to_f32());
            assert!(found.to_bits() == expected.to_bits() || (found.is_nan() && expected.is_nan()), "{bits:#x}");
        }
    }

    #[test]
    fn every_fp8_widens_to_the_value_that_its_fields_define() {
        for bits in 0..0x7f_u8 {
            let (exponent, fraction) = (i32::from(bits >> 3), f32::from(bits & 7) / 8.0);
            let expected = if exponent == 0 { fraction / 64.0 } else { (1.0 + fraction) * 2f32.powi(exponent - 7) };
            assert_eq!([bits, bits | 0x80].map(super::widen_fp8), [expected, -expected], "{bits:#x}");
        }
        assert_eq!(super::widen_fp8(0x7e), 448.0);
        assert!(super::widen_fp8(0x7f).is_nan() && super::widen_fp8(0xff).is_nan());
    }
}
