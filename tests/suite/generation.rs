//! Generation with a cache, against whole passes over the text so far.

use chainprobe::engine::{Batch, CutMode, Decoding, Device, Edit, Model, Run, Site};
use serde_json::{Value, json};

use crate::common::*;

fn decoding(tokens: usize, temperature: f64) -> Decoding {
    let mut decoding = Decoding::default();
    (decoding.tokens, decoding.temperature) = (tokens, temperature);
    decoding
}

/// Greedily, and with nothing kept.
pub fn the_slow_way(model: &Model, batch: &mut Batch, mut run: Run, tokens: usize) -> Vec<u32> {
    let next = |_| {
        let read = batch.predict(run, batch.length(run).unwrap() - 1, &[]).unwrap();
        let top = model.run(batch).unwrap().get(read).unwrap().top;
        run = batch.extend(run, &[top]).unwrap();
        top
    };
    (0..tokens).map(next).collect()
}

/// The frozen runs on two prompts of different lengths, and one under each kind of edit.
fn runs(model: &Model, batch: &mut Batch) -> Vec<Run> {
    let ids = |text: &str| model.tokenizer().ids(text).unwrap();
    let wave: Vec<f32> = (0..model.architecture().width).map(|i| 2.0 * (1.7 * i as f32).cos()).collect();
    let clean = batch.prompt(&ids(CLEAN)).unwrap();
    let corrupt = batch.prompt(&ids(CORRUPT)).unwrap();
    let edits = [
        vec![Edit::replace(Site::Resid(1), [2, 15], corrupt), Edit::replace(Site::V(2), 14..19, corrupt)],
        vec![Edit::add(Site::Mlp(0), [4, 19], wave.clone())],
        vec![Edit::steer(Site::Resid(2), wave)],
        vec![Edit::zero_heads(1, [0, 2]), Edit::cut(0..3, [(19, 17), (19, 19)], CutMode::Drop)],
        vec![Edit::map(Site::Resid(1), 17..20, |x| x.broadcast_add(&x.sum_keepdim(0)?))],
        vec![Edit::map_each(Site::K(1), |x| x * -2.0), Edit::adapt(&adapter())],
        vec![Edit::adapt(&crate::adapters::waves(model)[0].1)],
    ];
    let mut runs = vec![clean, batch.prompt(&ids("K = egg")).unwrap()];
    runs.extend(edits.map(|edits| batch.branch(clean, edits).unwrap()));
    runs
}

#[test]
fn under_any_edit_the_cache_gives_what_whole_passes_do() {
    for family in ["gpt2", "olmo3", "gpt_neox", "qwen3_moe", "ouro", "qwen3_next", "olmo_hybrid"] {
        let exact = model(family);
        let expected: Vec<Vec<u32>> = (0..9)
            .map(|which| {
                let mut batch = exact.batch();
                let run = runs(&exact, &mut batch)[which];
                the_slow_way(&exact, &mut batch, run, 10)
            })
            .collect();
        assert!(expected[2..].iter().filter(|&text| *text != expected[0]).count() >= 4, "{family}");
        for options in engines() {
            let model = load(&fixture(family), &options);
            let mut batch = model.batch();
            let runs = runs(&model, &mut batch);
            assert_eq!(model.generate(&batch, &runs, &decoding(10, 0.0)).unwrap(), expected, "{family} {options:?}");
        }
    }
}

#[test]
fn neither_the_budget_nor_another_texts_end_changes_a_text() {
    ["olmo3", "qwen3_5"].into_iter().for_each(check_budgets_and_ends);
}

