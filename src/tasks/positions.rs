//! The one way to name a prompt's tokens: by number, from the end, or by a text that occurs in the prompt.
//!
//! ```text
//! 3   1-6   -1             positions from 0, or from the end
//! all   last   changed     every token; the last; those in which a pair's prompts differ
//! subject                  the tokens of the text in that column of the row
//! "Eiffel Tower"           the tokens of that text
//! subject:last             the last of those tokens; likewise `:first`
//! ```

use std::collections::BTreeMap;
use std::fmt;
use std::str::FromStr;

use serde::Serialize;

use crate::Result;
use crate::checkpoint::{Prompt, Tokenizer};
use crate::error::{input, require};
use crate::settings::{List, distinct, parsed};

/// The most spans in a list.
const MOST: usize = 10_000;

/// One row's text in each column that a span names, and in that column's `corrupt_` counterpart if it has one.
pub(crate) type Texts = BTreeMap<String, String>;

/// A name for some of a prompt's tokens.
#[derive(Debug, Clone, PartialEq)]
pub(crate) struct NamedSpan {
    extent: Extent,
    part: Part,
}

#[derive(Debug, Clone, PartialEq)]
enum Extent {
    /// A position from 0, or if it is negative from the end.
    At(isize),
    All,
    Last,
    Changed,
    Column(String),
    Quoted(String),
}

#[derive(Debug, Clone, Copy, PartialEq)]
enum Part {
    Whole,
    First,
    Last,
}

/// Names for tokens, with commas between them: `subject:last,last`, `0-3` or `-2,-1`. It is saved as text.
#[derive(Debug, Clone, PartialEq)]
pub struct SpanList(pub(crate) Vec<NamedSpan>);

parsed!(SpanList: Spans);

/// A prompt in which spans are looked for.
#[derive(Clone, Copy)]
pub(crate) struct Within<'a> {
    pub tokenizer: &'a Tokenizer,
    pub prompt: &'a Prompt,
    /// The prompt's tokens as they are run.
    pub ids: &'a [u32],
    pub texts: &'a Texts,
    /// In a pair, the other prompt's tokens.
    pub other: Option<&'a [u32]>,
    /// Whether this is a pair's corrupt prompt, which reads a column's `corrupt_` counterpart if the row has one.
    pub is_corrupt: bool,
}

impl<'a> Within<'a> {
    /// A prompt that is not part of a pair.
    pub fn new(tokenizer: &'a Tokenizer, prompt: &'a Prompt, ids: &'a [u32], texts: &'a Texts) -> Self {
        Self { tokenizer, prompt, ids, texts, other: None, is_corrupt: false }
    }

    fn text_in(&self, column: &str) -> Result<&str> {
        let of_corrupt = self.texts.get(&format!("corrupt_{column}")).filter(|_| self.is_corrupt);
        let text = of_corrupt.or(self.texts.get(column)).map(String::as_str);
        text.ok_or_else(|| input!("it has no text in a column `{column}`; a text of your own goes in double quotes"))
    }

    fn positions_of(&self, text: &str) -> Result<Vec<usize>> {
        let (positions, ids) = located(text, self.prompt, self.tokenizer)?;
        // The prompt's end may be tokenized otherwise when an answer follows it.
        let through = positions.last().map_or(0, |last| last + 1);
        require!(self.ids.get(..through) == ids.get(..through), "{text:?} ends in a token that the answer is part of");
        Ok(positions)
    }

    /// In prompts of one length, the positions whose tokens differ. Otherwise all between their common start and end.
    fn changed(&self) -> Result<Vec<usize>> {
        let other = self.other.ok_or_else(|| input!("only a pair of prompts has changed tokens"))?;
        let ids = self.ids;
        if ids.len() == other.len() {
            return Ok((0..ids.len()).filter(|&at| ids[at] != other[at]).collect());
        }
        let start = ids.iter().zip(other).take_while(|(a, b)| a == b).count();
        let end = ids[start..].iter().rev().zip(other[start..].iter().rev()).take_while(|(a, b)| a == b).count();
        Ok((start..ids.len() - end).collect())
    }
}

