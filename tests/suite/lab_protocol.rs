//! The lab's options for the papers' protocols: heads, initialisation, dropout, patience, donors, loops and grammars.

use serde_json::{Value, json};

use crate::common::*;
use crate::lab::weights;

const FROZEN: &str = "--steps 1 --batch 2 --n 1 --freeze attention,mlp,embeddings,norms";
const HEAD: &str = "lm_head.weight";
const EMBEDDING: &str = "transformer.wte.weight";

#[test]
fn a_head_is_untied_on_request_and_is_never_lost() {
    let desk = Desk::new();
    desk.run(&format!("lab train set {FROZEN} --out tied"));
    desk.run(&format!("lab train set {FROZEN} --untied --seed 1 --out untied"));
    let [tied, untied] = ["tied", "untied"].map(|folder| weights(&desk, folder));
    assert!(!tied.contains_key(HEAD) && untied[HEAD] != untied[EMBEDDING]);

    desk.run(&format!("lab train set {FROZEN} --from tied --untied --out a"));
    desk.run("lab graft --embeddings tied --untied --out b");
    assert!(["a", "b"].iter().all(|folder| weights(&desk, folder)[HEAD] == tied[EMBEDDING]));
    desk.run("lab graft --attention tied --embeddings untied --out c");
    assert_eq!(weights(&desk, "c")[HEAD], untied[HEAD]);

    // The random start and a graft of the same seed differ in the grafted part alone.
    desk.run(&format!("lab train haystack {FROZEN} --untied --scaled-init --out fresh"));
    desk.run("lab graft --attention untied --task haystack --untied --scaled-init --out graft");
    let fresh = weights(&desk, "fresh");
    assert!(weights(&desk, "graft").iter().all(|(name, own)| name.contains(".attn.") || *own == fresh[name]));
}

#[test]
fn scaled_initialisation_shrinks_just_the_matrices_that_write_to_the_stream() {
    let desk = Desk::new();
    desk.run(&format!("lab train set {FROZEN} --blocks 8 --out plain"));
    desk.run(&format!("lab train set {FROZEN} --blocks 8 --scaled-init --out scaled"));
    let scaled = weights(&desk, "scaled");
    for (name, plain) in weights(&desk, "plain") {
        let factor = if name.ends_with("c_proj.weight") { 0.25 } else { 1.0 };
        assert_eq!(scaled[&name], plain.iter().map(|x| factor * x).collect::<Vec<_>>(), "{name}");
    }
}

#[test]
fn dropout_acts_in_training_and_never_in_a_test() {
    let desk = Desk::new();
    let [plain, dropped] =
        ["", "--dropout 0.5"].map(|flags| desk.json(&format!("lab train set {FROZEN} --init-rate 0.3 {flags}")));
    assert_eq!(dropped["tests"], plain["tests"]);
    assert_ne!(dropped["log"][0]["loss"], plain["log"][0]["loss"]);
    desk.refuses("lab train set --dropout 1", &["--dropout", "under 1"]);
}

