//! What the commands do, from the library.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use chainprobe::engine::{Site, SiteKind};
use chainprobe::experiments::pairs::{TokenizedPairs, Uneven};
use chainprobe::experiments::record::{self, Positions};
use chainprobe::experiments::{Experiment, Subject, circuit, lens, logits, patch, paths, probe, reach, sweep};
use chainprobe::runs::{Command, Done};
use chainprobe::settings::Settings as _;
use chainprobe::tasks::{Design, Format, Labelled, Programs, Spans};
use chainprobe::{Error, InputKind, Progress, Silent, Spelling, study};
use serde_json::{Value, json};

use crate::common::*;

fn run(name: &str, settings: Value) -> Done {
    Command::new(name, &settings).unwrap().run(Arc::new(Silent)).unwrap()
}

fn on_cpu(desk: &Desk, out: &str, mut settings: Value) -> Value {
    let shared = json!({"model": fixture("qwen3"), "device": "cpu", "out": desk.path(out)});
    settings.as_object_mut().unwrap().extend(shared.as_object().unwrap().clone());
    settings
}

#[test]
fn a_command_gives_the_command_lines_result_and_each_reuses_the_others() {
    let desk = Desk::new();
    let done = run("reach", on_cpu(&desk, "own", json!({"depths": [1, 2], "n": 3, "threads": 1})));
    let typed = desk.json("reach --model @qwen3 --depths 1-2 --n 3 --out typed");
    assert_eq!(figures(done.json().unwrap()), figures(typed.clone()));
    assert_eq!(done.json().unwrap()["run"]["digest"], typed["run"]["digest"]);
    assert_eq!(done.json().unwrap()["settings"]["threads"], 1);
    assert_eq!(done.outcome::<reach::Outcome>().unwrap().curve.items.len(), 6);
    assert!(!done.is_reused() && done.page().is_file());

    let printed = desk.run("reach --model @qwen3 --depths 1-2 --n 3 --out own");
    assert!(printed.starts_with(&done.text()) && printed.contains("Reused"), "{printed}");
    assert!(run("reach", on_cpu(&desk, "typed", json!({"depths": "1-2", "n": 3}))).is_reused());
    assert_eq!(Done::open(&desk.path("typed")).unwrap().text(), done.text());

    let report = run("report", json!({"folders": [desk.path("own")], "out": desk.path("page")}));
    assert_eq!(report.text(), done.text());
    assert_eq!(Done::open(report.folder()).unwrap().text(), done.text());
    assert!(Done::open(&desk.path("none")).is_err() && done.outcome::<sweep::Outcome>().is_err());
}

#[test]
fn wrong_settings_are_refused_by_name_before_anything_runs() {
    for (name, settings, blamed, part) in [
        ("rech", json!({}), None, "is not one of"),
        ("reach", json!([1]), None, "a map"),
        ("reach", json!({"depts": 2}), None, "the settings are depths"),
        ("reach", json!({"n": 0}), Some("n"), "from 1 to"),
        ("reach", json!({"n": false}), Some("n"), "invalid value 'false'"),
        ("reach", json!({"chat": "no"}), Some("chat"), "invalid value 'no'"),
        ("reach", json!({"n": {"a": 1}}), Some("n"), "must be"),
        ("reach", json!({"model": ["a", "b"]}), Some("model"), "one value"),
        ("reach", json!({"adapter_layer": 1}), Some("adapter_layer"), "needs --adapter"),
        ("lens", json!({"prompt": ["a", "b"]}), Some("prompt"), "one value"),
        ("patch", json!({"pairs": [{"clean": "a"}]}), Some("pairs"), "the name of a file"),
        ("patch", json!({"clean": "a"}), Some("corrupt"), "unless --pairs"),
        ("lens", json!({}), Some("prompt"), "--prompt is required"),
        ("ablate", json!({"heads": 10.1}), Some("heads"), "in quotes"),
        ("ablate", json!({"edges": "none"}), Some("edges"), "parent, control"),
        ("train", json!({"no_eval": true, "no-eval": true}), None, "twice"),
        ("lab train", json!({"task": "set", "from": "a", "width": 8}), Some("from"), "cannot be used with --width"),
    ] {
        let Err(Error::Input(error)) = Command::new(name, &settings) else { panic!("{name} {settings} was taken") };
        assert_says(&error, &[part]);
        assert_eq!((error.setting, error.kind == InputKind::Setting), (blamed, blamed.is_some()), "{error}");
    }
}

