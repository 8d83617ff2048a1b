//! The command `lens`: its settings, its job, and the figures that sum it up.

use super::{Outcome, USUAL_POSITIONS, Verdict, page, run};
use crate::checkpoint::{Answer, Architecture, Prompt, Tokenizer};
use crate::error::{require, setting};
use crate::experiments::prelude::*;
use crate::experiments::record::Positions;
use crate::settings::{Form, PromptText};

settings! {
    /// The logit lens: which next token would each layer predict?
    #[help("Example:\n  chainprobe lens --model smollm2-135m --prompt 'The capital of France is'")]
    pub struct Settings {
        /// The text whose next token is read at each layer. A conversation is a JSON list of turns
        #[rules(required)]
        pub prompt: PromptText,
        /// How many of the likeliest tokens to keep for each layer
        #[rules(within(1, 1000))]
        pub top: usize = 5,
        /// The positions at which each layer's likeliest token is shown too: all, last, positions such as 3 or -1, or a
        /// text in double quotes, such as "Eiffel Tower":last
        #[rules(form(Form::Spans), usually(format_args!("all, or the last {USUAL_POSITIONS} of a longer prompt")))]
        pub positions: Option<String>,
        /// A token whose probability and rank to report at `--positions`. It gets a leading space as an answer does
        pub track: Option<String>,
        pub measuring: Measuring,
    }
}

impl Experiment for Settings {
    const KIND: &'static str = "lens";
    const TITLE: &'static str = "Logit lens";
    type Outcome = Outcome;
    type Verdict = Verdict;

    fn prepare(mut self, caller: &Caller) -> Result<Job> {
        self.parsed_positions()?;
        let session = Session::measuring(caller, &mut self.measuring)?;
        let prompt = Prompt::parse(&self.prompt)?;
        self.tracked_token(&prompt, session.checkpoint.tokenizer(), session.checkpoint.architecture())?;
        session
            .job(&self)?
            .unseeded()?
            .reading(&[prompt])?
            .on_subject(move |subject| Product::of(&run(subject, &self)?))
    }

    fn cost(&self, _: &Workload) -> Cost {
        Cost::SMALL
    }

    fn judge(&self, _: &Saved, outcome: &Outcome) -> Verdict {
        Verdict { settled_layer: outcome.settled_layer() }
    }

    fn headlines(outcome: &Outcome, verdict: &Verdict) -> Vec<Headline> {
        let Some((guess, layer)) = outcome.answer().zip(verdict.settled_layer) else { return Vec::new() };
        let token = || Some(format!("{:?}", guess.token));
        vec![
            Headline::new("probability of the top token", f64::from(guess.logprob).exp()).remarking(token()),
            Headline::new("layer from which it is top", layer as f64).remarking(token()),
        ]
    }

    fn page(&self, saved: &Saved, outcome: &Outcome, verdict: &Verdict) -> Page {
        page::page(saved, outcome, verdict)
    }
}

impl Settings {
    pub(super) fn parsed_positions(&self) -> Result<Option<Positions>> {
        self.positions.as_deref().map(Positions::parse).transpose()
    }

    pub(super) fn tracked_token(
        &self,
        prompt: &Prompt,
        tokenizer: &Tokenizer,
        shape: &Architecture,
    ) -> Result<Option<u32>> {
        let Some(word) = &self.track else { return Ok(None) };
        require!(!word.is_empty(), "{} must not be empty", setting("track"));
        let question = tokenizer.tokenize(shape, prompt, &[Answer::Text(word.into())])?;
        let ids = &question.answers[0];
        require!(
            ids.len() == 1,
            "{} takes one token, and {:?} is {:?}",
            setting("track"),
            question.spellings[0],
            tokenizer.tokens(ids)
        );
        Ok(Some(ids[0]))
    }
}
