//! The variables that huggingface_hub reads, with its defaults and its order of precedence.

use std::path::PathBuf;
use std::time::Duration;

use crate::files::{user_cache, variable};

fn is_true(value: Option<String>) -> bool {
    value.is_some_and(|value| ["1", "on", "yes", "true"].contains(&value.to_lowercase().as_str()))
}

/// The path in an environment variable, with `~` and `$NAME` expanded.
fn path(name: &str) -> Option<PathBuf> {
    let written = variable(name)?;
    let expanded = shellexpand::env_with_context_no_errors(&written, |name| std::env::var(name).ok());
    Some(PathBuf::from(&*shellexpand::tilde(&expanded)))
}

fn home() -> PathBuf {
    path("HF_HOME").unwrap_or_else(|| path("XDG_CACHE_HOME").unwrap_or_else(user_cache).join("huggingface"))
}

pub(super) fn cache() -> PathBuf {
    path("HF_HUB_CACHE").or_else(|| path("HUGGINGFACE_HUB_CACHE")).unwrap_or_else(|| home().join("hub"))
}

/// The variable that forbids requests, if one does.
pub(super) fn offline_by() -> Option<&'static str> {
    let name = ["HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"].into_iter().find(|name| variable(name).is_some())?;
    is_true(variable(name)).then_some(name)
}

pub(super) const HUB: &str = "https://huggingface.co";

pub(super) fn endpoint() -> String {
    variable("HF_ENDPOINT").unwrap_or(HUB.into()).trim_end_matches('/').to_owned()
}

pub(super) fn token() -> Option<String> {
    if is_true(variable("HF_HUB_DISABLE_IMPLICIT_TOKEN")) {
        return None;
    }
    let saved = || {
        let file = path("HF_TOKEN_PATH").unwrap_or_else(|| home().join("token"));
        Some(std::fs::read_to_string(file).ok()?.trim().to_owned()).filter(|token| !token.is_empty())
    };
    variable("HF_TOKEN").or_else(|| variable("HUGGING_FACE_HUB_TOKEN")).or_else(saved)
}

/// How long a request may go without data.
pub(super) fn timeout() -> Duration {
    let seconds = variable("HF_HUB_DOWNLOAD_TIMEOUT").and_then(|text| text.parse().ok()).unwrap_or(30);
    Duration::from_secs(seconds.clamp(1, 3600))
}
