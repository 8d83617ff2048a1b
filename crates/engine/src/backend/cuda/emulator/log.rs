//! A line for each call that a card would have had, in the file that `CHAINPROBE_CALLS` names. `benches/calls.py` reads
//! them.

use std::fs::File;
use std::io::Write;
use std::sync::LazyLock;

use candle_core::Tensor;

static LOG: LazyLock<Option<File>> = LazyLock::new(|| File::create(std::env::var_os("CHAINPROBE_CALLS")?).ok());

/// Writes the name of a call, and the type and the shape of each tensor that it reads or writes, as in `bf16:7:264`.
pub(crate) fn note<'a>(call: &str, tensors: impl IntoIterator<Item = &'a Tensor>) {
    let Some(mut file) = LOG.as_ref() else { return };
    let described = |x: &Tensor| {
        let shape: String = x.dims().iter().map(|size| format!(":{size}")).collect();
        format!(" {}{shape}", x.dtype().as_str())
    };
    let tensors: String = tensors.into_iter().map(described).collect();
    let _ = file.write_all(format!("{call}{tensors}\n").as_bytes());
}
