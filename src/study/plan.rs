//! From a recipe to its tasks: matrices expanded, and each task tied to those it needs.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde_json::{Map, Value, json};

use super::commands::{Link, fields_of, inherits, link, settings_of, takes};
use super::merge::{check_value, merged, names, nearest};
use super::recipe::{Entries, Entry, Published, Recipe, Step};
use crate::checkpoint::{Checkpoint, aliases};
use crate::engine::Adapter;
use crate::error::{input, message, require, set_to, setting};
use crate::experiments::setup::DEFAULT_MODEL;
use crate::experiments::{self, AnyExperiment, command_name};
use crate::runs::slug;
use crate::saved::VERSION;
use crate::settings::{Fields, Form, words};
use crate::tasks::Format;
use crate::{Error, Result, files};

/// The most tasks in a study. Slurm's usual limit on a job array is 1,001.
const MOST_TASKS: usize = 1000;

pub(super) struct Plan {
    pub title: String,
    /// The tasks, in the order of the recipe's steps. A task depends only on earlier ones.
    pub tasks: Vec<Task>,
    /// Whether the command line changed settings that affect results, other than the model.
    pub altered: bool,
    /// The steps that are left out, and why.
    pub notes: Vec<String>,
    /// The recipe's folder.
    folder: PathBuf,
}

pub(super) struct Task {
    pub name: String,
    pub step: String,
    /// The task's command, written as a result's kind, such as `lab-train`.
    pub command: String,
    pub fields: &'static Fields,
    pub settings: Map<String, Value>,
    /// The task's parsed settings, with placeholders for those in `links` and `rows`.
    pub parsed: Box<dyn AnyExperiment>,
    /// The settings that come from other tasks' results, each with the index of that task.
    pub links: Vec<(String, usize)>,
    /// The table settings whose rows are written inline in the recipe, each with its rows.
    pub rows: Vec<(String, Vec<Value>)>,
    pub published: Vec<Published>,
    /// The task's value on each matrix axis, including the axes of the tasks that it depends on.
    pub axes: Axes,
}

pub(super) type Axes = BTreeMap<String, Value>;

/// Identifies a setting's file or model by content, for the digest. An unreadable model fails its own tasks later.
fn content(form: Form, value: &str) -> Result<String> {
    Ok(match form {
        _ if form.is_checkpoint() && Path::new(value).join("config.json").exists() => {
            Checkpoint::open(value).and_then(|checkpoint| checkpoint.fingerprint()).unwrap_or_else(|_| value.into())
        }
        Form::Model => hub_id(value),
        Form::Format => json!(Format::open(value)?).to_string(),
        Form::Adapter if Path::new(value).is_dir() => Adapter::load(Path::new(value), None)?.digest(),
        Form::Dictionary if Path::new(value).exists() => crate::dictionary::digest_of(Path::new(value))?,
        _ if form.is_file() => {
            files::digest_of_file(value.as_ref()).map_err(|e| crate::Error::in_file(value.as_ref(), e))?
        }
        _ => value.into(),
    })
}

fn hub_id(name: &str) -> String {
    aliases::find(name).map_or(name, |alias| alias.id).to_lowercase()
}

/// Whether `name`, written in a recipe in `folder`, refers to `model`.
fn is_named(model: &str, name: &str, folder: &Path) -> bool {
    hub_id(model) == hub_id(name) || Path::new(model) == folder.join(name)
}

impl Task {
    /// The earlier task that a setting comes from.
    pub fn parent(&self, setting: &str) -> Option<usize> {
        self.links.iter().find(|(linked, _)| linked == setting).map(|&(_, parent)| parent)
    }

    /// Whether the task makes or runs a lab model, and so has no model to download.
    pub fn is_in_lab(&self) -> bool {
        (self.command.starts_with("lab-") && self.command != "lab-corpus") || self.parent("model").is_some()
    }

    pub fn model(&self) -> &str {
        self.settings.get("model").and_then(Value::as_str).unwrap_or(DEFAULT_MODEL)
    }
}

