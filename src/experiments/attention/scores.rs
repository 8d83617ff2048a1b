//! Three scores for each head, on a BOS and then n random tokens repeated. Each is a mean attention weight from i:
//!
//! ```text
//! previous     to i − 1          over every token after the BOS
//! duplicate    to i − n          over the second copy
//! induction    to i − n + 1      over the second copy
//! ```

use serde::{Deserialize, Serialize};

use crate::Result;
use crate::checkpoint::Checkpoint;
use crate::engine::Results;
use crate::error::{input, require, set_to, setting};
use crate::experiments::Subject;
use crate::experiments::shares::shares_by_query;
use crate::random::Random;
use crate::stats::mean;

/// Each head's previous-token, duplicate-token and induction scores, each as `[block][head]`.
#[derive(Debug, Default, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Scores {
    pub previous: Vec<Vec<f64>>,
    pub duplicate: Vec<Vec<f64>>,
    pub induction: Vec<Vec<f64>>,
}

impl Scores {
    /// Adds the next block's scores on one sequence, from its weights `[query][head][key]`.
    fn add_block(&mut self, weights: &[Vec<Vec<f32>>]) {
        let length = weights.len();
        let n = length / 2;
        let back_by = |distance: usize, first: usize| {
            (0..weights[0].len()).map(|head| mean((first..length).map(|i| weights[i][head][i - distance]))).collect()
        };
        self.previous.push(back_by(1, 1));
        self.duplicate.push(back_by(n, n + 1));
        self.induction.push(back_by(n - 1, n + 1));
    }

    pub(super) fn by_kind(&self) -> [(&'static str, &Vec<Vec<f64>>); 3] {
        [("induction", &self.induction), ("duplicate", &self.duplicate), ("previous-token", &self.previous)]
    }
}

/// Draws `count` sequences. Each is the BOS, and then two copies of `tokens` distinct random tokens.
pub(super) fn sequences(checkpoint: &Checkpoint, count: usize, tokens: usize, seed: u64) -> Result<Vec<Vec<u32>>> {
    let shape = checkpoint.architecture();
    let no_bos =
        || input!("the head scores need a BOS or EOS token, and this model names none; give {}", setting("prompt"));
    let bos = checkpoint.tokenizer().bos().or(shape.document_start).ok_or_else(no_bos)?;
    let mut pool = checkpoint.tokenizer().ordinary_tokens(shape.vocabulary);
    pool.retain(|&token| token != bos);
    let most = pool.len().min((shape.context - 1) / 2);
    require!(
        tokens <= most,
        "{} is more than this model's context and vocabulary allow, which is {most}",
        set_to("tokens", tokens)
    );
    let sequence = |index: usize| {
        let mut random = Random::new(seed, "repeated tokens", &[index]);
        let mut pool = pool.clone();
        let copy: Vec<u32> = (0..tokens).map(|_| random.take(&mut pool)).collect();
        [&[bos], &copy[..], &copy].concat()
    };
    Ok((0..count).map(sequence).collect())
}

/// The scores of the weights, and those of their shares.
pub(super) fn run(subject: &Subject, sequences: &[Vec<u32>]) -> Result<[Scores; 2]> {
    let shape = subject.shape();
    let each = subject.measure("Scoring heads", sequences, Vec::len, |batch, ids| {
        let run = subject.prompt(batch, ids)?;
        let reads =
            (0..shape.layers).map(|block| batch.attention(run, block, 0..ids.len())).collect::<Result<Vec<_>>>()?;
        Ok(move |results: &Results| {
            let [mut of_weights, mut of_shares] = <[Scores; 2]>::default();
            for (block, read) in reads.into_iter().enumerate() {
                let weights = results.get(read)?.to_vec3::<f32>()?;
                of_weights.add_block(&weights);
                of_shares.add_block(&if shape.delta_rule(block).is_some() {
                    shares_by_query(&weights)
                } else {
                    weights
                });
            }
            Ok([of_weights, of_shares])
        })
    })?;
    Ok([0, 1].map(|which| {
        let averaged = |grid: fn(&Scores) -> &Vec<Vec<f64>>| {
            let of_head = |block: usize, head: usize| mean(each.iter().map(|both| grid(&both[which])[block][head]));
            (0..shape.layers)
                .map(|block| (0..shape.heads_at(block)).map(|head| of_head(block, head)).collect())
                .collect()
        };
        Scores {
            previous: averaged(|scores| &scores.previous),
            duplicate: averaged(|scores| &scores.duplicate),
            induction: averaged(|scores| &scores.induction),
        }
    }))
}
