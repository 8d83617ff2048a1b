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

impl Cuda {
    /// `x · weightᵀ`, as `dtype`.
    pub(super) fn linear_into(&self, x: &Tensor, weight: &Weight, dtype: DType) -> Result<Tensor> {
        match weight {
            Weight::Loaded(weight) if weight.dtype() == x.dtype() => self.matmul(x, &weight.t()?, dtype),
            Weight::Loaded(weight) if weight.dtype() == DType::BF16 => self.split_matmul(x, &weight.t()?),
            _ => self.portable.linear(&self.convert(x, dtype)?, weight),
        }
    }

    /// `left · right`, as `dtype`. The sums are in f32, or for f64 in f64.
    pub(super) fn matmul(&self, left: &Tensor, right: &Tensor, dtype: DType) -> Result<Tensor> {
        let out = self.empty(&[left.dim(0)?, right.dim(1)?], dtype)?;
        self.multiply(left, right, &out, false)?;
        Ok(out)
    }

    /// f32 times bf16, on tensor cores: each number of `left` is split into a bf16 and a bf16 remainder.
    fn split_matmul(&self, left: &Tensor, right: &Tensor) -> Result<Tensor> {
        let left = aligned(left)?;
        let high = self.empty(left.dims(), DType::BF16)?;
        let low = self.empty_like(&high)?;
        let arguments = [In(&left), Out(&high), Out(&low), Size(left.elem_count())];
        self.launch("split", left.dtype(), Grid::of_numbers(&left), &arguments)?;
        let out = self.matmul(&low, right, DType::F32)?;
        self.multiply(&high, right, &out, true)?;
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
