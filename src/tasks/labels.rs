//! Prompts with labels, which may be numbers as people write them, or classes in several spellings.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use serde::{Deserialize, Serialize};
use strum::{EnumMessage, VariantArray};
use unicode_normalization::UnicodeNormalization;

use super::prompts::{self, PROMPT, SUBJECT, SYSTEM, TOOLS};
use super::table::{self, Columns, Need, Rows};
use crate::Result;
use crate::checkpoint::Prompt;
use crate::error::{input, message, require, set_to};

/// Whole numbers are taken for classes if there are no more distinct ones than this.
const FEW_VALUES: usize = 10;

/// This many labels such as `1,250` show that the mark groups thousands, if no label has it in another place.
const MANY_GROUPED: usize = 8;

const LABELLED: [Need; 6] =
    [PROMPT, SUBJECT, SYSTEM, TOOLS, Need::required(&[("label", &["target"])]), Need::optional(&[("group", &[])])];

/// How labels are read.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, VariantArray, EnumMessage)]
#[serde(rename_all = "lowercase")]
pub enum Labels {
    /// Numbers if all labels are numbers, unless they are at most 10 distinct whole numbers
    Auto,
    /// Classes, scored by accuracy; `Yes` and `yes` are one class, and so are 1 and 1.0
    Classes,
    /// Classes, with each spelling as a separate class
    Verbatim,
    /// Numbers, scored by R²
    Numbers,
}

/// A prompt with its label.
#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Labelled {
    #[serde(flatten)]
    pub(crate) prompt: Prompt,
    /// The label's text. For a class, it is the one spelling that stands for the class.
    pub(crate) label: String,
    /// The label's value, if the labels are read as numbers.
    pub(crate) value: Option<f64>,
    pub(crate) group: Option<String>,
}

impl Labelled {
    /// An example of a class. Each spelling is a class of its own.
    pub fn class(prompt: &str, class: &str) -> Self {
        Self { prompt: prompt.into(), label: class.into(), value: None, group: None }
    }

    /// An example whose label is a number.
    pub fn number(prompt: &str, value: f64) -> Self {
        Self { prompt: prompt.into(), label: value.to_string(), value: Some(value), group: None }
    }

    /// Puts the example in a group. A group's examples stay on one side of a probe's train/test split.
    pub fn in_group(self, group: &str) -> Self {
        Self { group: Some(group.into()), ..self }
    }
}

pub(crate) fn read(path: &Path, columns: &Columns, labels: Labels) -> Result<Rows<Labelled>> {
    let mut decimal_mark = '.';
    let mut rows = table::read(path, &LABELLED, columns, |record| {
        decimal_mark = if record.delimiter == Some(b';') { ',' } else { '.' };
        let word = |column: &str| {
            let word = record.text(column)?.trim().to_owned();
            require!(!word.is_empty(), "`{column}` is blank");
            Ok(word)
        };
        let group = record.has_column("group").then(|| word("group").map(|group| class_of(&group))).transpose()?;
        Ok(Labelled { prompt: prompts::of_row(record)?, label: word("label")?, value: None, group })
    })?;
    // In a file made for fine-tuning, the assistant's last turn is the label, and would give it away.
    let is_label = |own: &Labelled| {
        own.prompt.conversation.begun().is_some_and(|reply| reply.trim().eq_ignore_ascii_case(&own.label))
    };
    if rows.values.iter().all(is_label) {
        rows.values.iter_mut().for_each(|example| drop(example.prompt.take_reply()));
    }
    let mut rows = rows.noting_prompts(|example| &example.prompt);
    if labels == Labels::Verbatim {
        note_lone_classes(&mut rows);
        return Ok(rows);
    }
    let values = if labels == Labels::Classes { vec![None; rows.values.len()] } else { values(&rows, decimal_mark)? };
    let known: Vec<f64> = values.iter().flatten().copied().collect();
    let distinct: BTreeSet<u64> = known.iter().map(|value| value.to_bits()).collect();
    let are_measures = distinct.len() > FEW_VALUES || known.iter().any(|value| value.fract() != 0.0);
    // A column of numbers with a few entries such as `n/a` is more likely a mistake than a set of classes.
    if labels == Labels::Numbers || (are_measures && 2 * known.len() > values.len()) {
        let number = |(example, value): (&Labelled, Option<f64>)| {
            let odd = || {
                input!(
                    "the labels are read as numbers, but {:?} is not one; correct it, or give {}",
                    example.label,
                    set_to("labels", "classes")
                )
            };
            Ok(Labelled { value: Some(value.ok_or_else(odd)?), ..example.clone() })
        };
        let example = rows.values.iter().zip(&values).find(|(example, _)| example.label.contains(','));
        let reading = example.and_then(|(example, value)| {
            Some(format!("Labels such as {:?} were read as {}.", example.label, (*value)?))
        });
        let notes = rows.notes.iter().cloned().chain(reading.map(Into::into)).collect();
        let numbers = rows.places.iter().copied().zip(rows.values.iter().zip(values).map(number));
        return Ok(Rows { notes, ..Rows::gather(&rows.file, numbers)? });
    }
    let class = |(example, value): (&Labelled, Option<f64>)| {
        value.map_or_else(|| class_of(&example.label), |value| value.to_string())
    };
    let classes: Vec<String> = rows.values.iter().zip(values).map(class).collect();
    unify_spellings(&mut rows, &classes);
    note_lone_classes(&mut rows);
    Ok(rows)
}

