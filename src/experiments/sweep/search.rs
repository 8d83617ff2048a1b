//! Which layers a bisection tries, and in what order.
//!
//! 1. Half the predicted layer, which should work, and so shows how much an adapter can gain.
//! 2. The predicted layer.
//! 3. The middle of the bracket so far, but no further from the prediction than an eighth of the blocks.
//! 4. The middle of the bracket, unless its ends are neighbours.
//!
//! While no layer works, the search tries earlier layers instead.

use super::{Bracket, bracket};

/// The most layers that a search tries.
pub(super) const TRIES: usize = 4;

pub(super) struct Search {
    /// The predicted layer.
    pub start: usize,
    pub blocks: usize,
}

impl Search {
    /// The next layer to try, given each (layer, reach) so far in rising order of layer. `None` ends the search.
    pub fn next(&self, frozen: f64, tried: &[(usize, f64)]) -> Option<usize> {
        let Self { start, blocks } = *self;
        let is_new = |layer: &usize| tried.iter().all(|(other, _)| other != layer);
        if tried.len() >= TRIES {
            return None;
        }
        if let Some(layer) = [start / 2, start].into_iter().find(is_new) {
            return Some(layer);
        }
        let Some(Bracket { last_working, first_failing }) = bracket(frozen, tried).1 else {
            return [start / 4, 0, blocks / 4, blocks / 2].into_iter().find(is_new);
        };
        let middle = (last_working + first_failing.unwrap_or(blocks)) / 2;
        let step = ((blocks + 4) / 8).max(1);
        let near = middle.clamp(start.saturating_sub(step), start + step);
        let is_inside = last_working < near && near < first_failing.unwrap_or(blocks);
        let layer = if tried.len() == 2 && is_inside { near } else { middle };
        Some(layer).filter(is_new)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The layers tried, in rising order, where adapters work up to `last`.
    fn tried(start: usize, blocks: usize, last: Option<usize>) -> Vec<(usize, f64)> {
        let mut tried = Vec::new();
        while let Some(layer) = (Search { start, blocks }).next(1.2, &tried) {
            tried.push((layer, if Some(layer) <= last { 3.0 } else { 1.4 }));
            tried.sort_by_key(|&(layer, _)| layer);
        }
        tried
    }

    #[test]
    fn any_bracket_holds_the_true_layer_and_a_near_prediction_gives_a_narrow_one() {
        for blocks in 1..=64 {
            for (start, last) in (0..blocks).flat_map(|start| (0..blocks).map(move |last| (start, last))) {
                let tried = tried(start, blocks, Some(last));
                assert!(tried.len() <= TRIES && tried.iter().all(|&(layer, _)| layer < blocks));
                let Some(Bracket { last_working, first_failing }) = bracket(1.2, &tried).1 else {
                    panic!("none of {tried:?} works, though layers to {last} do");
                };
                let end = first_failing.unwrap_or(blocks);
                assert!((last_working..end).contains(&last), "{start} of {blocks}: {tried:?} for {last}");
                if start.abs_diff(last) < blocks / 8 && start >= blocks / 4 {
                    assert!(end - last_working <= blocks.div_ceil(16), "{start} of {blocks}: {tried:?} for {last}");
                }
            }
        }
    }

    #[test]
    fn it_does_not_go_back_under_a_layer_that_works() {
        assert_eq!(tried(0, 12, Some(7)).iter().map(|&(layer, _)| layer).collect::<Vec<_>>(), [0, 6, 7, 9]);
    }

    #[test]
    fn where_nothing_works_it_looks_down_to_the_embeddings() {
        let tried = tried(16, 30, None);
        assert_eq!(tried.iter().map(|&(layer, _)| layer).collect::<Vec<_>>(), [0, 4, 8, 16]);
        assert_eq!(bracket(1.2, &tried).1, None);
    }
}
