//! What Slurm's jobs get: their binary, their GPU, their memory limit, their cluster and their own logs.

#![cfg(unix)]

use crate::common::*;

const STUDY: &str = "study r.toml --model @qwen3 --out s --slurm";

/// Its `sbatch` accepts some jobs for the cluster `other`, and runs none.
fn cluster(accepted: usize) -> Desk {
    let mut desk = Desk::new();
    let sbatch = format!(
        "#!/bin/sh\necho \"$*\" >> submitted\njob=$(($(wc -l < submitted)))\n[ $job -le {accepted} ] && echo \"10$job;other\"\n"
    );
    desk.install("sbatch", &sbatch);
    desk.install("scancel", "#!/bin/sh\necho \"$*\" >> cancelled\n");
    desk.write("r.toml", "[[step]]\ncommand = \"reach\"\nn = 2\n");
    desk
}

#[test]
fn jobs_run_the_named_binary_on_the_gpu_that_they_book() {
    let desk = cluster(9);
    desk.write("cuda-build", "");
    for booking in ["--gpus 1", "--sbatch=--gres=gpu:1"] {
        desk.run(&format!("{STUDY} {booking} --binary cuda-build"));
        assert_says(&desk.read_text("s/slurm/reach.sh"), &["/cuda-build study r.toml", "--device=cuda"]);
        assert_says(&desk.read_text("s/slurm/study.report.sh"), &["/chainprobe study r.toml"]);
    }
    desk.refuses(&format!("{STUDY} --binary absent"), &["--binary absent"]);
    assert_says(&desk.expect(0, &format!("{STUDY} --gpus 1 --device cpu")).1, &["GPUs will be idle"]);
}

#[test]
fn a_job_runs_the_study_that_was_submitted() {
    let desk = cluster(9);
    desk.write("r.toml", "[[step]]\ncommand = \"patch\"\n");
    desk.write("pairs.csv", "clean,corrupt,answer,foil\nK = bear; print(K),K = egg; print(K),bear,egg\n");
    desk.run(&format!("{STUDY} --pairs pairs.csv --uneven skip --seed 3 --set site=mlp --time 1:00"));
    let mut job = std::process::Command::new("sh");
    let ran = job.arg(desk.path("s/slurm/patch.sh")).env("SLURM_ARRAY_TASK_ID", "0").output().unwrap();
    assert!(ran.status.success(), "{}", String::from_utf8_lossy(&ran.stderr));
    assert_says(&desk.read_text("s/patch/result.json"), &[r#""uneven":"skip""#, r#""seed":3"#]);
}

#[test]
fn a_jobs_cluster_is_kept_and_its_log_has_its_number() {
    let desk = cluster(1);
    desk.refuses(STUDY, &["sbatch refused"]);
    assert_eq!(desk.read_text("cancelled"), "--clusters=other 101\n");
    assert_says(&desk.read_text("submitted"), &["s/slurm/reach-%A_%a.log", "--dependency=afterany:101 "]);
}

#[test]
fn the_default_memory_is_half_of_the_jobs_limit() {
    let mut desk = Desk::new();
    desk.variables.push(("SLURM_MEM_PER_NODE", "1000".into()));
    desk.refuses("relay --model @qwen3 --depth 20 --n 20000", &["--memory 524 MB"]);
}

#[test]
fn tasks_book_their_cpus_and_the_report_books_no_gpu_and_opens_none() {
    let desk = cluster(9);
    desk.run(&format!("{STUDY} --sbatch=--gres=tmp:10G,gpu:1 --sbatch=--dependency=afterok:7 --sbatch=--array=%2"));
    let submitted = desk.read_text("submitted");
    let [task, report] = submitted.lines().collect::<Vec<_>>()[..] else { panic!("{submitted}") };
    assert_says(
        task,
        &["--open-mode=append", "--array=0-0%2 --dependency=afterok:7 --cpus-per-task=4 --gres=tmp:10G,gpu:1"],
    );
    assert_says(report, &["--dependency=afterany:101,afterok:7 --gres=tmp:10G "]);

    // The task's result comes from the CPU, as if its job had had a GPU.
    let digest = desk.json("reach --model @qwen3 --n 2 --out s/reach")["run"]["digest"].clone();
    let report = || desk.program("sh").arg("s/slurm/study.report.sh").env("SLURM_ARRAY_TASK_ID", "0").output().unwrap();
    assert_says(&String::from_utf8_lossy(&report().stderr), &["has no result"]);
    desk.write("s/slurm/done/reach", text(&digest));
    assert!(report().status.success() && desk.read_text("s/slurm/study.report.sh").contains("--device=cuda"));
}
