//! The training schedule: each step's learning rate and curriculum stage, and when training stops.

use serde::{Deserialize, Serialize};
use strum::{EnumMessage, VariantArray};

use super::score::Score;
use super::tasks::{Curriculum, Stage};

/// Without validations, the curriculum looks at the accuracy of this many steps.
const WINDOW: usize = 10;

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize, VariantArray, EnumMessage)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Schedule {
    /// Decay the learning rate to 0 along a cosine
    #[default]
    Cosine,
    /// Keep the learning rate at its peak
    Constant,
}

#[derive(Clone)]
pub(crate) struct Pace {
    /// The maximum number of training steps.
    pub steps: usize,
    pub lr: f64,
    /// The learning rate rises linearly over this many steps, and then follows the schedule.
    pub warmup: usize,
    pub schedule: Schedule,
    pub validate_every: Option<usize>,
    /// Training stops after this many validations in a row without a gain, at the curriculum's last stage.
    pub patience: Option<usize>,
}

#[derive(Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Step {
    pub step: usize,
    #[serde(flatten)]
    pub stage: Stage,
    /// The number of passes in this step, if that is drawn at random (`--min-loops`).
    #[serde(skip_serializing_if = "Option::is_none")]
    pub loops: Option<usize>,
    pub grad_norm: f64,
    #[serde(flatten)]
    pub score: Score,
}

/// A validation score at the curriculum's current stage, without dropout and with all the loops.
#[derive(Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Validation {
    pub step: usize,
    #[serde(flatten)]
    pub stage: Stage,
    #[serde(flatten)]
    pub score: Score,
}

/// The training steps and validations so far.
#[derive(Debug, Default, Serialize, Deserialize)]
#[non_exhaustive]
pub struct History {
    pub log: Vec<Step>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub validations: Vec<Validation>,
}

impl Pace {
    /// The learning rate of the step with this index, counted from 0.
    pub fn rate(&self, index: usize) -> f64 {
        let Some(since) = index.checked_sub(self.warmup) else {
            return self.lr * (index + 1) as f64 / self.warmup as f64;
        };
        match self.schedule {
            Schedule::Constant => self.lr,
            Schedule::Cosine => {
                let angle = std::f64::consts::PI * since as f64 / (self.steps - self.warmup) as f64;
                self.lr * (1.0 + angle.cos()) / 2.0
            }
        }
    }

    pub fn next_stage(&self, Curriculum { stages, accuracy }: &Curriculum, history: &History) -> Stage {
        let Some(last) = history.log.last() else { return stages[0] };
        let reached = if self.validate_every.is_some() {
            let latest = history.validations.last().filter(|validation| validation.stage == last.stage);
            latest.map_or(0.0, |validation| validation.score.token_accuracy)
        } else {
            let window = &history.log[history.log.len().saturating_sub(WINDOW)..];
            let of_stage = window.iter().filter(|step| step.stage == last.stage);
            of_stage.map(|step| step.score.token_accuracy).sum::<f64>() / WINDOW as f64
        };
        let next = stages.iter().skip_while(|&&stage| stage != last.stage).nth(1);
        *next.filter(|_| reached >= *accuracy).unwrap_or(&last.stage)
    }

    /// Whether training is finished. Early stopping applies only at the last stage, and after the warm-up.
    pub fn is_over(&self, last_stage: Stage, history: &History) -> bool {
        let is_spent = |patience: usize| validations_without_gain(last_stage, &history.validations) >= patience;
        let taken = history.log.len();
        taken >= self.steps || (taken >= self.warmup && self.patience.is_some_and(is_spent))
    }
}

/// How many of a stage's validations came after its first best one.
fn validations_without_gain(stage: Stage, validations: &[Validation]) -> usize {
    let mut best = f64::MIN;
    let mut since = 0;
    for validation in validations.iter().filter(|validation| validation.stage == stage) {
        since = if validation.score.token_accuracy > best { 0 } else { since + 1 };
        best = best.max(validation.score.token_accuracy);
    }
    since
}

#[cfg(test)]
mod tests {
    use super::*;

    const PACE: Pace = Pace {
        steps: 10,
        lr: 2.0,
        warmup: 2,
        schedule: Schedule::Constant,
        validate_every: Some(1),
        patience: Some(2),
    };

    #[test]
    fn the_rate_rises_and_then_follows_its_schedule() {
        assert_eq!([0, 1, 2, 6, 9].map(|index| PACE.rate(index)), [1.0, 2.0, 2.0, 2.0, 2.0]);
        let cosine = Pace { schedule: Schedule::Cosine, ..PACE };
        assert_eq!([0, 1, 2, 6].map(|index| cosine.rate(index)), [1.0, 2.0, 2.0, 1.0]);
    }

    #[test]
    fn validations_move_the_curriculum_and_patience_ends_only_its_last_stage() {
        let stages = [2, 4].map(Stage::of);
        let curriculum = Curriculum { stages: stages.to_vec(), accuracy: 0.99 };
        let score = |token_accuracy| Score { loss: 0.0, token_accuracy, answer_accuracy: 0.0 };
        let mut history = History::default();
        for (accuracy, step) in [0.5, 0.5, 0.5, 1.0, 0.3, 0.2, 0.6, 0.6, 0.5, 1.0].into_iter().zip(1..) {
            if PACE.is_over(stages[1], &history) {
                break;
            }
            let stage = PACE.next_stage(&curriculum, &history);
            history.log.push(Step { step, stage, loops: None, grad_norm: 0.0, score: score(1.0) });
            history.validations.push(Validation { step, stage, score: score(accuracy) });
        }
        assert_eq!(history.log.iter().map(|step| step.stage.length).collect::<Vec<_>>(), [2, 2, 2, 2, 4, 4, 4, 4, 4]);
        assert!(!Pace { warmup: 10, ..PACE }.is_over(stages[1], &history));
    }
}
