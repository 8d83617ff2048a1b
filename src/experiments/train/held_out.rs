//! Keeping a test apart from training, when both are the user's own examples.

use std::collections::{BTreeSet, HashSet};

use serde::{Deserialize, Serialize};

use crate::checkpoint::Prompt;
use crate::engine::{Adapter, Notes};
use crate::files;
use crate::random::Random;
use crate::tasks::Program;
use crate::tasks::table::Rows;

/// One prompt in this many is held out, up to `MOST`.
pub(crate) const ONE_IN: usize = 5;
const MOST: usize = 1000;
/// The key of an adapter's metadata that lists its training prompts.
const SEEN: &str = "seen_prompts";

/// Where the final test's programs come from.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum Source {
    /// Freshly drawn chains.
    Drawn,
    /// The file that `--test` names.
    File,
    /// A part of the training file, which is not trained on.
    HeldOut,
    /// There is no test, since the training file is too short to spare any programs.
    TooFew,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Test {
    pub source: Source,
    /// Each item's row in its file.
    pub rows: Option<Vec<usize>>,
    /// How many rows of the test's file were left out because they are trained on.
    pub overlap: usize,
}

/// The programs to train on, in their order, and those to test on. A repeated prompt stays on one side. The split takes
/// no seed, so that all adapters of one file have the same test.
pub(crate) fn split(programs: &Rows<Program>) -> [Rows<Program>; 2] {
    let distinct: BTreeSet<String> = programs.values.iter().map(|program| program.asked().key()).collect();
    let mut prompts: Vec<&String> = distinct.iter().collect();
    Random::new(0, "held out", &[]).shuffle(&mut prompts);
    let held_out: HashSet<&String> = prompts.iter().copied().take((prompts.len() / ONE_IN).min(MOST)).collect();
    [false, true].map(|is_test| programs.filter(|program| held_out.contains(&program.asked().key()) == is_test))
}

/// At most `n` held-out programs of each depth. They are drawn at random, since a file may be sorted by its answers.
pub(super) fn sample(held_out: &Rows<Program>, n: usize) -> Rows<Program> {
    let depth_at = |place: &usize| held_out.values[*place].depth;
    let mut places: Vec<usize> = (0..held_out.values.len()).collect();
    Random::new(0, "held-out sample", &[]).shuffle(&mut places);
    places.sort_by_key(depth_at);
    let of_each_depth = places.chunk_by(|a, b| depth_at(a) == depth_at(b));
    let drawn: HashSet<&usize> = of_each_depth.flat_map(|places| places.iter().take(n)).collect();
    let mut place = 0..;
    held_out.filter(|_| place.next().is_some_and(|place| drawn.contains(&place)))
}

/// The prompts that an adapter or some directions were fitted on, as short hashes. Drawn programs are not among them.
#[derive(Default)]
pub(crate) struct Seen(BTreeSet<String>);

fn short_hash(prompt: &Prompt) -> String {
    files::digest(prompt.key())[..12].to_owned()
}

impl Seen {
    pub fn by(adapter: &Adapter) -> Self {
        Self::in_notes(&adapter.notes)
    }

    /// Those that a file of an adapter or of directions records.
    pub fn in_notes(notes: &Notes) -> Self {
        Self(notes.get(SEEN).into_iter().flat_map(|list| list.split_whitespace()).map(String::from).collect())
    }

    pub fn of<'a>(prompts: impl IntoIterator<Item = &'a Prompt>) -> Self {
        Self(prompts.into_iter().map(short_hash).collect())
    }

    pub fn add<'a>(&mut self, programs: impl IntoIterator<Item = &'a Program>) {
        self.0.extend(programs.into_iter().map(|program| short_hash(&program.asked())));
    }

    pub fn has(&self, prompt: &Prompt) -> bool {
        !self.0.is_empty() && self.0.contains(&short_hash(prompt))
    }

    pub fn record_in(&self, notes: &mut Notes) {
        if !self.0.is_empty() {
            notes.insert(SEEN.into(), self.0.iter().map(String::as_str).collect::<Vec<_>>().join(" "));
        }
    }
}
