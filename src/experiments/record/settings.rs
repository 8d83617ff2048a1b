//! The command `record`: its settings, its job, and the figures that sum it up.

use super::stream::{Recording, Text};
use super::{Outcome, Positions, page};
use crate::checkpoint::{Architecture, Prompt};
use crate::engine::{Site, SiteKind};
use crate::error::{input, require, set_to, setting};
use crate::experiments::prelude::*;
use crate::experiments::setup::{ProgramSettings, Sample, Sampled};
use crate::experiments::units::{Features, Units};
use crate::experiments::{CorpusSettings, DictionarySettings};
use crate::settings::{Form, List, Neurons, PromptText, TableFile, changed, distinct};
use crate::tasks::table::Rows;
use crate::tasks::{Order, prompts};

const USUAL: Sample = Sample { chains: 3, order: Order::Level, depths: &[3], n: 8 };
static OTHER_SOURCES: [&str; 10] =
    ["data", "text", "chains", "n", "order", "format", "shots", "programs", "roots", "depths"];
const FEATURE: &str = "feature";

settings! {
    /// Cache activations, and save them as safetensors for other tools
    #[help(format!(
        "Without --prompt, --data or --text, it records {USUAL}.\n\n\
         Example:\n  chainprobe record --model smollm2-135m --prompt 'The capital of France is' --site resid,mlp --layers 10-12"
    ))]
    pub struct Settings {
        /// A prompt to record. It may be given many times
        #[rules(excludes(&OTHER_SOURCES))]
        pub prompt: Vec<PromptText>,
        /// Prompts from a file: JSON Lines, JSON, CSV or TSV, with `prompt`
        #[rules(excludes(&OTHER_SOURCES[1..]))]
        pub data: Option<TableFile>,
        pub corpus: CorpusSettings,
        /// The activations to record: any of resid, q, k, v, raw_q, raw_k, pattern, head, attn, mid, neuron and mlp; in a
        /// hybrid model also gate, log_decay and beta; with a dictionary, feature; or TransformerLens hook names such as blocks.3.hook_resid_pre
        #[rules(commas)]
        pub site: Vec<String> = vec!["resid".into()],
        /// The layers to record: 1,2,4 or 1-6 or 14:23
        #[rules(usually("all"))]
        pub layers: Option<List>,
        /// Record only these neurons, each as block.neuron: 3.100,5.7
        #[rules(excludes(&["site", "layers", "dictionary"]))]
        pub neurons: Option<Neurons>,
        #[rules(reword("features", "The dictionary's features to record, or else all: 5,17 or 0-99. For the stream too, give `--site resid,feature`"))]
        pub dictionary: DictionarySettings,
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
        let features = self.dictionary.read(&session)?;
        let groups = self.groups(features.as_ref(), session.checkpoint.architecture())?;
        let text = self.text(&session, &positions)?;
        let job = session.job(&self)?.unseeded()?.depends("programs", &())?.with_dictionary(features.as_ref())?;
        let job = match &text {
            Text::Corpus(passages) => {
                job.on_corpus(&passages.corpus)?.writing(&["activations.safetensors", "tokens.csv"])
            }
            Text::Prompts(prompts) => {
                let job = job.depends("data", &prompts.values)?.with_spans(prompts)?.noting(prompts.notes.clone());
                job.reading(&prompts.values)?
            }
        };
        let recording = Recording { text, groups, positions };
        job.with_work(move |workspace| recording.run(&session.subject(workspace)?, workspace))
    }

    fn cost(&self, _: &Workload) -> Cost {
        Cost::Tokens(self.corpus.size(self.source.n))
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
    /// What each tensor holds. A dictionary's features take the place of the default site.
    fn groups(&mut self, features: Option<&Features>, shape: &Architecture) -> Result<Vec<Units>> {
        if let Some(neurons) = &self.neurons {
            return Units::neurons(neurons, shape);
        }
        if features.is_some() && self.site == Self::default().site && self.layers.is_none() {
            self.site = vec![FEATURE.into()];
        }
        let names_features = self.site.iter().any(|name| name.trim() == FEATURE);
        require!(
            names_features == features.is_some(),
            "{} and {} go together",
            set_to("site", FEATURE),
            setting("dictionary")
        );
        Ok(self.sites(shape)?.into_iter().map(Units::whole).chain(features.map(Units::features)).collect())
    }

    fn text(&mut self, session: &Session, positions: &Positions) -> Result<Text> {
        let Some(passages) = self.corpus.open(session, &self.source.table.columns(), self.source.n)? else {
            return self.prompts(session, positions).map(Text::Prompts);
        };
        if let Some(other) = changed(self).iter().find(|name| OTHER_SOURCES[2..].contains(name) && **name != "n") {
            return Err(input!("{} cannot be given with {}", setting(other), setting("text")));
        }
        require!(positions.columns().is_empty(), "a corpus has no spans; for those, give {}", setting("data"));
        Ok(Text::Corpus(passages))
    }

    fn sites(&self, shape: &Architecture) -> Result<Vec<Site>> {
        let mut sites: Vec<Site> = Vec::new();
        let mut has_kind = false;
        for name in self.site.iter().map(|name| name.trim()).filter(|&name| name != FEATURE) {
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
