//! Accuracy on `rhm` against the number of demonstrations: of one training, or of an arm's seeds.

use super::{Outcome, Settings};
use crate::error::setting;
use crate::experiments::lab::arms::{Arm, BARS, Spread, table};
use crate::experiments::lab::demonstrations::Test;
use crate::figures::{Chart, Figure, Page, Series, Shown, Style, Table, row};
use crate::settings::distinct;

const NAME: &str = "demonstrations";

/// Each seed with its tests. All seeds have the same conditions and numbers of demonstrations.
type Seeds<'a> = [(u64, &'a [Test])];

/// An arm's label, and its seeds.
type Measured<'a> = (String, Vec<(u64, &'a [Test])>);

fn spread(seeds: &Seeds, index: usize, figure: fn(&Test) -> f64) -> Spread {
    Spread(seeds.iter().filter_map(|(seed, tests)| Some((*seed, figure(tests.get(index)?)))).collect())
}

fn accuracy(test: &Test) -> f64 {
    test.score.token_accuracy
}

fn figure(arms: &[Measured]) -> Option<Figure> {
    let series = |label: String, look: usize, style: Style, seeds: &Seeds, condition: &str, figure| {
        let own = seeds[0].1.iter().enumerate().filter(|(_, test)| test.condition == condition);
        let points = own.filter_map(|(index, test)| spread(seeds, index, figure).at(test.demonstrations as f64));
        Series::new(label, look, style, points)
    };
    let (_, first) = arms.first()?;
    let conditions = distinct(first[0].1.iter().map(|test| test.condition.as_str()));
    let mut chart = Chart::of_shares("demonstrations", "share of last tokens right");
    for (look, (arm, seeds)) in arms.iter().enumerate() {
        for (condition, style) in conditions.iter().zip([Style::Dashed, Style::Solid]) {
            chart.series.push(series(format!("{arm}: {condition}"), look, style, seeds, condition, accuracy));
        }
    }
    let new = conditions.last()?;
    // Arms with the same task size and seeds are tested on the same new grammars, so they share one lookup curve.
    let mut drawn = Vec::new();
    for (arm, seeds) in arms {
        let tests = seeds.iter().flat_map(|(_, tests)| *tests).filter(|test| test.condition == *new);
        let lookups: Vec<f64> = tests.map(|test| test.lookup).collect();
        if !drawn.contains(&lookups) {
            let label = if drawn.is_empty() { format!("lookup: {new}") } else { format!("lookup for {arm}: {new}") };
            chart.series.push(series(label, arms.len() + drawn.len(), Style::Solid, seeds, new, |test| test.lookup));
            drawn.push(lookups);
        }
    }
    let caption =
        format!("The lookup guesses the commonest ending of the row's earlier pairs that begin alike. {BARS}");
    Some(Figure::new(NAME, "Accuracy against the number of demonstrations", &caption, chart))
}

pub(crate) fn add_one(page: &mut Page, settings: &Settings, outcome: &Outcome) {
    let tests = &outcome.by_demonstrations[..];
    if tests.is_empty() {
        return;
    }
    let rows = tests.iter().map(|test| row![&*test.condition, test.demonstrations, accuracy(test), test.lookup]);
    page.tables.push(Table::new(NAME, Shown::Everywhere, "condition, demonstrations, token_accuracy, lookup", rows));
    page.figures.extend(figure(&[("model".into(), vec![(settings.of_task.seed, tests)])]));
    if settings.of_task.grammars.is_none_or(|grammars| grammars == 1) {
        page.notes.push(format!(
            "With one grammar to learn, it has no use for demonstrations; {} gives it more.",
            setting("grammars")
        ));
    }
}

pub(crate) fn add_arms(page: &mut Page, arms: &[Arm<Outcome>]) {
    let mut measured = Vec::new();
    for arm in arms {
        let seeds = arm.runs.iter().map(|(saved, outcome)| (saved.run.seed, &outcome.by_demonstrations[..]));
        let seeds: Vec<_> = seeds.filter(|(_, tests)| !tests.is_empty()).collect();
        if !seeds.is_empty() {
            measured.push((arm.label(&[]), seeds));
        }
    }
    let mut rows = Vec::new();
    for (arm, seeds) in &measured {
        for (index, Test { condition, demonstrations, .. }) in seeds[0].1.iter().enumerate() {
            let name = format!("{condition} after {demonstrations}");
            rows.push((arm.clone(), name.clone(), spread(seeds, index, accuracy)));
            rows.push((arm.clone(), format!("{name}, by lookup"), spread(seeds, index, |test| test.lookup)));
        }
    }
    page.tables.extend(table(NAME, rows));
    page.figures.extend(figure(&measured));
}
