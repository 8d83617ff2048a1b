//! The tasks. A sample depends only on the seed, its stream and its number, so a resumed run sees what an unbroken one does.

mod hierarchy;
mod procedural;

use std::collections::HashMap;
use std::sync::Arc;

use serde::Serialize;

use super::vocabulary::Vocabulary;
use crate::Result;
use crate::checkpoint::Tokenizer;
use crate::engine::Example;
use crate::error::require;
use crate::programs::{Design, Format, Programs, spaced};
use crate::random::Random;
use hierarchy::Hierarchy;

#[derive(Debug, Clone, Copy, PartialEq, Serialize, clap::ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum Kind {
    /// Reference chains, in the python format
    Chains,
    /// Copy the input
    Identity,
    /// Keep each symbol's first occurrence
    Set,
    /// Run pushes and pops, and list the stack from its top
    Stack,
    /// Well-nested brackets
    Dyck,
    /// Brackets that may cross
    ShuffleDyck,
    /// A random word, twice
    Copy,
    /// Random symbols, as a control
    Random,
    /// Rule 110 on a ring
    Eca,
    /// Look up a key's value
    Haystack,
    /// Add two numbers
    Addition,
    /// Add two numbers, least significant digit first
    ReversedAddition,
    /// Multiply two numbers
    Multiplication,
    /// Sort a list
    Sorting,
    /// The next word of your own text
    Text,
    /// The Random Hierarchy Model
    Rhm,
}

/// What one draw gives to train on.
pub(crate) struct Sample {
    /// The first is the sample itself, and is the one that is scored. Any others share its prompt's start.
    pub examples: Vec<Example>,
    /// How many tokens at the start of its answer are trained on but not scored.
    pub unscored: usize,
}

pub(crate) struct Curriculum {
    pub start: usize,
    pub step: usize,
    /// The length grows at this accuracy.
    pub accuracy: f64,
}

enum Source {
    Procedural,
    Chains(Box<Programs>),
    Text(Vec<u32>),
    Hierarchy(Hierarchy),
}

pub(crate) struct Task {
    pub kind: Kind,
    /// What these two mean for each kind is in `docs/lab.md`.
    pub length: usize,
    pub symbols: usize,
    pub vocabulary: Vocabulary,
    pub tokenizer: Arc<Tokenizer>,
    seed: u64,
    source: Source,
}

impl Kind {
    /// The length and the symbols: each as its default, its least and its most.
    fn sizes(self) -> [[usize; 3]; 2] {
        match self {
            Self::Chains => [[6, 1, 26], [2, 2, 8]],
            Self::Identity | Self::Set | Self::Stack => [[20, 2, 1000], [10, 2, 10_000]],
            Self::Dyck | Self::ShuffleDyck => [[128, 2, 4096], [64, 1, 5000]],
            Self::Copy | Self::Random => [[128, 2, 4096], [64, 2, 10_000]],
            Self::Eca => [[20, 3, 500], [2, 2, 2]],
            Self::Haystack => [[30, 1, 1000], [127, 2, 10_000]],
            Self::Addition | Self::Multiplication => [[5, 1, 18], [10, 10, 10]],
            Self::ReversedAddition => [[10, 1, 18], [10, 10, 10]],
            Self::Sorting => [[10, 2, 1000], [100, 2, 10_000]],
            Self::Text => [[128, 2, 4096], [4000, 2, 100_000]],
            Self::Rhm => [[3, 2, 5], [32, 8, 256]],
        }
    }
}

impl Sample {
    /// Trained on and scored from position `start`.
    fn from(ids: Vec<u32>, start: usize) -> Self {
        Self { examples: vec![Example { prompt: ids[..start].to_vec(), answer: ids[start..].to_vec() }], unscored: 0 }
    }

    pub fn ids(&self) -> Vec<u32> {
        [&self.examples[0].prompt[..], &self.examples[0].answer].concat()
    }

    /// About how many tokens the model runs.
    pub fn tokens(&self) -> usize {
        self.examples[0].prompt.len() + self.examples[0].answer.len() + 4 * (self.examples.len() - 1)
    }
}

/// The commonest words of a text, most common first.
fn commonest(words: &[&str], count: usize) -> Vec<String> {
    let mut counts = HashMap::<&str, usize>::new();
    words.iter().filter(|&&word| word != "UNK").for_each(|word| *counts.entry(word).or_default() += 1);
    let mut ranked: Vec<_> = counts.into_iter().collect();
    ranked.sort_by_key(|&(word, count)| (std::cmp::Reverse(count), word));
    ranked.into_iter().take(count).map(|(word, _)| word.into()).collect()
}

