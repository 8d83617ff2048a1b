//! A small model's weights as one flat vector, with the tensor names that transformers uses.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use strum::{EnumMessage, VariantArray};

use super::tasks::Origin;
use crate::checkpoint::names::{HEADS, experts};
use crate::checkpoint::{Architecture, Checkpoint, NormKind, PASSES, StoredMatrix, Tokenizer, WeightFiles};
use crate::engine::{Device, Model, Options, Parameter};
use crate::error::{input, require};
use crate::random::Random;
use crate::{Result, files};

/// The most parameters that a lab model may have.
const MOST_WEIGHTS: usize = 200_000_000;
/// The standard deviation of a randomly initialised matrix, unless an initialisation rate is given.
pub(super) const DEVIATION: f64 = 0.02;
/// The key of `config.json` that holds a checkpoint's [`Origin`].
const ORIGIN: &str = "chainprobe";

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize, VariantArray, EnumMessage)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Family {
    /// Learned positions, LayerNorm, biases, and a tied output head
    Gpt2,
    /// Rotary positions (RoPE), RMSNorm, a gated MLP, and an untied output head
    Llama,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize, VariantArray, EnumMessage)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Part {
    /// The attention's projections and their biases
    Attention,
    /// The MLP's projections and their biases
    Mlp,
    /// Token and position embeddings, and the output head
    Embeddings,
    /// All the norms
    Norms,
}

#[derive(Debug, Clone, Copy)]
pub(crate) struct Shape {
    pub family: Family,
    pub blocks: usize,
    pub heads: usize,
    pub width: usize,
    pub mlp: usize,
    /// The base of a `llama`'s rotary position embeddings (`rope_theta`).
    pub rope_base: f64,
    /// How many times the blocks run, if the model is looped.
    pub passes: Option<usize>,
}

/// How matrices are initialised. All are drawn from a normal distribution.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Init {
    /// The standard deviation is fan_in^(−rate), or [`DEVIATION`] if there is no rate.
    pub rate: Option<f64>,
    /// Whether matrices that write to the residual stream are divided by √(2 · layers), as in transformers' GPT-2.
    pub is_scaled: bool,
}

impl Init {
    fn deviation(self, slot: &Slot, shape: &Architecture) -> f64 {
        let fan_in = slot.shape[usize::from(!slot.transposed)];
        let plain = self.rate.map_or(DEVIATION, |rate| (fan_in as f64).powf(-rate));
        let is_named = |module: &str| slot.name.ends_with(&format!(".{module}.weight"));
        let writes_to_stream = is_named(shape.names.o_proj) || is_named(shape.names.down_proj);
        if self.is_scaled && writes_to_stream { plain / (2.0 * shape.layers as f64).sqrt() } else { plain }
    }
}

/// One tensor of a checkpoint.
#[derive(Debug, Clone)]
pub(crate) struct Slot {
    pub name: String,
    pub shape: Vec<usize>,
    pub part: Part,
    pub block: Option<usize>,
    /// GPT-2 stores a block's matrices as `[inputs, outputs]`.
    pub transposed: bool,
    /// The tensor's range within the model's flat vector of weights.
    pub range: Range<usize>,
}

#[derive(Clone)]
pub(crate) struct Net {
    pub config: Value,
    pub architecture: Arc<Architecture>,
    pub tokenizer: Arc<Tokenizer>,
    pub slots: Vec<Slot>,
    pub numbers: Vec<f32>,
}

impl Shape {
    pub fn config(self, vocabulary: usize, context: usize) -> Value {
        let Self { family, blocks, heads, width, mlp, rope_base, passes } = self;
        let blocks = blocks * passes.unwrap_or(1);
        let mut config = match family {
            Family::Gpt2 => json!({
                "architectures": ["GPT2LMHeadModel"], "model_type": "gpt2", "n_layer": blocks, "n_head": heads, "n_embd": width,
                "n_inner": mlp, "attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0, "tie_word_embeddings": true,
            }),
            Family::Llama => json!({
                "architectures": ["LlamaForCausalLM"], "model_type": "llama", "num_hidden_layers": blocks,
                "num_attention_heads": heads, "num_key_value_heads": heads, "hidden_size": width, "intermediate_size": mlp,
                "rope_theta": rope_base, "rms_norm_eps": 1e-6, "tie_word_embeddings": false,
            }),
        };
        if let Some(passes) = passes {
            config[PASSES] = json!(passes);
        }
        resize(&mut config, vocabulary, context);
        config
    }
}

