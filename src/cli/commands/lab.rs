//! `lab`: small models trained from scratch.

use std::path::Path;

use clap::{Args, Subcommand};
use serde::Serialize;

use crate::checkpoint::Checkpoint;
use crate::cli::flags::Output;
use crate::cli::job::{Host, Job, Product, Used};
use crate::cli::terminal::print;
use crate::cli::values::{count, not_negative, positive};
use crate::cli::{Context, Done};
use crate::engine::{Device, Dtype};
use crate::error::{input, require};
use crate::lab::graft::{self, Embeddings};
use crate::lab::net::{Family, Net, Part, Shape, resize};
use crate::lab::tasks::{Kind, Task};
use crate::lab::{inspect, train};
use crate::report::ModelUsed;
use crate::{Error, Result, files};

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
    Train(Box<Train>),
    /// Build a model from the parts of others
    Graft(Graft),
    /// Statistics of any models' matrices, by block
    Inspect(Inspect),
}

impl Lab {
    pub fn run(self, context: &Context) -> Result<Option<Done>> {
        match self.command {
            Command::Data(flags) => flags.run().map(|()| None),
            Command::Train(flags) => flags.run(context).map(Some),
            Command::Graft(flags) => flags.run(context).map(Some),
            Command::Inspect(flags) => flags.run(context).map(Some),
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
    /// The file that the task `text` is about
    #[arg(long, value_name = "FILE")]
    text: Option<String>,
    /// The seed of all random draws
    #[arg(long, default_value_t = 0)]
    seed: u64,
}

impl TaskFlags {
    /// The task, and the digest of its text.
    fn open(&mut self, kind: Kind) -> Result<(Task, Option<String>)> {
        let text = self.text.as_ref().map(|path| files::read_text(Path::new(path))).transpose()?;
        let task = Task::new(kind, self.length, self.symbols, text.as_deref(), self.seed)?;
        (self.length, self.symbols) = (Some(task.length), Some(task.symbols));
        Ok((task, text.map(files::digest)))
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
        let (task, end) = (self.flags.open(self.task)?.0, if self.task == Kind::Chains { "\n\n" } else { "\n" });
        (0..self.n).try_for_each(|index| {
            print(task.vocabulary.text(&task.training(task.length, index)?.ids()).replace(" \n ", "\n") + end)
        })
    }
}

#[derive(Args, Serialize)]
#[command(next_help_heading = "A fresh model")]
struct ShapeFlags {
    /// Its architecture [default: the task's own, as for the four sizes]
    #[arg(long)]
    family: Option<Family>,
    /// Its blocks
    #[arg(long, value_parser = count::<1, 256>)]
    blocks: Option<usize>,
    /// The heads in each
    #[arg(long, value_parser = count::<1, 256>)]
    heads: Option<usize>,
    /// The width of its stream
    #[arg(long, value_parser = count::<2, 8192>)]
    width: Option<usize>,
    /// The width of its MLPs
    #[arg(long, value_parser = count::<1, 65536>)]
    mlp: Option<usize>,
}

impl ShapeFlags {
    fn resolve(&mut self, kind: Kind) -> Result<Shape> {
        let (family, blocks, heads, width) = match kind {
            Kind::Multiplication => (Family::Gpt2, 4, 8, 512),
            Kind::Rhm => (Family::Llama, 6, 8, 512),
            Kind::Chains => (Family::Llama, 6, 2, 64),
            Kind::Text => (Family::Llama, 4, 4, 128),
            _ => (Family::Gpt2, 2, 4, 16),
        };
        let (family, blocks) = (*self.family.get_or_insert(family), *self.blocks.get_or_insert(blocks));
        let (heads, width) = (*self.heads.get_or_insert(heads), *self.width.get_or_insert(width));
        let unit = if family == Family::Llama { 2 * heads } else { heads };
        require!(width % unit == 0, "--width {width} must be a multiple of {unit} for {heads} heads");
        Ok(Shape {
            family,
            blocks,
            heads,
            width,
            mlp: *self.mlp.get_or_insert(width * if family == Family::Llama { 2 } else { 4 }),
        })
    }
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

#[derive(Args, Serialize)]
#[command(
    after_help = "The checkpoint is written into the result's folder itself, so --model can name that folder.\n\n\
    Example:\n  chainprobe lab train set --steps 200 --out set-model"
)]
struct Train {
    /// The task
    task: Kind,
    /// Start from this checkpoint
    #[arg(long, value_name = "DIR", conflicts_with = "ShapeFlags")]
    from: Option<String>,
    /// What becomes of its embeddings, if its vocabulary is not the task's
    #[arg(long, default_value = "mean", requires = "from")]
    embeddings: Embeddings,
    /// Parts that are not trained, with commas
    #[arg(long, value_delimiter = ',')]
    freeze: Vec<Part>,
    /// Draw each fresh matrix with deviation fan_in^(-RATE) [default: a deviation of 0.02]
    #[arg(long, value_name = "RATE", value_parser = not_negative)]
    init_rate: Option<f64>,
    /// Steps of AdamW
    #[arg(long, default_value_t = 10_000, value_parser = count::<1, 1_000_000>)]
    steps: usize,
    /// Fresh samples in a step [default: the task's own]
    #[arg(long, value_parser = count::<1, 100_000>)]
    batch: Option<usize>,
    /// The peak learning rate [default: the task's own]
    #[arg(long, value_parser = positive)]
    lr: Option<f64>,
    /// Steps over which the rate rises, before it falls along a cosine [default: a twentieth of --steps]
    #[arg(long)]
    warmup: Option<usize>,
    /// AdamW's decay, on every weight [default: the task's own]
    #[arg(long, value_parser = not_negative)]
    weight_decay: Option<f64>,
    /// Train at the full length from the start
    #[arg(long)]
    no_curriculum: bool,
    /// Steps between tests [default: a twentieth of --steps]
    #[arg(long, value_parser = count::<1, 1_000_000>)]
    test_every: Option<usize>,
    /// Samples in each test
    #[arg(long, default_value_t = 500, value_parser = count::<1, 100_000>)]
    n: usize,
    /// Also save a checkpoint after every this many steps
    #[arg(long, value_name = "STEPS", value_parser = count::<1, 1_000_000>)]
    save_every: Option<usize>,
    /// CPU threads [default: all]
    #[arg(long, value_parser = count::<1, 1024>)]
    threads: Option<usize>,
    #[command(flatten)]
    #[serde(flatten)]
    shape: ShapeFlags,
    #[command(flatten)]
    #[serde(flatten)]
    flags: TaskFlags,
    #[command(flatten)]
    #[serde(flatten)]
    output: Output,
}

impl Train {
    fn run(mut self, context: &Context) -> Result<Done> {
        let ((task, text), settings) = (self.flags.open(self.task)?, self.settings());
        let (old, seed) = (self.from.as_ref().map(|name| open(name, context)).transpose()?, self.flags.seed);
        let mut net = match &old {
            None => Net::fresh(
                self.shape.resolve(self.task)?.config(task.vocabulary.0.len(), task.context()),
                task.tokenizer.clone(),
                self.init_rate,
                seed,
            )?,
            Some((old, _)) => {
                let is_same = old.tokenizer.to_json()? == task.tokenizer.to_json()?;
                graft::transfer(
                    old,
                    reshaped(old, &task, self.init_rate, seed)?,
                    if is_same { Embeddings::Keep } else { self.embeddings },
                )
            }
        };
        let bench = Bench { context, id: None, layers: net.architecture.layers };
        let job = Job::new(&bench, "lab-train", &self)?
            .depends("text", &text)?
            .depends("from", &old.map(|(_, fingerprint)| fingerprint))?;
        job.writing(&["config.json", "model.safetensors", "tokenizer.json"]).compute(|folder| {
            let save = |net: &Net, step: usize| {
                let path = folder.path.join(format!("steps-{}/{step:07}", &folder.digest[..10]));
                for (name, bytes) in net.files()? {
                    files::write_whole(&path.join(name), &bytes).map_err(|e| Error::writing(&path, e))?;
                }
                Ok(path.display().to_string())
            };
            let outcome = train::run(&mut net, &task, &settings, (&*context.terminal, &folder.journal), &save)?;
            Ok(Product::of(&outcome)?.with_files(net.files()?))
        })
    }

