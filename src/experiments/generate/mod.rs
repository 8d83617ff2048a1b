//! What does the model write, with and without an edit?

mod steering;

use clap::Args;
use serde::{Deserialize, Serialize};

pub(crate) use steering::Steered;

use super::Subject;
use super::setup::names::{Prompt, TableFile};
use super::setup::values::{count, not_negative};
use super::setup::{Caller, Experiment, Job, Measuring, Product, Session, TableSettings};
use crate::Result;
use crate::engine::{Decoding, Edit};
use crate::tasks::table::Rows;
use crate::tasks::user;
use steering::{Steering, SteeringSettings};

/// Prompts between two writes to the journal.
const PIECE: usize = 256;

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
    pub prompt: String,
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
    let mut written = Vec::new();
    for piece in prompts.chunks(PIECE) {
        let first = written.len();
        written.extend(subject.once::<Vec<Vec<u32>>>(&format!("{task} from {first}"), || {
            let mut batch = subject.model.batch();
            let mut runs = Vec::new();
            for prompt in piece {
                let run = subject.prompt(&mut batch, prompt)?;
                runs.push(batch.branch(run, edits.iter().cloned())?);
            }
            let mut draws: Vec<_> = (first..first + piece.len()).map(|index| decoding.random(index)).collect();
            let report = |share: f64| {
                subject.progress.proceed((first as f64 + share * piece.len() as f64) / prompts.len() as f64)
            };
            subject.model.generate_with(&batch, &runs, decoding, &mut draws, &report)
        })?);
    }
    Ok(written)
}

#[derive(Args, Serialize, Clone)]
#[command(
    after_help = "With an adapter, steering or a loop, the frozen model's text is shown too, from the same draws.\n\n\
    Example:\n  chainprobe generate --model smollm2-135m --prompt 'The capital of France is' --tokens 20"
)]
pub(crate) struct GenerateSettings {
    /// The text to continue; give it again for each further one
    #[arg(long, allow_hyphen_values = true, required_unless_present = "data", conflicts_with = "data")]
    prompt: Vec<Prompt>,
    /// JSON Lines, JSON, CSV or TSV, with a column `prompt`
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
    prompts: Vec<String>,
    ids: Vec<Vec<u32>>,
    steering: Option<Steering>,
    decoding: Decoding,
}

impl Experiment for GenerateSettings {
    fn prepare(mut self, caller: &Caller) -> Result<Job> {
        let prompts = match &self.data {
            Some(path) => user::prompts(path.as_ref(), &self.table.columns())?,
            None => {
                let given = self.prompt.iter().map(|prompt| prompt.0.clone()).collect();
                user::noted(Rows { file: "--prompt".into(), ..Rows::of(given) })
            }
        };
        let session = Session::measuring(caller, &mut self.measuring)?;
        let checkpoint = &*session.checkpoint;
        let Self { tokens, temperature, .. } = self;
        let ids =
            prompts.try_map(|prompt| checkpoint.tokenizer().to_continue(checkpoint.architecture(), prompt, tokens))?;
        let steering = self.steering.read(&session)?;
        let decoding = Decoding { tokens, temperature, seed: session.seed, stop: checkpoint.end_tokens()? };

        let mut draft = session.draft("generate", &self)?.depends("data", &prompts.values)?;
        if temperature == 0.0 {
            draft = draft.unseeded()?;
        }
        let draft = draft.depends("stop", &decoding.stop)?.noting(prompts.notes);
        let draft = draft.reading(prompts.values.iter().map(String::as_str));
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
        let output = |((prompt, ids), token_ids): ((&String, &Vec<u32>), Vec<u32>)| {
            let ended = token_ids.last().is_some_and(|last| self.decoding.stop.contains(last));
            let text = subject.tokenizer().decode_after(ids, &token_ids[..token_ids.len() - usize::from(ended)]);
            Output { prompt: prompt.clone(), text, token_ids, ended }
        };
        let written = write(subject, task, &self.ids, edits, &self.decoding)?;
        Ok(self.prompts.iter().zip(&self.ids).zip(written).map(output).collect())
    }
}
