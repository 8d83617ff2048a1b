//! The kinds of adapter, loops and PEFT's folders, against PyTorch and PEFT. tests/reference/adapters.py has the other side.

use chainprobe::engine::{Adapter, AdapterKind, Decoding, Edit, Example, Model, Site};
use chainprobe::experiments::{Subject, train};
use chainprobe::tasks::{Program, Programs};
use serde_json::{Value, json};

use crate::common::*;

const SMALL: &str = "--max-depth 2 --batch 2 --steps 3 --lr 0.02 --kl 0 --n 3";
const WITH_PEFT: [&str; 5] = ["llama", "gpt2", "gpt_neox", "qwen3_5", "qwen3_next"];

fn families() -> impl Iterator<Item = &'static str> {
    FAMILIES.into_iter().filter(|family| !["gemma3", "qwen3_5_moe_text"].contains(family))
}

fn from_pytorch(family: &str, name: &str) -> Vec<f32> {
    numbers(&tensors(fixture(family) + "/adapters.safetensors")[name])
}

/// Each with its name, and numbers that are a fixed wave.
pub fn waves(model: &Model) -> Vec<(&'static str, Adapter)> {
    let new = |kind| Adapter::of_kind(kind, model.architecture(), 1, 2, 0).unwrap();
    let mut all = vec![("lora", new(AdapterKind::Lora)), ("vector", new(AdapterKind::Vector))];
    if model.architecture().family != "ouro" {
        all.push(("loop", new(AdapterKind::Stream).for_loop(1..3).unwrap()));
    }
    for (name, adapter) in &mut all {
        let numbers = adapter.parameters_mut();
        numbers.iter_mut().zip(0..).for_each(|(x, i)| *x = (0.15 * (1.3 * f64::from(i).powf(1.1)).sin()) as f32);
        if *name != "lora" {
            numbers[numbers.len() - 1] = 0.9;
        }
    }
    all
}

/// The first log-probabilities after the clean prompt, and twelve greedy tokens. The frozen run shares the batch.
fn behaviour(model: &Model, adapter: &Adapter) -> [Vec<f32>; 3] {
    let ids = model.tokenizer().ids(CLEAN).unwrap();
    let mut batch = model.batch();
    let frozen = batch.prompt(&ids).unwrap();
    let adapted = batch.branch(frozen, [Edit::adapt(adapter)]).unwrap();
    let asked: Vec<u32> = (0..32).collect();
    let [read, _] = [adapted, frozen].map(|run| batch.predict(run, ids.len() - 1, &asked).unwrap());
    let mut decoding = Decoding::default();
    decoding.tokens = 12;
    let texts = model.generate(&batch, &[adapted, frozen], &decoding).unwrap();
    let as_numbers = |tokens: &Vec<u32>| tokens.iter().map(|&token| token as f32).collect();
    [model.run(&batch).unwrap().get(read).unwrap().logprobs.clone(), as_numbers(&texts[0]), as_numbers(&texts[1])]
}

#[test]
fn each_kind_gives_pytorchs_logprobs_and_transformers_greedy_text() {
    for (family, options) in families().flat_map(|family| engines().into_iter().map(move |options| (family, options))) {
        let model = load(&fixture(family), &options);
        for (kind, adapter) in waves(&model) {
            let what = format!("{family} {kind} {options:?}");
            let looped = adapter.band().map(|band| model.looped(Some(band), 2).unwrap());
            let [logprobs, text, frozen] = behaviour(looped.as_ref().unwrap_or(&model), &adapter);
            assert_close(&logprobs, &from_pytorch(family, &format!("{kind} logprobs")), 5e-5, &what);
            assert_eq!(text, from_pytorch(family, &format!("{kind} text")), "{what}");
            assert!(looped.is_some() || frozen == from_pytorch(family, "frozen text"), "{what}");
        }
    }
}

#[test]
fn four_steps_of_each_kind_match_pytorchs_adamw() {
    for (family, options) in families().flat_map(|family| engines().into_iter().map(move |options| (family, options))) {
        let model = load(&fixture(family), &options);
        let given = vec![Program::new(CLEAN, "bear", &["bear"]), Program::new(CORRUPT, "egg", &["egg"])];
        let programs = Programs::new(model.tokenizer(), Default::default()).given(given);
        let passages = [CLEAN, CORRUPT].map(|text| model.tokenizer().ids(text).unwrap()[..17].to_vec());
        let mut settings = train::Settings::default();
        (settings.steps, settings.batch, settings.lr, settings.kl, settings.text_batch) = (4, 2, Some(0.01), 0.5, 2);
        for (kind, mut adapter) in waves(&model) {
            let what = format!("{family} {kind} {options:?}");
            let log = train::run(&Subject::new(&model), &programs, &passages, &mut adapter, &settings).unwrap();
            let drawn: Vec<usize> = log.iter().filter_map(|step| step.loops).collect();
            assert_eq!(drawn, if kind == "loop" { &[2, 1, 2, 1][..] } else { &[] });
            let log: Vec<f32> = log.iter().flat_map(|step| [step.loss as f32, step.grad_norm as f32]).collect();
            assert_close(&log, &from_pytorch(family, &format!("{kind} log")), 2e-4, &what);
            assert_close(adapter.parameters(), &from_pytorch(family, &format!("{kind} trained")), 5e-4, &what);
        }
    }
}

