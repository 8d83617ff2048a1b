//! Vector instructions, chosen at run time, and the few loops that are written for them.

use std::sync::OnceLock;

use crate::backend::NORMAL_PEAK;

#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Isa {
    #[cfg(target_arch = "x86_64")]
    Avx512,
    #[cfg(target_arch = "x86_64")]
    Avx2,
    Plain,
}

impl Isa {
    /// The instruction sets that this processor has, best first.
    pub fn available() -> &'static [Self] {
        static AVAILABLE: OnceLock<Vec<Isa>> = OnceLock::new();
        AVAILABLE.get_or_init(|| {
            let mut found = Vec::new();
            #[cfg(target_arch = "x86_64")]
            if is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma") {
                found.extend(is_x86_feature_detected!("avx512f").then_some(Self::Avx512));
                found.push(Self::Avx2);
            }
            found.push(Self::Plain);
            found
        })
    }

    pub fn best() -> Self {
        Self::available()[0]
    }

    /// Whether this processor has AVX512-BF16, whose one instruction does two multiply-adds in each lane.
    pub fn has_bf16() -> bool {
        #[cfg(target_arch = "x86_64")]
        if Self::best() == Self::Avx512 {
            return is_x86_feature_detected!("avx512bf16");
        }
        false
    }
}

/// Runs a closure compiled for this processor's vectors. The closure and all it calls must be `#[inline(always)]`.
#[inline(always)]
pub(super) fn vectorised<R>(work: impl FnOnce() -> R) -> R {
    #[cfg(target_arch = "x86_64")]
    {
        #[target_feature(enable = "avx2,fma")]
        fn with_avx2<R>(work: impl FnOnce() -> R) -> R {
            work()
        }
        if Isa::best() != Isa::Plain {
            // SAFETY: both features were detected.
            return unsafe { with_avx2(work) };
        }
    }
    work()
}

/// Marks a closure `#[inline(always)]`, which it must be to be compiled for the processor's vector instructions.
macro_rules! inlined {
    ($closure:expr) => {
        std::convert::identity(
            #[inline(always)]
            $closure,
        )
    };
}
pub(super) use inlined;

/// A register of `COUNT` numbers.
///
/// # Safety
/// Every method needs the processor to have the instructions of its type, and pointers valid for all the lanes.
pub(super) trait Lanes: Copy {
    const COUNT: usize;
    unsafe fn splat(x: f32) -> Self;
    unsafe fn load(from: *const f32) -> Self;
    unsafe fn store(self, to: *mut f32);
    /// `self + a · b`.
    unsafe fn add_product(self, a: Self, b: Self) -> Self;

    /// Copies an 8 × 8 square to its transpose. Strides count numbers.
    #[inline(always)]
    unsafe fn transpose(from: *const f32, from_stride: usize, to: *mut f32, to_stride: usize) {
        for i in 0..8 {
            for j in 0..8 {
                // SAFETY: both are within the squares that the caller vouches for.
                unsafe { *to.add(i * to_stride + j) = *from.add(j * from_stride + i) };
            }
        }
    }
}

impl<const N: usize> Lanes for [f32; N] {
    const COUNT: usize = N;
    #[inline(always)]
    unsafe fn splat(x: f32) -> Self {
        [x; N]
    }
    #[inline(always)]
    unsafe fn load(from: *const f32) -> Self {
        // SAFETY: the caller vouches for `N` numbers, and an array is aligned as they are.
        unsafe { from.cast::<Self>().read() }
    }
    #[inline(always)]
    unsafe fn store(self, to: *mut f32) {
        // SAFETY: as in `load`.
        unsafe { to.cast::<Self>().write(self) }
    }
    #[inline(always)]
    unsafe fn add_product(mut self, a: Self, b: Self) -> Self {
        for i in 0..N {
            self[i] = if cfg!(target_arch = "aarch64") { a[i].mul_add(b[i], self[i]) } else { self[i] + a[i] * b[i] };
        }
        self
    }
}

#[cfg(target_arch = "x86_64")]
pub(super) use x86::Bf16Pairs;

