//! From `config.json` to an [`Architecture`]. Every difference between families is settled here, and whatever the
//! engine cannot run is refused here. A missing key takes the default of the family's class in transformers.

mod mixers;

use serde_json::Value;

use super::architecture::{Activation, Architecture, Mixture, Mlp, NormKind, QkNorm};
use super::family::FAMILIES;
use super::family::Family::{self, *};
use super::fields::Fields;
use super::looping::{Looping, PASSES};
use super::names;
use crate::Result;
use crate::error::{input, require, setting};
use mixers::Sizes;

pub(super) const MAX_LAYERS: usize = 1024;
const MAX_WIDTH: usize = 1 << 20;
const MAX_HEAD_DIM: usize = 1 << 12;
const MAX_EXPERTS: usize = 4096;
const MAX_COUNT: usize = 1 << 30;

impl Architecture {
    #[doc(hidden)]
    pub fn from_config(config: &Value) -> Result<Self> {
        let outer = Fields(config.as_object().ok_or_else(|| input!("not a JSON object"))?);
        let name = outer.text("model_type")?.ok_or_else(|| input!("`model_type` is missing"))?;
        let Some(&(_, family)) = FAMILIES.iter().find(|(known, _)| *known == name) else {
            let known = FAMILIES.map(|(name, _)| name).join(", ");
            let why = if name.starts_with("qwen4") { ", since it has four residual streams" } else { "" };
            return Err(input!("`model_type` {name:?} is not supported{why}; the supported families are {known}"));
        };
        let is_multimodal = matches!(name, "gemma3" | "qwen3_5" | "qwen3_5_moe");
        let fields = if is_multimodal { outer.table("text_config")?.unwrap_or(outer) } else { outer };
        refuse_unsupported(family, outer)?;
        refuse_unsupported(family, fields)?;

        let defaults = family.defaults();
        let size = |key: &str, gpt2_key: &str, most: usize| -> Result<Option<usize>> {
            let own = if family == Gpt2 { fields.whole(gpt2_key, 1, most)? } else { None };
            Ok(fields.whole(key, 1, most)?.or(own))
        };
        let blocks_in_files = size("num_hidden_layers", "n_layer", MAX_LAYERS)?.unwrap_or(defaults.layers);
        let copies = copies(family, fields, blocks_in_files)?;
        let layers = blocks_in_files / copies.unwrap_or(1);
        let passes = if family == Ouro { fields.whole("total_ut_steps", 1, MAX_LAYERS)?.or(Some(4)) } else { copies };
        let width = size("hidden_size", "n_embd", MAX_WIDTH)?.unwrap_or(defaults.width);
        let heads = size("num_attention_heads", "n_head", width)?.unwrap_or(defaults.heads);
        let context = size("max_position_embeddings", "n_positions", MAX_COUNT)?.unwrap_or(defaults.context);
        let (mlp_width, kv_heads, head_dim) = if family == Gpt2 {
            require!(width % heads == 0, "`n_embd` ({width}) is not a multiple of `n_head` ({heads})");
            (fields.whole("n_inner", 1, MAX_WIDTH)?, None, None)
        } else if family == GptNeox {
            require!(
                width % heads == 0,
                "`hidden_size` ({width}) is not a multiple of `num_attention_heads` ({heads})"
            );
            (fields.whole("intermediate_size", 1, MAX_WIDTH)?.or(defaults.mlp_width), None, None)
        } else {
            let default_kv_heads = defaults.kv_heads.filter(|_| !fields.is_null("num_key_value_heads"));
            (
                fields.whole("intermediate_size", 1, MAX_WIDTH)?.or(defaults.mlp_width),
                fields.whole("num_key_value_heads", 1, MAX_WIDTH)?.or(default_kv_heads),
                fields.whole("head_dim", 1, MAX_HEAD_DIM)?.or(defaults.head_dim),
            )
        };
        let mlp_width = mlp_width.unwrap_or(4 * width);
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
            GptNeox => fields.positive("layer_norm_eps")?,
            _ => fields.positive("rms_norm_eps")?,
        };
        let attention_bias = match family {
            Gpt2 => true,
            Mistral | Qwen2 => false,
            _ => fields.flag("attention_bias")?.unwrap_or(family == GptNeox),
        };
        let is_gpt = matches!(family, Gpt2 | GptNeox);
        let is_gemma = matches!(family, Gemma2 | Gemma3);
        let clip_qkv = if matches!(family, Olmo | Olmoe) { fields.positive("clip_qkv")? } else { None };
        let eps = eps.unwrap_or(defaults.eps) as f32;
        let mut tied = outer.flag("tie_word_embeddings")?;
        if family.is_hybrid_qwen() && fields.flag("tie_word_embeddings")? == Some(true) {
            tied = Some(true);
        }
        let once = Self {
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
                Gpt2 | GptNeox => NormKind::Layer,
                Olmo => NormKind::LayerWithoutWeights,
                Gemma2 | Gemma3 | Qwen3Next | Qwen35 | Qwen35Moe => NormKind::RmsPlusOne,
                _ => NormKind::Rms,
            },
            eps,
            pre_norm: !matches!(family, Olmo2 | Olmo3 | OlmoHybrid),
            post_norm: matches!(family, Olmo2 | Olmo3 | OlmoHybrid | Ouro) || is_gemma,
            qk_norm: match family {
                Qwen3 | Qwen3Moe | Qwen3Next | Qwen35 | Qwen35Moe | Gemma3 => Some(QkNorm::PerHead),
                Olmo2 | Olmo3 | Olmoe | OlmoHybrid => Some(QkNorm::WholeProjection),
                _ => None,
            },
            clip_qkv: clip_qkv.map(|clip| clip as f32),
            parallel_residual: family == GptNeox && fields.flag("use_parallel_residual")?.unwrap_or(true),
            qkv_bias: attention_bias || family == Qwen2,
            output_bias: attention_bias,
            score_cap: soft_cap(family, fields, "attn_logit_softcapping", 50.0)?,
            logit_cap: soft_cap(family, fields, "final_logit_softcapping", 30.0)?,
            mixtures: mixtures(family, fields, layers, mlp_width)?,
            mlp: Mlp {
                width: mlp_width,
                is_gated: !is_gpt,
                activation: activation(family, fields)?,
                has_bias: is_gpt || (matches!(family, Llama | SmolLm3) && fields.flag("mlp_bias")?.unwrap_or(false)),
            },
            embedding_scale: if is_gemma { (width as f32).sqrt() } else { 1.0 },
            fp8_tile: fp8_tile(outer)?.or(fp8_tile(fields)?),
            tied: tied.unwrap_or(is_gemma || matches!(family, Gpt2 | SmolLm3)),
            document_start: ["bos_token_id", "eos_token_id"].into_iter().find_map(|key| {
                let value = fields.get(key).or(outer.get(key))?;
                value.get(0).unwrap_or(value).as_u64()?.try_into().ok()
            }),
            mixers: mixers::read(family, fields, Sizes { layers, width, heads, head_dim, context, eps })?,
            schedule: (0..layers).collect(),
            looping: if passes.is_some() { Looping::Passes(1) } else { Looping::Once },
            norms_each_pass: family == Ouro,
            copies: copies.unwrap_or(1),
            names: match family {
                Ouro => &names::OURO,
                Qwen3Next => &names::QWEN3_NEXT,
                Qwen35 | Qwen35Moe => &names::QWEN3_5,
                OlmoHybrid => &names::OLMO_HYBRID,
                Gpt2 => &names::GPT2,
                GptNeox => &names::GPT_NEOX,
                Olmo2 | Olmo3 | Gemma2 | Gemma3 => &names::POST_NORM,
                _ => &names::LLAMA,
            },
        };
        match passes {
            Some(passes) => once.looped(None, passes),
            None => Ok(once),
        }
    }
}

