//! Activation patching for `patch`, `trace` and `cutoff`: run one prompt of a pair with an activation from the other
//! (the *donor*), and see how far the margin moves. For single tokens, the margin is the logit difference.
//!
//! ```text
//! margin = log p(answer) − log p(foil)
//! effect = (patched margin − that prompt's own margin) / (clean margin − corrupt margin)
//! ```

use serde::{Deserialize, Serialize};
use strum::{EnumMessage, VariantArray};

use super::contrast::Contrast;
use super::scoring::Asked;
use super::{Question, Subject};
use crate::Result;
use crate::checkpoint::Architecture;
use crate::engine::{Batch, Edit, Read, Results, Run, Site, SiteKind};
use crate::experiments::scoring::ask_question;
use crate::settings::choices;

/// Margins closer than this are equal: the difference is within the rounding of f32 logits.
pub(super) const EQUAL_MARGINS: f32 = 1e-4;

/// A strip's runs have at most this many tokens in all, so that a batch of one strip is small.
const STRIP_TOKENS: usize = 65_536;

choices!(MarginKind, Direction);

/// How the answer is compared with the foil. For a list of answers or foils, p is the sum over the list.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize, VariantArray, EnumMessage)]
#[serde(rename_all = "lowercase")]
pub enum MarginKind {
    /// The logit difference: log p(answer) − log p(foil)
    #[default]
    Margin,
    /// The probability difference: p(answer) − p(foil)
    Probability,
}

/// Which prompt of a pair is run and patched.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize, VariantArray, EnumMessage)]
#[serde(rename_all = "lowercase")]
pub enum Direction {
    /// Denoising: run the corrupt prompt, with an activation from the clean one
    #[default]
    Restore,
    /// Noising: run the clean prompt, with an activation from the corrupt one
    Corrupt,
}

#[derive(Clone, Copy, Default)]
pub(super) struct Patching {
    pub direction: Direction,
    pub metric: MarginKind,
}

/// A row of a grid of patching effects: a site, or one head of it.
#[derive(Clone, Copy)]
pub(super) struct Line {
    pub site: Site,
    pub unit: Option<usize>,
}

/// A column of a grid of patching effects: the part of a [`Line`] that one run patches.
#[derive(Clone)]
pub(super) enum Column {
    /// A head or a neuron, at all the prompt's positions.
    Unit(usize),
    /// These positions of the clean prompt, patched together.
    Tokens(Vec<usize>),
}

/// One piece of patching work: some columns of one [`Line`], on one pair.
pub(super) struct Strip<'a> {
    pub pair: &'a Contrast,
    pub line: Line,
    pub columns: &'a [Column],
}

/// What patching did to one pair.
pub(super) struct Restored {
    pub clean_margin: f32,
    pub corrupt_margin: f32,
    /// The clean margin less the corrupt one.
    pub change: f32,
    /// The effect of each patch, `[line][column]`.
    pub effect: Vec<Vec<f32>>,
}

/// The margins measured for a [`Strip`].
#[derive(Serialize, Deserialize)]
pub(super) struct Margins {
    pub clean: f32,
    pub corrupt: f32,
    /// For each column, the patched run's margin.
    pub restored: Vec<f32>,
}

impl Direction {
    /// Orders a clean and a corrupt value as `[the patched prompt's, the donor's]`.
    pub(super) fn own_and_donor<T>(self, clean: T, corrupt: T) -> [T; 2] {
        match self {
            Self::Restore => [corrupt, clean],
            Self::Corrupt => [clean, corrupt],
        }
    }

    /// The edit that patches in the donor's activation at clean `positions` or their matches. `None` if the runs agree.
    pub(super) fn edit(
        self,
        pair: &Contrast,
        site: Site,
        unit: Option<usize>,
        positions: &[usize],
        donor: Run,
    ) -> Option<Edit> {
        let alignment = &pair.alignment;
        // An embedding depends only on its own token and position.
        let is_embedding = site == Site::Resid(0) && pair.is_even();
        let can_differ = |position: &usize| {
            if is_embedding { alignment.changed.contains(position) } else { *position >= alignment.start }
        };
        let target = |position: usize| Some(self.own_and_donor(position, alignment.matches[position]?)[0]);
        let targets: Vec<usize> = positions.iter().copied().filter(can_differ).filter_map(target).collect();
        let [shift, _] = self.own_and_donor(-alignment.shift, alignment.shift);
        let units = unit.as_ref().map(std::slice::from_ref);
        (!targets.is_empty()).then(|| Edit::replace_shifted(site, units, targets, donor, shift))
    }
}

impl Line {
    /// One line for each layer, each covering the whole site.
    pub fn each_layer(kind: SiteKind, shape: &Architecture) -> Vec<Self> {
        (0..kind.layers(shape)).map(|layer| Self { site: kind.at(layer), unit: None }).collect()
    }

    /// Whether the model has one of its cells. In a hybrid model, blocks differ in their heads and in their sites.
    pub fn has(self, column: &Column, shape: &Architecture) -> bool {
        let unit = if let Column::Unit(unit) = column { Some(*unit) } else { self.unit };
        unit.unwrap_or(0) < self.site.units(shape)
    }

