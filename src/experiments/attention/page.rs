//! The page of `attention`.

use super::{Attended, Outcome, Scores};
use crate::error::setting;
use crate::experiments::pages::{by_head, cells, filled};
use crate::figures::{
    BrowsedHead, BrowsedPrompt, Cell, Figure, Heatmap, Page, Panel, Scale, Shown, Table, counted, listed, row,
    shortened, visible,
};
use crate::saved::Saved;
use crate::stats::argmax;

/// The most heads that get a figure, and the most tokens in one.
const FIGURES: usize = 6;
const FIGURE_TOKENS: usize = 120;

/// The token that a head attends to most from the last token, leaving out the first token if there are others.
struct Focus<'a> {
    name: String,
    weights: &'a [Vec<f32>],
    position: usize,
    weight: f32,
    on_first: f32,
}

pub(crate) fn page(saved: &Saved, outcome: &Outcome) -> Page {
    match (&outcome.scores, outcome.prompts.first()) {
        (Some(scores), _) => of_scores(saved, outcome, scores),
        (None, Some(first)) => of_prompts(saved, outcome, first),
        (None, None) => Page::default(),
    }
}

/// Each head's [`Focus`] on a prompt, largest weight first.
fn foci<'a>(outcome: &Outcome, prompt: &'a Attended) -> Vec<Focus<'a>> {
    let focus = |((block, head), weights): (&(usize, usize), &'a Vec<Vec<f32>>)| {
        let last = weights.last()?;
        let skipped = usize::from(last.len() > 1);
        let position = skipped + argmax(last.iter().skip(skipped).map(|&weight| f64::from(weight)));
        Some(Focus {
            name: format!("{block}.{head}"),
            weights,
            position,
            weight: *last.get(position)?,
            on_first: last[0],
        })
    };
    let mut foci: Vec<Focus> = outcome.heads.iter().zip(&prompt.weights).filter_map(focus).collect();
    foci.sort_by(|a, b| b.weight.total_cmp(&a.weight));
    foci
}

fn of_prompts(saved: &Saved, outcome: &Outcome, first: &Attended) -> Page {
    let foci = foci(outcome, first);
    let token = |position: usize| first.tokens.get(position).cloned().unwrap_or_default();
    let looks = |Focus { name, position, weight, .. }: &Focus| {
        format!("{name} puts {weight:.2} on \"{}\" (position {position})", visible(&token(*position)))
    };
    let count = outcome.prompts.len();
    let which = if count > 1 { format!("the first of {count} prompts") } else { "the prompt".into() };
    let answer = format!(
        "In {}, at the last token of {which} and leaving the first token aside, head {}.",
        saved.subject(),
        listed(foci.iter().take(3).map(looks))
    );
    let mut notes = vec![
        format!("The prompt: {}", shortened(&first.prompt.text.replace('\n', "↵"), 300)),
        "Heads are ranked by their largest weight after the first token, where many rest when they have nothing to do. A \
         weight shows where a head looks, and not that the answer needs it. On the web page you can choose the prompt, the head and the token."
            .into(),
    ];
    if outcome.given > count {
        notes.push(format!("These are the first {count} of {} prompts; {} takes more.", outcome.given, setting("n")));
    }

    let sharpest =
        foci.iter().take(12).map(|f| row![&*f.name, f.position, Cell::Token(token(f.position)), f.weight, f.on_first]);
    let mut at_last = Vec::new();
    for (index, prompt) in outcome.prompts.iter().enumerate() {
        for (&(block, head), weights) in outcome.heads.iter().zip(&prompt.weights) {
            let keys = weights.last().into_iter().flatten().zip(&prompt.tokens).enumerate();
            at_last.extend(
                keys.map(|(key, (&weight, token))| row![index, block, head, key, Cell::Token(token.clone()), weight]),
            );
        }
    }
    let tables = vec![
        Table::new("sharpest", Shown::Everywhere, "head, position, token, weight, on_first", sharpest),
        Table::new("last-token", Shown::OnPage, "prompt, block, head, position, token, weight", at_last),
    ];

    let drawn = if first.tokens.len() <= FIGURE_TOKENS { FIGURES } else { 0 };
    if drawn == 0 {
        notes.push(format!("A prompt of more than {FIGURE_TOKENS} tokens gets no figure."));
    }
    let figures = foci.iter().take(drawn).map(|focus| pattern_figure(saved, first, focus)).collect();
    let browsed = outcome.prompts.iter().map(|prompt| browsed(outcome, prompt)).collect();
    Page { answer, notes, tables, figures, browsed, ..Page::default() }
}

