//! A matrix product that reads its right operand where it lies: in the mapped file, in bf16, or as scattered rows.
//!
//! A block of the right operand is widened into panels that fit the second-level cache, and every row of the left
//! operand then passes over it, six at a time. So no widened copy of a weight ever exists. Each output is one chain of
//! multiply-adds in order of depth, whatever the blocking: a row's result does not depend on its batch or the threads.
//!
//! A product in bf16 goes the same way, with a pair of bf16 numbers in the place of each f32 of its operands.

use std::cell::RefCell;
use std::ops::Range;

use rayon::prelude::*;

use super::operands::{Left, Right};
use super::simd::{Isa, Lanes, prefetch};

const TILE_ROWS: usize = 6;
/// The columns of the widest panel, which AVX-512 uses.
const MAX_PANEL: usize = 64;
const BLOCK_DEPTH: usize = 512;
const BLOCK_COLUMNS: usize = 3 * MAX_PANEL;

impl Isa {
    /// A column count that is a whole number of this instruction set's panels.
    fn panel(self) -> usize {
        match self {
            #[cfg(target_arch = "x86_64")]
            Self::Avx512 => MAX_PANEL,
            _ => 16,
        }
    }
}

/// The product, `[rows, columns]`, on all threads.
pub(super) fn multiply_parallel(left: Left, right: Right) -> Vec<f32> {
    let threads = rayon::current_num_threads();
    // Column blocks share no work, so rows are split only when there are too few column blocks.
    let even = right.columns.div_ceil(right.columns.div_ceil(BLOCK_COLUMNS).next_multiple_of(threads));
    let column_step = even.next_multiple_of(Isa::best().panel()).max(MAX_PANEL);
    let blocks = right.columns.div_ceil(column_step);
    let row_parts = (6 * threads).div_ceil(blocks).min(left.rows.div_ceil(384)).max(1);
    let row_step = left.rows.div_ceil(row_parts).next_multiple_of(TILE_ROWS).max(TILE_ROWS);
    let parts: Vec<_> = steps(0..right.columns, column_step)
        .flat_map(|columns| steps(0..left.rows, row_step).map(move |rows| (rows, columns.clone())))
        .collect();
    let compute = |product: &Product| {
        // SAFETY: the instructions were detected, and the parts tile the output.
        let write = |(rows, columns)| unsafe { product.part(Isa::best(), rows, columns) };
        parts.into_par_iter().with_max_len(1).for_each(write);
    };
    // SAFETY: the parts tile the output.
    unsafe { filled(left, right, compute) }
}

/// The product, `[rows, columns]`, on this thread.
pub(super) fn multiply(left: Left, right: Right) -> Vec<f32> {
    let compute = |product: &Product| {
        for columns in steps(0..right.columns, BLOCK_COLUMNS) {
            // SAFETY: the instructions were detected, and no other thread has the product.
            unsafe { product.part(Isa::best(), 0..left.rows, columns) };
        }
    };
    // SAFETY: the blocks of columns tile the output.
    unsafe { filled(left, right, compute) }
}

#[inline(always)]
fn steps(range: Range<usize>, step: usize) -> impl Iterator<Item = Range<usize>> + Clone {
    let end = range.end;
    range.step_by(step).map(move |start| start..end.min(start + step))
}

/// # Safety
/// `compute` must write every number of the output.
unsafe fn filled(left: Left, right: Right, compute: impl FnOnce(&Product)) -> Vec<f32> {
    assert!(left.depth == right.depth && left.depth > 0, "the operands of a product must share a depth");
    assert!(!right.is_paired || Isa::has_bf16(), "a product in bf16 needs the instructions for it");
    let size = left.rows * right.columns;
    let mut out = Vec::with_capacity(size);
    compute(&Product { left, right, out: out.as_mut_ptr() });
    // SAFETY: the caller has written every number.
    unsafe { out.set_len(size) };
    out
}

struct Product<'a> {
    left: Left<'a>,
    right: Right<'a>,
    out: *mut f32,
}

