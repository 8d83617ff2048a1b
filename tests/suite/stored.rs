//! What users have stored must open in every later release. `tests/fixtures/stored/format-1` holds results and an adapter
//! as commit 1e23b29 wrote them, and is never written again.

use chainprobe::engine::Adapter;
use proptest::prelude::*;
use serde_json::{Value, json};

use crate::common::*;

/// Each is a folder's name. What follows a dot tells two results of one kind apart.
const KINDS: [&str; 18] = [
    "ablate",
    "cutoff",
    "lens",
    "patch",
    "probe",
    "reach",
    "record",
    "relay",
    "strides",
    "sweep",
    "trace",
    "train",
    "lab-train",
    "lab-graft",
    "lab-inspect",
    "lab-inspect.attention",
    "lab-prune",
    "lab-corpus",
];

fn stored(kind: &str) -> Value {
    serde_json::from_slice(&std::fs::read(fixture(&format!("stored/format-1/{kind}/result.json"))).unwrap()).unwrap()
}

#[test]
fn a_result_of_each_kind_opens_without_its_model() {
    let desk = Desk::new();
    for kind in KINDS {
        assert_eq!(stored(kind)["kind"], kind.split('.').next().unwrap());
        desk.run(&format!("report @stored/format-1/{kind} --out {kind}"));
        let drawn =
            stored(kind)["run"]["files"].as_object().unwrap().clone().into_iter().filter(|(_, sum)| sum.is_null());
        drawn.for_each(|(name, _)| assert!(!desk.read(&format!("{kind}/{name}")).is_empty()));
    }
    let all = desk.json("report @stored/format-1 --out all");
    assert_eq!((list(&all["results"]).len(), desk.read_text("all/report.html").matches("<section").count()), (12, 13));
    assert!(desk.read_text("all/report.html").contains(text(&stored("")["title"])));
}

#[test]
fn a_stored_adapter_gives_the_stored_result() {
    let path = fixture("stored/format-1/train/adapter.safetensors");
    let adapter = Adapter::load(path.as_ref(), None).unwrap();
    assert_eq!((adapter.layer(), adapter.rank()), (1, 2));
    let again = Desk::new().json(&format!("reach --model @llama --adapter '{path}' --depths 1,2 --n 2"));
    let logprobs =
        |result: &Value| list(&result["items"]).iter().flat_map(|item| flat(&item["logprobs"])).collect::<Vec<_>>();
    assert_close(&logprobs(&again), &logprobs(&stored("reach")), 1e-5, "logprobs");
}

#[test]
fn a_newer_format_gets_a_clear_message() {
    let desk = Desk::new();
    desk.write("new/result.json", json!({"format": 2, "anything": "else"}).to_string());
    desk.refuses("report new", &["format 2", "upgrade chainprobe"]);
    let mut adapter = std::fs::read(fixture("stored/format-1/train/adapter.safetensors")).unwrap();
    let key = b"\"chainprobe_format\":\"";
    let at = adapter.windows(key.len()).position(|window| window == key).unwrap();
    adapter[at + key.len()] = b'2';
    desk.write("new.safetensors", adapter);
    desk.refuses("lens --model @llama --prompt K --adapter new.safetensors", &["format 2", "upgrade chainprobe"]);
}

#[test]
fn comparable_results_are_overlaid() {
    let desk = Desk::new();
    desk.run("reach --model @llama --n 2");
    desk.run("reach --model @gpt2 --n 2");
    desk.run("reach --model @gpt2 --n 2 --order chain");
    let mut sweep = stored("sweep");
    sweep["bracket"] = json!({"last_working": 1, "first_failing": 3});
    desk.write("reports/sweep/result.json", sweep.to_string());
    desk.run("report reports @stored/format-1/cutoff --out r");
    let curves = desk.read_text("r/reach-choice.svg");
    assert!(
        ["llama, order level", "gpt2, order level", "gpt2, order chain"].iter().all(|label| curves.contains(label))
    );
    assert!(desk.read_text("r/cutoff.csv").trim_end().ends_with(",1,3,yes") && desk.path("r/bracket.png").exists());
    desk.refuses("report reports --out reports/sweep --force", &["holds a `sweep` result"]);
}

/// The JSON pointers to everything in a value, of lists only the first two elements.
fn pointers(value: &Value, path: String, found: &mut Vec<String>) {
    match value {
        Value::Object(fields) => fields.iter().for_each(|(key, inner)| pointers(inner, format!("{path}/{key}"), found)),
        Value::Array(items) => {
            items.iter().take(2).enumerate().for_each(|(i, inner)| pointers(inner, format!("{path}/{i}"), found))
        }
        _ => {}
    }
    found.push(path);
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 150, rng_seed: proptest::test_runner::RngSeed::Fixed(0), failure_persistence: None, ..Default::default() })]

    #[test]
    fn a_damaged_result_opens_or_is_refused(kind in prop::sample::select(&KINDS[..]), place in any::<prop::sample::Index>(), large in any::<bool>()) {
        let (desk, mut result, mut places) = (Desk::new(), stored(kind), Vec::new());
        result["settings"] = json!({});
        pointers(&result, String::new(), &mut places);
        places.retain(|place| result.pointer(place).is_some_and(|value| value.is_array() || value.is_number()));
        let slot = result.pointer_mut(&places[place.index(places.len())]).unwrap();
        *slot = match slot {
            Value::Array(items) => json!(items[..usize::from(large).min(items.len())]),
            _ if !large => json!(0),
            _ if slot.is_f64() => json!(-1e308),
            _ => json!(u64::MAX),
        };
        desk.write("damaged/result.json", result.to_string());
        let output = desk.command("report damaged").output().unwrap();
        prop_assert!(matches!(output.status.code(), Some(0 | 2)), "{}: {}", place.get(&places), String::from_utf8_lossy(&output.stderr));
    }
}
