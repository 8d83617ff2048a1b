//! The command `lab train`: its settings, its job and its headline numbers.

use crate::experiments::prelude::*;
use std::path::Path;

use super::{Outcome, Protocol, Test, page, periodic, run};
use crate::error::{Message, message, require, set_to, setting};
use crate::experiments::lab::device::{Bench, DeviceSettings, fallbacks};
use crate::experiments::lab::graft::{self, Embeddings};
use crate::experiments::lab::net::{DEVIATION, Family, Net, Part, Shape};
use crate::experiments::lab::pace::{Pace, Schedule};
use crate::experiments::lab::settings::{FreshSettings, TaskSettings, open, reshaped};
use crate::experiments::lab::tasks::{Kind, Origin, Task};
use crate::experiments::setup::{Output, SubJobs};
use crate::settings::{CheckpointName, choices};
use crate::{Error, files};

/// The files of a checkpoint.
const FILES: [&str; 3] = ["config.json", "model.safetensors", "tokenizer.json"];
const CHAINS_INIT_RATE: f64 = 0.5;
const VALIDATE_EVERY: usize = 100;
/// The longest default warm-up with `--patience`, where `--steps` is only a limit and may be very large.
const PATIENT_WARMUP: usize = 500;

choices!(Embeddings, Schedule);

settings! {
    /// Train every weight of a small model, and save a Hugging Face checkpoint
    #[help("The checkpoint is written into the result's folder itself, so --model can name that folder.\n\n\
        Example:\n  chainprobe lab train set --steps 200 --out set-model")]
    pub struct Settings {
        /// The task to train on
        #[rules(positional)]
        pub task: Kind = Kind::Chains,
        /// Start from this checkpoint
        #[rules(excludes(&["family", "blocks", "heads", "width", "mlp", "loops"]))]
        pub from: Option<CheckpointName>,
        /// What to do with the embeddings of the `--from` checkpoint, if its vocabulary is not the task's
        #[rules(needs(&["from"]))]
        pub embeddings: Embeddings = Embeddings::Mean,
        /// Parts of the model to freeze, comma-separated
        #[rules(commas)]
        pub freeze: Vec<Part>,
        /// Initialise each new matrix with a standard deviation of fan_in ** -rate, where rate is this number
        #[rules(not_negative, usually(format_args!("a deviation of {DEVIATION}; for chains, {CHAINS_INIT_RATE}")))]
        pub init_rate: Option<f64>,
        /// Training steps of AdamW. With `--patience`, the maximum number
        #[rules(within(1, 1_000_000))]
        pub steps: usize = 10_000,
        /// The batch size: newly generated samples in each step
        #[rules(within(1, 100_000), usually("the task's own"))]
        pub batch: Option<usize>,
        /// The peak learning rate
        #[rules(positive, usually("the task's own"))]
        pub lr: Option<f64>,
        /// Warm-up steps, over which the learning rate rises linearly
        #[rules(usually(format_args!("a twentieth of the steps, and with patience at most {PATIENT_WARMUP}")))]
        pub warmup: Option<usize>,
        /// The learning rate schedule after the warm-up
        #[rules(stored_only_if_given)]
        pub schedule: Schedule,
        /// The dropout rate of the embeddings, the attention weights and each sublayer's output
        #[rules(stored_only_if_given, chance)]
        pub dropout: f64,
        /// In a looped model, train each step with a random number of passes, from this number to all of them
        #[rules(stored_only_if_given, within(1, 256), usually("always all"))]
        pub min_loops: Option<usize>,
        /// Early stopping: stop after this many validations in a row (at the last curriculum stage) gain no accuracy
        #[rules(stored_only_if_given, within(1, 1_000_000))]
        pub patience: Option<usize>,
        /// Steps between validations. Their accuracy, not the training accuracy, then advances the curriculum
        #[rules(stored_only_if_given, within(1, 1_000_000),
            usually(format_args!("none, or {VALIDATE_EVERY} with dropout, patience or {}", setting("min_loops"))))]
        pub validate_every: Option<usize>,
        /// AdamW's weight decay, on every weight
        #[rules(not_negative, usually("the task's own"))]
        pub weight_decay: Option<f64>,
        /// Skip the curriculum of easier stages, and train on the full task from the start
        pub no_curriculum: bool,
        /// Train on only this many words from the start of `--text`
        #[rules(stored_only_if_given, within(1, 1_000_000_000))]
        pub words: Option<usize>,
        /// Steps between evaluations on the test samples
        #[rules(within(1, 1_000_000), usually("a twentieth of the steps"))]
        pub test_every: Option<usize>,
        /// Samples in each test and validation
        #[rules(within(1, 100_000))]
        pub n: usize = 500,
        /// Also save a checkpoint at this interval, in steps
        #[rules(within(1, 1_000_000))]
        pub save_every: Option<usize>,
        /// CPU threads
        #[rules(within(1, 1024), usually("all"))]
        pub threads: Option<usize>,
        pub shape: ShapeSettings,
        pub fresh: FreshSettings,
        pub on: DeviceSettings,
        pub of_task: TaskSettings,
        pub output: Output,
    }
}

