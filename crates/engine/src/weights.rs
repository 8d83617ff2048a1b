//! The decoder's weights: each is found among a checkpoint's tensors by its family's name for it, and its shape checked.

use std::collections::BTreeMap;
use std::ops::Range;

use candle_core::{DType, Device, Tensor};

use super::Parameter;
use super::backend::{Norm, Weight};
use super::block::{Block, FeedForward};
use super::experts::Experts;
use super::linear::Linear;
use super::mlp::Mlp;
use crate::Result;
use crate::checkpoint::names::{HEADS, QkvNames, experts};
use crate::checkpoint::{Architecture, Matrix, Mixture, NormKind, QkNorm, WeightFiles};
use crate::error::require;

/// The decoder's weights. Norm weights and biases are on the device. Matrices stay mapped, unless they are trained.
pub(super) struct Weights {
    pub embedding: Weight,
    pub positions: Option<Weight>,
    /// The blocks as they are stored. [`Architecture::schedule`] says which layer uses which.
    pub blocks: Vec<Block>,
    pub final_norm: Norm,
    pub head: Weight,
    /// Every tensor by its name in the checkpoint, if the weights are trained. Otherwise empty.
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
        let names = shape.names;
        let is_rearranged = shape.norm == NormKind::RmsPlusOne || matches!(names.qkv, QkvNames::ByHead(_));
        let is_trainable = !is_rearranged && !shape.norms_each_pass && shape.mixtures.iter().all(Option::is_none);
        require!(purpose == Use::Frozen || is_trainable, "the weights of a {} model cannot be trained", shape.family);
        let has_blocks = |prefix: &&&str| files.has_prefix(&format!("{prefix}{}.0.", names.blocks));
        let prefix = names.prefixes.iter().find(has_blocks).unwrap_or(&names.prefixes[0]);
        let mut loader = Loader { files, shape, device, purpose, parameters: BTreeMap::new() };

