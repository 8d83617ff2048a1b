//! The page of `answer`, whose parts `train` uses too.

use super::{Fault, Flaw, Outcome, Scores, Side, Summary, Verdict};
use crate::error::setting;
use crate::figures::{Chart, Figure, Page, Point, Rule, Series, Shown, Style, Table, counted, percent, row};
use crate::stats::Estimate;
use crate::stats::overlap::Matching;

/// `rows` has each question's row in the user's file. `chains` is the number of chains in a drawn question.
pub(crate) fn page(
    subject: &str,
    outcome: &Outcome,
    verdict: &Verdict,
    rows: &[Option<usize>],
    chains: Option<usize>,
) -> Page {
    let Scores { n, exact_match, f1, .. } = outcome.subject.summary.overall;
    let [value, low, high] = [exact_match.value, exact_match.low, exact_match.high].map(percent);
    let mut answer = format!(
        "On {}, {subject} has an exact match of {value} (95% interval {low} to {high}) and an F1 of {}.",
        counted(n, "question"),
        percent(f1.value)
    );
    let mut cautions = Vec::new();
    if let (Some(frozen), Some(gain)) = (&outcome.frozen, &outcome.gain) {
        let Estimate { value, low, high } = gain.overall.exact_match;
        let [value, low, high] = [value, low, high].map(|share| 100.0 * share);
        let interval = if low < high { format!(" (95% interval {low:+.1} to {high:+.1})") } else { String::new() };
        answer += &format!(
            " Frozen, its exact match is {}, so the change is {value:+.1} points{interval}.",
            percent(frozen.summary.overall.exact_match.value)
        );
    }
    cautions.extend(verdict.too_few_changes.map(|changed| {
        format!(
            "The exact match changed on only {}, so the change's interval is too narrow to trust.",
            counted(changed, "question")
        )
    }));
    cautions.extend(verdict.faults.iter().map(|fault| fault_caution(fault, outcome)));
    let chance = chains.filter(|&chains| chains > 1).map(|chains| 1.0 / chains as f64);
    let guessing = |chance| format!("Guessing among the ends of the chains would get {}.", percent(chance));
    let published = match outcome.matching {
        Matching::Strict | Matching::Gsm8k => None,
        Matching::Squad => Some("SQuAD's"),
        Matching::Hotpot => Some("HotpotQA's"),
    };
    let rule = published.map(|whose| {
        format!(
            "Answers were matched by {whose} rule, under which signs and decimal points do not count; see {}.",
            setting("matching")
        )
    });
    let notes = chance.map(guessing).into_iter().chain(rule).collect();
    let figures =
        (outcome.subject.summary.depths.len() > 1).then(|| figure(subject, outcome, chance)).into_iter().collect();
    Page {
        answer,
        cautions,
        notes,
        figures,
        tables: vec![table(outcome), items_table(outcome, rows)],
        ..Page::default()
    }
}

/// The subject's results and any frozen ones, each with the adjective that goes before "model".
fn sides(outcome: &Outcome) -> impl Iterator<Item = (&'static str, &Side)> {
    let own = (if outcome.frozen.is_some() { "edited " } else { "" }, &outcome.subject);
    [own].into_iter().chain(outcome.frozen.iter().map(|frozen| ("frozen ", frozen)))
}

fn fault_caution(&Fault { is_of_frozen, flaw, share }: &Fault, outcome: &Outcome) -> String {
    let name = sides(outcome).nth(usize::from(is_of_frozen)).map_or("", |(name, _)| name);
    let flaw = match flaw {
        Flaw::Blank => "are blank".into(),
        Flaw::CutOff => format!("were cut off at {} tokens", outcome.tokens),
        Flaw::Partial => "share words with an accepted one, but do not match it".into(),
    };
    format!("{} of the {name}model's answers {flaw}, so its score may reflect their form.", percent(share))
}

fn table(Outcome { subject, frozen, gain, .. }: &Outcome) -> Table {
    let lines = |summary: &Summary| summary.depths.iter().chain([&summary.overall]).cloned().collect::<Vec<_>>();
    let frozen = frozen.as_ref().map(|frozen| lines(&frozen.summary)).unwrap_or_default();
    let gain = gain.as_ref().map(lines).unwrap_or_default();
    let rows = lines(&subject.summary).into_iter().enumerate().map(|(index, own)| {
        let frozen = frozen.get(index);
        let gain_in_f1 = gain.get(index).map(|gain| gain.f1.value);
        let gain = gain.get(index).map(|gain| gain.exact_match);
        row![
            own.depth.map_or("all".into(), |depth| depth.to_string()),
            own.n,
            own.exact_match.value,
            own.exact_match.low,
            own.exact_match.high,
            own.f1.value,
            frozen.map(|frozen| frozen.exact_match.value),
            frozen.map(|frozen| frozen.f1.value),
            gain.map(|gain| gain.value),
            gain.map(|gain| gain.low),
            gain.map(|gain| gain.high),
            gain_in_f1,
        ]
    });
    let header =
        "depth, n, exact_match, low, high, f1, frozen_exact_match, frozen_f1, gain, gain_low, gain_high, f1_gain";
    Table::new("answers", Shown::Everywhere, header, rows)
}

fn items_table(outcome: &Outcome, rows: &[Option<usize>]) -> Table {
    let lines = outcome.subject.items.iter().enumerate().map(|(index, item)| {
        let frozen = outcome.frozen.as_ref().and_then(|frozen| frozen.items.get(index));
        row![
            item.depth,
            &*item.prompt,
            serde_json::json!(item.answers).to_string(),
            &*item.text,
            item.exact_match,
            item.f1,
            frozen.map(|frozen| &*frozen.text),
            frozen.map(|frozen| frozen.exact_match),
            frozen.map(|frozen| frozen.f1),
            rows.get(index).copied().flatten(),
        ]
    });
    let header = "depth, prompt, answers, text, exact_match, f1, frozen_text, frozen_exact_match, frozen_f1, row";
    Table::new("items", Shown::OnPage, header, lines)
}

fn figure(subject: &str, outcome: &Outcome, chance: Option<f64>) -> Figure {
    let mut chart = Chart::of_shares("hops", "exact match");
    chart.rules.extend(chance.map(|chance| (Rule::Horizontal(chance), "guessing".into())));
    for (index, (name, side)) in sides(outcome).enumerate() {
        let point = |Scores { depth, exact_match, .. }: &Scores| {
            Some(Point::new((*depth)? as f64, exact_match.value).within(Some([exact_match.low, exact_match.high])))
        };
        chart.series.push(Series::new(
            name.trim(),
            2 * index,
            Style::Solid,
            side.summary.depths.iter().filter_map(point),
        ));
    }
    let caption = "The share of written answers that equal an accepted one, but for their case and form. Bars are \
                   95% Wilson intervals.";
    Figure::new("answers", &format!("Answers of {subject}"), caption, chart)
}
