//! Generates random programs. Each has its own random stream, so it depends only on the seed, its depth and its index.

use serde::{Deserialize, Serialize};
use strum::{EnumMessage, VariantArray};

use super::{Format, Line, Program, facts};
use crate::Result;
use crate::checkpoint::Tokenizer;
use crate::error::{input, require, setting};
use crate::random::Random;

pub(crate) const ROOTS: &str = include_str!("../../prompts/roots.txt");

/// The order of a program's lines.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, VariantArray, EnumMessage)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Order {
    /// By level, with the chains shuffled within each level
    #[default]
    Level,
    /// A uniformly random merge that keeps each chain in order
    Interleaved,
    /// One chain after another
    Chain,
    /// By level from the last, so that every pointer points forward
    Reverse,
    /// Any order
    Shuffled,
}

/// What the chains are made of.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, VariantArray, EnumMessage)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum TaskKind {
    /// Variables that are assigned to one another
    #[default]
    Chains,
    /// Facts about invented people, places, works and organisations; depth is then hops
    Facts,
}

/// What programs to draw. Start from `Design::default()`: 3 chains in level order, in Python, without shots.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct Design {
    /// The kind of task. Facts have their own wording and solved example, so they take no `format` or `shots`.
    pub task: TaskKind,
    /// Chains in a program.
    pub chains: usize,
    /// The order of the lines.
    pub order: Order,
    /// The templates that programs are written in.
    pub format: Format,
    /// The number of few-shot examples: solved programs of the same shape, placed before each prompt.
    pub shots: usize,
    /// The seed of all draws.
    pub seed: u64,
    /// The user's words for the chains' roots, in place of the built-in ones.
    pub(crate) roots: Option<Vec<String>>,
}

impl Default for Design {
    fn default() -> Self {
        let task = TaskKind::Chains;
        Self { task, chains: 3, order: Order::Level, format: Format::default(), shots: 0, seed: 0, roots: None }
    }
}

impl Design {
    fn header(&self) -> &str {
        match self.task {
            TaskKind::Chains => self.format.header(),
            TaskKind::Facts => facts::header(),
        }
    }
}

/// A source of programs for one tokenizer: drawn at random without end, or a fixed list that the user gave.
#[derive(Debug, Clone)]
pub struct Programs {
    pub(crate) design: Design,
    /// Three growing pools of variable names: capitals; all letters; all letters and pairs of capitals.
    pools: [Vec<String>; 3],
    roots: Vec<String>,
    /// The entities' names, if the task is facts.
    entities: Option<facts::Names>,
    given: Option<Vec<Program>>,
}

impl Programs {
    /// Draws programs from the names and roots that are single tokens.
    pub fn new(tokenizer: &Tokenizer, design: Design) -> Self {
        let usable =
            |name: &String| tokenizer.is_one_token("\n", name) && tokenizer.is_one_token("=", &format!(" {name}"));
        let capitals: Vec<String> = ('A'..='Z').map(String::from).filter(usable).collect();
        let letters = [capitals.clone(), ('a'..='z').map(String::from).filter(usable).collect()].concat();
        let pairs = ('A'..='Z').flat_map(|a| ('A'..='Z').map(move |b| format!("{a}{b}")));
        let all = [letters.clone(), pairs.filter(usable).collect()].concat();
        let mut roots = design.roots.clone().unwrap_or_else(|| ROOTS.lines().map(String::from).collect());
        roots.retain(|root| tokenizer.is_one_token(":", &format!(" {root}")));
        let entities = (design.task == TaskKind::Facts).then(|| facts::Names::new(tokenizer, design.roots.as_deref()));
        Self { design, pools: [capitals, letters, all], roots, entities, given: None }
    }

    /// The words that could be the root in a line of level 1.
    pub(super) fn roots_for(&self, line: &Line) -> &[String] {
        self.entities.as_ref().and_then(|entities| entities.values_of(line)).unwrap_or(&self.roots)
    }