#[test]
fn the_default_learning_rate_follows_the_kind_of_the_adapter_that_is_given() {
    let model = model("qwen3");
    let programs =
        Programs::new(model.tokenizer(), Default::default()).given(vec![Program::new(CLEAN, "bear", &["bear"])]);
    for (kind, start) in waves(&model) {
        let mut settings = train::Settings::default();
        (settings.steps, settings.batch, settings.kl) = (1, 1, 0.0);
        let mut adapter = start.clone();
        train::run(&Subject::new(&model), &programs, &[], &mut adapter, &settings).unwrap();
        // Adam's first step moves a parameter by the learning rate, unless its gradient is nearly 0.
        let moved = adapter.parameters().iter().zip(start.parameters()).map(|(new, old)| (new - old).abs());
        let expected = if kind == "lora" { 3e-4 } else { 1e-3 };
        assert!((moved.fold(0.0, f32::max) - expected).abs() < 1e-5, "{kind}");
    }
}

#[test]
fn in_every_precision_each_kinds_gradient_is_near_that_in_f32() {
    const GAP: Tolerance = Tolerance { f32: 5e-5, split: 2e-4, bf16: 0.08 };
    for (family, options) in families_in_every_precision() {
        if !["llama", "gpt_neox", "ouro", "qwen3_5"].contains(&family) {
            continue;
        }
        let gradients = |model: &Model| -> Vec<Vec<f32>> {
            let examples = [Example { prompt: model.tokenizer().ids(CLEAN).unwrap(), answer: vec![5, 9] }];
            let gradient = |(_, adapter): (_, Adapter)| {
                let looped = adapter.band().map(|band| model.looped(Some(band), 1).unwrap());
                looped.as_ref().unwrap_or(model).answer_gradient(&adapter, &examples).unwrap().parameters
            };
            waves(model).into_iter().map(gradient).collect()
        };
        for (found, exact) in gradients(&load(&fixture(family), &options)).iter().zip(gradients(&model(family))) {
            assert_close(found, &exact, GAP.of(family, &options), &format!("{family} {options:?}"));
        }
    }
}

#[test]
fn pefts_own_folders_give_its_logprobs_and_survive_an_export() {
    for (family, options) in WITH_PEFT.into_iter().flat_map(|family| engines().into_iter().map(move |o| (family, o))) {
        let adapter = Adapter::load(fixture(&format!("peft/{family}")).as_ref(), None).unwrap();
        let [logprobs, ..] = behaviour(&load(&fixture(family), &options), &adapter);
        assert_close(&logprobs, &from_pytorch(family, "peft logprobs"), 5e-5, family);

        let desk = Desk::new();
        adapter.export(&desk.path("again"), false).unwrap();
        assert_eq!(Adapter::load(&desk.path("again"), None).unwrap(), adapter);
    }
}

#[test]
fn what_is_no_plain_lora_of_this_model_is_refused_by_name() {
    let lens = "lens --model @llama --prompt K --adapter p";
    let changes = [
        ("use_dora", json!(true)),
        ("peft_type", json!("IA3")),
        ("init_lora_weights", json!("pissa")),
        ("layer_replication", json!([[0, 2]])),
        ("alpha_pattern", json!({"(": 2})),
    ];
    for (key, value) in changes {
        let desk = Desk::new();
        desk.copy("peft/llama", "p");
        desk.edit_json("p/adapter_config.json", |config| config[key] = value);
        desk.refuses(lens, &[key]);
    }
    let renamings =
        [("model.layers.3.", "model.layers.7.", "blocks 0 to 3"), ("model.layers.3.", "vision.layers.3.", "vision")];
    for (from, to, said) in renamings.into_iter().chain([("model.layers.0.mlp.up_proj", "lm_head", "lm_head.lora_A")]) {
        let desk = Desk::new();
        desk.copy("peft/llama", "p");
        desk.edit_json("p/adapter_config.json", |config| config["target_modules"] = json!(".*"));
        let path = desk.path("p/adapter_model.safetensors");
        let renamed: std::collections::HashMap<_, _> =
            tensors(&path).into_iter().map(|(name, tensor)| (name.replace(from, to), tensor)).collect();
        candle_core::safetensors::save(&renamed, &path).unwrap();
        desk.refuses(lens, &[said]);
    }
    let desk = Desk::new();
    desk.refuses("lens --model @qwen3 --prompt K --adapter @peft/llama", &["q_proj", "40 by 40", "64 by 40"]);
    desk.refuses("lens --model @gpt2 --prompt K --adapter @peft/llama", &["q_proj", "gpt2"]);
    desk.refuses("export @adapter.safetensors --out p", &["stream", "--kind lora"]);
}

