//! The places in a corpus where some value is highest, each with the tokens around it.

use serde::{Deserialize, Serialize};

use crate::checkpoint::Tokenizer;

/// How many tokens an excerpt has before its own token, and after it.
const BEFORE: usize = 24;
const AFTER: usize = 8;

/// Some tokens of a passage, with a value for each.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Excerpt {
    /// The position of the first token.
    pub start: usize,
    /// The tokens' texts.
    pub tokens: Vec<String>,
    /// The tokens' values. Position 0 has none.
    pub values: Vec<Option<f32>>,
}

impl Excerpt {
    /// The tokens around a position. `value` is asked about positions from 1.
    pub(crate) fn around(position: usize, ids: &[u32], tokenizer: &Tokenizer, value: impl Fn(usize) -> f32) -> Self {
        let positions = position.saturating_sub(BEFORE)..ids.len().min(position + 1 + AFTER);
        Self {
            start: positions.start,
            tokens: tokenizer.tokens(&ids[positions.clone()]),
            values: positions.map(|position| (position > 0).then(|| value(position))).collect(),
        }
    }

    pub(crate) fn shaded(&self) -> impl Iterator<Item = (&String, Option<f32>)> {
        self.tokens.iter().zip(self.values.iter().copied())
    }

    /// The token at a position, in brackets, after the few before it.
    pub(crate) fn ending_at(&self, position: usize) -> String {
        let index = position.saturating_sub(self.start);
        let Some(token) = self.tokens.get(index) else { return String::new() };
        format!("{}[{token}]", self.tokens[index.saturating_sub(7)..index].concat()).replace('\n', "↵")
    }
}

/// Puts an item into a ranking of at most `most`, highest first, if its value earns it a place. Earlier items win ties.
pub(crate) fn rank<T>(
    ranking: &mut Vec<T>,
    most: usize,
    value_of: impl Fn(&T) -> f32,
    value: f32,
    item: impl FnOnce() -> T,
) {
    let place = ranking.partition_point(|other| value_of(other) >= value);
    if place < most {
        ranking.insert(place, item());
        ranking.truncate(most);
    }
}
