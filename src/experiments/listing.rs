//! The programs that the experiments draw, or pairs made of them, without a model's weights.

use clap::Args;
use serde_json::{Map, Value};

use super::pairs::Candidate;
use super::reach::{ADAPTED, FROZEN};
use super::setup::values::{List, count};
use super::setup::{Caller, DEFAULT_MODEL, ProgramSettings, Sampled, object, with_default};
use crate::Result;
use crate::error::require;
use crate::tasks::Change;

#[derive(Args)]
#[command(after_help = format!(
    "By default these are the programs that `reach` scores: {FROZEN}.\n\n\
     Example:\n  chainprobe programs --model smollm2-135m --chains 2 --depths 3 --n 5"
))]
pub(crate) struct ListingSettings {
    #[arg(long, value_name = "LIST", alias = "depth")]
    #[arg(help = with_default("The depths: 1,2,4 or 1-6 or 1:7", FROZEN.depths()))]
    depths: Option<List>,
    #[arg(long, value_parser = count::<1, 1_000_000>, conflicts_with_all = ["depths", "programs"])]
    #[arg(help = format!(
        "Instead, the first --n programs that `train` draws with this --max-depth, of {} chains by default",
        ADAPTED.chains
    ))]
    max_depth: Option<usize>,
    /// Print pairs for `--pairs` instead. The corrupt prompt has another root, at level 1, or another pointer at this level
    #[arg(long, value_name = "LEVEL", value_parser = count::<1, 1_000_000>)]
    corrupt_level: Option<usize>,
    /// The model whose tokenizer decides which names and roots are single tokens
    #[arg(long, default_value = DEFAULT_MODEL)]
    model: String,
    /// The seed of all random draws
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// Show no progress
    #[arg(long)]
    quiet: bool,
    /// The output is JSON Lines either way.
    #[arg(long, hide = true)]
    json: bool,
    #[command(flatten)]
    source: ProgramSettings,
}

impl ListingSettings {
    /// Programs, or pairs.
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
        supply.notes().iter().for_each(|note| progress.note(note));
        let Some(level) = self.corrupt_level else { return programs.iter().map(object).collect() };

        let change = if level == 1 { Change::Value } else { Change::Pointer(level) };
        let total = programs.len();
        let mut pairs = Vec::new();
        for (index, program) in programs.into_iter().enumerate() {
            require!(
                program.depth >= Some(level),
                "--corrupt-level {level} needs programs of at least that depth; give --depths"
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