// SAFETY: threads write to parts of `out` that do not overlap.
unsafe impl Sync for Product<'_> {}

#[repr(C, align(64))]
struct Scratch {
    /// A widened block of the right operand, as `[panel, depth, column of the panel]`.
    panels: [f32; BLOCK_DEPTH * BLOCK_COLUMNS],
    /// Eight widened lines on their way into a panel.
    lines: [[f32; BLOCK_DEPTH]; 8],
}

thread_local! {
    // SAFETY: zeroed bytes are valid floats.
    static SCRATCH: RefCell<Box<Scratch>> = RefCell::new(unsafe { Box::new_zeroed().assume_init() });
}

impl Product<'_> {
    /// Writes some rows and at most [`BLOCK_COLUMNS`] columns of the output.
    ///
    /// # Safety
    /// `isa` must be one of [`Isa::available`], and no other thread may be writing any of these numbers.
    unsafe fn part(&self, isa: Isa, rows: Range<usize>, columns: Range<usize>) {
        assert!(rows.end <= self.left.rows && columns.end <= self.right.columns && columns.len() <= BLOCK_COLUMNS);
        // SAFETY: the caller vouches for the instructions and the threads, and the ranges were just checked.
        SCRATCH.with_borrow_mut(|scratch| unsafe {
            match isa {
                #[cfg(target_arch = "x86_64")]
                _ if self.right.is_paired => self.part_bf16(rows, columns, scratch),
                #[cfg(target_arch = "x86_64")]
                Isa::Avx512 => self.part_avx512(rows, columns, scratch),
                #[cfg(target_arch = "x86_64")]
                Isa::Avx2 => self.part_avx2(rows, columns, scratch),
                Isa::Plain if cfg!(target_arch = "aarch64") => self.part_with::<[f32; 4], 4>(rows, columns, scratch),
                Isa::Plain => self.part_with::<[f32; 4], 2>(rows, columns, scratch),
            }
        });
    }

    /// # Safety
    /// As [`Product::part_with`].
    #[cfg(target_arch = "x86_64")]
    #[target_feature(enable = "avx512f,avx2,fma")]
    unsafe fn part_avx512(&self, rows: Range<usize>, columns: Range<usize>, scratch: &mut Scratch) {
        use std::arch::x86_64::__m512;
        // A narrow product would leave most of a whole panel empty.
        // SAFETY: the caller's promise is passed on.
        unsafe {
            match columns.len() {
                ..=16 => self.part_with::<__m512, 1>(rows, columns, scratch),
                17..=32 => self.part_with::<__m512, 2>(rows, columns, scratch),
                33..=48 => self.part_with::<__m512, 3>(rows, columns, scratch),
                _ => self.part_with::<__m512, 4>(rows, columns, scratch),
            }
        }
    }

    /// # Safety
    /// As [`Product::part_with`].
    #[cfg(target_arch = "x86_64")]
    #[target_feature(enable = "avx512bf16,avx512f,avx2,fma")]
    unsafe fn part_bf16(&self, rows: Range<usize>, columns: Range<usize>, scratch: &mut Scratch) {
        // SAFETY: the caller's promise is passed on.
        unsafe { self.part_with::<super::simd::Bf16Pairs, 4>(rows, columns, scratch) }
    }

    /// # Safety
    /// As [`Product::part_with`].
    #[cfg(target_arch = "x86_64")]
    #[target_feature(enable = "avx2,fma")]
    unsafe fn part_avx2(&self, rows: Range<usize>, columns: Range<usize>, scratch: &mut Scratch) {
        // SAFETY: the caller's promise is passed on.
        unsafe { self.part_with::<std::arch::x86_64::__m256, 2>(rows, columns, scratch) }
    }

    /// Writes one part of the output, with panels that are `WIDE` registers across.
    ///
    /// # Safety
    /// The processor must have the instructions of `V`. The ranges must lie within the output, be at most
    /// [`BLOCK_COLUMNS`] wide, and be this thread's alone.
    #[inline(always)]
    unsafe fn part_with<V: Lanes, const WIDE: usize>(
        &self,
        rows: Range<usize>,
        columns: Range<usize>,
        scratch: &mut Scratch,
    ) {
        let left = self.left;
        let panel = WIDE * V::COUNT;
        let stride = self.right.columns;
        let block_depth = left.depth.div_ceil(left.depth.div_ceil(BLOCK_DEPTH)).next_multiple_of(8);
        let mut edge = [0.0; TILE_ROWS * MAX_PANEL];
        for depths in steps(0..left.depth, block_depth) {
            let panel_size = depths.len().next_multiple_of(8) * panel;
            // SAFETY: the caller vouches for the instructions.
            unsafe { pack::<V>(&self.right, &depths, &columns, panel, panel_size, scratch) };
            for rows in steps(rows.clone(), TILE_ROWS) {
                let first = &left.data[rows.start * left.row_stride + depths.start * left.depth_stride..];
                for (index, columns) in steps(columns.clone(), panel).enumerate() {
                    let tile = Tile {
                        left: first.as_ptr(),
                        row_stride: left.row_stride,
                        depth_stride: left.depth_stride,
                        panel: scratch.panels[index * panel_size..].as_ptr(),
                        depth: depths.len(),
                        resume: depths.start > 0,
                        ahead: first.as_ptr().wrapping_add((TILE_ROWS + index % TILE_ROWS) * left.row_stride),
                    };
                    // SAFETY: the tile's rows are within the left operand and the output, and its panel was just
                    // packed. A tile writes whole panels, so one at the output's edge goes through `edge`.
                    unsafe {
                        let out = self.out.add(rows.start * stride + columns.start);
                        let is_whole = columns.len() == panel;
                        if !is_whole && tile.resume {
                            copy_rows(out, stride, edge.as_mut_ptr(), panel, rows.len(), columns.len());
                        }
                        let (to, to_stride) = if is_whole { (out, stride) } else { (edge.as_mut_ptr(), panel) };
                        for row in 0..TILE_ROWS {
                            prefetch(out.wrapping_add(row * stride + 2 * panel - 1));
                        }
                        match rows.len() {
                            1 => tile.run::<V, 1, WIDE>(to, to_stride),
                            2 => tile.run::<V, 2, WIDE>(to, to_stride),
                            3 => tile.run::<V, 3, WIDE>(to, to_stride),
                            4 => tile.run::<V, 4, WIDE>(to, to_stride),
                            5 => tile.run::<V, 5, WIDE>(to, to_stride),
                            _ => tile.run::<V, TILE_ROWS, WIDE>(to, to_stride),
                        }
                        if !is_whole {
                            copy_rows(edge.as_ptr(), panel, out, stride, rows.len(), columns.len());
                        }
                    }
                }
            }
        }
    }
}

