//! The page of `paths`.

use super::{Outcome, Receiver};
use crate::experiments::pages::pairs::{in_words, key_heads_note, uneven_note, with_pairs};
use crate::experiments::pages::{adapter_flags, by_head, command, ends, flags, hybrid};
use crate::experiments::pairs::PairVerdict;
use crate::experiments::strides::flag;
use crate::figures::{Figure, Page, Panel, Scale, Shown, Table, counted, listed, row, shortened};
use crate::saved::Saved;
use crate::stats::{Ratio, mean};

type Sender = (usize, usize, Ratio);

pub(crate) fn page(settings: &super::Settings, saved: &Saved, outcome: &Outcome, verdict: &PairVerdict) -> Page {
    let name = |Receiver { block, input, head }: &Receiver| format!("{block}.{head}.{}", input.site());
    let receivers = shortened(&outcome.receivers.iter().map(name).collect::<Vec<_>>().join(", "), 60);
    let receivers = if receivers.is_empty() { "the logits".into() } else { receivers };
    let pairs = counted(outcome.evidence.pairs.len(), "pair");
    let ranked = outcome.ranked();

    let named = |(rank, (block, head, effect)): (usize, &Sender)| {
        format!("{block}.{head} ({})", in_words(effect.value, effect.interval(), rank == 0))
    };
    let shrinking = listed(ranked.iter().filter(|sender| sender.2.value <= -0.005).take(3).enumerate().map(named));
    let growing = listed(
        ranked.iter().rev().filter(|sender| sender.2.value >= 0.005).take(2).zip(1..).map(|(s, rank)| named((rank, s))),
    );
    let finding = match (shrinking.is_empty(), growing.is_empty()) {
        (true, true) => "changes the margin by under 0.5%, whichever head it is from".into(),
        (false, true) => format!("shrinks the margin most if it is from {shrinking}"),
        (true, false) => format!("never shrinks the margin by 0.5%, and enlarges it most if it is from {growing}"),
        (false, false) => {
            format!("shrinks the margin most if it is from {shrinking}, and enlarges it most from {growing}")
        }
    };
    let answer = format!("In {}, over {pairs}, corrupting a path to {receivers} {finding}.", saved.subject());

    let meaning = format!(
        "An effect is the margin's change as a share of the clean margin, so it is {} for a head that helps the answer. A \
         path may go through MLPs, but through no other head.",
        if mean(outcome.evidence.clean()) > 0.0 { "negative" } else { "positive" }
    );
    let mut notes: Vec<String> = [meaning.clone()].into_iter().chain(uneven_note(&outcome.evidence)).collect();
    notes.extend(hybrid::grid_note(saved));
    notes.extend(hybrid::inputs_note(saved).filter(|_| !outcome.receivers.is_empty()));
    let has_delta_receiver = outcome.receivers.iter().any(|own| saved.run.model.has_delta_rule_at(own.block));
    notes.extend(hybrid::key_heads_note(saved).filter(|_| has_delta_receiver));
    notes.extend(outcome.queries_per_key.map(|sharing| key_heads_note(saved, sharing)));
    let sender_row = |&(block, head, effect): &Sender| row![block, head, effect.value, effect.low, effect.high];
    let header = "block, head, effect, low, high";
    let tables = vec![
        Table::new("strongest", Shown::Everywhere, header, ends(&ranked).map(|(_, sender)| sender_row(sender))),
        Table::new("paths", Shown::OnPage, header, ranked.iter().map(sender_row)),
    ];

    let heatmap = by_head(vec![Panel::new("", outcome.effect.clone())], Scale::Diverging, "change / clean margin");
    let caption = format!(
        "Each head as the sender, with its output from the corrupt prompt, over {pairs}. A grey head is before no receiver. {meaning}"
    );
    let figure = Figure::new("paths", &format!("Paths to {receivers} in {}", saved.subject()), &caption, heatmap);

    let helpers = flag(&outcome.helpers());
    let has_next = settings.pairs.pairs.is_some() && !helpers.is_empty() && !shrinking.is_empty();
    let changed = crate::settings::changed(settings);
    let mut of_pairs = vec!["pairs", "columns", "prompt_template", "uneven", "metric"];
    of_pairs.retain(|name| changed.contains(name));
    let same = flags(saved, &of_pairs) + &adapter_flags(saved);
    let next = Vec::from_iter(has_next.then(|| command(saved, "paths", &format!("{same} --to {helpers}"))));
    let page = Page {
        title: format!("Paths to {receivers}"),
        answer,
        notes,
        tables,
        figures: vec![figure],
        next,
        ..Page::default()
    };
    with_pairs(page, &outcome.evidence, verdict)
}
