//! Turns a memory budget into the number of token rows that run at once.
//!
//! The total pays for the process itself, then for the weights that stay on the device, then for scratch memory, and
//! what is left holds activations. The sizes here are upper bounds on what `block.rs` and `pass.rs` hold.
//!
//! With several cards the total is each one's. A pass must then fit the card with least room, as if it ran there alone.

use std::ops::Range;

use super::division::shares;
use super::runtime::{KernelSet, Runtime};
use super::weights::Use;
use super::{Dtype, Site};
use crate::Result;
use crate::checkpoint::{Architecture, Mixture, Precision};
use crate::error::{InputKind, failure, input, set_to};
use crate::progress::bytes;

/// More rows than this in a pass gain nothing: on the CPU they only overflow its caches.
const CPU_ROWS: usize = 4096;
const GPU_ROWS: usize = 32768;

/// A pass of this many rows keeps a GPU's tensor cores busy.
const USEFUL_ROWS: usize = 1024;

/// Fewer rows than this do not repay reading the weights.
const FEW_ROWS: usize = 384;

/// The fewest rows that a pass must be able to hold.
const LEAST_ROWS: usize = 128;

/// What the process takes before any tensor: on a GPU its context, and on the CPU the program and its tokenizer.
const GPU_CONTEXT: usize = 500_000_000;
const PROGRAM: usize = 48_000_000;
const TOKENIZER_PER_TOKEN: usize = 1000;

/// The most bytes of a memory-mapped output head that are on the device at once.
const HEAD_SLAB: usize = 200_000_000;

const READS: &str = "all the activations that are read";

const MOST_GPU_SCRATCH: usize = 2 << 30;
const MOST_CPU_SCRATCH: usize = 512 << 20;

#[derive(Debug, Clone)]
pub(super) struct Budget {
    total: u64,
    /// The working memory that some larger totals would give, in rising order, to suggest a total that is enough.
    larger: Vec<Larger>,
    /// Bytes for activations.
    working: usize,
    /// The bytes of `working` that a batch's reads have taken.
    reserved: usize,
    /// Bytes set aside for results, outside `working`. A small batch's reads fit in them.
    for_results: usize,
    /// Bytes for logits, or for the temporaries of an attention kernel.
    pub scratch: usize,
    /// For each stored block, whether it stays on the device.
    pub resident_blocks: Vec<bool>,
    pub resident_head: bool,
    ideal_rows: usize,
    row: RowBytes,
}

#[derive(Debug, Clone)]
struct Larger {
    total: u64,
    working: usize,
}

/// The bytes that one token row takes.
#[derive(Debug, Clone, Copy)]
struct RowBytes {
    stream: usize,
    /// The most that a row takes within a block, with the kernels' temporaries.
    peak: usize,
    /// The activations that a block keeps for its backward pass.
    kept: usize,
}

impl RowBytes {
    fn new(shape: &Architecture, runtime: &Runtime) -> Self {
        let width = shape.width;
        let number = runtime.activations().size_in_bytes();
        let number_with_temporaries = match runtime.kernels {
            // In bf16, a product's input has a rounded copy. That is at most a third of the numbers, at two bytes each.
            KernelSet::Cpu if runtime.dtype == Dtype::Bf16 => 5,
            KernelSet::Cpu => 4,
            // The extra bytes are for a split product's two halves, or for an edit's copy in f32.
            KernelSet::Cuda => 6,
            KernelSet::Portable => 8,
        };
        let of_mixers = Numbers::most((0..shape.layers).map(|layer| Numbers::of_mixer(shape, layer, runtime.kernels)));
        let of_mlps = Numbers::most(shape.mixtures.iter().map(|&mixture| Numbers::of_mlp(shape, mixture)));
        Self {
            stream: width * number,
            peak: (3 * width + of_mixers.peak).max(6 * width + of_mlps.peak) * number_with_temporaries,
            kept: (4 * width + of_mixers.kept + of_mlps.kept) * number,
        }
    }
}

/// How many numbers a row takes in one of a block's sublayers.
#[derive(Default)]
struct Numbers {
    peak: usize,
    kept: usize,
}

