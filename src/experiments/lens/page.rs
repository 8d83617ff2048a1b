//! The page of `lens`.

use super::{Guess, Outcome, Tracked, Verdict};
use crate::checkpoint::Prompt;
use crate::error::setting;
use crate::experiments::pages::cells;
use crate::figures::{Cell, Figure, Heatmap, Page, Panel, Scale, Shown, Table, percent, row, shortened, visible};
use crate::saved::Saved;

/// The most ranks that the lens's figure shows.
const RANKS: usize = 10;
/// A figure by position shows at most this many of the last positions.
const POSITIONS: usize = 24;
/// The lowest log-probability on the colour scale of a figure by position.
const LEAST_LOGPROB: f64 = -12.0;

pub(crate) fn page(saved: &Saved, outcome: &Outcome, verdict: &Verdict, is_jacobian: bool) -> Page {
    let name = if is_jacobian { "Jacobian lens" } else { "Logit lens" };
    let tops: Vec<Vec<&Guess>> = outcome.layers.iter().map(|layer| layer.top.iter().collect()).collect();
    let probability = |guess: &Guess| f64::from(guess.logprob).exp();
    let answer = outcome.answer().zip(verdict.settled_layer).map_or(String::new(), |(last, settled)| {
        let token = visible(&last.token);
        let share = percent(probability(last));
        format!("{} answers \"{token}\" ({share}), which is the top token from layer {settled} on.", saved.subject())
    });
    let prompt = Prompt { text: outcome.prompt.clone(), conversation: outcome.conversation.clone() };
    let mut notes = vec![format!("The prompt: {}", shortened(&prompt.shown().replace('\n', "↵"), 300))];
    if prompt.open_end().is_some_and(|words| words.ends_with(' ')) {
        notes.push("It ends with a space, which is then a token of its own; most words bring their own space.".into());
    }

    if is_jacobian {
        notes.push("The Jacobian lens shows what a layer's stream tends to make the model say, now or later, on average over its corpus.".into());
        notes.extend(outcome.tracked.as_ref().map(|tracked| {
            let token = visible(&tracked.token);
            format!(
                "directions.safetensors has the direction of \"{token}\" at each layer, for {} and {}.",
                setting("steer"),
                setting("remove")
            )
        }));
    }

    let short = tops.iter().enumerate().map(|(layer, top)| {
        let others: Vec<String> = top.iter().skip(1).take(4).map(|guess| visible(&guess.token)).collect();
        let first = top.first();
        let others = (!others.is_empty()).then(|| others.join("  "));
        row![
            outcome.layer_at(layer),
            first.map(|guess| Cell::Token(guess.token.clone())),
            first.map(|guess| probability(guess)),
            others
        ]
    });
    let all = cells(&tops).map(|(layer, rank, guess)| {
        row![outcome.layer_at(layer), rank + 1, guess.id as usize, Cell::Token(guess.token.clone()), guess.logprob]
    });
    let tables = vec![
        Table::new("top", Shown::Everywhere, "layer, top, probability, then", short),
        Table::new("lens", Shown::OnPage, "layer, rank, id, token, logprob", all),
    ];

    let panel = Panel {
        cells: tops.iter().map(|top| top.iter().take(RANKS).map(|guess| Some(probability(guess))).collect()).collect(),
        texts: tops
            .iter()
            .map(|top| top.iter().take(RANKS).map(|guess| shortened(&visible(&guess.token), 16)).collect())
            .collect(),
        ..Panel::default()
    };
    let heatmap =
        Heatmap::by_layer("layer", layer_names(outcome), vec![panel], Scale::Sequential(0.0, 1.0), "probability");
    let heatmap = Heatmap { x_label: "rank".into(), first_column: 1, ..heatmap };
    let stream = if is_jacobian { "stream, times its Jacobian" } else { "stream" };
    let caption = format!(
        "The likeliest next tokens when the final norm and the output head are applied to each layer's {stream}."
    );
    let title = format!("{name} of {}", saved.subject());
    let figure = Figure::new("lens", &title, &caption, heatmap);
    let mut page = Page { title: name.into(), answer, notes, tables, figures: vec![figure], ..Page::default() };
    add_positions(&mut page, &title, outcome);
    if let Some(tracked) = &outcome.tracked {
        add_tracked(&mut page, saved, outcome, tracked);
    }
    page
}

