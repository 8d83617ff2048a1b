//! The task `text`: a user's corpus as the ranks of its words, and the windows that are drawn from it.

use std::collections::HashMap;
use std::fs::File;
use std::io::{BufWriter, Write};
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use memmap2::Mmap;
use regex::Regex;

use super::census;
use crate::error::{failure, require};
use crate::experiments::lab::vocabulary::{UNKNOWN, WORD};
use crate::random::Random;
use crate::settings::Bytes;
use crate::tasks::corpus::Corpus;
use crate::tasks::passages::Passages;
use crate::tasks::table::Columns;
use crate::{Error, Progress, Result, files};

/// The largest vocabulary. Rarer words are always unknown.
pub(super) const MOST_WORDS: usize = 100_000;
/// The bytes in which words are counted. `--memory` can lower the first as far as the second.
const MOST_MEMORY: u64 = 1_000_000_000;
const LEAST_MEMORY: u64 = 50_000_000;

pub(crate) struct Text {
    /// The SHA-256 of the text, or [`identity_of`] a file that is too large to be read whole.
    pub digest: String,
    /// The commonest words, most common first. The first has the rank 1.
    pub words: Vec<String>,
    /// The rank of each of the text's words, or [`UNKNOWN`].
    ranks: Ranks,
}

enum Ranks {
    Held(Vec<u32>),
    Mapped(Mmap),
}

/// Shows each word of a part of a text to `show`. A newline is no word here.
fn each_word(pattern: &Regex, part: &str, mut show: impl FnMut(&str)) {
    for run in part.split_whitespace() {
        // Most runs are one plain word, which is far quicker to see without the pattern.
        if run.bytes().all(|byte| byte.is_ascii_alphanumeric()) {
            show(run);
        } else {
            pattern.find_iter(run).for_each(|found| show(found.as_str()));
        }
    }
}

/// A text's vocabulary, and the means to turn its parts into ranks.
struct Ranking {
    pattern: Regex,
    /// The commonest words, most common first.
    words: Vec<String>,
    rank_of: HashMap<String, u32>,
}

impl Ranking {
    /// Counts a text's words within `memory` bytes. Each call of `pass` shows all the text's parts to its argument.
    fn count(memory: usize, mut pass: impl FnMut(&mut dyn FnMut(&str)) -> Result<()>) -> Result<Self> {
        let pattern = Regex::new(WORD).map_err(Error::failure)?;
        let words = census::commonest(MOST_WORDS, memory, |show| {
            pass(&mut |part| {
                each_word(&pattern, part, |word| {
                    if word != "UNK" {
                        show(word);
                    }
                });
            })
        })?;
        Ok(Self { pattern, rank_of: words.iter().cloned().zip(1..).collect(), words })
    }

    fn ranks(&self, part: &str) -> Vec<u32> {
        let mut ranks = Vec::new();
        each_word(&self.pattern, part, |word| ranks.push(self.rank_of.get(word).copied().unwrap_or(UNKNOWN)));
        ranks
    }
}

impl Text {
    /// Reads a plain text file, or a table's passages one after another. Its words are counted within `memory`.
    pub fn open(path: &str, memory: Option<Bytes>, progress: &dyn Progress) -> Result<Arc<Self>> {
        let path = Path::new(path);
        let memory = memory.map_or(MOST_MEMORY, |Bytes(bytes)| bytes.clamp(LEAST_MEMORY, MOST_MEMORY)) as usize;
        let text = if path.metadata().is_ok_and(|file| file.len() > files::MAX_FILE) {
            Self::in_parts(path, &files::own_cache().join("corpora"), memory, progress)
        } else {
            Self::of(&Passages::read(path, &Columns::default())?.joined(), memory)
        };
        text.map(Arc::new)
    }

    fn of(text: &str, memory: usize) -> Result<Self> {
        let ranking = Ranking::count(memory, |show| {
            show(text);
            Ok(())
        })?;
        Ok(Self { digest: files::digest(text), ranks: Ranks::Held(ranking.ranks(text)), words: ranking.words })
    }

