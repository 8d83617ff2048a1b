//! Scores a task under edits along some directions, at several layers and strengths: for `reach`, `answer` and `ablate`.
//!
//! Each edit has a control along random directions. An edit can also hurt a score by wrecking the model, so each has its
//! perplexity on plain text too.

pub(crate) mod page;
mod settings;

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::reach::{self, Metric};
use super::setup::Workspace;
use super::{Headline, Item, Subject, passages};
use crate::Result;
use crate::engine::Edit;
use crate::stats::{Estimate, FEW, argmax, mean, mean_with_interval, paired_difference};
use crate::tasks::Program;
use crate::tasks::table::Rows;

pub use settings::EditSettings;

/// The length and number of the passages that perplexity is measured on. Every edit runs them all.
const PASSAGE_TOKENS: usize = 64;
const PASSAGES: usize = 8;

/// A task's scores under each of some edits.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Edited {
    /// What the edits do.
    #[serde(rename = "edit")]
    pub kind: Kind,
    /// The name of the score that counts an item as right or wrong.
    pub accuracy_name: String,
    /// The name of the finer score.
    pub score_name: String,
    /// The rows that are scored: all but those whose prompts the directions were fitted on.
    pub rows: Vec<usize>,
    /// The scores with no edit.
    pub unedited: Scored,
    /// The edits.
    pub conditions: Vec<Condition>,
}

/// What an edit does with its directions.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Kind {
    /// It adds one at its layer.
    Steer,
    /// It removes those of its layer at every layer.
    Remove,
    /// It removes them at its layer alone.
    Along,
}

/// One edit, beside its control.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Condition {
    /// The layer of the edit or of its directions. `None` where the same directions are removed at every layer.
    pub layer: Option<usize>,
    /// The strength of steering.
    pub strength: Option<f64>,
    /// The scores under the edit.
    #[serde(flatten)]
    pub own: Scored,
    /// The scores under the same edit along random directions.
    pub random: Scored,
    /// The accuracy less the unedited model's, paired by item.
    pub accuracy_change: Estimate,
    /// The finer score less the unedited model's, paired by item.
    pub change: Estimate,
    /// The finer score less the control's, paired by item.
    pub beyond_random: Estimate,
    /// If the task has just two answers, the change for each. Steering helps one and hurts the other, which a mean hides.
    pub by_answer: Vec<OfAnswer>,
}

/// What an edit does to the items that have one answer.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct OfAnswer {
    /// The answer.
    pub answer: String,
    /// Its items' finer score less the unedited model's.
    pub change: Estimate,
    /// Its items' finer score less the control's.
    pub beyond_random: Estimate,
}

/// A task's scores under one edit.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Scored {
    /// The share of the items that are right.
    pub accuracy: f64,
    /// The mean of the finer score.
    pub score: f64,
    /// The perplexity on passages that were sampled from the frozen model.
    pub perplexity: f64,
    /// Whether each item is right, with its finer score.
    pub items: Vec<(bool, f64)>,
}

/// The edits to score.
pub(crate) struct Plan {
    kind: Kind,
    steps: Vec<Step>,
    /// The programs that are scored.
    pub programs: Rows<Program>,
}

struct Step {
    layer: Option<usize>,
    strength: Option<f64>,
    own: Vec<Edit>,
    random: Vec<Edit>,
}

impl Plan {
    /// Scores the programs as `reach` does. The finer score is the margin, or without candidates the answer's log-probability.
    pub fn run_choices(&self, subject: &Subject, workspace: &Workspace, metric: Metric) -> Result<Edited> {
        let programs = &self.programs.values;
        let has_choice = programs.iter().all(|program| program.candidates.len() > 1);
        let scores = |item: &Item| {
            let score = item.margin().filter(|_| has_choice).unwrap_or(item.logprobs[item.program.queried_chain()]);
            (if metric == Metric::Choice { item.chose_answer() } else { item.exact }, f64::from(score))
        };
        let accuracy_name = if metric == Metric::Choice { "choice accuracy" } else { "exact accuracy" };
        let names = [accuracy_name, if has_choice { "margin" } else { "log-probability" }];
        self.run(subject, workspace, names, |side| {
            Ok(reach::run(side, programs, metric, 0)?.curve.items.iter().map(scores).collect())
        })
    }

    /// The items of each answer, if there are two answers and each has several items. Otherwise it is empty.
    fn two_answers(&self) -> BTreeMap<&str, Vec<usize>> {
        let mut by_answer: BTreeMap<&str, Vec<usize>> = BTreeMap::new();
        for (item, program) in self.programs.values.iter().enumerate() {
            by_answer.entry(&program.answer).or_default().push(item);
        }
        if by_answer.len() != 2 || by_answer.values().any(|items| items.len() < 2) {
            by_answer.clear();
        }
        by_answer
    }

