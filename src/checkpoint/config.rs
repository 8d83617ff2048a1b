//! From `config.json` to an [`Architecture`]. Every difference between families is settled here, and whatever the
//! engine cannot run is refused here. A missing key takes the default of the family's class in transformers.

use serde_json::Value;

use super::architecture::{Activation, Architecture, Mixing, Mlp, NormKind, QkNorm};
use super::fields::Fields;
use super::names;
use super::rope::Rope;
use crate::Result;
use crate::error::{input, require};

const MAX_LAYERS: usize = 1024;
const MAX_WIDTH: usize = 1 << 20;
const MAX_COUNT: usize = 1 << 30;

#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Family {
    Llama,
    Mistral,
    Qwen2,
    Qwen3,
    Olmo,
    Olmo2,
    Olmo3,
    Gemma3,
    Gpt2,
}

use Family::*;

const FAMILIES: [(&str, Family); 10] = [
    ("llama", Llama),
    ("mistral", Mistral),
    ("qwen2", Qwen2),
    ("qwen3", Qwen3),
    ("olmo", Olmo),
    ("olmo2", Olmo2),
    ("olmo3", Olmo3),
    ("gemma3", Gemma3),
    ("gemma3_text", Gemma3),
    ("gpt2", Gpt2),
];

struct Defaults {
    layers: usize,
    width: usize,
    heads: usize,
    mlp_width: Option<usize>,
    kv_heads: Option<usize>,
    head_dim: Option<usize>,
    vocabulary: usize,
    context: usize,
    eps: f64,
}

impl Family {
    fn defaults(self) -> Defaults {
        let llama = Defaults {
            layers: 32,
            width: 4096,
            heads: 32,
            mlp_width: Some(11008),
            kv_heads: None,
            head_dim: None,
            vocabulary: 32000,
            context: 2048,
            eps: 1e-6,
        };
        let qwen = Defaults { mlp_width: Some(22016), kv_heads: Some(32), vocabulary: 151936, context: 32768, ..llama };
        let olmo = Defaults { vocabulary: 50304, eps: 1e-5, ..llama };
        match self {
            Llama => llama,
            Mistral => Defaults { mlp_width: Some(14336), kv_heads: Some(8), context: 131072, ..llama },
            Qwen2 => qwen,
            Qwen3 => Defaults { head_dim: Some(128), ..qwen },
            Olmo | Olmo2 | Olmo3 => olmo,
            Gpt2 => Defaults {
                layers: 12,
                width: 768,
                heads: 12,
                mlp_width: None,
                vocabulary: 50257,
                context: 1024,
                ..olmo
            },
            Gemma3 => Defaults {
                layers: 26,
                width: 2304,
                heads: 8,
                mlp_width: Some(9216),
                kv_heads: Some(4),
                head_dim: Some(256),
                vocabulary: 262208,
                context: 131072,
                eps: 1e-6,
            },
        }
    }
}

