//! Dropout, where GPT-2 has it: on layer 0, on the attention weights, and on what each sublayer adds to the stream.
//!
//! A number is zeroed with the chance `rate`, and is otherwise divided by `1 − rate`. No mask is stored. Each draw is a
//! hash of the seed, the row's tokens so far, the site and the number's place in the row. So the backward pass finds the
//! same mask again, as does every kernel set, however the batch is divided. Samples that begin alike share their rows as
//! far as they agree, and those rows' masks with them.

use super::{Batch, Site};

#[derive(Clone, Copy)]
pub struct Dropout {
    /// The chance that a number is zeroed: at least 0, and under 1.
    pub rate: f64,
    /// The seed of the masks. Each training step needs a different one.
    pub seed: u32,
}

/// The dropout mask of one tensor. `Mask` in common.cuh mirrors it.
pub struct Mask {
    /// A hash key for each row, from which the row's random draws are derived.
    pub keys: Vec<u32>,
    /// A number is dropped if its draw is under this.
    pub threshold: u32,
    /// The factor by which the kept numbers are scaled.
    pub scale: f32,
}

/// A batch's dropout, with a hash key for each of its rows.
pub(super) struct Masks {
    rate: f64,
    keys: Vec<u32>,
}

/// Hashes a key and an index to a new key or a random draw: a step of a Weyl sequence, then MurmurHash3's finaliser.
#[inline(always)]
pub(super) fn derive(key: u32, index: u32) -> u32 {
    let mut x = key.wrapping_add(index.wrapping_add(1).wrapping_mul(0x9e37_79b9));
    x = (x ^ (x >> 16)).wrapping_mul(0x85eb_ca6b);
    x = (x ^ (x >> 13)).wrapping_mul(0xc2b2_ae35);
    x ^ (x >> 16)
}

impl Mask {
    pub(super) fn new(rate: f64, keys: Vec<u32>) -> Self {
        Self { keys, threshold: (rate * 2f64.powi(32)) as u32, scale: (1.0 - rate).recip() as f32 }
    }

    /// The mask's factor for one number. In an activation, `key` is its row's and `index` its column. In attention,
    /// `key` is [`Mask::of_head`], and `index` is how many positions back the weight looks.
    #[inline(always)]
    pub(super) fn factor(&self, key: u32, index: usize) -> f32 {
        if derive(key, index as u32) < self.threshold { 0.0 } else { self.scale }
    }

    pub(super) fn of_head(&self, query: usize, head: usize) -> u32 {
        derive(self.keys[query], head as u32)
    }
}

impl Masks {
    pub fn of(batch: &Batch) -> Option<Self> {
        let Dropout { rate, seed } = batch.dropout?;
        let mut keys: Vec<u32> = Vec::with_capacity(batch.rows.len());
        for row in &batch.rows {
            let so_far = keys.get(row.parent as usize).copied().unwrap_or(seed);
            keys.push(derive(so_far, row.token));
        }
        Some(Self { rate, keys })
    }

    /// The mask at `site` for some rows of the batch. `None` at a site that has no dropout.
    pub fn at(&self, site: Site, rows: &[u32]) -> Option<Mask> {
        let number = match site {
            Site::Resid(0) => 0,
            Site::Pattern(layer) => 3 * layer + 1,
            Site::Attn(layer) => 3 * layer + 2,
            Site::Mlp(layer) => 3 * layer + 3,
            _ => return None,
        };
        // Sites' indices count down from `u32::MAX`, so that none equals a token id.
        let index = u32::MAX - number as u32;
        Some(Mask::new(self.rate, rows.iter().map(|&row| derive(self.keys[row as usize], index)).collect()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_are_dropped_at_the_rate_and_independently_and_keep_their_mean() {
        for rate in [0.1, 0.5] {
            let mask = Mask::new(rate, (0..1000).map(|token| derive(7, token)).collect());
            let factors: Vec<f32> =
                (0..200_000).map(|place| mask.factor(mask.keys[place / 200], place % 200)).collect();
            let dropped: Vec<bool> = factors.iter().map(|&factor| factor == 0.0).collect();
            let four_errors = |chance: f64| 4.0 * (chance * (1.0 - chance) / 2e5).sqrt();
            assert!((crate::mean(dropped.iter().copied()) - rate).abs() < four_errors(rate));
            assert!((crate::mean(factors) - 1.0).abs() < four_errors(rate) / (1.0 - rate));
            // The gaps reach nearby columns of the same row, and of the next row.
            for gap in [1, 2, 16, 199, 200, 201] {
                let both = crate::mean(dropped.iter().zip(&dropped[gap..]).map(|(a, b)| a & b));
                assert!((both - rate * rate).abs() < 1.5 * four_errors(rate * rate), "{gap} apart: {both}");
            }
        }
    }
}
