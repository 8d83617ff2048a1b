//! The decoder's weights: each is found among a checkpoint's tensors by its family's name for it, and its shape checked.

use std::collections::BTreeMap;
use std::ops::Range;

use candle_core::{DType, Device, Tensor};

use super::Parameter;
use super::backend::{Norm, Weight};
use super::block::{Block, Linear};
use crate::Result;
use crate::checkpoint::names::{HEADS, QkvNames};
use crate::checkpoint::{Architecture, NormKind, QkNorm, WeightFiles};
use crate::error::require;

/// Norm weights and biases are on the device. Matrices stay mapped, unless they are trained.
pub(super) struct Weights {
    pub embedding: Weight,
    pub positions: Option<Weight>,
    /// As they are stored. [`Architecture::schedule`] says which layer uses which.
    pub blocks: Vec<Block>,
    pub final_norm: Norm,
    pub head: Weight,
    /// If they are trained: every tensor, by its name in the checkpoint.
    pub parameters: BTreeMap<String, Parameter>,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Use {
    Frozen,
    Trained,
}

struct Loader<'a> {
    files: &'a WeightFiles,
    shape: &'a Architecture,
    device: &'a Device,
    purpose: Use,
    parameters: BTreeMap<String, Parameter>,
}

impl Weights {
    pub fn load(files: &WeightFiles, shape: &Architecture, device: &Device, purpose: Use) -> Result<Self> {
        require!(
            purpose == Use::Frozen || shape.norm != NormKind::RmsPlusOne,
            "the weights of a {} model cannot be trained",
            shape.family
        );
        let names = shape.names;
        let has_blocks = |prefix: &&&str| files.has_prefix(&format!("{prefix}{}.0.", names.blocks));
        let prefix = names.prefixes.iter().find(has_blocks).unwrap_or(&names.prefixes[0]);
        let mut loader = Loader { files, shape, device, purpose, parameters: BTreeMap::new() };

        let (embedding, head) = loader.embedding_and_head(prefix)?;
        let stored = shape.stored_blocks();
        let beyond = format!("{prefix}{}.{stored}.", names.blocks);
        require!(!files.has_prefix(&beyond), "the weights have {beyond}*, but config.json has {stored} blocks");
        let mut positions = None;
        if shape.learned_positions {
            positions = Some(loader.table(&format!("{prefix}{}", names.positions), shape.context)?);
        }
        let mut blocks = Vec::new();
        for block in 0..stored {
            blocks.push(loader.block(&format!("{prefix}{}.{block}.", names.blocks))?);
        }
        let final_norm = loader.norm(&format!("{prefix}{}", names.final_norm), shape.width)?;
        Ok(Self { embedding, positions, blocks, final_norm, head, parameters: loader.parameters })
    }
}

