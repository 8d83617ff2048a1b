//! From a model's name to its files: aliases, the hub, the config, the tokenizer and the weights.
//!
//! Use it as `chainprobe::checkpoint`, which exports the parts that are stable.

pub mod aliases;
mod architecture;
mod chat;
mod config;
mod content;
mod conversation;
mod family;
mod fields;
mod framing;
pub mod hub;
mod jinja;
mod looping;
mod matrices;
mod matrix;
mod mixer;
pub mod names;
mod prompting;
mod rope;
mod source;
mod tokenizer;
mod tokenizer_config;
mod weights;

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use serde_json::Value;

pub use architecture::{Activation, Architecture, Mixture, NormKind, QkNorm};
pub use conversation::{Conversation, Message, Prompt};
pub use framing::THOUGHT;
pub use looping::{Looping, PASSES};
pub use matrices::{Projection, StoredMatrix};
pub use matrix::{Matrix, Precision};
pub use mixer::{DeltaRule, Heads, Mixer, Softmax};
pub use prompting::{Answer, AnswerSpace, Bos, Prompting, Question, Thinking, joins_digits};
pub use rope::Rope;
pub use tokenizer::{Encoding, Tokenizer};
pub use tokenizer_config::{TEMPLATE, template_in};
pub use weights::WeightFiles;

use chainprobe_base::error::{InputKind, input, message, require, switch};
use chainprobe_base::{Error, Progress, Result, Silent, error, files, progress};
use hub::Repository;
use source::{Files, Reader};
use tokenizer_config::{TOKENIZER_CONFIG, TokenizerConfig};

const CONFIG: &str = "config.json";
const TOKENIZER: &str = "tokenizer.json";
const GENERATION_CONFIG: &str = "generation_config.json";
const SINGLE_FILE: &str = "model.safetensors";
const SHARD_INDEX: &str = "model.safetensors.index.json";
const PEFT_CONFIG: &str = "adapter_config.json";

/// A model whose config and tokenizer have been read. Its weights are fetched when it is loaded into the engine.
#[derive(Clone)]
pub struct Checkpoint {
    id: String,
    files: Files,
    config: Arc<Value>,
    /// `generation_config.json`, or why it cannot be read. Only commands that generate text fail on that.
    generation_config: Result<Value, String>,
    #[doc(hidden)]
    pub architecture: Arc<Architecture>,
    #[doc(hidden)]
    pub tokenizer: Arc<Tokenizer>,
    /// The model's folder, if a PEFT adapter lies beside the weights. transformers would apply that adapter.
    #[doc(hidden)]
    pub own_adapter: Option<PathBuf>,
    /// Warnings about anything in the checkpoint's files that could mislead.
    #[doc(hidden)]
    pub notes: Vec<error::Message>,
}

impl Checkpoint {
    /// Opens an alias such as `smollm2-135m`, a hub id `owner/name[@revision]`, or a folder.
    pub fn open(name: &str) -> Result<Self> {
        Self::open_with(name, Arc::new(Silent))
    }

    /// As [`Checkpoint::open`], reporting downloads to `progress`.
    pub fn open_with(name: &str, progress: Arc<dyn Progress>) -> Result<Self> {
        Self::read(name, progress).map_err(|e| e.of_kind(InputKind::Model))
    }

    fn read(name: &str, progress: Arc<dyn Progress>) -> Result<Self> {
        let (id, mut reader) = if is_folder(name) {
            (name.to_owned(), Reader::of_folder(name.as_ref(), progress))
        } else {
            let (id, revision) = aliases::resolve(name)?;
            let reader = Reader::of_hub(&id, &revision, progress)?;
            (id, reader)
        };
        let config = reader.read(CONFIG, fields::read_json)?;
        let architecture = Architecture::from_config(&config).map_err(|e| e.at(format_args!("{id}: {CONFIG}")))?;
        let tokenizer = reader.read(TOKENIZER, Tokenizer::open)?;
        let (tokenizer, mut notes) =
            TokenizerConfig::read(&mut reader)?.apply(tokenizer, &config).map_err(|e| e.at(&id))?;
        let generation_config =
            reader.read_any(GENERATION_CONFIG, |path| Ok(fields::read_json(path).map_err(|e| e.to_string())))?;
        let own_adapter =
            reader.read_any(PEFT_CONFIG, |path| Ok(path.parent().and_then(|own| own.canonicalize().ok())))?;

        let files = reader.finish();
        if files.may_lack(TOKENIZER_CONFIG) {
            notes.push(message!(
                "The cache has no {TOKENIZER_CONFIG}, so any tokens or chat template that only it lists are unknown."
            ));
        }
        Ok(Self {
            id,
            files,
            config: Arc::new(config),
            generation_config: generation_config.unwrap_or(Ok(Value::Null)),
            architecture: Arc::new(architecture),
            tokenizer: Arc::new(tokenizer),
            own_adapter: own_adapter.flatten(),
            notes,
        })
    }

