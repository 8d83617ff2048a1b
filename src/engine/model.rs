//! A loaded model, and running a batch through it.

use std::borrow::Cow;
use std::sync::{Arc, OnceLock};

use super::backend::{Backend, Weight};
use super::block::Block;
use super::budget::Budget;
use super::layout::{Attention, Layout};
use super::load::Parts;
use super::pass::Pass;
use super::plan::{Plan, split};
use super::runtime::{KernelSet, Runtime};
use super::{Batch, Device, Dtype, Options, Results};
use crate::checkpoint::{Architecture, Checkpoint, Precision, Tokenizer, Weights};
use crate::error::{input, require};
use crate::{Error, Result};

/// Room for a read, and for its caller's copy of it in f64.
const READ_COPIES: usize = 3;

/// A frozen model, ready to run.
pub struct Model {
    id: String,
    architecture: Arc<Architecture>,
    tokenizer: Arc<Tokenizer>,
    weights: Weights,
    runtime: Runtime,
    /// The blocks that stay on the device, each uploaded when first used, and likewise the head.
    resident: Vec<OnceLock<Block>>,
    head: OnceLock<Weight>,
    pub(super) parts: Parts,
    pub(super) budget: Budget,
    /// Last, so that it is dropped after the tensors, and can give their memory back.
    backend: Box<dyn Backend>,
}

impl Model {
    /// Opens an alias, a hub id or a folder, and loads it with the default options.
    pub fn open(name: &str) -> Result<Self> {
        Self::load(&Checkpoint::open(name)?, &Options::default())
    }

    /// Maps a checkpoint's weights, downloading them first if need be.
    pub fn load(checkpoint: &Checkpoint, options: &Options) -> Result<Self> {
        Self::load_on(checkpoint, Runtime::new(options)?)
    }

    pub(crate) fn load_on(checkpoint: &Checkpoint, runtime: Runtime) -> Result<Self> {
        Self::assemble(checkpoint.id(), checkpoint.architecture.clone(), checkpoint.tokenizer.clone(), runtime, || {
            checkpoint.weights()
        })
    }

    /// A model on the CPU whose caller decides how much runs at once.
    pub(crate) fn in_memory(
        architecture: Arc<Architecture>,
        tokenizer: Arc<Tokenizer>,
        weights: Weights,
    ) -> Result<Self> {
        let options = Options { device: Device::Cpu, memory: Some(1 << 40), ..Options::default() };
        Self::assemble("the model", architecture, tokenizer, Runtime::new(&options)?, || Ok(weights))
    }

