//! At which line and layer does the Jacobian lens read the chain's root, with no probe?
//!
//! At each token that the probes read, and at the prompt's last, the lens is right if it gives the queried chain's value
//! a higher logit than the next chain's. So chance is a half. The logit lens is read beside it.

use serde::{Deserialize, Serialize};

use super::labels::other_chain;
use super::probes::Probes;
use super::{READABLE, Token};
use crate::Result;
use crate::engine::{Results, Site, Tensor};
use crate::error::{require, set_to, setting};
use crate::experiments::Subject;
use crate::experiments::jacobian::JacobianLens;
use crate::experiments::scoring::question_of;
use crate::stats::{binomial_tail, mean};
use crate::tasks::Program;

/// What the two lenses read in the subject, with its adapter if it has one.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Lenses {
    /// How many programs were read: the held-out ones whose two values begin with different tokens.
    pub programs: usize,
    /// The tokens that were read. The prompt's last comes last.
    pub lines: Vec<LensLine>,
}

/// The share of programs that each lens gets right at one token, for layers 0 to N.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct LensLine {
    pub token: Token,
    /// The level of the token's line. `None` for the prompt's last token.
    pub level: Option<usize>,
    /// The Jacobian lens's accuracy. `None` at a layer that it lacks.
    pub jacobian: Vec<Option<f64>>,
    /// The logit lens's accuracy.
    pub logit: Vec<Option<f64>>,
}

/// The first layer at which each lens reads a [`LensLine`]: at 75% or more, and beyond chance once all cells are allowed for.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[non_exhaustive]
pub struct FirstRead {
    pub jacobian: Option<usize>,
    pub logit: Option<usize>,
}

/// Whether each lens is right at each token, at one layer of one program.
#[derive(Serialize, Deserialize)]
struct Rights {
    jacobian: Option<Vec<bool>>,
    logit: Vec<bool>,
}

/// In another order a line's place tells which value it follows, and a model that only copies would seem to read it.
pub(super) fn check_order(programs: &[Program]) -> Result<()> {
    let are_in_order = programs.iter().all(|program| program.lines.is_sorted_by_key(|line| line.level));
    require!(
        are_in_order,
        "{} needs {}, in which every value comes before every pointer",
        setting("jacobian"),
        set_to("order", "level")
    );
    Ok(())
}

pub(super) fn read(subject: &Subject, probes: &Probes, lens: &JacobianLens) -> Result<Lenses> {
    let (model, shape) = (subject.model, subject.shape());
    let in_lines: Vec<usize> = (0..probes.places.len()).filter(|&place| probes.places[place].level.is_some()).collect();
    let mut cases = Vec::new();
    for (index, program) in probes.programs.iter().enumerate().skip(probes.train) {
        let question = question_of(subject.tokenizer(), shape, program)?;
        let values = [program.queried_chain(), other_chain(program)].map(|chain| question.answers[chain][0]);
        let positions: Vec<usize> =
            in_lines.iter().map(|&place| probes.position(place, index)).chain([question.ids.len() - 1]).collect();
        cases.extend((values[0] != values[1]).then_some((question.ids, positions, values)));
    }
    require!(!cases.is_empty(), "the chains' values begin with the same token, so no lens can tell them apart");

    let by_program = subject.measure(
        "Reading through the lens",
        &cases,
        |(ids, ..)| ids.len(),
        |batch, (ids, positions, values)| {
            let run = subject.prompt(batch, ids)?;
            let reads = (0..=shape.layers).map(|layer| batch.record(run, Site::Resid(layer), positions.clone()));
            let reads = reads.collect::<Result<Vec<_>>>()?;
            Ok(move |results: &Results| {
                let are_right = |stream: &Tensor| -> Result<Vec<bool>> {
                    Ok(model.logits_of(stream, values)?.iter().map(|logits| logits[0] > logits[1]).collect())
                };
                let at_layer = |(layer, read)| {
                    let stream: &Tensor = results.get(read)?;
                    Ok(Rights {
                        jacobian: lens.carry(layer, stream)?.as_ref().map(are_right).transpose()?,
                        logit: are_right(stream)?,
                    })
                };
                reads.into_iter().enumerate().map(at_layer).collect::<Result<Vec<Rights>>>()
            })
        },
    )?;

    let accuracies = |row: usize, of: fn(&Rights) -> Option<&Vec<bool>>| {
        let at_layer =
            |layer: usize| by_program.iter().map(|own| Some(of(&own[layer])?[row])).collect::<Option<Vec<bool>>>();
        (0..=shape.layers).map(|layer| at_layer(layer).map(mean)).collect()
    };
    let places = in_lines
        .iter()
        .map(|&place| (probes.places[place].token, probes.places[place].level))
        .chain([(Token::Last, None)]);
    let line = |(row, (token, level))| LensLine {
        token,
        level,
        jacobian: accuracies(row, |own| own.jacobian.as_ref()),
        logit: accuracies(row, |own| Some(&own.logit)),
    };
    Ok(Lenses { programs: cases.len(), lines: places.enumerate().map(line).collect() })
}

impl Lenses {
    fn is_beyond_chance(&self, accuracy: f64) -> bool {
        let cells: usize = self.lines.iter().map(|line| line.logit.len()).sum();
        let right = (accuracy.min(1.0) * self.programs as f64).round() as usize;
        binomial_tail(right, self.programs, 0.5) * (cells as f64) < 0.05
    }

    /// Whether the programs are too few for a lens that is right in 75% of them to count.
    pub(super) fn are_few(&self) -> bool {
        !self.is_beyond_chance(READABLE)
    }

    pub(super) fn first_reads(&self) -> Vec<FirstRead> {
        let is_read = |accuracy: f64| accuracy >= READABLE && self.is_beyond_chance(accuracy);
        let first = |accuracies: &[Option<f64>]| accuracies.iter().position(|accuracy| accuracy.is_some_and(is_read));
        self.lines.iter().map(|line| FirstRead { jacobian: first(&line.jacobian), logit: first(&line.logit) }).collect()
    }
}
