//! Resolves [`Options`] to an open device, a precision and a kernel set. All of it is settled before any download.

use candle_core::DType;

#[cfg(any(feature = "cuda", feature = "emulate-cuda"))]
use super::backend::cuda;
use super::backend::{Backend, Cpu, Portable};
use super::{Device, Dtype, Kernels, Options};
use crate::Result;
use crate::checkpoint::Architecture;
use crate::error::{failure, input, require, set_to, without_backtrace};

/// Tensor cores take bf16 from this compute capability on.
pub(super) const BF16_CAPABILITY: (i32, i32) = (8, 0);

#[derive(Clone)]
pub(super) struct Gpu {
    pub device: candle_core::Device,
    pub capability: (i32, i32),
    /// The most shared memory that a block may ask for, in bytes.
    #[cfg_attr(not(any(feature = "cuda", feature = "emulate-cuda")), expect(dead_code))]
    pub shared_memory: usize,
    /// Says what is wrong with the CUDA kernels on this card, if anything is.
    pub fault: fn(&Gpu) -> Option<String>,
}

/// Opens a GPU by its number.
type Open = fn(usize) -> candle_core::Result<Gpu>;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum KernelSet {
    Cpu,
    Portable,
    Cuda,
}

#[derive(Clone)]
pub struct Runtime {
    /// The device that was chosen; never [`Device::Auto`].
    pub device: Device,
    pub dtype: Dtype,
    /// Whether the user named `dtype`.
    is_dtype_chosen: bool,
    /// A message that tells the user why a default is not the usual one.
    pub note: Option<String>,
    pub kernels: KernelSet,
    /// Why the portable kernels run in place of the CUDA ones, if those failed their check.
    fault: Option<String>,
    /// Whether the portable kernels were chosen only because the CPU has no instructions for bf16.
    lacks_bf16: bool,
    memory: Option<u64>,
    /// The real cards that are used.
    gpus: Vec<Gpu>,
}

impl Runtime {
    pub fn new(options: &Options) -> Result<Self> {
        Self::choose(options, cfg!(feature = "cuda").then_some(open_gpu))
    }

    /// Chooses the device, the precision and the kernels. `open` is `None` in a build without CUDA.
    fn choose(options: &Options, open: Option<Open>) -> Result<Self> {
        let mut note = None;
        let (device, gpus) = match (options.device, open) {
            (Device::Auto, None) => (Device::Cpu, Vec::new()),
            (Device::Auto, Some(open)) => match open(0) {
                Ok(gpu) => (Device::Cuda(0), vec![gpu]),
                Err(error) => {
                    note =
                        Some(format!("No GPU can be opened, so this runs on the CPU: {}", without_backtrace(&error)));
                    (Device::Cpu, Vec::new())
                }
            },
            (device, _) if device.is_cpu() => (device, Vec::new()),
            (device, Some(open)) => {
                let open = |number: usize| {
                    let card = set_to("device", Device::Cuda(number));
                    open(number).map_err(|error| input!("{card} cannot be opened: {}", without_backtrace(&error)))
                };
                (device, device.cards().into_iter().map(open).collect::<Result<_>>()?)
            }
            (device, None) => {
                return Err(input!(
                    "{}: this build has no CUDA; install the CUDA toolkit and build with \
                     `cargo build --release --features cuda`",
                    set_to("device", device)
                ));
            }
        };
        require!(
            !matches!(device, Device::Emulated(_)) || options.kernels == Kernels::Cuda,
            "{} emulates cards for tests, and needs {}; real ones are written as cuda:0,1",
            set_to("device", device),
            set_to("kernels", "cuda")
        );
        let has_gpu = !gpus.is_empty();

        let old_card = gpus.iter().map(|gpu| gpu.capability).min().filter(|&capability| capability < BF16_CAPABILITY);
        let dtype = options.dtype.unwrap_or(if has_gpu && old_card.is_none() { Dtype::Split } else { Dtype::F32 });
        if let Some((major, minor)) = old_card {
            let lack = format!("{device} has compute capability {major}.{minor}, and bf16 needs 8.0");
            require!(dtype == Dtype::F32, "{}: {lack}; use {}", set_to("dtype", dtype), set_to("dtype", "f32"));
            note = options.dtype.is_none().then(|| format!("{lack}, so this runs in f32."));
        }

        let is_default_on_cpu = options.kernels == Kernels::Auto && !has_gpu;
        let lacks_bf16 = is_default_on_cpu && dtype == Dtype::Bf16 && !Cpu::has_bf16();
        let fault = gpus.iter().filter(|_| options.kernels != Kernels::Portable).find_map(|gpu| (gpu.fault)(gpu));
        if let Some(fault) = fault.as_ref().filter(|_| options.kernels == Kernels::Cuda) {
            return Err(failure!("the CUDA kernels fail their check on {device}: {fault}"));
        }
        let kernels = match options.kernels {
            _ if fault.is_some() => KernelSet::Portable,
            Kernels::Portable => KernelSet::Portable,
            Kernels::Cuda => KernelSet::Cuda,
            Kernels::Auto if has_gpu => KernelSet::Cuda,
            Kernels::Auto if lacks_bf16 => KernelSet::Portable,
            Kernels::Auto => KernelSet::Cpu,
        };
        require!(
            kernels != KernelSet::Cuda || has_gpu || cfg!(feature = "emulate-cuda"),
            "{} needs a GPU ({}), or a build with `--features emulate-cuda` to run them on the CPU",
            set_to("kernels", "cuda"),
            set_to("device", "cuda")
        );
        Ok(Self {
            device,
            dtype,
            is_dtype_chosen: options.dtype.is_some(),
            note,
            kernels,
            fault,
            lacks_bf16,
            memory: options.memory,
            gpus,
        })
    }

