//! The settings that a command declares, and the conversion of their values back into command-line arguments.

use serde_json::{Map, Value};

use super::{Field, Form, Settings, slots};
use crate::error::Spelling;

/// The declarations of a command's settings, with their defaults.
#[derive(Debug, Clone)]
pub struct Fields {
    /// What the command does, in a line.
    pub about: &'static str,
    /// The text that the command's help shows after the settings.
    pub after_help: String,
    pub all: Vec<Field>,
}

/// A value as it is typed on the command line. Commas join a list, and a dot joins a head's block and index.
pub(super) fn typed(value: &Value) -> String {
    let joined = |items: &[Value], mark: &str| items.iter().map(typed).collect::<Vec<_>>().join(mark);
    match value {
        Value::String(text) => text.clone(),
        Value::Array(list) => list.iter().map(|item| joined(items(item), ".")).collect::<Vec<_>>().join(","),
        other => other.to_string(),
    }
}

fn word(name: &str, value: &Value) -> Option<String> {
    let flag = Spelling::Flags.name(name);
    match value {
        Value::Null | Value::Bool(false) => None,
        Value::Bool(true) => Some(flag),
        _ => Some(format!("{flag}={}", typed(value))),
    }
}

/// Settings as command-line flags, one argument for each.
pub(crate) fn words(settings: &Map<String, Value>) -> Vec<String> {
    settings.iter().filter_map(|(name, value)| word(name, value)).collect()
}

/// The values of a list, or a lone value.
pub(crate) fn items(value: &Value) -> &[Value] {
    value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice)
}

impl Field {
    /// The setting's default as it would be typed, if it has one that the help should show.
    pub fn typed_default(&self) -> Option<String> {
        let is_shown = !self.is_required && !matches!(self.default, Value::Null | Value::Bool(_));
        Some(typed(&self.default)).filter(|text| is_shown && !text.is_empty())
    }
}

impl Fields {
    pub fn of<S: Settings>() -> Self {
        let (about, after_help) = S::help();
        let mut usual = S::default();
        let all = slots(&mut usual).into_iter().map(|slot| {
            let default = slot.json();
            let mut field = slot.field;
            field.default = default;
            field
        });
        Self { about, after_help, all: all.collect() }
    }

    pub(crate) fn names(&self) -> impl Iterator<Item = &'static str> {
        self.all.iter().map(|field| field.name)
    }

    pub(crate) fn find(&self, name: &str) -> Option<&Field> {
        self.all.iter().find(|field| field.name == name)
    }

    pub(crate) fn has(&self, name: &str) -> bool {
        self.find(name).is_some()
    }

    pub(crate) fn form(&self, name: &str) -> Form {
        self.find(name).map_or(Form::Text, |field| field.form)
    }

    /// Whether `value` is the default of the setting `name`.
    pub(crate) fn is_default(&self, name: &str, value: &Value) -> bool {
        match value {
            Value::Null | Value::Bool(false) => true,
            // These two settings declare no default, since an adapter may supply its own.
            Value::String(word) if ["bos", "answer_space"].contains(&name) => word == "auto",
            _ => self.find(name).is_some_and(|field| field.default == *value),
        }
    }

    /// The command-line arguments for these settings: the positional ones, and then the flags.
    pub(crate) fn arguments(&self, settings: &Map<String, Value>) -> Vec<String> {
        let positional = self.all.iter().filter(|field| field.is_positional);
        let values = positional.filter_map(|field| settings.get(field.name)).flat_map(items).map(typed);
        let as_path = |word: String| if word.starts_with('-') { format!("./{word}") } else { word };
        let mut arguments: Vec<String> = values.map(as_path).collect();
        for (name, value) in settings {
            match self.find(name) {
                Some(field) if field.is_positional => {}
                Some(field) if field.takes_many && !field.has_commas => {
                    arguments.extend(items(value).iter().filter_map(|one| word(name, one)))
                }
                _ => arguments.extend(word(name, value)),
            }
        }
        arguments
    }
}
