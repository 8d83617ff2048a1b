//! Ablation in the clean prompts of a user's pairs, at every position.

use std::cell::RefCell;
use std::collections::BTreeMap;

use candle_core::Device;
use serde::{Deserialize, Serialize};
use strum::{EnumMessage, VariantArray};

use super::Parts;
use crate::Result;
use crate::engine::{Edit, Results, Run, Site, Tensor};
use crate::error::{input, set_to};
use crate::experiments::Subject;
use crate::experiments::contrast::{Alignment, Contrast, Role};
use crate::experiments::pairs::{Evidence, TokenizedPairs};
use crate::experiments::restore::MarginKind;
use crate::settings::distinct;
use crate::stats::{Estimate, mean_with_interval};

/// What replaces an ablated activation.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize, VariantArray, EnumMessage)]
#[serde(rename_all = "lowercase")]
pub enum With {
    /// Zero ablation: zeros
    Zero,
    /// Mean ablation: the activation's mean over the corrupt prompts, at the same position or in the same token role
    Mean,
    /// Resample ablation: the activation's value in the pair's own corrupt prompt
    Resample,
}

#[derive(Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Outcome {
    /// What replaced the ablated activations.
    pub with: With,
    /// Whether means are taken over the tokens of one role, rather than over the tokens at one position.
    pub by_role: bool,
    /// The clean run, the parts that were named, and then the controls.
    pub conditions: Vec<Condition>,
    /// The pairs, with their margins before ablation.
    #[serde(flatten)]
    pub evidence: Evidence,
}

#[derive(Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Condition {
    #[serde(flatten)]
    pub parts: Parts,
    /// Whether the ablated parts are a random control.
    pub random: bool,
    pub margin: Estimate,
    /// The mean margin minus the clean run's, with a paired interval.
    pub margin_difference: Estimate,
    /// Each pair's margin under this condition.
    pub margins: Vec<f64>,
}

/// A group of tokens that one mean activation is taken over.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Class {
    Position(usize),
    Role(Role),
}

/// Each site's mean activation in each class.
struct Means {
    sites: Vec<Site>,
    by_site: Vec<BTreeMap<Class, Vec<f32>>>,
}

pub(super) fn run(
    subject: &Subject,
    given: &TokenizedPairs,
    sets: &[Parts],
    with: With,
    metric: MarginKind,
) -> Result<Outcome> {
    let pairs = given.pairs();
    let evidence = given.measure(subject, metric)?;
    let by_role =
        with == With::Mean && pairs.iter().any(|pair| pair.alignment != pairs[0].alignment || !pair.is_even());
    let means = (with == With::Mean).then(|| Means::of(subject, &pairs, sets, by_role)).transpose()?;

    let edit = |pair: &Contrast, corrupt: Run, site: Site, units: Vec<usize>| -> Result<Edit> {
        let Alignment { matches, start, shift, .. } = &pair.alignment;
        match &means {
            Some(means) => {
                let values = means.at(site, &classes(&Alignment::new(&pair.clean.ids, &pair.corrupt.ids), by_role))?;
                let values = Tensor::from_vec(values, (matches.len(), ()), &Device::Cpu)?;
                overwrite(site, &units, site.units(subject.shape()), values)
            }
            None if with == With::Zero => Ok(Edit::zero_units(site, units)),
            None => {
                let differing = pair.alignment.joint_positions().filter(|position| position >= start);
                Ok(Edit::replace_shifted(site, Some(&units), differing, corrupt, -shift))
            }
        }
    };
    let by_pair = subject.measure(
        "Ablating",
        &pairs,
        |pair| pair.clean.ids.len(),
        |batch, &pair| {
            let clean = subject.prompt(batch, &pair.clean.ids)?;
            let corrupt = subject.prompt(batch, &pair.corrupt.ids)?;
            let mut asked = Vec::new();
            for parts in sets {
                let edits = parts.by_site().into_iter().map(|(site, units)| edit(pair, corrupt, site, units));
                let ablated = batch.branch(clean, edits.collect::<Result<Vec<_>>>()?)?;
                asked.push(metric.ask(batch, ablated, &pair.clean)?);
            }
            Ok(move |results: &Results| {
                asked.iter().map(|asked| metric.margin(asked, pair.right, results)).collect::<Result<Vec<_>>>()
            })
        },
    )?;

    let clean = evidence.clean();
    let condition = |parts: &Parts, random: bool, margins: Vec<f64>| {
        let differences: Vec<f64> = margins.iter().zip(&clean).map(|(ablated, clean)| ablated - clean).collect();
        let margin_difference = mean_with_interval(&differences);
        Condition { parts: parts.clone(), random, margin: mean_with_interval(&margins), margin_difference, margins }
    };
    let mut conditions = vec![condition(&Parts::default(), false, clean.clone())];
    for (index, parts) in sets.iter().enumerate() {
        conditions.push(condition(parts, index > 0, by_pair.iter().map(|margins| f64::from(margins[index])).collect()));
    }
    Ok(Outcome { with, by_role, conditions, evidence })
}

