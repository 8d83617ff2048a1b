//! `study`: a recipe's tasks, each an ordinary command with a folder of its own, and one report.
//!
//! A study keeps no state. A task is done if its folder holds the result of its settings, so running anything twice is
//! harmless, and tasks on different machines need to share only the file system.

mod commands;
mod estimate;
mod plan;
mod recipe;
mod settings;
mod slurm;

use std::path::{Path, PathBuf};
use std::time::Instant;

use clap::{Args, Parser};
use serde::Serialize;
use serde_json::{Value, json};

use super::commands::report::{publish, summary_run};
use super::flags::Output;
use super::folder::{Folder, Wanted};
use super::job::{object, slug};
use super::process::without_panics;
use super::values::count;
use super::{Cli, Context, Done, command_line};
use crate::error::{input, require};

use crate::report::{self, Comparison, PAGE, Page, Saved};
use crate::stats::mean;
use crate::{Error, Progress, Result, files};
use plan::{Plan, Task};
use recipe::Recipe;

#[derive(Args, Serialize)]
#[command(after_help = "Example:\n  chainprobe study quick --model smollm2-135m --dry-run")]
pub(super) struct Study {
    #[arg(help = format!("A TOML file, or one of: {}", recipe::names()))]
    recipe: String,
    /// Use this model in place of the recipe's; give it again for each further model
    #[arg(long)]
    model: Vec<String>,
    /// Change a setting in every step that has it (n=8), or in one step (train.steps=100)
    #[arg(long, value_name = "[STEP.]NAME=VALUE")]
    set: Vec<String>,
    /// For every task: auto, cpu, cuda or cuda:N
    #[arg(long)]
    device: Option<String>,
    /// For every task: f32, bf16 or split
    #[arg(long)]
    dtype: Option<String>,
    /// For every task: the memory to use, such as 4GB
    #[arg(long, value_name = "SIZE")]
    memory: Option<String>,
    /// For every task: the seed
    #[arg(long)]
    seed: Option<u64>,
    /// CPU threads [default: all]
    #[arg(long, value_parser = count::<1, 1024>)]
    threads: Option<usize>,
    /// List the tasks, with estimates of download, memory and time, and run nothing
    #[arg(long)]
    dry_run: bool,
    #[command(flatten)]
    #[serde(flatten)]
    cluster: slurm::Cluster,
    #[command(flatten)]
    #[serde(flatten)]
    output: Output,
    /// On Slurm: the one task to run, or the number of tasks to write the report.
    #[arg(long, hide = true, requires = "plan")]
    #[serde(skip)]
    task: Option<usize>,
    /// On Slurm: the digest of the plan that was submitted.
    #[arg(long, hide = true)]
    #[serde(skip)]
    plan: Option<String>,
}

/// A plan in its folder.
struct Runner<'a> {
    plan: &'a Plan,
    out: &'a Path,
    context: &'a Context,
    force: bool,
}

