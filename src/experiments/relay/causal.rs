//! Does the model use what a probe reads? For each cell of the heatmap, that line's residual stream is moved until its
//! probe reads another chain, and the margin between the two chains' values is measured on held-out programs.
//!
//! ```text
//! margin = log p(the queried chain's value) − log p(the other chain's value)
//! ```

use rayon::prelude::*;
use serde::{Deserialize, Serialize};

use super::labels::other_chain;
use super::moves::{Move, Mover};
use super::probes::{Probes, Side};
use super::{Grid, READABLE, Target, Token};
use crate::Result;
use crate::engine::{Batch, Edit, Results, Site};
use crate::experiments::Subject;
use crate::experiments::probe::features;
use crate::experiments::restore::MarginKind;
use crate::experiments::scoring::question_of;
use crate::stats::ridge::Ridge;
use crate::stats::{Estimate, FEW, argmax, mean_with_interval};

/// A cell counts as used if its move clearly takes this share of the margin more than the random one does.
pub(super) const USED: f64 = 0.1;

/// What moving the stream did, for the probes of one [`Grid`].
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Causal {
    /// The margin of each program that was tested, with nothing moved. They are the first held-out ones.
    pub margins: Vec<f64>,
    /// The cells, `[level - 2][layer]`. `None` where there is no probe, or fewer than two programs could be moved.
    pub cells: Vec<Vec<Option<Cell>>>,
}

/// The change in margin from moving one line's stream at one layer, with 95% t intervals over the programs.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Cell {
    /// The mean change when the probe is made to read the other chain.
    pub change: Estimate,
    /// The mean change after a move of the same length in a random direction.
    pub random: Estimate,
    /// Each program's margin after those two moves. `None` if no training program has its class or the other chain's.
    pub margins: Vec<Option<[f64; 2]>>,
}

/// Which cells of a [`Grid`] the model uses.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Use {
    /// The mean margin with nothing moved. Unless it is clearly above 0, no cell counts as used.
    pub margin: Estimate,
    /// The cells, each as `[level, layer]`, whose move clearly takes a tenth of that margin more than the random one.
    pub used: Vec<[usize; 2]>,
    /// For each level from 2, the used layer at which the margin falls most.
    pub strongest: Vec<Option<usize>>,
    /// How many cells read at 75% or more.
    pub readable: usize,
    /// How many of the readable cells are used.
    pub readable_and_used: usize,
    /// Whether too few programs were tested for the intervals to hold.
    pub are_few: bool,
}

/// A probe's moves at one layer, with one entry for each program that is tested.
struct Moves {
    target: Target,
    token: Token,
    level: usize,
    /// The index of the probe's token among [`Probes::places`].
    place: usize,
    of_programs: Vec<Option<Move>>,
}

/// One program's margins at one layer.
#[derive(Serialize, Deserialize)]
struct Margins {
    unmoved: f64,
    /// For each of the layer's [`Moves`], the margins after the probe's move and after the random one.
    moved: Vec<Option<[f64; 2]>>,
}

/// Tests every probe of some grids, which are of `subject`, on the first `tested` held-out programs.
pub(super) fn test(task: &str, subject: &Subject, probes: &Probes, tested: usize, grids: &mut [Grid]) -> Result<()> {
    let tested = tested.min(probes.programs.len() - probes.train);
    subject.progress.begin(&format!("{task}: finding the moves"));
    let moves = moves_by_layer(subject, probes, tested)?;
    let margins = measure(task, subject, probes, tested, &moves)?;
    let by_program: Vec<&[Margins]> = margins.chunks(moves.len()).collect();
    let unmoved: Vec<f64> = by_program.iter().map(|by_layer| by_layer[0].unmoved).collect();

    for grid in grids {
        let cell = |level: usize, layer: usize| {
            let is_this = |own: &Moves| (own.target, own.token, own.level) == (grid.target, grid.token, level);
            let index = moves[layer].iter().position(is_this)?;
            Cell::new(&unmoved, by_program.iter().map(|by_layer| by_layer[layer].moved[index]).collect())
        };
        let of_level = |level: usize| (0..moves.len()).map(|layer| cell(level, layer)).collect();
        let cells = (2..=probes.depth).map(of_level).collect();
        grid.causal = Some(Causal { margins: unmoved.clone(), cells });
    }
    Ok(())
}

