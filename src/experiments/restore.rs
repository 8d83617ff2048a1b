//! The one sweep under `patch`, `trace` and `cutoff`: run the corrupt prompt with one activation restored from the
//! clean run, and see how much of the margin comes back.
//!
//! ```text
//! margin = log p(answer) − log p(foil)
//! effect = (restored margin − corrupt margin) / (clean margin − corrupt margin)
//! ```

use serde::{Deserialize, Serialize};

use super::contrast::Contrast;
use super::scoring::Asked;
use super::{Question, Subject};
use crate::Result;
use crate::engine::{Batch, Edit, Read, Results, Run, SiteKind};

/// Margins closer than this are equal: the difference is within the rounding of f32 logits.
pub(super) const EQUAL_MARGINS: f32 = 1e-4;

/// What a margin is made of. With lists, p is the sum over the list.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub(crate) enum MarginKind {
    /// log p(answer) − log p(foil)
    #[default]
    Margin,
    /// p(answer) − p(foil)
    Probability,
}

/// What one run restores.
pub(super) enum Column {
    /// At all the prompt's positions.
    Head(usize),
    /// Positions of the clean prompt, together.
    Tokens(Vec<usize>),
}

/// What restoring did to one pair.
pub(super) struct Restored {
    pub clean_margin: f32,
    pub corrupt_margin: f32,
    /// The clean margin less the corrupt one.
    pub change: f32,
    /// `[layer][column]`.
    pub effect: Vec<Vec<f32>>,
}

/// One layer of one pair.
#[derive(Serialize, Deserialize)]
struct Margins {
    clean: f32,
    corrupt: f32,
    /// For each column.
    restored: Vec<f32>,
}

/// The edit for one cell of a grid, or `None` where clean and corrupt run agree, so that the effect is 0.
fn edit(pair: &Contrast, kind: SiteKind, layer: usize, column: &Column, clean: Run) -> Option<Edit> {
    let alignment = &pair.alignment;
    let (head, positions) = match column {
        Column::Head(head) => (Some(*head), (0..pair.clean.ids.len()).collect()),
        Column::Tokens(positions) => (None, positions.clone()),
    };
    // An embedding knows only its own token and position.
    let is_embedding = kind == SiteKind::Resid && layer == 0 && pair.is_even();
    let can_differ = |position: &usize| {
        if is_embedding { alignment.changed.contains(position) } else { *position >= alignment.start }
    };
    let targets: Vec<usize> =
        positions.into_iter().filter(can_differ).filter_map(|position| alignment.matches[position]).collect();
    (!targets.is_empty()).then(|| Edit::replace_shifted(kind.at(layer), head, targets, clean, alignment.shift))
}

enum AskedMargin<'a> {
    /// Between single tokens, their logits are enough.
    Logits(Read<Vec<f32>>),
    Logprobs(Asked<'a>),
}

impl MarginKind {
    fn ask<'a>(self, batch: &mut Batch, run: Run, question: &'a Question) -> Result<AskedMargin<'a>> {
        if self == Self::Margin && question.answers.iter().all(|answer| answer.len() == 1) {
            return Ok(AskedMargin::Logits(batch.logits(run, question.ids.len() - 1, &question.answers.concat())?));
        }
        question.ask(batch, run).map(AskedMargin::Logprobs)
    }

    /// The first `right` scores are of answers, and the rest of foils.
    fn margin(self, scored: &AskedMargin, right: usize, results: &Results) -> Result<f32> {
        let scores = match scored {
            AskedMargin::Logits(read) => results.get(*read)?.clone(),
            AskedMargin::Logprobs(asked) => asked.scores(results)?.logprobs,
        };
        let (answers, foils) = scores.split_at(right);
        Ok(match self {
            Self::Margin => log_sum_exp(answers) - log_sum_exp(foils),
            Self::Probability => log_sum_exp(answers).exp() - log_sum_exp(foils).exp(),
        })
    }
}

fn log_sum_exp(scores: &[f32]) -> f32 {
    let largest = scores.iter().copied().fold(f32::MIN, f32::max);
    largest + scores.iter().map(|score| (score - largest).exp()).sum::<f32>().ln()
}

/// Restores `kind` at every layer and each of a pair's columns. A pair whose margins are equal has no effects, and
/// gives `None`.
pub(super) fn sweep(
    subject: &Subject,
    task: &str,
    kind: SiteKind,
    metric: MarginKind,
    pairs: &[(&Contrast, Vec<Column>)],
) -> Result<Vec<Option<Restored>>> {
    let layers = kind.layers(subject.shape());
    let rows: Vec<_> = pairs.iter().flat_map(|pair| (0..layers).map(move |layer| (pair, layer))).collect();
    let rows = subject.measure(
        task,
        &rows,
        |&(_, layer)| layers - layer,
        |batch, &((pair, columns), layer)| {
            let clean = subject.prompt(batch, &pair.clean.ids)?;
            let corrupt = subject.prompt(batch, &pair.corrupt.ids)?;
            let of_clean = metric.ask(batch, clean, &pair.clean)?;
            let of_corrupt = metric.ask(batch, corrupt, &pair.corrupt)?;
            let mut cells = Vec::new();
            for column in columns {
                let restored =
                    edit(pair, kind, layer, column, clean).map(|edit| batch.branch(corrupt, [edit])).transpose()?;
                cells.push(restored.map(|run| metric.ask(batch, run, &pair.corrupt)).transpose()?);
            }
            Ok(move |results: &Results| {
                let margin = |scored: &AskedMargin| metric.margin(scored, pair.right, results);
                let restored = cells.iter().map(|cell| margin(cell.as_ref().unwrap_or(&of_corrupt)));
                Ok(Margins {
                    clean: margin(&of_clean)?,
                    corrupt: margin(&of_corrupt)?,
                    restored: restored.collect::<Result<_>>()?,
                })
            })
        },
    )?;
    let restored = rows.chunks(layers).map(|rows| {
        let clean_margin = rows[0].clean;
        let corrupt_margin = rows[0].corrupt;
        let change = clean_margin - corrupt_margin;
        // Adding 0 turns −0 into 0.
        let effects = |row: &Margins| row.restored.iter().map(|margin| (margin - row.corrupt) / change + 0.0).collect();
        let effect = rows.iter().map(effects).collect();
        (change.abs() >= EQUAL_MARGINS).then_some(Restored { clean_margin, corrupt_margin, change, effect })
    });
    Ok(restored.collect())
}
