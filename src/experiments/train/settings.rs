//! The command `train`: its settings, its job, and the figures that sum it up.

use super::{Outcome, Verdict, page};
use crate::engine::{Adapter, AdapterKind};
use crate::error::setting;
use crate::experiments::cost::WITH_ADAPTER;
use crate::experiments::prelude::*;
use crate::experiments::reach::ADAPTED;
use crate::experiments::setup::{Common, LoopSettings, ProgramSettings, PromptSettings};
use crate::experiments::{answer, reach};
use crate::settings::{AdapterFile, Fields, List, TableFile, TextFile};
use crate::tasks::TaskKind;

// The defaults are the paper's.
pub(super) const RANK: usize = 8;
const RATE: f64 = 1e-3;
const LORA_RATE: f64 = 3e-4;
const DEEPEST: usize = 20;
const DEEPEST_FACT: usize = 5;
const REENTRIES: usize = 2;

settings! {
    /// Train a LoRA or another small adapter at one layer of the frozen model
    #[help(format!(
        "By default: programs of {}, and a final test on {} at each depth. --programs are shuffled by --seed, \
         and tested on --test, or else on a fifth of them that is held out.\n\n\
         Example:\n  chainprobe train --model smollm2-135m --layer 10 --max-depth 4 --steps 400 --lr 3e-3 --kl 0",
        ADAPTED.shape(),
        ADAPTED.n
    ))]
    pub struct Settings {
        /// The adapter edits the residual stream entering this block, or with `--kind lora` the block itself
        #[rules(alias("adapter_layer"), usually("70% of the measured cutoff"))]
        pub layer: Option<usize>,
        /// Continue training from this adapter
        pub init: Option<AdapterFile>,
        /// Skip the final test of reach and perplexity
        #[rules(excludes(&["test"]))]
        pub no_eval: bool,
        /// What the adapter changes
        pub kind: AdapterKind,
        /// The adapter's rank
        #[rules(usually(RANK))]
        pub rank: Option<usize>,
        /// The number of training steps (AdamW)
        #[rules(within(1, 1_000_000))]
        pub steps: usize = 1200,
        /// The batch size: examples in each step
        #[rules(within(1, 4096))]
        pub batch: usize = 16,
        /// The learning rate, which is constant
        #[rules(positive, usually(format_args!("{RATE}, or {LORA_RATE} for a lora")))]
        pub lr: Option<f64>,
        /// The longest chain to train on. Lengths are drawn uniformly from 1 to this
        #[rules(within(1, 1_000_000), usually(format_args!("{DEEPEST}, or {DEEPEST_FACT} for facts")))]
        pub max_depth: Option<usize>,
        /// The weight of the KL penalty, which keeps the model unchanged on plain text; 0 turns it off
        #[rules(not_negative)]
        pub kl: f64 = 1.0,
        /// The plain text for the KL penalty, with a passage on each line or in a column `text`
        #[rules(usually("passages sampled from the frozen model"))]
        pub text: Option<TextFile>,
        /// Passages for the KL penalty in each step
        #[rules(within(1, 4096))]
        pub text_batch: usize = 8,
        /// Passages of plain text are truncated to this many tokens
        #[rules(within(2, 1_000_000))]
        pub text_tokens: usize = 160,
        /// Go through `--programs` and `--text` in their files' order, without shuffling
        pub in_order: bool,
        /// Examples for the final test, in the form of `--programs`
        pub test: Option<TableFile>,
        /// The chain lengths of the final test
        #[rules(usually(format_args!("{}, up to the first beyond {}", ADAPTED.depths(), setting("max_depth"))))]
        pub depths: Option<List>,
        pub source: ProgramSettings,
        #[rules(
            reword("loop", "Train a loop's adapter, which acts each time these blocks run again: 14:24 is 14 to 23"),
            reword("loops", "The most extra runs of the looped blocks: training draws uniformly from 1 to this, and the test uses this many. It is 2 for a new loop. For Ouro and the lab's looped models, the number of passes")
        )]
        pub looping: LoopSettings,
        pub prompting: PromptSettings,
        pub common: Common,
    }
}

