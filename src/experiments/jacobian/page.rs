//! The page of `jacobian`.

use super::{Layer, Outcome, Verdict};
use crate::error::setting;
use crate::experiments::pages::{adapter_flags, flags};
use crate::figures::{Chart, Figure, Page, Series, Shown, Style, Table, counted, percent, row, shell_word};
use crate::saved::Saved;
use crate::tasks::table::ranges;

pub(crate) fn page(saved: &Saved, outcome: &Outcome, verdict: &Verdict) -> Page {
    let Outcome { passages, sampled, too_short, layers } = outcome;
    let source = if *sampled { " that the frozen model wrote" } else { "" };
    let mut answer =
        format!("Fitted a Jacobian lens of {} on {}{source}.", saved.subject(), counted(passages.len(), "passage"));
    let errors = layers.iter().filter_map(|own| Some((own.layer, own.relative_error?)));
    if let Some((layer, error)) = errors.max_by(|a, b| a.1.total_cmp(&b.1)) {
        answer += &format!(" The standard error of J is at most {} of its norm, at layer {layer}.", percent(error));
    }
    let noisy = (!verdict.noisy_layers.is_empty()).then(|| {
        format!(
            "Other passages may give quite another J (at layer {}); raise {}.",
            ranges(&verdict.noisy_layers),
            setting("n")
        )
    });
    let passed_over =
        (*too_short > 0).then(|| format!("Passed over as too short: {}.", counted(*too_short, "passage")));

    let rows = layers.iter().map(|Layer { layer, norm, like_identity, relative_error }| {
        row![*layer, *norm, *like_identity, *relative_error]
    });
    let mut chart = Chart::new("layer", "share");
    chart.series.push(Series::by_layer(
        "cosine with the identity",
        0,
        Style::Solid,
        layers.iter().map(|own| own.like_identity),
    ));
    let errors = layers.iter().filter_map(|own| own.relative_error);
    chart.series.extend((passages.len() > 1).then(|| Series::by_layer("relative error", 1, Style::Dashed, errors)));
    let caption = "Where the cosine is 1, this lens is the logit lens. The error is the standard error over passages.";
    let next = saved.fields.get("lens").and_then(|path| path.as_str()).map(|path| {
        let model = flags(saved, &["model"]) + &adapter_flags(saved);
        format!("chainprobe lens{model} --jacobian {} --prompt 'The capital of France is'", shell_word(path))
    });
    Page {
        answer,
        cautions: noisy.into_iter().collect(),
        notes: passed_over.into_iter().collect(),
        next: next.into_iter().collect(),
        tables: vec![Table::new("layers", Shown::OnPage, "layer, norm, like_identity, relative_error", rows)],
        figures: vec![Figure::new("jacobian", &format!("Jacobian lens of {}", saved.subject()), caption, chart)],
        ..Page::default()
    }
}
