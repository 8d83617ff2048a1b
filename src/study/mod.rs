//! A study: a recipe's tasks, each an ordinary command with a folder of its own, and one report.
//!
//! A study keeps no state. A task is done if its folder holds the result of its settings, so running anything twice is
//! harmless, and tasks on different machines need to share only the file system.

mod commands;
mod cost;
mod estimate;
mod merge;
mod plan;
mod recipe;
mod sbatch;
mod slurm;

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Instant;

use serde_json::{Value, json};

use crate::error::{input, message, require, setting};
use crate::experiments::setup::{Caller, Output, object};
use crate::figures::PAGE;
use crate::runs::{self, Context, Done, ExpectedResult, Folder, Replaceable, Summary, slug};
use crate::saved::{Comparison, Saved, Study, TaskSummary};
use crate::settings::{Fields, Form, ModelName, Settings, TableFile, settings};
use crate::stats::mean;
use crate::{Error, Progress, Result, files};
use plan::{Plan, Task};
use recipe::Recipe;

#[doc(hidden)]
pub use commands::{link, taken_from};

settings! {
    /// Run a recipe (a TOML list of commands) locally or on Slurm, and write one report
    #[help(format!("Built-in recipes: {}.\n\nExample:\n  chainprobe study quick --model smollm2-135m --dry-run", recipe::names()))]
    pub(crate) struct StudySettings {
        /// A TOML file, or the name of a built-in recipe
        #[rules(positional, form(Form::Path))]
        pub recipe: String,
        /// Use this model in place of the recipe's. It may be given many times
        pub model: Vec<ModelName>,
        /// Use the prompt pairs in this file for every step that takes pairs
        pub pairs: Option<TableFile>,
        /// What every task does with a pair whose prompts differ in token count: refuse, skip or align
        pub uneven: Option<String>,
        /// Change a setting in every step that has it (n=8), or in one step (train.steps=100)
        #[rules(form(Form::Columns))]
        pub set: Vec<String>,
        /// The device of every task: auto, cpu, cuda, cuda:N, or several as cuda:0,1
        pub device: Option<String>,
        /// The dtype of every task: f32, bf16 or split
        pub dtype: Option<String>,
        /// The memory that each task may use, such as 4GB
        #[rules(form(Form::Size))]
        pub memory: Option<String>,
        /// The random seed of every task
        pub seed: Option<u64>,
        /// CPU threads
        #[rules(within(1, 1024), usually("all, or on Slurm 4 for each task"))]
        pub threads: Option<usize>,
        /// List the tasks, with estimates of download, memory and time, and run nothing
        pub dry_run: bool,
        pub cluster: slurm::Cluster,
        pub output: Output,
        /// On Slurm: the index of the task to run. The index after the last task writes the report
        #[rules(hidden, needs(&["plan"]))]
        pub task: Option<usize>,
        /// On Slurm: the digest of the plan that was submitted
        #[rules(hidden)]
        pub plan: Option<String>,
    }
}

/// What running a study returns.
pub(crate) enum Outcome {
    /// The study's result. `failure` is set if only some of its tasks succeeded.
    Done { done: Box<Done>, failure: Option<Error> },
    /// The plan of a dry run, or the jobs that were submitted.
    Text(String),
}

/// Runs a recipe in this process, as `chainprobe study` does. `settings` is a JSON object with `recipe` and any other of
/// that command's flags but `dry_run` and those for Slurm. If a task fails, the report is still written, and can be
/// opened with [`Done::open`], but that task's error is returned.
pub fn run(settings: &Value, progress: Arc<dyn Progress>) -> Result<Done> {
    let study = StudySettings::from_json(settings)?;
    require!(!study.dry_run && !study.cluster.slurm, "`dry_run` and `slurm` are for the command line");
    match run_within(settings, Context::new(Caller::new(progress)))? {
        Outcome::Done { done, failure: Some(failure) } => Err(failure.at(done.folder.display())),
        Outcome::Done { done, .. } => Ok(*done),
        Outcome::Text(text) => Err(Error::failure(text)),
    }
}

