//! The shape of a decoder, as parts that vary independently of one another. A family is one choice of each.

use super::looping::Looping;
use super::mixer::Mixer;
use super::names::Names;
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
    /// The heads in a block with softmax attention. In a hybrid model, [`Architecture::heads_at`] has each layer's.
    pub heads: usize,
    /// The width of one head of softmax attention.
    pub head_dim: usize,
    /// The vocabulary size: the number of rows in the embedding matrix.
    pub vocabulary: usize,
    /// The most tokens that a prompt may have.
    pub context: usize,
    #[doc(hidden)]
    pub kv_heads: usize,
    /// Whether a learned position embedding is added to each token's embedding. RoPE is in `mixers`.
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
    /// Whether each sublayer's input is normalised, in a block with softmax attention. With the delta rule it always is.
    #[doc(hidden)]
    pub pre_norm: bool,
    /// Whether each sublayer's output is normalised, in a block with softmax attention. With the delta rule it never is.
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
    /// Each stored block's mixer.
    #[doc(hidden)]
    pub mixers: Vec<Mixer>,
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
    /// In an FP8 checkpoint, the rows and columns of a tile of weights that share a scale.
    #[doc(hidden)]
    pub fp8_tile: Option<[usize; 2]>,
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
    /// The number of neurons in the shared expert, which every token goes through, if there is one.
    pub shared: Option<usize>,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Activation {
    Silu,
    Gelu,
    TanhGelu,
}

#[doc(hidden)]
impl Architecture {
    /// How many blocks the checkpoint stores.
    pub fn stored_blocks(&self) -> usize {
        self.schedule.iter().max().map_or(0, |last| last + 1)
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
        let of_mixer: usize = self.mixer_matrices(block).iter().map(|matrix| matrix.inputs * matrix.outputs()).sum();
        let of_experts =
            |mixture: Mixture| mixture.experts + 3 * (counted(mixture) * mixture.width + mixture.shared.unwrap_or(0));
        of_mixer + self.width * self.mixtures[block].map_or(3 * self.mlp.width, of_experts)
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
