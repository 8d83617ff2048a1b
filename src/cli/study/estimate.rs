//! `study --dry-run`: the tasks, with a rough count of their arithmetic. It fetches no weights, and for aliases nothing.

use std::collections::BTreeMap;
use std::path::Path;

use clap::ValueEnum;
use serde_json::{Value, json};

use super::commands::typed;
use super::plan::{Plan, Task};
use crate::Result;
use crate::checkpoint::{Checkpoint, aliases, hub};
use crate::cli::Context;
use crate::cli::commands::measure::{ADAPTED_COUNT, ADAPTED_DEPTHS};
use crate::cli::flags::CHECKPOINTS;
use crate::cli::terminal::{duration, print};
use crate::cli::values::List;
use crate::engine::{Device, Options, Runtime};
use crate::lab::net::Shape;
use crate::lab::tasks::Kind;
use crate::progress::bytes;
use crate::report::{RESULT, Shown, Table, plain, row};

/// Operations a second: on one CPU thread as measured on Zen 3, and on a data-centre GPU as assumed.
const THREAD_RATE: f64 = 65e9;
const GPU_RATE: f64 = 100e12;

#[derive(Clone, Copy)]
struct Size {
    bytes: f64,
    blocks: f64,
    is_at_hand: bool,
}

fn size(model: &str, context: &Context) -> Option<Size> {
    if let Some(alias) = aliases::find(model).filter(|_| !Path::new(model).join("config.json").exists()) {
        return Some(Size {
            bytes: 1e9 * alias.gigabytes,
            blocks: alias.blocks as f64,
            is_at_hand: hub::is_cached(alias.id),
        });
    }
    let checkpoint = Checkpoint::open_with(model, context.terminal.clone()).ok()?;
    let (shape, is_at_hand) =
        (checkpoint.architecture(), checkpoint.revision().is_none() || hub::is_cached(checkpoint.id()));
    let block = shape.width * (2 * shape.head_dim * (shape.heads + shape.kv_heads) + 3 * shape.mlp.width);
    Some(Size {
        bytes: 2.0 * (shape.layers * block + shape.vocabulary * shape.width) as f64,
        blocks: shape.layers as f64,
        is_at_hand,
    })
}

fn text(task: &Task, name: &str) -> Option<String> {
    task.settings.get(name).map(|value| value.to_string().replace(['"', '[', ']'], ""))
}

fn number(task: &Task, name: &str, default: f64) -> f64 {
    text(task, name).and_then(|text| text.parse().ok()).unwrap_or(default)
}

/// The training that a task of the lab's does or is about, and the one that gave its model its shape.
fn trainings<'a>(plan: &'a Plan, task: &'a Task) -> Option<[&'a Task; 2]> {
    let parent = |task: &&Task| Some(&plan.tasks[CHECKPOINTS.iter().find_map(|&name| task.parent(name))?]);
    let line: Vec<&Task> = std::iter::successors(Some(task), parent).collect();
    let is_fresh = |task: &&Task| task.command == "lab-train" && !task.settings.contains_key("from");
    Some([line.iter().find(|task| task.command == "lab-train")?, line.last().copied().filter(is_fresh)?])
}

