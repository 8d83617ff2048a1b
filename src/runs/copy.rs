//! Copies a finished result to another folder.

use std::path::Path;

use serde_json::Value;

use super::folder::LargeFile;
use super::folder::{ExpectedResult, Folder, Replaceable};
use super::report::pages_in;
use crate::error::{require, switch};
use crate::figures::shell_word;
use crate::saved::{RESULT, Saved};
use crate::{Error, Progress, Result, files};

/// Copies a result with everything under its folder, such as a sweep's training runs.
pub struct Copier<'a> {
    pub from: &'a Path,
    pub to: &'a Path,
    /// Whether to rewrite stored paths under `from` as paths under `to`. If so, `from` must not occur in any prompt.
    pub moves_paths: bool,
    pub force: bool,
    pub progress: &'a dyn Progress,
}

impl Copier<'_> {
    pub fn run(&self) -> Result<()> {
        let is_within = |inner: &Path, outer: &Path| {
            let [inner, outer] = [inner, outer].map(|path| std::path::absolute(path).unwrap_or(path.to_owned()));
            inner.starts_with(outer)
        };
        require!(!is_within(self.to, self.from), "a result cannot be copied into its own folder");
        self.copy_folder(self.from, self.to)
    }

    fn copy_folder(&self, from: &Path, to: &Path) -> Result<()> {
        if !from.join(RESULT).exists() {
            return self.copy_entries(from, to, &|_| false);
        }
        let mut saved = self.moved(super::open(from)?)?;
        let digest = saved.run.digest.clone();
        let folder = Folder::claim(to, &digest, self.progress)?;
        let expected = ExpectedResult { kind: &saved.kind, digest: &digest, settings: &saved.settings };
        if !self.force {
            expected.found_in(to)?;
        }
        let replaceable = Replaceable { force: self.force, inputs: &[] };
        folder.check_replaceable(saved.run.files.keys().map(String::as_str), replaceable)?;
        folder.keep_earlier(&expected, self.progress)?;
        self.copy_entries(from, to, &|name| name == RESULT || saved.run.files.contains_key(name))?;

        let is_data = |(name, sum): &(&String, &Option<String>)| sum.is_some() && !name.contains('/');
        let data = saved.run.files.iter().filter(is_data).map(|(name, _)| LargeFile::Copied(from.join(name)));
        let data: Vec<LargeFile> = data.collect();
        let drawn = crate::figures::files(&pages_in(&mut saved, to)?)?;
        saved.run.record_drawn(&drawn);
        folder.publish(&saved, &drawn, &data, replaceable)
    }

    /// Copies a folder's files and subfolders, except hidden ones, which hold unfinished work.
    fn copy_entries(&self, from: &Path, to: &Path, is_skipped: &dyn Fn(&str) -> bool) -> Result<()> {
        for entry in from.read_dir().map_err(|e| Error::in_file(from, e))?.flatten() {
            let name = entry.file_name().to_string_lossy().into_owned();
            let target = to.join(&name);
            if name.starts_with('.') || is_skipped(&name) {
                continue;
            }
            if entry.path().is_dir() {
                self.copy_folder(&entry.path(), &target)?;
                continue;
            }
            let bytes = read(&entry.path())?;
            let is_free = self.force || std::fs::read(&target).map_or(true, |own| own == bytes);
            require!(
                is_free,
                "{} exists; choose another folder, or allow replacing it with {}",
                target.display(),
                switch("force")
            );
            files::write_whole(&target, &bytes).map_err(|e| Error::writing(&target, e))?;
        }
        Ok(())
    }

    fn moved(&self, saved: Saved) -> Result<Saved> {
        if !self.moves_paths {
            return Ok(saved);
        }
        let from = self.from.display().to_string();
        let to = self.to.display().to_string();
        // If `from` needed shell quotes, the recorded command has them already.
        let typed = if shell_word(&from) == from { shell_word(&to) } else { to.clone() };
        let command = saved.run.command.replace(&from, &typed);
        let mut json = serde_json::to_value(saved).map_err(Error::failure)?;
        replace_in(&mut json, &from, &to);
        json["run"]["command"] = command.into();
        serde_json::from_value(json).map_err(Error::failure)
    }
}

fn read(path: &Path) -> Result<Vec<u8>> {
    std::fs::read(path).map_err(|e| Error::in_file(path, e))
}

fn replace_in(json: &mut Value, from: &str, to: &str) {
    match json {
        Value::String(text) if text.contains(from) => *text = text.replace(from, to),
        Value::Array(items) => items.iter_mut().for_each(|item| replace_in(item, from, to)),
        Value::Object(fields) => fields.values_mut().for_each(|field| replace_in(field, from, to)),
        _ => {}
    }
}
