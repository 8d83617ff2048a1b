//! The six published formats of dictionaries. `docs/features.md` has a table of their conventions.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use candle_core::{DType, Device};
use chainprobe_base::pytorch;
use serde_json::Value;

use super::{Activation, Dictionary, Inner, Normalisation, Stored, sites};
use crate::checkpoint::{Architecture, hub};
use crate::engine::{Site, SiteKind, Tensor};
use crate::error::{input, require, setting, without_backtrace};
use crate::{Error, Progress, Result, files};

/// Reads one format's files. The site is an error if they do not name one of ours, which matters only if the user does not.
type Reader = fn(&mut Files, &Architecture) -> Result<(Stored, Result<Site>)>;

/// Each format that is a folder: its weights' file, its config's file, and its reader.
const FOLDERS: [(&str, Option<&str>, Reader); 5] = [
    ("sae_weights.safetensors", Some("cfg.json"), sae_lens),
    ("sae.safetensors", Some("cfg.json"), sparsify),
    ("params.npz", None, gemma_scope),
    (OF_GEMMA_SCOPE_2, Some("config.json"), gemma_scope_2),
    ("checkpoints/final.safetensors", Some("hyperparams.json"), llama_scope),
];
const OF_GEMMA_SCOPE_2: &str = "params.safetensors";
const OF_QWEN_SCOPE: &str = ".sae.pt";
const TRANSCODER: &str =
    "it is a transcoder, which predicts another site from its input. Only autoencoders are supported";

struct Files {
    /// The dictionary's folder, or Qwen Scope's file.
    path: PathBuf,
    config: Value,
    /// The tensors that have not been taken yet.
    tensors: HashMap<String, Tensor>,
    digest: String,
}

/// Where a dictionary's files are, and what reads them.
struct Located {
    /// The dictionary's folder, or Qwen Scope's file.
    path: PathBuf,
    weights: PathBuf,
    config: Option<PathBuf>,
    reader: Reader,
}

impl Located {
    /// Finds a dictionary's files, given its folder or its weights' file.
    fn at(path: &Path) -> Result<Self> {
        if path.to_string_lossy().ends_with(OF_QWEN_SCOPE) {
            return Ok(Self { path: path.into(), weights: path.into(), config: None, reader: qwen_scope });
        }
        let is_at = |folder: &Path, weights: &str| {
            (path == folder || path == folder.join(weights)) && folder.join(weights).is_file()
        };
        for (weights, config, reader) in FOLDERS {
            if let Some(folder) = path.ancestors().find(|folder| is_at(folder, weights)) {
                // Some folders of Gemma Scope 2 have no config.
                let config =
                    config.map(|name| folder.join(name)).filter(|own| own.exists() || weights != OF_GEMMA_SCOPE_2);
                return Ok(Self { path: folder.into(), weights: folder.join(weights), config, reader });
            }
        }
        let names: Vec<&str> = FOLDERS.iter().map(|(weights, ..)| *weights).collect();
        Err(input!(
            "it has none of {}, and is no layerL{OF_QWEN_SCOPE}; name one dictionary's own folder",
            names.join(", ")
        ))
    }

    fn digest(&self) -> Result<String> {
        let of_file = |path: &PathBuf| files::digest_of_file(path).map_err(|cause| Error::in_file(path, cause));
        self.config.iter().chain([&self.weights]).map(of_file).collect()
    }

    fn read(&self) -> Result<Files> {
        let parse = |path: &PathBuf| {
            serde_json::from_str(&files::read_text(path)?).map_err(|cause| input!("its config is not JSON: {cause}"))
        };
        let config: Value = self.config.as_ref().map_or(Ok(Value::Null), parse)?;
        let tensors = match self.weights.extension().and_then(|ending| ending.to_str()) {
            Some("npz") => Tensor::read_npz(&self.weights).map(HashMap::from_iter),
            Some("pt") => pytorch::tensors(&self.weights).map(HashMap::from_iter),
            _ => candle_core::safetensors::load(&self.weights, &Device::Cpu),
        };
        let tensors = tensors.map_err(|cause| input!("its weights cannot be read: {}", without_backtrace(&cause)))?;
        Ok(Files { path: self.path.clone(), config, tensors, digest: self.digest()? })
    }
}

/// The digest of a dictionary's files.
pub(crate) fn digest_of(path: &Path) -> Result<String> {
    Located::at(path).and_then(|located| located.digest()).map_err(|e| e.at_file(path))
}

impl Files {
    fn take(&mut self, name: &str) -> Result<Tensor> {
        let tensor = self.tensors.remove(name).ok_or_else(|| input!("it has no tensor `{name}`"))?;
        let tensor = tensor.to_dtype(DType::F32)?;
        // An infinite threshold is a feature that never fires.
        let sum: f32 = tensor.sum_all()?.to_scalar()?;
        require!(sum.is_finite() || (name == "threshold" && sum > 0.0), "its `{name}` holds NaN or infinity");
        Ok(tensor)
    }