    /// The unit and the clean positions of one of its cells.
    pub fn cell(self, column: &Column, pair: &Contrast) -> (Option<usize>, Vec<usize>) {
        match column {
            Column::Unit(unit) => (Some(*unit), pair.alignment.joint_positions().collect()),
            Column::Tokens(positions) => (self.unit, positions.clone()),
        }
    }
}

pub(super) enum AskedMargin<'a> {
    /// If every answer and foil is a single token, the margin needs only their logits.
    Logits(Read<Vec<f32>>),
    Logprobs(Asked<'a>),
}

impl MarginKind {
    pub(super) fn ask<'a>(self, batch: &mut Batch, run: Run, question: &'a Question) -> Result<AskedMargin<'a>> {
        if self == Self::Margin && question.answers.iter().all(|answer| answer.len() == 1) {
            return Ok(AskedMargin::Logits(batch.logits(run, question.ids.len() - 1, &question.answers.concat())?));
        }
        ask_question(batch, run, question).map(AskedMargin::Logprobs)
    }

    /// Computes the margin. The first `right` scores are those of the answers, and the rest those of the foils.
    pub(super) fn margin(self, scored: &AskedMargin, right: usize, results: &Results) -> Result<f32> {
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

impl Patching {
    /// Patches every line at each of a pair's columns. A pair whose margins are equal has no effects, and gives `None`.
    pub fn sweep(
        self,
        subject: &Subject,
        task: &str,
        lines: &[Line],
        pairs: &[(&Contrast, Vec<Column>)],
    ) -> Result<Vec<Option<Restored>>> {
        let strip_width = |pair: &Contrast| (STRIP_TOKENS / pair.clean.ids.len()).max(1);
        let mut strips = Vec::new();
        for (pair, columns) in pairs {
            for &line in lines {
                strips.extend(columns.chunks(strip_width(pair)).map(|columns| Strip { pair, line, columns }));
            }
        }
        // The journal numbers strips under the task's name, so a sweep that splits its lines needs another name.
        let task = if strips.len() == pairs.len() * lines.len() { task.into() } else { format!("{task}, in parts") };
        let margins = self.margins(subject, &task, &strips)?;

        let mut rest = margins.as_slice();
        let of_pair = |(pair, columns): &(&Contrast, Vec<Column>)| {
            let per_line = columns.len().div_ceil(strip_width(pair));
            let own = rest.split_off(..lines.len() * per_line)?;
            let (clean, corrupt) = own.first().map(|first| (first.clean, first.corrupt))?;
            let gains = own.chunks(per_line).map(|line| line.iter().flat_map(|strip| self.gains(strip)).collect());
            Restored::new(clean, corrupt, gains)
        };
        Ok(pairs.iter().map(of_pair).collect())
    }

    /// How far each column moves the margin.
    pub fn gains(self, Margins { clean, corrupt, restored }: &Margins) -> Vec<f32> {
        let [own, _] = self.direction.own_and_donor(clean, corrupt);
        restored.iter().map(|patched| patched - own).collect()
    }

    pub fn margins(self, subject: &Subject, task: &str, strips: &[Strip]) -> Result<Vec<Margins>> {
        let Self { direction, metric } = self;
        subject.measure(
            task,
            strips,
            |Strip { pair, line, columns }| {
                (subject.shape().layers + 1 - line.site.layer()) * pair.clean.ids.len() * columns.len()
            },
            |batch, &Strip { pair, line, columns }| {
                let clean = subject.prompt(batch, &pair.clean.ids)?;
                let corrupt = subject.prompt(batch, &pair.corrupt.ids)?;
                let of_clean = metric.ask(batch, clean, &pair.clean)?;
                let of_corrupt = metric.ask(batch, corrupt, &pair.corrupt)?;
                let [own, donor] = direction.own_and_donor(clean, corrupt);
                let [question, _] = direction.own_and_donor(&pair.clean, &pair.corrupt);
                let mut cells = Vec::new();
                for column in columns {
                    let (unit, positions) = line.cell(column, pair);
                    let edit = direction.edit(pair, line.site, unit, &positions, donor);
                    let edit = edit.filter(|_| line.has(column, subject.shape()));
                    let patched = edit.map(|edit| batch.branch(own, [edit])).transpose()?;
                    cells.push(patched.map(|run| metric.ask(batch, run, question)).transpose()?);
                }
                Ok(move |results: &Results| {
                    let margin = |scored: &AskedMargin| metric.margin(scored, pair.right, results);
                    let [unpatched, _] = direction.own_and_donor(&of_clean, &of_corrupt);
                    let restored = cells.iter().map(|cell| margin(cell.as_ref().unwrap_or(unpatched)));
                    Ok(Margins {
                        clean: margin(&of_clean)?,
                        corrupt: margin(&of_corrupt)?,
                        restored: restored.collect::<Result<_>>()?,
                    })
                })
            },
        )
    }
}

impl Restored {
    /// Divides `gains`, which is `[line][column]`, by the change in margin. `None` if the margins are equal.
    pub fn new(clean_margin: f32, corrupt_margin: f32, gains: impl Iterator<Item = Vec<f32>>) -> Option<Self> {
        let change = clean_margin - corrupt_margin;
        // Adding 0 turns −0 into 0.
        let effect = gains.map(|line| line.iter().map(|gain| gain / change + 0.0).collect()).collect();
        (change.abs() >= EQUAL_MARGINS).then_some(Self { clean_margin, corrupt_margin, change, effect })
    }
}
