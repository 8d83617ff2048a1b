//! Downloads, against a hub of our own on loopback.

mod server;

use std::io::{BufRead, BufReader};

use crate::common::*;
use server::{COMMIT, Hub, State, WEIGHTS};

const LENS: &str = "lens --prompt K --force --model";

fn hub() -> (Desk, Hub) {
    let (hub, mut desk) = (Hub::start(), Desk::new());
    desk.variables = vec![("HF_ENDPOINT", hub.endpoint.clone()), ("HF_HUB_DOWNLOAD_TIMEOUT", "60".into())];
    (desk, hub)
}

fn cached(family: &str, name: &str) -> String {
    format!(".hub/hub/models--test--{family}/snapshots/{COMMIT}/{name}")
}

fn weights_of(family: &str) -> Vec<u8> {
    std::fs::read(fixture(&format!("{family}/{WEIGHTS}"))).unwrap()
}

#[track_caller]
fn assert_loads(desk: &Desk, name: &str, family: &str) {
    let result = desk.json(&format!("{LENS} {name}"));
    assert_eq!(
        (&result["layers"], text(&result["run"]["model"]["revision"])),
        (&desk.json(&format!("{LENS} @{family}"))["layers"], COMMIT)
    );
}

#[test]
fn a_single_file_is_fetched_once_and_then_works_offline() {
    let (mut desk, hub) = hub();
    assert_loads(&desk, "test/qwen3", "qwen3");
    assert_loads(&desk, "test/qwen3@v2", "qwen3");
    assert_eq!(hub.state().fetched, ["config.json", "tokenizer.json", "model.safetensors"]);
    assert!(desk.path(&format!(".hub/hub/models--test--qwen3/snapshots/{COMMIT}/model.safetensors")).exists());
    hub.state().down = true;
    assert_loads(&desk, "test/qwen3", "qwen3");
    desk.refuses(&format!("{LENS} test/llama"), &["cannot be reached"]);
    desk.variables.push(("HF_HUB_OFFLINE", "1".into()));
    assert_loads(&desk, "test/qwen3@v2", "qwen3");
    desk.refuses(&format!("{LENS} test/llama"), &["not in the cache", "HF_HUB_OFFLINE"]);
}

#[test]
fn one_dictionary_of_a_repository_is_fetched_and_then_works_offline() {
    let (mut desk, hub) = hub();
    let record = |desk: &Desk, name: &str| {
        desk.json(&format!("record --model @qwen3 --prompt K --force --dictionary {name}"))["dictionary"].clone()
    };
    for name in ["layers.1", "llama-scope/L1R"] {
        assert_eq!(
            record(&desk, &format!("test/dictionaries/{name}")),
            record(&desk, &format!("@dictionaries/{name}"))
        );
    }
    assert_eq!(hub.state().fetched.len(), 4);
    desk.refuses(
        "record --model @qwen3 --prompt K --dictionary test/dictionaries/none",
        &["none/sae_weights.safetensors"],
    );
    desk.variables.push(("HF_HUB_OFFLINE", "1".into()));
    assert_eq!(record(&desk, "test/dictionaries/layers.1")["features"], 56);
}

#[test]
fn shards_are_fetched_by_their_index() {
    let (desk, hub) = hub();
    assert_loads(&desk, "test/qwen2", "qwen2");
    assert_eq!(hub.state().fetched.iter().filter(|name| name.contains("-of-00003")).count(), 3);
}

#[test]
fn a_gated_or_missing_model_is_named() {
    let (mut desk, _) = hub();
    desk.refuses(&format!("{LENS} gated/llama"), &["gated/llama is gated", "HF_TOKEN"]);
    desk.refuses(&format!("{LENS} test/nothing"), &["no model test/nothing"]);
    desk.refuses(&format!("{LENS} test/llama@v3"), &["test/llama@v3", "no revision \"v3\""]);
    desk.refuses(&format!("{LENS} Qwen3-8"), &["did you mean qwen3-8b?"]);
    desk.variables.push(("HF_TOKEN", "secret".into()));
    assert_loads(&desk, "gated/llama", "llama");
}

