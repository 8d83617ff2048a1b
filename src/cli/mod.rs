//! The command line: flags to settings, and results to the terminal and to their folder. There is no science here.

mod commands;
mod flags;
mod folder;
mod job;
mod process;
mod session;
mod study;
mod supply;
mod terminal;
mod values;

use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::Arc;

use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};

use crate::report::{PAGE, Page, Saved, plain, shell_word};
use crate::{Error, Progress, Result};
use commands::{causal, lab, listing, measure, readout, training};
use terminal::{Terminal, print};

/// Measures how far a language model follows a reference chain, and where inside it that happens.
#[derive(Parser)]
#[command(version, after_help = "Example:\n  chainprobe reach --model smollm2-135m --n 50")]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// How many lines does this model follow?
    Reach(measure::Reach),
    /// Which is the last layer at which an adapter will work?
    #[command(visible_alias = "predict")]
    Cutoff(causal::Cutoff),
    /// Where is a root or a pointer held, layer by layer?
    Trace(causal::Trace),
    /// Where is the difference between two prompts carried?
    Patch(causal::Patch),
    /// Does the answer need this attention?
    Ablate(causal::Ablate),
    /// How far down the chain has each layer got?
    Relay(measure::Relay),
    /// Which heads read how far up the chain?
    Strides(measure::Strides),
    /// Which layer knows my label?
    Probe(readout::Probe),
    /// What would each layer answer?
    Lens(readout::Lens),
    /// Save activations as safetensors, for other tools
    Record(readout::Record),
    /// Train an adapter at one layer
    Train(training::Train),
    /// Where does the adapter really stop working?
    Sweep(training::Sweep),
    /// Run a recipe of commands, here or on Slurm, into one report
    Study(study::Study),
    /// Put saved results on one page, without the model
    Report(commands::report::Report),
    /// Print the programs themselves, as JSON Lines
    Programs(listing::Programs),
    /// List the aliases, their sizes, and which are cached
    Models(listing::Models),
    /// Train small models from scratch, and graft, inspect and prune them
    Lab(lab::Lab),
    /// Print a shell's completion script
    Completions(listing::Completions),
}

/// What a command runs within.
#[derive(Clone)]
struct Context {
    terminal: Arc<Terminal>,
    /// The command, as it could be typed.
    line: String,
    /// Whether to fail instead of computing a result that is not there yet.
    only_reuse: bool,
}

/// A result in its folder.
struct Done {
    saved: Saved,
    page: Page,
    folder: PathBuf,
    reused: bool,
    /// What went wrong, if only part of the work could be done.
    failure: Option<Error>,
}

impl Command {
    /// `None` from a command that prints its own output.
    fn run(self, context: &Context) -> Result<Option<Done>> {
        match self {
            Self::Reach(flags) => flags.run(context).map(Some),
            Self::Cutoff(flags) => flags.run(context).map(Some),
            Self::Trace(flags) => flags.run(context).map(Some),
            Self::Patch(flags) => flags.run(context).map(Some),
            Self::Ablate(flags) => flags.run(context).map(Some),
            Self::Relay(flags) => flags.run(context).map(Some),
            Self::Strides(flags) => flags.run(context).map(Some),
            Self::Probe(flags) => flags.run(context).map(Some),
            Self::Lens(flags) => flags.run(context).map(Some),
            Self::Record(flags) => flags.run(context).map(Some),
            Self::Train(flags) => flags.run(context).map(Some),
            Self::Sweep(flags) => flags.run(context).map(Some),
            Self::Report(flags) => flags.run(context).map(Some),
            Self::Study(flags) => flags.run(context),
            Self::Lab(flags) => flags.run(context),
            Self::Programs(flags) => flags.run(context).map(|()| None),
            Self::Models(flags) => flags.run().map(|()| None),
            Self::Completions(flags) => flags.run().map(|()| None),
        }
    }
}

fn command_line(arguments: &[String]) -> String {
    arguments.iter().fold("chainprobe".to_owned(), |line, word| format!("{line} {}", shell_word(word)))
}

fn arguments() -> Vec<String> {
    std::env::args_os().skip(1).map(|word| word.to_string_lossy().into_owned()).collect()
}

fn run(matches: &clap::ArgMatches, terminal: Arc<Terminal>, json: bool) -> Result<()> {
    let command = Cli::from_arg_matches(matches).map_err(|e| Error::Input(e.to_string()))?.command;
    let context = Context { terminal, line: command_line(&arguments()), only_reuse: false };
    let Some(done) = command.run(&context)? else { return Ok(()) };
    context.terminal.clear();
    let place = done.folder.join(PAGE).display().to_string();
    let saved = if done.reused {
        format!("Reused the finished result: {place} (--force computes it again)")
    } else {
        format!("Saved: {place}")
    };
    if json {
        done.page.cautions.iter().for_each(|caution| context.terminal.note(caution));
        context.terminal.note(&saved);
        print(done.saved.to_json()?)?;
    } else {
        print(format!("{}{}\n", done.page.text(), plain(&saved)))?;
    }
    done.failure.map_or(Ok(()), Err)
}

/// The whole program.
pub fn main() -> ExitCode {
    let matches = Cli::command().get_matches();
    let own = std::iter::successors(Some(&matches), |outer| Some(outer.subcommand()?.1)).last().unwrap_or(&matches);
    let is_set = |flag: &str| matches!(own.try_get_one::<bool>(flag), Ok(Some(true)));
    process::prepare(own.try_get_one::<usize>("threads").ok().flatten().copied());
    let terminal = Arc::new(Terminal::new(is_set("quiet")));
    process::exit_on_interrupt(terminal.clone());
    match process::without_panics(|| run(&matches, terminal.clone(), is_set("json"))) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            terminal.alert(&format!("error: {error}"));
            ExitCode::from(if matches!(error, Error::Input(_)) { 2 } else { 1 })
        }
    }
}
