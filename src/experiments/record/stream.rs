//! Recording to a file, a chunk at a time. The text is tokenized once beforehand, to learn the tensors' shapes.

use std::collections::BTreeMap;

use chainprobe_base::growing::Mark;
use serde::{Deserialize, Serialize};

use super::file::{Filled, TensorFile};
use super::{Columns, Extent, Item, Outcome, Positions, Row, page};
use crate::checkpoint::Prompt;
use crate::error::require;
use crate::experiments::Subject;
use crate::experiments::setup::{Product, Staged, Workspace};
use crate::experiments::streaming::{CHANGED, Log, Passage, Passages, Walk};
use crate::experiments::units::Units;
use crate::tasks::positions::{Texts, Within};
use crate::tasks::table::Rows;
use crate::{Error, Result, files};

const ACTIVATIONS: &str = "activations.safetensors";
const TOKENS: &str = "tokens.csv";

pub(super) enum Text {
    Prompts(Rows<Prompt>),
    Corpus(Passages),
}

pub(super) struct Recording {
    pub text: Text,
    pub groups: Vec<Units>,
    pub positions: Positions,
}

/// How far the two files have got.
#[derive(Default, Serialize, Deserialize)]
struct Written {
    activations: Filled,
    tokens: Mark,
}

/// How much there is to record.
#[derive(Default)]
struct Size {
    items: usize,
    rows: usize,
    longest: usize,
}

impl Size {
    fn add(&mut self, item: &Item) {
        self.items += 1;
        self.rows += item.positions.len();
        self.longest = self.longest.max(item.ids.len());
    }
}

impl Recording {
    pub fn run(&self, subject: &Subject, workspace: &Workspace) -> Result<Product> {
        let mut size = Size::default();
        match &self.text {
            Text::Prompts(prompts) => {
                let items = Item::of_prompts(subject, prompts, &self.positions)?;
                items.iter().for_each(|item| size.add(item));
                let (tensors, files) =
                    self.write(subject, workspace, &size, |first| Ok(items.iter().skip(first).cloned().map(Ok)))?;
                Ok(Product::of(&Outcome::of_prompts(tensors, &prompts.values, &items, subject.tokenizer()))?
                    .with_staged(files))
            }
            Text::Corpus(passages) => {
                let mut cut = 0;
                subject.progress.begin("Counting the tokens");
                for passage in passages.from(0, subject)? {
                    let passage = passage?;
                    cut += usize::from(passage.is_cut);
                    size.add(&self.item(subject, passage)?);
                    subject.progress.proceed(size.items as f64 / passages.corpus.count as f64)?;
                }
                require!(size.items == passages.corpus.count, "{CHANGED}");
                let items = |first| Ok(passages.from(first, subject)?.map(|passage| self.item(subject, passage?)));
                let (tensors, files) = self.write(subject, workspace, &size, items)?;
                let corpus = Some(Extent { passages: size.items, cut });
                let outcome = Outcome { corpus, ..Outcome::of_prompts(tensors, &[], &[], subject.tokenizer()) };
                Ok(Product::of(&outcome)?.with_staged(files))
            }
        }
    }

    fn item(&self, subject: &Subject, Passage { index, ids, .. }: Passage) -> Result<Item> {
        let positions = self.positions.within(&Within::new(subject.tokenizer(), &"".into(), &ids, &Texts::new()));
        Ok(Item { index, positions: positions.map_err(|e| e.at(format_args!("passage {index}")))?, ids })
    }

    /// Writes the activations, and for a corpus the table of tokens. `items` gives those from an index on.
    fn write<I: Iterator<Item = Result<Item>>>(
        &self,
        subject: &Subject,
        workspace: &Workspace,
        size: &Size,
        items: impl FnOnce(usize) -> Result<I>,
    ) -> Result<(Vec<super::Stored>, Vec<Staged>)> {
        let (model, shape) = (subject.model, subject.shape());
        let columns = Columns { groups: &self.groups, longest: size.longest };
        let tensors = columns.tensors(size.rows, shape);
        let path = workspace.scratch.join(ACTIVATIONS);
        let unwritable = |cause| Error::writing(&path, cause);
        let metadata = BTreeMap::from([("model".to_owned(), model.id().to_owned())]);
        let mut file = TensorFile::open(&path, &tensors, &metadata).map_err(unwritable)?;

        let walk = Walk { subject, task: "Recording", total: size.items, chunk: model.rows_per_pass() };
        let saved =
            walk.saved::<Written>().filter(|(_, written)| file.still_has(&written.activations).unwrap_or(false));
        let (mut log, start) =
            match saved.and_then(|saved| Some((Log::resume(workspace, TOKENS, &saved.1.tokens)?, saved))) {
                Some(resumed) => resumed,
                None => (Log::start(workspace, TOKENS)?, Default::default()),
            };

        // An item's size is the larger of its shares of a forward pass, and of the room for what is recorded.
        let room = model.rows_of_width(columns.total_width(shape));
        let size_of = |item: &Item| item.ids.len().max(item.positions.len() * walk.chunk / room);
        let is_corpus = matches!(self.text, Text::Corpus(_));
        let items = items(start.0)?;
        walk.fold(start, items, size_of, |written, chunk| {
            let rows: Vec<Row> = chunk.items.iter().flat_map(|item| item.rows(subject.tokenizer())).collect();
            let first = written.activations.rows;
            let is_as_counted =
                first + rows.len() <= size.rows && chunk.items.iter().all(|item| item.ids.len() <= size.longest);
            require!(is_as_counted, "{CHANGED}");
            let by_tensor = columns.read(subject, chunk.items, chunk.done)?;
            file.append(&mut written.activations, rows.len(), by_tensor).map_err(unwritable)?;
            let csv = if is_corpus { page::tokens_table(first, &rows).csv()? } else { Vec::new() };
            let lines = csv.split_inclusive(|&byte| byte == b'\n').skip(usize::from(first > 0));
            written.tokens = log.append(&lines.flatten().copied().collect::<Vec<u8>>())?;
            Ok(())
        })?;

        let activations =
            Staged { name: ACTIVATIONS.into(), digest: files::digest_of_file(&path).map_err(unwritable)? };
        Ok((tensors, [activations].into_iter().chain(is_corpus.then(|| log.finish())).collect()))
    }
}
