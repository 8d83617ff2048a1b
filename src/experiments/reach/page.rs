//! The page of `reach`, whose parts `train` and the overview use too.

use super::{Baseline, Curve, Metric, Outcome, Settings, Verdict};
use crate::error::setting;
use crate::experiments::pages::{adapter_flags, command, flags, is_on_facts};
use crate::experiments::{Accuracy, Item};
use crate::figures::{
    Cell, Chart, Figure, Page, Point, Rule, Series, Shown, Style, Table, brief, counted, percent, row, shortened,
    visible,
};
use crate::saved::Saved;
use crate::stats::{Bound, Estimate, FEW, Reach, mean};
use crate::tasks::table::ranges;

pub(crate) fn metric_name(metric: Metric) -> &'static str {
    if metric == Metric::Exact { "exact" } else { "choice" }
}

pub(crate) fn series(label: &str, look: usize, style: Style, depths: &[Accuracy], metric: Metric) -> Series {
    let point = |row: &Accuracy| {
        let (value, interval) = match metric {
            Metric::Exact => (row.exact, Some(row.exact_interval)),
            Metric::Choice => (row.choice?, row.choice_interval),
        };
        Some(Point::new(row.depth? as f64, value).within(interval))
    };
    Series::new(label, look, style, depths.iter().filter_map(point))
}

/// A reach in words, such as `2.4 lines (95% interval 2.1 to 2.7)`, or its bounds. On facts, the unit is hops.
pub(crate) fn lines(curve: &Curve) -> Option<String> {
    let Reach { value, low, high, bound, between } = curve.reach?;
    let unit = if curve.items.iter().any(|item| item.program.is_on_facts()) { "hop" } else { "line" };
    if let Some([near, far]) = between {
        return Some(format!("between {near} and {far} {unit}s"));
    }
    let lines = format!("{} {unit}{}", brief(value), if brief(value) == "1" { "" } else { "s" });
    Some(match bound {
        Some(Bound::Lower) => format!("at least {lines}"),
        Some(Bound::Upper) => format!("fewer than {lines}"),
        None => format!("{lines} (95% interval {} to {})", brief(low), brief(high)),
    })
}

fn finding(curve: &Curve, metric: Metric, share: Estimate) -> String {
    if let Some(Reach { value: 0.0, high: 0.0, .. }) = curve.reach {
        return "is under 80% already at depth 1".into();
    }
    if let Some(lines) = lines(curve) {
        return format!("follows {lines}");
    }
    let outcomes = curve.are_right(metric);
    let right = outcomes.iter().filter(|&&right| right).count();
    let [value, low, high] = [share.value, share.low, share.high].map(percent);
    format!("gets {right} of {} right ({value}, 95% interval {low} to {high})", counted(outcomes.len(), "program"))
}

pub(crate) fn page(settings: &Settings, saved: &Saved, outcome: &Outcome, verdict: &Verdict) -> Page {
    let items = &outcome.curve.items;
    let mut page = parts(&saved.subject(), outcome, verdict);
    page.tables.push(items_table(outcome, &saved.rows(items.len())));
    if settings.source.programs.is_some() {
        let tokens: Vec<String> =
            items.iter().take(1).flat_map(|item| &item.answer_tokens).map(|t| visible(t)).collect();
        page.notes
            .push(format!("The first answer was scored as the tokens [{}]; items.csv has the rest.", tokens.join(" ")));
    } else {
        page.next.extend(gap_command(saved, outcome, &(adapter_flags(saved) + &flags(saved, &["metric"]))));
        let is_frozen = saved.run.adapter.is_none() && saved.run.model.loops.is_none();
        if is_frozen && outcome.curve.reach.is_some_and(|reach| reach.value == 0.0) {
            suggest_for_depth_one(settings, saved, outcome, &mut page);
        }
    }
    page
}

/// What to try on a frozen model that fails at depth 1.
fn suggest_for_depth_one(settings: &Settings, saved: &Saved, outcome: &Outcome, page: &mut Page) {
    let mut ways = Vec::new();
    if outcome.metric == Metric::Exact {
        ways.push("choice accuracy forgives a model that would print something else first");
        page.next.push(command(saved, "reach", &format!("--metric choice{}", flags(saved, &["chains", "shots", "n"]))));
    }
    if settings.source.shots.unwrap_or(0) == 0 && !is_on_facts(saved) {
        ways.push("solved examples show it the format");
        page.next.push(command(saved, "reach", &format!("--shots 2 --depths 1-3{}", flags(saved, &["chains", "n"]))));
    }
    ways.push("a short training shows how far an adapter takes it");
    page.next.push(command(saved, "train", "--max-depth 4 --steps 400 --lr 3e-3 --kl 0"));
    page.notes
        .push(format!("Small models often fail at depth 1. To go on: {}. Or try a larger model.", ways.join("; ")));
}

