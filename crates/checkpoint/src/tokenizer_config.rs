//! What `tokenizer_config.json` and its neighbours add to `tokenizer.json`: more tokens, the BOS, and a chat template.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use serde_json::{Map, Value};
use tokenizers::{AddedToken, PreTokenizerWrapper};

use super::Tokenizer;
use super::chat::ChatTemplate;
use super::fields::read_json;
use super::source::Reader;
use crate::error::{Message, input, message, require, setting};
use crate::{Error, Result, Silent};

pub(super) const TOKENIZER_CONFIG: &str = "tokenizer_config.json";
pub const TEMPLATE: &str = "chat_template.jinja";

pub(super) struct TokenizerConfig {
    fields: Map<String, Value>,
    /// The added tokens, by id.
    added: BTreeMap<u32, AddedToken>,
    template: Option<String>,
}

/// A token is written as its text, or as an object with its `content`.
fn content(token: &Value) -> Option<&str> {
    token.as_str().or(token["content"].as_str())
}

fn added_token(token: &Value) -> Option<AddedToken> {
    let flag = |name: &str| token[name].as_bool();
    let is_special = flag("special").unwrap_or(false);
    let added = AddedToken::from(content(token)?, is_special)
        .single_word(flag("single_word").unwrap_or(false))
        .lstrip(flag("lstrip").unwrap_or(false))
        .rstrip(flag("rstrip").unwrap_or(false))
        .normalized(flag("normalized").unwrap_or(!is_special));
    Some(added)
}

/// The template called `name` in a list of named chat templates.
fn named_template<'a>(written: &'a Value, name: &str) -> Option<&'a str> {
    written.as_array()?.iter().find(|entry| entry["name"] == name)?["template"].as_str()
}

/// The chat template that was saved in a folder, if one was.
pub fn template_in(folder: &Path) -> Result<Option<String>> {
    Ok(TokenizerConfig::read(&mut Reader::of_folder(folder, Arc::new(Silent)))?.template)
}

impl TokenizerConfig {
    pub fn read(files: &mut Reader) -> Result<Self> {
        let mut object = |name: &str| {
            let found = files.read_any(name, read_json)?;
            Result::<_>::Ok(found.and_then(|value| value.as_object().cloned()).unwrap_or_default())
        };
        let mut fields = object(TOKENIZER_CONFIG)?;
        let mut added = BTreeMap::new();
        if let Some(listed) = fields.get("added_tokens_decoder").and_then(Value::as_object) {
            for (id, token) in listed {
                let entry = id.parse().ok().zip(added_token(token));
                added
                    .extend([entry
                        .ok_or_else(|| input!("{TOKENIZER_CONFIG}: `added_tokens_decoder` has no token at {id:?}"))?]);
            }
        } else {
            // Older checkpoints keep the same facts in two other files.
            fields.extend(object("special_tokens_map.json")?);
            for (text, id) in object("added_tokens.json")? {
                added.extend(
                    id.as_u64().and_then(|id| id.try_into().ok()).map(|id| (id, AddedToken::from(text, false))),
                );
            }
        }
        let text = |path: &Path| std::fs::read_to_string(path).map_err(|e| Error::in_file(path, e));
        let template = files.read_any(TEMPLATE, text)?;
        let in_config = fields.get("chat_template").and_then(|own| own.as_str().or(named_template(own, "default")));
        let template = template.or(in_config.map(String::from));
        Ok(Self { fields, added, template })
    }

    /// Applies this config to a tokenizer, with a note of each way in which it may differ from `AutoTokenizer`.
    pub fn apply(self, mut tokenizer: Tokenizer, model_config: &Value) -> Result<(Tokenizer, Vec<Message>)> {
        let mut notes = Vec::new();
        if tokenizer.would_append {
            notes.push("AutoTokenizer would append an end token to each prompt. Nothing is appended here.".into());
        }
        self.add_tokens(&mut tokenizer)?;
        let adds_bos = !tokenizer.start.is_empty();
        if self.fields.get("add_bos_token").and_then(Value::as_bool) == Some(!adds_bos) {
            notes.push(message!(
                "{TOKENIZER_CONFIG} and tokenizer.json disagree on the BOS. As in transformers 5, tokenizer.json decides, and it adds {}; \
                 see {}.", if adds_bos { "one" } else { "none" }, setting("bos")));
        }
        // As in TransformerLens, a model without a BOS starts with its EOS.
        let id_of = |role: &str| {
            let named = || tokenizer.inner.token_to_id(content(self.fields.get(role)?)?);
            let text_config = model_config.get("text_config").and_then(|config| config.get(format!("{role}_id")));
            let numbered = text_config.or(model_config.get(format!("{role}_id"))).map(|id| id.get(0).unwrap_or(id));
            let is_denied = self.fields.get(role).is_some_and(Value::is_null);
            named().or_else(|| numbered.filter(|_| !is_denied)?.as_u64()?.try_into().ok())
        };
        tokenizer.bos = tokenizer.bos.or(id_of("bos_token")).or(id_of("eos_token"));
        let class = self.fields.get("tokenizer_class").and_then(Value::as_str).unwrap_or_default();
        let is_gpt2s = matches!(tokenizer.inner.get_pre_tokenizer(), Some(PreTokenizerWrapper::ByteLevel(_)));
        tokenizer.has_rival = class.starts_with("GPT2Tokenizer") && !is_gpt2s;
        tokenizer.named_tokens = self.named_tokens();
        let for_tools = self.fields.get("chat_template").and_then(|written| named_template(written, "tool_use"));
        tokenizer.template =
            self.template.as_ref().map(|source| ChatTemplate::new(source, for_tools, self.named_tokens()));
        Ok((tokenizer, notes))
    }

    /// The special tokens by name, such as `bos_token` and `eos_token`.
    fn named_tokens(&self) -> BTreeMap<String, String> {
        let named = self.fields.iter().filter(|(name, _)| name.ends_with("_token"));
        named.filter_map(|(name, token)| Some((name.clone(), content(token)?.to_owned()))).collect()
    }

    /// Adds the tokens that this config lists and that `tokenizer.json` would split.
    fn add_tokens(&self, tokenizer: &mut Tokenizer) -> Result<()> {
        let numbered = self.added.iter().map(|(&id, token)| (Some(id), token.clone()));
        let lists = ["additional_special_tokens", "extra_special_tokens"].map(|name| self.fields.get(name));
        let listed = lists.into_iter().flatten().filter_map(Value::as_array).flatten().filter_map(content);
        let special = self.named_tokens().into_values().chain(listed.map(String::from));
        // transformers gives a special token that has no id a new one, for which the model has no embedding.
        let special: Vec<String> = special.filter(|text| tokenizer.inner.token_to_id(text).is_some()).collect();
        for (id, token) in numbered.chain(special.into_iter().map(|text| (None, AddedToken::from(text, true)))) {
            let text = token.content.clone();
            if text.is_empty() || tokenizer.inner.get_added_vocabulary().get_vocab().contains_key(&text) {
                continue;
            }
            let inner = Arc::make_mut(&mut tokenizer.inner);
            inner.add_tokens([token]).map_err(|e| input!("{TOKENIZER_CONFIG}: cannot add the token {text:?} ({e})"))?;
            let given = inner.token_to_id(&text);
            require!(
                id.is_none() || id == given,
                "{TOKENIZER_CONFIG} gives {text:?} the id {}, but after tokenizer.json's tokens it would have {}; save the tokenizer again \
                 with AutoTokenizer.save_pretrained",
                id.unwrap_or(0),
                given.unwrap_or(0)
            );
        }
        Ok(())
    }
}
