//! A model's weights under TransformerLens's names and in its shapes. Nothing is folded or centred.

use candle_core::{DType, Device, Tensor};

use crate::backend::{Norm, Weight};
use crate::block::Block;
use crate::checkpoint::Projection;
use crate::error::{input, require};
use crate::mixer::Rule;
use crate::{Model, Result, Site, SiteKind};

const NAMES: &str = "embed.W_E, pos_embed.W_pos, unembed.W_U, ln_final.w, and after blocks.L. attn.W_Q, W_K, W_V and W_O, \
    mlp.W_in, W_gate and W_out, ln1.w and ln2.w, with the biases b_Q, b_in, ln1.b and so on";

impl Model {
    /// A copy of a weight, by its TransformerLens name such as `blocks.5.attn.W_Q`: f32 on the CPU.
    ///
    /// `W_K`, `W_V` and their biases have a slice for each head, so those that heads share are repeated. A bias that
    /// the model lacks is zeros. A norm's `w` is the gain that it applies, which in Gemma is 1 more than is stored.
    pub fn weight(&self, name: &str) -> Result<Tensor> {
        let unknown =
            || input!("this {} model has no weight {name:?}; the names are {NAMES}", self.architecture().family);
        let weights = &self.weights;
        let found = match name.split('.').collect::<Vec<_>>()[..] {
            ["embed", "W_E"] => Some(on_host(&weights.embedding)?),
            ["pos_embed", "W_pos"] => weights.positions.as_ref().map(on_host).transpose()?,
            ["unembed", "W_U"] => Some(on_host(&weights.head)?.t()?),
            ["ln_final", part] => of_norm(Some(&weights.final_norm), part)?,
            ["blocks", layer, module, part] => self.of_block(layer.parse().map_err(|_| unknown())?, module, part)?,
            _ => None,
        };
        Ok(found.ok_or_else(unknown)?.to_device(&Device::Cpu)?.contiguous()?)
    }

    /// The standard deviation of the entries of the token embeddings, as they enter the residual stream.
    #[doc(hidden)]
    pub fn embedding_deviation(&self) -> Result<f64> {
        const ROWS: usize = 4096;
        let shape = self.architecture();
        let (mut sum, mut squares) = (0.0, 0.0);
        for first in (0..shape.vocabulary).step_by(ROWS) {
            let rows = self.weights.embedding.narrow(first..shape.vocabulary.min(first + ROWS))?;
            for x in on_host(&rows)?.flatten_all()?.to_vec1::<f32>()?.into_iter().map(f64::from) {
                sum += x;
                squares += x * x;
            }
        }
        let count = (shape.vocabulary * shape.width) as f64;
        Ok(f64::from(shape.embedding_scale) * (squares / count - (sum / count).powi(2)).sqrt())
    }

    fn of_block(&self, layer: usize, module: &str, part: &str) -> Result<Option<Tensor>> {
        let shape = self.architecture();
        Site::Head(layer).check(shape)?;
        let mut block = self.weights.blocks[shape.schedule[layer]].clone();
        match module {
            "ln1" => of_norm(block.before_attn.as_ref(), part),
            "ln2" => of_norm(block.before_mlp.as_ref(), part),
            "ln1_post" => of_norm(block.after_attn.as_ref(), part),
            "ln2_post" => of_norm(block.after_mlp.as_ref(), part),
            "attn" => self.of_attention(&mut block, layer, part),
            "mlp" => {
                let has_experts = shape.mixtures[shape.schedule[layer]].is_some();
                require!(!has_experts, "block {layer} has experts, and so no one MLP whose weights could be given");
                // In a gated MLP, TransformerLens's `W_in` is the projection that is not activated.
                let inner = if shape.mlp.is_gated { Projection::Up } else { Projection::Gate };
                Ok(match part {
                    "W_in" => Some(matrix(&mut block, inner)?.t()?),
                    "W_gate" if shape.mlp.is_gated => Some(matrix(&mut block, Projection::Gate)?.t()?),
                    "W_out" => Some(matrix(&mut block, Projection::Down)?.t()?),
                    "b_in" => Some(bias(&mut block, inner)?),
                    "b_out" => Some(bias(&mut block, Projection::Down)?),
                    _ => None,
                })
            }
            _ => Ok(None),
        }
    }

    fn of_attention(&self, block: &mut Block, layer: usize, part: &str) -> Result<Option<Tensor>> {
        let shape = self.architecture();
        let heads = shape.heads_at(layer);
        let (projection, site) = match part {
            "W_Q" | "b_Q" => (Projection::Q, SiteKind::Q),
            "W_K" | "b_K" => (Projection::K, SiteKind::K),
            "W_V" | "b_V" => (Projection::V, SiteKind::V),
            "W_O" => return Ok(Some(matrix(block, Projection::O)?.t()?.reshape((heads, (), shape.width))?)),
            "b_O" => return bias(block, Projection::O).map(Some),
            _ => return Ok(None),
        };
        let units = site.at(layer).units(shape);
        let unit_of_head = Tensor::from_iter((0..heads).map(|head| (head * units / heads) as u32), &Device::Cpu)?;
        if part.starts_with('W') {
            let by_unit = matrix(block, projection)?.reshape((units, (), shape.width))?;
            return Ok(Some(by_unit.index_select(&unit_of_head, 0)?.transpose(1, 2)?));
        }
        let mut whole = bias(block, projection)?;
        if let (Projection::K, Rule::Softmax(softmax)) = (projection, &block.mixer.rule)
            && let Some(offset) = &softmax.key_offset
        {
            whole = (whole + offset.to_device(&Device::Cpu)?)?;
        }
        Ok(Some(whole.reshape((units, ()))?.index_select(&unit_of_head, 0)?))
    }
}

/// A weight as f32 on the CPU, `[outputs, inputs]`.
fn on_host(weight: &Weight) -> Result<Tensor> {
    Ok(match weight {
        Weight::Mapped(matrix) if matrix.transposed => on_host(&weight.t()?)?.t()?.contiguous()?,
        Weight::Mapped(matrix) => Tensor::from_vec(matrix.numbers(), (matrix.rows, matrix.columns), &Device::Cpu)?,
        Weight::Loaded(tensor) => tensor.to_device(&Device::Cpu)?.to_dtype(DType::F32)?.contiguous()?,
    })
}

fn matrix(block: &mut Block, projection: Projection) -> Result<Tensor> {
    on_host(&block.linear(projection)?.weight)
}

fn bias(block: &mut Block, projection: Projection) -> Result<Tensor> {
    let linear = block.linear(projection)?;
    Ok(match &linear.bias {
        Some(bias) => bias.to_device(&Device::Cpu)?.to_dtype(DType::F32)?,
        None => Tensor::zeros(linear.weight.outputs()?, DType::F32, &Device::Cpu)?,
    })
}

fn of_norm(norm: Option<&Norm>, part: &str) -> Result<Option<Tensor>> {
    Ok(match (norm, part) {
        (Some(norm), "w") => Some(norm.weight.clone()),
        (Some(norm), "b") => Some(norm.bias.clone().map_or_else(|| norm.weight.zeros_like(), Ok)?),
        _ => None,
    })
}
