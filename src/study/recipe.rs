//! Parses a recipe's TOML, keeping the line number of every key for error messages.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde::Deserialize;
use serde_json::Value;
use toml::Spanned;

use crate::error::{Message, input, message, require};
use crate::{Result, files};

macro_rules! built_in {
    ($($name:literal),*) => { &[$(($name, include_str!(concat!("../../probes/", $name, ".toml")))),*] };
}
const BUILT_IN: &[(&str, &str)] = built_in!(
    "quick",
    "new-model",
    "placement",
    "kinds",
    "facts",
    "loops",
    "ioi",
    "circuit",
    "causal-tracing",
    "direction",
    "paper-panel",
    "paper-adapter",
    "paper-placement",
    "paper-kinds",
    "paper-facts",
    "paper-musique",
    "paper-loops",
    "paper-ouro",
    "lab-chains",
    "lab-looped",
    "lab-haystack",
    "lab-haystack-quick",
    "lab-transfer",
    "lab-transfer-quick",
    "lab-specialisation",
    "lab-specialisation-quick",
    "lab-complexity",
    "lab-complexity-quick",
    "lab-warm-up",
    "lab-warm-up-quick"
);

/// The largest recipe, in bytes.
const LARGEST: usize = 1_000_000;

type Table = BTreeMap<Spanned<String>, Value>;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct File {
    title: Option<String>,
    #[serde(default)]
    defaults: Table,
    #[serde(default)]
    matrix: Table,
    #[serde(default)]
    step: Vec<Spanned<Table>>,
}

/// A value, and where it was given.
#[derive(Clone)]
pub(super) struct Entry {
    pub value: Value,
    pub place: Message,
}

/// Settings by name. Hyphens in the names are replaced by underscores.
pub(super) type Entries = BTreeMap<String, Entry>;

pub(super) struct Recipe {
    pub title: String,
    /// The folder that the recipe's paths are relative to.
    pub folder: PathBuf,
    pub defaults: Entries,
    /// The recipe's `[matrix]`: for each setting, the list of values to run with.
    pub matrix: Entries,
    pub steps: Vec<Step>,
}

pub(super) struct Step {
    pub name: String,
    pub command: Entry,
    pub settings: Entries,
    pub matrix: Entries,
    pub published: Vec<Published>,
    /// If set, the step runs only on this one of the study's models.
    pub only_for: Option<String>,
}

/// A published number, and where to find our measurement of it in the step's result.
#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Published {
    /// The model that the number is for. Without one, it is compared with the mean over the seeds.
    pub model: Option<String>,
    /// The lab task that the number is for.
    pub task: Option<String>,
    /// The settings that a task must have to be compared with the number.
    #[serde(default)]
    pub when: BTreeMap<String, Value>,
    pub figure: String,
    /// The path to our number in `result.json`: keys and indices joined by slashes. In a list, `depth=24` picks the
    /// element that has that value, and `last` picks the last element.
    pub field: String,
    pub value: f64,
}

impl Published {
    pub fn find(&self, result: &Value) -> Option<f64> {
        let found = self.field.split('/').try_fold(result, |value, part| match (value, part.split_once('=')) {
            (Value::Array(items), Some((key, wanted))) => {
                items.iter().find(|item| item[key].to_string().trim_matches('"') == wanted)
            }
            (Value::Array(items), None) if part == "last" => items.last(),
            (Value::Array(items), None) => items.get(part.parse::<usize>().ok()?),
            _ => value.get(part),
        });
        found?.as_f64()
    }
}

/// Whether a value holds TOML's `nan` or `inf`. JSON reads them as null, which would leave a setting at its default.
fn has_null(value: &Value) -> bool {
    match value {
        Value::Array(items) => items.iter().any(has_null),
        Value::Object(table) => table.values().any(has_null),
        other => other.is_null(),
    }
}

pub(super) fn names() -> String {
    BUILT_IN.iter().map(|(name, _)| *name).collect::<Vec<_>>().join(", ")
}

impl Recipe {
    /// Opens a built-in recipe by its name, or a recipe file by its path.
    pub fn open(name: &str) -> Result<Self> {
        if let Some((_, text)) = BUILT_IN.iter().find(|(known, _)| known.eq_ignore_ascii_case(name)) {
            return Self::parse(text, Path::new(name));
        }
        require!(Path::new(name).exists(), "{name:?} is neither a file nor one of the recipes {}", names());
        Self::parse(&files::read_text(Path::new(name))?, Path::new(name))
    }

