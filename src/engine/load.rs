//! Finds each of the decoder's parts among a checkpoint's tensors, and checks its shape.

use candle_core::{DType, Device, Tensor};

use super::backend::{Norm, Weight};
use super::block::{Block, Linear};
use crate::Result;
use crate::checkpoint::{Architecture, Matrix, NormKind, QkNorm, Weights};
use crate::error::require;

/// The matrices stay mapped. Norm weights and biases are on the device.
pub(super) struct Parts {
    pub embedding: Matrix,
    pub positions: Option<Matrix>,
    pub blocks: Vec<Block>,
    pub final_norm: Norm,
    pub head: Matrix,
}

struct Loader<'a> {
    weights: &'a Weights,
    shape: &'a Architecture,
    device: &'a Device,
}

impl Parts {
    pub fn new(weights: &Weights, shape: &Architecture, device: &Device) -> Result<Self> {
        let (prefixes, embedding, final_norm): (&[&str], _, _) = if shape.gpt2_layout {
            (&["transformer.", ""], "wte.weight", "ln_f")
        } else {
            (&["model.", "language_model.model.", "model.language_model.", ""], "embed_tokens.weight", "norm")
        };
        let blocks = if shape.gpt2_layout { "h" } else { "layers" };
        let has_blocks = |prefix: &&&str| weights.has_prefix(&format!("{prefix}{blocks}.0."));
        let prefix = prefixes.iter().find(has_blocks).unwrap_or(&prefixes[0]);
        let embedding = format!("{prefix}{embedding}");
        let stored_head =
            ["lm_head.weight", "language_model.lm_head.weight"].into_iter().find(|name| weights.has(name));
        // Of two tied tensors, a checkpoint may store either.
        let embedding = stored_head.filter(|_| shape.tied && !weights.has(&embedding)).unwrap_or(&embedding);
        let embedding = weights.matrix(embedding, shape.vocabulary, shape.width)?;
        // As in transformers, a stored head is used even where the config says that it is tied.
        let head = match stored_head {
            Some(name) => weights.matrix(name, shape.vocabulary, shape.width)?,
            None => {
                require!(shape.tied, "the tensor lm_head.weight is missing, and `tie_word_embeddings` is false");
                embedding.clone()
            }
        };
        let beyond = format!("{prefix}{blocks}.{}.", shape.layers);
        require!(
            !weights.has_prefix(&beyond),
            "the weights have {beyond}*, but config.json has {} blocks",
            shape.layers
        );
        let loader = Loader { weights, shape, device };
        let block = |layer| match shape.gpt2_layout {
            true => loader.gpt2_block(&format!("{prefix}h.{layer}")),
            false => loader.block(&format!("{prefix}layers.{layer}")),
        };
        let positions =
            shape.gpt2_layout.then(|| weights.matrix(&format!("{prefix}wpe.weight"), shape.context, shape.width));
        Ok(Self {
            embedding,
            positions: positions.transpose()?,
            blocks: (0..shape.layers).map(block).collect::<Result<_>>()?,
            final_norm: loader.norm(&format!("{prefix}{final_norm}"), shape.width)?,
            head,
        })
    }
}

