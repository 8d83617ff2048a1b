//! Directions from a file, for every command that steers along them, removes them or interchanges them.
//!
//! | The file | Its directions |
//! |---|---|
//! | A probe's | at each layer, each class's weights less their mean over the classes, or a regression's weights |
//! | A subspace's | at each layer that was trained, its basis |
//! | A lens's | at each layer, the direction of the token that it tracks |
//! | A stream adapter | the columns of B, which span its term B·A·h |
//! | A vector adapter | its vector |
//! | One tensor, from safetensors or `torch.save`, `[width]` or `[count, width]` | its rows |

use std::collections::HashMap;
use std::path::Path;

use candle_core::{DType, Device, Tensor};
use chainprobe_base::pytorch;

use crate::checkpoint::{Architecture, Checkpoint, Prompt};
use crate::engine::{Adapter, AdapterKind, Notes, SiteKind, Subspace};
use crate::error::{Message, input, message, require, setting};
use crate::experiments::setup::origin;
use crate::experiments::train::held_out::Seen;
use crate::random::Random;
use crate::tasks::table::Rows;
use crate::{Result, files};

/// The metadata that marks a file with directions for each layer, and that which names their site if it is not `resid`.
pub(crate) const CLASSES: &str = "classes";
pub(crate) const SITE: &str = "site";
/// The metadata that names the tokens at which the directions were found, if not at the last.
pub(crate) const POSITIONS: &str = "positions";

pub(crate) struct Directions {
    path: String,
    /// The directions, `[layer, count, width]`. A file that has the same ones for every layer has one entry.
    rows: Tensor,
    is_by_layer: bool,
    /// The class that each of a probe's rows is for. Empty for any other directions.
    pub classes: Vec<String>,
    /// The kind of activation in which the directions were found, if the file says.
    pub site: Option<SiteKind>,
    /// The adapter that the directions are from, if they are.
    pub adapter: Option<Adapter>,
    /// A warning, if the directions were found in another model.
    pub note: Option<Message>,
    /// The tokens at which a probe or a subspace was fitted.
    positions: String,
    /// The prompts that the directions were fitted on.
    seen: Seen,
}

impl Directions {
    /// Reads directions, and checks that a probe's or a subspace's have an entry for each of the model's layers.
    pub fn read(path: &str, checkpoint: &Checkpoint) -> Result<Self> {
        require!(!Path::new(path).is_dir(), "{path} is a folder; name the .safetensors file in it");
        let bytes = files::read(path.as_ref())?;
        let header = safetensors::SafeTensors::read_metadata(&bytes).ok();
        let notes: Notes = header.and_then(|(_, header)| header.metadata().clone()).into_iter().flatten().collect();
        let tensors = match pytorch::is_archive(&bytes) {
            true => pytorch::tensors(path.as_ref()).map(HashMap::from_iter),
            false => candle_core::safetensors::load_buffer(&bytes, &Device::Cpu),
        };
        // A file that cannot be read is refused below, with the adapter reader's account of it.
        let mut tensors = tensors.unwrap_or_default();
        let classes = notes.get(CLASSES).and_then(|classes| serde_json::from_str::<Vec<String>>(classes).ok());
        let note = origin::other_model(&notes, checkpoint)?
            .map(|other| message!("The directions of {path} were found in {other}, not in this model."));
        let of = |rows: Tensor| -> Result<Self> {
            let rows = rows.to_dtype(DType::F32)?;
            Ok(Self {
                path: path.into(),
                rows,
                is_by_layer: false,
                classes: Vec::new(),
                site: None,
                adapter: None,
                note: note.clone(),
                positions: notes.get(POSITIONS).cloned().unwrap_or("last".into()),
                seen: Seen::in_notes(&notes),
            })
        };

        if let Some((classes, weight)) = classes.and_then(|classes| Some((classes, tensors.remove("weight")?))) {
            let site = notes.get(SITE).and_then(|site| serde_json::from_value(site.as_str().into()).ok());
            let own = Self { is_by_layer: true, classes, site: Some(site.unwrap_or(SiteKind::Resid)), ..of(weight)? };
            return own.check_layers(checkpoint.architecture()).map_err(|e| e.at_file(path)).map(|()| own);
        }
        if let [only] = &tensors.into_values().collect::<Vec<_>>()[..] {
            let (&[width] | &[_, width] | &[1, 1, width]) = only.dims() else {
                return Err(input!(
                    "{path}: its tensor has the shape {:?}, and not [width] or [count, width]",
                    only.dims()
                ));
            };
            require!(only.elem_count() > 0, "{path}: its tensor is empty");
            return of(only.reshape((1, (), width))?);
        }
        let neither = |cause| {
            input!("{path} is not a probe's or a subspace's directions.safetensors, one tensor, or an adapter: {cause}")
        };
        let adapter = Adapter::load(path.as_ref(), None).map_err(neither)?;
        adapter.check(checkpoint.architecture()).map_err(|e| e.at_file(path))?;
        let rows = written_by(&adapter, checkpoint.architecture().width).map_err(|e| e.at_file(path))?;
        Ok(Self { adapter: Some(adapter), ..of(rows)? })
    }

    fn check_layers(&self, shape: &Architecture) -> Result<()> {
        let site = self.site.unwrap_or(SiteKind::Resid);
        let count = if self.classes.is_empty() { self.rows.dim(1).unwrap_or(1).max(1) } else { self.classes.len() };
        let expected = [site.layers(shape), count, site.width(shape)];
        require!(
            self.rows.dims() == expected,
            "its weights have shape {:?}, and a probe of this model, with the same loops, would have {expected:?}",
            self.rows.dims()
        );
        Ok(())
    }

