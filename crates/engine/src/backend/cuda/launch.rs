//! What every launch needs: checked inputs, an output, a grid, and lists of rows on the device.

use candle_core::{DType, Tensor};

use super::Cuda;
use super::driver::Argument::{self, In, Out, Size};
use super::driver::Grid;
use crate::Result;
use crate::error::failure;
use crate::layout::NONE;

pub(super) const WARP: usize = 32;
/// The threads of a block. It mirrors `THREADS` in kernels.cu.
const THREADS: usize = 128;
/// The numbers that a thread of an elementwise kernel takes at once, and the most that any thread loads at once.
const PACK: usize = 4;
const LARGEST_PACK: usize = 8;

impl Grid {
    pub(super) fn of_threads(count: usize) -> Self {
        Self { blocks: count.div_ceil(THREADS), threads: THREADS, shared_bytes: 0 }
    }

    /// The grid for a kernel that calls `for_each_pack` on this many numbers.
    pub(super) fn of_packs(numbers: usize) -> Self {
        Self::of_threads(numbers.div_ceil(PACK))
    }

    /// The grid for a kernel that calls `for_each_pack` on its output.
    pub(super) fn of_numbers(out: &Tensor) -> Self {
        Self::of_packs(out.elem_count())
    }
}

/// `x`, contiguous and starting at a whole pack.
pub(super) fn aligned(x: &Tensor) -> Result<Tensor> {
    if x.is_contiguous() && x.layout().start_offset().is_multiple_of(LARGEST_PACK) {
        return Ok(x.clone());
    }
    Ok(x.force_contiguous()?)
}

/// As [`aligned`], for an input that a kernel takes to have the shape and the type of another.
pub(super) fn alike(x: &Tensor, other: &Tensor) -> Result<Tensor> {
    if x.dims() != other.dims() || x.dtype() != other.dtype() {
        return Err(failure!("a CUDA kernel was given {x:?} beside {other:?}"));
    }
    aligned(x)
}

/// Fails if a row number is not under `total`, since the kernels do not check it.
pub(super) fn check_rows(rows: &[u32], total: usize) -> Result<()> {
    match rows.iter().find(|&&row| row as usize >= total) {
        Some(row) => Err(failure!("a CUDA kernel was asked for row {row} of {total}")),
        None => Ok(()),
    }
}

/// For each row of a sum, the rows that are added into it: `sources[starts[row]..starts[row + 1]]`, rising.
pub(super) struct Sources {
    starts: Tensor,
    sources: Tensor,
}

impl Sources {
    /// Builds the lists for a sum of `total` rows, to which row `i` is added at `targets[i]`, unless that is [`NONE`].
    pub fn of(cuda: &Cuda, targets: &[u32], total: usize) -> Result<Self> {
        let used = || (0u32..).zip(targets).filter(|&(_, &target)| target != NONE);
        let mut starts = vec![0u32; total + 1];
        for (_, &target) in used() {
            starts[target as usize + 1] += 1;
        }
        for row in 0..total {
            starts[row + 1] += starts[row];
        }
        let mut next = starts.clone();
        let mut sources = vec![0; starts[total] as usize];
        for (source, &target) in used() {
            sources[next[target as usize] as usize] = source;
            next[target as usize] += 1;
        }
        let [starts, sources] = cuda.upload_lists([&starts, &sources])?;
        Ok(Self { starts, sources })
    }
}

impl Cuda {
    /// Runs the kernel `name` for inputs of type `dtype`.
    pub(super) fn launch(&self, name: &str, dtype: DType, grid: Grid, arguments: &[Argument]) -> Result<()> {
        if grid.blocks == 0 {
            return Ok(());
        }
        // SAFETY: this module's callers take every size from the tensors themselves or check it against them, and give
        // only new tensors as outputs. The emulator runs each launch with guards around its buffers.
        unsafe { self.driver.launch(&format!("{name}_{}", dtype.as_str()), grid, arguments) }
    }

    /// An uninitialised tensor for a kernel's output.
    pub(super) fn empty(&self, shape: &[usize], dtype: DType) -> Result<Tensor> {
        // SAFETY: a kernel writes all of an output before it is read.
        self.driver.claim(unsafe { Tensor::empty(shape, dtype, self.driver.device()) }?)
    }

    pub(super) fn empty_like(&self, x: &Tensor) -> Result<Tensor> {
        self.empty(x.dims(), x.dtype())
    }

    pub(super) fn upload_list(&self, list: &[u32]) -> Result<Tensor> {
        self.driver.upload(bytemuck::cast_slice(list), DType::U32, &[list.len()])
    }

    /// Sends some lists in one upload.
    pub(super) fn upload_lists<const N: usize>(&self, lists: [&[u32]; N]) -> Result<[Tensor; N]> {
        let joined = self.upload_list(&lists.concat())?;
        let mut parts = lists.map(|_| joined.clone());
        let mut start = 0;
        for (part, list) in parts.iter_mut().zip(lists) {
            *part = joined.narrow(0, start, list.len())?;
            start += list.len();
        }
        Ok(parts)
    }

    /// The listed rows of `x`, with zeros for [`NONE`].
    pub(super) fn gather(&self, x: &Tensor, rows: &Tensor) -> Result<Tensor> {
        let x = aligned(x)?;
        let width = x.dim(1)?;
        let out = self.empty(&[rows.elem_count(), width], x.dtype())?;
        let arguments = [In(&x), In(rows), Out(&out), Size(out.elem_count()), Size(width)];
        self.launch("gather", x.dtype(), Grid::of_numbers(&out), &arguments)?;
        Ok(out)
    }

    /// Sums the rows of `x`, `[rows, heads, padded]`, by `sources` into `[total, heads · head_dim]`, without padding.
    pub(super) fn sum_rows(&self, x: &Tensor, sources: &Sources, head_dim: usize, dtype: DType) -> Result<Tensor> {
        let (_, heads, padded) = x.dims3()?;
        let out = self.empty(&[sources.starts.elem_count() - 1, heads * head_dim], dtype)?;
        let arguments = [
            In(x),
            In(&sources.starts),
            In(&sources.sources),
            Out(&out),
            Size(out.elem_count()),
            Size(heads),
            Size(head_dim),
            Size(padded),
        ];
        let kernel = if dtype == x.dtype() { "sum_rows" } else { "sum_rows_and_round" };
        self.launch(kernel, x.dtype(), Grid::of_numbers(&out), &arguments)?;
        Ok(out)
    }
}
