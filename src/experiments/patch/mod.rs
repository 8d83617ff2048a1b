//! Where is the difference between two prompts carried? Activation patching on any pairs.

pub mod by_feature;
pub mod by_span;
mod estimate;
mod layout;
mod page;
mod pooling;
mod settings;
mod site;
mod verdict;

use std::collections::HashSet;
use std::num::NonZeroUsize;

use serde::{Deserialize, Deserializer, Serialize};
use strum::{EnumMessage, VariantArray};

use super::Subject;
use super::contrast::{Alignment, Contrast};
use super::restore::{MarginKind, Restored};
use crate::Result;
use crate::checkpoint::Tokenizer;
use crate::engine::{Site, SiteKind};
use crate::error::{input, message, setting};
use crate::experiments::pairs::TokenizedPairs;
use crate::stats::mean;
use crate::tasks::Pair;
use crate::tasks::table::Rows;
use layout::Layout;

pub(crate) use super::contrast::Role;
pub use super::restore::Direction;
pub use estimate::Checked;
pub use layout::By;
pub(crate) use pooling::{Pooling, pooled_by_token};

pub use settings::{Settings, Variant};
pub use site::PatchSite;
pub use verdict::{Accuracy, Verdict, Weak};

/// A grid by neuron, or by head and token, drops each pair's own effects if all pairs together have more than this.
const MOST_EFFECTS: usize = 500_000;

/// How patching effects are computed.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize, VariantArray, EnumMessage)]
#[serde(rename_all = "lowercase")]
pub enum Method {
    /// Activation patching: one forward pass for each patch
    #[default]
    Exact,
    /// Attribution patching: estimates from one backward pass, with the largest checked exactly
    Gradient,
}

/// The result of [`run`].
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Outcome {
    /// The kind of activation that was patched.
    pub site: SiteKind,
    #[serde(default)]
    pub(crate) metric: MarginKind,
    #[serde(default)]
    pub(crate) direction: Direction,
    #[serde(default)]
    pub(crate) method: Method,
    /// What one cell of a grid patches.
    pub by: By,
    /// In a grid by head and token, the number of heads, which is the number of rows for each layer.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) heads: Option<NonZeroUsize>,
    /// If the units are key heads under grouped-query attention, how many query heads share each.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) queries_per_key: Option<usize>,
    /// Whether the units are key heads in some blocks of a hybrid model, and heads in others.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(crate) has_mixed_units: bool,
    /// Whether some pair is uneven. If so, in every pair a patch of a role, or of a unit at every token, covers only
    /// the last of the changed tokens.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(crate) last_changed_only: bool,
    /// The largest estimates, patched exactly.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub checked: Vec<Checked>,
    /// The plain mean of the pairs' effects, unless their grids differ in shape. One weak pair can decide it, so prefer
    /// [`Outcome::pooled`].
    pub mean: Option<Vec<Vec<f64>>>,
    #[serde(flatten)]
    pub(crate) pooling: Pooling,
    /// The rows of the pairs that were left out.
    #[serde(default)]
    pub skipped: Vec<usize>,
    /// The skipped rows whose margins are equal. The others are uneven.
    #[serde(default)]
    pub(crate) equal_margins: Vec<usize>,
    /// Each pair's effects.
    pub pairs: Vec<Patched>,
    /// The outcome for each further kind of site in the setting `site`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub others: Vec<Outcome>,
}

/// A pair with its effects.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Patched {
    /// The pair.
    #[serde(flatten)]
    pub pair: Pair,
    /// The pair's row among all the pairs that were given.
    pub(crate) row: Option<usize>,
    /// The clean prompt's tokens.
    pub tokens: Vec<String>,
    /// The corrupt prompt's tokens.
    pub corrupt_tokens: Vec<String>,
    /// The tokens that the answer was scored as.
    pub answer_tokens: Vec<String>,
    /// The tokens that the foil was scored as.
    pub foil_tokens: Vec<String>,
    /// Whether the answer or the foil is a list of alternatives, rather than one sequence of tokens.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(crate) has_lists: bool,
    pub(crate) clean_margin: Option<f32>,
    pub(crate) corrupt_margin: Option<f32>,
    /// The clean margin less the corrupt one.
    pub change: f32,
    /// The effect of each patch: `[layer][position]`, or `[block][head]`. In a hybrid model it is NaN, or null in JSON,
    /// where a block has no such head or site.
    #[serde(deserialize_with = "with_gaps")]
    pub effect: Vec<Vec<f32>>,
    /// In an uneven pair, each clean position's corrupt one. An unmatched position's effect is NaN, or null in JSON.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) aligned: Option<Vec<Option<usize>>>,
    /// If the pairs are pooled by role: the effects `[layer][role]`, with all of a role's tokens patched together.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) role_effect: Option<Vec<Vec<Option<f32>>>>,
}

