//! Estimates a task's CPU time and memory from its experiment's count of its work. No throughput has been measured on
//! a GPU, so a task on a GPU gets no time estimate.

use std::path::Path;

use super::plan::{Plan, Task};
use crate::experiments::lab::net::Shape;
use crate::experiments::lab::train;
use crate::experiments::setup::LoopSettings;
use crate::experiments::{Cost, Experiment as _, Workload};
use crate::files;
use crate::settings::{Band, as_stored};

/// Floating-point operations per second on one CPU thread, as measured on Zen 3.
const THREAD_RATE: f64 = 65e9;

pub(super) struct Needs {
    pub cpu_seconds: f64,
    pub bytes: f64,
}

/// The size of a pretrained model.
#[derive(Clone, Copy)]
pub(super) struct Size {
    pub bytes: f64,
    /// The bytes of the weights that one token uses. In a mixture of experts, only the chosen experts count.
    pub active_bytes: f64,
    pub blocks: f64,
    pub is_at_hand: bool,
}

/// The work that a task's experiment counts, scaled up for any loops.
fn cost(task: &Task, blocks: f64, checkpoints: usize) -> Cost {
    // A file of pairs is taken to have one on each line.
    let file = task.settings.get("pairs").and_then(|path| files::read_text(Path::new(path.as_str()?)).ok());
    let pairs = task.rows.first().map(|(_, rows)| rows.len()).or(file.map(|text| text.lines().count())).unwrap_or(1);
    let LoopSettings { r#loop: band, loops } = as_stored(&task.settings);
    // With no band given, each loop (such as a pass of Ouro) is assumed to cost a third of the layers.
    let share = band.as_ref().map_or(1.0 / 3.0, |Band(band)| band.len() as f64 / blocks);
    let looping = 1.0 + share * loops.unwrap_or(band.is_some().into()) as f64;
    match task.parsed.cost(&Workload { blocks, pairs: pairs as f64, checkpoints }) {
        Cost::Tokens(tokens) => Cost::Tokens(looping * tokens),
        samples => samples,
    }
}

/// Estimates the time and memory of a task on a pretrained model.
pub(super) fn on_model(task: &Task, size: Size) -> Option<Needs> {
    let Cost::Tokens(tokens) = cost(task, size.blocks, 1) else { return None };
    // A weight is two bytes, and costs two operations for each token. The embeddings cost none.
    let operations = 0.8 * size.active_bytes * tokens;
    Some(Needs {
        cpu_seconds: 1.0 + operations / (THREAD_RATE * rayon::current_num_threads() as f64),
        bytes: 1.15 * size.bytes + 5e8,
    })
}

/// A task and its ancestors: the task whose checkpoint it takes, the task whose checkpoint that one takes, and so on.
fn lineage<'a>(plan: &'a Plan, task: &'a Task) -> impl Iterator<Item = &'a Task> {
    std::iter::successors(Some(task), |task| {
        let (_, parent) = task.links.iter().find(|(setting, _)| task.fields.form(setting).is_checkpoint())?;
        Some(&plan.tasks[*parent])
    })
}

fn as_training(task: &Task) -> Option<train::Settings> {
    (task.command == train::Settings::KIND).then(|| as_stored(&task.settings))
}

/// Estimates the time and memory of a task on a lab model. `None` if no task of the plan sets that model's shape.
pub(super) fn in_lab(plan: &Plan, task: &Task) -> Option<Needs> {
    let latest = lineage(plan, task).find_map(as_training)?;
    let mut first = as_training(lineage(plan, task).last()?).filter(|first| first.from.is_none())?;
    let Shape { blocks, heads, width, passes, .. } = first.shape.resolve(first.task).ok()?;
    let [blocks, heads, width] = [blocks * passes.unwrap_or(1), heads, width].map(|size| size as f64);
    let [[usual_length, ..], [usual_symbols, ..]] = latest.task.sizes();
    let length = latest.of_task.length.unwrap_or(usual_length) as f64;
    let symbols = latest.of_task.symbols.unwrap_or(usual_symbols) as f64;
    let sample_tokens = latest.task.typical_tokens(length, symbols);
    let weights = width * (11.0 * blocks * width + symbols);
    let checkpoints = latest.save_every.map_or(1, |every| (latest.steps / every).max(1));
    let (samples, steps) = match cost(task, blocks, checkpoints) {
        Cost::LabSamples { samples, steps } => (samples as f64, steps),
        Cost::Tokens(tokens) => (tokens / sample_tokens / 3.0, 0),
    };
    // Small models run far below the throughput of large ones, and pay extra per step, token and pair of tokens.
    let of_token = 6.0 * weights / THREAD_RATE + 3e-6 + 3e-8 * blocks * width + 1e-8 * blocks * heads * sample_tokens;
    let computing = samples * sample_tokens * of_token / rayon::current_num_threads() as f64;
    Some(Needs { cpu_seconds: 0.2 + 2e-3 * steps as f64 + computing, bytes: 1e8 + 200.0 * weights })
}