impl Experiment for Settings {
    const KIND: &'static str = "lab-train";
    const TITLE: &'static str = "Training from scratch";
    type Outcome = Outcome;
    type Verdict = ();

    fn prepare(mut self, caller: &Caller) -> Result<Job> {
        let progress = &caller.progress;
        let options = self.on.open(caller)?;
        let mut task = self.of_task.open(self.task, self.on.memory, &**progress)?;
        let settings = self.protocol();
        if let Some(words) = self.words {
            task.keep_words(words)?;
        }
        let seed = self.of_task.seed;
        let parent = self.from.as_ref().map(|name| open(name, progress)).transpose()?;
        if let Some((name, parent)) = self.from.as_ref().zip(parent.as_ref()) {
            task.require_unseen_by(name, parent.origin.as_ref())?;
            self.change_of_grammar(&task, parent.origin.as_ref()).iter().for_each(|note| progress.tell(note));
        }
        let keeps_vocabulary = parent.as_ref().map_or(Ok(true), |parent| task.is_read_by(&parent.net.tokenizer))?;
        let mut net = match &parent {
            None => {
                let config = self.shape.resolve(self.task)?.config(task.vocabulary.0.len(), task.context());
                self.fresh.draw(config, &task.tokenizer, self.init_rate, seed)?
            }
            Some(parent) => {
                let embeddings = if keeps_vocabulary { Embeddings::Keep } else { self.embeddings };
                let fresh = self.fresh.draw(reshaped(&parent.net, &task), &task.tokenizer, self.init_rate, seed)?;
                graft::transfer(&parent.net, fresh, embeddings)
            }
        };

        if let Some(least) = self.min_loops {
            let most = net.architecture.passes();
            require!(
                net.architecture.runs_in_passes(),
                "{} is for a looped model: a fresh one with {}, or {} such a one",
                setting("min_loops"),
                setting("loops"),
                setting("from")
            );
            require!(least <= most, "{} is more than the model's {most} loops", set_to("min_loops", least));
        }

        let job = Bench::making(&net, options.device).job(&self)?.depends("text", &task.text_digest)?;
        let job = job.noting(fallbacks(&options, [&*net.architecture])?);
        let mut job = job.depends("from", &parent.as_ref().map(|parent| &parent.fingerprint))?;
        if self.task == Kind::Chains {
            job = job.marked("curriculum", &task.curriculum().stages)?;
        }
        let checked = self.clone();
        let has_checkpoints = move |saved: &Saved, folder: &Path, _: &dyn SubJobs| {
            let steps = saved.fields.get("log").and_then(|log| log.as_array()).map_or(checked.steps, Vec::len);
            checked.periodic_files(&saved.run.digest, steps).iter().all(|name| saved.run.is_intact(folder, name))
        };
        let progress = progress.clone();
        job.writing(&FILES).whole_if(has_checkpoints).with_work(move |workspace| {
            let files = |net: &Net, step: usize| net.files(Some(task.origin(workspace.digest, step)));
            let save = |net: &Net, step: usize| {
                let path = periodic(workspace.folder, workspace.digest, step);
                for (name, bytes) in files(net, step)? {
                    files::write_whole(&path.join(name), &bytes).map_err(|e| Error::writing(&path, e))?;
                }
                Ok(path.display().to_string())
            };
            let outcome = Outcome {
                parent_digest: parent.as_ref().map(|parent| files::digest(parent.net.safetensors())),
                text_digest: task.text_digest.clone(),
                new_vocabulary: parent.as_ref().map(|_| !keeps_vocabulary),
                ..run(&mut net, &task, &settings, &options, (&*progress, workspace.journal), &save)?
            };
            let product = Product::of(&outcome)?.with_files(files(&net, outcome.steps())?);
            Ok(product.with_written(self.periodic_files(workspace.digest, outcome.steps())))
        })
    }

    fn cost(&self, _: &Workload) -> Cost {
        let Protocol { pace, batch, test_samples, .. } = self.clone().protocol();
        let validations = pace.validate_every.map_or(0, |every| pace.steps / every);
        Cost::LabSamples { samples: pace.steps * batch + (6 + validations / 3) * test_samples, steps: pace.steps }
    }

    fn judge(&self, _: &Saved, _: &Outcome) {}

    fn headlines(outcome: &Outcome, _: &()) -> Vec<Headline> {
        let last: Vec<&Test> = outcome.tests.iter().filter(|test| test.step == outcome.steps()).collect();
        let Some((Test { score, condition, .. }, others)) = last.split_first() else { return Vec::new() };
        let remark = (!others.is_empty()).then(|| format!("on {condition}"));
        let of_first = [("loss", score.loss), ("token accuracy", score.token_accuracy)]
            .map(|(name, value)| Headline::new(name, value).remarking(remark.as_ref()));
        let of_others = others
            .iter()
            .map(|test| Headline::new(&format!("token accuracy on {}", test.condition), test.score.token_accuracy));
        of_first.into_iter().chain(of_others).collect()
    }

