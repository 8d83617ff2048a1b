//! Files of open questions, whose answers are generated: users' own, SQuAD, HotpotQA, MuSiQue and GSM8K.

use std::path::Path;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::prompts::{self, PROMPT, SUBJECT, SYSTEM, TOOLS};
use super::table::{self, Columns, Need, Record, Rows};
use super::unseen::{CHARACTERS, FIRST_SPACE};
use super::user::{self, Labelled, place_of_letter, places_or_texts, whole_number};
use super::{Program, contexts};
use crate::Result;
use crate::checkpoint::Prompt;
use crate::error::{input, message, require, setting};
use crate::stats::overlap::Matching;

/// In GSM8K, this stands between a worked solution and its answer.
pub(crate) const FINAL_ANSWER: &str = "####";

const ANSWER: Need = Need::required(&[user::ANSWER, ("answers", &[]), user::ANSWER_INDEX]).unless(&["messages"]);
const ALIASES: Need = Need::optional(&[("answer_aliases", &["aliases"])]);
const CANDIDATES: Need = Need::optional(&[("candidates", &["choices", "options"])]);
const DEPTH: Need = Need::optional(&[("depth", &["hops"])]);
const ANSWERABLE: Need = Need::optional(&[("answerable", &[])]);
const QUESTION: [Need; 12] = [
    Need::required(&[("question", &[])]),
    ANSWER,
    ALIASES,
    CANDIDATES,
    DEPTH,
    ANSWERABLE,
    SYSTEM,
    TOOLS,
    Need::optional(&[("context", &["passage", "paragraph", "text"])]),
    Need::optional(&[("id", &[])]),
    Need::optional(&[("paragraphs", &[])]),
    Need::optional(&[("question_decomposition", &[])]),
];
const WHOLE_PROMPT: [Need; 9] = [PROMPT, ANSWER, ALIASES, CANDIDATES, DEPTH, ANSWERABLE, SUBJECT, SYSTEM, TOOLS];

/// The extra data of an open question: a program whose answer is generated rather than chosen.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Open {
    /// Other answers that count as right.
    pub aliases: Vec<String>,
    /// The prompt to train on, if it differs from the prompt that is evaluated.
    pub training_prompt: Option<String>,
    /// The rule for matching answers: a benchmark's published rule, if the row is in that benchmark's form.
    #[serde(default)]
    pub matching: Matching,
}

/// A question as its row has it.
#[derive(Clone)]
struct Written {
    program: Program,
    /// The row's candidates, each with the label that the file gives it, or none.
    choices: Vec<(String, Option<String>)>,
    /// Whether the answer is known to be a label or an index into `choices`.
    is_indexed: bool,
}

/// Whether a file holds whole prompts or bare questions, judged by its columns and by `--columns`.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Asking {
    Prompts,
    Questions,
    /// A `question`, beside a column such as `text` that could be the prompt or the question's context.
    Either,
    Neither,
}

impl Asking {
    pub fn of(path: &Path, columns: &Columns) -> Self {
        let is_given = |ours: &str| columns.names(ours) && !columns.leaves_out(ours);
        if is_given("prompt") || is_given("messages") || columns.template().is_some() {
            return Self::Prompts;
        }
        if is_given("question") {
            return Self::Questions;
        }
        let names = table::column_names(path, &[ANSWER]);
        let has = |own: &str| names.iter().any(|name| name == own) && !columns.leaves_out(own);
        let may_have_prompts = names.iter().any(|name| PROMPT.known_as(name).is_some());
        match (has("question") && !has("prompt") && !has("messages"), may_have_prompts) {
            (true, true) => Self::Either,
            (true, false) => Self::Questions,
            (false, true) => Self::Prompts,
            (false, false) => Self::Neither,
        }
    }
}

