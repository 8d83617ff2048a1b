//! Learns each layer's subspace by gradient descent, with all layers in one batch.
//!
//! With Δ for the clean prompt's stream less the corrupt one's, the interchange adds U·Uᵀ·Δ. So with g for the margin's
//! gradient in the stream after it, and each summed over the spans' tokens:
//!
//! ```text
//! loss = mean over pairs of ½ (margin − clean margin)²
//! ∂margin/∂U = g·(Uᵀ·Δ)ᵀ + Δ·(Uᵀ·g)ᵀ
//! ```
//!
//! The target is the clean margin itself. A loss that only raised the margin would reward a subspace that overshoots.

use ndarray::{Array2, ArrayView2};
use serde::{Deserialize, Serialize};

use super::positions;
use crate::engine::{Batch, Edit, Metric, Read, Results, Run, Score, Site, Subspace, Tensor};
use crate::experiments::Subject;
use crate::experiments::restore::MarginKind;
use crate::experiments::span_pairs::SpannedPair;
use crate::random::Random;
use crate::{Error, Result};

const BETAS: [f32; 2] = [0.9, 0.999];
/// The steps between two saves of unfinished work.
const SAVE_EVERY: usize = 10;

pub(super) struct Training<'a> {
    pub layers: &'a [usize],
    pub rank: usize,
    pub steps: usize,
    pub batch: usize,
    /// About the angle, in radians, by which the first step turns a direction. It falls linearly to 0.
    pub lr: f64,
    pub seed: u64,
}

/// What one pair contributes to every step.
struct Lesson<'a> {
    pair: &'a SpannedPair<'a>,
    /// The positions that are interchanged in the corrupt prompt.
    targets: Vec<usize>,
    clean_margin: f64,
    /// Δ at each layer, `[targets, width]`.
    differences: Vec<Array2<f32>>,
}

/// One layer's Uᵀ, `[rank, width]`, with Adam's two moments of each of its numbers.
#[derive(Serialize, Deserialize)]
struct Learner {
    basis: Vec<f32>,
    moments: Vec<[f32; 2]>,
}

fn matrix(tensor: &Tensor) -> Result<Array2<f32>> {
    Array2::from_shape_vec(tensor.dims2()?, tensor.flatten_all()?.to_vec1()?).map_err(Error::failure)
}

fn margin(batch: &mut Batch, run: Run, pair: &SpannedPair) -> Result<Read<Score>> {
    let choice = pair.contrast.choice(MarginKind::Margin);
    batch.metric(
        run,
        Metric::LogRatio { position: batch.length(run)? - 1, answers: choice.answers, foils: choice.foils },
    )
}

impl Learner {
    fn new(numbers: &[f32], width: usize) -> Result<Self> {
        let basis: Vec<f32> = Subspace::spanned_by(numbers, width)?.basis().flatten_all()?.to_vec1()?;
        Ok(Self { moments: vec![[0.0; 2]; basis.len()], basis })
    }

    fn basis(&self, width: usize) -> Result<ArrayView2<'_, f32>> {
        ArrayView2::from_shape((self.basis.len() / width, width), &self.basis).map_err(Error::failure)
    }

    /// Takes Adam's step number `step`, counted from 1, and makes the basis orthonormal again.
    fn step(&mut self, gradient: &Array2<f32>, step: usize, rate: f32) -> Result<()> {
        let width = gradient.ncols();
        let basis = self.basis(width)?;
        // Moving a direction within the span changes nothing, so that part of the gradient is dropped.
        let across = gradient - &gradient.dot(&basis.t()).dot(&basis);
        let corrections = BETAS.map(|beta| 1.0 - beta.powi(step as i32));
        for ((number, [first, second]), &slope) in self.basis.iter_mut().zip(&mut self.moments).zip(&across) {
            *first += (1.0 - BETAS[0]) * (slope - *first);
            *second += (1.0 - BETAS[1]) * (slope * slope - *second);
            *number -= rate * (*first / corrections[0]) / ((*second / corrections[1]).sqrt() + 1e-12);
        }
        let basis = Self::new(&self.basis, width)?.basis;
        crate::error::require!(
            basis.len() == self.basis.len(),
            "two directions became one in training; give a lower {}",
            crate::error::setting("lr")
        );
        self.basis = basis;
        Ok(())
    }
}