impl Numbers {
    fn most(all: impl Iterator<Item = Self>) -> Self {
        all.fold(Self::default(), |a, b| Self { peak: a.peak.max(b.peak), kept: a.kept.max(b.kept) })
    }

    fn of_mixer(shape: &Architecture, layer: usize, kernels: KernelSet) -> Self {
        // An output gate adds itself and the mixed values, and for a moment their normed copy.
        let gate = Site::Gate(layer).width(shape);
        let [queries, keys, outputs] =
            [Site::Q(layer), Site::K(layer), Site::Head(layer)].map(|site| site.width(shape));
        match shape.delta_rule(layer) {
            None => Self { peak: 4 * queries + 6 * keys + 3 * gate, kept: 3 * queries + 4 * keys + 2 * gate },
            // The channels are there as projected, as convolved, as activated and as normed.
            Some(rule) => {
                // On a card the gate may come from one product with the projected channels, and then keeps them alive.
                let copies = if kernels == KernelSet::Cuda { 3 } else { 2 };
                let kept = copies * rule.channels() + outputs + 2 * gate;
                Self { peak: 4 * rule.channels() + outputs + 3 * gate, kept }
            }
        }
    }

    /// The numbers in a block's MLP, or in the experts that the row goes through.
    fn of_mlp(shape: &Architecture, mixture: Option<Mixture>) -> Self {
        let Some(Mixture { experts, chosen, width: neurons, shared, .. }) = mixture else {
            return Self { peak: 3 * shape.mlp.width, kept: 2 * shape.mlp.width };
        };
        // The router's probabilities, and the row's place and weight in each chosen expert, are on the host.
        let routing = 2 * (experts + 2 * chosen);
        // Each chosen expert has a copy of the row, and an output of its own until they are mixed.
        let of_expert = 3 * neurons + 2 * shape.width;
        let of_shared = shared.map_or(0, |neurons| 3 * neurons + 2 * shape.width);
        Self { peak: routing + chosen * of_expert + of_shared, kept: routing + chosen * 2 * neurons + of_shared }
    }
}

/// Bytes of weights on the device.
struct WeightBytes {
    /// The largest block, with all of its experts.
    block: usize,
    head: usize,
}

impl WeightBytes {
    /// The weights' sizes, or `None` for the CPU kernels, which read weights from their files.
    fn new(shape: &Architecture, runtime: &Runtime, stored: Precision) -> Option<Self> {
        if runtime.kernels == KernelSet::Cpu {
            return None;
        }
        let number = runtime.dtype.of_weights(stored).size_in_bytes();
        let block = (0..shape.stored_blocks()).map(|block| shape.block_weights(block)).max().unwrap_or(1);
        Some(Self { block: block * number, head: shape.vocabulary * shape.width * number })
    }

    /// The bytes in upload when no weights are resident: a block in use, the next one, and a slab of the output head.
    fn in_transit(&self) -> usize {
        2 * self.block + self.head.min(HEAD_SLAB)
    }
}

/// The extra bytes needed to train every weight: AdamW's two moments, the gradients, and a copy of the gradients.
fn training_bytes(shape: &Architecture) -> usize {
    let of_blocks: usize = (0..shape.stored_blocks()).map(|block| shape.block_weights(block)).sum();
    let weights = of_blocks + 2 * shape.vocabulary * shape.width;
    4 * weights * size_of::<f32>()
}

impl Budget {
    /// `stored` is the precision of the checkpoint's matrices.
    pub fn new(shape: &Architecture, total: u64, runtime: &Runtime, stored: Precision, purpose: Use) -> Result<Self> {
        let mut budget = Self::divide(shape, total, runtime, stored, purpose)?;
        // Weights take a share of any further memory, so an amount that would do is found by trying, in steps of 5%.
        for total in std::iter::successors(Some(total), |total| total.checked_add(total / 20)).skip(1).take(300) {
            if let Ok(larger) = Self::divide(shape, total, runtime, stored, purpose) {
                budget.larger.push(Larger { total, working: larger.working });
            }
        }
        Ok(budget)
    }

