//! The page of `logits`.

use super::{Outcome, Shares};
use crate::experiments::pages::pairs::{in_words, with_pairs};
use crate::experiments::pages::{by_head, cells, ends, filled, hybrid};
use crate::experiments::pairs::PairVerdict;
use crate::figures::{
    Chart, Figure, Page, Panel, Point, Rule, Scale, Series, Shown, Style, Table, counted, listed, row,
};
use crate::saved::Saved;

/// One part's share of the logit difference.
struct Part {
    name: String,
    clean: f64,
    interval: Option<[f64; 2]>,
    corrupt: Option<f64>,
}

impl Part {
    fn new(outcome: &Outcome, name: String, share: impl Fn(&Shares) -> Option<f64>) -> Self {
        let [low, high] = [&outcome.low, &outcome.high].map(|end| end.as_ref().and_then(&share));
        let interval = low.zip(high).map(<[f64; 2]>::from);
        Self { name, clean: share(&outcome.clean).unwrap_or(0.0), interval, corrupt: share(&outcome.corrupt) }
    }

    fn mlp(outcome: &Outcome, block: usize) -> Self {
        Self::new(outcome, format!("MLP {block}"), |shares| shares.mlps.get(block).copied())
    }
}

/// Every part's contribution, largest first.
fn parts(saved: &Saved, outcome: &Outcome) -> Vec<Part> {
    let head = |(block, head, _): (usize, usize, &f64)| {
        Part::new(outcome, format!("head {block}.{head}"), |shares| shares.heads.get(block)?.get(head).copied())
    };
    let mut parts: Vec<Part> = cells(&outcome.clean.heads).map(head).collect();
    parts.extend((0..outcome.clean.mlps.len()).map(|block| Part::mlp(outcome, block)));
    parts.push(Part::new(outcome, "the embeddings".into(), |shares| Some(shares.embeddings)));
    parts.push(Part::new(outcome, "the biases".into(), |shares| Some(shares.biases)));
    if saved.run.adapter.is_some() {
        parts.push(Part::new(outcome, "the adapter".into(), |shares| Some(shares.adapter)));
    }
    parts.sort_by(|a, b| b.clean.total_cmp(&a.clean));
    parts
}

pub(crate) fn page(saved: &Saved, outcome: &Outcome, verdict: &PairVerdict) -> Page {
    let parts = parts(saved, outcome);
    let pairs = counted(outcome.evidence.pairs.len(), "pair");
    let named =
        |part: &Part, is_first: bool| format!("{} ({})", part.name, in_words(part.clean, part.interval, is_first));
    let most = listed(parts.iter().take(3).enumerate().map(|(rank, part)| named(part, rank == 0)));
    let opposed = listed(parts.iter().rev().take(2).filter(|part| part.clean <= -0.005).map(|part| named(part, false)));
    let opposed = if opposed.is_empty() { opposed } else { format!(" The most is taken away by {opposed}.") };
    let Shares { heads, mlps, rest, total, .. } = &outcome.clean;
    let answer = format!(
        "In {}, over {pairs}, the answer's logit less the foil's is {total:.2}, to which {most} add the most.{opposed}",
        saved.subject()
    );

    let mut notes = vec![format!(
        "The heads add {:.2}, the MLPs {:.2}, and the rest {rest:.2}. These are direct contributions, in logits, on the clean prompts: a part \
             that works through later ones gets no credit here, and `paths` finds such heads.",
        heads.iter().flatten().sum::<f64>(),
        mlps.iter().sum::<f64>()
    )];
    if outcome.evidence.pairs.iter().any(|pair| pair.has_lists) {
        notes
            .push("Here a list of answers or foils has the mean of its logits, so the total is not the margin.".into());
    }
    notes.extend(hybrid::grid_note(saved));
    if outcome.is_capped {
        notes.push("These logits are those before the model's soft cap.".into());
    }

    let part_row = |part: &Part| {
        let [low, high] = [0, 1].map(|end| part.interval.map(|ends| ends[end]));
        row![&*part.name, part.clean, low, high, part.corrupt]
    };
    let header = "part, logits, low, high, when_corrupt";
    let tables = vec![
        Table::new("strongest", Shown::Everywhere, header, ends(&parts).map(|(_, part)| part_row(part))),
        Table::new("logits", Shown::OnPage, header, parts.iter().map(part_row)),
    ];
    let figures = vec![heads_figure(saved, outcome, &pairs), blocks_figure(saved, outcome)];
    with_pairs(Page { answer, notes, tables, figures, ..Page::default() }, &outcome.evidence, verdict)
}

fn heads_figure(saved: &Saved, outcome: &Outcome, pairs: &str) -> Figure {
    let panel = Panel::new("", outcome.clean.heads.iter().map(|heads| filled(heads)).collect());
    let caption =
        format!("What each head writes directly to the answer's logit less the foil's, as a mean over {pairs}.");
    let heatmap = by_head(vec![panel], Scale::Diverging, "contribution, in logits");
    Figure::new("logits", &format!("Logit attribution in {}", saved.subject()), &caption, heatmap)
}

fn blocks_figure(saved: &Saved, outcome: &Outcome) -> Figure {
    let attention = outcome.clean.heads.iter().map(|heads| heads.iter().sum());
    let mlp = |block: usize| {
        let part = Part::mlp(outcome, block);
        Point::new(block as f64, part.clean).within(part.interval)
    };
    let series = vec![
        Series::by_layer("all its heads", 0, Style::Solid, attention),
        Series::new("its MLP", 1, Style::Solid, (0..outcome.clean.mlps.len()).map(mlp)),
    ];
    let rules = vec![(Rule::Horizontal(0.0), String::new())];
    let chart = Chart { series, rules, ..Chart::new("block", "contribution, in logits") };
    let caption = "Each block's direct contribution. The MLPs' bars are 95% intervals over pairs.";
    Figure::new("blocks", &format!("Logit attribution by block in {}", saved.subject()), caption, chart)
}
