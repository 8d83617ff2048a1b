//! The relay's probes: their labels, the streams that they read, and their held-out scores.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::mpsc::sync_channel;

use ndarray::Array2;
use rayon::prelude::*;

use super::{Settings, Target, Token};
use crate::engine::{Batch, Held, Read, Results, Run, Site};
use crate::error::require;
use crate::experiments::probe::{features, training_rows};
use crate::experiments::{Question, Subject, on_all_threads};
use crate::programs::{Format, Program, Spans};
use crate::random::Random;
use crate::stats::mean;
use crate::stats::ridge::{DualRidge, Ridge, is_dual};
use crate::{Error, Result};

/// Each program's class, and the same classes shuffled.
type Labels = [Vec<usize>; 2];
/// Accuracy and control, `[token][level - 2][target]`.
pub(super) type Scores = Vec<Vec<Vec<Option<[f64; 2]>>>>;
/// The frozen or the adapted model, and the first layer that is read from it.
type Side<'a> = (&'a Subject<'a>, usize);
/// How a stream is asked for: [`Batch::record`] or [`Batch::hold`].
type Reader<T> = fn(&mut Batch, Run, Site, Vec<usize>) -> Result<Read<T>>;

pub(super) struct Probes<'a> {
    spans: Vec<Spans>,
    programs: &'a [Program],
    tokens: &'a [Token],
    /// `[level - 2][target]`.
    pub labels: Vec<Vec<Option<Labels>>>,
    pub train: usize,
}

pub(super) fn unseen(classes: &[usize], train: usize) -> usize {
    let seen: BTreeSet<_> = classes[..train].iter().collect();
    classes[train..].iter().filter(|class| !seen.contains(class)).count()
}

impl<'a> Probes<'a> {
    pub fn new(subject: &Subject, programs: &'a [Program], format: &Format, settings: &'a Settings) -> Result<Self> {
        require!(!settings.targets.is_empty() && !settings.tokens.is_empty(), "a relay needs a target and a token");
        let train = training_rows(programs.len(), "programs")?;
        let (tokenizer, shape) = (subject.tokenizer(), subject.shape());
        let spans = on_all_threads(programs, |program| {
            Question::of(tokenizer, shape, program)?;
            Spans::new(program, format, tokenizer)
        })?;
        let depth = spans[0].depth;
        require!(
            spans.iter().all(|spans| spans.depth == depth),
            "the programs differ in depth; choose one with --depth"
        );
        require!(depth >= 2, "a relay needs a --depth of at least 2, for there to be a pointer");
        for target in &settings.targets {
            require!(!matches!(*target, Target::Ancestor(up) if up >= depth), "depth {depth} has no {target}");
        }
        let mut probes = Self { spans, programs, tokens: &settings.tokens, labels: Vec::new(), train };
        for level in 2..=depth {
            let labels = settings.targets.iter().map(|&target| probes.labels_of(target, level, settings.seed));
            probes.labels.push(labels.collect::<Result<_>>()?);
        }
        Ok(probes)
    }

    fn labels_of(&self, target: Target, level: usize, seed: u64) -> Result<Option<Labels>> {
        let label = |(program, spans): (&Program, &Spans)| {
            let chain = program.queried_chain();
            let name = |level: usize| program.lines[spans.line(chain, level).index].name.clone();
            match target {
                Target::Chain => {
                    let earlier = |&other: &usize| spans.line(other, 1).index < spans.line(chain, 1).index;
                    Some((0..spans.chains).filter(earlier).count().to_string())
                }
                Target::Root => Some(name(1)),
                Target::Ancestor(up) => (up < level).then(|| name(level - up)),
            }
        };
        let Some(names) = self.programs.iter().zip(&self.spans).map(label).collect::<Option<Vec<String>>>() else {
            return Ok(None);
        };
        let known: BTreeMap<&String, usize> = names.iter().collect::<BTreeSet<_>>().into_iter().zip(0..).collect();
        let classes: Vec<usize> = names.iter().map(|name| known[name]).collect();
        require!(
            classes[..self.train].iter().any(|&class| class != classes[0]),
            "the target `{target}` has a single class in the training programs; use at least 2 --chains and a larger --n"
        );
        require!(
            target != Target::Chain || unseen(&classes, self.train) == 0,
            "a class of the target `chain` appears only in the held-out programs; use a larger --n"
        );
        let mut shuffled = classes.clone();
        Random::new(seed, "shuffled labels", &[level]).shuffle(&mut shuffled);
        Ok(Some([classes, shuffled]))
    }

    /// How many rows of a program's read belong to a token: one for each level, or one for all.
    fn rows_of(&self, token: Token) -> usize {
        if token == Token::Last { 1 } else { self.labels.len() }
    }

    /// Reads `[side][layer - first][program]`, each with the rows of one token after those of another.
    #[expect(clippy::type_complexity)]
    fn ask<T>(&self, sides: &[Side], reader: Reader<T>) -> Result<(Batch, Vec<Vec<Vec<Read<T>>>>)> {
        let (mut batch, layers) = (sides[0].0.model.batch(), sides[0].0.shape().layers);
        let mut reads: Vec<_> = sides.iter().map(|&(_, first)| vec![Vec::new(); layers + 1 - first]).collect();
        for (program, spans) in self.programs.iter().zip(&self.spans) {
            let position = |token: Token, row: usize| match token {
                Token::Pointer => spans.line(program.queried_chain(), row + 2).pointer,
                Token::Newline => spans.line(program.queried_chain(), row + 2).tokens.end - 1,
                Token::Last => spans.ids.len() - 1,
            };
            let positions =
                self.tokens.iter().flat_map(|&token| (0..self.rows_of(token)).map(move |row| position(token, row)));
            for (&(subject, first), reads) in sides.iter().zip(&mut reads) {
                let run = subject.prompt(&mut batch, &spans.ids)?;
                for (layer, reads) in (first..).zip(reads) {
                    reads.push(reader(&mut batch, run, Site::Resid(layer), positions.clone().collect())?);
                }
            }
        }
        Ok((batch, reads))
    }

