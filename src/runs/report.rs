//! `report`: one page from saved results. `study` ends the same way.

use std::path::{Path, PathBuf};
use std::time::Instant;

use clap::Args;
use serde::Serialize;
use serde_json::{Map, Value, json};

use super::folder::{Folder, Leave, Wanted};
use super::{Context, Done};
use crate::engine::Dtype;
use crate::error::require;
use crate::experiments::setup::{Output, object};
use crate::lab::warm_up::{self, WarmUp};
use crate::report::{self, Page};
use crate::saved::{METHOD, ModelUsed, RESULT, Run, Saved, Study, VERSION};
use crate::{Error, Result, files};

/// How many levels of folders are searched for results.
const DEPTH: usize = 4;

#[derive(Args, Serialize)]
#[command(after_help = "Example:\n  chainprobe report reports/smollm2-135m reports/smollm2-360m --out comparison")]
pub(crate) struct ReportSettings {
    /// Results' folders, or folders that hold them
    #[arg(value_name = "DIR", required = true)]
    folders: Vec<String>,
    #[command(flatten)]
    #[serde(flatten)]
    output: Output,
}

impl ReportSettings {
    pub fn run(mut self, context: &Context) -> Result<Done> {
        let started = Instant::now();
        let Gathered { paths, results, study } = Gathered::from(&self.folders)?;
        let digest = files::digest(
            json!([VERSION, results.iter().map(|saved| &saved.run.digest).collect::<Vec<_>>()]).to_string(),
        );
        let out = PathBuf::from(self.output.out.get_or_insert(format!("reports/report-{}", &digest[..10])).clone());
        // Even with --force, a report replaces only another report: it cannot stand in for a measurement.
        if let Ok(other) = Saved::load(&out) {
            require!(other.kind == "report", "{} holds a `{}` result; choose another --out", out.display(), other.kind);
        }
        let folder = Folder::claim(&out, &digest, context.progress())?;
        if !self.output.force {
            Wanted { kind: "report", digest: &digest, settings: &object(&self)? }.found_in(&out)?;
        }
        let summary = Summary {
            kind: "report",
            settings: object(&self)?,
            fields: object(&json!({ "results": paths }))?,
            study: study.as_ref(),
            results: &results,
            started,
        };
        summary.publish(context, &folder, self.output.force)
    }
}

/// The distinct measurements in some folders.
struct Gathered {
    paths: Vec<PathBuf>,
    results: Vec<Saved>,
    /// If they hold exactly one.
    study: Option<Study>,
}

impl Gathered {
    fn from(folders: &[impl AsRef<Path>]) -> Result<Self> {
        let mut found = Vec::new();
        let mut studies = Vec::new();
        for folder in folders.iter().map(AsRef::as_ref) {
            let before = found.len();
            find(folder, DEPTH, &mut found, &mut studies)?;
            require!(found.len() > before, "{} holds no {RESULT} of a measurement", folder.display());
        }
        let mut seen = std::collections::HashSet::new();
        found.retain(|(_, saved)| seen.insert(saved.run.digest.clone()));
        for (path, saved) in &found {
            Page::of(saved).map_err(|e| e.at(path.display()))?;
        }
        let (paths, results) = found.into_iter().unzip();
        Ok(Self { paths, results, study: if studies.len() == 1 { studies.pop() } else { None } })
    }
}

/// Collects the measurements at a path: its own, its study's, or those in the folders under it.
fn find(path: &Path, depth: usize, found: &mut Vec<(PathBuf, Saved)>, studies: &mut Vec<Study>) -> Result<()> {
    if path.is_dir() && !path.join(RESULT).exists() {
        let entries = path.read_dir().map_err(|e| Error::in_file(path, e))?.flatten();
        let mut folders: Vec<PathBuf> = entries
            .filter(|entry| !entry.file_name().as_encoded_bytes().starts_with(b"."))
            .map(|entry| entry.path())
            .collect();
        folders.retain(|folder| depth > 0 && folder.is_dir());
        folders.sort();
        return folders.iter().try_for_each(|folder| find(folder, depth - 1, found, studies));
    }
    let saved = Saved::load(path)?;
    match saved.kind.as_str() {
        "report" => {}
        "study" if depth > 0 => {
            let study: Study = saved.outcome().map_err(|e| e.at(path.display()))?;
            let folder = if path.is_dir() { path } else { path.parent().unwrap_or(path) };
            for task in study.tasks.iter().filter(|task| task.error.is_none()) {
                find(&folder.join(&task.name), 0, found, studies)?;
            }
            studies.push(study);
        }
        _ => found.push((path.to_owned(), saved)),
    }
    Ok(())
}

