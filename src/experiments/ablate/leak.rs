//! What the delta rule's convolution lets past a cut.
//!
//! A cut sets the weight on a token's value to zero. But the convolution has already mixed that token into the queries,
//! keys and values of the next few, and those may not be cut.

use std::collections::HashSet;
use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::checkpoint::Architecture;

/// How far a condition's cuts fall short of hiding their tokens, in the blocks that have the delta rule.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Leak {
    /// How many of the band's blocks have the delta rule.
    pub blocks: usize,
    /// How many later tokens the convolution mixes each token into.
    pub reach: usize,
    /// The edges that are cut in each block, over all the programs.
    pub edges: usize,
    /// How many of those edges are bypassed: the convolution can carry the key's token to the query itself, or to a token
    /// whose edge from that query is not cut.
    pub bypassed: usize,
}

impl Leak {
    /// Counts the bypassed edges among each program's (query, key) edges. `None` if the band has no delta rule.
    pub(super) fn of(
        shape: &Architecture,
        band: Range<usize>,
        programs: impl Iterator<Item = Vec<(usize, usize)>>,
    ) -> Option<Self> {
        let rules: Vec<_> = band.filter_map(|layer| shape.delta_rule(layer)).collect();
        let mut leak = Self { blocks: rules.len(), reach: rules.first()?.convolution - 1, edges: 0, bypassed: 0 };
        for cut in programs.map(HashSet::<_>::from_iter) {
            let is_bypassed = |&&(query, key): &&(usize, usize)| {
                query - key <= leak.reach || (1..=leak.reach).any(|later| !cut.contains(&(query, key + later)))
            };
            leak.bypassed += cut.iter().filter(is_bypassed).count();
            leak.edges += cut.len();
        }
        Some(leak)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_token_is_hidden_only_if_the_next_three_are_cut_too_and_none_is_the_query() {
        let shape = Architecture::from_config(&serde_json::json!({"model_type": "qwen3_5_text"})).unwrap();
        let line = |query: usize| (4..9).map(|key| (query, key)).collect::<Vec<_>>();
        // From afar, a line's first two tokens are hidden. From its own last token, only the first is.
        let leak = Leak::of(&shape, 2..5, [line(20), line(8)].into_iter());
        assert_eq!(leak, Some(Leak { blocks: 2, reach: 3, edges: 10, bypassed: 7 }));
        assert_eq!(Leak::of(&shape, 3..4, [line(20)].into_iter()), None);
    }
}