#[test]
fn a_new_kinds_file_has_nothing_that_a_reader_of_format_1_would_take() {
    let desk = Desk::new();
    for (kind, adapter) in waves(&model("llama")) {
        adapter.save(&desk.path(kind)).unwrap();
        assert_eq!(Adapter::load(&desk.path(kind), None).unwrap(), adapter);
        let bytes = desk.read(kind);
        let header: Value = serde_json::Deserializer::from_slice(&bytes[8..]).into_iter().next().unwrap().unwrap();
        assert!(header["__metadata__"]["chainprobe_format"] == "2" && header.get("A.weight").is_none(), "{header}");

        // Nor does this release take it for a stream adapter if its metadata is lost.
        candle_core::safetensors::save(&tensors(desk.path(kind)), desk.path("bare")).unwrap();
        assert!(Adapter::load(&desk.path("bare"), Some(1)).is_err());
    }
    let stored = fixture("stored/format-1/train/adapter.safetensors");
    Adapter::load(stored.as_ref(), None).unwrap().save(&desk.path("again")).unwrap();
    assert_eq!(desk.read("again"), std::fs::read(stored).unwrap());
}

#[test]
fn a_trained_adapter_of_each_kind_is_the_one_that_other_commands_use() {
    let desk = Desk::new();
    desk.write("pairs.csv", "clean,corrupt,answer,foil\nK = bear; K,K = egg; K,bear,egg\n");
    let kinds = [
        ("--kind lora --layer 1", "lora adapter at layer 1"),
        ("--kind vector --layer 2", "vector adapter at layer 2"),
        ("--loop 1:3", "(2 re-entries of 1:3) with the adapter at layers 3 and 5"),
    ];
    for (kind, named) in kinds {
        let trained = desk.json(&format!("train --model @llama {kind} {SMALL} --text-tokens 8 --out t --force"));
        let on = "--model @llama --adapter t/adapter.safetensors";
        let reach = format!("reach {on} --depths 1-3 --n 3");
        assert_says(&desk.run(&reach), &[named]);
        assert_eq!(desk.json(&reach)["items"], trained["evaluation"]["items"]);
        let frozen = desk.json("reach --model @llama --depths 1-3 --n 3 --chains 2");
        assert_eq!(desk.json(&reach)["frozen"]["items"], frozen["items"]);

        let logits = desk.json(&format!("logits {on} --pairs pairs.csv"));
        let parts: f32 =
            ["heads", "mlps", "embeddings", "biases", "adapter"].iter().flat_map(|part| flat(&logits[part])).sum();
        assert_near(&[parts], &flat(&logits["total"]), 1e-4);
        let circuit = desk.json(&format!("circuit {on} --pairs pairs.csv --edges 100000 --no-curve"));
        assert_near(&flat(&circuit["circuit"]["value"]), &flat(&logits["total"]), 1e-4);
        desk.run(&format!("relay {on} --depth 2 --n 12"));
    }
}

#[test]
fn an_export_is_the_same_adapter_and_replaces_nothing_unasked() {
    let desk = Desk::new();
    let trained =
        desk.json("train --model @gpt2 --kind lora --layer 2 --steps 2 --max-depth 2 --kl 0 --no-eval --out t");
    assert_eq!(trained["settings"]["lr"], 3e-4);
    assert_says(&desk.run("export t/adapter.safetensors"), &["t/peft"]);
    let lens = |adapter: &str| {
        desk.json(&format!("lens --model @gpt2 --prompt K --force --adapter {adapter}"))["layers"].clone()
    };
    assert_eq!(lens("t/peft"), lens("t/adapter.safetensors"));
    desk.refuses("export t/adapter.safetensors", &["exists", "--force"]);
    desk.run("export t/adapter.safetensors --force");
    desk.write("r.toml", "[[step]]\ncommand = 'lens'\nprompt = 'K'\nadapter = 't/peft'");
    desk.run("study r.toml --model @gpt2 --out s");
    assert_eq!(desk.result("s/lens")["layers"], lens("t/peft"));
}