    /// The user's roots that are not single tokens, and so are never drawn.
    pub(crate) fn unusable_roots(&self) -> Vec<&String> {
        let usable: std::collections::HashSet<&String> = self.roots.iter().collect();
        self.design.roots.iter().flatten().filter(|root| !usable.contains(root)).collect()
    }

    /// Whether a program is like those that are drawn: of as many chains, in the same format and the same order.
    pub(crate) fn could_draw(&self, program: &Program) -> bool {
        let Design { chains, order, shots, ref format, .. } = self.design;
        let (Some(query), lines) = (&program.query, &program.lines) else { return false };
        let own = self.design.header().to_owned() + &format.body(lines, query);
        let is_in_order = match order {
            Order::Level => lines.is_sorted_by_key(|line| line.level),
            _ => true,
        };
        let has_shots = program.prompt != own;
        let is_worded_alike = program.conversation.is_empty() && program.prompt.ends_with(&own);
        program.candidates.len() == chains && is_worded_alike && has_shots == (shots > 0) && is_in_order
    }

    /// Supplies these programs instead of drawn ones. Their lines are found only if they are in the design's format.
    pub fn given(self, programs: Vec<Program>) -> Self {
        Self { given: Some(programs), ..self }
    }

    /// The first `count` programs of each depth, or all the given ones.
    pub fn sample(&self, depths: &[usize], count: usize) -> Result<Vec<Program>> {
        let cells = depths.iter().flat_map(|&depth| (0..count).map(move |index| (depth, index)));
        self.given.clone().map_or_else(|| cells.map(|(depth, index)| self.draw(depth, index)).collect(), Ok)
    }

