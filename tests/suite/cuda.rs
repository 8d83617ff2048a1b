//! Whole commands on the CUDA kernels, under emulation and on a GPU, beside the same commands on the CPU's kernels.

use serde_json::Value;

use crate::common::*;

/// For each place where the CUDA kernels can run, a desk and the flags that choose it.
fn desks() -> impl Iterator<Item = (Desk, String)> {
    cuda_engines().into_iter().map(|options| {
        let mut desk = Desk::new();
        if !options.device.is_cpu() {
            desk.variables.push(("CUDA_VISIBLE_DEVICES", std::env::var("CUDA_VISIBLE_DEVICES").unwrap_or("0".into())));
        }
        (desk, format!("--device {} --kernels cuda", options.device))
    })
}

/// Two results must be the same but for the last digits of their numbers.
#[track_caller]
fn assert_agree(found: &Value, expected: &Value, tolerance: f64, path: &str) {
    match (found, expected) {
        (Value::Number(found), Value::Number(expected)) => {
            let (found, expected) = (found.as_f64().unwrap(), expected.as_f64().unwrap());
            assert!((found - expected).abs() <= tolerance * expected.abs().max(1.0), "{path}: {found} for {expected}");
        }
        (Value::Array(found), Value::Array(expected)) if found.len() == expected.len() => {
            found.iter().zip(expected).for_each(|(found, expected)| assert_agree(found, expected, tolerance, path));
        }
        (Value::Object(found), Value::Object(expected)) if found.len() == expected.len() => {
            for (key, expected) in expected {
                assert_agree(&found[key], expected, tolerance, &format!("{path}.{key}"));
            }
        }
        _ => assert_eq!(found, expected, "{path}"),
    }
}

#[test]
fn commands_give_the_cpus_results() {
    for (desk, cuda) in desks() {
        let labels = (0..24).map(|i| format!("K = {} {i},{}\n", ["bear", "egg"][i % 2], i % 2));
        desk.write("labels.csv", labels.fold("prompt,label\n".to_owned(), |text, line| text + &line));
        for command in [
            "reach --model @qwen3 --n 3 --depths 1,6",
            "ablate --model @gemma3_text --n 2 --depths 5 --edges parent,query --layers 1:3 --no-renormalize",
            "strides --model @olmo3 --n 2 --depth 5",
            &format!("patch --model @llama {PAIR_FLAGS} --site head"),
            // 30 programs are fitted on, which is fewer than the width: so the Gram matrices are the device's.
            "relay --model @qwen3 --n 40 --depth 3 --token pointer,last --adapter @adapter.safetensors",
            "probe --model @gpt2 --data labels.csv",
            "train --model @olmo --layer 1 --steps 3 --max-depth 3 --batch 3 --text-batch 2 --text-tokens 12 --no-eval",
        ] {
            let expected = figures(desk.json(&format!("{command} --device cpu")));
            assert_agree(&figures(desk.json(&format!("{command} {cuda} --dtype f32"))), &expected, 2e-4, command);
        }
    }
}

#[test]
fn a_command_of_several_batches_finds_the_same_when_each_is_filled_during_the_one_before() {
    for (desk, cuda) in desks() {
        let command = "reach --model @qwen3 --n 40 --depths 2,5";
        let memory = if cuda.contains("cpu") { "50MB" } else { "502MB" };
        let found = desk.json(&format!("{command} {cuda} --dtype f32 --memory {memory}"));
        assert_agree(&found["items"], &desk.json(&format!("{command} --device cpu"))["items"], 2e-4, command);

        let passages = (0..150).map(|i| format!("{i} {}\n", "K = bear. B = K. ".repeat(2 + i % 5)));
        desk.write("text.txt", passages.collect::<String>());
        let command = "score --model @qwen3 --text text.txt";
        let found = figures(desk.json(&format!("{command} {cuda} --dtype f32 --memory {memory}")));
        assert_agree(&found, &figures(desk.json(&format!("{command} --device cpu"))), 2e-4, command);
    }
}

