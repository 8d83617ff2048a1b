//! The command `paths`: its settings, its job, and the figures that sum it up.

use crate::experiments::prelude::*;
use std::collections::BTreeSet;

use super::{Outcome, Receiver, page, run};
use crate::checkpoint::Architecture;
use crate::engine::SiteKind;
use crate::engine::edges::Input;
use crate::error::{input, require, setting};
use crate::experiments::MarginKind;
use crate::experiments::ablate::check_units;
use crate::experiments::pairs::{PairSettings, PairVerdict, TokenizedPairs, Yardstick};
use crate::settings::Receivers;
use crate::stats::Ratio;

settings! {
    /// Path patching: which heads feed the logits, or feed other heads?
    #[help("Example:\n  chainprobe paths --model gpt2 --pairs pairs.csv --to 9.9.q,9.6.q,10.0.q")]
    pub struct Settings {
        pub pairs: PairSettings,
        /// The receivers: logits, or heads' inputs such as 9.9.q,9.6.q. Where heads share the input, as
        /// grouped queries share .k and .v, the number is the key head's. 9.9 alone is a head, whatever it shares
        pub to: Receivers,
        /// Which inputs receive the path, for a receiver that is written as block.head alone
        #[rules(commas, usually("all three"))]
        pub through: Option<Vec<Input>>,
        /// How the answer is compared with the foil (the wrong answer)
        pub metric: MarginKind,
        pub measuring: Measuring,
    }
}

impl Experiment for Settings {
    const KIND: &'static str = "paths";
    const TITLE: &'static str = "Path patching";
    type Outcome = Outcome;
    type Verdict = PairVerdict;

    fn prepare(mut self, caller: &Caller) -> Result<Job> {
        let written = self.pairs.read()?;
        let session = Session::patching(caller, &mut self.measuring)?;
        self.receivers(session.checkpoint.architecture())?;
        let given = TokenizedPairs::in_session(&session, written, self.pairs.uneven)?;
        given.require_one_token("`paths`", session.checkpoint.tokenizer())?;
        given.job(session.job(&self)?, move |subject, given| Product::of(&run(subject, given, &self)?))
    }

    fn cost(&self, workload: &Workload) -> Cost {
        Cost::Tokens(50.0 * workload.blocks * workload.pairs)
    }

    fn judge(&self, saved: &Saved, outcome: &Outcome) -> PairVerdict {
        outcome.evidence.judge(Yardstick::CleanMargin, saved.run.dtype)
    }

    fn headlines(outcome: &Outcome, verdict: &PairVerdict) -> Vec<Headline> {
        let strongest = |&(block, head, effect): &(usize, usize, Ratio)| {
            let headline = Headline::new("lowest effect of a sender", effect.value).within(effect.interval());
            verdict.qualify(headline.remarking(Some(format!("head {block}.{head}, picked on these pairs"))))
        };
        outcome.ranked().first().map(strongest).into_iter().collect()
    }

    fn page(&self, saved: &Saved, outcome: &Outcome, verdict: &PairVerdict) -> Page {
        page::page(self, saved, outcome, verdict)
    }
}

impl Settings {
    pub(super) fn receivers(&self, shape: &Architecture) -> Result<Vec<Receiver>> {
        let has_bare_head = self.to.0.iter().any(|(.., input)| input.is_none());
        require!(
            self.through.is_none() || has_bare_head,
            "{} is for receivers that are written as block.head alone",
            setting("through")
        );
        let mut receivers = BTreeSet::new();
        for &(block, head, input) in &self.to.0 {
            check_units("to", SiteKind::Head, &[(block, head)], shape)?;
            let by_head = format!("to name head {head}, write {block}.{head} alone, with {}", setting("through"));
            let checked = input.map_or(Ok(()), |input| check_units("to", input.site(), &[(block, head)], shape));
            checked.map_err(|e| input!("{e}; {by_head}"))?;
            if let Some(input) = input {
                receivers.insert(Receiver { block, input, head });
                continue;
            }
            for &input in self.through.as_deref().unwrap_or(&Input::ALL) {
                let sharing = input.site().at(block).heads_per_unit(shape).unwrap_or(1);
                receivers.insert(Receiver { block, input, head: head / sharing });
            }
        }
        let has_sender = receivers.last().is_none_or(|receiver| receiver.block > 0);
        require!(has_sender, "{}: no head comes before block 0", setting("to"));
        Ok(receivers.into_iter().collect())
    }
}
