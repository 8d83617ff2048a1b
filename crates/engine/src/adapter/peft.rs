//! LoRA folders as the PEFT library writes and reads them. PEFT scales B·A by α / r, which is folded into B here.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::LazyLock;

use candle_core::{DType, Device};
use serde_json::json;

use super::file::{Tensors, metadata, modules_in, unreadable};
use super::lora::{A, B};
use super::peft_config::Config;
use super::{Adapter, Form, Notes, Spec};
use crate::checkpoint::{TEMPLATE, template_in};
use crate::error::{Message, input, message, require, set_to, setting, switch};
use crate::{Error, Result, files};

pub(super) const CONFIG: &str = "adapter_config.json";
const WEIGHTS: &str = "adapter_model.safetensors";
const PICKLED_WEIGHTS: &str = "adapter_model.bin";
/// The prefix that PEFT gives to every tensor's name.
const WRAPPER: &str = "base_model.model.";
/// The parts of a multimodal model that no text goes through.
const TOWERS: [&str; 4] = ["vision_tower", "vision_model", "multi_modal_projector", "visual"];
/// The notes on its training that an exported adapter keeps, in the metadata of its weights.
const KEPT_NOTES: [&str; 3] = ["model_fingerprint", "settings", "seen_prompts"];

pub(super) static WAY_OUT: LazyLock<Message> = LazyLock::new(|| {
    let saving = "if the PEFT adapter can be merged, save the result of merge_and_unload() with its tokenizer";
    message!("{saving}, and give that as {}", setting("model"))
});

pub(super) fn read(folder: &Path) -> Result<Adapter> {
    let config: Config =
        serde_json::from_str(&files::read_text(&folder.join(CONFIG))?).map_err(|e| input!("{CONFIG}: {e}"))?;
    config.check()?;
    let mut notes = Notes::new();
    let stored: Vec<_> = if folder.join(WEIGHTS).exists() {
        let bytes = std::fs::read(folder.join(WEIGHTS)).map_err(|e| input!("{WEIGHTS}: {e}"))?;
        notes = metadata(&bytes);
        notes.retain(|name, _| KEPT_NOTES.contains(&name.as_str()));
        candle_core::safetensors::load_buffer(&bytes, &Device::Cpu).map_err(unreadable)?.into_iter().collect()
    } else {
        require!(folder.join(PICKLED_WEIGHTS).exists(), "it has no {WEIGHTS}");
        candle_core::pickle::read_all(folder.join(PICKLED_WEIGHTS)).map_err(unreadable)?
    };
    require!(!stored.is_empty(), "it has no tensors");

    // PEFT puts a LoRA only where the config says, and passes over the tensors of any other module.
    let mut tensors = Tensors::new();
    for (name, tensor) in stored {
        let name = name.strip_prefix(WRAPPER).unwrap_or(&name);
        let is_left_out =
            name.strip_suffix(A).or(name.strip_suffix(B)).map(|path| config.targets(path)).transpose()? == Some(false);
        if !is_left_out && !name.split('.').any(|part| TOWERS.contains(&part)) {
            tensors.insert(name.to_owned(), tensor);
        }
    }
    require!(!tensors.is_empty(), "none of its tensors is for a module of the language model that {CONFIG} targets");

    let modules = modules_in(&tensors)?;
    for module in &modules {
        if let Some(b) = tensors.get_mut(&format!("{}{B}", module.path)) {
            *b = (b.to_dtype(DType::F32)? * config.scale(module)?)?;
        }
    }
    let of_base = [("model", config.base_model_name_or_path), ("revision", config.revision)];
    for (name, value) in of_base {
        notes.extend(value.filter(|value| !value.is_empty()).map(|value| (name.to_owned(), value)));
    }
    let spec = Spec { layer: modules[0].block, form: Form::Lora(modules), band: None };
    let mut adapter = Adapter::from_tensors(spec, &tensors, notes)?;
    adapter.set_chat_template(template_in(folder)?);
    Ok(adapter)
}

impl Adapter {
    /// The PEFT folder at `path`, which may name the folder or one of the adapter's files in it.
    #[doc(hidden)]
    pub fn peft_folder(path: &Path) -> Option<&Path> {
        let is_part = [CONFIG, WEIGHTS, PICKLED_WEIGHTS].iter().any(|name| path.ends_with(name));
        let folder = if is_part { path.parent()? } else { path };
        folder.join(CONFIG).exists().then_some(folder)
    }

    /// Writes a LoRA as a folder for PEFT's `PeftModel.from_pretrained`. Unless `replace` is set, a folder that holds an
    /// adapter is refused.
    pub fn export(&self, folder: &Path, replace: bool) -> Result<()> {
        require!(self.band().is_none(), "a loop's adapter needs its blocks to be run again, which PEFT cannot do");
        require!(
            !self.notes.contains_key(crate::checkpoint::PASSES),
            "this adapter is for a looped model of the lab's, and PEFT would apply it in the first pass alone"
        );
        let Form::Lora(modules) = &self.spec.form else {
            return Err(input!(
                "a {} adapter edits the stream, which PEFT cannot do. Train one with {}, or apply this one with \
                 the hook in the manual's page on adapters",
                self.kind(),
                set_to("kind", "lora")
            ));
        };
        require!(
            self.layer() == modules[0].block,
            "this adapter acts only from layer {} on, and PEFT would apply it in every pass",
            self.layer()
        );
        for name in [CONFIG, WEIGHTS] {
            require!(
                replace || !folder.join(name).exists(),
                "{} exists; {} replaces it",
                folder.join(name).display(),
                switch("force")
            );
        }
        // A template in the folder would be taken for this adapter's.
        require!(
            (replace && self.chat_template().is_some()) || template_in(folder)?.is_none(),
            "{} holds a chat template, which would pass for this adapter's; choose another folder",
            folder.display()
        );
        // With α = r, PEFT's factor is 1.
        let unusual = modules.iter().filter(|module| module.rank != self.rank());
        let ranks: BTreeMap<&str, usize> = unusual.map(|module| (module.path.as_str(), module.rank)).collect();
        let config = json!({
            "peft_type": "LORA",
            "task_type": "CAUSAL_LM",
            "base_model_name_or_path": self.notes.get("model"),
            "revision": self.notes.get("revision"),
            "target_modules": modules.iter().map(|module| &module.path).collect::<Vec<_>>(),
            "r": self.rank(),
            "lora_alpha": self.rank(),
            "rank_pattern": ranks,
            "alpha_pattern": ranks,
            "fan_in_fan_out": modules.iter().any(|module| module.path.contains(".c_")),
            "inference_mode": true,
        });
        let mut tensors = self.tensors();
        tensors.iter_mut().for_each(|(name, ..)| name.insert_str(0, WRAPPER));
        let mut notes = self.notes.clone();
        notes.retain(|name, _| KEPT_NOTES.contains(&name.as_str()));
        notes.insert("format".into(), "pt".into());
        let mut contents = vec![(WEIGHTS, files::safetensors(tensors, &notes))];
        contents.extend(self.chat_template().map(|source| (TEMPLATE, source.into())));
        // The config is written last, since its presence marks the folder as an adapter.
        contents.push((CONFIG, format!("{config:#}\n").into_bytes()));
        for (name, bytes) in contents {
            let path = folder.join(name);
            files::write_whole(&path, &bytes).map_err(|e| Error::writing(&path, e))?;
        }
        Ok(())
    }
}
