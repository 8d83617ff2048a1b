//! Running blocks more than once. A looped model is *unrolled*: each run of a block is a layer of its own.

use std::ops::Range;

use super::Architecture;
use super::config::MAX_LAYERS;
use crate::Result;
use crate::error::require;

/// How a model's schedule repeats its blocks.
#[derive(Debug, Clone, PartialEq)]
pub(crate) enum Looping {
    Once,
    /// Ouro: all the blocks and then the final norm, this many times.
    Passes(usize),
    /// The blocks up to the band's end, then the band again for each re-entry, and then the rest.
    Band {
        band: Range<usize>,
        reentries: usize,
    },
}

impl Architecture {
    /// For Ouro `loops` counts passes. For any other family it counts re-entries of `band`, which is by default every block.
    pub(crate) fn looped(&self, band: Option<Range<usize>>, loops: usize) -> Result<Self> {
        let blocks = self.stored_blocks();
        let fits = |layers: usize| {
            require!(layers <= MAX_LAYERS, "{loops} loops would make more than the limit of {MAX_LAYERS} layers");
            Ok(())
        };
        if self.runs_in_passes() {
            require!(band.is_none(), "an ouro model loops over all its blocks, and cannot loop over a band too");
            require!(loops > 0, "for an ouro model --loops counts passes, so it must be at least 1");
            fits(blocks.saturating_mul(loops))?;
            return Ok(self.scheduled(Looping::Passes(loops), (0..loops).flat_map(|_| 0..blocks).collect()));
        }
        let band = band.unwrap_or(0..blocks);
        let Range { start, end } = band;
        require!(start < end && end <= blocks, "the band {start}:{end} is not within this model's blocks, 0:{blocks}");
        fits(band.len().saturating_mul(loops).saturating_add(blocks))?;
        let again = (0..loops).flat_map(|_| band.clone());
        let schedule = (0..end).chain(again).chain(end..blocks).collect();
        Ok(self.scheduled(Looping::Band { band, reentries: loops }, schedule))
    }

    /// The model without its re-entries, if it has a band.
    pub(crate) fn unlooped(&self) -> Option<Self> {
        self.band().map(|_| self.scheduled(Looping::Once, (0..self.stored_blocks()).collect()))
    }

    fn scheduled(&self, looping: Looping, schedule: Vec<usize>) -> Self {
        let mixing = schedule.iter().map(|&block| self.mixing[self.first_layer_of(block)].clone()).collect();
        Self { layers: schedule.len(), mixing, schedule, looping, ..self.clone() }
    }

    pub(crate) fn runs_in_passes(&self) -> bool {
        matches!(self.looping, Looping::Passes(_))
    }

    pub(crate) fn band(&self) -> Option<Range<usize>> {
        match &self.looping {
            Looping::Band { band, .. } => Some(band.clone()),
            _ => None,
        }
    }

    /// The layers that re-entries add.
    pub(crate) fn reentered(&self) -> Range<usize> {
        match &self.looping {
            Looping::Band { band, reentries } => band.end..band.end + reentries * band.len(),
            _ => 0..0,
        }
    }

    /// Where a layer of the model without re-entries is first reached.
    pub(crate) fn first_layer_of(&self, layer: usize) -> usize {
        let added = self.reentered();
        if layer < added.start { layer } else { layer.saturating_add(added.len()) }
    }

    /// Whether the final norm follows this layer's block, between two passes.
    pub(crate) fn ends_a_pass(&self, layer: usize) -> bool {
        self.runs_in_passes() && layer + 1 < self.layers && self.schedule[layer + 1] == 0
    }
}