fn layer_names(outcome: &Outcome) -> Vec<String> {
    outcome.layers.iter().map(|own| own.layer.to_string()).collect()
}

fn add_positions(page: &mut Page, title: &str, outcome: &Outcome) {
    let rows = outcome.positions.iter().flat_map(|at| {
        at.top.iter().enumerate().map(|(layer, guess)| {
            let [token, top] = [&at.token, &guess.token].map(|token| Cell::Token(token.clone()));
            row![at.position, token, outcome.layer_at(layer), guess.id as usize, top, guess.logprob]
        })
    });
    page.tables.push(Table::new("positions", Shown::OnPage, "position, token, layer, id, top, logprob", rows));
    if outcome.positions.len() > 1 {
        let cell = |place: usize, layer: usize| {
            let guess = outcome.positions[place].top.get(layer)?;
            Some((guess.logprob, shortened(&visible(&guess.token), 10)))
        };
        let title = format!("{title} at each position");
        page.figures.push(by_position(outcome, "positions", &title, "The likeliest token to come next.", cell));
    }
}

fn add_tracked(page: &mut Page, saved: &Saved, outcome: &Outcome, tracked: &Tracked) {
    let token = visible(&tracked.token);
    let cell = |place: usize, layer: usize| {
        Some((*tracked.logprob.get(place)?.get(layer)?, *tracked.rank.get(place)?.get(layer)?))
    };
    let rows = cells(&tracked.rank).filter_map(|(place, layer, &rank)| {
        Some(row![outcome.positions.get(place)?.position, outcome.layer_at(layer), cell(place, layer)?.0, rank])
    });
    page.tables.push(Table::new("tracked", Shown::OnPage, "position, layer, logprob, rank", rows));
    if let Some((at, ranks)) = outcome.positions.last().zip(tracked.rank.last())
        && let Some((layer, best)) = ranks.iter().enumerate().min_by_key(|&(_, rank)| rank)
    {
        page.notes.push(format!(
            "After position {}, \"{token}\" has rank {} at the output. Its best rank is {best}, first at layer {}.",
            at.position,
            ranks[ranks.len() - 1],
            outcome.layer_at(layer)
        ));
    }
    let with_text = |place, layer| cell(place, layer).map(|(logprob, rank)| (logprob, rank.to_string()));
    let title = format!("The rank of \"{token}\" in {}", saved.subject());
    page.figures.push(by_position(
        outcome,
        "tracked",
        &title,
        "Its rank as the next token, where 1 is the likeliest.",
        with_text,
    ));
}

/// A heatmap by layer and position. `cell` gives a log-probability and a text for (index of the position, layer).
fn by_position(
    outcome: &Outcome,
    name: &str,
    title: &str,
    caption: &str,
    cell: impl Fn(usize, usize) -> Option<(f32, String)>,
) -> Figure {
    let places = outcome.positions.len().saturating_sub(POSITIONS)..outcome.positions.len();
    let of_layer = |layer: usize| {
        let own = places.clone().map(|place| cell(place, layer));
        own.map(|cell| cell.map_or((None, String::new()), |(logprob, text)| (Some(f64::from(logprob)), text))).unzip()
    };
    let (cells, texts) = (0..outcome.layers.len()).map(of_layer).unzip();
    let panels = vec![Panel { cells, texts, ..Panel::default() }];
    let heatmap = Heatmap::by_layer(
        "layer",
        layer_names(outcome),
        panels,
        Scale::Sequential(LEAST_LOGPROB, 0.0),
        "log-probability",
    );
    let columns = outcome.positions[places.clone()].iter().map(|at| shortened(&visible(&at.token), 10)).collect();
    let x_label =
        if places.start > 0 { format!("after each of the last {POSITIONS} tokens") } else { "after the token".into() };
    Figure::new(name, title, caption, Heatmap { x_label, columns, ..heatmap })
}
