//! Tests the softmax over the vocabulary and its losses against their definitions in f64.

use candle_core::Tensor;

use super::{Tested, gap, noise, tested};
use crate::Result;
use crate::backend::{Divergence, to_host};

pub const TOLERANCE: f32 = 1e-5;

fn log_softmax(logits: &Tensor) -> Vec<Vec<f64>> {
    let of_row = |row: Vec<f32>| {
        let total = row.iter().map(|&x| f64::from(x).exp()).sum::<f64>().ln();
        row.iter().map(|&x| f64::from(x) - total).collect()
    };
    logits.to_vec2().unwrap().into_iter().map(of_row).collect()
}

/// The largest gap in any output, and infinity if a top token or a drawn one is wrong.
pub fn worst_gap(tested: &Tested, vocabulary: usize) -> Result<f32> {
    let backend = &tested.backend;
    // The logits are far from 0, so that an exponential would overflow f32 if the highest were not subtracted.
    let [logits, target] = [1, 2].map(|seed| noise(&[3, vocabulary], seed).affine(2.0, 90.0).unwrap());
    let (log_q, log_p) = (log_softmax(&logits), log_softmax(&target));
    let (logits, target) = (tested.placed(&logits), tested.placed(&target));
    let tokens = [0, vocabulary as u32 / 2, vocabulary as u32 - 1];
    let cells = || (0..3).flat_map(|row| (0..vocabulary).map(move |token| (row, token)));
    let mut worst = 0f32;
    let mut compare = |found: Vec<f32>, expected: Vec<f64>| {
        worst = worst.max(gap(&found, &expected.iter().map(|&x| x as f32).collect::<Vec<_>>()));
    };

    compare(to_host(&backend.log_softmax(&logits)?)?, log_q.concat());
    let predictions = backend.predict(&logits, &[tokens.to_vec(), vec![], tokens[1..2].to_vec()])?;
    let picked = predictions.iter().flat_map(|prediction| prediction.logprobs.clone()).collect();
    compare(picked, [(0, 0), (0, 1), (0, 2), (2, 1)].map(|(row, i)| log_q[row][tokens[i] as usize]).to_vec());

    let found = backend.cross_entropy(&logits, &tokens)?;
    compare(found.losses, (0..3).map(|row| -log_q[row][tokens[row] as usize]).collect());
    let dlogit = |(row, token): (usize, usize)| log_q[row][token].exp() - f64::from(token as u32 == tokens[row]);
    compare(to_host(&found.dlogits)?, cells().map(dlogit).collect());

    let Divergence { losses, dlogits } = backend.divergence(&target, &logits)?;
    let term = |(row, token): (usize, usize)| log_p[row][token].exp() * (log_p[row][token] - log_q[row][token]);
    compare(losses, (0..3).map(|row| (0..vocabulary).map(|token| term((row, token))).sum()).collect());
    compare(
        to_host(&dlogits)?,
        cells().map(|(row, token)| log_q[row][token].exp() - log_p[row][token].exp()).collect(),
    );

    let is_top = |row: usize, token: u32| {
        log_q[row].get(token as usize).is_some_and(|top| log_q[row].iter().all(|other| other <= top))
    };
    let are_tops = (0..3).all(|row| is_top(row, found.tops[row]) && is_top(row, predictions[row].top));

    let units = [0.0, 0.41, 0.97];
    let is_drawn = |(row, token): (usize, &u32)| {
        let mass = |count: u32| log_q[row].iter().take(count as usize).map(|logprob| logprob.exp()).sum::<f64>();
        (mass(*token) - 1e-6..mass(token + 1) + 1e-6).contains(&units[row])
    };
    let are_drawn = backend.draw(&logits, &units)?.is_some_and(|tokens| tokens.iter().enumerate().all(is_drawn));
    Ok(if are_tops && are_drawn { worst } else { f32::INFINITY })
}

#[test]
fn the_softmax_and_its_losses_match_their_definitions() {
    for tested in tested() {
        for vocabulary in [2, 413, 2048, 4100, 5003, 151_936] {
            let gap = worst_gap(&tested, vocabulary).unwrap();
            assert!(gap < TOLERANCE, "{vocabulary} tokens, {}: {gap}", tested.name);
        }
    }
}

#[test]
fn a_tie_goes_to_the_first_token_and_a_nan_is_not_lost() {
    // candle breaks a tie differently on a GPU.
    for tested in tested().iter().filter(|tested| !tested.name.starts_with("Portable on cuda")) {
        let mut logits = vec![0.0f32; 2 * 4100];
        for token in [4099, 2050, 1029, 1030] {
            logits[token] = 1.0;
        }
        logits[4100 + 3000] = f32::NAN;
        let logits = Tensor::from_vec(logits, (2, 4100), tested.backend.device()).unwrap();
        let predictions = tested.backend.predict(&logits, &[vec![0], vec![0]]).unwrap();
        assert_eq!(predictions[0].top, 1029, "{}", tested.name);
        assert!(predictions[0].logprobs[0].is_finite() && predictions[1].logprobs[0].is_nan(), "{}", tested.name);
        assert_eq!(tested.backend.draw(&logits, &[0.5, 0.5]).unwrap(), None, "{}", tested.name);
    }
}
