//! `report`: one page from saved results. `study` ends the same way.

use std::path::{Path, PathBuf};
use std::time::Instant;

use clap::Args;
use serde::Serialize;
use serde_json::json;

use crate::cli::flags::Output;
use crate::cli::folder::{Folder, Wanted};
use crate::cli::job::{METHOD, VERSION, object};
use crate::cli::{Context, Done};
use crate::engine::Dtype;
use crate::error::require;
use crate::report::{self, ModelUsed, Page, RESULT, Run, Saved, Study};
use crate::{Error, Result, files};

/// How many levels of folders are searched for results.
const DEPTH: usize = 4;

#[derive(Args, Serialize)]
#[command(after_help = "Example:\n  chainprobe report reports/smollm2-135m reports/smollm2-360m --out comparison")]
pub(in crate::cli) struct Report {
    /// Results' folders, or folders that hold them
    #[arg(value_name = "DIR", required = true)]
    folders: Vec<String>,
    #[command(flatten)]
    #[serde(flatten)]
    output: Output,
}

impl Report {
    pub fn run(mut self, context: &Context) -> Result<Done> {
        let (started, mut found, mut studies) = (Instant::now(), Vec::new(), Vec::new());
        for folder in &self.folders {
            let before = found.len();
            find(Path::new(folder), DEPTH, &mut found, &mut studies)?;
            require!(found.len() > before, "{folder} holds no {RESULT} of a measurement");
        }
        let mut seen = std::collections::HashSet::new();
        found.retain(|(_, saved)| seen.insert(saved.run.digest.clone()));
        for (path, saved) in &found {
            Page::of(saved).map_err(|e| e.at(path.display()))?;
        }
        let (paths, results): (Vec<PathBuf>, Vec<Saved>) = found.into_iter().unzip();
        let digest = files::digest(
            json!([VERSION, results.iter().map(|saved| &saved.run.digest).collect::<Vec<_>>()]).to_string(),
        );
        let out = PathBuf::from(self.output.out.get_or_insert(format!("reports/report-{}", &digest[..10])).clone());
        // Even with --force, a report replaces only another report: it cannot stand in for a measurement.
        if let Ok(other) = Saved::load(&out) {
            require!(other.kind == "report", "{} holds a `{}` result; choose another --out", out.display(), other.kind);
        }
        let folder = Folder::claim(&out, &digest, &*context.terminal)?;
        if !self.output.force {
            Wanted { kind: "report", digest: &digest, settings: &object(&self)? }.found_in(&out)?;
        }
        let study = studies.first().filter(|_| studies.len() == 1);
        let pages = if results.len() == 1 && study.is_none() {
            vec![Page::of(&results[0])?]
        } else {
            Page::of_many(study, &results)?
        };
        let run = summary_run(context, &results, digest, started);
        let saved = Saved {
            format: files::FORMAT,
            kind: "report".into(),
            run,
            settings: object(&self)?,
            fields: object(&json!({ "results": paths }))?,
        };
        publish(context, &folder, saved, pages)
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

/// The `run` of a result that sums up others. Its model and device are the first one's.
pub(in crate::cli) fn summary_run(context: &Context, results: &[Saved], digest: String, started: Instant) -> Run {
    let first = results.first().map(|saved| &saved.run);
    Run {
        version: VERSION.into(),
        command: context.line.clone(),
        seed: first.map_or(0, |run| run.seed),
        device: first.map_or("cpu".into(), |run| run.device.clone()),
        dtype: first.map_or(Dtype::F32, |run| run.dtype),
        seconds: started.elapsed().as_secs_f64(),
        model: first.map_or(ModelUsed { id: String::new(), revision: None, layers: 0 }, |run| run.model.clone()),
        adapter: None,
        digest,
        files: Default::default(),
        drawn: Default::default(),
        method: METHOD,
        notes: Vec::new(),
    }
}

/// Saves a result that sums up others, with all their pages in its report.
pub(in crate::cli) fn publish(
    context: &Context,
    folder: &Folder,
    mut saved: Saved,
    mut pages: Vec<Page>,
) -> Result<Done> {
    pages[0].origin.get_or_insert((saved.run.command.clone(), format!("chainprobe {VERSION}")));
    let drawn = report::files(&pages)?;
    saved.run.record_drawn(&drawn);
    let wanted = Wanted { kind: &saved.kind, digest: &folder.digest, settings: &saved.settings };
    folder.keep_earlier(&wanted, &*context.terminal)?;
    folder.publish(&saved, &drawn)?;
    Ok(Done { saved, page: pages.swap_remove(0), folder: folder.path.clone(), reused: false, failure: None })
}
