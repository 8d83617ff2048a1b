//! Flags that many commands share. A command fills in its defaults, and the filled flags are its result's `settings`.

use std::collections::{HashMap, HashSet};
use std::path::Path;

use clap::Args;
use serde::Serialize;
use serde_json::{Map, Value};

use super::values::{count, size};
use crate::Result;
use crate::checkpoint::Checkpoint;
use crate::engine::{Device, Dtype, Kernels};
use crate::error::require;
use crate::experiments::Question;
use crate::programs::table::MAX_ROWS;
use crate::programs::{Design, Format, Order, Program, Programs, read_programs};

pub(super) const DEFAULT_MODEL: &str = "smollm2-360m";
/// Settings that can name a checkpoint's folder. All but the first are the lab's.
pub(super) const CHECKPOINTS: [&str; 8] =
    ["model", "models", "from", "attention", "mlp", "embeddings", "checkpoint", "descendant"];
/// The most programs in a run.
const MOST_PROGRAMS: usize = MAX_ROWS;

/// The flags of every command that runs a model.
#[derive(Args, Serialize, Clone)]
pub(super) struct Common {
    /// An alias (see `chainprobe models`), a hub id owner/name[@revision], or a folder
    #[arg(long, default_value = DEFAULT_MODEL, help_heading = "Model")]
    pub model: String,
    /// auto, cpu, cuda or cuda:N
    #[arg(long, default_value = "auto", help_heading = "Model")]
    #[serde(serialize_with = "as_text")]
    pub device: Device,
    /// The precision of the arithmetic [default: f32 on the CPU, and on CUDA bf16, or split for patch, trace and cutoff]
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
pub(super) struct Output {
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

/// The flags of every command that measures a model.
#[derive(Args, Serialize, Clone)]
pub(super) struct Measuring {
    /// Measure with this adapter in place
    #[arg(long, value_name = "FILE", help_heading = "Model")]
    pub adapter: Option<String>,
    /// The layer of an adapter whose file records none, such as the paper's .pt files
    #[arg(long, value_name = "LAYER", requires = "adapter", help_heading = "Model")]
    pub adapter_layer: Option<usize>,
    #[command(flatten)]
    #[serde(flatten)]
    pub common: Common,
}

#[derive(Args, Serialize, Clone)]
#[command(next_help_heading = "Programs")]
pub(super) struct ProgramFlags {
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
    pub format: String,
    /// Solved programs to place before each prompt [default: 0]
    #[arg(long, value_parser = count::<0, 1000>)]
    pub shots: Option<usize>,
    /// Your own programs instead: JSON Lines, JSON, CSV or TSV, with `prompt` and `answer`
    #[arg(long, value_name = "FILE")]
    pub programs: Option<String>,
}

/// Programs as the flags describe them.
pub(super) struct Supply {
    /// The given ones if there are any, and otherwise drawn ones.
    pub programs: Programs,
    pub given: Option<Vec<Program>>,
}

pub(super) fn as_text<S: serde::Serializer>(value: &impl std::fmt::Display, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_str(value)
}

/// Settings as flags. Lists are joined with commas.
pub(super) fn words(settings: &Map<String, Value>) -> Vec<String> {
    fn text(value: &Value) -> String {
        match value {
            Value::String(text) => text.clone(),
            Value::Array(items) => items.iter().map(text).collect::<Vec<_>>().join(","),
            other => other.to_string(),
        }
    }
    let word = |(name, value): (&String, &Value)| match value {
        Value::Null | Value::Bool(false) => None,
        Value::Bool(true) => Some(format!("--{}", name.replace('_', "-"))),
        _ => Some(format!("--{}={}", name.replace('_', "-"), text(value))),
    };
    settings.iter().filter_map(word).collect()
}

impl ProgramFlags {
    /// Fills in the design's defaults, and reads the user's programs.
    pub fn supply(&mut self, checkpoint: &Checkpoint, seed: u64, chains: usize, order: Order) -> Result<Supply> {
        let (chains, order) = (*self.chains.get_or_insert(chains), *self.order.get_or_insert(order));
        let design =
            Design { chains, order, format: Format::open(&self.format)?, shots: *self.shots.get_or_insert(0), seed };
        let drawn = Programs::new(checkpoint.tokenizer(), design);
        let given = self.programs.as_ref().map(|path| read_programs(Path::new(path))).transpose()?;
        Ok(Supply { programs: given.clone().map_or(drawn.clone(), |given| drawn.given(given)), given })
    }

