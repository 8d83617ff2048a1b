//! What each family calls its tensors, and how it stores them.
//!
//! A name here is a module's. Its tensors are `NAME.weight` and `NAME.bias`.

use super::Projection::{self, Beta, Decay, K, OutputGate, Q, V};

/// The output head's names. The head is outside the decoder, so it has none of [`Names::prefixes`].
pub const HEADS: [&str; 3] = ["lm_head", "language_model.lm_head", "embed_out"];

#[derive(Debug, PartialEq)]
pub struct Names {
    /// The prefixes that the decoder's tensor names may have. transformers writes the first.
    pub prefixes: &'static [&'static str],
    pub embedding: &'static str,
    pub positions: &'static str,
    pub final_norm: &'static str,
    /// The name of the list of blocks. A block's tensor names start with `BLOCKS.NUMBER.`.
    pub blocks: &'static str,
    /// Whether a block's matrices are stored as `[inputs, outputs]`.
    pub transposed: bool,
    pub before_attn: &'static str,
    /// The matrices that give softmax attention its inputs.
    pub qkv: &'static [Fused],
    pub q_norm: &'static str,
    pub k_norm: &'static str,
    pub o_proj: &'static str,
    pub after_attn: &'static str,
    pub before_mlp: &'static str,
    /// The MLP projection that the activation function is applied to.
    pub gate_proj: &'static str,
    pub up_proj: &'static str,
    pub down_proj: &'static str,
    pub after_mlp: &'static str,
    pub delta: DeltaNames,
    /// Pairs of a norm's name in this table and another name that it may be stored under.
    pub synonyms: &'static [(&'static str, &'static str)],
}

/// A matrix whose outputs are those of one projection or of several.
#[derive(Debug, PartialEq)]
pub struct Fused {
    pub name: &'static str,
    pub projections: &'static [Projection],
    /// Whether the outputs are the first query head's part of every projection, then the second's, and so on. Otherwise
    /// each projection is whole before the next begins.
    pub is_by_head: bool,
}

const fn in_turn(name: &'static str, projections: &'static [Projection]) -> Fused {
    Fused { name, projections, is_by_head: false }
}

const fn by_head(name: &'static str, projections: &'static [Projection]) -> Fused {
    Fused { name, projections, is_by_head: true }
}

/// The names in a block with the delta rule that differ between families.
#[derive(Debug, PartialEq)]
pub struct DeltaNames {
    pub inputs: &'static [Fused],
    /// The norm on each head's output.
    pub norm: &'static str,
    pub o_proj: &'static str,
}

/// The names in a block with the delta rule that every family shares.
pub mod delta {
    /// The convolution of the queries, keys and values together.
    pub const CONVOLUTION: &str = "linear_attn.conv1d";
    /// The same convolution, where it is stored in three parts.
    pub const CONVOLUTIONS: [&str; 3] = ["linear_attn.q_conv1d", "linear_attn.k_conv1d", "linear_attn.v_conv1d"];
    /// The tensor (not a module) that holds the logarithm of each head's decay rate.
    pub const LOG_RATE: &str = "linear_attn.A_log";
    /// The tensor (not a module) that is added to each head's decay before its softplus.
    pub const DECAY_BIAS: &str = "linear_attn.dt_bias";
}

/// The names in a block with experts. Each expert is stored as an MLP under `EXPERTS.NUMBER.`, or all are stacked.
pub mod experts {
    pub const ROUTER: &str = "mlp.gate";
    pub const EXPERTS: &str = "mlp.experts";
    pub const APART: [&str; 3] = ["gate_proj", "up_proj", "down_proj"];
    /// The stacked tensors (not modules): `[experts, 2 · neurons, width]`, gate first, and `[experts, width, neurons]`.
    pub const STACKED: [&str; 2] = ["gate_up_proj", "down_proj"];
    pub const SHARED: [&str; 3] =
        ["mlp.shared_expert.gate_proj", "mlp.shared_expert.up_proj", "mlp.shared_expert.down_proj"];
    pub const SHARED_GATE: &str = "mlp.shared_expert_gate";
}