impl Experiment for Settings {
    const KIND: &'static str = "train";
    const TITLE: &'static str = "Adapter training";
    type Outcome = Outcome;
    type Verdict = Verdict;

    fn prepare(mut self, caller: &Caller) -> Result<Job> {
        let path = self.init.clone();
        let init = path.as_ref().map(|path| Adapter::load(path.as_ref(), self.layer)).transpose()?;
        let with_path = init.as_ref().zip(path.as_ref().map(AsRef::as_ref));
        let session = Session::training(caller, &mut self, with_path)?;
        self.prepare_in(&session, init)
    }

    fn cost(&self, _: &Workload) -> Cost {
        Cost::Tokens(self.tokens())
    }

    fn judge(&self, _: &Saved, outcome: &Outcome) -> Verdict {
        Verdict {
            evaluation: outcome.evaluation.as_ref().map(reach::Outcome::verdict),
            answers: outcome.answers.as_ref().map(answer::Outcome::verdict),
        }
    }

    fn headlines(outcome: &Outcome, verdict: &Verdict) -> Vec<Headline> {
        let on_chains = outcome.evaluation.iter().zip(&verdict.evaluation);
        let on_questions = outcome.answers.iter().zip(&verdict.answers);
        let ratio = outcome
            .perplexity
            .iter()
            .map(|own| Headline::new("perplexity, adapted over frozen", own.adapted / own.frozen));
        let reach = on_chains.flat_map(|(own, verdict)| reach::Settings::headlines(own, verdict));
        let answers = on_questions.flat_map(|(own, verdict)| answer::Settings::headlines(own, verdict));
        reach.chain(answers).chain(ratio).collect()
    }

    fn page(&self, saved: &Saved, outcome: &Outcome, verdict: &Verdict) -> Page {
        page::page(self, saved, outcome, verdict)
    }
}

impl Settings {
    /// The learning rate: `lr`, or its default for this kind of adapter.
    pub fn learning_rate(&self) -> f64 {
        self.lr.unwrap_or(if self.kind == AdapterKind::Lora { LORA_RATE } else { RATE })
    }

    /// The greatest depth in training: `max_depth`, or its default for this task.
    pub fn deepest(&self) -> usize {
        self.max_depth.unwrap_or(if self.source.task == TaskKind::Facts { DEEPEST_FACT } else { DEEPEST })
    }

    /// The most re-entries of a loop in training.
    pub(super) fn reentries(&self) -> usize {
        self.looping.loops.unwrap_or(REENTRIES)
    }

    /// The names of the settings that say how an adapter is trained: not its layer, model or files, nor its test.
    pub(crate) fn method() -> Vec<&'static str> {
        let of_model = Fields::of::<Common>();
        let others = ["layer", "init", "no_eval", "programs", "text", "columns", "test", "depths", "n"];
        Fields::of::<Self>().names().filter(|name| !of_model.has(name) && !others.contains(name)).collect()
    }

    /// The work of the training and its test, in tokens through the whole model.
    pub(crate) fn tokens(&self) -> f64 {
        let mean_depth = (self.deepest() + 1) as f64 / 2.0;
        let of_programs = WITH_ADAPTER * self.batch as f64 * self.source.tokens_of_one(&ADAPTED, mean_depth);
        let of_passages = if self.kl > 0.0 { 2.6 * (self.text_batch * self.text_tokens) as f64 } else { 0.0 };
        let depths = self.depths.clone().unwrap_or(self.usual_test_depths(self.deepest()));
        let of_test = if self.no_eval { 0.0 } else { self.source.tokens(&ADAPTED, Some(depths)) };
        self.steps as f64 * (of_programs + of_passages) + WITH_ADAPTER * of_test
    }
}
