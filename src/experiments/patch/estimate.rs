//! Attribution patching: every cell's gain in margin, estimated from one backward pass.
//!
//! ```text
//! gain ≈ (donor's activation − own activation) · ∂margin/∂activation        in the prompt that is run
//! ```
//!
//! It misses saturated attention and effects that cancel, so the largest estimates are patched exactly too.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::{Layout, Pooling, Settings};
use crate::Result;
use crate::checkpoint::Architecture;
use crate::engine::{Batch, Choice, Metric, Read, Results, Run, Score, Site, Tensor};
use crate::experiments::Subject;
use crate::experiments::contrast::Contrast;
use crate::experiments::restore::{Column, Patching, Restored, Strip};
use crate::stats::{Ratio, Resamples};

/// A cell of the pooled grid, with its attribution-patching estimate and its exact effect.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Checked {
    pub row: usize,
    pub column: usize,
    pub estimate: f64,
    pub exact: Ratio,
}

/// One pair's margins and estimated gains.
#[derive(Serialize, Deserialize)]
struct Estimated {
    clean: f32,
    corrupt: f32,
    /// The estimated gains in margin, `[layout][line][column]`.
    gains: Vec<Vec<Vec<f32>>>,
}

/// The reads of one site's activations and gradient, at the positions where a pair's runs can differ.
struct SiteReads {
    site: Site,
    own: Read<Tensor>,
    donor: Read<Tensor>,
    gradient: Read<Tensor>,
}

impl SiteReads {
    /// The estimated gains in margin, `[position][unit]`.
    fn gains(&self, units: usize, results: &Results) -> Result<Vec<Vec<f32>>> {
        let terms = ((results.get(self.donor)? - results.get(self.own)?)? * results.get(self.gradient)?)?;
        Ok(terms.reshape((terms.dim(0)?, units, ()))?.sum(2)?.to_vec2()?)
    }
}

pub(super) fn ask_margin(
    batch: &mut Batch,
    run: Run,
    Choice { answers, foils, in_logs }: Choice,
) -> Result<Read<Score>> {
    let position = batch.length(run)? - 1;
    let metric = if in_logs {
        Metric::LogRatio { position, answers, foils }
    } else {
        Metric::Probability { position, answers, foils }
    };
    batch.metric(run, metric)
}

/// Estimates what [`Patching::sweep`] would give, for each layout.
pub(super) fn sweep(
    subject: &Subject,
    Patching { direction, metric }: Patching,
    layouts: &[Layout],
    pairs: &[&Contrast],
) -> Result<Vec<Vec<Option<Restored>>>> {
    let shape = subject.shape();
    let estimated = subject.measure(
        "Estimating effects",
        pairs,
        |pair| pair.clean.ids.len(),
        |batch, &pair| {
            let clean = subject.prompt(batch, &pair.clean.ids)?;
            let corrupt = subject.prompt(batch, &pair.corrupt.ids)?;
            let of_clean = metric.ask(batch, clean, &pair.clean)?;
            let of_corrupt = metric.ask(batch, corrupt, &pair.corrupt)?;

            let matches = pair.alignment.matches.iter().enumerate().skip(pair.alignment.start);
            let (differing, partners): (Vec<usize>, Vec<usize>) =
                matches.filter_map(|(at, other)| Some((at, (*other)?))).unzip();
            let [own, donor] = direction.own_and_donor(clean, corrupt);
            let [own_at, donor_at] = direction.own_and_donor(&differing, &partners);
            let margin = ask_margin(batch, own, pair.choice(metric))?;
            let mut read = |site: Site| -> Result<SiteReads> {
                Ok(SiteReads {
                    site,
                    own: batch.record(own, site, own_at.clone())?,
                    donor: batch.record(donor, site, donor_at.clone())?,
                    gradient: batch.gradient(margin, site, own_at.clone())?,
                })
            };
            let mut reads = Vec::new();
            for layout in layouts {
                reads.push(layout.site.sites(shape)?.into_iter().map(&mut read).collect::<Result<Vec<_>>>()?);
            }

            Ok(move |results: &Results| {
                let mut gains = Vec::new();
                for (layout, reads) in layouts.iter().zip(&reads) {
                    let of_site = |own: &SiteReads| Ok((own.site.layer(), own.gains(own.site.units(shape), results)?));
                    gains.push(grid(
                        layout,
                        pair,
                        &differing,
                        &reads.iter().map(of_site).collect::<Result<_>>()?,
                        shape,
                    ));
                }
                Ok(Estimated {
                    clean: metric.margin(&of_clean, pair.right, results)?,
                    corrupt: metric.margin(&of_corrupt, pair.right, results)?,
                    gains,
                })
            })
        },
    )?;
    let of_layout = |index: usize| {
        estimated
            .iter()
            .map(|pair| Restored::new(pair.clean, pair.corrupt, pair.gains[index].iter().cloned()))
            .collect()
    };
    Ok((0..layouts.len()).map(of_layout).collect())
}

