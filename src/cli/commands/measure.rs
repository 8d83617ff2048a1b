//! `reach`, `relay` and `strides`: what the model does on programs, left as it is.

use clap::Args;
use serde::Serialize;

use crate::Result;
use crate::checkpoint::Prompting;
use crate::cli::flags::{Measuring, ProgramFlags};
use crate::cli::job::Product;
use crate::cli::session::Session;
use crate::cli::supply::Supply;
use crate::cli::values::{List, distinct};
use crate::cli::{Context, Done};
use crate::experiments::reach::{Metric, Published};
use crate::experiments::relay::{Target, Token};
use crate::experiments::strides::Select;
use crate::experiments::{published, reach, relay, strides};
use crate::tasks::table::Rows;
use crate::tasks::{Design, Order, Program};

/// The paper's depths and count for a model with an adapter.
pub(in crate::cli) const ADAPTED_DEPTHS: [usize; 10] = [1, 2, 3, 4, 6, 8, 12, 16, 20, 24];
pub(in crate::cli) const ADAPTED_COUNT: usize = 150;

#[derive(Args, Serialize)]
#[command(
    after_help = "By default: 3 chains in level order, and 200 programs at each of depths 1 to 6. With an adapter: 2 chains, \
    and 150 programs at each of 1,2,3,4,6,8,12,16,20,24, beside the frozen model.\n\n\
    Example:\n  chainprobe reach --model smollm2-135m --depths 1-4 --n 50"
)]
pub(in crate::cli) struct Reach {
    /// The depths to test: 1,2,4 or 1-6 or 1:7
    #[arg(long, value_name = "LIST", alias = "depth")]
    depths: Option<List>,
    /// The accuracy that reach is read from [default: choice; exact with an adapter or without candidates]
    #[arg(long)]
    metric: Option<Metric>,
    #[command(flatten)]
    #[serde(flatten)]
    source: ProgramFlags,
    #[command(flatten)]
    #[serde(flatten)]
    measuring: Measuring,
}

impl Reach {
    pub fn run(mut self, context: &Context) -> Result<Done> {
        let session = Session::measuring(context, &mut self.measuring)?;
        let (checkpoint, adapted) = (&session.checkpoint, session.has_adapter());
        let (chains, depths, n) =
            if adapted { (2, ADAPTED_DEPTHS.into(), ADAPTED_COUNT) } else { (3, (1..=6).collect(), 200) };
        let supply = self.source.supply(checkpoint, session.seed, chains, Order::Level)?;
        supply.fill(&mut self.depths, List(depths));
        supply.fill(&mut self.source.n, n);
        let programs = supply.sample(checkpoint, self.depths.as_ref().map(|list| &*list.0), self.source.n)?;
        let has_choice = programs.values.iter().all(|program| program.candidates.len() > 1);
        let metric = *self.metric.get_or_insert(if has_choice && !adapted { Metric::Choice } else { Metric::Exact });

        let design = Design { seed: 0, roots: None, ..supply.programs.design.clone() };
        let as_published = supply.given.is_none()
            && !adapted
            && design == Design::default()
            && self.measuring.prompting == Prompting::default();
        let published = published::curve(checkpoint.id()).filter(|_| as_published && metric == Metric::Choice);
        let job = session.job("reach", &self)?.measuring(&supply, &programs)?.corrected()?;
        job.run(|subject, _| {
            let published = published.map(|(choice, reach)| Published { choice: choice.into(), reach });
            let outcome = reach::Outcome { published, ..reach::run(subject, &programs.values, metric, session.seed)? };
            let other_spelling = session.other_spelling(subject, &supply, &programs.values)?;
            Product::of(&outcome)?
                .with_field("rows", programs.selection())?
                .with_field("other_spelling", other_spelling)
        })
    }
}

/// Programs of one depth, with 2 chains unless told.
fn of_one_depth(
    session: &Session,
    source: &mut ProgramFlags,
    depth: &mut Option<usize>,
    (default_depth, n, order): (usize, usize, Order),
) -> Result<(Supply, Rows<Program>)> {
    let supply = source.supply(&session.checkpoint, session.seed, 2, order)?;
    supply.fill(depth, default_depth);
    supply.fill(&mut source.n, n);
    let programs = supply.sample(&session.checkpoint, depth.as_ref().map(std::slice::from_ref), source.n)?;
    Ok((supply, programs))
}

#[derive(Args, Serialize)]
#[command(after_help = "By default: 600 programs of 2 chains in level order.\n\n\
    Example:\n  chainprobe relay --model smollm2-135m --depth 4 --n 400 --target chain,root")]
pub(in crate::cli) struct Relay {
    /// The programs' depth [default: 8, or 16 with an adapter]
    #[arg(long, alias = "depths")]
    depth: Option<usize>,
    /// What the probes predict: any of chain, root and ancestor:J
    #[arg(long, value_delimiter = ',', default_value = "chain")]
    target: Vec<Target>,
    /// Where they read; several may be given, with commas
    #[arg(long, value_delimiter = ',', default_value = "pointer")]
    token: Vec<Token>,
    #[command(flatten)]
    #[serde(flatten)]
    source: ProgramFlags,
    #[command(flatten)]
    #[serde(flatten)]
    measuring: Measuring,
}

impl Relay {
    pub fn run(mut self, context: &Context) -> Result<Done> {
        let session = Session::measuring(context, &mut self.measuring)?;
        let defaults = (if session.has_adapter() { 16 } else { 8 }, 600, Order::Level);
        let (supply, programs) = of_one_depth(&session, &mut self.source, &mut self.depth, defaults)?;
        let settings =
            relay::Settings { targets: distinct(&self.target), tokens: distinct(&self.token), seed: session.seed };
        let job = session.job("relay", &self)?.measuring(&supply, &programs)?;
        job.run(|subject, _| {
            Product::of(&relay::run(subject, &programs.values, &supply.programs.design.format, &settings)?)
        })
    }
}

#[derive(Args, Serialize)]
#[command(after_help = "By default: 60 programs of 2 interleaved chains.\n\n\
    Example:\n  chainprobe strides --model smollm2-135m --depth 6")]
pub(in crate::cli) struct Strides {
    /// The programs' depth [default: 16]
    #[arg(long, alias = "depths")]
    depth: Option<usize>,
    /// Which heads count as parent-reading
    #[arg(long, default_value = "all")]
    select: Select,
    #[command(flatten)]
    #[serde(flatten)]
    source: ProgramFlags,
    #[command(flatten)]
    #[serde(flatten)]
    measuring: Measuring,
}

impl Strides {
    pub fn run(mut self, context: &Context) -> Result<Done> {
        let session = Session::measuring(context, &mut self.measuring)?;
        let (supply, programs) =
            of_one_depth(&session, &mut self.source, &mut self.depth, (16, 60, Order::Interleaved))?;
        let job = session.job("strides", &self)?.measuring(&supply, &programs)?;
        job.run(|subject, _| {
            let outcome = strides::run(subject, &programs.values, &supply.programs.design.format)?;
            Product::of(&match self.select {
                Select::All => outcome,
                Select::Best => outcome.with_best_heads(subject.adapter_layer().unwrap_or(0)),
            })
        })
    }
}
