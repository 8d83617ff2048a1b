//! Which is the last layer at which an adapter will work?
//!
//! Change one pointer, and restore the residual stream at that pointer's own token, one layer at a time. At first that
//! undoes the whole change. Once later tokens have read the pointer, it undoes nothing. The first layer with a mean
//! effect under one half is the level's *crossing*, and the *cutoff* is the mean crossing over levels 2 and up.

mod evidence;
pub(crate) mod page;
pub(crate) mod settings;

use serde::{Deserialize, Serialize};

use super::setup::Sample;
use super::{Keep, Subject};
use crate::Result;
use crate::error::{require, setting};
use crate::experiments::counterfactuals::{Candidate, Pairs, arrives, leaves, settle};
use crate::stats::{Estimate, bootstrap, mean};
use crate::tasks::{Change, Order, Pair, Programs};

pub(crate) use evidence::SolvedPairs;
pub use evidence::{Doubt, Evidence, Signal, Verdict};

pub use settings::Settings;

/// The two weaker predictions: this share of the blocks, and this many layers below the value-copy layer.
const DEPTH_SHARE: f64 = 0.45;
const VALUE_COPY_LEAD: f64 = 11.5;

/// The paper's programs, and its number of pairs at each level.
pub(crate) const USUAL: Sample = Sample { chains: 3, order: Order::Level, depths: &[3], n: 24 };

/// The result of [`run`].
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Outcome {
    /// The mean crossing, with a bootstrap interval over pairs.
    pub cutoff: Estimate,
    /// The rule that chose which pairs count. It is never `auto`.
    pub keep: Keep,
    /// How many chains the programs have, and so how many roots the model chooses among. If they differ, the fewest.
    pub chains: usize,
    /// The layer that the first weaker rule predicts: 45% of the blocks.
    pub depth_rule: f64,
    /// The layer that the second weaker rule predicts: the value-copy layer minus 11.5, and at least 0.
    pub value_copy_rule: Option<f64>,
    /// The first layer at which the last token holds half the effect of value pairs. `None` if no such pair was kept.
    pub value_copy_layer: Option<usize>,
    /// For each level from 2, the pointer pairs, restored at the changed pointer.
    pub levels: Vec<Level>,
    /// Under `solved`, the signal over every pointer pair tried, solved or not. An older stored result has none.
    #[serde(default)]
    pub screened: Option<Signal>,
    /// Value pairs of depth 1, restored at the last token.
    pub value_pairs: Level,
}

/// The predicted last layer at which an adapter works. It and its interval lie within the model's blocks.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Prediction {
    /// The predicted layer.
    pub value: f64,
    /// The lower end of the layer's 95% interval.
    pub low: f64,
    /// The upper end of the layer's 95% interval.
    pub high: f64,
    /// The name of the rule that predicts the layer.
    pub rule: String,
    /// Whether the model follows the pointer. If that is not shown, the layer holds only if an adapter works at all.
    #[serde(default)]
    pub evidence: Evidence,
}

/// The pairs whose change is at one level.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Level {
    /// The level of the changed line in its chain, where 1 is the root.
    pub level: usize,
    /// How many pairs were looked at.
    pub tried: usize,
    /// How many pairs were kept.
    pub kept: usize,
    /// The first layer at which `curve` passes one half.
    pub crossing: Option<usize>,
    /// The kept pairs' mean effect at each layer, weighted under `all`.
    pub curve: Vec<f64>,
    /// Each kept pair, with its effects.
    pub pairs: Vec<Restoration>,
}

/// A pair restored at one position.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Restoration {
    /// The pair.
    #[serde(flatten)]
    pub pair: Pair,
    /// The position that was restored.
    pub position: usize,
    /// The clean margin less the corrupt one.
    pub change: f32,
    /// The effect at layers 0 to N.
    pub effect: Vec<f32>,
}

