//! The pages of `patch` and `trace`.

use std::collections::BTreeMap;

use super::{cells, filled, keep_note, numbered, rounding_note, transposed};
use crate::engine::SiteKind;
use crate::experiments::patch::{self, Patched, mean_effect};
use crate::experiments::trace::{self, Part, Role};
use crate::report::figure::{Figure, Heatmap, Mark, Panel, Scale};
use crate::report::text::{counted, listed, shortened, visible};
use crate::report::{Cell, Page, Saved, Shown, Table, row};

const EFFECT: &str = "An effect of 1 brings back the clean prompt's whole margin, and 0 none of it.";
/// Pairs of different lengths have a figure for each length, up to this many.
const MOST_FIGURES: usize = 6;

/// A position's token, or the tokens that the pairs have there, with the corrupt one if it differs.
fn token_label(pairs: &[&Patched], position: usize) -> String {
    let side = |tokens: fn(&Patched) -> &Vec<String>| {
        let found: Vec<_> = pairs.iter().filter_map(|pair| tokens(pair).get(position)).collect();
        let first = found.first().map_or(String::new(), |token| shortened(&visible(token), 16));
        if found.iter().all(|token| *token == found[0]) { first } else { format!("{first}…") }
    };
    let changed = pairs.iter().any(|pair| pair.tokens.get(position) != pair.corrupt_tokens.get(position));
    let clean = side(|pair| &pair.tokens);
    if changed { format!("{clean} → {}", side(|pair| &pair.corrupt_tokens)) } else { clean }
}

pub(super) fn patch(saved: &Saved, outcome: &patch::Outcome) -> Page {
    let (site, by_head) = (outcome.site, outcome.site == SiteKind::Head);
    let mut by_shape = BTreeMap::<usize, Vec<&Patched>>::new();
    for pair in &outcome.pairs {
        by_shape.entry(pair.effect.first().map_or(0, Vec::len)).or_default().push(pair);
    }
    let mut groups: Vec<_> = by_shape.into_values().filter_map(|pairs| Some((mean_effect(&pairs)?, pairs))).collect();
    groups.sort_by_key(|(_, pairs)| std::cmp::Reverse(pairs.len()));

    let mut page = Page::default();
    if let Some((mean, pairs)) = groups.first() {
        let (answer, table) = if by_head { strongest_heads(mean) } else { strongest_tokens(site, mean, pairs) };
        page.answer = format!("In {}, over {}, {answer}.", saved.subject(), counted(pairs.len(), "pair"));
        page.tables.push(table);
        let [answer, foil] = [&pairs[0].answer_tokens, &pairs[0].foil_tokens]
            .map(|tokens| tokens.iter().map(|t| visible(t)).collect::<Vec<_>>().join(" "));
        let which = if pairs.len() > 1 { "The first pair's" } else { "The" };
        page.notes.push(format!(
            "{which} answer is [{answer}] and its foil [{foil}]; the margin changes by {:.2}.",
            pairs[0].change
        ));
    }
    if groups.len() > 1 {
        page.notes.push(format!(
            "The pairs have {} lengths, which are averaged apart; that was the commonest.",
            groups.len()
        ));
    }
    let slight = outcome.pairs.iter().filter(|pair| pair.change.abs() < 0.1).count();
    if slight > 0 {
        page.notes.push(format!(
            "In {} the margin changes by less than 0.1, which inflates effects.",
            counted(slight, "pair")
        ));
    }
    page.notes.extend(rounding_note(saved, outcome.pairs.iter().map(|pair| pair.change)));
    for (mean, pairs) in groups.iter().take(MOST_FIGURES) {
        let cells = transposed(mean);
        let name = if groups.len() > 1 { format!("patch-{}-tokens", cells.len()) } else { "patch".into() };
        let labels = if by_head {
            numbered(0, cells.len())
        } else {
            (0..cells.len()).map(|at| token_label(pairs, at)).collect()
        };
        let heatmap = Heatmap::by_layer(
            if by_head { "head" } else { "token" },
            labels,
            vec![Panel::new("", cells)],
            Scale::Diverging,
            "effect",
        );
        let heatmap = Heatmap { x_label: if site == SiteKind::Resid { "layer" } else { "block" }.into(), ..heatmap };
        let caption = format!(
            "The corrupt prompt with one activation restored from the clean one; the mean of {}. {EFFECT}",
            counted(pairs.len(), "pair")
        );
        page.figures.push(Figure::new(&name, &format!("Patching {site} in {}", saved.subject()), &caption, heatmap));
    }

    let pairs = outcome.pairs.iter().enumerate();
    let texts = pairs.clone().map(|(index, Patched { pair, change, .. })| {
        row![
            index,
            &*pair.clean,
            &*pair.corrupt,
            Cell::Token(pair.answer.clone()),
            Cell::Token(pair.foil.clone()),
            *change
        ]
    });
    let effects = pairs.flat_map(|(index, pair)| {
        let token = move |position: usize| pair.tokens.get(position).filter(|_| !by_head).cloned().map(Cell::Token);
        cells(&pair.effect).map(move |(layer, column, &effect)| row![index, layer, column, token(column), effect])
    });
    let header = if by_head { "pair, block, head, token, effect" } else { "pair, layer, position, token, effect" };
    page.tables.push(Table::new("pairs", Shown::OnPage, "pair, clean, corrupt, answer, foil, change", texts));
    page.tables.push(Table::new("effects", Shown::OnPage, header, effects));
    page
}

