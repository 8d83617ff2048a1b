//! The checkpoint's `tokenizer.json`: text to tokens and back. `prompting.rs` decides which text that is.

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use super::chat::ChatTemplate;
use super::{Bos, Prompting};
use crate::error::{failure, input, require};
use crate::{Error, Result};

/// Turns text into tokens and back.
#[derive(Clone)]
pub struct Tokenizer {
    pub(super) inner: Arc<tokenizers::Tokenizer>,
    /// The tokens that `tokenizer.json` puts before a text.
    pub(super) start: Vec<u32>,
    /// The token that `--bos always` puts before a text.
    pub(super) bos: Option<u32>,
    pub(super) template: Option<ChatTemplate>,
    /// The special tokens by name, such as `bos_token` and `eos_token`.
    pub(super) named_tokens: BTreeMap<String, String>,
    /// Whether `tokenizer.json` puts a token after a text. That token is left off.
    pub(super) would_append: bool,
    /// Whether transformers 5 would use GPT-2's pre-tokenizer, although `tokenizer.json` has a different one.
    pub(super) has_rival: bool,
    pub(super) prompting: Prompting,
}

/// A text's tokens, and where each came from.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct Encoding {
    /// The token ids.
    pub ids: Vec<u32>,
    /// Each token's bytes in the text. An added special token has an empty span.
    pub spans: Vec<Range<usize>>,
}

/// The tokens that a prompt and its answer have when they are tokenized together.
pub(super) struct Joint {
    pub prompt: Vec<u32>,
    pub answer: Vec<u32>,
}

impl Tokenizer {
    /// Reads a `tokenizer.json`, turning off any truncation and padding that it carries, and any token that it appends.
    pub fn open(path: &Path) -> Result<Self> {
        super::weights::refuse_lfs_pointer(path)?;
        let unusable = |e| Error::in_file(path, format_args!("not a usable tokenizer ({e})"));
        let mut inner = tokenizers::Tokenizer::from_file(path).map_err(unusable)?;
        inner.with_padding(None).with_truncation(None).map_err(unusable)?;
        Self::new(inner).map_err(unusable)
    }

    /// Parses the text of a `tokenizer.json` that chainprobe wrote.
    #[doc(hidden)]
    pub fn parse(json: &str) -> Result<Self> {
        json.parse().and_then(Self::new).map_err(|e| failure!("cannot make a tokenizer: {e}"))
    }

    fn new(inner: tokenizers::Tokenizer) -> tokenizers::Result<Self> {
        // What the post-processor adds around one placeholder token shows what it adds around any text.
        let stand_in = tokenizers::Token::new(u32::MAX, String::new(), (0, 0));
        let framed = inner.post_process(tokenizers::Encoding::from_tokens(vec![stand_in], 0), None, true)?;
        let start: Vec<u32> = framed.get_ids().iter().copied().take_while(|&id| id != u32::MAX).collect();
        let would_append = framed.len() > start.len() + 1;
        Ok(Self {
            inner: Arc::new(inner),
            bos: start.first().copied(),
            start,
            template: None,
            named_tokens: BTreeMap::new(),
            would_append,
            has_rival: false,
            prompting: Prompting::default(),
        })
    }

    #[doc(hidden)]
    pub fn to_json(&self) -> Result<String> {
        self.inner.to_string(false).map_err(|e| failure!("cannot write a tokenizer: {e}"))
    }

    /// The tokens of a whole prompt, with their spans. If the tokenizer puts a BOS before a text, there is exactly one.
    pub fn encode(&self, text: &str) -> Result<Encoding> {
        self.encode_after(self.start_of_text(), text)
    }

    pub(super) fn start_of_text(&self) -> &[u32] {
        match self.prompting.bos {
            Bos::Never => &[],
            Bos::Always if self.start.is_empty() => self.bos.as_slice(),
            Bos::Always | Bos::Auto => &self.start,
        }
    }

    /// Tokenizes a text, and prepends the tokens `start` unless the text already begins with them.
    pub(super) fn encode_after(&self, start: &[u32], text: &str) -> Result<Encoding> {
        let own = self.inner.encode(text, false).map_err(|e| input!("cannot tokenise {}: {e}", excerpt(text)))?;
        let added = if own.get_ids().starts_with(start) { &[] } else { start };
        let spans = added.iter().map(|_| 0..0).chain(own.get_offsets().iter().map(|&(start, end)| start..end));
        Ok(Encoding { ids: [added, own.get_ids()].concat(), spans: spans.collect() })
    }

    /// The tokens of a whole prompt.
    pub fn ids(&self, text: &str) -> Result<Vec<u32>> {
        Ok(self.encode(text)?.ids)
    }

    /// A text's leading tokens, and whether they cover the whole text. If the text has far more than `wanted` tokens,
    /// only enough of it is tokenized for the first `wanted` to be right.
    #[doc(hidden)]
    pub fn leading_ids(&self, text: &str, wanted: usize) -> Result<(Vec<u32>, bool)> {
        self.leading_ids_after(self.start_of_text(), text, wanted)
    }

    pub(super) fn leading_ids_after(&self, start: &[u32], text: &str, wanted: usize) -> Result<(Vec<u32>, bool)> {
        // Cutting a text changes only its last few tokens.
        let enough = wanted.saturating_add(256);
        let mut bytes = enough.saturating_mul(2);
        loop {
            let ids = self.encode_after(start, &text[..text.floor_char_boundary(bytes)])?.ids;
            if bytes >= text.len() || ids.len() > enough {
                return Ok((ids, bytes >= text.len()));
            }
            bytes = bytes.saturating_mul(2);
        }
    }

