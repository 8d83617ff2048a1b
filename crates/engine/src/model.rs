//! A loaded model: its weights, its kernels and its budget.

use std::borrow::Cow;
use std::ops::Range;
use std::sync::{Arc, OnceLock};

use super::backend::{Backend, Copying, Weight};
use super::block::Block;
use super::budget::Budget;
use super::division::Division;
use super::linear::Linear;
use super::mixer::Rule;
use super::runtime::{KernelSet, Runtime};
use super::weights::{Use, Weights};
use super::{Batch, Device, Dtype, Options, Parameter, Site, Tensor};
use crate::Result;
use crate::checkpoint::{Architecture, Checkpoint, Precision, Tokenizer, WeightFiles};
use crate::error::{failure, input};

/// A frozen model, ready to run.
pub struct Model {
    id: String,
    architecture: Arc<Architecture>,
    tokenizer: Arc<Tokenizer>,
    /// The model without its loop, if a band of its blocks is run again.
    unlooped: Option<Box<Model>>,
    files: Arc<WeightFiles>,
    pub(super) runtime: Runtime,
    /// The blocks that stay on the device, each uploaded when first used, and likewise the head.
    resident: Arc<[OnceLock<Block>]>,
    head: Arc<OnceLock<Weight>>,
    pub(super) weights: Arc<Weights>,
    pub(super) budget: Budget,
    /// Each card's kernels. This field is last, so that it is dropped after the tensors, and can give their memory back.
    pub(super) division: Arc<Division>,
}

impl Model {
    /// Opens an alias, a hub id or a folder, and loads it with the default options.
    pub fn open(name: &str) -> Result<Self> {
        Self::load(&Checkpoint::open(name)?, &Options::default())
    }

    /// Maps a checkpoint's weights, downloading them first if need be.
    pub fn load(checkpoint: &Checkpoint, options: &Options) -> Result<Self> {
        Self::load_on(checkpoint, Runtime::new(options)?.for_model(checkpoint.architecture()))
    }

    #[doc(hidden)]
    pub fn load_on(checkpoint: &Checkpoint, runtime: Runtime) -> Result<Self> {
        let Checkpoint { architecture, tokenizer, .. } = checkpoint;
        Self::assemble(checkpoint.id(), architecture, tokenizer, runtime, Use::Frozen, || checkpoint.weights())
    }

    /// A model whose every weight is a [`Parameter`], starting from those in `files`. `options` must be for f32.
    #[doc(hidden)]
    pub fn to_train(
        architecture: &Arc<Architecture>,
        tokenizer: &Arc<Tokenizer>,
        files: WeightFiles,
        options: &Options,
    ) -> Result<Self> {
        Self::assemble("the model", architecture, tokenizer, Runtime::new(options)?, Use::Trained, || Ok(files))
    }

    /// Builds a model. `files`, which may download weights, is called only if the model can fit the memory budget.
    fn assemble(
        id: &str,
        architecture: &Arc<Architecture>,
        tokenizer: &Arc<Tokenizer>,
        runtime: Runtime,
        purpose: Use,
        files: impl FnOnce() -> Result<WeightFiles>,
    ) -> Result<Self> {
        let backends = (0..runtime.card_count()).map(|card| runtime.backend(card)).collect::<Result<_>>()?;
        let division = Division::new(architecture, backends);
        let memory = runtime.memory()?;
        Budget::new(architecture, memory, &runtime, Precision::Bf16, purpose)?;
        let files = files()?;
        let budget = Budget::new(architecture, memory, &runtime, files.finest_precision(), purpose)?;
        let weights = Weights::load(&files, architecture, &division, purpose).map_err(|e| e.at(id))?;
        let model = Self {
            id: id.to_owned(),
            architecture: architecture.clone(),
            tokenizer: tokenizer.clone(),
            unlooped: None,
            files: Arc::new(files),
            runtime,
            resident: vec![OnceLock::new(); budget.resident_blocks.len()].into(),
            head: Arc::default(),
            weights: Arc::new(weights),
            budget,
            division: Arc::new(division),
        };
        Ok(model.scheduled(architecture.clone(), tokenizer))
    }

