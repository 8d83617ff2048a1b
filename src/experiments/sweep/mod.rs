//! Where does the adapter really stop working? The verdict on adapters trained at several layers.
//!
//! With R0 the frozen reach, a layer *works* if its reach is at least R0 + (best reach − R0) / 2. The *bracket* is the
//! highest working layer and the next one tested. A prediction *passes* if it lies within one layer of the bracket.
//! If no adapter gains half a line, no layer works.
//!
//! A sweep is made of results that have folders of their own, so it is run with [`Experiment::run`](super::Experiment::run).

mod command;
pub(crate) mod page;
mod search;
mod settings;
mod verdict;

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::{Accuracy, Keep, cutoff};
use crate::stats::{Bound, Estimate, mean, reach_of};

pub use settings::Settings;
pub use verdict::Verdict;

/// The most layers that [`layers_around`] gives.
const LAYERS_AROUND: usize = 5;

/// The least gain in reach that counts. An adapter that learns only to guess among two roots gains 0.2, from 1.2 to 1.4.
pub(crate) const LEAST_GAIN: f64 = 0.5;

/// The result of a sweep.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Outcome {
    /// R0, the frozen model's reach, as a mean over the seeds.
    pub frozen_reach: f64,
    /// The least reach at which a layer counts as working.
    pub threshold: f64,
    /// Where adapters stop working. `None` if no layer works: no adapter gains half a line on the frozen model.
    pub bracket: Option<Bracket>,
    /// The frozen model's cutoff.
    pub cutoff: Estimate,
    /// The rule that chose the pairs for the cutoff.
    pub keep: Keep,
    /// Whether the frozen model follows the pointer. `None` in a stored sweep that did not record it.
    #[serde(default)]
    pub evidence: Option<cutoff::Evidence>,
    /// The layers predicted by the cutoff and by the weaker rules.
    pub predictions: Vec<Prediction>,
    /// The layers tested, in rising order.
    pub layers: Vec<Layer>,
}

/// The layers between which adapters stop working.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Bracket {
    /// The highest layer tested that works.
    pub last_working: usize,
    /// The next layer tested above `last_working`; `None` if there is none.
    pub first_failing: Option<usize>,
}

/// One rule's prediction of the last useful layer.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Prediction {
    /// The rule's name: `cutoff`, `depth` or `value-copy`.
    pub rule: String,
    /// The layer that the rule predicts.
    pub layer: f64,
    /// Whether the prediction is within one layer of the bracket. `None` if the layers tested do not settle that.
    pub passes: Option<bool>,
}

/// The adapters at one layer.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Layer {
    /// The layer.
    pub layer: usize,
    /// The adapters' reach, as a mean over seeds.
    pub reach: f64,
    /// Whether `reach` is at least the sweep's threshold. No layer works if the sweep has no bracket.
    pub works: bool,
    /// One adapter for each seed.
    pub runs: Vec<Trained>,
}

/// One adapter.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Trained {
    /// The seed that the adapter was trained with.
    pub seed: u64,
    /// The folder of the adapter's own `train` result.
    pub folder: String,
    /// The adapter's reach by exact accuracy, with depth 1 taken as passed.
    pub reach: f64,
    /// Whether `reach` is only a bound, and which kind.
    pub bound: Option<Bound>,
    /// The frozen model's reach on the same programs.
    pub frozen_reach: f64,
    /// The adapter's accuracy at each depth.
    pub depths: Vec<Accuracy>,
}

/// Reach by exact accuracy with depth 1's taken as 1, so that learning the answer's format is no gain.
pub(crate) fn reach(depths: &[Accuracy]) -> (f64, Option<Bound>) {
    let deeper = depths.iter().filter_map(|row| Some((row.depth.filter(|&depth| depth > 1)?, row.exact)));
    reach_of(&[(1, 1.0)].into_iter().chain(deeper).collect::<Vec<_>>())
}

/// Five layers to try: one safely before the cutoff, and four around it.
pub(crate) fn layers_around(cutoff: &cutoff::Outcome, blocks: usize) -> Vec<usize> {
    let step = (blocks as f64 / 16.0).max(1.0);
    let near =
        [-1.0, 0.0, 1.0, 3.0].map(|steps| ((cutoff.cutoff.value + steps * step).round() as usize).min(blocks - 1));
    near.into_iter().chain([cutoff.safe_layer().min(blocks - 1)]).collect::<BTreeSet<_>>().into_iter().collect()
}

