//! The page of `patch` at spans, and of causal tracing.

use super::{Along, Grid, Noise, Outcome, Peak, Verdict};
use crate::experiments::pages::{EFFECT, cells};
use crate::experiments::patch::Direction;
use crate::figures::{Cell, Figure, Heatmap, Page, Panel, Scale, Shown, Table, brief, counted, listed, row};
use crate::saved::Saved;
use crate::stats::{FEW, mean};

/// Under this, an answer is hardly one that the model knows.
const UNKNOWN: f64 = 0.01;

fn title(grid: &Grid) -> String {
    let window = if grid.window > 1 { format!(", {} blocks at a time", grid.window) } else { String::new() };
    let along = match grid.along {
        Some(Along::Given) => ", along the directions",
        Some(Along::Random) => ", along random ones",
        None => "",
    };
    format!("{}{window}{along}", grid.site)
}

fn in_words(peak: &Peak) -> String {
    let interval = peak.interval.map_or(String::new(), |[low, high]| format!(", 95% interval {low:.3} to {high:.3}"));
    let random = peak.random.map_or(String::new(), |value| format!("; {value:.3} along random directions"));
    let aside = if peak.leaves_out_last { ", past the embeddings and before the last token," } else { "" };
    format!("of {}{aside} at layer {}, {} ({:.3}{interval}{random})", peak.site, peak.layer, peak.span, peak.value)
}

fn answer(saved: &Saved, outcome: &Outcome, verdict: &Verdict) -> String {
    let count = outcome.items.len();
    let clean = mean(outcome.items.iter().map(|item| item.clean));
    let corrupt = mean(outcome.items.iter().map(|item| item.corrupt));
    let change = match outcome.noise {
        Some(_) => format!(
            "over {}, noise on the subject takes the answer's probability from {clean:.3} to {corrupt:.3}",
            counted(count, "prompt")
        ),
        None => format!(
            "over {}, the margin is {clean:.2} when clean and {corrupt:.2} when corrupt",
            counted(count, "pair")
        ),
    };
    let doubt = if verdict.is_clear || count < 2 { "" } else { " That is no clear fall, so the effects say little." };
    let peaks = match &verdict.peaks[..] {
        [] => "No effect is defined.".into(),
        peaks => format!("The largest effect is that {}.", listed(peaks.iter().map(in_words))),
    };
    format!("In {}, {change}.{doubt} {peaks}", saved.subject())
}

fn meaning(outcome: &Outcome) -> String {
    match (outcome.noise, outcome.direction) {
        (Some(Noise { deviation, draws }), _) => format!(
            "An effect is the mean gain in the answer's probability when one clean activation is restored, over {} of noise with a \
             deviation of {}.",
            counted(draws, "draw"),
            brief(deviation)
        ),
        (None, Direction::Restore) => EFFECT.into(),
        (None, Direction::Corrupt) => "An effect of −1 takes the clean prompt to the corrupt one's margin.".into(),
    }
}

fn cautions(outcome: &Outcome, verdict: &Verdict) -> Vec<String> {
    let count = outcome.items.len();
    let unknown = outcome.items.iter().filter(|item| outcome.noise.is_some() && item.clean < UNKNOWN).count();
    let mut cautions = Vec::new();
    if unknown > 0 {
        cautions.push(format!(
            "In {unknown} of the {count} prompts the answer's probability is under {UNKNOWN} even without noise. Those add little but \
             to the divisor; the paper keeps only the facts that the model knows. items.csv has each row's probability."
        ));
    }
    cautions.extend(verdict.are_few.then(|| format!("With fewer than {FEW} prompts, an interval says little.")));
    cautions.extend(
        verdict.is_rounded.then(|| "This ran in bf16, whose rounding can be as large as a patch's effect.".into()),
    );
    cautions
}

pub(crate) fn page(saved: &Saved, outcome: &Outcome, verdict: &Verdict) -> Page {
    let mut notes = vec![
        meaning(outcome),
        "The largest of many effects flatters a little, since it is picked on the prompts that measure it.".into(),
    ];
    if outcome.first.along.is_some() {
        notes.push("Only the coordinates along the directions are patched.".into());
    }

    let span = |index: usize| outcome.spans.get(index).map_or("", String::as_str);
    let rarer = (0..outcome.spans.len()).filter(|&index| outcome.items_with(index) < outcome.items.len());
    let rarer: Vec<String> = rarer.map(|index| format!("{} have {}", outcome.items_with(index), span(index))).collect();
    notes.extend(
        (!rarer.is_empty())
            .then(|| format!("Of the prompts, only {}. Each mean is over those.", listed(rarer.into_iter()))),
    );
    let mut rows = Vec::new();
    for grid in outcome.grids() {
        for (layer, index, value) in
            cells(&grid.pooled).filter_map(|(layer, index, value)| Some((layer, index, (*value)?)))
        {
            let [low, high] = [0, 1].map(|end| grid.interval(layer, index).map(|ends| ends[end]));
            rows.push(row![
                title(grid),
                layer,
                span(index),
                outcome.items_with(index),
                Cell::Number(value, 4),
                low,
                high
            ]);
        }
    }
    let peaks = verdict.peaks.iter().map(|peak| row![peak.site.to_string(), peak.layer, &*peak.span, peak.value]);
    let items = outcome
        .items
        .iter()
        .map(|item| row![item.row, &*item.prompt, Cell::Number(item.clean, 4), Cell::Number(item.corrupt, 4)]);
    let tables = vec![
        Table::new("largest", Shown::Everywhere, "site, layer, span, effect", peaks),
        Table::new(
            "pooled",
            if rows.len() > 30 { Shown::OnPage } else { Shown::Everywhere },
            "site, layer, span, n, effect, low, high",
            rows,
        ),
        Table::new("items", Shown::OnPage, "row, prompt, clean, corrupt", items),
    ];

    let layers = outcome.grids().map(|grid| grid.pooled.len()).max().unwrap_or(0);
    let panel = |grid: &Grid| {
        let of_span = |index: usize| (0..layers).map(|layer| *grid.pooled.get(layer)?.get(index)?).collect();
        Panel::new(&title(grid), (0..outcome.spans.len()).map(of_span).collect())
    };
    let (name, bar_label) =
        if outcome.noise.is_some() { ("Causal tracing", "gain in probability") } else { ("Patching", "effect") };
    let heatmap =
        Heatmap::by_layer("", outcome.spans.clone(), outcome.grids().map(panel).collect(), Scale::Diverging, bar_label);
    let figures = vec![Figure::new("spans", &format!("{name} in {}", saved.subject()), &meaning(outcome), heatmap)];
    Page {
        title: name.into(),
        answer: answer(saved, outcome, verdict),
        cautions: cautions(outcome, verdict),
        notes,
        tables,
        figures,
        ..Page::default()
    }
}