    /// The same model with the tokenizer that was saved in a PEFT adapter's folder, if one was.
    #[doc(hidden)]
    pub fn with_tokenizer_in(mut self, folder: &Path) -> Result<Self> {
        let mut reader = self.files.reader_of(folder);
        let Some(tokenizer) = reader.read_any(TOKENIZER, Tokenizer::open)? else { return Ok(self) };
        let (mut tokenizer, notes) =
            TokenizerConfig::read(&mut reader)?.apply(tokenizer, &self.config).map_err(|e| e.at(folder.display()))?;
        tokenizer.template = tokenizer.template.or_else(|| self.tokenizer.template.clone());
        self.files.include(reader);
        Ok(Self { tokenizer: Arc::new(tokenizer), notes, ..self })
    }

    /// The same model with an adapter's chat template.
    #[doc(hidden)]
    pub fn with_template(mut self, source: &str) -> Self {
        self.files.include_text(TEMPLATE, source);
        if self.tokenizer.template_source() != Some(source) {
            let tokenizer = Arc::make_mut(&mut self.tokenizer);
            tokenizer.template = Some(chat::ChatTemplate::new(source, None, tokenizer.named_tokens.clone()));
        }
        self
    }

    /// The same model, with other settings for tokenizing prompts and answers.
    #[doc(hidden)]
    pub fn with_prompting(self, prompting: Prompting) -> Result<Self> {
        let may_have_template = [TOKENIZER_CONFIG, TEMPLATE].iter().any(|name| self.files.may_lack(name));
        require!(
            !(prompting.chat && self.tokenizer.template.is_none() && may_have_template),
            "{} needs a chat template. The cache has none for {}, and the hub could not be asked",
            switch("chat"),
            self.id
        );
        let tokenizer = self.tokenizer.with_prompting(prompting).map_err(|e| e.at(&self.id))?;
        Ok(Self { tokenizer: Arc::new(tokenizer), ..self })
    }

    /// The same model with an absolute path, so that it is still found if the working directory changes.
    #[doc(hidden)]
    pub fn anchored(mut self) -> Result<Self> {
        self.files.anchor().map(|()| self)
    }

    /// The same model with its blocks run again: see [`Architecture::looped`].
    #[doc(hidden)]
    pub fn looped(self, band: Option<std::ops::Range<usize>>, loops: usize) -> Result<Self> {
        Ok(Self { architecture: Arc::new(self.architecture.looped(band, loops)?), ..self })
    }

    /// The end tokens, as transformers finds them: `eos_token_id` in `generation_config.json` or else `config.json`.
    pub fn end_tokens(&self) -> Result<Vec<u32>> {
        let for_generation = self.generation_config.as_ref().map_err(|cause| input!("{cause}"))?;
        let ends = [for_generation, &self.config, &self.config["text_config"]].map(|config| &config["eos_token_id"]);
        let Some(ends) = ends.into_iter().find(|ends| !ends.is_null()) else { return Ok(Vec::new()) };
        let listed = ends.as_array().map_or(std::slice::from_ref(ends), Vec::as_slice);
        let token = |end: &Value| u32::try_from(end.as_u64()?).ok();
        let tokens = listed.iter().map(token).collect::<Option<_>>();
        tokens.ok_or_else(|| input!("{}: `eos_token_id` is {ends}, which is no token", self.id))
    }

