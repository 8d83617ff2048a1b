//! The `report` command, which puts saved results on one page. `study` writes its report with the same code.

use std::path::{Path, PathBuf};
use std::time::Instant;

use serde_json::{Map, Value, json};

use super::folder::{ExpectedResult, Folder, Replaceable};
use super::{Context, Done, open};
use crate::engine::Dtype;
use crate::error::{require, setting};
use crate::experiments::setup::{Output, object};
use crate::figures::Page;
use crate::saved::{METHOD, ModelUsed, RESULT, Run, Saved, Study, VERSION};
use crate::settings::{Form, Settings, settings};
use crate::{Error, Result, figures, files, report};

/// How many levels of folders are searched for results.
const DEPTH: usize = 4;

settings! {
    /// Compare saved results on one web page, without loading a model
    #[help("Example:\n  chainprobe report reports/smollm2-135m reports/smollm2-360m --out comparison")]
    pub(crate) struct ReportSettings {
        /// Result folders, or folders to search for results
        #[rules(positional, form(Form::Result))]
        pub folders: Vec<String>,
        pub output: Output,
    }
}

impl ReportSettings {
    pub fn run(mut self, context: &Context) -> Result<Done> {
        let started = Instant::now();
        let Gathered { paths, mut results, study } = Gathered::from(&self.folders)?;
        let digest = files::digest(
            json!([VERSION, results.iter().map(|saved| &saved.run.digest).collect::<Vec<_>>()]).to_string(),
        );
        let out = PathBuf::from(self.output.out.get_or_insert(format!("reports/report-{}", &digest[..10])).clone());
        // Even with --force, a report replaces only another report: it cannot stand in for a measurement.
        if let Ok(other) = Saved::load(&out) {
            require!(
                other.kind == "report",
                "{} holds a `{}` result; choose another {}",
                out.display(),
                other.kind,
                setting("out")
            );
        }
        let folder = Folder::claim(&out, &digest, context.progress())?;
        if !self.output.force {
            ExpectedResult { kind: "report", digest: &digest, settings: &self.to_json() }.found_in(&out)?;
        }
        let summary = Summary {
            kind: "report",
            settings: self.to_json(),
            fields: object(&json!({ "results": paths }))?,
            study: study.as_ref(),
            results: &mut results,
            started,
        };
        summary.publish(context, &folder, self.output.force)
    }
}

/// The distinct measurements in some folders.
struct Gathered {
    paths: Vec<PathBuf>,
    results: Vec<Saved>,
    /// The study found in the folders, if there is exactly one.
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
        found.retain(|(_, saved)| seen.insert(super::migrate::identity(&saved.run.digest, &saved.settings)));
        for (path, saved) in &mut found {
            report::conclude(saved).map_err(|e| e.at_file(path))?;
        }
        let (paths, results) = found.into_iter().unzip();
        Ok(Self { paths, results, study: if studies.len() == 1 { studies.pop() } else { None } })
    }
}

/// Collects the results at a path: the result there, the tasks of the study there, or the results in its subfolders.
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
    let saved = open(path)?;
    match saved.kind.as_str() {
        "report" => {}
        "study" if depth > 0 => {
            let study: Study = saved.outcome().map_err(|e| e.at_file(path))?;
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

/// A saved result's page. A study or a report has several, from the results that it sums up.
pub(super) fn pages_in(saved: &mut Saved, folder: &Path) -> Result<Vec<Page>> {
    let (mut results, study) = match saved.kind.as_str() {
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
        _ => return Ok(vec![report::conclude(saved).map_err(|e| e.at(folder.display()))?]),
    };
    let (_, mut pages) = report::sum_up(study.as_ref(), &mut results)?;
    pages[0].origin.get_or_insert((saved.run.command.clone(), format!("chainprobe {}", saved.run.version)));
    Ok(pages)
}

/// A result that summarises other results: a report or a study.
pub(crate) struct Summary<'a> {
    pub kind: &'static str,
    pub settings: Map<String, Value>,
    pub fields: Map<String, Value>,
    pub study: Option<&'a Study>,
    pub results: &'a mut [Saved],
    pub started: Instant,
}

impl Summary<'_> {
    /// Saves the summary, with all the results' pages in its web page.
    pub fn publish(mut self, context: &Context, folder: &Folder, force: bool) -> Result<Done> {
        let (findings, mut pages) = report::sum_up(self.study, self.results)?;
        self.fields.extend(object(&findings)?);
        let run = self.run(context, &folder.digest);
        pages[0].origin.get_or_insert((run.command.clone(), format!("chainprobe {VERSION}")));
        let Self { kind, settings, fields, study, results, .. } = self;
        let mut saved = Saved { format: files::FORMAT, kind: kind.into(), run, settings, fields };

        let drawn = figures::files(&pages)?;
        saved.run.record_drawn(&drawn);
        folder.keep_earlier(
            &ExpectedResult { kind, digest: &folder.digest, settings: &saved.settings },
            context.progress(),
        )?;
        folder.publish(&saved, &drawn, &[], Replaceable { force, inputs: &[] })?;
        let page = context.respelt(pages.swap_remove(0), || Ok(report::sum_up(study, results)?.1.swap_remove(0)))?;
        Ok(Done { saved, page, folder: folder.path.clone(), reused: false })
    }

    /// The summary's `run` record. Its model and device are those of the first result.
    fn run(&self, context: &Context, digest: &str) -> Run {
        let first = self.results.first().map(|saved| &saved.run);
        Run {
            version: VERSION.into(),
            command: context.line.clone().unwrap_or_default(),
            seed: first.map_or(0, |run| run.seed),
            device: first.map_or("cpu".into(), |run| run.device.clone()),
            dtype: first.map_or(Dtype::F32, |run| run.dtype),
            seconds: self.started.elapsed().as_secs_f64(),
            model: first.map_or(ModelUsed::default(), |run| run.model.clone()),
            adapter: None,
            digest: digest.into(),
            files: Default::default(),
            drawn: Default::default(),
            method: METHOD,
            notes: Vec::new(),
        }
    }
}
