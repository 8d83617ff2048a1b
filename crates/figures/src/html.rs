//! The web page: one file, with its style, script and figures inside. The template escapes every value but the figures,
//! which escape their own text, and the script takes its data from attributes.

use minijinja::{Environment, Value, context};
use serde::Serialize;

use super::text::plain;
use super::{Page, Shown, Table};
use crate::Result;
use crate::error::failure;

/// The most rows of a table that the page shows. The CSV file has all the rows.
const MOST_ROWS: usize = 200;

/// A program whose lines light up as a slider moves through the layers.
#[derive(Serialize)]
pub struct Explorer {
    pub layers: usize,
    /// The layer at which the slider starts.
    pub start: usize,
    pub threshold: f64,
    pub sides: Vec<Side>,
}

#[derive(Serialize)]
pub struct Side {
    pub title: String,
    pub lines: Vec<Line>,
}

#[derive(Serialize)]
pub struct Line {
    pub text: String,
    /// Whether the line is in the queried chain.
    pub queried: bool,
    /// The probe's accuracy at each layer, for a line that has one.
    pub accuracy: Vec<f64>,
}

/// A prompt whose attention the reader can browse, head by head.
#[derive(Serialize)]
pub struct BrowsedPrompt {
    pub title: String,
    pub tokens: Vec<String>,
    pub heads: Vec<BrowsedHead>,
    /// The name of the head that is shown first.
    pub start: Option<String>,
}

#[derive(Serialize)]
pub struct BrowsedHead {
    pub name: String,
    /// The attention weights in hundredths, separated by spaces: for each query in turn, the keys up to it.
    pub hundredths: String,
    /// Whether the weights may be negative and have no fixed sum. Each is then shaded by its share of its row's total size.
    pub is_signed: bool,
}

/// Some texts whose tokens are shaded by a value each.
#[derive(Serialize)]
pub struct Shaded {
    pub title: String,
    pub notes: Vec<String>,
    /// A histogram of the values, if there is one.
    pub bars: Vec<Bar>,
    pub texts: Vec<ShadedText>,
}

#[derive(Serialize)]
pub struct Bar {
    pub label: String,
    /// The bar's height, from 0 to 1.
    pub height: f64,
    pub is_negative: bool,
}

#[derive(Serialize)]
pub struct ShadedText {
    label: String,
    tokens: Vec<ShadedToken>,
}

#[derive(Serialize)]
struct ShadedToken {
    text: String,
    value: String,
    /// The value's size as a share of the strongest shade's, from 0 to 1.
    shade: f64,
    is_negative: bool,
}

impl ShadedText {
    /// A value of size `full` or more gets the strongest shade.
    pub fn new<'a>(label: &str, tokens: impl IntoIterator<Item = (&'a String, Option<f32>)>, full: f32) -> Self {
        let shade =
            |value: f32| f64::from((100.0 * value.abs() / full.max(f32::MIN_POSITIVE)).min(100.0).round()) / 100.0;
        let token = |(text, value): (&String, Option<f32>)| ShadedToken {
            text: plain(&text.replace('\n', "↵")),
            value: value.map_or("not measured".into(), |value| format!("{value:.3}")),
            shade: value.map_or(0.0, shade),
            is_negative: value.is_some_and(|value| value < 0.0),
        };
        Self { label: label.into(), tokens: tokens.into_iter().map(token).collect() }
    }
}

fn table(table: &Table) -> Value {
    let columns = table.columns();
    let cells = |text: &dyn Fn(usize) -> String| {
        columns.iter().map(|&(column, numeric)| (text(column), numeric)).collect::<Vec<_>>()
    };
    let rows = table.rows.iter().take(MOST_ROWS);
    context! {
        name => table.name,
        open => table.shown == Shown::Everywhere,
        header => cells(&|column| table.header[column].replace('_', " ")),
        rows => rows.map(|row| cells(&|column| row.get(column).map(|cell| cell.shown()).unwrap_or_default())).collect::<Vec<_>>(),
        total => table.rows.len(),
    }
}

pub fn render(pages: &[Page]) -> Result<String> {
    let page = |page: &Page| {
        let figures = page.figures.iter().map(|figure| {
            context! { svg => Value::from_safe_string(figure.draw().svg(true)), caption => plain(&figure.caption) }
        });
        context! {
            title => plain(&page.title),
            answer => plain(&page.answer),
            notes => page.cautions.iter().chain(&page.notes).map(|note| plain(note)).collect::<Vec<_>>(),
            figures => figures.collect::<Vec<_>>(),
            tables => page.tables.iter().filter(|table| !table.rows.is_empty()).map(table).collect::<Vec<_>>(),
            explorer => page.explorer,
            browsed => page.browsed,
            shaded => page.shaded,
            next => page.next,
            origin => page.origin,
        }
    };
    let style = include_str!("report.css");
    let script = include_str!("report.js");
    let values = context! { pages => pages.iter().map(page).collect::<Vec<_>>(), style, script };
    let html = Environment::new().render_named_str("report.html", include_str!("report.html"), values);
    html.map_err(|e| failure!("cannot make the web page: {e}"))
}
