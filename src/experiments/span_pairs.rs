//! Which tokens of a pair's two prompts a span joins, for the experiments that copy one's activation into the other.

use super::contrast::Contrast;
use super::pairs::TokenizedPairs;
use crate::Result;
use crate::checkpoint::Tokenizer;
use crate::error::require;
use crate::tasks::WrittenPair;
use crate::tasks::positions::{NamedSpan, SpanList, Texts, Within};

/// A span's positions in the clean prompt and in the corrupt one. The two lists differ by a constant.
#[derive(Debug, Clone)]
pub(crate) struct Matched {
    pub clean: Vec<usize>,
    pub corrupt: Vec<usize>,
}

/// A pair, with the positions of each of some spans.
pub(crate) struct SpannedPair<'a> {
    pub row: usize,
    pub contrast: &'a Contrast,
    pub spans: Vec<Matched>,
}

impl TokenizedPairs {
    /// Finds the spans in every pair that is kept. An error names each row where one is missing or does not match.
    pub(crate) fn spanned(&self, list: &SpanList, tokenizer: &Tokenizer) -> Result<Vec<SpannedPair<'_>>> {
        let found = self.each_kept(|written, contrast, texts| {
            list.0.iter().map(|span| matched(span, tokenizer, written, contrast, texts)).collect::<Result<Vec<_>>>()
        })?;
        Ok(self
            .kept()
            .into_iter()
            .zip(found)
            .map(|((row, contrast), spans)| SpannedPair { row, contrast, spans })
            .collect())
    }
}

fn matched(
    span: &NamedSpan,
    tokenizer: &Tokenizer,
    written: &WrittenPair,
    pair: &Contrast,
    texts: &Texts,
) -> Result<Matched> {
    let (clean_ids, corrupt_ids) = (&*pair.clean.ids, &*pair.corrupt.ids);
    let in_clean = Within { other: Some(corrupt_ids), ..Within::new(tokenizer, &written.clean, clean_ids, texts) };
    let in_corrupt =
        Within { prompt: &written.corrupt, ids: corrupt_ids, other: Some(clean_ids), is_corrupt: true, ..in_clean };
    let (clean, corrupt) = (span.positions(&in_clean)?, span.positions(&in_corrupt)?);
    require!(
        clean.len() == corrupt.len(),
        "the span `{span}` has {} tokens in the clean prompt and {} in the corrupt one; name one of them, as in {span}:last",
        clean.len(),
        corrupt.len()
    );
    Ok(Matched { clean, corrupt })
}
