//! The prediction of the last useful layer, and the sweep that tests it.

use serde_json::{Value, json};

use crate::common::*;

const LAB_MODEL: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/reports/examples/lab-chains/model");
const TINY: &str = "--steps 1 --batch 1 --max-depth 2 --kl 0 --text-tokens 8 --depths 1,2 --n 2";

fn number(value: &Value) -> f64 {
    value.as_f64().unwrap()
}

#[test]
fn the_signal_is_that_of_the_pairs_and_the_prediction_lies_within_the_model() {
    let desk = Desk::new();
    for (family, seed) in ["llama", "gpt_neox", "gemma2", "olmoe"].into_iter().zip(0..) {
        let result = desk.json(&format!("cutoff --model @{family} --keep all --n 5 --seed {seed}"));
        let pairs: Vec<_> = list(&result["levels"]).iter().flat_map(|level| list(&level["pairs"])).collect();
        let changes: Vec<f64> = pairs.iter().map(|pair| number(&pair["change"])).collect();
        let mean = changes.iter().sum::<f64>() / 10.0;
        let mut residuals = std::collections::BTreeMap::<&str, f64>::new();
        for pair in &pairs {
            *residuals.entry(pair["clean"].as_str().unwrap()).or_default() += number(&pair["change"]) - mean;
        }
        let programs = residuals.len() as f64;
        let variance = programs / (programs - 1.0) * residuals.values().map(|sum| sum * sum).sum::<f64>() / 100.0;
        // Student's t for 4 to 9 degrees of freedom.
        let half = [2.7764, 2.5706, 2.4469, 2.3646, 2.3060, 2.2622][residuals.len() - 5] * variance.sqrt();
        let right = changes.iter().filter(|&&change| change > 0.0).count() as f64 / 10.0;
        let found = ["mean_change", "low", "high", "right", "pairs"].map(|name| number(&result["signal"][name]) as f32);
        assert_near(&found, &[mean, mean - half, mean + half, right, 10.0].map(|x| x as f32), 1e-3);

        for end in ["value", "low", "high"] {
            assert_eq!(number(&result["prediction"][end]), number(&result["cutoff"][end]).min(3.0));
        }
        assert_eq!(result["value_copy_rule"], json!(0.0));
    }
}

/// The line of a command's output that gives the prediction.
fn sentence(output: &str) -> &str {
    output.lines().find(|line| line.contains("up to about layer")).unwrap()
}

#[test]
fn the_sentence_the_figure_and_the_result_say_first_whether_the_pointer_is_followed() {
    let desk = Desk::new();
    let lab = format!("--model '{LAB_MODEL}'");
    for (flags, evidence, opening, finding) in [
        ("--model @llama --keep all", "none", "These pairs do not show that llama follows", "not seen to follow"),
        (&format!("{lab} --keep all"), "signal", "model shows signs of following", "shows signs"),
        (&lab, "solved", "model follows the pointer: it solves 20 of 21 pairs", "model follows the pointer"),
    ] {
        let output = desk.run(&format!("cutoff {flags} --n 10 --out {evidence}"));
        assert!(sentence(&output).starts_with(opening), "{output}");
        assert_eq!(output.contains("If an adapter works at all"), evidence == "none");
        assert_eq!(desk.result(evidence)["prediction"]["evidence"], evidence);
        assert_says(&desk.read_text(&format!("{evidence}/cutoff.svg")), &[finding]);
    }
    desk.run("report none signal solved --out r");
    let mut evidence = desk.column("r/cutoff.csv", "evidence");
    evidence.sort();
    assert_eq!(evidence, ["none", "signal", "solved"]);
    assert_says(&desk.read_text("r/cutoffs.svg"), &["not seen to follow the pointer"]);
}

#[test]
fn solved_pairs_are_evidence_only_if_they_are_clearly_more_than_luck() {
    let (desk, command) = (Desk::new(), format!("cutoff --model '{LAB_MODEL}' --n 10 --chains 2 --out c"));
    assert_eq!(desk.json(&command)["chains"], 2);
    // The two levels share 10 programs, and luck solves a quarter. It gives 10 or more of 20 with probability 0.014, and
    // of 22 with 0.030.
    for (tried, evidence, words) in [
        ([20, 20], "solved", "solves 20 of 40 pairs (50%), where guessing would solve 25%"),
        ([22, 22], "none", "in 10 distinct programs, which is too few"),
        ([10, 40], "none", "At level 3 it solves 10 of 40 pairs"),
    ] {
        desk.edit_json("c/result.json", |result| {
            // A result of commit 48ed2d9 has neither.
            result.as_object_mut().unwrap().retain(|name, _| name != "chains" && name != "screened");
            result["levels"][0]["tried"] = json!(tried[0]);
            result["levels"][1]["tried"] = json!(tried[1]);
        });
        assert_eq!(desk.json(&command)["prediction"]["evidence"], evidence, "{tried:?}");
        assert_says(&desk.run(&command), &[words]);
    }
}

