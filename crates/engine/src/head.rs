//! Turns the residual stream into logits: the final norm and the output head. Scores are f32 whatever the model's
//! precision, since bf16 logits tie too often to choose between close answers.

use candle_core::{DType, Device, Tensor};

use super::backend::{Weight, to_host};
use super::{Gradients, Model, Prediction};
use crate::Result;
use crate::error::require;

/// A row of the residual stream, and the next tokens whose scores are requested.
pub(super) struct Asked<'a> {
    /// The index in the results at which the scores go.
    pub slot: usize,
    pub row: u32,
    pub tokens: &'a [u32],
}

impl Model {
    /// The log-probabilities `[rows, vocabulary]` that the final norm and the output head give to a stream
    /// `[rows, width]`. On a stream recorded under layer N, this is the logit lens.
    pub fn unembed(&self, stream: &Tensor) -> Result<Tensor> {
        let width = self.architecture().width;
        let fits = matches!(*stream.dims(), [rows, columns] if rows > 0 && columns == width);
        require!(fits, "a stream has shape [rows, {width}], not {:?}", stream.dims());
        let logprobs = self.logprobs(&self.top_backend().receive(&stream.contiguous()?)?)?;
        Ok(Tensor::from_vec(self.finite(to_host(&logprobs)?)?, logprobs.shape(), &Device::Cpu)?)
    }

    /// As [`Model::unembed`], but it gives only the logits of some tokens, which are the same for every row.
    #[doc(hidden)]
    pub fn logits_of(&self, stream: &Tensor, tokens: &[u32]) -> Result<Vec<Vec<f32>>> {
        let asked: Vec<Asked> = (0..stream.dim(0)? as u32).map(|row| Asked { slot: 0, row, tokens }).collect();
        self.chosen_logits(&self.top_backend().receive(&stream.contiguous()?)?, &asked)
    }

    /// The logits of a residual stream, in f32. The final norm's output stays in the stream's type.
    pub(super) fn logits(&self, stream: &Tensor) -> Result<Tensor> {
        let backend = self.top_backend();
        let logits = backend.linear_in_f32(&backend.norm(stream, &self.weights.final_norm)?, self.head()?)?;
        match self.architecture().logit_cap {
            Some(cap) => backend.soft_cap(&logits, cap),
            None => Ok(logits),
        }
    }

    /// Backpropagates through the soft cap of [`Model::logits`], if the model has one.
    pub(super) fn cap_back(&self, logits: &Tensor, dlogits: Tensor) -> Result<Tensor> {
        match self.architecture().logit_cap {
            Some(cap) => self.top_backend().soft_cap_back(logits, cap, &dlogits),
            None => Ok(dlogits),
        }
    }

    /// The rest of the backward pass of [`Model::logits`], after [`Model::cap_back`], in the stream's type.
    pub(super) fn logits_back(&self, stream: &Tensor, dlogits: &Tensor, gradients: &mut Gradients) -> Result<Tensor> {
        let backend = self.top_backend();
        let norm = &self.weights.final_norm;
        if let Some(normed) = gradients.if_of_weights(|| backend.norm(stream, norm))? {
            gradients.add_for_linear(backend, self.head()?, None, &normed, dlogits)?;
        }
        let dnormed = backend.linear(&backend.convert(dlogits, stream.dtype())?, &self.head()?.t()?)?;
        gradients.add_for_norm(backend, norm, stream, &dnormed)?;
        backend.norm_back(stream, norm, &dnormed)
    }

    fn logprobs(&self, stream: &Tensor) -> Result<Tensor> {
        self.top_backend().log_softmax(&self.logits(&self.top_backend().convert(stream, DType::F32)?)?)
    }

    /// How many rows' logits may exist at once, with a few temporaries of their size.
    #[doc(hidden)]
    pub fn head_rows(&self) -> usize {
        self.rows_of_width(self.architecture().vocabulary)
    }

    /// How many rows of `width` numbers may exist at once, with a few temporaries of their size.
    #[doc(hidden)]
    pub fn rows_of_width(&self, width: usize) -> usize {
        (self.budget.scratch / (4 * 6 * width)).max(1)
    }

    /// The requested rows of `stream`, which may be any layer's, in f32 beside the output head.
    fn asked_rows(&self, stream: &Tensor, asked: &[Asked]) -> Result<Tensor> {
        let rows: Vec<u32> = asked.iter().map(|asked| asked.row).collect();
        let selected = self.division.holding(stream).select(stream, &rows)?;
        self.top_backend().convert(&self.top_backend().receive(&selected)?, DType::F32)
    }

    pub(super) fn predictions(&self, stream: &Tensor, asked: &[Asked]) -> Result<Vec<Prediction>> {
        let mut predictions = Vec::new();
        for asked in asked.chunks(self.head_rows()) {
            let logits = self.logits(&self.asked_rows(stream, asked)?)?;
            // Token 0 is asked about too, so that a NaN cannot go unseen.
            let tokens: Vec<Vec<u32>> = asked.iter().map(|asked| [asked.tokens, &[0]].concat()).collect();
            for Prediction { logprobs, top } in self.top_backend().predict(&logits, &tokens)? {
                let mut logprobs = self.finite(logprobs)?;
                logprobs.pop();
                predictions.push(Prediction { logprobs, top });
            }
        }
        Ok(predictions)
    }

    pub(super) fn chosen_logits(&self, stream: &Tensor, asked: &[Asked]) -> Result<Vec<Vec<f32>>> {
        if asked.is_empty() {
            return Ok(Vec::new());
        }
        let rows = self.asked_rows(stream, asked)?;
        let normed = to_host(&self.top_backend().norm(&rows, &self.weights.final_norm)?)?;
        let cap = self.architecture().logit_cap.map(f64::from);
        let mut found = Vec::new();
        for (asked, normed) in asked.iter().zip(normed.chunks(self.architecture().width)) {
            let mut logits = Vec::new();
            for &token in asked.tokens {
                let products = normed.iter().zip(self.head_row(token)?).map(|(&x, w)| f64::from(x) * f64::from(w));
                let logit: f64 = products.sum();
                logits.push(cap.map_or(logit, |cap| cap * (logit / cap).tanh()) as f32);
            }
            found.push(self.finite(logits)?);
        }
        Ok(found)
    }

    /// A token's row of the output head.
    #[doc(hidden)]
    pub fn head_row(&self, token: u32) -> Result<Vec<f32>> {
        match &self.weights.head {
            Weight::Loaded(head) => to_host(&head.get(token as usize)?),
            Weight::Mapped(head) => {
                let mut row = vec![0.0; head.columns];
                head.read_row(token as usize, &mut row);
                Ok(row)
            }
        }
    }
}
