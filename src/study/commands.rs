//! What a study knows of the commands: their settings, and which of them can come from an earlier step's result.

use std::path::Path;

use serde_json::{Value, json};

use super::recipe::{Recipe, Step};
use crate::Result;
use crate::error::{input, require};
use crate::experiments::lab::{corpus, train};
use crate::experiments::{ablate, cutoff, paths, strides};
use crate::saved::Saved;
use crate::settings::{Fields, Form};

/// The settings that the study controls, and that a recipe may not give.
pub(super) const RESERVED: [&str; 5] = ["out", "json", "quiet", "force", "threads"];

pub(super) fn fields_of(step: &Step) -> Result<&'static Fields> {
    Ok(&crate::experiments::entry(&step.kind()).map_err(|e| e.at(&step.command.place))?.fields)
}

/// The settings that a recipe may give a command.
pub(super) fn settings_of(fields: &Fields) -> impl Iterator<Item = &str> {
    fields.all.iter().map(|field| field.name).filter(|name| !RESERVED.contains(name))
}

/// Whether a recipe may give a command this setting.
pub(super) fn takes(fields: &Fields, name: &str) -> bool {
    settings_of(fields).any(|own| own == name)
}

/// Whether a study-wide setting (from `[defaults]`, `[matrix]` or the command line) applies to this step.
pub(super) fn inherits(recipe: &Recipe, step: &Step, name: &str) -> bool {
    let own = |name: &str| step.matrix.get(name).or(step.settings.get(name)).map(|entry| &entry.value);
    let task = own("task").or(recipe.matrix.get("task").or(recipe.defaults.get("task")).map(|entry| &entry.value));
    let is_on_pairs = own("pairs").or(own("with")).is_some();
    let is_of_lab = |step: &Step| step.kind().starts_with("lab-");
    let uses_lab = recipe.steps.iter().any(is_of_lab);
    match (step.kind().as_str(), name) {
        (_, "model") => !own(name).is_some_and(Value::is_object),
        // In a recipe that uses the lab, `task` means the lab's task, so other commands do not inherit it.
        (kind, "task") if !kind.starts_with("lab-") && uses_lab => false,
        (_, "task") => !step.settings.contains_key(name),
        // Other commands have these settings too. Inheriting them must not switch `ablate` from programs to pairs.
        ("ablate", "pairs" | "metric" | "uneven") => is_on_pairs,
        ("ablate", _) if ablate::ABOUT_PROGRAMS.contains(&name) => !is_on_pairs,
        // Nor may inheriting these switch `patch` from its grid of tokens to spans.
        ("patch", "programs" | "n" | "draws") => own("noise").is_some(),
        ("patch", "pairs" | "uneven" | "metric") => own("noise").is_none(),
        ("patch" | "probe", "positions" | "layers") => own(name).is_some(),
        ("probe", "site" | "method") => own(name).is_some(),
        // These are `generate`'s or `train`'s where a recipe gives them to all its steps.
        ("reach" | "answer", "steer" | "layer" | "strength" | "toward") => {
            own("steer").or(own("remove")).or(own("features")).is_some()
        }
        ("generate", "n") | ("record", "text" | "neurons") | ("score", "pairs") => own(name).is_some(),
        // Beside other commands, these are for programs or for generated text, and not for a corpus.
        ("score" | "scan" | "jacobian", "n") | ("record" | "score" | "scan" | "jacobian", "tokens") => {
            own(name).is_some()
                || recipe
                    .steps
                    .iter()
                    .all(|step| ["score", "scan", "jacobian", "record", "lens"].contains(&step.kind().as_str()))
        }
        ("scan", "layers") => own("along").is_some(),
        // A study-wide dictionary is for the steps that name some of its features, or have no other use.
        (kind, "dictionary" | "dictionary_site" | "min_explained" | "features") if kind != "scan" => {
            own("features").or(own("dictionary")).is_some()
                || own("site").is_some_and(|site| site.to_string().contains("feature"))
        }
        // A study-wide `positions` refers to the prompts of `record`.
        ("lens", "positions") => own(name).is_some(),
        // For `lab train` these are a width and a mode, but for `lab graft` they name donor checkpoints.
        ("lab-graft", "mlp" | "embeddings") => false,
        ("lab-train", "family" | "blocks" | "heads" | "width" | "mlp") => own("from").is_none(),
        // For other commands `loops` is how often a model's blocks run, but for `lab train` it changes the model.
        ("lab-train", "loops") => own("from").is_none() && recipe.steps.iter().all(is_of_lab),
        ("lab-train", "embeddings") => own("from").is_some(),
        (kind, "text" | "words") if kind.starts_with("lab-") => {
            own(name).is_some() || task.is_some_and(|task| *task == json!("text") || *task == json!(["text"]))
        }
        (_, "grammars" | "withhold") => {
            own(name).is_some() || own("task").is_none_or(|tasks| tasks.to_string().contains("rhm"))
        }
        _ => true,
    }
}