#[test]
fn an_error_has_a_kind_and_each_spelling_leaves_the_users_text_alone() {
    let desk = Desk::new();
    let refusal = |name: &str, settings: Value| match Command::new(name, &settings).unwrap().run(Arc::new(Silent)) {
        Err(Error::Input(error)) => error,
        _ => panic!("{settings} was taken"),
    };
    let lens = |settings: Value| refusal("lens", on_cpu(&desk, "lens", settings));
    let tracking = lens(json!({"prompt": "K", "track": "a --n 5"}));
    assert_eq!((tracking.kind, tracking.setting), (InputKind::Setting, Some("track")));
    assert_says(tracking.message.spelt(Spelling::Keywords), &["`track` takes one token", "a --n 5"]);
    let blank = refusal("generate", on_cpu(&desk, "generate", json!({"prompt": ""})));
    assert_eq!((blank.kind, blank.setting), (InputKind::Setting, Some("prompt")));
    assert!(!blank.message.spelt(Spelling::Keywords).contains("--"));
    let starved = lens(json!({"prompt": "K", "memory": "1MB"}));
    assert_eq!((starved.kind, starved.setting), (InputKind::Memory, Some("memory")));
    assert_eq!(refusal("lens", json!({"prompt": "K", "model": "./nowhere"})).kind, InputKind::Model);
    desk.write("empty.csv", "a,b\n1,2\n");
    for file in ["empty.csv", "absent.csv"] {
        assert_eq!(refusal("probe", json!({"data": desk.path(file)})).kind, InputKind::File, "{file}");
    }
    run("lens", on_cpu(&desk, "lens", json!({"prompt": "K"})));
    assert_eq!(lens(json!({"prompt": "T"})).kind, InputKind::Occupied);
}