/// The seconds and the memory of a task on a model of the lab's.
fn lab_cost(plan: &Plan, task: &Task) -> Option<(f64, f64)> {
    let [training, first] = trainings(plan, task)?;
    let kind_of = |task: &Task| Kind::from_str(&text(task, "task")?, false).ok();
    let (kind, Shape { blocks, heads, width, .. }) = (kind_of(training)?, kind_of(first)?.shape());
    let [blocks, heads, width] = [("blocks", blocks), ("heads", heads), ("width", width)]
        .map(|(name, default)| number(first, name, default as f64));
    let [length, symbols] =
        [("length", 0), ("symbols", 1)].map(|(name, which)| number(training, name, kind.sizes()[which][0] as f64));
    let (tokens, weights) = (kind.typical_tokens(length, symbols), width * (11.0 * blocks * width + symbols));
    // Small models are far from the rate of large ones, and pay for every step, row and pair of rows besides.
    let sample = tokens * (6.0 * weights / THREAD_RATE + 3e-6 + 3e-8 * blocks * width + 1e-8 * blocks * heads * tokens);
    let samples = match task.command.as_str() {
        "lab-train" => {
            number(task, "steps", 10_000.0) * number(task, "batch", kind.optimizer().0 as f64)
                + 6.0 * number(task, "n", 500.0)
        }
        "lab-prune" => {
            number(task, "steps", 300.0) * number(task, "batch", 16.0)
                + number(task, "sets", 20.0) * number(task, "n", 100.0)
        }
        "lab-inspect" => {
            3.0 * number(task, "n", 100.0)
                * (number(training, "steps", 10_000.0) / number(training, "save_every", f64::MAX)).max(1.0)
        }
        "lab-graft" => 0.0,
        _ => self::tokens(task, blocks) / tokens / 3.0,
    };
    let steps = if task.command == "lab-train" { number(task, "steps", 10_000.0) } else { 0.0 };
    Some((0.2 + 2e-3 * steps + samples * sample / rayon::current_num_threads() as f64, 1e8 + 200.0 * weights))
}

/// A task's work, in tokens taken through the whole model.
fn tokens(task: &Task, blocks: f64) -> f64 {
    let (text, number) = (|name: &str| text(task, name), |name: &str, default: f64| number(task, name, default));
    let list = |name: &str, default: &[usize]| {
        text(name).and_then(|text| text.parse().ok()).map_or(default.to_vec(), |List(list)| list)
    };
    // A line is four tokens, and the query six. The header is shared.
    let program =
        |chains: f64, depth: f64| (4.0 * number("chains", chains) * depth + 6.0) * (1.0 + number("shots", 0.0));
    let programs = |chains, depths: &[usize], n| {
        number("n", n) * list("depths", depths).iter().map(|&d| program(chains, d as f64)).sum::<f64>()
    };
    let adapted = task.settings.contains_key("adapter") || task.links.iter().any(|(flag, _)| flag == "adapter");
    // An adapter about a third of the way up adds a second pass, or a backward one, through the rest.
    let both = 1.65;
    let cutoff = |n: f64, depth: f64| 2e3 * depth + n * depth * blocks * program(3.0, depth) / 5.0;
    let training = || {
        let (steps, deepest) = (number("steps", 1200.0), number("max_depth", 20.0));
        let text =
            if number("kl", 1.0) > 0.0 { 2.6 * number("text_batch", 8.0) * number("text_tokens", 160.0) } else { 0.0 };
        let depths = &ADAPTED_DEPTHS
            [..(ADAPTED_DEPTHS.partition_point(|&depth| depth as f64 <= deepest) + 1).min(ADAPTED_DEPTHS.len())];
        let test = if task.settings.get("no_eval") == Some(&Value::Bool(true)) {
            0.0
        } else {
            programs(2.0, depths, ADAPTED_COUNT as f64)
        };
        steps * (both * number("batch", 16.0) * program(2.0, (deepest + 1.0) / 2.0) + text) + both * test
    };
    match task.command.as_str() {
        "reach" if adapted => both * programs(2.0, &ADAPTED_DEPTHS, ADAPTED_COUNT as f64),
        "reach" => programs(3.0, &[1, 2, 3, 4, 5, 6], 200.0),
        "cutoff" => cutoff(number("n", 24.0), number("depth", 3.0)),
        "trace" => number("n", 24.0) * blocks * program(3.0, number("depth", 3.0)).powi(2) / 10.0,
        "relay" if adapted => both * number("n", 600.0) * program(2.0, number("depth", 16.0)),
        "relay" => number("n", 600.0) * program(2.0, number("depth", 8.0)),
        "strides" => number("n", 60.0) * program(2.0, number("depth", 16.0)),
        "ablate" => {
            programs(2.0, &[2, 3, 4], 100.0)
                * (2.5 + if task.settings.contains_key("scan") { 0.7 * blocks } else { 0.0 })
        }
        "train" => training(),
        "sweep" => cutoff(24.0, 3.0) + training() * (list("layers", &[0; 5]).len() * list("seeds", &[0]).len()) as f64,
        "patch" => 50.0 * blocks * task.rows.first().map_or(1, |(_, rows)| rows.len()) as f64,
        "lab-corpus" => 1.5 * number("n", 1024.0) * number("tokens", 96.0),
        _ => 2000.0,
    }
}