    /// A sentence for each reason that the CUDA kernels leave some or all of a model to the portable ones.
    #[cfg_attr(not(any(feature = "cuda", feature = "emulate-cuda")), expect(unused_variables))]
    pub fn fallbacks(&self, shape: &Architecture) -> Vec<String> {
        #[cfg(any(feature = "cuda", feature = "emulate-cuda"))]
        if self.kernels == KernelSet::Cuda {
            let least = self.gpus.iter().map(|gpu| gpu.shared_memory).min();
            #[cfg(feature = "emulate-cuda")]
            let least = least.or(Some(cuda::emulator::SHARED_MEMORY));
            return least.map_or(Vec::new(), |least| cuda::fallbacks(shape, self.activations(), least));
        }
        let sentence = |fault| {
            format!("The CUDA kernels fail their check on {}, so the slower portable ones run: {fault}.", self.device)
        };
        self.fault.iter().map(sentence).collect()
    }

    /// Whether the CUDA kernels run on the CPU.
    pub fn is_emulated(&self) -> bool {
        self.kernels == KernelSet::Cuda && self.gpus.is_empty()
    }

    /// Whether the work is arranged for a GPU, real or emulated.
    pub fn is_on_gpu(&self) -> bool {
        !self.gpus.is_empty() || self.is_emulated()
    }

    /// This runtime, switched to f32 for a model that needs it, unless the user chose a precision.
    pub fn for_model(&self, shape: &Architecture) -> Self {
        let dtype = if shape.needs_f32() && !self.is_dtype_chosen { Dtype::F32 } else { self.dtype };
        Self { dtype, ..self.clone() }
    }

    /// As [`Runtime::for_model`], but a default `split` becomes bf16: a command that needs more precision asks for it.
    pub fn for_command(&self, shape: &Architecture) -> Self {
        let own = self.for_model(shape);
        let dtype = if own.dtype == Dtype::Split && !self.is_dtype_chosen { Dtype::Bf16 } else { own.dtype };
        Self { dtype, ..own }
    }

    /// This runtime with a finer precision in place of bf16, which is too coarse for ratios of small differences.
    pub fn for_patching(&self) -> Self {
        let finer = if self.is_on_gpu() { Dtype::Split } else { Dtype::F32 };
        let dtype = if self.dtype == Dtype::Bf16 { finer } else { self.dtype };
        let kernels = if self.lacks_bf16 { KernelSet::Cpu } else { self.kernels };
        Self { dtype, kernels, lacks_bf16: false, ..self.clone() }
    }

    /// The type of the activations. In bf16 the CPU's kernels round only the operands of matrix products.
    pub(super) fn activations(&self) -> DType {
        if self.kernels == KernelSet::Cpu { DType::F32 } else { self.dtype.into() }
    }

    /// Whether a model that was loaded for one of the two runtimes can serve the other.
    pub fn is_like(&self, other: &Self) -> bool {
        let essence = |own: &Self| (own.device, own.dtype, own.kernels, own.memory);
        essence(self) == essence(other)
    }

    /// This runtime with `other`'s GPU handles, if both are for the same cards, since tensors of two handles do not mix.
    pub fn sharing_gpu_with(&self, other: &Self) -> Self {
        let gpus = if self.device == other.device { &other.gpus } else { &self.gpus };
        Self { gpus: gpus.clone(), ..self.clone() }
    }

