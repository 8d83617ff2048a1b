//! The presentation of a result: a sentence, tables, figures and a web page. This crate knows no experiment.
//!
//! A result first becomes a [`Page`], from which the terminal's text and the CSV, SVG, PNG and HTML files are made.

mod figure;
mod html;
mod table;
mod text;

use chainprobe_base::{Error, Result, error, mean};

pub use figure::{Chart, Figure, Heatmap, Link, Mark, Network, Node, Panel, Point, Rule, Scale, Series, Style, Ticks};
pub use html::{Bar, BrowsedHead, BrowsedPrompt, Explorer, Line, Shaded, ShadedText, Side};
pub use table::{Cell, Shown, Table};
pub use text::{brief, counted, listed, of_value, percent, plain, shell_word, shortened, visible};

/// The name of a result's web page.
pub const PAGE: &str = "report.html";

/// More rows or results than this are too many to list on the terminal.
pub const CROWD: usize = 24;

/// All that is shown of one result.
#[derive(Default)]
pub struct Page {
    pub title: String,
    /// The answer to the command's question, in a sentence.
    pub answer: String,
    /// Notes on what could make the answer wrong, or on how the inputs were read. `--json` prints these too.
    pub cautions: Vec<String>,
    pub notes: Vec<String>,
    /// Commands to run next.
    pub next: Vec<String>,
    pub figures: Vec<Figure>,
    pub tables: Vec<Table>,
    pub explorer: Option<Explorer>,
    pub browsed: Vec<BrowsedPrompt>,
    pub shaded: Vec<Shaded>,
    /// The command that made the result, and where it ran.
    pub origin: Option<(String, String)>,
}

impl Page {
    /// The text for the terminal: the short tables, the answer, the notes and the next commands.
    pub fn text(&self) -> String {
        let tables =
            self.tables.iter().filter(|table| table.shown == Shown::Everywhere).map(|table| table.text() + "\n");
        let sentences =
            [&self.answer].into_iter().chain(&self.cautions).chain(&self.notes).map(|sentence| plain(sentence) + "\n");
        let next = self.next.iter().map(|command| format!("  {}\n", plain(command)));
        tables.chain(sentences).chain((!self.next.is_empty()).then(|| "Next:\n".into())).chain(next).collect()
    }
}

/// The files to write, by name: one web page for all the pages, and the first page's tables and figures.
pub fn files(pages: &[Page]) -> Result<Vec<(String, Vec<u8>)>> {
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
