//! Which examples a probe is fitted on, and which it is scored on.
//!
//! A *unit* is a set of examples that share a group or a prompt. It stays on one side, since a probe could otherwise score
//! by remembering it. Units are taken in a seeded order, and held out for as long as that brings each class nearer to
//! having a quarter of its examples held out.

use std::collections::{BTreeMap, HashMap};
use std::hash::Hash;

use crate::random::Random;
use crate::tasks::labels::Labelled;

/// The units on each side of the split. A unit is a list of indices of examples.
pub(super) struct Split {
    pub fitted: Vec<Vec<usize>>,
    pub held_out: Vec<Vec<usize>>,
}

/// Groups the examples into units, in the order of each unit's first example.
pub(super) fn units(examples: &[Labelled]) -> Vec<Vec<usize>> {
    connected(examples.iter().map(|own| Shared::of([own.prompt.key()], own.group.as_deref())).collect())
}

/// What puts two rows in one unit.
#[derive(PartialEq, Eq, Hash)]
pub(crate) enum Shared<'a, P> {
    Prompt(P),
    Group(&'a str),
}

impl<'a, P> Shared<'a, P> {
    pub fn of(prompts: impl IntoIterator<Item = P>, group: Option<&'a str>) -> Vec<Self> {
        prompts.into_iter().map(Self::Prompt).chain(group.map(Self::Group)).collect()
    }
}

/// Groups items that share a key, directly or through others, in the order of each group's first item.
pub(crate) fn connected<K: Hash + Eq>(keys: Vec<Vec<K>>) -> Vec<Vec<usize>> {
    // Each item points to an earlier one of its group, or to itself.
    let count = keys.len();
    let mut earlier: Vec<usize> = (0..count).collect();
    let first_of = |earlier: &mut [usize], mut index: usize| {
        while earlier[index] != index {
            earlier[index] = earlier[earlier[index]];
            index = earlier[index];
        }
        index
    };
    let mut first_with = HashMap::new();
    for (index, keys) in keys.into_iter().enumerate() {
        let sharers = keys.into_iter().map(|key| *first_with.entry(key).or_insert(index)).chain([index]);
        let firsts: Vec<usize> = sharers.map(|member| first_of(&mut earlier, member)).collect();
        let least = firsts.iter().copied().fold(index, usize::min);
        firsts.into_iter().for_each(|first| earlier[first] = least);
    }
    let mut units = BTreeMap::<usize, Vec<usize>>::new();
    (0..count).for_each(|index| units.entry(first_of(&mut earlier, index)).or_default().push(index));
    units.into_values().collect()
}

/// Splits the units. `classes` has each example's class; numeric labels all count as one class.
pub(super) fn split(mut units: Vec<Vec<usize>>, classes: &[usize], seed: u64) -> Split {
    Random::new(seed, "split", &[]).shuffle(&mut units);
    let counts = |members: &mut dyn Iterator<Item = usize>| {
        let mut counts = BTreeMap::<usize, i64>::new();
        members.for_each(|index| *counts.entry(classes[index]).or_default() += 1);
        counts
    };
    let mut left_to_fit = counts(&mut (0..classes.len()));
    let mut wanted: BTreeMap<usize, i64> = left_to_fit.iter().map(|(&class, count)| (class, (count + 2) / 4)).collect();
    let mut split = Split { fitted: Vec::new(), held_out: Vec::new() };
    for unit in units {
        let own = counts(&mut unit.iter().copied());
        let gain: i64 = own.iter().map(|(class, count)| wanted[class].pow(2) - (wanted[class] - count).pow(2)).sum();
        let leaves_every_class = own.iter().all(|(class, count)| left_to_fit[class] > *count);
        // With a few large groups, the first may overshoot a quarter.
        if leaves_every_class && (gain > 0 || split.held_out.is_empty()) {
            for (class, count) in own {
                wanted.entry(class).and_modify(|wanted| *wanted -= count);
                left_to_fit.entry(class).and_modify(|left| *left -= count);
            }
            split.held_out.push(unit);
        } else {
            split.fitted.push(unit);
        }
    }
    split
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: proptest::test_runner::RngSeed::Fixed(0), ..Default::default() })]

        #[test]
        fn no_group_or_prompt_is_on_both_sides_and_every_class_is_fitted(
            rows in prop::collection::vec((0..60usize, 0..25usize, 0..3usize), 1..40),
            seed in 0..9u64,
        ) {
            let example = |(prompt, group, _): &(usize, usize, usize)| {
                Labelled { prompt: prompt.to_string().as_str().into(), label: String::new(), value: None, group: Some(group.to_string()) }
            };
            let classes: Vec<usize> = rows.iter().map(|row| row.2).collect();
            let Split { fitted, held_out } = split(units(&rows.iter().map(example).collect::<Vec<_>>()), &classes, seed);
            let (fitted, held_out) = (fitted.concat(), held_out.concat());
            prop_assert_eq!(fitted.len() + held_out.len(), rows.len());
            for &tested in &held_out {
                prop_assert!(fitted.iter().all(|&other| rows[other].0 != rows[tested].0 && rows[other].1 != rows[tested].1));
                prop_assert!(fitted.iter().any(|&other| classes[other] == classes[tested]));
            }
        }

        #[test]
        fn classes_of_one_size_are_held_out_alike(size in 2..40usize, count in 2..5usize, seed in 0..9u64) {
            let classes: Vec<usize> = (0..size * count).map(|index| index / size).collect();
            let held_out = split((0..classes.len()).map(|index| vec![index]).collect(), &classes, seed).held_out.concat();
            for class in 0..count {
                let found = held_out.iter().filter(|&&index| classes[index] == class).count();
                prop_assert_eq!(found, (size as f64 / 4.0).round() as usize);
            }
        }
    }
}