    fn settings(&mut self) -> train::Settings {
        let (batch, lr, decay) = match self.task {
            Kind::Haystack | Kind::Addition | Kind::ReversedAddition | Kind::Multiplication | Kind::Sorting => {
                (1000, 1e-3, 1e-3)
            }
            Kind::Identity | Kind::Set | Kind::Stack => (256, 5e-4, 0.01),
            Kind::Chains => (32, 2e-3, 0.01),
            _ => (32, 5e-4, 0.01),
        };
        train::Settings {
            steps: self.steps,
            batch: *self.batch.get_or_insert(batch),
            lr: *self.lr.get_or_insert(lr),
            warmup: *self.warmup.get_or_insert(self.steps / 20),
            weight_decay: *self.weight_decay.get_or_insert(decay),
            curriculum: !self.no_curriculum,
            freeze: self.freeze.clone(),
            test_every: *self.test_every.get_or_insert(self.steps.div_ceil(20)),
            test_samples: self.n,
            save_every: self.save_every,
        }
    }
}

#[derive(Args, Serialize)]
#[command(after_help = "Each part comes from a checkpoint, or is `random`. Norms are always fresh.\n\n\
    Example:\n  chainprobe lab graft --attention set-model --task haystack --out grafted")]
struct Graft {
    /// The donor of the attention's weights and biases
    #[arg(long, value_name = "DIR", default_value = "random")]
    attention: String,
    /// The donor of the MLPs' weights and biases
    #[arg(long, value_name = "DIR", default_value = "random")]
    mlp: String,
    /// The donor of the embeddings and the output head, and so of the vocabulary
    #[arg(long, value_name = "DIR", default_value = "random")]
    embeddings: String,
    /// The task whose vocabulary random embeddings are for [default: the first donor's vocabulary]
    #[arg(long)]
    task: Option<Kind>,
    /// Add Gaussian noise of this deviation to the copied weights
    #[arg(long, value_name = "SIGMA", default_value_t = 0.0, value_parser = not_negative)]
    noise: f64,
    /// Shuffle the entries of each copied tensor
    #[arg(long)]
    shuffle: bool,
    #[command(flatten)]
    #[serde(flatten)]
    flags: TaskFlags,
    #[command(flatten)]
    #[serde(flatten)]
    output: Output,
}

impl Graft {
    fn run(mut self, context: &Context) -> Result<Done> {
        require!(
            self.task.is_none() || self.embeddings == "random",
            "--task is for random embeddings; those of a donor bring their vocabulary"
        );
        let (task, text) = self.task.map(|kind| self.flags.open(kind)).transpose()?.unzip();
        let named = [(Part::Attention, &self.attention), (Part::Mlp, &self.mlp), (Part::Embeddings, &self.embeddings)];
        let opened = named
            .into_iter()
            .filter(|(_, name)| *name != "random")
            .map(|(part, name)| Ok((part, name.as_str(), open(name, context)?)));
        let opened = opened.collect::<Result<Vec<_>>>()?;
        let donors: Vec<(Part, &str, &Net)> = opened.iter().map(|(part, name, (net, _))| (*part, *name, net)).collect();
        let (first, seed) = (
            donors.first().ok_or_else(|| input!("a graft needs a donor: --attention, --mlp or --embeddings"))?.2,
            self.flags.seed,
        );
        let words = donors.iter().find(|(part, ..)| *part == Part::Embeddings).map_or(first, |donor| donor.2);
        let mut net = match &task {
            Some(task) => reshaped(first, task, None, seed)?,
            None => {
                let mut config = first.config.clone();
                resize(&mut config, words.architecture.vocabulary, words.architecture.context);
                Net::fresh(config, words.tokenizer.clone(), None, seed)?
            }
        };
        let outcome = graft::graft(&mut net, &donors, self.noise, self.shuffle, seed)?;
        let bench = Bench { context, id: None, layers: net.architecture.layers };
        let fingerprints: Vec<&String> = opened.iter().map(|(.., (_, fingerprint))| fingerprint).collect();
        let job = Job::new(&bench, "lab-graft", &self)?.depends("text", &text)?.depends("donors", &fingerprints)?;
        job.compute(|_| Ok(Product::of(&outcome)?.with_files(net.files()?)))
    }
}

#[derive(Args, Serialize)]
#[command(
    after_help = "To follow a model over training, give the checkpoints of `lab train --save-every` in order.\n\n\
    Example:\n  chainprobe lab inspect set-model grafted"
)]
struct Inspect {
    /// Folders, aliases or hub ids
    #[arg(value_name = "DIR", required = true)]
    models: Vec<String>,
    #[command(flatten)]
    #[serde(flatten)]
    output: Output,
}

impl Inspect {
    fn run(self, context: &Context) -> Result<Done> {
        let checkpoints = self
            .models
            .iter()
            .map(|name| Checkpoint::open_with(name, context.terminal.clone()))
            .collect::<Result<Vec<_>>>()?;
        let fingerprints = checkpoints.iter().map(Checkpoint::fingerprint).collect::<Result<Vec<_>>>()?;
        let bench =
            Bench { context, id: Some(checkpoints[0].id().into()), layers: checkpoints[0].architecture().layers };
        Job::new(&bench, "lab-inspect", &self)?.depends("fingerprints", &fingerprints)?.compute(|_| {
            let models = checkpoints.iter().map(|checkpoint| inspect::run(checkpoint, &*context.terminal));
            Product::of(&inspect::Outcome { models: models.collect::<Result<_>>()? })
        })
    }
}
