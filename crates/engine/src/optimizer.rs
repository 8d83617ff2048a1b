//! AdamW with the gradient's norm clipped to 1, both as PyTorch does them, on the device.

use candle_core::Tensor;
use serde::{Deserialize, Serialize};

use super::backend::to_host;
use super::{Model, Parameter};
use crate::Result;
use crate::error::failure;

const BETAS: [f64; 2] = [0.9, 0.999];
const EPSILON: f64 = 1e-8;
const MAX_NORM: f64 = 1.0;

pub struct AdamW<'a> {
    model: &'a Model,
    parameters: Vec<Parameter>,
    /// The moments of each parameter.
    moments: Vec<Moments>,
    steps: usize,
}

/// The running means of a parameter's gradient, and of the gradient's square.
pub struct Moments {
    pub first: Tensor,
    pub second: Tensor,
}

/// The constants of one step.
pub struct AdamStep {
    pub betas: [f64; 2],
    /// The bias correction of each moment, which undoes the pull of its start at zero.
    pub corrections: [f64; 2],
    pub epsilon: f64,
    /// The factor that clips the gradient's norm.
    pub clip: f64,
    pub rate: f64,
    pub decay: f64,
}

pub struct Stepped {
    /// The gradient's norm, before clipping.
    pub norm: f64,
    /// Whether every parameter is still finite.
    pub is_finite: bool,
}

/// An optimiser's state on the host.
#[derive(Serialize, Deserialize)]
pub struct Saved {
    /// The first and second moments of each number, parameter after parameter.
    pub moments: Vec<[f32; 2]>,
    pub steps: usize,
}

impl<'a> AdamW<'a> {
    /// The parameters must be on the model's devices.
    pub fn new(model: &'a Model, parameters: Vec<Parameter>) -> Result<Self> {
        let zeros = |parameter: &Parameter| {
            let first = parameter.value().zeros_like()?;
            Ok(Moments { second: first.clone(), first })
        };
        let moments = parameters.iter().map(zeros).collect::<Result<_>>()?;
        Ok(Self { model, parameters, moments, steps: 0 })
    }

    /// Takes one step. `gradients` has one for each parameter, or `None` for a frozen one, which does not decay either.
    pub fn step(&mut self, gradients: &[Option<Tensor>], rate: f64, decay: f64) -> Result<Stepped> {
        let division = &self.model.division;
        let norm = division.sum_of_squares(gradients.iter().flatten())?.sqrt();
        self.steps += 1;
        let step = AdamStep {
            betas: BETAS,
            corrections: BETAS.map(|beta| 1.0 / (1.0 - beta.powf(self.steps as f64))),
            epsilon: EPSILON,
            clip: (MAX_NORM / (norm + 1e-6)).min(1.0),
            rate,
            decay,
        };
        for ((parameter, moments), gradient) in self.parameters.iter().zip(&mut self.moments).zip(gradients) {
            if let Some(gradient) = gradient {
                let backend = division.holding(parameter.value());
                parameter.set(&backend.adam(&step, parameter.value(), gradient, moments)?)?;
            }
        }
        let values = self.parameters.iter().map(Parameter::value);
        Ok(Stepped { norm, is_finite: division.sum_of_squares(values)?.is_finite() })
    }

    pub fn save(&self) -> Result<Saved> {
        let mut moments = Vec::new();
        for Moments { first, second } in &self.moments {
            moments.extend(to_host(first)?.into_iter().zip(to_host(second)?).map(<[f32; 2]>::from));
        }
        Ok(Saved { moments, steps: self.steps })
    }

    pub fn restore(&mut self, saved: &Saved) -> Result<()> {
        let mut rest = saved.moments.as_slice();
        for moments in &mut self.moments {
            let like = moments.first.clone();
            let own = rest.split_off(..like.elem_count());
            let own = own.ok_or_else(|| failure!("the saved optimiser is of another model"))?;
            let moment = |which: usize| Tensor::from_iter(own.iter().map(|both| both[which]), like.device());
            moments.first = moment(0)?.reshape(like.shape())?;
            moments.second = moment(1)?.reshape(like.shape())?;
        }
        self.steps = saved.steps;
        Ok(())
    }
}