    /// Refuses directions that were found at another kind of site, or are of another width.
    pub fn check_site(&self, site: SiteKind, shape: &Architecture) -> Result<()> {
        let path = &self.path;
        let own = self.site.unwrap_or(site);
        require!(own == site, "the directions of {path} are in `{own}`, and here they would be used in `{site}`");
        let (width, wanted) = (self.rows.dim(2)?, site.width(shape));
        require!(
            width == wanted,
            "the directions of {path} have {width} numbers each, and this model's `{site}` has {wanted}"
        );
        Ok(())
    }

    /// The rows that have no prompt which the directions were fitted on, with a note if that is not all of them.
    pub fn held_out<T: Clone>(&self, rows: &Rows<T>, prompts: impl Fn(&T) -> Vec<Prompt>) -> Result<Rows<T>> {
        let mut kept = rows.filter(|row| !prompts(row).iter().any(|prompt| self.seen.has(prompt)));
        let (path, total, left_out) = (&self.path, rows.values.len(), rows.values.len() - kept.values.len());
        require!(
            left_out < total,
            "the directions of {path} were fitted on all these prompts, so none is held out; give others"
        );
        let note = || {
            message!(
                "The directions were fitted on {left_out} of these {total} rows, which are left out of their test."
            )
        };
        kept.notes.extend((left_out > 0).then(note));
        Ok(kept)
    }

    /// A warning, if the directions were fitted at none of the spans at which they are to be used.
    pub fn note_on_spans(&self, spans: &[String]) -> Option<Message> {
        let Self { path, positions, .. } = self;
        let is_elsewhere =
            self.is_by_layer && !positions.split(',').any(|own| own == "all" || spans.iter().any(|span| span == own));
        is_elsewhere.then(|| message!("The directions of {path} were fitted at {positions}, and other tokens may hold the same thing otherwise."))
    }

    /// Whether the file has other directions for each layer.
    pub fn is_by_layer(&self) -> bool {
        self.is_by_layer
    }

    /// The layers at which the file has a direction. `None` if it has the same ones for all.
    pub fn layers(&self) -> Option<Vec<usize>> {
        let all = 0..self.rows.dims()[0];
        self.is_by_layer.then(|| all.filter(|&layer| self.span_at(layer).is_ok()).collect())
    }

    /// The directions at a layer, `[count, width]`.
    pub fn at(&self, layer: usize) -> Result<Tensor> {
        let rows = self.rows.get(if self.is_by_layer { layer } else { 0 })?;
        Ok(if self.classes.is_empty() { rows } else { rows.broadcast_sub(&rows.mean_keepdim(0)?)? })
    }

    /// The span of the directions at a layer, which the model must have.
    pub fn span_at(&self, layer: usize) -> Result<Subspace> {
        let rows = self.at(layer)?;
        // Less their mean, the classes' weights sum to 0. So the last adds only rounding to the others' span.
        let count = rows.dim(0)? - usize::from(self.classes.len() > 1);
        let numbers = rows.narrow(0, 0, count)?.flatten_all()?.to_vec1()?;
        Subspace::spanned_by(&numbers, rows.dim(1)?).map_err(|e| e.at(format_args!("{} at layer {layer}", self.path)))
    }

    /// The one direction to steer along at a layer. `toward` names a probe's class, and defaults to the second of two.
    pub fn toward(&self, toward: &mut Option<String>, layer: usize) -> Result<Vec<f32>> {
        let (path, classes) = (&self.path, &self.classes);
        let rows = self.at(layer)?;
        if classes.is_empty() {
            require!(toward.is_none(), "{path} has no class for {} to name", setting("toward"));
            require!(rows.dim(0)? == 1, "{path} has {} directions, and steering needs one", rows.dim(0)?);
            return Ok(rows.get(0)?.to_vec1()?);
        }
        if let [_, second] = &classes[..] {
            toward.get_or_insert(second.clone());
        }
        let class = classes.iter().position(|class| Some(class) == toward.as_ref());
        let class =
            class.ok_or_else(|| input!("{path}: {} must name one of its classes, {classes:?}", setting("toward")))?;
        Ok(rows.get(class)?.to_vec1()?)
    }
}

/// The directions in which an adapter writes to the residual stream, `[1, count, width]`.
fn written_by(adapter: &Adapter, width: usize) -> Result<Tensor> {
    let (numbers, rank) = (adapter.parameters(), adapter.rank());
    Ok(match adapter.kind() {
        AdapterKind::Vector => Tensor::from_slice(&numbers[..width], (1, 1, width), &Device::Cpu)?,
        AdapterKind::Stream => {
            let b = &numbers[rank * width..2 * rank * width];
            Tensor::from_slice(b, (1, width, rank), &Device::Cpu)?.transpose(1, 2)?.contiguous()?
        }
        kind => {
            return Err(input!(
                "a {kind} adapter has no directions in the residual stream; it is for {}",
                setting("adapter")
            ));
        }
    })
}

/// A subspace drawn uniformly at random, as the control for one of the same size at a layer.
pub(crate) fn random_subspace(rank: usize, width: usize, seed: u64, layer: usize) -> Result<Subspace> {
    drawn_subspace(rank, width, seed, layer, 0)
}

/// One of a layer's series of random subspaces. The first is [`random_subspace`].
pub(crate) fn drawn_subspace(rank: usize, width: usize, seed: u64, layer: usize, draw: usize) -> Result<Subspace> {
    let mut random = Random::new(seed, "random directions", &[layer, draw]);
    Subspace::spanned_by(&(0..rank * width).map(|_| random.normal() as f32).collect::<Vec<_>>(), width)
}
