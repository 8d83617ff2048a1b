//! The dialect that chat templates are written in: Jinja2, as transformers sets it up.
//!
//! minijinja is close to it. This file has the places where the two differ: line ends, `tojson`, how lists and
//! dictionaries print, and which values are iterable.

use std::fmt::Write;

use minijinja::value::{Kwargs, ValueKind};
use minijinja::{Environment, Error, ErrorKind, State, Value};
use regex::Regex;

/// Far more steps than any real template takes.
const FUEL: u64 = 20_000_000;
/// The fixed date that templates get, so that results do not depend on the day. It is Llama 3's fallback date.
const DATE: [(&str, &str); 13] = [
    ("%Y", "2024"),
    ("%y", "24"),
    ("%m", "07"),
    ("%d", "26"),
    ("%-d", "26"),
    ("%e", "26"),
    ("%b", "Jul"),
    ("%B", "July"),
    ("%a", "Fri"),
    ("%A", "Friday"),
    ("%H", "00"),
    ("%M", "00"),
    ("%S", "00"),
];

/// Compiles (name, source) templates into one environment.
pub(super) fn compile<'a>(
    templates: impl IntoIterator<Item = (&'static str, &'a str)>,
) -> Result<Environment<'static>, Error> {
    let mut environment = Environment::new();
    environment.set_trim_blocks(true);
    environment.set_lstrip_blocks(true);
    environment.set_fuel(Some(FUEL));
    environment.set_unknown_method_callback(method);
    environment.set_formatter(|out, _, value| Ok(out.write_str(&printed(value))?));
    environment.add_filter("string", |value: &Value| printed(value));
    environment.add_filter("tojson", to_json);
    environment.add_filter("length", length);
    environment.add_filter("count", length);
    environment.add_test("iterable", is_iterable);
    environment.add_test("sequence", is_iterable);
    environment.add_test("number", |value: &Value| matches!(value.kind(), ValueKind::Number | ValueKind::Bool));
    environment.add_function("raise_exception", |message: String| Err::<String, _>(invalid(message)));
    let date = |format: String| DATE.iter().fold(format, |text, (code, value)| text.replace(code, value));
    environment.add_function("strftime_now", date);
    for (name, source) in templates {
        environment.add_template_owned(name, prepared(source)?)?;
    }
    Ok(environment)
}

fn invalid(message: impl ToString) -> Error {
    Error::new(ErrorKind::InvalidOperation, message.to_string())
}

/// Converts line ends to `\n`, as Jinja2 does, and disables transformers' `generation` tag, which only marks replies.
fn prepared(source: &str) -> Result<String, Error> {
    let source = source.replace("\r\n", "\n").replace('\r', "\n");
    let tag = Regex::new(r"(\{%[-+]?\s*)(end)?generation(\s*[-+]?%\})").map_err(invalid)?;
    let plain = |found: &regex::Captures| {
        format!("{}{}{}", &found[1], if found.get(2).is_some() { "endif" } else { "if true" }, &found[3])
    };
    Ok(tag.replace_all(&source, plain).into_owned())
}

fn method(state: &State, value: &Value, name: &str, arguments: &[Value]) -> Result<Value, Error> {
    match (value.as_str(), name, arguments.first().and_then(Value::as_str)) {
        (Some(text), "removeprefix", Some(start)) => Ok(text.strip_prefix(start).unwrap_or(text).into()),
        (Some(text), "removesuffix", Some(end)) => Ok(text.strip_suffix(end).unwrap_or(text).into()),
        _ => minijinja_contrib::pycompat::unknown_method_callback(state, value, name, arguments),
    }
}

/// In Jinja2, strings, dictionaries and undefined values are both iterable and sequences. `none` is neither.
fn is_iterable(value: &Value) -> bool {
    !value.is_none() && value.try_iter().is_ok()
}

/// Jinja2's `length` filter, in which an undefined value has length 0.
fn length(value: &Value) -> Result<usize, Error> {
    let counted = || value.try_iter().ok().filter(|_| !value.is_none()).map(Iterator::count);
    value.len().or_else(counted).ok_or_else(|| invalid(format!("a value of type {} has no length", value.kind())))
}

/// Each key of a dictionary with its value, in their order.
fn entries(dictionary: &Value) -> Vec<(Value, Value)> {
    let keys = dictionary.try_iter().into_iter().flatten();
    keys.map(|key| (key.clone(), dictionary.get_item(&key).unwrap_or_default())).collect()
}

