//! The CUDA kernels prove themselves on a card before they are used on it.

use std::path::Path;

use candle_core::{DType, Device, Tensor};

use super::trials::{Side, TRIALS, Trial};
use crate::Result;
use crate::backend::{Backend, Cpu, gap, to_host};
use crate::files;

/// The largest gap that is allowed, as a share of an output's largest number. Both are several times what rounding leaves.
const IN_F32: f32 = 1e-4;
const IN_BF16: f32 = 2e-2;
/// What a record holds if every kernel agreed.
const AGREED: &str = "agreed";

/// Compares every kernel with the CPU's, in each of some types. It says what is wrong with the first that disagrees.
pub(crate) fn first_fault(backend: &dyn Backend, dtypes: &[DType]) -> Option<String> {
    let cases = TRIALS.iter().flat_map(|trial| dtypes.iter().map(move |&dtype| (trial, dtype)));
    cases.into_iter().find_map(|(trial, dtype)| {
        let what = match excess(trial, &Side { backend, dtype }) {
            Ok(excess) if excess <= 1.0 => return None,
            Ok(excess) => format!("disagrees with the CPU's, by {excess:.1} times what is allowed"),
            Err(error) => format!("fails: {error}"),
        };
        Some(format!("{} in {} {what}", trial.kernels.join(" or "), dtype.as_str()))
    })
}

/// The largest gap in any of a trial's outputs, as a multiple of what is allowed.
fn excess(trial: &Trial, side: &Side) -> Result<f32> {
    let expected = (trial.outputs)(&Side { backend: &Cpu::F32, dtype: DType::F32 })?;
    let on_host = |x: &Tensor| to_host(&x.to_device(&Device::Cpu)?);
    let mut worst = 0f32;
    for (found, expected) in (trial.outputs)(side)?.iter().zip(expected) {
        let allowed = if found.dtype() == DType::BF16 { IN_BF16 } else { IN_F32 };
        let gap =
            if found.dims() == expected.dims() { gap(&on_host(found)?, &on_host(&expected)?) } else { f32::INFINITY };
        worst = worst.max(gap / allowed);
    }
    Ok(worst)
}

/// What `check` finds, which a file in `folder` remembers. `setup` names the build, the card and the driver.
pub(crate) fn remembered(folder: &Path, setup: &str, check: impl FnOnce() -> Option<String>) -> Option<String> {
    let record = folder.join(&files::digest(setup)[..24]);
    let found = files::read_text(&record).ok().filter(|text| !text.is_empty()).unwrap_or_else(|| {
        let found = check().unwrap_or(AGREED.into());
        // A card that is full now may have room next time. If the record cannot be written, the check is just run again.
        if !["OUT_OF_MEMORY", "ALLOC_FAILED"].iter().any(|cause| found.contains(cause)) {
            let _ = files::write_whole(&record, found.as_bytes());
        }
        found
    });
    (found != AGREED).then(|| format!("{found} (to check again, delete {})", record.display()))
}
