//! What an adapter brings from its training, and how that training differs from its use.

use std::path::Path;

use serde_json::Value;

use super::{PromptSettings, settings_of};
use crate::checkpoint::{Checkpoint, Prompting};
use crate::engine::{Adapter, Notes};
use crate::error::{Message, message, setting, switch};
use crate::{Result, files};

/// The metadata by which a file made on this model, such as an adapter, identifies the model.
pub(crate) fn provenance(checkpoint: &Checkpoint) -> Result<Notes> {
    let mut notes = Notes::from([
        ("model".into(), checkpoint.id().into()),
        ("model_fingerprint".into(), files::digest(checkpoint.identity()?)),
    ]);
    notes.extend(checkpoint.named_revision().map(|revision| ("revision".into(), revision.into())));
    Ok(notes)
}

/// The model that a file was made on, by its metadata, if that is not this one.
pub fn other_model(notes: &Notes, checkpoint: &Checkpoint) -> Result<Option<String>> {
    let Some(model) = notes.get("model") else { return Ok(None) };
    let ours = [Some(checkpoint.identity()?), checkpoint.identity_by_times()];
    let is_ours = |theirs: &String| ours.iter().flatten().any(|own| files::digest(own) == *theirs);
    if notes.get("model_fingerprint").is_some_and(is_ours) {
        return Ok(None);
    }
    let revision = notes.get("revision").filter(|&revision| revision != "main");
    let our_revisions = [checkpoint.revision(), checkpoint.named_revision()];
    let is_other_revision =
        revision.is_some_and(|own| checkpoint.revision().is_some() && !our_revisions.contains(&Some(own.as_str())));
    Ok(match revision {
        Some(revision) if is_other_revision => Some(format!("{model}@{revision}")),
        _ => (model != checkpoint.id()).then(|| model.clone()),
    })
}

/// Gives a checkpoint the tokenizer and the chat template that an adapter was saved with.
pub(crate) fn as_trained(mut checkpoint: Checkpoint, adapter: &Adapter, path: &Path) -> Result<Checkpoint> {
    if let Some(folder) = Adapter::peft_folder(path) {
        checkpoint = checkpoint.with_tokenizer_in(folder)?;
    }
    Ok(adapter.chat_template().into_iter().fold(checkpoint, Checkpoint::with_template))
}

/// Whether an adapter is the one beside the model's weights, or was trained with `--base-weights`.
pub(crate) fn is_for_base_weights(checkpoint: &Checkpoint, adapter: &Adapter, path: &Path) -> bool {
    let folder = Adapter::peft_folder(path).and_then(|folder| Path::new(".").join(folder).canonicalize().ok());
    folder == checkpoint.own_adapter || trained_with(adapter, "base_weights") == Some(true.into())
}

/// A note if the prompts are in another form than the adapter was trained on, with the flags of its training.
pub fn prompting_note(adapter: &Adapter, used: &Prompting) -> Option<Message> {
    let trained = settings_of(&PromptSettings::of_adapter(adapter)?);
    let named = |(name, value): &(&'static str, Option<String>)| match value {
        Some(text) if *name == "system" => message!("{} {text:?}", setting("system")),
        Some(word) => message!("{}", crate::error::set_to(name, word)),
        None => message!("{}", switch("chat")),
    };
    let named =
        trained.iter().map(named).reduce(|others, last| message!("{others} {last}")).unwrap_or("the defaults".into());
    (trained != settings_of(used))
        .then(|| message!("The adapter was trained on prompts in another form than these, with {named}."))
}

/// One of the settings of an adapter's training.
pub(crate) fn trained_with(adapter: &Adapter, setting: &str) -> Option<Value> {
    serde_json::from_str::<Value>(adapter.notes.get("settings")?).ok()?.get(setting).cloned()
}

/// The `--loops` that an adapter was trained with, if it is a loop's adapter or Ouro's.
pub fn trained_loops(adapter: &Adapter, checkpoint: &Checkpoint) -> Option<usize> {
    let is_looped = adapter.band().is_some() || checkpoint.architecture().runs_in_passes();
    trained_with(adapter, "loops").filter(|_| is_looped)?.as_u64()?.try_into().ok()
}
