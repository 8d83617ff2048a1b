//! From a recipe to its tasks: matrices expanded, settings merged and checked, and each task tied to those it needs.
//!
//! Later sources of a setting win: the recipe's defaults, its matrix, the step, the step's matrix, the command line.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use clap::error::ContextKind;
use clap::{CommandFactory, Parser};
use serde_json::{Map, Value, json};

use super::recipe::{Entries, Entry, Published, Recipe, Step};

use crate::checkpoint::{Checkpoint, aliases, check_name};
use crate::cli::Cli;
use crate::cli::flags::{DEFAULT_MODEL, words};
use crate::cli::job::{VERSION, slug};
use crate::error::{input, require};
use crate::programs::Format;
use crate::{Result, files};

/// Slurm's usual limit on an array is 1,001.
const MOST_TASKS: usize = 1000;
const NOT_STEPS: [&str; 6] = ["study", "lab", "report", "programs", "models", "completions"];
/// Flags that the study itself sets.
const RESERVED: [&str; 5] = ["out", "json", "quiet", "force", "threads"];
const FILES: [&str; 6] = ["programs", "pairs", "data", "text", "init", "adapter"];
/// A setting that can come from an earlier step, that step's command, and a value that stands in while checking.
const LINKS: [(&str, &str, &str); 4] =
    [("layer", "cutoff", "0"), ("adapter", "train", "a"), ("init", "train", "a"), ("heads", "strides", "0.0")];

pub(super) struct Plan {
    pub title: String,
    /// Step by step. A task needs only earlier ones.
    pub tasks: Vec<Task>,
    /// Whether the command line changed settings that affect results, other than the model.
    pub altered: bool,
}

pub(super) struct Task {
    pub name: String,
    pub step: String,
    pub command: String,
    pub settings: Map<String, Value>,
    /// Settings that come from the results of other tasks.
    pub links: Vec<(String, usize)>,
    /// Settings whose file is written out in the recipe.
    pub rows: Vec<(String, Vec<Value>)>,
    pub published: Vec<Published>,
    /// Its place in the matrices, its own and those of the tasks that it needs.
    axes: Axes,
}

type Axes = BTreeMap<String, Value>;

/// What a setting that names a file or a model stands for. A model that cannot be opened fails its own tasks later.
fn content(name: &str, value: &str) -> Result<String> {
    Ok(match name {
        "model" if Path::new(value).join("config.json").exists() => {
            Checkpoint::open(value).and_then(|checkpoint| checkpoint.fingerprint()).unwrap_or_else(|_| value.into())
        }
        "model" => hub_id(value),
        "format" => json!(Format::open(value)?).to_string(),
        _ => files::digest(files::read(Path::new(value))?),
    })
}

fn hub_id(name: &str) -> String {
    aliases::find(name).map_or(name, |alias| alias.id).to_lowercase()
}

/// clap's message without its usage.
pub(super) fn first_paragraph(error: &clap::Error) -> String {
    let text = error.to_string();
    text.trim_start_matches("error: ")
        .split("\n\n")
        .next()
        .unwrap_or_default()
        .split_whitespace()
        .collect::<Vec<_>>()
        .join(" ")
}

fn nearest<'a>(name: &str, known: impl IntoIterator<Item = &'a String>) -> &'a str {
    known.into_iter().min_by_key(|known| strsim::damerau_levenshtein(name, known)).map_or("", String::as_str)
}

/// The settings that a step's command has.
fn flags_of(step: &Step) -> Result<BTreeSet<String>> {
    let (cli, Entry { value, place }) = (Cli::command(), &step.command);
    let commands = || cli.get_subcommands().filter(|command| !NOT_STEPS.contains(&command.get_name()));
    let known = || commands().map(clap::Command::get_name).collect::<Vec<_>>().join(", ");
    let command = commands()
        .find(|command| value == command.get_name())
        .ok_or_else(|| input!("{place}: {value} is not one of {}", known()))?;
    Ok(command
        .get_arguments()
        .map(|flag| flag.get_id().to_string())
        .filter(|flag| !RESERVED.contains(&flag.as_str()))
        .collect())
}

impl Task {
    pub fn model(&self) -> &str {
        self.settings.get("model").and_then(Value::as_str).unwrap_or(DEFAULT_MODEL)
    }
}

