//! The command `score`: its settings, its job, and the figures that sum it up.

use super::sentences::{Preference, Sentences};
use super::{Edited, Outcome, Source, Verdict, page, run};
use crate::error::{input, setting};
use crate::experiments::ablate::Parts;
use crate::experiments::generate::SteeringSettings;
use crate::experiments::prelude::*;
use crate::experiments::{CorpusSettings, TableSettings};
use crate::settings::{Heads, List, Neurons, TableFile};
use crate::stats::{FEW, mean_with_interval};

settings! {
    /// Loss and perplexity: how likely is each token of a corpus, and where does an edit hurt?
    #[help("With an adapter, an edit or a loop, the frozen model is scored too.\n\n\
        Example:\n  chainprobe score --model gpt2 --text corpus.txt --heads 9.6,9.9\n  \
        chainprobe score --model gpt2 --pairs sentences.jsonl")]
    pub struct Settings {
        pub corpus: CorpusSettings,
        /// Pairs of whole sentences instead: a table with `clean` and `corrupt`, or BLiMP's `sentence_good` and `sentence_bad`
        #[rules(excludes(&["text"]))]
        pub pairs: Option<TableFile>,
        /// Score only this many passages or pairs, from the first
        #[rules(within(1, 1_000_000_000), usually("all"))]
        pub n: Option<usize>,
        /// Zero these heads, each as block.head: 12.6,14.2
        pub heads: Option<Heads>,
        /// Zero the MLPs of these blocks: 1,2,4 or 1-6
        pub mlps: Option<List>,
        /// Zero these neurons, each as block.neuron: 3.100,5.7
        pub neurons: Option<Neurons>,
        pub steering: SteeringSettings,
        #[rules(without(&["prompt_template"]))]
        pub table: TableSettings,
        pub measuring: Measuring,
    }
}

impl Experiment for Settings {
    const KIND: &'static str = "score";
    const TITLE: &'static str = "Log-probabilities";
    type Outcome = Outcome;
    type Verdict = Verdict;

    fn prepare(mut self, caller: &Caller) -> Result<Job> {
        let session = Session::measuring(caller, &mut self.measuring)?;
        let columns = self.table.columns();
        let source = match (self.corpus.open(&session, &columns, self.n)?, &self.pairs) {
            (Some(passages), _) => Source::Corpus(passages),
            (None, Some(path)) => Source::Pairs(Sentences::read(path.as_ref(), &columns, self.n, &session.checkpoint)?),
            (None, None) => {
                return Err(input!("give a corpus as {}, or sentences as {}", setting("text"), setting("pairs")));
            }
        };
        let parts = Parts::named(&self.heads, &self.mlps, &self.neurons, session.checkpoint.architecture())?;
        let steering = self.steering.read(&session)?;

        let job = session.job(&self)?.unseeded()?.with_dictionary(steering.dictionary.as_ref())?.noting(steering.note);
        let job = match &source {
            Source::Corpus(passages) => job.on_corpus(&passages.corpus)?,
            Source::Pairs(Sentences { texts, .. }) => {
                job.depends("pairs", &texts.values)?.noting(texts.notes.clone()).on_plain_text()
            }
        };
        let edits = [parts.zeroing(), steering.all].concat();
        let edit = Edited { parts, features: steering.zeroed, steered: steering.steered, removed: steering.removed };
        job.writing(&[super::FILE]).with_work(move |workspace| {
            let is_edited = !edits.is_empty();
            let (outcome, file) =
                run(&session.subject(workspace)?.with_edits(edits), is_edited, workspace, &source, edit)?;
            Ok(Product::of(&outcome)?.with_staged(vec![file]))
        })
    }

    fn cost(&self, _: &Workload) -> Cost {
        Cost::Tokens(self.corpus.size(self.n))
    }

    fn judge(&self, _: &Saved, outcome: &Outcome) -> Verdict {
        let (pairs, of_frozen) =
            (&outcome.scores.pairs, outcome.frozen.as_ref().map_or(&[][..], |frozen| &frozen.pairs));
        let differences: Vec<f64> =
            pairs.iter().zip(of_frozen).map(|(own, frozen)| own.change - frozen.change).collect();
        Verdict {
            preference: Preference::of(pairs),
            frozen_preference: Preference::of(of_frozen),
            change_from_frozen: (!differences.is_empty()).then(|| mean_with_interval(&differences)),
            are_few: if pairs.is_empty() { outcome.passage_count } else { pairs.len() } < FEW,
        }
    }

    fn headlines(outcome: &Outcome, verdict: &Verdict) -> Vec<Headline> {
        let mut headlines = Vec::new();
        if let Some(Preference { accuracy, change }) = verdict.preference {
            headlines.push(Headline::of("share of clean sentences preferred", accuracy));
            headlines.push(Headline::of("log-probability, clean less corrupt", change));
        } else {
            headlines.push(Headline::new("loss", outcome.scores.loss).within(outcome.scores.interval));
            headlines.extend(outcome.loss_change.map(|change| Headline::of("loss less the frozen model's", change)));
        }
        headlines.into_iter().map(|headline| headline.if_few(verdict.are_few)).collect()
    }

    fn page(&self, saved: &Saved, outcome: &Outcome, verdict: &Verdict) -> Page {
        page::page(saved, outcome, verdict)
    }
}
