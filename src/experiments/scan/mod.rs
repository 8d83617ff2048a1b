//! What makes a unit fire? The top activating contexts of neurons, features or directions, over a corpus.
//!
//! Each passage gives a unit at most one context, so that one passage cannot fill its list. Position 0 is left out: its
//! activations are often far larger than all others, whatever the token. The model runs only up to the units' layers.

mod histogram;
mod page;
mod promoted;
mod settings;

use serde::{Deserialize, Serialize};

use super::Subject;
use super::excerpts::{Excerpt, rank};
use super::streaming::{Passage, Passages, Walk};
use super::units::{Source, Units};
use crate::Result;
use crate::engine::{Results, Tensor};
use crate::error::{require, set_to};

pub use histogram::Histogram;
pub use promoted::Promoted;
pub use settings::Settings;

/// With more units than this, none has excerpts, a histogram or promoted tokens.
const DETAILED: usize = 256;

/// The result of the command `scan`.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Outcome {
    /// What the units are.
    pub unit_kind: Kind,
    /// Each unit, by layer and then by number.
    pub units: Vec<Unit>,
    /// How many passages were read.
    pub passage_count: usize,
    /// How many of them had more tokens than were read.
    pub cut: usize,
    /// How many tokens were measured.
    pub token_count: usize,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Kind {
    Neuron,
    Feature,
    /// A direction's activation is the coordinate along it, once it has unit length.
    Direction,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Unit {
    /// The layer of the unit's site.
    pub layer: usize,
    /// The number of the neuron, of the feature, or of the direction in its file.
    pub unit: usize,
    /// The class that a probe's direction points toward.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub class: Option<String>,
    /// The share of tokens at which the activation is above 0.
    pub frequency: f64,
    /// The mean activation.
    pub mean: f64,
    /// The highest activations, highest first. An activation of exactly 0 is never listed.
    pub top: Vec<Context>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub histogram: Option<Histogram>,
    /// The tokens whose logits the unit's own output raises and lowers the most, by the direct path alone.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub promoted: Option<Promoted>,
}

/// A token at which a unit is highest in its passage.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Context {
    pub passage: usize,
    pub position: usize,
    pub activation: f32,
    /// The token's text.
    pub token: String,
    /// The activations of the tokens around it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub excerpt: Option<Excerpt>,
}

/// What has been found so far.
#[derive(Serialize, Deserialize)]
struct Tally {
    /// For each group of [`Units`], each of its columns.
    groups: Vec<Vec<UnitTally>>,
    cut: usize,
    token_count: usize,
}

#[derive(Clone, Serialize, Deserialize)]
struct UnitTally {
    above_zero: usize,
    sum: f64,
    top: Vec<Context>,
    histogram: Option<Histogram>,
}

struct Scan {
    passages: Passages,
    groups: Vec<Units>,
    /// The classes of a probe's directions.
    classes: Vec<String>,
    top: usize,
}

