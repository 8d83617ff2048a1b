//! The command `answer`: its settings, its job, and the figures that sum it up.

use super::{Outcome, Quiz, TOKENS, USUAL, Verdict, page, run};
use crate::experiments::prelude::*;
use crate::experiments::setup::{ProgramSettings, Sampled, pick};
use crate::settings::List;
use crate::stats::Matching;
use crate::tasks::questions::Asking;
use crate::tasks::{TaskKind, questions};

settings! {
    /// Question answering: how many written answers are right, by exact match and F1?
    #[help(format!(
        "By default: {} questions on facts at each of {} hops.\n\n\
         Example:\n  chainprobe answer --model smollm2-135m --depths 1-3 --n 20",
        USUAL.n,
        USUAL.depths()
    ))]
    pub struct Settings {
        /// The numbers of hops to test: 1,2,4 or 1-6 or 1:7
        #[rules(alias("depth"))]
        pub depths: Option<List>,
        /// The most tokens to generate
        #[rules(within(1, 100_000), usually(format_args!("{TOKENS}, or what the longest accepted answer needs")))]
        pub tokens: Option<usize>,
        /// How a generated answer is matched with the accepted answers
        #[rules(usually("strict, or for a benchmark's own file its published rule"))]
        pub matching: Option<Matching>,
        #[rules(reword("programs", "Your own questions instead: a table with `question` or `prompt`, and `answer` or `answers`; or a benchmark's own file"))]
        pub source: ProgramSettings = ProgramSettings { task: TaskKind::Facts, ..Default::default() },
        pub measuring: Measuring,
    }
}

impl Experiment for Settings {
    const KIND: &'static str = "answer";
    const TITLE: &'static str = "Answers";
    type Outcome = Outcome;
    type Verdict = Verdict;

    fn prepare(mut self, caller: &Caller) -> Result<Job> {
        let session = Session::measuring(caller, &mut self.measuring)?;
        let seed = session.seed;
        let sampled = self.questions(&session)?;
        let quiz = Quiz::new(&session.checkpoint, &sampled.programs, self.tokens, self.matching)?;
        self.tokens = Some(quiz.decoding.tokens);
        self.matching = Some(quiz.matching);
        let job = session.job(&self)?.measuring(&sampled)?.corrected_by(2)?;
        job.noting(session.checkpoint.end_tokens_note()).on_subject(move |subject| {
            Product::of(&run(subject, &quiz, seed)?)?.with_field("rows", sampled.programs.selection())
        })
    }

    fn cost(&self, _: &Workload) -> Cost {
        let passes = if self.measuring.adapter.is_some() { 2.0 } else { 1.0 };
        Cost::Tokens(passes * self.source.tokens(&USUAL, self.depths.clone()))
    }

    fn judge(&self, _: &Saved, outcome: &Outcome) -> Verdict {
        outcome.verdict()
    }

    fn headlines(outcome: &Outcome, verdict: &Verdict) -> Vec<Headline> {
        let overall = &outcome.subject.summary.overall;
        let of_form =
            verdict.faults.iter().any(|fault| !fault.is_of_frozen).then_some("it may reflect the answers' form");
        vec![
            Headline::of("exact match", overall.exact_match).remarking(of_form),
            Headline::of("F1", overall.f1).remarking(of_form),
        ]
    }

    fn page(&self, saved: &Saved, outcome: &Outcome, verdict: &Verdict) -> Page {
        let rows = saved.rows(outcome.subject.items.len());
        page::page(&saved.subject(), outcome, verdict, &rows, self.source.chains)
    }
}

impl Settings {
    fn questions(&mut self, session: &Session) -> Result<Sampled> {
        let checkpoint = &*session.checkpoint;
        let Some(path) = self.source.programs.clone() else {
            return self.source.sample(checkpoint, session.seed, &mut self.depths, &USUAL);
        };
        let columns = self.source.table.columns();
        let given = questions::read(path.as_ref(), &columns, Asking::of(path.as_ref(), &columns))?;
        let supply = self.source.supply_of(checkpoint, session.seed, &USUAL, || Ok(Some(given.clone())))?;
        let programs = pick(&given, self.depths.as_ref().map(|list| &*list.0), self.source.n)?;
        Ok(Sampled { supply, programs })
    }
}
