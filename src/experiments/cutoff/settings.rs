//! The command `cutoff`: its settings, its job, and the figures that sum it up.

use crate::experiments::prelude::*;
use std::rc::Rc;

use super::{Doubt, Evidence, Outcome, USUAL, Verdict, page, run};
use crate::experiments::Keep;
use crate::experiments::pairs::near_rounding;
use crate::experiments::setup::{ProgramSettings, ProgramSource};

settings! {
    /// Predict the last layer at which an adapter (LoRA) will work, by activation patching
    #[help(format!(
        "By default: {} pairs at each level, on programs of {}.\n\nExample:\n  chainprobe cutoff --model smollm2-135m",
        USUAL.n,
        USUAL.shape()
    ))]
    pub struct Settings {
        /// The length of the programs' chains
        #[rules(alias("depths"), usually(USUAL.depths()))]
        pub depth: Option<usize>,
        /// Which clean and corrupt pairs count toward the mean effect
        pub keep: Keep,
        pub source: ProgramSettings,
        pub measuring: Measuring,
    }
}

impl Experiment for Settings {
    const KIND: &'static str = "cutoff";
    const TITLE: &'static str = "Pointer cutoff";
    type Outcome = Outcome;
    type Verdict = Verdict;

    fn prepare(mut self, caller: &Caller) -> Result<Job> {
        let session = Session::patching(caller, &mut self.measuring)?;
        self.prepare_in(&session)
    }

    fn cost(&self, workload: &Workload) -> Cost {
        Cost::Tokens(tokens(&self.source, self.depth, workload.blocks))
    }

    fn judge(&self, saved: &Saved, outcome: &Outcome) -> Verdict {
        let changes = outcome.levels.iter().flat_map(|level| &level.pairs).map(|pair| pair.change);
        Verdict { doubt: outcome.doubt(saved), near_rounding: near_rounding(saved.run.dtype, changes) }
    }

    fn headlines(outcome: &Outcome, verdict: &Verdict) -> Vec<Headline> {
        let cutoff = Headline::of("cutoff", outcome.cutoff)
            .noting(outcome.evidence() == Evidence::None, "not seen to follow the pointer");
        let doubt = verdict
            .doubt
            .map(|doubt| if doubt == Doubt::Adapted { "with an adapter, so no prediction" } else { "only a guess" });
        vec![cutoff.remarking(doubt).if_rounded(verdict.near_rounding)]
    }

    fn page(&self, saved: &Saved, outcome: &Outcome, verdict: &Verdict) -> Page {
        page::page(self, saved, outcome, verdict)
    }
}

impl Settings {
    pub(crate) fn prepare_in(mut self, session: &Rc<Session>) -> Result<Job> {
        let supply = programs(&mut self.source, &mut self.depth, session)?;
        session.job(&self)?.using(&supply)?.on_subject(move |subject| {
            let outcome = run(subject, &supply.programs, &self)?;
            Product::of(&outcome)?
                .with_field("signal", Some(outcome.signal()))?
                .with_field("prediction", Some(outcome.prediction()))
        })
    }
}

/// The programs that the pairs are made from. This fills in `depth` and `n`, and checks that they fit the model.
pub(crate) fn programs(
    source: &mut ProgramSettings,
    depth: &mut Option<usize>,
    session: &Session,
) -> Result<ProgramSource> {
    let supply = source.supply(&session.checkpoint, session.seed, &USUAL)?;
    let depth = *depth.get_or_insert(supply.only_depth().unwrap_or(USUAL.depths[0]));
    let to_check = if supply.given.is_some() { None } else { Some(1) };
    supply.sample(&session.checkpoint, Some(&[depth]), to_check)?;
    source.n.get_or_insert(USUAL.n);
    Ok(supply)
}

/// The work of a cutoff, in tokens through the whole model.
pub(crate) fn tokens(source: &ProgramSettings, depth: Option<usize>, blocks: f64) -> f64 {
    depth.unwrap_or(USUAL.depths[0]) as f64 * (2e3 + blocks * source.tokens(&USUAL, depth) / 5.0)
}
