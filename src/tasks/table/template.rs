//! `--prompt-template`: text in which each `{name}` is filled from a row's column.

use std::str::FromStr;

use super::{Cells, column_name, scalar};
use crate::Result;
use crate::error::{input, require, setting};

/// Text in which each `{name}` is filled from a row's column.
#[derive(Debug, Clone, PartialEq)]
pub struct PromptTemplate {
    written: String,
    parts: Vec<Part>,
}

#[derive(Debug, Clone, PartialEq)]
enum Part {
    Text(String),
    Column(String),
}

impl FromStr for PromptTemplate {
    type Err = String;

    fn from_str(written: &str) -> Result<Self, String> {
        const ESCAPES: [(&str, &str); 4] = [("{{", "{"), ("}}", "}"), ("\\\\", "\\"), ("\\n", "\n")];
        let mut parts = Vec::new();
        let mut rest = written;
        while let Some(first) = rest.chars().next() {
            let (part, length) = match (ESCAPES.iter().find(|(escape, _)| rest.starts_with(escape)), first) {
                (Some((escape, meant)), _) => (Part::Text((*meant).into()), escape.len()),
                (None, '{') => {
                    let end = rest.find('}').ok_or("a `{` is never closed; write `{{` for the character itself")?;
                    // CounterFact and the relations of Hernandez et al. leave the subject's name out.
                    let name = Some(column_name(&rest[1..end])).filter(|name| !name.is_empty());
                    (Part::Column(name.unwrap_or("subject".into())), end + 1)
                }
                (None, '}') => return Err("a `}` closes nothing; write `}}` for the character itself".into()),
                (None, other) => (Part::Text(other.into()), other.len_utf8()),
            };
            parts.push(part);
            rest = &rest[length..];
        }
        let template = Self { written: written.into(), parts };
        if template.columns().next().is_none() {
            return Err(
                "it names no column, so every prompt would be the same; name one as in '{subject} lies in'".into()
            );
        }
        Ok(template)
    }
}

impl serde::Serialize for PromptTemplate {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(&self.written)
    }
}

/// The names that a column's counterpart in the corrupt prompt may have.
pub(super) fn corrupt_names(column: &str) -> Vec<String> {
    let of_whole_prompt = ["clean", "prompt"].contains(&column).then(|| "corrupt".to_owned());
    [format!("corrupt_{column}")].into_iter().chain(of_whole_prompt).collect()
}

impl PromptTemplate {
    pub(super) fn columns(&self) -> impl Iterator<Item = &String> {
        self.parts.iter().filter_map(|part| if let Part::Column(name) = part { Some(name) } else { None })
    }

    /// Fills the template from a row. A corrupt prompt uses each column's corrupt counterpart, if the row has one. In a
    /// delimited file, spaces around a cell are padding, and a blank cell is refused as a possible missing value.
    pub(super) fn fill(&self, cells: &Cells, is_corrupt: bool, is_delimited: bool) -> Result<String> {
        let text_of = |part: &Part| match part {
            Part::Text(text) => Ok(text.clone()),
            Part::Column(name) => {
                let counterparts = if is_corrupt { corrupt_names(name) } else { Vec::new() };
                let name = counterparts.iter().find(|own| cells.contains_key(*own)).unwrap_or(name);
                let cell = cells.get(name).filter(|own| !own.is_null());
                let text = scalar(
                    cell.ok_or_else(|| input!("it has no `{name}`, which {} needs", setting("prompt_template")))?,
                    name,
                )?;
                let text = if is_delimited { text.trim_matches(' ').to_owned() } else { text };
                require!(
                    !(is_delimited && text.is_empty()),
                    "`{name}` is blank, and {} needs it. If empty text is meant, save the file as JSON Lines \
                     with \"\" there, in pandas after fillna(\"\")",
                    setting("prompt_template")
                );
                Ok(text)
            }
        };
        self.parts.iter().map(text_of).collect()
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn columns_are_filled_once_and_escapes_are_kept_apart() {
        let row = json!({"subject": "{n}", "n": 3, "corrupt_n": 4});
        let template: PromptTemplate = r"{{{}}} has { N }\n\\n".parse().unwrap();
        let filled =
            [false, true].map(|is_corrupt| template.fill(row.as_object().unwrap(), is_corrupt, false).unwrap());
        assert_eq!(filled, ["{{n}} has 3\n\\n", "{{n}} has 4\n\\n"]);
        assert!(["{n", "{n}}", "n"].iter().all(|bad| bad.parse::<PromptTemplate>().is_err()));
    }
}
