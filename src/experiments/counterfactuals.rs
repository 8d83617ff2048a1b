//! Which one-token counterfactuals of programs `trace` and `cutoff` average over, and with what weights.

use serde::{Deserialize, Serialize};
use strum::{EnumMessage, VariantArray};

use super::Subject;
use super::contrast::Contrast;
use super::restore::{Column, Line, Patching, Restored};
use crate::Result;
use crate::checkpoint::{Answer, Architecture, Tokenizer};
use crate::engine::{Results, SiteKind};
use crate::error::{require, set_to, setting};
use crate::experiments::scoring::{ask_question, question_of};
use crate::settings::choices;
use crate::stats::argmax;
use crate::tasks::{Change, Program, Programs, Spans, WrittenPair};

/// The most programs tried for each pair wanted.
const TRIES: usize = 60;
/// `auto` screens this many pairs, and uses the paper's rule if at least `PILOT_KEPT` of them pass it.
const PILOT: usize = 48;
const PILOT_KEPT: usize = 2;
/// The search ends if none of this many pairs is kept: the rate is then under one in `TRIES`, at 95% confidence.
const HOPELESS: usize = 192;

choices!(Keep);

/// Which clean and corrupt pairs count toward the mean effect.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, VariantArray, EnumMessage)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Keep {
    /// `solved` if that keeps at least 2 of the first 48 pairs at every level, and otherwise `all`
    #[default]
    Auto,
    /// The paper's rule: only pairs whose two prompts the model gets right
    Solved,
    /// Every pair, weighted by the square of its change in margin (logit difference)
    All,
}

impl Keep {
    /// The mean effect under this rule, from each pair's (change in margin, effect).
    pub(super) fn mean(self, effects: impl IntoIterator<Item = (f32, f32)>) -> f64 {
        let mut sum = 0.0;
        let mut total = 0.0;
        for (change, effect) in effects {
            let weight = if self == Self::All { f64::from(change).powi(2) } else { 1.0 };
            (sum, total) = (sum + weight * f64::from(effect), total + weight);
        }
        sum / total
    }
}

/// A program with its counterfactual.
pub(super) struct Candidate {
    pub program: Program,
    pub spans: Spans,
    written: WrittenPair,
    pub contrast: Contrast,
    /// The chain that a changed pointer leads into.
    pub other: Option<usize>,
}

impl Candidate {
    /// Pairs a program with its counterfactual. `None` if the program has no such change of exactly one token.
    pub fn of(
        tokenizer: &Tokenizer,
        shape: &Architecture,
        programs: &Programs,
        program: Program,
        change: Change,
        index: usize,
    ) -> Result<Option<Self>> {
        question_of(tokenizer, shape, &program)?;
        let spans = Spans::new(&program, &programs.design.format, tokenizer)?;
        require!(spans.chains > 1 || change == Change::Value, "a pointer pair needs at least 2 chains");
        let Some((written, other)) = programs.corrupt(&program, &spans, change, index) else { return Ok(None) };
        let is_one_token = |contrast: &Contrast| contrast.is_even() && contrast.alignment.changed.len() == 1;
        let contrast = Contrast::new(tokenizer, shape, &written).ok().filter(is_one_token);
        Ok(contrast.map(|contrast| Self { program, spans, written, contrast, other }))
    }
}

/// How the unpatched model does on a pair's two prompts.
#[derive(Clone, Copy)]
struct Screening {
    /// Whether the model picks the answer when clean and the foil when corrupt, among the roots and the foil.
    is_solved: bool,
    /// The clean margin less the corrupt one.
    change: f32,
}

