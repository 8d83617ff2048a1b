//! What is pooled and named in `patch`, `circuit`, `record` and `probe`.

use chainprobe::engine::{Metric, Site};
use serde_json::json;

use crate::common::*;

#[test]
fn tokens_that_the_answer_and_the_foil_start_with_belong_to_the_prompt() {
    let desk = Desk::new();
    let patch = |flags: &str| desk.json(&format!("patch --model @qwen3 {flags}"));
    let moved = patch("--clean 'K =' --corrupt 'T =' --answer 13 --foil 15");
    let typed = patch("--clean 'K = 1' --corrupt 'T = 1' --answer 3 --foil 5 --answer-space never");
    assert_eq!((&moved["pairs"], &moved["pooled"]), (&typed["pairs"], &typed["pooled"]));
    assert_near(&flat(&moved["pooled"][4][3]), &[1.0], 1e-3);
    desk.run("logits --model @qwen3 --clean 'K =' --corrupt 'T =' --answer 13 --foil 15");

    // Between `1` and `15`, the model chooses whether to go on with `5`.
    let within = "--clean 'K =' --corrupt 'T =' --answer 15 --foil 1";
    let found = patch(within);
    desk.write("p.csv", "prompt,answer\nK = 1,5\n");
    let going_on =
        flat(&desk.json("reach --model @qwen3 --programs p.csv --answer-space never")["items"][0]["logprobs"])[0];
    assert_near(&flat(&found["pairs"][0]["clean_margin"]), &[going_on - (-going_on.exp()).ln_1p()], 1e-4);
    assert_near(&flat(&found["pooled"][4][3]), &[1.0], 1e-3);
    desk.write("pairs.csv", "clean,corrupt,answer,foil\nK =,T =,1,15\n");
    desk.run("ablate --model @qwen3 --heads 1.1 --with zero --pairs pairs.csv");
    desk.refuses(&format!("logits --model @qwen3 {within}"), &["\" 1\" is the start of the other"]);
    desk.refuses("patch --model @qwen3 --clean 'K =' --corrupt 'T =' --answer 15 --foil 15", &["are the same"]);
}

#[test]
fn beside_an_uneven_pair_an_even_one_has_only_its_last_changed_token_in_a_role() {
    let desk = Desk::new();
    let even = "K = bear cat; print(K),K = egg dog; print(K),bear,egg";
    desk.write("even.csv", format!("clean,corrupt,answer,foil\n{even}\nK = bear; K,K = egg; K,bear,egg"));
    desk.write("mixed.csv", format!("clean,corrupt,answer,foil\n{even}\nK = bear cat; K,K = egg; K,bear,egg"));
    let patch = "patch --model @qwen3 --uneven align";
    assert_near(&flat(&desk.json(&format!("{patch} --pairs even.csv"))["pairs"][0]["role_effect"][0][1]), &[1.0], 1e-3);
    desk.run(&format!("{patch} --pairs mixed.csv --out r"));
    let pair = &desk.result("r")["pairs"][0];
    for (roles, tokens) in list(&pair["role_effect"]).iter().zip(list(&pair["effect"])) {
        assert_eq!(roles[1], tokens[3]);
    }
    assert!(desk.column("r/pooled.csv", "role").contains(&"the last changed token".into()));
}

#[test]
fn a_circuit_is_the_least_on_its_curve_that_is_faithful() {
    let desk = Desk::new();
    let circuit = format!("circuit --model @llama {PAIR_FLAGS}");
    let found = desk.json(&circuit);
    let least = list(&found["curve"]).iter().find(|point| point["faithfulness"].as_f64() >= Some(0.8)).unwrap();
    assert_eq!([&found["circuit"]["taken"], &found["settings"]["edges"]], [&least["taken"]; 2]);
    assert_eq!(desk.json(&format!("{circuit} --no-curve --edges {}", least["taken"]))["circuit"], found["circuit"]);
    assert_says(&desk.run(&format!("{circuit} --adapter @adapter.safetensors")), &["MIB benchmark cannot read"]);

    desk.run(&format!("{circuit} --out r"));
    desk.edit_json("r/result.json", |result| result["circuit"]["taken"] = result["total_edges"].clone());
    assert_says(&desk.run("report r --out drawn"), &["no circuit on the curve reaches"]);
}

