//! A row's prompt, for every kind of file: plain text or a conversation, with its `subject`, `system` and `tools`.

use std::path::Path;

use serde_json::Value;

use super::table::{self, Columns, Need, Record, Rows};
use crate::Result;
use crate::checkpoint::Prompt;
use crate::error::message;
use crate::error::setting;
use crate::error::{input, require, set_to};

pub(super) const MESSAGES: (&str, &[&str]) = ("messages", &["conversations", "conversation"]);
pub(super) const PROMPT: Need = Need::required(&[("prompt", &["text", "sentence", "statement"]), MESSAGES]);
pub(super) const SUBJECT: Need = Need::optional(&[("subject", &[])]);
pub(super) const SYSTEM: Need = Need::optional(&[("system", &["system_prompt", "system_message"])]);
pub(super) const TOOLS: Need = Need::optional(&[("tools", &[])]);

/// The columns that may hold a row's answer.
const ANSWERS: [&str; 4] = ["answer", "answers", "answer_id", "answer_index"];

/// Reads a file of prompts that need no answers.
pub(crate) fn read(path: &Path, columns: &Columns) -> Result<Rows<Prompt>> {
    Ok(table::read(path, &[PROMPT, SUBJECT, SYSTEM, TOOLS], columns, of_row)?.noting_prompts(|prompt| prompt))
}

/// The prompts of `--prompt`.
pub(crate) fn typed<'a>(texts: impl IntoIterator<Item = &'a str>) -> Result<Rows<Prompt>> {
    let prompts = Rows::of(texts.into_iter().collect()).try_map(|text| Prompt::parse(text))?;
    Ok(Rows { file: message!("{}", setting("prompt")), ..prompts }.noting_prompts(|prompt| prompt))
}

pub(super) fn of_row(record: &Record) -> Result<Prompt> {
    let prompt = with_subject(in_cell(record, "prompt", "messages")?, record, "subject")?;
    in_context(prompt, record, "system")
}

/// The prompt in a row's column `messages` if the file has that column, and otherwise in its column `text`.
pub(super) fn in_cell(record: &Record, text: &str, messages: &str) -> Result<Prompt> {
    let column = if record.has_column(messages) { messages } else { text };
    let prompt = match record.get(column) {
        Some(Value::Array(turns)) if turns.iter().all(Value::is_object) => Prompt::of_turns(turns),
        _ => Prompt::parse(&record.text(column)?),
    };
    let prompt = prompt.map_err(|e| e.at(format_args!("`{column}`")))?;
    require!(
        column == text || !prompt.is_plain(),
        "`{column}` is not a list of turns, each with `role` and `content`, or `from` and `value`"
    );
    Ok(prompt)
}

/// Replaces `{}` in the prompt with the text of `column`, if the file has that column.
pub(super) fn with_subject(prompt: Prompt, record: &Record, column: &str) -> Result<Prompt> {
    if !prompt.text.contains("{}") || !record.has_column(column) {
        return Ok(prompt);
    }
    Ok(prompt.with_text(&prompt.text.replace("{}", record.text(column)?.trim())))
}

/// Adds the system's turn and the tools. If the file has either column, all its prompts are conversations.
pub(super) fn in_context(mut prompt: Prompt, record: &Record, system: &str) -> Result<Prompt> {
    if record.has_column(system) || record.has_column("tools") {
        prompt = prompt.into_conversation();
    }
    if record.get(system).is_some() {
        let text = record.text(system)?;
        prompt = prompt.with_system(if record.delimiter.is_some() { text.trim_matches(' ') } else { &text })?;
    }
    let tools = match record.get("tools") {
        Some(Value::String(cell)) => Some(serde_json::from_str(cell).unwrap_or_default()),
        other => other.cloned(),
    };
    if let Some(tools) = tools {
        let listed = tools.as_array().filter(|tools| tools.iter().all(Value::is_object));
        let listed = listed.ok_or_else(|| {
            input!("`tools` is not a JSON list of objects; {} leaves it out", set_to("columns", "tools="))
        })?;
        prompt.conversation.tools = (!listed.is_empty()).then_some(tools);
    }
    Ok(prompt)
}

/// A row's prompt, and the row with its answer filled in. A final assistant turn is taken out of the prompt as the
/// answer if the row has no answer, or has the same one.
pub(super) fn with_answer(record: &Record) -> Result<(Prompt, Record)> {
    let mut prompt = of_row(record)?;
    if prompt.is_plain() {
        return Ok((prompt, record.clone()));
    }
    // TRL writes the answer to a conversation as a list of one turn.
    if let Some([turn]) = record.get("answer").and_then(Value::as_array).map(Vec::as_slice)
        && let Some(content) = turn["content"].as_str()
    {
        return Ok((prompt, record.with("answer", content.into())));
    }
    if record.text("answer").is_ok_and(|answer| prompt.conversation.begun().map(str::trim) == Some(answer.trim())) {
        prompt.take_reply();
    }
    if ANSWERS.iter().any(|column| record.get(column).is_some()) {
        return Ok((prompt, record.clone()));
    }
    let reply =
        prompt.take_reply().ok_or_else(|| input!("it has no `answer`, and its last turn is not the assistant's"))?;
    Ok((prompt, record.with("answer", reply)))
}