/// The task that a checkpoint's config records, if the lab wrote it.
pub(crate) fn origin(checkpoint: &Checkpoint) -> Result<Option<Origin>> {
    let unreadable = |e| input!("{}: `{ORIGIN}` in config.json is not the record of a task ({e})", checkpoint.id());
    checkpoint.config().get(ORIGIN).map(|record| Origin::deserialize(record).map_err(unreadable)).transpose()
}

/// Fits a config to another vocabulary and context.
pub(crate) fn resize(config: &mut Value, vocabulary: usize, context: usize) {
    let key = if config["model_type"] == "gpt2" { "n_positions" } else { "max_position_embeddings" };
    (config["vocab_size"], config[key]) = (json!(vocabulary), json!(context));
    (config["bos_token_id"], config["eos_token_id"], config["pad_token_id"]) = (json!(0), json!(0), Value::Null);
}

/// Unties the output head from the embeddings in a config.
pub(crate) fn untie(config: &mut Value) {
    config["tie_word_embeddings"] = json!(false);
}

/// One module of a checkpoint, with a weight and perhaps a bias.
struct Module {
    name: String,
    part: Part,
    outputs: usize,
    /// The input width. `None` for a norm.
    inputs: Option<usize>,
    has_bias: bool,
}

impl Module {
    fn norm(shape: &Architecture, name: String) -> Self {
        Self { name, part: Part::Norms, outputs: shape.width, inputs: None, has_bias: shape.norm == NormKind::Layer }
    }

    fn table(shape: &Architecture, name: String, rows: usize) -> Self {
        Self { name, part: Part::Embeddings, outputs: rows, inputs: Some(shape.width), has_bias: false }
    }

    fn of_block(shape: &Architecture, block: usize, prefix: &str) -> Vec<Self> {
        let Architecture { names, width, .. } = *shape;
        let linear = |name: &str, part, outputs, inputs, has_bias| Self {
            name: format!("{prefix}{name}"),
            part,
            outputs,
            inputs: Some(inputs),
            has_bias,
        };
        let stored = |part, own: StoredMatrix| linear(own.name, part, own.outputs(), own.inputs, own.has_bias);
        let mut modules = vec![Self::norm(shape, format!("{prefix}{}", names.before_attn))];
        modules.extend(shape.mixer_matrices(block).into_iter().map(|own| stored(Part::Attention, own)));
        modules.push(Self::norm(shape, format!("{prefix}{}", names.before_mlp)));
        if let Some(mixture) = shape.mixtures[block] {
            modules.push(linear(experts::ROUTER, Part::Mlp, mixture.experts, width, false));
            for expert in 0..mixture.experts {
                let [gate, up, down] = experts::APART.map(|module| format!("{}.{expert}.{module}", experts::EXPERTS));
                modules.extend([gate, up].map(|name| linear(&name, Part::Mlp, mixture.width, width, false)));
                modules.push(linear(&down, Part::Mlp, width, mixture.width, false));
            }
        }
        modules.extend(shape.mlp_matrices(block).into_iter().map(|own| stored(Part::Mlp, own)));
        modules
    }
}

/// Lists a model's tensors: all of them for `gpt2` and `llama`, and at least the matrices for any other family.
pub(crate) fn slots(shape: &Architecture) -> Vec<Slot> {
    let names = shape.names;
    let named = |module: &str| format!("{}{module}", names.prefixes[0]);
    let mut slots: Vec<Slot> = Vec::new();
    let mut add = |Module { name, part, outputs, inputs, has_bias }, block: Option<usize>| {
        let transposed = names.transposed && block.is_some() && inputs.is_some();
        let weight = match inputs {
            Some(inputs) if transposed => vec![inputs, outputs],
            Some(inputs) => vec![outputs, inputs],
            None => vec![outputs],
        };
        let mut tensors = vec![("weight", weight)];
        if has_bias {
            tensors.push(("bias", vec![outputs]));
        }
        for (suffix, shape) in tensors {
            let start = slots.last().map_or(0, |slot| slot.range.end);
            let range = start..start + shape.iter().product::<usize>();
            slots.push(Slot { name: format!("{name}.{suffix}"), shape, part, block, transposed, range });
        }
    };
    if shape.learned_positions {
        add(Module::table(shape, named(names.positions), shape.context), None);
    }
    add(Module::table(shape, named(names.embedding), shape.vocabulary), None);
    for block in 0..shape.stored_blocks() {
        for module in Module::of_block(shape, block, &named(&format!("{}.{block}.", names.blocks))) {
            add(module, Some(block));
        }
    }
    add(Module::norm(shape, named(names.final_norm)), None);
    if !shape.tied {
        add(Module::table(shape, HEADS[0].into(), shape.vocabulary), None);
    }
    slots
}