/// The pairs for one kind of change, drawn as they are needed.
pub(super) struct Pairs<'a> {
    subject: &'a Subject<'a>,
    programs: &'a Programs,
    source: std::iter::Enumerate<Box<dyn Iterator<Item = Result<Program>> + 'a>>,
    change: Change,
    /// The pairs that are drawn and not yet used, each with its screening if it has had one.
    waiting: Vec<(Candidate, Option<Screening>)>,
    /// How many pairs have been looked at, to keep or to drop.
    pub tried: usize,
    /// How many of the pairs tried passed the [`Keep`] rule.
    passed: usize,
    /// The fewest chains that the program of any pair tried has.
    pub fewest_chains: usize,
    /// The clean prompt and the change in margin of each pair that was tried under the paper's rule, solved or not.
    pub screened: Vec<(String, f32)>,
}

impl<'a> Pairs<'a> {
    pub fn new(subject: &'a Subject, programs: &'a Programs, depth: usize, change: Change) -> Result<Self> {
        if let Change::Pointer(level) = change {
            require!(depth >= 2, "a pointer pair needs a {} of at least 2", setting("depth"));
            require!(
                (2..=depth).contains(&level),
                "{} must be from 2 to the depth, {depth}, not {level}",
                setting("level")
            );
        }
        Ok(Self {
            subject,
            programs,
            source: programs.of_depth(depth).enumerate(),
            change,
            waiting: Vec::new(),
            tried: 0,
            passed: 0,
            fewest_chains: usize::MAX,
            screened: Vec::new(),
        })
    }

    pub fn name(&self) -> String {
        match self.change {
            Change::Value => "value pairs".into(),
            Change::Pointer(level) => format!("pointer pairs of level {level}"),
        }
    }

    /// Draws until `count` pairs wait, the programs run out, or too many in a row have no one-token change.
    fn draw(&mut self, count: usize) -> Result<()> {
        let mut misses = 0;
        while self.waiting.len() < count && misses < HOPELESS {
            let Some((index, program)) = self.source.next() else { break };
            let program = program?;
            let tokenizer = self.subject.tokenizer();
            misses += 1;
            if let Some(candidate) =
                Candidate::of(tokenizer, self.subject.shape(), self.programs, program, self.change, index)?
            {
                self.waiting.push((candidate, None));
                misses = 0;
            }
        }
        Ok(())
    }

    /// Screens the next `count` pairs, and returns how many of them the model solves.
    fn screen(&mut self, count: usize) -> Result<usize> {
        self.draw(count)?;
        let subject = self.subject;
        let task = format!("Screening {}, {} done", self.name(), self.tried);
        let mut sides = Vec::new();
        for (Candidate { program, written, .. }, _) in self.waiting.iter().filter(|(_, found)| found.is_none()) {
            // The answer is word 0, and the foil word 1.
            let mut words: Vec<Answer> = [&written.answers[..], &written.foils].concat();
            let other_roots: Vec<Answer> = program.answers().into_iter().filter(|root| !words.contains(root)).collect();
            words.extend(other_roots);
            for prompt in [&written.clean, &written.corrupt] {
                sides.push(subject.tokenizer().tokenize(subject.shape(), prompt, &words)?);
            }
        }
        let logprobs: Vec<Vec<f32>> = subject.measure(
            &task,
            &sides,
            |_| 1,
            |batch, question| {
                let run = subject.prompt(batch, &question.ids)?;
                let asked = ask_question(batch, run, question)?;
                Ok(move |results: &Results| Ok(asked.scores(results)?.logprobs))
            },
        )?;
        let unscreened = self.waiting.iter_mut().filter(|(_, found)| found.is_none());
        for ((_, found), [clean, corrupt]) in unscreened.zip(logprobs.as_chunks().0) {
            let is_solved = argmax(clean) == 0 && argmax(corrupt) == 1;
            let change = (clean[0] - clean[1]) - (corrupt[0] - corrupt[1]);
            *found = Some(Screening { is_solved, change });
        }
        Ok(self.waiting.iter().filter(|(_, found)| found.is_some_and(|found| found.is_solved)).count())
    }

