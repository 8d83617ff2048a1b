//! Going through a corpus in chunks, with memory that does not grow, and resuming after an interruption.

use std::time::{Duration, Instant};

use std::path::PathBuf;

use chainprobe_base::growing::{GrowingFile, Mark};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::Subject;
use super::setup::{Session, Staged, Workspace};
use crate::error::{Message, message, require, setting};
use crate::figures::counted;
use crate::settings::{TextFile, settings};
use crate::tasks::corpus::Corpus;
use crate::tasks::table::Columns;
use crate::{Error, Result};

pub(crate) const CHANGED: &str = "the corpus changed while it was read; run the command again";
const USUAL_TOKENS: usize = 1024;
/// The least time between two saves of unfinished work. A save that takes long is followed by a longer wait.
const SAVE_TIME: Duration = Duration::from_secs(5);

settings! {
    /// The corpus that is read.
    pub struct CorpusSettings in "Corpus" {
        /// The corpus, of any size: a passage on each line, or JSON Lines or CSV with a column `text`
        pub text: Option<TextFile>,
        /// The most tokens of a passage that are read. The rest is left out
        #[rules(needs(&["text"]), within(2, 1_000_000), usually(format_args!("{USUAL_TOKENS}, or the model's context if that is less")))]
        pub tokens: Option<usize>,
    }
}

/// A corpus, with the most tokens that are read of each passage.
pub(crate) struct Passages {
    pub corpus: Corpus,
    pub tokens: usize,
}

pub(crate) struct Passage {
    /// The passage's place among those that are not blank, from 0.
    pub index: usize,
    pub ids: Vec<u32>,
    /// Whether it had more tokens than are read.
    pub is_cut: bool,
}

impl CorpusSettings {
    /// A rough count of the tokens in the first `most` passages, at four bytes each.
    pub(crate) fn size(&self, most: Option<usize>) -> f64 {
        let bytes = self.text.as_ref().and_then(|path| std::fs::metadata(path).ok()).map_or(8000, |file| file.len());
        (bytes as f64 / 4.0).min(most.unwrap_or(usize::MAX) as f64 * self.tokens.unwrap_or(USUAL_TOKENS) as f64)
    }

    /// Opens the first `most` passages of the corpus, if one is named, and fills in the defaults.
    pub(crate) fn open(
        &mut self,
        session: &Session,
        columns: &Columns,
        most: Option<usize>,
    ) -> Result<Option<Passages>> {
        let Some(path) = &self.text else { return Ok(None) };
        let context = session.checkpoint.architecture().context;
        let tokens = *self.tokens.get_or_insert(USUAL_TOKENS.min(context));
        require!(tokens <= context, "{} is over the model's context of {context}", setting("tokens"));
        Ok(Some(Passages { corpus: Corpus::open(path.as_ref(), columns, most)?, tokens }))
    }
}

impl Passages {
    /// The passages from the one at `first` on.
    pub fn from<'a>(
        &'a self,
        first: usize,
        subject: &'a Subject,
    ) -> Result<impl Iterator<Item = Result<Passage>> + 'a> {
        Ok(self.corpus.texts()?.enumerate().skip(first).map(|(index, text)| {
            let (mut ids, _) = subject.tokenizer().leading_ids(&text?, self.tokens)?;
            require!(!ids.is_empty(), "passage {index} has no tokens");
            let is_cut = ids.len() > self.tokens;
            ids.truncate(self.tokens);
            Ok(Passage { index, ids, is_cut })
        }))
    }
}

/// Says how many passages were cut short, if any were.
pub(crate) fn cut_note(cut: usize, passages: usize) -> Option<Message> {
    let of_all = counted(passages, "passage");
    (cut > 0).then(|| {
        message!(
            "The end was not read in {cut} of {of_all}. To read it all, raise {} or split long lines.",
            setting("tokens")
        )
    })
}

/// One resumable pass over `total` items.
pub(crate) struct Walk<'a> {
    pub subject: &'a Subject<'a>,
    pub task: &'a str,
    pub total: usize,
    /// The most that the sizes of a chunk's items sum to, unless it has only one.
    pub chunk: usize,
}

/// A chunk's items, with the callback that is told how many of them are finished.
pub(crate) struct Chunk<'a, T> {
    pub items: &'a [T],
    pub done: &'a dyn Fn(f64) -> Result<()>,
}

impl Walk<'_> {
    /// How many items an earlier run finished, and its state then.
    pub fn saved<S: DeserializeOwned>(&self) -> Option<(usize, S)> {
        self.subject.recall(self.task)
    }

    /// Folds each chunk into the state. `start` is what [`Walk::saved`] gave, or else 0 with a fresh state, and `items`
    /// are those that are still to do.
    pub fn fold<T, S: Serialize>(
        &self,
        start: (usize, S),
        items: impl Iterator<Item = Result<T>>,
        size: impl Fn(&T) -> usize,
        mut step: impl FnMut(&mut S, Chunk<T>) -> Result<()>,
    ) -> Result<S> {
        let (mut finished, mut state) = start;
        let mut items = items.peekable();
        let mut next_save = Instant::now();
        self.subject.progress.begin(self.task);
        while let Some(first) = items.next().transpose()? {
            let mut filled = size(&first);
            let mut chunk = vec![first];
            while let Some(item) =
                items.next_if(|item| item.as_ref().is_ok_and(|item| filled + size(item) <= self.chunk))
            {
                filled += item.as_ref().map_or(0, &size);
                chunk.push(item?);
            }
            let done = |count: f64| self.subject.progress.proceed((finished as f64 + count) / self.total as f64);
            step(&mut state, Chunk { items: &chunk, done: &done })?;
            finished += chunk.len();
            let now = Instant::now();
            if now >= next_save {
                self.subject.remember(self.task, &(finished, &state))?;
                next_save = now + SAVE_TIME.max(20 * now.elapsed());
            }
        }
        require!(finished == self.total, "{CHANGED}");
        Ok(state)
    }
}

/// A file of the result that is written as the walk goes. The walk's state holds its [`Mark`].
pub(crate) struct Log {
    name: &'static str,
    path: PathBuf,
    file: GrowingFile,
}

impl Log {
    pub fn start(workspace: &Workspace, name: &'static str) -> Result<Self> {
        Self::at(workspace, name, &Mark::default())
    }

    /// Takes the file up at a mark. `None` if it is no longer as it was then.
    pub fn resume(workspace: &Workspace, name: &'static str, mark: &Mark) -> Option<Self> {
        Self::at(workspace, name, mark).ok().filter(|log| log.file.mark().digest == mark.digest)
    }

    fn at(workspace: &Workspace, name: &'static str, mark: &Mark) -> Result<Self> {
        let path = workspace.scratch.join(name);
        let file = GrowingFile::at(&path, mark).map_err(|e| Error::writing(&path, e))?;
        Ok(Self { name, path, file })
    }

    pub fn append(&mut self, bytes: &[u8]) -> Result<Mark> {
        self.file.append(bytes).map_err(|e| Error::writing(&self.path, e))?;
        Ok(self.file.mark())
    }

    pub fn finish(self) -> Staged {
        Staged { name: self.name.into(), digest: self.file.mark().digest }
    }
}