    /// A model that shares these weights, and runs some blocks more than once. Each run of a block is a layer.
    ///
    /// For Ouro and the lab's looped models, `loops` counts passes and there is no band. In any other model, the blocks
    /// of `band` run again `loops` times before the rest; by default the band is every block.
    pub fn looped(&self, band: Option<Range<usize>>, loops: usize) -> Result<Self> {
        Ok(self.scheduled(Arc::new(self.architecture.looped(band, loops)?), &self.tokenizer))
    }

    /// A model that shares these weights, with the loop and the prompt format of a variant of their checkpoint.
    #[doc(hidden)]
    pub fn as_in(&self, checkpoint: &Checkpoint) -> Self {
        self.scheduled(checkpoint.architecture.clone(), &checkpoint.tokenizer)
    }

    /// This model with less memory for its passes, since `what` takes some bytes of the host's. A GPU's budget is its own.
    #[doc(hidden)]
    pub fn beside(self, held: usize, what: &str) -> Result<Self> {
        if held == 0 || !self.device().is_cpu() {
            return Ok(self);
        }
        let smaller = Self { budget: self.budget.less(held, what)?, ..self };
        Ok(smaller.scheduled(smaller.architecture.clone(), &smaller.tokenizer))
    }

    #[doc(hidden)]
    pub fn runs_as(&self, runtime: &Runtime) -> bool {
        self.runtime.is_like(runtime)
    }

    /// A model that shares these weights. `architecture` may differ from this model's only in its schedule of blocks.
    fn scheduled(&self, architecture: Arc<Architecture>, tokenizer: &Arc<Tokenizer>) -> Self {
        Self {
            id: self.id.clone(),
            unlooped: architecture.unlooped().map(|once| Box::new(self.scheduled(Arc::new(once), tokenizer))),
            architecture,
            tokenizer: tokenizer.clone(),
            files: self.files.clone(),
            runtime: self.runtime.clone(),
            resident: self.resident.clone(),
            head: self.head.clone(),
            weights: self.weights.clone(),
            budget: self.budget.clone(),
            division: self.division.clone(),
        }
    }

    /// The model without any looped band of blocks, which may be this model itself.
    #[doc(hidden)]
    pub fn unlooped(&self) -> &Self {
        self.unlooped.as_deref().unwrap_or(self)
    }

    pub(super) fn is_trained(&self) -> bool {
        !self.weights.parameters.is_empty()
    }

    /// A weight of a model that is trained, by its name in the checkpoint.
    #[doc(hidden)]
    pub fn parameter(&self, name: &str) -> Result<Parameter> {
        let found = self.weights.parameters.get(name).cloned();
        found.ok_or_else(|| failure!("{name} is not a parameter of the model"))
    }

    /// Creates a parameter from some numbers, on the device of a layer.
    #[doc(hidden)]
    pub fn new_parameter(&self, layer: usize, numbers: &[f32]) -> Result<Parameter> {
        Parameter::new(numbers, &[numbers.len()], self.backend_at(layer))
    }

    /// The hub id, or the folder as it was given.
    pub fn id(&self) -> &str {
        &self.id
    }

    /// The model's shape.
    pub fn architecture(&self) -> &Architecture {
        &self.architecture
    }

    /// The model's tokenizer.
    pub fn tokenizer(&self) -> &Tokenizer {
        &self.tokenizer
    }

    /// Where the model runs; never [`Device::Auto`].
    pub fn device(&self) -> Device {
        self.runtime.device
    }

    /// The precision of the model's arithmetic.
    pub fn dtype(&self) -> Dtype {
        self.runtime.dtype
    }

    /// The type of the model's activations.
    pub(super) fn activations(&self) -> candle_core::DType {
        self.runtime.activations()
    }

    /// Whether `split` was asked for on a GPU, but has no effect since some weights are stored finer than bf16.
    #[doc(hidden)]
    pub fn splits_nothing(&self) -> bool {
        self.is_on_gpu() && self.dtype() == Dtype::Split && self.files.finest_precision() != Precision::Bf16
    }

    /// Whether work should be arranged for a GPU, which is fast but far from the host.
    #[doc(hidden)]
    pub fn is_on_gpu(&self) -> bool {
        self.runtime.is_on_gpu()
    }

    /// How many token rows run at once. A larger batch is split, and a much smaller one runs slower for each row.
    pub fn rows_per_pass(&self) -> usize {
        self.budget.rows()
    }

    /// An empty batch for this model.
    pub fn batch(&self) -> Batch {
        Batch::new(self.architecture.clone(), self.division.clone())
    }

