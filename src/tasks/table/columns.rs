//! Maps a file's columns to *our* columns, the names that commands read: by `--columns`, by name, or by a synonym.

use std::collections::BTreeMap;
use std::fmt;
use std::str::FromStr;

use super::column_name;
use super::template::{PromptTemplate, corrupt_names};
use crate::Result;
use crate::error::{Message, input, message, require, set_to, setting};

/// The placeholder column name for a prompt that `--prompt-template` builds.
pub(super) const TEMPLATE: &str = "the prompt template";
/// The names of the needs that `--prompt-template` fills.
const PROMPTS: [&str; 3] = ["prompt", "clean", "corrupt"];
/// Columns that could not change a result, and so are not reported as unread.
const BOOKKEEPING: [&str; 14] = [
    "id", "idx", "index", "row", "uid", "uuid", "url", "source", "split", "category", "note", "notes", "comment",
    "comments",
];

/// One of our columns, and the other names that it commonly has.
type Named = (&'static str, &'static [&'static str]);

/// Something that a command reads from each row. Any one of its columns supplies it, such as `answer` or `answer_id`.
pub(crate) struct Need {
    columns: &'static [Named],
    is_required: bool,
    /// Our columns that can stand in for this need, as a conversation's last turn does for the answer.
    stand_ins: &'static [&'static str],
}

/// The user's settings for reading a file's columns: `--columns` and `--prompt-template`.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Columns {
    /// The file's column for each of ours, from `--columns`. An empty value leaves an optional column unread.
    named: BTreeMap<String, String>,
    template: Option<PromptTemplate>,
    /// The columns that spans name.
    spans: Vec<String>,
    /// Whether the column `group` is kept as those are, if the file has it.
    keeps_group: bool,
}

/// A column of the file, and the name under which it is read.
pub(super) struct Mapping {
    pub name: &'static str,
    pub column: String,
}

impl Need {
    pub const fn required(columns: &'static [Named]) -> Self {
        Self { columns, is_required: true, stand_ins: &[] }
    }

    pub const fn optional(columns: &'static [Named]) -> Self {
        Self { columns, is_required: false, stand_ins: &[] }
    }

    pub const fn unless(self, stand_ins: &'static [&'static str]) -> Self {
        Self { stand_ins, ..self }
    }

    fn name(&self) -> &'static str {
        self.columns[0].0
    }

    /// Our name for the file's column `column`, if that is one of this need's names or synonyms.
    pub fn known_as(&self, column: &str) -> Option<&'static str> {
        self.columns.iter().find(|(name, others)| *name == column || others.contains(&column)).map(|(name, _)| *name)
    }
}

impl FromStr for Columns {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let mut columns = BTreeMap::new();
        for part in text.split(',') {
            let (name, column) =
                part.split_once('=').ok_or_else(|| format!("write {part:?} as OURS=YOURS, as in prompt=statement"))?;
            let column = column_name(column);
            if !column.is_empty() && columns.values().any(|other| *other == column) {
                return Err(format!("the column `{column}` is given twice"));
            }
            if columns.insert(column_name(name), column).is_some() {
                return Err(format!("`{name}` is given twice"));
            }
        }
        Ok(Self { named: columns, ..Self::default() })
    }
}

impl fmt::Display for Columns {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.named.iter().map(|(name, column)| format!("{name}={column}")).collect::<Vec<_>>().join(","))
    }
}

impl serde::Serialize for Columns {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

/// Some columns' names, for a message.
pub(super) fn listed(columns: &[String]) -> String {
    let named = columns.iter().filter(|column| !column.is_empty());
    let short = |column: &String| format!("`{}`", column.chars().take(40).collect::<String>());
    let mut names: Vec<String> = named.clone().take(40).map(short).collect();
    names.extend((named.count() > names.len()).then(|| "and more".into()));
    names.join(", ")
}

/// The columns without which a file cannot be read.
pub(super) fn required(needs: &[Need]) -> String {
    needs.iter().filter(|need| need.is_required).map(Need::name).collect::<Vec<_>>().join(", ")
}

/// Says which columns were read under another name.
pub(super) fn note(file: &str, roles: &[Mapping]) -> Option<Message> {
    let renamed = roles.iter().filter(|role| role.name != role.column && role.column != TEMPLATE);
    let renamed: Vec<String> = renamed.map(|role| format!("`{}` as `{}`", role.column, role.name)).collect();
    (!renamed.is_empty()).then(|| message!("Columns of {file} were read under other names: {}.", renamed.join(", ")))
}

impl Columns {
    /// Splits the settings, for a command that reads two kinds of file: the mapping of `name`, and all the rest.
    pub(crate) fn part(&self, name: &str) -> [Self; 2] {
        let (about, others) = self.named.clone().into_iter().partition(|(own, _)| own == name);
        [Self { named: about, ..Self::default() }, Self { named: others, ..self.clone() }]
    }

    pub(crate) fn with_template(self, template: Option<PromptTemplate>) -> Self {
        Self { template, ..self }
    }

