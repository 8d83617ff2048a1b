//! Runs the CUDA kernels on the CPU, so that they and the code that launches them can be tested without a GPU.
//!
//! It is stricter than a card. Outputs and shared memory start as NaN. Every buffer ends at a page that cannot be touched,
//! so an access past its end kills the process, as does a misaligned one. emulator.cpp has the threads' schedule.

pub(crate) mod log;
mod owners;
#[cfg(test)]
mod tests;

use std::ffi::{CStr, CString, c_char, c_int};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use candle_core::{DType, Device, Tensor};
use memmap2::MmapMut;
use rayon::prelude::*;

use super::driver::{Argument, Driver, Gemm, Grid, Operand};
use super::linear::are_end_to_end;
use crate::Result;
use crate::error::failure;

/// The most shared memory that a block may have on an H100, in bytes.
pub(crate) const SHARED_MEMORY: usize = 227 << 10;
/// The size of a guard page: a multiple of every system's page size.
const PAGE: usize = 1 << 16;
/// The byte that fills fresh memory. Any float made of it is NaN.
const POISON: u8 = 0xff;

pub(crate) struct Emulator {
    /// The card's number, if it is one of several. It then refuses to read the others' memory.
    pub number: Option<usize>,
    pub shared_memory: usize,
    pub takes_bf16: bool,
    /// A barrier in the kernels' source to skip, to show that the tests fail without it.
    pub skipped_barrier: Option<usize>,
    /// A kernel, or `cuBLAS`, whose outputs are spoilt, to show that the check of a card finds it.
    pub broken: Option<String>,
    pub counts: Arc<Counts>,
}

/// Counts of the calls that a GPU would have received.
#[derive(Default)]
pub(crate) struct Counts {
    /// The number of kernel launches and matrix products.
    pub launches: AtomicUsize,
    pub uploads: AtomicUsize,
}

/// `Call` in emulator.cpp has the same fields.
#[repr(C)]
struct Call {
    kernel: *const c_char,
    arguments: *const u64,
    argument_bytes: usize,
    shared: *mut u8,
    block: u32,
    blocks: u32,
    threads: u32,
    skipped_barrier: c_int,
}

unsafe extern "C" {
    fn chainprobe_emulate_block(call: &Call) -> *const c_char;
    /// How many barriers the kernels' source has.
    #[cfg(test)]
    safe fn chainprobe_emulated_barriers() -> c_int;
    /// The name of a kernel by its number, or null after the last.
    #[cfg(test)]
    safe fn chainprobe_emulated_kernel(number: usize) -> *const c_char;
}

/// A buffer filled with [`POISON`], between two pages that cannot be touched, and flush against the second.
struct Guarded {
    map: MmapMut,
    start: usize,
    length: usize,
}

impl Guarded {
    fn new(length: usize) -> Result<Self> {
        let failed = |cause| failure!("the emulator cannot map {length} bytes: {cause}");
        let end = PAGE + length.next_multiple_of(PAGE);
        let mut map = MmapMut::map_anon(end + PAGE).map_err(failed)?;
        for guard in [0, end] {
            // SAFETY: the page is part of the map, and only `bytes` is lent out, which lies between the guards.
            if unsafe { libc::mprotect(map.as_mut_ptr().add(guard).cast(), PAGE, libc::PROT_NONE) } != 0 {
                return Err(failed(std::io::Error::last_os_error()));
            }
        }
        let mut guarded = Self { map, start: end - length, length };
        guarded.bytes().fill(POISON);
        Ok(guarded)
    }

    fn bytes(&mut self) -> &mut [u8] {
        &mut self.map[self.start..][..self.length]
    }
}

impl Default for Emulator {
    fn default() -> Self {
        Self {
            number: None,
            shared_memory: SHARED_MEMORY,
            takes_bf16: true,
            skipped_barrier: None,
            broken: None,
            counts: Arc::default(),
        }
    }
}

impl Emulator {
    /// The output of a kernel. The broken one's is 5% too large, or in f32 and f64 only 0.1%.
    fn as_given_by(&self, kernel: &str, output: Tensor) -> Result<Tensor> {
        if self.broken.as_deref() != Some(kernel) {
            return Ok(output);
        }
        let factor =
            if matches!(output.dtype(), DType::F32 | DType::F64) && !kernel.ends_with("bf16") { 1.001 } else { 1.05 };
        Ok((output.to_dtype(DType::F64)? * factor)?.to_dtype(output.dtype())?)
    }

    /// Fails unless a kernel could be given this tensor.
    fn require_usable(&self, tensor: &Tensor) -> Result<()> {
        if self.number.is_some_and(|number| owners::of(tensor).into_iter().any(|owner| owner != number)) {
            return Err(failure!("a card was given {tensor:?}, which is in another card's memory"));
        }
        if tensor.is_contiguous() { Ok(()) } else { Err(failure!("{tensor:?} is not contiguous")) }
    }

