//! Running blocks more than once. A looped model is *unrolled*: each run of a block is a layer of its own.

use std::ops::Range;

use super::config::MAX_LAYERS;
use super::{Architecture, WeightFiles};
use crate::Result;
use crate::error::{require, setting};

/// The `config.json` key that gives the number of passes of a looped model trained by `chainprobe lab`. The files hold
/// a copy of the blocks for each pass, so other programs run it as a plain deep model with the same output.
pub const PASSES: &str = "chainprobe_passes";

/// How a model's schedule repeats its blocks.
#[derive(Debug, Clone, PartialEq)]
pub enum Looping {
    Once,
    /// All the blocks run this many times. Ouro applies the final norm after each pass; the lab's models do not.
    Passes(usize),
    /// A *band* (a range of blocks) runs once in its place, and then `reentries` more times before the later blocks.
    Band {
        band: Range<usize>,
        reentries: usize,
    },
}

#[doc(hidden)]
impl Architecture {
    /// The architecture with blocks repeated. In a model that runs in passes, `loops` is the number of passes. In any
    /// other it is the number of re-entries (extra runs) of `band`, which by default is every block.
    pub fn looped(&self, band: Option<Range<usize>>, loops: usize) -> Result<Self> {
        let blocks = self.stored_blocks();
        let fits = |layers: usize| {
            require!(layers <= MAX_LAYERS, "{loops} loops would make more than the limit of {MAX_LAYERS} layers");
            Ok(())
        };
        if self.runs_in_passes() {
            let model = if self.family == "ouro" { "an ouro model" } else { "a looped model of the lab's" };
            require!(band.is_none(), "{model} loops over all its blocks, and cannot loop over a band too");
            require!(loops > 0, "for {model} {} counts passes, so it must be at least 1", setting("loops"));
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
    pub fn unlooped(&self) -> Option<Self> {
        self.band().map(|_| self.scheduled(Looping::Once, (0..self.stored_blocks()).collect()))
    }

    fn scheduled(&self, looping: Looping, schedule: Vec<usize>) -> Self {
        Self { layers: schedule.len(), schedule, looping, ..self.clone() }
    }

    pub fn runs_in_passes(&self) -> bool {
        matches!(self.looping, Looping::Passes(_))
    }

    /// The number of passes through the blocks: 1 unless the model runs in passes.
    pub fn passes(&self) -> usize {
        if let Looping::Passes(count) = self.looping { count } else { 1 }
    }

    /// Refuses files with more blocks than the config has, or whose [copies](PASSES) of a block differ.
    pub fn check_blocks(&self, files: &WeightFiles) -> Result<()> {
        let stored = self.stored_blocks();
        let in_files = stored * self.copies;
        for prefix in self.names.prefixes {
            let of_block = |block: usize| format!("{prefix}{}.{block}.", self.names.blocks);
            let beyond = of_block(in_files);
            require!(!files.has_prefix(&beyond), "the weights have {beyond}*, but config.json has {in_files} blocks");
            for copy in stored..in_files {
                let first = copy % stored;
                require!(
                    files.under(&of_block(copy)) == files.under(&of_block(first)),
                    "`{PASSES}` in config.json makes block {copy} a copy of block {first}, but their weights differ; \
                     remove that key to run it as a plain model"
                );
            }
        }
        Ok(())
    }

    pub fn band(&self) -> Option<Range<usize>> {
        match &self.looping {
            Looping::Band { band, .. } => Some(band.clone()),
            _ => None,
        }
    }

    /// The layers that re-entries add.
    pub fn reentered(&self) -> Range<usize> {
        match &self.looping {
            Looping::Band { band, reentries } => band.end..band.end + reentries * band.len(),
            _ => 0..0,
        }
    }

    /// Maps a layer of the model without re-entries to the layer of the unrolled model that first reaches it.
    pub fn first_layer_of(&self, layer: usize) -> usize {
        let added = self.reentered();
        if layer < added.start { layer } else { layer.saturating_add(added.len()) }
    }

    /// Whether the final norm follows this layer's block, between two passes.
    pub fn ends_a_pass(&self, layer: usize) -> bool {
        self.norms_each_pass && layer + 1 < self.layers && self.schedule[layer + 1] == 0
    }
}
