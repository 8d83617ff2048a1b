//! `study --dry-run`: lists the tasks with their estimated costs. It downloads no weights, and nothing for an alias.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use serde_json::{Value, json};

use super::cost::{self, Size};
use super::plan::Plan;
use crate::Progress;
use crate::checkpoint::{Checkpoint, aliases, hub};
use crate::engine::{Device, Options, Runtime};
use crate::error::setting;
use crate::experiments::command_name;
use crate::figures::{Shown, Table, plain, row};
use crate::progress::{bytes, duration};
use crate::saved::RESULT;

fn size(model: &str, progress: &Arc<dyn Progress>) -> Option<Size> {
    if let Some(alias) = aliases::find(model).filter(|_| !Path::new(model).join("config.json").exists()) {
        return Some(Size {
            bytes: 1e9 * alias.gigabytes,
            active_bytes: 1e9 * alias.gigabytes * alias.active_share,
            blocks: alias.blocks as f64,
            is_at_hand: hub::is_cached(alias.id),
        });
    }
    let checkpoint = Checkpoint::open_with(model, progress.clone()).ok()?;
    let shape = checkpoint.architecture();
    let is_at_hand = checkpoint.revision().is_none() || hub::is_cached(checkpoint.id());
    let with_embedding = |of_blocks: usize| 2.0 * (of_blocks + shape.vocabulary * shape.width) as f64;
    let stored: usize = (0..shape.stored_blocks()).map(|block| shape.block_weights(block)).sum();
    Some(Size {
        // FP8 halves the blocks' bytes in the file, but not the work of a pass.
        bytes: with_embedding(if shape.fp8_tile.is_some() { stored / 2 } else { stored }),
        active_bytes: with_embedding(shape.schedule.iter().map(|&block| shape.active_weights(block)).sum()),
        blocks: shape.layers as f64,
        is_at_hand,
    })
}

pub(super) fn describe(plan: &Plan, out: &Path, as_json: bool, progress: &Arc<dyn Progress>) -> String {
    let mut sizes = BTreeMap::new();
    let mut rows = Vec::new();
    let mut entries = Vec::new();
    let mut total_seconds = Some(0.0);
    let mut total_download = 0.0;
    let has_gpu = Runtime::new(&Options::default()).is_ok_and(|runtime| runtime.device != Device::Cpu);
    for task in &plan.tasks {
        let is_first = !sizes.contains_key(task.model());
        let model = (!task.is_in_lab()).then(|| task.model());
        let size = model.and_then(|model| *sizes.entry(model).or_insert_with(|| size(model, progress)));
        let device = task
            .settings
            .get("device")
            .and_then(Value::as_str)
            .and_then(|text| text.parse().ok())
            .unwrap_or(if task.fields.is_default("device", &json!("cpu")) { Device::Cpu } else { Device::Auto });
        let is_wanted = if device == Device::Auto { has_gpu } else { !device.is_cpu() };
        let on_gpu = is_wanted && task.fields.has("device");
        let download = size.filter(|size| is_first && !size.is_at_hand).map(|size| size.bytes);
        let needs =
            if task.is_in_lab() { cost::in_lab(plan, task) } else { size.and_then(|size| cost::on_model(task, size)) };
        let seconds = needs.as_ref().filter(|_| !on_gpu).map(|needs| needs.cpu_seconds);
        let memory = needs.map(|needs| needs.bytes);
        let has_result = out.join(&task.name).join(RESULT).exists();
        if !has_result {
            total_seconds = total_seconds.zip(seconds).map(|(total, own)| total + own);
        }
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
            command_name(&task.command),
            model,
            (!needs.is_empty()).then(|| needs.join(", ")),
            download,
            memory,
            time
        ]);
    }
    progress.end();
    if as_json {
        return format!("{}\n", json!({ "out": out.display().to_string(), "tasks": entries }));
    }
    let table =
        Table::new("plan", Shown::Everywhere, "task, command, model, needs, download, memory, time", rows).text();
    let download = if total_download > 0.0 { bytes(total_download as u64) } else { "nothing".into() };
    plain(&format!(
        "{table}\n{} in all, with {download} to download, into {}.\n\
         Times are for the CPU, and may be off by a factor of two. A task on a GPU has none. Memory includes the weights; {} lowers it.\n",
        total_seconds.map_or("An unknown time".into(), |seconds| format!("About {}", duration(seconds))),
        out.display(),
        setting("memory")
    ))
}
