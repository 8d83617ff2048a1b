//! The command `answer`: its settings, its job, and the figures that sum it up.

use super::{Outcome, Quiz, TOKENS, USUAL, Verdict, page, run};
use crate::experiments::Subject;
use crate::experiments::edited::{self, EditSettings};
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
        pub edits: EditSettings,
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
        let plan = self.edits.plan(&session, &sampled.programs)?;
        let of_plan = plan
            .as_ref()
            .map(|plan| Quiz::new(&session.checkpoint, &plan.programs, self.tokens, self.matching))
            .transpose()?;
        let job = session.job(&self)?.measuring(&sampled)?.corrected_by(2)?;
        let job = if let Some(plan) = &plan { plan.in_job(job)? } else { job };
        job.noting(session.checkpoint.end_tokens_note()).with_work(move |workspace| {
            let subject = &session.subject(workspace)?;
            let unedited = run(subject, &quiz, seed)?;
            let under_edits = |(plan, quiz): (edited::Plan, Quiz)| {
                let scores = |item: &super::Item| (item.exact_match, item.f1);
                let score = |side: &Subject| Ok(run(side, &quiz, seed)?.subject.items.iter().map(scores).collect());
                plan.run(subject, workspace, ["exact match", "F1"], score)
            };
            let edited = plan.zip(of_plan).map(under_edits).transpose()?;
            Product::of(&Outcome { edited, ..unedited })?.with_field("rows", sampled.programs.selection())
        })
    }

    fn cost(&self, _: &Workload) -> Cost {
        let passes = if self.measuring.adapter.is_some() { 2.0 } else { 1.0 };
        Cost::Tokens(passes * self.source.tokens(&USUAL, self.depths.clone()))
    }

    fn judge(&self, _: &Saved, outcome: &Outcome) -> Verdict {
        Verdict { edited: outcome.edited.as_ref().map(edited::Edited::verdict), ..outcome.verdict() }
    }

    fn headlines(outcome: &Outcome, verdict: &Verdict) -> Vec<Headline> {
        let overall = &outcome.subject.summary.overall;
        let of_form =
            verdict.faults.iter().any(|fault| !fault.is_of_frozen).then_some("it may reflect the answers' form");
        let own = [
            Headline::of("exact match", overall.exact_match).remarking(of_form),
            Headline::of("F1", overall.f1).remarking(of_form),
        ];
        own.into_iter()
            .chain(outcome.edited.iter().zip(&verdict.edited).flat_map(|(own, verdict)| own.headlines(verdict)))
            .collect()
    }

    fn page(&self, saved: &Saved, outcome: &Outcome, verdict: &Verdict) -> Page {
        let rows = saved.rows(outcome.subject.items.len());
        let unedited = page::page(&saved.subject(), outcome, verdict, &rows, self.source.chains);
        edited::page::before(unedited, saved, outcome.edited.as_ref().zip(verdict.edited.as_ref()))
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
