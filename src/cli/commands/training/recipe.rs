//! The flags that `train` and `sweep` share, and what they come to: the examples, the final test and the plain text.

use std::collections::HashSet;
use std::path::Path;

use clap::Args;
use serde::Serialize;

use crate::Result;
use crate::checkpoint::{Checkpoint, Prompting};
use crate::cli::commands::measure::{ADAPTED_COUNT, ADAPTED_DEPTHS};
use crate::cli::flags::{Common, ProgramFlags};
use crate::cli::job::Job;
use crate::cli::session::Session;
use crate::cli::supply::{Supply, read_programs, select};
use crate::cli::values::{List, count, not_negative, positive};
use crate::error::require;
use crate::experiments::held_out::{self, Source, Test};
use crate::experiments::passages::{self, HELD_OUT};
use crate::experiments::{Question, train};
use crate::tasks::table::{Columns, Rows};
use crate::tasks::user::Passages;
use crate::tasks::{Order, Program, Programs};

/// The flags of both commands. The defaults are the paper's.
#[derive(Args, Serialize, Clone)]
pub(super) struct Recipe {
    /// The adapter's rank [default: 8]
    #[arg(long)]
    pub rank: Option<usize>,
    /// Steps of AdamW
    #[arg(long, default_value_t = 1200, value_parser = count::<1, 1_000_000>)]
    pub steps: usize,
    /// Programs in a step
    #[arg(long, default_value_t = 16, value_parser = count::<1, 4096>)]
    pub batch: usize,
    /// The learning rate
    #[arg(long, default_value_t = 1e-3, value_parser = positive, allow_negative_numbers = true)]
    pub lr: f64,
    /// Depths in training are uniform from 1 to this
    #[arg(long, default_value_t = 20, value_parser = count::<1, 1_000_000>)]
    pub max_depth: usize,
    /// The weight of the KL penalty on plain text; 0 turns it off
    #[arg(long, default_value_t = 1.0, value_parser = not_negative, allow_negative_numbers = true)]
    pub kl: f64,
    /// That text, with a passage on each line or in a column `text` [default: passages sampled from the frozen model]
    #[arg(long, value_name = "FILE")]
    pub text: Option<String>,
    /// Passages in a step
    #[arg(long, default_value_t = 8, value_parser = count::<1, 4096>)]
    pub text_batch: usize,
    /// Passages are cut to this many tokens
    #[arg(long, default_value_t = 160, value_parser = count::<2, 1_000_000>)]
    pub text_tokens: usize,
    /// Examples for the final test, in the form of --programs
    #[arg(long, value_name = "FILE")]
    pub test: Option<String>,
    /// The depths of the final test [default: 1,2,3,4,6,8,12,16,20,24, up to the first beyond --max-depth]
    #[arg(long, value_name = "LIST")]
    pub depths: Option<List>,
    #[command(flatten)]
    #[serde(flatten)]
    pub source: ProgramFlags,
    #[command(flatten)]
    #[serde(flatten)]
    pub prompting: Prompting,
    #[command(flatten)]
    #[serde(flatten)]
    pub common: Common,
}

/// What a recipe's flags come to.
pub(super) struct Inputs {
    pub settings: train::Settings,
    /// What is trained on.
    pub supply: Supply,
    pub test: Option<FinalTest>,
    pub text: Option<Text>,
}

pub(super) struct FinalTest {
    pub about: Test,
    pub programs: Vec<Program>,
    notes: Vec<String>,
}

/// The user's passages, in tokens.
pub(super) struct Text {
    pub trained_on: Vec<Vec<u32>>,
    /// Those that training never reaches.
    pub held_out: Vec<Vec<u32>>,
    notes: Vec<String>,
}

