//! Adapters: a few trained numbers that change a frozen model, at every position and in f32.
//!
//! ```text
//! stream    h ← s·h + B·A·h           on the residual stream entering a block
//! vector    h ← s·h + rms(h)·v        on the residual stream entering a block
//! lora      W·x + B·A·x               for each of a block's projections W
//! ```
//!
//! A *loop's adapter* is a stream or vector adapter that acts only before each repeat of a looped *band* of blocks.

mod file;
mod loaded;
mod lora;
mod peft;
mod peft_config;

use std::collections::BTreeMap;
use std::fmt;
use std::ops::Range;

use serde::{Deserialize, Serialize};
use strum::{EnumMessage, VariantArray};

pub use loaded::LoadedAdapter;
pub(super) use loaded::StreamMap;

use crate::Result;
use crate::checkpoint::Architecture;
use crate::error::{input, require};
use crate::random::Random;
use lora::Module;

/// The metadata of an adapter's file.
pub type Notes = BTreeMap<String, String>;

const CHAT_TEMPLATE: &str = "chat_template";

/// A change to a frozen model, of one of the [kinds](AdapterKind).
#[derive(Debug, Clone, PartialEq)]
pub struct Adapter {
    spec: Spec,
    parameters: Vec<f32>,
    /// Where the adapter came from, as saved in its file's metadata.
    #[doc(hidden)]
    pub notes: Notes,
}

/// What an adapter changes.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, VariantArray, EnumMessage)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum AdapterKind {
    /// h ← s·h + B·A·h on the stream entering a block
    #[default]
    Stream,
    /// W·x + B·A·x in each of a block's projections, as in PEFT
    Lora,
    /// h ← s·h + rms(h)·v on the stream entering a block
    Vector,
}

/// An adapter's form and place in the model: everything but its parameters and notes.
#[derive(Debug, Clone, PartialEq)]
struct Spec {
    form: Form,
    /// The adapter's layer: for a LoRA its lowest block, and for a loop's adapter the start of the band.
    layer: usize,
    band: Option<Range<usize>>,
}

#[derive(Debug, Clone, PartialEq)]
enum Form {
    Stream { rank: usize, width: usize },
    Vector { width: usize },
    Lora(Vec<Module>),
}

impl Adapter {
    /// A stream adapter that changes nothing yet: A is normal with deviation 1/√width, B is zero and s is 1.
    pub fn new(architecture: &Architecture, layer: usize, rank: usize, seed: u64) -> Result<Self> {
        Self::of_kind(AdapterKind::Stream, architecture, layer, rank, seed)
    }

    /// As [`Adapter::new`], for any kind of adapter. A vector adapter ignores `rank`, and its v starts at zero.
    pub fn of_kind(
        kind: AdapterKind,
        architecture: &Architecture,
        layer: usize,
        rank: usize,
        seed: u64,
    ) -> Result<Self> {
        let width = architecture.width;
        let is_sound = kind == AdapterKind::Vector || (1..=width).contains(&rank);
        require!(is_sound, "the rank must be from 1 to the model's width, {width}, not {rank}");
        let mut random = Random::new(seed, "adapter", &[]);
        let mut factors = |inputs: usize, outputs: usize| -> Vec<f32> {
            let a = (0..rank * inputs).map(|_| (random.normal() / (inputs as f64).sqrt()) as f32);
            a.chain(vec![0.0; outputs * rank]).collect()
        };
        let (form, parameters) = match kind {
            AdapterKind::Stream => (Form::Stream { rank, width }, [factors(width, width), vec![1.0]].concat()),
            AdapterKind::Vector => (Form::Vector { width }, [vec![0.0; width], vec![1.0]].concat()),
            AdapterKind::Lora => {
                let modules = Module::all_at(architecture, layer, rank)?;
                let parameters = modules.iter().flat_map(|module| factors(module.inputs, module.outputs)).collect();
                (Form::Lora(modules), parameters)
            }
        };
        let adapter = Self { spec: Spec { form, layer, band: None }, parameters, notes: BTreeMap::new() };
        adapter.check(architecture).map(|()| adapter)
    }

    /// Makes this the adapter of a loop over the blocks in `band`. See [`Model::looped`](super::Model::looped).
    pub fn for_loop(mut self, band: Range<usize>) -> Result<Self> {
        require!(self.kind() != AdapterKind::Lora, "a loop's adapter edits the stream, so it cannot be of kind lora");
        require!(!band.is_empty(), "the band {}:{} has no blocks", band.start, band.end);
        self.spec.layer = band.start;
        self.spec.band = Some(band);
        Ok(self)
    }

    /// The adapter's kind.
    pub fn kind(&self) -> AdapterKind {
        match self.spec.form {
            Form::Stream { .. } => AdapterKind::Stream,
            Form::Vector { .. } => AdapterKind::Vector,
            Form::Lora(_) => AdapterKind::Lora,
        }
    }

