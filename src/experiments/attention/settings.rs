//! The command `attention`: its settings, its job, and the figures that sum it up.

use super::{Outcome, Scores, attend, page, scores};
use crate::checkpoint::Prompt;
use crate::engine::SiteKind;
use crate::error::{require, set_to, setting};
use crate::experiments::ablate::check_units;
use crate::experiments::prelude::*;
use crate::experiments::setup::TableSettings;
use crate::settings::{Heads, PromptText, TableFile};
use crate::tasks::table::{MAX_ROWS, Rows};
use crate::tasks::{prompts, user};

/// The default number of prompts to take from a file, or of random sequences.
const USUAL_COUNT: usize = 8;
/// The most attention weights in a result. `record --site pattern` can save more.
const MOST_WEIGHTS: usize = 4_000_000;

settings! {
    /// Attention patterns and induction scores: what does each head attend to?
    #[help("With no prompt, it gives each head's previous-token, duplicate-token and induction score.\n\n\
        Example:\n  chainprobe attention --model gpt2 --prompt 'When Mary and John went out, John gave a drink to' --heads 9.9,10.7")]
    pub struct Settings {
        /// A prompt. It may be given many times
        #[rules(excludes(&["data", "pairs"]))]
        pub prompt: Vec<PromptText>,
        /// Prompts from a file: JSON Lines, JSON, CSV or TSV, with `prompt`
        #[rules(excludes(&["pairs"]))]
        pub data: Option<TableFile>,
        /// Use the clean prompts of this file of pairs
        pub pairs: Option<TableFile>,
        /// The heads to show, each as block.head: 9.9,10.7
        #[rules(usually("all"))]
        pub heads: Option<Heads>,
        /// How many prompts to take from the start of a file, or how many random sequences to draw
        #[rules(within(1, MAX_ROWS), excludes(&["prompt"]), usually(USUAL_COUNT))]
        pub n: Option<usize>,
        /// For the head scores: how many random tokens are repeated in each sequence
        #[rules(within(2, 1000), excludes(&["prompt", "data", "pairs"]))]
        pub tokens: usize = 50,
        pub table: TableSettings,
        pub measuring: Measuring,
    }
}

impl Experiment for Settings {
    const KIND: &'static str = "attention";
    const TITLE: &'static str = "Attention";
    type Outcome = Outcome;
    type Verdict = ();

    fn prepare(mut self, caller: &Caller) -> Result<Job> {
        let mut prompts = self.prompts()?;
        let session = Session::measuring(caller, &mut self.measuring)?;
        let checkpoint = &session.checkpoint;
        let shape = checkpoint.architecture();
        let all_heads =
            || (0..shape.layers).flat_map(|block| (0..shape.heads_at(block)).map(move |head| (block, head))).collect();
        let heads: Vec<_> = self.heads.clone().map_or_else(all_heads, |heads| heads.0);
        check_units("heads", SiteKind::Head, &heads, shape)?;
        let count = if self.prompt.is_empty() { *self.n.get_or_insert(USUAL_COUNT) } else { self.prompt.len() };
        let job = session.job(&self)?;

        let given = prompts.values.len();
        if given == 0 {
            let sequences = scores::sequences(checkpoint, count, self.tokens, session.seed)?;
            return job.on_subject(move |subject| {
                let [scores, shares] = scores::run(subject, &sequences)?.map(Some);
                let shares = shares.filter(|_| !subject.shape().delta_layers().is_empty());
                Product::of(&Outcome { heads, scores, shares, sequences, ..Outcome::default() })
            });
        }
        prompts.values.truncate(count);
        prompts.places.truncate(count);
        let tokenizer = checkpoint.tokenizer();
        let tokenized = prompts.try_map(|prompt| Ok((prompt.clone(), tokenizer.tokenize(shape, prompt, &[])?.ids)))?;
        let weights =
            heads.len() * tokenized.values.iter().map(|(_, ids)| ids.len() * (ids.len() + 1) / 2).sum::<usize>();
        require!(
            weights <= MOST_WEIGHTS,
            "these heads have {weights} weights on these prompts, and the limit is {MOST_WEIGHTS}; name fewer {}, take \
             fewer prompts, or save them all with `record` and {}",
            setting("heads"),
            set_to("site", "pattern")
        );
        let job = job.depends("data", &(&prompts.values, given))?.depends("pairs", &())?.unseeded()?;
        job.noting(prompts.notes.clone()).reading(&prompts.values)?.on_subject(move |subject| {
            Product::of(&Outcome {
                prompts: attend(subject, &tokenized.values, &heads)?,
                heads,
                given,
                ..Outcome::default()
            })
        })
    }

    fn cost(&self, _: &Workload) -> Cost {
        Cost::SMALL
    }

    fn judge(&self, _: &Saved, _: &Outcome) {}

    fn headlines(outcome: &Outcome, _: &()) -> Vec<Headline> {
        let top = |(kind, grid): (&str, &Vec<Vec<f64>>)| {
            let (head, score) = outcome.ranked(grid).into_iter().next()?;
            Some(Headline::new(&format!("top {kind} score"), score).remarking(Some(format!("head {head}"))))
        };
        outcome.compared().into_iter().flat_map(Scores::by_kind).filter_map(top).collect()
    }

    fn page(&self, saved: &Saved, outcome: &Outcome, _: &()) -> Page {
        page::page(saved, outcome)
    }
}

impl Settings {
    /// The prompts. There are none if the head scores are wanted.
    fn prompts(&self) -> Result<Rows<Prompt>> {
        let columns = self.table.columns();
        match (&self.data, &self.pairs) {
            (Some(path), _) => prompts::read(path.as_ref(), &columns),
            (_, Some(path)) => user::pairs(path.as_ref(), &columns)?.try_map(|pair| Ok(pair.clean.clone())),
            _ => prompts::typed(self.prompt.iter().map(|text| &**text)),
        }
    }
}