impl Recipe {
    /// Checks all that can be checked before the weights are fetched.
    pub fn resolve(&mut self, session: &Session, with_test: bool) -> Result<Inputs> {
        let checkpoint = &*session.checkpoint;
        let Self { steps, batch, lr, max_depth, kl, text_batch, text_tokens, .. } = *self;
        let settings = train::Settings { steps, batch, lr, max_depth, kl, text_batch };
        settings.check()?;
        let [text_columns, columns] = self.source.table.columns().part("text");
        let mut given =
            self.source.programs.as_ref().map(|path| read_programs(path, &columns, checkpoint)).transpose()?;
        let first = given.as_ref().and_then(|given| given.values.first());
        let chains = first.filter(|first| !first.lines.is_empty()).map_or(2, |first| first.candidates.len());
        let drawn = self.source.drawn(checkpoint, self.common.seed, chains, Order::Level)?;
        match &given {
            Some(given) => drop(select(given, checkpoint, None, None)?),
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
                let tested = read_programs(path, &columns, checkpoint)?;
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
        Ok(Inputs { settings, supply: Supply::new(drawn, given), test, text })
    }

    /// The paper's depths, up to the first beyond those of training.
    fn fill_test_design(&mut self, given: Option<&Rows<Program>>) {
        let deepest = given.and_then(|given| given.values.iter().filter_map(|program| program.depth).max());
        let within = ADAPTED_DEPTHS.iter().filter(|&&depth| depth <= deepest.unwrap_or(self.max_depth)).count();
        self.depths.get_or_insert(List(ADAPTED_DEPTHS.into_iter().take(within + 1).collect()));
        self.source.n.get_or_insert(ADAPTED_COUNT);
    }

    /// Fresh programs, passing over any that is trained on.
    fn draw_test(&self, checkpoint: &Checkpoint, drawn: &Programs, given: Option<&Rows<Program>>) -> Result<FinalTest> {
        let (depths, n) = (self.depths.as_ref().map_or(&[][..], |list| &list.0), self.source.n.unwrap_or(0));
        let mut programs = Supply::new(drawn.clone(), None).sample(checkpoint, Some(depths), Some(n))?.values;
        let seen = prompts_of(given);
        if programs.iter().any(|program| seen.contains(program.prompt.trim())) {
            let is_new =
                |program: &Result<Program>| !program.as_ref().is_ok_and(|own| seen.contains(own.prompt.trim()));
            let new = |&depth: &usize| drawn.of_depth(depth).take(n + 2 * seen.len()).filter(is_new).take(n);
            programs = depths.iter().flat_map(new).collect::<Result<_>>()?;
        }
        Ok(FinalTest { about: Test { source: Source::Drawn, rows: None, overlap: 0 }, programs, notes: Vec::new() })
    }

    /// The rows of `--test` whose prompts are not trained on.
    fn test_on_file(
        &self,
        checkpoint: &Checkpoint,
        tested: &Rows<Program>,
        given: Option<&Rows<Program>>,
    ) -> Result<FinalTest> {
        let seen = prompts_of(given);
        let unseen = tested.filter(|program| !seen.contains(program.prompt.trim()));
        require!(
            !unseen.values.is_empty(),
            "every prompt of --test is also in --programs, so none is held out; leave --test out to hold out a part"
        );
        let mut test = self.test_on_rows(checkpoint, &unseen, Source::File)?;
        test.about.overlap = tested.values.len() - unseen.values.len();
        test.notes.extend(unseen.notes);
        Ok(test)
    }

    /// Takes a part out of the given programs.
    fn hold_out(&self, checkpoint: &Checkpoint, given: &mut Rows<Program>) -> Result<FinalTest> {
        let [trained_on, tested] = held_out::split(given);
        *given = trained_on;
        if tested.values.is_empty() {
            let about = Test { source: Source::TooFew, rows: None, overlap: 0 };
            return Ok(FinalTest { about, programs: Vec::new(), notes: Vec::new() });
        }
        self.test_on_rows(checkpoint, &tested, Source::HeldOut)
    }

    /// Those that `--depths` and `--n` pick.
    fn test_on_rows(&self, checkpoint: &Checkpoint, rows: &Rows<Program>, source: Source) -> Result<FinalTest> {
        let is_among =
            |List(depths): &&List| rows.values.iter().filter_map(|row| row.depth).any(|own| depths.contains(&own));
        let depths = self.depths.as_ref().filter(is_among).map(|list| &*list.0);
        let mut notes = Vec::new();
        if self.depths.is_some() && depths.is_none() {
            notes.push("No example of the test has one of --depths, so that flag picks nothing.".into());
        }
        let picked = select(rows, checkpoint, depths, self.source.n)?;
        Ok(FinalTest {
            about: Test { source, rows: Some(picked.numbers()), overlap: 0 },
            programs: picked.values,
            notes,
        })
    }

    fn read_text(&self, checkpoint: &Checkpoint, path: &str, columns: &Columns) -> Result<Text> {
        let needed = if self.kl > 0.0 { self.steps * self.text_batch } else { 0 };
        let text = Passages::read(Path::new(path), columns)?;
        let passages = passages::from_text(checkpoint.tokenizer(), &text, self.text_tokens);
        let mut trained_on = passages.take(needed + HELD_OUT).collect::<Result<Vec<_>>>()?;
        require!(!trained_on.is_empty(), "{path} has no passages; write one on each line");
        let mut held_out = trained_on.split_off(needed.min(trained_on.len()));
        held_out.retain(|passage| passage.len() > 1);
        Ok(Text { trained_on, held_out, notes: text.notes(path, needed + HELD_OUT) })
    }
}

fn prompts_of(programs: Option<&Rows<Program>>) -> HashSet<&str> {
    programs.into_iter().flat_map(|rows| &rows.values).map(|program| program.prompt.trim()).collect()
}

impl Inputs {
    /// The programs of the final test.
    pub fn tested(&self) -> &[Program] {
        self.test.as_ref().map_or(&[], |test| &test.programs)
    }

    pub fn digested<'a>(&self, job: Job<'a, Session>) -> Result<Job<'a, Session>> {
        let text = self.text.as_ref().map(|text| [&text.trained_on, &text.held_out]);
        let given = self.supply.given.iter().flat_map(|given| &given.values);
        let job = job.using(&self.supply)?.depends("text", &text)?.reading(given.map(|program| &program.prompt));
        let job = job.noting(self.text.iter().flat_map(|text| text.notes.clone()));
        match self.test.as_ref().filter(|test| test.about.source != Source::Drawn) {
            Some(test) => job.noting(test.notes.clone()).depends("test", &(&test.about, &test.programs)),
            None => Ok(job),
        }
    }
}
