//! Submitting a study to Slurm: a job array for each step, and a last job that writes the report.
//!
//! Jobs wait for those they need to end in any way (`afterany`). A task whose input is missing then fails by itself, so
//! no job waits for ever, and the report is written whatever happens.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::json;

use super::StudySettings;
use super::plan::Plan;
use super::sbatch::{Options, Request};
use crate::error::{failure, input, require, set_to};
use crate::figures::{PAGE, plain, shell_word};
use crate::saved::Saved;
use crate::settings::{Fields, Form, Settings, settings};
use crate::{Error, Result, files};

/// The CPUs of each task's job, unless `--threads` or an option for sbatch gives another number.
const USUAL_CPUS: usize = 4;
/// The name of the last job.
const REPORT: &str = "study.report";

settings! {
    /// How a study is submitted to Slurm.
    pub(crate) struct Cluster in "Slurm" {
        /// Submit the tasks to Slurm, and exit without waiting for them
        pub slurm: bool,
        /// The partition of every job
        #[rules(needs(&["slurm"]))]
        pub partition: Option<String>,
        /// The GPUs of every task, such as 1 or h100:1. It implies `--device cuda`
        #[rules(needs(&["slurm"]), form(Form::Label))]
        pub gpus: Option<String>,
        /// The chainprobe executable that the tasks run, such as a CUDA build
        #[rules(needs(&["slurm"]), form(Form::Path), usually("this one"))]
        pub binary: Option<String>,
        /// The time limit of every job, such as 2:00:00
        #[rules(needs(&["slurm"]))]
        pub time: Option<String>,
        /// Any other option for sbatch, such as --mem=64G. It may be given many times
        #[rules(needs(&["slurm"]))]
        pub sbatch: Vec<String>,
    }
}

/// A job that Slurm has accepted.
struct Submitted {
    id: String,
    /// The job's cluster, which Slurm reports if there are several.
    cluster: Option<String>,
}

impl Cluster {
    fn options(&self) -> Options {
        let passed = [("partition", &self.partition), ("gpus", &self.gpus), ("time", &self.time)];
        let passed: Vec<String> =
            passed.into_iter().filter_map(|(name, value)| Some(format!("--{name}={}", value.as_ref()?))).collect();
        Options::parse(passed.iter().chain(&self.sbatch))
    }

    pub fn books_gpus(&self) -> bool {
        self.options().books_gpus()
    }

    /// The executable for a job. `--binary` never runs here or for the report, where its GPU driver may be missing.
    fn program(&self, own: Option<&Path>, is_report: bool) -> Result<PathBuf> {
        let Some(binary) = self.binary.as_ref().filter(|_| !is_report) else {
            return own
                .map_or_else(std::env::current_exe, std::path::absolute)
                .map_err(|e| failure!("cannot find this program's path: {e}"));
        };
        require!(Path::new(binary).is_file(), "{} is not a file", set_to("binary", binary));
        std::path::absolute(binary).map_err(|e| Error::in_file(Path::new(binary), e))
    }
}

impl Submitted {
    fn cancel(&self) {
        let cluster = self.cluster.iter().map(|cluster| format!("--clusters={cluster}"));
        let _ = Command::new("scancel").args(cluster).arg(&self.id).output();
    }
}

/// The file in which a task's job leaves the digest of its result.
fn receipt(out: &Path, task: &str) -> PathBuf {
    out.join("slurm").join("done").join(task)
}

pub(super) fn record_done(out: &Path, task: &str, result: &Saved) -> Result<()> {
    let path = receipt(out, task);
    files::write_whole(&path, result.run.digest.as_bytes()).map_err(|e| Error::writing(&path, e))
}

/// The result that a task's job left. Finding it needs neither the model nor its device, which the report's job lacks.
pub(super) fn result_of(out: &Path, task: &str) -> Result<Saved> {
    let digest = std::fs::read_to_string(receipt(out, task)).ok();
    let saved = crate::runs::open(&out.join(task)).ok().filter(|saved| Some(&saved.run.digest) == digest.as_ref());
    saved.ok_or_else(|| input!("{} has no result; its job's log says why", out.join(task).display()))
}

/// The shell command that a job runs: this study again, with `--task` still to be appended.
fn command(study: &StudySettings, digest: &str, program: &Path) -> Result<String> {
    let folder = std::env::current_dir().map_err(|e| failure!("cannot find the current folder: {e}"))?;
    let mut settings = study.to_json();
    // The Slurm settings, `json` and `quiet` apply only to the submission, so the jobs do not get them.
    let of_cluster = study.cluster.to_json();
    settings.retain(|name, _| !["json", "quiet"].contains(&name.as_str()) && !of_cluster.contains_key(name));
    settings.insert("plan".into(), digest.into());
    let start = [program.display().to_string(), "study".into()];
    let line: Vec<String> = start
        .into_iter()
        .chain(Fields::of::<StudySettings>().arguments(&settings))
        .map(|word| shell_word(&word))
        .collect();
    Ok(format!("cd {} && exec {}", shell_word(&folder.display().to_string()), line.join(" ")))
}