/// Python's `str`.
fn printed(value: &Value) -> String {
    match value.kind() {
        ValueKind::Seq | ValueKind::Iterable => {
            let items: Vec<String> = value.try_iter().into_iter().flatten().map(|item| represented(&item)).collect();
            format!("[{}]", items.join(", "))
        }
        ValueKind::Map => {
            let entry = |(key, value): &(Value, Value)| format!("{}: {}", represented(key), represented(value));
            format!("{{{}}}", entries(value).iter().map(entry).collect::<Vec<_>>().join(", "))
        }
        _ => value.to_string(),
    }
}

/// Python's `repr`.
fn represented(value: &Value) -> String {
    let Some(text) = value.as_str() else { return printed(value) };
    let quote = if text.contains('\'') && !text.contains('"') { '"' } else { '\'' };
    let escaped = |c: char| match c {
        '\\' | '\n' | '\r' | '\t' => c.escape_default().to_string(),
        _ if c == quote => format!("\\{c}"),
        _ if c.is_control() || c == '\u{a0}' => format!("\\x{:02x}", u32::from(c)),
        _ => c.into(),
    };
    format!("{quote}{}{quote}", text.chars().map(escaped).collect::<String>())
}

/// The arguments of Python's `json.dumps`.
struct JsonStyle {
    ensure_ascii: bool,
    indent: Option<String>,
    between_items: String,
    after_key: String,
    sort_keys: bool,
}

fn to_json(value: &Value, ensure_ascii: Option<bool>, options: Kwargs) -> Result<String, Error> {
    let indent = options.get::<Option<Value>>("indent")?;
    let indent = indent.map(|own| own.as_usize().map_or(own.to_string(), |count| " ".repeat(count.min(64))));
    let (between_items, after_key) = match options.get::<Option<Vec<String>>>("separators")?.as_deref() {
        Some([between_items, after_key]) => (between_items.clone(), after_key.clone()),
        _ => (if indent.is_some() { "," } else { ", " }.into(), ": ".into()),
    };
    let ensure_ascii = ensure_ascii.or(options.get("ensure_ascii")?).unwrap_or(false);
    let sort_keys = options.get::<Option<bool>>("sort_keys")?.unwrap_or(false);
    options.assert_all_used()?;
    JsonStyle { ensure_ascii, indent, between_items, after_key, sort_keys }.write(value, 0)
}

impl JsonStyle {
    fn write(&self, value: &Value, depth: usize) -> Result<String, Error> {
        let (open, items, close) = match value.kind() {
            ValueKind::Undefined => return Err(invalid("an undefined value has no JSON")),
            ValueKind::Seq | ValueKind::Iterable => {
                let items = value.try_iter()?.map(|item| self.write(&item, depth + 1));
                ('[', items.collect::<Result<Vec<_>, _>>()?, ']')
            }
            ValueKind::Map => {
                let mut entries = entries(value);
                if self.sort_keys {
                    entries.sort_by(|a, b| a.0.cmp(&b.0));
                }
                let entry = |(key, value): &(Value, Value)| {
                    let key = self.scalar(&key.to_string().into())?;
                    Ok(format!("{key}{}{}", self.after_key, self.write(value, depth + 1)?))
                };
                ('{', entries.iter().map(entry).collect::<Result<Vec<_>, Error>>()?, '}')
            }
            _ => return self.scalar(value),
        };
        let new_line = |depth: usize| match &self.indent {
            Some(indent) if !items.is_empty() => format!("\n{}", indent.repeat(depth)),
            _ => String::new(),
        };
        let inside = items.join(&format!("{}{}", self.between_items, new_line(depth + 1)));
        Ok(format!("{open}{}{inside}{}{close}", new_line(depth + 1), new_line(depth)))
    }

    fn scalar(&self, value: &Value) -> Result<String, Error> {
        let json = serde_json::to_string(value).map_err(invalid)?;
        if !self.ensure_ascii {
            return Ok(json);
        }
        let mut ascii = String::new();
        for unit in json.encode_utf16() {
            match u8::try_from(unit).ok().filter(|&byte| byte < 0x7f) {
                Some(byte) => ascii.push(byte.into()),
                None => write!(ascii, "\\u{unit:04x}")?,
            }
        }
        Ok(ascii)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// `tests/reference/templates.py` writes each case's text with transformers.
    #[test]
    fn templates_render_as_in_transformers() {
        let cases: Vec<serde_json::Value> =
            serde_json::from_str(include_str!("../../../tests/fixtures/templates.json")).unwrap();
        for case in cases {
            let source = case["template"].as_str().unwrap();
            let environment = compile([("case", source)]).unwrap();
            let variables = minijinja::context! { messages => case["messages"], tools => () };
            assert_eq!(environment.get_template("case").unwrap().render(variables).unwrap(), case["text"], "{source}");
        }
    }
}
