//! The gated delta rule on a tree of rows, in the form that the kernels take.
//!
//! Each head has a state S, `[key_dim, value_dim]`, which starts at zero. At each token in turn:
//!
//! ```text
//! S ← α·S                  decay
//! e = v − Sᵀk              the error: what the state does not yet give for this key
//! S ← S + k·(β·e)ᵀ         write
//! o = scale · Sᵀq          read
//! ```
//!
//! A state is far larger than a row, so none is stored for a row. The tree is covered by *tours*, each of which starts
//! from zero at a root and is independent of the others. A tour follows one path, its *trunk*. At a fork it saves the
//! state, follows each *twig* to its end, and resumes from the saved state. So a kernel holds two states for each head.
//!
//! The output is linear in the values: o_t = Σ weight(t, s) · v_s. So a query with cut edges is read on a twig of its
//! own, on which the cut tokens' values are zero.
//!
//! The backward pass stores no states either. With G for the gradient of S, it makes three sweeps over a tour:
//!
//! ```text
//! forward     e, as above
//! backward    G ← G + q·doᵀ;  du = Gᵀk;  dv = β·du;  dβ = du·e;  dk₁ = G·(β·e);  G ← α·(G − k·dvᵀ)
//! forward     dk₂ = S·dv, before the write;  dq = S·do, after it
//! ```
//!
//! Here do includes `scale`, and dk = dk₁ − dk₂. The gradient of log α is the inner product of the decayed state
//! with its gradient, which comes to the sum of q·dq − k·(dk₁ + dk₂) over the token and all that follow it in the tree.

use std::any::Any;
use std::collections::HashMap;
use std::ops::Range;
use std::sync::OnceLock;

use super::layout::{Layout, NONE};
use crate::checkpoint::DeltaRule;

/// A tour may end once it has this many steps. Shorter tours give a GPU more to do at once.
const LEAST_STEPS: usize = 64;
/// A tour may end once it is this many times as long as the steps that the next would have to repeat.
const STEPS_PER_REPEAT: usize = 4;

/// All that the delta rule's kernels need besides the tensors. A value must be used with one backend only.
pub struct Recurrence {
    pub rule: DeltaRule,
    /// The steps of all the tours, one tour after another. A row may be in several steps.
    pub steps: Vec<Step>,
    pub tours: Vec<Range<usize>>,
    pub queries: usize,
    /// How many states the steps keep.
    pub kept: usize,
    pub taps: Taps,
    taps_back: OnceLock<Taps>,
    /// Bytes that a kernel may use for temporaries.
    pub scratch: usize,
    /// The backend's own form of the tours, built when first needed.
    #[cfg_attr(not(any(feature = "cuda", feature = "emulate-cuda")), expect(dead_code))]
    pub prepared: OnceLock<Box<dyn Any + Send + Sync>>,
}

/// One token's update of the state.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Step {
    pub row: u32,
    /// The query that reads the state after this step, or [`NONE`]. Each query is read at exactly one step.
    pub query: u32,
    /// The index under which the state after this step is kept for generation, or [`NONE`].
    pub keep: u32,
    /// Whether the row's value counts as zero.
    pub is_cut: bool,
    /// Whether the step starts from the saved state, and not from the last step's.
    pub resumes: bool,
    /// Whether the state is saved after this step.
    pub saves: bool,
}

/// The terms of a convolution over a tree. Output row r is the sum of `weights[tap] · x[source]` over its terms.
pub struct Taps {
    /// Output row r has the terms `starts[r]..starts[r + 1]`.
    pub starts: Vec<u32>,
    pub sources: Vec<u32>,
    pub taps: Vec<u32>,
    /// How many rows `x` has.
    pub inputs: usize,
    /// The backend's own form of these lists, built when first needed.
    #[cfg_attr(not(any(feature = "cuda", feature = "emulate-cuda")), expect(dead_code))]
    pub prepared: OnceLock<Box<dyn Any + Send + Sync>>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Term {
    output: u32,
    tap: u32,
    source: u32,
}

impl Taps {
    /// `terms` must be sorted.
    fn new(terms: &[Term], outputs: usize, inputs: usize) -> Self {
        Self {
            starts: (0..=outputs as u32).map(|row| terms.partition_point(|term| term.output < row) as u32).collect(),
            sources: terms.iter().map(|term| term.source).collect(),
            taps: terms.iter().map(|term| term.tap).collect(),
            inputs,
            prepared: OnceLock::new(),
        }
    }

    pub fn outputs(&self) -> usize {
        self.starts.len() - 1
    }

