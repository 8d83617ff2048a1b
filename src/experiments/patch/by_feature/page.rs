//! The page of `patch` on a dictionary's features.

use super::{Feature, Outcome, Verdict};
use crate::error::{set_to, setting};
use crate::experiments::pages::pairs::{in_words, uneven_note, with_pairs};
use crate::experiments::pages::{EFFECT, adapter_flags, flags};
use crate::experiments::patch::{Direction, Method};
use crate::figures::{Chart, Figure, Page, Point, Rule, Series, Shown, Style, Table, Ticks, counted, row};
use crate::saved::Saved;
use crate::stats::Ratio;

/// How many of the strongest features the terminal and the figure show.
const LISTED: usize = 10;
const DRAWN: usize = 20;

fn answer(saved: &Saved, outcome: &Outcome, verdict: &Verdict) -> String {
    let shown = |effect: Ratio| in_words(effect.value, effect.interval(), true);
    let start = format!("In {}, over {}", saved.subject(), counted(outcome.evidence.pairs.len(), "pair"));
    let whole = format!("the whole activation has {:.2}", outcome.whole.value);
    let differing = outcome.features.iter().filter(|own| !own.gains.is_empty()).count();
    let Some(strongest) = outcome.features.get(verdict.strongest_feature).filter(|_| differing > 0) else {
        return format!(
            "{start}, none of these features differs between the prompts, and so none has an effect; {whole}."
        );
    };
    if let Some(exact) = strongest.exact.filter(|_| differing == 1) {
        return format!(
            "{start}, only feature {} is patched, with an effect of {}; {whole}.",
            strongest.feature,
            shown(exact)
        );
    }
    let effect = match strongest.exact {
        Some(exact) if outcome.method == Method::Exact => format!("has the largest effect ({})", shown(exact)),
        Some(exact) => format!("has the largest effect of those that were checked ({})", shown(exact)),
        None => format!("has the largest estimate, {:.2}", strongest.estimate.unwrap_or(0.0)),
    };
    format!(
        "{start}, feature {} {effect}. Patched together, the {} that differ have {:.2}, and {whole}.",
        strongest.feature,
        counted(differing, "feature"),
        outcome.together.value
    )
}

pub(crate) fn page(saved: &Saved, outcome: &Outcome, verdict: &Verdict) -> Page {
    let Outcome { features, evidence, start_apart, .. } = outcome;
    let meaning = if outcome.direction == Direction::Restore {
        EFFECT
    } else {
        "An effect of −1 takes away the whole difference in margin, and 0 none of it."
    };
    let mut notes = vec![meaning.to_owned()];
    notes.extend(
        (features.len() > 1)
            .then(|| "The largest effect's interval does not allow for its being picked among many.".into()),
    );
    let mut cautions = Vec::from_iter(uneven_note(evidence));
    cautions.extend((*start_apart > 0).then(|| {
        format!(
            "In {} the first token differs, and it is never patched. {} puts another before it.",
            counted(*start_apart, "pair"),
            set_to("bos", "always")
        )
    }));
    match verdict.estimate_error.map(|error| (100.0 * error).ceil() / 100.0) {
        Some(error) if verdict.are_estimates_off => cautions.push(format!(
            "The checked estimates are off by up to {error:.2}, so those that were not checked may mislead."
        )),
        Some(error) => notes.push(format!("The checked estimates are within {error:.2} of their exact effects.")),
        None if outcome.method == Method::Gradient => {
            cautions.push(format!("No estimate was checked; raise {}.", setting("check")))
        }
        None => {}
    }

    let of_feature = |Feature { feature, estimate, exact, gains }: &Feature| {
        row![
            *feature,
            *estimate,
            exact.map(|own| own.value),
            exact.and_then(|own| own.low),
            exact.and_then(|own| own.high),
            gains.len()
        ]
    };
    let header = "feature, estimate, effect, low, high, pairs";
    let tables = vec![
        Table::new("strongest", Shown::Everywhere, header, features.iter().take(LISTED).map(of_feature)),
        Table::new("features", Shown::OnPage, header, features.iter().map(of_feature)),
    ];
    let strongest: Vec<String> = features.iter().take(5).map(|own| own.feature.to_string()).collect();
    let given =
        flags(saved, &["model", "bos", "dictionary", "dictionary_site", "min_explained"]) + &adapter_flags(saved);
    let next = (!strongest.is_empty())
        .then(|| format!("chainprobe scan{given} --features {} --text CORPUS", strongest.join(",")));
    let page = Page {
        title: "Patching features".into(),
        answer: answer(saved, outcome, verdict),
        cautions,
        notes,
        tables,
        next: next.into_iter().collect(),
        figures: (!features.is_empty())
            .then(|| figure(saved, &features[..features.len().min(DRAWN)]))
            .into_iter()
            .collect(),
        ..Page::default()
    };
    with_pairs(page, evidence, &verdict.pairs)
}

fn figure(saved: &Saved, features: &[Feature]) -> Figure {
    let names = features.iter().map(|own| own.feature.to_string()).collect();
    let mut chart = Chart { x_ticks: Ticks::Named(names), ..Chart::new("feature", "effect") };
    chart.rules.push((Rule::Horizontal(0.0), "no effect".into()));
    let places = || (0..).map(f64::from).zip(features);
    let exact: Vec<Point> =
        places().filter_map(|(x, own)| Some(Point::new(x, own.exact?.value).within(own.exact?.interval()))).collect();
    let estimates: Vec<Point> = places().filter_map(|(x, own)| Some(Point::new(x, own.estimate?))).collect();
    let series = [("exact", exact), ("the gradient's estimate", estimates)]
        .into_iter()
        .enumerate()
        .filter(|(_, (_, points))| !points.is_empty());
    chart.series.extend(series.map(|(look, (name, points))| Series::new(name, look, Style::Scatter, points)));
    let caption = "The features with the largest effects. Bars are 95% bootstrap intervals over pairs.";
    Figure::new("features", &format!("Patching features in {}", saved.subject()), caption, chart)
}
