//! Differentiable gates on attention heads: each head's output h becomes `mean + opening · (h − mean)`.

use crate::Result;
use crate::engine::{Batch, Edit, Metric, Model, Parameter, Read, Results, Score};
use crate::experiments::lab::score::{chunks, each, trained_tokens};
use crate::experiments::lab::tasks::Sample;

pub(super) struct Gates<'a> {
    model: &'a Model,
    /// For each block, the openings of its heads' gates.
    openings: Vec<Parameter>,
    edits: Vec<Edit>,
}

/// KL(whole model ‖ gated model), averaged over the tokens that are trained on.
pub(super) struct Divergence {
    pub value: f64,
    /// The gradient of the divergence with respect to each gate's opening.
    pub gradient: Vec<f64>,
}

#[derive(Clone, Copy)]
enum Measure {
    CrossEntropy,
    Divergence,
}

impl<'a> Gates<'a> {
    /// `openings` is indexed by `block · heads + head`: 1 leaves a head as it is, and 0 replaces it by its mean.
    /// `means` has, for each block, its heads' mean outputs concatenated.
    pub fn new(model: &'a Model, openings: &[f32], means: &[Vec<f32>]) -> Result<Self> {
        let mut gates = Self { model, openings: Vec::new(), edits: Vec::new() };
        for (block, (openings, means)) in openings.chunks(model.architecture().heads).zip(means).enumerate() {
            let openings = model.new_parameter(block, openings)?;
            gates.edits.push(Edit::gate(block, &openings, model.new_parameter(block, means)?.value()));
            gates.openings.push(openings);
        }
        Ok(gates)
    }

    /// The gated model's cross-entropy, averaged over the tokens that are trained on.
    pub fn loss(&self, samples: &[Sample]) -> Result<f64> {
        let of_chunk = |chunk: &&[Sample]| {
            let (batch, metrics) = self.ask(chunk, Measure::CrossEntropy)?;
            total(&self.model.scores(&batch)?, &metrics)
        };
        let sums = each(self.model, &chunks(self.model, samples), of_chunk)?;
        Ok(sums.iter().sum::<f64>() / trained_tokens(samples) as f64)
    }

    pub fn divergence(&self, samples: &[Sample]) -> Result<Divergence> {
        let of_chunk = |chunk: &&[Sample]| {
            let (batch, metrics) = self.ask(chunk, Measure::Divergence)?;
            let (results, gradients) = self.model.loss_gradient(&self.model.plan_loss(batch)?)?;
            let mut gradient = Vec::new();
            for openings in &self.openings {
                gradient.extend(gradients.of(openings)?.to_vec1::<f32>()?.into_iter().map(f64::from));
            }
            Ok(Divergence { value: total(&results, &metrics)?, gradient })
        };
        let sums = each(self.model, &chunks(self.model, samples), of_chunk)?;
        let tokens = trained_tokens(samples) as f64;
        let of_gate = |gate: usize| sums.iter().map(|sum| sum.gradient[gate]).sum::<f64>() / tokens;
        Ok(Divergence {
            value: sums.iter().map(|sum| sum.value).sum::<f64>() / tokens,
            gradient: (0..self.openings.len() * self.model.architecture().heads).map(of_gate).collect(),
        })
    }

    fn ask(&self, chunk: &[Sample], measure: Measure) -> Result<(Batch, Vec<Read<Score>>)> {
        let mut batch = self.model.batch();
        let mut metrics = Vec::new();
        for example in chunk.iter().flat_map(|sample| &sample.examples) {
            let (whole, cross_entropy) = example.add_to(&mut batch)?;
            let gated = batch.branch(whole, self.edits.clone())?;
            let positions = example.prompt.len() - 1..batch.length(whole)?;
            let metric = match measure {
                Measure::CrossEntropy => cross_entropy,
                Measure::Divergence => Metric::Divergence { positions, reference: whole },
            };
            metrics.push(batch.metric(gated, metric)?);
        }
        Ok((batch, metrics))
    }
}

fn total(results: &Results, metrics: &[Read<Score>]) -> Result<f64> {
    metrics.iter().map(|&metric| Ok(results.get(metric)?.value)).sum()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::checkpoint::Checkpoint;
    use crate::engine::{Example, Site, Tensor, engines};
    use crate::random::Random;

    #[test]
    fn gates_act_as_closures_do_and_their_gradient_matches_finite_differences() {
        for (family, options) in ["gpt2", "llama"].into_iter().flat_map(|f| engines().into_iter().map(move |o| (f, o)))
        {
            let checkpoint = Checkpoint::open(&format!("{}/tests/fixtures/{family}", env!("CARGO_MANIFEST_DIR")));
            let model = Model::load(&checkpoint.unwrap(), &options).unwrap();
            let shape = model.architecture().clone();
            let mut random = Random::new(0, "gates", &[]);
            let openings: Vec<f32> = (0..shape.layers * shape.heads).map(|_| random.unit() as f32).collect();
            let mean = |_| (0..shape.heads * shape.head_dim).map(|_| 0.3 * random.normal() as f32).collect();
            let means: Vec<Vec<f32>> = (0..shape.layers).map(mean).collect();
            let tokens = [5, 9, 2, 7, 7, 3, 11];
            let example = Example { prompt: tokens[..3].to_vec(), answer: tokens[3..].to_vec() };
            let samples = [Sample { examples: vec![example], unscored: 0 }];

            let edit = |block: usize| {
                let mean = means[block].clone();
                let own = openings[block * shape.heads..].to_vec();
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
            let loss = q.iter().zip(&tokens[3..]).map(|(row, &token)| -row[token as usize]).sum::<f32>() / 4.0;
            let divergence = p.concat().iter().zip(q.concat()).map(|(p, q)| p.exp() * (p - q)).sum::<f32>() / 4.0;

            let gates = |openings: &[f32]| Gates::new(&model, openings, &means).unwrap();
            let found = gates(&openings).divergence(&samples).unwrap();
            assert!((gates(&openings).loss(&samples).unwrap() - f64::from(loss)).abs() < 3e-5, "{family}");
            assert!(divergence > 0.003 && (found.value - f64::from(divergence)).abs() < 3e-5, "{family}");
            for (index, gradient) in found.gradient.into_iter().enumerate() {
                let [up, down] = [0.02, -0.02].map(|step| {
                    let mut moved = openings.clone();
                    moved[index] += step;
                    gates(&moved).divergence(&samples).unwrap().value
                });
                let difference = (up - down) / 0.04;
                assert!((difference - gradient).abs() < 5e-5 + 0.01 * gradient.abs(), "{family}, gate {index}");
            }
        }
    }
}
