//! One setting's declaration: its help, its limits and its conflicts. All are checked here, for every front end.

use std::fmt::Display;

use serde::Serialize;
use serde_json::Value;

use super::fields::{items, typed};
use super::value::{AnySetting, Setting};
use crate::error::{Message, input, message, require, set_to, setting};
use crate::figures::shortened;
use crate::{Error, InputKind, Result};

/// The kind of value that a setting takes. It is serialised under the name that the Python package uses.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Form {
    Switch,
    Whole,
    Real,
    #[default]
    Text,
    /// Text for the model, or a conversation.
    Prompt,
    /// Text that may be a number, true or false.
    Label,
    /// A number of bytes.
    Size,
    /// A list or a range of whole numbers, or a keyword that stands for one.
    Numbers,
    /// Names for tokens, among which numbers may be negative.
    Spans,
    /// A list of real numbers.
    Reals,
    #[serde(rename = "units")]
    Heads,
    #[serde(rename = "units")]
    Neurons,
    /// A list of `name=value` items.
    Columns,
    Table,
    Passages,
    /// A file with a word on each line.
    Words,
    #[serde(rename = "artifact")]
    Adapter,
    #[serde(rename = "artifact")]
    Direction,
    #[serde(rename = "artifact")]
    Checkpoint,
    #[serde(rename = "artifact")]
    Lens,
    /// A sparse dictionary's folder or file, or its place on the hub.
    #[serde(rename = "path")]
    Dictionary,
    /// The folder of a result.
    #[serde(rename = "artifact")]
    Result,
    Model,
    /// The name of a built-in program format, or a template file.
    #[serde(rename = "path")]
    Format,
    Path,
}

impl Form {
    /// Whether the value names an input file, which is hashed by its content and never overwritten.
    pub fn is_file(self) -> bool {
        matches!(self, Self::Adapter | Self::Direction | Self::Lens | Self::Table | Self::Passages | Self::Words)
    }

    pub fn is_checkpoint(self) -> bool {
        matches!(self, Self::Model | Self::Checkpoint)
    }
}

/// The range of numbers that a setting accepts.
#[derive(Debug, Clone, Copy)]
enum Limit {
    Within(usize, usize),
    Positive,
    NotNegative,
    Chance,
    Finite,
}

impl Limit {
    fn holds(self, number: f64) -> bool {
        match self {
            Self::Within(least, most) => (least as f64..=most as f64).contains(&number),
            Self::Positive => number > 0.0 && number.is_finite(),
            Self::NotNegative => number >= 0.0 && number.is_finite(),
            Self::Chance => (0.0..1.0).contains(&number),
            Self::Finite => number.is_finite(),
        }
    }

    fn in_words(self) -> String {
        match self {
            Self::Within(least, most) => format!("it must be a whole number from {least} to {most}"),
            Self::Positive => "it must be a number above 0".into(),
            Self::NotNegative => "it must be a number from 0 up".into(),
            Self::Chance => "it must be a number from 0, and under 1".into(),
            Self::Finite => "it must be a finite number".into(),
        }
    }
}

/// The declaration of one setting, or of a group.
#[derive(Debug, Clone, Default)]
pub struct Field {
    pub name: &'static str,
    doc: &'static str,
    pub heading: Option<&'static str>,
    pub form: Form,
    /// The allowed values, each with its help. Empty unless the setting is a choice among fixed words.
    pub choices: Vec<(String, &'static str)>,
    /// The setting's default value. Only [`Fields`](super::Fields) fills this in.
    pub default: Value,
    pub takes_many: bool,
    pub has_commas: bool,
    pub alias: Option<&'static str>,
    pub is_positional: bool,
    pub is_required: bool,
    pub is_hidden: bool,
    usual: Option<Message>,
    limit: Option<Limit>,
    needs: &'static [&'static str],
    excludes: &'static [&'static str],
    required_unless: &'static [&'static str],
    is_stored_as_text: bool,
    is_stored_only_if_given: bool,
    /// For a group: the settings that are left out. `reworded` has those whose help is replaced.
    without: &'static [&'static str],
    reworded: Vec<(&'static str, &'static str)>,
}

/// Each method that takes `self` is a rule that `settings!` can give.
impl Field {
    pub(crate) fn new(name: &'static str, doc: &'static str) -> Self {
        Self { name: name.trim_start_matches("r#"), doc: doc.trim(), ..Self::default() }
    }

