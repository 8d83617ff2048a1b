//! Where is the difference between two prompts carried? Activation patching on any pairs.

mod pooling;
mod settings;

use std::collections::HashSet;

use serde::{Deserialize, Deserializer, Serialize};

pub(crate) use super::contrast::Role;
pub(crate) use super::restore::MarginKind;
pub(crate) use pooling::{Pooling, pooled_by_token};
pub(crate) use settings::PatchSettings;

use super::Subject;
use super::contrast::{Alignment, Contrast};
use super::restore::{Column, Restored, sweep};
use crate::Result;
use crate::checkpoint::{Architecture, Tokenizer};
use crate::engine::SiteKind;
use crate::error::{input, require};
use crate::stats::mean;
use crate::tasks::table::Rows;
use crate::tasks::{Pair, WrittenPair};

/// What to do with a pair whose prompts differ in length.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Uneven {
    /// List them all, and run nothing
    Refuse,
    /// Leave them out
    Skip,
    /// Match their common start and end, and the last token of the part between
    Align,
}

/// The result of [`run`].
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Outcome {
    /// What was restored.
    pub site: SiteKind,
    #[serde(default)]
    pub(crate) metric: MarginKind,
    /// The plain mean of the pairs' effects, unless their grids differ in shape. One weak pair can decide it, so prefer
    /// [`Outcome::pooled`].
    pub mean: Option<Vec<Vec<f64>>>,
    #[serde(flatten)]
    pub(crate) pooling: Pooling,
    /// The rows that were left out.
    #[serde(default)]
    pub(crate) skipped: Vec<usize>,
    /// Those of them whose margins are equal. The others are uneven.
    #[serde(default)]
    pub(crate) equal_margins: Vec<usize>,
    /// Each pair's effects.
    pub pairs: Vec<Patched>,
}

/// A pair with its effects.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Patched {
    /// The pair.
    #[serde(flatten)]
    pub pair: Pair,
    /// Its place among all that were given.
    pub(crate) row: Option<usize>,
    /// The clean prompt's tokens.
    pub tokens: Vec<String>,
    /// The corrupt prompt's tokens.
    pub corrupt_tokens: Vec<String>,
    /// The tokens that the answer was scored as.
    pub answer_tokens: Vec<String>,
    /// The tokens that the foil was scored as.
    pub foil_tokens: Vec<String>,
    /// Whether some of those are alternatives, and not one after another.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(crate) has_lists: bool,
    pub(crate) clean_margin: Option<f32>,
    pub(crate) corrupt_margin: Option<f32>,
    /// The clean margin less the corrupt one.
    pub change: f32,
    /// `[layer][position]`, or `[block][head]`.
    #[serde(deserialize_with = "with_gaps")]
    pub effect: Vec<Vec<f32>>,
    /// In an uneven pair, each clean position's corrupt one. A position that has none has no effect: NaN, or in JSON null.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) aligned: Option<Vec<Option<usize>>>,
    /// If the pairs are pooled by role: `[layer][role]`, with all of a role's tokens restored together.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) role_effect: Option<Vec<Vec<Option<f32>>>>,
}

fn with_gaps<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<Vec<f32>>, D::Error> {
    let grid = Vec::<Vec<Option<f32>>>::deserialize(deserializer)?;
    Ok(grid.into_iter().map(|row| row.into_iter().map(|cell| cell.unwrap_or(f32::NAN)).collect()).collect())
}

/// The pairs that will be patched, in tokens.
pub(crate) struct Prepared {
    /// `None` for one that is skipped.
    contrasts: Rows<Option<Contrast>>,
}

/// Restores one kind of site at every layer and position, or every head at all of the prompt's positions.
pub fn run(subject: &Subject, pairs: &[Pair], site: SiteKind) -> Result<Outcome> {
    let pairs = Rows::of(pairs.iter().map(WrittenPair::from).collect());
    let prepared = Prepared::new(subject.tokenizer(), subject.shape(), &pairs, Uneven::Refuse)?;
    let outcome = prepared.run(subject, site, MarginKind::Margin, 0)?;
    // Here the result has one entry for each pair that was given.
    prepared.refuse(&outcome.equal_margins, MarginKind::Margin)?;
    Ok(outcome)
}

impl Prepared {
    /// Checks every pair, which needs no weights.
    pub fn new(tokenizer: &Tokenizer, shape: &Architecture, pairs: &Rows<WrittenPair>, uneven: Uneven) -> Result<Self> {
        require!(!pairs.values.is_empty(), "there are no pairs to patch");
        let contrasts = pairs.try_map(|written| {
            let contrast = Contrast::new(tokenizer, shape, written)?;
            let Contrast { clean, corrupt, .. } = &contrast;
            require!(
                clean.ids != corrupt.ids,
                "the clean and corrupt prompts are the same, so their margins are equal"
            );
            let distinct: HashSet<_> = clean.answers.iter().collect();
            require!(distinct.len() > 1, "the answer and the foil are the same, so the margins are equal");
            require!(distinct.len() == clean.answers.len(), "a token comes twice among its answers and foils");
            require!(
                contrast.is_even() || uneven != Uneven::Refuse,
                "the prompts must have the same number of tokens, or else give --uneven skip or align\n  \
                 clean   ({}): {:?}\n  corrupt ({}): {:?}",
                clean.ids.len(),
                tokenizer.tokens(&clean.ids),
                corrupt.ids.len(),
                tokenizer.tokens(&corrupt.ids)
            );
            Ok((contrast.is_even() || uneven == Uneven::Align).then_some(contrast))
        })?;
        require!(
            contrasts.values.iter().any(Option::is_some),
            "every pair is uneven, so none is left; give --uneven align"
        );
        Ok(Self { contrasts })
    }

