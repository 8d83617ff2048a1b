//! Logit attribution: the last token's final stream is a sum of parts, and each gives its share of a logit difference.
//!
//! ```text
//! u             = mean of the answers' rows of the output head − mean of the foils'
//! share of part = u · (γ ⊙ part) / σ          γ is the final norm's gain, and σ its divisor in this run
//! ```
//!
//! LayerNorm centres the part first, and adds the constant u · β. Under a post-norm, a head's write is first scaled as
//! its whole sublayer's is.

use candle_core::{DType, Tensor};
use serde::{Deserialize, Serialize};

use super::backend::{Norm, to_host};
use super::{Batch, Choice, Model, Read, Results, Run, Site};
use crate::Result;
use crate::stats::mean;

/// The parts' shares in one run.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Attribution {
    /// `[block][head]`.
    pub heads: Vec<Vec<f64>>,
    pub mlps: Vec<f64>,
    /// Of the token and its position.
    pub embeddings: f64,
    /// Attention's, and the final norm's.
    pub biases: f64,
    /// What an adapter adds to the stream.
    pub adapter: f64,
    /// The logit difference before any soft cap. It is computed from the final stream, and not from the shares.
    pub total: f64,
}

/// What an [`Attribution`] is computed from, all at the last token.
pub(crate) struct AttributionReads {
    embeddings: Read<Tensor>,
    heads: Vec<Read<Tensor>>,
    mlps: Vec<Read<Tensor>>,
    /// The stream before and after an adapter.
    around_adapter: Option<[Read<Tensor>; 2]>,
    top: Read<Tensor>,
}

impl AttributionReads {
    /// `adapted` is the `frozen` run with an adapter, and that adapter's layer.
    pub fn new(batch: &mut Batch, frozen: Run, adapted: Option<(Run, usize)>) -> Result<Self> {
        let layers = batch.architecture.layers;
        let last = batch.length(frozen)? - 1;
        let run = adapted.map_or(frozen, |(run, _)| run);
        let mut read = |run: Run, site: Site| batch.record(run, site, [last]);
        Ok(Self {
            embeddings: read(frozen, Site::Resid(0))?,
            heads: (0..layers).map(|block| read(run, Site::Head(block))).collect::<Result<_>>()?,
            mlps: (0..layers).map(|block| read(run, Site::Mlp(block))).collect::<Result<_>>()?,
            around_adapter: match adapted {
                Some((_, layer)) => Some([read(frozen, Site::Resid(layer))?, read(run, Site::Resid(layer))?]),
                None => None,
            },
            top: read(run, Site::Resid(layers))?,
        })
    }
}

fn dot(a: &[f32], b: &[f32]) -> f64 {
    a.iter().zip(b).map(|(&a, &b)| f64::from(a) * f64::from(b)).sum()
}

/// A direction that reads a norm's output, as one that reads a part of its input: the divisor is that of the `whole`.
fn through_norm(direction: &[f32], norm: &Norm, whole: &[f32]) -> Result<Vec<f32>> {
    let centre = |numbers: &[f32]| if norm.centred { mean(numbers.iter().copied()) } else { 0.0 };
    let whole_centre = centre(whole);
    let divisor = (mean(whole.iter().map(|&x| (f64::from(x) - whole_centre).powi(2))) + f64::from(norm.eps)).sqrt();
    let scaled: Vec<f32> = direction.iter().zip(to_host(&norm.weight)?).map(|(x, gain)| x * gain).collect();
    let scaled_centre = centre(&scaled);
    Ok(scaled.iter().map(|&x| ((f64::from(x) - scaled_centre) / divisor) as f32).collect())
}

impl Model {
    pub(crate) fn attribute(
        &self,
        reads: &AttributionReads,
        results: &Results,
        choice: &Choice,
    ) -> Result<Attribution> {
        let backend = self.backend();
        let numbers = |read: Read<Tensor>| to_host(results.get(read)?);
        let as_row = |numbers: &[f32]| backend.upload(bytemuck::cast_slice(numbers), DType::F32, &[1, numbers.len()]);
        let along = |direction: &[f32], bias: &Option<Tensor>| -> Result<f64> {
            bias.as_ref().map_or(Ok(0.0), |bias| Ok(dot(direction, &to_host(bias)?)))
        };

        let final_norm = &self.weights.final_norm;
        let unembedding = self.unembedding(choice)?;
        let top = numbers(reads.top)?;
        let direction = through_norm(&unembedding, final_norm, &top)?;
        let share = |read: Read<Tensor>| Ok(dot(&direction, &numbers(read)?));

        let mut biases = along(&unembedding, &final_norm.bias)?;
        let mut heads = Vec::new();
        for (layer, &read) in reads.heads.iter().enumerate() {
            let outputs = numbers(read)?;
            let o_proj = self.o_proj(layer)?;
            let mut of_write = direction.clone();
            if let Some(post_norm) = &self.weights.blocks[self.architecture().schedule[layer]].after_attn {
                let sublayer = to_host(&o_proj.forward(backend, &as_row(&outputs)?)?)?;
                of_write = through_norm(&direction, post_norm, &sublayer)?;
            }
            biases += along(&of_write, &o_proj.bias)?;
            let of_outputs = to_host(&backend.linear(&as_row(&of_write)?, &o_proj.weight.t()?)?)?;
            let head_dim = self.architecture().head_dim;
            heads.push(
                outputs.chunks(head_dim).zip(of_outputs.chunks(head_dim)).map(|(z, along)| dot(z, along)).collect(),
            );
        }
        Ok(Attribution {
            heads,
            mlps: reads.mlps.iter().map(|&read| share(read)).collect::<Result<_>>()?,
            embeddings: share(reads.embeddings)?,
            biases,
            adapter: match reads.around_adapter {
                Some([before, after]) => share(after)? - share(before)?,
                None => 0.0,
            },
            total: dot(&unembedding, &to_host(&backend.norm(&as_row(&top)?, final_norm)?)?),
        })
    }

    /// u.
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
