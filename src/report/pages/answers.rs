//! What about a user's own answers and candidates could make an accuracy misleading.

use std::collections::BTreeMap;

use crate::experiments::Item;
use crate::report::text::{counted, percent, shortened};
use crate::stats::Estimate;

/// An answer that is right less often than this is no baseline worth naming.
const COMMON: f64 = 1.0 / 3.0;

/// If always giving one answer beats chance, and `accuracy` does not clearly beat that.
pub(super) fn commonest_caution(items: &[Item], chance: Option<f64>, accuracy: Estimate) -> Option<String> {
    let mut counts = BTreeMap::<&str, usize>::new();
    items.iter().for_each(|item| *counts.entry(&item.program.answer).or_default() += 1);
    let (answer, count) = counts.into_iter().max_by_key(|&(_, count)| count)?;
    let share = count as f64 / items.len() as f64;
    let is_baseline = count > 1 && share >= COMMON && share > chance.unwrap_or(0.0) + 1e-9;
    (is_baseline && accuracy.low <= share).then(|| {
        format!(
            "Always answering {:?} would get {}, which this does not clearly beat.",
            shortened(answer, 40),
            percent(share)
        )
    })
}

/// In a result of format 2 or earlier, a candidate could not be chosen over one that it starts with.
pub(super) fn prefix_caution(items: &[Item]) -> Option<String> {
    let rival = |item: &'_ Item| -> Option<(String, String)> {
        let answer = item.program.answer.trim();
        let starts = (1..item.answer_tokens.len()).map(|count| item.answer_tokens[..count].concat());
        let mut starts = starts.map(|start| start.trim().to_owned()).filter(|start| start != answer);
        let start = starts.find(|start| item.program.candidates.iter().any(|other| other.trim() == start))?;
        Some((answer.to_owned(), start))
    };
    let found: Vec<(String, String)> =
        items.iter().filter(|item| item.extensions.is_empty()).filter_map(rival).collect();
    let (answer, start) = found.first()?;
    Some(format!(
        "In {} the answer starts with another candidate, as {:?} does with {:?}, so it could not be the choice. Run \
         the command again.",
        counted(found.len(), "program"),
        shortened(answer, 40),
        shortened(start, 40)
    ))
}