    fn vector(&mut self, name: &str) -> Result<Vec<f32>> {
        Ok(self.take(name)?.flatten_all()?.to_vec1()?)
    }

    /// A matrix that is stored as `[width, features]`.
    fn transposed(&mut self, name: &str) -> Result<Tensor> {
        let stored = self.take(name)?;
        require!(stored.rank() == 2, "its `{name}` is not a matrix");
        Ok(stored.t()?.contiguous()?)
    }

    /// The first of some settings that the config has. SAELens keeps some under `metadata`.
    fn get(&self, names: &[&str]) -> &Value {
        let places = names.iter().flat_map(|name| [&self.config[name], &self.config["metadata"][name]]);
        places.into_iter().find(|value| !value.is_null()).unwrap_or(&Value::Null)
    }

    fn site(&self, names: &[&str], shape: &Architecture) -> Result<Site> {
        sites::named(self.get(names).as_str().ok_or_else(|| input!("its config has no `{}`", names[0]))?, shape)
    }
}

fn top_k(k: &Value) -> Result<Activation> {
    k.as_u64().map(|k| Activation::TopK(k as usize)).ok_or_else(|| input!("its config has no `k`"))
}

/// A dictionary with s = 0 and no normalisation, which most formats are.
fn plain(
    format: &'static str,
    [encoder, decoder, decoder_bias]: [Tensor; 3],
    encoder_bias: Vec<f32>,
    activation: Activation,
) -> Stored {
    let normalisation = Normalisation::None;
    Stored {
        format,
        encoder,
        encoder_bias,
        decoder,
        decoder_bias,
        subtracts_bias: false,
        activation,
        normalisation,
        expects_bos: false,
        is_centred: None,
    }
}

fn sae_lens(files: &mut Files, shape: &Architecture) -> Result<(Stored, Result<Site>)> {
    let function = files.get(&["activation_fn_str", "activation_fn"]).as_str().unwrap_or("relu").to_owned();
    let architecture = files.get(&["architecture"]).as_str().unwrap_or("standard").to_owned();
    require!(!architecture.contains("transcoder") && files.get(&["hook_name_out"]).is_null(), "{TRANSCODER}");
    require!(
        files.get(&["hook_head_index", "hook_point_head_index"]).is_null(),
        "it is for one head, which is not supported"
    );
    let arguments = files.get(&["activation_fn_kwargs"]).clone();
    require!(arguments["signed"] != true, "its features are signed, which is not supported");

    let mut encoder_bias = files.vector(if architecture == "gated" { "b_mag" } else { "b_enc" });
    // In files from before version 6, the activation function overrides the architecture.
    let activation = match (&*function, &*architecture) {
        ("topk", _) | ("relu", "topk") => {
            top_k(if arguments["k"].is_null() { files.get(&["k"]) } else { &arguments["k"] })?
        }
        ("relu", "standard") => Activation::Relu,
        ("relu", "jumprelu") => Activation::JumpRelu { thresholds: files.vector("threshold")? },
        ("relu", "gated") => {
            files.tensors.remove("b_enc");
            let magnitudes = files.take("r_mag")?.exp()?.flatten_all()?.to_vec1()?;
            Activation::Gated { gate_bias: files.vector("b_gate")?, magnitudes }
        }
        ("relu", kind) | (kind, _) => {
            return Err(input!("its kind, `{kind}`, is not standard, jumprelu, topk or gated"));
        }
    };
    let normalisation = match files.get(&["normalize_activations"]) {
        Value::Null | Value::Bool(false) => Normalisation::None,
        Value::Bool(true) => Normalisation::AverageNorm,
        name if name == "none" => Normalisation::None,
        name if name == "expected_average_only_in" => Normalisation::AverageNorm,
        name if name == "constant_norm_rescale" => Normalisation::ConstantNorm,
        name if name == "layer_norm" => Normalisation::LayerNorm,
        name => return Err(input!("its `normalize_activations`, {name}, is not supported")),
    };
    // Early files have a factor for each feature, which does nothing if it is 1.
    if files.tensors.contains_key("scaling_factor") {
        require!(
            files.vector("scaling_factor")?.iter().all(|&factor| factor == 1.0),
            "its `scaling_factor` is not supported"
        );
    }

    let (mut encoder, mut decoder) = (files.transposed("W_enc")?, files.take("W_dec")?);
    if *files.get(&["rescale_acts_by_decoder_norm"]) == true && encoder.dims() == decoder.dims() {
        let norms = decoder.sqr()?.sum_keepdim(1)?.sqrt()?.maximum(f32::MIN_POSITIVE)?;
        (encoder, decoder) = (encoder.broadcast_mul(&norms)?, decoder.broadcast_div(&norms)?);
        let norms: Vec<f32> = norms.flatten_all()?.to_vec1()?;
        encoder_bias.iter_mut().flatten().zip(norms).for_each(|(bias, norm)| *bias *= norm);
    }
    let stored = Stored {
        subtracts_bias: *files.get(&["apply_b_dec_to_input"]) != false,
        expects_bos: *files.get(&["prepend_bos"]) != false,
        is_centred: files.get(&["model_from_pretrained_kwargs"])["center_writing_weights"].as_bool(),
        normalisation,
        ..plain("SAELens", [encoder, decoder, files.take("b_dec")?], encoder_bias?, activation)
    };
    Ok((stored, files.site(&["hook_name", "hook_point"], shape)))
}

