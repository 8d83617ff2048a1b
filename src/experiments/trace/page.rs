//! The page of `trace`.

use super::{Outcome, Part, Role, Settings, Verdict};
use crate::experiments::pages::{EFFECT, filled, keep_note, rounding_note};
use crate::figures::{Cell, Figure, Heatmap, Mark, Page, Panel, Scale, Shown, Table, counted, row, visible};
use crate::saved::Saved;

fn line_name(role: &Role) -> String {
    let level = role.level.unwrap_or(0);
    match role.part {
        Part::Queried => format!("queried chain, level {level}"),
        Part::Other => format!("other chain, level {level}"),
        Part::Query => "query".into(),
    }
}

pub(crate) fn page(settings: &Settings, saved: &Saved, outcome: &Outcome, verdict: &Verdict) -> Page {
    let Outcome { roles, leaves, arrives, pairs, tried, keep } = outcome;
    let changed = roles.iter().position(|role| role.changed);
    let what = match changed.and_then(|index| roles[index].level) {
        Some(level) if level > 1 => format!("pointer of level {level}"),
        _ => "root".into(),
    };
    let when = |layer: &Option<usize>| layer.map_or("at no layer".into(), |layer| format!("at layer {layer}"));
    let answer = format!(
        "In {}, the effect of a changed {what} leaves its own token {} and reaches the last token {}.",
        saved.subject(),
        when(leaves),
        when(arrives)
    );
    let mut notes =
        vec![format!("{} kept of {tried} tried. {}", counted(pairs.len(), "pair"), keep_note(settings.keep, *keep))];
    notes.extend(rounding_note(verdict.near_rounding, pairs.len()));

    let labels = roles
        .iter()
        .map(|role| format!("{}: {}{}", line_name(role), visible(&role.token), if role.changed { " ✱" } else { "" }));
    let mut panel = Panel::new("", roles.iter().map(|role| filled(&role.effect)).collect());
    panel.marks.extend(
        changed
            .zip(*leaves)
            .map(|(row, layer)| (Mark::Cell(row, layer), format!("leaves the changed token (✱), layer {layer}"))),
    );
    panel.marks.extend(arrives.map(|layer| {
        (Mark::Cell(roles.len().saturating_sub(1), layer), format!("reaches the last token, layer {layer}"))
    }));
    let heatmap = Heatmap::by_layer("line and token", labels.collect(), vec![panel], Scale::Diverging, "effect");
    let caption = format!(
        "The stream restored at one token and layer, averaged over the tokens that play the same role. {EFFECT}"
    );
    let figure = Figure::new("trace", &format!("Trace of a {what} in {}", saved.subject()), &caption, heatmap);

    let peak = |role: &Role| {
        let layer = crate::stats::argmax(role.effect.iter().map(|effect| effect.abs()));
        let effect = role.effect.get(layer).copied().filter(|effect| effect.abs() >= 0.1)?;
        Some(row![line_name(role), Cell::Token(role.token.clone()), layer, effect])
    };
    let all = roles.iter().flat_map(|role| {
        role.effect
            .iter()
            .enumerate()
            .map(|(layer, &effect)| row![line_name(role), Cell::Token(role.token.clone()), role.n, layer, effect])
    });
    let tables = vec![
        Table::new("strongest", Shown::Everywhere, "line, token, peak_layer, effect", roles.iter().filter_map(peak)),
        Table::new("trace", Shown::OnPage, "line, token, pairs, layer, effect", all),
    ];
    Page { answer, notes, tables, figures: vec![figure], ..Page::default() }
}
