//! Reads tensors as slices of numbers, and fills new ones on all threads.

use std::mem::MaybeUninit;

use candle_core::{CpuStorage, D, Device, Storage, Tensor};
use rayon::prelude::*;

use super::narrow;
use super::simd::vectorised;
use crate::Result;
use crate::error::failure;

/// About how many numbers a thread takes at a time.
const CHUNK: usize = 1 << 14;

pub(super) fn f32_numbers(storage: &Storage) -> Result<&[f32]> {
    match storage {
        Storage::Cpu(CpuStorage::F32(numbers)) => Ok(numbers),
        _ => Err(failure!("the CPU kernels were given a tensor that is not f32 on the CPU")),
    }
}

/// Calls `work` with the numbers of some tensors, as slices.
pub(super) fn with_all_numbers<R>(tensors: &[&Tensor], work: impl FnOnce(Vec<&[f32]>) -> R) -> Result<R> {
    let tensors = tensors.iter().map(|tensor| tensor.contiguous()).collect::<Result<Vec<_>, _>>()?;
    let guards: Vec<_> = tensors.iter().map(Tensor::storage_and_layout).collect();
    let mut slices = Vec::with_capacity(guards.len());
    for (storage, layout) in &guards {
        slices.push(&f32_numbers(storage)?[layout.start_offset()..][..layout.shape().elem_count()]);
    }
    Ok(work(slices))
}

pub(super) fn with_numbers<const N: usize, R>(tensors: [&Tensor; N], work: impl FnOnce([&[f32]; N]) -> R) -> Result<R> {
    with_all_numbers(&tensors, |slices| work(std::array::from_fn(|which| slices[which])))
}

pub(super) fn shaped_like(numbers: Vec<f32>, like: &Tensor) -> Result<Tensor> {
    Ok(Tensor::from_vec(numbers, like.shape(), &Device::Cpu)?)
}

/// `count` rows of `width` numbers, each zeroed and handed to `fill` with its index, on all threads.
pub(super) fn rows(count: usize, width: usize, fill: impl Fn(usize, &mut [f32]) + Sync) -> Vec<f32> {
    let mut out = Vec::with_capacity(count * width);
    let step = (CHUNK / width).max(1);
    let fill_chunk = |(index, chunk): (usize, &mut [MaybeUninit<f32>])| {
        chunk.fill(MaybeUninit::new(0.0));
        // SAFETY: the line above initialised the chunk.
        let chunk = unsafe { chunk.assume_init_mut() };
        vectorised(
            #[inline(always)]
            || {
                // Loops over so short a row are fast only if the compiler knows its length.
                if width == narrow::WIDTH {
                    for (row, out) in chunk.as_chunks_mut::<{ narrow::WIDTH }>().0.iter_mut().enumerate() {
                        fill(index * step + row, out);
                    }
                    return;
                }
                for (row, out) in chunk.chunks_mut(width).enumerate() {
                    fill(index * step + row, out);
                }
            },
        );
    };
    match &mut out.spare_capacity_mut()[..count * width] {
        small if count <= step => fill_chunk((0, small)),
        large => large.par_chunks_mut(step * width).enumerate().for_each(fill_chunk),
    }
    // SAFETY: every chunk was initialised.
    unsafe { out.set_len(count * width) };
    out
}

pub(super) fn zeros(count: usize) -> Vec<f32> {
    let mut out = rows(count.div_ceil(CHUNK), CHUNK, |_, _| {});
    out.truncate(count);
    out
}

/// Maps tensors of one shape to a new tensor of that shape, `width` consecutive numbers at a time.
pub(super) fn map_runs<const N: usize>(
    tensors: [&Tensor; N],
    width: usize,
    map: impl Fn(usize, [&[f32]; N], &mut [f32]) + Sync,
) -> Result<Tensor> {
    let numbers = with_numbers(tensors, |inputs| {
        rows(
            inputs[0].len() / width,
            width,
            #[inline(always)]
            |index, out| map(index, inputs.map(|input| &input[index * width..][..out.len()]), out),
        )
    })?;
    shaped_like(numbers, tensors[0])
}

/// Maps some tensors of one shape number by number.
pub(super) fn map_numbers<const N: usize>(
    tensors: [&Tensor; N],
    map: impl Fn([f32; N]) -> f32 + Sync,
) -> Result<Tensor> {
    map_runs(
        tensors,
        tensors[0].dim(D::Minus1)?,
        #[inline(always)]
        |_, inputs, out| {
            // Groups of a fixed size, copied out first, are what the compiler reliably vectorises.
            let (groups, rest) = out.as_chunks_mut::<16>();
            for (group, out) in groups.iter_mut().enumerate() {
                let mut given = [[0.0; 16]; N];
                let mut mapped = [0.0; 16];
                for (given, input) in given.iter_mut().zip(inputs) {
                    given.copy_from_slice(&input[16 * group..][..16]);
                }
                for i in 0..16 {
                    mapped[i] = map(std::array::from_fn(|which| given[which][i]));
                }
                *out = mapped;
            }
            for (out, i) in rest.iter_mut().zip(16 * groups.len()..) {
                *out = map(std::array::from_fn(|which| inputs[which][i]));
            }
        },
    )
}
