//! Every command, described and called by name. Both follow the command line's own declarations.

use std::any::TypeId;
use std::path::PathBuf;
use std::sync::Arc;

use clap::{Arg, ArgAction, CommandFactory};
use serde::Serialize;
use serde_json::{Value, json};

use super::Instance;
use crate::cli::{Cli, Export, aliases};
use crate::experiments::listing::ListingSettings;
use crate::experiments::setup::Caller;
use crate::experiments::setup::names::Meaning;
use crate::experiments::setup::values::{Band, List};
use crate::lab::settings::DataSettings;
use crate::runs::{Command, Context, Done, parse};
use crate::study::{self, Outcome};
use crate::tasks::table::Columns;
use crate::{Progress, Result};

/// What a command gives.
pub enum Reply {
    /// A result in its folder.
    Done(Box<Done>),
    /// What a command without a result prints.
    Json(Value),
}

#[derive(Serialize)]
struct Described {
    /// As it is typed.
    name: String,
    about: String,
    settings: Vec<Setting>,
}

#[derive(Serialize)]
pub(super) struct Setting {
    pub name: String,
    help: String,
    pub form: Form,
    pub choices: Vec<String>,
    defaults: Vec<String>,
    takes_many: bool,
    is_positional: bool,
    is_required: bool,
}

/// What a setting's value may be.
#[derive(Serialize, Clone, Copy, PartialEq)]
#[serde(rename_all = "lowercase")]
pub(super) enum Form {
    Switch,
    Whole,
    Real,
    Text,
    /// Text, or a conversation.
    Prompt,
    /// Text that may be a number, true or false.
    Label,
    /// Of bytes.
    Size,
    /// A list or a band, or a word for one.
    Numbers,
    /// Heads or neurons.
    Units,
    Columns,
    Table,
    Passages,
    /// A file with a word on each line.
    Words,
    /// An adapter, a direction or a checkpoint, which an earlier result may hold.
    Artifact,
    Model,
    Path,
}

impl Form {
    fn of(flag: &Arg) -> Self {
        let own = flag.get_value_parser().type_id();
        let is_any = |types: &[TypeId]| types.iter().any(|other| own == *other);
        let value_name = flag.get_value_names().and_then(<[_]>::first).map_or("", |name| name.as_str());
        match Meaning::of(flag) {
            Meaning::Model => Self::Model,
            Meaning::Checkpoint | Meaning::Adapter | Meaning::Direction => Self::Artifact,
            Meaning::Table => Self::Table,
            Meaning::Text => Self::Passages,
            Meaning::File => Self::Words,
            Meaning::Format => Self::Path,
            Meaning::Prompt if value_name == "CLASS" => Self::Label,
            Meaning::Prompt if ["TEXT", "TOKEN"].contains(&value_name) => Self::Text,
            Meaning::Prompt => Self::Prompt,
            Meaning::Heads | Meaning::Neurons => Self::Units,
            Meaning::Plain if !flag.get_action().takes_values() => Self::Switch,
            Meaning::Plain if value_name == "SIZE" => Self::Size,
            Meaning::Plain if value_name == "LIST" || is_any(&[TypeId::of::<List>(), TypeId::of::<Band>()]) => {
                Self::Numbers
            }
            Meaning::Plain if is_any(&[TypeId::of::<usize>(), TypeId::of::<u64>()]) => Self::Whole,
            Meaning::Plain if is_any(&[TypeId::of::<f32>(), TypeId::of::<f64>()]) => Self::Real,
            Meaning::Plain if is_any(&[TypeId::of::<Columns>()]) => Self::Columns,
            // These are declared as plain text, and are parsed later or only handed on.
            Meaning::Plain => match flag.get_id().as_str() {
                "model" => Self::Model,
                "pairs" => Self::Table,
                "adapter" | "folders" => Self::Artifact,
                "set" => Self::Columns,
                "positions" => Self::Numbers,
                "gpus" => Self::Label,
                "out" | "recipe" | "binary" => Self::Path,
                _ => Self::Text,
            },
        }
    }
}

impl Setting {
    fn of(flag: &Arg) -> Self {
        let form = Form::of(flag);
        let is_valued = form != Form::Switch;
        let choices = flag.get_possible_values().into_iter().filter(|choice| is_valued && !choice.is_hide_set());
        Self {
            name: flag.get_id().to_string(),
            help: flag.get_long_help().or(flag.get_help()).map(ToString::to_string).unwrap_or_default(),
            form,
            choices: choices.map(|choice| choice.get_name().to_owned()).collect(),
            defaults: flag.get_default_values().iter().map(|value| value.to_string_lossy().into_owned()).collect(),
            takes_many: matches!(flag.get_action(), ArgAction::Append),
            is_positional: flag.is_positional(),
            is_required: flag.is_required_set(),
        }
    }
}

fn all() -> Vec<Described> {
    let described = |name: String, command: &clap::Command| Described {
        name,
        about: command.get_about().map(ToString::to_string).unwrap_or_default(),
        settings: command.get_arguments().filter(|flag| !flag.is_hide_set()).map(Setting::of).collect(),
    };
    let mut all = Vec::new();
    for command in Cli::command().get_subcommands().filter(|command| command.get_name() != "completions") {
        if !command.has_subcommands() {
            all.push(described(command.get_name().into(), command));
        }
        for inner in command.get_subcommands() {
            all.push(described(format!("{} {}", command.get_name(), inner.get_name()), inner));
        }
    }
    all
}

pub(super) fn all_settings() -> impl Iterator<Item = Setting> {
    all().into_iter().flat_map(|command| command.settings)
}

/// Each command but `completions`, with its settings.
pub fn describe() -> Value {
    json!(all())
}

/// Runs a command, on `model` if its settings name that. `program` is the `chainprobe` that Slurm's jobs start.
pub fn call(
    name: &str,
    settings: &Value,
    model: Option<&Instance>,
    program: PathBuf,
    progress: Arc<dyn Progress>,
) -> Result<Reply> {
    let caller = Caller { progress, loaded: model.map(Instance::loaded) };
    let context = Context { program: Some(program), ..Context::new(caller) };
    Ok(match name {
        "study" => match study::run_within(settings, context)? {
            Outcome::Done { done, .. } => Reply::Done(done),
            Outcome::Text(text) => Reply::Json(json!(text)),
        },
        "programs" => Reply::Json(json!(parse::<ListingSettings>(settings)?.0.rows(&context.caller)?)),
        "lab data" => {
            let samples = parse::<DataSettings>(settings)?.0.samples()?;
            let samples = samples.map(|sample| Ok(sample?.trim_end_matches('\n').into()));
            Reply::Json(Value::Array(samples.collect::<Result<_>>()?))
        }
        "export" => Reply::Json(json!(parse::<Export>(settings)?.0.write()?)),
        "models" => Reply::Json(aliases()),
        _ => Reply::Done(Box::new(Command::new(name, settings)?.run_within(context)?)),
    })
}