#[test]
fn a_donor_trains_until_it_has_learnt_resumes_under_dropout_and_a_graft_warns_of_one_that_has_not() {
    let desk = Desk::new();
    let train = "lab train identity --length 4 --batch 32 --lr 0.01 --warmup 50 --schedule constant --dropout 0.05 \
                 --n 100 --patience 6 --save-every 300";
    let whole = desk.json(&format!("{train} --out whole"));
    let steps = list(&whole["log"]).len();
    let validations = list(&whole["validations"]);
    let accuracy = |validation: &Value| validation["token_accuracy"].as_f64().unwrap();
    let (before, after) = validations.split_at(validations.len() - 6);
    assert!(steps < 10_000 && steps == 100 * validations.len());
    assert!(after.iter().all(|own| own["length"] == 4 && accuracy(own) <= accuracy(&before[before.len() - 1])));
    assert_eq!(list(&whole["tests"]).last().unwrap()["step"], steps);
    assert_eq!(serde_json::from_slice::<Value>(&desk.read("whole/config.json")).unwrap()["chainprobe"]["step"], steps);
    let again = desk.json(&format!("{train} --out whole"));
    assert_eq!(again["run"]["seconds"], whole["run"]["seconds"], "it is reused, though it has not every checkpoint");

    let mut child = desk.spawn(&format!("{train} --out broken --threads 1"));
    wait_until("the state is saved", || desk.has_progress("broken"));
    child.kill().and_then(|()| child.wait()).unwrap();
    assert!(desk.expect(0, &format!("{train} --out broken")).1.contains("Resuming after step"));
    assert_eq!(desk.read("broken/model.safetensors"), desk.read("whole/model.safetensors"));

    desk.run("lab train identity --steps 2 --batch 2 --n 500 --out raw");
    desk.run("lab train dyck --steps 2 --batch 2 --n 2 --out brackets");
    assert!(!desk.run("lab graft --attention whole --mlp brackets").contains("has not learnt"));
    assert_says(&desk.run("lab graft --attention whole --mlp raw --out g"), &["donor raw has not learnt `identity`"]);
    let tested = list(&desk.result("raw")["tests"])[1]["token_accuracy"].clone();
    assert_eq!(desk.result("g")["donors"][1]["token_accuracy"], tested);
}

#[test]
fn a_looped_model_is_the_plain_deep_model_that_its_files_hold() {
    let desk = Desk::new();
    let small = "--blocks 2 --width 16 --heads 2 --steps 30 --batch 2 --n 2";
    let trained = desk.json(&format!("lab train chains {small} --loops 3 --min-loops 2 --out m"));
    let drawn: std::collections::BTreeSet<_> =
        list(&trained["log"]).iter().map(|step| step["loops"].as_u64()).collect();
    assert_eq!(drawn, [Some(2), Some(3)].into());

    let files = ["config.json", "model.safetensors", "tokenizer.json"];
    files.iter().for_each(|file| desk.write(&format!("plain/{file}"), desk.read(&format!("m/{file}"))));
    desk.edit_json("plain/config.json", |config| drop(config.as_object_mut().unwrap().remove("chainprobe_passes")));
    let lens = |flags: &str| desk.json(&format!("lens --prompt 'K = B' {flags}"));
    let [looped, plain] = ["m", "plain"].map(|model| lens(&format!("--model {model}")));
    assert_eq!(looped["run"]["model"]["loops"], json!({"band": null, "count": 3}));
    assert_eq!(figures(looped), figures(plain));
    assert_eq!(figures(lens("--model m --loops 4")), figures(lens("--model plain --loop 0:2")));
    assert_eq!(lens("--model m --loops 1")["run"]["model"]["layers"], 2);

    // Training goes on with shared blocks, unless the key is gone.
    let copies = ["model.layers.0.mlp.up_proj.weight", "model.layers.4.mlp.up_proj.weight"];
    for (from, are_shared) in [("m", true), ("plain", false)] {
        desk.run(&format!("lab train chains --from {from} --steps 2 --batch 2 --n 2 --out on-{from}"));
        let after = weights(&desk, &format!("on-{from}"));
        assert_eq!(after[copies[0]] == after[copies[1]], are_shared);
    }
    desk.edit_json("on-plain/config.json", |config| config["chainprobe_passes"] = json!(3));
    for command in ["lens --prompt K --model", "lab train chains --from", "lab inspect"] {
        desk.refuses(&format!("{command} on-plain"), &["block 2", "differ", "chainprobe_passes"]);
    }
    desk.edit_json("on-plain/config.json", |config| config["chainprobe_passes"] = json!(4));
    desk.refuses("lens --prompt K --model on-plain", &["chainprobe_passes", "divide"]);
    desk.refuses("lens --prompt K --model m --loop 0:1", &["all its blocks"]);
    desk.refuses("lab train chains --min-loops 2", &["--min-loops", "--loops"]);
    desk.refuses("lab train chains --loops 2 --min-loops 3", &["--min-loops 3", "2 loops"]);
    desk.run("train --model m --kind lora --layer 0 --steps 1 --batch 1 --max-depth 2 --kl 0 --no-eval --out lora");
    desk.refuses("export lora/adapter.safetensors", &["looped", "first pass"]);
    desk.run("lens --prompt K --model m --adapter lora/adapter.safetensors");
    desk.run("train --model plain --kind lora --layer 0 --steps 1 --batch 1 --max-depth 2 --kl 0 --no-eval --out once");
    desk.refuses("lens --prompt K --model m --adapter once/adapter.safetensors", &["every pass", "chainprobe_passes"]);
    desk.run(&format!("lab train chains {small} --out unlooped"));
    desk.refuses("lab graft --attention m --mlp unlooped", &["unlooped does not fit", "loops"]);

    let planned = desk.json("study lab-looped --set loops=6 --dry-run");
    assert_eq!([0, 1].map(|task| planned["tasks"][task]["settings"]["loops"].to_string()), ["4", "\"6\""]);
}

