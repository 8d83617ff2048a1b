//! From the stream to tokens: the final norm and the output head. Scores are f32 whatever the model's precision,
//! since bf16 logits tie too often to choose between close answers.

use candle_core::{DType, Device, Tensor};

use super::kernels::{indices, select, to_host};
use super::slopes::Slopes;
use super::{Model, Prediction};
use crate::Result;
use crate::error::require;

/// A row of the stream, and the tokens that are asked about after it.
type Asked<'a> = (u32, &'a [u32]);

impl Model {
    /// The log-probabilities `[rows, vocabulary]` that the final norm and the output head give to a stream
    /// `[rows, width]`. On a stream recorded under layer N, this is the logit lens.
    pub fn unembed(&self, stream: &Tensor) -> Result<Tensor> {
        let Self { parts, .. } = self;
        let fits = matches!(*stream.dims(), [rows, width] if rows > 0 && width == parts.head.columns);
        require!(fits, "a stream has shape [rows, {}], not {:?}", parts.head.columns, stream.dims());
        let logprobs = self.logprobs(&stream.contiguous()?.to_device(&self.device)?)?;
        Ok(Tensor::from_vec(self.finite(to_host(&logprobs)?)?, logprobs.shape(), &Device::Cpu)?)
    }

    pub(super) fn logits(&self, stream: &Tensor) -> Result<Tensor> {
        self.kernels().product(&self.kernels().norm(stream, &self.parts.final_norm)?, &self.head)
    }

    /// The backward pass of [`Model::logits`].
    pub(super) fn logits_back(&self, stream: &Tensor, dlogits: &Tensor, slopes: &mut Slopes) -> Result<Tensor> {
        let (kernels, norm) = (self.kernels(), &self.parts.final_norm);
        slopes.of_product(kernels, (&self.head, None), || kernels.norm(stream, norm), dlogits)?;
        let dnormed = kernels.product(dlogits, &self.head.t()?)?;
        slopes.of_norm(kernels, norm, stream, &dnormed)?;
        kernels.norm_back(stream, norm, &dnormed)
    }

    /// With a target for each row: their summed cross-entropy, whether each is the top token, and the logits' gradient.
    pub(super) fn cross_entropy(&self, stream: &Tensor, targets: Vec<u32>) -> Result<(f64, Vec<bool>, Tensor)> {
        let logprobs = self.logprobs(stream)?;
        let right =
            logprobs.argmax(1)?.to_vec1::<u32>()?.iter().zip(&targets).map(|(top, target)| top == target).collect();
        let targets = Tensor::from_vec(targets, (stream.dim(0)?, 1), &self.device)?;
        let loss = -to_host(&logprobs.gather(&targets, 1)?)?.into_iter().map(f64::from).sum::<f64>();
        let minus_one = Tensor::full(-1f32, targets.shape(), &self.device)?.contiguous()?;
        Ok((loss, right, logprobs.exp()?.scatter_add(&targets, &minus_one, 1)?))
    }

    pub(super) fn logprobs(&self, stream: &Tensor) -> Result<Tensor> {
        self.kernels().log_softmax(&self.logits(&stream.to_dtype(DType::F32)?)?)
    }

    /// How many rows' logits may exist at once, with a few temporaries of their size.
    pub(super) fn head_rows(&self) -> usize {
        (self.budget.scratch / (4 * 6 * self.parts.head.rows)).max(1)
    }

    pub(super) fn predictions(&self, stream: &Tensor, asked: &[Asked]) -> Result<Vec<Prediction>> {
        let mut predictions = Vec::new();
        for asked in asked.chunks(self.head_rows()) {
            let logprobs = self.logprobs(&select(stream, &asked.iter().map(|one| one.0).collect::<Vec<_>>())?)?;
            predictions.extend(self.pick(&logprobs, asked)?);
        }
        Ok(predictions)
    }

    /// Copies out of `logprobs`, which has a row for each of `asked`, only what was asked.
    pub(super) fn pick(&self, logprobs: &Tensor, asked: &[Asked]) -> Result<Vec<Prediction>> {
        let vocabulary = self.parts.head.rows as u32;
        let tops = logprobs.argmax(1)?.to_vec1::<u32>()?;
        // Each row's first number is taken too, so that a NaN cannot go unseen.
        let cells = asked
            .iter()
            .zip(0..)
            .flat_map(|((_, tokens), row)| [0].iter().chain(*tokens).map(move |t| row * vocabulary + t));
        let picked = logprobs.flatten_all()?.index_select(&indices(&cells.collect::<Vec<_>>(), logprobs)?, 0)?;
        let mut picked = self.finite(picked.to_vec1()?)?.into_iter();
        let prediction = |((_, tokens), top): (&Asked, u32)| {
            picked.next();
            Prediction { logprobs: picked.by_ref().take(tokens.len()).collect(), top }
        };
        Ok(asked.iter().zip(tops).map(prediction).collect())
    }

    pub(super) fn chosen_logits(&self, stream: &Tensor, asked: &[Asked]) -> Result<Vec<Vec<f32>>> {
        if asked.is_empty() {
            return Ok(Vec::new());
        }
        let rows = select(stream, &asked.iter().map(|one| one.0).collect::<Vec<_>>())?.to_dtype(DType::F32)?;
        let normed = to_host(&self.kernels().norm(&rows, &self.parts.final_norm)?)?;
        let mut weights = vec![0.0; self.parts.head.columns];
        let logits = asked.iter().zip(normed.chunks(weights.len())).map(|((_, tokens), normed)| {
            let logit = |&token: &u32| {
                self.parts.head.read_row(token as usize, &mut weights);
                normed.iter().zip(&weights).map(|(&x, &w)| f64::from(x) * f64::from(w)).sum::<f64>() as f32
            };
            self.finite(tokens.iter().map(logit).collect())
        });
        logits.collect()
    }
}
