//! Fixtures, engines, and running the binary in a scratch folder.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Output, Stdio};
use std::time::{Duration, Instant};

use chainprobe::checkpoint::Checkpoint;
use chainprobe::engine::{Adapter, Device, Dtype, Kernels, Model, Options, Tensor};
use serde_json::Value;

pub const FAMILIES: [&str; 20] = [
    "gpt2",
    "llama",
    "mistral",
    "qwen2",
    "qwen3",
    "olmo",
    "olmo2",
    "olmo3",
    "gemma3_text",
    "gemma3",
    "gemma2",
    "gpt_neox",
    "qwen3_moe",
    "olmoe",
    "ouro",
    "smollm3",
    "qwen3_5",
    "qwen3_5_moe_text",
    "qwen3_next",
    "olmo_hybrid",
];
/// In each of these, blocks 0, 1 and 3 have the gated delta rule.
pub const HYBRIDS: [&str; 4] = ["qwen3_5", "qwen3_5_moe_text", "qwen3_next", "olmo_hybrid"];
pub const CLEAN: &str = "K = bear\nT = egg\nM = T\nb = K\nprint(b)\nOutput:";
pub const CORRUPT: &str = "K = bear\nT = egg\nM = T\nb = T\nprint(b)\nOutput:";
pub const PAIR_FLAGS: &str = "--clean 'K = bear; print(K)' --corrupt 'K = egg; print(K)' --answer bear --foil egg";

pub fn fixture(name: &str) -> String {
    format!("{}/tests/fixtures/{name}", env!("CARGO_MANIFEST_DIR"))
}

pub fn adapter() -> Adapter {
    Adapter::load(Path::new(&fixture("adapter.safetensors")), None).unwrap()
}

pub fn options(device: Device, portable: bool) -> Options {
    let mut options = Options::default();
    (options.device, options.dtype) = (device, Some(Dtype::F32));
    options.kernels = if portable { Kernels::Portable } else { Kernels::Auto };
    options
}

/// The CUDA kernels in f32, wherever this build can run them: on two emulated cards, and on the GPU.
pub fn cuda_engines() -> Vec<Options> {
    let emulated = cfg!(feature = "emulate-cuda").then(|| "cpu:0,1".parse().unwrap());
    let gpu = cfg!(feature = "cuda").then_some(Device::Cuda(0));
    let with_cuda_kernels = |device: Device| {
        let mut options = options(device, false);
        options.kernels = Kernels::Cuda;
        options
    };
    emulated.into_iter().chain(gpu).map(with_cuda_kernels).collect()
}

/// Every kernel set on every device of this build, in f32.
pub fn engines() -> Vec<Options> {
    let gpu = cfg!(feature = "cuda").then(|| options(Device::Cuda(0), true));
    [options(Device::Cpu, false), options(Device::Cpu, true)].into_iter().chain(gpu).chain(cuda_engines()).collect()
}

/// The CPU's own kernels in bf16, if this processor has the instructions for them.
fn cpu_in_bf16() -> Option<Options> {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx512bf16") {
        let mut options = options(Device::Cpu, false);
        options.dtype = Some(Dtype::Bf16);
        return Some(options);
    }
    None
}

/// The hybrids' narrow heads magnify bf16's rounding too much, in transformers too. `hybrids.rs` tries milder configs.
pub fn suits_bf16(family: &str) -> bool {
    !HYBRIDS.contains(&family)
}

/// Each family on each of [`engines`], in bf16 on the CPU's own kernels, and in `split` and bf16 on the CUDA kernels.
pub fn families_in_every_precision() -> Vec<(&'static str, Options)> {
    let mut all = engines();
    for (mut options, dtype) in cuda_engines().iter().flat_map(|o| [Dtype::Split, Dtype::Bf16].map(|d| (o.clone(), d)))
    {
        options.dtype = Some(dtype);
        all.push(options);
    }
    let on_all = FAMILIES.iter().flat_map(|&family| all.iter().map(move |options| (family, options.clone())));
    // In OLMoE's fixture, this rounding sends one token of block 1 to another expert. Qwen's fixture covers the experts.
    let on_cpu =
        FAMILIES.into_iter().filter(|&family| family != "olmoe").filter_map(|family| Some((family, cpu_in_bf16()?)));
    on_all.chain(on_cpu).filter(|(family, options)| options.dtype != Some(Dtype::Bf16) || suits_bf16(family)).collect()
}

/// Tolerances for [`assert_close`]. Those of `split` and bf16 are about twice the largest gap under emulation.
pub struct Tolerance {
    pub f32: f32,
    pub split: f32,
    pub bf16: f32,
}

impl Tolerance {
    pub fn of(&self, family: &str, options: &Options) -> f32 {
        // Gemma's fixtures and Ouro's norm each part's output, and the hybrids each head's. That magnifies rounding.
        let is_hybrid = HYBRIDS.contains(&family);
        let magnified = if family.starts_with("gemma") || family == "ouro" || is_hybrid { 5.0 } else { 1.0 };
        match options.dtype {
            Some(Dtype::Split) => magnified * self.split,
            Some(Dtype::Bf16) => magnified * self.bf16,
            _ if is_hybrid => 3.0 * self.f32,
            _ => self.f32,
        }
    }
}