/// Like [`run`], but accepts all of the command's flags, including `dry_run` and those for Slurm.
pub(crate) fn run_within(settings: &Value, context: Context) -> Result<Outcome> {
    let study = StudySettings::from_json(settings)?;
    let line = runs::line_of("study", &Fields::of::<StudySettings>(), &crate::settings::by_name(settings)?);
    let context = Context { line: context.line.or(Some(line)), ..context };
    runs::on_threads(study.threads, || study.run(&context))
}

/// Runs a plan's tasks in the study's folder.
struct Runner<'a> {
    plan: &'a Plan,
    out: &'a Path,
    context: &'a Context,
    force: bool,
}

impl StudySettings {
    pub fn run(mut self, context: &Context) -> Result<Outcome> {
        let started = Instant::now();
        let recipe = Recipe::open(&self.recipe)?;
        self.use_booked_gpus(&recipe, context)?;
        let plan =
            Plan::new(&recipe, &self.model.iter().map(|name| name.0.clone()).collect::<Vec<_>>(), &self.overrides())?;
        plan.notes.iter().for_each(|note| context.progress().note(note));
        let digest = plan.digest()?;
        let name = slug(self.recipe.trim_end_matches(".toml"));
        let usual = format!("reports/{}/study-{name}-{}", slug(plan.subject()), &digest[..10]);
        let out = PathBuf::from(self.output.out.get_or_insert(usual).clone());
        if self.dry_run {
            return Ok(Outcome::Text(
                context
                    .progress()
                    .spelling()
                    .during(|| estimate::describe(&plan, &out, self.output.json, &context.caller.progress)),
            ));
        }
        require!(
            self.plan.as_ref().is_none_or(|plan| *plan == digest),
            "{} changed after the study was submitted",
            self.recipe
        );
        let force = self.output.force;
        let settings = self.to_json();
        if !force {
            ExpectedResult { kind: "study", digest: &digest, settings: &settings }.found_in(&out)?;
        }

        let runner = Runner { plan: &plan, out: &out, context, force };
        if let Some(index) = self.task.filter(|&index| index < plan.tasks.len()) {
            let done = runner.run(index, false, &|parent| runner.recall(parent))?;
            slurm::record_done(&out, &plan.tasks[index].name, &done.saved)?;
            return Ok(Outcome::Done { done: Box::new(done), failure: None });
        }
        let folder = Folder::claim(&out, &digest, context.progress())?;
        folder.check_replaceable([PAGE], Replaceable { force, inputs: &[] })?;
        if self.cluster.slurm {
            drop(folder);
            return slurm::submit(&self, &plan, &digest, &out, context.program.as_deref()).map(Outcome::Text);
        }
        let (results, reused) = match self.task {
            Some(_) => (plan.tasks.iter().map(|task| slurm::result_of(&out, &task.name)).collect(), false),
            None => runner.run_all()?,
        };
        let failure = match failure(&plan, &results) {
            Some(failure) if results.iter().all(Result::is_err) => return Err(failure),
            failure => failure,
        };

        let study = summary(&plan, &results, context.progress());
        let mut results: Vec<Saved> = results.into_iter().flatten().collect();
        let summary = Summary {
            kind: "study",
            settings,
            fields: object(&study)?,
            study: Some(&study),
            results: &mut results,
            started,
        };
        let done = Done { reused, ..summary.publish(context, &folder, force)? };
        Ok(Outcome::Done { done: Box::new(done), failure })
    }

    /// The settings that the command line passes to the tasks, each as `name=value` or `step.name=value`.
    fn overrides(&self) -> Vec<String> {
        let seed = self.seed.map(|seed| seed.to_string());
        let shared = [
            ("device", &self.device),
            ("dtype", &self.dtype),
            ("memory", &self.memory),
            ("seed", &seed),
            ("pairs", &self.pairs.clone().map(|path| path.0)),
            ("uneven", &self.uneven),
        ];
        let shared = shared.into_iter().filter_map(|(name, value)| Some(format!("{name}={}", value.as_ref()?)));
        shared.chain(self.set.clone()).collect()
    }

