//! The settings of commands, which flags, recipes, Python and Rust all fill in the same way.
//!
//! A command's settings are one struct, declared with `settings!`. Each field has its help, its default and its limits
//! beside it. The command line builds its flags from that declaration, Python its keywords, and a recipe its keys.

mod field;
mod fields;
mod lists;
mod names;
mod value;

use serde::Serialize;
use serde_json::{Map, Value};

#[doc(hidden)]
pub use field::{Field, Form, Part, Slot};
#[doc(hidden)]
pub use fields::Fields;
pub(crate) use fields::{items, words};
pub(crate) use lists::distinct;
pub use lists::{Band, Bytes, Heads, List, Neurons, Reals, Receivers};
pub use names::{
    AdapterFile, CheckpointName, DirectionFile, FormatName, InputFile, LensFile, ModelName, PromptText, TableFile,
    TextFile,
};
pub(crate) use value::{Setting, choices, parsed};

pub use crate::tasks::table::{Columns, PromptTemplate};

use crate::Result;
use crate::error::{input, require};

/// A command's settings, or a group of them that several commands share. Start from `default()`, and assign.
pub trait Settings: Part + Default + Clone + Send + 'static {
    /// The command's one-line summary, and the text that its help shows after the settings.
    #[doc(hidden)]
    fn help() -> (&'static str, String);

    /// Changes one setting by its name, in whichever group it is. The value is written as in a recipe.
    fn set(&mut self, name: &str, value: impl Serialize) -> Result<()> {
        // JSON would read such a number as null, and so as the default.
        let is_finite = toml::Value::try_from(&value).ok().and_then(|own| own.as_float()).is_none_or(f64::is_finite);
        require!(is_finite, "`{name}` must be a finite number");
        let value = serde_json::to_value(value).map_err(|e| input!("`{name}` cannot be read: {e}"))?;
        let mut slots = slots(self);
        match slots.iter_mut().find(|slot| slot.field.name == name) {
            Some(slot) => slot.read(&value),
            None => {
                let known: Vec<&str> = slots.iter().map(|slot| slot.field.name).collect();
                Err(input!("there is no setting `{name}`; the settings are {}", known.join(", ")))
            }
        }
    }

    /// Checks each setting's limits, and that no two are in conflict. It reads no file.
    fn validate(&self) -> Result<()> {
        check_values(self)?;
        let changed = changed(self);
        slots(&mut self.clone()).iter().try_for_each(|slot| slot.field.check_present(&changed))
    }

    /// Builds and validates settings from a JSON object and the defaults. Hyphens in names are read as underscores.
    fn from_json(given: &Value) -> Result<Self> {
        let given = by_name(given)?;
        let mut settings = Self::default();
        given.iter().try_for_each(|(name, value)| settings.set(name, value))?;
        slots(&mut settings).iter().try_for_each(|slot| slot.field.check_given(given.contains_key(slot.field.name)))?;
        settings.validate()?;
        Ok(settings)
    }

    /// The settings as a result stores them.
    fn to_json(&self) -> Map<String, Value> {
        let mut usual = Self::default();
        let stored = |(own, usual): (&Slot, Slot)| Some((own.field.name.to_owned(), own.stored(&usual)?));
        slots(&mut self.clone()).iter().zip(slots(&mut usual)).filter_map(stored).collect()
    }
}

/// Every setting of a struct, in order, with its groups flattened.
fn slots<S: Part>(settings: &mut S) -> Vec<Slot<'_>> {
    let mut slots = Vec::new();
    settings.add_slots(Field::new("", ""), &mut slots);
    slots
}

/// Checks each setting's limits and conflicts, but not that the inputs are named.
pub(crate) fn check_values<S: Settings>(settings: &S) -> Result<()> {
    let (mut own, mut usual, changed) = (settings.clone(), S::default(), changed(settings));
    let own = slots(&mut own);
    own.iter().zip(slots(&mut usual)).try_for_each(|(own, usual)| own.check(&usual))?;
    own.iter().filter(|slot| changed.contains(&slot.field.name)).try_for_each(|slot| slot.field.check_beside(&changed))
}

/// The names of the settings that differ from their defaults.
pub(crate) fn changed<S: Settings>(settings: &S) -> Vec<&'static str> {
    let mut usual = S::default();
    let differing = |(own, usual): (&Slot, Slot)| (own.json() != usual.json()).then_some(own.field.name);
    slots(&mut settings.clone()).iter().zip(slots(&mut usual)).filter_map(differing).collect()
}

/// The settings in a JSON object, keyed by field name. A null counts as not given.
pub(crate) fn by_name(given: &Value) -> Result<Map<String, Value>> {
    let given = given.as_object().ok_or_else(|| input!("the settings must be a map from names to values"))?;
    let mut named = Map::new();
    for (name, value) in given.iter().filter(|(_, value)| !value.is_null()) {
        let name = name.replace('-', "_");
        require!(named.insert(name.clone(), value.clone()).is_none(), "`{name}` is given twice");
    }
    Ok(named)
}

/// Reads the settings stored in a result. Any that are missing or unreadable take their defaults.
pub(crate) fn as_stored<S: Settings>(stored: &Map<String, Value>) -> S {
    let mut settings = S::default();
    for mut slot in slots(&mut settings) {
        let _ = stored.get(slot.field.name).map(|value| slot.read(value));
    }
    settings
}

/// Declares a struct of [`Settings`]. A field's comment is its help, and `= value` its default. `#[rules(...)]` calls
/// methods of [`Field`] on it. A field that is itself such a struct is a group, whose settings count as the outer one's.
macro_rules! settings {
    (
        $(#[doc = $about:literal])*
        $(#[help($help:expr)])?
        $visibility:vis struct $name:ident $(in $heading:literal)? {$(
            $(#[doc = $doc:literal])*
            $(#[rules($($rule:ident $(($($argument:expr),*))?),*)])?
            pub $field:ident: $type:ty $(= $default:expr)?,
        )*}
    ) => {
        $(#[doc = $about])*
        #[derive(Debug, Clone)]
        #[non_exhaustive]
        #[allow(missing_docs, reason = "a group's own type has its documentation")]
        $visibility struct $name {
            $($(#[doc = $doc])* pub $field: $type,)*
        }

        #[allow(clippy::derivable_impls)]
        impl Default for $name {
            fn default() -> Self {
                Self { $($field: $crate::settings::settings!(@default $($default)?),)* }
            }
        }

        impl $crate::settings::Part for $name {
            fn add_slots<'a>(&'a mut self, group: $crate::settings::Field, slots: &mut Vec<$crate::settings::Slot<'a>>) {
                let mut own = Vec::new();
                $(
                    let field = $crate::settings::Field::new(stringify!($field), concat!($($doc),*));
                    self.$field.add_slots(field$($(.$rule($($($argument),*)?))*)?, &mut own);
                )*
                slots.extend(group$(.heading($heading))?.applied_to(own));
            }
        }

        impl $crate::settings::Settings for $name {
            fn help() -> (&'static str, String) {
                (concat!($($about),*).trim(), String::new() $(+ &$help)?)
            }
        }
    };
    (@default) => { Default::default() };
    (@default $default:expr) => { $default };
}
pub(crate) use settings;
