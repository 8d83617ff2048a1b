//! Pooled effects, roles, margins and splits, each against its definition.

use std::collections::HashSet;

use chainprobe::engine::{Adapter, Edit, Model, Site};
use serde_json::{Value, json};

use crate::common::*;

fn write_pairs(desk: &Desk, pairs: &[[&str; 2]]) {
    let line =
        |[clean, corrupt]: &[&str; 2]| json!({"clean": clean, "corrupt": corrupt, "answer": "bear", "foil": "egg"});
    desk.write("pairs.jsonl", pairs.iter().map(|pair| format!("{}\n", line(pair))).collect::<String>());
}

/// The log-probability of " bear" less that of " egg". Each of `restored` is a position, and the clean one that it takes.
fn margin(model: &Model, [clean, prompt]: [&str; 2], layer: usize, restored: &[[usize; 2]]) -> f32 {
    let ids = |text: &str| model.tokenizer().ids(text).unwrap();
    let mut batch = model.batch();
    let run = batch.prompt(&ids(clean)).unwrap();
    let read = batch.record(run, Site::Resid(layer), 0..ids(clean).len()).unwrap();
    let stream = model.run(&batch).unwrap().get(read).unwrap().clone();

    let mut batch = model.batch();
    let edit = |&[to, from]: &[usize; 2]| {
        let row = stream.narrow(0, from, 1).unwrap();
        Edit::map(Site::Resid(layer), [to], move |_| Ok(row.clone()))
    };
    let run = batch.prompt(&ids(prompt)).unwrap();
    let run = batch.branch(run, restored.iter().map(edit)).unwrap();
    let read = batch.predict(run, ids(prompt).len() - 1, &ids(" bear egg")).unwrap();
    let logprobs = model.run(&batch).unwrap().get(read).unwrap().logprobs.clone();
    logprobs[0] - logprobs[1]
}

#[test]
fn effects_are_pooled_by_role_over_even_and_uneven_pairs() {
    let (desk, model) = (Desk::new(), model("qwen3"));
    let pairs = [["K = bear a b c d", "K = egg a b c d"], ["T a b cat dog c d e f", "T a b bus c d e f"]];
    // For each pair and role: the corrupt positions, with the clean ones that they are matched with.
    let roles: [[&[[usize; 2]]; 5]; 2] = [
        [&[[0, 0], [1, 1]], &[[2, 2]], &[[3, 3]], &[[4, 4], [5, 5]], &[[6, 6]]],
        [&[[0, 0], [1, 1], [2, 2]], &[[3, 4]], &[[4, 5]], &[[5, 6], [6, 7]], &[[7, 8]]],
    ];
    write_pairs(&desk, &pairs);
    let result = desk.json("patch --model @qwen3 --pairs pairs.jsonl --uneven align --out r");
    assert_eq!(each(&result["roles"], "role"), json!(["before", "changed", "next", "later", "last"]));
    let clean = pairs.map(|[clean, _]| margin(&model, [clean, clean], 0, &[]));
    let corrupt = pairs.map(|pair| margin(&model, pair, 0, &[]));
    assert_near(&flat(&each(&result["pairs"], "clean_margin")), &clean, 1e-4);
    assert_near(&flat(&each(&result["pairs"], "corrupt_margin")), &corrupt, 1e-4);
    let column: Vec<f32> = desk.column("r/pairs.csv", "corrupt_margin").iter().map(|x| x.parse().unwrap()).collect();
    assert_near(&column, &corrupt, 1e-4);

    let change = clean[0] - corrupt[0] + clean[1] - corrupt[1];
    for layer in 0..=4 {
        let gain = |pair: usize, role: usize| margin(&model, pairs[pair], layer, roles[pair][role]) - corrupt[pair];
        let pooled: Vec<f32> = (0..5).map(|role| (gain(0, role) + gain(1, role)) / change).collect();
        assert_close(&flat(&result["pooled"][layer]), &pooled, 1e-3, "pooled");
    }
    assert_eq!(result["pairs"][1]["effect"][0][3], Value::Null, "\" cat\" has no partner");
}

