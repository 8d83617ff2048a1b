//! A pair in tokens, and which of its clean and corrupt positions go together.

use serde::{Deserialize, Serialize};

use super::Question;
use crate::Result;
use crate::checkpoint::{Architecture, Tokenizer};
use crate::tasks::{Pair, WrittenPair};

pub(crate) struct Contrast {
    /// The pair as it is scored. A list of answers has bars between them.
    pub pair: Pair,
    pub clean: Question,
    pub corrupt: Question,
    /// How many of each question's answers are right. The rest are foils.
    pub right: usize,
    pub alignment: Alignment,
}

/// Prompts of one length are matched position by position. Others are matched at their common start, at their common
/// end, and at the last token of the part between.
#[derive(Debug, Clone, PartialEq)]
pub(crate) struct Alignment {
    /// For each clean position, the corrupt one that it is matched with.
    pub matches: Vec<Option<usize>>,
    /// The length of the common start, where the two runs are the same.
    pub start: usize,
    /// The clean positions that are matched with another token.
    pub changed: Vec<usize>,
    /// From `start` on, a clean position less its corrupt one.
    pub shift: isize,
}

/// What a token is to the change between a pair's prompts.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Role {
    Before,
    Changed,
    /// Straight after a changed token, and not last.
    Next,
    Later,
    /// If it is changed, it has both roles.
    Last,
}

impl Role {
    pub const ALL: [Self; 5] = [Self::Before, Self::Changed, Self::Next, Self::Later, Self::Last];
}

impl Contrast {
    pub fn new(tokenizer: &Tokenizer, shape: &Architecture, written: &WrittenPair) -> Result<Self> {
        let answers = [&written.answers[..], &written.foils].concat();
        let clean = tokenizer.tokenize(shape, &written.clean, &answers)?;
        let corrupt = tokenizer.tokenize(shape, &written.corrupt, &answers)?;
        let as_scored = |text: &str, question: &Question| {
            text.strip_suffix(' ').filter(|_| question.moved_space).unwrap_or(text).to_owned()
        };
        let (answer, foil) = clean.spellings.split_at(written.answers.len());
        let pair = Pair {
            clean: as_scored(&written.clean, &clean),
            corrupt: as_scored(&written.corrupt, &corrupt),
            answer: answer.join("|"),
            foil: foil.join("|"),
        };
        let alignment = Alignment::new(&clean.ids, &corrupt.ids);
        Ok(Self { pair, clean, corrupt, right: written.answers.len(), alignment })
    }

    pub fn is_even(&self) -> bool {
        self.alignment.shift == 0
    }
}

impl Alignment {
    pub fn new<T: PartialEq>(clean: &[T], corrupt: &[T]) -> Self {
        let shift = clean.len() as isize - corrupt.len() as isize;
        let shorter = clean.len().min(corrupt.len());
        // The last tokens always go together, since the answer is read there.
        let start = clean.iter().zip(corrupt).take(shorter.saturating_sub(1)).take_while(|(a, b)| a == b).count();
        let end = clean.iter().rev().zip(corrupt.iter().rev()).take_while(|(a, b)| a == b).count();
        let matched_end = if shift == 0 { shorter - start } else { (end + 1).min(shorter - start) };
        let partner = |position: usize| match position {
            _ if position < start => Some(position),
            _ if position >= clean.len() - matched_end => position.checked_add_signed(-shift),
            _ => None,
        };
        let matches: Vec<Option<usize>> = (0..clean.len()).map(partner).collect();
        let changed =
            (0..clean.len()).filter(|&at| matches[at].is_some_and(|other| clean[at] != corrupt[other])).collect();
        Self { matches, start, changed, shift }
    }

    /// The matched clean positions that play a role.
    pub fn positions(&self, role: Role) -> Vec<usize> {
        let is_changed = |position: usize| self.changed.binary_search(&position).is_ok();
        let is_same = |position: usize| self.matches[position].is_some() && !is_changed(position);
        let role_of = |position: usize| match position {
            _ if is_changed(position) => Role::Changed,
            _ if position + 1 == self.matches.len() => Role::Last,
            _ if position < self.start => Role::Before,
            _ if position == self.start || !is_same(position - 1) => Role::Next,
            _ => Role::Later,
        };
        let plays =
            |&position: &usize| role_of(position) == role || (role == Role::Last && position + 1 == self.matches.len());
        (0..self.matches.len()).filter(|&position| self.matches[position].is_some()).filter(plays).collect()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn aligned(clean: &str, corrupt: &str) -> Alignment {
        Alignment::new(clean.as_bytes(), corrupt.as_bytes())
    }

    #[test]
    fn uneven_prompts_match_at_their_ends_and_at_the_last_token_between() {
        assert_eq!(aligned("aXYZbc", "aWbc").matches, [Some(0), None, None, Some(1), Some(2), Some(3)]);
        assert_eq!(aligned("aWbc", "aXYZbc").matches, [Some(0), Some(3), Some(4), Some(5)]);
        assert_eq!(aligned("ab", "abs").matches, [Some(0), Some(2)]);
        assert_eq!(aligned("abc", "aXbc").matches, [Some(0), Some(2), Some(3)]);
        let roles = |alignment: Alignment| Role::ALL.map(|role| alignment.positions(role));
        assert_eq!(roles(aligned("aXYbcde", "aWbcde")), [vec![0], vec![2], vec![3], vec![4, 5], vec![6]]);
        assert_eq!(roles(aligned("XaYbcZ", "WaWbcW")), [vec![], vec![0, 2, 5], vec![1, 3], vec![4], vec![5]]);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: proptest::test_runner::RngSeed::Fixed(0), ..Default::default() })]

        #[test]
        fn matches_rise_join_the_last_tokens_and_are_the_same_both_ways(clean in "[ab]{1,7}", corrupt in "[ab]{1,7}") {
            let pairs = |alignment: Alignment| (0..).zip(alignment.matches).filter_map(|(a, b)| Some((a, b?))).collect::<Vec<(usize, usize)>>();
            let (there, back) = (pairs(aligned(&clean, &corrupt)), pairs(aligned(&corrupt, &clean)));
            prop_assert!(there.is_sorted_by(|a, b| a.0 < b.0 && a.1 < b.1));
            prop_assert_eq!(there.last(), Some(&(clean.len() - 1, corrupt.len() - 1)));
            prop_assert_eq!(there, back.into_iter().map(|(b, a)| (a, b)).collect::<Vec<_>>());
        }
    }
}