    pub fn parse(text: &str, path: &Path) -> Result<Self> {
        require!(text.len() <= LARGEST, "{} is larger than the limit of 1 MB", path.display());
        let ends: Vec<usize> = text.match_indices('\n').map(|(at, _)| at).collect();
        let place = |at: usize| message!("{}: line {}", path.display(), 1 + ends.partition_point(|&end| end < at));
        let file: File = toml::from_str(text)
            .map_err(|e| input!("{}: {}", place(e.span().map_or(0, |span| span.start)), e.message().trim()))?;
        let entries = |table: Table| {
            let mut entries = Entries::new();
            for (key, value) in table {
                let name = key.get_ref().replace('-', "_");
                let place = place(key.span().start);
                require!(!entries.contains_key(&name), "{place}: `{name}` is given twice");
                require!(!has_null(&value), "{place}: `{name}` must be a finite number");
                entries.insert(name, Entry { value, place });
            }
            Ok(entries)
        };
        require!(!file.step.is_empty(), "{}: it has no [[step]]", path.display());
        let step = |table: Spanned<Table>| Step::new(&place(table.span().start), entries(table.into_inner())?);
        Ok(Self {
            title: file
                .title
                .unwrap_or_else(|| format!("The study {}", path.file_stem().unwrap_or_default().display())),
            folder: path.parent().unwrap_or(Path::new("")).to_owned(),
            defaults: entries(file.defaults)?,
            matrix: entries(file.matrix)?,
            steps: file.step.into_iter().map(step).collect::<Result<_>>()?,
        })
    }
}

impl Step {
    /// The kind of the step's result: its command with hyphens for spaces, such as `lab-train`.
    pub fn kind(&self) -> String {
        self.command.value.as_str().unwrap_or_default().replace(' ', "-")
    }

    fn new(place: &str, mut settings: Entries) -> Result<Self> {
        let command = settings.remove("command").ok_or_else(|| input!("{place}: this step has no `command`"))?;
        let kind = command.value.as_str().map_or(command.value.clone(), |command| command.replace(' ', "-").into());
        let Entry { value: name, place } = settings.remove("name").unwrap_or(Entry { value: kind, ..command.clone() });
        let is_plain = |name: &&str| {
            (1..=60).contains(&name.len()) && name.chars().all(|c| c.is_ascii_alphanumeric() || "-_".contains(c))
        };
        let name = name
            .as_str()
            .filter(is_plain)
            .ok_or_else(|| input!("{place}: {name} is not a name of letters, digits, - and _"))?;
        let matrix = match settings.remove("matrix") {
            None => Entries::new(),
            Some(Entry { value: Value::Object(axes), place }) => axes
                .into_iter()
                .map(|(name, value)| (name.replace('-', "_"), Entry { value, place: place.clone() }))
                .collect(),
            Some(Entry { place, .. }) => return Err(input!("{place}: write `matrix` as {{ layer = [10, 12] }}")),
        };
        let figures =
            |Entry { value, place }| serde_json::from_value(value).map_err(|e| input!("{place}: in `published`, {e}"));
        let published = settings.remove("published").map(figures).transpose()?.unwrap_or_default();
        let model = |Entry { value, place }| {
            value.as_str().map(String::from).ok_or_else(|| input!("{place}: `only_for` takes a model's name"))
        };
        let only_for = settings.remove("only_for").map(model).transpose()?;
        Ok(Self { name: name.into(), command, settings, matrix, published, only_for })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::json;

    use super::super::plan::Plan;
    use super::*;

    #[test]
    fn every_file_in_probes_is_built_in_and_has_a_plan() {
        let files = std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/probes"))
            .unwrap()
            .map(|entry| entry.unwrap().path());
        for path in files {
            let recipe = Recipe::open(path.file_stem().unwrap().to_str().unwrap()).unwrap();
            match Plan::new(&recipe, &[], &[]) {
                Ok(plan) => assert!(plan.tasks.len() >= recipe.steps.len()),
                Err(error) => {
                    assert!(error.to_string().contains("musique_ans_v1.0_train.jsonl does not exist"), "{error}")
                }
            }
        }
    }

    #[test]
    fn a_field_is_found_by_key_index_and_value() {
        let result =
            json!({"grids": [{"condition": "frozen", "front": [1, 2]}, {"condition": "adapted", "front": [1, 5]}]});
        let find = |field: &str| {
            Published {
                model: None,
                task: None,
                when: BTreeMap::new(),
                figure: "f".into(),
                field: field.into(),
                value: 0.0,
            }
            .find(&result)
        };
        assert_eq!(
            [find("grids/condition=adapted/front/1"), find("grids/0/front/1"), find("grids/2/front")],
            [Some(5.0), Some(2.0), None]
        );
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: proptest::test_runner::RngSeed::Fixed(0), ..Default::default() })]

        #[test]
        fn a_damaged_recipe_has_a_plan_or_an_error_that_names_its_file(
            recipe in 0..BUILT_IN.len(),
            edits in prop::collection::vec((any::<prop::sample::Index>(), prop::sample::select(&["", "[]", "{}", "-1", "nan", "\"é\"", "true", "[[1]]"][..])), 1..3),
        ) {
            let mut lines: Vec<String> = BUILT_IN[recipe].1.lines().map(String::from).collect();
            for (line, value) in edits {
                let line = line.get_mut(&mut lines);
                *line = line.split_once(" = ").filter(|_| !value.is_empty()).map_or(String::new(), |(key, _)| format!("{key} = {value}"));
            }
            if let Err(error) = Recipe::parse(&lines.join("\n"), Path::new("r.toml")).and_then(|recipe| Plan::new(&recipe, &[], &[])) {
                prop_assert!(matches!(&error, crate::Error::Input(message) if message.starts_with("r.toml: ")), "{error}");
            }
        }
    }
}