/// # Safety
/// Both pointers must be valid for `rows` rows of `width` numbers at their strides, and the two must not overlap.
#[inline(always)]
unsafe fn copy_rows(from: *const f32, from_stride: usize, to: *mut f32, to_stride: usize, rows: usize, width: usize) {
    for row in 0..rows {
        // SAFETY: this is one of the rows that the caller vouches for.
        unsafe { from.add(row * from_stride).copy_to_nonoverlapping(to.add(row * to_stride), width) };
    }
}

/// Widens a block into panels. Columns past the block's last keep stale numbers, whose products are never stored.
///
/// # Safety
/// The processor must have the instructions of `V`.
#[inline(always)]
unsafe fn pack<V: Lanes>(
    right: &Right,
    depths: &Range<usize>,
    columns: &Range<usize>,
    panel: usize,
    panel_size: usize,
    scratch: &mut Scratch,
) {
    if !right.transposed {
        for (step, line) in depths.clone().enumerate() {
            right.expect(line + 8, columns);
            let widened = &mut scratch.lines[0];
            right.read(line, columns.start, &mut widened[..columns.len()]);
            for index in 0..columns.len().div_ceil(panel) {
                let to = &mut scratch.panels[index * panel_size + step * panel..][..panel];
                to.copy_from_slice(&widened[index * panel..][..panel]);
            }
        }
        return;
    }
    for (index, lines) in steps(columns.clone(), 8).enumerate() {
        for (line, out) in lines.zip(&mut scratch.lines) {
            right.expect(line + 2, depths);
            right.read(line, depths.start, &mut out[..depths.len()]);
        }
        let to = &mut scratch.panels[8 * index / panel * panel_size..][..panel_size][8 * index % panel..];
        let from = scratch.lines.as_flattened().as_ptr();
        for step in (0..depths.len()).step_by(8) {
            // SAFETY: a panel's depth is rounded up to a multiple of 8, as is the length of a line.
            unsafe { V::transpose(from.add(step), BLOCK_DEPTH, to.as_mut_ptr().add(step * panel), panel) };
        }
    }
}