impl Loader<'_> {
    fn embedding_and_head(&mut self, prefix: &str) -> Result<(Weight, Weight)> {
        let Architecture { tied, vocabulary, names, .. } = *self.shape;
        let is_stored = |module: &str| self.files.has(&format!("{module}.weight"));
        let embedding = format!("{prefix}{}", names.embedding);
        let head = HEADS.into_iter().find(|head| is_stored(head));
        match head {
            // Of two tied tensors, a checkpoint may store either.
            Some(head) if tied && !is_stored(&embedding) => {
                self.table(head, vocabulary).map(|both| (both.clone(), both))
            }
            // As in transformers, a stored head is used even where the config says that it is tied.
            Some(head) => Ok((self.table(&embedding, vocabulary)?, self.table(head, vocabulary)?)),
            None => {
                let both = self.table(&embedding, vocabulary)?;
                require!(tied, "the tensor lm_head.weight is missing, and `tie_word_embeddings` is false");
                Ok((both.clone(), both))
            }
        }
    }

    fn block(&mut self, prefix: &str) -> Result<Block> {
        let shape = self.shape;
        let Architecture { names, width, mlp, .. } = *shape;
        let named = |module: &str| format!("{prefix}{module}");
        let before = shape.pre_norm.then_some(width);
        let after = shape.post_norm.then_some(width);
        let qk_size =
            |whole: usize| shape.qk_norm.map(|kind| if kind == QkNorm::PerHead { shape.head_dim } else { whole });

        let before_attn = self.optional_norm(&named(names.before_attn), before)?;
        let [q_proj, k_proj, v_proj] = self.qkv(prefix)?;
        let gate_proj = self.linear(&named(names.gate_proj), mlp.width, width, mlp.has_bias)?;
        let mut up_proj = None;
        if mlp.is_gated {
            up_proj = Some(self.linear(&named(names.up_proj), mlp.width, width, mlp.has_bias)?);
        }
        Ok(Block {
            before_attn,
            q_proj,
            k_proj,
            v_proj,
            q_norm: self.optional_norm(&named(names.q_norm), qk_size(shape.query_width()))?,
            k_norm: self.optional_norm(&named(names.k_norm), qk_size(shape.key_width()))?,
            clip_qkv: shape.clip_qkv,
            o_proj: self.linear(&named(names.o_proj), width, shape.query_width(), shape.output_bias)?,
            after_attn: self.optional_norm(&named(names.after_attn), after)?,
            parallel_residual: shape.parallel_residual,
            before_mlp: self.optional_norm(&named(names.before_mlp), before)?,
            gate_proj,
            up_proj,
            activation: mlp.activation,
            down_proj: self.linear(&named(names.down_proj), width, mlp.width, mlp.has_bias)?,
            after_mlp: self.optional_norm(&named(names.after_mlp), after)?,
        })
    }

    fn qkv(&mut self, prefix: &str) -> Result<[Linear; 3]> {
        let Architecture { width, qkv_bias, .. } = *self.shape;
        let outputs = [self.shape.query_width(), self.shape.key_width(), self.shape.key_width()];
        match self.shape.names.qkv {
            QkvNames::Fused(module) => self.linears(&format!("{prefix}{module}"), outputs, width, qkv_bias),
            QkvNames::Apart(modules) => {
                let mut load = |i: usize| self.linear(&format!("{prefix}{}", modules[i]), outputs[i], width, qkv_bias);
                Ok([load(0)?, load(1)?, load(2)?])
            }
        }
    }

    fn linear(&mut self, module: &str, outputs: usize, inputs: usize, has_bias: bool) -> Result<Linear> {
        self.linears(module, [outputs], inputs, has_bias).map(|[linear]| linear)
    }

    /// Projections whose outputs are stored one after another in one matrix.
    fn linears<const N: usize>(
        &mut self,
        module: &str,
        outputs: [usize; N],
        inputs: usize,
        has_bias: bool,
    ) -> Result<[Linear; N]> {
        let mut end = 0;
        let pieces = outputs.map(|count| {
            end += count;
            end - count..end
        });
        let weights = self.matrices(&format!("{module}.weight"), &pieces, inputs, self.shape.names.transposed)?;
        let biases = if has_bias { self.vectors(&format!("{module}.bias"), &pieces)? } else { Vec::new() };
        Ok(std::array::from_fn(|i| Linear { weight: weights[i].clone(), bias: biases.get(i).cloned() }))
    }

    fn optional_norm(&mut self, module: &str, size: Option<usize>) -> Result<Option<Norm>> {
        size.map(|size| self.norm(module, size)).transpose()
    }

    fn norm(&mut self, module: &str, size: usize) -> Result<Norm> {
        let kind = self.shape.norm;
        let weight = match kind {
            NormKind::Rms | NormKind::Layer => self.vector(&format!("{module}.weight"), size)?,
            NormKind::RmsPlusOne => (self.vector(&format!("{module}.weight"), size)? + 1.0)?,
            NormKind::LayerWithoutWeights => Tensor::ones(size, DType::F32, self.device)?,
        };
        let bias = if kind == NormKind::Layer { Some(self.vector(&format!("{module}.bias"), size)?) } else { None };
        let centred = matches!(kind, NormKind::Layer | NormKind::LayerWithoutWeights);
        Ok(Norm { size, centred, eps: self.shape.eps, weight, bias })
    }

    /// A row of the stream's width for each token or position.
    fn table(&mut self, module: &str, rows: usize) -> Result<Weight> {
        let whole = 0..rows;
        Ok(self.matrices(&format!("{module}.weight"), &[whole], self.shape.width, false)?.remove(0))
    }

    fn vector(&mut self, name: &str, length: usize) -> Result<Tensor> {
        let whole = 0..length;
        Ok(self.vectors(name, &[whole])?.remove(0))
    }

    /// Some ranges of the outputs of a stored matrix, each as `[outputs, inputs]`.
    fn matrices(
        &mut self,
        name: &str,
        pieces: &[Range<usize>],
        inputs: usize,
        transposed: bool,
    ) -> Result<Vec<Weight>> {
        let outputs = pieces.iter().map(Range::len).sum();
        let stored = if transposed { [inputs, outputs] } else { [outputs, inputs] };
        if self.purpose == Use::Trained {
            return Ok(self.upload(name, &stored, transposed, pieces)?.into_iter().map(Weight::Loaded).collect());
        }
        let matrix = self.files.matrix(name, stored[0], stored[1])?;
        let matrix = if transposed { matrix.t() } else { matrix };
        Ok(pieces.iter().map(|piece| Weight::Mapped(matrix.narrow(piece.clone()))).collect())
    }

    fn vectors(&mut self, name: &str, pieces: &[Range<usize>]) -> Result<Vec<Tensor>> {
        self.upload(name, &[pieces.iter().map(Range::len).sum()], false, pieces)
    }

    fn upload(
        &mut self,
        name: &str,
        stored: &[usize],
        transposed: bool,
        pieces: &[Range<usize>],
    ) -> Result<Vec<Tensor>> {
        let numbers = self.files.numbers(name, stored)?;
        let parameter = Parameter::new(&numbers, stored, self.device)?.in_pieces(transposed, pieces)?;
        let views = parameter.views().to_vec();
        if self.purpose == Use::Trained {
            self.parameters.insert(name.to_owned(), parameter);
        }
        Ok(views)
    }
}
