//! The lab's tasks. A sample depends only on the seed, its split and its index, so a resumed run sees the same data.

mod census;
mod chains;
mod defaults;
mod grammar;
mod hierarchy;
mod procedural;
mod text;

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use rayon::prelude::*;
use serde::{Deserialize, Serialize};
use strum::{EnumMessage, VariantArray};

use super::vocabulary::Vocabulary;
use crate::Result;
use crate::checkpoint::Tokenizer;
use crate::engine::Example;
use crate::error::{input, require, set_to, setting};
use crate::random::Random;
use crate::tasks::{Design, Order, Programs};
use hierarchy::{Condition, Hierarchy};
pub(crate) use text::Text;

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize, VariantArray, EnumMessage)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Kind {
    /// Follow a chain of variable assignments, written as Python, to its value
    Chains,
    /// Copy the input
    Identity,
    /// Remove duplicates from a list, keeping each symbol's first occurrence
    Set,
    /// Run pushes and pops, and list the stack from its top
    Stack,
    /// Well-nested brackets (a Dyck language)
    Dyck,
    /// Brackets that may cross
    ShuffleDyck,
    /// A random sequence, and then the same sequence again
    Copy,
    /// Random symbols, as a control
    Random,
    /// Predict the next rows of the cellular automaton rule 110, on a ring of cells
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
    /// Predict the next word of your own text, given with --text
    Text,
    /// The Random Hierarchy Model: predict the last token of strings from a random tree grammar
    Rhm,
}

/// One sample of a task, with any extra questions that are trained on with it.
pub(crate) struct Sample {
    /// The first example is the sample itself, and the only one scored. Any others share the start of its prompt.
    pub examples: Vec<Example>,
    /// How many tokens at the start of the first example's answer are trained on but not scored.
    pub unscored: usize,
}

/// The task that a checkpoint was last trained on, and for how long.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Origin {
    pub task: Kind,
    pub length: usize,
    pub symbols: usize,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub order: Option<Order>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub grammars: Option<usize>,
    /// Whether the grammars of `rhm` withheld some phrases from training.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub withhold: bool,
    pub seed: u64,
    /// The SHA-256 of the text, for the task `text`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub text: Option<String>,
    /// The digest of the run that wrote the checkpoint.
    pub run: Option<String>,
    pub step: usize,
}

/// What is trained on at one point of a curriculum.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Stage {
    pub length: usize,
    /// For `chains`: only this many of the names, and as many of the roots. For `rhm`: drills on this many symbols.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub words: Option<usize>,
}

impl Stage {
    pub(crate) fn of(length: usize) -> Self {
        Self { length, words: None }
    }
}

pub(crate) struct Curriculum {
    pub stages: Vec<Stage>,
    /// The token accuracy at which the next stage begins.
    pub accuracy: f64,
}

enum Source {
    Procedural,
    Chains(Box<Programs>),
    /// A text, with the words to train on and those that are held out.
    Text(Arc<Text>, [Range<usize>; 2]),
    Hierarchy(Hierarchy),
}

pub(crate) struct Task {
    pub kind: Kind,
    /// `docs/lab.md` says what `length` and `symbols` mean for each kind of task.
    pub length: usize,
    pub symbols: usize,
    pub vocabulary: Vocabulary,
    pub tokenizer: Arc<Tokenizer>,
    pub text_digest: Option<String>,
    seed: u64,
    source: Source,
}

impl Sample {
    /// A sample whose tokens are trained on and scored from position `start`.
    fn from(ids: Vec<u32>, start: usize) -> Self {
        Self { examples: vec![Example { prompt: ids[..start].to_vec(), answer: ids[start..].to_vec() }], unscored: 0 }
    }

    pub fn ids(&self) -> Vec<u32> {
        [&self.examples[0].prompt[..], &self.examples[0].answer].concat()
    }

    /// About how many tokens the model runs.
    pub fn tokens(&self) -> usize {
        self.examples[0].prompt.len() + self.examples[0].answer.len() + self.examples.len() - 1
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
        text: Option<Arc<Text>>,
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
        let length = length?;
        let symbols = symbols?;
        require!(
            text.is_some() == (kind == Kind::Text),
            "the task `text` needs {}, and no other task takes it",
            setting("text")
        );
        require!(
            length % 2 == 0 || ![Kind::Dyck, Kind::Copy].contains(&kind),
            "{} must be even for this task",
            setting("length")
        );
        require!(
            kind != Kind::Chains || length * symbols <= 52,
            "{symbols} chains of depth {length} need more than the 52 names"
        );
        let text_digest = text.as_ref().map(|text| text.digest.clone());
        let vocabulary = Vocabulary::new(match kind {
            Kind::Chains => commonest(&Vocabulary::split(&chains::text())?, usize::MAX),
            Kind::Text => text.iter().flat_map(|text| &text.words).take(symbols).cloned().collect(),
            _ => procedural::words(kind, length, symbols),
        });
        let tokenizer = Arc::new(Tokenizer::parse(&vocabulary.tokenizer())?);
        let source = match (kind, text) {
            (Kind::Chains, _) => Source::Chains(Box::new(Programs::new(
                &tokenizer,
                Design { chains: symbols, seed, ..Design::default() },
            ))),
            (_, Some(text)) => {
                let words = text.len();
                require!(
                    words >= 20 * length,
                    "{} has {words} words, and {} needs at least {}",
                    setting("text"),
                    set_to("length", length),
                    20 * length
                );
                let held_out = words / 10 * 9;
                Source::Text(text, [0..held_out, held_out..words])
            }
            (Kind::Rhm, _) => Source::Hierarchy(Hierarchy::new(length, symbols, seed)),
            _ => Source::Procedural,
        };
        Ok(Self { kind, length, symbols, vocabulary, tokenizer, text_digest, seed, source })
    }