fn note_lone_classes(rows: &mut Rows<Labelled>) {
    let mut counts = BTreeMap::<&String, usize>::new();
    rows.values.iter().for_each(|example| *counts.entry(&example.label).or_default() += 1);
    let lone: Vec<&String> =
        counts.into_iter().filter(|&(_, count)| count == 1).map(|(class, _)| class).take(10).collect();
    if !lone.is_empty() {
        rows.notes.push(message!("Some classes have one example, which may be a slip or a row of totals: {lone:?}."));
    }
}

/// The normalised form that all spellings of a class share.
fn class_of(label: &str) -> String {
    let is_digits =
        |text: &str| !text.is_empty() && text.trim_start_matches('-').bytes().all(|byte| byte.is_ascii_digit());
    let label: String = label.nfkc().collect();
    let label = label.strip_suffix('.').filter(|rest| !rest.is_empty()).unwrap_or(&label);
    match label.split_once(['.', ',']) {
        Some((whole, "0" | "00")) if is_digits(whole) => whole.to_owned(),
        _ => label.split_whitespace().collect::<Vec<_>>().join(" ").to_lowercase(),
    }
}

/// Gives each class its shortest spelling (the first, in a tie), and notes the classes that had several.
fn unify_spellings(rows: &mut Rows<Labelled>, classes: &[String]) {
    let mut spellings = BTreeMap::<&String, Vec<String>>::new();
    for (example, class) in rows.values.iter().zip(classes) {
        let known = spellings.entry(class).or_default();
        if !known.contains(&example.label) {
            known.push(example.label.clone());
        }
    }
    spellings.values_mut().for_each(|known| known.sort_by_key(String::len));
    for (example, class) in rows.values.iter_mut().zip(classes) {
        example.label.clone_from(&spellings[class][0]);
    }
    let merged: Vec<String> =
        spellings.values().filter(|known| known.len() > 1).take(10).map(|known| format!("{known:?}")).collect();
    if !merged.is_empty() {
        rows.notes.push(message!(
            "Spellings of one label were taken as one class: {}. {} keeps them apart.",
            merged.join(", "),
            set_to("labels", "verbatim")
        ));
    }
}

/// A label that has the form of a number.
struct Numeral {
    /// The digits, with the sign and any decimal or thousands marks.
    digits: String,
    /// The unit: `%`, a currency sign, or nothing.
    unit: String,
}

impl Numeral {
    fn new(label: &str) -> Option<Self> {
        let is_unit = |c: &char| "%$€£¥".contains(*c);
        let label = label.replace('−', "-");
        // Accounts put a negative number in brackets, or its sign last.
        let negated = label.strip_prefix('(').and_then(|rest| rest.strip_suffix(')')).or(label.strip_suffix('-'));
        let label = negated.map_or(label.clone(), |size| format!("-{size}"));
        let (unit, rest): (String, String) = label.chars().partition(is_unit);
        let digits = rest.trim().replace("- ", "-").replace(['\u{a0}', '\u{202f}', '\u{2009}', '\'', '’'], " ");
        let numeral = Self { digits, unit };
        (numeral.unit.chars().count() <= 1 && (numeral.value('.').is_some() || numeral.value(',').is_some()))
            .then_some(numeral)
    }

