//! From a saved result to what people read: a sentence, tables, figures and a web page. Nothing here sees a model.
//!
//! Each kind of result becomes a [`Page`], and the terminal, CSV, SVG, PNG and HTML are all drawn from that.

mod figure;
mod html;
mod pages;
mod table;
mod text;

pub(crate) use figure::Figure;
pub(crate) use html::Explorer;
pub(crate) use table::{Cell, Shown, Table, row};
pub(crate) use text::{plain, shell_word};

use crate::Result;
use crate::lab::warm_up::WarmUp;
use crate::saved::{File, Run, Saved, Study};

/// The name of a result's web page.
pub(crate) const PAGE: &str = "report.html";

/// More results than this are too many to list on the terminal, or for the lab's to be shown one by one.
const CROWD: usize = 24;

/// All that is shown of one result.
#[derive(Default)]
pub(crate) struct Page {
    pub title: String,
    /// The answer to the command's question, in a sentence.
    pub answer: String,
    /// What could make the answer wrong, or shows how the inputs were understood. `--json` prints these too.
    pub cautions: Vec<String>,
    pub notes: Vec<String>,
    /// Commands to run next.
    pub next: Vec<String>,
    pub figures: Vec<Figure>,
    pub tables: Vec<Table>,
    pub explorer: Option<Explorer>,
    pub browsed: Vec<html::BrowsedPrompt>,
    /// The command that made the result, and where it ran.
    pub origin: Option<(String, String)>,
}

impl Page {
    pub fn of(saved: &Saved) -> Result<Self> {
        let Run { command, model, device, dtype, version, .. } = &saved.run;
        let revision = model.revision.as_ref().map_or(String::new(), |commit| format!(" at revision {commit}"));
        let is_emulated =
            device == "cpu" && saved.setting::<String>("kernels").is_some_and(|kernels| kernels == "cuda");
        let emulated = if is_emulated { ", CUDA kernels emulated" } else { "" };
        let facts = format!("{}{revision}; {device}, {dtype}{emulated}; chainprobe {version}", model.id);
        Ok(Self { origin: Some((command.clone(), facts)), ..pages::of(saved)? })
    }

    /// An overview with the comparable results overlaid, and then each result's own page, but for a crowd of the lab's.
    pub fn of_many(study: Option<&Study>, results: &[Saved], warm_ups: &[WarmUp]) -> Result<Vec<Self>> {
        let is_lab = |saved: &Saved| saved.kind.starts_with("lab-");
        let mut overview = pages::overview(study, results, warm_ups)?;
        let is_crowd = results.iter().filter(|saved| is_lab(saved)).count() > CROWD;
        overview.notes.extend(is_crowd.then(|| "Each of the lab's results has its own page, in its folder.".into()));
        let shown = results.iter().filter(|saved| !(is_crowd && is_lab(saved)));
        [Ok(overview)].into_iter().chain(shown.map(Self::of)).collect()
    }

    /// The short tables and the answer.
    pub fn text(&self) -> String {
        let tables =
            self.tables.iter().filter(|table| table.shown == Shown::Everywhere).map(|table| table.text() + "\n");
        let sentences =
            [&self.answer].into_iter().chain(&self.cautions).chain(&self.notes).map(|sentence| plain(sentence) + "\n");
        let next = self.next.iter().map(|command| format!("  {}\n", plain(command)));
        tables.chain(sentences).chain((!self.next.is_empty()).then(|| "Next:\n".into())).chain(next).collect()
    }
}

/// One web page for all the pages, and the first one's tables and figures.
pub(crate) fn files(pages: &[Page]) -> Result<Vec<File>> {
    let mut files = vec![(PAGE.to_owned(), html::render(pages)?.into_bytes())];
    for page in pages.iter().take(1) {
        for table in &page.tables {
            files.push((format!("{}.csv", table.name), table.csv()?));
        }
        for figure in &page.figures {
            let canvas = figure.draw();
            files.push((format!("{}.svg", figure.name), canvas.svg(false).into_bytes()));
            files.push((format!("{}.png", figure.name), canvas.png()?));
        }
    }
    Ok(files)
}