    /// The weights are asked for only if the budget can run them.
    fn assemble(
        id: &str,
        architecture: Arc<Architecture>,
        tokenizer: Arc<Tokenizer>,
        runtime: Runtime,
        weights: impl FnOnce() -> Result<Weights>,
    ) -> Result<Self> {
        let backend = runtime.backend()?;
        let memory = runtime.memory()?;
        Budget::new(&architecture, memory, &runtime, Precision::Bf16)?;
        let weights = weights()?;
        let budget = Budget::new(&architecture, memory, &runtime, weights.finest_precision())?;
        let parts = Parts::new(&weights, &architecture, backend.device()).map_err(|e| e.at(id))?;
        Ok(Self {
            id: id.to_owned(),
            architecture,
            tokenizer,
            weights,
            runtime,
            resident: vec![OnceLock::new(); budget.resident_blocks],
            head: OnceLock::new(),
            parts,
            budget,
            backend,
        })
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

    /// The precision of its arithmetic.
    pub fn dtype(&self) -> Dtype {
        self.runtime.dtype
    }

    /// Whether `split` was asked of tensor cores, but the weights are too fine for them.
    pub(crate) fn splits_nothing(&self) -> bool {
        self.is_on_gpu() && self.dtype() == Dtype::Split && self.weights.finest_precision() != Precision::Bf16
    }

    /// Whether work should be arranged for a GPU, which is fast but far from the host.
    pub(crate) fn is_on_gpu(&self) -> bool {
        self.runtime.is_on_gpu()
    }

    /// How many token rows run at once. A larger batch is split, and a much smaller one runs slower for each row.
    pub fn rows_per_pass(&self) -> usize {
        self.budget.rows()
    }

    /// An empty batch for this model.
    pub fn batch(&self) -> Batch {
        Batch::new(self.architecture.clone())
    }

    /// Computes all that a batch reads, in as many passes as the memory budget needs.
    pub fn run(&self, batch: &Batch) -> Result<Results> {
        self.run_with(batch, &|_| {})
    }

    /// As [`Model::run`], reporting the share of the work done after each block.
    pub fn run_with(&self, batch: &Batch, progress: &dyn Fn(f64)) -> Result<Results> {
        self.check_batch(batch)?;
        let shares = split(batch, self.budget.rows());
        self.budget.check_pass(shares.iter().map(|share| share.rows).max().unwrap_or(0))?;
        let total = shares.iter().map(|share| share.rows).sum::<usize>() as f64;
        let (mut results, mut done) = (Results::new(batch), 0.0);
        for share in shares {
            let mut pass = Pass::new(self, Plan::new(batch, share.requests));
            let work = pass.plan.layers.iter().map(|rows| rows.entering.len()).sum::<usize>() as f64;
            for layer in 0..=self.architecture.layers {
                pass.step(layer, &mut results)?;
                done += pass.plan.layers[layer].entering.len() as f64 / work * share.rows as f64;
                progress(done / total);
            }
        }
        self.check_files()?;
        Ok(results)
    }

    /// Takes the whole batch through one layer at a time, and shows `visit` the reads of that layer alone. So only one
    /// layer's reads are in memory at once, but every row's stream is: a batch too large for that is refused at once.
    pub fn run_by_layer(&self, batch: &Batch, mut visit: impl FnMut(usize, &Results) -> Result<()>) -> Result<()> {
        self.check_batch(batch)?;
        let shares = split(batch, self.rows_by_layer(batch)?);
        self.budget.check_pass(shares.iter().map(|share| share.rows).max().unwrap_or(0))?;
        let mut passes: Vec<Pass> = shares.into_iter().map(|s| Pass::new(self, Plan::new(batch, s.requests))).collect();
        (0..=self.architecture.layers).try_for_each(|layer| {
            let mut results = Results::new(batch);
            passes.iter_mut().try_for_each(|pass| pass.step(layer, &mut results))?;
            self.check_files()?;
            visit(layer, &results)
        })
    }

    /// The rows in a pass of [`Model::run_by_layer`], or why the batch does not fit.
    pub(crate) fn rows_by_layer(&self, batch: &Batch) -> Result<usize> {
        let mut read = vec![0; self.architecture.layers + 1];
        for request in &batch.requests {
            read[request.site.layer()] += request.bytes(&self.architecture);
        }
        let plan = Plan::new(batch, 0..batch.requests.len());
        let rows = plan.layers.iter().map(|rows| rows.entering.len()).max().unwrap_or(0);
        self.budget.rows_beside(rows, READ_COPIES * read.into_iter().max().unwrap_or(0))
    }

    /// Refuses to read this many activations, if they do not fit the memory budget all at once.
    pub(crate) fn check_reads(&self, numbers: usize) -> Result<()> {
        self.budget.check_held(numbers.saturating_mul(READ_COPIES * size_of::<f32>()))
    }

    /// Refuses to go on if the weights' files have been written to since they were mapped.
    pub(crate) fn check_files(&self) -> Result<()> {
        self.weights.check_unchanged()
    }

    /// How full a batch is: at 1, its rows fill a pass or its reads fill the room for them.
    pub(crate) fn fill(&self, batch: &Batch) -> f64 {
        (batch.rows.len() as f64 / self.budget.rows() as f64).max(batch.read_bytes as f64 / self.budget.scratch as f64)
    }

    fn check_batch(&self, batch: &Batch) -> Result<()> {
        require!(batch.architecture == self.architecture, "this batch was made for a model of another shape");
        Ok(())
    }

    #[cfg(all(test, feature = "emulate-cuda"))]
    pub(super) fn with_backend(self, backend: Box<dyn Backend>) -> Self {
        Self { backend, ..self }
    }

    pub(super) fn backend(&self) -> &dyn Backend {
        &*self.backend
    }

    /// The CPU kernels read mapped weights. For the others, a block that is not resident is uploaded for one use.
    pub(super) fn block(&self, layer: usize) -> Result<Cow<'_, Block>> {
        let mapped = &self.parts.blocks[layer];
        let load = || mapped.load(self.backend(), self.dtype());
        Ok(match self.resident.get(layer) {
            _ if self.runtime.kernels == KernelSet::Cpu => Cow::Borrowed(mapped),
            None => Cow::Owned(load()?),
            Some(slot) => Cow::Borrowed(loaded_once(slot, load)?),
        })
    }

    /// A head that is not resident stays mapped.
    pub(super) fn head(&self) -> Result<&Weight> {
        loaded_once(&self.head, || {
            let mapped = Weight::Mapped(self.parts.head.clone());
            if self.budget.resident_head { mapped.load(self.backend(), self.dtype()) } else { Ok(mapped) }
        })
    }

    /// A block's attention. If that is the same as the block's `below`, the two share it, and it is prepared only once.
    pub(super) fn planned_attention(
        &self,
        plan: &Plan,
        layer: usize,
        below: Option<&Arc<Attention>>,
    ) -> Result<Arc<Attention>> {
        let mixing = &self.architecture.mixing;
        let cuts = plan.cuts(layer)?;
        if let Some(below) = below
            && plan.layers[layer] == plan.layers[layer - 1]
            && mixing[layer] == mixing[layer - 1]
            && cuts == below.layout.cuts
        {
            return Ok(below.clone());
        }
        let layout = Layout { cuts, ..plan.layout(layer) };
        Ok(Arc::new(Attention::new(&self.architecture, layer, layout, self.budget.scratch)))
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
        Err(Error::Failure(
            "the activations overflowed to NaN or infinity; an adapter or an edit may be too large".into(),
        ))
    }

    /// Reads every weight, so it is for explaining a number that is not finite.
    pub(crate) fn check_weights(&self) -> Result<()> {
        self.check_files()?;
        let named = |tensor| Err(input!("{}: the tensor {tensor} holds NaN or infinity", self.id));
        self.weights.first_not_finite().map_or(Ok(()), named)
    }
}

fn loaded_once<T>(slot: &OnceLock<T>, load: impl FnOnce() -> Result<T>) -> Result<&T> {
    match slot.get() {
        Some(loaded) => Ok(loaded),
        None => load().map(|loaded| slot.get_or_init(|| loaded)),
    }
}
