//! `train`, `sweep` and adapters' files.

use std::path::Path;

use chainprobe::engine::Adapter;
use serde_json::json;

use crate::common::*;

const SMALL: &str = "--max-depth 2 --batch 4 --text-batch 2 --text-tokens 12 --n 4";

#[test]
fn four_steps_with_the_penalty_match_pytorchs_adamw() {
    for (family, kernels) in FAMILIES.iter().zip(["auto", "portable"].iter().cycle()) {
        let (model, expected, mut adapter) = (
            load(&fixture(family), &options(chainprobe::engine::Device::Cpu, *kernels == "portable")),
            expected(family),
            adapter(),
        );
        let desk = Desk::new();
        desk.write(
            "p.json",
            json!([{"prompt": CLEAN, "answer": "bear"}, {"prompt": CORRUPT, "answer": "egg"}]).to_string(),
        );
        let given = chainprobe::tasks::read_programs(&desk.path("p.json")).unwrap();
        let programs = chainprobe::tasks::Programs::new(model.tokenizer(), Default::default()).given(given);
        let passages = [CLEAN, CORRUPT].map(|text| model.tokenizer().ids(text).unwrap()[..17].to_vec());
        let mut settings = chainprobe::experiments::train::Settings::default();
        (settings.steps, settings.batch, settings.lr, settings.kl, settings.text_batch) = (4, 2, Some(0.01), 0.5, 2);
        let subject = chainprobe::experiments::Subject::new(&model);
        let log = chainprobe::experiments::train::run(&subject, &programs, &passages, &mut adapter, &settings).unwrap();
        let log: Vec<f32> = log.iter().flat_map(|step| [step.loss as f32, step.grad_norm as f32]).collect();
        assert_close(&log, &expected["log"], 1e-4, family);
        assert_close(adapter.parameters(), &expected["trained"], 2e-4, family);
    }
}

#[test]
fn training_without_a_layer_picks_one_and_ends_with_reach_and_perplexity() {
    let desk = Desk::new();
    let (stdout, stderr) =
        desk.expect(0, &format!("train --model @llama --steps 300 --lr 0.02 --kl 0.1 {SMALL} --out t"));
    let (result, loss) =
        (desk.result("t"), |result: &serde_json::Value, step: usize| result["log"][step]["loss"].as_f64().unwrap());
    assert!(
        stderr.contains("safely before it")
            && stderr.contains("exact at depth 1:")
            && stdout.contains("Perplexity on 176 held-out tokens")
    );
    assert_eq!(result["settings"]["layer"], json!((0.7 * result["cutoff"]["value"].as_f64().unwrap()) as usize));
    assert!(
        (290..300).map(|step| loss(&result, step)).sum::<f64>()
            < 0.9 * (0..10).map(|step| loss(&result, step)).sum::<f64>()
    );
    // B starts at zero, so the first step's KL is 0.
    assert!(result["log"][0]["kl"].as_f64().unwrap().abs() < 1e-6 && result["log"][59]["kl"].as_f64().unwrap() > 1e-3);
    let reach = desk.json("reach --model @llama --adapter t/adapter.safetensors --depths 1-3 --n 4");
    assert_eq!(reach["items"], result["evaluation"]["items"]);
    assert_eq!(desk.names(&format!(".cache/passages/{}", desk.names(".cache/passages")[0])).len(), 2);
}

#[test]
fn the_final_test_passes_over_programs_that_were_trained_on() {
    let desk = Desk::new();
    desk.write("p.jsonl", desk.run("programs --model @qwen3 --chains 2 --depths 1,2 --n 3"));
    let result = desk.json(&format!("train --model @qwen3 --layer 1 --steps 1 --kl 0 --programs p.jsonl {SMALL}"));
    let (items, seen) = (list(&result["evaluation"]["items"]), desk.read_text("p.jsonl"));
    assert!(items.len() == 12 && items.iter().all(|item| !seen.contains(&item["prompt"].to_string())));
}

#[test]
fn a_killed_run_resumes_to_the_adapter_of_an_unbroken_one() {
    let (desk, train) = (Desk::new(), format!("train --model @qwen3 --layer 1 --steps 600 {SMALL}"));
    let unbroken = desk.json(&format!("{train} --out whole"));
    let mut child = desk.spawn(&format!("{train} --out broken"));
    wait_until("the state is saved", || desk.has_progress("broken"));
    child.kill().and_then(|()| child.wait()).unwrap();
    assert_eq!(desk.names("broken"), [".progress"]);
    assert!(desk.expect(0, &format!("{train} --out broken")).1.contains("Resuming after step"));
    assert_eq!(desk.read("broken/adapter.safetensors"), desk.read("whole/adapter.safetensors"));
    assert_eq!((figures(desk.result("broken")), desk.names("broken")), (figures(unbroken), desk.names("whole")));
}

#[test]
fn a_loss_that_is_not_finite_ends_the_run_and_keeps_the_last_good_adapter() {
    let desk = Desk::new();
    let (_, error) = desk.expect(
        1,
        &format!("train --model @olmo3 --init @adapter.safetensors --steps 5 --lr 1e30 --kl 0 {SMALL} --out t"),
    );
    assert!(
        error.contains("finite at step 2")
            && error.contains("--lr")
            && error.contains("t/adapter-last-good.safetensors"),
        "{error}"
    );
    assert_eq!(
        Adapter::load(&desk.path("t/adapter-last-good.safetensors"), None).unwrap().parameters(),
        adapter().parameters()
    );
    assert!(!desk.path("t/result.json").exists());
}