#[test]
fn typed_settings_give_the_command_lines_result_in_a_folder_and_in_memory() {
    let (desk, model) = (Desk::new(), model("qwen3"));
    let subject = Subject::new(&model);
    desk.write("p.csv", "clean,corrupt,answer,foil\nK = bear,K = egg,bear,egg\nT = cat,T = dog,cat,dog\n");
    let pairs = TokenizedPairs::read(&model, &desk.path("p.csv"), Uneven::Refuse).unwrap();
    let typed = |line: &str| desk.json(&format!("{line} --model @qwen3 --pairs p.csv"));

    let mut settings = patch::Settings::default();
    settings.site = vec![SiteKind::Head.into()];
    let in_memory = patch::run(&subject, &pairs, &settings).unwrap();
    assert_eq!(json!(in_memory.pooled()), typed("patch --site head --out patch")["pooled"]);
    let written = TokenizedPairs::new(&model, &[["K = bear", "K = egg", "bear", "egg"]], Uneven::Refuse).unwrap();
    assert_near(
        &patch::run(&subject, &written, &settings).unwrap().pairs[0].effect.concat(),
        &in_memory.pairs[0].effect.concat(),
        1e-5,
    );
    settings.measuring.common.model = fixture("qwen3").as_str().into();
    settings.measuring.common.output.out = Some(desk.path("patch").display().to_string());
    settings.set("pairs", desk.path("p.csv")).unwrap();
    assert!(Command::of(settings.clone()).unwrap().run(Arc::new(Silent)).unwrap().is_reused());
    assert_eq!(settings.clone().run(Arc::new(Silent)).unwrap().pooled(), in_memory.pooled());

    // `run` is handed its model and its pairs, so it refuses settings that name others.
    assert_says(&patch::run(&subject, &pairs, &settings).unwrap_err().to_string(), &["--pairs is not read"]);
    let mut beyond = circuit::Settings::default();
    assert!(beyond.set("edges", f64::NAN).is_err());
    beyond.steps = 1001;
    assert!(circuit::run(&subject, &pairs, &beyond).is_err() && Command::of(beyond).is_err());

    let programs = Programs::new(model.tokenizer(), Design::default()).sample(&[2], 1).unwrap();
    for (given, refusal) in
        [(json!({"heads": "1.0", "scan": 2}), "--scan is not read"), (json!({"controls": 5}), "needs")]
    {
        let mut settings = chainprobe::experiments::ablate::Settings::default();
        given.as_object().unwrap().iter().for_each(|(name, value)| settings.set(name, value).unwrap());
        let refused = chainprobe::experiments::ablate::run(&subject, &programs, &Design::default().format, &settings);
        assert_says(&refused.unwrap_err().to_string(), &[refusal]);
    }

    let mut settings = paths::Settings::default();
    settings.to = "2.1.q".parse().unwrap();
    assert_eq!(json!(paths::run(&subject, &pairs, &settings).unwrap().effect), typed("paths --to 2.1.q")["effect"]);
    assert_eq!(json!(logits::run(&subject, &pairs).unwrap().clean.heads), typed("logits")["heads"]);
    let (found, _) = circuit::run(&subject, &pairs, &circuit::Settings::default()).unwrap();
    assert_eq!(json!(found.circuit.edges), typed("circuit")["circuit"]["edges"]);
    let too_high = chainprobe::engine::Adapter::new(model.architecture(), 4, 2, 0).unwrap();
    let shallow = crate::common::model("ouro").looped(None, 1).unwrap();
    let refused = circuit::run(&Subject::new(&shallow).with_adapter(&too_high), &pairs, &circuit::Settings::default());
    assert_says(&refused.unwrap_err().to_string(), &["the adapter"]);
    let mut settings = lens::Settings::default();
    settings.prompt = "K =".into();
    let top = lens::run(&subject, &settings).unwrap().layers[4].top[0].id;
    assert_eq!(json!(top), desk.json("lens --model @qwen3 --prompt 'K ='")["layers"][4]["top"][0]["id"]);
}

#[test]
fn a_sweep_and_a_study_run_from_the_library() {
    let desk = Desk::new();
    let training = json!({"layers": [0, 2], "steps": 2, "max_depth": 2, "kl": 0, "n": 2, "text_tokens": 4});
    desk.write("text.txt", "K = bear and T = egg\n");
    let mut settings = on_cpu(&desk, "sweep", training);
    settings["text"] = json!(desk.path("text.txt"));
    let outcome: sweep::Outcome = run("sweep", settings).outcome().unwrap();
    assert_eq!(outcome.layers.iter().map(|layer| layer.layer).collect::<Vec<_>>(), [0, 2]);
    let part = Done::open(outcome.layers[1].runs[0].folder.as_ref()).unwrap().json().unwrap();
    assert_eq!((&part["kind"], &part["layer"]), (&json!("train"), &json!(2)));

    desk.write("r.toml", "[[step]]\ncommand = 'record'\nprompt = ['K, T', 'b']\nlayers = 1\n");
    let settings = on_cpu(&desk, "study", json!({"recipe": desk.path("r.toml")}));
    let done = study::run(&settings, Arc::new(Silent)).unwrap();
    assert_eq!(done.json().unwrap()["tasks"][0]["error"], Value::Null);
    assert_eq!(Done::open(done.folder()).unwrap().text(), done.text());
    assert_eq!(desk.result("study/record")["prompts"], json!(["K, T", "b"]));
}