/// Which card computes a layer changes no number, so a mistake in dividing the model cannot hide in the rounding.
#[test]
#[cfg(feature = "emulate-cuda")]
fn two_and_three_emulated_cards_give_exactly_what_one_gives() {
    let desk = Desk::new();
    desk.write("text.txt", "The tide went out before dawn.\nNobody had told the miller.\n");
    let train = "train --steps 2 --batch 2 --max-depth 1 --text-batch 1 --text-tokens 6 --no-eval";
    for command in [
        format!("{train} --model @qwen3 --layer 1"),
        format!("{train} --model @llama --layer 3 --kind lora"),
        format!("{train} --model @llama --loop 1:3"),
        format!("{train} --model @ouro --layer 1"),
        format!("circuit --model @olmo3 {PAIR_FLAGS} --steps 2 --edges 40 --no-curve"),
        format!("paths --model @gpt2 {PAIR_FLAGS}"),
        format!("logits --model @gemma3_text {PAIR_FLAGS}"),
        format!("patch --model @gpt_neox {PAIR_FLAGS} --site k --method gradient"),
        "lens --model @qwen3 --prompt K=".into(),
        "generate --model @qwen3_next --prompt K= --prompt T --tokens 4".into(),
        "jacobian --model @gpt2 --text text.txt --n 1 --tokens 4 --skip 1".into(),
    ] {
        let on = |device: &str| figures(desk.json(&format!("{command} --device {device} --kernels cuda")));
        let expected = on("cpu");
        for device in ["cpu:0,1", "cpu:0,1,2"] {
            assert_agree(&on(device), &expected, 1e-12, &command);
        }
    }
}

#[test]
fn a_relay_in_several_passes_finds_the_same() {
    for (desk, cuda) in desks() {
        let command = "relay --model @qwen3 --n 48 --depth 4";
        let memory = if cuda.contains("cpu") { "52MB" } else { "504MB" };
        let found = desk.json(&format!("{command} {cuda} --dtype f32 --memory {memory}"));
        assert_eq!(found["grids"], desk.json(&format!("{command} --device cpu"))["grids"]);
    }
}

#[test]
fn a_killed_training_resumes_to_the_same_adapter() {
    for (desk, cuda) in desks() {
        let steps = if cuda.contains("cpu") { 80 } else { 800 };
        let command = format!(
            "train --model @qwen3 {cuda} --dtype bf16 --layer 3 --steps {steps} --max-depth 2 --batch 2 --text-batch 1 \
             --text-tokens 8 --text text.txt --no-eval"
        );
        desk.write("text.txt", "The tide went out before dawn.\nNobody had told the miller.\n");
        desk.run(&format!("{command} --out whole"));
        let mut child = desk.spawn(&format!("{command} --out broken"));
        wait_until("some steps are saved", || desk.has_progress("broken"));
        child.kill().and_then(|()| child.wait()).unwrap();
        assert!(desk.expect(0, &format!("{command} --out broken")).1.contains("Resuming after step"));
        assert_eq!(desk.read("broken/adapter.safetensors"), desk.read("whole/adapter.safetensors"));
    }
}

#[test]
fn a_sweep_in_bf16_measures_its_cutoff_in_split() {
    for (desk, cuda) in desks() {
        let recipe = "--layers 1 --steps 1 --kl 0 --max-depth 2 --batch 2 --n 2 --text-tokens 4";
        desk.run(&format!("sweep --model @llama {cuda} --dtype bf16 {recipe} --out s"));
        for (part, dtype) in [("s", "bf16"), ("s/cutoff", "split"), ("s/layer-1-seed-0", "bf16")] {
            let result = desk.result(part);
            assert_eq!([&result["run"]["dtype"], &result["settings"]["dtype"]], [dtype; 2], "{part}");
        }
        let in_f32 = desk.json("cutoff --model @llama --device cpu");
        assert_eq!(desk.result("s/cutoff")["cutoff"], in_f32["cutoff"]);
    }
}