    /// Sets the device to CUDA if the Slurm jobs request GPUs, so that they use them or fail, and never fall back.
    fn use_booked_gpus(&mut self, recipe: &Recipe, context: &Context) -> Result<()> {
        if !self.cluster.books_gpus() {
            return Ok(());
        }
        let fields = recipe.steps.iter().map(commands::fields_of).collect::<Result<Vec<_>>>()?;
        if self.device.as_deref() == Some("cpu") || !fields.iter().any(|fields| fields.has("device")) {
            context.progress().warn("Warning: every task runs on the CPU, so the jobs' GPUs will be idle.");
            return Ok(());
        }
        self.device = self.device.take().filter(|device| device != "auto").or(Some("cuda".into()));
        if !cfg!(feature = "cuda") && self.cluster.binary.is_none() {
            context.progress().alert(&message!(
                "Warning: this build has no CUDA, so its jobs will fail. Name one that has with {}.",
                setting("binary")
            ));
        }
        Ok(())
    }
}

impl Runner<'_> {
    /// Runs the tasks in order. Returns each task's result, and whether all of them were reused.
    fn run_all(&self) -> Result<(Vec<Result<Saved>>, bool)> {
        let progress = self.context.progress();
        let mut results = Vec::<Result<Saved>>::new();
        let mut all_reused = true;
        for (index, task) in self.plan.tasks.iter().enumerate() {
            progress.note(&format!("[{}/{}] {}", index + 1, self.plan.tasks.len(), task.name));
            let parent = |parent: usize| results[parent].as_ref().cloned().map_err(|_| input!("it has no result"));
            let done = runs::without_panics(|| self.run(index, false, &parent));
            progress.end();
            all_reused &= done.as_ref().is_ok_and(|done| done.reused);
            match &done {
                Ok(done) => {
                    progress.note(&format!("{}{}", if done.reused { "Already done. " } else { "" }, done.page.answer));
                    done.page.cautions.iter().for_each(|caution| progress.note(caution));
                }
                Err(Error::Cancelled) => return Err(Error::Cancelled),
                Err(error) => progress.warn(&format!("{} failed: {error}", task.name)),
            }
            results.push(done.map(|done| done.saved));
        }
        Ok((results, all_reused))
    }

    /// Loads a finished task's result. It fails instead of computing one.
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
        let line = runs::line_of(&task.command, task.fields, &settings);
        settings.insert("force".into(), json!(self.force && !only_reuse));
        Context { line: Some(line), only_reuse, ..self.context.clone() }.run(plan::read(&task.command, settings)?)
    }
}

/// The study's error, if any task failed. It counts as an input error only if every failure was one.
fn failure(plan: &Plan, results: &[Result<Saved>]) -> Option<Error> {
    let failures: Vec<(&Task, &Error)> =
        plan.tasks.iter().zip(results).filter_map(|(task, result)| Some((task, result.as_ref().err()?))).collect();
    let (task, error) = failures.first()?;
    let message = message!("{} of {} tasks failed; the first is {}: {error}", failures.len(), results.len(), task.name);
    let is_input = failures.iter().all(|(_, error)| matches!(error, Error::Input(_)));
    Some(if is_input { Error::Input(message.into()) } else { Error::Failure(message) })
}

fn summary(plan: &Plan, results: &[Result<Saved>], progress: &dyn Progress) -> Study {
    let mut tasks = Vec::new();
    let mut published = Vec::<(Comparison, Vec<Option<f64>>)>::new();
    for (task, result) in plan.tasks.iter().zip(results) {
        tasks.push(TaskSummary {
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
            let found = figure.find(&fields);
            let row = Comparison { task, figure: figure.figure.clone(), published: figure.value, measured: None };
            if found.is_none() && result.is_ok() {
                progress.warn(&format!("Warning: the result of {} has no number at `{}`.", row.task, figure.field));
            }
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
    Study { title, tasks, published }
}