    /// Keeps only the first `count` training words. The vocabulary and held-out part stay, so losses are comparable.
    pub fn keep_words(&mut self, count: usize) -> Result<()> {
        let Source::Text(_, [training, _]) = &mut self.source else {
            return Err(input!("{} is for the task `text`", setting("words")));
        };
        let least = self.length;
        let most = training.len();
        require!(
            (least..=most).contains(&count),
            "{} must be from {least} to the {most} words that are not held out",
            setting("words")
        );
        training.end = count;
        Ok(())
    }

    /// Sets the order of the programs' lines, if one is given. Only `chains` accepts one.
    pub fn in_order(mut self, order: Option<Order>) -> Result<Self> {
        match (&mut self.source, order) {
            (_, None) => {}
            (Source::Chains(programs), Some(order)) => programs.design.order = order,
            _ => return Err(input!("{} is for the task `chains`", setting("order"))),
        }
        Ok(self)
    }

    /// Sets the number of training grammars, and whether they withhold phrases. Only `rhm` accepts either.
    pub fn with_grammars(mut self, grammars: Option<usize>, withhold: bool) -> Result<Self> {
        if let Source::Hierarchy(hierarchy) = &mut self.source {
            hierarchy.grammars = grammars.unwrap_or(1).max(1);
            hierarchy.withholds = withhold;
        } else {
            require!(grammars.is_none(), "{} is for the task `rhm`", setting("grammars"));
            require!(!withhold, "{} is for the task `rhm`", setting("withhold"));
        }
        Ok(self)
    }

    /// Rebuilds the task that a checkpoint records.
    pub fn of(origin: &Origin, text: Option<Arc<Text>>) -> Result<Self> {
        let task = Self::new(origin.task, Some(origin.length), Some(origin.symbols), text, origin.seed)?;
        task.in_order(origin.order)?.with_grammars(origin.grammars, origin.withhold)
    }

    /// The same task, with the same grammar if it has one, and other samples.
    pub fn reseeded(self, seed: u64) -> Self {
        Self { seed, ..self }
    }

    /// The record of this task to store in a checkpoint.
    pub fn origin(&self, run: &str, step: usize) -> Origin {
        let Self { kind: task, length, symbols, seed, .. } = *self;
        let order = if let Source::Chains(programs) = &self.source { Some(programs.design.order) } else { None };
        let grammars = self.hierarchy().map(|hierarchy| hierarchy.grammars).filter(|&grammars| grammars > 1);
        Origin {
            task,
            length,
            symbols,
            order,
            grammars,
            withhold: self.hierarchy().is_some_and(|hierarchy| hierarchy.withholds),
            seed,
            text: self.text_digest.clone(),
            run: Some(run.into()),
            step,
        }
    }

    /// Whether a checkpoint's record is of this task's own grammars. `None` unless both are of `rhm`.
    pub fn has_grammars_of(&self, origin: &Origin) -> Option<bool> {
        let is_same = (origin.seed, origin.length, origin.symbols) == (self.seed, self.length, self.symbols);
        (self.kind == Kind::Rhm && origin.task == Kind::Rhm).then_some(is_same)
    }

    /// Refuses to withhold phrases from weights that may have been trained on them, as the checkpoint `name` records.
    pub fn require_unseen_by(&self, name: &str, origin: Option<&Origin>) -> Result<()> {
        let has_seen_all = origin.is_some_and(|origin| self.has_grammars_of(origin) == Some(true) && !origin.withhold);
        require!(
            !(has_seen_all && self.hierarchy().is_some_and(|hierarchy| hierarchy.withholds)),
            "{name} records this grammar with nothing withheld, so the phrases of {} would not be new to it; \
             make it with that too, or give another {} for another grammar",
            setting("withhold"),
            setting("seed")
        );
        Ok(())
    }

