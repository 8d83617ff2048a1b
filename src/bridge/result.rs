//! A result as a notebook shows it, saves it, and hands it to the next command.

use std::path::Path;

use safetensors::tensor::{Dtype, SafeTensors};
use serde_json::{Map, Value, json};

use super::with_keywords;
use crate::error::{input, require};
use crate::report::{Page, Table, plain};
use crate::runs::{Copier, Done, flags_of, typed};
use crate::{Error, Progress, Result, report, study};

/// A result, with its sentences in Python's terms.
pub struct Shown(pub Done);

/// A figure, drawn.
pub struct Picture {
    /// The bytes of its PNG.
    pub png: Vec<u8>,
    /// The text of its SVG.
    pub svg: String,
    /// The width at which to show it, in pixels.
    pub width: usize,
}

/// Where a result's file has a tensor of little-endian f32.
pub struct NamedTensor {
    /// Such as `blocks.3.hook_resid_pre`.
    pub name: String,
    /// The length of each axis.
    pub shape: Vec<usize>,
    /// The byte at which it starts.
    pub offset: usize,
}

impl Shown {
    /// Those of one of its safetensors files, in the file's order.
    pub fn tensors(path: &Path) -> Result<Vec<NamedTensor>> {
        let file = std::fs::File::open(path).map_err(|e| Error::in_file(path, e))?;
        // SAFETY: the mapping is read-only, and only its header is read, which is checked.
        let map = unsafe { memmap2::Mmap::map(&file) }.map_err(|e| Error::in_file(path, e))?;
        let (header_size, header) = SafeTensors::read_metadata(&map).map_err(|e| Error::in_file(path, e))?;
        let mut tensors = Vec::new();
        for (name, tensor) in header.tensors() {
            require!(tensor.dtype == Dtype::F32, "{}: the tensor {name} is not f32", path.display());
            let offset = size_of::<u64>() + header_size + tensor.data_offsets.0;
            tensors.push(NamedTensor { name, shape: tensor.shape.clone(), offset });
        }
        tensors.sort_by_key(|tensor| tensor.offset);
        Ok(tensors)
    }

    /// The text of `result.json`.
    pub fn json(&self) -> Result<String> {
        self.0.saved.to_json()
    }

    /// Its title and sentences, its short tables as text, and what is known of each figure.
    pub fn summary(&self) -> Value {
        let Page { title, answer, cautions, notes, tables, figures, .. } = &self.0.page;
        let sentence = |text: &String| with_keywords(&plain(text));
        let short = tables.iter().filter(|table| table.shown == report::Shown::Everywhere);
        let figure = |figure: &report::Figure| json!({"name": figure.name, "caption": sentence(&figure.caption)});
        json!({
            "kind": self.0.saved.kind,
            "title": plain(title),
            "answer": sentence(answer),
            "notes": cautions.iter().chain(notes).map(sentence).collect::<Vec<_>>(),
            "tables": short.map(Table::text).collect::<Vec<_>>(),
            "figures": figures.iter().map(figure).collect::<Vec<_>>(),
        })
    }

    /// By name, each table's columns.
    pub fn tables(&self) -> Map<String, Value> {
        self.0.page.tables.iter().map(|table| (table.name.clone(), table.by_column().into())).collect()
    }

    /// The figure at a place in the summary's list.
    pub fn picture(&self, index: usize) -> Result<Picture> {
        let figure = self.0.page.figures.get(index).ok_or_else(|| input!("there is no figure {index}"))?;
        let canvas = figure.draw();
        Ok(Picture { png: canvas.png()?, svg: canvas.svg(false), width: canvas.width() })
    }

    /// What a setting of a later command takes from it, as in a recipe's `{ from = "step" }`.
    pub fn taken_by(&self, command: &str, setting: &str, folder: &Path) -> Result<Value> {
        let kind = &self.0.saved.kind;
        let link = study::link(flags_of(&command.replace(' ', "-"))?, setting);
        let kinds = link.ok_or_else(|| input!("`{setting}` cannot be taken from a result"))?.kinds;
        let wanted = kinds.iter().map(|kind| format!("`{}`", typed(kind))).collect::<Vec<_>>().join(" or ");
        require!(
            kinds.contains(&kind.as_str()),
            "`{setting}` takes a result of {wanted}, and not of `{}`",
            typed(kind)
        );
        study::taken_from(&self.0.saved, folder, setting)
    }

    /// Copies it from its folder to another. If `is_temporary`, the copy's paths no longer lead into the old folder.
    pub fn copy(from: &Path, to: &Path, is_temporary: bool, force: bool, progress: &dyn Progress) -> Result<()> {
        Copier { from, to, moves_paths: is_temporary, force, progress }.run()
    }
}
