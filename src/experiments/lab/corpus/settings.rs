//! The command `lab corpus`: its settings and its job.

use super::{FILE, Outcome, page, run};
use crate::experiments::prelude::*;
use crate::experiments::setup::Common;

settings! {
    /// Sample passages from a pretrained model, as a stand-in for a corpus
    #[help("The passages depend on the model alone, not on --seed, and are cached.\n\n\
        Example:\n  chainprobe lab corpus --model smollm2-135m --n 64 --out sampled")]
    pub struct Settings {
        /// How many passages to sample
        #[rules(within(1, 100_000))]
        pub n: usize = 1024,
        /// The length of each passage, in the model's tokens
        #[rules(within(2, 4096))]
        pub tokens: usize = 96,
        pub common: Common,
    }
}

impl Experiment for Settings {
    const KIND: &'static str = "lab-corpus";
    const TITLE: &'static str = "Sampled text";
    type Outcome = Outcome;
    type Verdict = ();

    fn prepare(mut self, caller: &Caller) -> Result<Job> {
        let session = Session::open(caller, &mut self.common)?;
        session.job(&self)?.sampling()?.unseeded()?.writing(&[FILE]).with_work(move |workspace| {
            let (outcome, text) = run(&session.subject(workspace)?, workspace.cache, self.n, self.tokens)?;
            Ok(Product::of(&outcome)?.with_files(vec![(FILE.into(), text.into_bytes())]))
        })
    }

    fn cost(&self, _: &Workload) -> Cost {
        Cost::Tokens(1.5 * (self.n * self.tokens) as f64)
    }

    fn judge(&self, _: &Saved, _: &Outcome) {}

    fn headlines(_: &Outcome, _: &()) -> Vec<Headline> {
        Vec::new()
    }

    fn page(&self, saved: &Saved, outcome: &Outcome, _: &()) -> Page {
        page::page(self, saved, outcome)
    }
}
