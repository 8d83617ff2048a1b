//! The command line: flags to settings, and replies to the terminal.

mod flags;
mod process;
mod terminal;

use std::ffi::OsString;
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::Arc;

use serde_json::json;

use crate::commands::{self, Listed, Reply};
use crate::experiments::setup::{Caller, Common};
use crate::figures::{Cell, Shown, Table, plain, row};
use crate::runs::{Context, Done, command_line, without_panics};
use crate::settings::Settings;
use crate::{Error, Progress, Result};
use terminal::{Terminal, print};

/// Runs the command line on this process's arguments.
pub fn main() -> ExitCode {
    ExitCode::from(main_of(None, std::env::args_os().skip(1).collect()))
}

/// Runs the command line and returns its exit code. `program` is the launcher, such as the Python package's script.
pub fn main_of(program: Option<PathBuf>, arguments: Vec<OsString>) -> u8 {
    let parsed = flags::parser().get_matches_from([&["chainprobe".into()], &arguments[..]].concat());
    let (name, typed) = flags::chosen(&parsed);
    let given = flags::given(&name, typed);
    let mut common = Common::default();
    let threads = common.set("threads", &given["threads"]).and_then(|()| common.validate()).ok().and(common.threads);
    process::prepare(threads);
    let terminal = Arc::new(Terminal::new(given["quiet"] == true));
    process::exit_on_interrupt(terminal.clone());

    let arguments: Vec<String> = arguments.iter().map(|word| word.to_string_lossy().into_owned()).collect();
    let context =
        Context { line: Some(command_line(&arguments)), program, ..Context::new(Caller::new(terminal.clone())) };
    let outcome = without_panics(|| match typed.try_get_one::<clap_complete::Shell>("shell") {
        Ok(Some(&shell)) => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut flags::parser(), "chainprobe", &mut script);
            print(script)
        }
        _ => show(commands::call(&name, &given, context)?, &*terminal, given["json"] == true),
    });
    match outcome {
        Ok(()) => 0,
        Err(error) => {
            terminal.warn(&format!("error: {error}"));
            if matches!(error, Error::Input(_)) { 2 } else { 1 }
        }
    }
}

fn show(reply: Reply, progress: &dyn Progress, as_json: bool) -> Result<()> {
    match reply {
        Reply::Done { done, failure } => show_result(&done, progress, as_json).and(failure.map_or(Ok(()), Err)),
        Reply::Text(text) => print(text),
        Reply::Rows(rows) => rows.iter().try_for_each(|row| print(format!("{}\n", json!(row)))),
        Reply::Samples(mut samples) => samples.try_for_each(|sample| print(sample?)),
        Reply::Exported(folder) if as_json => print(format!("{}\n", json!({ "folder": folder }))),
        Reply::Exported(folder) => {
            print(plain(&format!("Saved: {folder}\nLoad it with peft.PeftModel.from_pretrained(model, {folder:?}).\n")))
        }
        Reply::Models(models) if as_json => print(format!("{}\n", json!(models))),
        Reply::Models(models) => {
            let line = |Listed { alias, id, layers, gigabytes, published_reach, cached }| {
                row![
                    alias,
                    id,
                    layers,
                    Cell::Number(gigabytes, 1),
                    published_reach.map(|reach| Cell::Number(reach, 2)),
                    cached
                ]
            };
            print(
                Table::new(
                    "models",
                    Shown::Everywhere,
                    "alias, id, blocks, GB, reach, cached",
                    models.into_iter().map(line),
                )
                .text(),
            )
        }
    }
}

fn show_result(done: &Done, progress: &dyn Progress, as_json: bool) -> Result<()> {
    progress.end();
    let place = done.page().display().to_string();
    let saved = if done.is_reused() {
        format!("Reused the finished result: {place} (--force computes it again)")
    } else {
        format!("Saved: {place}")
    };
    if !as_json {
        return print(format!("{}{}\n", done.text(), plain(&saved)));
    }
    done.page.cautions.iter().for_each(|caution| progress.note(caution));
    progress.note(&saved);
    print(done.saved.to_json()?)
}
