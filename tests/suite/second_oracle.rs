//! candle-transformers as a second oracle. It names and draws the weights itself, so it shares nothing with our fixtures.

use candle_core::{DType, Device, Tensor};
use candle_nn::{VarBuilder, VarMap};
use candle_transformers::models::{llama, olmo2, qwen2, qwen3};
use serde_json::{Value, json};

use crate::common::*;

/// From some tokens `[1, length]` to the logits after the last.
type Oracle = fn(&Value, VarBuilder, &Tensor) -> candle_core::Result<Tensor>;

fn parse<T: serde::de::DeserializeOwned>(config: &Value) -> T {
    serde_json::from_value(config.clone()).unwrap()
}

fn check(family: &str, own_fields: Value, oracle: Oracle) {
    let mut config = json!({
        "model_type": family, "vocab_size": 450, "hidden_size": 48, "intermediate_size": 72, "num_hidden_layers": 3,
        "num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 256, "rms_norm_eps": 1e-5,
        "rope_theta": 500.0, "hidden_act": "silu", "tie_word_embeddings": false, "attention_bias": false,
        "use_sliding_window": false, "sliding_window": 256, "max_window_layers": 3,
    });
    config.as_object_mut().unwrap().extend(own_fields.as_object().unwrap().clone());
    let ids: Vec<u32> = (0..40).map(|at| 1 + at * at * 7 % 400).collect();
    let variables = VarMap::new();
    let logits = |length: usize| {
        let input = Tensor::new(&ids[..length], &Device::Cpu).unwrap().unsqueeze(0).unwrap();
        oracle(&config, VarBuilder::from_varmap(&variables, DType::F32, &Device::Cpu), &input).unwrap()
    };
    // The first run makes the variables. Then they get seeded values, with norms near 1.
    logits(1);
    for (name, variable) in variables.data().lock().unwrap().iter() {
        let mut state = name.bytes().fold(1u64, |hash, byte| hash.wrapping_mul(131).wrapping_add(byte.into()));
        let centre = if name.contains("norm") { 1.0 } else { 0.0 };
        let values = (0..variable.elem_count()).map(|_| {
            state = state.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
            centre + 0.6 * ((state >> 40) as f32 / (1 << 24) as f32 - 0.5)
        });
        variable.set(&Tensor::from_iter(values, &Device::Cpu).unwrap().reshape(variable.shape()).unwrap()).unwrap();
    }
    let desk = Desk::new();
    desk.write("model/config.json", config.to_string());
    desk.write("model/tokenizer.json", std::fs::read(fixture("olmo2/tokenizer.json")).unwrap());
    variables.save(desk.path("model/model.safetensors")).unwrap();

    for options in engines() {
        let model = load(desk.path("model").to_str().unwrap(), &options);
        let mut batch = model.batch();
        let run = batch.prompt(&ids).unwrap();
        let vocabulary: Vec<u32> = (0..450).collect();
        let reads = [1, 2, 17, 40].map(|length| (length, batch.logits(run, length - 1, &vocabulary).unwrap()));
        let results = model.run(&batch).unwrap();
        for (length, read) in reads {
            let what = format!("{family} after {length} tokens, {options:?}");
            assert_close(results.get(read).unwrap(), &numbers(&logits(length)), 2e-5, &what);
        }
    }
}

#[test]
fn llama_with_and_without_scaled_rope() {
    let scaling = json!({
        "rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0,
        "original_max_position_embeddings": 32,
    });
    for own_fields in [json!({}), json!({"rope_scaling": scaling, "tie_word_embeddings": true})] {
        check("llama", own_fields, |config, weights, input| {
            let config = parse::<llama::LlamaConfig>(config).into_config(false);
            let mut cache = llama::Cache::new(false, DType::F32, &config, &Device::Cpu)?;
            llama::Llama::load(weights, &config)?.forward(input, 0, &mut cache)
        });
    }
}

#[test]
fn qwen_2_and_3() {
    check("qwen2", json!({"tie_word_embeddings": true}), |config, weights, input| {
        qwen2::ModelForCausalLM::new(&parse(config), weights)?.forward(input, 0)
    });
    check("qwen3", json!({"head_dim": 16}), |config, weights, input| {
        qwen3::ModelForCausalLM::new(&parse(config), weights)?.forward(input, 0)
    });
}

#[test]
fn olmo_2() {
    // candle takes the keys' norm to be as wide as the stream's, which holds only if no heads share keys.
    check("olmo2", json!({"num_key_value_heads": 4}), |config, weights, input| {
        olmo2::Model::new(&parse(config), weights)?.forward(input, 0)
    });
}