fn pattern_figure(saved: &Saved, prompt: &Attended, Focus { name, weights, .. }: &Focus) -> Figure {
    let labels: Vec<String> = prompt.tokens.iter().map(|token| shortened(&visible(token), 16)).collect();
    let cells = weights.iter().map(|keys| keys.iter().map(|&weight| Some(f64::from(weight))).collect()).collect();
    let heatmap =
        Heatmap::by_layer("query", labels.clone(), vec![Panel::new("", cells)], Scale::Weights, "attention weight");
    let heatmap = Heatmap { x_label: "key".into(), columns: labels, ..heatmap };
    let caption = "Each row is a token's attention over itself and the tokens before it, and sums to 1.";
    Figure::new(&format!("attention-{name}"), &format!("Head {name} of {}", saved.subject()), caption, heatmap)
}

fn browsed(outcome: &Outcome, prompt: &Attended) -> BrowsedPrompt {
    let head = |((block, head), weights): (&(usize, usize), &Vec<Vec<f32>>)| {
        let hundredths: Vec<String> = weights.iter().flatten().map(|weight| format!("{:.0}", 100.0 * weight)).collect();
        BrowsedHead { name: format!("{block}.{head}"), hundredths: hundredths.join(" ") }
    };
    BrowsedPrompt {
        title: shortened(&visible(&prompt.prompt.text).replace('␣', " "), 80),
        tokens: prompt.tokens.iter().map(|token| visible(token)).collect(),
        heads: outcome.heads.iter().zip(&prompt.weights).map(head).collect(),
        start: foci(outcome, prompt).first().map(|focus| focus.name.clone()),
    }
}

fn of_scores(saved: &Saved, outcome: &Outcome, scores: &Scores) -> Page {
    let kinds = scores.by_kind();
    let [induction, duplicate, previous] = kinds.map(|(_, grid)| outcome.ranked(grid));
    let top = |ranked: &[(String, f64)], count| {
        listed(ranked.iter().take(count).map(|(name, score)| format!("{name} ({score:.2})")))
    };
    let answer = format!(
        "In {}, of {}, the top induction score is that of {}, the top duplicate score that of {}, and the top previous-token score \
         that of {}.",
        saved.subject(),
        counted(induction.len(), "head")
            + if induction.len() < cells(&scores.induction).count() { " named" } else { "" },
        top(&induction, 1),
        top(&duplicate, 1),
        top(&previous, 1)
    );
    let n = outcome.sequences.first().map_or(0, |ids| ids.len() / 2);
    let method = format!(
        "A score is a head's mean attention, in {} of {n} random tokens said twice, to the token before, to the same token's \
         first copy (duplicate), or to the token after that copy (induction).",
        counted(outcome.sequences.len(), "sequence")
    );

    let ranks = induction.iter().zip(&duplicate).zip(&previous).take(8);
    let ranks =
        ranks.map(|((a, b), c)| [a, b, c].into_iter().flat_map(|(name, score)| row![&**name, *score]).collect());
    let all = cells(&scores.previous).map(|(block, head, &previous)| {
        let at = |grid: &Vec<Vec<f64>>| grid.get(block)?.get(head).copied();
        row![block, head, previous, at(&scores.duplicate), at(&scores.induction)]
    });
    let header = "induction_head, induction, duplicate_head, duplicate, previous_head, previous";
    let tables = vec![
        Table::new("top", Shown::Everywhere, header, ranks),
        Table::new("scores", Shown::OnPage, "block, head, previous, duplicate, induction", all),
    ];
    let panels = kinds.map(|(title, grid)| Panel::new(title, grid.iter().map(|heads| filled(heads)).collect()));
    let heatmap = by_head(panels.into(), Scale::Weights, "mean attention");
    let figure = Figure::new("scores", &format!("Head scores of {}", saved.subject()), &method, heatmap);
    Page { answer, notes: vec![method], tables, figures: vec![figure], ..Page::default() }
}