impl Scan {
    fn run(&self, subject: &Subject) -> Result<Outcome> {
        let counts: Vec<usize> = self.groups.iter().map(|units| units.count(subject.shape())).collect();
        let is_detailed = counts.iter().sum::<usize>() <= DETAILED;
        let fresh =
            UnitTally { above_zero: 0, sum: 0.0, top: Vec::new(), histogram: is_detailed.then(Histogram::default) };
        let fresh = || Tally {
            groups: counts.iter().map(|&count| vec![fresh.clone(); count]).collect(),
            cut: 0,
            token_count: 0,
        };

        let total = self.passages.corpus.count;
        let walk = Walk { subject, task: "Scanning", total, chunk: subject.model.rows_per_pass() };
        let start = walk.saved().unwrap_or_else(|| (0, fresh()));
        let passages = self.passages.from(start.0, subject)?;
        let tally = walk.fold(
            start,
            passages,
            |passage| passage.ids.len(),
            |tally, chunk| {
                tally.cut += chunk.items.iter().filter(|passage| passage.is_cut).count();
                tally.token_count += chunk.items.iter().map(|passage| passage.ids.len() - 1).sum::<usize>();
                let groups = &std::cell::RefCell::new(&mut tally.groups);
                let measured: Vec<&Passage> = chunk.items.iter().filter(|passage| passage.ids.len() > 1).collect();
                subject
                    .in_batches(&measured, chunk.done, |batch, &passage| {
                        let run = subject.prompt(batch, &passage.ids)?;
                        let reads = self.groups.iter().map(|units| batch.record(run, units.site, 1..passage.ids.len()));
                        let reads = reads.collect::<Result<Vec<_>>>()?;
                        Ok(move |results: &Results| {
                            for ((units, read), tallies) in
                                self.groups.iter().zip(reads).zip(groups.borrow_mut().iter_mut())
                            {
                                self.count(subject, passage, units, results.get(read)?, tallies)?;
                            }
                            Ok(())
                        })
                    })
                    .map(drop)
            },
        )?;
        require!(
            tally.token_count > 0,
            "no passage has a second token; {} gives each a first one",
            set_to("bos", "always")
        );

        let mut found = Vec::new();
        let share = |sum: f64| sum / tally.token_count as f64;
        for (units, tallies) in self.groups.iter().zip(tally.groups) {
            let mut promoted = if is_detailed { promoted::by(subject, units)? } else { Vec::new() }.into_iter();
            found.extend(tallies.into_iter().enumerate().map(|(column, own)| Unit {
                layer: units.site.layer(),
                unit: units.number(column),
                class: self.classes.get(column).cloned(),
                frequency: share(own.above_zero as f64),
                mean: share(own.sum),
                top: own.top,
                histogram: own.histogram,
                promoted: promoted.next(),
            }));
        }
        let unit_kind = match self.groups[0].source {
            Source::Activation => Kind::Neuron,
            Source::Dictionary(_) => Kind::Feature,
            Source::Directions(_) => Kind::Direction,
        };
        Ok(Outcome { unit_kind, units: found, passage_count: total, cut: tally.cut, token_count: tally.token_count })
    }

    /// Adds a passage to some units' tallies. `x` has the site's activations from position 1 on.
    fn count(
        &self,
        subject: &Subject,
        passage: &Passage,
        units: &Units,
        x: &Tensor,
        tallies: &mut [UnitTally],
    ) -> Result<()> {
        let (rows, columns) = (x.dim(0)?, tallies.len());
        let is_detailed = tallies[0].histogram.is_some();
        // Each unit's highest activation, with its position.
        let mut peaks = vec![(f32::NEG_INFINITY, 0); columns];
        let mut kept = Vec::new();
        let step = subject.model.rows_of_width(columns);
        for start in (0..rows).step_by(step) {
            let values: Vec<f32> =
                units.values(&x.narrow(0, start, step.min(rows - start))?)?.flatten_all()?.to_vec1()?;
            require!(
                values.iter().all(|value| value.is_finite()),
                "an activation in passage {} is NaN or infinite",
                passage.index
            );
            for (row, position) in values.chunks(columns).zip(start + 1..) {
                for ((&value, tally), peak) in
                    row.iter().zip(&mut *tallies).zip(&mut peaks).filter(|((value, _), _)| **value != 0.0)
                {
                    tally.above_zero += usize::from(value > 0.0);
                    tally.sum += f64::from(value);
                    tally.histogram.iter_mut().for_each(|histogram| histogram.add(value));
                    *peak = if value > peak.0 { (value, position) } else { *peak };
                }
            }
            kept.extend(values.into_iter().filter(|_| is_detailed));
        }

        for (column, (tally, (activation, position))) in
            tallies.iter_mut().zip(peaks).enumerate().filter(|(_, (_, peak))| peak.1 > 0)
        {
            let at = |position: usize| kept[(position - 1) * columns + column];
            let context = || Context {
                passage: passage.index,
                position,
                activation,
                token: subject.tokenizer().token(passage.ids[position]),
                excerpt: is_detailed.then(|| Excerpt::around(position, &passage.ids, subject.tokenizer(), at)),
            };
            rank(&mut tally.top, self.top, |context| context.activation, activation, context);
        }
        Ok(())
    }
}
