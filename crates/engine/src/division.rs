//! A model's blocks, divided among its cards. With one device there is one share, and nothing is ever copied.
//!
//! A card has consecutive stored blocks, with their norms, adapters and caches. The last also has the final norm and the
//! output head. The residual stream and its gradient are copied wherever two neighbouring layers are on different cards.

use std::ops::Range;

use candle_core::Tensor;

use super::backend::Backend;
use crate::Result;
use crate::checkpoint::Architecture;

pub(super) struct Division {
    /// Each card's stored blocks, and its kernels.
    cards: Vec<(Range<usize>, Box<dyn Backend>)>,
}

/// Each card's stored blocks, so that the cards' weights are about equal. With fewer blocks than cards, some are unused.
pub(super) fn shares(shape: &Architecture, cards: usize) -> Vec<Range<usize>> {
    let blocks = shape.stored_blocks();
    let others = cards.min(blocks).saturating_sub(1);
    let of_blocks: usize = (0..blocks).map(|block| shape.block_weights(block)).sum();
    let head_in_blocks = (shape.vocabulary * shape.width) as f64 * blocks as f64 / of_blocks as f64;
    let of_last = ((blocks as f64 + head_in_blocks) / (others + 1) as f64 - head_in_blocks).round();
    let of_others = blocks - (of_last as usize).max(1).min(blocks - others);
    let share = |card: usize| card * of_others / others..(card + 1) * of_others / others;
    (0..others).map(share).chain(std::iter::once(of_others..blocks)).collect()
}

impl Division {
    /// There must be at least one backend.
    pub fn new(shape: &Architecture, backends: Vec<Box<dyn Backend>>) -> Self {
        Self { cards: shares(shape, backends.len()).into_iter().zip(backends).collect() }
    }

    /// The number of the card that computes a layer, and that holds the stream entering it.
    pub fn card_at(&self, shape: &Architecture, layer: usize) -> usize {
        self.card_of(shape.schedule.get(layer).copied().unwrap_or(usize::MAX))
    }

    fn card_of(&self, block: usize) -> usize {
        self.cards.partition_point(|(blocks, _)| blocks.start <= block) - 1
    }

    pub fn at(&self, shape: &Architecture, layer: usize) -> &dyn Backend {
        &*self.cards[self.card_at(shape, layer)].1
    }

    pub fn of_block(&self, block: usize) -> &dyn Backend {
        &*self.cards[self.card_of(block)].1
    }

    /// The kernels of the card that has the output head.
    pub fn top(&self) -> &dyn Backend {
        &*self.cards[self.cards.len() - 1].1
    }

    /// The kernels of the card that a tensor is on, or if it is on none, those of the top.
    pub fn holding(&self, x: &Tensor) -> &dyn Backend {
        &*self.cards[self.card_holding(x)].1
    }

    fn card_holding(&self, x: &Tensor) -> usize {
        let top = self.cards.len() - 1;
        (0..top).find(|&card| self.cards[card].1.holds(x)).unwrap_or(top)
    }

    /// The sum of the squares of every number in some f32 tensors, each of which is summed on its own card.
    pub fn sum_of_squares<'a>(&self, tensors: impl Iterator<Item = &'a Tensor>) -> Result<f64> {
        let mut by_card = vec![Vec::new(); self.cards.len()];
        tensors.for_each(|tensor| by_card[self.card_holding(tensor)].push(tensor));
        self.cards.iter().zip(by_card).map(|((_, backend), own)| backend.sum_of_squares(&own)).sum()
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn every_block_has_one_card_and_no_card_has_much_more_than_another() {
        for (blocks, cards) in (1..40).flat_map(|blocks| (1..9).map(move |cards| (blocks, cards))) {
            let config = json!({ "model_type": "llama", "num_hidden_layers": blocks, "vocab_size": 128_256 });
            let shape = Architecture::from_config(&config).unwrap();
            let shares = shares(&shape, cards);
            assert!(shares.len() == cards.min(blocks) && shares.iter().all(|share| !share.is_empty()));
            assert!(shares.iter().cloned().flatten().eq(0..blocks));

            let (block, head) = (shape.block_weights(0), shape.vocabulary * shape.width);
            let load = |share: &Range<usize>| share.len() * block + if share.end == blocks { head } else { 0 };
            let even = (blocks * block + head) / shares.len();
            assert!(shares.iter().all(|share| load(share) <= (even + 2 * block).max(head + block)), "{shares:?}");
        }
    }
}
