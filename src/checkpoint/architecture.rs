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
    /// Rows of the embedding.
    pub vocabulary: usize,
    /// The most tokens that a prompt may have.
    pub context: usize,
    pub(crate) kv_heads: usize,
    /// Whether an embedding of its position is added to each token's. Rotary positions are in [`Mixing`].
    pub(crate) learned_positions: bool,
    pub(crate) embedding_scale: f32,
    /// Whether the output head is the embedding.
    pub(crate) tied: bool,
    pub(crate) norm: NormKind,
    pub(crate) eps: f32,
    /// Whether each sublayer's input is normalised.
    pub(crate) pre_norm: bool,
    /// Whether each sublayer's output is normalised.
    pub(crate) post_norm: bool,
    /// Whether the MLP reads the stream that entered the block, and not that stream with attention's output added.
    pub(crate) parallel_residual: bool,
    pub(crate) qk_norm: Option<QkNorm>,
    pub(crate) clip_qkv: Option<f32>,
    pub(crate) qkv_bias: bool,
    pub(crate) output_bias: bool,
    /// Attention's scaled scores, and the logits, are held under these by `cap · tanh(x / cap)`.
    pub(crate) score_cap: Option<f32>,
    pub(crate) logit_cap: Option<f32>,
    pub(crate) mlp: Mlp,
    /// For each stored block, the experts that it has in place of that MLP.
    pub(crate) mixtures: Vec<Option<Mixture>>,
    /// One for each layer.
    pub(crate) mixing: Vec<Mixing>,
    /// For each layer, the stored block whose weights it uses.
    pub(crate) schedule: Vec<usize>,
    pub(crate) looping: Looping,
    /// Whether the final norm follows every pass.
    pub(crate) norms_each_pass: bool,
    /// How many times the checkpoint's files hold each stored block: see [`PASSES`](super::PASSES).
    pub(crate) copies: usize,
    pub(crate) names: &'static Names,
    /// The token that starts a document.
    pub(crate) document_start: Option<u32>,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum NormKind {
    Rms,
    /// Gemma stores each weight less one.
    RmsPlusOne,
    Layer,
    LayerWithoutWeights,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum QkNorm {
    PerHead,
    WholeProjection,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) struct Mlp {
    /// How many neurons it has.
    pub width: usize,
    /// Whether each neuron's activation is multiplied by a second projection.
    pub is_gated: bool,
    pub activation: Activation,
    pub has_bias: bool,
}

/// A block's experts. Each is an MLP of the family's kind.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) struct Mixture {
    pub experts: usize,
    /// How many of them a token goes through.
    pub chosen: usize,
    /// How many neurons each has.
    pub width: usize,
    /// Whether the chosen experts' weights are scaled to sum to 1.
    pub renormalises: bool,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Activation {
    Silu,
    Gelu,
    TanhGelu,
}

/// How one layer's attention treats positions.
#[derive(Debug, Clone, PartialEq)]
pub(crate) struct Mixing {
    /// How many keys a query sees, its own among them.
    pub window: Option<usize>,
    pub rope: Option<Rope>,
    pub scale: f32,
}

impl Architecture {
    /// How many blocks the checkpoint stores.
    pub(crate) fn stored_blocks(&self) -> usize {
        self.schedule.iter().max().map_or(0, |last| last + 1)
    }

    /// The width of all the heads' queries side by side, and of their outputs.
    pub(crate) fn query_width(&self) -> usize {
        self.heads * self.head_dim
    }

    /// The width of all the keys side by side, and of the values.
    pub(crate) fn key_width(&self) -> usize {
        self.kv_heads * self.head_dim
    }

    /// How many numbers a stored block's matrices have, if every MLP is taken to be gated.
    pub(crate) fn block_weights(&self, block: usize) -> usize {
        self.weights_with(block, |mixture| mixture.experts)
    }

    /// How many of those one token is multiplied by.
    pub(crate) fn active_weights(&self, block: usize) -> usize {
        self.weights_with(block, |mixture| mixture.chosen)
    }

    fn weights_with(&self, block: usize, counted: fn(Mixture) -> usize) -> usize {
        let of_attention = 2 * (self.query_width() + self.key_width());
        let of_experts = |mixture: Mixture| mixture.experts + 3 * counted(mixture) * mixture.width;
        self.width * (of_attention + self.mixtures[block].map_or(3 * self.mlp.width, of_experts))
    }

    /// Refuses to write more tokens after a prompt than the context holds. The last of them is never read.
    pub(crate) fn check_room(&self, prompt: usize, tokens: usize) -> Result<()> {
        let context = self.context;
        require!(
            prompt.saturating_add(tokens) <= context + 1,
            "a prompt of {prompt} tokens and {tokens} more do not fit the model's context of {context}"
        );
        Ok(())
    }

    /// Whether bf16 is too coarse for it. On Pythia-160M, bf16 moves log-probabilities by up to 0.77.
    pub(crate) fn needs_f32(&self) -> bool {
        self.family == "gpt_neox"
    }

    /// How many keys a query sees at a layer, at most.
    pub(crate) fn window(&self, layer: usize) -> usize {
        self.mixing[layer].window.unwrap_or(usize::MAX)
    }
}
