//! A step's settings, merged from their sources and checked.
//!
//! Later sources of a setting win: the recipe's defaults, its matrix, the step, the step's matrix, the command line.

use std::collections::BTreeSet;
use std::path::Path;

use serde_json::{Map, Value, json};

use super::commands::{RESERVED, inherits, settings_of, takes};
use super::recipe::{Entries, Entry, Recipe, Step};
use crate::Result;
use crate::checkpoint::check_name;
use crate::error::{Message, input, require};
use crate::settings::{Fields, Form, items};
use crate::tasks::Format;

/// The known name that a misspelt one is most like.
pub(super) fn nearest<'a>(name: &str, known: impl IntoIterator<Item = &'a str>) -> &'a str {
    known.into_iter().min_by_key(|known| strsim::damerau_levenshtein(name, known)).unwrap_or("")
}

/// The settings that one matrix axis sets: the one that it is named after, and any others in its tables.
pub(super) fn names<'a>((axis, Entry { value, place }): (&String, &'a Entry)) -> Vec<(String, &'a Message)> {
    let tables = value.as_array().into_iter().flatten().filter_map(Value::as_object);
    [axis].into_iter().chain(tables.flat_map(Map::keys)).map(|name| (name.replace('-', "_"), place)).collect()
}

/// A step's settings and its matrix. The recipe's paths become relative to where the command runs. `forced` has the
/// command line's settings for this step, and `shared` all those that it gives to the whole study.
pub(super) fn merged(
    recipe: &Recipe,
    step: &Step,
    fields: &Fields,
    mut forced: Entries,
    shared: &Entries,
) -> Result<(Entries, Entries)> {
    let own = step.settings.iter().map(|(name, entry)| (name.clone(), &entry.place));
    for (name, place) in own.chain(step.matrix.iter().flat_map(names)) {
        require!(
            !RESERVED.contains(&name.as_str()),
            "{place}: `{name}` is for the whole study; give it on the command line"
        );
        require!(
            takes(fields, &name),
            "{place}: {} has no setting `{name}`; did you mean `{}`?",
            step.command.value,
            nearest(&name, settings_of(fields))
        );
    }
    let accepted = |entries: &Entries| {
        entries
            .clone()
            .into_iter()
            .filter(|(name, _)| takes(fields, name) && inherits(recipe, step, name))
            .collect::<Entries>()
    };
    let mut entries = accepted(&recipe.defaults);
    let mut matrix = accepted(&recipe.matrix);
    matrix.retain(|name, _| !step.settings.contains_key(name));
    entries.extend(step.settings.clone());
    for (name, Entry { value, place }) in &step.settings {
        let Some(other) = value["same_as"].as_str() else { continue };
        let default = recipe.defaults.get(other).ok_or_else(|| input!("{place}: `[defaults]` has no `{other}`"))?;
        entries.insert(name.clone(), default.clone());
        if let Some(given) = shared.get(other) {
            forced.entry(name.clone()).or_insert(given.clone());
        }
    }
    matrix.extend(step.matrix.clone());
    entries
        .iter_mut()
        .chain(&mut matrix)
        .for_each(|(name, entry)| relocate(&recipe.folder, fields.form(name), &mut entry.value));
    // A value from the command line replaces its matrix axis. If the axis has a table for that value, the table stays.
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
        let applies = |name: &String| name == axis || (takes(fields, name) && is_free(name) && reaches(name));
        for table in value.as_array_mut().into_iter().flatten().filter_map(Value::as_object_mut) {
            let settings = std::mem::take(table).into_iter().map(|(name, value)| (name.replace('-', "_"), value));
            *table = settings.filter(|(name, _)| applies(name)).collect();
            table.iter_mut().for_each(|(name, value)| relocate(&recipe.folder, fields.form(name), value));
        }
    }
    entries.extend(forced);
    Ok((entries, matrix))
}

/// Resolves a path against the recipe's folder. A model, a format or a dictionary counts as a path only if it exists there.
fn relocate(folder: &Path, form: Form, value: &mut Value) {
    let may_be_path = form.is_checkpoint() || matches!(form, Form::Format | Form::Dictionary);
    match value {
        Value::Array(values) => values.iter_mut().for_each(|value| relocate(folder, form, value)),
        Value::String(path) if form.is_file() || (may_be_path && folder.join(&path).exists()) => {
            *path = folder.join(&path).display().to_string();
        }
        _ => {}
    }
}

/// Checks that the models, formats and files that a setting names are there.
pub(super) fn check_value(fields: &Fields, name: &str, value: &Value) -> Result<()> {
    items(value).iter().filter_map(Value::as_str).try_for_each(|text| match fields.form(name) {
        Form::Model => check_name(text),
        Form::Format => Format::open(text).map(drop),
        Form::Adapter if Path::new(text).is_dir() => Ok(()),
        form if form.is_file() && !Path::new(text).is_file() => Err(input!("the file {text} does not exist")),
        _ => Ok(()),
    })
}
