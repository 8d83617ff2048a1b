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

/// A state for each token would take 260 MB in each block of this model, and its attention weights 16 MB for each head.
#[test]
fn the_delta_rule_keeps_no_state_for_each_token_forward_or_backward() {
    let desk = Desk::new();
    desk.copy("qwen3_next", "m");
    desk.edit_json("m/config.json", |config| {
        [config["linear_num_key_heads"], config["linear_num_value_heads"]] = [1, 2].map(|n| json!(n));
        [config["linear_key_head_dim"], config["linear_value_head_dim"]] = [128, 128].map(|n| json!(n));
    });
    let mut weights = tensors(desk.path("m/model.safetensors"));
    for (name, weight) in &mut weights {
        let shape: &[usize] = match name.split_once("linear_attn.").map(|(_, own)| own) {
            Some("in_proj_qkvz.weight") => &[768, 40],
            Some("in_proj_ba.weight") => &[4, 40],
            Some("conv1d.weight") => &[512, 1, 4],
            Some("norm.weight") => &[128],
            Some("out_proj.weight") => &[40, 256],
            Some(_) => &[2],
            None => continue,
        };
        let wave = (0..shape.iter().product()).map(|i: usize| 0.1 * (i as f32).powf(1.1).sin());
        *weight = candle_core::Tensor::from_vec(wave.collect(), shape, weight.device()).unwrap();
    }
    candle_core::safetensors::save(&weights, desk.path("m/model.safetensors")).unwrap();
    let long = " cat".repeat(2000);
    let pair = format!("--clean 'K bear{long}' --corrupt 'K egg{long}' --answer bear --foil egg");
    assert!(runs_within_budget(&desk, &format!("generate --tokens 4 --prompt '{long}'")));
    assert!(runs_within_budget(&desk, &format!("patch --site beta --by head --method gradient --check 1 {pair}")));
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
