//! `tests/fixtures/stored/format-2` holds a result and an adapter of every kind as commit 48ed2d9 wrote them, and is never
//! written again. Each result's own command is run again in its folder.

use serde_json::Value;

use crate::common::*;

/// Results that no later fault touched, so that their digests must not move.
const REUSED: &str = "train train.vector train.lora train.loop reach reach.vector reach.loop sweep cutoff trace ablate \
    relay strides lab-train lab-prune lab-graft lab-inspect lab-corpus";
/// Results that a fault could have touched. On these inputs none did.
const COMPUTED_AGAIN: &str = "reach.lora patch attention logits paths circuit generate probe lens answer record";

fn with_stored_results() -> Desk {
    let desk = Desk::new();
    for model in ["llama", "gpt2"] {
        desk.copy(model, model);
    }
    for name in REUSED.split(' ').chain(COMPUTED_AGAIN.split(' ')).chain(["peft"]) {
        desk.copy(&format!("stored/format-2/{name}"), name);
    }
    for table in ["pairs.csv", "labels.csv"] {
        desk.write(table, std::fs::read(fixture(&format!("stored/format-2/{table}"))).unwrap());
    }
    desk
}

/// Everything in an old value is in the new one, which may have more fields.
fn assert_kept(old: &Value, new: &Value, place: &str) {
    match old {
        Value::Object(fields) => {
            fields.iter().for_each(|(key, own)| assert_kept(own, &new[key], &format!("{place}/{key}")))
        }
        Value::Array(items) => {
            assert_eq!(items.len(), list(new).len(), "{place}");
            items.iter().zip(list(new)).for_each(|(own, other)| assert_kept(own, other, place));
        }
        Value::Number(number) => {
            let [old, new] = [number.as_f64(), new.as_f64()].map(|own| own.expect(place));
            assert!((old - new).abs() <= 1e-3 * (1.0 + old.abs()), "{place}: {old} is now {new}");
        }
        _ => assert_eq!(old, new, "{place}"),
    }
}

fn run_again(desk: &Desk, old: &Value) -> Value {
    desk.json(text(&old["run"]["command"]).strip_prefix("chainprobe ").unwrap())
}

#[test]
fn each_result_opens_and_keeps_its_digest_unless_it_could_be_wrong() {
    let desk = with_stored_results();
    desk.run("report . --out all");
    assert_eq!(
        list(&desk.result("all")["results"]).len(),
        REUSED.split(' ').count() + COMPUTED_AGAIN.split(' ').count()
    );
    for name in COMPUTED_AGAIN.split(' ') {
        let old = desk.result(name);
        let new = run_again(&desk, &old);
        assert_ne!(new["run"]["digest"], old["run"]["digest"], "{name}");
        assert_eq!(desk.result(&format!("{name}/earlier/{}", desk.names(&format!("{name}/earlier"))[0])), old);
        assert_kept(&figures(old), &new, name);
    }
    // `lab-prune` reads a model whose weights are not stored.
    for name in REUSED.split(' ').filter(|name| *name != "lab-prune") {
        let old = desk.result(name);
        assert_eq!(run_again(&desk, &old)["run"]["digest"], old["run"]["digest"], "{name}");
    }
}

#[test]
fn an_adapter_of_each_kind_gives_its_stored_result() {
    let desk = with_stored_results();
    let adapters = ["", ".vector", ".lora", ".loop"].map(|kind| (kind, format!("train{kind}/adapter.safetensors")));
    for (kind, adapter) in adapters.into_iter().chain([(".lora", "peft".into())]) {
        let again = desk.json(&format!("reach --model llama --n 2 --depths 1,2 --adapter {adapter}"));
        assert_kept(&desk.result(&format!("reach{kind}"))["items"], &again["items"], &adapter);
    }
}

/// A digest names a result's folder and decides whether it is reused. `digests.txt` has the start of each command's.
#[test]
fn no_digest_moves() {
    let desk = with_stored_results();
    desk.copy("../../reports/examples/lab-chains/model", "chains-model");
    desk.write("recipe.toml", include_str!("../fixtures/digests.toml"));
    for (index, line) in include_str!("../fixtures/digests.txt").lines().enumerate() {
        let (pinned, command) = line.split_once(' ').unwrap();
        let result = desk.json(&format!("{command} --out pinned/{index}"));
        assert_eq!(&text(&result["run"]["digest"])[..pinned.len()], pinned, "{command}");
    }
}

#[test]
fn an_earlier_result_gets_the_verdict_and_the_headlines_of_a_new_one() {
    let desk = with_stored_results();
    for name in ["reach", "cutoff", "ablate", "relay", "strides", "sweep", "train", "patch", "circuit", "probe", "lens"]
    {
        let opened = chainprobe::runs::Done::open(&desk.path(name)).unwrap().json().unwrap();
        let command = text(&opened["run"]["command"]).strip_prefix("chainprobe ").unwrap().to_owned();
        desk.run(&format!("{command} --force"));
        let fresh = desk.result(name);
        assert!(fresh["verdict"].is_object() && !list(&fresh["headlines"]).is_empty(), "{name}");
        for field in ["verdict", "headlines"] {
            assert_kept(&opened[field], &fresh[field], name);
        }
    }
}
