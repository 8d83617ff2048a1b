//! `adapter_config.json`, with the meaning that PEFT 0.22 gives it: which modules are adapted, and how strongly.

use fancy_regex::Regex;
use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::lora::Module;
use super::peft::{CONFIG, WAY_OUT};
use crate::error::{input, require};
use crate::{Error, Result};

/// The release of PEFT whose keys are all known here.
const KNOWN_VERSION: [u64; 2] = [0, 22];
/// The config keys that make an adapter more than a plain LoRA.
const VARIANTS: [&str; 17] = [
    "alora_invocation_tokens",
    "arrow_config",
    "astra_config",
    "corda_config",
    "kasa_config",
    "layer_replication",
    "loftq_config",
    "lora_bias",
    "lora_ga_config",
    "megatron_config",
    "monteclora_config",
    "target_parameters",
    "trainable_token_indices",
    "use_bdlora",
    "use_dora",
    "use_qalora",
    "velora_config",
];
/// Config keys that are named like [`VARIANTS`], but cannot change what a saved adapter computes.
const HARMLESS: [&str; 2] = ["eva_config", "runtime_config"];
/// The values of `init_lora_weights` that leave the base model's weights unchanged.
const PLAIN_STARTS: [&str; 3] = ["gaussian", "eva", "orthogonal"];
/// PEFT's default for both `r` and `lora_alpha`.
const USUAL: f64 = 8.0;

#[derive(Deserialize)]
pub(super) struct Config {
    peft_type: Option<String>,
    peft_version: Option<String>,
    pub base_model_name_or_path: Option<String>,
    pub revision: Option<String>,
    target_modules: Option<Modules>,
    exclude_modules: Option<Modules>,
    layers_to_transform: Option<OneOrMany<usize>>,
    layers_pattern: Option<OneOrMany<String>>,
    r: Option<f64>,
    rank_pattern: Option<Map<String, Value>>,
    lora_alpha: Option<f64>,
    alpha_pattern: Option<Map<String, Value>>,
    use_rslora: Option<bool>,
    init_lora_weights: Option<Value>,
    #[serde(flatten)]
    others: Map<String, Value>,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Modules {
    /// A regular expression for a module's whole path.
    Pattern(String),
    /// Modules' whole paths, or the last parts of those paths.
    Names(Vec<String>),
}

#[derive(Deserialize)]
#[serde(untagged)]
enum OneOrMany<T> {
    One(T),
    Many(Vec<T>),
}

impl<T> OneOrMany<T> {
    fn all(given: &Option<Self>) -> &[T] {
        match given {
            Some(Self::One(one)) => std::slice::from_ref(one),
            Some(Self::Many(many)) => many,
            None => &[],
        }
    }
}

/// Python's `re.match`: the groups of a match at the start of a path.
fn matched<'a>(pattern: &str, path: &'a str) -> Result<Option<fancy_regex::Captures<'a>>> {
    let unusable = |cause| input!("the pattern {pattern:?} cannot be used: {cause}");
    Regex::new(&format!("^(?:{pattern})")).and_then(|regex| regex.captures(path)).map_err(unusable)
}

fn in_key(key: &'static str) -> impl Fn(Error) -> Error {
    move |error| error.at(format_args!("`{key}` of {CONFIG}"))
}

impl Modules {
    fn has(&self, path: &str) -> Result<bool> {
        Ok(match self {
            Self::Pattern(pattern) => pattern == "all-linear" || matched(&format!("(?:{pattern})$"), path)?.is_some(),
            Self::Names(names) => names.iter().any(|name| path == name || path.ends_with(&format!(".{name}"))),
        })
    }
}

