//! The page of `attention`.

use super::{Attended, Outcome, Scores};
use crate::error::setting;
use crate::experiments::pages::{by_head, cells, filled, hybrid};
use crate::experiments::shares::shares;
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
    /// The weight's share of its row, if the head has the delta rule and so has signed weights.
    share: Option<f32>,
}

pub(crate) fn page(saved: &Saved, outcome: &Outcome) -> Page {
    match (outcome.compared(), outcome.prompts.first()) {
        (Some(scores), _) => of_scores(saved, outcome, scores),
        (None, Some(first)) => of_prompts(saved, outcome, first),
        (None, None) => Page::default(),
    }
}

/// Each head's [`Focus`] on a prompt, largest first: by weight, or under the delta rule by share.
fn foci<'a>(saved: &Saved, outcome: &Outcome, prompt: &'a Attended) -> Vec<Focus<'a>> {
    let focus = |((block, head), weights): (&(usize, usize), &'a Vec<Vec<f32>>)| {
        let last = weights.last()?;
        let skipped = usize::from(last.len() > 1);
        let position = skipped + argmax(last.iter().skip(skipped).map(|&weight| f64::from(weight.abs())));
        Some(Focus {
            name: format!("{block}.{head}"),
            weights,
            position,
            weight: *last.get(position)?,
            on_first: last[0],
            share: saved.run.model.has_delta_rule_at(*block).then(|| shares(last)[position]),
        })
    };
    let mut foci: Vec<Focus> = outcome.heads.iter().zip(&prompt.weights).filter_map(focus).collect();
    foci.sort_by(|a, b| b.share.unwrap_or(b.weight).total_cmp(&a.share.unwrap_or(a.weight)));
    foci
}

fn of_prompts(saved: &Saved, outcome: &Outcome, first: &Attended) -> Page {
    let foci = foci(saved, outcome, first);
    let token = |position: usize| first.tokens.get(position).cloned().unwrap_or_default();
    let looks = |Focus { name, position, weight, share, .. }: &Focus| {
        let amount = share.map_or(format!("{weight:.2}"), |share| format!("{weight:+.4}, a share of {share:.2},"));
        format!("{name} puts {amount} on \"{}\" (position {position})", visible(&token(*position)))
    };
    let count = outcome.prompts.len();
    let which = if count > 1 { format!("the first of {count} prompts") } else { "the prompt".into() };
    let answer = format!(
        "In {}, at the last token of {which} and leaving the first token aside, head {}.",
        saved.subject(),
        listed(foci.iter().take(3).map(looks))
    );
    let has_signed = foci.iter().any(|focus| focus.share.is_some());
    let ranking = if has_signed { "share" } else { "weight" };
    let mut notes = vec![
        format!("The prompt: {}", shortened(&first.prompt.text.replace('\n', "↵"), 300)),
        format!(
            "Heads are ranked by their largest {ranking} after the first token, where many rest when they have nothing to do. A \
         weight shows where a head looks, and not that the answer needs it. On the web page you can choose the prompt, the head and the token."
        ),
    ];
    if has_signed {
        notes.extend(hybrid::heads_note(saved).into_iter().chain(hybrid::weights_note(saved)));
    }
    if outcome.given > count {
        notes.push(format!("These are the first {count} of {} prompts; {} takes more.", outcome.given, setting("n")));
    }

    // The delta rule's weights are small, so they are shown with more decimals, and with their shares.
    let shown = |weight: f32| if has_signed { Cell::Number(weight.into(), 5) } else { weight.into() };
    let sharpest = foci.iter().take(12).map(|f| {
        let mut cells = row![&*f.name, f.position, Cell::Token(token(f.position)), shown(f.weight), shown(f.on_first)];
        cells.extend(has_signed.then(|| f.share.unwrap_or(f.weight).into()));
        cells
    });
    let header = format!("head, position, token, weight, on_first{}", if has_signed { ", share" } else { "" });
    let mut at_last = Vec::new();
    for (index, prompt) in outcome.prompts.iter().enumerate() {
        for (&(block, head), weights) in outcome.heads.iter().zip(&prompt.weights) {
            let keys = weights.last().into_iter().flatten().zip(&prompt.tokens).enumerate();
            at_last.extend(keys.map(|(key, (&weight, token))| {
                row![index, block, head, key, Cell::Token(token.clone()), shown(weight)]
            }));
        }
    }
    let tables = vec![
        Table::new("sharpest", Shown::Everywhere, &header, sharpest),
        Table::new("last-token", Shown::OnPage, "prompt, block, head, position, token, weight", at_last),
    ];

    let drawn = if first.tokens.len() <= FIGURE_TOKENS { FIGURES } else { 0 };
    if drawn == 0 {
        notes.push(format!("A prompt of more than {FIGURE_TOKENS} tokens gets no figure."));
    }
    let figures = foci.iter().take(drawn).map(|focus| pattern_figure(saved, first, focus)).collect();
    let browsed = outcome.prompts.iter().map(|prompt| browsed(saved, outcome, prompt)).collect();
    Page { answer, notes, tables, figures, browsed, ..Page::default() }
}