impl Training<'_> {
    /// Each layer's subspace.
    pub fn run(&self, subject: &Subject, pairs: &[SpannedPair]) -> Result<Vec<(usize, Subspace)>> {
        let width = subject.shape().width;
        let lessons = self.lessons(subject, pairs)?;
        let start = |&layer: &usize| {
            let mut random = Random::new(self.seed, "first subspace", &[layer]);
            Learner::new(&(0..self.rank * width).map(|_| random.normal() as f32).collect::<Vec<_>>(), width)
        };
        let fresh = || Ok::<_, Error>((0, self.layers.iter().map(start).collect::<Result<Vec<_>>>()?));
        let (done, mut learners): (usize, Vec<Learner>) = subject.recall("learners").map_or_else(fresh, Ok)?;

        subject.progress.begin("Learning the subspaces");
        for step in done..self.steps {
            let mut drawn: Vec<&Lesson> = lessons.iter().collect();
            Random::new(self.seed, "pairs of a step", &[step]).shuffle(&mut drawn);
            drawn.truncate(self.batch);
            let gradients = self.gradients(subject, &drawn, &learners)?;
            let rate = self.lr * (1.0 - step as f64 / self.steps as f64) / (width as f64).sqrt();
            for (learner, gradient) in learners.iter_mut().zip(&gradients) {
                learner.step(gradient, step + 1, rate as f32)?;
            }
            if (step + 1) % SAVE_EVERY == 0 {
                subject.remember("learners", &(step + 1, &learners))?;
            }
            subject.progress.proceed((step + 1) as f64 / self.steps as f64)?;
        }
        let mut learnt = Vec::new();
        for (index, (&layer, learner)) in self.layers.iter().zip(&mut learners).enumerate() {
            learner.basis.chunks_mut(width).for_each(|direction| orient(direction, &lessons, index));
            learnt.push((layer, Subspace::spanned_by(&learner.basis, width)?));
        }
        Ok(learnt)
    }

    /// Δ does not change as U is learnt, so the clean prompts are run only here.
    fn lessons<'a>(&self, subject: &Subject, pairs: &'a [SpannedPair<'a>]) -> Result<Vec<Lesson<'a>>> {
        let tokens: usize = pairs.iter().map(|pair| positions(pair).len()).sum();
        subject.model.check_reads(2 * tokens * self.layers.len() * subject.shape().width)?;
        let mut batch = subject.model.batch();
        let mut asked = Vec::new();
        for pair in pairs {
            let (sources, targets): (Vec<usize>, Vec<usize>) =
                positions(pair).into_iter().map(<(usize, usize)>::from).unzip();
            let clean = subject.prompt(&mut batch, &pair.contrast.clean.ids)?;
            let corrupt = subject.prompt(&mut batch, &pair.contrast.corrupt.ids)?;
            let mut reads = Vec::new();
            for site in self.layers.iter().map(|&layer| Site::Resid(layer)) {
                reads
                    .push([batch.record(clean, site, sources.clone())?, batch.record(corrupt, site, targets.clone())?]);
            }
            asked.push((pair, targets, MarginKind::Margin.ask(&mut batch, clean, &pair.contrast.clean)?, reads));
        }
        subject.progress.begin("Reading the pairs");
        let results = subject.run(&batch)?;
        let difference = |[clean, corrupt]: [Read<Tensor>; 2]| matrix(&(results.get(clean)? - results.get(corrupt)?)?);
        let mut lessons = Vec::new();
        for (pair, targets, of_clean, reads) in asked {
            let clean_margin = MarginKind::Margin.margin(&of_clean, pair.contrast.right, &results)?.into();
            lessons.push(Lesson {
                pair,
                targets,
                clean_margin,
                differences: reads.into_iter().map(difference).collect::<Result<_>>()?,
            });
        }
        Ok(lessons)
    }

    /// The loss's gradient in each layer's Uᵀ.
    fn gradients(&self, subject: &Subject, lessons: &[&Lesson], learners: &[Learner]) -> Result<Vec<Array2<f32>>> {
        let width = subject.shape().width;
        let mut batch = subject.model.batch();
        let mut asked = Vec::new();
        for &lesson in lessons {
            let corrupt = subject.prompt(&mut batch, &lesson.pair.contrast.corrupt.ids)?;
            for (index, (&layer, learner)) in self.layers.iter().zip(learners).enumerate() {
                let (site, basis) = (Site::Resid(layer), learner.basis(width)?);
                let added = lesson.differences[index].dot(&basis.t()).dot(&basis);
                let edits =
                    lesson.targets.iter().zip(added.rows()).map(|(&at, row)| Edit::add(site, [at], row.to_vec()));
                let run = batch.branch(corrupt, edits)?;
                let margin = margin(&mut batch, run, lesson.pair)?;
                asked.push((lesson, index, margin, batch.gradient(margin, site, lesson.targets.clone())?));
            }
        }
        let results: Results = subject.model.run(&batch)?;

        let mut sums = vec![Array2::zeros((self.rank, width)); learners.len()];
        for (lesson, index, margin, slope) in asked {
            let error = (results.get(margin)?.value - lesson.clean_margin) as f32 / lessons.len() as f32;
            sums[index].scaled_add(
                error,
                &margin_gradient(
                    learners[index].basis(width)?,
                    &lesson.differences[index],
                    &matrix(results.get(slope)?)?,
                ),
            );
        }
        Ok(sums)
    }
}

/// The loss does not depend on a direction's sign, but steering does. This makes a direction of the layer `index` point
/// toward the prompts that have the first pair's answer.
fn orient(direction: &mut [f32], lessons: &[Lesson], index: usize) {
    let answers = |lesson: &Lesson| lesson.pair.contrast.choice(MarginKind::Margin).answers;
    let alike = lessons.iter().filter(|lesson| answers(lesson) == answers(&lessons[0]));
    let along: f32 = alike.map(|lesson| lesson.differences[index].dot(&ndarray::aview1(direction)).sum()).sum();
    direction.iter_mut().for_each(|number| *number *= along.signum());
}

/// ∂margin/∂Uᵀ, from Δ and g, which have a row for each token.
fn margin_gradient(basis: ArrayView2<f32>, differences: &Array2<f32>, slopes: &Array2<f32>) -> Array2<f32> {
    basis.dot(&differences.t()).dot(slopes) + basis.dot(&slopes.t()).dot(differences)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_gradient_in_the_basis_matches_finite_differences() {
        let mut random = Random::new(0, "subspace", &[]);
        let mut drawn = |rows: usize| Array2::from_shape_simple_fn((rows, 5), || random.normal() as f32);
        let (basis, differences, slopes) = (drawn(2), drawn(3), drawn(3));
        let margin = |basis: &Array2<f32>| (differences.dot(&basis.t()).dot(basis) * &slopes).sum();
        for (place, &found) in margin_gradient(basis.view(), &differences, &slopes).indexed_iter() {
            let moved = |step: f32| {
                let mut moved = basis.clone();
                moved[place] += step;
                margin(&moved)
            };
            assert!((found - (moved(0.01) - moved(-0.01)) / 0.02).abs() < 2e-3, "{place:?}");
        }
    }
}