#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::x86_64::*;
    use std::mem::transmute;

    macro_rules! lanes {
        ($register:ty, $count:expr, $splat:ident, $load:ident, $store:ident, $fma:ident) => {
            impl super::Lanes for $register {
                const COUNT: usize = $count;
                #[inline(always)]
                unsafe fn splat(x: f32) -> Self {
                    // SAFETY: the caller vouches for the instructions.
                    unsafe { $splat(x) }
                }
                #[inline(always)]
                unsafe fn load(from: *const f32) -> Self {
                    // SAFETY: the caller vouches for the instructions and the memory.
                    unsafe { $load(from) }
                }
                #[inline(always)]
                unsafe fn store(self, to: *mut f32) {
                    // SAFETY: the caller vouches for the instructions and the memory.
                    unsafe { $store(to, self) }
                }
                #[inline(always)]
                unsafe fn add_product(self, a: Self, b: Self) -> Self {
                    // SAFETY: the caller vouches for the instructions.
                    unsafe { $fma(a, b, self) }
                }
                #[inline(always)]
                unsafe fn transpose(from: *const f32, from_stride: usize, to: *mut f32, to_stride: usize) {
                    // SAFETY: the caller vouches for the instructions and the memory.
                    unsafe { transpose(from, from_stride, to, to_stride) }
                }
            }
        };
    }

    lanes!(__m256, 8, _mm256_set1_ps, _mm256_loadu_ps, _mm256_storeu_ps, _mm256_fmadd_ps);
    lanes!(__m512, 16, _mm512_set1_ps, _mm512_loadu_ps, _mm512_storeu_ps, _mm512_fmadd_ps);

    #[target_feature(enable = "avx512bf16,avx512f")]
    pub fn pack_in_bf16(row: &[f32], out: &mut [f32]) -> usize {
        let mut filled = 0;
        for (numbers, out) in row.as_chunks::<32>().0.iter().zip(out.as_chunks_mut().0) {
            // SAFETY: these types have equal sizes, and any bits are valid in each.
            unsafe {
                let [first, second] = transmute::<[f32; 32], [__m512; 2]>(*numbers);
                *out = transmute::<__m512bh, [f32; 16]>(_mm512_cvtne2ps_pbh(second, first));
            }
            filled += out.len();
        }
        filled
    }

    /// A register of AVX512-BF16. In the operands of a product each lane holds two bf16 numbers, and the products of
    /// both are added to a lane of f32 sums.
    #[derive(Clone, Copy)]
    pub struct Bf16Pairs(__m512);

    impl super::Lanes for Bf16Pairs {
        const COUNT: usize = 16;
        #[inline(always)]
        unsafe fn splat(x: f32) -> Self {
            // SAFETY: the caller vouches for the instructions.
            Self(unsafe { __m512::splat(x) })
        }
        #[inline(always)]
        unsafe fn load(from: *const f32) -> Self {
            // SAFETY: the caller vouches for the instructions and the memory.
            Self(unsafe { __m512::load(from) })
        }
        #[inline(always)]
        unsafe fn store(self, to: *mut f32) {
            // SAFETY: the caller vouches for the instructions and the memory.
            unsafe { self.0.store(to) }
        }
        #[inline(always)]
        unsafe fn add_product(self, a: Self, b: Self) -> Self {
            // SAFETY: the caller vouches for the instructions, and any 512 bits are valid in either type.
            Self(unsafe {
                _mm512_dpbf16_ps(self.0, transmute::<__m512, __m512bh>(a.0), transmute::<__m512, __m512bh>(b.0))
            })
        }
        #[inline(always)]
        unsafe fn transpose(from: *const f32, from_stride: usize, to: *mut f32, to_stride: usize) {
            // SAFETY: the caller vouches for the instructions and the memory.
            unsafe { transpose(from, from_stride, to, to_stride) }
        }
    }

    /// Transposes an 8 × 8 square, four columns at a time. A register's two halves hold rows `i` and `i + 4`.
    ///
    /// # Safety
    /// The processor must have AVX, and both pointers must be valid for an 8 × 8 square at their strides.
    #[inline(always)]
    unsafe fn transpose(from: *const f32, from_stride: usize, to: *mut f32, to_stride: usize) {
        // SAFETY: every access is unaligned, and within one of the two squares.
        unsafe {
            for column in [0, 4] {
                let mut rows = [_mm256_setzero_ps(); 4];
                for (i, row) in rows.iter_mut().enumerate() {
                    let low = from.add(i * from_stride + column);
                    *row = _mm256_loadu2_m128(low.add(4 * from_stride), low);
                }
                let (a, b) = (_mm256_unpacklo_ps(rows[0], rows[1]), _mm256_unpacklo_ps(rows[2], rows[3]));
                let (c, d) = (_mm256_unpackhi_ps(rows[0], rows[1]), _mm256_unpackhi_ps(rows[2], rows[3]));
                let to = to.add(column * to_stride);
                _mm256_storeu_ps(to, _mm256_shuffle_ps::<0x44>(a, b));
                _mm256_storeu_ps(to.add(to_stride), _mm256_shuffle_ps::<0xEE>(a, b));
                _mm256_storeu_ps(to.add(2 * to_stride), _mm256_shuffle_ps::<0x44>(c, d));
                _mm256_storeu_ps(to.add(3 * to_stride), _mm256_shuffle_ps::<0xEE>(c, d));
            }
        }
    }
}

