//! `lab inspect` and `lab prune`, which run a model on the task that it records.

use std::path::Path;

use clap::Args;
use serde::Serialize;

use super::{Bench, read_text};
use crate::checkpoint::Checkpoint;
use crate::cli::flags::Output;
use crate::cli::job::{Job, Product};
use crate::cli::values::count;
use crate::cli::{Context, Done};
use crate::engine::{Device, Model, Options};
use crate::error::{input, require};
use crate::lab::net::origin;
use crate::lab::prune::{self, Trained};
use crate::lab::tasks::{Kind, Origin, Task};
use crate::lab::{attention, inspect};
use crate::report::Saved;
use crate::{Progress, Result, files};

#[derive(Args, Serialize)]
#[command(next_help_heading = "Samples")]
struct SampleFlags {
    /// The file that a model of the task `text` was trained on
    #[arg(long, value_name = "FILE")]
    text: Option<String>,
    /// Samples in each test
    #[arg(long, default_value_t = 100, value_parser = count::<1, 10_000>)]
    n: usize,
    /// The seed of all random draws
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// CPU threads [default: all]
    #[arg(long, value_parser = count::<1, 1024>)]
    threads: Option<usize>,
}

/// Some checkpoints, each with the record of its task if it has one.
struct Shelf {
    models: Vec<(Checkpoint, Option<Origin>)>,
    text: Option<String>,
    seed: u64,
}

/// For a checkpoint whose config has no record, that of the training whose result is in its folder.
fn trained_on(folder: &str) -> Option<Origin> {
    let saved = Saved::load(Path::new(folder)).ok().filter(|saved| saved.kind == "lab-train")?;
    let (task, length, symbols) = (saved.setting("task")?, saved.setting("length")?, saved.setting("symbols")?);
    let (order, step) = (saved.setting("order"), saved.setting("steps")?);
    Some(Origin { task, length, symbols, order, text: None, seed: saved.run.seed, run: Some(saved.run.digest), step })
}

/// Whether the result in a folder shows that its training did not start from these weights.
fn is_unrelated(folder: &str, parent: &str) -> bool {
    let recorded = Saved::load(Path::new(folder)).ok().and_then(|saved| saved.fields.get("parent_digest").cloned());
    let weights = std::fs::read(Path::new(parent).join("model.safetensors")).ok();
    recorded.zip(weights).is_some_and(|(recorded, weights)| recorded != files::digest(weights))
}

impl Shelf {
    fn open<'a>(names: impl IntoIterator<Item = &'a String>, flags: &SampleFlags, context: &Context) -> Result<Self> {
        let open = |name: &String| {
            let checkpoint = Checkpoint::open_with(name, context.terminal.clone())?;
            let origin = origin(&checkpoint)?.or_else(|| trained_on(name));
            Ok((checkpoint, origin))
        };
        let models: Vec<_> = names.into_iter().map(open).collect::<Result<_>>()?;
        require!(
            flags.text.is_none()
                || models.iter().filter_map(|(_, origin)| origin.as_ref()).any(|origin| origin.task == Kind::Text),
            "--text is for models that the lab trained on the task `text`, and none of these is one"
        );
        let text = flags.text.as_ref().map(|path| read_text(path)).transpose()?;
        Ok(Self { models, text, seed: flags.seed })
    }

    /// A job that depends on the content of all that is here, and is about the first model.
    fn compute(
        &self,
        context: &Context,
        kind: &'static str,
        flags: &impl Serialize,
        work: impl FnOnce() -> Result<Product>,
    ) -> Result<Done> {
        let first = &self.models[0].0;
        let bench = Bench { context, id: Some(first.id().into()), layers: first.architecture().layers };
        let fingerprints = self.models.iter().map(|(checkpoint, origin)| Ok((checkpoint.fingerprint()?, origin)));
        let mut job =
            Job::new(&bench, kind, flags)?.depends("fingerprints", &fingerprints.collect::<Result<Vec<_>>>()?)?;
        // Where the checkpoints are kept changes nothing.
        for setting in ["models", "checkpoint", "descendant"] {
            job = job.depends(setting, &())?;
        }
        job.depends("text", &self.text)?.compute(|_| {
            let product = work();
            self.models.iter().try_for_each(|(checkpoint, _)| checkpoint.check_unchanged())?;
            product
        })
    }

    /// The task of a model, with samples of our seed.
    fn task(&self, (checkpoint, origin): &(Checkpoint, Option<Origin>)) -> Result<Task> {
        let open = || {
            let origin =
                origin.as_ref().ok_or_else(|| input!("it records no task; give a folder that `lab train` wrote"))?;
            let text = self.text.as_deref().filter(|_| origin.task == Kind::Text);
            require!(origin.task != Kind::Text || text.is_some(), "it was trained on a text; give that with --text");
            let task = Task::new(origin.task, Some(origin.length), Some(origin.symbols), text, origin.seed)?;
            require!(
                task.is_read_by(checkpoint.tokenizer())? && (origin.text.is_none() || origin.text == task.text_digest),
                "{}",
                if text.is_some() {
                    "it was trained on another file than --text"
                } else {
                    "its vocabulary is not that of the task that it records"
                }
            );
            task.reseeded(self.seed).in_order(origin.order)
        };
        open().map_err(|e| e.at(checkpoint.id()))
    }
}

