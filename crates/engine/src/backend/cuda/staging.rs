//! Copies from the host to a card, through pinned memory. Only a GPU can run this file.

use std::sync::{Arc, Mutex, PoisonError};

use candle_core::cuda::WrapErr;
use candle_core::cuda::cudarc::driver::{CudaEvent, CudaStream, PinnedHostSlice, result};

use crate::Result;

/// The size of each of the two pinned buffers, and of the part of one that a thread fills.
const STAGE_BYTES: usize = 32 << 20;
const THREAD_BYTES: usize = 4 << 20;

/// The way to one of a card's streams. The card copies from one buffer while the host fills the other.
pub(super) struct Staging {
    pub stream: Arc<CudaStream>,
    /// The buffer that is being filled comes first.
    stages: Mutex<[Stage; 2]>,
}

struct Stage {
    memory: PinnedHostSlice<u8>,
    filled: usize,
    /// An event that is recorded after the last copy from this buffer.
    sent: CudaEvent,
}

impl Staging {
    pub fn new(stream: Arc<CudaStream>) -> Result<Self> {
        let stage = || -> Result<Stage> {
            // SAFETY: `send` sends only bytes that it has written.
            let memory = unsafe { stream.context().alloc_pinned_with_flags(STAGE_BYTES, 0) }.w()?;
            Ok(Stage { memory, filled: 0, sent: stream.context().new_event(None).w()? })
        };
        Ok(Self { stages: Mutex::new([stage()?, stage()?]), stream })
    }

    /// Puts a copy of `bytes` on the stream.
    ///
    /// # Safety
    ///
    /// There must be room for them at `address`, which the stream must be free to write.
    pub unsafe fn send(&self, bytes: &[u8], mut address: u64) -> Result<()> {
        let mut stages = self.stages.lock().unwrap_or_else(PoisonError::into_inner);
        for chunk in bytes.chunks(STAGE_BYTES) {
            if stages[0].filled + chunk.len() > STAGE_BYTES {
                stages[0].sent.record(&self.stream).w()?;
                stages.swap(0, 1);
                stages[0].sent.synchronize().w()?;
                stages[0].filled = 0;
            }
            let Stage { memory, filled, .. } = &mut stages[0];
            let staged = &mut memory.as_mut_slice().w()?[*filled..][..chunk.len()];
            copy_on_threads(staged, chunk);
            // SAFETY: the caller vouches for the address, and `staged` is not written again until `sent` has passed.
            unsafe { result::memcpy_htod_async(address, staged, self.stream.cu_stream()) }.w()?;
            *filled += chunk.len().next_multiple_of(256);
            address += chunk.len() as u64;
        }
        Ok(())
    }
}

impl Drop for Staging {
    /// Waits for the copies from the buffers.
    fn drop(&mut self) {
        let _ = self.stream.synchronize();
    }
}

/// Copies in parallel, but not on rayon: the caller holds a lock, which a task stolen while it waited might want.
fn copy_on_threads(to: &mut [u8], from: &[u8]) {
    if from.len() <= THREAD_BYTES {
        return to.copy_from_slice(from);
    }
    std::thread::scope(|scope| {
        for (to, from) in to.chunks_mut(THREAD_BYTES).zip(from.chunks(THREAD_BYTES)) {
            scope.spawn(|| to.copy_from_slice(from));
        }
    });
}
