//! The commonest words of a text, counted exactly in a fixed amount of memory.
//!
//! A pass over the text counts the words of one alphabetical range. Whenever its table is full, it gives up the later
//! half of that range to the next pass. So a word that stays in a range has been counted from the start of the text.

use std::collections::HashMap;

use crate::Result;

/// The most bytes that a word takes beside its letters: in a hash table that is growing, and in the allocator.
pub(super) const BYTES_PER_WORD: usize = 128;

/// The counts of all words from `first` up to `end`, in the order of their bytes.
struct Counts {
    first: Box<str>,
    /// The first word that is left to the next pass, if any is.
    end: Option<Box<str>>,
    of_word: HashMap<Box<str>, u64>,
    bytes: usize,
}

impl Counts {
    fn starting_at(first: Box<str>) -> Self {
        Self { first, end: None, of_word: HashMap::new(), bytes: 0 }
    }

    fn add(&mut self, word: &str, room: usize) {
        if word < &*self.first || self.end.as_deref().is_some_and(|end| word >= end) {
            return;
        }
        if let Some(count) = self.of_word.get_mut(word) {
            *count += 1;
            return;
        }
        self.of_word.insert(word.into(), 1);
        self.bytes += bytes_for(word);
        while self.bytes > room && self.of_word.len() > 1 {
            self.halve();
        }
    }

    /// Leaves the later half of the words to the next pass.
    fn halve(&mut self) {
        let mut counted: Vec<_> = std::mem::take(&mut self.of_word).into_iter().collect();
        let half = counted.len() / 2;
        let (_, (median, _), _) = counted.select_nth_unstable(half);
        self.end = Some(median.clone());
        counted.truncate(half);
        self.bytes = counted.iter().map(|(word, _)| bytes_for(word)).sum();
        self.of_word = counted.into_iter().collect();
    }
}

fn bytes_for(word: &str) -> usize {
    word.len() + BYTES_PER_WORD
}

/// The `most` commonest words, most common first. Equal counts go by the words' bytes.
///
/// `pass` shows every word of the text to its argument. It is called once if the distinct words fit in `memory` bytes,
/// and otherwise as often as it takes.
pub(super) fn commonest(
    most: usize,
    memory: usize,
    mut pass: impl FnMut(&mut dyn FnMut(&str)) -> Result<()>,
) -> Result<Vec<String>> {
    let room = memory.saturating_sub(most * BYTES_PER_WORD);
    let mut leaders = Vec::new();
    let mut next = Some(Box::default());
    while let Some(first) = next {
        let mut counts = Counts::starting_at(first);
        pass(&mut |word| counts.add(word, room))?;
        next = counts.end;
        leaders.extend(counts.of_word);
        leaders.sort_unstable_by(|(word, count), (other, of_other)| of_other.cmp(count).then_with(|| word.cmp(other)));
        leaders.truncate(most);
        leaders.shrink_to_fit();
    }
    Ok(leaders.into_iter().map(|(word, _)| word.into()).collect())
}

#[cfg(test)]
mod tests {
    use std::cmp::Reverse;

    use super::*;
    use crate::random::Random;

    /// Words of unequal lengths and frequencies, with many ties.
    fn words(seed: u64) -> Vec<String> {
        let mut random = Random::new(seed, "census", &[]);
        let mut word = || {
            let among = 1 + random.below(120);
            let number = random.below(among);
            number.to_string().repeat(1 + number % 7)
        };
        (0..600).map(|_| word()).collect()
    }

    #[test]
    fn any_memory_gives_the_words_that_counting_each_in_turn_does() {
        for seed in 0..10 {
            let text = words(seed);
            let mut expected = text.clone();
            expected.sort_by_cached_key(|word| (Reverse(text.iter().filter(|&own| own == word).count()), word.clone()));
            expected.dedup();
            for (most, memory) in [(1, 0), (30, 5_000), (30, 12_000), (1_000, 130_000), (30, 1_000_000)] {
                let mut passes = 0;
                let found = commonest(most, memory, |show| {
                    passes += 1;
                    text.iter().for_each(|word| show(word));
                    Ok(())
                });
                assert_eq!(found.unwrap(), expected[..most.min(expected.len())], "seed {seed}, {memory} bytes");
                assert_eq!(passes == 1, memory == 1_000_000, "seed {seed}, {memory} bytes");
            }
        }
    }

    #[test]
    fn a_pass_holds_no_more_than_its_room() {
        let mut counts = Counts::starting_at(Box::default());
        for word in words(0) {
            counts.add(&word, 3_000);
            assert!(counts.of_word.keys().map(|word| bytes_for(word)).sum::<usize>() <= 3_000);
        }
    }
}
