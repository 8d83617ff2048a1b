//! Users' files of programs, pairs and roots.

use std::collections::HashSet;
use std::path::Path;

use serde::Deserialize;
use serde_json::Value;

use super::prompts::{self, MESSAGES, PROMPT, SUBJECT, SYSTEM, TOOLS};
use super::table::{self, Columns, Need, Record, Rows};
use super::unseen::{BLANK, CHARACTERS, FIRST_SPACE};
use super::{Program, WrittenPair};
use crate::checkpoint::{Answer, Prompt, Prompting, joins_digits};
use crate::error::{input, message, require, set_to};
use crate::{Error, Result, files};

pub(super) const ANSWER: (&str, &[&str]) =
    ("answer", &["target", "attribute", "clean_answer", "object", "completion", "target_true"]);
pub(super) const ANSWER_INDEX: (&str, &[&str]) = ("answer_index", &["answerkey"]);
const ANSWER_ID: (&str, &[&str]) = ("answer_id", &["correct_idx"]);
const FOIL_ID: (&str, &[&str]) = ("foil_id", &["incorrect_idx"]);
const FOIL: (&str, &[&str]) = ("foil", &["patch_answer"]);

const PROGRAM: [Need; 10] = [
    PROMPT,
    Need::required(&[ANSWER, ANSWER_ID, ANSWER_INDEX]).unless(&["messages"]),
    Need::optional(&[("candidates", &["choices"])]),
    Need::optional(&[FOIL, FOIL_ID]),
    SUBJECT,
    SYSTEM,
    TOOLS,
    Need::optional(&[("depth", &[])]),
    Need::optional(&[("query", &[])]),
    Need::optional(&[("lines", &[])]),
];

const PAIR: [Need; 9] = [
    Need::required(&[("clean", &["clean_prefix", "prompt", "text", "sentence"]), MESSAGES]),
    Need::required(&[("corrupt", &["corrupted", "patch_prefix"]), ("corrupt_messages", &["corrupt_conversations"])])
        .unless(&["corrupt_subject", "corrupt_system"]),
    Need::required(&[ANSWER, ANSWER_ID, ("answers", &[])]).unless(&["messages"]),
    Need::required(&[FOIL, FOIL_ID, ("foils", &[])]).unless(&["corrupt_messages"]),
    SUBJECT,
    SYSTEM,
    TOOLS,
    Need::optional(&[("corrupt_subject", &[])]),
    Need::optional(&[("corrupt_system", &["corrupt_system_prompt"])]),
];

/// Reads programs with the columns `prompt` and `answer`, and optionally `candidates`, `depth`, `query` and `lines`.
pub fn read_programs(path: &Path) -> Result<Vec<Program>> {
    Ok(programs(path, &Columns::default(), &Prompting::default())?.values)
}

pub(crate) fn programs(path: &Path, columns: &Columns, prompting: &Prompting) -> Result<Rows<Program>> {
    let mut first = None;
    let mut first_index = None;
    let mut are_floats = true;
    let rows = table::read(path, &PROGRAM, columns, |record| {
        let program = program(record, prompting)?;
        let has = [("depth", program.depth.is_some()), ("candidates", program.candidates.len() > 1)];
        for ((column, here), (_, there)) in has.into_iter().zip(*first.get_or_insert(has)) {
            require!(here == there, "some programs have `{column}` and some do not; give it for all or for none");
        }
        // Where letters and numbers are mixed, the numbers may count from 1.
        let is_letter = record.text("answer_index").is_ok_and(|index| place_of_letter(&index).is_some());
        let is_labelled = record.get("candidates").is_some_and(Value::is_object);
        require!(
            is_labelled || is_letter == *first_index.get_or_insert(is_letter),
            "`answer_index` mixes letters and numbers"
        );
        are_floats &= record.is_whole_float("answer");
        Ok(program)
    })?;
    require!(!are_floats, "{}: {WHOLE_FLOATS}", rows.file);
    if !columns.names("answer_index") && could_be_places(&rows.values) {
        return Err(places_or_texts(columns).in_source(&rows.file));
    }
    let rows = rows.noting(&BLANK, |program| vec![&program.prompt]);
    let rows = rows.noting(&CHARACTERS, |program| {
        program.conversation.contents().chain(&program.candidates).chain([&program.prompt]).collect()
    });
    Ok(rows.noting(&FIRST_SPACE, |program| vec![&program.prompt]))
}

const WHOLE_FLOATS: &str = "every answer is a whole number with `.0` after it, which would be scored too. Save them as \
    integers, or if the `.0` is meant, as text in JSON Lines";

