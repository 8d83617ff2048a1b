//! What a reader must know about the pairs before trusting their effects.

use super::with_rows;
use crate::engine::Dtype;
use crate::experiments::patch::{MarginKind, Outcome, Patched};
use crate::report::pages::{FEW, rounding_note};
use crate::report::text::{counted, shortened, visible};
use crate::saved::Saved;
use crate::stats::mean;
use crate::tasks::table::ranges;

/// A pair is weak if its change is under this share of the median pair's, or goes the other way.
const WEAK: f32 = 0.25;
/// A change in log-probability that is too slight to divide by.
const SLIGHT: f64 = 0.1;

/// `row 3`, `rows 3, 5-9`.
fn rows(numbers: &[usize]) -> String {
    format!("{} {}", if numbers.len() == 1 { "row" } else { "rows" }, shortened(&ranges(numbers), 200))
}

pub(super) fn cautions(outcome: &Outcome) -> Vec<String> {
    let mut cautions = Vec::new();
    let Outcome { skipped, equal_margins, pairs, .. } = outcome;
    let uneven: Vec<usize> = skipped.iter().copied().filter(|row| equal_margins.binary_search(row).is_err()).collect();
    for (left_out, cause) in [(&uneven, "uneven"), (equal_margins, "with equal margins")] {
        if !left_out.is_empty() {
            cautions.push(format!("Left out as {cause}: {}, {}.", counted(left_out.len(), "pair"), rows(left_out)));
        }
    }
    let answers = || pairs.iter().flat_map(|pair| [&pair.pair.answer, &pair.pair.foil]).map(|text| text.trim());
    if answers().all(|text| text.parse::<u32>().is_ok()) && answers().any(|text| text.len() > 3) {
        cautions.push(
            "The answers were scored as written numbers. Token ids go in the columns `answer_id` and `foil_id`.".into(),
        );
    }
    cautions.extend(shared_start_caution(outcome));
    cautions.extend(signal_caution(outcome));
    cautions
}

/// Only the prompt's positions are restored, so a choice that is made after them is missed.
fn shared_start_caution(outcome: &Outcome) -> Option<String> {
    let starts_alike = |pair: &Patched| !pair.has_lists && pair.answer_tokens.first() == pair.foil_tokens.first();
    let (numbers, pairs): (Vec<usize>, Vec<&Patched>) =
        with_rows(outcome).filter(|(_, pair)| starts_alike(pair)).unzip();
    Some(format!(
        "Warning: in {} the answer and the foil start with the same token, such as \"{}\". The model chooses between them \
         after the prompt, where nothing is restored, so these effects miss that part. Move their common start to the end \
         of both prompts, and give --answer-space never if it ends in a space or inside a word.",
        rows(&numbers),
        visible(pairs.first()?.answer_tokens.first()?)
    ))
}

/// Warns if the change that every effect is divided by is noise, or goes the wrong way.
fn signal_caution(outcome: &Outcome) -> Option<String> {
    let change = outcome.pooling.mean_change?;
    let goes_both_ways = [1.0, -1.0].iter().all(|sign| outcome.pairs.iter().any(|pair| sign * pair.change > 0.0));
    if goes_both_ways && (change.low..=change.high).contains(&0.0) {
        return Some(format!(
            "The margin rises in some pairs and falls in others, by {:.2} on average (95% interval {:.2} to {:.2}), so \
             these effects may be noise.",
            change.value, change.low, change.high
        ));
    }
    if outcome.metric == MarginKind::Margin && change.value.abs() < SLIGHT {
        return Some(format!("The margin changes by less than {SLIGHT}, which inflates effects."));
    }
    (change.value < 0.0)
        .then(|| "The corrupt prompt favours the answer more than the clean one does. Are the two swapped?".into())
}

pub(super) fn notes(saved: &Saved, outcome: &Outcome) -> Vec<String> {
    let pairs = &outcome.pairs;
    let mut notes: Vec<String> = margins_note(outcome).into_iter().chain(weak_note(outcome)).collect();
    if let Some(roles) = &outcome.pooling.roles {
        let mut note = "The pairs change at different positions, so their tokens are matched by role.".to_owned();
        if roles.iter().any(|cast| (1..pairs.len()).contains(&cast.pairs)) {
            note += " Each role is pooled over the pairs that have it; pooled.csv counts them.";
        }
        notes.push(note);
        if pairs.iter().any(|pair| pair.row.is_none()) {
            notes.push("This result restored single tokens, so a role has the sum of their effects.".into());
        }
    }
    let aligned = pairs.iter().filter(|pair| pair.aligned.is_some()).count();
    if aligned > 0 {
        notes.push(format!(
            "In {} the prompts differ in length, so some tokens have no partner and those after the change sit at other \
             positions.",
            counted(aligned, "pair")
        ));
    }
    if (2..FEW).contains(&pairs.len()) {
        notes.push(format!("With fewer than {FEW} pairs, the intervals are too narrow to trust."));
    }
    match outcome.metric {
        MarginKind::Margin => notes.extend(rounding_note(saved, pairs.iter().map(|pair| pair.change))),
        MarginKind::Probability if saved.run.dtype == Dtype::Bf16 => {
            notes.push("In bf16, small effects may be rounding: run again with --dtype split.".into());
        }
        MarginKind::Probability => {}
    }
    notes
}

/// What was scored, and how far apart the two prompts are.
fn margins_note(outcome: &Outcome) -> Option<String> {
    let pairs = &outcome.pairs;
    let first = pairs.first()?;
    let [answer, foil] = [&first.answer_tokens, &first.foil_tokens]
        .map(|tokens| shortened(&tokens.iter().map(|token| visible(token)).collect::<Vec<_>>().join(" "), 60));
    let (whose, average) = if pairs.len() > 1 { ("The first pair's", "mean ") } else { ("The", "") };
    let kind = if outcome.metric == MarginKind::Probability { ", in probability," } else { "" };
    let mean_of = |margin: fn(&Patched) -> Option<f32>| pairs.iter().map(margin).collect::<Option<Vec<_>>>().map(mean);
    let margins = match (mean_of(|pair| pair.clean_margin), mean_of(|pair| pair.corrupt_margin)) {
        (Some(clean), Some(corrupt)) => format!("is {clean:.2} when clean and {corrupt:.2} when corrupt"),
        _ => format!("changes by {:.2}", mean(pairs.iter().map(|pair| pair.change))),
    };
    Some(format!("{whose} answer is [{answer}] and its foil [{foil}]. The {average}margin{kind} {margins}."))
}

fn weak_note(outcome: &Outcome) -> Option<String> {
    let mut changes: Vec<f32> = outcome.pairs.iter().map(|pair| pair.change).collect();
    changes.sort_by(f32::total_cmp);
    let median = (changes.get(changes.len() / 2)? + changes[(changes.len() - 1) / 2]) / 2.0;
    let weak = with_rows(outcome).filter(|(_, pair)| pair.change / median < WEAK);
    let weak: Vec<usize> = weak.map(|(row, _)| row).collect();
    (!weak.is_empty()).then(|| {
        format!(
            "Weak pairs: in {} the margin changes by under a quarter of the median, {median:.2}, or the other way. A pair \
             counts by its change, so one with little change has little say.",
            rows(&weak)
        )
    })
}