#[test]
fn a_cut_download_is_tried_again_and_never_counts_as_whole() {
    let (mut desk, hub) = hub();
    hub.state().cuts = 100;
    desk.refuses(&format!("{LENS} test/olmo"), &["model.safetensors", "cut off"]);
    desk.variables.push(("HF_HUB_OFFLINE", "1".into()));
    desk.refuses(&format!("{LENS} test/olmo"), &["has no model.safetensors"]);
    desk.variables.pop();
    hub.state().cuts = 1;
    assert_loads(&desk, "test/olmo", "olmo");
}

#[test]
fn a_stalled_download_times_out_and_is_tried_again() {
    let (mut desk, hub) = hub();
    desk.variables.push(("HF_HUB_DOWNLOAD_TIMEOUT", "3".into()));
    *hub.state() = State { cuts: 1, stall: true, ..State::default() };
    assert_loads(&desk, "test/olmo", "olmo");
    assert_eq!(hub.state().fetched.iter().filter(|name| *name == "model.safetensors").count(), 2);
}

#[test]
fn a_damaged_file_in_the_cache_is_fetched_again() {
    for no_hashes in [false, true] {
        let (desk, hub) = hub();
        hub.state().no_hashes = no_hashes;
        assert_loads(&desk, "test/gpt2", "gpt2");
        for name in [WEIGHTS, "config.json", "tokenizer.json"] {
            desk.write(&cached("gpt2", name), &desk.read(&cached("gpt2", name))[..300]);
            assert_loads(&desk, "test/gpt2", "gpt2");
        }
    }
}

#[test]
fn a_depth_that_cannot_run_is_refused_before_the_weights_are_fetched() {
    let (desk, hub) = hub();
    desk.refuses("reach --model test/qwen3 --depths 500", &["names"]);
    assert_eq!(hub.state().fetched, ["config.json", "tokenizer.json"]);
}

#[test]
fn weights_with_a_wrong_hash_never_enter_the_cache() {
    let (desk, hub) = hub();
    hub.state().zeroed = true;
    desk.refuses(&format!("{LENS} test/gpt2"), &[WEIGHTS, "damaged", "hash"]);
    assert_eq!(desk.names(".hub/hub/models--test--gpt2/blobs").len(), 2, "only the config and the tokenizer");
    hub.state().zeroed = false;
    assert_loads(&desk, "test/gpt2", "gpt2");
}

#[test]
fn cached_weights_that_open_but_have_a_wrong_hash_are_not_used() {
    let (mut desk, _) = hub();
    assert_loads(&desk, "test/gpt2", "gpt2");
    let mut damaged = weights_of("gpt2");
    damaged[20_000..60_000].fill(0);
    desk.write(&cached("gpt2", WEIGHTS), damaged);
    desk.variables.push(("HF_HUB_OFFLINE", "1".into()));
    desk.refuses(&format!("{LENS} test/gpt2"), &["is damaged", "HF_HUB_OFFLINE"]);
    desk.variables.pop();
    assert_loads(&desk, "test/gpt2", "gpt2");
    assert!(desk.read(&cached("gpt2", WEIGHTS)) == weights_of("gpt2"));
}

#[test]
fn a_good_file_that_we_cannot_open_stays_in_the_cache() {
    let newer = |name: &str, from: &str, to: &str| {
        let text = std::fs::read_to_string(fixture(&format!("gpt2/{name}"))).unwrap();
        assert!(text.contains(from));
        text.replace(from, to).into_bytes()
    };
    let mut of_a_new_type = weights_of("gpt2");
    let at = of_a_new_type.windows(5).position(|window| window == b"\"F32\"").unwrap();
    of_a_new_type[at + 1] = b'X';
    for (name, content) in [
        ("tokenizer.json", newer("tokenizer.json", "\"BPE\"", "\"Newer\"")),
        ("config.json", newer("config.json", "1e-05", "Infinity")),
        (WEIGHTS, of_a_new_type),
    ] {
        let (desk, hub) = hub();
        hub.state().files.insert(name, content.clone());
        for _ in 0..2 {
            desk.refuses(&format!("{LENS} test/gpt2"), &[name]);
            assert!(desk.read(&cached("gpt2", name)) == content, "{name}");
        }
        assert_eq!(hub.state().fetched.iter().filter(|fetched| *fetched == name).count(), 1, "{name}");
    }
}

