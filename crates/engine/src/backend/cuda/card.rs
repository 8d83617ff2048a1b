//! The calls to the CUDA driver and to cuBLAS. Only a GPU can run this file.
//!
//! All work on a card goes to one stream, from whichever thread, so it runs in the order in which it was asked for.
//! Only the weights of blocks that do not stay on the card come by a second stream, for which the first then waits.

use std::collections::HashMap;
use std::ffi::{c_int, c_longlong};
use std::sync::{Arc, Mutex, OnceLock, PoisonError};

use candle_core::cuda::cudarc::cublas::sys::{
    cublasComputeType_t, cublasGemmAlgo_t, cublasMath_t, cublasOperation_t, cublasSetMathMode, cudaDataType,
};
use candle_core::cuda::cudarc::cublas::{self, CudaBlas};
use candle_core::cuda::cudarc::driver::sys::{
    CUdevice_attribute, CUfunction_attribute, CUmemPool_attribute, cuDriverGetVersion,
};
use candle_core::cuda::cudarc::driver::{
    CudaEvent, CudaFunction, CudaModule, CudaStream, DevicePtr, DeviceRepr, LaunchConfig, PushKernelArg, result,
};
use candle_core::cuda::cudarc::nvrtc::Ptx;
use candle_core::cuda::{CudaDType, CudaStorage, CudaStorageSlice, WrapErr};
use candle_core::{DType, Device, Storage, Tensor};
use half::{bf16, f16};

use super::driver::{Argument, Driver, Gemm, Grid, Operand};
use super::staging::Staging;
use super::versions::{Version, toolkit_version, why_no_kernel_runs};
use super::{Cuda, check};
use crate::error::{failure, without_backtrace};
use crate::model::loaded_once;
use crate::runtime::{BF16_CAPABILITY, Gpu};
use crate::{Result, files};

/// `kernels.cu` as build.rs compiled it: with the bf16 kernels, and for older cards without.
const FATBIN: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/kernels.fatbin"));
const PTX_WITHOUT_BF16: &str = include_str!(concat!(env!("OUT_DIR"), "/kernels-without-bf16.ptx"));

/// The most fields that any kernel's argument struct may have.
const MOST_ARGUMENTS: usize = 24;

pub(crate) struct Card {
    device: Device,
    stream: Arc<CudaStream>,
    blas: Arc<CudaBlas>,
    module: Arc<CudaModule>,
    functions: Mutex<HashMap<String, CudaFunction>>,
    shared_memory: usize,
    takes_bf16: bool,
    in_turn: Staging,
    /// The second stream, once it is needed.
    ahead: OnceLock<Staging>,
    /// An event that passes once the card has done all that came before the last block that was fetched ahead.
    before_last_block: Mutex<Option<CudaEvent>>,
}

pub(crate) fn open(number: usize) -> candle_core::Result<Gpu> {
    let device = Device::new_cuda_with_stream(number)?;
    let cuda = device.as_cuda_device()?;
    // SAFETY: the only work on a second stream is in `Card::fetch`, which orders it by an event of its own.
    unsafe { cuda.disable_event_tracking() };
    let stream = cuda.cuda_stream();
    let capability = stream.context().compute_capability().w()?;
    let most_shared = CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN;
    let shared_memory = stream.context().attribute(most_shared).w()? as usize;

    // candle compiles its kernels when they are first used, so one is tried now, and not in the middle of a run.
    if let Err(error) = Tensor::new(&[4f32], &device)?.sqrt().and_then(|root| root.to_vec1::<f32>()) {
        let cause = without_backtrace(&error).to_string();
        let toolkit = toolkit_version(PTX_WITHOUT_BF16);
        candle_core::bail!("{}", why_no_kernel_runs(&cause, capability, driver_version()?, toolkit));
    }
    Ok(Gpu { device, capability, shared_memory, fault })
}

/// The newest version of CUDA that the driver supports.
fn driver_version() -> candle_core::Result<Version> {
    let mut version = 0;
    // SAFETY: the driver only writes the number.
    unsafe { cuDriverGetVersion(&raw mut version) }.result().w()?;
    Ok((version / 1000, version % 1000 / 10))
}

/// What is wrong with the CUDA kernels on a card, if anything. They are checked once for each build, card and driver.
fn fault(gpu: &Gpu) -> Option<String> {
    let setup = || -> candle_core::Result<String> {
        let stream = gpu.device.as_cuda_device()?.cuda_stream();
        // A driver's releases share a version of CUDA. On Linux this file tells them apart.
        let release = std::fs::read_to_string("/proc/driver/nvidia/version").unwrap_or_default();
        Ok(format!("{} {:?} {:?} {release}", env!("BUILT_AT"), stream.context().uuid().w()?.bytes, driver_version()?))
    };
    let dtypes = if gpu.capability >= BF16_CAPABILITY { &[DType::F32, DType::BF16][..] } else { &[DType::F32] };
    let check = || match Card::new(gpu) {
        Ok(card) => check::first_fault(&Cuda::new(card), dtypes),
        Err(error) => Some(format!("they cannot be loaded: {error}")),
    };
    match setup() {
        Ok(setup) => check::remembered(&files::own_cache().join("cards"), &setup, check),
        Err(_) => check(),
    }
}

