//! The span of some directions, for the edits that remove it or interchange it.

use candle_core::{Device, Tensor};

use crate::Result;
use crate::error::require;

/// A direction adds nothing to a span if less than this share of its length lies outside the span.
const DEPENDENT: f64 = 1e-5;

/// The span of some directions, held as an orthonormal basis U.
#[derive(Debug, Clone)]
pub struct Subspace {
    /// The basis, `[rank, width]`, on the CPU.
    basis: Tensor,
}

impl Subspace {
    /// The span of directions that lie one after another in `numbers`, each `width` long. They need not be orthogonal,
    /// of unit length, or independent.
    pub fn spanned_by(numbers: &[f32], width: usize) -> Result<Self> {
        require!(
            width > 0 && numbers.len().is_multiple_of(width),
            "{} numbers are no whole directions of width {width}",
            numbers.len()
        );
        require!(numbers.iter().all(|x| x.is_finite()), "a direction holds NaN or infinity");
        let dot = |a: &[f64], b: &[f64]| a.iter().zip(b).map(|(a, b)| a * b).sum::<f64>();
        let mut basis: Vec<Vec<f64>> = Vec::new();
        for direction in numbers.chunks(width) {
            // This is the modified Gram–Schmidt process, in f64.
            let mut rest: Vec<f64> = direction.iter().copied().map(f64::from).collect();
            let whole = dot(&rest, &rest).sqrt();
            for unit in &basis {
                let along = dot(&rest, unit);
                rest.iter_mut().zip(unit).for_each(|(x, u)| *x -= along * u);
            }
            let length = dot(&rest, &rest).sqrt();
            if length > DEPENDENT * whole {
                basis.push(rest.iter().map(|x| x / length).collect());
            }
        }
        require!(!basis.is_empty(), "the directions are all zero, so they span nothing");
        let numbers = basis.iter().flatten().map(|&x| x as f32).collect();
        Ok(Self { basis: Tensor::from_vec(numbers, (basis.len(), width), &Device::Cpu)? })
    }

    /// How many dimensions the span has.
    pub fn rank(&self) -> usize {
        self.basis.dims()[0]
    }

    /// The width of the activations that the span lies in.
    pub fn width(&self) -> usize {
        self.basis.dims()[1]
    }

    /// The orthonormal basis: f32 on the CPU, `[rank, width]`.
    pub fn basis(&self) -> &Tensor {
        &self.basis
    }

    /// The part of each row of `x` that lies in the span: U·Uᵀ·x. `x` is f32, `[rows, width]`.
    pub fn component(&self, x: &Tensor) -> Result<Tensor> {
        let basis = self.basis.to_device(x.device())?;
        Ok(x.contiguous()?.matmul(&basis.t()?)?.matmul(&basis)?)
    }
}