/// Fits the probes again, this time with their weights, and gives their moves at layers 0 to N.
fn moves_by_layer(subject: &Subject, probes: &Probes, tested: usize) -> Result<Vec<Vec<Moves>>> {
    let shape = subject.shape();
    let cells = probes.labels.len() * probes.tokens.len() * (shape.layers + 1);
    subject.model.check_room(2 * cells * tested * shape.width)?;

    let mut by_layer = Vec::new();
    probes.by_layer(&[&Side { subject: subject.clone(), first_layer: 0 }], Batch::record, |streams, results| {
        let of_programs = streams.reads.iter().map(|&read| results.get(read)).collect::<Result<Vec<_>>>()?;
        let at_place = |place: usize| {
            let streams = features(&of_programs, place)?;
            let ridge = Ridge::new(streams.clone(), probes.train)?;
            let mut found = Vec::new();
            for labels in probes.labels_at(place) {
                let mover = Mover::new(&streams, &ridge, &labels.classes, probes.train)?;
                let of_program = |index: usize| mover.toward(index, labels.classes[index], labels.others[index]?);
                let of_programs = (probes.train..probes.train + tested).map(of_program).collect();
                let (target, token, level) = (labels.target, probes.places[place].token, labels.level);
                found.push(Moves { target, token, level, place, of_programs });
            }
            Ok(found)
        };
        let by_place = (0..probes.places.len()).into_par_iter().map(at_place).collect::<Result<Vec<_>>>()?;
        by_layer.push(by_place.into_iter().flatten().collect());
        Ok(())
    })?;
    Ok(by_layer)
}

/// The margins of each tested program at each layer, program by program.
fn measure(
    task: &str,
    subject: &Subject,
    probes: &Probes,
    tested: usize,
    moves: &[Vec<Moves>],
) -> Result<Vec<Margins>> {
    let mut questions = Vec::new();
    for program in &probes.programs[probes.train..][..tested] {
        let mut question = question_of(subject.tokenizer(), subject.shape(), program)?;
        question.answers =
            [program.queried_chain(), other_chain(program)].map(|chain| question.answers[chain].clone()).into();
        questions.push(question);
    }
    let items: Vec<[usize; 2]> = (0..tested).flat_map(|own| (0..moves.len()).map(move |layer| [own, layer])).collect();
    subject.measure(
        task,
        &items,
        |&[_, layer]| moves.len() - layer,
        |batch, &[program, layer]| {
            let question = &questions[program];
            let run = subject.prompt(batch, &question.ids)?;
            let unmoved = MarginKind::Margin.ask(batch, run, question)?;
            let mut asked = Vec::new();
            for own in &moves[layer] {
                let position = probes.position(own.place, probes.train + program);
                let mut after = |added: &[f32]| {
                    let moved = batch.branch(run, [Edit::add(Site::Resid(layer), [position], added.to_vec())])?;
                    MarginKind::Margin.ask(batch, moved, question)
                };
                asked.push(match &own.of_programs[program] {
                    Some(Move { along_probe, random }) => Some([after(along_probe)?, after(random)?]),
                    None => None,
                });
            }
            Ok(move |results: &Results| {
                let margin = |asked| MarginKind::Margin.margin(asked, 1, results).map(f64::from);
                let mut moved = Vec::new();
                for own in &asked {
                    moved.push(match own {
                        Some([along_probe, random]) => Some([margin(along_probe)?, margin(random)?]),
                        None => None,
                    });
                }
                Ok(Margins { unmoved: margin(&unmoved)?, moved })
            })
        },
    )
}

impl Cell {
    fn new(unmoved: &[f64], margins: Vec<Option<[f64; 2]>>) -> Option<Self> {
        let [change, random] = [0, 1].map(|which| {
            let changes = margins.iter().zip(unmoved).filter_map(|(moved, unmoved)| Some((*moved)?[which] - unmoved));
            mean_with_interval(&changes.collect::<Vec<_>>())
        });
        (margins.iter().flatten().count() > 1).then_some(Self { change, random, margins })
    }

    /// Whether the move clearly lowers the margin by more than `least`, both in itself and beyond the random move.
    fn takes_more_than(&self, least: f64) -> bool {
        let beyond_random: Vec<f64> = self.margins.iter().flatten().map(|[moved, random]| moved - random).collect();
        self.change.high.max(mean_with_interval(&beyond_random).high) < -least
    }
}

impl Causal {
    /// Judges the cells. `accuracy` is that of their probes.
    pub(super) fn judge(&self, accuracy: &[Vec<Option<f64>>]) -> Use {
        let margin = mean_with_interval(&self.margins);
        let mut used = Vec::new();
        let mut strongest = Vec::new();
        for (level, row) in (2..).zip(&self.cells) {
            let measured = row.iter().enumerate().filter_map(|(layer, cell)| Some((layer, cell.as_ref()?)));
            let own: Vec<_> =
                measured.filter(|(_, cell)| margin.low > 0.0 && cell.takes_more_than(USED * margin.value)).collect();
            strongest.push(own.get(argmax(own.iter().map(|(_, cell)| -cell.change.value))).map(|(layer, _)| *layer));
            used.extend(own.iter().map(|(layer, _)| [level, *layer]));
        }
        let readable = crate::experiments::pages::cells(accuracy)
            .filter(|(.., score)| score.is_some_and(|score| score >= READABLE));
        let readable: Vec<[usize; 2]> = readable.map(|(row, layer, _)| [row + 2, layer]).collect();
        let readable_and_used = readable.iter().filter(|cell| used.contains(cell)).count();
        Use { margin, used, strongest, readable: readable.len(), readable_and_used, are_few: self.margins.len() < FEW }
    }
}
