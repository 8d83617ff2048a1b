//! Inputs and a distance for comparing two kernel sets.

use candle_core::Tensor;

use crate::Result;
use crate::random::Random;

/// Normally distributed numbers that are exact in bf16.
pub(crate) fn noise(shape: &[usize], seed: u64) -> Result<Tensor> {
    let mut random = Random::new(seed, "parity", shape);
    let numbers = (0..shape.iter().product()).map(|_| half::bf16::from_f64(random.normal()).to_f32()).collect();
    Ok(Tensor::from_vec(numbers, shape, &candle_core::Device::Cpu)?)
}

pub(super) fn largest(numbers: &[f32]) -> f32 {
    numbers.iter().fold(0.0, |largest, x| x.abs().max(largest))
}

/// The largest gap, as a share of the largest expected number. It is infinite if a number is NaN.
pub(crate) fn gap(found: &[f32], expected: &[f32]) -> f32 {
    let gaps: Vec<f32> =
        found.iter().zip(expected).map(|(a, b)| if a.is_nan() { f32::INFINITY } else { a - b }).collect();
    largest(&gaps) / largest(expected).max(f32::MIN_POSITIVE)
}
