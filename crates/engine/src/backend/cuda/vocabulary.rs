//! Launches `kernels/vocabulary.cuh`.

use candle_core::{DType, Tensor};

use super::Cuda;
use super::driver::Argument::{In, Out, Size};
use super::driver::Grid;
use super::launch::{WARP, aligned, alike, check_rows};
use crate::Result;
use crate::backend::{CrossEntropy, Divergence, download};
use crate::layout::NONE;

/// The threads of a block. It mirrors `ROW_THREADS` in vocabulary.cuh.
const THREADS: usize = 512;
/// The most times that a kernel combines values over its block.
const COMBINATIONS: usize = 7;

pub(super) struct LogSoftmax {
    pub logprobs: Tensor,
    /// Each row's likeliest token.
    pub tops: Tensor,
}

fn block_for_each(rows: usize) -> Grid {
    Grid { blocks: rows, threads: THREADS, shared_bytes: COMBINATIONS * THREADS / WARP * size_of::<f32>() }
}

impl Cuda {
    pub(super) fn launch_log_softmax(&self, logits: &Tensor) -> Result<LogSoftmax> {
        let logits = aligned(logits)?;
        let (rows, vocabulary) = logits.dims2()?;
        let logprobs = self.empty_like(&logits)?;
        let tops = self.empty(&[rows], DType::U32)?;
        let arguments = [In(&logits), Out(&logprobs), Out(&tops), Size(vocabulary)];
        self.launch("log_softmax", logits.dtype(), block_for_each(rows), &arguments)?;
        Ok(LogSoftmax { logprobs, tops })
    }

    pub(super) fn launch_draw(&self, logits: &Tensor, units: &[f64]) -> Result<Option<Vec<u32>>> {
        let logits = aligned(logits)?;
        let (rows, vocabulary) = logits.dims2()?;
        let units = self.driver.upload(bytemuck::cast_slice(&units[..rows]), DType::F64, &[rows])?;
        let tokens = self.empty(&[rows], DType::U32)?;
        let mut grid = block_for_each(rows);
        grid.shared_bytes += THREADS * size_of::<f64>();
        self.launch("draw", logits.dtype(), grid, &[In(&logits), In(&units), Out(&tokens), Size(vocabulary)])?;
        Ok(Some(download(&tokens)?).filter(|tokens| !tokens.contains(&NONE)))
    }

    pub(super) fn launch_cross_entropy(&self, logits: &Tensor, targets: &[u32]) -> Result<CrossEntropy> {
        let logits = aligned(logits)?;
        let (rows, vocabulary) = logits.dims2()?;
        check_rows(targets, vocabulary)?;
        let targets = self.upload_list(&targets[..rows])?;
        let losses = self.empty(&[rows], DType::F32)?;
        let dlogits = self.empty_like(&logits)?;
        let tops = self.empty(&[rows], DType::U32)?;
        let arguments = [In(&logits), In(&targets), Out(&losses), Out(&dlogits), Out(&tops), Size(vocabulary)];
        self.launch("cross_entropy", logits.dtype(), block_for_each(rows), &arguments)?;
        Ok(CrossEntropy { losses: download(&losses)?, tops: download(&tops)?, dlogits })
    }

    pub(super) fn launch_divergence(&self, target: &Tensor, logits: &Tensor) -> Result<Divergence> {
        let logits = aligned(logits)?;
        let target = alike(target, &logits)?;
        let (rows, vocabulary) = logits.dims2()?;
        let losses = self.empty(&[rows], DType::F32)?;
        let dlogits = self.empty_like(&logits)?;
        let arguments = [In(&target), In(&logits), Out(&losses), Out(&dlogits), Size(vocabulary)];
        self.launch("divergence", logits.dtype(), block_for_each(rows), &arguments)?;
        Ok(Divergence { losses: download(&losses)?, dlogits })
    }
}
