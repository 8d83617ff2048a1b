//! The task `text`: a user's corpus as the ranks of its words, and the windows that are drawn from it.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::fs::File;
use std::io::{BufWriter, Write};
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use memmap2::{Mmap, MmapMut};
use regex::Regex;

use crate::error::{failure, require};
use crate::experiments::lab::vocabulary::{UNKNOWN, WORD};
use crate::random::Random;
use crate::tasks::corpus::Corpus;
use crate::tasks::passages::Passages;
use crate::tasks::table::Columns;
use crate::{Error, Progress, Result, files};

/// The largest vocabulary. Rarer words are always unknown.
pub(super) const MOST_WORDS: usize = 100_000;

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

/// Numbers words in the order in which they first come, and counts them.
struct Tally {
    word: Regex,
    numbers: HashMap<Box<str>, u32>,
    counts: Vec<u64>,
}

impl Tally {
    fn new() -> Result<Self> {
        Ok(Self { word: Regex::new(WORD).map_err(Error::failure)?, numbers: HashMap::new(), counts: Vec::new() })
    }

    /// The number of each word in a part of the text. A newline is no word here.
    fn add<'a>(&'a mut self, part: &'a str) -> impl Iterator<Item = u32> {
        self.word.find_iter(part).map(|found| found.as_str()).filter(|&word| word != "\n").map(|word| {
            let number = self.numbers.get(word).copied().unwrap_or_else(|| {
                self.numbers.insert(word.into(), self.counts.len() as u32);
                self.counts.push(0);
                self.counts.len() as u32 - 1
            });
            self.counts[number as usize] += 1;
            number
        })
    }

    /// Turns each number into its word's rank, and gives the words by rank. Equal counts go by the words' bytes.
    fn rank(self, numbers: &mut [u32]) -> Vec<String> {
        let mut ranked: Vec<_> = self.numbers.into_iter().filter(|(word, _)| &**word != "UNK").collect();
        let count = |number: &u32| Reverse(self.counts[*number as usize]);
        ranked
            .sort_unstable_by(|(word, number), (other, of_other)| (count(number), word).cmp(&(count(of_other), other)));
        ranked.truncate(MOST_WORDS);
        let mut rank_of = vec![UNKNOWN; self.counts.len()];
        for ((_, number), rank) in ranked.iter().zip(1..) {
            rank_of[*number as usize] = rank;
        }
        numbers.iter_mut().for_each(|number| *number = rank_of[*number as usize]);
        ranked.into_iter().map(|(word, _)| word.into()).collect()
    }
}

impl Text {
    /// Reads a plain text file, or a table's passages one after another.
    pub fn open(path: &str, progress: &dyn Progress) -> Result<Arc<Self>> {
        let path = Path::new(path);
        let text = if path.metadata().is_ok_and(|file| file.len() > files::MAX_FILE) {
            Self::in_parts(path, &files::own_cache().join("corpora"), progress)
        } else {
            Self::of(&Passages::read(path, &Columns::default())?.joined())
        };
        text.map(Arc::new)
    }

    fn of(text: &str) -> Result<Self> {
        let mut tally = Tally::new()?;
        let mut ranks: Vec<u32> = tally.add(text).collect();
        Ok(Self { digest: files::digest(text), words: tally.rank(&mut ranks), ranks: Ranks::Held(ranks) })
    }

    /// Reads a corpus a passage at a time. Its ranks are written to the `cache` folder once, and mapped from there.
    fn in_parts(path: &Path, cache: &Path, progress: &dyn Progress) -> Result<Self> {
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
        let counted = write_ranks(&Corpus::unread(path, &Columns::default())?, &partial, progress).and_then(|index| {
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
fn write_ranks(corpus: &Corpus, path: &Path, progress: &dyn Progress) -> Result<Vec<u8>> {
    let unwritable = |cause| Error::writing(path, cause);
    let file = File::options().read(true).write(true).create(true).truncate(true).open(path).map_err(unwritable)?;
    let mut numbers = BufWriter::new(&file);
    let mut tally = Tally::new()?;
    for passage in corpus.texts()? {
        tally.add(&passage?).try_for_each(|number| numbers.write_all(&number.to_ne_bytes())).map_err(unwritable)?;
        if progress.is_cancelled() {
            return Err(Error::Cancelled);
        }
    }
    numbers.flush().map_err(unwritable)?;
    require!(!tally.counts.is_empty(), "the text has no words");

    // SAFETY: the caller holds the lock under which alone this file is used.
    let mut map = unsafe { MmapMut::map_mut(&file) }.map_err(unwritable)?;
    let ranks: &mut [u32] = bytemuck::cast_slice_mut(&mut map);
    let index = serde_json::to_vec(&(ranks.len(), tally.rank(ranks))).map_err(Error::failure)?;
    map.flush().map_err(unwritable)?;
    Ok(index)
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
            let text = Text::of(&scribble(seed)).unwrap();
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
        let whole = Text::of(&plain).unwrap();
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
                let text = Text::in_parts(&path, &cache, &Silent).unwrap();
                assert_eq!((&text.words, text.ranks()), (&whole.words, whole.ranks()), "{name}");
            }
        }
    }
}