    fn page(&self, saved: &Saved, outcome: &Outcome, _: &()) -> Page {
        page::page(self, saved, outcome)
    }
}

impl Settings {
    /// A note, if `rhm` may not go on with the grammars and the withheld phrases that its `parent` was trained with.
    fn change_of_grammar(&self, task: &Task, parent: Option<&Origin>) -> Option<Message> {
        let [from, seed, withhold] = ["from", "seed", "withhold"].map(setting);
        let Some(parent) = parent else {
            let unknown = message!("Note: {from} records no task, so it may have seen the phrases of {withhold}.");
            return self.of_task.withhold.then_some(unknown);
        };
        if !task.has_grammars_of(parent)? {
            return Some(message!("Note: the grammar is not that of {from}. It follows {seed} and the task's sizes."));
        }
        let stops_withholding = parent.withhold && !self.of_task.withhold;
        stops_withholding
            .then(|| message!("Note: without {withhold}, this trains on the phrases that {from} withheld."))
    }

    /// The files of the checkpoints of `--save-every`, within the result's folder.
    fn periodic_files(&self, digest: &str, last_step: usize) -> Vec<String> {
        let steps = self.save_every.into_iter().flat_map(|every| (every..=last_step).step_by(every));
        let folders = steps.map(|step| periodic(Path::new(""), digest, step));
        folders.flat_map(|folder| FILES.map(|name| format!("{}/{name}", folder.display()))).collect()
    }

    /// Fills in the defaults, and returns the resulting training protocol.
    pub(crate) fn protocol(&mut self) -> Protocol {
        let (batch, lr, decay) = self.task.optimizer();
        if self.task == Kind::Chains {
            self.init_rate.get_or_insert(CHAINS_INIT_RATE);
        }
        // With dropout or fewer loops, the training accuracy is not the full model's, so validations are needed.
        if self.dropout > 0.0 || self.min_loops.is_some() || self.patience.is_some() {
            self.validate_every.get_or_insert(VALIDATE_EVERY);
        }
        let longest_warmup = if self.patience.is_some() { PATIENT_WARMUP } else { usize::MAX };
        let pace = Pace {
            steps: self.steps,
            lr: *self.lr.get_or_insert(lr),
            warmup: *self.warmup.get_or_insert(longest_warmup.min(self.steps / 20)),
            schedule: self.schedule,
            validate_every: self.validate_every,
            patience: self.patience,
        };
        Protocol {
            pace,
            batch: *self.batch.get_or_insert(batch),
            dropout: self.dropout,
            min_loops: self.min_loops,
            seed: self.of_task.seed,
            weight_decay: *self.weight_decay.get_or_insert(decay),
            curriculum: !self.no_curriculum,
            freeze: self.freeze.clone(),
            test_every: *self.test_every.get_or_insert(self.steps.div_ceil(20)),
            test_samples: self.n,
            save_every: self.save_every,
        }
    }
}

settings! {
    /// The shape of a model that is trained from scratch.
    pub struct ShapeSettings in "A fresh model" {
        /// The architecture. This and the four sizes below have defaults that depend on the task
        pub family: Option<Family>,
        /// The number of transformer blocks
        #[rules(within(1, 256))]
        pub blocks: Option<usize>,
        /// The number of attention heads in each block
        #[rules(within(1, 256))]
        pub heads: Option<usize>,
        /// The width of the residual stream (hidden size)
        #[rules(within(2, 8192))]
        pub width: Option<usize>,
        /// The hidden width of each MLP
        #[rules(within(1, 65536))]
        pub mlp: Option<usize>,
        /// Make a looped model, which runs all its blocks this many times
        #[rules(stored_only_if_given, within(1, 256))]
        pub loops: Option<usize>,
    }
}

impl ShapeSettings {
    pub(crate) fn resolve(&mut self, kind: Kind) -> Result<Shape> {
        let own = kind.shape();
        let family = *self.family.get_or_insert(own.family);
        let blocks = *self.blocks.get_or_insert(own.blocks);
        let heads = *self.heads.get_or_insert(own.heads);
        let width = *self.width.get_or_insert(own.width);
        let unit = if family == Family::Llama { 2 * heads } else { heads };
        require!(
            width.is_multiple_of(unit),
            "{} must be a multiple of {unit} for {heads} heads",
            set_to("width", width)
        );
        let layers = blocks * self.loops.unwrap_or(1);
        require!(
            layers <= 1024,
            "{} and {} make {layers} layers, and the limit is 1024",
            setting("blocks"),
            setting("loops")
        );
        let mlp = match family {
            _ if family == own.family => (width * own.mlp).div_ceil(own.width),
            Family::Llama => 2 * width,
            Family::Gpt2 => 4 * width,
        };
        Ok(Shape { family, blocks, heads, width, mlp: *self.mlp.get_or_insert(mlp), passes: self.loops, ..own })
    }
}
