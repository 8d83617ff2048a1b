//! The shape of a decoder, as parts that vary independently of one another. A family is one choice of each.

use super::looping::Looping;
use super::names::Names;
use super::rope::Rope;
use crate::Result;
use crate::error::require;

/// The shape of a decoder, whatever its family.
#[derive(Debug, Clone, PartialEq)]
pub struct Architecture {
    /// The config's `model_type`.
    pub family: String,
    /// The number of blocks that a token goes through, N. The residual stream has layers 0 to N.
    pub layers: usize,
    /// The width of the residual stream.
    pub width: usize,
    /// Attention heads in a block.
    pub heads: usize,
    /// The width of one head.
    pub head_dim: usize,
    /// The vocabulary size: the number of rows in the embedding matrix.
    pub vocabulary: usize,
    /// The most tokens that a prompt may have.
    pub context: usize,
    #[doc(hidden)]
    pub kv_heads: usize,
    /// Whether a learned position embedding is added to each token's embedding. RoPE is in `Mixing`.
    #[doc(hidden)]
    pub learned_positions: bool,
    #[doc(hidden)]
    pub embedding_scale: f32,
    /// Whether the output head shares its weights with the embedding.
    #[doc(hidden)]
    pub tied: bool,
    #[doc(hidden)]
    pub norm: NormKind,
    #[doc(hidden)]
    pub eps: f32,
    /// Whether each sublayer's input is normalised.
    #[doc(hidden)]
    pub pre_norm: bool,
    /// Whether each sublayer's output is normalised.
    #[doc(hidden)]
    pub post_norm: bool,
    /// Whether the MLP reads the block's input, rather than the residual stream after attention's output is added.
    #[doc(hidden)]
    pub parallel_residual: bool,
    #[doc(hidden)]
    pub qk_norm: Option<QkNorm>,
    #[doc(hidden)]
    pub clip_qkv: Option<f32>,
    #[doc(hidden)]
    pub qkv_bias: bool,
    #[doc(hidden)]
    pub output_bias: bool,
    /// The soft cap `cap · tanh(x / cap)` on scaled attention scores. `logit_cap` is the same for the logits.
    #[doc(hidden)]
    pub score_cap: Option<f32>,
    #[doc(hidden)]
    pub logit_cap: Option<f32>,
    #[doc(hidden)]
    pub mlp: Mlp,
    /// For each stored block, the mixture of experts that replaces `mlp`, if the block has one.
    #[doc(hidden)]
    pub mixtures: Vec<Option<Mixture>>,
    /// Each layer's attention window, RoPE and score scale.
    #[doc(hidden)]
    pub mixing: Vec<Mixing>,
    /// For each layer, the stored block whose weights it uses.
    #[doc(hidden)]
    pub schedule: Vec<usize>,
    #[doc(hidden)]
    pub looping: Looping,
    /// Whether the final norm is applied after every pass of a looped model.
    #[doc(hidden)]
    pub norms_each_pass: bool,
    /// How many times the checkpoint's files hold each stored block: see [`PASSES`](super::PASSES).
    #[doc(hidden)]
    pub copies: usize,
    #[doc(hidden)]
    pub names: &'static Names,
    /// The token that starts a document.
    #[doc(hidden)]
    pub document_start: Option<u32>,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum NormKind {
    Rms,
    /// RMSNorm that scales by 1 + weight, as in Gemma.
    RmsPlusOne,
    Layer,
    LayerWithoutWeights,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum QkNorm {
    PerHead,
    WholeProjection,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Mlp {
    /// The number of neurons.
    pub width: usize,
    /// Whether each neuron's activation is multiplied by a second projection.
    pub is_gated: bool,
    pub activation: Activation,
    pub has_bias: bool,
}

/// A block's mixture of experts. Each expert is an MLP of the family's kind.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Mixture {
    pub experts: usize,
    /// The number of experts that each token is routed to.
    pub chosen: usize,
    /// The number of neurons in each expert.
    pub width: usize,
    /// Whether the chosen experts' weights are scaled to sum to 1.
    pub renormalises: bool,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Activation {
    Silu,
    Gelu,
    TanhGelu,
}

/// How one layer's attention treats positions.
#[derive(Debug, Clone, PartialEq)]
pub struct Mixing {
    /// The sliding window, if any: how many keys a query sees, including the key at its own position.
    pub window: Option<usize>,
    pub rope: Option<Rope>,
    pub scale: f32,
}

#[doc(hidden)]
impl Architecture {
    /// How many blocks the checkpoint stores.
    pub fn stored_blocks(&self) -> usize {
        self.schedule.iter().max().map_or(0, |last| last + 1)
    }

    /// The width of all the heads' queries side by side, and of their outputs.
    pub fn query_width(&self) -> usize {
        self.heads * self.head_dim
    }

    /// The width of all the keys side by side, and of the values.
    pub fn key_width(&self) -> usize {
        self.kv_heads * self.head_dim
    }

    /// The number of parameters in a stored block's matrices, counting every MLP as gated.
    pub fn block_weights(&self, block: usize) -> usize {
        self.weights_with(block, |mixture| mixture.experts)
    }

    /// As [`Self::block_weights`], but counting only the experts that one token is routed to.
    pub fn active_weights(&self, block: usize) -> usize {
        self.weights_with(block, |mixture| mixture.chosen)
    }

    fn weights_with(&self, block: usize, counted: fn(Mixture) -> usize) -> usize {
        let of_attention = 2 * (self.query_width() + self.key_width());
        let of_experts = |mixture: Mixture| mixture.experts + 3 * counted(mixture) * mixture.width;
        self.width * (of_attention + self.mixtures[block].map_or(3 * self.mlp.width, of_experts))
    }

    /// Checks that a prompt and `tokens` generated tokens fit the context. The last token is never fed back in.
    pub fn check_room(&self, prompt: usize, tokens: usize) -> Result<()> {
        let context = self.context;
        require!(
            prompt.saturating_add(tokens) <= context + 1,
            "a prompt of {prompt} tokens and {tokens} more do not fit the model's context of {context}"
        );
        Ok(())
    }

    /// Whether bf16 is too coarse for this model. On Pythia-160M, bf16 moves log-probabilities by up to 0.77.
    pub fn needs_f32(&self) -> bool {
        self.family == "gpt_neox"
    }

    /// How many keys a query sees at a layer, at most.
    pub fn window(&self, layer: usize) -> usize {
        self.mixing[layer].window.unwrap_or(usize::MAX)
    }
}

impl Activation {
    /// An activation is `x · gate(x)`. This gives `(a, b)` if its gate is `sigmoid(a·x + b·x³)`, and `None` for the
    /// exact GELU, whose gate is the normal distribution function.
    pub fn coefficients(self) -> Option<(f32, f32)> {
        let slope = (8.0 / std::f32::consts::PI).sqrt();
        match self {
            Self::Silu => Some((1.0, 0.0)),
            Self::TanhGelu => Some((slope, slope * 0.044715)),
            Self::Gelu => None,
        }
    }
}
