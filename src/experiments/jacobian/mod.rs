//! The Jacobian lens (Gurnee et al., 2026). At layer L it reads the output head on J·h, where J is the mean Jacobian of
//! the last layer's residual stream in layer L's. The logit lens is the case J = I.
//!
//! A passage's first positions and its last are left out. Its J is summed over the positions that are affected, and
//! averaged over those that are moved. The lens is the mean over the passages.

mod lens;
mod page;
mod settings;

use serde::{Deserialize, Serialize};

use super::Subject;
use crate::Result;

pub(crate) use lens::JacobianLens;
pub use settings::Settings;

const TASK: &str = "Fitting the lens";

/// The result of the command `jacobian`, beside the file of the lens.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Outcome {
    /// The tokens of the passages that the lens was fitted on.
    pub passages: Vec<Vec<u32>>,
    /// Whether the passages were sampled from the frozen model, and not taken from the user's text.
    pub sampled: bool,
    /// How many passages were passed over, as too short to have a position that counts.
    pub too_short: usize,
    /// Layers 0 to N.
    pub layers: Vec<Layer>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Layer {
    pub layer: usize,
    /// The Frobenius norm of J, over that of the identity.
    pub norm: f64,
    /// The cosine between J and the identity, as vectors. At 1 this lens is the logit lens.
    pub like_identity: f64,
    /// The standard error of J over passages, in Frobenius norm, as a share of J's norm. `None` for one passage.
    pub relative_error: Option<f64>,
}

/// What follows from an [`Outcome`].
#[derive(Debug, Clone, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Verdict {
    /// The layers whose J has a relative error over a half, or none that can be told.
    pub noisy_layers: Vec<usize>,
}

/// The mean of the passages' Jacobians so far, by Welford's method.
struct Mean {
    count: usize,
    /// For each layer, the summed squared distance of the passages' Jacobians from their mean.
    squares: Vec<f32>,
    /// `[layer][row][column]`, flattened.
    jacobians: Vec<f32>,
}

impl Mean {
    fn add(&mut self, jacobians: &[f32]) {
        self.count += 1;
        let size = jacobians.len() / self.squares.len();
        for ((means, own), squares) in
            self.jacobians.chunks_mut(size).zip(jacobians.chunks(size)).zip(&mut self.squares)
        {
            let mut added = 0.0;
            for (mean, &value) in means.iter_mut().zip(own) {
                let before = value - *mean;
                *mean += before / self.count as f32;
                added += f64::from(before) * f64::from(value - *mean);
            }
            *squares += added as f32;
        }
    }

    /// The mean that an interrupted run left, or else that of no passages.
    fn resumed(subject: &Subject) -> Self {
        let (layers, width) = (subject.shape().layers + 1, subject.shape().width);
        let length = layers * width * width;
        let mut numbers = subject.recall_numbers(TASK).filter(|numbers| numbers.len() == length + layers + 1);
        let mut jacobians = numbers.take().unwrap_or_else(|| vec![0.0; length + layers + 1]);
        let count = jacobians.pop().unwrap_or(0.0) as usize;
        Self { count, squares: jacobians.split_off(length), jacobians }
    }

    fn save(&self, subject: &Subject) -> Result<()> {
        subject.remember_numbers(TASK, self.jacobians.iter().chain(&self.squares).copied().chain([self.count as f32]))
    }

    fn layers(&self, width: usize) -> Vec<Layer> {
        let (n, of_identity) = (self.count as f64, (width as f64).sqrt());
        let layer = |(layer, (jacobian, &squares)): (usize, (&[f32], &f32))| {
            let norm = jacobian.iter().map(|&x| f64::from(x).powi(2)).sum::<f64>().sqrt().max(f64::MIN_POSITIVE);
            let trace: f64 = jacobian.iter().step_by(width + 1).copied().map(f64::from).sum();
            let relative_error =
                (self.count > 1).then(|| (f64::from(squares).max(0.0) / (n * (n - 1.0))).sqrt() / norm);
            Layer { layer, norm: norm / of_identity, like_identity: trace / (norm * of_identity), relative_error }
        };
        self.jacobians.chunks(width * width).zip(&self.squares).enumerate().map(layer).collect()
    }
}

/// Fits the lens on passages of more than `skip + 1` tokens.
fn fit(subject: &Subject, passages: &[Vec<u32>], skip: usize) -> Result<Mean> {
    let model = subject.model;
    let mut mean = Mean::resumed(subject);
    subject.progress.begin(TASK);
    for (index, passage) in passages.iter().enumerate().skip(mean.count) {
        let mut batch = model.batch();
        // No position that counts can see the last token, so it is not run.
        let run = subject.prompt(&mut batch, &passage[..passage.len() - 1])?;
        let report = |share: f64| subject.progress.proceed((index as f64 + share) / passages.len() as f64);
        mean.add(&model.jacobians(batch, run, skip, &report)?);
        mean.save(subject)?;
    }
    Ok(mean)
}