/// The command that also tests the depths of the gap in which the reach lies.
pub(crate) fn gap_command(saved: &Saved, outcome: &Outcome, own_flags: &str) -> Option<String> {
    let [near, far] = outcome.curve.reach?.between?;
    let earlier: Vec<usize> = outcome.curve.depths.iter().filter_map(|row| row.depth).filter(|&d| d < near).collect();
    let earlier = if earlier.is_empty() { String::new() } else { ranges(&earlier).replace(' ', "") + "," };
    let design = flags(saved, &["chains", "order", "shots", "n", "seed"]);
    Some(command(saved, "reach", &format!("{own_flags}{design} --depths {earlier}{near}-{far}")))
}

/// Each program's scores, with the frozen model's if there is an adapter. `rows` has their rows in the user's file.
pub(crate) fn items_table(outcome: &Outcome, rows: &[Option<usize>]) -> Table {
    let scores = |item: Option<&Item>| {
        let logprob = item.and_then(|item| item.logprobs.get(item.program.queried_chain()).copied());
        let chose = item.filter(|item| item.logprobs.len() > 1).map(Item::chose_answer);
        let predicted = item.and_then(|item| item.top_token.clone()).map(Cell::Token);
        row![logprob, chose, item.map(|item| item.exact), item.and_then(Item::margin), predicted]
    };
    let lines = outcome.curve.items.iter().enumerate().map(|(index, item)| {
        let frozen = outcome.frozen.as_ref().and_then(|frozen| frozen.items.get(index));
        let program = row![item.program.depth, &*item.program.prompt, Cell::Token(item.answer_tokens.join("|"))];
        [program, scores(Some(item)), scores(frozen), row![rows.get(index).copied().flatten()]].concat()
    });
    let header = "depth, prompt, answer_tokens, logprob, choice, exact, margin, predicted, \
                  frozen_logprob, frozen_choice, frozen_exact, frozen_margin, frozen_predicted, row";
    Table::new("items", Shown::OnPage, header, lines)
}

/// The parts of the page that `train` shows too: the answer, the notes, the table and the figure.
pub(crate) fn parts(subject: &str, outcome: &Outcome, verdict: &Verdict) -> Page {
    let Outcome { metric, curve, frozen, published, .. } = outcome;
    let beside = frozen.as_ref().zip(verdict.frozen_overall);
    let beside =
        beside.map_or(String::new(), |(frozen, share)| format!("; frozen, it {}", finding(frozen, *metric, share)));
    let answer = format!(
        "By {} accuracy, {subject} {}{beside}.",
        metric_name(*metric),
        finding(curve, *metric, verdict.overall)
    );
    let mut notes = Vec::new();
    match curve.reach {
        Some(Reach { value: 0.0, .. }) => notes.push("Reach counts as 0 when depth 1 is under 80%.".into()),
        Some(Reach { bound: Some(_), .. }) => {
            notes.push(format!("That is a bound: give other {} to find the reach.", setting("depths")))
        }
        Some(Reach { between: Some(_), value, .. }) => notes.push(format!(
            "No depth between those was tested. The paper's interpolation gives {}, which may be far off.",
            brief(value)
        )),
        None if curve.depths.len() > 1 => notes.push("Some programs have no `depth`, so there is no reach.".into()),
        None => notes.push("The programs have no `depth`, so there is no reach.".into()),
        _ => {}
    }
    if verdict.are_few {
        notes.push(format!("With fewer than {FEW} programs at a depth, the interval on reach is too narrow to trust."));
    }
    let sides = [(if frozen.is_some() { "adapted " } else { "" }, curve)]
        .into_iter()
        .chain(frozen.iter().map(|frozen| ("frozen ", frozen)));
    for (side, curve) in sides {
        if let Some(other) = curve.other_top.as_ref().filter(|other| other.share >= 0.1) {
            let token = if other.token == "\n" { "a newline".into() } else { format!("\"{}\"", visible(&other.token)) };
            let lost =
                mean(curve.items.iter().map(|item| item.logprobs.len() > 1 && item.chose_answer() && !item.exact));
            let lead = if lost > 0.0 { "Exact accuracy is under choice accuracy. The" } else { "The" };
            notes.push(format!("{lead} {side}model's top token is {token} on {} of programs.", percent(other.share)));
        }
    }
    notes.extend(published.iter().map(|published| format!("The published reach is {:.2}.", published.reach)));
    let unbeaten = |Baseline { answer, share }: &Baseline| {
        format!(
            "Always answering {:?} would get {}, which this does not clearly beat.",
            shortened(answer, 40),
            percent(*share)
        )
    };
    let cautions = verdict.unbeaten_baseline.iter().map(unbeaten).collect();
    if let (Some(frozen), None, Some(_), Metric::Exact) = (frozen, curve.reach, outcome.chance, metric) {
        let [adapted, frozen] = [curve, frozen].map(|side| percent(mean(side.are_right(Metric::Choice))));
        notes.push(format!("Among the candidates alone, it chooses {adapted} right, and frozen {frozen}."));
    }
    let figures = curve.reach.map(|_| figure(subject, outcome)).into_iter().collect();
    Page { answer, cautions, notes, figures, tables: vec![table(outcome)], ..Page::default() }
}

