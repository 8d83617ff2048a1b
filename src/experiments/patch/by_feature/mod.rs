//! Patching a dictionary's features. A feature takes the donor's value at every position but the first, and the
//! reconstruction's error stays as it was:
//!
//! ```text
//! x ← x + (donor's f − own f)·W_dec
//! gain ≈ Σ over positions of (donor's f − own f) · (W_dec · ∂margin/∂x)        in attribution patching
//! ```
//!
//! An effect is the pairs' summed gain in margin over their summed change, as elsewhere in `patch`.

pub(super) mod page;

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::estimate::ask_margin;
use super::{Direction, Method, Settings};
use crate::Result;
use crate::dictionary::Dictionary;
use crate::engine::{Batch, Dtype, Edit, Results, Run, Tensor};
use crate::error::require;
use crate::experiments::contrast::Contrast;
use crate::experiments::pairs::{Evidence, PairVerdict, TokenizedPairs, Yardstick};
use crate::experiments::restore::{EQUAL_MARGINS, Patching};
use crate::experiments::units::Features;
use crate::experiments::{Headline, Subject};
use crate::stats::{Ratio, Resamples};

/// How many patches of one pair are asked for together.
const STRIP: usize = 64;
/// How many positions' features are held at once.
const ROWS: usize = 16;

#[derive(Debug, Clone, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Outcome {
    pub(crate) direction: Direction,
    pub(crate) method: Method,
    /// The features that were named, or else all that differ in some pair. The largest in size come first, by their
    /// estimates if they have any.
    pub features: Vec<Feature>,
    /// The effect of patching all those features at once.
    pub together: Ratio,
    /// The effect of patching the whole activation at the same positions, which adds the reconstruction's error.
    pub whole: Ratio,
    /// How many pairs differ in their first token, which is not patched.
    pub start_apart: usize,
    #[serde(flatten)]
    pub evidence: Evidence,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Feature {
    pub feature: usize,
    /// The gradient's estimate of the effect, in attribution patching.
    pub estimate: Option<f64>,
    /// The effect of patching the feature. In attribution patching only the largest estimates have it.
    pub exact: Option<Ratio>,
    /// The gain in margin, exact if it was measured, by the index of each pair in which the feature differs.
    pub gains: Vec<(usize, f32)>,
}

/// What follows from an [`Outcome`].
#[derive(Debug, Clone, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Verdict {
    /// The index of the feature whose exact effect is largest in size, or else whose estimate is.
    pub strongest_feature: usize,
    /// The largest difference between an estimate and its exact effect.
    pub estimate_error: Option<f64>,
    /// Whether that is over a quarter of the largest exact effect, and over 0.01.
    pub are_estimates_off: bool,
    /// Whether the margin clearly differs between the clean and the corrupt prompts.
    pub pairs: PairVerdict,
}

/// How one feature differs between a pair's prompts.
#[derive(Default, Serialize, Deserialize)]
struct Difference {
    /// The multiple of its decoder's row that is added, by position of the prompt that is run.
    steps: Vec<(usize, f32)>,
    estimate: f32,
}

type Differences = BTreeMap<usize, Difference>;

#[derive(Clone, Copy)]
enum Patch {
    Feature(usize),
    Together,
    Whole,
}

struct Protocol<'a> {
    subject: &'a Subject<'a>,
    dictionary: &'a Dictionary,
    chosen: Option<&'a [usize]>,
    patching: Patching,
    pairs: Vec<&'a Contrast>,
}

/// The clean positions that are patched, each with its corrupt one.
fn patched_positions(pair: &Contrast) -> (Vec<usize>, Vec<usize>) {
    let differing = pair.alignment.joint_positions().filter(|&position| position >= pair.alignment.start);
    differing
        .filter_map(|at| Some((at, pair.alignment.matches[at]?)))
        .filter(|&(clean, corrupt)| clean > 0 && corrupt > 0)
        .unzip()
}

