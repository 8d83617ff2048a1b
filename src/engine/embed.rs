//! From tokens to layer 0. The embeddings stay in their file, where the host looks them up.

use std::collections::HashMap;

use candle_core::{DType, Tensor};

use super::Model;
use crate::Result;
use crate::checkpoint::Architecture;

/// The host's part of layer 0.
pub(super) struct Embedded {
    /// `[distinct rows, width]`.
    table: Vec<f32>,
    /// Each token's row of it.
    rows: Vec<u32>,
}

impl Model {
    /// Layer 0 for some (token, position) pairs.
    pub(super) fn embed(&self, tokens: &[(u32, u32)]) -> Result<Tensor> {
        self.send_embedded(&self.look_up(tokens))
    }

    pub(super) fn look_up(&self, tokens: &[(u32, u32)]) -> Embedded {
        let Architecture { width, embedding_scale, .. } = *self.architecture();
        // A GPU is sent each distinct row once, and repeats it. On a CPU, finding them would cost more than it saves.
        let (distinct, rows) = if self.is_on_gpu() {
            self.distinct(tokens)
        } else {
            (tokens.to_vec(), (0..tokens.len() as u32).collect())
        };
        let mut table = vec![0.0; distinct.len() * width];
        let mut offset = vec![0.0; width];
        for (&(token, position), out) in distinct.iter().zip(table.chunks_mut(width)) {
            self.parts.embedding.read_row(token as usize, out);
            if let Some(positions) = &self.parts.positions {
                positions.read_row(position as usize, &mut offset);
            }
            out.iter_mut().zip(&offset).for_each(|(x, offset)| *x = *x * embedding_scale + offset);
        }
        Embedded { table, rows }
    }

    /// The tokens whose rows of layer 0 differ, and each token's place among them.
    fn distinct(&self, tokens: &[(u32, u32)]) -> (Vec<(u32, u32)>, Vec<u32>) {
        let mut distinct = Vec::new();
        let mut known = HashMap::new();
        let place_of = |&(token, position): &(u32, u32)| {
            let key = (token, self.parts.positions.as_ref().map(|_| position));
            *known.entry(key).or_insert_with(|| {
                distinct.push((token, position));
                distinct.len() as u32 - 1
            })
        };
        let places = tokens.iter().map(place_of).collect();
        (distinct, places)
    }

    pub(super) fn send_embedded(&self, Embedded { table, rows }: &Embedded) -> Result<Tensor> {
        let backend = self.backend();
        let width = self.architecture().width;
        let table = backend.upload(bytemuck::cast_slice(table), DType::F32, &[table.len() / width, width])?;
        backend.select(&backend.convert(&table, self.dtype().into())?, rows)
    }
}