impl Bracket {
    pub(crate) fn passes(self, prediction: f64) -> Option<bool> {
        let last = self.last_working as f64;
        match self.first_failing {
            Some(failing) => Some((last - 1.0..=failing as f64 + 1.0).contains(&prediction)),
            // The true bracket is here or higher, so only a prediction well under it is known to fail.
            None => (prediction < last - 1.0).then_some(false),
        }
    }

    /// How many layers a prediction lies above the bracket, or if negative, under it. It is 0 within the bracket, and
    /// unknown if the layers tested do not settle whether it passes.
    pub(crate) fn error(self, prediction: f64) -> Option<f64> {
        self.passes(prediction)?;
        let above = self.first_failing.map_or(0.0, |failing| (prediction - failing as f64).max(0.0));
        let under = (self.last_working as f64 - prediction).max(0.0);
        Some(above - under)
    }

    fn ends(self) -> impl Iterator<Item = usize> {
        [self.last_working].into_iter().chain(self.first_failing)
    }
}

/// The adapters trained so far, by layer.
#[derive(Default)]
struct Adapters(BTreeMap<usize, Vec<Trained>>);

impl Adapters {
    fn frozen_reach(&self) -> f64 {
        let by_seed: BTreeMap<u64, f64> = self.0.values().flatten().map(|run| (run.seed, run.frozen_reach)).collect();
        mean(by_seed.into_values())
    }

    /// Each layer with its mean reach, in rising order of layer.
    fn reaches(&self) -> Vec<(usize, f64)> {
        self.0.iter().map(|(&layer, runs)| (layer, mean(runs.iter().map(|run| run.reach)))).collect()
    }
}

impl Outcome {
    /// Whether each seed's adapter is on the same side of the threshold as the mean, at both ends of the bracket.
    /// `None` if there is no bracket, or if none differs but an end has only one seed.
    pub fn confirmed(&self) -> Option<bool> {
        let bracket = self.bracket?;
        let ends = || self.layers.iter().filter(|layer| bracket.ends().any(|end| end == layer.layer));
        let agrees = |end: &Layer| end.runs.iter().all(|run| (run.reach >= self.threshold) == end.works);
        if !ends().all(agrees) {
            return Some(false);
        }
        ends().all(|end| end.runs.len() > 1).then_some(true)
    }

    /// Whether the sweep has a bracket though the gain is under [`LEAST_GAIN`], as a result of format 1 may.
    pub(crate) fn rests_on_noise(&self) -> bool {
        self.bracket.is_some() && 2.0 * (self.threshold - self.frozen_reach) < LEAST_GAIN - 1e-9
    }
}

fn judge(adapters: Adapters, cutoff: &cutoff::Outcome) -> Outcome {
    let frozen_reach = adapters.frozen_reach();
    let reaches = adapters.reaches();
    let (threshold, bracket) = bracket(frozen_reach, &reaches);
    let rules = [
        ("cutoff", Some(cutoff.prediction().value)),
        ("depth", Some(cutoff.depth_rule)),
        ("value-copy", cutoff.value_copy_rule),
    ];
    let predictions = rules.into_iter().filter_map(|(rule, layer)| {
        let layer = layer?;
        Some(Prediction { rule: rule.into(), layer, passes: bracket.and_then(|bracket| bracket.passes(layer)) })
    });
    let layer =
        |((layer, runs), (_, reach))| Layer { layer, reach, works: bracket.is_some() && reach >= threshold, runs };
    Outcome {
        frozen_reach,
        threshold,
        bracket,
        cutoff: cutoff.cutoff,
        keep: cutoff.keep,
        evidence: Some(cutoff.evidence()),
        predictions: predictions.collect(),
        layers: adapters.0.into_iter().zip(reaches).map(layer).collect(),
    }
}