impl Protocol<'_> {
    /// The run that is patched, and its donor.
    fn runs(&self, batch: &mut Batch, pair: &Contrast) -> Result<[Run; 2]> {
        let [clean, corrupt] =
            [self.subject.prompt(batch, &pair.clean.ids)?, self.subject.prompt(batch, &pair.corrupt.ids)?];
        Ok(self.patching.direction.own_and_donor(clean, corrupt))
    }

    fn differences(&self, method: Method) -> Result<Vec<Differences>> {
        let site = self.dictionary.site();
        self.subject.measure(
            "Comparing the features",
            &self.pairs,
            |pair| pair.clean.ids.len(),
            |batch, pair| {
                let [own, donor] = self.runs(batch, pair)?;
                let (clean_at, corrupt_at) = patched_positions(pair);
                let [own_at, donor_at] = self.patching.direction.own_and_donor(clean_at, corrupt_at);
                require!(
                    !own_at.is_empty(),
                    "the prompt {:?} has only its first token, which is not patched",
                    pair.pair.clean
                );
                let (of_own, of_donor) =
                    (batch.record(own, site, own_at.clone())?, batch.record(donor, site, donor_at)?);
                let gradient = match method {
                    Method::Exact => None,
                    Method::Gradient => {
                        let margin = ask_margin(batch, own, pair.choice(self.patching.metric))?;
                        Some(batch.gradient(margin, site, own_at.clone())?)
                    }
                };
                Ok(move |results: &Results| {
                    let gradient = gradient.map(|read| results.get(read)).transpose()?;
                    self.compare(results.get(of_own)?, results.get(of_donor)?, &own_at, gradient)
                })
            },
        )
    }

    /// The features that differ between two activations, whose rows are at these positions of the prompt that is run.
    fn compare(
        &self,
        own: &Tensor,
        donor: &Tensor,
        positions: &[usize],
        gradient: Option<&Tensor>,
    ) -> Result<Differences> {
        let Self { dictionary, chosen, .. } = *self;
        let changes_from = |start: usize| -> Result<Vec<Vec<f32>>> {
            let encoded =
                |x: &Tensor| dictionary.encode(&x.narrow(0, start, ROWS.min(positions.len() - start))?, chosen);
            Ok((encoded(donor)? - encoded(own)?)?.to_vec2()?)
        };
        let (mut differences, mut block) = (Differences::new(), Vec::new());
        for (row, stretch) in dictionary.stretches(own)?.into_iter().enumerate() {
            if row % ROWS == 0 {
                block = changes_from(row)?;
            }
            let changes = &block[row % ROWS];
            let columns: Vec<usize> = (0..changes.len()).filter(|&column| changes[column] != 0.0).collect();
            let features: Vec<usize> =
                columns.iter().map(|&column| chosen.map_or(column, |chosen| chosen[column])).collect();
            let slopes = match gradient.filter(|_| !features.is_empty()) {
                Some(gradient) => dictionary
                    .directions(&features)?
                    .matmul(&gradient.get(row)?.unsqueeze(1)?)?
                    .flatten_all()?
                    .to_vec1()?,
                None => vec![0f32; features.len()],
            };
            for ((column, feature), slope) in columns.into_iter().zip(features).zip(slopes) {
                let difference = differences.entry(feature).or_default();
                difference.steps.push((positions[row], changes[column] * stretch));
                difference.estimate += changes[column] * stretch * slope;
            }
        }
        Ok(differences)
    }

    /// The edits that give some features the donor's values.
    fn edits<'d>(&self, differences: impl Iterator<Item = (&'d usize, &'d Difference)>) -> Result<Vec<Edit>> {
        let mut added: BTreeMap<usize, Vec<f32>> = BTreeMap::new();
        for (&feature, difference) in differences {
            let direction: Vec<f32> = self.dictionary.directions(&[feature])?.flatten_all()?.to_vec1()?;
            for &(position, step) in &difference.steps {
                let sum = added.entry(position).or_insert_with(|| vec![0.0; direction.len()]);
                sum.iter_mut().zip(&direction).for_each(|(sum, term)| *sum += step * term);
            }
        }
        Ok(added.into_iter().map(|(position, vector)| Edit::add(self.dictionary.site(), [position], vector)).collect())
    }

    /// The gain in margin from each of each pair's patches.
    fn gains(&self, differences: &[Differences], patches: &[Vec<Patch>]) -> Result<Vec<Vec<f32>>> {
        let Patching { direction, metric } = self.patching;
        let strips =
            patches.iter().enumerate().flat_map(|(index, own)| own.chunks(STRIP).map(move |strip| (index, strip)));
        let strips: Vec<(usize, &[Patch])> = strips.collect();
        let cost = |&(index, strip): &(usize, &[Patch])| self.pairs[index].clean.ids.len() * strip.len();
        let by_strip = self.subject.measure("Patching the features", &strips, cost, |batch, &(index, strip)| {
            let pair = self.pairs[index];
            let [own, donor] = self.runs(batch, pair)?;
            let [question, _] = direction.own_and_donor(&pair.clean, &pair.corrupt);
            let unpatched = metric.ask(batch, own, question)?;
            let mut patched = Vec::new();
            for &patch in strip {
                let edits = match patch {
                    Patch::Feature(feature) => self.edits(differences[index].range(feature..=feature))?,
                    Patch::Together => self.edits(differences[index].iter())?,
                    Patch::Whole => Vec::from_iter(direction.edit(
                        pair,
                        self.dictionary.site(),
                        None,
                        &patched_positions(pair).0,
                        donor,
                    )),
                };
                let run = batch.branch(own, edits)?;
                patched.push(metric.ask(batch, run, question)?);
            }
            Ok(move |results: &Results| {
                let before = metric.margin(&unpatched, pair.right, results)?;
                patched
                    .iter()
                    .map(|asked| Ok(metric.margin(asked, pair.right, results)? - before))
                    .collect::<Result<Vec<f32>>>()
            })
        })?;
        let mut gains = vec![Vec::new(); patches.len()];
        strips.iter().zip(by_strip).for_each(|(&(index, _), own)| gains[index].extend(own));
        Ok(gains)
    }
}

