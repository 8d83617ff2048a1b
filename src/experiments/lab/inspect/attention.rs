//! Statistics of a model's attention patterns on its task, and how its blocks differ in them.
//!
//! A sample is cut at its separators. The last piece is the query, and those before it are the demonstrations.

use ndarray::{Array2, Array3, ArrayView2, Axis};
use serde::{Deserialize, Serialize};

use crate::engine::{Model, Site};
use crate::experiments::lab::score::{each, score};
use crate::experiments::lab::tasks::{Origin, Sample, Task};
use crate::experiments::lab::train::Test;
use crate::stats::clusters::{Projection, k_means, project, standardised};
use crate::{Error, Result};

pub(crate) struct Sampling {
    /// The number of samples for each test condition.
    pub samples: usize,
    pub clusters: usize,
    pub seed: u64,
    pub with_states: bool,
}

#[derive(Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Outcome {
    #[serde(flatten)]
    pub origin: Origin,
    pub tests: Vec<Test>,
    pub heads: Vec<Head>,
    /// A PCA of the heads' standardised features, with points in the order of `heads`.
    pub projection: Projection,
    /// For each block, the squared distance of its heads' mean features from the mean over blocks.
    pub specialisation: Vec<f64>,
    /// For each layer, a PCA of the residual stream that predicts a sample's last token. Points go by condition.
    pub states: Vec<Projection>,
}

/// One head's attention features. Each is a mean over the positions it applies to, in the first condition's samples.
#[derive(Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Head {
    pub block: usize,
    pub head: usize,
    /// The entropy of the head's attention pattern, in nats.
    pub entropy: f64,
    /// Attention from a demonstration's token to the same demonstration. `across` is that to earlier ones.
    pub within: Option<f64>,
    pub across: Option<f64>,
    /// Attention from the query's tokens to the demonstrations.
    pub query: Option<f64>,
    pub cluster: usize,
}

/// For each position, the index of its piece between separators. A separator itself gets `None`.
fn pieces(ids: &[u32], separator: Option<u32>) -> Vec<Option<usize>> {
    let piece = |passed: &mut usize, &id: &u32| {
        *passed += usize::from(Some(id) == separator);
        Some((Some(id) != separator).then_some(*passed))
    };
    ids.iter().scan(0, piece).collect()
}

/// One sample's feature sums, as `[head, feature]`, and the number of positions summed for each feature.
fn sums(model: &Model, ids: &[u32], separator: Option<u32>) -> Result<(Array2<f64>, [f64; 4])> {
    let shape = model.architecture();
    let pieces = pieces(ids, separator);
    let mut batch = model.batch();
    let run = batch.prompt(&ids[..ids.len() - 1])?;
    let query = pieces[ids.len() - 1];
    let pieces = &pieces[..ids.len() - 1];
    let reads =
        (0..shape.layers).map(|block| batch.attention(run, block, 0..pieces.len())).collect::<Result<Vec<_>>>()?;
    let counted = |own: Option<usize>| {
        let is_query = own == query && query > Some(0);
        let is_demonstration = own.is_some() && own != query;
        [true, is_demonstration, is_demonstration, is_query].map(f64::from)
    };
    let mut sums = Array2::zeros((shape.layers * shape.heads, 4));
    model.run_by_layer(&batch, |block, results| {
        let Some(&read) = reads.get(block) else { return Ok(()) };
        for (index, weights) in results.get(read)?.flatten_all()?.to_vec1::<f32>()?.chunks(pieces.len()).enumerate() {
            let own = pieces[index / shape.heads];
            let mut totals = [0.0; 3];
            for (&weight, piece) in weights.iter().zip(pieces).filter(|&(&weight, _)| weight > 0.0) {
                totals[0] -= f64::from(weight * weight.ln());
                totals[if *piece == own { 1 } else { 2 }] += f64::from(weight) * f64::from(piece.is_some());
            }
            for (feature, (total, counts)) in [0, 1, 2, 2].into_iter().zip(counted(own)).enumerate() {
                sums[[block * shape.heads + index % shape.heads, feature]] += totals[total] * counts;
            }
        }
        Ok(())
    })?;
    Ok((sums, std::array::from_fn(|feature| pieces.iter().map(|&own| counted(own)[feature]).sum())))
}

fn specialisation(features: ArrayView2<f64>, heads: usize) -> Vec<f64> {
    let centre = features.sum_axis(Axis(0)) / features.nrows() as f64;
    let blocks = features.axis_chunks_iter(Axis(0), heads);
    blocks.map(|block| (block.sum_axis(Axis(0)) / heads as f64 - &centre).mapv(|x| x * x).sum()).collect()
}