    /// Refuses to go on if the weights' files have been written to since they were mapped.
    #[doc(hidden)]
    pub fn check_files(&self) -> Result<()> {
        self.files.check_unchanged()
    }

    #[cfg(all(test, feature = "emulate-cuda"))]
    pub(super) fn with_backend(self, backend: Box<dyn Backend>) -> Self {
        Self { division: Arc::new(Division::new(&self.architecture, vec![backend])), ..self }
    }

    /// The kernels that compute a layer, and on whose device its sites are.
    pub(super) fn backend_at(&self, layer: usize) -> &dyn Backend {
        self.division.at(&self.architecture, layer)
    }

    /// The kernels at layer N, which compute the logits.
    pub(super) fn top_backend(&self) -> &dyn Backend {
        self.division.top()
    }

    pub(super) fn are_on_one_card(&self, layer: usize, other: usize) -> bool {
        self.division.card_at(&self.architecture, layer) == self.division.card_at(&self.architecture, other)
    }

    /// The block at `layer`. The CPU kernels read mapped weights; the others upload a non-resident block for one use.
    pub(super) fn block(&self, layer: usize) -> Result<Cow<'_, Block>> {
        let stored = self.architecture.schedule[layer];
        let mapped = &self.weights.blocks[stored];
        let backend = self.backend_at(layer);
        let load = |copying| mapped.load(backend, self.dtype(), copying);
        let mut block = match self.budget.resident_blocks[stored] {
            _ if self.runtime.kernels == KernelSet::Cpu => Cow::Borrowed(mapped),
            false => {
                backend.wait_for_room()?;
                Cow::Owned(load(Copying::Ahead)?)
            }
            true => Cow::Borrowed(loaded_once(&self.resident[stored], || load(Copying::InTurn))?),
        };
        if self.architecture.ends_a_pass(layer) {
            block.to_mut().after_block = Some(self.weights.final_norm.clone());
        }
        Ok(block)
    }

    /// A block's output projection, without uploading the rest of a block that is not resident.
    pub(super) fn o_proj(&self, layer: usize) -> Result<Linear> {
        let stored = self.architecture.schedule[layer];
        let is_resident = self.budget.resident_blocks[stored];
        Ok(if is_resident { self.block(layer)?.o_proj.clone() } else { self.weights.blocks[stored].o_proj.clone() })
    }

    /// What must be added to the tensor at a site to give the true activation, in f32: see `Softmax::key_offset`.
    pub(super) fn offset(&self, site: Site) -> Option<&Tensor> {
        let (Site::RawK(layer) | Site::K(layer)) = site else { return None };
        let Rule::Softmax(softmax) = &self.weights.blocks[self.architecture.schedule[layer]].mixer.rule else {
            return None;
        };
        softmax.key_offset.as_ref()
    }

    /// The output head: on the device if the budget makes it resident, and otherwise mapped from its file.
    pub(super) fn head(&self) -> Result<&Weight> {
        loaded_once(&self.head, || {
            let mapped = &self.weights.head;
            if self.budget.resident_head {
                mapped.load(self.top_backend(), self.dtype(), Copying::InTurn)
            } else {
                Ok(mapped.clone())
            }
        })
    }

    /// Lets numbers leave the engine only if all are finite.
    pub(super) fn finite(&self, numbers: Vec<f32>) -> Result<Vec<f32>> {
        self.require_finite(numbers.iter().fold(true, |all, x| all & x.is_finite())).map(|()| numbers)
    }

    pub(super) fn require_finite(&self, are_finite: bool) -> Result<()> {
        if are_finite {
            return Ok(());
        }
        self.check_weights()?;
        Err(failure!("the activations overflowed to NaN or infinity; an adapter or an edit may be too large"))
    }

    /// Fails if a weight is NaN or infinite. It reads every weight, so call it only to explain a non-finite result.
    #[doc(hidden)]
    pub fn check_weights(&self) -> Result<()> {
        self.check_files()?;
        let named = |tensor| Err(input!("{}: the tensor {tensor} holds NaN or infinity", self.id));
        self.files.first_not_finite().map_or(Ok(()), named)
    }
}

pub(super) fn loaded_once<T>(slot: &OnceLock<T>, load: impl FnOnce() -> Result<T>) -> Result<&T> {
    match slot.get() {
        Some(loaded) => Ok(loaded),
        None => load().map(|loaded| slot.get_or_init(|| loaded)),
    }
}
