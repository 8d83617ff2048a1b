//! The page of `ablate`.

use super::{Change, Condition, Edges, Finding, Leak, Outcome, Parts, Settings, Verdict};
use crate::experiments::reach::Metric;
use crate::experiments::reach::page::series;
use crate::figures::{
    Chart, Figure, Page, Point, Rule, Series, Shown, Style, Table, Ticks, counted, listed, percent, row, shortened,
};
use crate::saved::Saved;
use crate::stats::{Estimate, FEW};
use crate::tasks::Order;
use crate::tasks::table::ranges;

/// Names the ablated parts, as in `heads 9.9,10.7 and MLPs 3,4`.
pub(super) fn named(Parts { heads, mlps, neurons }: &Parts, is_random: bool) -> String {
    let units = |units: &[(usize, usize)]| units.iter().map(|(block, unit)| format!("{block}.{unit}")).collect();
    let kinds: [(&str, Vec<String>); 3] =
        [("heads", units(heads)), ("MLPs", mlps.iter().map(usize::to_string).collect()), ("neurons", units(neurons))];
    let present = kinds.iter().filter(|(_, names)| !names.is_empty());
    let all = listed(present.map(|(kind, names)| format!("{kind} {}", shortened(&names.join(","), 36))));
    if is_random { format!("random {all}") } else { all }
}

pub(super) fn name(condition: &Condition) -> String {
    match condition.edges {
        Edges::None if condition.parts().is_empty() => "uncut".into(),
        Edges::None => named(&condition.parts(), condition.random),
        edges => format!("{} in {}:{}", edges.name(), condition.layers[0], condition.layers[1]),
    }
}

fn verb(condition: &Condition) -> &'static str {
    if condition.parts().is_empty() { "Cutting" } else { "Zeroing" }
}

fn accuracy(condition: &Condition) -> f64 {
    condition.overall.accuracy.choice.unwrap_or(0.0)
}

fn points(difference: Estimate) -> String {
    let [value, low, high] =
        [difference.value, difference.low, difference.high].map(|share| (100.0 * share).round() + 0.0);
    format!("{value:+} points, 95% interval {low:+} to {high:+}")
}

/// The ends of a margin's interval. A single program gives none.
fn interval(condition: &Condition, margin: Estimate) -> Option<[f64; 2]> {
    (condition.items.len() > 1).then_some([margin.low, margin.high])
}

fn margin_change(condition: &Condition) -> String {
    let ends = interval(condition, condition.margin_difference);
    let ends = ends.map_or(String::new(), |[low, high]| format!(", 95% interval {low:+.2} to {high:+.2}"));
    format!("{:+.2}{ends}", condition.margin_difference.value)
}

pub(super) fn page(settings: &Settings, saved: &Saved, outcome: &Outcome, verdict: &Verdict) -> Page {
    let Some((uncut, others)) = outcome.conditions.split_first() else { return Page::default() };
    let chance = verdict.chance.unwrap_or(0.0);
    let worst = &outcome.conditions[verdict.tested];
    let finding = match verdict.finding {
        Finding::Loss => "",
        Finding::Gain => ", so the margin clearly rises",
        Finding::Unclear | Finding::Untested => ", which is no clear loss",
    };
    let answer = format!(
        "{} {} takes the mean margin of {} from {:.2} to {:.2} ({}), and its choice accuracy from {} to {} ({}){}.",
        verb(worst),
        name(worst),
        saved.subject(),
        uncut.margin.value,
        worst.margin.value,
        margin_change(worst),
        percent(accuracy(uncut)),
        percent(accuracy(worst)),
        points(worst.overall.difference),
        finding,
    );

    let mut notes = beside(worst, others);
    let in_levels = settings.source.order.is_none_or(|order| order == Order::Level);
    if !in_levels && others.iter().any(|other| other.edges == Edges::Control) {
        notes.push(
            "In this order some lines that `control` aims at come later, so it cuts fewer edges than `parent`.".into(),
        );
    }
    notes.push(format!(
        "Every condition saw the same {}. A margin is the answer's log-probability less the likeliest other candidate's.",
        counted(uncut.items.len(), "program")
    ));
    if verdict.are_few {
        notes.push(format!("With fewer than {FEW} programs, the intervals are rough."));
    }
    if verdict.is_at_chance {
        notes.push(format!(
            "The uncut model's accuracy is not clearly above chance, {}, so a cut has little of it to take away.",
            percent(chance)
        ));
    }
    let is_scan = verdict.is_scan;
    if is_scan {
        notes.push("That band is the worst of the scan, and its intervals do not allow for being picked.".into());
    }

    let in_figures =
        |condition: &&Condition| !is_scan || condition.edges == Edges::None || condition.layers == worst.layers;
    let shown: Vec<&Condition> = outcome.conditions.iter().filter(in_figures).collect();
    let mut figures = if is_scan { scans(saved, others) } else { Vec::new() };
    figures.push(margin_figure(saved, &shown));
    figures.push(accuracy_figure(saved, &shown, chance));
    let leaking = std::iter::once(worst).chain(others).find(|condition| condition.leak.is_some());
    let cautions = leaking.and_then(leak_caution).into_iter().collect();
    Page { answer, cautions, notes, tables: tables(outcome), figures, ..Page::default() }
}

