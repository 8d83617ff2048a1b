//! A mixture of experts, forward and backward. Each expert runs on the rows that chose it, and on no others.
//!
//! ```text
//! p = softmax(router(x))                       over all the experts, in f32
//! w = the largest few of p                     divided by their sum, if the family renormalises
//! y = Σ w[e] · expert[e](x)                    over those few
//!   + sigmoid(gate(x)) · shared(x)             if the family has a shared expert
//! ```
//!
//! The gradient passes through the weights w, and not through the choice. Routing is done on the host.

use candle_core::{DType, Tensor};
use candle_nn::ops::sigmoid;
use rayon::prelude::*;

use super::Gradients;
use super::backend::{Backend, Share, each, to_host};
use super::linear::Linear;
use super::mlp::{Mlp, Preactivations};
use crate::Result;
use crate::checkpoint::Mixture;

#[derive(Clone)]
pub(super) struct Experts {
    pub router: Linear,
    pub experts: Vec<Mlp>,
    pub shared: Option<Box<SharedExpert>>,
    pub mixture: Mixture,
}

/// The expert that every row goes through. Unlike the routed ones, it can have a LoRA.
#[derive(Clone)]
pub(super) struct SharedExpert {
    pub mlp: Mlp,
    /// The projection to one number for each row, whose sigmoid weighs the expert's output.
    pub gate: Linear,
}

/// What a [`SharedExpert`] needs for its backward pass.
#[derive(Clone)]
struct Shared {
    kept: Preactivations,
    /// The expert's output before it is weighted.
    output: Tensor,
    /// Each row's weight, `[rows, 1]`.
    weights: Tensor,
}

/// How the rows were routed to the experts, and all else that the backward pass needs.
#[derive(Clone)]
pub(super) struct Routed {
    /// `[rows, experts]`: the softmax that the weights are read from. If the family renormalises, it is over the chosen
    /// experts alone, and 0 elsewhere.
    probabilities: Vec<f32>,
    assignments: Vec<Assignment>,
    /// The experts' preactivations, one for each assignment.
    kept: Vec<Preactivations>,
    shared: Option<Shared>,
}

/// The rows that chose one expert, in rising order, and the weight that each gives it.
#[derive(Clone)]
struct Assignment {
    expert: usize,
    rows: Vec<u32>,
    weights: Vec<f32>,
}

impl Assignment {
    fn share(&self, values: Tensor) -> Share<'_> {
        Share { rows: &self.rows, weights: &self.weights, values }
    }
}

impl Experts {
    pub fn linears(&mut self) -> impl Iterator<Item = &mut Linear> {
        let shared = self.shared.iter_mut().flat_map(|shared| shared.mlp.linears().chain([&mut shared.gate]));
        self.experts.iter_mut().flat_map(Mlp::linears).chain([&mut self.router]).chain(shared)
    }

    pub fn forward(&self, backend: &dyn Backend, x: &Tensor) -> Result<(Tensor, Routed)> {
        let mut probabilities = to_host(&backend.linear_in_f32(x, &self.router.weight)?)?; // logits, until routed
        let assignments = route(self.mixture, &mut probabilities);
        let outputs = each(backend, assignments.len(), |index| {
            let assignment = &assignments[index];
            let input = backend.select(x, &assignment.rows)?;
            let (y, kept) = self.experts[assignment.expert].forward(backend, input, Ok)?;
            Ok((assignment.share(y), kept))
        })?;
        let (shares, kept): (Vec<_>, Vec<_>) = outputs.into_iter().unzip();
        let mut y = backend.mix(&shares, x.dim(0)?)?;
        let shared = self.shared.as_ref().map(|shared| shared.forward(backend, x)).transpose()?;
        if let Some(Shared { output, weights, .. }) = &shared {
            y = backend.add(&y, &output.broadcast_mul(weights)?)?;
        }
        Ok((y, Routed { probabilities, assignments, kept, shared }))
    }