impl Plan {
    /// `overrides` are `name=value` or `step.name=value`.
    pub fn new(recipe: &Recipe, models: &[String], overrides: &[String]) -> Result<Self> {
        let flags = recipe.steps.iter().map(flags_of).collect::<Result<Vec<_>>>()?;
        let (mut forced, mut altered) = (vec![Entries::new(); flags.len()], false);
        for text in overrides {
            let place = format!("--set {text}");
            let (key, value) =
                text.split_once('=').ok_or_else(|| input!("{place}: write NAME=VALUE or STEP.NAME=VALUE"))?;
            let (step, name) = key.split_once('.').map_or((None, key), |(step, name)| (Some(step), name));
            let (name, value) = (name.replace('-', "_"), value.parse::<bool>().map_or(json!(value), Value::Bool));
            let applies = |&index: &usize| {
                step.is_none_or(|step| step == recipe.steps[index].name) && flags[index].contains(&name)
            };
            let steps: Vec<usize> = (0..flags.len()).filter(applies).collect();
            require!(
                !steps.is_empty(),
                "{place}: no step{} has the setting `{name}`",
                step.map_or(String::new(), |step| format!(" named `{step}`"))
            );
            altered |= !["device", "dtype", "memory", "seed", "model"].contains(&name.as_str());
            for index in steps {
                forced[index].insert(name.clone(), Entry { value: value.clone(), place: place.clone() });
            }
        }
        for (name, Entry { place, .. }) in recipe.defaults.iter().chain(&recipe.matrix) {
            let hint = nearest(name, flags.iter().flatten());
            require!(hint == name, "{place}: no step has the setting `{name}`; did you mean `{hint}`?");
        }

        let mut plan = Self { title: recipe.title.clone(), tasks: Vec::new(), altered };
        for ((step, flags), forced) in recipe.steps.iter().zip(&flags).zip(forced) {
            let place = &step.command.place;
            require!(
                plan.tasks.iter().all(|task| task.step != step.name),
                "{place}: two steps are called `{}`; give one a `name`",
                step.name
            );
            let (entries, mut matrix) = merged(recipe, step, flags, forced)?;
            if !models.is_empty() {
                matrix.insert("model".into(), Entry { value: json!(models), place: "--model".into() });
            }
            plan.add_step(step, &entries, &matrix)?;
        }
        require!(!plan.tasks.is_empty(), "{}: every step is `only_for` another model", recipe.steps[0].command.place);
        Ok(plan)
    }

    /// Of what changes the tasks' results: files count by their content, and the commonest defaults as not given.
    pub fn digest(&self) -> Result<String> {
        let mut known = BTreeMap::<(&str, &str), String>::new();
        let mut tasks = Vec::new();
        for task in &self.tasks {
            let mut settings = task.settings.clone();
            let named =
                FILES.into_iter().chain(["format"]).filter_map(|name| Some((name, task.settings.get(name)?.as_str()?)));
            for (name, value) in named.chain([("model", task.model())]) {
                let found = known.get(&(name, value)).cloned().map_or_else(|| content(name, value), Ok)?;
                settings.insert(name.into(), json!(found));
                known.insert((name, value), found);
            }
            settings.sort_keys();
            let mut words = words(&settings);
            words.retain(|word| {
                !word.starts_with("--memory=")
                    && !["--seed=0", "--device=auto", "--device=cpu"].contains(&word.as_str())
            });
            tasks.push(json!([task.name, task.command, words, task.links, task.rows]));
        }
        Ok(files::digest(json!([VERSION, tasks]).to_string()))
    }

    pub fn only_model(&self) -> Option<&str> {
        Some(self.tasks.first()?.model()).filter(|&model| self.tasks.iter().all(|task| task.model() == model))
    }

