//! Matrix products, by cuBLAS.

use candle_core::{DType, Tensor};

use super::Cuda;
use super::driver::Argument::{In, Out, Size};
use super::driver::{Gemm, Grid, Operand};
use super::launch::aligned;
use crate::Result;
use crate::backend::{Backend, Weight};
use crate::error::failure;

impl Operand {
    /// The operand whose `op` is the transpose of `matrix`. Read column by column, a contiguous tensor is that already.
    fn transpose_of(matrix: &Tensor) -> Result<Self> {
        let (rows, columns) = matrix.dims2()?;
        if !matrix.is_contiguous() && matrix.t()?.is_contiguous() {
            return Ok(Self { stored: matrix.t()?, transposed: true, leading: rows });
        }
        Ok(Self { stored: matrix.contiguous()?, transposed: false, leading: columns })
    }
}

/// An f32 tensor as the nearest bf16 numbers and their bf16 remainders.
pub(super) struct Halves {
    high: Tensor,
    low: Tensor,
}

impl Cuda {
    /// `x · weightᵀ`, as `dtype`. If `x` has to be split, `halves` keeps that for its next product.
    pub(super) fn linear_into(
        &self,
        x: &Tensor,
        weight: &Weight,
        dtype: DType,
        halves: &mut Option<Halves>,
    ) -> Result<Tensor> {
        match weight {
            Weight::Loaded(weight) if weight.dtype() == x.dtype() => self.matmul(x, &weight.t()?, dtype),
            Weight::Loaded(weight) if weight.dtype() == DType::BF16 => {
                let own = halves.take().map_or_else(|| self.split(x), Ok)?;
                self.split_matmul(halves.insert(own), &weight.t()?)
            }
            _ => self.portable.linear(&self.convert(x, dtype)?, weight),
        }
    }

    /// `left · right`, as `dtype`. The sums are in f32, or for f64 in f64.
    pub(super) fn matmul(&self, left: &Tensor, right: &Tensor, dtype: DType) -> Result<Tensor> {
        let out = self.empty(&[left.dim(0)?, right.dim(1)?], dtype)?;
        self.multiply(left, right, &out, false)?;
        Ok(out)
    }

    fn split(&self, x: &Tensor) -> Result<Halves> {
        let x = aligned(x)?;
        let high = self.empty(x.dims(), DType::BF16)?;
        let low = self.empty_like(&high)?;
        self.launch("split", x.dtype(), Grid::of_numbers(&x), &[In(&x), Out(&high), Out(&low), Size(x.elem_count())])?;
        Ok(Halves { high, low })
    }

    /// f32 times bf16, as two products on tensor cores.
    fn split_matmul(&self, Halves { high, low }: &Halves, right: &Tensor) -> Result<Tensor> {
        let out = self.matmul(low, right, DType::F32)?;
        self.multiply(high, right, &out, true)?;
        Ok(out)
    }

    /// Writes or adds `left · right` to `out`. BLAS stores by columns, so it is asked for `outᵀ = rightᵀ · leftᵀ`.
    fn multiply(&self, left: &Tensor, right: &Tensor, out: &Tensor, accumulate: bool) -> Result<()> {
        let (rows, depth) = left.dims2()?;
        let columns = right.dim(1)?;
        if right.dim(0)? != depth || out.dims() != [rows, columns] {
            return Err(failure!("cannot multiply {left:?} by {right:?} into {out:?}"));
        }
        let a = Operand::transpose_of(right)?;
        let b = Operand::transpose_of(left)?;
        // SAFETY: the sizes are the tensors' own, and the callers have only just made `out`.
        unsafe { self.driver.gemm(&Gemm { a, b, c: out, m: columns, n: rows, k: depth, accumulate }) }
    }
}
