//! A task's words, and the word-level `tokenizer.json` that reads them.

use serde_json::{Map, Value, json};

pub(crate) const UNKNOWN: u32 = 0;
/// The pattern of a word: a newline, a run of letters and digits, or any other symbol. Spaces only separate words.
pub(super) const WORD: &str = r"\n|\w+|[^\w\s]";

/// A task's words. A word's token id is its index, and the first is the unknown word.
pub(crate) struct Vocabulary(pub Vec<String>);

impl Vocabulary {
    pub fn new(words: impl IntoIterator<Item = String>) -> Self {
        Self(["UNK".to_owned()].into_iter().chain(words).collect())
    }

    /// The words of a text, as the tokenizer finds them.
    pub fn split(text: &str) -> crate::Result<Vec<&str>> {
        let spans = crate::checkpoint::Tokenizer::parse(&Self::new([]).tokenizer())?.encode(text)?.spans;
        Ok(spans.into_iter().filter_map(|span| text.get(span)).collect())
    }

    pub fn tokenizer(&self) -> String {
        let ids: Map<String, Value> = self.0.iter().cloned().zip((0..).map(Value::from)).collect();
        let file = json!({
            "version": "1.0", "truncation": null, "padding": null, "added_tokens": [], "normalizer": null,
            "pre_tokenizer": {"type": "Split", "pattern": {"Regex": WORD}, "behavior": "Removed", "invert": true},
            "post_processor": null, "decoder": null,
            "model": {"type": "WordLevel", "vocab": ids, "unk_token": self.0[UNKNOWN as usize]},
        });
        file.to_string()
    }

    /// Text that the tokenizer reads back as these ids.
    pub fn text(&self, ids: &[u32]) -> String {
        ids.iter().map(|&id| self.0[id as usize].as_str()).collect::<Vec<_>>().join(" ")
    }
}