pub fn load(folder: &str, options: &Options) -> Model {
    Model::load(&Checkpoint::open(folder).unwrap(), options).unwrap()
}

pub fn model(family: &str) -> Model {
    load(&fixture(family), &options(Device::Cpu, false))
}

pub fn numbers(tensor: &Tensor) -> Vec<f32> {
    tensor.flatten_all().unwrap().to_vec1().unwrap()
}

pub fn tensors(path: impl AsRef<Path>) -> HashMap<String, Tensor> {
    candle_core::safetensors::load(path, &candle_core::Device::Cpu).unwrap()
}

/// What transformers computed with a family's fixture.
pub fn expected(family: &str) -> HashMap<String, Vec<f32>> {
    tensors(fixture(family) + "/expected.safetensors")
        .into_iter()
        .map(|(name, tensor)| (name, numbers(&tensor)))
        .collect()
}

/// The largest gap must be within `tolerance` of the largest expected number, or of 1 if that is more.
#[track_caller]
pub fn assert_close(found: &[f32], expected: &[f32], tolerance: f32, what: &str) {
    assert_eq!(found.len(), expected.len(), "{what}");
    assert!(!found.is_empty() && found.iter().all(|x| x.is_finite()), "{what}");
    let scale = expected.iter().fold(1.0, |scale, x| x.abs().max(scale));
    let gap = found.iter().zip(expected).fold(0.0, |gap, (a, b)| (a - b).abs().max(gap));
    assert!(gap <= tolerance * scale, "{what}: off by {gap} at a scale of {scale}");
}

/// Each number must be within `gap` of its expected one.
#[track_caller]
pub fn assert_near(found: &[f32], expected: &[f32], gap: f32) {
    let is_near = found.len() == expected.len() && found.iter().zip(expected).all(|(a, b)| (a - b).abs() <= gap);
    assert!(is_near, "{found:?} should be {expected:?}");
}

#[track_caller]
pub fn assert_says(output: &str, parts: &[&str]) {
    assert!(parts.iter().all(|part| output.contains(part)), "this should say {parts:?}:\n{output}");
}

/// One field of each object in a list.
pub fn each(items: &Value, field: &str) -> Value {
    list(items).iter().map(|item| item[field].clone()).collect()
}

/// Every number in a JSON value, in order.
pub fn flat(value: &Value) -> Vec<f32> {
    match value {
        Value::Array(items) => items.iter().flat_map(flat).collect(),
        other => other.as_f64().map(|number| number as f32).into_iter().collect(),
    }
}

pub fn list(value: &Value) -> &[Value] {
    value.as_array().unwrap_or_else(|| panic!("{value} is not a list"))
}

pub fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_else(|| panic!("{value} is not text"))
}

/// A result without what differs from run to run.
pub fn figures(mut result: Value) -> Value {
    ["run", "settings", "adapter", "directions"]
        .iter()
        .for_each(|field| drop(result.as_object_mut().unwrap().remove(*field)));
    result
}

pub fn wait_until(what: &str, mut holds: impl FnMut() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(start.elapsed() < Duration::from_secs(120), "gave up waiting until {what}");
        std::thread::sleep(Duration::from_millis(5));
    }
}

/// A scratch folder to run the binary in. Its hub is offline and its caches are its own.
pub struct Desk {
    folder: tempfile::TempDir,
    pub variables: Vec<(&'static str, String)>,
}

impl Desk {
    pub fn new() -> Self {
        Self { folder: tempfile::tempdir().unwrap(), variables: vec![("HF_HUB_OFFLINE", "1".into())] }
    }

    /// With this machine's own hub and caches, for real models.
    pub fn online() -> Self {
        let home = || std::env::home_dir().unwrap().join(".cache");
        let cache = std::env::var("XDG_CACHE_HOME").map_or_else(|_| home(), PathBuf::from);
        let usual = |name, folder| (name, std::env::var(name).unwrap_or(cache.join(folder).display().to_string()));
        let mut variables = vec![usual("HF_HOME", "huggingface"), usual("CHAINPROBE_CACHE", "chainprobe")];
        for name in ["HF_ENDPOINT", "HF_HUB_CACHE", "HF_HUB_OFFLINE", "HF_TOKEN"] {
            variables.extend(std::env::var(name).map(|value| (name, value)));
        }
        Self { variables, ..Self::new() }
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        std::fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        std::fs::write(self.path(name), content).unwrap();
    }

    pub fn read(&self, name: &str) -> Vec<u8> {
        std::fs::read(self.path(name)).unwrap_or_else(|e| panic!("{name}: {e}"))
    }

    pub fn read_text(&self, name: &str) -> String {
        String::from_utf8(self.read(name)).unwrap()
    }

    pub fn result(&self, folder: &str) -> Value {
        serde_json::from_slice(&self.read(&format!("{folder}/result.json"))).unwrap()
    }

