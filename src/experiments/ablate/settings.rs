//! The settings of `ablate`.

use std::sync::Arc;

use clap::Args;
use serde::Serialize;

use super::{Edges, Settings, run};
use crate::error::require;
use crate::experiments::setup::values::{Band, Heads, List, count, distinct};
use crate::experiments::setup::{Experiment, Job, Measuring, ProgramSettings, Sample, Session, with_default};
use crate::tasks::Order;
use crate::{Progress, Result};

pub(crate) const USUAL: Sample = Sample { chains: 2, order: Order::Level, depths: &[2, 3, 4], n: 100 };

fn usual_edges() -> String {
    Settings::default().edges.into_iter().map(Edges::name).collect::<Vec<_>>().join(",")
}

#[derive(Args, Serialize, Clone)]
#[command(after_help = format!(
    "By default: {USUAL}.\n\n\
     Example:\n  chainprobe ablate --model smollm2-135m --edges parent,query --layers 10:21 --depths 2 --n 50"
))]
pub(crate) struct AblateSettings {
    #[arg(long, value_delimiter = ',')]
    #[arg(help = with_default("The edges to cut, each kind as a condition of its own", usual_edges() + "; none with --heads"))]
    edges: Option<Vec<Edges>>,
    /// The blocks to cut in: 14:23 is 14 to 22 [default: all]
    #[arg(long, value_name = "BAND")]
    layers: Option<Band>,
    /// Cut in each band of this many blocks in turn
    #[arg(long, value_name = "WIDTH")]
    pub scan: Option<usize>,
    /// Leave the remaining attention weights as they are
    #[arg(long)]
    no_renormalize: bool,
    /// Zero these heads together, each as block.head: 12.6,14.2
    #[arg(long)]
    heads: Option<Heads>,
    /// How many random sets of other heads to zero beside them
    #[arg(long, default_value_t = Settings::default().controls, requires = "heads", value_parser = count::<0, 100>)]
    controls: usize,
    /// Heads that those sets never have
    #[arg(long, value_name = "HEADS", requires = "heads")]
    spare: Option<Heads>,
    #[arg(long, value_name = "LIST", alias = "depth", help = with_default("The depths to test", USUAL.depths()))]
    pub depths: Option<List>,
    #[command(flatten)]
    #[serde(flatten)]
    pub source: ProgramSettings,
    #[command(flatten)]
    #[serde(flatten)]
    pub measuring: Measuring,
}

impl Experiment for AblateSettings {
    fn prepare(mut self, progress: &Arc<dyn Progress>) -> Result<Job> {
        let session = Session::measuring(progress, &mut self.measuring)?;
        let usual_edges = if self.heads.is_some() { Vec::new() } else { Settings::default().edges };
        let edges = distinct(self.edges.get_or_insert(usual_edges));
        let is_about_edges = self.layers.is_some() || self.scan.is_some() || self.no_renormalize;
        require!(
            !edges.is_empty() || !is_about_edges,
            "--layers, --scan and --no-renormalize are about edges; name some with --edges"
        );
        let settings = Settings {
            edges,
            layers: Some(self.layers.get_or_insert(Band(0..session.checkpoint.architecture().layers)).0.clone()),
            scan: self.scan,
            renormalize: !self.no_renormalize,
            heads: self.heads.clone().map_or(Vec::new(), |heads| heads.0),
            controls: self.controls,
            spare: self.spare.clone().map_or(Vec::new(), |heads| heads.0),
            seed: session.seed,
        };
        let sampled = self.source.sample(&session.checkpoint, session.seed, &mut self.depths, &USUAL)?;
        session.draft("ablate", &self)?.measuring(&sampled)?.corrected()?.on_subject(move |subject| {
            sampled.scored(subject, &run(subject, &sampled.programs.values, sampled.format(), &settings)?)
        })
    }
}
