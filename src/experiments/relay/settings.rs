//! The command `relay`: its settings, its job, and the figures that sum it up.

use super::{Grid, Outcome, Peak, Target, Token, Verdict, page, run};
use crate::experiments::prelude::*;
use crate::experiments::setup::{ProgramSettings, Sample};
use crate::settings::{choices, parsed};
use crate::tasks::Order;

/// The paper's programs for a frozen model, and for one with an adapter.
const FROZEN: Sample = Sample { chains: 2, order: Order::Level, depths: &[8], n: 600 };
const ADAPTED: Sample = Sample { depths: &[16], ..FROZEN };

choices!(Token);
parsed!(Target: Text);

settings! {
    /// Linear probes on a chain of assignments: how many of its lines has each layer resolved?
    #[help(format!(
        "By default: {FROZEN}.\n\nExample:\n  chainprobe relay --model smollm2-135m --depth 4 --n 400 --target chain,root"
    ))]
    pub struct Settings {
        /// The length of the programs' chains
        #[rules(alias("depths"), usually(format_args!("{}, or {} with an adapter", FROZEN.depths(), ADAPTED.depths())))]
        pub depth: Option<usize>,
        /// What the probes predict, with commas: chain (which chain a line is in), root (the chain's first variable)
        /// or ancestor:J (the variable J lines up the chain)
        #[rules(commas)]
        pub target: Vec<Target> = vec![Target::Chain],
        /// The tokens at which the probes read the residual stream, with commas
        #[rules(commas)]
        pub token: Vec<Token> = vec![Token::Pointer],
        pub source: ProgramSettings,
        pub measuring: Measuring,
    }
}

impl Experiment for Settings {
    const KIND: &'static str = "relay";
    const TITLE: &'static str = "Relay";
    type Outcome = Outcome;
    type Verdict = Verdict;

    fn prepare(mut self, caller: &Caller) -> Result<Job> {
        let session = Session::measuring(caller, &mut self.measuring)?;
        let usual = self.usual();
        self.source.keep_in_order(usual);
        let sampled = self.source.sample_at(&session.checkpoint, session.seed, &mut self.depth, usual)?;
        let job = session.job(&self)?.measuring(&sampled)?;
        job.on_subject(move |subject| Product::of(&run(subject, &sampled.programs.values, sampled.format(), &self)?))
    }

    fn cost(&self, _: &Workload) -> Cost {
        Cost::Tokens(self.measuring.passes() * self.source.tokens(self.usual(), self.depth))
    }

    fn judge(&self, _: &Saved, outcome: &Outcome) -> Verdict {
        outcome.verdict(self.source.order)
    }

    fn headlines(outcome: &Outcome, verdict: &Verdict) -> Vec<Headline> {
        let front = |((grid, peak), caveat): ((&Grid, &Peak), &Option<String>)| {
            let [token, condition] = [page::lower(grid.token), page::lower(grid.condition)];
            let front =
                Headline::new(&format!("deepest front of {} at {token}, {condition}", grid.target), peak.level as f64);
            front.remarking(caveat.as_ref()).noting(verdict.is_noisy, "shuffled labels can pass too")
        };
        outcome.grids.iter().zip(&verdict.peaks).zip(&verdict.caveats).map(front).collect()
    }

    fn page(&self, saved: &Saved, outcome: &Outcome, verdict: &Verdict) -> Page {
        page::page(saved, outcome, verdict)
    }
}

impl Settings {
    pub(crate) fn usual(&self) -> &'static Sample {
        if self.measuring.adapter.is_some() { &ADAPTED } else { &FROZEN }
    }
}
