//! The settings of `ablate`.

use clap::Args;
use serde::Serialize;

use super::on_pairs::{self, With};
use super::{Edges, Parts, Settings, run};
use crate::Result;
use crate::error::require;
use crate::experiments::given::{Given, Uneven};
use crate::experiments::restore::MarginKind;
use crate::experiments::setup::names::TableFile;
use crate::experiments::setup::values::{Band, Heads, List, Neurons, count, distinct};
use crate::experiments::setup::{
    Caller, Experiment, Job, Measuring, Product, ProgramSettings, Sample, Session, with_default,
};
use crate::tasks::{Order, user};

pub(crate) const USUAL: Sample = Sample { chains: 2, order: Order::Level, depths: &[2, 3, 4], n: 100 };

pub(crate) const ABOUT_PROGRAMS: [&str; 12] = [
    "edges",
    "layers",
    "scan",
    "no_renormalize",
    "depths",
    "chains",
    "n",
    "order",
    "format",
    "shots",
    "programs",
    "roots",
];

fn usual_edges() -> String {
    Settings::default().edges.into_iter().map(Edges::name).collect::<Vec<_>>().join(",")
}

#[derive(Args, Serialize, Clone)]
#[command(group(clap::ArgGroup::new("parts").multiple(true)))]
#[command(after_help = format!(
    "By default: {USUAL}.\n\n\
     Example:\n  chainprobe ablate --model smollm2-135m --edges parent,query --layers 10:21 --depths 2 --n 50"
))]
pub(crate) struct AblateSettings {
    #[arg(long, value_delimiter = ',')]
    #[arg(help = with_default("The edges to cut, each kind as a condition of its own", usual_edges() + "; none with --heads, --mlps or --neurons"))]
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
    /// Ablate these heads together, each as block.head: 12.6,14.2
    #[arg(long, group = "parts")]
    heads: Option<Heads>,
    /// And the MLPs of these blocks: 1,2,4 or 1-6
    #[arg(long, value_name = "LIST", group = "parts")]
    mlps: Option<List>,
    /// And these neurons, each as block.neuron: 3.100,5.7
    #[arg(long, group = "parts")]
    neurons: Option<Neurons>,
    /// How many random sets of others to ablate beside them
    #[arg(long, default_value_t = Settings::default().controls, requires = "parts", value_parser = count::<0, 100>)]
    controls: usize,
    /// Heads that those sets never have
    #[arg(long, value_name = "HEADS", requires = "heads")]
    spare: Option<Heads>,
    /// Ablate in the clean prompts of these pairs, and not in programs
    #[arg(long, value_name = "FILE", requires = "parts", conflicts_with_all = ABOUT_PROGRAMS)]
    pairs: Option<TableFile>,
    /// What takes an ablated activation's place
    #[arg(long, default_value = "zero", requires = "parts")]
    with: With,
    /// How a pair's answer is compared with its foil
    #[arg(long, value_enum, default_value_t, requires = "pairs")]
    metric: MarginKind,
    /// What to do with a pair whose prompts differ in their number of tokens
    #[arg(long, default_value = "refuse", requires = "pairs")]
    uneven: Uneven,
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
    fn prepare(mut self, caller: &Caller) -> Result<Job> {
        if let Some(path) = self.pairs.clone() {
            return self.on_pairs(&path, caller);
        }
        require!(
            self.with == With::Zero,
            "--with mean and --with resample take from corrupt prompts, so they need --pairs"
        );
        let session = Session::measuring(caller, &mut self.measuring)?;
        let has_parts = self.heads.is_some() || self.mlps.is_some() || self.neurons.is_some();
        let usual_edges = if has_parts { Vec::new() } else { Settings::default().edges };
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
            ..self.of_parts()
        };
        self.source.keep_in_order(&USUAL);
        let sampled = self.source.sample(&session.checkpoint, session.seed, &mut self.depths, &USUAL)?;
        session.draft("ablate", &self)?.measuring(&sampled)?.corrected_by(1)?.on_subject(move |subject| {
            sampled.scored(subject, || run(subject, &sampled.programs.values, sampled.format(), &settings))
        })
    }
}

impl AblateSettings {
    fn of_parts(&self) -> Settings {
        Settings {
            heads: self.heads.clone().map_or(Vec::new(), |heads| heads.0),
            mlps: self.mlps.clone().map_or(Vec::new(), |mlps| mlps.0),
            neurons: self.neurons.clone().map_or(Vec::new(), |neurons| neurons.0),
            controls: self.controls,
            spare: self.spare.clone().map_or(Vec::new(), |heads| heads.0),
            seed: self.measuring.common.seed,
            ..Settings::default()
        }
    }

    fn on_pairs(mut self, path: &TableFile, caller: &Caller) -> Result<Job> {
        let written = user::pairs(path.as_ref(), &self.source.table.columns())?;
        let session = Session::patching(caller, &mut self.measuring)?;
        let given = Given::in_session(&session, written, self.uneven)?;
        if self.with != With::Zero {
            given.require_one_token("--with mean or resample", session.checkpoint.tokenizer())?;
        }
        let sets = Parts::with_controls(&self.of_parts(), session.checkpoint.architecture())?;
        given.job(session.draft("ablate", &self)?, move |subject, given| {
            Product::of(&on_pairs::run(subject, given, &sets, self.with, self.metric)?)
        })
    }
}