    /// The layer at which the adapter acts: for a LoRA its lowest block, and for a loop's adapter the band's first.
    pub fn layer(&self) -> usize {
        self.spec.layer
    }

    /// The looped blocks, if this is a loop's adapter.
    pub fn band(&self) -> Option<Range<usize>> {
        self.spec.band.clone()
    }

    /// The rank of B·A. For a LoRA this is the greatest of its modules' ranks, and for a vector adapter 0.
    pub fn rank(&self) -> usize {
        match &self.spec.form {
            Form::Stream { rank, .. } => *rank,
            Form::Vector { .. } => 0,
            Form::Lora(modules) => modules.iter().map(|module| module.rank).max().unwrap_or(0),
        }
    }

    /// The parameters, flattened row by row. A stream adapter has A `[rank, width]`, B `[width, rank]` and s. A vector
    /// adapter has v and s. A LoRA has A and B for each projection, in the order of the forward pass.
    pub fn parameters(&self) -> &[f32] {
        &self.parameters
    }

    /// Mutable access to [`Adapter::parameters`].
    pub fn parameters_mut(&mut self) -> &mut [f32] {
        &mut self.parameters
    }

    /// Refuses a model that this adapter cannot be placed in.
    pub fn check(&self, architecture: &Architecture) -> Result<()> {
        self.spec.check(architecture)
    }

    /// The chat template that the adapter was saved with, which replaces the model's.
    #[doc(hidden)]
    pub fn chat_template(&self) -> Option<&str> {
        self.notes.get(CHAT_TEMPLATE).map(String::as_str)
    }

    #[doc(hidden)]
    pub fn set_chat_template(&mut self, source: Option<String>) {
        self.notes.extend(source.map(|source| (CHAT_TEMPLATE.to_owned(), source)));
    }

    /// The layers at which the adapter acts, in rising order.
    #[doc(hidden)]
    pub fn layers_in(&self, shape: &Architecture) -> Vec<usize> {
        self.spec.layers_in(shape)
    }

    /// Each tensor's name, shape and numbers.
    fn tensors(&self) -> Vec<(String, Vec<usize>, &[f32])> {
        let mut rest = self.parameters.as_slice();
        let with_numbers = |(name, shape): (String, Vec<usize>)| {
            let numbers = rest.split_off(..shape.iter().product()).unwrap_or_default();
            (name, shape, numbers)
        };
        self.spec.shapes().into_iter().map(with_numbers).collect()
    }
}

impl Spec {
    /// Each tensor's name and shape, in the order of [`Adapter::parameters`].
    fn shapes(&self) -> Vec<(String, Vec<usize>)> {
        let named = |name: &str| format!("{}{name}", if self.band.is_some() { file::OF_LOOP } else { "" });
        match self.form {
            Form::Stream { rank, width } => {
                vec![
                    (named("A.weight"), vec![rank, width]),
                    (named("B.weight"), vec![width, rank]),
                    (named("s"), vec![1]),
                ]
            }
            Form::Vector { width } => vec![(named("v"), vec![width]), (named("s"), vec![1])],
            Form::Lora(ref modules) => modules.iter().flat_map(Module::shapes).collect(),
        }
    }

    fn check(&self, shape: &Architecture) -> Result<()> {
        let top = shape.layers - shape.reentered().len();
        match &self.form {
            Form::Stream { width: own, .. } | Form::Vector { width: own } => {
                let width = shape.width;
                require!(*own == width, "the adapter has width {own}, but the model has width {width}");
                require!(
                    self.layer <= top,
                    "the adapter's layer {} is out of range: the model has 0 to {top}",
                    self.layer
                );
            }
            Form::Lora(modules) => {
                modules.iter().try_for_each(|module| module.parts(shape).map(drop))?;
                let block = shape.schedule.get(shape.first_layer_of(self.layer));
                require!(
                    block == modules.first().map(|module| &module.block),
                    "the adapter starts at layer {}, and of this model's 0 to {} that is not its first block",
                    self.layer,
                    top - 1
                );
            }
        }
        match &self.band {
            Some(Range { start, end }) if shape.band() != self.band => Err(input!(
                "the adapter is for a loop over blocks {start}:{end}, and the model does not loop over those"
            )),
            _ => Ok(()),
        }
    }

    /// The layers at which the adapter acts. Unless it is a loop's, that is wherever its block runs, from its layer on.
    fn layers_in(&self, shape: &Architecture) -> Vec<usize> {
        if let Some(band) = &self.band {
            return shape.reentered().step_by(band.len()).collect();
        }
        let first = shape.first_layer_of(self.layer);
        let is_adapted = |block: usize| match &self.form {
            Form::Lora(modules) => modules.iter().any(|module| module.block == block),
            _ => block == shape.schedule[first],
        };
        if first >= shape.layers {
            return vec![first];
        }
        (first..shape.layers).filter(|&layer| is_adapted(shape.schedule[layer])).collect()
    }
}

impl fmt::Display for AdapterKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&format!("{self:?}").to_lowercase())
    }
}