pub(super) fn places_or_texts(columns: &Columns) -> Error {
    input!(
        "each answer is a candidate's text, and could also be a place among the candidates. If they are places, from 0 or \
         from A, name their column as in {}. If not, give {}",
        set_to("columns", format!("answer_index={}", columns.source("answer"))),
        set_to("columns", "answer_index=")
    )
}

/// Whether every answer could also be an index into its candidates, and reading it so would change some answer.
fn could_be_places(programs: &[Program]) -> bool {
    let counted = |program: &Program| {
        Some(program.candidates.get(program.answer.trim().parse::<usize>().ok()?)? != &program.answer)
    };
    programs.iter().map(counted).collect::<Option<Vec<bool>>>().is_some_and(|differs| differs.contains(&true))
}

/// The index that a capital letter stands for: `A` is 0.
pub(super) fn place_of_letter(text: &str) -> Option<usize> {
    let [letter @ b'A'..=b'Z'] = text.trim().as_bytes() else { return None };
    Some(usize::from(letter - b'A'))
}

fn program(record: &Record, prompting: &Prompting) -> Result<Program> {
    let (Prompt { text: prompt, conversation }, record) = &prompts::with_answer(record)?;
    let Choice { answer, candidates, token_ids } =
        if record.has_column("answer_id") { Choice::of_ids(record)? } else { Choice::of_texts(record)? };
    // A space that the answer would get in any case is left off, as it is in a drawn program.
    let gets_space = !prompting.chat && conversation.is_empty() && prompting.answer_space.spell(prompt, "a") == " a";
    let tidy = |text: &String| {
        let is_bare = |rest: &&str| !rest.starts_with(char::is_whitespace) && !rest.is_empty();
        let bare = text.strip_prefix(' ').filter(is_bare).filter(|rest| gets_space && !joins_digits(prompt, rest));
        bare.unwrap_or(text).to_owned()
    };
    let candidates: Vec<String> = candidates.iter().map(tidy).collect();
    let distinct: HashSet<_> = candidates.iter().collect();
    require!(distinct.len() == candidates.len(), "the candidates {candidates:?} are not all different");
    let depth = record.get("depth").map(|_| whole_number(record, "depth", 1));
    let lines = record.get("lines").filter(|lines| lines.is_array()).map(|lines| {
        serde_json::from_value(lines.clone())
            .map_err(|e| input!("`lines` is not as `chainprobe programs` writes it: {e}"))
    });
    Ok(Program {
        prompt: prompt.clone(),
        conversation: conversation.clone(),
        answer: candidates[answer].clone(),
        candidates,
        token_ids,
        depth: depth.transpose()?.map(|depth| depth as usize),
        query: record.get("query").and_then(Value::as_str).map(|query| query.trim().to_owned()),
        lines: lines.transpose()?.unwrap_or_default(),
        open: None,
    })
}

/// A program's candidates, and which of them is right.
struct Choice {
    answer: usize,
    candidates: Vec<String>,
    token_ids: Vec<u32>,
}

/// Candidates as ARC has them: an object of two lists.
#[derive(Deserialize)]
pub(super) struct Labelled {
    pub text: Vec<String>,
    pub label: Vec<String>,
}

impl Labelled {
    /// Reads a row's labelled candidates. `None` unless the candidates are an object.
    pub fn of(record: &Record) -> Result<Option<Self>> {
        let unreadable = |_| input!("`candidates` is not a list, or lists of `text` and `label`");
        record.get("candidates").filter(|cell| cell.is_object()).map(Self::deserialize).transpose().map_err(unreadable)
    }
}

impl Choice {
    fn of_ids(record: &Record) -> Result<Self> {
        require!(
            record.get("candidates").is_none(),
            "beside candidates, the answer's number could be a token id or a place among them. If it is a place, counted \
             from 0, name its column with {}",
            set_to("columns", "answer_index=NAME")
        );
        require!(!record.has_column("foil"), "the answer is a token id and the foil is text; give both in one way");
        let mut token_ids = vec![whole_number(record, "answer_id", 0)?];
        token_ids.extend(record.has_column("foil_id").then(|| whole_number(record, "foil_id", 0)).transpose()?);
        Ok(Self { answer: 0, candidates: token_ids.iter().map(|id| format!("<{id}>")).collect(), token_ids })
    }

