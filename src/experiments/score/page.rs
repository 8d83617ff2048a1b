//! The page of `score`.

use super::{Compared, Edited, FILE, Hurt, Outcome, Preference, Scored, Verdict};
use crate::experiments::generate::in_words;
use crate::experiments::streaming::cut_note;
use crate::figures::{
    Chart, Figure, Page, Point, Series, Shaded, ShadedText, Shown, Style, Table, counted, listed, percent, row,
};
use crate::saved::Saved;
use crate::stats::{Estimate, FEW, mean};

/// A token of this loss, in nats, gets the strongest shade.
const FULL_LOSS: f32 = 12.0;

fn with_interval(Estimate { value, low, high }: Estimate) -> String {
    if low < high { format!("{value:+.3} (95% interval {low:+.3} to {high:+.3})") } else { format!("{value:+.3}") }
}

/// The model, with what was done to it.
fn subject(saved: &Saved, Edited { parts, features, steered, removed }: &Edited) -> String {
    let counts = [(parts.heads.len(), "head"), (parts.mlps.len(), "MLP"), (parts.neurons.len(), "neuron")];
    let zeroed = listed(counts.into_iter().filter(|&(count, _)| count > 0).map(|(count, noun)| counted(count, noun)));
    let of_parts = (!parts.is_empty()).then(|| format!("with {zeroed} zeroed"));
    let edits = listed(of_parts.into_iter().chain(in_words(steered.as_ref(), removed.as_ref(), features)));
    saved.subject() + &if edits.is_empty() { edits } else { format!(", {edits},") }
}

pub(crate) fn page(saved: &Saved, outcome: &Outcome, verdict: &Verdict) -> Page {
    let subject = subject(saved, &outcome.edit);
    let mut page = match &verdict.preference {
        Some(preference) => of_pairs(&subject, outcome, preference, verdict),
        None => of_corpus(&subject, outcome),
    };
    page.cautions.extend(cut_note(outcome.cut, outcome.passage_count).map(|note| note.to_string()));
    let samples = if verdict.preference.is_some() { "pairs" } else { "passages" };
    page.cautions.extend(verdict.are_few.then(|| format!("With fewer than {FEW} {samples}, an interval says little.")));
    let has_both = outcome.edit != Edited::default() && saved.run.adapter.is_some();
    page.cautions.extend(has_both.then(|| "The frozen model lacks the adapter too, so every change from it is that of the adapter and the edit together.".into()));
    let is_idle = outcome.hurt.is_empty() && outcome.loss_change.is_some_and(|change| change.value.abs() < 1e-6);
    page.cautions.extend((is_idle && !outcome.edit.features.is_empty()).then(|| {
        "No token's log-probability changed, so these features likely never fire in this text; `scan` shows where they do.".into()
    }));
    let kept = outcome.scores.passages.len();
    page.notes.push(match kept < outcome.passage_count {
        true => format!("{FILE} has every token's log-probability; result.json, the table and the figure have only the first {kept} passages."),
        false => format!("{FILE} has every token's log-probability."),
    });
    page.tables.push(passages_table(outcome));
    page.figures.push(by_position(saved, outcome));
    page.shaded.extend(most_hurt(&outcome.hurt).into_iter().chain([first_passages(outcome)]));
    page
}

fn of_corpus(subject: &str, outcome: &Outcome) -> Page {
    let Outcome { scores, frozen, loss_change, hurt, .. } = outcome;
    let interval = scores.interval.map_or(String::new(), |[low, high]| format!("95% interval {low:.3} to {high:.3}; "));
    let mut answer = format!(
        "On {} of {}, {subject} has a loss of {:.3} nats ({interval}perplexity {:.1}).",
        counted(outcome.token_count, "token"),
        counted(outcome.passage_count, "passage"),
        scores.loss,
        scores.loss.exp()
    );
    if let Some((frozen, change)) = frozen.as_ref().zip(*loss_change) {
        answer += &format!(" The frozen model's is {:.3}, so the change is {}.", frozen.loss, with_interval(change));
    }
    let rows =
        hurt.iter().take(8).map(|own| row![own.passage, own.position, own.fall, own.excerpt.ending_at(own.position)]);
    let most_hurt =
        (!hurt.is_empty()).then(|| Table::new("hurt", Shown::Everywhere, "passage, position, fall, token", rows));
    Page { answer, tables: most_hurt.into_iter().collect(), ..Page::default() }
}

