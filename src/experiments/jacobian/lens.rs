//! A fitted lens, from our file or a published one.
//!
//! | The file | Its Jacobians |
//! |---|---|
//! | Ours, in safetensors | `J`, `[layer, d, d]`, for layers 0 to N |
//! | A published `.pt` | `J`, a dict from block to `[d, d]`. Block L's output is our layer L + 1 |

use std::collections::BTreeMap;
use std::path::Path;

use candle_core::{DType, Device};
use chainprobe_base::pytorch;

use crate::checkpoint::Architecture;
use crate::engine::{Model, Notes, Tensor};
use crate::error::{Message, input, message, require, without_backtrace};
use crate::experiments::setup::{JobBuilder, Session, origin};
use crate::{Error, Result, files};

/// The name of the tensor, and of the metadata that has the digest of the adapter that was in place.
pub(super) const JACOBIANS: &str = "J";
pub(super) const ADAPTER: &str = "adapter_digest";
/// The note that has the model's name in a published lens.
const PUBLISHED_FOR: &str = "published for";

pub(crate) struct JacobianLens {
    /// The J of each layer that has one. Layer N always does.
    by_layer: BTreeMap<usize, Tensor>,
    notes: Notes,
    digest: String,
}

fn unreadable(cause: candle_core::Error) -> Error {
    input!("it cannot be read as a Jacobian lens: {}", without_backtrace(&cause))
}

fn published(path: &Path, notes: &mut Notes, shape: &Architecture) -> Result<BTreeMap<usize, Tensor>> {
    require!(shape.band().is_none(), "its blocks are not this model's layers when some are run again");
    for (name, value) in pytorch::texts(path).map_err(unreadable)? {
        let is_other_target = name == "metadata.target_layer" && value != (shape.layers - 1).to_string();
        require!(!is_other_target, "it leads to block {value}, and this model's last is {}", shape.layers - 1);
        notes.extend((name == "metadata.model_name").then_some((PUBLISHED_FOR.into(), value)));
    }
    let by_block = |(name, jacobian): (String, Tensor)| {
        Some((name.strip_prefix("J.")?.parse::<usize>().ok()?.checked_add(1)?, jacobian))
    };
    let found: BTreeMap<_, _> = pytorch::tensors(path).map_err(unreadable)?.into_iter().filter_map(by_block).collect();
    require!(!found.is_empty(), "it has no `J`, a dict from block to matrix, so it is no Jacobian lens");
    Ok(found)
}

fn ours(bytes: &[u8], shape: &Architecture) -> Result<BTreeMap<usize, Tensor>> {
    let all = candle_core::safetensors::load_buffer(bytes, &Device::Cpu).map_err(unreadable)?.remove(JACOBIANS);
    let all = all.ok_or_else(|| input!("it has no tensor `J`, so it is no Jacobian lens"))?;
    let expected = [shape.layers + 1, shape.width, shape.width];
    require!(
        all.dims() == expected,
        "its J has shape {:?}, and one of this model, with the same loops, would have {expected:?}",
        all.dims()
    );
    (0..=shape.layers).map(|layer| Ok((layer, all.get(layer)?))).collect()
}

impl JacobianLens {
    pub fn read(path: &Path, shape: &Architecture) -> Result<Self> {
        require!(!path.is_dir(), "{} is a folder; name the lens's file in it", path.display());
        let bytes = std::fs::read(path).map_err(|cause| Error::in_file(path, cause))?;
        let read = || {
            let header = safetensors::SafeTensors::read_metadata(&bytes).ok();
            let mut notes = header.and_then(|(_, header)| header.metadata().clone()).into_iter().flatten().collect();
            let mut by_layer =
                if pytorch::is_archive(&bytes) { published(path, &mut notes, shape)? } else { ours(&bytes, shape)? };
            for (layer, jacobian) in &mut by_layer {
                let is_of_model = *layer <= shape.layers && jacobian.dims() == [shape.width; 2];
                require!(
                    is_of_model,
                    "it has a J of shape {:?} for layer {layer}, and this model has {} layers of width {}",
                    jacobian.dims(),
                    shape.layers,
                    shape.width
                );
                *jacobian = jacobian.to_dtype(DType::F32)?;
                require!(
                    jacobian.sum_all()?.to_scalar::<f32>()?.is_finite(),
                    "its J for layer {layer} holds NaN or infinity"
                );
            }
            by_layer.entry(shape.layers).or_insert(Tensor::eye(shape.width, DType::F32, &Device::Cpu)?);
            Ok(Self { by_layer, notes, digest: files::digest(&bytes) })
        };
        read().map_err(|e: Error| e.at_file(path))
    }

    /// Makes a job depend on the lens, and warns if that was fitted on another model or with another adapter.
    pub fn in_job(&self, job: JobBuilder<Session>) -> Result<JobBuilder<Session>> {
        let session = job.model.clone();
        let other_model = origin::other_model(&self.notes, &session.checkpoint)?;
        let short = |name: &str| name.rsplit('/').next().unwrap_or_default().to_lowercase();
        let published_for = self.notes.get(PUBLISHED_FOR).filter(|name| short(name) != short(session.checkpoint.id()));
        let shape = session.checkpoint.architecture();
        let of_depth = (!self.by_layer.contains_key(&(shape.layers - 1))).then(|| {
            message!("The lens has no J for layer {}, so check that it is not of a shallower model.", shape.layers - 1)
        });
        session.hold(2 * self.by_layer.len() * shape.width * shape.width, "the lens and its file");
        let of_model = other_model
            .or(published_for.cloned())
            .map(|other| message!("The lens was fitted on {other}, not on this model."));
        let fitted_with = self.notes.get(ADAPTER).filter(|digest| !digest.is_empty());
        let of_adapter: Option<Message> = match (fitted_with, session.adapter().map(|adapter| adapter.digest())) {
            (None, Some(_)) => Some(
                "The lens was fitted without the adapter, so below the adapter's layer it does not allow for it."
                    .into(),
            ),
            (Some(fitted), used) if Some(fitted) != used.as_ref() => {
                Some("The lens was fitted with an adapter that is not in place here.".into())
            }
            _ => None,
        };
        Ok(job.depends("jacobian", &self.digest)?.noting(of_model).noting(of_depth).noting(of_adapter))
    }

    pub fn layers(&self) -> Vec<usize> {
        self.by_layer.keys().copied().collect()
    }

    /// J·h for each row h of a residual stream. `None` at a layer that the lens lacks.
    pub fn carry(&self, layer: usize, stream: &Tensor) -> Result<Option<Tensor>> {
        Ok(self.by_layer.get(&layer).map(|jacobian| stream.matmul(&jacobian.t()?)).transpose()?)
    }

    /// A token's row of the output head times each layer's J, for layers 0 to N. It is zeros where the lens lacks a layer.
    pub fn directions(&self, token: u32, model: &Model) -> Result<Vec<f32>> {
        let shape = model.architecture();
        let row = Tensor::from_vec(model.head_row(token)?, (1, shape.width), &Device::Cpu)?;
        let mut directions = vec![0.0; (shape.layers + 1) * shape.width];
        for (layer, jacobian) in &self.by_layer {
            directions[layer * shape.width..][..shape.width]
                .copy_from_slice(&row.matmul(jacobian)?.flatten_all()?.to_vec1()?);
        }
        Ok(directions)
    }
}
