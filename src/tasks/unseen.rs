//! Characters that are easy to overlook but change a text's tokens. They may be meant, so they are kept and noted.

use unicode_normalization::is_nfc;

use super::table::{Rows, ranges};
use crate::checkpoint::Prompt;
use crate::error::message;

/// How many rows a note names.
const NAMED: usize = 20;

pub(super) struct Unseen {
    is_in: fn(&str) -> bool,
    what: &'static str,
}

fn is_invisible(c: char) -> bool {
    let is_odd = c.is_whitespace() || c.is_control() || "\u{ad}\u{200b}\u{2060}\u{feff}".contains(c);
    is_odd && !" \t\n".contains(c)
}

pub(super) const CHARACTERS: [Unseen; 2] = [
    Unseen { is_in: |text| text.contains(is_invisible), what: "a no-break space or another invisible character" },
    Unseen { is_in: |text| !is_nfc(text), what: "accents that are separate characters (not NFC)" },
];
pub(super) const FIRST_SPACE: [Unseen; 1] =
    [Unseen { is_in: |prompt| prompt.starts_with(' '), what: "a space at the start of the prompt" }];
pub(super) const BLANK: [Unseen; 1] =
    [Unseen { is_in: |prompt| prompt.contains("{}"), what: "a `{}` that no `subject` column fills" }];
/// A trailing space, which is noted only in prompts that have no answer for the space to move to.
pub(super) const LAST_SPACE: [Unseen; 1] =
    [Unseen { is_in: |prompt| prompt.ends_with(' '), what: "a space at the end of the prompt" }];

impl<T> Rows<T> {
    /// Notes the rows that have any of `kinds` in one of their `texts`.
    pub(super) fn noting(mut self, kinds: &[Unseen], texts: impl Fn(&T) -> Vec<&String>) -> Self {
        for Unseen { is_in, what } in kinds {
            let having = self.iter().filter(|(_, value)| texts(value).into_iter().any(|text| is_in(text)));
            let rows: Vec<usize> = having.map(|(place, _)| place.row).collect();
            let named = match rows.len() {
                0 => continue,
                1 => format!("row {}", rows[0]),
                2..=NAMED => format!("rows {}", ranges(&rows)),
                count => format!("{count} rows, such as {}", ranges(&rows[..NAMED])),
            };
            self.notes.push(message!("{} has {what} in {named}. The text is tokenized as it is written.", self.file));
        }
        self
    }

    /// Notes the easily overlooked characters in prompts that have no answer after them.
    pub(super) fn noting_prompts(self, prompt: impl Fn(&T) -> &Prompt) -> Self {
        self.noting(&CHARACTERS, |value| prompt(value).conversation.contents().chain([&prompt(value).text]).collect())
            .noting(&FIRST_SPACE, |value| vec![&prompt(value).text])
            .noting(&LAST_SPACE, |value| Vec::from_iter(prompt(value).open_end()))
    }
}
