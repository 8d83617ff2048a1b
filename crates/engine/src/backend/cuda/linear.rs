//! Matrix products, by cuBLAS.
//!
//! Weights that lie end to end on the card are a *stack*. One call multiplies an input by all of them.

use candle_core::{DType, Tensor};

use super::Cuda;
use super::driver::Argument::{In, Out, Size};
use super::driver::{Gemm, Grid, Operand};
use super::launch::aligned;
use crate::Result;
use crate::backend::{Backend, Weight, sum_in_turn};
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

/// Whether two matrices have one shape, and the second starts where the first ends.
pub(super) fn are_end_to_end(first: &Tensor, second: &Tensor) -> bool {
    let storage = |x: &Tensor| std::ptr::from_ref(&*x.storage_and_layout().0).addr();
    let are_alike = first.dims() == second.dims() && first.is_contiguous() && second.is_contiguous();
    let end = first.layout().start_offset() + first.elem_count();
    are_alike && storage(first) == storage(second) && second.layout().start_offset() == end
}

/// The weight's transpose, if cuBLAS can multiply `x` by it: directly, or after splitting `x`.
fn for_cublas(x: &Tensor, weight: &Weight) -> Option<Tensor> {
    match weight {
        Weight::Loaded(weight) if weight.dtype() == x.dtype() || weight.dtype() == DType::BF16 => weight.t().ok(),
        _ => None,
    }
}

/// An f32 tensor as the nearest bf16 numbers and their bf16 remainders.
struct Halves {
    high: Tensor,
    low: Tensor,
}

/// What a product does with its output.
#[derive(Clone, Copy)]
enum Output<'a> {
    Write(&'a Tensor),
    AddTo(&'a Tensor),
}

impl Cuda {
    /// `x · weightᵀ` for each weight, as `dtype`. If `x` has to be split, that is done once.
    pub(super) fn products(&self, x: &Tensor, weights: &[&Weight], dtype: DType) -> Result<Vec<Tensor>> {
        let are_stacked = |first: &&Weight, second: &&Weight| match (first, second) {
            (Weight::Loaded(first), Weight::Loaded(second)) => are_end_to_end(first, second),
            _ => false,
        };
        let mut halves = None;
        let mut products = Vec::new();
        for stack in weights.chunk_by(are_stacked) {
            let Some(rights) = stack.iter().map(|weight| for_cublas(x, weight)).collect::<Option<Vec<_>>>() else {
                for weight in stack {
                    products.push(self.portable.linear(&self.convert(x, dtype)?, weight)?);
                }
                continue;
            };
            let out = self.empty(&[stack.len(), x.dim(0)?, stack[0].outputs()?], dtype)?;
            self.multiply_or_split(x, &rights, Output::Write(&out), &mut halves)?;
            for index in 0..stack.len() {
                products.push(out.get(index)?);
            }
        }
        Ok(products)
    }

    /// The sum of `x · weightᵀ` over some terms. cuBLAS adds each product to those before it.
    pub(super) fn sum_of_products(&self, terms: &[(&Tensor, Weight)]) -> Result<Tensor> {
        let rights: Option<Vec<Tensor>> = terms.iter().map(|(x, weight)| for_cublas(x, weight)).collect();
        let (Some(rights), [(first, weight), ..]) = (rights, terms) else { return sum_in_turn(self, terms) };
        let sum = self.empty(&[first.dim(0)?, weight.outputs()?], first.dtype())?;
        for (index, ((x, _), right)) in terms.iter().zip(rights).enumerate() {
            let output = if index == 0 { Output::Write(&sum) } else { Output::AddTo(&sum) };
            self.multiply_or_split(x, &[right], output, &mut None)?;
        }
        Ok(sum)
    }

    /// `left · right`, as `dtype`. The sums are in f32, or for f64 in f64.
    pub(super) fn matmul(&self, left: &Tensor, right: &Tensor, dtype: DType) -> Result<Tensor> {
        let out = self.empty(&[left.dim(0)?, right.dim(1)?], dtype)?;
        self.multiply(left, std::slice::from_ref(right), Output::Write(&out))?;
        Ok(out)
    }

    fn split(&self, x: &Tensor) -> Result<Halves> {
        let x = aligned(x)?;
        let high = self.empty(x.dims(), DType::BF16)?;
        let low = self.empty_like(&high)?;
        self.launch("split", x.dtype(), Grid::of_numbers(&x), &[In(&x), Out(&high), Out(&low), Size(x.elem_count())])?;
        Ok(Halves { high, low })
    }

    /// As [`Cuda::multiply`], but f32 times bf16 is two products on tensor cores. `halves` keeps `left` split for the next.
    fn multiply_or_split(
        &self,
        left: &Tensor,
        rights: &[Tensor],
        output: Output,
        halves: &mut Option<Halves>,
    ) -> Result<()> {
        if rights[0].dtype() == left.dtype() {
            return self.multiply(left, rights, output);
        }
        let own = halves.take().map_or_else(|| self.split(left), Ok)?;
        let Halves { high, low } = halves.insert(own);
        let (Output::Write(out) | Output::AddTo(out)) = output;
        self.multiply(low, rights, output)?;
        self.multiply(high, rights, Output::AddTo(out))
    }

    /// `left · right` for each matrix of a stack. BLAS stores by columns, so it is asked for `outᵀ = rightᵀ · leftᵀ`.
    fn multiply(&self, left: &Tensor, rights: &[Tensor], output: Output) -> Result<()> {
        let (Output::Write(out) | Output::AddTo(out)) = output;
        let (rows, depth) = left.dims2()?;
        let columns = rights[0].dim(1)?;
        if rights[0].dim(0)? != depth || !out.dims().ends_with(&[rows, columns]) {
            return Err(failure!("cannot multiply {left:?} by {rights:?} into {out:?}"));
        }
        let a = rights.iter().map(Operand::transpose_of).collect::<Result<_>>()?;
        let b = Operand::transpose_of(left)?;
        let accumulate = matches!(output, Output::AddTo(_));
        // SAFETY: the sizes are the tensors' own. The callers give whole stacks, and have only just made `out` for them.
        unsafe { self.driver.gemm(&Gemm { a, b, c: out, m: columns, n: rows, k: depth, accumulate }) }
    }
}