impl Architecture {
    pub(crate) fn from_config(config: &Value) -> Result<Self> {
        let outer = Fields(config.as_object().ok_or_else(|| input!("not a JSON object"))?);
        let name = outer.text("model_type")?.ok_or_else(|| input!("`model_type` is missing"))?;
        let Some(&(_, family)) = FAMILIES.iter().find(|(known, _)| *known == name) else {
            let known = FAMILIES.map(|(name, _)| name).join(", ");
            return Err(input!("`model_type` {name:?} is not supported; the supported families are {known}"));
        };
        let fields = if name == "gemma3" { outer.table("text_config")?.unwrap_or(outer) } else { outer };
        refuse_unsupported(outer)?;
        refuse_unsupported(fields)?;

        let defaults = family.defaults();
        let size = |key: &str, gpt2_key: &str, most: usize| -> Result<Option<usize>> {
            let own = if family == Gpt2 { fields.whole(gpt2_key, 1, most)? } else { None };
            Ok(fields.whole(key, 1, most)?.or(own))
        };
        let layers = size("num_hidden_layers", "n_layer", MAX_LAYERS)?.unwrap_or(defaults.layers);
        let width = size("hidden_size", "n_embd", MAX_WIDTH)?.unwrap_or(defaults.width);
        let heads = size("num_attention_heads", "n_head", width)?.unwrap_or(defaults.heads);
        let context = size("max_position_embeddings", "n_positions", MAX_COUNT)?.unwrap_or(defaults.context);
        let (mlp_width, kv_heads, head_dim) = if family == Gpt2 {
            require!(width % heads == 0, "`n_embd` ({width}) is not a multiple of `n_head` ({heads})");
            (fields.whole("n_inner", 1, MAX_WIDTH)?, None, None)
        } else {
            let default_kv_heads = defaults.kv_heads.filter(|_| !fields.is_null("num_key_value_heads"));
            (
                fields.whole("intermediate_size", 1, MAX_WIDTH)?.or(defaults.mlp_width),
                fields.whole("num_key_value_heads", 1, MAX_WIDTH)?.or(default_kv_heads),
                fields.whole("head_dim", 1, 1 << 12)?.or(defaults.head_dim),
            )
        };
        let kv_heads = kv_heads.unwrap_or(heads);
        let head_dim = head_dim.unwrap_or(width / heads);
        require!(
            heads % kv_heads == 0,
            "`num_attention_heads` ({heads}) is not a multiple of `num_key_value_heads` ({kv_heads})"
        );
        require!(
            head_dim > 0 && (family == Gpt2 || head_dim % 2 == 0),
            "`head_dim` is {head_dim}, but rotary positions need a positive even number"
        );

        let eps = match family {
            Olmo => None,
            Gpt2 => fields.positive("layer_norm_epsilon")?,
            _ => fields.positive("rms_norm_eps")?,
        };
        let attention_bias = match family {
            Gpt2 => true,
            Mistral | Qwen2 => false,
            _ => fields.flag("attention_bias")?.unwrap_or(false),
        };
        let mixing = (windows(family, fields, layers)?.into_iter().enumerate()).map(|(block, window)| {
            let rope = (family != Gpt2).then(|| Rope::from_config(family, fields, window.is_some(), head_dim, context));
            Ok(Mixing { window, rope: rope.transpose()?, scale: score_scale(family, fields, head_dim, block)? })
        });
        Ok(Self {
            family: name.to_owned(),
            layers,
            width,
            heads,
            head_dim,
            vocabulary: fields.whole("vocab_size", 1, 1 << 24)?.unwrap_or(defaults.vocabulary),
            context,
            kv_heads,
            learned_positions: family == Gpt2,
            norm: match family {
                Gpt2 => NormKind::Layer,
                Olmo => NormKind::LayerWithoutWeights,
                Gemma3 => NormKind::RmsPlusOne,
                _ => NormKind::Rms,
            },
            eps: eps.unwrap_or(defaults.eps) as f32,
            pre_norm: !matches!(family, Olmo2 | Olmo3),
            post_norm: matches!(family, Olmo2 | Olmo3 | Gemma3),
            qk_norm: match family {
                Qwen3 | Gemma3 => Some(QkNorm::PerHead),
                Olmo2 | Olmo3 => Some(QkNorm::WholeProjection),
                _ => None,
            },
            clip_qkv: if family == Olmo { fields.positive("clip_qkv")?.map(|clip| clip as f32) } else { None },
            parallel_residual: false,
            qkv_bias: attention_bias || family == Qwen2,
            output_bias: attention_bias,
            mlp: Mlp {
                width: mlp_width.unwrap_or(4 * width),
                is_gated: family != Gpt2,
                activation: activation(family, fields)?,
                has_bias: family == Gpt2 || (family == Llama && fields.flag("mlp_bias")?.unwrap_or(false)),
            },
            embedding_scale: if family == Gemma3 { (width as f32).sqrt() } else { 1.0 },
            tied: outer.flag("tie_word_embeddings")?.unwrap_or(matches!(family, Gemma3 | Gpt2)),
            document_start: ["bos_token_id", "eos_token_id"].into_iter().find_map(|key| {
                let value = fields.get(key).or(outer.get(key))?;
                value.get(0).unwrap_or(value).as_u64()?.try_into().ok()
            }),
            mixing: mixing.collect::<Result<_>>()?,
            schedule: (0..layers).collect(),
            names: match family {
                Gpt2 => &names::GPT2,
                Olmo2 | Olmo3 | Gemma3 => &names::POST_NORM,
                _ => &names::LLAMA,
            },
        })
    }
}