pub(super) fn run(
    subject: &Subject,
    given: &TokenizedPairs,
    features: &Features,
    settings: &Settings,
) -> Result<Outcome> {
    let Settings { direction, method, metric, check, .. } = *settings;
    let chosen = features.chosen.as_deref();
    let protocol = Protocol {
        subject,
        dictionary: &features.dictionary,
        chosen,
        patching: settings.patching(),
        pairs: given.pairs(),
    };
    let evidence = given.measure(subject, metric)?;
    let changes = evidence.changes();
    let total_change: f64 = changes.iter().sum();
    require!(
        total_change.abs() >= f64::from(EQUAL_MARGINS),
        "the clean and corrupt margins are equal, so no effect is defined"
    );
    let differences = protocol.differences(method)?;

    let mut estimated: BTreeMap<usize, Vec<(usize, f32)>> =
        chosen.into_iter().flatten().map(|&feature| (feature, Vec::new())).collect();
    for (index, own) in differences.iter().enumerate() {
        own.iter().for_each(|(&feature, difference)| {
            estimated.entry(feature).or_default().push((index, difference.estimate))
        });
    }
    let unchecked = |(feature, gains): (usize, Vec<(usize, f32)>)| {
        let estimate = gains.iter().map(|&(_, gain)| f64::from(gain)).sum::<f64>() / total_change + 0.0;
        Feature { feature, estimate: (method == Method::Gradient).then_some(estimate), exact: None, gains }
    };
    let mut found: Vec<Feature> = estimated.into_iter().map(unchecked).collect();
    found.sort_by(|a, b| b.rank_key().total_cmp(&a.rank_key()));

    let checked = if method == Method::Gradient { check.min(found.len()) } else { found.len() };
    let mut patches = vec![vec![Patch::Together, Patch::Whole]; changes.len()];
    for own in &found[..checked] {
        own.gains.iter().for_each(|&(index, _)| patches[index].push(Patch::Feature(own.feature)));
    }
    let mut gains: Vec<_> = protocol.gains(&differences, &patches)?.into_iter().map(Vec::into_iter).collect();

    // The gains are taken in the order in which their patches were listed.
    let resamples = Resamples::new(changes.len(), settings.measuring.common.seed);
    let mut of_all_pairs =
        || resamples.ratio(&gains.iter_mut().flat_map(Iterator::next).map(f64::from).collect::<Vec<_>>(), &changes);
    let (together, whole) = (of_all_pairs(), of_all_pairs());
    for own in &mut found[..checked] {
        let mut by_pair = vec![0.0; changes.len()];
        for (index, gain) in &mut own.gains {
            *gain = gains[*index].next().unwrap_or_default();
            by_pair[*index] = f64::from(*gain);
        }
        own.exact = Some(resamples.ratio(&by_pair, &changes));
    }
    found.sort_by(|a, b| b.rank_key().total_cmp(&a.rank_key()));
    let start_apart = protocol.pairs.iter().filter(|pair| pair.alignment.start == 0).count();
    Ok(Outcome { direction, method, features: found, together, whole, start_apart, evidence })
}

impl Feature {
    fn rank_key(&self) -> f64 {
        self.estimate.or(self.exact.map(|exact| exact.value)).unwrap_or(0.0).abs()
    }
}

impl Outcome {
    pub(super) fn verdict(&self, dtype: Dtype) -> Verdict {
        let size = |own: &Feature| own.exact.map(|exact| exact.value.abs());
        let errors = self.features.iter().filter_map(|own| Some((own.estimate? - own.exact?.value).abs()));
        let estimate_error = errors.reduce(f64::max);
        let largest = self.features.iter().filter_map(size).fold(0.0, f64::max);
        Verdict {
            strongest_feature: crate::stats::argmax(self.features.iter().map(size)),
            estimate_error,
            are_estimates_off: estimate_error.is_some_and(|error| !super::verdict::is_close(error, largest)),
            pairs: self.evidence.judge(Yardstick::Change, dtype),
        }
    }

    pub(super) fn headlines(&self, verdict: &Verdict) -> Vec<Headline> {
        let of = |name: &str, effect: Ratio| {
            verdict.pairs.qualify(Headline::new(name, effect.value).within(effect.interval()))
        };
        let strongest = self.features.get(verdict.strongest_feature).and_then(|own| {
            Some(of("largest feature effect", own.exact?).remarking(Some(format!("feature {}", own.feature))))
        });
        strongest.into_iter().chain([of("effect of the features together", self.together)]).collect()
    }
}