impl Slot {
    /// Reads this tensor from a checkpoint, whichever name prefix and expert layout the checkpoint uses.
    pub fn read(&self, weights: &WeightFiles, shape: &Architecture) -> Result<Vec<f32>> {
        let prefixes = shape.names.prefixes;
        let spellings: Vec<String> = match self.name.strip_prefix(prefixes[0]) {
            Some(bare) => prefixes.iter().map(|prefix| format!("{prefix}{bare}")).collect(),
            None => HEADS.iter().map(|head| format!("{head}.weight")).collect(),
        };
        if let Some(name) = spellings.iter().find(|name| weights.has(name)) {
            return weights.numbers(name, &self.shape);
        }
        let stacked = spellings.iter().find_map(|name| self.read_from_stack(weights, shape, name));
        stacked.unwrap_or_else(|| weights.numbers(&self.name, &self.shape))
    }

    /// Reads one expert's matrix from a tensor that stacks all the experts. `None` if `name` is not stored that way.
    fn read_from_stack(&self, weights: &WeightFiles, shape: &Architecture, name: &str) -> Option<Result<Vec<f32>>> {
        let mixture = shape.mixtures[self.block?]?;
        let (of_expert, module) = name.strip_suffix(".weight")?.rsplit_once('.')?;
        let (of_experts, expert) = of_expert.rsplit_once('.')?;
        let expert: usize = expert.parse().ok()?;
        let [gate_up, down] = experts::STACKED;
        let (stack, matrices_each, place) = match experts::APART.iter().position(|known| *known == module)? {
            2 => (down, 1, 0),
            place => (gate_up, 2, place),
        };
        let stack = Some(format!("{of_experts}.{stack}")).filter(|stack| weights.has(stack))?;
        let [rows, columns] = self.shape[..] else { return None };
        let first = (matrices_each * expert + place) * rows;
        let stack = weights.matrix(&stack, &[mixture.experts, matrices_each * rows, columns]);
        Some(stack.map(|stack| stack.narrow(first..first + rows).numbers()))
    }
}

impl Net {
    /// A randomly initialised model. Norm weights start at 1, and biases at 0.
    pub fn fresh(config: Value, tokenizer: Arc<Tokenizer>, init: Init, seed: u64) -> Result<Self> {
        let architecture = Arc::new(Architecture::from_config(&config)?);
        let family = &architecture.family;
        let slots = slots(&architecture);
        require!(family == "gpt2" || family == "llama", "the lab trains gpt2 and llama models, not {family}");
        let count = slots.last().map_or(0, |slot| slot.range.end);
        require!(count <= MOST_WEIGHTS, "the model has {count} weights, and the lab's limit is {MOST_WEIGHTS}");
        let copies = architecture.copies;
        let of_blocks: usize = slots.iter().filter(|slot| slot.block.is_some()).map(|slot| slot.range.len()).sum();
        require!(
            count + (copies - 1) * of_blocks <= MOST_WEIGHTS,
            "the checkpoint would hold the blocks {copies} times, which is over the lab's limit of {MOST_WEIGHTS} weights"
        );
        let mut numbers = Vec::with_capacity(count);
        for slot in &slots {
            let mut random = Random::new(seed, &slot.name, &[]);
            match slot.shape[..] {
                [_, _] => {
                    let deviation = init.deviation(slot, &architecture);
                    numbers.extend(slot.range.clone().map(|_| (deviation * random.normal()) as f32));
                }
                _ => numbers.resize(slot.range.end, f32::from(slot.name.ends_with("weight"))),
            }
        }
        Ok(Self { config, architecture, tokenizer, slots, numbers })
    }