    pub(crate) fn within(self, least: usize, most: usize) -> Self {
        Self { limit: Some(Limit::Within(least, most)), ..self }
    }

    pub(crate) fn positive(self) -> Self {
        Self { limit: Some(Limit::Positive), ..self }
    }

    pub(crate) fn not_negative(self) -> Self {
        Self { limit: Some(Limit::NotNegative), ..self }
    }

    pub(crate) fn chance(self) -> Self {
        Self { limit: Some(Limit::Chance), ..self }
    }

    pub(crate) fn required(self) -> Self {
        Self { is_required: true, ..self }
    }

    /// Requires the setting unless one of `others` is given. An error names the first of them.
    pub(crate) fn required_unless(self, others: &'static [&'static str]) -> Self {
        Self { required_unless: others, ..self }
    }

    /// Makes the setting a required positional argument.
    pub(crate) fn positional(self) -> Self {
        Self { is_positional: true, ..self.required() }
    }

    /// The setting may differ from its default only if one of `needs` does too.
    pub(crate) fn needs(self, needs: &'static [&'static str]) -> Self {
        Self { needs, ..self }
    }

    /// The setting may differ from its default only if none of `excludes` does.
    pub(crate) fn excludes(self, excludes: &'static [&'static str]) -> Self {
        Self { excludes, ..self }
    }

    /// Describes in the help a default that `prepare` fills in later.
    pub(crate) fn usually(self, usual: impl Display) -> Self {
        Self { usual: Some(Message::new(usual)), ..self }
    }

    /// Lets the setting's list be written as one comma-separated string.
    pub(crate) fn commas(self) -> Self {
        Self { has_commas: true, ..self }
    }

    /// Declares what a plain string setting stands for, such as a path.
    pub(crate) fn form(self, form: Form) -> Self {
        Self { form, ..self }
    }

    /// Gives the setting's flag a second name.
    pub(crate) fn alias(self, alias: &'static str) -> Self {
        Self { alias: Some(alias), ..self }
    }

    /// Keeps the setting out of the help and out of stored results.
    pub(crate) fn hidden(self) -> Self {
        Self { is_hidden: true, ..self }
    }

    pub(crate) fn stored_as_text(self) -> Self {
        Self { is_stored_as_text: true, ..self }
    }

    pub(crate) fn stored_only_if_given(self) -> Self {
        Self { is_stored_only_if_given: true, ..self }
    }

    pub(crate) fn heading(self, heading: &'static str) -> Self {
        Self { heading: Some(heading), ..self }
    }

    /// Leaves some settings of a group out.
    pub(crate) fn without(self, without: &'static [&'static str]) -> Self {
        Self { without, ..self }
    }

    /// Replaces the help of one setting in a group.
    pub(crate) fn reword(mut self, name: &'static str, doc: &'static str) -> Self {
        self.reworded.push((name, doc));
        self
    }

    /// Applies this group's rules (`without`, `heading` and `reword`) to the group's settings.
    pub(crate) fn applied_to(self, mut slots: Vec<Slot<'_>>) -> Vec<Slot<'_>> {
        slots.retain(|slot| !self.without.contains(&slot.field.name));
        for Slot { field, .. } in &mut slots {
            field.heading = field.heading.or(self.heading);
            field.doc = self.reworded.iter().find(|(name, _)| *name == field.name).map_or(field.doc, |(_, doc)| doc);
        }
        slots
    }

    /// The setting's help. A flag in backticks in its doc comment is spelt as each front end names that setting.
    pub fn help(&self) -> Message {
        Message::new(std::fmt::from_fn(|f| {
            for (place, part) in self.doc.split('`').enumerate() {
                match part.strip_prefix("--").map(|flag| (flag, flag.split_once(' '))) {
                    _ if place % 2 == 0 => f.write_str(part)?,
                    Some((_, Some((name, value)))) => set_to(name, value).fmt(f)?,
                    Some((name, None)) => setting(name).fmt(f)?,
                    None => write!(f, "`{part}`")?,
                }
            }
            self.usual.iter().try_for_each(|usual| write!(f, " [default: {usual}]"))
        }))
    }

    /// The setting's name, as error messages give it.
    fn named(&self) -> Message {
        if self.is_positional { message!("`{}`", self.name) } else { message!("{}", setting(self.name)) }
    }

    pub(super) fn check_given(&self, is_given: bool) -> Result<()> {
        if self.is_required && !is_given { Err(self.refusal("is required")) } else { Ok(()) }
    }

    /// Checks `required_unless`. `changed` names all the settings that differ from their defaults.
    pub(super) fn check_present(&self, changed: &[&'static str]) -> Result<()> {
        let lacking = self
            .required_unless
            .first()
            .filter(|_| !self.required_unless.iter().chain([&self.name]).any(|name| changed.contains(name)));
        let refusal =
            |other: &&'static str| self.refusal(format_args!("is required, unless {} is given", setting(other)));
        lacking.map(refusal).map_or(Ok(()), Err)
    }

    /// Checks a setting that differs from its default against the others that do.
    pub(super) fn check_beside(&self, changed: &[&'static str]) -> Result<()> {
        if let Some(other) = self.excludes.iter().find(|other| changed.contains(other)) {
            return Err(self.refusal(format_args!("cannot be used with {}", setting(other))));
        }
        let needed = self.needs.iter().map(|other| message!("{}", setting(other)));
        let Some(needed) = needed.reduce(|others, last| message!("{others} or {last}")) else { return Ok(()) };
        require!(self.needs.iter().any(|other| changed.contains(other)), "{} needs {needed}", setting(self.name));
        Ok(())
    }

    fn refusal(&self, fault: impl Display) -> Error {
        self.blamed(input!("{} {fault}", self.named()))
    }

    fn invalid(&self, value: &str, cause: &str) -> Error {
        self.blamed(input!("invalid value '{}' for {}: {cause}", shortened(value, 80), self.named()))
    }

    fn blamed(&self, error: Error) -> Error {
        error.blaming(self.name).of_kind(InputKind::Setting)
    }
}

/// A setting's declaration, with a mutable reference to its value.
pub struct Slot<'a> {
    pub(super) field: Field,
    value: &'a mut dyn AnySetting,
}

/// The type of a field in `settings!`: one setting, or a group.
pub trait Part {
    fn add_slots<'a>(&'a mut self, field: Field, slots: &mut Vec<Slot<'a>>);
}

impl<T: Setting> Part for T {
    fn add_slots<'a>(&'a mut self, field: Field, slots: &mut Vec<Slot<'a>>) {
        let form = if field.form == Form::Text { T::FORM } else { field.form };
        let field = Field { form, choices: T::choices(), takes_many: T::TAKES_MANY, ..field };
        slots.push(Slot { field, value: self });
    }
}