impl Task {
    pub fn new(
        kind: Kind,
        length: Option<usize>,
        symbols: Option<usize>,
        text: Option<&str>,
        seed: u64,
    ) -> Result<Self> {
        let [length, symbols] = [(0, "length", length), (1, "symbols", symbols)].map(|(which, flag, given)| {
            let [default, least, most] = kind.sizes()[which];
            require!(least < most || given.is_none_or(|given| given == default), "this task takes no --{flag}");
            require!(
                (least..=most).contains(&given.unwrap_or(default)),
                "--{flag} must be from {least} to {most} for this task"
            );
            Ok(given.unwrap_or(default))
        });
        let (length, symbols) = (length?, symbols?);
        require!(text.is_some() == (kind == Kind::Text), "the task `text` needs --text, and no other task takes it");
        require!(length % 2 == 0 || ![Kind::Dyck, Kind::Copy].contains(&kind), "--length must be even for this task");
        require!(
            kind != Kind::Chains || length * symbols <= 52,
            "{symbols} chains of depth {length} need more than the 52 names"
        );
        let text = text.map(|text| text.replace('\n', " ")).unwrap_or_default();
        let vocabulary = Vocabulary::new(match kind {
            Kind::Chains => {
                let letters: String = ('A'..='Z').chain('a'..='z').flat_map(|letter| [letter, ' ']).collect();
                commonest(
                    &Vocabulary::split(&format!(
                        "{} {letters} {}",
                        Format::default().wording(),
                        crate::programs::ROOTS
                    ))?,
                    usize::MAX,
                )
            }
            Kind::Text => commonest(&Vocabulary::split(&text)?, symbols),
            _ => procedural::words(kind, length, symbols),
        });
        let tokenizer = Arc::new(Tokenizer::parse(&vocabulary.tokenizer())?);
        let source = match kind {
            Kind::Chains => Source::Chains(Box::new(Programs::new(
                &tokenizer,
                Design { chains: symbols, seed, ..Design::default() },
            ))),
            Kind::Text => {
                let ids = tokenizer.ids(&text)?;
                require!(
                    ids.len() >= 20 * length,
                    "--text has {} words, and --length {length} needs at least {}",
                    ids.len(),
                    20 * length
                );
                Source::Text(ids)
            }
            Kind::Rhm => Source::Hierarchy(Hierarchy::new(length, symbols, seed)),
            _ => Source::Procedural,
        };
        Ok(Self { kind, length, symbols, vocabulary, tokenizer, seed, source })
    }

    /// At least the longest sample.
    pub fn context(&self) -> usize {
        match self.kind {
            Kind::Chains => 1024,
            Kind::Rhm => (hierarchy::DEMONSTRATIONS + 1) * ((2 << self.length) + 1),
            Kind::Dyck | Kind::ShuffleDyck | Kind::Copy | Kind::Random | Kind::Text => self.length,
            Kind::Eca => procedural::GENERATIONS * self.length,
            _ => 4 * self.length + 3,
        }
    }

    pub fn curriculum(&self) -> Option<Curriculum> {
        match self.kind {
            Kind::Chains => Some(Curriculum { start: 1, step: 1, accuracy: 0.9 }),
            Kind::Identity | Kind::Set | Kind::Stack => Some(Curriculum { start: 2, step: 2, accuracy: 0.99 }),
            _ => None,
        }
    }

    pub fn conditions(&self) -> &'static [&'static str] {
        if self.kind == Kind::Rhm { &hierarchy::CONDITIONS } else { &["test"] }
    }

    pub fn training(&self, length: usize, index: usize) -> Result<Sample> {
        self.draw(None, length, Random::new(self.seed, "lab training", &[index]))
    }

    pub fn test(&self, condition: usize, index: usize) -> Result<Sample> {
        self.draw(Some(condition), self.length, Random::new(self.seed, "lab test", &[condition, index]))
    }

    fn draw(&self, condition: Option<usize>, length: usize, mut random: Random) -> Result<Sample> {
        Ok(match &self.source {
            Source::Procedural => procedural::draw(self.kind, length, self.symbols, &mut random),
            Source::Hierarchy(hierarchy) => hierarchy.draw(condition.unwrap_or(0), &mut random),
            Source::Text(ids) => {
                let (training, held_out) = ids.split_at(ids.len() / 10 * 9);
                let part = if condition.is_some() { held_out } else { training };
                Sample::from(part[random.below(part.len() - length + 1)..][..length].to_vec(), 1)
            }
            // One answer for a whole program teaches too little, so training asks for every name in it.
            Source::Chains(programs) => {
                let program = programs.with_letters(length, &mut random)?;
                let others = program
                    .lines
                    .iter()
                    .filter(|line| condition.is_none() && Some(&line.name) != program.query.as_ref());
                let (mut ids, asked) =
                    (self.tokenizer.ids(&program.prompt)?, program.query.clone().unwrap_or_default());
                let word = |word: &str| self.tokenizer.ids(&spaced(word));
                let (mut examples, name) =
                    (vec![Example { prompt: ids.clone(), answer: word(&program.answer)? }], word(&asked)?);
                let place = ids.iter().rposition(|id| name.contains(id)).unwrap_or(0);
                for line in others {
                    ids[place] = word(&line.name)?[0];
                    examples.push(Example { prompt: ids.clone(), answer: word(&program.candidates[line.chain])? });
                }
                Sample { examples, unscored: 0 }
            }
        })
    }
}