/// Reads a file of questions. Rows that are marked unanswerable, or have an empty list of answers, are left out.
pub(crate) fn read(path: &Path, columns: &Columns, asking: Asking) -> Result<Rows<Program>> {
    let needs = if asking == Asking::Prompts { &WHOLE_PROMPT[..] } else { &QUESTION };
    let all =
        table::read(path, needs, columns, |record| if is_answerable(record)? { question(record) } else { Ok(None) })?;
    let Rows { texts, file, places, values, mut notes } = all.filter(Option::is_some);
    require!(!values.is_empty(), "{file} has no answerable question");
    if values.len() < all.values.len() {
        notes.push(message!(
            "{} of {file}'s {} rows are unanswerable, and were left out.",
            all.values.len() - values.len(),
            all.values.len()
        ));
    }
    let written = Rows { texts, file, places, values: values.into_iter().flatten().collect(), notes };
    if columns.template().is_none() {
        check_options_are_shown(&written, path)?;
    }
    let mut rows = with_choices(&written, columns)?;
    accept_yes_and_no(&mut rows.values);
    let rows = rows.noting(&CHARACTERS, |row| row.conversation.contents().chain([&row.prompt]).collect());
    Ok(rows.noting(&FIRST_SPACE, |row| vec![&row.prompt]))
}

/// MMLU's CSV files have a column for each option. Its letters cannot be answered unless the prompt has the options.
fn check_options_are_shown(rows: &Rows<Written>, path: &Path) -> Result<()> {
    let is_unshown = |Written { program, choices, .. }: &Written| {
        let is_listed = ["B.", "B)", "B:"].iter().any(|mark| program.asked().texts().any(|text| text.contains(mark)));
        place_of_letter(&program.answer).is_some() && choices.is_empty() && !is_listed
    };
    let has_options =
        || ["a", "b"].iter().all(|name| table::column_names(path, &[ANSWER]).iter().any(|own| own == name));
    require!(
        !(rows.values.iter().all(is_unshown) && has_options()),
        "{}: the answers are letters, and the prompts do not list the columns A and B. List the options as in \
         {} '{{question}}\\nA. {{a}}\\nB. {{b}}\\nAnswer:'",
        rows.file,
        setting("prompt_template")
    );
    Ok(())
}

/// Where every answer is true or false, as in BoolQ, a model answers with yes or no as well.
fn accept_yes_and_no(questions: &mut [Program]) {
    let spoken = |question: &Program| match question.answer.to_lowercase().as_str() {
        "true" => Some("yes".to_owned()),
        "false" => Some("no".to_owned()),
        _ => None,
    };
    let words: Option<Vec<String>> = questions.iter().map(spoken).collect();
    for (question, word) in questions.iter_mut().zip(words.unwrap_or_default()) {
        question.open.get_or_insert_default().aliases.push(word);
    }
}

fn is_answerable(record: &Record) -> Result<bool> {
    let Some(_) = record.get("answerable") else { return Ok(true) };
    match record.text("answerable")?.trim().to_lowercase().as_str() {
        "true" | "1" => Ok(true),
        "false" | "0" => Ok(false),
        other => Err(input!("`answerable` must be true or false, not {other:?}")),
    }
}

/// The accepted answers in a cell: one, a list, or as in SQuAD the `text` of an object or of each in a list.
fn accepted(record: &Record, column: &str) -> Result<Vec<String>> {
    fn texts(value: &Value) -> Option<Vec<String>> {
        match value {
            Value::Object(inner) => texts(inner.get("text")?),
            Value::Array(items) => Some(items.iter().map(texts).collect::<Option<Vec<_>>>()?.concat()),
            Value::Null => None,
            scalar => Some(vec![scalar.as_str().map_or_else(|| scalar.to_string(), String::from)]),
        }
    }
    let unreadable =
        || input!("`{column}` is not an answer or a list of them; name a key within it with {}", setting("columns"));
    match record.get(column) {
        Some(Value::String(solution)) if column == "answer" && solution.contains(FINAL_ANSWER) => {
            Ok(vec![record.text(column)?])
        }
        Some(Value::String(cell)) if record.delimiter.is_some() || column != "answer" => {
            let listed = record.list(column)?;
            // A cell whose list is written in some other way must not pass for one long answer.
            let separators: &[&str] = if column == "answer" { &[";"] } else { &[";", ", ", " / "] };
            let has_separator = separators.iter().any(|separator| cell.trim_end_matches(';').contains(separator));
            // A single answer such as `|x|` or `P(A|B)` must not pass for a list.
            let is_fragment = |part: &String| part.is_empty() || part.matches('(').count() != part.matches(')').count();
            let is_torn = listed.len() > 1 && listed.join("|") == *cell && listed.iter().any(is_fragment);
            require!(
                !(is_torn || listed == [cell.as_str()] && has_separator),
                "`{column}` could be one answer or several; write a list as a|b|c, or keep the cell whole as [{cell:?}]"
            );
            Ok(listed)
        }
        Some(value) => texts(value).ok_or_else(unreadable),
        None => record.text(column).map(|text| vec![text]),
    }
}