    fn run_blocks(&self, kernel: &str, grid: Grid, words: &[u64]) -> Result<()> {
        let fault = |cause: &str| failure!("the emulated kernel {kernel} failed: {cause}");
        if grid.blocks == 0 || grid.shared_bytes > self.shared_memory {
            return Err(fault("a GPU would refuse its grid"));
        }
        let name = CString::new(kernel).map_err(|_| fault("there is no such kernel"))?;
        let run = |shared: &mut Result<Guarded>, block: usize| {
            let shared = shared.as_mut().map_err(|error| fault(&error.to_string()))?.bytes();
            shared.fill(POISON);
            let call = Call {
                kernel: name.as_ptr(),
                arguments: words.as_ptr(),
                argument_bytes: size_of_val(words),
                shared: shared.as_mut_ptr(),
                block: block as u32,
                blocks: grid.blocks as u32,
                threads: grid.threads as u32,
                skipped_barrier: self.skipped_barrier.map_or(-1, |barrier| barrier as c_int),
            };
            // SAFETY: the words point into buffers that outlive the call, and no two blocks write the same number.
            let cause = unsafe { chainprobe_emulate_block(&call) };
            if cause.is_null() {
                return Ok(());
            }
            // SAFETY: a cause is a string literal.
            Err(fault(&unsafe { CStr::from_ptr(cause) }.to_string_lossy()))
        };
        (0..grid.blocks).into_par_iter().with_min_len(8).try_for_each_init(|| Guarded::new(grid.shared_bytes), run)
    }
}

impl Driver for Emulator {
    fn device(&self) -> &Device {
        &Device::Cpu
    }

    fn shared_memory(&self) -> usize {
        self.shared_memory
    }

    fn takes_bf16(&self) -> bool {
        self.takes_bf16
    }

    fn holds(&self, x: &Tensor) -> bool {
        self.number.is_none_or(|number| owners::of(x).into_iter().eq([number]))
    }

    fn claim(&self, x: Tensor) -> Result<Tensor> {
        self.number.map_or_else(|| Ok(x.clone()), |number| owners::give(&x, number))
    }

    fn upload(&self, bytes: &[u8], dtype: DType, shape: &[usize]) -> Result<Tensor> {
        self.counts.uploads.fetch_add(1, Ordering::Relaxed);
        let uploaded = Tensor::from_raw_buffer(bytes, dtype, shape, &Device::Cpu)?;
        log::note("upload", [&uploaded]);
        self.claim(uploaded)
    }

    fn upload_stack(&self, parts: &[&[u8]], dtype: DType, shape: &[usize]) -> Result<Tensor> {
        self.upload(&parts.concat(), dtype, &[&[parts.len()], shape].concat())
    }

    unsafe fn launch(&self, kernel: &str, grid: Grid, arguments: &[Argument]) -> Result<()> {
        self.counts.launches.fetch_add(1, Ordering::Relaxed);
        let mut buffers = Vec::new();
        let mut words = Vec::new();
        for &argument in arguments {
            words.push(argument.word(|tensor| {
                self.require_usable(tensor)?;
                let mut buffer = Guarded::new(tensor.elem_count() * tensor.dtype().size_in_bytes())?;
                if let Argument::In(_) = argument {
                    tensor.write_bytes(&mut buffer.bytes())?;
                }
                let address = buffer.bytes().as_mut_ptr().expose_provenance();
                buffers.push((argument, buffer));
                Ok(address as u64)
            })?);
        }
        log::note(
            kernel,
            arguments.iter().filter_map(|argument| match *argument {
                Argument::In(tensor) | Argument::Out(tensor) => Some(tensor),
                _ => None,
            }),
        );
        self.run_blocks(kernel, grid, &words)?;
        for (argument, mut buffer) in buffers {
            if let Argument::Out(out) = argument {
                let written = Tensor::from_raw_buffer(buffer.bytes(), out.dtype(), out.dims(), &Device::Cpu)?;
                out.slice_set(&self.as_given_by(kernel, written)?, 0, 0)?;
            }
        }
        Ok(())
    }

    unsafe fn gemm(&self, gemm: &Gemm) -> Result<()> {
        use DType::{BF16, F32, F64};
        self.counts.launches.fetch_add(1, Ordering::Relaxed);
        let Gemm { ref a, ref b, c, m, n, k, accumulate } = *gemm;
        log::note(
            "cuBLAS",
            accumulate.then_some(c).into_iter().chain(a.iter().map(|a| &a.stored)).chain([&b.stored, c]),
        );
        if !a.windows(2).all(|pair| are_end_to_end(&pair[0].stored, &pair[1].stored)) {
            return Err(failure!("cuBLAS was given matrices that are not stacked"));
        }
        let sums = match (a[0].stored.dtype(), b.stored.dtype(), c.dtype()) {
            (BF16, BF16, BF16 | F32) | (F32, F32, F32) => F32,
            (F64, F64, F64) => F64,
            types => return Err(failure!("cuBLAS has no product of the types {types:?}")),
        };
        let op = |operand: &Operand, rows: usize, columns: usize| -> Result<Tensor> {
            self.require_usable(&operand.stored)?;
            let stored_columns = operand.stored.reshape(((), operand.leading))?.to_dtype(sums)?;
            let matrix = if operand.transposed { stored_columns } else { stored_columns.t()? };
            Ok(matrix.narrow(0, 0, rows)?.narrow(1, 0, columns)?)
        };
        // Stored column by column, the product is its transpose stored row by row.
        let products = a.iter().map(|a| Ok(op(b, k, n)?.t()?.matmul(&op(a, m, k)?.t()?)?));
        let mut product = Tensor::cat(&products.collect::<Result<Vec<_>>>()?, 0)?.reshape(c.shape())?;
        if accumulate {
            product = (product + c.to_dtype(sums)?)?;
        }
        Ok(c.slice_set(&self.as_given_by("cuBLAS", product.to_dtype(c.dtype())?)?, 0, 0)?)
    }
}