fn sparsify(files: &mut Files, shape: &Architecture) -> Result<(Stored, Result<Site>)> {
    let config = files.config.clone();
    require!(config["transcode"] != true && config["skip_connection"] != true, "{TRANSCODER}");
    require!(config["signed"] != true, "its features are signed, which is not supported");
    let kind = config["activation"].as_str().unwrap_or("topk");
    require!(kind == "topk", "its kind, `{kind}`, is not supported; only topk is");
    let matrices = [files.take("encoder.weight")?, files.take("W_dec")?, files.take("b_dec")?];
    let stored = plain("sparsify", matrices, files.vector("encoder.bias")?, top_k(&config["k"])?);
    let module = files.path.file_name().unwrap_or_default().to_string_lossy();
    Ok((Stored { subtracts_bias: true, ..stored }, sites::named(&module, shape)))
}

/// Both generations of Gemma Scope, which differ in the names of their two matrices.
fn of_gemma(files: &mut Files, format: &'static str, [encoder, decoder]: [&str; 2]) -> Result<Stored> {
    let matrices = [files.transposed(encoder)?, files.take(decoder)?, files.take("b_dec")?];
    let activation = Activation::JumpRelu { thresholds: files.vector("threshold")? };
    Ok(Stored { expects_bos: true, ..plain(format, matrices, files.vector("b_enc")?, activation) })
}

fn gemma_scope(files: &mut Files, _: &Architecture) -> Result<(Stored, Result<Site>)> {
    let names = files.path.iter().filter_map(|part| part.to_str());
    require!(
        !names.into_iter().any(|name| name.contains("gemma-scope") && name.contains("transcoder")),
        "{TRANSCODER}"
    );
    Ok((of_gemma(files, "Gemma Scope", ["W_enc", "W_dec"])?, sites::of_gemma_scope(&files.path)))
}

/// Whether a config names an output site that is not its input site.
fn predicts_another_site(config: &Value, [input, output]: [&str; 2]) -> bool {
    !config[output].is_null() && config[output] != config[input]
}

fn gemma_scope_2(files: &mut Files, shape: &Architecture) -> Result<(Stored, Result<Site>)> {
    require!(!predicts_another_site(&files.config, ["hf_hook_point_in", "hf_hook_point_out"]), "{TRANSCODER}");
    let kind = files.config["architecture"].as_str().unwrap_or("jump_relu");
    require!(kind == "jump_relu", "its kind, `{kind}`, is not supported; only jump_relu is");
    Ok((of_gemma(files, "Gemma Scope 2", ["w_enc", "w_dec"])?, files.site(&["hf_hook_point_in"], shape)))
}

fn qwen_scope(files: &mut Files, _: &Architecture) -> Result<(Stored, Result<Site>)> {
    let unnamed = || {
        input!("its path does not give k; keep it in a folder that is named as its repository, such as SAE-Res-…-L0_50")
    };
    let k = sites::number_after("L0_", &files.path).ok_or_else(unnamed)?;
    let matrices = [files.take("W_enc")?, files.transposed("W_dec")?, files.take("b_dec")?];
    files.digest += &k.to_string();
    let block = files.path.file_name().and_then(|name| sites::number_after("layer", name.as_ref()));
    let site = block.map(|block| Site::Resid(block.saturating_add(1))).ok_or_else(|| input!("its name has no layer"));
    Ok((plain("Qwen Scope", matrices, files.vector("b_enc")?, Activation::TopK(k)), site))
}

