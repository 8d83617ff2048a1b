//! Logit attribution: splits a logit difference among the parts that sum to the last token's residual stream.
//!
//! ```text
//! u             = mean of the answers' rows of the output head − mean of the foils'
//! share of part = u · (γ ⊙ part) / σ          γ is the final norm's gain, and σ its divisor in this run
//! ```
//!
//! LayerNorm centres the part first, and adds the constant u · β. Under a post-norm, a head's write is first scaled as
//! its whole sublayer's is. What Ouro writes in an earlier pass also goes through the norm at each later pass's start.

use std::collections::BTreeMap;

use candle_core::{DType, Tensor};
use serde::{Deserialize, Serialize};

use super::backend::{Backend, Norm, to_host};
use super::{Batch, Choice, Gradients, LoadedAdapter, Model, Read, Results, Run, Site};
use crate::checkpoint::Projection;
use crate::{Result, mean};

/// Each part's share of the logit difference in one run.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Attribution {
    /// The attention heads' shares, as `[block][head]`.
    pub heads: Vec<Vec<f64>>,
    pub mlps: Vec<f64>,
    /// The share of the token and position embeddings.
    pub embeddings: f64,
    /// The share of the biases of attention's output projections and of the final norm.
    pub biases: f64,
    /// The share of what an adapter adds to the residual stream. A LoRA has none: it changes what heads and MLPs write.
    pub adapter: f64,
    /// The logit difference before any soft cap. It is computed from the final stream, and not from the shares.
    pub total: f64,
}

/// The activations that an [`Attribution`] is computed from, all at the last token.
pub struct AttributionReads {
    embeddings: Read<Tensor>,
    heads: Vec<Read<Tensor>>,
    mlps: Vec<Read<Tensor>>,
    /// The places where an adapter, or a norm between passes, acts on the residual stream, by layer.
    junctions: BTreeMap<usize, Junction>,
    top: Read<Tensor>,
}

/// The residual stream on its way from one block to the next.
struct Junction {
    /// The activations whose sum is the residual stream leaving the block below, before any norm.
    leaving: Vec<Read<Tensor>>,
    entering: Read<Tensor>,
    is_adapted: bool,
}

impl AttributionReads {
    /// Asks for the activations. `run` is `frozen`, or `frozen` with an adapter that edits the layers `adapted`.
    pub fn new(batch: &mut Batch, frozen: Run, run: Run, adapted: &[usize]) -> Result<Self> {
        let shape = batch.architecture.clone();
        let layers = shape.layers;
        let last = batch.length(frozen)? - 1;
        let mut read = |run: Run, site: Site| batch.record(run, site, [last]);
        let embeddings = read(frozen, Site::Resid(0))?;
        let mut junctions = BTreeMap::new();
        for layer in 0..=layers {
            let is_adapted = adapted.contains(&layer);
            let leaving = match layer.checked_sub(1) {
                None if is_adapted => vec![embeddings],
                Some(below) if is_adapted || shape.ends_a_pass(below) => {
                    let parts = [Site::Resid(below), Site::Attn(below), Site::Mlp(below)];
                    parts.into_iter().map(|site| read(run, site)).collect::<Result<_>>()?
                }
                _ => continue,
            };
            junctions.insert(layer, Junction { leaving, entering: read(run, Site::Resid(layer))?, is_adapted });
        }
        Ok(Self {
            embeddings,
            heads: (0..layers).map(|block| read(run, Site::Head(block))).collect::<Result<_>>()?,
            mlps: (0..layers).map(|block| read(run, Site::Mlp(block))).collect::<Result<_>>()?,
            junctions,
            top: read(run, Site::Resid(layers))?,
        })
    }
}

fn dot(a: &[f32], b: &[f32]) -> f64 {
    a.iter().zip(b).map(|(&a, &b)| f64::from(a) * f64::from(b)).sum()
}

/// Maps a direction in a norm's output to one in its input, with the divisor fixed at its value for the input `whole`.
fn through_norm(direction: &[f32], norm: &Norm, whole: &[f32]) -> Result<Vec<f32>> {
    let centre = |numbers: &[f32]| if norm.centred { mean(numbers.iter().copied()) } else { 0.0 };
    let whole_centre = centre(whole);
    let divisor = (mean(whole.iter().map(|&x| (f64::from(x) - whole_centre).powi(2))) + f64::from(norm.eps)).sqrt();
    let scaled: Vec<f32> = direction.iter().zip(to_host(&norm.weight)?).map(|(x, gain)| x * gain).collect();
    let scaled_centre = centre(&scaled);
    Ok(scaled.iter().map(|&x| ((f64::from(x) - scaled_centre) / divisor) as f32).collect())
}