    /// Has the texts of these columns kept with the rows, for the spans that name them.
    pub(crate) fn with_spans(self, spans: Vec<String>) -> Self {
        Self { spans, ..self }
    }

    pub(crate) fn with_group(self) -> Self {
        Self { keeps_group: !self.leaves_out("group"), ..self }
    }

    /// The columns that spans name, and their counterparts for a corrupt prompt.
    pub(super) fn of_spans(&self) -> impl Iterator<Item = String> {
        self.spans
            .iter()
            .flat_map(|name| [name.clone(), format!("corrupt_{name}")])
            .chain(self.keeps_group.then(|| "group".into()))
    }

    /// The file's column for each of [`Columns::of_spans`] that it has. A span's own column must be there.
    pub(super) fn span_sources(&self, roles: &[Mapping], columns: &[String]) -> Result<Vec<[String; 2]>> {
        let mut sources = Vec::new();
        for name in self.of_spans() {
            let source = roles.iter().find(|role| role.name == name).map_or(&name, |role| &role.column).clone();
            let is_there = columns.contains(&source);
            require!(
                is_there || !self.spans.contains(&name),
                "the span `{name}` needs a column of that name, and the file has {}",
                listed(columns)
            );
            sources.extend(is_there.then_some([name, source]));
        }
        Ok(sources)
    }

    pub(crate) fn template(&self) -> Option<&PromptTemplate> {
        self.template.as_ref()
    }

    /// The columns that the user has named, in `--columns` or in the template.
    pub(super) fn mentioned(&self) -> impl Iterator<Item = &String> {
        self.sources().chain(self.template.iter().flat_map(PromptTemplate::columns))
    }

    /// Whether `--columns` has an entry for our column `ours`.
    pub(crate) fn names(&self, ours: &str) -> bool {
        self.named.contains_key(ours)
    }

    /// Whether `--columns` says to leave our column `ours` unread.
    pub(crate) fn leaves_out(&self, ours: &str) -> bool {
        self.named.get(ours).is_some_and(String::is_empty)
    }

    /// The name that the user gave for one of our columns, or else our own.
    pub(crate) fn source<'a>(&'a self, ours: &'a str) -> &'a str {
        self.named.get(ours).map_or(ours, String::as_str)
    }

    /// The file's columns that `--columns` names.
    pub(super) fn sources(&self) -> impl Iterator<Item = &String> {
        self.named.values().filter(|column| !column.is_empty())
    }

    /// Refuses a key of `--columns` that the command does not read, or that conflicts with the template.
    pub(super) fn check(&self, needs: &[Need]) -> Result<()> {
        let ours: Vec<&str> = needs.iter().flat_map(|need| need.columns).map(|(name, _)| *name).collect();
        for name in self.named.keys() {
            require!(
                self.template.is_none() || !PROMPTS.contains(&name.as_str()),
                "both {} and {} say what the prompt is; give one of them",
                setting("prompt_template"),
                set_to("columns", format!("{name}="))
            );
            require!(
                ours.contains(&name.as_str()),
                "{} names `{name}`, but this file is read for {}",
                setting("columns"),
                ours.join(", ")
            );
        }
        Ok(())
    }

    /// The columns that could supply a need. One that the user names wins, and then one that has our own name.
    fn offers(&self, need: &Need, columns: &[String]) -> Vec<Mapping> {
        if let Some(template) = self.template.as_ref().filter(|_| PROMPTS.contains(&need.name())) {
            let can_be_filled = template.columns().all(|column| columns.contains(column));
            return Vec::from_iter(can_be_filled.then(|| Mapping { name: need.name(), column: TEMPLATE.into() }));
        }
        let chosen = need.columns.iter().filter_map(|(name, _)| Some((*name, self.named.get(*name)?)));
        let chosen: Vec<_> = chosen.filter(|(name, _)| *name == need.name() || !self.leaves_out(name)).collect();
        if !chosen.is_empty() {
            // `answer=correct_idx` still means token ids.
            let role = |(name, column): (&'static str, &String)| {
                let name = need.known_as(column).filter(|_| name == need.name()).unwrap_or(name);
                Mapping { name, column: column.clone() }
            };
            return chosen.into_iter().filter(|(_, column)| columns.contains(column)).map(role).collect();
        }
        let free = columns.iter().filter(|column| self.sources().all(|taken| taken != *column));
        let offers = free.filter_map(|column| Some(Mapping { name: need.known_as(column)?, column: column.clone() }));
        let offers = offers.filter(|role| !self.leaves_out(role.name));
        let (own, others): (Vec<Mapping>, Vec<Mapping>) = offers.partition(|role| role.column == need.name());
        // A conversation holds more than the prompt column beside it, so it stays a candidate.
        let has_conversation = others.iter().any(|role| role.name.ends_with("messages"));
        if own.is_empty() || has_conversation { own.into_iter().chain(others).collect() } else { own }
    }

