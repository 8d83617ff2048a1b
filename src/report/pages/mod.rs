//! What each kind of result says and shows. A result may come from any file, so nothing here trusts its shapes.

mod ablate;
mod adapters;
mod answers;
mod attention;
mod circuit;
mod cutoff;
mod evidence;
mod generate;
mod lab;
mod lens;
mod logits;
mod naming;
mod overlay;
mod overview;
mod panel;
mod patch;
mod paths;
mod probe;
mod reach;
mod record;
mod relay;
mod sweep;
mod trace;
mod train;
mod written_answers;

pub(super) use overview::page as overview;

use serde::Deserialize;

use super::figure::{Heatmap, Panel, Scale};
use super::text::{counted, of_value, visible};
use super::{Page, shell_word};
use crate::Result;
use crate::checkpoint::Thinking;
use crate::engine::Dtype;
use crate::error::input;
use crate::experiments::setup::PromptSettings;
use crate::experiments::spelling::{FAR, OtherSpelling, Spelling};
use crate::experiments::{Keep, answer};
use crate::saved::Saved;
use crate::tasks::TaskKind;

/// A bootstrap of fewer things than this is misleading.
const FEW: usize = 10;
/// About how far bf16 moves a change in margin: on SmolLM2-135M, by 0.07 to 0.09. See docs/cuda.md.
const BF16_NOISE: f32 = 0.1;
const EFFECT: &str = "An effect of 1 brings back the clean prompt's whole margin, and 0 none of it.";

pub(super) fn of(saved: &Saved) -> Result<Page> {
    let (name, mut page) = match saved.kind.as_str() {
        "reach" => ("Reach", reach::page(saved, saved.outcome()?)),
        "lens" => ("Logit lens", lens::page(saved, &saved.outcome()?)),
        "patch" => ("Patching", patch::page(saved, saved.outcome()?)),
        "trace" => ("Restoration trace", trace::page(saved, &saved.outcome()?)),
        "cutoff" => ("Pointer cutoff", cutoff::page(saved, &saved.outcome()?)),
        "attention" => ("Attention", attention::page(saved, &saved.outcome()?)),
        "logits" => ("Logit attribution", logits::page(saved, &saved.outcome()?)),
        "paths" => ("Path patching", paths::page(saved, &saved.outcome()?)),
        "circuit" => ("Circuit", circuit::page(saved, &saved.outcome()?)),
        "ablate" if saved.fields.contains_key("pairs") => {
            ("Ablation", ablate::on_pairs::page(saved, &saved.outcome()?))
        }
        "ablate" => ("Ablation", ablate::page(saved, saved.outcome()?)),
        "relay" => ("Relay", relay::relay(saved, &saved.outcome()?)),
        "strides" => ("Strides", relay::strides(saved, &saved.outcome()?)),
        "probe" => ("Probe", probe::page(saved, &saved.outcome()?)),
        "record" => ("Recorded activations", record::page(saved, &saved.outcome()?)),
        "generate" => ("Generated text", generate::page(saved, &saved.outcome()?)),
        "answer" => {
            let outcome: answer::Outcome = saved.outcome()?;
            let rows = saved.rows(outcome.subject.items.len());
            ("Answers", written_answers::page(&saved.subject(), &outcome, &rows, saved.setting("chains")))
        }
        "train" => ("Adapter training", train::page(saved, saved.outcome()?)),
        "sweep" => ("Placement sweep", sweep::page(saved, &saved.outcome()?)),
        "lab-train" => ("Training from scratch", lab::train(saved, &saved.outcome()?)),
        "lab-graft" => ("Graft", lab::graft(saved, &saved.outcome()?)),
        "lab-inspect" => ("Inspection", lab::inspect(&saved.outcome()?)),
        "lab-prune" => ("Pruning", lab::prune(&saved.outcome()?)),
        "lab-corpus" => ("Sampled text", lab::corpus(saved, &saved.outcome()?)),
        other => return Err(input!("a result of kind {other:?} is unknown to this chainprobe; upgrade chainprobe")),
    };
    let name = if page.title.is_empty() { name } else { &page.title };
    page.title = format!("{name}: {}", saved.subject());
    if let Some(other) = saved.run.adapter.as_ref().and_then(|adapter| adapter.other_model.as_ref()) {
        page.notes.push(format!("The adapter was trained on {other}, not on this model."));
    }
    let other_spelling = saved.fields.get("other_spelling").and_then(|found| OtherSpelling::deserialize(found).ok());
    page.cautions.splice(0..0, other_spelling.map(spelling_note));
    page.cautions.extend(saved.run.notes.iter().cloned());
    Ok(page)
}

fn spelling_note(OtherSpelling { checked, likelier, scored, other }: OtherSpelling) -> String {
    let shown = |spelling: &Spelling| format!("\"{}\" at {:.2}", visible(&spelling.text), spelling.logprob);
    let (how, way_out) = if other.text.starts_with(' ') {
        ("with", "give --answer-space always")
    } else {
        ("without", "give --answer-space never, and write no space before them")
    };
    format!(
        "Warning: {likelier} of the {} checked {} over {FAR} times likelier {how} a space first, such as {} against the \
         scored {}. If that spelling is meant, {way_out}.",
        counted(checked, "answer"),
        if likelier == 1 { "is" } else { "are" },
        shown(&other),
        shown(&scored),
    )
}

