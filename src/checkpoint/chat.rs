//! A checkpoint's chat template, rendered as transformers' `apply_chat_template` does.

use std::collections::BTreeMap;
use std::sync::Arc;

use minijinja::{Environment, ErrorKind, Value, context};

use crate::Result;
use crate::error::input;

const NAME: &str = "chat template";
/// Far more steps than any real template takes.
const FUEL: u64 = 1_000_000;
/// A result must not depend on the day, so a template that asks gets the date that Llama 3's falls back on.
const DATE: [(&str, &str); 10] = [
    ("%Y", "2024"),
    ("%m", "07"),
    ("%d", "26"),
    ("%-d", "26"),
    ("%b", "Jul"),
    ("%B", "July"),
    ("%A", "Friday"),
    ("%H", "00"),
    ("%M", "00"),
    ("%S", "00"),
];

#[derive(Clone)]
pub(super) struct ChatTemplate {
    pub source: String,
    /// `bos_token` and its like.
    pub tokens: BTreeMap<String, String>,
    /// A template that does not compile is an error only when it is used.
    compiled: Result<Arc<Environment<'static>>, String>,
}

fn compile(source: &str) -> Result<Environment<'static>, minijinja::Error> {
    let mut environment = Environment::new();
    environment.set_trim_blocks(true);
    environment.set_lstrip_blocks(true);
    environment.set_fuel(Some(FUEL));
    environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    let raise = |message: String| Err::<String, _>(minijinja::Error::new(ErrorKind::InvalidOperation, message));
    environment.add_function("raise_exception", raise);
    let date = |format: String| DATE.iter().fold(format, |text, (code, value)| text.replace(code, value));
    environment.add_function("strftime_now", date);
    // transformers' own tag marks the assistant's words, and changes no text.
    let marks = [(" endgeneration ", " endif "), (" generation ", " if true ")];
    let tags =
        marks.iter().flat_map(|(from, to)| ["%}", "-%}"].map(|end| (format!("{from}{end}"), format!("{to}{end}"))));
    let source = tags.fold(source.to_owned(), |source, (from, to)| source.replace(&from, &to));
    environment.add_template_owned(NAME, source)?;
    Ok(environment)
}

impl ChatTemplate {
    pub fn new(source: &str, tokens: BTreeMap<String, String>) -> Self {
        let compiled = compile(source).map(Arc::new).map_err(|error| error.to_string());
        Self { source: source.to_owned(), tokens, compiled }
    }

    /// One turn of the user's, and the opening of the assistant's.
    pub fn render(&self, turn: &str) -> Result<String> {
        let failed = |cause: &dyn std::fmt::Display| input!("the chat template cannot be rendered: {cause}");
        let environment = self.compiled.as_ref().map_err(|cause| failed(cause))?;
        let variables = context! {
            messages => [context! { role => "user", content => turn }],
            add_generation_prompt => true,
            tools => (),
            documents => (),
            ..Value::from_serialize(&self.tokens)
        };
        environment.get_template(NAME).and_then(|template| template.render(variables)).map_err(|cause| failed(&cause))
    }

    pub fn asks_for_the_date(&self) -> bool {
        self.source.contains("strftime_now")
    }
}
