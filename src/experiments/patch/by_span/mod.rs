//! Patching at named spans, over windows of blocks or along directions; and causal tracing, which corrupts by noise.
//!
//! Either way a *case* is a run to be patched, a donor run, and some patches. On pairs a cell's effect is pooled as in
//! `pooling.rs`. In causal tracing (Meng et al., arXiv:2202.05262) it is the mean gain in the answer's probability.

mod cases;
mod command;
pub(super) mod page;
mod verdict;

use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::Direction;
use crate::Result;
use crate::engine::{Batch, Edit, Results, Run, Site, SiteKind, Subspace};
use crate::experiments::Subject;
use crate::experiments::restore::{EQUAL_MARGINS, MarginKind};
use crate::stats::{Ratio, Resamples, mean, mean_with_interval};
use cases::{Case, Patch};

pub(super) use command::prepare;
pub use verdict::{Peak, Verdict};

/// A value for each cell, `[layer][span]`. A cell is `None` at a layer that was not asked for, or if no prompt has the span.
type Cells = Vec<Vec<Option<f64>>>;

/// The result of `patch` with any of the settings `positions`, `layers`, `window`, `along` and `noise`.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Outcome {
    /// The name of each column of a grid.
    pub spans: Vec<String>,
    /// How the answer was scored. In causal tracing it is the answer's probability, with no foil.
    pub metric: MarginKind,
    /// Which prompt was patched.
    pub direction: Direction,
    /// In causal tracing, the noise on the subject.
    pub noise: Option<Noise>,
    /// The grid of the first kind of site.
    #[serde(flatten)]
    pub first: Grid,
    /// The grids of further kinds of site, and of the random control for directions.
    pub others: Vec<Grid>,
    /// The prompts or pairs.
    pub items: Vec<Item>,
}

/// The Gaussian noise that causal tracing adds to the embeddings of the subject's tokens.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Noise {
    /// Its standard deviation.
    pub deviation: f64,
    /// How many times it is drawn for each prompt. Every probability is a mean over the draws.
    pub draws: usize,
}

/// The effects of patching one kind of site.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Grid {
    /// The kind of activation that was patched.
    pub site: SiteKind,
    /// How many blocks around each layer were patched together.
    pub window: usize,
    /// Whether only some directions were patched, and whether those were random.
    pub along: Option<Along>,
    /// Each cell's effect over all the items, `[layer][span]`.
    pub pooled: Cells,
    /// The low end of each cell's 95% interval.
    pub pooled_low: Cells,
    /// The high end of each cell's 95% interval.
    pub pooled_high: Cells,
    /// How far each patch moved each item's metric, `[item][layer][span]`.
    pub gains: Vec<Cells>,
}

/// The directions that a grid's patches were confined to.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Along {
    /// Those of the setting `along`.
    Given,
    /// As many random ones.
    Random,
}

/// A prompt or a pair, with its metric before any patch.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Item {
    /// The item's row in its file.
    pub row: usize,
    /// The tokens of the clean prompt.
    pub token_ids: Vec<u32>,
    /// The tokens of the corrupt prompt. In causal tracing they are the clean ones.
    pub corrupt_ids: Vec<u32>,
    /// The clean prompt's text, or the user's last turn.
    pub prompt: String,
    /// The tokens of each answer.
    pub answer_ids: Vec<Vec<u32>>,
    /// The tokens of each foil.
    pub foil_ids: Vec<Vec<u32>>,
    /// Each span's positions in the clean prompt.
    pub positions: Vec<Vec<usize>>,
    /// Each span's positions in the corrupt prompt.
    pub corrupt_positions: Vec<Vec<usize>>,
    /// In causal tracing, the positions that are noised.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub subject: Vec<usize>,
    /// The metric on the clean prompt.
    pub clean: f64,
    /// The metric on the corrupt prompt, or under noise.
    pub corrupt: f64,
}

/// What one grid patches.
struct Plan {
    site: SiteKind,
    window: usize,
    along: Option<Along>,
    /// The grid's layers, each with the directions that are patched there, unless the whole activation is.
    layers: Vec<(usize, Option<Subspace>)>,
}

