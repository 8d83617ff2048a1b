//! Metrics, and their gradients as reads.
//!
//! Runs share rows, and gradients that met in a shared row would add up. So a metric whose gradient is read gets private
//! copies of its run's rows, from the lowest layer and the first position that are asked about.

use std::collections::HashSet;
use std::ops::Range;

use candle_core::Tensor;

use super::choice::Choice;
use super::read::Request;
use super::{Batch, Read, Run, Site};
use crate::Result;
use crate::error::{input, require};

/// One number that a run's predictions give, for [`Batch::metric`].
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub enum Metric {
    /// The logit difference: the answer's logit minus the foil's, which is also the difference of log-probabilities.
    Margin {
        /// The position after which the answer and the foil are predicted.
        position: usize,
        /// The token whose logit is added.
        answer: u32,
        /// The rival token, whose logit is subtracted.
        foil: u32,
    },
    /// log Σ p(answers) − log Σ p(foils).
    LogRatio {
        /// The position after which the answers and the foils are predicted.
        position: usize,
        /// The tokens that count for the metric.
        answers: Vec<u32>,
        /// The rival tokens, which count against the metric.
        foils: Vec<u32>,
    },
    /// Σ p(answers) − Σ p(foils).
    Probability {
        /// The position after which the answers and the foils are predicted.
        position: usize,
        /// The tokens that count for the metric.
        answers: Vec<u32>,
        /// The rival tokens, which count against the metric.
        foils: Vec<u32>,
    },
    /// The sum of −log p over some tokens. The run must hold each of them but the last, in its place.
    CrossEntropy {
        /// The position after which the first token is predicted.
        position: usize,
        /// The target tokens: the one predicted after `position`, and one for each later position.
        tokens: Vec<u32>,
    },
    /// KL(reference ‖ run) of the next-token distributions, summed over some positions.
    Divergence {
        /// The positions to sum over, which must be in both runs.
        positions: Range<usize>,
        /// The run to compare with. Its distributions are constants: no gradient goes into it.
        reference: Run,
    },
}

/// The value of a [`Metric`].
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct Score {
    /// The metric's value.
    pub value: f64,
    /// For a cross-entropy, whether each of its tokens was the likeliest. Empty for other metrics.
    pub correct: Vec<bool>,
}

/// A metric as it is used in a batch.
pub(super) struct Objective {
    /// The metric's index in the results.
    pub slot: usize,
    run: Run,
    positions: Range<usize>,
    /// The rows of layer N that are scored, one for each of the positions.
    pub rows: Vec<u32>,
    pub target: Target,
    /// The metric's weight in the loss that parameters' gradients are taken of.
    pub weight: f64,
    /// The metric's own copy of each row of the run, once a gradient has been asked for.
    private_rows: Vec<u32>,
    pub gradients: Vec<Request>,
}

/// What an objective's rows are scored against.
pub(super) enum Target {
    Choice(Choice),
    /// A token for each row.
    Tokens(Vec<u32>),
    /// A row of the reference run for each row.
    Reference(Vec<u32>),
}

impl Objective {
    pub fn reference_rows(&self) -> &[u32] {
        match &self.target {
            Target::Reference(rows) => rows,
            _ => &[],
        }
    }
}

impl Batch {
    /// Asks for a metric of a run. [`Batch::gradient`] can then ask for its gradients.
    pub fn metric(&mut self, run: Run, metric: Metric) -> Result<Read<Score>> {
        self.weighted_metric(run, metric, 1.0)
    }

