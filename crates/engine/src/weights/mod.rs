//! The decoder's weights: each is found among a checkpoint's tensors by its family's name for it, and its shape checked.

mod named;
mod tensors;

use std::collections::BTreeMap;
use std::ops::Range;

use candle_core::Tensor;

use super::Parameter;
use super::backend::{Backend, Norm, Qkv, Weight};
use super::block::{Block, FeedForward};
use super::division::Division;
use super::experts::{Experts, SharedExpert};
use super::linear::Linear;
use super::mixer::{Delta, Mixer, Rule, Softmax};
use super::mlp::Mlp;
use crate::Result;
use crate::checkpoint::names::{HEADS, delta, experts};
use crate::checkpoint::{self, Architecture, DeltaRule, Matrix, Mixture, NormKind, Projection, QkNorm, WeightFiles};
use crate::error::{failure, require};

/// The decoder's weights. Norm weights and biases are on the device. Matrices stay mapped, unless they are trained.
/// Trained embeddings are on the card of the output head, to which they may be tied.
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

/// The epsilon under the root of the sum of squares, where the delta rule gives its queries and keys a length of 1.
const UNIT_EPS: f32 = 1e-6;

/// Some of a block's projections.
struct Linears(Vec<(Projection, Linear)>);

impl Linears {
    fn take(&mut self, projection: Projection) -> Result<Linear> {
        let place = self.0.iter().position(|(own, _)| *own == projection);
        place.map(|place| self.0.remove(place).1).ok_or_else(|| failure!("a block has no {projection:?} projection"))
    }
}

struct Loader<'a> {
    files: &'a WeightFiles,
    shape: &'a Architecture,
    /// The kernels on whose device the tensors that are now being loaded belong.
    backend: &'a dyn Backend,
    purpose: Use,
    parameters: BTreeMap<String, Parameter>,
}

