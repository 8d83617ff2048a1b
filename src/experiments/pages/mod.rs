//! The sentences and figures that several pages share. A result may come from any file, so no page trusts its shapes.

pub(crate) mod hybrid;
pub(crate) mod pairs;

use crate::checkpoint::Thinking;
use crate::engine::Kernels;
use crate::error::{Message, Spelling, set_to};
use crate::experiments::Keep;
use crate::experiments::pairs::BF16_NOISE;
use crate::experiments::setup::{Common, ProgramSettings, PromptSettings, settings_of};
use crate::experiments::spelling::{FAR, OtherSpelling, Spelt};
use crate::figures::{Heatmap, Page, Panel, Scale, counted, of_value, shell_word, visible};
use crate::saved::{Run, Saved};
use crate::settings::as_stored;
use crate::tasks::TaskKind;
use serde::Deserialize;

pub(crate) const EFFECT: &str = "An effect of 1 brings back the clean prompt's whole margin, and 0 none of it.";

/// Gives an experiment's page what every page has: its title, its cautions, and where it came from.
pub(super) fn framed(mut page: Page, name: &str, saved: &Saved) -> Page {
    let name = if page.title.is_empty() { name } else { &page.title };
    page.title = format!("{name}: {}", saved.subject());
    if let Some(other) = saved.run.adapter.as_ref().and_then(|adapter| adapter.other_model.as_ref()) {
        page.notes.push(format!("The adapter was trained on {other}, not on this model."));
    }
    let fit = saved.fields.get("dictionary").and_then(|fit| crate::dictionary::Fit::deserialize(fit).ok());
    page.cautions.extend(fit.map(|fit| fit.to_string()));
    let other_spelling = saved.fields.get("other_spelling").and_then(|found| OtherSpelling::deserialize(found).ok());
    page.cautions.splice(0..0, other_spelling.map(spelling_note));
    page.cautions.extend(saved.run.notes.iter().map(Message::to_string));

    let Run { command, model, device, dtype, version, .. } = &saved.run;
    let revision = model.revision.as_ref().map_or(String::new(), |commit| format!(" at revision {commit}"));
    let is_emulated = device.starts_with("cpu") && as_stored::<Common>(&saved.settings).kernels == Kernels::Cuda;
    let emulated = if is_emulated { ", CUDA kernels emulated" } else { "" };
    let facts = format!("{}{revision}; {device}, {dtype}{emulated}; chainprobe {version}", model.id);
    Page { origin: Some((command.clone(), facts)), ..page }
}