fn check_budgets_and_ends(family: &str) {
    let write = |memory: u64, decoding: &Decoding| {
        let mut options = options(Device::Cpu, false);
        options.memory = Some(memory);
        let model = load(&fixture(family), &options);
        let mut batch = model.batch();
        let prompts = (0..40).map(|i| (0..5 + i).map(|at| 1 + (at * i + i) % 89).collect::<Vec<u32>>());
        let runs: Vec<Run> = prompts.map(|prompt| batch.prompt(&prompt).unwrap()).collect();
        model.generate(&batch, &runs, decoding).unwrap()
    };
    let mut decoding = decoding(20, 0.8);
    let whole = write(2_000_000_000, &decoding);
    assert_eq!(write(49_500_000, &decoding), whole);
    decoding.stop = (0..30).collect();
    let cut: Vec<&[u32]> = whole.iter().map(|text| text.split_inclusive(|token| *token < 30).next().unwrap()).collect();
    assert!(cut.iter().any(|text| text.len() < 10) && cut.iter().any(|text| text.len() == 20));
    assert_eq!(write(2_000_000_000, &decoding), cut);
}

#[test]
fn tokens_are_drawn_from_the_softmax_at_the_temperature() {
    let model = model("llama");
    let mut batch = model.batch();
    let run = batch.prompt(&[3, 4, 5]).unwrap();
    let all: Vec<u32> = (0..model.architecture().vocabulary as u32).collect();
    let read = batch.predict(run, 2, &all).unwrap();
    let results = model.run(&batch).unwrap();
    let found = results.get(read).unwrap();
    let weights: Vec<f32> = found.logprobs.iter().map(|logprob| (logprob / 0.4).exp()).collect();
    let chance = weights[found.top as usize] / weights.iter().sum::<f32>();
    let drawn = model.generate(&batch, &[run; 4000], &decoding(1, 0.4)).unwrap();
    let share = drawn.iter().filter(|text| text[0] == found.top).count() as f32 / 4000.0;
    assert!(
        (share - chance).abs() < 4.0 * (chance / 4000.0).sqrt()
            && chance > 2.0 * found.logprobs[found.top as usize].exp()
    );
}

fn tokens(result: &Value, side: &str) -> Value {
    each(&result[side], "token_ids")
}

#[test]
fn the_command_ends_at_the_end_token_and_shows_the_frozen_text_beside_the_edited() {
    let desk = Desk::new();
    desk.copy("llama", "m");
    let generate = "generate --model m --prompt 'K = egg' --prompt '<b>=1' --tokens 8";
    let plain = desk.json(generate);
    assert!(plain.get("frozen").is_none() && list(&plain["outputs"][0]["token_ids"]).len() == 8);
    let adapted = desk.json(&format!("{generate} --adapter @adapter.safetensors"));
    assert!(adapted["frozen"] == plain["outputs"] && adapted["outputs"] != plain["outputs"]);
    desk.write("p.csv", "prompt\nK = egg\n<b>=1\n");
    assert_eq!(desk.json("generate --model m --data p.csv --tokens 8")["outputs"], plain["outputs"]);
    let drawn = |seed: u64| tokens(&desk.json(&format!("{generate} --temperature 1 --seed {seed} --force")), "outputs");
    assert!(drawn(0) == drawn(0) && drawn(0) != drawn(1));

    let first = &plain["outputs"][0]["token_ids"][0];
    desk.write("m/generation_config.json", json!({ "eos_token_id": [first] }).to_string());
    let ended = &desk.json(generate)["outputs"][0];
    assert_eq!([&ended["token_ids"], &ended["text"], &ended["ended"]], [&json!([first]), &json!(""), &json!(true)]);
    desk.refuses("generate --model @gpt2 --prompt K --tokens 257", &["257 more", "context of 256"]);
    desk.refuses("generate --model @gpt2 --prompt ''", &["no tokens"]);
}

