//! Rotary position embedding (RoPE) frequencies, from a config's `rope_scaling` or `rope_parameters`.

use std::f64::consts::TAU;

use super::family::Family;
use super::fields::Fields;
use crate::Result;
use crate::error::{input, require};

#[derive(Debug, Clone, PartialEq)]
pub struct Rope {
    /// Radians per position. Of n frequencies, the i-th rotates a head's coordinates i and i + n. Any coordinates from
    /// 2n on stay as they are.
    pub frequencies: Vec<f32>,
    /// YaRN multiplies both cosine and sine by this.
    pub amplitude: f32,
}

impl Rope {
    /// Whether the config's `rope_theta` is null, which in Olmo Hybrid means no rotation. A missing one is the default.
    pub(super) fn is_switched_off(config: Fields) -> Result<bool> {
        let table = config.table("rope_scaling")?.or(config.table("rope_parameters")?);
        Ok(table.filter(|table| table.0.contains_key("rope_theta")).unwrap_or(config).is_null("rope_theta"))
    }

    pub(super) fn from_config(
        family: Family,
        config: Fields,
        windowed: bool,
        head_dim: usize,
        context: usize,
    ) -> Result<Self> {
        let empty = serde_json::Map::new();
        let old = config.table("rope_scaling")?;
        let new = config.table("rope_parameters")?;
        let layer_type = if windowed { "sliding_attention" } else { "full_attention" };
        let is_keyed = |table: &Fields| table.get("full_attention").or(table.get("sliding_attention")).is_some();
        // In these families flat settings, `rope_theta` among them, apply only to full-attention blocks.
        let local = windowed && matches!(family, Family::Olmo3 | Family::Gemma3);
        let mut tables = Vec::new();
        for table in [old, new].into_iter().flatten() {
            tables.extend(if is_keyed(&table) { table.table(layer_type)? } else { (!local).then_some(table) });
        }
        let table = tables.iter().copied().find(|table| !table.0.is_empty()).unwrap_or(Fields(&empty));

        let mut theta = match (family, local) {
            (Family::Gemma3, true) => config.positive("rope_local_base_freq")?.unwrap_or(1e4),
            (Family::Gemma3, false) => config.positive("rope_theta")?.unwrap_or(1e6),
            (Family::Olmo3, true) => 5e5,
            (Family::Olmo3, false) => config.positive("rope_theta")?.unwrap_or(5e5),
            (Family::SmolLm3, _) => config.positive("rope_theta")?.unwrap_or(2e6),
            (Family::GptNeox, _) => {
                config.positive("rotary_emb_base")?.or(config.positive("rope_theta")?).unwrap_or(1e4)
            }
            _ => config.positive("rope_theta")?.unwrap_or(1e4),
        };
        for table in tables.iter().rev() {
            theta = table.positive("rope_theta")?.unwrap_or(theta);
        }

        let rotated = rotated_width(family, table, config, head_dim)?;
        let plain: Vec<f64> = (0..rotated.div_ceil(2)).map(|i| theta.powf(-2.0 * i as f64 / rotated as f64)).collect();
        let key = "original_max_position_embeddings";
        let trained = config.positive(key)?.or(table.positive(key)?).unwrap_or(context as f64);
        let kind = table.text("rope_type")?.or(table.text("type")?).unwrap_or("default");
        let needed = |key: &str| table.positive(key)?.ok_or_else(|| input!("RoPE type {kind:?} needs `{key}`"));

        // Each scaling divides a frequency by `factor`, wholly, in part or not at all.
        let (factor, slowed, amplitude): (f64, Vec<f64>, f64) = match kind {
            "default" => (1.0, vec![0.0; plain.len()], 1.0),
            "linear" => (needed("factor")?, vec![1.0; plain.len()], 1.0),
            "llama3" => {
                let (low, high) = (needed("low_freq_factor")?, needed("high_freq_factor")?);
                require!(high >= low, "`high_freq_factor` ({high}) is under `low_freq_factor` ({low})");
                let slowed = plain.iter().map(|frequency| 1.0 - ramp(trained * frequency / TAU, low, high));
                (needed("factor")?, slowed.collect(), 1.0)
            }
            "yarn" => {
                let factor = table.positive("factor")?.unwrap_or(context as f64 / trained);
                (factor, yarn_shares(table, theta, rotated, trained)?, yarn_amplitude(table, factor)?)
            }
            _ => return Err(input!("`rope_type` {kind:?} is not supported; default, linear, llama3 and yarn are")),
        };
        let frequencies = plain.iter().zip(slowed).map(|(f, share)| (f * (1.0 - share + share / factor)) as f32);
        Ok(Self { frequencies: frequencies.collect(), amplitude: amplitude as f32 })
    }
}

/// How many of a head's coordinates the frequencies are spread over. GPT-NeoX and Qwen's hybrids leave some out.
fn rotated_width(family: Family, table: Fields, config: Fields, head_dim: usize) -> Result<usize> {
    let key = "partial_rotary_factor";
    if family != Family::GptNeox && !family.is_hybrid_qwen() {
        for share in [table.positive(key)?, config.positive(key)?].into_iter().flatten() {
            require!(share == 1.0, "`{key}` {share} is supported only in gpt_neox, qwen3_next and qwen3_5");
        }
        return Ok(head_dim);
    }
    let of_neox = config.positive("rotary_pct")?.filter(|_| family == Family::GptNeox);
    let share = table.positive(key)?.or(of_neox).or(config.positive(key)?).unwrap_or(0.25);
    let rotated = (head_dim as f64 * share) as usize;
    require!(
        (1..=head_dim).contains(&rotated),
        "`rotary_pct` or `{key}` is {share}, which rotates {rotated} of a head's {head_dim} coordinates"
    );
    Ok(rotated)
}

/// 0 up to `low`, 1 from `high`, and linear between.
fn ramp(x: f64, low: f64, high: f64) -> f64 {
    ((x - low) / if high == low { 1e-3 } else { high - low }).clamp(0.0, 1.0)
}

fn yarn_shares(table: Fields, theta: f64, rotated: usize, trained: f64) -> Result<Vec<f64>> {
    // The pair of coordinates that turns this many times over the trained context.
    let pair = |turns: f64| rotated as f64 * (trained / (turns * TAU)).ln() / (2.0 * theta.ln());
    let mut low = pair(table.positive("beta_fast")?.unwrap_or(32.0));
    let mut high = pair(table.positive("beta_slow")?.unwrap_or(1.0));
    if table.flag("truncate")?.unwrap_or(true) {
        (low, high) = (low.floor(), high.ceil());
    }
    Ok((0..rotated.div_ceil(2)).map(|i| ramp(i as f64, low.max(0.0), high.min(rotated as f64 - 1.0))).collect())
}

fn yarn_amplitude(table: Fields, factor: f64) -> Result<f64> {
    let growth = |weight: f64| 1.0 + 0.1 * weight * factor.max(1.0).ln();
    let weight = |key| table.get(key).and_then(|value| value.as_f64()).filter(|&weight| weight != 0.0);
    Ok(table.positive("attention_factor")?.unwrap_or(match (weight("mscale"), weight("mscale_all_dim")) {
        (Some(own), Some(all)) => growth(own) / growth(all),
        _ => growth(1.0),
    }))
}
