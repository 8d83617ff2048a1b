//! Where a model runs, and in what precision.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::error::{input, without_backtrace};
use crate::{Error, Result};

/// How to run a model. Start from `Options::default()`, which chooses everything.
#[derive(Debug, Clone, Default)]
#[non_exhaustive]
pub struct Options {
    /// Where to run.
    pub device: Device,
    /// The precision of the arithmetic. By default f32 on the CPU and bf16 on CUDA.
    pub dtype: Option<Dtype>,
    /// Bytes of memory to use on the device, mapped weights not counted. By default half of the machine's, or on CUDA
    /// nine tenths of what the card has free.
    pub memory: Option<u64>,
    /// Use the portable kernels on the CPU too. CUDA, and any precision but f32, always use them.
    pub portable: bool,
}

/// A processor. It parses from and prints as `auto`, `cpu`, `cuda` or `cuda:N`.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Device {
    /// The first GPU, if this build has CUDA and there is one, and otherwise the CPU.
    #[default]
    Auto,
    /// The CPU.
    Cpu,
    /// An NVIDIA GPU, by its number.
    Cuda(usize),
}

/// The precision of a model's arithmetic. An adapter, norms and softmax are f32 in either.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Dtype {
    /// 32-bit floats
    #[value(alias = "float32")]
    F32,
    /// 16-bit brain floats
    #[value(alias = "bfloat16")]
    Bf16,
}

impl Options {
    /// These options with the device and the precision chosen.
    pub(crate) fn resolve(&self) -> Result<(Device, Dtype)> {
        let device = match self.device {
            Device::Auto if Device::Cuda(0).open().is_ok() => Device::Cuda(0),
            Device::Auto => Device::Cpu,
            chosen => chosen.open().map(|_| chosen)?,
        };
        Ok((device, self.dtype.unwrap_or(if device == Device::Cpu { Dtype::F32 } else { Dtype::Bf16 })))
    }
}

impl Device {
    pub(super) fn open(self) -> Result<candle_core::Device> {
        match self {
            Self::Auto | Self::Cpu => Ok(candle_core::Device::Cpu),
            Self::Cuda(_) if !cfg!(feature = "cuda") => Err(input!(
                "--device {self}: this build has no CUDA; install the CUDA toolkit and build with \
                 `cargo build --release --features cuda`"
            )),
            Self::Cuda(number) => candle_core::Device::new_cuda(number)
                .map_err(|e| input!("--device {self} cannot be opened: {}", without_backtrace(&e))),
        }
    }
}

/// The default budget. On the CPU it does not depend on what else is running, so that runs repeat exactly.
pub(super) fn default_memory(device: &candle_core::Device) -> Result<u64> {
    #[cfg(feature = "cuda")]
    if let candle_core::Device::Cuda(card) = device {
        let unknown = |e| Error::Failure(format!("cannot ask the GPU for its free memory: {e}"));
        card.cuda_stream().context().bind_to_thread().map_err(unknown)?;
        let (free, _) = candle_core::cuda::cudarc::driver::result::mem_get_info().map_err(unknown)?;
        return Ok(free as u64 / 10 * 9);
    }
    debug_assert!(device.is_cpu());
    let mut system = sysinfo::System::new();
    system.refresh_memory();
    let limit = system.cgroup_limits().map_or(u64::MAX, |limits| limits.total_memory);
    Ok((system.total_memory().min(limit) / 2).max(500_000_000))
}

impl From<Dtype> for candle_core::DType {
    fn from(dtype: Dtype) -> Self {
        match dtype {
            Dtype::F32 => Self::F32,
            Dtype::Bf16 => Self::BF16,
        }
    }
}

impl fmt::Display for Dtype {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(candle_core::DType::from(*self).as_str())
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Auto => f.write_str("auto"),
            Self::Cpu => f.write_str("cpu"),
            Self::Cuda(number) => write!(f, "cuda:{number}"),
        }
    }
}

impl FromStr for Device {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match text.to_lowercase().as_str() {
            "auto" => Ok(Self::Auto),
            "cpu" => Ok(Self::Cpu),
            "cuda" => Ok(Self::Cuda(0)),
            other => (other.strip_prefix("cuda:").and_then(|number| number.parse().ok()).map(Self::Cuda))
                .ok_or_else(|| input!("{text:?} is not auto, cpu, cuda or cuda:N")),
        }
    }
}
