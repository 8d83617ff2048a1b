//! Which few directions carry the difference between a pair's prompts? This is distributed alignment search (Geiger et
//! al., arXiv:2303.02536), on the residual stream of the frozen model.
//!
//! ```text
//! interchange:  h ← h + U·Uᵀ·(the clean prompt's h − h)        in the corrupt prompt, at the spans' tokens
//! effect = Σ (margin after the interchange − corrupt margin) / Σ (clean margin − corrupt margin)
//! ```
//!
//! `learning.rs` finds U for each layer. A learnt subspace can fit anything, so effects are measured on held-out pairs.

mod learning;
mod page;
mod settings;

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use super::directions::random_subspace;
use super::probe::split::{Shared, connected};
use super::restore::{EQUAL_MARGINS, MarginKind};
use super::span_pairs::{Matched, SpannedPair};
use super::{Headline, Subject};
use crate::Result;
use crate::engine::{Edit, Results, Site, Subspace};
use crate::error::{require, setting};
use crate::random::Random;
use crate::stats::{Estimate, FEW, Ratio, Resamples, argmax, mean, mean_with_interval};

pub use settings::Settings;

/// The fewest units that can be split: groups of pairs that share a prompt or a `group`.
const FEWEST: usize = 8;

/// What the command `subspace` saves.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Outcome {
    /// How many directions each layer's subspace has.
    pub rank: usize,
    /// The rows of the pairs that the subspaces were fitted on.
    pub fitted: Vec<usize>,
    /// The held-out pairs.
    pub held_out: Vec<HeldOut>,
    /// How many independent sets the held-out pairs make, when those that share a prompt or a `group` are joined.
    pub held_out_units: usize,
    /// Each direction points toward the prompts that have this answer.
    pub toward: String,
    /// Each layer's effects on the held-out pairs.
    pub layers: Vec<Layer>,
}

/// A pair that no subspace was fitted on.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct HeldOut {
    /// The pair's row in its file.
    pub row: usize,
    /// The clean prompt's tokens, and the corrupt one's.
    pub token_ids: [Vec<u32>; 2],
    /// The positions that are interchanged, each in the clean prompt and in the corrupt one.
    pub positions: Vec<[usize; 2]>,
    /// The answer's tokens, and the foil's.
    pub choice_ids: [Vec<u32>; 2],
    /// The margin on the clean prompt.
    pub clean_margin: f64,
    /// The margin on the corrupt prompt.
    pub corrupt_margin: f64,
    /// For each of [`Outcome::layers`], the margin after the learnt interchange, the random one and the whole stream's.
    pub margins: Vec<[f64; 3]>,
}

/// One layer's effects, each with its 95% bootstrap interval over the held-out units.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Layer {
    /// The layer.
    pub layer: usize,
    /// The effect of the learnt subspace.
    pub effect: Ratio,
    /// The effect of a random subspace of the same rank.
    pub random: Ratio,
    /// The effect of the whole residual stream at those tokens.
    pub whole: Ratio,
    /// The share of the pairs in which the answer beats the foil after the learnt interchange.
    pub accuracy: f64,
}

/// What follows from an [`Outcome`].
#[derive(Debug, Clone, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Verdict {
    /// The mean over the held-out pairs of the clean margin less the corrupt one.
    pub change: Estimate,
    /// The index in [`Outcome::layers`] of the layer with the largest effect.
    pub best: usize,
    /// Whether the pairs' change is clearly above 0, and that layer's effect clearly above the random one.
    pub is_clear: bool,
    /// The first layer whose effect is clearly over a half.
    pub first_over_half: Option<usize>,
    /// The layers whose effect is clearly over the whole stream's: the subspace does there what the prompt does not.
    pub beyond_whole: Vec<usize>,
    /// Whether too few pairs are held out for the intervals to hold.
    pub are_few: bool,
}

/// The positions of all a pair's spans, each as `[clean, corrupt]` and each once.
fn positions(pair: &SpannedPair) -> Vec<[usize; 2]> {
    let of_span =
        |Matched { clean, corrupt }: &Matched| clean.iter().zip(corrupt).map(|(&a, &b)| [a, b]).collect::<Vec<_>>();
    pair.spans.iter().flat_map(of_span).collect::<BTreeSet<_>>().into_iter().collect()
}

fn prompts<'a>(pair: &SpannedPair<'a>) -> [&'a [u32]; 2] {
    [&pair.contrast.clean.ids, &pair.contrast.corrupt.ids]
}

/// The indices of the pairs, in *units*: those that share a prompt or a `group` are not independent.
fn units(pairs: &[SpannedPair]) -> Vec<Vec<usize>> {
    connected(pairs.iter().map(|pair| Shared::of(prompts(pair), pair.group.as_deref())).collect())
}

/// The pairs to fit on, and those of a quarter of the units to hold out.
fn split(pairs: Vec<SpannedPair<'_>>, seed: u64) -> Result<[Vec<SpannedPair<'_>>; 2]> {
    let mut units = units(&pairs);
    require!(
        units.len() >= FEWEST,
        "pairs that share a prompt or a `group` stay on one side of the split, and these make {} of the {FEWEST} sets \
         that it needs; give more, or others as {}",
        units.len(),
        setting("test")
    );
    Random::new(seed, "split", &[]).shuffle(&mut units);
    let held_out: BTreeSet<_> = units[..units.len().div_ceil(4)].iter().flatten().map(|&own| pairs[own].row).collect();
    let (tested, fitted) = pairs.into_iter().partition(|pair| held_out.contains(&pair.row));
    Ok([fitted, tested])
}