impl Study {
    pub fn run(mut self, context: &Context) -> Result<Option<Done>> {
        let (started, recipe) = (Instant::now(), Recipe::open(&self.recipe)?);
        self.use_booked_gpus(&recipe, context)?;
        let shared = [("device", self.device.clone()), ("dtype", self.dtype.clone()), ("memory", self.memory.clone())];
        let shared = shared.into_iter().chain([("seed", self.seed.map(|seed| seed.to_string()))]);
        let overrides = shared.filter_map(|(name, value)| Some(format!("{name}={}", value?))).chain(self.set.clone());
        let plan = Plan::new(&recipe, &self.model, &overrides.collect::<Vec<_>>())?;
        let digest = plan.digest()?;
        let place = slug(plan.subject());
        let name = slug(self.recipe.trim_end_matches(".toml"));
        let out = PathBuf::from(
            self.output.out.get_or_insert(format!("reports/{place}/study-{name}-{}", &digest[..10])).clone(),
        );
        if self.dry_run {
            return estimate::print_plan(&plan, &out, self.output.json, context).map(|()| None);
        }
        require!(
            self.plan.as_ref().is_none_or(|plan| *plan == digest),
            "{} changed after the study was submitted",
            self.recipe
        );
        if !self.output.force {
            Wanted { kind: "study", digest: &digest, settings: &object(&self)? }.found_in(&out)?;
        }

        let runner = Runner { plan: &plan, out: &out, context, force: self.output.force };
        if let Some(index) = self.task.filter(|&index| index < plan.tasks.len()) {
            return runner.run(index, false, &|parent| runner.recall(parent)).map(Some);
        }
        let folder = Folder::claim(&out, &digest, &*context.terminal)?;
        folder.check_replaceable([PAGE], &object(&self)?)?;
        if self.cluster.slurm {
            drop(folder);
            return slurm::submit(&self, &plan, &digest, &out).map(|()| None);
        }
        let (results, reused) = runner.run_all(self.task.is_some());
        let failures: Vec<(&Task, &Error)> =
            plan.tasks.iter().zip(&results).filter_map(|(task, result)| Some((task, result.as_ref().err()?))).collect();
        let failure = failures.first().map(|(task, error)| {
            let message =
                format!("{} of {} tasks failed; the first is {}: {error}", failures.len(), results.len(), task.name);
            if failures.iter().all(|(_, error)| matches!(error, Error::Input(_))) {
                Error::Input(message)
            } else {
                Error::Failure(message)
            }
        });
        if failures.len() == results.len() {
            return failure.map_or(Ok(None), Err);
        }

        let study = summary(&plan, &results);
        let results: Vec<Saved> = results.into_iter().flatten().collect();
        let run = summary_run(context, &results, digest, started);
        let saved = Saved {
            format: files::FORMAT,
            kind: "study".into(),
            run,
            settings: object(&self)?,
            fields: object(&study)?,
        };
        let done = publish(context, &folder, saved, Page::of_many(Some(&study), &results)?)?;
        Ok(Some(Done { failure, reused, ..done }))
    }

    /// A job that books a GPU must use it or fail, and not fall back to the CPU.
    fn use_booked_gpus(&mut self, recipe: &Recipe, context: &Context) -> Result<()> {
        if !self.cluster.books_gpus() {
            return Ok(());
        }
        let flags = recipe.steps.iter().map(commands::flags_of).collect::<Result<Vec<_>>>()?;
        if self.device.as_deref() == Some("cpu") || !flags.iter().any(|flags| flags.contains("device")) {
            context.terminal.alert("Warning: every task runs on the CPU, so the jobs' GPUs will be idle.");
            return Ok(());
        }
        self.device = self.device.take().filter(|device| device != "auto").or(Some("cuda".into()));
        if !cfg!(feature = "cuda") && self.cluster.binary.is_none() {
            context
                .terminal
                .alert("Warning: this build has no CUDA, so its jobs will fail. Name one that has with --binary.");
        }
        Ok(())
    }
}

