//! `--memory` bounds a run, or the run is refused. The system's limit on the process's data enforces it here.

#![cfg(target_os = "linux")]

use serde_json::json;

use crate::common::*;

/// Whether a command ran under a budget of 200 MB. The limit has 60 MB more, for threads' stacks and for the result.
fn runs_within_budget(desk: &Desk, line: &str) -> bool {
    let mut shell = desk.program("sh");
    shell.args(["-c", "ulimit -d 260000 && exec \"$@\"", "sh", env!("CARGO_BIN_EXE_chainprobe")]);
    let output = shell.args(Desk::words(&format!("{line} --model m --memory 200MB --threads 2"))).output().unwrap();
    let said = String::from_utf8_lossy(&output.stderr);
    let is_refused = output.status.code() == Some(2) && said.contains("--memory 200 MB cannot hold");
    assert!(output.status.success() || is_refused, "{}: {said}", &line[..40]);
    !is_refused
}

#[test]
fn attention_weights_of_long_prompts_fit_the_budget_or_are_refused() {
    let desk = Desk::new();
    desk.copy("llama", "m");
    desk.edit_json("m/config.json", |config| {
        [config["num_attention_heads"], config["num_key_value_heads"], config["head_dim"]] =
            [20, 10, 2].map(|n| json!(n));
    });
    let pair = |before: usize, after: usize| {
        let [before, after] = [before, after].map(|tokens| " cat".repeat(tokens));
        format!("--clean 'K{before} bear{after}' --corrupt 'K{before} egg{after}' --answer bear --foil egg")
    };
    let long = " cat".repeat(2000);
    assert!(!runs_within_budget(&desk, &format!("patch --site pattern {}", pair(0, 2000))));
    assert!(!runs_within_budget(&desk, &format!("patch --site pattern --method gradient {}", pair(0, 2000))));
    assert!(!runs_within_budget(&desk, &format!("attention --heads 0.0 --prompt '{long}'")));
    assert!(!runs_within_budget(&desk, &format!("record --site pattern --prompt '{long}'")));
    assert!(runs_within_budget(&desk, &format!("patch --site pattern {}", pair(0, 350))));
    assert!(runs_within_budget(&desk, &format!("patch --site pattern {}", pair(1000, 3))));
}

#[test]
fn a_long_pair_late_in_a_file_is_refused_before_any_is_patched() {
    let desk = Desk::new();
    let row = |tokens: usize| format!("K bear{0},K egg{0},5,6\n", " cat".repeat(tokens));
    desk.write(
        "p.csv",
        format!("clean,corrupt,answer_id,foil_id\n{}{}", (1..40).map(row).collect::<String>(), row(1500)),
    );
    desk.refuses("patch --model @llama --site pattern --pairs p.csv --memory 100MB --out r", &["cannot hold"]);
    assert!(!desk.has_progress("r"));
}

#[test]
fn a_line_of_many_cells_gives_the_same_effects_in_parts() {
    let desk = Desk::new();
    let prompt = |word: &str| format!("'K{} {word} dog'", " cat".repeat(300));
    let pair =
        format!("--model @llama --clean {} --corrupt {} --answer bear --foil egg", prompt("bear"), prompt("egg"));
    let effect = &desk.json(&format!("patch {pair}"))["pairs"][0]["effect"];
    assert_near(&flat(&effect[0]), &[vec![0.0; 302], vec![1.0, 0.0]].concat(), 1e-3);
    assert_near(&flat(&effect[4]), &[vec![0.0; 303], vec![1.0]].concat(), 1e-3);
}
