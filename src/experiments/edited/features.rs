//! Zeroing a dictionary's features, beside other features that are as active on the same prompts. A feature that is drawn
//! from the whole dictionary would seldom fire, and would be no control.

use serde::{Deserialize, Serialize};

use super::{CONTROLS, Step};
use crate::Result;
use crate::engine::Results;
use crate::error::{require, setting};
use crate::experiments::Subject;
use crate::experiments::scoring::question_of;
use crate::experiments::units::{Features, named_features};
use crate::random::Random;
use crate::tasks::Program;

/// Each control is drawn from this many features whose mean activation is nearest.
const NEAREST: usize = 10;

/// The features that were zeroed, and those that were zeroed in their place as controls.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Zeroed {
    /// Each feature's mean activation on the prompts, after their first tokens.
    pub mean_activations: Vec<f64>,
    /// The features of each control.
    pub controls: Vec<Vec<usize>>,
    /// The sum of each control's mean activations.
    pub control_activations: Vec<f64>,
}

impl Zeroed {
    /// The summed mean activation of the features, and on average that of a control.
    pub(super) fn activities(&self) -> (f64, f64) {
        (self.mean_activations.iter().sum(), crate::stats::mean(self.control_activations.iter().copied()))
    }
}

pub(super) fn zeroing(
    subject: &Subject,
    features: &Features,
    programs: &[Program],
    seed: u64,
) -> Result<(Step, Zeroed)> {
    let named = features.named()?;
    let means: Vec<f64> = subject.once("mean activations", || mean_activations(subject, features, programs))?;
    require!(
        named.iter().any(|&feature| means[feature] > 0.0),
        "no token of these prompts activates {}, so there is nothing to zero; `scan` shows where features fire",
        named_features(named)
    );
    require!(
        2 * named.len() <= means.len(),
        "{} takes over half of the features, which leaves too few for a control",
        setting("features")
    );

    let mut controls = Vec::new();
    for draw in 0..CONTROLS {
        let mut random = Random::new(seed, "features", &[draw]);
        let mut others: Vec<usize> = (0..means.len()).filter(|feature| !named.contains(feature)).collect();
        let draw_like = |&feature: &usize| {
            let distance = |other: &usize| (means[*other] - means[feature]).abs();
            let nearest = NEAREST.min(others.len());
            others.select_nth_unstable_by(nearest - 1, |a, b| distance(a).total_cmp(&distance(b)).then(a.cmp(b)));
            others[..nearest].sort_unstable();
            others.swap_remove(random.below(nearest))
        };
        controls.push(named.iter().map(draw_like).collect::<Vec<usize>>());
    }

    let edits = |zeroed: &[usize]| Ok(vec![features.zeroing(zeroed)?]);
    let random = controls.iter().map(|control| edits(control)).collect::<Result<_>>()?;
    let step = Step { layer: Some(features.dictionary.site().layer()), strength: None, own: edits(named)?, random };
    let of = |features: &[usize]| features.iter().map(|&feature| means[feature]).collect::<Vec<f64>>();
    let control_activations = controls.iter().map(|control| of(control).iter().sum()).collect();
    Ok((step, Zeroed { mean_activations: of(named), controls, control_activations }))
}

fn mean_activations(
    subject: &Subject,
    Features { dictionary, .. }: &Features,
    programs: &[Program],
) -> Result<Vec<f64>> {
    let prompts = programs.iter().map(|program| Ok(question_of(subject.tokenizer(), subject.shape(), program)?.ids));
    let mut prompts = prompts.collect::<Result<Vec<Vec<u32>>>>()?;
    prompts.retain(|ids| ids.len() > 1);
    let tokens: usize = prompts.iter().map(|ids| ids.len() - 1).sum();
    let means = &std::cell::RefCell::new(vec![0.0; dictionary.size()]);
    subject.progress.begin("Finding how active each feature is");
    subject.in_batches(&prompts, &|done| subject.progress.proceed(done / prompts.len() as f64), |batch, ids| {
        let run = subject.prompt(batch, ids)?;
        let read = batch.record(run, dictionary.site(), 1..ids.len())?;
        Ok(move |results: &Results| {
            let parts = (ids.len() - 1).div_ceil(subject.model.rows_of_width(dictionary.size()));
            for rows in results.get(read)?.chunk(parts, 0)? {
                let sums: Vec<f32> = dictionary.encode(&rows, None)?.sum(0)?.to_vec1()?;
                means.borrow_mut().iter_mut().zip(sums).for_each(|(mean, sum)| *mean += f64::from(sum) / tokens as f64);
            }
            Ok(())
        })
    })?;
    Ok(means.take())
}