/// The positions of the tokens that overlap a text, which must occur once in the prompt or in the user's last turn.
/// Where it occurs several times but only once as whole words, as `Ann` does in `Anna met Ann`, that one is meant.
pub fn positions_of(text: &str, prompt: &Prompt, tokenizer: &Tokenizer) -> Result<Vec<usize>> {
    located(text, prompt, tokenizer).map(|(positions, _)| positions)
}

/// As [`positions_of`], with the prompt's tokens.
fn located(text: &str, prompt: &Prompt, tokenizer: &Tokenizer) -> Result<(Vec<usize>, Vec<u32>)> {
    let text = text.trim();
    let start = only_occurrence(text, &prompt.text)?;
    let encoding = tokenizer.encode_prompt(prompt)?;
    let overlaps = |&at: &usize| encoding.spans[at].start < start + text.len() && start < encoding.spans[at].end;
    Ok(((0..encoding.ids.len()).filter(overlaps).collect(), encoding.ids))
}

fn only_occurrence(text: &str, prompt: &str) -> Result<usize> {
    require!(!text.is_empty(), "its text is blank");
    let starts: Vec<usize> =
        prompt.char_indices().map(|(at, _)| at).filter(|&at| prompt[at..].starts_with(text)).collect();
    let is_whole = |&at: &usize| {
        !prompt[..at].ends_with(char::is_alphanumeric) && !prompt[at + text.len()..].starts_with(char::is_alphanumeric)
    };
    let whole: Vec<usize> = starts.iter().copied().filter(is_whole).collect();
    match (&starts[..], &whole[..]) {
        (&[only], _) | (_, &[only]) => Ok(only),
        ([], _) => Err(input!("{text:?} does not occur in the prompt {prompt:?}")),
        _ => Err(input!(
            "{text:?} occurs {} times in the prompt {prompt:?}; give a longer text that occurs once",
            starts.len()
        )),
    }
}

impl NamedSpan {
    /// The span of the text in a column.
    pub fn column(name: &str) -> Self {
        Self { extent: Extent::Column(name.into()), part: Part::Whole }
    }

    /// The position that the span names, if it is counted from the prompt's start.
    pub fn counted_from_start(&self) -> Option<usize> {
        if let Extent::At(position) = self.extent { position.try_into().ok() } else { None }
    }

    /// The span's positions in a prompt, in rising order. There is at least one.
    pub fn positions(&self, within: &Within) -> Result<Vec<usize>> {
        let length = within.ids.len();
        let found = match &self.extent {
            Extent::At(position) => {
                let from_start = usize::try_from(*position).ok().or(length.checked_add_signed(*position));
                let beyond = || input!("it is out of range: the prompt has {length} tokens");
                from_start.filter(|&at| at < length).map(|at| vec![at]).ok_or_else(beyond)
            }
            Extent::All => Ok((0..length).collect()),
            Extent::Last => Ok(vec![length - 1]),
            Extent::Changed => within.changed(),
            Extent::Column(name) => within.text_in(name).and_then(|text| within.positions_of(text)),
            Extent::Quoted(text) => within.positions_of(text),
        };
        let side = if within.is_corrupt { " of the corrupt prompt" } else { "" };
        let side = match &self.extent {
            Extent::Column(name) if within.is_corrupt && !within.texts.contains_key(&format!("corrupt_{name}")) => {
                format!("{side}, which has no `corrupt_{name}`")
            }
            _ => side.into(),
        };
        let found = found.map_err(|e| e.at(format_args!("the span `{self}`{side}")))?;
        let (Some(&first), Some(&last)) = (found.first(), found.last()) else {
            return Err(input!("the span `{self}`{side} has no token"));
        };
        Ok(match self.part {
            Part::Whole => found,
            Part::First => vec![first],
            Part::Last => vec![last],
        })
    }
}

impl SpanList {
    /// The columns that the spans name.
    pub(crate) fn columns(&self) -> Vec<String> {
        let column = |span: &NamedSpan| if let Extent::Column(name) = &span.extent { Some(name.clone()) } else { None };
        self.0.iter().filter_map(column).collect()
    }

    pub(crate) fn names(&self) -> Vec<String> {
        self.0.iter().map(NamedSpan::to_string).collect()
    }

