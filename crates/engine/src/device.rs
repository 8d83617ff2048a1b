//! Where a model runs, and in what precision.

use std::fmt;
use std::str::FromStr;

use candle_core::DType;
use serde::{Deserialize, Serialize};
use strum::{EnumMessage, VariantArray};

use crate::checkpoint::Precision;
use crate::error::{input, require};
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
    /// nine tenths of what the card has free. With several cards it is for each, and the default follows the fullest.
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

/// A processor. It parses from and prints as `auto`, `cpu`, `cuda`, `cuda:N`, or a list such as `cuda:0,1`.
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
    /// Several NVIDIA GPUs, among which the model's blocks are divided.
    Several(Cards),
    /// Several cards that are emulated on the CPU, for tests of [`Kernels::Cuda`]. It is written as `cpu:0,1`.
    Emulated(Cards),
}

/// The numbers of two or more cards. Parse a [`Device`] to get some.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Cards {
    /// A bit for each card.
    bits: u64,
}

impl Device {
    /// Whether the arithmetic is done by the host's processor.
    pub fn is_cpu(self) -> bool {
        matches!(self, Self::Cpu | Self::Emulated(_))
    }

    /// The numbers of the cards that are named, in rising order.
    pub(super) fn cards(self) -> Vec<usize> {
        match self {
            Self::Auto | Self::Cpu => Vec::new(),
            Self::Cuda(number) => vec![number],
            Self::Several(Cards { bits }) | Self::Emulated(Cards { bits }) => {
                (0..u64::BITS as usize).filter(|number| bits >> number & 1 == 1).collect()
            }
        }
    }
}

impl Cards {
    fn of(numbers: &[usize]) -> Result<Self> {
        let mut bits = 0u64;
        for &number in numbers {
            require!(number < u64::BITS as usize, "a list of cards takes numbers up to 63");
            require!(bits >> number & 1 == 0, "it names card {number} twice");
            bits |= 1 << number;
        }
        Ok(Self { bits })
    }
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
        let numbers = self.cards().iter().map(usize::to_string).collect::<Vec<_>>().join(",");
        match self {
            Self::Auto => f.write_str("auto"),
            Self::Cpu => f.write_str("cpu"),
            Self::Cuda(_) | Self::Several(_) => write!(f, "cuda:{numbers}"),
            Self::Emulated(_) => write!(f, "cpu:{numbers}"),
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
        let unknown = || input!("it must be auto, cpu, cuda, cuda:N, or a list such as cuda:0,1");
        let text = text.to_lowercase();
        let (kind, list) = text.split_once(':').map_or((&*text, None), |(kind, list)| (kind, Some(list)));
        let number = |text: &str| text.trim().trim_start_matches("cuda:").parse().map_err(|_| unknown());
        let numbers: Vec<usize> = list.iter().flat_map(|list| list.split(',')).map(number).collect::<Result<_>>()?;
        match (kind, numbers.as_slice()) {
            ("auto", []) => Ok(Self::Auto),
            ("cpu", []) => Ok(Self::Cpu),
            ("cuda", []) => Ok(Self::Cuda(0)),
            ("cuda", &[number]) => Ok(Self::Cuda(number)),
            ("cuda", _) => Cards::of(&numbers).map(Self::Several),
            ("cpu", [_, _, ..]) => Cards::of(&numbers).map(Self::Emulated),
            _ => Err(unknown()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_list_of_cards_has_one_spelling_and_a_faulty_one_is_refused() {
        let printed = |text: &str| text.parse::<Device>().map_or_else(|error| error.to_string(), |own| own.to_string());
        for text in ["cuda:0,2", "CUDA:2,0", "cuda:0, 2", "cuda:0,cuda:2"] {
            assert_eq!(printed(text), "cuda:0,2");
        }
        assert!(printed("cuda:1,1").contains("card 1 twice") && printed("cuda:0,64").contains("up to 63"));
        for text in ["cuda:", "cuda:0,", "cuda:-1,0", "cpu:0", "auto:0,1", "0,1"] {
            assert!(printed(text).starts_with("it must be"), "{text}");
        }
    }
}
