//! Where is a root or a pointer held, layer by layer?
//!
//! The residual stream is restored at every token of the queried chain, of the chain that a changed pointer leads into,
//! and of the query. Positions differ from program to program, so effects are averaged by role.

mod page;
mod settings;

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::cutoff::USUAL;
use super::restore::Restored;
use super::{Keep, Subject};
use crate::Result;
use crate::experiments::counterfactuals::{Candidate, Pairs, arrives, leaves, settle};
use crate::tasks::{Pair, Programs, Span};

pub use settings::{Changed, Settings};

/// The result of [`run`].
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Outcome {
    /// The rule that chose which pairs count. It is never `auto`.
    pub keep: Keep,
    /// How many pairs were looked at.
    pub tried: usize,
    /// The first layer at which the changed token holds less than half the effect.
    pub leaves: Option<usize>,
    /// The first layer at which the last token holds half the effect or more.
    pub arrives: Option<usize>,
    /// The mean effects for each role of token: level by level, and then the query.
    pub roles: Vec<Role>,
    /// Each kept pair, with its effects.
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

/// The mean effect at the tokens that have one *role*: the same chain, level and place in their line.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Role {
    /// The chain that the tokens are in, or the query.
    pub part: Part,
    /// The line's level; `None` in the query.
    pub level: Option<usize>,
    /// What the token is: `name`, `root`, `pointer`, or the format's own text.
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
    /// The effect at `[layer][position]`, with `None` outside the two chains and the query.
    pub effect: Vec<Vec<Option<f32>>>,
}

/// Identifies a token's role. Keys sort in the order in which roles are shown.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct RoleKey {
    /// The line's level, or `usize::MAX` for the query, which comes after every level.
    level: usize,
    part: Part,
    /// The token's place in its line.
    slot: usize,
}

/// A token of one pair at which the residual stream is restored.
struct TracedToken {
    position: usize,
    role: RoleKey,
    /// What the token is: `name`, `root` or `pointer`, or `None` for the format's own text.
    word: Option<&'static str>,
}

/// The tokens that have one role, across the pairs.
struct Players {
    label: String,
    /// Each pair's position, by the pair's index. If a pair has several tokens in the role, the last stands for them.
    positions: BTreeMap<usize, usize>,
}

/// What follows from an [`Outcome`].
#[derive(Debug, Clone, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Verdict {
    /// In bf16, how many pairs have a change in margin that rounding could spoil.
    pub near_rounding: usize,
}

/// Traces one kind of change, by the settings `change`, `level`, `depth`, `n` and `keep`.
pub fn run(subject: &Subject, programs: &Programs, settings: &Settings) -> Result<Outcome> {
    subject.accept(settings, "change level depth n keep")?;
    let depth = settings.depth.unwrap_or(USUAL.depths[0]);
    let mut supply = Pairs::new(subject, programs, depth, settings.changed_token()?)?;
    let keep = settle(settings.keep, std::slice::from_mut(&mut supply))?;
    let positions = |candidate: &Candidate| traced_tokens(candidate).iter().map(|token| token.position).collect();
    let restored = supply.restore(keep, settings.source.n.unwrap_or(USUAL.n), positions)?;
    supply.require_any(keep, restored.len())?;

    let players = players(subject, restored.iter().map(|(candidate, _)| candidate));
    let pairs: Vec<Traced> = restored.into_iter().map(|(candidate, found)| Traced::new(candidate, &found)).collect();
    let roles = players.into_iter().map(|(key, players)| Role::new(key, players, &pairs, keep)).collect();

    let at_changed_token: Vec<_> = pairs.iter().map(|pair| (pair, pair.position)).collect();
    let at_last_token: Vec<_> = pairs.iter().map(|pair| (pair, pair.effect[0].len() - 1)).collect();
    let leaves = leaves(&mean_effect(keep, &at_changed_token));
    let arrives = arrives(&mean_effect(keep, &at_last_token));
    Ok(Outcome { keep, tried: supply.tried, leaves, arrives, roles, pairs })
}

/// Every token of the queried chain, of the chain that a changed pointer leads into, and of the query.
fn traced_tokens(Candidate { program, spans, other, .. }: &Candidate) -> Vec<TracedToken> {
    let mut chains = vec![(Part::Queried, program.queried_chain())];
    chains.extend(other.map(|chain| (Part::Other, chain)));
    let mut tokens = Vec::new();
    for (part, chain) in chains {
        for level in 1..=spans.depth {
            tokens.extend(tokens_of(spans.line(chain, level), part, level));
        }
    }
    tokens.extend(tokens_of(&spans.query, Part::Query, usize::MAX));
    tokens
}

fn tokens_of(span: &Span, part: Part, level: usize) -> impl Iterator<Item = TracedToken> {
    span.tokens.clone().zip(&span.roles).map(move |(position, role)| {
        let word = match role.part {
            Some("value") if level == 1 => Some("root"),
            Some("value") => Some("pointer"),
            other => other,
        };
        TracedToken { position, role: RoleKey { level, part, slot: role.slot }, word }
    })
}

fn players<'a>(subject: &Subject, pairs: impl Iterator<Item = &'a Candidate>) -> BTreeMap<RoleKey, Players> {
    let mut roles = BTreeMap::new();
    for (pair, candidate) in pairs.enumerate() {
        for TracedToken { position, role, word } in traced_tokens(candidate) {
            let label = word.map_or_else(|| subject.tokenizer().token(candidate.spans.ids[position]), String::from);
            let players = roles.entry(role).or_insert(Players { label, positions: BTreeMap::new() });
            players.positions.insert(pair, position);
        }
    }
    roles
}

/// At each layer, the mean effect of restoring some pairs, each at one position.
fn mean_effect(keep: Keep, tokens: &[(&Traced, usize)]) -> Vec<f64> {
    let layers = tokens.first().map_or(0, |(pair, _)| pair.effect.len());
    let at = |layer: usize| {
        keep.mean(tokens.iter().map(|&(pair, position)| (pair.change, pair.effect[layer][position].unwrap_or(0.0))))
    };
    (0..layers).map(at).collect()
}

impl Traced {
    /// Places a pair's effects by position. `found` has a column for each of the pair's [`traced_tokens`].
    fn new(candidate: Candidate, found: &Restored) -> Self {
        let tokens = traced_tokens(&candidate);
        let mut effect = Vec::new();
        for by_column in &found.effect {
            let mut by_position = vec![None; candidate.spans.ids.len()];
            for (token, &effect) in tokens.iter().zip(by_column) {
                by_position[token.position] = Some(effect);
            }
            effect.push(by_position);
        }
        let position = candidate.contrast.alignment.changed[0];
        Self { pair: candidate.contrast.pair, position, change: found.change, effect }
    }
}

impl Role {
    fn new(RoleKey { level, part, .. }: RoleKey, players: Players, pairs: &[Traced], keep: Keep) -> Self {
        let tokens: Vec<_> = players.positions.into_iter().map(|(pair, position)| (&pairs[pair], position)).collect();
        Self {
            part,
            level: if part == Part::Query { None } else { Some(level) },
            token: players.label,
            changed: tokens.iter().any(|&(pair, position)| pair.position == position),
            n: tokens.len(),
            effect: mean_effect(keep, &tokens),
        }
    }
}