impl Plan {
    /// Expands a recipe into its tasks. Each of `overrides` is `name=value` or `step.name=value`.
    pub fn new(recipe: &Recipe, models: &[String], overrides: &[String]) -> Result<Self> {
        let fields = recipe.steps.iter().map(fields_of).collect::<Result<Vec<_>>>()?;
        let mut forced = vec![Entries::new(); fields.len()];
        let mut shared = Entries::new();
        let mut altered = false;
        for text in overrides {
            let place = message!("{}", set_to("set", text));
            let (key, value) =
                text.split_once('=').ok_or_else(|| input!("{place}: write NAME=VALUE or STEP.NAME=VALUE"))?;
            let (step, name) = key.split_once('.').map_or((None, key), |(step, name)| (Some(step), name));
            let name = name.replace('-', "_");
            let value = value.parse::<bool>().map_or(json!(value), Value::Bool);
            let applies = |&index: &usize| {
                let own = &recipe.steps[index];
                takes(fields[index], &name)
                    && step.map_or_else(|| inherits(recipe, own, &name), |step| step == own.name)
            };
            let steps: Vec<usize> = (0..fields.len()).filter(applies).collect();
            require!(
                !steps.is_empty(),
                "{place}: no step{} has the setting `{name}`",
                step.map_or(String::new(), |step| format!(" named `{step}`"))
            );
            altered |= !["device", "dtype", "memory", "seed", "model"].contains(&name.as_str());
            shared.extend(step.is_none().then(|| (name.clone(), Entry { value: value.clone(), place: place.clone() })));
            for index in steps {
                forced[index].insert(name.clone(), Entry { value: value.clone(), place: place.clone() });
            }
        }
        for (name, place) in recipe
            .defaults
            .iter()
            .map(|(name, entry)| (name.clone(), &entry.place))
            .chain(recipe.matrix.iter().flat_map(names))
        {
            let hint = nearest(&name, fields.iter().flat_map(|fields| settings_of(fields)));
            require!(hint == name, "{place}: no step has the setting `{name}`; did you mean `{hint}`?");
        }

        let mut plan = Self {
            title: recipe.title.clone(),
            tasks: Vec::new(),
            altered,
            notes: Vec::new(),
            folder: recipe.folder.clone(),
        };
        let takes_model = |step: &Step, fields: &Fields| fields.has("model") && inherits(recipe, step, "model");
        require!(
            models.is_empty() || recipe.steps.iter().zip(&fields).any(|(step, fields)| takes_model(step, fields)),
            "{}: no step of this recipe runs a given model",
            setting("model")
        );
        // If the user gives every step a text, the `lab corpus` steps that would sample one are dropped.
        let has_text = overrides.iter().any(|text| text.starts_with("text="));
        let steps = recipe.steps.iter().zip(&fields).zip(forced);
        for ((step, fields), forced) in steps.filter(|((step, _), _)| !(has_text && step.kind() == "lab-corpus")) {
            let place = &step.command.place;
            require!(
                plan.tasks.iter().all(|task| task.step != step.name),
                "{place}: two steps are called `{}`; give one a `name`",
                step.name
            );
            let (entries, mut matrix) = merged(recipe, step, fields, forced, &shared)?;
            if !models.is_empty() && takes_model(step, fields) {
                matrix.insert("model".into(), Entry { value: json!(models), place: message!("{}", setting("model")) });
            }
            plan.add_step(step, fields, &entries, &matrix)?;
        }
        require!(!plan.tasks.is_empty(), "{}: every step is `only_for` another model", recipe.steps[0].command.place);
        Ok(plan)
    }

