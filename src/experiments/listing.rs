//! The programs that the experiments draw, or pairs made of them, without a model's weights.

use serde_json::{Map, Value};

use super::reach::{ADAPTED, FROZEN};
use super::setup::DEFAULT_MODEL;
use crate::Result;
use crate::error::{require, set_to, setting};
use crate::experiments::counterfactuals::Candidate;
use crate::experiments::setup::{Caller, ProgramSettings, Sampled, object};
use crate::settings::{List, ModelName, settings};
use crate::tasks::Change;

settings! {
    /// Print the synthetic programs (chains of variable assignments) as JSON Lines
    #[help(format!(
        "By default these are the programs that `reach` scores: {FROZEN}.\n\n\
         Example:\n  chainprobe programs --model smollm2-135m --chains 2 --depths 3 --n 5"
    ))]
    pub(crate) struct ListingSettings {
        /// The chain lengths: 1,2,4 or 1-6 or 1:7
        #[rules(alias("depth"), usually(FROZEN.depths()))]
        pub depths: Option<List>,
        /// Instead, print the first `--n` programs that `train` draws with this maximum depth
        #[rules(within(1, 1_000_000), excludes(&["depths", "programs"]))]
        pub max_depth: Option<usize>,
        /// Print pairs for `--pairs` instead. The corrupt prompt changes the pointer at this level, or at 1 the root
        #[rules(within(1, 1_000_000))]
        pub corrupt_level: Option<usize>,
        /// The model whose tokenizer decides which names and roots are single tokens
        pub model: ModelName = DEFAULT_MODEL.into(),
        /// The seed of all random draws
        pub seed: u64,
        /// Show no progress
        pub quiet: bool,
        /// The output is JSON Lines either way
        #[rules(hidden)]
        pub json: bool,
        pub source: ProgramSettings,
    }
}

impl ListingSettings {
    /// The rows to print: programs, or with `corrupt_level` pairs.
    pub fn rows(mut self, caller: &Caller) -> Result<Vec<Map<String, Value>>> {
        let progress = &caller.progress;
        let checkpoint = caller.checkpoint(&self.model)?;
        let (supply, programs) = match self.max_depth {
            Some(max_depth) => {
                let supply = self.source.supply(&checkpoint, self.seed, &ADAPTED)?;
                let indices = 0..self.source.n.unwrap_or(FROZEN.n);
                let programs =
                    indices.map(|index| supply.programs.for_training(max_depth, index)).collect::<Result<_>>()?;
                (supply, programs)
            }
            None => {
                let Sampled { supply, programs } =
                    self.source.sample(&checkpoint, self.seed, &mut self.depths, &FROZEN)?;
                (supply, programs.values)
            }
        };
        progress.end();
        supply.notes().iter().for_each(|note| progress.tell(note));
        let Some(level) = self.corrupt_level else { return programs.iter().map(object).collect() };

        let change = if level == 1 { Change::Value } else { Change::Pointer(level) };
        let total = programs.len();
        let mut pairs = Vec::new();
        for (index, program) in programs.into_iter().enumerate() {
            require!(
                program.depth >= Some(level),
                "{} needs programs of at least that depth; give {}",
                set_to("corrupt_level", level),
                setting("depths")
            );
            let (tokenizer, shape) = (checkpoint.tokenizer(), checkpoint.architecture());
            if let Some(candidate) = Candidate::of(tokenizer, shape, &supply.programs, program, change, index)? {
                pairs.push(object(&candidate.contrast.pair)?);
            }
        }
        require!(!pairs.is_empty(), "no program has such a change of exactly one token");
        if pairs.len() < total {
            progress.note(&format!(
                "Only {} of the {total} programs have such a change of exactly one token.",
                pairs.len()
            ));
        }
        Ok(pairs)
    }
}
