//! A step's settings, merged from their sources and checked.
//!
//! Later sources of a setting win: the recipe's defaults, its matrix, the step, the step's matrix, the command line.

use std::collections::BTreeSet;
use std::path::Path;

use serde_json::{Map, Value, json};

use super::commands::{RESERVED, inherits};
use super::recipe::{Entries, Entry, Recipe, Step};
use crate::Result;
use crate::checkpoint::check_name;
use crate::cli::flags::CHECKPOINTS;
use crate::error::{input, require};
use crate::tasks::Format;

pub(super) const FILES: [&str; 8] = ["programs", "pairs", "data", "test", "text", "init", "adapter", "roots"];
/// Those whose rows a recipe may hold.
pub(super) const TABLES: [&str; 4] = ["programs", "pairs", "data", "test"];

pub(super) fn nearest<'a>(name: &str, known: impl IntoIterator<Item = &'a String>) -> &'a str {
    known.into_iter().min_by_key(|known| strsim::damerau_levenshtein(name, known)).map_or("", String::as_str)
}

/// The settings that one of a matrix's axes sets: its own, and any others in its tables.
pub(super) fn names<'a>((axis, Entry { value, place }): (&String, &'a Entry)) -> Vec<(String, &'a String)> {
    let tables = value.as_array().into_iter().flatten().filter_map(Value::as_object);
    [axis].into_iter().chain(tables.flat_map(Map::keys)).map(|name| (name.replace('-', "_"), place)).collect()
}

/// A step's settings and its matrix. The recipe's paths become relative to where the command runs.
pub(super) fn merged(
    recipe: &Recipe,
    step: &Step,
    flags: &BTreeSet<String>,
    forced: Entries,
) -> Result<(Entries, Entries)> {
    let own = step.settings.iter().map(|(name, entry)| (name.clone(), &entry.place));
    for (name, place) in own.chain(step.matrix.iter().flat_map(names)) {
        require!(
            !RESERVED.contains(&name.as_str()),
            "{place}: `{name}` is for the whole study; give it on the command line"
        );
        require!(
            flags.contains(&name),
            "{place}: {} has no setting `{name}`; did you mean `{}`?",
            step.command.value,
            nearest(&name, flags)
        );
    }
    fn relocate(folder: &Path, name: &str, value: &mut Value) {
        match value {
            Value::Array(values) => values.iter_mut().for_each(|value| relocate(folder, name, value)),
            Value::String(path)
                if FILES.contains(&name)
                    || ((CHECKPOINTS.contains(&name) || name == "format") && folder.join(&path).exists()) =>
            {
                *path = folder.join(&path).display().to_string();
            }
            _ => {}
        }
    }
    let accepted = |entries: &Entries| {
        entries
            .clone()
            .into_iter()
            .filter(|(name, _)| flags.contains(name) && inherits(recipe, step, name))
            .collect::<Entries>()
    };
    let (mut entries, mut matrix) = (accepted(&recipe.defaults), accepted(&recipe.matrix));
    matrix.retain(|name, _| !step.settings.contains_key(name));
    entries.extend(step.settings.clone());
    matrix.extend(step.matrix.clone());
    entries.iter_mut().chain(&mut matrix).for_each(|(name, entry)| relocate(&recipe.folder, name, &mut entry.value));
    // A forced value ends its axis, but keeps the table that it has there.
    matrix.retain(|axis, Entry { value, .. }| {
        let Some(forced) = forced.get(axis) else { return true };
        let table = value.as_array().into_iter().flatten().find(|table| table[axis] == forced.value).cloned();
        table.map(|table| *value = json!([table])).is_some()
    });
    let axes: BTreeSet<String> = matrix.keys().cloned().collect();
    for (axis, Entry { value, .. }) in &mut matrix {
        let is_free = |name: &String| !forced.contains_key(name) && !axes.contains(name);
        let reaches = |name: &String| {
            step.matrix.contains_key(axis) || (!step.settings.contains_key(name) && inherits(recipe, step, name))
        };
        let applies = |name: &String| name == axis || (flags.contains(name) && is_free(name) && reaches(name));
        for table in value.as_array_mut().into_iter().flatten().filter_map(Value::as_object_mut) {
            let settings = std::mem::take(table).into_iter().map(|(name, value)| (name.replace('-', "_"), value));
            *table = settings.filter(|(name, _)| applies(name)).collect();
            table.iter_mut().for_each(|(name, value)| relocate(&recipe.folder, name, value));
        }
    }
    entries.extend(forced);
    Ok((entries, matrix))
}

/// What the command line's parser cannot see.
pub(super) fn check_value(kind: &str, name: &str, value: &Value) -> Result<()> {
    let is_text = FILES.contains(&name) || ["model", "format", "prompt", "clean", "corrupt"].contains(&name);
    require!(value.is_string() || !is_text, "`{name}` must be text in quotes; for several, use a matrix");
    // As numbers, the heads 10.1 and 10.10 would be the same.
    require!(
        !["heads", "spare"].contains(&name)
            || kind == "lab-train"
            || value.as_array().map_or(value.is_string(), |heads| heads.iter().all(Value::is_string)),
        "write `{name}` in quotes"
    );
    match (name, value.as_str().unwrap_or_default()) {
        ("model", model) => check_name(model),
        ("format", format) => Format::open(format).map(drop),
        (_, path) if FILES.contains(&name) && !Path::new(path).is_file() => {
            Err(input!("the file {path} does not exist"))
        }
        _ => Ok(()),
    }
}
