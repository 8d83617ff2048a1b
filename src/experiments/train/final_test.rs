//! The programs that a trained adapter is tested on. None of them is trained on.

use std::collections::HashSet;

use super::Settings;
use super::held_out::{self, Source, Test};
use crate::Result;
use crate::checkpoint::Checkpoint;
use crate::error::{Message, message, require, setting};
use crate::experiments::reach::ADAPTED;
use crate::experiments::setup::{ProgramSource, select};
use crate::settings::List;
use crate::tasks::table::Rows;
use crate::tasks::{Program, Programs, TaskKind};

/// The most hops in the default test on facts.
const MOST_HOPS: usize = 12;

pub(super) struct FinalTest {
    pub about: Test,
    pub programs: Vec<Program>,
    pub notes: Vec<Message>,
}

impl Settings {
    /// The default depths of the final test: the paper's, up to the first beyond `deepest`.
    pub(super) fn usual_test_depths(&self, deepest: usize) -> List {
        if self.source.task == TaskKind::Facts {
            return List((1..=deepest.saturating_add(1)).take(MOST_HOPS).collect());
        }
        let within = ADAPTED.depths.iter().filter(|&&depth| depth <= deepest).count();
        List(ADAPTED.depths.iter().copied().take(within + 1).collect())
    }

    pub(super) fn fill_test_design(&mut self, given: Option<&Rows<Program>>) {
        let deepest = given.and_then(|given| given.values.iter().filter_map(|program| program.depth).max());
        let usual = self.usual_test_depths(deepest.unwrap_or(self.deepest()));
        self.depths.get_or_insert(usual);
        self.source.n.get_or_insert(ADAPTED.n);
    }

    /// A test on freshly drawn programs, skipping any that is trained on.
    pub(super) fn draw_test(
        &self,
        checkpoint: &Checkpoint,
        drawn: &Programs,
        given: Option<&Rows<Program>>,
    ) -> Result<FinalTest> {
        let depths = self.depths.as_ref().map_or(&[][..], |list| &list.0);
        let n = self.source.n.unwrap_or(0);
        let mut programs = ProgramSource::new(drawn.clone(), None).sample(checkpoint, Some(depths), Some(n))?.values;
        let seen = prompts_of(given);
        if programs.iter().any(|program| seen.contains(&program.asked().key())) {
            let is_new =
                |program: &Result<Program>| !program.as_ref().is_ok_and(|own| seen.contains(&own.asked().key()));
            let new = |&depth: &usize| drawn.of_depth(depth).take(n + 2 * seen.len()).filter(is_new).take(n);
            programs = depths.iter().flat_map(new).collect::<Result<_>>()?;
        }
        Ok(FinalTest { about: Test { source: Source::Drawn, rows: None, overlap: 0 }, programs, notes: Vec::new() })
    }

    /// A test on the rows of `--test` whose prompts are not trained on.
    pub(super) fn test_on_file(
        &self,
        checkpoint: &Checkpoint,
        tested: &Rows<Program>,
        given: Option<&Rows<Program>>,
    ) -> Result<FinalTest> {
        let seen = prompts_of(given);
        let unseen = tested.filter(|program| !seen.contains(&program.asked().key()));
        require!(
            !unseen.values.is_empty(),
            "every prompt of {} is also in {}, so none is held out; leave {} out to hold out a part",
            setting("test"),
            setting("programs"),
            setting("test")
        );
        let mut test = self.test_on_rows(checkpoint, &unseen, Source::File)?;
        test.about.overlap = tested.values.len() - unseen.values.len();
        test.notes.extend(unseen.notes);
        Ok(test)
    }

    /// A test on a part of the given programs, which is removed from `given`.
    pub(super) fn hold_out(&self, checkpoint: &Checkpoint, given: &mut Rows<Program>) -> Result<FinalTest> {
        let [trained_on, tested] = held_out::split(given);
        *given = trained_on;
        if tested.values.is_empty() {
            let about = Test { source: Source::TooFew, rows: None, overlap: 0 };
            return Ok(FinalTest { about, programs: Vec::new(), notes: Vec::new() });
        }
        let tested = held_out::sample(&tested, self.source.n.unwrap_or(usize::MAX));
        let mut test = self.test_on_rows(checkpoint, &tested, Source::HeldOut)?;
        if tested.values.iter().any(|program| program.open.is_some()) {
            test.notes.push(
                message!("Held-out questions may share passages or single hops with those trained on, as MuSiQue's do. For a clean \
                 test, give {}.", setting("test")),
            );
        }
        Ok(test)
    }

    /// A test on the rows that `--depths` and `--n` pick.
    fn test_on_rows(&self, checkpoint: &Checkpoint, rows: &Rows<Program>, source: Source) -> Result<FinalTest> {
        let is_among =
            |List(depths): &&List| rows.values.iter().filter_map(|row| row.depth).any(|own| depths.contains(&own));
        let depths = self.depths.as_ref().filter(is_among).map(|list| &*list.0);
        let mut notes = Vec::new();
        if self.depths.is_some() && depths.is_none() {
            notes
                .push(message!("No example of the test has one of {}, so that flag picks nothing.", setting("depths")));
        }
        let picked = select(rows, checkpoint, depths, self.source.n)?;
        Ok(FinalTest {
            about: Test { source, rows: Some(picked.numbers()), overlap: 0 },
            programs: picked.values,
            notes,
        })
    }
}

fn prompts_of(programs: Option<&Rows<Program>>) -> HashSet<String> {
    programs.into_iter().flat_map(|rows| &rows.values).map(|program| program.asked().key()).collect()
}