pub(super) const LLAMA: Names = Names {
    prefixes: &["model.", "language_model.model.", "model.language_model.", ""],
    embedding: "embed_tokens",
    positions: "embed_positions",
    final_norm: "norm",
    blocks: "layers",
    transposed: false,
    before_attn: "input_layernorm",
    qkv: &[in_turn("self_attn.q_proj", &[Q]), in_turn("self_attn.k_proj", &[K]), in_turn("self_attn.v_proj", &[V])],
    q_norm: "self_attn.q_norm",
    k_norm: "self_attn.k_norm",
    o_proj: "self_attn.o_proj",
    after_attn: "post_attention_layernorm",
    // Llama has no norm on attention's output, and gives that name to the next norm.
    before_mlp: "post_attention_layernorm",
    gate_proj: "mlp.gate_proj",
    up_proj: "mlp.up_proj",
    down_proj: "mlp.down_proj",
    after_mlp: "post_feedforward_layernorm",
    delta: DeltaNames { inputs: &[], norm: "linear_attn.norm", o_proj: "linear_attn.out_proj" },
    synonyms: &[],
};

pub(super) const QWEN3_5: Names = Names {
    qkv: &[
        by_head("self_attn.q_proj", &[Q, OutputGate]),
        in_turn("self_attn.k_proj", &[K]),
        in_turn("self_attn.v_proj", &[V]),
    ],
    delta: DeltaNames {
        inputs: &[
            in_turn("linear_attn.in_proj_qkv", &[Q, K, V]),
            in_turn("linear_attn.in_proj_z", &[OutputGate]),
            in_turn("linear_attn.in_proj_b", &[Beta]),
            in_turn("linear_attn.in_proj_a", &[Decay]),
        ],
        ..LLAMA.delta
    },
    ..LLAMA
};

pub(super) const QWEN3_NEXT: Names = Names {
    delta: DeltaNames {
        inputs: &[
            by_head("linear_attn.in_proj_qkvz", &[Q, K, V, OutputGate]),
            by_head("linear_attn.in_proj_ba", &[Beta, Decay]),
        ],
        ..LLAMA.delta
    },
    ..QWEN3_5
};

pub(super) const OLMO_HYBRID: Names = Names {
    delta: DeltaNames {
        inputs: &[
            in_turn("linear_attn.q_proj", &[Q]),
            in_turn("linear_attn.k_proj", &[K]),
            in_turn("linear_attn.v_proj", &[V]),
            in_turn("linear_attn.g_proj", &[OutputGate]),
            in_turn("linear_attn.b_proj", &[Beta]),
            in_turn("linear_attn.a_proj", &[Decay]),
        ],
        norm: "linear_attn.o_norm",
        o_proj: "linear_attn.o_proj",
    },
    synonyms: &[("input_layernorm", "attention_layer_norm"), ("post_attention_layernorm", "feedforward_layer_norm")],
    ..LLAMA
};

/// The names for families with a norm on each sublayer's output.
pub(super) const POST_NORM: Names = Names { before_mlp: "pre_feedforward_layernorm", ..LLAMA };

pub(super) const OURO: Names =
    Names { after_attn: "input_layernorm_2", after_mlp: "post_attention_layernorm_2", ..LLAMA };

pub(super) const GPT2: Names = Names {
    prefixes: &["transformer.", ""],
    embedding: "wte",
    positions: "wpe",
    final_norm: "ln_f",
    blocks: "h",
    transposed: true,
    before_attn: "ln_1",
    qkv: &[in_turn("attn.c_attn", &[Q, K, V])],
    o_proj: "attn.c_proj",
    before_mlp: "ln_2",
    gate_proj: "mlp.c_fc",
    down_proj: "mlp.c_proj",
    ..LLAMA
};

pub(super) const GPT_NEOX: Names = Names {
    prefixes: &["gpt_neox.", ""],
    embedding: "embed_in",
    final_norm: "final_layer_norm",
    qkv: &[by_head("attention.query_key_value", &[Q, K, V])],
    o_proj: "attention.dense",
    gate_proj: "mlp.dense_h_to_4h",
    down_proj: "mlp.dense_4h_to_h",
    ..LLAMA
};