/// Measures the cutoff, by the settings `depth`, `n` and `keep`. The programs' seed also seeds the bootstrap.
pub fn run(subject: &Subject, programs: &Programs, settings: &Settings) -> Result<Outcome> {
    subject.accept(settings, "depth n keep")?;
    let depth = settings.depth.unwrap_or(USUAL.depths[0]);
    let n = settings.source.n.unwrap_or(USUAL.n);
    require!(depth >= 2, "the cutoff needs a {} of at least 2, for there to be a pointer", setting("depth"));
    programs.of_depth(depth).next().transpose()?;
    let supplies = (2..=depth).map(|level| Pairs::new(subject, programs, depth, Change::Pointer(level)));
    let mut supplies = supplies.collect::<Result<Vec<_>>>()?;
    let keep = settle(settings.keep, &mut supplies)?;

    let mut levels = Vec::new();
    let mut chains = usize::MAX;
    let mut screened = Vec::new();
    for (level, mut supply) in (2..).zip(supplies) {
        let found = Level::measure(level, &mut supply, keep, n, |pair| pair.contrast.alignment.changed[0], leaves)?;
        supply.require_any(keep, found.kept)?;
        levels.push(found);
        chains = chains.min(supply.fewest_chains);
        screened.extend(supply.screened);
    }
    let groups: Vec<&[Restoration]> = levels.iter().map(|level| level.pairs.as_slice()).collect();
    let layers = subject.shape().layers;
    let cutoff = bootstrap(&groups, programs.design.seed, |groups| {
        mean(groups.iter().map(|pairs| leaves(&curve(keep, pairs)).unwrap_or(layers) as f64))
    });

    let drawn = programs.drawn();
    let mut supply = Pairs::new(subject, &drawn, 1, Change::Value)?;
    let value_pairs = Level::measure(1, &mut supply, keep, n, |pair| pair.spans.ids.len() - 1, arrives)?;
    Ok(Outcome {
        cutoff,
        keep,
        chains,
        depth_rule: DEPTH_SHARE * layers as f64,
        value_copy_rule: value_pairs.crossing.map(|layer| (layer as f64 - VALUE_COPY_LEAD).max(0.0)),
        value_copy_layer: value_pairs.crossing,
        levels,
        screened: (keep == Keep::Solved)
            .then(|| Signal::of(screened.iter().map(|(clean, change)| (&**clean, *change)))),
        value_pairs,
    })
}

impl Outcome {
    /// The last layer at which an adapter should work.
    pub fn prediction(&self) -> Prediction {
        // A curve has a point for each of layers 0 to N, and the last block is N − 1.
        let last_block = self.levels.first().map_or(0, |level| level.curve.len().saturating_sub(2)) as f64;
        let [value, low, high] =
            [self.cutoff.value, self.cutoff.low, self.cutoff.high].map(|layer| layer.clamp(0.0, last_block));
        Prediction { value, low, high, rule: "cutoff".into(), evidence: self.evidence() }
    }

    /// A layer safely before the cutoff: 70% of it, which is where the paper's Qwen3-8B adapter sits.
    pub fn safe_layer(&self) -> usize {
        (0.7 * self.cutoff.value) as usize
    }
}

impl Level {
    fn measure(
        level: usize,
        supply: &mut Pairs,
        keep: Keep,
        count: usize,
        position: fn(&Candidate) -> usize,
        crossing: fn(&[f64]) -> Option<usize>,
    ) -> Result<Self> {
        let restored = supply.restore(keep, count, |candidate| vec![position(candidate)])?;
        let pairs: Vec<Restoration> = (restored.into_iter())
            .map(|(candidate, found)| Restoration {
                position: position(&candidate),
                pair: candidate.contrast.pair,
                change: found.change,
                effect: found.effect.concat(),
            })
            .collect();
        let curve = curve(keep, &pairs.iter().collect::<Vec<_>>());
        Ok(Self { level, tried: supply.tried, kept: pairs.len(), crossing: crossing(&curve), curve, pairs })
    }
}

fn curve(keep: Keep, pairs: &[&Restoration]) -> Vec<f64> {
    let layers = pairs.first().map_or(0, |pair| pair.effect.len());
    (0..layers).map(|layer| keep.mean(pairs.iter().map(|pair| (pair.change, pair.effect[layer])))).collect()
}
