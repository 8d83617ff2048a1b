//! A strip of a few columns of the delta rule's state, and the two things that are done to it: a read and a write.
//!
//! The delta rule spends nearly all its time in the one loop here, so it is written for each instruction set's registers.

use super::simd::{Isa, Lanes};

/// The columns of a strip.
pub(super) const STRIP: usize = 32;

/// One row of a strip. In a state's last strip it may be padded with zeros.
#[derive(Clone, Copy)]
#[repr(align(64))]
pub(super) struct Row(pub [f32; STRIP]);

pub(super) const ZEROS: Row = Row([0.0; STRIP]);

impl Row {
    /// The part of a vector that lies in the strip whose first column is `first`.
    #[inline(always)]
    pub fn of(vector: &[f32], first: usize) -> Self {
        let part = &vector[first..];
        if let Some(whole) = part.first_chunk() {
            return Self(*whole);
        }
        let mut padded = ZEROS;
        padded.0[..part.len()].copy_from_slice(part);
        padded
    }

    #[inline(always)]
    pub fn store(self, vector: &mut [f32], first: usize) {
        let part = &mut vector[first..];
        match part.first_chunk_mut() {
            Some(whole) => *whole = self.0,
            None => part.copy_from_slice(&self.0[..part.len()]),
        }
    }

    #[inline(always)]
    pub fn times(mut self, factor: f32) -> Self {
        for x in &mut self.0 {
            *x *= factor;
        }
        self
    }

    /// `self + factor · other`.
    #[inline(always)]
    pub fn plus(mut self, factor: f32, other: &Self) -> Self {
        for i in 0..STRIP {
            self.0[i] += factor * other.0[i];
        }
        self
    }
}

/// Sᵀz.
pub(super) fn read(strip: &mut [Row], z: &[f32]) -> Row {
    Pass::<false, true> { decay: 1.0, x: z, y: &ZEROS, z }.over(strip, Isa::best())
}

/// S ← decay·S + x·yᵀ.
pub(super) fn write(strip: &mut [Row], decay: f32, x: &[f32], y: &Row) {
    Pass::<true, false> { decay, x, y, z: x }.over(strip, Isa::best());
}

/// [`write`], and then [`read`] with `z`, in one pass over the strip.
pub(super) fn write_and_read(strip: &mut [Row], decay: f32, x: &[f32], y: &Row, z: &[f32]) -> Row {
    Pass::<true, true> { decay, x, y, z }.over(strip, Isa::best())
}

/// The operands of one pass over a strip.
struct Pass<'a, const WRITES: bool, const READS: bool> {
    decay: f32,
    x: &'a [f32],
    y: &'a Row,
    z: &'a [f32],
}

impl<const WRITES: bool, const READS: bool> Pass<'_, WRITES, READS> {
    /// `isa` is one of [`Isa::available`].
    #[inline(always)]
    fn over(&self, strip: &mut [Row], isa: Isa) -> Row {
        // SAFETY: the instructions were detected.
        unsafe {
            match isa {
                #[cfg(target_arch = "x86_64")]
                Isa::Avx512 => self.with_avx512(strip),
                #[cfg(target_arch = "x86_64")]
                Isa::Avx2 => self.with_avx2(strip),
                Isa::Plain => self.with::<[f32; 4], 8>(strip),
            }
        }
    }

    #[cfg(target_arch = "x86_64")]
    #[target_feature(enable = "avx512f,avx2,fma")]
    fn with_avx512(&self, strip: &mut [Row]) -> Row {
        // SAFETY: this function has the instructions.
        unsafe { self.with::<std::arch::x86_64::__m512, 2>(strip) }
    }

    #[cfg(target_arch = "x86_64")]
    #[target_feature(enable = "avx2,fma")]
    fn with_avx2(&self, strip: &mut [Row]) -> Row {
        // SAFETY: this function has the instructions.
        unsafe { self.with::<std::arch::x86_64::__m256, 4>(strip) }
    }

    /// The pass, with a row in `WIDE` registers.
    ///
    /// # Safety
    /// The processor must have the instructions of `V`.
    #[inline(always)]
    unsafe fn with<V: Lanes, const WIDE: usize>(&self, strip: &mut [Row]) -> Row {
        const { assert!(WIDE * V::COUNT == STRIP) };
        // SAFETY: the caller vouches for the instructions, and the `WIDE` registers are exactly one row.
        unsafe {
            let zero = V::splat(0.0);
            let decay = V::splat(self.decay);
            // Even and odd rows have sums of their own, so that no addition waits for the one before.
            let [mut sums, mut other_sums] = [[zero; WIDE]; 2];
            let y = *self.y;
            for ((row, &x), &z) in strip.iter_mut().zip(self.x).zip(self.z) {
                for (i, sum) in sums.iter_mut().enumerate() {
                    let place = row.0.as_mut_ptr().add(i * V::COUNT);
                    let mut state = V::load(place);
                    if WRITES {
                        let y = V::load(y.0.as_ptr().add(i * V::COUNT));
                        state = zero.add_product(decay, state).add_product(V::splat(x), y);
                        state.store(place);
                    }
                    if READS {
                        *sum = sum.add_product(V::splat(z), state);
                    }
                }
                std::mem::swap(&mut sums, &mut other_sums);
            }
            let mut total = ZEROS;
            for i in 0..WIDE {
                sums[i].add_product(V::splat(1.0), other_sums[i]).store(total.0.as_mut_ptr().add(i * V::COUNT));
            }
            total
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::random::Random;

    #[test]
    fn every_instruction_set_writes_and_reads_as_two_loops_do() {
        let mut random = Random::new(0, "strip", &[]);
        for (rows, &isa) in [1, 2, 7, 128].into_iter().flat_map(|n| Isa::available().iter().map(move |isa| (n, isa))) {
            let mut numbers = |count: usize| (0..count).map(|_| random.normal() as f32).collect::<Vec<_>>();
            let (state, x, y, z) = (numbers(rows * STRIP), numbers(rows), numbers(STRIP), numbers(rows));
            let mut strip: Vec<Row> = state.chunks(STRIP).map(|row| Row::of(row, 0)).collect();
            let sums = Pass::<true, true> { decay: 0.9, x: &x, y: &Row::of(&y, 0), z: &z }.over(&mut strip, isa);
            for column in 0..STRIP {
                let written = |row: usize| 0.9 * state[row * STRIP + column] + x[row] * y[column];
                assert!((0..rows).all(|row| (strip[row].0[column] - written(row)).abs() < 1e-5), "{isa:?}");
                let sum: f32 = (0..rows).map(|row| z[row] * written(row)).sum();
                assert!((sums.0[column] - sum).abs() < 1e-4, "{isa:?}");
            }
        }
    }
}
