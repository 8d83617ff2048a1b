//! What a reader must know about a user's pairs before trusting any result on them.

use super::rounding_note;
use crate::error::set_to;
use crate::experiments::MarginKind;
use crate::experiments::pairs::{Doubt, Evidence, Measured, PairVerdict, Yardstick};
use crate::figures::{Cell, Page, Shown, Table, counted, row, shortened, visible};
use crate::saved::Saved;
use crate::stats::{Estimate, FEW, mean};
use crate::tasks::Pair;
use crate::tasks::table::ranges;

/// Adds the cautions, notes and table about the pairs to a page.
pub(crate) fn with_pairs(mut page: Page, evidence: &Evidence, verdict: &PairVerdict) -> Page {
    let Evidence { metric, skipped, pairs } = evidence;
    page.cautions.extend(left_out(skipped, "uneven"));
    page.cautions.extend(numbers_caution(pairs.iter().map(|measured| &measured.pair)));
    page.cautions.extend(doubt_caution(verdict, *metric));
    if let Some(first) = pairs.first() {
        let [answer, foil] = [&first.pair.answer, &first.pair.foil].map(|text| shortened(&visible(text), 60));
        let margins = both_margins(mean(evidence.clean()), mean(evidence.corrupt()));
        page.notes.push(margins_note(pairs.len(), [&answer, &foil], *metric, &margins));
    }
    if !verdict.reversed.is_empty() {
        let what = if verdict.yardstick == Yardstick::Change { "change in margin" } else { "clean margin" };
        page.notes.push(format!(
            "In {} the {what} has the other sign than the mean, and so counts against the rest.",
            rows(&verdict.reversed)
        ));
    }
    page.cautions.extend(few_note(verdict));
    page.notes.extend(precision_note(verdict, *metric, pairs.len()));

    let rows = pairs.iter().map(|Measured { pair, row, clean_margin, corrupt_margin, .. }| {
        let [answer, foil] = [&pair.answer, &pair.foil].map(|text| Cell::Token(text.clone()));
        row![*row, &*pair.clean, &*pair.corrupt, answer, foil, *clean_margin, *corrupt_margin]
    });
    page.tables.push(Table::new(
        "pairs",
        Shown::OnPage,
        "pair, clean, corrupt, answer, foil, clean_margin, corrupt_margin",
        rows,
    ));
    page
}

/// Formats a margin with two decimals, or four if it is small.
pub(crate) fn shown(margin: f64) -> String {
    let decimals = if margin.abs() < 0.05 { 4 } else { 2 };
    format!("{margin:.decimals$}")
}

pub(crate) fn both_margins(clean: f64, corrupt: f64) -> String {
    format!("is {} when clean and {} when corrupt", shown(clean), shown(corrupt))
}

/// A note on uneven pairs, for a method that patches the corrupt prompt's activations into the clean run.
pub(crate) fn uneven_note(evidence: &Evidence) -> Option<String> {
    let uneven = evidence.pairs.iter().filter(|pair| pair.is_uneven).count();
    (uneven > 0).then(|| {
        format!(
            "In {} the prompts differ in length. Of the changed tokens only the last is patched, so the effect may be understated.",
            counted(uneven, "pair")
        )
    })
}

/// Names some rows, as in `row 3` or `rows 3, 5-9`.
pub(crate) fn rows(numbers: &[usize]) -> String {
    format!("{} {}", if numbers.len() == 1 { "row" } else { "rows" }, shortened(&ranges(numbers), 200))
}

pub(crate) fn left_out(numbers: &[usize], cause: &str) -> Option<String> {
    (!numbers.is_empty())
        .then(|| format!("Left out as {cause}: {}, {}.", counted(numbers.len(), "pair"), rows(numbers)))
}