#[test]
fn estimates_are_named_as_estimates() {
    let desk = Desk::new();
    desk.run(&format!("patch --model @qwen3 {PAIR_FLAGS} --method gradient --out r"));
    for table in ["pooled", "effects", "strongest"] {
        let header = desk.read_text(&format!("r/{table}.csv")).lines().next().unwrap().to_owned();
        assert!(header.contains("estimate") && !header.contains("effect"), "{header}");
    }
}

#[test]
fn hook_q_is_before_the_norm_as_in_transformerlens() {
    let desk = Desk::new();
    let record = |model: &str, sites: &str| {
        desk.run(&format!("record --model @{model} --prompt 'K = egg' --site {sites} --out {model} --force"));
        tensors(desk.path(&format!("{model}/activations.safetensors")))
    };
    let found = record("qwen3", "blocks.1.attn.hook_q,q.1,blocks.1.attn.hook_k,blocks.1.attn.hook_k_normed");
    let weights = tensors(fixture("qwen3/model.safetensors"));
    for name in ["q", "k"] {
        let gain = weights[&format!("model.layers.1.self_attn.{name}_norm.weight")].to_dtype(candle_core::DType::F32);
        let gain = numbers(&gain.unwrap());
        let normed = |head: &[f32]| {
            let rms = (head.iter().map(|x| x * x).sum::<f32>() / head.len() as f32 + 1e-6).sqrt();
            head.iter().zip(&gain).map(|(x, gain)| x / rms * gain).collect::<Vec<_>>()
        };
        let raw = numbers(&found[&format!("blocks.1.attn.hook_{name}")]);
        let expected: Vec<f32> = raw.chunks(gain.len()).flat_map(normed).collect();
        assert_close(&numbers(&found[&format!("blocks.1.attn.hook_{name}_normed")]), &expected, 1e-5, name);
        assert_ne!(raw, expected);
    }
    assert!(record("llama", "q.1,raw_q.1").keys().eq(["blocks.1.attn.hook_q"]));
    assert!(record("olmo", "v.1").keys().eq(["blocks.1.attn.hook_v_clipped"]));
    desk.refuses("record --model @olmo --prompt K --site blocks.1.attn.hook_v", &["before a clip", "v.1"]);
    assert_eq!("blocks.2.attn.hook_k".parse::<Site>().unwrap(), Site::RawK(2));
}

#[test]
fn a_metric_takes_each_token_once() {
    let model = model("llama");
    let mut batch = model.batch();
    let run = batch.prompt(&[1]).unwrap();
    for (answers, foils) in [(vec![2, 2], vec![3]), (vec![2], vec![3, 2])] {
        let error = batch.metric(run, Metric::Probability { position: 0, answers, foils }).unwrap_err();
        assert_says(&error.to_string(), &["token 2 comes twice"]);
    }
}

#[test]
fn a_probe_names_the_layers_that_tie_and_its_directions_know_their_model() {
    let desk = Desk::new();
    desk.copy("qwen3", "other");
    desk.edit_json("other/config.json", |config| config["rms_norm_eps"] = json!(1e-3));
    let rows = (0..80).map(|row| format!("K = {row} {},{}\n", ["egg", "bear"][row % 2], row % 2));
    desk.write("d.csv", "prompt,label\n".to_owned() + &rows.collect::<String>());
    assert_says(&desk.run("probe --model @qwen3 --data d.csv --out r"), &["best at layers 0 to 4, which tie"]);
    let steer = "generate --prompt K --tokens 1 --steer r/directions.safetensors --model";
    assert_says(&desk.run(&format!("{steer} other")), &["were found in", "not in this model"]);
    assert!(!desk.run(&format!("{steer} @qwen3")).contains("were found in"));
}
