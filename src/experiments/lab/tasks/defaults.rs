//! Each task's default sizes, model and optimiser settings.

use std::fmt;

use serde_json::json;

use super::Kind;
use crate::experiments::lab::net::{Family, Shape};
use crate::figures::of_value;

impl Kind {
    /// `[default, minimum, maximum]` for the task's length, and then for its number of symbols.
    pub(crate) fn sizes(self) -> [[usize; 3]; 2] {
        match self {
            Self::Chains => [[6, 1, 26], [2, 2, 8]],
            Self::Identity | Self::Set | Self::Stack => [[20, 2, 1000], [10, 2, 10_000]],
            Self::Dyck | Self::ShuffleDyck => [[128, 2, 4096], [64, 1, 5000]],
            Self::Copy | Self::Random => [[128, 2, 4096], [64, 2, 10_000]],
            Self::Eca => [[20, 3, 500], [2, 2, 2]],
            Self::Haystack => [[30, 1, 1000], [127, 2, 10_000]],
            Self::Addition | Self::Multiplication => [[5, 1, 18], [10, 10, 10]],
            Self::ReversedAddition => [[10, 1, 18], [10, 10, 10]],
            Self::Sorting => [[10, 2, 1000], [100, 2, 10_000]],
            Self::Text => [[128, 2, 4096], [4000, 2, super::text::MOST_WORDS]],
            Self::Rhm => [[3, 2, 5], [32, 8, 256]],
        }
    }

    pub(crate) fn shape(self) -> Shape {
        let shape = |family, blocks, heads, width, mlp| Shape {
            family,
            blocks,
            heads,
            width,
            mlp,
            rope_base: 1e4,
            passes: None,
        };
        match self {
            Self::Multiplication => shape(Family::Gpt2, 4, 8, 512, 2048),
            Self::Rhm => shape(Family::Llama, 6, 8, 512, 1024),
            // A low RoPE base tells neighbouring tokens apart, which the model needs to read a line.
            Self::Chains => Shape { rope_base: 100.0, ..shape(Family::Llama, 7, 4, 64, 32) },
            Self::Text => shape(Family::Llama, 4, 4, 128, 256),
            _ => shape(Family::Gpt2, 2, 4, 16, 64),
        }
    }

    /// The default batch size, learning rate and weight decay.
    pub(crate) fn optimizer(self) -> (usize, f64, f64) {
        match self {
            _ if self.is_diagnostic() => (1000, 1e-3, 1e-3),
            Self::Identity | Self::Set | Self::Stack => (256, 5e-4, 0.01),
            Self::Chains => (16, 1e-3, 0.01),
            _ => (32, 5e-4, 0.01),
        }
    }

    /// About how many tokens a training sample has.
    pub(crate) fn typical_tokens(self, length: f64, symbols: f64) -> f64 {
        match self {
            Self::Chains => 5.0 * length * symbols + 8.0,
            Self::Rhm => 21.5 * (length.exp2() + 1.0),
            Self::Eca => 6.0 * length,
            Self::Haystack | Self::Dyck | Self::ShuffleDyck | Self::Copy | Self::Random | Self::Text => length,
            Self::Identity | Self::Set | Self::Stack | Self::Sorting => 2.0 * length,
            Self::Addition | Self::ReversedAddition | Self::Multiplication => 3.5 * length,
        }
    }

    /// Whether every scored token follows from those before it, so that a model can get them all right.
    pub(crate) fn has_one_answer(self) -> bool {
        self.is_diagnostic() || matches!(self, Self::Chains | Self::Identity | Self::Set | Self::Stack | Self::Eca)
    }

    /// Whether this is a diagnostic task: one of those that transfer is measured on.
    pub(crate) fn is_diagnostic(self) -> bool {
        matches!(self, Self::Haystack | Self::Addition | Self::ReversedAddition | Self::Multiplication | Self::Sorting)
    }
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&of_value(&json!(self)))
    }
}
