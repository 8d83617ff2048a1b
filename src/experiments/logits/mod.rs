//! Direct logit attribution: each head's and MLP's direct contribution to the logit difference, as a mean over pairs.
//! `engine/attribution.rs` has the equations.

mod page;
mod settings;

use serde::{Deserialize, Serialize};

use super::Subject;
use super::restore::MarginKind;
use crate::Result;
use crate::engine::{Attribution, AttributionReads, Batch, Results};
use crate::experiments::pairs::{Evidence, TokenizedPairs};
use crate::stats::{Estimate, mean_with_interval};

pub use settings::Settings;

#[derive(Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Outcome {
    /// The mean contributions on the clean prompts.
    #[serde(flatten)]
    pub clean: Shares,
    /// The ends of the clean contributions' 95% intervals, if there are several pairs.
    pub low: Option<Shares>,
    pub high: Option<Shares>,
    /// The mean contributions on the corrupt prompts.
    pub corrupt: Shares,
    /// Whether the model soft-caps its logits. The contributions are measured before the cap.
    pub is_capped: bool,
    /// The pairs and their margins. A margin is the logit difference, except with lists of answers or a soft cap.
    #[serde(flatten)]
    pub evidence: Evidence,
}

#[derive(Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Shares {
    /// Each head's contribution to the logit difference, `[block][head]`.
    pub heads: Vec<Vec<f64>>,
    pub mlps: Vec<f64>,
    /// The sum of `embeddings`, `biases` and `adapter`.
    pub rest: f64,
    pub embeddings: f64,
    pub biases: f64,
    pub adapter: f64,
    /// The logit difference, which the contributions sum to.
    pub total: f64,
}

impl Shares {
    /// Summarises the runs' contributions. `figure` picks the mean, or an end of its interval.
    fn of(runs: &[Attribution], figure: fn(Estimate) -> f64) -> Self {
        let over_runs = |share: &dyn Fn(&Attribution) -> f64| {
            figure(mean_with_interval(&runs.iter().map(share).collect::<Vec<_>>()))
        };
        let of_block = |(block, heads): (usize, &Vec<f64>)| {
            (0..heads.len()).map(|head| over_runs(&|run| run.heads[block][head])).collect()
        };
        Self {
            heads: runs[0].heads.iter().enumerate().map(of_block).collect(),
            mlps: (0..runs[0].mlps.len()).map(|block| over_runs(&|run| run.mlps[block])).collect(),
            rest: over_runs(&|run| run.embeddings + run.biases + run.adapter),
            embeddings: over_runs(&|run| run.embeddings),
            biases: over_runs(&|run| run.biases),
            adapter: over_runs(&|run| run.adapter),
            total: over_runs(&|run| run.total),
        }
    }
}

/// Divides the logit difference among the heads and the MLPs.
pub fn run(subject: &Subject, given: &TokenizedPairs) -> Result<Outcome> {
    given.require_one_token("`logits`", subject.tokenizer())?;
    let ask = |batch: &mut Batch, tokens: &[u32]| {
        let frozen = batch.prompt(tokens)?;
        let run = subject.prompt(batch, tokens)?;
        AttributionReads::new(batch, frozen, run, &subject.edited_streams())
    };
    let adapter = subject.adapter().map(|adapter| adapter.beside(subject.model)).transpose()?;
    let adapter = adapter.as_ref();
    let by_pair = subject.measure(
        "Attributing logits",
        &given.pairs(),
        |pair| pair.clean.ids.len(),
        |batch, &pair| {
            let clean = ask(batch, &pair.clean.ids)?;
            let corrupt = ask(batch, &pair.corrupt.ids)?;
            Ok(move |results: &Results| {
                let attribute =
                    |reads| subject.model.attribute(reads, results, &pair.choice(MarginKind::Margin), adapter);
                Ok((attribute(&clean)?, attribute(&corrupt)?))
            })
        },
    )?;
    let evidence = given.measure(subject, MarginKind::Margin)?;
    let (clean, corrupt): (Vec<Attribution>, Vec<Attribution>) = by_pair.into_iter().unzip();
    let end = |figure| (clean.len() > 1).then(|| Shares::of(&clean, figure));
    Ok(Outcome {
        clean: Shares::of(&clean, |mean| mean.value),
        low: end(|mean| mean.low),
        high: end(|mean| mean.high),
        corrupt: Shares::of(&corrupt, |mean| mean.value),
        is_capped: subject.shape().logit_cap.is_some(),
        evidence,
    })
}
