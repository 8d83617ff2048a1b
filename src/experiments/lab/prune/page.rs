//! The page of `lab prune`, and its part in a comparison.

use super::{Head, Outcome, Test, Verdict};
use crate::error::setting;
use crate::experiments::lab::arms::{Arm, Spread, table};
use crate::figures::{Chart, Figure, Heatmap, Page, Panel, Scale, Series, Shown, Style, Table, Ticks, counted, row};
use crate::stats::{deviation, mean};

pub(super) const KEPT: [&str; 4] = ["all heads", "the found heads", "random heads", "the other heads"];
const TITLE: &str = "Loss with only some heads";

/// A test's losses, in the order of [`KEPT`].
pub(super) fn losses(test: &Test) -> [f64; 4] {
    [test.whole, test.found, mean(test.random.iter().copied()), test.complement]
}

fn chart(series: impl Iterator<Item = Series>) -> Chart {
    Chart {
        x_ticks: Ticks::Named(KEPT.map(String::from).into()),
        series: series.collect(),
        ..Chart::new("what is not replaced by its mean", "rise in loss")
    }
}

pub(crate) fn page(Outcome { heads, log, tests }: &Outcome, verdict: &Verdict) -> Page {
    let kept = heads.iter().filter(|head| head.kept).count();
    let mut sentences = tests.iter().zip(&verdict.random_sets_as_good).rev().map(|(test, as_good)| {
        let ([whole, found, random, other], sets) = (losses(test), counted(test.random.len(), "random set"));
        format!(
            "With only the {kept} found heads of {}, the loss of {} on `{}` goes from {whole:.3} to {found:.3}. With the \
             others it is {other:.3}, and with {sets} {random:.3} on average; {as_good} of those do as well as the found one.",
            heads.len(),
            test.model,
            test.task
        )
    });
    let mut page = Page { answer: sentences.next().unwrap_or_default(), notes: sentences.collect(), ..Page::default() };
    let by_block = |heads: &[Head]| heads.iter().all(|head| head.kept == heads[0].kept);
    page.notes.extend(
        heads
            .chunk_by(|a, b| a.block == b.block)
            .all(by_block)
            .then(|| "The found heads are whole blocks, so the test compares blocks as much as heads.".into()),
    );
    let undecided = verdict.undecided;
    page.notes.extend((undecided > 0).then(|| {
        format!(
            "The gates did not settle on {kept} heads: {undecided} kept or dropped only by rank. More {} may help.",
            setting("steps")
        )
    }));

    let summary = tests.iter().map(|test| {
        let [whole, found, random, other] = losses(test);
        row![&*test.model, test.task.to_string(), whole, found, random, deviation(&test.random), other]
    });
    let gates = heads.iter().map(|head| row![head.block, head.head, head.open, head.kept]);
    page.tables.extend([
        Table::new(
            "losses",
            Shown::Everywhere,
            "model, task, whole, found, random, random_deviation, complement",
            summary,
        ),
        Table::new("heads", Shown::OnPage, "block, head, open, kept", gates),
        Table::new(
            "log",
            Shown::OnPage,
            "step, divergence, open",
            log.iter().map(|s| row![s.step, s.divergence, s.open]),
        ),
    ]);

    let series = tests.iter().enumerate().map(|(look, test)| {
        let each = [&[test.whole][..], &[test.found], &test.random, &[test.complement]];
        let point = |(x, losses): (u8, &[f64])| {
            Spread(losses.iter().map(|&loss| (0, loss - test.whole)).collect()).at(x.into())
        };
        Series::new(
            format!("{}, on {}", test.model, test.task),
            look,
            Style::Scatter,
            (0..).zip(each).filter_map(point),
        )
    });
    page.figures.push(Figure::new("pruning", TITLE, "A bar is the range of the random sets.", chart(series)));
    let blocks: Vec<_> = heads.chunk_by(|a, b| a.block == b.block).collect();
    let panel = Panel {
        texts: blocks
            .iter()
            .map(|heads| heads.iter().map(|head| if head.kept { "kept" } else { "" }.into()).collect())
            .collect(),
        ..Panel::new("", blocks.iter().map(|heads| heads.iter().map(|head| Some(head.open)).collect()).collect())
    };
    let rows = crate::experiments::pages::numbered(0, blocks.len());
    let heatmap = Heatmap::by_layer("block", rows, vec![panel], Scale::Sequential(0.0, 1.0), "chance of being open");
    let caption = "The heads whose gates are likeliest to be open are kept.";
    page.figures.push(Figure::new(
        "gates",
        "The trained gates",
        caption,
        Heatmap { x_label: "head".into(), ..heatmap },
    ));
    page
}

pub(crate) fn add_arms(page: &mut Page, arms: &[Arm<Outcome>]) {
    let mut rows = Vec::new();
    let mut series = Vec::new();
    for (look, arm) in arms.iter().enumerate() {
        let tests = &arm.runs[0].1.tests;
        for (index, test) in tests.iter().enumerate() {
            let of = |figure: &dyn Fn([f64; 4]) -> f64| {
                arm.spread(|outcome| outcome.tests.get(index).map(losses).map(figure))
            };
            let label = format!("{}, on {}", arm.label(&[]), test.task);
            rows.extend(
                (0..4).map(|kept| (label.clone(), format!("loss with {}", KEPT[kept]), of(&|losses| losses[kept]))),
            );
            if index + 1 == tests.len() {
                let rises = (0..4).filter_map(|kept| of(&|losses| losses[kept] - losses[0]).at(kept as f64));
                series.push(Series::new(&*label, look, Style::Scatter, rises));
                let holds = of(&|[_, found, random, other]| f64::from(found < random && random < other)).0;
                let count = holds.iter().map(|&(_, holds)| holds).sum::<f64>();
                let seeds = counted(holds.len(), "seed");
                let lead = of(&|[_, found, random, _]| random - found).text(3);
                page.notes.push(format!("In {label}, the losses rank found < random < other heads in {count} of {seeds}; the found ones lead the random by {lead}."));
            }
        }
    }
    page.tables.extend(table("pruning", rows));
    let caption = "A marker is the mean of the seeds, and a bar their range.";
    page.figures.extend((!arms.is_empty()).then(|| Figure::new("pruning", TITLE, caption, chart(series.into_iter()))));
}
