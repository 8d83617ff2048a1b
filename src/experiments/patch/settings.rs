//! The command `patch`: its settings, its job, and the figures that sum it up.

use super::{By, Direction, Layout, Method, Outcome, Verdict, page, run};
use crate::checkpoint::{Architecture, Tokenizer};
use crate::engine::SiteKind;
use crate::error::{require, set_to, setting};
use crate::experiments::MarginKind;
use crate::experiments::pairs::{PairSettings, TokenizedPairs};
use crate::experiments::prelude::*;
use crate::experiments::restore::Patching;
use crate::settings::{choices, distinct};

const USUAL_CHECKS: usize = 10;

choices!(By, Method);

settings! {
    /// Activation patching and attribution patching: which activations carry the answer?
    #[help("Example:\n  chainprobe patch --model gpt2 --clean 'The capital of France is' --corrupt 'The capital of Italy is' \
        --answer Paris --foil Rome")]
    pub struct Settings {
        pub pairs: PairSettings,
        /// The kind of activation (hook point) to patch, or several with commas
        #[rules(commas, stored_as_text)]
        pub site: Vec<SiteKind> = vec![SiteKind::Resid],
        /// How much of the activation each run patches
        #[rules(usually("head for a site that has heads, and otherwise token"))]
        pub by: Option<By>,
        /// Which prompt is run and patched: restore is denoising, and corrupt is noising
        pub direction: Direction,
        /// How effects are computed: gradient is attribution patching
        pub method: Method,
        /// With `--method gradient`, how many of the largest estimates of each site are patched exactly
        #[rules(within(0, 10_000))]
        pub check: usize = USUAL_CHECKS,
        /// How the answer is compared with the foil (the wrong answer)
        pub metric: MarginKind,
        pub measuring: Measuring,
    }
}

impl Experiment for Settings {
    const KIND: &'static str = "patch";
    const TITLE: &'static str = "Patching";
    type Outcome = Outcome;
    type Verdict = Verdict;

    fn prepare(mut self, caller: &Caller) -> Result<Job> {
        let written = self.pairs.read()?;
        let session = Session::patching(caller, &mut self.measuring)?;
        let given = TokenizedPairs::in_session(&session, written, self.pairs.uneven)?;
        self.layouts(&given, session.checkpoint.tokenizer(), session.checkpoint.architecture())?;
        given.job(session.job(&self)?, move |subject, given| Product::of(&run(subject, given, &self)?))
    }

    fn cost(&self, workload: &Workload) -> Cost {
        Cost::Tokens(50.0 * workload.blocks * workload.pairs)
    }

    fn judge(&self, saved: &Saved, outcome: &Outcome) -> Verdict {
        outcome.verdict(saved.run.dtype)
    }

    fn headlines(outcome: &Outcome, verdict: &Verdict) -> Vec<Headline> {
        let change = Headline::of(outcome.metric.change(), verdict.pairs.size);
        let effects = [outcome].into_iter().chain(&outcome.others).filter_map(Outcome::headline);
        [change].into_iter().chain(effects).map(|own| verdict.pairs.qualify(own)).collect()
    }

    fn page(&self, saved: &Saved, outcome: &Outcome, verdict: &Verdict) -> Page {
        page::page(saved, outcome, verdict)
    }
}

impl Settings {
    /// The grid of each kind of site. It also checks that the method suits the pairs.
    pub(super) fn layouts(
        &self,
        pairs: &TokenizedPairs,
        tokenizer: &Tokenizer,
        shape: &Architecture,
    ) -> Result<Vec<Layout>> {
        require!(
            self.method == Method::Gradient || self.check == USUAL_CHECKS,
            "{} is for {}",
            setting("check"),
            set_to("method", "gradient")
        );
        if self.method == Method::Gradient {
            pairs.require_one_token(set_to("method", "gradient"), tokenizer)?;
        }
        distinct(self.site.clone()).into_iter().map(|site| Layout::new(site, self.by, shape, pairs)).collect()
    }

    pub(super) fn patching(&self) -> Patching {
        Patching { direction: self.direction, metric: self.metric }
    }
}
