//! Accuracy on `rhm` against the number of demonstrations: of one training, or of an arm's seeds.

use super::{Outcome, Settings};
use crate::error::setting;
use crate::experiments::lab::arms::{Arm, BARS, Spread, of_arm, table};
use crate::experiments::lab::demonstrations::Test;
use crate::figures::{Chart, Figure, Page, Series, Shown, Style, Table, row};
use crate::settings::distinct;

const NAME: &str = "demonstrations";

/// Each seed with its tests. All seeds have the same conditions and numbers of demonstrations.
type Seeds<'a> = [(u64, &'a [Test])];

fn spread(seeds: &Seeds, index: usize, figure: fn(&Test) -> f64) -> Spread {
    Spread(seeds.iter().filter_map(|(seed, tests)| Some((*seed, figure(tests.get(index)?)))).collect())
}

fn accuracy(test: &Test) -> f64 {
    test.score.token_accuracy
}

fn lookup(test: &Test) -> f64 {
    test.lookup
}

/// One arm's figure, with a colour for each condition.
fn figure(seeds: &Seeds) -> Figure {
    let tests = seeds[0].1;
    let mut chart = Chart::of_shares("demonstrations", "share of last tokens right");
    for (look, condition) in distinct(tests.iter().map(|test| test.condition.as_str())).into_iter().enumerate() {
        let points = |figure: fn(&Test) -> f64| {
            let own = tests.iter().enumerate().filter(move |(_, test)| test.condition == condition);
            own.filter_map(move |(index, test)| spread(seeds, index, figure).at(test.demonstrations as f64))
        };
        chart.series.push(Series::new(condition, look, Style::Solid, points(accuracy)));
        chart.series.push(Series::new(format!("{condition}, by lookup"), look, Style::Dashed, points(lookup)));
    }
    let caption =
        format!("The lookup guesses the commonest ending of the row's earlier pairs that begin alike. {BARS}");
    Figure::new(NAME, "Accuracy against the number of demonstrations", &caption, chart)
}

pub(crate) fn add_one(page: &mut Page, settings: &Settings, outcome: &Outcome) {
    let tests = &outcome.by_demonstrations[..];
    if tests.is_empty() {
        return;
    }
    let rows = tests.iter().map(|test| row![&*test.condition, test.demonstrations, accuracy(test), test.lookup]);
    page.tables.push(Table::new(NAME, Shown::Everywhere, "condition, demonstrations, token_accuracy, lookup", rows));
    page.figures.push(figure(&[(settings.of_task.seed, tests)]));
    if settings.of_task.grammars.is_none_or(|grammars| grammars == 1) {
        page.notes.push(format!(
            "With one grammar to learn, it has little use for demonstrations; {} gives it more.",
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
            rows.push((arm.clone(), format!("{name}, by lookup"), spread(seeds, index, lookup)));
        }
    }
    page.tables.extend(table(NAME, rows));
    for (number, (arm, seeds)) in (1..).zip(&measured) {
        page.figures.push(of_arm(figure(seeds), number, arm));
    }
}
