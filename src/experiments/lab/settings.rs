//! The settings that the lab's experiments share, and `lab data`, which only prints.

use std::sync::Arc;

use serde_json::Value;

use super::net::{Family, Init, Net, Part, origin, resize, untie};
use super::tasks::{Kind, Origin, Task, Text};
use crate::checkpoint::{Checkpoint, Tokenizer};
use crate::settings::{Bytes, TextFile, choices, settings};
use crate::tasks::Order;
use crate::{Progress, Result};

choices!(Family, Kind, Part);

settings! {
    /// The settings that define a lab task.
    pub struct TaskSettings in "Task" {
        /// The task's length, depth or number of digits
        #[rules(usually("the task's own"))]
        pub length: Option<usize>,
        /// How many symbols, bracket types, words or chains the task has
        #[rules(usually("the task's own"))]
        pub symbols: Option<usize>,
        /// The order of a program's lines, for the task `chains`
        #[rules(stored_only_if_given, usually("level"))]
        pub order: Option<Order>,
        /// How many random grammars the task `rhm` trains on. Each sample uses one of them
        #[rules(stored_only_if_given, within(1, 1_000_000_000), usually(1))]
        pub grammars: Option<usize>,
        /// Keep some combinations of rules out of the training of `rhm`, and test on them too
        #[rules(stored_only_if_given)]
        pub withhold: bool,
        /// The text file to use for the task `text`
        pub text: Option<TextFile>,
        /// The seed of all random draws
        pub seed: u64,
    }
}

impl TaskSettings {
    pub(super) fn open(&mut self, kind: Kind, memory: Option<Bytes>, progress: &dyn Progress) -> Result<Task> {
        let text = self.text.as_ref().map(|path| Text::open(path, memory, progress)).transpose()?;
        let task = Task::new(kind, self.length, self.symbols, text, self.seed)?;
        let task = task.in_order(self.order)?.with_grammars(self.grammars, self.withhold)?;
        self.length = Some(task.length);
        self.symbols = Some(task.symbols);
        Ok(task)
    }
}

settings! {
    /// Print samples of one of the lab's training tasks
    #[help("Each sample is a line, except that a program of `chains` has lines of its own and a blank one after it.\n\n\
        Example:\n  chainprobe lab data stack --n 3")]
    pub(crate) struct DataSettings {
        /// The task to sample
        #[rules(positional)]
        pub task: Kind = Kind::Chains,
        /// How many samples to print
        #[rules(within(1, 10_000_000))]
        pub n: usize = 5,
        pub of_task: TaskSettings,
    }
}

impl DataSettings {
    /// Generates the samples as text, each ending in a newline.
    pub fn samples(mut self, progress: &dyn Progress) -> Result<impl Iterator<Item = Result<String>> + use<>> {
        let task = self.of_task.open(self.task, None, progress)?;
        let end = if self.task == Kind::Chains { "\n\n" } else { "\n" };
        Ok((0..self.n).map(move |index| {
            let ids = task.training(task.whole(), index)?.ids();
            Ok(task.vocabulary.text(&ids).replace(" \n ", "\n") + end)
        }))
    }
}

/// A checkpoint's weights, with its fingerprint.
pub(super) struct Opened {
    pub net: Net,
    pub fingerprint: String,
    pub origin: Option<Origin>,
}

pub(super) fn open(name: &str, progress: &Arc<dyn Progress>) -> Result<Opened> {
    let checkpoint = Checkpoint::open_with(name, progress.clone())?;
    let origin = origin(&checkpoint).ok().flatten();
    Ok(Opened { net: Net::load(&checkpoint)?, fingerprint: checkpoint.fingerprint()?, origin })
}

settings! {
    /// How new weights are initialised.
    pub struct FreshSettings in "Fresh weights" {
        /// Untie a gpt2 model's output head from its embeddings, as in a llama
        #[rules(stored_only_if_given)]
        pub untied: bool,
        /// Divide new matrices that write to the residual stream by sqrt(2 * layers), as transformers does for GPT-2
        #[rules(stored_only_if_given)]
        pub scaled_init: bool,
    }
}

impl FreshSettings {
    pub(super) fn draw(
        &self,
        mut config: Value,
        tokenizer: &Arc<Tokenizer>,
        rate: Option<f64>,
        seed: u64,
    ) -> Result<Net> {
        if self.untied {
            untie(&mut config);
        }
        Net::fresh(config, tokenizer.clone(), Init { rate, is_scaled: self.scaled_init }, seed)
    }
}

/// The config of a model with the shape of `like`, resized to a task's vocabulary and context.
pub(super) fn reshaped(like: &Net, task: &Task) -> Value {
    let mut config = like.config.clone();
    resize(&mut config, task.vocabulary.0.len(), task.context());
    config
}