    fn add_step(&mut self, step: &Step, entries: &Entries, matrix: &Entries) -> Result<()> {
        let check_count = |count: usize| {
            require!(
                self.tasks.len() + count <= MOST_TASKS,
                "{}: the study has more than the limit of {MOST_TASKS} tasks",
                step.command.place
            );
            Ok(())
        };
        let mut cells: Vec<(Axes, Vec<(String, usize)>)> = vec![Default::default()];
        for (name, Entry { value, place }) in matrix {
            let values = value
                .as_array()
                .filter(|values| !values.is_empty())
                .ok_or_else(|| input!("{place}: a matrix takes a list for `{name}`"))?;
            check_count(cells.len() * values.len())?;
            let with =
                |axes: &Axes, value: &Value| axes.clone().into_iter().chain([(name.clone(), value.clone())]).collect();
            cells = cells
                .iter()
                .flat_map(|(axes, _)| values.iter().map(move |value| (with(axes, value), Vec::new())))
                .collect();
        }
        // A task that takes from an earlier step is made once for each of that step's tasks that it agrees with.
        for (name, entry) in
            entries.iter().filter(|(name, entry)| entry.value.is_object() && !matrix.contains_key(*name))
        {
            let (parents, mut joined) = (self.parents(name, entry)?, Vec::new());
            for ((axes, links), &parent) in
                cells.iter().flat_map(|cell| parents.iter().map(move |parent| (cell, parent)))
            {
                let theirs = &self.tasks[parent].axes;
                if theirs.iter().all(|(axis, value)| axes.get(axis).is_none_or(|own| own == value)) {
                    joined.push((
                        axes.clone().into_iter().chain(theirs.clone()).collect(),
                        [links.clone(), vec![(name.clone(), parent)]].concat(),
                    ));
                    check_count(joined.len())?;
                }
            }
            require!(!joined.is_empty(), "{}: no task of that step agrees with this step's matrix", entry.place);
            cells = joined;
        }
        if let Some(wanted) = &step.only_for {
            let model = |axes: &Axes| {
                axes.get("model").or(entries.get("model").map(|entry| &entry.value)).and_then(Value::as_str).map(hub_id)
            };
            cells.retain(|(axes, _)| model(axes).unwrap_or_else(|| hub_id(DEFAULT_MODEL)) == hub_id(wanted));
        }
        check_count(cells.len())?;

        let varies = |axis: &String| cells.iter().any(|(axes, _)| axes.get(axis) != cells[0].0.get(axis));
        for (axes, links) in &cells {
            let part = |(axis, value): (&String, &Value)| {
                let value = slug(&value.as_str().map_or(value.to_string(), String::from));
                if axis == "model" { format!("-{value}") } else { format!("-{axis}-{value}") }
            };
            let name = step.name.clone() + &axes.iter().filter(|(axis, _)| varies(axis)).map(part).collect::<String>();
            require!(
                self.tasks.iter().all(|task| task.name != name),
                "{}: two tasks would be called `{name}`",
                step.command.place
            );
            let mut entries = entries.clone();
            // A task runs on the model of the one that it takes from, unless its step names another.
            if let Some((link, parent)) = links.first().filter(|_| !step.settings.contains_key("model")) {
                entries.insert(
                    "model".into(),
                    Entry { value: json!(self.tasks[*parent].model()), place: entries[link].place.clone() },
                );
            }
            entries.extend(
                matrix.iter().map(|(axis, entry)| {
                    (axis.clone(), Entry { value: axes[axis].clone(), place: entry.place.clone() })
                }),
            );
            self.tasks.push(task(step, name, &entries, axes.clone(), links.clone())?);
        }
        Ok(())
    }

    /// The tasks of the step that a setting such as `layer = { from = "cutoff" }` names.
    fn parents(&self, name: &str, Entry { value, place }: &Entry) -> Result<Vec<usize>> {
        let link = LINKS.iter().find(|link| link.0 == name);
        let (_, command, _) = link
            .ok_or_else(|| input!("{place}: only `layer`, `adapter`, `init` and `heads` can come from another step"))?;
        let from = value["from"].as_str().filter(|_| value.as_object().is_some_and(|table| table.len() == 1));
        let from = from.ok_or_else(|| input!("{place}: write {name} = {{ from = \"STEP\" }}"))?;
        let parents: Vec<usize> = (0..self.tasks.len()).filter(|&index| self.tasks[index].step == from).collect();
        require!(!parents.is_empty(), "{place}: no earlier step is called `{from}`");
        require!(
            self.tasks[parents[0]].command == *command,
            "{place}: `{name}` comes from a `{command}` step, and `{from}` is not one"
        );
        Ok(parents)
    }
}