    /// As [`Batch::metric`], for a term of a loss that has the given weight in that loss.
    #[doc(hidden)]
    pub fn weighted_metric(&mut self, run: Run, metric: Metric, weight: f64) -> Result<Read<Score>> {
        let choice = |position: usize, answers: Vec<u32>, foils: Vec<u32>, in_logs: bool| -> Result<_> {
            require!(!answers.is_empty() && !foils.is_empty(), "a metric needs at least one answer and one foil");
            let tokens = [&answers[..], &foils].concat();
            self.check_tokens(&tokens)?;
            let mut seen = HashSet::new();
            if let Some(twice) = tokens.iter().find(|&token| !seen.insert(token)) {
                return Err(input!("the token {twice} comes twice among a metric's answers and foils"));
            }
            Ok((position..position.saturating_add(1), Target::Choice(Choice { answers, foils, in_logs })))
        };
        let (positions, target) = match metric {
            Metric::Margin { position, answer, foil } => choice(position, vec![answer], vec![foil], true)?,
            Metric::LogRatio { position, answers, foils } => choice(position, answers, foils, true)?,
            Metric::Probability { position, answers, foils } => choice(position, answers, foils, false)?,
            Metric::CrossEntropy { position, tokens } => {
                self.check_tokens(&tokens)?;
                (position..position.saturating_add(tokens.len()), Target::Tokens(tokens))
            }
            Metric::Divergence { positions, reference } => {
                (positions.clone(), Target::Reference(self.rows_in(reference, positions)?))
            }
        };
        let rows = self.rows_in(run, positions.clone())?;
        if let Target::Tokens(tokens) = &target {
            self.check_held_tokens(&rows, tokens)?;
        }
        let read = self.new_read();
        let (private_rows, gradients) = Default::default();
        self.objectives.push(Objective {
            slot: read.slot,
            run,
            positions,
            rows,
            target,
            weight,
            private_rows,
            gradients,
        });
        Ok(read)
    }

    /// Asks for a metric's gradient with respect to an activation of its run: f32 on the CPU, `[positions, width]`.
    ///
    /// The activation is the one that [`Batch::record`] gives, after the run's edits at that site. The gradient goes
    /// back through every later edit but a function with no backward pass, which is refused. What an edit copies from a
    /// donor is a constant, so nothing goes back through a position that it overwrites.
    pub fn gradient(
        &mut self,
        metric: Read<Score>,
        site: Site,
        positions: impl IntoIterator<Item = usize>,
    ) -> Result<Read<Tensor>> {
        let found = self.objectives.binary_search_by_key(&metric.slot, |objective| objective.slot).ok();
        let index =
            found.filter(|_| metric.batch == self.id).ok_or_else(|| input!("that metric is of another batch"))?;
        let run = self.objectives[index].run;
        let positions: Vec<usize> = positions.into_iter().collect();
        self.rows_to_read(run, site, &positions)?;
        let closures = self.closures(run)?;
        let has_closure = !closures.is_empty();
        let opaque = closures.into_iter().filter(|change| change.is_opaque()).map(|change| change.site());
        if let Some(closure) = opaque.filter(|own| own.order() > site.order()).max_by_key(|own| own.order()) {
            return Err(input!(
                "the gradient at {site} would pass through the function at {closure}, whose derivative is unknown"
            ));
        }

        if self.objectives[index].private_rows.is_empty() {
            let private_rows = self.private_rows(run)?;
            let objective = &mut self.objectives[index];
            objective.rows = private_rows[objective.positions.clone()].to_vec();
            objective.private_rows = private_rows;
        }
        let private_rows = self.objectives[index].private_rows.clone();
        // A closure sees all its positions together, so they must all be private or all be shared.
        let first = if has_closure { 0 } else { positions.iter().copied().min().unwrap_or(0) };
        self.bear(&private_rows[first..], site.layer());

        let read = self.new_read();
        let rows = positions.iter().map(|&position| private_rows[position]).collect();
        let request = Request { slot: read.slot, site, rows, wanted: self.activation(run, site)? };
        self.footprint.add_read(&request, &self.architecture);
        self.objectives[index].gradients.push(request);
        Ok(read)
    }

    fn rows_in(&self, run: Run, positions: Range<usize>) -> Result<Vec<u32>> {
        let length = self.length(run)?;
        let last = positions.end.saturating_sub(1).max(positions.start);
        require!(last < length, "position {last} is out of range: the run has {length} tokens");
        require!(!positions.is_empty(), "a metric needs at least one position");
        self.rows_at(run, &positions.collect::<Vec<_>>())
    }

    /// Checks that each token but the last is the next row's, or the sum would be the log-probability of no text.
    fn check_held_tokens(&self, rows: &[u32], tokens: &[u32]) -> Result<()> {
        for (&id, &token) in rows[1..].iter().zip(tokens) {
            let row = self.row(id);
            require!(row.token == token, "the run has token {} at position {}, not {token}", row.token, row.position);
        }
        Ok(())
    }
}
