//! The relay's probes: the residual streams that they read, and their held-out scores.

use std::sync::mpsc::sync_channel;

use ndarray::Array2;
use rayon::prelude::*;
use serde::{Deserialize, Serialize};

use super::labels::Labels;
use super::{Settings, Target, Token};
use crate::Result;
use crate::engine::{Batch, Held, Read, Results, Run, Site};
use crate::error::{failure, require, setting, switch};
use crate::experiments::probe::{features, training_rows};
use crate::experiments::scoring::question_of;
use crate::experiments::{Subject, on_all_threads};
use crate::settings::distinct;
use crate::stats::mean;
use crate::stats::ridge::{DualRidge, Ridge, is_dual};
use crate::tasks::{Format, Program, Spans};

pub(super) struct Probes<'a> {
    pub targets: Vec<Target>,
    pub tokens: Vec<Token>,
    pub programs: &'a [Program],
    spans: Vec<Spans>,
    pub depth: usize,
    /// How many of the first programs are fitted on.
    pub train: usize,
    pub labels: Vec<Labels>,
    /// The tokens that are read. Each program's read has one row for each of them.
    pub places: Vec<Place>,
}

/// A token of each program at which the residual stream is read.
pub(super) struct Place {
    pub token: Token,
    /// The level of the token's line in the queried chain. `None` for the prompt's last token, probed for every level.
    pub level: Option<usize>,
}

/// One probe's held-out score at one layer.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Scored {
    pub target: Target,
    pub token: Token,
    pub level: usize,
    pub accuracy: f64,
    /// The accuracy with the labels shuffled.
    pub control: f64,
}

/// Every probe's score, at each layer from a [`Side`]'s `first_layer` on.
type ByLayer = Vec<Vec<Scored>>;

/// The frozen or the adapted model.
pub(super) struct Side<'a> {
    pub subject: Subject<'a>,
    pub first_layer: usize,
}

/// The reads of the residual stream at one layer of one [`Side`].
pub(super) struct Streams<T> {
    side: usize,
    layer: usize,
    pub reads: Vec<Read<T>>,
}

/// How the residual stream is read: [`Batch::record`] or [`Batch::hold`].
type Reader<T> = fn(&mut Batch, Run, Site, Vec<usize>) -> Result<Read<T>>;

impl<'a> Probes<'a> {
    pub fn new(subject: &Subject, programs: &'a [Program], format: &Format, settings: &Settings) -> Result<Self> {
        let targets = distinct(settings.target.clone());
        let tokens = distinct(settings.token.clone());
        let seed = settings.measuring.common.seed;
        let train = training_rows(programs.len(), "programs")?;
        let tokenizer = subject.tokenizer();
        let shape = subject.shape();
        let spans = on_all_threads(programs, |program| {
            question_of(tokenizer, shape, program)?;
            Spans::new(program, format, tokenizer)
        })?;
        let depth = spans[0].depth;
        require!(
            spans.iter().all(|spans| spans.depth == depth),
            "the programs differ in depth; choose one with {}",
            setting("depth")
        );
        require!(depth >= 2, "a relay needs a {} of at least 2, for there to be a pointer", setting("depth"));

        let mut labels = Vec::new();
        for &target in &targets {
            require!(!matches!(target, Target::Ancestor(up) if up >= depth), "depth {depth} has no {target}");
            labels.extend((2..=depth).filter_map(|level| Labels::new(target, level, programs, &spans, seed)));
        }
        labels.iter().try_for_each(|labels| labels.check(train))?;

        let mut places = Vec::new();
        for &token in &tokens {
            match token {
                Token::Last => places.push(Place { token, level: None }),
                _ => places.extend((2..=depth).map(|level| Place { token, level: Some(level) })),
            }
        }
        Ok(Self { targets, tokens, programs, spans, depth, train, labels, places })
    }

    /// The position in a program of one of [`Probes::places`].
    pub fn position(&self, place: usize, program: usize) -> usize {
        let (Place { token, level }, spans) = (&self.places[place], &self.spans[program]);
        let line = level.map(|level| spans.line(self.programs[program].queried_chain(), level));
        match (token, line) {
            (Token::Pointer, Some(line)) => line.pointer,
            (Token::Newline, Some(line)) => line.tokens.end - 1,
            _ => spans.ids.len() - 1,
        }
    }

    /// The labels that are probed at one of [`Probes::places`].
    pub fn labels_at(&self, place: usize) -> impl Iterator<Item = &Labels> {
        self.labels.iter().filter(move |labels| self.places[place].level.is_none_or(|level| level == labels.level))
    }

    /// How many of a target's held-out labels, over all levels, no training program has at that level.
    pub fn unseen(&self, target: Target) -> usize {
        let at = |level: usize| self.labels.iter().find(|labels| (labels.target, labels.level) == (target, level));
        (2..=self.depth).filter_map(at).map(|labels| labels.unseen(self.train)).sum()
    }

    /// Fits both sides' probes. If memory holds both at once, one pass shares the layers below the adapter.
    pub fn fit_both(&self, frozen: &Side, adapted: &Side) -> Result<[ByLayer; 2]> {
        let (together, _) = self.ask(&[frozen, adapted], Batch::record)?;
        if frozen.subject.model.rows_by_layer(&together).is_ok() {
            return self.fit("Probing each layer", [frozen, adapted]);
        }
        let [of_frozen] = self.fit("Probing the frozen model", [frozen])?;
        let [of_adapted] = self.fit("Probing with the adapter", [adapted])?;
        Ok([of_frozen, of_adapted])
    }

