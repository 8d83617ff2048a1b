//! Where is a root or a pointer held, layer by layer?
//!
//! The stream is restored at every token of the queried chain, of the chain that a changed pointer leads into, and of the
//! query. Positions differ from program to program, so effects are averaged by role.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::pairs::{Candidate, Supply, arrives, leaves, settle};
use super::{Keep, Subject};
use crate::Result;
use crate::programs::{Change, Pair, Programs};

/// What to trace. The default is the pointer at level 2, on the cutoff's programs.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct Settings {
    /// The token that differs between the prompts of a pair.
    pub change: Change,
    /// The programs' depth.
    pub depth: usize,
    /// The number of pairs.
    pub n: usize,
    /// Which pairs count.
    pub keep: Keep,
}

impl Default for Settings {
    fn default() -> Self {
        let super::cutoff::Settings { depth, n, keep } = Default::default();
        Self { change: Change::Pointer(2), depth, n, keep }
    }
}

/// The result of [`run`].
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Outcome {
    /// The rule as applied: never `auto`.
    pub keep: Keep,
    /// How many pairs were looked at.
    pub tried: usize,
    /// The first layer at which the changed token holds less than half the effect.
    pub leaves: Option<usize>,
    /// The first layer at which the last token holds half the effect or more.
    pub arrives: Option<usize>,
    /// The mean effects: level by level, and then the query.
    pub roles: Vec<Role>,
    /// The evidence.
    pub pairs: Vec<Traced>,
}

/// The part of a program that a token is in.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Part {
    /// The chain that the query asks about.
    Queried,
    /// The chain that the changed pointer leads into.
    Other,
    /// The query.
    Query,
}

/// The tokens that play one role in their programs.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Role {
    /// The chain, or the query.
    pub part: Part,
    /// The line's level; `None` in the query.
    pub level: Option<usize>,
    /// `name`, `root`, `pointer`, or the format's own text.
    pub token: String,
    /// Whether this is the token that was changed.
    pub changed: bool,
    /// How many pairs have such a token. Some may not, where a tokenizer merges it with a name.
    pub n: usize,
    /// The mean effect at layers 0 to N, weighted under `all`.
    pub effect: Vec<f64>,
}

/// A pair with its effects.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Traced {
    /// The pair.
    #[serde(flatten)]
    pub pair: Pair,
    /// The position of the changed token.
    pub position: usize,
    /// The clean margin less the corrupt one.
    pub change: f32,
    /// `[layer][position]`, with `None` outside the two chains and the query.
    pub effect: Vec<Vec<Option<f32>>>,
}

/// Sorts as roles are shown: the level, with the query last; the part; and the place in the line.
type Key = (usize, Part, usize);

/// Each traced position, with its role and the word that it is, if it is not the format's own text.
fn cast(candidate: &Candidate) -> Vec<(usize, Key, Option<&'static str>)> {
    let Candidate { program, spans, other, .. } = candidate;
    let chains = [(Part::Queried, program.queried_chain())].into_iter().chain(other.map(|chain| (Part::Other, chain)));
    let lines =
        chains.flat_map(|(part, chain)| (1..=spans.depth).map(move |level| (level, part, spans.line(chain, level))));
    let tokens = lines.chain([(usize::MAX, Part::Query, &spans.query)]).flat_map(|(level, part, span)| {
        span.tokens.clone().zip(&span.roles).map(move |(position, role)| {
            let word = role.part.map(|word| {
                if word == "name" {
                    word
                } else if level == 1 {
                    "root"
                } else {
                    "pointer"
                }
            });
            (position, (level, part, role.slot), word)
        })
    });
    tokens.collect()
}

/// Traces one kind of change.
pub fn run(subject: &Subject, programs: &Programs, settings: &Settings) -> Result<Outcome> {
    let mut supply = [Supply::new(subject, programs, settings.depth, settings.change)?];
    let keep = settle(settings.keep, &mut supply)?;
    let [mut supply] = supply;
    let restored =
        supply.restore(keep, settings.n, |candidate| cast(candidate).iter().map(|token| token.0).collect())?;
    supply.require_any(keep, restored.len())?;

    let mut pairs = Vec::new();
    // For each role, its label and its position in each pair. Of several tokens in one role, the last stands for it.
    let mut members = BTreeMap::<Key, (String, BTreeMap<usize, usize>)>::new();
    for (index, (candidate, found)) in restored.into_iter().enumerate() {
        let mut effect = vec![vec![None; candidate.spans.ids.len()]; found.effect.len()];
        for (column, (position, key, word)) in cast(&candidate).into_iter().enumerate() {
            effect.iter_mut().zip(&found.effect).for_each(|(row, found)| row[position] = Some(found[column]));
            let label = || word.map_or_else(|| subject.tokenizer().token(candidate.spans.ids[position]), String::from);
            members.entry(key).or_insert_with(|| (label(), BTreeMap::new())).1.insert(index, position);
        }
        pairs.push(Traced {
            position: candidate.contrast.alignment.changed[0],
            pair: candidate.contrast.pair,
            change: found.change,
            effect,
        });
    }

    let curve = |members: &BTreeMap<usize, usize>| -> Vec<f64> {
        let at = |layer: usize, (&index, &position): (&usize, &usize)| {
            let pair: &Traced = &pairs[index];
            (pair.change, pair.effect[layer][position].unwrap_or(0.0))
        };
        (0..=subject.shape().layers).map(|layer| keep.mean(members.iter().map(|member| at(layer, member)))).collect()
    };
    let roles = members.into_iter().map(|((level, part, _), (token, members))| Role {
        part,
        level: (part != Part::Query).then_some(level),
        token,
        changed: members.iter().any(|(&index, &position)| pairs[index].position == position),
        n: members.len(),
        effect: curve(&members),
    });
    let roles = roles.collect();
    let of_each = |position: fn(&Traced) -> usize| curve(&pairs.iter().map(position).enumerate().collect());
    let (leaves, arrives) =
        (leaves(&of_each(|pair| pair.position)), arrives(&of_each(|pair| pair.effect[0].len() - 1)));
    Ok(Outcome { keep, tried: supply.tried, leaves, arrives, roles, pairs })
}
