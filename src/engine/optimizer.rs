//! AdamW with the gradient's norm clipped to 1, both as PyTorch does them.

use rayon::prelude::*;
use serde::{Deserialize, Serialize};

const BETAS: (f64, f64) = (0.9, 0.999);
const EPSILON: f64 = 1e-8;
const MAX_NORM: f64 = 1.0;

#[derive(Serialize, Deserialize)]
pub(crate) struct AdamW {
    /// For each parameter, the running means of its gradient and of that's square.
    pub moments: Vec<[f32; 2]>,
    pub steps: usize,
}

pub(crate) fn norm(gradient: &[f32]) -> f64 {
    gradient.iter().map(|&slope| f64::from(slope).powi(2)).sum::<f64>().sqrt()
}

impl AdamW {
    pub fn new(count: usize) -> Self {
        Self { moments: vec![[0.0; 2]; count], steps: 0 }
    }

    /// False if the parameters are no longer finite.
    pub fn step(&mut self, parameters: &mut [f32], gradient: &[f32], rate: f64, decay: f64) -> bool {
        self.steps += 1;
        let (clip, steps) = ((MAX_NORM / (norm(gradient) + 1e-6)).min(1.0), self.steps as f64);
        let corrections = ((1.0 - BETAS.0.powf(steps)).recip(), (1.0 - BETAS.1.powf(steps)).recip());
        let all = parameters.par_iter_mut().zip(&mut self.moments).zip(gradient).with_min_len(1 << 14);
        all.for_each(|((parameter, moments), &slope)| {
            let slope = f64::from(slope) * clip;
            let first = BETAS.0 * f64::from(moments[0]) + (1.0 - BETAS.0) * slope;
            let second = BETAS.1 * f64::from(moments[1]) + (1.0 - BETAS.1) * slope * slope;
            *moments = [first as f32, second as f32];
            let direction = first * corrections.0 / ((second * corrections.1).sqrt() + EPSILON);
            *parameter -= (rate * (direction + decay * f64::from(*parameter))) as f32;
        });
        parameters.iter().all(|parameter| parameter.is_finite())
    }
}