    fn divide(shape: &Architecture, total: u64, runtime: &Runtime, stored: Precision, purpose: Use) -> Result<Self> {
        let of_card = |blocks| Self::of_card(shape, blocks, total, runtime, stored, purpose);
        let cards = shares(shape, runtime.card_count()).into_iter().map(of_card).collect::<Result<Vec<_>>>()?;
        let resident_blocks = cards.iter().flat_map(|card| &card.resident_blocks).copied().collect();
        let resident_head = cards.iter().any(|card| card.resident_head);
        let tightest = cards.into_iter().min_by_key(|card| card.for_results);
        Ok(Self { resident_blocks, resident_head, ..tightest.ok_or_else(|| failure!("a model has no card"))? })
    }

    /// The budget of the card that has some of the stored blocks. The one with the last block has the head too.
    fn of_card(
        shape: &Architecture,
        blocks: Range<usize>,
        total: u64,
        runtime: &Runtime,
        stored: Precision,
        purpose: Use,
    ) -> Result<Self> {
        let on_gpu = !runtime.device.is_cpu();
        let ideal_rows = if on_gpu { GPU_ROWS } else { CPU_ROWS };
        let row = RowBytes::new(shape, runtime);
        let weights = WeightBytes::new(shape, runtime, stored);

        let process = if on_gpu { GPU_CONTEXT } else { PROGRAM + TOKENIZER_PER_TOKEN * shape.vocabulary };
        let of_training = if purpose == Use::Trained { training_bytes(shape) } else { 0 };
        let fixed = process + of_training + weights.as_ref().map_or(0, WeightBytes::in_transit);
        let least_logits = 64 * shape.vocabulary;
        let least = (fixed + LEAST_ROWS * row.peak + least_logits) as u64;
        if total < least {
            return Err(input!(
                "{} is too little for this model, which needs about {} to start",
                set_to("memory", bytes(total)),
                bytes(least + least / 20)
            )
            .of_kind(InputKind::Memory));
        }
        let mut free = usize::try_from(total).unwrap_or(usize::MAX) - fixed;

        let mut resident_head = false;
        let mut resident_blocks = 0;
        if let Some(weights) = weights {
            // Activations get what two ideal passes take, but never over half, and little more than a CPU's pass if
            // memory is short: a block that stays on the device saves more time than a larger pass does.
            let for_ideal_passes = 2 * ideal_rows * row.peak;
            let for_a_modest_pass = free / 8 + CPU_ROWS * row.peak;
            let for_activations = for_ideal_passes.min(free / 2).min(for_a_modest_pass);
            // Uploading even one block for every pass and every generated token costs more than smaller passes do. With
            // none to upload, the room for weights in transit is free too.
            let head = (blocks.end == shape.stored_blocks()).then_some(weights.head);
            let all = head.unwrap_or(0) + blocks.len() * weights.block;
            let keeps_all = on_gpu && all + 2 * USEFUL_ROWS * row.peak <= free;
            free += if keeps_all { weights.in_transit() } else { 0 };
            let for_weights = if keeps_all { all } else { free - for_activations };

            resident_head = head.is_some_and(|head| head <= for_weights);
            let of_head = if resident_head { weights.head } else { 0 };
            resident_blocks = ((for_weights - of_head) / weights.block).min(blocks.len());
            free -= of_head + resident_blocks * weights.block;
        }
        let scratch = (free / 8).min(if on_gpu { MOST_GPU_SCRATCH } else { MOST_CPU_SCRATCH });
        // A quarter is left for the allocator's gaps, the plan and the results.
        let working = free / 4 * 3 - scratch;
        let for_results = free / 8;
        Ok(Self {
            total,
            larger: Vec::new(),
            working,
            reserved: 0,
            for_results,
            scratch,
            resident_blocks: (0..blocks.len()).map(|block| block < resident_blocks).collect(),
            resident_head,
            ideal_rows,
            row,
        })
    }

    /// This budget, with the size of a row recomputed for a model of another shape.
    pub fn for_shape(&self, shape: &Architecture, runtime: &Runtime) -> Self {
        Self { row: RowBytes::new(shape, runtime), ..self.clone() }
    }

