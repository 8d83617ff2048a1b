//! Groups of settings that many experiments share.

use super::PromptSettings;
use crate::engine::{Device, Dtype, Kernels, Options};
use crate::settings::{AdapterFile, Band, Bytes, Form, FormatName, InputFile, ModelName, TableFile, settings};
use crate::tasks::table::{Columns, MAX_ROWS, PromptTemplate};
use crate::tasks::{Order, TaskKind};

pub(crate) const DEFAULT_MODEL: &str = "smollm2-360m";
pub(super) const MOST_PROGRAMS: usize = MAX_ROWS;

settings! {
    /// The settings of every command that runs a model.
    pub struct Common in "Model" {
        /// An alias (see `chainprobe models`), a Hugging Face id `owner/name[@revision]`, or a folder
        pub model: ModelName = DEFAULT_MODEL.into(),
        /// Run the base weights alone, if the model's folder also holds a PEFT adapter
        pub base_weights: bool,
        /// The device to run on: auto, cpu, cuda, cuda:N, or several as cuda:0,1
        pub device: Device,
        /// The precision of the arithmetic
        #[rules(usually("f32 on the CPU. On CUDA bf16, split for commands on pairs, and f32 for Pythia"))]
        pub dtype: Option<Dtype>,
        /// CPU threads
        #[rules(within(1, 1024), usually("all"))]
        pub threads: Option<usize>,
        /// Memory to use, such as 4GB. Memory-mapped weights are not counted
        #[rules(usually("half the machine's, or most of the GPU's"))]
        pub memory: Option<Bytes>,
        /// Which kernels do the arithmetic
        pub kernels: Kernels,
        /// The seed of all random draws
        pub seed: u64,
        pub output: Output,
    }
}

settings! {
    /// Where a result goes.
    pub struct Output in "Output" {
        /// The folder to write the result to
        #[rules(form(Form::Path), usually("one under reports/, named by the settings"))]
        pub out: Option<String>,
        /// Print the result as JSON, and nothing else
        pub json: bool,
        /// Show no progress
        pub quiet: bool,
        /// Compute again, and replace the result in the folder
        pub force: bool,
    }
}

settings! {
    /// The settings of every command that measures a model.
    pub struct Measuring in "Model" {
        /// Measure with this adapter applied: one from `train`, or a PEFT LoRA folder
        pub adapter: Option<AdapterFile>,
        /// The layer of an adapter whose file records none, such as the paper's .pt files
        #[rules(needs(&["adapter"]))]
        pub adapter_layer: Option<usize>,
        pub looping: LoopSettings,
        pub prompting: PromptSettings,
        pub common: Common,
    }
}

settings! {
    /// Which blocks run more than once.
    pub struct LoopSettings in "Model" {
        /// The transformer blocks to run more than once: 14:24 is 14 to 23
        #[rules(usually("the adapter's, or else all"))]
        pub r#loop: Option<Band>,
        /// How many more times the looped blocks run. For Ouro and the lab's looped models, the total number of passes
        #[rules(within(0, 1000), usually("as in training, or else 1"))]
        pub loops: Option<usize>,
    }
}

settings! {
    /// Which programs an experiment runs on.
    pub struct ProgramSettings in "Programs" {
        /// The kind of synthetic program (prompt) to generate
        pub task: TaskKind,
        /// How many chains of assignments each program has
        #[rules(within(1, 1000))]
        pub chains: Option<usize>,
        /// How many programs to use at each depth, or pairs at each level
        #[rules(within(1, MOST_PROGRAMS))]
        pub n: Option<usize>,
        /// The order of a program's lines
        pub order: Option<Order>,
        /// The programs' wording: python, javascript, english, or a template file
        pub format: FormatName = "python".into(),
        /// Few-shot examples: how many solved programs come before each prompt
        #[rules(within(0, 1000), usually(0))]
        pub shots: Option<usize>,
        /// Your own prompts instead: JSON Lines, JSON, CSV or TSV, with `prompt` and `answer`
        pub programs: Option<TableFile>,
        /// A file of the words that chains start from (roots), or of the names in facts, one on each line
        #[rules(usually("the built-in words"))]
        pub roots: Option<InputFile>,
        pub table: TableSettings,
    }
}

settings! {
    /// How a table's columns are read.
    pub struct TableSettings {
        /// Map our column names to the file's: prompt=statement,answer=attribute
        pub columns: Option<Columns>,
        /// Make each prompt from the row's columns, as in '{subject} lies in'. Write `\n` for a newline, and {{ for a brace
        pub prompt_template: Option<PromptTemplate>,
    }
}

impl Common {
    /// The engine's options that these settings ask for.
    #[doc(hidden)]
    pub fn options(&self) -> Options {
        let mut options = Options::default();
        options.device = self.device;
        options.dtype = self.dtype;
        options.memory = self.memory.map(|Bytes(bytes)| bytes);
        options.kernels = self.kernels;
        options
    }
}

impl LoopSettings {
    pub(crate) fn band(&self) -> Option<std::ops::Range<usize>> {
        self.r#loop.as_ref().map(|Band(band)| band.clone())
    }
}

impl TableSettings {
    pub(crate) fn columns(&self) -> Columns {
        self.columns.clone().unwrap_or_default().with_template(self.prompt_template.clone())
    }
}