#[test]
fn steering_adds_a_probes_direction_or_a_share_of_a_vector_adapter() {
    let desk = Desk::new();
    let generate = "generate --model @llama --prompt 'K = egg' --tokens 8";
    crate::adapters::waves(&model("llama"))[1].1.save(&desk.path("vector")).unwrap();
    let adapted = desk.json(&format!("{generate} --adapter vector"));
    assert_eq!(tokens(&desk.json(&format!("{generate} --steer vector")), "outputs"), tokens(&adapted, "outputs"));
    assert_eq!(
        tokens(&desk.json(&format!("{generate} --steer vector --strength 0")), "outputs"),
        tokens(&adapted, "frozen")
    );

    let rows: String =
        ('a'..='p').map(|c| format!("{c} = {},{}\n", if c < 'i' { "egg" } else { "bear" }, c < 'i')).collect();
    desk.write("d.csv", format!("prompt,label\n{rows}"));
    let classes = desk.json("probe --model @llama --data d.csv --labels classes --out p")["classes"].clone();
    let steer = format!("{generate} --steer p/directions.safetensors --layer 3");
    let steered = desk.json(&format!("{steer} --strength 2"));
    assert_eq!(steered["steered"], json!({"layers": [3], "strength": 2.0, "toward": classes[1]}));
    let away = desk.json(&format!("{steer} --strength -2 --toward {}", text(&classes[0])));
    assert!(away["outputs"] == steered["outputs"] && steered["outputs"] != steered["frozen"]);

    let model = model("llama");
    let weights = tensors(desk.path("p/directions.safetensors"))["weight"].get(3).unwrap();
    let direction = (weights.get(1).unwrap() - weights.get(0).unwrap()).unwrap();
    let by_hand = Edit::map_each(Site::Resid(3), move |h| {
        let unit = direction.broadcast_div(&direction.sqr()?.sum_all()?.sqrt()?)?;
        h + (h.sqr()?.sum_keepdim(1)?.sqrt()? * 2.0)?.broadcast_mul(&unit)?
    });
    let mut batch = model.batch();
    let run = batch.prompt(&model.tokenizer().ids("K = egg").unwrap()).unwrap();
    let run = batch.branch(run, [by_hand]).unwrap();
    assert_eq!(steered["outputs"][0]["token_ids"], json!(the_slow_way(&model, &mut batch, run, 8)));

    desk.refuses(&format!("{steer} --toward maybe"), &["--toward", "classes"]);
    desk.refuses(&format!("{steer} --loops 1"), &["directions.safetensors", "shape"]);
    desk.refuses(&format!("{generate} --steer @adapter.safetensors"), &["stream adapter", "--adapter"]);
    desk.refuses(&format!("{generate} --steer vector --layer 5"), &["layer 5"]);
}

/// Cancels the work once it is this far along.
struct Interrupt {
    at: f64,
    reached: std::sync::Mutex<Vec<f64>>,
}

impl chainprobe::Progress for Interrupt {
    fn advance(&self, fraction: f64) {
        self.reached.lock().unwrap().push(fraction);
    }

    fn is_cancelled(&self) -> bool {
        self.reached.lock().unwrap().last().is_some_and(|&last| last >= self.at)
    }
}

#[test]
fn texts_that_had_ended_are_kept_when_generation_is_interrupted() {
    let desk = Desk::new();
    desk.write("p.csv", (0..256).fold("prompt\n".to_owned(), |text, row| text + &format!("K = {row}\n")));
    let generate = |out: &str, at: f64| {
        let paths = ["p.csv", out].map(|name| desk.path(name));
        let settings =
            json!({"model": fixture("qwen3"), "data": paths[0], "out": paths[1], "tokens": 200, "temperature": 50});
        let progress = std::sync::Arc::new(Interrupt { at, reached: Default::default() });
        let done = chainprobe::runs::Command::new("generate", &settings).unwrap().run(progress.clone());
        (done.is_ok(), progress.reached.lock().unwrap()[0])
    };
    assert!(!generate("early", 0.2).0 && desk.has_progress("early"), "some texts end before their piece does");
    assert!(!generate("late", 0.6).0);
    assert_eq!([generate("late", 2.0), generate("whole", 2.0)], [(true, 0.5), (true, 0.0)]);
    assert!(generate("early", 2.0).0);
    for resumed in ["early", "late"] {
        assert_eq!(desk.result(resumed)["outputs"], desk.result("whole")["outputs"]);
    }
}
