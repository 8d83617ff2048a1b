//! The pages of the lab's commands.

use std::collections::BTreeMap;

use crate::lab::inspect::{self, Statistics};
use crate::lab::{graft, train};
use crate::report::figure::{Chart, Figure, Point, Series, Style};
use crate::report::text::{counted, listed};
use crate::report::{Cell, Page, Saved, Shown, Table, row};
use crate::stats::mean;

pub(super) fn train(saved: &Saved, train::Outcome { tests, log, weights, checkpoints }: &train::Outcome) -> Page {
    let task = saved.setting::<String>("task").unwrap_or_default();
    let last: Vec<&train::Test> = tests.iter().filter(|test| test.step == log.len()).collect();
    let answer = last.first().map_or(String::new(), |test| {
        let (steps, [tokens, answers]) = (
            counted(log.len(), "step"),
            [test.score.token_accuracy, test.score.answer_accuracy].map(|share| 100.0 * share),
        );
        format!(
            "After {steps} on `{task}`, the model gets {tokens:.1}% of tokens and {answers:.1}% of whole answers right."
        )
    });
    let mut notes = vec![format!("It has {weights} weights, and --model {} opens it.", saved.run.model.id)];
    if let Some((reached, full)) = log
        .last()
        .map(|step| step.length)
        .zip(saved.setting::<usize>("length"))
        .filter(|(reached, full)| reached < full)
    {
        notes.push(format!("The curriculum got only to length {reached}, and the test is at the full {full}."));
    }
    notes.extend(
        checkpoints.first().map(|first| {
            format!("{} were saved on the way, from {first} on.", counted(checkpoints.len(), "checkpoint"))
        }),
    );

    let line = |test: &train::Test| {
        row![test.step, &*test.condition, test.score.loss, test.score.token_accuracy, test.score.answer_accuracy]
    };
    let header = "step, condition, loss, token_accuracy, answer_accuracy";
    let steps =
        log.iter().map(|step| row![step.step, step.length, step.score.loss, step.score.token_accuracy, step.grad_norm]);
    let tables = vec![
        Table::new("final", Shown::Everywhere, header, last.iter().map(|test| line(test))),
        Table::new("tests", Shown::OnPage, header, tests.iter().map(line)),
        Table::new("log", Shown::OnPage, "step, length, loss, token_accuracy, grad_norm", steps),
    ];

    let figure = |name: &str, label: &str, mut chart: Chart, value: fn(&train::Score) -> f64| {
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
    let figures = vec![
        figure("loss", "Loss", Chart { y_span: vec![0.0], ..Chart::new("step", "loss") }, |score| score.loss),
        figure("accuracy", "Accuracy", Chart::of_shares("step", "share of tokens right"), |score| score.token_accuracy),
    ];
    Page { answer, notes, tables, figures, ..Page::default() }
}

pub(super) fn graft(saved: &Saved, outcome: &graft::Outcome) -> Page {
    let mut counts = BTreeMap::<Option<&String>, usize>::new();
    outcome.tensors.iter().for_each(|tensor| *counts.entry(tensor.donor.as_ref()).or_default() += 1);
    let source = |(donor, count): (Option<&String>, usize)| {
        donor.map_or(format!("{count} fresh"), |donor| format!("{count} from {donor}"))
    };
    let rows = outcome.tensors.iter().map(|tensor| row![&*tensor.name, tensor.donor.as_deref().unwrap_or("fresh")]);
    Page {
        answer: format!(
            "{} has {} tensors: {}.",
            saved.run.model.id,
            outcome.tensors.len(),
            listed(counts.into_iter().rev().map(source))
        ),
        tables: vec![Table::new("tensors", Shown::OnPage, "tensor, source", rows)],
        ..Page::default()
    }
}

type Measure = fn(&Statistics) -> f64;

pub(super) fn inspect(inspect::Outcome { models }: &inspect::Outcome) -> Page {
    let measures: [(&str, &str, Measure); 2] =
        [("condensation", "condensation", |m| m.condensation), ("rank", "stable rank", |m| m.stable_rank)];
    let attention = |model: &inspect::Inspected, block: Option<usize>, value: Measure| {
        let chosen = model
            .matrices
            .iter()
            .filter(|m| m.name.contains("attn") && block.is_none_or(|block| m.block == Some(block)));
        mean(chosen.map(value))
    };
    let summary = models
        .iter()
        .map(|model| row![&*model.model, attention(model, None, measures[0].2), attention(model, None, measures[1].2)]);
    let all = models.iter().flat_map(|model| {
        model.matrices.iter().map(|m| {
            row![&*model.model, &*m.name, m.block, Cell::Number(m.rms, 4), m.condensation, m.stable_rank, m.top_share]
        })
    });
    let tables = vec![
        Table::new("attention", Shown::Everywhere, "model, condensation, stable_rank", summary),
        Table::new("matrices", Shown::OnPage, "model, tensor, block, rms, condensation, stable_rank, top_share", all),
    ];
    let figures = measures.map(|(name, label, value)| {
        let mut chart = Chart { y_span: vec![0.0], ..Chart::new("block", label) };
        for (look, model) in models.iter().enumerate() {
            let blocks: std::collections::BTreeSet<usize> = model.matrices.iter().filter_map(|m| m.block).collect();
            let points = blocks.into_iter().map(|block| Point::new(block as f64, attention(model, Some(block), value)));
            chart.series.push(Series::new(&*model.model, look, Style::Solid, points));
        }
        Figure::new(
            name,
            &format!("The attention matrices' {label}"),
            "The mean over each block's attention matrices.",
            chart,
        )
    });
    let answer = models.last().map_or(String::new(), |model| {
        let [condensation, rank] = measures.map(|(.., value)| attention(model, None, value));
        format!("The attention matrices of {} have a mean condensation of {condensation:.3} and a mean stable rank of {rank:.1}.", model.model)
    });
    Page { answer, tables, figures: figures.into(), ..Page::default() }
}
