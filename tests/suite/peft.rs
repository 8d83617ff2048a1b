//! A PEFT folder means what PEFT takes it to mean. A narrower config is compared with a folder that has only the tensors
//! which PEFT would load.

use serde_json::{Value, json};

use crate::common::*;

fn lens(desk: &Desk, flags: &str) -> Value {
    desk.json(&format!("lens --model @llama --prompt 'K = egg' {flags}"))["layers"].clone()
}

fn configured(desk: &Desk, keys: &Value) {
    desk.copy("peft/llama", "p");
    desk.edit_json("p/adapter_config.json", |config| {
        config.as_object_mut().unwrap().extend(keys.as_object().unwrap().clone())
    });
}

#[test]
fn only_the_modules_that_the_config_targets_are_adapted() {
    let desk = Desk::new();
    type IsLoaded = fn(&str) -> bool;
    let cases: [(Value, IsLoaded); 7] = [
        (json!({"target_modules": ["q_proj", "proj"]}), |name| name.contains(".q_proj")),
        (json!({"target_modules": r".*\.mlp\.(?!up).*"}), |name| name.contains("mlp") && !name.contains("up_proj")),
        (json!({"layers_to_transform": 2}), |name| name.contains(".2.")),
        (json!({"layers_to_transform": [1, 3], "layers_pattern": "layers"}), |name| {
            name.contains(".1.") || name.contains(".3.")
        }),
        (json!({"exclude_modules": ["self_attn.k_proj"]}), |name| !name.contains("k_proj")),
        (json!({"exclude_modules": ".*attn.*"}), |name| !name.contains("attn")),
        (json!({"unsloth_training_method": "lora", "target_modules": "all-linear"}), |_| true),
    ];
    for (keys, is_loaded) in cases {
        desk.copy("peft/llama", "loaded");
        let mut kept = tensors(fixture("peft/llama/adapter_model.safetensors"));
        kept.retain(|name, _| is_loaded(name));
        candle_core::safetensors::save(&kept, desk.path("loaded/adapter_model.safetensors")).unwrap();
        configured(&desk, &keys);
        assert_eq!(lens(&desk, "--adapter p"), lens(&desk, "--adapter loaded"), "{keys}");
    }
    let refused = [
        (json!({"r": 4}), "its tensors have rank 2"),
        (json!({"rank_pattern": {}}), "its tensors have rank 3"),
        (json!({"target_modules": ["c_attn"]}), "none of its tensors"),
        (json!({"target_modules": "("}), "pattern"),
        (json!({"peft_version": "1.0.0", "use_next": true}), "`use_next`"),
    ];
    for (keys, said) in refused {
        configured(&desk, &keys);
        desk.refuses("lens --model @llama --prompt K --adapter p", &[said]);
    }
}

#[test]
fn a_vision_towers_modules_are_passed_over() {
    let result = Desk::new().json("lens --model @gemma3 --adapter @inputs/lora-vision --prompt 'K = apple'");
    let top = &list(&result["layers"]).last().unwrap()["top"][0];
    assert_eq!(top["id"], 7);
    assert_near(&flat(&top["logprob"]), &[-2.466], 1e-3);
}

#[test]
fn a_folders_template_and_tokenizer_are_used_and_its_template_survives_training() {
    let desk = Desk::new();
    desk.copy("peft/llama", "p");
    desk.write("p/tokenizer_config.json", json!({"chat_template": "{{ messages[0].content }}!"}).to_string());
    let tokens = |adapter: &str| {
        each(&desk.json(&format!("record --model @llama --prompt K --layers 0 --adapter {adapter}"))["tokens"], "token")
    };
    assert_eq!([tokens("p"), tokens("p --chat")], [json!(["<s>", "K"]), json!(["K", "!"])]);
    desk.run(
        "train --model @llama --init p --kind lora --chat --steps 1 --batch 1 --kl 0 --max-depth 1 --no-eval --out t",
    );
    desk.run("export t/adapter.safetensors --out exported");
    assert_eq!([tokens("t/adapter.safetensors"), tokens("exported")], [json!(["K", "!"]), json!(["K", "!"])]);

    desk.write("p/tokenizer.json", std::fs::read(fixture("qwen3/tokenizer.json")).unwrap());
    assert_eq!(tokens("p"), json!(["K"]));
}

#[test]
fn an_adapter_beside_the_weights_must_be_taken_or_left() {
    let desk = Desk::new();
    desk.copy("llama", "m");
    desk.copy("peft/llama", "m");
    for other in ["", "--adapter @peft/llama"] {
        desk.refuses(&format!("lens --model m --prompt K {other}"), &["--adapter", "--base-weights"]);
    }
    let own = |flags: &str| desk.json(&format!("lens --model m --prompt 'K = egg' {flags}"))["layers"].clone();
    assert_eq!([own("--base-weights"), own("--adapter m")], [lens(&desk, ""), lens(&desk, "--adapter @peft/llama")]);
}