fn question(record: &Record) -> Result<Option<Written>> {
    let mut open = Open::default();
    let mut depth = record.get("depth").map(|_| whole_number(record, "depth", 1)).transpose()?;
    let (prompt, record) = &if record.has_column("question") {
        (prompts::in_context(asked(record, &mut open, &mut depth)?.as_str().into(), record, "system")?, record.clone())
    } else {
        prompts::with_answer(record)?
    };

    let column = ["answers", "answer_index"].into_iter().find(|own| record.get(own).is_some()).unwrap_or("answer");
    let mut answers = accepted(record, column)?;
    if answers.is_empty() {
        return Ok(None);
    }
    let listed = record.get(column).map(|cell| cell.get(0).unwrap_or(cell));
    if listed.is_some_and(|first| first.get("answer_start").is_some()) {
        open.matching = Matching::Squad;
    }
    if record.get("answer_aliases").is_some() {
        answers.extend(accepted(record, "answer_aliases")?);
    }
    for answer in &mut answers {
        if let Some((_, last)) = answer.rsplit_once(FINAL_ANSWER) {
            open.matching = Matching::Gsm8k;
            *answer = last.to_owned();
        }
        require!(
            !answer.trim().contains('\n'),
            "an answer has several lines, and only the model's first line is scored; put the final answer after `{FINAL_ANSWER}`"
        );
    }
    let mut answers = answers.iter().map(|answer| answer.trim().to_owned()).filter(|answer| !answer.is_empty());
    let answer = answers.next().ok_or_else(|| input!("its answer is blank"))?;
    open.aliases = answers.collect();

    let Prompt { text, conversation } = prompt.clone();
    let depth = depth.map(|depth| depth as usize);
    let program = Program { depth, conversation, open: Some(open), ..Program::new(&text, &answer, &[&answer]) };
    Ok(Some(Written { program, choices: choices(record)?, is_indexed: column == "answer_index" }))
}

/// The prompt for a row's `question`. A benchmark's form also sets the matching rule, and MuSiQue's sets the depth.
fn asked(record: &Record, open: &mut Open, depth: &mut Option<u32>) -> Result<String> {
    let after = |passages: &[String]| {
        let before: String = passages.iter().flat_map(|passage| [passage.trim(), "\n\n"]).collect();
        Ok(format!("{before}Question: {}\nAnswer:", record.text("question")?.trim()))
    };
    if record.has_column("paragraphs") {
        let id = record.text("id")?;
        *depth = depth.or(id.split_once("hop").and_then(|(hops, _)| hops.parse().ok()).filter(|&hops| hops > 0));
        let (shown, padded) = contexts::of_musique(record, &id)?;
        open.training_prompt = padded.map(|padded| after(&padded)).transpose()?;
        open.matching = Matching::Squad;
        return after(&shown);
    }
    if let Some(paragraphs) = contexts::of_hotpot(record) {
        open.matching = Matching::Hotpot;
        return after(&paragraphs);
    }
    after(&contexts::plain(record)?)
}