    /// The positions of all the spans together, each once and in rising order.
    pub(crate) fn positions(&self, within: &Within) -> Result<Vec<usize>> {
        let mut all = self.0.iter().map(|span| span.positions(within)).collect::<Result<Vec<_>>>()?.concat();
        all.sort_unstable();
        all.dedup();
        Ok(all)
    }
}

impl FromStr for SpanList {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let mut is_quoted = false;
        let separates = |c: char| {
            is_quoted ^= c == '"';
            c == ',' && !is_quoted
        };
        let mut spans = Vec::new();
        for item in text.split(separates).map(str::trim) {
            let suffixed = [(":first", Part::First), (":last", Part::Last)];
            let suffixed = suffixed.into_iter().find_map(|(suffix, part)| Some((item.strip_suffix(suffix)?, part)));
            let (name, part) = suffixed.unwrap_or((item, Part::Whole));
            spans.extend(extents(name)?.into_iter().map(|extent| NamedSpan { extent, part }));
            if spans.len() > MOST {
                return Err(format!("a list may have at most {MOST} spans"));
            }
        }
        Ok(Self(distinct(spans)))
    }
}

/// What one item of a list names. A range of numbers stands for each of them.
fn extents(name: &str) -> Result<Vec<Extent>, String> {
    if let Some(text) = name.strip_prefix('"').and_then(|rest| rest.strip_suffix('"')) {
        return Ok(vec![Extent::Quoted(text.into())]);
    }
    if let Ok(position) = name.parse() {
        return Ok(vec![Extent::At(position)]);
    }
    if name.starts_with(|c: char| c.is_ascii_digit()) {
        let List(positions) = name.parse()?;
        return Ok(positions.into_iter().map(|at| Extent::At(at.try_into().unwrap_or(isize::MAX))).collect());
    }
    if !name.starts_with(|c: char| c.is_alphabetic() || c == '_') || name.contains([':', '"']) {
        return Err(format!("{name:?} names no tokens; write as in 3, -1, last, subject, subject:last or \"Paris\""));
    }
    Ok(vec![match &*name.to_lowercase() {
        "all" => Extent::All,
        "last" => Extent::Last,
        "changed" => Extent::Changed,
        column => Extent::Column(column.into()),
    }])
}

impl fmt::Display for NamedSpan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.extent {
            Extent::At(position) => write!(f, "{position}"),
            Extent::All => f.write_str("all"),
            Extent::Last => f.write_str("last"),
            Extent::Changed => f.write_str("changed"),
            Extent::Column(name) => f.write_str(name),
            Extent::Quoted(text) => write!(f, "\"{text}\""),
        }?;
        f.write_str(match self.part {
            Part::Whole => "",
            Part::First => ":first",
            Part::Last => ":last",
        })
    }
}

impl fmt::Display for SpanList {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.names().join(","))
    }
}

impl Serialize for SpanList {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn a_text_must_occur_once_or_once_as_whole_words() {
        let found = |text: &str, prompt: &str| only_occurrence(text, prompt).map_err(|e| e.to_string());
        assert_eq!(
            [found("Ann", "Anna met Ann."), found("key", "The keys"), found("é", "café")],
            [Ok(9), Ok(4), Ok(3)]
        );
        for (text, prompt, cause) in
            [("Ann", "Ann met Ann", "2 times"), ("aa", "aaa", "2 times"), ("ann", "Ann", "not occur")]
        {
            assert!(found(text, prompt).unwrap_err().contains(cause), "{text} in {prompt}");
        }
    }

    #[test]
    fn a_list_has_numbers_ranges_columns_and_quoted_texts() {
        let list: SpanList = "-2, 1-2,Subject:last,\"a, b\":first,last".parse().unwrap();
        assert_eq!(list.names(), ["-2", "1", "2", "subject:last", "\"a, b\":first", "last"]);
        assert_eq!(list.columns(), ["subject"]);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: proptest::test_runner::RngSeed::Fixed(0), ..Default::default() })]

        #[test]
        fn any_text_is_refused_or_reads_the_same_once_it_is_saved(text in "([0-9a-c,:\" é-]|:last|all){0,7}") {
            if let Ok(list) = text.parse::<SpanList>() {
                prop_assert_eq!(list.to_string().parse(), Ok(list));
            }
        }
    }
}