pub(super) fn print_plan(plan: &Plan, out: &Path, as_json: bool, context: &Context) -> Result<()> {
    let (mut sizes, mut rows, mut entries) = (BTreeMap::new(), Vec::new(), Vec::new());
    let (mut total_seconds, mut total_download) = (0.0, 0.0);
    let has_gpu = Runtime::new(&Options::default()).is_ok_and(|runtime| runtime.device != Device::Cpu);
    for task in &plan.tasks {
        let is_first = !sizes.contains_key(task.model());
        let model = (!task.is_in_lab()).then(|| task.model());
        let size = model.and_then(|model| *sizes.entry(model).or_insert_with(|| size(model, context)));
        let device = task
            .settings
            .get("device")
            .and_then(Value::as_str)
            .and_then(|text| text.parse().ok())
            .unwrap_or(Device::Auto);
        let on_gpu = matches!(device, Device::Cuda(_)) || (device == Device::Auto && has_gpu);
        let rate = if on_gpu { GPU_RATE } else { THREAD_RATE * rayon::current_num_threads() as f64 };
        let download = size.filter(|size| is_first && !size.is_at_hand).map(|size| size.bytes);
        // A weight is two bytes, and costs two operations for each token; the embeddings cost none.
        let seconds = size.map(|size| 1.0 + 0.8 * size.bytes * tokens(task, size.blocks) / rate);
        let memory = size.map(|size| 1.15 * size.bytes + 5e8);
        let (seconds, memory) = if task.is_in_lab() { lab_cost(plan, task).unzip() } else { (seconds, memory) };
        let has_result = out.join(&task.name).join(RESULT).exists();
        total_seconds += seconds.filter(|_| !has_result).unwrap_or(0.0);
        total_download += download.unwrap_or(0.0);
        let needs: Vec<&str> = task.links.iter().map(|(_, parent)| plan.tasks[*parent].name.as_str()).collect();
        entries.push(json!({
            "name": task.name, "kind": task.command, "settings": task.settings, "needs": needs,
            "download_bytes": download.map(f64::round), "memory_bytes": memory.map(f64::round), "seconds": seconds.map(f64::ceil), "done": has_result,
        }));
        let time = if has_result { "done".into() } else { seconds.map_or("unknown".into(), duration) };
        let [download, memory] = [download, memory].map(|size| size.map(|size| bytes(size as u64)));
        rows.push(row![
            &*task.name,
            typed(&task.command),
            model,
            (!needs.is_empty()).then(|| needs.join(", ")),
            download,
            memory,
            time
        ]);
    }
    context.terminal.clear();
    if as_json {
        return print(format!("{}\n", json!({ "out": out.display().to_string(), "tasks": entries })));
    }
    let table =
        Table::new("plan", Shown::Everywhere, "task, command, model, needs, download, memory, time", rows).text();
    let download = if total_download > 0.0 { bytes(total_download as u64) } else { "nothing".into() };
    print(plain(&format!(
        "{table}\nAbout {} in all, with {download} to download, into {}.\n\
         Times may be off by a factor of two, or more on a GPU. Memory includes the weights; --memory lowers it.\n",
        duration(total_seconds),
        out.display()
    )))
}
