//! The checkpoint's `tokenizer.json`, with the special tokens that it adds and no others.

use std::ops::Range;
use std::path::Path;

use crate::error::{input, require};
use crate::{Error, Result};

/// Turns text into tokens and back.
pub struct Tokenizer(tokenizers::Tokenizer);

/// A text's tokens, and where each came from.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct Encoding {
    /// The token ids.
    pub ids: Vec<u32>,
    /// Each token's bytes in the text. An added special token has an empty span.
    pub spans: Vec<Range<usize>>,
}

impl Tokenizer {
    /// Reads a `tokenizer.json`, turning off any truncation and padding that it carries.
    pub fn open(path: &Path) -> Result<Self> {
        super::weights::refuse_lfs_pointer(path)?;
        let unusable = |e| Error::in_file(path, format_args!("not a usable tokenizer ({e})"));
        let mut inner = tokenizers::Tokenizer::from_file(path).map_err(unusable)?;
        inner.with_padding(None).with_truncation(None).map_err(unusable)?;
        Ok(Self(inner))
    }

    /// From the text of a `tokenizer.json` of our own.
    pub(crate) fn parse(json: &str) -> Result<Self> {
        json.parse().map(Self).map_err(|e| Error::Failure(format!("cannot make a tokenizer: {e}")))
    }

    pub(crate) fn to_json(&self) -> Result<String> {
        self.0.to_string(false).map_err(|e| Error::Failure(format!("cannot write a tokenizer: {e}")))
    }

    /// The tokens of a whole prompt, with their spans.
    pub fn encode(&self, text: &str) -> Result<Encoding> {
        let encoding = self.0.encode(text, true).map_err(|e| input!("cannot tokenise {}: {e}", excerpt(text)))?;
        let spans = encoding.get_offsets().iter().map(|&(start, end)| start..end).collect();
        Ok(Encoding { ids: encoding.get_ids().to_vec(), spans })
    }

    /// The tokens of a whole prompt.
    pub fn ids(&self, text: &str) -> Result<Vec<u32>> {
        Ok(self.encode(text)?.ids)
    }

    /// The tokens of a text, and whether they are all of them. Of a text that has far more than `wanted`, only a start is
    /// read: enough for its first `wanted` tokens to be right.
    pub(crate) fn leading_ids(&self, text: &str, wanted: usize) -> Result<(Vec<u32>, bool)> {
        // Cutting a text changes only its last few tokens.
        let enough = wanted.saturating_add(256);
        let mut bytes = enough.saturating_mul(2);
        loop {
            let ids = self.ids(&text[..text.floor_char_boundary(bytes)])?;
            if bytes >= text.len() || ids.len() > enough {
                return Ok((ids, bytes >= text.len()));
            }
            bytes = bytes.saturating_mul(2);
        }
    }

    /// The tokens that `answer` adds when it is written directly after `prompt`.
    pub fn answer_ids(&self, prompt: &str, answer: &str) -> Result<Vec<u32>> {
        self.continuation(prompt, &self.ids(prompt)?, answer)
    }

    /// As [`Tokenizer::answer_ids`], for a prompt whose tokens are known.
    pub(crate) fn continuation(&self, prompt: &str, prompt_ids: &[u32], answer: &str) -> Result<Vec<u32>> {
        let whole = self.ids(&format!("{prompt}{answer}"))?;
        let Some(added) = whole.strip_prefix(prompt_ids) else {
            return Err(input!(
                "the answer {answer:?} changes the last tokens of the prompt {}; end the prompt at a token boundary, \
                 without a trailing space",
                excerpt(prompt)
            ));
        };
        require!(!added.is_empty(), "the answer {answer:?} has no tokens");
        if let tokenizers::ModelWrapper::WordLevel(words) = self.0.get_model() {
            let unknown = self.0.token_to_id(&words.unk_token);
            require!(
                added.iter().all(|&id| Some(id) != unknown),
                "the answer {answer:?} is not in this model's vocabulary"
            );
        }
        Ok(added.to_vec())
    }

    /// The text of some tokens.
    pub fn decode(&self, ids: &[u32]) -> String {
        self.0.decode(ids, false).unwrap_or_default()
    }

    /// One token's text, with its leading space. An id that the tokenizer lacks is shown as `<id>`.
    pub fn token(&self, id: u32) -> String {
        let Some(piece) = self.0.id_to_token(id) else { return format!("<{id}>") };
        let text = self.decode(&[id]);
        // SentencePiece decoders drop the space at the start of a text.
        if piece.starts_with('▁') && !text.starts_with(' ') { format!(" {text}") } else { text }
    }

    /// Each token's text.
    pub fn tokens(&self, ids: &[u32]) -> Vec<String> {
        ids.iter().map(|&id| self.token(id)).collect()
    }

    /// Whether `text` is a single token of its own, and not the unknown one, when it follows `before`.
    pub(crate) fn is_one_token(&self, before: &str, text: &str) -> bool {
        matches!(self.answer_ids(before, text).as_deref(), Ok(&[id]) if self.token(id).trim() == text.trim())
    }
}

/// The end of a text, quoted, for an error message.
fn excerpt(text: &str) -> String {
    match text.char_indices().rev().nth(40) {
        Some((start, _)) => format!("ending {:?}", &text[start..]),
        None => format!("{text:?}"),
    }
}
