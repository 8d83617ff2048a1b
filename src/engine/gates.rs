//! Gates on heads: each head's output h becomes `mean + z · (h − mean)`, and a loss has a gradient in every z.

use candle_core::Tensor;

use super::block::{Finished, Projected};
use super::plan::Plan;
use super::route::Route;
use super::slopes::{Slopes, column_sums};
use super::{Example, Model};
use crate::Result;

#[derive(Clone, Copy)]
pub(crate) struct Gates<'a> {
    /// `[block · heads + head]`: 1 leaves a head as it is, and 0 puts its mean in its place.
    pub openings: &'a [f32],
    /// For each block, the heads' mean outputs side by side.
    pub means: &'a [Vec<f32>],
}

/// What a gated block keeps for its backward pass.
struct Kept {
    input: Tensor,
    projected: Projected,
    /// The heads' outputs less their means, and a row with each column's gate.
    centred: Tensor,
    openings: Tensor,
    finished: Finished,
}

impl Model {
    fn answer_route(&self, examples: &[Example]) -> Result<Route> {
        Route::new(self, &Plan::new(&self.answer_batch(examples)?, 0..examples.len()))
    }

    /// The stream at layer N.
    fn gated(&self, route: &Route, gates: Gates) -> Result<(Tensor, Vec<Kept>)> {
        let (backend, shape, mut kept) = (self.backend(), self.architecture(), Vec::new());
        let mut input = self.embed(&route.tokens)?;
        for (layer, (attention, openings)) in
            route.attentions.iter().zip(gates.openings.chunks(shape.heads)).enumerate()
        {
            let block = self.block(layer)?;
            let openings = openings.iter().flat_map(|&opening| std::iter::repeat_n(opening, shape.head_dim));
            let (openings, mean) =
                (Tensor::from_iter(openings, backend.device())?, Tensor::new(&*gates.means[layer], backend.device())?);
            let projected = block.project(backend, &input, attention)?;
            let centred = backend.attend(&projected.qkv, attention)?.broadcast_sub(&mean)?;
            let heads = backend.add(&centred.broadcast_mul(&openings)?, &mean)?;
            let (output, finished) =
                block.finish(backend, &backend.queries(&input, attention)?, heads, &mut |_, x| Ok(x))?;
            kept.push(Kept { input: std::mem::replace(&mut input, output), projected, centred, openings, finished });
        }
        Ok((input, kept))
    }

    /// The cross-entropy under the gates, summed over every answer's tokens.
    pub(crate) fn gated_loss(&self, examples: &[Example], gates: Gates) -> Result<f64> {
        let route = self.answer_route(examples)?;
        let targets: Vec<u32> = examples.iter().flat_map(|example| example.answer.clone()).collect();
        let top = self.backend().select(&self.gated(&route, gates)?.0, &route.scored)?;
        Ok(self.backend().cross_entropy(&self.logits(&top)?, &targets)?.loss)
    }