    /// The tokens that stop generation: the end tokens, and in a conversation also those that end the assistant's turn.
    #[doc(hidden)]
    pub fn stop_tokens(&self, in_conversation: bool) -> Result<Vec<u32>> {
        let mut tokens = self.end_tokens()?;
        for token in self.tokenizer.turn_ends().into_iter().filter(|_| in_conversation) {
            tokens.extend((!tokens.contains(&token)).then_some(token));
        }
        Ok(tokens)
    }

    /// A note for the user if the end tokens may differ from those that an online run would have.
    #[doc(hidden)]
    pub fn end_tokens_note(&self) -> Option<String> {
        self.files.may_lack(GENERATION_CONFIG).then(|| {
            format!(
                "The cache has no {GENERATION_CONFIG}, and the hub could not be asked for one, so the end tokens are those \
                 of {CONFIG}. Run any command on this model once with the hub in reach to settle that."
            )
        })
    }

    /// The hub id, or the folder as it was given.
    pub fn id(&self) -> &str {
        &self.id
    }

    /// The hub commit that the files come from; a folder has none.
    pub fn revision(&self) -> Option<&str> {
        self.files.repository().map(Repository::commit)
    }

    /// The revision that the user named, such as `step1000`. For `main`, which moves, it is the commit.
    #[doc(hidden)]
    pub fn named_revision(&self) -> Option<&str> {
        self.files.repository().map(Repository::revision).filter(|&name| name != "main").or(self.revision())
    }

    /// The model's shape.
    pub fn architecture(&self) -> &Architecture {
        &self.architecture
    }

    /// The model's tokenizer.
    pub fn tokenizer(&self) -> &Tokenizer {
        &self.tokenizer
    }

    /// `config.json` as it is written.
    #[doc(hidden)]
    pub fn config(&self) -> &Value {
        &self.config
    }

    /// A fingerprint that changes whenever any file that was read changes.
    #[doc(hidden)]
    pub fn fingerprint(&self) -> Result<String> {
        self.files.fingerprint(&self.config)
    }

    /// A string that changes with the config, the weights and the vocabulary. Adapters identify their model by it.
    #[doc(hidden)]
    pub fn identity(&self) -> Result<String> {
        self.files.identity(&self.config)
    }

    /// A folder's identity as adapters of format 1 record it.
    #[doc(hidden)]
    pub fn identity_by_times(&self) -> Option<String> {
        self.files.identity_by_times(&self.config)
    }

    /// The time spent downloading so far.
    #[doc(hidden)]
    pub fn download_time(&self) -> Duration {
        self.files.download_time()
    }

    /// Fetches the weights if need be, and memory-maps them.
    #[doc(hidden)]
    pub fn weights(&self) -> Result<WeightFiles> {
        let mut weights = self.files.weights(&self.id)?;
        weights.fp8_tile = self.architecture.fp8_tile;
        Ok(weights)
    }

    /// An error if a folder's weights have been written to since its fingerprint was taken.
    #[doc(hidden)]
    pub fn check_unchanged(&self) -> Result<()> {
        self.files.check_unchanged()
    }

    /// As [`Checkpoint::check_unchanged`], but also an error if other files have replaced the weights.
    #[doc(hidden)]
    pub fn check_not_replaced(&self) -> Result<()> {
        let now = self.files.afresh().identity(&self.config)?;
        require!(now == self.identity()?, "{} has changed since it was loaded; load it again", self.id);
        Ok(())
    }
}

/// Refuses what is neither a folder, an alias nor a hub id, without asking the hub.
pub fn check_name(name: &str) -> Result<()> {
    if is_folder(name) { Ok(()) } else { aliases::resolve(name).map(drop) }
}

/// A folder wins over an alias of the same name only if it holds a model: `gpt2` may well be a folder of results.
fn is_folder(name: &str) -> bool {
    let path = Path::new(name);
    path.join(CONFIG).exists() || (path.is_dir() && aliases::find(name).is_none())
}

/// Refuses a name from a remote index or a flag that could leave its folder.
fn check_relative(name: &str) -> Result<()> {
    let plain = Path::new(name).components().all(|part| matches!(part, std::path::Component::Normal(_)));
    require!(plain && !name.is_empty(), "{name:?} is not a plain relative name");
    Ok(())
}