/// An overview and then each result's page, or a lone result's page alone.
fn pages(study: Option<&Study>, results: &[Saved], warm_ups: &[WarmUp]) -> Result<Vec<Page>> {
    match (results, study) {
        ([only], None) => Ok(vec![Page::of(only)?]),
        _ => Page::of_many(study, results, warm_ups),
    }
}

/// A saved result's page. A study or a report has several, from the results that it sums up.
pub(super) fn pages_in(saved: &Saved, folder: &Path) -> Result<Vec<Page>> {
    let (results, study) = match saved.kind.as_str() {
        "study" => {
            let study: Study = saved.outcome().map_err(|e| e.at(folder.display()))?;
            let done = study.tasks.iter().filter(|task| task.error.is_none());
            let tasks: Vec<PathBuf> = done.map(|task| folder.join(&task.name)).collect();
            (Gathered::from(&tasks)?.results, Some(study))
        }
        "report" => {
            let Gathered { results, study, .. } =
                Gathered::from(&saved.setting::<Vec<PathBuf>>("folders").unwrap_or_default())?;
            (results, study)
        }
        _ => return Ok(vec![Page::of(saved).map_err(|e| e.at(folder.display()))?]),
    };
    let mut pages = pages(study.as_ref(), &results, &warm_up::among(&results)?)?;
    pages[0].origin.get_or_insert((saved.run.command.clone(), format!("chainprobe {}", saved.run.version)));
    Ok(pages)
}

/// A result that sums up others.
pub(crate) struct Summary<'a> {
    pub kind: &'static str,
    pub settings: Map<String, Value>,
    pub fields: Map<String, Value>,
    pub study: Option<&'a Study>,
    pub results: &'a [Saved],
    pub started: Instant,
}

impl Summary<'_> {
    /// Saves it, with all the results' pages in its report.
    pub fn publish(mut self, context: &Context, folder: &Folder, force: bool) -> Result<Done> {
        let warm_ups = warm_up::among(self.results)?;
        if !warm_ups.is_empty() {
            self.fields.insert("warm_ups".into(), json!(warm_ups));
        }
        let mut pages = pages(self.study, self.results, &warm_ups)?;
        let run = self.run(context, &folder.digest);
        pages[0].origin.get_or_insert((run.command.clone(), format!("chainprobe {VERSION}")));
        let Self { kind, settings, fields, .. } = self;
        let mut saved = Saved { format: files::FORMAT, kind: kind.into(), run, settings, fields };

        let drawn = report::files(&pages)?;
        saved.run.record_drawn(&drawn);
        folder.keep_earlier(&Wanted { kind, digest: &folder.digest, settings: &saved.settings }, context.progress())?;
        folder.publish(&saved, &drawn, Leave { force, inputs: &[] })?;
        Ok(Done { saved, page: pages.swap_remove(0), folder: folder.path.clone(), reused: false })
    }

    /// Its model and device are the first result's.
    fn run(&self, context: &Context, digest: &str) -> Run {
        let first = self.results.first().map(|saved| &saved.run);
        Run {
            version: VERSION.into(),
            command: context.line.clone(),
            seed: first.map_or(0, |run| run.seed),
            device: first.map_or("cpu".into(), |run| run.device.clone()),
            dtype: first.map_or(Dtype::F32, |run| run.dtype),
            seconds: self.started.elapsed().as_secs_f64(),
            model: first.map_or(ModelUsed { id: String::new(), revision: None, layers: 0, loops: None }, |run| {
                run.model.clone()
            }),
            adapter: None,
            digest: digest.into(),
            files: Default::default(),
            drawn: Default::default(),
            method: METHOD,
            notes: Vec::new(),
        }
    }
}