    /// How many cards share the model. A CPU counts as one.
    pub(super) fn card_count(&self) -> usize {
        self.device.cards().len().max(1)
    }

    /// The kernels of the card that has this place among the runtime's.
    pub(super) fn backend(&self, card: usize) -> Result<Box<dyn Backend>> {
        Ok(match (self.kernels, self.gpus.get(card)) {
            (KernelSet::Cpu, _) if self.dtype == Dtype::Bf16 => Box::new(Cpu::Bf16),
            (KernelSet::Cpu, _) => Box::new(Cpu::F32),
            #[cfg(feature = "cuda")]
            (KernelSet::Cuda, Some(gpu)) => Box::new(cuda::Cuda::new(cuda::card::Card::new(gpu)?)),
            #[cfg(feature = "emulate-cuda")]
            (KernelSet::Cuda, None) => {
                let number = self.device.cards().get(card).copied();
                Box::new(cuda::Cuda::new(cuda::emulator::Emulator { number, ..Default::default() }))
            }
            (_, Some(gpu)) => Box::new(Portable::new(gpu.device.clone())),
            (_, None) => Box::new(Portable::new(candle_core::Device::Cpu)),
        })
    }

    /// The memory budget of each card. On the CPU the default does not depend on what else is running, so that runs repeat exactly.
    pub(super) fn memory(&self) -> Result<u64> {
        if let Some(memory) = self.memory {
            return Ok(memory);
        }
        #[cfg(feature = "cuda")]
        if !self.gpus.is_empty() {
            // The budget is rounded to coarse steps, so that a resumed run divides its work as the first one did.
            const STEP: u64 = 500_000_000;
            let free = self.gpus.iter().map(|gpu| cuda::card::free_memory(&gpu.device)).collect::<Result<Vec<_>>>()?;
            return Ok(free.into_iter().fold(u64::MAX, u64::min) / 10 * 9 / STEP * STEP);
        }
        let limit = host_memory();
        Ok((limit / 2).max(500_000_000.min(limit / 4 * 3)))
    }
}

/// The most memory that this process may use: the machine's, its own control group's, or what Slurm granted its job.
fn host_memory() -> u64 {
    let mut system = sysinfo::System::new();
    system.refresh_memory();
    let of_group = sysinfo::get_current_pid().ok().and_then(|pid| {
        let own = sysinfo::ProcessesToUpdate::Some(&[pid]);
        system.refresh_processes_specifics(own, false, sysinfo::ProcessRefreshKind::nothing());
        // In a container the process's group may be mounted as the root one.
        let limits = system.process(pid)?.cgroup_limits().or_else(|| system.cgroup_limits())?;
        Some(limits.total_memory)
    });
    // Slurm may enforce a limit without a control group. It counts in MiB, and 0 is no limit.
    let slurm = |name: &str| crate::files::variable(name)?.parse::<u64>().ok().filter(|&number| number > 0);
    let for_cpus = || slurm("SLURM_MEM_PER_CPU")?.checked_mul(slurm("SLURM_CPUS_ON_NODE")?);
    let of_job = slurm("SLURM_MEM_PER_NODE").or_else(for_cpus).map(|mebibytes| mebibytes.saturating_mul(1 << 20));
    of_group.into_iter().chain(of_job).fold(system.total_memory(), u64::min)
}

#[cfg(feature = "cuda")]
use cuda::card::open as open_gpu;

