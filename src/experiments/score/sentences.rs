//! Pairs of whole sentences, as in BLiMP: does the model find the clean one likelier?
//!
//! Two sentences may differ in their first word, so each follows a BOS, even in a model that usually has none.

use std::path::Path;

use serde::{Deserialize, Serialize};

use crate::Result;
use crate::checkpoint::{Bos, Checkpoint};
use crate::error::require;
use crate::experiments::streaming::Passage;
use crate::stats::{Estimate, mean_with_interval, wilson};
use crate::tasks::table::{self, Columns, Need, Rows};

const COLUMNS: [Need; 2] = [
    Need::required(&[("clean", &["sentence_good", "good"])]),
    Need::required(&[("corrupt", &["sentence_bad", "bad", "corrupted"])]),
];

/// Each pair's clean and corrupt sentence.
pub(super) struct Sentences {
    pub texts: Rows<[String; 2]>,
    ids: Vec<[Vec<u32>; 2]>,
}

/// A pair of sentences, with their summed log-probabilities.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Compared {
    /// The clean and the corrupt sentence.
    pub texts: [String; 2],
    /// The clean sentence's log-probability.
    pub clean: f64,
    /// The corrupt sentence's log-probability.
    pub corrupt: f64,
    /// `clean` less `corrupt`.
    pub change: f64,
    /// Whether the two differ in their first token, which has no score.
    pub start_apart: bool,
}

/// How much a model prefers the clean sentences, with 95% intervals over the pairs.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Preference {
    /// The share of pairs whose clean sentence is likelier.
    pub accuracy: Estimate,
    /// The mean of [`Compared::change`].
    pub change: Estimate,
}

impl Preference {
    pub(super) fn of(pairs: &[Compared]) -> Option<Self> {
        let (are_right, changes): (Vec<bool>, Vec<f64>) =
            pairs.iter().map(|pair| (pair.change > 0.0, pair.change)).unzip();
        (!pairs.is_empty()).then(|| Self { accuracy: wilson(&are_right), change: mean_with_interval(&changes) })
    }
}

impl Sentences {
    /// Reads the first `most` pairs of a table.
    pub fn read(path: &Path, columns: &Columns, most: Option<usize>, checkpoint: &Checkpoint) -> Result<Self> {
        let texts = table::read(path, &COLUMNS, columns, |row| Ok([row.text("clean")?, row.text("corrupt")?]))?;
        let mut taken = 0..most.unwrap_or(usize::MAX);
        let texts = texts.filter(|_| taken.next().is_some());
        let context = checkpoint.architecture().context;
        let tokenizer = checkpoint.tokenizer();
        let lacks_start = tokenizer.prompting().bos == Bos::Auto && tokenizer.leading_ids("", 1)?.0.is_empty();
        let start = tokenizer.bos().filter(|_| lacks_start);
        let tokenize = |text: &String| {
            let ids: Vec<u32> = start.into_iter().chain(tokenizer.leading_ids(text, context)?.0).collect();
            require!(ids.len() <= context, "a sentence is longer than the model's context of {context} tokens");
            require!(ids.len() > 1, "{text:?} has no token to score");
            Ok(ids)
        };
        let ids = texts.try_map(|[clean, corrupt]| {
            require!(clean != corrupt, "its two sentences are the same");
            Ok([tokenize(clean)?, tokenize(corrupt)?])
        })?;
        Ok(Self { texts, ids: ids.values })
    }

    pub fn count(&self) -> usize {
        2 * self.ids.len()
    }

    pub fn passages(&self) -> impl Iterator<Item = Passage> {
        self.ids.iter().flatten().enumerate().map(|(index, ids)| Passage { index, ids: ids.clone(), is_cut: false })
    }

    /// The pairs, given the summed log-probability of each of [`Sentences::passages`].
    pub fn compared(&self, totals: &[f64]) -> Vec<Compared> {
        let compared = |(index, &[clean, corrupt]): (usize, &[f64; 2])| Compared {
            texts: self.texts.values[index].clone(),
            clean,
            corrupt,
            change: clean - corrupt,
            start_apart: self.ids[index][0][0] != self.ids[index][1][0],
        };
        totals.as_chunks().0.iter().enumerate().map(compared).collect()
    }
}