/// A few rows of the left operand against one panel, summed in registers.
struct Tile {
    left: *const f32,
    row_stride: usize,
    depth_stride: usize,
    panel: *const f32,
    depth: usize,
    /// Whether the output holds the sums of earlier depths.
    resume: bool,
    /// One of the next tile's rows, to be fetched meanwhile.
    ahead: *const f32,
}

impl Tile {
    /// # Safety
    /// The processor must have the instructions of `V`. `left` must be valid for `ROWS` rows of `depth` numbers, `panel`
    /// for `depth` rows of `WIDE` registers, and `out` for `ROWS` rows of `WIDE` registers, `stride` numbers apart.
    #[inline(always)]
    unsafe fn run<V: Lanes, const ROWS: usize, const WIDE: usize>(&self, out: *mut f32, stride: usize) {
        // SAFETY: every row is under `ROWS`, every register under `WIDE`, and every step under `depth`.
        unsafe {
            let mut sums = [[V::splat(0.0); WIDE]; ROWS];
            if self.resume {
                for (row, sums) in sums.iter_mut().enumerate() {
                    for (i, sum) in sums.iter_mut().enumerate() {
                        *sum = V::load(out.add(row * stride + i * V::COUNT));
                    }
                }
            }
            // With a stride known to be 1, four steps share one update of the addresses.
            let unrolled = if self.depth_stride == 1 { self.depth / 4 } else { 0 };
            for group in 0..unrolled {
                prefetch(self.ahead.wrapping_add(4 * group));
                for step in 0..4 {
                    self.step(&mut sums, 4 * group + step, 1);
                }
            }
            for step in 4 * unrolled..self.depth {
                self.step(&mut sums, step, self.depth_stride);
            }
            for (row, sums) in sums.iter().enumerate() {
                for (i, sum) in sums.iter().enumerate() {
                    sum.store(out.add(row * stride + i * V::COUNT));
                }
            }
        }
    }

