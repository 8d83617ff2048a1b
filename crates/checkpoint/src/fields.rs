//! Reads the keys of a config, where a key may be missing or null and a whole number may be written as a float.

use std::path::Path;

use serde_json::{Map, Value};

use crate::error::input;
use crate::{Error, Result};

pub(super) fn read_json(path: &Path) -> Result<Value> {
    let bytes = std::fs::read(path).map_err(|e| Error::in_file(path, e))?;
    let text = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes);
    serde_json::from_slice(text).map_err(|e| Error::in_file(path, format_args!("not valid JSON ({e})")))
}

#[derive(Clone, Copy)]
pub(super) struct Fields<'a>(pub &'a Map<String, Value>);

impl<'a> Fields<'a> {
    pub fn get(self, key: &str) -> Option<&'a Value> {
        self.0.get(key).filter(|value| !value.is_null())
    }

    pub fn is_null(self, key: &str) -> bool {
        self.0.get(key).is_some_and(Value::is_null)
    }

    fn typed<T>(self, key: &str, wanted: &str, convert: impl Fn(&'a Value) -> Option<T>) -> Result<Option<T>> {
        let read = |value| convert(value).ok_or_else(|| input!("`{key}` is {value}, but must be {wanted}"));
        self.get(key).map(read).transpose()
    }

    /// A whole number from `least` to `most`.
    pub fn whole(self, key: &str, least: usize, most: usize) -> Result<Option<usize>> {
        let fits = |n: &f64| n.fract() == 0.0 && (least as f64..=most as f64).contains(n);
        let wanted = format!("a whole number from {least} to {most}");
        self.typed(key, &wanted, |value| value.as_f64().filter(fits).map(|n| n as usize))
    }

    pub fn positive(self, key: &str) -> Result<Option<f64>> {
        self.typed(key, "a positive number", |value| value.as_f64().filter(|&n| n > 0.0))
    }

    pub fn flag(self, key: &str) -> Result<Option<bool>> {
        self.typed(key, "true or false", Value::as_bool)
    }

    pub fn text(self, key: &str) -> Result<Option<&'a str>> {
        self.typed(key, "a string", Value::as_str)
    }

    pub fn list(self, key: &str) -> Result<Option<&'a Vec<Value>>> {
        self.typed(key, "a list", Value::as_array)
    }

    pub fn table(self, key: &str) -> Result<Option<Fields<'a>>> {
        self.typed(key, "an object", |value| value.as_object().map(Fields))
    }
}