#[test]
fn probes_and_records_equal_the_commands() {
    let (desk, model) = (Desk::new(), model("qwen3"));
    let subject = Subject::new(&model);
    let rows: Vec<(String, &str)> = ('a'..='p')
        .zip(["bear", "egg"].into_iter().cycle())
        .map(|(name, root)| (format!("{name} = {root}"), root))
        .collect();
    desk.write(
        "d.jsonl",
        rows.iter().map(|(p, l)| format!("{}\n", json!({"prompt": p, "label": l}))).collect::<String>(),
    );
    let examples: Vec<Labelled> = rows.iter().map(|(prompt, label)| Labelled::class(prompt, label)).collect();
    let probed = probe::run(&subject, &examples, 3).unwrap();
    desk.run("probe --model @qwen3 --data d.jsonl --seed 3 --out p");
    assert_eq!(probed.outcome, Done::open(&desk.path("p")).unwrap().outcome().unwrap());
    let saved = tensors(desk.path("p/directions.safetensors"));
    assert_eq!((probed.weight.dims(), numbers(&probed.bias)), (&[5, 2, 40][..], numbers(&saved["bias"])));
    let mixed = [examples, vec![Labelled::number("z", 1.0).in_group("g")]].concat();
    assert!(probe::run(&subject, &mixed, 0).is_err() && probe::run(&subject, &[], 0).is_err());

    let sites = [Site::Resid(2), SiteKind::Head.at(1)];
    let recorded = record::run(&subject, &["K = bear", "T"], &sites, &Positions::Last).unwrap();
    desk.run("record --model @qwen3 --prompt 'K = bear' --prompt T --site resid.2,head.1 --positions last --out r");
    let saved = tensors(desk.path("r/activations.safetensors"));
    for (site, found) in sites.iter().zip(&recorded.activations) {
        assert_close(&numbers(found), &numbers(&saved[&site.to_string()]), 1e-6, "recorded");
    }
    assert!(record::run(&subject, &["K"], &[Site::Mlp(4)], &Positions::All).is_err());
    assert!(record::run(&subject, &["K"], &sites, &Positions::These(vec![])).is_err());
}

#[test]
fn spans_find_each_lines_text() {
    let model = model("llama");
    let tokenizer = model.tokenizer();
    for program in Programs::new(tokenizer, Design::default()).sample(&[3], 4).unwrap() {
        let spans = Spans::new(&program, &Format::default(), tokenizer).unwrap();
        let text = |positions: std::ops::Range<usize>| tokenizer.tokens(&spans.ids()[positions]).concat();
        for line in &program.lines {
            assert_eq!(
                text(spans.tokens(line.chain, line.level).unwrap()),
                format!("{} = {}\n", line.name, line.value)
            );
            let pointer = spans.pointer(line.chain, line.level).unwrap();
            assert_eq!(text(pointer..pointer + 1).trim(), line.value);
        }
        assert!(text(spans.query()).starts_with("print("));
        assert_eq!([(3, 1), (0, 0), (0, 4)].map(|(chain, level)| spans.pointer(chain, level)), [None; 3]);
    }
}

/// Cancels after some advances.
struct Impatient(AtomicUsize);

impl Progress for Impatient {
    fn is_cancelled(&self) -> bool {
        self.0.fetch_update(Ordering::Relaxed, Ordering::Relaxed, |left| left.checked_sub(1)).is_err()
    }
}

#[test]
fn cancelled_work_stops_and_can_be_taken_up_again() {
    let desk = Desk::new();
    let training = json!({"layer": 1, "steps": 60, "batch": 1, "max_depth": 2, "kl": 0, "no_eval": true});
    for (name, advances, settings) in [
        ("train", 55, on_cpu(&desk, "train", training.clone())),
        ("relay", 2, on_cpu(&desk, "relay", json!({"depth": 2, "n": 16}))),
        ("cutoff", 7, on_cpu(&desk, "cutoff", json!({"n": 2}))),
        ("lab train", 3, json!({"task": "set", "steps": 6, "batch": 4, "n": 4, "out": desk.path("lab train")})),
    ] {
        let stopped = Command::new(name, &settings).unwrap().run(Arc::new(Impatient(advances.into())));
        assert!(matches!(stopped, Err(Error::Cancelled)), "{name}");
        assert!(!desk.path(name).join("result.json").exists());
        assert!(name != "train" || desk.has_progress(name));
        assert!(!run(name, settings).is_reused());
    }
    run("train", on_cpu(&desk, "unbroken", training));
    assert_eq!(desk.read("train/adapter.safetensors"), desk.read("unbroken/adapter.safetensors"));
}