#[test]
fn a_stored_cutoff_has_the_chains_of_its_settings_or_else_the_fewest() {
    let desk = Desk::new();
    desk.run(&format!("cutoff --model '{LAB_MODEL}' --n 10 --out c"));
    for (chains, luck) in [(json!(3), "would solve 11%"), (Value::Null, "would solve 25%")] {
        desk.edit_json("c/result.json", |result| {
            result.as_object_mut().unwrap().remove("chains");
            result["settings"]["chains"] = chains;
        });
        assert_says(&desk.run("report c"), &[luck]);
    }
}

#[test]
fn the_screened_signal_is_that_of_every_pair_tried() {
    let desk = Desk::new();
    // These are deeper than the model can follow, so it solves only some.
    desk.write("deep.jsonl", desk.run(&format!("programs --model '{LAB_MODEL}' --chains 2 --depths 7 --n 30")));
    let cutoff = |keep| desk.json(&format!("cutoff --model '{LAB_MODEL}' --programs deep.jsonl --n 30 --keep {keep}"));
    let (solved, all) = (cutoff("solved"), cutoff("all"));
    let numbers = |signal: &Value| ["mean_change", "low", "high", "pairs"].map(|name| number(&signal[name]) as f32);
    assert_near(&numbers(&solved["screened"]), &numbers(&all["signal"]), 1e-3);
    assert!(number(&solved["signal"]["pairs"]) < number(&all["signal"]["pairs"]) && all["screened"].is_null());
    assert_eq!(solved["prediction"]["evidence"], "signal");
}

#[test]
fn a_single_program_is_no_evidence_however_often_it_is_repeated() {
    let desk = Desk::new();
    desk.write(
        "same.jsonl",
        desk.run(&format!("programs --model '{LAB_MODEL}' --chains 2 --depths 2 --n 1")).repeat(30),
    );
    for keep in ["solved", "all"] {
        let command = format!("cutoff --model '{LAB_MODEL}' --programs same.jsonl --keep {keep} --out {keep}");
        let result = desk.json(&command);
        assert!(number(&result["signal"]["mean_change"]) > 0.0 && result["signal"]["pairs"] == 24);
        assert_eq!(result["prediction"]["evidence"], "none");
        assert_says(&desk.read_text(&format!("{keep}/cutoff.svg")), &["very few pairs or programs"]);
    }
}

#[test]
fn a_training_that_takes_its_layer_from_a_cutoff_without_evidence_says_so() {
    let desk = Desk::new();
    assert_says(&desk.run(&format!("train --model @llama {TINY} --out t")), &["that layer was a guess"]);
    assert_eq!(desk.result("t")["evidence"], "none");
}

#[test]
fn a_sweep_in_bf16_on_the_cpu_measures_its_cutoff_in_f32() {
    let desk = Desk::new();
    desk.run(&format!("sweep --model @llama --device cpu --dtype bf16 --layers 1 {TINY} --out s"));
    for (part, dtype) in [("s/cutoff", "f32"), ("s/layer-1-seed-0", "bf16")] {
        assert_eq!(desk.result(part)["run"]["dtype"], dtype, "{part}");
    }
}

#[test]
fn the_sentence_says_how_far_to_trust_it() {
    let desk = Desk::new();
    assert_says(&desk.run("cutoff --model @llama --keep all --n 10"), &["do not show", "the right way in", "--bisect"]);
    let lab = format!("cutoff --model '{LAB_MODEL}' --n 10");
    assert_says(&desk.run(&lab), &["Trust it to a few layers", "the right way in 100% of 20 pairs"]);
    assert_says(&desk.run(&format!("{lab} --keep all")), &["an estimate", "panel.md"]);
    assert_says(&desk.run(&format!("cutoff --model '{LAB_MODEL}' --n 8")), &["a guess", "very few pairs"]);

    let stored = format!("{lab} --out c");
    desk.run(&stored);
    desk.edit_json("c/result.json", |result| result["levels"][1]["tried"] = json!(90));
    assert_says(&desk.run(&stored), &["a guess", "no more pairs than luck would"]);
}

