//! A line for each call that a card would have had, in the file that `CHAINPROBE_CALLS` names. `benches/counts.py` adds
//! them up.

use std::fs::File;
use std::io::Write;
use std::sync::LazyLock;

use candle_core::Tensor;

static LOG: LazyLock<Option<File>> = LazyLock::new(|| File::create(std::env::var_os("CHAINPROBE_CALLS")?).ok());

/// Writes the name of a call, and the bytes of the tensors that it reads or writes.
pub(crate) fn note<'a>(call: &str, tensors: impl IntoIterator<Item = &'a Tensor>) {
    if let Some(mut file) = LOG.as_ref() {
        let bytes: usize = tensors.into_iter().map(|x| x.elem_count() * x.dtype().size_in_bytes()).sum();
        let _ = file.write_all(format!("{call} {bytes}\n").as_bytes());
    }
}
