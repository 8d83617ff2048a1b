//! Embeds tokens, which gives layer 0. Frozen embeddings stay in their file, where the host looks them up.

use std::collections::HashMap;

use candle_core::{DType, Tensor};

use super::backend::Weight;
use super::{Gradients, Model};
use crate::Result;
use crate::checkpoint::Architecture;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct TokenAt {
    pub id: u32,
    pub position: u32,
}

/// Embeddings that the host has looked up, ready to be sent to the device.
pub(super) struct Embedded {
    /// The embeddings, as `[distinct rows, width]`.
    table: Vec<f32>,
    /// Each token's row of `table`.
    rows: Vec<u32>,
}

fn ids(tokens: &[TokenAt]) -> Vec<u32> {
    tokens.iter().map(|token| token.id).collect()
}

fn positions(tokens: &[TokenAt]) -> Vec<u32> {
    tokens.iter().map(|token| token.position).collect()
}

impl Model {
    /// Layer 0: each token's embedding times the family's scale, plus its position's if those are learned.
    pub(super) fn embed(&self, tokens: &[TokenAt]) -> Result<Tensor> {
        if let Some(embedded) = self.look_up(tokens) {
            return self.send_embedded(&embedded);
        }
        let backend = self.top_backend();
        let scale = f64::from(self.architecture().embedding_scale);
        let x = (backend.select(self.weights.embedding.parameter()?, &ids(tokens))? * scale)?;
        let x = match &self.weights.positions {
            Some(table) => backend.add(&x, &backend.select(table.parameter()?, &positions(tokens))?)?,
            None => x,
        };
        self.backend_at(0).receive(&x)
    }

    /// Adds to the gradients of the embeddings, which must be trained.
    pub(super) fn embed_back(&self, tokens: &[TokenAt], dx: &Tensor, gradients: &mut Gradients) -> Result<()> {
        let backend = self.top_backend();
        let dx = &backend.receive(dx)?;
        let mut add_to = |table: &Weight, rows: &[u32], dx: &Tensor| {
            let table = table.parameter()?;
            gradients.add(table, backend.select_back(dx, rows, table.dim(0)?)?)
        };
        let scale = f64::from(self.architecture().embedding_scale);
        add_to(&self.weights.embedding, &ids(tokens), &(dx * scale)?)?;
        self.weights.positions.as_ref().map_or(Ok(()), |table| add_to(table, &positions(tokens), dx))
    }

    /// Looks up the tokens' embeddings on the host. `None` if the embeddings are trained, and so are on the device.
    pub(super) fn look_up(&self, tokens: &[TokenAt]) -> Option<Embedded> {
        let Weight::Mapped(embedding) = &self.weights.embedding else { return None };
        let Architecture { width, embedding_scale, .. } = *self.architecture();
        // A GPU is sent each distinct row once, and repeats it. On a CPU, finding them would cost more than it saves.
        let (distinct, rows) = if self.is_on_gpu() {
            self.distinct(tokens)
        } else {
            (tokens.to_vec(), (0..tokens.len() as u32).collect())
        };
        let mut table = vec![0.0; distinct.len() * width];
        let mut of_position = vec![0.0; width];
        for (token, out) in distinct.iter().zip(table.chunks_mut(width)) {
            embedding.read_row(token.id as usize, out);
            if let Some(Weight::Mapped(positions)) = &self.weights.positions {
                positions.read_row(token.position as usize, &mut of_position);
            }
            out.iter_mut().zip(&of_position).for_each(|(x, offset)| *x = *x * embedding_scale + offset);
        }
        Some(Embedded { table, rows })
    }

    /// The tokens that have distinct embeddings, and each given token's index among them.
    fn distinct(&self, tokens: &[TokenAt]) -> (Vec<TokenAt>, Vec<u32>) {
        let mut distinct = Vec::new();
        let mut known = HashMap::new();
        let place_of = |&token: &TokenAt| {
            let key = if self.architecture().learned_positions { token } else { TokenAt { position: 0, ..token } };
            *known.entry(key).or_insert_with(|| {
                distinct.push(token);
                distinct.len() as u32 - 1
            })
        };
        let places = tokens.iter().map(place_of).collect();
        (distinct, places)
    }

    pub(super) fn send_embedded(&self, Embedded { table, rows }: &Embedded) -> Result<Tensor> {
        let backend = self.backend_at(0);
        let width = self.architecture().width;
        let table = backend.upload(bytemuck::cast_slice(table), DType::F32, &[table.len() / width, width])?;
        backend.select(&backend.convert(&table, self.activations())?, rows)
    }
}