fn of_pairs(subject: &str, outcome: &Outcome, Preference { accuracy, change }: &Preference, verdict: &Verdict) -> Page {
    let pairs = &outcome.scores.pairs;
    let mut answer = format!(
        "{subject} prefers the clean sentence in {} of {} (95% interval {} to {}). In log-probability, clean less corrupt is {} on average.",
        percent(accuracy.value),
        counted(pairs.len(), "pair"),
        percent(accuracy.low),
        percent(accuracy.high),
        with_interval(*change)
    );
    if let Some((frozen, difference)) = verdict.frozen_preference.as_ref().zip(verdict.change_from_frozen) {
        answer += &format!(
            " The frozen model prefers it in {}, by {:+.3}, so that difference changes by {}.",
            percent(frozen.accuracy.value),
            frozen.change.value,
            with_interval(difference)
        );
    }
    let apart = pairs.iter().filter(|pair| pair.start_apart).count();
    let of_starts = (apart > 0).then(|| {
        format!(
            "In {} the sentences differ in their first token, which has no score without a BOS.",
            counted(apart, "pair")
        )
    });
    let rows = pairs.iter().enumerate().map(|(index, Compared { texts, clean, corrupt, change, .. })| {
        let frozen = outcome.frozen.as_ref().and_then(|frozen| Some(frozen.pairs.get(index)?.change));
        row![index, &*texts[0], &*texts[1], *clean, *corrupt, *change, frozen]
    });
    let shown = if pairs.len() <= FEW { Shown::Everywhere } else { Shown::OnPage };
    let table = Table::new(
        "pairs",
        shown,
        "pair, clean, corrupt, clean_logprob, corrupt_logprob, clean_less_corrupt, the_same_frozen",
        rows,
    );
    Page { answer, cautions: of_starts.into_iter().collect(), tables: vec![table], ..Page::default() }
}

fn passages_table(outcome: &Outcome) -> Table {
    let loss =
        |passage: &Scored| (passage.logprobs.len() > 1).then(|| -mean(passage.logprobs.iter().flatten().copied()));
    let rows = outcome.scores.passages.iter().enumerate().map(|(index, passage)| {
        let frozen = outcome.frozen.as_ref().and_then(|frozen| loss(frozen.passages.get(index)?));
        row![index, passage.token_ids.len(), loss(passage), frozen]
    });
    Table::new("passages", Shown::OnPage, "passage, tokens, loss, frozen_loss", rows)
}

fn by_position(saved: &Saved, outcome: &Outcome) -> Figure {
    let points = |passages: &[Scored]| {
        let longest = passages.iter().map(|passage| passage.logprobs.len()).max().unwrap_or(0);
        // Each point pools the positions from a power of two up to the next.
        let starts = std::iter::successors(Some(1), |start| Some(2 * start)).take_while(|&start| start < longest);
        let point = |start: usize| {
            let logprobs =
                passages.iter().flat_map(|passage| passage.logprobs.iter().skip(start).take(start).flatten());
            Point::new(start as f64, -mean(logprobs.copied()))
        };
        starts.map(point).collect::<Vec<_>>()
    };
    let mut chart = Chart { x_ticks: crate::figures::Ticks::Logarithmic, ..Chart::new("position", "loss") };
    let name = if outcome.frozen.is_some() { "edited" } else { "loss" };
    chart.series.push(Series::new(name, 0, Style::Solid, points(&outcome.scores.passages)));
    chart
        .series
        .extend(outcome.frozen.iter().map(|frozen| Series::new("frozen", 1, Style::Dashed, points(&frozen.passages))));
    let caption = "The mean loss from each position up to twice that position.";
    Figure::new("loss", &format!("Loss of {} by position", saved.subject()), caption, chart)
}

fn most_hurt(hurt: &[Hurt]) -> Option<Shaded> {
    let full = hurt.first()?.fall;
    let text = |own: &Hurt| {
        let label = format!("passage {}, position {}: {:.2}", own.passage, own.position, own.fall);
        ShadedText::new(&label, own.excerpt.shaded(), full)
    };
    Some(Shaded {
        title: "Where the loss rises the most".into(),
        notes: vec!["Orange tokens become less likely than in the frozen model, and blue ones likelier.".into()],
        bars: Vec::new(),
        texts: hurt.iter().map(text).collect(),
    })
}

fn first_passages(outcome: &Outcome) -> Shaded {
    let text = |(index, (tokens, scored)): (usize, (&Vec<String>, &Scored))| {
        let losses = scored.logprobs.iter().map(|logprob| logprob.map(|logprob| -logprob));
        ShadedText::new(&format!("passage {index}"), tokens.iter().zip(losses), FULL_LOSS)
    };
    Shaded {
        title: "The first passages".into(),
        notes: vec!["The stronger a token's shade, the higher its loss.".into()],
        bars: Vec::new(),
        texts: outcome.tokens.iter().zip(&outcome.scores.passages).enumerate().map(text).collect(),
    }
}
