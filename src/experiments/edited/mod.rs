//! Scores a task under edits along some directions, at several layers and strengths: for `reach`, `answer` and `ablate`.
//!
//! Each edit has a control along random directions, and the strongest has several, since one draw may do little by luck. An edit can also hurt a score by wrecking the model, so each has its
//! perplexity on plain text too.

mod features;
pub(crate) mod page;
mod settings;

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::reach::{self, Metric};
use super::setup::Workspace;
use super::units::Features;
use super::{Headline, Item, Subject, passages};
use crate::Result;
use crate::engine::Edit;
use crate::stats::{Estimate, FEW, argmax, mean, mean_with_interval, paired_difference};
use crate::tasks::Program;
use crate::tasks::table::Rows;

pub use features::Zeroed;
pub use settings::EditSettings;

/// The length and number of the passages that perplexity is measured on. Every edit runs them all.
const PASSAGE_TOKENS: usize = 64;
const PASSAGES: usize = 8;
/// How many draws of random directions the strongest edit is set against.
const CONTROLS: usize = 10;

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
    /// For the strongest edit, the size of the change along each of several draws of random directions. With two
    /// answers it is the larger of theirs.
    pub random_sizes: Vec<f64>,
    /// The dictionary's features that the edits are of, if any.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub features: Vec<usize>,
    /// If features are zeroed, how active they and their controls are.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub zeroed: Option<Zeroed>,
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
    /// It zeroes features of a dictionary. Its controls are other features.
    Zero,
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
    features: Option<Features>,
    seed: u64,
}

#[derive(Clone)]
struct Step {
    layer: Option<usize>,
    strength: Option<f64>,
    own: Vec<Edit>,
    /// The edits of each control.
    random: Vec<Vec<Edit>>,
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
        let (steps, zeroed) = match self.features.as_ref().filter(|_| self.kind == Kind::Zero) {
            Some(features) => features::zeroing(subject, features, &self.programs.values, self.seed)
                .map(|(step, zeroed)| (vec![step], Some(zeroed)))?,
            None => (self.steps.clone(), None),
        };
        let unedited = scored("unedited".into(), &[])?;
        let mut conditions = Vec::new();
        for (index, Step { layer, strength, own, random }) in steps.iter().enumerate() {
            let own = scored(format!("edit {index}"), own)?;
            let random = scored(format!("control {index}"), &random[0])?;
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
        let strongest = strongest(&conditions, &unedited);
        let mut random_sizes = Vec::new();
        for (draw, edits) in steps[strongest].random.iter().enumerate() {
            let items = match draw {
                0 => conditions[strongest].random.items.clone(),
                _ => subject.once(&format!("further control {draw}"), || {
                    score(&subject.without_journal().with_edits(edits.clone()))
                })?,
            };
            random_sizes.push(self.size_of_change(&items, &unedited));
        }
        let rows = self.programs.numbers();
        let features = self.features.as_ref().and_then(|features| features.chosen.clone()).unwrap_or_default();
        Ok(Edited {
            kind: self.kind,
            accuracy_name,
            score_name,
            rows,
            unedited,
            conditions,
            random_sizes,
            features,
            zeroed,
        })
    }

    /// The size of the mean change in the finer score, or with two answers the larger of theirs.
    fn size_of_change(&self, items: &[(bool, f64)], unedited: &Scored) -> f64 {
        let size = |own: Vec<usize>| mean(own.iter().map(|&item| items[item].1 - unedited.items[item].1)).abs();
        self.two_answers().into_values().map(size).reduce(f64::max).unwrap_or_else(|| size((0..items.len()).collect()))
    }
}

/// What follows from an [`Edited`].
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Verdict {
    /// The index of the condition that moves the finer score the most, among those that leave the model whole if any do.
    pub strongest: usize,
    /// Whether its change, or with two answers the larger of theirs, is clearly larger in size than every control's.
    pub is_clear: bool,
    /// The indices of the conditions that raise perplexity by over a half.
    pub damaging: Vec<usize>,
    /// Whether the items are too few for the intervals to hold.
    pub are_few: bool,
    /// Whether the features that are zeroed as controls are under half as active as those that are tested.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub has_weak_controls: bool,
}

impl Condition {
    /// The answer whose items change more, if the task has two.
    fn most_moved(&self) -> Option<&OfAnswer> {
        self.by_answer.get(argmax(self.by_answer.iter().map(|own| own.change.value.abs())))
    }

    /// The change by which the edit is judged: that of the answer that moves more, or else of all the items.
    fn largest(&self) -> Estimate {
        self.most_moved().map_or(self.change, |own| own.change)
    }

    /// Whether the edit clearly helps one of two answers, and clearly hurts the other.
    fn favours_one_answer(&self) -> bool {
        self.by_answer.iter().any(|own| own.change.low > 0.0) && self.by_answer.iter().any(|own| own.change.high < 0.0)
    }

    fn is_damaging(&self, unedited: &Scored) -> bool {
        self.own.perplexity > 1.5 * unedited.perplexity
    }
}

fn strongest(conditions: &[Condition], unedited: &Scored) -> usize {
    argmax(conditions.iter().map(|own| (!own.is_damaging(unedited), own.largest().value.abs())))
}

impl Edited {
    /// The largest change that any of the strongest edit's controls makes.
    fn largest_random(&self) -> f64 {
        self.random_sizes.iter().copied().fold(0.0, f64::max)
    }

    pub(crate) fn verdict(&self) -> Verdict {
        let strongest = strongest(&self.conditions, &self.unedited);
        let is_clear = self.conditions.get(strongest).is_some_and(|own| {
            let Estimate { low, high, .. } = own.largest();
            own.own.items.len() > 1 && low.max(-high) > self.largest_random()
        });
        let is_damaging = |&index: &usize| self.conditions[index].is_damaging(&self.unedited);
        let damaging = (0..self.conditions.len()).filter(is_damaging).collect();
        let has_weak_controls =
            self.zeroed.as_ref().map(Zeroed::activities).is_some_and(|(own, controls)| controls < own / 2.0);
        Verdict { strongest, is_clear, damaging, has_weak_controls, are_few: self.unedited.items.len() < FEW }
    }

    pub(crate) fn headlines(&self, verdict: &Verdict) -> Vec<Headline> {
        let Some(own) = self.conditions.get(verdict.strongest) else { return Vec::new() };
        let change = Headline::of(&format!("largest change in {}", self.score_name), own.largest());
        let answer = own.most_moved().map_or(String::new(), |own| format!(", where the answer is {:?}", own.answer));
        let change = change
            .remarking(Some(page::place(self, own) + &answer))
            .noting(!verdict.is_clear, "not clearly beyond its controls")
            .noting(verdict.has_weak_controls, "its controls are far less active");
        vec![
            change.if_few(verdict.are_few),
            Headline::new("perplexity, edited over unedited", own.own.perplexity / self.unedited.perplexity),
        ]
    }
}