        let (embedding, head) = loader.embedding_and_head(prefix)?;
        let stored = shape.stored_blocks();
        shape.check_blocks(files)?;
        let mut positions = None;
        if shape.learned_positions {
            positions = Some(loader.table(&format!("{prefix}{}", names.positions), shape.context)?);
        }
        let mut blocks = Vec::new();
        for block in 0..stored {
            blocks.push(loader.block(&format!("{prefix}{}.{block}.", names.blocks), shape.mixtures[block])?);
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
            // A checkpoint may store either one of two tied tensors.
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

    fn block(&mut self, prefix: &str, mixture: Option<Mixture>) -> Result<Block> {
        let shape = self.shape;
        let Architecture { names, width, .. } = *shape;
        let named = |module: &str| format!("{prefix}{module}");
        let before = shape.pre_norm.then_some(width);
        let after = shape.post_norm.then_some(width);
        let qk_size =
            |whole: usize| shape.qk_norm.map(|kind| if kind == QkNorm::PerHead { shape.head_dim } else { whole });

        let before_attn = self.optional_norm(&named(names.before_attn), before)?;
        let [q_proj, mut k_proj, v_proj] = self.qkv(prefix)?;
        let key_offset = self.take_unrotated_bias(&mut k_proj)?;
        let feed_forward = match mixture {
            Some(mixture) => FeedForward::Sparse(self.experts(prefix, mixture)?),
            None => FeedForward::Dense(
                self.mlp([names.gate_proj, names.up_proj, names.down_proj].map(named), shape.mlp.width)?,
            ),
        };
        Ok(Block {
            before_attn,
            q_proj,
            k_proj,
            v_proj,
            key_offset,
            q_norm: self.optional_norm(&named(names.q_norm), qk_size(shape.query_width()))?,
            k_norm: self.optional_norm(&named(names.k_norm), qk_size(shape.key_width()))?,
            clip_qkv: shape.clip_qkv,
            o_proj: self.linear(&named(names.o_proj), width, shape.query_width(), shape.output_bias)?,
            after_attn: self.optional_norm(&named(names.after_attn), after)?,
            parallel_residual: shape.parallel_residual,
            before_mlp: self.optional_norm(&named(names.before_mlp), before)?,
            feed_forward,
            after_mlp: self.optional_norm(&named(names.after_mlp), after)?,
            after_block: None,
        })
    }

    fn mlp(&mut self, [gate, up, down]: [String; 3], neurons: usize) -> Result<Mlp> {
        let Architecture { width, mlp, .. } = *self.shape;
        Ok(Mlp {
            gate_proj: self.linear(&gate, neurons, width, mlp.has_bias)?,
            up_proj: mlp.is_gated.then(|| self.linear(&up, neurons, width, mlp.has_bias)).transpose()?,
            activation: mlp.activation,
            down_proj: self.linear(&down, width, neurons, mlp.has_bias)?,
        })
    }

    fn experts(&mut self, prefix: &str, mixture: Mixture) -> Result<Experts> {
        let router = self.linear(&format!("{prefix}{}", experts::ROUTER), mixture.experts, self.shape.width, false)?;
        let prefix = format!("{prefix}{}.", experts::EXPERTS);
        let stacked = experts::STACKED.map(|tensor| format!("{prefix}{tensor}"));
        if self.files.has(&stacked[0]) {
            return Ok(Experts { router, experts: self.stacked_experts(stacked, mixture)?, mixture });
        }
        let apart = |expert| self.mlp(experts::APART.map(|module| format!("{prefix}{expert}.{module}")), mixture.width);
        Ok(Experts { router, experts: (0..mixture.experts).map(apart).collect::<Result<_>>()?, mixture })
    }

    fn stacked_experts(&self, [gate_up, down]: [String; 2], mixture: Mixture) -> Result<Vec<Mlp>> {
        let width = self.shape.width;
        let neurons = mixture.width;
        let gate_up = self.files.matrix(&gate_up, &[mixture.experts, 2 * neurons, width])?;
        let down = self.files.matrix(&down, &[mixture.experts, width, neurons])?;
        let slice = |stack: &Matrix, index: usize, rows: usize| {
            Linear::new(Weight::Mapped(stack.narrow(index * rows..(index + 1) * rows)), None)
        };
        let expert = |expert: usize| Mlp {
            gate_proj: slice(&gate_up, 2 * expert, neurons),
            up_proj: Some(slice(&gate_up, 2 * expert + 1, neurons)),
            activation: self.shape.mlp.activation,
            down_proj: slice(&down, expert, width),
        };
        Ok((0..mixture.experts).map(expert).collect())
    }

    fn qkv(&mut self, prefix: &str) -> Result<[Linear; 3]> {
        let Architecture { width, qkv_bias, .. } = *self.shape;
        let outputs = [self.shape.query_width(), self.shape.key_width(), self.shape.key_width()];
        match self.shape.names.qkv {
            QkvNames::Fused(module) => self.linears(&format!("{prefix}{module}"), outputs, width, qkv_bias),
            QkvNames::ByHead(module) => self.qkv_by_head(&format!("{prefix}{module}")),
            QkvNames::Apart(modules) => {
                let mut load = |i: usize| self.linear(&format!("{prefix}{}", modules[i]), outputs[i], width, qkv_bias);
                Ok([load(0)?, load(1)?, load(2)?])
            }
        }
    }

    fn qkv_by_head(&self, module: &str) -> Result<[Linear; 3]> {
        let Architecture { width, heads, head_dim, qkv_bias, .. } = *self.shape;
        let outputs = 3 * heads * head_dim;
        let matrix = self.files.matrix(&format!("{module}.weight"), &[outputs, width])?;
        let bias = qkv_bias.then(|| self.files.numbers(&format!("{module}.bias"), &[outputs])).transpose()?;
        let projection = |which: usize| -> Result<Linear> {
            let rows = (0..outputs).filter(|output| output / head_dim % 3 == which);
            let bias = bias.as_ref().map(|bias| Tensor::from_iter(rows.clone().map(|row| bias[row]), self.device));
            Ok(Linear::new(Weight::Mapped(matrix.select(rows)), bias.transpose()?))
        };
        Ok([projection(0)?, projection(1)?, projection(2)?])
    }

    /// Removes and returns the keys' unrotated bias. It adds one number to all of a query's scores, which the softmax
    /// cancels. In Pythia-160M that number reaches 100,000, and rounding at that size blurs the scores' differences.
    fn take_unrotated_bias(&self, k_proj: &mut Linear) -> Result<Option<Tensor>> {
        let (QkvNames::ByHead(_), Some(bias)) = (&self.shape.names.qkv, &mut k_proj.bias) else { return Ok(None) };
        let ropes = self.shape.mixing.iter().filter_map(|mixing| mixing.rope.as_ref());
        let rotated = ropes.map(|rope| 2 * rope.frequencies.len()).max().unwrap_or(0);
        let is_unrotated = (0..self.shape.key_width()).map(|column| f32::from(column % self.shape.head_dim >= rotated));
        let unrotated = (&*bias * Tensor::from_iter(is_unrotated, self.device)?)?;
        // Subtracting, unlike zeroing, keeps any NaN so that it can be reported.
        *bias = (&*bias - &unrotated)?;
        Ok(Some(unrotated))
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
        Ok(std::array::from_fn(|i| Linear::new(weights[i].clone(), biases.get(i).cloned())))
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

    /// Loads an embedding table: a row of the residual stream's width for each token or position.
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
        let matrix = self.files.matrix(name, &stored)?;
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
