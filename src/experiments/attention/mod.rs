//! Each head's attention pattern on a user's prompts, or with no prompt, three head scores on random tokens.

mod page;
mod scores;
mod settings;

use serde::{Deserialize, Serialize};

use super::Subject;
use crate::Result;
use crate::checkpoint::Prompt;
use crate::engine::Results;

pub use scores::Scores;

pub use settings::Settings;

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Outcome {
    /// The (block, head) pairs that are shown.
    pub heads: Vec<(usize, usize)>,
    pub prompts: Vec<Attended>,
    /// How many prompts were given. Only the first of them may be in `prompts`.
    pub given: usize,
    /// The head scores, which are measured if no prompt is given.
    pub scores: Option<Scores>,
    /// In a hybrid model, the same scores from each weight's share of its row's total size. Heads are ranked by these,
    /// since the delta rule's weights are signed and have no fixed sum.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub shares: Option<Scores>,
    /// The random token sequences that `scores` was measured on.
    pub sequences: Vec<Vec<u32>>,
}

#[derive(Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Attended {
    #[serde(flatten)]
    pub prompt: Prompt,
    pub tokens: Vec<String>,
    /// The attention weights, `[index into Outcome::heads][query][key]`, with the keys up to the query.
    pub weights: Vec<Vec<Vec<f32>>>,
}

impl Outcome {
    /// The scores by which heads are compared, if any were measured.
    fn compared(&self) -> Option<&Scores> {
        self.shares.as_ref().or(self.scores.as_ref())
    }

    /// The heads that are shown, each as block.head with its score in `grid`, highest first.
    fn ranked(&self, grid: &[Vec<f64>]) -> Vec<(String, f64)> {
        let score = |&(block, head): &(usize, usize)| Some((format!("{block}.{head}"), *grid.get(block)?.get(head)?));
        let mut ranked: Vec<_> = self.heads.iter().filter_map(score).collect();
        ranked.sort_by(|a, b| b.1.total_cmp(&a.1));
        ranked
    }
}

/// Reads the attention patterns of `heads`, which is sorted, on each (prompt, tokens).
fn attend(subject: &Subject, prompts: &[(Prompt, Vec<u32>)], heads: &[(usize, usize)]) -> Result<Vec<Attended>> {
    subject.measure(
        "Reading attention",
        prompts,
        |(_, ids)| ids.len(),
        |batch, (prompt, ids)| {
            let run = subject.prompt(batch, ids)?;
            let mut reads = Vec::new();
            for own in heads.chunk_by(|a, b| a.0 == b.0) {
                reads.push((own, batch.attention(run, own[0].0, 0..ids.len())?));
            }
            Ok(move |results: &Results| {
                let mut weights = Vec::new();
                for (own, read) in reads {
                    let all = results.get(read)?.to_vec3::<f32>()?; // [query][head][key]
                    let of_head = |head: usize| {
                        all.iter().enumerate().map(|(query, heads)| heads[head][..=query].to_vec()).collect()
                    };
                    weights.extend(own.iter().map(|&(_, head)| of_head(head)));
                }
                Ok(Attended { prompt: prompt.clone(), tokens: subject.tokenizer().tokens(ids), weights })
            })
        },
    )
}
