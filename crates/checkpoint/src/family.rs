//! The model families that the engine runs, and transformers' default sizes for keys that a config omits.

#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Family {
    Llama,
    Mistral,
    SmolLm3,
    Qwen2,
    Qwen3,
    Qwen3Moe,
    Qwen3Next,
    Qwen35,
    Qwen35Moe,
    Olmo,
    Olmo2,
    Olmo3,
    Olmoe,
    OlmoHybrid,
    Gemma2,
    Gemma3,
    Gpt2,
    GptNeox,
    Ouro,
}

use Family::*;

pub(super) const FAMILIES: [(&str, Family); 22] = [
    ("llama", Llama),
    ("mistral", Mistral),
    ("smollm3", SmolLm3),
    ("qwen2", Qwen2),
    ("qwen3", Qwen3),
    ("qwen3_moe", Qwen3Moe),
    ("qwen3_next", Qwen3Next),
    ("qwen3_5", Qwen35),
    ("qwen3_5_text", Qwen35),
    ("qwen3_5_moe", Qwen35Moe),
    ("qwen3_5_moe_text", Qwen35Moe),
    ("olmo", Olmo),
    ("olmo2", Olmo2),
    ("olmo3", Olmo3),
    ("olmoe", Olmoe),
    ("olmo_hybrid", OlmoHybrid),
    ("gemma2", Gemma2),
    ("gemma3", Gemma3),
    ("gemma3_text", Gemma3),
    ("gpt2", Gpt2),
    ("gpt_neox", GptNeox),
    ("ouro", Ouro),
];

pub(super) struct Defaults {
    pub layers: usize,
    pub width: usize,
    pub heads: usize,
    pub mlp_width: Option<usize>,
    pub kv_heads: Option<usize>,
    pub head_dim: Option<usize>,
    pub vocabulary: usize,
    pub context: usize,
    pub eps: f64,
}

impl Family {
    /// Whether this is one of Qwen's families with the gated delta rule.
    pub fn is_hybrid_qwen(self) -> bool {
        matches!(self, Qwen3Next | Qwen35 | Qwen35Moe)
    }

    pub fn defaults(self) -> Defaults {
        let llama = Defaults {
            layers: 32,
            width: 4096,
            heads: 32,
            mlp_width: Some(11008),
            kv_heads: None,
            head_dim: None,
            vocabulary: 32000,
            context: 2048,
            eps: 1e-6,
        };
        let qwen = Defaults { mlp_width: Some(22016), kv_heads: Some(32), vocabulary: 151936, context: 32768, ..llama };
        let olmo = Defaults { vocabulary: 50304, eps: 1e-5, ..llama };
        let gemma = Defaults {
            layers: 26,
            width: 2304,
            heads: 8,
            mlp_width: Some(9216),
            kv_heads: Some(4),
            head_dim: Some(256),
            vocabulary: 256000,
            context: 8192,
            eps: 1e-6,
        };
        let hybrid = Defaults { heads: 16, kv_heads: Some(2), head_dim: Some(256), vocabulary: 248320, ..qwen };
        match self {
            Llama => llama,
            Mistral => Defaults { mlp_width: Some(14336), kv_heads: Some(8), context: 131072, ..llama },
            SmolLm3 => Defaults {
                layers: 36,
                width: 2048,
                heads: 16,
                kv_heads: Some(4),
                vocabulary: 128256,
                context: 32768,
                ..llama
            },
            Qwen2 => qwen,
            Ouro => Defaults { kv_heads: None, ..qwen },
            Qwen3 => Defaults { head_dim: Some(128), ..qwen },
            Qwen3Moe => Defaults { layers: 24, width: 2048, mlp_width: Some(6144), kv_heads: Some(4), ..qwen },
            Qwen3Next => Defaults { layers: 48, width: 2048, mlp_width: Some(5632), vocabulary: 151936, ..hybrid },
            Qwen35 => Defaults { mlp_width: Some(12288), kv_heads: Some(4), ..hybrid },
            Qwen35Moe => Defaults { layers: 40, width: 2048, ..hybrid },
            Olmo | Olmo2 | Olmo3 => olmo,
            OlmoHybrid => Defaults { width: 3840, heads: 30, vocabulary: 100352, context: 65536, ..llama },
            Olmoe => Defaults { layers: 16, width: 2048, heads: 16, mlp_width: Some(2048), context: 4096, ..olmo },
            GptNeox => {
                Defaults { layers: 44, width: 6144, heads: 64, mlp_width: Some(24576), vocabulary: 50432, ..olmo }
            }
            Gpt2 => Defaults {
                layers: 12,
                width: 768,
                heads: 12,
                mlp_width: None,
                vocabulary: 50257,
                context: 1024,
                ..olmo
            },
            Gemma2 => gemma,
            Gemma3 => Defaults { vocabulary: 262208, context: 131072, ..gemma },
        }
    }
}