/// The threshold and the bracket, from (layer, reach).
fn bracket(frozen: f64, reaches: &[(usize, f64)]) -> (f64, Option<Bracket>) {
    let best = reaches.iter().map(|&(_, reach)| reach).fold(frozen, f64::max);
    let threshold = frozen + (best - frozen) / 2.0;
    let last = reaches.iter().rposition(|&(_, reach)| reach >= threshold).filter(|_| best >= frozen + LEAST_GAIN);
    let first_failing = |index: usize| reaches.get(index + 1).map(|&(layer, _)| layer);
    (threshold, last.map(|index| Bracket { last_working: reaches[index].0, first_failing: first_failing(index) }))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_reference_run_has_the_bracket_17_to_20() {
        let exact = [[1.0, 1.0, 0.78, 0.5], [1.0, 1.0, 0.56, 0.45], [1.0, 0.58, 0.47, 0.44], [0.73, 0.64, 0.55, 0.45]];
        let row = |(depth, exact)| Accuracy {
            depth: Some(depth),
            n: 64,
            choice: None,
            choice_interval: None,
            exact,
            exact_interval: [0.0, 1.0],
        };
        let reaches = exact.map(|exact| reach(&(1..).zip(exact).map(row).collect::<Vec<_>>()).0);
        assert_eq!(reaches.map(|reach| (reach * 10.0).round()), [29.0, 25.0, 15.0, 16.0]);
        let found = bracket(1.2, &[10, 17, 20, 24].into_iter().zip(reaches).collect::<Vec<_>>()).1;
        assert_eq!(found, Some(Bracket { last_working: 17, first_failing: Some(20) }));
    }

    #[test]
    fn the_published_verdicts_follow_from_the_published_brackets() {
        for (cutoff, last_working, failing, passes) in
            [(20.5, 20, 21, true), (12.5, 13, 15, true), (23.0, 24, 27, true), (19.0, 22, 26, false)]
        {
            assert_eq!(Bracket { last_working, first_failing: Some(failing) }.passes(cutoff), Some(passes));
        }
    }

    #[test]
    fn the_error_is_the_distance_to_the_bracket() {
        let closed = Bracket { last_working: 22, first_failing: Some(26) };
        assert_eq!([19.0, 22.0, 25.0, 27.5].map(|layer| closed.error(layer)), [-3.0, 0.0, 0.0, 1.5].map(Some));
        let open = Bracket { first_failing: None, ..closed };
        assert_eq!([19.0, 23.0].map(|layer| open.error(layer)), [Some(-3.0), None]);
    }

    #[test]
    fn each_seed_counts_once_in_the_frozen_reach() {
        let run = |seed, frozen_reach| Trained {
            seed,
            folder: String::new(),
            reach: 3.0,
            bound: None,
            frozen_reach,
            depths: vec![],
        };
        let adapters = Adapters([(2, vec![run(0, 1.0)]), (4, vec![run(0, 1.0), run(1, 2.0)])].into());
        assert_eq!(adapters.frozen_reach(), 1.5);
    }

    #[test]
    fn a_bracket_is_confirmed_only_if_two_seeds_agree_at_both_ends() {
        let run = |&reach: &f64| Trained {
            seed: 0,
            folder: String::new(),
            reach,
            bound: None,
            frozen_reach: 1.2,
            depths: vec![],
        };
        let confirmed = |working: &[f64], failing: &[f64]| {
            let layer = |layer, reaches: &[f64]| Layer {
                layer,
                reach: 0.0,
                works: layer == 4,
                runs: reaches.iter().map(run).collect(),
            };
            let outcome = Outcome {
                frozen_reach: 1.2,
                threshold: 2.0,
                bracket: Some(Bracket { last_working: 4, first_failing: Some(6) }),
                cutoff: Estimate { value: 5.0, low: 5.0, high: 5.0 },
                keep: Keep::All,
                evidence: None,
                predictions: Vec::new(),
                layers: vec![layer(4, working), layer(6, failing)],
            };
            outcome.confirmed()
        };
        assert_eq!(confirmed(&[2.5, 2.1], &[1.4, 1.9]), Some(true));
        assert_eq!(confirmed(&[2.5, 1.9], &[1.4, 1.9]), Some(false));
        assert_eq!(confirmed(&[2.5, 2.1], &[1.4, 2.1]), Some(false));
        assert_eq!(confirmed(&[2.5, 2.1], &[1.4]), None);
        assert_eq!(confirmed(&[3.0], &[2.4, 1.4]), Some(false));
    }

    #[test]
    fn without_a_gain_or_a_failing_layer_nothing_passes() {
        assert_eq!(bracket(1.2, &[(3, 1.2), (5, 1.1)]).1, None);
        assert_eq!(bracket(1.2, &[(3, 1.55), (5, 1.3)]).1, None, "guessing is no gain");
        let open = bracket(1.2, &[(3, 3.0), (5, 3.0)]).1.unwrap();
        assert_eq!((open.passes(5.0), open.passes(3.0)), (None, Some(false)));
    }
}