/// Says what a cut does in the blocks that have the delta rule, and what it lets through.
fn leak_caution(condition: &Condition) -> Option<String> {
    let Leak { blocks, reach, edges, bypassed } = condition.leak?;
    Some(format!(
        "Cuts in blocks with the delta rule leak, so a small loss there does not show that the edges are unneeded. Cutting {} \
         sets signed weights to 0, with no renormalising, in {}. But a convolution mixes each token into the next {reach}, so \
         the last {reach} tokens before an uncut one can still be read, and in a line those usually include its pointer. That \
         bypasses {bypassed} of the {edges} cut edges. A cut token's key and decay also still change the weights on earlier tokens.",
        name(condition),
        counted(blocks, "such block"),
    ))
}

/// Notes on the margin and accuracy under each condition that is comparable with the worst one.
fn beside(worst: &Condition, others: &[Condition]) -> Vec<String> {
    let comparable = others
        .iter()
        .filter(|other| !std::ptr::eq(*other, worst) && (other.layers == worst.layers || !other.parts().is_empty()));
    let (random, named): (Vec<&Condition>, Vec<&Condition>) = comparable.partition(|other| other.random);
    let leaves = |other: &Condition| {
        let role = if other.is_control() { ", a control for `parent`," } else { "" };
        format!(
            "{} {}{role} leaves a margin of {:.2} ({}) and {} ({}).",
            verb(other),
            name(other),
            other.margin.value,
            margin_change(other),
            percent(accuracy(other)),
            points(other.overall.difference)
        )
    };
    let mut notes: Vec<String> = named.into_iter().map(leaves).collect();
    if !random.is_empty() {
        // Report the random control that comes nearest to the tested heads' effect.
        let is_gain = worst.margin_difference.value > 0.0;
        let nearest = |figure: fn(&Condition) -> f64| {
            random.iter().map(|other| figure(other)).reduce(if is_gain { f64::max } else { f64::min }).unwrap_or(0.0)
        };
        notes.push(format!(
            "Zeroing as many random {} instead, in {}, leaves a margin of {:.2} or {side}, and {} or {side}.",
            if random[0].mlps.is_empty() && random[0].neurons.is_empty() { "heads" } else { "others" },
            counted(random.len(), "draw"),
            nearest(|other| other.margin.value),
            percent(nearest(accuracy)),
            side = if is_gain { "less" } else { "more" }
        ));
    }
    notes
}

fn tables(Outcome { conditions }: &Outcome) -> Vec<Table> {
    // The uncut run comes first, and has no difference to show.
    let accuracies = |index: usize, Change { accuracy, difference }: &Change| {
        let [value, low, high] = [difference.value, difference.low, difference.high].map(|x| (index > 0).then_some(x));
        row![name(&conditions[index]), accuracy.depth, accuracy.n, accuracy.choice, value, low, high]
    };
    let overall = conditions.iter().enumerate().map(|(index, condition)| {
        let ends = interval(condition, condition.margin);
        let margins = row![condition.margin.value, ends.map(|ends| ends[0]), ends.map(|ends| ends[1])];
        [accuracies(index, &condition.overall), margins].concat()
    });
    let by_depth = (conditions.iter().enumerate())
        .flat_map(|(index, condition)| condition.depths.iter().map(move |change| accuracies(index, change)));
    let header = "condition, depth, n, choice, difference, low, high";
    vec![
        Table::new("ablate", Shown::Everywhere, &format!("{header}, margin, margin_low, margin_high"), overall),
        Table::new("depths", Shown::OnPage, header, by_depth),
    ]
}

