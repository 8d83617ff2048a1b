//! The command `strides`: its settings, its job, and the figures that sum it up.

use super::{Outcome, PARENT_SCORE, Select, USUAL, Verdict, page, run};
use crate::experiments::pages::cells;
use crate::experiments::prelude::*;
use crate::experiments::setup::{ProgramSettings, Sample};
use crate::settings::choices;
use crate::tasks::Order;

choices!(Select);

settings! {
    /// Attention head scores on chains: which heads attend how many lines (strides) up a chain?
    #[help(format!("By default: {USUAL}. On a hybrid model they are in level order.\n\nExample:\n  chainprobe strides --model smollm2-135m --depth 6"))]
    pub struct Settings {
        /// The length of the programs' chains
        #[rules(alias("depths"), usually(USUAL.depths()))]
        pub depth: Option<usize>,
        /// Which heads count as reading the parent line, one step up the chain (stride 1)
        pub select: Select = Select::All,
        pub source: ProgramSettings,
        pub measuring: Measuring,
    }
}

impl Experiment for Settings {
    const KIND: &'static str = "strides";
    const TITLE: &'static str = "Strides";
    type Outcome = Outcome;
    type Verdict = Verdict;

    fn prepare(mut self, caller: &Caller) -> Result<Job> {
        let session = Session::measuring(caller, &mut self.measuring)?;
        // In any other order a parent is nearer than the other chain's line, so a head that only decays would score.
        let is_hybrid = !session.checkpoint.architecture().delta_layers().is_empty();
        let usual = if is_hybrid { Sample { order: Order::Level, ..USUAL } } else { USUAL };
        self.source.keep_in_order(&usual);
        let sampled = self.source.sample_at(&session.checkpoint, session.seed, &mut self.depth, &usual)?;
        session.job(&self)?.measuring(&sampled)?.on_subject(move |subject| {
            let outcome = run(subject, &sampled.programs.values, sampled.format())?;
            Product::of(&match self.select {
                Select::All => outcome,
                Select::Best => outcome.with_best_heads(subject.adapter_layer().unwrap_or(0)),
            })
        })
    }

    fn cost(&self, _: &Workload) -> Cost {
        Cost::Tokens(self.source.tokens(&USUAL, self.depth))
    }

    fn judge(&self, _: &Saved, outcome: &Outcome) -> Verdict {
        let passing = cells(&outcome.best).filter(|(.., best)| best.score > PARENT_SCORE);
        Verdict { longest_stride: passing.map(|(_, stride, _)| stride + 1).max() }
    }

    fn headlines(outcome: &Outcome, verdict: &Verdict) -> Vec<Headline> {
        vec![
            Headline::new("parent-reading heads", outcome.parent_heads.len() as f64),
            Headline::new("longest stride", verdict.longest_stride.unwrap_or(0) as f64),
        ]
    }

    fn page(&self, saved: &Saved, outcome: &Outcome, verdict: &Verdict) -> Page {
        page::page(saved, outcome, verdict)
    }
}