/// How a setting can come from an earlier step.
pub struct Link {
    /// The kinds of result that can supply the setting.
    pub kinds: &'static [&'static str],
    /// A placeholder value for the setting, used while the recipe is checked.
    pub stand_in: &'static str,
}

pub fn link(fields: &Fields, setting: &str) -> Option<Link> {
    match fields.form(setting) {
        Form::Adapter => Some(Link { kinds: &["train"], stand_in: "a" }),
        Form::Direction => Some(Link { kinds: &["probe", "subspace", "lens", "train"], stand_in: "a" }),
        Form::Lens => Some(Link { kinds: &["jacobian"], stand_in: "a" }),
        Form::Heads => Some(Link { kinds: &["strides", "paths"], stand_in: "0.0" }),
        Form::Passages => Some(Link { kinds: &["lab-corpus"], stand_in: "a" }),
        Form::Model | Form::Checkpoint => Some(Link { kinds: &["lab-train", "lab-graft"], stand_in: "a" }),
        _ if setting == "layer" => Some(Link { kinds: &["cutoff"], stand_in: "0" }),
        _ => None,
    }
}

/// The value that a later step's `setting` takes from the result in `folder`.
pub fn taken_from(saved: &Saved, folder: &Path, setting: &str) -> Result<Value> {
    let named = |path: &Path| json!(path.display().to_string());
    Ok(match saved.kind.as_str() {
        "cutoff" => {
            let has_band = saved.run.model.loops.is_some_and(|loops| loops.band.is_some());
            require!(!has_band, "that counts the layers of a loop, which another step would take for other blocks");
            saved.outcome::<cutoff::Outcome>()?.safe_layer().into()
        }
        "strides" if setting == "spare" => {
            let heads = saved.outcome::<strides::Outcome>()?.far_heads;
            if heads.is_empty() { Value::Null } else { strides::flag(&heads).into() }
        }
        "strides" => {
            let heads = strides::flag(&saved.outcome::<strides::Outcome>()?.parent_heads);
            require!(!heads.is_empty(), "that found no parent-reading head");
            heads.into()
        }
        "paths" => {
            let heads = strides::flag(&saved.outcome::<paths::Outcome>()?.helpers());
            require!(!heads.is_empty(), "that found no head after block 0 that helps");
            heads.into()
        }
        "probe" | "subspace" => named(&folder.join("directions.safetensors")),
        "lens" => {
            require!(saved.fields.contains_key("directions"), "that has a direction only with `jacobian` and `track`");
            named(&folder.join("directions.safetensors"))
        }
        "jacobian" => named(&folder.join("lens.safetensors")),
        "lab-corpus" => named(&folder.join(corpus::FILE)),
        "lab-train" if setting == "models" => {
            let steps = saved.outcome::<train::Outcome>()?.steps();
            let every = saved.setting::<usize>("save_every");
            let earlier = every.into_iter().flat_map(|every| (every..steps).step_by(every.max(1)));
            let earlier = earlier.map(|step| named(&train::periodic(folder, &saved.run.digest, step)));
            earlier.chain([named(folder)]).collect()
        }
        "lab-train" | "lab-graft" => named(folder),
        _ => saved.fields.get("adapter").cloned().ok_or_else(|| input!("that has no adapter"))?,
    })
}