    fn hierarchy(&self) -> Option<&Hierarchy> {
        if let Source::Hierarchy(hierarchy) = &self.source { Some(hierarchy) } else { None }
    }

    pub fn is_read_by(&self, tokenizer: &Tokenizer) -> Result<bool> {
        Ok(self.tokenizer.to_json()? == tokenizer.to_json()?)
    }

    /// The token between a sample's pieces.
    pub fn separator(&self) -> Option<u32> {
        self.vocabulary.0.iter().position(|word| word == "SEP").filter(|_| self.kind != Kind::Text).map(|id| id as u32)
    }

    /// The context length that the task needs: at least its longest sample.
    pub fn context(&self) -> usize {
        match self.kind {
            Kind::Chains => 1024,
            Kind::Rhm => (hierarchy::DEMONSTRATIONS + 1) * ((2 << self.length) + 1),
            Kind::Dyck | Kind::ShuffleDyck | Kind::Copy | Kind::Random | Kind::Text => self.length,
            Kind::Eca => procedural::GENERATIONS * self.length,
            _ => 4 * self.length + 3,
        }
    }

    /// The stage of the full task, where every curriculum ends.
    pub fn whole(&self) -> Stage {
        Stage::of(self.length)
    }

    pub fn curriculum(&self) -> Curriculum {
        let (mut stages, accuracy) = match self.kind {
            Kind::Chains => (chains::stages(self.length), 0.9),
            Kind::Identity | Kind::Set | Kind::Stack => ((2..self.length).step_by(2).map(Stage::of).collect(), 0.99),
            Kind::Rhm => (self.hierarchy().map_or(Vec::new(), Hierarchy::stages), 0.75),
            _ => (Vec::new(), 1.0),
        };
        stages.push(self.whole());
        stages.dedup();
        Curriculum { stages, accuracy }
    }

    pub fn conditions(&self) -> Vec<&'static str> {
        let of_hierarchy = |hierarchy: &Hierarchy| hierarchy.conditions().iter().map(|own| own.name()).collect();
        self.hierarchy().map_or(vec!["test"], of_hierarchy)
    }

    pub fn training(&self, stage: Stage, index: usize) -> Result<Sample> {
        self.draw(None, stage, Random::new(self.seed, "lab training", &[index]))
    }

    /// A training batch. In `chains`, every fourth program may be shallower, so that lower depths are not forgotten.
    pub fn trainings(&self, stage: Stage, indices: Range<usize>) -> Result<Vec<Sample>> {
        let length = |index: usize| match self.kind {
            Kind::Chains if index.is_multiple_of(4) => 1 + index / 4 % stage.length,
            _ => stage.length,
        };
        indices.into_par_iter().map(|index| self.training(Stage { length: length(index), ..stage }, index)).collect()
    }

    pub fn tests(&self, condition: usize, count: usize) -> Result<Vec<Sample>> {
        let test =
            |index| self.draw(Some(condition), self.whole(), Random::new(self.seed, "lab test", &[condition, index]));
        (0..count).into_par_iter().map(test).collect()
    }

    /// Validation samples at any stage. They are drawn like the first condition's tests, but independently.
    pub fn validations(&self, stage: Stage, count: usize) -> Result<Vec<Sample>> {
        let draw = |index| self.draw(Some(0), stage, Random::new(self.seed, "lab validation", &[index]));
        (0..count).into_par_iter().map(draw).collect()
    }

    /// Test samples of `rhm` with exactly this many demonstrations. `None` for any other task, and for the
    /// conditions that are not tested so: training strings and deeper grammars.
    pub fn with_demonstrations(&self, condition: usize, demonstrations: usize, count: usize) -> Option<Vec<Sample>> {
        let hierarchy = self.hierarchy()?;
        if matches!(hierarchy.conditions()[condition], Condition::Training | Condition::DeeperGrammars) {
            return None;
        }
        let draw = |index| {
            let mut random = Random::new(self.seed, "lab demonstrations", &[condition, demonstrations, index]);
            hierarchy.draw(condition, Some(demonstrations), &mut random)
        };
        Some((0..count).into_par_iter().map(draw).collect())
    }

    fn draw(&self, condition: Option<usize>, stage: Stage, mut random: Random) -> Result<Sample> {
        let length = stage.length;
        Ok(match &self.source {
            Source::Procedural => procedural::draw(self.kind, length, self.symbols, &mut random),
            Source::Hierarchy(hierarchy) => match stage.words {
                Some(words) => hierarchy.drill(words, &mut random),
                None => hierarchy.draw(condition.unwrap_or(0), None, &mut random),
            },
            Source::Text(text, parts) => {
                let part = &parts[usize::from(condition.is_some())];
                Sample::from(text.window(part, length, self.symbols, &mut random), 1)
            }
            Source::Chains(programs) => {
                chains::draw(programs, &self.tokenizer, stage, condition.is_some(), &mut random)?
            }
        })
    }
}