    /// Scores the unedited subject and then each edit. `score` gives each item's two scores, which `names` names.
    pub fn run(
        &self,
        subject: &Subject,
        workspace: &Workspace,
        names: [&str; 2],
        score: impl Fn(&Subject) -> Result<Vec<(bool, f64)>>,
    ) -> Result<Edited> {
        let length = PASSAGE_TOKENS.min(subject.shape().context);
        let text = passages::sampled(&subject.frozen(), workspace.cache, "held-out", PASSAGES, length)?;
        let scored = |key: String, edits: &[Edit]| {
            subject.once(&key, || {
                let edited = subject.without_journal().with_edits(edits.to_vec());
                let items = score(&edited)?;
                let perplexity = passages::perplexity_of(&edited, &text)?;
                let [accuracy, score] = [mean(items.iter().map(|own| own.0)), mean(items.iter().map(|own| own.1))];
                Ok(Scored { accuracy, score, perplexity, items })
            })
        };
        let unedited = scored("unedited".into(), &[])?;
        let mut conditions = Vec::new();
        for (index, Step { layer, strength, own, random }) in self.steps.iter().enumerate() {
            let own = scored(format!("edit {index}"), own)?;
            let random = scored(format!("control {index}"), random)?;
            let right = |side: &Scored| side.items.iter().map(|item| item.0).collect::<Vec<_>>();
            let changes = |items: &[usize]| {
                let less = |other: &Scored| items.iter().map(|&item| own.items[item].1 - other.items[item].1).collect();
                [&unedited, &random].map(less).map(|differences: Vec<f64>| mean_with_interval(&differences))
            };
            let accuracy_change = paired_difference(&right(&unedited), &right(&own));
            let [change, beyond_random] = changes(&Vec::from_iter(0..own.items.len()));
            let of_answer = |(answer, items): (&str, Vec<usize>)| {
                let [change, beyond_random] = changes(&items);
                OfAnswer { answer: answer.into(), change, beyond_random }
            };
            let by_answer = self.two_answers().into_iter().map(of_answer).collect();
            conditions.push(Condition {
                layer: *layer,
                strength: *strength,
                own,
                random,
                accuracy_change,
                change,
                beyond_random,
                by_answer,
            });
        }
        let [accuracy_name, score_name] = names.map(String::from);
        Ok(Edited { kind: self.kind, accuracy_name, score_name, rows: self.programs.numbers(), unedited, conditions })
    }
}

/// What follows from an [`Edited`].
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Verdict {
    /// The index of the condition that moves the finer score the most, among those that leave the model whole if any do.
    pub strongest: usize,
    /// Whether its change, or with two answers the larger of theirs, is clearly away from 0, and clearly beyond its control's.
    pub is_clear: bool,
    /// The indices of the conditions that raise perplexity by over a half.
    pub damaging: Vec<usize>,
    /// Whether the items are too few for the intervals to hold.
    pub are_few: bool,
}

impl Condition {
    /// The change and its excess over the control's: of the answer that moves more, or else of all the items.
    fn largest(&self) -> [Estimate; 2] {
        let of_answer = self.by_answer.get(argmax(self.by_answer.iter().map(|own| own.change.value.abs())));
        of_answer.map_or([self.change, self.beyond_random], |own| [own.change, own.beyond_random])
    }
}

impl Edited {
    pub(crate) fn verdict(&self) -> Verdict {
        let is_damaging = |own: &Condition| own.own.perplexity > 1.5 * self.unedited.perplexity;
        let strongest = argmax(self.conditions.iter().map(|own| (!is_damaging(own), own.largest()[0].value.abs())));
        let is_clear = self.conditions.get(strongest).is_some_and(|own| {
            let both = own.largest();
            own.own.items.len() > 1 && (both.iter().all(|own| own.low > 0.0) || both.iter().all(|own| own.high < 0.0))
        });
        let damaging = (0..self.conditions.len()).filter(|&index| is_damaging(&self.conditions[index])).collect();
        Verdict { strongest, is_clear, damaging, are_few: self.unedited.items.len() < FEW }
    }

    pub(crate) fn headlines(&self, verdict: &Verdict) -> Vec<Headline> {
        let Some(own) = self.conditions.get(verdict.strongest) else { return Vec::new() };
        let change = Headline::of(&format!("largest change in {}", self.score_name), own.change);
        let change = change
            .remarking(Some(page::place(self.kind, own)))
            .noting(!verdict.is_clear, "not clearly beyond its control");
        vec![
            change.if_few(verdict.are_few),
            Headline::new("perplexity, edited over unedited", own.own.perplexity / self.unedited.perplexity),
        ]
    }
}
