//! The Jacobian lens. `tests/reference/audit_features.py` checks its commands against autograd, and
//! `benches/jacobian.py` against TransformerLens.

use chainprobe::engine::{Edit, Site};
use serde_json::json;

use crate::common::*;

fn desk() -> Desk {
    let desk = Desk::new();
    desk.write("text.txt", "K\nK = bear; print(K) and more\nThe tide went out before dawn.\n");
    desk
}

const FIT: &str = "jacobian --model @qwen3 --text text.txt --skip 2 --tokens 9";

#[test]
fn each_row_matches_finite_differences_in_every_kernel_set() {
    const STEP: f32 = 2e-3;
    for (family, options) in ["qwen3", "gemma2", "gpt_neox", "qwen3_5", "ouro"]
        .into_iter()
        .flat_map(|family| engines().into_iter().map(move |own| (family, own)))
    {
        let model = load(&fixture(family), &options);
        let (layers, width) = (model.architecture().layers, model.architecture().width);
        let ids = &model.tokenizer().ids(CLEAN).unwrap()[..6];
        let mut batch = model.batch();
        let run = batch.prompt(ids).unwrap();
        let jacobians = model.jacobians(batch, run, 2, &|_| Ok(())).unwrap();

        // Moving all four positions by a vector moves the last layer's mean over them by J times that vector.
        let vector: Vec<f32> = (0..width).map(|i| (1.7 * i as f32).cos()).collect();
        for layer in [0, 2, layers] {
            let mut batch = model.batch();
            let run = batch.prompt(ids).unwrap();
            let reads = [STEP, -STEP].map(|step| {
                let moved =
                    batch.branch(run, [Edit::add(Site::Resid(layer), 2..6, vector.iter().map(|x| step * x).collect())]);
                batch.record(moved.unwrap(), Site::Resid(layers), 2..6).unwrap()
            });
            let results = model.run(&batch).unwrap();
            let [up, down] = reads.map(|read| numbers(&results.get(read).unwrap().mean(0).unwrap()));
            let expected: Vec<f32> = up.iter().zip(down).map(|(up, down)| (up - down) / (2.0 * STEP)).collect();
            let rows = jacobians[layer * width * width..][..width * width].chunks(width);
            let found: Vec<f32> = rows.map(|row| row.iter().zip(&vector).map(|(a, b)| a * b).sum()).collect();
            assert_close(&found, &expected, 2e-2, &format!("{family} at {layer}, {options:?}"));
        }
    }
}

#[test]
fn the_lens_is_the_mean_over_the_passages_that_are_long_enough() {
    let desk = desk();
    let both = desk.json(&format!("{FIT} --out both"));
    assert_eq!((list(&both["passages"]).len(), &both["too_short"]), (2, &json!(1)));
    desk.run(&format!("{FIT} --n 1 --out first"));
    desk.write("text.txt", "The tide went out before dawn.");
    desk.run(&format!("{FIT} --out second"));
    let [both, first, second] = ["both", "first", "second"]
        .map(|folder| tensors(desk.path(&format!("{folder}/lens.safetensors")))["J"].clone());
    assert_eq!(both.dims(), [5, 40, 40]);
    assert_close(&numbers(&both), &numbers(&((first + second).unwrap() / 2.0).unwrap()), 1e-5, "the mean");
    desk.refuses("jacobian --model @qwen3 --text text.txt --tokens 17", &["--skip"]);
    desk.refuses("jacobian --model @qwen3 --text text.txt --skip 60", &["no passage of over 61 tokens"]);
}

#[test]
fn fitting_resumes_after_an_interruption() {
    let desk = Desk::new();
    desk.write("text.txt", (0..60).map(|index| format!("{index} K = bear; print(K) and more\n")).collect::<String>());
    let mut child = desk.spawn(&format!("{FIT} --out r"));
    wait_until("a passage is saved", || desk.has_progress("r"));
    child.kill().and_then(|()| child.wait()).unwrap();
    let [resumed, fresh] = ["r", "fresh"].map(|out| desk.json(&format!("{FIT} --out {out}")));
    assert_eq!(resumed["layers"], fresh["layers"]);
    assert_eq!(desk.read("r/lens.safetensors"), desk.read("fresh/lens.safetensors"));
}

#[test]
fn a_published_lens_counts_blocks_and_may_lack_some() {
    // It has the identity for block 0, and its negative for block 2, in f16.
    let desk = Desk::new();
    let lens = "lens --model @qwen3 --prompt 'K = bear' --track egg";
    let [plain, through] = ["", "--jacobian @lens.pt"].map(|flag| desk.json(&format!("{lens} {flag}")));
    assert_eq!(each(&through["layers"], "layer"), json!([1, 3, 4]));
    assert_near(&flat(&through["layers"][0]), &flat(&plain["layers"][1]), 1e-4);
    assert_near(&flat(&through["layers"][2]), &flat(&plain["layers"][4]), 1e-4);
    let rank = |result: &serde_json::Value, index: usize| result["tracked"]["rank"][2][index].as_u64().unwrap();
    assert_eq!(rank(&through, 1) + rank(&plain, 3), 443);
    assert_says(&through["run"]["notes"].to_string(), &["fitted on other"]);
    desk.refuses(&format!("{lens} --jacobian @lens.pt --loop 1:3 --loops 1"), &["run again"]);
    desk.refuses("relay --model @qwen3 --depth 2 --n 40 --order chain --jacobian @lens.pt", &["--order level"]);
    assert_says(&desk.run("relay --model @qwen3 --depth 2 --n 24 --jacobian @lens.pt"), &["too few"]);
    desk.refuses("lens --model @qwen3 --prompt K --jacobian @vector.pt", &["no Jacobian lens"]);
    desk.refuses("lens --model @qwen3 --prompt K --jacobian @adapter.safetensors", &["no tensor `J`"]);
}

#[test]
fn a_tokens_direction_steers_toward_it_and_a_lens_knows_its_adapter() {
    let desk = desk();
    desk.run(&format!("{FIT} --out j"));
    let lens = "lens --model @qwen3 --prompt 'K =' --track egg --jacobian j/lens.safetensors";
    let tracked = desk.json(&format!("{lens} --out l"));
    let steered = desk.json(
        "generate --model @qwen3 --prompt 'K =' --tokens 1 --steer l/directions.safetensors --layer 3 --strength 3",
    );
    assert_eq!(steered["outputs"][0]["token_ids"][0], tracked["tracked"]["id"]);
    desk.run("score --model @qwen3 --text text.txt --remove l/directions.safetensors");
    assert_says(&desk.run(&format!("{lens} --adapter @adapter.safetensors")), &["fitted without the adapter"]);
    desk.refuses(&format!("{lens} --loop 1:3 --loops 1"), &["[5, 40, 40]", "[7, 40, 40]"]);
}
