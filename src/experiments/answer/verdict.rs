//! Flaws in the answers' form. A model may know an answer and lose it by its form, and then a gain shows only form.

use serde::{Deserialize, Serialize};

use super::{Item, Outcome, Side};
use crate::stats::mean;

/// A bootstrap of a gain is too narrow if fewer questions than this changed.
const FEW_CHANGES: usize = 10;
/// A flaw is reported if at least this share of the answers have it.
const COMMON: f64 = 0.2;

/// What follows from an [`Outcome`].
#[derive(Debug, Clone, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Verdict {
    /// How many questions changed their exact match, if that is too few for the gain's interval to hold.
    pub too_few_changes: Option<usize>,
    /// The common flaws in the answers' form.
    pub faults: Vec<Fault>,
    /// What follows from the scores under edits, if there are any.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub edited: Option<crate::experiments::edited::Verdict>,
}

/// A flaw that many answers have.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Fault {
    /// Whether the flawed answers are those of [`Outcome::frozen`].
    pub is_of_frozen: bool,
    /// The flaw.
    pub flaw: Flaw,
    /// The share of the answers that have it.
    pub share: f64,
}

/// What can be wrong with the form of a written answer.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Flaw {
    /// The answer is empty.
    Blank,
    /// The answer did not end within the token limit.
    CutOff,
    /// The answer shares words with an accepted answer, but does not match it.
    Partial,
}

impl Flaw {
    fn is_in(self, item: &Item) -> bool {
        match self {
            Self::Blank => item.text.is_empty(),
            Self::CutOff => !item.ended,
            Self::Partial => !item.exact_match && item.f1 > 0.0,
        }
    }
}

fn faults(side: &Side, is_of_frozen: bool) -> [Fault; 3] {
    let share = |flaw: Flaw| mean(side.items.iter().map(|item| flaw.is_in(item)));
    [Flaw::Blank, Flaw::CutOff, Flaw::Partial].map(|flaw| Fault { is_of_frozen, flaw, share: share(flaw) })
}

impl Outcome {
    pub(crate) fn verdict(&self) -> Verdict {
        let both = self.subject.items.iter().zip(self.frozen.iter().flat_map(|frozen| &frozen.items));
        let changed = both.filter(|(own, frozen)| own.exact_match != frozen.exact_match).count();
        let has_interval = self.gain.iter().any(|gain| gain.overall.exact_match.low < gain.overall.exact_match.high);
        let all =
            faults(&self.subject, false).into_iter().chain(self.frozen.iter().flat_map(|side| faults(side, true)));
        Verdict {
            edited: None,
            too_few_changes: (has_interval && changed < FEW_CHANGES).then_some(changed),
            faults: all.filter(|fault| fault.share >= COMMON).collect(),
        }
    }
}