    /// `seed` is that of the bootstrap.
    pub fn run(&self, subject: &Subject, site: SiteKind, metric: MarginKind, seed: u64) -> Result<Outcome> {
        let kept: Vec<(usize, &Contrast)> =
            self.contrasts.iter().filter_map(|(place, pair)| Some((place.row, pair.as_ref()?))).collect();
        let by_role = site != SiteKind::Head && kept.iter().any(|(_, pair)| pair.alignment != kept[0].1.alignment);
        let columns = |pair: &Contrast| match site {
            SiteKind::Head => (0..subject.shape().heads).map(Column::Head).collect(),
            _ => token_columns(&pair.alignment, by_role),
        };
        let grids: Vec<_> = kept.iter().map(|&(_, pair)| (pair, columns(pair))).collect();

        let mut pairs = Vec::new();
        let mut equal_margins = Vec::new();
        for (&(row, contrast), restored) in kept.iter().zip(sweep(subject, "Patching", site, metric, &grids)?) {
            match restored {
                Some(restored) => pairs.push(Patched::new(subject.tokenizer(), row, contrast, restored, site, by_role)),
                None => equal_margins.push(row),
            }
        }
        if pairs.is_empty() {
            self.refuse(&equal_margins, metric)?;
        }
        let patched: HashSet<Option<usize>> = pairs.iter().map(|pair| pair.row).collect();
        let skipped = self.contrasts.numbers().into_iter().filter(|&row| !patched.contains(&Some(row))).collect();
        let pooling = Pooling::new(&pairs, by_role, seed);
        Ok(Outcome { site, metric, mean: mean_effect(&pairs), pooling, skipped, equal_margins, pairs })
    }

    /// An error for these rows, if there are any.
    fn refuse(&self, equal_margins: &[usize], metric: MarginKind) -> Result<()> {
        let way_out = match metric {
            MarginKind::Margin => "change what the model reads",
            MarginKind::Probability => {
                "if all the probabilities are near 0, the answers may need another --answer-space"
            }
        };
        let equal = || input!("the clean and corrupt margins are equal, so no effect is defined; {way_out}");
        let verdict = |row: usize| if equal_margins.binary_search(&row).is_ok() { Err(equal()) } else { Ok(()) };
        Rows::gather(&self.contrasts.file, self.contrasts.places.iter().map(|&place| (place, verdict(place.row))))
            .map(drop)
    }
}

/// Each token alone, and then each role that has several.
fn token_columns(alignment: &Alignment, by_role: bool) -> Vec<Column> {
    let tokens = (0..alignment.matches.len()).map(|position| vec![position]);
    let roles =
        Role::ALL.iter().map(|&role| alignment.positions(role)).filter(|positions| by_role && positions.len() > 1);
    tokens.chain(roles).map(Column::Tokens).collect()
}

/// Each role's effect, from one layer's [`token_columns`].
fn role_effects(alignment: &Alignment, columns: &[f32]) -> Vec<Option<f32>> {
    let mut joint = columns[alignment.matches.len()..].iter().copied();
    let effect = |role: Role| match alignment.positions(role)[..] {
        [] => None,
        [position] => Some(columns[position]),
        _ => joint.next(),
    };
    Role::ALL.map(effect).into()
}

impl Patched {
    /// Which of its clean and corrupt tokens go together.
    pub(crate) fn alignment(&self) -> Alignment {
        Alignment::new(&self.tokens, &self.corrupt_tokens)
    }

    fn new(
        tokenizer: &Tokenizer,
        row: usize,
        contrast: &Contrast,
        restored: Restored,
        site: SiteKind,
        by_role: bool,
    ) -> Self {
        let Contrast { clean, corrupt, alignment, right, .. } = contrast;
        let Restored { clean_margin, corrupt_margin, change, mut effect } = restored;
        let role_effect = by_role.then(|| effect.iter().map(|columns| role_effects(alignment, columns)).collect());
        for columns in effect.iter_mut().filter(|_| site != SiteKind::Head) {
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

    /// Pools a result that was saved without that. Its roles add up their tokens' single effects.
    pub(crate) fn completed(mut self) -> Self {
        if self.pooling.pooled.is_empty() {
            let alignments: Vec<_> = self.pairs.iter().map(Patched::alignment).collect();
            let by_role = self.site != SiteKind::Head && alignments.iter().any(|alignment| *alignment != alignments[0]);
            for (pair, alignment) in self.pairs.iter_mut().zip(&alignments).filter(|_| by_role) {
                let sum = |effects: &[f32], role| {
                    alignment.positions(role).iter().filter_map(|&at| effects.get(at).copied()).reduce(|a, b| a + b)
                };
                pair.role_effect =
                    Some(pair.effect.iter().map(|effects| Role::ALL.map(|role| sum(effects, role)).into()).collect());
            }
            self.pooling = Pooling::new(&self.pairs, by_role, 0);
        }
        self
    }
}

/// `None` unless the grids have one shape and no gaps.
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
