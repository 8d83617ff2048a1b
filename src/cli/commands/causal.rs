//! `cutoff`, `trace`, `patch` and `ablate`: what happens when the model's insides are changed.

use std::path::Path;

use clap::{Args, ValueEnum};
use serde::Serialize;

use crate::Result;
use crate::cli::flags::{Measuring, ProgramFlags, TableFlags};
use crate::cli::job::{Product, Role};
use crate::cli::session::Session;
use crate::cli::supply::Supply;
use crate::cli::values::{Band, Heads, List, count, distinct};
use crate::cli::{Context, Done};
use crate::engine::SiteKind;
use crate::error::require;
use crate::experiments::ablate::Edges;
use crate::experiments::patch::{Metric, Prepared, Uneven};
use crate::experiments::{Keep, ablate, cutoff, spelling, trace};
use crate::tasks::table::Rows;
use crate::tasks::{Change, Order, WrittenPair, user};

#[derive(Args, Serialize)]
#[command(after_help = "By default: 24 pairs at each level, on programs of 3 chains in level order.\n\n\
    Example:\n  chainprobe cutoff --model smollm2-135m")]
pub(in crate::cli) struct Cutoff {
    /// The programs' depth [default: 3]
    #[arg(long, alias = "depths")]
    pub depth: Option<usize>,
    /// Which pairs count
    #[arg(long, default_value = "auto")]
    pub keep: Keep,
    #[command(flatten)]
    #[serde(flatten)]
    pub source: ProgramFlags,
    #[command(flatten)]
    #[serde(flatten)]
    pub measuring: Measuring,
}

impl Cutoff {
    pub fn run(mut self, context: &Context) -> Result<Done> {
        let session = Session::patching(context, &mut self.measuring)?;
        self.run_in(&session, Role::Whole)
    }

    pub fn run_in(mut self, session: &Session, role: Role) -> Result<Done> {
        let (supply, settings) = self.resolve(session)?;
        let job = session.job("cutoff", &self)?.using(&supply)?.in_role(role);
        job.run(|subject, _| Product::of(&cutoff::run(subject, &supply.programs, &settings)?))
    }

    fn resolve(&mut self, session: &Session) -> Result<(Supply, cutoff::Settings)> {
        let (defaults, checkpoint) = (cutoff::Settings::default(), &session.checkpoint);
        let supply = self.source.supply(checkpoint, session.seed, 3, Order::Level)?;
        let depth = *self.depth.get_or_insert(supply.only_depth().unwrap_or(defaults.depth));
        supply.sample(checkpoint, Some(&[depth]), supply.given.is_none().then_some(1))?;
        Ok((supply, cutoff::Settings { depth, n: *self.source.n.get_or_insert(defaults.n), keep: self.keep }))
    }
}

#[derive(ValueEnum, Serialize, Clone, Copy, PartialEq)]
#[serde(rename_all = "lowercase")]
enum Changed {
    /// The queried chain's root
    Value,
    /// Its pointer at --level
    Pointer,
}

#[derive(Args, Serialize)]
#[command(after_help = "By default: 24 pairs, on programs of 3 chains in level order.\n\n\
    Example:\n  chainprobe trace --model smollm2-135m --change pointer --depth 3 --level 2 --n 8")]
pub(in crate::cli) struct Trace {
    /// The token in which the two prompts of a pair differ
    #[arg(long, default_value = "pointer")]
    change: Changed,
    /// The level of the changed pointer [default: 2]
    #[arg(long)]
    level: Option<usize>,
    #[command(flatten)]
    #[serde(flatten)]
    pairs: Cutoff,
}

impl Trace {
    pub fn run(mut self, context: &Context) -> Result<Done> {
        let session = Session::patching(context, &mut self.pairs.measuring)?;
        let (supply, cutoff::Settings { depth, n, keep }) = self.pairs.resolve(&session)?;
        let change = match self.change {
            Changed::Value => Change::Value,
            Changed::Pointer => Change::Pointer(self.level.unwrap_or(2)),
        };
        let level = *self.level.get_or_insert(change.level());
        require!(level == change.level(), "--level {level} is for --change pointer; a value is always at level 1");
        let settings = trace::Settings { change, depth, n, keep };
        session
            .job("trace", &self)?
            .using(&supply)?
            .run(|subject, _| Product::of(&trace::run(subject, &supply.programs, &settings)?))
    }
}

#[derive(Args, Serialize)]
#[command(
    after_help = "Example:\n  chainprobe patch --model gpt2 --clean 'The capital of France is' --corrupt 'The capital of Italy is' \
    --answer Paris --foil Rome"
)]
pub(in crate::cli) struct Patch {
    /// The prompt whose activations are restored
    #[arg(long, allow_hyphen_values = true, required_unless_present = "pairs")]
    clean: Option<String>,
    /// The prompt that they are restored into; see --uneven if it has more or fewer tokens
    #[arg(long, allow_hyphen_values = true, required_unless_present = "pairs")]
    corrupt: Option<String>,
    /// The clean prompt's answer
    #[arg(long, allow_hyphen_values = true, required_unless_present = "pairs")]
    answer: Option<String>,
    /// What the answer is compared with
    #[arg(long, allow_hyphen_values = true, required_unless_present = "pairs")]
    foil: Option<String>,
    /// Many pairs instead: JSON Lines, JSON, CSV or TSV, with `clean`, `corrupt`, `answer` and `foil`
    #[arg(long, value_name = "FILE", conflicts_with_all = ["clean", "corrupt", "answer", "foil"])]
    pairs: Option<String>,
    /// What to restore
    #[arg(long, default_value = "resid")]
    site: SiteKind,
    /// What to do with a pair whose prompts differ in their number of tokens
    #[arg(long, default_value = "refuse")]
    uneven: Uneven,
    /// How the answer is compared with the foil
    #[arg(long, default_value = "margin")]
    metric: Metric,
    #[command(flatten)]
    #[serde(flatten)]
    table: TableFlags,
    #[command(flatten)]
    #[serde(flatten)]
    measuring: Measuring,
}

