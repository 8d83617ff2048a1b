//! `export`, which writes an adapter for another tool and has no result of its own.

use std::path::PathBuf;

use clap::Args;
use serde_json::json;

use super::terminal::print;
use crate::Result;
use crate::engine::Adapter;
use crate::report::plain;

#[derive(Args)]
#[command(after_help = "Example:\n  chainprobe export lora/adapter.safetensors --out my-lora")]
pub(crate) struct Export {
    /// An adapter that was trained with --kind lora
    adapter: PathBuf,
    /// The folder to write [default: peft, beside the adapter]
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    /// Replace an adapter that is in that folder
    #[arg(long)]
    force: bool,
    /// Print the folder's path as JSON
    #[arg(long)]
    json: bool,
}

impl Export {
    /// Gives the folder.
    pub fn write(&self) -> Result<String> {
        let folder = self.out.clone().unwrap_or_else(|| self.adapter.with_file_name("peft"));
        Adapter::load(&self.adapter, None)?.export(&folder, self.force)?;
        Ok(folder.display().to_string())
    }

    pub fn run(self) -> Result<()> {
        let folder = self.write()?;
        if self.json {
            return print(format!("{}\n", json!({ "folder": folder })));
        }
        print(plain(&format!("Saved: {folder}\nLoad it with peft.PeftModel.from_pretrained(model, {folder:?}).\n")))
    }
}
