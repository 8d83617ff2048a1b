//! How an adapter's training differs from its use.

use serde_json::Value;

use crate::checkpoint::{Checkpoint, Prompting};
use crate::engine::Adapter;
use crate::{Result, files};

/// The model that it was trained on, if that is not this one.
pub(crate) fn other_model(adapter: &Adapter, checkpoint: &Checkpoint) -> Result<Option<String>> {
    let ours = [Some(checkpoint.fingerprint()?), checkpoint.fingerprint_by_times()];
    let is_ours = |theirs: &String| ours.iter().flatten().any(|own| files::digest(own) == *theirs);
    let has_our_files = adapter.notes.get("model_fingerprint").is_some_and(is_ours);
    Ok(adapter.notes.get("model").filter(|model| *model != checkpoint.id() && !has_our_files).cloned())
}

/// Warns of an adapter that was trained on prompts in another form.
pub(crate) fn prompting_note(adapter: &Adapter, checkpoint: &Checkpoint) -> Option<String> {
    let trained: Prompting = serde_json::from_str(adapter.notes.get("settings")?).ok()?;
    let flags = if trained == Prompting::default() { "the defaults".into() } else { trained.flags().join(" ") };
    let note = format!("The adapter was trained with other --chat, --bos or --answer-space than these: {flags}.");
    (trained != checkpoint.tokenizer().prompting()).then_some(note)
}

/// The `--loops` of its training, for a loop's adapter or Ouro's.
pub(crate) fn trained_loops(adapter: &Adapter, checkpoint: &Checkpoint) -> Option<usize> {
    let is_looped = adapter.band().is_some() || checkpoint.architecture().runs_in_passes();
    let settings: Value = serde_json::from_str(adapter.notes.get("settings").filter(|_| is_looped)?).ok()?;
    settings["loops"].as_u64()?.try_into().ok()
}