fn states(model: &Model, samples: &[Sample]) -> Result<Vec<Projection>> {
    let layers = model.architecture().layers + 1;
    let width = model.architecture().width;
    let of = |sample: &Sample| {
        let ids = sample.ids();
        let mut batch = model.batch();
        let run = batch.prompt(&ids[..ids.len() - 1])?;
        let reads = (0..layers).map(|layer| batch.record(run, Site::Resid(layer), [ids.len() - 2]));
        let reads = reads.collect::<Result<Vec<_>>>()?;
        let results = model.run(&batch)?;
        reads.into_iter().map(|read| Ok(results.get(read)?.flatten_all()?.to_vec1::<f32>()?)).collect()
    };
    let numbers = each::<_, Vec<_>>(model, samples, of)?.concat().concat();
    let all = Array3::from_shape_vec((samples.len(), layers, width), numbers).map_err(Error::failure)?;
    all.mapv(f64::from).axis_iter(Axis(1)).map(project).collect()
}

pub(crate) fn run(model: &Model, task: &Task, origin: &Origin, settings: &Sampling) -> Result<Outcome> {
    let shape = model.architecture();
    let mut samples = Vec::new();
    let mut tests = Vec::new();
    for (number, &condition) in task.conditions().iter().enumerate() {
        let drawn = task.tests(number, settings.samples)?;
        tests.push(Test { step: origin.step, condition: condition.into(), score: score(model, &drawn)? });
        samples.extend(drawn);
    }

    let mut features = Array2::zeros((shape.layers * shape.heads, 4));
    let mut counts = ndarray::arr1(&[0.0; 4]);
    let parts = each(model, &samples[..settings.samples], |sample| sums(model, &sample.ids(), task.separator()))?;
    for (sums, positions) in parts {
        (features, counts) = (features + sums, counts + ndarray::arr1(&positions));
    }
    features /= &counts.mapv(|count: f64| count.max(1.0));
    let standard = standardised(features.view());
    let clusters = k_means(standard.view(), settings.clusters, settings.seed)?;
    let head = |(index, cluster): (usize, usize)| {
        let [within, across, query] =
            [1, 2, 3].map(|feature| (counts[feature] > 0.0).then(|| features[[index, feature]]));
        let block = index / shape.heads;
        let head = index % shape.heads;
        Head { block, head, entropy: features[[index, 0]], within, across, query, cluster }
    };
    Ok(Outcome {
        origin: origin.clone(),
        tests,
        heads: clusters.into_iter().enumerate().map(head).collect(),
        projection: project(standard.view())?,
        specialisation: specialisation(features.view(), shape.heads),
        states: if settings.with_states { states(model, &samples)? } else { Vec::new() },
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::experiments::lab::net::{Init, Net, Part, Shape};
    use crate::experiments::lab::tasks::Kind;

    #[test]
    fn even_attention_has_the_features_that_counting_gives() {
        let task = Task::new(Kind::Rhm, None, None, None, 0).unwrap();
        let shape = Shape { blocks: 2, heads: 2, width: 8, mlp: 8, ..task.kind.shape() };
        let mut net =
            Net::fresh(shape.config(task.vocabulary.0.len(), 16), task.tokenizer.clone(), Init::default(), 0).unwrap();
        net.slots
            .iter()
            .filter(|slot| slot.part == Part::Attention)
            .for_each(|slot| net.numbers[slot.range.clone()].fill(0.0));
        // Two demonstrations and a query, whose last token is only predicted.
        let (found, counts) = sums(&net.model().unwrap(), &[5, 6, 1, 7, 8, 1, 9, 5, 6], Some(1)).unwrap();
        let expected = [40320f64.ln(), 2.0 + 1.0 / 4.0 + 2.0 / 5.0, 2.0 / 4.0 + 2.0 / 5.0, 4.0 / 7.0 + 4.0 / 8.0];
        assert_eq!(counts, [8.0, 4.0, 4.0, 2.0]);
        assert!(found.iter().zip(expected.repeat(4)).all(|(a, b)| (a - b).abs() < 1e-5), "{found}");
        assert_eq!(sums(&net.model().unwrap(), &[5, 6, 7], Some(1)).unwrap().1, [2.0, 0.0, 0.0, 0.0]);
    }

    #[test]
    fn a_block_is_as_specialised_as_its_mean_is_far_from_all_blocks() {
        let features = ndarray::array![[2.0, 0.0], [4.0, 0.0], [0.0, 1.0], [0.0, -1.0], [0.0, 6.0], [0.0, 6.0]];
        assert_eq!(specialisation(features.view(), 2), [8.0, 5.0, 17.0]);
    }
}