impl Slot<'_> {
    pub(super) fn json(&self) -> Value {
        self.value.json()
    }

    /// The value to store in a result, or `None` if it is not stored. `usual` is the same setting at its default.
    pub(super) fn stored(&self, usual: &Slot) -> Option<Value> {
        let value = self.json();
        if self.field.is_hidden || (self.field.is_stored_only_if_given && value == usual.json()) {
            return None;
        }
        Some(if self.field.is_stored_as_text { typed(&value).into() } else { value })
    }

    pub(super) fn read(&mut self, given: &Value) -> Result<()> {
        let field = &self.field;
        let mut value = given.clone();
        if field.has_commas && !given.is_null() && !items(given).is_empty() {
            value = items(given).iter().map(typed).collect::<Vec<_>>().join(",").split(',').collect();
        }
        self.value.read(&value, field.form).map_err(|cause| {
            let cause = field.limit.map_or(cause, Limit::in_words);
            field.invalid(&typed(given), &cause)
        })
    }

    /// Checks the value by itself. `usual` is the same setting at its default.
    pub(super) fn check(&self, usual: &Slot) -> Result<()> {
        let field = &self.field;
        let limit = field.limit.unwrap_or(Limit::Finite);
        if let Some(number) = self.value.number().filter(|&number| !limit.holds(number)) {
            return Err(field.invalid(&number.to_string(), &limit.in_words()));
        }
        let value = self.json();
        let is_empty_path =
            value == "" && (field.form.is_file() || matches!(field.form, Form::Path | Form::Dictionary));
        let is_empty_list = items(&value).is_empty() && (field.is_required || value != usual.json());
        if is_empty_path || is_empty_list { Err(field.refusal("must not be empty")) } else { Ok(()) }
    }
}