/// The value of [`PASSES`], if the config has it.
fn copies(family: Family, fields: Fields, blocks: usize) -> Result<Option<usize>> {
    let Some(passes) = fields.whole(PASSES, 1, MAX_LAYERS)? else { return Ok(None) };
    let are_blocks_alike = fields.flag("scale_attn_by_inverse_layer_idx")? != Some(true);
    require!(matches!(family, Gpt2 | Llama) && are_blocks_alike, "`{PASSES}` is only for the lab's own models");
    require!(blocks.is_multiple_of(passes), "`{PASSES}` ({passes}) does not divide the {blocks} blocks");
    Ok(Some(passes))
}

/// The tile of an FP8 checkpoint. Any other quantisation is refused.
fn fp8_tile(fields: Fields) -> Result<Option<[usize; 2]>> {
    let Some(quantisation) = fields.table("quantization_config")? else { return Ok(None) };
    let method = quantisation.text("quant_method")?.unwrap_or("missing");
    require!(
        method == "fp8",
        "`quantization_config` marks a quantised model whose `quant_method` is {method}, which is not supported; use \
         the bf16, f16, f32 or FP8 checkpoint"
    );
    let sides = match quantisation.list("weight_block_size")? {
        Some(sides) => sides.iter().map(|side| usize::try_from(side.as_u64()?).ok()).collect(),
        None if quantisation.is_null("weight_block_size") => Vec::new(),
        None => vec![Some(128); 2],
    };
    match sides[..] {
        [Some(rows @ 1..), Some(columns @ 1..)] => Ok(Some([rows, columns])),
        _ => Err(input!("FP8 is supported only with a scale for each tile, so `weight_block_size` must be two sizes")),
    }
}