#[test]
fn mean_tokens_keeps_the_positions_if_there_are_enough_and_else_draws_them_anew() {
    const POSITIONS: &str = "transformer.wpe.weight";
    let desk = Desk::new();
    desk.run(&format!("lab train set --length 6 {FROZEN} --seed 1 --out donor"));
    let donor = weights(&desk, "donor");
    let moved = |length: usize, flags: &str| {
        desk.run(&format!("lab train sorting --length {length} {FROZEN} {flags} --out moved --force"));
        weights(&desk, "moved")
    };
    let short = moved(4, "--from donor --embeddings mean-tokens");
    assert!(donor[POSITIONS].starts_with(&short[POSITIONS]));
    let long = moved(8, "--from donor --embeddings mean-tokens");
    assert_eq!(long[POSITIONS], moved(8, "")[POSITIONS]);
    assert_eq!(long[EMBEDDING], moved(8, "--from donor --embeddings mean")[EMBEDDING]);
}

#[test]
fn rhm_is_tested_by_its_demonstrations_and_a_checkpoint_remembers_its_grammars() {
    let desk = Desk::new();
    let train = "lab train rhm --length 2 --blocks 1 --heads 1 --width 8 --steps 1 --batch 1 --n 60";
    assert!(desk.run(train).contains("--grammars"));
    let trained = desk.json(&format!("{train} --grammars 50 --out m"));
    let tests = list(&trained["by_demonstrations"]);
    assert_eq!(flat(&each(&trained["by_demonstrations"], "demonstrations")), [1.0, 5.0, 10.0, 20.0, 40.0].repeat(2));
    assert!(tests[9]["lookup"].as_f64().unwrap() > tests[5]["lookup"].as_f64().unwrap() + 0.1);
    assert_eq!(desk.json("lab inspect m --n 60")["models"][0]["attention"]["tests"], trained["tests"]);
    desk.refuses("lab data set --grammars 2", &["--grammars", "rhm"]);
}

#[test]
fn withheld_phrases_are_tested_and_specialisation_is_set_beside_each_condition() {
    let desk = Desk::new();
    let shape = "--length 2 --symbols 8 --blocks 3 --heads 1 --width 8";
    let run = "--steps 10 --batch 2 --lr 0.02 --n 20 --test-every 10 --save-every 2";
    let trained = desk.json(&format!("lab train rhm --withhold {shape} {run} --out m"));
    let tested = ["held-out strings", "new combinations", "new parents", "new grammars"];
    assert_eq!(each(&trained["by_demonstrations"], "condition"), json!(tested.map(|name| [name; 5]).concat()));

    let headlines = &trained["headlines"];
    assert_eq!(headlines[1]["remark"], "on training strings");
    assert_eq!(headlines[4]["name"], "token accuracy on new parents");
    assert_eq!(headlines[4]["value"], trained["tests"][3]["token_accuracy"]);

    let mut checkpoints: Vec<&str> = list(&trained["checkpoints"]).iter().map(|path| path.as_str().unwrap()).collect();
    let said = desk.run(&format!("lab inspect {} --n 20 --out i", checkpoints.join(" ")));
    assert_says(&said, &["correlation", "new parents", "no cause"]);
    assert_eq!(desk.result("i")["models"][4]["attention"]["tests"], trained["tests"]);
    checkpoints.reverse();
    desk.run(&format!("lab inspect {} --n 20 --out reversed", checkpoints.join(" ")));
    assert_eq!(desk.read_text("reversed/growth.csv"), desk.read_text("i/growth.csv"));
    desk.refuses("lab data set --withhold", &["--withhold", "rhm"]);
}