/// A caution if the answers look like token ids.
pub(crate) fn numbers_caution<'a>(pairs: impl Iterator<Item = &'a Pair>) -> Option<String> {
    let answers: Vec<&str> = pairs.flat_map(|pair| [pair.answer.trim(), pair.foil.trim()]).collect();
    let are_ids = answers.iter().all(|text| text.parse::<u32>().is_ok()) && answers.iter().any(|text| text.len() > 3);
    are_ids.then(|| {
        "The answers were scored as written numbers. Token ids go in the columns `answer_id` and `foil_id`.".into()
    })
}

/// Says why the pairs cannot be relied on, if they cannot.
pub(crate) fn doubt_caution(verdict: &PairVerdict, metric: MarginKind) -> Option<String> {
    let Estimate { value, low, high } = verdict.size;
    Some(match (verdict.yardstick, verdict.doubt?) {
        (Yardstick::Change, Doubt::Noisy) => format!(
            "The margin rises in some pairs and falls in others, by {value:.2} on average (95% interval {low:.2} to {high:.2}), so \
             these effects may be noise."
        ),
        (Yardstick::Change, Doubt::Slight) => {
            format!("The margin changes by less than {}, which inflates effects.", metric.slight())
        }
        (Yardstick::Change, Doubt::Reversed) => {
            "The corrupt prompt favours the answer more than the clean one does. Are the two swapped?".into()
        }
        (Yardstick::CleanMargin, Doubt::Noisy) => format!(
            "These pairs are too few or too mixed to show that the model prefers the answer (a margin of {}).",
            in_words(value, Some([low, high]), true)
        ),
        (Yardstick::CleanMargin, Doubt::Slight) => {
            format!("The clean margin is only {}, so there may be no behaviour here to explain.", shown(value))
        }
        (Yardstick::CleanMargin, Doubt::Reversed) => format!(
            "The clean margin is {}, so the model prefers the foil. Are the answer and the foil swapped?",
            shown(value)
        ),
    })
}

pub(crate) fn key_heads_note(saved: &Saved, queries_per_key: usize) -> String {
    let (place, there) = match saved.run.model.delta_rule {
        Some(_) => ("this model's softmax attention", " there"),
        None => ("this model", ""),
    };
    format!(
        "In {place} {queries_per_key} query heads share each key head, and k and v are numbered by key head: key head 1 \
         serves heads {queries_per_key} to {} of its block. Everything else{there} is numbered by query head.",
        queries_per_key.saturating_mul(2).saturating_sub(1)
    )
}

/// Says which answer and foil were scored in the first of `count` pairs. `margins` ends the sentence.
pub(crate) fn margins_note(count: usize, [answer, foil]: [&str; 2], metric: MarginKind, margins: &str) -> String {
    let (whose, average) = if count > 1 { ("The first pair's", "mean ") } else { ("The", "") };
    let kind = if metric == MarginKind::Probability { ", in probability," } else { "" };
    format!("{whose} answer is [{answer}] and its foil [{foil}]. The {average}margin{kind} {margins}.")
}

/// Formats a value with any interval, as in `0.30` or `0.30; 95% interval 0.25 to 0.35`.
pub(crate) fn in_words(value: f64, interval: Option<[f64; 2]>, interval_is_named: bool) -> String {
    let name = if interval_is_named { "95% interval " } else { "" };
    let interval = interval.map_or(String::new(), |[low, high]| format!("; {name}{low:.2} to {high:.2}"));
    format!("{value:.2}{interval}")
}

pub(crate) fn few_note(verdict: &PairVerdict) -> Option<String> {
    verdict.are_few.then(|| format!("With fewer than {FEW} pairs, the intervals are too narrow to trust."))
}

pub(crate) fn precision_note(verdict: &PairVerdict, metric: MarginKind, pairs: usize) -> Option<String> {
    let note = rounding_note(verdict.near_rounding, pairs)?;
    let of_probabilities =
        format!("In bf16, small effects may be rounding: run again with {}.", set_to("dtype", "split"));
    Some(if metric == MarginKind::Margin { note } else { of_probabilities })
}