    pub fn terms_of(&self, output: usize) -> Range<usize> {
        self.starts[output] as usize..self.starts[output + 1] as usize
    }

    /// The terms of the backward pass, which is a convolution with the same weights.
    fn transposed(&self) -> Self {
        let mut terms = Vec::new();
        for row in 0..self.outputs() {
            let transposed =
                |term: usize| Term { output: self.sources[term], tap: self.taps[term], source: row as u32 };
            terms.extend(self.terms_of(row).map(transposed));
        }
        terms.sort_unstable();
        Self::new(&terms, self.inputs, self.outputs())
    }
}

impl Recurrence {
    /// The recurrence over a layout's rows. The states after the distinct rows `kept` are kept, in that order.
    pub fn new(rule: DeltaRule, layout: &Layout, kept: &[u32], scratch: usize) -> Self {
        let rows = layout.parents.len();
        let mut terms = Vec::new();
        for output in 0..rows as u32 {
            let sources = layout.ancestors(output).take(rule.convolution);
            terms.extend(sources.zip(0..).map(|(source, tap)| Term { output, tap, source }));
        }
        let (steps, tours) = Tree::new(layout, kept).tours();
        let taps = Taps::new(&terms, rows, rows);
        let (taps_back, prepared) = Default::default();
        Self { rule, steps, tours, queries: layout.queries.len(), kept: kept.len(), taps, taps_back, scratch, prepared }
    }

    /// One step of generation, in which row i continues the i-th of the states that the kernel is given.
    ///
    /// The convolution's input has the new rows, then every sequence's row from one token back, and so on.
    pub fn continuing(rule: DeltaRule, sequences: usize, scratch: usize) -> Self {
        let rows = 0..sequences as u32;
        let of_row = |output: u32| {
            (0..rule.convolution as u32).map(move |tap| Term { output, tap, source: tap * sequences as u32 + output })
        };
        let terms: Vec<Term> = rows.clone().flat_map(of_row).collect();
        let taps = Taps::new(&terms, sequences, rule.convolution * sequences);
        let steps = rows.map(|row| Step { query: row, keep: row, ..Step::of(row) }).collect();
        let tours = (0..sequences).map(|step| step..step + 1).collect();
        let (taps_back, prepared) = Default::default();
        Self { rule, steps, tours, queries: sequences, kept: sequences, taps, taps_back, scratch, prepared }
    }

    pub fn scale(&self) -> f32 {
        (self.rule.key_dim as f32).sqrt().recip()
    }

    pub fn taps_back(&self) -> &Taps {
        self.taps_back.get_or_init(|| self.taps.transposed())
    }

    /// Divides the tours into consecutive groups whose temporaries fit the scratch memory, or that have one tour.
    /// `bytes` gives the size of those of a group of tours, from their number and their greatest and total length.
    pub fn waves(&self, bytes: impl Fn(Wave) -> usize) -> Vec<Range<usize>> {
        let mut waves: Vec<Range<usize>> = Vec::new();
        let mut last = Wave::default();
        for (index, tour) in self.tours.iter().enumerate() {
            let with_it =
                Wave { tours: last.tours + 1, longest: last.longest.max(tour.len()), steps: last.steps + tour.len() };
            match waves.last_mut() {
                Some(wave) if bytes(with_it) <= self.scratch => (wave.end, last) = (index + 1, with_it),
                _ => {
                    waves.push(index..index + 1);
                    last = Wave { tours: 1, longest: tour.len(), steps: tour.len() };
                }
            }
        }
        waves
    }
}

/// The size of some tours that run together.
#[derive(Clone, Copy, Default)]
pub struct Wave {
    pub tours: usize,
    pub longest: usize,
    pub steps: usize,
}

impl Step {
    pub fn of(row: u32) -> Self {
        Self { row, query: NONE, keep: NONE, is_cut: false, resumes: false, saves: false }
    }
}

/// The distinct states that the queries need: a node for each row, and more on the twigs of queries with cut edges.
struct Tree {
    steps: Vec<Step>,
    /// Each node's parent, or [`NONE`].
    parents: Vec<u32>,
}

/// A path from a root to a leaf, less the first `fork` nodes, which it shares with the tour's trunk.
struct Twig {
    fork: usize,
    nodes: Vec<u32>,
}

impl Tree {
    fn new(layout: &Layout, kept: &[u32]) -> Self {
        let rows = 0..layout.parents.len() as u32;
        let mut tree = Self { steps: rows.map(Step::of).collect(), parents: layout.parents.clone() };
        let mut on_twigs = HashMap::new();
        for (query, &row) in layout.queries.iter().enumerate() {
            let mut node = row;
            if let Some(cut) = layout.cut(query)
                && let Some(&first) = cut.keys.first()
            {
                let path = layout.path_to(row);
                node = layout.parents[path[first] as usize];
                for (position, &row) in path.iter().enumerate().skip(first) {
                    let is_cut = cut.keys.binary_search(&position).is_ok();
                    node = *on_twigs.entry((node, row, is_cut)).or_insert_with(|| {
                        tree.steps.push(Step { is_cut, ..Step::of(row) });
                        tree.parents.push(node);
                        tree.steps.len() as u32 - 1
                    });
                }
            }
            tree.steps[node as usize].query = query as u32;
        }
        for (&row, keep) in kept.iter().zip(0..) {
            tree.steps[row as usize].keep = keep;
        }
        tree
    }