/// Submits the jobs, and returns the text to print. `own` is chainprobe's launcher, if not this process's executable.
pub(super) fn submit(
    study: &StudySettings,
    plan: &Plan,
    digest: &str,
    out: &Path,
    own: Option<&Path>,
) -> Result<String> {
    let of_tasks = command(study, digest, &study.cluster.program(own, false)?)?;
    let of_report = command(study, digest, &study.cluster.program(own, true)?)?;
    let folder = out.join("slurm");
    let options = study.cluster.options();
    for task in &plan.tasks {
        let _ = std::fs::remove_file(receipt(out, &task.name));
    }

    // Each job's name, its first task, the length of its array, and the steps that it waits for.
    let mut jobs = Vec::new();
    let mut first = 0;
    for tasks in plan.tasks.chunk_by(|a, b| a.step == b.step) {
        let needs = tasks.iter().flat_map(|task| &task.links).map(|(_, parent)| plan.tasks[*parent].step.as_str());
        jobs.push((tasks[0].step.as_str(), first, tasks.len(), needs.collect::<BTreeSet<_>>()));
        first += tasks.len();
    }
    jobs.push((REPORT, first, 1, plan.tasks.iter().map(|task| task.step.as_str()).collect()));

    let mut ids = BTreeMap::<&str, Submitted>::new();
    let mut submitted = Vec::new();
    for (name, first, count, needs) in jobs {
        let script = folder.join(format!("{name}.sh"));
        // Unless Slurm binds a job to its CPUs, the job would start a thread for each of the node's.
        let threads = r#"export RAYON_NUM_THREADS="${SLURM_CPUS_PER_TASK:-$SLURM_CPUS_ON_NODE}""#;
        let command = if name == REPORT { &of_report } else { &of_tasks };
        let text = format!("#!/bin/sh\n{threads}\n{command} --task=$(({first} + SLURM_ARRAY_TASK_ID))\n");
        files::write_whole(&script, text.as_bytes()).map_err(|e| Error::writing(&script, e))?;
        let log = format!("{}/{name}-%A_%a.log", folder.display().to_string().replace('%', "%%"));
        let own = vec![format!("--job-name=chainprobe-{name}"), format!("--output={log}"), "--open-mode=append".into()];
        let after: Vec<&str> = needs.iter().map(|step| ids[step].id.as_str()).collect();
        let cpus = study.threads.unwrap_or(USUAL_CPUS);
        let merged = options.merged(Request { tasks: count, after: &after, is_report: name == REPORT, cpus });
        // If a submission fails, cancel the earlier jobs: half a study would never get its report.
        let job = sbatch(&[own, merged].concat(), &script).inspect_err(|_| ids.values().for_each(Submitted::cancel))?;
        submitted.push(json!({ "step": name, "job": job.id, "cluster": job.cluster, "tasks": count }));
        ids.insert(name, job);
    }
    Ok(if study.output.json {
        format!("{}\n", json!({ "out": out.display().to_string(), "jobs": submitted }))
    } else {
        let tasks = plan.tasks.len();
        let last = &ids[REPORT];
        let page = out.join(PAGE);
        let cluster = last.cluster.as_ref().map_or(String::new(), |cluster| format!(" to {cluster}"));
        plain(&format!(
            "Submitted {tasks} tasks{cluster}. Job {} will write {}; the logs are in {}.\n",
            last.id,
            page.display(),
            folder.display()
        ))
    })
}

fn sbatch(options: &[String], script: &Path) -> Result<Submitted> {
    let output = Command::new("sbatch").arg("--parsable").args(options).arg(Path::new(".").join(script)).output();
    let output = output.map_err(|e| input!("--slurm cannot run sbatch ({e}); use it on a cluster's login node"))?;
    let [out, errors] = [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes).trim().to_owned());
    let last = out.lines().last().unwrap_or_default();
    let (id, cluster) = last.split_once(';').map_or((last, None), |(id, cluster)| (id, Some(cluster.to_owned())));
    require!(
        output.status.success() && id.parse::<u64>().is_ok(),
        "sbatch refused {}: {}",
        script.display(),
        if errors.is_empty() { &out } else { &errors }
    );
    Ok(Submitted { id: id.into(), cluster })
}
