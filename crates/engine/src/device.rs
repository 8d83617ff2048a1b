//! Where a model runs, and in what precision.

use std::fmt;
use std::str::FromStr;

use candle_core::DType;
use serde::{Deserialize, Serialize};
use strum::{EnumMessage, VariantArray};

use crate::checkpoint::Precision;
use crate::error::input;
use crate::{Error, Result};

/// How to run a model. Start from `Options::default()`, which chooses everything.
#[derive(Debug, Clone, Default)]
#[non_exhaustive]
pub struct Options {
    /// Where to run.
    pub device: Device,
    /// The precision of the arithmetic. By default it is fine enough for patching and for gradients: f32 on the CPU, and on
    /// CUDA [`Dtype::Split`], or f32 for Pythia and on a card that has no bf16.
    pub dtype: Option<Dtype>,
    /// Bytes of memory to use on the device, mapped weights not counted. By default half of the machine's, or on CUDA
    /// nine tenths of what the card has free.
    pub memory: Option<u64>,
    /// Which kernels do the arithmetic.
    pub kernels: Kernels,
}

/// A set of kernels. All give the same numbers, up to rounding.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, VariantArray, EnumMessage)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Kernels {
    /// The kernels tuned for the device; for bf16 on a CPU without AVX512-BF16, the portable ones
    #[default]
    Auto,
    /// Plain tensor operations, on any device
    Portable,
    /// The kernels tuned for CUDA; on the CPU they need the feature emulate-cuda, and are slow
    Cuda,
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

/// The precision of a model's arithmetic. An adapter, norms and softmax are f32 in each.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, VariantArray, EnumMessage)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Dtype {
    /// 32-bit floats
    #[serde(alias = "float32")]
    F32,
    /// 16-bit brain floats
    #[serde(alias = "bfloat16")]
    Bf16,
    /// 32-bit activations against weights that stay in bf16, on tensor cores
    Split,
}

impl Dtype {
    /// The type in which a weight matrix is kept on the device. `split` never rounds a weight.
    pub(super) fn of_weights(self, stored: Precision) -> DType {
        match (self, stored) {
            (Self::Bf16, _) | (Self::Split, Precision::Bf16) => DType::BF16,
            _ => DType::F32,
        }
    }
}

/// The type of the activations, except in the CPU's own kernels, whose activations are always f32.
impl From<Dtype> for DType {
    fn from(dtype: Dtype) -> Self {
        match dtype {
            Dtype::F32 | Dtype::Split => Self::F32,
            Dtype::Bf16 => Self::BF16,
        }
    }
}

impl fmt::Display for Dtype {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::F32 => "f32",
            Self::Bf16 => "bf16",
            Self::Split => "split",
        })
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

impl Serialize for Device {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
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
                .ok_or_else(|| input!("it must be auto, cpu, cuda or cuda:N")),
        }
    }
}