#[test]
fn a_list_of_answers_has_the_sum_of_their_probabilities() {
    let desk = Desk::new();
    desk.write("p.csv", "prompt,answer,candidates\nK = a,bear,bear|cat|egg|dog|bus\n");
    let logprobs = flat(&desk.json("reach --model @qwen3 --programs p.csv")["items"][0]["logprobs"]);
    let [answers, foils] = [&logprobs[..2], &logprobs[2..]].map(|side| side.iter().map(|x| x.exp()).sum::<f32>());
    desk.write("p.csv", "clean,corrupt,answers,foils\nK = a,K = b,bear|cat,egg|dog|bus\n");
    for (metric, expected) in [("margin", (answers / foils).ln()), ("probability", answers - foils)] {
        let result = desk.json(&format!("patch --model @qwen3 --pairs p.csv --metric {metric}"));
        assert_near(&flat(&result["pairs"][0]["clean_margin"]), &[expected], 1e-5);
    }
}

#[test]
fn ablates_margins_are_the_means_of_its_items() {
    let desk = Desk::new();
    let result = desk.json("ablate --model @qwen3 --heads 1.0,2.1 --spare 1.1,1.2 --chains 3 --depths 2 --n 12");
    for condition in list(&result["conditions"]) {
        let margin = |item: &Value| {
            let mut logprobs = flat(&item["logprobs"]);
            let right = logprobs.remove(list(&item["candidates"]).iter().position(|c| *c == item["answer"]).unwrap());
            right - logprobs[0].max(logprobs[1])
        };
        let margins: Vec<f32> = list(&condition["items"]).iter().map(margin).collect();
        let mean = margins.iter().sum::<f32>() / 12.0;
        // 2.201 is Student's t for 11 degrees of freedom.
        let half = 2.201 * (margins.iter().map(|x| (x - mean).powi(2)).sum::<f32>() / 11.0 / 12.0).sqrt();
        let found = ["value", "low", "high"].map(|part| flat(&condition["margin"][part])[0]);
        assert_near(&found, &[mean, mean - half, mean + half], 2e-3);
        assert!(
            condition["random"] == false || condition["heads"][0] == json!([1, 3]),
            "the one head that is not spared"
        );
    }
}

#[test]
fn a_probes_groups_stay_on_one_side_and_its_classes_are_held_out_alike() {
    let desk = Desk::new();
    for seed in 0..3 {
        let grouped = desk.json(&format!("probe --model @gpt2 --data @inputs/groups.csv --seed {seed}"));
        let groups = each(&grouped["examples"], "group");
        let (fitted, held_out) = list(&groups).split_at(grouped["train"].as_u64().unwrap() as usize);
        assert!(held_out.len() >= 20 && held_out.iter().all(|group| group.is_string() && !fitted.contains(group)));
        assert_eq!(
            desk.json(&format!("probe --model @gpt2 --data @inputs/statements.csv --seed {seed}"))["majority"],
            0.5
        );
    }
}

const TRAIN: &str =
    "train --model @qwen3 --layer 1 --steps 8 --batch 4 --kl 0 --text-tokens 8 --programs @inputs/hops-train.csv";

#[test]
fn training_on_examples_is_tested_on_others_of_that_task() {
    let desk = Desk::new();
    assert_says(&desk.run(&format!("{TRAIN} --out a")), &["of 6 programs right", "held out of training"]);
    let (all, tested) =
        (desk.column(&fixture("inputs/hops-train.csv"), "prompt"), desk.column("a/items.csv", "prompt"));
    let rows = desk.column("a/items.csv", "row");
    assert_eq!(rows.iter().map(|row| all[row.parse::<usize>().unwrap()].clone()).collect::<Vec<_>>(), tested);

    // Training on the other rows alone gives the same adapter.
    let whole = std::fs::read_to_string(fixture("inputs/hops-train.csv")).unwrap();
    let held_out: HashSet<&str> = tested.iter().map(String::as_str).collect();
    let others = whole.lines().filter(|line| !held_out.contains(line.split(',').next().unwrap()));
    desk.write("others.csv", others.map(|line| format!("{line}\n")).collect::<String>());
    desk.run(&format!("{} --no-eval --out b", TRAIN.replace("@inputs/hops-train.csv", "others.csv")));
    let adapter = |folder: &str| Adapter::load(&desk.path(folder).join("adapter.safetensors"), None).unwrap();
    assert_eq!(adapter("a").parameters(), adapter("b").parameters());
    assert_says(&String::from_utf8_lossy(&desk.read("a/adapter.safetensors")), &["hops-train.csv"]);
}