    /// The children of each node, and last the roots, the largest subtree last. Nodes that nothing needs are left out.
    fn children(&self) -> Vec<Vec<u32>> {
        let nodes = self.steps.len();
        let place_of_parent = |node: usize| (self.parents[node] as usize).min(nodes);
        let mut children = vec![Vec::new(); nodes + 1];
        (0..nodes).for_each(|node| children[place_of_parent(node)].push(node as u32));

        let mut from_the_roots = children[nodes].clone();
        for next in 0..nodes {
            from_the_roots.extend(&children[from_the_roots[next] as usize]);
        }
        let mut sizes = vec![0; nodes + 1];
        for node in from_the_roots.into_iter().rev().map(|node| node as usize) {
            let Step { query, keep, .. } = self.steps[node];
            sizes[node] += usize::from(sizes[node] > 0 || query != NONE || keep != NONE);
            sizes[place_of_parent(node)] += sizes[node];
        }
        for children in &mut children {
            children.retain(|&child| sizes[child as usize] > 0);
            children.sort_by_key(|&child| sizes[child as usize]);
        }
        children
    }

    /// Covers the tree with tours. The leaves are taken depth first and largest subtree first, so that a tour's first
    /// path is a good trunk, and later ones leave it nearer and nearer to the root.
    fn tours(mut self) -> (Vec<Step>, Vec<Range<usize>>) {
        let mut children = self.children();
        let mut pending: Vec<(u32, usize)> = children.pop().into_iter().flatten().map(|root| (root, 0)).collect();
        let mut tours: Vec<(Vec<u32>, Vec<Twig>)> = Vec::new();
        let mut length = 0;
        let mut path = Vec::new();
        while let Some((mut node, shared)) = pending.pop() {
            path.truncate(shared);
            path.push(node);
            while let Some((&largest, others)) = children[node as usize].split_last() {
                pending.extend(others.iter().map(|&other| (other, path.len())));
                node = largest;
                path.push(node);
            }
            // A twig repeats the nodes from `fork` to `shared`, and a new tour repeats all of the shared ones.
            let fork = tours.last().and_then(|(_, twigs)| twigs.last()).map_or(shared, |twig| twig.fork.min(shared));
            let has_room = length < LEAST_STEPS.max(STEPS_PER_REPEAT * shared);
            match tours.last_mut() {
                Some((_, twigs)) if has_room && 2 * fork > shared => {
                    twigs.push(Twig { fork, nodes: path[fork..].to_vec() });
                    length += path.len() - fork;
                }
                _ => {
                    tours.push((path.clone(), Vec::new()));
                    length = path.len();
                }
            }
        }

        let mut steps = Vec::new();
        let ranges = tours.into_iter().map(|(trunk, twigs)| self.walk(&trunk, twigs, &mut steps)).collect();
        (steps, ranges)
    }

    /// Appends the steps of one tour, and returns their range. `twigs` has those nearest to the root last.
    fn walk(&mut self, trunk: &[u32], mut twigs: Vec<Twig>, steps: &mut Vec<Step>) -> Range<usize> {
        let start = steps.len();
        let mut resumes = false;
        for (&node, depth) in trunk.iter().zip(1..) {
            let saves = twigs.last().is_some_and(|twig| twig.fork == depth);
            steps.push(Step { resumes, saves, ..self.take(node) });
            while let Some(twig) = twigs.pop_if(|twig| twig.fork == depth) {
                for (index, node) in twig.nodes.into_iter().enumerate() {
                    steps.push(Step { resumes: index == 0, ..self.take(node) });
                }
            }
            resumes = saves;
        }
        start..steps.len()
    }

    /// A node's step. Only the first step of a node reads its query and keeps its state.
    fn take(&mut self, node: u32) -> Step {
        let step = self.steps[node as usize];
        self.steps[node as usize] = Step { query: NONE, keep: NONE, ..step };
        step
    }
}