#[test]
fn a_loop_with_no_reentry_is_the_frozen_model_and_each_pass_has_its_own_layers() {
    let desk = Desk::new();
    let lens = |flags: &str| desk.json(&format!("lens --prompt 'K = egg' {flags}"))["layers"].clone();
    waves(&model("llama"))[2].1.save(&desk.path("loop")).unwrap();
    let frozen = lens("--model @llama");
    assert_eq!(lens("--model @llama --adapter loop --loops 0"), frozen);
    let looped = lens("--model @llama --loop 1:3 --loops 2");
    assert!(list(&looped).len() == 9 && list(&looped)[..4] == list(&frozen)[..4]);
    assert_eq!(list(&lens("--model @llama --loops 1")).len(), 9);
    assert_eq!(list(&lens("--model @ouro --loops 3"))[..4], list(&lens("--model @ouro"))[..4]);

    let lens = "lens --prompt K --model";
    desk.refuses(&format!("{lens} @llama --loop 2:5"), &["2:5", "0:4"]);
    desk.refuses(&format!("{lens} @llama --loops 1000"), &["1024 layers"]);
    desk.refuses(&format!("{lens} @llama --adapter loop --loop 0:2"), &["1:3"]);
    desk.refuses(&format!("{lens} @ouro --loop 0:1"), &["ouro"]);
    desk.refuses(&format!("{lens} @ouro --loops 0"), &["at least 1"]);
    desk.run("train --model @ouro --kind lora --layer 5 --loops 3 --steps 1 --max-depth 2 --kl 0 --no-eval --out o");
    let in_passes = format!("{lens} @ouro --adapter o/adapter.safetensors");
    assert_eq!(desk.json(&in_passes)["run"]["model"]["loops"]["count"], 3);
    desk.refuses(&format!("{in_passes} --loops 1"), &["layer 5", "0 to 1"]);
    desk.refuses("export o/adapter.safetensors", &["every pass"]);
    let train = "train --model @llama --steps 1";
    desk.refuses(&format!("{train} --loop 1:3 --kind lora"), &["loop", "lora"]);
    desk.refuses(&format!("{train} --loop 1:3 --layer 2"), &["--layer"]);
    desk.refuses(&format!("{train} --loop 1:3 --loops 0"), &["--loops"]);
    desk.refuses(&format!("{train} --kind vector --rank 2"), &["--rank"]);
    desk.refuses(&format!("{train} --kind lora --layer 4"), &["layer 4"]);
    desk.refuses(&format!("{train} --init @peft/llama"), &["--kind lora"]);
}

#[test]
fn an_ordinary_adapter_goes_with_its_block_in_a_loop() {
    let model = model("llama").looped(Some(1..3), 1).unwrap();
    let ids = model.tokenizer().ids(CLEAN).unwrap();
    for (layer, expected) in [(0, vec![0]), (2, vec![2, 4]), (3, vec![5]), (4, vec![6])] {
        let mut doubling = Adapter::of_kind(AdapterKind::Vector, model.architecture(), layer, 0, 0).unwrap();
        *doubling.parameters_mut().last_mut().unwrap() = 2.0;
        let mut batch = model.batch();
        let frozen = batch.prompt(&ids).unwrap();
        let by_hand = expected.into_iter().map(|layer| Edit::map_each(Site::Resid(layer), |x| x * 2.0)).collect();
        let reads = [vec![Edit::adapt(&doubling)], by_hand].map(|edits| {
            let run = batch.branch(frozen, edits).unwrap();
            batch.record(run, Site::Resid(6), [ids.len() - 1]).unwrap()
        });
        let results = model.run(&batch).unwrap();
        let [found, expected] = reads.map(|read| numbers(results.get(read).unwrap()));
        assert_close(&found, &expected, 1e-6, &format!("layer {layer}"));
    }
}

#[test]
fn a_sweep_trains_its_kind_and_slides_its_band() {
    let desk = Desk::new();
    let sweep =
        desk.json(&format!("sweep --model @llama --kind vector --loop 0:2 --layers 0,2 {SMALL} --text-tokens 8"));
    let settings = desk.result(text(&sweep["layers"][1]["runs"][0]["folder"]))["settings"].clone();
    assert_eq!([&settings["kind"], &settings["loop"]], ["vector", "2:4"]);
    desk.refuses("sweep --model @llama --loop 0:2 --layers 3", &["3:5"]);
}
