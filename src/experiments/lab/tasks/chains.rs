//! Reference chains, as a model can learn them from scratch.
//!
//! One answer for a whole program is too weak a signal. So a training sample also asks for every name in it, with the
//! answer right after the name. That costs one token, and needs no attention to carry the name to the query's end.

use super::{Sample, Stage};
use crate::Result;
use crate::checkpoint::Tokenizer;
use crate::engine::Example;
use crate::random::Random;
use crate::tasks::{Format, Programs, ROOTS, spaced};

/// All the words that programs are made of.
pub(super) fn text() -> String {
    let letters: String = ('A'..='Z').chain('a'..='z').flat_map(|letter| [letter, ' ']).collect();
    format!("{} {letters} {ROOTS}", Format::default().wording())
}

/// The curriculum. Lookup is learnt at depth 1, with few words and 2 to 4 chains, and then transfers to all words.
pub(super) fn stages(depth: usize) -> Vec<Stage> {
    let narrow = [6, 16, ROOTS.lines().count()].map(|words| Stage { words: Some(words), ..Stage::of(1) });
    narrow.into_iter().chain((2..=depth).map(Stage::of)).collect()
}

pub(super) fn draw(
    programs: &Programs,
    tokenizer: &Tokenizer,
    stage: Stage,
    is_test: bool,
    random: &mut Random,
) -> Result<Sample> {
    let program = match stage.words {
        Some(words) => programs.narrowed(words, 2 + random.below(3)).with_letters(stage.length, random)?,
        None => programs.with_letters(stage.length, random)?,
    };
    let ids = tokenizer.ids(&program.prompt)?;
    let word = |word: &str| tokenizer.ids(&spaced(word));
    let asked = word(program.query.as_deref().unwrap_or_default())?;
    let opening = &ids[..ids.iter().rposition(|id| asked.contains(id)).unwrap_or(0)];
    let mut examples = vec![Example { prompt: ids.clone(), answer: word(&program.answer)? }];
    for line in program.lines.iter().filter(|_| !is_test) {
        let prompt = [opening, &word(&line.name)?].concat();
        examples.push(Example { prompt, answer: word(&program.candidates[line.chain])? });
    }
    Ok(Sample { examples, unscored: 0 })
}

#[cfg(test)]
mod tests {
    use crate::experiments::lab::tasks::{Kind, Task};

    #[test]
    fn every_question_of_every_stage_has_the_answer_that_running_the_program_gives() {
        let task = Task::new(Kind::Chains, Some(4), None, None, 0).unwrap();
        for stage in task.curriculum().stages {
            let mut names = std::collections::HashSet::new();
            for sample in task.trainings(stage, 0..40).unwrap() {
                for example in &sample.examples {
                    let text = task.vocabulary.text(&example.prompt);
                    let (code, query) = text.split_once("print ( ").unwrap();
                    let lines: Vec<_> = code.lines().filter_map(|line| line.trim().split_once(" = ")).collect();
                    let value = |name: &&str| lines.iter().find(|line| line.0 == *name).map(|line| line.1);
                    let root = std::iter::successors(query.split(' ').next(), value).last();
                    assert_eq!(root, Some(&*task.vocabulary.text(&example.answer)), "{text}");
                    assert_eq!(sample.examples.len(), lines.len() + 1);
                    names.extend(lines.iter().map(|line| line.0.to_owned()));
                }
            }
            assert!(names.len() <= stage.words.unwrap_or(52));
        }
    }
}
