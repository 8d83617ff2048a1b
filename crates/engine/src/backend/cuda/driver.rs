//! All that the CUDA kernel set asks of a GPU, which is also all that the emulator stands in for.

use candle_core::{DType, Device, Tensor};

use crate::Result;

pub(crate) trait Driver: Send + Sync {
    /// The device on which the driver's tensors live.
    fn device(&self) -> &Device;

    /// The most shared memory that a block may ask for, in bytes.
    fn shared_memory(&self) -> usize;

    /// Whether the card's tensor cores take bf16.
    fn takes_bf16(&self) -> bool;

    /// Whether a tensor is in this card's memory.
    fn holds(&self, x: &Tensor) -> bool {
        x.device().same_device(self.device())
    }

    /// Is shown each new tensor on the card. Emulated cards share one device, and need this to tell whose a tensor is.
    fn claim(&self, x: Tensor) -> Result<Tensor> {
        Ok(x)
    }

    fn upload(&self, bytes: &[u8], dtype: DType, shape: &[usize]) -> Result<Tensor>;

    /// Uploads some tensors of one shape as one, `[parts, shape...]`.
    fn upload_stack(&self, parts: &[&[u8]], dtype: DType, shape: &[usize]) -> Result<Tensor>;

    /// [`Backend::upload_ahead`](crate::backend::Backend::upload_ahead).
    fn upload_ahead(&self, bytes: &[u8], dtype: DType, shape: &[usize]) -> Result<Tensor> {
        self.upload(bytes, dtype, shape)
    }

    /// [`Backend::wait_for_room`](crate::backend::Backend::wait_for_room).
    fn wait_for_room(&self) -> Result<()> {
        Ok(())
    }

    /// # Safety
    ///
    /// The arguments must be the fields of the kernel's struct, in order, and each tensor must be contiguous and as
    /// large as the kernel takes it to be. Nothing else may use an output yet.
    unsafe fn launch(&self, kernel: &str, grid: Grid, arguments: &[Argument]) -> Result<()>;

    /// # Safety
    ///
    /// Each tensor must be contiguous and as large as the sizes imply, and each `a` must start where the one before ends.
    /// Nothing else may use `c` yet.
    unsafe fn gemm(&self, gemm: &Gemm) -> Result<()>;
}

#[derive(Clone, Copy)]
pub(crate) struct Grid {
    pub blocks: usize,
    pub threads: usize,
    pub shared_bytes: usize,
}

/// One field of a kernel's struct.
#[derive(Clone, Copy)]
pub(crate) enum Argument<'a> {
    In(&'a Tensor),
    /// An output tensor, all of which the kernel writes.
    Out(&'a Tensor),
    Null,
    Size(usize),
    Real(f32),
}

/// `c = op(a) · op(b)` as BLAS states it, with matrices stored column by column: `c` is `m` by `n`, and `k` is summed.
/// There is such a product for each `a`, and they lie end to end in `c`.
pub(crate) struct Gemm<'a> {
    pub a: Vec<Operand>,
    pub b: Operand,
    pub c: &'a Tensor,
    pub m: usize,
    pub n: usize,
    pub k: usize,
    /// Whether the product is added to what `c` holds.
    pub accumulate: bool,
}

pub(crate) struct Operand {
    pub stored: Tensor,
    /// Whether `op` in [`Gemm`] transposes the operand.
    pub transposed: bool,
    /// BLAS's leading dimension: how many numbers apart the stored columns start.
    pub leading: usize,
}

impl Argument<'_> {
    /// The argument's eight bytes in the kernel's struct.
    pub fn word(self, address: impl FnOnce(&Tensor) -> Result<u64>) -> Result<u64> {
        match self {
            Self::In(tensor) | Self::Out(tensor) => address(tensor),
            Self::Null => Ok(0),
            Self::Size(size) => Ok(size as u64),
            Self::Real(real) => Ok(real.to_bits().into()),
        }
    }
}
