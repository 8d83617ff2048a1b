//! Downloads, against a hub of our own on loopback.

use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex};

use crate::common::*;

const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";
const LENS: &str = "lens --prompt K --force --model";

#[derive(Default)]
struct State {
    /// How many more downloads of weights stop halfway.
    cuts: usize,
    /// Whether those hang instead of closing.
    stall: bool,
    down: bool,
    /// The files that have been fetched.
    fetched: Vec<String>,
}

/// Serves `test/<family>` to anyone, and `gated/<family>` for a token.
fn serve(mut stream: TcpStream, state: &Mutex<State>) -> std::io::Result<()> {
    let head: Vec<String> =
        BufReader::new(&stream).lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
    let request: Vec<&str> = head.first().map_or(Vec::new(), |line| line.split([' ', '/']).collect());
    let mut reply =
        |status: &str, headers: String| write!(stream, "HTTP/1.1 {status}\r\nconnection: close\r\n{headers}\r\n");
    let [method, "", owner, family, "resolve", revision, name, ..] = request[..] else {
        return reply("404 Not Found", "content-length: 0\r\n".into());
    };
    let has_token = head.iter().any(|line| line.eq_ignore_ascii_case("authorization: bearer secret"));
    let body = match std::fs::read(fixture(&format!("{family}/{name}"))) {
        _ if state.lock().unwrap().down => return Ok(()),
        _ if owner == "gated" && !has_token => return reply("401 Unauthorized", "content-length: 0\r\n".into()),
        Ok(body) if ["main", "v2", COMMIT].contains(&revision) => body,
        _ => return reply("404 Not Found", "content-length: 0\r\n".into()),
    };
    reply(
        "200 OK",
        format!(
            "content-length: {}\r\netag: \"{}{}\"\r\nx-repo-commit: {COMMIT}\r\n",
            body.len(),
            name.replace('.', ""),
            body.len()
        ),
    )?;
    if method == "HEAD" {
        return Ok(());
    }
    let mut state = state.lock().unwrap();
    state.fetched.push(name.into());
    let (is_cut, stall) = (name.ends_with(".safetensors") && state.cuts > 0, state.stall);
    state.cuts -= usize::from(is_cut);
    drop(state);
    stream.write_all(&body[..if is_cut { body.len() / 2 } else { body.len() }])?;
    if is_cut && stall {
        std::io::copy(&mut stream, &mut std::io::sink())?;
    }
    Ok(())
}

fn hub() -> (Desk, Arc<Mutex<State>>) {
    let (listener, state, mut desk) =
        (TcpListener::bind("127.0.0.1:0").unwrap(), Arc::<Mutex<State>>::default(), Desk::new());
    desk.variables = vec![
        ("HF_ENDPOINT", format!("http://{}", listener.local_addr().unwrap())),
        ("HF_HUB_DOWNLOAD_TIMEOUT", "3".into()),
    ];
    let shared = state.clone();
    std::thread::spawn(move || {
        for (stream, state) in listener.incoming().flatten().zip(std::iter::repeat(shared)) {
            std::thread::spawn(move || serve(stream, &state));
        }
    });
    (desk, state)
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
    let (mut desk, state) = hub();
    assert_loads(&desk, "test/qwen3", "qwen3");
    assert_loads(&desk, "test/qwen3@v2", "qwen3");
    assert_eq!(state.lock().unwrap().fetched, ["config.json", "tokenizer.json", "model.safetensors"]);
    assert!(desk.path(&format!(".hub/hub/models--test--qwen3/snapshots/{COMMIT}/model.safetensors")).exists());
    state.lock().unwrap().down = true;
    assert_loads(&desk, "test/qwen3", "qwen3");
    desk.refuses(&format!("{LENS} test/llama"), &["cannot be reached"]);
    desk.variables.push(("HF_HUB_OFFLINE", "1".into()));
    assert_loads(&desk, "test/qwen3@v2", "qwen3");
    desk.refuses(&format!("{LENS} test/llama"), &["not in the cache", "HF_HUB_OFFLINE"]);
}

#[test]
fn shards_are_fetched_by_their_index() {
    let (desk, state) = hub();
    assert_loads(&desk, "test/qwen2", "qwen2");
    assert_eq!(state.lock().unwrap().fetched.iter().filter(|name| name.contains("-of-00003")).count(), 3);
}

#[test]
fn a_gated_or_missing_model_is_named() {
    let (mut desk, _) = hub();
    desk.refuses(&format!("{LENS} gated/llama"), &["gated/llama is gated", "HF_TOKEN"]);
    desk.refuses(&format!("{LENS} test/nothing"), &["no model test/nothing"]);
    desk.refuses(&format!("{LENS} test/llama@v3"), &["test/llama@v3"]);
    desk.refuses(&format!("{LENS} Qwen3-8"), &["did you mean qwen3-8b?"]);
    desk.variables.push(("HF_TOKEN", "secret".into()));
    assert_loads(&desk, "gated/llama", "llama");
}

#[test]
fn a_cut_download_is_tried_again_and_never_counts_as_whole() {
    let (mut desk, state) = hub();
    state.lock().unwrap().cuts = 100;
    desk.refuses(&format!("{LENS} test/olmo"), &["model.safetensors", "cut off"]);
    desk.variables.push(("HF_HUB_OFFLINE", "1".into()));
    desk.refuses(&format!("{LENS} test/olmo"), &["has no model.safetensors"]);
    desk.variables.pop();
    state.lock().unwrap().cuts = 1;
    assert_loads(&desk, "test/olmo", "olmo");
}

#[test]
fn a_stalled_download_times_out_and_is_tried_again() {
    let (desk, state) = hub();
    *state.lock().unwrap() = State { cuts: 1, stall: true, ..State::default() };
    assert_loads(&desk, "test/olmo", "olmo");
    assert_eq!(state.lock().unwrap().fetched.iter().filter(|name| *name == "model.safetensors").count(), 2);
}

#[test]
fn a_damaged_file_in_the_cache_is_fetched_again() {
    let (desk, _) = hub();
    assert_loads(&desk, "test/gpt2", "gpt2");
    for name in ["model.safetensors", "config.json", "tokenizer.json"] {
        let path = format!(".hub/hub/models--test--gpt2/snapshots/{COMMIT}/{name}");
        desk.write(&path, &desk.read(&path)[..300]);
        assert_loads(&desk, "test/gpt2", "gpt2");
    }
}

#[test]
fn a_depth_that_cannot_run_is_refused_before_the_weights_are_fetched() {
    let (desk, state) = hub();
    desk.refuses("reach --model test/qwen3 --depths 500", &["names"]);
    assert_eq!(state.lock().unwrap().fetched, ["config.json", "tokenizer.json"]);
}