    /// The tokens that `answer` adds when it is written directly after `prompt`.
    pub fn answer_ids(&self, prompt: &str, answer: &str) -> Result<Vec<u32>> {
        let prompt_ids = self.ids(prompt)?;
        let joint = self.together(self.start_of_text(), prompt, &prompt_ids, answer)?;
        if joint.prompt == prompt_ids { Ok(joint.answer) } else { Err(straddles(prompt, answer)) }
    }

    /// Tokenizes a prompt with its answer, and splits at the prompt's end. `alone` is the prompt tokenized by itself,
    /// with `start`. Its last tokens may change: a blank line is one token at the end, and two before a word.
    pub(super) fn together(&self, start: &[u32], prompt: &str, alone: &[u32], answer: &str) -> Result<Joint> {
        let mut ids = self.encode_after(start, &format!("{prompt}{answer}"))?.ids;
        let shared = alone.iter().zip(&ids).take_while(|(own, joint)| own == joint).count();
        // Decoding starts a token early, since SentencePiece drops a space at the start of a text.
        let from = shared.saturating_sub(1);
        let ending = self.decode(&alone[from..]);
        let ends_prompt = |&end: &usize| self.decode(&ids[from..end]) == ending;
        let end = if shared == alone.len() { Some(shared) } else { (shared + 1..ids.len()).take(64).find(ends_prompt) };
        let added = ids.split_off(end.ok_or_else(|| straddles(prompt, answer))?);
        require!(!added.is_empty(), "the answer {answer:?} has no tokens");
        if let tokenizers::ModelWrapper::WordLevel(words) = self.inner.get_model() {
            let unknown = self.inner.token_to_id(&words.unk_token);
            require!(
                added.iter().all(|&id| Some(id) != unknown),
                "the answer {answer:?} is not in this model's vocabulary"
            );
        }
        Ok(Joint { prompt: ids, answer: added })
    }

    /// The text of some tokens.
    pub fn decode(&self, ids: &[u32]) -> String {
        self.inner.decode(ids, false).unwrap_or_default()
    }

    /// The text that `ids` add after `before`. If they were decoded alone, SentencePiece would drop a leading space.
    pub fn decode_after(&self, before: &[u32], ids: &[u32]) -> String {
        let whole = self.decode(&[before, ids].concat());
        whole.strip_prefix(&self.decode(before)).map_or_else(|| self.decode(ids), String::from)
    }

    /// One token's text, with its leading space. A part of a character is shown as its bytes, such as `\xe6\x97`, and
    /// an id that the tokenizer lacks as `<id>`.
    pub fn token(&self, id: u32) -> String {
        let Some(piece) = self.inner.id_to_token(id) else { return format!("<{id}>") };
        let text = self.decode(&[id]);
        if let Some(bytes) = bytes_of(&piece).filter(|_| text.contains(char::REPLACEMENT_CHARACTER)) {
            return bytes
                .utf8_chunks()
                .map(|chunk| format!("{}{}", chunk.valid(), chunk.invalid().escape_ascii()))
                .collect();
        }
        // SentencePiece decoders drop the space at the start of a text.
        if piece.starts_with('▁') && !text.starts_with(' ') { format!(" {text}") } else { text }
    }

    /// Each token's text.
    pub fn tokens(&self, ids: &[u32]) -> Vec<String> {
        ids.iter().map(|&id| self.token(id)).collect()
    }

    /// Whether `text` is exactly one token, other than the unknown token, when it follows `before`.
    #[doc(hidden)]
    pub fn is_one_token(&self, before: &str, text: &str) -> bool {
        matches!(self.answer_ids(before, text).as_deref(), Ok(&[id]) if self.token(id).trim() == text.trim())
    }
}

/// The bytes that a vocabulary entry stands for, in SentencePiece's form `<0xE6>` or in byte-level BPE. In byte-level
/// BPE a printable byte is its own character, and the other bytes map in order to U+0100 onwards.
fn bytes_of(piece: &str) -> Option<Vec<u8>> {
    if let Some(digits) = piece.strip_prefix("<0x").and_then(|rest| rest.strip_suffix('>')) {
        return Some(vec![u8::from_str_radix(digits, 16).ok()?]);
    }
    let unprintable = || (0..=u8::MAX).filter(|byte| !matches!(byte, b'!'..=b'~' | 0xa1..=0xac | 0xae..=0xff));
    let byte = |letter: char| u8::try_from(letter).ok().or_else(|| unprintable().nth(letter as usize - 0x100));
    piece.chars().map(byte).collect()
}

fn straddles(prompt: &str, answer: &str) -> Error {
    input!(
        "the answer {answer:?} changes the last tokens of the prompt {}; end the prompt at a token boundary, or give token \
         ids as `answer_id` and `foil_id`",
        excerpt(prompt)
    )
}

/// The end of a text, quoted, for an error message.
pub(super) fn excerpt(text: &str) -> String {
    match text.char_indices().rev().nth(40) {
        Some((start, _)) => format!("ending {:?}", &text[start..]),
        None => format!("{text:?}"),
    }
}