impl Loader<'_> {
    fn vector(&self, name: &str, length: usize) -> Result<Tensor> {
        Ok(Tensor::from_vec(self.weights.numbers(name, &[length])?, length, self.device)?)
    }

    fn norm(&self, name: &str, size: usize) -> Result<Norm> {
        let kind = self.shape.norm;
        let stored = || self.vector(&format!("{name}.weight"), size);
        let weight = match kind {
            NormKind::Rms | NormKind::Layer => stored()?,
            NormKind::RmsPlusOne => (stored()? + 1.0)?,
            NormKind::LayerWithoutWeights => Tensor::ones(size, DType::F32, self.device)?,
        };
        let bias = (kind == NormKind::Layer).then(|| self.vector(&format!("{name}.bias"), size)).transpose()?;
        let centred = matches!(kind, NormKind::Layer | NormKind::LayerWithoutWeights);
        let places = ["weight", "bias"].map(|part| self.weights.place(&format!("{name}.{part}"), size).ok());
        Ok(Norm { size, centred, eps: self.shape.eps, weight, bias, places })
    }

    fn block(&self, prefix: &str) -> Result<Block> {
        let shape = self.shape;
        let (width, q_width, kv_width) = (shape.width, shape.heads * shape.head_dim, shape.kv_heads * shape.head_dim);
        let linear = |name: &str, outputs, inputs, has_bias: bool| -> Result<Linear> {
            let weight = Weight::Mapped(self.weights.matrix(&format!("{prefix}.{name}.weight"), outputs, inputs)?);
            let name = format!("{prefix}.{name}.bias");
            let bias =
                has_bias.then(|| Result::<_>::Ok((self.vector(&name, outputs)?, self.weights.place(&name, outputs)?)));
            Ok(Linear { weight, bias: bias.transpose()? })
        };
        let norm =
            |name: &str, size: Option<usize>| size.map(|size| self.norm(&format!("{prefix}.{name}"), size)).transpose();
        let qk_size = |whole| shape.qk_norm.map(|kind| if kind == QkNorm::PerHead { shape.head_dim } else { whole });
        let (pre, post) = (shape.pre_norm.then_some(width), shape.post_norm.then_some(width));
        // Without post-norms, the checkpoint's "post attention" norm is the one before the MLP.
        let before_mlp = if shape.post_norm { "pre_feedforward_layernorm" } else { "post_attention_layernorm" };
        Ok(Block {
            before_attn: norm("input_layernorm", pre)?,
            q_proj: linear("self_attn.q_proj", q_width, width, shape.qkv_bias)?,
            k_proj: linear("self_attn.k_proj", kv_width, width, shape.qkv_bias)?,
            v_proj: linear("self_attn.v_proj", kv_width, width, shape.qkv_bias)?,
            q_norm: norm("self_attn.q_norm", qk_size(q_width))?,
            k_norm: norm("self_attn.k_norm", qk_size(kv_width))?,
            clip_qkv: shape.clip_qkv,
            o_proj: linear("self_attn.o_proj", width, q_width, shape.output_bias)?,
            after_attn: norm("post_attention_layernorm", post)?,
            before_mlp: norm(before_mlp, pre)?,
            gate_proj: linear("mlp.gate_proj", shape.mlp_width, width, shape.mlp_bias)?,
            up_proj: Some(linear("mlp.up_proj", shape.mlp_width, width, shape.mlp_bias)?),
            activation: shape.activation,
            down_proj: linear("mlp.down_proj", width, shape.mlp_width, shape.mlp_bias)?,
            after_mlp: norm("post_feedforward_layernorm", post)?,
        })
    }

    fn gpt2_block(&self, prefix: &str) -> Result<Block> {
        let Architecture { width, mlp_width, activation, .. } = *self.shape;
        // One of `parts` equal projections that are stored side by side, as `[inputs, outputs]`.
        let linear = |name: &str, outputs: usize, inputs, part: usize, parts: usize| -> Result<Linear> {
            let stored = self.weights.matrix(&format!("{prefix}.{name}.weight"), inputs, parts * outputs)?;
            let (name, length) = (format!("{prefix}.{name}.bias"), parts * outputs);
            let (bias, place) = (self.weights.numbers(&name, &[length])?, self.weights.place(&name, length)?);
            let own = part * outputs..(part + 1) * outputs;
            let bias = Some((Tensor::new(&bias[own.clone()], self.device)?, place + own.start));
            Ok(Linear { weight: Weight::Mapped(stored.t().narrow(own)), bias })
        };
        Ok(Block {
            before_attn: Some(self.norm(&format!("{prefix}.ln_1"), width)?),
            q_proj: linear("attn.c_attn", width, width, 0, 3)?,
            k_proj: linear("attn.c_attn", width, width, 1, 3)?,
            v_proj: linear("attn.c_attn", width, width, 2, 3)?,
            q_norm: None,
            k_norm: None,
            clip_qkv: None,
            o_proj: linear("attn.c_proj", width, width, 0, 1)?,
            after_attn: None,
            before_mlp: Some(self.norm(&format!("{prefix}.ln_2"), width)?),
            gate_proj: linear("mlp.c_fc", mlp_width, width, 0, 1)?,
            up_proj: None,
            activation,
            down_proj: linear("mlp.c_proj", width, mlp_width, 0, 1)?,
            after_mlp: None,
        })
    }
}
