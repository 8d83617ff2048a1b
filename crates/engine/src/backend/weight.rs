//! A weight matrix, and its way from the checkpoint's file to a device.

use std::ops::Range;

use candle_core::{DType, Tensor};
use rayon::prelude::*;

use super::Backend;
use crate::checkpoint::{Matrix, Precision};
use crate::{Dtype, Result};

/// A weight matrix `[out, in]`, memory-mapped from its file or loaded on the device.
#[derive(Clone)]
pub(crate) enum Weight {
    Mapped(Matrix),
    Loaded(Tensor),
}

/// When a weight goes to the device: after the work that has been asked for, or [beside it](Backend::upload_ahead).
#[derive(Clone, Copy)]
pub(crate) enum Copying {
    InTurn,
    Ahead,
}

impl Weight {
    pub fn t(&self) -> Result<Self> {
        Ok(match self {
            Self::Mapped(matrix) => Self::Mapped(matrix.t()),
            Self::Loaded(tensor) => Self::Loaded(tensor.t()?),
        })
    }

    pub fn outputs(&self) -> Result<usize> {
        Ok(match self {
            Self::Mapped(matrix) => matrix.rows,
            Self::Loaded(tensor) => tensor.dim(0)?,
        })
    }

    /// The rows of the matrix for some of its outputs, without a copy.
    pub fn narrow(&self, outputs: Range<usize>) -> Result<Self> {
        Ok(match self {
            Self::Mapped(matrix) => Self::Mapped(matrix.narrow(outputs)),
            Self::Loaded(tensor) => Self::Loaded(tensor.narrow(0, outputs.start, outputs.len())?),
        })
    }

    pub fn in_f32(&self, backend: &dyn Backend) -> Result<Tensor> {
        match self {
            Self::Mapped(matrix) => upload(backend, matrix, DType::F32, Copying::InTurn),
            Self::Loaded(tensor) => backend.convert(&tensor.contiguous()?, DType::F32),
        }
    }

    /// A copy on the backend's device, for arithmetic in `dtype`.
    pub fn load(&self, backend: &dyn Backend, dtype: Dtype, copying: Copying) -> Result<Self> {
        Ok(match self {
            Self::Mapped(matrix) => Self::Loaded(upload(backend, matrix, dtype.of_weights(matrix.precision), copying)?),
            loaded => loaded.clone(),
        })
    }

    /// Loads each weight in place. Neighbours of one shape, such as an MLP's gate and up, are [stacked](Backend::upload_stack).
    pub fn load_all(weights: &mut [&mut Self], backend: &dyn Backend, dtype: Dtype, copying: Copying) -> Result<()> {
        let stackable = |weight: &Self| match copying {
            Copying::InTurn => {
                weight.as_it_is_used(dtype).map(|matrix| (matrix.rows, matrix.columns, matrix.precision))
            }
            Copying::Ahead => None,
        };
        for alike in weights.chunk_by_mut(|a, b| stackable(a).is_some() && stackable(a) == stackable(b)) {
            let loaded = match stackable(alike[0]) {
                None => vec![alike[0].load(backend, dtype, copying)?],
                Some((rows, columns, precision)) => {
                    let packed: Vec<_> =
                        alike.iter().filter_map(|weight| weight.as_it_is_used(dtype)).map(Matrix::packed).collect();
                    let parts: Vec<&[u8]> = packed.iter().map(AsRef::as_ref).collect();
                    let stack = backend.upload_stack(&parts, dtype.of_weights(precision), &[rows, columns])?;
                    stack.into_iter().map(Self::Loaded).collect()
                }
            };
            alike.iter_mut().zip(loaded).for_each(|(weight, loaded)| **weight = loaded);
        }
        Ok(())
    }

    /// The mapped matrix, if arithmetic in `dtype` uses it just as it is stored: neither converted nor transposed.
    fn as_it_is_used(&self, dtype: Dtype) -> Option<&Matrix> {
        let Self::Mapped(matrix) = self else { return None };
        let types = (matrix.precision, dtype.of_weights(matrix.precision));
        let is_unconverted = matches!(types, (Precision::Bf16, DType::BF16) | (Precision::F32, DType::F32));
        (is_unconverted && !matrix.transposed).then_some(matrix)
    }
}

/// Copies a matrix to the device as it is stored, and converts it there. FP8 goes in f32, with its scales applied.
pub(super) fn upload(backend: &dyn Backend, matrix: &Matrix, dtype: DType, copying: Copying) -> Result<Tensor> {
    if matrix.transposed {
        return Ok(upload(backend, &matrix.t(), dtype, copying)?.t()?);
    }
    let send = |bytes: &[u8], stored: DType| match copying {
        // The budget has room for one block to wait, at no more than the size in which it is used.
        Copying::Ahead if stored.size_in_bytes() <= dtype.size_in_bytes() => {
            backend.upload_ahead(bytes, stored, &[matrix.rows, matrix.columns])
        }
        _ => backend.upload(bytes, stored, &[matrix.rows, matrix.columns]),
    };
    let sent = match matrix.precision {
        Precision::Bf16 => send(&matrix.packed(), DType::BF16),
        Precision::F16 => send(&matrix.packed(), DType::F16),
        Precision::F32 => send(&matrix.packed(), DType::F32),
        Precision::Fp8 => {
            let mut numbers = vec![0f32; matrix.rows * matrix.columns];
            numbers.par_chunks_mut(matrix.columns).enumerate().for_each(|(row, out)| matrix.read_row(row, out));
            send(bytemuck::cast_slice(&numbers), DType::F32)
        }
    };
    backend.convert(&sent?, dtype)
}