#[test]
fn a_cut_download_resumes_in_the_same_run_and_in_the_next() {
    let half = weights_of("olmo").len() / 2;
    for (cuts, no_ranges, last_start) in [(1, false, half), (100, false, half), (1, true, 0)] {
        let (desk, hub) = hub();
        *hub.state() = State { cuts, no_ranges, ..State::default() };
        if cuts > 1 {
            desk.refuses(&format!("{LENS} test/olmo"), &["cut off"]);
            hub.state().cuts = 0;
        }
        assert_loads(&desk, "test/olmo", "olmo");
        assert_eq!(hub.state().starts.last(), Some(&last_start));
        assert_eq!(desk.names(".hub/hub/models--test--olmo/blobs").len(), 3, "no partial file is left");
    }
}

#[test]
fn the_older_commit_works_offline_until_the_newer_is_whole() {
    let (mut desk, hub) = hub();
    assert_loads(&desk, "test/gpt2", "gpt2");
    let (mut changed, newer) = (weights_of("gpt2"), "b".repeat(40));
    changed[20_000..20_004].fill(0);
    let files = [(WEIGHTS, changed)].into();
    *hub.state() = State { cuts: 100, newer_commit: Some(newer.clone()), files, ..State::default() };
    desk.refuses(&format!("{LENS} test/gpt2"), &["cut off", "An older commit is cached"]);
    desk.variables.push(("HF_HUB_OFFLINE", "1".into()));
    assert_loads(&desk, "test/gpt2", "gpt2");
    desk.variables.pop();
    hub.state().cuts = 0;
    desk.run(&format!("{LENS} test/gpt2"));
    assert_eq!(desk.read_text(".hub/hub/models--test--gpt2/refs/main"), newer);
}

#[test]
fn a_busy_hub_is_waited_for() {
    let (desk, hub) = hub();
    hub.state().busy = 2;
    let (_, progress) = desk.expect(0, &format!("{LENS} test/gpt2"));
    assert_eq!(progress.matches("(HTTP 429): waiting 1 s").count(), 2);
}

#[test]
fn a_rejected_token_is_named_and_left_off() {
    let (mut desk, _) = hub();
    desk.variables.push(("HF_TOKEN", "expired".into()));
    assert!(desk.expect(0, &format!("{LENS} test/gpt2")).1.contains("rejected your token"));
    desk.refuses(&format!("{LENS} gated/gpt2"), &["your token was rejected", "gated"]);
}

#[test]
fn a_redirect_to_another_host_is_followed_without_the_token() {
    let ((mut desk, hub), other) = (hub(), Hub::start());
    hub.state().redirect = Some(other.endpoint.clone());
    desk.variables.push(("HF_TOKEN", "secret".into()));
    assert_loads(&desk, "test/gpt2", "gpt2");
    assert!(hub.state().tokens.iter().all(|token| token.as_deref() == Some("secret")));
    assert!(other.state().tokens.iter().all(Option::is_none));
    assert_eq!(other.state().fetched, ["config.json", "tokenizer.json", WEIGHTS]);
}

#[test]
fn behind_a_login_page_the_cache_is_used() {
    let (desk, hub) = hub();
    assert_loads(&desk, "test/gpt2", "gpt2");
    hub.state().login_page = true;
    assert_loads(&desk, "test/gpt2", "gpt2");
    desk.refuses(&format!("{LENS} test/llama"), &["log in"]);
}