    /// Notes on the columns that were not read, including any that lost to another, as `answer_id` does to `answer`.
    pub(super) fn unread(&self, file: &str, needs: &[Need], roles: &[Mapping], columns: &[String]) -> Vec<Message> {
        let is_free = |column: &&String| roles.iter().all(|role| role.column != **column);
        let note = |column: &String| {
            let need = needs.iter().find(|need| need.known_as(column).is_some_and(|name| name != need.name()))?;
            let is_chosen = need.columns.iter().any(|(name, _)| self.names(name));
            let name = need.known_as(column).filter(|_| !is_chosen)?;
            Some(message!(
                "`{}` of {file} was read, and `{column}` was not; {} reads that.",
                need.name(),
                set_to("columns", format!("{name}={column}"))
            ))
        };
        let is_mentioned = |column: &String| {
            let is_it = |name: &String| {
                name.split('.').next() == Some(column) || name == column || corrupt_names(name).contains(column)
            };
            self.mentioned().any(is_it)
                || self.spans.iter().any(is_it)
                || (self.keeps_group && column == "group")
                || self.leaves_out(column)
        };
        let could_matter = |column: &&String| {
            let is_bookkeeping = BOOKKEEPING.contains(&column.as_str())
                || column.ends_with("_id")
                || column.starts_with("unnamed")
                || column.is_empty();
            !is_bookkeeping && !is_mentioned(column) && note(column).is_none()
        };
        let others: Vec<String> = columns.iter().filter(is_free).filter(could_matter).cloned().collect();
        let of_others = message!(
            "Columns of {file} that were not read: {}; see {} and {}.",
            listed(&others),
            setting("columns"),
            setting("prompt_template")
        );
        columns.iter().filter(is_free).filter_map(note).chain((!others.is_empty()).then_some(of_others)).collect()
    }

    /// Whether some columns supply a need, or stand in for it.
    fn is_met(&self, need: &Need, needs: &[Need], columns: &[String]) -> bool {
        let mut all_offers = needs.iter().flat_map(|other| self.offers(other, columns));
        !self.offers(need, columns).is_empty() || all_offers.any(|role| need.stand_ins.contains(&role.name))
    }

    /// How many of the required needs some columns can supply, and whether that is all of them.
    pub(super) fn supplied(&self, needs: &[Need], columns: &[String]) -> (usize, bool) {
        let required = needs.iter().filter(|need| need.is_required);
        let count = required.clone().filter(|need| self.is_met(need, needs, columns)).count();
        (count, count == required.count())
    }

    /// Refuses a typo in the name of an optional column, since without that column the file would still be read.
    pub(super) fn check_names(&self, needs: &[Need], columns: &[String]) -> Result<()> {
        for need in needs {
            let offers = self.offers(need, columns);
            for Mapping { column, .. } in &offers {
                require!(
                    columns.iter().filter(|other| *other == column).count() <= 1,
                    "there are two columns `{column}`"
                );
            }
            let name = need.name();
            let could_be_missed = offers.is_empty()
                && !self.named.contains_key(name)
                && ["candidates", "depth", "group", "context", "system"].contains(&name);
            let is_slip = |column: &&String| {
                strsim::damerau_levenshtein(column, name) == 1 && self.sources().all(|taken| taken != *column)
            };
            if let Some(slip) = columns.iter().find(is_slip).filter(|_| could_be_missed) {
                return Err(input!(
                    "the column `{slip}` looks like `{name}`; give {} if it is, and {} if not",
                    set_to("columns", format!("{name}={slip}")),
                    set_to("columns", format!("{name}="))
                ));
            }
        }
        Ok(())
    }

    pub(super) fn assign(&self, needs: &[Need], columns: &[String]) -> Result<Vec<Mapping>> {
        let found = listed(columns);
        if let Some(absent) = self.sources().find(|column| !columns.contains(column)) {
            return Err(input!("{} names `{absent}`, but the file has {found}", setting("columns")));
        }
        if let Some(absent) = self.mentioned().find(|column| !columns.contains(column)) {
            return Err(input!("{} names `{absent}`, but the file has {found}", setting("prompt_template")));
        }
        let mut roles = Vec::new();
        let mut lacking = Vec::new();
        for need in needs {
            let mut offers = self.offers(need, columns);
            if let [first, second, ..] = &offers[..] {
                let (name, [a, b]) = (need.name(), [&first.column, &second.column]);
                return Err(input!(
                    "both `{a}` and `{b}` could be the `{name}`; choose one, with {} or {name}={b}",
                    set_to("columns", format!("{name}={a}"))
                ));
            }
            lacking.extend((need.is_required && !self.is_met(need, needs, columns)).then(|| need.name()));
            roles.append(&mut offers);
        }
        let example: Vec<String> = lacking.iter().map(|name| format!("{name}=NAME")).collect();
        let lacks_prompt = lacking.iter().any(|name| PROMPTS.contains(name));
        let or_template = if lacks_prompt {
            message!(", or make each prompt with {}", setting("prompt_template"))
        } else {
            "".into()
        };
        require!(
            lacking.is_empty(),
            "it needs {}, and has {found}; say which is which with {}{or_template}",
            required(needs),
            set_to("columns", example.join(","))
        );
        Ok(roles)
    }
}
