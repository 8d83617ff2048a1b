//! The settings that `train` and `sweep` share, and what they come to: the examples, the final test and the plain text.

use clap::Args;
use serde::Serialize;

use super::Settings;
use super::final_test::FinalTest;
use super::held_out::Source;
use crate::Result;
use crate::checkpoint::{Architecture, Checkpoint};
use crate::engine::{Adapter, AdapterKind};
use crate::error::require;
use crate::experiments::Question;
use crate::experiments::answer::Quiz;
use crate::experiments::passages::{self, HELD_OUT};
use crate::experiments::reach::ADAPTED;
use crate::experiments::setup::names::{TableFile, TextFile};
use crate::experiments::setup::values::{Band, List, count, not_negative, positive};
use crate::experiments::setup::{
    Common, Draft, Flags, LoopSettings, ProgramSettings, PromptSettings, Sample, Session, Supply, read_programs,
    select, with_default,
};
use crate::random::Random;
use crate::tasks::passages::Passages;
use crate::tasks::questions::Asking;
use crate::tasks::table::{Columns, Rows};
use crate::tasks::{Program, questions};

// The defaults are the paper's.
#[derive(Args, Serialize, Clone)]
#[command(mut_arg("loop", |band| band.help("Train the adapter of a loop: it acts each time that these blocks run again, such as 14:24")))]
#[command(mut_arg("loops", |count| count.help("A loop's re-entries are uniform from 1 to this, and it is tested on this many. Without --loop, the loop is over every block. For Ouro and the lab's looped models, the passes [default: 2, or the model's own]")))]
pub(crate) struct Recipe {
    /// What the adapter changes
    #[arg(long, default_value = "stream")]
    pub kind: AdapterKind,
    #[arg(long, help = with_default("The adapter's rank", Self::RANK))]
    pub rank: Option<usize>,
    /// Steps of AdamW
    #[arg(long, default_value_t = Settings::default().steps, value_parser = count::<1, 1_000_000>)]
    pub steps: usize,
    /// Programs in a step
    #[arg(long, default_value_t = Settings::default().batch, value_parser = count::<1, 4096>)]
    pub batch: usize,
    /// The learning rate; with --kind lora its default is 0.0003
    #[arg(default_value_if("kind", "lora", "0.0003"))]
    #[arg(long, default_value_t = Settings::default().lr, value_parser = positive, allow_negative_numbers = true)]
    pub lr: f64,
    /// Depths in training are uniform from 1 to this; with --task facts its default is 5
    #[arg(default_value_if("task", "facts", "5"))]
    #[arg(long, default_value_t = Settings::default().max_depth, value_parser = count::<1, 1_000_000>)]
    pub max_depth: usize,
    /// The weight of the KL penalty on plain text; 0 turns it off
    #[arg(long, default_value_t = Settings::default().kl, value_parser = not_negative, allow_negative_numbers = true)]
    pub kl: f64,
    /// That text, with a passage on each line or in a column `text` [default: passages sampled from the frozen model]
    #[arg(long, value_name = "FILE")]
    pub text: Option<TextFile>,
    /// Passages in a step
    #[arg(long, default_value_t = Settings::default().text_batch, value_parser = count::<1, 4096>)]
    pub text_batch: usize,
    /// Passages are cut to this many tokens
    #[arg(long, default_value_t = 160, value_parser = count::<2, 1_000_000>)]
    pub text_tokens: usize,
    /// Go through --programs and --text in their files' order, and do not shuffle them by --seed
    #[arg(long)]
    pub in_order: bool,
    /// Examples for the final test, in the form of --programs
    #[arg(long, value_name = "FILE")]
    pub test: Option<TableFile>,
    #[arg(long, value_name = "LIST")]
    #[arg(help = with_default("The depths of the final test", format!("{}, up to the first beyond --max-depth", ADAPTED.depths())))]
    pub depths: Option<List>,
    #[command(flatten)]
    #[serde(flatten)]
    pub source: ProgramSettings,
    #[command(flatten)]
    #[serde(flatten)]
    pub looping: LoopSettings,
    #[command(flatten)]
    #[serde(flatten)]
    pub prompting: PromptSettings,
    #[command(flatten)]
    #[serde(flatten)]
    pub common: Common,
}

/// What a recipe comes to.
pub(crate) struct Inputs {
    pub(super) settings: Settings,
    /// What is trained on.
    pub(super) supply: Supply,
    pub(super) test: Option<FinalTest>,
    pub(super) text: Option<Text>,
    /// If the test is of questions whose answers are written out.
    pub(super) quiz: Option<Quiz>,
}

/// The user's passages, in tokens.
pub(super) struct Text {
    pub trained_on: Vec<Vec<u32>>,
    /// Those that training never reaches.
    pub held_out: Vec<Vec<u32>>,
    notes: Vec<String>,
}

impl Recipe {
    pub const RANK: usize = 8;