    /// The budget that is left for passes while `held` more bytes are in use.
    pub fn beside(&self, held: usize) -> Self {
        Self { reserved: held.saturating_sub(self.for_results), ..self.clone() }
    }

    /// The budget that is left while `what` takes some bytes for the whole of a run.
    pub fn less(&self, held: usize, what: &str) -> Result<Self> {
        self.check(held.saturating_add(LEAST_ROWS * self.row.peak), || what.into())?;
        let less = |&Larger { total, working }: &Larger| Larger { total, working: working.saturating_sub(held) };
        Ok(Self { working: self.working - held, larger: self.larger.iter().map(less).collect(), ..self.clone() })
    }

    pub fn room(&self) -> usize {
        self.working.saturating_sub(self.reserved)
    }

    /// How many rows of a pass would fit in some bytes.
    pub fn rows_in(&self, bytes: usize) -> usize {
        bytes / self.row.peak
    }

    /// How many rows to run in one forward pass.
    pub fn rows(&self) -> usize {
        self.most_rows().min(self.ideal_rows)
    }

    /// The most rows that would fit in one forward pass.
    pub fn most_rows(&self) -> usize {
        self.room() / self.row.peak
    }

    /// Refuses a pass if its rows and the `edited_bytes` of attention weights that it edits do not fit.
    pub fn check_pass(&self, rows: usize, edited_bytes: usize) -> Result<()> {
        let of_rows = rows * self.row.peak;
        if edited_bytes > of_rows {
            return self.check(of_rows + edited_bytes, || "the attention weights that one run edits".into());
        }
        self.check_rows(of_rows + edited_bytes, rows)
    }

    /// How many rows to run in a pass, while the residual streams of `rows` rows and `held` more bytes stay in memory.
    pub fn rows_beside(&self, rows: usize, held: usize) -> Result<usize> {
        let held = held + rows * self.row.stream;
        self.check_rows(held + rows.min(FEW_ROWS) * self.row.peak, rows)?;
        Ok(((self.room() - held) / self.row.peak).min(self.ideal_rows))
    }

    /// Refuses to hold more bytes of results than fit.
    pub fn check_held(&self, held: usize) -> Result<()> {
        self.check(held, || READS.into())
    }

    /// Bytes for each row of a backward pass through some blocks, of which none keeps its activations: one block at its
    /// peak forward and backward, that block's activations, every block's input, and a few streams around the edits.
    fn backward_base(&self, blocks: usize) -> usize {
        2 * self.row.peak + self.row.kept + (blocks + 4) * self.row.stream
    }

    /// How many rows to run backward at once: few enough for all `blocks` to keep activations, unless that is very few.
    pub fn backward_rows(&self, blocks: usize) -> usize {
        let base = self.backward_base(blocks);
        let keeping_all = self.room() / (base + blocks * self.row.kept);
        let keeping_none = self.room() / base;
        keeping_all.max(FEW_ROWS.min(keeping_none)).min(self.ideal_rows)
    }

    /// How many blocks can keep their activations for the backward pass, beside `held` bytes. The rest are recomputed.
    pub fn kept_blocks(&self, rows: usize, blocks: usize, held: usize) -> Result<usize> {
        let base = held + rows * self.backward_base(blocks);
        self.check_rows(base, rows)?;
        Ok(((self.room() - base) / (rows * self.row.kept)).min(blocks))
    }

    /// Whether a backward pass fits beside `held` bytes with every block's activations kept, and within `ideal_rows`.
    pub fn has_ample_room(&self, rows: usize, blocks: usize, held: usize) -> bool {
        rows <= self.ideal_rows && held + rows * (self.backward_base(blocks) + blocks * self.row.kept) <= self.room()
    }

    /// The bytes available for generation's KV cache.
    pub fn for_cache(&self) -> usize {
        self.room() / 2
    }

    /// How many rows to run in a pass beside a KV cache of `held` bytes. Fails unless at least `rows` fit.
    pub fn rows_beside_cache(&self, rows: usize, held: usize) -> Result<usize> {
        self.check(held.saturating_add(rows * self.row.peak), || "the keys and values of the longest text".into())?;
        Ok(((self.room() - held) / self.row.peak).min(self.ideal_rows))
    }

