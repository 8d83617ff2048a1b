//! What a study knows of the commands: which can be steps, their settings, and what one can take from another.

use std::collections::BTreeSet;
use std::path::Path;

use clap::CommandFactory;
use serde_json::{Map, Value, json};

use super::recipe::{Entry, Recipe, Step};
use crate::Result;
use crate::cli::Cli;
use crate::cli::flags::{CHECKPOINTS, words};
use crate::error::{input, require};
use crate::experiments::{cutoff, strides};
use crate::lab::{corpus, train};
use crate::report::Saved;

const NOT_STEPS: [&str; 7] = ["study", "lab", "lab-data", "report", "programs", "models", "completions"];
/// Flags that the study itself sets.
pub(super) const RESERVED: [&str; 5] = ["out", "json", "quiet", "force", "threads"];

/// Each command that can be a step, under the kind of its result.
fn all() -> Vec<(String, clap::Command)> {
    let cli = Cli::command();
    let lab = cli.find_subcommand("lab").into_iter().flat_map(clap::Command::get_subcommands);
    let named = cli.get_subcommands().map(|command| ("", command)).chain(lab.map(|command| ("lab-", command)));
    let named = named.map(|(prefix, command)| (format!("{prefix}{}", command.get_name()), command.clone()));
    named.filter(|(kind, _)| !NOT_STEPS.contains(&kind.as_str())).collect()
}

/// A kind of result's command, as it is typed.
pub(super) fn typed(kind: &str) -> String {
    kind.replace('-', " ")
}

/// The settings that a step's command has.
pub(super) fn flags_of(step: &Step) -> Result<BTreeSet<String>> {
    let (all, Entry { value, place }) = (all(), &step.command);
    let known = || all.iter().map(|(kind, _)| typed(kind)).collect::<Vec<_>>().join(", ");
    let (_, command) = all
        .iter()
        .find(|(kind, _)| *kind == step.kind())
        .ok_or_else(|| input!("{place}: {value} is not one of {}", known()))?;
    let flags = command.get_arguments().map(|flag| flag.get_id().to_string());
    Ok(flags.filter(|flag| !RESERVED.contains(&flag.as_str())).collect())
}

/// Whether a setting that is meant for every step that has it makes sense for this one.
pub(super) fn inherits(recipe: &Recipe, step: &Step, name: &str) -> bool {
    let own = |name: &str| step.matrix.get(name).or(step.settings.get(name)).map(|entry| &entry.value);
    let task = own("task").or(recipe.matrix.get("task").or(recipe.defaults.get("task")).map(|entry| &entry.value));
    match (step.kind().as_str(), name) {
        (_, "model") => !own(name).is_some_and(Value::is_object),
        (_, "task") => !step.settings.contains_key(name),
        // For `lab train` these are a width and a rule, and here they are donors.
        ("lab-graft", "mlp" | "embeddings") => false,
        ("lab-train", "family" | "blocks" | "heads" | "width" | "mlp") => own("from").is_none(),
        ("lab-train", "embeddings") => own("from").is_some(),
        (kind, "text" | "words") if kind.starts_with("lab-") => {
            own(name).is_some() || task.is_some_and(|task| *task == json!("text") || *task == json!(["text"]))
        }
        _ => true,
    }
}

/// A command's words: its name, the settings that have no flag, and then the flags.
pub(super) fn arguments(kind: &str, mut settings: Map<String, Value>) -> Vec<String> {
    let mut arguments: Vec<String> = typed(kind).split(' ').map(String::from).collect();
    for place in all().iter().filter(|(other, _)| other == kind).flat_map(|(_, command)| command.get_positionals()) {
        let Some(value) = settings.shift_remove(place.get_id().as_str()) else { continue };
        for value in value.as_array().cloned().unwrap_or(vec![value]) {
            let word = value.as_str().map_or(value.to_string(), String::from);
            arguments.push(if word.starts_with('-') { format!("./{word}") } else { word });
        }
    }
    [arguments, words(&settings)].concat()
}

/// For a setting that can come from an earlier step: that step's kinds, and a value that stands in while checking.
pub(super) fn link(setting: &str) -> Option<(&'static [&'static str], &'static str)> {
    match setting {
        "layer" => Some((&["cutoff"], "0")),
        "adapter" | "init" => Some((&["train"], "a")),
        "heads" | "spare" => Some((&["strides"], "0.0")),
        "text" => Some((&["lab-corpus"], "a")),
        _ => CHECKPOINTS.contains(&setting).then_some((&["lab-train", "lab-graft"], "a")),
    }
}

/// What a later step's setting takes from the result in a folder.
pub(super) fn taken_from(saved: &Saved, folder: &Path, setting: &str) -> Result<Value> {
    let named = |path: &Path| json!(path.display().to_string());
    Ok(match saved.kind.as_str() {
        "cutoff" => saved.outcome::<cutoff::Outcome>()?.safe_layer().into(),
        "strides" if setting == "spare" => {
            let heads = saved.outcome::<strides::Outcome>()?.far_heads;
            if heads.is_empty() { Value::Null } else { strides::flag(&heads).into() }
        }
        "strides" => {
            let heads = strides::flag(&saved.outcome::<strides::Outcome>()?.parent_heads);
            require!(!heads.is_empty(), "that found no parent-reading head");
            heads.into()
        }
        "lab-corpus" => named(&folder.join(corpus::FILE)),
        "lab-train" if setting == "models" => {
            let (steps, every) = (saved.outcome::<train::Outcome>()?.log.len(), saved.setting::<usize>("save_every"));
            let earlier = every.into_iter().flat_map(|every| (every..steps).step_by(every.max(1)));
            let earlier = earlier.map(|step| named(&train::periodic(folder, &saved.run.digest, step)));
            earlier.chain([named(folder)]).collect()
        }
        "lab-train" | "lab-graft" => named(folder),
        _ => saved.fields.get("adapter").cloned().ok_or_else(|| input!("that has no adapter"))?,
    })
}
