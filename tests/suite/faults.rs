//! Nothing leaves a half-written result, or destroys an earlier one.

use std::process::Stdio;

use crate::common::*;

const REACH: &str = "reach --model @qwen3 --n 3 --out r";
/// Long enough to be caught in the middle.
const LONG: &str = "reach --model @qwen3 --depths 20 --n 1500 --memory 60MB";

fn snapshot(desk: &Desk, folder: &str) -> Vec<(Vec<u8>, String)> {
    desk.names(folder)
        .into_iter()
        .filter(|name| name != ".progress")
        .map(|name| (desk.read(&format!("{folder}/{name}")), name))
        .collect()
}

#[test]
fn a_finished_result_is_reused_and_another_needs_force() {
    let desk = Desk::new();
    assert!(desk.run(REACH).contains("Saved"));
    let first = snapshot(&desk, "r");
    assert!(desk.run(&format!("{REACH} --threads 1 --memory 1GB --chains 3 --depths 1:7")).contains("Reused"));
    desk.refuses(&format!("{REACH} --seed 1"), &["other settings", "--force"]);
    assert_eq!(snapshot(&desk, "r"), first);
    std::fs::remove_file(desk.path("r/reach.png")).unwrap();
    assert!(desk.run(REACH).contains("Reused"));
    assert_eq!(snapshot(&desk, "r"), first);
    desk.run("lens --model @qwen3 --prompt K --out r --force");
    assert_eq!(
        desk.names("r"),
        ["lens.csv", "lens.png", "lens.svg", "positions.csv", "report.html", "result.json", "top.csv"]
    );
}

#[test]
fn the_digest_follows_the_content_of_files_and_not_their_names() {
    let desk = Desk::new();
    desk.copy("qwen3", "m");
    let folder = |file: &str, content: &str| {
        desk.write(file, content);
        desk.json(&format!("reach --model m --programs {file}"))["settings"]["out"].clone()
    };
    let first = folder("a.csv", "prompt,answer\nK =,bear\n");
    assert_eq!(folder("b.csv", "answer;prompt\r\nbear;K =\r\n"), first);
    assert_ne!(folder("a.csv", "prompt,answer\nK =,egg\n"), first);
    let weights = std::fs::File::options().append(true).open(desk.path("m/model.safetensors")).unwrap();
    weights.set_modified(std::time::UNIX_EPOCH).unwrap();
    assert_eq!(folder("a.csv", "prompt,answer\nK =,bear\n"), first);
    desk.edit_json("m/config.json", |config| config["rms_norm_eps"] = 0.1.into());
    assert_ne!(folder("a.csv", "prompt,answer\nK =,bear\n"), first);
}

#[test]
fn files_of_the_users_own_are_not_replaced() {
    for name in ["result.json", "report.html", "items.csv"] {
        let desk = Desk::new();
        desk.write(&format!("r/{name}"), "mine");
        desk.refuses(REACH, &[name, "--force"]);
        assert_eq!(snapshot(&desk, "r"), [(b"mine".to_vec(), name.to_owned())]);
    }
}

#[test]
fn an_input_file_is_not_replaced_even_with_force() {
    let (desk, programs) = (Desk::new(), "prompt,answer\nK =,bear\n");
    desk.write("items.csv", programs);
    desk.refuses("reach --model @qwen3 --programs items.csv --out . --force", &["its own input", "items.csv"]);
    assert_eq!(desk.read_text("items.csv"), programs);
}

#[test]
fn an_unwritable_folder_is_found_before_the_work_starts() {
    let desk = Desk::new();
    desk.write("file", "");
    let (_, error) = desk.expect(2, "reach --model @qwen3 --out file/r");
    assert!(error.starts_with("error: the output folder file/r cannot be written"), "{error}");
}

#[cfg(unix)]
#[test]
fn ctrl_c_and_sigkill_keep_the_earlier_result_and_the_run_resumes() {
    let desk = Desk::new();
    let unbroken = figures(desk.json(LONG));
    for (signal, code) in [(libc::SIGINT, Some(130)), (libc::SIGKILL, None)] {
        desk.run(&format!("{REACH} --force"));
        let (earlier, mut child) = (snapshot(&desk, "r"), desk.spawn(&format!("{LONG} --out r --force")));
        wait_until("some work is saved", || desk.has_progress("r"));
        // SAFETY: the child has not been waited for, so its id is still its own.
        unsafe { libc::kill(child.id() as i32, signal) };
        assert_eq!((child.wait().unwrap().code(), snapshot(&desk, "r")), (code, earlier));
        assert!(desk.expect(0, &format!("{LONG} --out r --force")).1.contains("Resuming"));
        assert_eq!(figures(desk.result("r")), unbroken);
        assert!(!desk.path("r/.progress").exists());
    }
}

#[test]
fn a_move_that_was_cut_short_is_completed() {
    let desk = Desk::new();
    desk.run(REACH);
    let whole = snapshot(&desk, "r");
    for name in ["result.json", "reach.svg"] {
        desk.write(&format!("r/.progress/ready/{name}"), desk.read(&format!("r/{name}")));
        std::fs::remove_file(desk.path(&format!("r/{name}"))).unwrap();
    }
    assert!(desk.run(REACH).contains("Reused"));
    assert_eq!(snapshot(&desk, "r"), whole);
}

/// A limit on the size of files stands in for the full disk.
#[cfg(unix)]
#[test]
fn a_full_disk_keeps_the_earlier_result() {
    let desk = Desk::new();
    desk.run(REACH);
    let (earlier, mut command) = (snapshot(&desk, "r"), desk.program("sh"));
    command.args(["-c", "ulimit -f 32; exec \"$@\"", "sh", env!("CARGO_BIN_EXE_chainprobe")]);
    let output = command.args(Desk::words(&format!("{REACH} --seed 1 --force"))).output().unwrap();
    assert!(String::from_utf8_lossy(&output.stderr).contains("error: cannot write r/"));
    assert_eq!((output.status.code(), snapshot(&desk, "r")), (Some(1), earlier));
}

#[test]
fn closed_pipes_lose_nothing_and_print_nothing() {
    let desk = Desk::new();
    let closed = || Stdio::from(std::io::pipe().unwrap().1);
    assert!(desk.command(REACH).stdout(closed()).stderr(closed()).status().unwrap().success());
    assert_eq!(desk.result("r")["kind"], "reach");
    let output = desk.command("programs --model @qwen3").stdout(closed()).output().unwrap();
    assert!(output.status.success() && output.stderr.is_empty());
}

#[test]
fn of_two_runs_into_one_folder_the_second_waits_and_then_reuses_or_is_refused() {
    let desk = Desk::new();
    let first = desk.spawn(&format!("{LONG} --out r"));
    wait_until("the first run is at work", || desk.has_progress("r"));
    let (same, other) = (desk.spawn(&format!("{LONG} --out r")), desk.spawn(REACH));
    let [first, same, other] = [first, same, other].map(|child| child.wait_with_output().unwrap());
    assert_eq!([&first, &same, &other].map(|output| output.status.code()), [Some(0), Some(0), Some(2)]);
    assert!(String::from_utf8_lossy(&same.stdout).contains("Reused"));
    assert_eq!(list(&desk.result("r")["items"]).len(), 1500);
}