#[test]
fn a_test_file_is_scored_as_reach_scores_it_and_reach_on_the_training_file_warns() {
    let desk = Desk::new();
    let trained = desk.json(&format!("{TRAIN} --test @inputs/hops-test.csv --out a"));
    let reach = |file: &str| format!("reach --model @qwen3 --adapter a/adapter.safetensors --programs @inputs/{file}");
    let tested = desk.json(&format!("{} --out r", reach("hops-test.csv")));
    assert_eq!((&tested["items"], &tested["run"]["notes"]), (&trained["evaluation"]["items"], &json!([])));
    assert_says(&desk.run(&reach("hops-train.csv")), &["trained on 32 of these 32 prompts"]);
    desk.refuses(&format!("{TRAIN} --test @inputs/hops-train.csv"), &["none is held out"]);

    desk.run("reach --model @qwen3 --programs @inputs/hops-test.csv --out frozen");
    for column in ["logprob", "exact", "predicted"] {
        assert_eq!(desk.column("r/items.csv", &format!("frozen_{column}")), desk.column("frozen/items.csv", column));
    }
}

#[test]
fn a_reach_in_a_gap_is_given_as_that_gap_with_the_command_that_fills_it() {
    let (desk, model) = (Desk::new(), concat!(env!("CARGO_MANIFEST_DIR"), "/reports/examples/lab-chains/model"));
    let said = desk.run(&format!("reach --model '{model}' --chains 2 --depths 1,2,4,16 --n 100 --out r"));
    assert_says(&said, &["follows between 4 and 16 lines", "--depths 1,2,4-16"]);
    let reach = &desk.result("r")["reach"];
    assert_eq!(reach["between"], json!([4, 16]));
    assert_near(&flat(&reach["value"]), &[8.44], 0.01);
    let filled = desk.json(said.lines().find_map(|line| line.strip_prefix("  chainprobe ")).unwrap());
    assert_eq!(filled["reach"]["between"], Value::Null);
    assert_near(&flat(&filled["reach"]["value"]), &[6.3], 0.15);
}

#[test]
fn numbers_that_are_noise_are_seldom_said_to_be_read() {
    let desk = Desk::new();
    let rows = (0..40u64).map(|row| format!("K = {row} {},{}.5\n", row * 7 % 11, (row + 3).pow(5) % 1009));
    desk.write("p.csv", "prompt,label\n".to_owned() + &rows.collect::<String>());
    let said = (0..12).map(|seed| desk.run(&format!("probe --model @llama --data p.csv --seed {seed}")));
    assert!(said.filter(|said| said.contains("no layer clearly reads")).count() >= 11);
}

#[test]
fn a_common_answer_is_named_as_a_baseline_and_a_report_keeps_the_warning() {
    let desk = Desk::new();
    let rows = (0..10).map(|row| format!("K = {row},{},bear|egg\n", if row < 8 { "bear" } else { "egg" }));
    desk.write("p.csv", "prompt,answer,candidates\n".to_owned() + &rows.collect::<String>());
    let warning = r#"Always answering "bear" would get 80%"#;
    assert_says(&desk.run("reach --model @qwen3 --programs p.csv"), &[warning]);
    desk.run("lens --model @qwen3 --prompt K");
    assert_says(&desk.run("report reports --out r"), &["`reach` on qwen3", warning]);
}

#[test]
fn a_probe_says_when_the_last_token_gives_its_label_away() {
    let desk = Desk::new();
    for (is_last, row) in [(true, "N = WORD,WORD"), (false, "WORD = N =,WORD")] {
        let rows = (0..80).map(|n| row.replace('N', &format!("{n:02}")).replace("WORD", ["bear", "egg"][n % 2]));
        desk.write("d.csv", format!("prompt,label\n{}\n", rows.collect::<Vec<_>>().join("\n")));
        assert_eq!(desk.run("probe --model @qwen3 --data d.csv").contains("Even layer 0"), is_last);
    }
}