    /// # Safety
    /// As [`Tile::run`], with `step` under the tile's depth.
    #[inline(always)]
    unsafe fn step<V: Lanes, const ROWS: usize, const WIDE: usize>(
        &self,
        sums: &mut [[V; WIDE]; ROWS],
        step: usize,
        depth_stride: usize,
    ) {
        // SAFETY: it reads one step of the panel and of each row.
        unsafe {
            let mut right = [V::splat(0.0); WIDE];
            for (i, right) in right.iter_mut().enumerate() {
                *right = V::load(self.panel.add((step * WIDE + i) * V::COUNT));
            }
            for (row, sums) in sums.iter_mut().enumerate() {
                let left = V::splat(*self.left.add(row * self.row_stride + step * depth_stride));
                for i in 0..WIDE {
                    sums[i] = sums[i].add_product(left, right[i]);
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::backend::cpu::operands::pack_in_bf16_pairs;
    use crate::random::Random;

    #[test]
    fn a_product_in_bf16_is_that_of_the_rounded_operands() {
        if !Isa::has_bf16() {
            return eprintln!("skipped: this processor has no AVX512-BF16");
        }
        let mut random = Random::new(0, "gemm in bf16", &[]);
        let rounded = |x: f32| half::bf16::from_f32(x).to_f64();
        for case in 0..48 {
            let rows = 1 + random.below(20);
            let depth = 2 + 2 * random.below(if case % 3 == 0 { 1100 } else { 20 });
            let columns = 1 + random.below(400);
            let a: Vec<f32> = (0..rows * depth).map(|_| random.normal() as f32).collect();
            let b: Vec<f32> = (0..depth * columns).map(|_| random.normal() as f32).collect();
            let flip_b = case % 2 == 1;
            let right = if flip_b { Right::new(&b, depth).t() } else { Right::new(&b, columns) };
            let mut pairs = vec![0.0; a.len() / 2];
            pack_in_bf16_pairs(&a, &mut pairs);

            let found = multiply_parallel(Left::new(&pairs, depth / 2), right.in_bf16_pairs().unwrap());
            for (at, &found) in found.iter().enumerate() {
                let (i, j) = (at / columns, at % columns);
                let term =
                    |k| rounded(a[i * depth + k]) * rounded(b[if flip_b { j * depth + k } else { k * columns + j }]);
                let gap = (f64::from(found) - (0..depth).map(term).sum::<f64>()).abs();
                assert!(gap < 1e-6 * depth as f64, "{rows} x {depth} x {columns} is off by {gap}");
            }
        }
    }

    #[test]
    fn every_shape_and_instruction_set_matches_three_loops() {
        let mut random = Random::new(0, "gemm", &[]);
        for case in 0..48 {
            let rows = 1 + random.below(if case % 12 == 0 { 900 } else { 20 });
            let (depth, columns) = (1 + random.below(if case % 3 == 0 { 1100 } else { 40 }), 1 + random.below(200));
            let a: Vec<f32> = (0..rows * depth).map(|_| random.normal() as f32).collect();
            let b: Vec<f32> = (0..depth * columns).map(|_| random.normal() as f32).collect();
            let (flip_a, flip_b) = (random.below(2) == 1, random.below(2) == 1);
            let left = if flip_a { Left::new(&a, rows).t() } else { Left::new(&a, depth) };
            let right = if flip_b { Right::new(&b, depth).t() } else { Right::new(&b, columns) };
            let term = |i: usize, k: usize, j: usize| {
                f64::from(a[if flip_a { k * rows + i } else { i * depth + k }])
                    * f64::from(b[if flip_b { j * depth + k } else { k * columns + j }])
            };
            let expected: Vec<f64> =
                (0..rows * columns).map(|at| (0..depth).map(|k| term(at / columns, k, at % columns)).sum()).collect();

            let blocks = steps(0..columns, BLOCK_COLUMNS);
            let mut results = vec![multiply(left, right), multiply_parallel(left, right)];
            assert_eq!(results[0], results[1], "the split among threads must not change a bit");
            for &isa in Isa::available() {
                // SAFETY: the instructions were detected, and the blocks tile the output on one thread.
                results.push(unsafe { filled(left, right, |p| blocks.clone().for_each(|b| p.part(isa, 0..rows, b))) });
            }
            // AVX-512's tile, on any processor.
            // SAFETY: arrays need no instructions, and the blocks tile the output on one thread.
            results.push(unsafe {
                filled(left, right, |p| {
                    for block in blocks {
                        SCRATCH.with_borrow_mut(|scratch| p.part_with::<[f32; 16], 4>(0..rows, block, scratch));
                    }
                })
            });
            for result in results {
                let worst = result.iter().zip(&expected).map(|(&x, y)| (f64::from(x) - y).abs()).fold(0.0, f64::max);
                assert!(worst < 1e-6 * depth as f64 + 1e-6, "{rows} x {depth} x {columns} is off by {worst}");
            }
        }
    }
}
