//! `lab train`.

use std::path::Path;

use clap::Args;
use serde::Serialize;

use super::{Bench, TaskFlags, open, reshaped};
use crate::cli::flags::Output;
use crate::cli::job::{Job, Product};
use crate::cli::values::{count, not_negative, positive};
use crate::cli::{Context, Done};
use crate::error::require;
use crate::lab::graft::{self, Embeddings};
use crate::lab::net::{Family, Net, Part, Shape};
use crate::lab::tasks::Kind;
use crate::lab::train;
use crate::report::Saved;
use crate::{Error, Result, files};

/// The files of a checkpoint.
const FILES: [&str; 3] = ["config.json", "model.safetensors", "tokenizer.json"];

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
        let own = kind.shape();
        let (family, blocks) = (*self.family.get_or_insert(own.family), *self.blocks.get_or_insert(own.blocks));
        let (heads, width) = (*self.heads.get_or_insert(own.heads), *self.width.get_or_insert(own.width));
        let unit = if family == Family::Llama { 2 * heads } else { heads };
        require!(width % unit == 0, "--width {width} must be a multiple of {unit} for {heads} heads");
        let mlp = match family {
            _ if family == own.family => (width * own.mlp).div_ceil(own.width),
            Family::Llama => 2 * width,
            Family::Gpt2 => 4 * width,
        };
        Ok(Shape { family, blocks, heads, width, mlp: *self.mlp.get_or_insert(mlp), ..own })
    }
}

#[derive(Args, Serialize)]
#[command(
    after_help = "The checkpoint is written into the result's folder itself, so --model can name that folder.\n\n\
    Example:\n  chainprobe lab train set --steps 200 --out set-model"
)]
pub(super) struct Train {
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
    /// Draw each fresh matrix with deviation fan_in^(-RATE) [default: a deviation of 0.02; for chains, 0.5]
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
    /// Train on only this many words from the start of --text
    #[arg(long, value_parser = count::<1, 1_000_000_000>)]
    #[serde(skip_serializing_if = "Option::is_none")]
    words: Option<usize>,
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
    pub fn run(mut self, context: &Context) -> Result<Done> {
        let (mut task, settings) = (self.flags.open(self.task)?, self.settings());
        self.words.map_or(Ok(()), |words| task.keep_words(words))?;
        let (old, seed) = (self.from.as_ref().map(|name| open(name, context)).transpose()?, self.flags.seed);
        let is_same = old.as_ref().map_or(Ok(true), |(old, _)| task.is_read_by(&old.tokenizer))?;
        let mut net = match &old {
            None => {
                let config = self.shape.resolve(self.task)?.config(task.vocabulary.0.len(), task.context());
                Net::fresh(config, task.tokenizer.clone(), self.init_rate, seed)?
            }
            Some((old, _)) => {
                let embeddings = if is_same { Embeddings::Keep } else { self.embeddings };
                graft::transfer(old, reshaped(old, &task, self.init_rate, seed)?, embeddings)
            }
        };
        let bench = Bench { context, id: None, layers: net.architecture.layers };
        let fingerprint = old.as_ref().map(|(_, fingerprint)| fingerprint);
        let mut job =
            Job::new(&bench, "lab-train", &self)?.depends("text", &task.text_digest)?.depends("from", &fingerprint)?;
        if self.task == Kind::Chains {
            job = job.depends("curriculum", &task.curriculum().stages)?;
        }
        let has_checkpoints = |saved: &Saved, folder: &Path| {
            self.periodic_files(&saved.run.digest).iter().all(|name| saved.run.is_intact(folder, name))
        };
        job.writing(&FILES).whole_if(has_checkpoints).compute(|folder| {
            let files = |net: &Net, step: usize| net.files(Some(task.origin(&folder.digest, step)));
            let save = |net: &Net, step: usize| {
                let path = train::periodic(&folder.path, &folder.digest, step);
                for (name, bytes) in files(net, step)? {
                    files::write_whole(&path.join(name), &bytes).map_err(|e| Error::writing(&path, e))?;
                }
                Ok(path.display().to_string())
            };
            let outcome = train::run(&mut net, &task, &settings, (&*context.terminal, &folder.journal), &save)?;
            let parent_digest = old.as_ref().map(|(old, _)| files::digest(old.safetensors()));
            let (text_digest, new_vocabulary) = (task.text_digest.clone(), old.as_ref().map(|_| !is_same));
            let outcome = train::Outcome { parent_digest, text_digest, new_vocabulary, ..outcome };
            Ok(Product::of(&outcome)?
                .with_files(files(&net, self.steps)?)
                .with_written(self.periodic_files(&folder.digest)))
        })
    }

    /// The files of the checkpoints of `--save-every`, within the result's folder.
    fn periodic_files(&self, digest: &str) -> Vec<String> {
        let steps = self.save_every.into_iter().flat_map(|every| (every..=self.steps).step_by(every));
        let folders = steps.map(|step| train::periodic(Path::new(""), digest, step));
        folders.flat_map(|folder| FILES.map(|name| format!("{}/{name}", folder.display()))).collect()
    }

    fn settings(&mut self) -> train::Settings {
        let (batch, lr, decay) = self.task.optimizer();
        self.init_rate = self.init_rate.or((self.task == Kind::Chains).then_some(0.5));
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
