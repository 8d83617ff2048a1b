//! The page of `subspace`.

use super::{Layer, Outcome, Settings, Verdict};
use crate::experiments::pages::EFFECT;
use crate::experiments::pages::pairs::in_words;
use crate::figures::{Chart, Figure, Page, Point, Series, Shown, Style, Table, counted, row, visible};
use crate::saved::Saved;
use crate::stats::{FEW, Ratio};
use crate::tasks::table::ranges;

fn answer(settings: &Settings, saved: &Saved, outcome: &Outcome, verdict: &Verdict) -> Option<String> {
    let Layer { layer, effect, random, whole, .. } = outcome.layers.get(verdict.best)?;
    let doubt = match (verdict.change.low > 0.0, verdict.is_clear) {
        (false, _) => "The clean margin is not clearly over the corrupt one, so the effects say little. ",
        (true, false) => "No layer's subspace clearly does more than a random one. ",
        (true, true) => "",
    };
    let spans = settings.positions.as_ref().map_or("last".into(), ToString::to_string);
    let from = verdict
        .first_over_half
        .map_or(String::new(), |first| format!(" The effect is first clearly over a half at layer {first}."));
    Some(format!(
        "{doubt}In {}, over {}, interchanging {} at {spans} does the most at layer {layer} ({}), against {:.2} for random ones and {:.2} \
         for the whole stream.{from}",
        saved.subject(),
        counted(outcome.held_out.len(), "held-out pair"),
        counted(outcome.rank, "learnt direction"),
        in_words(effect.value, effect.interval(), true),
        random.value + 0.0,
        whole.value
    ))
}

pub(super) fn page(settings: &Settings, saved: &Saved, outcome: &Outcome, verdict: &Verdict) -> Page {
    let mut cautions = Vec::new();
    if !verdict.beyond_whole.is_empty() {
        cautions.push(format!(
            "The subspace does clearly more than the whole stream at layers {}. There it sets off something that the clean prompt does \
             not, so it is no evidence of how the model works.",
            ranges(&verdict.beyond_whole)
        ));
    }
    cautions.extend(verdict.are_few.then(|| format!("With pairs that share a prompt or a group taken as one, {} are held out. Under {FEW}, an interval says little.", outcome.held_out_units)));
    let notes = vec![
        format!("{EFFECT} The subspaces were fitted on {}, and their directions point toward the answer \"{}\".", counted(outcome.fitted.len(), "other pair"), visible(&outcome.toward)),
        "An effect shows what the directions can do, and not that they are the only ones, nor that more steps would find no better. \
         At the last layers of the last token, the answer's own output direction is enough."
            .into(),
    ];
    let rows = outcome.layers.iter().map(|own| {
        row![
            own.layer,
            own.effect.value,
            own.effect.low,
            own.effect.high,
            own.random.value,
            own.whole.value,
            own.accuracy
        ]
    });
    let tables =
        vec![Table::new("subspace", Shown::Everywhere, "layer, effect, low, high, random, whole, accuracy", rows)];

    let mut chart = Chart::new("layer", "held-out effect");
    let series = |name: &str, look: usize, style: Style, of: fn(&Layer) -> Ratio| {
        Series::new(
            name,
            look,
            style,
            outcome.layers.iter().map(|own| Point::new(own.layer as f64, of(own).value).within(of(own).interval())),
        )
    };
    chart.series = vec![
        series("learnt", 0, Style::Solid, |own| own.effect),
        series("whole stream", 1, Style::Dashed, |own| own.whole),
        series("random", 2, Style::Dashed, |own| own.random),
    ];
    let title = format!("A subspace of rank {} in {}", outcome.rank, saved.subject());
    let figures =
        vec![Figure::new("subspace", &title, "Interchanges in held-out pairs. Bars are 95% intervals.", chart)];
    Page {
        answer: answer(settings, saved, outcome, verdict).unwrap_or_default(),
        cautions,
        notes,
        tables,
        figures,
        ..Page::default()
    }
}