    /// The programs of one depth, in order.
    pub(crate) fn of_depth(&self, depth: usize) -> Box<dyn Iterator<Item = Result<Program>> + '_> {
        match &self.given {
            Some(given) => Box::new(given.iter().filter(move |program| program.depth == Some(depth)).cloned().map(Ok)),
            None => Box::new((0..).map(move |index| self.draw(depth, index))),
        }
    }

    /// A copy that draws programs from the same design, even if programs were given.
    pub(crate) fn drawn(&self) -> Self {
        Self { given: None, ..self.clone() }
    }

    /// A program for training: of a depth up to `max_depth`, from random streams that no measurement uses. Given
    /// programs are taken in order, and again when they run out.
    pub(crate) fn for_training(&self, max_depth: usize, index: usize) -> Result<Program> {
        if let Some(given) = &self.given {
            return given.get(index % given.len().max(1)).cloned().ok_or_else(|| input!("there are no programs"));
        }
        let mut random = Random::new(self.design.seed, "training", &[index]);
        self.with_letters(1 + random.below(max_depth), &mut random)
    }

    /// A program whose names are capitals and lower case alike, as in training.
    pub(crate) fn with_letters(&self, depth: usize, random: &mut Random) -> Result<Program> {
        self.write(depth, &self.pools[1..], random)
    }

    /// A copy that draws `chains` chains, from only the first `words` names and roots.
    pub(crate) fn narrowed(&self, words: usize, chains: usize) -> Self {
        let first = |pool: &Vec<String>| pool.iter().take(words).cloned().collect();
        let design = Design { chains, ..self.design.clone() };
        let pools = self.pools.each_ref().map(first);
        Self { design, pools, roots: first(&self.roots), entities: None, given: None }
    }

    /// The programs most likely to be too long for training: some of the greatest depth.
    pub(crate) fn longest_for_training(&self, max_depth: usize) -> Result<Vec<Program>> {
        let draw = |index| self.with_letters(max_depth, &mut Random::new(self.design.seed, "trial", &[index]));
        (0..8).map(draw).collect()
    }

    fn draw(&self, depth: usize, index: usize) -> Result<Program> {
        self.write(depth, &self.pools, &mut Random::new(self.design.seed, "program", &[depth, index]))
    }

    fn write(&self, depth: usize, pools: &[Vec<String>], random: &mut Random) -> Result<Program> {
        let Design { chains, shots, .. } = self.design;
        require!(depth > 0 && chains > 0, "a program needs at least one chain and a depth of at least 1");
        if let Some(entities) = &self.entities {
            require!(shots == 0, "facts come with one solved example, and take no {}", setting("shots"));
            return Ok(self.asking(entities.draw(&self.design, depth, random)?, depth, random));
        }
        let with_shots = if shots > 0 { format!(" and {shots} shots") } else { String::new() };
        let roots_needed = chains.saturating_mul(shots.saturating_add(1));
        require!(
            roots_needed <= self.roots.len(),
            "{chains} chains{with_shots} need {roots_needed} roots, but only {} are single tokens for this model",
            self.roots.len()
        );
        let needed = roots_needed.saturating_mul(depth);
        let smallest = |count: usize| {
            pools.iter().find(|pool| pool.len() >= count).cloned().ok_or_else(|| {
                input!(
                    "depth {depth} with {chains} chains{with_shots} needs {needed} names, but only {} are single tokens \
                     for this model; the greatest depth is {}",
                    self.pools[2].len(),
                    self.pools[2].len() / roots_needed
                )
            })
        };
        // The program comes first and from its own pool, so that it is the same with and without shots.
        let mut spare_names = smallest(needed)?;
        let mut roots = self.roots.clone();
        let mut program = self.one(depth, &mut smallest(chains * depth)?, &mut roots, random);
        spare_names.retain(|name| program.lines.iter().all(|line| line.name != *name));
        let shots = (0..shots).map(|_| self.one(depth, &mut spare_names, &mut roots, random));
        let solved: String = shots.map(|shot| format!("{} {}\n\n", shot.prompt, shot.answer)).collect();
        program.prompt.insert_str(0, &solved);
        Ok(program)
    }

    /// Draws one program, and removes its names and roots from the pools.
    fn one(&self, depth: usize, names: &mut Vec<String>, roots: &mut Vec<String>, random: &mut Random) -> Program {
        let candidates: Vec<String> = (0..self.design.chains).map(|_| random.take(roots)).collect();
        let mut lines: Vec<Line> = Vec::new();
        for (chain, root) in candidates.iter().enumerate() {
            for level in 1..=depth {
                let value = if level == 1 { root } else { &lines[lines.len() - 1].name }.clone();
                lines.push(Line { name: random.take(names), value, chain, level, relation: None });
            }
        }
        self.asking(lines, depth, random)
    }

    /// The program that asks about one of some chains, whose lines come chain by chain.
    fn asking(&self, lines: Vec<Line>, depth: usize, random: &mut Random) -> Program {
        let Design { chains, order, ref format, .. } = self.design;
        let candidates: Vec<String> = lines.iter().step_by(depth).map(|line| line.value.clone()).collect();
        let queried = random.below(chains);
        let query = lines[(queried + 1) * depth - 1].name.clone();
        let lines = arrange(lines, depth, order, random);
        let prompt = self.design.header().to_owned() + &format.body(&lines, &query);
        let roots: Vec<&str> = candidates.iter().map(String::as_str).collect();
        Program { depth: Some(depth), query: Some(query), lines, ..Program::new(&prompt, roots[queried], &roots) }
    }
}

/// Orders lines that come chain by chain.
fn arrange(by_chain: Vec<Line>, depth: usize, order: Order, random: &mut Random) -> Vec<Line> {
    let mut lines = by_chain.clone();
    random.shuffle(&mut lines);
    match order {
        Order::Chain => return by_chain,
        Order::Shuffled => {}
        Order::Level => lines.sort_by_key(|line| line.level),
        Order::Reverse => lines.sort_by_key(|line| depth - line.level),
        Order::Interleaved => {
            // Each chain keeps the places that the shuffle gave it, and fills them in order.
            let mut placed = vec![0; by_chain.len() / depth];
            for line in &mut lines {
                *line = by_chain[line.chain * depth + placed[line.chain]].clone();
                placed[line.chain] += 1;
            }
        }
    }
    lines
}
