//! Circuit discovery by edge attribution patching (EAP, EAP-IG). Every edge is scored from gradients, and the circuit
//! of the largest edges is then run exactly. `engine/edges` has the equations of both.
//!
//! ```text
//! faithfulness = (circuit's margin − corrupt margin) / (clean margin − corrupt margin)        each a mean over pairs
//! ```

mod mib;
mod page;
mod settings;

use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use super::Subject;
use super::restore::EQUAL_MARGINS;
use crate::Result;
use crate::checkpoint::{QkNorm, Tokenizer};
use crate::engine::Dtype;
use crate::engine::edges::{EdgePair, Graph, Ran, Wiring};
use crate::error::{require, setting};
use crate::experiments::pairs::{Evidence, PairVerdict, TokenizedPairs, Yardstick};
use crate::stats::{Resamples, mean};

pub use settings::Settings;

/// The circuit sizes on the faithfulness curve, in percent of all the edges.
const CURVE: [f64; 10] = [0.1, 0.2, 0.5, 1.0, 2.0, 5.0, 10.0, 20.0, 50.0, 100.0];
/// Unless a size is given, the circuit is the smallest on the curve that reaches this faithfulness.
pub(crate) const ENOUGH: f64 = 0.8;
/// A circuit is faithful if its faithfulness is no further than this from 1.
const FAITHFUL: f64 = 0.2;

/// A large model has millions of scores, so they are saved to the journal no more often than this.
const SAVE_EVERY: Duration = Duration::from_secs(10);

#[derive(Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Outcome {
    /// The number of integrated-gradients steps; 0 is plain EAP.
    pub steps: usize,
    pub total_edges: usize,
    /// The whole model's mean margin on the clean prompts.
    pub clean: f64,
    /// The whole model's mean margin on the corrupt prompts.
    pub corrupt: f64,
    pub circuit: Circuit,
    /// Whether the circuit's size was taken from the curve.
    #[serde(default)]
    pub size_from_curve: bool,
    /// What was held fixed to give each head a write of its own, if anything.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub held_fixed: Option<HeldFixed>,
    /// Whether a block's queries are normalised together, and its keys too, which links its heads by no edge.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub shares_qk_norm: bool,
    /// Faithfulness against circuit size. Empty with `no_curve`.
    pub curve: Vec<CurvePoint>,
    /// The pairs, with their unpatched margins.
    #[serde(flatten)]
    pub evidence: Evidence,
}

/// A quantity that is taken as a constant when a block's output is split among its heads.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum HeldFixed {
    /// The divisor of the norm on attention's output, at its value in each run, as in logit attribution.
    PostNormDivisor,
}

#[derive(Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Circuit {
    #[serde(flatten)]
    pub tested: Tested,
    /// Each pair's margin when only the circuit is run.
    pub margins: Vec<f32>,
    /// The circuit's edges, largest absolute score first.
    pub edges: Vec<Edge>,
}

#[derive(Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct CurvePoint {
    pub percent: f64,
    #[serde(flatten)]
    pub tested: Tested,
}

/// How a circuit does when it is run.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Tested {
    /// How many of the largest edges were taken, and how many of those lie on a path from the input to the logits.
    pub taken: usize,
    pub kept: usize,
    /// The circuit's mean margin over the pairs.
    pub value: f64,
    pub faithfulness: f64,
    /// The ends of the faithfulness's bootstrap interval over pairs, with the edges held fixed.
    pub low: Option<f64>,
    pub high: Option<f64>,
}

#[derive(Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Edge {
    pub source: String,
    pub destination: String,
    pub score: f64,
}

/// What follows from an [`Outcome`].
#[derive(Debug, Clone, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Verdict {
    /// Whether the margin clearly differs between the clean and the corrupt prompts.
    pub pairs: PairVerdict,
    /// Whether the circuit's faithfulness is within 0.2 of 1.
    pub is_faithful: bool,
    /// Whether the size was left to the curve, and only the whole graph is faithful enough.
    pub needs_all_edges: bool,
    /// The next larger size on the curve that is faithful.
    pub next_faithful_size: Option<usize>,
}

