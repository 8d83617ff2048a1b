//! Damaged and unsupported checkpoints are each named for what they are.

use chainprobe::Error;
use chainprobe::checkpoint::Checkpoint;
use chainprobe::engine::{Device, Model};
use proptest::prelude::*;
use serde_json::{Value, json};

use crate::common::*;

const REACH: &str = "reach --n 1 --depths 1 --model m";

fn with_config(family: &str, change: impl FnOnce(&mut Value)) -> Desk {
    let desk = Desk::new();
    desk.copy(family, "m");
    desk.edit_json("m/config.json", change);
    desk
}

#[test]
fn a_bad_config_names_its_key() {
    let cases = [
        ("model_type", json!("mamba"), "\"mamba\" is not supported"),
        ("num_attention_heads", json!(0), "`num_attention_heads` is 0"),
        ("num_hidden_layers", json!(1e12 as u64), "`num_hidden_layers`"),
        ("hidden_size", json!("wide"), "`hidden_size`"),
        ("num_key_value_heads", json!(3), "`num_key_value_heads` (3)"),
        ("intermediate_size", json!(57), "mlp.gate_proj.weight"),
        ("quantization_config", json!({"bits": 4}), "quantised"),
        ("num_experts", json!(8), "mixture of experts"),
        ("rope_parameters", json!({"rope_type": "longrope"}), "\"longrope\""),
        ("hidden_act", json!("relu"), "`hidden_act`"),
        ("tie_word_embeddings", json!(false), "lm_head.weight"),
    ];
    for (key, value, message) in cases {
        with_config("qwen3", |config| config[key] = value).refuses(REACH, &[message]);
    }
}

#[test]
fn bad_experts_caps_rotary_shares_and_delta_rules_name_their_key() {
    let cases = [
        ("qwen3_moe", "num_experts_per_tok", json!(6), "only 5 experts"),
        ("qwen3_moe", "moe_intermediate_size", json!(17), "mlp.experts.0.gate_proj.weight"),
        ("qwen3_moe", "mlp_only_layers", json!(["last"]), "`mlp_only_layers`"),
        // Block 0 is then dense.
        ("qwen3_moe", "decoder_sparse_step", json!(2), "layers.0.mlp.gate_proj.weight"),
        ("olmoe", "intermediate_size", json!(17), "mlp.experts.gate_up_proj"),
        ("olmoe", "num_experts", json!(4), "mlp.gate.weight"),
        ("gemma2", "final_logit_softcapping", json!(-1), "`final_logit_softcapping`"),
        ("gemma3_text", "attn_logit_softcapping", json!(50), "only in gemma2"),
        ("gpt_neox", "rope_parameters", json!({"partial_rotary_factor": 2}), "rotates 20 of a head's 10"),
        ("gpt_neox", "num_attention_heads", json!(3), "`hidden_size` (40)"),
        ("qwen3", "partial_rotary_factor", json!(0.5), "only in gpt_neox"),
        ("smollm3", "no_rope_layers", json!([1, 0]), "2 entries for 4 blocks"),
        // The list marks every block, and is not one of blocks' numbers.
        ("smollm3", "no_rope_layers", json!([3, 7, 11, 15]), "neither 0 nor 1"),
        ("qwen3_next", "model_type", json!("qwen4"), "four residual streams"),
        ("qwen3_next", "linear_num_value_heads", json!(5), "not a multiple of `linear_num_key_heads` (2)"),
        ("qwen3_next", "linear_key_head_dim", json!(9), "linear_attn.in_proj_qkvz.weight"),
        ("qwen3_next", "linear_conv_kernel_dim", json!(3), "linear_attn.conv1d.weight"),
        ("qwen3_next", "shared_expert_intermediate_size", json!(8), "shared_expert.gate_proj.weight"),
        ("olmo_hybrid", "layer_types", json!(vec!["sliding_attention"; 4]), "\"sliding_attention\""),
        ("olmo_hybrid", "layer_types", json!(vec!["full_attention"; 4]), "layers.0."),
    ];
    for (family, key, value, message) in cases {
        with_config(family, |config| config[key] = value).refuses(REACH, &[message]);
    }
}

#[test]
fn a_config_with_fewer_blocks_than_the_weights_is_refused() {
    with_config("llama", |config| config["num_hidden_layers"] = json!(3)).refuses(REACH, &["layers.3", "3 blocks"]);
}

