//! A command's result, as a notebook shows it, saves it, and hands it to the next command.

use std::path::{Path, PathBuf};

use chainprobe::experiments::command_name;
use chainprobe::runs::{Copier, Done};
use chainprobe::{Error, Spelling, commands, study};
use chainprobe_base::error::{input, require};
use chainprobe_figures::{Figure, Page, Shown, Table, plain};
use pyo3::prelude::*;
use safetensors::tensor::{Dtype, SafeTensors};
use serde_json::{Map, json};

use crate::monitor::Monitor;
use crate::{checked, detached};

#[pyclass(frozen, module = "chainprobe._native")]
pub struct Result(pub Done);

/// A tensor of little-endian f32 in a file: its name, its shape, and the byte at which it starts.
type Stored = (String, Vec<usize>, usize);

fn tensors_in(path: &Path) -> chainprobe::Result<Vec<Stored>> {
    let file = std::fs::File::open(path).map_err(|e| Error::in_file(path, e))?;
    // SAFETY: the mapping is read-only, and only its header is read, which is checked.
    let map = unsafe { memmap2::Mmap::map(&file) }.map_err(|e| Error::in_file(path, e))?;
    let (header_size, header) = SafeTensors::read_metadata(&map).map_err(|e| Error::in_file(path, e))?;
    let mut tensors = Vec::new();
    for (name, tensor) in header.tensors() {
        require!(tensor.dtype == Dtype::F32, "{}: the tensor {name} is not f32", path.display());
        let offset = size_of::<u64>() + header_size + tensor.data_offsets.0;
        tensors.push((name, tensor.shape.clone(), offset));
    }
    tensors.sort_by_key(|&(.., offset)| offset);
    Ok(tensors)
}

#[pymethods]
impl Result {
    #[new]
    fn new(py: Python, path: PathBuf) -> PyResult<Self> {
        detached(py, || Spelling::Keywords.during(|| Done::open(&path))).map(Self)
    }

    fn folder(&self) -> PathBuf {
        self.0.folder().to_owned()
    }

    fn is_reused(&self) -> bool {
        self.0.is_reused()
    }

    /// The text of `result.json`.
    fn json(&self, py: Python) -> PyResult<String> {
        detached(py, || self.0.saved.to_json())
    }

    /// The result's title, sentences, short tables as text, and figure names and captions, as JSON.
    fn summary(&self) -> String {
        let Page { title, answer, cautions, notes, tables, figures, .. } = &self.0.page;
        let sentence = |text: &String| plain(text);
        let short = tables.iter().filter(|table| table.shown == Shown::Everywhere);
        let figure = |figure: &Figure| json!({"name": figure.name, "caption": sentence(&figure.caption)});
        json!({
            "kind": self.0.saved.kind,
            "title": plain(title),
            "answer": sentence(answer),
            "notes": cautions.iter().chain(notes).map(sentence).collect::<Vec<_>>(),
            "tables": short.map(Table::text).collect::<Vec<_>>(),
            "figures": figures.iter().map(figure).collect::<Vec<_>>(),
        })
        .to_string()
    }

    /// Each table's columns, by the table's name, as JSON.
    fn tables(&self, py: Python) -> PyResult<String> {
        let columns = |table: &Table| (table.name.clone(), table.by_column().into());
        detached(py, || Ok(json!(self.0.page.tables.iter().map(columns).collect::<Map<_, _>>()).to_string()))
    }

    /// The JSON value that a later command's setting takes from this result, as in a recipe's `{ from = "step" }`.
    fn taken_by(&self, command: &str, setting: &str, folder: PathBuf) -> PyResult<String> {
        checked(|| {
            let kind = &self.0.saved.kind;
            let link = commands::ALL
                .iter()
                .find(|(name, _)| name == command)
                .and_then(|(_, fields)| study::link(fields, setting));
            let kinds = link.ok_or_else(|| input!("`{setting}` cannot be taken from a result"))?.kinds;
            let wanted = kinds.iter().map(|kind| format!("`{}`", command_name(kind))).collect::<Vec<_>>().join(" or ");
            require!(
                kinds.contains(&kind.as_str()),
                "`{setting}` takes a result of {wanted}, and not of `{}`",
                command_name(kind)
            );
            Ok(study::taken_from(&self.0.saved, &folder, setting)?.to_string())
        })
    }

    /// A figure's PNG, its SVG, and its width in pixels.
    fn picture(&self, py: Python, index: usize) -> PyResult<(Vec<u8>, String, usize)> {
        detached(py, || {
            let canvas = self.0.page.figures.get(index).ok_or_else(|| input!("there is no figure {index}"))?.draw();
            Ok((canvas.png()?, canvas.svg(false), canvas.width()))
        })
    }

    /// Copies a result to another folder. If `is_temporary`, paths into the old folder are changed to the new one.
    #[staticmethod]
    fn copy(
        py: Python,
        old: PathBuf,
        new: PathBuf,
        is_temporary: bool,
        force: bool,
        monitor: &Monitor,
    ) -> PyResult<()> {
        detached(py, || {
            Copier { from: &old, to: &new, moves_paths: is_temporary, force, progress: &*monitor.progress() }.run()
        })
    }

    /// The tensors of one of the result's safetensors files, in the file's order.
    #[staticmethod]
    fn tensors(path: PathBuf) -> PyResult<Vec<Stored>> {
        checked(|| tensors_in(&path))
    }
}