    /// As [`ProgramFlags::supply`], for a command that measures on the programs, where given ones have no design.
    pub fn supply_to_measure(
        &mut self,
        checkpoint: &Checkpoint,
        seed: u64,
        chains: usize,
        order: Order,
    ) -> Result<Supply> {
        let designed =
            [("chains", self.chains.is_some()), ("order", self.order.is_some()), ("shots", self.shots.is_some())];
        for (flag, is_given) in designed {
            require!(
                !is_given || self.programs.is_none(),
                "--{flag} is for drawn programs, and cannot change those of --programs"
            );
        }
        let supply = self.supply(checkpoint, seed, chains, order)?;
        if supply.given.is_some() {
            (self.chains, self.order, self.shots) = (None, None, None);
        }
        Ok(supply)
    }
}

impl Supply {
    /// `n` drawn programs at each depth; or the given ones, of which `depths` and `n` keep fewer if they are set. All are
    /// known to fit the model's context.
    pub fn sample(&self, checkpoint: &Checkpoint, depths: Option<&[usize]>, n: Option<usize>) -> Result<Vec<Program>> {
        let fits =
            |program: &Program| Question::of(checkpoint.tokenizer(), checkpoint.architecture(), program).map(drop);
        let Some(given) = &self.given else {
            let (depths, n) = (depths.unwrap_or_default(), n.unwrap_or(0));
            require!(
                depths.len() * n <= MOST_PROGRAMS,
                "--n {n} at {} depths is over the limit of {MOST_PROGRAMS} programs",
                depths.len()
            );
            self.programs.sample(&depths[depths.len().saturating_sub(1)..], 1)?.iter().try_for_each(fits)?;
            return self.programs.sample(depths, n);
        };
        let mut counts = HashMap::<Option<usize>, usize>::new();
        let is_wanted = |program: &&Program| {
            let count = counts.entry(program.depth).and_modify(|count| *count += 1).or_insert(1);
            n.is_none_or(|n| *count <= n)
                && depths.is_none_or(|depths| program.depth.is_some_and(|depth| depths.contains(&depth)))
        };
        let kept: Vec<Program> = given.iter().filter(is_wanted).cloned().collect();
        require!(!kept.is_empty(), "no program of --programs has the depth that is asked for");
        kept.iter().max_by_key(|program| program.prompt.len()).map(fits).transpose()?;
        Ok(kept)
    }

    /// `n` drawn programs at each depth, passing over any that is among the given ones.
    pub fn unseen(&self, checkpoint: &Checkpoint, depths: &[usize], n: usize) -> Result<Vec<Program>> {
        let drawn = Self { programs: self.programs.drawn(), given: None };
        let seen: HashSet<&str> = self.given.iter().flatten().map(|program| program.prompt.as_str()).collect();
        let first = drawn.sample(checkpoint, Some(depths), Some(n))?;
        if first.iter().all(|program| !seen.contains(&*program.prompt)) {
            return Ok(first);
        }
        let is_new =
            |program: &Result<Program>| program.as_ref().map_or(true, |program| !seen.contains(&*program.prompt));
        depths
            .iter()
            .flat_map(|&depth| drawn.programs.of_depth(depth).take(n + 2 * seen.len()).filter(is_new).take(n))
            .collect()
    }

    /// A default that holds for drawn programs alone.
    pub fn fill<T>(&self, flag: &mut Option<T>, default: T) {
        if self.given.is_none() {
            flag.get_or_insert(default);
        }
    }

    /// The depth of the given programs, if they all have one.
    pub fn only_depth(&self) -> Option<usize> {
        let given = self.given.as_ref()?;
        given.first()?.depth.filter(|&depth| given.iter().all(|program| program.depth == Some(depth)))
    }
}
