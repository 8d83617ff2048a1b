//! Short names for checkpoints. Most are base models: `docs/models.md` names the others.

use std::path::Path;

use crate::Result;
use crate::error::{input, require};

pub struct Alias {
    pub name: &'static str,
    pub id: &'static str,
    pub blocks: usize,
    /// The size of the weights, to within a few percent.
    pub gigabytes: f64,
    /// The fraction of the weights that each token uses. It is under 1 in a mixture of experts.
    pub active_share: f64,
}

const fn alias(name: &'static str, id: &'static str, blocks: usize, gigabytes: f64) -> Alias {
    Alias { name, id, blocks, gigabytes, active_share: 1.0 }
}

pub const ALIASES: &[Alias] = &[
    alias("smollm2-135m", "HuggingFaceTB/SmolLM2-135M", 30, 0.3),
    alias("smollm2-360m", "HuggingFaceTB/SmolLM2-360M", 32, 0.7),
    alias("smollm2-1.7b", "HuggingFaceTB/SmolLM2-1.7B", 24, 3.4),
    alias("smollm3-3b", "HuggingFaceTB/SmolLM3-3B", 36, 6.2),
    alias("gpt2", "openai-community/gpt2", 12, 0.5),
    alias("pythia-70m", "EleutherAI/pythia-70m", 6, 0.17),
    alias("pythia-160m", "EleutherAI/pythia-160m", 12, 0.37),
    alias("pythia-410m", "EleutherAI/pythia-410m", 24, 0.9),
    alias("pythia-1b", "EleutherAI/pythia-1b", 16, 2.1),
    alias("pythia-1.4b", "EleutherAI/pythia-1.4b", 24, 2.9),
    alias("pythia-2.8b", "EleutherAI/pythia-2.8b", 32, 5.7),
    alias("pythia-6.9b", "EleutherAI/pythia-6.9b", 32, 13.8),
    alias("pythia-12b", "EleutherAI/pythia-12b", 36, 23.8),
    alias("qwen3-0.6b", "Qwen/Qwen3-0.6B-Base", 28, 1.2),
    alias("qwen3-1.7b", "Qwen/Qwen3-1.7B-Base", 28, 3.4),
    alias("qwen3-4b", "Qwen/Qwen3-4B-Base", 36, 8.0),
    alias("qwen3-8b", "Qwen/Qwen3-8B-Base", 36, 16.4),
    alias("qwen3-14b", "Qwen/Qwen3-14B-Base", 40, 29.5),
    Alias { active_share: 0.11, ..alias("qwen3-30b-a3b", "Qwen/Qwen3-30B-A3B-Base", 48, 61.1) },
    Alias { active_share: 0.04, ..alias("qwen3-next-80b-a3b", "Qwen/Qwen3-Next-80B-A3B-Instruct", 48, 162.6) },
    alias("qwen3.5-0.8b", "Qwen/Qwen3.5-0.8B-Base", 24, 1.7),
    alias("qwen3.5-2b", "Qwen/Qwen3.5-2B-Base", 24, 4.5),
    alias("qwen3.5-4b", "Qwen/Qwen3.5-4B-Base", 32, 9.3),
    alias("qwen3.5-9b", "Qwen/Qwen3.5-9B-Base", 32, 19.3),
    alias("qwen3.5-27b", "Qwen/Qwen3.5-27B", 64, 55.6),
    Alias { active_share: 0.09, ..alias("qwen3.5-35b-a3b", "Qwen/Qwen3.5-35B-A3B-Base", 40, 71.9) },
    alias("qwen3.6-27b", "Qwen/Qwen3.6-27B", 64, 55.6),
    Alias { active_share: 0.09, ..alias("qwen3.6-35b-a3b", "Qwen/Qwen3.6-35B-A3B", 40, 71.9) },
    alias("llama-3.2-1b", "NousResearch/Llama-3.2-1B", 16, 2.5),
    alias("llama-3.2-3b", "unsloth/Llama-3.2-3B", 28, 6.4),
    alias("llama-3.1-8b", "NousResearch/Meta-Llama-3.1-8B", 32, 16.1),
    alias("olmo-3-7b", "allenai/Olmo-3-1025-7B", 32, 14.6),
    alias("olmo-3-32b", "allenai/Olmo-3-1125-32B", 64, 64.5),
    alias("olmo-hybrid-7b", "allenai/Olmo-Hybrid-7B", 32, 14.9),
    Alias { active_share: 0.19, ..alias("olmoe-1b-7b", "allenai/OLMoE-1B-7B-0924", 16, 13.8) },
    alias("gemma-2-2b", "unsloth/gemma-2-2b", 26, 5.2),
    alias("gemma-2-9b", "unsloth/gemma-2-9b", 42, 18.5),
    alias("gemma-3-4b", "unsloth/gemma-3-4b-pt", 34, 8.6),
    alias("gemma-3-12b", "unsloth/gemma-3-12b-pt", 48, 24.4),
    alias("gemma-3-27b", "unsloth/gemma-3-27b-pt", 62, 54.9),
];

pub fn find(name: &str) -> Option<&'static Alias> {
    ALIASES.iter().find(|alias| alias.name.eq_ignore_ascii_case(name))
}

/// The hub id and the revision that a model name stands for. The name must not be a folder's.
pub(super) fn resolve(name: &str) -> Result<(String, String)> {
    require!(!name.trim().is_empty(), "the model's name is empty; `chainprobe models` lists the aliases");
    require!(
        !name.to_lowercase().ends_with(".gguf"),
        "{name} is a GGUF file, which is not supported: use the model's safetensors checkpoint"
    );
    require!(!Path::new(name).is_file(), "{name} is a file; give the folder that holds config.json");
    let (model, revision) = name.split_once('@').unwrap_or((name, "main"));
    super::check_relative(revision).map_err(|_| input!("{name}: {revision:?} is not a revision"))?;
    if let Some(alias) = find(model) {
        return Ok((alias.id.to_owned(), revision.to_owned()));
    }
    let is_word = |part: &str| {
        part.starts_with(|c: char| c.is_ascii_alphanumeric())
            && part.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
    };
    match model.split_once('/') {
        Some((owner, repository)) if is_word(owner) && is_word(repository) => {
            Ok((model.to_owned(), revision.to_owned()))
        }
        Some(_) => Err(input!("{name}: no such folder, and not a hub id of the form owner/name")),
        None => Err(input!(
            "unknown model {name:?}; did you mean {}? Give an alias (see `chainprobe models`), owner/name or a folder",
            nearest(model)
        )),
    }
}

fn nearest(name: &str) -> &'static str {
    let bare = |text: &str| text.to_lowercase().replace(['-', '_', ' '], "");
    let closest = ALIASES.iter().min_by_key(|alias| strsim::damerau_levenshtein(&bare(name), &bare(alias.name)));
    closest.unwrap_or(&ALIASES[0]).name
}