    /// Reads a corpus a passage at a time. Its ranks are written to the `cache` folder once, and mapped from there.
    fn in_parts(path: &Path, cache: &Path, memory: usize, progress: &dyn Progress) -> Result<Self> {
        let digest = identity_of(path)?;
        let stored = cache.join(&digest);
        if let Some(text) = Self::cached(&digest, &stored) {
            return Ok(text);
        }
        // A study's tasks may all get here at once. One counts, and the others wait for it.
        let unwritable = |cause| Error::writing(cache, cause);
        std::fs::create_dir_all(cache).map_err(unwritable)?;
        let turn = File::create(stored.with_extension("lock")).map_err(unwritable)?;
        turn.lock().map_err(unwritable)?;
        if let Some(text) = Self::cached(&digest, &stored) {
            return Ok(text);
        }

        progress.note(&format!(
            "Counting the words of {}, which are then kept in {}.",
            path.display(),
            cache.display()
        ));
        let partial = stored.with_extension("partial");
        let corpus = Corpus::unread(path, &Columns::default())?;
        let counted = write_ranks(&corpus, &partial, memory, progress).and_then(|index| {
            require!(identity_of(path)? == digest, "{} changed while it was read", path.display());
            std::fs::rename(&partial, &stored).map_err(unwritable)?;
            files::write_whole(&stored.with_extension("json"), &index).map_err(unwritable)
        });
        let _ = std::fs::remove_file(partial);
        counted?;
        Self::cached(&digest, &stored).ok_or_else(|| failure!("{} cannot be read again", stored.display()))
    }

    /// The text whose ranks are in the file `stored`, if that and its index are whole.
    fn cached(digest: &str, stored: &Path) -> Option<Self> {
        let index = std::fs::read(stored.with_extension("json")).ok()?;
        let (count, words): (usize, Vec<String>) = serde_json::from_slice(&index).ok()?;
        // SAFETY: the file is only ever replaced by renaming another, and never written once it has this name.
        let map = unsafe { Mmap::map(&File::open(stored).ok()?) }.ok()?;
        let is_whole = count.checked_mul(size_of::<u32>()) == Some(map.len());
        is_whole.then(|| Self { digest: digest.into(), words, ranks: Ranks::Mapped(map) })
    }

    fn ranks(&self) -> &[u32] {
        match &self.ranks {
            Ranks::Held(ranks) => ranks,
            Ranks::Mapped(map) => bytemuck::cast_slice(map),
        }
    }

    /// How many words the text has.
    pub(super) fn len(&self) -> usize {
        self.ranks().len()
    }

    /// The token ids of a random window of `length` words within `part`, in a vocabulary of the commonest `symbols`.
    pub(super) fn window(&self, part: &Range<usize>, length: usize, symbols: usize, random: &mut Random) -> Vec<u32> {
        let start = part.start + random.below(part.len() - length + 1);
        let id = |&rank: &u32| if rank as usize <= symbols.min(self.words.len()) { rank } else { UNKNOWN };
        self.ranks()[start..][..length].iter().map(id).collect()
    }
}

/// A digest of a large file, and of its ending if that makes it a table.
fn identity_of(path: &Path) -> Result<String> {
    let digest = files::digest_of_file(path).map_err(|e| Error::in_file(path, e))?;
    let ending = path.extension().unwrap_or_default().to_ascii_lowercase();
    let table = ["csv", "tsv", "json", "jsonl"].into_iter().find(|known| ending == *known);
    Ok(table.map_or(digest.clone(), |ending| files::digest(digest + ending)))
}

