//! What a reader must know about the pairs before trusting their effects.

use super::grid::Grid;
use crate::engine::SiteKind;
use crate::error::{set_to, setting};
use crate::experiments::pages::hybrid;
use crate::experiments::pages::pairs::{
    self, doubt_caution, few_note, left_out, numbers_caution, precision_note, rows,
};
use crate::experiments::patch::{Accuracy, Method, Outcome, Patched, Verdict, Weak};
use crate::figures::{counted, shortened, visible};
use crate::saved::Saved;
use crate::stats::mean;

pub(super) fn cautions(outcome: &Outcome, verdict: &Verdict) -> Vec<String> {
    let mut cautions = Vec::new();
    let Outcome { skipped, equal_margins, pairs, .. } = outcome;
    let uneven: Vec<usize> = skipped.iter().copied().filter(|row| equal_margins.binary_search(row).is_err()).collect();
    cautions.extend(left_out(&uneven, "uneven"));
    cautions.extend(left_out(equal_margins, "with equal margins"));
    cautions.extend(numbers_caution(pairs.iter().map(|patched| &patched.pair)));
    cautions.extend(doubt_caution(&verdict.pairs, outcome.metric));
    cautions
}

pub(super) fn notes(saved: &Saved, outcome: &Outcome, verdict: &Verdict) -> Vec<String> {
    let pairs = &outcome.pairs;
    let mut notes: Vec<String> = margins_note(outcome).into_iter().chain(verdict.weak.iter().map(weak_note)).collect();
    if let Some(roles) = &outcome.pooling.roles {
        let mut note = "The pairs change at different positions, so their tokens are matched by role.".to_owned();
        if roles.iter().any(|cast| (1..pairs.len()).contains(&cast.pairs)) {
            note += " Each role is pooled over the pairs that have it; pooled.csv counts them.";
        }
        notes.push(note);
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
    notes.extend(hybrid::grid_note(saved).filter(|_| kinds().any(|own| own.site.has_heads())));
    notes.extend(kinds().find_map(|own| own.queries_per_key).map(|sharing| pairs::key_heads_note(saved, sharing)));
    let is_of_keys = |own: &Outcome| matches!(own.site, SiteKind::RawQ | SiteKind::RawK | SiteKind::Q | SiteKind::K);
    notes.extend(hybrid::key_heads_note(saved).filter(|_| kinds().any(is_of_keys)));
    if kinds().any(|own| own.has_mixed_units) {
        let meaning = "A unit is a key head in the blocks whose heads share this site, and a head in the others. A key \
                       head's number is not that of a head in `ablate`.";
        notes.push(meaning.into());
    }
    if outcome.method == Method::Gradient {
        notes.push(
            format!("The figures show estimates. A cell with a small estimate may have a large effect, above all at a changed token in \
             the first layers. {} patches more cells exactly.", setting("check")),
        );
    }
    if kinds().any(|own| own.pairs.iter().any(|pair| pair.effect.is_empty())) {
        notes.push("The pairs' own effects are too many to keep, so only the pooled ones are saved.".into());
    }
    notes.extend(few_note(&verdict.pairs));
    notes.extend(precision_note(&verdict.pairs, outcome.metric, pairs.len()));
    notes
}

/// A note on what was scored, and on the clean and corrupt margins.
fn margins_note(outcome: &Outcome) -> Option<String> {
    let pairs = &outcome.pairs;
    let first = pairs.first()?;
    let [answer, foil] = [&first.answer_tokens, &first.foil_tokens]
        .map(|tokens| shortened(&tokens.iter().map(|token| visible(token)).collect::<Vec<_>>().join(" "), 60))
        .map(|text| if text.is_empty() { "(anything else)".into() } else { text });
    let mean_of = |margin: fn(&Patched) -> Option<f32>| pairs.iter().map(margin).collect::<Option<Vec<_>>>().map(mean);
    let margins = match (mean_of(|pair| pair.clean_margin), mean_of(|pair| pair.corrupt_margin)) {
        (Some(clean), Some(corrupt)) => pairs::both_margins(clean, corrupt),
        _ => format!("changes by {:.2}", mean(pairs.iter().map(|pair| pair.change))),
    };
    Some(pairs::margins_note(pairs.len(), [&answer, &foil], outcome.metric, &margins))
}

fn weak_note(Weak { median, rows: weak }: &Weak) -> String {
    format!(
        "Weak pairs: in {} the margin changes by under a quarter of the median, {median:.2}, or the other way. A pair \
             counts by its change, so one with little change has little say, and a reversed one counts against the others.",
        rows(weak)
    )
}

/// A note on how the attribution-patching estimates compare with exact patching.
pub(super) fn of_estimates(outcome: &Outcome, grid: &Grid, accuracy: Option<&Accuracy>) -> String {
    let site = outcome.site;
    match accuracy {
        None => format!("No estimate of {site} was checked by exact patching."),
        Some(Accuracy { error, is_close: true, .. }) => {
            format!("The checked estimates of {site} are within {error:.3} of the exact effects.")
        }
        Some(Accuracy { worst, error, .. }) => format!(
            "The estimates of {site} are poor: at {} one is off by {error:.2}. Use {} if you can.",
            grid.checked_name(worst),
            set_to("method", "exact")
        ),
    }
}
