//! `lab`: small models trained from scratch.

mod graft;
mod measure;
mod train;

use std::path::Path;

use clap::{Args, Subcommand};
use serde::Serialize;

use crate::Result;
use crate::checkpoint::{Checkpoint, Prompting};
use crate::cli::flags::Common;
use crate::cli::job::{Host, Product, Used};
use crate::cli::session::Session;
use crate::cli::terminal::print;
use crate::cli::values::count;
use crate::cli::{Context, Done};
use crate::engine::{Device, Dtype};
use crate::lab::corpus;
use crate::lab::net::{Net, resize};
use crate::lab::tasks::{Kind, Task};
use crate::report::ModelUsed;
use crate::tasks::Order;
use crate::tasks::table::Columns;
use crate::tasks::user::Passages;

#[derive(Args)]
#[command(after_help = "Example:\n  chainprobe lab train set")]
pub(in crate::cli) struct Lab {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Print samples of a task
    Data(Data),
    /// Train every weight of a small model, and save a Hugging Face checkpoint
    Train(Box<train::Train>),
    /// Build a model from the parts of others
    Graft(graft::Graft),
    /// Statistics of any model's matrices, and of a lab model's attention
    Inspect(measure::Inspect),
    /// Find the heads that a model's task needs, and test them in a descendant
    Prune(measure::Prune),
    /// Sample passages from a pretrained model, as a stand-in for a corpus
    Corpus(Corpus),
}

impl Lab {
    pub fn run(self, context: &Context) -> Result<Option<Done>> {
        match self.command {
            Command::Data(flags) => flags.run().map(|()| None),
            Command::Train(flags) => flags.run(context).map(Some),
            Command::Graft(flags) => flags.run(context).map(Some),
            Command::Inspect(flags) => flags.run(context).map(Some),
            Command::Prune(flags) => flags.run(context).map(Some),
            Command::Corpus(flags) => flags.run(context).map(Some),
        }
    }
}

/// The model that a command of the lab's is about. Without an id, it is the one in the result's own folder.
struct Bench<'a> {
    context: &'a Context,
    id: Option<String>,
    layers: usize,
}

impl Host for Bench<'_> {
    fn context(&self) -> &Context {
        self.context
    }

    fn name(&self) -> &str {
        "lab"
    }

    fn used(&self, folder: &Path) -> Used {
        let id = self.id.clone().unwrap_or_else(|| folder.display().to_string());
        Used {
            device: Device::Cpu,
            dtype: Dtype::F32,
            model: ModelUsed { id, revision: None, layers: self.layers },
            adapter: None,
        }
    }
}

#[derive(Args, Serialize)]
#[command(next_help_heading = "Task")]
struct TaskFlags {
    /// The task's length, depth or number of digits [default: the task's own]
    #[arg(long)]
    length: Option<usize>,
    /// How many symbols, bracket types, words or chains it has [default: the task's own]
    #[arg(long)]
    symbols: Option<usize>,
    /// The order of the lines of `chains` [default: level]
    #[arg(long)]
    #[serde(skip_serializing_if = "Option::is_none")]
    order: Option<Order>,
    /// The file that the task `text` is about
    #[arg(long, value_name = "FILE")]
    text: Option<String>,
    /// The seed of all random draws
    #[arg(long, default_value_t = 0)]
    seed: u64,
}

impl TaskFlags {
    fn open(&mut self, kind: Kind) -> Result<Task> {
        let text = self.text.as_ref().map(|path| read_text(path)).transpose()?;
        let task = Task::new(kind, self.length, self.symbols, text.as_deref(), self.seed)?.in_order(self.order)?;
        (self.length, self.symbols) = (Some(task.length), Some(task.symbols));
        Ok(task)
    }
}

#[derive(Args)]
#[command(
    after_help = "Each sample is a line, except that a program of `chains` has lines of its own and a blank one after it.\n\n\
    Example:\n  chainprobe lab data stack --n 3"
)]
struct Data {
    /// The task
    task: Kind,
    /// How many samples
    #[arg(long, default_value_t = 5, value_parser = count::<1, 10_000_000>)]
    n: usize,
    #[command(flatten)]
    flags: TaskFlags,
}

impl Data {
    fn run(mut self) -> Result<()> {
        let (task, end) = (self.flags.open(self.task)?, if self.task == Kind::Chains { "\n\n" } else { "\n" });
        (0..self.n).try_for_each(|index| {
            print(task.vocabulary.text(&task.training(task.whole(), index)?.ids()).replace(" \n ", "\n") + end)
        })
    }
}

#[derive(Args, Serialize)]
#[command(after_help = "The passages depend on the model alone, not on --seed, and are cached.\n\n\
    Example:\n  chainprobe lab corpus --model smollm2-135m --n 64 --out sampled")]
struct Corpus {
    /// How many passages
    #[arg(long, default_value_t = 1024, value_parser = count::<1, 100_000>)]
    n: usize,
    /// The model's tokens in each
    #[arg(long, default_value_t = 96, value_parser = count::<2, 4096>)]
    tokens: usize,
    #[command(flatten)]
    #[serde(flatten)]
    common: Common,
}

impl Corpus {
    fn run(mut self, context: &Context) -> Result<Done> {
        let session = Session::open(context, &mut self.common, Prompting::default())?;
        session.job("lab-corpus", &self)?.unseeded()?.writing(&[corpus::FILE]).run(|subject, _| {
            let (outcome, text) = corpus::run(subject, &session.cache(), self.n, self.tokens)?;
            Ok(Product::of(&outcome)?.with_files(vec![(corpus::FILE.into(), text.into_bytes())]))
        })
    }
}

/// A plain text, or the passages of a table with a line for each.
fn read_text(path: &str) -> Result<String> {
    Ok(Passages::read(Path::new(path), &Columns::default())?.joined())
}

fn open(name: &str, context: &Context) -> Result<(Net, String)> {
    let checkpoint = Checkpoint::open_with(name, context.terminal.clone())?;
    Ok((Net::load(&checkpoint)?, checkpoint.fingerprint()?))
}

/// A fresh model of `like`'s shape, for a task.
fn reshaped(like: &Net, task: &Task, rate: Option<f64>, seed: u64) -> Result<Net> {
    let mut config = like.config.clone();
    resize(&mut config, task.vocabulary.0.len(), task.context());
    Net::fresh(config, task.tokenizer.clone(), rate, seed)
}
