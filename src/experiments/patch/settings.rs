//! The settings of `patch`.

use clap::Args;
use serde::Serialize;

use super::{By, Direction, Layout, MarginKind, Method, Patching, Plan};
use crate::Result;
use crate::engine::SiteKind;
use crate::error::require;
use crate::experiments::given::{Given, PairSettings};
use crate::experiments::setup::values::{count, distinct};
use crate::experiments::setup::{Caller, Experiment, Job, Measuring, Product, Session};

const USUAL_CHECKS: usize = 10;

#[derive(Args, Serialize, Clone)]
#[command(
    after_help = "Example:\n  chainprobe patch --model gpt2 --clean 'The capital of France is' --corrupt 'The capital of Italy is' \
    --answer Paris --foil Rome"
)]
pub(crate) struct PatchSettings {
    #[command(flatten)]
    #[serde(flatten)]
    given: PairSettings,
    /// What to patch: one kind of site, or several with commas
    #[arg(long, default_value = "resid", value_delimiter = ',')]
    #[serde(serialize_with = "with_commas")]
    site: Vec<SiteKind>,
    /// What one run patches [default: head for a site that has heads, and otherwise token]
    #[arg(long)]
    by: Option<By>,
    /// Which prompt is run
    #[arg(long, value_enum, default_value_t)]
    direction: Direction,
    /// How effects are found
    #[arg(long, value_enum, default_value_t)]
    method: Method,
    /// How many of the largest estimates of each site are patched exactly
    #[arg(long, value_name = "N", default_value_t = USUAL_CHECKS, value_parser = count::<0, 10_000>)]
    check: usize,
    /// How the answer is compared with the foil
    #[arg(long, value_enum, default_value_t)]
    metric: MarginKind,
    #[command(flatten)]
    #[serde(flatten)]
    measuring: Measuring,
}

/// Text, as a lone site is in stored results.
fn with_commas<S: serde::Serializer>(sites: &[SiteKind], serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_str(&sites.iter().map(SiteKind::to_string).collect::<Vec<_>>().join(","))
}

impl Experiment for PatchSettings {
    fn prepare(mut self, caller: &Caller) -> Result<Job> {
        require!(self.method == Method::Gradient || self.check == USUAL_CHECKS, "--check is for --method gradient");
        let written = self.given.read()?;
        let session = Session::patching(caller, &mut self.measuring)?;
        let given = Given::in_session(&session, written, self.given.uneven)?;
        if self.method == Method::Gradient {
            given.require_one_token("--method gradient", session.checkpoint.tokenizer())?;
        }
        let layout = |site| Layout::new(site, self.by, session.checkpoint.architecture(), &given);
        let plan = Plan {
            layouts: distinct(&self.site).into_iter().map(layout).collect::<Result<_>>()?,
            patching: Patching { direction: self.direction, metric: self.metric },
            method: self.method,
            checks: self.check,
            seed: session.seed,
        };
        given.job(session.draft("patch", &self)?, move |subject, given| Product::of(&plan.run(subject, given)?))
    }
}
