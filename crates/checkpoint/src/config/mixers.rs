//! Each block's mixer, from `config.json`: softmax attention with its window and rotation, or the gated delta rule.

use serde_json::Value;

use super::{MAX_COUNT, MAX_HEAD_DIM, MAX_LAYERS, MAX_WIDTH};
use crate::Result;
use crate::error::{input, require};
use crate::family::Family::{self, *};
use crate::fields::Fields;
use crate::mixer::{DeltaRule, Mixer, Softmax};
use crate::rope::Rope;

/// The most tokens that the delta rule's convolution may span. Published models have 4.
const MAX_CONVOLUTION: usize = 64;

/// The sizes that a config has already given.
#[derive(Clone, Copy)]
pub(super) struct Sizes {
    pub layers: usize,
    pub width: usize,
    pub heads: usize,
    pub head_dim: usize,
    pub context: usize,
    pub eps: f32,
}

pub(super) fn read(family: Family, fields: Fields, sizes: Sizes) -> Result<Vec<Mixer>> {
    let Sizes { layers, head_dim, context, .. } = sizes;
    let is_delta = delta_blocks(family, fields, layers)?;
    let rotates = rotary_blocks(family, fields, layers)?;
    let windows = windows(family, fields, &rotates)?;
    let mixer = |block: usize| {
        if is_delta[block] {
            return delta_rule(family, fields, sizes).map(Mixer::Delta);
        }
        let window = windows[block];
        let rope = rotates[block].then(|| Rope::from_config(family, fields, window.is_some(), head_dim, context));
        let scale = score_scale(family, fields, head_dim, block)?;
        Ok(Mixer::Softmax(Softmax { window, rope: rope.transpose()?, scale }))
    };
    (0..layers).map(mixer).collect()
}

/// Whether each block has the delta rule.
fn delta_blocks(family: Family, fields: Fields, layers: usize) -> Result<Vec<bool>> {
    if !family.is_hybrid_qwen() && family != OlmoHybrid {
        return Ok(vec![false; layers]);
    }
    if let Some(is_delta) = layer_types(fields, layers, "linear_attention")? {
        return Ok(is_delta);
    }
    let period = match family {
        // A model of under four blocks still has attention in its last.
        OlmoHybrid => layers.min(4),
        _ => fields.whole("full_attention_interval", 1, MAX_LAYERS)?.unwrap_or(4),
    };
    Ok((0..layers).map(|block| !(block + 1).is_multiple_of(period)).collect())
}

/// Whether `layer_types` gives each block the type `other`, and not `full_attention`. `None` if the key is missing.
fn layer_types(fields: Fields, layers: usize, other: &str) -> Result<Option<Vec<bool>>> {
    let Some(types) = fields.list("layer_types")? else { return Ok(None) };
    require!(types.len() == layers, "`layer_types` has {} entries for {layers} blocks", types.len());
    let is_other = |kind: &Value| {
        require!(kind == other || kind == "full_attention", "`layer_types` has {kind}, which is not supported");
        Ok(kind == other)
    };
    types.iter().map(is_other).collect::<Result<_>>().map(Some)
}

fn delta_rule(family: Family, fields: Fields, sizes: Sizes) -> Result<DeltaRule> {
    let is_olmo = family == OlmoHybrid;
    let count = |key, of_qwen| -> Result<usize> {
        Ok(fields.whole(key, 1, MAX_HEAD_DIM)?.unwrap_or(if is_olmo { sizes.heads } else { of_qwen }))
    };
    let dim = |key, of_olmo| -> Result<usize> {
        Ok(fields.whole(key, 1, MAX_HEAD_DIM)?.unwrap_or(if is_olmo { of_olmo } else { 128 }))
    };
    let key_heads = count("linear_num_key_heads", 16)?;
    let heads = count("linear_num_value_heads", 32)?;
    require!(
        heads.is_multiple_of(key_heads),
        "`linear_num_value_heads` ({heads}) is not a multiple of `linear_num_key_heads` ({key_heads})"
    );
    let key_dim = dim("linear_key_head_dim", 3 * sizes.width / (4 * key_heads))?;
    let value_dim = dim("linear_value_head_dim", 2 * key_dim)?;
    require!(key_dim > 0, "`linear_key_head_dim` is missing, and `hidden_size` is too small to imply one");
    require!(heads * key_dim.max(value_dim) <= MAX_WIDTH, "the delta rule's heads are over {MAX_WIDTH} wide in all");
    let gate = fields.text("output_gate_type")?.unwrap_or("silu");
    require!(matches!(gate, "silu" | "swish"), "`output_gate_type` {gate:?} is not supported; silu is");

    let may_reverse = is_olmo && fields.flag("linear_allow_neg_eigval")?.unwrap_or(true);
    Ok(DeltaRule {
        heads,
        key_heads,
        key_dim,
        value_dim,
        convolution: fields.whole("linear_conv_kernel_dim", 1, MAX_CONVOLUTION)?.unwrap_or(4),
        largest_beta: if may_reverse { 2.0 } else { 1.0 },
        eps: if is_olmo { 1e-5 } else { sizes.eps },
    })
}

