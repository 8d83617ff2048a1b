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
    after_help = "Every alias but smollm3-3b means a base checkpoint. `reach` is the published one.\n\nExample:\n  chainprobe models"
)]
pub(super) struct Models {
    /// Print the list as JSON
    #[arg(long)]
    json: bool,
}

fn reach(id: &str) -> Option<f64> {
    published::curve(id).map(|(_, reach)| reach)
}

/// What `models --json` prints.
pub(crate) fn aliases() -> Value {
    let entries = ALIASES.iter().map(|alias| {
        json!({
            "alias": alias.name,
            "id": alias.id,
            "layers": alias.blocks,
            "gigabytes": alias.gigabytes,
            "published_reach": reach(alias.id),
            "cached": hub::is_cached(alias.id),
        })
    });
    entries.collect()
}

impl Models {
    pub fn run(self) -> Result<()> {
        if self.json {
            return print(format!("{}\n", aliases()));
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