    /// The gradient with respect to the input. `x` itself is needed only to train a LoRA on the shared expert.
    pub fn backward(
        &self,
        backend: &dyn Backend,
        x: Option<&Tensor>,
        routed: &Routed,
        dy: &Tensor,
        gradients: &mut Gradients,
    ) -> Result<Tensor> {
        let Routed { assignments, kept, .. } = routed;
        // An expert's backward pass is linear in `dy`, so its weight can be applied afterwards.
        let parts = each(backend, assignments.len(), |index| {
            let assignment = &assignments[index];
            let expert = &self.experts[assignment.expert];
            let frozen = &mut Gradients::default();
            let dneurons = expert.down_back(backend, &kept[index], &backend.select(dy, &assignment.rows)?, frozen)?;
            let dx = expert.neurons_back(backend, None, &kept[index], &dneurons, frozen)?;
            // dy · expert(x) is dneurons · neurons, since an expert has no bias.
            let neurons = backend.convert(&expert.neurons(backend, &kept[index])?, DType::F32)?;
            let dweights = (neurons * backend.convert(&dneurons, DType::F32)?)?.sum(1)?;
            Ok((assignment.share(dx), dweights))
        })?;
        let (shares, dweights): (Vec<_>, Vec<_>) = parts.into_iter().unzip();
        let by_experts = backend.mix(&shares, dy.dim(0)?)?;

        let dlogits = route_back(self.mixture, routed, &to_host(&Tensor::cat(&dweights, 0)?)?);
        let dlogits =
            backend.upload(bytemuck::cast_slice(&dlogits), DType::F32, &[dy.dim(0)?, self.mixture.experts])?;
        let by_router = backend.linear(&backend.convert(&dlogits, dy.dtype())?, &self.router.weight.t()?)?;
        let dx = backend.add(&by_experts, &by_router)?;
        match self.shared.as_ref().zip(routed.shared.as_ref()) {
            Some((shared, kept)) => backend.add(&dx, &shared.backward(backend, x, kept, dy, gradients)?),
            None => Ok(dx),
        }
    }
}

impl SharedExpert {
    /// The projections that read the expert's input.
    pub fn readers(&self) -> impl Iterator<Item = &Linear> {
        self.mlp.readers().chain([&self.gate])
    }

    fn forward(&self, backend: &dyn Backend, x: &Tensor) -> Result<Shared> {
        let (output, kept) = self.mlp.forward(backend, x.clone(), Ok)?;
        let weights = sigmoid(&self.gate.forward(backend, x)?.to_dtype(DType::F32)?)?.to_dtype(x.dtype())?;
        Ok(Shared { kept, output, weights })
    }

    fn backward(
        &self,
        backend: &dyn Backend,
        x: Option<&Tensor>,
        Shared { kept, output, weights }: &Shared,
        dy: &Tensor,
        gradients: &mut Gradients,
    ) -> Result<Tensor> {
        let dneurons = self.mlp.down_back(backend, kept, &dy.broadcast_mul(weights)?, gradients)?;
        let by_mlp = self.mlp.neurons_back(backend, x, kept, &dneurons, gradients)?;
        let weights = weights.to_dtype(DType::F32)?;
        let dweights = (backend.convert(output, DType::F32)? * backend.convert(dy, DType::F32)?)?.sum_keepdim(1)?;
        let dgate = (dweights * (&weights * weights.affine(-1.0, 1.0)?)?)?.to_dtype(dy.dtype())?;
        backend.add(&by_mlp, &self.gate.backward(backend, x, &dgate, gradients)?)
    }
}

