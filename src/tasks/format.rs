//! How a program is written out: four templates, from a TOML file.

use std::ops::Range;
use std::path::Path;

use serde::{Deserialize, Serialize};

use super::{Line, facts};
use crate::error::{input, require, setting};
use crate::{Result, files};

const BUILT_IN: [(&str, &str); 3] = [
    ("python", include_str!("../../prompts/python.toml")),
    ("javascript", include_str!("../../prompts/javascript.toml")),
    ("english", include_str!("../../prompts/english.toml")),
];
const NAME: &str = "{name}";
const VALUE: &str = "{value}";

/// The wording of programs. The default is `python`, the paper's.
#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Format(Templates);

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Templates {
    #[serde(default)]
    header: String,
    root: String,
    pointer: String,
    query: String,
}

/// A filled template, and the bytes of it that the name and the value took.
#[derive(Default)]
pub(super) struct Filled {
    pub text: String,
    pub name: Range<usize>,
    pub value: Range<usize>,
    /// The bytes of each relation, in a fact or in a question about facts.
    pub relations: Vec<Range<usize>>,
}

impl Filled {
    /// Appends `text` and then `word`, and returns the word's byte range.
    pub fn write(&mut self, text: &str, word: &str) -> Range<usize> {
        self.text += text;
        self.text += word;
        self.text.len() - word.len()..self.text.len()
    }
}

impl Format {
    /// Opens a format by name: `python`, `javascript`, `english`, or the path of a template file.
    pub fn open(name: &str) -> Result<Self> {
        if let Some((_, text)) = BUILT_IN.iter().find(|(known, _)| known.eq_ignore_ascii_case(name)) {
            return Self::parse(text);
        }
        require!(
            Path::new(name).exists(),
            "{} {name:?} is not python, javascript, english or a template file",
            setting("format")
        );
        Self::parse(&files::read_text(Path::new(name))?).map_err(|e| e.at(name))
    }

    /// Reads the text of a template file.
    pub fn parse(text: &str) -> Result<Self> {
        let templates: Templates = toml::from_str(text).map_err(|error| {
            let before = error.span().and_then(|span| text.get(..span.start)).unwrap_or_default();
            input!("line {}: {}", 1 + before.matches('\n').count(), error.message().trim())
        })?;
        let Templates { header, root, pointer, query } = &templates;
        for (key, template, counts) in
            [("header", header, [0, 0]), ("root", root, [1, 1]), ("pointer", pointer, [1, 1]), ("query", query, [1, 0])]
        {
            for (slot, count) in [NAME, VALUE].into_iter().zip(counts) {
                let rule = if count == 1 { "exactly once" } else { "nowhere" };
                require!(template.matches(slot).count() == count, "`{key}` must have {slot} {rule}");
            }
        }
        for (key, line) in [("root", root), ("pointer", pointer)] {
            require!(!line.ends_with(VALUE) && !line.ends_with(NAME), "`{key}` must end with a separator, such as \\n");
        }
        require!(!query.ends_with(' '), "`query` must not end with a space: the answer brings its own");
        Ok(Self(templates))
    }

    pub(crate) fn is_built_in(&self) -> bool {
        BUILT_IN.iter().any(|(_, text)| Self::parse(text).is_ok_and(|format| format == *self))
    }

    /// Fills the template for a line. Facts have a wording of their own, whatever the format.
    pub(super) fn line(&self, line: &Line) -> Filled {
        if let Some(relation) = &line.relation {
            return facts::statement(relation, line);
        }
        fill(if line.level == 1 { &self.0.root } else { &self.0.pointer }, &line.name, &line.value)
    }

    /// The text of a line in this format.
    pub(crate) fn text_of(&self, line: &Line) -> String {
        self.line(line).text
    }

    pub(super) fn query(&self, lines: &[Line], name: &str) -> Filled {
        facts::question(lines, name).unwrap_or_else(|| fill(&self.0.query, name, ""))
    }

    /// The fixed text of all four templates, without names or values.
    pub(crate) fn wording(&self) -> String {
        let Templates { header, root, pointer, query } = &self.0;
        [header, root, pointer, query].map(|template| fill(template, "", "").text).join(" ")
    }

    pub(super) fn header(&self) -> &str {
        &self.0.header
    }

    /// The text of a program's lines and its query, without the header.
    pub(super) fn body(&self, lines: &[Line], query: &str) -> String {
        lines.iter().map(|line| self.line(line).text).chain([self.query(lines, query).text]).collect()
    }
}

impl Default for Format {
    fn default() -> Self {
        Self(toml::from_str(BUILT_IN[0].1).unwrap_or_default())
    }
}

fn fill(template: &str, name: &str, value: &str) -> Filled {
    let mut filled = Filled::default();
    let mut rest = template;
    while let Some((at, slot)) = [NAME, VALUE].into_iter().filter_map(|slot| Some((rest.find(slot)?, slot))).min() {
        match slot {
            NAME => filled.name = filled.write(&rest[..at], name),
            _ => filled.value = filled.write(&rest[..at], value),
        }
        rest = &rest[at + slot.len()..];
    }
    filled.text += rest;
    filled
}