#[test]
fn a_run_that_waited_for_another_download_fetches_nothing() {
    let (desk, hub) = hub();
    hub.state().held = true;
    let mut first = desk.spawn(&format!("{LENS} test/gpt2 --out a"));
    wait_until("the first run downloads", || hub.state().starts.len() == 1);
    let mut second = desk.spawn(&format!("{LENS} test/gpt2 --out b"));
    let mut progress = BufReader::new(second.stderr.take().unwrap()).lines();
    assert!(progress.any(|line| line.unwrap().starts_with("Waiting for another download")));
    hub.state().held = false;
    assert!(first.wait().unwrap().success() && second.wait().unwrap().success());
    assert_eq!(hub.state().starts, [0]);
}

/// A preloaded library stands in for a cluster's file system.
#[cfg(target_os = "linux")]
#[test]
fn two_downloads_at_once_are_both_right_where_locks_do_nothing_or_fail() {
    for flock in ["return 0;", "errno = ENOSYS; return -1;"] {
        let (mut desk, hub) = hub();
        desk.write("flock.c", format!("#include <errno.h>\nint flock(int file, int how) {{ {flock} }}\n"));
        assert!(desk.program("cc").args(["-shared", "-fPIC", "flock.c", "-o", "flock.so"]).status().unwrap().success());
        desk.variables.push(("LD_PRELOAD", desk.path("flock.so").display().to_string()));
        hub.state().held = true;
        let runs = [1, 2].map(|run| {
            let child = desk.spawn(&format!("{LENS} test/gpt2 --out r{run}"));
            wait_until("the run downloads", || hub.state().starts.len() == run);
            child
        });
        hub.state().held = false;
        for output in runs.map(|run| run.wait_with_output().unwrap()) {
            assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        }
        let right = figures(desk.json(&format!("{LENS} @gpt2")));
        assert!(figures(desk.result("r1")) == right && figures(desk.result("r2")) == right);
        assert!(desk.read(&cached("gpt2", WEIGHTS)) == weights_of("gpt2"));
    }
}