/// What the card has free, in bytes, once the memory pool has given back all that no tensor uses.
pub(crate) fn free_memory(device: &Device) -> Result<u64> {
    let stream = device.as_cuda_device()?.cuda_stream();
    let context = stream.context();
    context.synchronize().w()?;
    if context.has_async_alloc() {
        // SAFETY: the device is open, and its default pool is never destroyed.
        unsafe { result::mem_pool::trim_to(result::device::get_default_mem_pool(context.cu_device()).w()?, 0) }.w()?;
    }
    Ok(context.mem_get_info().w()?.0 as u64)
}

impl Card {
    pub fn new(gpu: &Gpu) -> Result<Self> {
        let cuda = gpu.device.as_cuda_device()?;
        let stream = cuda.cuda_stream();
        let context = stream.context();
        let takes_bf16 = gpu.capability >= BF16_CAPABILITY;
        let kernels = if takes_bf16 { Ptx::from_binary(FATBIN.to_vec()) } else { PTX_WITHOUT_BF16.into() };
        let module = context.load_module(kernels).w()?;

        // By default the pool gives its free memory back at each synchronisation, and must then map it again.
        if context.has_async_alloc() {
            let threshold = CUmemPool_attribute::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD;
            let mut kept = u64::MAX;
            // SAFETY: the device is open, and this attribute is a u64.
            unsafe {
                let pool = result::device::get_default_mem_pool(context.cu_device()).w()?;
                result::mem_pool::set_attribute(pool, threshold, (&raw mut kept).cast()).w()?;
            }
        }

        // By default cuBLAS may add up the parts of a bf16 product in bf16.
        let blas = cuda.cublas_handle();
        let in_f32 = cublasMath_t::CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION;
        // SAFETY: the handle is alive.
        unsafe { cublasSetMathMode(*blas.handle(), in_f32) }.result().w()?;

        Ok(Self {
            device: gpu.device.clone(),
            in_turn: Staging::new(stream.clone())?,
            stream,
            blas,
            module,
            functions: Mutex::default(),
            shared_memory: gpu.shared_memory,
            takes_bf16,
            ahead: OnceLock::new(),
            before_last_block: Mutex::default(),
        })
    }

    fn function(&self, name: &str) -> Result<CudaFunction> {
        let mut functions = self.functions.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(function) = functions.get(name) {
            return Ok(function.clone());
        }
        let function = self.module.load_function(name).w()?;
        let most_shared = CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
        function.set_attribute(most_shared, self.shared_memory as i32).w()?;
        functions.insert(name.into(), function.clone());
        Ok(function)
    }

    /// Allocates and fills a tensor on the second stream, and hands it over to the first.
    fn fetch<T: CudaDType + DeviceRepr>(&self, bytes: &[u8], shape: &[usize]) -> Result<Tensor> {
        let ahead = loaded_once(&self.ahead, || Staging::new(self.stream.context().new_stream().w()?))?;
        let count: usize = shape.iter().product();
        let bytes = &bytes[..count * size_of::<T>()];
        // SAFETY: the copy below fills it, ahead of anything that can read it.
        let memory = unsafe { ahead.stream.alloc::<T>(count) }.w()?;
        // SAFETY: the memory is that large, and was allocated on this stream.
        unsafe { ahead.send(bytes, memory.device_ptr(&ahead.stream).0) }?;
        self.stream.join(&ahead.stream).w()?;
        // SAFETY: the first stream now waits for the copy, before it uses the memory or frees it.
        let numbers = unsafe { self.stream.upgrade_device_ptr::<T>(memory.leak(), count) };
        let storage = CudaStorage::wrap_cuda_slice(numbers, self.device.as_cuda_device()?.clone());
        Ok(Tensor::from((Storage::Cuda(storage), shape)))
    }

    /// Where a tensor's first number is on the card.
    fn address(&self, tensor: &Tensor) -> Result<u64> {
        let (storage, layout) = tensor.storage_and_layout();
        let misplaced = || failure!("the CUDA kernels were given {tensor:?}");
        let (Storage::Cuda(storage), true) = (&*storage, self.holds(tensor)) else { return Err(misplaced()) };
        let (start, _) = match &storage.slice {
            CudaStorageSlice::U32(slice) => slice.device_ptr(&self.stream),
            CudaStorageSlice::BF16(slice) => slice.device_ptr(&self.stream),
            CudaStorageSlice::F16(slice) => slice.device_ptr(&self.stream),
            CudaStorageSlice::F32(slice) => slice.device_ptr(&self.stream),
            CudaStorageSlice::F64(slice) => slice.device_ptr(&self.stream),
            _ => return Err(misplaced()),
        };
        Ok(start + (layout.start_offset() * tensor.dtype().size_in_bytes()) as u64)
    }
}

impl Driver for Card {
    fn device(&self) -> &Device {
        &self.device
    }

