//! The Random Hierarchy Model: at each level every symbol has a few rules, each a pair of symbols of the level below that
//! no other rule has. A row is strings of one grammar with `SEP` between them, and its last token is scored.
//!
//! A model trained on one grammar can memorise it, and has no use for a row's demonstrations (the strings before the
//! last). With many grammars, only the demonstrations tell it the rules.

use super::procedural::{SEP, symbol};
use super::{Sample, Stage};
use crate::random::Random;

const RULES: usize = 3;
pub(super) const DEMONSTRATIONS: usize = 40;
/// How many symbol pairs a [`Hierarchy::drill`] is made of, and then the most demonstrations in one.
const DRILL_PAIRS: usize = 6;
const DRILL_DEMONSTRATIONS: usize = 10;
pub(super) const CONDITIONS: [&str; 4] = ["training strings", "held-out strings", "new grammars", "deeper grammars"];

/// A grammar's rules, each a pair of child symbols, indexed as `[level from the top][symbol · RULES + rule]`.
#[derive(Clone)]
struct Grammar(Vec<Vec<[usize; 2]>>);

pub(super) struct Hierarchy {
    levels: usize,
    symbols: usize,
    seed: u64,
    /// The first of the training grammars.
    first: Grammar,
    /// The number of training grammars.
    pub grammars: usize,
}

impl Grammar {
    fn new(levels: usize, symbols: usize, random: &mut Random) -> Self {
        let level = |_| {
            let mut pairs: Vec<usize> = (0..symbols * symbols).collect();
            (0..symbols * RULES).map(|_| random.take(&mut pairs)).map(|pair| [pair / symbols, pair % symbols]).collect()
        };
        Self((0..levels).map(level).collect())
    }

    fn string(&self, random: &mut Random) -> Vec<usize> {
        self.0.iter().fold(vec![random.below(self.0[0].len() / RULES)], |above, rules| {
            above.into_iter().flat_map(|symbol| rules[symbol * RULES + random.below(RULES)]).collect()
        })
    }
}

/// A fifth of a grammar's strings are never trained on.
fn is_held_out(string: &[usize]) -> bool {
    Random::new(0, "held out", string).below(5) == 0
}

/// Joins strings into a sample, with `SEP` between them. Every token is trained on, and only the last is scored.
fn row(strings: impl Iterator<Item = Vec<usize>>) -> Sample {
    let mut ids: Vec<u32> = strings.flat_map(|string| string.into_iter().map(symbol).chain([SEP])).collect();
    ids.pop();
    Sample { unscored: ids.len() - 2, ..Sample::from(ids, 1) }
}

impl Hierarchy {
    pub fn new(levels: usize, symbols: usize, seed: u64) -> Self {
        let first = Grammar::new(levels, symbols, &mut Random::new(seed, "grammar", &[]));
        Self { levels, symbols, seed, first, grammars: 1 }
    }

    /// The training grammar with this number.
    fn grammar(&self, number: usize) -> Grammar {
        match number {
            0 => self.first.clone(),
            _ => Grammar::new(self.levels, self.symbols, &mut Random::new(self.seed, "grammar", &[number])),
        }
    }

    /// The curriculum's drills: looking a pair up in the row is learnt on a few symbols, and then transfers to all.
    pub fn stages(&self) -> Vec<Stage> {
        let words = [DRILL_PAIRS, self.symbols.min(16), self.symbols].into_iter().filter(|_| self.grammars > 1);
        words.map(|words| Stage { words: Some(words), ..Stage::of(self.levels) }).collect()
    }

    /// Draws a drill: a short row for practising lookup, with no grammar above its leaves. Its strings are made of a
    /// few pairs among the first `words` symbols, and no two pairs start with the same symbol.
    pub fn drill(&self, words: usize, random: &mut Random) -> Sample {
        let mut firsts: Vec<usize> = (0..words).collect();
        let pairs = [(); DRILL_PAIRS].map(|()| [random.take(&mut firsts), random.below(words)]);
        let demonstrations = 1 + random.below(DRILL_DEMONSTRATIONS);
        let string = |_| (0..1 << (self.levels - 1)).flat_map(|_| pairs[random.below(DRILL_PAIRS)]).collect();
        row((0..=demonstrations).map(string))
    }

