//! The settings of the lab's experiments, and what each comes to.

mod graft;
mod measure;
mod train;

use std::path::Path;
use std::rc::Rc;
use std::sync::Arc;

use clap::Args;
use serde::Serialize;

pub(crate) use graft::GraftSettings;
pub(crate) use measure::{InspectSettings, PruneSettings};
pub(crate) use train::TrainSettings;

use super::corpus;
use super::net::{Net, resize};
use super::tasks::{Kind, Task};
use crate::checkpoint::{Checkpoint, Prompting};
use crate::engine::{Device, Dtype};
use crate::experiments::setup::names::TextFile;
use crate::experiments::setup::values::count;
use crate::experiments::setup::{Caller, Common, Experiment, Host, Job, Product, Session, Used};
use crate::saved::ModelUsed;
use crate::tasks::Order;
use crate::tasks::table::Columns;
use crate::tasks::user::Passages;
use crate::{Progress, Result};

/// The model that a command of the lab's is about. Without an id, it is the one in the result's own folder.
struct Bench {
    id: Option<String>,
    layers: usize,
}

impl Bench {
    /// For a model that the result itself holds.
    fn making(net: &Net) -> Rc<Self> {
        Rc::new(Self { id: None, layers: net.architecture.layers })
    }
}

impl Host for Bench {
    fn name(&self) -> &str {
        "lab"
    }

    fn used(&self, folder: &Path) -> Used {
        let id = self.id.clone().unwrap_or_else(|| folder.display().to_string());
        Used {
            device: Device::Cpu,
            dtype: Dtype::F32,
            model: ModelUsed { id, revision: None, layers: self.layers, loops: None },
            adapter: None,
        }
    }
}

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
        let task = Task::new(kind, self.length, self.symbols, text.as_deref(), self.seed)?.in_order(self.order)?;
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
        let session = Session::open(caller, &mut self.common, Prompting::default())?;
        session.draft("lab-corpus", &self)?.unseeded()?.writing(&[corpus::FILE]).with_work(move |workspace| {
            let (outcome, text) = corpus::run(&session.subject(workspace)?, workspace.cache, self.n, self.tokens)?;
            Ok(Product::of(&outcome)?.with_files(vec![(corpus::FILE.into(), text.into_bytes())]))
        })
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
}

fn open(name: &str, progress: &Arc<dyn Progress>) -> Result<Opened> {
    let checkpoint = Checkpoint::open_with(name, progress.clone())?;
    Ok(Opened { net: Net::load(&checkpoint)?, fingerprint: checkpoint.fingerprint()? })
}

/// A fresh model of `like`'s shape, for a task.
fn reshaped(like: &Net, task: &Task, rate: Option<f64>, seed: u64) -> Result<Net> {
    let mut config = like.config.clone();
    resize(&mut config, task.vocabulary.0.len(), task.context());
    Net::fresh(config, task.tokenizer.clone(), rate, seed)
}
