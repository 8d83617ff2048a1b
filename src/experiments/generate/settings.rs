//! The command `generate`: its settings, its job, and the figures that sum it up.

use super::{Generation, Outcome, SteeringSettings, page};
use crate::engine::Decoding;
use crate::experiments::prelude::*;
use crate::experiments::setup::TableSettings;
use crate::settings::{PromptText, TableFile};
use crate::tasks::prompts;

settings! {
    /// Generate text, with and without an adapter or a steering vector
    #[help("With an adapter, steering or a loop, the frozen model's text is shown too, from the same random draws.\n\n\
        Example:\n  chainprobe generate --model smollm2-135m --prompt 'The capital of France is' --tokens 20")]
    pub struct Settings {
        /// The text to continue. It may be given many times. A conversation is a JSON list of turns
        #[rules(required_unless(&["data"]), excludes(&["data"]))]
        pub prompt: Vec<PromptText>,
        /// Prompts from a file: JSON Lines, JSON, CSV or TSV, with `prompt` or `messages`
        pub data: Option<TableFile>,
        /// Continue only this many prompts of `--data`, from the first
        #[rules(needs(&["data"]), within(1, 100_000), usually("all"))]
        pub n: Option<usize>,
        /// The most new tokens to generate after each prompt
        #[rules(within(1, 100_000))]
        pub tokens: usize = Decoding::default().tokens,
        /// The sampling temperature: 0 is greedy decoding, and 1 samples from the model's own distribution
        #[rules(not_negative)]
        pub temperature: f64,
        pub steering: SteeringSettings,
        pub table: TableSettings,
        pub measuring: Measuring,
    }
}

impl Experiment for Settings {
    const KIND: &'static str = "generate";
    const TITLE: &'static str = "Generated text";
    type Outcome = Outcome;
    type Verdict = ();

    fn prepare(mut self, caller: &Caller) -> Result<Job> {
        let prompts = match &self.data {
            Some(path) => prompts::read(path.as_ref(), &self.table.columns())?,
            None => prompts::typed(self.prompt.iter().map(|text| &**text))?,
        };
        let mut taken = 0..self.n.unwrap_or(usize::MAX);
        let prompts = prompts.filter(|_| taken.next().is_some());
        let session = Session::generating(caller, &mut self.measuring)?;
        let checkpoint = &*session.checkpoint;
        let Self { tokens, temperature, .. } = self;
        let ids =
            prompts.try_map(|prompt| checkpoint.tokenizer().to_continue(checkpoint.architecture(), prompt, tokens))?;
        let edits = self.steering.read(&session)?;
        let in_conversation = prompts.values.iter().any(|prompt| checkpoint.tokenizer().is_conversation(prompt));
        let stop = checkpoint.stop_tokens(in_conversation)?;
        let mut decoding = Decoding::default();
        decoding.tokens = tokens;
        decoding.temperature = temperature;
        decoding.seed = session.seed;
        decoding.stop = stop;

        let mut job = session.job(&self)?.depends("data", &prompts.values)?;
        if temperature == 0.0 {
            job = job.unseeded()?;
        }
        let job = job.noting(prompts.notes).noting(checkpoint.end_tokens_note()).noting(edits.note.clone());
        let job = job.with_dictionary(edits.dictionary.as_ref())?.reading(&prompts.values)?;
        let generation = Generation { prompts: prompts.values, ids: ids.values, edits, decoding };
        job.on_subject(move |subject| Product::of(&generation.run(subject)?))
    }

    fn cost(&self, _: &Workload) -> Cost {
        Cost::SMALL
    }

    fn judge(&self, _: &Saved, _: &Outcome) {}

    fn headlines(outcome: &Outcome, _: &()) -> Vec<Headline> {
        outcome
            .changed()
            .map(|count| Headline::new("texts that differ from the frozen model's", count as f64))
            .into_iter()
            .collect()
    }

    fn page(&self, saved: &Saved, outcome: &Outcome, _: &()) -> Page {
        page::page(self, saved, outcome)
    }
}
