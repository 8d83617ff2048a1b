//! Every command by name, for the two front ends that offer them all: the command line and Python.

use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use serde::Serialize;
use serde_json::{Map, Value};

use crate::checkpoint::aliases::ALIASES;
use crate::checkpoint::hub;
use crate::engine::Adapter;
use crate::experiments::lab::settings::DataSettings;
use crate::experiments::listing::ListingSettings;
use crate::experiments::reach::published;
use crate::experiments::{self, command_name};
use crate::runs::{Command, Context, Done, ReportSettings};
use crate::settings::{AdapterFile, Fields, Form, Settings, settings};
use crate::study::{self, Outcome, StudySettings};
use crate::{Error, Result};

/// What a command returns.
pub enum Reply {
    /// A result in its folder. A study has one even if some of its tasks failed.
    Done {
        done: Box<Done>,
        failure: Option<Error>,
    },
    /// A study's plan, or the jobs that it submitted.
    Text(String),
    /// The generated programs or prompt pairs that `programs` prints, one in each row.
    Rows(Vec<Map<String, Value>>),
    /// Samples of a lab task as text, each ending in a newline. They are generated lazily.
    Samples(Box<dyn Iterator<Item = Result<String>> + Send>),
    /// The folder that an adapter was exported to.
    Exported(String),
    Models(Vec<Listed>),
}

/// A model that has an alias.
#[derive(Serialize)]
pub struct Listed {
    pub alias: &'static str,
    pub id: &'static str,
    pub layers: usize,
    pub gigabytes: f64,
    pub published_reach: Option<f64>,
    pub cached: bool,
}

settings! {
    /// Export a LoRA adapter as a folder that Hugging Face PEFT can load
    #[help("Example:\n  chainprobe export lora/adapter.safetensors --out my-lora")]
    struct ExportSettings {
        /// An adapter that was trained with `--kind lora`
        #[rules(positional)]
        pub adapter: AdapterFile,
        /// The folder to write
        #[rules(form(Form::Path), usually("peft, beside the adapter"))]
        pub out: Option<String>,
        /// Overwrite an adapter that is already in the output folder
        pub force: bool,
        /// Print the folder's path as JSON
        pub json: bool,
    }
}

settings! {
    /// List the models that have aliases, their sizes, and which are cached
    #[help("Every alias but smollm3-3b names a base model. `reach` is the published depth of chain that it follows.\n\nExample:\n  chainprobe models")]
    struct ModelsSettings {
        /// Print the list as JSON
        pub json: bool,
    }
}

/// Each command's name, as it is typed, with its settings.
pub static ALL: LazyLock<Vec<(String, Fields)>> = LazyLock::new(|| {
    let of_experiments = experiments::ALL.iter().map(|entry| (command_name(entry.kind), entry.fields.clone()));
    let others = [
        ("study", Fields::of::<StudySettings>()),
        ("report", Fields::of::<ReportSettings>()),
        ("export", Fields::of::<ExportSettings>()),
        ("programs", Fields::of::<ListingSettings>()),
        ("models", Fields::of::<ModelsSettings>()),
        ("lab data", Fields::of::<DataSettings>()),
    ];
    of_experiments.chain(others.map(|(name, fields)| (name.into(), fields))).collect()
});

/// Runs a command on a JSON object of its settings.
pub fn call(name: &str, given: &Value, context: Context) -> Result<Reply> {
    Ok(match name {
        "study" => match study::run_within(given, context)? {
            Outcome::Done { done, failure } => Reply::Done { done, failure },
            Outcome::Text(text) => Reply::Text(text),
        },
        "programs" => Reply::Rows(ListingSettings::from_json(given)?.rows(&context.caller)?),
        "lab data" => Reply::Samples(Box::new(DataSettings::from_json(given)?.samples(&*context.caller.progress)?)),
        "export" => Reply::Exported(export(ExportSettings::from_json(given)?)?),
        "models" => Reply::Models(models()),
        _ => Reply::Done { done: Box::new(Command::new(name, given)?.run_within(context)?), failure: None },
    })
}

fn export(ExportSettings { adapter, out, force, .. }: ExportSettings) -> Result<String> {
    let adapter: &Path = adapter.as_ref();
    let folder = out.map_or_else(|| adapter.with_file_name("peft"), PathBuf::from);
    Adapter::load(adapter, None)?.export(&folder, force)?;
    Ok(folder.display().to_string())
}

fn models() -> Vec<Listed> {
    let listed = ALIASES.iter().map(|alias| Listed {
        alias: alias.name,
        id: alias.id,
        layers: alias.blocks,
        gigabytes: alias.gigabytes,
        published_reach: published::curve(alias.id).map(|(_, reach)| reach),
        cached: hub::is_cached(alias.id),
    });
    listed.collect()
}