impl Weights {
    pub fn load(files: &WeightFiles, shape: &Architecture, division: &Division, purpose: Use) -> Result<Self> {
        let names = shape.names;
        let is_rearranged = shape.norm == NormKind::RmsPlusOne || names.qkv.iter().any(|fused| fused.is_by_head);
        let is_plain = shape.mixtures.iter().all(Option::is_none) && shape.delta_layers().is_empty();
        let is_trainable = is_plain && !is_rearranged && !shape.norms_each_pass;
        require!(purpose == Use::Frozen || is_trainable, "the weights of a {} model cannot be trained", shape.family);
        let has_blocks = |prefix: &&&str| files.has_prefix(&format!("{prefix}{}.0.", names.blocks));
        let prefix = names.prefixes.iter().find(has_blocks).unwrap_or(&names.prefixes[0]);
        let mut loader = Loader { files, shape, backend: division.top(), purpose, parameters: BTreeMap::new() };

        let (embedding, head) = loader.embedding_and_head(prefix)?;
        let stored = shape.stored_blocks();
        shape.check_blocks(files)?;
        let mut positions = None;
        if shape.learned_positions {
            positions = Some(loader.table(&format!("{prefix}{}", names.positions), shape.context)?);
        }
        let mut blocks = Vec::new();
        for block in 0..stored {
            loader.backend = division.of_block(block);
            blocks.push(loader.block(&format!("{prefix}{}.{block}.", names.blocks), block)?);
        }
        loader.backend = division.top();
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

    fn block(&mut self, prefix: &str, block: usize) -> Result<Block> {
        let shape = self.shape;
        let Architecture { names, width, .. } = *shape;
        let is_delta = matches!(shape.mixers[block], checkpoint::Mixer::Delta(_));
        let before = (shape.pre_norm || is_delta).then_some(width);
        let after = (shape.post_norm && !is_delta).then_some(width);

        let before_attn = self.optional_norm(prefix, names.before_attn, before)?;
        let mut projections = self.projections(prefix, &shape.mixer_matrices(block))?;
        let o_proj = projections.take(Projection::O)?;
        let rule = match shape.mixers[block] {
            checkpoint::Mixer::Softmax(_) => Rule::Softmax(self.softmax(prefix, block, &mut projections)?),
            checkpoint::Mixer::Delta(rule) => Rule::Delta(self.delta(prefix, rule)?),
        };
        Ok(Block {
            before_attn,
            mixer: Mixer { projections: projections.0, rule },
            o_proj,
            feed_forward: self.feed_forward(prefix, block)?,
            after_attn: self.optional_norm(prefix, names.after_attn, after)?,
            parallel_residual: shape.parallel_residual,
            before_mlp: self.optional_norm(prefix, names.before_mlp, before)?,
            after_mlp: self.optional_norm(prefix, names.after_mlp, after)?,
            after_block: None,
        })
    }

    fn softmax(&mut self, prefix: &str, block: usize, projections: &mut Linears) -> Result<Softmax> {
        let Architecture { names, qk_norm, clip_qkv, .. } = *self.shape;
        let heads = self.shape.heads_of(&self.shape.mixers[block]);
        let size = |whole: usize| qk_norm.map(|kind| if kind == QkNorm::PerHead { heads.key_dim } else { whole });
        Ok(Softmax {
            key_offset: self.take_unrotated_bias(block, projections)?,
            q_norm: self.optional_norm(prefix, names.q_norm, size(heads.query_width()))?,
            k_norm: self.optional_norm(prefix, names.k_norm, size(heads.key_width()))?,
            clip_qkv,
        })
    }

    fn delta(&mut self, prefix: &str, rule: DeltaRule) -> Result<Delta> {
        let DeltaRule { heads, key_dim, value_dim, largest_beta, eps, .. } = rule;
        let rms = |size: usize, eps: f32, weight: Tensor| Norm { size, centred: false, eps, weight, bias: None };
        // The root of a sum of squares is that of their mean, times the root of their number.
        let to_unit_length = self.constant(vec![(key_dim as f32).sqrt().recip(); key_dim])?;
        let gain = self.vector(&format!("{prefix}{}.weight", self.shape.names.delta.norm), value_dim)?;
        Ok(Delta {
            convolution: self.convolution(prefix, rule)?,
            activation: self.shape.mlp.activation,
            unit_norm: rms(key_dim, UNIT_EPS / key_dim as f32, to_unit_length),
            rate: self.vector(&format!("{prefix}{}", delta::LOG_RATE), heads)?.exp()?,
            bias: self.vector(&format!("{prefix}{}", delta::DECAY_BIAS), heads)?,
            largest_beta,
            output_norm: rms(value_dim, eps, gain),
        })
    }

    /// The convolution's weights, as [`Delta::convolution`] has them. They are stored as `[channels, 1, tokens]`.
    fn convolution(&self, prefix: &str, rule: DeltaRule) -> Result<Qkv> {
        let tokens = rule.convolution;
        let named = |module: &str| format!("{prefix}{module}.weight");
        let mut stored = Vec::new();
        if self.files.has(&named(delta::CONVOLUTIONS[0])) {
            // transformers saves the three parts as equal thirds, whatever the widths of q, k and v.
            for name in delta::CONVOLUTIONS.map(named) {
                let channels = self.files.shape(&name).and_then(|shape| shape.first().copied()).unwrap_or(0);
                stored.extend(self.files.numbers(&name, &[channels, 1, tokens])?);
            }
            require!(
                stored.len() == rule.channels() * tokens,
                "the tensors {prefix}linear_attn.*_conv1d have {} channels, but config.json implies {}",
                stored.len() / tokens,
                rule.channels()
            );
        } else {
            stored = self.files.numbers(&named(delta::CONVOLUTION), &[rule.channels(), 1, tokens])?;
        }
        let part = |channels: Range<usize>| {
            let of_tap = |tap: usize| stored[tap..].iter().step_by(tokens).skip(channels.start).take(channels.len());
            Result::<Tensor>::Ok(self.constant((0..tokens).rev().flat_map(of_tap).copied())?.reshape((tokens, ()))?)
        };
        let keys = rule.key_heads * rule.key_dim;
        Ok(Qkv { q: part(0..keys)?, k: part(keys..2 * keys)?, v: part(2 * keys..rule.channels())? })
    }

    fn feed_forward(&mut self, prefix: &str, block: usize) -> Result<FeedForward> {
        let Architecture { mlp, .. } = *self.shape;
        let mut linears = self.projections(prefix, &self.shape.mlp_matrices(block))?;
        let mut take_mlp = || -> Result<Mlp> {
            Ok(Mlp {
                gate_proj: linears.take(Projection::Gate)?,
                up_proj: mlp.is_gated.then(|| linears.take(Projection::Up)).transpose()?,
                activation: mlp.activation,
                down_proj: linears.take(Projection::Down)?,
            })
        };
        let Some(mixture) = self.shape.mixtures[block] else { return take_mlp().map(FeedForward::Dense) };
        let shared = match mixture.shared {
            Some(_) => Some(Box::new(SharedExpert { mlp: take_mlp()?, gate: linears.take(Projection::SharedGate)? })),
            None => None,
        };
        let router = self.linear(&format!("{prefix}{}", experts::ROUTER), mixture.experts, self.shape.width)?;
        Ok(FeedForward::Sparse(Experts { router, experts: self.experts(prefix, mixture)?, shared, mixture }))
    }

    /// The routed experts, whether they are stored one by one or stacked.
    fn experts(&self, prefix: &str, mixture: Mixture) -> Result<Vec<Mlp>> {
        let Architecture { width, mlp, .. } = *self.shape;
        let prefix = format!("{prefix}{}.", experts::EXPERTS);
        let stacked = experts::STACKED.map(|tensor| format!("{prefix}{tensor}"));
        if self.files.has(&stacked[0]) {
            return self.stacked_experts(stacked, mixture);
        }
        let apart = |expert: usize| {
            let [gate, up, down] = experts::APART.map(|module| format!("{prefix}{expert}.{module}"));
            Ok(Mlp {
                gate_proj: self.linear(&gate, mixture.width, width)?,
                up_proj: Some(self.linear(&up, mixture.width, width)?),
                activation: mlp.activation,
                down_proj: self.linear(&down, width, mixture.width)?,
            })
        };
        (0..mixture.experts).map(apart).collect()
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

    /// Removes and returns the keys' unrotated bias. It adds one number to all of a query's scores, which the softmax
    /// cancels. In Pythia-160M that number reaches 100,000, and rounding at that size blurs the scores' differences.
    fn take_unrotated_bias(&self, block: usize, projections: &mut Linears) -> Result<Option<Tensor>> {
        let shape = self.shape;
        let checkpoint::Mixer::Softmax(checkpoint::Softmax { rope: Some(rope), .. }) = &shape.mixers[block] else {
            return Ok(None);
        };
        let k_proj = projections.0.iter_mut().find(|(projection, _)| *projection == Projection::K);
        let bias = k_proj.and_then(|(_, linear)| linear.bias.as_mut()).filter(|_| shape.family == "gpt_neox");
        let Some(bias) = bias else { return Ok(None) };
        let rotated = 2 * rope.frequencies.len();
        let is_unrotated = (0..bias.elem_count()).map(|column| f32::from(column % shape.head_dim >= rotated));
        let unrotated = (&*bias * self.constant(is_unrotated)?)?;
        // Subtracting, unlike zeroing, keeps any NaN so that it can be reported.
        *bias = (&*bias - &unrotated)?;
        Ok(Some(unrotated))
    }
}
