//! The settings of the lab's experiments, and what each comes to.

mod device;
mod graft;
mod measure;
mod train;

use std::path::Path;
use std::sync::Arc;

use clap::Args;
use serde::Serialize;
use serde_json::Value;

pub(crate) use graft::GraftSettings;
pub(crate) use measure::{InspectSettings, PruneSettings};
pub(crate) use train::TrainSettings;

use super::corpus;
use super::net::{Init, Net, origin, resize, untie};
use super::tasks::{Kind, Origin, Task};
use crate::checkpoint::{Checkpoint, Tokenizer};
use crate::experiments::setup::names::TextFile;
use crate::experiments::setup::values::count;
use crate::experiments::setup::{Caller, Common, Experiment, Job, Product, Session, is_default};
use crate::tasks::Order;
use crate::tasks::passages::Passages;
use crate::tasks::table::Columns;
use crate::{Progress, Result};

#[derive(Args, Serialize, Clone)]
#[command(next_help_heading = "Task")]
pub(crate) struct TaskSettings {
    /// The task's length, depth or number of digits [default: the task's own]
    #[arg(long)]
    pub length: Option<usize>,
    /// How many symbols, bracket types, words or chains it has [default: the task's own]
    #[arg(long)]
    pub symbols: Option<usize>,
    /// The order of the lines of `chains` [default: level]
    #[arg(long)]
    #[serde(skip_serializing_if = "Option::is_none")]
    order: Option<Order>,
    /// How many grammars `rhm` is trained on, each row having one of them [default: 1]
    #[arg(long, value_parser = count::<1, 1_000_000_000>)]
    #[serde(skip_serializing_if = "Option::is_none")]
    grammars: Option<usize>,
    /// The file that the task `text` is about
    #[arg(long, value_name = "FILE")]
    text: Option<TextFile>,
    /// The seed of all random draws
    #[arg(long, default_value_t = 0)]
    seed: u64,
}

impl TaskSettings {
    fn open(&mut self, kind: Kind) -> Result<Task> {
        let text = self.text.as_ref().map(|path| read_text(path)).transpose()?;
        let task = Task::new(kind, self.length, self.symbols, text.as_deref(), self.seed)?;
        let task = task.in_order(self.order)?.with_grammars(self.grammars)?;
        self.length = Some(task.length);
        self.symbols = Some(task.symbols);
        Ok(task)
    }
}

#[derive(Args)]
#[command(
    after_help = "Each sample is a line, except that a program of `chains` has lines of its own and a blank one after it.\n\n\
    Example:\n  chainprobe lab data stack --n 3"
)]
pub(crate) struct DataSettings {
    /// The task
    task: Kind,
    /// How many samples
    #[arg(long, default_value_t = 5, value_parser = count::<1, 10_000_000>)]
    n: usize,
    #[command(flatten)]
    of_task: TaskSettings,
}

impl DataSettings {
    /// Each as text, with its line's end.
    pub fn samples(mut self) -> Result<impl Iterator<Item = Result<String>>> {
        let task = self.of_task.open(self.task)?;
        let end = if self.task == Kind::Chains { "\n\n" } else { "\n" };
        Ok((0..self.n).map(move |index| {
            let ids = task.training(task.whole(), index)?.ids();
            Ok(task.vocabulary.text(&ids).replace(" \n ", "\n") + end)
        }))
    }
}

#[derive(Args, Serialize, Clone)]
#[command(after_help = "The passages depend on the model alone, not on --seed, and are cached.\n\n\
    Example:\n  chainprobe lab corpus --model smollm2-135m --n 64 --out sampled")]
pub(crate) struct CorpusSettings {
    /// How many passages
    #[arg(long, default_value_t = 1024, value_parser = count::<1, 100_000>)]
    pub n: usize,
    /// The model's tokens in each
    #[arg(long, default_value_t = 96, value_parser = count::<2, 4096>)]
    pub tokens: usize,
    #[command(flatten)]
    #[serde(flatten)]
    common: Common,
}

impl Experiment for CorpusSettings {
    fn prepare(mut self, caller: &Caller) -> Result<Job> {
        let session = Session::open(caller, &mut self.common)?;
        session.draft("lab-corpus", &self)?.sampling()?.unseeded()?.writing(&[corpus::FILE]).with_work(
            move |workspace| {
                let (outcome, text) = corpus::run(&session.subject(workspace)?, workspace.cache, self.n, self.tokens)?;
                Ok(Product::of(&outcome)?.with_files(vec![(corpus::FILE.into(), text.into_bytes())]))
            },
        )
    }
}

/// A plain text, or the passages of a table with a line for each.
fn read_text(path: &str) -> Result<String> {
    Ok(Passages::read(Path::new(path), &Columns::default())?.joined())
}

/// A checkpoint's weights, with its fingerprint.
struct Opened {
    net: Net,
    fingerprint: String,
    origin: Option<Origin>,
}

fn open(name: &str, progress: &Arc<dyn Progress>) -> Result<Opened> {
    let checkpoint = Checkpoint::open_with(name, progress.clone())?;
    let origin = origin(&checkpoint).ok().flatten();
    Ok(Opened { net: Net::load(&checkpoint)?, fingerprint: checkpoint.fingerprint()?, origin })
}

/// For every command that draws weights.
#[derive(Args, Serialize, Clone, Copy)]
#[command(next_help_heading = "Fresh weights")]
struct FreshSettings {
    /// Give a gpt2 an output head of its own, as a llama has
    #[arg(long)]
    #[serde(skip_serializing_if = "is_default")]
    untied: bool,
    /// Divide the fresh matrices that write to the stream by sqrt(2 * layers), as transformers does for GPT-2
    #[arg(long)]
    #[serde(skip_serializing_if = "is_default")]
    scaled_init: bool,
}

impl FreshSettings {
    fn draw(self, mut config: Value, tokenizer: &Arc<Tokenizer>, rate: Option<f64>, seed: u64) -> Result<Net> {
        if self.untied {
            untie(&mut config);
        }
        Net::fresh(config, tokenizer.clone(), Init { rate, is_scaled: self.scaled_init }, seed)
    }
}

/// The config of a model of `like`'s shape, for a task.
fn reshaped(like: &Net, task: &Task) -> Value {
    let mut config = like.config.clone();
    resize(&mut config, task.vocabulary.0.len(), task.context());
    config
}
