//! A loaded model, with its loop and prompt settings, for commands and for batches.

use std::sync::Arc;

use chainprobe::checkpoint::{Checkpoint, Thinking};
use chainprobe::engine::{self, Site, Tensor};
use chainprobe::experiments::setup::{Loaded, origin};
use chainprobe::experiments::{Common, LoopSettings, PromptSettings};
use chainprobe::runs::on_threads;
use chainprobe::saved::Loops;
use chainprobe::settings::Settings;
use chainprobe::{Message, Progress, Result, Spelling};
use chainprobe_base::error::{message, require, set_to};
use chainprobe_checkpoint::{Prompt, Prompting};
use chainprobe_engine::Runtime;
use numpy::{PyArray1, PyArrayMethods};
use pyo3::prelude::*;
use serde_json::{Value, json};

use crate::edit::Adapter;
use crate::monitor::Monitor;
use crate::{checked, detached, parsed};

/// A loaded model. Clones share the weights.
#[pyclass(frozen, module = "chainprobe._native")]
#[derive(Clone)]
pub struct Model {
    pub loaded: Arc<Loaded>,
    checkpoint: Checkpoint,
    pub threads: Option<usize>,
    /// Whether the user chose the number of loops.
    has_stated_loops: bool,
    /// Whether the user chose any chat template setting. `has_stated_bos` says the same of the BOS.
    has_stated_chat: bool,
    has_stated_bos: bool,
}

impl Model {
    /// `given` has `model`, and any of the settings that say how a model runs and how prompts are tokenized.
    fn load(given: &Value, progress: Arc<dyn Progress>) -> Result<Self> {
        let chainprobe::experiments::Measuring { mut prompting, common, .. } = Settings::from_json(given)?;
        let [has_stated_chat, has_stated_bos] = prompting.states_chat_and_bos();
        let prompting = prompting.settle(None, Thinking::Off);
        let Common { model: ref name, threads, .. } = common;
        let runtime = Runtime::new(&common.options())?;
        runtime.note.iter().for_each(|note| progress.warn(note));
        let checkpoint = Checkpoint::open_with(name, progress.clone())?;
        checkpoint.notes.iter().for_each(|note| progress.alert(note));
        // These checks come before the weights are fetched.
        common.check_weights_are_meant(&checkpoint)?;
        checkpoint.clone().with_prompting(prompting.clone())?;
        let runtime = runtime.for_model(checkpoint.architecture());
        runtime.fallbacks(checkpoint.architecture()).iter().for_each(|note| progress.warn(note));
        let loaded = Arc::new(Loaded::new(name, checkpoint, runtime)?);
        let checkpoint = loaded.checkpoint().clone().with_prompting(prompting)?;
        Ok(Self { loaded, checkpoint, threads, has_stated_loops: false, has_stated_chat, has_stated_bos })
    }

