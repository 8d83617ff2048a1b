//! What each family calls its tensors, and how it stores them.
//!
//! A name here is a module's. Its tensors are `NAME.weight` and `NAME.bias`.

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
    pub qkv: QkvNames,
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
}

#[derive(Debug, PartialEq)]
pub enum QkvNames {
    Apart([&'static str; 3]),
    /// One matrix, whose outputs are all the queries, then all the keys, and then all the values.
    Fused(&'static str),
    /// One matrix, whose outputs are the first head's query, key and value, then the second head's, and so on.
    ByHead(&'static str),
}

/// The names in a block with experts. Each expert is stored as an MLP under `EXPERTS.NUMBER.`, or all are stacked.
pub mod experts {
    pub const ROUTER: &str = "mlp.gate";
    pub const EXPERTS: &str = "mlp.experts";
    pub const APART: [&str; 3] = ["gate_proj", "up_proj", "down_proj"];
    /// The stacked tensors (not modules): `[experts, 2 · neurons, width]`, gate first, and `[experts, width, neurons]`.
    pub const STACKED: [&str; 2] = ["gate_up_proj", "down_proj"];
}

pub(super) const LLAMA: Names = Names {
    prefixes: &["model.", "language_model.model.", "model.language_model.", ""],
    embedding: "embed_tokens",
    positions: "embed_positions",
    final_norm: "norm",
    blocks: "layers",
    transposed: false,
    before_attn: "input_layernorm",
    qkv: QkvNames::Apart(["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"]),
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
    qkv: QkvNames::Fused("attn.c_attn"),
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
    qkv: QkvNames::ByHead("attention.query_key_value"),
    o_proj: "attention.dense",
    gate_proj: "mlp.dense_h_to_4h",
    down_proj: "mlp.dense_4h_to_h",
    ..LLAMA
};
