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
    /// The row's `group`, if that column was kept.
    pub group: Option<String>,
}

impl TokenizedPairs {
    /// Finds the spans in every pair that is kept. An error names each row where one is missing or does not match.
    pub(crate) fn spanned(&self, list: &SpanList, tokenizer: &Tokenizer) -> Result<Vec<SpannedPair<'_>>> {
        let found = self.each_kept(|written, contrast, texts| {
            let spans = list.0.iter().map(|span| matched(span, tokenizer, written, contrast, texts));
            Ok((spans.collect::<Result<Vec<_>>>()?, texts.get("group").filter(|own| !own.is_empty()).cloned()))
        })?;
        Ok(self
            .kept()
            .into_iter()
            .zip(found)
            .map(|((row, contrast), (spans, group))| SpannedPair { row, contrast, spans, group })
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
    let shared = clean_ids.iter().zip(corrupt_ids).take_while(|(a, b)| a == b).count();
    require!(
        clean_ids.len() == corrupt_ids.len() || span.counted_from_start().is_none_or(|position| position <= shared),
        "the prompts differ in length, so position {span} is not the same place in both; count from the end, or name a column"
    );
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