    /// The warnings that a command would give about this adapter. A batch's tokens and layers are fixed before it sees
    /// the adapter, so a setting that a command would take from the adapter's training is an error here if it differs
    /// and the user did not choose it. `in_template` is whether the run is in the chat template (`None` for token ids).
    fn cautions_of(&self, adapter: &engine::Adapter, in_template: Option<bool>) -> Result<Vec<Message>> {
        let checkpoint = &self.checkpoint;
        let tokenizer = checkpoint.tokenizer();
        let trained = origin::trained_loops(adapter, checkpoint).filter(|_| !self.has_stated_loops);
        if let (Some(trained), Some(own)) = (trained, Loops::of(checkpoint.architecture())) {
            require!(
                trained == own.count,
                "this batch has {own}, and the adapter was trained with {}; give `Model.batch` the `loops` that you mean",
                set_to("loops", trained)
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
            cautions.push(message!("The adapter was trained on {other}, not on {}.", checkpoint.id()));
        }
        Ok(cautions)
    }

    /// The engine's model, with its weights in the precision that it was loaded in.
    pub fn engine(&self) -> Result<engine::Model> {
        self.loaded.model(&self.checkpoint, self.loaded.runtime())
    }

    /// The log-probabilities of concatenated residual-stream rows. It can be cancelled, and checks the memory budget.
    fn logprobs(&self, stream: &[f32], progress: &dyn Progress) -> Result<Vec<f32>> {
        let model = self.engine()?;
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

#[pymethods]
impl Model {
    #[new]
    fn new(py: Python, settings: &str, monitor: &Monitor) -> PyResult<Self> {
        detached(py, || Self::load(&parsed(settings)?, monitor.progress()))
    }

    /// The same model with blocks run again, as the settings `loop` and `loops` ask.
    fn looped(&self, settings: &str) -> PyResult<Self> {
        checked(|| {
            let mut looping = LoopSettings::from_json(&parsed(settings)?)?;
            let has_stated_loops = looping.loops.is_some();
            Ok(Self { checkpoint: looping.apply(self.checkpoint.clone(), None)?, has_stated_loops, ..self.clone() })
        })
    }

    fn cautions(&self, adapter: &Adapter, in_template: Option<bool>) -> PyResult<Vec<String>> {
        let cautions = checked(|| self.cautions_of(&adapter.0, in_template))?;
        Ok(cautions.iter().map(|caution| caution.spelt(Spelling::Keywords).into()).collect())
    }

    /// The model's id, shape, device and dtype, as JSON.
    fn facts(&self) -> String {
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
            "heads_by_layer": (0..shape.layers).map(|layer| shape.heads_at(layer)).collect::<Vec<_>>(),
            "delta_layers": shape.delta_layers(),
            "vocabulary": shape.vocabulary,
            "context": shape.context,
            "device": runtime.device.to_string(),
            "dtype": runtime.dtype,
        })
        .to_string()
    }

    /// A prompt's tokens, as the commands make them when it has no answer, and whether they are in the chat template.
    /// The prompt is JSON: text, or a list of turns.
    fn prompt_ids(&self, prompt: &str) -> PyResult<(Vec<u32>, bool)> {
        checked(|| {
            let prompt = prompt_of(prompt)?;
            let tokenizer = self.checkpoint.tokenizer();
            Ok((tokenizer.to_continue(self.checkpoint.architecture(), &prompt, 0)?, tokenizer.is_conversation(&prompt)))
        })
    }

    /// The positions of the tokens of a text that occurs once in a prompt, which is given as in `prompt_ids`.
    fn span(&self, prompt: &str, text: &str) -> PyResult<Vec<usize>> {
        checked(|| chainprobe::tasks::positions_of(text, &prompt_of(prompt)?, self.checkpoint.tokenizer()))
    }

    /// A weight's shape, and its numbers as a flat array.
    fn weight<'py>(&self, py: Python<'py>, name: &str) -> PyResult<(Vec<usize>, Bound<'py, PyArray1<f32>>)> {
        let (shape, numbers) = detached(py, || {
            let weight = self.engine()?.weight(name)?;
            Ok((weight.dims().to_vec(), weight.flatten_all()?.to_vec1()?))
        })?;
        Ok((shape, PyArray1::from_vec(py, numbers)))
    }

    /// Refuses a TransformerLens hook name that means another activation in this model.
    fn check_site(&self, site: &str) -> PyResult<()> {
        checked(|| Site::named(site, self.checkpoint.architecture()).map(drop))
    }

    /// Tokenizes a text as it would be in the middle of a longer text.
    fn inner_ids(&self, text: &str) -> PyResult<Vec<u32>> {
        checked(|| self.checkpoint.tokenizer().inner_ids(text))
    }

    fn tokens(&self, ids: Vec<u32>) -> PyResult<Vec<String>> {
        checked(|| Ok(self.checkpoint.tokenizer().tokens(&ids)))
    }

    fn decode(&self, before: Vec<u32>, ids: Vec<u32>) -> PyResult<String> {
        checked(|| Ok(self.checkpoint.tokenizer().decode_after(&before, &ids)))
    }

    fn stop_tokens(&self, in_conversation: bool) -> PyResult<Vec<u32>> {
        checked(|| self.checkpoint.stop_tokens(in_conversation))
    }

    /// Maps a flat array of residual-stream rows to a flat array of their log-probabilities.
    fn unembed<'py>(
        &self,
        py: Python<'py>,
        stream: &Bound<'py, PyArray1<f32>>,
        monitor: &Monitor,
    ) -> PyResult<Bound<'py, PyArray1<f32>>> {
        let stream = stream.to_vec()?;
        Ok(PyArray1::from_vec(py, detached(py, || self.logprobs(&stream, &*monitor.progress()))?))
    }
}

/// Reads a prompt from JSON: text, or a list of turns.
fn prompt_of(json: &str) -> chainprobe::Result<Prompt> {
    match parsed(json)? {
        Value::Array(turns) => Prompt::of_turns(&turns),
        text => Ok(text.as_str().unwrap_or_default().into()),
    }
}
