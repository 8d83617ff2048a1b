//! From a memory budget to the number of rows that run at once.
//!
//! The sizes here are upper bounds on what `block.rs` and `gradient.rs` hold, counted in numbers for each row.

use candle_core::DType;

use super::Device;
use super::runtime::{KernelSet, Runtime};
use crate::Result;
use crate::checkpoint::{Architecture, Precision};
use crate::error::{input, require};
use crate::progress::bytes;

/// More rows than this in a pass gain nothing: on the CPU they only overflow its caches.
const CPU_ROWS: usize = 4096;
const GPU_ROWS: usize = 32768;

/// Fewer rows than this do not repay reading the weights.
const FEW_ROWS: usize = 384;

#[derive(Debug, Clone)]
pub(super) struct Budget {
    total: u64,
    /// `working` under some larger totals, in rising order.
    larger: Vec<(u64, usize)>,
    /// Bytes for activations.
    working: usize,
    /// Bytes for logits, or for the temporaries of an attention kernel.
    pub scratch: usize,
    /// How many blocks stay on the device.
    pub resident_blocks: usize,
    pub resident_head: bool,
    ideal_rows: usize,
    /// Bytes for each row: of the stream, at the peak of a block, and in a block's tape.
    stream: usize,
    peak: usize,
    tape: usize,
}

impl Budget {
    /// `stored` is the precision of the checkpoint's matrices.
    pub fn new(shape: &Architecture, total: u64, runtime: &Runtime, stored: Precision) -> Result<Self> {
        let budget = Self::divide(shape, total, runtime, stored)?;
        // Weights take a share of any further memory, so an amount that would do is found by trying.
        let totals = std::iter::successors(Some(total), |total| total.checked_add(total / 20)).skip(1).take(300);
        let larger =
            totals.filter_map(|total| Some((total, Self::divide(shape, total, runtime, stored).ok()?.working)));
        Ok(Self { larger: larger.collect(), ..budget })
    }

    fn divide(shape: &Architecture, total: u64, runtime: &Runtime, stored: Precision) -> Result<Self> {
        let on_gpu = runtime.device != Device::Cpu;
        // Only the CPU kernels read weights from their files.
        let loads_weights = runtime.kernels != KernelSet::Cpu;
        // Bytes in one number of an activation, and of a weight.
        let number = DType::from(runtime.dtype).size_in_bytes();
        let weight = runtime.dtype.of_weights(stored).size_in_bytes();
        let (width, mlp) = (shape.width, shape.mlp_width);
        let (q, kv) = (shape.heads * shape.head_dim, shape.kv_heads * shape.head_dim);
        let with_temporaries = match runtime.kernels {
            KernelSet::Cpu => 4,
            // A split product's two halves, or an edit's copy in f32.
            KernelSet::Cuda => 6,
            KernelSet::Portable => 8,
        };
        let peak = (6 * width + 3 * mlp).max(3 * width + 4 * q + 6 * kv) * with_temporaries;
        let block = (2 * width * (q + kv) + 3 * width * mlp) * weight;
        let head = shape.vocabulary * width * weight;

        // The program and its tokenizer, or the CUDA context; and a block and a slab of the head on their way in.
        let fixed = if on_gpu { 500_000_000 } else { 48_000_000 + 1000 * shape.vocabulary };
        let fixed = fixed + if loads_weights { 2 * block + head.min(200_000_000) } else { 0 };
        let least = (fixed + 128 * peak + 64 * shape.vocabulary) as u64;
        require!(
            total >= least,
            "--memory {} is too little for this model, which needs about {} to start",
            bytes(total),
            bytes(least + least / 20)
        );
        let mut free = usize::try_from(total).unwrap_or(usize::MAX) - fixed;

        let ideal_rows = if on_gpu { GPU_ROWS } else { CPU_ROWS };
        let (mut resident_blocks, mut resident_head) = (0, false);
        if loads_weights {
            let mut spare = free - (free / 2).min(2 * ideal_rows * peak).min(free / 8 + 4096 * peak);
            resident_head = head <= spare;
            spare -= usize::from(resident_head) * head;
            resident_blocks = (spare / block).min(shape.layers);
            free -= resident_blocks * block + usize::from(resident_head) * head;
        }
        let scratch = (free / 8).min(if on_gpu { 2 << 30 } else { 512 << 20 });
        // A quarter is left for the allocator's gaps, the plan and the results.
        let working = free / 4 * 3 - scratch;
        let tape = (4 * width + 3 * q + 4 * kv + 2 * mlp) * number;
        Ok(Self {
            total,
            larger: Vec::new(),
            working,
            scratch,
            resident_blocks,
            resident_head,
            ideal_rows,
            stream: width * number,
            peak,
            tape,
        })
    }

    /// Rows in a forward pass.
    pub fn rows(&self) -> usize {
        (self.working / self.peak).min(self.ideal_rows)
    }

    pub fn check_pass(&self, rows: usize) -> Result<()> {
        self.check_rows(rows * self.peak, rows)
    }

    /// Rows in a pass, while the streams of `rows` rows and `held` further bytes stay in memory.
    pub fn rows_beside(&self, rows: usize, held: usize) -> Result<usize> {
        let held = held + rows * self.stream;
        self.check_rows(held + rows.min(FEW_ROWS) * self.peak, rows)?;
        Ok(((self.working - held) / self.peak).min(self.ideal_rows))
    }

    /// Refuses to hold more bytes of results than fit.
    pub fn check_held(&self, held: usize) -> Result<()> {
        self.check(held, || "all the activations that are read".into())
    }

    /// Bytes for each row of a backward pass through some blocks that keeps no tape.
    fn backward_base(&self, blocks: usize) -> usize {
        2 * self.peak + self.tape + (blocks + 4) * self.stream
    }

    /// Rows in a backward pass through some blocks: few enough to keep every tape, unless that is very few.
    pub fn backward_rows(&self, blocks: usize) -> usize {
        let taped = self.working / (self.backward_base(blocks) + blocks * self.tape);
        taped.max(FEW_ROWS.min(self.working / self.backward_base(blocks))).min(self.ideal_rows)
    }

    /// How many blocks of a backward pass can keep their tape. The others are run a second time.
    pub fn tapes(&self, rows: usize, blocks: usize) -> Result<usize> {
        let base = rows * self.backward_base(blocks);
        self.check_rows(base, rows)?;
        Ok((self.working - base) / (rows * self.tape))
    }

    /// How many things of `size` bytes fit beside a pass of one row for each.
    pub fn count_of(&self, size: usize) -> usize {
        (self.working / (size + self.peak)).max(1)
    }

    fn check_rows(&self, needed: usize, rows: usize) -> Result<()> {
        self.check(needed, || format!("the {rows} tokens that must run together"))
    }

    fn check(&self, needed: usize, what: impl Fn() -> String) -> Result<()> {
        if needed <= self.working {
            return Ok(());
        }
        // The last total that fails is passed over, since a block's becoming resident can take memory back.
        let last_short = self.larger.iter().rposition(|&(_, working)| working < needed);
        let enough = self.larger.get(last_short.map_or(0, |index| index + 1));
        // The margin covers the rounding of the figure that is shown.
        let advice =
            enough.map_or("ask for less".into(), |(total, _)| format!("give it about {}", bytes(total + total / 20)));
        Err(input!("--memory {} cannot hold {}; {advice}", bytes(self.total), what()))
    }
}
