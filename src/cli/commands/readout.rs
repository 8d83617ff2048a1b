//! `lens`, `probe` and `record`: reading the stream on the user's own prompts.

use std::path::Path;

use clap::Args;
use serde::Serialize;

use crate::Result;
use crate::cli::flags::{Measuring, ProgramFlags, TableFlags};
use crate::cli::job::Product;
use crate::cli::session::Session;
use crate::cli::values::{List, count, distinct};
use crate::cli::{Context, Done};
use crate::engine::{Site, SiteKind};
use crate::error::{input, require};
use crate::experiments::probe::Data;
use crate::experiments::record::Positions;
use crate::experiments::{lens, probe, record};
use crate::tasks::labels::{self, Labels};
use crate::tasks::table::Rows;
use crate::tasks::{Order, user};

#[derive(Args, Serialize)]
#[command(after_help = "Example:\n  chainprobe lens --model smollm2-135m --prompt 'The capital of France is'")]
pub(in crate::cli) struct Lens {
    /// The text whose next token is read at each layer
    #[arg(long, allow_hyphen_values = true)]
    prompt: String,
    /// How many tokens to keep for each layer
    #[arg(long, default_value_t = 5, value_parser = count::<1, 1000>)]
    top: usize,
    #[command(flatten)]
    #[serde(flatten)]
    measuring: Measuring,
}

impl Lens {
    pub fn run(mut self, context: &Context) -> Result<Done> {
        let session = Session::measuring(context, &mut self.measuring)?;
        let job = session.job("lens", &self)?.unseeded()?.corrected()?.reading([&self.prompt]);
        job.run(|subject, _| Product::of(&lens::run(subject, &self.prompt, self.top)?))
    }
}

#[derive(Args, Serialize)]
#[command(
    after_help = "The probes are fitted on about 75% of each class and scored on the rest, as --seed picks them. \
    Examples that share a `group` or a prompt stay on one side.\n\n\
    Example:\n  chainprobe probe --model smollm2-135m --data sentiment.csv"
)]
pub(in crate::cli) struct Probe {
    /// JSON Lines, JSON, CSV or TSV, with `prompt`, `label` and optionally `group`
    #[arg(long, value_name = "FILE")]
    data: String,
    /// How to read the labels
    #[arg(long, default_value = "auto")]
    labels: Labels,
    #[command(flatten)]
    #[serde(flatten)]
    table: TableFlags,
    #[command(flatten)]
    #[serde(flatten)]
    measuring: Measuring,
}

impl Probe {
    pub fn run(mut self, context: &Context) -> Result<Done> {
        let examples = labels::read(Path::new(&self.data), &self.table.columns(), self.labels)?;
        let data = Data::new(&examples.values, self.measuring.common.seed).map_err(|e| e.at(&self.data))?;
        let session = Session::measuring(context, &mut self.measuring)?;
        let (tokenizer, shape) = (session.checkpoint.tokenizer(), session.checkpoint.architecture());
        examples.try_map(|example| tokenizer.tokenize(shape, &example.prompt, &[]).map(drop))?;
        let job = session.job("probe", &self)?.depends("data", &data)?.corrected()?.noting(examples.notes.clone());
        job.reading(examples.values.iter().map(|example| &example.prompt)).run(|subject, _| {
            let (outcome, directions) = probe::run(subject, &data)?;
            Ok(Product::of(&outcome)?.with_data("directions", directions))
        })
    }
}

const ABOUT_PROGRAMS: [&str; 8] = ["chains", "n", "order", "format", "shots", "programs", "roots", "depths"];