#[test]
fn the_papers_files_load_and_misfit_adapters_are_refused() {
    let desk = Desk::new();
    assert_eq!(Adapter::load(Path::new(&fixture("adapter.pt")), Some(1)).unwrap().parameters(), adapter().parameters());
    let lens = "lens --model @qwen3 --prompt K --adapter";
    assert_eq!(
        desk.json(&format!("{lens} @adapter.pt --adapter-layer 1"))["layers"],
        desk.json(&format!("{lens} @adapter.safetensors --force"))["layers"]
    );
    desk.refuses(&format!("{lens} @adapter.pt"), &["adapter.pt", "--adapter-layer"]);
    desk.refuses(&format!("{lens} @adapter.pt --adapter-layer 5"), &["layer 5", "0 to 4"]);
    desk.refuses(&format!("{lens} @adapter.safetensors --adapter-layer 2"), &["for layer 1"]);
    desk.refuses(&format!("{lens} @qwen3/config.json"), &["not an adapter"]);
    let zeros = |shape: &[usize]| {
        candle_core::Tensor::zeros(shape, candle_core::DType::F32, &candle_core::Device::Cpu).unwrap()
    };
    let narrow = [("A.weight", zeros(&[2, 8])), ("B.weight", zeros(&[8, 2])), ("s", zeros(&[1]))];
    candle_core::safetensors::save(&narrow.into(), desk.path("narrow.safetensors")).unwrap();
    desk.refuses(&format!("{lens} narrow.safetensors --adapter-layer 1"), &["width 8", "width 40"]);

    desk.run(&format!("train --model @llama --layer 1 --steps 1 --kl 0 --no-eval {SMALL} --out t"));
    assert!(desk.run(&format!("{lens} t/adapter.safetensors")).contains("was trained on"));
    assert!(!desk.run("lens --model @llama --prompt K --adapter t/adapter.safetensors").contains("was trained on"));
}

#[test]
fn a_sweep_trains_each_layer_and_seed_once() {
    let (desk, recipe) = (Desk::new(), format!("--model @llama --steps 3 --kl 0 {SMALL}"));
    let alone = desk.json(&format!("train {recipe} --layer 2 --seed 1"));
    let (stdout, stderr) = desk.expect(0, &format!("sweep {recipe} --layers 0,2 --seeds 0,1 --json"));
    let sweep: serde_json::Value = serde_json::from_str(&stdout).unwrap();
    assert_eq!(stderr.matches("already done").count(), 1);
    let runs = &sweep["layers"][1]["runs"];
    assert_eq!((&runs[1]["folder"], &runs[1]["depths"]), (&alone["settings"]["out"], &alone["evaluation"]["depths"]));
    assert_ne!(desk.result(text(&runs[0]["folder"]))["log"], alone["log"]);
    assert_eq!(
        list(&sweep["predictions"]).iter().map(|p| text(&p["rule"])).collect::<Vec<_>>(),
        ["cutoff", "depth", "value-copy"]
    );
    assert_eq!(
        desk.expect(0, &format!("sweep {recipe} --layers 0-2 --seeds 0,1")).1.matches("already done").count(),
        4
    );
}

#[cfg(not(feature = "cuda"))]
#[test]
fn asking_for_cuda_without_it_says_how_to_get_it() {
    Desk::new().refuses("reach --model @qwen3 --device cuda", &["--features cuda"]);
}

#[test]
fn rows_and_passages_are_shuffled_by_the_seed_unless_told_not_to() {
    let desk = Desk::new();
    let rows = (0..400).map(|row| format!("K = {row};,egg,{}\n", 1 + row / 200));
    desk.write("sorted.csv", "prompt,answer,depth\n".to_owned() + &rows.collect::<String>());
    desk.write("text.txt", (0..400).map(|row| format!("T = {row}\n")).collect::<String>());
    let step = |flags: &str| {
        let train = "train --model @llama --init @adapter.safetensors --programs sorted.csv --text text.txt --steps 1 --no-eval";
        desk.json(&format!("{train} {flags}"))["log"][0].clone()
    };
    let [first, second, in_order] = ["", "--seed 1", "--in-order"].map(step);
    assert_eq!([each(&first["correct"], "depth"), each(&in_order["correct"], "depth")], [json!([1, 2]), json!([1])]);
    assert!(first["kl"] != second["kl"] && first["kl"] != in_order["kl"]);
    assert_eq!(step("--in-order --seed 1"), in_order);

    let rows = (0..400).map(|row| format!("K = {row};,{}\n", ["egg", "cat"][row / 200]));
    desk.write("sorted.csv", "prompt,answer\n".to_owned() + &rows.collect::<String>());
    let trained = desk.json("train --model @llama --layer 1 --programs sorted.csv --steps 1 --kl 0 --n 20");
    let tested = flat(&trained["test"]["rows"]);
    assert!(tested.len() == 20 && tested[4] < 200.0 && tested[15] >= 200.0, "{tested:?}");
}