#[test]
fn phrases_are_not_withheld_from_weights_that_have_seen_them() {
    let desk = Desk::new();
    let task = "rhm --length 2 --symbols 8";
    let train = format!("lab train {task} --steps 1 --batch 1 --n 1");
    let said = desk.run(&format!("{train} --blocks 1 --heads 1 --width 8 --out all"));
    assert_says(&said, &["% for training strings", "% for held-out strings", "every token"]);
    let contaminated = ["all", "nothing withheld", "--seed"];
    desk.refuses(&format!("{train} --from all --withhold --out leaked"), &contaminated);
    desk.refuses(&format!("lab graft --mlp all --task {task} --withhold --out leaked"), &contaminated);
    desk.run("lab graft --attention all --mlp all --embeddings all --out copy");

    let notes = |flags: &str| desk.expect(0, &format!("{train} {flags}")).1;
    assert_says(&notes("--from copy --withhold --out unknown"), &["may have seen the phrases"]);
    assert_says(&notes("--from all --withhold --seed 1 --out some"), &["grammar is not that of"]);
    assert!(!notes("--from some --withhold --seed 1 --out more").contains("Note:"));
    assert_says(&notes("--from some --seed 1 --out rest"), &["trains on the phrases"]);
}

#[test]
fn each_arm_of_a_study_has_its_own_figures_and_only_rhm_inherits_its_settings() {
    let desk = Desk::new();
    desk.write(
        "r.toml",
        r#"title = "Arms"
        defaults = { withhold = true, steps = 2, batch = 1, n = 2, save_every = 1, blocks = 1, heads = 1, width = 8, length = 2, symbols = 8 }
        [[step]]
        name = "other"
        command = "lab train"
        task = "set"
        [[step]]
        name = "tree"
        command = "lab train"
        task = "rhm"
        matrix = { grammars = [1, 3] }
        [[step]]
        name = "look"
        command = "lab inspect"
        models = { from = "tree" }"#,
    );
    assert_says(&desk.run("study r.toml --out s"), &["5 results."]);
    assert_eq!(desk.result("s/tree-grammars-3")["settings"]["withhold"], true);
    assert_says(&desk.read_text("s/conditions.svg"), &["look, grammars 1"]);
    assert_says(&desk.read_text("s/conditions-2.svg"), &["look, grammars 3"]);
}

#[test]
fn a_dry_run_gives_no_time_for_a_gpu_and_a_missing_one_is_refused() {
    let desk = Desk::new();
    let seconds = |flags: &str| {
        let plan = desk.json(&format!("study lab-specialisation --dry-run {flags}"));
        plan["tasks"][0]["seconds"].as_f64()
    };
    assert_eq!(seconds(""), seconds("--device cpu"));
    assert!(seconds("") > Some(0.0) && seconds("--device cuda").is_none());
    desk.refuses("lab train set --device cuda:99", &["--device cuda:99"]);
}

#[test]
fn a_warm_ups_baseline_has_the_head_that_the_warm_up_passed_on() {
    let desk = Desk::new();
    desk.write("own.txt", "It rained, and the café closed.\n".repeat(40));
    let run = "--length 4 --steps 2 --batch 2 --n 2";
    let shape = "--family gpt2 --blocks 1 --heads 2 --width 8 --mlp 8";
    desk.run(&format!("lab train copy {run} {shape} --untied --out warm"));
    desk.run(&format!("lab train text --text own.txt {run} --from warm --out after"));
    desk.run(&format!("lab train text --text own.txt {run} {shape} --out tied"));
    let untied = desk.json(&format!("lab train text --text own.txt {run} {shape} --untied --out untied"));
    let report = desk.json("report warm after tied untied --out r");
    assert_eq!(report["warm_ups"][0]["baseline"], untied["run"]["digest"]);
}