/// Prefetches a cache line. Any address is harmless.
#[inline(always)]
pub(super) fn prefetch<T>(_address: *const T) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch never faults.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(_address.cast());
    }
}

/// Folds `term(a[i], b[i])` in 16 lanes, which the compiler may not do by itself with floats.
#[inline(always)]
fn reduce(a: &[f32], b: &[f32], start: f32, term: impl Fn(f32, f32) -> f32, join: impl Fn(f32, f32) -> f32) -> f32 {
    let mut lanes = [start; 16];
    let ((a, a_rest), (b, b_rest)) = (a.as_chunks::<16>(), b.as_chunks::<16>());
    for (a, b) in a.iter().zip(b) {
        for i in 0..16 {
            lanes[i] = join(lanes[i], term(a[i], b[i]));
        }
    }
    for half in [8, 4, 2, 1] {
        for i in 0..half {
            lanes[i] = join(lanes[i], lanes[i + half]);
        }
    }
    let mut total = lanes[0];
    for (&a, &b) in a_rest.iter().zip(b_rest) {
        total = join(total, term(a, b));
    }
    total
}

#[inline(always)]
pub(super) fn sum_of(a: &[f32], b: &[f32], term: impl Fn(f32, f32) -> f32) -> f32 {
    reduce(a, b, 0.0, term, |a, b| a + b)
}

#[inline(always)]
pub(super) fn dot(a: &[f32], b: &[f32]) -> f32 {
    sum_of(a, b, |a, b| a * b)
}

#[inline(always)]
pub(super) fn sum(x: &[f32]) -> f32 {
    reduce(x, x, 0.0, |a, _| a, |a, b| a + b)
}

#[inline(always)]
pub(super) fn max(x: &[f32]) -> f32 {
    reduce(x, x, f32::NEG_INFINITY, |a, _| a, |a, b| if b > a { b } else { a })
}

/// The bits of the nearest bf16 number, with ties to the even one. A NaN stays a NaN.
#[inline(always)]
pub(super) fn to_bf16(x: f32) -> u16 {
    let bits = x.to_bits();
    let rounded = bits.wrapping_add(0x7fff + (bits >> 16 & 1));
    (if x.is_nan() { f32::NAN.to_bits() } else { rounded } >> 16) as u16
}

/// Rounds the start of a row to bf16 as [`to_bf16`] does, if the processor has an instruction for that. Returns how many
/// numbers of `out` it filled, with a pair each. Subnormal numbers become 0, as they do in a product in bf16.
#[cfg_attr(not(target_arch = "x86_64"), expect(unused_variables))]
pub(super) fn pack_registers_in_bf16(row: &[f32], out: &mut [f32]) -> usize {
    #[cfg(target_arch = "x86_64")]
    if Isa::has_bf16() {
        // SAFETY: the instructions were detected.
        return unsafe { x86::pack_in_bf16(row, out) };
    }
    0
}

/// eˣ within two units in the last place for x in [−80, 88]. It is 0 under that, levels off above, and keeps a NaN.
#[inline(always)]
pub(super) fn exp(x: f32) -> f32 {
    // Adding this leaves the nearest whole number in the low bits.
    const ROUND: f32 = 12_582_912.0;
    // ln 2 in two parts, the first short enough that its multiples are exact.
    const LN_2: (f32, f32) = (355.0 / 512.0, -2.121_944_4e-4);
    let clamped = x.clamp(-80.0, 88.0);
    let shifted = clamped * std::f32::consts::LOG2_E + ROUND;
    let power = shifted - ROUND;
    let r = clamped - power * LN_2.0 - power * LN_2.1;
    let tail = 1.0 / 24.0 + r * (1.0 / 120.0 + r * (1.0 / 720.0 + r * (1.0 / 5040.0)));
    let series = 1.0 + r * (1.0 + r * (0.5 + r * (1.0 / 6.0 + r * tail)));
    let scale = f32::from_bits(shifted.to_bits().wrapping_add(127) << 23);
    // A mask, since the compiler turns an `if` into a branch here and then does not vectorise.
    f32::from_bits((series * scale).to_bits() & u32::from(x < -80.0).wrapping_sub(1))
}

