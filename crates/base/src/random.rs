//! Random numbers that are the same on every platform and in every release.
//!
//! Each draw has a stream of its own, keyed by the seed, a purpose and some counters. So asking for more of one thing
//! never changes another, and a resumed run needs no saved generator.

use rand_chacha::ChaCha8Rng;
use rand_chacha::rand_core::{RngCore, SeedableRng};
use sha2::{Digest, Sha256};

pub struct Random(ChaCha8Rng);

impl Random {
    pub fn new(seed: u64, purpose: &str, counters: &[usize]) -> Self {
        let mut key = Sha256::new();
        key.update(seed.to_le_bytes());
        key.update(purpose);
        for &counter in counters {
            key.update((counter as u64).to_le_bytes());
        }
        Self(ChaCha8Rng::from_seed(key.finalize().into()))
    }

    /// A uniform integer in `0..bound`, with a bias under 2⁻³².
    pub fn below(&mut self, bound: usize) -> usize {
        ((u128::from(self.0.next_u64()) * bound as u128) >> 64) as usize
    }

    /// A uniform number in [0, 1).
    pub fn unit(&mut self) -> f64 {
        (self.0.next_u64() >> 11) as f64 / (1u64 << 53) as f64
    }

    /// A standard normal number, by the Box-Muller transform.
    pub fn normal(&mut self) -> f64 {
        (-2.0 * (1.0 - self.unit()).ln()).sqrt() * (std::f64::consts::TAU * self.unit()).cos()
    }

    pub fn shuffle<T>(&mut self, items: &mut [T]) {
        for last in (1..items.len()).rev() {
            items.swap(last, self.below(last + 1));
        }
    }

    /// Removes a uniformly chosen item from a pool that is not empty.
    pub fn take<T>(&mut self, pool: &mut Vec<T>) -> T {
        pool.swap_remove(self.below(pool.len()))
    }
}
