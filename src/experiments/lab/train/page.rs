//! The page of `lab train`.

use super::{Outcome, Settings, Test, demonstrations_page};
use crate::error::{set_to, setting};
use crate::experiments::lab::graft::Embeddings;
use crate::experiments::lab::net::Part;
use crate::experiments::lab::pace::History;
use crate::figures::{Chart, Figure, Page, Point, Series, Shown, Style, Table, counted, listed, row};
use crate::saved::Saved;
use crate::stats::mean;

pub(crate) const WHOLE_ROWS: &str = "On `rhm` the loss is over a row's every token, and accuracy is of its last. \
    So the loss can hide a gap between the conditions.";

/// What became of the embeddings of the model that a run started from, where that may surprise.
fn embeddings_note(settings: &Settings, is_new_vocabulary: bool) -> Option<String> {
    Some(match (is_new_vocabulary, settings.embeddings) {
        (true, Embeddings::Mean | Embeddings::MeanTokens) if settings.freeze.contains(&Part::Embeddings) => {
            "Its tokens' embeddings all became the old mean and were frozen, so it cannot tell tokens apart.".into()
        }
        (true, Embeddings::Mean) => {
            format!("The vocabulary is not that of {}, so every embedding started as the old mean.", setting("from"))
        }
        (false, Embeddings::Random) => format!(
            "The vocabulary is that of {}, so its embeddings were kept; `lab graft` makes fresh ones.",
            setting("from")
        ),
        _ => return None,
    })
}

/// The run's sentence, from its `last` tests. Only `rhm` has several conditions, and it scores one token of each row.
fn answer(task: &str, steps: usize, last: &[&Test]) -> String {
    let start = format!("After {} on `{task}`, the model gets", counted(steps, "step"));
    match last {
        [] => String::new(),
        [Test { score, .. }] => {
            let [tokens, answers] = [score.token_accuracy, score.answer_accuracy].map(|share| 100.0 * share);
            format!("{start} {tokens:.1}% of tokens and {answers:.1}% of whole answers right.")
        }
        conditions => {
            let share = |test: &&Test| format!("{:.1}% for {}", 100.0 * test.score.token_accuracy, test.condition);
            format!("{start} these shares of last tokens right: {}.", listed(conditions.iter().map(share)))
        }
    }
}

pub(crate) fn page(settings: &Settings, saved: &Saved, outcome: &Outcome) -> Page {
    let Outcome { tests, history, weights, checkpoints, new_vocabulary, .. } = outcome;
    let History { log, validations } = history;
    let task = settings.task.to_string();
    let last: Vec<&Test> = tests.iter().filter(|test| test.step == log.len()).collect();
    let answer = answer(&task, log.len(), &last);
    let mut notes = vec![format!("It has {weights} weights, and {} opens it.", set_to("model", &saved.run.model.id))];
    notes.extend(new_vocabulary.and_then(|is_new| embeddings_note(settings, is_new)));
    if let Some((reached, full)) =
        log.last().map(|step| step.stage.length).zip(settings.of_task.length).filter(|(reached, full)| reached < full)
    {
        notes.push(format!("The curriculum got only to length {reached}, and the test is at the full {full}."));
    }
    if let Some(every) = settings.validate_every.filter(|_| validations.is_empty()) {
        notes.push(format!(
            "No validation was reached, since there is one every {every} steps; only they move a curriculum on."
        ));
    }
    if let Some(words) = log.last().and_then(|step| step.stage.words).filter(|_| task == "rhm") {
        notes.push(format!("The curriculum got only to drills on {words} symbols, so no grammar was trained on."));
    }
    if task == "rhm" {
        notes.push(WHOLE_ROWS.into());
    }
    if let Some(patience) = settings.patience.filter(|_| log.len() < settings.steps) {
        notes.push(format!("It stopped early, since {} in a row brought no gain.", counted(patience, "validation")));
    }
    if let Some(loops) = saved.run.model.loops {
        notes.push(format!(
            "It is tested with {loops}; in other commands, {} gives it another number.",
            setting("loops")
        ));
    }
    notes.extend(
        checkpoints.first().map(|first| {
            format!("{} were saved on the way, from {first} on.", counted(checkpoints.len(), "checkpoint"))
        }),
    );

    let line = |test: &Test| {
        row![test.step, &*test.condition, test.score.loss, test.score.token_accuracy, test.score.answer_accuracy]
    };
    let header = "step, condition, loss, token_accuracy, answer_accuracy";
    let steps = log
        .iter()
        .map(|step| row![step.step, step.stage.length, step.score.loss, step.score.token_accuracy, step.grad_norm]);
    let mut tables = vec![
        Table::new("final", Shown::Everywhere, header, last.iter().map(|test| line(test))),
        Table::new("tests", Shown::OnPage, header, tests.iter().map(line)),
        Table::new("log", Shown::OnPage, "step, length, loss, token_accuracy, grad_norm", steps),
    ];
    let validated =
        validations.iter().map(|own| row![own.step, own.stage.length, own.score.loss, own.score.token_accuracy]);
    if !validations.is_empty() {
        tables.push(Table::new("validations", Shown::OnPage, "step, length, loss, token_accuracy", validated));
    }

    let figure =
        |name: &str, label: &str, mut chart: Chart, value: fn(&crate::experiments::lab::score::Score) -> f64| {
            let windows = log.chunks(log.len().div_ceil(200).max(1));
            let points = windows.map(|steps| {
                Point::new(steps[steps.len() - 1].step as f64, mean(steps.iter().map(|step| value(&step.score))))
            });
            chart.series.push(Series::new("training, at the curriculum's length", 0, Style::Solid, points));
            for (look, test) in (1..).zip(&last) {
                let points = tests
                    .iter()
                    .filter(|other| other.condition == test.condition)
                    .map(|test| Point::new(test.step as f64, value(&test.score)));
                chart.series.push(Series::new(&*test.condition, look, Style::Dashed, points));
            }
            Figure::new(
                name,
                &format!("{label} on {task}"),
                "Every test is on the same samples, at the task's full length.",
                chart,
            )
        };
    let loss = if task == "rhm" { "Loss over whole rows" } else { "Loss" };
    let figures = vec![
        figure("loss", loss, Chart { y_span: vec![0.0], ..Chart::new("step", "loss") }, |score| score.loss),
        figure("accuracy", "Accuracy", Chart::of_shares("step", "share of tokens right"), |score| score.token_accuracy),
    ];
    let mut page = Page { answer, notes, tables, figures, ..Page::default() };
    demonstrations_page::add_one(&mut page, settings, outcome);
    page
}