fn with_gaps<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<Vec<f32>>, D::Error> {
    let grid = Vec::<Vec<Option<f32>>>::deserialize(deserializer)?;
    Ok(grid.into_iter().map(|row| row.into_iter().map(|cell| cell.unwrap_or(f32::NAN)).collect()).collect())
}

/// Patches each kind of site in every layer, by the settings `site`, `by`, `direction`, `method`, `check`, `metric` and
/// `seed`. A pair whose margins are equal has no effects, and is listed in [`Outcome::skipped`].
pub fn run(subject: &Subject, given: &TokenizedPairs, settings: &Settings) -> Result<Outcome> {
    subject.accept(settings, "site by direction method check metric seed")?;
    let layouts = settings.layouts(given, subject.tokenizer(), subject.shape())?;
    let pairs = given.pairs();
    let exactly = |layout: &Layout| {
        let grids: Vec<_> = pairs.iter().map(|&pair| (pair, layout.columns(&pair.alignment))).collect();
        settings.patching().sweep(subject, &format!("Patching {}", layout.site), &layout.lines, &grids)
    };
    let by_layout = match settings.method {
        Method::Exact => layouts.iter().map(exactly).collect::<Result<Vec<_>>>()?,
        Method::Gradient => estimate::sweep(subject, settings.patching(), &layouts, &pairs)?,
    };
    let outcomes =
        layouts.iter().zip(by_layout).map(|(layout, found)| outcome_of(settings, subject, given, layout, found));
    let mut others = outcomes.collect::<Result<Vec<_>>>()?;
    let first = others.remove(0);
    Ok(Outcome { others, ..first })
}

fn outcome_of(
    settings: &Settings,
    subject: &Subject,
    given: &TokenizedPairs,
    layout: &Layout,
    found: Vec<Option<Restored>>,
) -> Result<Outcome> {
    let Settings { direction, metric, method, .. } = *settings;
    let mut pairs = Vec::new();
    let mut contrasts = Vec::new();
    let mut equal_margins = Vec::new();
    for ((row, contrast), restored) in given.kept().into_iter().zip(found) {
        let Some(mut restored) = restored else {
            equal_margins.push(row);
            continue;
        };
        layout.mark_gaps(&mut restored.effect, &contrast.alignment, subject.shape());
        pairs.push(Patched::new(subject.tokenizer(), row, contrast, restored, layout));
        contrasts.push(contrast);
    }
    if pairs.is_empty() {
        refuse(given, &equal_margins, metric)?;
    }
    let patched: HashSet<Option<usize>> = pairs.iter().map(|pair| pair.row).collect();
    let skipped = given.contrasts.numbers().into_iter().filter(|&row| !patched.contains(&Some(row))).collect();
    let pooling = Pooling::new(&pairs, layout.by_role, settings.measuring.common.seed);
    let mut checked = Vec::new();
    if method == Method::Gradient {
        checked = estimate::check(subject, settings, layout, &contrasts, &pooling)?;
    }

    let mean = mean_effect(&pairs);
    let effects: usize = pairs.iter().flat_map(|pair| &pair.effect).map(Vec::len).sum();
    for pair in pairs.iter_mut().filter(|_| effects > MOST_EFFECTS && matches!(layout.by, By::Neuron | By::HeadToken)) {
        pair.effect = Vec::new();
        pair.role_effect = None;
    }
    let shape = subject.shape();
    let queries_per_key = layout.site.queries_per_key(shape).filter(|_| layout.by != By::Token);
    let is_otherwise = |site: Site| site.heads_per_unit(shape).is_some() != queries_per_key.is_some();
    Ok(Outcome {
        site: layout.site,
        metric,
        direction,
        method,
        by: layout.by,
        heads: NonZeroUsize::new(layout.site.units(shape)).filter(|_| layout.by == By::HeadToken),
        queries_per_key,
        has_mixed_units: layout.by != By::Token && layout.site.sites(shape)?.into_iter().any(is_otherwise),
        last_changed_only: contrasts.iter().any(|pair| pair.alignment.is_narrow),
        checked,
        mean,
        pooling,
        skipped,
        equal_margins,
        pairs,
        others: Vec::new(),
    })
}

