//! The tokens that a unit's output promotes: the logit lens on the direction that it writes to the residual stream.

use candle_core::{DType, Device};
use serde::{Deserialize, Serialize};

use crate::Result;
use crate::engine::{Edit, Site, Tensor};
use crate::experiments::Subject;
use crate::experiments::units::{Source, Units};

const LISTED: usize = 10;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Promoted {
    /// The tokens whose logits rise the most, strongest first.
    pub raised: Vec<String>,
    /// The tokens whose logits fall the most, strongest first.
    pub lowered: Vec<String>,
}

/// What each of some units promotes. It is empty if their site writes nothing to the residual stream.
pub(super) fn by(subject: &Subject, units: &Units) -> Result<Vec<Promoted>> {
    let shape = subject.shape();
    let numbers: Vec<usize> = (0..units.count(shape)).map(|column| units.number(column)).collect();
    let at_site = match &units.source {
        Source::Dictionary(dictionary) => dictionary.directions(&numbers)?,
        Source::Directions(directions) => directions.clone(),
        Source::Activation => {
            let one_hot = numbers
                .iter()
                .flat_map(|&neuron| (0..units.site.width(shape)).map(move |other| f32::from(other == neuron)));
            Tensor::from_iter(one_hot, &Device::Cpu)?.reshape((numbers.len(), ()))?
        }
    };
    let written = match units.site {
        Site::Resid(_) | Site::Mid(_) | Site::Attn(_) | Site::Mlp(_) => at_site,
        Site::Neuron(block) => carried(subject, &at_site, units.site, Site::Mlp(block))?,
        Site::Head(block) => carried(subject, &at_site, units.site, Site::Attn(block))?,
        _ => return Ok(Vec::new()),
    };
    let of_unit = |unit: usize| {
        // The difference between a direction and its opposite leaves out the biases. The norm sets the scale.
        let direction = (written.get(unit)? * 1e3)?;
        let logprobs = subject.model.unembed(&Tensor::stack(&[&direction, &direction.neg()?], 0)?)?;
        let rises: Vec<f32> = (logprobs.get(0)? - logprobs.get(1)?)?.to_vec1()?;
        let mut ranked: Vec<u32> = (0..rises.len() as u32).collect();
        ranked.sort_by(|&a, &b| rises[b as usize].total_cmp(&rises[a as usize]));
        let text = |&token: &u32| subject.tokenizer().token(token);
        Ok(Promoted {
            raised: ranked.iter().take(LISTED).map(text).collect(),
            lowered: ranked.iter().rev().take(LISTED).map(text).collect(),
        })
    };
    (0..numbers.len()).map(of_unit).collect()
}

/// What each row of `vectors`, as the activation at `from`, adds to that at `to` beyond what zeros would.
fn carried(subject: &Subject, vectors: &Tensor, from: Site, to: Site) -> Result<Tensor> {
    let with_zeros = Tensor::cat(&[&Tensor::zeros((1, vectors.dim(1)?), DType::F32, &Device::Cpu)?, vectors], 0)?;
    let mut batch = subject.model.batch();
    let run = subject.prompt(&mut batch, &[0])?;
    let mut reads = Vec::new();
    for vector in with_zeros.chunk(with_zeros.dim(0)?, 0)? {
        let edited = batch.branch(run, [Edit::map(from, [0], move |_| Ok(vector.clone()))])?;
        reads.push(batch.record(edited, to, [0])?);
    }
    let results = subject.model.run(&batch)?;
    let outputs = reads.into_iter().map(|read| results.get(read)).collect::<Result<Vec<_>>>()?;
    Ok(Tensor::cat(&outputs[1..], 0)?.broadcast_sub(outputs[0])?)
}