    fn shared_memory(&self) -> usize {
        self.shared_memory
    }

    fn takes_bf16(&self) -> bool {
        self.takes_bf16
    }

    fn upload(&self, bytes: &[u8], dtype: DType, shape: &[usize]) -> Result<Tensor> {
        Ok(self.upload_stack(&[bytes], dtype, shape)?.reshape(shape)?)
    }

    fn upload_stack(&self, parts: &[&[u8]], dtype: DType, shape: &[usize]) -> Result<Tensor> {
        // SAFETY: the copies below fill it, ahead of anything that can read it.
        let stack = unsafe { Tensor::empty([&[parts.len()], shape].concat(), dtype, &self.device) }?;
        let length = shape.iter().product::<usize>() * dtype.size_in_bytes();
        for (index, bytes) in parts.iter().enumerate() {
            // SAFETY: the stack has room for every part, and was allocated on this stream.
            unsafe { self.in_turn.send(&bytes[..length], self.address(&stack)? + (index * length) as u64) }?;
        }
        Ok(stack)
    }

    fn upload_ahead(&self, bytes: &[u8], dtype: DType, shape: &[usize]) -> Result<Tensor> {
        match dtype {
            _ if !self.stream.context().has_async_alloc() => self.upload(bytes, dtype, shape),
            DType::BF16 => self.fetch::<bf16>(bytes, shape),
            DType::F16 => self.fetch::<f16>(bytes, shape),
            DType::F32 => self.fetch::<f32>(bytes, shape),
            _ => self.upload(bytes, dtype, shape),
        }
    }

    fn wait_for_room(&self) -> Result<()> {
        let now = self.stream.record_event(None).w()?;
        let earlier = self.before_last_block.lock().unwrap_or_else(PoisonError::into_inner).replace(now);
        Ok(earlier.map_or(Ok(()), |event| event.synchronize()).w()?)
    }

    unsafe fn launch(&self, kernel: &str, grid: Grid, arguments: &[Argument]) -> Result<()> {
        let mut words = [0u64; MOST_ARGUMENTS];
        for (index, argument) in arguments.iter().enumerate() {
            words[index] = argument.word(|tensor| self.address(tensor))?;
        }
        let config = LaunchConfig {
            grid_dim: (grid.blocks as u32, 1, 1),
            block_dim: (grid.threads as u32, 1, 1),
            shared_mem_bytes: grid.shared_bytes as u32,
        };
        self.stream.context().bind_to_thread().w()?;
        // SAFETY: the caller vouches for the arguments. The driver reads only as many words as the kernel takes.
        unsafe { self.stream.launch_builder(&self.function(kernel)?).arg(&words).launch(config) }.w()?;
        Ok(())
    }

    unsafe fn gemm(&self, gemm: &Gemm) -> Result<()> {
        let Gemm { a: stack, b, c, m, n, k, accumulate } = gemm;
        let Some(a) = stack.first() else { return Ok(()) };
        let op = |operand: &Operand| match operand.transposed {
            true => cublasOperation_t::CUBLAS_OP_T,
            false => cublasOperation_t::CUBLAS_OP_N,
        };
        let kind = |tensor: &Tensor| match tensor.dtype() {
            DType::BF16 => cudaDataType::CUDA_R_16BF,
            DType::F64 => cudaDataType::CUDA_R_64F,
            _ => cudaDataType::CUDA_R_32F,
        };
        // cuBLAS's factors, alpha for the product and beta for what `c` holds, have the type of the sums.
        let in_f32 = [1.0, f32::from(*accumulate)];
        let in_f64 = [1.0, f64::from(*accumulate)];
        let (sums, [alpha, beta]) = match c.dtype() {
            DType::F64 => (cublasComputeType_t::CUBLAS_COMPUTE_64F, in_f64.each_ref().map(untyped)),
            _ => (cublasComputeType_t::CUBLAS_COMPUTE_32F, in_f32.each_ref().map(untyped)),
        };
        self.stream.context().bind_to_thread().w()?;
        // SAFETY: the caller vouches for the sizes.
        let status = unsafe {
            cublas::result::gemm_strided_batched_ex(
                *self.blas.handle(),
                op(a),
                op(b),
                *m as c_int,
                *n as c_int,
                *k as c_int,
                alpha,
                self.address(&a.stored)? as _,
                kind(&a.stored),
                a.leading as c_int,
                (m * k) as c_longlong,
                self.address(&b.stored)? as _,
                kind(&b.stored),
                b.leading as c_int,
                0, // Every product has the same `b`.
                beta,
                self.address(c)? as _,
                kind(c),
                *m as c_int,
                (m * n) as c_longlong,
                stack.len() as c_int,
                sums,
                cublasGemmAlgo_t::CUBLAS_GEMM_DFALT,
            )
        };
        Ok(status.w()?)
    }
}

impl Drop for Card {
    /// Releases the memory pool's unused memory.
    fn drop(&mut self) {
        let _ = free_memory(&self.device);
    }
}

fn untyped<T>(number: &T) -> *const std::ffi::c_void {
    std::ptr::from_ref(number).cast()
}
