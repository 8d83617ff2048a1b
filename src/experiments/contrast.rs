//! A tokenized pair of prompts, and which of its clean and corrupt positions correspond.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::Question;
use crate::Result;
use crate::checkpoint::{Architecture, Prompt, Tokenizer};
use crate::tasks::{Pair, WrittenPair};

pub(crate) struct Contrast {
    /// The pair as it is scored. A list of answers is joined with `|`.
    pub pair: Pair,
    pub clean: Question,
    pub corrupt: Question,
    /// How many of each question's answers are right. The rest are foils.
    pub right: usize,
    pub alignment: Alignment,
}

/// Which tokens of a pair's two prompts correspond. Prompts of one length are matched position by position. An *uneven*
/// pair is matched at its common start, its common end, and the last token of the part between.
#[derive(Debug, Clone, PartialEq)]
pub(crate) struct Alignment {
    /// For each clean position, the corrupt position that it is matched with.
    pub matches: Vec<Option<usize>>,
    /// The length of the common start, where the two runs are the same.
    pub start: usize,
    /// The clean positions whose token differs from its match in the corrupt prompt.
    pub changed: Vec<usize>,
    /// From `start` on, a clean position minus the corrupt position that it is matched with.
    pub shift: isize,
    /// The clean position of the last token before the common end.
    last_change: usize,
    /// Whether a patch of several tokens at once leaves out the positions `start..last_change`. An uneven pair cannot
    /// patch them, so the even pairs that are pooled with it must not either.
    pub is_narrow: bool,
}

/// Where a token lies relative to the change between a pair's prompts.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Role {
    Before,
    Changed,
    /// Straight after a changed token, and not last.
    Next,
    Later,
    /// The prompt's last token. If it is changed, it has the role `Changed` too.
    Last,
}

impl Role {
    pub const ALL: [Self; 5] = [Self::Before, Self::Changed, Self::Next, Self::Later, Self::Last];
}

impl Contrast {
    pub fn new(tokenizer: &Tokenizer, shape: &Architecture, written: &WrittenPair) -> Result<Self> {
        let answers = [&written.answers[..], &written.foils].concat();
        let mut clean = tokenizer.tokenize(shape, &written.clean, &answers)?;
        let mut corrupt = tokenizer.tokenize(shape, &written.corrupt, &answers)?;
        let shared = shared_start(&clean).min(shared_start(&corrupt));
        let clean_prompt = as_scored(tokenizer, &written.clean, &mut clean, shared);
        let corrupt_prompt = as_scored(tokenizer, &written.corrupt, &mut corrupt, shared);
        let (answer, foil) = clean.spellings.split_at(written.answers.len());
        let pair = Pair::as_scored(&clean_prompt, &corrupt_prompt, answer.join("|"), foil.join("|"));
        let alignment = Alignment::new(&clean.ids, &corrupt.ids);
        Ok(Self { pair, clean, corrupt, right: written.answers.len(), alignment })
    }

    pub fn is_even(&self) -> bool {
        self.alignment.shift == 0
    }
}

/// How many tokens all the answers start with. That may be a whole answer, as with ` swim` and ` swim`, `s`.
fn shared_start(Question { answers, .. }: &Question) -> usize {
    let is_shared = |&at: &usize| answers.iter().all(|answer| at < answer.len() && answer[at] == answers[0][at]);
    (0..).take_while(is_shared).count()
}

/// Moves the answers' first `shared` tokens to the prompt, and gives the prompt as it is then scored. The model chooses
/// between the answers only after those tokens, so that is where a patch must reach.
fn as_scored(tokenizer: &Tokenizer, written: &Prompt, question: &mut Question, shared: usize) -> Prompt {
    let mut prompt = written.clone();
    let is_conversation = tokenizer.is_conversation(written) && !tokenizer.is_in_template(&written.text);
    if question.moved_space && !is_conversation {
        prompt = written.with_text(written.text.strip_suffix(' ').unwrap_or(&written.text));
    } else if let Some(begun) = written.conversation.begun().filter(|_| question.moved_space) {
        prompt.take_reply();
        prompt = prompt.continued(begun.strip_suffix(' ').unwrap_or(begun));
    }
    if shared == 0 {
        return prompt;
    }
    let moved = question.answers[0][..shared].to_vec();
    let text = tokenizer.decode_after(&question.ids, &moved);
    question.ids.extend(moved);
    question.answers.iter_mut().for_each(|answer| drop(answer.drain(..shared)));
    // The texts stay as they were if the tokens end within a character, or leave an answer no text.
    let rests = question.spellings.iter().map(|spelling| spelling.strip_prefix(&text).filter(|rest| !rest.is_empty()));
    let rests = rests.map(|rest| rest.map(String::from));
    let Some(rests) = rests.collect() else { return prompt };
    question.spellings = rests;
    if is_conversation { prompt.continued(&text) } else { prompt.with_text(&(prompt.text.clone() + &text)) }
}

impl Alignment {
    pub fn new<T: PartialEq>(clean: &[T], corrupt: &[T]) -> Self {
        let shift = clean.len() as isize - corrupt.len() as isize;
        let shorter = clean.len().min(corrupt.len());
        // The last tokens are always matched, since the answer is read there.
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
        let last_change = clean.len() - (end + 1).min(shorter - start);
        Self { matches, start, changed, shift, last_change, is_narrow: shift != 0 }
    }

    /// The clean positions that are patched when a head or a neuron is patched at every token.
    pub fn joint_positions(&self) -> impl Iterator<Item = usize> {
        let left_out: Range<usize> = if self.is_narrow { self.start..self.last_change } else { 0..0 };
        (0..self.matches.len()).filter(move |position| !left_out.contains(position))
    }

    /// The matched clean positions that have this role.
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
        self.joint_positions().filter(plays).collect()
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

    #[test]
    fn a_narrow_even_pair_has_the_roles_of_an_uneven_one() {
        let roles = |alignment: Alignment| Role::ALL.map(|role| alignment.positions(role));
        assert_eq!(
            roles(Alignment { is_narrow: true, ..aligned("aXbYcde", "aVbWcde") }),
            roles(aligned("aXbYcde", "aWcde"))
        );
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
