//! A result is reused only if it is whole, and is of this model and this method.

use std::fs;
use std::io::Write;

use crate::common::*;

/// Long enough to be caught in the middle.
const LONG: &str = "reach --model m --depths 20 --n 1500 --memory 60MB";

/// The fixture's weights with its final norm changed.
fn other_weights() -> Vec<u8> {
    let mut weights = fs::read(fixture("qwen3/model.safetensors")).unwrap();
    let length = weights.len();
    weights[length - 40..].fill(0);
    weights
}

fn copy_folder(desk: &Desk, from: &str, to: &str) {
    for name in desk.names(from) {
        let (from, to) = (format!("{from}/{name}"), format!("{to}/{name}"));
        if desk.path(&from).is_dir() { copy_folder(desk, &from, &to) } else { desk.write(&to, desk.read(&from)) }
    }
}

#[test]
fn two_folders_from_one_archive_each_get_their_own_result() {
    let desk = Desk::new();
    let [first, second] = ["a/m", "b/m"].map(|folder| {
        desk.copy("qwen3", folder);
        if folder == "b/m" {
            desk.write("b/m/model.safetensors", other_weights());
        }
        for name in desk.names(folder) {
            let file = fs::File::options().append(true).open(desk.path(folder).join(name)).unwrap();
            file.set_modified(std::time::UNIX_EPOCH).unwrap();
        }
        desk.json(&format!("lens --prompt K --model {folder}"))
    });
    assert_ne!(first["layers"], second["layers"]);
}

#[cfg(unix)]
#[test]
fn weights_that_change_during_a_run_give_an_error_and_no_result() {
    for is_truncated in [false, true] {
        let desk = Desk::new();
        desk.copy("qwen3", "m");
        let child = desk.spawn(&format!("{LONG} --out r"));
        wait_until("the run is at work", || desk.has_progress("r"));
        let mut file = fs::File::options().write(true).open(desk.path("m/model.safetensors")).unwrap();
        if is_truncated { file.set_len(0) } else { file.write_all(&other_weights()) }.unwrap();
        let output = child.wait_with_output().unwrap();
        assert_says(&String::from_utf8_lossy(&output.stderr), &["changed during the run"]);
        assert!(output.status.code() == Some(2) && !desk.path("r/result.json").exists());

        // Nothing that was computed from mixed weights is resumed.
        desk.copy("qwen3", "m");
        assert_eq!(figures(desk.json(&format!("{LONG} --out r"))), figures(desk.json(&format!("{LONG} --out fresh"))));
    }
}

#[test]
fn damaged_unfinished_work_is_computed_again() {
    let desk = Desk::new();
    desk.copy("qwen3", "m");
    let mut child = desk.spawn(&format!("{LONG} --out r"));
    wait_until("some work is saved", || desk.has_progress("r"));
    child.kill().and_then(|()| child.wait()).unwrap();
    for journal in desk.names("r/.progress") {
        for entry in desk.names(&format!("r/.progress/{journal}")) {
            let path = format!("r/.progress/{journal}/{entry}");
            desk.write(&path, desk.read_text(&path).replace(".1", ".7"));
        }
    }
    assert_eq!(figures(desk.json(&format!("{LONG} --out r"))), figures(desk.json(&format!("{LONG} --out fresh"))));
}

#[test]
fn a_file_that_is_deleted_or_emptied_is_made_again() {
    let sweep = "sweep --model @qwen3 --layers 1 --steps 2 --batch 1 --kl 0 --text-tokens 8 --depths 1,2 --n 2";
    let lab = "lab train identity --steps 4 --batch 4 --n 4 --save-every 2";
    for (command, ending) in
        [(sweep, "adapter.safetensors"), (lab, "model.safetensors"), ("reach --model @qwen3 --n 2", "items.csv")]
    {
        let desk = Desk::new();
        desk.run(&format!("{command} --out r"));
        let (mut folders, mut files) = (vec!["r".to_owned()], Vec::new());
        while let Some(folder) = folders.pop() {
            let inside = desk.names(&folder).into_iter().map(|name| format!("{folder}/{name}"));
            folders.extend(inside);
            files.extend(Some(folder).filter(|path| path.ends_with(ending) && !path.contains("/cutoff/")));
        }
        assert!(!files.is_empty());
        for (file, is_deleted) in files.iter().flat_map(|file| [(file, true), (file, false)]) {
            let whole = desk.read(file);
            if is_deleted {
                fs::remove_file(desk.path(file)).unwrap()
            } else {
                desk.write(file, "")
            }
            desk.run(&format!("{command} --out r"));
            assert!(desk.read(file) == whole, "{file}");
        }
    }
}

#[test]
fn a_changed_table_is_kept_aside_when_it_is_drawn_again() {
    let desk = Desk::new();
    desk.run("reach --model @qwen3 --n 2 --out r");
    desk.write("r/items.csv", "my notes");
    desk.run("reach --model @qwen3 --n 2 --out r");
    assert_eq!(desk.column("r/items.csv", "depth").len(), 12);
    assert_eq!(desk.read_text(&format!("r/earlier/{}/items.csv", desk.names("r/earlier")[0])), "my notes");
}

#[test]
fn a_copy_of_a_finished_study_is_reused() {
    let desk = Desk::new();
    let recipe = "[[step]]\ncommand = \"lab train\"\ntask = \"chains\"\nsteps = 2\nn = 2\nblocks = 2\n\
                  [[step]]\ncommand = \"train\"\nmodel = { from = \"lab-train\" }\nlayer = 1\nsteps = 1\nkl = 0\nmax_depth = 2\nno_eval = true\n\
                  [[step]]\ncommand = \"reach\"\nmodel = { from = \"lab-train\" }\nadapter = { from = \"train\" }\ndepths = 2\nn = 2\n";
    desk.write("r.toml", recipe);
    desk.run("study r.toml --out a");
    copy_folder(&desk, "a", "b");
    assert_says(&desk.run("study r.toml --out b"), &["Reused"]);
}