/// All that the cases have in common.
struct Protocol {
    spans: Vec<String>,
    metric: MarginKind,
    direction: Direction,
    noise: Option<Noise>,
    plans: Vec<Plan>,
    seed: u64,
}

/// One piece of work: all of a case's patches at one layer of one grid, under one draw of noise.
struct Strip<'a> {
    case: &'a Case<'a>,
    noise: &'a [Edit],
    plan: &'a Plan,
    layer: usize,
    along: Option<&'a Subspace>,
}

/// The metric in a strip's runs.
#[derive(Serialize, Deserialize)]
struct Measured {
    own: f64,
    donor: f64,
    patched: Vec<f64>,
}

/// The blocks of a window around `layer`. It is cut short at the model's ends, and an even one reaches further down.
fn window_around(layer: usize, window: usize, layers: usize) -> Range<usize> {
    layer.saturating_sub(window / 2)..layers.min(layer + window.div_ceil(2))
}

impl Strip<'_> {
    fn edits(&self, Patch { targets, shift }: &Patch, donor: Run, layers: usize) -> Vec<Edit> {
        // Noise leaves the other tokens' embeddings as they are, so restoring those needs no run.
        let noised = &self.case.item.subject;
        let is_untouched = !noised.is_empty() && !targets.iter().any(|target| noised.contains(target));
        if is_untouched && self.plan.site.at(self.layer) == Site::Resid(0) {
            return Vec::new();
        }
        let edit = |layer: usize| {
            let (site, targets) = (self.plan.site.at(layer), targets.iter().copied());
            match self.along {
                Some(along) => Edit::interchange_shifted(site, targets, donor, *shift, along),
                None => Edit::replace_shifted(site, None, targets, donor, *shift),
            }
        };
        window_around(self.layer, self.plan.window, layers).map(edit).collect()
    }

    fn ask(
        &self,
        subject: &Subject,
        metric: MarginKind,
        batch: &mut Batch,
    ) -> Result<impl FnOnce(&Results) -> Result<Measured> + use<'_>> {
        let Case { own, donor, right, patches, .. } = self.case;
        let donor_run = subject.prompt(batch, &donor.ids)?;
        let of_donor = metric.ask(batch, donor_run, donor)?;
        let plain = subject.prompt(batch, &own.ids)?;
        let own_run = batch.branch(plain, self.noise.iter().cloned())?;
        let of_own = metric.ask(batch, own_run, own)?;
        let layers = self.plan.site.layers(subject.shape());
        let mut of_patched = Vec::new();
        for patch in patches {
            let run = batch.branch(own_run, self.edits(patch, donor_run, layers))?;
            of_patched.push(metric.ask(batch, run, own)?);
        }
        Ok(move |results: &Results| {
            let value = |asked| metric.margin(asked, *right, results).map(f64::from);
            let patched = of_patched.iter().map(value).collect::<Result<_>>()?;
            Ok(Measured { own: value(&of_own)?, donor: value(&of_donor)?, patched })
        })
    }
}

impl Measured {
    /// The means over the draws of noise, for each of a draw's `strips` strips.
    fn over_draws(all: &[Self], strips: usize) -> Vec<Self> {
        let of_strip = |strip: usize| {
            let draws = || all[strip..].iter().step_by(strips);
            let patched = (0..all[strip].patched.len()).map(|patch| mean(draws().map(|draw| draw.patched[patch])));
            Self { own: mean(draws().map(|draw| draw.own)), donor: all[strip].donor, patched: patched.collect() }
        };
        (0..strips).map(of_strip).collect()
    }
}

