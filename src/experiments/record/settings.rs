//! The command `record`: its settings, its job, and the figures that sum it up.

use crate::experiments::prelude::*;
use std::collections::BTreeMap;

use super::{Outcome, Positions, page, read};
use crate::checkpoint::{Architecture, Prompt};
use crate::engine::{Site, SiteKind};
use crate::error::{input, require, setting};
use crate::experiments::setup::{ProgramSettings, Sample, Sampled};
use crate::files;
use crate::settings::{Form, List, PromptText, TableFile, distinct};
use crate::tasks::table::Rows;
use crate::tasks::{Order, prompts};

const USUAL: Sample = Sample { chains: 3, order: Order::Level, depths: &[3], n: 8 };
static OTHER_SOURCES: [&str; 9] = ["data", "chains", "n", "order", "format", "shots", "programs", "roots", "depths"];

settings! {
    /// Cache activations, and save them as safetensors for other tools
    #[help(format!(
        "Without --prompt or --data, it records {USUAL}.\n\n\
         Example:\n  chainprobe record --model smollm2-135m --prompt 'The capital of France is' --site resid,mlp --layers 10-12"
    ))]
    pub struct Settings {
        /// A prompt to record. It may be given many times
        #[rules(excludes(&OTHER_SOURCES))]
        pub prompt: Vec<PromptText>,
        /// Prompts from a file: JSON Lines, JSON, CSV or TSV, with `prompt`
        #[rules(excludes(&OTHER_SOURCES[1..]))]
        pub data: Option<TableFile>,
        /// The activations to record: any of resid, q, k, v, raw_q, raw_k, pattern, head, attn, mid, neuron and mlp; in a
        /// hybrid model also gate, log_decay and beta; or TransformerLens hook names such as blocks.3.hook_resid_pre
        #[rules(commas)]
        pub site: Vec<String> = vec!["resid".into()],
        /// The layers to record: 1,2,4 or 1-6 or 14:23
        #[rules(usually("all"))]
        pub layers: Option<List>,
        /// The tokens to record: all, last, positions such as 3 or -1, or a column of `--data` such as subject:last
        #[rules(form(Form::Spans))]
        pub positions: String = "all".into(),
        /// The chain lengths of drawn programs
        #[rules(alias("depth"), usually(USUAL.depths()))]
        pub depths: Option<List>,
        pub source: ProgramSettings,
        pub measuring: Measuring,
    }
}

impl Experiment for Settings {
    const KIND: &'static str = "record";
    const TITLE: &'static str = "Recorded activations";
    type Outcome = Outcome;
    type Verdict = ();

    fn prepare(mut self, caller: &Caller) -> Result<Job> {
        let positions = Positions::parse(&self.positions)?;
        let session = Session::measuring(caller, &mut self.measuring)?;
        let sites = self.sites(session.checkpoint.architecture())?;
        let prompts = self.prompts(&session, &positions)?;
        let job = session.job(&self)?.depends("data", &prompts.values)?.depends("programs", &())?;
        let job = job.unseeded()?.with_spans(&prompts)?.noting(prompts.notes.clone());
        job.reading(&prompts.values)?.on_subject(move |subject| {
            let (outcome, by_site) = read(subject, &prompts, &sites, &positions)?;
            let stored = outcome.tensors.iter().zip(by_site);
            let tensors: Vec<_> =
                stored.map(|(tensor, numbers)| (&*tensor.name, tensor.shape.to_vec(), numbers)).collect();
            let notes = BTreeMap::from([("model".to_owned(), subject.model.id().to_owned())]);
            Ok(Product::of(&outcome)?.with_data("activations", files::safetensors(tensors, &notes)))
        })
    }

    fn cost(&self, _: &Workload) -> Cost {
        Cost::SMALL
    }

    fn judge(&self, _: &Saved, _: &Outcome) {}

    fn headlines(_: &Outcome, _: &()) -> Vec<Headline> {
        Vec::new()
    }

    fn page(&self, saved: &Saved, outcome: &Outcome, _: &()) -> Page {
        page::page(saved, outcome)
    }
}

impl Settings {
    fn sites(&self, shape: &Architecture) -> Result<Vec<Site>> {
        let mut sites: Vec<Site> = Vec::new();
        let mut has_kind = false;
        for name in self.site.iter().map(|name| name.trim()) {
            if let Ok(kind) = <SiteKind as crate::settings::Setting>::parse(&name.to_lowercase()) {
                match &self.layers {
                    Some(List(layers)) => sites.extend(layers.iter().map(|&layer| kind.at(layer))),
                    None => sites.extend(kind.sites(shape)?),
                }
                has_kind = true;
            } else {
                let kinds =
                    "resid, q, k, v, raw_q, raw_k, pattern, head, attn, mid, neuron, mlp, gate, log_decay or beta";
                name.parse::<Site>().map_err(|e| input!("{} takes {kinds}, and {e}", setting("site")))?;
                sites.push(Site::named(name, shape)?);
            }
            sites.iter().try_for_each(|site| site.check(shape))?;
        }
        require!(
            self.layers.is_none() || has_kind,
            "{} is for kinds of site, and each {} has its layer",
            setting("layers"),
            setting("site")
        );
        Ok(distinct(sites.iter().map(|site| site.merged(shape))))
    }

    fn prompts(&mut self, session: &Session, positions: &Positions) -> Result<Rows<Prompt>> {
        if let Some(path) = &self.data {
            return prompts::read(path.as_ref(), &self.source.table.columns().with_spans(positions.columns()));
        }
        if !self.prompt.is_empty() {
            return prompts::typed(self.prompt.iter().map(|text| &**text));
        }
        let Sampled { supply, programs } =
            self.source.sample(&session.checkpoint, session.seed, &mut self.depths, &USUAL)?;
        Ok(Rows { notes: supply.notes(), ..programs.try_map(|program| Ok(program.asked()))? })
    }
}
