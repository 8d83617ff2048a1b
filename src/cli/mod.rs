//! The command line: flags to settings, and results to the terminal. The settings are the experiments' own.

mod export;
mod listing;
mod process;
mod terminal;

use std::ffi::OsString;
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::Arc;

use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};

use crate::experiments::listing::ListingSettings;
use crate::experiments::setup::Caller;
use crate::lab::settings::DataSettings;
use crate::report::plain;
use crate::runs::{Context, Done, InLab, OnModel, ReportSettings, command_line, without_panics};
use crate::study::{Outcome, StudySettings};
use crate::{Error, Progress, Result};
pub(crate) use export::Export;
pub(crate) use listing::aliases;
use terminal::{Terminal, print};

/// Measures how far a language model follows a reference chain, and where inside it that happens.
#[derive(Parser)]
#[command(version, after_help = "Example:\n  chainprobe reach --model smollm2-135m --n 50")]
pub(crate) struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    #[command(flatten)]
    OnModel(OnModel),
    /// Run a recipe of commands, here or on Slurm, into one report
    Study(Box<StudySettings>),
    /// Put saved results on one page, without the model
    Report(ReportSettings),
    /// Write a lora adapter as a PEFT folder
    Export(Export),
    /// Print the programs themselves, as JSON Lines
    Programs(Box<ListingSettings>),
    /// List the aliases, their sizes, and which are cached
    Models(listing::Models),
    /// Train small models from scratch, and graft, inspect and prune them
    #[command(subcommand, after_help = "Example:\n  chainprobe lab train set")]
    Lab(Lab),
    /// Print a shell's completion script
    Completions(listing::Completions),
}

#[derive(Subcommand)]
enum Lab {
    /// Print samples of a task
    Data(DataSettings),
    #[command(flatten)]
    Experiment(InLab),
}

fn run(command: Command, context: &Context, as_json: bool) -> Result<()> {
    let show = |done: Done| show(&done, context.progress(), as_json);
    match command {
        Command::OnModel(settings) => show(context.run(settings)?),
        Command::Lab(Lab::Experiment(settings)) => show(context.run(settings)?),
        Command::Report(settings) => show(settings.run(context)?),
        Command::Study(settings) => match settings.run(context)? {
            Outcome::Text(text) => print(text),
            Outcome::Done { done, failure } => show(*done).and(failure.map_or(Ok(()), Err)),
        },
        Command::Programs(settings) => listing::print_lines(settings.rows(&context.caller)?),
        Command::Lab(Lab::Data(settings)) => settings.samples()?.try_for_each(|sample| print(sample?)),
        Command::Export(flags) => flags.run(),
        Command::Models(flags) => flags.run(),
        Command::Completions(flags) => flags.run(),
    }
}

fn show(done: &Done, progress: &dyn Progress, as_json: bool) -> Result<()> {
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

/// The whole program.
pub fn main() -> ExitCode {
    ExitCode::from(main_of(None, std::env::args_os().skip(1).collect()))
}

/// As [`main`], where another `program` has started it, as Python's script does. It gives the exit code.
pub fn main_of(program: Option<PathBuf>, arguments: Vec<OsString>) -> u8 {
    let matches = Cli::command().get_matches_from([&["chainprobe".into()], &arguments[..]].concat());
    let own = std::iter::successors(Some(&matches), |outer| Some(outer.subcommand()?.1)).last().unwrap_or(&matches);
    let is_set = |flag: &str| matches!(own.try_get_one::<bool>(flag), Ok(Some(true)));
    process::prepare(own.try_get_one::<usize>("threads").ok().flatten().copied());
    let terminal = Arc::new(Terminal::new(is_set("quiet")));
    process::exit_on_interrupt(terminal.clone());

    let arguments: Vec<String> = arguments.iter().map(|word| word.to_string_lossy().into_owned()).collect();
    let context = Context { line: command_line(&arguments), program, ..Context::new(Caller::new(terminal.clone())) };
    let outcome = without_panics(|| {
        let cli = Cli::from_arg_matches(&matches).map_err(|e| Error::Input(e.to_string()))?;
        run(cli.command, &context, is_set("json"))
    });
    match outcome {
        Ok(()) => 0,
        Err(error) => {
            terminal.warn(&format!("error: {error}"));
            if matches!(error, Error::Input(_)) { 2 } else { 1 }
        }
    }
}