    /// Up to `count` further pairs that pass the rule, trying no more than `limit` in all.
    fn take(&mut self, keep: Keep, count: usize, limit: usize) -> Result<Vec<Candidate>> {
        let mut taken = Vec::new();
        while taken.len() < count && self.tried < limit && (self.tried < HOPELESS || self.passed > 0) {
            let room = limit - self.tried;
            if keep == Keep::All {
                self.draw((count - taken.len()).min(room))?;
            } else if self.waiting.first().is_none_or(|(_, found)| found.is_none()) {
                self.screen(PILOT.min(room))?;
            }
            if self.waiting.is_empty() {
                break;
            }
            let (candidate, screening) = self.waiting.remove(0);
            self.tried += 1;
            self.fewest_chains = self.fewest_chains.min(candidate.spans.chains);
            let screening = screening.filter(|_| keep == Keep::Solved);
            self.screened.extend(screening.map(|found| (candidate.written.clean.key(), found.change)));
            if keep == Keep::All || screening.is_some_and(|found| found.is_solved) {
                self.passed += 1;
                taken.push(candidate);
            }
        }
        Ok(taken)
    }

    /// Takes up to `count` pairs, and restores the residual stream at each one's `positions`. `keep` is not `auto`.
    pub fn restore(
        &mut self,
        keep: Keep,
        count: usize,
        positions: impl Fn(&Candidate) -> Vec<usize>,
    ) -> Result<Vec<(Candidate, Restored)>> {
        require!(count > 0, "{} must be at least 1", setting("n"));
        let mut kept = Vec::new();
        // Pairs whose margins are equal are replaced, until no further pair can be found.
        loop {
            let before = kept.len();
            let start = self.tried;
            let candidates = self.take(keep, count - before, count.saturating_mul(TRIES))?;
            let task = format!(
                "Restoring {}{}",
                self.name(),
                if start == 0 { String::new() } else { format!(" after {start}") }
            );
            let columns = |candidate| positions(candidate).into_iter().map(|at| Column::Tokens(vec![at])).collect();
            let grids: Vec<_> = candidates.iter().map(|candidate| (&candidate.contrast, columns(candidate))).collect();
            let lines = Line::each_layer(SiteKind::Resid, self.subject.shape());
            let restored = Patching::default().sweep(self.subject, &task, &lines, &grids)?;
            kept.extend(
                candidates.into_iter().zip(restored).filter_map(|(candidate, found)| Some((candidate, found?))),
            );
            if kept.len() == count || kept.len() == before {
                return Ok(kept);
            }
        }
    }

    /// Explains why [`Pairs::restore`] gave nothing, if it did.
    pub fn require_any(&self, keep: Keep, kept: usize) -> Result<()> {
        let name = self.name();
        let tried = self.tried;
        require!(tried > 0, "there are no {name}: no program of this depth has such a change of exactly one token");
        require!(
            kept > 0 || keep == Keep::All,
            "the model solves none of {tried} {name}; use {} or {}",
            set_to("keep", "all"),
            set_to("keep", "auto")
        );
        require!(kept > 0, "the clean and corrupt margins are equal in all {tried} {name}, so no effect is defined");
        Ok(())
    }
}

/// Resolves `auto` to `solved` or `all`, by screening the first pairs from each source.
pub(super) fn settle(keep: Keep, supplies: &mut [Pairs]) -> Result<Keep> {
    if keep != Keep::Auto {
        return Ok(keep);
    }
    for supply in supplies {
        if supply.screen(PILOT)? < PILOT_KEPT {
            return Ok(Keep::All);
        }
    }
    Ok(Keep::Solved)
}

/// The first layer at which a curve is under one half: where an effect has left its token.
pub(super) fn leaves(curve: &[f64]) -> Option<usize> {
    curve.iter().position(|&effect| effect < 0.5)
}

/// The first layer at which a curve is one half or more: where an effect has reached its token.
pub(super) fn arrives(curve: &[f64]) -> Option<usize> {
    curve.iter().position(|&effect| effect >= 0.5)
}
