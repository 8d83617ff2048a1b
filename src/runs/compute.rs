//! Runs a job: reuses its finished result, or else computes one and saves it.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use serde_json::Value;

use super::folder::LargeFile;
use super::folder::{ExpectedResult, Folder, Replaceable};
use super::store::Store;
use super::{Context, Done, command_line, slug};
use crate::error::input;
use crate::experiments::setup::{Job, Product, Staged, SubJobs, SubResult, Used, Workspace};
use crate::figures::PAGE;
use crate::report::conclude;
use crate::saved::{METHOD, Run, Saved, VERSION};
use crate::settings::words;
use crate::{Result, figures, files};

/// A job, with the folder and the options that it runs with.
struct Runner<'a> {
    job: Job,
    context: &'a Context,
    path: PathBuf,
    /// The command, as it could be typed.
    command: String,
    /// Whether a finished result is computed again.
    recomputes: bool,
    only_reuse: bool,
    /// The download time spent before this job's clock started. Downloads do not count towards a job's time.
    downloading: Duration,
}

impl Context {
    pub(super) fn compute(&self, job: Job) -> Result<Done> {
        Runner::new(job, self).run()
    }

    fn compute_part(&self, mut job: Job, only_reuse: bool) -> Result<Done> {
        job.started = Instant::now();
        job.stated.retain(|name, _| !["threads", "json", "quiet", "force"].contains(&name.as_str()));
        let command = command_line(&[vec![job.kind.to_owned()], words(&job.stated)].concat());
        let downloading = job.model.download_time();
        Runner { command, recomputes: false, only_reuse, downloading, ..Runner::new(job, self) }.run()
    }
}

impl SubJobs for Context {
    fn run(&self, job: Job) -> Result<SubResult> {
        let Done { saved, folder, reused, .. } = self.compute_part(job, self.only_reuse)?;
        Ok(SubResult { saved, folder, reused })
    }

    fn is_done(&self, job: Job) -> bool {
        self.compute_part(job, true).is_ok()
    }
}

fn is_forced(job: &Job) -> bool {
    job.settings.get("force") == Some(&Value::Bool(true))
}

impl<'a> Runner<'a> {
    fn new(mut job: Job, context: &'a Context) -> Self {
        let usual = || format!("reports/{}/{}-{}", slug(job.model.name()), job.kind, &job.digest[..10]);
        let out = job.settings.get("out").and_then(Value::as_str).map_or_else(usual, String::from);
        job.settings.insert("out".into(), out.as_str().into());
        Self {
            context,
            path: out.into(),
            command: context.line.clone().unwrap_or_default(),
            recomputes: is_forced(&job),
            only_reuse: context.only_reuse,
            downloading: Duration::ZERO,
            job,
        }
    }

