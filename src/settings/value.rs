//! The types that a setting may have, and how each is read from a flag's text or from a value of JSON, TOML or Python.

use serde::Serialize;
use serde_json::Value;

use super::Form;
use super::fields::{items, typed};
use crate::checkpoint::{AnswerSpace, Bos, Thinking};
use crate::engine::edges::Input;
use crate::engine::{AdapterKind, Device, Dtype, Kernels, SiteKind};
use crate::stats::overlap::Matching;
use crate::tasks::labels::Labels;
use crate::tasks::table::{Columns, PromptTemplate};
use crate::tasks::{Order, TaskKind};

/// A type that a setting may have. Its errors say what was expected, and the caller adds the setting's name.
pub trait Setting: Serialize + Sized {
    const FORM: Form = Form::Text;
    const TAKES_MANY: bool = false;

    fn parse(text: &str) -> Result<Self, String>;

    /// The allowed values, each with its help. Empty unless the setting is a choice among fixed words.
    fn choices() -> Vec<(String, &'static str)> {
        Vec::new()
    }

    /// The value as a number, for checking the setting's limits.
    fn number(&self) -> Option<f64> {
        None
    }

    /// Reads a JSON value. A number or a list is converted to text and parsed, where that keeps its meaning.
    fn read(value: &Value, form: Form) -> Result<Self, String> {
        let is_list =
            matches!(form, Form::Numbers | Form::Spans | Form::Reals | Form::Heads | Form::Neurons | Form::Columns);
        let takes_numbers = !form.is_file() && !matches!(form, Form::Model | Form::Prompt | Form::Format);
        match value {
            // As numbers, the heads 10.1 and 10.10 would be the same.
            _ if matches!(form, Form::Heads | Form::Neurons) && items(value).iter().any(Value::is_number) => {
                Err("write it in quotes".into())
            }
            Value::String(text) => Self::parse(text),
            Value::Bool(_) if form == Form::Switch => Self::parse(&typed(value)),
            Value::Number(_) if takes_numbers => Self::parse(&typed(value)),
            Value::Array(_) if is_list => Self::parse(&typed(value)),
            _ if form.is_file() => Err("it must be the name of a file, as text in quotes".into()),
            Value::Array(_) => Err("it takes one value; for several, use a matrix in a study".into()),
            _ if is_list => Err("it must be a list, or text in quotes".into()),
            _ if matches!(form, Form::Whole | Form::Real) => Err("it must be a number".into()),
            _ => Err("it must be text in quotes".into()),
        }
    }
}

/// A [`Setting`] of any type.
pub trait AnySetting {
    fn json(&self) -> Value;
    fn number(&self) -> Option<f64>;
    fn read(&mut self, value: &Value, form: Form) -> Result<(), String>;
}

impl<T: Setting> AnySetting for T {
    fn json(&self) -> Value {
        serde_json::to_value(self).unwrap_or_default()
    }

    fn number(&self) -> Option<f64> {
        Setting::number(self)
    }

    fn read(&mut self, value: &Value, form: Form) -> Result<(), String> {
        T::read(value, form).map(|new| *self = new)
    }
}

impl<T: Setting> Setting for Option<T> {
    const FORM: Form = T::FORM;
    const TAKES_MANY: bool = T::TAKES_MANY;

    fn parse(text: &str) -> Result<Self, String> {
        T::parse(text).map(Some)
    }

    fn choices() -> Vec<(String, &'static str)> {
        T::choices()
    }

    fn number(&self) -> Option<f64> {
        Setting::number(self.as_ref()?)
    }

    fn read(value: &Value, form: Form) -> Result<Self, String> {
        if value.is_null() { Ok(None) } else { T::read(value, form).map(Some) }
    }
}

impl<T: Setting> Setting for Vec<T> {
    const FORM: Form = T::FORM;
    const TAKES_MANY: bool = true;

    fn parse(text: &str) -> Result<Self, String> {
        Ok(vec![T::parse(text)?])
    }

    fn choices() -> Vec<(String, &'static str)> {
        T::choices()
    }

    fn read(value: &Value, form: Form) -> Result<Self, String> {
        items(value).iter().map(|item| T::read(item, form)).collect()
    }
}

macro_rules! numbers {
    ($($type:ty: $form:ident, $expected:literal;)*) => {$(
        impl Setting for $type {
            const FORM: Form = Form::$form;

            fn parse(text: &str) -> Result<Self, String> {
                text.trim().parse().map_err(|_| $expected.into())
            }

            fn number(&self) -> Option<f64> {
                Some(*self as f64)
            }
        }
    )*};
}

numbers! {
    usize: Whole, "it must be a whole number from 0 up";
    u64: Whole, "it must be a whole number from 0 up";
    f64: Real, "it must be a number";
}

/// Implements [`Setting`] for types that implement `FromStr`.
macro_rules! parsed {
    ($($type:ty: $form:ident),*) => {$(
        impl $crate::settings::Setting for $type {
            const FORM: $crate::settings::Form = $crate::settings::Form::$form;

            fn parse(text: &str) -> std::result::Result<Self, String> {
                text.parse().map_err(|cause: <Self as std::str::FromStr>::Err| cause.to_string())
            }
        }
    )*};
}
pub(crate) use parsed;

parsed!(bool: Switch, String: Text, Device: Text, Columns: Columns, PromptTemplate: Text);

/// Implements [`Setting`] for enums. A variant is typed as its serde name, and its doc comment is its help.
macro_rules! choices {
    ($($type:ty $(where not $left_out:path)?),*) => {$(
        impl $crate::settings::Setting for $type {
            fn parse(text: &str) -> std::result::Result<Self, String> {
                let words = || Self::choices().into_iter().map(|(word, _)| word).collect::<Vec<_>>().join(", ");
                let found = serde_json::from_value(text.into()).ok()$(.filter(|own| *own != $left_out))?;
                found.ok_or_else(|| format!("the possible values are {}", words()))
            }

            fn choices() -> Vec<(String, &'static str)> {
                let choice = |own: &Self| {
                    let word = $crate::figures::of_value(&serde_json::json!(own));
                    (word, strum::EnumMessage::get_documentation(own).unwrap_or_default())
                };
                <Self as strum::VariantArray>::VARIANTS.iter()$(.filter(|own| **own != $left_out))?.map(choice).collect()
            }
        }
    )*};
}
pub(crate) use choices;

choices!(AdapterKind, AnswerSpace, Bos, Dtype, Input, Kernels, Labels, Matching, Order, SiteKind, TaskKind, Thinking);