    /// Changes a JSON file, which starts as an empty object if there is none.
    pub fn edit_json(&self, name: &str, change: impl FnOnce(&mut Value)) {
        let bytes = std::fs::read(self.path(name)).unwrap_or(b"{}".into());
        let mut value: Value = serde_json::from_slice(&bytes).unwrap();
        change(&mut value);
        self.write(name, value.to_string());
    }

    /// One column of a CSV file.
    #[track_caller]
    pub fn column(&self, name: &str, column: &str) -> Vec<String> {
        let mut reader = csv::Reader::from_path(self.path(name)).unwrap();
        let index = reader.headers().unwrap().iter().position(|other| other == column).expect(column);
        reader.records().map(|record| record.unwrap()[index].to_owned()).collect()
    }

    /// The sorted names in a folder; none if it does not exist.
    pub fn names(&self, folder: &str) -> Vec<String> {
        let entries = self.path(folder).read_dir().into_iter().flatten().flatten();
        let mut names: Vec<String> = entries.map(|entry| entry.file_name().into_string().unwrap()).collect();
        names.sort();
        names
    }

    /// Whether a run has saved some unfinished work in a folder.
    pub fn has_progress(&self, folder: &str) -> bool {
        let saved =
            |name: &String| self.names(&format!("{folder}/.progress/{name}")).iter().any(|file| !file.starts_with('.'));
        self.names(&format!("{folder}/.progress")).iter().any(saved)
    }

    /// Copies a fixture here, to be damaged.
    pub fn copy(&self, family: &str, to: &str) {
        for entry in std::fs::read_dir(fixture(family)).unwrap().flatten() {
            self.write(&format!("{to}/{}", entry.file_name().display()), std::fs::read(entry.path()).unwrap());
        }
    }

    /// Puts a fixture in the hub's cache under an id.
    pub fn cache(&self, family: &str, id: &str) {
        let (folder, commit) = (format!(".hub/hub/models--{}", id.replace('/', "--")), "a".repeat(40));
        self.write(&format!("{folder}/refs/main"), &commit);
        self.copy(family, &format!("{folder}/snapshots/{commit}"));
    }

    /// Puts a script first on the `PATH`.
    #[cfg(unix)]
    pub fn install(&mut self, name: &str, script: &str) {
        use std::os::unix::fs::PermissionsExt;
        self.write(&format!("bin/{name}"), script);
        std::fs::set_permissions(self.path("bin").join(name), std::fs::Permissions::from_mode(0o755)).unwrap();
        self.variables.push(("PATH", format!("{}:{}", self.path("bin").display(), std::env::var("PATH").unwrap())));
    }

    /// Words are split at spaces outside single quotes, and `@name` is a fixture.
    pub fn words(line: &str) -> Vec<String> {
        let parts = line.split('\'').enumerate();
        let words = parts.flat_map(|(i, part)| if i % 2 == 1 { vec![part] } else { part.split_whitespace().collect() });
        words.map(|word| word.strip_prefix('@').map_or(word.into(), fixture)).collect()
    }

    pub fn program(&self, program: &str) -> Command {
        let mut command = Command::new(program);
        for (name, _) in std::env::vars().filter(|(name, _)| name.starts_with("HF_") || name.starts_with("HUGGING")) {
            command.env_remove(name);
        }
        command
            .current_dir(self.path(""))
            .env("HF_HOME", self.path(".hub"))
            .env("CHAINPROBE_CACHE", self.path(".cache"));
        // These tests compare numbers in f32, which is the CPU's default.
        command.env("CUDA_VISIBLE_DEVICES", "").env("NO_PROXY", "127.0.0.1").envs(self.variables.clone());
        command
    }

    pub fn command(&self, line: &str) -> Command {
        let mut command = self.program(env!("CARGO_BIN_EXE_chainprobe"));
        command.args(Self::words(line));
        command
    }

    pub fn spawn(&self, line: &str) -> Child {
        self.command(line).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap()
    }

    /// Stdout and stderr of a command that must end with this code.
    #[track_caller]
    pub fn expect(&self, code: i32, line: &str) -> (String, String) {
        let Output { status, stdout, stderr } = self.command(line).output().unwrap();
        let [stdout, stderr] = [stdout, stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        assert_eq!(status.code(), Some(code), "{line}\n{stderr}");
        assert!(!stderr.contains("internal error"), "{line}\n{stderr}");
        (stdout, stderr)
    }

    #[track_caller]
    pub fn run(&self, line: &str) -> String {
        self.expect(0, line).0
    }

    #[track_caller]
    pub fn json(&self, line: &str) -> Value {
        serde_json::from_str(&self.run(&format!("{line} --json"))).unwrap()
    }

    /// The command must print nothing but an error that has all these parts, and exit with 2.
    #[track_caller]
    pub fn refuses(&self, line: &str, parts: &[&str]) {
        let (stdout, stderr) = self.expect(2, line);
        let error = stderr.split_once("error: ").map_or("", |(_, error)| error);
        assert!(
            stdout.is_empty() && parts.iter().all(|part| error.contains(part)),
            "{line}\nshould name {parts:?}, and said\n{stderr}"
        );
    }
}
