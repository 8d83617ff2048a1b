//! The page of attention knockout between spans.

use super::{Condition, Cut, Outcome, probabilities};
use crate::experiments::ablate::{Finding, Verdict};
use crate::figures::{Chart, Figure, Page, Point, Rule, Series, Shown, Style, Table, counted, row};
use crate::saved::Saved;
use crate::stats::{FEW, Ratio, mean};

fn percent(share: f64) -> String {
    format!("{:+.0}%", 100.0 * share + 0.0)
}

fn in_words(change: Ratio) -> String {
    let interval = |[low, high]: [f64; 2]| format!(" (95% interval {} to {})", percent(low), percent(high));
    percent(change.value) + &change.interval().map_or(String::new(), interval)
}

fn answer(saved: &Saved, outcome: &Outcome, verdict: &Verdict) -> Option<String> {
    let Outcome { from, to, conditions, edges } = outcome;
    let [uncut, cut, control] =
        [conditions.first()?, conditions.get(verdict.tested)?, conditions.get(verdict.tested + 1)?];
    let doubt = match verdict.finding {
        Finding::Unclear => "No band's cut clearly costs more than its control. ",
        Finding::Loss | Finding::Gain | Finding::Untested => "",
    };
    Some(format!(
        "{doubt}In {}, over {}, cutting attention from {from} to {to} in blocks {}:{} changes the answer's probability, which is {:.3}, by \
         {}. A cut to other tokens changes it by {}.",
        saved.subject(),
        counted(edges.len(), "prompt"),
        cut.layers[0],
        cut.layers[1],
        mean(probabilities(&uncut.items)),
        in_words(cut.change),
        percent(control.change.value)
    ))
}

pub(crate) fn page(saved: &Saved, outcome: &Outcome, verdict: &Verdict) -> Page {
    let Outcome { from, to, conditions, edges } = outcome;
    let mut cautions = Vec::new();
    let short = edges.iter().filter(|own| own.control.len() < own.span.len()).count();
    if short > 0 {
        cautions.push(format!(
            "In {} there are too few other tokens, so the control cuts fewer edges.",
            counted(short, "prompt")
        ));
    }
    if conditions.iter().any(|own| own.leak.is_some()) {
        let of_leak = "Cuts in blocks with the delta rule leak: a convolution mixes each token into the next few. So a small loss \
                       there does not show that the edges are unneeded.";
        cautions.push(of_leak.into());
    }
    cautions.extend(verdict.are_few.then(|| format!("With fewer than {FEW} prompts, an interval says little.")));
    let mut notes = vec![
        "The control's tokens are drawn at random, but are never the attending token, and have the prompt's first just if the span does."
            .into(),
    ];
    notes.extend(
        verdict
            .is_scan
            .then(|| "That is the worst of several bands, and its interval does not allow for the choice.".into()),
    );

    let name = |cut: Cut| if cut == Cut::Span { format!("to {to}") } else { "to other tokens".into() };
    let cuts = || conditions.iter().filter(|own| own.edges != Cut::None);
    let rows = cuts().map(|own| {
        row![name(own.edges), own.layers[0], own.layers[1], own.change.value, own.change.low, own.change.high]
    });
    let shown = if conditions.len() > 25 { Shown::OnPage } else { Shown::Everywhere };
    let tables = vec![Table::new("knockout", shown, "cut, first_block, end, relative_change, low, high", rows)];

    let mut chart = Chart::new("first block of the band", "relative change in probability");
    chart.rules.push((Rule::Horizontal(0.0), "uncut".into()));
    for (look, (cut, style)) in [(Cut::Span, Style::Solid), (Cut::Control, Style::Dashed)].into_iter().enumerate() {
        let point = |own: &Condition| Point::new(own.layers[0] as f64, own.change.value).within(own.change.interval());
        chart.series.push(Series::new(name(cut), look, style, cuts().filter(|own| own.edges == cut).map(point)));
    }
    let width = cuts().next().map_or(0, |own| own.layers[1].saturating_sub(own.layers[0]));
    let title = format!("Cutting attention from {from} in {}", saved.subject());
    let caption =
        format!("Each cut is in all heads of {}. Bars are 95% intervals over prompts.", counted(width, "block"));
    let figures = vec![Figure::new("knockout", &title, &caption, chart)];
    let answer = answer(saved, outcome, verdict).unwrap_or_default();
    Page { title: "Attention knockout".into(), answer, cautions, notes, tables, figures, ..Page::default() }
}
