//! What a settings struct declares about its fields, and settings by name as the words of a command.
//!
//! Settings from a recipe or from the library are parsed as those words. So every default, limit and conflict is written
//! once, on its field, and holds however the settings are given.

use std::fmt::Display;

use clap::{Arg, ArgAction, Args};
use serde_json::{Map, Value};

use super::names::Meaning;
use crate::Result;
use crate::error::{input, require};

/// The flags of one command.
#[derive(Clone)]
pub(crate) struct Flags(pub clap::Command);

/// A flag's help, where its default is filled in later and so is not known to the parser.
pub(crate) fn with_default(help: &str, default: impl Display) -> String {
    format!("{help} [default: {default}]")
}

/// A value as it is typed. A list has commas.
fn typed(value: &Value) -> String {
    match value {
        Value::String(text) => text.clone(),
        Value::Array(items) => items.iter().map(typed).collect::<Vec<_>>().join(","),
        other => other.to_string(),
    }
}

fn word(name: &str, value: &Value) -> Option<String> {
    let flag = format!("--{}", name.replace('_', "-"));
    match value {
        Value::Null | Value::Bool(false) => None,
        Value::Bool(true) => Some(flag),
        _ => Some(format!("{flag}={}", typed(value))),
    }
}

/// Settings as flags, one word for each.
pub(crate) fn words(settings: &Map<String, Value>) -> Vec<String> {
    settings.iter().filter_map(|(name, value)| word(name, value)).collect()
}

/// The values of a list, or a lone value.
pub(crate) fn items(value: &Value) -> &[Value] {
    value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice)
}

/// Whether a flag is given once for each of its values.
fn is_repeated(flag: &Arg) -> bool {
    matches!(flag.get_action(), ArgAction::Append) && flag.get_value_delimiter().is_none()
}

impl Flags {
    pub fn of<Settings: Args>() -> Self {
        Self(Settings::augment_args(clap::Command::new("settings")))
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.0.get_arguments().map(|flag| flag.get_id().as_str())
    }

    pub fn has(&self, name: &str) -> bool {
        self.find(name).is_some()
    }

    fn find(&self, name: &str) -> Option<&Arg> {
        self.0.get_arguments().find(|flag| flag.get_id() == name)
    }

    pub fn meaning(&self, name: &str) -> Meaning {
        self.find(name).map_or(Meaning::Plain, Meaning::of)
    }

    /// Whether a value is what a setting has when it is not given.
    pub fn is_default(&self, name: &str, value: &Value) -> bool {
        let defaults = self.find(name).map_or(&[][..], Arg::get_default_values);
        match value {
            Value::Null | Value::Bool(false) => true,
            // These have no default of the parser's, since an adapter may bring another.
            Value::String(word) if ["bos", "answer_space"].contains(&name) => word == "auto",
            Value::Number(number) => defaults.iter().any(|own| own.to_string_lossy().parse().ok() == number.as_f64()),
            _ => defaults.iter().map(|own| own.to_string_lossy()).eq(items(value).iter().map(typed)),
        }
    }

    /// Refuses a value that would change its meaning as a word. `for_several` is the way out, if it is a list.
    pub fn check(&self, name: &str, value: &Value, for_several: &str) -> Result<()> {
        let is_plain = |value: &Value| value.is_string() || value.is_number();
        let is_list = value.as_array().is_some_and(|items| !items.is_empty() && items.iter().all(is_plain));
        require!(
            is_plain(value) || value.is_boolean() || is_list,
            "`{name}` must be text, a finite number or a list of them"
        );
        let is_text = items(value).iter().all(Value::is_string);
        let may_be_list = self.find(name).is_some_and(is_repeated);
        match self.meaning(name) {
            Meaning::Plain | Meaning::Checkpoint => {}
            // As numbers, the heads 10.1 and 10.10 would be the same.
            Meaning::Heads | Meaning::Neurons => {
                require!(is_text, "write `{name}` in quotes");
            }
            _ => {
                require!(is_text, "`{name}` must be text in quotes");
                require!(may_be_list || !is_list, "`{name}` must be text in quotes; for several, {for_several}");
            }
        }
        Ok(())
    }

    /// The settings that have no flag, and then the flags.
    pub fn arguments(&self, settings: &Map<String, Value>) -> Vec<String> {
        let mut arguments = Vec::new();
        for value in self.0.get_positionals().filter_map(|place| settings.get(place.get_id().as_str())) {
            let as_path = |word: String| if word.starts_with('-') { format!("./{word}") } else { word };
            arguments.extend(items(value).iter().map(typed).map(as_path));
        }
        for (name, value) in settings {
            match self.find(name) {
                Some(flag) if flag.is_positional() => {}
                Some(flag) if is_repeated(flag) => {
                    arguments.extend(items(value).iter().filter_map(|one| word(name, one)))
                }
                _ => arguments.extend(word(name, value)),
            }
        }
        arguments
    }

    /// As [`Flags::arguments`], for settings that nothing has checked. Hyphens in names are read as underscores.
    pub fn checked_arguments(&self, settings: &Value) -> Result<Vec<String>> {
        let given = settings.as_object().ok_or_else(|| input!("the settings must be a map from names to values"))?;
        let mut settings = Map::new();
        for (name, value) in given.iter().filter(|(_, value)| !value.is_null()) {
            let name = name.replace('-', "_");
            let known = || self.names().collect::<Vec<_>>().join(", ");
            require!(self.has(&name), "there is no setting `{name}`; the settings are {}", known());
            require!(value.is_string() || !self.meaning(&name).is_file(), "`{name}` must be the name of a file");
            self.check(&name, value, "run it once for each")?;
            let takes_value = self.find(&name).is_some_and(|flag| flag.get_action().takes_values());
            require!(value.is_boolean() != takes_value, "`{name}` cannot be {value}");
            require!(settings.insert(name.clone(), value.clone()).is_none(), "`{name}` is given twice");
        }
        Ok(self.arguments(&settings))
    }
}