#[test]
fn bad_weights_name_their_file_or_tensor() {
    let refuses = |damage: &dyn Fn(Vec<u8>) -> Vec<u8>, parts: &[&str]| {
        let desk = with_config("qwen3", |_| {});
        desk.write("m/model.safetensors", damage(desk.read("m/model.safetensors")));
        desk.refuses(REACH, parts);
        assert_eq!(desk.names(""), ["m"]);
    };
    refuses(&|bytes| bytes[..bytes.len() - 100].to_vec(), &["model.safetensors", "truncated"]);
    refuses(&|_| Vec::new(), &["model.safetensors"]);
    refuses(&|_| b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n".to_vec(), &["Git LFS pointer"]);
    refuses(&|bytes| [&bytes[..bytes.len() - 2], &[0xc0, 0x7f]].concat(), &["model.norm.weight", "NaN"]);

    let desk = with_config("qwen2", |_| {});
    std::fs::remove_file(desk.path("m/model-00002-of-00003.safetensors")).unwrap();
    desk.refuses(REACH, &["has no model-00002-of-00003.safetensors"]);
}

#[test]
fn a_tokenizer_larger_than_the_embedding_is_named() {
    let desk = with_config("gpt2", |config| config["vocab_size"] = json!(300));
    let mut weights = tensors(desk.path("m/model.safetensors"));
    weights.insert("wte.weight".into(), weights["wte.weight"].narrow(0, 0, 300).unwrap());
    candle_core::safetensors::save(&weights, desk.path("m/model.safetensors")).unwrap();
    desk.refuses(REACH, &["tokenizer is larger than `vocab_size`"]);
}

#[test]
fn other_kinds_of_folder_are_recognised() {
    for (file, message) in [
        ("model.gguf", "GGUF"),
        ("adapter_config.json", "PEFT"),
        ("pytorch_model.bin", ".bin"),
        ("checkpoint-500/config.json", "such as m/checkpoint-500"),
        ("notes.txt", "no config.json"),
    ] {
        let desk = Desk::new();
        desk.write(&format!("m/{file}"), "{}");
        desk.refuses(REACH, &[message]);
    }
    Desk::new().refuses("reach --model ./absent", &["no such folder"]);
}

#[test]
fn tensors_load_under_the_names_that_wrappers_and_tying_give_them() {
    let lens = |desk: &Desk| figures(desk.json("lens --model m --prompt 'K = bear'"));
    for (family, embedding) in [("qwen3", "model.embed_tokens.weight"), ("gpt2", "wte.weight")] {
        let right = lens(&with_config(family, |_| {}));
        let renamed = |rename: &dyn Fn(String) -> String| {
            let desk = with_config(family, |_| {});
            let weights = tensors(desk.path("m/model.safetensors"));
            assert!(weights.contains_key(embedding));
            let weights = weights.into_iter().map(|(name, tensor)| (rename(name), tensor)).collect();
            candle_core::safetensors::save(&weights, desk.path("m/model.safetensors")).unwrap();
            lens(&desk)
        };
        for wrapper in ["_orig_mod.", "module.", "base_model.model.", "module._orig_mod."] {
            assert_eq!(renamed(&|name| format!("{wrapper}{name}")), right, "{family} under {wrapper}");
        }
        assert_eq!(renamed(&|name| if name == embedding { "lm_head.weight".into() } else { name }), right);
    }
}

#[test]
fn peft_files_are_named_for_what_they_are() {
    let desk = with_config("qwen3", |_| {});
    let matrix = tensors(desk.path("m/model.safetensors"))["model.norm.weight"].clone();
    let lora = [("base_model.model.model.layers.0.self_attn.q_proj.lora_A.weight", matrix)].into();
    candle_core::safetensors::save(&lora, desk.path("m/adapter_model.safetensors")).unwrap();
    desk.write("m/adapter_config.json", "{}");
    desk.refuses(REACH, &["also holds a PEFT adapter", "--base-weights"]);
    for adapter in ["m", "m/adapter_model.safetensors"] {
        desk.refuses(&format!("{REACH} --adapter {adapter}"), &["peft_type", "PEFT adapter", "merge_and_unload"]);
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: proptest::test_runner::RngSeed::Fixed(0), failure_persistence: None, ..Default::default() })]

    #[test]
    fn any_value_in_a_config_runs_or_is_an_error(
        family in prop::sample::select(&FAMILIES[..]),
        key in any::<prop::sample::Index>(),
        value in prop::sample::select(vec![json!(0), json!(1), json!(-1), json!(7), json!(1e300), json!(u64::MAX), json!(null), json!("x"), json!([]), json!({}), json!(true)]),
    ) {
        let desk = with_config(family, |config| {
            let mut slots: Vec<&mut Value> = config.as_object_mut().unwrap().values_mut().collect();
            match key.get_mut(&mut slots) {
                Value::Object(inner) if !inner.is_empty() => **key.get_mut(&mut inner.values_mut().collect::<Vec<_>>()) = value,
                slot => **slot = value,
            }
        });
        let run = || {
            let model = Model::load(&Checkpoint::open(desk.path("m").to_str().unwrap())?, &options(Device::Cpu, false))?;
            let mut batch = model.batch();
            let run = batch.prompt(&[1, 2, 3])?;
            let read = batch.predict(run, 2, &[0])?;
            Ok(model.run(&batch)?.get(read)?.logprobs[0])
        };
        let outcome: Result<f32, Error> = run();
        prop_assert!(matches!(outcome, Ok(..=0.0) | Err(Error::Input(_))), "{outcome:?}");
    }
}