fn spelling_note(OtherSpelling { checked, likelier, scored, other }: OtherSpelling) -> String {
    let shown = |spelling: &Spelt| format!("\"{}\" at {:.2}", visible(&spelling.text), spelling.logprob);
    let (how, way_out) = if other.text.starts_with(' ') {
        ("with", format!("give {}", set_to("answer_space", "always")))
    } else {
        ("without", format!("give {}, and write no space before them", set_to("answer_space", "never")))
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

/// The named settings of a result, as flags with a space before each.
pub(crate) fn flags(saved: &Saved, names: &[&str]) -> String {
    let flag = |name: &&str| {
        let value = saved.settings.get(*name).filter(|value| !value.is_null())?;
        Some(format!(" {} {}", Spelling::Flags.name(name), shell_word(&of_value(value))))
    };
    names.iter().filter_map(flag).collect()
}

/// The flags that put a result's adapter and its loop in place.
pub(crate) fn adapter_flags(saved: &Saved) -> String {
    flags(saved, &["adapter", "adapter_layer", "loop", "loops"])
}

pub(crate) fn is_on_facts(saved: &Saved) -> bool {
    as_stored::<ProgramSettings>(&saved.settings).task == TaskKind::Facts
}

/// A command on the same model and task and with the same wording, without the adapter.
pub(crate) fn command(saved: &Saved, name: &str, own_flags: &str) -> String {
    let Common { model, base_weights, .. } = as_stored(&saved.settings);
    let is_python = as_stored::<ProgramSettings>(&saved.settings).format == ProgramSettings::default().format;
    let wording = flags(saved, if is_python { &["roots"] } else { &["format", "roots"] });
    let task = if is_on_facts(saved) { " --task facts" } else { "" };
    let prompting = as_stored::<PromptSettings>(&saved.settings).settle(None, Thinking::Off);
    let typed = |(name, value): (&str, Option<String>)| {
        format!(
            " {}{}",
            Spelling::Flags.name(name),
            value.map_or(String::new(), |value| format!(" {}", shell_word(&value)))
        )
    };
    let prompting: String = settings_of(&prompting).into_iter().map(typed).collect::<String>();
    let base = if base_weights { " --base-weights" } else { "" };
    format!(
        "chainprobe {name} --model {}{base}{task}{wording}{prompting} {}",
        shell_word(&model),
        own_flags.trim_start()
    )
}

/// Says which pairs were averaged, and why.
pub(crate) fn keep_note(asked: Keep, keep: Keep) -> String {
    let weighted =
        format!("every pair counts, weighted by the square of its change in margin ({})", set_to("keep", "all"));
    match keep {
        Keep::All if asked == Keep::Auto => {
            format!(
                "The model solves too few pairs for the paper's rule (under 2 of the first 48 at some level), so {weighted}."
            )
        }
        Keep::All => format!("Here {weighted}."),
        _ => {
            format!(
                "Only pairs whose two prompts the model gets right count, which is the paper's rule ({}).",
                set_to("keep", "solved")
            )
        }
    }
}

/// A heatmap with a column for each block, as `patch` has. The panels' cells are `[block][head]`.
pub(crate) fn by_head(mut panels: Vec<Panel>, scale: Scale, bar_label: &str) -> Heatmap {
    let heads = panels.iter().flat_map(|panel| &panel.cells).map(Vec::len).max().unwrap_or(0);
    for Panel { cells, .. } in &mut panels {
        *cells = (0..heads).map(|head| cells.iter().map(|block| *block.get(head)?).collect()).collect();
    }
    Heatmap { x_label: "block".into(), ..Heatmap::by_layer("head", numbered(0, heads), panels, scale, bar_label) }
}

pub(crate) fn transposed(rows: &[Vec<f64>]) -> Vec<Vec<Option<f64>>> {
    let columns = rows.iter().map(Vec::len).max().unwrap_or(0);
    (0..columns).map(|column| rows.iter().map(|row| row.get(column).copied()).collect()).collect()
}

pub(crate) fn filled(row: &[f64]) -> Vec<Option<f64>> {
    row.iter().copied().map(Some).collect()
}

/// Each cell of a grid, with its row and column.
pub(crate) fn cells<T>(grid: &[Vec<T>]) -> impl Iterator<Item = (usize, usize, &T)> {
    grid.iter()
        .enumerate()
        .flat_map(|(row, cells)| cells.iter().enumerate().map(move |(column, cell)| (row, column, cell)))
}

/// The first few and the last few of a ranking, each with its rank from 0.
pub(crate) fn ends<T>(ranked: &[T]) -> impl Iterator<Item = (usize, &T)> {
    ranked.iter().enumerate().filter(|&(rank, _)| rank < 8 || rank + 4 >= ranked.len())
}

/// The labels `first`, `first + 1` and so on.
pub(crate) fn numbered(first: usize, count: usize) -> Vec<String> {
    (first..first + count).map(|number| number.to_string()).collect()
}

/// Warns that `small` of `pairs` changes in margin are near the noise of bf16, if any is.
pub(crate) fn rounding_note(small: usize, pairs: usize) -> Option<String> {
    (small > 0).then(|| {
        format!(
            "In {small} of {} the margin changes by less than {:.1}, and on SmolLM2-135M bf16's rounding alone moves \
             such a change by about {BF16_NOISE}. The effects may be partly noise: run again with {}.",
            counted(pairs, "pair"),
            10.0 * BF16_NOISE,
            set_to("dtype", "split")
        )
    })
}
