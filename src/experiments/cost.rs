//! The units in which an experiment counts its work, for a study's dry run.

use super::setup::Sample;
use crate::experiments::setup::{Measuring, ProgramSettings};
use crate::settings::List;
use crate::tasks::TaskKind;

/// The cost factor of an adapter a third of the way up: it adds a second pass, or a backward one, through the rest.
pub(crate) const WITH_ADAPTER: f64 = 1.65;
/// The usual length of a user's prompt, in tokens.
pub(crate) const PROMPT_TOKENS: f64 = 15.0;

/// A rough count of an experiment's work.
pub enum Cost {
    /// Tokens that go through the whole model.
    Tokens(f64),
    /// Samples of a lab model's task, and the steps of training among which they are divided.
    LabSamples { samples: usize, steps: usize },
}

/// What the cost depends on, beside the settings.
pub struct Workload {
    pub blocks: f64,
    /// The number of rows in the file of pairs.
    pub pairs: f64,
    /// The number of checkpoints that a lab model's training saved.
    pub checkpoints: usize,
}

impl Cost {
    /// The cost of a command on a few short prompts.
    pub(crate) const SMALL: Self = Self::Tokens(2000.0);
}

impl Measuring {
    /// How many times each token goes through the model, where the frozen model is measured beside an adapter.
    pub(crate) fn passes(&self) -> f64 {
        if self.adapter.is_some() { WITH_ADAPTER } else { 1.0 }
    }
}

impl ProgramSettings {
    /// The tokens in one program: 4 a line and 6 for the query, or about twice that in facts. The header is shared.
    pub(crate) fn tokens_of_one(&self, usual: &Sample, depth: f64) -> f64 {
        let chains = self.chains.unwrap_or(usual.of_task(self.task).chains) as f64;
        let wordiness = if self.task == TaskKind::Facts { 2.3 } else { 1.0 };
        wordiness * (4.0 * chains * depth + 6.0) * (1 + self.shots.unwrap_or(0)) as f64
    }

    /// The token count of all the programs at these depths.
    pub(crate) fn tokens(&self, usual: &Sample, depths: Option<impl Into<List>>) -> f64 {
        let List(depths) = depths.map_or(usual.of_task(self.task).depths(), Into::into);
        let one_of_each: f64 = depths.iter().map(|&depth| self.tokens_of_one(usual, depth as f64)).sum();
        self.n.unwrap_or(usual.n) as f64 * one_of_each
    }
}