/// Interchanges each layer's subspace, a random one and the whole stream in the held-out pairs.
fn test(
    subject: &Subject,
    pairs: &[SpannedPair],
    learnt: &[(usize, Subspace)],
    seed: u64,
) -> Result<(Vec<HeldOut>, Vec<Layer>)> {
    let random = learnt
        .iter()
        .map(|(layer, own)| random_subspace(own.rank(), own.width(), seed, *layer))
        .collect::<Result<Vec<_>>>()?;
    let metric = MarginKind::Margin;
    let held_out = subject.measure(
        "Testing on held-out pairs",
        pairs,
        |pair| pair.contrast.clean.ids.len(),
        |batch, pair| {
            let contrast = pair.contrast;
            let clean = subject.prompt(batch, &contrast.clean.ids)?;
            let corrupt = subject.prompt(batch, &contrast.corrupt.ids)?;
            let mut asked =
                vec![metric.ask(batch, clean, &contrast.clean)?, metric.ask(batch, corrupt, &contrast.corrupt)?];
            let positions = positions(pair);
            for ((layer, own), random) in learnt.iter().zip(&random) {
                for along in [Some(own), Some(random), None] {
                    let edit = |&[source, target]: &[usize; 2]| {
                        let (site, shift) = (Site::Resid(*layer), source as isize - target as isize);
                        match along {
                            Some(along) => Edit::interchange_shifted(site, [target], clean, shift, along),
                            None => Edit::replace_shifted(site, None, [target], clean, shift),
                        }
                    };
                    let run = batch.branch(corrupt, positions.iter().map(edit))?;
                    asked.push(metric.ask(batch, run, &contrast.corrupt)?);
                }
            }
            Ok(move |results: &Results| {
                let margins = asked.iter().map(|own| metric.margin(own, contrast.right, results).map(f64::from));
                let margins = margins.collect::<Result<Vec<f64>>>()?;
                let choice = contrast.choice(metric);
                Ok(HeldOut {
                    row: pair.row,
                    token_ids: [contrast.clean.ids.clone(), contrast.corrupt.ids.clone()],
                    positions,
                    choice_ids: [choice.answers, choice.foils],
                    clean_margin: margins[0],
                    corrupt_margin: margins[1],
                    margins: margins[2..].as_chunks().0.to_vec(),
                })
            })
        },
    )?;

    let changes = changes(&held_out);
    require!(
        changes.iter().sum::<f64>().abs() >= f64::from(EQUAL_MARGINS),
        "the held-out pairs' clean and corrupt margins are equal, so no effect is defined"
    );
    let units = units(pairs);
    let by_unit =
        |terms: &[f64]| units.iter().map(|unit| unit.iter().map(|&own| terms[own]).sum()).collect::<Vec<f64>>();
    let resamples = Resamples::new(units.len(), seed);
    let layer = |(index, &(layer, _)): (usize, &(usize, Subspace))| {
        let gains = |which: usize| {
            held_out.iter().map(|pair| pair.margins[index][which] - pair.corrupt_margin).collect::<Vec<_>>()
        };
        let [effect, random, whole] =
            [0, 1, 2].map(|which| resamples.ratio(&by_unit(&gains(which)), &by_unit(&changes)));
        Layer { layer, effect, random, whole, accuracy: mean(held_out.iter().map(|pair| pair.margins[index][0] > 0.0)) }
    };
    let layers = learnt.iter().enumerate().map(layer).collect();
    Ok((held_out, layers))
}

fn changes(pairs: &[HeldOut]) -> Vec<f64> {
    pairs.iter().map(|pair| pair.clean_margin - pair.corrupt_margin).collect()
}

impl Outcome {
    fn verdict(&self) -> Verdict {
        let change = mean_with_interval(&changes(&self.held_out));
        let is_over = |own: Ratio, bound: f64| own.low.is_some_and(|low| low > bound);
        let top = |own: Ratio| own.high.unwrap_or(own.value);
        let best = argmax(self.layers.iter().map(|own| own.effect.value));
        Verdict {
            change,
            best,
            is_clear: change.low > 0.0
                && self.layers.get(best).is_some_and(|own| is_over(own.effect, top(own.random).max(0.0))),
            first_over_half: self.layers.iter().find(|own| is_over(own.effect, 0.5)).map(|own| own.layer),
            beyond_whole: self
                .layers
                .iter()
                .filter(|own| is_over(own.effect, top(own.whole).max(0.0) + 0.05))
                .map(|own| own.layer)
                .collect(),
            are_few: self.held_out_units < FEW,
        }
    }

    fn headlines(&self, verdict: &Verdict) -> Vec<Headline> {
        let of = |Layer { layer, effect, .. }: &Layer| {
            let own = Headline::new("best held-out effect", effect.value).within(effect.interval());
            own.remarking(Some(format!("at layer {layer}")))
                .noting(!verdict.is_clear, "not clearly over a random subspace's")
                .if_few(verdict.are_few)
        };
        self.layers.get(verdict.best).map(of).into_iter().collect()
    }
}