    fn of_texts(record: &Record) -> Result<Self> {
        let is_indexed = record.has_column("answer_index");
        if let Some(Labelled { text, label }) = Labelled::of(record)? {
            let key = record.text(if is_indexed { "answer_index" } else { "answer" })?;
            let answer = label.iter().take(text.len()).position(|own| *own == key);
            let answer = answer.ok_or_else(|| input!("the answer {key:?} is not among the labels {label:?}"))?;
            return Ok(Self { answer, candidates: unpadded(record, text, "candidates")?, token_ids: Vec::new() });
        }
        let has_candidates = is_indexed || record.get("candidates").is_some();
        require!(
            has_candidates || !record.has_column("foil_id"),
            "the answer is text and the foil is a token id; give both in one way, or {} to leave it out",
            set_to("columns", "foil=")
        );
        let written = match (has_candidates, record.has_column("foil")) {
            (true, _) => record.list("candidates")?,
            (false, true) => vec![record.text("answer")?, record.text("foil")?],
            (false, false) => vec![record.text("answer")?],
        };
        let candidates = unpadded(record, written, if has_candidates { "candidates" } else { "answer" })?;
        if is_indexed {
            let answer = match place_of_letter(&record.text("answer_index")?) {
                Some(place) => place,
                None => whole_number(record, "answer_index", 0)? as usize,
            };
            require!(
                answer < candidates.len(),
                "`answer_index` is {answer}, but {} candidates count from 0",
                candidates.len()
            );
            return Ok(Self { answer, candidates, token_ids: Vec::new() });
        }
        let written = record.text("answer")?;
        let answer = written.trim();
        let is_place = written.trim().parse().is_ok_and(|place: usize| place < candidates.len());
        let hint = if is_place || place_of_letter(answer).is_some() {
            message!(
                "; if it is a place among them, from 0 or from A, name its column as in {}",
                set_to("columns", "answer_index=answer")
            )
        } else {
            message!("; if those are not the candidates, give {}", set_to("columns", "candidates="))
        };
        let listed_as_text = record.get("candidates").and_then(|list| list.get(0)).is_some_and(Value::is_string);
        require!(
            !(is_place && listed_as_text && record.get("answer").is_some_and(Value::is_number)),
            "the answer is the number {answer} and the candidates are text{hint}, and otherwise put it in quotes"
        );
        let same = candidates.iter().position(|candidate| *candidate == written);
        let found = same.or_else(|| candidates.iter().position(|candidate| candidate.trim() == answer));
        let answer =
            found.ok_or_else(|| input!("the answer {answer:?} is not among the candidates {candidates:?}{hint}"))?;
        Ok(Self { answer, candidates, token_ids: Vec::new() })
    }
}

/// Strips a table's padding from answers. Leading white space is part of an answer, unless the header or trailing
/// spaces show that the file is padded. An answer may be all white space, such as a newline.
fn unpadded(record: &Record, answers: Vec<String>, column: &str) -> Result<Vec<String>> {
    let is_space = |c: char| c == ' ' || c == '\u{a0}';
    let trails = |answer: &String| !answer.trim().is_empty() && answer.ends_with(is_space);
    let is_padded = record.delimiter.is_some() && (record.is_padded || answers.iter().any(trails));
    let unpad = |answer: &String| {
        let is_blank = answer.is_empty() || (record.delimiter.is_some() && answer.chars().all(is_space));
        require!(!is_blank, "`{column}` has a blank entry");
        let start = if is_padded { answer.trim_start_matches(is_space) } else { answer.trim_start_matches('\u{a0}') };
        Ok(if answer.trim().is_empty() { answer } else { start.trim_end() }.to_owned())
    };
    require!(!answers.is_empty(), "`{column}` is an empty list");
    answers.iter().map(unpad).collect()
}

/// Reads a whole number of at least `least`. It accepts `3.0` and `3,0`, which spreadsheets and pandas write.
pub(super) fn whole_number(record: &Record, column: &str, least: u32) -> Result<u32> {
    let text = record.text(column)?;
    let digits = match text.trim().split_once(['.', ',']) {
        Some((whole, zeros)) if zeros.len() != 3 && zeros.bytes().all(|digit| digit == b'0') => whole,
        _ => text.trim(),
    };
    let number = digits.parse().ok().filter(|&number| number >= least);
    number.ok_or_else(|| input!("`{column}` must be a whole number from {least}, not {text:?}"))
}

pub(crate) fn pairs(path: &Path, columns: &Columns) -> Result<Rows<WrittenPair>> {
    let mut are_floats = true;
    let rows = table::read(path, &PAIR, columns, |record| {
        are_floats &= record.is_whole_float("answer") || record.is_whole_float("foil");
        pair(record)
    })?;
    require!(!are_floats, "{}: {WHOLE_FLOATS}", rows.file);
    let rows = rows.noting(&CHARACTERS, |pair| {
        let answers = pair.answers.iter().chain(&pair.foils).filter_map(Answer::text);
        let turns = pair.clean.conversation.contents().chain(pair.corrupt.conversation.contents());
        answers.chain(turns).chain([&pair.clean.text, &pair.corrupt.text]).collect()
    });
    Ok(rows.noting(&FIRST_SPACE, |pair| vec![&pair.clean.text, &pair.corrupt.text]))
}

