//! A loaded model, for commands and for batches.

use std::sync::Arc;

use clap::Args;
use serde_json::{Value, json};

use crate::checkpoint::{Checkpoint, Prompt, Prompting, Thinking};
use crate::engine::{Adapter, Batch, Decoding, Edit, Model, Options, Read, Results, Run, Runtime, Site, Tensor};
use crate::error::require;
use crate::experiments::setup::{Common, Loaded, LoopSettings, PromptSettings, origin};
use crate::random::Random;
use crate::runs::{on_threads, parse};
use crate::saved::Loops;
use crate::{Progress, Result};

#[derive(Args)]
struct LoadSettings {
    #[command(flatten)]
    prompting: PromptSettings,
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
    /// Whether the user chose anything about the chat template, and about the BOS.
    has_stated_chat: bool,
    has_stated_bos: bool,
}

impl Instance {
    /// `settings` has `model`, and any of the flags that say how a model runs and how prompts become tokens.
    pub fn load(settings: &Value, progress: Arc<dyn Progress>) -> Result<Self> {
        let (LoadSettings { mut prompting, common }, _) = parse(settings)?;
        let [has_stated_chat, has_stated_bos] = prompting.states_chat_and_bos();
        let prompting = prompting.settle(None, Thinking::Off);
        let Common { model: ref name, device, dtype, memory, kernels, threads, .. } = common;
        let runtime = Runtime::new(&Options { device, dtype, memory, kernels, ..Options::default() })?;
        runtime.note.iter().for_each(|note| progress.warn(note));
        let checkpoint = Checkpoint::open_with(name, progress.clone())?;
        checkpoint.notes.iter().for_each(|note| progress.warn(note));
        // Refused before the weights are fetched.
        common.check_weights_are_meant(&checkpoint)?;
        checkpoint.clone().with_prompting(prompting.clone())?;
        let runtime = runtime.for_model(checkpoint.architecture());
        let loaded = Arc::new(Loaded::new(name, checkpoint, runtime)?);
        let checkpoint = loaded.checkpoint().clone().with_prompting(prompting)?;
        Ok(Self { loaded, checkpoint, threads, has_stated_loops: false, has_stated_chat, has_stated_bos })
    }

    /// With blocks run again, as the settings `loop` and `loops` ask.
    pub fn looped(&self, settings: &Value) -> Result<Self> {
        let (mut looping, _) = parse::<LoopSettings>(settings)?;
        let has_stated_loops = looping.loops.is_some();
        Ok(Self { checkpoint: looping.apply(self.checkpoint.clone(), None)?, has_stated_loops, ..self.clone() })
    }

    /// What a command would say of this adapter. A batch has its tokens and its layers before it meets the adapter, so where
    /// a command would take a setting from the adapter's training, this is an error unless the user has chosen that setting.
    /// `in_template` is whether the edited run is in the chat template, or `None` if it was given as token ids.
    pub fn cautions(&self, adapter: &Adapter, in_template: Option<bool>) -> Result<Vec<String>> {
        let checkpoint = &self.checkpoint;
        let tokenizer = checkpoint.tokenizer();
        let trained = origin::trained_loops(adapter, checkpoint).filter(|_| !self.has_stated_loops);
        if let (Some(trained), Some(own)) = (trained, Loops::of(checkpoint.architecture())) {
            require!(
                trained == own.count,
                "this batch has {own}, and the adapter was trained with --loops {trained}; give `Model.batch` the `loops` that you mean"
            );
        }
        let mut cautions = Vec::new();
        if let Some(chat) = in_template {
            let used = Prompting { chat, ..tokenizer.prompting().clone() };
            let has_other_template =
                adapter.chat_template().is_some_and(|own| tokenizer.template_source() != Some(own));
            require!(
                !(chat && has_other_template),
                "the adapter has a chat template of its own, and this run is in the model's; give the run as token ids"
            );
            if let Some(trained) = PromptSettings::of_adapter(adapter) {
                let note =
                    origin::prompting_note(adapter, &Prompting { answer_space: trained.answer_space, ..used.clone() });
                let is_chosen =
                    (chat || !trained.chat || self.has_stated_chat) && (trained.bos == used.bos || self.has_stated_bos);
                require!(is_chosen, "{} Give `load` the `chat` and the `bos` that you mean", note.unwrap_or_default());
                cautions.extend(note);
            }
        }
        if let Some(other) = origin::other_model(&adapter.notes, checkpoint)? {
            cautions.push(format!("The adapter was trained on {other}, not on {}.", checkpoint.id()));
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

    /// A prompt's tokens, as the commands make them when it has no answer, and whether they are in the chat template. The
    /// prompt is JSON: text, or a list of turns.
    pub fn prompt_ids(&self, prompt: &Value) -> Result<(Vec<u32>, bool)> {
        let prompt = match prompt.as_array() {
            Some(turns) => Prompt::of_turns(turns)?,
            None => prompt.as_str().unwrap_or_default().into(),
        };
        let tokenizer = self.checkpoint.tokenizer();
        Ok((tokenizer.to_continue(self.checkpoint.architecture(), &prompt, 0)?, tokenizer.is_conversation(&prompt)))
    }

    /// The tokens at which a text ends, or the assistant's turn in a conversation.
    pub fn stop_tokens(&self, in_conversation: bool) -> Result<Vec<u32>> {
        self.checkpoint.stop_tokens(in_conversation)
    }

    /// Refuses a name of TransformerLens's that means another activation in this model.
    pub fn check_site(&self, name: &str) -> Result<()> {
        Site::named(name, self.checkpoint.architecture()).map(drop)
    }

    /// The tokens that a text has in the middle of another.
    pub fn inner_ids(&self, text: &str) -> Result<Vec<u32>> {
        self.checkpoint.tokenizer().inner_ids(text)
    }

    /// As [`Model::run`], but it can be cancelled. The budget must also hold the log-probabilities of `unembedded` rows.
    pub fn run(&self, batch: &Batch, unembedded: usize, progress: &dyn Progress) -> Result<Results> {
        let model = self.model()?;
        model.check_room_for(batch, unembedded.saturating_mul(model.architecture().vocabulary))?;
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