/// A row's candidates, each with the label that the file gives it, if any.
fn choices(record: &Record) -> Result<Vec<(String, Option<String>)>> {
    if let Some(Labelled { text, label }) = Labelled::of(record)? {
        return Ok(text.into_iter().zip(label.into_iter().map(Some)).collect());
    }
    let listed = record.get("candidates").map(|_| record.list("candidates")).transpose()?.unwrap_or_default();
    Ok(listed.into_iter().map(|text| (text.trim().to_owned(), None)).collect())
}

impl Written {
    /// The candidate that the answer points to, as a label, a letter from A or a number from 0.
    fn pointed_to(&self) -> Option<&String> {
        let answer = &self.program.answer;
        let by_label = self.choices.iter().position(|(_, label)| label.as_ref() == Some(answer));
        let place = by_label.or(place_of_letter(answer)).or(answer.strip_suffix(".0").unwrap_or(answer).parse().ok());
        Some(&self.choices.get(place?)?.0)
    }

    fn is_a_choice(&self) -> bool {
        self.choices.iter().any(|(text, _)| *text == self.program.answer)
    }

    /// The letter that the prompt puts before a candidate, as in `B. Rome` or `(B) Rome`, if it puts one before each.
    fn letter_of(&self, candidate: &str) -> Option<char> {
        let prompt = &self.program.prompt;
        let is_after = |letter: char, text: &str| {
            prompt.match_indices(text).any(|(at, _)| {
                let before = prompt[..at].trim_end().strip_suffix(['.', ')', ':', ']']);
                before
                    .and_then(|before| before.strip_suffix(letter))
                    .is_some_and(|rest| !rest.ends_with(char::is_alphanumeric))
            })
        };
        let mut lettered = ('A'..='Z').zip(self.choices.iter().map(|(text, _)| text));
        let is_listed = lettered.clone().all(|(letter, text)| is_after(letter, text));
        lettered.find(|(_, text)| is_listed && *text == candidate).map(|(letter, _)| letter)
    }
}

/// Puts a candidate's text in the place of each answer, if the file's answers point to candidates.
fn with_choices(rows: &Rows<Written>, columns: &Columns) -> Result<Rows<Program>> {
    let are_texts = columns.leaves_out("answer_index");
    let all = &rows.values;
    let is_indexed = all.iter().any(|row| row.is_indexed);
    let any_points = all.iter().any(|row| row.pointed_to().is_some_and(|text| *text != row.program.answer));
    let all_are_choices = all.iter().all(Written::is_a_choice);
    let all_point = all.iter().all(|row| row.pointed_to().is_some());
    if !are_texts && !is_indexed && any_points && all_point && all_are_choices {
        return Err(places_or_texts(columns).in_source(&rows.file));
    }
    let are_places =
        is_indexed || (!are_texts && all.iter().any(|row| !row.is_a_choice() && row.pointed_to().is_some()));
    rows.try_map(|row| {
        let Written { mut program, choices, .. } = row.clone();
        if are_places {
            let (answer, count) = (&row.program.answer, choices.len());
            let outside = || input!("the answer {answer:?} is no place among {count} candidates, from 0 or from A");
            program.answer = row.pointed_to().ok_or_else(outside)?.clone();
            program.candidates = vec![program.answer.clone()];
        } else {
            require!(
                are_texts || choices.is_empty() || row.is_a_choice() || program.answer.parse::<f64>().is_err(),
                "the answer {} is no candidate, and no place among them from 0",
                program.answer
            );
        }
        // The letter counts too, unless it is also another candidate's text.
        let is_unambiguous =
            |letter: &char| choices.iter().all(|(text, _)| !text.eq_ignore_ascii_case(&letter.to_string()));
        if let (Some(letter), Some(open)) = (row.letter_of(&program.answer).filter(is_unambiguous), &mut program.open) {
            open.aliases.extend([letter.to_string(), format!("{letter}. {}", program.answer)]);
        }
        Ok(program)
    })
}
