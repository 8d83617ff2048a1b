//! The page of `generate`.

use super::{Outcome, Output, Settings, in_words};
use crate::figures::{Page, Shown, Table, brief, counted, row, shortened};
use crate::saved::Saved;

/// How many prompts the terminal shows.
const SHOWN: usize = 4;

pub(crate) fn page(settings: &Settings, saved: &Saved, outcome: &Outcome) -> Page {
    let Outcome { outputs, frozen, steered, removed, zeroed_features } = outcome;
    let edited = in_words(steered.as_ref(), removed.as_ref(), zeroed_features);
    let subject = saved.subject() + &edited.map_or(String::new(), |edited| format!(", {edited},"));
    let temperature = settings.temperature;
    let how = if temperature == 0.0 { "greedily".into() } else { format!("at temperature {}", brief(temperature)) };
    let tokens = counted(outputs.iter().map(|output| output.token_ids.len()).sum(), "token");
    let mut answer = format!("{subject} wrote {tokens} {how} after {}.", counted(outputs.len(), "prompt"));
    let mut notes = Vec::new();
    if let Some(changed) = outcome.changed() {
        answer += &format!(" For {}, the text differs from the frozen model's.", counted(changed, "prompt"));
        notes.extend((temperature > 0.0).then(|| "Both models were given the same random draws.".into()));
    }
    if outputs.len() > SHOWN {
        notes.push(format!("The first {SHOWN} are shown; outputs.csv has them all."));
    }

    let frozen_at = |index: usize| frozen.as_ref().and_then(|frozen| frozen.get(index));
    let mut first = Vec::new();
    for (index, Output { prompt, text, .. }) in outputs.iter().enumerate().take(SHOWN) {
        first.push(row![index, "prompt", shortened(&prompt.shown(), 200)]);
        first.extend(frozen_at(index).map(|frozen| row![None::<usize>, "frozen", &*frozen.text]));
        first.push(row![None::<usize>, if frozen.is_some() { "edited" } else { "written" }, &**text]);
    }
    let all = outputs.iter().enumerate().map(|(index, output)| {
        let frozen = frozen_at(index).map(|frozen| &*frozen.text);
        row![index, &*output.prompt.text, &*output.text, output.token_ids.len(), output.ended, frozen]
    });
    let tables = vec![
        Table::new("first", Shown::Everywhere, "row, part, text", first),
        Table::new("outputs", Shown::OnPage, "row, prompt, text, tokens, ended, frozen_text", all),
    ];
    Page { answer, notes, tables, ..Page::default() }
}
