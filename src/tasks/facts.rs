//! Fact chains: statements about invented works, people, organisations and places, and a question that nests them.
//!
//! A fact is a [`Line`] with a relation: "The `relation` of `name` is `value`". So the entity that the question names
//! is a chain's last name, its answer is the root, and the depth is the number of hops. Every name is one token.

use std::sync::LazyLock;

use serde::Deserialize;

use super::format::Filled;
use super::{Design, Line};
use crate::Result;
use crate::checkpoint::Tokenizer;
use crate::error::{require, setting};
use crate::random::Random;

#[derive(Deserialize, Default)]
struct Wording {
    header: String,
    works: String,
    people: String,
    organisations: String,
    places: String,
}

static WORDING: LazyLock<Wording> =
    LazyLock::new(|| toml::from_str(include_str!("../../prompts/facts.toml")).unwrap_or_default());

#[derive(Debug, Clone, Copy, PartialEq)]
enum Entity {
    Work,
    Person,
    Organisation,
    Place,
}

use Entity::*;

const ENTITIES: [Entity; 4] = [Work, Person, Organisation, Place];

struct Relation {
    from: Entity,
    name: &'static str,
    to: Entity,
}

const RELATIONS: [Relation; 10] = [
    Relation { from: Work, name: "director", to: Person },
    Relation { from: Work, name: "author", to: Person },
    Relation { from: Person, name: "spouse", to: Person },
    Relation { from: Person, name: "teacher", to: Person },
    Relation { from: Person, name: "birthplace", to: Place },
    Relation { from: Person, name: "employer", to: Organisation },
    Relation { from: Organisation, name: "founder", to: Person },
    Relation { from: Organisation, name: "headquarters", to: Place },
    Relation { from: Place, name: "province", to: Place },
    Relation { from: Place, name: "mayor", to: Person },
];

/// The names of each kind of entity that are single tokens. The user's own serve for every kind.
#[derive(Debug, Clone)]
pub(super) struct Names([Vec<String>; 4]);

impl Names {
    pub fn new(tokenizer: &Tokenizer, own: Option<&[String]>) -> Self {
        let Wording { works, people, organisations, places, .. } = &*WORDING;
        Self([works, people, organisations, places].map(|ours| {
            let mut names = own.map_or_else(|| ours.split_whitespace().map(String::from).collect(), <[_]>::to_vec);
            names.retain(|name| tokenizer.is_one_token(":", &format!(" {name}")));
            names
        }))
    }

    /// The names that could be a line's value, given its relation.
    pub fn values_of(&self, line: &Line) -> Option<&[String]> {
        let relation = RELATIONS.iter().find(|relation| line.relation.as_deref() == Some(relation.name))?;
        Some(&self.0[relation.to as usize])
    }

    /// Chains that follow the same relations through different entities, one chain after another and each from level 1.
    pub fn draw(&self, &Design { chains, .. }: &Design, hops: usize, random: &mut Random) -> Result<Vec<Line>> {
        self.check_enough(chains, hops)?;
        let start = ENTITIES[random.below(ENTITIES.len())];
        let mut path: Vec<&Relation> = Vec::new();
        for _ in 0..hops {
            let here = path.last().map_or(start, |relation| relation.to);
            path.push(random.take(&mut RELATIONS.iter().filter(|relation| relation.from == here).collect()));
        }

        let mut unused = self.0.clone();
        let mut fresh = |entity: Entity| {
            let name = random.take(&mut unused[entity as usize]);
            unused.iter_mut().for_each(|names| names.retain(|other| *other != name));
            name
        };
        let mut lines = Vec::new();
        for chain in 0..chains {
            let mut value = fresh(path[hops - 1].to);
            for (relation, level) in path.iter().rev().zip(1..) {
                let name = fresh(relation.from);
                lines.push(Line { name: name.clone(), value, chain, level, relation: Some(relation.name.into()) });
                value = name;
            }
        }
        Ok(lines)
    }

    /// Checks for enough names in the worst case: a chain of all people, all places, or alternating organisations.
    fn check_enough(&self, chains: usize, hops: usize) -> Result<()> {
        let entities = hops.saturating_add(1);
        let most = [("works", 1), ("people", entities), ("organisations", entities.div_ceil(2)), ("places", entities)];
        for ((kind, in_a_chain), names) in most.into_iter().zip(&self.0) {
            let needed = chains.saturating_mul(in_a_chain);
            require!(
                needed <= names.len(),
                "{chains} chains of {hops} hops may need {needed} names of {kind}, but only {} are single tokens for this \
                 model; {} gives others",
                names.len(),
                setting("roots")
            );
        }
        Ok(())
    }
}

/// The header of a prompt about facts: an instruction, and one solved example.
pub(super) fn header() -> &'static str {
    &WORDING.header
}

pub(super) fn statement(relation: &str, Line { name, value, .. }: &Line) -> Filled {
    let mut filled = Filled::default();
    let relation = filled.write("The ", relation);
    filled.relations.push(relation);
    filled.name = filled.write(" of ", name);
    filled.value = filled.write(" is ", value);
    filled.text += ".\n";
    filled
}

/// The nested question about the entity `query`. `None` if the lines are not facts.
pub(super) fn question(lines: &[Line], query: &str) -> Option<Filled> {
    let chain = lines.iter().find(|line| line.name == query)?.chain;
    let mut path: Vec<&Line> = lines.iter().filter(|line| line.chain == chain).collect();
    path.sort_by_key(|line| line.level);
    let mut filled = Filled { text: "Question: Who or what is".into(), ..Filled::default() };
    for line in path {
        let relation = filled.write(" the ", line.relation.as_ref()?);
        filled.relations.push(relation);
        filled.text += " of";
    }
    filled.name = filled.write(" ", query);
    filled.text += "?\nAnswer:";
    Some(filled)
}
