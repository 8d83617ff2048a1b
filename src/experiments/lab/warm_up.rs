//! Measures how many training steps on text a warm-up on a formal language saves (Hu et al., arXiv:2502.19249).

use serde::Serialize;

use super::tasks::Kind;
use super::train::Outcome;
use crate::Result;
use crate::saved::Saved;

/// The settings that a baseline must share with the warmed-up run on text. They must also have the same text.
const TRAINING: &str = "task words length symbols seed steps batch lr warmup weight_decay freeze n \
                        schedule dropout patience validate_every min_loops";
/// The settings that a baseline must share with the warm-up run, so that both start from the same kind of model.
const START: &str = "family blocks heads width mlp init_rate scaled_init loops";

/// A run on text, the warm-up that it continued from, and a baseline trained on text alone, each named by its digest.
#[derive(Serialize)]
pub(crate) struct WarmUp {
    pub run: String,
    pub warm_up: String,
    pub baseline: String,
    /// What the warm-up saved. `None` if either run is already at the compared loss by its first test.
    pub worth: Option<Worth>,
    pub published_rate: Option<f64>,
}

/// A test loss curve, as `(step, loss)` in order of step.
type Curve = [(f64, f64)];

#[derive(Debug, Clone, Copy, PartialEq, Serialize)]
pub(crate) struct Worth {
    /// The loss at which the runs are compared. `steps` has the text steps to reach it, without and with the warm-up.
    pub loss: f64,
    pub steps: [f64; 2],
    /// The marginal rate of substitution: steps on text saved, for each step of the warm-up.
    pub rate: f64,
    /// The share of the baseline's steps that is saved, counting the warm-up's own steps as a cost.
    pub saving: f64,
}

struct Training<'a> {
    saved: &'a Saved,
    outcome: Outcome,
}

fn names(list: &str) -> Vec<&str> {
    list.split_whitespace().collect()
}

pub(crate) fn agree(a: &Saved, b: &Saved, settings: &[&str]) -> bool {
    settings.iter().all(|&name| a.settings.get(name) == b.settings.get(name))
}

/// Finds each run on text whose warm-up and baseline are also among the results, both trained from scratch.
pub(crate) fn among(results: &[Saved]) -> Result<Vec<WarmUp>> {
    let mut trainings = Vec::new();
    for saved in results.iter().filter(|saved| saved.kind == "lab-train") {
        trainings.push(Training { saved, outcome: saved.outcome()? });
    }
    Ok(trainings.iter().filter_map(|own| own.warm_up(&trainings)).collect())
}

impl Training<'_> {
    fn warm_up(&self, all: &[Self]) -> Option<WarmUp> {
        let parent = self.outcome.parent_digest.as_ref()?;
        let text = self.outcome.text_digest.as_ref()?;
        let from_scratch = || all.iter().filter(|other| other.saved.setting::<String>("from").is_none());
        let is_parent = |other: &&Self| other.saved.run.files.values().flatten().any(|digest| digest == parent);
        // A model of `chains` has another RoPE base than any baseline, so the two cannot be compared.
        let warm_up =
            from_scratch().find(is_parent).filter(|found| found.saved.setting("task") != Some(Kind::Chains))?;
        let baseline = from_scratch().find(|other| {
            other.outcome.text_digest.as_ref() == Some(text)
                && agree(other.saved, self.saved, &names(TRAINING))
                && agree(other.saved, warm_up.saved, &names(START))
                && other.is_untied() == (self.is_untied() || warm_up.is_untied())
        })?;
        let language = warm_up.saved.setting::<String>("task").zip(warm_up.saved.setting("symbols"));
        Some(WarmUp {
            run: self.saved.run.digest.clone(),
            warm_up: warm_up.saved.run.digest.clone(),
            baseline: baseline.saved.run.digest.clone(),
            worth: worth(&baseline.curve(), &self.curve(), warm_up.outcome.steps() as f64),
            published_rate: language.and_then(|(task, symbols)| published_rate(&task, symbols)),
        })
    }

    fn is_untied(&self) -> bool {
        self.saved.setting("untied") == Some(true)
    }

    fn curve(&self) -> Vec<(f64, f64)> {
        self.outcome.tests.iter().map(|test| (test.step as f64, test.score.loss)).collect()
    }
}

/// The step at which a curve first falls to `loss`, interpolated. `None` if it is already there at its first test.
fn steps_to(curve: &Curve, loss: f64) -> Option<f64> {
    let at = curve.iter().position(|&(_, found)| found <= loss)?;
    let ((before, high), (after, low)) = (curve[at.checked_sub(1)?], curve[at]);
    Some(before + (after - before) * (high - loss) / (high - low))
}

/// Compares a warmed-up run with its baseline, at the lowest loss that both reach.
fn worth(baseline: &Curve, warmed: &Curve, warm_up_steps: f64) -> Option<Worth> {
    let best = |curve: &Curve| curve.iter().map(|&(_, loss)| loss).fold(f64::MAX, f64::min);
    let loss = best(baseline).max(best(warmed));
    let without = steps_to(baseline, loss)?;
    let with = steps_to(warmed, loss)?;
    let worth = Worth {
        loss,
        steps: [without, with],
        rate: (without - with) / warm_up_steps,
        saving: 1.0 - (warm_up_steps + with) / without,
    };
    (worth.rate.is_finite() && worth.saving.is_finite()).then_some(worth)
}

/// Hu et al.'s rate of substitution at 160 million parameters, for a language and its number of symbols.
fn published_rate(task: &str, symbols: usize) -> Option<f64> {
    match (task, symbols) {
        ("shuffle-dyck", 64) => Some(7.15),
        ("dyck", 64) => Some(3.57),
        ("dyck", 1) => Some(3.01),
        ("copy", 64) => Some(-0.25),
        ("random", 2) => Some(-6.60),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_curve_that_falls_twice_as_fast_saves_half_the_steps() {
        let curve = |slope: f64| [100.0, 300.0, 600.0, 800.0].map(|steps| (steps, 10.0 - slope * steps / 128.0));
        assert_eq!(
            worth(&curve(0.5), &curve(1.0), 200.0),
            Some(Worth { loss: 6.875, steps: [800.0, 400.0], rate: 2.0, saving: 0.25 })
        );
        assert_eq!(
            worth(&curve(1.0), &curve(0.5), 200.0),
            Some(Worth { loss: 6.875, steps: [400.0, 800.0], rate: -2.0, saving: -1.5 })
        );
        assert_eq!(worth(&curve(0.1), &curve(1.0), 200.0), None, "it was there before its first test");
    }
}
