//! The command `lens`: its settings, its job, and the figures that sum it up.

use super::{Outcome, USUAL_POSITIONS, Verdict, page, read_through};
use crate::checkpoint::{Answer, Architecture, Prompt, Tokenizer};
use crate::error::{require, setting};
use crate::experiments::directions::{CLASSES, POSITIONS};
use crate::experiments::jacobian::JacobianLens;
use crate::experiments::prelude::*;
use crate::experiments::record::Positions;
use crate::files;
use crate::settings::{Form, LensFile, PromptText};

settings! {
    /// The logit lens and the Jacobian lens: which next token would each layer predict?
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
        /// Read through this Jacobian lens: the file of `jacobian`, or a published .pt file. With `--track`, that token's
        /// directions are saved for `--steer` and `--remove`
        pub jacobian: Option<LensFile>,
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
        let lens = self.jacobian_lens(session.checkpoint.architecture())?;
        let job = session.job(&self)?.unseeded()?.reading(&[prompt])?;
        let job = if let Some(lens) = &lens { lens.in_job(job)? } else { job };
        job.on_subject(move |subject| {
            let outcome = read_through(lens.as_ref(), subject, &self)?;
            let product = Product::of(&outcome)?;
            let Some((lens, tracked)) = lens.zip(outcome.tracked) else { return Ok(product) };
            let mut notes = session.provenance()?;
            notes.extend([(CLASSES, "[]"), (POSITIONS, "all")].map(|(name, value)| (name.into(), value.into())));
            let shape = vec![subject.shape().layers + 1, 1, subject.shape().width];
            let directions = vec![("weight", shape, lens.directions(tracked.id, subject.model)?)];
            Ok(product.with_data("directions", files::safetensors(directions, &notes)))
        })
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
        page::page(saved, outcome, verdict, self.jacobian.is_some())
    }
}

impl Settings {
    pub(super) fn jacobian_lens(&self, shape: &Architecture) -> Result<Option<JacobianLens>> {
        self.jacobian.as_ref().map(|path| JacobianLens::read(path.as_ref(), shape)).transpose()
    }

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