impl Protocol {
    fn run<'a>(&'a self, subject: &Subject, cases: &'a [Case]) -> Result<Outcome> {
        // A draw's strips are neighbours, so that they share its noised run within a batch.
        let mut strips = Vec::new();
        for (case, noise) in cases.iter().flat_map(|case| case.draws.iter().map(move |noise| (case, noise))) {
            for plan in &self.plans {
                let strip = |(layer, along): &'a (usize, Option<Subspace>)| Strip {
                    case,
                    noise,
                    plan,
                    layer: *layer,
                    along: along.as_ref(),
                };
                strips.extend(plan.layers.iter().map(strip));
            }
        }
        let cost = |strip: &Strip| {
            (subject.shape().layers + 1 - strip.layer) * strip.case.patches.len() * strip.case.own.ids.len()
        };
        let measured =
            subject.measure("Patching", &strips, cost, |batch, strip| strip.ask(subject, self.metric, batch))?;

        let mut items = Vec::new();
        let mut gains: Vec<Vec<Cells>> = vec![Vec::new(); self.plans.len()];
        for (case, of_case) in cases.iter().zip(measured.chunks(strips.len() / cases.len())) {
            let of_case = Measured::over_draws(of_case, of_case.len() / case.draws.len());
            // `own_and_donor` only swaps its arguments or leaves them, so it also undoes itself.
            let [clean, corrupt] = self.direction.own_and_donor(of_case[0].own, of_case[0].donor);
            items.push(Item { clean, corrupt, ..case.item.clone() });
            let mut rest = of_case.iter();
            for (plan, gains) in self.plans.iter().zip(&mut gains) {
                let mut cells = vec![vec![None; self.spans.len()]; plan.site.layers(subject.shape())];
                for ((layer, _), Measured { own, patched, .. }) in plan.layers.iter().zip(rest.by_ref()) {
                    let gain = |patches: &Vec<usize>| {
                        (!patches.is_empty()).then(|| mean(patches.iter().map(|&at| patched[at] - own)))
                    };
                    cells[*layer] = case.columns.iter().map(gain).collect();
                }
                gains.push(cells);
            }
        }
        let mut grids: Vec<Grid> =
            self.plans.iter().zip(gains).map(|(plan, gains)| self.pooled(plan, gains, &items)).collect();
        let Self { metric, direction, noise, .. } = *self;
        Ok(Outcome {
            spans: self.spans.clone(),
            metric,
            direction,
            noise,
            first: grids.remove(0),
            others: grids,
            items,
        })
    }

    fn pooled(&self, plan: &Plan, gains: Vec<Cells>, items: &[Item]) -> Grid {
        let resamples = Resamples::new(items.len(), self.seed);
        let changes: Vec<f64> = items.iter().map(|item| item.clean - item.corrupt).collect();
        let cell = |layer: usize, span: usize| {
            let own: Vec<f64> = gains.iter().filter_map(|item| item[layer][span]).collect();
            if own.is_empty() {
                return None;
            }
            if self.noise.is_none() {
                return (changes.iter().sum::<f64>().abs() >= f64::from(EQUAL_MARGINS))
                    .then(|| resamples.ratio(&own, &changes));
            }
            let estimate = mean_with_interval(&own);
            let end = |end: f64| (own.len() > 1).then_some(end.clamp(-1.0, 1.0));
            Some(Ratio { value: estimate.value, low: end(estimate.low), high: end(estimate.high) })
        };
        let cells: Vec<Vec<_>> =
            (0..gains[0].len()).map(|layer| (0..self.spans.len()).map(|span| cell(layer, span)).collect()).collect();
        let [pooled, pooled_low, pooled_high] = Ratio::grids(&cells);
        Grid { site: plan.site, window: plan.window, along: plan.along, pooled, pooled_low, pooled_high, gains }
    }
}

impl Outcome {
    /// How many items have a span. A subject of two tokens has no middle ones, say.
    fn items_with(&self, span: usize) -> usize {
        self.items.iter().filter(|item| item.positions.get(span).is_some_and(|own| !own.is_empty())).count()
    }

    /// Every grid, in the order of the setting `site`.
    pub fn grids(&self) -> impl Iterator<Item = &Grid> {
        [&self.first].into_iter().chain(&self.others)
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_window_is_centred_as_in_the_paper_and_cut_at_the_ends() {
        let found =
            [(5, 1), (5, 3), (20, 10), (0, 3), (47, 10)].map(|(layer, window)| super::window_around(layer, window, 48));
        assert_eq!(found, [5..6, 4..7, 15..25, 0..2, 42..48]);
    }
}