    /// The numeral's value if `mark` is the decimal mark, and the other mark or a space groups thousands.
    fn value(&self, mark: char) -> Option<f64> {
        let (whole, fraction) = self.digits.split_once(mark).unwrap_or((&self.digits, ""));
        let groups: Vec<&str> = whole.split([' ', '.', ',']).collect();
        let first = groups[0].trim_start_matches(['-', '+']);
        let is_grouped = (1..=3).contains(&first.len())
            && !first.starts_with('0')
            && groups[1..].iter().all(|group| group.len() == 3);
        let plain = if fraction.is_empty() { groups.concat() } else { format!("{}.{fraction}", groups.concat()) };
        plain
            .parse()
            .ok()
            .filter(|value: &f64| value.is_finite() && (groups.len() == 1 || is_grouped))
            .map(|value| value + 0.0)
    }

    /// The decimal mark, if the numeral can be read with only one of `.` and `,`.
    fn shows(&self) -> Option<char> {
        match (self.value('.'), self.value(',')) {
            (Some(_), None) => Some('.'),
            (None, Some(_)) => Some(','),
            _ => None,
        }
    }
}

/// Each label's numeric value, if any. `1,250` is a decimal if the comma is the decimal mark of the other labels, or
/// else of the file. It is 1250 if another label groups thousands with a comma, or if many labels could.
fn values(rows: &Rows<Labelled>, usual_mark: char) -> Result<Vec<Option<f64>>> {
    let numerals: Vec<Numeral> = rows.values.iter().filter_map(|example| Numeral::new(&example.label)).collect();
    let shown: BTreeSet<char> = numerals.iter().filter_map(Numeral::shows).collect();
    let groups_with = |mark: char| {
        let mut marked = numerals.iter().filter(|other| other.digits.contains(mark));
        let are_many = mark != usual_mark && shown.is_empty() && marked.clone().count() >= MANY_GROUPED;
        are_many || marked.any(|other| other.shows().is_some_and(|own| own != mark))
    };
    let grouping = ['.', ','].into_iter().filter(|&mark| groups_with(mark)).collect::<Vec<_>>();
    let unit = numerals.first().map(|first| &first.unit);
    let value = |example: &Labelled| {
        let label = &example.label;
        let Some(numeral) = Numeral::new(label) else { return Ok(None) };
        require!(
            Some(&numeral.unit) == unit,
            "{label:?} has another unit than the first number; give all the same one, or give {}",
            set_to("labels", "classes")
        );
        let (Some(with_point), Some(with_comma)) = (numeral.value('.'), numeral.value(',')) else {
            return Ok(numeral.value('.').or(numeral.value(',')));
        };
        let Some(mark) = numeral.digits.chars().find(|c| ".,".contains(*c)) else { return Ok(Some(with_point)) };
        let (decimal, thousands) = if mark == '.' { (with_point, with_comma) } else { (with_comma, with_point) };
        let is_decimal = if shown.is_empty() { mark == usual_mark } else { shown.contains(&mark) };
        let written = if mark == '.' { numeral.digits.clone() } else { decimal.to_string() };
        match (is_decimal, grouping.contains(&mark)) {
            (true, false) => Ok(Some(decimal)),
            (false, true) => Ok(Some(thousands)),
            _ => Err(input!(
                "{label:?} could be {written} or {thousands}; write it with no grouping, and one decimal mark throughout"
            )),
        }
    };
    Ok(rows.try_map(value)?.values)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: proptest::test_runner::RngSeed::Fixed(0), ..Default::default() })]

        #[test]
        fn numbers_in_any_countrys_style_have_their_values(
            cents in prop::collection::vec(-999_999_999..999_999_999i64, 1..6),
            (grouping, mark) in prop::sample::select(&[("", "."), ("", ","), (",", "."), (".", ","), ("\u{a0}", ","), ("'", ".")][..]),
            (before, after) in prop::sample::select(&[("", ""), ("$", ""), ("", " €"), ("", "%")][..]),
            usual_mark in prop::sample::select(&['.', ','][..]),
        ) {
            let example = |cents: &i64| {
                let whole = (cents.abs() / 100).to_string();
                let groups: Vec<_> = whole.as_bytes().rchunks(3).rev().map(String::from_utf8_lossy).collect();
                let sign = if *cents < 0 { "-" } else { "" };
                let label = format!("{sign}{before}{}{mark}{:02}{after}", groups.join(grouping), cents.abs() % 100);
                Labelled { prompt: "".into(), label, value: None, group: None }
            };
            let found = values(&Rows::of(cents.iter().map(example).collect()), usual_mark).unwrap();
            prop_assert_eq!(found, cents.iter().map(|&cents| Some(cents as f64 / 100.0)).collect::<Vec<_>>());
        }
    }
}
