//! The command `trace`: its settings, its job, and the figures that sum it up.

use crate::experiments::prelude::*;
use serde::{Deserialize, Serialize};
use strum::{EnumMessage, VariantArray};

use super::{Outcome, Verdict, page, run};
use crate::error::{require, set_to};
use crate::experiments::pairs::near_rounding;
use crate::experiments::setup::ProgramSettings;
use crate::experiments::{Keep, cutoff};
use crate::settings::choices;
use crate::tasks::Change;

/// The level of the first pointer.
const USUAL_LEVEL: usize = 2;

choices!(Changed);

/// The token that a trace changes.
#[derive(VariantArray, EnumMessage, Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Changed {
    /// The queried chain's root: the word that the chain starts from
    Value,
    /// One of the queried chain's pointers: the variable on a line's right-hand side
    #[default]
    Pointer,
}

settings! {
    /// Causal tracing (activation patching) on chains: which tokens hold a root or pointer at each layer?
    #[help(format!(
        "By default: {} pairs, on programs of {}.\n\n\
         Example:\n  chainprobe trace --model smollm2-135m --change pointer --depth 3 --level 2 --n 8",
        cutoff::USUAL.n,
        cutoff::USUAL.shape()
    ))]
    pub struct Settings {
        /// The token in which the two prompts of a pair differ
        pub change: Changed,
        /// The level of the changed pointer: which line of its chain it is in, where the root's line is 1
        #[rules(usually(USUAL_LEVEL))]
        pub level: Option<usize>,
        /// The length of the programs' chains
        #[rules(alias("depths"), usually(cutoff::USUAL.depths()))]
        pub depth: Option<usize>,
        /// Which clean and corrupt pairs count toward the mean effect
        pub keep: Keep,
        pub source: ProgramSettings,
        pub measuring: Measuring,
    }
}

impl Experiment for Settings {
    const KIND: &'static str = "trace";
    const TITLE: &'static str = "Restoration trace";
    type Outcome = Outcome;
    type Verdict = Verdict;

    fn prepare(mut self, caller: &Caller) -> Result<Job> {
        let session = Session::patching(caller, &mut self.measuring)?;
        let supply = cutoff::settings::programs(&mut self.source, &mut self.depth, &session)?;
        self.level = Some(self.changed_token()?.level());
        session
            .job(&self)?
            .using(&supply)?
            .on_subject(move |subject| Product::of(&run(subject, &supply.programs, &self)?))
    }

    fn cost(&self, workload: &Workload) -> Cost {
        let tokens = self.source.tokens(&cutoff::USUAL, self.depth);
        Cost::Tokens(workload.blocks * tokens.powi(2) / self.source.n.unwrap_or(cutoff::USUAL.n) as f64 / 10.0)
    }

    fn judge(&self, saved: &Saved, outcome: &Outcome) -> Verdict {
        Verdict { near_rounding: near_rounding(saved.run.dtype, outcome.pairs.iter().map(|pair| pair.change)) }
    }

    fn headlines(outcome: &Outcome, verdict: &Verdict) -> Vec<Headline> {
        let layers =
            [("layer of leaving the token", outcome.leaves), ("layer of reaching the last token", outcome.arrives)];
        layers
            .into_iter()
            .filter_map(|(name, layer)| Some(Headline::new(name, layer? as f64).if_rounded(verdict.near_rounding)))
            .collect()
    }

    fn page(&self, saved: &Saved, outcome: &Outcome, verdict: &Verdict) -> Page {
        page::page(self, saved, outcome, verdict)
    }
}

impl Settings {
    pub(super) fn changed_token(&self) -> Result<Change> {
        if self.change == Changed::Pointer {
            return Ok(Change::Pointer(self.level.unwrap_or(USUAL_LEVEL)));
        }
        let level = self.level.unwrap_or(1);
        require!(
            level == 1,
            "{} is for {}; a value is always at level 1",
            set_to("level", level),
            set_to("change", "pointer")
        );
        Ok(Change::Value)
    }
}
