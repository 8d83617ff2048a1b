//! JSON Lines, a JSON array of objects, or one object that holds such an array.

use serde_json::Value;

use super::{Cells, Columns, Need, Parsed, Place, column_name};
use crate::Result;
use crate::error::{input, message, require, setting};

pub(super) fn parse(text: &str, needs: &[Need], given: &Columns, most_rows: usize) -> Result<Parsed> {
    let too_many = format!("it has more than the limit of {most_rows} rows");
    let mut values = if text.trim_start().starts_with('[') {
        // Counting allocates nothing, so a huge array is refused before it is built.
        let count = serde_json::from_str::<Vec<serde::de::IgnoredAny>>(text).map_err(invalid)?.len();
        require!(count <= most_rows, "{too_many}");
        in_array(serde_json::from_str(text).map_err(invalid)?)
    } else {
        lines(text, most_rows)
    };
    let mut note = None;
    if let [(_, Ok(Value::Object(outer)))] = &mut values[..] {
        let shared = shared_prompt(outer).filter(|_| given.template().is_none() && !given.names("prompt"));
        let names: Vec<String> = outer
            .keys()
            .map(|key| column_name(key))
            .chain(given.sources().filter(|name| name.contains('.')).cloned())
            .collect();
        let mut tables = outer
            .values_mut()
            .filter_map(Value::as_array_mut)
            .filter(|items| items.first().is_some_and(|first| first.is_object() && !is_turn(first)));
        if let (Some(items), None, (0, _)) = (tables.next(), tables.next(), given.supplied(needs, &names)) {
            if let Some(prompt) = shared {
                note = Some(message!(
                    "The file's first template, {prompt:?}, makes each prompt; see {}.",
                    setting("prompt_template")
                ));
                for row in items.iter_mut().filter_map(Value::as_object_mut) {
                    row.entry("prompt").or_insert(prompt.as_str().into());
                }
            }
            values = in_array(std::mem::take(items));
        }
    }
    require!(values.len() <= most_rows, "{too_many}");

    let mut columns = Vec::new();
    let mut seen = std::collections::HashSet::new();
    let mut cells_of = |value: Value| {
        let Value::Object(object) = value else { return Err(input!("it is not a JSON object")) };
        let names: Vec<String> = object.keys().map(|key| column_name(key)).collect();
        let mut cells: Cells = names.iter().cloned().zip(object.into_iter().map(|(_, value)| value)).collect();
        for path in given.mentioned().cloned().chain(given.of_spans()) {
            cells.extend(nested(&cells, &path).map(|value| (path, value)));
        }
        if given.mentioned().all(|name| !name.starts_with(REWRITE)) && lift_counterfact(&mut cells, given) {
            note =
                Some(message!("These are CounterFact's rows: the answer is `target_true`, and the foil `target_new`."));
        }
        columns.extend(cells.keys().filter(|name| seen.insert((*name).clone())).cloned());
        given.check_names(needs, &names).map(|()| cells)
    };
    let rows = values.into_iter().map(|(place, value)| (place, value.and_then(&mut cells_of))).collect();
    Ok(Parsed { columns, delimiter: None, is_padded: false, rows, note })
}

/// The object in which a row of CounterFact (Meng et al., arXiv:2202.05262) has its fact.
const REWRITE: &str = "requested_rewrite";

/// Replaces a row of CounterFact by its fact, under our names, and the columns that the user names. Returns whether the
/// row was one. A row with a `prompt` of its own is not.
fn lift_counterfact(cells: &mut Cells, given: &Columns) -> bool {
    let paths =
        [("prompt", "prompt"), ("subject", "subject"), ("answer", "target_true.str"), ("foil", "target_new.str")];
    let lifted =
        paths.iter().map(|(name, path)| Some((name.to_string(), nested(cells, &format!("{REWRITE}.{path}"))?)));
    let Some(mut fact) = lifted.collect::<Option<Cells>>().filter(|_| !cells.contains_key("prompt")) else {
        return false;
    };
    fact.extend(given.mentioned().cloned().chain(given.of_spans()).filter_map(|name| cells.remove_entry(&name)));
    *cells = fact;
    true
}

/// Whether an item is a chat turn. A list of turns is one row's conversation, not a table.
fn is_turn(item: &Value) -> bool {
    [["role", "content"], ["from", "value"]].iter().any(|keys| keys.iter().all(|key| item.get(key).is_some()))
}

/// The prompt that a file gives once for all its rows, as a relation of Hernandez et al. does.
fn shared_prompt(outer: &Cells) -> Option<String> {
    let written = ["prompt_templates", "prompt_template"].iter().find_map(|name| outer.get(*name))?;
    written.get(0).unwrap_or(written).as_str().map(String::from)
}

fn invalid(error: serde_json::Error) -> crate::Error {
    input!("not valid JSON: {error}")
}

fn in_array(items: Vec<Value>) -> Vec<(Place, Result<Value>)> {
    items.into_iter().enumerate().map(|(row, item)| (Place { row, line: None }, Ok(item))).collect()
}

/// Parses JSON Lines. A value may span lines. After a bad one, parsing resumes at the next line that starts an object.
fn lines(text: &str, most_rows: usize) -> Vec<(Place, Result<Value>)> {
    let mut rows = Vec::new();
    let mut rest = text;
    let mut line = 1;
    while rows.len() <= most_rows && !rest.trim_start().is_empty() {
        let (blank, start) = rest.split_at(rest.len() - rest.trim_start().len());
        line += blank.matches('\n').count();
        let mut values = serde_json::Deserializer::from_str(start).into_iter::<Value>();
        let Some(value) = values.next() else { break };
        let length = if value.is_ok() { values.byte_offset() } else { start.find("\n{").unwrap_or(start.len()) };
        let fault = |error: serde_json::Error| {
            let text = error.to_string();
            let cause = text.rsplit_once(" at line ").map_or(&*text, |(cause, _)| cause);
            input!(
                "not valid JSON: {cause} at line {}, column {}",
                line + error.line().saturating_sub(1),
                error.column()
            )
        };
        rows.push((Place { row: rows.len(), line: Some(line) }, value.map_err(fault)));
        line += start[..length].matches('\n').count();
        rest = &start[length..];
    }
    rows
}

/// The value at a dotted path of keys and indices, such as `target.text`.
fn nested(cells: &Cells, path: &str) -> Option<Value> {
    let (outer, inner) = path.split_once('.')?;
    let found = inner.split('.').try_fold(cells.get(outer)?, |value, key| match value {
        Value::Array(items) => items.get(key.parse::<usize>().ok()?),
        _ => value.as_object()?.iter().find(|(name, _)| column_name(name) == key).map(|(_, value)| value),
    });
    found.cloned()
}