    fn check_rows(&self, needed: usize, rows: usize) -> Result<()> {
        self.check(needed, || format!("the {rows} tokens that must run together"))
    }

    fn check(&self, needed: usize, what: impl Fn() -> String) -> Result<()> {
        if needed <= self.room() {
            return Ok(());
        }
        let what = if self.reserved > needed { READS.into() } else { what() };
        let needed = needed.saturating_add(self.reserved);
        // Suggest a total above the last that fails: a larger total can make a block resident, and leave less room.
        let last_short = self.larger.iter().rposition(|larger| larger.working < needed);
        let enough = self.larger.get(last_short.map_or(0, |index| index + 1));
        // The margin covers the rounding of the figure that is shown.
        let advice = enough.map_or("ask for less".into(), |Larger { total, .. }| {
            format!("give it about {}", bytes(total + total / 20))
        });
        Err(input!("{} cannot hold {what}; {advice}", set_to("memory", bytes(self.total))).of_kind(InputKind::Memory))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::{Device, Kernels, Options};

    /// Whether a model in bf16 stays whole on some cards of this many gigabytes each, with room for useful passes.
    fn stays_whole([layers, width, neurons, heads, vocabulary]: [usize; 5], device: &str, gigabytes: u64) -> bool {
        let config = json!({
            "model_type": "qwen3", "num_hidden_layers": layers, "hidden_size": width, "intermediate_size": neurons,
            "num_attention_heads": heads, "num_key_value_heads": 8, "head_dim": 128, "vocab_size": vocabulary,
        });
        let shape = Architecture::from_config(&config).unwrap();
        let mut runtime = Runtime::new(&Options { device: Device::Cpu, ..Options::default() }).unwrap();
        (runtime.device, runtime.kernels, runtime.dtype) = (device.parse().unwrap(), KernelSet::Cuda, Dtype::Bf16);
        let budget = Budget::new(&shape, gigabytes * 1_000_000_000, &runtime, Precision::Bf16, Use::Frozen).unwrap();
        assert!(budget.rows() >= USEFUL_ROWS && budget.resident_blocks.len() == layers);
        budget.resident_head && budget.resident_blocks.iter().all(|&stays| stays)
    }

    #[test]
    fn qwen3_32b_stays_whole_on_a_card_of_80_gb() {
        let on_one = |gigabytes| stays_whole([64, 5120, 25600, 64, 151_936], "cuda", gigabytes);
        assert_eq!([64, 71, 76].map(on_one), [false, true, true]);
    }

    #[test]
    fn a_model_of_70b_needs_three_cards_of_80_gb_and_one_of_8b_two_of_12() {
        let of_70b = |device| stays_whole([80, 8192, 28672, 64, 128_256], device, 71);
        assert_eq!(["cuda:0,1", "cuda:0,1,2"].map(of_70b), [false, true]);
        let of_8b = |device| stays_whole([36, 4096, 12288, 32, 151_936], device, 11);
        assert_eq!(["cuda", "cuda:0,1"].map(of_8b), [false, true]);
    }

    #[test]
    fn a_row_pays_for_its_chosen_experts_and_the_device_for_all() {
        let runtime =
            Runtime::new(&Options { device: Device::Cpu, kernels: Kernels::Portable, ..Options::default() }).unwrap();
        // Qwen3-30B-A3B, whose card gives 29.9 billion weights outside the embeddings.
        let shape = |experts: usize, chosen: usize| {
            let config = json!({
                "model_type": "qwen3_moe", "num_hidden_layers": 48, "head_dim": 128,
                "num_experts": experts, "num_experts_per_tok": chosen,
            });
            Architecture::from_config(&config).unwrap()
        };
        let block = WeightBytes::new(&shape(128, 8), &runtime, Precision::Bf16).unwrap().block;
        assert_eq!((48.0 * block as f64 / 4e8).round(), 299.0);

        let peak = |experts, chosen| RowBytes::new(&shape(experts, chosen), &runtime).peak as f64;
        assert!(peak(256, 8) < 1.01 * peak(128, 8));
        assert!(peak(128, 16) > 1.7 * peak(128, 8));
    }
}
