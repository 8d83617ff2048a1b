//! `programs`, `models` and `completions`, which only print.

use clap::{Args, CommandFactory};
use serde_json::{Map, Value, json};

use super::Cli;
use super::terminal::print;
use crate::Result;
use crate::checkpoint::aliases::ALIASES;
use crate::checkpoint::hub;
use crate::experiments::published;
use crate::report::{Cell, Shown, Table, row};

pub(super) fn print_lines(rows: Vec<Map<String, Value>>) -> Result<()> {
    rows.into_iter().try_for_each(|row| print(format!("{}\n", Value::Object(row))))
}

#[derive(Args)]
#[command(
    after_help = "Every alias means a base checkpoint. `reach` is the published one.\n\nExample:\n  chainprobe models"
)]
pub(super) struct Models {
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
pub(super) struct Completions {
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
