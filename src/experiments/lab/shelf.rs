//! The checkpoints that `lab inspect` and `lab prune` run, each on the task that it records.

use std::path::Path;
use std::sync::Arc;

use super::device::{Bench, DeviceSettings, fallbacks};
use crate::checkpoint::Checkpoint;
use crate::engine::{Model, Options};
use crate::error::{input, message, require, setting};
use crate::experiments::Experiment;
use crate::experiments::lab::net::origin;
use crate::experiments::lab::tasks::{Kind, Origin, Task, Text};
use crate::experiments::setup::{Caller, Job, Product};
use crate::saved::Saved;
use crate::settings::{CheckpointName, TextFile, settings};
use crate::{Result, files};

settings! {
    /// The samples that a lab model is evaluated on.
    pub struct SampleSettings in "Samples" {
        /// The text file that the model was trained on, if its task is `text`
        pub text: Option<TextFile>,
        /// Samples in each test
        #[rules(within(1, 10_000))]
        pub n: usize = 100,
        /// The seed of all random draws
        pub seed: u64,
        /// CPU threads
        #[rules(within(1, 1024), usually("all"))]
        pub threads: Option<usize>,
        pub on: DeviceSettings,
    }
}

/// The checkpoints that a command evaluates, each with the record of its task if it has one.
pub(super) struct Shelf {
    pub models: Vec<(Checkpoint, Option<Origin>)>,
    pub text: Option<Arc<Text>>,
    seed: u64,
    options: Options,
}

/// Reads a checkpoint's task from the `lab train` result in its folder. It is used if the config records no task.
fn trained_on(folder: &str) -> Option<Origin> {
    let saved = Saved::load(Path::new(folder)).ok().filter(|saved| saved.kind == "lab-train")?;
    let task = saved.setting("task")?;
    let length = saved.setting("length")?;
    let symbols = saved.setting("symbols")?;
    let order = saved.setting("order");
    let grammars = saved.setting("grammars");
    let step = saved.fields.get("log")?.as_array()?.len();
    Some(Origin {
        task,
        length,
        symbols,
        order,
        grammars,
        withhold: saved.setting("withhold").unwrap_or_default(),
        text: None,
        seed: saved.run.seed,
        run: Some(saved.run.digest),
        step,
    })
}

/// Whether the result in `folder` shows that its training did not start from the weights in `parent`.
pub(super) fn is_unrelated(folder: &str, parent: &str) -> bool {
    let recorded = Saved::load(Path::new(folder)).ok().and_then(|saved| saved.fields.get("parent_digest").cloned());
    let weights = std::fs::read(Path::new(parent).join("model.safetensors")).ok();
    recorded.zip(weights).is_some_and(|(recorded, weights)| recorded != files::digest(weights))
}

impl Shelf {
    pub fn open<'a>(
        names: impl IntoIterator<Item = &'a CheckpointName>,
        settings: &SampleSettings,
        caller: &Caller,
    ) -> Result<Self> {
        let options = settings.on.open(caller)?;
        let open = |name: &CheckpointName| {
            let checkpoint = Checkpoint::open_with(name, caller.progress.clone())?;
            let origin = origin(&checkpoint)?.or_else(|| trained_on(name));
            Ok((checkpoint, origin))
        };
        let models: Vec<_> = names.into_iter().map(open).collect::<Result<_>>()?;
        require!(
            settings.text.is_none()
                || models.iter().filter_map(|(_, origin)| origin.as_ref()).any(|origin| origin.task == Kind::Text),
            "{} is for models that the lab trained on the task `text`, and none of these is one",
            setting("text")
        );
        let text =
            settings.text.as_ref().map(|path| Text::open(path, settings.on.memory, &*caller.progress)).transpose()?;
        Ok(Self { models, text, seed: settings.seed, options })
    }

    /// Builds a job whose digest covers the checkpoints' and the text's content. Its result records the first model.
    pub fn job(self, settings: &impl Experiment, work: impl FnOnce(&Self) -> Result<Product> + 'static) -> Result<Job> {
        let (first, _) = &self.models[0];
        let bench = Bench::new(Some(first.id()), first.architecture(), self.options.device);
        let fingerprints = self.models.iter().map(|(checkpoint, origin)| Ok((checkpoint.fingerprint()?, origin)));
        let fingerprints = fingerprints.collect::<Result<Vec<_>>>()?;
        let notes = fallbacks(&self.options, self.models.iter().map(|(checkpoint, _)| checkpoint.architecture()))?;
        let mut job = bench.job(settings)?.marked("fingerprints", &fingerprints)?.noting(notes);
        // The checkpoints' paths do not affect the result, so they are left out of the digest.
        for setting in ["models", "checkpoint", "descendant"] {
            job = job.depends(setting, &())?;
        }
        job.depends("text", &self.text.as_ref().map(|text| &text.digest))?.with_work(move |_| {
            let product = work(&self);
            self.models.iter().try_for_each(|(checkpoint, _)| checkpoint.check_unchanged())?;
            product
        })
    }

    /// The task that a model was trained on, with samples drawn from this command's seed.
    pub fn task(&self, (checkpoint, origin): &(Checkpoint, Option<Origin>)) -> Result<Task> {
        let open = || {
            let origin =
                origin.as_ref().ok_or_else(|| input!("it records no task; give a folder that `lab train` wrote"))?;
            let text = self.text.as_ref().filter(|_| origin.task == Kind::Text);
            require!(
                origin.task != Kind::Text || text.is_some(),
                "it was trained on a text; give that with {}",
                setting("text")
            );
            let task = Task::of(origin, text.cloned())?;
            require!(
                task.is_read_by(checkpoint.tokenizer())? && (origin.text.is_none() || origin.text == task.text_digest),
                "{}",
                if text.is_some() {
                    message!("it was trained on another file than {}", setting("text"))
                } else {
                    "its vocabulary is not that of the task that it records".into()
                }
            );
            Ok(task.reseeded(self.seed))
        };
        open().map_err(|e: crate::Error| e.at(checkpoint.id()))
    }

    pub fn load(&self, checkpoint: &Checkpoint) -> Result<Model> {
        let shape = checkpoint.architecture();
        require!(
            shape.delta_layers().is_empty(),
            "{}: the lab's measures of heads need softmax attention, and this {} model has the delta rule",
            checkpoint.id(),
            shape.family
        );
        Model::load(checkpoint, &self.options)
    }
}