    /// KL(whole model ‖ gated model), summed over every answer's tokens, and its derivative in each gate.
    pub(crate) fn gate_gradient(&self, examples: &[Example], gates: Gates) -> Result<(f64, Vec<f32>)> {
        let (backend, shape) = (self.backend(), self.architecture());
        let (route, open) = (self.answer_route(examples)?, vec![1.0; gates.openings.len()]);
        let whole = backend.select(&self.gated(&route, Gates { openings: &open, ..gates })?.0, &route.scored)?;
        let (stream, kept) = self.gated(&route, gates)?;
        let top = backend.select(&stream, &route.scored)?;
        let (divergence, dlogits) = backend.divergence(&self.logits(&whole)?, &self.logits(&top)?)?;

        let (frozen, mut gradient) = (&mut Slopes(None), vec![0.0; open.len()]);
        let mut dx = backend.select_back(&self.logits_back(&top, &dlogits, frozen)?, &route.scored, stream.dim(0)?)?;
        for (layer, Kept { input, projected, centred, openings, finished }) in kept.into_iter().enumerate().rev() {
            let (block, attention) = (self.block(layer)?, &route.attentions[layer]);
            // Its input `heads` serves only the weights' gradient, which nobody wants here.
            let (dmiddle, dheads) = block.finish_back(backend, centred.clone(), finished, &dx, frozen)?;
            let columns = column_sums(backend, &(&dheads * centred)?)?;
            for (slope, head) in gradient[layer * shape.heads..].iter_mut().zip(columns.chunks(shape.head_dim)) {
                *slope = head.iter().sum();
            }
            let halfway = (dmiddle, dheads.broadcast_mul(&openings)?);
            dx = block.attend_back(backend, &input, attention, projected, halfway, frozen)?;
        }
        Ok((divergence, gradient))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::checkpoint::Checkpoint;
    use crate::engine::{Device, Edit, Options, Site};
    use crate::random::Random;

    #[test]
    fn gates_act_as_edits_do_and_their_gradient_matches_finite_differences() {
        for family in ["gpt2", "llama"] {
            let checkpoint = Checkpoint::open(&format!("{}/tests/fixtures/{family}", env!("CARGO_MANIFEST_DIR")));
            let model =
                Model::load(&checkpoint.unwrap(), &Options { device: Device::Cpu, ..Options::default() }).unwrap();
            let (shape, mut random) = (model.architecture().clone(), Random::new(0, "gates", &[]));
            let openings: Vec<f32> = (0..shape.layers * shape.heads).map(|_| random.unit() as f32).collect();
            let mean = |_| (0..shape.heads * shape.head_dim).map(|_| 0.3 * random.normal() as f32).collect();
            let means: Vec<Vec<f32>> = (0..shape.layers).map(mean).collect();
            let (gates, tokens) = (Gates { openings: &openings, means: &means }, [5, 9, 2, 7, 7, 3, 11]);
            let examples = [Example { prompt: tokens[..3].to_vec(), answer: tokens[3..].to_vec() }];

            let edit = |block: usize| {
                let (mean, own) = (means[block].clone(), openings[block * shape.heads..].to_vec());
                let head_dim = shape.head_dim;
                Edit::map(Site::Head(block), 0..tokens.len(), move |heads| {
                    let gated = heads.flatten_all()?.to_vec1::<f32>()?.into_iter().zip((0..mean.len()).cycle());
                    let gated = gated.map(|(h, at)| mean[at] + own[at / head_dim] * (h - mean[at]));
                    Tensor::from_iter(gated, heads.device())?.reshape(heads.shape())
                })
            };
            let mut batch = model.batch();
            let whole = batch.prompt(&tokens).unwrap();
            let edited = batch.branch(whole, (0..shape.layers).map(edit)).unwrap();
            let reads = [whole, edited].map(|run| batch.record(run, Site::Resid(shape.layers), 2..6).unwrap());
            let results = model.run(&batch).unwrap();
            let [p, q] = reads.map(|read| model.unembed(results.get(read).unwrap()).unwrap().to_vec2::<f32>().unwrap());
            let loss: f32 = q.iter().zip(&tokens[3..]).map(|(row, &token)| -row[token as usize]).sum();
            let divergence: f32 = p.concat().iter().zip(q.concat()).map(|(p, q)| p.exp() * (p - q)).sum();
            let (found, gradient) = model.gate_gradient(&examples, gates).unwrap();
            assert!((model.gated_loss(&examples, gates).unwrap() - f64::from(loss)).abs() < 1e-4, "{family}");
            assert!(divergence > 0.01 && (found - f64::from(divergence)).abs() < 1e-4, "{family}: {found}");

            for (index, slope) in gradient.into_iter().map(f64::from).enumerate() {
                let [up, down] = [0.02, -0.02].map(|step| {
                    let mut moved = openings.clone();
                    moved[index] += step;
                    model.gate_gradient(&examples, Gates { openings: &moved, ..gates }).unwrap().0
                });
                assert!(((up - down) / 0.04 - slope).abs() < 2e-4 + 0.01 * slope.abs(), "{family}, gate {index}");
            }
        }
    }
}
