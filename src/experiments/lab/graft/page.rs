//! The page of `lab graft`.

use std::collections::BTreeMap;

use serde_json::json;

use super::{DonorTest, Outcome, Settings, Verdict};
use crate::error::switch;
use crate::figures::{Page, Shown, Table, listed, of_value, row};
use crate::saved::Saved;

pub(crate) fn donor_warnings(verdict: &Verdict) -> Vec<String> {
    let warning = |test: &DonorTest| {
        format!(
            "Warning: the donor {} has not learnt `{}`: it gets {:.1}% of tokens right, short of {:.0}%. Train it longer, or with another seed.",
            test.donor,
            test.task,
            (1000.0 * test.token_accuracy).floor() / 10.0,
            100.0 * test.needed
        )
    };
    verdict.unlearnt.iter().map(warning).collect()
}

pub(crate) fn page(settings: &Settings, saved: &Saved, outcome: &Outcome, verdict: &Verdict) -> Page {
    let mut counts = BTreeMap::<Option<&String>, usize>::new();
    outcome.tensors.iter().for_each(|tensor| *counts.entry(tensor.donor.as_ref()).or_default() += 1);
    let source = |(donor, count): (Option<&String>, usize)| {
        donor.map_or(format!("{count} fresh"), |donor| format!("{count} from {donor}"))
    };
    let redrawn = listed(settings.redraw.iter().map(|part| of_value(&json!(part))));
    let damage = [
        (!redrawn.is_empty()).then(|| format!("Of the {redrawn}, only each tensor's scale was kept.")),
        settings.shuffle.then(|| "Each copied tensor was shuffled.".into()),
        (settings.noise > 0.0).then(|| format!("Each copied tensor got noise of {}.", settings.noise)),
    ];
    let has = |name: &str| outcome.tensors.iter().any(|tensor| tensor.name == name);
    let is_untied_gpt2 = has("transformer.wte.weight") && has("lm_head.weight");
    let inherited = [
        saved.run.model.loops.map(|loops| format!("It is looped as its first donor is, with {loops}.")),
        (is_untied_gpt2 && !settings.fresh.untied).then(|| {
            format!(
                "Its head is untied, as a donor's is; a random start to compare it with needs {}.",
                switch("untied")
            )
        }),
    ];
    let rows = outcome.tensors.iter().map(|tensor| row![&*tensor.name, tensor.donor.as_deref().unwrap_or("fresh")]);
    Page {
        answer: format!(
            "{} has {} tensors: {}.",
            saved.run.model.id,
            outcome.tensors.len(),
            listed(counts.into_iter().rev().map(source))
        ),
        notes: donor_warnings(verdict).into_iter().chain(damage.into_iter().chain(inherited).flatten()).collect(),
        tables: vec![Table::new("tensors", Shown::OnPage, "tensor, source", rows)],
        ..Page::default()
    }
}