/// Llama Scope was trained on c·x. Here c is folded into the weights, and the decoder's norms into the thresholds.
fn llama_scope(files: &mut Files, shape: &Architecture) -> Result<(Stored, Result<Site>)> {
    require!(!predicts_another_site(&files.config, ["hook_point_in", "hook_point_out"]), "{TRANSCODER}");
    let number = |name: &str| {
        files.config.pointer(name).and_then(Value::as_f64).ok_or_else(|| input!("its config has no `{}`", &name[1..]))
    };
    let (mean_norm, threshold) = (number("/dataset_average_activation_norm/in")?, number("/jump_relu_threshold")?);
    let decoder = files.transposed("decoder.weight")?;
    let c = (decoder.dim(1)? as f64).sqrt() / mean_norm;
    let thresholds = (decoder.sqr()?.sum(1)?.sqrt()?.recip()? * (c * threshold))?.to_vec1()?;
    let matrices = [(files.take("encoder.weight")? * c)?, (decoder / c)?, (files.take("decoder.bias")? / c)?];
    let stored = plain("Llama Scope", matrices, files.vector("encoder.bias")?, Activation::JumpRelu { thresholds });
    Ok((Stored { expects_bos: true, ..stored }, files.site(&["hook_point_in"], shape)))
}

/// The place on this machine of a dictionary on the hub, `owner/name/folder[@revision]`.
fn fetched(name: &str, progress: Arc<dyn Progress>) -> Result<PathBuf> {
    let (place, revision) = name.rsplit_once('@').unwrap_or((name, "main"));
    let parts: Vec<&str> = place.trim_end_matches('/').split('/').collect();
    let is_name = |part: &&str| !part.is_empty() && !part.starts_with(['.', '~']);
    require!(parts.len() >= 2 && parts.iter().all(is_name), "there is no such folder or file");
    let within = |file: &str| [&parts[2..], &[file]].concat().join("/");
    let layouts: Vec<Vec<String>> = match place.ends_with(OF_QWEN_SCOPE) {
        true => vec![vec![parts[2..].join("/")]],
        false => FOLDERS
            .iter()
            .map(|(weights, config, _)| [weights].into_iter().chain(config).map(|file| within(file)).collect())
            .collect(),
    };
    let repository = hub::fetch_any(&format!("{}/{}@{revision}", parts[0], parts[1]), &layouts, progress);
    Ok(repository.map_err(|e| e.at("it is no folder or file here"))?.join(parts[2..].join("/")))
}

impl Stored {
    fn check_shapes(&self, site: Site, shape: &Architecture) -> Result<()> {
        let (size, width) = (self.size(), self.decoder_bias.elem_count());
        let by_feature: &[&Vec<f32>] = match &self.activation {
            Activation::JumpRelu { thresholds } => &[thresholds],
            Activation::Gated { gate_bias, magnitudes } => &[gate_bias, magnitudes],
            Activation::Relu | Activation::TopK(_) => &[],
        };
        let agree = [&self.encoder, &self.decoder].iter().all(|matrix| matrix.dims() == [size, width]);
        require!(
            size > 0 && agree && self.decoder_bias.rank() == 1 && by_feature.iter().all(|own| own.len() == size),
            "its tensors' shapes are not those of {size} features of width {width} in {}'s format",
            self.format
        );
        site.check(shape).map_err(|e| e.at("it is likely of another model"))?;
        require!(site.kind() != SiteKind::Pattern, "attention weights have no dictionary");
        let wanted = site.width(shape);
        require!(
            width == wanted,
            "its activations have {width} numbers, and this model's {site} has {wanted}, so it is of another model or site"
        );
        Ok(())
    }
}

impl Dictionary {
    /// Reads a dictionary, which cannot be used until it is checked.
    pub(crate) fn read(
        name: &str,
        site: Option<Site>,
        shape: &Architecture,
        progress: Arc<dyn Progress>,
    ) -> Result<Self> {
        let read = || {
            require!(shape.band().is_none(), "its layer has no one meaning when blocks are run again");
            let path = if Path::new(name).exists() {
                std::path::absolute(name).map_err(Error::failure)?
            } else {
                fetched(name, progress)?
            };
            let located = Located::at(&path)?;
            let mut files = located.read()?;
            let (stored, own_site) = (located.reader)(&mut files, shape)?;
            if let Some(unused) = files.tensors.keys().min() {
                return Err(input!(
                    "its tensor `{unused}` has no place in a sparse autoencoder of {}'s; it may be a transcoder",
                    stored.format
                ));
            }
            let named = own_site.as_ref().ok().filter(|own| own.check(shape).is_ok()).map(|own| own.merged(shape));
            let own_site = || own_site.map_err(|e| input!("{e}; name the site with {}", setting("dictionary_site")));
            let is_site_given = site.is_some();
            let site = site.map_or_else(own_site, Ok)?.merged(shape);
            stored.check_shapes(site, shape)?;
            let digest = files::digest(format!("{} {site}", files.digest));
            Ok(Self(Arc::new(Inner {
                name: name.into(),
                site,
                is_site_given,
                overridden: named.filter(|&named| named != site),
                digest,
                stored,
                fit: OnceLock::new(),
            })))
        };
        read().map_err(|e| e.at(format_args!("the dictionary {name}")))
    }
}
