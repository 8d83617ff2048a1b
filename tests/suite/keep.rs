//! Which rule `--keep auto` picks, against a plain count of the pairs that a model solves.

use std::collections::BTreeSet;

use chainprobe::engine::Model;
use chainprobe::experiments::{Keep, Subject, cutoff, trace};
use chainprobe::tasks::{Design, Pair, Programs};

use crate::common::*;

/// With two chains, the answer and the foil are the only roots.
fn is_solved(model: &Model, pair: &Pair) -> bool {
    let margin = |prompt: &str| {
        let tokenizer = model.tokenizer();
        let tokens = [&pair.answer, &pair.foil].map(|word| tokenizer.answer_ids(prompt, word).unwrap()[0]);
        let mut batch = model.batch();
        let run = batch.prompt(&tokenizer.ids(prompt).unwrap()).unwrap();
        let read = batch.predict(run, batch.length(run).unwrap() - 1, &tokens).unwrap();
        let logprobs = model.run(&batch).unwrap().get(read).unwrap().logprobs.clone();
        logprobs[0] - logprobs[1]
    };
    margin(&pair.clean) > 0.0 && margin(&pair.corrupt) < 0.0
}

#[test]
fn auto_takes_the_papers_rule_if_two_of_the_first_48_pairs_are_solved_at_every_level() {
    let (mut counts, mut verdicts) = (BTreeSet::new(), BTreeSet::new());
    for (family, seed) in ["olmo3", "gemma3_text", "qwen3"].into_iter().flat_map(|f| (0..6).map(move |seed| (f, seed)))
    {
        let model = model(family);
        let subject = Subject::new(&model);
        let mut design = Design::default();
        (design.chains, design.seed) = (2, seed);
        let programs = Programs::new(model.tokenizer(), design);

        let mut settings = cutoff::Settings::default();
        (settings.source.n, settings.keep) = (Some(48), Keep::All);
        let levels = cutoff::run(&subject, &programs, &settings).unwrap().levels;
        if levels.iter().any(|level| level.tried != 48) {
            continue;
        }
        let solved = |level: &cutoff::Level| level.pairs.iter().filter(|kept| is_solved(&model, &kept.pair)).count();
        let solved: Vec<usize> = levels.iter().map(solved).collect();
        let rule = |is_enough: bool| if is_enough { Keep::Solved } else { Keep::All };

        for (level, &count) in (2..).zip(&solved) {
            let mut settings = trace::Settings::default();
            (settings.level, settings.source.n) = (Some(level), Some(1));
            assert_eq!(trace::run(&subject, &programs, &settings).unwrap().keep, rule(count >= 2), "{family}, {seed}");
        }
        (settings.source.n, settings.keep) = (Some(1), Keep::Auto);
        let found = cutoff::run(&subject, &programs, &settings).unwrap().keep;
        assert_eq!(found, rule(solved.iter().all(|&count| count >= 2)), "{family}, {seed}: {solved:?}");
        verdicts.insert(solved.iter().filter(|&&count| count >= 2).count());
        counts.extend(solved);
    }
    assert!(counts.contains(&1) && counts.contains(&2), "the cases miss the threshold: {counts:?}");
    assert_eq!(verdicts, BTreeSet::from([0, 1, 2]), "no level, one and both must each have enough in some case");
}
