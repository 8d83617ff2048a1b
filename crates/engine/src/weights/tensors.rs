//! Loads a checkpoint's tensors by name as projections, norms and tables: mapped if frozen, and on the device if trained.

use std::ops::Range;

use candle_core::{Device, Tensor};

use super::{Linears, Loader, Use};
use crate::backend::{Norm, Weight};
use crate::checkpoint::{NormKind, Projection, StoredMatrix};
use crate::linear::Linear;
use crate::{Parameter, Result};

impl Loader<'_> {
    /// A frozen projection with no bias.
    pub(super) fn linear(&self, module: &str, outputs: usize, inputs: usize) -> Result<Linear> {
        Ok(Linear::new(Weight::Mapped(self.files.matrix(&format!("{module}.weight"), &[outputs, inputs])?), None))
    }

    /// The projections that some of a block's matrices hold.
    pub(super) fn projections(&mut self, prefix: &str, matrices: &[StoredMatrix]) -> Result<Linears> {
        let mut all = Vec::new();
        for stored in matrices {
            let module = format!("{prefix}{}", stored.name);
            let linears =
                if stored.groups == 1 { self.in_turn(&module, stored)? } else { self.by_head(&module, stored)? };
            all.extend(stored.projections.iter().map(|&(projection, _)| projection).zip(linears));
        }
        Ok(Linears(all))
    }

    /// Projections whose outputs are stored one after another.
    fn in_turn(&mut self, module: &str, stored: &StoredMatrix) -> Result<Vec<Linear>> {
        let mut end = 0;
        let piece = |&(_, outputs): &(Projection, usize)| {
            end += outputs;
            end - outputs..end
        };
        let pieces: Vec<Range<usize>> = stored.projections.iter().map(piece).collect();
        let weights =
            self.matrices(&format!("{module}.weight"), &pieces, stored.inputs, self.shape.names.transposed)?;
        let biases = if stored.has_bias { self.vectors(&format!("{module}.bias"), &pieces)? } else { Vec::new() };
        Ok(weights.into_iter().enumerate().map(|(i, weight)| Linear::new(weight, biases.get(i).cloned())).collect())
    }

    /// Projections whose outputs are stored head by head.
    fn by_head(&self, module: &str, stored: &StoredMatrix) -> Result<Vec<Linear>> {
        let outputs = stored.outputs();
        let matrix = self.files.matrix(&format!("{module}.weight"), &[outputs, stored.inputs])?;
        let bias = stored.has_bias.then(|| self.files.numbers(&format!("{module}.bias"), &[outputs])).transpose()?;
        let linear = |&(projection, _): &(Projection, usize)| {
            let rows = stored.outputs_of(projection);
            let bias = bias.as_ref().map(|bias| self.constant(rows.iter().map(|&row| bias[row])));
            Ok(Linear::new(Weight::Mapped(matrix.select(rows.into_iter())), bias.transpose()?))
        };
        stored.projections.iter().map(linear).collect()
    }

    /// One of a block's norms, if it has a size, under whichever of its names it is stored.
    pub(super) fn optional_norm(&mut self, prefix: &str, name: &str, size: Option<usize>) -> Result<Option<Norm>> {
        let synonyms = self.shape.names.synonyms.iter().filter(|(own, _)| *own == name);
        let stored = synonyms.map(|(_, other)| *other).find(|other| self.files.has(&format!("{prefix}{other}.weight")));
        size.map(|size| self.norm(&format!("{prefix}{}", stored.unwrap_or(name)), size)).transpose()
    }

    pub(super) fn norm(&mut self, module: &str, size: usize) -> Result<Norm> {
        let kind = self.shape.norm;
        let weight = match kind {
            NormKind::Rms | NormKind::Layer => self.vector(&format!("{module}.weight"), size)?,
            NormKind::RmsPlusOne => (self.vector(&format!("{module}.weight"), size)? + 1.0)?,
            NormKind::LayerWithoutWeights => self.constant(vec![1.0; size])?,
        };
        let bias = if kind == NormKind::Layer { Some(self.vector(&format!("{module}.bias"), size)?) } else { None };
        let centred = matches!(kind, NormKind::Layer | NormKind::LayerWithoutWeights);
        Ok(Norm { size, centred, eps: self.shape.eps, weight, bias })
    }

    /// Loads an embedding table: a row of the residual stream's width for each token or position.
    pub(super) fn table(&mut self, module: &str, rows: usize) -> Result<Weight> {
        let whole = 0..rows;
        Ok(self.matrices(&format!("{module}.weight"), &[whole], self.shape.width, false)?.remove(0))
    }

    pub(super) fn vector(&mut self, name: &str, length: usize) -> Result<Tensor> {
        let whole = 0..length;
        Ok(self.vectors(name, &[whole])?.remove(0))
    }

    /// A vector on the device that is never trained.
    pub(super) fn constant(&self, numbers: impl IntoIterator<Item = f32>) -> Result<Tensor> {
        self.backend.receive(&Tensor::from_iter(numbers, &Device::Cpu)?)
    }

    /// Some ranges of the outputs of a stored matrix, each as `[outputs, inputs]`.
    fn matrices(
        &mut self,
        name: &str,
        pieces: &[Range<usize>],
        inputs: usize,
        transposed: bool,
    ) -> Result<Vec<Weight>> {
        let outputs = pieces.iter().map(Range::len).sum();
        let stored = if transposed { [inputs, outputs] } else { [outputs, inputs] };
        if self.purpose == Use::Trained {
            return Ok(self.upload(name, &stored, transposed, pieces)?.into_iter().map(Weight::Loaded).collect());
        }
        let matrix = self.files.matrix(name, &stored)?;
        let matrix = if transposed { matrix.t() } else { matrix };
        Ok(pieces.iter().map(|piece| Weight::Mapped(matrix.narrow(piece.clone()))).collect())
    }

    fn vectors(&mut self, name: &str, pieces: &[Range<usize>]) -> Result<Vec<Tensor>> {
        self.upload(name, &[pieces.iter().map(Range::len).sum()], false, pieces)
    }

    fn upload(
        &mut self,
        name: &str,
        stored: &[usize],
        transposed: bool,
        pieces: &[Range<usize>],
    ) -> Result<Vec<Tensor>> {
        let numbers = self.files.numbers(name, stored)?;
        let parameter = Parameter::new(&numbers, stored, self.backend)?.in_pieces(transposed, pieces)?;
        let views = parameter.views().to_vec();
        if self.purpose == Use::Trained {
            self.parameters.insert(name.to_owned(), parameter);
        }
        Ok(views)
    }
}