#[test]
fn a_stored_cutoff_past_the_last_block_gets_a_prediction_within_it() {
    let (desk, command) = (Desk::new(), "cutoff --model @llama --keep all --n 2 --out c");
    let first = desk.json(command);
    desk.edit_json("c/result.json", |result| {
        result.as_object_mut().unwrap().retain(|name, _| name != "signal" && name != "prediction");
        result["cutoff"] = json!({"value": 3.5, "low": 2.0, "high": 4.0});
        result["value_copy_rule"] = json!(-9.5);
    });
    let reused = desk.json(command);
    assert_eq!((&reused["signal"], &reused["value_copy_rule"]), (&first["signal"], &json!(0.0)));
    assert_eq!(
        reused["prediction"],
        json!({"value": 3.0, "low": 2.0, "high": 3.0, "rule": "cutoff", "evidence": "none"})
    );
    assert_says(&desk.run(command), &["up to about layer 3 ", "past the last block"]);
}

#[test]
fn a_bisection_in_which_nothing_gains_says_that_no_layer_works() {
    let (desk, command) = (Desk::new(), format!("sweep --model @qwen3_moe --bisect {TINY}"));
    assert_says(&desk.run(&command), &["No layer works", "More --steps"]);
    let sweep = desk.json(&command);
    assert_eq!((&sweep["bracket"], &sweep["confirmed"]), (&Value::Null, &Value::Null));
    assert!(list(&sweep["layers"]).iter().all(|layer| layer["works"] == false && list(&layer["runs"]).len() == 1));
    assert_eq!(sweep["evidence"], "none");
    let figure = desk.read_text(&format!("{}/placement.svg", text(&sweep["settings"]["out"])));
    assert_says(&figure, &["No layer works", "the least reach that would work"]);
    assert!(!figure.contains("pointer cutoff"), "a prediction would suggest that the layers under it work");
    // A stored bracket on so small a gain is judged again.
    let stored = format!("{}/result.json", text(&sweep["settings"]["out"]));
    desk.edit_json(&stored, |sweep| sweep["bracket"] = json!({"last_working": 0, "first_failing": 1}));
    assert_eq!(desk.json(&command)["bracket"], Value::Null);
    desk.refuses(&format!("{command} --layers 1"), &["--bisect", "--layers"]);
}

/// Adapters that are done are reused, so their stored tests can say where they work.
#[test]
fn a_bisection_finds_the_bracket_and_trains_its_ends_on_a_second_seed() {
    let desk = Desk::new();
    let recipe = format!("--model '{LAB_MODEL}' {TINY} --out s");
    desk.run(&format!("sweep {recipe} --layers 0-6 --seeds 0,1"));
    for (last_working, first_seed) in [(3, vec![2, 3, 4, 5]), (4, vec![2, 4, 5]), (5, vec![2, 5, 6])] {
        for (layer, seed) in (0..7).flat_map(|layer| [(layer, 0), (layer, 1)]) {
            desk.edit_json(&format!("s/layer-{layer}-seed-{seed}/result.json"), |result| {
                result["evaluation"]["frozen"]["depths"][1]["exact"] = json!(0.0);
                result["evaluation"]["depths"][1]["exact"] = json!(if layer <= last_working { 1.0 } else { 0.5 });
            });
        }
        let sweep = desk.json(&format!("sweep {recipe} --bisect --force"));
        assert_eq!(sweep["cutoff"]["value"], json!(5.0));
        assert_eq!(sweep["bracket"], json!({"last_working": last_working, "first_failing": last_working + 1}));
        assert_eq!((each(&sweep["layers"], "layer"), &sweep["confirmed"]), (json!(first_seed), &json!(true)));
        let twice = list(&sweep["layers"]).iter().filter(|layer| each(&layer["runs"], "seed") == json!([0, 1]));
        assert_eq!(
            twice.map(|layer| number(&layer["layer"]) as usize).collect::<Vec<_>>(),
            [last_working, last_working + 1]
        );
    }
}

