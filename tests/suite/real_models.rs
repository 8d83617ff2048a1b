//! Real weights, from the hub or its cache.

use chainprobe::checkpoint::Checkpoint;
use chainprobe::engine::Model;

use crate::common::*;

/// The expected values are from transformers 5.27 in f32.
#[test]
fn smollm2_135m_gives_transformers_log_probabilities() {
    let prompt = "Here is a short program. Each line assigns a value to a variable.\nK = lion\nT = egg\nM = T\nB = K\nprint(B)\nOutput:";
    let checkpoint = Checkpoint::open("smollm2-135m").unwrap();
    for options in engines() {
        let model = Model::load(&checkpoint, &options).unwrap();
        let (mut batch, ids) = (model.batch(), model.tokenizer().ids(prompt).unwrap());
        let answers = [" lion", " egg"].map(|answer| model.tokenizer().answer_ids(prompt, answer).unwrap()[0]);
        let run = batch.prompt(&ids).unwrap();
        let read = batch.predict(run, ids.len() - 1, &answers).unwrap();
        let prediction = model.run(&batch).unwrap().get(read).unwrap().clone();
        assert_close(&prediction.logprobs, &[-2.98724, -8.06626], 2e-5, "logprobs");
        assert_eq!(model.tokenizer().token(prediction.top), "\n");
    }
}

#[test]
#[ignore = "runs SmolLM2-135M on 200 programs; CI runs it"]
fn the_readmes_first_command_gives_its_table() {
    let (desk, readme) = (Desk::new(), include_str!("../../README.md"));
    let first = readme.lines().find_map(|line| line.strip_prefix("cargo run --release -- ")).unwrap();
    let mut command = std::process::Command::new(env!("CARGO_BIN_EXE_chainprobe"));
    command.current_dir(env!("CARGO_MANIFEST_DIR")).args(first.split(' ')).arg("--out").arg(desk.path("first"));
    assert!(command.output().unwrap().status.success());
    let result = desk.result("first");
    for depths in [&result["frozen"]["depths"], &result["depths"]] {
        let percent = |row: &serde_json::Value| format!("| {:.0}% ", 100.0 * row["choice"].as_f64().unwrap());
        let row: String = list(depths).iter().map(percent).collect();
        assert!(list(depths).len() == 4 && readme.contains(&row), "{row}");
    }
}

#[test]
#[ignore = "downloads GPT-2; CI runs it"]
fn head_patching_finds_the_indirect_object_circuit_in_gpt2() {
    let desk = Desk::new();
    let mut command = std::process::Command::new(env!("CARGO_BIN_EXE_chainprobe"));
    assert!(
        command
            .args(["study", "ioi", "--dtype", "f32", "--quiet", "--out"])
            .arg(desk.path("s"))
            .output()
            .unwrap()
            .status
            .success()
    );
    let mut ranked: Vec<(usize, f32)> = flat(&desk.result("s/heads")["mean"]).into_iter().enumerate().collect();
    ranked.sort_by(|a, b| b.1.total_cmp(&a.1));
    let heads: Vec<(usize, usize)> = ranked.iter().map(|(index, _)| (index / 12, index % 12)).collect();
    assert_eq!(heads[142..], [(11, 10), (10, 7)]);
    assert!([(7, 3), (7, 9), (8, 6), (8, 10)].iter().all(|head| heads[..10].contains(head)), "{:?}", &heads[..10]);
}

/// The heads of Wang et al. (2022), each by the route that they found it.
#[test]
#[ignore = "downloads GPT-2; CI runs it"]
fn paths_logits_and_head_scores_find_gpt2s_known_heads() {
    let desk = Desk::online();
    let assert_lead = |grid: &serde_json::Value, sign: f32, count: usize, heads: &[&str]| {
        let mut ranked: Vec<(usize, f32)> = flat(grid).into_iter().enumerate().collect();
        ranked.sort_by(|a, b| (sign * b.1).total_cmp(&(sign * a.1)));
        let leading: Vec<String> =
            ranked[..count].iter().map(|(index, _)| format!("{}.{}", index / 12, index % 12)).collect();
        assert!(heads.iter().all(|head| leading.iter().any(|own| own == head)), "{heads:?} in {leading:?}");
    };
    let pairs = "--model gpt2 --dtype f32 --pairs @inputs/indirect-objects.jsonl";
    let paths = |to: &str| desk.json(&format!("paths {pairs} --to {to}"))["effect"].clone();
    for (grid, sign) in [(&desk.json(&format!("logits {pairs}"))["heads"], 1.0), (&paths("logits"), -1.0)] {
        assert_lead(grid, sign, 3, &["9.9", "9.6", "10.0"]);
        assert_lead(grid, -sign, 2, &["10.7", "11.10"]);
    }
    assert_lead(&paths("9.9.q,9.6.q,10.0.q"), -1.0, 4, &["7.3", "7.9", "8.6", "8.10"]);
    assert_lead(&paths("7.3.v,7.9.v,8.6.v,8.10.v"), -1.0, 5, &["5.5", "6.9", "3.0", "0.1"]);

    let scores = &desk.json("attention --model gpt2 --dtype f32")["scores"];
    assert_lead(&scores["induction"], 1.0, 5, &["5.1", "5.5", "6.9", "7.2", "7.10"]);
    assert_lead(&scores["previous"], 1.0, 1, &["4.11"]);
}
