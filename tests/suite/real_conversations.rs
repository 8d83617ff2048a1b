//! Conversations, answers and LoRAs on real models. The expected values are from transformers 5.27 and PEFT 0.22, in f32.

use serde_json::{Value, json};

use crate::common::*;

const INSTRUCT: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";

fn firsts(result: &Value) -> Vec<f32> {
    list(&result["items"]).iter().map(|item| flat(&item["logprobs"])[0]).collect()
}

fn right(result: &Value) -> usize {
    list(&result["items"]).iter().filter(|item| item["exact_match"] == true).count()
}

#[test]
#[ignore = "downloads SmolLM2-135M-Instruct; CI runs it"]
fn system_prompts_and_turns_reach_the_model() {
    let desk = Desk::online();
    let result = desk.json(&format!("reach --model {INSTRUCT} --programs @inputs/system.jsonl"));
    let margins: Vec<f32> =
        list(&result["items"]).iter().map(|item| flat(&item["logprobs"])).map(|own| own[0] - own[1]).collect();
    assert_near(&margins, &[9.665, 7.053, 7.269, 12.043], 2e-3);
    let written = desk.json(&format!("generate --model {INSTRUCT} --data @inputs/messages.jsonl --tokens 12"));
    assert_eq!(each(&written["outputs"], "text"), json!(["Noted.", "One metal is iron."]));
}

#[cfg(unix)]
#[test]
#[ignore = "downloads SmolLM2-135M-Instruct; CI runs it"]
fn other_templates_and_end_tokens_act_as_in_transformers() {
    let desk = Desk::online();
    let commit = desk.json(&format!("lens --model {INSTRUCT} --prompt K"))["run"]["model"]["revision"].clone();
    let variable = |name: &str| desk.variables.iter().find(|(own, _)| *own == name).map(|(_, value)| value.clone());
    let cache = variable("HF_HUB_CACHE").unwrap_or(variable("HF_HOME").unwrap() + "/hub");
    let snapshot = format!("{cache}/models--{}/snapshots/{}", INSTRUCT.replace('/', "--"), text(&commit));
    for overlay in ["thinking", "crlf", "tojson", "end-of-turn"] {
        desk.copy(&format!("inputs/overlays/{overlay}"), overlay);
        for file in std::fs::read_dir(&snapshot).unwrap().flatten() {
            // A file of the overlay's is there already, and stays.
            let _ = std::os::unix::fs::symlink(file.path(), desk.path(overlay).join(file.file_name()));
        }
    }
    let without_thought = [-0.368, -0.523, -0.360, -1.096];
    for (model, expected) in
        [("thinking", without_thought), ("crlf", without_thought), ("tojson", [-2.439, -2.464, -2.222, -2.694])]
    {
        assert_near(
            &firsts(&desk.json(&format!("reach --model {model} --chat --programs @inputs/capitals.jsonl"))),
            &expected,
            2e-3,
        );
    }
    assert_eq!(right(&desk.json("answer --model end-of-turn --chat --programs @inputs/short.jsonl")), 4);
}

#[test]
#[ignore = "downloads SmolLM2-135M-Instruct; CI runs it"]
fn loras_act_as_in_peft() {
    let desk = Desk::online();
    let cases = [
        ("own-template", [-7.084, -6.852, -5.790, -7.010]),
        ("narrowed", [-0.497, -0.637, -0.554, -0.926]),
        ("extra-key", [-0.744, -0.908, -0.723, -0.819]),
        ("lookahead", [-0.401, -0.385, -0.425, -0.581]),
    ];
    for (lora, expected) in cases {
        let reach =
            format!("reach --model {INSTRUCT} --chat --programs @inputs/capitals.jsonl --adapter @inputs/lora-{lora}");
        assert_near(&firsts(&desk.json(&reach)), &expected, 2e-3);
    }
}

#[test]
#[ignore = "downloads SmolLM2-135M; CI runs it"]
fn written_answers_are_right_just_where_they_are() {
    let desk = Desk::online();
    let answer = |file: &str| desk.json(&format!("answer --model smollm2-135m --programs @inputs/{file}"));
    let files = ["numbers.jsonl", "letters.jsonl", "choices.jsonl", "worked.jsonl", "long-answer.csv"];
    assert_eq!(files.map(|file| right(&answer(file))), [0, 0, 3, 4, 6]);
    assert_eq!(each(&answer("yes-no.jsonl")["items"], "f1"), json!([0.0, 0.0]));
    assert_eq!(answer("multihop.json")["matching"], "hotpot");
    desk.refuses("answer --model smollm2-135m --programs @inputs/semicolons.csv", &["a|b|c"]);
}

#[test]
#[ignore = "downloads SmolLM2-135M; CI runs it"]
fn prompts_and_answers_are_tokenised_together() {
    let desk = Desk::online();
    let reach = |file: &str| firsts(&desk.json(&format!("reach --model smollm2-135m --programs @inputs/{file}")));
    assert_near(&reach("blank-line.jsonl"), &[-4.806, -5.758], 2e-3);
    assert_near(&reach("relation.json"), &[-8.011, -4.751, -7.698, -4.747], 2e-3);
    let pooled = &desk.json("patch --model smollm2-135m --pairs @inputs/digits.csv")["pooled"];
    let at_last: Vec<f32> = list(pooled)[24..].iter().map(|layer| *flat(layer).last().unwrap()).collect();
    assert_near(&at_last, &[0.92; 7], 0.085);
}

#[test]
#[ignore = "downloads GPT-2; CI runs it"]
fn pooled_columns_and_tied_layers_are_named_for_what_they_are() {
    let desk = Desk::online();
    let result = desk.json("patch --model gpt2 --pairs @inputs/landmarks.csv --uneven align");
    let is_whole = |pair: &Value| pair["role_effect"][0][1].as_f64().is_some_and(|effect| (effect - 1.0).abs() < 1e-3);
    assert!(!list(&result["pairs"]).iter().any(is_whole));
    assert_says(&desk.run("probe --model gpt2 --data @inputs/number.csv"), &["layers 2 to 12, which tie"]);
}
