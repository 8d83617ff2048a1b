//! What does the model write, with and without an edit?

mod steering;

use std::cell::{Cell, RefCell};
use std::time::{Duration, Instant};

use clap::Args;
use serde::{Deserialize, Serialize};

pub(crate) use steering::Steered;

use super::Subject;
use super::setup::names::{PromptText, TableFile};
use super::setup::values::{count, not_negative};
use super::setup::{Caller, Experiment, Job, Measuring, Product, Session, TableSettings};
use crate::Result;
use crate::checkpoint::Prompt;
use crate::engine::{Decoding, Edit};
use crate::tasks::prompts;
use steering::{Steering, SteeringSettings};

/// Prompts that are written together, and so finish together. A GPU needs more of them to be busy.
const CPU_PIECE: usize = 64;
const GPU_PIECE: usize = 256;
/// Texts that end before the others of their piece are saved no more often than this.
const SAVE_EVERY: Duration = Duration::from_secs(1);

#[derive(Serialize, Deserialize)]
pub(crate) struct Outcome {
    pub outputs: Vec<Output>,
    /// If there is an adapter, steering or a loop: the same without any.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub frozen: Option<Vec<Output>>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub steered: Option<Steered>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Output {
    #[serde(flatten)]
    pub prompt: Prompt,
    /// Without the prompt or an end token.
    pub text: String,
    /// With the end token, if there is one.
    pub token_ids: Vec<u32>,
    /// Whether the model ended the text itself.
    pub ended: bool,
}

/// The tokens that follow each prompt, under the subject's adapter and then `edits`. A prompt's draws depend on its
/// place in the list alone.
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
        // When a text finished that is not saved yet.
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

#[derive(Args, Serialize, Clone)]
#[command(
    after_help = "With an adapter, steering or a loop, the frozen model's text is shown too, from the same draws.\n\n\
    Example:\n  chainprobe generate --model smollm2-135m --prompt 'The capital of France is' --tokens 20"
)]
pub(crate) struct GenerateSettings {
    /// The text to continue, or a conversation as a JSON list of turns; give it again for each further one
    #[arg(long, allow_hyphen_values = true, required_unless_present = "data", conflicts_with = "data")]
    prompt: Vec<PromptText>,
    /// JSON Lines, JSON, CSV or TSV, with a column `prompt` or `messages`
    #[arg(long, value_name = "FILE")]
    data: Option<TableFile>,
    /// The most tokens to write after each prompt
    #[arg(long, default_value_t = Decoding::default().tokens, value_parser = count::<1, 100_000>)]
    tokens: usize,
    /// 0 takes the likeliest token, and 1 draws from the model's own distribution
    #[arg(long, default_value_t = 0.0, value_parser = not_negative, allow_negative_numbers = true)]
    temperature: f64,
    #[command(flatten)]
    #[serde(flatten)]
    steering: SteeringSettings,
    #[command(flatten)]
    #[serde(flatten)]
    table: TableSettings,
    #[command(flatten)]
    #[serde(flatten)]
    measuring: Measuring,
}

/// Prompts that are known to fit the model.
struct Generation {
    prompts: Vec<Prompt>,
    ids: Vec<Vec<u32>>,
    steering: Option<Steering>,
    decoding: Decoding,
}

impl Experiment for GenerateSettings {
    fn prepare(mut self, caller: &Caller) -> Result<Job> {
        let prompts = match &self.data {
            Some(path) => prompts::read(path.as_ref(), &self.table.columns())?,
            None => prompts::typed(self.prompt.iter().map(|text| &**text))?,
        };
        let session = Session::generating(caller, &mut self.measuring)?;
        let checkpoint = &*session.checkpoint;
        let Self { tokens, temperature, .. } = self;
        let ids =
            prompts.try_map(|prompt| checkpoint.tokenizer().to_continue(checkpoint.architecture(), prompt, tokens))?;
        let steering = self.steering.read(&session)?;
        let in_conversation = prompts.values.iter().any(|prompt| checkpoint.tokenizer().is_conversation(prompt));
        let stop = checkpoint.stop_tokens(in_conversation)?;
        let decoding = Decoding { tokens, temperature, seed: session.seed, stop };

        let mut draft = session.draft("generate", &self)?.depends("data", &prompts.values)?;
        if temperature == 0.0 {
            draft = draft.unseeded()?;
        }
        let of_steering = steering.as_ref().and_then(|steering| steering.note.clone());
        let draft = draft.noting(prompts.notes).noting(checkpoint.end_tokens_note()).noting(of_steering);
        let draft = draft.reading(&prompts.values)?;
        let generation = Generation { prompts: prompts.values, ids: ids.values, steering, decoding };
        draft.on_subject(move |subject| Product::of(&generation.run(subject)?))
    }
}

impl Generation {
    fn run(&self, subject: &Subject) -> Result<Outcome> {
        let edits = self.steering.as_ref().map_or(Ok(Vec::new()), Steering::edits)?;
        let is_edited = self.steering.is_some() || !subject.is_frozen();
        Ok(Outcome {
            outputs: self.outputs(subject, "Writing", &edits)?,
            frozen: is_edited.then(|| self.outputs(&subject.frozen(), "Writing, frozen", &[])).transpose()?,
            steered: self.steering.as_ref().map(|steering| steering.about.clone()),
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