/// `cap · tanh(x / cap)`, within `3e-7 · cap`.
#[inline(always)]
pub(super) fn soft_cap(x: f32, cap: f32) -> f32 {
    let falling = exp(-2.0 * x.abs() / cap);
    (cap * (1.0 - falling) / (1.0 + falling)).copysign(x)
}

/// The slope of [`soft_cap`] where its value is `y`.
#[inline(always)]
pub(super) fn soft_cap_slope(y: f32, cap: f32) -> f32 {
    1.0 - (y / cap) * (y / cap)
}

/// The normal distribution function within 3e-7, and the density: formula 26.2.17 of Abramowitz and Stegun.
#[inline(always)]
pub(super) fn normal(x: f32) -> (f32, f32) {
    let density = NORMAL_PEAK * exp(-0.5 * x * x);
    let t = 1.0 / (1.0 + 0.231_641_9 * x.abs());
    let series = t * (0.319_381_54 + t * (-0.356_563_78 + t * (1.781_477_9 + t * (-1.821_255_9 + t * 1.330_274_5))));
    let tail = density * series;
    (if x < 0.0 { tail } else { 1.0 - tail }, density)
}

/// Turns scores into probabilities, and returns the logarithm of the sum of their exponentials.
#[inline(always)]
pub(super) fn softmax(x: &mut [f32]) -> f32 {
    let top = max(x);
    // The last few numbers are padded to a group: one at a time, they would take most of a short row's time.
    let (groups, rest) = x.as_chunks_mut::<16>();
    let mut last = [0.0; 16];
    last[..rest.len()].copy_from_slice(rest);
    for x in groups.as_flattened_mut() {
        *x = exp(*x - top);
    }
    for x in &mut last {
        *x = exp(*x - top);
    }
    rest.copy_from_slice(&last[..rest.len()]);
    // Summed in parts, so that a whole vocabulary loses no precision.
    let mut total = 0.0;
    for part in x.chunks(2048) {
        total += f64::from(sum(part));
    }
    let scale = total.recip() as f32;
    for x in x.iter_mut() {
        *x *= scale;
    }
    top + (total as f32).ln()
}

#[cfg(test)]
mod tests {
    #[test]
    fn exp_matches_the_standard_library() {
        for step in -80_000..=88_000 {
            let x = step as f32 / 1000.0;
            assert!((f64::from(super::exp(x)) / f64::from(x).exp() - 1.0).abs() < 2.4e-7, "at {x}");
        }
        assert_eq!(super::exp(f32::NEG_INFINITY), 0.0);
        assert!(super::exp(f32::NAN).is_nan());
    }

    #[test]
    fn rounding_to_bf16_matches_the_half_crate() {
        for high in 0..=u32::from(u16::MAX) {
            for low in [0, 1, 0x7fff, 0x8000, 0x8001, 0xffff] {
                let x = f32::from_bits(high << 16 | low);
                let found = half::bf16::from_bits(super::to_bf16(x));
                let expected = half::bf16::from_f32(x);
                assert!(found.to_bits() == expected.to_bits() || (found.is_nan() && expected.is_nan()), "at {x:e}");
            }
        }
    }

    #[test]
    fn the_cap_and_the_normal_distribution_match_f64() {
        for step in -12_000..=12_000 {
            let x = step as f32 / 1000.0;
            assert!((f64::from(super::soft_cap(x, 2.0)) - 2.0 * (f64::from(x) / 2.0).tanh()).abs() < 6e-7, "at {x}");
            let distribution = 0.5 + 0.5 * candle_core::cpu::erf::erf_f64(f64::from(x) / 2f64.sqrt());
            assert!((f64::from(super::normal(x).0) - distribution).abs() < 3e-7, "at {x}");
        }
        assert!(super::soft_cap(f32::NAN, 2.0).is_nan() && super::normal(f32::NAN).0.is_nan());
    }
}