#[test]
fn the_variables_of_huggingface_hub_mean_the_same_here() {
    let with = |variables: &[(&'static str, &str)]| {
        let (mut desk, _) = hub();
        desk.variables.push(("HOME", desk.path("home").display().to_string()));
        desk.variables.extend(variables.iter().map(|&(name, value)| (name, value.to_owned())));
        desk
    };
    assert_loads(&with(&[("HUGGING_FACE_HUB_TOKEN", "secret")]), "gated/llama", "llama");
    assert_loads(&with(&[("HF_HUB_DISABLE_XET", "1")]), "test/llama", "llama");
    with(&[("HF_TOKEN", "secret"), ("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1")])
        .refuses(&format!("{LENS} gated/llama"), &["gated"]);
    with(&[("TRANSFORMERS_OFFLINE", "1")]).refuses(&format!("{LENS} test/llama"), &["TRANSFORMERS_OFFLINE is set"]);
    let desk = with(&[("HF_HOME", "~/hf")]);
    desk.write("home/hf/token", "secret\n");
    assert_loads(&desk, "gated/llama", "llama");
    assert!(desk.path("home/hf/hub/models--gated--llama").exists() && !desk.path("~").exists());
}

#[test]
fn a_mirror_may_give_plain_sha1s_and_refuse_the_files_that_it_lacks() {
    let (desk, hub) = hub();
    *hub.state() = State { plain_sha1: true, forbids_absent: true, ..State::default() };
    assert_loads(&desk, "test/qwen3", "qwen3");
    assert_says(&desk.run(&format!("{LENS} test/qwen3")), &["has no tokenizer_config.json"]);
    desk.refuses(&format!("{LENS} test/qwen3 --chat"), &["could not be asked"]);
}

#[test]
fn a_faulty_hub_is_waited_for_unless_the_cache_is_whole() {
    let (desk, hub) = hub();
    hub.state().faults = 2;
    assert_says(&desk.expect(0, &format!("{LENS} test/gpt2")).1, &["(HTTP 502): waiting 0.5 s", "waiting 1 s"]);
    for trouble in [State { busy: 99, ..State::default() }, State { gone: true, ..State::default() }] {
        *hub.state() = trouble;
        assert_loads(&desk, "test/gpt2", "gpt2");
        assert_loads(&desk, &format!("test/gpt2@{COMMIT}"), "gpt2");
        assert_eq!(hub.state().tokens.len(), 1, "one request for the branch, and none for the commit");
    }
}

#[test]
fn any_command_leaves_the_cache_ready_to_generate_offline() {
    let (mut desk, hub) = hub();
    let ends: Vec<u32> = (0..442).collect();
    hub.state().files.insert("generation_config.json", serde_json::json!({ "eos_token_id": ends }).to_string().into());
    desk.run(&format!("{LENS} test/gpt2"));
    let generate = "generate --model test/gpt2 --prompt K --force";
    desk.variables.push(("HF_HUB_OFFLINE", "1".into()));
    let offline = desk.json(generate);
    desk.variables.pop();
    assert_eq!((list(&offline["outputs"][0]["token_ids"]).len(), list(&offline["run"]["notes"]).len()), (1, 0));
    assert_eq!(offline["run"]["digest"], desk.json(generate)["run"]["digest"]);

    std::fs::remove_file(desk.path(&cached("gpt2", "generation_config.json"))).unwrap();
    desk.variables.push(("HF_HUB_OFFLINE", "1".into()));
    let lacking = desk.json(generate);
    assert_says(&lacking["run"]["notes"].to_string(), &["has no generation_config.json"]);
    assert_ne!(lacking["run"]["digest"], offline["run"]["digest"]);
}

#[test]
fn a_file_that_one_mirror_lacks_is_taken_from_another() {
    let (mut desk, _partial) = hub();
    let generate = "generate --model test/gpt2 --prompt K --tokens 3";
    assert_eq!(list(&desk.json(generate)["outputs"][0]["token_ids"]).len(), 3);
    let whole = Hub::start();
    let ends: Vec<u32> = (0..442).collect();
    whole
        .state()
        .files
        .insert("generation_config.json", serde_json::json!({ "eos_token_id": ends }).to_string().into());
    desk.variables.push(("HF_ENDPOINT", whole.endpoint.clone()));
    assert_eq!(list(&desk.json(generate)["outputs"][0]["token_ids"]).len(), 1);
    assert!(!desk.path(".hub/hub/models--test--gpt2/.no_exist").exists());
}

/// The proxy is a second mock hub, which refuses to be one.
#[test]
fn a_proxy_is_for_its_own_scheme_and_for_hosts_that_are_not_listed() {
    let proxy = Hub::start().endpoint;
    let with = |name: &'static str, not_for: &str| {
        let (mut desk, _) = hub();
        let cleared =
            ["http_proxy", "HTTP_PROXY", "all_proxy", "ALL_PROXY", "no_proxy"].map(|name| (name, String::new()));
        desk.variables.extend(cleared.into_iter().chain([(name, proxy.clone()), ("NO_PROXY", not_for.into())]));
        desk
    };
    assert_loads(&with("HTTPS_PROXY", ""), "test/gpt2", "gpt2");
    assert_loads(&with("http_proxy", "localhost, 127.0.0.1"), "test/gpt2", "gpt2");
    with("http_proxy", "localhost").refuses(&format!("{LENS} test/gpt2"), &["cannot be reached", "proxy"]);
}

#[test]
fn an_export_names_the_revision_that_its_lora_was_trained_on() {
    let (desk, _) = hub();
    for (model, revision) in [("test/llama@v2", "v2"), ("test/llama", COMMIT)] {
        let train = "train --kind lora --layer 1 --steps 1 --batch 1 --kl 0 --max-depth 1 --no-eval --out t --force";
        desk.run(&format!("{train} --model {model}"));
        desk.run("export t/adapter.safetensors --force");
        assert_says(&desk.read_text("t/peft/adapter_config.json"), &[&format!("\"revision\": \"{revision}\"")]);
    }
}
