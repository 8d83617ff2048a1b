//! The command `lab inspect`: its settings, its job and its headline numbers.

use super::{Inspected, Outcome, attention, page, run};
use crate::Progress;
use crate::error::{message, setting};
use crate::experiments::lab::shelf::{SampleSettings, Shelf};
use crate::experiments::lab::tasks::Kind;
use crate::experiments::prelude::*;
use crate::experiments::setup::Output;
use crate::settings::CheckpointName;

settings! {
    /// Statistics of any model's weight matrices, and of a lab model's attention
    #[help("A model that the lab trained is also run on its task, to measure its attention. To follow it over \
        training, give the checkpoints of `lab train --save-every` in order.\n\n\
        Example:\n  chainprobe lab inspect set-model grafted")]
    pub struct Settings {
        /// The models: folders, aliases or Hugging Face ids
        #[rules(positional)]
        pub models: Vec<CheckpointName>,
        /// Skip the attention statistics, and give only those of the weights
        pub no_attention: bool,
        /// How many k-means clusters to group the attention heads into
        #[rules(within(1, 20))]
        pub clusters: usize = 3,
        pub samples: SampleSettings,
        pub output: Output,
    }
}

impl Experiment for Settings {
    const KIND: &'static str = "lab-inspect";
    const TITLE: &'static str = "Inspection";
    type Outcome = Outcome;
    type Verdict = ();

    fn prepare(self, caller: &Caller) -> Result<Job> {
        let progress = &caller.progress;
        let shelf = Shelf::open(&self.models, &self.samples, caller)?;
        let progress = progress.clone();
        shelf.job(&self.clone(), move |shelf| {
            let models = (0..shelf.models.len()).map(|index| self.inspect(shelf, index, &*progress));
            Product::of(&Outcome { models: models.collect::<Result<_>>()? })
        })
    }

    fn cost(&self, workload: &Workload) -> Cost {
        Cost::LabSamples { samples: 3 * self.samples.n * workload.checkpoints, steps: 0 }
    }

    fn judge(&self, _: &Saved, _: &Outcome) {}

    fn headlines(outcome: &Outcome, _: &()) -> Vec<Headline> {
        let headline = |&(_, name, statistic): &(&str, &str, _)| {
            Some(Headline::new(name, page::of_attention(outcome.models.last()?, None, statistic)?))
        };
        page::STATISTICS[..2].iter().filter_map(headline).collect()
    }

    fn page(&self, _: &Saved, outcome: &Outcome, _: &()) -> Page {
        page::page(outcome)
    }
}

impl Settings {
    fn inspect(&self, shelf: &Shelf, index: usize, progress: &dyn Progress) -> Result<Inspected> {
        let model @ (checkpoint, origin) = &shelf.models[index];
        let mut inspected = run(checkpoint, progress)?;
        let Some(origin) = origin.as_ref().filter(|_| !self.no_attention) else { return Ok(inspected) };
        if origin.task == Kind::Text && shelf.text.is_none() {
            progress.tell(&message!(
                "Note: the attention of {} is measured only with {}.",
                checkpoint.id(),
                setting("text")
            ));
            return Ok(inspected);
        }
        let settings = attention::Sampling {
            samples: self.samples.n,
            clusters: self.clusters,
            seed: self.samples.seed,
            with_states: index + 1 == shelf.models.len(),
        };
        inspected.attention = Some(attention::run(&shelf.load(checkpoint)?, &shelf.task(model)?, origin, &settings)?);
        Ok(inspected)
    }
}