    fn expected(&self) -> ExpectedResult<'_> {
        ExpectedResult { kind: self.job.kind, digest: &self.job.digest, settings: &self.job.settings }
    }

    fn replaceable(&self) -> Replaceable<'_> {
        Replaceable { force: is_forced(&self.job), inputs: &self.job.inputs }
    }

    fn run(mut self) -> Result<Done> {
        let progress = self.context.progress();
        match self.finished()? {
            Some(saved) if has_drawings(&saved, &self.path) => return self.reuse(saved),
            None if self.only_reuse => return Err(input!("{} has no result", self.path.display())),
            _ => {}
        }

        let folder = Folder::claim(&self.path, &self.job.digest, progress)?;
        // Another run may have finished it while this one waited, or only a figure may be missing.
        if let Some(mut saved) = self.finished()? {
            if !has_drawings(&saved, &self.path) {
                self.draw_again(&mut saved, &folder)?;
            }
            return self.reuse(saved);
        }
        folder.check_replaceable(self.job.writes.iter().copied().chain([PAGE]), self.replaceable())?;
        folder.keep_earlier(&self.expected(), progress)?;
        if folder.journal.0.exists() {
            progress.note(&format!("Resuming the unfinished work in {}.", self.path.display()));
        }

        let cache = Store(files::own_cache().join("passages").join(self.job.model.cache_key()));
        let workspace = Workspace {
            folder: &folder.path,
            digest: &folder.digest,
            journal: &folder.journal,
            cache: &cache,
            parts: self.context,
            scratch: &folder.journal.0,
        };
        let product = self.job.work(&workspace);
        // Check this before the work's own error: weights that changed mid-run spoil a result, and explain a failure.
        self.job.model.check_files()?;
        self.save(product?, &folder)
    }

    /// The folder's result, if it is this job's and its data files are intact. Figures and tables may be missing.
    fn finished(&self) -> Result<Option<Saved>> {
        if self.recomputes {
            return Ok(None);
        }
        let found = self.expected().found_in(&self.path);
        let found = if is_forced(&self.job) { found.unwrap_or(None) } else { found? };
        Ok(found.filter(|saved| has_data(saved, &self.path) && (self.job.is_whole)(saved, &self.path, self.context)))
    }

    fn draw_again(&self, saved: &mut Saved, folder: &Folder) -> Result<()> {
        let progress = self.context.progress();
        progress.note("A table or figure was missing or changed, so they are drawn again.");
        let drawn = figures::files(&[conclude(saved)?])?;
        saved.run.record_drawn(&drawn);
        folder.keep_earlier(&self.expected(), progress)?;
        folder.publish(saved, &drawn, &[], self.replaceable())
    }

    fn save(&self, Product { fields, data, written, staged, chosen }: Product, folder: &Folder) -> Result<Done> {
        let job = &self.job;
        let mut sums: BTreeMap<_, _> =
            data.iter().map(|(name, bytes)| (name.clone(), Some(files::digest(bytes)))).collect();
        sums.extend(staged.iter().map(|file| (file.name.clone(), Some(file.digest.clone()))));
        for name in written {
            sums.insert(name.clone(), Some(folder.checksum_of_written(&name)?));
        }
        let Used { device, dtype, model, adapter } = job.model.used(&folder.path);
        let run = Run {
            version: VERSION.into(),
            command: self.command.clone(),
            seed: job.settings.get("seed").and_then(Value::as_u64).unwrap_or(0),
            device: device.to_string(),
            dtype,
            seconds: 0.0,
            model,
            adapter,
            digest: folder.digest.clone(),
            files: sums,
            drawn: BTreeMap::new(),
            method: METHOD,
            notes: job.notes.clone(),
        };
        let mut settings = job.settings.clone();
        settings.extend(chosen);
        let mut saved = Saved { format: files::FORMAT, kind: job.kind.into(), run, settings, fields };
        name_data(&mut saved, &folder.path);

        let page = conclude(&mut saved)?;
        let drawn = figures::files(std::slice::from_ref(&page))?;
        saved.run.record_drawn(&drawn);
        let downloading = job.model.download_time() - self.downloading;
        saved.run.seconds = job.started.elapsed().saturating_sub(downloading).as_secs_f64();
        let large: Vec<_> =
            staged.into_iter().map(|Staged { name, .. }| LargeFile::Finished(folder.journal.0.join(name))).collect();
        folder.publish(&saved, &data.into_iter().chain(drawn).collect::<Vec<_>>(), &large, self.replaceable())?;
        let page = self.context.respelt(page, || conclude(&mut saved))?;
        Ok(Done { saved, page, folder: folder.path.clone(), reused: false })
    }

    /// Returns a finished result with its paths updated, since the command may have first run in another directory.
    fn reuse(self, mut saved: Saved) -> Result<Done> {
        saved.settings.extend(self.job.settings.into_iter().filter(|(_, value)| !value.is_null()));
        saved.run.notes = self.job.notes;
        Used { model: saved.run.model, adapter: saved.run.adapter, .. } = self.job.model.used(&self.path);
        name_data(&mut saved, &self.path);
        Ok(Done {
            page: self.context.progress().spelling().during(|| conclude(&mut saved))?,
            saved,
            folder: self.path,
            reused: true,
        })
    }
}

/// Stores the path of each `NAME.safetensors` file of a result in its field `NAME`.
pub(super) fn name_data(saved: &mut Saved, folder: &Path) {
    for name in saved.run.files.keys().filter(|name| !name.contains('/')) {
        if let Some(field) = name.strip_suffix(".safetensors") {
            saved.fields.insert(field.into(), folder.join(name).display().to_string().into());
        }
    }
}

/// Whether the data files, which cannot be redrawn, are unchanged.
fn has_data(Saved { run, .. }: &Saved, folder: &Path) -> bool {
    run.files.iter().all(|(name, sum)| sum.is_none() || run.is_intact(folder, name))
}

/// Whether the figures and tables are as they were written.
fn has_drawings(Saved { run, .. }: &Saved, folder: &Path) -> bool {
    run.files.iter().all(|(name, sum)| sum.is_some() || run.is_intact(folder, name))
}