impl Tested {
    fn interval(&self) -> Option<[f64; 2]> {
        Some([self.low?, self.high?])
    }

    fn is_faithful(&self) -> bool {
        (self.faithfulness - 1.0).abs() <= FAITHFUL
    }
}

impl Outcome {
    fn verdict(&self, dtype: Dtype) -> Verdict {
        let own = &self.circuit.tested;
        let mut larger = self.curve.iter().map(|point| point.tested).filter(|other| other.taken > own.taken);
        Verdict {
            pairs: self.evidence.judge(Yardstick::Change, dtype),
            is_faithful: own.is_faithful(),
            needs_all_edges: self.size_from_curve && own.taken == self.total_edges,
            next_faithful_size: larger.find(Tested::is_faithful).map(|other| other.taken),
        }
    }
}

fn check_pairs(pairs: &TokenizedPairs, tokenizer: &Tokenizer) -> Result<()> {
    pairs.require_even("`circuit`")?;
    pairs.require_one_token("`circuit`", tokenizer)
}

/// Finds and tests a circuit, by the settings `steps`, `edges`, `no_curve`, `metric` and `seed`. It also gives the bytes of
/// `circuit.json`, which the MIB benchmark reads.
pub fn run(subject: &Subject, given: &TokenizedPairs, settings: &Settings) -> Result<(Outcome, Vec<u8>)> {
    subject.accept(settings, "steps edges no_curve metric seed")?;
    check_pairs(given, subject.tokenizer())?;
    let graph = Graph::new(subject.shape(), subject.edited_streams())?;
    let wiring = Wiring::new(subject.model, &graph, subject.adapter())?;
    let pairs = given.pairs().into_iter();
    let pairs: Vec<EdgePair> = pairs
        .map(|pair| EdgePair {
            clean: &pair.clean.ids,
            corrupt: &pair.corrupt.ids,
            choice: pair.choice(settings.metric),
        })
        .collect();

    let total_edges = graph.edge_count();
    let Scored { scores, unpatched, corrupt } = score_edges(subject, &wiring, &pairs, settings.steps, total_edges)?;
    let evidence = given.evidence(settings.metric, unpatched.into_iter().map(|both| both.map(f64::from)));
    require!(
        mean(evidence.changes()).abs() >= f64::from(EQUAL_MARGINS),
        "the clean and corrupt margins are equal on average, so no faithfulness is defined; check the answers and {}",
        setting("answer_space")
    );
    let mut ranked: Vec<usize> = (0..total_edges).collect();
    ranked.sort_by(|&a, &b| scores[b].abs().total_cmp(&scores[a].abs()));

    let percents = if !settings.no_curve || settings.edges.is_none() { &CURVE[..] } else { &[] };
    let of_curve = percents.iter().map(|percent| (percent / 100.0 * total_edges as f64).round() as usize);
    let sizes: Vec<usize> = of_curve.chain(settings.edges.map(|edges| edges.min(total_edges))).collect();
    let circuits: Vec<Vec<usize>> = sizes.iter().map(|&size| graph.pruned(&ranked[..size])).collect();
    let margins = run_circuits(subject, &wiring, &pairs, corrupt, &circuits)?;

    let resamples = Resamples::new(pairs.len(), settings.measuring.common.seed);
    let tested = |index: usize| {
        let gains = margins[index].iter().zip(evidence.corrupt()).map(|(&own, corrupt)| f64::from(own) - corrupt);
        let faithfulness = resamples.ratio(&gains.collect::<Vec<_>>(), &evidence.changes());
        Tested {
            taken: sizes[index],
            kept: circuits[index].len(),
            value: mean(margins[index].iter().copied()),
            faithfulness: faithfulness.value,
            low: faithfulness.low,
            high: faithfulness.high,
        }
    };
    let edge = |&edge: &usize| {
        let (source, destination) = graph.ends(edge);
        Edge { source: source.to_string(), destination: destination.to_string(), score: scores[edge] }
    };
    let curve: Vec<CurvePoint> =
        percents.iter().enumerate().map(|(index, &percent)| CurvePoint { percent, tested: tested(index) }).collect();
    // The last circuit has the size that `--edges` gives, or else is the whole graph.
    let least_enough = curve.iter().position(|point| point.tested.faithfulness >= ENOUGH);
    let chosen = least_enough.filter(|_| settings.edges.is_none()).unwrap_or(sizes.len() - 1);
    let is_kept = |edge: &&usize| circuits[chosen].binary_search(edge).is_ok();
    let edges = ranked[..sizes[chosen]].iter().filter(is_kept).map(edge).collect();
    let outcome = Outcome {
        steps: settings.steps,
        total_edges,
        clean: mean(evidence.clean()),
        corrupt: mean(evidence.corrupt()),
        circuit: Circuit { tested: tested(chosen), margins: margins[chosen].clone(), edges },
        size_from_curve: settings.edges.is_none(),
        held_fixed: subject.shape().post_norm.then_some(HeldFixed::PostNormDivisor),
        shares_qk_norm: subject.shape().qk_norm == Some(QkNorm::WholeProjection),
        curve: if settings.no_curve { Vec::new() } else { curve },
        evidence,
    };
    Ok((outcome, mib::file(subject.shape(), &graph, &scores, &circuits[chosen])))
}