/// Reads a row's pair. The corrupt prompt copies the clean one, except where the row has a `corrupt_` column.
fn pair(record: &Record) -> Result<WrittenPair> {
    let mut clean = prompts::in_cell(record, "clean", "messages")?;
    let mut corrupt = clean.clone();
    if record.has_column("corrupt") || record.has_column("corrupt_messages") {
        let own = prompts::in_cell(record, "corrupt", "corrupt_messages")?;
        corrupt = if own.is_plain() { clean.with_text(&own.text) } else { own };
    }
    require!(
        record.delimiter.is_none() || clean.text.starts_with(' ') == corrupt.text.starts_with(' '),
        "only one of its prompts starts with a space. Remove the spaces after the separators, or if this one is meant, \
         save the file as JSON Lines"
    );

    // If the row has no answer, the final assistant turns give the answer and, unless the row has one, the foil.
    let mut record = record.clone();
    let [of_answer, of_foil] = [["answer", "answer_id", "answers"], ["foil", "foil_id", "foils"]];
    if of_answer.iter().all(|column| record.get(column).is_none())
        && let Some(answer) = clean.take_reply()
    {
        record = record.with("answer", answer);
        if let Some(foil) = corrupt.take_reply().filter(|_| of_foil.iter().all(|column| record.get(column).is_none())) {
            record = record.with("foil", foil);
        }
    }

    if record.has_column("corrupt_system") && !record.has_column("corrupt_messages") {
        corrupt.conversation.messages.retain(|message| !message.is_systems());
    }
    let or_clean = |own: &'static str, shared: &'static str| if record.has_column(own) { own } else { shared };
    let clean = prompts::with_subject(clean, &record, "subject")?;
    let corrupt = prompts::with_subject(corrupt, &record, or_clean("corrupt_subject", "subject"))?;
    let clean = prompts::in_context(clean, &record, "system")?;
    let corrupt = prompts::in_context(corrupt, &record, or_clean("corrupt_system", "system"))?;
    Ok(WrittenPair::of(clean, corrupt, one_side(&record, of_answer)?, one_side(&record, of_foil)?))
}

/// A pair's answers or its foils, from whichever of three columns the file has.
fn one_side(record: &Record, [text, id, list]: [&str; 3]) -> Result<Vec<Answer>> {
    if record.has_column(id) {
        return Ok(vec![Answer::Id(whole_number(record, id, 0)?)]);
    }
    if !record.has_column(list) {
        return Ok(unpadded(record, vec![record.text(text)?], text)?.into_iter().map(Answer::Text).collect());
    }
    let entries = unpadded(record, record.list(list)?, list)?;
    // A cell whose list is written in some other way must not pass for one long answer.
    if let ([entry], Some(Value::String(cell))) = (&entries[..], record.get(list)) {
        let is_plain =
            entry.trim() != cell.trim() || !entry.trim().contains([',', ';', ' ', '[', '\t']) || entry.len() < 3;
        require!(is_plain, "`{list}` is not a list; write it as a|b|c, or one answer as [{entry:?}]");
    }
    let answer = if entries.len() == 1 { Answer::Text } else { Answer::OneToken };
    Ok(entries.into_iter().map(answer).collect())
}

/// Reads the distinct words of a file that has one word on each line.
pub(crate) fn roots(path: &Path) -> Result<Vec<String>> {
    let text = files::read_text(path)?;
    let lines = text.lines().map(str::trim).zip(1..).filter(|(word, _)| !word.is_empty());
    let checked = lines.enumerate().map(|(row, (word, line))| {
        let check = || {
            require!(
                !word.contains(|c: char| c.is_whitespace() || ",;\"".contains(c)),
                "{word:?} is not one word; write one on a line"
            );
            let is_name = word.bytes().all(|byte| byte.is_ascii_uppercase()) || word.len() == 1;
            require!(
                !(is_name && word.len() <= 2 && word.starts_with(char::is_alphabetic)),
                "{word:?} could also be a line's name"
            );
            Ok(word.to_owned())
        };
        (table::Place { row, line: Some(line) }, check())
    });
    let mut words = Rows::gather(path.display(), checked)?.values;
    let mut seen = HashSet::new();
    words.retain(|word| seen.insert(word.clone()));
    require!(!words.is_empty(), "{} has no words; write one on a line", path.display());
    Ok(words)
}
