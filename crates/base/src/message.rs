//! Sentences that mention settings. The command line spells a setting `--max-depth 4`, and Python `max_depth=4`.
//!
//! So a message never hard-codes a flag. It formats a [`Mention`], which uses the thread's current [`Spelling`]. A
//! [`Message`] is formatted once in each spelling, so that the front end that shows it can choose later.

use std::cell::Cell;
use std::fmt::{self, Display};

/// How a front end writes settings.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Spelling {
    /// As flags: `--max-depth 4`.
    #[default]
    Flags,
    /// As Python's keywords: `max_depth=4`.
    Keywords,
}

thread_local! {
    static IN_FORCE: Cell<Spelling> = const { Cell::new(Spelling::Flags) };
    /// The first setting that has been formatted since a message began.
    static FIRST_MENTIONED: Cell<Option<&'static str>> = const { Cell::new(None) };
}

impl Spelling {
    /// Makes this the current spelling on this thread while `write` runs.
    pub fn during<T>(self, write: impl FnOnce() -> T) -> T {
        let outer = IN_FORCE.replace(self);
        let written = write();
        IN_FORCE.set(outer);
        written
    }

    /// A setting's name in this spelling. Python reserves `from` and `with`, so those get an underscore.
    pub fn name(self, setting: &str) -> String {
        match self {
            Self::Flags => format!("--{}", setting.replace('_', "-")),
            Self::Keywords if ["from", "with"].contains(&setting) => format!("{setting}_"),
            Self::Keywords => setting.replace('-', "_"),
        }
    }
}

/// A setting within a sentence, with a value or without.
#[derive(Debug, Clone)]
pub struct Mention {
    name: &'static str,
    value: Option<String>,
    is_switch: bool,
}

/// Mentions a setting, by the name of its field.
pub fn setting(name: &'static str) -> Mention {
    Mention { name, value: None, is_switch: false }
}

/// Mentions a setting with a value: `--uneven skip`, or `uneven="skip"`.
pub fn set_to(name: &'static str, value: impl Display) -> Mention {
    Mention { value: Some(value.to_string()), ..setting(name) }
}

/// Mentions a switch that is on: `--force`, or `force=True`.
pub fn switch(name: &'static str) -> Mention {
    Mention { is_switch: true, ..setting(name) }
}

impl Display for Mention {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        FIRST_MENTIONED.set(FIRST_MENTIONED.get().or(Some(self.name)));
        let spelling = IN_FORCE.get();
        let name = spelling.name(self.name);
        match (spelling, &self.value) {
            (Spelling::Flags, None) => write!(f, "{name}"),
            (Spelling::Flags, Some(value)) => write!(f, "{name} {value}"),
            (Spelling::Keywords, None) if self.is_switch => write!(f, "`{name}=True`"),
            (Spelling::Keywords, None) => write!(f, "`{name}`"),
            (Spelling::Keywords, Some(value)) if value.parse::<f64>().is_ok() => write!(f, "`{name}={value}`"),
            (Spelling::Keywords, Some(value)) => write!(f, "`{name}={value:?}`"),
        }
    }
}

/// A sentence formatted in every [`Spelling`]. It dereferences and serializes to the spelling with flags.
#[derive(Debug, Clone, Default, PartialEq, serde::Serialize, serde::Deserialize)]
#[serde(from = "String", into = "String")]
pub struct Message {
    flags: String,
    keywords: String,
    /// The setting that the sentence opens with, if it opens with one.
    #[serde(skip)]
    pub(crate) subject: Option<&'static str>,
}

/// A [`Message`] from a format string.
#[macro_export]
macro_rules! message {
    ($($format:tt)*) => { $crate::message::Message::new(format_args!($($format)*)) };
}

impl Message {
    /// Formats the text once in each spelling.
    pub fn new(text: impl Display) -> Self {
        FIRST_MENTIONED.set(None);
        let flags = Spelling::Flags.during(|| text.to_string());
        let keywords = Spelling::Keywords.during(|| text.to_string());
        let subject = FIRST_MENTIONED.get().filter(|name| flags.starts_with(&Spelling::Flags.name(name)));
        Self { flags, keywords, subject }
    }

    /// The message's text in one spelling.
    pub fn spelt(&self, spelling: Spelling) -> &str {
        match spelling {
            Spelling::Flags => &self.flags,
            Spelling::Keywords => &self.keywords,
        }
    }
}

impl Display for Message {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        FIRST_MENTIONED.set(FIRST_MENTIONED.get().or(self.subject));
        f.write_str(self.spelt(IN_FORCE.get()))
    }
}

impl std::ops::Deref for Message {
    type Target = str;

    fn deref(&self) -> &str {
        &self.flags
    }
}

impl<Text: AsRef<str>> From<Text> for Message {
    fn from(text: Text) -> Self {
        Self::new(text.as_ref())
    }
}

impl From<Message> for String {
    fn from(message: Message) -> Self {
        message.flags
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn settings_take_each_spelling_and_the_users_text_takes_none() {
        let prompt = "run --n 5";
        let cause = message!("{} cannot hold {prompt:?}", set_to("max_depth", 4));
        let both = message!("row 3: {cause}; give {} or {}", set_to("with", "mean"), switch("force"));
        assert_eq!(&*both, r#"row 3: --max-depth 4 cannot hold "run --n 5"; give --with mean or --force"#);
        assert_eq!(
            both.spelt(Spelling::Keywords),
            r#"row 3: `max_depth=4` cannot hold "run --n 5"; give `with_="mean"` or `force=True`"#
        );
        assert_eq!([cause.subject, both.subject], [Some("max_depth"), None]);
    }
}