impl Config {
    pub fn check(&self) -> Result<()> {
        let method = self.peft_type.as_deref().unwrap_or("missing");
        require!(method == "LORA", "`peft_type` is {method}, and only LORA is read; {}", *WAY_OUT);
        if let Some(Value::String(start)) = &self.init_lora_weights {
            let is_plain = PLAIN_STARTS.contains(&start.to_lowercase().as_str());
            require!(is_plain, "`init_lora_weights` is {start:?}, which changes the base weights too; {}", *WAY_OUT);
        }
        // PEFT passes over a key that it does not know, such as another tool's. A later PEFT may know more.
        let version = self.peft_version.as_deref().unwrap_or_default();
        let numbers: Vec<u64> = version.split('.').take(2).map_while(|part| part.parse().ok()).collect();
        let is_later = numbers[..] > KNOWN_VERSION[..];
        let unset = [Value::Null, json!(false), json!({}), json!([])];
        for (key, _) in self.others.iter().filter(|(_, value)| !unset.contains(value)) {
            require!(!VARIANTS.contains(&key.as_str()), "`{key}` is set, so this is no plain LoRA; {}", *WAY_OUT);
            let may_be_variant = is_later && (key.starts_with("use_") || key.ends_with("_config"));
            require!(
                !may_be_variant || HARMLESS.contains(&key.as_str()),
                "`{key}` is set, and in PEFT {version} that may be a variant of LoRA. Remove it if it is not, or {}",
                *WAY_OUT
            );
        }
        Ok(())
    }

    /// Whether PEFT adapts the module at `path`. With no `target_modules`, PEFT adapts the family's usual modules,
    /// which are the ones that it saved.
    pub fn targets(&self, path: &str) -> Result<bool> {
        let is_excluded = self.exclude_modules.as_ref().map_or(Ok(false), |excluded| excluded.has(path));
        if is_excluded.map_err(in_key("exclude_modules"))? {
            return Ok(false);
        }
        let is_among = |targets: &Modules| targets.has(path).map_err(in_key("target_modules"));
        match &self.target_modules {
            Some(Modules::Names(names)) if names.iter().any(|name| name == path) => Ok(true),
            Some(targets @ Modules::Pattern(pattern)) if pattern != "all-linear" => is_among(targets),
            Some(targets) => Ok(is_among(targets)? && self.is_in_chosen_layer(path)?),
            None => self.is_in_chosen_layer(path),
        }
    }

    fn is_in_chosen_layer(&self, path: &str) -> Result<bool> {
        let layers = OneOrMany::all(&self.layers_to_transform);
        if layers.is_empty() {
            return Ok(true);
        }
        let named = OneOrMany::all(&self.layers_pattern).iter().filter(|name| !name.is_empty());
        let mut patterns: Vec<String> = named.map(|name| format!(r"(?:^|.*?\.){name}\.(?P<layer>\d+)\.")).collect();
        if patterns.is_empty() {
            patterns.push(r".*?\.[^.]*\.(?P<layer>\d+)\.".into());
        }
        for pattern in patterns {
            if let Some(groups) = matched(&pattern, path).map_err(in_key("layers_pattern"))? {
                let layer = groups.name("layer").and_then(|layer| layer.as_str().parse().ok());
                return Ok(layer.is_some_and(|layer| layers.contains(&layer)));
            }
        }
        Ok(false)
    }

    /// The factor by which PEFT scales a module's B·A. Fails if the tensors' rank is not the one in the config.
    pub fn scale(&self, module: &Module) -> Result<f64> {
        let Module { path, rank, .. } = module;
        let r = for_module(&self.rank_pattern, path).map_err(in_key("rank_pattern"))?.or(self.r).unwrap_or(USUAL);
        require!(r == *rank as f64, "{CONFIG} gives {path} the rank `r` = {r}, but its tensors have rank {rank}");
        let alpha = for_module(&self.alpha_pattern, path)
            .map_err(in_key("alpha_pattern"))?
            .or(self.lora_alpha)
            .unwrap_or(USUAL);
        Ok(alpha / if self.use_rslora == Some(true) { r.sqrt() } else { r })
    }
}

/// The value of the first pattern that matches the end of a module's path.
fn for_module(patterns: &Option<Map<String, Value>>, path: &str) -> Result<Option<f64>> {
    for (pattern, value) in patterns.iter().flatten() {
        if matched(&format!(r"(.*\.)?({pattern})$"), path)?.is_some() {
            return value.as_f64().map(Some).ok_or_else(|| input!("{pattern:?} has {value}, which is no number"));
        }
    }
    Ok(None)
}