fn pattern_figure(saved: &Saved, prompt: &Attended, Focus { name, weights, share, .. }: &Focus) -> Figure {
    let labels: Vec<String> = prompt.tokens.iter().map(|token| shortened(&visible(token), 16)).collect();
    let cells = weights.iter().map(|keys| keys.iter().map(|&weight| Some(f64::from(weight))).collect()).collect();
    let (scale, sum) = match share {
        Some(_) => (Scale::Diverging, "The delta rule's weights are signed, and a row has no fixed sum"),
        None => (Scale::Weights, "It sums to 1"),
    };
    let heatmap = Heatmap::by_layer("query", labels.clone(), vec![Panel::new("", cells)], scale, "attention weight");
    let heatmap = Heatmap { x_label: "key".into(), columns: labels, ..heatmap };
    let caption = &format!("Each row is a token's attention over itself and the tokens before it. {sum}.");
    Figure::new(&format!("attention-{name}"), &format!("Head {name} of {}", saved.subject()), caption, heatmap)
}

fn browsed(saved: &Saved, outcome: &Outcome, prompt: &Attended) -> BrowsedPrompt {
    let head = |((block, head), weights): (&(usize, usize), &Vec<Vec<f32>>)| {
        let is_signed = saved.run.model.has_delta_rule_at(*block);
        let written =
            |weight: &f32| if is_signed { format!("{:.2e}", 100.0 * weight) } else { format!("{:.0}", 100.0 * weight) };
        let hundredths: Vec<String> = weights.iter().flatten().map(written).collect();
        BrowsedHead { name: format!("{block}.{head}"), hundredths: hundredths.join(" "), is_signed }
    };
    BrowsedPrompt {
        title: shortened(&visible(&prompt.prompt.text).replace('␣', " "), 80),
        tokens: prompt.tokens.iter().map(|token| visible(token)).collect(),
        heads: outcome.heads.iter().zip(&prompt.weights).map(head).collect(),
        start: foci(saved, outcome, prompt).first().map(|focus| focus.name.clone()),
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
    let measure = if outcome.shares.is_some() { "mean share of attention" } else { "mean attention" };
    let method = format!(
        "A score is a head's {measure}, in {} of {n} random tokens said twice, to the token before, to the same token's \
         first copy (duplicate), or to the token after that copy (induction).",
        counted(outcome.sequences.len(), "sequence")
    );

    let ranks = induction.iter().zip(&duplicate).zip(&previous).take(8);
    let ranks =
        ranks.map(|((a, b), c)| [a, b, c].into_iter().flat_map(|(name, score)| row![&**name, *score]).collect());
    let signed = outcome.scores.as_ref().filter(|_| outcome.shares.is_some());
    let all = cells(&scores.previous).map(|(block, head, _)| {
        let at = |grid: &Vec<Vec<f64>>| grid.get(block)?.get(head).copied();
        let mut cells = row![block, head, at(&scores.previous), at(&scores.duplicate), at(&scores.induction)];
        let of_weights = signed.into_iter().flat_map(|own| [&own.previous, &own.duplicate, &own.induction]);
        cells.extend(of_weights.filter_map(at).map(|weight| Cell::Number(weight, 5)));
        cells
    });
    let of_weights = if signed.is_some() { ", previous_weight, duplicate_weight, induction_weight" } else { "" };
    let header = "induction_head, induction, duplicate_head, duplicate, previous_head, previous";
    let tables = vec![
        Table::new("top", Shown::Everywhere, header, ranks),
        Table::new("scores", Shown::OnPage, &format!("block, head, previous, duplicate, induction{of_weights}"), all),
    ];
    let panels = kinds.map(|(title, grid)| Panel::new(title, grid.iter().map(|heads| filled(heads)).collect()));
    let heatmap = by_head(panels.into(), Scale::Weights, measure);
    let figure = Figure::new("scores", &format!("Head scores of {}", saved.subject()), &method, heatmap);
    let notes = [method].into_iter().chain(hybrid::grid_note(saved)).chain(hybrid::weights_note(saved)).collect();
    Page { answer, notes, tables, figures: vec![figure], ..Page::default() }
}