impl Patch {
    pub fn run(mut self, context: &Context) -> Result<Done> {
        let [clean, corrupt, answer, foil] =
            [&self.clean, &self.corrupt, &self.answer, &self.foil].map(|text| text.as_deref().unwrap_or_default());
        require!(
            self.pairs.is_some() || !(answer.is_empty() || foil.is_empty()),
            "--answer and --foil must not be empty"
        );
        let pairs = match &self.pairs {
            Some(path) => user::pairs(Path::new(path), &self.table.columns())?,
            None => Rows::of(vec![WrittenPair::new(clean, corrupt, answer, foil)]),
        };
        let session = Session::patching(context, &mut self.measuring)?;
        let checkpoint = &session.checkpoint;
        let prepared = Prepared::new(checkpoint.tokenizer(), checkpoint.architecture(), &pairs, self.uneven)?;
        let prompts = pairs.values.iter().flat_map(|pair| [&pair.clean, &pair.corrupt]);
        let job = session.job("patch", &self)?.depends("pairs", &pairs.values)?.corrected()?;
        job.noting(pairs.notes.clone()).reading(prompts).run(|subject, _| {
            let outcome = prepared.run(subject, self.site, self.metric, session.seed)?;
            let cases: Vec<_> =
                pairs.values.iter().map(|pair| (pair.clean.as_str(), pair.answers[0].clone())).collect();
            Product::of(&outcome)?.with_field("other_spelling", spelling::check(subject, &cases)?)
        })
    }
}

#[derive(Args, Serialize)]
#[command(after_help = "By default: 100 programs at each depth, of 2 chains in level order.\n\n\
    Example:\n  chainprobe ablate --model smollm2-135m --edges parent,query --layers 10:21 --depths 2 --n 50")]
pub(in crate::cli) struct Ablate {
    /// The edges to cut, each kind as a condition of its own [default: parent,control; none with --heads]
    #[arg(long, value_delimiter = ',')]
    edges: Option<Vec<Edges>>,
    /// The blocks to cut in: 14:23 is 14 to 22 [default: all]
    #[arg(long, value_name = "BAND")]
    layers: Option<Band>,
    /// Cut in each band of this many blocks in turn
    #[arg(long, value_name = "WIDTH")]
    scan: Option<usize>,
    /// Leave the remaining attention weights as they are
    #[arg(long)]
    no_renormalize: bool,
    /// Zero these heads together, each as block.head: 12.6,14.2
    #[arg(long)]
    heads: Option<Heads>,
    /// How many random sets of other heads to zero beside them
    #[arg(long, default_value_t = 3, requires = "heads", value_parser = count::<0, 100>)]
    controls: usize,
    /// Heads that those sets never have
    #[arg(long, value_name = "HEADS", requires = "heads")]
    spare: Option<Heads>,
    /// The depths to test [default: 2-4]
    #[arg(long, value_name = "LIST", alias = "depth")]
    depths: Option<List>,
    #[command(flatten)]
    #[serde(flatten)]
    source: ProgramFlags,
    #[command(flatten)]
    #[serde(flatten)]
    measuring: Measuring,
}

impl Ablate {
    pub fn run(mut self, context: &Context) -> Result<Done> {
        let session = Session::measuring(context, &mut self.measuring)?;
        let (checkpoint, defaults) = (&session.checkpoint, ablate::Settings::default());
        let edges = distinct(self.edges.get_or_insert(if self.heads.is_some() { Vec::new() } else { defaults.edges }));
        let about_edges = self.layers.is_some() || self.scan.is_some() || self.no_renormalize;
        require!(
            !edges.is_empty() || !about_edges,
            "--layers, --scan and --no-renormalize are about edges; name some with --edges"
        );
        let settings = ablate::Settings {
            edges,
            layers: Some(self.layers.get_or_insert(Band(0..checkpoint.architecture().layers)).0.clone()),
            scan: self.scan,
            renormalize: !self.no_renormalize,
            heads: self.heads.clone().map_or(Vec::new(), |heads| heads.0),
            controls: self.controls,
            spare: self.spare.clone().map_or(Vec::new(), |heads| heads.0),
            seed: session.seed,
        };
        let supply = self.source.supply(checkpoint, session.seed, 2, Order::Level)?;
        supply.fill(&mut self.depths, List(vec![2, 3, 4]));
        supply.fill(&mut self.source.n, 100);
        let programs = supply.sample(checkpoint, self.depths.as_ref().map(|list| &*list.0), self.source.n)?;
        let job = session.job("ablate", &self)?.measuring(&supply, &programs)?.corrected()?;
        job.run(|subject, _| {
            let outcome = ablate::run(subject, &programs.values, &supply.programs.design.format, &settings)?;
            let other_spelling = session.other_spelling(subject, &supply, &programs.values)?;
            Product::of(&outcome)?
                .with_field("rows", programs.selection())?
                .with_field("other_spelling", other_spelling)
        })
    }
}