fn table(Outcome { curve, frozen, published, chance, .. }: &Outcome) -> Table {
    let rows = curve.depths.iter().enumerate().map(|(index, own)| {
        let frozen = frozen.as_ref().and_then(|frozen| frozen.depths.get(index));
        let published =
            published.as_ref().and_then(|published| published.choice.get(own.depth?.checked_sub(1)?).copied());
        let ([exact_low, exact_high], choice) = (own.exact_interval, own.choice_interval);
        row![
            own.depth,
            own.n,
            own.choice,
            choice.map(|ends| ends[0]),
            choice.map(|ends| ends[1]),
            own.exact,
            exact_low,
            exact_high,
            *chance,
            frozen.and_then(|frozen| frozen.choice),
            frozen.map(|frozen| frozen.exact),
            published,
        ]
    });
    let header = "depth, n, choice, choice_low, choice_high, exact, exact_low, exact_high, chance, frozen_choice, frozen_exact, published";
    Table::new("reach", Shown::Everywhere, header, rows)
}

/// An empty chart of accuracy against depth.
pub(crate) fn chart(y_label: &str, chance: Option<f64>) -> Chart {
    let mut rules = vec![(Rule::Horizontal(Reach::THRESHOLD), "80%".into())];
    rules.extend(chance.map(|chance| (Rule::Horizontal(chance), "chance".into())));
    Chart { rules, ..Chart::of_shares("depth", y_label) }
}

fn figure(subject: &str, outcome: &Outcome) -> Figure {
    let mut chart = chart("accuracy", outcome.chance);
    let sides = [(if outcome.frozen.is_some() { "adapted, " } else { "" }, &outcome.curve)];
    for (index, (side, curve)) in
        sides.into_iter().chain(outcome.frozen.iter().map(|frozen| ("frozen, ", frozen))).enumerate()
    {
        for metric in
            [Metric::Choice, Metric::Exact].into_iter().filter(|&m| m == Metric::Exact || outcome.chance.is_some())
        {
            let style = if metric == outcome.metric { Style::Solid } else { Style::Dashed };
            let look = 2 * index + usize::from(metric != outcome.metric);
            chart.series.push(series(&format!("{side}{}", metric_name(metric)), look, style, &curve.depths, metric));
        }
    }
    if let Some(published) = &outcome.published {
        let points = (1..).zip(&published.choice).map(|(depth, &accuracy)| Point::new(f64::from(depth), accuracy));
        chart.series.push(Series::new("published, choice", 4, Style::Solid, points));
    }
    match outcome.curve.reach {
        Some(Reach { between: Some([near, far]), .. }) => {
            chart.rules.push((Rule::Band(near as f64, far as f64), format!("reach, between {near} and {far}")));
        }
        Some(Reach { value, bound: None, .. }) if value > 0.0 => {
            chart.rules.push((Rule::Vertical(value, 6), format!("reach, {}", brief(value))));
        }
        _ => {}
    }
    let caption = "Choice accuracy: the right root is the likeliest of the roots. Exact accuracy: it is the likeliest of all \
                   tokens. Bars are 95% Wilson intervals. Reach is where the solid curve first falls under 80%.";
    Figure::new("reach", &format!("Reach of {subject}"), caption, chart)
}