fn refuse_unsupported(family: Family, fields: Fields) -> Result<()> {
    let is_set = |key| fields.get(key).is_some_and(|value| *value != false && *value != 0);
    for key in ["num_experts", "num_local_experts", "n_routed_experts"] {
        require!(
            !is_set(key) || matches!(family, Qwen3Moe | Qwen3Next | Qwen35Moe | Olmoe),
            "`{key}` marks a mixture of experts, which is supported only in qwen3_moe, qwen3_next, qwen3_5_moe and olmoe"
        );
    }
    for key in ["final_logit_softcapping", "attn_logit_softcapping"] {
        require!(!is_set(key) || family == Gemma2, "`{key}` is set, which is supported only in gemma2");
    }
    for key in ["use_bidirectional_attention", "add_cross_attention"] {
        require!(!is_set(key), "`{key}` is set, which is not supported");
    }
    if family == Ouro {
        let exits_early = fields.positive("early_exit_threshold")?.is_some_and(|threshold| threshold < 1.0);
        require!(!exits_early, "`early_exit_threshold` is under 1, and leaving the loop early is not supported");
        require!(
            fields.get("early_exit_step").is_none(),
            "`early_exit_step` is set, which is not supported; use {}",
            setting("loops")
        );
        require!(!is_set("use_sliding_window"), "`use_sliding_window` is set, which is not supported in ouro");
    }
    require!(fields.flag("is_causal")? != Some(false), "`is_causal` is false, which is not supported");
    Ok(())
}

/// The soft cap under `key`. Only Gemma 2 has one: `usual` if the key is missing, and none if it is null.
fn soft_cap(family: Family, fields: Fields, key: &str, usual: f64) -> Result<Option<f32>> {
    if family != Gemma2 || fields.is_null(key) {
        return Ok(None);
    }
    Ok(Some(fields.positive(key)?.unwrap_or(usual) as f32))
}

/// Each block's experts. Qwen may leave some blocks dense.
fn mixtures(family: Family, fields: Fields, layers: usize, mlp_width: usize) -> Result<Vec<Option<Mixture>>> {
    let neurons = |key, usual| fields.whole(key, 1, MAX_WIDTH).map(|given| given.unwrap_or(usual));
    let (usual_experts, usual_chosen, width) = match family {
        Qwen3Moe => (128, 8, neurons("moe_intermediate_size", 768)?),
        Qwen3Next => (512, 10, neurons("moe_intermediate_size", 512)?),
        Qwen35Moe => (256, 8, neurons("moe_intermediate_size", 512)?),
        Olmoe => (64, 8, mlp_width),
        _ => return Ok(vec![None; layers]),
    };
    let count = |key| fields.whole(key, 1, MAX_EXPERTS);
    let experts = count("num_experts")?.or(count("num_local_experts")?).unwrap_or(usual_experts);
    let chosen = count("num_experts_per_tok")?.unwrap_or(usual_chosen);
    require!(chosen <= experts, "`num_experts_per_tok` is {chosen}, but there are only {experts} experts");
    let renormalises = family == Qwen35Moe || fields.flag("norm_topk_prob")?.unwrap_or(family == Qwen3Next);
    let shared = family.is_hybrid_qwen().then(|| neurons("shared_expert_intermediate_size", 512)).transpose()?;
    let mixture = Mixture { experts, chosen, width, renormalises, shared };
    if matches!(family, Olmoe | Qwen35Moe) {
        return Ok(vec![Some(mixture); layers]);
    }

    let period = fields.whole("decoder_sparse_step", 1, MAX_LAYERS)?.unwrap_or(1);
    let block_number =
        |entry: &Value| entry.as_f64().ok_or_else(|| input!("`mlp_only_layers` has {entry}, which is no block"));
    let dense: Vec<f64> =
        fields.list("mlp_only_layers")?.into_iter().flatten().map(block_number).collect::<Result<_>>()?;
    let is_sparse = |block: usize| (block + 1).is_multiple_of(period) && !dense.contains(&(block as f64));
    Ok((0..layers).map(|block| is_sparse(block).then_some(mixture)).collect())
}

fn activation(family: Family, fields: Fields) -> Result<Activation> {
    let (key, default) = match family {
        Gpt2 => ("activation_function", "gelu_new"),
        GptNeox => ("hidden_act", "gelu"),
        Gemma2 | Gemma3 => ("hidden_activation", "gelu_pytorch_tanh"),
        _ => ("hidden_act", "silu"),
    };
    match fields.text(key)?.unwrap_or(default) {
        "silu" | "swish" => Ok(Activation::Silu),
        "gelu" => Ok(Activation::Gelu),
        "gelu_new" | "gelu_pytorch_tanh" | "gelu_fast" => Ok(Activation::TanhGelu),
        other => Err(input!("`{key}` {other:?} is not supported; silu, gelu, gelu_new and gelu_pytorch_tanh are")),
    }
}
