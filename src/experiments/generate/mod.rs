//! What does the model write, with and without an edit?

mod page;
mod settings;
mod steering;

use std::cell::{Cell, RefCell};
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use super::Subject;
use crate::Result;
use crate::checkpoint::Prompt;
use crate::engine::{Decoding, Edit};

pub(crate) use steering::{Edits, in_words};
pub use steering::{Removed, Steered, SteeringSettings};

pub use settings::Settings;

/// How many prompts are generated together, as one *piece*. A GPU needs more of them to be busy.
const CPU_PIECE: usize = 64;
const GPU_PIECE: usize = 256;
/// Texts that end before the others of their piece are saved no more often than this.
const SAVE_EVERY: Duration = Duration::from_secs(1);

#[derive(Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Outcome {
    pub outputs: Vec<Output>,
    /// If there is an adapter, steering or a loop: the outputs with none of them.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub frozen: Option<Vec<Output>>,
    /// How the outputs were steered, if they were.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub steered: Option<Steered>,
    /// What was removed from the residual stream, if anything.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub removed: Option<Removed>,
    /// The dictionary's features that were zeroed, if any.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub zeroed_features: Vec<usize>,
}

#[derive(Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Output {
    #[serde(flatten)]
    pub prompt: Prompt,
    /// The generated text, without the prompt or an end token.
    pub text: String,
    /// The generated tokens, with the end token if there is one.
    pub token_ids: Vec<u32>,
    /// Whether the model ended the text itself.
    pub ended: bool,
}

impl Outcome {
    /// How many texts differ from the frozen model's, or `None` if the frozen model was not run.
    fn changed(&self) -> Option<usize> {
        let both = self.outputs.iter().zip(self.frozen.as_ref()?);
        Some(both.filter(|(own, frozen)| own.token_ids != frozen.token_ids).count())
    }
}

/// Generates the tokens that follow each prompt, under the subject's adapter and then `edits`. A prompt's random draws
/// depend only on its index in the list.
pub(super) fn write(
    subject: &Subject,
    task: &str,
    prompts: &[Vec<u32>],
    edits: &[Edit],
    decoding: &Decoding,
) -> Result<Vec<Vec<u32>>> {
    subject.progress.begin(task);
    let size = if subject.model.is_on_gpu() { GPU_PIECE } else { CPU_PIECE };
    let mut written = Vec::new();
    for piece in prompts.chunks(size) {
        let first = written.len();
        let key = format!("{task} from {first}");
        let recalled = subject.recall::<Vec<Option<Vec<u32>>>>(&key).filter(|texts| texts.len() == piece.len());
        let texts = recalled.unwrap_or_else(|| vec![None; piece.len()]);
        let unfinished: Vec<usize> = (0..piece.len()).filter(|&place| texts[place].is_none()).collect();

        let mut batch = subject.model.batch();
        let mut runs = Vec::new();
        for &place in &unfinished {
            let run = subject.prompt(&mut batch, &piece[place])?;
            runs.push(batch.branch(run, edits.iter().cloned())?);
        }
        let mut draws: Vec<_> = unfinished.iter().map(|place| decoding.random(first + place)).collect();
        let texts = RefCell::new(texts);
        // When the oldest text that is not yet saved finished.
        let unsaved_since = Cell::new(None);
        let finish = |run: usize, tokens: &[u32]| {
            texts.borrow_mut()[unfinished[run]] = Some(tokens.to_vec());
            unsaved_since.set(unsaved_since.get().or(Some(Instant::now())));
        };
        let save = || unsaved_since.take().map_or(Ok(()), |_| subject.remember(&key, &*texts.borrow()));
        let report = |share: f64| {
            if unsaved_since.get().is_some_and(|since| since.elapsed() >= SAVE_EVERY) {
                save()?;
            }
            subject.progress.proceed((first as f64 + share * piece.len() as f64) / prompts.len() as f64)
        };
        let outcome = subject.model.generate_watched(&batch, &runs, decoding, &mut draws, &report, &finish);
        save().and(outcome)?;
        written.extend(texts.into_inner().into_iter().flatten());
    }
    Ok(written)
}

/// Prompts that are known to fit the model.
struct Generation {
    prompts: Vec<Prompt>,
    ids: Vec<Vec<u32>>,
    edits: Edits,
    decoding: Decoding,
}

impl Generation {
    fn run(&self, subject: &Subject) -> Result<Outcome> {
        let Edits { all: edits, steered, removed, zeroed, .. } = &self.edits;
        let is_edited = steered.is_some() || !edits.is_empty() || !subject.is_frozen();
        Ok(Outcome {
            outputs: self.outputs(subject, "Writing", edits)?,
            frozen: is_edited.then(|| self.outputs(&subject.frozen(), "Writing, frozen", &[])).transpose()?,
            steered: steered.clone(),
            removed: removed.clone(),
            zeroed_features: zeroed.clone(),
        })
    }

    fn outputs(&self, subject: &Subject, task: &str, edits: &[Edit]) -> Result<Vec<Output>> {
        let output = |((prompt, ids), token_ids): ((&Prompt, &Vec<u32>), Vec<u32>)| {
            let ended = token_ids.last().is_some_and(|last| self.decoding.stop.contains(last));
            let text = subject.tokenizer().decode_after(ids, &token_ids[..token_ids.len() - usize::from(ended)]);
            Output { prompt: prompt.clone(), text, token_ids, ended }
        };
        let written = write(subject, task, &self.ids, edits, &self.decoding)?;
        Ok(self.prompts.iter().zip(&self.ids).zip(written).map(output).collect())
    }
}