fn refuse_unsupported(fields: Fields) -> Result<()> {
    require!(
        fields.get("quantization_config").is_none(),
        "`quantization_config` marks a quantised model, which is not supported; use the bf16, f16 or f32 checkpoint"
    );
    let is_set = |key| fields.get(key).is_some_and(|value| *value != false && *value != 0);
    for key in ["num_experts", "num_local_experts", "n_routed_experts"] {
        require!(!is_set(key), "`{key}` marks a mixture of experts, which is not supported");
    }
    for key in
        ["final_logit_softcapping", "attn_logit_softcapping", "use_bidirectional_attention", "add_cross_attention"]
    {
        require!(!is_set(key), "`{key}` is set, which is not supported");
    }
    require!(fields.flag("is_causal")? != Some(false), "`is_causal` is false, which is not supported");
    Ok(())
}

fn activation(family: Family, fields: Fields) -> Result<Activation> {
    let (key, default) = match family {
        Gpt2 => ("activation_function", "gelu_new"),
        Gemma3 => ("hidden_activation", "gelu_pytorch_tanh"),
        _ => ("hidden_act", "silu"),
    };
    match fields.text(key)?.unwrap_or(default) {
        "silu" | "swish" => Ok(Activation::Silu),
        "gelu_new" | "gelu_pytorch_tanh" | "gelu_fast" => Ok(Activation::TanhGelu),
        other => Err(input!("`{key}` {other:?} is not supported; silu, gelu_new and gelu_pytorch_tanh are")),
    }
}

fn score_scale(family: Family, fields: Fields, head_dim: usize, block: usize) -> Result<f32> {
    let mut divisor = (head_dim as f64).sqrt();
    if family == Gemma3 {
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

/// Each block's window. A block marked as sliding in a model without a window size sees the whole context.
fn windows(family: Family, fields: Fields, layers: usize) -> Result<Vec<Option<usize>>> {
    let has_windows = match family {
        Mistral | Olmo3 | Gemma3 => true,
        Qwen2 | Qwen3 => fields.flag("use_sliding_window")?.unwrap_or(false),
        _ => false,
    };
    if !has_windows {
        return Ok(vec![None; layers]);
    }
    let unset = if fields.is_null("sliding_window") { MAX_COUNT } else { 4096 };
    let size = fields.whole("sliding_window", 1, MAX_COUNT)?.unwrap_or(unset);
    if let Some(types) = fields.list("layer_types")? {
        require!(types.len() == layers, "`layer_types` has {} entries for {layers} blocks", types.len());
        let window = |kind: &Value| match kind.as_str() {
            Some("sliding_attention") => Ok(Some(size)),
            Some("full_attention") => Ok(None),
            _ => Err(input!("`layer_types` has {kind}, which is not supported")),
        };
        return types.iter().map(window).collect();
    }
    let period = fields.whole("sliding_window_pattern", 1, MAX_LAYERS)?.unwrap_or(6);
    let first = fields.whole("max_window_layers", 0, MAX_LAYERS)?.unwrap_or(28);
    let slides = |block: usize| match family {
        Olmo3 => !(block + 1).is_multiple_of(4),
        Gemma3 => !(block + 1).is_multiple_of(period),
        Qwen2 | Qwen3 => block >= first,
        _ => true,
    };
    Ok((0..layers).map(|block| slides(block).then_some(size)).collect())
}
