//! The command `scan`: its settings, its job, and the figures that sum it up.

use super::{Outcome, Scan, page};
use crate::checkpoint::Architecture;
use crate::engine::SiteKind;
use crate::error::{input, require, setting};
use crate::experiments::directions::Directions;
use crate::experiments::prelude::*;
use crate::experiments::units::{Source, Units};
use crate::experiments::{CorpusSettings, DictionarySettings, TableSettings};
use crate::settings::{DirectionFile, List, Neurons};

/// The most contexts that a result holds, over all its units.
const MOST_CONTEXTS: usize = 2_000_000;

settings! {
    /// Top activating examples: which tokens of a corpus make a neuron, a feature or a direction fire?
    #[help("Example:\n  chainprobe scan --model gpt2 --text corpus.txt --neurons 5.100,6.7\n  \
        chainprobe scan --model gpt2 --text corpus.txt --dictionary my-sae --features 5,17")]
    pub struct Settings {
        pub corpus: CorpusSettings,
        /// Read only this many passages, from the first
        #[rules(within(1, 1_000_000_000), usually("all"))]
        pub n: Option<usize>,
        /// The neurons to scan, each as block.neuron: 3.100,5.7
        #[rules(excludes(&["along", "dictionary"]))]
        pub neurons: Option<Neurons>,
        /// The directions to scan: a probe's or a subspace's, an adapter, or a tensor
        #[rules(excludes(&["dictionary"]))]
        pub along: Option<DirectionFile>,
        /// The layers at which the directions are read: 1,2,4 or 1-6 or 14:23
        #[rules(alias("layer"), needs(&["along"]), usually("all that the file has directions for; an adapter's own"))]
        pub layers: Option<List>,
        #[rules(reword("features", "The dictionary's features to scan, or else all: 5,17 or 0-99"))]
        pub dictionary: DictionarySettings,
        /// How many contexts to keep for each unit
        #[rules(within(1, 1000))]
        pub top: usize = 20,
        #[rules(without(&["prompt_template"]))]
        pub table: TableSettings,
        pub measuring: Measuring,
    }
}

impl Experiment for Settings {
    const KIND: &'static str = "scan";
    const TITLE: &'static str = "Top contexts";
    type Outcome = Outcome;
    type Verdict = ();

    fn prepare(mut self, caller: &Caller) -> Result<Job> {
        let session = Session::measuring(caller, &mut self.measuring)?;
        let shape = session.checkpoint.architecture();
        let passages = self.corpus.open(&session, &self.table.columns(), self.n)?;
        let passages = passages.ok_or_else(|| input!("give a corpus as {}", setting("text")))?;
        let features = self.dictionary.read(&session)?;
        let directions = self.along.as_ref().map(|path| Directions::read(path, &session.checkpoint)).transpose()?;
        let groups = match (self.neurons.clone(), &features, &directions) {
            (Some(neurons), ..) => Units::neurons(&neurons, shape)?,
            (_, Some(features), _) => vec![Units::features(features)],
            (.., Some(directions)) => self.along_directions(directions, shape)?,
            _ => {
                return Err(input!(
                    "name the units with {}, {} or {}",
                    setting("neurons"),
                    setting("dictionary"),
                    setting("along")
                ));
            }
        };
        let count: usize = groups.iter().map(|units| units.count(shape)).sum();
        require!(
            count * self.top <= MOST_CONTEXTS,
            "{count} units with {} contexts each are over the limit of {MOST_CONTEXTS}; name fewer, or lower {}",
            self.top,
            setting("top")
        );

        let job = session.job(&self)?.unseeded()?.on_corpus(&passages.corpus)?.with_dictionary(features.as_ref())?;
        let (classes, note) = directions.map_or((Vec::new(), None), |directions| (directions.classes, directions.note));
        let scan = Scan { passages, groups, classes, top: self.top };
        job.noting(note).on_subject(move |subject| Product::of(&scan.run(subject)?))
    }

    fn cost(&self, _: &Workload) -> Cost {
        Cost::Tokens(self.corpus.size(self.n) / 2.0)
    }

    fn judge(&self, _: &Saved, _: &Outcome) {}

    fn headlines(outcome: &Outcome, _: &()) -> Vec<Headline> {
        let frequencies = outcome.units.iter().map(|unit| unit.frequency);
        vec![Headline::new("mean share of tokens above 0", crate::stats::mean(frequencies))]
    }

    fn page(&self, saved: &Saved, outcome: &Outcome, _: &()) -> Page {
        page::page(saved, outcome)
    }
}

impl Settings {
    /// The directions at each layer, at unit length.
    fn along_directions(&mut self, directions: &Directions, shape: &Architecture) -> Result<Vec<Units>> {
        let kind = directions.site.unwrap_or(SiteKind::Resid);
        directions.check_site(kind, shape)?;
        let usual = directions.layers().or(directions.adapter.as_ref().map(|adapter| adapter.layers_in(shape)));
        let List(layers) = self.layers.get_or_insert(List(usual.unwrap_or_default()));
        require!(!layers.is_empty(), "these directions name no layer; give {}", setting("layers"));
        let at_layer = |&layer: &usize| {
            kind.at(layer).check(shape)?;
            directions.span_at(layer)?;
            let rows = directions.at(layer)?;
            let norms = rows.sqr()?.sum_keepdim(1)?.sqrt()?.maximum(f32::MIN_POSITIVE)?;
            let chosen = Some((0..rows.dim(0)?).collect());
            Ok(Units { site: kind.at(layer), source: Source::Directions(rows.broadcast_div(&norms)?), chosen })
        };
        layers.iter().map(at_layer).collect()
    }
}