    /// The settings that say how an adapter is trained: not on which model, seed or files, nor how it is tested.
    pub fn method() -> Vec<String> {
        let of_model = Flags::of::<Common>();
        let of_files_and_test = ["programs", "text", "columns", "test", "depths", "n"];
        let flags = Flags::of::<Self>();
        flags
            .names()
            .filter(|name| !of_model.has(name) && !of_files_and_test.contains(name))
            .map(String::from)
            .collect()
    }

    /// Fills in the rank and the loop, from the adapter that training starts from if there is one.
    pub fn settle_adapter(&mut self, shape: &Architecture, init: Option<&Adapter>) -> Result<()> {
        if self.kind == AdapterKind::Vector {
            require!(self.rank.is_none(), "an adapter of --kind vector has no --rank");
        } else {
            self.rank.get_or_insert(init.map_or(Self::RANK, Adapter::rank));
        }
        let looping = &mut self.looping;
        looping.r#loop = looping.r#loop.take().or(init.and_then(Adapter::band).map(Band));
        if !shape.runs_in_passes() && (looping.r#loop.is_some() || looping.loops.is_some()) {
            let loops = *looping.loops.get_or_insert(Settings::default().loops);
            looping.r#loop = shape.looped(looping.band(), loops)?.band().map(Band);
        }
        let Some(init) = init else { return Ok(()) };
        require!(init.kind() == self.kind, "the --init adapter is of another kind; give --kind {}", init.kind());
        let rank = self.rank.unwrap_or(0);
        require!(init.rank() == rank, "--rank {rank} is not the rank of the --init adapter");
        require!(init.band() == self.looping.band(), "the --init adapter is not that of this loop");
        Ok(())
    }

    /// The model's shape in the final test.
    pub fn tested_shape(&self, shape: &Architecture) -> Result<Architecture> {
        match (self.looping.band(), self.looping.loops) {
            (Some(band), Some(loops)) => shape.looped(Some(band), loops),
            _ => Ok(shape.clone()),
        }
    }

    /// An adapter that changes nothing yet.
    pub fn new_adapter(&self, shape: &Architecture, layer: usize) -> Result<Adapter> {
        let adapter = Adapter::of_kind(self.kind, shape, layer, self.rank.unwrap_or(0), self.common.seed)?;
        self.looping.band().map_or(Ok(adapter.clone()), |band| adapter.for_loop(band))
    }

    /// Checks all that can be checked before the weights are fetched.
    pub fn resolve(&mut self, session: &Session, with_test: bool) -> Result<Inputs> {
        let checkpoint = &*session.checkpoint;
        let Self { steps, batch, lr, max_depth, kl, text_batch, text_tokens, .. } = *self;
        let loops = self.looping.loops.unwrap_or(Settings::default().loops);
        let settings = Settings { steps, batch, lr, max_depth, kl, text_batch, loops };
        settings.check()?;
        let [text_columns, columns] = self.source.table.columns().part("text");
        let mut given =
            self.source.programs.as_ref().map(|path| read_examples(path, &columns, checkpoint)).transpose()?;
        let first = given.as_ref().and_then(|given| given.values.first());
        let chains =
            first.filter(|first| !first.lines.is_empty()).map_or(ADAPTED.chains, |first| first.candidates.len());
        let drawn = self.source.drawn(checkpoint, self.common.seed, &Sample { chains, ..ADAPTED })?;
        match &given {
            Some(given) => check_examples(given, checkpoint)?,
            None => {
                let longest = drawn.longest_for_training(max_depth);
                for program in longest.map_err(|e| e.at(format_args!("--max-depth {max_depth}")))? {
                    Question::of(checkpoint.tokenizer(), checkpoint.architecture(), &program)?;
                }
            }
        }

        let is_own_task = |given: &Rows<Program>| !given.values.iter().all(|program| drawn.could_draw(program));
        let test = match (&self.test, &mut given) {
            (Some(path), given) => {
                let mut tested = read_examples(path, &columns, checkpoint)?;
                frame_alike(given.iter_mut().chain([&mut tested]).collect());
                Some(self.test_on_file(checkpoint, &tested, given.as_ref())?)
            }
            (None, Some(given)) if is_own_task(given) => {
                with_test.then(|| self.hold_out(checkpoint, given)).transpose()?
            }
            (None, given) => {
                self.fill_test_design(given.as_ref());
                let test = with_test.then(|| self.draw_test(checkpoint, &drawn, given.as_ref()));
                test.transpose().map_err(|e| e.at("the final test (see --depths)"))?
            }
        };

        let context = checkpoint.architecture().context;
        require!(
            text_tokens <= context || (kl == 0.0 && !with_test),
            "--text-tokens {text_tokens} is beyond the model's context of {context}"
        );
        let text = self.text.as_ref().map(|path| self.read_text(checkpoint, path, &text_columns)).transpose()?;

        let on_questions = test.as_ref().filter(|test| are_questions(&test.programs));
        let quiz = on_questions.map(|test| Quiz::new(checkpoint, &Rows::of(test.programs.clone()), None, None));
        let quiz = quiz.transpose().map_err(|e| e.at("the final test"))?;
        // Files are often sorted, by their answers or their depth, and a training may end before a file does.
        if let Some(given) = given.as_mut().filter(|_| !self.in_order) {
            let random = || Random::new(self.common.seed, "order of questions", &[]);
            random().shuffle(&mut given.values);
            random().shuffle(&mut given.places);
        }
        Ok(Inputs { settings, supply: Supply::new(drawn, given), test, text, quiz })
    }

