//! Drawn programs, checked by running their text.

use std::collections::{HashMap, HashSet};

use chainprobe::checkpoint::Checkpoint;
use chainprobe::tasks::{Design, Order, Programs};
use proptest::prelude::*;

use crate::common::*;

/// Follows a Python program's last `print` to its root, and counts the lines on the way.
pub fn interpret(text: &str) -> (String, usize) {
    let bound: HashMap<&str, &str> = text.lines().filter_map(|line| line.split_once(" = ")).collect();
    let query = text.rsplit_once("print(").unwrap().1.split_once(')').unwrap().0;
    let path: Vec<&str> = std::iter::successors(Some(query), |name| bound.get(name).copied()).collect();
    (path[path.len() - 1].to_owned(), path.len() - 1)
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 100, rng_seed: proptest::test_runner::RngSeed::Fixed(0), failure_persistence: None, ..Default::default() })]

    #[test]
    fn a_program_runs_to_its_answer(
        (chains, depth, shots, seed) in (1..4usize, 1..8usize, 0..3usize, any::<u64>()),
        order in prop::sample::select(&[Order::Level, Order::Interleaved, Order::Chain, Order::Reverse, Order::Shuffled][..]),
    ) {
        let mut design = Design::default();
        (design.chains, design.order, design.shots, design.seed) = (chains, order, shots, seed);
        let programs = Programs::new(Checkpoint::open(&fixture("qwen3")).unwrap().tokenizer(), design);
        let three = programs.sample(&[depth], 3).unwrap();
        prop_assert_eq!(&three[..2], programs.sample(&[depth], 2).unwrap());
        for program in three {
            prop_assert_eq!(interpret(&program.prompt), (program.answer.clone(), depth));
            for shot in program.prompt.split("\n\n").take(shots) {
                prop_assert_eq!(interpret(shot).0, shot.rsplit_once("Output: ").unwrap().1);
            }
            // No name or root is used twice, in the shots either.
            let words: HashSet<&str> = program.prompt.lines().filter_map(|line| line.split_once(" = ")).flat_map(<[&str; 2]>::from).collect();
            prop_assert_eq!(words.len(), (shots + 1) * chains * (depth + 1));
            let lines = &program.lines;
            prop_assert!(chains * depth > 26 || lines.iter().all(|line| line.name.len() == 1 && line.name == line.name.to_uppercase()));
            let ordered = match order {
                Order::Level => lines.is_sorted_by_key(|line| line.level),
                Order::Reverse => lines.iter().rev().is_sorted_by_key(|line| line.level),
                Order::Chain => lines.is_sorted_by_key(|line| (line.chain, line.level)),
                Order::Interleaved => (0..chains).all(|chain| lines.iter().filter(|line| line.chain == chain).is_sorted_by_key(|line| line.level)),
                _ => true,
            };
            prop_assert!(ordered);
        }
    }
}

#[test]
fn the_queried_chain_and_the_order_of_roots_are_uniform() {
    let programs = Programs::new(Checkpoint::open(&fixture("gpt2")).unwrap().tokenizer(), Design::default());
    let mut places = [0; 3];
    for program in programs.sample(&[2], 1500).unwrap() {
        places[program.lines.iter().position(|line| line.value == program.answer).unwrap()] += 1;
    }
    assert!(places.iter().all(|count| (440..560).contains(count)), "{places:?}");
}

/// Results from every release and platform can be compared only if a seed keeps its programs.
#[test]
fn a_seed_always_gives_the_same_program_in_each_format() {
    let prompt = |format: &str| {
        let line =
            Desk::new().run(&format!("programs --model @gpt2 --chains 2 --depths 2 --n 1 --seed 7 --format {format}"));
        text(&serde_json::from_str::<serde_json::Value>(&line).unwrap()["prompt"]).to_owned()
    };
    let expected = [
        "Here is a short program. Each line assigns a value to a variable.\nZ = bus\nH = bone\nD = H\nU = Z\nprint(D)\nOutput:",
        "// Every statement below gives one constant its value.\nconst Z = bus;\nconst H = bone;\nconst D = H;\nconst U = Z;\nconsole.log(D);\n// Logs:",
        "Each sentence below says what one label stands for.\nLabel Z stands for bus.\nLabel H stands for bone.\nLabel D stands for the same thing as label H.\nLabel U stands for the same thing as label Z.\nQuestion: What does label D stand for?\nAnswer:",
    ];
    assert_eq!(["python", "javascript", "english"].map(prompt), expected);
}

#[test]
fn a_depth_that_the_names_or_the_context_cannot_hold_is_refused() {
    let desk = Desk::new();
    desk.refuses("reach --model @qwen3 --depths 25", &["depth 25", "names", "the greatest depth is 24"]);
    desk.refuses("reach --model @qwen3 --chains 51", &["51 roots"]);
    desk.copy("qwen3", "short");
    desk.write("short/config.json", desk.read_text("short/config.json").replace("32768", "64"));
    desk.refuses("reach --model short --depths 1,6", &["depth 6", "context of 64"]);
    desk.refuses("train --model short --layer 1", &["depth 20", "context of 64"]);
}
