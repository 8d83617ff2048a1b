//! How much a run favours some answers over some foils, and that number's gradient with respect to the logits.
//!
//! ```text
//! in logs:     log Σ p(answers) − log Σ p(foils)
//! otherwise:       Σ p(answers) −     Σ p(foils)
//! ```

use candle_core::Tensor;

use super::Model;
use crate::Result;

/// A comparison of answers with foils (the rival answers). Each answer and foil is one token.
#[derive(Clone)]
pub struct Choice {
    pub answers: Vec<u32>,
    pub foils: Vec<u32>,
    pub in_logs: bool,
}

/// The values of some choices, one for each row of a residual stream, and what their backward pass needs.
pub(super) struct Weighed {
    pub values: Vec<f32>,
    logits: Tensor,
    /// For each row, its tokens, each with the value's derivative with respect to that token's log-probability.
    slopes: Vec<Vec<(u32, f64)>>,
    are_all_in_logs: bool,
}

impl Choice {
    fn tokens(&self) -> Vec<u32> {
        [&self.answers[..], &self.foils].concat()
    }

    /// The answers' or the foils' term of the value, and its derivative with respect to each log-probability.
    fn term(&self, logprobs: &[f32]) -> (f64, Vec<f64>) {
        let largest = f64::from(logprobs.iter().copied().fold(f32::MIN, f32::max));
        let log_total =
            largest + logprobs.iter().map(|&logprob| (f64::from(logprob) - largest).exp()).sum::<f64>().ln();
        let (term, log_divisor) = if self.in_logs { (log_total, log_total) } else { (log_total.exp(), 0.0) };
        (term, logprobs.iter().map(|&logprob| (f64::from(logprob) - log_divisor).exp()).collect())
    }
}

impl Model {
    /// Evaluates one choice for each row of `stream`, which is the residual stream at layer N, in f32.
    pub(super) fn weigh(&self, stream: &Tensor, choices: &[&Choice]) -> Result<Weighed> {
        let logits = self.logits(stream)?;
        let tokens: Vec<Vec<u32>> = choices.iter().map(|choice| choice.tokens()).collect();
        let mut values = Vec::new();
        let mut slopes = Vec::new();
        for (choice, prediction) in choices.iter().zip(self.top_backend().predict(&logits, &tokens)?) {
            let (of_answers, of_foils) = prediction.logprobs.split_at(choice.answers.len());
            let (gain, gain_slopes) = choice.term(of_answers);
            let (loss, loss_slopes) = choice.term(of_foils);
            values.push((gain - loss) as f32);
            let signed = gain_slopes.into_iter().chain(loss_slopes.into_iter().map(|slope| -slope));
            slopes.push(choice.tokens().into_iter().zip(signed).collect());
        }
        Ok(Weighed { values, logits, slopes, are_all_in_logs: choices.iter().all(|choice| choice.in_logs) })
    }

    /// The gradient of the logits before any soft cap. A log-probability's gradient is one-hot minus the softmax.
    pub(super) fn weigh_back(&self, Weighed { logits, slopes, are_all_in_logs, .. }: &Weighed) -> Result<Tensor> {
        let device = logits.device();
        let longest = slopes.iter().map(Vec::len).max().unwrap_or(0);
        let padded = slopes.iter().flat_map(|row| row.iter().copied().chain(std::iter::repeat((0, 0.0))).take(longest));
        let (tokens, amounts): (Vec<u32>, Vec<f32>) = padded.map(|(token, slope)| (token, slope as f32)).unzip();
        let tokens = Tensor::from_vec(tokens, (slopes.len(), longest), device)?;
        let amounts = Tensor::from_vec(amounts, (slopes.len(), longest), device)?;

        // In logs a row's slopes sum to 0, so the softmax drops out.
        let by_softmax = if *are_all_in_logs {
            logits.zeros_like()?
        } else {
            self.top_backend().log_softmax(logits)?.exp()?.broadcast_mul(&amounts.sum_keepdim(1)?.neg()?)?
        };
        self.cap_back(logits, by_softmax.scatter_add(&tokens, &amounts, 1)?)
    }
}