/// Writes a corpus's ranks to `path`. Returns their index: the JSON of their number and of the words.
fn write_ranks(corpus: &Corpus, path: &Path, memory: usize, progress: &dyn Progress) -> Result<Vec<u8>> {
    let unwritable = |cause| Error::writing(path, cause);
    let mut file = BufWriter::new(File::create(path).map_err(unwritable)?);
    let unless_cancelled = |passage| if progress.is_cancelled() { Err(Error::Cancelled) } else { passage };

    let mut passes = 0;
    let ranking = Ranking::count(memory, |show| {
        passes += 1;
        if passes > 1 {
            progress
                .note(&format!("Its distinct words do not fit in {} MB at once: pass {passes}.", memory / 1_000_000));
        }
        corpus.texts()?.map(unless_cancelled).try_for_each(|passage| passage.map(|passage| show(&passage)))
    })?;

    let mut count = 0;
    for passage in corpus.texts()?.map(unless_cancelled) {
        let ranks = ranking.ranks(&passage?);
        count += ranks.len();
        file.write_all(bytemuck::cast_slice(&ranks)).map_err(unwritable)?;
    }
    require!(count > 0, "the text has no words");
    file.flush().and_then(|()| file.get_ref().sync_data()).map_err(unwritable)?;
    serde_json::to_vec(&(count, ranking.words)).map_err(Error::failure)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::checkpoint::Tokenizer;
    use crate::experiments::lab::tasks::commonest;
    use crate::experiments::lab::vocabulary::Vocabulary;
    use crate::progress::Silent;

    fn scribble(seed: u64) -> String {
        let pieces = [
            "the", "The", "mill", "UNK", "é", "e\u{301}", "水", "_", "7", ".", "'", "🐝", " ", " ", "\t", "\u{a0}",
            "\n",
        ];
        let mut random = Random::new(seed, "scribble", &[]);
        (0..400).map(|_| pieces[random.below(pieces.len())]).collect()
    }

    #[test]
    fn a_window_has_the_ids_that_the_checkpoints_tokenizer_gives() {
        for (seed, symbols) in (0..20).zip([3, 15, 1000].into_iter().cycle()) {
            let text = Text::of(&scribble(seed), MOST_MEMORY as usize).unwrap();
            let one_line = scribble(seed).replace('\n', " ");
            let words = commonest(&Vocabulary::split(&one_line).unwrap(), symbols);
            assert_eq!(words, text.words[..words.len()]);
            let tokenizer = Tokenizer::parse(&Vocabulary::new(words).tokenizer()).unwrap();
            let whole = text.window(&(0..text.len()), text.len(), symbols, &mut Random::new(0, "test", &[]));
            assert_eq!(whole, tokenizer.ids(&one_line).unwrap());
        }
    }

    #[test]
    fn a_corpus_in_parts_is_the_whole_text_and_a_damaged_cache_is_made_again() {
        let folder = tempfile::tempdir().unwrap();
        let cache = folder.path().join("cache");
        let plain = scribble(1).replace('\t', " ");
        let rows: String = plain.lines().map(|line| format!("{}\n", serde_json::json!({ "text": line }))).collect();
        let whole = Text::of(&plain, MOST_MEMORY as usize).unwrap();
        let room_for_a_few_words = (MOST_WORDS + 20) * census::BYTES_PER_WORD;
        for (name, bytes) in [("a.txt", &plain), ("b.txt", &plain.replace('\n', "\r\n")), ("c.jsonl", &rows)] {
            let path = folder.path().join(name);
            std::fs::write(&path, bytes).unwrap();
            for is_damaged in [false, false, true] {
                for stored in std::fs::read_dir(&cache).into_iter().flatten().filter(|_| is_damaged) {
                    let stored = stored.unwrap().path();
                    if stored.extension().is_none() {
                        std::fs::write(stored, [0; 8]).unwrap();
                    }
                }
                let text = Text::in_parts(&path, &cache, room_for_a_few_words, &Silent).unwrap();
                assert_eq!((&text.words, text.ranks()), (&whole.words, whole.ranks()), "{name}");
            }
        }
    }
}