/// Those of these settings that a result has, as flags with a space before each.
fn flags(saved: &Saved, names: &[&str]) -> String {
    let flag = |name: &&str| {
        let value = saved.settings.get(*name).filter(|value| !value.is_null())?;
        Some(format!(" --{} {}", name.replace('_', "-"), shell_word(&of_value(value))))
    };
    names.iter().filter_map(flag).collect()
}

/// Those that put a result's adapter and its loop in place.
fn adapter_flags(saved: &Saved) -> String {
    flags(saved, &["adapter", "adapter_layer", "loop", "loops"])
}

fn is_on_facts(saved: &Saved) -> bool {
    saved.setting("task") == Some(TaskKind::Facts)
}

/// A command on the same model and task and with the same wording, without the adapter.
fn command(saved: &Saved, name: &str, own_flags: &str) -> String {
    let model = saved.setting::<String>("model").unwrap_or_else(|| saved.run.model.id.clone());
    let is_python = saved.setting::<String>("format").is_none_or(|format| format == "python");
    let wording = flags(saved, if is_python { &["roots"] } else { &["format", "roots"] });
    let task = if is_on_facts(saved) { " --task facts" } else { "" };
    let prompting = PromptSettings::deserialize(&saved.settings).unwrap_or_default().settle(None, Thinking::Off);
    let typed = |(name, value): (&str, Option<String>)| {
        format!(" {name}{}", value.map_or(String::new(), |value| format!(" {}", shell_word(&value))))
    };
    let prompting: String = prompting.flags().into_iter().map(typed).collect::<String>();
    let base = if saved.setting("base_weights") == Some(true) { " --base-weights" } else { "" };
    format!(
        "chainprobe {name} --model {}{base}{task}{wording}{prompting} {}",
        shell_word(&model),
        own_flags.trim_start()
    )
}

/// Says which pairs were averaged, and why.
fn keep_note(saved: &Saved, keep: Keep) -> String {
    let weighted = "every pair counts, weighted by the square of its change in margin (--keep all)";
    match keep {
        Keep::All if saved.setting("keep") == Some(Keep::Auto) => {
            format!(
                "The model solves too few pairs for the paper's rule (under 2 of the first 48 at some level), so {weighted}."
            )
        }
        Keep::All => format!("Here {weighted}."),
        _ => {
            "Only pairs whose two prompts the model gets right count, which is the paper's rule (--keep solved).".into()
        }
    }
}

/// Warns of a result in bf16 that has changes in margin within ten times its noise. One such pair can spoil a mean.
fn rounding_note(saved: &Saved, changes: impl Iterator<Item = f32>) -> Option<String> {
    let limit = 10.0 * BF16_NOISE;
    let changes: Vec<f32> = changes.collect();
    let small = changes.iter().filter(|change| change.abs() < limit).count();
    (saved.run.dtype == Dtype::Bf16 && small > 0).then(|| {
        format!(
            "In {small} of {} the margin changes by less than {limit:.1}, and on SmolLM2-135M bf16's rounding alone moves \
             such a change by about {BF16_NOISE}. The effects may be partly noise: run again with --dtype split.",
            counted(changes.len(), "pair")
        )
    })
}

/// A heatmap with a column for each block, as `patch` has. The panels' cells are `[block][head]`.
fn by_head(mut panels: Vec<Panel>, scale: Scale, bar_label: &str) -> Heatmap {
    let heads = panels.iter().flat_map(|panel| &panel.cells).map(Vec::len).max().unwrap_or(0);
    for Panel { cells, .. } in &mut panels {
        *cells = (0..heads).map(|head| cells.iter().map(|block| *block.get(head)?).collect()).collect();
    }
    Heatmap { x_label: "block".into(), ..Heatmap::by_layer("head", numbered(0, heads), panels, scale, bar_label) }
}

/// Swaps rows and columns.
fn transposed(rows: &[Vec<f64>]) -> Vec<Vec<Option<f64>>> {
    let columns = rows.iter().map(Vec::len).max().unwrap_or(0);
    (0..columns).map(|column| rows.iter().map(|row| row.get(column).copied()).collect()).collect()
}

fn filled(row: &[f64]) -> Vec<Option<f64>> {
    row.iter().copied().map(Some).collect()
}

/// Each cell of a grid, with its row and column.
fn cells<T>(grid: &[Vec<T>]) -> impl Iterator<Item = (usize, usize, &T)> {
    grid.iter()
        .enumerate()
        .flat_map(|(row, cells)| cells.iter().enumerate().map(move |(column, cell)| (row, column, cell)))
}

/// The first few and the last few of a ranking, each with its rank from 0.
fn ends<T>(ranked: &[T]) -> impl Iterator<Item = (usize, &T)> {
    ranked.iter().enumerate().filter(|&(rank, _)| rank < 8 || rank + 4 >= ranked.len())
}

/// The labels `first`, `first + 1` and so on.
fn numbered(first: usize, count: usize) -> Vec<String> {
    (first..first + count).map(|number| number.to_string()).collect()
}
