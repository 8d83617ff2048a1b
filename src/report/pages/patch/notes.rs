//! What a reader must know about the pairs before trusting their effects.

use super::grid::{Grid, Miss};
use super::with_rows;
use crate::experiments::patch::{Method, Outcome, Patched};
use crate::report::pages::evidence::{self, few_note, left_out, numbers_caution, precision_note, rows, signal_caution};
use crate::report::text::{counted, shortened, visible};
use crate::saved::Saved;
use crate::stats::mean;

/// A pair is weak if its change is under this share of the median pair's, or goes the other way.
const WEAK: f32 = 0.25;
/// Estimates are close if none is off by more than this share of the largest exact effect.
const CLOSE: f64 = 0.25;
/// Or by more than this.
const NEGLIGIBLE: f64 = 0.01;

pub(super) fn cautions(outcome: &Outcome) -> Vec<String> {
    let mut cautions = Vec::new();
    let Outcome { skipped, equal_margins, pairs, .. } = outcome;
    let uneven: Vec<usize> = skipped.iter().copied().filter(|row| equal_margins.binary_search(row).is_err()).collect();
    cautions.extend(left_out(&uneven, "uneven"));
    cautions.extend(left_out(equal_margins, "with equal margins"));
    cautions.extend(numbers_caution(pairs.iter().map(|patched| &patched.pair)));
    cautions.extend(shared_start_caution(outcome));
    let uneven = pairs.iter().filter(|pair| pair.aligned.is_some()).count();
    cautions.extend((!outcome.last_changed_only && (1..pairs.len()).contains(&uneven)).then(|| {
        "This result pools the whole change of its even pairs with the last token of the others'. Run the command again.".into()
    }));
    let changes: Vec<f64> = pairs.iter().map(|pair| f64::from(pair.change)).collect();
    cautions.extend(outcome.pooling.mean_change.and_then(|change| signal_caution(change, &changes, outcome.metric)));
    cautions
}

/// Only the prompt's positions are restored, so a result of format 2 or earlier missed a choice that is made after them.
fn shared_start_caution(outcome: &Outcome) -> Option<String> {
    let starts_alike = |pair: &Patched| !pair.has_lists && pair.answer_tokens.first() == pair.foil_tokens.first();
    let (numbers, pairs): (Vec<usize>, Vec<&Patched>) =
        with_rows(outcome).filter(|(_, pair)| starts_alike(pair)).unzip();
    Some(format!(
        "Warning: in {} the answer and the foil start with the same token, such as \"{}\". The model chooses between them \
         after the prompt, where nothing is restored, so these effects miss that part. Run the command again.",
        rows(&numbers),
        visible(pairs.first()?.answer_tokens.first()?)
    ))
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
    let kinds = || [outcome].into_iter().chain(&outcome.others);
    notes.extend(kinds().find_map(|own| own.queries_per_key).map(evidence::key_heads_note));
    if outcome.method == Method::Gradient {
        notes.push(
            "The figures show estimates. A cell with a small estimate may have a large effect, above all at a changed token in \
             the first layers. --check patches more cells exactly."
                .into(),
        );
    }
    if kinds().any(|own| own.pairs.iter().any(|pair| pair.effect.is_empty())) {
        notes.push("The pairs' own effects are too many to keep, so only the pooled ones are saved.".into());
    }
    notes.extend(few_note(pairs.len()));
    notes.extend(precision_note(saved, outcome.metric, pairs.iter().map(|pair| pair.change)));
    notes
}

/// What was scored, and how far apart the two prompts are.
fn margins_note(outcome: &Outcome) -> Option<String> {
    let pairs = &outcome.pairs;
    let first = pairs.first()?;
    let [answer, foil] = [&first.answer_tokens, &first.foil_tokens]
        .map(|tokens| shortened(&tokens.iter().map(|token| visible(token)).collect::<Vec<_>>().join(" "), 60))
        .map(|text| if text.is_empty() { "(anything else)".into() } else { text });
    let mean_of = |margin: fn(&Patched) -> Option<f32>| pairs.iter().map(margin).collect::<Option<Vec<_>>>().map(mean);
    let margins = match (mean_of(|pair| pair.clean_margin), mean_of(|pair| pair.corrupt_margin)) {
        (Some(clean), Some(corrupt)) => evidence::both_margins(clean, corrupt),
        _ => format!("changes by {:.2}", mean(pairs.iter().map(|pair| pair.change))),
    };
    Some(evidence::margins_note(pairs.len(), [&answer, &foil], outcome.metric, &margins))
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
             counts by its change, so one with little change has little say, and a reversed one counts against the others.",
            rows(&weak)
        )
    })
}

/// How the gradient's estimates did against exact patching, and whether that was well.
pub(super) fn of_estimates(outcome: &Outcome, grid: &Grid) -> (bool, String) {
    let site = outcome.site;
    match grid.worst_estimate() {
        None => (false, format!("No estimate of {site} was checked by exact patching.")),
        Some(Miss { error, largest_effect, .. }) if error <= NEGLIGIBLE.max(CLOSE * largest_effect) => {
            (true, format!("The checked estimates of {site} are within {error:.3} of the exact effects."))
        }
        Some(Miss { cell, error, .. }) => (
            false,
            format!(
                "The estimates of {site} are poor: at {cell} one is off by {error:.2}. Use --method exact if you can."
            ),
        ),
    }
}