/// Turns the router's logits `[rows, experts]` into [`Routed::probabilities`], and lists the experts that have rows.
fn route(mixture: Mixture, logits: &mut [f32]) -> Vec<Assignment> {
    let chosen: Vec<Vec<usize>> = logits.par_chunks_mut(mixture.experts).map(|row| choose(mixture, row)).collect();
    let unassigned = |expert| Assignment { expert, rows: Vec::new(), weights: Vec::new() };
    let mut assignments: Vec<Assignment> = (0..mixture.experts).map(unassigned).collect();
    for ((row, chosen), probabilities) in (0..).zip(chosen).zip(logits.chunks(mixture.experts)) {
        for expert in chosen {
            assignments[expert].rows.push(row);
            assignments[expert].weights.push(probabilities[expert]);
        }
    }
    assignments.retain(|assignment| !assignment.rows.is_empty());
    assignments
}

/// Chooses one row's experts, and turns its logits into probabilities in place. A tie goes to the lower index.
fn choose(mixture: Mixture, row: &mut [f32]) -> Vec<usize> {
    let mut ranked: Vec<usize> = (0..row.len()).collect();
    ranked.select_nth_unstable_by(mixture.chosen - 1, |&a, &b| row[b].total_cmp(&row[a]).then(a.cmp(&b)));
    let passed_over = ranked.split_off(mixture.chosen);

    let highest = row.iter().copied().fold(f32::NEG_INFINITY, f32::max);
    row.iter_mut().for_each(|logit| *logit = (*logit - highest).exp());
    if mixture.renormalises {
        // Multiplying by zero, unlike assigning it, keeps a NaN.
        passed_over.into_iter().for_each(|expert| row[expert] *= 0.0);
    }
    let total: f32 = row.iter().sum();
    row.iter_mut().for_each(|term| *term /= total);
    ranked
}

/// Backpropagates the routing weights' gradients, in the assignments' order, to the router's logits `[rows, experts]`.
fn route_back(mixture: Mixture, Routed { probabilities, assignments, .. }: &Routed, dweights: &[f32]) -> Vec<f32> {
    let cells = assignments
        .iter()
        .flat_map(|assignment| assignment.rows.iter().map(|&row| row as usize * mixture.experts + assignment.expert));
    let mut gradient = vec![0.0; probabilities.len()];
    for (cell, &dweight) in cells.zip(dweights) {
        gradient[cell] = dweight;
    }
    for (gradient, probabilities) in gradient.chunks_mut(mixture.experts).zip(probabilities.chunks(mixture.experts)) {
        let mean: f32 = gradient.iter().zip(probabilities).map(|(slope, p)| slope * p).sum();
        gradient.iter_mut().zip(probabilities).for_each(|(slope, p)| *slope = p * (*slope - mean));
    }
    gradient
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::random::Random;

    #[test]
    fn each_row_goes_to_its_likeliest_experts_and_to_no_other() {
        let mut random = Random::new(0, "routing", &[]);
        for case in 0..60 {
            let experts = 1 + random.below(12);
            let chosen = 1 + random.below(experts);
            let mixture = Mixture { experts, chosen, width: 1, renormalises: case % 2 == 0, shared: None };
            let logits: Vec<f32> = (0..5 * experts).map(|_| 3.0 * random.normal() as f32).collect();
            let assignments = route(mixture, &mut logits.clone());
            assert_eq!(assignments.iter().map(|assignment| assignment.rows.len()).sum::<usize>(), 5 * chosen);
            for Assignment { expert, rows, weights } in assignments {
                for (row, weight) in rows.into_iter().zip(weights) {
                    let own = &logits[row as usize * experts..][..experts];
                    let is_chosen = |logit: &&f32| own.iter().filter(|other| other > logit).count() < chosen;
                    assert!(is_chosen(&&own[expert]));
                    let counted = own.iter().filter(|logit| !mixture.renormalises || is_chosen(logit));
                    let expected = own[expert].exp() / counted.map(|logit| logit.exp()).sum::<f32>();
                    assert!((weight - expected).abs() < 1e-6, "{weight} for {expected}");
                }
            }
        }
    }
}