impl Runner<'_> {
    /// Each task's result, and whether all were there already.
    fn run_all(&self, only_reuse: bool) -> (Vec<Result<Saved>>, bool) {
        let (mut results, mut all_reused) = (Vec::<Result<Saved>>::new(), !only_reuse);
        for (index, task) in self.plan.tasks.iter().enumerate() {
            let terminal = &self.context.terminal;
            terminal.note(&format!("[{}/{}] {}", index + 1, self.plan.tasks.len(), task.name));
            let parent = |parent: usize| results[parent].as_ref().cloned().map_err(|_| input!("it has no result"));
            let done = without_panics(|| self.run(index, only_reuse, &parent));
            terminal.clear();
            all_reused &= done.as_ref().is_ok_and(|done| done.reused);
            match &done {
                Ok(done) => {
                    terminal.note(&format!("{}{}", if done.reused { "Already done. " } else { "" }, done.page.answer));
                    done.page.cautions.iter().for_each(|caution| terminal.note(caution));
                }
                Err(error) => terminal.alert(&format!("{} failed: {error}", task.name)),
            }
            results.push(done.map(|done| done.saved));
        }
        (results, all_reused)
    }

    /// A finished task's result.
    fn recall(&self, index: usize) -> Result<Saved> {
        self.run(index, true, &|parent| self.recall(parent)).map(|done| done.saved)
    }

    fn run(&self, index: usize, only_reuse: bool, result_of: &dyn Fn(usize) -> Result<Saved>) -> Result<Done> {
        let task = &self.plan.tasks[index];
        let mut settings = task.settings.clone();
        for (flag, parent) in &task.links {
            let folder = self.out.join(&self.plan.tasks[*parent].name);
            let value = result_of(*parent).and_then(|saved| commands::taken_from(&saved, &folder, flag));
            settings.insert(
                flag.clone(),
                value.map_err(|e| e.at(format_args!("it needs {}", self.plan.tasks[*parent].name)))?,
            );
        }
        for (flag, rows) in &task.rows {
            let path = self.out.join(format!("{}.{flag}.jsonl", task.name));
            let text: String = rows.iter().map(|row| format!("{row}\n")).collect();
            files::write_whole(&path, text.as_bytes()).map_err(|e| Error::writing(&path, e))?;
            settings.insert(flag.clone(), json!(path.display().to_string()));
        }
        settings.insert("out".into(), json!(self.out.join(&task.name).display().to_string()));
        let arguments = commands::arguments(&task.command, settings);
        let context = Context { line: command_line(&arguments), only_reuse, ..self.context.clone() };
        let force = (self.force && !only_reuse).then(|| "--force".to_owned());
        let cli = Cli::try_parse_from(["chainprobe".to_owned()].into_iter().chain(arguments).chain(force));
        let done = cli.map_err(|e| input!("{}", plan::first_paragraph(&e)))?.command.run(&context)?;
        done.ok_or_else(|| input!("`{}` gives no result", task.command))
    }
}

fn summary(plan: &Plan, results: &[Result<Saved>]) -> report::Study {
    let (mut tasks, mut published) = (Vec::new(), Vec::<(Comparison, Vec<Option<f64>>)>::new());
    for (task, result) in plan.tasks.iter().zip(results) {
        tasks.push(report::Task {
            name: task.name.clone(),
            kind: task.command.clone(),
            error: result.as_ref().err().map(Error::to_string),
            digest: result.as_ref().ok().map(|saved| saved.run.digest.clone()),
            step: task.step.clone(),
            axes: task.axes.clone(),
        });
        let fields = result.as_ref().map_or(Value::Null, |saved| json!(saved.fields));
        for figure in &task.published {
            let seed = task.axes.get("seed").filter(|_| figure.model.is_none()).map(|seed| format!("-seed-{seed}"));
            let task = task.name.replacen(&seed.unwrap_or_default().replace('"', ""), "", 1);
            let (found, row) = (
                figure.find(&fields),
                Comparison { task, figure: figure.figure.clone(), published: figure.value, measured: None },
            );
            match published.iter_mut().find(|(other, _)| *other == row) {
                Some((_, seeds)) => seeds.push(found),
                None => published.push((row, vec![found])),
            }
        }
    }
    let averaged = |(row, seeds): (Comparison, Vec<Option<f64>>)| Comparison {
        measured: seeds.into_iter().collect::<Option<Vec<f64>>>().map(mean),
        ..row
    };
    let published: Vec<Comparison> = published.into_iter().map(averaged).collect();
    let title = if plan.altered && !published.is_empty() {
        format!("{} (with settings changed from the published ones)", plan.title)
    } else {
        plan.title.clone()
    };
    report::Study { title, tasks, published }
}