    fn read_text(&self, checkpoint: &Checkpoint, path: &str, columns: &Columns) -> Result<Text> {
        let needed = if self.kl > 0.0 { self.steps * self.text_batch } else { 0 };
        let text = Passages::read(path.as_ref(), columns)?;
        let all: Vec<&str> = text.iter().collect();
        require!(!all.is_empty(), "{path} has no passages; write one on each line");
        let mut places: Vec<usize> = (0..all.len()).collect();
        if !self.in_order {
            Random::new(self.common.seed, "order of passages", &[]).shuffle(&mut places);
        }
        places.truncate(needed + HELD_OUT);
        let cut = |&place: &usize| passages::cut(checkpoint.tokenizer(), all[place], self.text_tokens);
        let mut trained_on = places.iter().map(cut).collect::<Result<Vec<_>>>()?;
        let mut held_out = trained_on.split_off(needed.min(trained_on.len()));
        held_out.retain(|passage| passage.len() > 1);
        Ok(Text { trained_on, held_out, notes: text.notes(path, &places) })
    }
}

/// Programs, or if the file has `question` in place of `prompt`, questions.
fn read_examples(path: &str, columns: &Columns, checkpoint: &Checkpoint) -> Result<Rows<Program>> {
    let asking = Asking::of(path.as_ref(), columns);
    if asking == Asking::Questions {
        return questions::read(path.as_ref(), columns, asking);
    }
    require!(
        asking != Asking::Either,
        "{path} has a `question`, and a column that could be the prompt. Give --columns question=question to train on the \
         questions, or --columns prompt=NAME to train on that column"
    );
    read_programs(path, columns, checkpoint)
}

/// An error names each that does not fit the model.
fn check_examples(examples: &Rows<Program>, checkpoint: &Checkpoint) -> Result<()> {
    if !are_questions(&examples.values) {
        return select(examples, checkpoint, None, None).map(drop);
    }
    let check = |example: &Program| {
        let Some((prompt, answer)) = example.training_case(checkpoint.tokenizer()) else { return Ok(()) };
        checkpoint.tokenizer().tokenize(checkpoint.architecture(), &prompt, &[answer]).map(drop)
    };
    examples.try_map(check).map(drop)
}

/// If any example is a conversation, all become conversations, so that the test is in the training's form.
fn frame_alike(mut files: Vec<&mut Rows<Program>>) {
    if files.iter().flat_map(|rows| &rows.values).any(|example| !example.conversation.is_empty()) {
        for example in files.iter_mut().flat_map(|rows| &mut rows.values) {
            example.conversation = example.asked().into_conversation().conversation;
        }
    }
}

fn are_questions(examples: &[Program]) -> bool {
    examples.iter().any(|example| example.open.is_some())
}

impl Inputs {
    /// The programs of the final test.
    pub fn tested(&self) -> &[Program] {
        self.test.as_ref().map_or(&[], |test| &test.programs)
    }

    /// The final test's programs that come from the user's files.
    fn own_test(&self) -> impl Iterator<Item = &Program> {
        self.test.iter().filter(|test| test.about.source != Source::Drawn).flat_map(|test| &test.programs)
    }

    pub fn is_tested_on_questions(&self) -> bool {
        self.quiz.is_some()
    }

    /// Whether the KL penalty or the test of perplexity takes passages that are sampled from the model.
    fn samples_passages(&self) -> bool {
        let for_penalty = self.settings.kl > 0.0 && self.text.is_none();
        let for_test = self.test.is_some() && self.text.as_ref().is_none_or(|text| text.held_out.is_empty());
        for_penalty || for_test
    }

    pub fn add_to(&self, draft: Draft<Session>) -> Result<Draft<Session>> {
        let draft = if self.samples_passages() { draft.sampling()? } else { draft };
        let text = self.text.as_ref().map(|text| [&text.trained_on, &text.held_out]);
        let given = self.supply.given.iter().flat_map(|given| &given.values);
        let own: Vec<_> = given.chain(self.own_test()).map(Program::asked).collect();
        let draft = draft.using(&self.supply)?.depends("text", &text)?.reading(&own)?;
        let draft = if self.text.is_some() { draft.corrected_by(2)? } else { draft };
        let of_end_tokens = draft.host.checkpoint.end_tokens_note().filter(|_| self.quiz.is_some());
        let draft = draft.noting(of_end_tokens);
        let draft = draft.noting(self.text.iter().flat_map(|text| text.notes.clone()));
        match self.test.as_ref().filter(|test| test.about.source != Source::Drawn) {
            Some(test) => draft.noting(test.notes.clone()).depends("test", &(&test.about, &test.programs)),
            None => Ok(draft),
        }
    }
}
