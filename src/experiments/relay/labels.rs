//! What the relay's probes predict: a class for each program, at each level of its queried chain.

use std::collections::{BTreeMap, BTreeSet};

use super::Target;
use crate::Result;
use crate::error::{require, setting};
use crate::random::Random;
use crate::tasks::{Program, Spans};

/// The probes' labels for one target at one level.
pub(super) struct Labels {
    pub target: Target,
    pub level: usize,
    /// Each program's class.
    pub classes: Vec<usize>,
    /// The class of the same line in each program's [`other_chain`]. `None` if it is no queried chain's.
    pub others: Vec<Option<usize>>,
    /// The same classes in a random order, for the control.
    pub shuffled: Vec<usize>,
}

impl Labels {
    /// Labels each program. `None` if the target is an ancestor that this level does not have.
    pub fn new(target: Target, level: usize, programs: &[Program], spans: &[Spans], seed: u64) -> Option<Self> {
        let of_chains = |chain: fn(&Program) -> usize| {
            let labels = programs.iter().zip(spans).map(|(own, spans)| label(target, chain(own), level, own, spans));
            labels.collect::<Option<Vec<String>>>()
        };
        let labels = of_chains(Program::queried_chain)?;
        let distinct: BTreeSet<&String> = labels.iter().collect();
        let class_of: BTreeMap<&String, usize> = distinct.into_iter().zip(0..).collect();
        let classes: Vec<usize> = labels.iter().map(|label| class_of[label]).collect();
        let others = of_chains(other_chain)?.iter().map(|label| class_of.get(label).copied()).collect();
        let mut shuffled = classes.clone();
        Random::new(seed, "shuffled labels", &[level]).shuffle(&mut shuffled);
        Some(Self { target, level, classes, others, shuffled })
    }

    /// How many held-out programs have a class that none of the first `train` has.
    pub fn unseen(&self, train: usize) -> usize {
        let (fitted, held_out) = self.classes.split_at(train);
        let seen: BTreeSet<&usize> = fitted.iter().collect();
        held_out.iter().filter(|class| !seen.contains(class)).count()
    }

    /// Refuses labels that a probe on the first `train` programs could not learn.
    pub fn check(&self, train: usize) -> Result<()> {
        let target = self.target;
        require!(
            self.classes[..train].iter().any(|&class| class != self.classes[0]),
            "the target `{target}` has a single class in the training programs; use at least 2 {} and a larger {}",
            setting("chains"),
            setting("n")
        );
        require!(
            target != Target::Chain || self.unseen(train) == 0,
            "a class of the target `chain` appears only in the held-out programs; use a larger {}",
            setting("n")
        );
        Ok(())
    }
}

/// The chain that the queried one is set against: the next in the program's numbering.
pub(super) fn other_chain(program: &Program) -> usize {
    (program.queried_chain() + 1) % program.candidates.len()
}

fn label(target: Target, chain: usize, level: usize, program: &Program, spans: &Spans) -> Option<String> {
    let name_at = |level: usize| program.lines[spans.line(chain, level).index].name.clone();
    let root_line = |chain: usize| spans.line(chain, 1).index;
    match target {
        Target::Chain => {
            let earlier_roots = (0..spans.chains).filter(|&other| root_line(other) < root_line(chain));
            Some(earlier_roots.count().to_string())
        }
        Target::Root => Some(name_at(1)),
        Target::Value => Some(program.candidates[chain].clone()),
        Target::Ancestor(up) if up < level => Some(name_at(level - up)),
        Target::Ancestor(_) => None,
    }
}