    /// Whether the memory budget holds these sides at once.
    pub fn fit_together(&self, sides: &[Side]) -> Result<bool> {
        Ok(sides[0].0.model.rows_by_layer(&self.ask(sides, Batch::record)?.0).is_ok())
    }

    /// Each side's scores, from its first layer up.
    pub fn fit(&self, task: &str, sides: &[Side]) -> Result<Vec<Vec<Scores>>> {
        let subject = sides[0].0;
        subject.once(task, || {
            subject.progress.begin(task);
            if subject.model.is_on_gpu() && is_dual(self.train, subject.shape().width) {
                self.fit_from_grams(sides)
            } else {
                self.fit_from_streams(sides)
            }
        })
    }

    /// Runs the model, and shows `visit` each side's reads at each layer: the side's number, and a read for each program.
    fn by_layer<T>(
        &self,
        sides: &[Side],
        reader: Reader<T>,
        mut visit: impl FnMut(usize, &[Read<T>], &Results) -> Result<()>,
    ) -> Result<()> {
        let subject = sides[0].0;
        let (batch, reads) = self.ask(sides, reader)?;
        subject.model.run_by_layer(&batch, |layer, results| {
            for (side, &(_, first)) in sides.iter().enumerate().filter(|(_, (_, first))| layer >= *first) {
                visit(side, &reads[side][layer - first], results)?;
            }
            subject.progress.advance((layer + 1) as f64 / (subject.shape().layers + 1) as f64);
            Ok(())
        })
    }

    fn fit_from_streams(&self, sides: &[Side]) -> Result<Vec<Vec<Scores>>> {
        let mut scores = vec![Vec::new(); sides.len()];
        self.by_layer(sides, Batch::record, |side, reads, results| {
            let streams = reads.iter().map(|&read| results.get(read)).collect::<Result<Vec<_>>>()?;
            scores[side].push(self.score(|row| {
                let ridge = Ridge::new(features(&streams, row)?, self.train)?;
                Ok(move |classes: &[usize]| Ok(ridge.classify(classes)?.1))
            })?);
            Ok(())
        })?;
        Ok(scores)
    }

    /// The streams stay on the device, which forms the Gram matrices. Other threads solve them, while the device goes
    /// on to the next layer.
    fn fit_from_grams(&self, sides: &[Side]) -> Result<Vec<Vec<Scores>>> {
        let rows = self.tokens.iter().map(|&token| self.rows_of(token)).sum::<usize>() as u32;
        let mut scores: Vec<Vec<Result<Scores>>> = sides.iter().map(|_| Vec::new()).collect();
        let (to_solver, from_device) = sync_channel::<(usize, Vec<Array2<f64>>)>(sides.len());
        // The caller may be one of the usual pool's threads, and waits for the solver.
        let pool = rayon::ThreadPoolBuilder::new().num_threads(rayon::current_num_threads()).build();
        pool.map_err(|e| Error::Failure(format!("cannot start the probes' threads: {e}")))?.in_place_scope(
            |scope| {
                scope.spawn(|_| {
                    for (side, grams) in from_device {
                        scores[side].push(self.score(|row| {
                            let ridge = DualRidge::new(&grams[row])?;
                            Ok(move |classes: &[usize]| ridge.classify(classes))
                        }));
                    }
                });
                self.by_layer(sides, Batch::hold, move |side, reads, results| {
                    let streams = reads.iter().map(|&read| results.get(read)).collect::<Result<Vec<&Held>>>()?;
                    let of_each_program = |row: u32| streams.iter().map(|stream| stream.first_row + row).collect();
                    let sets: Vec<Vec<u32>> = (0..rows).map(of_each_program).collect();
                    // It fails only if the solver has panicked, which the scope passes on.
                    let _ = to_solver.send((side, sides[side].0.model.held_grams(results, &sets, self.train)?));
                    Ok(())
                })
            },
        )?;
        scores.into_iter().map(|by_layer| by_layer.into_iter().collect()).collect()
    }

    /// `probe_of` takes a row of the programs' reads, and factors its Gram matrix once for all its targets and their
    /// controls. What it returns fits some classes, and says of each held-out program whether it is classed rightly.
    fn score<Probe>(&self, probe_of: impl Fn(usize) -> Result<Probe> + Sync) -> Result<Scores>
    where
        Probe: Fn(&[usize]) -> Result<Vec<bool>>,
    {
        let (mut scores, mut start) = (Vec::new(), 0);
        for &token in self.tokens {
            let of_row = |(row, levels): (usize, &[Vec<Option<Labels>>])| {
                let probe = probe_of(start + row)?;
                let both = |[classes, shuffled]: &Labels| Ok([mean(probe(classes)?), mean(probe(shuffled)?)]);
                let level =
                    |targets: &Vec<Option<Labels>>| targets.iter().map(|l| l.as_ref().map(both).transpose()).collect();
                levels.iter().map(level).collect::<Result<Vec<Vec<_>>>>()
            };
            let rows = self.labels.par_chunks(self.labels.len() / self.rows_of(token)).enumerate().map(of_row);
            scores.push(rows.collect::<Result<Vec<_>>>()?.concat());
            start += self.rows_of(token);
        }
        Ok(scores)
    }
}