fn load(checkpoint: &Checkpoint) -> Result<Model> {
    Model::load(checkpoint, &Options { device: Device::Cpu, ..Options::default() })
}

#[derive(Args, Serialize)]
#[command(
    after_help = "A model of the lab's is also run on its own task, to measure its attention. To follow it over \
    training, give the checkpoints of `lab train --save-every` in order.\n\n\
    Example:\n  chainprobe lab inspect set-model grafted"
)]
pub(super) struct Inspect {
    /// Folders, aliases or hub ids
    #[arg(value_name = "DIR", required = true)]
    models: Vec<String>,
    /// Give only the statistics of the weights
    #[arg(long)]
    no_attention: bool,
    /// How many clusters the heads are put in
    #[arg(long, default_value_t = 3, value_parser = count::<1, 20>)]
    clusters: usize,
    #[command(flatten)]
    #[serde(flatten)]
    samples: SampleFlags,
    #[command(flatten)]
    #[serde(flatten)]
    output: Output,
}

impl Inspect {
    pub fn run(self, context: &Context) -> Result<Done> {
        let shelf = Shelf::open(&self.models, &self.samples, context)?;
        let inspect = |(index, model @ (checkpoint, origin)): (usize, &(Checkpoint, Option<Origin>))| {
            let mut inspected = inspect::run(checkpoint, &*context.terminal)?;
            match origin.as_ref().filter(|_| !self.no_attention) {
                None => {}
                Some(Origin { task: Kind::Text, .. }) if shelf.text.is_none() => {
                    context
                        .terminal
                        .note(&format!("Note: the attention of {} is measured only with --text.", checkpoint.id()));
                }
                Some(origin) => {
                    let (SampleFlags { n, seed, .. }, with_states) = (&self.samples, index + 1 == self.models.len());
                    let settings =
                        attention::Settings { samples: *n, clusters: self.clusters, seed: *seed, with_states };
                    inspected.attention =
                        Some(attention::run(&load(checkpoint)?, &shelf.task(model)?, origin, &settings)?);
                }
            }
            Ok(inspected)
        };
        shelf.compute(context, "lab-inspect", &self, || {
            Product::of(&inspect::Outcome {
                models: shelf.models.iter().enumerate().map(inspect).collect::<Result<_>>()?,
            })
        })
    }
}

#[derive(Args, Serialize)]
#[command(after_help = "Each model is tested on the task that it was trained on.\n\n\
    Example:\n  chainprobe lab prune set-model --descendant transferred")]
pub(super) struct Prune {
    /// A model that the lab trained
    #[arg(value_name = "DIR")]
    checkpoint: String,
    /// A model that was trained on from it, to test the same heads in
    #[arg(long, value_name = "DIR")]
    descendant: Option<String>,
    /// How many heads to keep [default: half]
    #[arg(long, value_name = "HEADS", value_parser = count::<1, 65536>)]
    keep: Option<usize>,
    /// Steps of training the gates
    #[arg(long, default_value_t = 300, value_parser = count::<1, 100_000>)]
    steps: usize,
    /// Fresh samples in a step
    #[arg(long, default_value_t = 16, value_parser = count::<1, 100_000>)]
    batch: usize,
    /// Random sets of heads to compare with
    #[arg(long, default_value_t = 20, value_parser = count::<1, 10_000>)]
    sets: usize,
    #[command(flatten)]
    #[serde(flatten)]
    samples: SampleFlags,
    #[command(flatten)]
    #[serde(flatten)]
    output: Output,
}

impl Prune {
    pub fn run(mut self, context: &Context) -> Result<Done> {
        let shelf = Shelf::open([&self.checkpoint].into_iter().chain(&self.descendant), &self.samples, context)?;
        let size = |checkpoint: &Checkpoint| (checkpoint.architecture().layers, checkpoint.architecture().heads);
        let (blocks, heads) = size(&shelf.models[0].0);
        for (descendant, _) in &shelf.models[1..] {
            require!(
                size(descendant) == (blocks, heads),
                "{} cannot descend from {}: it lacks that model's {blocks} blocks of {heads} heads",
                descendant.id(),
                self.checkpoint
            );
        }
        let (count, tasks) =
            (blocks * heads, shelf.models.iter().map(|model| shelf.task(model)).collect::<Result<Vec<_>>>()?);
        if let Some(descendant) =
            self.descendant.as_ref().filter(|descendant| is_unrelated(descendant, &self.checkpoint))
        {
            context.terminal.note(&format!("Note: {descendant} was not trained directly from {}.", self.checkpoint));
        }
        let kept = *self.keep.get_or_insert(count.div_ceil(2));
        require!(kept < count, "keeping {kept} of the model's {count} heads prunes none; lower --keep");
        let (Self { steps, batch, sets, .. }, SampleFlags { n, seed, .. }) = (&self, &self.samples);
        let settings =
            prune::Settings { kept, steps: *steps, batch: *batch, samples: *n, random_sets: *sets, seed: *seed };
        shelf.compute(context, "lab-prune", &self, || {
            let models = shelf.models.iter().map(|(checkpoint, _)| load(checkpoint)).collect::<Result<Vec<_>>>()?;
            let trained: Vec<Trained> =
                models.iter().zip(&tasks).map(|(model, task)| Trained { model, task }).collect();
            Product::of(&prune::run(&trained[0], trained.get(1), &settings, &*context.terminal)?)
        })
    }
}