#[test]
fn several_sweeps_make_a_panel_with_each_rules_error() {
    let desk = Desk::new();
    let closed = json!({"last_working": 0, "first_failing": 1});
    let open = json!({"last_working": 3, "first_failing": null});
    for (name, bracket, prediction) in [("a", closed, 2.5), ("b", Value::Null, 2.5), ("c", open, 0.5)] {
        desk.write(
            &format!("{name}/result.json"),
            std::fs::read(fixture("stored/format-1/sweep/result.json")).unwrap(),
        );
        desk.edit_json(&format!("{name}/result.json"), |sweep| {
            (sweep["run"]["digest"], sweep["run"]["model"]["id"], sweep["bracket"]) =
                (json!(name), json!(name), bracket);
            sweep["predictions"][0]["layer"] = json!(prediction);
        });
    }
    assert_says(
        &desk.run("report a b c --out r"),
        &["on 0 of 2 sweeps that can tell; its distance from the bracket in layers is 2 on average"],
    );
    assert_eq!(desk.column("r/panel.csv", "bracket"), ["0 to 1", "no layer works", "3 or later"]);
    assert_eq!(desk.column("r/panel.csv", "cutoff_error"), ["1.5", "", "-2.5"]);
    assert!(desk.path("r/panel.png").exists());
    assert_says(&desk.read_text("r/panel.svg"), &["No layer was seen to work in b."]);
    desk.edit_json("b/result.json", |sweep| sweep["run"]["model"]["id"] = json!("a"));
    assert_says(&desk.run("report a b --out again"), &["These 2 sweeps are of 1 model"]);
}

#[test]
fn the_panels_page_has_the_brackets_and_predictions_of_its_stored_sweeps() {
    let examples = std::path::Path::new(concat!(env!("CARGO_MANIFEST_DIR"), "/reports/examples"));
    let folders = std::fs::read_dir(examples.join("panel")).unwrap().map(|entry| entry.unwrap().path());
    let folders: Vec<String> =
        folders.filter(|path| path.is_dir()).map(|path| format!("'{}'", path.display())).collect();
    let desk = Desk::new();
    desk.run(&format!("report {} --out r", folders.join(" ")));

    let page = std::fs::read_to_string(examples.join("panel.md")).unwrap();
    let bare = |text: &str| text.to_lowercase().replace('-', "");
    let column = |name| desk.column("r/panel.csv", name);
    assert_eq!(column("model").len(), folders.len());
    for (index, model) in column("model").iter().enumerate() {
        let row = page.lines().find(|line| bare(line).starts_with(&format!("| {} |", bare(model)))).unwrap();
        let bracket = column("bracket")[index].replace("no layer works", "none");
        assert_says(row, &[&format!("| {bracket} "), &format!("| {} ", column("cutoff")[index])]);
    }
}

#[test]
fn a_sweep_says_what_its_depths_cannot_show() {
    let desk = Desk::new();
    let sweep = |flags: &str| {
        desk.run(&format!("sweep --steps 1 --batch 1 --max-depth 2 --kl 0 --text-tokens 8 --n 8 --layers 1 {flags}"))
    };
    assert_says(&sweep(&format!("--model '{LAB_MODEL}' --depths 2,3 --out full")), &["No gain could have shown"]);
    assert_says(&desk.read_text("full/placement.svg"), &["No gain could have shown"]);

    // Guessing between two roots gains 0.6 of a line here, which is enough to work.
    let wide = "--model @llama --depths 4,8 --out s";
    sweep(wide);
    desk.edit_json("s/layer-1-seed-0/result.json", |result| {
        result["evaluation"]["depths"][0]["exact"] = json!(0.5);
        result["evaluation"]["depths"][0]["exact_interval"] = json!([0.22, 0.78]);
    });
    assert_says(&sweep(&format!("{wide} --force")), &["may only be guessing", "a gap of --depths (1 to 4)"]);
}

#[test]
fn a_frozen_model_that_fails_at_depth_one_is_told_what_to_try() {
    let desk = Desk::new();
    let output = desk.run("reach --model @llama --depths 1,2 --n 40");
    assert_says(&output, &["is under 80% already at depth 1", "To go on"]);
    let suggested: Vec<&str> = output.lines().filter_map(|line| Some(line.split_once("chainprobe ")?.1)).collect();
    assert_eq!(suggested.len(), 2, "{output}");
    desk.run(suggested[0]);
    assert!(!desk.run(&format!("reach --model '{LAB_MODEL}' --chains 2 --depths 1,2 --n 20")).contains("To go on"));
}
