//! The settings of `record`.

use std::collections::BTreeMap;

use clap::Args;
use serde::Serialize;

use super::{Positions, read};
use crate::checkpoint::{Architecture, Prompt};
use crate::engine::{Site, SiteKind};
use crate::error::{input, require};
use crate::experiments::setup::names::{PromptText, TableFile};
use crate::experiments::setup::values::{List, distinct};
use crate::experiments::setup::{
    Caller, Experiment, Job, Measuring, Product, ProgramSettings, Sample, Sampled, Session, with_default,
};
use crate::tasks::table::Rows;
use crate::tasks::{Order, prompts};
use crate::{Result, files};

const USUAL: Sample = Sample { chains: 3, order: Order::Level, depths: &[3], n: 8 };
const ABOUT_PROGRAMS: [&str; 8] = ["chains", "n", "order", "format", "shots", "programs", "roots", "depths"];

#[derive(Args, Serialize, Clone)]
#[command(after_help = format!(
    "Without --prompt or --data, it records {USUAL}.\n\n\
     Example:\n  chainprobe record --model smollm2-135m --prompt 'The capital of France is' --site resid,mlp --layers 10-12"
))]
pub(crate) struct RecordSettings {
    /// A prompt to record; it may be given many times
    #[arg(long, allow_hyphen_values = true, conflicts_with = "data", conflicts_with_all = ABOUT_PROGRAMS)]
    prompt: Vec<PromptText>,
    /// Prompts from a file: JSON Lines, JSON, CSV or TSV, with `prompt`
    #[arg(long, value_name = "FILE", conflicts_with_all = ABOUT_PROGRAMS)]
    data: Option<TableFile>,
    /// Any of resid, q, k, v, raw_q, raw_k, pattern, head, attn, mid, neuron and mlp, or single sites such as blocks.3.hook_resid_pre
    #[arg(long, value_delimiter = ',', default_value = "resid")]
    site: Vec<String>,
    /// The layers: 1,2,4 or 1-6 or 14:23 [default: all]
    #[arg(long, value_name = "LIST")]
    layers: Option<List>,
    /// all, last, or a list of positions from 0
    #[arg(long, default_value = "all")]
    positions: String,
    #[arg(long, value_name = "LIST", alias = "depth", help = with_default("The depths of drawn programs", USUAL.depths()))]
    depths: Option<List>,
    #[command(flatten)]
    #[serde(flatten)]
    source: ProgramSettings,
    #[command(flatten)]
    #[serde(flatten)]
    measuring: Measuring,
}

impl Experiment for RecordSettings {
    fn prepare(mut self, caller: &Caller) -> Result<Job> {
        let positions = Positions::parse(&self.positions)?;
        let session = Session::measuring(caller, &mut self.measuring)?;
        let sites = self.sites(session.checkpoint.architecture())?;
        let prompts = self.prompts(&session)?;
        let draft = session.draft("record", &self)?.depends("data", &prompts.values)?.depends("programs", &())?;
        let draft = draft.unseeded()?.noting(prompts.notes.clone());
        draft.reading(&prompts.values)?.on_subject(move |subject| {
            let (outcome, by_site) = read(subject, &prompts, &sites, &positions)?;
            let stored = outcome.tensors.iter().zip(by_site);
            let tensors: Vec<_> =
                stored.map(|(tensor, numbers)| (&*tensor.name, tensor.shape.to_vec(), numbers)).collect();
            let notes = BTreeMap::from([("model".to_owned(), subject.model.id().to_owned())]);
            Ok(Product::of(&outcome)?.with_data("activations", files::safetensors(tensors, &notes)))
        })
    }
}

impl RecordSettings {
    fn sites(&self, shape: &Architecture) -> Result<Vec<Site>> {
        let mut sites: Vec<Site> = Vec::new();
        let mut has_kind = false;
        for name in self.site.iter().map(|name| name.trim()) {
            if let Ok(kind) = <SiteKind as clap::ValueEnum>::from_str(name, true) {
                let layers = self.layers.clone().map_or_else(|| (0..kind.layers(shape)).collect(), |list| list.0);
                sites.extend(layers.into_iter().map(|layer| kind.at(layer)));
                has_kind = true;
            } else {
                let kinds = "resid, q, k, v, raw_q, raw_k, pattern, head, attn, mid, neuron or mlp";
                name.parse::<Site>().map_err(|e| input!("--site takes {kinds}, and {e}"))?;
                sites.push(Site::named(name, shape)?);
            }
            sites.iter().try_for_each(|site| site.check(shape))?;
        }
        require!(self.layers.is_none() || has_kind, "--layers is for kinds of site, and each --site has its layer");
        Ok(distinct(&sites.iter().map(|site| site.merged(shape)).collect::<Vec<_>>()))
    }

    fn prompts(&mut self, session: &Session) -> Result<Rows<Prompt>> {
        if let Some(path) = &self.data {
            return prompts::read(path.as_ref(), &self.source.table.columns());
        }
        if !self.prompt.is_empty() {
            return prompts::typed(self.prompt.iter().map(|text| &**text));
        }
        let Sampled { supply, programs } =
            self.source.sample(&session.checkpoint, session.seed, &mut self.depths, &USUAL)?;
        Ok(Rows { notes: supply.notes(), ..programs.try_map(|program| Ok(program.asked()))? })
    }
}
