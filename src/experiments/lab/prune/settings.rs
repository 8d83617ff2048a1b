//! The command `lab prune`: its settings, its job and its headline numbers.

use super::{Outcome, Test, Trained, Verdict, page, run};
use crate::checkpoint::Checkpoint;
use crate::error::{require, setting};
use crate::experiments::lab::shelf::{SampleSettings, Shelf, is_unrelated};
use crate::experiments::prelude::*;
use crate::experiments::setup::Output;
use crate::settings::CheckpointName;

settings! {
    /// Find the attention heads that a lab model's task needs, and test them in a fine-tuned copy
    #[help("Each model is tested on the task that it was trained on.\n\n\
        Example:\n  chainprobe lab prune set-model --descendant transferred")]
    pub struct Settings {
        /// A checkpoint from `lab train`
        #[rules(positional)]
        pub checkpoint: CheckpointName,
        /// A model fine-tuned from the checkpoint, in which the same heads are tested
        pub descendant: Option<CheckpointName>,
        /// How many heads to keep
        #[rules(within(1, 65536), usually("half"))]
        pub keep: Option<usize>,
        /// Training steps for the gates (one learned hard-concrete mask on each head)
        #[rules(within(1, 100_000))]
        pub steps: usize = 300,
        /// The batch size: newly generated samples in each step
        #[rules(within(1, 100_000))]
        pub batch: usize = 16,
        /// How many random sets of heads to compare with
        #[rules(within(1, 10_000))]
        pub sets: usize = 20,
        pub samples: SampleSettings,
        pub output: Output,
    }
}

impl Experiment for Settings {
    const KIND: &'static str = "lab-prune";
    const TITLE: &'static str = "Pruning";
    type Outcome = Outcome;
    type Verdict = Verdict;

    fn prepare(mut self, caller: &Caller) -> Result<Job> {
        let progress = &caller.progress;
        let shelf = Shelf::open([&self.checkpoint].into_iter().chain(&self.descendant), &self.samples, caller)?;
        let size = |checkpoint: &Checkpoint| (checkpoint.architecture().layers, checkpoint.architecture().heads);
        let (blocks, heads) = size(&shelf.models[0].0);
        for (descendant, _) in &shelf.models[1..] {
            require!(
                size(descendant) == (blocks, heads),
                "{} cannot descend from {}: it lacks that model's {blocks} layers of {heads} heads",
                descendant.id(),
                &*self.checkpoint
            );
        }
        let tasks = shelf.models.iter().map(|model| shelf.task(model)).collect::<Result<Vec<_>>>()?;
        if let Some(CheckpointName(descendant)) = &self.descendant
            && is_unrelated(descendant, &self.checkpoint)
        {
            progress.note(&format!("Note: {descendant} was not trained directly from {}.", &*self.checkpoint));
        }
        let count = blocks * heads;
        let kept = *self.keep.insert(self.kept_of(count));
        require!(kept < count, "keeping {kept} of the model's {count} heads prunes none; lower {}", setting("keep"));
        let progress = progress.clone();
        shelf.job(&self.clone(), move |shelf| {
            let models =
                shelf.models.iter().map(|(checkpoint, _)| shelf.load(checkpoint)).collect::<Result<Vec<_>>>()?;
            let trained: Vec<Trained> =
                models.iter().zip(&tasks).map(|(model, task)| Trained { model, task }).collect();
            Product::of(&run(&trained[0], trained.get(1), &self, &*progress)?)
        })
    }

    fn cost(&self, _: &Workload) -> Cost {
        Cost::LabSamples { samples: self.steps * self.batch + self.sets * self.samples.n, steps: 0 }
    }

    fn judge(&self, _: &Saved, outcome: &Outcome) -> Verdict {
        let as_good = |test: &Test| test.random.iter().filter(|&&loss| loss <= test.found).count();
        Verdict {
            random_sets_as_good: outcome.tests.iter().map(as_good).collect(),
            undecided: outcome.heads.iter().filter(|head| (head.open > 0.5) != head.kept).count(),
        }
    }

    fn headlines(outcome: &Outcome, _: &Verdict) -> Vec<Headline> {
        let losses = outcome.tests.last().map(page::losses).into_iter().flatten();
        page::KEPT.iter().zip(losses).map(|(kept, loss)| Headline::new(&format!("loss with {kept}"), loss)).collect()
    }

    fn page(&self, _: &Saved, outcome: &Outcome, verdict: &Verdict) -> Page {
        page::page(outcome, verdict)
    }
}

impl Settings {
    /// How many of a model's heads are kept.
    pub(super) fn kept_of(&self, heads: usize) -> usize {
        self.keep.unwrap_or(heads.div_ceil(2))
    }
}