    /// The digest of all that changes the tasks' results. A file counts by its content. A setting that is given its
    /// commonest default, such as a seed of 0, counts as not given.
    pub fn digest(&self) -> Result<String> {
        let mut known = BTreeMap::<(Form, &str), String>::new();
        let mut tasks = Vec::new();
        for task in &self.tasks {
            let mut settings = task.settings.clone();
            let given = task.settings.iter().filter_map(|(name, value)| Some((name.as_str(), value.as_str()?)));
            for (name, value) in given.chain([("model", task.model())]) {
                let form = if name == "model" { Form::Model } else { task.fields.form(name) };
                let found = known.get(&(form, value)).cloned().map_or_else(|| content(form, value), Ok)?;
                settings.insert(name.into(), json!(found));
                known.insert((form, value), found);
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

    /// The name of the folder that the study goes under: `lab`, its only model, or else `studies`.
    pub fn subject(&self) -> &str {
        match self.tasks.first().map(Task::model) {
            _ if self.tasks.iter().any(Task::is_in_lab) => "lab",
            Some(model) if self.tasks.iter().all(|task| task.model() == model) => model,
            _ => "studies",
        }
    }

    fn add_step(&mut self, step: &Step, fields: &'static Fields, entries: &Entries, matrix: &Entries) -> Result<()> {
        let before = self.tasks.len();
        let check_count = |count: usize| {
            require!(
                before + count <= MOST_TASKS,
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
            let has_own = |value: &Value| !value.is_object() || !value[name].is_null();
            require!(
                values.iter().all(has_own),
                "{place}: each table in the matrix's `{name}` needs a `{name}` of its own"
            );
            let with = |axes: &Axes, value: &Value| {
                axes.clone().into_iter().chain([(name.clone(), value.get(name).unwrap_or(value).clone())]).collect()
            };
            cells = cells
                .iter()
                .flat_map(|(axes, _)| values.iter().map(move |value| (with(axes, value), Vec::new())))
                .collect();
        }
        // A step that takes a value from an earlier step gets a task for each earlier task with matching axes.
        for (name, entry) in
            entries.iter().filter(|(name, entry)| entry.value.is_object() && !matrix.contains_key(*name))
        {
            let parents = self.parents(fields, name, entry)?;
            let mut joined = Vec::new();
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
            let given = entries.get("model").map(|entry| &entry.value);
            cells.retain(|(axes, _)| {
                let model = axes.get("model").or(given).and_then(Value::as_str).unwrap_or(DEFAULT_MODEL);
                is_named(model, wanted, &self.folder)
            });
            if cells.is_empty() {
                self.notes.push(format!("The step `{}` is left out: it is only for {wanted}.", step.name));
            }
        }
        check_count(cells.len())?;

        let varies = |axis: &String| cells.iter().any(|(axes, _)| axes.get(axis) != cells[0].0.get(axis));
        for (axes, links) in &cells {
            let part = |(axis, value): (&String, &Value)| {
                let value = value.as_str().map_or(value.to_string(), String::from);
                let value = slug(&value.strip_prefix('-').map_or(value.clone(), |size| format!("minus{size}")));
                if axis == "model" { format!("-{value}") } else { format!("-{axis}-{value}") }
            };
            let name = step.name.clone() + &axes.iter().filter(|(axis, _)| varies(axis)).map(part).collect::<String>();
            require!(
                self.tasks.iter().all(|task| task.name != name),
                "{}: two tasks would be called `{name}`; a matrix's values must differ, and so must its tables' own keys",
                step.command.place
            );
            let mut entries = entries.clone();
            let mut links = links.clone();
            // A task runs on the model of the task that it takes a value from, unless its step names another.
            let leader = links.iter().find(|(_, parent)| !self.tasks[*parent].command.starts_with("lab-")).cloned();
            if let Some((link, parent)) = leader.filter(|_| !step.settings.contains_key("model")) {
                let parent = &self.tasks[parent];
                let place = entries[&link].place.clone();
                entries.insert("model".into(), Entry { value: json!(parent.model()), place });
                links.extend(parent.parent("model").map(|trained| ("model".into(), trained)));
            }
            // A lab step keeps the seed of the checkpoint that it continues from, unless it is given another.
            if let Some(seed) = axes.get("seed").filter(|_| step.kind().starts_with("lab-")) {
                entries
                    .entry("seed".into())
                    .or_insert(Entry { value: seed.clone(), place: step.command.place.clone() });
            }
            for (axis, Entry { value, place }) in matrix {
                let table = value.as_array().into_iter().flatten().find(|table| table[axis] == axes[axis]);
                let settings = table.and_then(Value::as_object).into_iter().flatten().chain([(axis, &axes[axis])]);
                entries.extend(
                    settings.map(|(name, value)| (name.clone(), Entry { value: value.clone(), place: place.clone() })),
                );
            }
            let mut task = task(step, fields, name, &entries, axes.clone(), links)?;
            task.published = step.published.iter().filter(|figure| self.is_for(figure, &task)).cloned().collect();
            self.tasks.push(task);
        }
        Ok(())
    }

    fn is_for(&self, figure: &Published, task: &Task) -> bool {
        figure.model.as_ref().is_none_or(|name| is_named(task.model(), name, &self.folder))
            && figure.when.iter().all(|(name, wanted)| task.settings.get(name) == Some(wanted))
            && figure.task.as_deref().is_none_or(|wanted| task.settings.get("task").is_some_and(|own| own == wanted))
    }

    /// The tasks of the step that a setting such as `layer = { from = "cutoff" }` names.
    fn parents(&self, fields: &Fields, name: &str, Entry { value, place }: &Entry) -> Result<Vec<usize>> {
        let Link { kinds, .. } = link(fields, name).ok_or_else(|| {
            input!(
                "{place}: only `layer`, `adapter`, `init`, `heads`, `spare`, `to`, `text` and checkpoints can come from another step"
            )
        })?;
        let from = value["from"].as_str().filter(|_| value.as_object().is_some_and(|table| table.len() == 1));
        let from = from.ok_or_else(|| input!("{place}: write {name} = {{ from = \"STEP\" }}"))?;
        let parents: Vec<usize> = (0..self.tasks.len()).filter(|&index| self.tasks[index].step == from).collect();
        require!(!parents.is_empty(), "{place}: no earlier step is called `{from}`");
        require!(
            kinds.contains(&self.tasks[parents[0]].command.as_str()),
            "{place}: `{name}` comes from a `{}` step, and `{from}` is not one",
            command_name(&kinds.join("` or `"))
        );
        Ok(parents)
    }
}

/// Reads and validates a task's settings. In a recipe, `false` gives any setting its default.
pub(super) fn read(kind: &str, mut settings: Map<String, Value>) -> Result<Box<dyn AnyExperiment>> {
    settings.retain(|_, value| *value != false);
    (experiments::entry(kind)?.read)(&settings.into())
}

/// Builds a task and checks its settings. An error names the recipe line that gave the bad value.
fn task(
    step: &Step,
    fields: &'static Fields,
    name: String,
    entries: &Entries,
    axes: Axes,
    links: Vec<(String, usize)>,
) -> Result<Task> {
    let mut settings = Map::new();
    let mut stand_ins = Map::new();
    let mut rows = Vec::new();
    for (name, Entry { value, place }) in entries {
        let linked = link(fields, name).filter(|_| links.iter().any(|(linked, _)| linked == name));
        let table = value.as_array().filter(|items| !items.is_empty() && items.iter().all(Value::is_object));
        if let Some(Link { stand_in, .. }) = linked {
            stand_ins.insert(name.clone(), json!(stand_in));
        } else if let Some(table) = table.filter(|_| fields.form(name) == Form::Table) {
            stand_ins.insert(name.clone(), json!("rows"));
            rows.push((name.clone(), table.clone()));
        } else {
            check_value(fields, name, value).map_err(|e| e.at(place))?;
            settings.insert(name.clone(), value.clone());
        }
    }
    let command = step.kind();
    let given = settings.clone().into_iter().chain(stand_ins).collect();
    let parsed = read(&command, given).map_err(|error| {
        let blamed =
            if let Error::Input(error) = &error { error.setting.and_then(|name| entries.get(name)) } else { None };
        error.at(&blamed.unwrap_or(&step.command).place)
    })?;
    Ok(Task {
        name,
        step: step.name.clone(),
        command,
        fields,
        settings,
        parsed,
        links,
        rows,
        published: Vec::new(),
        axes,
    })
}
