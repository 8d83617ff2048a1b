//! The settings of `relay`.

use clap::Args;
use serde::Serialize;

use super::{Settings, Target, Token, run};
use crate::Result;
use crate::experiments::setup::values::distinct;
use crate::experiments::setup::{
    Caller, Experiment, Job, Measuring, Product, ProgramSettings, Sample, Session, with_default,
};
use crate::tasks::Order;

/// The paper's programs for a frozen model, and for one with an adapter.
const FROZEN: Sample = Sample { chains: 2, order: Order::Level, depths: &[8], n: 600 };
const ADAPTED: Sample = Sample { depths: &[16], ..FROZEN };

#[derive(Args, Serialize, Clone)]
#[command(after_help = format!(
    "By default: {FROZEN}.\n\nExample:\n  chainprobe relay --model smollm2-135m --depth 4 --n 400 --target chain,root"
))]
pub(crate) struct RelaySettings {
    #[arg(long, alias = "depths")]
    #[arg(help = with_default("The programs' depth", format!("{}, or {} with an adapter", FROZEN.depths(), ADAPTED.depths())))]
    pub depth: Option<usize>,
    /// What the probes predict: any of chain, root and ancestor:J
    #[arg(long, value_delimiter = ',', default_values_t = Settings::default().targets)]
    target: Vec<Target>,
    /// Where they read; several may be given, with commas
    #[arg(long, value_enum, value_delimiter = ',', default_values_t = Settings::default().tokens)]
    token: Vec<Token>,
    #[command(flatten)]
    #[serde(flatten)]
    pub source: ProgramSettings,
    #[command(flatten)]
    #[serde(flatten)]
    pub measuring: Measuring,
}

impl RelaySettings {
    pub fn usual(&self) -> &'static Sample {
        if self.measuring.adapter.is_some() { &ADAPTED } else { &FROZEN }
    }
}

impl Experiment for RelaySettings {
    fn prepare(mut self, caller: &Caller) -> Result<Job> {
        let session = Session::measuring(caller, &mut self.measuring)?;
        let usual = self.usual();
        self.source.keep_in_order(usual);
        let sampled = self.source.sample_at(&session.checkpoint, session.seed, &mut self.depth, usual)?;
        let settings = Settings { targets: distinct(&self.target), tokens: distinct(&self.token), seed: session.seed };
        let draft = session.draft("relay", &self)?.measuring(&sampled)?;
        draft.on_subject(move |subject| {
            Product::of(&run(subject, &sampled.programs.values, sampled.format(), &settings)?)
        })
    }
}
