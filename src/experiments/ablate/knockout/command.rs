//! From the settings of `ablate` to a job that cuts attention between spans.

use std::ops::Range;

use super::{Case, Edges, Outcome, run};
use crate::checkpoint::Answer;
use crate::engine::CutMode;
use crate::error::{input, require, setting};
use crate::experiments::ablate::{Settings, bands};
use crate::experiments::prelude::*;
use crate::experiments::scoring::question_of;
use crate::experiments::setup::{pick, read_programs};
use crate::experiments::spelling;
use crate::settings::Band;
use crate::tasks::positions::Within;
use crate::tasks::table::Rows;
use crate::tasks::{Program, SpanList, WrittenPair, user};

/// A pair's clean prompt, with its answer and foil as the candidates.
pub(in crate::experiments::ablate) fn clean_side(pair: &WrittenPair) -> Result<Program> {
    let ([Answer::Text(answer)], [Answer::Text(foil)]) = (&pair.answers[..], &pair.foils[..]) else {
        return Err(input!("here a pair needs one answer and one foil, as text"));
    };
    let mut program = Program::new(&pair.clean.text, answer, &[answer, foil]);
    program.conversation = pair.clean.conversation.clone();
    Ok(program)
}

pub(in crate::experiments::ablate) fn prepare(
    mut settings: Settings,
    from: SpanList,
    to: SpanList,
    caller: &Caller,
) -> Result<Job> {
    let session = Session::patching(caller, &mut settings.measuring)?;
    let (checkpoint, seed) = (&*session.checkpoint, session.seed);
    let (tokenizer, shape) = (checkpoint.tokenizer(), checkpoint.architecture());
    let columns = settings.source.table.columns().with_spans([from.columns(), to.columns()].concat());
    let (programs, corrupt): (Rows<Program>, Vec<Vec<u32>>) = match (&settings.pairs, &settings.source.programs) {
        (Some(path), _) => {
            let pairs = user::pairs(path.as_ref(), &columns)?;
            let corrupt = pairs.try_map(|pair| Ok(tokenizer.tokenize(shape, &pair.corrupt, &pair.answers)?.ids))?;
            (pairs.try_map(clean_side)?, corrupt.values)
        }
        (None, Some(path)) => {
            let all = read_programs(path, &columns, checkpoint)?;
            (pick(&all, settings.depths.as_ref().map(|list| &*list.0), settings.source.n)?, Vec::new())
        }
        (None, None) => {
            return Err(input!(
                "{} needs prompts of your own, as {} or {}",
                setting("from"),
                setting("programs"),
                setting("pairs")
            ));
        }
    };
    require!(settings.pairs.is_none() || settings.source.n.is_none(), "{} is not for pairs", setting("n"));
    let case = |(place, program): (crate::tasks::table::Place, &Program)| {
        let (question, prompt) = (question_of(tokenizer, shape, program)?, program.asked());
        let other = corrupt.get(place.row).map(Vec::as_slice);
        let within = Within { other, ..Within::new(tokenizer, &prompt, &question.ids, programs.texts_at(place)) };
        let edges = Edges::between(place.row, &from.positions(&within)?, &to.positions(&within)?, seed)?;
        Ok(Case { program: program.clone(), question, edges })
    };
    let cases = Rows::gather(&programs.file, programs.iter().map(|own| (own.0, case(own))))?.values;
    settings.layers.get_or_insert(Band(0..shape.layers));
    let bands: Vec<Range<usize>> = bands(&settings, shape)?;
    let mode = if settings.no_renormalize { CutMode::Drop } else { CutMode::Renormalize };

    let file = if settings.pairs.is_some() { "pairs" } else { "programs" };
    let job = session.job(&settings)?.depends(file, &(&programs.values, &corrupt))?.with_spans(&programs)?;
    let prompts: Vec<_> = programs.values.iter().map(Program::asked).collect();
    job.noting(programs.notes.clone()).reading(&prompts)?.on_subject(move |subject| {
        let answer = |program: &Program| (program.asked(), program.answers()[program.queried_chain()].clone());
        let other_spelling = spelling::check(subject, &programs.values.iter().map(answer).collect::<Vec<_>>())?;
        let conditions = run(subject, &cases, &bands, mode, seed)?;
        let edges = cases.into_iter().map(|case| case.edges).collect();
        Product::of(&Outcome { from: from.to_string(), to: to.to_string(), conditions, edges })?
            .with_field("other_spelling", other_spelling)
    })
}