#[test]
fn split_says_when_it_keeps_the_weights_in_f32() {
    for (desk, cuda) in desks() {
        for (family, is_bf16) in [("qwen3", true), ("mistral", false), ("gpt2", false)] {
            let (_, notes) = desk.expect(0, &format!("lens --model @{family} --prompt K {cuda} --dtype split"));
            assert_eq!(notes.contains("keeps them in f32"), !is_bf16, "{family}");
        }
    }
}

#[test]
#[cfg(feature = "cuda")]
fn a_gpu_patches_in_split_and_scores_in_bf16_unless_told() {
    for (desk, _) in desks().filter(|(_, cuda)| !cuda.contains("cpu")) {
        let dtype = |command: &str| desk.json(&format!("{command} --model @qwen3"))["run"]["dtype"].clone();
        assert_eq!(dtype("reach --n 1"), "bf16");
        assert_eq!(dtype(&format!("patch {PAIR_FLAGS}")), "split");
        assert_eq!(dtype(&format!("patch {PAIR_FLAGS} --dtype bf16")), "bf16");
    }
}

#[test]
fn a_result_notes_heads_that_are_too_wide_for_the_kernels() {
    for (desk, cuda) in desks() {
        for (width, is_too_wide) in [(16, false), (640, true)] {
            let shape = format!("--blocks 1 --heads 1 --width {width} --mlp 8");
            for command in [
                format!("lab train set --length 2 {shape} --steps 1 --batch 1 --n 1 --out model-{width}"),
                format!("lab inspect model-{width} --n 2 --clusters 1"),
                format!("lens --model model-{width} --prompt 1 --dtype f32"),
            ] {
                let notes = desk.json(&format!("{command} {cuda}"))["run"]["notes"].to_string();
                assert_eq!(notes.contains("too wide"), is_too_wide, "{command}: {notes}");
            }
        }
    }
}

#[test]
fn the_lab_gives_the_cpus_results() {
    for (desk, cuda) in desks() {
        for (name, flags) in [
            ("gpt2", "set --length 4 --untied --dropout 0.2 --validate-every 2"),
            ("llama", "chains --length 2 --blocks 1 --loops 3 --min-loops 1 --width 16 --heads 2"),
        ] {
            let train = format!("lab train {flags} --steps 4 --batch 6 --n 4 --test-every 4 --init-rate 0.5");
            let expected = desk.json(&format!("{train} --out {name}"));
            let found = desk.json(&format!("{train} {cuda} --out {name}-cuda"));
            assert_ne!(found["run"]["digest"], expected["run"]["digest"]);
            for field in ["log", "tests", "validations"] {
                assert_agree(&found[field], &expected[field], 2e-4, field);
            }
        }
        let pruned = |flags: &str| figures(desk.json(&format!("lab prune gpt2 --steps 2 --n 3 --sets 1 {flags}")));
        assert_agree(&pruned(&cuda), &pruned(""), 2e-4, "prune");
        let inspected = |flags: &str| desk.json(&format!("lab inspect llama --n 3 --clusters 1 {flags}"));
        let [found, expected] = [&*cuda, ""].map(|flags| inspected(flags)["models"][0]["attention"]["heads"].clone());
        assert_agree(&found, &expected, 2e-4, "inspect");
    }
}

#[test]
fn a_killed_training_in_the_lab_resumes_to_the_same_weights() {
    for (desk, cuda) in desks() {
        let tiny = "--length 2 --blocks 1 --heads 1 --width 4 --batch 1 --n 1 --test-every 400 --dropout 0.1";
        let train = format!("lab train identity {tiny} --steps 400 {cuda}");
        desk.run(&format!("{train} --out whole"));
        let mut child = desk.spawn(&format!("{train} --out broken"));
        wait_until("the state is saved", || desk.has_progress("broken"));
        child.kill().and_then(|()| child.wait()).unwrap();
        assert!(desk.expect(0, &format!("{train} --out broken")).1.contains("Resuming after step"));
        assert_eq!(desk.read("broken/model.safetensors"), desk.read("whole/model.safetensors"));
    }
}