/// One marker for each condition, side by side.
fn side_by_side(conditions: &[&Condition], y_label: &str, point: impl Fn(f64, &Condition) -> Point) -> Chart {
    let marker = |(look, condition): (usize, &&Condition)| {
        Series::new(name(condition), look, Style::Scatter, [point(look as f64, condition)])
    };
    let series = conditions.iter().enumerate().map(marker).collect();
    Chart { series, x_ticks: Ticks::Unnamed(conditions.len()), ..Chart::new("condition", y_label) }
}

fn margin_figure(saved: &Saved, conditions: &[&Condition]) -> Figure {
    let point =
        |x, condition: &Condition| Point::new(x, condition.margin.value).within(interval(condition, condition.margin));
    let chart = Chart { y_span: vec![0.0], ..side_by_side(conditions, "mean margin", point) };
    let caption = "The mean margin under each condition, with its 95% interval over programs.";
    Figure::new("margin", &format!("Margins of {}", saved.subject()), caption, chart)
}

fn accuracy_figure(saved: &Saved, conditions: &[&Condition], chance: f64) -> Figure {
    let has_depths = conditions.iter().flat_map(|c| &c.depths).all(|change| change.accuracy.depth.is_some());
    let mut caption = "Choice accuracy under each condition, with 95% Wilson intervals.".to_owned();
    let mut chart = Chart::new("depth", "choice accuracy");
    if has_depths {
        caption += " Controls are dashed.";
        for (look, condition) in conditions.iter().enumerate() {
            let depths: Vec<_> = condition.depths.iter().map(|change| change.accuracy.clone()).collect();
            let style = if condition.is_control() { Style::Dashed } else { Style::Solid };
            chart.series.push(series(&name(condition), look, style, &depths, Metric::Choice));
        }
    } else {
        let point = |x, c: &Condition| Point::new(x, accuracy(c)).within(c.overall.accuracy.choice_interval);
        chart = side_by_side(conditions, "choice accuracy", point);
    }
    chart.y_span = vec![0.0, 1.0];
    chart.rules.push((Rule::Horizontal(chance), "chance".into()));
    Figure::new("ablate", &format!("Ablation of {}", saved.subject()), &caption, chart)
}

fn scans(saved: &Saved, conditions: &[Condition]) -> Vec<Figure> {
    let width = conditions.first().map_or(0, |band| band.layers[1].saturating_sub(band.layers[0]));
    let title = format!("Cutting {} at a time in {}", counted(width, "block"), saved.subject());
    let mut caption = "The change from the uncut run over all depths, with paired 95% intervals.".to_owned();
    if let Some(rule) = &saved.run.model.delta_rule {
        caption += &format!(
            " Cuts leak in blocks {}, which have the delta rule, so bands differ in more than their place.",
            ranges(&rule.layers)
        );
    }
    let scan = |name: &str, y_label: &str, change: fn(&Condition) -> Estimate| {
        let mut chart = Chart::new("first block of the band", y_label);
        chart.rules.push((Rule::Horizontal(0.0), "uncut".into()));
        let kinds = conditions.chunk_by(|a, b| a.edges == b.edges).filter(|bands| bands[0].edges != Edges::None);
        for (look, bands) in (1..).zip(kinds) {
            let point = |band: &Condition| {
                Point::new(band.layers[0] as f64, change(band).value).within(interval(band, change(band)))
            };
            chart.series.push(Series::new(bands[0].edges.name(), look, Style::Solid, bands.iter().map(point)));
        }
        Figure::new(name, &title, &caption, chart)
    };
    vec![
        scan("scan", "change in choice accuracy", |band| band.overall.difference),
        scan("scan-margin", "change in mean margin", |band| band.margin_difference),
    ]
}