    pub fn fit<const SIDES: usize>(&self, task: &str, sides: [&Side; SIDES]) -> Result<[ByLayer; SIDES]> {
        let subject = &sides[0].subject;
        let by_side: Vec<ByLayer> = subject.once(task, || {
            subject.progress.begin(task);
            if subject.model.is_on_gpu() && is_dual(self.train, subject.shape().width) {
                self.fit_from_grams(&sides)
            } else {
                self.fit_from_streams(&sides)
            }
        })?;
        by_side.try_into().map_err(|_| failure!("the saved work of {task:?} is damaged; give {}", switch("force")))
    }

    fn ask<T>(&self, sides: &[&Side], reader: Reader<T>) -> Result<(Batch, Vec<Streams<T>>)> {
        let model = sides[0].subject.model;
        let mut all = Vec::new();
        for (side, Side { first_layer, .. }) in sides.iter().enumerate() {
            let layers = *first_layer..=model.architecture().layers;
            all.extend(layers.map(|layer| Streams { side, layer, reads: Vec::new() }));
        }
        let mut batch = model.batch();
        for (program, spans) in self.spans.iter().enumerate() {
            let positions: Vec<usize> = (0..self.places.len()).map(|place| self.position(place, program)).collect();
            let runs = sides.iter().map(|side| side.subject.prompt(&mut batch, &spans.ids));
            let runs = runs.collect::<Result<Vec<Run>>>()?;
            for Streams { side, layer, reads } in &mut all {
                reads.push(reader(&mut batch, runs[*side], Site::Resid(*layer), positions.clone())?);
            }
        }
        Ok((batch, all))
    }

    /// Runs the model a layer at a time, and calls `visit` with each side's residual streams at that layer.
    pub fn by_layer<T>(
        &self,
        sides: &[&Side],
        reader: Reader<T>,
        mut visit: impl FnMut(&Streams<T>, &Results) -> Result<()>,
    ) -> Result<()> {
        let subject = &sides[0].subject;
        let (batch, all) = self.ask(sides, reader)?;
        subject.model.run_by_layer(&batch, |layer, results| {
            for streams in all.iter().filter(|streams| streams.layer == layer) {
                visit(streams, results)?;
            }
            subject.progress.proceed((layer + 1) as f64 / (subject.shape().layers + 1) as f64)
        })
    }

    fn fit_from_streams(&self, sides: &[&Side]) -> Result<Vec<ByLayer>> {
        let mut by_side = vec![Vec::new(); sides.len()];
        self.by_layer(sides, Batch::record, |streams, results| {
            let of_programs = streams.reads.iter().map(|&read| results.get(read)).collect::<Result<Vec<_>>>()?;
            by_side[streams.side].push(self.score_places(|row| {
                let ridge = Ridge::new(features(&of_programs, row)?, self.train)?;
                self.score_place(row, |classes| Ok(ridge.classify(classes)?.1))
            })?);
            Ok(())
        })?;
        Ok(by_side)
    }

    /// Fits the probes with the residual streams left on the device, which forms the Gram matrices. Other threads solve
    /// them, while the device goes on to the next layer.
    fn fit_from_grams(&self, sides: &[&Side]) -> Result<Vec<ByLayer>> {
        let model = sides[0].subject.model;
        let mut by_side: Vec<Vec<Result<Vec<Scored>>>> = sides.iter().map(|_| Vec::new()).collect();
        let (to_solver, from_device) = sync_channel::<(usize, Vec<Array2<f64>>)>(sides.len());
        // The solver needs its own pool: the caller, which waits for it, may be a thread of the usual pool.
        let pool = rayon::ThreadPoolBuilder::new().num_threads(rayon::current_num_threads()).build();
        let pool = pool.map_err(|e| failure!("cannot start the probes' threads: {e}"))?;
        pool.in_place_scope(|scope| {
            scope.spawn(|_| {
                for (side, grams) in from_device {
                    by_side[side].push(self.score_places(|row| {
                        let ridge = DualRidge::new(&grams[row])?;
                        self.score_place(row, |classes| ridge.classify(classes))
                    }));
                }
            });
            self.by_layer(sides, Batch::hold, move |streams, results| {
                let held = streams.reads.iter().map(|&read| results.get(read)).collect::<Result<Vec<&Held>>>()?;
                let of_each_program = |row: u32| held.iter().map(|stream| stream.first_row + row).collect();
                let by_place: Vec<Vec<u32>> = (0..self.places.len() as u32).map(of_each_program).collect();
                // Sending fails only if the solver has panicked, which the scope passes on.
                let _ = to_solver.send((streams.side, model.held_grams(results, &by_place, self.train)?));
                Ok(())
            })
        })?;
        by_side.into_iter().map(|by_layer| by_layer.into_iter().collect()).collect()
    }

    /// Scores all the probes of one layer. `of_place` is called with each [`Place`]'s row.
    fn score_places(&self, of_place: impl Fn(usize) -> Result<Vec<Scored>> + Send + Sync) -> Result<Vec<Scored>> {
        Ok((0..self.places.len()).into_par_iter().map(of_place).collect::<Result<Vec<_>>>()?.concat())
    }

    /// The probes at one place, which share one factored ridge. `classify` fits some classes on the training programs,
    /// and says of each held-out program whether it is classed rightly.
    fn score_place(&self, row: usize, classify: impl Fn(&[usize]) -> Result<Vec<bool>>) -> Result<Vec<Scored>> {
        let place = &self.places[row];
        let mut scores = Vec::new();
        for labels in self.labels_at(row) {
            scores.push(Scored {
                target: labels.target,
                token: place.token,
                level: labels.level,
                accuracy: mean(classify(&labels.classes)?),
                control: mean(classify(&labels.shuffled)?),
            });
        }
        Ok(scores)
    }
}
