//! Settings that many experiments share.

use clap::Args;
use serde::Serialize;

use super::PromptSettings;
use super::names::{AdapterFile, FormatName, InputFile, ModelName, TableFile};
use super::values::{Band, count, size};
use crate::engine::{Device, Dtype, Kernels};
use crate::tasks::table::{Columns, MAX_ROWS, PromptTemplate};
use crate::tasks::{Order, TaskKind};

pub(crate) const DEFAULT_MODEL: &str = "smollm2-360m";
/// The most programs in a run.
pub(super) const MOST_PROGRAMS: usize = MAX_ROWS;

/// For every command that runs a model.
#[derive(Args, Serialize, Clone)]
pub(crate) struct Common {
    /// An alias (see `chainprobe models`), a hub id owner/name[@revision], or a folder
    #[arg(long, default_value = DEFAULT_MODEL, help_heading = "Model")]
    pub model: ModelName,
    /// Run the model's own weights, where a PEFT adapter lies beside them
    #[arg(long, help_heading = "Model")]
    pub base_weights: bool,
    /// auto, cpu, cuda or cuda:N
    #[arg(long, default_value = "auto", help_heading = "Model")]
    #[serde(serialize_with = "as_text")]
    pub device: Device,
    /// The precision of the arithmetic [default: f32 on the CPU. On CUDA bf16, split for commands on pairs, and f32 for Pythia]
    #[arg(long, help_heading = "Model")]
    pub dtype: Option<Dtype>,
    /// CPU threads [default: all]
    #[arg(long, value_parser = count::<1, 1024>, help_heading = "Model")]
    pub threads: Option<usize>,
    /// Memory to use, such as 4GB, mapped weights not counted [default: half the machine's, or most of the GPU's]
    #[arg(long, value_name = "SIZE", value_parser = size, help_heading = "Model")]
    pub memory: Option<u64>,
    /// Which kernels do the arithmetic
    #[arg(long, default_value = "auto", help_heading = "Model")]
    pub kernels: Kernels,
    /// The seed of all random draws
    #[arg(long, default_value_t = 0, help_heading = "Model")]
    pub seed: u64,
    #[command(flatten)]
    #[serde(flatten)]
    pub output: Output,
}

#[derive(Args, Serialize, Clone)]
#[command(next_help_heading = "Output")]
pub(crate) struct Output {
    /// The result's folder [default: one under reports/, named by the settings]
    #[arg(long, value_name = "DIR", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    pub out: Option<String>,
    /// Print the result as JSON, and nothing else
    #[arg(long)]
    pub json: bool,
    /// Show no progress
    #[arg(long)]
    pub quiet: bool,
    /// Compute again, and replace the result in the folder
    #[arg(long)]
    pub force: bool,
}

/// For every command that measures a model.
#[derive(Args, Serialize, Clone)]
pub(crate) struct Measuring {
    /// Measure with this adapter in place: one from `train`, or a PEFT LoRA folder
    #[arg(long, value_name = "FILE", help_heading = "Model")]
    pub adapter: Option<AdapterFile>,
    /// The layer of an adapter whose file records none, such as the paper's .pt files
    #[arg(long, value_name = "LAYER", requires = "adapter", help_heading = "Model")]
    pub adapter_layer: Option<usize>,
    #[command(flatten)]
    #[serde(flatten)]
    pub looping: LoopSettings,
    #[command(flatten)]
    #[serde(flatten)]
    pub prompting: PromptSettings,
    #[command(flatten)]
    #[serde(flatten)]
    pub common: Common,
}

#[derive(Args, Serialize, Clone, Default)]
pub(crate) struct LoopSettings {
    /// The blocks to run again, such as 14:24 [default: the adapter's, or with --loops all]
    #[arg(long, value_name = "BAND", help_heading = "Model")]
    pub r#loop: Option<Band>,
    /// How many more times they run, or for Ouro and the lab's looped models the passes in all [default: as trained, or with --loop 1]
    #[arg(long, value_name = "K", value_parser = count::<0, 1000>, help_heading = "Model")]
    pub loops: Option<usize>,
}

impl LoopSettings {
    pub fn band(&self) -> Option<std::ops::Range<usize>> {
        self.r#loop.as_ref().map(|Band(band)| band.clone())
    }
}

#[derive(Args, Serialize, Clone)]
#[command(next_help_heading = "Programs")]
pub(crate) struct ProgramSettings {
    /// What is drawn
    #[arg(long, default_value = "chains")]
    pub task: TaskKind,
    /// Chains in a program
    #[arg(long, value_parser = count::<1, 1000>)]
    pub chains: Option<usize>,
    /// Programs at each depth, or pairs at each level
    #[arg(long, value_parser = count::<1, MOST_PROGRAMS>)]
    pub n: Option<usize>,
    /// The order of the lines
    #[arg(long)]
    pub order: Option<Order>,
    /// python, javascript, english, or a template file
    #[arg(long, default_value = "python")]
    pub format: FormatName,
    /// Solved programs to place before each prompt [default: 0]
    #[arg(long, value_parser = count::<0, 1000>)]
    pub shots: Option<usize>,
    /// Your own programs instead: JSON Lines, JSON, CSV or TSV, with `prompt` and `answer`
    #[arg(long, value_name = "FILE")]
    pub programs: Option<TableFile>,
    /// The words at the roots of drawn programs, or the names in facts, one on a line [default: our own]
    #[arg(long, value_name = "FILE")]
    pub roots: Option<InputFile>,
    #[command(flatten)]
    #[serde(flatten)]
    pub table: TableSettings,
}

/// For every command that reads a table.
#[derive(Args, Serialize, Clone, Default)]
pub(crate) struct TableSettings {
    /// Where the file's columns have other names: prompt=statement,answer=attribute
    #[arg(long, value_name = "OURS=YOURS")]
    columns: Option<Columns>,
    /// Make each prompt from the row's columns, as in '{subject} lies in'. Write `\n` for a newline, and {{ for a brace
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    prompt_template: Option<PromptTemplate>,
}

impl TableSettings {
    pub fn columns(&self) -> Columns {
        self.columns.clone().unwrap_or_default().with_template(self.prompt_template.clone())
    }
}

/// For a setting that a result leaves out unless it is given, as the results from before it do.
pub(crate) fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

pub(crate) fn as_text<S: serde::Serializer>(value: &impl std::fmt::Display, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_str(value)
}