#[derive(Args, Serialize)]
#[command(
    after_help = "Without --prompt or --data, it records 8 drawn programs at each depth, of 3 chains in level order.\n\n\
    Example:\n  chainprobe record --model smollm2-135m --prompt 'The capital of France is' --site resid,mlp --layers 10-12"
)]
pub(in crate::cli) struct Record {
    /// A prompt to record; it may be given many times
    #[arg(long, allow_hyphen_values = true, conflicts_with = "data", conflicts_with_all = ABOUT_PROGRAMS)]
    prompt: Vec<String>,
    /// Prompts from a file: JSON Lines, JSON, CSV or TSV, with `prompt`
    #[arg(long, value_name = "FILE", conflicts_with_all = ABOUT_PROGRAMS)]
    data: Option<String>,
    /// Any of resid, attn, mlp and head, or single sites such as blocks.3.hook_resid_pre
    #[arg(long, value_delimiter = ',', default_value = "resid")]
    site: Vec<String>,
    /// The layers: 1,2,4 or 1-6 or 14:23 [default: all]
    #[arg(long, value_name = "LIST")]
    layers: Option<List>,
    /// all, last, or a list of positions from 0
    #[arg(long, default_value = "all")]
    positions: String,
    /// The depths of drawn programs [default: 3]
    #[arg(long, value_name = "LIST", alias = "depth")]
    depths: Option<List>,
    #[command(flatten)]
    #[serde(flatten)]
    source: ProgramFlags,
    #[command(flatten)]
    #[serde(flatten)]
    measuring: Measuring,
}

impl Record {
    pub fn run(mut self, context: &Context) -> Result<Done> {
        let positions = match self.positions.as_str() {
            "all" => Positions::All,
            "last" => Positions::Last,
            list => {
                Positions::These(list.parse::<List>().map_err(|e| input!("--positions is all, last or a list: {e}"))?.0)
            }
        };
        let session = Session::measuring(context, &mut self.measuring)?;
        let (sites, prompts) = (self.sites(&session)?, self.prompts(&session)?);
        let job = session.job("record", &self)?.depends("data", &prompts.values)?.depends("programs", &())?;
        job.unseeded()?.corrected()?.noting(prompts.notes.clone()).reading(&prompts.values).run(|subject, _| {
            let (outcome, activations) = record::run(subject, &prompts, &sites, &positions)?;
            Ok(Product::of(&outcome)?.with_data("activations", activations))
        })
    }

    fn sites(&self, session: &Session) -> Result<Vec<Site>> {
        let (shape, mut sites) = (session.checkpoint.architecture(), Vec::new());
        for name in &self.site {
            match <SiteKind as clap::ValueEnum>::from_str(name.trim(), true) {
                Ok(kind) => {
                    let layers = self.layers.clone().map_or_else(|| (0..kind.layers(shape)).collect(), |list| list.0);
                    sites.extend(layers.into_iter().map(|layer| kind.at(layer)));
                }
                Err(_) => sites
                    .push(name.trim().parse().map_err(|e| input!("--site takes resid, attn, mlp or head, and {e}"))?),
            }
            sites.iter().try_for_each(|site: &Site| site.check(shape))?;
        }
        let is_kind = |name: &String| name.trim().parse::<Site>().is_err();
        require!(
            self.layers.is_none() || self.site.iter().any(is_kind),
            "--layers is for kinds of site, and each --site has its layer"
        );
        Ok(distinct(&sites))
    }

    fn prompts(&mut self, session: &Session) -> Result<Rows<String>> {
        if let Some(path) = &self.data {
            return user::prompts(Path::new(path), &self.source.table.columns());
        }
        if !self.prompt.is_empty() {
            return Ok(Rows::of(self.prompt.clone()));
        }
        let supply = self.source.supply(&session.checkpoint, session.seed, 3, Order::Level)?;
        supply.fill(&mut self.depths, List(vec![3]));
        supply.fill(&mut self.source.n, 8);
        let programs = supply.sample(&session.checkpoint, self.depths.as_ref().map(|list| &*list.0), self.source.n)?;
        Ok(Rows { notes: supply.notes(), ..programs.try_map(|program| Ok(program.prompt.clone()))? })
    }
}