    /// Draws a row. `condition` is an index into [`CONDITIONS`]. The number of demonstrations is random unless given.
    pub fn draw(&self, condition: usize, demonstrations: Option<usize>, random: &mut Random) -> Sample {
        let deeper = condition.checked_sub(2);
        let grammar = match deeper {
            Some(deeper) => Grammar::new(self.levels + deeper, self.symbols, random),
            None if self.grammars == 1 => self.grammar(0),
            None => self.grammar(random.below(self.grammars)),
        };
        let demonstrations = demonstrations.unwrap_or_else(|| 1 + random.below(DEMONSTRATIONS));
        row((0..=demonstrations).map(|number| {
            let is_wanted = |string: &Vec<usize>| {
                deeper.is_some() || is_held_out(string) == (condition == 1 && number == demonstrations)
            };
            let mut strings = std::iter::repeat_with(|| grammar.string(random));
            strings.find(is_wanted).unwrap_or_default()
        }))
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    /// Parses from the leaves up. No two rules share a pair, so there is at most one parse.
    fn parses(grammar: &Grammar, string: &[u32]) -> bool {
        let leaves: Vec<usize> = string.iter().map(|&id| (id - symbol(0)) as usize).collect();
        let root: Option<Vec<usize>> = grammar.0.iter().rev().try_fold(leaves, |below: Vec<usize>, rules| {
            below.chunks(2).map(|pair| rules.iter().position(|rule| rule == pair).map(|rule| rule / RULES)).collect()
        });
        root.is_some_and(|root| root.len() == 1)
    }

    #[test]
    fn strings_parse_under_their_own_grammar_and_held_out_ones_are_never_trained_on() {
        let hierarchy = Hierarchy::new(2, 8, 0);
        let grammar = hierarchy.grammar(0);
        assert!(grammar.0.iter().all(|rules| rules.iter().collect::<HashSet<_>>().len() == 8 * RULES));
        let [training, held_out, new, deeper] = [0, 1, 2, 3].map(|condition| {
            let rows =
                (0..200).map(|index| hierarchy.draw(condition, None, &mut Random::new(0, "test", &[index])).ids());
            rows.map(|row| row.split(|&id| id == SEP).map(<[u32]>::to_vec).collect::<Vec<_>>()).collect::<Vec<_>>()
        });
        let seen: HashSet<_> = training.iter().flatten().collect();
        assert!(training.iter().chain(&held_out).flatten().all(|string| parses(&grammar, string)));
        assert!(held_out.iter().all(|row| (2..=41).contains(&row.len()) && !seen.contains(&row[row.len() - 1])));
        assert!(new.iter().filter(|row| parses(&grammar, &row[0])).count() < 30);
        assert!(deeper.iter().flatten().all(|string| string.len() == 8));
    }

    #[test]
    fn a_row_keeps_to_one_of_the_grammars_and_all_of_them_are_used() {
        let hierarchy = Hierarchy { grammars: 3, ..Hierarchy::new(2, 8, 0) };
        let grammar_of = |index: usize| {
            let row = hierarchy.draw(0, Some(10), &mut Random::new(0, "test", &[index])).ids();
            assert_eq!(row.split(|&id| id == SEP).count(), 11);
            (0..3).find(|&number| row.split(|&id| id == SEP).all(|string| parses(&hierarchy.grammar(number), string)))
        };
        assert_eq!((0..30).map(grammar_of).collect::<HashSet<_>>(), [0, 1, 2].map(Some).into());
    }

    #[test]
    fn in_a_drill_the_first_of_a_pair_gives_the_second() {
        for index in 0..50 {
            let ids = Hierarchy::new(3, 32, 0).drill(8, &mut Random::new(0, "test", &[index])).ids();
            assert!(ids.split(|&id| id == SEP).all(|string| string.len() == 8) && ids.iter().all(|&id| id < symbol(8)));
            let pairs: HashSet<&[u32]> = ids.split(|&id| id == SEP).flat_map(|string| string.chunks(2)).collect();
            assert_eq!(pairs.iter().map(|pair| pair[0]).collect::<HashSet<_>>().len(), pairs.len());
        }
    }
}
