//! From the names that dictionaries give their sites, to ours.

use std::path::Path;

use crate::Result;
use crate::checkpoint::Architecture;
use crate::engine::Site;
use crate::error::{input, require};

/// The site of one of TransformerLens's hook names, or of a module's name in transformers, such as `layers.3.mlp`.
pub(super) fn named(name: &str, shape: &Architecture) -> Result<Site> {
    // A model with learnt positions adds them to the embeddings, so for it the check will likely refuse this.
    if name == "hook_embed" {
        return Ok(Site::Resid(0));
    }
    if name.contains("hook_") {
        return Site::named(name, shape);
    }
    let parts: Vec<&str> = name.strip_suffix(".output").unwrap_or(name).split('.').collect();
    let numbered =
        parts.iter().enumerate().find_map(|(index, part)| Some((part.parse::<usize>().ok()?, &parts[index + 1..])));
    let before_post_norm = |site: Site| {
        require!(!shape.post_norm, "{name} comes before this model's post-norm, where there is no site");
        Ok(site)
    };
    match numbered {
        Some((block, [])) => Ok(Site::Resid(block.saturating_add(1))),
        Some((block, ["mlp"])) => before_post_norm(Site::Mlp(block)),
        Some((block, ["attn" | "self_attn" | "attention"])) => before_post_norm(Site::Attn(block)),
        Some((block, ["post_feedforward_layernorm"])) => Ok(Site::Mlp(block)),
        Some((block, ["self_attn", "o_proj", "input"])) => Ok(Site::Head(block)),
        None if name.ends_with("embed_tokens") => Ok(Site::Resid(0)),
        _ => Err(input!("{name:?} names no site of ours")),
    }
}

/// The number that follows the last `prefix` in a path, as 20 does `layer_` in `layer_20/width_16k`.
pub(super) fn number_after(prefix: &str, path: &Path) -> Option<usize> {
    let text = path.to_string_lossy();
    let digits = |(at, _)| text[at + prefix.len()..].split(|c: char| !c.is_ascii_digit()).next()?.parse().ok();
    text.rmatch_indices(prefix).find_map(digits)
}

/// Gemma Scope has no config. Its repository's name has the kind of site, and its folder's name the block.
pub(super) fn of_gemma_scope(path: &Path) -> Result<Site> {
    let unknown = || input!("its path does not name its site, as gemma-scope-2b-pt-res/layer_20 would");
    let block = number_after("layer_", path).ok_or_else(unknown)?;
    let repository = path.iter().rev().filter_map(|part| part.to_str()).find(|part| part.contains("gemma-scope"));
    let site = |word: &str| match word {
        "res" => Some(Site::Resid(block.saturating_add(1))),
        "mlp" => Some(Site::Mlp(block)),
        "att" => Some(Site::Head(block)),
        _ => None,
    };
    repository.and_then(|name| name.rsplit('-').find_map(site)).ok_or_else(unknown)
}
