//! Where is the difference between two prompts carried? Activation patching on any pairs.

use serde::{Deserialize, Serialize};

use super::Subject;
use super::restore::{Contrast, sweep};
use crate::Result;
use crate::engine::SiteKind;
use crate::error::{input, require};
use crate::programs::Pair;
use crate::stats::mean;

/// The result of [`run`].
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Outcome {
    /// What was restored.
    pub site: SiteKind,
    /// The mean effect over the pairs, unless their grids differ in shape.
    pub mean: Option<Vec<Vec<f64>>>,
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
    /// The clean prompt's tokens.
    pub tokens: Vec<String>,
    /// The corrupt prompt's tokens.
    pub corrupt_tokens: Vec<String>,
    /// The tokens that the answer was scored as.
    pub answer_tokens: Vec<String>,
    /// The tokens that the foil was scored as.
    pub foil_tokens: Vec<String>,
    /// The clean margin less the corrupt one.
    pub change: f32,
    /// `[layer][position]`, or `[block][head]`.
    pub effect: Vec<Vec<f32>>,
}

/// Restores one kind of site at every layer and position, or every head at all of the prompt's positions.
pub fn run(subject: &Subject, pairs: &[Pair], site: SiteKind) -> Result<Outcome> {
    require!(!pairs.is_empty(), "there are no pairs to patch");
    let named = |index: usize, error: crate::Error| {
        if pairs.len() > 1 { error.at(format!("pair {}", index + 1)) } else { error }
    };
    let contrast = |pair: &Pair| {
        let contrast = Contrast::new(subject, pair)?;
        require!(
            !contrast.changed.is_empty(),
            "the clean and corrupt prompts are the same, so their margins are equal"
        );
        require!(pair.answer != pair.foil, "the answer and the foil are the same, so the margins are equal");
        Ok(contrast)
    };
    let contrasts = pairs.iter().enumerate().map(|(index, pair)| contrast(pair).map_err(|e| named(index, e)));
    let contrasts = contrasts.collect::<Result<Vec<_>>>()?;
    let columns = |pair: &Contrast| if site == SiteKind::Head { subject.shape().heads } else { pair.clean.ids.len() };
    let grids: Vec<_> = contrasts.iter().map(|pair| (pair, (0..columns(pair)).collect())).collect();

    let (tokenizer, mut patched) = (subject.tokenizer(), Vec::new());
    for (index, restored) in sweep(subject, "Patching", site, &grids)?.into_iter().enumerate() {
        let equal =
            || input!("the clean and corrupt margins are equal, so no effect is defined; change what the model reads");
        let (restored, Contrast { clean, corrupt, .. }) =
            (restored.ok_or_else(|| named(index, equal()))?, &contrasts[index]);
        patched.push(Patched {
            pair: pairs[index].clone(),
            tokens: tokenizer.tokens(&clean.ids),
            corrupt_tokens: tokenizer.tokens(&corrupt.ids),
            answer_tokens: tokenizer.tokens(&clean.answers[0]),
            foil_tokens: tokenizer.tokens(&clean.answers[1]),
            change: restored.change,
            effect: restored.effect,
        });
    }
    Ok(Outcome { site, mean: mean_effect(&patched.iter().collect::<Vec<_>>()), pairs: patched })
}

/// `None` unless there are pairs and their grids have one shape.
pub(crate) fn mean_effect(pairs: &[&Patched]) -> Option<Vec<Vec<f64>>> {
    let shape = |pair: &Patched| pair.effect.iter().map(Vec::len).collect::<Vec<_>>();
    let common = shape(pairs.first()?);
    let cell = |layer: usize, column: usize| mean(pairs.iter().map(|pair| pair.effect[layer][column]));
    let row = |(layer, &columns): (usize, &usize)| (0..columns).map(|column| cell(layer, column)).collect();
    pairs.iter().all(|pair| shape(pair) == common).then(|| common.iter().enumerate().map(row).collect())
}