    pub fn load(checkpoint: &Checkpoint) -> Result<Self> {
        let load = || {
            let mut net = Self::fresh(checkpoint.config().clone(), checkpoint.tokenizer.clone(), Init::default(), 0)?;
            let weights = checkpoint.weights()?;
            net.architecture.check_blocks(&weights)?;
            for slot in &net.slots {
                net.numbers[slot.range.clone()].copy_from_slice(&slot.read(&weights, &net.architecture)?);
            }
            Ok(net)
        };
        load().map_err(|e: crate::Error| e.at(checkpoint.id()))
    }

    pub fn tensor(&self, name: &str) -> Option<(&Slot, &[f32])> {
        self.slots.iter().find(|slot| slot.name == name).map(|slot| (slot, &self.numbers[slot.range.clone()]))
    }

    /// The tensor to copy into another model's tensor `name`. For a tied output head, that is the embedding matrix.
    pub fn donation(&self, name: &str) -> Option<(&Slot, &[f32])> {
        let names = self.architecture.names;
        let is_tied_head = self.architecture.tied && name == format!("{}.weight", HEADS[0]);
        let embedding = format!("{}{}.weight", names.prefixes[0], names.embedding);
        self.tensor(if is_tied_head { &embedding } else { name })
    }

    /// The weights as a safetensors file. A looped model's blocks are written once for each pass.
    pub fn safetensors(&self) -> Vec<u8> {
        let shape = &self.architecture;
        let of_block = |block: usize| format!(".{}.{block}.", shape.names.blocks);
        let mut named = Vec::new();
        for slot in &self.slots {
            let Some(block) = slot.block else {
                named.push((slot.name.clone(), slot));
                continue;
            };
            for copy in (block..shape.layers).step_by(shape.stored_blocks()) {
                named.push((slot.name.replacen(&of_block(block), &of_block(copy), 1), slot));
            }
        }
        let tensors: Vec<_> =
            named.iter().map(|(name, slot)| (&**name, slot.shape.clone(), &self.numbers[slot.range.clone()])).collect();
        files::safetensors(tensors, &BTreeMap::from([("format".into(), "pt".into())]))
    }

    /// As [`Net::model_on`], on the CPU.
    pub fn model(&self) -> Result<Model> {
        let mut options = Options::default();
        options.device = Device::Cpu;
        self.model_on(&options)
    }

    /// A trainable model that starts from these weights. The CPU has no default memory limit: the lab chunks the work.
    pub fn model_on(&self, options: &Options) -> Result<Model> {
        let unlimited = options.device.is_cpu().then_some(1 << 40);
        let mut options = options.clone();
        options.memory = options.memory.or(unlimited);
        Model::to_train(&self.architecture, &self.tokenizer, WeightFiles::in_memory(&self.safetensors())?, &options)
    }

    /// The parameters of a model that was built from these weights, in the order of `slots`.
    pub fn parameters(&self, model: &Model) -> Result<Vec<Parameter>> {
        self.slots.iter().map(|slot| model.parameter(&slot.name)).collect()
    }

    /// Copies the current weights back from a model that was built from this one.
    pub fn copy_from(&mut self, model: &Model) -> Result<()> {
        for slot in &self.slots {
            self.numbers[slot.range.clone()].copy_from_slice(&model.parameter(&slot.name)?.numbers()?);
        }
        Ok(())
    }

    /// The files of this model's Hugging Face checkpoint, each with its content.
    pub fn files(&self, origin: Option<Origin>) -> Result<Vec<(String, Vec<u8>)>> {
        let mut config = self.config.clone();
        if let Some(fields) = config.as_object_mut() {
            fields.retain(|key, _| key != "torch_dtype" && key != ORIGIN);
            fields.extend(origin.map(|origin| (ORIGIN.into(), json!(origin))));
        }
        config["dtype"] = json!("float32");
        let tokenizer_config = json!({"tokenizer_class": "PreTrainedTokenizerFast"});
        Ok(vec![
            ("model.safetensors".into(), self.safetensors()),
            ("tokenizer.json".into(), self.tokenizer.to_json()?.into_bytes()),
            ("tokenizer_config.json".into(), tokenizer_config.to_string().into_bytes()),
            ("config.json".into(), format!("{config:#}\n").into_bytes()),
        ])
    }
}
