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
use crate::random::Random;
use crate::stats::mean;

/// Each head's previous-token, duplicate-token and induction scores, each as `[block][head]`.
#[derive(Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Scores {
    pub previous: Vec<Vec<f64>>,
    pub duplicate: Vec<Vec<f64>>,
    pub induction: Vec<Vec<f64>>,
}

impl Scores {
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

pub(super) fn run(subject: &Subject, sequences: &[Vec<u32>]) -> Result<Scores> {
    let shape = subject.shape();
    let each = subject.measure("Scoring heads", sequences, Vec::len, |batch, ids| {
        let length = ids.len();
        let n = length / 2;
        let run = subject.prompt(batch, ids)?;
        let reads =
            (0..shape.layers).map(|block| batch.attention(run, block, 0..length)).collect::<Result<Vec<_>>>()?;
        Ok(move |results: &Results| {
            let mut scores = Scores { previous: Vec::new(), duplicate: Vec::new(), induction: Vec::new() };
            for read in reads {
                let weights = results.get(read)?.to_vec3::<f32>()?; // [query][head][key]
                let back_by = |distance: usize, first: usize| {
                    (0..shape.heads).map(|head| mean((first..length).map(|i| weights[i][head][i - distance]))).collect()
                };
                scores.previous.push(back_by(1, 1));
                scores.duplicate.push(back_by(n, n + 1));
                scores.induction.push(back_by(n - 1, n + 1));
            }
            Ok(scores)
        })
    })?;
    let averaged = |grid: fn(&Scores) -> &Vec<Vec<f64>>| {
        let of_head = |block: usize, head: usize| mean(each.iter().map(|scores| grid(scores)[block][head]));
        (0..shape.layers).map(|block| (0..shape.heads).map(|head| of_head(block, head)).collect()).collect()
    };
    Ok(Scores {
        previous: averaged(|scores| &scores.previous),
        duplicate: averaged(|scores| &scores.duplicate),
        induction: averaged(|scores| &scores.induction),
    })
}
