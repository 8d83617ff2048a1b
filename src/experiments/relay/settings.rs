//! The command `relay`: its settings, its job, and the figures that sum it up.

use super::{Grid, Outcome, Peak, TESTED, Target, Token, Use, Verdict, page, run_beside};
use crate::checkpoint::Architecture;
use crate::experiments::jacobian::JacobianLens;
use crate::experiments::prelude::*;
use crate::experiments::setup::{ProgramSettings, Sample};
use crate::settings::{LensFile, choices, parsed};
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
        /// What the probes predict, with commas: chain (which chain a line is in), root (the chain's first variable),
        /// value (that variable's value) or ancestor:J (the variable J lines up the chain)
        #[rules(commas)]
        pub target: Vec<Target> = vec![Target::Chain],
        /// The tokens at which the probes read the residual stream, with commas
        #[rules(commas)]
        pub token: Vec<Token> = vec![Token::Pointer],
        /// Also test whether the model uses what each probe reads: move that line's residual stream until the probe reads
        /// the other chain, and measure the change in the answer's margin
        pub causal: bool,
        /// How many of the held-out programs the causal test is run on
        #[rules(needs(&["causal"]), within(2, 100_000), usually(TESTED))]
        pub tested: Option<usize>,
        /// Also read the chain's value at each line with no probe, through this Jacobian lens and through the logit lens
        pub jacobian: Option<LensFile>,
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
        let lens = self.jacobian_lens(session.checkpoint.architecture())?;
        let job = if let Some(lens) = &lens { lens.in_job(job)? } else { job };
        job.on_subject(move |subject| {
            Product::of(&run_beside(lens.as_ref(), subject, &sampled.programs.values, sampled.format(), &self)?)
        })
    }

    fn cost(&self, workload: &Workload) -> Cost {
        let probing = self.source.tokens(self.usual(), self.depth);
        let of_program = probing / self.source.n.unwrap_or(self.usual().n).max(1) as f64;
        // Each of a cell's two moves runs half of the blocks on half of the tokens, on average.
        let lines = self.depth.unwrap_or(self.usual().depths[0]) * self.target.len() * self.token.len();
        let moving = (self.tested.unwrap_or(TESTED) * lines) as f64 * workload.blocks * of_program / 2.0;
        Cost::Tokens(self.measuring.passes() * if self.causal { 2.0 * probing + moving } else { probing })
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
        let used = |(grid, own): (&Grid, &Use)| {
            let [token, condition] = [page::lower(grid.token), page::lower(grid.condition)];
            let name = format!("levels used of {} at {token}, {condition}", grid.target);
            let levels = Headline::new(&name, own.strongest.iter().flatten().count() as f64);
            levels.noting(own.margin.low <= 0.0, "the margin is not clearly above 0").if_few(own.are_few)
        };
        let fronts = outcome.grids.iter().zip(&verdict.peaks).zip(&verdict.caveats).map(front);
        fronts.chain(outcome.grids.iter().zip(&verdict.uses).map(used)).collect()
    }

    fn page(&self, saved: &Saved, outcome: &Outcome, verdict: &Verdict) -> Page {
        page::page(saved, outcome, verdict)
    }
}

impl Settings {
    pub(super) fn jacobian_lens(&self, shape: &Architecture) -> Result<Option<JacobianLens>> {
        self.jacobian.as_ref().map(|path| JacobianLens::read(path.as_ref(), shape)).transpose()
    }

    pub(crate) fn usual(&self) -> &'static Sample {
        if self.measuring.adapter.is_some() { &ADAPTED } else { &FROZEN }
    }
}