/// An error that names each row in `equal_margins`, if there are any.
fn refuse(given: &TokenizedPairs, equal_margins: &[usize], metric: MarginKind) -> Result<()> {
    let way_out = match metric {
        MarginKind::Margin => "change what the model reads".into(),
        MarginKind::Probability => {
            message!("if all the probabilities are near 0, the answers may need another {}", setting("answer_space"))
        }
    };
    let equal = || input!("the clean and corrupt margins are equal, so no effect is defined; {way_out}");
    let verdict = |row: usize| if equal_margins.binary_search(&row).is_ok() { Err(equal()) } else { Ok(()) };
    let Rows { file, places, .. } = &given.contrasts;
    Rows::gather(file, places.iter().map(|&place| (place, verdict(place.row)))).map(drop)
}

impl Patched {
    /// Which of the pair's clean and corrupt tokens correspond.
    pub(crate) fn alignment(&self) -> Alignment {
        Alignment::new(&self.tokens, &self.corrupt_tokens)
    }

    fn new(tokenizer: &Tokenizer, row: usize, contrast: &Contrast, restored: Restored, layout: &Layout) -> Self {
        let Contrast { clean, corrupt, alignment, right, .. } = contrast;
        let Restored { clean_margin, corrupt_margin, change, mut effect } = restored;
        let role_effect =
            layout.by_role.then(|| effect.iter().map(|columns| layout::role_effects(alignment, columns)).collect());
        for columns in effect.iter_mut().filter(|_| layout.by.has_tokens()) {
            let of_token =
                |(&effect, partner): (&f32, &Option<usize>)| if partner.is_some() { effect } else { f32::NAN };
            *columns = columns.iter().zip(&alignment.matches).map(of_token).collect();
        }
        let (answers, foils) = clean.answers.split_at(*right);
        Self {
            pair: contrast.pair.clone(),
            row: Some(row),
            tokens: tokenizer.tokens(&clean.ids),
            corrupt_tokens: tokenizer.tokens(&corrupt.ids),
            answer_tokens: tokenizer.tokens(&answers.concat()),
            foil_tokens: tokenizer.tokens(&foils.concat()),
            has_lists: clean.answers.len() > 2,
            clean_margin: Some(clean_margin),
            corrupt_margin: Some(corrupt_margin),
            change,
            effect,
            aligned: (!contrast.is_even()).then(|| alignment.matches.clone()),
            role_effect,
        }
    }
}

impl Outcome {
    /// The pairs' summed gain in margin over their summed change: `[layer][position]`, `[block][head]`, or if the pairs
    /// change at different positions, `[layer][role]` for before the change, the changed tokens, the next token, later
    /// ones and the last. A cell is `None` where no pair has such a token, or the changes add up to 0.
    pub fn pooled(&self) -> &[Vec<Option<f64>>] {
        &self.pooling.pooled
    }

    /// The layer of a grid's row, and its head if it has one.
    pub(crate) fn place(&self, row: usize) -> (usize, Option<usize>) {
        match self.heads.filter(|_| self.by == By::HeadToken) {
            Some(heads) => (row / heads, Some(row % heads)),
            None => (row, None),
        }
    }
}

/// The plain mean of the pairs' effects. `None` unless their grids have one shape and no gaps.
fn mean_effect(pairs: &[Patched]) -> Option<Vec<Vec<f64>>> {
    let shape = |pair: &Patched| pair.effect.iter().map(Vec::len).collect::<Vec<_>>();
    let common = shape(pairs.first()?);
    let has_no_gap = |pair: &Patched| pair.effect.iter().flatten().all(|effect| !effect.is_nan());
    let cell = |layer: usize, column: usize| mean(pairs.iter().map(|pair| pair.effect[layer][column]));
    let row = |(layer, &columns): (usize, &usize)| (0..columns).map(|column| cell(layer, column)).collect();
    pairs
        .iter()
        .all(|pair| shape(pair) == common && has_no_gap(pair))
        .then(|| common.iter().enumerate().map(row).collect())
}