fn strongest_heads(mean: &[Vec<f64>]) -> (String, Table) {
    let mut ranked: Vec<_> = cells(mean).collect();
    ranked.sort_by(|a, b| b.2.total_cmp(a.2));
    let named = |&(block, head, effect): &(usize, usize, &f64)| format!("{block}.{head} ({effect:.2})");
    let (most, least) = (listed(ranked.iter().take(3).map(named)), listed(ranked.iter().rev().take(2).map(named)));
    let ends = ranked.iter().enumerate().filter(|&(rank, _)| rank < 8 || rank + 4 >= ranked.len());
    let rows = ends.map(|(rank, &(block, head, &effect))| row![rank + 1, block, head, effect]);
    (
        format!("heads {most} restore the most, and {least} the least"),
        Table::new("strongest", Shown::Everywhere, "rank, block, head, effect", rows),
    )
}

fn strongest_tokens(site: SiteKind, mean: &[Vec<f64>], pairs: &[&Patched]) -> (String, Table) {
    let mut peaks: Vec<_> = (transposed(mean).into_iter().enumerate())
        .filter_map(|(position, curve)| {
            let curve: Vec<f64> = curve.into_iter().flatten().collect();
            let layer = crate::stats::argmax(curve.iter().map(|effect| effect.abs()));
            let held: Vec<usize> = (0..curve.len()).filter(|&layer| curve[layer] >= 0.5).collect();
            let run = |run: &[usize]| {
                if run.len() > 1 { format!("{}-{}", run[0], run[run.len() - 1]) } else { run[0].to_string() }
            };
            let held = held.chunk_by(|a, b| a + 1 == *b).map(run).collect::<Vec<_>>().join(",");
            Some((position, layer, *curve.get(layer)?, held))
        })
        .collect();
    peaks.sort_by(|a, b| b.2.abs().total_cmp(&a.2.abs()));
    peaks.truncate(10);
    let at = |position: usize| format!("\"{}\" (position {position})", token_label(pairs, position));
    let mut answer = peaks.first().map_or(String::new(), |&(position, layer, effect, _)| {
        format!("the strongest {site} effect is {effect:.2}, at {} in layer {layer}", at(position))
    });
    peaks.retain(|peak| peak.2 != 0.0);
    peaks.sort_by_key(|peak| peak.0);
    let holders = peaks.iter().filter(|(.., held)| site == SiteKind::Resid && !held.is_empty());
    let holders: Vec<String> = holders
        .map(|(position, .., held)| {
            format!("{} in layer{} {held}", at(*position), if held.contains([',', '-']) { "s" } else { "" })
        })
        .collect();
    if (1..=4).contains(&holders.len()) {
        answer = format!("half the effect or more is held at {}", listed(holders));
    }
    let rows =
        peaks.iter().map(|&(position, layer, effect, _)| row![position, token_label(pairs, position), layer, effect]);
    (answer, Table::new("strongest", Shown::Everywhere, "position, token, peak_layer, effect", rows))
}

fn line_name(role: &Role) -> String {
    let level = role.level.unwrap_or(0);
    match role.part {
        Part::Queried => format!("queried chain, level {level}"),
        Part::Other => format!("other chain, level {level}"),
        Part::Query => "query".into(),
    }
}

pub(super) fn trace(saved: &Saved, outcome: &trace::Outcome) -> Page {
    let trace::Outcome { roles, leaves, arrives, pairs, tried, keep } = outcome;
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
        vec![format!("{} kept of {tried} tried. {}", counted(pairs.len(), "pair"), keep_note(saved, *keep))];
    notes.extend(rounding_note(saved, pairs.iter().map(|pair| pair.change)));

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