/// A step's settings and its matrix. The recipe's paths become relative to where the command runs.
fn merged(recipe: &Recipe, step: &Step, flags: &BTreeSet<String>, forced: Entries) -> Result<(Entries, Entries)> {
    for (name, Entry { place, .. }) in step.settings.iter().chain(&step.matrix) {
        require!(
            !RESERVED.contains(&name.as_str()),
            "{place}: `{name}` is for the whole study; give it on the command line"
        );
        require!(
            flags.contains(name),
            "{place}: {} has no setting `{name}`; did you mean `{}`?",
            step.command.value,
            nearest(name, flags)
        );
    }
    fn relocate(folder: &Path, name: &str, value: &mut Value) {
        match value {
            Value::Array(values) => values.iter_mut().for_each(|value| relocate(folder, name, value)),
            Value::String(path)
                if FILES.contains(&name) || (["model", "format"].contains(&name) && folder.join(&path).exists()) =>
            {
                *path = folder.join(&path).display().to_string();
            }
            _ => {}
        }
    }
    let accepted =
        |entries: &Entries| entries.clone().into_iter().filter(|(name, _)| flags.contains(name)).collect::<Entries>();
    let (mut entries, mut matrix) = (accepted(&recipe.defaults), accepted(&recipe.matrix));
    matrix.retain(|name, _| !step.settings.contains_key(name));
    entries.extend(step.settings.clone());
    matrix.extend(step.matrix.clone());
    entries.iter_mut().chain(&mut matrix).for_each(|(name, entry)| relocate(&recipe.folder, name, &mut entry.value));
    matrix.retain(|name, _| !forced.contains_key(name));
    entries.extend(forced);
    Ok((entries, matrix))
}

/// Checks a task's settings as the command line would, and blames the line that gave a bad one.
fn task(step: &Step, name: String, entries: &Entries, axes: Axes, links: Vec<(String, usize)>) -> Result<Task> {
    let (mut settings, mut stand_ins, mut rows) = (Map::new(), Map::new(), Vec::new());
    let is_plain = |value: &Value| value.is_string() || value.is_number();
    for (name, Entry { value, place }) in entries {
        let link = LINKS.iter().find(|link| link.0 == name && links.iter().any(|(linked, _)| linked == name));
        match (value, link) {
            (_, Some((.., stand_in))) => drop(stand_ins.insert(name.clone(), json!(stand_in))),
            (Value::Array(items), _)
                if FILES[..3].contains(&name.as_str()) && !items.is_empty() && items.iter().all(Value::is_object) =>
            {
                stand_ins.insert(name.clone(), json!("rows"));
                rows.push((name.clone(), items.clone()));
            }
            _ => {
                let is_list = value.as_array().is_some_and(|items| !items.is_empty() && items.iter().all(is_plain));
                require!(
                    is_plain(value) || value.is_boolean() || is_list,
                    "{place}: `{name}` must be text, a finite number or a list of them"
                );
                check_value(name, value).map_err(|e| e.at(place))?;
                settings.insert(name.clone(), value.clone());
            }
        }
    }
    let command = step.command.value.as_str().unwrap_or_default().to_owned();
    let arguments =
        ["chainprobe".to_owned(), command.clone()].into_iter().chain(words(&settings)).chain(words(&stand_ins));
    if let Err(error) = Cli::try_parse_from(arguments) {
        let flag = error.get(ContextKind::InvalidArg).map(|flag| flag.to_string()).unwrap_or_default();
        let name = flag.trim_start_matches('-').split(' ').next().unwrap_or_default().replace('-', "_");
        return Err(input!("{}: {}", entries.get(&name).unwrap_or(&step.command).place, first_paragraph(&error)));
    }
    let mut task = Task { name, step: step.name.clone(), command, settings, links, rows, published: Vec::new(), axes };

    task.published =
        step.published.iter().filter(|figure| hub_id(&figure.model) == hub_id(task.model())).cloned().collect();
    Ok(task)
}

/// What the command line's parser cannot see.
fn check_value(name: &str, value: &Value) -> Result<()> {
    let is_text = FILES.contains(&name) || ["model", "format", "prompt", "clean", "corrupt"].contains(&name);
    require!(value.is_string() || !is_text, "`{name}` must be text in quotes; for several, use a matrix");
    // As numbers, the heads 10.1 and 10.10 would be the same.
    require!(
        name != "heads" || value.as_array().map_or(value.is_string(), |heads| heads.iter().all(Value::is_string)),
        "write `heads` in quotes"
    );
    match (name, value.as_str().unwrap_or_default()) {
        ("model", model) => check_name(model),
        ("format", format) => Format::open(format).map(drop),
        (_, path) if FILES.contains(&name) && !Path::new(path).is_file() => {
            Err(input!("the file {path} does not exist"))
        }
        _ => Ok(()),
    }
}