fn score_scale(family: Family, fields: Fields, head_dim: usize, block: usize) -> Result<f32> {
    let mut divisor = (head_dim as f64).sqrt();
    if matches!(family, Gemma2 | Gemma3) {
        divisor = fields.positive("query_pre_attn_scalar")?.unwrap_or(256.0).sqrt();
    }
    if family == Gpt2 && fields.flag("scale_attn_weights")? == Some(false) {
        divisor = 1.0;
    }
    if family == Gpt2 && fields.flag("scale_attn_by_inverse_layer_idx")? == Some(true) {
        divisor *= (block + 1) as f64;
    }
    Ok(divisor.recip() as f32)
}

/// Whether each block applies RoPE to its queries and keys.
fn rotary_blocks(family: Family, fields: Fields, layers: usize) -> Result<Vec<bool>> {
    if family == OlmoHybrid {
        return Ok(vec![!Rope::is_switched_off(fields)?; layers]);
    }
    if family != SmolLm3 {
        return Ok(vec![family != Gpt2; layers]);
    }
    let Some(entries) = fields.list("no_rope_layers")? else {
        let period = fields.whole("no_rope_layer_interval", 1, MAX_COUNT)?.unwrap_or(4);
        return Ok((0..layers).map(|block| !(block + 1).is_multiple_of(period)).collect());
    };
    // A model that was cut to its first blocks often keeps the whole list.
    require!(entries.len() >= layers, "`no_rope_layers` has {} entries for {layers} blocks", entries.len());
    // Despite the key's name, 1 marks a block that rotates.
    let rotates = |entry: &Value| match entry.as_f64().or(entry.as_bool().map(f64::from)) {
        Some(0.0) => Ok(false),
        Some(1.0) => Ok(true),
        _ => Err(input!("`no_rope_layers` has {entry}, which is neither 0 nor 1")),
    };
    entries[..layers].iter().map(rotates).collect()
}

/// Each block's attention window. A block marked as sliding in a model without a window size sees the whole context.
fn windows(family: Family, fields: Fields, rotates: &[bool]) -> Result<Vec<Option<usize>>> {
    let layers = rotates.len();
    let has_windows = match family {
        SmolLm3 => fields.get("layer_types").is_some() || fields.flag("use_sliding_window")?.unwrap_or(false),
        Mistral | Olmo3 | Gemma2 | Gemma3 => true,
        Qwen2 | Qwen3 | Qwen3Moe => fields.flag("use_sliding_window")?.unwrap_or(false),
        _ => false,
    };
    if !has_windows {
        return Ok(vec![None; layers]);
    }
    let unset = if fields.is_null("sliding_window") || family == SmolLm3 { MAX_COUNT } else { 4096 };
    let size = fields.whole("sliding_window", 1, MAX_COUNT)?.unwrap_or(unset);
    if let Some(slides) = layer_types(fields, layers, "sliding_attention")? {
        return Ok(slides.into_iter().map(|slides| slides.then_some(size)).collect());
    }
    let period = fields.whole("sliding_window_pattern", 1, MAX_LAYERS)?.unwrap_or(6);
    let first = fields.whole("max_window_layers", 0, MAX_LAYERS)?.unwrap_or(28);
    let slides = |block: usize| match family {
        Olmo3 => !(block + 1).is_multiple_of(4),
        Gemma2 => block.is_multiple_of(2),
        Gemma3 => !(block + 1).is_multiple_of(period),
        Qwen2 | Qwen3 => block >= first,
        SmolLm3 => !rotates[block],
        _ => true,
    };
    Ok((0..layers).map(|block| slides(block).then_some(size)).collect())
}