struct Scored {
    /// Each edge's attribution score, as a mean over the pairs.
    scores: Vec<f64>,
    /// Each pair's margins, `[clean, corrupt]`.
    unpatched: Vec<[f32; 2]>,
    /// The corrupt run, if the pairs all went through together. The circuits then need not repeat it.
    corrupt: Option<Ran>,
}

fn score_edges(subject: &Subject, wiring: &Wiring, pairs: &[EdgePair], steps: usize, edges: usize) -> Result<Scored> {
    const TASK: &str = "Scoring edges";
    subject.progress.begin(TASK);
    let (mut unpatched, mut sums) = subject.recall(TASK).unwrap_or((Vec::new(), vec![0.0; edges]));
    let mut corrupt = None;
    let mut saved_at = Instant::now();
    while unpatched.len() < pairs.len() {
        let done = unpatched.len();
        let size = wiring.group_size(&pairs[done..], steps.max(1));
        let report = progress_of(subject, done, size, pairs.len());
        let found = wiring.add_scores(&pairs[done..][..size], steps, &mut sums, &report)?;
        unpatched.extend(found.metrics);
        corrupt = (size == pairs.len()).then_some(found.corrupt);
        if unpatched.len() == pairs.len() || saved_at.elapsed() > SAVE_EVERY {
            subject.remember(TASK, &(&unpatched, &sums))?;
            saved_at = Instant::now();
        }
    }
    Ok(Scored { scores: sums.into_iter().map(|sum| sum / pairs.len() as f64).collect(), unpatched, corrupt })
}

/// Runs each circuit on each pair, and returns the margins `[circuit][pair]`.
fn run_circuits(
    subject: &Subject,
    wiring: &Wiring,
    pairs: &[EdgePair],
    mut corrupt: Option<Ran>,
    circuits: &[Vec<usize>],
) -> Result<Vec<Vec<f32>>> {
    subject.progress.begin("Running circuits");
    let mut margins = vec![Vec::new(); circuits.len()];
    while margins[0].len() < pairs.len() {
        let done = margins[0].len();
        let of_group = subject.once(&format!("Running circuits from {done}"), || {
            let size = wiring.group_size(&pairs[done..], 1);
            let corrupt = corrupt.take().filter(|_| size == pairs.len());
            let report = progress_of(subject, done, size, pairs.len());
            wiring.run_circuits(&pairs[done..][..size], corrupt, circuits, &report)
        })?;
        margins.iter_mut().zip(of_group).for_each(|(all, own)| all.extend(own));
    }
    Ok(margins)
}

/// Reports progress within a group of `size` pairs as progress over all `total` pairs.
fn progress_of(subject: &Subject, done: usize, size: usize, total: usize) -> impl Fn(f64) -> Result<()> {
    move |share| subject.progress.proceed((done as f64 + share * size as f64) / total as f64)
}