#[cfg(not(feature = "cuda"))]
fn open_gpu(_: usize) -> candle_core::Result<Gpu> {
    Err(candle_core::Error::NotCompiledWithCudaSupport)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Error;

    fn card<const MAJOR: i32>(_: usize) -> candle_core::Result<Gpu> {
        Ok(Gpu { device: candle_core::Device::Cpu, capability: (MAJOR, 5), shared_memory: 99 << 10, fault: |_| None })
    }

    fn broken(_: usize) -> candle_core::Result<Gpu> {
        Err(candle_core::Error::Msg("CUDA_ERROR_NO_DEVICE".into()))
    }

    fn refusal(options: &Options, open: Open) -> String {
        let Err(Error::Input(message)) = Runtime::choose(options, Some(open)) else { panic!("it was not refused") };
        message.to_string()
    }

    #[test]
    fn on_a_gpu_only_commands_that_do_not_patch_take_bf16_and_pythia_never_does() {
        let shape = |family: &str| Architecture::from_config(&serde_json::json!({ "model_type": family })).unwrap();
        let precisions = |options: &Options, family: &str| {
            let runtime = Runtime::choose(options, Some(card::<8>)).unwrap();
            let command = runtime.for_command(&shape(family));
            [runtime.for_model(&shape(family)).dtype, command.dtype, command.for_patching().dtype]
        };
        assert_eq!(precisions(&Options::default(), "llama"), [Dtype::Split, Dtype::Bf16, Dtype::Split]);
        assert_eq!(precisions(&Options::default(), "gpt_neox"), [Dtype::F32; 3]);
        assert_eq!(
            precisions(&Options { dtype: Some(Dtype::Split), ..Options::default() }, "gpt_neox"),
            [Dtype::Split; 3]
        );
    }

    #[test]
    fn a_gpu_gets_the_cuda_kernels() {
        let runtime = Runtime::choose(&Options::default(), Some(card::<8>)).unwrap();
        assert_eq!((runtime.device, runtime.kernels, runtime.note), (Device::Cuda(0), KernelSet::Cuda, None));
        let portable = Options { kernels: Kernels::Portable, ..Options::default() };
        assert_eq!(Runtime::choose(&portable, Some(card::<8>)).unwrap().kernels, KernelSet::Portable);
    }

    #[test]
    fn a_card_whose_kernels_fail_their_check_gets_the_portable_ones_and_a_note() {
        let faulty: Open = |_| Ok(Gpu { fault: |_| Some("rope in bf16 disagrees".into()), ..card::<8>(0)? });
        let shape = Architecture::from_config(&serde_json::json!({ "model_type": "llama" })).unwrap();
        let with = |kernels| Runtime::choose(&Options { kernels, ..Options::default() }, Some(faulty));
        let runtime = with(Kernels::Auto).unwrap().for_command(&shape).for_patching();
        assert_eq!(runtime.kernels, KernelSet::Portable);
        assert!(runtime.fallbacks(&shape).concat().ends_with("portable ones run: rope in bf16 disagrees."));
        assert!(with(Kernels::Cuda).is_err_and(|error| error.to_string().contains("rope in bf16")));
        assert!(with(Kernels::Portable).unwrap().fallbacks(&shape).is_empty());
    }

    #[test]
    fn a_cpu_in_bf16_patches_in_f32_on_the_kernels_that_f32_would_have() {
        for (kernels, expected) in [(Kernels::Auto, KernelSet::Cpu), (Kernels::Portable, KernelSet::Portable)] {
            let options = Options { dtype: Some(Dtype::Bf16), kernels, ..Options::default() };
            let patching = Runtime::choose(&options, None).unwrap().for_patching();
            assert_eq!((patching.dtype, patching.kernels), (Dtype::F32, expected));
        }
    }

    #[test]
    fn an_old_card_gets_f32_and_refuses_bf16() {
        let runtime = Runtime::choose(&Options::default(), Some(card::<7>)).unwrap();
        assert_eq!((runtime.dtype, runtime.for_patching().dtype), (Dtype::F32, Dtype::F32));
        assert!(runtime.note.unwrap().contains("compute capability 7.5"));
        for dtype in [Dtype::Bf16, Dtype::Split] {
            assert!(refusal(&Options { dtype: Some(dtype), ..Options::default() }, card::<7>).contains("--dtype f32"));
        }
    }

    #[test]
    fn several_cards_run_as_the_oldest_can_and_one_that_does_not_open_is_named() {
        let options = Options { device: "cuda:0,1".parse().unwrap(), ..Options::default() };
        let mixed =
            Runtime::choose(&options, Some(|number| if number == 0 { card::<8>(0) } else { card::<7>(0) })).unwrap();
        assert_eq!((mixed.card_count(), mixed.dtype), (2, Dtype::F32));
        let refusal = refusal(&options, |number| if number == 0 { card::<8>(0) } else { broken(0) });
        assert!(refusal.starts_with("--device cuda:1 cannot be opened"), "{refusal}");
    }

    #[test]
    fn auto_says_why_it_runs_on_the_cpu_but_only_in_a_cuda_build() {
        let runtime = Runtime::choose(&Options::default(), Some(broken)).unwrap();
        assert_eq!((runtime.device, runtime.dtype, runtime.kernels), (Device::Cpu, Dtype::F32, KernelSet::Cpu));
        assert!(runtime.note.unwrap().ends_with("on the CPU: CUDA_ERROR_NO_DEVICE"));
        assert_eq!(Runtime::choose(&Options::default(), None).unwrap().note, None);
        assert!(refusal(&Options { device: Device::Cuda(1), ..Options::default() }, broken).contains("NO_DEVICE"));
    }
}