/// An edit that replaces some of a site's `count` units with `values`, which is `[positions, width]`.
fn overwrite(site: Site, units: &[usize], count: usize, values: Tensor) -> Result<Edit> {
    let (length, width) = values.dims2()?;
    let is_chosen = (0..width).map(|column| u8::from(units.binary_search(&(column / (width / count))).is_ok()));
    let is_chosen = Tensor::from_iter(is_chosen, &Device::Cpu)?.broadcast_as((length, width))?;
    Ok(Edit::map(site, 0..length, move |own| is_chosen.where_cond(&values, own)))
}

/// The class of each position in an alignment's first prompt. An unmatched token counts as changed, and the last token
/// only as last. The first token is always a class of its own, since activations there are like no others.
fn classes(alignment: &Alignment, by_role: bool) -> Vec<Class> {
    let length = alignment.matches.len();
    if !by_role {
        return (0..length).map(Class::Position).collect();
    }
    let mut classes = vec![Class::Role(Role::Changed); length];
    for role in Role::ALL {
        alignment.positions(role).into_iter().for_each(|position| classes[position] = Class::Role(role));
    }
    classes[0] = Class::Position(0);
    classes
}

impl Means {
    fn of(subject: &Subject, pairs: &[&Contrast], sets: &[Parts], by_role: bool) -> Result<Self> {
        let sites: Vec<Site> = sets.iter().flat_map(Parts::by_site).map(|(site, _)| site).collect();
        let sites = distinct(sites);
        let sums = RefCell::new(vec![BTreeMap::<Class, (Vec<f64>, usize)>::new(); sites.len()]);
        // The sums are kept in no journal, so a run that resumes adds them up again.
        subject.without_journal().measure(
            "Averaging over the corrupt prompts",
            pairs,
            |pair| pair.corrupt.ids.len(),
            |batch, pair| {
                let run = subject.prompt(batch, &pair.corrupt.ids)?;
                let reads = sites.iter().map(|&site| batch.record(run, site, 0..pair.corrupt.ids.len()));
                let reads = reads.collect::<Result<Vec<_>>>()?;
                let classes = classes(&Alignment::new(&pair.corrupt.ids, &pair.clean.ids), by_role);
                let sums = &sums;
                Ok(move |results: &Results| {
                    for (read, by_class) in reads.into_iter().zip(sums.borrow_mut().iter_mut()) {
                        for (&class, row) in classes.iter().zip(results.get(read)?.to_vec2::<f32>()?) {
                            let (sum, count) = by_class.entry(class).or_insert_with(|| (vec![0.0; row.len()], 0));
                            sum.iter_mut().zip(row).for_each(|(sum, x)| *sum += f64::from(x));
                            *count += 1;
                        }
                    }
                    Ok(())
                })
            },
        )?;
        let mean = |(class, (sum, count)): (Class, (Vec<f64>, usize))| {
            (class, sum.iter().map(|sum| (sum / count as f64) as f32).collect())
        };
        let by_site = sums.into_inner().into_iter().map(|by_class| by_class.into_iter().map(mean).collect()).collect();
        Ok(Self { sites, by_site })
    }

    /// A site's mean activations for these classes, concatenated.
    fn at(&self, site: Site, classes: &[Class]) -> Result<Vec<f32>> {
        let by_class = self.sites.iter().position(|&own| own == site).map(|place| &self.by_site[place]);
        let mean = |class: &Class| {
            let found = by_class.and_then(|by_class| by_class.get(class));
            found.cloned().ok_or_else(|| {
                input!(
                    "a clean token has a role that no corrupt prompt has, and so no mean; give {}",
                    set_to("with", "resample")
                )
            })
        };
        Ok(classes.iter().map(mean).collect::<Result<Vec<_>>>()?.concat())
    }
}
