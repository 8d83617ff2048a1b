//! `programs`, `models` and `completions`, which only print.

use clap::{Args, CommandFactory};
use serde_json::json;

use crate::checkpoint::aliases::ALIASES;
use crate::checkpoint::{Checkpoint, hub};
use crate::cli::flags::{DEFAULT_MODEL, ProgramFlags};
use crate::cli::terminal::print;
use crate::cli::values::{List, count};
use crate::cli::{Cli, Context};
use crate::experiments::published;
use crate::report::{Cell, Shown, Table, row};
use crate::tasks::Order;
use crate::{Error, Progress, Result};

#[derive(Args)]
#[command(
    after_help = "By default these are the programs that `reach` scores: 200 at each depth, of 3 chains in level order.\n\n\
    Example:\n  chainprobe programs --model smollm2-135m --chains 2 --depths 3 --n 5"
)]
pub(in crate::cli) struct Programs {
    /// The depths: 1,2,4 or 1-6 or 1:7 [default: 1-6]
    #[arg(long, value_name = "LIST", alias = "depth")]
    depths: Option<List>,
    /// Instead, the first --n programs that `train` draws with this --max-depth, of 2 chains by default
    #[arg(long, value_parser = count::<1, 1_000_000>, conflicts_with_all = ["depths", "programs"])]
    max_depth: Option<usize>,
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
    source: ProgramFlags,
}

impl Programs {
    pub fn run(mut self, context: &Context) -> Result<()> {
        let checkpoint = Checkpoint::open_with(&self.model, context.terminal.clone())?;
        let supply =
            self.source.supply(&checkpoint, self.seed, if self.max_depth.is_some() { 2 } else { 3 }, Order::Level)?;
        supply.fill(&mut self.depths, List((1..=6).collect()));
        supply.fill(&mut self.source.n, 200);
        let programs = match self.max_depth.zip(self.source.n) {
            Some((depth, n)) => {
                (0..n).map(|index| supply.programs.for_training(depth, index)).collect::<Result<_>>()?
            }
            None => supply.sample(&checkpoint, self.depths.as_ref().map(|list| &*list.0), self.source.n)?.values,
        };
        context.terminal.clear();
        supply.notes().iter().for_each(|note| context.terminal.note(note));
        programs.iter().try_for_each(|program| {
            print(serde_json::to_string(program).map_err(|e| Error::Failure(e.to_string()))? + "\n")
        })
    }
}

#[derive(Args)]
#[command(
    after_help = "Every alias means a base checkpoint. `reach` is the published one.\n\nExample:\n  chainprobe models"
)]
pub(in crate::cli) struct Models {
    /// Print the list as JSON
    #[arg(long)]
    json: bool,
}

impl Models {
    pub fn run(self) -> Result<()> {
        let reach = |id| published::curve(id).map(|(_, reach)| reach);
        if self.json {
            let entries = ALIASES.iter().map(|a| {
                json!({"alias": a.name, "id": a.id, "layers": a.blocks, "gigabytes": a.gigabytes, "published_reach": reach(a.id), "cached": hub::is_cached(a.id)})
            });
            return print(format!("{}\n", json!(entries.collect::<Vec<_>>())));
        }
        let rows = ALIASES.iter().map(|a| {
            row![
                a.name,
                a.id,
                a.blocks,
                Cell::Number(a.gigabytes, 1),
                reach(a.id).map(|reach| Cell::Number(reach, 2)),
                hub::is_cached(a.id)
            ]
        });
        print(Table::new("models", Shown::Everywhere, "alias, id, blocks, GB, reach, cached", rows).text())
    }
}

#[derive(Args)]
#[command(
    after_help = "Example:\n  chainprobe completions bash > ~/.local/share/bash-completion/completions/chainprobe"
)]
pub(in crate::cli) struct Completions {
    /// The shell
    shell: clap_complete::Shell,
}

impl Completions {
    pub fn run(self) -> Result<()> {
        let mut script = Vec::new();
        clap_complete::generate(self.shell, &mut Cli::command(), "chainprobe", &mut script);
        print(script)
    }
}