/// Sums `gains`, which is `[layer][index into differing][unit]`, within each cell of the grid.
fn grid(
    layout: &Layout,
    pair: &Contrast,
    differing: &[usize],
    gains: &BTreeMap<usize, Vec<Vec<f32>>>,
    shape: &Architecture,
) -> Vec<Vec<f32>> {
    let columns = layout.columns(&pair.alignment);
    let mut grid = Vec::new();
    for line in &layout.lines {
        let cell = |column: &Column| {
            if !line.has(column, shape) {
                return 0.0;
            }
            let (unit, positions) = line.cell(column, pair);
            let places = positions.iter().filter_map(|position| differing.binary_search(position).ok());
            let by_unit = places.map(|place| &gains[&line.site.layer()][place]);
            by_unit.map(|by_unit| unit.map_or_else(|| by_unit.iter().sum(), |unit| by_unit[unit])).sum()
        };
        grid.push(columns.iter().map(cell).collect());
    }
    grid
}

/// Patches exactly the cells with the largest pooled estimates, in the pairs that were pooled.
pub(super) fn check(
    subject: &Subject,
    settings: &Settings,
    layout: &Layout,
    pairs: &[&Contrast],
    pooling: &Pooling,
) -> Result<Vec<Checked>> {
    let mut cells = Vec::new();
    for (row, estimates) in pooling.pooled.iter().enumerate() {
        cells.extend(estimates.iter().enumerate().filter_map(|(column, estimate)| Some((row, column, (*estimate)?))));
    }
    cells.retain(|&(.., estimate)| estimate != 0.0);
    cells.sort_by(|a, b| b.2.abs().total_cmp(&a.2.abs()));
    cells.truncate(settings.check);
    if cells.is_empty() {
        return Ok(Vec::new());
    }

    let mut wanted = Vec::new();
    for &pair in pairs {
        wanted.extend(cells.iter().map(|&(row, column, _)| (pair, row, layout.pooled_column(column, &pair.alignment))));
    }
    let strips =
        wanted.iter().map(|(pair, row, column)| Strip { pair, line: layout.lines[*row], columns: column.as_slice() });
    let task = format!("Checking the largest estimates of {}", layout.site);
    let margins = settings.patching().margins(subject, &task, &strips.collect::<Vec<_>>())?;

    let resamples = Resamples::new(pairs.len(), settings.measuring.common.seed);
    let checked = |(index, &(row, column, estimate)): (usize, &(usize, usize, f64))| {
        // A pair that has no such token adds nothing to either sum.
        let terms =
            margins.iter().skip(index).step_by(cells.len()).map(
                |margins| match settings.patching().gains(margins)[..] {
                    [gain] => (f64::from(gain), f64::from(margins.clean - margins.corrupt)),
                    _ => (0.0, 0.0),
                },
            );
        let (gains, changes): (Vec<f64>, Vec<f64>) = terms.unzip();
        Checked { row, column, estimate, exact: resamples.ratio(&gains, &changes) }
    };
    Ok(cells.iter().enumerate().map(checked).collect())
}
