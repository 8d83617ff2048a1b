//! The command `logits`: its settings, its job, and the figures that sum it up.

use super::{Outcome, page, run};
use crate::experiments::cost::PROMPT_TOKENS;
use crate::experiments::pairs::{PairSettings, PairVerdict, TokenizedPairs, Uneven, Yardstick};
use crate::experiments::prelude::*;

settings! {
    /// Direct logit attribution: which heads and MLPs write the answer?
    #[help("Example:\n  chainprobe logits --model gpt2 --clean 'The capital of France is' --corrupt 'The capital of Italy is' \
        --answer Paris --foil Rome")]
    pub struct Settings {
        pub pairs: PairSettings,
        pub measuring: Measuring,
    }
}

impl Experiment for Settings {
    const KIND: &'static str = "logits";
    const TITLE: &'static str = "Logit attribution";
    type Outcome = Outcome;
    type Verdict = PairVerdict;

    fn prepare(mut self, caller: &Caller) -> Result<Job> {
        let written = self.pairs.read()?;
        let session = Session::patching(caller, &mut self.measuring)?;
        // Each prompt is read alone, so its length does not matter.
        let uneven = if self.pairs.uneven == Uneven::Skip { Uneven::Skip } else { Uneven::Align };
        let given = TokenizedPairs::in_session(&session, written, uneven)?;
        given.require_one_token("`logits`", session.checkpoint.tokenizer())?;
        given.job(session.job(&self)?.unseeded()?, |subject, given| Product::of(&run(subject, given)?))
    }

    fn cost(&self, workload: &Workload) -> Cost {
        Cost::Tokens(2.0 * PROMPT_TOKENS * workload.pairs)
    }

    fn judge(&self, saved: &Saved, outcome: &Outcome) -> PairVerdict {
        outcome.evidence.judge(Yardstick::CleanMargin, saved.run.dtype)
    }

    fn headlines(outcome: &Outcome, verdict: &PairVerdict) -> Vec<Headline> {
        let ends = outcome.low.as_ref().zip(outcome.high.as_ref()).map(|(low, high)| [low.total, high.total]);
        vec![verdict.qualify(Headline::new("logit difference", outcome.clean.total).within(ends))]
    }

    fn page(&self, saved: &Saved, outcome: &Outcome, verdict: &PairVerdict) -> Page {
        page::page(saved, outcome, verdict)
    }
}
