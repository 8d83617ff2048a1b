//! A loaded model, for commands and for batches.

use std::sync::Arc;

use clap::Args;
use serde_json::{Value, json};

use crate::checkpoint::{Checkpoint, Prompting};
use crate::engine::{Adapter, Batch, Decoding, Edit, Model, Options, Read, Results, Run, Runtime, Site, Tensor};
use crate::error::require;
use crate::experiments::setup::{Common, Loaded, LoopSettings, origin};
use crate::random::Random;
use crate::runs::{on_threads, parse};
use crate::saved::Loops;
use crate::{Progress, Result};

#[derive(Args)]
struct LoadSettings {
    #[command(flatten)]
    prompting: Prompting,
    #[command(flatten)]
    common: Common,
}

/// A loaded model, with its loop and the form of its prompts. Clones share the weights.
#[derive(Clone)]
pub struct Instance {
    loaded: Arc<Loaded>,
    checkpoint: Checkpoint,
    threads: Option<usize>,
    /// Whether the user chose the number of loops.
    has_stated_loops: bool,
}

impl Instance {
    /// `settings` has `model`, and any of the flags that say how a model runs and how prompts become tokens.
    pub fn load(settings: &Value, progress: Arc<dyn Progress>) -> Result<Self> {
        let (LoadSettings { prompting, common }, _) = parse(settings)?;
        let Common { model: name, device, dtype, memory, kernels, threads, .. } = common;
        let runtime = Runtime::new(&Options { device, dtype, memory, kernels, ..Options::default() })?;
        runtime.note.iter().for_each(|note| progress.warn(note));
        let checkpoint = Checkpoint::open_with(&name, progress.clone())?;
        checkpoint.notes.iter().for_each(|note| progress.warn(note));
        // Refused before the weights are fetched.
        checkpoint.clone().with_prompting(prompting)?;
        // Fetched now, while there is someone to tell. An error here is raised when the model generates.
        let _ = checkpoint.end_tokens();
        let loaded = Arc::new(Loaded::new(&name, checkpoint, runtime)?);
        let checkpoint = loaded.checkpoint().clone().with_prompting(prompting)?;
        Ok(Self { loaded, checkpoint, threads, has_stated_loops: false })
    }

    /// With blocks run again, as the settings `loop` and `loops` ask.
    pub fn looped(&self, settings: &Value) -> Result<Self> {
        let (mut looping, _) = parse::<LoopSettings>(settings)?;
        let has_stated_loops = looping.loops.is_some();
        Ok(Self { checkpoint: looping.apply(self.checkpoint.clone(), None)?, has_stated_loops, ..self.clone() })
    }

    /// What a command would say of this adapter, or would take from its training.
    pub fn cautions(&self, adapter: &Adapter) -> Result<Vec<String>> {
        let checkpoint = &self.checkpoint;
        let mut cautions = Vec::from_iter(origin::prompting_note(adapter, checkpoint));
        if let Some(other) = origin::other_model(adapter, checkpoint)? {
            cautions.push(format!("The adapter was trained on {other}, not on {}.", checkpoint.id()));
        }
        let trained = origin::trained_loops(adapter, checkpoint).filter(|_| !self.has_stated_loops);
        if let (Some(trained), Some(own)) = (trained, Loops::of(checkpoint.architecture()))
            && trained != own.count
        {
            cautions.push(format!("This batch has {own}, and the adapter was trained with --loops {trained}."));
        }
        Ok(cautions)
    }

    pub(super) fn loaded(&self) -> Arc<Loaded> {
        self.loaded.clone()
    }

    /// Its config and its tokenizer.
    pub fn checkpoint(&self) -> &Checkpoint {
        &self.checkpoint
    }

    /// Its weights, in the precision that it was loaded in.
    pub fn model(&self) -> Result<Model> {
        self.loaded.model(&self.checkpoint, self.loaded.runtime())
    }

    /// What it is, and where it runs.
    pub fn facts(&self) -> Value {
        let shape = self.checkpoint.architecture();
        let runtime = self.loaded.runtime();
        json!({
            "id": self.checkpoint.id(),
            "revision": self.checkpoint.revision(),
            "family": shape.family,
            "layers": shape.layers,
            "width": shape.width,
            "heads": shape.heads,
            "key_heads": shape.kv_heads,
            "head_dim": shape.head_dim,
            "vocabulary": shape.vocabulary,
            "context": shape.context,
            "device": runtime.device.to_string(),
            "dtype": runtime.dtype,
        })
    }

    /// A prompt's tokens, as the commands make them when it has no answer.
    pub fn prompt_ids(&self, prompt: &str) -> Result<Vec<u32>> {
        self.checkpoint.tokenizer().to_continue(self.checkpoint.architecture(), prompt, 0)
    }

    /// The tokens that a text has in the middle of another.
    pub fn inner_ids(&self, text: &str) -> Result<Vec<u32>> {
        self.checkpoint.tokenizer().inner_ids(text)
    }

    /// As [`Model::run`], but it can be cancelled, and refuses reads that do not fit the memory budget.
    pub fn run(&self, batch: &Batch, progress: &dyn Progress) -> Result<Results> {
        let model = self.model()?;
        model.check_room_for(batch)?;
        progress.begin("Running the batch");
        on_threads(self.threads, || model.run_reporting(batch, &|fraction| progress.proceed(fraction)))
    }

    /// As [`Model::generate`], but it can be cancelled.
    pub fn generate(
        &self,
        batch: &Batch,
        runs: &[Run],
        decoding: &Decoding,
        progress: &dyn Progress,
    ) -> Result<Vec<Vec<u32>>> {
        let model = self.model()?;
        let mut draws: Vec<Random> = (0..runs.len()).map(|index| decoding.random(index)).collect();
        progress.begin("Generating");
        let report = |fraction: f64| progress.proceed(fraction);
        on_threads(self.threads, || model.generate_with(batch, runs, decoding, &mut draws, &report))
    }

    /// As [`Model::unembed`], on rows that follow one another. It can be cancelled, and refuses what does not fit.
    pub fn unembed(&self, stream: &[f32], progress: &dyn Progress) -> Result<Vec<f32>> {
        let model = self.model()?;
        let width = model.architecture().width;
        require!(stream.iter().all(|x| x.is_finite()), "the stream holds NaN or infinity");
        let total = stream.len() / width * model.architecture().vocabulary;
        model.check_room(total)?;
        let mut logprobs = Vec::with_capacity(total);
        on_threads(self.threads, || {
            for rows in stream.chunks(model.head_rows() * width) {
                let rows = Tensor::from_slice(rows, ((), width), &candle_core::Device::Cpu)?;
                logprobs.extend(model.unembed(&rows)?.flatten_all()?.to_vec1::<f32>()?);
                progress.proceed(logprobs.len() as f64 / total as f64)?;
            }
            Ok(())
        })?;
        Ok(logprobs)
    }
}

/// As [`Edit::replace_units`], from the donor's positions that are `shift` further on. Without units, it copies all.
pub fn replace_edit(site: Site, units: Option<&[usize]>, positions: Vec<usize>, donor: Run, shift: isize) -> Edit {
    Edit::replace_shifted(site, units, positions, donor, shift)
}

/// A read's shape and numbers. Its tensor is freed, so no more than one read is ever held twice.
pub fn take_numbers(results: &mut Results, read: Read<Tensor>) -> Result<(Vec<usize>, Vec<f32>)> {
    let tensor = results.take(read)?;
    Ok((tensor.dims().to_vec(), tensor.flatten_all()?.to_vec1()?))
}
