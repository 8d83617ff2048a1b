//! From a training's settings to its inputs: the examples, the final test and the plain text.

use super::Settings;
use super::final_test::FinalTest;
use super::held_out::Source;
use super::settings::RANK;
use crate::Result;
use crate::checkpoint::{Architecture, Checkpoint};
use crate::engine::{Adapter, AdapterKind};
use crate::error::{Message, require, set_to, setting};
use crate::experiments::answer::Quiz;
use crate::experiments::passages::{self, HELD_OUT};
use crate::experiments::reach::ADAPTED;
use crate::experiments::scoring::question_of;
use crate::experiments::setup::{JobBuilder, ProgramSource, Sample, Session, read_programs, select};
use crate::random::Random;
use crate::settings::Band;
use crate::tasks::passages::Passages;
use crate::tasks::questions::Asking;
use crate::tasks::table::{Columns, Rows};
use crate::tasks::{Program, questions};

/// All that a training reads.
pub(crate) struct Inputs {
    has_penalty: bool,
    /// What is trained on.
    pub(super) supply: ProgramSource,
    pub(super) test: Option<FinalTest>,
    pub(super) text: Option<Text>,
    /// The final test as a quiz, if it is of questions whose answers are written out.
    pub(super) quiz: Option<Quiz>,
}

/// The user's passages, in tokens.
pub(super) struct Text {
    pub trained_on: Vec<Vec<u32>>,
    /// The passages that training never reaches, for measuring perplexity.
    pub held_out: Vec<Vec<u32>>,
    notes: Vec<Message>,
}

impl Settings {
    /// Fills in the rank and the loop, from the adapter that training starts from if there is one.
    pub(crate) fn settle_adapter(&mut self, shape: &Architecture, init: Option<&Adapter>) -> Result<()> {
        if self.kind == AdapterKind::Vector {
            require!(self.rank.is_none(), "an adapter of {} has no {}", set_to("kind", "vector"), setting("rank"));
        } else {
            self.rank.get_or_insert(init.map_or(RANK, Adapter::rank));
        }
        let reentries = self.reentries();
        let looping = &mut self.looping;
        looping.r#loop = looping.r#loop.take().or(init.and_then(Adapter::band).map(Band));
        if !shape.runs_in_passes() && (looping.r#loop.is_some() || looping.loops.is_some()) {
            let loops = *looping.loops.get_or_insert(reentries);
            looping.r#loop = shape.looped(looping.band(), loops)?.band().map(Band);
        }
        let Some(init) = init else { return Ok(()) };
        require!(
            init.kind() == self.kind,
            "the {} adapter is of another kind; give {}",
            setting("init"),
            set_to("kind", init.kind())
        );
        let rank = self.rank.unwrap_or(0);
        require!(init.rank() == rank, "{} is not the rank of the {} adapter", set_to("rank", rank), setting("init"));
        require!(init.band() == self.looping.band(), "the {} adapter is not that of this loop", setting("init"));
        Ok(())
    }

    /// The model's shape in the final test.
    pub(crate) fn tested_shape(&self, shape: &Architecture) -> Result<Architecture> {
        match (self.looping.band(), self.looping.loops) {
            (Some(band), Some(loops)) => shape.looped(Some(band), loops),
            _ => Ok(shape.clone()),
        }
    }

    /// An adapter that changes nothing yet.
    pub(crate) fn new_adapter(&self, shape: &Architecture, layer: usize) -> Result<Adapter> {
        let adapter = Adapter::of_kind(self.kind, shape, layer, self.rank.unwrap_or(0), self.common.seed)?;
        self.looping.band().map_or(Ok(adapter.clone()), |band| adapter.for_loop(band))
    }

    /// Reads the training's inputs, and checks all that can be checked before the weights are fetched.
    pub(crate) fn resolve(&mut self, session: &Session) -> Result<Inputs> {
        let checkpoint = &*session.checkpoint;
        let Self { kl, text_tokens, .. } = *self;
        let with_test = !self.no_eval;
        let max_depth = *self.max_depth.insert(self.deepest());
        self.lr = Some(self.learning_rate());
        require!(self.reentries() > 0, "{} must be at least 1 in training", setting("loops"));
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
                for program in longest.map_err(|e| e.at(set_to("max_depth", max_depth)))? {
                    question_of(checkpoint.tokenizer(), checkpoint.architecture(), &program)?;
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
                test.transpose().map_err(|e| e.at(format_args!("the final test (see {})", setting("depths"))))?
            }
        };

        let context = checkpoint.architecture().context;
        require!(
            text_tokens <= context || (kl == 0.0 && !with_test),
            "{} is beyond the model's context of {context}",
            set_to("text_tokens", text_tokens)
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
        Ok(Inputs { has_penalty: kl > 0.0, supply: ProgramSource::new(drawn, given), test, text, quiz })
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

/// Reads a file's programs, or its questions if it has `question` in place of `prompt`.
fn read_examples(path: &str, columns: &Columns, checkpoint: &Checkpoint) -> Result<Rows<Program>> {
    let asking = Asking::of(path.as_ref(), columns);
    if asking == Asking::Questions {
        return questions::read(path.as_ref(), columns, asking);
    }
    require!(
        asking != Asking::Either,
        "{path} has a `question`, and a column that could be the prompt. Give {} to train on the \
         questions, or {} to train on that column",
        set_to("columns", "question=question"),
        set_to("columns", "prompt=NAME")
    );
    read_programs(path, columns, checkpoint)
}

/// Checks that the examples fit the model. An error names each one that does not.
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
        let for_penalty = self.has_penalty && self.text.is_none();
        let for_test = self.test.is_some() && self.text.as_ref().is_none_or(|text| text.held_out.is_empty());
        for_penalty || for_test
    }

    pub fn add_to(&self, job: JobBuilder<Session>) -> Result<JobBuilder<Session>> {
        let job = if self.samples_passages() { job.sampling()? } else { job };
        let text = self.text.as_ref().map(|text| [&text.trained_on, &text.held_out]);
        let given = self.supply.given.iter().flat_map(|given| &given.values);
        let own: Vec<_> = given.chain(self.own_test()).map(Program::asked).collect();
        let job = job.using(&self.supply)?.depends("text", &text)?.reading(&own)?;
        let job = if self.text.is_some() { job.corrected_by(2)? } else { job };
        let of_end_tokens = job.model.checkpoint.end_tokens_note().filter(|_| self.quiz.is_some());
        let job = job.noting(of_end_tokens);
        let job = job.noting(self.text.iter().flat_map(|text| text.notes.clone()));
        match self.test.as_ref().filter(|test| test.about.source != Source::Drawn) {
            Some(test) => job.noting(test.notes.clone()).depends("test", &(&test.about, &test.programs)),
            None => Ok(job),
        }
    }
}