fn as_row(backend: &dyn Backend, numbers: &[f32]) -> Result<Tensor> {
    backend.upload(bytemuck::cast_slice(numbers), DType::F32, &[1, numbers.len()])
}

fn along(direction: &[f32], bias: &Option<Tensor>) -> Result<f64> {
    bias.as_ref().map_or(Ok(0.0), |bias| Ok(dot(direction, &to_host(bias)?)))
}

impl Model {
    /// Computes the shares from the top layer down, tracking the direction along which each layer's stream is read.
    #[doc(hidden)]
    pub fn attribute(
        &self,
        reads: &AttributionReads,
        results: &Results,
        choice: &Choice,
        adapter: Option<&LoadedAdapter>,
    ) -> Result<Attribution> {
        let shape = self.architecture();
        let numbers = |read: Read<Tensor>| to_host(results.get(read)?);
        let final_norm = &self.weights.final_norm;
        let unembedding = self.unembedding(choice)?;
        let top = numbers(reads.top)?;
        let mut direction = through_norm(&unembedding, final_norm, &top)?;
        let mut found = Attribution {
            heads: vec![Vec::new(); shape.layers],
            mlps: vec![0.0; shape.layers],
            embeddings: 0.0,
            biases: along(&unembedding, &final_norm.bias)?,
            adapter: 0.0,
            total: dot(
                &unembedding,
                &to_host(&self.top_backend().norm(&as_row(self.top_backend(), &top)?, final_norm)?)?,
            ),
        };
        for layer in (0..=shape.layers).rev() {
            if layer < shape.layers {
                let (heads, of_bias) =
                    self.shares_of_heads(layer, &numbers(reads.heads[layer])?, &direction, adapter)?;
                found.heads[layer] = heads;
                found.biases += of_bias;
                found.mlps[layer] = dot(&direction, &numbers(reads.mlps[layer])?);
            }
            let Some(Junction { leaving, entering, is_adapted }) = reads.junctions.get(&layer) else { continue };
            let parts = leaving.iter().map(|&read| results.get(read)).collect::<Result<Vec<_>>>()?;
            let leaving = to_host(&Tensor::cat(&parts, 0)?.sum(0)?)?;
            let after_adapter = dot(&direction, &numbers(*entering)?);
            if layer > 0 && shape.ends_a_pass(layer - 1) {
                direction = through_norm(&direction, final_norm, &leaving)?;
            }
            if *is_adapted {
                found.adapter += after_adapter - dot(&direction, &leaving);
            }
        }
        found.embeddings = dot(&direction, &numbers(reads.embeddings)?);
        Ok(found)
    }

    /// Each head's share, and that of the output projection's bias.
    fn shares_of_heads(
        &self,
        layer: usize,
        outputs: &[f32],
        direction: &[f32],
        adapter: Option<&LoadedAdapter>,
    ) -> Result<(Vec<f64>, f64)> {
        let backend = self.backend_at(layer);
        let shape = self.architecture();
        let mut o_proj = self.o_proj(layer)?;
        let updates = adapter.map_or(Ok(Vec::new()), |adapter| adapter.updates(shape, layer, false))?;
        o_proj.updates.extend(updates.into_iter().filter(|(own, _)| *own == Projection::O).map(|(_, update)| update));

        let mut of_write = direction.to_vec();
        if let Some(post_norm) = &self.weights.blocks[shape.schedule[layer]].after_attn {
            let sublayer = to_host(&o_proj.forward(backend, &as_row(backend, outputs)?)?)?;
            of_write = through_norm(direction, post_norm, &sublayer)?;
        }
        let of_outputs =
            to_host(&o_proj.backward(backend, None, &as_row(backend, &of_write)?, &mut Gradients::default())?)?;
        let head_dim = outputs.len() / shape.heads_at(layer);
        let by_head = outputs.chunks(head_dim).zip(of_outputs.chunks(head_dim));
        Ok((by_head.map(|(z, along)| dot(z, along)).collect(), along(&of_write, &o_proj.bias)?))
    }

    /// The direction u: the mean of the answers' rows of the output head, minus the mean of the foils' rows.
    fn unembedding(&self, Choice { answers, foils, .. }: &Choice) -> Result<Vec<f32>> {
        let mut difference = vec![0.0; self.architecture().width];
        for (tokens, sign) in [(answers, 1.0), (foils, -1.0)] {
            for &token in tokens {
                let row = self.head_row(token)?;
                difference.iter_mut().zip(row).for_each(|(sum, x)| *sum += sign * x / tokens.len() as f32);
            }
        }
        Ok(difference)
    }
}