#[test]
fn a_result_of_an_earlier_method_is_kept_and_not_reused() {
    let desk = Desk::new();
    let reach = "reach --model @qwen3 --programs @inputs/trailing-space.jsonl --out r";
    let right = desk.json(reach);
    desk.edit_json("r/result.json", |old| {
        old["run"].as_object_mut().unwrap().retain(|name, _| !["method", "drawn", "notes"].contains(&name.as_str()));
        old["run"]["digest"] = "0".repeat(64).into();
        old["items"][0]["logprobs"][0] = (-11.25).into();
    });
    let old = desk.read("r/result.json");
    assert_says(&desk.run("report r --out opened"), &["scored with a second one"]);
    assert_eq!(figures(desk.json(reach)), figures(right));
    assert!(desk.read(&format!("r/earlier/{}/result.json", desk.names("r/earlier")[0])) == old);
}

#[test]
fn the_memory_that_an_error_asks_for_is_enough() {
    let desk = Desk::new();
    desk.write("p.csv", format!("prompt\n{}", "K = 7;".repeat(150)));
    let record = "record --model @qwen3 --data p.csv --site pattern --memory";
    let (_, error) = desk.expect(2, &format!("{record} 100MB"));
    let enough = error.split_once("give it about ").expect(&error).1.trim();
    desk.run(&format!("{record} '{enough}'"));
}

#[test]
fn an_earlier_adapter_is_replaced_only_by_its_own_command_and_is_then_kept() {
    let desk = Desk::new();
    desk.copy("llama", "llama");
    desk.copy("stored/format-1/train", "old");
    let adapter = desk.read("old/adapter.safetensors");
    let train = "train --model llama --n 2 --rank 2 --steps 2 --batch 2 --max-depth 1 --text-tokens 6 --out old";
    desk.refuses(train, &["other settings"]);
    desk.run(&format!("{train} --layer 1"));
    assert!(desk.read(&format!("old/earlier/{}/adapter.safetensors", desk.names("old/earlier")[0])) == adapter);
}

#[test]
fn an_edited_checkpoint_is_kept_aside_before_training_writes_it_again() {
    let (desk, lab) = (Desk::new(), "lab train identity --steps 4 --batch 4 --n 4 --save-every 2 --out r");
    desk.run(lab);
    let steps = desk.names("r").into_iter().find(|name| name.starts_with("steps-")).unwrap();
    let config = format!("{steps}/0000002/config.json");
    desk.write(&format!("r/{config}"), "mine");
    desk.run(lab);
    assert_eq!(desk.read_text(&format!("r/earlier/{}/{config}", desk.names("r/earlier")[0])), "mine");
}

#[cfg(unix)]
#[test]
fn a_new_mode_on_the_weights_does_not_stop_a_run() {
    use std::os::unix::fs::PermissionsExt;
    let desk = Desk::new();
    desk.copy("qwen3", "m");
    let child = desk.spawn(&format!("{LONG} --out r"));
    wait_until("the run is at work", || desk.has_progress("r"));
    fs::set_permissions(desk.path("m/model.safetensors"), fs::Permissions::from_mode(0o440)).unwrap();
    assert!(child.wait_with_output().unwrap().status.success());
}

#[test]
fn every_file_that_a_checkpoint_is_read_from_is_in_the_digest() {
    let desk = Desk::new();
    desk.copy("qwen3", "m");
    let digest = || desk.json("lens --model m --prompt K --base-weights")["run"]["digest"].to_string();
    let mut seen = std::collections::HashSet::from([digest()]);
    let names =
        "generation_config.json tokenizer_config.json special_tokens_map.json added_tokens.json chat_template.jinja";
    for name in names.split(' ').chain(["adapter_config.json"]) {
        for content in ["{}", "{ }"] {
            desk.write(&format!("m/{name}"), content);
            assert!(seen.insert(digest()), "{name}");
        }
    }
    desk.write("m/README.md", "It is never read.");
    assert!(seen.contains(&digest()));
}

#[test]
fn a_forced_result_sets_aside_the_data_of_the_one_that_it_replaces() {
    let desk = Desk::new();
    desk.run(&format!("circuit --model @llama {PAIR_FLAGS} --edges 9 --no-curve --out r"));
    let circuit = desk.read("r/circuit.json");
    desk.run("train --model @llama --layer 1 --steps 1 --batch 1 --kl 0 --max-depth 1 --no-eval --out r --force");
    assert!(!desk.path("r/circuit.json").exists());
    assert!(desk.read(&format!("r/earlier/{}/circuit.json", desk.names("r/earlier")[0])) == circuit);
    desk.run("lens --model @llama --prompt K --adapter r/adapter.safetensors --out r --force");
    assert!(desk.path("r/adapter.safetensors").exists(), "an input stays");
}

#[test]
fn a_result_of_format_2_on_the_users_prompts_is_kept_and_computed_again() {
    let desk = Desk::new();
    let circuit = format!("circuit --model @llama {PAIR_FLAGS} --out r");
    let right = desk.json(&circuit);
    desk.edit_json("r/result.json", |old| {
        [old["run"]["method"], old["run"]["digest"], old["settings"]["edges"]] =
            [1.into(), "0".repeat(64).into(), 200.into()];
    });
    assert_eq!(figures(desk.json(&circuit)), figures(right));
    assert_eq!(desk.names("r/earlier").len(), 1);
}
